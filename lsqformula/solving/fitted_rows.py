"""Statistics of the rows of a fit under a `Loss`: their sums, medians and covariance.

A `Problem` is a model's columns [1 X y], as its `design` lays them out, on some rows. It reads them
in blocks of arrays, each with the `Batch` of data that it was made from. A block's target column is
the response less any offset, and less the constant `shift` that keeps it near zero. `FittedRows`
holds each row's response y, linear predictor η, residual y − η and weight w.
"""

import operator
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np

from lsqformula import parallel
from lsqformula.data.quantiles import two_pass_quantiles
from lsqformula.formula.evaluate import Batch
from lsqformula.linalg.block import Block
from lsqformula.linalg.precise import Array
from lsqformula.solving.covariance import Covariance, unit_meat
from lsqformula.solving.estimate import Estimate
from lsqformula.solving.loss import FittedRows, Loss
from lsqformula.solving.problem import Problem
from lsqformula.solving.scoring import Metric, Predictions

# The median of so many values is found in one pass that holds them, and of more in two.
_HELD = 2_000_000


def evaluate(estimate: Estimate, block: Block, batch: Batch) -> FittedRows:
    """Return a block's rows under an estimate, and leave their fitted values in its target.

    The fitted values are computed directly, since y − r would lose their digits beside an outlier.
    They are minus the residuals of a block that has no target.
    """
    design = estimate.design
    target, last = design.layout.targets[[0, -1]]  # the two differ by any offset
    response = block.dense[last] + design.shift[last]
    fitted = -estimate.regression.residuals(block._replace(dense=block.dense[:target]))[0]
    residuals = block.dense[target] - fitted
    offset = None
    if design.offset is not None and estimate.family is not None:
        offset = batch.evaluate(design.offset)  # which y − offset would lose beside a large y
    elif design.offset is not None:  # from the block, whose rows a bootstrap may have redrawn
        offset = response - (block.dense[target] + design.shift[target])
    block.dense[target] = fitted
    if design.shift[target]:
        fitted += design.shift[target]
    if offset is not None:
        fitted += offset
    weights = np.ones(len(fitted)) if block.weights is None else block.weights
    return FittedRows(response, fitted, residuals, weights)


def for_workers(estimate: Estimate) -> Estimate:
    """Return an estimate without the solver of its fixed effects, for a cluster's workers.

    That solver is large, and evaluating rows does not need it.
    """
    return replace(estimate, regression=replace(estimate.regression, absorber=None))


def total(problem: Problem, estimate: Estimate, values: Callable[[FittedRows], Array]) -> Array:
    """Return the sum of `values(rows)` over all blocks, by reading the rows once."""
    return total_of_blocks(problem, estimate, lambda rows, _: values(rows))


def total_of_blocks(
    problem: Problem, estimate: Estimate, values: Callable[[FittedRows, Block], Array]
) -> Array:
    """Return the sum of `values(rows, block)` over all blocks, by reading the rows once."""
    estimate = for_workers(estimate)

    @np.errstate(all="ignore")
    def task(pairs: Iterator[tuple[Block, Batch]]) -> Array:
        by_block = (values(evaluate(estimate, block, batch), block) for block, batch in pairs)
        return reduce(operator.add, by_block)

    return problem.reduce_pairs(task, operator.add)


def median(problem: Problem, estimate: Estimate, values: Callable[[FittedRows], Array]) -> float:
    """Return the exact median of `values(rows)` over all blocks, or NaN if there are no values.

    They are held in memory, unless they come from a large source that is read in partitions.
    """

    def gather(summary: Callable[[Array], Any]) -> list[Any]:
        """Read the rows once, and return a summary of each block's values."""

        def task(pairs: Iterator[tuple[Block, Batch]]) -> list[Any]:
            return [summary(values(evaluate(estimate, *pair))) for pair in pairs]

        return problem.reduce_pairs(task, parallel.extend)

    if problem.rows.lazy and problem.gram.count[0] > _HELD:
        return two_pass_quantiles(lambda summaries: [gather(*summaries)], 1, np.array([0.5]))[
            0
        ].item()
    all_values = np.concatenate(gather(np.asarray))
    return float(np.median(all_values, overwrite_input=True)) if len(all_values) else np.nan


def metric_of(loss: Loss) -> Metric:
    """Return the metric by which folds score fits under a loss."""
    return Metric(loss.name, _total_test_loss, relative=loss.relative)


@np.errstate(all="ignore")
def _total_test_loss(estimate: Estimate, test: Predictions) -> float:
    """Return the total loss of some test rows, at the scale that the training fit found."""
    assert estimate.loss is not None
    rows = FittedRows(test.observed, test.on_link_scale(estimate), test.residuals, test.weights)
    return float(estimate.loss.test_loss(rows).sum())


def huber_covariance(problem: Problem, estimate: Estimate) -> Covariance:
    """Return Huber's (1981) covariance of an M-estimate, as in R's `MASS::rlm`.

    It is K²·[Σwψ²/(n − p)]/mean(ψ′)²·(XᵀWX)⁻¹, where ψ is the score, ψ′ the curvature, and
    K = 1 + (p/n)·var(ψ′)/mean(ψ′)² corrects for small samples. Under REML, p counts effective
    degrees of freedom, and XᵀWX includes the penalty, as in the Bayesian covariance of a smooth.
    """
    loss = estimate.loss
    assert loss is not None
    count = estimate.sums.rows
    df = count - estimate.parameters
    curvature, squared_curvature, squared_scores = total(
        problem, estimate, partial(_sum_scores, loss)
    )
    variance = np.nan
    if df > 0:
        mean = curvature / count
        spread = (squared_curvature - count * mean**2) / (count - 1)
        correction = 1 + estimate.parameters / count * spread / mean**2
        variance = squared_scores / df * (correction / mean) ** 2
    reason = "most rows are fitted exactly, which leaves no spread to measure"
    meat = unit_meat(estimate).times(variance)
    # Effects after `|` have no place in the meat, so their predictions need the multiple itself.
    multiple = float(variance) if estimate.design.effects else None
    return Covariance(loss.name.capitalize(), df, np.nan, meat, reason=reason, multiple=multiple)


def _sum_scores(loss: Loss, rows: FittedRows) -> Array:
    """Return Σψ′, Σψ′² and Σwψ² over some rows."""
    curvature = loss.curvature(rows)
    return np.array([curvature.sum(), curvature @ curvature, rows.weights @ loss.score(rows) ** 2])
