"""What a name in a formula means: a column, a value of the caller's, or a function.

A bare name is a parameter of a nonlinear fit, or else a column, or else one of the caller's
variables, or else a default such as `np` or `TRUE`. A called name is the caller's function if there
is one, and otherwise a built-in one.

A node is an expression tree, with its names resolved. `TYPED` holds each built-in function, as a
`Term`, under the names that users type.
"""

import builtins
import datetime
import inspect
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lsqformula.data.misread import unknown_column_error
from lsqformula.errors import FormulaError
from lsqformula.formula import contrasts, expression, foreign_functions, spelling
from lsqformula.formula.expression import Column, Const, Node
from lsqformula.formula.preview import Preview
from lsqformula.formula.terms import TYPED, categories, dates

_DEFAULTS: dict[str, object] = {"np": np, "numpy": np, "pd": pd, **spelling.CONSTANTS}
_DEFAULTS |= contrasts.BY_NAME
# The only ones of Python's built-in names that a formula can use.
_BUILTINS = {"range", "list", "tuple", "dict", "len", "sorted", "sum", "zip"}
_BUILTINS |= {"int", "float", "str", "bool"}
_ABSENT = object()
_MAYBE_DATES = (str, datetime.date, *expression.SEQUENCES)
# Packages whose functions mean the same as the built-in ones of their names.
_LIBRARIES = ("formulaic", "patsy", "lsqformula")


class Schema(NamedTuple):
    """What is known of the data before any of it is scanned."""

    columns: Mapping[str, object]  # only the keys are read
    sample: Callable[[str], pd.Series]  # the first partition of a column
    first_cells: Callable[[], Sequence[str]]  # for the hint that a header was read as data

    def require(self, name: str) -> Column:
        """Return a column's node, or raise an error that suggests the nearest names."""
        if name not in self.columns:
            raise unknown_column_error(name, list(self.columns), self.first_cells())
        return Column(name)


class Scope:
    """The names that one formula can use: the data's columns and the caller's `context`."""

    def __init__(self, schema: Schema, context: Mapping[str, object]) -> None:
        self.schema = schema
        self.context = context
        self.data = Preview(schema.sample)
        self.parameters: Mapping[str, float] = {}  # of a nonlinear fit, with starting values

    def _value(self, name: str) -> Any:
        """Return the caller's value of a name, or else its default, or else `_ABSENT`."""
        return self.context.get(name, _DEFAULTS.get(name, _ABSENT))

    def has_value(self, name: str) -> bool:
        """Tell whether a name is the caller's or a default one."""
        return self._value(name) is not _ABSENT

    def is_variable(self, name: str) -> bool:
        """Tell whether a name holds data of the caller's, rather than a function or a module."""
        return name in self.context and name not in _DEFAULTS and not callable(self.context[name])

    def knows(self, name: str) -> bool:
        """Tell whether a name means anything, alone or as the start of a dotted name."""
        known = (*self.schema.columns, *TYPED, *_BUILTINS, "Q")
        return self.has_value(name) or any(f"{k}.".startswith(f"{name}.") for k in known)

    def lookup(self, name: str) -> object:
        """Return the value of a name that is not a column."""
        if self.has_value(name):
            return self._value(name)
        if name in _BUILTINS:
            return getattr(builtins, name)
        return self.schema.require(name)

    def function(self, name: str) -> str | Callable[..., object] | None:
        """Resolve a called name to a built-in function's name, a Python function, or None.

        The name may be dotted, as `np.log` is. NumPy's functions and the caller's imports of them
        give way to the built-in ones, which can be saved.
        """
        root, *path = name.split(".")
        value = self._value(root)
        if path and root in self.schema.columns and value is not np:
            value = None  # a method of the column
        if value is np and len(path) == 1 and f"np.{path[0]}" in TYPED:
            return f"np.{path[0]}"
        for attribute in path:
            value = getattr(value, attribute, None)
        built_in = name in TYPED or name == "Q"
        if callable(value) and not (built_in and _is_namesake(name, value)):
            user_function: Callable[..., object] = value
            return user_function
        if f"np.{name}" in TYPED and value is getattr(np, name):
            return f"np.{name}"
        if built_in:
            return name
        return getattr(builtins, name) if name in _BUILTINS else None

    def apply(self, name: str, /, *args: Node, **options: Node) -> Node:
        """Return the node for a call of a built-in function, given the name that users type.

        The arguments are checked against the function's signature, for an error that shows its
        usage. Text beside a column of dates is read as a date.
        """
        term = TYPED[name]
        inner = (*args, *options.values())
        expression.check_inner(
            a for a in inner if not (term.categories and categories.is_marked(a))
        )
        # A `typed` function builds the call from what the user typed; a `learn` one runs later.
        make = term.typed[name] if term.typed else term.learn
        assert make
        signature = _signature(make, skip_first=bool(term.typed))
        try:
            bound = signature.bind(*args, **options)
        except TypeError as error:
            advice = foreign_functions.instead_of_arguments(name, list(options))
            usage = f"{name}({', '.join(signature.parameters)})"
            raise FormulaError(f"{usage}: {error}. {advice}".rstrip()) from None
        if not term.typed:
            bound.apply_defaults()
            return expression.call(term.name, *map(categories.unmarked, bound.arguments.values()))
        constants = (expression.constant_value(arg) for arg in args if isinstance(arg, Const))
        dated = any(isinstance(value, _MAYBE_DATES) for value in constants)
        if dated and not (term.outermost or term.categories):
            args = tuple(dates.with_dates(self.data, args, expression.is_comparison(term)))
        return make(self.data, *args, **options)


@cache
def _signature(function: Callable[..., object], skip_first: bool) -> inspect.Signature:
    """Return the parameters that users may type. A first one that takes the data is skipped."""
    return inspect.Signature(list(inspect.signature(function).parameters.values())[skip_first:])


def _is_namesake(name: str, function: object) -> bool:
    """Tell whether the caller has merely imported a library's version of a built-in function.

    `from math import log` should not displace the built-in log, but any other function does.
    """
    if any(getattr(module, name, None) is function for module in (np, math, builtins, statistics)):
        return True
    package = str(getattr(function, "__module__", "")).partition(".")[0]
    return package in _LIBRARIES or function in (pd.isna, pd.notna)
