"""A clock for each group of `fit_by`: every group counts time as a fit of it alone would."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from lsqformula.data.dtypes import Array
from lsqformula.data.time import stamps
from lsqformula.data.time.calendar import Calendar, learn
from lsqformula.data.time.step import Step

# Only a grid that needs no other series to define it is the same for a group alone.
_SHARED = ("trading", "observed", "rows")


def counted_apart(
    pooled: Calendar, steps: Array, times: pd.Index, edges: Array, keys: list[Array], given: Any
) -> tuple[Calendar, Array]:
    """The pooled calendar and steps, corrected for each group. `keys` has each series' codes."""
    if not (pooled.timed and len(times)):
        return pooled, steps
    changes = np.any([np.diff(codes) != 0 for codes in keys], axis=0)
    bounds = np.flatnonzero(np.concatenate([[True], changes, [True]]))

    def from_group_start(values: Array) -> Array:
        return np.repeat(np.minimum.reduceat(values, bounds[:-1]), np.diff(bounds))

    phases, steps = pooled.phases - from_group_start(pooled.phases), steps.copy()
    # A group with a row at every step of the pooled grid would find that grid itself.
    alone = np.logical_or.reduceat(pooled.counts != np.diff(edges), bounds[:-1])
    if pooled.step.unit in _SHARED:
        alone[:] = True
    found: dict[bytes, tuple[Calendar, Array]] = {}
    for low, high in zip(bounds[:-1][alone], bounds[1:][alone]):
        rows, own = slice(edges[low], edges[high]), edges[low : high + 1] - edges[low]
        key = stamps.sort_keys(times)[rows].tobytes() + own.tobytes()
        if key not in found:
            names = {"time": pooled.time, "panel": pooled.panel, "labels": pooled.labels[low:high]}
            found[key] = learn(times[rows], own, given, timed=True, **names)
        phases[low:high], steps[rows] = found[key][0].phases, found[key][1]
    calendars = [calendar for calendar, _ in found.values()]
    same = all(calendar.step.name == pooled.step.name for calendar in calendars)
    doubt = next((calendar.doubt for calendar in calendars if calendar.doubt), "")
    epochs = from_group_start(stamps.elapsed_units(pooled.first))
    step = pooled.step if same else Step("rows")
    counts = steps[edges[1:] - 1] + 1
    return replace(
        pooled, step=step, doubt=doubt, counts=counts, phases=phases, epochs=epochs
    ), steps
