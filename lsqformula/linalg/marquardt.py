"""Nonlinear least squares by the Levenberg-Marquardt method, in Moré's (1978) trust region form.

Each step regresses the residual r on the Jacobian J, which is a linear problem like any other. Its
solution is the Gauss-Newton step. The step that is taken minimises ‖r − Jδ‖² within a trust region
‖Dδ‖ ≤ Δ, so it solves (JᵀJ + λD²)·δ = Jᵀr for some damping λ ≥ 0. The radius Δ grows while the
linear model predicts the gain well, and shrinks when it does not. The gain is the fall in ‖r‖², and
the diagonal matrix D removes the parameters' units.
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
# The length of a second, correcting step, as a share of the first.
_CORRECTION = 0.03
# How many sets of parameters to try holding at a kink, and how many kinks to visit.
_MOST_KINK_TRIALS = 64


class Tangent(NamedTuple):
    """The linear model at a point, in terms of the factorisation J = QR.

    After a step δ, its sum of squares is `rest + ‖effects − factor @ δ‖²`.
    """

    factor: Array  # R, with the axes (rank, parameters)
    effects: Array  # Qᵀr
    rest: float  # the part of ‖r‖² that no step can remove
    rows: int
    size: float  # the response's norm, which sets the rounding of the residuals

    @classmethod
    def of(cls, regression: Regression, columns: Array, rows: int, size: float) -> "Tangent":
        """Read R and Qᵀr from the regression of r on J, in which J's columns are at `columns`.

        The regression holds R⁻¹ of the independent (`kept`) columns as `root`, how each dependent
        (`aliased`) column is made of those as `null`, and minus its coefficients in `residual`.
        """
        kept = regression.kept
        triangle = np.linalg.inv(regression.root.matrix[kept])
        factor = np.zeros((len(kept), len(regression.root.matrix)))
        factor[:, kept] = triangle
        factor[:, regression.aliased] = -triangle @ regression.null.matrix[kept]
        effects = -triangle @ regression.residual.matrix[kept, 0]
        return cls(factor[:, columns], effects, float(regression.ssr[0]), rows, size)

    @property
    def ssr(self) -> float:
        """The sum of squared residuals at the point itself."""
        return self.rest + float(self.effects @ self.effects)

    @property
    def norms(self) -> Array:
        """The norm of each column of the Jacobian."""
        return np.linalg.norm(self.factor, axis=0)

    @property
    def scales(self) -> Array:
        """The norms, with 1 for a column of zeros, so that they can be divided by."""
        norms = self.norms
        return np.where(norms > 0, norms, 1.0)

    @property
    def sigma(self) -> float:
        """The RMS residual at the linear model's optimum."""
        return float(np.sqrt(self.rest / self.rows))

    def gain(self, step: Array) -> float:
        """Predict how much a step lowers the sum of squares."""
        change = self.factor @ step
        return float(change @ (2 * self.effects - change))


class Descent(NamedTuple):
    """Where a descent ended, and why."""

    theta: Array
    tangent: Tangent
    remaining: Array  # the Gauss-Newton step that is still to go
    converged: bool
    stalled: bool = False  # no step, however short, lowers the squares


# Gives the linear model at a point, or None where the curve does not exist.
Linearise = Callable[[Array], Tangent | None]


def least_squares(
    linearise: Linearise,
    start: Array,
    first: Tangent,
    bounds: Bounds,
    kinked: Sequence[int] = (),
) -> Descent:
    """Minimise the sum of squares, from a `start` within the bounds whose tangent is `first`.

    The trust radius Δ limits a step's effect on the fitted values. It begins as ‖D·start‖, or as
    the norm of the residuals if that is 0.

    The squares may have kinks along the `kinked` parameters, as where a knot meets a row. A minimum
    at a kink stalls the descent. The other parameters are then fitted with some of those held, and
    the result stands unless releasing them gains more.
    """
    search = _descend(linearise, start, first, bounds)
    if not kinked:
        return search
    subsets = (held for size in range(len(kinked)) for held in combinations(kinked, size + 1))
    trials = [*islice(subsets, _MOST_KINK_TRIALS - 1), tuple(kinked)]
    for _ in range(_MOST_KINK_TRIALS):
        if not search.stalled:
            break
        at_kink = search
        for held in trials:
            held_bounds = bounds.holding(held, at_kink.theta)
            at_kink = _descend(linearise, at_kink.theta, at_kink.tangent, held_bounds)
            if at_kink.converged:
                break
        if not at_kink.converged:
            break
        search = _descend(linearise, at_kink.theta, at_kink.tangent, bounds)
        if at_kink.tangent.ssr - search.tangent.ssr <= (_CLOSE * at_kink.tangent.sigma) ** 2:
            return at_kink
    return search


def _descend(linearise: Linearise, theta: Array, tangent: Tangent, bounds: Bounds) -> Descent:
    """Take trust region steps until θ is optimal, no step gains, or the steps run out."""
    scale = tangent.scales
    radius = float(np.linalg.norm(scale * theta)) or np.sqrt(tangent.ssr)
    current = _Subproblem(theta, tangent, scale, bounds)
    for _ in range(_MOST_STEPS):
        if current.is_optimal:
            return Descent(current.theta, current.tangent, current.remaining, converged=True)
        point, length = current.solve(radius)
        predicted = current.tangent.gain(point - current.theta)
        after, ratio = _try_step(linearise, current, point, length, predicted)
        if after and ratio > _ACCEPTED:
            current = after
        elif predicted <= current.ssr_noise:
            close = current.distance <= _CLOSE * current.tangent.sigma + 100 * current.noise
            return Descent(
                current.theta, current.tangent, current.remaining, close, stalled=not close
            )
        if ratio < _POOR:
            radius = length / (2 if ratio > 0 else 4)
        elif ratio > _GOOD:
            radius = max(radius, 2 * length)
    close = current.distance <= _CLOSE * current.tangent.sigma
    return Descent(current.theta, current.tangent, current.remaining, close)


class _Subproblem:
    """The trust region subproblem at a point, diagonalised so that any damping costs little.

    `scale` is Moré's D: the largest norm that each column of J has had, which removes the
    parameters' units. With the SVD R·D⁻¹ = UΣVᵀ, the step is δ = D⁻¹V·(Σ² + λ)⁻¹·ΣUᵀQᵀr.
    """

    def __init__(self, theta: Array, tangent: Tangent, scale: Array, bounds: Bounds) -> None:
        self.theta = theta
        self.tangent = tangent
        self.scale = scale
        self.bounds = bounds
        left, singular, right = np.linalg.svd(tangent.factor / scale)
        null_space = (0, len(theta) - len(singular))
        self._eigenvalues = np.pad(singular**2, null_space)  # Σ²
        self._downhill = np.pad(singular * (tangent.effects @ left), null_space)  # ΣUᵀQᵀr
        self._axes = right.T / scale[:, None]  # D⁻¹V
        # The Gauss-Newton step, and the norm of its effect on the fitted values.
        self.remaining = self._damped_point(0.0) - theta
        self.distance = float(np.linalg.norm(tangent.factor @ self.remaining))
        # The rounding in the norm of the residuals, and in their sum of squares.
        self.noise = EPS * (tangent.size + tangent.norms @ np.abs(theta))
        self.ssr_noise = 8 * self.noise * np.sqrt(tangent.ssr)

    @property
    def is_optimal(self) -> bool:
        """Whether the Gauss-Newton step is a negligible share of a standard error."""
        # With many rows a standard error is so small that θ has all its useful digits sooner.
        settled = (np.abs(self.remaining) <= _SETTLED * np.abs(self.theta)).all()
        enough = (_CLOSE if settled else _CONVERGED) * self.tangent.sigma
        return self.distance <= enough + self.noise

    def solve(self, radius: float) -> tuple[Array, float]:
        """Return the best point within about `radius`, and ‖Dδ‖ before any bound cut the step."""
        damping = 0.0
        while True:
            curvatures = self._curvatures(damping)
            step = self._downhill / curvatures
            length = float(np.linalg.norm(step))
            if not length > 1.1 * radius:
                return self._damped_point(damping), length
            # Newton's method on 1/length, which is nearly linear in the damping.
            damping += (length / radius - 1) / ((step / length) ** 2 / curvatures).sum()

    def _curvatures(self, damping: float) -> Array:
        """Return Σ² + λ, kept positive where the Jacobian is singular."""
        return np.where(self._eigenvalues > 0, self._eigenvalues, EPS) + damping

    def _damped_point(self, damping: float) -> Array:
        """Return θ + δ for a damping λ, projected onto the bounds in the damped model's metric."""
        curvatures = self._curvatures(damping)
        free = self.theta + self._axes @ (self._downhill / curvatures)
        point = self.bounds.nearest(free, self._axes / np.sqrt(curvatures))
        return self.theta if point is None else point


def _try_step(
    linearise: Linearise, current: _Subproblem, point: Array, length: float, predicted: float
) -> tuple[_Subproblem | None, float]:
    """Evaluate a step from `current` to `point`, of this length and predicted gain.

    Return the subproblem where it ends, or None if the curve does not exist there, and the gain
    ratio: the actual fall in the sum of squares over the predicted one.
    """

    def visit(theta: Array) -> _Subproblem | None:
        """Return the subproblem at a point, or None if the curve does not exist there."""
        tangent = linearise(theta)
        if tangent is None:
            return None
        return _Subproblem(theta, tangent, np.maximum(current.scale, tangent.norms), current.bounds)

    after = visit(point)
    if after is None:
        return None, -1.0
    ssr = current.tangent.ssr
    if predicted > current.ssr_noise:
        if ssr - after.tangent.ssr < _GOOD * predicted:
            # A straight step leaves a curved valley, and a short second one may return to it.
            second = visit(after.solve(length * _CORRECTION)[0])
            if second and second.tangent.ssr < after.tangent.ssr:
                after = second
        return after, (ssr - after.tangent.ssr) / predicted
    if after.tangent.ssr <= ssr + current.ssr_noise:
        # The gain is lost in the rounding of the squares, but the gradient still shows progress.
        return after, float(after.distance < 0.99 * current.distance)
    return after, -1.0
