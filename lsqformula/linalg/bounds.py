"""Linear equalities and inequalities, and the projection of a point onto them.

Let θ̂ be the least squares solution, and XᵀX = RᵀR. At θ = θ̂ + R⁻¹u the squared error has grown by
‖u‖², so constrained least squares is the search for the shortest u that meets the constraints.
Lawson and Hanson (1974) call that least distance programming, and reduce it to non-negative least
squares. A constraint binds if it holds with equality.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lsqformula.linalg.precise import Array

# A constraint is met to this share of its terms' size, and repeats others to this share of its own.
_MET, _REPEATED = 1e-9, 1e-12


class Bounds(NamedTuple):
    """The constraints `rows @ θ >= values`, with equality where marked."""

    rows: Array  # (constraints, parameters)
    values: Array  # (constraints,)
    equal: Array  # (constraints,): a mask of the equalities

    def binding(self, theta: Array) -> Array:
        """Return a mask of the constraints that θ meets with equality."""
        size = np.abs(self.rows) @ np.abs(theta)
        return self.equal | (self.rows @ theta - self.values <= _MET * size)

    def holding(self, which: Sequence[int], theta: Array) -> "Bounds":
        """Return these bounds, with some parameters also held at their values in θ."""
        rows = np.eye(len(theta))[list(which)]
        held = Bounds(rows, rows @ theta, np.ones(len(rows), bool))
        return Bounds(*map(np.concatenate, zip(self, held)))

    def nearest(self, theta: Array, root: Array) -> Array | None:
        """Return the point `θ + root @ u` within the bounds that has the shortest u.

        That is the projection of θ in the metric whose inverse is `root @ root.T`; for least
        squares, `root` is R⁻¹. Return None if no point meets the bounds.
        """
        if not len(self.rows):
            return theta
        solution = shortest(self.rows @ root, self.values - self.rows @ theta, self.equal)
        if solution is None:
            return None
        step, binding = solution
        theta = theta + root @ step
        # Rounding must not take a parameter past its own bound, where the curve may not exist.
        for row, value in zip(self.rows[binding], self.values[binding]):
            if np.count_nonzero(row) == 1:
                theta[row != 0] = value / row[row != 0]
        return theta


def shortest(rows: Array, bounds: Array, equal: Array) -> tuple[Array, Array] | None:
    """Find the shortest u with `rows @ u >= bounds`, or with equality where marked.

    Return it and a mask of the rows that bind, or None if there is no such u. The equalities are
    met first. In the space that they leave free, non-negative least squares solves the dual
    problem, and its positive multipliers mark the inequalities that bind.
    """
    from scipy.optimize import nnls  # slow to import

    norms = np.linalg.norm(rows, axis=1)
    norms[norms == 0] = 1.0
    rows = rows / norms[:, None]
    bounds = bounds / norms

    def meet(binding: Array) -> Array:
        """Return the shortest u that meets some of the rows with equality."""
        return np.linalg.lstsq(rows[binding], bounds[binding], rcond=_REPEATED)[0]

    binding = equal.copy()
    step = meet(equal)
    shortfall = (bounds - rows @ step)[~equal]
    if (shortfall > 0).any():
        free = rows[~equal]
        free = free - np.linalg.lstsq(rows[equal].T, free.T, rcond=_REPEATED)[0].T @ rows[equal]
        system = np.vstack([free.T, shortfall / shortfall.max()])
        goal = np.append(np.zeros(len(step)), 1.0)
        multipliers, _ = nnls(system, goal, maxiter=50 * len(free) + 100)
        binding[~equal] = multipliers > 0
        step = meet(binding)
    miss = bounds - rows @ step
    tolerance = _MET * (np.abs(bounds) + np.linalg.norm(step))
    return (step, binding) if (np.where(equal, np.abs(miss), miss) <= tolerance).all() else None


def nearest_in_cone(rows: Array, margins: Array) -> tuple[Array, Array]:
    """Find the shortest u with `margins + rows @ u >= 0`, where `margins` is some `rows @ c`.

    Return it and a mask of the rows that bind. Since u = −c is feasible, this is the projection of
    c on a cone, and it has an answer however nearly parallel the rows are. By Moreau's
    decomposition, u = rowsᵀ·μ for the μ ≥ 0 that minimises ‖rowsᵀ·μ + c‖.
    """
    from scipy.optimize import lsq_linear  # slow to import

    norms = np.linalg.norm(rows, axis=1)
    norms[norms == 0] = 1.0
    span, triangle = np.linalg.qr(rows.T / norms)
    point = np.linalg.lstsq(triangle.T, margins / norms, rcond=_REPEATED)[0]
    size = np.linalg.norm(point) or 1.0
    multipliers = lsq_linear(triangle, -point / size, (0, np.inf), "bvls", tol=1e-15).x
    return span @ (triangle @ multipliers) * size, multipliers > 0
