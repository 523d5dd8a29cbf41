"""The gamma family, for positive amounts such as costs, whose spread grows with their mean.

μ is a row's mean, and η = log μ its linear predictor.
"""

from dataclasses import dataclass

import numpy as np
import scipy  # loads scipy.special on first use

from lsqformula.linalg.precise import Array
from lsqformula.solving.family import Family
from lsqformula.solving.loss import Expansion, FittedRows


@dataclass(frozen=True)
class Gamma(Family):
    """The family with V(μ) = μ². Its dispersion φ is the squared coefficient of variation."""

    name = "gamma"
    takes = "above 0"
    remedy = "Leave those rows out, or use family='poisson', which allows zeros."
    known_dispersion = False
    own_parameters = 1

    def expansion(self, rows: FittedRows) -> Expansion:
        """Return the loss 2·(y/μ + η), the score y/μ − 1 and the curvature y/μ."""
        ratio = rows.response * np.exp(-rows.linear_predictor)
        return Expansion(2 * (ratio + rows.linear_predictor), ratio - 1, ratio)

    def deviance(self, rows: FittedRows) -> Array:
        """Return 2·(y/μ − 1 − log(y/μ))."""
        log_ratio = np.log(rows.response) - rows.linear_predictor
        return 2 * (np.expm1(log_ratio) - log_ratio)

    def variance(self, mean: Array) -> Array:
        return mean**2

    def fisher_weights(self, rows: FittedRows) -> Array:
        """Return the expected curvature, which is E[y/μ] = 1."""
        return np.ones(len(rows.weights))

    def weight_growth(self, rows: FittedRows) -> Array:
        """Return −1, for the curvature y/μ: the Laplace approximation needs the observed one."""
        return -np.ones(len(rows.weights))

    def log_likelihood(self, rows: FittedRows, dispersion: float) -> Array:
        """Return w times each row's log-density, for a gamma of mean μ and shape 1/φ."""
        shape = 1 / dispersion
        constant = shape * (np.log(shape) - 1) - scipy.special.gammaln(shape)
        return rows.weights * (constant - shape * self.deviance(rows) / 2 - np.log(rows.response))

    def allows(self, response: Array) -> Array:
        return response > 0

    def quantile(self, level: float, mean: Array, spread: Array, dispersion: Array) -> Array:
        """Return a quantile of a new response, for a prediction interval.

        It is that of a gamma whose squared coefficient of variation, φ + (1 + φ)·`spread`, also
        allows for the variance `spread` of the estimated η.
        """
        shape = 1 / (dispersion + (1 + dispersion) * spread)
        return mean / shape * scipy.special.gammaincinv(shape, level)
