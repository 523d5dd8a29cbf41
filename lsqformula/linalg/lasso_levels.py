"""The lasso beside a category that has too many levels to be given columns.

The objective is ½‖y − Xθ − Za‖² + ½Σ ridge·β² + Σ threshold·|β|, where Z holds the levels'
indicators scaled to length 1, a their effects, and β all of θ and a. An effect is free if it is not
zero.

No row is in two levels, so given θ each level's effect is its mean residual, soft-thresholded. That
leaves a problem in θ alone, which is quadratic as long as the same effects are zero. A proximal
Newton method solves that quadratic by the ordinary lasso, and repeats until the same effects stay
zero. Here a "gradient" is Xᵀr − ridge·θ, which points downhill.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from lsqformula.linalg.lasso import ActiveSet, GramForm, LeastSquaresForm, tolerance, unsettled
from lsqformula.linalg.precise import Array

# Free effects can replace the intercept, or any column that is constant within levels.
# Leaving this share of those columns' curvature keeps Newton's steps finite.
_DAMPING = 1e-7
# A whole step is taken if it gains this share of what its gradient promised (Armijo's rule).
_ENOUGH = 1e-4
_MOST_STEPS = 500


class Indicators(NamedTuple):
    """The products of the levels' indicators, each of length 1, with X and with y."""

    cross: Array  # (levels, columns)
    target: Array  # (levels,)


def lasso_path_with_levels(
    squares: LeastSquaresForm,
    levels: Indicators,
    ridge: Array,
    thresholds: Iterable[Array],
    start: Array | None = None,
) -> Iterator[Array]:
    """Yield the solution for each vector of thresholds, each starting from the one before.

    `squares` holds XᵀX as `vectors`, Xᵀy as `target`, and ‖y‖ as `norm`. `ridge`, each vector of
    thresholds and each solution list the columns and then the levels.
    """
    newton = _ProximalNewton(squares, levels, ridge, start)
    for threshold in thresholds:
        yield newton.minimise(threshold)


class _ProximalNewton:
    """The latest θ, and the objective's Hessian in θ when the non-zero effects follow θ."""

    def __init__(
        self, squares: LeastSquaresForm, levels: Indicators, ridge: Array, start: Array | None
    ) -> None:
        count = len(squares.target)
        self._squares = squares
        self._levels = levels
        self._cross = squares.vectors + np.diag(ridge[:count])
        self._shrink = 1 / (1 + ridge[count:])  # what its ridge penalty leaves of each effect
        self._theta = np.zeros(count) if start is None else start[:count]
        self._hessian = self._cross.copy()
        self._free = np.zeros(len(levels.target), bool)  # the non-zero effects, for that Hessian

    def minimise(self, thresholds: Array) -> Array:
        """Return θ and then the effects, starting from the last solution."""
        squares = self._squares
        levels = self._levels
        theta = self._theta
        of_theta, of_levels = np.split(thresholds, [len(theta)])
        for _ in range(_MOST_STEPS):
            unexplained = levels.target - levels.cross @ theta
            effects = self._effects(unexplained, of_levels)
            gradient = squares.target - self._cross @ theta - effects @ levels.cross
            violation = np.abs(gradient - of_theta * np.sign(theta)) - of_theta * (theta == 0)
            # More slack than the inner solver allows itself, so that it always has work to do.
            if violation.max(initial=0.0) <= 4 * tolerance(squares.norm, theta):
                self._theta = theta
                effects[np.abs(effects) <= tolerance(squares.norm, theta)] = 0
                return np.concatenate([theta, effects])
            hessian = self._update_hessian(effects != 0)
            quadratic = GramForm(hessian, gradient + hessian @ theta, squares.norm)
            step = ActiveSet(quadratic, np.zeros(len(theta)), theta).minimise(of_theta) - theta
            theta = theta + step * self._line_search(theta, step, gradient, unexplained, thresholds)
        raise unsettled()

    def _effects(self, unexplained: Array, thresholds: Array) -> Array:
        """Soft-threshold the levels' products with the residual y − Xθ, which gives the effects."""
        within = np.minimum(np.maximum(unexplained, -thresholds), thresholds)
        return (unexplained - within) * self._shrink

    def _update_hessian(self, free: Array) -> Array:
        """Return the Hessian in θ when the effects in the mask `free` follow θ.

        It is the Schur complement XᵀX + ridge − Σ zzᵀ/(1 + ridge), over the free levels' rows z of
        ZᵀX. Only the levels that have changed since the last call are added or taken away.
        """
        changed = np.flatnonzero(free != self._free)
        rows = self._levels.cross[changed]
        shares = np.where(free[changed], -1, 1) * (1 - _DAMPING) * self._shrink[changed]
        self._hessian += (rows.T * shares) @ rows
        self._free = free
        return self._hessian

    def _line_search(
        self, theta: Array, step: Array, gradient: Array, unexplained: Array, thresholds: Array
    ) -> float:
        """Return the share of a Newton step to take. `unexplained` is Zᵀ(y − Xθ) before the step.

        That is all of it, unless effects that leave or reach zero on the way spoil its gain.
        Brent's method then finds where the objective's derivative along the step is zero.
        """
        of_theta, of_levels = np.split(thresholds, [len(theta)])
        explained = self._levels.cross @ step
        before = self._effects(unexplained, of_levels)
        after = self._effects(unexplained - explained, of_levels)
        if (np.sign(after) == np.sign(before)).all():
            return 1.0
        curvature = step @ self._cross @ step
        promised = step @ gradient - of_theta @ (np.abs(theta + step) - np.abs(theta))
        regained = (after - before) @ ((after + before) / self._shrink) / 2 + before @ explained
        if promised - curvature / 2 + regained >= _ENOUGH * promised:
            return 1.0

        def derivative(length: float) -> float:
            """Return the objective's derivative along the step, at this share of its length."""
            # A coefficient at zero takes the sign that it comes from, or else the step's.
            point = theta + length * step
            signs = np.sign(np.where(point == 0, theta, point))
            signs = np.where(signs == 0, np.sign(step), signs)
            change = self._effects(unexplained - length * explained, of_levels) - before
            linear = step @ (of_theta * signs - gradient)
            return float(linear + length * curvature + change @ explained)

        from scipy.optimize import brentq  # slow to import

        if not derivative(0) < 0 < derivative(1):  # the gain was lost in rounding
            return 1.0
        return float(brentq(derivative, 0, 1, xtol=1e-18, disp=False))
