"""The user's functions that are marked with formulaic's `@stateful_transform`.

Such a function fills a dict on its first call and reads it on later ones. Here the first call is
on the rows in use, and the dict becomes a constant of the fit.

A node is an expression tree of columns, constants and calls, and `Foreign` wraps the user's
function in one. To learn a call is to replace it by one that holds constants from the fitted rows.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from lsqformula import limits
from lsqformula.data.dtypes import SCAN_ROWS
from lsqformula.errors import FormulaError, LsqError, check_limit
from lsqformula.formula.calling import widened
from lsqformula.formula.evaluate import Batch
from lsqformula.formula.expression import Call, Const, Foreign, Node, constant, inputs
from lsqformula.formula.statistics import Statistics
from lsqformula.formula.terms import Term, register


def unlearned(node: Call) -> Call:
    """Wrap a call of a stateful function in one that is learned.

    The result is stateful(first argument, (function, keywords), other arguments...).
    """
    assert isinstance(node.function, Foreign)
    keys = tuple(key for key, _ in node.options)
    held = Const(Foreign(node.function.name, (node.function, keys), (node.function, keys)))
    return Call("stateful", (node.args[0], held, *node.args[1:], *(v for _, v in node.options)))


def _learn(x: Statistics, function_and_keys: tuple[Foreign, tuple[str, ...]], *others: Any) -> Node:
    """Call the function once on whole columns, and return a call with the state it filled.

    `x` and any other columns arrive as `Statistics`, and constants as their values. The rows that
    have all of them are gathered into memory, since the function cannot learn from parts.
    """
    function, keys = function_and_keys
    args = (x, *others)
    nodes = [arg.node if isinstance(arg, Statistics) else constant(arg) for arg in args]
    count = len(args) - len(keys)  # of the positional arguments
    scan = x.scan.requiring(inputs(*nodes))
    lazy = scan.lazy
    columns = [node for node in nodes if not isinstance(node, Const)]

    def task(blocks: Iterator[Batch]) -> list[list[Any]]:
        return [[b.table.series(node).iloc[b.positions()] for node in columns] for b in blocks]

    def merge(a: list[list[Any]], b: list[list[Any]]) -> list[list[Any]]:
        rows = sum(len(block[0]) for block in a + b) if lazy else 0
        what = "Its state is learned from at least {} rows at once"
        check_limit(rows, limits.STREAMED_DISTINCT, what, "Compute it as a column first.")
        return a + b

    blocks = zip(*scan.reduce(task, merge, SCAN_ROWS))
    whole = (widened(pd.concat(parts, ignore_index=True)) for parts in blocks)
    values = [next(whole) if isinstance(arg, Statistics) else arg for arg in args]
    state: dict[Any, Any] = {}
    try:
        with np.errstate(all="ignore"):
            function.value(*values[:count], **dict(zip(keys, values[count:])), _state=state)
    except LsqError:
        raise
    except Exception as error:
        raise FormulaError(f"{function.name} raised {type(error).__name__}: {error}") from error
    options = (*zip(keys, nodes[count:]), ("_state", constant(state)))
    return Call(Foreign(function.name, function.value), tuple(nodes[:count]), options)


register(Term("stateful", typed={}, shown="{0}", learn=_learn, reads=limits.TERMS))
