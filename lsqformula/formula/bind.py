"""Text to a `Formula`: its responses and terms, with every name resolved."""

import ast
import builtins
import datetime
import inspect
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache
from itertools import chain
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lsqformula.data.dtypes import is_numeric
from lsqformula.data.misread import unknown_column
from lsqformula.errors import DataError, FormulaError, LsqError, listing, nearest
from lsqformula.formula import contrasts, methods, syntax
from lsqformula.formula import parse as parser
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
    check_inner,
    column_names,
    constant,
    describe,
    plain,
    term_of,
)
from lsqformula.formula.formula import Formula
from lsqformula.formula.parse import Product
from lsqformula.formula.terms import TYPED, categories, dates

_DEFAULTS: dict[str, Any] = {"np": np, "numpy": np, "pd": pd, **syntax.CONSTANTS}
# Ordinary names that a caller's scope would not be expected to override in a formula.
_BUILTINS = {"range", "list", "tuple", "dict", "len", "sorted", "sum", "zip"}
_BUILTINS |= {"int", "float", "str", "bool"}
# What does the work of some of R's functions that are not built in.
_INSTEAD = {
    **dict.fromkeys(("paste", "paste0"), "interaction(a, b) for the combinations of categories"),
    "cbind": "(a + b) for several columns, or poly(a, b, degree=2)",
    "grepl": "x.str.contains(pattern)",
    "startsWith": "x.str.startswith(prefix)",
    "findInterval": "cut(x, breaks, labels=FALSE, right=FALSE)",
    "IQR": "(quantile(x, 0.75) - quantile(x, 0.25))",
    "Error": "shrink(block) for each stratum, as in shrink(b) + shrink(interaction(b, plot))",
    "l": "lag(x, 1)",
    "addNA": "x.fillna('none'), or pass missing='impute'",
}
ABSENT = object()
_MAYBE_DATES = (str, datetime.date, *SEQUENCES)
_REMEMBERED_FORMULAS = 128
# The same object is sure to bind in the same way next time.
_STEADY = (int, float, str, ModuleType, FunctionType)


class Schema(NamedTuple):
    """What binding may know of the data."""

    columns: Mapping[str, Any]  # only the keys are read
    sample: Callable[[str], pd.Series]  # the first partition of a column
    first_cells: Callable[[], Sequence[str]]

    def require(self, name: str) -> Column:
        if name not in self.columns:
            raise unknown_column(name, list(self.columns), self.first_cells())
        return Column(name)


@cache
def _signature(function: Callable[..., Any], skip: bool) -> inspect.Signature:
    """What users may type: a function's parameters, less the first if that takes the data."""
    return inspect.Signature(list(inspect.signature(function).parameters.values())[skip:])


class Binder:
    """Turns syntax trees into nodes, against one frame and one scope."""

    def __init__(self, schema: Schema, scope: Mapping[str, Any]) -> None:
        self.schema, self.scope = schema, scope
        self.data = Preview(schema.sample)
        self.parameters: Mapping[str, float] = {}  # of a nonlinear fit, with starting values
        self.reusable = True  # whether the same names and columns would give the same nodes
        self.asked: dict[str, Any] = {}  # each name sought in the scope, and what it was

    def _scoped(self, name: str) -> Any:
        """The caller's value of a name, or else the default one, or ABSENT."""
        value = self.asked[name] = self.scope.get(name, ABSENT)
        if value is not ABSENT:
            return value
        return contrasts.named(name) if name in contrasts.NAMES else _DEFAULTS.get(name, ABSENT)

    def knows(self, name: str) -> bool:
        """Whether a name is, or begins, that of a column, a value or a function."""
        known = (*self.schema.columns, *TYPED, *_BUILTINS, "Q")
        if self._scoped(name) is not ABSENT:
            return True
        return any(f"{k}.".startswith(f"{name}.") for k in known)

    def apply(self, name: str, /, *args: Node, **options: Node) -> Node:
        """The node for a call of a built-in function, by a name that users type."""
        term = TYPED[name]
        marks = ("C",) if term.categories else ()
        check_inner([a for a in (*args, *options.values()) if term_of(a).name not in marks])
        make = term.typed[name] if term.typed else term.learn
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
            return call(term.name, *map(categories.unmarked, bound.arguments.values()))
        dated = any(isinstance(plain(a), _MAYBE_DATES) for a in args if isinstance(a, Const))
        if dated and not (term.outermost or term.categories):
            args = tuple(dates.with_dates(self.data, args, term.compares))
        return make(self.data, *args, **options)

    def factor(self, expression: syntax.Expression) -> Named:
        """A whole factor, response or effect. Its errors name it."""
        name, tree = expression
        if isinstance(tree, ast.Name) and tree.id not in self.parameters:
            column = re.split(r"\.(?:dt|cat)\.", tree.id)[0]
            if tree.id in self.schema.columns or column not in self.schema.columns:
                return Named(name, self.schema.require(tree.id))
            tree = syntax.read(tree.id).tree
        try:
            node = self.bind(tree)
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
        return Named(name, node)

    def bind(self, tree: ast.expr) -> Node:
        """The node for any part of a factor."""
        if isinstance(tree, ast.Constant):
            return constant(tree.value)
        if (name := syntax.dotted(tree)) in self.parameters:
            return call("parameter", name, float(self.parameters[str(name)]))
        if name in self.schema.columns:
            return Column(str(name))
        if isinstance(tree, ast.Name):
            return constant(self.lookup(tree.id), tree.id)
        if isinstance(tree, ast.Call):
            starred = any(isinstance(arg, ast.Starred) for arg in tree.args)
            if not starred and all(keyword.arg for keyword in tree.keywords):
                return self._call(tree)
        if isinstance(tree, ast.Attribute):
            root = name and name.partition(".")[0]
            if root and root not in self.schema.columns and self._scoped(root) is ABSENT:
                self.schema.require(str(name))
            return methods.attribute(self, tree)
        if not (operator := syntax.as_call(tree)):
            return methods.snippet(self, tree)
        for name in map(syntax.dotted, operator[1]) if isinstance(tree, ast.BinOp) else ():
            if name in ("T", "F") and name not in self.scope and name not in self.parameters:
                self.schema.require(name)  # in arithmetic it is a column, not R's TRUE or FALSE
        return self.apply(operator[0], *map(self.bind, operator[1]))

    def lookup(self, name: str) -> Any:
        """The value of a name that is no column."""
        if (value := self._scoped(name)) is not ABSENT:
            return value
        if name in _BUILTINS:
            return getattr(builtins, name)
        return self.schema.require(name)

    def _call(self, tree: ast.Call) -> Node:
        name = syntax.dotted(tree.func)
        built_in, function = self.function(name) if name else (None, None)
        args = [self.bind(arg) for arg in tree.args]
        options = {str(k.arg): self.bind(k.value) for k in tree.keywords}
        if function is not None:
            return methods.foreign(self, Foreign(name, function), args, options)
        if built_in == "Q":
            if len(args) != 1 or not isinstance(args[0], Const):
                raise FormulaError("Q() takes a column's name in quotes.")
            return self.schema.require(str(args[0].value))
        if built_in is not None:
            return self.apply(built_in, *args, **options)
        if not isinstance(tree.func, ast.Attribute):
            if instead := _INSTEAD.get(str(name)):
                raise FormulaError(f"No function {name!r}. Write {instead}.")
            raise FormulaError(
                f"No function {name!r}. {nearest(str(name), [*TYPED, *self.scope], False)}"
                " Define your own where you call fit, or pass it in context=."
            )
        return methods.method(self, tree, args, options)

    def function(self, name: str) -> tuple[str | None, Any]:
        """A called name as a built-in function or as the caller's own."""
        root, *path = name.split(".")
        value = self._scoped(root)
        if path and root in self.schema.columns and value is not np:
            value = None
        if value is np and len(path) == 1 and f"np.{path[0]}" in TYPED:
            return f"np.{path[0]}", None
        for attribute in path:
            value = getattr(value, attribute, None)
        built_in = name in TYPED or name == "Q"
        if callable(value) and not (built_in and methods.is_namesake(name, value)):
            return None, value
        if f"np.{name}" in TYPED and value is getattr(np, name):
            return f"np.{name}", None
        if built_in:
            return name, None
        return None, getattr(builtins, name) if name in _BUILTINS else None


class _Plan(NamedTuple):
    """A bound formula, which holds while its names and columns mean what they did."""

    formula: Formula
    names: dict[str, Any]
    dtypes: dict[str, Any]  # of the columns that binding looked at, which all hold numbers


_plans: dict[Any, _Plan] = {}


def plan(
    text: str, schema: Schema, scope: Mapping[str, Any], reserved: Collection[str] = ()
) -> Formula:
    """Parse and bind. `.` leaves out the responses' columns and the `reserved` ones.

    A plain formula on the same columns is bound only once, which spares a small fit most of its
    Python.
    """
    key = (text := parser.as_text(text)), tuple(schema.columns), frozenset(reserved)
    if known := _plans.get(key):
        same = all(scope.get(name, ABSENT) is value for name, value in known.names.items())
        if same and all(schema.sample(name).dtype == own for name, own in known.dtypes.items()):
            return known.formula.for_new_fit()
    binder = Binder(schema, scope)
    try:
        formula, seen = _bind_formula(text, binder, reserved), binder.data.seen
    except DataError as error:
        if "No column" in str(error) and len(unknown := _unknown_names(text, binder)) > 1:
            hint = f"If {listing(unknown)} are parameters to estimate, give their values in start=."
            raise DataError(f"{error} {hint}") from None
        raise
    steady = all(v is ABSENT or isinstance(v, _STEADY) for v in binder.asked.values())
    reusable = steady and binder.reusable and not binder.data.ran_code
    if not (reusable and all(map(is_numeric, seen.values()))):
        return formula
    if len(_plans) >= _REMEMBERED_FORMULAS:
        _plans.clear()
    _plans[key] = _Plan(formula, binder.asked, {name: s.dtype for name, s in seen.items()})
    return formula.for_new_fit()


def _unknown_names(text: str, binder: Binder) -> list[str]:
    """The names that mean nothing here, if the right side reads as a nonlinear curve."""
    names, right = parser.names_in(text), parser.parse(text).right
    if names.isdisjoint(binder.schema.columns) or not any(t.kind in ("/", "code") for t in right):
        return []
    return sorted(name for name in names if not binder.knows(name))


def plan_curve(
    text: str, schema: Schema, scope: Mapping[str, Any], parameters: Mapping[str, float]
) -> Formula:
    """A formula of one term: its whole right side, as arithmetic in the given parameters."""
    binder = Binder(schema, scope)
    responses = _responses(text := parser.as_text(text), binder)
    binder.parameters = parameters
    return Formula(text, responses, (binder.factor(parser.arithmetic(text)),), (Product((0,)),))


def _responses(text: str, binder: Binder) -> tuple[Named, ...]:
    responses = tuple(map(binder.factor, parser.parse(text).responses))
    for name, node in responses:
        if (term := term_of(node)).outermost:
            raise FormulaError(f"The response {name} must be a number. Remove {term.name}().")
    return responses


def _bind_formula(text: str, binder: Binder, reserved: Collection[str]) -> Formula:
    responses, dot = _responses(text, binder), []
    if parser.parse(text).has_dot:
        others = (*responses, *map(binder.factor, parser.beyond_bar(text)))
        taken = {*column_names(*(node for _, node in others)), *reserved}
        dot = [name for name in binder.schema.columns if name not in taken]
    expansion = parser.expand(text, tuple(dot))
    factors, beyond = tuple(map(binder.factor, expansion.factors)), expansion[3:]
    terms, offsets, used = [], [], {i for term in expansion.terms for i in term.factors}
    for name, node in (part for i, part in enumerate(factors) if i not in used):
        if calls(node, ("offset",)):
            raise FormulaError(f"R keeps {name} after a '-'. Delete it, or write + offset(-x).")
    for term in expansion.terms:
        name, node = factors[term.factors[0]] if term.factors else ("", Const(1))
        if len(term.factors) == 1 and any(node == response for _, response in responses):
            raise FormulaError(f"The response {name} is also a term. Remove it from the right.")
        if not any(calls(factors[i].node, ("offset",)) for i in term.factors):
            terms.append(term)
        elif len(term.factors) == 1 and isinstance(node, Call) and term not in chain(*beyond):
            offsets.append(Named(name, call("multiply", node.args[0], term.scale)))
        else:
            raise FormulaError("offset() cannot be in an interaction or after a '|'. Add it alone.")
    if not terms:
        raise FormulaError(f"The formula {text!r} has nothing to fit. Add a term or an intercept.")
    crossed = [
        tuple(dict.fromkeys(_level(binder.factor(e)) for e in each)) for each in expansion.effects
    ]
    effects = tuple({frozenset(effect): effect for effect in crossed}.values())
    return Formula(text, responses, factors, tuple(terms), tuple(offsets), "", effects, *beyond)


def _level(part: Named) -> Named:
    """One category of an absorbed effect, for which C() says nothing more."""
    if isinstance(part.node, Call) and part.node.function == "C":
        return Named(describe(part.node.args[0]), part.node.args[0])
    if term_of(part.node).outermost:
        raise FormulaError(f"{part.name} cannot be an absorbed effect. Write it before the '|'.")
    return part
