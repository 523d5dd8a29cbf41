"""The values of expressions on one partition of the data.

There are two ways to compute them. Arithmetic on floats runs on a `Batch`, a block of rows small
enough to stay in the processor's cache, and is not kept. All else (text, categories, parts of
dates, lags and the user's code) runs once on the whole columns of a `Table`, which keeps the
result. Either can be an argument of the other. A node is one part of an expression's tree.

Both give NaN for a missing value, and also for one that a function spoiled, as in log(-1). The
first only drops its row and the second is an error, so `missing` asks the inputs, not the result.

A partition is the rows of a source that are read at once; a frame in memory is one. An expression's
kind says whether it gives numbers, dates, text and so on. Its inputs are the parts that a row must
have for it to have a value. Foreign code is a function of the user's own.
"""

import datetime
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pandas as pd

from lsqformula.data import dtypes
from lsqformula.data.dtypes import EXACT_INTEGERS, LABELS, Array, Coded, Kind
from lsqformula.data.matrices import as_matrices
from lsqformula.data.time.clock import Clock
from lsqformula.errors import FormulaError, LsqError
from lsqformula.formula import calling, expression, user_code
from lsqformula.formula.expression import Call, Column, Const, Foreign, Node, describe, term_of
from lsqformula.formula.terms import Arithmetic, PandasTerm, TimeTerm

T = TypeVar("T")
MISSING = -1  # the code of a row that has no level
UNSEEN = -2  # the code of a level that the fit did not have
_SEVERAL_BLOCKS = 10_000  # from so many rows, it pays to find which columns are neighbours
_UNKNOWN: Any = object()
_CONSTANTS: dict[type, Kind] = {str: "text", datetime.date: "date", datetime.timedelta: "span"}


class Table:
    """Named pandas columns, with a cache of what is computed on them whole.

    `start` is the position of the first row in the whole data. Threads may share a table.
    """

    def __init__(
        self,
        columns: Mapping[str, pd.Series],
        size: int,
        start: int = 0,
        clock: Clock | None = None,
    ) -> None:
        self.columns = columns
        self.size = size
        self.start = start
        self.clock = clock
        self._cache: dict[Hashable, Any] = {}
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Table, (self.columns, self.size, self.start, self.clock)

    def cached(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Return the value kept under a key. The first thread to ask for it computes it."""
        value: T = self._cache.get(key, _UNKNOWN)
        if value is _UNKNOWN:
            with self._lock:
                value = self._cache.get(key, _UNKNOWN)
                if value is _UNKNOWN:
                    value = self._cache[key] = compute()
        return value

    def without_cache(self, clock: Clock | None = None) -> "Table":
        """Return a copy, perhaps on another clock, for results that this table should not keep."""
        return Table(self.columns, self.size, self.start, clock or self.clock)

    def clear_cache(self) -> None:
        """Forget all that was computed, since it may have come from values that were edited."""
        self._cache = {}

    def rows(self, index: slice | Array | None = None) -> "Batch":
        """Return the rows in a slice or at some positions, or else all of them."""
        if index is None or isinstance(index, slice):
            start, stop, _ = (index or slice(None)).indices(self.size)
            return Batch(self, slice(start, stop), stop - start)
        return Batch(self, index, len(index))

    # The types of expressions

    def example(self, node: Node) -> pd.Series | None:
        """Return the values of a column, or of the user's code if that gives one column.

        Only their values tell the type of these two. Any other node gives None.
        """
        if not (isinstance(node, Column) or expression.is_foreign(node)):
            return None
        values = self.series(node)
        return values if isinstance(values, pd.Series) else None

    def kind(self, node: Node) -> Kind:
        """Return whether an expression gives numbers, dates, text and so on."""
        if known := self._cache.get(("kind", node)):
            return known
        if isinstance(node, Const):
            return next((k for t, k in _CONSTANTS.items() if isinstance(node.value, t)), "number")
        if isinstance(node, Call) and isinstance(node.function, str):
            kind = term_of(node).kind
            return kind(self, node) if callable(kind) else kind
        values = self.example(node)
        of_values = "number" if values is None else dtypes.kind_of(values, describe(node))
        return self._cache.setdefault(("kind", node), of_values)

    def column_kind(self, name: str) -> Kind:
        """Return the kind that a column must have in new rows too.

        Dates with a time zone count as a kind of their own, since they cannot stand for dates
        without.
        """
        kind = self.kind(Column(name))
        return "zoned" if kind == "date" and dtypes.zone_of(self.columns[name]) else kind

    def is_whole(self, node: Node) -> bool:
        """Return whether an expression gives integers by its nature, and not just on these rows.

        Booleans count as integers, so a comparison (`term.test`) does too. So does any constant
        that is not a float.
        """
        if isinstance(node, Const):
            return not isinstance(node.value, float)
        term = term_of(node)
        if isinstance(node, Column) or isinstance(term, PandasTerm):
            return self.series(node).dtype.kind in "iub"
        return term.test or (term.whole(self, node) if callable(term.whole) else term.whole)

    def is_large(self, node: Node, values: Any) -> bool:
        """Return whether an expression's values are integers that floats may have rounded."""

        def reads_integers() -> bool:
            names = (name for name in expression.column_names(node) if name in self.columns)
            return any(self.columns[name].dtype.kind in "iu" for name in names)

        if not self.cached(("integers", node), reads_integers) or not np.size(values):
            return False
        largest = max(-float(np.fmin.reduce(values, None)), float(np.fmax.reduce(values, None)))
        return largest >= EXACT_INTEGERS and self.is_whole(node)

    # Whole columns, as pandas holds them

    def series(self, node: Node) -> Any:
        """Return an expression's values as a Series, a frame of several columns, or a constant."""
        if isinstance(node, Column):
            return self.columns[node.name]
        if isinstance(node, Const):
            return expression.constant_value(node)
        if isinstance(node.function, Foreign):
            return self._user_result(node).values
        return self.cached(("series", node), lambda: self._series(node))

    def _series(self, node: Call) -> Any:
        """Compute a call of a built-in function on all rows, in the way that its Term allows."""
        term = term_of(node)
        if isinstance(term, PandasTerm):
            return self._by_pandas(term, node)
        if term.compute:
            return self._from_floats(node)
        if not isinstance(term, TimeTerm):
            raise FormulaError(f"{term.name}() must be the outermost call of its factor.")
        values = self.unconverted(node)
        return values if isinstance(values, pd.Series) else self._from_floats(node)

    def _by_pandas(self, term: PandasTerm, node: Call) -> Any:
        """Call a built-in function of pandas columns. A test of a missing value is missing."""
        args = [self._argument(arg) for arg in node.args]
        try:
            values = term.on_series(*args)
        except LsqError:
            raise
        except Exception as error:
            raise FormulaError(f"Cannot evaluate {describe(node)}: {error}") from error
        absent = self.missing(*expression.inputs(node)) if term.test else None
        return values if absent is None else values.astype("boolean").mask(absent)

    def _from_floats(self, node: Call) -> Any:
        """Compute float arithmetic on all rows, and give integers and tests their dtype back.

        pandas and the user's code expect `k + 1` to be integers and `x > 0` booleans, though both
        were computed in float64. Integers past 2⁵³ are computed again, exactly.
        """
        values = self.rows().evaluate(node)
        if values.ndim != 1:  # the parameter of a nonlinear fit is a single number
            return pd.DataFrame(values.T) if values.ndim else values
        absent = self.missing(*expression.inputs(node))
        values = values if absent is None else np.where(absent, np.nan, values)
        series = pd.Series(values)
        present = values[~np.isnan(values)]
        if not (self.is_whole(node) and np.isfinite(present).all()) or (present % 1).any():
            return series
        if (np.abs(present) >= EXACT_INTEGERS).any():
            return pd.Series(self.rows().integers(node)).where(series.notna()).infer_objects()
        if term_of(node).test:
            return series.astype("boolean" if series.hasnans else bool)
        return series.astype("Int64" if series.hasnans else np.int64)

    def _argument(self, node: Node) -> Any:
        """Return `series` with its rows numbered from 0, so that pandas aligns them by position."""
        values = self.series(node)
        labelled = isinstance(node, Column) and not calling.is_numbered(values.index)
        return values.reset_index(drop=True) if labelled else values

    def _user_result(self, node: Call) -> user_code.Result:
        """Run a call of the user's code, once.

        Each argument is evaluated first. Those that differ by row are pointed out, so that the code
        can be run again on subsets of the rows, to see whether it works row by row.
        """

        def run() -> user_code.Result:
            values, by_row, own_categories = [], [], []
            for i, child in enumerate(expression.children(node)):
                value = self._argument(child)
                if term_of(child).test:  # an unknown answer is false, as in pandas
                    value = value.fillna(False).astype(bool)
                values.append(value)
                if not isinstance(child, Const) and isinstance(value, pd.Series | pd.DataFrame):
                    by_row.append(i)
                if expression.is_foreign(child) and self._user_result(child).own_categories:
                    own_categories.append(i)
            return user_code.evaluate(node, values, by_row, self.size, self.clock, own_categories)

        return self.cached(("foreign", node), run)

    def depends_on_other_rows(self, node: Node) -> bool:
        """Return whether code such as `x.rank()` makes a row's value depend on other rows."""
        if isinstance(node, Call) and isinstance(node.function, Foreign):
            result = self._user_result(node)
            # Every fit asks this of its first rows, so this is where a function gets its witness.
            node.function.witness = node.function.witness or result.witness
            if not result.rowwise:
                return True
        return any(map(self.depends_on_other_rows, expression.children(node)))

    # Whole columns, as numbers or as codes

    def unconverted(self, node: Node) -> Any:
        """Return what an expression that does not run by block gives: `series`, or an array."""
        term = term_of(node)
        if isinstance(term, TimeTerm):
            return self.cached(("clock", node), lambda: term.on_clock(self, node))
        return self.series(node)

    def numbers(self, node: Node) -> Any:
        """Return the numbers of an expression that does not run by block, in any numeric dtype.

        Dates and spans are numbers of days, and a missing value is NaN.
        """
        return self.cached(("numbers", node), lambda: self._numbers(node))

    def _numbers(self, node: Node) -> Any:
        """Compute `numbers`, of the shape (rows,) or (columns, rows)."""
        if isinstance(node, Column):
            return dtypes.to_numbers(self.columns[node.name], self.kind(node), node.name)
        values = self.unconverted(node)
        if isinstance(values, pd.Series):
            name = describe(node)
            return dtypes.to_numbers(values, dtypes.kind_of(values, name), name)
        return values.to_numpy(float).T if isinstance(values, pd.DataFrame) else values

    def matrices(self, columns: tuple[Node, ...]) -> list[Array]:
        """Return the numbers of some columns as the rows of a few matrices.

        They are copied only if they outnumber the rows, when a call for each would cost more.
        """
        if self.size < len(columns):
            return self.cached(
                ("matrices", columns), lambda: [np.stack([*map(self.numbers, columns)])]
            )
        if self.size < _SEVERAL_BLOCKS:
            return [self.numbers(column)[None] for column in columns]
        return self.cached(
            ("matrices", columns), lambda: as_matrices([*map(self.numbers, columns)])
        )

    def coded(self, node: Node) -> Coded:
        """Return an expression's distinct values, and which of them each row has."""

        def factorize() -> Coded:
            values = self.series(node)
            if np.ndim(values) != 1:
                raise FormulaError(f"A category is a single column, which {describe(node)} is not.")
            return dtypes.factorize(values, describe(node))

        return self.cached(("coded", node), factorize)

    def codes(self, node: Node, levels: pd.Index) -> Array:
        """Return each row's position in `levels`, or MISSING, or UNSEEN.

        The column is factorised once. Only its distinct values are looked up among the levels.
        """

        def translate() -> tuple[Array, pd.Index]:
            codes, values, _ = self.coded(node)
            is_range = isinstance(values, pd.RangeIndex) and len(values) == len(levels)
            if not (values is levels or (is_range and values.equals(levels))):
                lookup = dtypes.positions(values, levels)
                if (lookup != np.arange(len(lookup))).any():
                    # The last place serves the code -1, which a row without a value has.
                    recoded = np.empty(len(lookup) + 1, dtypes.code_type(len(levels)))
                    recoded[:-1] = np.where(lookup < 0, UNSEEN, lookup)
                    recoded[-1] = MISSING
                    codes = recoded[codes]
            return codes, levels  # holding the levels keeps their id in the key unique

        return self.cached(("codes", node, id(levels)), translate)[0]

    # Missing values. An input is a part of an expression that `expression.inputs` gives.

    def missing(self, *nodes: Node) -> Array | None:
        """Return a mask of the rows that lack any of these inputs, or None if no row does."""
        masks = [mask for mask in self.masks(nodes) if mask is not None]
        if not masks:
            return None
        combined = masks[0].copy()
        for mask in masks[1:]:
            combined |= mask
        return combined

    def masks(self, nodes: Sequence[Node]) -> list[Array | None]:
        """Return for each input a mask of the rows that lack it, or None if no row does.

        A function may define its own missing rows, and labels are missing where they have no code.
        The masks are cached, and the numeric inputs are searched for NaN in one scan.
        """
        cache = self._cache
        numeric = []
        for node in nodes:
            if ("missing", node) in cache:
                continue
            lacking = term_of(node).lacking
            if expression.is_foreign(node):
                mask = self._missing_results(node)
            elif lacking:
                mask = lacking(self, node)
            elif self.kind(node) in LABELS:
                mask = self.coded(node).codes < 0
            else:
                numeric.append(node)  # these are searched for NaN together
                continue
            cache["missing", node] = mask if mask is not None and mask.any() else None
        if numeric:
            nan_masks = dtypes.missing([self.numbers(node) for node in numeric], self.size)
            cache.update(zip([("missing", node) for node in numeric], nan_masks))
        return [cache["missing", node] for node in nodes]

    def _missing_results(self, node: Call) -> Array | None:
        """Return the rows in which the user's code rightly has no value, as `x.shift()` at first.

        A NaN from a function of a complete row alone is an error instead, which the fit reports.
        """
        values = self.series(node)
        if not self._decides_missing(node):
            return None
        absent = values.isna().to_numpy()
        return absent if absent.ndim == 1 else absent.any(axis=1)

    def _decides_missing(self, node: Call) -> bool:
        """Return whether code can have a value where its arguments have none, or the reverse."""
        return expression.fills(node) or self.depends_on_other_rows(node)

    def lacking(self, node: Node) -> Array:
        """Return a mask of the rows in which a whole expression, or a constant, has no value."""
        if isinstance(node, Const):
            return np.full(self.size, pd.isna(node.value))
        mask = self.missing(*expression.inputs(node, opaque=self._decides_missing))
        return np.zeros(self.size, bool) if mask is None else mask

    def assuming_complete(self, nodes: Sequence[Node]) -> "Table":
        """Return a copy of the table that never searches these inputs for missing values."""
        table = self.without_cache()
        table._cache = self._cache | {("missing", node): None for node in nodes}
        return table


class Batch(NamedTuple):
    """Some rows of a table, on which float arithmetic is computed."""

    table: Table
    at: slice | Array
    size: int

    def positions(self) -> Array:
        """Return where the rows are in their table."""
        return np.arange(self.at.start, self.at.stop) if isinstance(self.at, slice) else self.at

    def where(self, mask: Array) -> "Batch":
        """Return those of the rows that the mask keeps."""
        if mask.all():
            return self
        chosen = np.flatnonzero(mask)
        if isinstance(self.at, slice):
            chosen += self.at.start
            return self.table.rows(chosen)
        return self.table.rows(self.at[chosen])

    def of(self, values: Any) -> Array:
        """Return these rows of an array whose last axis runs over the rows of the table."""
        return values[self.at] if values.ndim == 1 else values[:, self.at]

    def codes(self, node: Node, levels: pd.Index) -> Array:
        """Return each of these rows' position in `levels`, or MISSING, or UNSEEN."""
        return self.table.codes(node, levels)[self.at]

    def evaluate(self, node: Node) -> Any:
        """Return an expression's values in float64: (rows,), (columns, rows), or a constant."""
        values = self.stored(node)
        return values.astype(float, copy=False) if isinstance(values, np.ndarray) else values

    def stored(self, node: Node, **options: Array) -> Any:
        """Return an expression's values in whatever numeric dtype they have, as a view if possible.

        The only option is `out=`, for a function that can compute in place.
        """
        if isinstance(node, Const):
            return node.value
        term = term_of(node)
        if isinstance(node, Column) or not term.compute:
            return self.of(self.table.numbers(node))
        if isinstance(term, Arithmetic) and term.compared:
            args = term.compared(self, node)  # a comparison prepares its own two sides
        else:
            args = [self.evaluate(arg) for arg in node.args]
        return self.apply(node, args, **options)

    def apply(self, node: Call, args: Sequence[Any], **options: Array) -> Any:
        """Call a function of floats on the values of its arguments.

        If one holds integers past 2⁵³, the call is repeated exactly, and only its result rounded.
        """
        term = term_of(node)
        assert term.compute
        exact = term.exact if isinstance(term, Arithmetic) else None
        try:
            with np.errstate(all="ignore"):
                values = term.compute(*args, **options)
                if exact and any(map(self.table.is_large, node.args, args)):
                    unrounded = exact(*map(self.integers, node.args))
                    np.copyto(values, unrounded.astype(float), where=~np.isnan(values))
        except (ValueError, TypeError, IndexError, OverflowError) as error:
            raise FormulaError(f"Cannot evaluate {describe(node)[:200]}: {error}") from error
        return values

    def integers(self, node: Node) -> Any:
        """Return the values as Python's numbers, in which integers neither round nor overflow.

        This is the slow, exact twin of `evaluate`, for integers past 2⁵³ such as times in
        nanoseconds. The result is an array of objects, with NaN where a value is missing.
        """
        if isinstance(node, Const):
            value = node.value
            if value is None or isinstance(value, tuple):
                return value
            large = isinstance(value, float) and EXACT_INTEGERS <= abs(value) < np.inf
            return np.array(int(value) if large else value, object)
        term = term_of(node)
        if isinstance(term, Arithmetic) and term.exact and not term.test:
            return term.exact(*map(self.integers, expression.children(node)))
        stored = None if term.compute else self.table.unconverted(node)
        if isinstance(stored, pd.Series) and stored.dtype.kind in "iu":
            return stored.iloc[self.at].astype(object).to_numpy(na_value=np.nan)
        values = np.asarray(self.evaluate(node))
        whole = self.table.is_whole(node) and np.isfinite(values).all() and not (values % 1).any()
        return np.frompyfunc(int, 1, 1)(values) if whole else values.astype(object)

    def write(self, node: Node, out: Array) -> None:
        """Put a single column's values in `out`, without a temporary where that is possible."""
        term = term_of(node)
        if isinstance(node, Column):
            self.copy((node,), out[None])
        elif isinstance(term, Arithmetic) and term.in_place:
            self.stored(node, out=out)
        else:
            out[:] = self.stored(node)

    def copy(self, columns: tuple[Node, ...], out: Array) -> None:
        """Put each of some columns of the data in its row of `out`."""
        matrices = self.table.matrices(columns)
        if isinstance(self.at, slice):
            np.concatenate([matrix[:, self.at] for matrix in matrices], out=out)
            return
        for matrix in matrices:
            _gather(matrix, self.at, out[: len(matrix)])
            out = out[len(matrix) :]


def _gather(values: Array, at: Array, out: Array) -> None:
    """Copy some positions along the last axis of a vector or a matrix into `out`."""
    # `take` would first convert the whole of any other array.
    if values.dtype == np.float64 and values.flags.c_contiguous and values.flags.aligned:
        values.take(at, axis=-1, out=out, mode="wrap")  # the quickest mode; all are in range
    elif values.ndim == 1:
        out[:] = values[at]
    else:
        for row, out_row in zip(values, out):
            _gather(row, at, out_row)
