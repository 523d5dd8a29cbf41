"""Times as whole steps on a regular grid, where they lie on one."""

import re
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lsqformula.data import dtypes
from lsqformula.data.dtypes import Array
from lsqformula.errors import DataError

_TICKS_A_DAY = 86_400_000_000  # microseconds


class Grid(NamedTuple):
    """Times of the form `origin + k * step`, in the named unit."""

    unit: str  # "number", "period", "month", "wall" (local microseconds) or "instant" (UTC ones)
    origin: Any
    step: Any

    def steps(self, times: pd.Index, name: str) -> Array:
        ratio = (_ticks(times, self.unit) - self.origin) / self.step
        steps = np.round(ratio)
        if (off := np.abs(ratio - steps) > 0.1).any():
            raise DataError(
                f"{name!r} has the time {times[off][0]}, which is not on the fit's regular grid. "
                "Give times at the spacing that the fit had."
            )
        return steps.astype(np.int64)

    def after(self, last: pd.Index, count: int, month_ends: bool) -> pd.Index:
        """The times that follow the single one in `last`."""
        ahead, start = np.arange(1, count + 1) * self.step, last[0]
        if self.unit in ("number", "period"):
            return last.repeat(count) + ahead
        if self.unit == "month":
            offset = pd.offsets.MonthEnd if month_ends else lambda k: pd.DateOffset(months=k)
            return pd.DatetimeIndex([start + offset(int(k)) for k in ahead]).as_unit(last.unit)
        spans = pd.to_timedelta(ahead, "us")
        if self.unit == "wall" and last.tz is not None:
            return (start.tz_localize(None) + spans).tz_localize(last.tz, True, "shift_forward")
        return (start + spans).as_unit(last.unit)


def as_times(series: pd.Series, name: str) -> pd.Index:
    """Numbers, dates or periods, from any column that unambiguously holds them."""
    if isinstance(series.dtype, pd.CategoricalDtype):
        series = series.astype(object)
    kind = dtypes.kind_of(series, name)
    if isinstance(series.infer_objects().dtype, pd.PeriodDtype):
        return pd.PeriodIndex(series)
    if kind == "date":
        return pd.DatetimeIndex(dtypes.as_dates(series))
    if kind not in dtypes.LABELS:
        numbers = dtypes.to_numbers(series, kind, name)
        _check_numbers(numbers, name)
        return pd.Index(numbers.astype(np.int64 if numbers.dtype.kind in "biu" else float))
    text = series.astype(object).where(series.notna(), None)
    sample = str(text.dropna().iloc[0]) if text.notna().any() else ""
    zoned = re.search(r":\d\d(\.\d+)?\s?(Z|[-+]\d\d:?\d\d)$", sample) is not None
    times = pd.to_datetime(text, format="ISO8601", errors="coerce", utc=zoned)
    if (unread := times.isna() & text.notna()).any():
        raise DataError(
            f"The time column {name!r} holds text that is not an ISO 8601 date, such as "
            f"{text[unread].iloc[0]!r}. Convert it with pd.to_datetime(df[{name!r}], format=...)."
        )
    return pd.DatetimeIndex(times)


def _check_numbers(values: Array, name: str) -> None:
    if np.isinf(values).any():
        raise DataError(f"The time column {name!r} has infinite values. Leave those rows out.")
    values = values[values == values]
    for layout, scale in (("%Y%m", 1), ("%Y%m%d", 100)):
        if len(values) and 180_000 * scale < values.min() and values.max() < 220_000 * scale:
            month, day = values // scale % 100, values % scale
            valid = (values % 1 == 0) & (month >= 1) & (month <= 12) & (day <= 31)
            if valid.all() and len(np.unique(values // 100)) > 1:
                raise DataError(
                    f"The time column {name!r} holds dates written as numbers, such as "
                    f"{int(values[0])}, whose gaps are not real. Convert it with "
                    f"pd.to_datetime(df[{name!r}], format={layout!r})."
                )


def _ticks(times: pd.Index, unit: str) -> Array:
    if unit == "number":
        return times.to_numpy()
    if unit == "period":
        return times.asi8
    if unit == "month":
        return times.tz_localize(None).to_numpy().astype("M8[M]").view(np.int64)
    return (times.tz_localize(None) if unit == "wall" else times).as_unit("us").asi8


def sort_keys(times: pd.Index) -> Array:
    return times.to_numpy() if times.dtype.kind in "if" else times.asi8


def elapsed_units(times: pd.Index) -> Array:
    """Times as numbers: dates in days, and periods counted."""
    if isinstance(times, pd.DatetimeIndex):
        return dtypes.days(pd.Series(times))
    return sort_keys(times).astype(float)


def distances(earlier: pd.Index, later: pd.Index, spacing: str) -> Array:
    """How far apart pairs of times are: in weekdays, if they are trading days."""
    if spacing != "trading days":
        return elapsed_units(later) - elapsed_units(earlier)
    start, stop = (_ticks(without_periods(t), "wall") // _TICKS_A_DAY for t in (earlier, later))
    return np.busday_count(start.astype("M8[D]"), stop.astype("M8[D]"))


def without_periods(times: pd.Index) -> pd.Index:
    return times.to_timestamp() if isinstance(times, pd.PeriodIndex) else times


def find_grid(times: pd.Index) -> tuple[Grid | None, str]:
    """The grid that distinct, sorted times lie on, or None, and what to call their spacing."""
    if len(times) < 2:
        return None, "irregular"
    dates = without_periods(times)
    unit = "period" if isinstance(times, pd.PeriodIndex) else "number"
    if isinstance(dates, pd.DatetimeIndex):
        wall = _ticks(dates, "wall")
        daily = not np.ptp(wall % _TICKS_A_DAY)
        if daily and _trading(wall // _TICKS_A_DAY):
            return None, "trading days"
        if unit != "period":
            monthly = daily and (dates.day.nunique() == 1 or dates.is_month_end.all())
            unit = "month" if monthly else "wall" if daily else "instant"
    ticks = _ticks(times, unit)
    gaps = np.diff(ticks)
    step = gaps.min()
    if step <= 0:
        return None, "irregular"
    counts = np.round(gaps / step)
    if ticks.dtype.kind == "f":  # such as years with rounded fractions for months
        step = (ticks[-1] - ticks[0]) / counts.sum()
        on_grid = np.abs((ticks[1:] - ticks[0]) / step - counts.cumsum()).max() < 0.02
    else:
        on_grid = not (gaps % step).any()
    # Any whole numbers lie on some grid; it is theirs only if most gaps are one step.
    if not on_grid or (unit != "period" and 2 * np.count_nonzero(counts == 1) < len(gaps)):
        return None, "irregular"
    return Grid(unit, ticks[0].item(), step.item()), "grid"


def _trading(days: Array) -> bool:
    """Whether days run on through the week but never fall on a weekend."""
    weekday, gaps = (days + 3) % 7, np.diff(days)
    crosses = (days[-1] + 3) // 7 > (days[0] + 3) // 7
    return bool(weekday.max() < 5 and crosses and gaps.min() == 1)


def alike(a: pd.Index, b: pd.Index) -> bool:
    """Whether two sets of times can be compared."""
    if isinstance(a, pd.DatetimeIndex) and isinstance(b, pd.DatetimeIndex):
        return (a.tz is None) == (b.tz is None)
    return a.dtype == b.dtype or (a.dtype.kind in "if" and b.dtype.kind in "if")
