"""Expression trees. They are tuples, so equal expressions share their cached values."""

import copy
import datetime
import numbers
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeGuard, Union

import numpy as np
import pandas as pd

from lsqformula import limits
from lsqformula.errors import check_limit

Node = Union["Column", "Const", "Call"]
_SCALARS = (numbers.Real, np.bool_, str, datetime.date, datetime.timedelta, type(None))
SEQUENCES = (list, tuple, range, np.ndarray, pd.Index, pd.Series)


class Column(NamedTuple):
    name: str
    tag: str = "column"  # keeps Column("a") and Const("a") unequal


class Const(NamedTuple):
    value: Any  # a scalar, nested tuples of scalars, or a Foreign


class Foreign:
    """A function or object of the caller's, equal only to itself."""

    def __init__(self, name: str | None, value: Any, identity: object = None) -> None:
        self.name, self.value = name, value
        self._identity = id(value) if identity is None else identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Foreign) and self._identity == other._identity


class Call(NamedTuple):
    """A call of a built-in function, by name, or of the caller's own."""

    function: str | Foreign
    args: tuple[Node, ...] = ()
    options: tuple[tuple[str, Node], ...] = ()


def call(function: str, *args: Any) -> Call:
    """A call whose plain arguments become constants."""
    nodes = (a if isinstance(a, Column | Const | Call) else Const(a) for a in args)
    return Call(function, tuple(nodes))


def constant(value: Any, name: str | None = None) -> Const:
    """A copy of the caller's value, so that changing it later changes no fit."""
    if isinstance(value, np.ndarray) and not value.ndim:
        value = value[()]
    if isinstance(value, np.datetime64 | np.timedelta64):
        return Const((pd.Timestamp if value.dtype.kind == "M" else pd.Timedelta)(value))
    if isinstance(value, _SCALARS):
        return Const(value.item() if isinstance(value, np.generic) else value)
    if isinstance(value, range):
        check_limit(len(value), limits.RANGE, "A range has {} values", "Use a shorter one.")
    if isinstance(value, (*SEQUENCES, dict, set)):
        value = copy.deepcopy(value)
    return Const(Foreign(name, value))


def is_foreign(node: Node) -> TypeGuard[Call]:
    """Whether the node calls the caller's own code."""
    return isinstance(node, Call) and isinstance(node.function, Foreign)


def plain(node: Const) -> Any:
    return node.value.value if isinstance(node.value, Foreign) else node.value


def frozen(values: Any) -> Any:
    """Sequences as nested tuples of Python scalars."""
    if isinstance(values, (*SEQUENCES, set)):
        return tuple(map(frozen, values))
    return values.item() if isinstance(values, np.generic) else values


def children(node: Node) -> tuple[Node, ...]:
    return (*node.args, *(v for _, v in node.options)) if isinstance(node, Call) else ()


def walk(node: Node) -> Iterator[Node]:
    yield node
    for child in children(node):
        yield from walk(child)


def with_children(node: Node, change: Callable[[Node], Node]) -> Node:
    if not isinstance(node, Call):
        return node
    options = tuple((key, change(value)) for key, value in node.options)
    return Call(node.function, tuple(map(change, node.args)), options)


def calls(node: Node, functions: Any) -> bool:
    """Whether any of the named functions is called anywhere in the tree."""
    return isinstance(node, Call) and (
        node.function in functions or any(calls(child, functions) for child in children(node))
    )


def column_names(*nodes: Node) -> list[str]:
    found = (part.name for node in nodes for part in walk(node) if isinstance(part, Column))
    return list(dict.fromkeys(found))


def describe(node: Node) -> str:
    """A short name for messages and for the count of missing rows."""
    if isinstance(node, Column):
        return node.name
    if isinstance(node, Const):
        return repr(plain(node))
    function = node.function
    if function in ("as_category", "in_zone", "as_span", "microseconds", "date_at", "span_of"):
        return describe(node.args[0])
    name = function if isinstance(function, str) else function.name or "expression"
    return f"{name}({', '.join(map(describe, node.args))})"
