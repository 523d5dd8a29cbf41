"""Huber's M-estimate: least squares again and again, with less weight on large residuals."""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from lsqformula import parallel
from lsqformula.errors import DataError
from lsqformula.estimators.least_squares import Estimator, estimate_of
from lsqformula.formula.evaluate import Batch
from lsqformula.linalg.block import Block, Combination
from lsqformula.linalg.precise import Array
from lsqformula.linalg.quantiles import quantiles
from lsqformula.linalg.solve import Regression
from lsqformula.solving import bootstrap
from lsqformula.solving.covariance import Covariance, StandardErrors, unit_meat
from lsqformula.solving.estimate import Estimate
from lsqformula.solving.problem import Problem

# The loss bends at this many standard deviations, which keeps 95% efficiency on normal errors.
_BEND = 1.345
# The median of |z| for a standard normal z.
_NORMAL_MAD = 0.6744897501960817
# Stop when a step moves the fitted values by this share of the bend.
_CONVERGED = 1e-11
# A residual below this share of a typical response is rounding.
_EXACT = 1e-14
_MOST_STEPS = 2_000


@dataclass(frozen=True)
class Huber(Estimator):
    """Minimises Huber's loss of √w·r, with the scale from the median absolute residual."""

    method = "loss=huber"
    storage = "absorbed"
    span_only = True
    cov_types = ("nonrobust", "bootstrap")

    def fit(self, problem: Problem) -> Estimate:
        regression, target = problem.regression.target(0), problem.design.layout.targets[0]
        response = np.zeros_like(regression.residual.matrix)
        response[target] = 1.0
        typical = median(problem, lambda b: (y := _sizes(b, b.dense[target]))[y > 0])
        for _ in range(_MOST_STEPS):
            bend = _bend(problem, regression)
            if not bend > _EXACT * typical:  # most rows are fitted exactly
                break
            # Regressing the residual, not the response, keeps the digits of a small step.
            weighted = problem.reweighted(partial(_downweighted, regression, target, bend))
            step = (
                Combination(response) - weighted.solve(regression.kept, np.array([target])).residual
            )
            regression = regression.with_residual(regression.residual - step)
            moved = np.sqrt(weighted.squares(step) / weighted.gram.count[0])
            if moved <= _CONVERGED * bend + _EXACT * typical / 10:
                break
        else:
            raise DataError("The Huber fit did not converge. Try loss='absolute'.")
        return estimate_of(problem, regression)

    def covariance(self, problem: Problem, estimate: Estimate, asked: StandardErrors) -> Covariance:
        """Huber's own formula, with his correction for small samples, as in R's `MASS::rlm`."""
        if asked.kind == "bootstrap":
            return replace(bootstrap.refitted(self.fit, problem, estimate, asked), sigma2=np.nan)
        regression, rows = estimate.regression, estimate.sums.rows
        bend, df = _bend(problem, regression), rows - regression.rank

        def task(blocks: Iterator[Block]) -> Array:
            sizes = (_sizes(block, regression.residuals(block)[0]) for block in blocks)
            return np.sum([[(s <= bend).sum(), (s.clip(0, bend) ** 2).sum()] for s in sizes], 0)

        inside, squares = problem.reduce(task, operator.add)
        share, variance = inside / rows, np.nan
        if df > 0:
            correction = 1 + regression.rank * (1 - share) / share / (rows - 1)
            variance = squares / df * (correction / share) ** 2
        return Covariance("Huber", df, np.nan, unit_meat(estimate).times(variance))


def _bend(problem: Problem, regression: Regression) -> float:
    """The size of residual at which the loss turns from square to straight."""
    return _BEND * median(problem, lambda b: _sizes(b, regression.residuals(b)[0])) / _NORMAL_MAD


def median(problem: Problem, values: Callable[[Block], Array]) -> float:
    """The exact median of what a function gives for each block, or NaN if it gives nothing."""

    def gather(function: Callable[[Array], Any]) -> list[Any]:
        return problem.reduce(lambda blocks: [function(values(b)) for b in blocks], parallel.extend)

    return float(quantiles(gather, np.array([0.5]), problem.rows.lazy)[0])


def _sizes(block: Block, values: Array) -> Array:
    """√w·|value| for each row."""
    return np.abs(values) if block.weights is None else np.abs(values) * np.sqrt(block.weights)


def _downweighted(
    regression: Regression, target: int, bend: float, block: Block, _: Batch
) -> Block:
    """The block with its residual as the target, and weights that fall beyond the bend."""
    block.dense[target] = residual = regression.residuals(block)[0]
    weights = bend / np.maximum(_sizes(block, residual), bend)
    return block._replace(weights=weights if block.weights is None else weights * block.weights)
