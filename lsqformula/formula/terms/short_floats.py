"""Comparisons of float32 and float16 columns, which give the answers that pandas would.

All other arithmetic is in float64. But 0.2 in float32 is 0.200000003 in float64, so `dose <= 0.2`
would fail for a dose of 0.2. Both sides of a comparison are therefore computed in the precision of
their columns. An `as_float` node records that precision, so that new rows are rounded to it too.

A short float is float32 or float16. A node is an expression tree of columns, constants and calls. A
`Table` evaluates nodes on whole columns, and a `Batch` on some of its rows.
"""

from typing import Any

import numpy as np
import pandas as pd

from lsqformula.data import dtypes
from lsqformula.formula import expression
from lsqformula.formula.evaluate import Batch, Table
from lsqformula.formula.expression import Call, Column, Const, Node, call, term_of
from lsqformula.formula.preview import Preview
from lsqformula.formula.terms import PandasTerm, register

_SHORT_FLOATS = {np.dtype(np.float32), np.dtype(np.float16)}


def _short_dtype(table: Table, *nodes: Node) -> np.dtype[Any] | None:
    """Return the short float in which pandas would compute with some expressions, if any."""
    stored = {dtype for node in nodes for dtype in _value_dtypes(table, node)}
    return np.result_type(*stored) if stored and stored <= _SHORT_FLOATS else None


def _value_dtypes(table: Table, node: Node) -> list[Any]:
    """Return the dtypes of the columns whose values reach the result. A test only selects."""
    if isinstance(node, Column):
        dtype = getattr(table.example(node), "dtype", None)
        return [] if dtype == np.bool_ else [getattr(dtype, "numpy_dtype", dtype)]
    if not isinstance(node, Call) or term_of(node).test:
        return []
    if node.function == "as_float":
        return [np.dtype(expression.constant_value(node.args[1]))]
    if node.function == "positive":  # which is what astype(float) and as.numeric() are bound to
        return [np.dtype(float)]
    return [dtype for part in expression.children(node) for dtype in _value_dtypes(table, part)]


def compared(batch: Batch, node: Call) -> list[Any]:
    """Return the arguments of a comparison on some rows, in the precision of their columns."""
    table = batch.table
    dtype = table.cached(("precision", node), lambda: _short_dtype(table, *node.args))
    if dtype is None:
        return [batch.evaluate(arg) for arg in node.args]
    return [_evaluate_as(dtype, batch, arg) for arg in node.args]


def _evaluate_as(dtype: np.dtype[Any], batch: Batch, node: Node) -> Any:
    """Evaluate an expression with each constant and each step rounded to a short float."""
    term = term_of(node)
    if isinstance(node, Call) and term.compute and not expression.is_comparison(term):
        values = batch.apply(node, [_evaluate_as(dtype, batch, arg) for arg in node.args])
    else:
        values = batch.stored(node)
    if isinstance(values, np.ndarray):
        return values.astype(dtype, copy=False)
    return dtype.type(values) if isinstance(values, float) else values


def pinned(data: Preview, *sides: Node) -> tuple[Node, ...]:
    """Return the sides of a comparison with `as_float` around each column, if all are short.

    This records the fit's precision in the expression, so that the comparison gives the same
    answers if new rows arrive as float64.
    """

    def pin(node: Node) -> Node:
        if isinstance(node, Column):
            dtype = _short_dtype(data, node)
            return node if dtype is None else call("as_float", node, dtype.name)
        return expression.with_children(node, pin) if term_of(node).compute else node

    return sides if _short_dtype(data, *sides) is None else tuple(map(pin, sides))


def as_argument(data: Preview, node: Node) -> Node:
    """Return an argument for the user's code, in the short float that pandas would give it."""
    dtype = _short_dtype(data, node)
    if dtype is None or expression.is_foreign(node) or term_of(node).whole is True:
        return node
    return call("as_float", node, dtype.name) if data.kind(node) == "number" else node


def unrounded(node: Node, name: str) -> Node:
    """Remove each `as_float` that reads a column, so that a small step in it survives."""
    is_rounding = isinstance(node, Call) and node.function == "as_float"
    if is_rounding and name in expression.column_names(node):
        node = expression.children(node)[0]
    return expression.with_children(node, lambda arg: unrounded(arg, name))


def _as_float(series: Any, dtype: str) -> Any:
    """Round a column to the short float that it had in the fit."""
    if not isinstance(series, pd.Series):  # a basis, or a parameter
        return series
    numbers = dtypes.to_numbers(series, dtypes.kind_of(series, ""), str(series.name))
    return pd.Series(numbers.astype(dtype, copy=False), name=series.name, copy=False)


register(
    PandasTerm(
        "as_float",
        shown="{0}",
        on_series=_as_float,
        check=lambda node: node.args[1] in (Const("float32"), Const("float16")),
    )
)
