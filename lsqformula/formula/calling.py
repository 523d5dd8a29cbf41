"""Calling of the user's own functions on whole pandas columns, and comparison of their results.

A function gets copies, so that it can alter neither the data nor a fit's constants, and gets
numbers in types that do not overflow. Whatever it returns becomes a Series or a frame.

A node is the `Call` in a formula's expression tree that names the function. The comparisons let
other modules run it again, to see whether it works row by row and whether it has changed.
"""

import copy
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from lsqformula.data import dtypes
from lsqformula.data.dtypes import EXACT_INTEGERS, SCAN_ROWS, Array
from lsqformula.data.sources.frames import snapshot
from lsqformula.formula.expression import SEQUENCES, Call, Const, Foreign, children, constant_value

Values = Any  # a Series, or a DataFrame for several columns
_MUTABLE = (*SEQUENCES, dict, set)
_FULL_WIDTH = set(map(np.dtype, (np.float64, np.int64, np.float32, np.bool_)))
# Results agree within so many roundings, since a vector unit may treat a row by its position.
_ROUNDINGS = 4_096
_ROUNDINGS_OF_LARGEST = 64


@dataclass(frozen=True)
class UserCall:
    """A call of the user's function, which can be run on any arguments.

    Arguments are given in one list: the positional ones, then the values of the keywords.
    """

    node: Call
    columns: Sequence[int]  # the positions of the arguments that differ by row
    size: int = 0  # the number of rows, if no argument is a column
    own_categories: Sequence[int] = ()  # categories that should list only the levels of their rows

    def __call__(self, args: Sequence[Any], fresh: bool = False) -> Values:
        """Run the function. `fresh` says that the columns are already copies."""
        assert isinstance(self.node.function, Foreign)
        given = [arg if i in self.columns else _copied(arg) for i, arg in enumerate(args)]
        # While these views live, pandas copies a long column only if the function writes to it.
        views = {} if fresh else {i: _read_only(args[i]) for i in self.columns}
        for i, view in views.items():
            given[i] = args[i].copy() if view is None else snapshot(view)
        for i in self.own_categories:
            given[i] = given[i].cat.remove_unused_categories()
        count = len(self.node.args)
        keywords = {key: value for (key, _), value in zip(self.node.options, given[count:])}
        result = self.node.function.value(*given[:count], **keywords)
        return _as_pandas(result, len(args[self.columns[0]].index) if self.columns else self.size)

    def taken(self, args: Sequence[Any], rows: Array) -> list[Any]:
        """Return the arguments with only some rows of each column."""
        return [rows_of(arg, rows) if i in self.columns else arg for i, arg in enumerate(args)]

    def at_full_width(self, args: Sequence[Any]) -> tuple[list[Any], Values]:
        """Run the function without integer overflow, and return the arguments used and the result.

        Integers go as floats where that works and gives numbers. Past 2⁵³ they go as Python's.
        """
        assert isinstance(self.node.function, Foreign)
        wide = [widened(arg) if i in self.columns else arg for i, arg in enumerate(args)]
        whole = [i for i in self.columns if wide[i].ndim == 1 and wide[i].dtype.kind in "iu"]
        if not whole:
            return wide, self(wide)

        def run_as(dtype: type) -> tuple[list[Any], Values]:
            cast = [arg.astype(dtype) if i in whole else arg for i, arg in enumerate(wide)]
            return cast, self(cast)

        integers = (wide[i].to_numpy() for i in whole)
        largest = max(max(int(x.max(initial=0)), -int(x.min(initial=0))) for x in integers)
        if largest >= EXACT_INTEGERS:
            with suppress(Exception):  # NumPy's functions refuse Python's integers
                return run_as(object)
        try:
            floats, from_floats = run_as(float)
        except Exception:  # as an index, say, the function needs the integers
            return wide, self(wide)
        if from_floats.ndim == 1 and from_floats.dtype.kind not in "fb":
            return wide, self(wide)  # labels, where 1.0 would not do for 1
        if self.node.function.name:
            return floats, from_floats
        # Inline pandas code keeps its integers, unless they overflow.
        from_integers = self(wide)
        if same_results(from_integers, from_floats):
            return wide, from_integers
        return floats, from_floats


def run_with(node: Call, given: Mapping[int, Any], own_categories: Sequence[int] = ()) -> Values:
    """Run a call with the `given` arguments, by position. The rest are the call's own constants."""
    constants = [
        constant_value(child) if isinstance(child, Const) else None for child in children(node)
    ]
    columns = [i for i, arg in given.items() if isinstance(arg, pd.Series | pd.DataFrame)]
    args = [given.get(i, constant) for i, constant in enumerate(constants)]
    return UserCall(node, columns, own_categories=own_categories)(args)


def _copied(value: Any) -> Any:
    """Return a copy of a constant argument that the function could alter, or else the value."""
    if isinstance(value, pd.Series | pd.DataFrame):
        return value.copy()
    return copy.copy(value) if isinstance(value, _MUTABLE) else value


def _read_only(column: Values) -> pd.Series | None:
    """Return a view of a long NumPy column that cannot be written to; None for any other."""
    if len(column.index) <= SCAN_ROWS or column.ndim == 2 or not _is_numpy(column):
        return None
    values = column.to_numpy().view()
    values.flags.writeable = False
    return pd.Series(values, column.index, name=column.name, copy=False)


def _is_numpy(column: pd.Series) -> bool:
    """Tell whether a column is a plain NumPy array, whose memory can be viewed directly."""
    return isinstance(column.dtype, np.dtype) and not column.dtype.hasobject


def widened(values: Values) -> Values:
    """Convert numbers to a NumPy dtype of 64 bits. float32 is kept, to compare as in pandas."""
    if values.ndim == 2 or values.dtype in _FULL_WIDTH:
        return values
    if dtypes.kind_of(values, "") != "number":
        return values
    numbers = dtypes.to_numbers(values, "number", "")
    if numbers.dtype.kind in "iu":
        return pd.Series(numbers.astype(np.uint64 if numbers.max(initial=0) >= 2**63 else np.int64))
    return pd.Series(numbers.astype(float) if numbers.dtype == np.float16 else numbers)


def _as_pandas(result: Any, size: int) -> Values:
    """Convert what a function returned to a Series or a frame of numbers, indexed from 0.

    It must have a value for each of `size` rows. A scalar is repeated, and a dict of columns
    becomes a frame. A result that was reordered, as by a sort, is put back by its index.
    """
    if type(result) is not pd.Series:
        result = getattr(result, "__wrapped__", result)  # formulaic's transforms wrap theirs
    if isinstance(result, Mapping):
        result = pd.DataFrame({key: np.asarray(column) for key, column in result.items()})
    elif not isinstance(result, pd.Series | pd.DataFrame):
        if np.ndim(result) > 2 or result is None or callable(result):
            raise ValueError("it must give one value for each row")
        if not np.ndim(result):  # a summary, such as x.sum()
            result = pd.Series(result, range(size))
        result = pd.Series(result) if np.ndim(result) == 1 else pd.DataFrame(result)
    if len(result.index) != size:
        raise ValueError(f"it gave {len(result):,} values for {size:,} rows")
    index = result.index
    if not is_numbered(index):
        if not index.is_monotonic_increasing and index.sort_values().equals(pd.RangeIndex(size)):
            result = result.sort_index()  # as pandas would align it
        result = result.reset_index(drop=True)
    if result.ndim == 2:
        return result.astype(float)
    numbers = result.dtype == object and pd.api.types.infer_dtype(result) != "string"
    return result.infer_objects() if numbers else result


def is_numbered(index: pd.Index) -> bool:
    """Tell whether the labels of the rows are 0, 1, 2 and so on, without reading them."""
    return isinstance(index, pd.RangeIndex) and (index.start, index.step) == (0, 1)


def rows_of(column: Values, rows: Array) -> Values:
    """Return some rows of a Series or a frame, indexed from 0."""
    if column.ndim == 2:
        return column.take(rows).reset_index(drop=True)
    if _is_numpy(column):
        return pd.Series(column.values[rows], copy=False)
    return pd.Series(column.array.take(rows), dtype=column.dtype, copy=False)


def scattered(size: int, count: int) -> Array:
    """Pick up to `count` of `size` rows, evenly spaced and in a fixed scrambled order.

    The order is scrambled, by the sine of a square, so that a function which depends on the order
    of its rows gives other values. It is fixed so that results repeat.
    """
    rows = np.linspace(0, size - 1, min(size, count)).astype(np.intp)
    return rows[np.argsort(np.sin(np.arange(1, len(rows) + 1) ** 2))]


def same_results(part: Values, whole: Values, rows: Array | slice = slice(None)) -> bool:
    """Tell whether one result equals some rows of another, up to rounding.

    `whole` is a result on all rows, and `part` should equal its `rows`. Numbers may differ by a few
    thousand roundings, and labels must be equal. Missing values match each other.
    """
    if part.ndim == 2 or (part.dtype.kind in "biuf" and whole.dtype.kind in "biuf"):
        actual = _floats(part)
        expected = _floats(whole, rows)
        if actual.shape != expected.shape or actual.tobytes() == expected.tobytes():
            return actual.shape == expected.shape
        single = part.ndim == 1 and np.float32 in (part.dtype, whole.dtype)
        eps = np.finfo(np.float32 if single else float).eps
        relative = (1 if single else _ROUNDINGS) * eps
        absolute = (
            _ROUNDINGS_OF_LARGEST * eps * np.abs(expected[np.isfinite(expected)]).max(initial=0.0)
        )
        return bool(np.allclose(actual, expected, relative, absolute, equal_nan=True))
    sides: tuple[pd.Series, pd.Series] = (part, whole.iloc[rows])
    actual, expected = (
        np.where(v.isna(), np.array(None), v.to_numpy(object)).tolist() for v in sides
    )
    return bool(actual == expected)


def _floats(values: Values, rows: Array | slice = slice(None)) -> Array:
    """Return some rows of a Series or frame as float64, with NaN where they are missing."""
    array = values.values
    if isinstance(array, np.ndarray):
        return array[rows].astype(float, copy=False)
    return values.iloc[rows].to_numpy(float, na_value=np.nan)
