"""From a frame to a fitted forecaster, and from that to a frame of forecasts.

A *member* is one of the simple models whose forecasts are averaged. The `Ensemble` holds what the
members share, and a `Ragged` holds series of unequal lengths.
"""

import numbers
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from lsqformula import limits
from lsqformula.data.sources import Source
from lsqformula.data.time.calendar import Calendar
from lsqformula.data.time.order import Timing
from lsqformula.errors import DataError, OptionError, check_limit, warn, whole_number
from lsqformula.fitting.forecaster import backtest, local_time, reading
from lsqformula.fitting.forecaster.backtest import Backtest
from lsqformula.fitting.options import Options
from lsqformula.linalg.forecasting import seasons
from lsqformula.linalg.forecasting.ensemble import Ensemble, Forecasts, average
from lsqformula.linalg.forecasting.series import Ragged
from lsqformula.linalg.precise import Array
from lsqformula.results.forecast.future import Future
from lsqformula.results.forecast.history import History
from lsqformula.results.prediction import BAND
from lsqformula.solving.covariance import checked_alpha


@dataclass(frozen=True, eq=False)
class ForecasterModel:
    """All that a forecaster knows, and so all that its file holds."""

    response: str
    calendar: Calendar  # in which each series ends at its last value
    ends: Ragged  # the steps of each series that the members read
    ensemble: Ensemble
    backtest: Backtest

    def __post_init__(self) -> None:
        shape = len(self.ensemble.names), self.ensemble.horizon
        if len(self.ends) != len(self.calendar.labels) or self.backtest.weights.shape != shape:
            raise ValueError("its forecaster is inconsistent")

    def for_saving(self) -> "ForecasterModel":
        """Return the model without any observed times from before the ends that it keeps."""
        calendar = self.calendar
        earlier = int((calendar.origins + calendar.counts - self.ends.lengths).min())
        return replace(self, calendar=replace(calendar, step=calendar.step.withholding(earlier)))


def fit(
    response: Any, horizon: Any, source: Source, options: Options, periods: Any
) -> ForecasterModel:
    """Read the series, fit what their members share, and backtest the whole."""
    if not pd.api.types.is_scalar(response):
        raise OptionError(
            "A forecaster takes the name of one column. For several, stack them with df.melt() "
            "and give panel=."
        )
    response = str(response)
    horizon = whole_number(horizon, "horizon")
    check_limit(horizon, limits.FORECAST_STEPS, "The horizon is {} steps", "Use a shorter one.")
    timing = Timing(options.time, options.panel, distinct=True, step=options.step)
    observed = reading.read(source, response, timing)
    if observed is None:
        raise DataError(f"No row has a value of {response!r}, so there is nothing to forecast.")
    calendar = observed.calendar
    _check_size(calendar, horizon)
    if periods is not None:
        periods = _checked_periods(periods)
    elif (periods := reading.calendar_periods(calendar, horizon)) is None:
        periods = tuple(map(float, seasons.find_periods(observed.ends(seasons.STEPS))))
    ensemble = Ensemble(horizon, periods)
    series = observed.ends(backtest.reach(ensemble))
    ensemble = ensemble.fitted_to(series)
    tested = backtest.run(ensemble, series)
    return ForecasterModel(response, calendar, observed.ends(ensemble.window), ensemble, tested)


def _check_size(calendar: Calendar, horizon: int) -> None:
    rows = len(calendar.labels) * horizon
    remedy = "Use fewer series, or a shorter horizon."
    check_limit(rows, limits.SERIES_CELLS, "The forecast would have {} rows", remedy)


def _checked_periods(given: Any) -> tuple[float, ...]:
    """Return the periods that `seasons=` lists, from the shortest. A period of 1 is no season."""
    listed = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    for period in listed:
        is_number = isinstance(period, numbers.Real) and not isinstance(period, bool)
        if not (is_number and (period == 1 or 2 <= period <= reading.LONGEST_SEASON)):
            raise OptionError(
                f"seasons= takes the steps in each cycle, from 2 to {reading.LONGEST_SEASON:,}, "
                f"such as 12 or [24, 168], or [] for none. It cannot use {period!r}."
            )
    return tuple(sorted({float(period) for period in listed} - {1}))


def forecast(model: ForecasterModel, alpha: float, history: Source | None) -> pd.DataFrame:
    """Forecast every series, each from its last value in `history` if it has one there."""
    alpha = checked_alpha(alpha)
    calendar = model.calendar
    newer = None
    if history is not None:
        timing = Timing(calendar.time, calendar.panel, distinct=True, learned=calendar)
        newer = reading.read(history, model.response, timing)
    if newer is None:
        return table(model, calendar, model.ends, alpha)
    _check_size(newer.calendar, model.ensemble.horizon)
    ends = newer.after(calendar, model.ends).ends(model.ensemble.window)
    ahead = table(model, newer.calendar, ends, alpha)
    in_fit = calendar.find(newer.calendar.labels)
    others = np.setdiff1d(np.arange(len(model.ends)), in_fit)
    if len(others):
        rest = table(model, calendar.select(others), model.ends.take(others), alpha)
        ahead = pd.concat([ahead, rest])
    # The fit's series keep their order, and new ones follow.
    places = np.append(np.where(in_fit < 0, len(model.ends), in_fit), others)
    return ahead.iloc[places.repeat(model.ensemble.horizon).argsort(kind="stable")]


def table(model: ForecasterModel, calendar: Calendar, ends: Ragged, alpha: float) -> pd.DataFrame:
    """Return the forecasts of some series with their intervals, on the times that follow them."""
    horizon = model.ensemble.horizon
    future = Future(History(calendar, 0, {}), horizon, 0, None, {})
    band = _band(model, ends, alpha)
    if local_time.has_zone(calendar):
        places = local_time.places_ahead(calendar, future.times, horizon)
        while (lacking := min(places.max() + 1 - band.shape[1], horizon)) > 0:
            # Steps past the horizon are forecast from a later origin, with forecasts as the values.
            later = ends.followed_by(band[:, : band.shape[1] + lacking - horizon, 0])
            band = np.hstack([band, _band(model, later, alpha)[:, -lacking:]])
        band = np.take_along_axis(band, places[..., None], axis=1)
    if np.isnan(band[:, 0, 1]).any():
        warn("An interval needs two values of a series, or others to learn from. Some are NaN.")
    return pd.DataFrame(band.reshape(-1, len(BAND)), future.index(), pd.Index(BAND))


def _band(model: ForecasterModel, ends: Ragged, alpha: float) -> Array:
    """Return the predictions and their two bounds, with the axes (series, step, 3)."""
    multiples = model.backtest.calibration.multiples(alpha)
    band = np.empty((len(ends), model.ensemble.horizon, len(BAND)))

    def fill(block: Array, forecasts: Forecasts) -> None:
        """Average the members for the series at the positions `block`, and write their bounds."""
        members, scale, variation = forecasts
        prediction = average(members, model.backtest.weights)
        centre = scale.apply(prediction)
        half = variation.sizes(model.ensemble.typical) * multiples
        # The bounds have been through a logarithm, whose rounding must not cross the prediction.
        lower = np.minimum(scale.undo(centre - half), prediction)
        upper = np.maximum(scale.undo(centre + half), prediction)
        band[block] = np.stack([prediction, lower, upper], axis=2)

    model.ensemble.run(ends, fill)
    return band
