"""The values of expressions on one partition of the data, and on blocks of its rows."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pandas as pd

from lsqformula.data import dtypes
from lsqformula.data.dtypes import LABELS, Array, Coded, Kind
from lsqformula.data.time.clock import Clock
from lsqformula.errors import FormulaError, LsqError
from lsqformula.formula import user_code
from lsqformula.formula.expression import (
    Call,
    Column,
    Const,
    Foreign,
    Node,
    children,
    describe,
    is_foreign,
    plain,
)
from lsqformula.formula.functions import (
    IN_PLACE,
    INTEGRAL,
    LOOKBACK,
    ON_SERIES,
    ROWWISE,
    TEMPORAL,
    TESTS,
    is_missing,
)
from lsqformula.formula.inputs import CHOICES, FILLS, fills, inputs, is_tolerant

T = TypeVar("T")
MISSING, UNSEEN = -1, -2


class Table:
    """Named pandas columns, with a cache of what is computed on them whole.

    `start` is the position of the first row in the whole data. Only expressions that need
    pandas, the clock or the caller's code are held whole; the rest run block by block.
    """

    def __init__(
        self,
        columns: Mapping[str, pd.Series],
        size: int,
        start: int = 0,
        clock: Clock | None = None,
    ) -> None:
        self.columns, self.size, self.start, self.clock = columns, size, start, clock
        self._cache: dict[Any, Any] = {}
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Table, (self.columns, self.size, self.start, self.clock)

    def cached(self, key: Any, compute: Callable[[], T]) -> T:
        if key not in self._cache:
            with self._lock:
                if key not in self._cache:
                    self._cache[key] = compute()
        return self._cache[key]

    def rows(self, index: slice | Array | None = None) -> "Batch":
        if index is None or isinstance(index, slice):
            start, stop, _ = (index or slice(None)).indices(self.size)
            return Batch(self, slice(start, stop), stop - start)
        return Batch(self, index, len(index))

    def kind(self, node: Node) -> Kind:
        if known := self._cache.get(("kind", node)):
            return known
        if isinstance(node, Const) or (isinstance(node, Call) and node.function in ROWWISE):
            return "number"
        if isinstance(node, Call) and node.function in TEMPORAL:
            return self.kind(node.args[0]) if node.function == "lag" else "number"

        values = self.series(node)
        kind = "number" if values.ndim == 2 else dtypes.kind_of(values, describe(node))
        return self._cache.setdefault(("kind", node), kind)

    def column_kind(self, name: str) -> Kind:
        """What a column must hold in other rows too. That includes whether dates have a zone."""
        kind = self.kind(Column(name))
        return "zoned" if kind == "date" and dtypes.zone_of(self.columns[name]) else kind

    def series(self, node: Node) -> Any:
        """The values as pandas holds them: a Series, or a frame for several columns."""
        if isinstance(node, Column):
            return self.columns[node.name]
        if isinstance(node, Const):
            return plain(node)
        if isinstance(node.function, Foreign):
            return self._foreign(node).values
        return self.cached(("series", node), lambda: self._series(node))

    def _series(self, node: Call) -> Any:
        if node.function in ON_SERIES:
            args = [self._argument(arg) for arg in node.args]
            try:
                return ON_SERIES[str(node.function)](*args)
            except LsqError:
                raise
            except Exception as error:
                raise FormulaError(f"Cannot evaluate {describe(node)}: {error}") from error
        if node.function == "lag" and self.kind(node) != "number":
            assert self.clock and isinstance(node.args[1], Const)
            earlier = self.clock.earlier(node.args[1].value)
            return pd.Series(self.series(node.args[0]).array.take(earlier, allow_fill=True))
        values = self.rows().evaluate(node)
        if values.ndim == 2:
            return pd.DataFrame(values.T)
        absent = self.missing(*inputs(node))
        series = pd.Series(values if absent is None else np.where(absent, np.nan, values))
        whole = (series.dropna().abs() < 2**53).all()
        if node.function in TESTS and whole:
            return series.astype("boolean" if series.hasnans else bool)
        if self._integral(node) and whole and not (series % 1).any():
            return series.astype("Int64" if series.hasnans else np.int64)
        return series

    def _argument(self, node: Node) -> Any:
        values = self.series(node)
        return values.reset_index(drop=True) if isinstance(node, Column) else values

    def _integral(self, node: Node) -> bool:
        if isinstance(node, Const):
            return not isinstance(node.value, float)
        if isinstance(node, Column) or node.function in ON_SERIES:
            return self.series(node).dtype.kind in "iub"
        if node.function == "where":
            return all(map(self._integral, node.args[1:]))
        return (
            node.function in TESTS
            or node.function in ("trend", "trunc")
            or (node.function in INTEGRAL and all(map(self._integral, node.args)))
        )

    def _foreign(self, node: Call) -> user_code.Result:
        def run() -> user_code.Result:
            values = [self._argument(child) for child in children(node)]
            for i, child in enumerate(children(node)):
                if isinstance(child, Call) and child.function in TESTS:  # false, as in pandas
                    values[i] = values[i].fillna(False).astype(bool)
            by_row = [not isinstance(child, Const) for child in children(node)]
            return user_code.evaluate(node, values, by_row, self.size)

        return self.cached(("foreign", node), run)

    def entangled(self, node: Node) -> bool:
        """Whether a row's value depends on other rows in a way that cannot be learned."""
        if is_foreign(node) and not self._foreign(node).rowwise:
            return True
        return any(map(self.entangled, children(node)))

    def numbers(self, node: Node) -> Any:
        """The whole column of an expression that does not run by block, in any numeric dtype."""
        try:
            return self._cache["numbers", node]
        except KeyError:
            return self.cached(("numbers", node), lambda: self._numbers(node))

    def _numbers(self, node: Node) -> Any:
        if isinstance(node, Call) and node.function in TEMPORAL:
            assert self.clock
            if node.function not in LOOKBACK:
                return self.clock.counter(str(node.function))
            source, steps = node.args[0], self.series(node.args[1])
            line = self.cached(("timeline", source), lambda: self._timeline(source))
            if node.function == "lag":
                return self.clock.lag(line, steps)
            return self.clock.moving_average(line, steps)
        values = self.series(node)
        if values.ndim == 2:
            return values.to_numpy(float).T
        return dtypes.to_numbers(values, self.kind(node), describe(node))

    def _timeline(self, node: Node) -> Array:
        assert self.clock
        values = self.rows().evaluate(node)
        if np.ndim(values) != 1:
            raise FormulaError(f"A lag takes a single column, which {describe(node)} is not.")
        absent = self.missing(*inputs(node))
        # What a transform spoiled must stay an error, not pass for a missing value.
        values = np.where(np.isnan(values), np.inf, values)
        return self.clock.timeline(values if absent is None else np.where(absent, np.nan, values))

    def coded(self, node: Node) -> Coded:
        def factorize() -> Coded:
            values = self.series(node)
            if np.ndim(values) != 1:
                raise FormulaError(f"A category is a single column, which {describe(node)} is not.")
            return dtypes.factorize(values, describe(node))

        return self.cached(("coded", node), factorize)

    def codes(self, node: Node, levels: pd.Index) -> Array:
        """Each row's position in `levels`, or MISSING, or UNSEEN."""

        def translate() -> tuple[Array, pd.Index]:
            codes, values, _ = self.coded(node)
            same = values is levels or (isinstance(values, pd.RangeIndex) and values.equals(levels))
            if not same:
                lookup = dtypes.positions(values, levels)
                if not np.array_equal(lookup, np.arange(len(values))):
                    lookup = np.append(np.where(lookup < 0, UNSEEN, lookup), MISSING)
                    codes = lookup.astype(dtypes.code_type(len(levels)))[codes]
            return codes, levels  # holding the levels keeps their id in the key unique

        return self.cached(("codes", node, id(levels)), translate)[0]

    def missing(self, *nodes: Node) -> Array | None:
        """The rows that lack any of these inputs, or None if none does."""
        masks = [mask for mask in self.masks(nodes) if mask is not None]
        if not masks:
            return None
        combined = masks[0].copy()
        for mask in masks[1:]:
            combined |= mask
        return combined

    def masks(self, nodes: Sequence[Node]) -> list[Array | None]:
        cache, numeric = self._cache, []
        for node in (node for node in nodes if ("missing", node) not in cache):
            if is_foreign(node):
                # The first rows of x.shift() are missing; a row-wise function's NaN is a fault.
                absent = pd.DataFrame(self.series(node)).isna().to_numpy().any(axis=1)
                mask = absent & (fills(node) or self.entangled(node))
            elif is_tolerant(node):
                mask = self._unknown(node)
            elif self.kind(node) in LABELS:
                mask = self.coded(node).codes < 0
            else:
                numeric.append(node)
                continue
            cache["missing", node] = mask if mask.any() else None
        if numeric:
            found = dtypes.missing([self.numbers(node) for node in numeric], self.size)
            cache.update(zip([("missing", node) for node in numeric], found))
        return [cache["missing", node] for node in nodes]

    def _unknown(self, node: Call) -> Array:
        """The rows in which an expression that tolerates missing values has none itself."""

        def lacking(part: Node) -> Any:
            # A group's mean of x, say, is there in the rows that lack x.
            mask = self.missing(*inputs(part, opaque=lambda n: fills(n) or self.entangled(n)))
            return np.zeros(self.size, bool) if mask is None else mask

        (first, *rest), rows = node.args, self.rows()
        if node.function in FILLS:
            return is_missing(self.series(first)).to_numpy() & lacking(rest[0])
        if node.function in CHOICES:
            return lacking(first) | np.where(rows.evaluate(first), *map(lacking, rest))
        # One false side settles `and`, and one true side settles `or`.
        settles = node.function == "logical_or"
        a, b = (~lacking(side) & ((rows.evaluate(side) != 0) == settles) for side in node.args)
        return (lacking(first) | lacking(rest[0])) & ~(a | b)


class Batch(NamedTuple):
    """Some rows of a table."""

    table: Table
    at: slice | Array
    size: int

    def positions(self) -> Array:
        """Where the rows are in their table."""
        return np.arange(self.at.start, self.at.stop) if isinstance(self.at, slice) else self.at

    def where(self, mask: Array) -> "Batch":
        if mask.all():
            return self
        chosen = np.flatnonzero(mask)
        if isinstance(self.at, slice):
            chosen += self.at.start
            return self.table.rows(chosen)
        return self.table.rows(self.at[chosen])

    def of(self, values: Any) -> Array:
        """These rows of an array that has one entry for each row of the table."""
        return values[self.at] if values.ndim == 1 else values[:, self.at]

    def write(self, node: Node, out: Array) -> None:
        """Put a single column's values in `out`, without a temporary where that is possible."""
        gathered = isinstance(node, Column) and not isinstance(self.at, slice)
        if isinstance(node, Call) and node.function in IN_PLACE:
            self.stored(node, out=out)
        elif gathered and _is_plain(values := self.table.numbers(node)):
            values.take(self.at, out=out, mode="clip")
        else:
            out[:] = self.stored(node)

    def stored(self, node: Node, **options: Array) -> Any:
        """The values in whatever numeric dtype they have; a view where possible."""
        if isinstance(node, Const):
            return node.value
        if isinstance(node, Column) or node.function not in ROWWISE:
            return self.of(self.table.numbers(node))
        args = [self.evaluate(arg) for arg in node.args]
        try:
            with np.errstate(all="ignore"):
                return ROWWISE[str(node.function)](*args, **options)
        except (ValueError, TypeError, IndexError, OverflowError) as error:
            raise FormulaError(f"Cannot evaluate {describe(node)[:200]}: {error}") from error

    def evaluate(self, node: Node) -> Any:
        """The values in float64: a vector, a row for each column of a basis, or a constant."""
        values = self.stored(node)
        return values.astype(float, copy=False) if isinstance(values, np.ndarray) else values

    def codes(self, node: Node, levels: pd.Index) -> Array:
        return self.table.codes(node, levels)[self.at]


def _is_plain(values: Array) -> bool:
    """Whether `take` can gather from the array without first converting all of it."""
    return values.dtype == np.float64 and values.flags.c_contiguous and values.flags.aligned
