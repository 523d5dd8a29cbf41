"""Many small systems at once: Cholesky, vectorised across systems.

Each Gram is factored as it stands. A system that needs more care than that is marked doubtful,
for the main solver.
"""

from typing import NamedTuple

import numpy as np

from lsqformula.linalg.precise import Array
from lsqformula.linalg.solve import ROUNDINGS, UNRESOLVED, Regression

# Results are good to about 1e-9 up to this amplification of rounding.
AMPLIFICATION = 2e6


class Relation(NamedTuple):
    """For the systems that leave out a column, a combination that is zero on their rows."""

    column: int
    systems: Array
    weights: Array  # (columns up to this one, systems)


class Solved(NamedTuple):
    """Results with the systems on the last axis. A column that is left out has θ = 0."""

    theta: Array
    ssr: Array
    root: Array  # (rank, columns, systems): its Gram is the inverse of the system's
    variance: Array  # that inverse's diagonal
    kept: Array
    doubtful: Array
    relations: list[Relation]

    @classmethod
    def of(cls, solution: Regression) -> "Solved":
        """A batch of one, from the main solver."""
        theta, root = -solution.residual.matrix[:-1], solution.root.matrix[:-1].T[:, :, None]
        kept = np.isin(np.arange(len(theta)), solution.kept)[:, None]
        only, null = np.zeros(1, np.intp), solution.null.matrix[:-1].T[:, :, None]
        relations = [Relation(j, only, weights) for j, weights in zip(solution.aliased, null)]
        return cls(theta, solution.ssr, root, (root**2).sum(axis=0), kept, only > 0, relations)


def batch_size(width: int) -> int:
    """How many systems of this width to solve together."""
    return max(512, 400_000 // width**2)


@np.errstate(all="ignore")  # overflow ends as NaN, which is doubtful
def solve_many(
    cross: Array, count: Array, relative: float, absolute: Array, counted: int = 0
) -> Solved:
    """Regress the last column on the others, in order, overwriting `cross` with its factor.

    `cross` is (columns, columns, systems), and only its lower triangle is read. `count` bounds
    each system's rank. In every system, the norm of a predictor's rounding is at most its entry
    of `absolute`, plus `relative` times its own norm. The first `counted` columns hold counts, so
    their rank is never in doubt.
    """
    p, systems = len(cross) - 1, cross.shape[2]
    squares = np.einsum("iis->is", cross).copy()
    floors = UNRESOLVED * squares[:p]
    kept, doubtful = np.empty((p, systems), bool), np.zeros(systems, bool)
    inverse, room = np.zeros((p + 1, p, systems)), count.astype(np.int32)
    band, relations = max(1, 8_192 // max(systems, 1)), []
    for j in range(p + 1):
        row, column = cross[j, :j], cross[j:, j]
        if j:
            column -= np.einsum("iks,ks->is", cross[j:, :j], row)
            for low in range(0, j, band):  # the inverse is triangular
                part = slice(low, min(low + band, j))
                np.einsum("kis,ks->is", inverse[low:j, part], row[low:], out=inverse[j, part])
        if j < p:
            possible = (room > 0) & (squares[j] != 0)
            np.logical_and(possible, column[0] > floors[j], out=kept[j])
            if len(lacking := np.flatnonzero(~kept[j])):
                doubtful[lacking] |= possible[lacking] & (j >= counted)
                weights = -inverse[j, : j + 1][:, lacking]
                weights[j] = 1.0
                relations.append(Relation(j, lacking, weights))
            room -= kept[j]
            reciprocal = np.divide(1.0, np.sqrt(column[0]), out=inverse[j, j], where=kept[j])
            column[1:] *= reciprocal
            inverse[j, :j] *= -reciprocal
    root, theta, ssr = inverse[:p], inverse[p], cross[p, p] * (room > 0)
    variance = np.einsum("kis,kis->is", root, root)
    margin = 2 * AMPLIFICATION * (8 * ROUNDINGS) ** 2
    strain = np.einsum("is,is->s", variance, squares[:p]) * (1 + margin * relative**2)
    strain += (margin * absolute**2) @ variance
    size = squares[p] + np.einsum("is,is->s", theta * theta, squares[:p])
    doubtful |= ~(strain <= AMPLIFICATION) | ((room > 0) & ~(ssr * AMPLIFICATION >= size))
    return Solved(theta, np.abs(ssr), root, variance, kept, doubtful, relations)


def unshift(solved: Solved, shift: Array) -> None:
    """Make θ and the variances those of the columns before `shift` was subtracted.

    Column 0 must be the constant, unless the shift is zero.
    """
    theta, root = solved.theta, solved.root
    if len(theta):
        theta[0] += shift[-1] - np.einsum("is,is->s", shift[1:-1], theta[1:])
        constant = root[:, 0] - np.einsum("kis,is->ks", root[:, 1:], shift[1:-1])
        np.einsum("ks,ks->s", constant, constant, out=solved.variance[0])
