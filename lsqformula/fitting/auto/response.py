"""What the values of a response say about its family."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from lsqformula.data.dtypes import Array
from lsqformula.formula.evaluate import Batch
from lsqformula.formula.expression import Node
from lsqformula.formula.levels import distinct_values
from lsqformula.rows.rows import Rows

_SAMPLE_ROWS, _BATCH_ROWS = 2_000, 1 << 13
# With a standard deviation under this share of its mean, a response's logarithm is nearly linear.
_LEAST_VARIATION = 0.4


def two_values(rows: Rows, node: Node) -> list[Any] | None:
    """Return a response's values in order, if it has just two."""
    batch = rows.sample_rows(_SAMPLE_ROWS)
    if len(np.unique(batch.of(batch.table.coded(node).codes))) > 2:
        return None
    values = distinct_values(rows, [node])[node].levels().tolist()
    return values if len(values) == 2 else None


def largest(rows: Rows, values_of: Callable[[Batch], Array]) -> float:
    """Return the largest of some values of the rows, from one pass. Missing ones are ignored."""

    def in_batches(batches: Iterator[Batch]) -> float:
        each = (np.fmax.reduce(values_of(batch), axis=None, initial=-np.inf) for batch in batches)
        return float(max(each, default=-np.inf))

    return rows.reduce(in_batches, max, _BATCH_ROWS)


def least_value(rows: Rows, node: Node) -> float:
    """Return the least response."""
    return -largest(rows, lambda batch: -batch.evaluate(node))


def varies_widely(values: Array) -> bool:
    """Return whether some responses vary enough for the log link to fit them differently."""
    return bool(values.std() > _LEAST_VARIATION * values.mean())


def log_family(values: Array, least: float) -> str | None:
    """Return the family to try for costs or counts, on which effects often multiply.

    `values` is a sample of the responses, and `least` is the least of them all.
    """
    if least < 0:
        return None
    if least > 0:
        return "gamma"
    return None if (values % 1).any() else "poisson"
