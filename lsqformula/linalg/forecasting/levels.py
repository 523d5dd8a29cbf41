"""The members that each series has to itself: exponential smoothing of a level and a trend.

With the one-step error e, each updates its level ℓ and its trend b by

    ℓ ← ℓ + drift + φ·b + α·e        b ← φ·b + α·β·e

Without b, the level is a discounted least squares estimate. A drift of half the slope of the
series' least squares line then gives the Theta method (Assimakopoulos and Nikolopoulos, 2000, in
the form of Hyndman and Billah, 2003). Without the drift it is Gardner and McKenzie's (1985) damped
trend. Nothing is optimised: every point of a grid of α, β and φ runs at once, and their forecasts
are averaged by their likelihoods.

A *member* is one of the simple models whose forecasts are averaged. Each series is a row of a
matrix, with its last value in the last column and NaN where it has none.
"""

from itertools import product

import numpy as np

from lsqformula.linalg.forecasting.series import interpolated, row_means, slopes
from lsqformula.linalg.precise import Array

NAMES = "Theta", "level with drift", "damped trend"

_ALPHAS = 0.02, 0.05, 0.1, 0.2, 0.3, 0.45, 0.6, 0.8, 1.0
# A row for each run: its member, its share of the line's slope as drift, and α, β and φ.
_GRID = np.array(
    [
        *product([0], [0.5], _ALPHAS, [0], [0]),
        *product([1], [1.0], _ALPHAS, [0], [0]),
        *product([2], [0.0], _ALPHAS[1:], [0.02, 0.1, 0.3], [0.8, 0.9, 0.98]),
    ],
    np.float32,
)
_STEPS = 400  # the most that are smoothed, by when the first has been forgotten
_FIRST_VALUES = 4  # whose mean starts a level that changes slowly
_FULL_SLOPE = 8  # a line through fewer values than this is trusted less


def forecasts(x: Array, horizon: int) -> Array:
    """Return the members' forecasts of series without seasons. Axes: member, series, step."""
    trust = (((~np.isnan(x)).sum(axis=1) - 2) / (_FULL_SLOPE - 2)).clip(0, 1)
    slope = slopes(x) * trust
    last = interpolated(x)[:, -1:]
    x = x[:, -_STEPS:] - last
    # Centred and scaled, the series need only single precision, which is twice as fast.
    unit = row_means(np.abs(x))
    unit[unit == 0] = 1
    member, share, _, _, phi = _GRID.T[:, :, None]
    drift = share * (slope / unit)
    level, trend, loss = _smooth(x / unit[:, None], drift, (phi > 0) * (slope / unit))
    # The log likelihood of normal errors, at the best variance for them.
    likelihood = -(~np.isnan(x)).sum(axis=1) / 2 * np.log(loss + 1e-9, dtype=float)
    steps = np.arange(1, horizon + 1)
    damped_steps = (phi.astype(float) ** steps).cumsum(axis=1)
    ahead = np.empty((len(NAMES), len(x), horizon))
    for i in range(len(NAMES)):
        runs = member[:, 0] == i
        weights = np.exp(likelihood[runs] - likelihood[runs].max(axis=0))
        weights /= weights.sum(axis=0)
        ahead[i] = (weights * level[runs]).sum(axis=0)[:, None] + drift[runs][0, :, None] * steps
        ahead[i] += (weights * trend[runs]).T @ damped_steps[runs]
    return ahead * unit[:, None] + last


def _smooth(x: Array, drift: Array, trend: Array) -> tuple[Array, Array, Array]:
    """Run every point of the grid through every series, from a first trend.

    Return the last level and trend, and the sum of squared errors. These and the last two
    arguments have a row for each point and a column for each series. A hole has no error, so the
    level goes on through it as forecast.
    """
    _, _, alpha, beta, phi = _GRID.T[:, :, None]
    known = ~np.isnan(x)
    started = np.logical_or.accumulate(known, axis=1)
    rank = known.cumsum(axis=1)
    first = row_means(np.where(rank == 1, x, np.nan))
    early = row_means(np.where(rank <= _FIRST_VALUES, x, np.nan))
    early = early - drift * (rank[:, -1].clip(1, _FIRST_VALUES) - 1) / 2
    level = (alpha * first + (1 - alpha) * early - drift).astype(np.float32)
    trend = trend.astype(np.float32)
    drift = drift.astype(np.float32)
    loss = np.zeros_like(level)
    gain = alpha * beta
    columns = (np.ascontiguousarray(a.T, np.float32) for a in (np.nan_to_num(x), known, started))
    for complete, values, is_known, has_started in zip(known.min(axis=0), *columns):
        trend *= phi if complete else phi**has_started
        level += trend + drift if complete else (trend + drift) * has_started
        errors = values - level if complete else (values - level) * is_known
        level += alpha * errors
        trend += gain * errors
        loss += errors * errors
    return level, trend, loss
