"""The numbers behind the plots that need the training rows."""

from typing import Any

import numpy as np
import pandas as pd

from lsqformula.design import dtypes
from lsqformula.design.clock import Clock
from lsqformula.design.functions import TEMPORAL
from lsqformula.design.nodes import Column, calls, column_names, describe
from lsqformula.design.table import Rows
from lsqformula.errors import OptionError, UnavailableError, nearest
from lsqformula.linalg.precise import Array
from lsqformula.models import prediction, rowwise
from lsqformula.models.forecast import level_of
from lsqformula.models.many import Many
from lsqformula.models.model import Model

_CURVE_POINTS = 200


def _rows(model: Model) -> Rows:
    sample = model.require_rows("This plot").sample
    if sample.lazy:
        raise UnavailableError(
            "This plot needs the rows in memory. Fit a sample of them to see it."
        )
    mask = sample.criteria.mask(sample.data.head)
    return sample.data.head.rows(None if mask is None else np.flatnonzero(mask))


def fitted_and_residuals(model: Model) -> tuple[Array, Array]:
    """For each of the caller's rows, with NaN for those not used."""
    _rows(model)
    used = np.where(prediction.row_weights(model).to_numpy() > 0, 1.0, np.nan)
    return prediction.fitted(model, False).to_numpy() * used, prediction.fitted(
        model, True
    ).to_numpy() * used


def effect(model: Model, name: str) -> tuple[pd.DataFrame, Array, Array, bool]:
    """Predictions along one column, the others at their mean or commonest level; and the data."""
    design, rows = model.estimate.design, _rows(model)
    names, table = column_names(*design.predictors), rows.table
    if name not in names:
        raise OptionError(f"The model has no column {name!r}. {nearest(str(name), names)}")
    if any(calls(node, TEMPORAL) for node in design.predictors):
        raise UnavailableError(
            "An effect plot cannot hold lags or trends fixed. Use fit.plot.series()."
        )
    levelled = {c.node for c in design.categories}
    new: dict[str, Any] = {}
    for column in map(Column, names):
        kind, own = table.kind(column), column.name == name
        if kind in dtypes.LABELS or column in levelled:
            codes, values, _ = table.coded(column)
            counts = np.bincount(rows.of(codes) + 1, minlength=2)[1:]
            shown = next(
                (c.levels for c in design.categories if c.node == column),
                values[np.flatnonzero(counts)],
            )
            grid, places = (
                (shown, rows.codes(column, shown)) if own else (values[[counts.argmax()]], None)
            )
        else:
            places = rows.evaluate(column)
            numbers = (
                np.linspace(np.nanmin(places), np.nanmax(places), _CURVE_POINTS)
                if own
                else [np.nanmean(places)]
            )
            grid = pd.Index(numbers)
            if kind == "date":
                zone = dtypes.as_dates(table.columns[column.name].iloc[:1]).dt.tz
                grid, places = (
                    pd.to_datetime(grid, unit="D", utc=True).tz_convert(zone),
                    pd.to_datetime(places * 86_400_000, unit="ms").to_numpy(),
                )
            elif kind == "span":
                grid = pd.to_timedelta(grid, "D")
        new[column.name] = grid
        if own:
            x, discrete = places, kind in dtypes.LABELS or column in levelled
    frame = pd.DataFrame(
        {key: grid if key == name else grid.repeat(len(new[name])) for key, grid in new.items()}
    )
    curve = prediction.predict(
        model, frame, "confidence" if model.covariance else None, 0.05, "nan", None
    )
    curve = pd.DataFrame(curve).reindex(columns=prediction.BAND)
    axis = (
        new[name] / pd.Timedelta(1, "D") if isinstance(new[name], pd.TimedeltaIndex) else new[name]
    )
    assert x is not None
    return curve.set_axis(axis), x, rows.evaluate(design.responses[0].node), discrete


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
    keep = model.require_rows("This plot").sample.criteria.mask(table)
    errors = rowwise.on_table(
        estimate, rowwise.residuals(estimate), table, targets=True, keep=keep
    )[0]
    actual = table.rows(span).evaluate(level)
    return (
        table.clock.times[span],
        actual,
        actual - errors[span],
        name if level is response else describe(level),
        key,
    )


def window_times(fits: Many, key: Any) -> tuple[pd.Index, Any]:
    """The times of one series' windows, and where they are among the fits."""
    assert fits.data is not None and fits.data.head.clock is not None
    clock, order = fits.data.head.clock, fits.data.order
    span = _one_series(clock, key)[0]
    return clock.times[span], span if order is None else order[span]
