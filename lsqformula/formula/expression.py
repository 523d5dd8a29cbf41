"""Expression trees: building them, walking them, and what can be told of one without any data.

Each factor of a formula is a tree of `nodes`. A `Call` names its function, and the `Term` that is
registered under that name says how the function behaves.

A factor is one operand, such as `log(x)`. A node is a `Column` of the data, a `Const` or a `Call`.
The user's own functions and objects are wrapped as `Foreign`. A call learns if it takes constants
from the fitted rows, as `center(x)` takes a mean, and a basis is a call that gives several columns.
"""

import copy
import datetime
import numbers
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any, TypeGuard

import numpy as np
import pandas as pd

from lsqformula import limits
from lsqformula.data import dtypes
from lsqformula.data.dtypes import Array
from lsqformula.errors import FormulaError, check_limit, whole_number
from lsqformula.formula import terms
from lsqformula.formula.nodes import Call as Call
from lsqformula.formula.nodes import Column as Column
from lsqformula.formula.nodes import Const as Const
from lsqformula.formula.nodes import Foreign as Foreign
from lsqformula.formula.nodes import Named as Named
from lsqformula.formula.nodes import Node as Node
from lsqformula.formula.terms import Arithmetic, Basis, PandasTerm, Term, TimeTerm

NONE = Const(None)
ZERO = Const(0)
ONE = Const(1)
SEQUENCES = (list, tuple, range, np.ndarray, pd.Index, pd.Series)
_SCALARS = (numbers.Real, np.bool_, str, datetime.date, datetime.timedelta, type(None))
_NO_TERM = Term("")


# Building trees


def call(function: str, *args: Any) -> Call:
    """Return a call of a built-in function. Arguments that are not nodes become constants."""
    nodes = (arg if isinstance(arg, Column | Const | Call) else Const(arg) for arg in args)
    return Call(function, tuple(nodes))


def constant(value: Any, name: str | None = None) -> Const:
    """Return a node for a copy of the user's value, so that changing it later changes no fit."""
    if isinstance(value, np.ndarray) and not value.ndim:
        value = value[()]
    if isinstance(value, np.datetime64):
        return Const(pd.Timestamp(value))
    if isinstance(value, np.timedelta64):
        return Const(pd.Timedelta(value))
    if isinstance(value, _SCALARS):
        return Const(value.item() if isinstance(value, np.generic) else value)
    if isinstance(value, range):
        check_limit(len(value), limits.RANGE, "A range has {} values", "Use a shorter one.")
    if isinstance(value, (*SEQUENCES, dict, set)):
        value = copy.deepcopy(value)
    return Const(Foreign(name, value))


def frozen(values: Any) -> Any:
    """Return sequences as nested tuples of Python scalars, which a `Const` can hold."""
    if isinstance(values, (*SEQUENCES, set)):
        return tuple(map(frozen, values))
    return values.item() if isinstance(values, np.generic) else values


def numeric(function: str, *args: Node) -> Node:
    """Return a call of a function of numbers, or its value if all its arguments are constants."""
    converted = (_as_number(arg) if isinstance(arg, Const) else arg for arg in args)
    return folded(Call(function, tuple(converted)))


def _as_number(node: Const) -> Const:
    """Convert a constant date or span to days, and refuse text and lists."""
    value = node.value
    if isinstance(value, datetime.date | datetime.timedelta):
        series = pd.Series([value])
        return Const(float(dtypes.to_numbers(series, dtypes.kind_of(series, ""), "")[0]))
    if isinstance(value, Foreign | str | tuple):
        name = (value.name or "A value") if isinstance(value, Foreign) else repr(value)
        raise FormulaError(
            f"{name} is neither a column nor a single number. If it has a value for each row, "
            "add it to the frame as a column."
        )
    return node


def folded(node: Node) -> Node:
    """Replace a call whose arguments are all constants by its value (constant folding)."""
    if not isinstance(node, Call) or not all(isinstance(c, Const) for c in children(node)):
        return node
    args = list(map(constant_value, node.args))
    if isinstance(node.function, Foreign):
        options = {key: constant_value(value) for key, value in node.options}
        return constant(node.function.value(*args, **options))
    term = term_of(node)
    if isinstance(term, PandasTerm):
        return constant(term.on_series(pd.Series(args[:1]), *args[1:]).iloc[0])
    if not term.compute or node.function in terms.LEARNERS:
        return node
    return _computed(term, args)


def _computed(term: Term, args: list[Any]) -> Const:
    """Compute a function of floats on single numbers. Integers stay integers where they can."""
    assert term.compute
    if isinstance(term, Arithmetic) and term.exact and all(type(arg) is int for arg in args):
        value = term.exact(*(np.array([arg], object) for arg in args)).item()
        if isinstance(value, int):
            return Const(int(value))
    with np.errstate(all="ignore"):
        arrays = (None if arg is None else np.array([arg], float) for arg in args)
        value = term.compute(*arrays).item()
    whole = all(isinstance(arg, int) for arg in args) and float(value).is_integer()
    return Const(int(value) if whole else float(value))


# Reading and checking arguments


def is_text(node: Node) -> bool:
    """Return whether a node is a constant string."""
    return isinstance(node, Const) and isinstance(node.value, str)


def is_number(node: Node) -> bool:
    """Return whether a node is a constant int or float. True and False are neither."""
    return isinstance(node, Const) and type(node.value) in (int, float)


def constant_value(node: Node) -> Any:
    """Return the value of an argument that must be a constant."""
    if not isinstance(node, Const):
        raise FormulaError(f"{describe(node)} differs by row, where a constant is needed.")
    return node.value.value if isinstance(node.value, Foreign) else node.value


def count_of(node: Node, what: str, least: int = 1, most: int = limits.BASIS_COLUMNS) -> int:
    """Return the value of an argument that counts something. `what` names it in errors."""
    count = whole_number(
        constant_value(node) if isinstance(node, Const) else "a column", what, least
    )
    check_limit(count, most, f"{what} is {{}}", "Use a smaller one.")
    return count


def at_most(position: int, limit: int) -> Callable[[Call], bool]:
    """Return a `Term.check` that the argument at a position is an integer from 0 to the limit."""

    def check(node: Call) -> bool:
        size = getattr(node.args[position], "value", None)
        return isinstance(size, int) and 0 <= size <= limit

    return check


def check_inner(args: Iterable[Node]) -> None:
    """Refuse arguments such as C(g) or s(x), which can only be a whole factor."""
    for term in map(term_of, args):
        if term.outermost:
            name = "factor() or C()" if term.name == "C" else f"{term.name}()"
            raise FormulaError(f"{name} must be the outermost call of its factor.")


# What one call is


def term_of(node: Node) -> Term:
    """Return the built-in function that a node calls. Any other node gets a blank Term."""
    return terms.TERMS.get(node.function, _NO_TERM) if isinstance(node, Call) else _NO_TERM


def is_foreign(node: Node) -> TypeGuard[Call]:
    """Return whether the node calls the user's own code."""
    return isinstance(node, Call) and isinstance(node.function, Foreign)


def fills(node: Call) -> bool:
    """Return whether the node is code such as `x.ffill()`, which fills missing values."""
    return isinstance(node.function, Foreign) and getattr(node.function.value, "fills", False)


def is_tolerant(node: Node) -> TypeGuard[Call]:
    """Return whether the node can have a value where an argument has none, as `a | b` can."""
    return term_of(node).lacking is not None


def is_complete(node: Call) -> bool:
    """Return whether a call has a value in every row, as `isna(x)` has even where x has none."""
    complete = term_of(node).complete
    return complete(node) if callable(complete) else complete


def reads_clock(node: Node) -> bool:
    """Return whether the node itself calls a function of time, such as `lag` or `trend`."""
    return isinstance(term_of(node), TimeTerm)


def looks_back(node: Node) -> bool:
    """Return whether the node itself reads its first argument at earlier times."""
    term = term_of(node)
    return isinstance(term, TimeTerm) and term.back is not None


def looks_ahead(node: Node) -> bool:
    """Return whether the node itself reads its first argument at later times."""
    term = term_of(node)
    return isinstance(term, TimeTerm) and term.ahead is not None


def is_basis(node: Node) -> bool:
    """Return whether the node calls a built-in function that can give several columns."""
    return isinstance(term_of(node), Basis)


def is_stacked(node: Node) -> TypeGuard[Call]:
    """Return whether the node's columns are its arguments side by side, as those of `lags` are."""
    term = term_of(node)
    return isinstance(term, Basis) and term.stacks


def is_comparison(term: Term) -> bool:
    """Return whether a function sets its arguments against each other, as `<` does."""
    return isinstance(term, Arithmetic) and term.compared is not None


def row_function(node: Node) -> Callable[..., Any] | None:
    """Return the built-in function that computes a node from its arguments, row by row."""
    term = term_of(node)
    return term.on_series if isinstance(term, PandasTerm) else term.compute


def sparse_form(node: Node) -> Callable[..., tuple[Array, Array]] | None:
    """Return the function that gives only the nonzero entries of a basis, if it has one."""
    term = term_of(node)
    return term.sparse if isinstance(term, Basis) else None


# Whole trees


def children(node: Node) -> tuple[Node, ...]:
    """Return a call's arguments, with those given by keyword last. A leaf has none."""
    if not isinstance(node, Call):
        return ()
    return (*node.args, *(value for _, value in node.options)) if node.options else node.args


def walk(node: Node) -> Iterator[Node]:
    """Yield every node of a tree, each before its children."""
    yield node
    for child in children(node):
        yield from walk(child)


def with_children(node: Node, change: Callable[[Node], Node]) -> Node:
    """Return the node with `change` applied to each of its children."""
    if not isinstance(node, Call):
        return node
    options = tuple((key, change(value)) for key, value in node.options)
    return Call(node.function, tuple(map(change, node.args)), options)


def code_in(node: Node) -> list[Call]:
    """Return every call of the user's code in a tree."""
    return [part for part in walk(node) if is_foreign(part)]


def calls(node: Node, functions: Container[object]) -> bool:
    """Return whether any of the named functions is called anywhere in the tree."""
    return isinstance(node, Call) and (
        node.function in functions or any(calls(child, functions) for child in children(node))
    )


def column_names(*nodes: Node) -> list[str]:
    """Return the columns that some expressions read, in the order of their first use."""
    names = (part.name for node in nodes for part in walk(node) if isinstance(part, Column))
    return list(dict.fromkeys(names))


def learns(node: Node) -> bool:
    """Return whether an expression depends on which rows are used, levels aside.

    Such an expression, like `scale(x)`, must be learned again in each fold. A spline that was given
    its knots need not be.
    """
    if not isinstance(node, Call):
        return False
    is_fixed = term_of(node).is_fixed
    if node.function in terms.LEARNERS and not (is_fixed and is_fixed(node)):
        return True
    return any(map(learns, children(node)))


def reach(node: Node, ahead: bool = False) -> int:
    """Return how many steps back in time an expression looks, or how many ahead."""
    if not isinstance(node, Call):
        return 0
    inner = max((reach(arg, ahead) for arg in children(node)), default=0)
    term = term_of(node)
    if not isinstance(term, TimeTerm):
        return inner
    steps = term.ahead if ahead else term.back
    return inner + (steps(node) if steps else 0)


def inputs(*nodes: Node, opaque: Callable[[Call], bool] = fills) -> list[Node]:
    """Return the parts of some expressions that must not be missing for a row to be used.

    Those are the columns that they read. A call that decides for itself where it is missing, such
    as `lag(x)`, `a | b` or `opaque` code, is an input in place of its arguments. Any other code of
    the user's is one beside its arguments.
    """
    required: dict[Node, None] = {}
    for node in nodes:
        if isinstance(node, Column):
            required[node] = None
        elif isinstance(node, Call):
            term = term_of(node)
            if is_complete(node):
                continue
            foreign = isinstance(node.function, Foreign)
            decides = isinstance(term, TimeTerm) or term.lacking or (foreign and opaque(node))
            if not decides:
                required |= dict.fromkeys(inputs(*children(node), opaque=opaque))
            if decides or foreign:
                required[node] = None
    return list(required)


def describe(node: Node, inner: bool = False) -> str:
    """Write an expression roughly as it was typed. An `inner` operation gets parentheses.

    The text is for messages. A Term's `shown` is its pattern: "{0}" hides a call that the package
    added, a lone symbol joins the arguments, and none gives name(arguments).
    """
    if isinstance(node, Column):
        return node.name
    if isinstance(node, Const):
        return repr(constant_value(node))
    shown = term_of(node).shown
    if shown == "{0}":
        return describe(node.args[0], inner)
    if len(shown) == 1:
        return shown.join(describe(arg, True) for arg in node.args)
    if not shown:
        function = node.function
        name = function if isinstance(function, str) else function.name or "expression"
        return f"{name}({', '.join(map(describe, node.args))})"
    is_operator = not shown.endswith(")") and " " in shown
    written = node.args[: shown.count("{")]  # later ones may be long lists of levels or knots
    text = shown.format(*(describe(arg, not shown[0].isalpha()) for arg in written))
    return f"({text})" if is_operator and inner else text
