"""Newton's method in a trust region, for a sum of squares in a few bounded parameters.

The gradient and the Hessian are central differences. Gauss-Newton would need fewer evaluations, but
its JᵀJ is a poor guide to the curvature of a short series' likelihood.
"""

from collections.abc import Callable
from itertools import combinations
from typing import NamedTuple

import numpy as np

from lsqformula.linalg.precise import Array

INCREMENT = 1e-4  # of the differences, for parameters of size about 1
_MOST_STEPS = 500
_FIRST_RADIUS, _LARGEST_RADIUS, _SMALLEST_RADIUS = 0.3, 1.0, 1e-9
# A gain below this share of the sum of squares is lost in rounding.
_ROUNDING = 1e-14


class Minimum(NamedTuple):
    """Where a search ended."""

    point: Array
    value: float
    hessian: Array
    converged: bool


def minimise(
    squares: Callable[[Array], float],
    start: Array,
    bounds: Array,
    tolerance: float,
    last_step: float = 0.0,
) -> Minimum:
    """Minimise `squares` over |point| ≤ bounds. It must be positive, and infinite if undefined.

    The search ends when Newton's step would gain less than `tolerance` of the function's value. It
    also ends after a step shorter than `last_step`, with the Hessian from before that step.
    """
    point = start
    value = squares(start)
    radius = _FIRST_RADIUS
    for _ in range(_MOST_STEPS):
        gradient, hessian = _derivatives(squares, point, value)
        if not np.isfinite(hessian).all():  # the point is as near to an edge as can be computed
            return Minimum(point, value, hessian, converged=True)
        # A parameter at its bound is held there, unless the way downhill leads back inside.
        free = (np.abs(point) < bounds) | (gradient * point > 0)
        curvatures, axes = np.linalg.eigh(hessian[np.ix_(free, free)])
        on_axes = gradient[free] @ axes
        while True:
            trial = point.copy()
            step = _trust_region_step(radius, on_axes, curvatures)
            if -step @ (on_axes + curvatures * step / 2) <= max(tolerance, _ROUNDING) * value:
                return Minimum(point, value, hessian, converged=True)
            is_last = np.linalg.norm(step) < min(last_step, radius / 2)
            trial[free] += axes @ step
            trial = trial.clip(-bounds, bounds)
            step = trial - point
            trial_value = squares(trial)
            predicted = -step @ (gradient + hessian @ step / 2)
            ratio = (value - trial_value) / predicted if predicted > 0 else -1.0
            length = float(np.linalg.norm(step))
            if ratio > 0.75:
                radius = min(max(radius, 2 * length), _LARGEST_RADIUS)
            elif not ratio > 0.25:
                radius = length / 3
            if trial_value < value:
                if is_last:
                    return Minimum(trial, trial_value, hessian, converged=True)
                point, value = trial, trial_value
                break
            if radius < _SMALLEST_RADIUS:
                return Minimum(point, value, hessian, converged=True)
    return Minimum(point, value, hessian, converged=False)


@np.errstate(invalid="ignore")
def _derivatives(
    function: Callable[[Array], float], point: Array, value: float
) -> tuple[Array, Array]:
    """Return the gradient and the Hessian by central differences, given the `value` at `point`.

    The second difference along eᵢ + eⱼ is Hᵢᵢ + 2Hᵢⱼ + Hⱼⱼ, so k dimensions need only k² + k
    further values.
    """
    moves = INCREMENT * np.eye(len(point))
    above, below = (np.array([function(point + sign * move) for move in moves]) for sign in (1, -1))
    second_differences = above + below - 2 * value
    hessian = np.diag(second_differences)
    for i, j in combinations(range(len(point)), 2):
        diagonal_move = moves[i] + moves[j]
        joint = function(point + diagonal_move) + function(point - diagonal_move) - 2 * value
        hessian[i, j] = hessian[j, i] = (joint - second_differences[i] - second_differences[j]) / 2
    return (above - below) / (2 * INCREMENT), hessian / INCREMENT**2


def _trust_region_step(radius: float, gradient: Array, curvatures: Array) -> Array:
    """Return the best step of about `radius` at most, along the Hessian's eigenvectors.

    `curvatures` are the eigenvalues, and `gradient` is given along the same axes. The step is
    −gradient / (curvatures + λ), for the least damping λ that makes it short enough.
    """
    if not gradient.any():
        return gradient
    # No smaller damping could do, since one axis alone would then give too long a step.
    damping = max((np.abs(gradient) / radius - curvatures).max(), 0.0)
    while True:
        damped = np.maximum(curvatures + damping, np.abs(gradient) / radius + np.finfo(float).tiny)
        step = -gradient / damped
        length = np.linalg.norm(step)
        if length <= 1.1 * radius:
            return step
        # Newton's method on 1/length, which is nearly linear in the damping.
        damping += (length / radius - 1) / ((step / length) ** 2 / damped).sum()
