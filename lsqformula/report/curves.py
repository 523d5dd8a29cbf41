"""The numbers behind the plots that need the training rows."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lsqformula.data import dtypes
from lsqformula.data.time.clock import Clock
from lsqformula.errors import OptionError, UnavailableError, nearest
from lsqformula.fitting.many.results import Many
from lsqformula.formula.design import Design
from lsqformula.formula.evaluate import Batch
from lsqformula.formula.expression import Column, calls, column_names, describe
from lsqformula.formula.functions import TEMPORAL
from lsqformula.linalg.precise import Array
from lsqformula.results import prediction
from lsqformula.results.model import Model
from lsqformula.results.series.paths import level_of
from lsqformula.solving import rowwise

_CURVE_POINTS = 200


def _rows(model: Model) -> Batch:
    sample = model.require_problem("This plot").rows
    if sample.lazy:
        raise UnavailableError(
            "This plot needs the rows in memory. Fit a sample of them to see it."
        )
    mask = sample.selection.mask(sample.head)
    return sample.head.rows(None if mask is None else np.flatnonzero(mask))


def fitted_and_residuals(model: Model) -> tuple[Array, Array]:
    """For each of the caller's rows, with NaN for those not used."""
    _rows(model)
    used = np.where(prediction.row_weights(model).to_numpy() > 0, 1.0, np.nan)
    fitted, resid = (prediction.fitted(model, residual) for residual in (False, True))
    return fitted.to_numpy() * used, resid.to_numpy() * used


class _Spread(NamedTuple):
    """One column: values across its range, a typical one, and each row's place on an axis."""

    grid: pd.Index
    typical: pd.Index
    places: Array
    discrete: bool


def _spread(design: Design, rows: Batch, column: Column) -> _Spread:
    kind = rows.table.kind(column)
    levels = next((c.levels for c in design.categories if c.node == column), None)
    if kind in dtypes.LABELS or levels is not None:
        codes, values, _ = rows.table.coded(column)
        counts = np.bincount(rows.of(codes) + 1, minlength=2)[1:]
        levels = values[np.flatnonzero(counts)] if levels is None else levels
        return _Spread(levels, values[[counts.argmax()]], rows.codes(column, levels), True)
    places = rows.evaluate(column)
    grid = np.linspace(np.nanmin(places), np.nanmax(places), _CURVE_POINTS)
    values = pd.Index(np.append(grid, np.nanmean(places)))
    if kind == "date":
        zone = dtypes.as_dates(rows.table.columns[column.name].iloc[:1]).dt.tz
        values = pd.to_datetime(values, unit="D", utc=True).tz_convert(zone)
        places = pd.to_datetime(places * 86_400_000, unit="ms").to_numpy()
    elif kind == "span":
        values = pd.to_timedelta(values, "D")
    return _Spread(values[:-1], values[-1:], places, False)


def effect(model: Model, name: str) -> tuple[pd.DataFrame, Array, Array, bool]:
    """Predictions along one column, the others at their mean or commonest level; and the data."""
    design, rows = model.estimate.design, _rows(model)
    names = column_names(*design.predictors)
    if name not in names:
        raise OptionError(f"The model has no column {name!r}. {nearest(str(name), names)}")
    if any(calls(node, TEMPORAL) for node in design.predictors):
        raise UnavailableError(
            "An effect plot cannot hold lags or trends fixed. Use fit.plot.series()."
        )
    spreads = {column: _spread(design, rows, Column(column)) for column in names}
    grid, _, places, discrete = spreads[name]
    held = {column: spread.typical.repeat(len(grid)) for column, spread in spreads.items()}
    new, interval = pd.DataFrame(held | {name: grid}), "confidence" if model.covariance else None
    curve = pd.DataFrame(prediction.predict(model, new, interval, 0.05, "nan", None))
    axis = grid / pd.Timedelta(1, "D") if isinstance(grid, pd.TimedeltaIndex) else grid
    curve = curve.reindex(columns=prediction.BAND).set_axis(axis)
    return curve, places, rows.evaluate(design.responses[0].node), discrete


def _one_series(clock: Clock, key: Any) -> tuple[slice, Any]:
    labels = clock.calendar.labels.tolist()
    if key is not None and key not in labels:
        raise OptionError(f"No series {key!r}. {nearest(str(key), map(str, labels))}")
    at = 0 if key is None else labels.index(key)
    return slice(clock.edges[at], clock.edges[at + 1]), labels[at]


def series(model: Model, key: Any) -> tuple[pd.Index, Array, Array, str, Any]:
    """One series in time order: its times, level and fitted level, its name and its key."""
    estimate, table = model.estimate, _rows(model).table
    if table.clock is None:
        raise UnavailableError("This fit has no time order. Fit with time=, lag() or trend().")
    span, key = _one_series(table.clock, key)
    name, response = estimate.design.responses[0]
    level = level_of(response)[0]
    criteria = model.require_problem("This plot").rows.selection
    errors = rowwise.on_training(estimate, rowwise.residuals(estimate), table, criteria, 1)[0]
    actual, name = table.rows(span).evaluate(level), name if level is response else describe(level)
    return table.clock.times[span], actual, actual - errors[span], name, key


def window_times(fits: Many, key: Any) -> tuple[pd.Index, Any, Any]:
    """The times of one series' windows, where they are among the fits, and the series' key."""
    assert fits.data is not None and fits.data.head.clock is not None
    clock, order = fits.data.head.clock, fits.data.order
    span, key = _one_series(clock, key)
    return clock.times[span], span if order is None else order[span], key
