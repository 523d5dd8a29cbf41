"""Forecast intervals: each series' own variation, calibrated by the errors of a backtest.

A series' variation at step h is the RMS of its past changes over h steps, on its working scale.
Backtest errors are divided by it, and pooled over series. Their size by step and their quantiles
then turn any series' variation into an interval, much as in conformal prediction. Where there are
few errors, both are pulled toward a t distribution that is as wide as the variation.

The *working scale* is the logarithm for a positive series, and otherwise its own. Each series is a
row of a matrix, with its last value in the last column and NaN where it has none.
"""

from typing import NamedTuple

import numpy as np
import scipy.special

from lsqformula.linalg.forecasting.series import discounts, lagged, ratio, row_means, slopes
from lsqformula.linalg.precise import Array

_DEGREES = 5  # of freedom of that t distribution
_T_MEAN_SIZE = 0.949  # E|t| on five degrees of freedom
_PRIOR_SIZE = 0.9  # the mean absolute error, over the variation, that is expected without evidence
_PRIOR_FORECASTS = 10  # how many backtest forecasts that expectation is worth
_PRIOR_MISSES = 5  # how many errors past a quantile its t value is worth
# Calm and wild times last. So the latest origin alone has this much say in the width of intervals,
# and half as much if it has so few series.
_LATEST_SAY, _LATEST_SERIES = 0.8, 50
_ALPHAS = np.geomspace(1e-4, 0.9, 60)
_BORROWED = 1.0  # how many changes the other series' variation is worth


class Variation(NamedTuple):
    """Each series' mean squared change over each number of steps, and how many changes it has."""

    squares: Array
    counts: Array  # a column

    def typical(self) -> Array:
        """Return the median of the squares at each step, or NaN if no series has any change."""
        known = self.squares[self.counts[:, 0] > 0]
        return np.median(known, axis=0) if len(known) else np.full(known.shape[1], np.nan)

    def sizes(self, typical: Array | float) -> Array:
        """Return the RMS changes. A short series borrows from the `typical` squares of others."""
        share = _BORROWED / (_BORROWED + self.counts**2 / 4)
        squares = share * typical + (1 - share) * self.squares
        return np.sqrt(squares * (1 + 2 / (self.counts + 1)))


def variation(z: Array, horizon: int) -> Variation:
    """Measure changes over 1, 2, 4, ... steps, less half the drift, and interpolate between them.

    Recent changes weigh more. Past a third of a series' length, squares grow as a random walk's do.
    """
    known = (~np.isnan(z)).sum(axis=1)
    z = z - slopes(z)[:, None] * np.arange(z.shape[1]) / 2
    weights = discounts(z.shape[1], 1.0)[None] ** (1 / np.maximum(known / 4, 8))[:, None]
    doublings = int(np.ceil(np.log2(horizon))) + 1
    squares = np.empty((len(z), doublings + 1))
    squares[:, 0] = row_means((z - _previous(z)) ** 2, weights)
    for k in range(1, doublings + 1):
        changes = (z - lagged(z, 2**k)) ** 2
        enough = (~np.isnan(changes)).sum(axis=1) >= 2 * 2**k
        measured = np.maximum(row_means(changes, weights), squares[:, k - 1])
        squares[:, k] = np.where(enough, measured, 2 * squares[:, k - 1])
    steps = np.arange(1, horizon + 1)
    below = np.log2(steps).astype(int)
    share = steps / 2**below - 1
    between = (1 - share) * squares[:, below] + share * squares[:, below + 1]
    return Variation(between, known[:, None] - 1.0)


def _previous(z: Array) -> Array:
    """Return the latest known value before each step, or NaN."""
    latest = np.maximum.accumulate(np.where(np.isnan(z), 0, np.arange(z.shape[1])), axis=1)
    return lagged(np.take_along_axis(z, latest, axis=1), 1)


class Calibration(NamedTuple):
    """What a backtest's errors, over their series' variation, say about intervals."""

    by_step: Array  # the scale of the t distribution that has their mean size
    by_alpha: Array  # their quantiles over those of that distribution, at each of `_ALPHAS`

    @classmethod
    def of(cls, errors: Array, latest: int) -> "Calibration":
        """Calibrate on absolute errors, with a row for each forecast and NaN where untested.

        The first `latest` rows are from the latest origin.
        """
        counts = (~np.isnan(errors)).sum(axis=0)
        steps = np.log(np.arange(1, len(counts) + 1))
        # The mean size at each step is that of its neighbours too, and so reaches untested steps.
        knots = np.linspace(0, steps[-1], 12)
        nearness = np.exp(-2 * (knots[:, None] - steps) ** 2)
        totals = nearness @ np.nansum(errors.clip(max=10), axis=0)
        means = ratio(totals, nearness @ counts, _PRIOR_SIZE).clip(_PRIOR_SIZE / 100)
        evidence = nearness @ counts / nearness.sum(axis=1)
        trust = evidence / (evidence + _PRIOR_FORECASTS)
        sizes = np.interp(steps, knots, trust * means + (1 - trust) * _PRIOR_SIZE)
        by_step = sizes / _T_MEAN_SIZE
        standard = (errors / by_step)[~np.isnan(errors)]
        if not len(standard):
            return cls(by_step, np.ones(len(_ALPHAS)))
        misses = counts.max() * _ALPHAS  # the steps of one forecast tend to miss together
        trust = misses / (misses + _PRIOR_MISSES)
        t = _t_quantile(_ALPHAS)
        quantiles = trust * np.quantile(standard, 1 - _ALPHAS) + (1 - trust) * t
        recent = (errors[:latest] / by_step)[~np.isnan(errors[:latest])]
        if len(recent) and recent.any():
            change = recent.clip(max=10).mean() / standard.clip(max=10).mean()
            by_step = by_step * change.clip(0.5, 2) ** (_LATEST_SAY / (1 + _LATEST_SERIES / latest))
        return cls(by_step, np.maximum.accumulate(quantiles[::-1])[::-1] / t)

    def multiples(self, alpha: float) -> Array:
        """Return the half-width of a 1 − alpha interval at each step, in units of variation."""
        factor = np.interp(np.log(alpha), np.log(_ALPHAS), self.by_alpha)
        return self.by_step * factor * _t_quantile(alpha)


def _t_quantile(alpha: Array | float) -> Array:
    return -scipy.special.stdtrit(_DEGREES, alpha / 2)
