"""Numbering rows by the values of columns: groups, clusters, or folds given as labels.

A key is a row's number from 0, and a code is the position of its value among one column's levels. A
`Table` holds the rows that are read at once, a batch is some of those, and a pass reads them all.
"""

import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
import pandas as pd

from lsqformula.data import dtypes
from lsqformula.data.dtypes import Array
from lsqformula.errors import check_limit
from lsqformula.formula.evaluate import Batch, Table
from lsqformula.formula.expression import Column, Node
from lsqformula.formula.levels import distinct_values
from lsqformula.rows.rows import Rows
from lsqformula.rows.splits import Keys


@dataclass(frozen=True, eq=False)
class Labels:
    """Keys that number the distinct values of some columns, in sorted order.

    With several columns, only the combinations that occur are numbered.
    """

    nodes: tuple[Node, ...]
    levels: tuple[pd.Index, ...]
    combinations: pd.Index | None = None  # of mixed-radix codes, when there are several columns

    @classmethod
    def learn(cls, rows: Rows, names: Sequence[str]) -> "Labels":
        """Find the values that the rows in use have in these columns."""
        rows.sample_rows(1)  # raises, with the reason, if no row is in use
        nodes: list[Node] = [Column(name) for name in names]
        seen = distinct_values(rows, nodes)
        crossed = cls(tuple(nodes), tuple(seen[node].levels() for node in nodes))
        if len(nodes) == 1:
            return crossed
        what = f"The keys {names} have {{}} combinations"
        check_limit(crossed.count, 2**62, what, "Join them into one column.")

        def distinct(batches: Iterator[Batch]) -> Array:
            parts = [pd.unique(batch.of(crossed.of(batch.table))) for batch in batches]
            return np.unique(np.concatenate(parts))

        observed = rows.reduce(distinct, np.union1d, sys.maxsize)
        return cls(crossed.nodes, crossed.levels, pd.Index(observed))

    @property
    def count(self) -> int:
        """The number of keys."""
        if self.combinations is None:
            return math.prod(map(len, self.levels))
        return len(self.combinations)

    @property
    def index(self) -> pd.Index:
        """The label of each key."""
        names = [node.name for node in self.nodes if isinstance(node, Column)]
        if self.combinations is None:
            return self.levels[0].rename(names[0])
        codes = np.unravel_index(self.combinations, [len(levels) for levels in self.levels])
        return pd.MultiIndex(self.levels, codes, names=names)

    def of(self, table: Table) -> Array:
        """Return each row's key, which is negative for a missing or unknown label."""
        if len(self.nodes) == 1:
            return table.codes(self.nodes[0], self.levels[0])
        return table.cached(self, lambda: self._crossed(table))

    def _crossed(self, table: Table) -> Array:
        """Combine the columns' codes as the digits of one number, and look that up if need be."""
        total = np.zeros(table.size, np.int64)
        known = np.ones(table.size, bool)
        for node, levels in zip(self.nodes, self.levels):
            codes = table.codes(node, levels)
            total = total * len(levels) + codes
            known &= codes >= 0
        total[~known] = -1
        if self.combinations is None:
            return total
        return dtypes.positions(pd.Index(total), self.combinations)


def count_by_key(rows: Rows, keys: Keys) -> Array:
    """Count the rows in use that have each key. This takes a pass."""

    def task(batches: Iterator[Batch]) -> Array:
        codes = (batch.of(keys.of(batch.table)) for batch in batches)
        return reduce(
            np.add, (np.bincount(batch_keys, minlength=keys.count) for batch_keys in codes)
        )

    return rows.reduce(task, np.add, 65_536)
