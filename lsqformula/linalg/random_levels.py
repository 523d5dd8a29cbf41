"""Elimination of random effects that have no columns, in time linear in their levels.

Let Z hold their columns and Λ their penalty. The levels of one grouping factor share no row, so
D = ZᵀWZ + Λ has one small block for each, and those are factored all at once. If that factor is
nested in another, eliminating it leaves the outer factor's blocks apart too. The result is a sparse
K with KᵀK = D⁻¹: the inverse of D's Cholesky factor.

A factor with q variables and L levels numbers its effects variable by variable, so an array of
blocks has the axes (q, q, L).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from lsqformula.linalg.absorb import Absorber
from lsqformula.linalg.block import Block, level_entries, sparse_rows
from lsqformula.linalg.precise import Array
from lsqformula.parallel import cached_property


class RandomLevels(NamedTuple):
    """The cross-products of the absorbed random effects, innermost factor first."""

    blocks: tuple[Array, ...]  # ZᵀWZ within each level
    links: tuple[sparse.csr_array, ...]  # for each outer factor, ZᵀWZ of all inner effects by its
    sums: Array | sparse.csr_array  # ZᵀW[X y]


class Eliminated:
    """D⁻¹ = KᵀK at some penalty, which is diagonal once each factor's variables are mixed.

    `axes` has that mixing matrix A for each factor, and `weights` the diagonal. `inverse` is K for
    the columns ZA, and `whitened` is K·(ZA)ᵀW[X y], whose cross-products are what the effects
    explain of those of [X y].
    """

    def __init__(
        self, levels: RandomLevels, axes: Sequence[Array], weights: Sequence[Array]
    ) -> None:
        """Factor D one grouping factor at a time, innermost first, by block Cholesky.

        An outer factor's blocks first lose what the inner effects explain of them.
        """
        self.log_determinant = 0.0  # log |D| − log |Λ|
        self._blocks: list[Array] = []  # of K's diagonal
        self._below: list[sparse.csr_array] = []  # each outer factor's rows of K, left of those
        on_data = self.inverse = sparse.csr_array((0, 0))  # K·Aᵀ, which applies to Z itself
        for blocks, link, mixing, ridge in zip(levels.blocks, (None, *levels.links), axes, weights):
            if link is not None:
                carried = on_data @ link
                blocks = blocks - _level_grams(carried, len(blocks))
            mixed = np.tensordot(mixing.T, mixing.T @ blocks, 1)
            factored = _inverse_cholesky(mixed, ridge)
            pivots = np.einsum("iil->il", factored)
            self.log_determinant -= 2 * np.log(pivots * np.sqrt(ridge)[:, None]).sum()
            self._blocks.append(factored)
            inverse, unmixed = block_diagonal(factored), block_diagonal(mixing @ factored)
            if link is not None:
                back = -unmixed @ carried.T
                self._below.append(back @ self.inverse)
                inverse = _stacked(self.inverse, self._below[-1], inverse)
                unmixed = _stacked(on_data, back @ on_data, unmixed)
            self.inverse, on_data = inverse, unmixed
        self.whitened = on_data @ levels.sums

    @property
    def explained(self) -> Array:
        """What the effects take from the cross-products of [X y]."""
        return _dense(self.whitened.T @ self.whitened)

    @cached_property
    def effects(self) -> Array | sparse.csr_array:
        """The regression of each column of [X y] on the effects, under their penalty."""
        coefficients = self.inverse.T @ self.whitened
        return coefficients.tocsr() if sparse.issparse(coefficients) else coefficients

    def covariances(self, of_columns: Array) -> list[Array]:
        """Return, for each factor, the sum over its levels of their effects' covariance matrices.

        That is a block of D⁻¹, and what the effects inherit from the coefficients of [X y], whose
        covariance is `of_columns`.
        """
        by_factor = []
        start = 0
        for number, factored in enumerate(self._blocks):
            width, _, count = factored.shape
            total = (factored @ factored.mT).sum(axis=0)
            for rows in self._below[number:]:
                total += _level_grams(rows[:, start : start + width * count], width).sum(axis=2)
            parts = [
                self.effects[start + i * count : start + (i + 1) * count] for i in range(width)
            ]
            for i, j in zip(*np.tril_indices(width)):
                total[i, j] += np.einsum("ij,ij", _dense(parts[i].T @ parts[j]), of_columns)
                total[j, i] = total[i, j]
            by_factor.append(total)
            start += width * count
        return by_factor


def _dense(matrix: Array | sparse.sparray) -> Array:
    return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()


def _inverse_cholesky(blocks: Array, ridge: Array) -> Array:
    """Return, for each level, the lower triangular K with KᵀK = (block + diag(ridge))⁻¹.

    `blocks` and the result are (q, q, L), and `ridge` is (q,). Each step adds one row of K for all
    the levels at once.
    """
    inverse = np.zeros_like(blocks)
    for i, weight in enumerate(ridge):
        earlier = inverse[:i, :i]
        along = np.einsum("jkl,kl->jl", earlier, blocks[i, :i])
        remainder = blocks[i, i] - np.einsum("jl,jl->l", along, along)
        inverse[i, i] = 1 / np.sqrt(np.maximum(remainder, 0.0) + weight)
        inverse[i, :i] = -np.einsum("jl,jkl->kl", along, earlier) * inverse[i, i]
    return inverse


def block_diagonal(blocks: Array) -> sparse.csr_array:
    """Return the sparse matrix, over one factor's effects, that has a block for each level."""
    width, _, count = blocks.shape
    size = width * count
    values = np.stack(list(blocks.transpose(1, 0, 2)), axis=2)
    return sparse.csr_array((values.ravel(), *_block_structure(width, count)), (size, size))


@lru_cache(maxsize=2)
def _block_structure(width: int, count: int) -> tuple[Array, Array]:
    """Return the columns and the rows' starts of such a matrix, which every trial shares."""
    columns = np.arange(width * count, dtype=np.int32).reshape(width, count).T.ravel()
    return np.tile(columns, width), np.arange(0, width**2 * count + 1, width, dtype=np.int32)


def _level_grams(matrix: sparse.csr_array, width: int) -> Array:
    """Return each level's block of MᵀM, where M has a column for each of one factor's effects."""
    count = matrix.shape[1] // width
    parts = [matrix[:, i * count : (i + 1) * count] for i in range(width)]
    return np.array([[(a * b).sum(axis=0) for b in parts] for a in parts])


def _stacked(
    corner: sparse.csr_array, below: sparse.csr_array, last: sparse.csr_array
) -> sparse.csr_array:
    """Return the block lower triangular matrix [[corner, 0], [below, last]]."""
    return sparse.block_array([[corner, None], [below, last]], format="csr")


@dataclass(frozen=True)
class RandomAbsorber(Absorber):
    """Absorbed random slopes or nested groups, whose effects are correlated given the rest.

    `weights` is 1 / diag(D⁻¹). The other fields are Kᵀ in compressed rows, so that it can be saved.
    """

    values: Array
    columns: Array
    starts: Array

    @classmethod
    def of(cls, root: sparse.csr_array) -> Self:
        """Wrap Kᵀ."""
        return cls(1 / (root * root).sum(axis=1), root.data, root.indices, root.indptr)

    @cached_property
    def root(self) -> sparse.csr_array:
        return sparse.csr_array((self.values, self.columns, self.starts), (len(self.weights),) * 2)

    def leverage(self, block: Block) -> Array:
        """Return zᵀD⁻¹z for the variables z of each of some rows of data."""
        rows = sparse_rows(level_entries(block), len(self.weights)) @ self.root
        return (rows * rows).sum(axis=1)
