"""What a column holds, whatever its dtype, and its values as numbers or as codes of levels.

A column's kind is numbers, dates, text and so on. A level is one distinct value of a category, and
a row's code is the position of its level, or -1 if it has none.
"""

import datetime
import decimal
import math
import numbers
import threading
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lsqformula import parallel
from lsqformula.data.misread import not_numbers_error
from lsqformula.errors import DataError

Array = NDArray[Any]
Kind = Literal["number", "date", "zoned", "span", "text", "category", "empty"]
LABELS = ("text", "category")  # the kinds that name levels
NOUNS = {  # what messages call each kind
    "number": "numbers",
    "date": "dates",
    "zoned": "dates with a time zone",
    "span": "time spans",
    "text": "text",
    "category": "categories",
    "empty": "no values",
}
SCAN_ROWS = 1 << 18  # the rows that one thread takes at a time in a simple scan
EXACT_INTEGERS = 2**53  # from here on, float64 skips some integers
_LOOKUP = threading.Lock()  # pandas 2 builds an index's hash table on first use, without a lock

_KIND_OF_CODE: dict[str, Kind] = {**dict.fromkeys("biuf", "number"), "M": "date", "m": "span"}
_KIND_OF_INFERRED: dict[str, Kind] = {
    **dict.fromkeys(("floating", "integer", "mixed-integer-float", "decimal", "boolean"), "number"),
    **dict.fromkeys(("datetime", "datetime64", "date", "period"), "date"),
    **dict.fromkeys(("timedelta", "timedelta64"), "span"),
    "string": "text",
    "interval": "category",
}
_TYPES_OF_KIND: dict[Kind, Any] = {
    "number": (numbers.Real, decimal.Decimal, np.bool_),
    "date": (datetime.date, np.datetime64),
}


class Coded(NamedTuple):
    """Each row's position in `values`, or -1 where it is missing. Some values may be unused."""

    codes: Array
    values: pd.Index
    ordered: bool = False  # whether the order of the values is the user's


def kind_of(series: pd.Series, name: str) -> Kind:
    """Return what kind of values a column holds. Raise if no model could use them."""
    dtype = series.dtype
    if dtype.kind == "M" and (dates := as_dates(series)).dt.unit != "ns":
        check_finite_dates(dates.to_numpy(dates.dtype.base), name)
    if dtype.kind in _KIND_OF_CODE:
        return _KIND_OF_CODE[dtype.kind]
    if isinstance(dtype, pd.CategoricalDtype) or _is_dictionary(dtype):
        return "category"
    if dtype.kind == "c":
        raise DataError(f"Column {name!r} holds complex numbers. Use its real or imaginary part.")
    if isinstance(dtype, pd.StringDtype) or dtype.kind == "U":
        return "text"
    if isinstance(dtype, pd.PeriodDtype):
        return "date"
    return _kind_of_objects(series, name)


def _kind_of_objects(series: pd.Series, name: str) -> Kind:
    """Return the kind of a column whose dtype does not tell, by looking at its values."""
    try:
        present = series.dropna().to_numpy(object)
    except decimal.InvalidOperation:
        raise DataError(f"Column {name!r} holds a signalling NaN. Replace it with None.") from None
    if not len(present):
        return "empty"
    inferred = _KIND_OF_INFERRED.get(pd.api.types.infer_dtype(present))
    if inferred is not None:
        return inferred
    # pandas calls Decimals among floats "mixed", though all are numbers.
    for kind, types in _TYPES_OF_KIND.items():
        if all(isinstance(value, types) for value in present):
            return kind
    return "text"


def check_finite_dates(dates: Array, name: str) -> None:
    """Refuse SQL's 'infinity', which arrives as the last date that its type can hold.

    That is the largest 64-bit count of ticks, or the largest 32-bit count of days. In nanoseconds
    it is also pandas' `Timestamp.max`, so only a caller that knows their origin checks those.
    """
    ticks = dates.view(np.int64)
    infinity = min((2**31 - 1) * _ticks_a_day(dates), 2**63 - 1)
    if ticks.max(initial=0) < infinity and ticks.min(initial=0) > -infinity:
        return
    if count := np.count_nonzero(np.abs(ticks) >= infinity):  # NaT, the least integer, is negative
        raise DataError(
            f"Column {name!r} holds an infinite date in {count:,} row(s). Leave those rows out, as "
            "SQL's isfinite() does, or give them a real date."
        )


def _ticks_a_day(times: Array) -> int:
    """Return how many of an array's units of time, such as microseconds, make a day."""
    unit = np.datetime_data(times.dtype)[0]
    return int(np.timedelta64(1, "D").astype(f"m8[{unit}]").view(np.int64))


def agree_to_nine_digits(lower: Any, upper: Any) -> Any:
    """Return whether numbers differ, but only past nine significant digits and nine decimal places.

    Rounding makes such differences, and measurement does not. Times such as epoch seconds are large
    enough that theirs show in the decimal places.
    """
    return (lower < upper) & (upper - lower <= 1e-9 * np.minimum(np.abs(upper), 1.0))


def _is_dictionary(dtype: object) -> bool:
    """Return whether a dtype is Arrow's dictionary encoding, its form of a category."""
    return hasattr(getattr(dtype, "pyarrow_dtype", None), "index_type")


def without_dictionary(series: pd.Series) -> pd.Series:
    """Convert an Arrow dictionary to pandas' `category` dtype, and leave other columns alone."""
    return series.array.__arrow_array__().to_pandas() if _is_dictionary(series.dtype) else series


def stored_numbers(series: pd.Series) -> Array | None:
    """Return the column's own memory if it is a NumPy array of numbers, or else None."""
    dtype = series.dtype
    return series.to_numpy() if isinstance(dtype, np.dtype) and dtype.kind in "biuf" else None


def to_numbers(series: pd.Series, kind: Kind, name: str) -> Array:
    """Return a column as numbers, with NaN where missing, and dates and spans in days.

    A NumPy column of numbers is not copied, so the result may have any numeric dtype.
    """
    stored = stored_numbers(series)
    if stored is not None:
        return stored
    if kind == "empty" or (kind in LABELS and series.isna().all()):
        return np.full(len(series), np.nan)
    if kind == "category":
        codes, values, _ = factorize(series, name)
        inner = pd.Series(values)
        return np.append(to_numbers(inner, kind_of(inner, name), name), np.nan)[codes]
    if kind == "text":
        raise not_numbers_error(series, name)
    if kind != "number":
        return days(series if kind == "span" else as_dates(series))
    if series.dtype.kind == "O":
        return series.astype(object).where(series.notna(), np.nan).to_numpy(float)
    native = getattr(series.dtype, "numpy_dtype", np.dtype(float))
    if native.kind != "f" and not series.hasnans:
        return series.to_numpy(native)
    return series.to_numpy(native if native.kind == "f" else float, na_value=np.nan)


def as_dates(series: pd.Series) -> pd.Series:
    """Convert any column of dates to pandas' own datetime dtype.

    It may hold Python's dates, periods or Arrow's times. Python's dates with a time zone go to UTC
    if their zones differ.
    """
    if series.dtype == object:
        series = series.where(series.notna(), pd.NaT).infer_objects()
    if isinstance(series.dtype, pd.PeriodDtype):
        return series.dt.to_timestamp()
    if isinstance(series.dtype, pd.ArrowDtype):
        table = series.array.__arrow_array__()
        return table.to_pandas(date_as_object=False).set_axis(series.index)
    if series.dtype.kind == "M":
        return series
    # Microseconds, since nanoseconds cannot reach a date such as 9999-12-31.
    zoned = any(getattr(value, "tzinfo", None) for value in series)
    return series.astype("datetime64[us, UTC]" if zoned else "datetime64[us]")


def days(series: pd.Series) -> Array:
    """Return dates as days since 1970 in UTC, or spans as days.

    Whole days are split off in integers, so the result is the same at every resolution.
    """
    if series.dtype.kind == "O":
        return np.array(list(map(_span_days, series.to_numpy(object, na_value=None))), float)
    if isinstance(series.dtype, pd.ArrowDtype):
        series = series.array.__arrow_array__().to_pandas()
    values = series.to_numpy(series.dtype.base if series.dtype.kind == "M" else None)
    per_day = _ticks_a_day(values)
    whole, rest = np.divmod(values.view(np.int64), per_day)
    return np.where(np.isnat(values), np.nan, whole + rest / per_day)


def dates_at(days: Array) -> Array:
    """Convert days since 1970 back to dates, in microseconds, which reach any year."""
    return np.rint(np.multiply(days, 86_400e6)).astype("M8[us]")


def _span_days(span: Any) -> Any:
    """Return one Python or NumPy time span in days, or NaN for None."""
    day = np.timedelta64(1, "D") if isinstance(span, np.timedelta64) else datetime.timedelta(1)
    return np.nan if span is None else span / day


def zone_of(dates: pd.Series) -> Any:
    """Return the time zone of a column of dates, or None."""
    return as_dates(dates.dropna().iloc[:1] if dates.dtype == object else dates.iloc[:0]).dt.tz


def factorize(series: pd.Series, name: str) -> Coded:
    """Encode a column as integer codes and its distinct values, in the cheapest way it allows.

    Integers in a narrow range are their own codes, and a `category` has codes already. Anything
    else is hashed.
    """
    dtype = series.dtype
    if dtype.kind in "iu" and len(series):
        integers = to_numbers(series, "number", name)
        if integers.dtype.kind in "iu" and (coded := _factorize_by_range(integers)):
            return coded
    if isinstance(dtype, pd.CategoricalDtype):
        return Coded(series.array.codes, _as_printed(dtype.categories), True)
    if _is_dictionary(dtype):
        return factorize(without_dictionary(series), name)
    try:
        codes, values = series.array.factorize()
    except (TypeError, NotImplementedError) as error:
        raise DataError(
            f"Column {name!r} holds lists or other containers. Give each row a single value."
        ) from error
    values = _as_printed(np.asarray(values))
    if values.hasnans:  # Arrow keeps NaN apart from null
        present = np.append(~values.isna(), False)
        codes = np.where(present, present.cumsum() - 1, -1)[codes]
        values = values.dropna()
    return Coded(codes.astype(code_type(len(values))), values)


def _as_printed(values: Any) -> pd.Index:
    """Return levels as an index, in which float32's 0.2 is float64's, and not 0.200000003."""
    if values.dtype.kind == "f" and getattr(values.dtype, "itemsize", 8) < 8:
        short = np.asarray(values)
        values = np.where(short == np.rint(short), short, short.astype(str).astype(float))
    return values if isinstance(values, pd.Index) else pd.Index(values, tupleize_cols=False)


def code_type(count: int) -> type[np.signedinteger[Any]]:
    """Return the smallest signed integer type that can number so many levels."""
    return np.int8 if count < 2**7 else np.int16 if count < 2**15 else np.int32


def _factorize_by_range(values: Array) -> Coded | None:
    """Encode integers as their distance from the least, or return None if they lie far apart.

    This needs no hashing, but lists every integer in the range as a value, used or not.
    """
    spans = parallel.slices(len(values), SCAN_ROWS)

    def bounds(span: slice) -> tuple[int, int]:
        return int(np.minimum.reduce(values[span])), int(np.maximum.reduce(values[span]))

    low, high = parallel.map_reduce(bounds, spans, lambda a, b: (min(a[0], b[0]), max(a[1], b[1])))
    if high - low > max(len(values), 1_000) or high - low >= 2**31 - 1 or high >= 2**63 - 1:
        return None
    codes = np.empty(len(values), code_type(high - low + 1))
    wide = np.uint64 if values.dtype == np.uint64 else np.int64

    def fill(span: slice) -> None:
        np.subtract(values[span], low, out=codes[span], dtype=wide, casting="unsafe")

    parallel.each(fill, spans)
    return Coded(codes, pd.RangeIndex(low, high + 1))


def missing(columns: Sequence[Array], rows: int) -> list[Array | None]:
    """Return for each column of numbers a mask of its NaNs, or None if it has none.

    All columns are scanned a span at a time, since those of a row-major array share their memory.
    """
    floats = [i for i, values in enumerate(columns) if values.dtype.kind == "f"] if rows else []
    masks: dict[int, Array] = {}

    def scan(span: slice) -> None:
        for i in floats:
            # The minimum is NaN if any value is, and needs no temporary array.
            if i in masks or math.isnan(np.minimum.reduce(columns[i][span])):
                mask = masks[i] if i in masks else masks.setdefault(i, np.zeros(rows, bool))
                np.isnan(columns[i][span], out=mask[span])

    parallel.each(scan, parallel.slices(rows, SCAN_ROWS // 2) if floats else [])
    return [masks.get(i) for i in range(len(columns))]


def positions(values: pd.Index, levels: pd.Index) -> Array:
    """Return the position of each value among the levels, or -1.

    True and 1 are the same level. So are two values that print alike, such as an interval and its
    text.
    """
    if (values.dtype == bool) != (levels.dtype == bool):
        by_level = {level: i for i, level in enumerate(levels)}
        where = np.array([by_level.get(value, -1) for value in values], np.intp)
    else:
        plain = levels.astype(object) if isinstance(levels, pd.IntervalIndex) else levels
        with _LOOKUP:
            where = plain.get_indexer(values)
    (unmatched,) = (where < 0).nonzero()
    if not len(unmatched):
        return where
    others = values[unmatched]
    if others.dtype.kind == levels.dtype.kind == "f":  # fractions, which float32 may have rounded
        may_print_alike = (others != np.rint(others)).any()
    else:
        may_print_alike = (others.inferred_type == "string") != (levels.inferred_type == "string")
    if may_print_alike:
        printed = {word: i for i, level in enumerate(levels) for word in _spellings(level)}
        for i, value in zip(unmatched, others):
            where[i] = next((printed[word] for word in _spellings(value) if word in printed), -1)
    return where


def _spellings(value: object) -> list[str]:
    """Return the ways in which a level may be written as text, such as "1.0" and "1"."""
    if isinstance(value, bool | np.bool_):
        return [str(value), str(value).upper()]
    if isinstance(value, float) and value.is_integer():
        return [str(value), str(int(value))]
    if isinstance(value, float) and abs(value) < 2**24 and float(np.float32(value)) == value:
        return [str(np.float32(value))]
    return [str(value)]


def position(value: object, levels: pd.Index) -> int:
    """Return the position among the levels of a value that the user typed, or -1."""
    return int(positions(pd.Index([value], tupleize_cols=False), levels)[0])
