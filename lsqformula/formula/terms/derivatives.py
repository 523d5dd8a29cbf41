"""Symbolic differentiation of expression trees, for nonlinear fits and marginal effects.

A parameter is the leaf `parameter(name, value)`. A derivative is exact wherever `_PARTIALS` has a
rule, and a central difference across any other call, such as one of the caller's own functions.

A node is a tree of columns, constants and calls. A derivative is another such tree, so it is
evaluated, and saved, as any term is.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from lsqformula.formula import expression
from lsqformula.formula.expression import NONE, ONE, ZERO, Call, Const, Node, call
from lsqformula.formula.terms import Term, register

# A derivative with 0 in place of NaN; see `_zero_for_nan`. Saved models hold this name.
register(Term("levelled", shown="{0}", compute=lambda d: np.where(np.isnan(d), 0.0, d)))


def parameter_name(node: Node) -> str | None:
    """Return the name of a leaf that is a parameter, or None for any other node."""
    if isinstance(node, Call) and node.function == "parameter" and isinstance(node.args[0], Const):
        return str(node.args[0].value)
    return None


def parameters(node: Node) -> list[str]:
    """List the parameters in a tree, in the order of their first use."""
    return list(dict.fromkeys(filter(None, map(parameter_name, expression.walk(node)))))


def at(node: Node, values: Mapping[str, float]) -> Node:
    """Return the tree with other values for its parameters."""
    name = parameter_name(node)
    if name:
        return call("parameter", name, float(values[name]))
    return expression.folded(expression.with_children(node, lambda child: at(child, values)))


def _times(a: Node | float, b: Node | float) -> Node:
    """Return the node for a·b, leaving out a factor of 1."""
    product = call("multiply", a, b)
    left, right = product.args
    return right if left == ONE else left if right == ONE else product


def _over(a: Node | float, b: Node | float) -> Node:
    """Return the node for a / b."""
    return call("divide", a, b)


def _minus(a: Node | float, b: Node | float) -> Node:
    """Return the node for a − b."""
    return call("subtract", a, b)


def _power_rule(base: Node, exponent: Node) -> Node:
    """Return the derivative of uᵏ with respect to u, which is k·uᵏ⁻¹."""
    if exponent == Const(2):
        return _times(2.0, base)
    return _times(exponent, call("power", base, _minus(exponent, 1.0)))


def _clip_partials(u: Node, lower: Node = NONE, upper: Node = NONE) -> tuple[Node, ...]:
    """Return the partial derivatives of `clip`: 1 for the argument that it gives, else 0."""
    below = ZERO if lower == NONE else call("less", u, lower)
    above = ZERO if upper == NONE else call("greater", u, upper)
    return _minus(_minus(1.0, below), above), below, above


def _either(test: Node) -> tuple[Node, Node]:
    """Return the partial derivatives of a choice that takes its first argument if `test` is 1."""
    return test, _minus(1.0, test)


# From a call f and its arguments, the partial derivative with respect to each argument.
_PARTIALS: dict[object, Callable[..., tuple[Node, ...]]] = {
    "add": lambda f, a, b: (ONE, ONE),
    "subtract": lambda f, a, b: (ONE, Const(-1.0)),
    "multiply": lambda f, a, b: (b, a),
    "divide": lambda f, a, b: (_over(1.0, b), _over(call("negative", f), b)),
    "power": lambda f, a, b: (_power_rule(a, b), _times(f, call("log", a))),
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
    "tan": lambda f, u: (call("add", 1.0, call("square", f)),),
    "sinh": lambda f, u: (call("cosh", u),),
    "cosh": lambda f, u: (call("sinh", u),),
    "tanh": lambda f, u: (_over(1.0, call("square", call("cosh", u))),),
    "arcsin": lambda f, u: (_over(1.0, call("cos", f)),),
    "arccos": lambda f, u: (_over(-1.0, call("sin", f)),),
    "arctan": lambda f, u: (_over(1.0, call("add", 1.0, call("square", u))),),
    "plogis": lambda f, u: (_times(f, call("plogis", call("negative", u))),),
    "qlogis": lambda f, u: (_over(1.0, _times(u, _minus(1.0, u))),),
    "pnorm": lambda f, u: (call("dnorm", u),),
    "dnorm": lambda f, u: (_times(f, call("negative", u)),),
    "absolute": lambda f, u: (call("sign", u),),
    "maximum": lambda f, a, b: _either(call("greater", a, b)),
    "minimum": lambda f, a, b: _either(call("less", a, b)),
    "clip": lambda f, *args: _clip_partials(*args),
    "hinge": lambda f, x, k: (call("greater", x, k), call("negative", call("greater", x, k))),
}
_SYNONYMS = {"true_divide": "divide", "pow": "power", "float_power": "power", "abs": "absolute"}
_SYNONYMS |= {"fabs": "absolute", "asin": "arcsin", "acos": "arccos", "atan": "arctan"}
_PARTIALS |= {synonym: _PARTIALS[name] for synonym, name in _SYNONYMS.items()}
# Functions that are continuous, but whose derivative jumps.
_CORNERS = {"absolute", "abs", "fabs", "maximum", "minimum", "clip", "hinge"}
# Functions whose derivative is finite wherever their value is.
_ALWAYS_FINITE = {"parameter", "add", "subtract", "multiply", "negative", "square"}
_ALWAYS_FINITE |= {"exp", "sin", "cos"}
# Functions that are flat wherever they do not jump.
_STEPS = {"equal", "not_equal", "less", "less_equal", "greater", "greater_equal", "sign", "round"}
_STEPS |= {"floor", "ceil", "trunc", "rint", "floor_divide"}
_STEPS |= {"logical_and", "logical_or", "logical_xor", "logical_not"}


def derivative(node: Node, name: str, step: float) -> Node:
    """Differentiate with respect to one parameter. Any differences reach `step` to each side."""
    return _zero_for_nan(_derivative(node, name, step))


def _derivative(node: Node, name: str, step: float) -> Node:
    """Return the node for a tree's derivative in the parameter `name`, by the chain rule.

    A call without a rule gets the central difference (f(p + step) − f(p − step)) / (2·step).
    """
    if parameter_name(node) == name:
        return ONE
    if not isinstance(node, Call) or name not in parameters(node) or node.function in _STEPS:
        return ZERO
    if node.function == "where":
        return call("where", node.args[0], *(_derivative(a, name, step) for a in node.args[1:]))
    if node.function not in _PARTIALS:
        return _over(_minus(_shifted(node, name, step), _shifted(node, name, -step)), 2 * step)
    of_args = (_derivative(arg, name, step) for arg in node.args)
    pairs = zip(_PARTIALS[node.function](node, *node.args), of_args)
    terms = [_times(outer, inner) for outer, inner in pairs if inner != ZERO]  # the chain rule
    return terms[0] if len(terms) == 1 else _total([_zero_for_nan(term) for term in terms])


def combination(weights: Sequence[float], nodes: Iterable[Node]) -> Node:
    """Return the weighted sum of some expressions."""
    return _total([expression.folded(call("multiply", *pair)) for pair in zip(weights, nodes)])


def _total(terms: Sequence[Node]) -> Node:
    """Add expressions as a balanced tree, so that many terms nest only a little."""
    if len(terms) < 2:
        return terms[0] if terms else ZERO
    return call("add", _total(terms[: len(terms) // 2]), _total(terms[len(terms) // 2 :]))


def _zero_for_nan(term: Node) -> Node:
    """Make a product of derivatives give 0 where it would give 0·∞.

    That arises where a curve is finite but has levelled off, as `x^b` has at x = 0, or a logistic
    curve where its exponential overflows.
    """
    parts = (part for part in expression.walk(term) if isinstance(part, Call))
    is_finite = all(part.function in _ALWAYS_FINITE for part in parts)
    return term if is_finite else call("levelled", term)


def _shifted(node: Node, name: str, step: float) -> Node:
    """Return the tree with `step` added to one parameter."""
    if parameter_name(node) == name:
        return call("add", node, step)
    return expression.with_children(node, lambda child: _shifted(child, name, step))


def _within(node: Node, chosen: Callable[[object], bool]) -> set[str]:
    """Return the parameters inside the calls of the `chosen` functions."""
    calls = (part for part in expression.walk(node) if isinstance(part, Call))
    matching = (part for part in calls if chosen(part.function) and not parameter_name(part))
    return {name for part in matching for name in parameters(part)}


def differenced(node: Node) -> set[str]:
    """Return the parameters whose derivative is a finite difference, and so not exact."""
    return _within(node, lambda f: f not in _PARTIALS and f not in _STEPS and f != "where")


def kinked(node: Node) -> set[str]:
    """Return the parameters along which the expression may have corners."""
    return _within(node, lambda f: f in _CORNERS or f in _STEPS) | differenced(node)
