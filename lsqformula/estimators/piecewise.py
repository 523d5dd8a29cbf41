"""The largest residual and support vectors, and what they share with quantiles."""

from dataclasses import dataclass

import numpy as np

from lsqformula import limits
from lsqformula.errors import OptionError, check_limit
from lsqformula.estimators.least_squares import Estimator, estimate_of
from lsqformula.linalg.block import Combination
from lsqformula.linalg.interior import Quadratic
from lsqformula.linalg.piecewise import Coordinates, Kink, least_kinked, least_maximum, rows_held
from lsqformula.linalg.solve import Regression
from lsqformula.solving.estimate import Estimate
from lsqformula.solving.problem import Problem


def coordinates_of(problem: Problem, regression: Regression) -> Coordinates:
    """A regression's orthonormal coordinates, about θ = 0, which no outlier can drag away."""
    gram, root = problem.gram, regression.root
    rows, weight = int(gram.count[0]), gram.cross[0, 0, 0]
    what = f"With {len(root):,} columns, this loss would hold {{}} values in memory"
    held = min(rows, rows_held(len(root))) * len(root)
    check_limit(held, limits.LINEAR_PROGRAM_CELLS, what, "Merge rare levels, or use loss='huber'.")
    response = np.zeros((len(root.matrix), 1))
    response[problem.design.layout.targets[0]] = 1.0
    axes = Combination(root.matrix * np.sqrt(weight))
    return Coordinates(axes, Combination(response), rows, regression.delicate)


@dataclass(frozen=True)
class Minimax(Estimator):
    """Minimises max |r|."""

    method = "loss=max"
    span_only = True

    def check(self, weighted: bool) -> None:
        if weighted:
            raise OptionError("loss='max' does not combine with weights=. Drop one of them.")

    def fit(self, problem: Problem) -> Estimate:
        regression = problem.solve().target(0)
        space = coordinates_of(problem, regression)._replace(residual=regression.residual)
        residual = space.moved(least_maximum(problem, space))
        return estimate_of(problem, regression.with_residual(residual))


@dataclass(frozen=True)
class SupportVectors(Estimator):
    """Minimises ‖θ‖²/2 + C·Σw·max(|r| - ε, 0), with the intercept free."""

    epsilon: float
    C: float

    def __str__(self) -> str:
        return f"svr(epsilon={self.epsilon:g}, C={self.C:g})"

    @property
    def method(self) -> str:
        return f"loss={self}"

    def fit(self, problem: Problem) -> Estimate:
        weights = problem.ridge(1 / self.C)
        # The penalty determines every coefficient, so the coordinates are those of a ridge fit.
        regression = problem.solve(penalty=weights).target(0)
        space = coordinates_of(problem, regression)
        axes = space.axes.matrix
        penalty = Quadratic(axes.T * weights @ axes, np.zeros(axes.shape[1]))
        kinks = Kink(self.epsilon, 0.0, 1.0), Kink(-self.epsilon, -1.0, 0.0)
        residual = space.moved(least_kinked(problem, space, kinks, penalty))
        return estimate_of(problem, regression.with_residual(residual))
