"""The Gram matrix ZᵀWZ of the columns Z = [1 X y], accumulated block by block.

Its size does not depend on the number of rows, and it is all that least squares needs. A block is
a run of rows of Z, as arrays, and a pass goes once over all the blocks. One pass can give a Gram
for each key, which is a row's fold or group. An absorbed category has no columns in Z: the Gram
holds each column's sum at each of its levels instead.

Columns arrive shifted by one origin for all rows, so Grams merge by addition. They are never
subtracted: one outlier would ruin the difference.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from lsqformula.linalg import products
from lsqformula.linalg.block import Block, Combination, Matrix, Shape
from lsqformula.linalg.precise import Array

# How much a result may amplify the Gram's rounding before the rows are consulted again.
AMPLIFICATION = 1e5
# A block is as large as this allows, since each NumPy call hands the interpreter lock over.
_FEWEST_CELLS, _MOST_CELLS = 300_000, 1_200_000
# Rows are sorted by key into a second block, which is quick while a column and both blocks stay
# in cache.
_SORTED_ROWS, _SORTED_CELLS = 60_000, 700_000
# From this width one threaded BLAS call beats a thread for each block.
WIDE = 1_500


class Basis(NamedTuple):
    """Reorthogonalised columns, which a Gram holds after the matrix's own.

    A column that is nearly a combination of earlier ones loses its digits in the Gram. `solve`
    then asks for what remains of it after those, which spans the same space with them and is well
    conditioned.
    """

    replaces: Array  # the column that each one is the remainder of
    columns: Combination  # each one, as a combination of the matrix's own columns


@dataclass(frozen=True)
class Gram:
    """Row counts, weighted cross-products and weighted sums by absorbed level, for each key."""

    count: Array  # (keys,)
    cross: Array  # (keys, columns, columns)
    sums: Array  # (keys, levels, columns)
    basis: Basis | None = None

    def merge(self, other: "Gram") -> "Gram":
        """Return the Gram of the rows of both."""
        return Gram(
            self.count + other.count, self.cross + other.cross, self.sums + other.sums, self.basis
        )

    def over(self, chosen: Array | None = None) -> "Gram":
        """Sum the keys in a mask, or all keys, into a Gram of one key."""
        keys = len(self.count)
        if keys == 1:
            return self
        # Multiplying by the mask sums the keys without first copying the chosen ones.
        mask = np.ones((1, keys)) if chosen is None else chosen[None].astype(float)
        cross = (mask @ self.cross.reshape(keys, -1)).reshape(1, *self.cross.shape[1:])
        sums = (mask @ self.sums.transpose(2, 0, 1)).transpose(1, 2, 0)
        return Gram((mask @ self.count).astype(np.int64), cross, sums, self.basis)

    def part(self, columns: Array) -> "Gram":
        """Return the Gram of some columns, and of the reorthogonalised ones made of those alone."""
        basis = None
        if self.basis is not None:
            replaces, remainders = self.basis
            uses_others = np.delete(remainders.matrix, columns, axis=0).any(axis=0)
            usable = np.flatnonzero(~uses_others)
            if len(usable):
                # Renumber for the chosen columns. One that is chosen twice counts the first time.
                distinct, first = np.unique(columns, return_index=True)
                matrix = np.zeros((len(columns), len(usable)))
                matrix[first] = remainders.matrix[distinct][:, usable]
                renumbered = Combination(matrix, remainders.pick(usable).offsets)
                basis = Basis(first[distinct.searchsorted(replaces[usable])], renumbered)
                columns = np.append(columns, len(remainders.matrix) + usable)
        cross = self.cross[:, columns[:, None], columns]
        return Gram(self.count, cross, self.sums[:, :, columns], basis)

    def squares(self, combination: Combination, most: float = AMPLIFICATION) -> float | None:
        """Return Σwr² for one combination r of the columns, such as a residual.

        Return None if the sum cancels so much that it amplifies rounding by more than `most`. The
        caller must then pass over the rows.
        """

        def if_accurate(form: Combination) -> float | None:
            (value,), (diagonal_terms,) = self.quadratic_forms(form)
            return float(value) if value * most >= diagonal_terms else None

        value = if_accurate(combination.pick(slice(1)))
        if value is not None or self.basis is None:
            return value
        # Written in the reorthogonalised columns, the same combination cancels far less.
        replaces, remainders = self.basis
        shares = np.linalg.solve(remainders.matrix[replaces], combination.matrix[replaces])
        rest = combination - remainders.mixed(shares)
        rewritten = Combination(np.concatenate([rest.matrix, shares]), rest.offsets)
        return if_accurate(rewritten.pick(slice(1)))

    def quadratic_forms(self, combinations: Combination) -> tuple[Array, Array]:
        """Return Σwr² = vᵀGv − 2·aᵀSv + aᵀDa for each combination, and its diagonal terms.

        G is the cross-products, S the sums by level and D the levels' weights. A combination has
        the weights v on the columns and the offsets a. The sum has lost digits if it is far smaller
        than its diagonal terms, which do not cancel.
        """
        matrix, offsets = combinations.matrix, combinations.offsets
        size = len(matrix)
        cross = self.cross[0, :size, :size]
        squares = np.vecdot(matrix.T, (cross @ matrix).T)
        diagonal_terms = cross.diagonal() @ matrix**2
        if offsets is not None:
            sums = self.sums[0, :, :size]
            of_levels = sums[:, 0] @ offsets**2
            squares += of_levels - 2 * np.vecdot(offsets.T, (sums @ matrix).T)
            diagonal_terms += of_levels
        return squares, diagonal_terms


def accumulate(matrix: Matrix, basis: Basis | None = None) -> Gram:
    """Return the Gram of a matrix, and of any reorthogonalised columns, in one pass."""
    extra = len(basis.replaces) if basis else 0
    gram = matrix.reduce(partial(of_blocks, matrix.shape, basis), Gram.merge, extra)
    return Gram(gram.count, gram.cross, gram.sums, basis)


def block_rows(width: int, rows: int, keys: int = 1) -> int:
    """Choose the number of rows in a block.

    A block is a small share of all the rows, so that threads have several to share, yet large
    enough to keep BLAS busy and to give each key some rows.
    """
    if width >= WIDE:
        return 8_192
    cells = min(max(rows * width // 16, _FEWEST_CELLS), _MOST_CELLS)
    size = cells // width if keys == 1 else min(min(cells, _SORTED_CELLS) // width, _SORTED_ROWS)
    for_keys = min(32 * keys, 6 * _MOST_CELLS // width)
    return max(size, 2_048, for_keys)


@np.errstate(all="ignore")  # the caller finds and explains what is not finite
def of_blocks(shape: Shape, basis: Basis | None, blocks: Iterator[Block]) -> Gram:
    """Return the Gram of a run of blocks, which it overwrites.

    Products of two dense columns go to BLAS. Those that involve a sparse column are scattered into
    a second array, and the two are joined at the end. Reorthogonalised columns are formed from each
    block in extended precision, and count as further dense columns.
    """
    size = shape.columns + (len(basis.replaces) if basis else 0)
    dense_at = np.concatenate([np.arange(shape.dense), np.arange(shape.columns, size)])
    width = len(dense_at)
    count = np.zeros(shape.keys, np.int64)
    scatter = 4 * shape.keys > block_rows(width, 0, shape.keys)  # too few rows a key to sort
    if scatter:
        cross = products.zeros_for_scatter(shape.keys, width)
    else:
        cross = np.zeros((shape.keys, width, width))
    sparse_half = np.zeros((shape.keys, size, size)) if shape.dense < shape.columns else None
    sums = np.zeros((size, shape.keys, shape.levels))
    for block in blocks:
        if basis:
            remainders = basis.columns.of(block, precise=True)
            block = block._replace(dense=np.concatenate([block.dense, remainders]))
        if sparse_half is not None:
            products.add_sparse(sparse_half, dense_at, block)
        if shape.levels:
            products.add_level_sums(sums, dense_at, block)
        if block.weights is not None:
            np.multiply(block.dense, np.sqrt(block.weights), out=block.dense)
        if block.keys is None:
            count[0] += block.dense.shape[1]
            cross[0] += products.cross(block.dense)
        else:
            add = products.scatter if scatter else products.add_by_key
            add(count, cross, block.dense, block.keys)
    if scatter:
        products.finish_scatter(cross)
    if sparse_half is not None:
        whole = products.finish_sparse(sparse_half)
        whole[:, dense_at[:, None], dense_at] = cross
        cross = whole
    return Gram(count, cross, sums.transpose(1, 2, 0))
