"""What a row must have for an expression to be known.

That is every column that the expression reads, unless it asks about missing values, as
`ifelse(is.na(x), 0, x)` does. Such an expression is an input itself, known wherever its answer
does not rest on a missing value.
"""

from collections.abc import Callable
from typing import TypeGuard

from lsqformula.formula.expression import Call, Column, Foreign, Node, calls, children, is_foreign
from lsqformula.formula.functions import REDUCTIONS, TEMPORAL

_ASKING = frozenset({"isna", "notna"})
FILLS, CHOICES = ("fillna", "labels.fillna"), ("where", "labels.where")


def fills(node: Call) -> bool:
    """Whether the node is code such as `x.ffill()`, which is there to fill missing values."""
    return isinstance(node.function, Foreign) and getattr(node.function.value, "fills", False)


def inputs(*nodes: Node, opaque: Callable[[Call], bool] = fills) -> list[Node]:
    """Columns, values from other rows, and expressions that tolerate missing values.

    Of `opaque` code only the result counts, not its arguments.
    """
    found: dict[Node, None] = {}
    for node in nodes:
        if isinstance(node, Column) or (isinstance(node, Call) and node.function in TEMPORAL):
            found[node] = None
        elif is_tolerant(node):
            if node.function not in FILLS or inputs(node.args[1]):
                found[node] = None
        elif isinstance(node, Call) and node.function not in _ASKING | REDUCTIONS:
            if not (is_foreign(node) and opaque(node)):
                found |= dict.fromkeys(inputs(*children(node), opaque=opaque))
            if is_foreign(node):
                found[node] = None
    return list(found)


def is_tolerant(node: Node) -> TypeGuard[Call]:
    if not isinstance(node, Call):
        return False
    if node.function in CHOICES:
        return calls(node.args[0], _ASKING)
    joins = node.function in ("logical_and", "logical_or")
    return node.function in FILLS or (joins and calls(node, _ASKING))
