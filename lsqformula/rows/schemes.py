"""Ways to split rows for validation. A split numbers the rows; it knows nothing of models."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lsqformula import limits
from lsqformula.data.dtypes import Array
from lsqformula.data.sources import Source
from lsqformula.data.sources.frames import Frame
from lsqformula.errors import OptionError, check_limit, whole_number
from lsqformula.formula.evaluate import Table
from lsqformula.formula.expression import calls
from lsqformula.formula.functions import LOOKBACK
from lsqformula.rows.data import attach
from lsqformula.rows.keys import Intervals, Keys, Labels, Mapped, Shuffled
from lsqformula.rows.sample import Sample


class Fold(NamedTuple):
    label: Hashable
    train: Array  # a mask of keys
    test: Array


class Split(NamedTuple):
    keys: Keys
    folds: list[Fold]


def _check_folds(count: int) -> None:
    remedy = "Use fewer, such as cv=10, or lsq.leave_one_out()."
    check_limit(count, limits.REFIT_FOLDS, "The validation has at least {} folds", remedy)


def _each_key(keys: Keys, labels: Sequence[Hashable]) -> Split:
    """Each key in turn is the test set."""
    _check_folds(keys.count)
    tests = np.eye(keys.count, dtype=bool)
    return Split(keys, [Fold(label, ~test, test) for label, test in zip(labels, tests)])


def _one_fold(keys: Keys, label: Hashable = 1) -> Split:
    """Key 0 trains and key 1 tests."""
    every = np.arange(keys.count)
    return Split(keys, [Fold(label, every == 0, every == 1)])


@dataclass(frozen=True, eq=False)
class Scheme(ABC):
    """A value for `cv=`."""

    def bound(self, source: Source) -> tuple[Source, "Scheme", list[str]]:
        """The source and scheme with any values for each row attached, and the columns used."""
        return source, self, []

    @abstractmethod
    def splits(self, sample: Sample) -> list[Split]: ...

    @abstractmethod
    def __str__(self) -> str: ...


def _enough(have: int, folds: int, what: str) -> None:
    if have < folds:
        raise OptionError(f"cv= asks for {folds:,} folds of only {have:,} {what}. Use fewer folds.")


@dataclass(frozen=True, eq=False)
class KFold(Scheme):
    k: int
    seed: int = 0
    shuffle: bool = True
    group: Any = None
    repeats: int = 1

    def bound(self, source: Source) -> tuple[Source, Scheme, list[str]]:
        if self.group is None:
            return source, self, []
        source, name = attach(source, self.group, "group")
        return source, replace(self, group=name), [name]

    def splits(self, sample: Sample) -> list[Split]:
        groups = None if self.group is None else Labels.learn(sample, [self.group])
        size = sample.data.count() if groups is None else groups.count
        _enough(size, self.k, "rows" if groups is None else f"groups in {self.group!r}")
        _check_folds(self.k * self.repeats)
        splits = []
        for repeat in range(self.repeats):
            folds = np.arange(self.k)
            keys: Keys = Intervals(folds * (size // self.k) + np.minimum(folds, size % self.k))
            if self.shuffle:
                keys = Shuffled(size, self.k, (self.seed, repeat))
            if groups is not None:
                keys = Mapped(keys.of(Table({}, size)), self.k, groups)
            splits.append(_each_key(keys, range(repeat * self.k + 1, (repeat + 1) * self.k + 1)))
        return splits

    def __str__(self) -> str:
        text = f"{self.k} {'random' if self.shuffle else 'consecutive'} folds"
        text += f" of whole groups in {self.group}" if isinstance(self.group, str) else ""
        return text + (f", repeated {self.repeats} times" if self.repeats > 1 else "")


@dataclass(frozen=True, eq=False)
class Labelled(Scheme):
    """Folds given by a column of labels, or one test set given by a column of booleans."""

    column: Any
    is_mask: bool = False

    def bound(self, source: Source) -> tuple[Source, Scheme, list[str]]:
        source, name = attach(source, self.column, "cv")
        return source, replace(self, column=name), [name]

    def splits(self, sample: Sample) -> list[Split]:
        keys = Labels.learn(sample, [self.column])
        labels = keys.index.tolist()
        if self.is_mask and not set(labels) <= {False, True}:
            raise OptionError(
                "holdout takes a fraction, or True for each test row and False for the others."
            )
        if len(labels) < 2:
            raise OptionError(
                f"cv= gives {labels[0]!r} for every row, so one side is empty. Give at least two "
                "values."
            )
        if self.is_mask:
            return [_one_fold(Mapped(np.array(labels, np.uint8), 2, keys))]
        return [_each_key(keys, labels)]

    def __str__(self) -> str:
        column = self.column if isinstance(self.column, str) and self.column != "(cv)" else "labels"
        return "a given test set" if self.is_mask else f"folds given by {column}"


@dataclass(frozen=True, eq=False)
class Holdout(Scheme):
    share: float
    seed: int = 0

    def splits(self, sample: Sample) -> list[Split]:
        return [_one_fold(Shuffled(sample.data.count(), 2, (self.seed, 0), self.share))]

    def __str__(self) -> str:
        return f"a random {100 * self.share:g}% held out"


@dataclass(frozen=True, eq=False)
class Forward(Scheme):
    k: int
    gap: int = 0

    def splits(self, sample: Sample) -> list[Split]:
        clock = sample.data.head.clock
        size = sample.data.count() if clock is None else int(clock.moments.max(initial=-1)) + 1
        _enough(size - 1, self.k, "later times")
        _check_folds(self.k)
        length = size // (self.k + 1)
        if clock is not None and clock.reach:
            # Lags use up the start. Tests shrink, by half at most, to leave the first fold two
            # rows for each lag, and half of its share.
            lags = sum(calls(node, LOOKBACK) for node in sample.criteria.inputs)
            usable = size - clock.reach - self.gap
            half = max(usable // (2 * self.k + 2), 1)
            needed = max(math.ceil(2 * lags / (len(clock.edges) - 1)), half)
            length = min(length, max((usable - needed) // self.k, half))
        tests = size - length * np.arange(self.k, -1, -1)
        if tests[0] <= self.gap:
            raise OptionError(
                f"gap={self.gap} leaves the first fold no training rows. Use less than {tests[0]}."
            )
        starts = np.unique([0, *tests[:-1], *(tests[:-1] - self.gap)])
        folds = [
            Fold(i + 1, starts < begin - self.gap, (begin <= starts) & (starts < end))
            for i, (begin, end) in enumerate(pairwise(tests))
        ]
        return [Split(Intervals(starts, timed=True), folds)]

    def __str__(self) -> str:
        return f"{self.k} forward folds" + (f" after a gap of {self.gap}" if self.gap else "")


@dataclass(frozen=True, eq=False)
class LeaveOneOut(Scheme):
    def splits(self, sample: Sample) -> list[Split]:
        positions, labels = self.rows(sample)
        what = "This model must be refitted for each row left out, and there are {}"
        check_limit(len(positions), limits.REFIT_FOLDS, what, "Use cv=10.")
        lookup = np.zeros(sample.data.count(), np.int32)
        lookup[positions] = np.arange(len(positions))
        return [_each_key(Mapped(lookup, len(positions)), labels)]

    @staticmethod
    def rows(sample: Sample) -> tuple[Array, pd.Index]:
        """The positions of the rows in use, and the numbers of their folds."""
        if sample.lazy:
            raise OptionError(
                "leave_one_out has a fold for each row, so it needs data in memory. Use cv=10."
            )
        mask = sample.criteria.mask(sample.data.head)
        positions = np.arange(sample.data.count()) if mask is None else np.flatnonzero(mask)
        _enough(len(positions), 2, "row")
        return positions, pd.RangeIndex(1, len(positions) + 1)

    def __str__(self) -> str:
        return "leaving one row out"


@dataclass(frozen=True, eq=False)
class Splitter(Scheme):
    """A scikit-learn splitter, or pairs of training and test positions."""

    splitter: Any
    pairs: tuple[tuple[Array, Array], ...] = ()

    def bound(self, source: Source) -> tuple[Source, Scheme, list[str]]:
        if not isinstance(source, Frame):
            raise OptionError(
                "A scikit-learn splitter lists rows, so it needs data in memory. Use lsq.kfold."
            )
        rows, given = np.arange(len(source)), self.splitter
        try:
            listed = given.split(rows[:, None]) if hasattr(given, "split") else given
            pairs = [(rows[a], rows[b]) for a, b in islice(listed, limits.REFIT_FOLDS + 1)]
        except (TypeError, ValueError, IndexError) as error:
            raise OptionError(
                f"cv= could not split the rows: {error} If it needs labels or groups, pass "
                "list(splitter.split(df, y, groups)), or use lsq.kfold(k, group=)."
            ) from error
        _check_folds(len(pairs))
        if not pairs:
            raise OptionError("cv= gave no splits. An iterator can be used only once; pass a list.")
        return source, Splitter(str(self), tuple(pairs)), []

    def splits(self, sample: Sample) -> list[Split]:
        assert isinstance(sample.data.source, Frame)
        size, order = len(sample.data.source), sample.data.order
        order = np.arange(size) if order is None else order
        roles = []
        for number, (train, test) in enumerate(self.pairs, 1):
            role = np.full(size, 2, np.uint8)
            role[train], role[test] = 0, 1
            if np.count_nonzero(role < 2) != len(train) + len(test):
                raise OptionError(
                    f"Split {number} of cv= lists a row twice. Training and test rows must be "
                    "distinct."
                )
            roles.append(role[order])
        if len(roles) > 1 and (np.sum(roles, axis=0) == 1).all():  # folds, which one pass serves
            keys = Mapped(np.argmax(roles, axis=0), len(roles))
            return [_each_key(keys, range(1, len(roles) + 1))]
        return [_one_fold(Mapped(role, 3), number) for number, role in enumerate(roles, 1)]

    def __str__(self) -> str:
        if isinstance(self.splitter, str):
            return self.splitter
        is_object = hasattr(self.splitter, "split")
        return type(self.splitter).__name__ if is_object else "the given splits"


def scheme_of(cv: Any, temporal: bool) -> Scheme | None:
    """What a value of `cv=` means."""
    if cv is None or isinstance(cv, Scheme):
        return cv
    if isinstance(cv, str):
        return Labelled(cv)
    if pd.api.types.is_scalar(cv):
        k = whole_number(cv, "cv", 2)
        return Forward(k) if temporal else KFold(k)
    listed = isinstance(cv, list | tuple) and cv and isinstance(cv[0], list | tuple)
    if listed or hasattr(cv, "split") or hasattr(cv, "__next__"):
        return Splitter(cv)
    return Labelled(cv)
