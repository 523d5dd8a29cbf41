"""A block of rows of the matrix [1 X y], and linear combinations of its columns.

This is all that the solvers know of the data. The matrix is never held whole: a `Matrix` makes its
blocks afresh each time that it is read, which is called a pass. Results such as residuals are
`Combination`s, which can be evaluated on any block.

A category with very many levels is absorbed: it has no columns. Each row holds the number of its
level instead, and a `Combination` holds a value for each level, called its offset.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
from scipy import sparse

from lsqformula.linalg.precise import Array, product
from lsqformula.parallel import cached_property

T = TypeVar("T")
# From this many combinations, a sparse product pays for gathering the entries by row.
_MANY = 8


class Sparse(NamedTuple):
    """A group of columns with one entry in each row, such as a category's indicators."""

    columns: Array  # (rows,): the column of each row's entry
    values: Array | None  # (rows,), or None if they are all 1


class Block(NamedTuple):
    """Some rows of [1 X y]. Dense columns come first, and column 0 is the constant.

    `levels` holds each row's level of the absorbed category. With several such categories it is
    (categories, rows), their levels are numbered in one range, and their offsets add. So do those
    of absorbed random slopes, which are first multiplied by `level_values`.

    `keys` holds each row's fold, or its group in a grouped fit. Cross-products are summed by key.
    """

    dense: Array  # (columns, rows), so that each column is contiguous
    sparse: tuple[Sparse, ...] = ()
    weights: Array | None = None
    levels: Array | None = None
    keys: Array | None = None
    level_values: Array | None = None  # (effects, rows), or None if they are all 1


class Shape(NamedTuple):
    """How many columns, dense columns, absorbed levels and keys a matrix has."""

    columns: int
    dense: int
    levels: int = 0
    keys: int = 1


class Matrix(Protocol):
    """Rows that can be passed over, block by block, any number of times."""

    @property
    def shape(self) -> Shape: ...

    def reduce(
        self, task: Callable[[Iterator[Block]], T], merge: Callable[[T, T], T], extra: int = 0
    ) -> T:
        """Split the blocks into consecutive runs, call `task` on each, and `merge` the results.

        Results are merged in the order of the rows. The task may overwrite the blocks. `extra` is
        how many further columns it holds for each row, which is allowed for in the size of a block.
        """


@dataclass(frozen=True)
class Combination:
    """Linear combinations of a row z whose absorbed level is l: `z @ matrix - offsets[l]`.

    A residual is one, with −θ on the predictors and 1 on the response.
    """

    matrix: Array  # (columns, combinations)
    offsets: Array | None = None  # (levels, combinations)

    def of(self, block: Block, *, precise: bool = False) -> Array:
        """Evaluate the combinations on a block, with the axes (combinations, rows).

        With `precise`, the dense columns are combined in extended precision.
        """
        on_dense = self.matrix[: len(block.dense)].T
        values, low = product(on_dense, block.dense) if precise else (on_dense @ block.dense, None)
        if block.sparse and len(self) >= _MANY:
            values += (sparse_rows(block.sparse, len(self.matrix)) @ self.matrix).T
        elif block.sparse:
            by_column = np.ascontiguousarray(self.matrix)  # or each `take` would copy it
            for columns, scale in block.sparse:
                entries = by_column.take(columns, axis=0).T
                values += entries if scale is None else entries * scale
        if self.offsets is not None and block.levels is not None:
            for levels, scale in level_entries(block):
                entries = self._by_level.take(levels, axis=0).T
                values -= entries if scale is None else entries * scale
        return values if low is None else np.add(values, low, out=values)

    @cached_property
    def _by_level(self) -> Array:
        """The offsets, row by row in memory. Otherwise `take` would copy them for every block."""
        return np.ascontiguousarray(self.offsets)

    def mixed(self, weights: Array) -> "Combination":
        """Return weighted sums of these combinations. `weights` is (combinations, sums)."""
        offsets = None if self.offsets is None else self.offsets @ weights
        return Combination(self.matrix @ weights, offsets)

    def pick(self, which: Array | slice) -> "Combination":
        """Return the combinations at some positions."""
        offsets = None if self.offsets is None else self.offsets[:, which]
        return Combination(self.matrix[:, which], offsets)

    def beside(self, *others: "Combination") -> "Combination":
        """Return these combinations, followed by those of the others."""
        operands = self, *others
        offsets = [operand.offsets for operand in operands if operand.offsets is not None]
        joined = np.hstack(offsets) if len(offsets) == len(operands) else None
        return Combination(np.hstack([operand.matrix for operand in operands]), joined)

    def __sub__(self, other: "Combination") -> "Combination":
        offsets = self.offsets
        if other.offsets is not None:
            offsets = -other.offsets if offsets is None else offsets - other.offsets
        return Combination(self.matrix - other.matrix, offsets)

    def __neg__(self) -> "Combination":
        return Combination(-self.matrix, None if self.offsets is None else -self.offsets)

    def __len__(self) -> int:
        return self.matrix.shape[1]


def to_dense(block: Block, size: int, dense_at: Array | None = None) -> Array:
    """Write out a block as a (size, rows) array. Its dense columns go first, or at `dense_at`."""
    rows = np.arange(block.dense.shape[1])
    out = np.zeros((size, len(rows)))
    out[slice(len(block.dense)) if dense_at is None else dense_at] = block.dense
    for columns, values in block.sparse:  # entries may share a column, such as the spare one
        out[columns, rows] += 1.0 if values is None else values
    return out


def level_entries(block: Block) -> list[Sparse]:
    """Return the indicators of a block's absorbed levels, as a `Sparse` for each category."""
    levels = np.atleast_2d(np.asarray(block.levels))
    values = [None] * len(levels) if block.level_values is None else block.level_values
    return list(map(Sparse, levels, values))


def sparse_rows(entries: Sequence[Sparse], size: int) -> sparse.csr_array:
    """Return some groups of sparse columns as one SciPy matrix of shape (rows, size)."""
    rows = len(entries[0].columns)
    count = len(entries)
    indices = np.empty((rows, count), np.intp)
    values = np.empty((rows, count))
    for i, (columns, scale) in enumerate(entries):
        indices[:, i] = columns
        values[:, i] = 1.0 if scale is None else scale
    starts = np.arange(rows + 1) * count
    return sparse.csr_array((values.ravel(), indices.ravel(), starts), (rows, size))
