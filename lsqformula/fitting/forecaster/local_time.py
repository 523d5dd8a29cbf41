"""Steps counted on the local clock, so that a daily pattern keeps its hours in summer time.

A *local step* is a row's step plus the steps by which its time zone is then ahead of UTC. The hour
that the clock skips in spring is a hole, and of the hour that it repeats, the later one is kept.
"""

import numpy as np
import pandas as pd

from lsqformula.data.time import stamps
from lsqformula.data.time.calendar import Calendar
from lsqformula.linalg.precise import Array

_HOUR = stamps.DAY // 24
_MINUTE = _HOUR // 60


def has_zone(calendar: Calendar) -> bool:
    """Return whether the times have a zone, and an hour is a whole number of steps of minutes."""
    step = calendar.step
    if step.unit != "instant" or calendar.last.tz is None:
        return False
    return bool(step.size >= _MINUTE and _HOUR % step.size == 0)


def shifts(calendar: Calendar, times: pd.Index) -> Array:
    """Return what turns the step of each of some times into a local step."""
    if not has_zone(calendar):
        return np.zeros(len(times), np.int64)
    local = times.tz_convert(calendar.last.tz)
    return (stamps.wall_clock(local) - stamps.instants(local)) // int(calendar.step.size)


def not_repeated(series: Array, local_steps: Array) -> Array:
    """Mask the rows whose local step is before those of all later rows of their series."""
    places = series * (np.ptp(local_steps) + 1) + local_steps
    least_from_here = np.minimum.accumulate(places[::-1])[::-1]
    return np.append(places[:-1] < least_from_here[1:], True)


def places_ahead(calendar: Calendar, times: pd.Index, horizon: int) -> Array:
    """Return where each of the next times lies among its series' forecasts, which count locally.

    `times` has `horizon` of them for each series in turn. After a skipped hour, the last lie
    past the horizon. A time that repeats one already observed takes the first forecast.
    """
    changes = (
        shifts(calendar, times).reshape(-1, horizon) - shifts(calendar, calendar.last)[:, None]
    )
    return (np.arange(horizon) + changes).clip(0)
