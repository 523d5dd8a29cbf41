"""Putting a source's rows in time order, or checking that they are.

A `Clock` gives each sorted row its series and its step. Rows are sorted by series and time, and
series i has those from `edges[i]` up to `edges[i + 1]`. A *doubt* is the message to raise if
anything counts steps that the times leave open.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from lsqformula import parallel
from lsqformula.data import dtypes
from lsqformula.data.dtypes import Array
from lsqformula.data.sources import Source
from lsqformula.data.sources.frames import Frame
from lsqformula.data.time import segments, stamps
from lsqformula.data.time.calendar import Calendar, learn, recount_by_group
from lsqformula.data.time.clock import Clock
from lsqformula.data.time.placing import place
from lsqformula.errors import DataError, listing, warn

# Given sorted rows and their clock, a check returns a mask of the faulty rows under each reason.
Check = Callable[[Frame, Clock], dict[str, Array]]

BAD_SERIES = "a usable series"  # what the rows of a series that is left out are said to lack
_NESTED = (
    "The index has several levels, so the frame may stack several series. Name the levels with "
    "time= and panel=, or pass step='rows' if the rows are one series in order."
)


class Timing(NamedTuple):
    """How to put rows in order."""

    time: str | None
    panel: tuple[str, ...] = ()
    reach: int = 0  # the furthest that a term looks back, in steps
    distinct: bool = False  # whether to refuse a time that repeats within a series
    learned: Calendar | None = None  # the calendar of the fit that these rows are new to
    step: object = None  # as the user gave it
    by: tuple[str, ...] = ()  # the keys of groups that each have a clock of their own
    serial: bool = False  # whether standard errors count the steps between rows
    keeps_rows: bool = False  # whether only the folds need times, so that no row may be left out


def in_time_order(
    source: Frame, timing: Timing, check: Check | None = None
) -> tuple[Frame, Array | None, Clock, dict[str, int]]:
    """Sort a frame by series and then by time, leaving out the rows that lack either.

    If the times must be distinct, a series of a panel that repeats one or fails the `check` is left
    out too, with a warning.

    Return the sorted frame; each of its rows' position in the source, or None if nothing moved;
    their clock; and if rows were left out, how many lack each column.
    """
    times = _read_times(source, timing)
    if timing.keeps_rows and times is not None and times.hasnans:
        raise DataError(
            f"Folds go forward along the index of dates, but {times.isna().sum():,} rows have no "
            "date. Leave them out, or give cv=lsq.kfold(5) to shuffle."
        )
    names = dict.fromkeys((*timing.by, *timing.panel))
    keys = {name: dtypes.factorize(source.columns[name], name) for name in names}
    order, edges = _sort_order(times, [key.codes for key in keys.values()], len(source))
    ordered = source if order is None else source.take(order)
    lacking = {}
    if len(ordered) < len(source):
        lacking[timing.time or "index"] = 0 if times is None else int(times.isna().sum())
        lacking |= {name: int((key.codes < 0).sum()) for name, key in keys.items()}
    clock = _make_clock(source, times, keys, order, edges, timing)
    if timing.distinct and keys and len(ordered):
        sound = _sound_series(clock, _faults(ordered, clock, check, timed=times is not None))
        if not sound.all():
            kept = np.flatnonzero(sound[clock.series])
            lacking[BAD_SERIES] = len(ordered) - len(kept)
            order = kept if order is None else order[kept]
            ordered, edges = source.take(order), segments.from_lengths(np.diff(edges)[sound])
            clock = _make_clock(source, times, keys, order, edges, timing)
    repeated = "" if times is None else _repeated_time_message(clock)
    if repeated and timing.distinct:
        raise DataError(repeated)
    clock = replace(clock, reach=timing.reach, doubt=repeated or clock.doubt)
    return ordered, order, clock, lacking


def _make_clock(
    source: Frame,
    times: pd.Index | None,
    keys: dict[str, dtypes.Coded],
    order: Array | None,
    edges: Array,
    timing: Timing,
) -> Clock:
    """Return the clock of the sorted rows: on the fit's calendar, or on one learned from them.

    `times` and the `keys` of the series are in the source's order. Without times, the clock holds
    the index labels, or for an index of several levels the rows' positions.
    """
    nested = times is None and isinstance(source.index, pd.MultiIndex)
    index = pd.RangeIndex(len(source)) if nested else source.index
    marks = index if times is None else times
    first_rows = edges[:-1]
    if order is not None:
        marks = marks[order]
        first_rows = order[first_rows]
    values = [key.values[key.codes[first_rows]] for key in keys.values()]
    if len(values) == 1:
        labels = values[0]
    else:
        tuples = list(zip(*values)) if values else [None] * len(first_rows)
        labels = pd.Index(tuples, object, tupleize_cols=False)
    if timing.learned is not None:
        return place(marks, edges, labels, timing.learned)
    given = timing.step
    if given is None and isinstance(index, pd.DatetimeIndex) and index.freq is not None:
        given = index.freq if index.equals(times) else None
    calendar, steps = learn(marks, edges, given, timed=times is not None)
    calendar = replace(calendar, time=timing.time, panel=tuple(keys), labels=labels)
    if timing.by:
        groups = [keys[name].codes[first_rows] for name in timing.by]
        calendar, steps = recount_by_group(calendar, steps, marks, edges, groups, given)
    doubt = _NESTED if nested and not timing.panel and given is None else calendar.doubt
    return Clock(calendar, marks, edges, steps, doubt=doubt)


def _sort_order(
    times: pd.Index | None, codes: list[Array], size: int
) -> tuple[Array | None, Array]:
    """Return the order that sorts rows by series and time, or None if they are, and their edges.

    `codes` has an array for each column of the panel. Rows that lack a time or a series are left
    out of the order.
    """
    series = codes[0] if codes else np.zeros(size, np.int8)
    for more in codes[1:]:
        both = series.astype(np.int64) * (int(more.max(initial=0)) + 1) + more
        series = np.where((series < 0) | (more < 0), -1, np.unique(both, return_inverse=True)[1])
    present = series >= 0 if times is None else (series >= 0) & ~times.isna()
    keys = np.arange(size) if times is None else stamps.sort_keys(times)
    breaks = series[1:] != series[:-1]
    in_order = (series[1:] > series[:-1]) | (~breaks & (keys[1:] >= keys[:-1]))
    if present.all() and in_order.all():
        return None, segments.from_breaks(breaks, size)
    order = np.flatnonzero(present)
    order = order[keys[order].argsort(kind="stable")]
    order = order[series[order].argsort(kind="stable")]
    return order, segments.from_breaks(np.diff(series[order]) != 0, len(order))


def _faults(ordered: Frame, clock: Clock, check: Check | None, timed: bool) -> dict[str, Array]:
    """Return each reason to leave a series out, with a mask of the rows at fault."""
    faults = check(ordered, clock) if check else {}
    if timed:
        reason = "A time comes more than once. Drop or average the repeats."
        faults[reason] = np.append(_repeats(clock), False)
    return faults


def _sound_series(clock: Clock, faults: dict[str, Array]) -> Array:
    """Return a mask of the series to keep, and name the others with their reasons.

    A fault in most series lies in the frame or the call, so all are kept for it to be an error.
    """
    sound = np.ones(len(clock.edges) - 1, bool)
    for reason, rows in faults.items():
        bad = np.logical_or.reduceat(rows, clock.edges[:-1])
        if 0 < bad.mean() <= 0.5 and (sound & ~bad).any():
            labels = listing(clock.calendar.labels[bad].tolist())
            warn(f"The rows of the series {labels} are left out. {reason}")
            sound &= ~bad
    return sound


def _repeats(clock: Clock) -> Array:
    """Return, for each row but the last, whether the next of its series shares its time or step."""
    by_rows = clock.calendar.step.unit == "rows"
    gaps = np.diff(stamps.sort_keys(clock.times) if by_rows else clock.counted)
    gaps[clock.edges[1:-1] - 1] = 1
    return gaps == 0


def _repeated_time_message(clock: Clock) -> str:
    """Describe the first two rows of a series that share a time or a step, or return ""."""
    repeats = _repeats(clock)
    if not repeats.any():
        return ""
    first, second = clock.times[repeats.argmax() :][:2]
    repeat = f"{first} and {second} in one step"
    if first == second:
        repeat = f"the time {first} more than once"
    return (
        f"{clock.calendar.time or 'The index'!r} has {repeat} in one series. If the frame stacks "
        "several series, name their column with panel=; otherwise drop or average the repeats."
    )


def _read_times(frame: Frame, timing: Timing) -> pd.Index | None:
    """Return the times from the time column or an index of dates, or None if there are none.

    The times of new rows must be of the fit's kind, and are converted to its zone.
    """
    learned = timing.learned
    if learned is not None and not learned.timed:
        return None
    values = stamps.date_index(frame.index) if timing.time is None else frame.columns[timing.time]
    name = timing.time or "index"
    times = None
    if values is not None:
        gaps_matter = learned is None and str(timing.step) not in ("observed", "rows")
        times = stamps.as_times(pd.Series(values), name, gaps_matter)
        times = times.rename(timing.time or values.name)
    if learned is None:
        return times
    if times is None or not stamps.are_comparable(times, learned.first):
        raise DataError(
            f"The fit took its times from {name!r}, as {learned.first.dtype}. Give the new rows "
            "the same."
        )
    zone = getattr(learned.first, "tz", None)
    return times if zone is None else times.tz_convert(zone)


def check_time_order(source: Source, serial: bool) -> None:
    """Refuse a lazy source whose index of dates does not rise, since its rows cannot be sorted.

    `serial` standard errors will count rows, so for those each row must also be one step.
    """
    if stamps.date_index(source.first_index()) is None:
        return
    source = source.select(list(source.columns)[:1])

    def times_of(frame: Frame) -> list[pd.Index]:
        """Return a partition's times, or only the first and last if those tell enough."""
        times = _read_times(frame, Timing(None)) if len(frame) else None
        if times is not None and not serial and times.is_unique and times.is_monotonic_increasing:
            times = times[[0, -1]].unique()
        return [] if times is None else [times]

    first, *others = source.reduce(times_of, parallel.extend)
    times = first.append(others)
    if not (times.is_monotonic_increasing and times.is_unique):
        raise DataError(
            "HAC errors and forward folds follow the index of dates, but its times do not rise "
            "from row to row. Sort the source, load it into memory, or give cv=lsq.kfold(5)."
        )
    if serial:
        _, steps = learn(times, np.array([0, len(times)]), None)
        skips = np.diff(steps) != 1
        if skips.any():
            raise DataError(
                f"HAC errors count steps, and the index of dates skips some after "
                f"{times[skips.argmax()]}. Load the source into memory."
            )
