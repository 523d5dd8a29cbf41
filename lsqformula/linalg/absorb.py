"""Solving for a category's effects without giving it columns.

Let D hold the weights of its L levels, and S the sums of the other columns by level. Taking each
level's mean out of those columns turns their Gram XᵀWX into XᵀWX - SᵀD⁻¹S. The effects and their
standard errors follow from the means D⁻¹S, so no L × L matrix is ever formed.
"""

from dataclasses import dataclass

import numpy as np

from lsqformula.linalg.block import Block
from lsqformula.linalg.precise import Array


@dataclass(frozen=True)
class Absorber:
    """The absorbed category: its rank, its projection, its effects and its leverage."""

    weights: Array  # Σw of each level, plus its ridge weight if it has one

    @property
    def rank(self) -> int:
        """The number of levels that have rows."""
        return int(np.count_nonzero(self.weights))

    def effects(self, sums: Array) -> Array:
        """The regression of some columns on the levels, from their sums by level: D⁻¹S."""
        return sums / np.where(self.weights > 0, self.weights, 1.0)[:, None]

    def project(self, cross: Array, sums: Array) -> Array:
        """Take the effects out of some columns' cross-products, in place, and return them."""
        effects = self.effects(sums)
        cross -= sums.T @ effects
        return effects

    def leverage(self, block: Block) -> Array:
        """What its level's mean adds to the leverage of each row, at unit weight."""
        return 1 / self.weights[block.levels]

    def knows(self, block: Block) -> Array:
        """Whether each row's level had rows in the fit."""
        return self.weights[block.levels] > 0
