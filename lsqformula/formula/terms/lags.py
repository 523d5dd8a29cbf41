"""Functions that read a column at other times: lags, leads, differences and moving averages.

Each takes a number of steps, or a span such as "1D" that the clock turns into steps.
"""

import datetime
from typing import Any

import numpy as np
import pandas as pd

from lsqformula import limits
from lsqformula.data.time.calendar import Calendar
from lsqformula.data.time.clock import Timeline
from lsqformula.data.time.spans import Span
from lsqformula.errors import FormulaError, check_limit
from lsqformula.formula.evaluate import Preview, Table
from lsqformula.formula.expression import (
    ONE,
    SEQUENCES,
    Call,
    Const,
    Node,
    at_most,
    call,
    constant,
    count_of,
    describe,
    inputs,
    is_text,
    plain,
    term_of,
    with_children,
)
from lsqformula.formula.terms import LOOKBACK, Term, register
from lsqformula.formula.terms.arithmetic import all_whole, operation


def _distance(k: Node, what: str, least: int = 1) -> int | str:
    """A number of steps, or a span as text."""
    if isinstance(k, Const) and isinstance(k.value, str | datetime.timedelta):
        span = Span.of(k.value, what)
        return k.value if isinstance(k.value, str) else str(span)
    return count_of(k, what, least, limits.LOOKBACK)


def _lag(_: Preview, x: Node, k: Node = ONE) -> Node:
    return call("lag", x, steps) if (steps := _distance(k, "A lag", least=0)) else x


def _lead(_: Preview, x: Node, k: Node = ONE) -> Node:
    return call("lead", x, steps) if (steps := _distance(k, "A lead", least=0)) else x


def _lags(data: Preview, x: Node, M: Node) -> Node:
    if not (isinstance(M, Const) and isinstance(plain(M), SEQUENCES)):
        return call("lags", *(call("lag", x, k + 1) for k in range(count_of(M, "The memory"))))
    count_of(Const(len(plain(M))), "The number of lags")
    chosen = dict.fromkeys(_distance(constant(k), "Each lag") for k in plain(M))
    return call("lags", *(call("lag", x, k) for k in chosen))


def _lag_labels(node: Call, _: int) -> list[str]:
    return [str(plain(lag.args[1])) for lag in node.args if isinstance(lag, Call)]


def _diff(data: Preview, x: Node, k: Node = ONE) -> Node:
    return operation("subtract", data, x, call("lag", x, _distance(k, "A lag")))


def _moving_average(_: Preview, x: Node, k: Node) -> Node:
    return call("moving_average", x, _distance(k, "The length"))


def _least_steps(node: Call) -> int:
    """How far a call reads. A span is at least a step; `in_steps` makes it exact."""
    return 1 if is_text(node.args[1]) else int(plain(node.args[1]))


def _steps(node: Call, calendar: Calendar) -> int:
    steps = calendar.steps_in(plain(node.args[1]))
    check_limit(steps, limits.LOOKBACK, "A lag is {} steps", "Use a shorter one.")
    return steps


def in_steps(node: Node, calendar: Calendar) -> Node:
    """The expression with each span of time as a number of steps."""
    if isinstance(node, Call) and node.function in LOOKBACK:
        return call(str(node.function), in_steps(node.args[0], calendar), _steps(node, calendar))
    return with_children(node, lambda child: in_steps(child, calendar))


def _timeline(table: Table, node: Node, steps: int) -> Timeline:
    """An expression's numbers on a timeline with room for so many steps, which its lags share."""
    assert table.clock
    clock, reach = table.clock, max(table.clock.reach, abs(steps))

    def spread() -> Timeline:
        values = table.rows().evaluate(node)
        if np.ndim(values) != 1:
            raise FormulaError(f"A lag takes a single column, which {describe(node)} is not.")
        absent = table.missing(*inputs(node))
        # What a transform spoiled must stay an error, not pass for a missing value.
        values = np.where(np.isnan(values), np.inf, values)
        return clock.timeline(values if absent is None else np.where(absent, np.nan, values), reach)

    return table.cached(("timeline", node, reach), spread)


def _moved(table: Table, node: Call) -> Any:
    """Numbers come from the timeline. Labels and dates stay as pandas holds them."""
    assert table.clock
    source, steps = node.args[0], _steps(node, table.clock.calendar)
    steps = -steps if node.function == "lead" else steps
    if table.kind(source) == "number" or term_of(source).compute:
        return _timeline(table, source, steps).lag(steps)
    return pd.Series(table.series(source).array.take(table.clock.earlier(steps), allow_fill=True))


def _average(table: Table, node: Call) -> Any:
    assert table.clock
    length = _steps(node, table.clock.calendar)
    return _timeline(table, node.args[0], length).moving_average(length)


def _is_within_limit(node: Call) -> bool:
    return is_text(node.args[1]) or at_most(1, limits.LOOKBACK)(node)


_MOVES: dict[str, Any] = {
    "on_clock": _moved,
    "kind": lambda table, node: table.kind(node.args[0]),
    "whole": all_whole,
    "check": _is_within_limit,
}
register(
    Term("lag", typed={"lag": _lag}, back=_least_steps, **_MOVES),
    Term("lead", typed={"lead": _lead}, ahead=_least_steps, **_MOVES),
    Term("lags", typed={"lags": _lags}, compute=lambda *lags: np.stack(lags), labels=_lag_labels),
    Term("diff", typed={"diff": _diff}),
    Term(
        "moving_average",
        typed={"moving_average": _moving_average},
        on_clock=_average,
        back=_least_steps,
        check=_is_within_limit,
    ),
)
