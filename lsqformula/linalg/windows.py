"""A regression for each of many overlapping windows, from Grams made by additions alone.

Rows are cut into runs such that a window ends in one run and starts in it or the one before. Its
Gram is then a prefix of one run plus a suffix of the other. Both are accumulated about a row at
the boundary, so neither a drifting level nor an outlier that has left costs any digits.

Neighbouring windows are ill-conditioned in the same way. So the doubtful windows of a run are
accumulated again together, with the stand-ins of the last of them, until none is in doubt.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from lsqformula import parallel
from lsqformula.linalg import batched
from lsqformula.linalg.batched import Receiver, StandIns, Systems, batch_size
from lsqformula.linalg.precise import Array
from lsqformula.linalg.solve import MOST_ROUNDS

_CHUNK = 16


class Windows(NamedTuple):
    """The window that ends at row i starts at `starts[i]`; `edges` cut the rows into runs."""

    columns: Array  # (columns, rows): the constant, the predictors and the response
    weights: Array | None  # zero for a row that is left out
    starts: Array
    edges: Array
    sizes: Array  # how many of each window's rows have weight
    wanted: Array  # whether a window's results matter
    ages: Array | None = None  # each row's time in half-lives, if old rows fade


class _Runs(NamedTuple):
    """Some runs, or the parts of them that are still in doubt."""

    first: Array
    stop: Array
    matrix: Array | None = None  # their stand-ins, after the first round
    rounds: Array | None = None  # how many rounds the last window of each has led

    def batches(self, windows: Windows) -> Iterator["_Runs"]:
        """Sets of runs to take together: of similar length, and few enough to stay in cache."""
        reach = np.maximum(self.stop - self.first, self.first - windows.starts[self.first])
        classes, budget = np.frexp(reach - 1)[1], batch_size(len(windows.columns))
        for size in np.unique(classes):
            runs = np.flatnonzero(classes == size)
            count = 1 + len(runs) * int(reach[runs].max()) // budget
            for some in np.array_split(runs, min(len(runs), count)):
                yield _Runs._make(None if part is None else part[..., some] for part in self)


def solve_windows(windows: Windows, systems: Systems, receive: Receiver) -> None:
    """Solve every window. A doubtful one is received again, with better results."""
    runs, pending = _Runs(windows.edges[:-1], windows.edges[1:]), windows.wanted.copy()
    while True:
        task = partial(_round, windows, systems, receive, pending)
        left = [
            some for some in parallel.each(task, list(runs.batches(windows))) if len(some.first)
        ]
        if not left:
            return
        runs = _Runs._make(np.concatenate(parts, axis=-1) for parts in zip(*left))
        systems = systems.measured()


def _round(
    windows: Windows, systems: Systems, receive: Receiver, pending: Array, runs: _Runs
) -> _Runs:
    """Solve the windows of some runs once, and return the parts of the runs that are in doubt."""
    width, count, opening = len(windows.columns), len(runs.first), runs.matrix is None
    if runs.matrix is not None:
        shared = batched.stand_ins_of(runs.matrix)
    else:
        shared = _shifts(windows, runs.first, runs.stop) if systems.intercept else StandIns()
    rounds = np.zeros(count, int) if runs.rounds is None else runs.rounds
    first, stop, matrix = runs.stop.copy(), runs.first.copy(), np.empty((width, width, count))
    for rows, sizes, cross in _grams(windows, runs, shared, None if opening else pending):
        at = slice(rows[0], rows[-1] + 1) if rows[-1] - rows[0] + 1 == len(rows) else rows
        stand_ins = StandIns({j: weights.repeat(sizes, axis=1) for j, weights in shared.items()})
        solved = batched.solve_many(systems, cross, windows.sizes[at], stand_ins, opening)
        pending[at] &= solved.doubtful
        pending[runs.stop[rounds >= MOST_ROUNDS] - 1] = False  # it will get no better
        if len(doubtful := np.flatnonzero(pending[at])):
            owners = sizes.cumsum().searchsorted(doubtful, "right")
            np.minimum.at(first, owners, rows[doubtful])
            last = np.append(owners[1:] != owners[:-1], True)
            stop[owners[last]] = rows[doubtful[last]] + 1
            matrix[:, :, owners[last]] = batched.remainders(solved, stand_ins, doubtful[last])
        solved.lift(stand_ins)
        receive(at, solved)
    left = first < stop
    rounds = np.where(stop == runs.stop, rounds + 1, 1)
    return _Runs(first[left], stop[left], matrix[:, :, left], rounds[left])


def _grams(
    windows: Windows, runs: _Runs, stand_ins: StandIns, only: Array | None
) -> Iterator[tuple[Array, Array, Array]]:
    """Rows, how many of them each run has, and the lower triangles of their windows' Grams."""
    first, stop, ages = runs.first[:, None], runs.stop[:, None], windows.ages
    width, earlier = len(windows.columns), _suffixes(windows, first, stand_ins)
    carried, length = None, int((stop - first).max())
    step = 2 * max(batch_size(width) // len(first), 64)
    for offset in range(0, length, step):
        count = min(step, length - offset)
        rows = first + offset + _padded(count)
        inside = rows[:, :count] < stop
        np.minimum(rows, stop - 1, out=rows)
        sums = _products(windows, rows, stand_ins)
        if carried is not None:
            last, totals = carried
            fading = 1.0 if ages is None else np.exp2(ages[last] - ages[rows[:, 0]])
            sums[:, :, 0] += fading * totals
        sums = _running_sums(sums) if ages is None else _faded_sums(sums, ages[rows])
        sums, rows = sums[:, :, :count], rows[:, :count]
        carried = rows[:, -1], sums[:, :, -1].copy()
        if only is not None:
            inside &= only[rows]
        if not inside.any():
            continue
        before = _pick(earlier, np.maximum(first - windows.starts[rows], 0))
        if ages is not None:
            before = before * np.exp2(ages[first] - ages[rows])
        cross = np.empty((width, width, *rows.shape))
        for i in range(width):
            np.add(sums[_row(i)], before[_row(i)], out=cross[i, : i + 1])
        rows, cross = rows.ravel(), cross.reshape(width, width, -1)
        if not inside.all():
            rows, cross = (part.compress(inside.ravel(), axis=-1) for part in (rows, cross))
        yield rows, np.count_nonzero(inside, axis=1), cross


def _row(i: int) -> slice:
    """Where row i lies in a packed lower triangle."""
    return slice(i * (i + 1) // 2, (i + 1) * (i + 2) // 2)


def _suffixes(windows: Windows, first: Array, stand_ins: StandIns) -> Array:
    """For each run, entry k sums the k rows before it."""
    start = windows.starts[first]
    rows = np.maximum(first - _padded(int((first - start).max()) + 1), start)
    sums = _products(windows, rows, stand_ins)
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


def _shifts(windows: Windows, first: Array, stop: Array) -> StandIns:
    """Less the median of three rows around each run's start, which one outlier cannot move."""
    middle = first + (windows.starts[first] == first)
    rows = np.clip(middle[:, None] + np.arange(-1, 2), 0, stop[:, None] - 1)
    medians = np.sort(windows.columns[1:, rows], axis=2)[:, :, 1]
    return StandIns(enumerate(-medians[:, None], 1))


def _products(windows: Windows, rows: Array, stand_ins: StandIns) -> Array:
    """The products of each pair of columns in some rows, as a packed lower triangle."""
    columns = windows.columns.take(rows, axis=1, mode="clip")
    StandIns({j: weights[:, :, None] for j, weights in stand_ins.items()}).apply(columns)
    weighted = columns if windows.weights is None else columns * windows.weights[rows]
    width = len(columns)
    out = np.empty((width * (width + 1) // 2, *rows.shape))
    for i in range(width):
        np.multiply(weighted[i], columns[: i + 1], out=out[_row(i)])
    return out


def _faded_sums(sums: Array, ages: Array) -> Array:
    """Running sums in which each entry is halved for every half-life since its row."""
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
