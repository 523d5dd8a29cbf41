"""Leaving out each row in turn, from leverages, without refitting.

Without row i, whose residual is r and whose leverage is h, the fit misses it by r / (1 - w·h).
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from lsqformula import limits
from lsqformula.errors import check_limit
from lsqformula.estimators.least_squares import Estimator
from lsqformula.formula.evaluate import Batch, Table
from lsqformula.formula.formula import Formula
from lsqformula.linalg.block import Block
from lsqformula.linalg.precise import Array
from lsqformula.results.validation import Validation
from lsqformula.rows.rows import Rows, entangled
from lsqformula.rows.splits import LeaveOneOut, Split
from lsqformula.solving import rowwise, unseen
from lsqformula.solving.covariance import root_loadings
from lsqformula.solving.estimate import Estimate
from lsqformula.solving.problem import HeldOut, Problem

# Closer to leverage 1 than this, the formulas lose their digits.
_MARGIN = 1e-5


def is_exact(formula: Formula, estimator: Estimator, estimate: Estimate) -> bool:
    """Whether leverages give what refits would."""
    if estimator.ridge_weight:  # which would price a level that it has not seen
        return not (formula.stateful or estimate.design.categories)
    return estimator.ridge_weight is not None and formula.span_is_fixed and not formula.effects


def _all_but(row: int, table: Table) -> Array:
    return np.arange(table.size) != row


@np.errstate(all="ignore")
def validate(
    formula: Formula,
    estimator: Estimator,
    problem: Problem,
    full: Estimate,
    pose: Callable[[Rows, Sequence[Split]], Problem],
) -> Validation:
    """A fold for each row. Rows that nearly fix their own fit are refitted."""
    if full.design.entangled:
        raise entangled(full.design.entangled[0], "cv=")
    rows, regression, sums, ridge = problem.rows, full.regression, full.sums, estimator.ridge_weight
    positions, labels = LeaveOneOut.positions(rows)
    batch = rows.head.rows(positions)
    weights, y = rows.selection.weights_of(batch), batch.evaluate(full.design.responses[0].node)
    # Under ridge, XᵀWX and XᵀWr in orthonormal coordinates are not the identity and zero.
    penalty, pull = np.zeros((0, len(regression.root))), np.zeros(len(regression.root))
    if ridge:
        slopes = slice(full.design.intercept, None)
        penalty = np.sqrt(ridge) * root_loadings(full).listed[slopes]
        pull = np.sqrt(ridge) * full.theta.listed[slopes] @ penalty

    def output(block: Block, _: Batch) -> Array:
        coordinates, leverage = rowwise.leverages(full, block)
        moved = leverage - ((penalty @ coordinates) ** 2).sum(axis=0)
        return np.stack([regression.residuals(block)[0], leverage, moved, pull @ coordinates])

    residual, leverage, moved, pulled = _on_rows(rows, full, output, 4)[:, positions]
    room = 1 - weights * leverage
    errors = residual / room
    step = weights * errors
    train_ssr = sums.ssr + 2 * step * pulled + step**2 * moved - step * errors
    count = np.full(batch.size, batch.size - 1)
    train = np.column_stack([count, _others(weights), train_ssr, _others(weights * y**2)])

    unsure = np.flatnonzero((room < _MARGIN) | (train_ssr < _MARGIN * sums.ssr))
    what = "leave_one_out must refit for {} rows that fix their own fit, as a level's only row does"
    check_limit(len(unsure), limits.REFIT_FOLDS, what, "Use cv=10.")
    known, is_unseen = {}, np.zeros(batch.size, int)
    for i in unsure.tolist():
        others = pose(rows.where(partial(_all_but, positions[i])), ())
        estimate, one = estimator.fit(others), ~_all_but(positions[i], rows.head)
        fallback = unseen.for_every_row(estimate, HeldOut(others, rows, full.design).mean_levels)
        alone, anyhow = (
            rowwise.predicted(e, None, rows.head, one)[positions[i]] for e in (estimate, fallback)
        )
        train[i], errors[i], is_unseen[i] = estimate.sums, y[i] - anyhow, np.isnan(alone)
        known[i] = estimate.theta_under(full.design)

    scored = np.isfinite(errors)
    test = np.column_stack([scored, weights, weights * errors**2, weights * y**2])
    test[~scored] = 0.0
    predictions = np.full((1, batch.table.size), np.nan)
    predictions[0, positions] = y - errors
    thetas = partial(_updated, rows, full, positions, weights * errors, known)
    if formula.stateful:  # learned centres and scales move with the row
        thetas = partial(_refitted, rows, full, positions, estimator, pose)
    return Validation(
        scheme=str(LeaveOneOut()),
        labels=labels.rename("fold"),
        train=train,
        test=test,
        tested=np.ones(batch.size),
        unseen=is_unseen * scored,
        absolutes=np.where(scored, weights * np.abs(errors), 0.0),
        thetas=thetas,
        predict=partial(rows.restore, predictions, "prediction"),
        by_row=True,
    )


def _others(values: Array) -> Array:
    """For each value the sum of the others, without subtracting it from the total."""
    before, after = np.cumsum(values), np.cumsum(values[::-1])[::-1]
    return np.append(0.0, before[:-1]) + np.append(after[1:], 0.0)


def _on_rows(rows: Rows, full: Estimate, output: rowwise.Output, outputs: int) -> Array:
    return rowwise.on_training(full, output, rows.head, rows.selection, outputs)


def _check(rows: Rows, positions: Array, full: Estimate) -> None:
    rows.source.check_unchanged()
    what = "A theta for each row left out takes {} numbers"
    check_limit(len(positions) * len(full.design.names), limits.GRAM_CELLS, what, "Use cv=10.")


def _refitted(
    rows: Rows,
    full: Estimate,
    positions: Array,
    estimator: Estimator,
    pose: Callable[[Rows, Sequence[Split]], Problem],
) -> Array:
    """Each fold's θ by a refit, or NaN if the rows are too many."""
    _check(rows, positions, full)
    if len(positions) > limits.REFIT_FOLDS:
        return np.full((len(positions), len(full.design.names)), np.nan)
    problems = (pose(rows.where(partial(_all_but, row)), ()) for row in positions)
    return np.array([estimator.fit(problem).theta_under(full.design) for problem in problems])


def _updated(
    rows: Rows, full: Estimate, positions: Array, steps: Array, known: dict[int, Array]
) -> Array:
    """Each fold's θ, as θ - (XᵀWX)⁻¹x·w·e for the row x that is left out and missed by e."""
    _check(rows, positions, full)
    loadings, absorber = root_loadings(full).listed, full.regression.absorber

    by_row = np.zeros(rows.head.size)
    by_row[positions] = steps

    def output(block: Block, batch: Batch) -> Array:
        coordinates = full.regression.coordinates(block)
        if absorber is not None and full.baseline is not None:
            on_baseline = (block.levels == full.baseline) / absorber.weights[full.baseline]
            coordinates = np.vstack([coordinates, on_baseline])
        return full.theta.listed[:, None] - loadings @ coordinates * batch.of(by_row)

    thetas = _on_rows(rows, full, output, len(loadings)).T
    thetas = thetas if len(positions) == len(thetas) else thetas[positions]
    for i, theta in known.items():
        thetas[i] = theta
    return thetas
