"""Rows by the values of some columns: for groups, clusters and folds given as labels."""

import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Protocol

import numpy as np
import pandas as pd

from lsqformula import limits
from lsqformula.design import levels as design_levels
from lsqformula.design.dtypes import Array
from lsqformula.design.nodes import Column, Node
from lsqformula.design.table import Rows, Table
from lsqformula.models.sample import Sample


class Keys(Protocol):
    """Numbers the rows in use from 0 to `count - 1`."""

    @property
    def count(self) -> int: ...

    def of(self, table: Table) -> Array: ...


@dataclass(frozen=True, eq=False)
class Labels:
    """The combinations of values that occur, in sorted order."""

    nodes: tuple[Node, ...]
    levels: tuple[pd.Index, ...]
    combinations: pd.Index | None = None  # of mixed-radix codes, when there are several columns

    @classmethod
    def learn(cls, sample: Sample, names: Sequence[str]) -> "Labels":
        nodes: list[Node] = [Column(name) for name in names]
        seen = design_levels.seen_levels(sample, nodes)
        crossed = cls(tuple(nodes), tuple(seen[node].levels() for node in nodes))
        if len(nodes) == 1:
            return crossed
        limits.check(
            crossed.count,
            2**62,
            f"The keys {names} have {{}} combinations",
            "Join them into one column.",
        )

        def distinct(blocks: Iterator[Rows]) -> Array:
            return np.unique(
                np.concatenate([pd.unique(rows.of(crossed.of(rows.table))) for rows in blocks])
            )

        return cls(
            crossed.nodes,
            crossed.levels,
            pd.Index(sample.reduce(distinct, np.union1d, sys.maxsize)),
        )

    @property
    def count(self) -> int:
        return (
            math.prod(map(len, self.levels))
            if self.combinations is None
            else len(self.combinations)
        )

    @property
    def index(self) -> pd.Index:
        names = [node.name for node in self.nodes if isinstance(node, Column)]
        if self.combinations is None:
            return self.levels[0].rename(names[0])
        codes = np.unravel_index(self.combinations, [len(levels) for levels in self.levels])
        return pd.MultiIndex(self.levels, codes, names=names)

    def of(self, table: Table) -> Array:
        if len(self.nodes) == 1:
            return table.codes(self.nodes[0], self.levels[0])
        return table.cached(self, lambda: self._crossed(table))

    def _crossed(self, table: Table) -> Array:
        total, known = np.zeros(table.size, np.int64), np.ones(table.size, bool)
        for node, levels in zip(self.nodes, self.levels):
            codes = table.codes(node, levels)
            total, known = total * len(levels) + codes, known & (codes >= 0)
        total[~known] = -1
        return total if self.combinations is None else self.combinations.get_indexer(total)


@dataclass(frozen=True, eq=False)
class Among:
    """The filter that keeps the rows of some keys."""

    keys: Keys
    chosen: Array

    def __call__(self, table: Table) -> Array:
        keys = self.keys.of(table)
        for wanted, marked in ((True, self.chosen), (False, ~self.chosen)):
            if np.count_nonzero(marked) == 1:
                return (keys == int(marked.argmax())) == wanted
        return self.chosen.take(keys, mode="clip")


def count_by_key(sample: Sample, keys: Keys) -> Array:
    def task(blocks: Iterator[Rows]) -> Array:
        return reduce(
            np.add, (np.bincount(r.of(keys.of(r.table)), minlength=keys.count) for r in blocks)
        )

    return sample.reduce(task, np.add, 65_536)
