"""The null space of a smooth's penalty: the straight lines that `s` leaves unpenalised.

They are columns of the penalised basis whose penalty is zero. Unlike penalised columns they must
be linearly independent, and each costs a residual degree of freedom, as an ordinary column does.

A *piece* is a run of a term's columns, and a *part* is those combinations of them in which a given
set of its inputs varies. *Ordinary* terms have no penalty. `Partialled` holds the penalised
columns' cross-products (`cross`), and their products with the ordinary terms' orthonormal basis
(`along`).
"""

import numpy as np

from lsqformula.errors import DataError, FormulaError
from lsqformula.formula.coding import Piece
from lsqformula.formula.terms import smooths
from lsqformula.linalg.precise import Array
from lsqformula.linalg.solve import UNRESOLVED
from lsqformula.solving.partial import Partialled
from lsqformula.solving.problem import Problem


def are_free(piece: Piece, varies: bool, departs: bool) -> bool:
    """Tell whether the columns without curvature are unpenalised, in one part of a piece.

    The part `varies` if it holds a curve and not just the curves' constants, and it `departs` if
    another term has that curve for all the levels together. Shrunken levels keep a penalty on their
    constants, on their departures and in `s(x):shrink(g)`, where those are random effects.
    """
    curves = smooths.curves_in(piece)
    if not curves or smooths.is_cautious(piece):
        return False
    shrunk = sum(coding.shrunk for coding in piece.codings)
    by_level = any(map(smooths.has_own_ranges, piece.codings))
    return not shrunk or (shrunk == 1 and by_level and varies and not departs)


def independent(problem: Problem, partialled: Partialled, free: Array, pieces: Array) -> Array:
    """Return a mask of the `free` columns that neither ordinary terms nor earlier ones span.

    `pieces` holds the number of each column's piece. This is a Cholesky factorisation of what the
    ordinary terms leave of those columns, which skips each pivot that is only rounding.
    """
    along = partialled.along[free]
    remainders = partialled.cross[np.ix_(free, free)] - along @ along.T
    # Centring can cancel a column entirely, so its size is taken from the B-splines that it sums.
    basis = partialled.basis[:, free]
    sizes = (basis**2).T @ problem.gram.cross[0].diagonal()[: basis.shape[0]]
    lower = np.zeros_like(remainders)
    for i, size in enumerate(sizes):
        column = remainders[i:, i] - lower[i:, :i] @ lower[i, :i]
        if column[0] > UNRESOLVED * size:
            lower[i:, i] = column / np.sqrt(column[0])
    kept = lower.diagonal() > 0
    varies = partialled.squares[free] > UNRESOLVED * sizes
    for number in np.setdiff1d(pieces[free][varies], pieces[free][kept]):
        _refuse_monotone(problem.design.pieces[number])
    if kept.any() and problem.gram.count[0] <= partialled.free.rank + kept.sum():
        raise DataError(
            "The ordinary terms and the straight lines of s() fit every row, which leaves nothing "
            "to choose a smoothness by. Use fewer terms, or ss(), whose line is shrunk."
        )
    return kept


def _refuse_monotone(piece: Piece) -> None:
    """Refuse a monotone curve whose straight line belongs to other terms, out of its control."""
    if any(curve.direction for curve in smooths.curves_in(piece)):
        raise FormulaError(
            f"The other terms already hold the straight line of {piece.term}, so its direction is "
            "not determined. Remove the term that repeats its input."
        )
