"""Forecast intervals for a formula that `auto` chose, calibrated by the formula's past errors.

The classical interval takes the formula as right, with normal errors of one variance. After a
search on a real series it is too narrow, so its standard error is multiplied by three factors:

- the size of that series' recent errors one step ahead, in units of the fit's σ;
- (forecast / mean of the series) ** power, since errors often grow with the level;
- a quantile of the backtest's errors at that step, after the first two are divided out. This is the
  forecaster's own calibration, from `linalg.forecasting.spread`.

The backtest is on the fitted rows, so its errors are too small in a short series. A last factor,
1 + `_OPTIMISM` / rows, allows for that.
"""

from dataclasses import dataclass, replace

import numpy as np

from lsqformula.data.time.clock import Clock
from lsqformula.errors import LsqError
from lsqformula.formula.expression import Column
from lsqformula.formula.terms.lags import clock_of
from lsqformula.linalg.forecasting.series import ratio
from lsqformula.linalg.forecasting.spread import Calibration
from lsqformula.linalg.precise import Array
from lsqformula.results.forecast import history
from lsqformula.results.forecast.backtest import Backtest
from lsqformula.results.forecast.feedback import Feedback
from lsqformula.results.forecast.paths import run_recursion
from lsqformula.results.forecast.tables import known_values, means_by_series, sums_by_series
from lsqformula.results.model import Model
from lsqformula.rows.forward import ForwardFolds
from lsqformula.rows.rows import Rows
from lsqformula.solving import rowwise

FACT = "forecast_spread"  # the key of a model's `ForecastSpread` among its facts

_NORMAL_SIZE = np.sqrt(2 / np.pi)  # E|e| for a standard normal error
_LARGEST_ERROR = 10.0  # in units of σ; a larger one counts as this in a series' size
_POWERS = np.linspace(0, 1, 9)  # that are averaged by their likelihoods
_LEAST_LEVEL = 0.25  # as a share of the series' mean, so that no interval vanishes near zero
# An error's weight in a series' size halves over this share of the series, or these steps if more.
_HALF_LIFE_SHARE, _LEAST_HALF_LIFE = 1 / 8, 8
_PRIOR_ERRORS = 5  # how many errors the fit's own σ is worth beside a series' recent ones
_OPTIMISM = 4  # in rows of a series
_STEPS = 24  # that are backtested. Later steps take the quantile of the last.
_LEAST_TESTED, _MOST_TESTED, _TESTED_IN_ALL = 8, 2_000, 5_000  # rows of one series, and of all


@dataclass(frozen=True, eq=False)
class ForecastSpread:
    """The factors that turn a forecast's classical standard error into its interval."""

    sizes: Array  # for each series of the model's calendar
    means: Array  # of each series, or NaN if its level may be negative
    power: float
    calibration: Calibration

    def __post_init__(self) -> None:
        if np.ndim(self.sizes) != 1 or np.shape(self.sizes) != np.shape(self.means):
            raise ValueError("its forecast intervals are inconsistent")

    def bounds(
        self, forecasts: Array, standard_errors: Array, steps: Array, series: Array, alpha: float
    ) -> tuple[Array, Array]:
        """Return the lower and upper bounds of forecasts with the axes (step, response, series).

        `steps` count from 0. `series` are positions in the model's calendar, with -1 for a new one.
        """
        sizes = np.append(self.sizes, 1.0).take(series, mode="wrap")
        means = np.append(self.means, np.nan).take(series, mode="wrap")
        multiples = self.calibration.multiples(alpha).take(steps, mode="clip")[:, None, None]
        half_widths = (
            standard_errors * sizes * _relative(forecasts, means) ** self.power * multiples
        )
        floors = np.where(np.isnan(means), -np.inf, np.minimum(forecasts, 0))
        return np.maximum(forecasts - half_widths, floors), forecasts + half_widths


def with_spread(model: Model) -> Model:
    """Return the model with its `ForecastSpread`, or as it is if it has no classical interval."""
    has_sigma = model.covariance is not None and model.covariance.sigma2 > 0
    if not (has_sigma and history.is_timed(model)) or model.estimate.family is not None:
        return model
    try:
        spread = _learn(model)
    except LsqError:  # It cannot be backtested, and a forecast will say why it cannot be made.
        return model
    return replace(model, facts=model.facts | {FACT: spread})


@np.errstate(all="ignore")
def _learn(model: Model) -> ForecastSpread:
    """Measure the three factors on a model's own rows. Arrays here have an entry for each row."""
    assert model.problem is not None and model.covariance is not None
    estimate = model.estimate
    rows = model.problem.rows
    table = rows.head
    clock = clock_of(table)
    feedback = Feedback([estimate], clock.calendar)
    level = feedback.levels[0].node
    actual = known_values(table, level)[:-1]
    residuals = rowwise.on_training(estimate, rowwise.residuals(estimate), table, rows.selection, 1)
    sigmas = np.sqrt(model.covariance.sigma2 / rows.selection.weights_of(table.rows()))
    errors = np.where(np.isfinite(sigmas), np.abs(residuals[0]) / sigmas, np.nan)

    means = means_by_series(clock, actual)
    is_amount = np.fmin.reduceat(actual, clock.edges[:-1]) >= 0
    means = np.where(is_amount & isinstance(level, Column), means, np.nan)
    levels = _relative(actual - residuals[0], means[clock.series])
    power = _power(clock, errors, levels)
    ages, lengths = _ages_and_lengths(clock, ~np.isnan(actual))
    sizes = _recent_sizes(clock, errors / levels**power / _NORMAL_SIZE, ages, lengths)

    tested = _rows_to_test(clock, ~np.isnan(errors), ages, lengths)
    growth = _error_growth(feedback)
    forecasts = _past_forecasts(model, rows, tested, len(growth))
    # A past forecast is judged by the size that its series had at its origin.
    origins = np.flatnonzero(tested) - np.arange(1, len(growth) + 1)[:, None]
    origins = np.maximum(origins, clock.edges[clock.series[tested]])
    expected = growth[:, None] * sigmas[tested] * sizes[origins]
    expected *= _relative(forecasts, means[clock.series[tested]]) ** power
    calibration = Calibration.of((np.abs(actual[tested] - forecasts) / expected).T, latest=0)
    # The fit has seen the later steps' values, so their errors may not narrow the interval.
    by_step = np.maximum(calibration.by_step, calibration.by_step[0])
    by_step *= 1 + _OPTIMISM * len(means) / estimate.sums.rows
    return ForecastSpread(
        sizes[clock.edges[1:] - 1], means, power, calibration._replace(by_step=by_step)
    )


def _relative(levels: Array, means: Array) -> Array:
    """Return levels over the means of their series, or 1 where there is no mean."""
    return np.where(np.isnan(means), 1.0, np.maximum(ratio(levels, means), _LEAST_LEVEL))


def _power(clock: Clock, errors: Array, levels: Array) -> float:
    """Return the power of the level that the absolute errors grow with.

    Each of `_POWERS` is weighted by its likelihood, for Laplace errors with a scale in each series.
    """
    means = np.array([means_by_series(clock, errors / levels**power) for power in _POWERS])
    varies = means[0] > 0
    counts = sums_by_series(clock, ~np.isnan(errors))
    log_levels = np.log(levels[~np.isnan(errors) & varies[clock.series]]).sum()
    log_likelihoods = -np.log(means[:, varies]) @ counts[varies] - _POWERS * log_levels
    return float(np.average(_POWERS, weights=np.exp(log_likelihoods - log_likelihoods.max())))


def _ages_and_lengths(clock: Clock, known: Array) -> tuple[Array, Array]:
    """Return, for each row, how many `known` rows of its series come later, and how many in all."""
    totals = known.cumsum()
    ages = totals[clock.edges[1:] - 1][clock.series] - totals
    return ages, sums_by_series(clock, known)[clock.series]


def _recent_sizes(clock: Clock, errors: Array, ages: Array, lengths: Array) -> Array:
    """Return, at each row, the discounted mean of its series' errors so far, shrunk toward 1."""
    half_lives = np.maximum(lengths * _HALF_LIFE_SHARE, _LEAST_HALF_LIFE)
    weights = 0.5 ** (ages / half_lives)

    def discounted_sums(values: Array) -> Array:
        totals = np.append(0.0, (weights * values).cumsum())
        return (totals[1:] - totals[clock.edges[clock.series]]) / weights

    totals = discounted_sums(np.nan_to_num(errors.clip(max=_LARGEST_ERROR)))
    return (totals + _PRIOR_ERRORS) / (discounted_sums(~np.isnan(errors)) + _PRIOR_ERRORS)


def _rows_to_test(clock: Clock, fitted: Array, ages: Array, lengths: Array) -> Array:
    """Mask the later half of each series' `fitted` rows, in a seeded sample of series if many."""
    recent = fitted & (ages < (lengths / 2).clip(_LEAST_TESTED, _MOST_TESTED))
    counts = sums_by_series(clock, recent)
    order = np.random.default_rng(0).permutation(len(counts))
    chosen = order[counts[order].cumsum() <= _TESTED_IN_ALL]
    return recent & np.isin(clock.series, chosen)


def _error_growth(feedback: Feedback) -> Array:
    """Return √Σψ² at each step to test, where ψ is the impulse response of the lags.

    If the lags' coefficients vary from row to row, only the first step is tested.
    """
    if not feedback.time_invariant or feedback.process is not None:
        return np.ones(1)
    impulse = np.zeros((feedback.depth + _STEPS, 1, 1, 1))
    impulse[feedback.depth] = 1.0
    coefficients = feedback.lag_coefficients(feedback.slopes)[None, None]
    psi = run_recursion(coefficients, feedback.lag_pairs, impulse).ravel()
    return np.sqrt((psi**2).cumsum())


def _past_forecasts(model: Model, rows: Rows, tested: Array, steps: int) -> Array:
    """Forecast the `tested` rows from 1 to `steps` steps before. The axes are (step, row)."""
    scheme = replace(ForwardFolds(1), horizons=tuple(range(1, steps + 1)))
    columns = tested.cumsum() - 1
    forecasts = np.full((steps, tested.sum()), np.nan)
    for block in Backtest(scheme, model.estimate, rows.where(lambda _: tested)).forecasts():
        step = block.tested.nonzero()[0]
        forecasts[step, columns[block.rows[block.tested]]] = block.levels[block.tested]
    return forecasts
