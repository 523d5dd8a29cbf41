"""The binomial family, for a yes-or-no response or a share of successes among w trials.

A row's log-likelihood is y·log μ + (1 − y)·log(1 − μ). It is worked out from η, since 1 − μ has no
digits left once μ is near 1.

Here μ is the chance of a success, and η the linear predictor, which the link ties to it. An
`Expansion` holds each row's loss, −2 times its log-likelihood; its score, the log-likelihood's
derivative in η; and its curvature, minus the second derivative.
"""

from dataclasses import dataclass

import numpy as np
import scipy  # loads scipy.special on first use

from lsqformula.linalg.precise import Array
from lsqformula.solving.family import Family
from lsqformula.solving.loss import Expansion, FittedRows


@dataclass(frozen=True)
class Binomial(Family):
    """The family with the variance function V(μ) = μ(1 − μ)."""

    link_name: str = "logit"
    name = "binomial"
    links = "logit", "probit", "cloglog"
    bounds = 0.0, 1.0
    takes = "from 0 to 1"
    remedy = "For codes, write a test such as I(y == 2). For counts, write cbind(k, n - k)."

    @property
    def canonical(self) -> bool:
        return self.link_name == "logit"

    def expansion(self, rows: FittedRows) -> Expansion:
        return _EXPANSIONS[self.link_name](rows.response, rows.linear_predictor)

    def deviance(self, rows: FittedRows) -> Array:
        """Return 2·(y·log(y/μ) + (1 − y)·log((1 − y)/(1 − μ))): the loss, less that of μ = y."""
        y = rows.response
        deviance = self.expansion(rows).loss
        shares = np.flatnonzero(y * (1 - y))  # for 0 and 1, a perfect fit has no loss
        deviance[shares] -= 2 * (scipy.special.entr(y[shares]) + scipy.special.entr(1 - y[shares]))
        return np.maximum(deviance, 0.0)

    def variance(self, mean: Array) -> Array:
        return mean * (1 - mean)

    def fisher_weights(self, rows: FittedRows) -> Array:
        """Return the curvature at y = μ, which is its expectation since it is linear in y."""
        return self.curvature(rows._replace(response=self.mean(rows.linear_predictor)))

    def log_likelihood(self, rows: FittedRows, dispersion: float) -> Array:
        """Return each row's log-probability of w·y successes in w trials, where w is its weight."""
        trials = rows.weights
        successes = trials * rows.response
        log_choices = -np.log1p(trials) - scipy.special.betaln(
            successes + 1, trials - successes + 1
        )
        return log_choices - trials * self.expansion(rows).loss / 2

    def may_be_overdispersed(self, weighted: bool) -> bool:
        """Return whether rows have several trials. A single one cannot vary more than μ(1 − μ)."""
        return weighted


def _logit(y: Array, eta: Array) -> Expansion:
    """Return the expansion for μ = 1/(1 + exp(−η)), with the score y − μ and curvature μ(1 − μ).

    It is worked out from the odds of the less likely outcome, which cannot overflow.
    """
    odds = np.exp(-np.abs(eta))
    larger = 1 / (1 + odds)
    smaller = odds * larger
    miss = y - ~np.signbit(eta)  # y less the likelier outcome
    loss = 2 * (np.log1p(odds) - miss * eta)
    return Expansion(loss, miss + np.copysign(smaller, eta), smaller * larger)


def _probit(y: Array, eta: Array) -> Expansion:
    """Return the expansion for μ = Φ(η), by the inverse Mills ratios φ(η)/Φ(η) and φ(η)/Φ(−η)."""
    log_yes = scipy.special.log_ndtr(eta)
    log_no = scipy.special.log_ndtr(-eta)
    log_density = -(eta**2 + np.log(2 * np.pi)) / 2
    mills_yes, mills_no = np.exp(log_density - log_yes), np.exp(log_density - log_no)
    return Expansion(
        loss=-2 * (y * log_yes + (1 - y) * log_no),
        score=y * mills_yes - (1 - y) * mills_no,
        curvature=y * mills_yes * (mills_yes + eta) + (1 - y) * mills_no * (mills_no - eta),
    )


def _cloglog(y: Array, eta: Array) -> Expansion:
    """Return the expansion for μ = 1 − exp(−rate), where the rate is exp(η)."""
    rate = np.exp(np.clip(eta, -600, 600))
    mean = -np.expm1(-rate)
    yes = rate * np.exp(-rate) / mean  # the derivative of log μ
    return Expansion(
        loss=2 * ((1 - y) * rate - y * np.log(mean)),
        score=y * yes - (1 - y) * rate,
        curvature=y * yes * np.maximum(rate / mean - 1, 0.0) + (1 - y) * rate,
    )


_EXPANSIONS = {"logit": _logit, "probit": _probit, "cloglog": _cloglog}
