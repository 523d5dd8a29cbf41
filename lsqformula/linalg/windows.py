"""A regression for each of many overlapping windows, from sums that are never subtracted.

A window's Gram is the weighted cross-products of its columns [1 X y]. Rows are cut into runs such
that a window ends in one run and starts in it or the one before. Its Gram is then a prefix sum of
one run plus a suffix sum of the other. Both are taken about a row at the boundary, so neither a
drifting level nor an outlier that has left costs any digits.

A window is doubtful if its Gram has too few digits. Neighbouring windows are ill-conditioned in the
same way. So the doubtful windows of a run are summed again together in another round, in a basis
that makes the columns of the last of them more nearly orthogonal, until none is in doubt.

A packed triangle lists the entries of a lower triangle, row by row, along one axis.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from lsqformula import parallel
from lsqformula.linalg import batched
from lsqformula.linalg.batched import Receiver, Systems, batch_size
from lsqformula.linalg.batched_basis import BasisChange
from lsqformula.linalg.precise import Array
from lsqformula.linalg.solve import MOST_ROUNDS

# Running sums are taken in chunks of at most this many rows.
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

    first: Array  # (runs,): the row at which each one's first window ends
    stop: Array  # (runs,): one past the row at which its last window ends
    basis_matrix: Array | None = None  # (columns, columns, runs), after the first round
    rounds: Array | None = None  # for how many rounds the present last window has set the basis

    def batches(self, windows: Windows) -> Iterator["_Runs"]:
        """Yield sets of runs to solve together: of similar length, and few enough for the cache."""
        reach = np.maximum(self.stop - self.first, self.first - windows.starts[self.first])
        classes = np.frexp(reach - 1)[1]  # by powers of two
        budget = batch_size(len(windows.columns))
        for size in np.unique(classes):
            runs = np.flatnonzero(classes == size)
            count = 1 + len(runs) * int(reach[runs].max()) // budget
            for batch in np.array_split(runs, min(len(runs), count)):
                yield _Runs._make(None if array is None else array[..., batch] for array in self)


def solve_windows(windows: Windows, systems: Systems, receive: Receiver) -> None:
    """Solve every window that is wanted, with the settings in `systems`.

    Results go to `receive` batch by batch. A doubtful window is received again, with better ones.
    """
    runs = _Runs(windows.edges[:-1], windows.edges[1:])
    pending = windows.wanted.copy()
    while True:
        task = partial(_solve_round, windows, systems, receive, pending)
        results = parallel.each(task, list(runs.batches(windows)))
        left = [in_doubt for in_doubt in results if len(in_doubt.first)]
        if not left:
            return
        runs = _Runs._make(np.concatenate(arrays, axis=-1) for arrays in zip(*left))
        systems = systems.with_measured_rounding()


def _solve_round(
    windows: Windows, systems: Systems, receive: Receiver, pending: Array, runs: _Runs
) -> _Runs:
    """Solve the windows of some runs once, and return the parts of the runs that are in doubt.

    `pending` marks the windows that are wanted and not yet settled, and is updated in place.
    """
    width = len(windows.columns)
    count = len(runs.first)
    is_first = runs.basis_matrix is None
    if runs.basis_matrix is not None:
        run_basis = BasisChange.from_matrix(runs.basis_matrix)
    else:
        run_basis = _shifts(windows, runs.first, runs.stop) if systems.intercept else BasisChange()
    rounds = np.zeros(count, int) if runs.rounds is None else runs.rounds
    # The range of each run's doubtful windows starts out empty.
    first = runs.stop.copy()
    stop = runs.first.copy()
    next_basis = np.empty((width, width, count))
    for rows, sizes, cross in _grams(windows, runs, run_basis, None if is_first else pending):
        ends = slice(rows[0], rows[-1] + 1) if rows[-1] - rows[0] + 1 == len(rows) else rows
        basis = BasisChange({j: weights.repeat(sizes, axis=1) for j, weights in run_basis.items()})
        solved = batched.solve_many(systems, cross, windows.sizes[ends], basis, is_first)
        pending[ends] &= solved.doubtful
        pending[runs.stop[rounds >= MOST_ROUNDS] - 1] = False  # it will get no better
        doubtful = np.flatnonzero(pending[ends])
        if len(doubtful):
            run_numbers = sizes.cumsum().searchsorted(doubtful, "right")
            np.minimum.at(first, run_numbers, rows[doubtful])
            is_last = np.append(run_numbers[1:] != run_numbers[:-1], True)
            stop[run_numbers[is_last]] = rows[doubtful[is_last]] + 1
            suits_last = batched.better_basis(solved, basis, doubtful[is_last])
            next_basis[:, :, run_numbers[is_last]] = suits_last
        solved.undo(basis)
        receive(ends, solved)
    unsettled = first < stop
    rounds = np.where(stop == runs.stop, rounds + 1, 1)
    return _Runs(first[unsettled], stop[unsettled], next_basis[:, :, unsettled], rounds[unsettled])


def _grams(
    windows: Windows, runs: _Runs, basis: BasisChange, only: Array | None
) -> Iterator[tuple[Array, Array, Array]]:
    """Yield the Grams of the runs' windows, or of those in the mask `only`, a batch at a time.

    Each batch is the rows at which its windows end, how many of those each run has, and the Grams'
    lower triangles. A Gram is a prefix sum of its own run plus a suffix sum of the run before.
    """
    first = runs.first[:, None]
    stop = runs.stop[:, None]
    ages = windows.ages
    width = len(windows.columns)
    suffixes = _suffixes(windows, first, basis)
    carried = None  # each run's last row in the previous batch, and its prefix sum
    length = int((stop - first).max())
    step = 2 * max(batch_size(width) // len(first), 64)
    for offset in range(0, length, step):
        count = min(step, length - offset)
        rows = first + offset + _padded(count)
        inside = rows[:, :count] < stop
        np.minimum(rows, stop - 1, out=rows)
        sums = _products(windows, rows, basis)
        if carried is not None:
            last, totals = carried
            fading = 1.0 if ages is None else np.exp2(ages[last] - ages[rows[:, 0]])
            sums[:, :, 0] += fading * totals
        sums = _running_sums(sums) if ages is None else _faded_sums(sums, ages[rows])
        sums = sums[:, :, :count]
        rows = rows[:, :count]
        carried = rows[:, -1], sums[:, :, -1].copy()
        if only is not None:
            inside &= only[rows]
        if not inside.any():
            continue
        before = _pick(suffixes, np.maximum(first - windows.starts[rows], 0))
        if ages is not None:
            before = before * np.exp2(ages[first] - ages[rows])
        cross = np.empty((width, width, *rows.shape))
        for i in range(width):
            np.add(sums[_packed_row(i)], before[_packed_row(i)], out=cross[i, : i + 1])
        rows = rows.ravel()
        cross = cross.reshape(width, width, -1)
        if not inside.all():
            rows, cross = (array.compress(inside.ravel(), axis=-1) for array in (rows, cross))
        yield rows, np.count_nonzero(inside, axis=1), cross


def _packed_row(i: int) -> slice:
    """Return where row i lies in a packed lower triangle."""
    return slice(i * (i + 1) // 2, (i + 1) * (i + 2) // 2)


def _suffixes(windows: Windows, first: Array, basis: BasisChange) -> Array:
    """Return the sums of products over the k rows before each run's `first` row, for every k.

    The axes are (packed triangle, runs, k). If old rows fade, they are weighted as at `first`.
    """
    start = windows.starts[first]
    rows = np.maximum(first - _padded(int((first - start).max()) + 1), start)
    sums = _products(windows, rows, basis)
    sums[:, :, 0] = 0
    if windows.ages is not None:
        sums *= np.exp2(windows.ages[rows] - windows.ages[first])
    return _running_sums(sums)


def _pick(sums: Array, entries: Array) -> Array:
    """Return `sums[:, run, entries[run]]` for every run, as (packed triangle, runs, windows).

    It is a view, which saves a copy, if every window starts one row after the one before.
    """
    top = entries[0, 0]
    count = entries.shape[1]
    if (entries == top - np.arange(count)).all():
        return sums[:, :, top::-1][:, :, :count]
    flat = entries + sums.shape[2] * np.arange(len(entries))[:, None]
    return sums.reshape(len(sums), -1).take(flat, axis=1, mode="clip")


def _shifts(windows: Windows, first: Array, stop: Array) -> BasisChange:
    """Centre each run on the median of three rows at its start, which one outlier cannot move."""
    middle = first + (windows.starts[first] == first)
    rows = np.clip(middle[:, None] + np.arange(-1, 2), 0, stop[:, None] - 1)
    medians = np.sort(windows.columns[1:, rows], axis=2)[:, :, 1]
    return BasisChange(enumerate(-medians[:, None], 1))


def _products(windows: Windows, rows: Array, basis: BasisChange) -> Array:
    """Return wxᵢxⱼ for each pair of columns in some (runs, rows), as a packed lower triangle."""
    columns = windows.columns.take(rows, axis=1, mode="clip")
    BasisChange({j: weights[:, :, None] for j, weights in basis.items()}).apply(columns)
    weighted = columns if windows.weights is None else columns * windows.weights[rows]
    width = len(columns)
    out = np.empty((width * (width + 1) // 2, *rows.shape))
    for i in range(width):
        np.multiply(weighted[i], columns[: i + 1], out=out[_packed_row(i)])
    return out


def _faded_sums(sums: Array, ages: Array) -> Array:
    """Return running sums in which each entry is halved for every half-life since its row.

    `sums` is (packed triangle, runs, rows), and is overwritten. `ages` is (runs, rows).
    """
    # A scan that doubles its span multiplies only by factors below one, so it cannot overflow.
    span = 1
    while span < sums.shape[2]:
        sums[:, :, span:] += sums[:, :, :-span] * np.exp2(ages[:, :-span] - ages[:, span:])
        span *= 2
    return sums


def _padded(count: int) -> Array:
    """Return the positions 0 to `count` − 1, and a few more, as `_running_sums` needs.

    The further ones let the positions be cut into equal chunks of at most `_CHUNK`.
    """
    chunks = -(-count // _CHUNK)
    return np.arange(count + -count % chunks)


def _running_sums(values: Array) -> Array:
    """Return `cumsum` along the last axis, whose length is `_padded`. `values` is overwritten.

    Each chunk is multiplied by a triangle of ones, which BLAS does far faster than NumPy's loop.
    """
    chunks = -(-values.shape[-1] // _CHUNK)
    size = values.shape[-1] // chunks
    flat = values.reshape(-1, size)
    if chunks > 1:
        totals = (flat @ np.ones(size)).reshape(-1, chunks)
        flat.reshape(-1, chunks, size)[:, 1:, 0] += totals[:, :-1].cumsum(axis=1)
    return (flat @ np.tri(size).T.copy()).reshape(values.shape)
