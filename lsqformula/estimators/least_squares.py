"""Least squares, and every model that is fitted by reweighting, penalising or constraining it.

Such a model has four parts, which are chosen independently:

- the loss says what a miss on one row costs (losses/);
- the penalty solves one weighted least squares problem (penalties/);
- the constraints project that solution onto the coefficients that they allow (constraints.py);
- the absorber takes out the effects after `|`. It belongs to the Problem, so every solve uses it.

For the squares, one solve and one projection give the fit. Any other loss repeats them in the loop
of reweighting.py.

A `Design` describes a model's columns, and a `Problem` is a design on some rows. Its Gram is the
columns' weighted cross-products, from which least squares is solved. A family is a loss that comes
from a distribution, as in a generalised linear model.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from lsqformula.estimators import combinations, glm, reweighting
from lsqformula.estimators.base import Estimator
from lsqformula.estimators.combinations import Part
from lsqformula.estimators.constraints import Constraints, texts_of
from lsqformula.estimators.penalties import elastic_net
from lsqformula.estimators.penalties.base import Penalty
from lsqformula.estimators.penalties.reml import Reml
from lsqformula.formula.design import Design, Storage
from lsqformula.formula.formula import Formula
from lsqformula.formula.scope import Schema
from lsqformula.solving import bootstrap, fitted_rows
from lsqformula.solving.covariance import Covariance, StandardErrors
from lsqformula.solving.estimate import Estimate
from lsqformula.solving.family import Family
from lsqformula.solving.laplace import is_unrestricted
from lsqformula.solving.loss import Loss
from lsqformula.solving.problem import Problem
from lsqformula.solving.scoring import Metric


@dataclass(frozen=True)
class LeastSquares(Estimator):
    """Minimises a loss plus a penalty, under constraints. With the defaults, that is Σwr²."""

    loss: Loss | None = None  # None for the squares
    penalty: Penalty = field(default_factory=Penalty)
    constraints: Constraints = field(default_factory=Constraints)
    keywords = ("loss", "family", "link", "constraints", *elastic_net.KEYWORDS)

    @classmethod
    def from_keywords(cls, **given: Any) -> Self:
        loss = given.pop("loss", None) or given.pop("family", None)
        constraints = Constraints(texts_of(given.pop("constraints", ())))
        return cls(loss, elastic_net.from_keywords(**given), constraints)

    @property
    def method(self) -> str | None:
        return self._method(self.penalty.title)

    def method_on(self, design: Design) -> str | None:
        """Name the criterion that chose the variances, which under a family may not be REML."""
        if self.family is not None and is_unrestricted(self.family, design):
            return self._method("the Laplace approximation")
        return self.method

    def _method(self, penalty: str | None) -> str | None:
        loss = self.loss.title if self.loss else None
        constraints = "constraints" if self.constraints else None
        return " and ".join(filter(None, (loss, penalty, constraints))) or None

    @property
    def ordinary(self) -> bool:
        return self.ridge_weight == 0

    @property
    def storage(self) -> Storage:
        """Constraints may name any level, so they need columns, unless `shrink` needs absorbing."""
        return "sparse" if self.constraints and not isinstance(self.penalty, Reml) else "absorbed"

    @property
    def span_only(self) -> bool:
        return self.penalty.ridge_weight == 0 and not self.constraints

    @property
    def codes_every_level(self) -> bool:
        return self.penalty.codes_every_level

    @property
    def ridge_weight(self) -> float | None:
        return None if self.loss or self.constraints else self.penalty.ridge_weight

    @property
    def chooses(self) -> bool:
        return self.penalty.chooses

    @property
    def metric(self) -> Metric | None:
        return fitted_rows.metric_of(self.loss) if self.loss else None

    @property
    def family(self) -> Family | None:
        return self.loss if isinstance(self.loss, Family) else None

    @property
    def terms(self) -> set[str]:
        return self.constraints.terms

    def reads_matrix(self, problem: Problem) -> bool:
        """Return whether the Gram of the problem as it stands is not needed.

        A family reweights the rows before it solves, so it needs that Gram only to choose λ.
        """
        if self.family is not None:
            return not self.chooses
        return self.loss is None and self.penalty.reads_matrix(problem)

    def default_errors(self, problem: Problem) -> StandardErrors:
        """Return the family's default errors; without one, or under an inequality, classical."""
        bounded = self.constraints.first_inequality(problem.design)
        if self.family is None or bounded:
            return StandardErrors()
        return glm.default_errors(problem, self.family)

    def bind(
        self, text: str, schema: Schema, scope: Mapping[str, Any], reserved: Collection[str]
    ) -> Formula:
        """Parse the formula, and mark it with the penalty's coding and the family's range of y."""
        formula = self.penalty.coded(super().bind(text, schema, scope, reserved))
        return replace(formula, response_bounds=self.family.bounds) if self.family else formula

    def among(self, designs: Callable[[], Iterable[Design]]) -> Self:
        """Let the constraints name a coefficient of any of these related fits."""
        if not self.constraints:
            return self
        return replace(self, constraints=self.constraints.among(designs()))

    def fit(self, problem: Problem) -> Estimate:
        """Choose any penalty that is "cv", then solve and project, in a loop if there is a loss."""
        problem = self.penalty.prepared(problem)
        if self.family is not None:
            problem = glm.without_response_shift(problem)
        penalty = self.penalty.chosen(problem, self.loss)
        if self.loss is None:
            return penalty.fit(problem, self.constraints).estimate
        return reweighting.Loop(problem, self.loss, self.constraints).fit(penalty)

    def covariance(
        self, problem: Problem, estimate: Estimate, asked: StandardErrors
    ) -> Covariance | None:
        """Return the covariance, which is exact under equalities.

        There is none under ridge or the lasso, which bias θ, nor under an inequality, near whose
        bound θ is far from normal.
        """
        if inequality := self.constraints.first_inequality(estimate.design):
            named = {Part.INEQUALITY: f"the inequality {inequality!r}"}
            combinations.check(named | combinations.parts_of_errors(asked))
            return None
        if not self.penalty.has_covariance:
            return None
        if self.loss is None:
            return self.penalty.covariance(problem, estimate, asked, self.constraints)
        if self.family is not None:
            return glm.covariance(problem, estimate, asked, self.penalty, self.constraints)
        if asked.kind == "bootstrap":
            resampled = bootstrap.refitted(self.fit, problem, estimate, asked)
            return replace(resampled, sigma2=float("nan"))
        return fitted_rows.huber_covariance(problem, estimate)
