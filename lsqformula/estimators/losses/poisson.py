"""The Poisson family, for counts.

Its coefficients are consistent whenever the mean is right, whatever the distribution (Gourieroux,
Monfort and Trognon, 1984). So it takes any response that is not negative, with robust errors.

μ is a row's mean, and η = log μ its linear predictor.
"""

from dataclasses import dataclass

import numpy as np
import scipy  # loads scipy.special and scipy.stats on first use

from lsqformula.linalg.precise import Array
from lsqformula.solving.family import Family
from lsqformula.solving.loss import Expansion, FittedRows

# A negative binomial whose variance exceeds its mean by this share is as good as a Poisson.
_LEAST_EXCESS = 1e-9


@dataclass(frozen=True)
class Poisson(Family):
    """The family with the variance function V(μ) = μ."""

    name = "poisson"

    @property
    def canonical(self) -> bool:
        return True

    def expansion(self, rows: FittedRows) -> Expansion:
        """Return the loss 2·(μ − y·η), the score y − μ and the curvature μ, for Newton's step."""
        y, eta = rows.response, rows.linear_predictor
        mean = np.exp(eta)
        return Expansion(2 * (mean - y * eta), y - mean, mean)

    def deviance(self, rows: FittedRows) -> Array:
        """Return each row's deviance 2·(y·log(y/μ) − y + μ), where 0·log 0 is 0."""
        y, eta = rows.response, rows.linear_predictor
        log_ratio = np.log(np.where(y > 0, y, 1.0)) - eta
        return 2 * np.maximum(y * (log_ratio - 1) + np.exp(eta), 0.0)

    def variance(self, mean: Array) -> Array:
        return mean

    def fisher_weights(self, rows: FittedRows) -> Array:
        return np.exp(rows.linear_predictor)

    def log_likelihood(self, rows: FittedRows, dispersion: float) -> Array:
        """Return w·(y·η − μ − log y!) for each row, where w is its weight."""
        y, eta = rows.response, rows.linear_predictor
        return rows.weights * (y * eta - np.exp(eta) - scipy.special.gammaln(y + 1))

    def may_be_overdispersed(self, weighted: bool) -> bool:
        return True

    def quantile(self, level: float, mean: Array, spread: Array, dispersion: Array) -> Array:
        """Return a quantile of a new count, whose estimated η has the variance `spread`.

        That uncertainty adds about spread·μ² to the count's variance, as in a negative binomial.
        """
        return count_quantile(level, mean, spread)


def count_quantile(level: float, mean: Array, excess: Array) -> Array:
    """Return a quantile of the negative binomial distribution with the variance μ + excess·μ²."""
    ratio = np.maximum(excess * mean, _LEAST_EXCESS)
    return scipy.stats.nbinom.ppf(level, mean / ratio, 1 / (1 + ratio))
