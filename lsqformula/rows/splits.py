"""Splits for validation. A split gives each row a key, and says which keys train and test.

It knows nothing of models. A `Scheme` is a value for `cv=`, which makes the splits of any rows.

A key is a small integer, such as a row's fold. Sums over rows are kept by key, so that any fold's
are a sum of those, and need no further reading of the data. A `Table` holds one partition, the rows
that are read at once, and its `start` is the position of its first row in all the data.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple, Protocol

import numpy as np
import pandas as pd

from lsqformula import limits
from lsqformula.data.dtypes import Array
from lsqformula.data.sources import Source
from lsqformula.errors import OptionError, check_limit
from lsqformula.formula.evaluate import Table
from lsqformula.formula.formula import Formula
from lsqformula.rows.rows import Rows

# Random keys are dealt to this many rows at a time, so a partition can find its own.
_STRATUM = 1 << 16


class Keys(Protocol):
    """Numbers the rows in use from 0 to `count - 1`."""

    @property
    def count(self) -> int: ...

    def of(self, table: Table) -> Array:
        """Return the key of each row of a table. It means nothing for a row not in use."""


@dataclass(frozen=True, eq=False)
class RandomKeys:
    """Balanced random keys that depend only on the seed, the row count and a row's position.

    So a partition can find its keys alone, and every kind of source gets the same folds. The
    rows are cut into strata of about 65,000. Each stratum gets one shuffled pattern of keys,
    rotated by a random amount of its own.
    """

    rows: int
    count: int
    seed: tuple[int, ...]
    share: float | None = None  # if given, this share of the rows has key 1 and the rest key 0

    def of(self, table: Table) -> Array:
        """Return the key of each row of a table, from the rows' positions alone."""
        return table.cached(self, lambda: self._between(table.start, table.size))

    def _between(self, start: int, length: int) -> Array:
        """Return the keys of `length` consecutive rows from position `start`."""
        size = _STRATUM + -_STRATUM % self.count  # a multiple of the count, for balance
        first = start - start % size
        strata = [self._stratum(at, size) for at in range(first, start + max(length, 1), size)]
        return np.concatenate(strata)[start - first :][:length]

    def _stratum(self, start: int, size: int) -> Array:
        """Return the keys of the stratum that begins at `start`. The last one may be short."""
        stop = min(start + size, self.rows)
        tested = None
        if self.share is not None:
            tested = round(self.share * stop) - round(self.share * start)
        pattern = _pattern(max(stop - start, 0), self.count, self.seed, tested)
        rotation = np.random.default_rng([*self.seed, start]).integers(size) if start else 0
        return np.roll(pattern, rotation)


@lru_cache(maxsize=32)
def _pattern(size: int, count: int, seed: tuple[int, ...], tested: int | None) -> Array:
    """Return `size` shuffled keys: equally many of each, or else `tested` ones among zeros."""
    ranks = np.random.default_rng(seed).permutation(size)
    return (ranks % count if tested is None else ranks < tested).astype(np.min_scalar_type(count))


@dataclass(frozen=True, eq=False)
class IntervalKeys:
    """Keys for consecutive ranges of positions, or of moments in time."""

    starts: Array  # where each range begins
    timed: bool = False  # whether those count the clock's distinct times, rather than rows

    @property
    def count(self) -> int:
        """The number of ranges."""
        return len(self.starts)

    def of(self, table: Table) -> Array:
        """Return the range in which each row's time, or else its position, lies."""

        def numbered() -> Array:
            keys = np.arange(self.count, dtype=np.min_scalar_type(self.count))
            if self.timed and table.clock:
                return keys[self.starts.searchsorted(table.clock.moments, "right") - 1]
            starts = (self.starts - table.start).clip(0, table.size)
            return keys.repeat(np.diff(starts, append=table.size))

        return table.cached(self, numbered)


@dataclass(frozen=True, eq=False)
class LookupKeys:
    """Keys that `lookup` gives for each of the `inner` keys, or else for each row's position."""

    lookup: Array
    count: int
    inner: Keys | None = None

    def of(self, table: Table) -> Array:
        """Return the entry of `lookup` for each row of a table."""
        if self.inner is None:
            return self.lookup[table.start : table.start + table.size]
        inner = self.inner
        return table.cached(self, lambda: self.lookup.take(inner.of(table), mode="clip"))


@dataclass(frozen=True, eq=False)
class KeyFilter:
    """The filter that keeps the rows of some keys."""

    keys: Keys
    chosen: Array  # a mask of the keys

    def __call__(self, table: Table) -> Array:
        keys = self.keys.of(table)
        # Where one key is in or out, a comparison is several times faster than a lookup.
        for wanted, marked in ((True, self.chosen), (False, ~self.chosen)):
            if np.count_nonzero(marked) == 1:
                return (keys == int(marked.argmax())) == wanted
        return self.chosen.take(keys, mode="clip")


class Fold(NamedTuple):
    """Which keys train and which test, as masks."""

    label: Hashable
    train: Array
    test: Array


class Split(NamedTuple):
    """Keys for the rows, and the folds that are made of them."""

    keys: Keys
    folds: list[Fold]

    def within(self, outer: Fold) -> "Split":
        """Return the other folds, cut down to one fold's training rows.

        Nested cross-validation makes its choice on these, so it needs no new sums over the rows.
        """
        inner = (Fold(f.label, f.train & outer.train, f.test & outer.train) for f in self.folds)
        return Split(self.keys, [fold for fold in inner if fold.train.any() and fold.test.any()])


def check_folds(count: int) -> None:
    """Raise if there are too many folds to refit."""
    remedy = "Use fewer, such as cv=10, or lsq.leave_one_out()."
    check_limit(count, limits.REFIT_FOLDS, "The validation has at least {} folds", remedy)


def each_key(keys: Keys, labels: Sequence[Hashable]) -> Split:
    """Return the split in which each key in turn is the test set."""
    check_folds(keys.count)
    tests = np.eye(keys.count, dtype=bool)
    return Split(keys, [Fold(label, ~test, test) for label, test in zip(labels, tests)])


def one_fold(keys: Keys, label: Hashable = 1) -> Split:
    """Return the split in which key 0 trains and key 1 tests."""
    numbers = np.arange(keys.count)
    return Split(keys, [Fold(label, numbers == 0, numbers == 1)])


def check_enough(have: int, folds: int, what: str, remedy: str = "Use fewer folds.") -> None:
    """Raise if there are fewer rows, groups or times than folds."""
    if have < folds:
        raise OptionError(f"cv= asks for {folds:,} folds of only {have:,} {what}. {remedy}")


@dataclass(frozen=True, eq=False, kw_only=True)
class Scheme(ABC):
    """A value for `cv=`: a way to divide any rows into training and test sets."""

    horizons: tuple[int, ...] = ()  # how many steps before each test row it is forecast from
    original: bool = False  # whether errors are on the scale of the response's own column

    @property
    def backtests(self) -> bool:
        """Whether test errors are other than residuals, and so need a pass over the rows."""
        return bool(self.horizons or self.original)

    def for_formulas(self, formulas: Sequence[Formula]) -> "Scheme":
        """Return the scheme adapted to these formulas, such as to their lags and leads."""
        return self

    def attach_to(self, source: Source) -> tuple[Source, "Scheme", list[str]]:
        """Attach any values that the scheme holds for each row to the source, as columns.

        Return the new source, the scheme that refers to it, and the names of the columns it reads.
        """
        return source, self, []

    @abstractmethod
    def splits(self, rows: Rows) -> list[Split]:
        """Divide some rows. There are several splits if a row is tested more than once."""

    def inner(self) -> "Scheme | None":
        """Return a similar scheme for use within a fold, or None if the default will do."""
        return None

    @abstractmethod
    def __str__(self) -> str:
        """Describe the scheme for a summary, as in "5 random folds"."""


@dataclass(frozen=True, eq=False)
class KFold(Scheme):
    """Balanced folds of rows, each of which is the test set in turn."""

    k: int
    seed: int = 0
    shuffle: bool = True
    repeats: int = 1

    def splits(self, rows: Rows) -> list[Split]:
        """Return a split of the rows for each repeat."""
        return self.dealt(rows.count(), "rows")

    def dealt(self, size: int, what: str) -> list[Split]:
        """Deal `size` items into folds, once for each repeat. `what` names them in errors."""
        check_enough(size, self.k, what)
        check_folds(self.k * self.repeats)
        splits = []
        folds = np.arange(self.k)
        for repeat in range(self.repeats):
            keys: Keys = RandomKeys(size, self.k, (self.seed, repeat))
            if not self.shuffle:
                keys = IntervalKeys(folds * (size // self.k) + np.minimum(folds, size % self.k))
            splits.append(each_key(keys, range(repeat * self.k + 1, (repeat + 1) * self.k + 1)))
        return splits

    def inner(self) -> Scheme:
        """Return at least five folds with another seed, for a choice within one fold."""
        return replace(self, k=max(self.k, 5), seed=self.seed + 1, repeats=1)

    def __str__(self) -> str:
        return self.described("")

    def described(self, of: str) -> str:
        """Describe the folds, with `of` saying what they are made of."""
        repeated = f", repeated {self.repeats} times" if self.repeats > 1 else ""
        return f"{self.k} {'random' if self.shuffle else 'consecutive'} folds{of}{repeated}"


@dataclass(frozen=True, eq=False)
class Holdout(Scheme):
    """One random test set."""

    share: float
    seed: int = 0

    def splits(self, rows: Rows) -> list[Split]:
        """Return one split, in which a random share of the rows has key 1 and is tested."""
        return [one_fold(RandomKeys(rows.count(), 2, (self.seed, 0), self.share))]

    def __str__(self) -> str:
        return f"a random {100 * self.share:g}% held out"


@dataclass(frozen=True, eq=False)
class LeaveOneOut(Scheme):
    """Each row is the test set in turn."""

    def splits(self, rows: Rows) -> list[Split]:
        """Return a split with a key for each row in use, each of which needs a refit."""
        positions, labels = self.positions(rows)
        what = "This model must be refitted for each row left out, and there are {}"
        check_limit(len(positions), limits.REFIT_FOLDS, what, "Use cv=10.")
        lookup = np.zeros(rows.count(), np.int32)
        lookup[positions] = np.arange(len(positions))
        return [each_key(LookupKeys(lookup, len(positions)), labels)]

    @staticmethod
    def positions(rows: Rows) -> tuple[Array, pd.Index]:
        """Return the positions of the rows in use, and the numbers of their folds."""
        if rows.lazy:
            raise OptionError(
                "leave_one_out has a fold for each row, so it needs data in memory. Use cv=10."
            )
        if rows.selection.freq_weights is not None:
            raise OptionError("leave_one_out does not combine with freq_weights=. Use cv=10.")
        mask = rows.selection.mask(rows.head)
        positions = np.arange(rows.count()) if mask is None else np.flatnonzero(mask)
        check_enough(len(positions), 2, "row")
        return positions, pd.RangeIndex(1, len(positions) + 1)

    def __str__(self) -> str:
        return "leaving one row out"
