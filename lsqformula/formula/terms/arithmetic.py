"""Functions of numbers: the operators, NumPy's ufuncs, R's names for them, and `hinge`.

A node is an expression tree of columns, constants and calls, and a `Term` describes one function.
To bind a call is to turn what the user typed into a node, given a `Preview` of the data's types.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import numpy as np
import pandas as pd

from lsqformula.data.dtypes import Array, Kind
from lsqformula.formula import expression
from lsqformula.formula.evaluate import Table
from lsqformula.formula.expression import NONE, ZERO, Call, Const, Node, call, numeric
from lsqformula.formula.preview import Preview
from lsqformula.formula.terms import Arithmetic, Basis, Term, dates, labels, register

_SYMBOLS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "power": "**"}
_SYMBOLS |= {"floor_divide": "//", "remainder": "%"}
# R's names for ufuncs, which are typed without `np.`. The bare ones are the same as NumPy's.
_BARE = {"log2", "log10", "log1p", "exp", "exp2", "expm1", "sqrt", "abs", "sign", "floor", "trunc"}
_BARE |= {"sin", "cos", "tan", "sinh", "cosh", "tanh"}
_R_NAMES = {f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")}
_R_NAMES |= {"arctan2": "atan2", "ceil": "ceiling"} | {name: name for name in _BARE}
# Those that give whole numbers from whole numbers.
_INTEGRAL = {"add", "subtract", "multiply", "floor_divide", "remainder", "mod", "negative"}
_INTEGRAL |= {"absolute", "abs", "minimum", "maximum", "sign", "power"}
_ROUNDINGS = ("trunc", "floor", "ceil", "rint")
_DIVISIONS = ("divide", "floor_divide", "remainder", "mod")
_ON_TIMES = ("add", "subtract", "remainder", "divide", "floor_divide")  # exact for dates and spans
_DOMAINS: dict[str, Literal["all", "some"]] = {
    **dict.fromkeys(("add", "subtract", "multiply", "negative"), "all"),
    **dict.fromkeys(("log", "log2", "log10", "log1p", "sqrt", "divide"), "some"),
}
# terms/logic.py has these, since they must keep track of missing values.
_TESTS = {*labels.COMPARISONS, "logical_and", "logical_or", "logical_xor", "logical_not", "isnan"}


def all_whole(table: Table, node: Call) -> bool:
    """Return whether all arguments are whole: the `Term.whole` of `+`, `clip` and the like."""
    return all(map(table.is_whole, node.args))


def has_offset(node: Node) -> bool:
    """Return whether an expression calls `offset`."""
    return expression.calls(node, ("offset",))


def operation(name: str, data: Preview, a: Node, b: Node) -> Node:
    """Bind a ufunc of two arguments, which may be numbers, dates, spans, text or vectors.

    `+` of text joins it, and arithmetic on a constant vector is done at once. Dates and spans are
    computed in microseconds, so that they stay exact.
    """
    if name == "add" and (expression.is_text(a) or expression.is_text(b)):
        return expression.folded(Call(expression.Foreign(None, labels.concatenate), (a, b)))
    both_constant = isinstance(a, Const) and isinstance(b, Const)
    if any(map(_is_vector, (a, b))) and any(map(expression.is_number, (a, b))):  # as in 0:4 / 4
        sides = (np.array(expression.constant_value(side), float) for side in (a, b))
        return Const(expression.frozen(getattr(np, name)(*sides)))
    timed = dates.operation(name, data, a, b) if name in _ON_TIMES or both_constant else None
    return timed or numeric(name, a, b)


def _is_vector(node: Node) -> bool:
    """Return whether a node is R's c() or a range. Python's lists give `+` another meaning."""
    return isinstance(node, Const) and (
        type(node.value) is tuple or type(expression.constant_value(node)) is range
    )


def _kind_of_multiple(table: Table, node: Call) -> Kind:
    """Return "span" for a span that is scaled, and otherwise "number"."""
    scaled = node.args[:1] if node.function == "divide" else node.args
    return "span" if any(table.kind(arg) == "span" for arg in scaled) else "number"


def _dividing(ufunc: np.ufunc, a: Array, b: Array) -> Any:
    """Divide arrays of Python's integers, giving NaN where a zero would make them raise."""
    return ufunc(a, np.where(b == 0, np.nan, b))


def keeping_integers(rounding: Callable[..., Any]) -> Callable[..., Any]:
    """Return the `exact` form of a function that rounds: integers never pass through floats.

    float64 cannot hold integers past 2⁵³, so those are computed as arrays of Python's integers.
    """

    def round_one(x: Any, *digits: Any) -> Any:
        if isinstance(x, int):
            return round(x, *map(int, digits))
        rounded = float(rounding(np.float64(x), *digits))
        return int(rounded) if rounded.is_integer() else rounded

    return lambda *args: np.asarray(np.frompyfunc(round_one, len(args), 1)(*args), object)


def _exact_form(name: str, ufunc: np.ufunc) -> Callable[..., Any] | None:
    """Return what a ufunc does to Python's integers, if that can be done without rounding."""
    if name in _DIVISIONS:
        return partial(_dividing, ufunc)
    if name in _ROUNDINGS:
        return keeping_integers(ufunc)
    # An exact power could have any number of digits, and a sign is never rounded.
    return ufunc if name in _INTEGRAL - {"power", "sign"} else None


def _ufunc(name: str, ufunc: np.ufunc) -> Term:
    """Return the Term of one of NumPy's ufuncs, which is typed as np.name and perhaps R's name."""

    def unary(_: Preview, x: Node, /) -> Node:
        return numeric(name, x)

    def binary(data: Preview, a: Node, b: Node, /) -> Node:
        return operation(name, data, a, b)

    spellings = [f"np.{name}", _R_NAMES[name]] if name in _R_NAMES else [f"np.{name}"]
    kinds = dict.fromkeys(("abs", "absolute", "negative", "multiply", "divide"), _kind_of_multiple)
    kinds |= dict.fromkeys(("minimum", "maximum"), dates.kind_of_arguments)
    return Arithmetic(
        name,
        typed=dict.fromkeys(spellings, unary if ufunc.nin == 1 else binary),
        shown=f"{{0}} {_SYMBOLS[name]} {{1}}" if name in _SYMBOLS else "",
        compute=ufunc,
        domain=_DOMAINS.get(name),
        exact=_exact_form(name, ufunc),
        in_place=True,
        kind=kinds.get(name, "number"),
        whole=all_whole if name in _INTEGRAL else name == "trunc",
    )


def _log(_: Preview, x: Node, base: Node | None = None) -> Node:
    """Bind log(x), or R's log(x, base) as log(x) / log(base)."""
    log = numeric("log", x)
    return log if base is None else numeric("divide", log, numeric("log", base))


def _clip(
    _: Preview,
    x: Node,
    lower: Node = NONE,
    upper: Node = NONE,
    *,
    a_min: Node = NONE,
    a_max: Node = NONE,
) -> Node:
    """Bind clip(), with either pandas' or NumPy's names for its bounds."""
    return numeric("clip", x, a_min if lower == NONE else lower, a_max if upper == NONE else upper)


def _clipped(x: Array, lower: Any = None, upper: Any = None) -> Array:
    """Limit x to its bounds, either of which may be None."""
    return np.clip(x, lower, upper)


def _rounded(x: Array, decimals: Any) -> Array:
    """Round as NumPy does. The number of decimals may arrive as an array of one value."""
    return np.round(x, int(np.asarray(decimals).item()))


def _hinge(_: Preview, x: Node, knot: Node, *more: Node) -> Node:
    """Bind hinge(x, knots...). A knot may be a list, a date as text, or learned."""
    knots: list[Node] = []
    for node in (knot, *more):
        values: Any = expression.constant_value(node) if isinstance(node, Const) else None
        listed = isinstance(values, expression.SEQUENCES)
        count = len(knots) + (len(values) if listed else 1)
        expression.count_of(Const(count), "The number of knots")
        knots += map(Const, expression.frozen(values)) if listed else [node]
    dated = [
        Const(pd.Timestamp(expression.constant_value(k))) if expression.is_text(k) else k
        for k in knots
    ]
    return numeric("hinge", x, *dated)


def _excess(x: Array, *knots: Any, out: Array | None = None) -> Array:
    """Return max(x - knot, 0), with a column for each knot if there are several."""
    at = knots[0]
    if len(knots) > 1 or isinstance(at, tuple):  # a learned quantile may give several
        knots = tuple(k for knot in knots for k in (knot if isinstance(knot, tuple) else [knot]))
        rows = [np.atleast_1d(knot) for knot in np.broadcast_arrays(*knots)]
        at = np.stack(rows) if len(rows) > 1 else knots[0]
    excess = np.subtract(x, at, out=out)
    return excess.clip(0.0, np.inf, out=excess)


register(
    *(
        _ufunc(name, value)
        for name, value in vars(np).items()
        if isinstance(value, np.ufunc) and value.nout == 1 and value.nin <= 2
        if not value.signature and name[0] != "_" and name not in _TESTS
    ),
    Term("I", typed={"I": lambda _, x: x}),
    Term("offset", typed={"offset": lambda _, x: call("offset", x)}, outermost=True),
    # A parameter of a nonlinear fit, with its present value.
    Term("parameter", shown="{0}", compute=lambda name, value: np.float64(value)),
    # One column of a basis, as the response of an instrument's first stage.
    Term("column", shown="{0}[{1}]", compute=lambda basis, which: basis[int(which)]),
    Term("logb", typed={"log": _log, "logb": _log}),
    Term("exp10", typed={"exp10": lambda _, x: numeric("exp10", x)}, compute=lambda x: 10.0**x),
    Arithmetic(
        "clip",
        typed=dict.fromkeys(("clip", "np.clip"), _clip),
        compute=_clipped,
        exact=_clipped,
        kind=dates.kind_of_arguments,
        whole=all_whole,
    ),
    Arithmetic(
        "round",
        typed={"np.round": lambda _, x, decimals=ZERO: numeric("round", x, decimals)},
        compute=_rounded,
        exact=keeping_integers(_rounded),
    ),
    Basis(
        "hinge",
        typed={"hinge": _hinge},
        compute=_excess,
        exact=_excess,
        in_place=True,
        labels=lambda _, count: list(map(str, range(count))),
    ),
)
