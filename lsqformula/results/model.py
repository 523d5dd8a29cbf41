"""A fitted model and its statistics. What needs more work is computed on first use.

The `estimate` holds the coefficients θ, and its `design` describes their columns. The `problem`
holds the training rows and their Gram, the weighted cross-products of the columns [1 X y]. The
target is the response y, less any offset. A row has the weight w and the residual r, and `ssr` is
Σwr². A family is the response's distribution in a generalised linear model.

A fact is a statistic that needs the problem. It is stored once computed, so that a saved model,
which has no rows, can still give it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from lsqformula.data.time.calendar import Calendar
from lsqformula.errors import UnavailableError
from lsqformula.estimators.penalties.reml import marginal_likelihood
from lsqformula.formula.expression import Call
from lsqformula.formula.terms import logic
from lsqformula.linalg.precise import Array
from lsqformula.parallel import cached_property
from lsqformula.results import random_effects, smearing, submodels
from lsqformula.results.calibration import FEWEST_ROWS, Calibration
from lsqformula.results.likelihood import criteria, likelihood, log_weights
from lsqformula.results.nesting import Nest, find_nests
from lsqformula.results.validation import Validation
from lsqformula.rows.selection import Tally
from lsqformula.solving import degrees, effect_errors, unchanged, weak_functions
from lsqformula.solving.anderson_rubin import with_pvalue
from lsqformula.solving.covariance import Covariance, root_loadings, t_quantile, two_sided
from lsqformula.solving.estimate import Estimate
from lsqformula.solving.problem import Problem

# Shares of a sum of squares that only rounding leaves.
SPANNED = 1e-22  # of a constant that the columns span
CONSTANT = 1e-30  # of a response that never varies
# These facts read the rows' values again, so edited rows must be noticed first.
_FACTS_OF_VALUES = {
    "log_weights",
    "log_likelihood",
    "null_deviance",
    "residual_quadrature",
    "explained_variances",
    "meat_of_mean_effect",
}


@dataclass(frozen=True, eq=False)
class Model:
    """The frozen record behind a `Fit`.

    Each `require_` method refuses a result that this model lacks, naming it by `what`.
    """

    formula: str
    estimate: Estimate
    method: str | None  # how it departs from least squares, for titles and messages only
    ordinary: bool  # whether it is ordinary least squares, with or without weights and effects
    covariance: Covariance | None
    weights: str | None
    tally: Tally
    sampled: bool = False  # whether the weights are sampling weights
    calendar: Calendar | None = None
    validate: Validation | Callable[[], Validation | None] | None = None  # a function, if costly
    settings: str = ""  # the values that tuning gave to names in the formula
    problem: Problem | None = None  # the rows and their Gram, which a saved model lacks
    recipe: Any = None  # the bound Formula and the Options, to fit related models to those rows
    notes: tuple[str, ...] = ()  # how the model came to be chosen
    searched: bool = False  # whether these rows chose its terms
    calibrated: bool = False  # whether its prediction intervals are the calibrated ones
    imputed: dict[str, int] = field(default_factory=dict)  # how many values, by column
    facts: dict[str, Any] = field(default_factory=dict)  # what was derived from the rows
    calibrate: Callable[[Problem], Calibration] | None = None  # a costly one, put off until use

    @cached_property
    def validation(self) -> Validation | None:
        """The cross-validation, if any. One that was put off as costly is run now."""
        if callable(self.validate) and self.problem is not None:
            unchanged.check_estimate(self.estimate, self.problem.rows)
        return self.validate() if callable(self.validate) else self.validate

    def require_problem(self, what: str, check_residuals: bool = True) -> Problem:
        """Return the training problem, or raise if its rows are gone or were edited.

        Checking the residuals means reading all of a large frame that is shared with the caller.
        Code that reads only the Gram, or checks them itself, skips that.
        """
        if self.problem is None:
            raise UnavailableError(
                f"{what} needs the training rows, which a saved model does not hold. Fit it "
                "again, or use predict for fitted values."
            )
        self.problem.rows.source.check_unchanged()
        if check_residuals:
            unchanged.check_estimate(self.estimate, self.problem.rows)
        return self.problem

    @property
    def untestable(self) -> str:
        """Why tests and coefficients' intervals would mislead, and so are NaN; or else ""."""
        if self.searched:
            return (
                "The data chose these terms, so t, p, F and the coefficients' intervals would "
                "overstate them, and are NaN. For valid ones, fit this formula to other rows."
            )
        if self.imputed:
            return (
                "Imputing biases coefficients, so t, p, F and the coefficients' intervals are NaN. "
                "For valid ones, fit the complete rows with missing='drop'."
            )
        if self.covariance is not None and self.covariance.several_weak:
            return (
                "The instruments move some mixture of the endogenous columns only weakly "
                f"(conditional F {self.covariance.effective_f:.3g}), so t, p, F and confidence "
                "intervals would mislead, and are NaN. With one endogenous column they would hold."
            )
        return ""

    def require_covariance(self, what: str) -> Covariance:
        """Return the covariance of θ, or raise if the method has none, as under the lasso."""
        if self.covariance is None:
            raise self._no_formula(what)
        return self.covariance

    def require_unpenalised(self, what: str) -> None:
        """Refuse a fit that has smooth terms or random effects."""
        if self.estimate.design.penalised:
            raise UnavailableError(
                f"{what} has no valid formula with s() or shrink() terms. Judge them by fit.edf, "
                "fit.importance() or cv=."
            )

    @property
    def has_sigma(self) -> bool:
        """Whether the errors have an estimated variance, as they do not under another loss."""
        if self.covariance is None or self.estimate.family is not None:
            return False
        return self.ordinary or not np.isnan(self.covariance.sigma2)

    def require_sigma(self, what: str) -> Covariance:
        """Return the covariance, or raise unless the errors have an estimated variance σ²."""
        if not self.has_sigma:
            raise self._no_formula(what)
        return self.require_covariance(what)

    @property
    def has_variances(self) -> bool:
        """Whether σ², or a family's dispersion, is there to give random effects their scale."""
        return self.covariance is not None and not np.isnan(self.covariance.sigma2)

    def require_variances(self, what: str) -> float:
        """Return σ² or the dispersion. Raise if there is none, or there are no random effects."""
        random_effects.require_terms(self.estimate, what)
        if not self.has_variances:
            raise self._no_formula(what)
        return self.require_covariance(what).sigma2

    def require_terms(self, what: str) -> None:
        """Refuse to leave terms out of a nonlinear or constrained fit."""
        if self.estimate.restricted:
            raise self._no_formula(what)

    def require_linear(self, what: str) -> None:
        """Refuse to split the prediction of a nonlinear fit among terms."""
        if self.estimate.linearised:
            raise self._no_formula(what)

    def _no_formula(self, what: str) -> UnavailableError:
        """Make the error for a result, named by `what`, that this model's method cannot give."""
        return UnavailableError(
            f"{what} has no valid formula under {self.method}. Judge the model with cv=, or fit by "
            "plain least squares."
        )

    def fact(self, name: str, compute: Callable[[Problem], Any]) -> Any:
        """Compute a statistic of the rows on first use, and keep it for when they are gone."""
        if name not in self.facts:
            # Other facts come from a Gram that the fit left, or from cached codes of levels.
            has_gram = self.problem is not None and "keyed" in vars(self.problem)
            reads_values = name in _FACTS_OF_VALUES or not has_gram
            self.facts[name] = compute(self.require_problem(name, check_residuals=reads_values))
        return self.facts[name]

    def detached(self) -> "Model":
        """Return the model without its rows, after computing every fact that needs them."""
        # Reading each of these stores it in `facts`.
        _ = self.total_squares, self.log_weights, self.level_counts, self.within_squares
        _ = self.booleans, self.nests
        if self.estimate.family is not None:
            _ = self.null_deviance, self._log_likelihood
        if self.has_mixed_rsquared:
            _ = self._marginal_likelihood, self.mixed_rsquared("R²")
        covariance = self.covariance
        is_robust = covariance is not None and covariance.classical_multiple is None
        if is_robust and self.estimate.family is not None and self.estimate.design.effects:
            _ = self.meat_of_mean_effect
        _ = self.calibration, self.residual_quadrature
        validation = self.validation and self.validation.detached()
        model = replace(self, problem=None, recipe=None, calibrate=None)
        return replace(model, estimate=self.estimate.detached(), validate=validation)

    @property
    def has_constant(self) -> bool:
        """Whether a constant lies in the span, as an intercept or otherwise."""
        design = self.estimate.design

        def spans(problem: Problem) -> bool:
            """Regress the constant, which is column 0, on the model's columns."""
            regression = problem.solve(self.estimate.regression.kept, np.zeros(1), absorb=False)
            return bool(regression.ssr[0] <= SPANNED * self.estimate.sums.weight)

        known = design.intercept or design.absorbs_constant or self.estimate.linearised
        return known or bool(self.fact("has_constant", spans))

    @property
    def total_squares(self) -> float:
        """The target's sum of squares: about its mean, if a constant lies in the span."""
        constant = np.zeros(int(self.has_constant))  # column 0, or no column
        targets = self.estimate.design.layout.targets
        # The first target has any offset subtracted, but a curve's offset is part of the fit.
        target = targets[-1:] if self.estimate.linearised else targets[:1]

        def total(problem: Problem) -> float:
            return float(problem.solve(constant, target, absorb=False).ssr[0])

        return float(self.fact("total_squares", total))

    @property
    def within_squares(self) -> float:
        """The target's sum of squares about the fixed effects after `|`, or NaN without any."""
        if not self.estimate.design.effects:
            return np.nan

        def within(problem: Problem) -> float:
            """Regress the target on no columns, which leaves only the effects."""
            return float(problem.solve(np.zeros(0)).ssr[0])

        return float(self.fact("within_squares", within))

    @property
    def level_counts(self) -> list[Array]:
        """For each of the design's categories, the number of rows of each level."""
        if not self.estimate.design.categories:
            return []
        counts: list[Array] = self.fact("level_counts", lambda problem: problem.level_counts)
        return counts

    @property
    def booleans(self) -> list[str]:
        """The names of the factors that are true or false."""

        def find(problem: Problem) -> list[str]:
            table = problem.rows.sample_rows(1).table
            single = (coding for coding in self.estimate.design.codings if coding.picks is None)
            return [coding.name for coding in single if logic.is_boolean(table, coding.node)]

        return self._fact_if_known("booleans", find)

    @property
    def nests(self) -> list[Nest]:
        """The categories that are nested in others."""
        design = self.estimate.design
        return self._fact_if_known("nests", lambda problem: find_nests(design, problem.rows))

    @property
    def effect_shares(self) -> Array:
        """The share of the rows in each level of each effect after `|`."""
        design = self.estimate.design
        counts = {id(c.levels): count for c, count in zip(design.categories, self.level_counts)}
        by_effect = (counts[id(effect.levels)] for effect in design.effects)
        return np.concatenate([count / count.sum() for count in by_effect])

    def meat_of_effects(self, mixtures: Array) -> Array:
        """Return `effect_errors.meat` under the fit's own kind of errors."""
        problem = self.require_problem("A robust error beside absorbed effects")
        assert self.recipe is not None
        return effect_errors.meat(problem, self.estimate, self.recipe[1].errors, mixtures)

    @property
    def meat_of_mean_effect(self) -> Array:
        """That meat for `effect_shares`, which a file keeps. It is empty in an older one."""

        def find(_: Problem) -> list[Any]:
            return [self.meat_of_effects(self.effect_shares[:, None])]

        return next(iter(self._fact_if_known("meat_of_mean_effect", find)), np.zeros(0))

    def _fact_if_known(self, name: str, compute: Callable[[Problem], list[Any]]) -> list[Any]:
        """Return a fact that is a list, or an empty one for a saved file that lacks it."""
        return [] if self.problem is None and name not in self.facts else self.fact(name, compute)

    @property
    def calibration(self) -> Calibration | None:
        """How the out-of-fold errors vary with the prediction, for calibrated intervals.

        It is None without enough such errors, and for a yes-or-no response.
        """
        if (calibrate := self.calibrate) is not None:  # It refits, so edited rows must be noticed.
            return self.fact(
                "calibration", lambda _: calibrate(self.require_problem("calibration"))
            )
        validation = self.validation
        if validation is None or validation.sample is None or self.yes_or_no:
            return self.facts.get("calibration")

        def learn(_: Problem) -> Calibration | None:
            """Fit the calibration to a sample of the out-of-fold predictions."""
            assert validation.sample is not None
            predictions, responses, weights = validation.sample()
            if len(predictions) < FEWEST_ROWS:
                return None
            if self.sampled:  # a new row then has the mean weight, whatever its own
                weights = np.full(len(weights), self.estimate.sums.weight / self.estimate.sums.rows)
            elif self.weights is None:  # any are numbers of trials, which new rows need not have
                weights = np.ones(len(weights))
            return Calibration.of(predictions, responses, weights)

        return self.fact("calibration", learn)

    @property
    def residual_quadrature(self) -> Array | None:
        """Points and weights that summarise the residuals of a transformed response, or None.

        Averaging over them turns a prediction of log(y), say, into a mean of y: Duan's smearing.
        """
        estimate = self.estimate
        transformed = isinstance(estimate.design.responses[0].node, Call)
        if self.problem is None or estimate.family or not transformed:
            return self.facts.get("residual_quadrature")
        return self.fact("residual_quadrature", partial(smearing.residual_quadrature, estimate))

    @property
    def log_weights(self) -> float:
        """Σ log w over the rows used."""
        if not self.weights:
            return 0.0
        return float(self.fact("log_weights", lambda problem: log_weights(problem.rows)))

    @property
    def mse(self) -> float:
        """The mean squared error Σwr² / Σw."""
        return self.estimate.sums.ssr / self.estimate.sums.weight

    @property
    def relative_error(self) -> float:
        """√(Σwr² / Σwy²), with y uncentred."""
        sums = self.estimate.sums
        return float(np.sqrt(sums.ssr / sums.response)) if sums.response else np.nan

    @property
    def rsquared(self) -> float:
        """R² = 1 - ssr / total_squares, or NaN for a response that never varies.

        Under a family it is the share of the null deviance that is explained. For a yes-or-no
        response, that is McFadden's (1974) pseudo-R².
        """
        if self.estimate.family is not None:
            return 1 - self.deviance / self.null_deviance if self.null_deviance > 0 else np.nan
        sums = self.estimate.sums
        total = self.total_squares
        return 1 - sums.ssr / total if total > CONSTANT * sums.response else np.nan

    @property
    def deviance(self) -> float:
        """Σw·deviance, which for least squares is Σwr²."""
        if self.estimate.deviance is not None:
            return self.estimate.deviance
        if self.estimate.loss is not None:
            raise self._no_formula("deviance")
        return self.estimate.sums.ssr

    @property
    def null_deviance(self) -> float:
        """The deviance with only the constant, if that lies in the span, and any offset."""
        if self.estimate.family is None:
            return self.total_squares
        find = partial(submodels.null_deviance, self.estimate, self.has_constant)
        return float(self.fact("null_deviance", find))

    @property
    def dispersion(self) -> float:
        """Pearson's statistic over the residual degrees of freedom; for least squares, σ²."""
        df = self.estimate.sums.rows - self.estimate.parameters
        return self.estimate.linear_sums.ssr / df if df > 0 else np.nan

    @property
    def yes_or_no(self) -> bool:
        """Whether every response is 0 or 1. Only then is the deviance −2·log-likelihood."""
        family = self.estimate.family
        if family is None or not family.is_probability:
            return False
        return math.isclose(self.deviance, -2 * self._log_likelihood)

    @property
    def _log_likelihood(self) -> float:
        """The family's log-likelihood at the fit, given any random effects."""
        return float(self.fact("log_likelihood", partial(submodels.log_likelihood, self.estimate)))

    @property
    def _marginal_likelihood(self) -> Array:
        """−2 times the marginal log-likelihood of a mixed model, and its number of parameters.

        The first leaves out Σ log w, or a family's log-likelihood at the fit, which `likelihood`
        adds.
        """

        def find(problem: Problem) -> Array:
            return marginal_likelihood(problem, self.estimate, self.recipe[1].estimator.constraints)

        return np.asarray(self.fact("marginal_likelihood", find))

    @property
    def has_mixed_rsquared(self) -> bool:
        """Whether it has random effects, and is not from a file older than their R²."""
        is_known = self.problem is not None or "explained_variances" in self.facts
        return bool(self.estimate.design.random_terms) and self.has_variances and is_known

    def mixed_rsquared(self, what: str) -> tuple[float, float]:
        """Return the marginal and the conditional R² of a fit with random effects."""
        sigma2 = self.require_variances(what)
        find = partial(random_effects.explained_variances, estimate=self.estimate)
        return random_effects.rsquared(
            self.estimate, sigma2, self.fact("explained_variances", find)
        )

    def df_resid(self, what: str = "df_resid") -> float:
        """Return the rows less the parameters. Raise if the method has no covariance."""
        self.require_covariance(what)
        return self.estimate.sums.rows - self.estimate.parameters

    @property
    def rsquared_adj(self) -> float:
        """1 - (1 - R²)·df_total / df_resid."""
        self.require_sigma("rsquared_adj")
        df = self.df_resid()
        df_total = self.estimate.sums.rows - self.has_constant
        return 1 - df_total / df * (1 - self.rsquared) if df else np.nan

    def likelihood(self, what: str) -> tuple[float, float, float]:
        """Return the log-likelihood, AIC and BIC.

        It is the marginal likelihood with random effects, the family's under a family, and
        otherwise the normal one.
        """
        estimate = self.estimate
        sums = estimate.sums
        if self.sampled:
            raise UnavailableError(
                f"{what} has no meaning under sampling_weights=. Compare fits by anova or cv=."
            )
        # Files from before the marginal likelihood keep the conditional one.
        if estimate.design.random_terms and (self.problem or "marginal_likelihood" in self.facts):
            self.require_variances(what)
            deviance, count = self._marginal_likelihood.tolist()
            if estimate.family is None:
                return criteria((self.log_weights - deviance) / 2, count, sums.rows)
            count += estimate.family.own_parameters
            return criteria(self._log_likelihood - deviance / 2, count, sums.rows)
        if estimate.family is not None:
            self.require_covariance(what)
            count = estimate.parameters + estimate.family.own_parameters
            return criteria(self._log_likelihood, count, sums.rows)
        self.require_sigma(what)
        if estimate.instrumented:
            raise self._no_formula(what)
        count = estimate.parameters
        log_precisions = self.log_weights
        if estimate.log_determinant is not None:  # under ARIMA errors
            count += 1  # R's arima counts σ²
            log_precisions = -estimate.log_determinant
        llf, aic, bic = likelihood(sums.ssr, sums.rows, count, log_precisions)
        return float(llf), float(aic), float(bic)

    @cached_property
    def theta(self) -> Array:
        """All the coefficients, in the order of their names, with NaN for any not determined."""
        return self.estimate.joined(self.estimate.theta)

    @property
    def kept(self) -> Array | None:
        """Which coefficients a lasso left non-zero, which are the ones that reports list."""
        elastic_net = self.estimate.elastic_net
        return self.theta != 0 if elastic_net and elastic_net.lasso else None

    @cached_property
    def bse(self) -> Array:
        """The standard error of each coefficient."""
        errors = self.require_covariance("A standard error").standard_errors(self.estimate)
        return self.estimate.joined(errors)

    @property
    def tvalues(self) -> Array:
        """θ over its standard error, or NaN for a coefficient held at a bound."""
        with np.errstate(all="ignore"):
            values = self.theta / self.bse
        values[list(self.estimate.pinned)] = np.nan
        return np.full_like(values, np.nan) if self.untestable else values

    @cached_property
    def df(self) -> Any:
        """The degrees of freedom of t: one number, or one for each coefficient."""
        covariance = self.require_covariance("A p-value")
        return np.nan if self.untestable else degrees.of_coefficients(self.estimate, covariance)

    @cached_property
    def pvalues(self) -> Array:
        """Each coefficient's two-sided p-value; under weak instruments, Anderson and Rubin's."""
        covariance = self.require_covariance("A p-value")
        pvalues = two_sided(self.df, self.tvalues)
        if covariance.widens and not self.untestable:
            weak = weak_functions.coefficients(self.estimate, covariance, self.bse, self.df)
            pvalues = weak.pvalues(self.theta)
        return with_pvalue(covariance.anderson_rubin, pvalues)

    def interval(self, alpha: float) -> tuple[Array, Array]:
        """Return the ends of each coefficient's 1 - alpha confidence interval, θ ± t·se.

        Under weak instruments they are Anderson and Rubin's, or build on those.
        """
        covariance = self.require_covariance("conf_int")
        half_width = t_quantile(self.df, alpha) * self.bse
        lower, upper = self.theta - half_width, self.theta + half_width
        if covariance.widens and not self.untestable:
            weak = weak_functions.coefficients(self.estimate, covariance, self.bse, self.df)
            lower, upper = weak.interval(self.theta, alpha)
        test = covariance.anderson_rubin
        if test is not None and not np.isnan(half_width[test.position]):
            lower[test.position], upper[test.position] = test.interval(alpha)
        return lower, upper

    def cov_params(self) -> Array:
        """Return the covariance of the coefficients that have columns, NaN where it is undefined.

        It is L·M·Lᵀ. M, the meat, is the covariance in orthonormal coordinates, and the loadings L
        turn those into θ.
        """
        covariance = self.require_covariance("cov_params")
        loadings = root_loadings(self.estimate).listed
        loadings[np.isnan(covariance.standard_errors(self.estimate).listed)] = np.nan
        return covariance.meat.weighted(loadings) @ loadings.T
