"""Putting a source's rows in time order, or checking that they are."""

from typing import Any, NamedTuple

import pandas as pd

from lsqformula import parallel
from lsqformula.data import dtypes
from lsqformula.data.dtypes import Array
from lsqformula.data.sources.base import LazySource
from lsqformula.data.sources.frames import Frame
from lsqformula.data.time import calendar, clock
from lsqformula.data.time.clock import Calendar, Clock
from lsqformula.errors import DataError


class Timing(NamedTuple):
    """How to put rows in order. `distinct` refuses a time that repeats within a series."""

    time: str | None
    panel: Any  # the columns that tell series apart, as a tuple
    reach: int = 0
    distinct: bool = False
    learned: Calendar | None = None
    step: Any = None


def in_time_order(
    source: Frame, timing: Timing
) -> tuple[Frame, Array | None, Clock, dict[str, int]]:
    """The sorted rows, where each came from, their clock, and how many lack a time or a series."""
    if isinstance(timing.panel, tuple):
        timing = timing._replace(panel=timing.panel[0] if timing.panel else None)
    times, series = _times(source, timing), None
    if timing.panel is not None:
        series = dtypes.factorize(source.columns[timing.panel], timing.panel)
    order, ticks = clock.arrange(
        times, source.index, series, timing[:2], timing.reach, timing.distinct, timing.learned
    )
    ordered, untimed = source if order is None else source.take(order), {}
    if len(ordered) < len(source):
        untimed[timing.time or "index"] = 0 if times is None else int(times.isna().sum())
        if series is not None:
            untimed[str(timing.panel)] = int((series.codes < 0).sum())
    return ordered, order, ticks, untimed


def date_index(index: pd.Index) -> pd.Index | None:
    """The index, or its one level of dates, if it tells the time."""
    levels = map(index.get_level_values, range(index.nlevels)) if index.nlevels > 1 else [index]
    kinds = "date", "datetime", "period"
    dated = [level for level in levels if level.dtype.kind == "M" or level.inferred_type in kinds]
    return dated[0] if len(dated) == 1 else None


def check_time_order(source: LazySource, any_column: list[str]) -> None:
    """Lazy rows cannot be sorted, so an index of dates must show that they need not be."""
    stored, source = source.dates, source.select([source.dates] if source.dates else any_column)

    def dates(frame: Frame) -> pd.Index | None:
        return date_index(frame.index) if stored is None else pd.Index(frame.columns[stored])

    def rising(times: pd.Index) -> bool:
        return bool(times.is_monotonic_increasing and times.is_unique)

    def ends(frame: Frame) -> list[Any]:
        times = dates(frame)
        if times is None or not len(times):
            return []
        return times[[0, -1]].unique().tolist() if rising(times) else [None]

    if dates(source.first()) is not None:
        found = source.reduce(ends, parallel.extend)
        if None in found or not rising(pd.Index(found)):
            raise DataError(
                "HAC errors and forward folds follow the index of dates, but its times do not rise "
                "from row to row. Sort the source, or load it into memory."
            )


def _times(frame: Frame, timing: Timing) -> pd.Index | None:
    learned = timing.learned
    if learned is not None and learned.spacing == "rows":
        return None
    values = date_index(frame.index) if timing.time is None else frame.columns[timing.time]
    name, times = timing.time or "index", None
    if values is not None:
        times = calendar.as_times(pd.Series(values), name).rename(timing.time or values.name)
    if learned is not None and (times is None or not calendar.alike(times, learned.first)):
        raise DataError(
            f"The fit took its times from {name!r}, as {learned.first.dtype}. Give the new rows "
            "the same."
        )
    return times
