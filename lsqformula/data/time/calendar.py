"""What is known of each series' time, apart from its rows. A fit keeps it to place new rows.

Rows are sorted by series and time, and series i has those from `edges[i]` up to `edges[i + 1]`. A
*doubt* is the message to raise if anything counts steps that the times leave open.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from lsqformula.data.dtypes import Array, positions
from lsqformula.data.time import segments, stamps
from lsqformula.data.time.spacing import find_step
from lsqformula.data.time.spans import Span
from lsqformula.data.time.step import LAST_DAY, Step, days_of_month, named_step
from lsqformula.errors import DataError, OptionError

_BY_SERIES = ("labels", "first", "last", "counts", "origins", "phases", "epochs", "days")
_DESCRIPTIONS = {
    "trading": "The times are trading days, so a holiday is no step.",
    "observed": "Time counts the observed times.",
    "rows": "The times are irregular, so time counts rows.",
}


@dataclass(frozen=True, eq=False)
class Calendar:
    """One step of time, and where each series starts and ends. Arrays have an entry a series.

    A *tick* is a time as a number in the step's unit (see `Step`). Step k of series i lies at the
    tick `origins[i] + k * step.size`.
    """

    time: str | None  # the column, or None for the index or the row order
    panel: tuple[str, ...]
    timed: bool  # if not, `first`, `last` and `stamps` hold index labels
    step: Step
    doubt: str  # why steps cannot be counted, if the times leave that open
    labels: pd.Index  # one None without a panel; tuples for a panel of several columns
    first: pd.Index
    last: pd.Index
    counts: Array  # the steps from the first time to the last, both included
    origins: Array  # the tick of step 0
    phases: Array  # the steps from the earliest time of any series to step 0
    epochs: Array  # the time from which elapsed() counts
    days: Array  # of the month, for steps in months
    widest_gap: float  # between rows, where they are counted: in days, units or index labels
    # Every row's time or label, where rows are counted. A saved model does not hold them.
    stamps: pd.Index | None = None

    def __post_init__(self) -> None:
        if any(np.shape(getattr(self, name)) != (len(self.labels),) for name in _BY_SERIES):
            raise ValueError("its calendar is inconsistent")

    def select(self, series: Array) -> "Calendar":
        """Return the calendar of the series at some positions."""
        return replace(self, stamps=None, **{n: getattr(self, n)[series] for n in _BY_SERIES})

    def followed_by(self, newer: "Calendar") -> "Calendar":
        """Return a calendar of newer rows, with this one's series before its own."""
        pairs = {name: (getattr(self, name), getattr(newer, name)) for name in _BY_SERIES}
        joined: dict[str, Any] = {
            name: a.append(b) if isinstance(a, pd.Index) else np.append(a, b)
            for name, (a, b) in pairs.items()
        }
        return replace(newer, stamps=None, **joined)

    def find(self, labels: pd.Index) -> Array:
        """Return the position of each labelled series in this calendar, or -1 for a new one."""
        return positions(labels, self.labels) if self.panel else np.zeros(len(labels), int)

    def times_at(self, series: Array, steps: Array) -> pd.Index | None:
        """Return the time of each pair of a series and a step, or None if they cannot be known."""
        if not self.timed:
            return None
        step = self.step
        if step.unit == "rows" and step.weekmask:
            # A file of format 1 counts trading days as rows. Those to come fall on weekdays.
            step = Step("weekday", start=int(stamps.wall_clock(self.last).min()))
            ticks = step.ticks(self.last)[series] + steps - (self.counts[series] - 1)
        else:
            ticks = self.origins[series] + steps * step.size
        return step.times(ticks, self.last[series], self.days[series])

    @property
    def span(self) -> Span | None:
        """The length of a step, if the times are dates and every step has the same."""
        if self.step.unit != "period":
            return self.step.span
        period = self.last[0]
        start, end = period.start_time, (period + int(self.step.size)).start_time
        length = (end - start) // pd.Timedelta(1, "us")
        return Span.near(length + 1) if length > 27 * stamps.DAY else Span(0, length)

    def steps_in(self, span: int | str) -> int:
        """Return the number of steps in a span of time such as "1D". A number is returned as is."""
        if not isinstance(span, str):
            return span
        if self.doubt:
            raise DataError(self.doubt)
        wanted = Span.of(span, "A lag")
        step_span = self.span
        if step_span is None:
            raise OptionError(
                f"{span!r} is a span of time, which needs dates at one fixed step, such as "
                "step='h', in every series and group. Give a number of steps instead."
            )
        if not wanted.is_multiple_of(step_span):
            raise OptionError(
                f"{span!r} is not a whole number of steps of {str(step_span)!r}. Give a number "
                "of steps."
            )
        return wanted.size // step_span.size

    def __str__(self) -> str:
        """Say what a step is, in a sentence for the summary."""
        if not self.timed:
            return "No times were given, so time counts rows in their order."
        step = self.step
        months = f"{step.size} month{'s' * (step.size > 1)}"
        name = months if step.unit == "month" else repr(step.name)
        grid = f"Time counts steps of {name} on a regular grid, so no lag skips a hole."
        return _DESCRIPTIONS.get(step.unit, grid)


def learn(
    times: pd.Index, edges: Array, given: object, timed: bool = True
) -> tuple[Calendar, Array]:
    """Return the calendar of rows that are sorted by series and time, and each row's step.

    `given` is the step that the user or the index names, or None to infer it from the times. Unless
    `timed`, the times are index labels. The caller names the calendar's columns and series.
    """
    if not timed and given is not None and str(given) not in ("rows", "observed"):
        raise OptionError(f"step={given!r} needs times. Name their column with time=.")
    day = LAST_DAY
    doubt = ""
    if not (timed and len(times)):
        step = Step("rows")
    elif given is None:
        step, doubt = find_step(times, edges)
    else:
        step, day = named_step(given, times)
    count = len(edges) - 1
    counts_rows = step.unit == "rows"
    if counts_rows:
        origins = np.zeros(count, np.int64)
        steps = segments.rows_within(edges)
    else:
        ticks = step.ticks(times)
        origins = step.origins(ticks, edges)
        steps = step.count(ticks, segments.by_row(origins, edges), times)
    first = times[edges[:-1]]
    calendar = Calendar(
        time=None,
        panel=(),
        timed=timed,
        step=step,
        doubt=doubt,
        labels=pd.Index(np.full(count, None)),
        first=first,
        last=times[edges[1:] - 1],
        counts=steps[edges[1:] - 1] + 1,
        origins=origins,
        phases=(origins - (origins.min() if count else 0)) / step.size,
        epochs=np.full(count, stamps.elapsed_units(first).min() if timed and count else 0.0),
        days=month_days(step, times, edges, day),
        widest_gap=_widest_gap(times, edges, timed) if counts_rows else 0.0,
        stamps=times if counts_rows else None,
    )
    return calendar, steps


def recount_by_group(
    pooled: Calendar, steps: Array, times: pd.Index, edges: Array, keys: list[Array], given: object
) -> tuple[Calendar, Array]:
    """Correct a calendar and steps, so that each group of `fit_by` counts time as it would alone.

    `pooled` and `steps` are what `learn` found for all the rows. Each array in `keys` has each
    series' code in one of the grouping columns.
    """
    if not (pooled.timed and len(times)):
        return pooled, steps
    breaks = np.any([np.diff(codes) != 0 for codes in keys], axis=0)
    groups = segments.from_breaks(breaks, len(edges) - 1)  # edges among the series

    def least_in_group(values: Array) -> Array:
        return segments.by_row(np.minimum.reduceat(values, groups[:-1]), groups)

    phases = pooled.phases - least_in_group(pooled.phases)
    steps = steps.copy()
    # A group with a row at every step of the pooled grid would find that grid itself.
    relearn = np.logical_or.reduceat(pooled.counts != np.diff(edges), groups[:-1])
    if pooled.step.unit in ("trading", "observed", "rows"):  # unless other series define it
        relearn[:] = True
    learned: dict[bytes, tuple[Calendar, Array]] = {}  # groups with the same times share one
    for low, high in zip(groups[:-1][relearn], groups[1:][relearn]):
        rows = slice(edges[low], edges[high])
        own_edges = edges[low : high + 1] - edges[low]
        key = stamps.sort_keys(times)[rows].tobytes() + own_edges.tobytes()
        if key not in learned:
            learned[key] = learn(times[rows], own_edges, given)
        calendar, steps[rows] = learned[key]
        phases[low:high] = calendar.phases
    calendars = [calendar for calendar, _ in learned.values()]
    share_step = all(calendar.step.name == pooled.step.name for calendar in calendars)
    corrected = replace(
        pooled,
        step=pooled.step if share_step else Step("rows"),
        doubt=next((calendar.doubt for calendar in calendars if calendar.doubt), ""),
        counts=steps[edges[1:] - 1] + 1,
        phases=phases,
        epochs=least_in_group(stamps.elapsed_units(pooled.first)),
    )
    return corrected, steps


def month_days(step: Step, times: pd.Index, edges: Array, usual: int) -> Array:
    """Return the day of the month on which each series will go on: its own, or else `usual`."""
    if step.unit != "month" or not len(times):
        return np.zeros(len(edges) - 1, np.int64)
    kept_days = days_of_month(times, edges, usual)
    return np.where(kept_days < 0, usual, kept_days)


def _widest_gap(times: pd.Index, edges: Array, timed: bool) -> float:
    """Return the largest gap between rows of a series. Index labels must be rising integers.

    The gap is infinite for any other labels.
    """
    if not timed and times.dtype.kind != "i":
        return np.inf
    gaps = segments.gaps(stamps.elapsed_units(times), edges)
    return float(gaps.max(initial=not timed)) if timed or (gaps > 0).all() else np.inf
