"""The result of one fit."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd

from lsqformula.api.cross_validation import CrossValidation
from lsqformula.api.plotting import FitPlots
from lsqformula.data.sources.frames import snapshot
from lsqformula.errors import OptionError
from lsqformula.estimators import penalties
from lsqformula.fitting import first_stage
from lsqformula.fitting.importance import importance
from lsqformula.linalg.precise import Array
from lsqformula.parallel import cached_property
from lsqformula.report import page, summaries
from lsqformula.report import side_by_side as tables
from lsqformula.report.document import Summary, number
from lsqformula.results import (
    anova,
    diagnostics,
    effects,
    explain,
    inference,
    means,
    prediction,
    slopes,
)
from lsqformula.results.forecast.baselines import baselines
from lsqformula.results.forecast.forecast import forecast
from lsqformula.results.model import Model
from lsqformula.storage import files
from lsqformula.storage.models import without_rows


@lru_cache(maxsize=64)
def _index_of(names: tuple[str, ...]) -> pd.Index:
    """Building an index of text takes a tenth of a small fit."""
    return pd.Index(names)


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """A fitted model. It is immutable, and later edits to its frame do not change it.

    Statistics have statsmodels' names and meanings, once rows of zero weight and aliased columns
    are removed. One with no valid formula under `ridge=`, `constraints=` or `loss=` raises
    `UnavailableError`.

    Examples
    --------
    >>> fit = lsq.datasets.load("house_sales").lsq.fit("price ~ area + beds", cv=5)
    >>> fit.theta.round(1).to_dict()
    {'Intercept': 60.9, 'area': 161.3, 'beds': -26.0}
    """

    _model: Model

    @cached_property
    def _names(self) -> pd.Index:
        names = self._model.estimate.design.all_names
        return _index_of(tuple(names)) if len(names) < 200 else pd.Index(names)

    def _series(self, values: Array, name: str) -> pd.Series:
        return pd.Series(values.copy(), self._names.view(), name=name, copy=False)

    def _by_row(self, name: str, compute: Callable[[], Any]) -> Any:
        if name not in vars(self):
            vars(self)[name] = compute()
        values = vars(self)[name]
        return snapshot(values) if isinstance(values, pd.Series) else values

    @property
    def formula(self) -> str:
        """The formula, as it was given."""
        return self._model.formula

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
        """Two-sided p-values, from the t distribution."""
        return self._series(self._model.pvalues, "p")

    @property
    def aliased(self) -> list[str]:
        """The columns that earlier ones already span."""
        estimate = self._model.estimate
        return [estimate.design.names[i] for i in np.flatnonzero(estimate.aliased)]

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
        return explain.edf(self._model)

    @property
    def df_resid(self) -> float:
        """`nobs - rank`, or with `s` and `shrink` terms `nobs - edf.sum()`."""
        return self._model.df_resid()

    @property
    def ssr(self) -> float:
        """Σwr², the sum of squared residuals."""
        return self._model.estimate.sums.ssr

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
        """R², uncentred only if no constant lies in the span."""
        return self._model.rsquared

    @property
    def rsquared_adj(self) -> float:
        """R², adjusted for the degrees of freedom."""
        return self._model.rsquared_adj

    @property
    def rsquared_within(self) -> float:
        """R² of what the absorbed effects alone leave unexplained."""
        return effects.rsquared_within(self._model)

    @property
    def effects(self) -> dict[str, pd.Series]:
        """Each absorbed effect's value by level. Those after the first are 0 at their first."""
        return effects.effects(self._model)

    @property
    def first_stage(self) -> dict[str, "Fit"]:
        """For each endogenous column, its fit on the instruments and the other terms."""
        return {name: Fit(model) for name, model in self._first_stage.items()}

    @cached_property
    def _first_stage(self) -> dict[str, Model]:
        return first_stage.models(self._model)

    @property
    def fvalue(self) -> float:
        """The F statistic for all terms but the constant."""
        return inference.overall(self._model)[0]

    @property
    def f_pvalue(self) -> float:
        """The p-value of `fvalue`."""
        return inference.overall(self._model)[1]

    @property
    def llf(self) -> float:
        """The Gaussian log-likelihood."""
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
    def fittedvalues(self) -> Any:
        """ŷ for every input row, NaN where an input is missing. Lazy on a lazy source."""
        return self._by_row("_fitted", lambda: prediction.fitted(self._model, residual=False))

    @property
    def resid(self) -> Any:
        """y - ŷ for every input row, NaN where an input is missing. Lazy on a lazy source."""
        return self._by_row("_resid", lambda: prediction.fitted(self._model, residual=True))

    @property
    def cv(self) -> CrossValidation | None:
        """The validation's results, or None without `cv=`."""
        validation, design = self._model.validation, self._model.estimate.design
        return None if validation is None else CrossValidation(validation, design)

    @property
    def penalty(self) -> dict[str, Any]:
        """The options `lasso`, `ridge` and `standardize` that give this fit, with "cv" settled."""
        return penalties.penalty_of(self._model.estimate)

    @property
    def path(self) -> pd.DataFrame:
        """Each λ that "cv" tried, with its number of non-zero coefficients and its test error."""
        return penalties.path_of(self._model.estimate)

    @property
    def plot(self) -> FitPlots:
        """`fit.plot()` draws the diagnostic panel; its methods draw the other plots."""
        return FitPlots(self._model)

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Intervals for the coefficients, as `lower` and `upper`.

        Parameters
        ----------
        alpha : float
            0.05 gives 95% intervals.

        Examples
        --------
        >>> fit.conf_int().loc["area"].round().tolist()
        [151.0, 172.0]
        """
        model = self._model
        half = model.half_widths(alpha)
        bounds = {"lower": model.theta - half, "upper": model.theta + half}
        return pd.DataFrame(bounds, self._names.view())

    def cov_params(self) -> pd.DataFrame:
        """The covariance of the coefficients, without those of a category of over 500 levels.

        Examples
        --------
        >>> fit.cov_params().shape
        (3, 3)
        """
        names = self._model.estimate.design.names
        return pd.DataFrame(self._model.cov_params(), names, names)

    def table(self, alpha: float = 0.05) -> pd.DataFrame:
        """A row for each coefficient; only `theta` where standard errors have no formula.

        Examples
        --------
        >>> list(fit.table())
        ['theta', 'std_err', 't', 'p', 'lower', 'upper']
        """
        model = self._model
        if model.covariance is None:
            return self.theta.to_frame()
        columns = [self.theta, self.bse.rename("std_err"), self.tvalues, self.pvalues]
        return pd.concat([*columns, self.conf_int(alpha)], axis=1)

    def predict(
        self,
        data: Any = None,
        *,
        interval: str | None = None,
        alpha: float = 0.05,
        unseen: str | None = None,
        weights: Any = None,
        std_err: bool = False,
        original: bool = False,
    ) -> Any:
        """Predict the response for new rows, with NaN where an input is missing.

        Parameters
        ----------
        data : any source that `lsq.fit` takes, a dict, records or one row, optional
            The rows; by default those of the fit.
        interval : {"confidence", "prediction"}, optional
            An interval for the mean, or for a new observation.
        alpha : float
            0.05 gives 95% intervals.
        unseen : {"raise", "nan", "mean"}, optional
            What to do with a level that the fit did not see, or a row it cannot determine.
            "mean" averages over the fit's levels by their rows, and takes an aliased θ as zero.
            Such a row has no interval. By default it is an error, except that a new level of
            `shrink` gets the mean effect, 0, unless it only respells a known one.
        weights : str, float or array, optional
            The new rows' weights, for a prediction interval. By default the fit's column.
        std_err : bool
            Add the column `std_err`: the standard error of the predicted mean.
        original : bool
            Undo the response's transform, such as a logarithm or a difference.

        Returns
        -------
        Series, or a DataFrame of `prediction`, `lower` and `upper`. Lazy on a lazy source.

        Examples
        --------
        >>> fit.predict({"area": [2.0], "beds": [3]}, interval="prediction").round()
           prediction  lower  upper
        0       305.0  143.0  468.0
        """
        return prediction.predict(
            self._model, data, interval, alpha, unseen, weights, std_err, original
        )

    def explain(self, data: Any = None) -> Any:
        """Each term's part of each prediction, as a frame whose rows sum to the predictions.

        Parameters
        ----------
        data : any source that `lsq.fit` takes, or a dict, optional
            The rows; by default those of the fit.

        Examples
        --------
        >>> fit.explain({"area": [2.0], "beds": [3]}).round()
           Intercept   area  beds
        0       61.0  323.0 -78.0
        """
        return explain.parts(self._model, data)

    def importance(self) -> pd.Series:
        """How much the test RMS rises without each term, largest first.

        It uses the folds of `cv=`, or else five.

        Examples
        --------
        >>> list(fit.importance().index)
        ['area', 'beds']
        """
        return self._model.fact("importance", lambda _: importance(self._model)).copy()

    def forecast(
        self,
        steps: int,
        future: Any = None,
        *,
        alpha: float = 0.05,
        history: Any = None,
        original: bool = False,
    ) -> pd.DataFrame:
        """Continue the series, feeding each prediction back as a lag.

        Parameters
        ----------
        steps : int
        future : DataFrame, optional
            Values of the other variables, a row for each step (of each series, in a panel).
        alpha : float
            0.05 gives 95% intervals.
        history : DataFrame, optional
            Newer rows to start from, with θ unchanged. They may just follow on from the fit's.
        original : bool
            Undo the response's transform, such as a logarithm.

        Returns
        -------
        DataFrame
            `prediction`, `lower` and `upper` on the continued index. A differenced response is
            summed back to its level.

        Examples
        --------
        >>> weather.lsq.ar("temp", 8, time="time").forecast(24).shape
        (24, 3)
        """
        return forecast([self._model], steps, future, alpha, history, original)

    def baselines(self, lags: int | Iterable[int] = 1) -> pd.DataFrame:
        """The model's MSE beside that of "the same as k steps before", for each k in `lags`.

        Returns
        -------
        DataFrame
            `mse` and `nobs` on each one's own rows; `common_mse` and `common_nobs` on the rows
            that all of them can predict.

        Examples
        --------
        >>> weather.lsq.ar("temp", 8, time="time").baselines([1, 24])["nobs"].to_dict()
        {'model': 736, 'lag 1': 743, 'lag 24': 720}
        """
        return baselines(self._model, lags)

    def test(self, hypotheses: str | Iterable[str]) -> inference.Test:
        """Test linear equalities on the coefficients jointly, under the fit's covariance.

        A term's name, such as "C(year)", tests that all its coefficients are zero.

        Examples
        --------
        >>> fit.test("beds = 0, area = 150").df_num
        2
        """
        return inference.test(self._model, hypotheses)

    def estimate(self, functions: str | Iterable[str], *, alpha: float = 0.05) -> pd.DataFrame:
        """Any functions of the coefficients, with standard errors by the delta method.

        Returns
        -------
        DataFrame
            `estimate`, `std_err`, `t`, `p`, `lower` and `upper`, a row for each function. Only
            `estimate` where standard errors have no formula.

        Examples
        --------
        >>> fit.estimate("-beds / area")["estimate"].round(2).tolist()
        [0.16]
        """
        return inference.estimate(self._model, functions, alpha)

    def means(
        self, of: Any, *, by: Any = None, at: Any = None, alpha: float = 0.05
    ) -> pd.DataFrame:
        """Adjusted means, as in R's emmeans. The columns are those of `estimate`.

        Other categories are averaged with equal weights, and other numbers held at their means.

        Parameters
        ----------
        of, by : str or list of str
            The predictors whose levels make the rows.
        at : dict, optional
            One or several values for any predictor, in place of its levels or its mean.

        Examples
        --------
        >>> houses.lsq.fit("price ~ area + C(zipgroup)").means("zipgroup").shape
        (4, 6)
        """
        return means.means(self._model, of, by, at, alpha)

    def pairs(
        self, of: Any, *, by: Any = None, at: Any = None, adjust: Any = "tukey", alpha: float = 0.05
    ) -> pd.DataFrame:
        """Each adjusted mean less each later one, within each level of `by`.

        Parameters
        ----------
        of, by, at
            As for `means`.
        adjust : {"tukey", "holm", "bonferroni", "none"}
            How p-values and intervals allow for the number of pairs.

        Examples
        --------
        >>> fit.pairs("beds", at={"beds": [2, 3, 4]}).index.tolist()
        ['2 - 3', '2 - 4', '3 - 4']
        """
        return means.pairs(self._model, of, by, at, adjust, alpha)

    def slopes(self, of: Any, *, by: Any = None, alpha: float = 0.05) -> pd.DataFrame:
        """Average marginal effects: the prediction's slope in a column, over the rows used.

        Parameters
        ----------
        of : str or list of str
            Columns of numbers.
        by : str or list of str, optional
            Columns whose values split the rows.

        Examples
        --------
        >>> houses.lsq.fit("price ~ area * condo").slopes("area", by="condo").shape
        (2, 6)
        """
        return slopes.slopes(self._model, of, by, alpha)

    def anova(self, *others: "Fit", typ: int | str = 1) -> pd.DataFrame:
        """Analysis of variance by term, or between this fit and others that nest with it.

        A fit with robust errors gets Wald tests.

        Parameters
        ----------
        *others : Fit
        typ : {1, 2, 3}
            Each term after those before it, after all that do not contain it, or after all.

        Examples
        --------
        >>> list(fit.anova(typ=2).index)
        ['area', 'beds', 'Residual']
        """
        if not all(isinstance(other, Fit) for other in others):
            raise OptionError("anova takes other fits. For the type of table, write anova(typ=2).")
        if not others:
            return anova.by_term(self._model, typ)
        return anova.between([fit._model for fit in (*others, self)])

    def influence(self) -> Any:
        """Each row's leverage, residual studentised with and without it, and Cook's distance.

        Examples
        --------
        >>> list(fit.influence())
        ['leverage', 'standard_resid', 'student_resid', 'cooks_d']
        """
        return diagnostics.influence(self._model)

    def vif(self, by: str = "column") -> Any:
        """Variance inflation factors; infinite for an aliased column.

        `by="term"` gives a frame of each term's generalised factor, as in R's car.

        Examples
        --------
        >>> fit.vif().round(1).to_dict()
        {'area': 2.1, 'beds': 2.1}
        """
        return diagnostics.vif(self._model, by)

    def diagnostics(self) -> pd.Series:
        """The condition number, and the Durbin-Watson, Breusch-Pagan and Jarque-Bera statistics.

        With instruments: the first-stage F, and the Sargan and Wu-Hausman tests.

        Examples
        --------
        >>> bool(fit.diagnostics()["breusch_pagan_pvalue"] < 0.001)
        True
        """
        if self._model.estimate.instrumented:
            return first_stage.tests(self._model, self._first_stage if self._model.problem else {})
        return diagnostics.diagnostics(self._model)

    def residual_norm(self, p: float = 2) -> float:
        """The ℓp norm of the unweighted residuals. For p = 0, the count of nonzero ones.

        Examples
        --------
        >>> fit.residual_norm(0)
        932.0
        """
        if not (isinstance(p, int | float | np.number) and p >= 0):
            raise OptionError(f"p must be a number from 0 to np.inf, not {p!r}.")
        return diagnostics.residual_norm(self._model, p)

    def summary(self) -> Summary:
        """The report to print, with `to_html`, `to_markdown` and `to_latex`.

        Examples
        --------
        >>> str(fit.summary()).splitlines()[0]
        'Least squares: price ~ area + beds'
        """
        return summaries.of_fit(self._model)

    def report(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained HTML page with the summary and plots. Needs matplotlib.

        Examples
        --------
        >>> fit.report("model.html")
        """
        files.write_atomically(path, page.page(self._model))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model as JSON, without its training rows, for `lsq.load`.

        Examples
        --------
        >>> fit.save("model.json")
        """
        files.save(self._model, path)

    def __reduce__(self) -> tuple[Any, ...]:
        model = self._model
        lazy = model.problem is not None and model.problem.rows.lazy
        return Fit, (without_rows(model) if lazy else replace(model, validate=model.validation),)

    def __repr__(self) -> str:
        formula = self.formula if len(self.formula) <= 44 else self.formula[:41] + "..."
        tested = "" if self.cv is None else f", {self.cv._brief()}"
        return f"<Fit {formula!r}: {self.nobs:,} rows, RMS {number(self.rms, 4)}{tested}>"

    def _repr_html_(self) -> str:
        return self.summary().to_html()


def side_by_side(
    fits: Iterable[Fit] | Mapping[str, Fit],
    *,
    keep: str | Iterable[str] | None = None,
    drop: str | Iterable[str] | None = None,
    labels: Mapping[str, str] | None = None,
    digits: int | None = None,
    stars: bool | Iterable[float] = True,
    stats: Iterable[str] | None = None,
    caption: str | None = None,
    label: str | None = None,
) -> Summary:
    """The journal-style table of several fits, with their test RMS where they have one.

    Parameters
    ----------
    fits : list of Fit, or dict from column heading to Fit
    keep, drop : str or list of str, optional
        Names of coefficients or terms, or regular expressions. `keep` also sets the order.
    labels : dict, optional
        What to call coefficients, effects, statistics and responses.
    digits : int, optional
        Decimal places. By default coefficients have five significant digits.
    stars : bool or list of float
        The p-values that earn a star; by default 0.05, 0.01 and 0.001.
    stats : list of str, optional
        The rows at the foot, such as "nobs", "rsquared_adj" and "aic".
    caption, label : str, optional
        The title, and LaTeX's label. With either, `to_latex` gives a floating table.

    Examples
    --------
    >>> table = lsq.side_by_side({"small": houses.lsq.fit("price ~ area", cv=5), "large": fit})
    >>> "Test RMS" in table.to_latex()
    True
    """
    if not isinstance(fits, Mapping):
        listed = fits if isinstance(fits, Iterable) else [fits]
        fits = {f"({i})": fit for i, fit in enumerate(listed, 1)}
    if not fits or not all(isinstance(fit, Fit) for fit in fits.values()):
        raise OptionError("side_by_side takes a list of fits, or a dict from names to fits.")
    models = {str(name): fit._model for name, fit in fits.items()}
    return tables.side_by_side(models, keep, drop, labels, digits, stars, stats, caption, label)
