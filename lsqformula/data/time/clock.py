"""Rows in time order, series by series: where lags come from, and what counts the steps."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from lsqformula import limits
from lsqformula.data import dtypes
from lsqformula.data.dtypes import Array
from lsqformula.data.time import calendar
from lsqformula.data.time.calendar import Grid
from lsqformula.errors import DataError, check_limit
from lsqformula.parallel import cached_property

# The weekdays from one trading day to the next, across holidays.
_USUAL_CLOSURE, _LONGEST_CLOSURE = 4, 10
_SPACINGS = {
    "grid": "Time counts steps on a regular grid; a lag that falls in a hole is missing.",
    "trading days": "The times are trading days, so time counts rows.",
    "irregular": "The times are irregular, so time counts rows.",
    "rows": "No times were given, so time counts rows in their order.",
}


@dataclass(frozen=True)
class Calendar:
    """What a fit learned about time, so that new rows continue its count."""

    time: str | None  # the column, or None for the index or row order
    panel: str | None
    spacing: str  # "grid", "trading days", "irregular" or "rows"
    grid: Grid | None
    labels: pd.Index  # of the series; one None without a panel
    first: pd.Index  # each series' first and last time, or its index label if rows have no times
    last: pd.Index
    counts: Array
    offsets: Array  # the trading days before each series starts
    widest_gap: float  # between the times of a series, where they count rows

    def __str__(self) -> str:
        return _SPACINGS[self.spacing]

    def resumes(self, gaps: Array) -> Array:
        """Whether a row that far after a series' last could be its next."""
        usual = _USUAL_CLOSURE if self.spacing == "trading days" else 0
        return (gaps > 0) & (gaps <= max(self.widest_gap, usual) * (1 + 1e-9))

    def is_thinned(self, gaps: Array) -> bool:
        """Whether the gaps between later rows show that some were left out.

        A few may be wider than any so far, but not most.
        """
        trading = self.spacing == "trading days"
        if trading and gaps.max(initial=0) > max(self.widest_gap, _LONGEST_CLOSURE):
            return True
        return len(gaps) > 3 and bool(np.median(gaps) > (1 if trading else self.widest_gap))


@dataclass(frozen=True)
class Clock:
    """The place in time of rows that are sorted by series and then by time."""

    calendar: Calendar
    times: pd.Index  # or the index labels, if rows have no times
    edges: Array  # where each series starts, and the end
    known: Array  # each series' position in the calendar, or -1
    reach: int  # the furthest that any term looks back
    steps: Array  # counts up within a series, by more than one across a hole
    resumed: Array | None = None  # the steps before each series, where they are known outright

    @cached_property
    def series(self) -> Array:
        return np.repeat(np.arange(len(self.edges) - 1), np.diff(self.edges))

    @cached_property
    def slots(self) -> Array | slice:
        """Each row's place on one timeline, where holes and the breaks between series are empty."""
        gaps = np.minimum(np.diff(self.steps, prepend=self.steps[:1]), self.reach + 1)
        gaps[self.edges[1:-1]] = self.reach + 1
        slots = gaps.cumsum() + self.reach
        if not len(slots) or slots[-1] - slots[0] == len(slots) - 1:
            return slice(self.reach, self.reach + len(slots))
        what = "The lags span {} steps over all series"
        check_limit(slots[-1], limits.MATRIX_CELLS, what, "Use shorter lags.")
        return slots

    def timeline(self, values: Array, empty: Any = np.nan) -> Array:
        slots = self.slots
        line = np.full(slots.stop if isinstance(slots, slice) else slots[-1] + 1, empty)
        line[slots] = values
        return line

    def lag(self, line: Array, steps: int) -> "Array | Lagged":
        slots = self.slots
        if isinstance(slots, slice):
            return line[slots.start - steps : slots.stop - steps]
        return Lagged(line, slots, steps)

    def earlier(self, steps: int) -> Array:
        """The row so many steps before each row, or -1."""
        return self.lag(self.timeline(np.arange(len(self.steps)), -1), steps)[:]

    def moving_average(self, line: Array, length: int) -> Array:
        # Sums of doubling length, so nothing is subtracted and an outlier leaves no trace.
        total, run, done = np.zeros(len(self.steps)), line.copy(), 0
        for bit in range(length.bit_length()):
            if length >> bit & 1:
                total += self.lag(run, done + 1)[:]
                done += 1 << bit
            run[1 << bit :] = run[1 << bit :] + run[: -(1 << bit)]
        return total / length

    def counter(self, name: str) -> Array:
        """`trend` counts from each series' start; `phase` from the first time of any."""
        learned, series = self.calendar, self.series
        if name == "elapsed" and learned.spacing != "rows":
            return calendar.elapsed_units(self.times) - calendar.elapsed_units(learned.first).min()
        if learned.grid is None:
            before = self.before() + (self._offsets() if name == "phase" else 0)
            return self.steps + before[series] + float(name != "elapsed")
        if name == "phase":
            return self.steps + 1.0
        starts = learned.grid.steps(learned.first, "")[self.known]
        starts = np.where(self.known < 0, self.steps[self.edges[:-1]], starts)
        return self.steps + 1.0 - starts[series]

    def _offsets(self) -> Array:
        """A series that the fit did not see must start on a day that one of its own did."""
        learned, known = self.calendar, self.known.copy()
        if learned.spacing != "trading days":
            return np.zeros(len(known))
        for new in np.flatnonzero(known < 0):
            same = np.flatnonzero(learned.first == self.times[self.edges[new]])
            if not len(same):
                raise _unplaced()
            known[new] = same[0]
        return learned.offsets[known]

    def before(self) -> Array:
        """How many rows of each series came before these, where time is counted in rows."""
        if self.resumed is not None:
            return self.resumed
        learned, known = self.calendar, self.known
        first, counts = self.times[self.edges[:-1]], learned.counts[known]
        same_start = first.astype(object) == learned.first[known].astype(object)
        again = (known < 0) | np.asarray(same_start)
        before, placed = counts, np.zeros(len(known), bool)
        if learned.spacing != "rows":
            gaps = calendar.distances(learned.last[known], first, learned.spacing)
            whole = self._unbroken()
            again, placed = again & whole, whole & learned.resumes(gaps)
        else:
            again &= (known < 0) | (np.diff(self.edges) >= counts)
            numbered = first.dtype.kind == learned.first.dtype.kind == "i"
            if numbered and learned.panel is None and len(first):
                before = (first - learned.first).to_numpy()
                placed = (before > 0) & (learned.last - learned.first + 1 == counts)
                placed &= self.times[-1] - self.times[0] + 1 == len(self.times)
        if not (again | placed).all():
            raise _unplaced()
        return np.where(again, 0, before)

    def _unbroken(self) -> Array:
        """Whether each series shows no sign of rows that were filtered out."""
        learned, known, series = self.calendar, self.known, self.series
        old = np.asarray(self.times <= learned.last[known[series]]) & (known[series] >= 0)
        within = series[1:] == series[:-1]
        gaps = calendar.distances(self.times[:-1], self.times[1:], learned.spacing)
        if learned.is_thinned(gaps[within & ~old[1:] & (known[series[1:]] >= 0)]):
            return np.zeros(len(known), bool)
        skipped = within & old[1:] & (gaps > learned.widest_gap * (1 + 1e-9))
        count = np.bincount(series, old, len(known))
        reaches = np.asarray(self.times[self.edges[1:] - 1] >= learned.last[known])
        short = reaches & (count > 0) & (count != learned.counts[known])
        return ~short & (np.bincount(series[1:], skipped, len(known)) == 0)

    @cached_property
    def moments(self) -> Array:
        """The rank of each row's time among the distinct times of all series."""
        if self.calendar.spacing == "rows":
            return self.steps
        return np.unique(calendar.sort_keys(self.times), return_inverse=True)[1]


def _unplaced() -> DataError:
    return DataError(
        "trend() and fourier() count rows here, so these rows cannot be placed in time. Pass the "
        "series from its first row, use fit.forecast(), or fit with time= on a regular grid."
    )


@dataclass(frozen=True)
class Lagged:
    """A lagged column that is gathered block by block, so that many lags share one timeline."""

    line: Array
    slots: Array
    steps: int
    ndim = 1
    dtype = np.dtype(float)

    def __getitem__(self, rows: Any) -> Array:
        return self.line[self.slots[rows] - self.steps]


def arrange(
    times: pd.Index | None,
    index: pd.Index,
    series: dtypes.Coded | None,
    names: tuple[str | None, str | None],
    reach: int,
    distinct: bool,
    learned: Calendar | None = None,
) -> tuple[Array | None, Clock]:
    """The order that sorts rows by series and time (None if they are), and their clock.

    Rows that lack a time or a series are left out of the order.
    """
    codes = np.zeros(len(index), np.int8) if series is None else series.codes
    present = codes >= 0 if times is None else (codes >= 0) & ~times.isna()
    keys = np.arange(len(index)) if times is None else calendar.sort_keys(times)
    same, order = codes[1:] == codes[:-1], None
    onward = same if times is None else same & (keys[1:] >= keys[:-1])
    if not (present.all() and (onward | (codes[1:] > codes[:-1])).all()):
        order = np.flatnonzero(present)
        order = order[keys[order].argsort(kind="stable")]
        order = order[codes[order].argsort(kind="stable")]
        codes, keys, same = codes[order], keys[order], np.diff(codes[order]) == 0
    stamps = index if times is None else times
    stamps = stamps if order is None else stamps[order]
    if isinstance(stamps, pd.MultiIndex):
        stamps = pd.RangeIndex(len(stamps))
    if distinct and times is not None and (repeated := same & (keys[1:] == keys[:-1])).any():
        raise DataError(
            f"{names[0] or 'The index'!r} has the time {stamps[1:][repeated][0]} more than once in "
            "one series. If the frame stacks several series, name their column with panel=; "
            "otherwise drop or average the repeats."
        )
    edges = np.flatnonzero(np.concatenate([[True], ~same, [True]]))[: len(codes) + 1]
    labels = pd.Index([None], object)[: len(edges) - 1]
    if series is not None:
        labels = series.values[codes[edges[:-1]]]
    resumed = None
    if learned is None:
        learned = _calendar(names, stamps, edges, labels, timed=times is not None)
        resumed = np.zeros(len(labels), int)
    known = np.zeros(len(labels), int)
    if series is not None:
        known = dtypes.positions(labels, learned.labels)
    if learned.grid is None:
        steps = np.arange(len(codes))
        if len(edges) > 2:
            steps -= np.repeat(edges[:-1], np.diff(edges))
    else:
        steps = learned.grid.steps(stamps, names[0] or "index")
    return order, Clock(learned, stamps, edges, known, reach, steps, resumed)


def _calendar(
    names: tuple[str | None, str | None],
    times: pd.Index,
    edges: Array,
    labels: pd.Index,
    timed: bool,
) -> Calendar:
    first, last, counts = times[edges[:-1]], times[edges[1:] - 1], np.diff(edges)
    grid, spacing, offsets, widest = None, "rows", np.zeros(len(labels), int), 0.0
    if timed:
        distinct = times.unique().sort_values()
        grid, spacing = calendar.find_grid(distinct)
        if grid is None:
            gaps = np.delete(calendar.distances(times[:-1], times[1:], spacing), edges[1:-1] - 1)
            widest = float(gaps.max(initial=0))
        if spacing == "trading days":
            offsets = distinct.searchsorted(first)
    return Calendar(*names, spacing, grid, labels, first, last, counts, offsets, widest)
