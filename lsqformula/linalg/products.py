"""The kernels that add one block's cross-products to a Gram: dense, by key, and sparse.

Nearly all the time of a large fit is spent here, so each kernel is shaped for BLAS, the cache and
the interpreter lock. Throughout, `columns` has the axes (columns, rows), and a key is the number of
the Gram that a row belongs to.
"""

import numpy as np

from lsqformula.linalg.block import Block, level_entries, to_dense
from lsqformula.linalg.precise import Array

# NumPy keeps the interpreter lock during a product of under 500 numbers, so threads would take
# turns. Up to this width a block is therefore cut into slices, which are multiplied in one call.
_NARROW, _SLICE = 22, 512
# On fewer rows, the calls for the corners of a product cost more than their arithmetic.
_SHORT_SLICE = 128
# A key with more rows than this in a block has its own BLAS call; the others are stacked.
# Stacks are padded, which costs wide columns more than the calls do.
_LONG, _LONG_IF_WIDE = 2_048, 256
# Scattering a product takes this many times as long as one in BLAS, and a call as so many rows.
_SCATTER_COST, _CALL_ROWS = 80, 2_000
# Up to so many sparse entries in a row are always scattered.
_FEW_ENTRIES = 18


def cross(columns: Array) -> Array:
    """Return `columns @ columns.T`, in a way that lets other threads run meanwhile."""
    width, rows = columns.shape
    if width > _NARROW or rows < 4 * _SLICE:
        return columns @ columns.T
    whole = rows - rows % _SLICE
    slices = columns[:, :whole].reshape(width, -1, _SLICE)
    rest = columns[:, whole:]
    return _cross_of_slices(slices).sum(axis=0) + rest @ rest.T


def _cross_of_slices(slices: Array) -> Array:
    """Return the (slices, columns, columns) cross-products of a (columns, slices, rows) array.

    The product of a matrix with its own transpose would go to BLAS's symmetric kernel, which is
    slow on few columns or rows. So the left factor omits a few first columns and the right factor
    a few last ones. That misses only two corners of the lower triangle, which are dot products.
    """
    width, count, rows = slices.shape
    slices = slices.transpose(1, 0, 2)
    out = np.empty((count, width, width))
    first, last = _columns_to_omit(width, rows)
    stop = width - last
    np.matmul(slices[:, first:], slices[:, :stop].mT, out=out[:, first:, :stop])
    for corner in slice(0, first), slice(stop, width):
        if corner.start < corner.stop:
            np.vecdot(slices[:, corner, None], slices[:, None, corner], out=out[:, corner, corner])
    out[:, :first, first:] = out[:, first:, :first].mT
    out[:, :stop, stop:] = out[:, stop:, :stop].mT
    return out


def _columns_to_omit(width: int, rows: int) -> tuple[int, int]:
    """Choose how many first and last columns to omit. BLAS is quickest on a multiple of four."""
    if rows < _SHORT_SLICE:
        return 1, width % 2
    few = min(width % 4 or 2 * (width <= 8), width - 1)
    return few, few


def add_by_key(count: Array, totals: Array, columns: Array, keys: Array) -> None:
    """Add each key's rows to `count`, and their cross-products to `totals[key]`.

    The rows are sorted by key. A key with many rows gets a product of its own. The others are
    padded with zeros to one of a few lengths, so that one call multiplies all keys of a length.
    """
    sizes = np.bincount(keys, minlength=len(count))
    count += sizes
    order = keys.astype(np.min_scalar_type(len(count))).argsort(kind="stable")  # by radix
    starts = sizes.cumsum() - sizes
    is_long = sizes > (_LONG if len(columns) <= _NARROW else _LONG_IF_WIDE)

    # Rounding a size up to three significant bits wastes at most a quarter of it.
    grain = 2 ** np.maximum(np.frexp(sizes)[1] - 3, 2)
    padded = np.where(is_long, 0, -(-sizes // grain) * grain)
    stacks = [np.flatnonzero(padded == length) for length in np.unique(padded[padded > 0])]
    if stacks:
        places = [np.arange(padded[stack[0]]) for stack in stacks]
        rows = [(starts[stack, None] + place).ravel() for stack, place in zip(stacks, places)]
        ordered = _take_rows(columns, order.take(np.concatenate(rows), mode="clip"))
        start = 0
        for stack, place in zip(stacks, places):
            stop = start + len(stack) * len(place)
            slices = ordered[:, start:stop].reshape(-1, len(stack), len(place))
            # The padding holds rows of the following keys, which are set to zero here.
            shortest = sizes[stack].min()
            slices[:, :, shortest:] *= place[shortest:] < sizes[stack, None]
            totals[stack] += _cross_of_slices(slices)
            start = stop

    long = np.flatnonzero(is_long)
    if len(long):
        rows = [order[starts[key] : starts[key] + sizes[key]] for key in long]
        ordered = _take_rows(columns, np.concatenate(rows))
        for key, stop in zip(long, sizes[long].cumsum()):
            totals[key] += cross(ordered[:, stop - sizes[key] : stop])


def _take_rows(columns: Array, rows: Array) -> Array:
    return columns.take(rows, axis=1, mode="wrap")  # the quickest mode; all are in range


def zeros_for_scatter(keys: int, width: int) -> Array:
    """Return (keys, width, width) zeros in which the keys of one entry lie together in memory.

    That suits `scatter`, which goes entry by entry.
    """
    return np.zeros((width, width, keys)).transpose(2, 0, 1)


def finish_scatter(totals: Array) -> None:
    """Make symmetric, in place, the matrices whose lower triangles `scatter` has filled."""
    for row in range(1, totals.shape[1]):
        totals[:, :row, row] = totals[:, row, :row]


def scatter(count: Array, totals: Array, columns: Array, keys: Array) -> None:
    """Add each key's rows to `count`, and their products to the lower triangle of `totals[key]`.

    Nothing is sorted, so this beats `add_by_key` where a key has hardly any rows in a block.
    """
    keys = keys.astype(np.intp, copy=False)
    np.add.at(count, keys, 1)
    for i, column in enumerate(columns):
        for j, values in enumerate(column * columns[: i + 1]):
            np.add.at(totals[:, i, j], keys, values)


def add_sparse(half: Array, dense_at: Array, block: Block) -> None:
    """Add a block's weighted products that involve a sparse column, each on one side only.

    `half` has the axes (keys, columns, columns), and `dense_at` gives the position in it of each
    dense column. `finish_sparse` supplies the other side, and the squares of indicators.
    """
    size = half.shape[1]
    rows = block.dense.shape[1]
    entries = len(block.sparse)
    scatter_cost = entries**2 * (rows + _CALL_ROWS) * _SCATTER_COST
    if block.keys is None and entries > _FEW_ENTRIES and scatter_cost > size**2 * rows:
        dense = to_dense(block, size, dense_at)
        half[0] += cross(dense if block.weights is None else dense * np.sqrt(block.weights)) / 2
        return
    flat = half.reshape(-1)
    for i, (columns, values) in enumerate(block.sparse):
        start = columns * size  # where the entry's row of the Gram begins in `flat`
        if block.keys is not None:
            start += block.keys.astype(np.intp) * size**2
        weighted = _times(values, block.weights)
        for position, column in zip(dense_at, block.dense):
            _add_at(flat[position:], start, _times(weighted, column))
        for other in block.sparse[:i]:
            _add_at(flat, start + other.columns, _times(weighted, other.values))
        if values is not None:
            _add_at(flat, start + columns, _times(weighted, values), 0.5)


def finish_sparse(half: Array) -> Array:
    """Return the symmetric matrices of which `add_sparse` has accumulated one side.

    An indicator's square was never added, since it equals its product with the constant column.
    """
    whole = half + half.transpose(0, 2, 1)
    diagonal = np.arange(half.shape[1])
    squares = whole[:, diagonal, diagonal]
    whole[:, diagonal, diagonal] = np.where(squares == 0, whole[:, :, 0], squares)
    return whole


def add_level_sums(sums: Array, dense_at: Array, block: Block) -> None:
    """Add each column's weighted sum within each absorbed level to a (columns, keys, levels) array.

    With several absorbed effects, a row is added to its level of each.
    """
    effects = []
    for levels, values in level_entries(block):
        cells = levels.astype(np.intp, copy=False)
        if block.keys is not None:
            cells = cells + block.keys.astype(np.intp) * sums.shape[2]
        effects.append((cells, values))
    for position, column in zip(dense_at, block.dense):
        weighted = _times(block.weights, column)
        for cells, values in effects:
            _add_at(sums[position].reshape(-1), cells, _times(weighted, values))
    for columns, scale in block.sparse:
        weighted = _times(block.weights, scale)
        for cells, values in effects:
            _add_at(sums.reshape(-1), columns * sums[0].size + cells, _times(weighted, values))


def _times(a: Array | None, b: Array | None) -> Array | None:
    """Multiply two vectors, where None means all ones."""
    if a is None:
        return b
    return a if b is None else a * b


def _add_at(flat: Array, where: Array, values: Array | None, scale: float = 1.0) -> None:
    """Add `scale * values` at positions that may repeat, where None means all ones."""
    if values is None:
        np.add.at(flat, where, scale)
    else:
        np.add.at(flat, where, values if scale == 1 else values * scale)
