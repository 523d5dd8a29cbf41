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


class Windows(NamedTuple):
    """The window that ends at row i starts at `starts[i]`; `edges` cut the rows into runs."""

    columns: Array  # (columns, rows), with the constant first if `centred`
    weights: Array | None  # zero for a row that is left out
    starts: Array
    edges: Array
    centred: bool
    ages: Array | None = None  # each row's time in half-lives, if old rows fade


def batches(windows: Windows) -> list[Array]:
    """Sets of runs to take together: of similar length, and few enough to stay in cache."""
    lengths = np.diff(windows.edges)
    reach = np.maximum(lengths, windows.edges[:-1] - windows.starts[windows.edges[:-1]])
    classes, budget = np.frexp(reach - 1)[1], batch_size(len(windows.columns))
    found = []
    for size in np.unique(classes):
        runs = np.flatnonzero(classes == size)
        found += np.array_split(
            runs, min(len(runs), 1 + len(runs) * int(reach[runs].max()) // budget)
        )
    return found


def grams(windows: Windows, runs: Array) -> Iterator[tuple[Array, Array, Array]]:
    """For some runs: rows, the lower triangles of their windows' Grams, and their shifts."""
    first, stop = windows.edges[runs], windows.edges[runs + 1]
    shift = _shifts(windows, first, stop)
    width, ages = len(shift), windows.ages
    back = np.arange((first - windows.starts[first]).max() + 1)
    # Entry k holds the k rows before the run.
    rows = np.maximum(first[:, None] - back, windows.starts[first][:, None])
    earlier = _products(windows, rows, shift)
    earlier[:, :, 0] = 0
    if ages is not None:
        earlier *= np.exp2(ages[rows] - ages[first][:, None])
    earlier = earlier.cumsum(axis=2, out=earlier).reshape(len(earlier), -1)
    carried, step = None, max(batch_size(width) // len(runs), 64) * 2
    for offset in range(0, (stop - first).max(), step):
        rows = first[:, None] + np.arange(offset, min(offset + step, (stop - first).max()))
        inside = (rows < stop[:, None]).ravel()
        rows = np.minimum(rows, stop[:, None] - 1)
        sums = _products(windows, rows, shift)
        if carried is not None:
            sums[:, :, 0] += carried * (
                1
                if ages is None
                else np.exp2(
                    ages[first + offset - 1 - np.maximum(first + offset - stop, 0)]
                    - ages[rows[:, 0]]
                )
            )
        _accumulate(sums, None if ages is None else ages[rows])
        carried = sums[:, :, -1].copy()
        taken = (
            np.maximum(first[:, None] - windows.starts[rows], 0)
            + len(back) * np.arange(len(runs))[:, None]
        )
        before = earlier.take(taken.ravel(), axis=1, mode="clip")
        if ages is not None:
            before *= np.exp2(ages[first][:, None] - ages[rows]).ravel()
        sums, cross = sums.reshape(len(sums), -1), np.empty((width, width, rows.size))
        for i in range(width):
            part = slice(i * (i + 1) // 2, (i + 1) * (i + 2) // 2)
            np.add(sums[part], before[part], out=cross[i, : i + 1])
        found = rows.ravel(), cross, np.repeat(shift, rows.shape[1], axis=1)
        if not inside.all():
            found = (
                found[0][inside],
                found[1].compress(inside, axis=2),
                found[2].compress(inside, axis=1),
            )
        yield found


def _shifts(windows: Windows, first: Array, stop: Array) -> Array:
    """The median of three rows around each run's start, which one outlier cannot move."""
    shift = np.zeros((len(windows.columns), len(first)))
    if windows.centred:
        rows = np.clip(
            first[:, None] + np.arange(-1, 2) + (windows.starts[first] == first)[:, None],
            0,
            stop[:, None] - 1,
        )
        shift[1:] = np.sort(windows.columns[1:, rows], axis=2)[:, :, 1]
    return shift


def _products(windows: Windows, rows: Array, shift: Array) -> Array:
    columns = windows.columns.take(rows, axis=1, mode="clip")
    columns -= shift[:, :, None]
    weighted = columns if windows.weights is None else columns * windows.weights[rows]
    width = len(columns)
    out = np.empty((width * (width + 1) // 2, *rows.shape))
    for i in range(width):
        np.multiply(
            weighted[i], columns[: i + 1], out=out[i * (i + 1) // 2 : (i + 1) * (i + 2) // 2]
        )
    return out


def _accumulate(sums: Array, ages: Array | None) -> None:
    if ages is None:
        sums.cumsum(axis=2, out=sums)
        return
    # Doubling multiplies only by factors below one, so no length of run can overflow.
    span = 1
    while span < sums.shape[2]:
        sums[:, :, span:] += sums[:, :, :-span] * np.exp2(ages[:, :-span] - ages[:, span:])
        span *= 2
