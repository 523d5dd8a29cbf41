"""The largest t between equal means, which is Tukey's studentised range over √2.

It exceeds t with chance ∫ f(s)·R(√2·t·s) ds, where f is the density of the estimated over the true
standard deviation, and R(w) is the chance that the range of so many standard normals exceeds w.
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
def _log_range_survival(size: float) -> Callable[[Array], Array]:
    """log R as a spline. R(w) integrates, over the largest normal z, the chance that another lies
    more than w below z."""
    from scipy.interpolate import make_interp_spline  # slow to import

    gap = _RANGES[1:, None]
    z: Array = gap / 2 + np.arange(-7.5, 7.5, 0.2)
    below = scipy.special.ndtr(z)
    some = -np.expm1((size - 1) * np.log1p(-scipy.special.ndtr(z - gap) / below))
    largest = size * np.exp(-z * z / 2) / np.sqrt(2 * np.pi) * below ** (size - 1)
    logs = np.log((largest * some).sum(axis=1) * 0.2)
    return make_interp_spline(_RANGES, np.concatenate([[0.0], logs]), k=5)


@np.errstate(all="ignore")
def survival(t: Array, size: float, df: Array) -> Array:
    """The chance that the largest t between `size` equal means exceeds each t, on its df."""

    def of_block(rows: slice) -> Array:
        own_t, own_df = t[rows, None], df[rows, None]
        width = 1 / np.sqrt(2 * own_df)  # of the density of log s
        low, high = -30 / own_df - 8 * width, 1.5 / own_df + 9 * width
        points = int(((high - low) / np.minimum(0.08, width / 2)).max()) + 2
        logs = low + (high - low) * np.linspace(0, 1, points)
        total = np.exp(own_df * (logs - np.expm1(2 * logs) / 2)).sum(axis=1)
        logs -= np.log1p(own_t**2 / own_df) / 2  # a large t comes from a small s
        ranges = np.sqrt(2) * own_t * np.exp(logs)
        log_r = _log_range_survival(size)(np.fmin(ranges, _RANGES[-1]))
        terms = np.exp(own_df * (logs - np.expm1(2 * logs) / 2) + log_r)
        return np.where(ranges < _RANGES[-1], terms, 0.0).sum(axis=1) / total

    return np.concatenate(parallel.each(of_block, parallel.slices(len(t), _BLOCK_ROWS)))


def quantiles(alpha: float, size: float, df: Array) -> Array:
    """For each df, the t that the largest exceeds with chance alpha."""
    from scipy.optimize import brentq  # slow to import

    def quantile(df: float) -> float:
        def excess(t: float) -> float:
            return float(survival(np.array([t]), size, np.array([df]))[0]) - alpha

        return float(brentq(excess, 0, t_quantile(df, alpha / size**2)))  # beyond Bonferroni's

    inverses = np.unique(1 / df)
    if len(inverses) > _SEARCHED_DF:
        inverses = np.linspace(inverses[0], inverses[-1], _SEARCHED_DF)
    return np.exp(np.interp(1 / df, inverses, np.log([quantile(1 / x) for x in inverses])))
