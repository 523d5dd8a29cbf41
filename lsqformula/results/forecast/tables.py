"""Tables for forecasts: views of chosen rows whose lags still reach the other rows."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from lsqformula.data.dtypes import Array, Kind
from lsqformula.data.time.clock import Clock
from lsqformula.formula.evaluate import Table
from lsqformula.formula.expression import Call, Column, Node, children, inputs, reads_clock
from lsqformula.linalg.forecasting.series import ratio


class TableView(Table):
    """Rows of `base`, in any order and perhaps repeated, with further columns of numbers.

    A forecast supplies its own earlier predictions as the `given` columns. An expression that reads
    none of them is computed once on the base table, where lags work, and is then indexed.
    """

    def __init__(self, base: Table, at: Array, given: Mapping[Node, Array] | None = None) -> None:
        super().__init__({}, len(at))
        self.base = base
        self.at = at
        self.given = given or {}

    def _reads_given(self, node: Node) -> bool:
        """Return whether an expression depends on a given column, and so is not the base's."""
        if isinstance(node, Column):
            return node in self.given
        return not reads_clock(node) and any(map(self._reads_given, children(node)))

    def kind(self, node: Node) -> Kind:
        if node in self.given:
            return "number"
        return super().kind(node) if self._reads_given(node) else self.base.kind(node)

    def numbers(self, node: Node) -> Any:
        if node in self.given:
            return self.given[node]
        if self._reads_given(node):
            return super().numbers(node)
        return self.cached(("numbers", node), lambda: self.base.rows(self.at).stored(node))

    def series(self, node: Node) -> Any:
        if node in self.given:
            return pd.Series(self.given[node])
        if self._reads_given(node) or not isinstance(node, Column | Call):
            return super().series(node)
        return self.base.series(node).iloc[self.at].reset_index(drop=True)

    def codes(self, node: Node, levels: pd.Index) -> Array:
        if self._reads_given(node):
            return super().codes(node, levels)
        return self.base.codes(node, levels)[self.at]

    def masks(self, nodes: Sequence[Node]) -> list[Array | None]:
        from_given = [node for node in nodes if self._reads_given(node)]
        by_node = dict(zip(from_given, super().masks(from_given)))
        others = [node for node in nodes if node not in by_node]
        for node, mask in zip(others, self.base.masks(others)):
            by_node[node] = mask[self.at] if mask is not None and mask[self.at].any() else None
        return [by_node[node] for node in nodes]

    def depends_on_other_rows(self, node: Node) -> bool:
        if self._reads_given(node):
            return super().depends_on_other_rows(node)
        return self.base.depends_on_other_rows(node)


def take_or_missing(series: pd.Series, rows: Array) -> pd.Series:
    """Return the values at some positions, with a missing value for each position -1."""
    values = series.to_numpy() if isinstance(series.dtype, np.dtype) else series.array
    return pd.Series(pd.api.extensions.take(values, rows, allow_fill=True), copy=False)


def first_present(sources: Sequence[tuple[pd.Series | None, Array]]) -> pd.Series:
    """Return a column that takes each value from the first source which has one.

    A source is a column or None, and the position in it of each value, or -1.
    """
    chosen = np.full(sources[0][1].size, -1)
    parts: list[pd.Series] = []
    for column, positions in sources:
        if column is None:
            continue
        rows = positions.ravel()
        is_new = (chosen < 0) & np.append(column.notna().to_numpy(), False)[rows]
        if is_new.any():
            chosen[is_new] = rows[is_new] + sum(map(len, parts))
            parts.append(column)
    if not parts:  # A column that gives no value still gives its dtype.
        parts = [c for c, _ in sources if c is not None][:1] or [pd.Series([], dtype=float)]
    joined = parts[0] if len(parts) == 1 else pd.concat(parts, ignore_index=True)
    return take_or_missing(joined, chosen)


def known_values(table: Table, node: Node) -> Array:
    """Evaluate an expression in each row, with NaN where an input is missing.

    One more NaN follows the last row, so that the position -1 reads as missing.
    """

    def compute() -> Array:
        values = np.broadcast_to(table.rows().evaluate(node), table.size)
        absent = table.missing(*inputs(node))
        return np.append(values if absent is None else np.where(absent, np.nan, values), np.nan)

    return table.cached(("known", node), compute)


def sums_by_series(clock: Clock, values: Array) -> Array:
    """Return the sum of each series' known values, given one value or NaN for each row."""
    return np.add.reduceat(np.nan_to_num(values), clock.edges[:-1], dtype=float)


def means_by_series(clock: Clock, values: Array) -> Array:
    """Return the mean of each series' known values, or 0 if it has none."""
    return ratio(sums_by_series(clock, values), sums_by_series(clock, ~np.isnan(values)))
