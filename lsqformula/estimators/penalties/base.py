"""What a penalty is: the part of a model that solves one weighted least squares problem."""

from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import numpy as np

from lsqformula.estimators.base import estimate_of
from lsqformula.estimators.constraints import Constraints
from lsqformula.formula.formula import Formula
from lsqformula.solving import bootstrap, sandwich
from lsqformula.solving.covariance import Covariance, StandardErrors, unit_meat
from lsqformula.solving.estimate import Estimate
from lsqformula.solving.family import Integrated
from lsqformula.solving.loss import Loss
from lsqformula.solving.problem import Problem


class Solution(NamedTuple):
    """The minimum of Σwr² plus a penalty."""

    estimate: Estimate
    penalty: "Penalty"  # with the weights that were used, so that it chooses nothing more


@dataclass(frozen=True, eq=False)
class Penalty:
    """No penalty at all. A subclass overrides `solve`, and whatever else differs."""

    # Whether θ has a covariance. It does not if the penalty biases θ by an unknown amount.
    has_covariance: ClassVar[bool] = True
    # Whether `fit` chooses the weights from the response, so that a new loss changes them.
    depends_on_response: ClassVar[bool] = False

    @property
    def title(self) -> str | None:
        """How titles and messages name it."""
        return None

    @property
    def ridge_weight(self) -> float | None:
        """λ if the penalty is just λ‖θ‖² on every coefficient but the intercept."""
        return 0.0

    @property
    def quadratic(self) -> bool:
        """Whether it is quadratic in θ, so that the rank does not depend on the response."""
        return True

    @property
    def chooses(self) -> bool:
        """Whether `chosen` picks the weights by cross-validation."""
        return False

    @property
    def codes_every_level(self) -> bool:
        """Whether every level of a category gets a coefficient, with no baseline."""
        return False

    @property
    def integrated(self) -> Integrated:
        """The penalised coefficients that the likelihood integrates out, under a family."""
        return Integrated()

    def reads_matrix(self, problem: Problem) -> bool:
        """Return whether `solve` works from this problem's rows, so that it needs no Gram."""
        return False

    def coded(self, formula: Formula) -> Formula:
        """Return the formula, marked with how its categories are to be coded."""
        return formula

    def prepared(self, problem: Problem) -> Problem:
        """Return the problem in the columns that this penalty needs."""
        return problem

    def chosen(self, problem: Problem, loss: Loss | None) -> "Penalty":
        """Return the penalty with all that depends on the user's own weights settled.

        That is any choice by cross-validation, and the standard deviations of the columns.
        """
        return self

    def near(self, problem: Problem, estimate: Estimate) -> "Penalty":
        """Return the penalty for the working problem at an estimate, which may guide its choice."""
        return self

    def most_choices(self, problem: Problem) -> int:
        """Return the step of Newton's method after which weights that it chooses are held."""
        return 25

    def times(self, factor: float) -> "Penalty":
        """Return the penalty with its weights multiplied. Needed if it `depends_on_response`."""
        raise NotImplementedError

    def solve(self, problem: Problem) -> Solution:
        """Minimise Σwr² plus the penalty. The regression's root inverts the penalised Gram."""
        regression = problem.regression
        return Solution(estimate_of(problem, regression, regression.ssr[0]), self)

    def fit(self, problem: Problem, constraints: Constraints) -> Solution:
        """Solve, and project the solution onto the constraints."""
        solution = self.solve(problem)
        if not constraints:
            return solution
        return solution._replace(estimate=constraints.project(problem, solution.estimate).estimate)

    def covariance(
        self, problem: Problem, estimate: Estimate, asked: StandardErrors, constraints: Constraints
    ) -> Covariance:
        """Return the covariance of a fit by squares."""
        return least_squares_covariance(problem, estimate, asked)


def least_squares_covariance(
    problem: Problem, estimate: Estimate, asked: StandardErrors
) -> Covariance:
    """Return the classical covariance σ²(XᵀWX)⁻¹, a sandwich or a bootstrap's, as was asked."""
    classical = Covariance.classical(estimate)
    plain = asked.kind == "nonrobust" or classical.df <= 0
    if problem.dispersion is not None:
        meat = unit_meat(estimate).times(problem.dispersion)
        df = np.inf if plain else classical.df
        classical = replace(classical, df=df, sigma2=problem.dispersion, meat=meat)
    if plain:
        return classical
    if asked.kind == "bootstrap":
        return bootstrap.least_squares(problem, estimate, asked)
    return sandwich.robust(problem, estimate, asked, classical)
