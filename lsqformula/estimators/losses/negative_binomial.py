"""The negative binomial family, for counts that vary more than a Poisson's.

Its variance is μ + α·μ². α is estimated by maximum likelihood, in turn with the coefficients, as in
R's `MASS::glm.nb`, which reports θ = 1/α. At α = 0 it is the Poisson family.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import scipy  # loads scipy.special on first use

from lsqformula.estimators.losses.poisson import Poisson, count_quantile
from lsqformula.linalg.precise import Array
from lsqformula.solving.family import Family, Integrated, Total
from lsqformula.solving.loss import Expansion, FittedRows

# α is settled when log α moves by less than this, or by this many of its standard errors.
_SETTLED = 1e-7
_MOST_STEPS = 50
# Where α adds less than this share to the variance, its likelihood is lost in rounding.
_LEAST_EXCESS = 1e-5


@dataclass(frozen=True)
class NegativeBinomial(Family):
    """V(μ) = μ + α·μ², with μ = exp(η)."""

    refits: bool = True
    alpha: float = 0.0
    name = "negative_binomial"
    own_parameters = 1

    def expansion(self, rows: FittedRows) -> Expansion:
        y, eta = rows.response, rows.linear_predictor
        mean = np.exp(eta)
        growth = 1 + self.alpha * mean
        loss = 2 * ((1 + self.alpha * y) * self._damped(mean) - y * eta)
        return Expansion(loss, (y - mean) / growth, (1 + self.alpha * y) / growth * mean / growth)

    def _damped(self, values: Array) -> Array:
        """Return log(1 + α·x)/α, which is x itself at α = 0."""
        return np.log1p(self.alpha * values) / self.alpha if self.alpha else values

    def deviance(self, rows: FittedRows) -> Array:
        """Return 2·(y·log(y/μ) − (y + 1/α)·log((1 + αy)/(1 + αμ))), arranged not to cancel."""
        y = rows.response
        mean = np.exp(rows.linear_predictor)
        gain = scipy.special.xlog1py(y, (y - mean) / mean / (1 + self.alpha * y))
        return 2 * np.maximum(gain - self._damped(y) + self._damped(mean), 0.0)

    def variance(self, mean: Array) -> Array:
        return mean * (1 + self.alpha * mean)

    def fisher_weights(self, rows: FittedRows) -> Array:
        return 1 / (np.exp(-rows.linear_predictor) + self.alpha)

    def log_likelihood(self, rows: FittedRows, dispersion: float) -> Array:
        if not self.alpha:
            return Poisson().log_likelihood(rows, dispersion)
        y = rows.response
        size = 1 / self.alpha
        log_choices = -np.log(size + y) - scipy.special.betaln(size, y + 1)
        return rows.weights * (log_choices - y * np.log(size) - self.expansion(rows).loss / 2)

    def test_loss(self, rows: FittedRows) -> Array:
        """Return the deviance from a perfect Poisson fit, which compares fits of different α.

        The family's own deviance would not: it falls to zero as α grows, however bad the fit.
        """
        y = rows.response
        perfect = scipy.special.xlogy(y, y) - y - scipy.special.gammaln(y + 1)
        return 2 * (rows.weights * perfect - self.log_likelihood(rows, 1.0))

    def quantile(self, level: float, mean: Array, spread: Array, dispersion: Array) -> Array:
        return count_quantile(level, mean, self.alpha + (1 + self.alpha) * spread)

    def refitted(self, total: Total, integrated: Integrated) -> Self:
        """Maximise the likelihood in log α by Newton's method, with the means held fixed.

        Random effects follow some of the noise, which would make α too small. Integrating them out
        adds −½·log |XᵀWX + Λ| to the log-likelihood, where W is μ/(1 + αμ). Near the present α that
        is ½·edf·log(1 + αm) and a constant, for the mean m that has their typical weight.
        """
        typical = integrated.weight / max(1 - self.alpha * integrated.weight, _LEAST_EXCESS)
        excess, squares, means = total(_moments)
        excess += integrated.edf * typical
        if excess <= _LEAST_EXCESS * means:  # the likelihood falls as α leaves zero
            return replace(self, alpha=0.0) if self.alpha else self
        alpha = self.alpha or excess / squares
        for count in range(_MOST_STEPS):
            slope, bend = total(partial(_derivatives, 1 / alpha))
            share = alpha * typical / (1 + alpha * typical)
            slope -= integrated.edf / 2 * share
            bend += integrated.edf / 2 * share * (1 - share)
            step = np.clip(slope / -bend, -1, 1) if bend < 0 else np.sign(slope)
            if abs(step) <= _SETTLED or slope * step <= _SETTLED**2:
                if not count and self.alpha:
                    return self
                break
            alpha *= np.exp(-step)
        return replace(self, alpha=float(alpha))


def _moments(rows: FittedRows) -> Array:
    """Return Σw·((y − μ)² − y), Σw·μ² and Σw·μ. The first is twice the score for α at zero."""
    mean = np.exp(rows.linear_predictor)
    return np.stack([(rows.response - mean) ** 2 - rows.response, mean**2, mean]) @ rows.weights


def _derivatives(size: float, rows: FittedRows) -> Array:
    """Return the first two derivatives of the log-likelihood in log(size), for size = 1/α."""
    y = rows.response
    mean = np.exp(rows.linear_predictor)
    digamma = scipy.special.digamma
    first = digamma(y + size) - digamma(size) - np.log1p(mean / size) + (mean - y) / (mean + size)
    # The trigamma function is slow, and counts have few distinct values.
    values, which = np.unique(y, return_inverse=True)
    trigamma = scipy.special.zeta(2, values + size)[which] - scipy.special.zeta(2, size)
    second = trigamma + mean / size / (mean + size) - (mean - y) / (mean + size) ** 2
    return np.stack([size * first, size * first + size**2 * second]) @ rows.weights
