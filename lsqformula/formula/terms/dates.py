"""Dates and time spans: their arithmetic, time zones and parts, and reading them from text.

As a column of a design, a date is a number of days since 1970 in UTC. Days in float64 cannot hold
an hour exactly, so dates are compared, added and divided as whole microseconds:

    end - start    is bound to    span_of(microseconds(end) - microseconds(start))

For parts such as `.dt.month`, or for the user's code, `in_zone` or `as_span` hands it to pandas.

A node is an expression tree of columns, constants and calls, and a `Term` describes one function.
To bind a call is to turn what the user typed into a node, given a `Preview` of the data's types.
"""

import datetime
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from lsqformula.data import dtypes
from lsqformula.data.dtypes import LABELS, Array, Kind
from lsqformula.errors import DataError, FormulaError
from lsqformula.formula import expression
from lsqformula.formula.evaluate import Table
from lsqformula.formula.expression import Call, Const, Node, call, constant_value, describe
from lsqformula.formula.preview import Preview
from lsqformula.formula.terms import PandasTerm, Term, register

TIMES = ("date", "span")
_MICROSECONDS_A_DAY = 86_400e6
# Each attribute of `.dt` that users type, and pandas' present name for it.
_PARTS = {part: part for part in ("year", "quarter", "month", "day", "hour", "minute", "second")}
_PARTS |= dict.fromkeys(("weekday", "dayofweek", "day_of_week"), "day_of_week")
_PARTS |= dict.fromkeys(("dayofyear", "day_of_year"), "day_of_year")
# An offset from UTC is not taken: the hour of the day would depend on a choice of zone.
_ISO = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d+)?)?Z?)?")


def kind_of_arguments(table: Table, node: Call, first: int = 0) -> Kind:
    """Return the kind of a function, such as `clip` or `max`, that gives one of its arguments.

    So the maximum of dates is a date. Labels count as numbers. Arguments before `first` are
    ignored.
    """
    choices = node.args[first:]
    kind = table.kind(next((arg for arg in choices if not isinstance(arg, Const)), choices[0]))
    return "number" if kind in LABELS else kind


def operation(name: str, data: Preview, a: Node, b: Node) -> Node | None:
    """Bind an operator or comparison of dates or spans. Return None if plain days will do.

    Both sides go to whole microseconds, which are exact. A date plus or minus a span is a date, and
    any other sum, difference or remainder is a span.
    """
    both_constant = isinstance(a, Const) and isinstance(b, Const)
    if (expression.is_number(a) or expression.is_number(b)) and not both_constant:
        return None
    kinds = [data.kind(a), data.kind(b)]
    if not any(kind in TIMES for kind in kinds):
        return None
    if both_constant:
        sides = (np.array([constant_value(side)], object) for side in (a, b))
        return expression.constant(getattr(np, name)(*sides)[0])
    if kinds == ["date", "date"]:
        _check_zones(data, a, b)
    if name == "divide" and kinds[1] != "span":
        return None
    result = expression.numeric(name, in_microseconds(a), in_microseconds(b))
    if name not in ("add", "subtract", "remainder"):  # a ratio or a test, which has no unit
        return result
    return call("date_at" if kinds.count("date") == 1 else "span_of", result)


def in_microseconds(node: Node) -> Node:
    """Return the node for a date, a span or a number of days in microseconds."""
    if isinstance(node, Call) and node.function in ("date_at", "span_of"):
        return node.args[0]
    return expression.numeric("microseconds", node)


def _microseconds(days: Any) -> Any:
    """Convert days to microseconds, made whole again if only rounding keeps them from it.

    An hour is 1/24 of a day, which float64 rounds. So the fraction of a day is converted apart, and
    snapped to a whole microsecond if it is within the spacing of floats near `days`.
    """
    whole = np.floor(days)
    rest = (days - whole) * _MICROSECONDS_A_DAY
    near = np.abs(rest - np.rint(rest)) <= np.spacing(np.abs(days) + 1) * _MICROSECONDS_A_DAY
    return whole * _MICROSECONDS_A_DAY + np.where(near, np.rint(rest), rest)


def _days(microseconds: Array) -> Array:
    """Convert microseconds back to days, the unit of a model's columns."""
    return microseconds / _MICROSECONDS_A_DAY


def _source_of_dates(data: Preview, node: Node) -> Node | None:
    """Return the first part of an expression whose dates reach its result, and so set its zone.

    Dates do not reach through a test, a part such as `.dt.year`, or a difference of two dates.
    """
    term = expression.term_of(node)
    if data.example(node) is not None or term.name == "dt.date":
        return node if data.kind(node) == "date" else None
    if term.test or (isinstance(term, PandasTerm) and data.kind(node) != "date"):
        return None
    sources = [_source_of_dates(data, child) for child in expression.children(node)]
    return None if term.name == "subtract" and all(sources) else next(filter(None, sources), None)


def _zone(data: Preview, node: Node) -> Any:
    """Return the time zone of an expression's dates. The days that `.dt.date` gives have none."""
    source = _source_of_dates(data, node)
    example = None if source is None else data.example(source)
    if source is None or example is None:
        return None
    zones = (str(getattr(date, "tzinfo", None)) for date in example.dropna())
    if example.dtype == object and len(set(zones)) > 1:
        raise DataError(
            f"{describe(source)!r} holds dates in several time zones. Put them in one, with "
            "pd.to_datetime(..., utc=True).dt.tz_convert(...)."
        )
    return dtypes.zone_of(example)


def _check_zones(data: Preview, a: Node, b: Node) -> None:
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
    """Return a node that gives pandas' own dates or spans, in the fit's zone on any new rows."""
    if isinstance(node, Const) or expression.is_foreign(node):
        return node
    kind = data.kind(node)
    is_computed = isinstance(node, Call)  # and so may be in days
    if kind == "date":
        zone = _zone(data, node)
        if zone or is_computed:
            return call("in_zone", node, Const(expression.Foreign(None, zone, identity=str(zone))))
    return call("as_span", node) if kind == "span" and is_computed else node


def with_dates(data: Preview, args: Sequence[Node], compared: bool) -> Sequence[Node]:
    """Read constant text as dates if another argument holds dates, by default in that one's zone.

    If the arguments are `compared` and the column holds periods, a date must start a period.
    """
    columns = (arg for arg in args if not isinstance(arg, Const))
    dates = next((arg for arg in columns if data.kind(arg) == "date"), None)
    if dates is None:
        return args
    zone = _zone(data, dates)
    source = _source_of_dates(data, dates)
    dtype = getattr(source and data.example(source), "dtype", None)

    def dated(value: Any) -> Any:
        if isinstance(value, expression.SEQUENCES):
            return tuple(map(dated, value))
        if not isinstance(value, str | datetime.date):
            return value
        stamp = pd.Timestamp(value)
        if compared and isinstance(dtype, pd.PeriodDtype):
            period = stamp.to_period(dtype.freq)
            start = period.start_time
            if start != stamp:
                raise FormulaError(
                    f"{value} lies inside the period {period}, which could count as before it or "
                    f"as equal to it. Compare with the start of a period, such as '{start}'."
                )
        return stamp if stamp.tz else stamp.tz_localize(zone)

    return [Const(dated(constant_value(arg))) if isinstance(arg, Const) else arg for arg in args]


def _from_days(series: pd.Series, dtype: str) -> pd.Series:
    """Convert days to NumPy's dates or spans in microseconds. NaN becomes NaT."""
    return pd.Series(np.rint(_microseconds(series.to_numpy(float, na_value=np.nan))).astype(dtype))


def _in_zone(series: pd.Series, zone: Any) -> pd.Series:
    """Return dates, or days since 1970 in UTC, as dates in a time zone or in none."""
    if dtypes.kind_of(series, str(series.name)) in ("number", "empty"):
        dates = _from_days(series, "M8[us]").dt.tz_localize("UTC")
    else:
        dates = dtypes.as_dates(series)
    return dates if dates.dt.tz is None else dates.dt.tz_convert(zone)


def _as_span(series: pd.Series) -> pd.Series:
    """Convert a number of days to pandas' time spans, and leave spans as they are."""
    return _from_days(series, "m8[us]") if series.dtype.kind in "iuf" else series


# The parts under `.dt`


def _checked_dates(series: pd.Series, part: str) -> pd.Series:
    """Return a column whose `.dt` has the parts of a date, or refuse one that holds no dates."""
    if isinstance(series.dtype, pd.CategoricalDtype):
        series = series.astype(object)
    kind = dtypes.kind_of(series, str(series.name))
    if kind not in ("date", "empty"):
        raise DataError(
            f".dt.{part} needs dates, but {series.name or 'its input'!r} holds "
            f"{dtypes.NOUNS[kind]}. Convert it with pd.to_datetime(..., format=...)."
        )
    return series if isinstance(series.dtype, pd.PeriodDtype) else dtypes.as_dates(series)


def _number_part(part: str, series: pd.Series) -> pd.Series:
    """Return a part such as the month, as integers even where some dates are missing."""
    dates = _checked_dates(series, part).array
    values = pd.Series(getattr(dates, _PARTS[part]), series.index, name=series.name)
    absent = dates.isna()
    return values.mask(absent).astype("Int64") if absent.any() else values


def _name_part(part: str, series: pd.Series) -> pd.Series:
    """Return the name of each date's month or weekday."""
    dates = dtypes.as_dates(_checked_dates(series, part))
    return getattr(dates.dt, part)().astype(object)


def _midnight(series: pd.Series, keep_zone: bool) -> pd.Series:
    """Return the start of each date's day by its local clock, with or without its zone."""
    dates = dtypes.as_dates(_checked_dates(series, "date"))
    return dates.dt.normalize() if keep_zone else dates.dt.tz_localize(None).dt.normalize()


def _part(
    part: str, compute: Callable[[pd.Series], pd.Series], kind: Kind = "number", shown: str = ""
) -> Term:
    """Return the Term of `x.dt.part`. `shown` is "()" for a method."""
    name = f"dt.{part}"
    typed = {name: lambda data, x: call(name, as_times(data, x))}
    return PandasTerm(name, typed=typed, shown=f"{{0}}.{name}{shown}", on_series=compute, kind=kind)


def _in_units(function: str, microseconds: float, data: Preview, x: Node) -> Node:
    """Bind `.dt.days` or `.dt.total_seconds()`: a span divided by so many microseconds."""
    if data.kind(x) not in ("span", "empty"):
        raise FormulaError(f"{describe(x)!r} holds no time spans. Subtract two columns of dates.")
    return expression.numeric(function, in_microseconds(x), Const(microseconds))


# `as_date`: from text in ISO's year-first form, which has only one reading


def is_parsed(node: Node) -> bool:
    """Return whether a node is a call of `as_date`."""
    return isinstance(node, Call) and node.function == "as_date"


def are_iso(values: pd.Index) -> bool:
    """Return whether `as_date` can read all of some distinct values. Empty text is missing."""
    values = values[values != ""]
    return bool(_ISO.fullmatch(str(values[0])) and _parsed(pd.Series(values)).notna().all())


def _parsed(text: pd.Series) -> pd.Series:
    """Parse each distinct value once. Any that is not an ISO date becomes NaT."""
    codes, values = pd.factorize(text)
    iso = [v.rstrip("Z") if isinstance(v, str) and _ISO.fullmatch(v) else None for v in values]
    dates = pd.to_datetime([*iso, None], format="ISO8601", errors="coerce")
    return pd.Series(dates[codes], text.index)


def _as_date(text: pd.Series) -> pd.Series:
    """Convert text to dates, and refuse any that is not in ISO form."""
    if dtypes.kind_of(text, str(text.name)) == "date":  # as a forecast's future times are
        return dtypes.as_dates(text)
    dates = _parsed(text)
    if not dates.array.isna().any():
        return dates
    unread = text[dates.isna() & text.notna() & (text != "")]
    if len(unread):
        raise DataError(
            f"as_date() takes text such as '2024-07-31' or '2024-07-31 18:30', but {text.name!r} "
            f"has {unread.iloc[0]!r}. Convert it with pd.to_datetime(..., format=...)."
        )
    return dates


register(
    Term("microseconds", shown="{0}", compute=_microseconds),
    Term("date_at", shown="{0}", compute=_days, kind="date"),
    Term("span_of", shown="{0}", compute=_days, kind="span"),
    PandasTerm("in_zone", shown="{0}", on_series=_in_zone, kind="date"),
    PandasTerm("as_span", shown="{0}", on_series=_as_span, kind="span"),
    *(_part(part, partial(_number_part, part)) for part in _PARTS),
    *(_part(part, partial(_name_part, part), "text", "()") for part in ("day_name", "month_name")),
    _part("date", lambda x: _midnight(x, keep_zone=False), "date"),
    _part("normalize", lambda x: _midnight(x, keep_zone=True), "date", "()"),
    Term("dt.days", typed={"dt.days": partial(_in_units, "floor_divide", _MICROSECONDS_A_DAY)}),
    Term("dt.total_seconds", typed={"dt.total_seconds": partial(_in_units, "divide", 1e6)}),
    PandasTerm(
        "as_date",
        typed={"as_date": lambda _, text: call("as_date", text)},
        on_series=_as_date,
        kind="date",
    ),
)
