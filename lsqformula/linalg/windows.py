"""A Gram for each of many overlapping windows, by additions alone.

Rows are cut into runs such that a window ends in one run and starts in it or the one before. Its
Gram is then a prefix of one run plus a suffix of the other. Both are accumulated about a row at
the boundary, so neither a drifting level nor an outlier that has left costs any digits.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lsqformula.linalg.batched import batch_size
from lsqformula.linalg.precise import Array

_CHUNK = 16


class Windows(NamedTuple):
    """The window that ends at row i starts at `starts[i]`; `edges` cut the rows into runs."""

    columns: Array  # (columns, rows), with the constant first if `centred`
    weights: Array | None  # zero for a row that is left out
    starts: Array
    edges: Array
    centred: bool
    ages: Array | None = None  # each row's time in half-lives, if old rows fade

    def batches(self) -> list[Array]:
        """Sets of runs to take together: of similar length, and few enough to stay in cache."""
        first, found = self.edges[:-1], []
        reach = np.maximum(np.diff(self.edges), first - self.starts[first])
        classes, budget = np.frexp(reach - 1)[1], batch_size(len(self.columns))
        for size in np.unique(classes):
            runs = np.flatnonzero(classes == size)
            count = 1 + len(runs) * int(reach[runs].max()) // budget
            found += np.array_split(runs, min(len(runs), count))
        return found

    def single(self, row: int) -> tuple[Array, Array, Array]:
        """One window's columns about their medians, its weights, and those medians."""
        span = slice(self.starts[row], row + 1)
        weights = np.ones(span.stop - span.start) if self.weights is None else self.weights[span]
        if self.ages is not None:
            weights = weights * np.exp2(self.ages[span] - self.ages[row])
        columns = self.columns[1 - self.centred :, span]
        shift = np.zeros(len(columns))
        if self.centred:
            counted = columns[1:, weights >= 1e-6 * weights.max()]
            shift[1:] = np.sort(counted, axis=1)[:, counted.shape[1] // 2]
        return columns - shift[:, None], weights, shift


def grams(windows: Windows, runs: Array) -> Iterator[tuple[Array, ...]]:
    """For some runs: rows, the lower triangles of their windows' Grams, and their shifts."""
    first, stop = windows.edges[runs, None], windows.edges[runs + 1, None]
    shift, ages = _shifts(windows, first[:, 0], stop[:, 0]), windows.ages
    width, earlier = len(shift), _suffixes(windows, first, shift)
    carried, length = None, int((stop - first).max())
    step = 2 * max(batch_size(width) // len(runs), 64)
    for offset in range(0, length, step):
        count = min(step, length - offset)
        rows = first + offset + _padded(count)
        inside = (rows[:, :count] < stop).ravel()
        np.minimum(rows, stop - 1, out=rows)
        sums = _products(windows, rows, shift)
        if carried is not None:
            last, totals = carried
            fading = 1.0 if ages is None else np.exp2(ages[last] - ages[rows[:, 0]])
            sums[:, :, 0] += fading * totals
        sums = _running_sums(sums) if ages is None else _faded_sums(sums, ages[rows])
        sums, rows = sums[:, :, :count], rows[:, :count]
        carried = rows[:, -1], sums[:, :, -1].copy()
        before = _pick(earlier, np.maximum(first - windows.starts[rows], 0))
        if ages is not None:
            before = before * np.exp2(ages[first] - ages[rows])
        cross = np.empty((width, width, *rows.shape))
        for i in range(width):
            np.add(sums[_row(i)], before[_row(i)], out=cross[i, : i + 1])
        found = rows.ravel(), cross.reshape(width, width, -1), shift.repeat(rows.shape[1], axis=1)
        yield found if inside.all() else tuple(part.compress(inside, axis=-1) for part in found)


def _row(i: int) -> slice:
    """Where row i lies in a packed lower triangle."""
    return slice(i * (i + 1) // 2, (i + 1) * (i + 2) // 2)


def _suffixes(windows: Windows, first: Array, shift: Array) -> Array:
    """For each run, entry k sums the k rows before it."""
    start = windows.starts[first]
    rows = np.maximum(first - _padded(int((first - start).max()) + 1), start)
    sums = _products(windows, rows, shift)
    sums[:, :, 0] = 0
    if windows.ages is not None:
        sums *= np.exp2(windows.ages[rows] - windows.ages[first])
    return _running_sums(sums)


def _pick(sums: Array, entries: Array) -> Array:
    """`sums[:, run, entries[run]]`: a view where every window moves on by one row."""
    top, count = entries[0, 0], entries.shape[1]
    if (entries == top - np.arange(count)).all():
        return sums[:, :, top::-1][:, :, :count]
    flat = entries + sums.shape[2] * np.arange(len(entries))[:, None]
    return sums.reshape(len(sums), -1).take(flat, axis=1, mode="clip")


def _shifts(windows: Windows, first: Array, stop: Array) -> Array:
    """The median of three rows around each run's start, which one outlier cannot move."""
    shift = np.zeros((len(windows.columns), len(first)))
    if windows.centred:
        middle = first + (windows.starts[first] == first)
        rows = np.clip(middle[:, None] + np.arange(-1, 2), 0, stop[:, None] - 1)
        shift[1:] = np.sort(windows.columns[1:, rows], axis=2)[:, :, 1]
    return shift


def _products(windows: Windows, rows: Array, shift: Array) -> Array:
    columns = windows.columns.take(rows, axis=1, mode="clip")
    columns -= shift[:, :, None]
    weighted = columns if windows.weights is None else columns * windows.weights[rows]
    width = len(columns)
    out = np.empty((width * (width + 1) // 2, *rows.shape))
    for i in range(width):
        np.multiply(weighted[i], columns[: i + 1], out=out[_row(i)])
    return out


def _faded_sums(sums: Array, ages: Array) -> Array:
    # Doubling multiplies only by factors below one, so no length of run can overflow.
    span = 1
    while span < sums.shape[2]:
        sums[:, :, span:] += sums[:, :, :-span] * np.exp2(ages[:, :-span] - ages[:, span:])
        span *= 2
    return sums


def _padded(count: int) -> Array:
    """Positions 0 to `count` - 1, and a few more so that they cut into equal chunks."""
    chunks = -(-count // _CHUNK)
    return np.arange(count + -count % chunks)


def _running_sums(values: Array) -> Array:
    """Along the last axis, as products with a triangle of ones: far quicker than `cumsum`."""
    chunks = -(-values.shape[-1] // _CHUNK)
    size = values.shape[-1] // chunks
    flat = values.reshape(-1, size)
    if chunks > 1:
        totals = (flat @ np.ones(size)).reshape(-1, chunks)
        flat.reshape(-1, chunks, size)[:, 1:, 0] += totals[:, :-1].cumsum(axis=1)
    return (flat @ np.tri(size).T.copy()).reshape(values.shape)
