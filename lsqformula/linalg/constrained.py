"""Least squares under linear constraints, on the Cholesky factor.

With θ = θ̂ + R⁻¹u the squared error grows by ‖u‖², so the task is the shortest u that meets the
constraints. Lawson and Hanson reduce that to non-negative least squares.
"""

import numpy as np

from lsqformula.linalg.precise import Array


def shortest(rows: Array, bounds: Array, equal: Array) -> tuple[Array, Array] | None:
    """The shortest u with `rows @ u >= bounds`, or equality where marked, and the rows that bind.

    None if there is no such u.
    """
    from scipy.optimize import nnls  # slow to import

    norms = np.linalg.norm(rows, axis=1)
    norms[norms == 0] = 1.0
    rows, bounds = rows / norms[:, None], bounds / norms

    def meet(binding: Array) -> Array:
        return np.linalg.lstsq(rows[binding], bounds[binding], rcond=1e-12)[0]

    binding, step = equal.copy(), meet(equal)
    shortfall = (bounds - rows @ step)[~equal]
    if (shortfall > 0).any():
        free = rows[~equal]
        free = free - np.linalg.lstsq(rows[equal].T, free.T, rcond=1e-12)[0].T @ rows[equal]
        system = np.vstack([free.T, shortfall / shortfall.max()])
        goal = np.append(np.zeros(len(step)), 1.0)
        binding[~equal] = nnls(system, goal, maxiter=50 * len(free) + 100)[0] > 0
        step = meet(binding)
    miss = bounds - rows @ step
    tolerance = 1e-9 * (np.abs(bounds) + np.linalg.norm(step))
    return (step, binding) if (np.where(equal, np.abs(miss), miss) <= tolerance).all() else None
