"""The levels of a category: which values occur in the rows used, and in what order.

A node is the expression that gives the category. A lazy source is read in partitions and batches of
rows, so the values of each are found apart, and then merged. A code is a position among values.
"""

import sys
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from lsqformula.data.dtypes import Array
from lsqformula.formula import scanning
from lsqformula.formula.evaluate import Batch
from lsqformula.formula.expression import Column, Node

# The levels that `lump` and `missing="impute"` add. They come last, so neither is the baseline.
OTHER_LEVEL = "(other)"
MISSING_LEVEL = "(missing)"
ADDED_LEVELS = (OTHER_LEVEL, MISSING_LEVEL)
_HEAD = 4_096  # rows that often show every level, so that the rest need not be searched


class DistinctValues(NamedTuple):
    """The distinct values of an expression in some rows. Those of different rows merge."""

    values: pd.Index
    order: pd.Index | None  # the user's order, if every partition gives one
    rows: int = 0
    undefined: int = 0  # the rows in which a transform gave NaN
    infinite: int = 0  # and those in which it gave an infinity; a column's own is a level

    def merge(self, other: "DistinctValues") -> "DistinctValues":
        """Return the distinct values of these rows and the other's together."""
        if not (self.rows and other.rows):
            return self if self.rows else other
        return DistinctValues(
            self.values.append(other.values).unique(),
            _merge_orders(self.order, other.order),
            self.rows + other.rows,
            self.undefined + other.undefined,
            self.infinite + other.infinite,
        )

    def count_not_finite(self, named: Collection[object] = ()) -> int:
        """Count the rows that a transform made NaN, or infinite unless that value is `named`."""
        if self.infinite and any(v not in named for v in self.values[np.isinf(self.values)]):
            return self.undefined + self.infinite
        return self.undefined

    def levels(self) -> pd.Index:
        """Return the values in the user's order, or else sorted, with any added levels last."""
        if self.values.dtype.kind in "OU" and set(ADDED_LEVELS).intersection(self.values.tolist()):
            added = self.values.isin(ADDED_LEVELS)
            ordinary = self._replace(values=self.values[~added]).levels()
            return ordinary.append(self.values[added].sort_values(ascending=False))
        if self.values is self.order:
            return self.values
        if self.order is not None:
            return self.order[self.order.isin(self.values)]
        if self.values.is_monotonic_increasing:
            return self.values
        try:
            return self.values.sort_values()
        except TypeError:  # numbers mixed with text: sort them as they print, with text last
            return self.values[np.argsort([f"{isinstance(v, str)}{v}" for v in self.values])]


def _merge_orders(a: pd.Index | None, b: pd.Index | None) -> pd.Index | None:
    """Return one order from those of two partitions, each of which may list only some levels."""
    if a is None or b is None:
        return None
    if a.equals(b):
        return a
    if a.is_monotonic_increasing and b.is_monotonic_increasing and a.dtype == b.dtype:
        return a.union(b)
    longer, shorter = (a, b) if len(a) >= len(b) else (b, a)
    return longer.append(shorter[~shorter.isin(longer)])


def occurring(codes: Array, count: int) -> Array:
    """Return a mask of which of the codes from 0 to count - 1 occur.

    The first rows usually show every level, and then the rest need not be read.
    """
    occurs = np.zeros(count + 1, bool)  # the last entry takes the code -1 of a missing value
    head = _HEAD + 16 * count
    occurs[codes[:head].astype(np.intp)] = True
    if not occurs[:-1].all():
        occurs[codes[head:]] = True
    return occurs[:-1]


def _seen_in(batch: Batch, node: Node) -> DistinctValues:
    """Return an expression's distinct values in one batch, and count those that are not finite."""
    codes, values, ordered = batch.table.coded(node)
    codes = batch.of(codes)
    occurs = occurring(codes, len(values))
    undefined = infinite = 0
    if not isinstance(node, Column):
        undefined = int(np.count_nonzero(codes < 0))
        if values.dtype.kind == "f":
            infinite = int(np.isin(codes, np.flatnonzero(np.isinf(values))).sum())
    used = values if occurs.all() else values[occurs]
    return DistinctValues(used, values if ordered else None, batch.size, undefined, infinite)


def distinct_values(scan: scanning.Scan, nodes: Sequence[Node]) -> dict[Node, DistinctValues]:
    """Return the distinct values of each expression, from one pass."""
    if not nodes:
        return {}
    by_node = scanning.summarise_each(scan, nodes, _seen_in, DistinctValues.merge, sys.maxsize)
    return dict(zip(nodes, by_node))
