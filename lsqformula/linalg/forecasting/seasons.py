"""Seasonal patterns: finding their period, and estimating them by discounted least squares.

Each series is a row of a matrix, with its last value in the last column and NaN where it has none.
A *period* is the number of steps in one cycle of a season. A *harmonic* is one term of the discrete
Fourier transform of a cycle.
"""

import numpy as np

from lsqformula.linalg.forecasting.series import (
    Ragged,
    discounts,
    interpolated,
    lagged,
    ratio,
    row_means,
    slopes,
)
from lsqformula.linalg.precise import Array

# A pattern is the mean of a quick and a slow estimate, with these half-lives in cycles.
_HALF_LIVES = 1.2, 4.0
_HUBER_BEND = 1.2  # in standard deviations
# A harmonic's power is judged partly alone, and mostly with so many neighbours on each side.
_OWN_SHARE, _NEIGHBOURS = 0.25, 5
_CAUTION = 1.25  # the multiple of its noise that a harmonic's power must exceed
# A period that is found in the values must come round this often, and be no longer than this.
_FEWEST_CYCLES, _LONGEST = 3, 400
_LEAST_CORRELATION = 0.1
SERIES, STEPS = 500, 2_000  # it is sought in the last steps of a sample of the series


def find_periods(series: Ragged) -> tuple[int, ...]:
    """Return the period that the series share, by their mean autocorrelation, or none.

    It is the highest peak for their changes, or failing that for their departures from a line. A
    peak must stand three standard errors above zero, and above the trough before it. If it is five
    or seven times another peak, as a week is of a day, both are returned.
    """
    x = series.take(series.sample(SERIES)).matrix(STEPS)
    level = x - slopes(x)[:, None] * np.arange(x.shape[1])
    known = (~np.isnan(x)).sum(axis=1)
    longest = min(int(np.median(known)) // _FEWEST_CYCLES, _LONGEST)
    least = max(3 / np.sqrt(known.sum()), _LEAST_CORRELATION)
    for values in (level - lagged(level, 1), level):
        centred = np.nan_to_num(values - row_means(values)[:, None])
        power = np.abs(np.fft.rfft(centred, 2 * x.shape[1] + 2)) ** 2
        covariances = np.fft.irfft(power)[:, : longest + 2]
        acf = ratio(covariances, covariances[:, :1]).mean(axis=0)
        height = (acf - np.minimum.accumulate(acf).clip(0))[1:-1]
        is_peak = (acf[1:-1] > acf[:-2]) & (acf[1:-1] >= acf[2:]) & (height > least)
        peaks = 1 + np.flatnonzero(is_peak)
        if len(peaks):
            best = int(peaks[acf[peaks].argmax()])
            divisors = peaks[(best % peaks == 0) & (acf[peaks] > acf[best] / 2)]
            shortest = int(divisors[0])
            return (shortest, best) if best // shortest in (5, 7) else (shortest,)
    return ()


def pattern(x: Array, period: float, horizon: int, patience: float = 1.0) -> Array:
    """Return each series' additive seasonal pattern, over its steps and `horizon` more.

    This is classical decomposition: the mean departure from a moving average at each point of the
    cycle. Older cycles are discounted, `patience` times more slowly than usual. A period that is
    not whole, such as 52.18 weeks, has cycles that start at the nearest step. A series of under one
    and a half cycles gets no pattern.
    """
    count, width = x.shape
    length = int(period)
    long_enough = (~np.isnan(x)).sum(axis=1) >= max(1.5 * period, period + 4)
    if not long_enough.any():
        return np.zeros((count, width + horizon))
    past = int(np.ceil(width / period))
    starts = width + np.round(period * np.arange(-past, horizon / period + 1)).astype(int)
    at = starts[:past, None] + np.arange(length)
    departures = x - _moving_average(x, length)
    cycles = np.where(at >= 0, departures[:, at.clip(0)], np.nan)  # series, cycle, point
    estimates = [_shrunken_means(cycles, patience * half_life) for half_life in _HALF_LIVES]
    steps = np.arange(width + horizon)
    points = steps - starts[starts.searchsorted(steps, "right") - 1]
    return (np.mean(estimates, axis=0) * long_enough[:, None])[:, points.clip(max=length - 1)]


def _moving_average(x: Array, length: int) -> Array:
    """Return the centred mean of one cycle. Near a series' ends it goes on at half its slope."""
    width = x.shape[1]
    half = length // 2
    padded = np.pad(interpolated(x), [(0, 0), (half + 1, half)], "edge")
    totals = (padded - padded[:, -1:]).cumsum(axis=1)
    means = (totals[:, length:] - totals[:, :-length]) / length + padded[:, -1:]
    if length % 2 == 0:
        means = (means[:, 1:] + means[:, :-1]) / 2

    def at(steps: Array) -> Array:
        return np.take_along_axis(means, steps, axis=1)

    last = width - 1 - half - np.isnan(x[:, ::-1]).argmin(axis=1)[:, None]
    last = last.clip(0)
    first = np.minimum(np.isnan(x).argmin(axis=1)[:, None] + half, last)
    reach = np.minimum(length, last - first)
    early = ratio(at(first + reach) - at(first), reach)
    late = ratio(at(last) - at(last - reach), reach)
    centres = np.arange(width).clip(first, last)
    beyond = np.arange(width) - centres
    return at(centres) + np.where(beyond > 0, late, early) * beyond / 2


def _shrunken_means(cycles: Array, half_life: float) -> Array:
    """Return the discounted mean of each series' cycles, shrunk toward no pattern at all.

    One step of Huber's reweighting limits outliers. Then each harmonic is multiplied by
    1 − noise / power, as in James and Stein's estimator, where the noise is what the cycles'
    differences from their mean would give by chance. So a smooth pattern stays smooth.
    """
    length = cycles.shape[2]
    known = ~np.isnan(cycles)
    values = np.where(known, cycles, 0)
    weights = known * discounts(cycles.shape[1], half_life)[:, None]
    totals = weights.sum(axis=1)
    residuals = (values - ratio((weights * values).sum(axis=1), totals)[:, None]) * known
    leverages = ratio((weights**2).sum(axis=1), totals**2)  # a mean's variance, over one value's
    freedom = (totals * (1 - leverages)).sum(axis=1, keepdims=True)
    spectrum = (np.abs(np.fft.rfft(np.sqrt(weights) * residuals)) ** 2).sum(axis=1)
    noise = ratio(spectrum, freedom) * leverages.sum(axis=1, keepdims=True)

    variances = ratio((weights * residuals**2).sum(axis=(1, 2)), freedom[:, 0])
    bends = _HUBER_BEND * np.sqrt(variances)[:, None, None]
    weights *= ratio(bends, np.maximum(np.abs(residuals), bends), 1.0)
    harmonics = np.fft.rfft(ratio((weights * values).sum(axis=1), weights.sum(axis=1)))
    power = np.abs(harmonics[:, 1:]) ** 2
    chance = ratio(_with_neighbours(noise[:, 1:]), _with_neighbours(power), 1.0)
    harmonics[:, 0] = 0
    harmonics[:, 1:] *= (1 - _CAUTION * chance).clip(0)
    return np.fft.irfft(harmonics, length)


def _with_neighbours(power: Array) -> Array:
    """Smooth a spectrum, by mixing each harmonic's power with the mean of those around it."""
    harmonics = np.arange(power.shape[1])
    low = (harmonics - _NEIGHBOURS).clip(0)
    high = (harmonics + _NEIGHBOURS + 1).clip(max=len(harmonics))
    totals = np.pad(power, [(0, 0), (1, 0)]).cumsum(axis=1)
    return _OWN_SHARE * power + (1 - _OWN_SHARE) * (totals[:, high] - totals[:, low]) / (high - low)
