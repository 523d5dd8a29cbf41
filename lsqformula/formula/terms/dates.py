"""Dates and time spans.

A block sees them as days in float64, which cannot hold an hour exactly. So they are compared,
added and divided as whole microseconds.
"""

import datetime
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from lsqformula.data import dtypes
from lsqformula.data.dtypes import LABELS, Array, Kind
from lsqformula.errors import DataError, FormulaError
from lsqformula.formula.evaluate import Preview, Table
from lsqformula.formula.expression import (
    SEQUENCES,
    Call,
    Const,
    Foreign,
    Node,
    call,
    children,
    describe,
    is_foreign,
    numeric,
    plain,
    term_of,
)
from lsqformula.formula.terms import Term, register

TIMES = ("date", "span")
_MICROSECONDS_A_DAY = 86_400e6
# Each attribute of `.dt` that users type, and pandas' present name for it.
_PARTS = {part: part for part in ("year", "quarter", "month", "day", "hour", "minute", "second")}
_PARTS |= dict.fromkeys(("weekday", "dayofweek", "day_of_week"), "day_of_week")
_PARTS |= dict.fromkeys(("dayofyear", "day_of_year"), "day_of_year")


def kind_of_numbers(table: Table, node: Call, first: int = 0) -> Kind:
    """The kind of a function that gives what it is given, except that labels become numbers."""
    choices = node.args[first:]
    kind = table.kind(next((arg for arg in choices if not isinstance(arg, Const)), choices[0]))
    return "number" if kind in LABELS else kind


def exact(node: Node) -> Node:
    """A date, a span or a number of days, in microseconds."""
    if isinstance(node, Call) and node.function in ("date_at", "span_of"):
        return node.args[0]
    return numeric("microseconds", node)


def _microseconds(days: Any) -> Any:
    """Days in microseconds, made whole again if only rounding keeps them from it."""
    whole = np.floor(days)
    rest = (days - whole) * _MICROSECONDS_A_DAY
    near = np.abs(rest - np.rint(rest)) <= np.spacing(np.abs(days) + 1) * _MICROSECONDS_A_DAY
    return whole * _MICROSECONDS_A_DAY + np.where(near, np.rint(rest), rest)


def _days(microseconds: Array) -> Array:
    return microseconds / _MICROSECONDS_A_DAY


def _source_of_dates(data: Preview, node: Node) -> Node | None:
    """The first part of an expression whose dates reach its result, rather than a test or span."""
    term = term_of(node)
    if data.example(node) is not None or term.name == "dt.date":
        return node if data.kind(node) == "date" else None
    if term.test or (term.on_series and data.kind(node) != "date"):
        return None
    sources = [_source_of_dates(data, child) for child in children(node)]
    return None if term.name == "subtract" and all(sources) else next(filter(None, sources), None)


def _zone(data: Preview, node: Node) -> Any:
    """The time zone of an expression's dates. The days that `.dt.date` gives have none."""
    source = _source_of_dates(data, node)
    if source is None or (example := data.example(source)) is None:
        return None
    zones = (str(getattr(date, "tzinfo", None)) for date in example.dropna())
    if example.dtype == object and len(set(zones)) > 1:
        raise DataError(
            f"{describe(source)!r} holds dates in several time zones. Put them in one, with "
            "pd.to_datetime(..., utc=True).dt.tz_convert(...)."
        )
    return dtypes.zone_of(example)


def check_zones(data: Preview, a: Node, b: Node) -> None:
    """Refuse, as pandas does, to set dates with a time zone against dates without one."""
    sources = [_source_of_dates(data, side) for side in (a, b)]
    examples = [data.example(source) for source in sources if source]
    zoned = [example is not None and dtypes.zone_of(example) is not None for example in examples]
    if len(set(zoned)) > 1:
        with_zone, without = map(describe, (a, b) if zoned[0] else (b, a))
        raise DataError(
            f"{with_zone} has a time zone, but {without} has none. Give it one with "
            ".dt.tz_localize(...), or remove the other's with .dt.tz_localize(None)."
        )


def as_times(data: Preview, node: Node) -> Node:
    """Dates or spans as pandas holds them, which keep their time zone on any new rows."""
    if isinstance(node, Const) or is_foreign(node):
        return node
    kind, derived = data.kind(node), isinstance(node, Call)
    if kind == "date" and ((zone := _zone(data, node)) or derived):
        return call("in_zone", node, Const(Foreign(None, zone, identity=str(zone))))
    return call("as_span", node) if kind == "span" and derived else node


def with_dates(data: Preview, args: Sequence[Node], compared: bool) -> Sequence[Node]:
    """Beside a column of dates, text is a date, by default in the column's zone."""
    columns = (arg for arg in args if not isinstance(arg, Const))
    if (dates := next((arg for arg in columns if data.kind(arg) == "date"), None)) is None:
        return args
    zone, source = _zone(data, dates), _source_of_dates(data, dates)
    dtype = getattr(source and data.example(source), "dtype", None)

    def dated(value: Any) -> Any:
        if isinstance(value, SEQUENCES):
            return tuple(map(dated, value))
        if not isinstance(value, str | datetime.date):
            return value
        stamp = pd.Timestamp(value)
        if compared and isinstance(dtype, pd.PeriodDtype):
            period = stamp.to_period(dtype.freq)
            if (start := period.start_time) != stamp:
                raise FormulaError(
                    f"{value} lies inside the period {period}, which could count as before it or "
                    f"as equal to it. Compare with the start of a period, such as '{start}'."
                )
        return stamp if stamp.tz else stamp.tz_localize(zone)

    return [Const(dated(plain(arg))) if isinstance(arg, Const) else arg for arg in args]


def _from_days(series: pd.Series, dtype: str) -> pd.Series:
    return pd.Series(np.rint(_microseconds(series.to_numpy(float, na_value=np.nan))).astype(dtype))


def _in_zone(series: pd.Series, zone: Any) -> pd.Series:
    if dtypes.kind_of(series, str(series.name)) in ("number", "empty"):
        dates = _from_days(series, "M8[us]").dt.tz_localize("UTC")
    else:
        dates = dtypes.as_dates(series)
    return dates if dates.dt.tz is None else dates.dt.tz_convert(zone)


def _as_span(series: pd.Series) -> pd.Series:
    return _from_days(series, "m8[us]") if series.dtype.kind in "iuf" else series


def _dates(series: pd.Series, part: str) -> pd.Series:
    """A column whose `.dt` has the parts of a date."""
    if isinstance(series.dtype, pd.CategoricalDtype):
        series = series.astype(object)
    if (kind := dtypes.kind_of(series, str(series.name))) not in ("date", "empty"):
        raise DataError(
            f".dt.{part} needs dates, but {series.name or 'its input'!r} holds "
            f"{dtypes.NOUNS[kind]}. Convert it with pd.to_datetime(..., format=...)."
        )
    return series if isinstance(series.dtype, pd.PeriodDtype) else dtypes.as_dates(series)


def _number_part(part: str, series: pd.Series) -> pd.Series:
    dates = _dates(series, part)
    values = getattr(dates.dt, _PARTS[part]).mask(dates.isna())
    return values.astype("Int64") if values.dtype.kind == "f" else values


def _name_part(part: str, series: pd.Series) -> pd.Series:
    dates = dtypes.as_dates(_dates(series, part))
    return getattr(dates.dt, part)().astype(object)


def _midnight(series: pd.Series, keep_zone: bool) -> pd.Series:
    dates = dtypes.as_dates(_dates(series, "date"))
    return dates.dt.normalize() if keep_zone else dates.dt.tz_localize(None).dt.normalize()


def _part(part: str, compute: Any, kind: Kind = "number", shown: str = "") -> Term:
    name = f"dt.{part}"
    typed = {name: lambda data, x: call(name, as_times(data, x))}
    return Term(name, typed=typed, shown=f"{{0}}.{name}{shown}", on_series=compute, kind=kind)


def _in_units(function: str, microseconds: float, data: Preview, x: Node) -> Node:
    if data.kind(x) not in ("span", "empty"):
        raise FormulaError(f"{describe(x)!r} holds no time spans. Subtract two columns of dates.")
    return numeric(function, exact(x), Const(microseconds))


register(
    Term("microseconds", shown="{0}", compute=_microseconds),
    Term("date_at", shown="{0}", compute=_days, kind="date"),
    Term("span_of", shown="{0}", compute=_days, kind="span"),
    Term("in_zone", shown="{0}", on_series=_in_zone, kind="date"),
    Term("as_span", shown="{0}", on_series=_as_span, kind="span"),
    *(_part(part, partial(_number_part, part)) for part in _PARTS),
    *(_part(part, partial(_name_part, part), "text", "()") for part in ("day_name", "month_name")),
    _part("date", lambda x: _midnight(x, keep_zone=False), "date"),
    _part("normalize", lambda x: _midnight(x, keep_zone=True), "date", "()"),
    Term("dt.days", typed={"dt.days": partial(_in_units, "floor_divide", _MICROSECONDS_A_DAY)}),
    Term("dt.total_seconds", typed={"dt.total_seconds": partial(_in_units, "divide", 1e6)}),
)
