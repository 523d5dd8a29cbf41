"""The lasso beside a category that has too many levels to be given columns.

No row is in two levels, so given θ each level's effect is its mean residual, shrunk by a formula.
That leaves a problem in θ alone, which is quadratic as long as the same effects are zero. Newton's
method solves that quadratic by the ordinary lasso, and repeats until the same effects stay zero.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from lsqformula.linalg.lasso import ActiveSet, Products, Squares, tolerance, unsettled
from lsqformula.linalg.precise import Array

# Free effects can stand in for the intercept, and for any column that is constant within levels.
# Leaving this share of those columns' curvature keeps Newton's steps finite.
_DAMPING = 1e-7
# A whole step is taken if it gains this share of what its slope promised (Armijo's rule).
_ENOUGH = 1e-4
_MOST_STEPS = 500


class Indicators(NamedTuple):
    """The products of the levels' indicators, each of length 1, with X and with y."""

    cross: Array  # (levels, columns)
    target: Array


def lasso_path_with_levels(
    squares: Squares,
    levels: Indicators,
    ridge: Array,
    thresholds: Iterable[Array],
    start: Array | None = None,
) -> Iterator[Array]:
    """As `lasso_path`. Penalties and solutions list the columns and then the levels."""
    newton = _Newton(squares, levels, ridge, start)
    for threshold in thresholds:
        yield newton.minimise(threshold)


class _Newton:
    """θ, and the curvature of the objective when the non-zero effects follow θ."""

    def __init__(
        self, squares: Squares, levels: Indicators, ridge: Array, start: Array | None
    ) -> None:
        count = len(squares.target)
        self._squares, self._levels = squares, levels
        self._cross = squares.vectors + np.diag(ridge[:count])
        self._shrink = 1 / (1 + ridge[count:])
        self._theta = np.zeros(count) if start is None else start[:count]
        self._curvature = self._cross.copy()
        self._free = np.zeros(len(levels.target), bool)

    def minimise(self, threshold: Array) -> Array:
        squares, levels, theta = self._squares, self._levels, self._theta
        own, self._limit = threshold[: len(theta)], threshold[len(theta) :]
        for _ in range(_MOST_STEPS):
            unexplained = levels.target - levels.cross @ theta
            effects = self._effects(unexplained)
            gradient = squares.target - self._cross @ theta - effects @ levels.cross
            miss = np.abs(gradient - own * np.sign(theta)) - own * (theta == 0)
            # More slack than the inner solver allows itself, so that it always has work to do.
            if miss.max(initial=0.0) <= 4 * tolerance(squares.norm, theta):
                self._theta = theta
                effects[np.abs(effects) <= tolerance(squares.norm, theta)] = 0
                return np.concatenate([theta, effects])
            curvature = self._curved(effects != 0)
            local = Products(curvature, gradient + curvature @ theta, squares.norm)
            step = ActiveSet(local, np.zeros(len(theta)), theta).minimise(own) - theta
            theta = theta + step * self._length(theta, step, gradient, own, unexplained, effects)
        raise unsettled()

    def _effects(self, unexplained: Array) -> Array:
        """Soft thresholding."""
        within = np.minimum(np.maximum(unexplained, -self._limit), self._limit)
        return (unexplained - within) * self._shrink

    def _curved(self, free: Array) -> Array:
        """The Schur complement of the free levels, updated for those that have changed."""
        changed = np.flatnonzero(free != self._free)
        rows = self._levels.cross[changed]
        shares = np.where(free[changed], -1, 1) * (1 - _DAMPING) * self._shrink[changed]
        self._curvature += (rows.T * shares) @ rows
        self._free = free
        return self._curvature

    def _length(
        self, theta: Array, step: Array, gradient: Array, own: Array, start: Array, effects: Array
    ) -> float:
        """How much of a step to take: all, unless changes among the levels spoil its gain."""
        moved, bend = self._levels.cross @ step, step @ self._cross @ step
        after = self._effects(start - moved)
        if (np.sign(after) == np.sign(effects)).all():
            return 1.0
        promised = step @ gradient - own @ (np.abs(theta + step) - np.abs(theta))
        regained = (after - effects) @ ((after + effects) / self._shrink) / 2 + effects @ moved
        if promised - bend / 2 + regained >= _ENOUGH * promised:
            return 1.0

        def slope(length: float) -> float:
            signs = np.sign(np.where(theta + length * step == 0, theta, theta + length * step))
            signs = np.where(signs == 0, np.sign(step), signs)
            change = self._effects(start - length * moved) - effects
            return float(step @ (own * signs - gradient) + length * bend + change @ moved)

        from scipy.optimize import brentq

        if not slope(0) < 0 < slope(1):  # the gain was lost in rounding
            return 1.0
        return float(brentq(slope, 0, 1, xtol=1e-18, disp=False))
