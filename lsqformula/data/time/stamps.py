"""Reading a column or an index as times: numbers, dates or periods."""

import re

import numpy as np
import pandas as pd

from lsqformula.data import dtypes
from lsqformula.data.dtypes import Array
from lsqformula.errors import DataError, listing

DAY = 86_400_000_000  # in microseconds, the unit in which dates are counted
_OFFSET = r":\d\d(?:\.\d+)?\s?(Z|[-+]\d\d:?\d\d)$"  # from UTC, at the end of a time in text


def as_times(series: pd.Series, name: str, gaps_matter: bool = True) -> pd.Index:
    """Read a column as numbers, dates or periods, if it holds those or ISO 8601 text.

    Unless `gaps_matter`, only the order of the times is used, so codes such as 201901 will do.
    """
    if isinstance(series.dtype, pd.CategoricalDtype):
        series = series.astype(object)
    kind = dtypes.kind_of(series, name)
    if isinstance(series.infer_objects().dtype, pd.PeriodDtype):
        return pd.PeriodIndex(series)
    if kind == "date":
        return pd.DatetimeIndex(dtypes.as_dates(series))
    if kind not in dtypes.LABELS:
        numbers = dtypes.to_numbers(series, kind, name)
        _check_numbers(numbers, name, gaps_matter)
        return pd.Index(numbers.astype(np.int64 if numbers.dtype.kind in "biu" else float))
    # Text is read in UTC if it has zones. Any layout but ISO 8601 could be read in two ways.
    text = series.astype(object).where(series.notna(), None)
    sample = str(text.dropna().iloc[0]) if text.notna().any() else ""
    zoned = re.search(_OFFSET, sample) is not None
    try:
        times = pd.to_datetime(text, format="ISO8601", errors="coerce", utc=zoned)
    except ValueError as error:
        raise DataError(
            f"Some times in {name!r} have a zone and others none. Convert them with pd.to_datetime."
        ) from error
    unread = times.isna() & text.notna()
    if unread.any():
        example = text[unread].iloc[0]
        remedy = f"pd.to_datetime(df[{name!r}], format=...)"
        if re.fullmatch(r"\d{4}[- ]?Q[1-4]", str(example)):  # No format has a code for quarters.
            remedy = f"pd.PeriodIndex(df[{name!r}].str.replace(' ', ''), freq='Q')"
        raise DataError(
            f"The time column {name!r} holds text that is not an ISO 8601 date, such as "
            f"{example!r}. Convert it with {remedy}."
        )
    if zoned:
        _check_one_offset(text, name)
    return pd.DatetimeIndex(times)


def _check_one_offset(text: pd.Series, name: str) -> None:
    """Refuse text that changes its offset, since in UTC its days and hours would shift."""
    offsets = text.dropna().astype(str).str.extract(_OFFSET)[0].dropna()
    distinct = {re.sub(r"Z|[-+]00:?00", "+00:00", offset) for offset in offsets.unique()}
    if len(distinct) > 1:
        raise DataError(
            f"The times in {name!r} have several offsets from UTC, as in summer time: "
            f"{listing(sorted(distinct), 3)}. To count hours and days in UTC, convert them with "
            f"pd.to_datetime(df[{name!r}], utc=True). For the local clock, follow that with "
            ".dt.tz_convert() and the zone's name, such as 'Europe/Paris'."
        )


def _check_numbers(values: Array, name: str, gaps_matter: bool) -> None:
    """Refuse infinite times, and if their gaps matter, dates that are packed like 20190131."""
    if np.isinf(values).any():
        raise DataError(f"The time column {name!r} has infinite values. Leave those rows out.")
    if not gaps_matter:
        return
    values = values[~np.isnan(values)]
    for layout, scale in (("%Y%m", 1), ("%Y%m%d", 100)):
        if len(values) and 180_000 * scale < values.min() and values.max() < 220_000 * scale:
            month = values // scale % 100
            day = values % scale
            valid = (values % 1 == 0) & (month >= 1) & (month <= 12) & (day <= 31)
            if valid.all() and len(np.unique(values // 100)) > 1:
                raise DataError(
                    f"The time column {name!r} holds dates written as numbers, such as "
                    f"{int(values[0])}, whose gaps are not real. Convert it with "
                    f"pd.to_datetime(df[{name!r}], format={layout!r}), or pass step='observed'."
                )


def date_index(index: pd.Index) -> pd.Index | None:
    """Return the index if it holds dates, or its only level that does, or else None."""
    levels = map(index.get_level_values, range(index.nlevels)) if index.nlevels > 1 else [index]
    dated = list(filter(_tells_time, levels))
    return dated[0] if len(dated) == 1 else None


def _tells_time(level: pd.Index) -> bool:
    """Return whether a level of an index holds dates, periods, time spans or ISO 8601 text."""
    first = next(iter(level[:100].dropna()), None)
    if not isinstance(first, str):
        return level.dtype.kind in "Mm" or level.inferred_type in ("date", "datetime", "period")
    # Four digits alone might be a code, so text needs a month too.
    if not re.match(r"\d{4}-\d\d($|-\d\d)", first):
        return False
    return not pd.to_datetime(level.dropna(), format="ISO8601", errors="coerce", utc=True).hasnans


def are_comparable(a: pd.Index, b: pd.Index) -> bool:
    """Return whether two sets of times are of one kind, and both have a zone or neither does."""
    if isinstance(a, pd.DatetimeIndex) and isinstance(b, pd.DatetimeIndex):
        return (a.tz is None) == (b.tz is None)
    return a.dtype == b.dtype or (a.dtype.kind in "if" and b.dtype.kind in "if")


def are_dates(times: pd.Index) -> bool:
    """Return whether times are dates or periods, and not numbers."""
    return isinstance(times, pd.DatetimeIndex | pd.PeriodIndex)


def without_periods(times: pd.Index) -> pd.Index:
    """Replace periods by the dates at which they start."""
    return times.to_timestamp() if isinstance(times, pd.PeriodIndex) else times


def sort_keys(times: pd.Index) -> Array:
    """Return times as exact numbers, in whatever unit they are stored."""
    return times.asi8 if are_dates(times) else times.to_numpy()


def instants(times: pd.Index) -> Array:
    """Return times as exact numbers in a unit that other times share: dates in UTC microseconds."""
    return sort_keys(times.as_unit("us") if isinstance(times, pd.DatetimeIndex) else times)


def wall_clock(times: pd.Index) -> Array:
    """Return dates in microseconds as a local clock shows them, so that all days are equal."""
    return without_periods(times).tz_localize(None).as_unit("us").asi8


def months_of(wall: Array) -> Array:
    """Return the months since January 1970 of some times from `wall_clock`."""
    return wall.view("M8[us]").astype("M8[M]").view(np.int64)


def elapsed_units(times: pd.Index) -> Array:
    """Return times as floats in the units of `elapsed()`: dates in days, and periods counted."""
    if isinstance(times, pd.DatetimeIndex):
        return dtypes.days(pd.Series(times))
    return sort_keys(times).astype(float)
