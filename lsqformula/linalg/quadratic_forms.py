"""The distribution of a weighted sum of chi-squared variables, which tests of smooths need."""

import numpy as np

from lsqformula.linalg.precise import Array

_STEP = 0.05  # of the trapezoid rule, in the log of the distance along the path
_RAY = np.exp(1.2j)  # the path's direction; leaning to the right damps the oscillation


def upper_tail(x: float, weights: Array, df: float) -> float:
    """Return P(Σ wᵢzᵢ² > x·χ²/df), for standard normal zᵢ and an independent χ² on `df`.

    The weights are positive, and `df` may be infinite. With M the moment generating function of
    the difference of the two sides, the probability is the integral of M(s)/(2πi·s) along a path
    that crosses the real axis between zero and M's first singularity (Rice, 1980). Crossing at the
    saddle point keeps the relative accuracy far into the tail.
    """
    if not (np.isfinite(x) and df > 0):
        return np.nan
    if x <= 0:
        return 1.0
    x = x / weights.max()  # which puts M's first singularity at s = 1/2
    weights = weights / weights.max()

    def log_integrand(s: Array) -> Array:
        """Return log(M(s)/s)."""
        right = x * s if df > 1e9 else df / 2 * np.log(1 + 2 * x * s / df)
        return -np.log(1 - 2 * np.outer(s, weights)).sum(axis=1) / 2 - right - np.log(s)

    crossings = 0.5 / (1 + np.exp(np.linspace(-20, 20, 400)))
    saddle = crossings[log_integrand(crossings).argmin()]
    along = _RAY * np.exp(np.arange(-45, 45, _STEP))
    integral = (np.exp(log_integrand(saddle + along)) * along).imag.sum() * _STEP
    return float(np.clip(integral / np.pi, 0, 1))
