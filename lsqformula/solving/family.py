"""The family of a generalised linear model (Nelder and Wedderburn, 1972), as a loss.

A family says how the response y is distributed about its mean μ, with the variance φ·V(μ)/w for a
dispersion φ and a weight w. A link ties μ to the linear predictor η. The loss is the deviance:
twice the log-likelihood that a row loses by having the mean μ, rather than y itself.

Each family is a file in estimators/losses/.
"""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

import numpy as np

from lsqformula.errors import UnavailableError
from lsqformula.linalg.precise import Array
from lsqformula.solving.links import LINKS, Link
from lsqformula.solving.loss import Expansion, FittedRows, Loss, Median

# Sums, over all the rows of a fit, an array that a function gives for some of them.
Total = Callable[[Callable[[FittedRows], Array]], Array]
_DIFFERENCE_STEP = 1e-4


class Integrated(NamedTuple):
    """The coefficients that a marginal likelihood integrates out, such as random effects."""

    edf: float = 0.0  # their effective degrees of freedom, which is the sum of the rows' leverages
    weight: float = 0.0  # the mean of the rows' Fisher weights, weighted by those leverages


@dataclass(frozen=True)
class Family(Loss):
    """A distribution for the response, with its link. `name` is what `family=` calls it."""

    link_name: str = "log"
    refits: bool = False  # whether a parameter of its own is estimated, in turn with θ
    # The names of the links that it takes, with the default first.
    links: ClassVar[tuple[str, ...]] = ("log",)
    bounds = 0.0, np.inf
    # The responses that it allows, in words, and what to do about others.
    takes: ClassVar[str] = "of at least 0"
    remedy: ClassVar[str] = "Leave those rows out, or fit by least squares."
    # Whether φ is 1, so that tests are z and χ². Otherwise it is estimated, and they are t and F.
    known_dispersion: ClassVar[bool] = True
    # How many parameters it has besides the coefficients, which AIC and BIC count.
    own_parameters: ClassVar[int] = 0

    @property
    def title(self) -> str:
        link = "" if self.link_name == self.links[0] else f" and link={self.link_name!r}"
        return f"family={self.name!r}{link}"

    @property
    def link(self) -> Link:
        return LINKS[self.link_name]

    @property
    def canonical(self) -> bool:
        """Whether the curvature does not depend on y, and so equals `fisher_weights`."""
        return False

    @property
    def is_probability(self) -> bool:
        """Whether the mean is the chance of a success."""
        return self.bounds == (0.0, 1.0)

    # What each family defines

    @abstractmethod
    def expansion(self, rows: FittedRows) -> Expansion:
        """Return each row's deviance, less any part without η, with its score and curvature."""

    @abstractmethod
    def deviance(self, rows: FittedRows) -> Array:
        """Return each row's deviance, which is zero where μ = y."""

    @abstractmethod
    def variance(self, mean: Array) -> Array:
        """Return the variance function V(μ)."""

    @abstractmethod
    def fisher_weights(self, rows: FittedRows) -> Array:
        """Return the expected curvature (dμ/dη)²/V(μ), on which standard errors rest."""

    @abstractmethod
    def log_likelihood(self, rows: FittedRows, dispersion: float) -> Array:
        """Return each row's log-likelihood, with its weight."""

    # What some families change

    def allows(self, response: Array) -> Array:
        """Return a mask of the responses that are possible."""
        return (self.bounds[0] <= response) & (response <= self.bounds[1])

    def may_be_overdispersed(self, weighted: bool) -> bool:
        """Return whether real data often vary more than V(μ) says, so errors should be robust."""
        return False

    def refitted(self, total: Total, integrated: Integrated) -> Self:
        """Return the family with any parameter of its own estimated again, or itself if settled."""
        return self

    def quantile(self, level: float, mean: Array, spread: Array, dispersion: Array) -> Array:
        """Return a quantile of new responses, whose η is uncertain with the variance `spread`.

        `dispersion` is φ/w for each row.
        """
        raise UnavailableError(f"There is no prediction interval under {self.title}.")

    # What follows from those

    def score(self, rows: FittedRows) -> Array:
        return self.expansion(rows).score

    def curvature(self, rows: FittedRows) -> Array:
        return self.expansion(rows).curvature

    def mean(self, linear_predictor: Array) -> Array:
        return self.link.mean(linear_predictor)

    def scale(self, median: Median) -> float:
        """Return 1, since η has no units."""
        return 1.0

    def weight_growth(self, rows: FittedRows) -> Array:
        """Return the derivative in η of the logarithm of `fisher_weights`, by a difference."""
        step = np.full(len(rows.weights), _DIFFERENCE_STEP)
        above, below = (self.fisher_weights(rows.moved(sign * step)) for sign in (1, -1))
        return (above - below) / np.maximum(above + below, 1e-300) / _DIFFERENCE_STEP
