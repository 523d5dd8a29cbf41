"""Bases in which the penalties on curves, surfaces and shrunken effects are all diagonal.

A curve has two penalties, on its first and on its second derivative. One change of basis makes both
diagonal, in the manner of Demmler and Reinsch (1975). A term with several inputs is a tensor
product of such margins, with a penalty for the curvature along each (Wood, 2006), and those are
then diagonal too. So choosing the smoothing parameters is choosing a ridge weight for each column.
"""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from lsqformula.linalg.precise import Array


class Margin(NamedTuple):
    """A basis for one input's columns, in which the first penalty is the identity."""

    basis: Array  # (columns, basis functions)
    curvature: Array  # the second penalty of each basis function; zero for a straight line

    @classmethod
    def flat(cls, basis: Array) -> "Margin":
        """Make a margin that has no curvature, such as a category's levels or the constant."""
        return cls(basis, np.zeros(basis.shape[1]))

    @classmethod
    def of_curve(cls, first: Array, second: Array, totals: Array) -> "Margin":
        """Diagonalise a spline's penalties ‖first·θ‖² and ‖second·θ‖² at once, by two SVDs.

        The spline's columns must sum to 1 in each row, as B-splines do, and to `totals` over the
        rows. The basis functions have mean zero over the rows, and the smoothest comes first.
        """
        count = len(totals) - 1  # only the constant has no first derivative
        _, singular, directions = np.linalg.svd(first)
        basis = directions[:count].T / singular[:count]
        curvature = np.zeros(count)
        if len(second):
            # A rotation leaves the first penalty as the identity.
            _, singular, directions = np.linalg.svd(second @ basis)
            basis = basis @ directions.T
            curvature[: len(singular)] = singular**2
        centred = basis - totals @ basis / totals.sum()
        return cls(centred[:, ::-1], curvature[::-1])


def tensor(margins: Sequence[Margin]) -> Array:
    """Return the Kronecker product of the margins' bases, the first margin varying fastest."""
    return reduce(np.kron, [margin.basis for margin in reversed(margins)])


def penalty_diagonals(
    curvatures: Sequence[Array], apart: int | None = None, free_lines: bool = False
) -> Array:
    """Return the diagonal of each penalty on a tensor product, as a (penalties, columns) array.

    There is a ridge penalty on all the columns, and a penalty for each margin that has curvature.
    A lone curve's ridge penalty is split between its straight line and the rest, so that a steep
    line does not excuse bends around it. Each basis function of the margin numbered `apart` gets
    its own copy of every penalty, as when each level of a category has a curve of its own.

    With `free_lines` there is no ridge penalty, so a column without curvature has none at all.
    """
    # For each margin, which of its basis functions each column of the product uses.
    places = np.indices([len(curvature) for curvature in curvatures[::-1]])[::-1]
    bends = [margin[used.ravel()] for margin, used in zip(curvatures, places) if margin.any()]
    varying = sum(len(margin) > 1 for i, margin in enumerate(curvatures) if i != apart)
    is_lone_curve = len(bends) == varying == 1
    ridges = [bends[0] == 0, bends[0] > 0] if is_lone_curve else [np.ones(places[0].size)]
    diagonals = np.array(bends if free_lines else [*ridges, *bends], float)
    diagonals = diagonals.reshape(-1, places[0].size)
    if apart is not None:
        levels = places[apart].ravel()
        diagonals = np.concatenate([diagonals * (levels == level) for level in np.unique(levels)])
    return diagonals[diagonals.any(axis=1)]


def tensor_product(factors: Sequence[Array]) -> Array:
    """Return all products of some (columns, rows) arrays, the first varying fastest."""
    return reduce(lambda a, b: (b[:, None] * a).reshape(-1, a.shape[1]), factors)
