"""A bounded sample of the rows in use, which is the same however the source is partitioned.

It is a bottom-k sample: a hash of each row's number gives it a priority, and the sample is the k
rows with the lowest. The samples of two sets of rows therefore merge into that of their union.

A partition is the rows that are read at once, and a batch is some of those. A `Scan` passes over
all the batches, and a node is an expression to evaluate on them. Smooths place their knots by this
sample.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lsqformula.data.dtypes import Array
from lsqformula.formula import scanning
from lsqformula.formula.evaluate import Batch
from lsqformula.formula.expression import Node

SAMPLE_ROWS = 32_768
# 2⁶⁴ over the golden ratio. Its multiples spread evenly over any run of rows or cycle in them.
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_BATCH_ROWS = 1 << 19


def priorities(batch: Batch) -> Array:
    """Return each row's priority, a 64-bit Fibonacci hash of its number in the whole data."""
    return (batch.positions() + batch.table.start).astype(np.uint64) * _GOLDEN


def _lowest(priority: Array) -> Array:
    """Return the positions of the SAMPLE_ROWS lowest priorities."""
    if len(priority) <= SAMPLE_ROWS:
        return np.arange(len(priority))
    return np.flatnonzero(priority < np.partition(priority, SAMPLE_ROWS)[SAMPLE_ROWS])


class _Sample(NamedTuple):
    """Some expressions' values on the sampled rows, and their extremes on all rows."""

    priority: Array
    values: Array  # (expressions, rows)
    low: Array
    high: Array

    def merge(self, other: "_Sample") -> "_Sample":
        """Return the sample of both sets of rows: the lowest priorities among the two samples."""
        priority = np.concatenate([self.priority, other.priority])
        values = np.concatenate([self.values, other.values], axis=1)
        low = np.minimum(self.low, other.low)
        high = np.maximum(self.high, other.high)
        kept = _lowest(priority)
        return _Sample(priority[kept], values[:, kept], low, high)


def sorted_samples(scan: scanning.Scan, nodes: Sequence[Node]) -> list[Array]:
    """Return for each expression its minimum, its sorted values on the sample, and its maximum."""

    def sample_of(batch: Batch) -> _Sample:
        priority = priorities(batch)
        kept = _lowest(priority)
        values = np.empty((len(nodes), len(kept)))
        low, high = np.empty((2, len(nodes)))
        for i, node in enumerate(nodes):
            column = scanning.single_column(batch, node)
            values[i] = column[kept]
            low[i] = column.min(initial=np.inf)
            high[i] = column.max(initial=-np.inf)
        return _Sample(priority[kept], values, low, high)

    if scan.lazy:
        scan.count()  # after which every partition knows the numbers of its rows
    sample = scanning.summarise(scan, sample_of, _Sample.merge, _BATCH_ROWS)
    return list(np.column_stack([sample.low, np.sort(sample.values, axis=1), sample.high]))
