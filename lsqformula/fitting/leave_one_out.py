"""Leave-one-out cross-validation of least squares and ridge, from leverages and without refits.

Let row i have the weight w, the residual r and h = xᵀ(XᵀWX + λI)⁻¹x. The fit without that row
misses it by e = r / (1 − w·h), which is the PRESS residual (Allen, 1974). By the Sherman–Morrison
formula, its coefficients are θ − (XᵀWX + λI)⁻¹x·w·e.

Throughout, `full` is the estimate on all rows, and `positions` are the places in the data of the
rows that it used. A `design` describes a model's columns, with the levels and constants that were
learned for them. `pose` learns one anew on some rows, and returns the `Problem` to fit. A block is
a few rows of the columns, as arrays.
"""

from functools import partial

import numpy as np

from lsqformula import limits
from lsqformula.errors import check_limit
from lsqformula.estimators.base import Estimator
from lsqformula.fitting.folds import Pose
from lsqformula.formula.evaluate import Batch, Table
from lsqformula.formula.formula import Formula
from lsqformula.linalg.block import Block
from lsqformula.linalg.precise import Array
from lsqformula.results.validation import Validation
from lsqformula.rows.checks import depends_on_other_rows_error
from lsqformula.rows.rows import Rows
from lsqformula.rows.splits import LeaveOneOut
from lsqformula.solving import rowwise, unchanged, unseen
from lsqformula.solving.covariance import root_loadings
from lsqformula.solving.estimate import Estimate
from lsqformula.solving.held_out import HeldOut
from lsqformula.solving.problem import Problem

# The formulas lose their digits if a row leaves less than this share of 1 − w·h, or of Σwr².
_MARGIN = 1e-5


def is_exact(formula: Formula, estimator: Estimator, estimate: Estimate) -> bool:
    """Return whether the leverage formulas give what a refit without each row would.

    That needs least squares or plain ridge, on columns that leaving out a row would not change.
    """
    if estimator.ridge_weight is None or formula.effects:
        return False
    if estimator.ridge_weight:
        # Ridge depends on the basis. It would also give an unseen level an effect of zero, where a
        # refit gives it the mean effect.
        return not (formula.stateful or estimate.design.categories)
    return formula.span_is_fixed


@np.errstate(all="ignore")
def validate(
    formula: Formula, estimator: Estimator, problem: Problem, full: Estimate, pose: Pose
) -> Validation:
    """Return the validation with a fold for each row. `full` is the estimate on all rows.

    The few rows for which the formulas lose their digits, such as a level's only row, are refitted.
    """
    if full.design.cross_row_factors:
        raise depends_on_other_rows_error(full.design.cross_row_factors[0], "cv=")
    rows = problem.rows
    positions, labels = LeaveOneOut.positions(rows)
    batch = rows.head.rows(positions)
    weights = rows.selection.weights_of(batch)
    y = batch.evaluate(full.design.responses[0].node)
    errors, train_ssr, inexact = _press(rows, full, estimator.ridge_weight, positions, weights)
    count = np.full(batch.size, batch.size - 1)
    train = np.column_stack(  # like `test`, it has each fold's count, Σw, Σwr² and Σwy²
        [count, _sum_of_others(weights), train_ssr, _sum_of_others(weights * y**2)]
    )

    what = "leave_one_out must refit for {} rows that fix their own fit, as a level's only row does"
    check_limit(len(inexact), limits.REFIT_FOLDS, what, "Use cv=10.")
    refitted = {}
    is_unseen = np.zeros(batch.size, int)
    for i in inexact.tolist():
        others = _without_row(pose, rows, positions[i])
        estimate = estimator.fit(others)
        # The others may lack this row's level, or leave it undetermined. A fallback estimate then
        # predicts it, from the mean of the levels that they have.
        row = positions[i]
        alone = ~_all_but(row, rows.head)
        fallback = unseen.for_every_row(estimate, HeldOut(others, rows, full.design).mean_levels)
        is_unseen[i] = np.isnan(rowwise.predicted(estimate, None, rows.head, alone)[row])
        errors[i] = y[i] - rowwise.predicted(fallback, None, rows.head, alone)[row]
        train[i] = estimate.sums
        refitted[i] = estimate.theta_under(full.design)

    scored = np.isfinite(errors)
    test = np.column_stack([scored, weights, weights * errors**2, weights * y**2])
    test[~scored] = 0.0
    predictions = np.full((1, batch.table.size), np.nan)
    predictions[0, positions] = y - errors
    steps = weights * errors

    return Validation(
        scheme=str(LeaveOneOut()),
        labels=labels.rename("fold"),
        train=train,
        test=test,
        tested=np.ones(batch.size),
        unseen=is_unseen * scored,
        absolutes=np.where(scored, weights * np.abs(errors), 0.0),
        thetas=partial(_thetas, formula, estimator, pose, rows, full, positions, steps, refitted),
        predict=partial(rows.to_pandas, predictions, "prediction"),
        sample=partial(np.stack, [(y - errors)[scored], y[scored], weights[scored]]),
        by_row=True,
    )


def _thetas(
    formula: Formula,
    estimator: Estimator,
    pose: Pose,
    rows: Rows,
    full: Estimate,
    positions: Array,
    steps: Array,
    refitted: dict[int, Array],
) -> Array:
    """Return the coefficients θ without each row, as a (rows, coefficients) array.

    `steps` holds each row's w·e, and `refitted` has θ for the rows that took a refit. This runs
    only when θ is asked for, and is a module's function so that a fit can be pickled with it.
    """
    rows.source.check_unchanged()
    unchanged.check_estimate(full, rows)
    shape = len(positions), len(full.design.names)
    what = "A theta for each row left out takes {} numbers"
    check_limit(shape[0] * shape[1], limits.GRAM_CELLS, what, "Use cv=10.")
    if not formula.stateful:
        return _thetas_by_downdating(rows, full, positions, steps, refitted)
    # Learned centres and scales move with the row, so each θ takes a refit.
    if len(positions) > limits.REFIT_FOLDS:
        return np.full(shape, np.nan)
    problems = (_without_row(pose, rows, row) for row in positions)
    return np.array([estimator.fit(problem).theta_under(full.design) for problem in problems])


def _press(
    rows: Rows, full: Estimate, ridge: float | None, positions: Array, weights: Array
) -> tuple[Array, Array, Array]:
    """Return each row's PRESS residual e, the Σwr² of the fit without it, and the inexact rows.

    With XᵀWX + λI = RᵀR, a row's orthonormal coordinates are q = R⁻ᵀx. Leaving the row out moves
    the fit by −q·w·e. Over the other rows, Σwr² is then

        its old value + 2·w·e·qᵀ(XᵀWr) + (w·e)²·qᵀ(XᵀWX)q − w·e².

    In these coordinates XᵀWr is zero and XᵀWX is the identity, apart from the terms of a ridge
    penalty. A row is inexact if these formulas lose their digits.
    """
    regression = full.regression  # whose `root` is R⁻¹
    penalty_root = np.zeros((0, len(regression.root)))  # P, such that XᵀWX = I − PᵀP
    gradient = np.zeros(len(regression.root))  # XᵀWr
    if ridge:
        penalised = slice(full.design.intercept, None)
        penalty_root = np.sqrt(ridge) * root_loadings(full).listed[penalised]
        gradient = np.sqrt(ridge) * full.theta.listed[penalised] @ penalty_root

    def output(block: Block, _: Batch) -> Array:
        """Return each row's r, h, qᵀ(XᵀWX)q and qᵀ(XᵀWr), with the axes (4, rows)."""
        coordinates, leverage = rowwise.leverages(full, block)
        quadratic = leverage - ((penalty_root @ coordinates) ** 2).sum(axis=0)
        linear = gradient @ coordinates
        return np.stack([regression.residuals(block)[0], leverage, quadratic, linear])

    by_row = rowwise.on_training(full, output, rows.head, rows.selection, 4)
    residual, leverage, quadratic, linear = by_row[:, positions]
    remaining = 1 - weights * leverage
    errors = residual / remaining
    step = weights * errors
    train_ssr = full.sums.ssr + 2 * step * linear + step**2 * quadratic - step * errors
    inexact = (remaining < _MARGIN) | (train_ssr < _MARGIN * full.sums.ssr)
    return errors, train_ssr, np.flatnonzero(inexact)


def _sum_of_others(values: Array) -> Array:
    """Return for each value the sum of the others. Subtracting from the total could cancel."""
    before = np.cumsum(values)
    after = np.cumsum(values[::-1])[::-1]
    return np.append(0.0, before[:-1]) + np.append(after[1:], 0.0)


def _all_but(row: int, table: Table) -> Array:
    """Return a mask of all of a table's rows but one."""
    return np.arange(table.size) != row


def _without_row(pose: Pose, rows: Rows, row: int) -> Problem:
    """Return the Problem, with a design of its own, of all the rows but one."""
    return pose(rows.where(partial(_all_but, row)), ())


def _thetas_by_downdating(
    rows: Rows, full: Estimate, positions: Array, steps: Array, refitted: dict[int, Array]
) -> Array:
    """Return each fold's θ as θ − (XᵀWX)⁻¹x·w·e, where `steps` holds each row's w·e.

    `refitted` gives θ for the folds in which that formula is inexact.
    """
    loadings = root_loadings(full).listed  # R⁻¹, where XᵀWX = RᵀR; `coordinates` gives R⁻ᵀx
    absorber = full.regression.absorber  # of a large category, which is fitted without columns
    by_row = np.zeros(rows.head.size)
    by_row[positions] = steps

    def output(block: Block, batch: Batch) -> Array:
        """Return θ without each of a block's rows, with the axes (coefficients, rows)."""
        coordinates = full.regression.coordinates(block)
        if absorber is not None and full.baseline is not None:
            # The intercept is the reference level's effect, whose mean is one more coordinate.
            on_baseline = (block.levels == full.baseline) / absorber.weights[full.baseline]
            coordinates = np.vstack([coordinates, on_baseline])
        return full.theta.listed[:, None] - loadings @ coordinates * batch.of(by_row)

    thetas = rowwise.on_training(full, output, rows.head, rows.selection, len(loadings)).T
    if len(positions) < len(thetas):
        thetas = thetas[positions]
    for i, theta in refitted.items():
        thetas[i] = theta
    return thetas
