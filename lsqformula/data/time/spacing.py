"""Finding the step in the times themselves, or saying why they leave it open."""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from lsqformula.data.dtypes import Array
from lsqformula.data.time import stamps
from lsqformula.data.time.spans import Span
from lsqformula.data.time.stamps import DAY
from lsqformula.data.time.step import ROUNDED, Step, days_of_month, named_step
from lsqformula.errors import DataError

# The most weekdays that a market closes for at once, as at the Lunar New Year. More is a hole.
LONGEST_CLOSURE = 9
# Markets close on up to 8% of weekdays. Past this share, rows were left out.
_HOLIDAY_SHARE = 0.12
# Gaps this close to each other count as about equal: months differ by a tenth.
_ABOUT = 0.12
# How far from its grid a float may lie, in steps, as 2000.083 does for February.
_FLOAT_ROUNDING = 0.02
# Fewer gaps than this show no pattern.
_FEW = 6


class Reading(NamedTuple):
    """A step, and if another reading of the times would give another fit, what to tell the user."""

    step: Step
    doubt: str = ""


def within(values: Array, edges: Array) -> Array:
    """The gap from each row to the next of its series."""
    return np.delete(np.diff(values), edges[1:-1] - 1)


def find_step(times: pd.Index, edges: Array) -> Reading:
    """The step of times that are sorted within each series."""
    if not within(stamps.sort_keys(times), edges).any():  # no series shows a gap by itself
        times = times.unique().sort_values()
        edges = np.array([0, len(times)])
    if len(times) < 2:
        return Reading(Step("rows"))
    unit = "period" if isinstance(times, pd.PeriodIndex) else "number"
    if stamps.are_dates(times):
        wall = stamps.wall_clock(times)
        gaps = within(wall, edges)
        daily = gaps.any() and not (gaps % DAY).any()
        if daily and (gaps == DAY).any() and _on_weekdays(days := np.unique(wall // DAY)):
            return _trading_days(days, times)
        if unit != "period":
            unit = "wall" if daily else "instant"
            if daily and gaps[gaps > 0].min() > 25 * DAY and days_of_month(times, edges).min() >= 0:
                unit = "month"
    found = _on_grid(unit, times, edges)
    if not found and unit == "instant":  # as 00:00 and 12:00 local time are, through summer time
        found = _on_grid("wall", times, edges)
    return found or _within_months(times, edges) or _near_grid(times, edges)


def _unclear(times: pd.Index, problem: str, step: Step) -> Reading:
    return Reading(
        Step("rows"),
        f"The times in {times.name or 'the index'!r} {problem}, so one step has two readings. Pass "
        f"step={step.name!r} to count steps of that length, with a lag missing where a step has "
        "no row. Or pass step='observed' to count only the times that occur.",
    )


def _on_weekdays(days: Array) -> bool:
    """Whether days run on into another week, on no weekend and, given time, on every weekday."""
    seen = np.unique((days + 3) % 7)
    crosses = (days[-1] + 3) // 7 > (days[0] + 3) // 7
    return bool(seen[-1] < 5 and crosses and (len(seen) == 5 or len(days) < 8))


def weekdays_between(days: Array) -> Array:
    """How many weekdays lie between each of some trading days and the next."""
    dates = days.astype("M8[D]")
    return np.busday_count(dates[:-1], dates[1:]) - 1


def closures(days: Array) -> Array | None:
    """The holidays between some trading days, or None if there are too many to be holidays."""
    dates, missing = days.astype("M8[D]"), weekdays_between(days)
    lengths = np.where(missing <= LONGEST_CLOSURE, missing, 0)
    mostly_apart = len(missing) > 3 and np.median(missing) > 0
    if mostly_apart or lengths.sum() > LONGEST_CLOSURE + _HOLIDAY_SHARE * len(days):
        return None
    into = np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)
    return np.busday_offset(np.repeat(dates[:-1], lengths), into + 1).view(np.int64)


def _trading_days(days: Array, times: pd.Index) -> Reading:
    step, holidays = Step("trading", start=int(days[0]) * DAY), closures(days)
    if holidays is None:
        return _unclear(times, "skip more weekdays than a market closes for", step)
    return Reading(replace(step, listed=holidays))


def _on_grid(unit: str, times: pd.Index, edges: Array) -> Reading | None:
    """The reading of times whose gaps are all multiples of the smallest."""
    ticks = Step(unit).ticks(times)
    gaps = within(ticks, edges)
    if not len(gaps := gaps[gaps > 0]):
        return Reading(Step("rows"))
    size = gaps.min().item()
    if gaps.dtype.kind == "f":
        size = gaps[gaps < 1.5 * size].mean()
        size = float(gaps.sum() / np.round(gaps / size).sum())
    step = Step(unit, size)
    steps = _counted(
        replace(step, slack=_FLOAT_ROUNDING * (gaps.dtype.kind == "f")), ticks, times, edges
    )
    if steps is None:
        return None
    single = np.mean(gaps < 1.5 * size)
    if single == 1:
        return Reading(step)
    # Any whole numbers lie on some grid. It is theirs if most gaps are one step.
    if single < 1 / 2 and unit != "period":
        sparse = single > 1 / 3 and len(gaps) >= 2 * _FEW
        return _unclear(times, "lack most of their steps", step) if sparse else None
    together = np.unique(np.floor((ticks - ticks.min()) / size + _FLOAT_ROUNDING).astype(np.int64))
    if _holes_recur(together, step) or (unit == "number" and _are_codes(ticks)):
        return _unclear(times, "have holes that recur, as nights, weekends and codes do", step)
    if _has_slower_series(steps, edges):
        return Reading(
            Step("rows"),
            f"The series do not share one frequency. Fit them apart, with fit_by; or pass "
            f"step={step.name!r} to count that step in all, or step='rows' to count their rows.",
        )
    return Reading(step)


def _within_months(times: pd.Index, edges: Array) -> Reading | None:
    """The reading of dates that fall twice a month, or on such a day as each third Friday."""
    if not isinstance(times, pd.DatetimeIndex) or len(times) < _FEW:
        return None
    week, weekday = (times[0].day - 1) // 7, times[0].weekday()
    offsets = [pd.offsets.SemiMonthBegin(), pd.offsets.SemiMonthEnd()]
    offsets += [pd.offsets.WeekOfMonth(week=min(week, 3), weekday=weekday)]
    offsets += [pd.offsets.LastWeekOfMonth(weekday=weekday)]
    for offset in offsets:
        if all(map(offset.is_on_offset, times[:_FEW].tz_localize(None))):
            step = named_step(offset, times)[0]
            gaps = within(step.ticks(times), edges)
            if not np.isnan(gaps).any() and np.mean(gaps == 1) >= 1 / 2:
                return Reading(step)
    return None


def _counted(step: Step, ticks: Array, times: pd.Index, edges: Array) -> Array | None:
    """Each row's step, or None if the times are off that grid."""
    with suppress(DataError):
        return step.count(ticks, np.repeat(step.origins(ticks, edges), np.diff(edges)), times)
    return None


def _holes_recur(steps: Array, step: Step) -> bool:
    """Whether some part of a cycle hardly ever has a row, which chance would not explain."""
    gaps = np.diff(steps)
    resumes, holes = steps[1:][gaps > 1], gaps[gaps > 1] - 1
    if len(resumes) < 2:
        return False
    lengths = {"number": (), "period": (7, 12, 24), "month": (12,)}
    cycles = [n / step.size for n in lengths.get(step.unit, (DAY // 24, DAY, 7 * DAY))]
    # Many holes show a cycle of their own. So do a few, if they are long and all alike.
    if len(resumes) >= _FEW or holes.min() == holes.max() >= _FEW:
        cycles.append(np.median(np.diff(resumes)))
    for cycle in (round(n) for n in cycles if 2 <= n <= min(steps[-1] / 2, 1e7)):
        seen = np.bincount(steps % cycle, minlength=cycle)
        rare = seen <= seen.max() / 10
        by_chance = cycle * (1 - seen[~rare].mean() / seen.max()) ** seen.max()
        if seen.max() > 1 and rare.sum() > 20 * by_chance:
            return True
    return False


def _are_codes(values: Array) -> bool:
    """Whether numbers are a year and then a quarter, week or day, as 20191 and 2019.52 are."""
    for base, most in ((10, 4), (100, 53), (1000, 366)):
        year, part = np.divmod(np.round(values * base if values.max() < 2200 else values), base)
        if 1800 < year.min() < year.max() < 2200 and part.min() >= 1 and part.max() <= most:
            return True
    return False


def _has_slower_series(steps: Array, edges: Array) -> bool:
    """Whether some series keeps to every second, third or nth step."""
    long = np.diff(edges) > _FEW
    factors = np.gcd.reduceat(steps, edges[:-1])
    gaps = np.diff(steps, append=0)
    gaps[edges[1:] - 1] = 0
    regular = np.maximum.reduceat(gaps, edges[:-1]) == factors
    return bool((long & (factors > 1) & (regular | (np.diff(edges) > 3 * _FEW))).any())


def _near_grid(times: pd.Index, edges: Array) -> Reading:
    """The reading of times that are on no grid: most gaps may still be about equal."""
    gaps = within(stamps.instants(times), edges)
    gaps = gaps[gaps > 0]
    typical = float(np.quantile(gaps, 0.5, method="lower")) if len(gaps) else 0
    if len(gaps) < _FEW or np.mean(np.abs(gaps / typical - 1) < _ABOUT) < 0.6:
        return Reading(Step("rows"))
    step = Step("period" if stamps.are_dates(times) else "number", typical, ROUNDED)
    if isinstance(times, pd.DatetimeIndex):
        step = Step.of_span(Span.near(typical), ROUNDED)
    steps = _counted(step, step.ticks(times), times, edges)
    if (np.round(gaps / typical) == 1).all():  # with no holes, steps and rows count alike
        counts_alike = steps is not None and (within(steps, edges) == 1).all()
        return Reading(step if counts_alike else Step("rows"))
    return _unclear(times, f"are mostly, but not all, on a grid of {step.name!r}", step)
