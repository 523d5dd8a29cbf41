"""A bounded sample of the rows in use, which is the same however the source is partitioned.

Each row's number gives it a priority, and the sample is the rows that come first by priority.
"""

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from lsqformula.data.dtypes import Array
from lsqformula.errors import FormulaError
from lsqformula.formula.evaluate import Batch
from lsqformula.formula.expression import Node, describe
from lsqformula.formula.statistics import Scan

SAMPLE_ROWS = 32_768
# Multiples of the golden ratio spread evenly over any run of rows, and over any cycle in them.
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_BATCH_ROWS = 1 << 19


def priorities(batch: Batch) -> Array:
    """Each row's priority, spread evenly over the 64-bit numbers."""
    return (batch.positions() + batch.table.start).astype(np.uint64) * _GOLDEN


def _first(priority: Array) -> Array:
    if len(priority) <= SAMPLE_ROWS:
        return np.arange(len(priority))
    return np.flatnonzero(priority < np.partition(priority, SAMPLE_ROWS)[SAMPLE_ROWS])


class _Sample(NamedTuple):
    priority: Array
    values: Array  # (expressions, rows)
    low: Array
    high: Array

    def merge(self, other: "_Sample") -> "_Sample":
        kept = _first(priority := np.concatenate([self.priority, other.priority]))
        values = np.concatenate([self.values, other.values], axis=1)[:, kept]
        low, high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        return _Sample(priority[kept], values, low, high)


def sorted_samples(scan: Scan, nodes: Sequence[Node]) -> Array:
    """Each expression's sorted values on the sample, between its least and greatest of all."""

    def of(batch: Batch) -> _Sample:
        kept = _first(priority := priorities(batch))
        values, ends = np.empty((len(nodes), len(kept))), np.empty((2, len(nodes)))
        for i, node in enumerate(nodes):
            column = batch.evaluate(node)
            if np.ndim(column) != 1:
                raise FormulaError(f"{describe(node)} gives several columns, where one is needed.")
            values[i] = column[kept]
            ends[:, i] = column.min(initial=np.inf), column.max(initial=-np.inf)
        return _Sample(priority[kept], values, *ends)

    def task(batches: Iterator[Batch]) -> _Sample:
        return reduce(_Sample.merge, map(of, batches))

    if scan.lazy:
        scan.count()  # after which every partition knows the numbers of its rows
    _, values, low, high = scan.reduce(task, _Sample.merge, _BATCH_ROWS)
    return np.column_stack([low, np.sort(values, axis=1), high])
