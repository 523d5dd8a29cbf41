"""Absorbing categories: solving for their fixed effects without giving them columns.

For one category, let the diagonal matrix D hold the weights of its L levels, and S the sums of the
other columns by level. Taking each level's mean out of those columns turns their cross-products
XᵀWX into XᵀWX − SᵀD⁻¹S. The effects and their standard errors follow from the means D⁻¹S, so no L ×
L matrix is ever formed. That is the within transformation, which the Frisch-Waugh-Lovell theorem
justifies. For several categories D is sparse, not diagonal, and `Crossed` solves with it.

A `Block` holds some rows of the matrix [1 X y], with each row's level numbers in `levels`. A
`residual` is the linear function of a row that gives y − xᵀθ − effect. Its `matrix` holds −θ and 1,
and its `offsets` hold the effects.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from lsqformula.errors import UnavailableError, check_limit
from lsqformula.linalg.block import Block, Combination
from lsqformula.linalg.crossed import Crossed
from lsqformula.linalg.precise import Array
from lsqformula.parallel import cached_property

# A ridge weight that holds a coefficient at zero, and whose products stay within float64.
HEAVIEST = 1e200
# Leverages need a dense inverse for the levels outside the largest effect.
_LEVERAGE_LEVELS = 2_000
# Along the null vector, a row that is determined measures about 1e-10, and any other about 0.1.
_OFF_NULL = 1e-6


@dataclass(frozen=True)
class Absorber:
    """One absorbed category, which is fully described by the total weight of each level."""

    weights: Array  # (levels,): Σw of each level, plus its ridge weight if it has one

    @property
    def rank(self) -> int:
        """The number of levels that have rows, and are not held at zero."""
        return int(np.count_nonzero((self.weights > 0) & (self.weights < HEAVIEST)))

    def effects(self, sums: Array) -> Array:
        """Return the level means D⁻¹S of some columns, from their (levels, columns) sums S."""
        return sums / np.where(self.weights > 0, self.weights, 1.0)[:, None]

    def project(self, cross: Array, sums: Array) -> Array:
        """Subtract SᵀD⁻¹S from some columns' cross-products in place, and return their means D⁻¹S.

        `cross` is (columns, columns). `sums` is S, which like the result is (levels, columns).
        """
        effects = self.effects(sums)
        cross -= sums.T @ effects
        return effects

    def leverage(self, block: Block) -> Array:
        """Return what its level's mean adds to the leverage of each row, at unit weight."""
        return 1 / self.weights[block.levels]

    def knows(self, block: Block) -> Array:
        """Return a mask of the rows whose levels all had rows in the fit."""
        return np.atleast_2d(self.weights[block.levels]).min(axis=0) > 0

    def normalised(self, residual: Combination) -> Combination:
        """Return an equivalent residual whose effects are in the form that is reported.

        The effects of one category are unique, so there is nothing to change.
        """
        return residual

    def detached(self) -> Self:
        """Return the absorber with only what a prediction needs, which here is all of it."""
        return self


@dataclass(frozen=True)
class CrossedAbsorber(Absorber):
    """Two or more absorbed categories, whose levels are numbered in one range.

    Their effects are not unique: a constant can move from one category to another, and further
    shifts are possible if the levels fall into groups that no row connects. A null vector is such a
    shift, which changes no fitted value.
    """

    count: int  # of categories
    solver: Crossed | None = None  # None in a saved model, since it holds each row's levels
    kept_null: Array | None = None  # `null`, once the solver is gone

    @property
    def rank(self) -> int:
        """The number of levels, less one for each category after the first, as in R's fixest."""
        return super().rank - (self.count - 1)

    @cached_property
    def null(self) -> Array:
        """A random null vector, with an entry for each level.

        Its sum over a new row's levels is zero only if the fit determines that row's prediction.
        """
        return self._solver("A prediction").null() if self.kept_null is None else self.kept_null

    def _solver(self, what: str) -> Crossed:
        """Return the solver, or raise an error that names the result (`what`) that needs it."""
        if self.solver is None:
            raise UnavailableError(
                f"{what} needs the rows that join the absorbed effects, which a saved model does "
                "not hold. Fit the model again."
            )
        return self.solver

    def project(self, cross: Array, sums: Array) -> Array:
        """Subtract SᵀA from `cross` in place, and return the effects A, which solve D·A = S."""
        effects, products = self._solver("Solving").solve(sums, np.sqrt(cross.diagonal()))
        cross -= products
        return effects

    def leverage(self, block: Block) -> Array:
        """Return what the effects add to each row's leverage, at unit weight."""
        solver = self._solver("An interval")
        what = (
            "HC2, HC3, influence() and intervals need leverages, and so an inverse over the {} "
            "levels outside the largest effect"
        )
        remedy = "For standard errors use HC1 or cluster=; for the rest, absorb coarser effects."
        check_limit(len(solver.schur), _LEVERAGE_LEVELS, what, remedy)
        assert block.levels is not None
        return solver.leverage(block.levels)

    def knows(self, block: Block) -> Array:
        """Return a mask of the rows whose levels' sum the fit determines, by the null vector."""
        return super().knows(block) & (np.abs(self.null[block.levels].sum(axis=0)) <= _OFF_NULL)

    def normalised(self, residual: Combination) -> Combination:
        """Return an equivalent residual, with the one choice of effects that is reported."""
        assert residual.offsets is not None
        effects = self._solver("Solving").normalise(residual.offsets[:, 0])
        return Combination(residual.matrix, effects[:, None])

    def detached(self) -> Self:
        """Return a copy that keeps the null vector in place of the solver and its rows."""
        return replace(self, solver=None, kept_null=self.null)


class LevelWeights(NamedTuple):
    """Weighted sums of the absorbed levels' effects, one for each cell of a table of means.

    The (cells, levels) matrix of weights is held as the product `shares @ mixtures`. A mixture is
    one weighted average of levels. Most cells share the same one, which is then held once, and
    cancels exactly in a difference between two cells.
    """

    shares: sparse.csr_array  # (cells, mixtures), by rows
    mixtures: sparse.csr_array  # (mixtures, levels)

    @classmethod
    def of_matrix(cls, weights: sparse.csr_array) -> "LevelWeights":
        """Wrap a sparse (cells, levels) matrix of weights."""
        return cls(sparse.eye_array(weights.shape[0], format="csr"), weights)

    @classmethod
    def one_each(cls, levels: Array, count: int) -> "LevelWeights":
        """Make the weights for cells that each lie in one of `count` levels."""
        entries = np.ones(len(levels)), levels, np.arange(len(levels) + 1)
        return cls.of_matrix(sparse.csr_array(entries, (len(levels), count)))

    def of(self, values: Array) -> Array:
        """Return each cell's weighted sum of `values`, which has a row for each level."""
        return self.shares @ (self.mixtures @ values)

    def variances(self, variances: Array) -> Array:
        """Return the variance of each cell's weighted sum of independent values of the levels."""
        if np.diff(self.shares.indptr).max(initial=0) <= 1:  # no cell has two mixtures
            return self.shares.power(2) @ (self.mixtures.power(2) @ variances)
        mixture_covariance = self.mixtures.multiply(variances) @ self.mixtures.T
        return (self.shares @ mixture_covariance).multiply(self.shares).sum(axis=1)

    @property
    def most(self) -> int:
        """The largest number of levels that one cell involves."""
        return int(((self.shares != 0) @ (self.mixtures != 0).sum(axis=1)).max())
