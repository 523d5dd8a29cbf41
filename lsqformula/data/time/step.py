"""One step of time: how times become whole numbers of steps, and steps become times again.

Rows are sorted by series and time, and series i has those from `edges[i]` up to `edges[i + 1]`.
"""

import datetime
import numbers
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from pandas.tseries.frequencies import to_offset

from lsqformula.data.dtypes import Array
from lsqformula.data.time import segments, stamps
from lsqformula.data.time.spans import Span, localized
from lsqformula.data.time.stamps import DAY
from lsqformula.errors import DataError, OptionError

# How far from a step a time may lie, in steps: on a grid that was found in exact times, and on
# one that the user named. Past a third, a time is nearly as close to the next step.
EXACT, ROUNDED = 0.1, 1 / 3
# Days of the month, beside 1 to 31. The 31st of a shorter month is its last day.
FIRST_WEEKDAY, LAST_DAY, LAST_WEEKDAY = 0, 31, 32

_UNITS = {"number", "period", "instant", "wall", "month", "weekday", "trading", "offset"}
_UNITS |= {"observed", "rows"}
_MONTHS_IN = {"Month": 1, "Quarter": 3, "HalfYear": 6, "Year": 12}
_DAY_OF = {"Begin": (1, FIRST_WEEKDAY), "End": (LAST_DAY, LAST_WEEKDAY)}


@dataclass(frozen=True, eq=False)
class Step:
    """A step is `size` ticks, and the `unit` says what a tick is.

    number, period   the time's own value
    instant, wall    a microsecond, in UTC or on the local clock
    month            a calendar month
    weekday          a day of the `weekmask` that is not `listed` as a holiday
    trading          the same, with holidays learned from the rows
    offset           one application of any other pandas `offset`
    observed         one of the `listed` times
    rows             a row of a series
    """

    unit: str
    size: float = 1
    slack: float = EXACT  # how far from a step a time may lie, in steps
    start: int = 0  # the local time at which weekdays and offsets are counted as 0
    listed: Array = field(default_factory=lambda: np.empty(0, np.int64))
    weekmask: str = ""  # if not Monday to Friday
    offset: tuple[Any, ...] = ()  # the name of its class in pandas, its count and its options
    withheld: int | None = None  # how many of the first observed times a saved model made up

    def __post_init__(self) -> None:
        known = not self.offset or self.offset[0] in pd.offsets.__all__
        if not (self.unit in _UNITS and self.size > 0 and known):
            raise ValueError("its step of time is unknown")

    @classmethod
    def of_span(cls, span: Span, slack: float) -> "Step":
        """Return the step of a span. Whole days follow the local clock through summer time."""
        if span.months:
            return cls("month", span.months, slack)
        return cls("instant" if span.microseconds % DAY else "wall", span.microseconds, slack)

    @property
    def span(self) -> Span | None:
        """The length of a step of dates, if every step has the same."""
        if self.unit in ("instant", "wall"):
            return Span(0, int(self.size))
        return Span(int(self.size), 0) if self.unit == "month" else None

    def withholding(self, count: int) -> "Step":
        """Return the step with made-up times in place of its first `count` observed ones.

        Those belong to a fit's rows, which a file must not hold. The first time is kept, and so are
        the gaps, in order of size, as they tell whether new rows follow on.
        """
        if self.unit != "observed" or self.withheld or count < 2:
            return self
        listed = self.listed.copy()
        listed[1:count] = listed[0] + np.sort(np.diff(listed[: count + 1]))[:-1].cumsum()
        return replace(self, listed=listed, withheld=count)

    @property
    def _workdays(self) -> np.busdaycalendar:
        return np.busdaycalendar(self.weekmask or "1111100", self.listed.astype("M8[D]"))

    def ticks(self, times: pd.Index) -> Array:
        """Return each time as a number of ticks, or NaN if it has no place among them."""
        if self.unit in ("number", "period"):
            return stamps.sort_keys(times)
        if self.unit == "instant":
            return stamps.instants(stamps.without_periods(times))
        if self.unit == "observed":
            return _positions(stamps.instants(times), self.listed)
        wall = stamps.wall_clock(times)
        if self.unit == "wall":
            return wall
        if self.unit == "month":
            return stamps.months_of(wall)
        if self.unit == "offset":
            low = wall.min(initial=self.start)
            high = wall.max(initial=self.start)
            earlier = self._offset_times(start=low, end=self.start)[:-1]
            later = self._offset_times(start=self.start, end=high)
            return _positions(wall, np.append(earlier, later)) - len(earlier)
        days = (wall // DAY).astype("M8[D]")
        workdays = self._workdays
        counts = np.busday_count(np.datetime64(self.start // DAY, "D"), days, busdaycal=workdays)
        return np.where(np.is_busday(days, busdaycal=workdays), counts, np.nan)

    def times(self, ticks: Array, like: pd.Index, days: Array) -> pd.Index | None:
        """Return the times at some ticks, or None if they cannot be known. This inverts `ticks`.

        `like` gives each one's type and time of day, and `days` its day of the month.
        """
        if self.unit == "number":
            whole = like.dtype.kind == "i" and not (ticks % 1).any()
            return pd.Index(ticks.astype(np.int64 if whole else float), name=like.name)
        ticks = ticks.astype(np.int64)
        if self.unit == "rows" or (self.unit == "observed" and (ticks >= len(self.listed)).any()):
            return None
        values = self.listed[ticks] if self.unit == "observed" else ticks
        if not stamps.are_dates(like):
            return pd.Index(values, name=like.name)
        if isinstance(like, pd.PeriodIndex) and self.unit in ("period", "observed"):
            return pd.PeriodIndex.from_ordinals(values, freq=like.freq, name=like.name)
        zone = getattr(like, "tz", None)
        if self.unit in ("instant", "observed"):
            dates = pd.DatetimeIndex(values.view("M8[us]"), name=like.name)
            dates = dates if zone is None else dates.tz_localize("UTC").tz_convert(zone)
        else:
            wall = self._wall_times(ticks, like, days)
            dates = localized(pd.DatetimeIndex(wall.view("M8[us]"), name=like.name), zone)
        if isinstance(like, pd.PeriodIndex):
            return dates.to_period(like.freq)
        return dates.as_unit(like.unit)

    def _wall_times(self, ticks: Array, like: pd.Index, days: Array) -> Array:
        """Return the local times at some ticks, in microseconds, for a unit of the calendar."""
        if self.unit == "wall":
            return ticks
        if self.unit == "offset":
            low = ticks.min(initial=0)
            # One more than is wanted, since pandas 2 needs at least two.
            earlier = self._offset_times(end=self.start, periods=2 - low)[1:-1]
            later = self._offset_times(start=self.start, periods=ticks.max(initial=0) + 1)
            return np.append(earlier, later)[ticks - low]
        if self.unit == "month":
            dates = day_in_month(ticks, days)
        else:
            first = np.datetime64(self.start // DAY, "D")
            dates = np.busday_offset(first, ticks, "forward", busdaycal=self._workdays)
        return dates.view(np.int64) * DAY + stamps.wall_clock(like) % DAY

    @property
    def _frequency(self) -> pd.DateOffset:
        kind, count, options = self.offset
        return getattr(pd.offsets, kind)(count, **options)

    def _offset_times(self, periods: int | None = None, **bounds: int) -> Array:
        """Return the local times that the pandas offset gives within the bounds of a date range."""
        ends = {name: pd.Timestamp(time, unit="us") for name, time in bounds.items()}
        return stamps.wall_clock(pd.date_range(freq=self._frequency, periods=periods, **ends))

    def origins(self, ticks: Array, edges: Array) -> Array:
        """Return the tick of each series' first step.

        The first time may itself be off the grid, so it is moved by the series' median deviation.
        """
        first = ticks[edges[:-1]]
        if self.size == 1 and self.unit != "number":
            return first
        since = ticks - segments.by_row(first, edges)
        deviations = since - np.round(since / self.size).astype(np.int64) * self.size
        if not deviations.any():
            return first
        order = np.lexsort((deviations, segments.series_of_rows(edges)))
        middle = (edges[:-1] + edges[1:] - 1) // 2
        return first + deviations[order[middle]]

    def count(self, ticks: Array, origins: Array, times: pd.Index) -> Array:
        """Return the whole steps from each row's origin to its tick, or raise if it is off grid."""
        exact = (ticks - origins) / self.size
        steps = np.round(exact)
        near = np.abs(exact - steps) <= self.slack
        if not near.all():
            raise DataError(
                f"The time {times[~near][0]} in {times.name or 'the index'!r} is not on the "
                f"regular grid of step={self.name!r}. Round the times to that grid, or fit with "
                "another step=, such as 'observed'."
            )
        return steps.astype(np.int64)

    @property
    def name(self) -> str | float:
        """The step as a user would pass it."""
        if self.span is not None:
            return str(self.span)
        if self.unit in ("number", "period"):
            return float(f"{self.size:.12g}") if self.size % 1 else int(self.size)
        if self.unit == "offset":
            return str(self._frequency.freqstr)
        return "B" if self.unit in ("weekday", "trading") else self.unit


def _positions(values: Array, listed: Array) -> Array:
    """Return where each value is in a sorted array, or NaN if it is not there."""
    at = listed.searchsorted(values)
    return np.where(np.append(listed, listed[-1:])[at] == values, at, np.nan) if len(listed) else at


def day_in_month(months: Array, days: Array | int) -> Array:
    """Return the dates of some days of the month, in months counted from 1970."""
    one_day = np.timedelta64(1, "D")
    first = months.astype("M8[M]").astype("M8[D]")
    last = (months + 1).astype("M8[M]").astype("M8[D]") - one_day
    dates = np.minimum(first + np.maximum(days - 1, 0) * one_day, last)
    dates = np.where(days == FIRST_WEEKDAY, np.busday_offset(first, 0, "forward"), dates)
    return np.where(days == LAST_WEEKDAY, np.busday_offset(last, 0, "backward"), dates)


def days_of_month(times: pd.Index, edges: Array, preferred: int = LAST_DAY) -> Array:
    """Return the day of the month that each series keeps to, or -1 if it keeps to none.

    Several may fit, as the 28th and the last day do in February. The `preferred` is tried first.
    """
    wall = stamps.wall_clock(times)
    months = stamps.months_of(wall)
    dates = (wall // DAY).astype("M8[D]")
    latest = np.maximum.reduceat((dates - day_in_month(months, 1)).view(np.int64) + 1, edges[:-1])
    kept_days = np.full(len(latest), -1)
    for days in (preferred, LAST_DAY, latest, LAST_WEEKDAY, FIRST_WEEKDAY):
        row_days = segments.by_row(np.broadcast_to(days, len(kept_days)), edges)
        fits = np.logical_and.reduceat(day_in_month(months, row_days) == dates, edges[:-1])
        kept_days = np.where((kept_days < 0) & fits, days, kept_days)
        if kept_days.min() >= 0:
            break
    return kept_days


def named_step(value: Any, times: pd.Index) -> tuple[Step, int]:
    """Return the step that `step=` or an index's frequency names, and its day of the month."""
    if isinstance(value, str) and value in ("rows", "observed"):
        listed = np.unique(stamps.instants(times)) if value == "observed" else np.empty(0, int)
        return Step(value, listed=listed), LAST_DAY
    if isinstance(value, numbers.Real) and not isinstance(value, bool | np.timedelta64):
        if isinstance(times, pd.DatetimeIndex) or not 0 < float(value) < np.inf:
            raise _unreadable(value, times)
        size = float(value) if value % 1 else int(float(value))
        return Step("period" if stamps.are_dates(times) else "number", size, ROUNDED), LAST_DAY
    if not stamps.are_dates(times):
        raise _unreadable(value, times)
    try:
        in_months = isinstance(value, str) and value.strip().endswith(("M", "Q", "Y"))
        if in_months or isinstance(value, datetime.timedelta | np.timedelta64):
            return Step.of_span(Span.of(value, "step="), ROUNDED), LAST_DAY
        return _of_offset(to_offset(value), times)
    except (ValueError, TypeError, AttributeError):
        raise _unreadable(value, times) from None


def _of_offset(offset: pd.DateOffset, times: pd.Index) -> tuple[Step, int]:
    """Return the step of a pandas offset, and its day of the month.

    The usual offsets become units that are counted by arithmetic. Any other is left to pandas.
    """
    kind = type(offset).__name__
    count = abs(offset.n)
    if not count:
        raise ValueError
    # Such names as MonthEnd, BQuarterBegin and BusinessMonthEnd have three parts.
    business = kind.startswith("B")
    plain = kind.removeprefix("Business").removeprefix("B")
    for length, months in _MONTHS_IN.items():
        edge = plain.removeprefix(length)
        if edge in _DAY_OF:
            return Step("month", count * months, ROUNDED), _DAY_OF[edge][business]
    start = int(stamps.wall_clock(times).min()) if len(times) else 0
    if kind in ("BusinessDay", "CustomBusinessDay"):
        workdays = offset.calendar or np.busdaycalendar()
        mask = "".join(str(int(day)) for day in workdays.weekmask)
        holidays = workdays.holidays.view(np.int64)
        return Step("weekday", count, EXACT, start, holidays, mask), LAST_DAY
    if kind == "DateOffset" and set(offset.kwds) <= {"months", "years"} and offset.kwds:
        months = offset.kwds.get("months", 0) + 12 * offset.kwds.get("years", 0)
        return Step("month", count * abs(months), ROUNDED), LAST_DAY
    if kind in ("Day", "Week"):
        return Step("wall", count * DAY * (7 if kind == "Week" else 1), ROUNDED), LAST_DAY
    if isinstance(offset, pd.offsets.Tick):
        return Step("instant", abs(offset.nanos) // 1_000 or 1e-3, ROUNDED), LAST_DAY
    options = {name: value for name, value in offset.kwds.items() if name != "calendar"}
    if "holidays" in options:
        options["holidays"] = tuple(map(str, options["holidays"]))
    return Step("offset", start=start, offset=(kind, count, options)), LAST_DAY


def _unreadable(value: object, times: pd.Index) -> OptionError:
    """Return the error for a `step=` that does not suit these times."""
    wanted = "a pandas frequency such as 'D'" if stamps.are_dates(times) else "a positive number"
    return OptionError(
        f"For the times in {times.name or 'the index'!r}, step= must be {wanted}, 'observed' or "
        f"'rows', not {value!r}."
    )
