"""Parameters in expression trees, and the trees of the derivatives with respect to them.

A parameter is the leaf `parameter(name, value)`. A derivative is exact wherever calculus has a
rule, and a central difference across any other call, such as one of the caller's own functions.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from lsqformula.formula.expression import (
    NONE,
    ONE,
    ZERO,
    Call,
    Const,
    Node,
    call,
    folded,
    walk,
    with_children,
)
from lsqformula.formula.terms import Term, register

register(Term("levelled", shown="{0}", compute=lambda slope: np.where(np.isnan(slope), 0.0, slope)))


def parameter_name(node: Node) -> str | None:
    """The name of a leaf that is a parameter."""
    if isinstance(node, Call) and node.function == "parameter" and isinstance(node.args[0], Const):
        return str(node.args[0].value)
    return None


def parameters(node: Node) -> list[str]:
    """The parameters in a tree, in the order of their first use."""
    return list(dict.fromkeys(filter(None, map(parameter_name, walk(node)))))


def at(node: Node, values: Mapping[str, float]) -> Node:
    """The tree with other values for its parameters."""
    if name := parameter_name(node):
        return call("parameter", name, float(values[name]))
    return folded(with_children(node, lambda child: at(child, values)))


def _times(a: Any, b: Any) -> Node:
    return b if a == ONE else a if b == ONE else call("multiply", a, b)


def _over(a: Any, b: Any) -> Node:
    return call("divide", a, b)


def _minus(a: Any, b: Any) -> Node:
    return call("subtract", a, b)


def _squared(u: Node) -> Node:
    return call("square", u)


def _power_slope(base: Node, exponent: Node) -> Node:
    if exponent == Const(2):
        return _times(2.0, base)
    return _times(exponent, call("power", base, _minus(exponent, 1.0)))


def _inside(u: Node, lower: Node = NONE, upper: Node = NONE) -> tuple[Node, ...]:
    """The partial derivatives of `clip`."""
    below = ZERO if lower == NONE else call("less", u, lower)
    above = ZERO if upper == NONE else call("greater", u, upper)
    return _minus(_minus(1.0, below), above), below, above


def _either(test: Node) -> tuple[Node, Node]:
    return test, _minus(1.0, test)


# From a call f and its arguments, the partial derivative with respect to each argument.
_PARTIALS: dict[Any, Callable[..., tuple[Any, ...]]] = {
    "add": lambda f, a, b: (ONE, ONE),
    "subtract": lambda f, a, b: (ONE, Const(-1.0)),
    "multiply": lambda f, a, b: (b, a),
    "divide": lambda f, a, b: (_over(1.0, b), _over(call("negative", f), b)),
    "power": lambda f, a, b: (_power_slope(a, b), _times(f, call("log", a))),
    "negative": lambda f, u: (Const(-1.0),),
    "positive": lambda f, u: (ONE,),
    "square": lambda f, u: (_times(2.0, u),),
    "sqrt": lambda f, u: (_over(0.5, f),),
    "exp": lambda f, u: (f,),
    "expm1": lambda f, u: (call("exp", u),),
    "exp2": lambda f, u: (_times(math.log(2), f),),
    "exp10": lambda f, u: (_times(math.log(10), f),),
    "log": lambda f, u: (_over(1.0, u),),
    "log1p": lambda f, u: (_over(1.0, call("add", 1.0, u)),),
    "log2": lambda f, u: (_over(1 / math.log(2), u),),
    "log10": lambda f, u: (_over(1 / math.log(10), u),),
    "sin": lambda f, u: (call("cos", u),),
    "cos": lambda f, u: (call("negative", call("sin", u)),),
    "tan": lambda f, u: (call("add", 1.0, _squared(f)),),
    "sinh": lambda f, u: (call("cosh", u),),
    "cosh": lambda f, u: (call("sinh", u),),
    "tanh": lambda f, u: (_over(1.0, _squared(call("cosh", u))),),
    "arcsin": lambda f, u: (_over(1.0, call("cos", f)),),
    "arccos": lambda f, u: (_over(-1.0, call("sin", f)),),
    "arctan": lambda f, u: (_over(1.0, call("add", 1.0, _squared(u))),),
    "plogis": lambda f, u: (_times(f, call("plogis", call("negative", u))),),
    "qlogis": lambda f, u: (_over(1.0, _times(u, _minus(1.0, u))),),
    "pnorm": lambda f, u: (call("dnorm", u),),
    "dnorm": lambda f, u: (_times(f, call("negative", u)),),
    "absolute": lambda f, u: (call("sign", u),),
    "maximum": lambda f, a, b: _either(call("greater", a, b)),
    "minimum": lambda f, a, b: _either(call("less", a, b)),
    "clip": lambda f, *args: _inside(*args),
    "hinge": lambda f, x, k: (call("greater", x, k), call("negative", call("greater", x, k))),
}
_SYNONYMS = {"true_divide": "divide", "pow": "power", "float_power": "power", "abs": "absolute"}
_SYNONYMS |= {"fabs": "absolute", "asin": "arcsin", "acos": "arccos", "atan": "arctan"}
_PARTIALS |= {synonym: _PARTIALS[name] for synonym, name in _SYNONYMS.items()}
_CORNERS = {"absolute", "abs", "fabs", "maximum", "minimum", "clip", "hinge"}
# Functions whose slope is finite wherever their value is.
_TAME = {"parameter", "add", "subtract", "multiply", "negative", "square", "exp", "sin", "cos"}
# Functions that are flat wherever they do not jump.
_STEPS = {"equal", "not_equal", "less", "less_equal", "greater", "greater_equal", "sign", "round"}
_STEPS |= {"floor", "ceil", "trunc", "rint", "floor_divide"}
_STEPS |= {"logical_and", "logical_or", "logical_xor", "logical_not"}


def derivative(node: Node, name: str, step: float) -> Node:
    """The derivative with respect to one parameter. Any differences reach `step` to each side."""
    return _limit(_derivative(node, name, step))


def _derivative(node: Node, name: str, step: float) -> Node:
    if parameter_name(node) == name:
        return ONE
    if not isinstance(node, Call) or name not in parameters(node) or node.function in _STEPS:
        return ZERO
    if node.function == "where":
        return call("where", node.args[0], *(_derivative(a, name, step) for a in node.args[1:]))
    if node.function not in _PARTIALS:
        return _over(_minus(_nudged(node, name, step), _nudged(node, name, -step)), 2 * step)
    inner = (_derivative(arg, name, step) for arg in node.args)
    pairs = zip(_PARTIALS[node.function](node, *node.args), inner)
    terms = [_times(outer, slope) for outer, slope in pairs if slope != ZERO]
    return terms[0] if len(terms) == 1 else _total([_limit(term) for term in terms])


def combination(weights: Sequence[float], nodes: Iterable[Node]) -> Node:
    """The weighted sum of some expressions."""
    return _total([folded(call("multiply", *pair)) for pair in zip(weights, nodes)])


def _total(terms: Sequence[Node]) -> Node:
    """A sum, as a balanced tree so that many terms nest only a little."""
    if len(terms) < 2:
        return terms[0] if terms else ZERO
    return call("add", _total(terms[: len(terms) // 2]), _total(terms[len(terms) // 2 :]))


def _limit(term: Node) -> Node:
    """A product of slopes, with 0 for 0·∞.

    That arises where a curve is finite but has levelled off, as `x^b` has at x = 0, or a logistic
    curve where its exponential overflows.
    """
    parts = (part for part in walk(term) if isinstance(part, Call))
    return term if all(part.function in _TAME for part in parts) else call("levelled", term)


def _nudged(node: Node, name: str, step: float) -> Node:
    if parameter_name(node) == name:
        return call("add", node, step)
    return with_children(node, lambda child: _nudged(child, name, step))


def _within(node: Node, chosen: Callable[[Any], bool]) -> set[str]:
    """The parameters inside the calls of some functions."""
    found = (part for part in walk(node) if isinstance(part, Call) and not parameter_name(part))
    return {name for part in found if chosen(part.function) for name in parameters(part)}


def differenced(node: Node) -> set[str]:
    """The parameters whose derivative is not exact."""
    return _within(node, lambda f: f not in _PARTIALS and f not in _STEPS and f != "where")


def kinked(node: Node) -> set[str]:
    """The parameters along which the expression may have corners."""
    return _within(node, lambda f: f in _CORNERS or f in _STEPS) | differenced(node)
