"""Series made ready for the members: on a common scale, without gross outliers or seasons.

A *member* is one of the simple models whose forecasts are averaged. Each series is a row of a
matrix, with its last value in the last column and NaN where it has none. A *period* is the number
of steps in one cycle of a season.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lsqformula.linalg.forecasting import seasons
from lsqformula.linalg.forecasting.series import interpolated, lagged, row_means, row_medians
from lsqformula.linalg.precise import Array

# Logarithms are taken of the values plus this share of their median, which tames those near zero.
_SHIFT = 0.02
_FEW_ZEROS, _MANY_ZEROS = 0.02, 0.25  # as shares of a series
_OUTLIER = 6.0  # in median absolute changes, each of which is about a standard deviation
# Half-lives, as multiples of a lone season's. Days and weeks come round so often that their
# patterns can remember many cycles. A second daily pattern then follows the last few days.
_LASTING, _RECENT = 4.0, 0.7


class Scale(NamedTuple):
    """Each series' working scale: log(y / unit + shift) if it is `logged`, and else y / unit.

    Each field is a column, with a row for each series.
    """

    unit: Array
    logged: Array
    floor: Array  # 0 for a series that was never negative, and else −∞

    @classmethod
    def of(cls, y: Array) -> "Scale":
        """Take logarithms of the series that are never negative and hardly ever zero."""
        negative = (y < 0).any(axis=1)
        logged = ~negative & ((y == 0).sum(axis=1) <= _FEW_ZEROS * (~np.isnan(y)).sum(axis=1))
        unit = np.where(logged, row_medians(y), row_means(np.abs(y)))
        floor = np.where(negative, -np.inf, 0.0)
        return cls(np.where(unit > 0, unit, 1.0)[:, None], logged[:, None], floor[:, None])

    def apply(self, y: Array) -> Array:
        """Convert values to the working scale."""
        return self.link(y / self.unit + _SHIFT * self.logged)

    def undo(self, z: Array) -> Array:
        """Convert values back from the working scale, and keep them above the floor."""
        return np.maximum((self.inverse_link(z) - _SHIFT * self.logged) * self.unit, self.floor)

    def link(self, x: Array) -> Array:
        """Take the logarithms of the logged series, as if no value were far below the shift."""
        return np.where(self.logged, np.log(np.maximum(x, _SHIFT / 10)), x)

    def inverse_link(self, z: Array) -> Array:
        """Take the exponentials of the logged series."""
        return np.where(self.logged, np.exp(np.minimum(z, 100)), z)


class Adjusted(NamedTuple):
    """Series on their working scale, as the sum of some seasonal patterns and the rest."""

    scale: Scale
    values: Array  # seasonally adjusted, with NaN where the series has it
    patterns: Array  # axes: period, series, step. The steps go on through the horizon.


def adjust(y: Array, periods: Sequence[float], horizon: int) -> Adjusted:
    """Transform and clean some series, and take out each season in turn, from the shortest.

    `y` has a row for each series. A week's pattern holds the mean shape of its days, so a second
    daily pattern is fitted to what remains, as one more step of backfitting.
    """
    scale = Scale.of(y)
    values = scale.apply(y)
    intermittent = row_means(np.where(np.isnan(y), np.nan, y == 0)) > _MANY_ZEROS
    values = np.where(intermittent[:, None], values, _winsorised(values, periods))
    patterns = np.empty((len(periods), len(y), y.shape[1] + horizon))
    for i, period in enumerate(periods):
        is_lone_or_year = len(periods) == 1 or period % 1 != 0
        patterns[i] = seasons.pattern(values, period, horizon, 1.0 if is_lone_or_year else _LASTING)
        values = values - patterns[i, :, : y.shape[1]]
    if len(periods) > 1 and periods[1] % 1 == 0:
        recent = seasons.pattern(values, periods[0], horizon, _RECENT)
        patterns[0] += recent
        values = values - recent[:, : y.shape[1]]
    return Adjusted(scale, values, patterns)


def _winsorised(z: Array, periods: Sequence[float]) -> Array:
    """Pull in the values that lie very far from the median of the five around them.

    A spike that recurs a cycle earlier or later is seasonal, and stays. So does a change of level,
    and a last value that is like the one a cycle earlier, as in the first of a day's office hours.
    """
    if z.shape[1] < 5:
        return z
    padded = np.pad(interpolated(z), [(0, 0), (2, 2)], "reflect")
    a, b, c, d, e = (padded[:, i : i + z.shape[1]] for i in range(5))
    # Of the first four, neither the least nor the greatest can be the median of all five.
    low = np.maximum(np.minimum(a, b), np.minimum(c, d))
    high = np.minimum(np.maximum(a, b), np.maximum(c, d))
    medians = e.clip(np.minimum(low, high), np.maximum(low, high))
    spikes = z - medians
    usual = row_medians(np.abs(z - lagged(z, 1)))
    least, most = np.zeros_like(z), np.zeros_like(z)
    for period in periods:
        usual = np.fmin(usual, row_medians(np.abs(z - lagged(z, round(period)))))
        for steps in {int(period), int(np.ceil(period))}:
            for other in (lagged(spikes, steps), lagged(spikes, -steps)):
                least = np.fmin(least, other)
                most = np.fmax(most, other)
            if steps < z.shape[1]:
                earlier = z[:, -1 - steps] - medians[:, -1]
                least[:, -1] = np.fmin(least[:, -1], earlier)
                most[:, -1] = np.fmax(most[:, -1], earlier)
    margin = np.where(usual > 0, _OUTLIER * usual, np.inf)[:, None]
    return z.clip(medians + least - margin, medians + most + margin)
