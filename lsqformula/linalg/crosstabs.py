"""The weight of the rows in each pair of levels of two effects.

Such a pair is a cell, and the table of all cells is a crosstab: a dense array if it is small, and
otherwise a sparse one.
"""

from typing import Any

import numpy as np
from scipy import sparse

from lsqformula import parallel
from lsqformula.linalg.precise import Array
from lsqformula.parallel import cached_property

Crosstab = Any  # a dense or a CSR array

# A crosstab with no more cells than this for each row of data is held dense.
_CELLS_A_ROW = 2
_BLOCK_ROWS = 100_000


class Cells:
    """The cells of two effects, given each row's levels `a` and `b`, and the numbers of levels."""

    def __init__(self, a: Array, b: Array, shape: tuple[int, int]) -> None:
        self._a, self._b, self._shape = a, b, shape

    def crosstab(self, weights: Array | None) -> Crosstab:
        """Sum the rows' weights by cell, where None means all ones."""
        if self._shape[0] * self._shape[1] > _CELLS_A_ROW * len(self._a):
            return self._sorted.crosstab(weights)
        table = np.zeros(self._shape)
        for rows in parallel.slices(len(self._a), _BLOCK_ROWS):
            cells = np.multiply(self._a[rows], self._shape[1], dtype=np.intp) + self._b[rows]
            np.add.at(table.reshape(-1), cells, 1.0 if weights is None else weights[rows])
        return table

    @cached_property
    def _sorted(self) -> "_SortedCells":
        return _SortedCells(self._a, self._b, self._shape)


class _SortedCells:
    """The cells that have rows, sorted once to serve any weights. `a` and `b` hold each row's."""

    def __init__(self, a: Array, b: Array, shape: tuple[int, int]) -> None:
        self._shape = shape
        # A panel repeats a cell in row after row, and taking such runs whole leaves less to sort.
        starts = np.flatnonzero(np.concatenate([[True], (a[1:] != a[:-1]) | (b[1:] != b[:-1])]))
        self._run_lengths = np.diff(starts, append=len(a))
        index = _index_type(shape[0] * shape[1])
        keys = np.multiply(a.take(starts), shape[1], dtype=index) + b.take(starts).astype(index)
        order = keys.argsort()
        keys = keys.take(order)
        is_new = np.concatenate([[True], keys[1:] != keys[:-1]])
        self._of_run = np.empty_like(order)
        self._of_run[order] = is_new.cumsum() - 1
        cells = keys[is_new]
        position = _index_type(len(a))
        self._indices = (cells % shape[1]).astype(position)
        firsts = np.arange(shape[0] + 1, dtype=index) * shape[1]
        self._indptr = cells.searchsorted(firsts).astype(position)

    @cached_property
    def _of_row(self) -> Array:
        return self._of_run.repeat(self._run_lengths)

    def crosstab(self, weights: Array | None) -> Crosstab:
        """Sum the rows' weights by cell, where None means all ones."""
        if weights is None:
            sums = np.bincount(self._of_run, self._run_lengths)
        else:
            sums = np.bincount(self._of_row, weights)
        return sparse.csr_array((sums, self._indices, self._indptr), self._shape)


def _index_type(largest: int) -> type[np.signedinteger[Any]]:
    return np.int32 if largest < 2**31 else np.int64


def scale_rows(table: Crosstab, factors: Array) -> Crosstab:
    """Return a copy of a crosstab with each row multiplied by its factor."""
    if not sparse.issparse(table):
        return table * factors[:, None]
    data = factors.repeat(np.diff(table.indptr))
    data *= table.data
    has_zeros = not data.all()
    scaled = sparse.csr_array((data, table.indices, table.indptr), table.shape, copy=has_zeros)
    if has_zeros:
        scaled.eliminate_zeros()
    return scaled


def joined_rows(tables: list[sparse.csr_array], rows: Array, width: int) -> sparse.csr_array:
    """Join the rows in a mask of some crosstabs, and pad them with empty columns to a width."""
    if not rows.any():
        return sparse.csr_array((0, width))
    joined = tables[0] if len(tables) == 1 else sparse.hstack(tables, format="csr")
    if not rows.all():
        joined = joined[np.flatnonzero(rows)]
    return sparse.csr_array((joined.data, joined.indices, joined.indptr), (joined.shape[0], width))


def any_partner(table: Crosstab) -> Array:
    """Return, for each row of a crosstab, a column in which it has weight, if there is one."""
    if sparse.issparse(table):
        return table.indices.take(table.indptr[:-1], mode="clip")
    return table.argmax(axis=1)
