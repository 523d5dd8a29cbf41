"""float32 columns, which compare as float32 in new rows too, whatever dtype those come in."""

from typing import Any

import pandas as pd

from lsqformula.data import dtypes
from lsqformula.formula.evaluate import Preview
from lsqformula.formula.expression import (
    Column,
    Const,
    Node,
    call,
    children,
    column_names,
    is_foreign,
    plain,
    term_of,
    with_children,
)
from lsqformula.formula.terms import Term, register


def as_stored(data: Preview, node: Node) -> Node:
    """An expression whose columns of short floats keep that type."""
    if isinstance(node, Column):
        short = data.precision(node)
        return node if short is float else call("as_float", node, short.name)
    return with_children(node, lambda arg: as_stored(data, arg)) if term_of(node).compute else node


def as_argument(data: Preview, node: Node) -> Node:
    """A value for the caller's code, in the short float that pandas would have computed it in."""
    short, term = data.precision(node), term_of(node)
    if short is float or is_foreign(node) or term.whole is True or data.kind(node) != "number":
        return node
    return call("as_float", node, short.name)


def unrounded(node: Node, name: str) -> Node:
    """The expression without that for one column, so that it can be moved by a small step."""
    if term_of(node).name == "as_float" and name in column_names(node):
        node = children(node)[0]
    return with_children(node, lambda arg: unrounded(arg, name))


def _as_float(series: Any, dtype: str) -> Any:
    if not isinstance(series, pd.Series):  # a basis, or a parameter
        return series
    numbers = dtypes.to_numbers(series, dtypes.kind_of(series, ""), str(series.name))
    return pd.Series(numbers.astype(dtype, copy=False), name=series.name, copy=False)


register(
    Term(
        "as_float",
        shown="{0}",
        on_series=_as_float,
        stored_as=lambda node: plain(node.args[1]),
        check=lambda node: node.args[1] in (Const("float32"), Const("float16")),
    )
)
