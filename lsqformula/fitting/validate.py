"""Cross-validation of one model: fit and score each fold, and collect the results.

A search that chooses again in each fold collects its results here too, with `validation_of`.

A `Problem` is a model's columns on some rows. Its `design` holds what was learned from those rows,
such as levels and knots, and its Gram is the columns' weighted cross-products. `pose` learns a
design anew on some rows, and returns their Problem. A `HeldOut` is one fold's training Problem with
its test rows. A `Split` gives each row a key, and its folds say which keys train and which test.

A fallback is an estimate that also predicts levels which the training rows lack, by the mean of
those that they have. A backtest scores forecasts of a series. A pass is one reading of the rows.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lsqformula import parallel
from lsqformula.estimators import separation
from lsqformula.estimators.base import Estimator
from lsqformula.fitting import leave_one_out
from lsqformula.fitting.folds import FOLDS_A_PASS, Folds, Pose, in_fold, shares_grams
from lsqformula.formula.design import Design
from lsqformula.formula.evaluate import Batch, Table
from lsqformula.formula.fill import Filler
from lsqformula.formula.formula import Formula
from lsqformula.linalg.gram import block_rows
from lsqformula.linalg.precise import Array
from lsqformula.parallel import cached_property
from lsqformula.results.forecast import backtest
from lsqformula.results.validation import Validation
from lsqformula.rows import passes
from lsqformula.rows.rows import Rows
from lsqformula.rows.splits import Fold, KeyFilter, Keys, LeaveOneOut, Scheme, Split
from lsqformula.solving import rowwise, scoring, unchanged
from lsqformula.solving.covariance import StandardErrors
from lsqformula.solving.estimate import Estimate, misplaces_powers
from lsqformula.solving.held_out import HeldOut
from lsqformula.solving.problem import Problem
from lsqformula.solving.ranking import Ranking

# A fold's estimate keeps `root`, the square root of its inverse Gram, only if that has fewer
# numbers than this.
_SMALL_ROOT = 10_000
# Intervals are calibrated on up to so many test rows.
_SAMPLED_ROWS = 200_000


class FoldFit(NamedTuple):
    """One fold's estimate and score, with what is needed to predict its test rows later."""

    estimate: Estimate
    fallback: Estimate | None  # predicts the test rows that the estimate cannot
    rows: Rows  # the test rows
    score: scoring.Score
    refit: Callable[[], Estimate] | None = None  # gives θ in the fold's own basis, if that differs
    backtest: "backtest.Backtest | None" = None


FoldFits = Sequence[tuple[Split, Fold, FoldFit]]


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
        splits = scheme.splits(problem.rows.for_testing)
        problem = Problem(problem.design, problem.rows, plan=problem.plan._replace(splits=splits))
    shared = shares_grams(formula, estimator) and not estimator.reads_matrix(problem)
    learns_basis = bool(formula.stateful)

    def accepts(train: Problem) -> bool:
        """Return whether a fold may use the polynomial columns that were learned on all rows.

        It may not if it has too few distinct values for them, which shows as a loss of rank.
        """
        if train.regression.rank == full.regression.rank:
            return True
        return not (learns_basis or misplaces_powers(train.design, train.regression))

    check = accepts if learns_basis or problem.design.centred_powers else None
    folds = Folds(problem, problem.plan.splits, pose, shared, estimator.span_only, check)

    def job(held_out: HeldOut) -> FoldFit:
        """Fit and score one fold. If it borrowed a basis, note how to get θ in its own."""
        if isinstance(scheme, LeaveOneOut):  # it chooses as the whole fit did, not on N - 1 folds
            train = held_out.train
            held_out = replace(held_out, train=train.with_plan(train.plan._replace(splits=())))
        fitted = fit_fold(estimator, held_out, scheme, len(full.regression.aliased))
        if learns_basis and held_out.merged is not None:
            return fitted._replace(refit=partial(refit, estimator, pose, held_out.train.rows))
        return fitted

    return validation_of(scheme, folds.run(job), problem.rows.for_testing, full.design)


def fit_fold(
    estimator: Estimator,
    held_out: HeldOut,
    scheme: Scheme,
    aliased: int = 0,
    estimate: Estimate | None = None,
) -> FoldFit:
    """Fit a fold, unless its `estimate` is given, and score its predictions or its backtest.

    `aliased` is the number of columns that earlier ones span on all rows. A fold that loses more
    than those may not determine its test rows, and so needs a fallback.
    """
    train = held_out.train
    rows = held_out.rows
    estimate = estimate or separation.tolerated(partial(estimator.fit, train))
    if estimate.design is not train.design:  # as for a curve, whose columns depend on θ
        train = train.with_design(estimate.design)
        held_out = HeldOut(train, rows, held_out.full)
    fallback = scoring.fallback_for(estimate, held_out, aliased)
    if scheme.backtests:
        covariance = partial(estimator.covariance, train, estimate, StandardErrors())
        forecasts = backtest.Backtest(scheme, estimate, rows, fallback, train.rows, covariance)
        score = forecasts.score(estimator.metric)
        return FoldFit(estimate, fallback, rows, score, backtest=forecasts)
    score = scoring.score_fold(estimate, held_out, fallback, estimator.metric)
    return FoldFit(_for_prediction(estimate), fallback and _for_prediction(fallback), rows, score)


def _for_prediction(estimate: Estimate) -> Estimate:
    """Return an estimate without its large matrices, which predictions do not need.

    That keeps the memory of many folds small.
    """
    estimate = estimate.detached()
    regression = estimate.regression
    if regression.root.matrix.size < _SMALL_ROOT and regression.absorber is None:
        return estimate
    no_root = regression.root.pick(np.arange(0))
    return replace(estimate, regression=replace(regression, root=no_root))


def _sample_of_fold(fit: FoldFit, stride: int) -> Array:
    """Return one in every `stride` of a fold's test rows, on which to calibrate intervals.

    The result is (3, rows): the predictions, the responses and the weights.
    """
    estimate = fit.estimate if fit.fallback is None else fit.fallback
    selection = fit.rows.selection
    response = estimate.design.responses[0].node
    output = rowwise.means(estimate)

    def task(batches: Iterator[Batch]) -> list[Array]:
        filler = Filler(estimate.design, targets=False)
        samples = []
        for unsampled in batches:
            batch = unsampled.where((unsampled.table.start + unsampled.positions()) % stride == 0)
            predicted = rowwise.on_batch(estimate, filler, output, batch)[0]
            samples.append(
                np.stack([predicted, batch.evaluate(response), selection.weights_of(batch)])
            )
        return samples

    size = block_rows(estimate.design.layout.numbers_per_row, fit.rows.size_hint)
    gathered: list[Array] = fit.rows.reduce(task, parallel.extend, size)
    sample = np.hstack(gathered)
    return sample[:, np.isfinite(sample[0])]


def refit(estimator: Estimator, pose: Pose, rows: Rows) -> Estimate:
    """Return the estimate on some rows, with a design that is learned from them alone."""
    return estimator.fit(pose(rows, ()))


def validation_of(scheme: Scheme | str, folds: FoldFits, rows: Rows, design: Design) -> Validation:
    """Collect the fitted folds of some rows into one record.

    `design` is that of the fit to all rows, and gives the coefficients' names and order.
    """
    fits = [fit for *_, fit in folds]
    deferred = _DeferredResults(folds, rows, design)
    losses = np.array([fit.score.loss for fit in fits])
    has_horizons = any(fit.backtest and fit.backtest.scheme.horizons for fit in fits)
    return Validation(
        scheme=str(scheme),
        labels=pd.Index([fold.label for _, fold, _ in folds], name="fold"),
        train=np.array([fit.estimate.sums for fit in fits]),
        test=np.array([fit.score.sums for fit in fits]),
        tested=np.array([fit.score.tested for fit in fits]),
        unseen=np.array([fit.score.unseen for fit in fits]),
        absolutes=deferred.absolutes,
        losses=None if np.isnan(losses).all() else losses,
        aucs=_areas([fit.score for fit in fits], isinstance(scheme, LeaveOneOut)),
        thetas=deferred.thetas,
        predict=deferred.predictions,
        sample=deferred.sample,
        horizons=deferred.by_horizon if has_horizons else None,
        by_row=isinstance(scheme, LeaveOneOut),
    )


def _areas(scores: Sequence[scoring.Score], by_row: bool) -> Array | None:
    """Return each fold's area under the ROC curve (AUC), or None unless the fit is binomial.

    With `by_row`, each fold is one row and has no AUC, so all get that of the rows together.
    """
    rankings = [score.ranking for score in scores if score.ranking is not None]
    if len(rankings) < len(scores):
        return None
    if by_row:
        together = Ranking(tuple(part for ranking in rankings for part in ranking.parts))
        return np.full(len(scores), together.area)
    return np.array([ranking.area for ranking in rankings])


@dataclass(frozen=True, eq=False)
class _DeferredResults:
    """The results of a validation that need another pass, which is made on first use.

    By then the caller may have written to the rows, so each pass checks the folds' own Σwr².
    """

    folds: FoldFits
    rows: Rows
    design: Design

    def absolutes(self) -> Array:
        """Return each fold's Σw|r| over its test rows."""
        return self._second_pass[0]

    def thetas(self) -> Array:
        """Return each fold's coefficients, as a refit on its training rows would give them."""
        estimates = [fit.estimate for *_, fit in self.folds]
        if any(fit.refit for *_, fit in self.folds):
            estimates = self._second_pass[1]
        return np.array([estimate.theta_under(self.design) for estimate in estimates])

    def predictions(self) -> Any:
        """Return each row's out-of-fold prediction, with a column for each split that tests it."""
        self._check_test_rows()
        if self._backtests:
            return backtest.predictions(self._backtests, self.rows)
        keys = list(dict.fromkeys(split.keys for split, *_ in self.folds))
        # The task may travel to a cluster's workers, so it must not refer to the rows.
        fold_models = [
            (keys.index(split.keys), fit.rows.selection, fit.estimate, fit.fallback)
            for split, _, fit in self.folds
        ]

        def task(table: Table) -> Array:
            """Predict each of a table's rows from the folds that test it, as (splits, rows)."""
            out = np.full((len(keys), table.size), np.nan)
            for column, selection, estimate, fallback in fold_models:
                keep = selection.mask(table)
                values = rowwise.predicted(estimate, fallback, table, keep)
                np.copyto(out[column], values, where=keep)
            return out

        if len(keys) == 1:
            return self.rows.by_row(task, "prediction", {})
        frame = self.rows.by_row(task, list(range(1, len(keys) + 1)), {})
        tested_once = not self.rows.lazy and frame.count(axis=1).max() <= 1
        return frame.max(axis=1).rename("prediction") if tested_once else frame

    def sample(self) -> Array:
        """Return out-of-fold predictions, responses and weights, for evenly spaced test rows."""
        self._check_test_rows()
        stride = sum(fit.score.tested for *_, fit in self.folds) // _SAMPLED_ROWS + 1
        self.rows.count()  # after which each table knows where it starts
        jobs = [partial(_sample_of_fold, fit, stride) for *_, fit in self.folds]
        samples = []
        for group in parallel.slices(len(jobs), FOLDS_A_PASS):
            samples += passes.run_sharing_passes(jobs[group], self.rows.lazy)
        return np.hstack(samples)

    def by_horizon(self) -> pd.DataFrame:
        """Return a backtest's errors at each horizon."""
        self._check_test_rows()
        return backtest.by_horizon(self._backtests)

    @property
    def _backtests(self) -> list[backtest.Backtest]:
        return [fit.backtest for *_, fit in self.folds if fit.backtest]

    def _check_test_rows(self) -> None:
        """Raise if the caller has written to the test rows, by scoring each fold again."""
        self.rows.source.check_unchanged()
        if not self.rows.source.shares_memory:
            return
        scores = [forecasts.score() for forecasts in self._backtests] or [
            scoring.score_rows(fit.estimate, fit.rows, fit.fallback) for *_, fit in self.folds
        ]
        self._check_squares(self.folds, np.array([score.sums.ssr for score in scores]))

    @cached_property
    def _second_pass(self) -> tuple[Array, list[Estimate]]:
        """Each fold's Σw|r| over its test rows, and its estimate in its own basis.

        A fold that was solved from sums of Grams has neither yet. Both need the rows, so they are
        found together, in passes that the folds share.
        """
        self.rows.source.check_unchanged()
        absolutes = np.array([fit.score.absolute for *_, fit in self.folds])
        estimates = [fit.estimate for *_, fit in self.folds]
        summed_now = np.isnan(absolutes)

        def sum_errors(group: list[int]) -> None:
            """Fill in Σw|r| for some folds, by their numbers, which have one split and design."""
            folds = [self.folds[i] for i in group]
            keys = folds[0][0].keys
            tests = np.array([fold.test for _, fold, _ in folds])
            tested = np.logical_or.reduce(tests)
            rows = self.rows if tested.all() else self.rows.where(KeyFilter(keys, tested))
            group_estimates = [fit.estimate for *_, fit in folds]
            absolutes[group], squares = scoring.error_sums(
                group_estimates, rows, keys, tests.argmax(axis=0)
            )
            self._check_squares(folds, squares)

        def fit_again(i: int, refit_fold: Callable[[], Estimate]) -> None:
            """Replace fold i's estimate by a refit, after checking that its rows are unchanged."""
            split, fold, fit = self.folds[i]
            tests_every_row = np.any([other.test for other in split.folds], axis=0).all()
            if not (tests_every_row and summed_now.all()):  # else `sum_errors` checks these rows
                train = self.rows.where(KeyFilter(split.keys, fold.train))
                unchanged.check_estimate(fit.estimate, train)
            with in_fold(fold):
                estimates[i] = refit_fold()

        # Folds with one split and one design are evaluated together, unless in extended precision.
        alike: dict[tuple[Keys, int, int | None], list[int]] = {}
        for i in np.flatnonzero(summed_now).tolist():
            split, _, fit = self.folds[i]
            alone = i if fit.estimate.regression.needs_extended_precision else None
            alike.setdefault((split.keys, id(fit.estimate.design), alone), []).append(i)
        jobs = [
            partial(sum_errors, group[chunk])
            for group in alike.values()
            for chunk in parallel.slices(len(group), FOLDS_A_PASS)
        ]
        for i, (*_, fit) in enumerate(self.folds):
            if fit.refit:
                jobs.append(partial(fit_again, i, fit.refit))
        for chunk in parallel.slices(len(jobs), 2 * FOLDS_A_PASS):
            passes.run_sharing_passes(jobs[chunk], self.rows.lazy)
        return absolutes, estimates

    def _check_squares(self, folds: FoldFits, recomputed: Array) -> None:
        """Raise unless the Σwr² just `recomputed` on some folds' test rows match their scores."""
        _, _, ssr, response = np.array([fit.score.sums for *_, fit in folds]).T
        unchanged.check_squares(self.rows.source, recomputed, ssr, response)
