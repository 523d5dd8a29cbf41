"""Quantile regression (Koenker and Bassett, 1978), and least absolute deviations as its median.

The loss is minimised in coordinates (`space`) in which the columns are orthogonal. A `Problem` is a
model's columns [1 X y], as its `design` lays them out, on some rows. It reads them in blocks, and
its Gram is their weighted cross-products. A regression's `residual` holds the weights on those
columns that give y − Xθ.
"""

import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from statistics import NormalDist

import numpy as np

from lsqformula.estimators.base import Estimator, estimate_of
from lsqformula.estimators.piecewise import coordinates_of
from lsqformula.linalg import products
from lsqformula.linalg.block import Block
from lsqformula.linalg.piecewise import Coordinates, Kink, least_kinked
from lsqformula.linalg.precise import Array
from lsqformula.solving import bootstrap
from lsqformula.solving.covariance import Covariance, Meat, StandardErrors
from lsqformula.solving.estimate import Estimate
from lsqformula.solving.problem import Problem
from lsqformula.solving.scoring import Metric, Predictions

# Two fits whose distance at a row is below this share of the residuals' size meet there.
_MEETING = 1e-8


@dataclass(frozen=True)
class Quantile(Estimator):
    """Minimises the check loss Σw·r·(q − [r < 0]), with a share q of the weight below the fit."""

    q: float
    span_only = True

    def __str__(self) -> str:
        return f"quantile({self.q})"

    @property
    def method(self) -> str:
        return f"loss={self}"

    @property
    def metric(self) -> Metric:
        """The check loss, so that folds report it and searches rank quantile fits by it."""
        return Metric(str(self), self._total_loss, quantile=self.q)

    def _total_loss(self, _: Estimate, rows: Predictions) -> float:
        """Return the check loss Σw·r·(q − [r < 0]) of some test rows."""
        return float(rows.weights @ (rows.residuals * (self.q - (rows.residuals < 0))))

    def fit(self, problem: Problem) -> Estimate:
        """Minimise the loss, in the orthonormal coordinates that least squares gives."""
        regression = problem.solve().target(0)
        space = coordinates_of(problem, regression)
        theta = least_kinked(problem, space, _check_loss(self.q))
        estimate = estimate_of(problem, regression.with_residual(space.residual_at(theta)))
        typical = _size_of_fitted_values(problem, estimate)
        return replace(estimate, typical_response=typical, quantile=self.q)

    def covariance(self, problem: Problem, estimate: Estimate, asked: StandardErrors) -> Covariance:
        """Return Hendricks and Koenker's (1992) sandwich, which is `se="nid"` in R's quantreg.

        That is q(1 − q)·H⁻¹JH⁻¹, with J = Σw²·xxᵀ and H = Σw·f·xxᵀ. The density f of a row's
        response at the fit is estimated as 2h over the distance between its fitted quantiles q − h
        and q + h.
        """
        if asked.kind == "bootstrap":
            return replace(bootstrap.refitted(self.fit, problem, estimate, asked), sigma2=np.nan)
        q = self.q
        regression = estimate.regression
        space = coordinates_of(problem, regression)._replace(residual=regression.residual)
        width = len(space.axes)
        h = _bandwidth(q, estimate.sums.rows)
        below = least_kinked(problem, space, _check_loss(q - h), start=np.zeros(width))
        above = least_kinked(problem, space, _check_loss(q + h), start=-below)
        task = partial(_sandwich_sums, space, above - below)
        over_distances, cross = problem.reduce(task, operator.add, 2 * width)

        values, vectors = np.linalg.eigh(2 * h * over_distances)  # of H
        known = values > _MEETING * values.max(initial=0)
        inverse = vectors[:, known] / values[known] @ vectors[:, known].T
        return replace(
            Covariance.classical(estimate),
            kind="nid",
            sigma2=np.nan,
            meat=Meat(q * (1 - q) * estimate.sums.weight * inverse @ cross @ inverse),
            unknown=None if known.all() else Meat(vectors[:, ~known] @ vectors[:, ~known].T),
            reason="the neighbouring quantiles coincide, from ties or too few rows",
        )


@dataclass(frozen=True)
class Absolute(Quantile):
    """Minimises Σw|r|."""

    q: float = 0.5

    def __str__(self) -> str:
        return "absolute"

    def _total_loss(self, _: Estimate, rows: Predictions) -> float:
        """Return Σw·|r| over some test rows, which is twice the median's check loss."""
        return float(rows.weights @ np.abs(rows.residuals))


def _check_loss(q: float) -> list[Kink]:
    """Return the check loss, whose derivative steps from q − 1 to q at a residual of zero."""
    return [Kink(0.0, q - 1, q)]


def _size_of_fitted_values(problem: Problem, estimate: Estimate) -> float:
    """Return Σ|θⱼ|·RMS(xⱼ), plus any constant that was taken off the response before fitting.

    That is a scale for the fit's rounding which no outlying response sways.
    """
    design = problem.design
    cross = problem.gram.cross[0]
    columns = design.positions
    terms = estimate.regression.residual.matrix[columns, 0] * np.sqrt(
        cross[columns, columns] / cross[0, 0]
    )
    return float(np.abs(terms).sum() + abs(design.shift[design.layout.targets[0]]))


def _bandwidth(q: float, rows: int) -> float:
    """Return Hall and Sheather's (1988) bandwidth h, halved until q ± h are both quantiles.

    With z = Φ⁻¹(q), it is h³ = 1.5·Φ⁻¹(0.975)²·φ(z)² / ((2z² + 1)·n).
    """
    normal = NormalDist()
    z = normal.inv_cdf(q)
    cube = normal.inv_cdf(0.975) ** 2 * 1.5 * normal.pdf(z) ** 2 / (2 * z * z + 1) / rows
    h: float = cube ** (1 / 3)
    while h >= min(q, 1 - q):
        h /= 2
    return h


def _sandwich_sums(space: Coordinates, apart: Array, blocks: Iterator[Block]) -> Array:
    """Return Σw·xxᵀ/d and Σw²·xxᵀ over a run of blocks, stacked in one array.

    d = xᵀ·`apart` is a row's distance between two fitted quantiles. Where those meet or cross, the
    row adds nothing to the first sum.
    """
    total = np.zeros((2, len(apart), len(apart)))
    for block in blocks:
        x = space.axes.of(block, precise=space.precise)
        weights = 1.0 if block.weights is None else block.weights
        distances = apart @ x
        distances[distances <= _MEETING * np.linalg.norm(apart)] = np.inf
        total[0] += products.cross(x * np.sqrt(weights / distances))
        total[1] += products.cross(x * weights)
    return total
