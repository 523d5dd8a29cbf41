"""The products that one block adds to a Gram: dense, by key, and sparse."""

import numpy as np

from lsqformula.linalg.block import Block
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
_SCATTER_COST, _CALL_ROWS = 25, 2_000
# Up to so many sparse entries in a row are always scattered.
_FEW_ENTRIES = 18


def cross(columns: Array) -> Array:
    """`columns @ columns.T`."""
    width, rows = columns.shape
    if width > _NARROW or rows < 4 * _SLICE:
        return columns @ columns.T
    whole = rows - rows % _SLICE
    rest = columns[:, whole:]
    return _stacked(columns[:, :whole].reshape(width, -1, _SLICE)).sum(axis=0) + rest @ rest.T


def _stacked(slices: Array) -> Array:
    """The products of each slice in a (columns, slices, rows) array.

    Leaving out a few columns, the first on one side and the last on the other, misses only two
    corners of the lower triangle. Those are dot products.
    """
    width, count, rows = slices.shape
    out, slices = np.empty((count, width, width)), slices.transpose(1, 0, 2)
    first, last = _left_out(width, rows)
    stop = width - last
    np.matmul(slices[:, first:], slices[:, :stop].mT, out=out[:, first:, :stop])
    for corner in slice(0, first), slice(stop, width):
        if corner.start < corner.stop:
            np.vecdot(slices[:, corner, None], slices[:, None, corner], out=out[:, corner, corner])
    out[:, :first, first:] = out[:, first:, :first].mT
    out[:, :stop, stop:] = out[:, stop:, :stop].mT
    return out


def _left_out(width: int, rows: int) -> tuple[int, int]:
    """How many of the first and last columns to leave out. BLAS is quickest on a multiple of four.
    With none left out, NumPy picks the symmetric kernel, which is slow on few columns or rows."""
    if rows < _SHORT_SLICE:
        return 1, width % 2
    few = min(width % 4 or 2 * (width <= 8), width - 1)
    return few, few


def add_by_key(count: Array, totals: Array, columns: Array, keys: Array) -> None:
    """Sort the rows by key. Short keys are padded to a few lengths, and multiplied in stacks."""
    sizes = np.bincount(keys, minlength=len(count))
    count += sizes
    order = keys.astype(np.min_scalar_type(len(count))).argsort(kind="stable")  # by radix
    starts = sizes.cumsum() - sizes
    grain = 2 ** np.maximum(np.frexp(sizes)[1] - 3, 2)
    is_long = sizes > (_LONG if len(columns) <= _NARROW else _LONG_IF_WIDE)
    padded = np.where(is_long, 0, -(-sizes // grain) * grain)
    stacks = [np.flatnonzero(padded == length) for length in np.unique(padded[padded > 0])]
    if stacks:
        places = [np.arange(padded[stack[0]]) for stack in stacks]
        rows = [(starts[stack, None] + place).ravel() for stack, place in zip(stacks, places)]
        ordered = _gathered(columns, order.take(np.concatenate(rows), mode="clip"))
        at = 0
        for stack, place in zip(stacks, places):
            stop = at + len(stack) * len(place)
            slices = ordered[:, at:stop].reshape(-1, len(stack), len(place))
            at, full = stop, sizes[stack].min()
            slices[:, :, full:] *= place[full:] < sizes[stack, None]
            totals[stack] += _stacked(slices)
    long = np.flatnonzero(is_long)
    if len(long):
        rows = [order[starts[key] : starts[key] + sizes[key]] for key in long]
        ordered = _gathered(columns, np.concatenate(rows))
        for key, stop in zip(long, sizes[long].cumsum()):
            totals[key] += cross(ordered[:, stop - sizes[key] : stop])


def _gathered(columns: Array, rows: Array) -> Array:
    return columns.take(rows, axis=1, mode="wrap")  # the quickest mode; all are in range


def scatter(count: Array, totals: Array, columns: Array, keys: Array) -> None:
    """Add each product to its key's lower triangle, for keys with hardly any rows."""
    keys = keys.astype(np.intp, copy=False)
    np.add.at(count, keys, 1)
    for i, column in enumerate(columns):
        for j, values in enumerate(column * columns[: i + 1]):
            np.add.at(totals[:, i, j], keys, values)


def _times(a: Array | None, b: Array | None) -> Array | None:
    return b if a is None else a if b is None else a * b


def _add_at(flat: Array, where: Array, values: Array | None, scale: float = 1.0) -> None:
    np.add.at(flat, where, scale if values is None else values if scale == 1 else values * scale)


def add_sparse(half: Array, dense_at: Array, block: Block) -> None:
    """Add the products that involve sparse entries; the transpose supplies the other half."""
    size, flat = half.shape[1], half.reshape(-1)
    scattered = len(block.sparse) ** 2 * (block.dense.shape[1] + _CALL_ROWS) * _SCATTER_COST
    if (
        block.keys is None
        and len(block.sparse) > _FEW_ENTRIES
        and scattered > size**2 * block.dense.shape[1]
    ):
        half[0] += cross(_written_out(block, dense_at, size)) / 2
        return
    for i, (columns, values) in enumerate(block.sparse):
        row = columns * size
        if block.keys is not None:
            row += block.keys.astype(np.intp) * size**2
        weighted = _times(values, block.weights)
        for position, column in zip(dense_at, block.dense):
            _add_at(flat[position:], row, _times(weighted, column))
        for other in block.sparse[:i]:
            _add_at(flat, row + other.columns, _times(weighted, other.values))
        if values is not None:
            _add_at(flat, row + columns, _times(weighted, values), 0.5)


def _written_out(block: Block, dense_at: Array, size: int) -> Array:
    """All of a block's columns, times the roots of the weights."""
    columns, rows = np.zeros((size, block.dense.shape[1])), np.arange(block.dense.shape[1])
    columns[dense_at] = block.dense
    for where, values in block.sparse:
        columns[where, rows] += 1.0 if values is None else values
    return columns if block.weights is None else columns * np.sqrt(block.weights)


def finish_sparse(half: Array) -> Array:
    """The whole of the sparse products. An indicator's square is its product with the constant."""
    whole, steps = half + half.transpose(0, 2, 1), np.arange(half.shape[1])
    squares = whole[:, steps, steps]
    whole[:, steps, steps] = np.where(squares == 0, whole[:, :, 0], squares)
    return whole


def add_sums(sums: Array, dense_at: Array, block: Block) -> None:
    """Add each column's sum within each absorbed level."""
    assert block.levels is not None
    cell = block.levels.astype(np.intp, copy=False)
    if block.keys is not None:
        cell = cell + block.keys.astype(np.intp) * sums.shape[2]
    for position, column in zip(dense_at, block.dense):
        weighted = _times(block.weights, column)
        for own in np.atleast_2d(cell):
            _add_at(sums[position].reshape(-1), own, weighted)
    for columns, values in block.sparse:
        for own in np.atleast_2d(cell):
            _add_at(sums.reshape(-1), columns * sums[0].size + own, _times(block.weights, values))
