"""Rows in time order, series by series: where lags come from, and what counts the steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from lsqformula import limits
from lsqformula.data.dtypes import Array
from lsqformula.data.time import stamps
from lsqformula.data.time.calendar import Calendar
from lsqformula.errors import DataError, check_limit
from lsqformula.parallel import cached_property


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

    @property
    def steps(self) -> Array:
        """Each row's steps since its series began. They rise by more than one across a hole."""
        if self.doubt:
            raise DataError(self.doubt)
        return self.counted

    @cached_property
    def series(self) -> Array:
        return np.repeat(np.arange(len(self.edges) - 1), np.diff(self.edges))

    @cached_property
    def _slots(self) -> dict[int, Array | slice]:
        return {}

    def slots(self, reach: int) -> Array | slice:
        """Each row's place on a timeline, where up to `reach` empty places stand for each hole
        and lie around each series."""
        if reach not in self._slots:
            gaps = np.minimum(np.diff(self.steps, prepend=self.steps[:1]), reach + 1)
            gaps[self.edges[1:-1]] = reach + 1
            slots = gaps.cumsum() + reach
            unbroken = not len(slots) or slots[-1] - slots[0] == len(slots) - 1
            what = "The lags span {} steps over all series"
            check_limit(slots[-1:].sum(), limits.MATRIX_CELLS, what, "Use shorter lags.")
            self._slots[reach] = slice(reach, reach + len(slots)) if unbroken else slots
        return self._slots[reach]

    def timeline(self, values: Array, reach: int, empty: Any = np.nan) -> "Timeline":
        slots = self.slots(reach)
        line = np.full((slots.stop if isinstance(slots, slice) else slots[-1] + 1) + reach, empty)
        line[slots] = values
        return Timeline(line, slots)

    def earlier(self, steps: int) -> Array:
        """The row so many steps before each row, or -1. Negative steps look ahead."""
        rows = np.arange(len(self.counted))
        return self.timeline(rows, max(self.reach, abs(steps)), -1).lag(steps)[:]

    def window(self, rows: Array, start: int, stop: int) -> Array:
        """For each of some rows, those from `start` steps after it to before `stop`, or -1."""
        reach = max(self.reach, abs(start), abs(stop))
        line = self.timeline(np.arange(len(self.counted)), reach, -1)
        return line.line[line.places(rows)[:, None] + np.arange(start, stop)]

    def counter(self, name: str) -> Array:
        """`trend` counts steps from each series' start, `phase` from the first time of any, and
        `elapsed` measures the time since then."""
        calendar = self.calendar
        if name == "elapsed" and calendar.timed:
            return stamps.elapsed_units(self.times) - calendar.epochs[self.series]
        steps = self.steps + float(name != "elapsed")
        if self.unplaced is not None and self.unplaced.any():
            raise _unplaced(calendar)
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
        """The clock with further rows at the given steps, and each row's source: its position
        among the present rows followed by the further ones. Those have no time unless the calendar
        tells it."""
        times = self.calendar.times_at(series, steps)
        if times is None:
            times = self.times[:1].repeat(len(steps)) if len(self.times) else self.times
            times = times.where(np.zeros(len(times), bool))
        series, steps = np.append(self.series, series), np.append(self.counted, steps)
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
        steps, results = self.steps, []
        for start, stop in pairwise(self.edges):
            at, own = steps[start:stop] - steps[start], list(args)
            what = "With its holes, a series has {} steps"
            check_limit(at[-1], limits.STREAMED_DISTINCT, what, "Use lag(), or another step=.")
            for i in columns:
                own[i] = args[i].iloc[start:stop].set_axis(at).reindex(range(at[-1] + 1))
            results.append(run(own).iloc[at])
        return pd.concat(results, ignore_index=True)


def _unplaced(calendar: Calendar) -> DataError:
    if calendar.timed:
        return DataError(
            "These rows cannot be placed in time: trend(), fourier() and season() count the times "
            "that occur, and some may lie between the fit's rows and these. Pass every row from "
            "the fit's last one on, or fit with a fixed step=, such as 'B' or 'D'."
        )
    return DataError(
        "These rows cannot be placed in time: trend(), fourier() and season() count rows, but the "
        "index starts again or has gaps, and no response shows these to be the fit's own rows. Fit "
        "with time=, or use fit.forecast() for the rows that follow the fit."
    )


@dataclass(frozen=True)
class Timeline:
    """A column laid out step by step, with empty places for holes and between series."""

    line: Array
    slots: Array | slice  # the place of each row

    def places(self, rows: Array) -> Array:
        return rows + self.slots.start if isinstance(self.slots, slice) else self.slots[rows]

    def lag(self, steps: int) -> "Array | Lagged":
        if isinstance(self.slots, slice):
            return self.line[self.slots.start - steps : self.slots.stop - steps]
        return Lagged(self.line, self.slots, steps)

    def moving_average(self, length: int) -> Array:
        """The mean of the `length` earlier values."""
        # Sums of doubling length, so nothing is subtracted and an outlier leaves no trace.
        run, total, done = replace(self, line=self.line.copy()), np.zeros(()), 0
        for bit in range(length.bit_length()):
            if length >> bit & 1:
                total = total + run.lag(done + 1)[:]
                done += 1 << bit
            run.line[1 << bit :] = run.line[1 << bit :] + run.line[: -(1 << bit)]
        return total / length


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
