"""A fitted model and its statistics. What needs more work is computed on first use."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from lsqformula.data.time.clock import Calendar
from lsqformula.errors import UnavailableError
from lsqformula.formula.evaluate import Batch
from lsqformula.linalg.gram import Gram
from lsqformula.linalg.precise import Array
from lsqformula.linalg.solve import Regression, System, solve
from lsqformula.parallel import cached_property
from lsqformula.results.covariance import Covariance, root_loadings, two_sided
from lsqformula.results.validation import Validation
from lsqformula.rows.sample import Sample, Tally
from lsqformula.solving.estimate import Estimate
from lsqformula.solving.problem import Problem


class Training(NamedTuple):
    """The rows that a model was fitted on, and their Gram."""

    problem: Problem
    gram: Gram

    @property
    def sample(self) -> Sample:
        return self.problem.sample

    def solve(self, columns: Array, target: int | None = None, absorb: bool = False) -> Regression:
        """Regress the response, or another block column, on some block columns."""
        targets = self.problem.design.layout.targets[:1] if target is None else np.array([target])
        system = System(np.asarray(columns, np.intp), targets, self.problem.rounding, absorb)
        return solve(system, self.gram, self.problem.gram)


@dataclass(frozen=True, eq=False)
class Model:
    formula: str
    estimate: Estimate
    method: str | None  # how it departs from least squares
    covariance: Covariance | None
    weights: str | None
    tally: Tally
    calendar: Calendar | None = None
    validation: Validation | None = None
    settings: str = ""
    training: Training | None = None  # a saved model has none
    facts: dict[str, Any] = field(default_factory=dict)  # what was derived from the rows

    def require_rows(self, what: str) -> Training:
        if self.training is None:
            raise UnavailableError(
                f"{what} needs the training rows, which a saved model does not hold. Use predict "
                "on them."
            )
        return self.training

    def require_covariance(self, what: str) -> Covariance:
        if self.covariance is None:
            raise UnavailableError(
                f"{what} has no valid formula under {self.method}. Judge the model with cv=, or "
                "fit by plain least squares."
            )
        return self.covariance

    def fact(self, name: str, compute: Callable[[Training], Any]) -> Any:
        if name not in self.facts:
            self.facts[name] = compute(self.require_rows(name))
        return self.facts[name]

    def detached(self) -> "Model":
        """The model without its rows, keeping the statistics that came from them."""
        _ = self.total_squares, self.log_weights
        validation = self.validation and self.validation.detached()
        return replace(self, training=None, validation=validation)

    @property
    def has_constant(self) -> bool:
        """Whether a constant lies in the span, as an intercept or otherwise."""
        design = self.estimate.design

        def spans(training: Training) -> bool:
            unexplained = training.solve(self.estimate.solution.kept, target=0).ssr[0]
            return bool(unexplained <= 1e-22 * self.estimate.sums.weight)

        return design.intercept or bool(design.groups) or bool(self.fact("has_constant", spans))

    @property
    def total_squares(self) -> float:
        constant = np.zeros(int(self.has_constant))
        return float(self.fact("total_squares", lambda rows: rows.solve(constant).ssr[0]))

    @property
    def log_weights(self) -> float:
        if not self.weights:
            return 0.0
        return float(self.fact("log_weights", lambda rows: log_weights(rows.sample)))

    @property
    def mse(self) -> float:
        return self.estimate.sums.ssr / self.estimate.sums.weight

    @property
    def relative_error(self) -> float:
        sums = self.estimate.sums
        return float(np.sqrt(sums.ssr / sums.response)) if sums.response else np.nan

    @property
    def rsquared(self) -> float:
        sums, total = self.estimate.sums, self.total_squares
        return 1 - sums.ssr / total if total > 1e-30 * sums.response else np.nan

    def df_resid(self, what: str = "df_resid") -> int:
        self.require_covariance(what)
        return self.estimate.sums.rows - self.estimate.solution.rank

    @property
    def rsquared_adj(self) -> float:
        df, df_total = self.df_resid("rsquared_adj"), self.estimate.sums.rows - self.has_constant
        return 1 - df_total / df * (1 - self.rsquared) if df else np.nan

    def likelihood(self, what: str) -> tuple[float, float, float]:
        self.require_covariance(what)
        sums, rank = self.estimate.sums, self.estimate.solution.rank
        llf, aic, bic = likelihood(sums.ssr, sums.rows, rank, self.log_weights)
        return float(llf), float(aic), float(bic)

    @cached_property
    def theta(self) -> Array:
        return self.estimate.joined(self.estimate.theta)

    @cached_property
    def bse(self) -> Array:
        errors = self.require_covariance("A standard error").standard_errors(self.estimate)
        return self.estimate.joined(errors)

    @property
    def tvalues(self) -> Array:
        with np.errstate(all="ignore"):
            return self.theta / self.bse

    @cached_property
    def pvalues(self) -> Array:
        return two_sided(self.require_covariance("A p-value").df, self.tvalues)

    def cov_params(self) -> Array:
        """The covariance of the listed coefficients."""
        covariance = self.require_covariance("cov_params")
        loadings = root_loadings(self.estimate).listed
        loadings[np.isnan(covariance.standard_errors(self.estimate).listed)] = np.nan
        return covariance.meat.weighted(loadings) @ loadings.T


@np.errstate(divide="ignore")
def likelihood(ssr: Any, rows: int, rank: Any, log_weights: float) -> tuple[Any, Any, Any]:
    """The Gaussian log-likelihood, AIC and BIC."""
    llf = -rows / 2 * (np.log(2 * np.pi * np.asarray(ssr) / rows) + 1) + log_weights / 2
    return llf, 2 * rank - 2 * llf, np.log(rows) * rank - 2 * llf


def log_weights(sample: Sample) -> float:
    weights = sample.criteria.weights
    if weights is None:
        return 0.0

    def task(blocks: Iterator[Batch]) -> float:
        return float(sum(np.log(rows.evaluate(weights)).sum() for rows in blocks))

    return sample.reduce(task, float.__add__, 65_536)
