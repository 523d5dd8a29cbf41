"""Names to meanings, once: each becomes a column, a copied constant or a function."""

import ast
import builtins
import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic.transforms import TRANSFORMS

from lsqformula.data.misread import unknown_column
from lsqformula.errors import FormulaError, LsqError, nearest
from lsqformula.formula import macros, syntax
from lsqformula.formula.expression import Call, Column, Const, Foreign, Node, call, constant
from lsqformula.formula.functions import DATE_PARTS
from lsqformula.formula.operands import Operands, Peek

_OPERATORS: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.Div: "divide",
    ast.FloorDiv: "floor_divide",
    ast.Mod: "remainder",
    ast.Pow: "power",
    ast.USub: "negative",
    ast.UAdd: "positive",
    ast.BitAnd: "logical_and",
    ast.And: "logical_and",
    ast.BitOr: "logical_or",
    ast.Or: "logical_or",
    ast.Invert: "logical_not",
    ast.Not: "logical_not",
    ast.Eq: "equal",
    ast.NotEq: "not_equal",
    ast.Lt: "less",
    ast.LtE: "less_equal",
    ast.Gt: "greater",
    ast.GtE: "greater_equal",
    ast.In: "isin",
}
_DEFAULTS: dict[str, Any] = {
    "np": np,
    "numpy": np,
    "pd": pd,
    "TRUE": True,
    "FALSE": False,
    "pi": np.pi,
    **{name: TRANSFORMS[name] for name in ("contr", "Treatment", "Poly", "Sum", "Helmert", "Diff")},
}
# Ordinary names that a caller's scope would not be expected to override in a formula.
_BUILTINS = {"range", "list", "tuple", "dict", "len", "sorted", "sum", "zip"}
_BUILTINS |= {"int", "float", "str", "bool"}
# `from math import log` should not displace the built-in log.
_LIBRARIES = (
    "numpy",
    "pandas",
    "math",
    "builtins",
    "formulaic",
    "patsy",
    "statistics",
    "lsqformula",
)
_FILLING = {"ffill", "bfill", "interpolate", "fillna", "combine_first", "replace"}
_OF_COLUMNS = (macros.REDUCTIONS | macros.ROWWISE_METHODS | _FILLING) - {"where", "mask"}


class Schema(NamedTuple):
    """What binding may know of the data."""

    columns: Mapping[str, Any]  # only the keys are read
    sample: Peek
    first_cells: Callable[[], Sequence[str]]

    def require(self, name: str) -> Column:
        if name not in self.columns:
            raise unknown_column(name, list(self.columns), self.first_cells())
        return Column(name)


class Snippet:
    """Python code that the package does not interpret, as a picklable function of its parts."""

    def __init__(self, source: str, names: Sequence[str], fills: bool) -> None:
        self.source, self.names, self.fills = source, names, fills

    def __call__(self, *values: Any) -> Any:
        return eval(self.source, {"np": np, "pd": pd, **dict(zip(self.names, values))})


@lru_cache(maxsize=64)
def _is_our_hinge(function: Any, knots: tuple[Node, ...]) -> bool:
    """Whether the caller's `hinge` adds nothing to ours, which is faster and can be saved.

    Other formula packages lack one, so programs that also use them define their own.
    """
    values = [k.value if isinstance(k, Const) else 0.5 for k in knots]
    steps = np.geomspace(1e-9, 1e15, 49)
    try:
        x = np.concatenate([[0.0], steps, -steps]) + values[0]
        return np.array_equal(function(pd.Series(x), *values), np.maximum(x - values[0], 0))
    except Exception:
        return len(knots) > 1


def _fills(tree: ast.AST) -> bool:
    method = tree.func if isinstance(tree, ast.Call) else None
    of_text = getattr(getattr(method, "value", None), "attr", None) == "str"
    return isinstance(method, ast.Attribute) and method.attr in _FILLING and not of_text


def _under_dt(tree: ast.expr) -> ast.expr | None:
    """The x in `x.dt.name`."""
    inner = tree.value if isinstance(tree, ast.Attribute) else None
    return inner.value if isinstance(inner, ast.Attribute) and inner.attr == "dt" else None


class Binder:
    """Turns syntax trees into nodes, against one frame and one scope."""

    def __init__(self, schema: Schema, scope: Mapping[str, Any]) -> None:
        self.schema, self.scope = schema, scope
        self.operands = Operands(schema.sample)
        self.runs_code = False

    def _foreign(
        self, function: Foreign, args: Sequence[Node], options: Mapping[str, Node]
    ) -> Node:
        self.runs_code = True
        if str(getattr(function.value, "__module__", "")).startswith("numpy"):
            # NumPy would read a span as a count of whatever unit pandas stored it in.
            args = [call("positive", a) if self._is_span(a) else a for a in args]
        args = list(map(self.operands.as_fitted, args))
        options = {key: self.operands.as_fitted(arg) for key, arg in options.items()}
        return macros.foreign(function, args, options)

    def _is_span(self, node: Node) -> bool:
        return not isinstance(node, Const) and self.operands.kind(node) == "span"

    def factor(self, expression: syntax.Expression) -> Node:
        name, tree = expression
        if isinstance(tree, ast.Name):
            column = re.split(r"\.(?:dt|cat)\.", tree.id)[0]
            if tree.id in self.schema.columns or column not in self.schema.columns:
                return self.schema.require(tree.id)
            tree = syntax.read(tree.id).tree
        try:
            node = self._bind(tree)
        except LsqError as error:
            raise type(error)(f"In the term {name}: {error}") from None
        except Exception as error:
            raise FormulaError(f"Cannot evaluate the term {name}: {error}") from error
        inner = node.args[0] if isinstance(node, Call) and node.function in macros.OUTER else node
        if isinstance(inner, Const):
            # A variable of the caller's may have stood in for a column that the data lacks.
            for used in (part.id for part in ast.walk(tree) if isinstance(part, ast.Name)):
                if used in self.scope and used not in _DEFAULTS and not callable(self.scope[used]):
                    self.schema.require(used)
            raise FormulaError(f"The term {name} uses no column of the data. Remove it.")
        return node

    def _bind(self, tree: ast.expr) -> Node:
        if isinstance(tree, ast.Constant):
            return constant(tree.value)
        if (name := syntax.dotted(tree)) in self.schema.columns:
            return Column(str(name))
        if isinstance(tree, ast.Name):
            return constant(self._lookup(tree.id), tree.id)
        if isinstance(tree, ast.Call) and self._is_plain(tree):
            return self._call(tree)
        if isinstance(tree, ast.Attribute):
            if name and not self._knows(name.partition(".")[0]):
                self.schema.require(name)
            if (dates := _under_dt(tree)) and tree.attr in DATE_PARTS:
                return call(f"dt.{tree.attr}", self.operands.as_fitted(self._bind(dates)))
            if dates and tree.attr == "days":
                return macros.expand("dt.days", [self._bind(dates)], {}, self.operands)
        return self._operator(tree) or self._snippet(tree)

    def _knows(self, name: str) -> bool:
        return name in self.schema.columns or name in self.scope or name in _DEFAULTS

    def _lookup(self, name: str) -> Any:
        for names in (self.scope, _DEFAULTS):
            if name in names:
                return names[name]
        if name in _BUILTINS:
            return getattr(builtins, name)
        return self.schema.require(name)

    def _operator(self, tree: ast.expr) -> Node | None:
        def apply(symbol: ast.AST, *args: Node) -> Node:
            name = _OPERATORS.get(type(symbol))
            if name is None:
                raise FormulaError(f"The operator {type(symbol).__name__} is not supported.")
            return macros.expand(name, args, {}, self.operands)

        if isinstance(tree, ast.BinOp):
            return apply(tree.op, self._bind(tree.left), self._bind(tree.right))
        if isinstance(tree, ast.UnaryOp):
            return apply(tree.op, self._bind(tree.operand))
        if isinstance(tree, ast.IfExp):
            parts = tuple(map(self._bind, (tree.test, tree.body, tree.orelse)))
            return macros.expand("where", parts, {}, self.operands)
        if isinstance(tree, ast.Compare):
            sides = [self._bind(side) for side in (tree.left, *tree.comparators)]
            symbol: ast.AST = ast.And()
            tests = [apply(op, a, b) for op, a, b in zip(tree.ops, sides, sides[1:])]
        elif isinstance(tree, ast.BoolOp):
            symbol, tests = tree.op, [self._bind(value) for value in tree.values]
        else:
            return None
        while len(tests) > 1:
            tests[:2] = [apply(symbol, *tests[:2])]
        return tests[0]

    @staticmethod
    def _is_plain(tree: ast.Call) -> bool:
        starred = any(isinstance(arg, ast.Starred) for arg in tree.args)
        return not starred and all(keyword.arg for keyword in tree.keywords)

    def _call(self, tree: ast.Call) -> Node:
        name = syntax.dotted(tree.func)
        built_in, function = self._function(name) if name else (None, None)
        args = [self._bind(arg) for arg in tree.args]
        options = {str(k.arg): self._bind(k.value) for k in tree.keywords}
        own_hinge = name == "hinge" and function is not None and not options
        if own_hinge and _is_our_hinge(function, tuple(args[1:])):
            built_in, function = name, None
        if function is not None:
            return self._foreign(Foreign(name, function), args, options)
        if built_in == "Q":
            if len(args) != 1 or not isinstance(args[0], Const):
                raise FormulaError("Q() takes a column's name in quotes.")
            return self.schema.require(str(args[0].value))
        if built_in is not None:
            return macros.expand(built_in, args, options, self.operands)
        if not isinstance(tree.func, ast.Attribute):
            raise FormulaError(
                f"No function {name!r}. {nearest(str(name), [*macros.NAMES, *self.scope], False)}"
                " Define your own where you call fit, or pass it in context=."
            )
        attribute, receiver = tree.func.attr, tree.func.value
        if attribute == "total_seconds" and (spans := _under_dt(tree.func)):
            return macros.expand("dt.total_seconds", [self._bind(spans)], {}, self.operands)
        # What `x.rolling(3)` or `x[mask]` gives is no column, so its mean is not one to learn.
        learned = attribute in macros.REDUCTIONS and self._is_column(receiver)
        if learned or attribute in macros.ROWWISE_METHODS:
            x = self._bind(receiver)
            if not isinstance(x, Const):
                found = macros.method(attribute, x, args, options, self.operands)
                return found or self._snippet(tree)
        return self._snippet(tree)

    def _is_column(self, tree: ast.AST) -> bool:
        """Whether the tree surely gives a value for each row, or a constant."""
        if not isinstance(tree, ast.expr):
            return False
        if isinstance(tree, ast.Call):
            name = syntax.dotted(tree.func)
            method = tree.func if isinstance(tree.func, ast.Attribute) else None
            if method and method.attr in _OF_COLUMNS and self._is_column(method.value):
                return True
            return name is not None and self._function(name)[0] is not None
        if isinstance(tree, ast.Attribute) and _under_dt(tree):
            return tree.attr in DATE_PARTS
        simple = isinstance(tree, ast.Name | ast.BinOp | ast.UnaryOp | ast.Compare)
        return simple or syntax.dotted(tree) in self.schema.columns

    def _function(self, name: str) -> tuple[str | None, Any]:
        """A called name as a built-in function or as the caller's own."""
        root, *path = name.split(".")
        value = self.scope.get(root, _DEFAULTS.get(root))
        if path and root in self.schema.columns and value is not np:
            value = None
        if value is np and len(path) == 1 and f"np.{path[0]}" in macros.NAMES:
            return f"np.{path[0]}", None
        for attribute in path:
            value = getattr(value, attribute, None)
        home = "numpy" if isinstance(value, np.ufunc) else getattr(value, "__module__", None)
        if callable(value) and not (name in macros.NAMES and str(home).startswith(_LIBRARIES)):
            return None, value
        if home == "numpy" and f"np.{name}" in macros.NAMES:
            return f"np.{name}", None
        if name in macros.NAMES:
            return name, None
        return None, getattr(builtins, name) if name in _BUILTINS else None

    def _snippet(self, tree: ast.expr) -> Node:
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
            named = isinstance(node, ast.expr) and syntax.dotted(node) in self.schema.columns
            if top or not (isinstance(node, ast.expr) and free and self._is_column(node)):
                return type(node)(**{name: rewrite(part) for name, part in ast.iter_fields(node)})
            if named or not isinstance(node, ast.Name):
                parts.append(self._bind(node))
            elif (value := self._lookup(node.id)) is np or value is pd:
                return ast.Name("np" if value is np else "pd")
            else:
                parts.append(constant(value, node.id))
            return ast.Name(f"_{len(parts) - 1}")

        source = ast.unparse(ast.fix_missing_locations(rewrite(tree, top=True)))
        snippet = Snippet(source, [f"_{i}" for i in range(len(parts))], _fills(tree))
        return self._foreign(Foreign(None, snippet, source), parts, {})
