"""Scalars, containers, arrays and tables as strict JSON, and back.

Numbers, text, booleans and None are written as they are. Any other value is `{tag: content}`.
"""

import base64
import datetime
import decimal
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from lsqformula.data.dtypes import Array
from lsqformula.errors import ModelFileError

Convert = Callable[[Any], Any]
# A matrix with more rows and columns than this, such as a covariance, is written in base64: a bit
# for each entry that is not zero, then their bytes. That is exact, and half the size of digits.
# So is a stack of matrices with as many entries. Of symmetric ones, only a triangle is written.
_SPELLED_OUT = 50
_ARRAY_DTYPES = re.compile(r"bool|u?int\d+|float(16|32|64)|(datetime|timedelta)64\[\w+\]")


def check(condition: object, what: str) -> None:
    """Refuse a malformed file. `load` adds its path to the message."""
    if not condition:
        raise ValueError(what)


def write_value(value: Any, write_item: Convert | None = None) -> Any:
    """Convert a value to what `json` can write.

    `write_item` writes the items of a container, if those can be of further types, such as records.
    """
    write_item = write_item or write_value
    if isinstance(value, np.datetime64):  # pandas' times keep nanoseconds, unlike Python's
        value = pd.Timestamp(value)
    elif isinstance(value, np.timedelta64):
        value = pd.Timedelta(value)
    elif isinstance(value, np.generic):
        value = value.item()
    if value is None or value is pd.NaT or value is pd.NA:
        return None
    if isinstance(value, float):
        return value if math.isfinite(value) else {"float": str(value)}
    if isinstance(value, int | str):
        return value
    if isinstance(value, tuple | list | set | frozenset | range):
        tag = type(value).__name__ if type(value) in (list, set, frozenset) else "tuple"
        return {tag: _write_items(list(value), write_item)}
    if isinstance(value, Mapping):
        return {"dict": [write_item(pair) for pair in value.items()]}
    if isinstance(value, np.ndarray | pd.Index | pd.Series | pd.DataFrame):
        return _write_table(value)
    return _write_scalar(value)


def _write_table(value: Any) -> dict[str, Any]:
    """Write an array, an index, a Series or a frame."""
    if isinstance(value, np.ndarray):
        typed = _ARRAY_DTYPES.fullmatch(str(value.dtype))
        return {"numbers": write_array(value)} if typed else {"array": write_value(value.tolist())}
    if isinstance(value, pd.Index):
        return {"index": write_index(value)}
    if isinstance(value, pd.Series):
        return {"series": {"index": write_index(value.index), "values": _write_column(value)}}
    data = [_write_column(column) for _, column in value.items()]
    labels = {"index": write_index(value.index), "columns": write_index(value.columns)}
    return {"frame": {**labels, "data": data}}


def _write_scalar(value: Any) -> Any:
    """Write a time, period, interval, decimal or bytes. Raise `ModelFileError` for all else."""
    if isinstance(value, datetime.datetime):
        return {"timestamp": [value.isoformat(), _zone_name(value.tzinfo)]}
    if isinstance(value, datetime.date | datetime.time):
        return {type(value).__name__: value.isoformat()}
    if isinstance(value, datetime.tzinfo):
        return _zone_name(value)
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


def _zone_name(zone: datetime.tzinfo | None) -> str | None:
    """Return a name from which pandas can rebuild a time zone, or None if there is no zone."""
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


def read_value(saved: Any, read_item: Convert | None = None) -> Any:
    """Rebuild a value from `write_value`. `read_item` reads the items of a container."""
    if not isinstance(saved, dict):
        check(not isinstance(saved, list), "a value is a bare list")
        return saved
    ((tag, content),) = saved.items()
    if tag in _CONTAINERS:
        return _CONTAINERS[tag](_read_items(content, read_item or read_value))
    check(tag in _READERS, f"{tag!r} is no kind of value")
    return _READERS[tag](content)


def _write_items(items: list[Any], write_item: Convert) -> list[Any]:
    """Write a container's items. Integers and text need no call each, and may number millions."""
    return items if set(map(type, items)) <= {int, str} else list(map(write_item, items))


def _read_items(items: list[Any], read_item: Convert) -> list[Any]:
    """Read a container's items. Plain numbers and text need no call each."""
    check(isinstance(items, list), "a list is not one")
    return list(map(read_item, items)) if {dict, list} & set(map(type, items)) else items


def write_array(array: Array) -> dict[str, Any]:
    """Write an array of numbers, booleans, dates or time spans, with its dtype and shape.

    Strict JSON has no NaN or infinity, so those are written as null and as text.
    """
    flat = array.ravel()
    saved = {"dtype": str(array.dtype), "shape": list(array.shape)}
    is_large_matrix = array.ndim == 2 and min(array.shape) > _SPELLED_OUT
    is_large_stack = array.ndim == 3 and array.size > _SPELLED_OUT**2
    if array.dtype == np.float64 and (is_large_matrix or is_large_stack):
        return saved | _packed(array)
    values: list[Any] = (flat.view(np.int64) if flat.dtype.kind in "mM" else flat).tolist()
    if flat.dtype.kind == "f":
        for at in np.flatnonzero(~np.isfinite(flat)):
            values[at] = None if math.isnan(values[at]) else str(values[at])
    return saved | {"values": values}


def _packed(matrices: Array) -> dict[str, Any]:
    """Write the nonzero entries of a matrix, or of a stack of them, in base64."""
    is_symmetric = np.array_equal(matrices, matrices.mT)
    flat = (np.triu(matrices) if is_symmetric else matrices).ravel()
    nonzero = flat != 0
    parts = np.packbits(nonzero), flat[nonzero].astype("<f8")
    saved = {"packed": [base64.b64encode(part.tobytes()).decode() for part in parts]}
    return {**saved, "symmetric": True} if is_symmetric else saved


def _unpacked(saved: Any) -> Array:
    """Rebuild what `_packed` wrote."""
    marks, numbers = (base64.b64decode(part, validate=True) for part in saved["packed"])
    nonzero = np.unpackbits(np.frombuffer(marks, np.uint8))[: math.prod(saved["shape"])]
    flat = np.zeros(len(nonzero))
    flat[nonzero.view(bool)] = np.frombuffer(numbers, "<f8")
    matrices = flat.reshape(saved["shape"])
    if saved.get("symmetric"):
        matrices += np.triu(matrices, 1).mT
    return matrices


def read_array(saved: Any) -> Array:
    """Rebuild an array from `write_array`."""
    check(_ARRAY_DTYPES.fullmatch(saved["dtype"]), "an array has an unknown type")
    if "packed" in saved:
        return _unpacked(saved)
    dtype = np.dtype(saved["dtype"])
    stored = np.int64 if dtype.kind in "mM" else dtype
    return np.fromiter(saved["values"], stored).view(dtype).reshape(saved["shape"])


def write_index(index: pd.Index) -> dict[str, Any]:
    """Write an index with its name, and with its categories or time zone if it has them."""
    if isinstance(index, pd.MultiIndex):
        return {"levels": [write_index(index.get_level_values(i)) for i in range(index.nlevels)]}
    saved = {"name": write_value(index.name)}
    if isinstance(index, pd.CategoricalIndex):
        categories = write_index(index.categories)
        codes = write_array(index.codes)
        return {**saved, "categories": categories, "codes": codes, "ordered": index.ordered}
    if isinstance(index, pd.DatetimeIndex) and index.tz is not None:
        return {**write_index(index.tz_convert(None)), "zone": _zone_name(index.tz)}
    if _ARRAY_DTYPES.fullmatch(str(index.dtype)):
        return {**saved, **write_array(index.to_numpy())}
    return {**saved, "values": _write_items(index.tolist(), write_value)}


def read_index(saved: Any) -> pd.Index:
    """Rebuild an index from `write_index`."""
    if "levels" in saved:
        return pd.MultiIndex.from_arrays(list(map(read_index, saved["levels"])))
    if "categories" in saved:
        parts = read_array(saved["codes"]), read_index(saved["categories"]), saved["ordered"]
        values = pd.Categorical.from_codes(*parts)
    else:
        values = read_array(saved) if "dtype" in saved else _read_items(saved["values"], read_value)
    index = pd.Index(values, name=read_value(saved["name"]), tupleize_cols=False)
    return index.tz_localize("UTC").tz_convert(saved["zone"]) if "zone" in saved else index


def _write_column(column: pd.Series) -> dict[str, Any]:
    """Write a Series' values and name, as if they were an index."""
    return write_index(pd.Index(column, tupleize_cols=False))


def _read_timestamp(saved: Any) -> pd.Timestamp:
    """Rebuild a time from its ISO text and the name of its zone."""
    text, zone = saved
    return pd.Timestamp(text) if zone is None else pd.Timestamp(text).tz_convert(zone)


def _read_series(saved: Any) -> pd.Series:
    """Rebuild a Series from its values and its index, each written as an index."""
    values = read_index(saved["values"])
    return pd.Series(values.array, read_index(saved["index"]), name=values.name)


def _read_frame(saved: Any) -> pd.DataFrame:
    """Rebuild a frame. Columns are numbered first, since their labels may repeat."""
    data = {number: read_index(column).array for number, column in enumerate(saved["data"])}
    frame = pd.DataFrame(data, read_index(saved["index"]))
    return frame.set_axis(read_index(saved["columns"]), axis=1)


_CONTAINERS: dict[str, Convert] = {
    "tuple": tuple,
    "list": list,
    "set": set,
    "frozenset": frozenset,
    "dict": dict,
}
_READERS: dict[str, Convert] = {
    "float": float,
    "numbers": read_array,
    "array": lambda items: np.array(read_value(items)),
    "index": read_index,
    "series": _read_series,
    "frame": _read_frame,
    "timestamp": _read_timestamp,
    "date": datetime.date.fromisoformat,
    "time": datetime.time.fromisoformat,
    "timedelta": lambda nanoseconds: pd.Timedelta(int(nanoseconds)),
    "period": lambda v: pd.Period(ordinal=v[0], freq=v[1]),
    "interval": lambda v: pd.Interval(*map(read_value, v)),
    "decimal": decimal.Decimal,
    "bytes": bytes.fromhex,
}
