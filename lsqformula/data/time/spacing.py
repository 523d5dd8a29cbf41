"""Finding the step in the times themselves, or saying why they leave it open.

Times that are regular but for holes get that grid, and irregular times are counted as rows. Where
both readings are plausible and would give different fits, no guess is made: the result carries a
doubt, which becomes an error as soon as something needs to count steps.

Rows are sorted by series and time, and series i has those from `edges[i]` up to `edges[i + 1]`. A
*tick* is a time as a number in the step's unit, such as months or microseconds. A *hole* is a step
without a row.
"""

from dataclasses import replace

import numpy as np
import pandas as pd

from lsqformula.data.dtypes import Array
from lsqformula.data.time import segments, stamps
from lsqformula.data.time.spans import Span
from lsqformula.data.time.stamps import DAY
from lsqformula.data.time.step import ROUNDED, Step, days_of_month, named_step
from lsqformula.errors import DataError

# The most weekdays that a market closes for at once, as at the Lunar New Year. More is a hole.
LONGEST_CLOSURE = 9
# Markets close on up to 8% of weekdays. Past this share, rows were left out.
_HOLIDAY_SHARE = 0.12
# Gaps this close to each other count as about equal: months differ by a tenth.
_SIMILAR_GAPS = 0.12
# How far from its grid a float may lie, in steps, as 2000.083 does for February.
_FLOAT_ROUNDING = 0.02
# Fewer gaps than this show no pattern.
_LEAST_GAPS = 6
# A step, and what to tell the user if another reading of the times would give another fit.
Inferred = tuple[Step, str]


def find_step(times: pd.Index, edges: Array) -> Inferred:
    """Infer the step of times that are sorted within each series."""
    if not segments.gaps(stamps.sort_keys(times), edges).any():  # no series shows a gap by itself
        times = times.unique().sort_values()
        edges = np.array([0, len(times)])
    if len(times) < 2:
        return Step("rows"), ""
    unit = "period" if isinstance(times, pd.PeriodIndex) else "number"
    if stamps.are_dates(times):
        wall = stamps.wall_clock(times)
        gaps = segments.gaps(wall, edges)
        whole_days = gaps.any() and not (gaps % DAY).any()
        if whole_days and (gaps == DAY).any():
            days = np.unique(wall // DAY)
            if _on_weekdays(days):
                return _trading_days(days, times)
        if unit != "period":
            unit = "wall" if whole_days else "instant"
        months_apart = unit == "wall" and gaps[gaps > 0].min() > 25 * DAY
        if months_apart and days_of_month(times, edges).min() >= 0:  # each series keeps to a day
            unit = "month"
    inferred = _on_grid(unit, times, edges)
    if not inferred and unit == "instant":  # as 00:00 and 12:00 local time are, through summer time
        inferred = _on_grid("wall", times, edges)
    return inferred or _within_months(times, edges) or _near_grid(times, edges)


def _ambiguous(times: pd.Index, problem: str, step: Step) -> Inferred:
    """Fall back on rows, with a doubt that says how to ask for `step` or for observed times."""
    return Step("rows"), (
        f"The times in {times.name or 'the index'!r} {problem}, so one step has two readings. Pass "
        f"step={step.name!r} to count steps of that length, with a lag missing where a step has "
        "no row. Or pass step='observed' to count only the times that occur."
    )


def _on_weekdays(days: Array) -> bool:
    """Return whether sorted days cross a weekend, fall on none, and if many use every weekday."""
    weeks, weekdays = np.divmod(days + 3, 7)  # day 0 was a Thursday, so Monday becomes weekday 0
    seen = np.unique(weekdays)
    return bool(seen[-1] < 5 and weeks[-1] > weeks[0] and (len(seen) == 5 or len(days) < 8))


def weekdays_between(days: Array) -> Array:
    """Return how many weekdays lie between each of some trading days and the next."""
    dates = days.astype("M8[D]")
    return np.busday_count(dates[:-1], dates[1:]) - 1


def holidays_between(days: Array) -> Array | None:
    """Return the weekdays that sorted trading days skip, or None if too many to be holidays.

    A closure longer than `LONGEST_CLOSURE` is a hole in the data, and is not listed.
    """
    missing = weekdays_between(days)
    lengths = np.where(missing <= LONGEST_CLOSURE, missing, 0)
    mostly_apart = len(missing) > 3 and np.median(missing) > 0
    if mostly_apart or lengths.sum() > LONGEST_CLOSURE + _HOLIDAY_SHARE * len(days):
        return None
    last_open = np.repeat(days[:-1].astype("M8[D]"), lengths)
    weekdays_later = segments.rows_within(segments.from_lengths(lengths)) + 1
    return np.busday_offset(last_open, weekdays_later).view(np.int64)


def _trading_days(days: Array, times: pd.Index) -> Inferred:
    """Read weekdays as a market's trading days, with the days that they skip as its holidays."""
    step = Step("trading", start=int(days[0]) * DAY)
    holidays = holidays_between(days)
    if holidays is None:
        return _ambiguous(times, "skip more weekdays than a market closes for", step)
    return replace(step, listed=holidays), ""


def _on_grid(unit: str, times: pd.Index, edges: Array) -> Inferred | None:
    """Read times whose gaps are all multiples of the smallest. Return None if they are not."""
    ticks = Step(unit).ticks(times)
    gaps = segments.gaps(ticks, edges)
    gaps = gaps[gaps > 0]
    if not len(gaps):
        return Step("rows"), ""
    size = gaps.min().item()
    slack = 0.0
    if gaps.dtype.kind == "f":  # rounded times: average over all the gaps, each in whole steps
        size = gaps[gaps < 1.5 * size].mean()
        size = float(gaps.sum() / np.round(gaps / size).sum())
        slack = _FLOAT_ROUNDING
    step = Step(unit, size)
    steps = _try_count(replace(step, slack=slack), ticks, times, edges)
    if steps is None:
        return None
    single_share = np.mean(gaps < 1.5 * size)
    if single_share == 1:
        return step, ""
    # Any whole numbers lie on some grid. It is theirs if most gaps are one step.
    if single_share < 1 / 2 and unit != "period":
        sparse = single_share > 1 / 3 and len(gaps) >= 2 * _LEAST_GAPS
        return _ambiguous(times, "lack most of their steps", step) if sparse else None
    occupied = np.unique(np.floor((ticks - ticks.min()) / size + _FLOAT_ROUNDING).astype(np.int64))
    if _holes_recur(occupied, step) or (unit == "number" and _are_codes(ticks)):
        return _ambiguous(times, "have holes that recur, as nights, weekends and codes do", step)
    if _has_slower_series(steps, edges):
        return Step("rows"), (
            f"The series do not share one frequency. Fit them apart, with fit_by; or pass "
            f"step={step.name!r} to count that step in all, or step='rows' to count their rows."
        )
    return step, ""


def _within_months(times: pd.Index, edges: Array) -> Inferred | None:
    """Read dates that fall twice a month, or on such a day as each third Friday, if these do."""
    if not isinstance(times, pd.DatetimeIndex) or len(times) < _LEAST_GAPS:
        return None
    week = (times[0].day - 1) // 7
    weekday = times[0].weekday()
    offsets = [pd.offsets.SemiMonthBegin(), pd.offsets.SemiMonthEnd()]
    offsets += [pd.offsets.WeekOfMonth(week=min(week, 3), weekday=weekday)]
    offsets += [pd.offsets.LastWeekOfMonth(weekday=weekday)]
    for offset in offsets:
        if all(map(offset.is_on_offset, times[:_LEAST_GAPS].tz_localize(None))):
            step = named_step(offset, times)[0]
            gaps = segments.gaps(step.ticks(times), edges)
            if not np.isnan(gaps).any() and np.mean(gaps == 1) >= 1 / 2:
                return step, ""
    return None


def _try_count(step: Step, ticks: Array, times: pd.Index, edges: Array) -> Array | None:
    """Return each row's step within its series, or None if the times are off that grid."""
    try:
        return step.count(ticks, segments.by_row(step.origins(ticks, edges), edges), times)
    except DataError:
        return None


def _holes_recur(steps: Array, step: Step) -> bool:
    """Return whether some part of a cycle hardly ever has a row, beyond what chance explains.

    `steps` are the distinct steps that have a row. The cycles tried are the calendar's usual ones,
    and the median distance between holes.
    """
    gaps = np.diff(steps)
    resumes = steps[1:][gaps > 1]  # the first step after each hole
    holes = gaps[gaps > 1] - 1
    if len(resumes) < 2:
        return False
    lengths = {"number": (), "period": (7, 12, 24), "month": (12,)}
    cycles = [n / step.size for n in lengths.get(step.unit, (DAY // 24, DAY, 7 * DAY))]
    # Many holes show a cycle of their own. So do a few, if they are long and all alike.
    if len(resumes) >= _LEAST_GAPS or holes.min() == holes.max() >= _LEAST_GAPS:
        cycles.append(np.median(np.diff(resumes)))
    for cycle in (round(n) for n in cycles if 2 <= n <= min(steps[-1] / 2, 1e7)):
        seen = np.bincount(steps % cycle, minlength=cycle)
        rare = seen <= seen.max() / 10
        # If rows were missing at random, about this many parts of the cycle would have none.
        by_chance = cycle * (1 - seen[~rare].mean() / seen.max()) ** seen.max()
        if seen.max() > 1 and rare.sum() > 20 * by_chance:
            return True
    return False


def _are_codes(values: Array) -> bool:
    """Return whether numbers are a year and then a quarter, week or day, like 20191 or 2019.52."""
    for base, most in ((10, 4), (100, 53), (1000, 366)):
        year, part = np.divmod(np.round(values * base if values.max() < 2200 else values), base)
        if 1800 < year.min() < year.max() < 2200 and part.min() >= 1 and part.max() <= most:
            return True
    return False


def _has_slower_series(steps: Array, edges: Array) -> bool:
    """Return whether some long series keeps to every second, third or nth step of the grid."""
    long = np.diff(edges) > _LEAST_GAPS
    factors = np.gcd.reduceat(steps, edges[:-1])
    gaps = np.diff(steps, append=0)
    gaps[edges[1:] - 1] = 0
    regular = np.maximum.reduceat(gaps, edges[:-1]) == factors
    return bool((long & (factors > 1) & (regular | (np.diff(edges) > 3 * _LEAST_GAPS))).any())


def _near_grid(times: pd.Index, edges: Array) -> Inferred:
    """Read times that are on no exact grid, but whose gaps may be mostly about equal."""
    gaps = segments.gaps(stamps.instants(times), edges)
    gaps = gaps[gaps > 0]
    typical = float(np.quantile(gaps, 0.5, method="lower")) if len(gaps) else 0
    if len(gaps) < _LEAST_GAPS or np.mean(np.abs(gaps / typical - 1) < _SIMILAR_GAPS) < 0.6:
        return Step("rows"), ""
    step = Step("period" if stamps.are_dates(times) else "number", typical, ROUNDED)
    if isinstance(times, pd.DatetimeIndex):
        step = Step.of_span(Span.near(typical), ROUNDED)
    steps = _try_count(step, step.ticks(times), times, edges)
    if (np.round(gaps / typical) == 1).all():  # with no holes, steps and rows count alike
        counts_alike = steps is not None and (segments.gaps(steps, edges) == 1).all()
        return (step if counts_alike else Step("rows")), ""
    return _ambiguous(times, f"are mostly, but not all, on a grid of {step.name!r}", step)
