"""Fits under losses other than squares. Each takes a matrix with a row for each observation."""

from typing import Any

import numpy as np

from lsqformula.errors import LsqError, require
from lsqformula.linalg.precise import Array


def _program(cost: Array, **constraints: Any) -> Any:
    from scipy.optimize import linprog  # slow to import

    result = linprog(cost, method="highs-ipm", **constraints)
    if not result.success:
        raise LsqError(f"The linear program was not solved: {result.message} Rescale the columns.")
    return result


def least_absolute(matrix: Array, target: Array, weights: Array) -> Array:
    """Minimise Σ w·|r|, through the dual, which has a constraint per column instead of per row.

    Targets are clipped at ±1: a row beyond that counts by its sign alone.
    """
    bounds = np.column_stack([-weights, weights]) / weights.mean()
    cost = -target.clip(-1, 1)
    result = _program(cost, A_eq=matrix.T, b_eq=np.zeros(matrix.shape[1]), bounds=bounds)
    return -result.eqlin.marginals


def least_maximum(matrix: Array, target: Array, _: Array) -> Array:
    """Minimise max |r|, on a growing set of the worst rows."""
    width = matrix.shape[1]
    active, errors = np.zeros(len(target), bool), np.abs(target)
    while True:
        active[np.argsort(np.where(active, -1.0, errors))[-(200 + 10 * width) :]] = True
        rows, ones = matrix[active], np.ones((active.sum(), 1))
        sides = np.block([[rows, -ones], [-rows, -ones]])
        limits = np.concatenate([target[active], -target[active]])
        result = _program(np.eye(width + 1)[-1], A_ub=sides, b_ub=limits, bounds=(None, None))
        theta: Array = result.x[:-1]
        errors = np.abs(target - matrix @ theta)
        if errors[active].max() >= errors.max():
            return theta


SOLVERS = {"absolute": least_absolute, "max": least_maximum}


def support_vectors(
    matrix: Array, target: Array, weights: Array, epsilon: float, cost: float
) -> tuple[Array, float]:
    """Slopes and free intercept minimising ‖θ‖²/2 + C·Σ w·max(|r| - ε, 0)."""
    means, middle = matrix.mean(axis=0), np.median(target)
    spread = np.abs(target - middle)
    tolerance = 1e-7 * (np.median(spread[spread > 0]) if spread.any() else 1.0)
    machine = require("sklearn.svm", "sklearn").SVR(
        kernel="linear", C=cost, epsilon=epsilon, tol=tolerance, max_iter=20_000_000
    )
    machine.fit(matrix - means, target - middle, sample_weight=weights)
    if machine.fit_status_:
        raise LsqError(
            "Support vector regression did not converge. Wrap large columns in scale(), or lower C."
        )
    return machine.coef_[0], float(machine.intercept_[0] + middle - means @ machine.coef_[0])
