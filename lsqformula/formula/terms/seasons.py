"""Functions of the time alone: trends, waves and seasons."""

import datetime

import numpy as np
import pandas as pd

from lsqformula import limits
from lsqformula.data.dtypes import Array
from lsqformula.data.time import stamps
from lsqformula.data.time.clock import Clock
from lsqformula.data.time.spans import Span
from lsqformula.data.time.stamps import DAY
from lsqformula.errors import DataError, FormulaError
from lsqformula.formula.evaluate import Preview, Table
from lsqformula.formula.expression import (
    NONE,
    ONE,
    Call,
    Const,
    Node,
    at_most,
    call,
    calls,
    count_of,
    is_number,
    plain,
)
from lsqformula.formula.terms import Term, register

_YEAR, _WEEK, _DAY = Span(12, 0), Span(0, 7 * DAY), Span(0, DAY)
_MONDAY = 4 * DAY  # the first after 1970 began, from which cycles of fixed length are counted
# A sine or cosine this small is a zero that rounding missed. Left so, it would get a coefficient.
_ZERO = 1e-12


def _count(table: Table, node: Call) -> Array:
    assert table.clock
    return table.clock.counter(str(node.function))


def _span(period: Node) -> str | None:
    """A period that is a span of time, as text."""
    spans = isinstance(period, Const) and isinstance(period.value, str | datetime.timedelta)
    return str(Span.of(plain(period), "The period")) if spans else None


def _fourier(_: Preview, period: Node, K: Node = ONE) -> Node:
    harmonics = count_of(K, "K")
    if span := _span(period):
        return call("fourier", call("cycle", span), 1, harmonics)
    if not is_number(period) or not 2 * harmonics <= plain(period) < float("inf"):
        raise FormulaError(
            "fourier(period, K) needs a period of at least 2K steps, or a span such as '1D'."
        )
    return call("fourier", call("phase"), period, harmonics)


def _waves(step: Array, period: float, harmonics: int) -> Array:
    angles = np.arange(1, harmonics + 1)[:, None] * step % period * (2 * np.pi / period)
    waves = np.stack([np.sin(angles), np.cos(angles)], axis=1).reshape(2 * harmonics, len(step))
    waves[np.abs(waves) < _ZERO] = 0.0
    # The sine at half the period is zero at every step.
    return np.delete(waves, -2, axis=0) if 2 * harmonics == period else waves


def _wave_labels(node: Call, count: int) -> list[str]:
    names = [f"{wave}{k + 1}" for k in range(plain(node.args[2])) for wave in ("sin", "cos")]
    return names if count == len(names) else names[:-2] + names[-1:]


def _local_times(clock: Clock, term: str) -> Array:
    if not (clock.calendar.timed and stamps.are_dates(clock.times)):
        raise DataError(
            f"Without a period in steps, {term} needs dates. Name them with time=, or give the "
            f"period as a number, as in {term[:-1]}12)."
        )
    return stamps.wall_clock(clock.times)


def _cycle(table: Table, node: Call) -> Array:
    """How far through a cycle each row is, from 0 to 1, by the local clock and calendar."""
    assert table.clock
    span, wall = Span.of(plain(node.args[0]), "The period"), _local_times(table.clock, "fourier()")
    step = table.clock.calendar.span if span.months else None
    if step and step.months:
        share = stamps.months_of(wall) % span.months / span.months
    else:
        share = (wall - _MONDAY * (not span.months)) % span.length / span.length
    return np.where(table.clock.times.isna(), np.nan, share)


def _season(_: Preview, period: Node = NONE) -> Node:
    if period == NONE or _span(period):
        return call("season", _span(period))
    return call("season", count_of(period, "The period", least=2, most=limits.COLUMNS))


def _seasons(table: Table, node: Call) -> pd.Series:
    """Each row's step within a cycle, numbered as pandas numbers months, weekdays and hours."""
    assert table.clock
    clock, period = table.clock, plain(node.args[0])
    if isinstance(period, int):
        return pd.Series(np.floor(clock.counter("phase") - 1 + _ZERO).astype(int) % period + 1)
    wall, calendar = _local_times(clock, "season()"), clock.calendar
    step = calendar.span or _smallest_gap(clock)
    natural = _YEAR if step.length > DAY else _WEEK if step == _DAY else _DAY
    cycle = natural if period is None else Span.of(period, "The period")
    if (step, cycle) == (_WEEK, _YEAR):
        weeks = pd.DatetimeIndex(wall.view("M8[us]")).isocalendar()["week"]
        seasons = np.minimum(weeks.to_numpy(int, na_value=0), 52)  # few years have a 53rd
    elif bool(cycle.months) != bool(step.months) or max(cycle) % max(step) or cycle == step:
        raise DataError(
            f"season() needs a cycle of several whole steps, which {str(cycle)!r} is not for steps "
            f"of {str(step)!r}. Give a period in steps, as in season(4), or use fourier()."
        )
    elif cycle.months:
        seasons = stamps.months_of(wall) % cycle.months // step.months + 1
    else:
        seasons = (wall - _MONDAY) % cycle.microseconds // step.microseconds
    return (
        pd.Series(seasons).mask(clock.times.isna()) if clock.times.hasnans else pd.Series(seasons)
    )


def _smallest_gap(clock: Clock) -> Span:
    """The length of a step that skips some times, as trading days and office hours do."""
    step = clock.calendar.step
    if step.unit in ("trading", "weekday"):
        return _DAY
    if (
        step.unit == "observed"
        and isinstance(clock.times, pd.DatetimeIndex)
        and step.listed[1:].size
    ):
        return Span.near(np.diff(step.listed).min())
    raise DataError(
        clock.calendar.doubt
        or "season() needs a regular step. Name one with step=, or give a period, as in season(4)."
    )


def reads_times(node: Node) -> bool:
    """Whether a call needs each row's time, and not just its step."""
    if not isinstance(node, Call):
        return False
    by_dates = node.function == "season" and not is_number(node.args[0])
    return by_dates or node.function in ("elapsed", "cycle")


def counts_steps(node: Node) -> bool:
    """Whether an expression needs to know how many steps into its series a row lies."""
    return calls(node, ("trend", "phase", "elapsed", "season"))


register(
    Term("trend", typed={"trend": lambda _: call("trend")}, on_clock=_count, whole=True),
    Term("elapsed", typed={"elapsed": lambda _: call("elapsed")}, on_clock=_count),
    Term("phase", on_clock=_count),
    Term("cycle", on_clock=_cycle),
    Term("season", typed={"season": _season}, on_clock=_seasons, kind="category"),
    Term(
        "fourier",
        typed={"fourier": _fourier},
        compute=_waves,
        labels=_wave_labels,
        check=at_most(2, limits.BASIS_COLUMNS),
    ),
)
