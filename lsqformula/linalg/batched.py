"""Many small systems at once, vectorised across systems.

This is elimination on each Gram as it stands. A system that needs more care than that is marked
doubtful, for the main solver.
"""

from typing import NamedTuple

import numpy as np

from lsqformula.linalg.precise import Array
from lsqformula.linalg.solver import ROUNDINGS, UNRESOLVED

# Results are good to about 1e-9 up to this amplification of rounding.
AMPLIFICATION = 2e6


class Solved(NamedTuple):
    """Results with the systems on the last axis. A column that is left out has θ = 0."""

    theta: Array
    ssr: Array
    inverse: Array  # of the Gram, lower triangle only
    kept: Array
    doubtful: Array


def batch_size(width: int) -> int:
    """How many systems of this width to solve together."""
    return max(512, 250_000 // width**2)


@np.errstate(all="ignore")  # overflow ends as NaN, which is doubtful
def solve_many(cross: Array, count: Array, noise: Array) -> Solved:
    """Regress the last column on the others, in order, overwriting `cross`.

    `cross` is (columns, columns, systems), and only its lower triangle is read. `count` bounds
    each system's rank. `noise` is the norm of the rounding in each predictor.
    """
    p = len(cross) - 1
    steps = np.arange(p + 1)
    squares = cross[steps, steps]
    kept = np.empty((p, cross.shape[2]), bool)
    doubtful = np.zeros(cross.shape[2], bool)
    room = count.copy()
    column = np.empty_like(squares)
    # Rows to update at once: few systems cannot pay for a call on each row.
    band = max(1, 30_000 // max(squares.size, 1))
    for j in range(p):
        column[:j], column[j:] = cross[j, :j], cross[j:, j]
        possible = (room > 0) & (squares[j] != 0)
        np.logical_and(possible, column[j] > UNRESOLVED * squares[j], out=kept[j])
        doubtful |= possible ^ kept[j]
        room -= kept[j]
        reciprocal = 1 / column[j]
        if not kept[j].all():
            reciprocal[~kept[j]] = 0
        scaled = column * reciprocal
        for low in range(0, p + 1, band):
            high = low + band
            cross[low:high, :high] -= scaled[low:high, None] * column[:high]
        cross[j, :j], cross[j:, j], cross[j, j] = scaled[:j], scaled[j:], -reciprocal
    inverse = np.negative(cross[:p, :p], out=cross[:p, :p])
    variance, theta = inverse[steps[:p], steps[:p]], cross[p, :p]
    ssr = np.where(room > 0, cross[p, p], 0.0)
    strain = variance * np.maximum(squares[:p], AMPLIFICATION * (8 * ROUNDINGS * noise) ** 2)
    doubtful |= ~(strain.max(axis=0, initial=0.0) <= AMPLIFICATION)
    size = squares[p] + np.einsum("is,is,is->s", theta, theta, squares[:p])
    doubtful |= (room > 0) & ~(ssr * AMPLIFICATION >= size)
    return Solved(theta, ssr, inverse, kept, doubtful)


def unshifted(solved: Solved, shift: Array) -> tuple[Array, Array]:
    """θ and the inverse Gram's diagonal for columns before `shift` was subtracted.

    Column 0 must be the constant wherever a shift is not zero.
    """
    p = len(solved.theta)
    theta, variance = solved.theta.copy(), solved.inverse[np.arange(p), np.arange(p)]
    if p and shift.any():
        theta[0] += shift[p] - (shift[1:p] * theta[1:]).sum(axis=0)
        for i in range(1, p):
            row = solved.inverse[i]
            across = (row[1:i] * shift[1:i]).sum(axis=0) - row[0]
            variance[0] += shift[i] * (2 * across + row[i] * shift[i])
    return theta, variance
