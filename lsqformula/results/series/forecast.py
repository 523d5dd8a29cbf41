"""A forecast: its future rows and times, its values and its intervals."""

from typing import Any

import numpy as np
import pandas as pd

from lsqformula import limits
from lsqformula.data.sources import open_source
from lsqformula.data.sources.frames import Frame
from lsqformula.data.time import calendar as times
from lsqformula.data.time.clock import Calendar
from lsqformula.data.time.order import date_index
from lsqformula.errors import (
    DataError,
    OptionError,
    UnavailableError,
    check_limit,
    listing,
    warn,
    whole_number,
)
from lsqformula.formula.expression import Column, calls
from lsqformula.formula.fill import Filler
from lsqformula.formula.functions import TEMPORAL
from lsqformula.linalg.precise import Array
from lsqformula.results import prediction
from lsqformula.results.model import Model
from lsqformula.results.series.history import History, history
from lsqformula.results.series.paths import Paths
from lsqformula.rows.columns import attach, check_kinds
from lsqformula.rows.rows import entangled, table_of
from lsqformula.solving.covariance import t_quantile
from lsqformula.solving.problem import block_of


def is_timed(model: Model) -> bool:
    design, calendar = model.estimate.design, model.calendar
    nodes = *design.predictors, design.responses[0].node
    if calendar is None:
        return False
    return calendar.time is not None or any(calls(node, TEMPORAL) for node in nodes)


def forecast(model: Model, steps: Any, future: Any, alpha: float) -> pd.DataFrame:
    estimate, calendar = model.estimate, model.calendar
    if calendar is None or not is_timed(model):
        raise UnavailableError(
            "forecast needs a term such as lag() or trend(), or time=. For other models, use "
            "predict."
        )
    if estimate.design.entangled:
        raise entangled(estimate.design.entangled[0], "forecast")
    past, steps = history(model), whole_number(steps, "steps")
    check_limit(steps, limits.FORECAST_STEPS, "The forecast has {} steps", "Use fewer.")
    count = len(past.last)
    cells = count * (steps + min(past.length, steps)) * (past.length + 1)
    check_limit(cells, limits.GRAM_CELLS, "The forecast takes {} numbers", "Use fewer steps.")
    columns, stamps = _future(model, past, calendar, steps, future)
    index = _continued(past, calendar, steps, stamps)
    design_uses_time = calendar.time is not None and calendar.time in estimate.design.kinds
    if index is not None and design_uses_time:
        columns.setdefault(str(calendar.time), pd.Series(index))
    if calendar.panel is not None:
        columns[calendar.panel] = pd.Series(past.labels.repeat(steps))
    elapsed = np.full((count, steps), np.nan)
    if index is not None and calendar.spacing != "rows":
        origin = times.elapsed_units(calendar.first).min()
        elapsed = times.elapsed_units(index).reshape(count, steps) - origin
    elif index is None and any(calls(node, ("elapsed",)) for node in estimate.design.predictors):
        raise DataError(
            "The times are irregular, so the forecast needs future values of "
            f"{calendar.time or 'the index'!r}: fit.forecast(steps, future)."
        )
    paths = Paths(model, past, calendar, columns, elapsed)
    levels = paths.iterate()
    if len(short := past.labels[np.isnan(levels).any(axis=1)]):
        warn(f"The forecasts of {listing(short.tolist())} are NaN, as a lagged value is missing.")
    half = _half_widths(model, paths, levels, columns, alpha)
    if index is None:
        index = pd.Index(np.tile(np.arange(1, steps + 1), count), name="step")
    if calendar.panel is not None:
        index = pd.MultiIndex.from_arrays([past.labels.repeat(steps).rename(calendar.panel), index])
    band = np.stack([levels, levels - half, levels + half])
    return pd.DataFrame(band.reshape(3, -1).T, index, prediction.BAND)


def _half_widths(
    model: Model, paths: Paths, levels: Array, future: dict[str, pd.Series], alpha: float
) -> Any:
    """Of the intervals, which allow for the errors of all steps so far and for that of θ."""
    covariance, lack = model.covariance, f"has no valid formula under {model.method}"
    if covariance is None or (model.weights is not None and model.weights not in future):
        lack = f"needs future values of the weights {model.weights!r}" if covariance else lack
        warn(f"A forecast interval {lack}, so lower and upper are NaN.")
        return np.nan
    own = np.full(levels.shape, covariance.sigma2)
    if model.weights is not None:
        own /= future[model.weights].to_numpy(float).reshape(levels.shape)
    filler = Filler(paths.estimate.design, targets=False)
    block = block_of(filler, paths.rows(0, paths.steps, paths.values))
    variance = paths.shocks(levels, np.sqrt(model.mse), own)
    variance += covariance.of_rows(paths.estimate, block).reshape(levels.shape)
    return t_quantile(covariance.df, alpha) * np.sqrt(variance)


def _future(
    model: Model, past: History, calendar: Calendar, steps: int, data: Any
) -> tuple[dict[str, pd.Series], pd.Index | None]:
    """The first `steps` future rows of each series in turn, and their times if given."""
    if data is None:
        return {}, None
    frame, kinds = open_source(data), model.estimate.design.kinds
    if not isinstance(frame, Frame):
        raise OptionError("The future values must be a frame in memory.")
    for name in (calendar.time, calendar.panel):
        if name is not None and (name == calendar.panel or name in frame.index.names):
            frame = attach(frame, name, "time")[0].first()
    wanted = *kinds, model.weights, calendar.time, calendar.panel
    frame = frame.select([name for name in frame.columns if name in wanted])
    check_kinds(table_of(frame), kinds, "the future rows")
    given = date_index(frame.index) if calendar.time is None else frame.columns.get(calendar.time)
    given = None if calendar.spacing == "rows" else given
    stamps = None if given is None else times.as_times(pd.Series(given), calendar.time or "index")
    series = np.zeros(len(frame), int)
    if calendar.panel is not None:
        series = table_of(frame).codes(Column(calendar.panel), past.labels)
    within = np.arange(len(frame)) if stamps is None else times.sort_keys(stamps)
    order = np.lexsort((within, series))
    starts = series[order].searchsorted(np.arange(len(past.last) + 1))
    if np.diff(starts).min() < steps:
        raise DataError(
            f"The forecast has {steps:,} steps, but the future frame has {np.diff(starts).min():,} "
            "rows for a series. Give a row for each step."
        )
    counted = calendar.spacing == "rows" and calendar.panel is None and len(frame) > steps
    if counted and past.last[0] in frame.index:
        raise DataError(
            f"The future frame holds the series' own last row, {past.last[0]}. Pass only the "
            f"{steps:,} rows that follow it."
        )
    rows = order[(starts[:-1, None] + np.arange(steps)).ravel()]
    return dict(frame.take(rows).columns), None if stamps is None else stamps[rows]


def _continued(
    past: History, calendar: Calendar, steps: int, given: pd.Index | None
) -> pd.Index | None:
    """The future times of every series, or None if nothing tells them."""
    last, grid = past.last, calendar.grid
    if grid is not None:
        parts = [grid.after(last[i : i + 1], steps, past.month_ends) for i in range(len(last))]
    elif given is not None:
        if not (times.alike(given, last) and (given > last.repeat(steps)).all()):
            raise DataError(f"The future rows must come after the series' last time, {last.max()}.")
        if calendar.spacing == "trading days":
            _check_unbroken(calendar, last, given, steps)
        return given.rename(last.name)
    elif calendar.spacing == "trading days" and isinstance(last, pd.DatetimeIndex):
        parts = [pd.bdate_range(t, periods=steps + 1, normalize=False)[1:] for t in last]
        parts = [part.as_unit(last.unit) for part in parts]
    elif calendar.spacing == "rows":
        integers = calendar.panel is None and last.dtype.kind == "i"
        numbered = integers and last[0] - calendar.first[0] + 1 == past.counters[0, 0]
        ends = last.to_numpy() + 1 if numbered else past.counters[0].astype(int)
        labels = (ends[:, None] + np.arange(steps)).ravel()
        return pd.Index(labels, name=last.name if numbered else None)
    else:
        return None
    index = parts[0].append(parts[1:]).rename(last.name)
    if grid is None or given is None:
        return index
    if not times.alike(given, last) or (grid.steps(given, "future") != grid.steps(index, "")).any():
        raise DataError(
            f"The future rows must follow the series step by step, from {index[0]}, but they start "
            f"at {given[0]} or skip a step."
        )
    return index


def _check_unbroken(calendar: Calendar, last: pd.Index, given: pd.Index, steps: int) -> None:
    later = np.flatnonzero(np.arange(len(given)) % steps)
    joins = calendar.resumes(times.distances(last, given[::steps], calendar.spacing))
    gaps = times.distances(given[later - 1], given[later], calendar.spacing)
    if not joins.all() or calendar.is_thinned(gaps):
        raise DataError(
            f"The future rows skip trading days after {last[joins.argmin()]}. Give a row for each, "
            "or leave out their dates."
        )
