"""What an estimator is: the interface through which folds, searches and groups fit a model.

A `Design` describes a model's columns, and a `Problem` is a design on some rows. The problem can
read those rows, and keeps their Gram: the weighted cross-products of the columns [1 X y]. An
estimator turns it into an `Estimate`, which holds the coefficients θ. A column is aliased if it is
a linear combination of earlier ones, and so has no coefficient.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal, Self

import numpy as np

from lsqformula.formula.bind import plan
from lsqformula.formula.design import Design, Storage
from lsqformula.formula.formula import Formula
from lsqformula.formula.scope import Schema
from lsqformula.linalg.precise import EPS
from lsqformula.linalg.solve import Regression
from lsqformula.solving.covariance import Covariance, StandardErrors
from lsqformula.solving.estimate import Estimate, Sums
from lsqformula.solving.family import Family
from lsqformula.solving.problem import Problem
from lsqformula.solving.scoring import Metric

# A column counts in an aliased one's relation if it gives this share of the largest contribution.
_INVOLVED = 1e-10
# Where the contributions are this many times the aliased column's own spread, their rounding can
# hide a curve, as it does for powers of a year.
_CANCELLING = 500


class Estimator(ABC):
    """A way to find the coefficients of a Problem.

    A subclass defines `fit`, and is listed in registry.py. Folds, groups, searches, lazy sources,
    prediction, reports and saving follow. The defaults here are safe for any estimator.
    """

    # The options of `fit` that it takes. They reach `from_keywords` if the caller gave them.
    keywords: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def from_keywords(cls, **given: Any) -> "Estimator":
        """Check the caller's options, and make the estimator that they ask for."""
        return cls(**given)

    @property
    @abstractmethod
    def method(self) -> str | None:
        """How it departs from least squares, as in "ridge=10". Only for titles and messages."""

    def method_on(self, design: Design) -> str | None:
        """Return the `method` of a fit to some columns, which may say more."""
        return self.method

    @property
    def ordinary(self) -> bool:
        """Whether it is ordinary least squares, with or without weights and effects."""
        return False

    @property
    def storage(self) -> Storage:
        """How a large category is held: "absorbed" if the estimator needs no columns for it."""
        return "sparse"

    @property
    def span_only(self) -> bool:
        """Whether its predictions depend only on the span of the columns, not on their basis.

        Then raw powers may be fitted about their centre, and folds need not rescale `poly`.
        """
        return False

    @property
    def codes_every_level(self) -> bool:
        """Whether `bind` gives every level of a category a column, as a penalty allows."""
        return False

    @property
    def ridge_weight(self) -> float | None:
        """λ if it just minimises Σwr² + λ‖θ‖², so that searches can solve many fits at once."""
        return None

    @property
    def gaussian(self) -> bool:
        """Whether it maximises the normal likelihood, so that searches can give AIC and BIC."""
        return self.ordinary

    @property
    def chooses(self) -> bool:
        """Whether it chooses a setting, such as λ, by cross-validation on `folds_of(problem)`.

        The first reading of the rows then gives a Gram for each fold.
        """
        return False

    @property
    def metric(self) -> Metric | None:
        """Its loss, if that is not the squares. Folds report it, and searches choose by it."""
        return None

    @property
    def terms(self) -> set[str]:
        """The terms that its options name, which a stepwise search should take in first."""
        return set()

    @property
    def family(self) -> Family | None:
        """The distribution that it takes the response to have, if that is not the normal."""
        return None

    def default_errors(self, problem: Problem) -> StandardErrors:
        """Return the kind of standard errors to give if the caller names none."""
        return StandardErrors()

    def reads_matrix(self, problem: Problem) -> bool:
        """Return whether `fit` works from this problem's rows, so that it needs no Gram."""
        return False

    def bind(
        self, text: str, schema: Schema, scope: Mapping[str, Any], reserved: Collection[str]
    ) -> Formula:
        """Parse a formula, and resolve its names to the `schema`'s columns or the caller's `scope`.

        A `.` in the formula leaves out the `reserved` columns, such as the weights.
        """
        return plan(text, schema, scope, reserved)

    def narrowed(self, formula: Formula) -> Formula:
        """Return the formula with any further values that this estimator needs a row to have."""
        return formula

    def names(self, design: Design) -> list[str]:
        """Return the names of the coefficients that a fit of this design has."""
        return design.all_names

    def among(self, designs: Callable[[], Iterable[Design]]) -> Self:
        """Return the estimator for one of several related fits, such as folds or candidates.

        `designs` gives the designs of them all, so that an option may name a coefficient that
        only some of them have.
        """
        return self

    @abstractmethod
    def fit(self, problem: Problem) -> Estimate:
        """Return the estimate for the problem's first response."""

    def covariance(
        self, problem: Problem, estimate: Estimate, asked: StandardErrors
    ) -> Covariance | None:
        """Return the covariance of θ of the kind `asked`, or None where it has no valid formula."""
        return None


def estimate_of(problem: Problem, regression: Regression, ssr: float | None = None) -> Estimate:
    """Return the estimate that has a regression's coefficients for its first response.

    `ssr` is the fit's Σwr², which is computed from the problem if it is not given.
    """
    regression = regression.target(0)
    if problem.design.effects:
        regression = regression.with_normalised_effects()
    if ssr is None:
        ssr = problem.squares(regression.residual)
    estimate = Estimate(problem.design, regression, Sums.of(problem.design, problem.gram, ssr))
    if len(regression.aliased):
        return replace(estimate, aliasing_cause=_aliasing_cause(problem, regression))
    return estimate


def _aliasing_cause(problem: Problem, regression: Regression) -> Literal["float32", "size"] | None:
    """Return why rounding may have hidden a real difference in an aliased column, if it may.

    An aliased column obeys a linear relation Σcⱼxⱼ = 0, to which column j contributes |cⱼ|·‖xⱼ‖.
    The cause is "float32" if a column in the relation was stored in single precision. It is "size"
    if the contributions are so large beside the aliased column's own spread that they cancel.
    """
    design = problem.design
    cross = problem.gram.cross[0]
    aliased = regression.aliased
    squares = cross.diagonal()[: problem.shape.columns]
    relations = np.abs(regression.null.matrix)
    contributions = relations * np.sqrt(squares)[:, None]
    involved = (contributions > _INVOLVED * contributions.max(axis=0)).any(axis=1)
    if (problem.rounding.relative[involved] > EPS).any():
        return "float32"
    centred_squares = squares[aliased] - cross[0, aliased] ** 2 / cross[0, 0]
    unshifted_norms = np.sqrt(squares) + np.abs(design.shift * design.scale) * np.sqrt(cross[0, 0])
    cancels = (unshifted_norms @ relations) ** 2 > _CANCELLING**2 * centred_squares
    varies = centred_squares > _INVOLVED * squares[aliased]
    return "size" if (cancels & varies).any() else None
