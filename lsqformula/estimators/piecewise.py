"""Minimax and support vector regression, and the coordinates that they share with quantiles.

All three have piecewise-linear losses, which `linalg.piecewise` minimises exactly. It works in
coordinates for θ in which the columns are orthogonal, and a least squares regression gives those:
its `root` is R⁻¹, for XᵀWX = RᵀR.

A `Problem` is a model's columns [1 X y], as its `design` lays them out, on some rows. It reads them
in blocks, and its Gram is their weighted cross-products. A `residual` is not a vector of rows, but
the `Combination` of the columns that gives one: −θ on the predictors, and 1 on the response.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from lsqformula import limits
from lsqformula.errors import check_limit
from lsqformula.estimators.base import Estimator, estimate_of
from lsqformula.linalg.block import Block, Combination
from lsqformula.linalg.interior import Quadratic
from lsqformula.linalg.piecewise import Coordinates, Kink, least_kinked, least_maximum, rows_held
from lsqformula.linalg.precise import Array
from lsqformula.linalg.solve import Regression
from lsqformula.solving.estimate import Estimate
from lsqformula.solving.problem import Problem
from lsqformula.solving.scoring import Metric, Predictions


def coordinates_of(problem: Problem, regression: Regression) -> Coordinates:
    """Return a regression's orthonormal coordinates, with their origin at θ = 0.

    The least squares solution would be a poor origin, since one outlier can drag it far away. A
    problem that is too wide for the solver's memory is refused here.
    """
    root = regression.root
    rows = int(problem.gram.count[0])
    weight = problem.gram.cross[0, 0, 0]
    what = f"With {len(root):,} columns, this loss would hold {{}} values in memory"
    held = min(rows, rows_held(len(root))) * len(root)
    check_limit(held, limits.LINEAR_PROGRAM_CELLS, what, "Merge rare levels, or use loss='huber'.")
    response = np.zeros((len(root.matrix), 1))
    response[problem.design.layout.targets[0]] = 1.0
    axes = Combination(root.matrix * np.sqrt(weight))
    return Coordinates(axes, Combination(response), rows, regression.needs_extended_precision)


@dataclass(frozen=True)
class Minimax(Estimator):
    """Minimises max |r|, which is Chebyshev regression."""

    method = "loss=max"
    span_only = True

    @property
    def metric(self) -> Metric:
        """The largest absolute residual, which folds report and searches rank by."""
        return Metric("max", _largest_loss, is_maximum=True)

    def fit(self, problem: Problem) -> Estimate:
        """Minimise the largest residual, starting from least squares."""
        regression = problem.solve().target(0)
        space = coordinates_of(problem, regression)._replace(residual=regression.residual)
        residual = space.residual_at(least_maximum(problem, space))
        return estimate_of(problem, regression.with_residual(residual))


def _largest_loss(_: Estimate, rows: Predictions) -> float:
    """Return Σw · max |r|, so that the mean loss is the largest residual."""
    return float(rows.weights.sum() * np.abs(rows.residuals).max(initial=0))


@dataclass(frozen=True)
class SupportVectors(Estimator):
    """Linear support vector regression, with Vapnik's ε-insensitive loss.

    It minimises ‖θ‖²/2 + C·Σw·max(|r| − ε, 0), with the intercept free.
    """

    epsilon: float
    C: float

    def __str__(self) -> str:
        return f"svr(epsilon={self.epsilon:g}, C={self.C:g})"

    @property
    def method(self) -> str:
        return f"loss={self}"

    @property
    def metric(self) -> Metric:
        """The loss without the penalty, so that a search can choose C by it."""
        return Metric(f"svr({self.epsilon})", self._total_loss)

    def _total_loss(self, _: Estimate, rows: Predictions) -> float:
        """Return Σw·max(|r| − ε, 0) over some test rows."""
        return float(rows.weights @ (np.abs(rows.residuals) - self.epsilon).clip(0))

    def fit(self, problem: Problem) -> Estimate:
        """Minimise ‖θ‖²/(2C) plus the loss, which has kinks at residuals of ±ε."""
        weights = problem.ridge(1 / self.C)
        # The penalty determines every coefficient, so the coordinates are those of a ridge fit.
        regression = problem.solve(penalty=weights).target(0)
        constant = _constant_fit(problem, self.epsilon)
        if constant is not None:
            return estimate_of(problem, regression.with_residual(constant))
        space = coordinates_of(problem, regression)
        axes = space.axes.matrix
        penalty = Quadratic(axes.T * weights @ axes, np.zeros(axes.shape[1]))
        kinks = Kink(self.epsilon, 0.0, 1.0), Kink(-self.epsilon, -1.0, 0.0)
        residual = space.residual_at(least_kinked(problem, space, kinks, penalty))
        return estimate_of(problem, regression.with_residual(residual))


def _constant_fit(problem: Problem, margin: float) -> Combination | None:
    """Return the residual of the responses' midrange, if all are within `margin` of it.

    A whole range of constants then has no loss at all, and the search could end at any of them.
    Otherwise return None.
    """
    response = problem.design.layout.targets[0]
    cross = problem.gram.cross[0]
    variance = cross[response, response] / cross[0, 0] - (cross[0, response] / cross[0, 0]) ** 2
    if not problem.design.intercept or variance > margin**2:  # then the rows need not be read
        return None

    def extremes(blocks: Iterator[Block]) -> Array:
        """Return the largest −y and the largest y."""
        responses = (block.dense[response] for block in blocks)
        by_block = [np.max([-values, values], axis=1, initial=-np.inf) for values in responses]
        return np.asarray(np.max(by_block, axis=0))

    minus_least, greatest = problem.reduce(extremes, lambda a, b: np.maximum(a, b))
    if minus_least + greatest > 2 * margin:
        return None
    residual = np.zeros((problem.design.layout.size, 1))
    residual[0] = (minus_least - greatest) / 2
    residual[response] = 1.0
    return Combination(residual)
