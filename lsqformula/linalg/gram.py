"""The Gram: weighted cross-products of the columns, whose size does not depend on the rows.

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
_FEWEST_CELLS, _MOST_CELLS = 150_000, 1_200_000
# Rows are sorted by key into a second block, which is quick while a column and both blocks stay
# in cache.
_SORTED_ROWS, _SORTED_CELLS = 60_000, 700_000
# From this width one threaded BLAS call beats a thread for each block.
WIDE = 1_500


class Basis(NamedTuple):
    """Better-conditioned stand-ins for some columns, which the Gram holds after the others."""

    replaces: Array
    columns: Combination


@dataclass(frozen=True)
class Gram:
    """Row counts, cross-products and sums by absorbed level, each with a leading axis of keys."""

    count: Array  # (keys,)
    cross: Array  # (keys, columns, columns)
    sums: Array  # (keys, levels, columns)
    basis: Basis | None = None

    def merge(self, other: "Gram") -> "Gram":
        """The Gram of the rows of both."""
        parts = self.count + other.count, self.cross + other.cross, self.sums + other.sums
        return Gram(*parts, self.basis)

    def over(self, chosen: Array | None = None) -> "Gram":
        """One Gram for the rows of the keys in a mask, or of all."""
        if len(self.count) == 1:
            return self
        share = np.ones((1, len(self.count))) if chosen is None else chosen[None].astype(float)
        cross = (share @ self.cross.reshape(len(self.count), -1)).reshape(1, *self.cross.shape[1:])
        sums = (share @ self.sums.transpose(2, 0, 1)).transpose(1, 2, 0)
        return Gram((share @ self.count).astype(np.int64), cross, sums, self.basis)

    def part(self, columns: Array) -> "Gram":
        """The Gram of some columns, with the stand-ins that are made of those alone."""
        basis = None
        if self.basis is not None:
            replaces, stand_ins = self.basis
            size = len(stand_ins.matrix)
            usable = np.flatnonzero(~np.delete(stand_ins.matrix, columns, axis=0).any(axis=0))
            if len(usable):
                distinct, first = np.unique(columns, return_index=True)
                matrix = np.zeros((len(columns), len(usable)))
                matrix[first] = stand_ins.matrix[distinct][:, usable]
                moved = Combination(matrix, stand_ins.pick(usable).offsets)
                basis = Basis(first[distinct.searchsorted(replaces[usable])], moved)
                columns = np.append(columns, size + usable)
        cross = self.cross[:, columns[:, None], columns]
        return Gram(self.count, cross, self.sums[:, :, columns], basis)

    def squares(self, combination: Combination, most: float = AMPLIFICATION) -> float | None:
        """The weighted sum of squares of one combination, or None if it cancels too much."""
        value = self._squares(combination.matrix[:, 0], combination.offsets, most)
        if value is not None or self.basis is None:
            return value
        replaces, columns = self.basis
        shares = np.linalg.solve(columns.matrix[replaces], combination.matrix[replaces])
        rest = combination - columns.mixed(shares)
        return self._squares(np.concatenate([rest.matrix, shares])[:, 0], rest.offsets, most)

    def _squares(self, vector: Array, offsets: Array | None, most: float) -> float | None:
        cross = self.cross[0, : len(vector), : len(vector)]
        value, size = vector @ cross @ vector, vector**2 @ cross.diagonal()
        if offsets is not None:
            sums, offset = self.sums[0, :, : len(vector)], offsets[:, 0]
            between = offset**2 @ sums[:, 0]
            value, size = value + between - 2 * offset @ (sums @ vector), size + between
        return float(value) if value * most >= size else None


def accumulate(matrix: Matrix, basis: Basis | None = None) -> Gram:
    """The Gram of a matrix, in one pass."""
    extra = len(basis.replaces) if basis else 0
    gram = matrix.reduce(partial(_gram_of, matrix.shape, basis), Gram.merge, extra)
    return Gram(gram.count, gram.cross, gram.sums, basis)


def block_rows(width: int, rows: int, keys: int = 1) -> int:
    """Rows in a block: a small share of all rows, yet enough to keep BLAS and each key busy."""
    if width >= WIDE:
        return 8_192
    cells = min(max(rows * width // 16, _FEWEST_CELLS), _MOST_CELLS)
    size = cells // width if keys == 1 else min(min(cells, _SORTED_CELLS) // width, _SORTED_ROWS)
    return max(size, 2_048, min(32 * keys, 6 * _MOST_CELLS // width))


@np.errstate(all="ignore")  # the caller finds and explains what is not finite
def _gram_of(shape: Shape, basis: Basis | None, blocks: Iterator[Block]) -> Gram:
    """The Gram of a run of blocks. Stand-ins are formed from each block as further columns."""
    size = shape.columns + (len(basis.replaces) if basis else 0)
    dense_at = np.concatenate([np.arange(shape.dense), np.arange(shape.columns, size)])
    width = len(dense_at)
    count = np.zeros(shape.keys, np.int64)
    scatter = 4 * shape.keys > block_rows(width, 0, shape.keys)  # too few rows a key to sort
    if scatter:
        dense = np.zeros((width, width, shape.keys)).transpose(2, 0, 1)
    else:
        dense = np.zeros((shape.keys, width, width))
    sparse = np.zeros((shape.keys, size, size)) if shape.dense < shape.columns else None
    sums = np.zeros((size, shape.keys, shape.levels))
    for block in blocks:
        if basis:
            stand_ins = basis.columns.of(block, precise=True)
            block = block._replace(dense=np.concatenate([block.dense, stand_ins]))
        if sparse is not None:
            products.add_sparse(sparse, dense_at, block)
        if shape.levels:
            products.add_sums(sums, dense_at, block)
        if block.weights is not None:
            np.multiply(block.dense, np.sqrt(block.weights), out=block.dense)
        if block.keys is None:
            count[0] += block.dense.shape[1]
            dense[0] += products.cross(block.dense)
        else:
            add = products.scatter if scatter else products.add_by_key
            add(count, dense, block.dense, block.keys)
    if scatter:
        for row in range(1, width):
            dense[:, :row, row] = dense[:, row, :row]
    if sparse is not None:
        cross = products.finish_sparse(sparse)
        cross[:, dense_at[:, None], dense_at] = dense
        dense = cross
    return Gram(count, dense, sums.transpose(1, 2, 0))
