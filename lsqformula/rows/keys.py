"""Ways to number the rows: by the values of columns, at random, or by position."""

import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import Protocol

import numpy as np
import pandas as pd

from lsqformula.data.dtypes import Array
from lsqformula.errors import check_limit
from lsqformula.formula import levels as design_levels
from lsqformula.formula.evaluate import Batch, Table
from lsqformula.formula.expression import Column, Node
from lsqformula.rows.sample import Sample

_STRATUM = 1 << 16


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
        sample.first_rows(1)  # which explains it if there are none
        nodes: list[Node] = [Column(name) for name in names]
        seen = design_levels.seen_levels(sample, nodes)
        crossed = cls(tuple(nodes), tuple(seen[node].levels() for node in nodes))
        if len(nodes) == 1:
            return crossed
        what = f"The keys {names} have {{}} combinations"
        check_limit(crossed.count, 2**62, what, "Join them into one column.")

        def distinct(blocks: Iterator[Batch]) -> Array:
            parts = [pd.unique(rows.of(crossed.of(rows.table))) for rows in blocks]
            return np.unique(np.concatenate(parts))

        found = sample.reduce(distinct, np.union1d, sys.maxsize)
        return cls(crossed.nodes, crossed.levels, pd.Index(found))

    @property
    def count(self) -> int:
        if self.combinations is None:
            return math.prod(map(len, self.levels))
        return len(self.combinations)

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
class Shuffled:
    """Random keys that depend only on the seed, the row count and a row's position.

    Rows are cut into strata, which are dealt one shuffled pattern, turned by a random amount.
    With `share`, that share of the rows has key 1.
    """

    rows: int
    count: int
    seed: tuple[int, ...]
    share: float | None = None

    def of(self, table: Table) -> Array:
        size = _STRATUM + -_STRATUM % self.count

        def dealt() -> Array:
            first, last = table.start // size, (table.start + max(table.size, 1) - 1) // size
            keys = np.concatenate([self._stratum(s * size, size) for s in range(first, last + 1)])
            return keys[table.start - first * size :][: table.size]

        return table.cached(self, dealt)

    def _stratum(self, start: int, size: int) -> Array:
        stop = min(start + size, self.rows)
        tested = None
        if self.share is not None:
            tested = round(self.share * stop) - round(self.share * start)
        turn = np.random.default_rng([*self.seed, start]).integers(size) if start else 0
        return np.roll(_pattern(max(stop - start, 0), self.count, self.seed, tested), turn)


@lru_cache(maxsize=32)
def _pattern(size: int, count: int, seed: tuple[int, ...], tested: int | None) -> Array:
    ranks = np.random.default_rng(seed).permutation(size)
    return (ranks % count if tested is None else ranks < tested).astype(np.min_scalar_type(count))


@dataclass(frozen=True, eq=False)
class Intervals:
    """Keys for consecutive ranges of positions, or of moments in time."""

    starts: Array
    timed: bool = False

    @property
    def count(self) -> int:
        return len(self.starts)

    def of(self, table: Table) -> Array:
        def numbered() -> Array:
            keys = np.arange(self.count, dtype=np.min_scalar_type(self.count))
            if self.timed and table.clock:
                return keys[self.starts.searchsorted(table.clock.moments, "right") - 1]
            starts = (self.starts - table.start).clip(0, table.size)
            return keys.repeat(np.diff(starts, append=table.size))

        return table.cached(self, numbered)


@dataclass(frozen=True, eq=False)
class Mapped:
    """Keys looked up from other keys, or from positions."""

    lookup: Array
    count: int
    inner: Keys | None = None

    def of(self, table: Table) -> Array:
        if self.inner is None:
            return self.lookup[table.start : table.start + table.size]
        inner = self.inner
        return table.cached(self, lambda: self.lookup.take(inner.of(table), mode="clip"))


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
    def task(blocks: Iterator[Batch]) -> Array:
        counts = (np.bincount(rows.of(keys.of(rows.table)), None, keys.count) for rows in blocks)
        return reduce(np.add, counts)

    return sample.reduce(task, np.add, 65_536)
