"""The caller's own code: run on whole columns, then probed to see if rows are independent."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lsqformula.data import dtypes
from lsqformula.data.dtypes import Array
from lsqformula.errors import FormulaError, LsqError
from lsqformula.formula.expression import SEQUENCES, Call, Foreign, describe

_PROBE_ROWS = 300


class Result(NamedTuple):
    values: Any  # a Series, or a frame for several columns
    rowwise: bool


def evaluate(node: Call, values: Sequence[Any], by_row: Sequence[bool], size: int) -> Result:
    """Call the function. `by_row` marks the arguments that are columns."""
    assert isinstance(node.function, Foreign)
    function, keys = node.function.value, [key for key, _ in node.options]

    def run(floats: bool, rows: Array | None = None) -> Any:
        args = [
            _handed(v, floats, rows) if column else _constant(v)
            for v, column in zip(values, by_row)
        ]
        with np.errstate(all="ignore"):
            result = function(*args[: len(node.args)], **dict(zip(keys, args[len(node.args) :])))
        return _as_pandas(result, size if rows is None else len(rows))

    columns = [value for value, column in zip(values, by_row) if column]
    in_floats: Any = None
    if any(c.ndim == 1 and c.dtype.kind in "iu" for c in columns):
        # Floats cannot overflow silently, but labels and look-ups need the integers.
        with suppress(Exception):
            in_floats = run(floats=True)
    floats = in_floats is not None and (in_floats.ndim == 2 or in_floats.dtype.kind in "fb")
    try:
        result = in_floats if floats and node.function.name else run(floats=False)
    except LsqError:
        raise
    except Exception as error:
        raise FormulaError(
            f"Cannot evaluate {describe(node)}: {type(error).__name__}: {error}"
        ) from error
    if floats and result is not in_floats:  # a pandas method keeps integers unless they overflow
        floats = not _same(result, in_floats) and all(map(_fits_a_float, columns))
        result = in_floats if floats else result
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            probes = _probes(columns, size)
            rowwise = all(_same(run(floats, rows), result.iloc[rows]) for rows in probes)
        except Exception:
            rowwise = False
    return Result(result, rowwise)


def _fits_a_float(column: Any) -> bool:
    return column.ndim == 2 or column.dtype.kind not in "iu" or not (column.abs() > 2**53).any()


def _constant(value: Any) -> Any:
    return copy.copy(value) if isinstance(value, (*SEQUENCES, dict, set)) else value


def _handed(values: Any, floats: bool, rows: Array | None) -> Any:
    """A copy, so that the function cannot alter the data, with numbers at full width."""
    values = (values if rows is None else values.iloc[rows]).copy()
    if values.ndim == 2 or dtypes.kind_of(values, "") != "number":
        return values
    numbers = dtypes.to_numbers(values, "number", "")
    code = numbers.dtype.kind
    integer = np.uint64 if code == "u" and numbers.max(initial=0) >= 2**63 else np.int64
    wide = bool if code == "b" else integer if code in "iu" and not floats else float
    return pd.Series(numbers.astype(wide), values.index)


def _as_pandas(result: Any, size: int) -> Any:
    result = getattr(result, "__wrapped__", result)  # formulaic's transforms wrap theirs
    if isinstance(result, Mapping):
        result = pd.DataFrame({key: np.asarray(column) for key, column in result.items()})
    elif not isinstance(result, pd.Series | pd.DataFrame):
        if np.ndim(result) > 2 or result is None:
            raise ValueError("it must give one value for each row")
        if not np.ndim(result):  # a summary, such as x.sum()
            result = pd.Series(result, range(size))
        result = pd.Series(result) if np.ndim(result) == 1 else pd.DataFrame(result)
    if len(result) != size:
        raise ValueError(f"it gave {len(result):,} values for {size:,} rows")
    index = result.index
    if not index.is_monotonic_increasing and index.sort_values().equals(pd.RangeIndex(size)):
        result = result.sort_index()  # as pandas would align it
    return (result.astype(float) if result.ndim == 2 else result).reset_index(drop=True)


def _probes(columns: Sequence[Any], size: int) -> list[Array]:
    """Subsets on which means, ranks, shifts and clipped tails come out differently."""
    if size < 2:
        return []
    spread = np.unique(np.linspace(0, size - 1, min(size, _PROBE_ROWS)).astype(int))
    probes = [spread[1::2], spread[: len(spread) // 2], spread[-1:]]
    for column in columns[:4]:
        if column.ndim == 1 and len(gaps := np.flatnonzero(column.isna())):
            probes += list(gaps[[0, len(gaps) // 2, -1], None])
        if column.ndim == 1 and column.dtype.kind in "ObU":
            distinct = ~column.iloc[spread].astype(str).duplicated().to_numpy()
            probes += list(spread[distinct][:4, None])
        if column.ndim == 1 and column.dtype.kind in "iufM" and column.notna().any():
            order = spread[np.argsort(column.iloc[spread].rank().to_numpy(float, na_value=np.inf))]
            probes += [np.sort(half) for half in np.array_split(order, 2)]
            probes += [np.array([column.argmin()]), np.array([column.argmax()])]
    return probes


def _same(part: Any, whole: Any) -> bool:
    if part.shape != whole.shape:
        return False
    if part.ndim == 2 or (part.dtype.kind in "biuf" and whole.dtype.kind in "biuf"):
        a, b = (v.to_numpy(float, na_value=np.nan) for v in (part, whole))
        scale = np.abs(b[np.isfinite(b)]).max(initial=0.0)
        return bool(np.allclose(a, b, rtol=1e-12, atol=1e-14 * scale, equal_nan=True))
    a, b = (v.astype(object).where(v.notna(), None).tolist() for v in (part, whole))
    return bool(a == b)
