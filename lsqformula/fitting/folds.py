"""The fold engine, which gives each fold's training Problem and test rows to a job.

A `Problem` is a model's columns on some rows. Its `design` holds what was learned from those rows,
such as levels and knots, and its Gram is the columns' weighted cross-products. A `Split` gives each
row a key, and each of its folds has a mask of the keys that `train` and of those that `test`.

The engine serves `fit`, `compare`, `tune`, `select` and `importance`. Each fold must equal a refit
on its training rows alone. Where the columns that were learned on all rows would give the same
predictions, the fold's Grams are sums of the Grams by key, and no row is read again. Any other fold
learns its design anew. On a lazy source, such as a file, several such folds share each reading of
the rows, which is called a pass.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from lsqformula import limits, parallel
from lsqformula.errors import LimitError, LsqError, OptionError
from lsqformula.estimators.base import Estimator
from lsqformula.formula.formula import Formula
from lsqformula.rows import passes
from lsqformula.rows.checks import depends_on_other_rows_error
from lsqformula.rows.labels import count_by_key
from lsqformula.rows.rows import Rows
from lsqformula.rows.splits import Fold, KeyFilter, Split
from lsqformula.solving import unseen
from lsqformula.solving.held_out import HeldOut, fold_of
from lsqformula.solving.problem import Problem

T = TypeVar("T")
# Learns a design on some rows, and returns its Problem. The splits are folds within those rows.
Pose = Callable[[Rows, Sequence[Split]], Problem]
# How many folds share their passes over a lazy source, if their Grams fit in memory together.
FOLDS_A_PASS = 16
# With more folds than this, a refitted fold makes any choice on new folds, not on all the others.
_MOST_INNER_FOLDS = 256


def shares_grams(formula: Formula, estimator: Estimator) -> bool:
    """Return whether folds can be fitted in the columns that were learned on all rows.

    They can if no term learns from the rows. They also can if learning changes only the basis of
    the columns, as for `poly`, and the estimator depends only on their span.
    """
    if formula.effects:  # each fold drops its own singletons, the rows alone in their level
        return False
    return formula.span_is_fixed if estimator.span_only else not formula.stateful


@dataclass(eq=False)
class Folds:
    """The folds of a Problem, each as a training Problem and its held-out rows."""

    problem: Problem
    splits: Sequence[Split]
    pose: Pose  # for the folds that must learn their design anew
    shared: bool  # whether folds may take their Grams from the problem's: see `shares_grams`
    span_only: bool  # whether the estimators depend only on the span of the columns
    accepts: Callable[[Problem], bool] | None = None  # a further test of a shared training Gram
    nested: bool = False  # whether these lie within another fold, where some may be empty

    def run(self, job: Callable[[HeldOut], T]) -> list[tuple[Split, Fold, T]]:
        """Call `job` on each fold, and return the results, each with its split and its fold."""
        if self.problem.design.cross_row_factors:
            raise depends_on_other_rows_error(self.problem.design.cross_row_factors[0], "cv=")

        def run_one(split: Split, fold: Fold, summed: HeldOut | None) -> T:
            with in_fold(fold):
                return job(summed or self._learned_anew(split, fold))

        at_once = 1
        if self.problem.rows.lazy:  # as many as have room for their Grams
            room = limits.GRAM_CELLS // 8 // self.problem.shape.columns**2
            at_once = max(min(room, FOLDS_A_PASS), 1)
        results: list[tuple[Split, Fold, T]] = []
        for split in self.splits:
            whole = self.problem.by(split.keys) if self.shared else self.problem
            folds = self._folds_with_rows(whole, split)
            for group in parallel.slices(len(folds), at_once):
                jobs = [
                    partial(run_one, split, fold, self._from_sums(whole, split, fold))
                    for fold in folds[group]
                ]
                for fold, result in zip(folds[group], passes.run_sharing_passes(jobs)):
                    results.append((split, fold, result))
        return results

    def within(self, train: Problem) -> "Folds":
        """Return the folds inside one fold's training Problem."""
        return replace(self, problem=train, splits=train.plan.inner_splits(train.rows), nested=True)

    def _folds_with_rows(self, whole: Problem, split: Split) -> list[Fold]:
        """Return the folds with rows on both sides. Any other is an error, unless it is nested."""
        if whole.keys is split.keys:
            counts = whole.keyed.count
        else:
            counts = count_by_key(whole.rows.for_testing, split.keys)
        if self.nested:
            return [f for f in split.folds if counts[f.train].any() and counts[f.test].any()]
        for fold in split.folds:
            for side, keys in (("training", fold.train), ("test", fold.test)):
                if not counts[keys].any():
                    raise OptionError(
                        f"Fold {fold.label} of cv= has no usable {side} rows. Use fewer folds, or "
                        "another split."
                    )
        return split.folds

    def _from_sums(self, whole: Problem, split: Split, fold: Fold) -> HeldOut | None:
        """Return the fold with sums of Grams by key, or None if those would not equal a refit.

        They would not if the training rows lack a level, and a refit would so code its category in
        a way that changes the predictions.
        """
        if not self.shared:
            return None
        held_out = fold_of(whole, split, fold)
        train = held_out.train
        with in_fold(fold):
            exact = train.has_every_level or (
                self.span_only and unseen.keeps_coding(train.design, train.level_counts)
            )
            return held_out if exact and (self.accepts is None or self.accepts(train)) else None

    def _learned_anew(self, split: Split, fold: Fold) -> HeldOut:
        """Return the fold with a design of its own, learned from its training rows."""
        rows = self.problem.rows.for_testing
        inner = [split.within(fold)] if len(split.folds) <= _MOST_INNER_FOLDS else []
        train = rows.where(KeyFilter(split.keys, fold.train))
        test = rows.where(KeyFilter(split.keys, fold.test))
        # Singletons can be tested, but have levels that the design of all rows lacks.
        full = self.problem.design if rows is self.problem.rows else None
        inner = [inner_split for inner_split in inner if inner_split.folds]
        return HeldOut(self.pose(train, inner), test, full)


@contextmanager
def in_fold(fold: Fold) -> Iterator[None]:
    """Put the fold's label before the message of any error, except that of a limit."""
    try:
        yield
    except LimitError:
        raise
    except LsqError as error:
        raise type(error)(f"In fold {fold.label}: {error}") from error.__cause__
