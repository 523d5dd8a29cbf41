"""What a response means: the level under its differences, and how to undo its transform.

Expressions are compared as sums of multiples, with every lag moved onto the columns. So
`diff(log(y))`, `log(y) - log(lag(y))` and `log(y / lag(y))` are one response.
"""

import math
from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

from lsqformula.formula.expression import (
    ONE,
    Call,
    Column,
    Const,
    Node,
    call,
    children,
    column_names,
    is_number,
    plain,
    term_of,
    with_children,
)

Sum = dict[Node, float]  # the multiple of each part; a constant is a multiple of ONE
_LOGS = ("log", "log2", "log10")
# Multiples that cancel to within this share of their size are zero.
_CANCELLED = 1e-12


def shifted(node: Node, back: int) -> Node:
    """An expression so many steps earlier, with its lags and leads moved onto the columns."""
    if isinstance(node, Call) and node.function in ("lag", "lead"):
        steps = plain(node.args[1])
        return shifted(node.args[0], back + (steps if node.function == "lag" else -steps))
    if isinstance(node, Column) or (term_of(node).on_clock and not term_of(node).back):
        return call("lag" if back > 0 else "lead", node, abs(back)) if back else node
    return with_children(node, lambda child: shifted(child, back))


def lags_of(node: Node, column: str) -> set[int]:
    """How many steps back an expression reads a column. A lead is negative."""
    if not isinstance(node, Call):
        return {0} if node == Column(column) else set()
    found = set().union(*(lags_of(child, column) for child in children(node)))
    if not (found and term_of(node).on_clock):
        return found
    steps = plain(node.args[1])
    moves = {"lag": [steps], "lead": [-steps]}.get(str(node.function), range(1, steps + 1))
    return {lag + move for lag in found for move in moves}


def combined(*parts: tuple[Sum, float]) -> Sum:
    """The sum of some multiples of sums."""
    total: Sum = {}
    for part, factor in parts:
        for node, multiple in part.items():
            total[node] = total.get(node, 0.0) + multiple * factor
            if abs(total[node]) <= _CANCELLED * abs(multiple * factor):
                del total[node]
    return total


def as_sum(node: Node, back: int = 0) -> Sum:
    """An expression so many steps earlier, as a sum of parts that are no sums themselves."""
    if is_number(node):
        return {ONE: float(plain(node))} if plain(node) else {}
    function, args = (node.function, node.args) if isinstance(node, Call) else (None, ())
    if function in ("lag", "lead"):
        return as_sum(args[0], back + plain(args[1]) * (1 if function == "lag" else -1))
    if function == "moving_average":
        length = plain(args[1])
        return combined(*((as_sum(args[0], back + k + 1), 1 / length) for k in range(length)))
    if function in _LOGS and isinstance(inner := args[0], Call) and _is_product(inner):
        sides = (call(str(function), side) for side in inner.args)
        return as_sum(call("add" if inner.function == "multiply" else "subtract", *sides), back)
    factors = {"add": [1, 1], "subtract": [1, -1], "negative": [-1], "positive": [1]}.get(
        str(function)
    )
    if function == "multiply" and is_number(args[0]):
        args = args[::-1]
    if function in ("multiply", "divide") and is_number(args[1]) and plain(args[1]):
        factors = [plain(args[1]) if function == "multiply" else 1 / plain(args[1])]
    if factors is None:
        return {shifted(node, back): 1.0}
    return combined(*((as_sum(arg, back), factor) for arg, factor in zip(args, factors)))


def _is_product(node: Call) -> bool:
    return node.function in ("multiply", "divide") and not any(map(is_number, node.args))


def as_node(parts: Sum) -> Node:
    nodes = [
        Const(multiple)
        if node == ONE
        else node
        if multiple == 1
        else call("multiply", multiple, node)
        for node, multiple in parts.items()
    ]
    return reduce(lambda a, b: call("add", a, b), nodes) if nodes else Const(0.0)


class Level(NamedTuple):
    """The series that a response is a difference of, or else the response itself.

    level = response + Σ earlier[k] · lag(level, k)
    """

    node: Node
    earlier: dict[int, float]
    column: str  # the first column that the response reads


def level_of(response: Node) -> Level:
    """Spans in the response must have been turned into steps."""
    column, parts = next(iter(column_names(response)), ""), as_sum(response)

    def nearest(part: Node) -> int:
        return min((k for name in column_names(part) for k in lags_of(part, name)), default=0)

    now = {part: multiple for part, multiple in parts.items() if not nearest(part)}
    level = as_node(now)
    if pivot := next((part for part in now if column in column_names(part)), None):
        earlier = {
            k: -multiple / now[pivot]
            for part, multiple in parts.items()
            if (k := nearest(part)) > 0 and part == shifted(pivot, k)
        }
        lagged = ((as_sum(level, k), weight) for k, weight in earlier.items())
        whole = all(math.isclose(weight, round(weight)) for weight in earlier.values())
        if (
            whole
            and round(sum(earlier.values())) == 1
            and not combined((parts, 1), (now, -1), *lagged)
        ):
            return Level(level, earlier, column)
    return Level(response, {}, column)


def _unsigned(value: Node) -> Node:
    return call("maximum", value, 0.0)


# How to solve f(a) = value for a, and f(a, b) = value for a and for b.
_INVERSES: dict[object, tuple[Callable[..., Node], ...]] = {
    "log": (lambda v: call("exp", v),),
    "log1p": (lambda v: call("expm1", v),),
    "log2": (lambda v: call("exp2", v),),
    "log10": (lambda v: call("exp10", v),),
    "arcsinh": (lambda v: call("sinh", v),),
    "cbrt": (lambda v: call("power", v, 3),),
    "sqrt": (lambda v: call("square", _unsigned(v)),),
    "positive": (lambda v: v,),
    "negative": (lambda v: call("negative", v),),
    "add": (lambda v, b: call("subtract", v, b),) * 2,
    "subtract": (lambda v, b: call("add", v, b), lambda v, a: call("subtract", a, v)),
    "multiply": (lambda v, b: call("divide", v, b),) * 2,
    "divide": (lambda v, b: call("multiply", v, b), lambda v, a: call("divide", a, v)),
}


def solved(node: Node, unknown: Node, value: Node) -> Node | None:
    """The expression for `unknown` that makes `node` equal to `value`, if there is just one."""
    if node == unknown:
        return value
    if not isinstance(node, Call):
        return None
    sides = [i for i, arg in enumerate(node.args) if _holds(arg, unknown)]
    if len(sides) != 1:
        return None
    side, others = sides[0], node.args[: sides[0]] + node.args[sides[0] + 1 :]
    if node.function == "power" and not side and is_number(others[0]) and plain(others[0]) % 1:
        return solved(node.args[0], unknown, call("power", _unsigned(value), 1 / plain(others[0])))
    if node.function not in _INVERSES:
        return None
    return solved(node.args[side], unknown, _INVERSES[node.function][side](value, *others))


def _holds(node: Node, part: Node) -> bool:
    """Whether an expression reads a part in the same step, and not through a lag."""
    return node == part or (
        not term_of(node).on_clock and any(_holds(c, part) for c in children(node))
    )
