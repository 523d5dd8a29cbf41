"""Bases in which the penalties on curves, surfaces and shrunken effects are all diagonal.

A curve has two penalties, on its slope and on its curvature, and one change of basis makes both
diagonal. A term with several inputs is a tensor product of such margins, and its penalties are
then diagonal too. So choosing their weights is choosing a ridge weight for each column.
"""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from lsqformula.linalg.precise import Array


class Margin(NamedTuple):
    """Combinations of one input's columns, each with a slope penalty of 1."""

    basis: Array  # (columns, combinations)
    curvature: Array  # the curvature penalty of each combination; zero for a straight line

    @classmethod
    def flat(cls, basis: Array) -> "Margin":
        """Combinations that have no curvature, such as levels, or the constant."""
        return cls(basis, np.zeros(basis.shape[1]))

    @classmethod
    def of_curve(cls, slope: Array, bend: Array, totals: Array) -> "Margin":
        """The curves of mean zero, smoothest first, for the penalties ‖slope·θ‖² and ‖bend·θ‖².

        The columns sum to 1 in each row, and to `totals` over the rows.
        """
        _, sizes, directions = np.linalg.svd(slope)
        count = len(totals) - 1  # only the constant has no slope
        basis, curvature = directions[:count].T / sizes[:count], np.zeros(count)
        if len(bend):
            _, sizes, directions = np.linalg.svd(bend @ basis)
            basis, curvature[: len(sizes)] = basis @ directions.T, sizes**2
        return cls((basis - totals @ basis / totals.sum())[:, ::-1], curvature[::-1])


def tensor(margins: Sequence[Margin]) -> Array:
    """All products of the margins' combinations, the first margin varying fastest."""
    return reduce(np.kron, [margin.basis for margin in reversed(margins)])


def patterns(curvatures: Sequence[Array]) -> Array:
    """The diagonal of each penalty on a tensor product: its size, and each margin's curvature.

    A lone curve's straight line has a penalty of its own, so that a steep line does not excuse
    bends around it.
    """
    grids = np.meshgrid(*curvatures[::-1], indexing="ij")
    bends = [grid.ravel() for grid in reversed(grids) if grid.any()]
    size = np.ones(grids[0].size)
    if len(bends) == 1 and sum(len(curvature) > 1 for curvature in curvatures) == 1:
        is_line = bends[0] == 0
        return np.array([part for part in (is_line, ~is_line, *bends) if part.any()], float)
    return np.array([size, *bends])
