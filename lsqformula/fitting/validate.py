"""The fold engine, which serves `fit`, `compare`, `tune` and `select`.

Each fold equals a refit on its training rows. A sum of Grams stands in where that is exact.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pandas as pd

from lsqformula import limits
from lsqformula.errors import LimitError, LsqError, OptionError
from lsqformula.estimators.least_squares import Estimator
from lsqformula.fitting import leave_one_out
from lsqformula.formula.design import Design
from lsqformula.formula.evaluate import Table
from lsqformula.formula.formula import Formula
from lsqformula.linalg.precise import Array
from lsqformula.parallel import cached_property
from lsqformula.results.forecast import backtest
from lsqformula.results.forecast.backtest import Backtest
from lsqformula.results.validation import Validation
from lsqformula.rows import passes
from lsqformula.rows.labels import count_by_key
from lsqformula.rows.rows import Rows, entangled
from lsqformula.rows.splits import Among, Fold, LeaveOneOut, Scheme, Split
from lsqformula.solving import rowwise, unseen
from lsqformula.solving.covariance import StandardErrors
from lsqformula.solving.estimate import Estimate, Sums, misplaces_powers
from lsqformula.solving.problem import HeldOut, Problem
from lsqformula.solving.rowwise import Score

T = TypeVar("T")
# Learns a design anew on some rows, which have these folds within them.
Pose = Callable[[Rows, Sequence[Split]], Problem]
# How many folds share their passes over a lazy source, if their Grams fit in memory together.
_AT_ONCE = 16


def shares_grams(formula: Formula, estimator: Estimator) -> bool:
    """Whether a fold's errors can come from the columns that were learned on all rows."""
    if formula.effects:  # each fold has singletons of its own to drop
        return False
    return formula.span_is_fixed if estimator.span_only else not formula.stateful


@dataclass(eq=False)
class Folds:
    """The folds of a Problem, each as a training Problem and its held-out rows.

    With `shared`, a fold takes its Grams from the problem's, unless it lacks levels that matter
    or `accepts` refuses it. Otherwise `pose` learns its design anew.
    """

    problem: Problem
    splits: Sequence[Split]
    pose: Pose
    shared: bool
    span_only: bool
    accepts: Callable[[Problem], bool] | None = None
    nested: bool = False  # whether these lie within another fold, where some may be empty

    def run(self, job: Callable[[HeldOut], T]) -> list[tuple[Split, Fold, T]]:
        """Do a job for each fold. On a lazy source, the folds share their passes."""
        if self.problem.design.entangled:
            raise entangled(self.problem.design.entangled[0], "cv=")
        results: list[tuple[Split, Fold, T]] = []
        step = 1
        if self.problem.rows.lazy:
            step = min(_AT_ONCE, max(limits.GRAM_CELLS // 8 // self.problem.shape.columns**2, 1))
        for split in self.splits:
            whole = self.problem.by(split.keys) if self.shared else self.problem
            folds = self._filled(whole, split)
            for some in (folds[start : start + step] for start in range(0, len(folds), step)):
                jobs = [
                    partial(self._one, job, split, f, self._merged(whole, split, f)) for f in some
                ]
                found = passes.together(jobs) if step > 1 else [jobs[0]()]
                results += [(split, fold, result) for fold, result in zip(some, found)]
        return results

    def within(self, train: Problem) -> "Folds":
        """The folds inside one fold's training Problem."""
        return replace(self, problem=train, splits=train.inner_splits(), nested=True)

    def _filled(self, whole: Problem, split: Split) -> list[Fold]:
        """The split's folds, which must have rows on both sides."""
        if whole.keys is not split.keys:
            counts = count_by_key(whole.rows.testable, split.keys)
        else:
            counts = whole.keyed.count
        for fold in () if self.nested else split.folds:
            for side, keys in (("training", fold.train), ("test", fold.test)):
                if not counts[keys].any():
                    raise OptionError(
                        f"Fold {fold.label} of cv= has no usable {side} rows. Use fewer folds, or "
                        "another split."
                    )
        return [
            f
            for f in split.folds
            if not self.nested or counts[f.train].any() * counts[f.test].any()
        ]

    def _merged(self, whole: Problem, split: Split, fold: Fold) -> HeldOut | None:
        """The fold from sums of Grams, or None if only a refit is exact."""
        if not self.shared:
            return None
        held_out = whole.held_out(split, fold)
        train = held_out.train
        with in_fold(fold):
            exact = train.has_every_level or (
                self.span_only and unseen.keeps_coding(train.design, train.level_counts)
            )
            return held_out if exact and (self.accepts is None or self.accepts(train)) else None

    def _one(
        self, job: Callable[[HeldOut], T], split: Split, fold: Fold, merged: HeldOut | None
    ) -> T:
        with in_fold(fold):
            return job(merged or self.refitted(split, fold))

    def refitted(self, split: Split, fold: Fold) -> HeldOut:
        """The fold with a design of its own, learned from its training rows."""
        rows, design = self.problem.rows.testable, self.problem.design
        inner = [split.within(fold)] if len(split.folds) <= _AT_ONCE**2 else []
        train = self.pose(rows.where(Among(split.keys, fold.train)), [s for s in inner if s.folds])
        full = design if rows is self.problem.rows else None  # singletons have further levels
        return HeldOut(train, rows.where(Among(split.keys, fold.test)), full)


@contextmanager
def in_fold(fold: Fold) -> Iterator[None]:
    """Name the fold in any error."""
    try:
        yield
    except LimitError:
        raise
    except LsqError as error:
        raise type(error)(f"In fold {fold.label}: {error}") from error.__cause__


class Outcome(NamedTuple):
    """What one fold gave."""

    estimate: Estimate
    fallback: Estimate | None  # predicts the test rows that the estimate cannot
    rows: Rows  # the test rows
    score: Score
    refit: Callable[[], Estimate] | None = None  # gives θ in the fold's own basis, if that differs
    backtest: Backtest | None = None


def score_on_fold(
    estimate: Estimate, held_out: HeldOut, estimator: Estimator, aliased: int, scheme: Scheme
) -> Outcome:
    """Score a fold's estimate on its test rows: from their Gram if that is known, else by a pass.

    `aliased` columns are so on all rows, and leave no test row undetermined.
    """
    if estimate.design is not held_out.train.design:
        held_out = HeldOut(
            held_out.train.with_design(estimate.design), held_out.rows, held_out.full
        )
    regression, test, fallback = estimate.regression, held_out.merged, None
    means = held_out.mean_levels
    undetermined = len(regression.aliased) > aliased * (test is not None)
    if means is not None or undetermined or estimate.design.effects:
        fallback = unseen.for_every_row(estimate, means)
    if scheme.backtests:
        train = held_out.train
        covariance = partial(estimator.covariance, train, estimate, StandardErrors())
        found = Backtest(scheme, estimate, held_out.rows, fallback, train.rows, covariance)
        return Outcome(estimate, fallback, held_out.rows, found.score(estimator.loss), None, found)
    if test is None or fallback is not None or estimator.loss is not None:
        score = rowwise.score(estimate, held_out.rows, fallback, estimator.loss)
    else:
        sums = Sums.of(test.design, test.gram, test.squares(regression.residual))
        score = Score(sums, sums.rows)
    return Outcome(_light(estimate), fallback and _light(fallback), held_out.rows, score)


def _light(estimate: Estimate) -> Estimate:
    """Without the root, which predictions do not need and which is large for wide models."""
    estimate = estimate.detached()
    regression = estimate.regression
    if regression.root.matrix.size < 10_000 and regression.absorber is None:
        return estimate
    return replace(
        estimate, regression=replace(regression, root=regression.root.pick(np.arange(0)))
    )


def cross_validate(
    formula: Formula,
    estimator: Estimator,
    problem: Problem,
    full: Estimate,
    scheme: Scheme,
    pose: Pose,
) -> Validation:
    """Fit and score every fold of one model. `full` is its estimate on all rows."""
    if isinstance(scheme, LeaveOneOut):
        if leave_one_out.is_exact(formula, estimator, full):
            return leave_one_out.validate(formula, estimator, problem, full, pose)
        splits = scheme.splits(problem.rows.testable)
        problem = Problem(problem.design, problem.rows, None, splits, scheme=problem.scheme)
    shared = shares_grams(formula, estimator) and not estimator.reads_matrix(problem)
    rebased = bool(formula.stateful)

    def accepts(train: Problem) -> bool:
        """A fold's own polynomials may need more distinct values than it has."""
        return train.regression.rank == full.regression.rank or not (
            rebased or misplaces_powers(train.design, train.regression)
        )

    check = accepts if rebased or problem.design.centred_powers else None
    folds = Folds(problem, problem.splits, pose, shared, estimator.span_only, check)

    def job(held_out: HeldOut) -> Outcome:
        train, aliased = held_out.train, len(full.regression.aliased)
        if isinstance(scheme, LeaveOneOut):  # it chooses as the whole fit did, not on N - 1 folds
            train.splits = ()
        outcome = score_on_fold(estimator.fit(train), held_out, estimator, aliased, scheme)
        if rebased and held_out.merged is not None:
            return outcome._replace(refit=partial(refit, estimator, pose, train.rows))
        return outcome

    return validation_of(scheme, folds.run(job), problem.rows.testable, full.design)


def refit(estimator: Estimator, pose: Pose, rows: Rows) -> Estimate:
    return estimator.fit(pose(rows, ()))


def validation_of(
    scheme: Scheme | str, folds: Sequence[tuple[Split, Fold, Outcome]], rows: Rows, design: Design
) -> Validation:
    """The folds' outcomes as one record, with θ under a design's names."""
    scores, later = [outcome.score for *_, outcome in folds], _Later(folds, rows, design)
    losses = np.array([score.loss for score in scores])
    backtests = [outcome.backtest for *_, outcome in folds if outcome.backtest]
    ahead = backtests and backtests[0].scheme.horizons
    return Validation(
        scheme=str(scheme),
        labels=pd.Index([fold.label for _, fold, _ in folds], name="fold"),
        train=np.array([outcome.estimate.sums for *_, outcome in folds]),
        test=np.array([score.sums for score in scores]),
        tested=np.array([score.tested for score in scores]),
        unseen=np.array([score.unseen for score in scores]),
        absolutes=later.absolutes,
        losses=None if np.isnan(losses).all() else losses,
        thetas=later.thetas,
        predict=partial(backtest.predictions, backtests, rows) if backtests else later.predictions,
        horizons=partial(backtest.by_horizon, backtests) if ahead else None,
        by_row=isinstance(scheme, LeaveOneOut),
    )


@dataclass(frozen=True, eq=False)
class _Later:
    """The results that need another pass over the rows, which is made on first use."""

    folds: Sequence[tuple[Split, Fold, Outcome]]
    rows: Rows
    design: Design

    @cached_property
    def _passed(self) -> tuple[Array, list[Estimate]]:
        self.rows.source.check_unchanged()
        absolutes = np.array([outcome.score.absolute for *_, outcome in self.folds])
        estimates = [outcome.estimate for *_, outcome in self.folds]

        def sum_errors(some: list[int]) -> None:
            keys = self.folds[some[0]][0].keys
            tests = np.array([self.folds[i][1].test for i in some])
            tested = np.logical_or.reduce(tests)
            rows = self.rows if tested.all() else self.rows.where(Among(keys, tested))
            chosen = [estimates[i] for i in some]
            absolutes[some] = rowwise.absolute_errors(chosen, rows, keys, tests.argmax(axis=0))

        def own(i: int, refit: Callable[[], Estimate]) -> None:
            with in_fold(self.folds[i][1]):
                refitted[i] = refit()

        refitted = list(estimates)
        jobs = [partial(sum_errors, some) for some in self._sharing_a_pass(np.isnan(absolutes))]
        jobs += [partial(own, i, o.refit) for i, (*_, o) in enumerate(self.folds) if o.refit]
        for start in range(0, len(jobs), 2 * _AT_ONCE):
            passes.together(jobs[start : start + 2 * _AT_ONCE], self.rows.lazy)
        return absolutes, refitted

    def _sharing_a_pass(self, wanted: Array) -> Iterator[list[int]]:
        """The wanted folds, in sets whose test rows can be filled and multiplied together."""
        alike: dict[Any, list[int]] = {}
        for i in np.flatnonzero(wanted).tolist():
            split, _, outcome = self.folds[i]
            alone = i if outcome.estimate.regression.delicate else None
            alike.setdefault((split.keys, id(outcome.estimate.design), alone), []).append(i)
        for folds in alike.values():
            yield from (folds[start : start + _AT_ONCE] for start in range(0, len(folds), _AT_ONCE))

    def absolutes(self) -> Array:
        return self._passed[0]

    def thetas(self) -> Array:
        estimates = [outcome.estimate for *_, outcome in self.folds if outcome.refit is None]
        if len(estimates) < len(self.folds):
            estimates = self._passed[1]
        return np.array([estimate.theta_under(self.design) for estimate in estimates])

    def predictions(self) -> Any:
        """Each row's out-of-fold prediction, with a column for each split that tests it."""
        self.rows.source.check_unchanged()
        keys = list(dict.fromkeys(split.keys for split, *_ in self.folds))
        parts = [
            (keys.index(split.keys), outcome.rows.selection, outcome.estimate, outcome.fallback)
            for split, _, outcome in self.folds
        ]

        def task(table: Table) -> Array:
            out = np.full((len(keys), table.size), np.nan)
            for column, selection, estimate, fallback in parts:
                keep = selection.mask(table)
                np.copyto(
                    out[column], rowwise.predicted(estimate, fallback, table, keep), where=keep
                )
            return out

        if len(keys) == 1:
            return self.rows.by_row(task, "prediction", {})
        frame = self.rows.by_row(task, list(range(1, len(keys) + 1)), {})
        once = not self.rows.lazy and frame.count(axis=1).max() <= 1
        return frame.max(axis=1).rename("prediction") if once else frame
