"""The distribution of the largest t between k equal means: Tukey's studentised range over √2.

It exceeds t with chance ∫ f(s)·R(√2·t·s) ds, where f is the density of the estimated over the true
standard deviation, and R(w) is the chance that the range of k standard normals exceeds w.
Both integrands are smooth bells, for which the trapezoid rule is exact to about ten digits. SciPy's
`studentized_range` is far slower, and has no digits below 1e-12.
"""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
import scipy  # loads scipy.special on first use

from lsqformula import parallel
from lsqformula.linalg.precise import Array
from lsqformula.solving.covariance import t_quantile

# R is tabulated at these ranges. Past them it is under 1e-290, and counts as zero.
_RANGES = np.linspace(0, 52, 1_301)
_BLOCK_ROWS = 2_048
# Past so many distinct df, the quantile is interpolated: its logarithm is smooth in 1 / df.
_SEARCHED_DF = 100


@lru_cache(maxsize=32)
@np.errstate(all="ignore")
def _log_range_survival(k: float) -> Callable[[Array], Array]:
    """Return a spline for log R(w), the chance that the range of k standard normals exceeds w.

    R(w) integrates, over the largest normal z, the chance that another lies more than w below z.
    """
    from scipy.interpolate import make_interp_spline  # slow to import

    w = _RANGES[1:, None]
    step = 0.2
    z: Array = w / 2 + np.arange(-7.5, 7.5, step)
    cdf = scipy.special.ndtr(z)
    density_of_largest = k * np.exp(-z * z / 2) / np.sqrt(2 * np.pi) * cdf ** (k - 1)
    another_far_below = -np.expm1((k - 1) * np.log1p(-scipy.special.ndtr(z - w) / cdf))
    log_r = np.log((density_of_largest * another_far_below).sum(axis=1) * step)
    return make_interp_spline(_RANGES, np.concatenate([[0.0], log_r]), k=5)


def _log_density(log_s: Array, df: Array) -> Array:
    """Return the log density of log s, up to a constant, where df·s² is χ² on df."""
    return df * (log_s - np.expm1(2 * log_s) / 2)


@np.errstate(all="ignore")
def survival(t: Array, k: float, df: Array) -> Array:
    """Return the chance that the largest t between k equal means exceeds each t, on its df."""

    def of_block(rows: slice) -> Array:
        """Integrate over s for some of the values of t."""
        block_t = t[rows, None]
        block_df = df[rows, None]
        # Each row gets an even grid in log s that covers its density.
        spread = 1 / np.sqrt(2 * block_df)
        low = -30 / block_df - 8 * spread
        high = 1.5 / block_df + 9 * spread
        points = int(((high - low) / np.minimum(0.08, spread / 2)).max()) + 2
        log_s = low + (high - low) * np.linspace(0, 1, points)
        normaliser = np.exp(_log_density(log_s, block_df)).sum(axis=1)
        # A large t comes from a small s, so slide the grid down to the integrand's peak.
        log_s -= np.log1p(block_t**2 / block_df) / 2
        ranges = np.sqrt(2) * block_t * np.exp(log_s)
        log_r = _log_range_survival(k)(np.fmin(ranges, _RANGES[-1]))
        integrand = np.exp(_log_density(log_s, block_df) + log_r)
        return np.where(ranges < _RANGES[-1], integrand, 0.0).sum(axis=1) / normaliser

    return np.concatenate(parallel.each(of_block, parallel.slices(len(t), _BLOCK_ROWS)))


def quantiles(alpha: float, k: float, df: Array) -> Array:
    """Return, for each df, the value that the largest t of k means exceeds with chance alpha."""
    from scipy.optimize import brentq  # slow to import

    def quantile(df: float) -> float:
        """Find the quantile for one df by Brent's method, below Bonferroni's bound."""

        def excess(t: float) -> float:
            return float(survival(np.array([t]), k, np.array([df]))[0]) - alpha

        beyond_bonferroni = t_quantile(df, alpha / k**2)
        return float(brentq(excess, 0, beyond_bonferroni))

    inverse_df = np.unique(1 / df)
    if len(inverse_df) > _SEARCHED_DF:
        inverse_df = np.linspace(inverse_df[0], inverse_df[-1], _SEARCHED_DF)
    log_quantiles = np.log([quantile(1 / inverse) for inverse in inverse_df])
    return np.exp(np.interp(1 / df, inverse_df, log_quantiles))
