"""Intervals and p-values for linear functions of θ, beside one weakly instrumented coefficient β.

An error in β passes to the other coefficients, so t is unsound for them too. Write a function as
a + c·β, with c such that the estimates of a and β are uncorrelated. On each side, its interval
reaches as far as the root of the summed squares of t·se(a) and of the reach of c·β in Anderson and
Rubin's interval. This is Zou and Donner's (2008) method of variance estimates recovery, which would
give back t·se if β's interval were symmetric.

The coordinates of a fit are orthonormal combinations of its columns, in which XᵀWX is the identity.
A linear function of the coefficients θ has loadings, which are its weights on those coordinates.
"""

from typing import Any, NamedTuple

import numpy as np
import scipy  # loads scipy.special on first use

from lsqformula.linalg.precise import Array
from lsqformula.solving.anderson_rubin import AndersonRubin
from lsqformula.solving.covariance import Covariance, root_loadings, t_quantile, two_sided
from lsqformula.solving.estimate import Estimate, Loadings

_ROUNDING = 1e-14  # a smaller share of a variance is none
# Distances from β's estimate, in standard errors, between which p-values are interpolated.
_DISTANCES = np.concatenate([np.geomspace(0.05, 30, 120), np.geomspace(35, 1e8, 30)])


class WeakFunctions(NamedTuple):
    """Some functions a + c·β. An interval of one is not symmetric, and may be infinite."""

    test: AndersonRubin
    beta: float
    beta_error: float
    c: Array
    errors: Array  # of the whole functions
    df: Any

    @classmethod
    def of(
        cls, estimate: Estimate, covariance: Covariance, c: Array, errors: Array, df: Any
    ) -> "WeakFunctions":
        """Describe functions by their `c`, which `on_beta` gives, and their standard errors."""
        test = covariance.anderson_rubin
        assert test is not None
        beta = estimate.joined(estimate.theta)[test.position]
        error = np.sqrt(covariance.meat.variances(_loadings_of_beta(estimate, test))[0])
        c = np.where((c * error) ** 2 <= _ROUNDING * errors**2, 0.0, c)
        return cls(test, beta, error, c, errors, df)

    @property
    def errors_of_a(self) -> Array:
        return np.sqrt(np.maximum(self.errors**2 - (self.c * self.beta_error) ** 2, 0))

    def reach(self, alpha: float) -> tuple[Array, Array]:
        """Return how far the intervals reach below and above the estimates."""
        ends = np.array(self.test.interval(alpha)) - self.beta
        with np.errstate(invalid="ignore"):  # 0·∞, in a function that does not rest on β
            moves = np.where(self.c == 0, 0.0, self.c * ends[:, None])
        of_a = t_quantile(self.df, alpha) * self.errors_of_a
        below = np.maximum(-moves.min(axis=0), 0)
        above = np.maximum(moves.max(axis=0), 0)
        return np.hypot(of_a, below), np.hypot(of_a, above)

    def interval(self, values: Array, alpha: float) -> tuple[Array, Array]:
        """Return intervals that are no shorter than t's, which stand if every β is rejected."""
        if np.isnan(self.test.pvalue()):
            return values * np.nan, values * np.nan
        below, above = np.fmax(self.reach(alpha), t_quantile(self.df, alpha) * self.errors)
        return values - below, values + above

    @np.errstate(all="ignore")
    def pvalues(self, values: Array) -> Array:
        """Return the alpha at which each `interval` just reaches zero."""
        p = two_sided(self.df, values / self.errors)
        df = np.broadcast_to(self.df, len(p))
        errors_of_a = self.errors_of_a
        for side in (-1, 1):
            moves = side * self.beta_error * _DISTANCES
            # β's interval reaches a point at every alpha up to the largest p at or beyond it.
            of_points = [self.test.pvalue(self.beta + move) for move in moves]
            alphas = np.maximum.accumulate(of_points[::-1])[::-1].clip(1e-100)
            for i in np.flatnonzero(side * self.c * np.where(values < 0, -1, 1) < 0):
                t = scipy.special.stdtrit(df[i], alphas / 2)
                reach = np.hypot(t * errors_of_a[i], self.c[i] * moves)
                alpha = np.exp(np.interp(abs(values[i]), reach, np.log(alphas)))
                p[i] = np.maximum(p[i], alpha)
        return p


def _loadings_of_beta(estimate: Estimate, test: AndersonRubin) -> Array:
    design = estimate.design
    return root_loadings(estimate).listed[[design.names.index(design.all_names[test.position])]]


@np.errstate(all="ignore")
def on_beta(estimate: Estimate, covariance: Covariance, loadings: Array) -> Array:
    """Return c = Cov(f, β)/Var(β) for each row of `loadings`, or 0 if no β is weak."""
    if covariance.anderson_rubin is None:
        return np.zeros(len(loadings))
    of_beta = _loadings_of_beta(estimate, covariance.anderson_rubin)
    weighted = covariance.meat.weighted(of_beta)[0]
    return loadings[:, : len(weighted)] @ weighted / (of_beta[0] @ weighted)


def coefficients(
    estimate: Estimate, covariance: Covariance, errors: Array, df: Any
) -> WeakFunctions:
    """Return the coefficients themselves as such functions."""
    parts = (p if p is None else on_beta(estimate, covariance, p) for p in root_loadings(estimate))
    return WeakFunctions.of(
        estimate, covariance, estimate.joined(Loadings._make(parts)), errors, df
    )
