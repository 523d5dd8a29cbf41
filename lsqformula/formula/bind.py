"""Names to meanings, once: each becomes a column, a copied constant or a function."""

import ast
import builtins
import datetime
import inspect
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic.transforms import TRANSFORMS

from lsqformula.data.dtypes import LABELS, is_numeric
from lsqformula.data.misread import unknown_column
from lsqformula.errors import FormulaError, LsqError, nearest
from lsqformula.formula import parse as parser
from lsqformula.formula import syntax
from lsqformula.formula.evaluate import Preview
from lsqformula.formula.expression import (
    SEQUENCES,
    Call,
    Column,
    Const,
    Foreign,
    Named,
    Node,
    call,
    calls,
    children,
    column_names,
    constant,
    folded,
    is_foreign,
    learns,
    numeric,
    plain,
    term_of,
    walk,
)
from lsqformula.formula.parse import Product
from lsqformula.formula.terms import LEARNERS, TEMPORAL, TYPED, dates, labels
from lsqformula.parallel import cached_property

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
_ABSENT = object()
_MAYBE_DATES = (str, datetime.date, *SEQUENCES)
_REMEMBERED_FORMULAS = 128
_STEADY = (int, float, str, ModuleType)  # the same object is sure to mean the same next time
_FILLING = {"ffill", "bfill", "interpolate", "fillna", "combine_first", "replace"}
# The methods of a pandas column that built-in functions stand in for.
_REDUCTIONS = {"mean", "min", "max", "std", "var", "quantile", "median"}
_ROWWISE_METHODS = {"abs", "clip", "round", "isin", "isna", "notna", "isnull", "notnull"}
_ROWWISE_METHODS |= {"astype", "where", "mask", "fillna"}
_OF_COLUMNS = (_REDUCTIONS | _ROWWISE_METHODS | _FILLING) - {"where", "mask"}
_DT_METHODS = {"total_seconds", "day_name", "month_name", "normalize"}


class Schema(NamedTuple):
    """What binding may know of the data."""

    columns: Mapping[str, Any]  # only the keys are read
    sample: Callable[[str], pd.Series]  # the first partition of a column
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


@cache
def _signature(function: Callable[..., Any], skip: bool) -> inspect.Signature:
    """What users may type: a function's parameters, less the first if that takes the data."""
    return inspect.Signature(list(inspect.signature(function).parameters.values())[skip:])


def _check_inner(args: Sequence[Node]) -> None:
    for term in map(term_of, args):
        if term.outermost:
            raise FormulaError(f"{term.name}() must be the outermost call of its factor.")


class Binder:
    """Turns syntax trees into nodes, against one frame and one scope."""

    def __init__(self, schema: Schema, scope: Mapping[str, Any]) -> None:
        self.schema, self.scope = schema, scope
        self.data = Preview(schema.sample)
        self.runs_code = False
        self.asked: dict[str, Any] = {}  # each name sought in the scope, and what it was

    def _scoped(self, name: str) -> Any:
        """The caller's value of a name, or else the default one, or _ABSENT."""
        value = self.asked[name] = self.scope.get(name, _ABSENT)
        return _DEFAULTS.get(name, _ABSENT) if value is _ABSENT else value

    def apply(self, name: str, /, *args: Node, **options: Node) -> Node:
        """The node for a call of a built-in function, by a name that users type."""
        _check_inner([*args, *options.values()])
        term = TYPED[name]
        make = term.typed.get(name) or term.learn
        assert make
        signature = _signature(make, skip=bool(term.typed))
        try:
            bound = signature.bind(*args, **options)
        except TypeError as error:
            hint = " To compare two values, use np.maximum or np.minimum."
            hint = hint if name.endswith(("max", "min")) else ""
            usage = f"{name}({', '.join(signature.parameters)})"
            raise FormulaError(f"{usage}: {error}.{hint}") from None
        if not term.typed:
            bound.apply_defaults()
            return call(term.name, *bound.arguments.values())
        given = (plain(arg) for arg in args if isinstance(arg, Const))
        if not term.outermost and any(isinstance(value, _MAYBE_DATES) for value in given):
            args = tuple(dates.with_dates(self.data, args))
        return make(self.data, *args, **options)

    def _foreign(
        self, function: Foreign, args: Sequence[Node], options: Mapping[str, Node]
    ) -> Node:
        self.runs_code = True
        if str(getattr(function.value, "__module__", "")).startswith("numpy"):
            # NumPy would read a span as a count of whatever unit pandas stored it in.
            args = [call("positive", a) if self._is_span(a) else a for a in args]
        _check_inner([*args, *options.values()])
        args = [labels.as_fitted(self.data, arg) for arg in args]
        keywords = [(key, labels.as_fitted(self.data, arg)) for key, arg in options.items()]
        return folded(Call(function, tuple(args), tuple(keywords)))

    def _is_span(self, node: Node) -> bool:
        return not isinstance(node, Const) and self.data.kind(node) == "span"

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
        inner = node.args[0] if isinstance(node, Call) and term_of(node).outermost else node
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
            if (times := _under_dt(tree)) and _is_dt_attribute(tree.attr):
                return self.apply(f"dt.{tree.attr}", self._bind(times))
        return self._operator(tree) or self._snippet(tree)

    def _knows(self, name: str) -> bool:
        return name in self.schema.columns or self._scoped(name) is not _ABSENT

    def _lookup(self, name: str) -> Any:
        if (value := self._scoped(name)) is not _ABSENT:
            return value
        if name in _BUILTINS:
            return getattr(builtins, name)
        return self.schema.require(name)

    def _operator(self, tree: ast.expr) -> Node | None:
        def apply(symbol: ast.AST, *args: Node) -> Node:
            name = _OPERATORS.get(type(symbol))
            if name is None:
                raise FormulaError(f"The operator {type(symbol).__name__} is not supported.")
            return self.apply(f"np.{name}", *args)

        if isinstance(tree, ast.BinOp):
            return apply(tree.op, self._bind(tree.left), self._bind(tree.right))
        if isinstance(tree, ast.UnaryOp):
            return apply(tree.op, self._bind(tree.operand))
        if isinstance(tree, ast.IfExp):
            parts = tuple(map(self._bind, (tree.test, tree.body, tree.orelse)))
            return self.apply("ifelse", *parts)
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
        if function is not None:
            return self._foreign(Foreign(name, function), args, options)
        if built_in == "Q":
            if len(args) != 1 or not isinstance(args[0], Const):
                raise FormulaError("Q() takes a column's name in quotes.")
            return self.schema.require(str(args[0].value))
        if built_in is not None:
            return self.apply(built_in, *args, **options)
        if not isinstance(tree.func, ast.Attribute):
            raise FormulaError(
                f"No function {name!r}. {nearest(str(name), [*TYPED, *self.scope], False)}"
                " Define your own where you call fit, or pass it in context=."
            )
        attribute, receiver = tree.func.attr, tree.func.value
        if attribute in _DT_METHODS and (times := _under_dt(tree.func)) and not (args or options):
            return self.apply(f"dt.{attribute}", self._bind(times))
        # What `x.rolling(3)` or `x[mask]` gives is no column, so its mean is not one to learn.
        learned = attribute in _REDUCTIONS and self._is_column(receiver)
        if learned or attribute in _ROWWISE_METHODS:
            x = self._bind(receiver)
            if not isinstance(x, Const):
                found = self._method(attribute, x, args, options)
                return found or self._snippet(tree)
        return self._snippet(tree)

    def _method(
        self, name: str, x: Node, args: Sequence[Node], options: Mapping[str, Node]
    ) -> Node | None:
        """The node for a pandas method of x, if a built-in function does the same."""
        target = plain(args[0]) if len(args) == 1 and isinstance(args[0], Const) else None
        if name == "astype":
            number = any(target is t or target == t.__name__ for t in (float, int))
            function = "positive" if target in (float, "float") else "trunc"
            return numeric(function, x) if number and self.data.kind(x) != "text" else None
        if name in ("where", "mask"):
            plainly = not options and len(args) == 2 and not isinstance(args[0], Const)
            if not plainly or self.data.kind(x) in LABELS:
                return None
            return self.apply("ifelse", args[0], *((x, args[1])[:: 1 if name == "where" else -1]))
        takes_axis = name in ("std", "var") and args
        if takes_axis or not set(options) <= {"ddof", "q", "lower", "upper", "decimals", "value"}:
            return None
        return self.apply(name.replace("null", "na"), x, *args, **options)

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
            return _is_dt_attribute(tree.attr)
        simple = isinstance(tree, ast.Name | ast.BinOp | ast.UnaryOp | ast.Compare)
        return simple or syntax.dotted(tree) in self.schema.columns

    def _function(self, name: str) -> tuple[str | None, Any]:
        """A called name as a built-in function or as the caller's own."""
        root, *path = name.split(".")
        value = self._scoped(root)
        if path and root in self.schema.columns and value is not np:
            value = None
        if value is np and len(path) == 1 and f"np.{path[0]}" in TYPED:
            return f"np.{path[0]}", None
        for attribute in path:
            value = getattr(value, attribute, None)
        home = "numpy" if isinstance(value, np.ufunc) else getattr(value, "__module__", None)
        built_in = name in TYPED or name == "Q"
        if callable(value) and not (built_in and str(home).startswith(_LIBRARIES)):
            return None, value
        if home == "numpy" and f"np.{name}" in TYPED:
            return f"np.{name}", None
        if built_in:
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


@dataclass(frozen=True, eq=False)
class Formula:
    """A formula with its names resolved, before anything is learned from the rows."""

    text: str
    responses: tuple[Named, ...]
    factors: tuple[Named, ...]  # some may be in no term
    terms: tuple[Product, ...]
    offsets: tuple[Named, ...] = ()
    settings: str = ""  # the values that tuning gave to names in the formula

    @cached_property
    def used(self) -> list[int]:
        """The factors that are in some term."""
        return list(dict.fromkeys(i for term in self.terms for i in term.factors))

    @cached_property
    def parts(self) -> list[Named]:
        """The responses, the factors in use and the offsets."""
        return [*self.responses, *(self.factors[i] for i in self.used), *self.offsets]

    @cached_property
    def nodes(self) -> list[Node]:
        return [node for _, node in self.parts]

    @cached_property
    def columns(self) -> list[str]:
        return column_names(*self.nodes)

    @cached_property
    def temporal(self) -> bool:
        return any(calls(node, TEMPORAL) for node in self.nodes)

    @cached_property
    def stateful(self) -> list[Named]:
        """The parts whose columns depend on which rows are used, levels aside."""
        return [part for part in self.parts if learns(part.node)]

    @cached_property
    def span_is_fixed(self) -> bool:
        """Whether relearning on other rows would change the columns but not their span.

        A shifted or orthogonalised factor mixes in the rest of its term, which must be a term too.
        """
        present = {frozenset(term.factors) for term in self.terms}
        moving = {i for i in self.used if self.factors[i] in self.stateful}
        affine = all(_is_affine(self.factors[i].node) for i in moving)
        if len(moving) < len(self.stateful) or not affine:
            return False
        return all(term - {i} in present for term in present for i in term & moving)

    @cached_property
    def needs_rows(self) -> bool:
        """Whether its design rests on more than the kinds of its columns and their levels."""
        return any(calls(n, LEARNERS) or any(map(is_foreign, walk(n))) for n in self.nodes)

    @cached_property
    def remembered(self) -> dict[str, Any]:
        """Its last design, under a key of all that the design rests on."""
        return {}

    @property
    def intercept(self) -> bool:
        return bool(self.terms) and not self.terms[0].factors

    def with_terms(self, terms: Collection[Product], formula: str) -> "Formula":
        return replace(self, text=formula, terms=tuple(t for t in self.terms if t in terms))


def _is_affine(node: Node) -> bool:
    return term_of(node).affine and not any(map(learns, children(node)))


class _Plan(NamedTuple):
    """A bound formula, which holds while its names and columns mean what they did."""

    formula: Formula
    names: dict[str, Any]
    numeric: tuple[str, ...]


_plans: dict[Any, _Plan] = {}


def plan(
    text: str, schema: Schema, scope: Mapping[str, Any], reserved: Collection[str] = ()
) -> Formula:
    """Parse and bind. `.` leaves out the responses' columns and the `reserved` ones.

    A plain formula on the same columns is the same object as last time, which spares a small fit
    most of its Python.
    """
    key = text if isinstance(text, str) else None, tuple(schema.columns), frozenset(reserved)
    if known := _plans.get(key):
        same = all(scope.get(name, _ABSENT) is value for name, value in known.names.items())
        if same and all(is_numeric(schema.sample(name)) for name in known.numeric):
            return known.formula
    binder = Binder(schema, scope)
    formula, seen = _bind_formula(text, binder, reserved), binder.data.seen
    steady = all(v is _ABSENT or isinstance(v, _STEADY) for v in binder.asked.values())
    if steady and not binder.runs_code and all(map(is_numeric, seen.values())):
        if len(_plans) >= _REMEMBERED_FORMULAS:
            _plans.clear()
        _plans[key] = _Plan(formula, binder.asked, tuple(seen))
    return formula


def _bind_formula(formula: str, binder: Binder, reserved: Collection[str]) -> Formula:
    parsed = parser.parse(formula)
    responses = tuple(Named(e.name, binder.factor(e)) for e in parsed.responses)
    for name, node in responses:
        if isinstance(node, Call) and term_of(node).outermost:
            raise FormulaError(f"The response {name} must be a number. Remove {node.function}().")
    dot: tuple[str, ...] = ()
    if parsed.has_dot:
        taken = {*column_names(*(node for _, node in responses)), *reserved}
        dot = tuple(name for name in binder.schema.columns if name not in taken)
    expansion = parser.expand(formula, dot)
    factors = tuple(Named(e.name, binder.factor(e)) for e in expansion.factors)
    terms, offsets = [], []
    for term in expansion.terms:
        name, node = factors[term.factors[0]] if term.factors else ("", Const(1))
        if len(term.factors) == 1 and any(node == response for _, response in responses):
            raise FormulaError(
                f"The response {name} is also a term. Remove it from the right side."
            )
        if not any(calls(factors[i].node, ("offset",)) for i in term.factors):
            terms.append(term)
        elif len(term.factors) == 1 and isinstance(node, Call):
            offsets.append(Named(name, call("multiply", node.args[0], term.scale)))
        else:
            raise FormulaError("offset() cannot be part of an interaction. Add it as its own term.")
    if not terms:
        raise FormulaError(
            f"The formula {formula!r} has nothing to fit. Add a term or an intercept."
        )
    return Formula(formula, responses, factors, tuple(terms), tuple(offsets))
