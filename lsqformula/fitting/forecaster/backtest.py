"""The forecaster's backtest, which weighs its members and calibrates its intervals.

Every series is cut short by the same number of steps, and everything is fitted again to what
remains. That is done at several origins, and at more of them if the series are few.

A *member* is one of the simple models whose forecasts are averaged. An *origin* is the last step
that a forecast may read.
"""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lsqformula.linalg.forecasting.ensemble import Ensemble, Forecasts, average
from lsqformula.linalg.forecasting.series import Ragged, interpolated, lagged, ratio, row_means
from lsqformula.linalg.forecasting.spread import Calibration
from lsqformula.linalg.precise import Array

_FEWEST_ORIGINS, _MOST_ORIGINS = 3, 12
_WANTED_FORECASTS = 600  # series times origins
_MOST_SERIES, _MOST_CELLS = 10_000, 500_000  # past which a sample of the series is tested
_SHARPNESS = 4.0  # a member's weight is divided by its relative error to this power
_ALPHA = 0.05  # of the intervals whose coverage is reported


class Backtest(NamedTuple):
    """What a backtest found. Its errors are NaN if no series was long enough for one."""

    weights: Array  # of each member at each step
    calibration: Calibration
    table: pd.DataFrame  # the errors of the average, each member and each naive forecast
    by_horizon: pd.DataFrame  # those of the average
    origins: int
    series: int


class _Trials(NamedTuple):
    """Forecasts from past origins. The last two axes are a series at one origin, and a step."""

    forecasts: Forecasts
    actual: Array  # NaN in holes and past the series' end
    naive: Array  # the last value, and the last cycle
    naive_error: Array  # the mean of |yₜ − yₜ₋₁| before the origin, which scales the MASE


def reach(ensemble: Ensemble) -> int:
    """Return the most steps at the end of a series that a fit and its backtest read."""
    return ensemble.window + _MOST_ORIGINS * _stride(ensemble.horizon, ensemble.window)


def _stride(horizon: int, length: int) -> int:
    """Return the steps between origins: half the horizon, or more in a long series.

    A lone series is so tested on its last quarter. An odd stride visits each point of a cycle.
    """
    return max(-(-horizon // 2), length // (4 * _MOST_ORIGINS) | 1)


def run(ensemble: Ensemble, series: Ragged) -> Backtest:
    """Backtest an ensemble on the series that it was fitted to. Each keeps half of its values."""
    series = series.take(series.sample(min(_MOST_SERIES, _MOST_CELLS // ensemble.horizon)))
    count = int(np.clip(_WANTED_FORECASTS // len(series), _FEWEST_ORIGINS, _MOST_ORIGINS))
    length = int(np.median(series.lengths))
    stride = _stride(ensemble.horizon, min(length, ensemble.window))
    stride = min(stride, max(length // (2 * count), 1))
    parts = []
    tested = []
    for cut in range(stride, stride * count + 1, stride):
        long_enough = np.flatnonzero(series.lengths >= max(2 * cut, cut + 2))
        if len(long_enough):
            tested.append(len(long_enough))
            parts += _trials(ensemble, series.take(long_enough), cut)
    if not parts:  # forecasts of nothing, which give every table its shape
        parts = _trials(ensemble, series, 0)
    return _judged(ensemble, _joined(parts), len(tested), max(tested, default=0))


def _trials(ensemble: Ensemble, series: Ragged, cut: int) -> list[_Trials]:
    """Fit the ensemble without each series' last `cut` steps, and forecast those."""
    past = series.without_last(cut)
    refitted = ensemble.fitted_to(past)
    steps = np.arange(ensemble.horizon)

    def trial(block: Array, forecasts: Forecasts) -> _Trials:
        """Set the forecasts of the series at the positions `block` beside what followed."""
        by_name = dict(zip(refitted.names, forecasts.members))
        absent = np.full((len(block), len(steps)), np.nan)
        members = np.array([by_name.get(name, absent) for name in ensemble.names])
        later = series.values[past.stops[block, None] + steps.clip(max=cut - 1)]
        y = past.take(block).matrix(ensemble.window)
        has_past = (~np.isnan(y)).sum(axis=1, keepdims=True) > 0
        actual = np.where((steps < cut) & has_past, later, np.nan)
        filled = interpolated(y)
        naive = [filled[:, (y.shape[1] - m + steps % m).clip(0)] for m in (1, ensemble.cycle)]
        naive_error = row_means(np.abs(y - lagged(y, 1)))[:, None]
        return _Trials(forecasts._replace(members=members), actual, np.array(naive), naive_error)

    return refitted.run(past, trial)


def _joined(parts: list[Any]) -> Any:
    """Join arrays along their axis of series, or nested named tuples of them field by field."""
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts, axis=-2)
    return type(parts[0])(*(_joined(list(field)) for field in zip(*parts)))


def _judged(ensemble: Ensemble, trials: _Trials, origins: int, series: int) -> Backtest:
    """Weigh the members by their errors, and then measure and calibrate their average."""
    members, scale, variation = trials.forecasts
    weights = _weights(ensemble.prior_weights(), trials)
    combined = average(members, weights)
    sizes = variation.sizes(ensemble.typical)
    misses = np.abs(scale.apply(trials.actual) - scale.apply(combined))
    calibration = Calibration.of(ratio(misses, sizes, np.nan), latest=series)
    margins = sizes * calibration.multiples(_ALPHA) - misses
    covered = np.where(np.isnan(margins), np.nan, margins >= -1e-12)

    forecasts = {"forecaster": combined, **dict(zip(ensemble.names, members))}
    forecasts |= dict(zip(["naive", "seasonal naive"][: 1 + (ensemble.cycle > 1)], trials.naive))
    table = pd.DataFrame.from_dict(
        {name: _measures(values, trials, None) for name, values in forecasts.items()}, "index"
    )
    shares = (weights / weights.sum(axis=0)).mean(axis=1)
    table.insert(0, "weight", pd.Series(shares, ensemble.names))
    by_horizon = pd.DataFrame(
        _measures(combined, trials, 0), pd.Index(range(1, ensemble.horizon + 1), name="horizon")
    )
    by_horizon.insert(3, "coverage", _mean(covered, 0))
    return Backtest(weights, calibration, table, by_horizon, origins, series)


def _weights(prior: Array, trials: _Trials) -> Array:
    """Tilt the members' weights by each one's scaled error, beside that of their first average.

    The two errors are summed over the same forecasts, since a member may lack some.
    """
    members = trials.forecasts.members
    errors = ratio(np.abs(trials.actual - members), trials.naive_error, np.nan)
    together = ratio(np.abs(trials.actual - average(members, prior)), trials.naive_error, np.nan)
    known = ~np.isnan(errors)
    of_members, of_average = (
        np.where(known, sizes, 0).sum(axis=(1, 2)) for sizes in (errors, together)
    )
    return prior / ratio(of_members, of_average, 1.0).clip(0.1, 10)[:, None] ** _SHARPNESS


def _measures(forecasts: Array, trials: _Trials, axis: int | None) -> dict[str, Any]:
    """Return the RMS, mean absolute and mean absolute scaled errors, and their number."""
    errors = np.abs(trials.actual - forecasts)
    return {
        "rms": np.sqrt(_mean(errors**2, axis)),
        "mae": _mean(errors, axis),
        "mase": _mean(ratio(errors, trials.naive_error, np.nan), axis),
        "n": (~np.isnan(errors)).sum(axis=axis),
    }


def _mean(values: Array, axis: int | None) -> Any:
    """Return the mean of the known values, or NaN if there are none."""
    return ratio(np.nansum(values, axis), (~np.isnan(values)).sum(axis), np.nan)[()]
