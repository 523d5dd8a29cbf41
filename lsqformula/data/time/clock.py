"""Rows in time order, series by series: where lags come from, and what counts the steps.

A *step* is the unit of a series' time, and a *hole* is a step without a row. A *timeline* is one
array with a place for every step, holes included, on which a lag is a plain shift.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from lsqformula import limits
from lsqformula.data.dtypes import Array
from lsqformula.data.time import segments, stamps
from lsqformula.data.time.calendar import Calendar
from lsqformula.errors import DataError, check_limit
from lsqformula.parallel import cached_property

_UNPLACED_TIMES = (
    "These rows cannot be placed in time: trend(), fourier() and season() count the times that "
    "occur, and some may lie between the fit's rows and these. Pass every row from the fit's last "
    "one on, or fit with a fixed step=, such as 'B' or 'D'."
)
_UNPLACED_LABELS = (
    "These rows cannot be placed in time: trend(), fourier() and season() count rows, but the "
    "index starts again or has gaps, and no response shows these to be the fit's own rows. Fit "
    "with time=, or use fit.forecast() for the rows that follow the fit."
)


@dataclass(frozen=True, eq=False)
class Clock:
    """The place in time of rows that are sorted by series and then by time."""

    calendar: Calendar  # of these rows' series
    times: pd.Index  # or the index labels, if rows have no times
    edges: Array  # where each series starts, and the end
    counted: Array  # each row's step, to be trusted only if there is no `doubt`
    reach: int = 0  # lags up to this many steps share one timeline
    doubt: str = ""  # why steps cannot be counted
    unplaced: Array | None = None  # the series of new rows whose distance from the fit is unknown
    _slots: dict[int, Array | slice] = field(default_factory=dict, init=False)  # by reach

    @property
    def steps(self) -> Array:
        """Each row's steps since its series began. They rise by more than one across a hole."""
        if self.doubt:
            raise DataError(self.doubt)
        return self.counted

    @cached_property
    def series(self) -> Array:
        """The number of each row's series."""
        return segments.series_of_rows(self.edges)

    def slots(self, reach: int) -> Array | slice:
        """Return each row's place on a timeline, as a slice if the places have no gap.

        `reach` empty places lie around each series, and up to as many in each hole. A lag of at
        most `reach` steps is then a plain shift, which never skips a hole or enters another series.
        """
        if reach not in self._slots:
            gaps = np.minimum(np.diff(self.steps, prepend=self.steps[:1]), reach + 1)
            gaps[self.edges[1:-1]] = reach + 1
            slots = gaps.cumsum() + reach
            unbroken = not len(slots) or slots[-1] - slots[0] == len(slots) - 1
            what = "The lags span {} steps over all series"
            check_limit(slots[-1:].sum(), limits.MATRIX_CELLS, what, "Use shorter lags.")
            self._slots[reach] = slice(reach, reach + len(slots)) if unbroken else slots
        return self._slots[reach]

    def timeline(self, values: Array, reach: int, empty: float = np.nan) -> "Timeline":
        """Lay out a value for each row on a timeline with room for lags up to `reach`."""
        slots = self.slots(reach)
        line = np.full((slots.stop if isinstance(slots, slice) else slots[-1] + 1) + reach, empty)
        line[slots] = values
        return Timeline(line, slots)

    def earlier(self, steps: int) -> Array:
        """Return the row so many steps before each row, or -1. Negative steps look ahead."""
        rows = np.arange(len(self.counted))
        return self.timeline(rows, max(self.reach, abs(steps)), -1).lag(steps)[:]

    def window(self, rows: Array, start: int, stop: int) -> Array:
        """Return, for each of `rows`, the rows from `start` steps after it up to `stop`, or -1."""
        reach = max(self.reach, abs(start), abs(stop))
        line = self.timeline(np.arange(len(self.counted)), reach, -1)
        return line.line[line.places(rows)[:, None] + np.arange(start, stop)]

    def counter(self, name: str) -> Array:
        """Return each row's "trend", "phase" or "elapsed".

        The trend counts steps from each series' start, and the phase from the first time of any
        series, both from 1. `elapsed` measures the time since that first time.
        """
        calendar = self.calendar
        if name == "elapsed" and calendar.timed:
            return stamps.elapsed_units(self.times) - calendar.epochs[self.series]
        steps = self.steps + (0.0 if name == "elapsed" else 1.0)
        if self.unplaced is not None and self.unplaced.any():
            raise DataError(_UNPLACED_TIMES if calendar.timed else _UNPLACED_LABELS)
        return steps + calendar.phases[self.series] if name == "phase" else steps

    @cached_property
    def moments(self) -> Array:
        """The rank of each row's step among those of all series. Forward folds cut between them."""
        calendar = self.calendar
        if not calendar.timed:
            return self.counted
        keys = stamps.sort_keys(self.times)
        if calendar.step.unit != "rows":
            keys = self.counted + np.floor(calendar.phases + calendar.step.slack)[self.series]
        return np.unique(keys, return_inverse=True)[1]

    def with_steps(self, series: Array, steps: Array) -> "tuple[Clock, Array]":
        """Return the clock with a new row for each pair of a series and a step, and the row order.

        The order gives each row's position among the present rows followed by the new ones. A new
        row has no time unless the calendar tells it.
        """
        times = self.calendar.times_at(series, steps)
        if times is None:
            times = self.times[:1].repeat(len(steps)) if len(self.times) else self.times
            times = times.where(np.zeros(len(times), bool))
        series = np.append(self.series, series)
        steps = np.append(self.counted, steps)
        order = np.lexsort((steps, series))
        edges = series[order].searchsorted(np.arange(len(self.edges)))
        times = self.times.append(times)[order]
        return replace(self, times=times, edges=edges, counted=steps[order]), order

    def each_series(
        self, run: Callable[[list[Any]], Any], args: Sequence[Any], columns: Sequence[int]
    ) -> Any:
        """Call a function on one series at a time, with an empty row for each step that has none.

        So `x.shift()` and `x.ffill()` count steps, and stay in their series. `columns` are the
        positions of the arguments that have a value for each row.
        """
        steps = self.steps
        results = []
        for start, stop in pairwise(self.edges):
            at = steps[start:stop] - steps[start]
            series_args = list(args)
            what = "With its holes, a series has {} steps"
            check_limit(at[-1], limits.STREAMED_DISTINCT, what, "Use lag(), or another step=.")
            for i in columns:
                series_args[i] = args[i].iloc[start:stop].set_axis(at).reindex(range(at[-1] + 1))
            results.append(run(series_args).iloc[at])
        return pd.concat(results, ignore_index=True)


@dataclass(frozen=True)
class Timeline:
    """A column laid out step by step, with empty places for holes and between series."""

    line: Array
    slots: Array | slice  # the place of each row

    def places(self, rows: Array) -> Array:
        """Return the place on the line of each of some rows."""
        return rows + self.slots.start if isinstance(self.slots, slice) else self.slots[rows]

    def lag(self, steps: int) -> "Array | Lagged":
        """Return each row's value so many steps earlier, without copying. Index it for an array."""
        if isinstance(self.slots, slice):
            return self.line[self.slots.start - steps : self.slots.stop - steps]
        return Lagged(self.line, self.slots, steps)

    def moving_average(self, length: int) -> Array:
        """Return, for each row, the mean of the `length` values before it.

        The window is split by the binary digits of its length into sums of 1, 2, 4, ... values.
        Nothing is subtracted, as it is from a running total, so an outlier leaves no trace.
        """
        sums = replace(self, line=self.line.copy())  # at each place, of the `width` values up to it
        total = np.zeros(())
        done = 0
        for bit in range(length.bit_length()):
            width = 1 << bit
            if length & width:
                total = total + sums.lag(done + 1)[:]
                done += width
            sums.line[width:] = sums.line[width:] + sums.line[:-width]
        return total / length


@dataclass(frozen=True)
class Lagged:
    """A lagged column that is gathered block by block, so that many lags share one timeline."""

    line: Array
    slots: Array
    steps: int
    ndim = 1
    dtype = np.dtype(float)

    def __getitem__(self, rows: Array | slice) -> Array:
        return self.line[self.slots[rows] - self.steps]
