"""What a response means: the level under its differences, and how to undo its transform.

Expressions are compared as sums of multiples, with every lag moved onto the columns. So
`diff(log(y))`, `log(y) - log(lag(y))` and `log(y / lag(y))` are one response.

A *part* is a summand that is itself no sum, such as log(lag(y)).
"""

import math
from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

from lsqformula.formula import expression
from lsqformula.formula.expression import Call, Column, Const, Node, call, constant_value, is_number

Sum = dict[Node, float]  # the multiple of each part; a constant is a multiple of ONE
_SIGNS = {"add": [1, 1], "subtract": [1, -1], "negative": [-1], "positive": [1]}
_LOG_SIGNS = {"multiply": [1, 1], "divide": [1, -1]}
_LOGS = ("log", "log2", "log10")
# Multiples that cancel to within this share of their size are zero.
_CANCELLED = 1e-12


def shifted(node: Node, back: int) -> Node:
    """Return an expression `back` steps earlier, with its lags and leads moved onto the columns."""
    if isinstance(node, Call) and node.function in ("lag", "lead"):
        return shifted(node.args[0], back + _steps_back(node))
    is_counter = expression.reads_clock(node) and not expression.looks_back(node)  # as trend() is
    if isinstance(node, Column) or is_counter:
        return call("lag" if back > 0 else "lead", node, abs(back)) if back else node
    return expression.with_children(node, lambda child: shifted(child, back))


def _steps_back(node: Call) -> int:
    """Return how far back a call of `lag` or `lead` reads, which is negative for a lead."""
    steps: int = constant_value(node.args[1])
    return steps if node.function == "lag" else -steps


def lags_of(node: Node, column: str) -> set[int]:
    """Return every number of steps back at which an expression reads a column."""
    if not isinstance(node, Call):
        return {0} if node == Column(column) else set()
    lags = set().union(*(lags_of(child, column) for child in expression.children(node)))
    if not (lags and expression.reads_clock(node)):
        return lags
    if node.function in ("lag", "lead"):
        return {lag + _steps_back(node) for lag in lags}
    window = range(1, constant_value(node.args[1]) + 1)  # of a moving average
    return {lag + back for lag in lags for back in window}


def combined(*parts: tuple[Sum, float]) -> Sum:
    """Return Σ factor·sum over pairs (sum, factor), without the parts that cancel."""
    total: Sum = {}
    for part, factor in parts:
        for node, multiple in part.items():
            total[node] = total.get(node, 0.0) + multiple * factor
            if abs(total[node]) <= _CANCELLED * abs(multiple * factor):
                del total[node]
    return total


def as_sum(node: Node, back: int = 0) -> Sum:
    """Expand an expression, `back` steps earlier, into multiples of parts that are no sums."""
    if is_number(node):
        return {expression.ONE: float(constant_value(node))} if constant_value(node) else {}
    if not isinstance(node, Call):
        return {shifted(node, back): 1.0}
    if node.function in ("lag", "lead"):
        return as_sum(node.args[0], back + _steps_back(node))
    if node.function == "moving_average":
        length = constant_value(node.args[1])
        return combined(*((as_sum(node.args[0], back + k + 1), 1 / length) for k in range(length)))
    summands = _summands(node)
    if summands is None:
        return {shifted(node, back): 1.0}
    return combined(*((as_sum(summand, back), factor) for summand, factor in summands))


def _summands(node: Call) -> list[tuple[Node, float]] | None:
    """Return the expressions and factors of which a call is a linear combination, if it is one."""
    function = node.function
    args = node.args
    if function in _SIGNS:
        return list(zip(args, _SIGNS[str(function)]))
    if function in _LOGS and isinstance(args[0], Call):  # log(a·b) is log(a) + log(b)
        sides = args[0].args
        if args[0].function in _LOG_SIGNS and not any(map(is_number, sides)):
            logs = [call(str(function), side) for side in sides]
            return list(zip(logs, _LOG_SIGNS[str(args[0].function)]))
    if function == "multiply" and is_number(args[0]):
        args = args[::-1]
    if function in ("multiply", "divide") and is_number(args[1]) and constant_value(args[1]):
        number = constant_value(args[1])
        return [(args[0], number if function == "multiply" else 1 / number)]
    return None


def as_node(parts: Sum) -> Node:
    """Return the expression for a sum. This is the inverse of `as_sum`."""

    def scaled(part: Node, multiple: float) -> Node:
        if part == expression.ONE:
            return Const(multiple)
        return part if multiple == 1 else call("multiply", multiple, part)

    nodes = [scaled(part, multiple) for part, multiple in parts.items()]
    return reduce(lambda a, b: call("add", a, b), nodes) if nodes else Const(0.0)


class Level(NamedTuple):
    """The series that a response is a difference of, or else the response itself.

    level = response + Σ earlier[k] · lag(level, k)
    """

    node: Node
    earlier: dict[int, float]
    column: str  # the first column that the response reads


def level_of(response: Node) -> Level:
    """Find the level of a response whose spans of time have been turned into steps.

    The candidate is the sum of the response's unlagged parts. The response is a difference of it
    if the rest is −Σ wₖ·lag(candidate, k), for whole numbers wₖ that sum to one.
    """
    column = next(iter(expression.column_names(response)), "")
    undifferenced = Level(response, {}, column)
    parts = as_sum(response)
    lags = {part: _nearest_lag(part) for part in parts}
    present = {part: multiple for part, multiple in parts.items() if not lags[part]}
    pivot = next((part for part in present if column in expression.column_names(part)), None)
    if pivot is None:
        return undifferenced
    level = as_node(present)
    earlier = {
        lag: -parts[part] / present[pivot]
        for part, lag in lags.items()
        if lag > 0 and part == shifted(pivot, lag)
    }
    are_whole = all(math.isclose(weight, round(weight)) for weight in earlier.values())
    if not (are_whole and round(sum(earlier.values())) == 1):
        return undifferenced
    lagged = ((as_sum(level, lag), weight) for lag, weight in earlier.items())
    remainder = combined((parts, 1), (present, -1), *lagged)
    return undifferenced if remainder else Level(level, earlier, column)


def scale_of(response: Node) -> Node:
    """Return the expression whose errors equal a response's: y, for y and for `diff(y, 12)`."""
    parts = (part for part in expression.walk(response) if isinstance(part, Call))
    if any(
        expression.reads_clock(part) and any(map(expression.is_text, part.args)) for part in parts
    ):
        return response  # whose spans only a calendar can turn into steps
    return level_of(response).node


def _nearest_lag(node: Node) -> int:
    """Return the fewest steps back at which an expression reads any column."""
    names = expression.column_names(node)
    return min((lag for name in names for lag in lags_of(node, name)), default=0)


def _at_least_zero(value: Node) -> Node:
    """Clip a predicted root at zero, since no value has a negative one."""
    return call("maximum", value, 0.0)


# How to solve f(a) = value for a, and f(a, b) = value for a and for b.
_INVERSES: dict[object, tuple[Callable[..., Node], ...]] = {
    "log": (lambda v: call("exp", v),),
    "log1p": (lambda v: call("expm1", v),),
    "log2": (lambda v: call("exp2", v),),
    "log10": (lambda v: call("exp10", v),),
    "arcsinh": (lambda v: call("sinh", v),),
    "cbrt": (lambda v: call("power", v, 3),),
    "sqrt": (lambda v: call("square", _at_least_zero(v)),),
    "positive": (lambda v: v,),
    "negative": (lambda v: call("negative", v),),
    "add": (lambda v, b: call("subtract", v, b),) * 2,
    "subtract": (lambda v, b: call("add", v, b), lambda v, a: call("subtract", a, v)),
    "multiply": (lambda v, b: call("divide", v, b),) * 2,
    "divide": (lambda v, b: call("multiply", v, b), lambda v, a: call("divide", a, v)),
}


def solve_for(node: Node, unknown: Node, value: Node) -> Node | None:
    """Solve `node = value` for `unknown`, by inverting one call after another from the outside.

    Return None if the unknown occurs twice, or if a call has no unique inverse.
    """
    if node == unknown:
        return value
    if not isinstance(node, Call):
        return None
    sides = [i for i, arg in enumerate(node.args) if _reads_unlagged(arg, unknown)]
    if len(sides) != 1:
        return None
    (side,) = sides
    others = node.args[:side] + node.args[side + 1 :]
    has_exponent = node.function == "power" and side == 0 and is_number(others[0])
    if has_exponent and constant_value(others[0]) % 1:
        inverse: Node = call("power", _at_least_zero(value), 1 / constant_value(others[0]))
    elif node.function in _INVERSES:
        inverse = _INVERSES[node.function][side](value, *others)
    else:
        return None
    return solve_for(node.args[side], unknown, inverse)


def _reads_unlagged(node: Node, part: Node) -> bool:
    """Return whether an expression reads a part in the same step, and not through a lag."""
    if node == part:
        return True
    inner = () if expression.reads_clock(node) else expression.children(node)
    return any(_reads_unlagged(child, part) for child in inner)
