"""The steps that a forecast covers, and the values that the other columns take there.

A future value comes from the frame that the caller gives; else from the rows after a series' last
response; else from a column that is constant in each series. The calendar gives the times.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from lsqformula.data.dtypes import Array, Kind
from lsqformula.data.sources import Source, open_source
from lsqformula.data.time import segments, stamps
from lsqformula.data.time.clock import Clock
from lsqformula.data.time.order import Timing, in_time_order
from lsqformula.data.time.placing import place
from lsqformula.errors import DataError
from lsqformula.formula.evaluate import Table
from lsqformula.results.forecast.history import TIMES, History
from lsqformula.results.forecast.tables import first_present, take_or_missing
from lsqformula.rows.checks import check_kinds
from lsqformula.rows.columns import attach
from lsqformula.rows.rows import table_of

SHARED_NEEDS_TIMES = (
    "The series end at different times, so future values for all of them need times. Add those, "
    "or give each series its own rows."
)


class Future:
    """The next `steps` of each series, and `spare` more that only leads read.

    `grid` numbers the rows of the forecast's table, with a row for each series and a column for
    each step: those of the history, then the future ones. `given` names the columns that have
    future values.

    A frame of `data` that lacks the panel's columns is one calendar for all the series, as it is if
    `shared`. Each then takes the rows after its own end. If the frame does not suit some series,
    they get no values from it, and `complaint` says why. If it suits none, that is an error.
    """

    def __init__(
        self,
        past: History,
        steps: int,
        spare: int,
        data: object,
        kinds: Mapping[str, Kind],
        shared: bool = False,
    ) -> None:
        self.past = past
        self.steps = steps
        self.complaint = ""
        self._calendar = past.calendar
        count = len(past.calendar.labels)
        width = past.length + steps + spare
        self.grid = np.arange(count * width).reshape(count, width)
        self._row_steps = (past.calendar.counts[:, None] - past.length + np.arange(width)).ravel()
        self._forecast_rows = self.grid[:, past.length : past.length + steps].ravel()
        # The frame's columns, and its row for each series and future step, or -1.
        self._columns: Mapping[str, pd.Series] = {}
        self._rows = np.full((count, steps + spare), -1)
        self._times: pd.Index | None = None
        if data is not None:
            self._read(open_source(data), kinds, shared)
        calendar = self._calendar  # reading may have added holidays
        if self._times is None:
            self._times = calendar.times_at(np.arange(count).repeat(width), self._row_steps)
        if self._times is None and TIMES in past.later and steps <= past.ahead:
            self._times = self._spread(past.later[TIMES], past.later_rows(steps + spare))
        self.given = {*self._columns, *past.later, *past.constants, *calendar.panel}
        if calendar.time is not None and self._times is not None:
            self.given.add(calendar.time)

    @property
    def times(self) -> pd.Index | None:
        """The times of the forecast rows, or None if nothing tells them."""
        return None if self._times is None else self._times[self._forecast_rows]

    def _panel_columns(self) -> list[pd.Index]:
        """Return each series' value in each column of the panel."""
        labels = self._calendar.labels
        names = self._calendar.panel
        if len(names) < 2:
            return [labels.rename(name) for name in names]
        return [pd.Index(values, name=name) for name, values in zip(names, zip(*labels))]

    def _on_grid(self, future_rows: Array) -> Array:
        """Extend positions for the future steps to the whole grid, with -1 in the history."""
        return np.hstack([np.full((len(future_rows), self.past.length), -1), future_rows])

    def _spread(self, times: pd.Series, future_rows: Array) -> pd.Index:
        """Return the table's times, from the positions among some times of the future ones."""
        on_grid = take_or_missing(times, self._on_grid(future_rows).ravel())
        return pd.Index(on_grid, name=self._calendar.last.name)

    def _read(self, source: Source, kinds: Mapping[str, Kind], shared: bool) -> None:
        """Find each series' rows in the future frame, and their times if only it can tell them."""
        calendar = self._calendar
        clock = self._open(source, kinds)
        lacks_keys = clock.calendar.panel != calendar.panel
        has_times = calendar.timed and clock.calendar.timed and clock.calendar.time == calendar.time
        times = clock.times
        if has_times and len(times):
            if not stamps.are_comparable(times, calendar.last):
                raise DataError(_starts_wrongly(times[0], calendar.last.max()))
            zone = getattr(calendar.last, "tz", None)
            times = times.tz_convert(zone) if zone else times
        starts, stops = self._locate_series(clock)
        if (shared or lacks_keys) and has_times and len(times):
            starts = _first_after(calendar.last, times, starts, stops)
        elif lacks_keys and calendar.timed and calendar.last.nunique() > 1:
            raise DataError(SHARED_NEEDS_TIMES)
        counts = stops - starts
        ahead = np.arange(self._rows.shape[1])
        self._rows = np.where(ahead < counts[:, None], starts[:, None] + ahead, -1)
        self._leave_out(
            counts < self.steps,
            f"The forecast has {self.steps:,} steps, but the future frame has {counts.min():,} "
            "rows for a series. Give a row for each step.",
        )
        by_position = not (calendar.timed or calendar.panel)
        if by_position and len(times) > self.steps and calendar.last[0] in self._labels:
            raise DataError(
                f"The future frame holds the series' own last row, {calendar.last[0]}. Pass only "
                f"the {self.steps:,} rows that follow it."
            )
        if has_times:
            self._accept_times(times)

    def _open(self, source: Source, kinds: Mapping[str, Kind]) -> Clock:
        """Keep the future frame's columns, sorted by any series and times. Return their clock."""
        refusal = "The future values must be a frame in memory."
        frame = source.in_memory(refusal)
        calendar = self._calendar
        available = (*frame.columns, *frame.index.names)
        time = calendar.time if calendar.time in available else None
        keys = tuple(name for name in calendar.panel if name in available)
        names = [*keys, *(name for name in (time, *kinds) if name and name in available)]
        for name in names:
            frame = attach(frame, name, "")[0].in_memory(refusal)
        frame = frame.select(names)
        check_kinds(table_of(frame), kinds, "the future rows")
        frame, _, clock, _ = in_time_order(frame, Timing(time, keys, step="rows"))
        self._columns = frame.columns
        self._labels = frame.index
        return clock

    def _locate_series(self, clock: Clock) -> tuple[Array, Array]:
        """Return where each series' rows start and stop in the sorted future frame."""
        keys = clock.calendar.panel
        labels = self._calendar.labels
        if keys and keys != self._calendar.panel:
            shared_keys = [column for column in self._panel_columns() if column.name in keys]
            labels = (
                shared_keys[0]
                if len(shared_keys) == 1
                else pd.Index(zip(*shared_keys), object, tupleize_cols=False)
            )
        series = clock.calendar.find(labels) if len(clock.times) else np.full(len(labels), -1)
        starts, stops = np.append(clock.edges[:-1], 0), np.append(clock.edges[1:], 0)
        return starts[series], stops[series]

    def _leave_out(self, unsuited: Array, complaint: str) -> None:
        """Take no future values from the frame for some series, or raise if that leaves none."""
        if unsuited.any():
            self._rows[unsuited] = -1
            self.complaint = complaint
            if (self._rows < 0).all():
                raise DataError(complaint)

    def _accept_times(self, times: pd.Index) -> None:
        """Leave out the future rows whose times are not their series' next ones.

        Where the steps are irregular, those become the table's times. Otherwise the calendar tells
        the times, and learns any new holidays.
        """
        calendar = self._calendar
        last = calendar.last
        first = times[self._rows[:, 0]]
        too_early = (self._rows[:, 0] >= 0) & ~np.asarray(first > last)
        worst = too_early.argmax()
        self._leave_out(too_early, _starts_wrongly(first[worst], last[worst]))
        if calendar.step.unit in ("rows", "observed"):
            self._times = self._spread(pd.Series(times), self._rows)
            return
        used = self._rows >= 0
        series = np.flatnonzero(used[:, 0])
        edges = segments.from_lengths(used[series].sum(axis=1))
        given = times[self._rows[used]].rename(last.name)
        placed = place(given, edges, calendar.labels[series], calendar)
        assert placed.unplaced is not None
        wanted = self._row_steps.reshape(self.grid.shape)[:, self.past.length :][used]
        is_misplaced = np.logical_or.reduceat(placed.counted != wanted, edges[:-1])
        skips = np.zeros(len(last), bool)
        skips[series] = placed.unplaced | is_misplaced
        what = "trading days" if calendar.step.unit == "trading" else "a step"
        self._leave_out(
            skips,
            f"The future rows must follow the series step by step, but they skip {what} after "
            f"{last[skips.argmax()]}. Give a row for each step, or leave out their times.",
        )
        self._calendar = replace(calendar, step=placed.calendar.step)

    def _column(self, name: str) -> pd.Series:
        """Return a column of the table, with each series' history and then its future."""
        past = self.past
        calendar = self._calendar
        count, width = self.grid.shape
        if name in calendar.panel:
            return pd.Series(self._panel_columns()[calendar.panel.index(name)].repeat(width))
        future = width - past.length
        in_history = np.hstack([past.rows(past.length), np.full((count, future), -1)])
        sources = [
            (past.columns.get(name), in_history),
            (self._columns.get(name), self._on_grid(self._rows)),
            (past.later.get(name), self._on_grid(past.later_rows(future))),
            (past.constants.get(name), self.grid // width),
        ]
        if name == calendar.time and self._times is not None:
            sources.append((pd.Series(self._times), self.grid))
        elif name not in past.columns:
            # No term reads its history, so the first future value holds the place, and the dtype.
            slots = np.maximum(np.arange(width), past.length)
            sources = [(column, rows[:, slots]) for column, rows in sources]
        return first_present(sources)

    def table(self, names: Sequence[str]) -> Table:
        """Return the table of these columns, with each series' history and then its future."""
        grid = self.grid
        past = self.past
        times = pd.RangeIndex(grid.size) if self._times is None else self._times
        edges = np.arange(len(grid) + 1) * grid.shape[1]
        clock = Clock(
            self._calendar, times, edges, self._row_steps, past.length, unplaced=past.unplaced
        )
        return Table({name: self._column(name) for name in names}, grid.size, 0, clock)

    def index(self) -> pd.Index:
        """Return the index: any series, then times, steps, or labels if those rose by one."""
        calendar = self._calendar
        index = self.times
        if index is None and calendar.timed:
            index = pd.Index(np.tile(np.arange(1, self.steps + 1), len(self.grid)), name="step")
        elif index is None:
            index = pd.Index(self._row_steps[self._forecast_rows])
            last = calendar.last
            if not calendar.panel and last.dtype.kind == "i" and calendar.widest_gap == 1:
                index = (index + last[0] + 1 - calendar.counts[0]).rename(last.name)
        if not calendar.panel:
            return index
        return pd.MultiIndex.from_arrays(
            [*(labels.repeat(self.steps) for labels in self._panel_columns()), index]
        )


def _first_after(ends: pd.Index, times: pd.Index, starts: Array, stops: Array) -> Array:
    """Return, in each range of some sorted times, the position of the first after an end."""
    end_keys, keys = np.split(stamps.sort_keys(ends.append(times)), [len(ends)])
    ranges = zip(starts.tolist(), stops.tolist(), end_keys)
    return np.array([a + keys[a:b].searchsorted(end, "right") for a, b, end in ranges])


def _starts_wrongly(first: object, last: object) -> str:
    return (
        f"The future rows must follow the series step by step, after its last time, {last}. They "
        f"start at {first}."
    )
