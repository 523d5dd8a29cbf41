"""The part of `Fit` that reports what was estimated: coefficients, errors and goodness of fit."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from lsqformula.errors import UnavailableError
from lsqformula.estimators import penalties
from lsqformula.estimators.losses.negative_binomial import NegativeBinomial
from lsqformula.fitting.foreign_names import Advised
from lsqformula.linalg.precise import Array
from lsqformula.parallel import cached_property
from lsqformula.report.coefficients import require_ratios
from lsqformula.results import coefficients, random_effects, wald
from lsqformula.results.model import Model


@dataclass(frozen=True, eq=False, repr=False)
class FitStatistics(Advised):
    """A model's numbers, under statsmodels' names. Each is read from the `Model`, and labelled."""

    _model: Model

    @cached_property
    def _names(self) -> pd.Index:
        return pd.Index(self._model.estimate.design.all_names)

    def _series(self, values: Array, name: str) -> pd.Series:
        """Label a copy of one value for each coefficient, so that the caller may edit it."""
        return pd.Series(values.copy(), self._names.view(), name=name, copy=False)

    @property
    def theta(self) -> pd.Series:
        """The coefficients; NaN for an aliased column."""
        return self._series(self._model.theta, "theta")

    params = theta

    @property
    def bse(self) -> pd.Series:
        """The standard errors."""
        return self._series(self._model.bse, "bse")

    @property
    def tvalues(self) -> pd.Series:
        """Each coefficient over its standard error."""
        return self._series(self._model.tvalues, "t")

    @property
    def pvalues(self) -> pd.Series:
        """Two-sided p-values, from the t distribution, or the normal where `table` has `z`."""
        return self._series(self._model.pvalues, "p")

    @property
    def aliased(self) -> list[str]:
        """The columns that earlier ones already span."""
        return coefficients.aliased_names(self._model.estimate)

    @property
    def rank(self) -> int:
        """The number of coefficients that are determined."""
        return self._model.estimate.regression.rank

    @property
    def nobs(self) -> int:
        """The number of rows used."""
        return self._model.estimate.sums.rows

    @property
    def edf(self) -> pd.Series:
        """Each term's effective degrees of freedom: for an ordinary term, its rank."""
        return coefficients.edf_by_term(self._model)

    @property
    def df_resid(self) -> float:
        """`nobs - rank`, or with `s` and `shrink` terms `nobs - edf.sum()`."""
        return self._model.df_resid()

    @property
    def ssr(self) -> float:
        """Σwr², the sum of squared residuals."""
        return self._model.estimate.sums.ssr

    @property
    def deviance(self) -> float:
        """Twice the log-likelihood by which the fit falls short of a perfect one; else `ssr`."""
        return self._model.deviance

    @property
    def null_deviance(self) -> float:
        """The deviance of a fit with only the intercept and any offset."""
        return self._model.null_deviance

    @property
    def dispersion(self) -> float:
        """Pearson's χ² over `df_resid`. It is near 1 if counts vary as their family says."""
        self._model.df_resid("dispersion")  # refuses a fit that has none
        return self._model.dispersion

    @property
    def overdispersion(self) -> float:
        """The negative binomial's α, in its variance μ + αμ². R's `glm.nb` reports θ = 1/α."""
        family = self._model.estimate.family
        if not isinstance(family, NegativeBinomial):
            raise UnavailableError("overdispersion needs family='negative_binomial'.")
        return family.alpha

    @property
    def mse(self) -> float:
        """Σwr² / Σw, the mean squared error."""
        return self._model.mse

    @property
    def rms(self) -> float:
        """The square root of `mse`."""
        return float(np.sqrt(self.mse))

    @property
    def relative_error(self) -> float:
        """‖r‖ / ‖y‖, with y uncentred."""
        return self._model.relative_error

    @property
    def sigma(self) -> float:
        """The square root of `ssr / df_resid`."""
        return float(np.sqrt(self._model.require_sigma("sigma").sigma2))

    @property
    def rsquared(self) -> float:
        """R², uncentred only if no constant lies in the span.

        Under a family it is 1 - `deviance` / `null_deviance`: for yes or no, McFadden's pseudo-R².
        """
        return self._model.rsquared

    @property
    def rsquared_adj(self) -> float:
        """R², adjusted for the degrees of freedom."""
        return self._model.rsquared_adj

    @property
    def rsquared_within(self) -> float:
        """R² of what the absorbed effects alone leave unexplained."""
        return coefficients.rsquared_within(self._model)

    @property
    def effects(self) -> dict[str, pd.Series | pd.DataFrame]:
        """Each absorbed effect's value by level, and each grouping factor's random effects.

        Absorbed effects after the first are 0 at their first level. Random effects are a table with
        a column for the intercept and for each slope, as lme4's `ranef` gives.
        """
        estimate = self._model.estimate
        if estimate.design.random_terms and not estimate.design.effects:
            return {**random_effects.predicted_effects(estimate)}
        absorbed = coefficients.effects_by_level(self._model)
        return {**random_effects.predicted_effects(estimate), **absorbed}

    @property
    def variance_components(self) -> pd.DataFrame:
        """The `variance` and `std_dev` of each random effect and the noise, with correlations."""
        sigma2 = self._model.require_variances("variance_components")
        return random_effects.variance_components(self._model.estimate, sigma2)

    @property
    def rsquared_marginal(self) -> float:
        """Nakagawa and Schielzeth's share of the variance that is due to the fixed effects."""
        return self._model.mixed_rsquared("rsquared_marginal")[0]

    @property
    def rsquared_conditional(self) -> float:
        """The share of the variance that is due to the fixed and the random effects."""
        return self._model.mixed_rsquared("rsquared_conditional")[1]

    @property
    def fvalue(self) -> float:
        """The F statistic for all terms but the constant."""
        return wald.overall_f_test(self._model)[0]

    @property
    def f_pvalue(self) -> float:
        """The p-value of `fvalue`."""
        return wald.overall_f_test(self._model)[1]

    @property
    def llf(self) -> float:
        """The log-likelihood: Gaussian, or that of the family."""
        return self._model.likelihood("llf")[0]

    @property
    def aic(self) -> float:
        """Akaike's information criterion."""
        return self._model.likelihood("aic")[1]

    @property
    def bic(self) -> float:
        """The Bayesian information criterion."""
        return self._model.likelihood("bic")[2]

    @property
    def penalty(self) -> dict[str, Any]:
        """The options `lasso`, `ridge` and `standardize` that give this fit, with "cv" settled."""
        return penalties.penalty_of(self._model.estimate)

    @property
    def path(self) -> pd.DataFrame:
        """Each λ that "cv" tried, with its number of non-zero coefficients and its test error."""
        return penalties.path_of(self._model.estimate)

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return confidence intervals for the coefficients, as `lower` and `upper`.

        Parameters
        ----------
        alpha : float
            0.05 gives 95% intervals.

        Examples
        --------
        >>> fit.conf_int().loc["area"].round().tolist()
        [151.0, 172.0]
        """
        return pd.DataFrame(coefficients.interval(self._model, alpha), self._names.view())

    def cov_params(self) -> pd.DataFrame:
        """Return the coefficients' covariance, without a category of over 500 levels.

        Examples
        --------
        >>> fit.cov_params().shape
        (3, 3)
        """
        names = self._model.estimate.design.names
        return pd.DataFrame(self._model.cov_params(), names, names)

    def table(self, alpha: float = 0.05, *, exp: bool = False) -> pd.DataFrame:
        """Tabulate the coefficients and their tests, or only `theta` without standard errors.

        Parameters
        ----------
        alpha : float
            0.05 gives 95% intervals.
        exp : bool
            Exponentiate θ and its interval: odds ratios under the logit, and ratios of means under
            the log link. `std_err` becomes that of exp(θ), and the test stays that of θ = 0.

        Examples
        --------
        >>> list(fit.table())
        ['theta', 'std_err', 't', 'p', 'lower', 'upper']
        """
        if exp:
            require_ratios(self._model)
        return coefficients.table(self._model, self._names.view(), alpha, exp)
