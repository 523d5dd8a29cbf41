"""A frame's rows as series with a place for every step, and the seasons that their step implies."""

from typing import NamedTuple

import numpy as np

from lsqformula.data import dtypes
from lsqformula.data.sources import Source
from lsqformula.data.sources.frames import Frame
from lsqformula.data.time import segments
from lsqformula.data.time.calendar import Calendar
from lsqformula.data.time.clock import Clock
from lsqformula.data.time.order import BAD_SERIES, Timing, in_time_order
from lsqformula.data.time.spans import MONTH
from lsqformula.data.time.stamps import DAY
from lsqformula.errors import DataError, listing, warn
from lsqformula.fitting.forecaster import local_time
from lsqformula.linalg.forecasting.series import Ragged
from lsqformula.linalg.precise import Array
from lsqformula.results.forecast.history import last_rows
from lsqformula.rows.columns import attach

_NOT_IN_MEMORY = "A forecaster needs the rows in memory, to put them in order. Load the columns."
_WEEK, _YEAR = 7 * DAY, 12 * MONTH
LONGEST_SEASON = 10_080  # a week of minutes
_LARGEST = 1e150  # whose square is still a number


class Observations(NamedTuple):
    """The known values of some series, sorted by series and then by step."""

    calendar: Calendar  # in which each series ends at its last value
    series: Array
    steps: Array  # on the local clock
    values: Array
    unplaced: Array  # for each series, whether its distance from a fit's rows is unknown

    def ends(self, length: int) -> Ragged:
        """Lay out the last `length` steps of each series, from the first known value among them."""
        return Ragged.of(self.series, self.steps, self.values, length)

    def after(self, calendar: Calendar, earlier: Ragged) -> "Observations":
        """Add the values of a fit's series, at the steps before these ones' ends that they lack."""
        in_fit = calendar.find(self.calendar.labels)
        given = np.bincount(self.series)
        unclear = self.unplaced & (in_fit >= 0)
        if (unclear & (given < earlier.lengths[in_fit])).any():
            raise DataError(
                "The rows of history= cannot be placed after the forecaster's own, since the steps "
                "between them are unknown. Pass whole series, or fit with time= and a fixed step=."
            )
        continued = np.flatnonzero((in_fit >= 0) & ~unclear)
        kept = earlier.take(in_fit[continued])
        edges = segments.from_lengths(kept.lengths)
        back = segments.by_row(kept.lengths, edges) - segments.rows_within(edges)
        series = segments.by_row(continued, edges)
        steps = segments.by_row(self._local_counts(calendar)[in_fit[continued]], edges) - back
        values = kept.values[segments.by_row(kept.stops, edges) - back]
        wanted = ~np.isnan(values) & (steps < self._local_counts(self.calendar)[series])
        series = np.append(self.series, series[wanted])
        steps = np.append(self.steps, steps[wanted])
        values = np.append(self.values, values[wanted])
        order = np.lexsort((steps, series))  # which is stable, so a new value comes before an old
        is_first = np.append(True, (np.diff(series[order]) != 0) | (np.diff(steps[order]) != 0))
        order = order[is_first]
        return self._replace(series=series[order], steps=steps[order], values=values[order])

    def _local_counts(self, calendar: Calendar) -> Array:
        """Return the step after the end of each series of a calendar, on these rows' clock."""
        return calendar.counts + local_time.shifts(self.calendar, calendar.last)


def read(source: Source, response: str, timing: Timing) -> Observations | None:
    """Put a frame's rows in time order, and return their known values, or None if it has none."""
    names = [response, *filter(None, [timing.time]), *timing.panel]
    for name in names:
        source = attach(source, name, "")[0]
    frame = source.in_memory(_NOT_IN_MEMORY).partition(names, 0)
    if not frame.columns[response].notna().any():
        return None

    def too_large(rows: Frame, _: Clock) -> dict[str, Array]:
        reason = f"{response!r} is infinite or past {_LARGEST:g}. Mark those values as missing."
        return {reason: np.abs(_numbers(rows, response)) > _LARGEST}

    ordered, _, clock, lacking = in_time_order(frame, timing, too_large)
    if clock.calendar.step.unit == "trading" and timing.learned is None:
        # A holiday becomes a hole, so that every week has five steps and keeps its pattern.
        ordered, _, clock, _ = in_time_order(ordered, timing._replace(step="B"))
    untimed = len(frame) - len(ordered) - lacking.pop(BAD_SERIES, 0)
    if untimed:
        columns = listing(name for name, count in lacking.items() if count)
        warn(f"Rows that lack {columns} were left out: {untimed:,} of them.")
    values = _numbers(ordered, response)
    if (np.abs(values) > _LARGEST).any():
        raise DataError(
            f"The response {response!r} has values that are infinite or past {_LARGEST:g}. Make "
            "them missing, or leave their rows out."
        )
    return _known(clock, values, response, timing.learned)


def _numbers(frame: Frame, response: str) -> Array:
    column = frame.columns[response]
    kind = dtypes.kind_of(column, response)
    if kind in ("date", "span"):
        raise DataError(f"The response {response!r} holds times. Name a column of numbers.")
    return dtypes.to_numbers(column, kind, response).astype(float, copy=False)


def _known(
    clock: Clock, values: Array, response: str, fitted: Calendar | None
) -> Observations | None:
    """Keep the rows that have a value, and name the series that are left with none."""
    rows = np.flatnonzero(~np.isnan(values))
    if not len(rows):
        return None
    series = clock.series[rows]
    ends, calendar = last_rows(clock, ~np.isnan(values))
    present = clock.series[ends]
    empty = clock.calendar.labels.delete(present)
    if fitted is not None:
        empty = empty[fitted.find(empty) < 0]
    if len(empty):
        warn(f"No row of {listing(empty.tolist())} has {response!r}, so there is no forecast.")
    unplaced = np.zeros(len(ends), bool) if clock.unplaced is None else clock.unplaced[present]
    numbers = present.searchsorted(series) if len(present) < len(clock.edges) - 1 else series
    steps = clock.steps[rows]
    if local_time.has_zone(calendar):
        steps = steps + local_time.shifts(calendar, clock.times[rows])
        kept = local_time.not_repeated(numbers, steps)
        rows, numbers, steps = rows[kept], numbers[kept], steps[kept]
    return Observations(calendar, numbers, steps, values[rows], unplaced)


def calendar_periods(calendar: Calendar, horizon: int) -> tuple[float, ...] | None:
    """Return the steps in a day, a week and a year, or None if the times do not tell them.

    Steps of less than a day get the year only if the horizon is over two weeks.
    """
    step = calendar.step
    span = calendar.span
    if step.unit in ("weekday", "trading") and step.size == 1:
        days = step.weekmask.count("1") or 5
        periods = [days] if len(step.listed) else [days, days * _YEAR / _WEEK]
    elif span is None or span.length * LONGEST_SEASON < DAY:
        return None
    else:
        wants_year = span.length >= DAY or horizon * span.length > 2 * _WEEK
        periods = [cycle / span.length for cycle in (DAY, _WEEK, _YEAR)[: 2 + wants_year]]
    return tuple(float(period) for period in periods if 2 <= period <= LONGEST_SEASON)
