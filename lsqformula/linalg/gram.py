"""The Gram: weighted cross-products of the columns, whose size does not depend on the rows.

Columns arrive shifted by one origin for all rows, so Grams merge by addition. They are never
subtracted: one outlier would ruin the difference.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from lsqformula.linalg.block import Block, Combination, Matrix, Shape
from lsqformula.linalg.precise import Array

# How much a result may amplify the Gram's rounding before the rows are consulted again.
AMPLIFICATION = 1e5
BLOCK_CELLS = 150_000
# Up to this width, OpenBLAS's unpacked kernel for small products beats its symmetric one.
_NARROW = 14
# From this width one threaded BLAS call beats a thread for each block.
WIDE = 1_500


class Basis(NamedTuple):
    """Better-conditioned stand-ins for some columns, which the Gram holds after the others."""

    replaces: Array
    columns: Combination


@dataclass(frozen=True)
class Gram:
    """Row counts, cross-products and column sums by group, each with a leading axis of keys."""

    count: Array  # (keys,)
    cross: Array  # (keys, columns, columns)
    sums: Array  # (keys, groups, columns)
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

    def squares(self, combination: Combination) -> float | None:
        """The weighted sum of squares of one combination, or None if it cancels too much."""
        value = self._squares(combination.matrix[:, 0], combination.offsets)
        if value is not None or self.basis is None:
            return value
        replaces, columns = self.basis
        shares = np.linalg.solve(columns.matrix[replaces], combination.matrix[replaces])
        rest = combination - columns.mixed(shares)
        return self._squares(np.concatenate([rest.matrix, shares])[:, 0], rest.offsets)

    def _squares(self, vector: Array, offsets: Array | None) -> float | None:
        cross = self.cross[0, : len(vector), : len(vector)]
        value, size = vector @ cross @ vector, vector**2 @ cross.diagonal()
        if offsets is not None:
            sums, offset = self.sums[0, :, : len(vector)], offsets[:, 0]
            between = offset**2 @ sums[:, 0]
            value, size = value + between - 2 * offset @ (sums @ vector), size + between
        return float(value) if value * AMPLIFICATION >= size else None


def accumulate(matrix: Matrix, basis: Basis | None = None) -> Gram:
    """The Gram of a matrix, in one pass."""
    extra = len(basis.replaces) if basis else 0
    gram = matrix.reduce(partial(_gram_of, matrix.shape, basis), Gram.merge, extra)
    return Gram(gram.count, gram.cross, gram.sums, basis)


def block_rows(width: int, keys: int = 1) -> int:
    """Rows in a block: few enough to stay in cache, enough to keep BLAS and each key busy."""
    if width >= WIDE:
        return 8_192
    if keys > 1:
        return max(2_048, min(4 * BLOCK_CELLS // width, 65_536))
    return max(2_048, BLOCK_CELLS // width)


@np.errstate(all="ignore")  # the caller finds and explains what is not finite
def _gram_of(shape: Shape, basis: Basis | None, blocks: Iterator[Block]) -> Gram:
    size = shape.columns + (len(basis.replaces) if basis else 0)
    dense_at = np.concatenate([np.arange(shape.dense), np.arange(shape.columns, size)])
    width = len(dense_at)
    count = np.zeros(shape.keys, np.int64)
    scatter = shape.keys > 1 and _scatter_pays(width, shape.keys)
    if scatter:
        dense = np.zeros((width, width, shape.keys)).transpose(2, 0, 1)
    else:
        dense = np.zeros((shape.keys, width, width))
    sparse = np.zeros((shape.keys, size, size)) if shape.dense < shape.columns else None
    sums = np.zeros((size, shape.keys, shape.groups))
    for block in blocks:
        if basis:
            stand_ins = basis.columns.of(block, precise=True)
            block = block._replace(dense=np.concatenate([block.dense, stand_ins]))
        if sparse is not None:
            _add_sparse(sparse, dense_at, block)
        if shape.groups:
            _add_sums(sums, dense_at, block)
        if block.weights is not None:
            np.multiply(block.dense, np.sqrt(block.weights), out=block.dense)
        if block.keys is None:
            count[0] += block.dense.shape[1]
            dense[0] += _products(block.dense)
        else:
            (_scatter if scatter else _sort)(count, dense, block.dense, block.keys)
    if scatter:
        for row in range(1, width):
            dense[:, :row, row] = dense[:, row, :row]
    if sparse is not None:
        cross = sparse + sparse.transpose(0, 2, 1)
        cross[:, dense_at[:, None], dense_at] = dense
        dense = cross
    return Gram(count, dense, sums.transpose(1, 2, 0))


def _products(columns: Array) -> Array:
    width, rows = columns.shape
    if width > _NARROW or rows < 256:
        return columns @ columns.T
    # Leaving out a row keeps NumPy from choosing the symmetric kernel.
    step = min(rows, 900_000 // width**2)
    whole = rows - rows % step
    stacked, rest = columns[:, :whole].reshape(width, -1, step), columns[:, whole:]
    cross = np.empty((width, width))
    cross[1:] = (stacked[1:].transpose(1, 0, 2) @ stacked.transpose(1, 2, 0)).sum(axis=0)
    if whole < rows:
        cross[1:] += rest[1:] @ rest.T
    cross[0, 1:] = cross[1:, 0]
    cross[0, 0] = columns[0] @ columns[0]
    return cross


def _scatter_pays(width: int, keys: int) -> bool:
    """Whether keys have so few rows in a block that a BLAS call for each would cost more."""
    return block_rows(width, keys) / keys * width * (width - 2) < 6_000


def _scatter(count: Array, cross: Array, columns: Array, keys: Array) -> None:
    keys = keys.astype(np.intp, copy=False)
    np.add.at(count, keys, 1)
    for i, column in enumerate(columns):
        for j, products in enumerate(column * columns[: i + 1]):
            np.add.at(cross[:, i, j], keys, products)


def _sort(count: Array, cross: Array, columns: Array, keys: Array) -> None:
    keys = keys.astype(np.min_scalar_type(len(count)), copy=False)  # small types sort by radix
    order = keys.argsort(kind="stable")
    edges = keys.searchsorted(np.arange(len(count) + 1, dtype=keys.dtype), sorter=order)
    count += np.diff(edges)
    for key in np.flatnonzero(np.diff(edges)):
        rows = order[edges[key] : edges[key + 1]]
        cross[key] += _products(columns.take(rows, axis=1, mode="clip"))


def _times(a: Array | None, b: Array | None) -> Array | None:
    return b if a is None else a if b is None else a * b


def _add_at(flat: Array, where: Array, values: Array | None, scale: float = 1.0) -> None:
    np.add.at(flat, where, scale if values is None else values if scale == 1 else values * scale)


def _add_sparse(half: Array, dense_at: Array, block: Block) -> None:
    """Add the products that involve sparse entries; the transpose supplies the other half."""
    size, flat = half.shape[1], half.reshape(-1)
    base = 0 if block.keys is None else block.keys.astype(np.intp) * size
    for i, (columns, values) in enumerate(block.sparse):
        row, weighted = (base + columns) * size, _times(values, block.weights)
        for position, column in zip(dense_at, block.dense):
            _add_at(flat[position:], row, _times(weighted, column))
        for other in block.sparse[:i]:
            _add_at(flat, row + other.columns, _times(weighted, other.values))
        _add_at(flat, row + columns, _times(weighted, values), 0.5)


def _add_sums(sums: Array, dense_at: Array, block: Block) -> None:
    assert block.groups is not None
    cell = block.groups.astype(np.intp, copy=False)
    if block.keys is not None:
        cell = cell + block.keys.astype(np.intp) * sums.shape[2]
    for position, column in zip(dense_at, block.dense):
        _add_at(sums[position].reshape(-1), cell, _times(block.weights, column))
    for columns, values in block.sparse:
        _add_at(sums.reshape(-1), columns * sums[0].size + cell, _times(block.weights, values))
