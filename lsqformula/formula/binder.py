"""Binding of one factor: its syntax tree becomes an expression tree, with every name resolved.

Operators and the common methods of a column, such as `x.mean()`, are bound to built-in functions,
so that they are learned from the rows and can be saved. The rest goes to Python as a `Snippet`.

A factor is one operand of a formula, such as `log(x + 1)`. Python's parser gives its syntax tree.
Our expression tree is made of nodes: a `Column`, a `Const`, or a `Call` of a built-in function or
of `Foreign` code, which is the user's. To learn a call is to fix its constants, such as a mean,
from the fitted rows, so that it means the same on new ones.
"""

import ast
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from lsqformula.data.dtypes import LABELS
from lsqformula.errors import MISSPELT, FormulaError, LsqError, nearest
from lsqformula.formula import contrasts, expression, foreign_functions, spelling
from lsqformula.formula.expression import Call, Column, Const, Foreign, Named, Node
from lsqformula.formula.scope import Scope
from lsqformula.formula.terms import TYPED, labels, stateful

_FILLING = {"ffill", "bfill", "interpolate", "fillna", "combine_first", "replace"}
# The methods of a pandas column that are bound to built-in functions.
_REDUCTIONS = {"mean", "min", "max", "std", "var", "quantile", "median"}
_ROWWISE_METHODS = {"abs", "clip", "round", "isin", "isna", "notna", "isnull", "notnull"}
_ROWWISE_METHODS |= {"astype", "where", "mask", "fillna"}
_OF_COLUMNS = (_REDUCTIONS | _ROWWISE_METHODS | _FILLING) - {"where", "mask"}
_SYNONYMS = {"isnull": "isna", "notnull": "notna", "round": "np.round"}
_DT_METHODS = {"total_seconds", "day_name", "month_name", "normalize"}


@dataclass(eq=False)
class Snippet:
    """Python code that the package does not interpret, as a picklable function of its parts."""

    source: str  # in which the parts are called _0, _1 and so on
    fills: bool  # whether it is there to fill missing values

    def __call__(self, *values: Any) -> Any:
        parts = {f"_{i}": value for i, value in enumerate(values)}
        return eval(self.source, {"np": np, "pd": pd, **parts})


class Binder:
    """Turns syntax trees into nodes, within one scope."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.schema = scope.schema

    def factor(self, factor: spelling.Expression) -> Named:
        """Bind a whole factor, response or effect, and name it in any error.

        A factor that turns out to be a constant is refused, since it cannot be a column of a model.
        """
        name, tree = factor
        if isinstance(tree, ast.Name) and tree.id not in self.scope.parameters:
            # Names may hold dots, so `day.dt.month` arrives as one name.
            column = re.split(r"\.(?:dt|cat)\.", tree.id)[0]
            if tree.id in self.schema.columns or column not in self.schema.columns:
                return Named(name, self.schema.require(tree.id))
            tree = spelling.read(tree.id).tree
        try:
            node = self.bind(tree)
        except LsqError as error:
            raise type(error)(f"In the term {name}: {error}") from None
        except Exception as error:
            raise FormulaError(f"Cannot evaluate the term {name}: {error}") from error
        wrapped = isinstance(node, Call) and expression.term_of(node).outermost
        if isinstance(expression.children(node)[0] if wrapped else node, Const):
            # Most likely a variable of the caller's has the name of a column that the data lacks.
            for part in ast.walk(tree):
                if isinstance(part, ast.Name) and self.scope.is_variable(part.id):
                    self.schema.require(part.id)
            raise FormulaError(f"The term {name} uses no column of the data. Remove it.")
        return Named(name, node)

    def bind(self, tree: ast.expr) -> Node:
        """Return the node for any part of a factor: a constant, name, call or operator.

        A name is tried as a parameter of a nonlinear fit, then as a column, then as a variable of
        the caller's.
        """
        if isinstance(tree, ast.Constant):
            return expression.constant(tree.value)
        name = spelling.dotted(tree)
        if name is not None:
            if name in self.scope.parameters:
                return expression.call("parameter", name, float(self.scope.parameters[name]))
            if name in self.schema.columns:
                return Column(name)
            if isinstance(tree, ast.Name):
                return expression.constant(self.scope.lookup(name), name)
            root = name.partition(".")[0]
            if root not in self.schema.columns and not self.scope.has_value(root):
                self.schema.require(name)
        if isinstance(tree, ast.Attribute):
            times = _under_dt(tree)
            if times and _is_dt_attribute(tree.attr):
                return self.scope.apply(f"dt.{tree.attr}", self.bind(times))
        if isinstance(tree, ast.Call):
            starred = any(isinstance(arg, ast.Starred) for arg in tree.args)
            if not starred and all(keyword.arg for keyword in tree.keywords):  # no *a or **b
                return self._call(tree)
        return self._operator(tree)

    def _operator(self, tree: ast.expr) -> Node:
        """Bind an operator as a built-in function. Any other syntax is left to Python."""
        operator = spelling.as_call(tree)
        if operator is None:
            return self._snippet(tree)
        function, operands = operator
        if isinstance(tree, ast.BinOp):
            # In arithmetic, T and F are more likely misnamed columns than R's TRUE and FALSE.
            for name in map(spelling.dotted, operands):
                defined = name in self.scope.context or name in self.scope.parameters
                if name in ("T", "F") and not defined:
                    self.schema.require(name)
        return self.scope.apply(function, *map(self.bind, operands))

    def _call(self, tree: ast.Call) -> Node:
        """Bind a call of the caller's function, a built-in one, or a method."""
        name = spelling.dotted(tree.func)
        function = self.scope.function(name) if name else None
        args = [self.bind(arg) for arg in tree.args]
        options = {str(keyword.arg): self.bind(keyword.value) for keyword in tree.keywords}
        if callable(function):
            return self._foreign(Foreign(name, function), args, options)
        if function == "Q":  # patsy's way to quote a name
            if len(args) != 1 or not isinstance(args[0], Const):
                raise FormulaError("Q() takes a column's name in quotes.")
            return self.schema.require(str(args[0].value))
        if function is not None:
            return self.scope.apply(function, *args, **options)
        if isinstance(tree.func, ast.Attribute):
            return self._method(tree, args, options)
        advice = foreign_functions.instead_of_function(str(name))
        if advice is None:
            offer = nearest(str(name), [*TYPED, *self.scope.context], False, MISSPELT)
            advice = f"{offer} Define your own where you call fit, or pass it in context=."
        raise FormulaError(f"No function {name!r}. {advice}")

    def _foreign(
        self, function: Foreign, args: Sequence[Node], options: Mapping[str, Node]
    ) -> Node:
        """Bind a call of code that the package does not interpret.

        Its arguments are wrapped so that, on new rows too, it gets them with the categories, time
        zone and precision that they had in the fit. A stateful transform is marked to be learned.
        """
        data = self.scope.data
        expression.check_inner([*args, *options.values()])
        args = contrasts.without_count(function.value, args, options)
        if str(getattr(function.value, "__module__", "")).startswith("numpy"):
            # NumPy would read a span as a count of whatever unit pandas stored it in.
            spans = [not isinstance(arg, Const) and data.kind(arg) == "span" for arg in args]
            args = [
                expression.call("positive", arg) if span else arg for arg, span in zip(args, spans)
            ]
        keywords = tuple((key, labels.as_fitted(data, arg)) for key, arg in options.items())
        node = Call(function, tuple(labels.as_fitted(data, arg) for arg in args), keywords)
        has_state = args and getattr(function.value, "__is_stateful_transform__", False)
        return stateful.unlearned(node) if has_state else expression.folded(node)

    def _method(self, tree: ast.Call, args: Sequence[Node], options: Mapping[str, Node]) -> Node:
        """Bind `x.name(...)`, whose arguments are already bound.

        A method that has a built-in equal, such as `.abs()` or `.mean()`, is bound to that. Any
        other is left to pandas, as a snippet.
        """
        assert isinstance(tree.func, ast.Attribute)
        name = tree.func.attr
        receiver = tree.func.value
        times = _under_dt(tree.func)
        if times and name in _DT_METHODS and not (args or options):
            return self.scope.apply(f"dt.{name}", self.bind(times))
        # What `x.rolling(3)` or `x[mask]` gives is no column, so its mean is not one to learn.
        if name in _ROWWISE_METHODS or (name in _REDUCTIONS and self._is_column(receiver)):
            x = self.bind(receiver)
            node = None if isinstance(x, Const) else self._built_in(name, x, args, options)
            if node is not None:
                return node
        return self._snippet(tree)

    def _built_in(
        self, name: str, x: Node, args: Sequence[Node], options: Mapping[str, Node]
    ) -> Node | None:
        """Bind a pandas method of x to the built-in function that does the same, if any.

        The built-in one is learned and can be saved. None leaves the call to pandas, as for options
        that the built-in one lacks.
        """
        if name == "astype":
            if len(args) != 1 or not isinstance(args[0], Const):
                return None
            target = expression.constant_value(args[0])
            number = any(target is t or target == t.__name__ for t in (float, int))
            function = "positive" if target in (float, "float") else "trunc"
            if not number or self.scope.data.kind(x) == "text":
                return None
            return expression.numeric(function, x)
        if name in ("where", "mask"):
            simple = not options and len(args) == 2 and not isinstance(args[0], Const)
            if not simple or self.scope.data.kind(x) in LABELS:
                return None
            test, other = args
            yes, no = (x, other) if name == "where" else (other, x)
            return self.scope.apply("ifelse", test, yes, no)
        takes_axis = name in ("std", "var") and args
        if takes_axis or not set(options) <= {"ddof", "q", "lower", "upper", "decimals", "value"}:
            return None
        return self.scope.apply(_SYNONYMS.get(name, name), x, *args, **options)

    def _is_column(self, tree: ast.AST) -> bool:
        """Tell whether the tree is sure to give a value for each row, or a constant.

        Only such a part can be computed by the package and handed to a `Snippet`. Any other, such
        as `x.rolling(3)`, must stay inside the Python code.
        """
        if not isinstance(tree, ast.expr):
            return False
        if isinstance(tree, ast.Call):
            name = spelling.dotted(tree.func)
            method = tree.func if isinstance(tree.func, ast.Attribute) else None
            if method and method.attr in _OF_COLUMNS and self._is_column(method.value):
                return True
            return name is not None and isinstance(self.scope.function(name), str)
        if isinstance(tree, ast.Attribute) and _under_dt(tree):
            return _is_dt_attribute(tree.attr)
        simple = isinstance(tree, ast.Name | ast.BinOp | ast.UnaryOp | ast.Compare)
        return simple or spelling.dotted(tree) in self.schema.columns

    def _snippet(self, tree: ast.expr) -> Node:
        """Bind a tree as Python code, whose arguments are the parts that the package understands.

        `log(x).rank()` becomes the function `_0.rank()`, called on the node of `log(x)`.
        """
        parts: list[Node] = []
        # The names that lambdas and comprehensions in the tree define for themselves.
        local = {node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)}
        names = (node for node in ast.walk(tree) if isinstance(node, ast.Name))
        local |= {name.id for name in names if isinstance(name.ctx, ast.Store)}

        def rewrite(node: Any, top: bool = False) -> Any:
            if isinstance(node, list):
                return [rewrite(item) for item in node]
            if not isinstance(node, ast.AST):
                return node
            free = not any(isinstance(n, ast.Name) and n.id in local for n in ast.walk(node))
            if top or not (isinstance(node, ast.expr) and free and self._is_column(node)):
                return type(node)(**{key: rewrite(part) for key, part in ast.iter_fields(node)})
            name = node.id if isinstance(node, ast.Name) else None
            if name is None or name in self.schema.columns or name in self.scope.parameters:
                parts.append(self.bind(node))
            else:
                value = self.scope.lookup(name)
                if value is np or value is pd:
                    return ast.Name("np" if value is np else "pd")
                parts.append(expression.constant(value, name))
            return ast.Name(f"_{len(parts) - 1}")

        source = ast.unparse(ast.fix_missing_locations(rewrite(tree, top=True)))
        return self._foreign(Foreign(None, Snippet(source, _fills(tree)), source), parts, {})


def _fills(tree: ast.AST) -> bool:
    """Tell whether the tree calls a method that fills missing values, as `x.ffill()` does."""
    method = tree.func if isinstance(tree, ast.Call) else None
    of_text = getattr(getattr(method, "value", None), "attr", None) == "str"
    return isinstance(method, ast.Attribute) and method.attr in _FILLING and not of_text


def _under_dt(tree: ast.expr) -> ast.expr | None:
    """Return the x of `x.dt.name`, or None for any other tree."""
    inner = tree.value if isinstance(tree, ast.Attribute) else None
    return inner.value if isinstance(inner, ast.Attribute) and inner.attr == "dt" else None


def _is_dt_attribute(name: str) -> bool:
    """Tell whether `.dt.name` is a built-in part of a date that is read without a call."""
    return f"dt.{name}" in TYPED and name not in _DT_METHODS
