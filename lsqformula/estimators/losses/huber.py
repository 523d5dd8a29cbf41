"""Huber's (1964) loss: the square of a small residual, and a straight line beyond a threshold.

The loss applies to √w·r, for a row's weight w and residual r. The threshold c is 1.345 robust
standard deviations of the fit's own residuals, as in R's `MASS::rlm`. A row's deviance is its loss,
its score ψ is half the loss's derivative in r, and its curvature is ψ′.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from lsqformula.linalg.precise import Array
from lsqformula.solving.loss import FittedRows, Loss, Median, weighted_sizes

# A threshold of so many standard deviations keeps 95% efficiency on normal errors.
_TUNING = 1.345
# The median of |z| for a standard normal z.
_NORMAL_MAD = 0.6744897501960817
# E[min(z², c²)] / 2c² for a standard normal z and c = 1.345. With this price on the threshold, the
# mean test loss of normal errors is least at the right threshold, so an error in it hardly matters.
_THRESHOLD_PRICE = 0.1963


@dataclass(frozen=True)
class Huber(Loss):
    """The loss that is r² within the threshold c, and 2c|r| − c² beyond it."""

    threshold: float = math.inf
    name = "huber"
    information = math.erf(_TUNING / math.sqrt(2))  # the share of normal errors within c
    relative = True
    majorised = True

    def deviance(self, rows: FittedRows) -> Array:
        """Return ψ·(2r − ψ), which is the loss on both sides of the threshold."""
        clipped = self.score(rows)
        return clipped * (2 * rows.residuals - clipped)

    def score(self, rows: FittedRows) -> Array:
        """Return the residuals, clipped at the threshold."""
        limit = self.threshold / np.sqrt(rows.weights)
        return np.minimum(np.maximum(rows.residuals, -limit), limit)

    def curvature(self, rows: FittedRows) -> Array:
        """Return 1 for a row within the threshold, and 0 beyond it."""
        return (weighted_sizes(rows) <= self.threshold).astype(float)

    def cautious_weights(self, rows: FittedRows) -> Array:
        """Return the weights ψ(r)/r. Their parabola lies above the loss, so every step gains."""
        return self.threshold / np.maximum(weighted_sizes(rows), self.threshold)

    def test_loss(self, rows: FittedRows) -> Array:
        """Return loss/(2c) plus a price on c, which can compare fits of different thresholds.

        That is Huber's joint loss for θ and the scale. The plain loss would favour the smaller
        threshold.
        """
        sizes = weighted_sizes(rows)
        inside = np.minimum(sizes, self.threshold)
        parabola = inside**2 / (2 * self.threshold or 1.0)
        return sizes - inside + parabola + _THRESHOLD_PRICE * self.threshold

    def scale(self, median: Median) -> float:
        """Return the threshold c = 1.345·median(√w·|r|)/0.6745, by a `median` over all rows."""
        return _TUNING * median(weighted_sizes) / _NORMAL_MAD

    def with_scale(self, scale: float) -> Self:
        return replace(self, threshold=scale)
