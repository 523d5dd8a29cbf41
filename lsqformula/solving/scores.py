"""Scores, which are each row's pull on the estimate, and the sums of their products."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from lsqformula.formula.evaluate import Batch
from lsqformula.linalg import products
from lsqformula.linalg.block import Block
from lsqformula.linalg.precise import Array
from lsqformula.solving.covariance import Meat
from lsqformula.solving.estimate import Estimate

Pairs = Iterator[tuple[Block, Batch]]


class Scores(NamedTuple):
    """Each row's pull on the coordinates; and, where they exist, on its own level's mean."""

    inner: Array  # (coordinates, rows)
    own: Any = None  # on the mean of its level
    levels: Any = None
    series: Any = None  # of a panel
    steps: Any = None  # of the clock, if the rows have times

    def cut(self, rows: Any) -> "Scores":
        return Scores._make(None if part is None else part[..., rows] for part in self)

    def then(self, other: "Scores") -> "Scores":
        pairs = zip(self, other)
        return Scores._make(None if a is None else np.concatenate([a, b], -1) for a, b in pairs)

    @property
    def size(self) -> int:
        return self.inner.shape[1]


def scores_of(
    estimate: Estimate, block: Block, pull: Array | None = None, coordinates: Array | None = None
) -> Scores:
    """A block's scores. `pull` stands in for its residuals, and `coordinates` are overwritten."""
    regression = estimate.regression
    if coordinates is None:
        coordinates = regression.coordinates(block)
    if pull is None:
        pull = regression.residuals(block)[0]
    pull = pull if block.weights is None else pull * block.weights
    inner = np.multiply(coordinates, pull, out=coordinates)
    if regression.absorber is None or estimate.design.effects:
        return Scores(inner)
    own = pull * regression.absorber.leverage(block)
    if estimate.baseline is not None:
        inner = np.vstack([inner, own * (block.levels == estimate.baseline)])
    return Scores(inner, own, block.levels)


def reported_levels(estimate: Estimate) -> int:
    """The absorbed levels that have standard errors: those of C(g), not those after a bar."""
    return 0 if estimate.design.effects else estimate.design.absorbed_levels


class MeatSum:
    """A meat being added up in place, since a million levels make it large."""

    def __init__(self, estimate: Estimate) -> None:
        width, absorbed = estimate.coordinates, reported_levels(estimate)
        self.inner = np.zeros((width, width))
        self.across, self.levels = np.zeros((width, absorbed)), np.zeros(absorbed)

    def add(self, a: Scores, b: Scores, weight: float = 1.0) -> None:
        """Add the products of matching rows of a and b, made symmetric."""
        cross = products.cross(a.inner) if a is b else a.inner @ b.inner.T
        self.inner += weight / 2 * (cross + cross.T)
        if a.own is None or b.own is None:
            return
        for first, second in ((a, b), (b, a))[: 1 if a is b else 2]:
            for total, row in zip(self.across, second.inner):
                np.add.at(total, first.levels, row * first.own * (weight if a is b else weight / 2))
        np.add.at(self.levels, a.levels, weight * a.own * b.own * (a.levels == b.levels))

    @property
    def meat(self) -> Meat:
        if not len(self.levels):
            return Meat(self.inner)
        return Meat(self.inner, self.across.T, self.levels)
