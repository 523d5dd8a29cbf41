"""Nonlinear least squares by the Levenberg-Marquardt method, in Moré's trust region form.

Each step regresses the residual on the Jacobian, which is a linear problem like any other, and
moves as far toward that solution as the linear model has proved trustworthy.
"""

from collections.abc import Callable, Sequence
from itertools import combinations, islice
from typing import NamedTuple

import numpy as np

from lsqformula.linalg.bounds import Bounds
from lsqformula.linalg.precise import EPS, Array
from lsqformula.linalg.solve import Regression

_MOST_STEPS = 2_000
# The distance to the linear model's optimum, in standard errors, at which the search ends, and
# the distance that will do when rounding hides any further gain.
_CONVERGED, _CLOSE = 1e-7, 1e-3
# A step of this share of a parameter is past the digits that anyone reads.
_SETTLED = 1e-8
# The share of the predicted gain that a step needs to be taken, to keep and to widen the region.
_ACCEPTED, _POOR, _GOOD = 1e-4, 0.25, 0.75
# The length of a second step, as a share of the first.
_RETURN = 0.03
# How many sets of parameters to try holding in a corner, and how many corners to visit.
_MOST_KINK_TRIALS = 64


class Tangent(NamedTuple):
    """The linear model at a point: a step δ leaves the squares `rest + ‖effects - factor @ δ‖²`."""

    factor: Array  # (rank, parameters), with the Jacobian's Gram
    effects: Array
    rest: float
    rows: int
    size: float  # the response's norm, which sets the rounding of the residuals

    @classmethod
    def of(cls, regression: Regression, columns: Array, rows: int, size: float) -> "Tangent":
        """From the regression of the residual on the Jacobian, which has these columns."""
        kept = regression.kept
        factor = np.zeros((len(kept), len(regression.root.matrix)))
        factor[:, kept] = square = np.linalg.inv(regression.root.matrix[kept])
        factor[:, regression.aliased] = -square @ regression.null.matrix[kept]
        effects = -square @ regression.residual.matrix[kept, 0]
        return cls(factor[:, columns], effects, float(regression.ssr[0]), rows, size)

    @property
    def ssr(self) -> float:
        return self.rest + float(self.effects @ self.effects)

    @property
    def norms(self) -> Array:
        return np.linalg.norm(self.factor, axis=0)

    @property
    def sigma(self) -> float:
        return float(np.sqrt(self.rest / self.rows))

    def gain(self, step: Array) -> float:
        change = self.factor @ step
        return float(change @ (2 * self.effects - change))


class Search(NamedTuple):
    """Where a search ended."""

    theta: Array
    tangent: Tangent
    remaining: Array  # the step to the linear model's optimum
    converged: bool
    stalled: bool = False  # no step, however short, lowers the squares


Linearise = Callable[[Array], Tangent | None]  # None where the curve does not exist


def least_squares(
    linearise: Linearise,
    start: Array,
    first: Tangent,
    bounds: Bounds,
    kinked: Sequence[int] = (),
    radius: float = 0.0,
) -> Search:
    """Descend from a start within the bounds, whose tangent is `first`.

    A `radius` limits the first step's effect on the fitted values, which is otherwise the start's.

    The squares may have corners along the `kinked` parameters, as where a knot meets a row. A
    minimum in a corner stalls the search, so the other parameters are then fitted with those held.
    """
    search = _descend(linearise, start, first, bounds, radius)
    subsets = (held for size in range(len(kinked)) for held in combinations(kinked, size + 1))
    trials = list(islice(subsets, _MOST_KINK_TRIALS - 1)) + [tuple(kinked)] * bool(kinked)
    for _ in range(_MOST_KINK_TRIALS):
        if not search.stalled:
            break
        inner = search
        for held in trials:
            inner = _descend(linearise, *inner[:2], bounds.holding(held, inner.theta))
            if inner.converged:
                break
        else:
            break
        search = _descend(linearise, *inner[:2], bounds)
        if inner.tangent.ssr - search.tangent.ssr <= (_CLOSE * inner.tangent.sigma) ** 2:
            return inner
    return search


def _descend(
    linearise: Linearise, theta: Array, tangent: Tangent, bounds: Bounds, radius: float = 0.0
) -> Search:
    # Steps are measured by the largest effect that each parameter has had, which removes its units.
    scale = tangent.norms
    scale[scale == 0] = 1.0
    radius = radius or float(np.linalg.norm(scale * theta)) or np.sqrt(tangent.ssr)
    region = _Region(theta, tangent, scale, bounds)

    def visit(point: Array) -> _Region | None:
        found = linearise(point)
        if found is None:
            return None
        return _Region(point, found, np.maximum(region.scale, found.norms), bounds)

    for _ in range(_MOST_STEPS):
        theta, tangent = region.theta, region.tangent
        if region.is_optimal:
            return Search(theta, tangent, region.remaining, True)
        point, length = region.within(radius)
        predicted, blur = tangent.gain(point - theta), 8 * region.noise * np.sqrt(tangent.ssr)
        after, ratio = visit(point), -1.0
        if after and predicted > blur:
            if tangent.ssr - after.tangent.ssr < _GOOD * predicted:
                # A straight step leaves a curved valley, and a short second one may return to it.
                second = visit(after.within(length * _RETURN)[0])
                after = second if second and second.tangent.ssr < after.tangent.ssr else after
            ratio = (tangent.ssr - after.tangent.ssr) / predicted
        elif after and after.tangent.ssr <= tangent.ssr + blur:
            # The gain is lost in the rounding of the squares, but the slope still tells.
            ratio = float(after.distance < 0.99 * region.distance)
        if after and ratio > _ACCEPTED:
            region = after
        elif predicted <= blur:
            close = region.distance <= _CLOSE * tangent.sigma + 100 * region.noise
            return Search(theta, tangent, region.remaining, close, not close)
        if ratio < _POOR:
            radius = length / (2 if ratio > 0 else 4)
        elif ratio > _GOOD:
            radius = max(radius, 2 * length)
    close = region.distance <= _CLOSE * region.tangent.sigma
    return Search(region.theta, region.tangent, region.remaining, close)


class _Region:
    """A tangent in scaled parameters, diagonalised so that any damping costs little."""

    def __init__(self, theta: Array, tangent: Tangent, scale: Array, bounds: Bounds) -> None:
        self.theta, self.tangent, self.scale, self.bounds = theta, tangent, scale, bounds
        left, values, right = np.linalg.svd(tangent.factor / scale)
        flat = (0, len(theta) - len(values))
        self.squares = np.pad(values**2, flat)
        self.slopes = np.pad(values * (tangent.effects @ left), flat)
        self.axes = right.T / scale[:, None]
        self.remaining = self._damped(0.0) - theta
        self.distance = float(np.linalg.norm(tangent.factor @ self.remaining))
        self.noise = EPS * (tangent.size + tangent.norms @ np.abs(theta))

    @property
    def is_optimal(self) -> bool:
        # With many rows a standard error is so small that θ has all its useful digits sooner.
        settled = (np.abs(self.remaining) <= _SETTLED * np.abs(self.theta)).all()
        enough = (_CLOSE if settled else _CONVERGED) * self.tangent.sigma
        return self.distance <= enough + self.noise

    def _curvatures(self, damping: float) -> Array:
        return np.where(self.squares > 0, self.squares, EPS) + damping

    def _damped(self, damping: float) -> Array:
        curvatures = self._curvatures(damping)
        free = self.theta + self.axes @ (self.slopes / curvatures)
        point = self.bounds.nearest(free, self.axes / np.sqrt(curvatures))
        return self.theta if point is None else point

    def within(self, radius: float) -> tuple[Array, float]:
        """The best point about a radius away or nearer, and its distance if no bound were met."""
        damping = 0.0
        while True:
            curvatures = self._curvatures(damping)
            step = self.slopes / curvatures
            length = float(np.linalg.norm(step))
            if not length > 1.1 * radius:
                return self._damped(damping), length
            # Newton's method on 1/length, which is nearly linear in the damping.
            damping += (length / radius - 1) / ((step / length) ** 2 / curvatures).sum()
