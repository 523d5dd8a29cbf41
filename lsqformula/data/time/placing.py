"""Where new rows lie on the calendar of a fit.

On a fixed grid, a time says which step it is. Where steps are trading days, observed times or rows,
there may be unseen steps between the fit's rows and the new ones. A series whose distance from the
fit is uncertain is marked *unplaced*: its lags still work among its own rows, but `trend()` and
the like raise. If rows seem to be missing among the new ones, the clock gets a doubt, and nothing
may count steps.

Rows are sorted by series and time, and series i has those from `edges[i]` up to `edges[i + 1]`.
`in_fit` is each new series' position in the `fitted` calendar, or -1. A *doubt* is the message to
raise if anything counts steps that the times leave open.
"""

from dataclasses import replace

import numpy as np
import pandas as pd

from lsqformula.data.dtypes import Array
from lsqformula.data.time import segments, spacing, stamps
from lsqformula.data.time.calendar import Calendar, month_days
from lsqformula.data.time.clock import Clock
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
    """Return the clock of sorted new rows, whose steps go on from the fit's where that is certain.

    `times` are index labels if the fit had no times, and `labels` name the series.
    """
    in_fit = fitted.find(labels)
    is_new = in_fit < 0
    step = fitted.step
    doubt = fitted.doubt
    origins = fitted.origins[in_fit]
    unplaced = np.zeros(len(labels), bool)
    if step.unit == "rows":
        steps = segments.rows_within(edges)
        if len(times):
            count_before = _rows_before_by_time if fitted.timed else _rows_before_by_label
            before, certain = count_before(times, edges, in_fit, fitted)
            steps += segments.by_row(np.where(is_new, 0, before), edges)
            unplaced = ~(certain | is_new)
        if not doubt and _is_filtered(times, edges, in_fit, fitted):
            doubt = _FILTERED
        new_phases = np.zeros(len(labels))
    else:
        if step.unit in ("trading", "observed") and len(times):
            if step.unit == "trading":
                step, joined, doubt = _extend_trading_days(times, fitted)
            else:
                step, joined, doubt = _extend_observed_times(times, step)
            unplaced[:] = not joined
        ticks = step.ticks(times)
        starts_afresh = is_new | unplaced
        if starts_afresh.any():
            origins = np.where(starts_afresh, step.origins(ticks, edges), origins)
        steps = step.count(ticks, segments.by_row(origins, edges), times)
        new_phases = (origins - fitted.origins[0]) / step.size + fitted.phases[0]
    calendar = replace(
        fitted,
        step=step,
        labels=labels,
        first=times[edges[:-1]],
        last=times[edges[1:] - 1],
        counts=steps[edges[1:] - 1] + 1,
        origins=origins,
        phases=np.where(is_new, new_phases, fitted.phases[in_fit]),
        epochs=fitted.epochs[in_fit],
        days=np.where(is_new, month_days(step, times, edges, LAST_DAY), fitted.days[in_fit]),
        stamps=None,
    )
    return Clock(calendar, times, edges, steps, doubt=doubt, unplaced=unplaced)


def _extend_trading_days(times: pd.Index, fitted: Calendar) -> tuple[Step, bool, str]:
    """Return the step with the new rows' holidays, whether they join the fit's days, and a doubt.

    Weekdays between the fit and the new rows pass for holidays only if the fit had as long a run.
    Rows that leap further, start before the fit or fall on its holidays get holidays of their own.
    """
    step = fitted.step
    days = np.unique(stamps.wall_clock(times) // DAY)
    days = days[np.is_busday(days.astype("M8[D]"))]  # any other is refused as it is counted
    first = step.start // DAY
    last = stamps.wall_clock(fitted.last).max() // DAY
    later = np.append(last, days[days > last])
    closed = step.listed.astype("M8[D]")
    reopenings = np.busday_offset(closed, 0, "forward", holidays=closed)
    longest_holiday = np.unique(reopenings, return_counts=True)[1].max(initial=1)
    leaps = len(days) and days[0] > last and spacing.weekdays_between(later)[0] > longest_holiday
    apart = leaps or (days < first).any() or np.isin(days, step.listed).any()
    open_days = days if apart else later
    holidays = spacing.holidays_between(open_days)
    skipped = spacing.weekdays_between(open_days)
    if holidays is None or (len(skipped) > 1 and np.mean(skipped > longest_holiday) > 1 / 2):
        return replace(step, listed=step.listed[:0]), False, _THINNED
    if apart:
        return replace(step, listed=holidays), False, ""
    has_hole = (skipped > spacing.LONGEST_CLOSURE).any()
    return replace(step, listed=np.append(step.listed, holidays)), not has_hole, ""


def _extend_observed_times(times: pd.Index, step: Step) -> tuple[Step, bool, str]:
    """Return the step with the new rows' times, whether they join the fit's, and any doubt.

    They do if they overlap them, or follow after a gap that the fit also had.
    """
    new_times = np.unique(stamps.instants(times))
    seen = step.listed
    if step.withheld and new_times[0] < seen[step.withheld]:
        earlier = new_times[new_times < seen[step.withheld]]
        # A saved model can place rows before its last ones only if they have all of those times.
        if len(earlier) != step.withheld or earlier[0] != seen[0]:
            return replace(step, listed=new_times, withheld=None), False, _WITHHELD
        seen = np.append(earlier, seen[step.withheld :])
        step = replace(step, withheld=None)
    later = new_times[new_times > seen[-1]]
    joined = bool(np.isin(new_times[new_times <= seen[-1]], seen).all())
    if len(later) and seen[-1] not in new_times:
        joined &= bool(np.isclose(np.diff(seen), later[0] - seen[-1], rtol=1e-9, atol=0).any())
    listed = np.append(seen, later) if joined else np.union1d(seen, new_times)
    if not joined and len(later) == len(new_times):
        listed = new_times
    return replace(step, listed=listed), joined, ""


def _rows_before_by_time(
    times: pd.Index, edges: Array, in_fit: Array, fitted: Calendar
) -> tuple[Array, Array]:
    """Return how many of the fit's rows precede each new series, and whether that is certain.

    The times are irregular. The count is certain if a series starts at the fit's first time, starts
    at its last, or follows it after a gap no wider than the fit's widest.
    """
    elapsed = stamps.elapsed_units(times)
    series = segments.series_of_rows(edges)
    first = stamps.elapsed_units(fitted.first)[in_fit]
    last = stamps.elapsed_units(fitted.last)[in_fit]
    counts = fitted.counts[in_fit]
    widest = fitted.widest_gap * (1 + 1e-9)
    gaps = np.diff(elapsed, prepend=elapsed[0])
    gaps[edges[:-1]] = 0
    is_old = elapsed <= last[series]
    overlap = np.bincount(series, is_old).astype(int)

    start = elapsed[edges[:-1]]
    from_first = start == first
    # A series that starts with the fit must have all of its rows, or else stop before its end.
    is_complete = (overlap == counts) | (elapsed[edges[1:] - 1] < last)
    skips_none = np.bincount(series, is_old & (gaps > widest)) == 0
    from_last = (start == last) & (overlap == 1)
    follows = (overlap == 0) & (start - last <= widest)
    certain = follows | np.where(from_first, is_complete & skips_none, from_last)

    later_gaps = gaps[~is_old & (gaps > 0) & (in_fit[series] >= 0)]
    thinned = len(later_gaps) > 3 and np.median(later_gaps) > widest
    return np.where(from_first, 0, counts - overlap), certain & (not thinned)


def _rows_before_by_label(
    labels: pd.Index, edges: Array, in_fit: Array, fitted: Calendar
) -> tuple[Array, Array]:
    """Return how many of the fit's rows precede each new series, and whether that is certain.

    There are no times, so the index decides. Any frame may be numbered from 0 or 1, so such labels
    among the fit's own prove nothing. `results.forecast.own_rows` settles those by the response.
    """
    first = labels[edges[:-1]]
    same_start = np.asarray(first.astype(object) == fitted.first[in_fit].astype(object))
    if not (labels.dtype.kind == fitted.first.dtype.kind == "i"):
        return np.zeros(len(in_fit), int), same_start
    since_first = first.to_numpy() - fitted.first.to_numpy()[in_fit]
    since_last = first.to_numpy() - fitted.last.to_numpy()[in_fit]
    maybe_renumbered = 0 in fitted.first or 0 in first or (1 in fitted.first and 1 in first)
    if fitted.widest_gap == 1 and not fitted.panel:  # each label is a step
        certain = (since_last > 0) | ((since_first >= 0) & (not maybe_renumbered))
        return np.maximum(since_first, 0), certain
    follows = (since_last > 0) & (since_last <= fitted.widest_gap) & (fitted.widest_gap < np.inf)
    follows &= 0 not in first
    before = np.where(follows, fitted.counts[in_fit], 0)
    return before, follows | (same_start & (not maybe_renumbered))


def _is_filtered(times: pd.Index, edges: Array, in_fit: Array, fitted: Calendar) -> bool:
    """Return whether times or labels show that rows were left out of a series, or moved.

    They do if integer labels fall, or jump further than the fit's did, or if neighbouring rows are
    both the fit's own but were not neighbours there.
    """
    if not fitted.timed and len(times):
        if not times.is_unique:  # frames laid end to end
            return False
        if times.dtype.kind == "i":
            gaps = segments.gaps(times.to_numpy(), edges)
            if (gaps > 0).all() and np.ptp(times.to_numpy()) == len(times) - 1:
                return False
            if fitted.widest_gap < np.inf and ((gaps < 0) | (gaps > fitted.widest_gap)).any():
                return True
    if fitted.stamps is None or fitted.doubt or len(times) < 2:
        return False
    fit_series = np.repeat(np.arange(len(fitted.counts)), fitted.counts)
    fit_rows = pd.MultiIndex.from_arrays([fit_series, fitted.stamps])
    if not fit_rows.is_unique:
        return False
    series = segments.by_row(in_fit, edges)
    rows = fit_rows.get_indexer(pd.MultiIndex.from_arrays([series, times]))
    neighbours = (rows[:-1] >= 0) & (rows[1:] >= 0) & (np.diff(series) == 0)
    return bool((np.diff(rows)[neighbours] != 1).any())
