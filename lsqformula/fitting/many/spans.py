"""Which rows each window holds, from a count of rows or a span of time."""

import datetime
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lsqformula.data.time.calendar import without_periods
from lsqformula.data.time.clock import Clock
from lsqformula.errors import OptionError, non_negative, whole_number
from lsqformula.linalg.precise import Array

# After this many half-lives a row's weight is below 1e-77, and no outlier can make it count.
_HORIZON = 256


class Spans(NamedTuple):
    """The window that ends at each row, in time order."""

    starts: Array
    counted: Array  # where its rows start to have any weight
    runs: Array  # edges such that each window holds the first row of its own run
    ages: Array | None  # each row's time in half-lives

    @classmethod
    def of(cls, clock: Clock, window: Any, half_life: Any) -> "Spans":
        first = np.repeat(clock.edges[:-1], np.diff(clock.edges))
        starts = first if window is None else _starts(first, *_ticks(clock, window, "window"))
        if half_life is None:
            runs = _even_runs(clock, window) if is_count(window) else _runs(clock, starts)
            return cls(starts, starts, runs, None)
        ticks, length = _ticks(clock, half_life, "half_life")
        if not length:
            raise OptionError("half_life must be positive.")
        counted = np.maximum(starts, _starts(first, ticks, np.ceil(_HORIZON * length)))
        ticks = np.arange(len(first)) if ticks is None else ticks
        return cls(starts, counted, _runs(clock, counted), (ticks - ticks[first]) / length)


def is_count(window: Any) -> bool:
    return isinstance(window, int | np.integer) and not isinstance(window, np.timedelta64)


def _ticks(clock: Clock, span: Any, what: str) -> tuple[Array | None, float]:
    """Each row's time and a time span, in one unit; or None and a count of rows."""
    if not isinstance(span, str | datetime.timedelta | np.timedelta64):
        return None, whole_number(span, what) if what == "window" else non_negative(span, what)
    times = without_periods(clock.times)
    if not isinstance(times, pd.DatetimeIndex):
        raise OptionError(
            f"{what}={span!r} is a time span, so it needs dates. Name them with time=, or give a "
            "number of rows."
        )
    try:
        length = pd.Timedelta(span) // pd.Timedelta(1, "us")
    except ValueError:
        length = 0
    # pandas would read "30" as nanoseconds, and a span of months as minutes or milliseconds.
    misread = isinstance(span, str) and (span.strip().isdigit() or span.endswith(("M", "MS")))
    if misread or not length > 0:
        raise OptionError(
            f"{what}={span!r} is not a fixed, positive span. Write one such as '90D' or '12h'."
        )
    return times.as_unit("us").asi8, length


def _starts(first: Array, ticks: Array | None, length: float) -> Array:
    """The first row of each series that is less than `length` before each row."""
    length = int(min(length, len(first) if ticks is None else np.ptp(ticks) + 1))
    if ticks is None:
        return np.maximum(first, np.arange(1 - length, len(first) + 1 - length))
    # Lay the series end to end, with no gap longer than matters.
    gaps = np.minimum(np.diff(ticks, prepend=ticks[:1]), length)
    gaps[first] = length
    if gaps.sum(dtype=float) > 2**62:
        raise OptionError("The span is too long for so many series. Use window=None.")
    line = gaps.cumsum()
    return line.searchsorted(line - length, "right")


def _even_runs(clock: Clock, length: int) -> Array:
    counts = np.ceil(np.diff(clock.edges) / length).astype(int)
    within = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    return np.append(np.repeat(clock.edges[:-1], counts) + length * within, clock.edges[-1])


def _runs(clock: Clock, starts: Array) -> Array:
    """A run that starts at row i ends before the first window that has moved past i."""
    size, marked = len(starts), clock.edges
    jump = np.append(np.cumsum(np.bincount(starts, minlength=size)), size)
    while len(more := np.union1d(marked, jump[marked])) > len(marked):
        marked, jump = more, jump[jump]
    return marked
