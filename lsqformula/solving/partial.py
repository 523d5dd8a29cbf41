"""Partialling out: what is left of some columns after least squares on others.

By the Frisch-Waugh-Lovell theorem, a penalty need only see those remainders, and the free columns'
coefficients follow from them. The free columns are solved first, by the main solver and with any
effects absorbed, so they keep their usual accuracy and their usual test of rank.

The free columns are those without a penalty, and the further ones are those to be partialled. A
regression holds combinations of the block columns, which are those of [1 X y]. Its `residual` gives
y − Xθ, and its `root` gives an orthonormal basis of the span of X. An absorbed category has no
columns: its level means, called effects, are subtracted from the others.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import sparse

from lsqformula.linalg.block import Combination
from lsqformula.linalg.precise import Array
from lsqformula.linalg.solve import Regression
from lsqformula.solving.problem import Problem

_DENSE_SHARE = 0.05  # with more entries than this, BLAS multiplies faster than a sparse kernel


@dataclass(frozen=True, eq=False)
class Partialled:
    """The products of q further columns, beside the regression of the response on the free ones.

    All but `squares` are of the columns less their absorbed effects, if `free` absorbs any.
    """

    free: Regression
    basis: sparse.csc_array | Array  # (block columns, q): the further columns, as combinations
    squares: Array  # (q,) each one's sum of squares, before anything is taken out
    cross: Array  # (q, q) with each other
    along: Array  # (q, rank) with the orthonormal basis of the free columns
    target: Array  # (q,) with the residual of the free columns
    effects: Array | None  # (levels, q) each one's absorbed effects

    @classmethod
    def of(cls, problem: Problem, free: Regression, basis: sparse.csc_array) -> Self:
        """Compute the products from a problem's Gram, which is its columns' cross-products.

        `free` is the regression on the free columns, and `basis` defines the further ones.
        """
        size = problem.shape.columns
        if basis.nnz > _DENSE_SHARE * size * basis.shape[1]:
            basis = basis.toarray()
        with_columns = basis.T @ problem.gram.cross[0, :size, :size]
        cross = basis.T @ with_columns.T
        squares = cross.diagonal().copy()
        free_and_residual = free.root.beside(free.residual)
        products = with_columns @ free_and_residual.matrix
        effects = None
        if free.absorber is not None:
            level_sums = problem.gram.sums[0, :, :size] @ basis
            products -= level_sums.T @ free_and_residual.offsets
            effects = free.absorber.project(cross, level_sums)
        return cls(free, basis, squares, cross, products[:, :-1], products[:, -1], effects)

    @property
    def remainder_squares(self) -> Array:
        """Each further column's sum of squares after the free columns and the effects."""
        return self.cross.diagonal() - (self.along**2).sum(axis=1)

    def take(self, kept: Array) -> "Partialled":
        """Return the products of some of the further columns."""
        return Partialled(
            self.free,
            self.basis[:, kept],
            self.squares[kept],
            self.cross[np.ix_(kept, kept)],
            self.along[kept],
            self.target[kept],
            None if self.effects is None else self.effects[:, kept],
        )

    def combination(self, on_free: Array, on_further: Array) -> Combination:
        """Return weighted sums of the free basis and the further columns, in the block columns.

        `on_free` is (rank, sums) and `on_further` is (q, sums).
        """
        offsets = None if self.effects is None else self.effects @ on_further
        return Combination(self.basis @ on_further, offsets) - self.free.root.mixed(-on_free)
