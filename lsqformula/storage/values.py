"""Scalars, arrays, indexes and expression trees as strict JSON, and back."""

import datetime
import decimal
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from lsqformula import limits
from lsqformula.data import dtypes
from lsqformula.data.dtypes import Array
from lsqformula.errors import ModelFileError
from lsqformula.formula.expression import Call, Column, Const, Foreign, Node
from lsqformula.formula.functions import ON_SERIES, ROWWISE, TEMPORAL, UFUNCS

_READERS: dict[str, Callable[[Any], Any]] = {
    "float": float,
    "tuple": lambda items: tuple(map(read_value, items)),
    "list": lambda items: list(map(read_value, items)),
    "set": lambda items: set(map(read_value, items)),
    "array": lambda items: np.array(read_value(items)),
    "dict": lambda pairs: dict(map(read_value, pairs)),
    "timestamp": lambda v: (
        pd.Timestamp(v[0]) if v[1] is None else pd.Timestamp(v[0]).tz_convert(v[1])
    ),
    "date": datetime.date.fromisoformat,
    "time": datetime.time.fromisoformat,
    "timedelta": lambda nanoseconds: pd.Timedelta(int(nanoseconds)),
    "period": lambda v: pd.Period(ordinal=v[0], freq=v[1]),
    "interval": lambda v: pd.Interval(*map(read_value, v)),
    "decimal": decimal.Decimal,
    "bytes": bytes.fromhex,
}
# The arguments that set how much work a function does: their position and limit.
_SIZES = {
    "powers": (1, limits.DEGREE),
    "b_spline": (2, limits.DEGREE),
    "fourier": (2, limits.BASIS_COLUMNS),
    "hashed": (1, limits.COLUMNS),
    "lag": (1, limits.LOOKBACK),
    "moving_average": (1, limits.LOOKBACK),
}


def check(condition: object, what: str) -> None:
    if not condition:
        raise ValueError(what)


def write_value(value: Any) -> Any:
    value = value.item() if isinstance(value, np.number | np.bool_ | np.str_) else value
    if value is None or value is pd.NaT or value is pd.NA:
        return None
    if isinstance(value, float):
        return value if math.isfinite(value) else {"float": str(value)}
    if isinstance(value, int | str):
        return value
    if isinstance(value, tuple | list | set | range):
        tag = type(value).__name__ if type(value) in (list, set) else "tuple"
        return {tag: list(map(write_value, value))}
    if isinstance(value, np.ndarray):
        return {"array": write_value(value.tolist())}
    if isinstance(value, dict):
        return {"dict": [write_value(pair) for pair in value.items()]}
    if isinstance(value, datetime.datetime):
        return {"timestamp": [value.isoformat(), _zone(value.tzinfo)]}
    if isinstance(value, datetime.date | datetime.time):
        return {type(value).__name__: value.isoformat()}
    if isinstance(value, datetime.tzinfo):
        return _zone(value)
    if isinstance(value, datetime.timedelta):
        return {"timedelta": pd.Timedelta(value).value}
    if isinstance(value, pd.Period):
        return {"period": [value.ordinal, value.freqstr]}
    if isinstance(value, pd.Interval):
        return {"interval": [write_value(v) for v in (value.left, value.right, value.closed)]}
    if isinstance(value, decimal.Decimal):
        return {"decimal": str(value)}
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    raise ModelFileError(
        f"A value of type {type(value).__name__} cannot be saved. Convert it to text or a number "
        "before fitting."
    )


def _zone(zone: Any) -> str | None:
    if zone is None:
        return None
    if isinstance(zone, datetime.timezone):  # its name may be that of a zone with summer time
        zone = datetime.timezone(zone.utcoffset(None))
    try:
        pd.Timestamp(0, tz=str(zone))
    except (KeyError, ValueError, OSError):
        raise ModelFileError(
            f"The time zone {zone} has no name to save. Use one such as 'Europe/Paris'."
        ) from None
    return str(zone)


def read_value(saved: Any) -> Any:
    if isinstance(saved, dict):
        ((tag, content),) = saved.items()
        return _READERS[tag](content)
    check(not isinstance(saved, list), "a value is a bare list")
    return saved


def write_array(array: Array | None) -> Any:
    if array is None:
        return None
    flat = array.ravel().tolist()
    return {
        "shape": list(array.shape),
        "values": flat if np.isfinite(array).all() else list(map(write_value, flat)),
    }


def read_array(saved: Any, *shape: int | None, dtype: type = float) -> Array:
    """An array of the given shape, in which None stands for any length."""
    values = [read_value(v) if type(v) is dict else v for v in saved["values"]]
    array: Array = np.array(values, dtype).reshape(saved["shape"])
    fits = all(wanted in (None, found) for wanted, found in zip(shape, array.shape))
    check(fits and array.ndim == len(shape), "an array has the wrong shape")
    return array


def write_index(index: pd.Index) -> dict[str, Any]:
    dated = isinstance(index, pd.DatetimeIndex)
    return {
        "name": write_value(index.name),
        "unit": index.unit if dated else None,
        "values": [write_value(v) for v in index.tolist()],
    }


def read_index(saved: Any) -> pd.Index:
    values, name = [read_value(v) for v in saved["values"]], read_value(saved["name"])
    if saved["unit"] is not None:
        return pd.DatetimeIndex(values, name=name).as_unit(saved["unit"])
    return pd.Index(values, name=name, tupleize_cols=False)


def write_series(series: pd.Series, name: str) -> dict[str, Any]:
    dated = dtypes.kind_of(series, name) == "date"
    values = dtypes.as_dates(series) if dated else series.tolist()
    return write_index(pd.Index(values, tupleize_cols=False))


def write_node(node: Node) -> Any:
    if isinstance(node, Column):
        return {"column": node.name}
    if isinstance(node, Const):
        if not isinstance(node.value, Foreign):
            return {"constant": write_value(node.value)}
        try:
            return {"object": write_value(node.value.value)}
        except ModelFileError:
            if isinstance(node.value.value, datetime.tzinfo):
                raise
            return {"supplied": _name(node.value)}
    saved: dict[str, Any] = {"args": list(map(write_node, node.args))}
    if node.options:
        saved["options"] = {key: write_node(value) for key, value in node.options}
    if isinstance(node.function, Foreign):
        return {"own": _name(node.function), **saved}
    return {"function": node.function, **saved}


def _name(foreign: Foreign) -> str:
    if foreign.name is None:
        raise ModelFileError(
            "It holds Python code, which a saved model never does. Move the code into a named "
            "function, or compute it as a column."
        )
    return foreign.name


def read_node(saved: Any, context: Mapping[str, Any], depth: int = 0) -> Node:
    check(depth <= 2 * limits.NESTING, "an expression nests too deeply")
    if "column" in saved:
        check(isinstance(saved["column"], str), "a column's name is not text")
        return Column(saved["column"])
    if "constant" in saved:
        constant = Const(read_value(saved["constant"]))
        hash(constant)
        return constant
    if "object" in saved:
        return Const(Foreign(None, read_value(saved["object"])))
    if "supplied" in saved:
        return Const(_supplied(saved["supplied"], context))
    args = tuple(read_node(arg, context, depth + 1) for arg in saved["args"])
    if "own" in saved:
        given = saved.get("options", {})
        options = tuple((key, read_node(given[key], context, depth + 1)) for key in given)
        return Call(_supplied(saved["own"], context), args, options)
    _check_call(saved["function"], args)
    return Call(saved["function"], args)


def _check_call(name: str, args: tuple[Node, ...]) -> None:
    check(name in {*ROWWISE, *ON_SERIES, *TEMPORAL}, f"{name!r} is not a known function")
    # A further argument would be the array that NumPy writes to.
    arity = UFUNCS[name].nin if name in UFUNCS else 2 if name == "round" else len(args)
    check(len(args) == arity, f"{name} has the wrong arguments")
    values = [arg.value if isinstance(arg, Const) else None for arg in args]
    if name in _SIZES:
        position, limit = _SIZES[name]
        size = values[position]
        check(isinstance(size, int) and 0 <= size <= limit, f"{name} is past its limit")
    lengths = [len(value) for value in values if isinstance(value, tuple) and name != "isin"]
    check(max([len(args), *lengths]) <= 2 * limits.BASIS_COLUMNS, f"{name} is past its limit")


def _supplied(name: str, context: Mapping[str, Any]) -> Foreign:
    if name not in context:
        raise ModelFileError(
            f"The model uses your own {name!r}, which its file does not hold. Pass it again: "
            f"lsq.load(path, context={{{name!r}: ...}})."
        )
    return Foreign(name, context[name])
