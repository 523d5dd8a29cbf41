"""The caller's functions, and Python and pandas code, in a factor.

Built-in terms stand in for the common methods of a column, so that they are learned and saved.
The rest is handed to Python as a `Snippet`.
"""

import ast
import builtins
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from lsqformula.data.dtypes import LABELS
from lsqformula.formula import contrasts, syntax
from lsqformula.formula.expression import (
    Call,
    Const,
    Foreign,
    Node,
    call,
    check_inner,
    constant,
    folded,
    numeric,
    plain,
)
from lsqformula.formula.terms import TYPED, labels, stateful

if TYPE_CHECKING:
    from lsqformula.formula.bind import Binder

_FILLING = {"ffill", "bfill", "interpolate", "fillna", "combine_first", "replace"}
# The methods of a pandas column that built-in functions stand in for.
_REDUCTIONS = {"mean", "min", "max", "std", "var", "quantile", "median"}
_ROWWISE_METHODS = {"abs", "clip", "round", "isin", "isna", "notna", "isnull", "notnull"}
_ROWWISE_METHODS |= {"astype", "where", "mask", "fillna"}
_OF_COLUMNS = (_REDUCTIONS | _ROWWISE_METHODS | _FILLING) - {"where", "mask"}
_DT_METHODS = {"total_seconds", "day_name", "month_name", "normalize"}


class Snippet:
    """Python code that the package does not interpret, as a picklable function of its parts."""

    def __init__(self, source: str, names: Sequence[str], fills: bool) -> None:
        self.source, self.names, self.fills = source, names, fills

    def __call__(self, *values: Any) -> Any:
        return eval(self.source, {"np": np, "pd": pd, **dict(zip(self.names, values))})


def _fills(tree: ast.AST) -> bool:
    method = tree.func if isinstance(tree, ast.Call) else None
    of_text = getattr(getattr(method, "value", None), "attr", None) == "str"
    return isinstance(method, ast.Attribute) and method.attr in _FILLING and not of_text


def _under_dt(tree: ast.expr) -> ast.expr | None:
    """The x in `x.dt.name`."""
    inner = tree.value if isinstance(tree, ast.Attribute) else None
    return inner.value if isinstance(inner, ast.Attribute) and inner.attr == "dt" else None


def _is_dt_attribute(name: str) -> bool:
    return f"dt.{name}" in TYPED and name not in _DT_METHODS


def foreign(
    binder: "Binder", function: Foreign, args: Sequence[Node], options: Mapping[str, Node]
) -> Node:
    """The node for a call of code that the package does not interpret."""
    data = binder.data
    check_inner([*args, *options.values()])
    args = contrasts.without_count(function.value, args, options)
    if str(getattr(function.value, "__module__", "")).startswith("numpy"):
        # NumPy would read a span as a count of whatever unit pandas stored it in.
        spans = [not isinstance(arg, Const) and data.kind(arg) == "span" for arg in args]
        args = [call("positive", arg) if span else arg for arg, span in zip(args, spans)]
    keywords = tuple((key, labels.as_fitted(data, arg)) for key, arg in options.items())
    node = Call(function, tuple(labels.as_fitted(data, arg) for arg in args), keywords)
    has_state = args and getattr(function.value, "__is_stateful_transform__", False)
    bound = stateful.unlearned(node) if has_state else folded(node)
    if bound is not node or binder.asked.get(str(function.name)) is not function.value:
        binder.reusable = False
    return bound


def is_namesake(name: str, function: Any) -> bool:
    """Whether the caller has merely imported a library's version of a built-in function.

    `from math import log` should not displace the built-in log, but any other function does.
    """
    if any(getattr(module, name, None) is function for module in (np, math, builtins, statistics)):
        return True
    package = str(getattr(function, "__module__", "")).partition(".")[0]
    return package in ("formulaic", "patsy", "lsqformula") or function in (pd.isna, pd.notna)


def attribute(binder: "Binder", tree: ast.Attribute) -> Node:
    """The node for `x.name`."""
    if (times := _under_dt(tree)) and _is_dt_attribute(tree.attr):
        return binder.apply(f"dt.{tree.attr}", binder.bind(times))
    return snippet(binder, tree)


def method(
    binder: "Binder", tree: ast.Call, args: Sequence[Node], options: Mapping[str, Node]
) -> Node:
    """The node for `x.name(...)`."""
    assert isinstance(tree.func, ast.Attribute)
    name, receiver = tree.func.attr, tree.func.value
    if name in _DT_METHODS and (times := _under_dt(tree.func)) and not (args or options):
        return binder.apply(f"dt.{name}", binder.bind(times))
    # What `x.rolling(3)` or `x[mask]` gives is no column, so its mean is not one to learn.
    if name in _ROWWISE_METHODS or (name in _REDUCTIONS and is_column(binder, receiver)):
        x = binder.bind(receiver)
        if not isinstance(x, Const) and (node := _built_in(binder, name, x, args, options)):
            return node
    return snippet(binder, tree)


def _built_in(
    binder: "Binder", name: str, x: Node, args: Sequence[Node], options: Mapping[str, Node]
) -> Node | None:
    """The node for a pandas method of x, if a built-in function does the same."""
    target = plain(args[0]) if len(args) == 1 and isinstance(args[0], Const) else None
    if name == "astype":
        number = any(target is t or target == t.__name__ for t in (float, int))
        function = "positive" if target in (float, "float") else "trunc"
        return numeric(function, x) if number and binder.data.kind(x) != "text" else None
    if name in ("where", "mask"):
        plainly = not options and len(args) == 2 and not isinstance(args[0], Const)
        if not plainly or binder.data.kind(x) in LABELS:
            return None
        return binder.apply("ifelse", args[0], *((x, args[1])[:: 1 if name == "where" else -1]))
    takes_axis = name in ("std", "var") and args
    if takes_axis or not set(options) <= {"ddof", "q", "lower", "upper", "decimals", "value"}:
        return None
    return binder.apply(
        name.replace("null", "na").replace("round", "np.round"), x, *args, **options
    )


def is_column(binder: "Binder", tree: ast.AST) -> bool:
    """Whether the tree surely gives a value for each row, or a constant."""
    if not isinstance(tree, ast.expr):
        return False
    if isinstance(tree, ast.Call):
        name = syntax.dotted(tree.func)
        method = tree.func if isinstance(tree.func, ast.Attribute) else None
        if method and method.attr in _OF_COLUMNS and is_column(binder, method.value):
            return True
        return name is not None and binder.function(name)[0] is not None
    if isinstance(tree, ast.Attribute) and _under_dt(tree):
        return _is_dt_attribute(tree.attr)
    simple = isinstance(tree, ast.Name | ast.BinOp | ast.UnaryOp | ast.Compare)
    return simple or syntax.dotted(tree) in binder.schema.columns


def snippet(binder: "Binder", tree: ast.expr) -> Node:
    """Hand the tree to Python, with the parts that we do understand as its arguments."""
    parts: list[Node] = []
    local = {n.arg for n in ast.walk(tree) if isinstance(n, ast.arg)} | {
        n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)
    }

    def rewrite(node: Any, top: bool = False) -> Any:
        if isinstance(node, list):
            return [rewrite(item) for item in node]
        if not isinstance(node, ast.AST):
            return node
        free = not any(isinstance(n, ast.Name) and n.id in local for n in ast.walk(node))
        name = syntax.dotted(node) if isinstance(node, ast.expr) else None
        named = name in binder.schema.columns or name in binder.parameters
        if top or not (isinstance(node, ast.expr) and free and is_column(binder, node)):
            return type(node)(**{name: rewrite(part) for name, part in ast.iter_fields(node)})
        if named or not isinstance(node, ast.Name):
            parts.append(binder.bind(node))
        elif (value := binder.lookup(node.id)) is np or value is pd:
            return ast.Name("np" if value is np else "pd")
        else:
            parts.append(constant(value, node.id))
        return ast.Name(f"_{len(parts) - 1}")

    source = ast.unparse(ast.fix_missing_locations(rewrite(tree, top=True)))
    snippet = Snippet(source, [f"_{i}" for i in range(len(parts))], _fills(tree))
    return foreign(binder, Foreign(None, snippet, source), parts, {})
