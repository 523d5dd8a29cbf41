"""Least squares with a penalty on the size of θ."""

from dataclasses import dataclass
from typing import Any

from lsqformula.errors import non_negative
from lsqformula.estimators.least_squares import Estimator, LeastSquares, estimate_of
from lsqformula.solving.estimate import Estimate
from lsqformula.solving.problem import Problem


@dataclass(frozen=True)
class Penalised(Estimator):
    """Minimises Σwr² + ridge·‖θ‖², with the intercept free."""

    ridge: float
    keywords = ("ridge",)

    @classmethod
    def from_keywords(cls, **given: Any) -> Estimator:
        ridge = non_negative(given.get("ridge", 0), "ridge", " To try several, use tune.")
        return cls(ridge) if ridge else LeastSquares()

    @property
    def method(self) -> str:
        return f"ridge={self.ridge:g}"

    @property
    def ridge_weight(self) -> float:
        return self.ridge

    def fit(self, problem: Problem) -> Estimate:
        return estimate_of(problem, problem.solve(penalty=problem.ridge(self.ridge)))
