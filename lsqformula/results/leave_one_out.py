"""Leaving out each row in turn, from leverages, without refitting."""

from dataclasses import replace
from functools import partial

import numpy as np

from lsqformula import limits
from lsqformula.errors import check_limit
from lsqformula.formula.evaluate import Batch
from lsqformula.formula.fill import Filler
from lsqformula.linalg.block import Block
from lsqformula.linalg.precise import Array
from lsqformula.results.covariance import root_loadings
from lsqformula.results.validation import Validation, check_design, listed_theta
from lsqformula.rows.schemes import LeaveOneOut
from lsqformula.solving import rowwise
from lsqformula.solving.estimate import Estimate
from lsqformula.solving.estimation import estimate_job
from lsqformula.solving.job import Job

# Closer to leverage 1 than this, the formulas lose their digits.
_MARGIN = 1e-5
_MOST_REFITS = 200


def is_exact(job: Job, estimate: Estimate) -> bool:
    options = job.options
    if options.constraints or options.loss != "squared":
        return False
    if options.ridge:  # which would price a level that it has not seen
        return not (job.spec.stateful or estimate.design.categories)
    return job.spec.span_is_fixed


def _without(job: Job, row: int) -> Estimate:
    others = job.sample.where(lambda table: np.arange(table.size) != row)
    return estimate_job(replace(job, sample=others))


@np.errstate(all="ignore")
def validate(job: Job, full: Estimate) -> Validation:
    check_design(full.design)
    positions, labels = LeaveOneOut.rows(job.sample)
    rows, solution, sums = job.sample.data.head.rows(positions), full.solution, full.sums
    weights = job.sample.criteria.weights_of(rows)
    y = rows.evaluate(full.design.responses[0].node)
    # Under ridge, XᵀWX and XᵀWr in orthonormal coordinates are not the identity and zero.
    penalty = np.zeros((0, len(solution.root)))
    pull = np.zeros(len(solution.root))
    if job.options.ridge:
        slopes = slice(full.design.intercept, None)
        penalty = np.sqrt(job.options.ridge) * root_loadings(full).listed[slopes]
        pull = np.sqrt(job.options.ridge) * full.theta.listed[slopes] @ penalty

    def formula(block: Block, rows: Batch) -> Array:
        coordinates, leverage = rowwise.leverages(full, block)
        moved = leverage - ((penalty @ coordinates) ** 2).sum(axis=0)
        return np.stack([solution.residuals(block)[0], leverage, moved, pull @ coordinates])

    residual, leverage, moved, pulled = _on_rows(job, full, formula, 4)[:, positions]
    room = 1 - weights * leverage
    errors = residual / room
    step = weights * errors
    train_ssr = sums.ssr + 2 * step * pulled + step**2 * moved - step * errors
    count = np.full(rows.size, rows.size - 1)
    train = np.column_stack([count, _others(weights), train_ssr, _others(weights * y**2)])
    # A row that holds most of the error, or nearly fixes its own fit, is refitted.
    unsure = np.flatnonzero((room < _MARGIN) | (train_ssr < _MARGIN * sums.ssr))
    unsure = unsure[np.argsort(-room[unsure], kind="stable")]
    errors[room < 1e-10], train[room < 1e-10, 2] = np.nan, sums.ssr
    refits = {int(i): _without(job, positions[i]) for i in unsure[:_MOST_REFITS]}
    for i, estimate in refits.items():
        one = job.sample.data.head.rows(positions[i : i + 1])
        filler, residuals = Filler(estimate.design), rowwise.residuals(estimate)
        train[i], errors[i] = estimate.sums, rowwise.on_rows(estimate, filler, residuals, one)[0, 0]
    scored = np.isfinite(errors)
    test = np.column_stack([scored, weights, weights * errors**2, weights * y**2])
    test[~scored] = 0.0
    predictions = np.full((1, rows.table.size), np.nan)
    predictions[0, positions] = y - errors
    known = {i: listed_theta(estimate, full.design) for i, estimate in refits.items()}
    return Validation(
        scheme=str(job.scheme),
        labels=labels.rename("fold"),
        train=train,
        test=test,
        tested=np.ones(rows.size),
        thetas=partial(_thetas, job, full, positions, weights * errors, known),
        predict=partial(job.sample.data.restore, predictions, "prediction"),
        by_row=True,
    )


def _others(values: Array) -> Array:
    """For each value the sum of the others, without subtracting it from the total."""
    before, after = np.cumsum(values), np.cumsum(values[::-1])[::-1]
    return np.append(0.0, before[:-1]) + np.append(after[1:], 0.0)


def _on_rows(job: Job, full: Estimate, formula: rowwise.Formula, outputs: int) -> Array:
    return rowwise.on_training(full, formula, job.sample.data.head, job.sample.criteria, outputs)


def _thetas(
    job: Job, full: Estimate, positions: Array, steps: Array, known: dict[int, Array]
) -> Array:
    """Each fold's θ. Learned centres and scales move with the row, so those need refits."""
    names = full.design.names
    what = "A theta for each row left out takes {} numbers"
    check_limit(len(positions) * len(names), limits.GRAM_CELLS, what, "Use cv=10.")
    if job.spec.stateful:
        if len(positions) > limits.REFIT_FOLDS:
            return np.full((len(positions), len(names)), np.nan)
        return np.array([listed_theta(_without(job, row), full.design) for row in positions])
    loadings, weights = root_loadings(full).listed, full.solution.group_weights

    def formula(block: Block, _: Batch) -> Array:
        coordinates = full.solution.coordinates(block)
        if weights is not None and full.baseline is not None:
            on_baseline = (block.groups == full.baseline) / weights[full.baseline]
            coordinates = np.vstack([coordinates, on_baseline])
        return loadings @ coordinates

    thetas = full.theta.listed - (_on_rows(job, full, formula, len(names))[:, positions] * steps).T
    for i, theta in known.items():
        thetas[i] = theta
    return thetas
