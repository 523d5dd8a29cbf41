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


def patterns(curvatures: Sequence[Array], apart: int | None = None) -> Array:
    """The diagonal of each penalty on a tensor product: its size, and each margin's curvature.

    Each combination of the margin `apart` gets penalties of its own. So does a lone curve's
    straight line, so that a steep line does not excuse bends around it.
    """
    places = np.indices([len(curvature) for curvature in curvatures[::-1]])[::-1]
    bends = [each[at.ravel()] for each, at in zip(curvatures, places) if each.any()]
    others = sum(len(each) > 1 for i, each in enumerate(curvatures) if i != apart)
    sizes = (
        [bends[0] == 0, bends[0] > 0] if len(bends) == others == 1 else [np.ones(places[0].size)]
    )
    found = np.array([*sizes, *bends], float)
    if apart is not None:
        at = places[apart].ravel()
        found = np.concatenate([found * (at == level) for level in range(at.max() + 1)])
    return found[found.any(axis=1)]
