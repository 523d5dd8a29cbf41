"""Splits that the caller shapes: by a column of groups or labels, or by lists of rows.

A scheme is a value for `cv=`. Its splits give each row a key, a small integer, and each fold says
which keys train and which test. To attach values to a source is to add them as a column.
"""

from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from lsqformula import limits
from lsqformula.data.dtypes import Array
from lsqformula.data.sources import Source
from lsqformula.errors import OptionError
from lsqformula.formula.evaluate import Table
from lsqformula.rows.columns import attach
from lsqformula.rows.labels import Labels
from lsqformula.rows.rows import Rows
from lsqformula.rows.splits import KFold, LookupKeys, Scheme, Split, check_folds, each_key, one_fold


@dataclass(frozen=True, eq=False)
class GroupFolds(Scheme):
    """Folds that keep together the rows with the same value in a column."""

    folds: KFold
    group: Any

    def attach_to(self, source: Source) -> tuple[Source, Scheme, list[str]]:
        """Attach the groups as a column, and return the scheme that names it."""
        source, name = attach(source, self.group, "group")
        return source, replace(self, group=name), [name]

    def splits(self, rows: Rows) -> list[Split]:
        """Deal the groups into folds, and give each row the fold of its group."""
        groups = Labels.learn(rows, [self.group])
        # The groups are dealt into folds as if each were one row.
        one_row_each = Table({}, groups.count)
        return [
            Split(LookupKeys(keys.of(one_row_each), keys.count, groups), folds)
            for keys, folds in self.folds.dealt(groups.count, f"groups in {self.group!r}")
        ]

    def inner(self) -> Scheme:
        """Return the same folds without repeats, for a choice within one fold."""
        return replace(self, folds=replace(self.folds, repeats=1))

    def __str__(self) -> str:
        named = isinstance(self.group, str)
        return self.folds.described(f" of whole groups in {self.group}" if named else "")


@dataclass(frozen=True, eq=False)
class LabelledFolds(Scheme):
    """Folds given by a column of labels, or one test set given by a column of booleans."""

    column: Any
    is_mask: bool = False

    def attach_to(self, source: Source) -> tuple[Source, Scheme, list[str]]:
        """Attach the labels as a column, and return the scheme that names it."""
        source, name = attach(source, self.column, "cv")
        return source, replace(self, column=name), [name]

    def splits(self, rows: Rows) -> list[Split]:
        """Return a fold for each label, or for a mask the one fold that tests on True."""
        keys = Labels.learn(rows, [self.column])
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
            return [one_fold(LookupKeys(np.array(labels, np.uint8), 2, keys))]
        return [each_key(keys, labels)]

    def __str__(self) -> str:
        column = self.column if isinstance(self.column, str) and self.column != "(cv)" else "labels"
        return "a given test set" if self.is_mask else f"folds given by {column}"


@dataclass(frozen=True, eq=False)
class Splitter(Scheme):
    """A scikit-learn splitter, or pairs of training and test positions."""

    splitter: Any  # once its `pairs` are listed, only its description
    pairs: tuple[tuple[Array, Array], ...] = ()

    def attach_to(self, source: Source) -> tuple[Source, Scheme, list[str]]:
        """List the splitter's pairs now, since an iterator can be read only once."""
        frame = source.in_memory(
            "A scikit-learn splitter lists rows, so it needs data in memory. Use lsq.kfold."
        )
        rows = np.arange(len(frame))
        given = self.splitter
        try:
            listed = given.split(rows[:, None]) if hasattr(given, "split") else given
            limited = islice(listed, limits.REFIT_FOLDS + 1)
            pairs = [(rows[train], rows[test]) for train, test in limited]
        except (TypeError, ValueError, IndexError) as error:
            raise OptionError(
                f"cv= could not split the rows: {error} If it needs labels or groups, pass "
                "list(splitter.split(df, y, groups)), or use lsq.kfold(k, group=)."
            ) from error
        check_folds(len(pairs))
        if not pairs:
            raise OptionError("cv= gave no splits. An iterator can be used only once; pass a list.")
        return source, Splitter(str(self), tuple(pairs)), []

    def splits(self, rows: Rows) -> list[Split]:
        """Turn the pairs of positions into splits, in the order that the fit has its rows.

        If the test sets partition the rows, they become the keys of one split. Otherwise each pair
        is a split of its own.
        """
        size = rows.source.count()
        order = np.arange(size) if rows.order is None else rows.order
        roles = []  # in each pair, a row is 0 if it trains, 1 if it tests and 2 if it does neither
        for number, (train, test) in enumerate(self.pairs, 1):
            role = np.full(size, 2, np.uint8)
            role[train] = 0
            role[test] = 1
            if np.count_nonzero(role < 2) != len(train) + len(test):
                raise OptionError(
                    f"Split {number} of cv= lists a row twice. Training and test rows must be "
                    "distinct."
                )
            roles.append(role[order])
        # If each row tests once and otherwise trains, one split and so one pass serves all pairs.
        if len(roles) > 1 and (np.sum(roles, axis=0) == 1).all():
            keys = LookupKeys(np.argmax(roles, axis=0), len(roles))
            return [each_key(keys, range(1, len(roles) + 1))]
        return [one_fold(LookupKeys(role, 3), number) for number, role in enumerate(roles, 1)]

    def __str__(self) -> str:
        if isinstance(self.splitter, str):
            return self.splitter
        is_object = hasattr(self.splitter, "split")
        return type(self.splitter).__name__ if is_object else "the given splits"


def given_scheme(cv: Any) -> Scheme:
    """Return the scheme for a `cv=` that is a splitter, lists of rows, or fold labels."""
    listed = isinstance(cv, list | tuple) and cv and isinstance(cv[0], list | tuple)
    splits = not isinstance(cv, str) and (hasattr(cv, "split") or hasattr(cv, "__next__"))
    return Splitter(cv) if listed or splits else LabelledFolds(cv)
