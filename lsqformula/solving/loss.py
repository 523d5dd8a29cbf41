"""The loss: the part of a model that says what a miss on one row costs.

A row has a response y, a linear predictor η = xᵀθ, a residual r = y − η and a weight w. Its loss is
called its deviance, d. A loss knows arrays only. The loop in estimators/reweighting.py minimises
Σw·d, by a weighted least squares fit for each step. To add one, see estimators/losses/.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

import numpy as np

from lsqformula.linalg.precise import Array

_LEAST_CURVATURE = 1e-4


class FittedRows(NamedTuple):
    """Some rows under a fit.

    The residual is given apart from y and η, since y − η would lose digits if both are large.
    """

    response: Array  # y
    linear_predictor: Array  # η = xᵀθ, with any offset and effects
    residuals: Array  # y − η
    weights: Array  # the user's weights w, or ones

    def moved(self, step: Array) -> "FittedRows":
        """Return the rows after adding `step` to their linear predictor."""
        moved = self.linear_predictor + step
        return self._replace(linear_predictor=moved, residuals=self.residuals - step)


class Expansion(NamedTuple):
    """Each row's loss to second order in η, as a step of Newton's method needs it."""

    loss: Array  # the deviance, from which any part that does not depend on η may be left out
    score: Array  # −½·∂d/∂η
    curvature: Array  # ½·∂²d/∂η²


# Gives the exact median, over all the rows of a fit, of a function of some of them.
Median = Callable[[Callable[[FittedRows], Array]], float]


@dataclass(frozen=True)
class Loss(ABC):
    """A convex loss other than the squares. A fit minimises Σ w·d, for each row's deviance d.

    For the squares, d would be r², the score r and the curvature 1.
    """

    # What `loss=` calls it.
    name: ClassVar[str]
    # The mean curvature when the errors are normal. Fisher scoring weights every row by it.
    information: ClassVar[float] = 1.0
    # Whether it adapts to the scale of its own response, so that it cannot compare two responses.
    relative: ClassVar[bool] = False
    # Whether the parabola of `cautious_weights` lies above the loss, so no step needs halving.
    majorised: ClassVar[bool] = False
    # The least and the most that a mean can approach.
    bounds: ClassVar[tuple[float, float]] = -np.inf, np.inf

    @property
    def title(self) -> str:
        """How titles and messages name it."""
        return f"loss={self.name}"

    @abstractmethod
    def deviance(self, rows: FittedRows) -> Array:
        """Return each row's deviance d."""

    @abstractmethod
    def score(self, rows: FittedRows) -> Array:
        """Return each row's score ψ = −½·∂d/∂η."""

    @abstractmethod
    def curvature(self, rows: FittedRows) -> Array:
        """Return each row's ½·∂²d/∂η², which is its weight in Newton's method."""

    def expansion(self, rows: FittedRows) -> Expansion:
        """Return the deviance, the score and Newton's weights together."""
        return Expansion(self.deviance(rows), self.score(rows), self.newton_weights(rows))

    def newton_weights(self, rows: FittedRows) -> Array:
        """Return the curvature, with a floor so that no column is lost where the loss is flat."""
        return np.maximum(self.curvature(rows), _LEAST_CURVATURE)

    def cautious_weights(self, rows: FittedRows) -> Array:
        """Return the weights of a parabola above the loss, if it is `majorised`."""
        return self.newton_weights(rows)

    def test_loss(self, rows: FittedRows) -> Array:
        """Return each held-out row's w·d, in a form by which fits can be compared."""
        return rows.weights * self.deviance(rows)

    def mean(self, linear_predictor: Array) -> Array:
        """Return the prediction for a linear predictor. This is the inverse of the link."""
        return linear_predictor

    def scale(self, median: Median) -> float:
        """Return the median of the √w·|r| that are not zero, by which the loop judges a step."""

        def positive_sizes(rows: FittedRows) -> Array:
            sizes = weighted_sizes(rows)
            return sizes[sizes > 0]

        return median(positive_sizes)

    def with_scale(self, scale: float) -> Self:
        """Return the loss to use at this scale of the residuals, if it depends on one."""
        return self


def weighted_sizes(rows: FittedRows) -> Array:
    """Return √w·|r| for each row."""
    return np.abs(rows.residuals) * np.sqrt(rows.weights)
