"""Where new rows lie on the calendar of a fit."""

from dataclasses import replace

import numpy as np
import pandas as pd

from lsqformula.data.dtypes import Array
from lsqformula.data.time import stamps
from lsqformula.data.time.calendar import Calendar, month_days, rows_within
from lsqformula.data.time.clock import Clock
from lsqformula.data.time.spacing import LONGEST_CLOSURE, closures, weekdays_between, within
from lsqformula.data.time.stamps import DAY
from lsqformula.data.time.step import LAST_DAY, Step

_FILTERED = (
    "These rows cannot be placed in time: the fit counted rows, and some of these were left out "
    "or moved. Pass whole series in order, and pick the rows that you want from the result; or "
    "fit with time= and a fixed step=."
)
_WITHHELD = (
    "These rows cannot be placed in time: a saved model holds only the last of its observed times. "
    "Pass all the rows from the first, or only later ones, and pick those that you want from the "
    "result."
)
_THINNED = (
    "These rows cannot be placed in time: they skip trading days, more than holidays explain. "
    "Give a row for each trading day, or fit with step='B'."
)


def place(times: pd.Index, edges: Array, labels: pd.Index, fitted: Calendar) -> Clock:
    """The clock of new rows, whose steps go on from the fit's wherever that is certain."""
    known = fitted.find(labels)
    new, lengths = known < 0, np.diff(edges)
    step, origins, doubt = fitted.step, fitted.origins[known], fitted.doubt
    phases, unplaced = fitted.phases[known], np.zeros(len(known), bool)
    if step.unit == "rows":
        by = _by_times if fitted.timed else _by_labels
        before, certain = by(times, edges, known, fitted) if len(times) else (known, new)
        steps = rows_within(edges) + np.repeat(np.where(new, 0, before), lengths)
        phases, unplaced = np.where(new, 0.0, phases), ~(certain | new)
        doubt = doubt or (_FILTERED if _is_filtered(times, edges, known, fitted) else "")
    else:
        if step.unit in ("trading", "observed") and len(times):
            extend = _more_trading_days if step.unit == "trading" else _more_times
            step, joined, doubt = extend(step, times, fitted)
            unplaced[:] = not joined
        ticks = step.ticks(times)
        own = new | unplaced
        origins = np.where(own, step.origins(ticks, edges), origins) if own.any() else origins
        steps = step.count(ticks, np.repeat(origins, lengths), times)
        phases = np.where(new, (origins - fitted.origins[0]) / step.size + fitted.phases[0], phases)
    calendar = replace(
        fitted,
        step=step,
        labels=labels,
        first=times[edges[:-1]],
        last=times[edges[1:] - 1],
        counts=steps[edges[1:] - 1] + 1,
        origins=origins,
        phases=phases,
        epochs=fitted.epochs[known],
        days=np.where(new, month_days(step, times, edges, LAST_DAY), fitted.days[known]),
        stamps=None,
    )
    return Clock(calendar, times, edges, steps, doubt=doubt, unplaced=unplaced)


def _more_trading_days(step: Step, times: pd.Index, fitted: Calendar) -> tuple[Step, bool, str]:
    """The step with the new rows' holidays, whether they join the fit's days, and any doubt."""
    days = np.unique(stamps.wall_clock(times) // DAY)
    days = days[np.is_busday(days.astype("M8[D]"))]  # any other is refused as it is counted
    first, last = step.start // DAY, stamps.wall_clock(fitted.last).max() // DAY
    later = np.append(last, days[days > last])
    missing = weekdays_between(later)
    # Between two frames, weekdays without a row pass for holidays only if the fit had as many.
    closed = step.listed.astype("M8[D]")
    reopenings = np.busday_offset(closed, 0, "forward", holidays=closed)
    longest = np.unique(reopenings, return_counts=True)[1].max(initial=1)
    leaps = len(days) and days[0] > last and missing[0] > longest
    alone = leaps or (days < first).any() or np.isin(days, step.listed).any()
    holidays = closures(days if alone else later)
    skipped = weekdays_between(days if alone else later)
    if holidays is None or (len(skipped) > 1 and np.mean(skipped > longest) > 1 / 2):
        return replace(step, listed=step.listed[:0]), False, _THINNED
    listed = holidays if alone else np.append(step.listed, holidays)
    return replace(step, listed=listed), not (alone or (missing > LONGEST_CLOSURE).any()), ""


def _more_times(step: Step, times: pd.Index, _: Calendar) -> tuple[Step, bool, str]:
    """The step with the new rows' times, and whether they join the fit's.

    They do if they overlap them, or follow after a gap that the fit also had.
    """
    own, seen = np.unique(stamps.instants(times)), step.listed
    if step.withheld and len(earlier := own[own < seen[step.withheld]]):
        # A saved model can place rows before its last ones only if they have all of those times.
        if len(earlier) != step.withheld or earlier[0] != seen[0]:
            return replace(step, listed=own, withheld=None), False, _WITHHELD
        seen = np.append(earlier, seen[step.withheld :])
        step = replace(step, withheld=None)
    later = own[own > seen[-1]]
    joined = bool(np.isin(own[own <= seen[-1]], seen).all())
    if len(later) and seen[-1] not in own:
        joined &= bool(np.isclose(np.diff(seen), later[0] - seen[-1], rtol=1e-9, atol=0).any())
    listed = np.append(seen, later) if joined else np.union1d(seen, own)
    if not joined and len(later) == len(own):
        listed = own
    return replace(step, listed=listed), joined, ""


def _by_times(times: pd.Index, edges: Array, known: Array, fitted: Calendar) -> tuple[Array, Array]:
    """The rows before each series of irregular times, and whether that count is certain."""
    at, series = stamps.elapsed_units(times), np.repeat(np.arange(len(known)), np.diff(edges))
    first, last = (stamps.elapsed_units(ends)[known] for ends in (fitted.first, fitted.last))
    counts, widest = fitted.counts[known], fitted.widest_gap * (1 + 1e-9)
    old, gaps = at <= last[series], np.diff(at, prepend=at[0])
    gaps[edges[:-1]] = 0
    overlap = np.bincount(series, old).astype(int)
    # The fit's last row, or else its first, says which row of the series each one is.
    ends_old = (overlap > 0) & (at[edges[:-1] + overlap - 1] == last)
    starts = at[edges[:-1]] == first
    follows = (overlap == 0) & (at[edges[:-1]] - last <= widest)
    whole = np.where(starts, (overlap == counts) | (at[edges[1:] - 1] < last), overlap == 1)
    certain = follows | (
        (starts | ends_old) & whole & (np.bincount(series, old & (gaps > widest)) == 0)
    )
    later = gaps[~old & (gaps > 0) & (known[series] >= 0)]
    thinned = len(later) > 3 and np.median(later) > widest
    return np.where(starts, 0, counts - overlap), certain & (not thinned)


def _by_labels(
    labels: pd.Index, edges: Array, known: Array, fitted: Calendar
) -> tuple[Array, Array]:
    """The rows before each series that has only index labels, and whether that count is certain.

    Any frame may be numbered from 0 or 1, so such labels among the fit's own prove nothing.
    """
    first, counts = labels[edges[:-1]], fitted.counts[known]
    again = np.asarray(first.astype(object) == fitted.first[known].astype(object))
    if not (labels.dtype.kind == fitted.first.dtype.kind == "i"):
        return np.zeros(len(known), int), again
    since, after = (
        first.to_numpy() - ends.to_numpy()[known] for ends in (fitted.first, fitted.last)
    )
    renumbered = 0 in fitted.first or 0 in first or (1 in fitted.first and 1 in first)
    if fitted.widest_gap == 1 and not fitted.panel:  # each label is a step
        return np.maximum(since, 0), (after > 0) | ((since >= 0) & (not renumbered))
    follows = (after > 0) & (after <= fitted.widest_gap) & (fitted.widest_gap < np.inf)
    follows &= 0 not in first
    return np.where(follows, counts, 0), follows | (again & (not renumbered))


def _is_filtered(times: pd.Index, edges: Array, known: Array, fitted: Calendar) -> bool:
    """Whether times or labels show that rows were left out of a series, or moved."""
    if not fitted.timed and len(times):
        if not times.is_unique:  # frames laid end to end
            return False
        if times.dtype.kind == "i":
            gaps = within(times.to_numpy(), edges)
            if (gaps > 0).all() and np.ptp(times.to_numpy()) == len(times) - 1:
                return False
            if fitted.widest_gap < np.inf and ((gaps < 0) | (gaps > fitted.widest_gap)).any():
                return True
    if fitted.stamps is None or fitted.doubt or len(times) < 2:
        return False
    series = np.repeat(known, np.diff(edges))
    own = np.repeat(np.arange(len(fitted.counts)), fitted.counts)
    own = pd.MultiIndex.from_arrays([own, fitted.stamps])
    if not own.is_unique:
        return False
    rows = own.get_indexer(pd.MultiIndex.from_arrays([series, times]))
    pairs = (rows[:-1] >= 0) & (rows[1:] >= 0) & (np.diff(series) == 0)
    return bool((np.diff(rows)[pairs] != 1).any())
