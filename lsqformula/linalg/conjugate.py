"""Conjugate gradients: a symmetric system solved by products with its matrix alone."""

from collections.abc import Callable

import numpy as np

from lsqformula.linalg.precise import Array

Operator = Callable[[Array], Array]

MOST_STEPS = 20_000
# A singular system is consistent only to rounding, so its error meets a floor and then grows. An
# error within this factor of the goal will do, once the steps run out or it has grown as much.
_FLOOR = 100.0


class NotConverged(ArithmeticError):
    """An iteration did not reach its tolerance. The message says why, as a clause."""


def conjugate_gradients(
    times: Operator, precondition: Operator, side: Array, goal: float, steps: int = MOST_STEPS
) -> Array:
    """An x with `times(x) = side`.

    The matrix is positive semidefinite, and `precondition` is roughly its inverse M⁻¹. The error
    is √(rᵀM⁻¹r) for the residual r, and must fall to `goal`. For normal equations, it estimates
    the norm of the error in the fitted values.
    """
    x, residual = np.zeros_like(side), side.copy()
    direction = precondition(residual)
    squares = least = residual @ direction
    best, near = x, (_FLOOR * goal) ** 2
    for _ in range(steps):
        if least <= goal**2 or (least <= near and squares > _FLOOR**2 * least):
            break
        image = times(direction)
        curvature = direction @ image
        if not curvature > 0:
            break
        x = x + squares / curvature * direction
        residual -= squares / curvature * image
        descent = precondition(residual)
        after = residual @ descent
        direction, squares = descent + after / squares * direction, after
        if squares < least:
            best, least = x, squares
    if not least <= near:
        raise NotConverged("conjugate gradients did not converge")
    return best
