"""The caller's own code: run on whole columns, and checked in two ways.

It is run again on subsets of the rows, to see whether a row's value depends on the others. And a
`Witness` of its first results goes with it to all later rows, to see whether it has changed. A
witness holds rows, so a model that is saved takes a `Probe` in its place.
"""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lsqformula.data import dtypes
from lsqformula.data.dtypes import EXACT_INTEGERS, SCAN_ROWS, Array
from lsqformula.data.sources.frames import snapshot
from lsqformula.data.time.clock import Clock
from lsqformula.errors import DataError, FormulaError, LsqError
from lsqformula.formula.expression import SEQUENCES, Call, Const, Foreign, children, describe, plain
from lsqformula.formula.probes import Probe

_MUTABLE = (*SEQUENCES, dict, set)
_NUMBERS = int, float, np.generic  # which a nonlinear fit passes as its parameters
_FULL_WIDTH = set(map(np.dtype, (np.float64, np.int64, np.float32, np.bool_)))
_SUBSET_ROWS = 300
_SEARCHED_COLUMNS = 4
_WITNESS_ROWS = 2_000  # real rows, which only a fit in memory keeps
# Results agree within so many roundings, since a vector unit may treat a row by its position.
_ROUNDINGS = 4_096
_ROUNDINGS_OF_LARGEST = 64

# The result for some arguments, as pandas. `fresh` says that their columns need no copy.
Run = Callable[..., Any]


class Witness(NamedTuple):
    """Some arguments, and what the function gave for them when it was fitted."""

    args: dict[int, Any]  # by position: columns and numbers. Other constants are used as they are.
    result: Any


class Result(NamedTuple):
    values: Any  # a Series, or a frame for several columns
    rowwise: bool
    witness: Witness | Probe | None
    own_categories: bool = False  # whether it gives a category whose levels depend on the rows


@np.errstate(all="ignore")
def evaluate(
    node: Call,
    args: Sequence[Any],
    columns: Sequence[int],
    size: int,
    clock: Clock | None = None,
    own_categories: Sequence[int] = (),
) -> Result:
    """Call the function. `columns` are the positions of the arguments that differ by row.

    Code that depends on the order of the rows, such as `x.shift()`, reads the `clock`. The
    arguments at `own_categories` have only the levels that their rows show.
    """
    assert isinstance(node.function, Foreign)
    run, witness = _runner(node, columns, size, own_categories), node.function.witness
    if witness:
        check_unchanged(node, witness, own_categories)
    try:
        args, result = _at_full_width(run, args, columns, bool(node.function.name))
    except LsqError:
        raise
    except Exception as error:
        raise FormulaError(
            f"Cannot evaluate {describe(node)}: {type(error).__name__}: {error}"
        ) from error
    rowwise, shifting = True, False
    try:
        for rows in _subsets([args[i] for i in columns], size):
            part = run(_taken(args, columns, rows), fresh=True)
            shifting |= part.ndim == 1 and _other_levels(part, result)
            if not (rowwise := same_results(part, result, rows)):
                break
    except Exception:  # it needs other rows, unless the fit showed otherwise
        rowwise = witness is not None
    if clock is not None and not (rowwise or witness):
        orders = np.arange(size)[::-1], np.random.default_rng(0).permutation(size)
        if not all(same_results(run(_taken(args, columns, rows)), result, rows) for rows in orders):
            result = clock.each_series(run, args, columns)
    if not witness:
        witness = _witness(args, columns, result) if rowwise and size and columns else None
        return Result(result, rowwise, witness, shifting)
    if not (rowwise and _mixes(run, args, columns, result, witness)):
        raise DataError(
            f"The value of {describe(node)} in one row depends on the other rows, though the rows "
            "first seen did not show it. Compute it as a column first, or use a built-in such as "
            "center(), min() or lag()."
        )
    return Result(result, True, witness, shifting)


def _other_levels(part: pd.Series, whole: pd.Series) -> bool:
    return isinstance(part.dtype, pd.CategoricalDtype) and part.dtype != whole.dtype


def _runner(node: Call, columns: Sequence[int], size: int, own_categories: Sequence[int]) -> Run:
    assert isinstance(node.function, Foreign)
    function, count, keys = node.function.value, len(node.args), [key for key, _ in node.options]

    def run(args: Sequence[Any], fresh: bool = False) -> Any:
        # Copies, so that the function can alter neither the data nor the fit's constants.
        given = [arg if i in columns else _copied(arg) for i, arg in enumerate(args)]
        # While these views live, pandas copies a long column only if the function writes to it.
        views = {} if fresh else {i: _read_only(args[i]) for i in columns}
        for i, view in views.items():
            given[i] = args[i].copy() if view is None else snapshot(view)
        for i in own_categories:
            given[i] = given[i].cat.remove_unused_categories()
        result = function(*given[:count], **dict(zip(keys, given[count:])))
        return _as_pandas(result, len(args[columns[0]].index) if columns else size)

    return run


def _copied(value: Any) -> Any:
    if isinstance(value, pd.Series | pd.DataFrame):
        return value.copy()
    return copy.copy(value) if isinstance(value, _MUTABLE) else value


def _read_only(column: Any) -> Any:
    """A long column of NumPy's over memory that cannot be written to, or else None."""
    if len(column.index) <= SCAN_ROWS or column.ndim == 2 or not _is_numpy(column):
        return None
    values = column.to_numpy().view()
    values.flags.writeable = False
    return pd.Series(values, column.index, name=column.name, copy=False)


def _is_numpy(column: pd.Series) -> bool:
    return isinstance(dtype := column.dtype, np.dtype) and not dtype.hasobject


def _at_full_width(
    run: Run, args: Sequence[Any], columns: Sequence[int], named: bool
) -> tuple[list[Any], Any]:
    """The arguments and the result, with integers of a type in which they do not overflow."""
    wide = [widened(arg) if i in columns else arg for i, arg in enumerate(args)]
    whole = [i for i in columns if wide[i].ndim == 1 and wide[i].dtype.kind in "iu"]
    if not whole:
        return wide, run(wide)

    def run_as(dtype: type) -> tuple[list[Any], Any]:
        cast = [arg.astype(dtype) if i in whole else arg for i, arg in enumerate(wide)]
        return cast, run(cast)

    integers = (wide[i].to_numpy() for i in whole)
    if any(max(int(v.max(initial=0)), -int(v.min(initial=0))) >= EXACT_INTEGERS for v in integers):
        with suppress(Exception):  # Python's integers are exact, but NumPy's functions refuse them
            return run_as(object)
    floats = None
    with suppress(Exception):
        floats = run_as(float)
    # Labels and look-ups need the integers, and a pandas method keeps them unless they overflow.
    if floats is None or not (floats[1].ndim == 2 or floats[1].dtype.kind in "fb"):
        return wide, run(wide)
    return floats if named or not same_results(result := run(wide), floats[1]) else (wide, result)


def widened(values: Any) -> Any:
    """Numbers in a NumPy dtype: integers in 64 bits, but float32 kept, to compare as in pandas."""
    if values.ndim == 2 or values.dtype in _FULL_WIDTH:
        return values
    if dtypes.kind_of(values, "") != "number":
        return values
    numbers = dtypes.to_numbers(values, "number", "")
    if numbers.dtype.kind in "iu":
        return pd.Series(numbers.astype(np.uint64 if numbers.max(initial=0) >= 2**63 else np.int64))
    return pd.Series(numbers.astype(float) if numbers.dtype == np.float16 else numbers)


def _as_pandas(result: Any, size: int) -> Any:
    """Whatever a function returned, as a Series or a frame of numbers, numbered from 0."""
    if type(result) is not pd.Series:
        result = _as_columns(result, size)
    if len(result.index) != size:
        raise ValueError(f"it gave {len(result):,} values for {size:,} rows")
    if not is_numbered(index := result.index):
        if not index.is_monotonic_increasing and index.sort_values().equals(pd.RangeIndex(size)):
            result = result.sort_index()  # as pandas would align it
        result = result.reset_index(drop=True)
    if result.ndim == 2:
        return result.astype(float)
    numbers = result.dtype == object and pd.api.types.infer_dtype(result) != "string"
    return result.infer_objects() if numbers else result


def _as_columns(result: Any, size: int) -> Any:
    """An array, a list, a dict of columns or a single value as a Series or a frame."""
    result = getattr(result, "__wrapped__", result)  # formulaic's transforms wrap theirs
    if isinstance(result, Mapping):
        result = pd.DataFrame({key: np.asarray(column) for key, column in result.items()})
    elif not isinstance(result, pd.Series | pd.DataFrame):
        if np.ndim(result) > 2 or result is None or callable(result):
            raise ValueError("it must give one value for each row")
        if not np.ndim(result):  # a summary, such as x.sum()
            result = pd.Series(result, range(size))
        result = pd.Series(result) if np.ndim(result) == 1 else pd.DataFrame(result)
    return result


def is_numbered(index: pd.Index) -> bool:
    """Whether the labels of the rows are plainly their positions."""
    return isinstance(index, pd.RangeIndex) and (index.start, index.step) == (0, 1)


def rows_of(column: Any, rows: Array) -> Any:
    """Some rows of a Series or a frame, numbered from 0."""
    if column.ndim == 2:
        return column.take(rows).reset_index(drop=True)
    if _is_numpy(column):
        return pd.Series(column.values[rows], copy=False)
    return pd.Series(column.array.take(rows), dtype=column.dtype, copy=False)


def _taken(args: Sequence[Any], columns: Sequence[int], rows: Array) -> list[Any]:
    return [rows_of(arg, rows) if i in columns else arg for i, arg in enumerate(args)]


@lru_cache(maxsize=64)
def _scattered(size: int, count: int) -> Array:
    """Up to `count` of so many rows, from all over them and out of order."""
    rows = np.linspace(0, size - 1, min(size, count)).astype(np.intp)
    return rows[np.argsort(np.sin(np.arange(1, len(rows) + 1) ** 2))]


def _subsets(columns: Sequence[Any], size: int) -> Iterator[Array]:
    """Subsets on which means, ranks, shifts, fills and clipped tails come out differently."""
    if size < 2 or not columns:
        return
    some = _scattered(size, 2 * _SUBSET_ROWS)
    yield some[: len(some) // 2]
    alone: set[int] = set()
    for column in (column for column in columns[:_SEARCHED_COLUMNS] if column.ndim == 1):
        alone.update(_unusual_rows(column, some))
    yield from (np.array([row]) for row in sorted(alone))


def _unusual_rows(column: pd.Series, some: Array) -> list[Any]:
    """Those of the least and greatest values or of a few labels, and a few that are missing."""
    if (values := dtypes.stored_numbers(column)) is not None and values.dtype.kind != "b":
        least = values.argmin()  # which is a NaN if there is one
        if not math.isnan(values[least]):
            return [least, values.argmax()]
    gaps = np.flatnonzero(pd.isna(column.array))
    rows = list(gaps[[0, len(gaps) // 2, -1]]) if len(gaps) else []
    if column.dtype.kind not in "iufMm":
        return [*rows, *some[~column.iloc[some].astype(str).duplicated().to_numpy()][:4]]
    return [*rows, column.argmin(), column.argmax()] if len(gaps) < len(column) else rows


def _witness(args: Sequence[Any], columns: Sequence[int], result: Any) -> Witness:
    """The function's results on many rows from all over."""
    if len(result) > _WITNESS_ROWS:
        some = _scattered(len(result), _WITNESS_ROWS)
        args, result = _taken(args, columns, some), rows_of(result, some)
    held = (i for i, arg in enumerate(args) if i in columns or isinstance(arg, _NUMBERS))
    return Witness({i: args[i] for i in held}, result)


def run_with(node: Call, own_categories: Sequence[int], given: Mapping[int, Any]) -> Any:
    """The result for some arguments, by position. The rest are the call's own constants."""
    args = [plain(child) if isinstance(child, Const) else None for child in children(node)]
    columns = [i for i, arg in given.items() if isinstance(arg, pd.Series | pd.DataFrame)]
    run = _runner(node, columns, 0, own_categories)
    return run([given.get(i, arg) for i, arg in enumerate(args)])


def check_unchanged(
    node: Call, witness: Witness | Probe, own_categories: Sequence[int] = ()
) -> None:
    """Refuse a function that no longer gives the results of its witness or probe."""
    with suppress(Exception):
        if isinstance(witness, Probe):
            holds = witness.holds(partial(run_with, node, ()))
        else:
            holds = same_results(run_with(node, own_categories, witness.args), witness.result)
        if holds:
            return
    message = (
        f"{describe(node)} no longer gives the values that it was fitted with. The function, or a "
        "variable that it reads, has changed. Restore it or fit again; to hold a value, pass it "
        "as an argument in the formula."
    )
    if isinstance(witness, Probe):
        message += (
            " It was tried on made-up rows. If only such rows differ, as when unreadable text "
            "becomes today's date, use lsq.load(..., check_functions=False)."
        )
    raise FormulaError(message)


def _mixes(
    run: Run, args: Sequence[Any], columns: Sequence[int], result: Any, witness: Witness | Probe
) -> bool:
    """Whether these rows and the witness's keep their values when they are run together."""
    if isinstance(witness, Probe):  # made-up text could mislead a function that infers a format
        return True
    if any(i not in columns and args[i] != value for i, value in witness.args.items()):
        return True
    rows, count = _scattered(len(result), _SUBSET_ROWS), len(witness.result)
    both = _taken(args, columns, rows)
    try:
        for i in columns:
            both[i] = pd.concat([witness.args[i], both[i]], ignore_index=True)
        together = run(both)
    except Exception:
        return True

    def converted(part: Any) -> bool:
        """Whether joining changed these rows' type, which may rightly change their values."""
        return any(both[i].ndim == 1 and both[i].dtype != part[i].dtype for i in columns)

    theirs = converted(witness.args) or same_results(together[:count], witness.result)
    return theirs and (converted(args) or same_results(together[count:], result, rows))


def same_results(part: Any, whole: Any, rows: Any = slice(None)) -> bool:
    """Whether one result equals some rows of another."""
    if part.ndim == 2 or (part.dtype.kind in "biuf" and whole.dtype.kind in "biuf"):
        a, b = _floats(part), _floats(whole, rows)
        if a.shape != b.shape or a.tobytes() == b.tobytes():
            return a.shape == b.shape
        single = part.ndim == 1 and np.float32 in (part.dtype, whole.dtype)
        eps = np.finfo(np.float32 if single else float).eps
        least = _ROUNDINGS_OF_LARGEST * eps * np.abs(b[np.isfinite(b)]).max(initial=0.0)
        return bool(np.allclose(a, b, (1 if single else _ROUNDINGS) * eps, least, equal_nan=True))
    sides: tuple[pd.Series, pd.Series] = (part, whole.iloc[rows])
    a, b = (np.where(v.isna(), np.array(None), v.to_numpy(object)).tolist() for v in sides)
    return bool(a == b)


def _floats(values: Any, rows: Any = slice(None)) -> Array:
    if isinstance(array := values.values, np.ndarray):
        return array[rows].astype(float, copy=False)
    return values.iloc[rows].to_numpy(float, na_value=np.nan)
