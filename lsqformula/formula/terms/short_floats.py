"""float32 columns, which compare as float32 in new rows too, whatever dtype those come in."""

import pandas as pd

from lsqformula.data import dtypes
from lsqformula.formula.evaluate import Preview
from lsqformula.formula.expression import (
    Column,
    Const,
    Node,
    call,
    children,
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


def unrounded(node: Node, name: str) -> Node:
    """The expression without that for one column, so that it can be moved by a small step."""
    if term_of(node).name == "as_float" and children(node)[0] == Column(name):
        return Column(name)
    return with_children(node, lambda arg: unrounded(arg, name))


def _as_float(series: pd.Series, dtype: str) -> pd.Series:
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
