"""The fixed table of functions that a learned formula, or a saved model, can call."""

import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
import pandas as pd
from formulaic.transforms.hashed import md5_to_int

from lsqformula.design import bases, dtypes
from lsqformula.design.dtypes import Array
from lsqformula.errors import DataError, listing

Function = Callable[..., Any]


def _keeping_nan(function: Function, checked: int = 2) -> Function:
    """A test of NaN is unknown, not false."""

    def test(*args: Any) -> Array:
        unknown = reduce(operator.or_, map(np.isnan, args[:checked]))
        return np.where(unknown, np.nan, function(*args))

    return test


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
    | {"abs", "minimum", "maximum", "clip", "sign", "power", "lag"}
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


def _in_zone(series: pd.Series, zone: Any) -> pd.Series:
    dates = dtypes.as_dates(series)
    return dates if dates.dt.tz is None else dates.dt.tz_convert(zone)


def _date_part(part: str, series: pd.Series) -> pd.Series:
    values = getattr(dtypes.as_dates(series).dt, part)
    return values.astype("Int64") if values.dtype.kind == "f" else values


DATE_PARTS = {"year", "quarter", "month", "day", "hour", "minute", "second"}
DATE_PARTS |= {"weekday", "dayofweek", "day_of_week", "dayofyear", "day_of_year"}

# Row-wise functions of pandas columns, for what is not a number.
ON_SERIES: dict[str, Function] = {
    **{f"labels.{name}": partial(_compare, test) for name, test in COMPARISONS.items()},
    **{f"dt.{part}": partial(_date_part, part) for part in DATE_PARTS},
    "labels.where": lambda test, a, b: pd.Series(np.where(test == 1, a, b)),
    "isin": lambda series, values: series.isin(values),
    "fillna": lambda series, value: series.fillna(value),
    "isna": lambda series: series.isna(),
    "notna": lambda series: series.notna(),
    "hashed": _hashed,
    "as_category": _as_category,
    "in_zone": _in_zone,
}
# These are asked about missing values, so a missing input does not leave the row out.
TOLERANT = frozenset({"fillna", "isna", "notna"})
# Functions of a row's place in time. `Table` evaluates them with its `Clock`.
LOOKBACK = frozenset({"lag", "moving_average"})
COUNTERS = frozenset({"trend", "phase", "elapsed"})
TEMPORAL = LOOKBACK | COUNTERS
