"""Functions of a row's place in time: lags, leads, averages, trends, waves and seasons.

Each takes a number of steps, or a span such as "1D" that the clock turns into steps. A function
named for a term, such as `_lag`, checks what the user typed and returns the expression to keep.
A function whose name ends in `_values` computes that expression on a table.
"""

import datetime
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from lsqformula import limits
from lsqformula.data.dtypes import Array
from lsqformula.data.time import stamps
from lsqformula.data.time.calendar import Calendar
from lsqformula.data.time.clock import Clock, Lagged, Timeline
from lsqformula.data.time.spans import Span
from lsqformula.data.time.stamps import DAY
from lsqformula.errors import DataError, FormulaError, check_limit
from lsqformula.formula import expression
from lsqformula.formula.evaluate import Table
from lsqformula.formula.expression import ONE, Call, Column, Const, Node, call, constant_value
from lsqformula.formula.preview import Preview
from lsqformula.formula.terms import LOOKBACK, Basis, Term, TimeTerm, register
from lsqformula.formula.terms.arithmetic import all_whole, operation

_YEAR = Span(12, 0)
_WEEK = Span(0, 7 * DAY)
_DAY = Span(0, DAY)
_MONDAY = 4 * DAY  # the first after 1970 began, from which cycles of fixed length are counted
# A sine or cosine this small is a zero that rounding missed. Left so, it would get a coefficient.
_ZERO = 1e-12


def clock_of(table: Table) -> Clock:
    """Return the clock of a table that is known to be in time order."""
    assert table.clock is not None
    return table.clock


# A column at other times


def _steps_or_span(k: Node, what: str, least: int = 1) -> int | str:
    """Read an argument as a number of steps, or as a span in text. `what` names it in errors."""
    if isinstance(k, Const) and isinstance(k.value, str | datetime.timedelta):
        span = Span.of(k.value, what)
        return k.value if isinstance(k.value, str) else str(span)
    return expression.count_of(k, what, least, limits.LOOKBACK)


def _lag(_: Preview, x: Node, k: Node = ONE) -> Node:
    if isinstance(k, Const) and isinstance(constant_value(k), expression.SEQUENCES):
        raise FormulaError("lag() takes one lag. For several, write x + lags(x, [1, 2]).")
    steps = _steps_or_span(k, "A lag", least=0)
    return call("lag", x, steps) if steps else x


def _lead(_: Preview, x: Node, k: Node = ONE) -> Node:
    steps = _steps_or_span(k, "A lead", least=0)
    return call("lead", x, steps) if steps else x


def _lags(data: Preview, x: Node, M: Node) -> Node:
    """Expand `lags(x, M)` into lags 1 to M, or into the lags that M lists."""
    listed = constant_value(M) if isinstance(M, Const) else None
    if not isinstance(listed, expression.SEQUENCES):
        listed = range(1, expression.count_of(M, "The memory") + 1)
    expression.count_of(Const(len(listed)), "The number of lags")
    chosen = dict.fromkeys(_steps_or_span(expression.constant(k), "Each lag") for k in listed)
    return call("lags", *(call("lag", x, k) for k in chosen))


def _lag_labels(node: Call, _: int) -> list[str]:
    return [str(constant_value(lag.args[1])) for lag in node.args if isinstance(lag, Call)]


def _diff(data: Preview, x: Node, k: Node = ONE) -> Node:
    """Write `diff(x, k)` as x − lag(x, k)."""
    return operation("subtract", data, x, call("lag", x, _steps_or_span(k, "A lag")))


def _moving_average(_: Preview, x: Node, k: Node) -> Node:
    return call("moving_average", x, _steps_or_span(k, "The length"))


def _least_steps(node: Call) -> int:
    """Return how far a call reads. A span counts as one step until `in_steps` makes it exact."""
    return 1 if expression.is_text(node.args[1]) else int(constant_value(node.args[1]))


def _steps(node: Call, calendar: Calendar) -> int:
    """Return the length of a call's lag, lead or average, in steps of this calendar."""
    steps = calendar.steps_in(constant_value(node.args[1]))
    check_limit(steps, limits.LOOKBACK, "A lag is {} steps", "Use a shorter one.")
    return steps


def in_steps(node: Node, calendar: Calendar) -> Node:
    """Return the expression with each span of time replaced by its number of steps."""
    if isinstance(node, Call) and node.function in LOOKBACK:
        if isinstance(node.args[0], Column) and not expression.is_text(node.args[1]):
            return node
        return call(str(node.function), in_steps(node.args[0], calendar), _steps(node, calendar))
    return expression.with_children(node, lambda child: in_steps(child, calendar))


def longest_reach(nodes: Iterable[Node], calendar: Calendar, ahead: bool = False) -> int:
    """Return the most steps back, or else `ahead`, that any of the expressions reads."""
    return max((expression.reach(in_steps(node, calendar), ahead) for node in nodes), default=0)


def _timeline(table: Table, node: Node, steps: int) -> Timeline:
    """Lay an expression out on a timeline with room for a lag of `steps`. Its lags share it."""
    clock = clock_of(table)
    reach = max(clock.reach, abs(steps))

    def spread() -> Timeline:
        """Evaluate the expression, with NaN only where one of its inputs is missing."""
        values = table.rows().evaluate(node)
        if np.ndim(values) != 1:
            raise FormulaError(
                f"A lag takes a single column, which {expression.describe(node)} is not."
            )
        absent = table.missing(*expression.inputs(node))
        # What a transform spoiled must stay an error, not pass for a missing value.
        values = np.where(np.isnan(values), np.inf, values)
        return clock.timeline(values if absent is None else np.where(absent, np.nan, values), reach)

    return table.cached(("timeline", node, reach), spread)


def _shifted_values(table: Table, node: Call) -> Array | Lagged | pd.Series:
    """Compute a lag or a lead. Numbers come from the timeline, and all else stays in pandas."""
    clock = clock_of(table)
    source = node.args[0]
    steps = _steps(node, clock.calendar)
    steps = -steps if node.function == "lead" else steps
    large = table.cached(  # integers that the timeline's floats would round
        ("large", source),
        lambda: table.is_whole(source) and table.is_large(source, table.rows().stored(source)),
    )
    if not large and (table.kind(source) == "number" or expression.row_function(source)):
        return _timeline(table, source, steps).lag(steps)
    values = table.series(source).convert_dtypes() if large else table.series(source)
    return pd.Series(values.array.take(clock.earlier(steps), allow_fill=True))


def _average_values(table: Table, node: Call) -> Array:
    length = _steps(node, clock_of(table).calendar)
    return _timeline(table, node.args[0], length).moving_average(length)


def _is_within_limit(node: Call) -> bool:
    """Return whether a call that was read from a file has a span, or a lag within the limit."""
    return expression.is_text(node.args[1]) or expression.at_most(1, limits.LOOKBACK)(node)


# Functions of the time alone


def _counter_values(table: Table, node: Call) -> Array:
    return clock_of(table).counter(str(node.function))


def _period_as_span(period: Node) -> str | None:
    """Return a period as text if it is a span of time, and otherwise None."""
    spans = isinstance(period, Const) and isinstance(period.value, str | datetime.timedelta)
    return str(Span.of(constant_value(period), "The period")) if spans else None


def _fourier(_: Preview, period: Node, K: Node = ONE) -> Node:
    """Write `fourier(period, K)` as waves of a position: in a cycle of time, or else in steps."""
    harmonics = expression.count_of(K, "K")
    span = _period_as_span(period)
    if span:
        return call("fourier", call("cycle", span), 1, harmonics)
    if not expression.is_number(period) or not 2 * harmonics <= constant_value(period) < np.inf:
        raise FormulaError(
            "fourier(period, K) needs a period of at least 2K steps, or a span such as '1D'."
        )
    return call("fourier", call("phase"), period, harmonics)


def _wave_values(step: Array, period: float, harmonics: int) -> Array:
    """Return the rows sin(2πkt/period) and cos(2πkt/period), for k from 1 to `harmonics`."""
    angles = np.arange(1, harmonics + 1)[:, None] * step % period * (2 * np.pi / period)
    waves = np.stack([np.sin(angles), np.cos(angles)], axis=1).reshape(2 * harmonics, len(step))
    waves[np.abs(waves) < _ZERO] = 0.0
    # The sine at half the period is zero at every step.
    return np.delete(waves, -2, axis=0) if 2 * harmonics == period else waves


def _is_valid_fourier(node: Call) -> bool:
    """Return whether a call from a file has a positive period, and harmonics within the limit."""
    positive = all(expression.is_number(arg) and constant_value(arg) > 0 for arg in node.args[1:])
    return positive and expression.at_most(2, limits.BASIS_COLUMNS)(node)


def _wave_labels(node: Call, count: int) -> list[str]:
    """Name the columns sin1, cos1, sin2 and so on, without the last sine if it was left out."""
    harmonics = constant_value(node.args[2])
    names = [f"{wave}{k + 1}" for k in range(harmonics) for wave in ("sin", "cos")]
    return names if count == len(names) else names[:-2] + names[-1:]


def _local_times(clock: Clock, term: str) -> Array:
    """Return each row's local time in microseconds, or refuse `term` if there are no dates."""
    if not (clock.calendar.timed and stamps.are_dates(clock.times)):
        raise DataError(
            f"Without a period in steps, {term} needs dates. Name them with time=, or give the "
            f"period as a number, as in {term[:-1]}12)."
        )
    return stamps.wall_clock(clock.times)


def _cycle_values(table: Table, node: Call) -> Array:
    """Return how far through a cycle each row is, from 0 to 1, by the local clock and calendar."""
    clock = clock_of(table)
    span = Span.of(constant_value(node.args[0]), "The period")
    wall = _local_times(clock, "fourier()")
    step = clock.calendar.span if span.months else None
    if step and step.months:  # whole months are equal steps, whatever their days
        share = stamps.months_of(wall) % span.months / span.months
    else:
        start = 0 if span.months else _MONDAY
        share = (wall - start) % span.length / span.length
    return np.where(clock.times.isna(), np.nan, share)


def _season(_: Preview, period: Node = expression.NONE) -> Node:
    """Check the period of `season()`: steps, a span, or none to suit the step of the times."""
    if period == expression.NONE or _period_as_span(period):
        return call("season", _period_as_span(period))
    return call("season", expression.count_of(period, "The period", least=2, most=limits.COLUMNS))


def _season_values(table: Table, node: Call) -> pd.Series:
    """Return each row's step in a cycle, numbered as pandas numbers months, weekdays and hours."""
    clock = clock_of(table)
    period = constant_value(node.args[0])
    if isinstance(period, int):
        return pd.Series(np.floor(clock.counter("phase") - 1 + _ZERO).astype(int) % period + 1)
    wall = _local_times(clock, "season()")
    step = clock.calendar.span or _smallest_gap(clock)
    natural = _YEAR if step.length > DAY else _WEEK if step == _DAY else _DAY
    cycle = natural if period is None else Span.of(period, "The period")
    if (step, cycle) == (_WEEK, _YEAR):
        weeks = pd.DatetimeIndex(wall.view("M8[us]")).isocalendar()["week"]
        seasons = np.minimum(weeks.to_numpy(int, na_value=0), 52)  # few years have a 53rd
    elif not cycle.is_multiple_of(step) or cycle == step:
        raise DataError(
            f"season() needs a cycle of several whole steps, which {str(cycle)!r} is not for steps "
            f"of {str(step)!r}. Give a period in steps, as in season(4), or use fourier()."
        )
    elif cycle.months:
        seasons = stamps.months_of(wall) % cycle.months // step.months + 1
    else:
        seasons = (wall - _MONDAY) % cycle.microseconds // step.microseconds
    values = pd.Series(seasons)
    return values.mask(clock.times.isna()) if clock.times.hasnans else values


def _smallest_gap(clock: Clock) -> Span:
    """Return the length of a step that skips some times, as trading days and office hours do."""
    step = clock.calendar.step
    if step.unit in ("trading", "weekday"):
        return _DAY
    has_dates = isinstance(clock.times, pd.DatetimeIndex)
    if step.unit == "observed" and has_dates and len(step.listed) > 1:
        return Span.near(np.diff(step.listed).min())
    raise DataError(
        clock.calendar.doubt
        or "season() needs a regular step. Name one with step=, or give a period, as in season(4)."
    )


def reads_times(node: Node) -> bool:
    """Return whether a call needs each row's time, and not just its step."""
    if not isinstance(node, Call):
        return False
    by_dates = node.function == "season" and not expression.is_number(node.args[0])
    return by_dates or node.function in ("elapsed", "cycle")


def counts_steps(node: Node) -> bool:
    """Return whether an expression needs to know how many steps into its series a row lies."""
    return expression.calls(node, ("trend", "phase", "elapsed", "season"))


_SHIFT_OPTIONS: dict[str, Any] = {
    "on_clock": _shifted_values,
    "kind": lambda table, node: table.kind(node.args[0]),
    "whole": all_whole,
    "check": _is_within_limit,
    "domain": "all",
}
register(
    TimeTerm("lag", typed={"lag": _lag}, back=_least_steps, **_SHIFT_OPTIONS),
    TimeTerm("lead", typed={"lead": _lead}, ahead=_least_steps, **_SHIFT_OPTIONS),
    Basis(
        "lags",
        typed={"lags": _lags},
        stacks=True,
        compute=lambda *lags: np.stack(lags),
        labels=_lag_labels,
        domain="all",
    ),
    Term("diff", typed={"diff": _diff}),
    TimeTerm(
        "moving_average",
        typed={"moving_average": _moving_average},
        on_clock=_average_values,
        back=_least_steps,
        check=_is_within_limit,
        domain="all",
    ),
    TimeTerm(
        "trend", typed={"trend": lambda _: call("trend")}, on_clock=_counter_values, whole=True
    ),
    TimeTerm("elapsed", typed={"elapsed": lambda _: call("elapsed")}, on_clock=_counter_values),
    TimeTerm("phase", on_clock=_counter_values),
    TimeTerm("cycle", on_clock=_cycle_values),
    TimeTerm("season", typed={"season": _season}, on_clock=_season_values, kind="category"),
    Basis(
        "fourier",
        typed={"fourier": _fourier},
        compute=_wave_values,
        labels=_wave_labels,
        check=_is_valid_fourier,
    ),
)
