"""The fixed table of functions that a learned formula, or a saved model, can call."""

import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
import pandas as pd
from formulaic.transforms.hashed import md5_to_int

from lsqformula.data import dtypes
from lsqformula.data.dtypes import Array
from lsqformula.errors import DataError, listing
from lsqformula.formula import bases

Function = Callable[..., Any]
MICROSECONDS_A_DAY = 86_400e6


def _keeping_nan(function: Function, checked: int = 2) -> Function:
    """A test of NaN is unknown, not false."""

    def test(*args: Any) -> Array:
        unknown = reduce(operator.or_, map(np.isnan, args[:checked]))
        return np.where(unknown, np.nan, function(*args))

    return test


def _joining(function: Function, settling: bool) -> Function:
    """`and` or `or`, which one side can settle even if the other is NaN."""
    unsettled = _keeping_nan(function)

    def join(a: Any, b: Any) -> Array:
        settled = [((side != 0) == settling) & ~np.isnan(side) for side in (a, b)]
        return np.where(settled[0] | settled[1], float(settling), unsettled(a, b))

    return join


def microseconds(days: Any) -> Any:
    """Days in microseconds, made whole again if only rounding keeps them from it."""
    whole = np.floor(days)
    rest = (days - whole) * MICROSECONDS_A_DAY
    near = np.abs(rest - np.rint(rest)) <= np.spacing(np.abs(days) + 1) * MICROSECONDS_A_DAY
    return whole * MICROSECONDS_A_DAY + np.where(near, np.rint(rest), rest)


def _clip(x: Array, lower: Any = None, upper: Any = None) -> Array:
    return np.clip(x, lower, upper)


COMPARISONS = {
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
}
TESTS = (*COMPARISONS, "logical_and", "logical_or", "logical_xor", "logical_not")
UFUNCS = {
    name: value
    for name, value in vars(np).items()
    if isinstance(value, np.ufunc) and value.nout == 1 and not value.signature and name[0] != "_"
}
BASES: dict[str, Function] = {
    "powers": bases.powers,
    "orthogonal": bases.orthogonal,
    "b_spline": bases.b_spline,
    "cubic_spline": bases.cubic_spline,
    "natural_spline": bases.natural_spline,
    "fourier": bases.fourier,
}

# Functions of float64 arrays that look at one row at a time, so they can run block by block.
ROWWISE: dict[str, Function] = {
    **UFUNCS,
    **{name: _keeping_nan(UFUNCS[name]) for name in TESTS},
    **BASES,
    "where": _keeping_nan(np.where, 1),
    "logical_and": _joining(np.logical_and, settling=False),
    "logical_or": _joining(np.logical_or, settling=True),
    "fillna": lambda x, value: np.where(np.isnan(x), value, x),
    "microseconds": microseconds,
    **dict.fromkeys(("date_at", "span_of"), lambda count: count / MICROSECONDS_A_DAY),
    "clip": _clip,
    "round": np.round,
    "exp10": partial(np.power, 10.0),
    "hinge": bases.hinge,
    "lags": lambda *columns: np.stack(columns),
}
del ROWWISE["isnan"]
# Those that can write to `out=`.
IN_PLACE = frozenset({"hinge", *(name for name in UFUNCS if ROWWISE.get(name) is UFUNCS[name])})
# Those that give whole numbers from whole numbers.
INTEGRAL = frozenset(
    {"add", "subtract", "multiply", "floor_divide", "remainder", "mod", "negative", "absolute"}
    | {"abs", "minimum", "maximum", "clip", "sign", "power", "lag", "fillna"}
)


def _compare(test: Function, a: Any, b: Any) -> pd.Series:
    def comparable(side: Any, other: Any) -> Any:
        unordered = getattr(side, "dtype", None) == "category" and not side.cat.ordered
        return side.astype(object) if unordered and not isinstance(other, str) else side

    return test(comparable(a, b), comparable(b, a))


def _hashed(series: pd.Series, levels: int) -> pd.Series:
    codes, values, _ = dtypes.factorize(series, "hashed")
    return pd.Series(np.array([md5_to_int(str(v)) % levels for v in values] + [0])[codes])


def _as_category(series: pd.Series, levels: list[Any], ordered: bool) -> pd.Series:
    codes, values, _ = dtypes.factorize(series, str(series.name))
    known = pd.Index(levels, tupleize_cols=False)
    used = values[np.unique(codes[codes >= 0])]
    new = used[dtypes.positions(used, known) < 0]
    if ordered and len(new):
        raise DataError(
            f"{series.name!r} has {listing(new.tolist())}, with no place in the order of its "
            "categories. Give it the categories that it had in the fit."
        )
    known = known.append(new) if len(new) else known
    codes = np.append(dtypes.positions(values, known), -1)[codes]
    return pd.Series(pd.Categorical.from_codes(codes, known, ordered))


def _choose_label(test: pd.Series, a: Any, b: Any) -> pd.Series:
    answers = test.to_numpy(float, na_value=np.nan)
    return pd.Series(np.where(answers != 0, a, b)).mask(np.isnan(answers))


def _fill_label(series: pd.Series, value: Any) -> pd.Series:
    filled = series.astype(object).where(series.notna(), value)
    if not isinstance(series.dtype, pd.CategoricalDtype):
        return filled
    return _as_category(filled, series.dtype.categories.tolist(), ordered=False)


def is_missing(series: pd.Series) -> pd.Series:
    if series.dtype.kind != "f":
        return series.isna()
    return pd.Series(np.isnan(dtypes.to_numbers(series, "number", "")))  # Arrow's NaN is no null


def _from_days(series: pd.Series, dtype: str) -> pd.Series:
    return pd.Series(np.rint(microseconds(series.to_numpy(float, na_value=np.nan))).astype(dtype))


def _in_zone(series: pd.Series, zone: Any) -> pd.Series:
    if dtypes.kind_of(series, str(series.name)) in ("number", "empty"):
        dates = _from_days(series, "M8[us]").dt.tz_localize("UTC")
    else:
        dates = dtypes.as_dates(series)
    return dates if dates.dt.tz is None else dates.dt.tz_convert(zone)


def _as_span(series: pd.Series) -> pd.Series:
    return _from_days(series, "m8[us]") if series.dtype.kind in "iuf" else series


def _date_part(part: str, series: pd.Series) -> pd.Series:
    if isinstance(series.dtype, pd.CategoricalDtype):
        series = series.astype(object)
    if (kind := dtypes.kind_of(series, str(series.name))) not in ("date", "empty"):
        raise DataError(
            f".dt.{part} needs dates, but {series.name or 'its input'!r} holds "
            f"{dtypes.NOUNS[kind]}. Convert it with pd.to_datetime(..., format=...)."
        )
    dates = series if isinstance(series.dtype, pd.PeriodDtype) else dtypes.as_dates(series)
    values = getattr(dates.dt, part).mask(dates.isna())
    return values.astype("Int64") if values.dtype.kind == "f" else values


DATE_PARTS = {"year", "quarter", "month", "day", "hour", "minute", "second"}
DATE_PARTS |= {"weekday", "dayofweek", "day_of_week", "dayofyear", "day_of_year"}

# Row-wise functions of pandas columns, for what is not a number.
ON_SERIES: dict[str, Function] = {
    **{f"labels.{name}": partial(_compare, test) for name, test in COMPARISONS.items()},
    **{f"dt.{part}": partial(_date_part, part) for part in DATE_PARTS},
    "labels.where": _choose_label,
    "labels.fillna": _fill_label,
    "isin": lambda series, values: series.isin(values),
    "isna": is_missing,
    "notna": lambda series: ~is_missing(series),
    "hashed": _hashed,
    "as_category": _as_category,
    "in_zone": _in_zone,
    "as_span": _as_span,
}
# These become constants, learned from the rows that have their input.
REDUCTIONS = frozenset({"mean", "min", "max", "std", "var", "quantile"})
# Functions of a row's place in time. `Table` evaluates them with its `Clock`.
LOOKBACK = frozenset({"lag", "moving_average"})
COUNTERS = frozenset({"trend", "phase", "elapsed"})
TEMPORAL = LOOKBACK | COUNTERS
