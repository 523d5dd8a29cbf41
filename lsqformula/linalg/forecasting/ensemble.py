"""All the members together: fitted to some series, run on any, and averaged.

A *member* is one of the simple models whose forecasts are averaged. Some smooth each series alone,
and the regressions are fitted to all series at once. A *block* is a set of series of like lengths,
which are worked on as the rows of one matrix.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np

from lsqformula import parallel
from lsqformula.linalg.forecasting import lags, levels, spread
from lsqformula.linalg.forecasting.adjustment import Scale, adjust
from lsqformula.linalg.forecasting.lags import LagRegression
from lsqformula.linalg.forecasting.series import Ragged, interpolated, ratio
from lsqformula.linalg.precise import Array

T = TypeVar("T")

CYCLE_MEAN = "mean of the last cycle"

_BLOCK_CELLS = 50_000  # of the series that are worked on at once, which then stay in the cache
_TRAINING_CELLS = 300_000  # of the sample of series that the regressions are fitted to
_HALF_TRUST = 300  # the rows at which a regression gets half of its weight
_CYCLES, _SHORT_CYCLES, _FEWEST_STEPS = 10, 200, 60  # that the members read


class Forecasts(NamedTuple):
    """Some series' forecasts by every member, and what their intervals need."""

    members: Array  # axes: member, series, step. NaN where a member has no forecast.
    scale: Scale
    variation: spread.Variation


class Ensemble(NamedTuple):
    """What the members share. The rest is fitted to each series as it is forecast."""

    horizon: int
    periods: tuple[float, ...]
    regressions: tuple[LagRegression, ...] = ()
    typical: Array | float = np.nan  # the squared variation at each step, for short series

    @property
    def cycle(self) -> int:
        """The steps that a seasonal naive forecast looks back: the longest whole period, or 1."""
        whole = [period for period in self.periods if period % 1 == 0]
        return round(max(whole or self.periods[:1] or [1]))

    @property
    def window(self) -> int:
        """How many of a series' last steps the members read."""
        spans = [_FEWEST_STEPS, *(_CYCLES * period for period in self.periods)]
        if len(self.periods) > 1:
            spans.append(_SHORT_CYCLES * self.periods[0])
        return int(max(*spans, 4 * self.horizon))

    @property
    def names(self) -> list[str]:
        """The members. Steps as short as days have a further one, which ignores the last blip."""
        recent = [CYCLE_MEAN] * (len(self.periods) > 1)
        return [
            *levels.NAMES,
            *recent,
            *(lags.NAMES[regression.seasonal] for regression in self.regressions),
        ]

    def fitted_to(self, series: Ragged) -> "Ensemble":
        """Return the ensemble with the regressions that these series have enough rows for."""
        width = min(self.window, series.lengths.max())
        sample = series.take(series.sample(_TRAINING_CELLS // (width + self.horizon)))
        adjusted = adjust(sample.matrix(width), self.periods, self.horizon)
        regressions = (
            lags.fit(adjusted, self.periods, self.horizon, kind) for kind in (False, True)
        )
        typical = spread.variation(adjusted.values, self.horizon).typical()
        return self._replace(regressions=tuple(filter(None, regressions)), typical=typical)

    def prior_weights(self) -> Array:
        """Return each member's weight at each step, before any backtest.

        With rows enough, the regressions together weigh as much as the other members.
        """
        weights = np.ones((len(self.names), self.horizon))
        smoothers = len(self.names) - len(self.regressions)
        for row, regression in zip(weights[smoothers:], self.regressions):
            rows = np.pad(regression.rows, (0, self.horizon - len(regression.rows)))
            row *= rows / (rows + _HALF_TRUST) * smoothers / len(self.regressions)
        return weights

    def run(self, series: Ragged, use: Callable[[Array, Forecasts], T]) -> list[T]:
        """Forecast the series block by block, and `use` each block's positions and forecasts."""
        blocks = series.blocks(_BLOCK_CELLS, self.window, self.horizon)

        def forecast(block: Array) -> T:
            return use(block, self._forecasts(series.take(block).matrix(self.window)))

        return parallel.each(forecast, blocks)

    def _forecasts(self, y: Array) -> Forecasts:
        """Run every member on a matrix that has a row for each series, ending at its last value."""
        adjusted = adjust(y, self.periods, self.horizon)
        scale = adjusted.scale
        season = adjusted.patterns[:, :, y.shape[1] :].sum(axis=0)
        # Trends are straight on the series' own scale, and not on that of its logarithm.
        smoothed = levels.forecasts(scale.inverse_link(adjusted.values), self.horizon)
        members = list(scale.undo(scale.link(smoothed) + season))
        if CYCLE_MEAN in self.names:
            recent = interpolated(scale.inverse_link(adjusted.values))[:, -int(self.periods[0]) :]
            members.append(scale.undo(scale.link(recent.mean(axis=1, keepdims=True)) + season))
        # A regression that was learned from other series may not stray far from this one's range.
        low, high = np.fmin.reduce(y, axis=1)[:, None], np.fmax.reduce(y, axis=1)[:, None]
        room = (high - low) * np.sqrt(np.arange(1, self.horizon + 1))
        for regression in self.regressions:
            pooled = scale.undo(lags.forecasts(regression, adjusted, self.periods, self.horizon))
            members.append(pooled.clip(low - room, high + room))
        return Forecasts(np.array(members), scale, spread.variation(adjusted.values, self.horizon))


def average(members: Array, weights: Array) -> Array:
    """Return the weighted mean of the members that have a forecast, with weights for each step."""
    shares = weights[:, None] * ~np.isnan(members)
    return (ratio(shares, shares.sum(axis=0)) * np.nan_to_num(members)).sum(axis=0)
