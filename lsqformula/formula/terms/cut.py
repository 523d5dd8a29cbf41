"""R's `cut`, which turns numbers into a category of intervals.

It is learned as named_interval(interval(x, edges, right, include_lowest), names). The inner call
numbers the intervals, and is all there is with labels=FALSE.

A node is an expression tree of columns, constants and calls, and a `Term` describes one function.
To bind a call is to turn what the user typed into a node, given a `Preview` of the data's types.
To learn it is to fix its constants from the `Statistics` of a column on the fitted rows.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from lsqformula import limits
from lsqformula.data.dtypes import Array
from lsqformula.errors import DataError, FormulaError, check_limit, listing, whole_number
from lsqformula.formula import expression, recoding
from lsqformula.formula.expression import Call, Const, Node, call, constant_value, frozen
from lsqformula.formula.preview import Preview
from lsqformula.formula.statistics import Statistics
from lsqformula.formula.terms import Arithmetic, PandasTerm, categories, register, short_floats

_FALSE = Const(False)
_TRUE = Const(True)
_DIGITS = Const(3)
_MARGIN = 1e-3  # of the range, by which R widens the outer intervals


def _typed(
    data: Preview,
    x: Node,
    breaks: Node,
    labels: Node = expression.NONE,
    include_lowest: Node = _FALSE,
    right: Node = _TRUE,
    dig_lab: Node = _DIGITS,
    ordered_result: Node = _FALSE,
) -> Node:
    """Bind cut() with R's arguments. An ordered result gets polynomial contrasts, as in R."""
    if data.kind(x) in ("date", "span"):
        raise FormulaError("cut() takes numbers. Take a part first, such as .dt.year or .dt.days.")
    (x,) = short_floats.pinned(data, x)
    node = call("cut", x, breaks, labels, include_lowest, right, dig_lab)
    is_ordered = constant_value(ordered_result)
    return categories.category(data, node, Const("contr.poly")) if is_ordered else node


def _learn(
    x: Statistics, breaks: Any, labels: Any, include_lowest: Any, right: Any, digits: Any
) -> Node:
    """Fix the edges, which are given or else divide the range evenly, and name the intervals.

    Even intervals get infinite outer edges, though their names show R's finite ones. A fitted value
    that lies in no interval is an error, where R would drop its row.
    """
    low, high = x.moments.low, x.moments.high
    if isinstance(breaks, expression.SEQUENCES):
        shown = edges = np.sort(np.asarray(breaks, float))
    else:
        count = whole_number(breaks, "The number of intervals", 2)
        check_limit(count, limits.COLUMNS, "It has {} intervals", "Use fewer.")
        shown = low + np.arange(count + 1) * ((high - low) / count)
        shown[[0, -1]] = low - _MARGIN * (high - low), high + _MARGIN * (high - low)
        edges = np.concatenate([[-np.inf], shown[1:-1], [np.inf]])  # new rows may lie further out
    if len(shown) < 2 or not (np.diff(shown) > 0).all():
        raise DataError(f"Its breaks, {listing(shown.tolist())}, must be distinct numbers.")
    closure = bool(right), bool(include_lowest)
    names = _interval_names(shown, *closure, whole_number(digits, "dig.lab"))
    if labels is not None and labels is not False:
        names = frozen(labels)
        if not isinstance(names, tuple) or len(names) != len(edges) - 1:
            raise FormulaError(f"labels= needs one label for each of {len(edges) - 1} intervals.")
    numbers = call("interval", x.node, frozen(edges), *closure)
    if any(x.of(numbers).gather(lambda values: np.isnan(values).any())):
        raise DataError(
            f"Its values run from {low:g} to {high:g}, and some are in no interval. Widen the "
            "breaks, as with -Inf and Inf, or set include.lowest=TRUE."
        )
    return numbers if labels is False else call("named_interval", numbers, names)


def _has_given_breaks(node: Call) -> bool:
    """Return whether the breaks are a list, so that folds need not learn them again."""
    breaks = node.args[1]
    return isinstance(breaks, Const) and isinstance(frozen(breaks.value), tuple)


def _interval_names(edges: Array, right: bool, closed: bool, digits: int) -> tuple[str, ...]:
    """Return R's labels, such as "(0,3]", with as many digits as tell the edges apart."""
    spelled = ([f"{edge + 0:.{k}g}" for edge in edges] for k in range(min(digits, 17), 18))
    words = next(words for words in spelled if len(set(words)) == len(words))
    pairs = [f"{a},{b}".replace("inf", "Inf") for a, b in pairwise(words)]
    names = [f"({pair}]" if right else f"[{pair})" for pair in pairs]
    if closed:
        outer = 0 if right else -1
        names[outer] = f"[{pairs[outer]}]"
    return tuple(names)


def _interval(x: Array, edges: Sequence[float], right: bool, closed: bool) -> Array:
    """Return the number of each value's interval, from 1, or NaN if it is in none.

    Intervals hold their `right` edge, or else their left. If `closed`, the outermost holds both.
    """
    at = np.asarray(edges, x.dtype)
    number = at.searchsorted(x, "left" if right else "right")
    if closed:
        number[x == at[0 if right else -1]] = 1 if right else len(at) - 1
    return np.where((number > 0) & (number < len(at)), number, np.nan)


def _named_interval(number: pd.Series, names: Sequence[object]) -> pd.Series:
    """Return the name of each row's interval. A row in none gets a level that no fit has seen."""
    codes = np.nan_to_num(number.to_numpy(float, na_value=np.nan) - 1, nan=len(names))
    return recoding.categorical(codes.astype(np.intp), [*names, "outside the breaks"], names)


register(
    PandasTerm(
        "cut",
        typed={"cut": _typed},
        shown="cut({0})",
        learn=_learn,
        learned="named_interval",
        is_fixed=_has_given_breaks,
        on_series=_named_interval,
        kind=lambda _, node: "number" if node.args[2:3] == (_FALSE,) else "category",
    ),
    Arithmetic(
        "interval", shown="{0}", compute=_interval, whole=True, compared=short_floats.compared
    ),
)
