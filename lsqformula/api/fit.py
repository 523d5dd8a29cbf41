"""`Fit`, the public face of one fitted model: its predictions, reports and related fits.

Its statistics are in fit_statistics.py, and its tests and means in fit_questions.py. All these
calls hold the documentation, and hand the work to `results` and `report`.

The `Model` behind a fit is the frozen record of its estimate, its covariance and its rows.
"""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from lsqformula.api.cross_validation import CrossValidation
from lsqformula.api.fit_questions import FitQuestions
from lsqformula.api.fit_statistics import FitStatistics
from lsqformula.api.plotting import FitPlots
from lsqformula.data.sources.frames import snapshot
from lsqformula.errors import OptionError
from lsqformula.fitting import first_stage
from lsqformula.fitting.foreign_names import OF_ONE_FIT
from lsqformula.parallel import cached_property
from lsqformula.report import fit_summary, page, sql
from lsqformula.report.document import Summary
from lsqformula.results import deviance, diagnostics, prediction
from lsqformula.results.forecast.baselines import baselines
from lsqformula.results.forecast.forecast import forecast
from lsqformula.results.model import Model
from lsqformula.storage import files
from lsqformula.storage.models import without_rows


@dataclass(frozen=True, eq=False, repr=False)
class Fit(FitStatistics, FitQuestions, advice=OF_ONE_FIT):
    """A fitted model. It is immutable, and later edits to its frame do not change it.

    Statistics have statsmodels' names and meanings, once rows of zero weight and aliased columns
    are removed. One with no valid formula under `ridge=`, `constraints=`, `loss=` or `family=`
    raises `UnavailableError`.

    Examples
    --------
    >>> fit = lsq.datasets.load("house_sales").lsq.fit("price ~ area + beds", cv=5)
    >>> fit.theta.round(1).to_dict()
    {'Intercept': 60.9, 'area': 161.3, 'beds': -26.0}
    """

    @property
    def formula(self) -> str:
        """The formula, as it was given."""
        return self._model.formula

    @property
    def first_stage(self) -> dict[str, "Fit"]:
        """For each endogenous column, its fit on the instruments and the other terms."""
        return {name: Fit(model) for name, model in self._first_stage.items()}

    @cached_property
    def _first_stage(self) -> dict[str, Model]:
        return first_stage.models(self._model)

    @property
    def fittedvalues(self) -> Any:
        """ŷ for every input row, NaN where an input is missing. Lazy on a lazy source."""
        return cached_result(
            self, "_fitted", lambda: prediction.fitted(self._model, residual=False)
        )

    @property
    def resid(self) -> Any:
        """y - ŷ for every input row, NaN where an input is missing. Lazy on a lazy source."""
        return cached_result(self, "_resid", lambda: prediction.fitted(self._model, residual=True))

    @property
    def cv(self) -> CrossValidation | None:
        """The validation's results, or None without `cv=`."""
        model = self._model
        if model.validation is None:
            return None
        return CrossValidation(model.validation, model.estimate)

    @property
    def plot(self) -> FitPlots:
        """`fit.plot()` draws the diagnostic panel; its methods draw the other plots."""
        return FitPlots(self._model)

    def predict(
        self,
        data: Any = None,
        *,
        interval: str | None = None,
        alpha: float = 0.05,
        unseen: str | None = None,
        weights: Any = None,
        std_err: bool = False,
        original: bool | str = False,
        scale: str = "response",
    ) -> Any:
        """Predict the response for new rows, with NaN where an input is missing.

        Parameters
        ----------
        data : any source that `lsq.fit` takes, a dict, records or one row, optional
            The rows; by default those of the fit.
        interval : {"confidence", "prediction", "calibrated"}, optional
            An interval for the mean, or for a new observation. "calibrated" is for a new one too,
            from the out-of-fold errors of `cv=`, so it follows skew and unequal spread.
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
        original : bool or "mean"
            Undo the response's transform, such as a logarithm or a difference. True gives the
            median, and "mean" the mean, by smearing.
        scale : {"response", "link"}
            Under a family: the mean, such as a probability, or the linear predictor.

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
            self._model,
            data,
            interval=interval,
            alpha=alpha,
            unseen=unseen,
            weights=weights,
            std_err=std_err,
            original=original,
            scale=scale,
        )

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
            Values of the other variables, a row for each step: of each series, or one calendar for
            all. By default they come from the rows after the last response, and from columns that
            are constant in each series.
        alpha : float
            0.05 gives 95% intervals.
        history : DataFrame, optional
            Newer rows to start from, with θ unchanged. They may just follow on from the fit's.
            A series that they lack goes on from the fit's end.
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
        """Set the model's MSE beside that of "the same as k steps before", for each k in `lags`.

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

    def anova(self, *others: "Fit", typ: int | str = 1) -> pd.DataFrame:
        """Analyse the variance by term, or between this fit and others that nest with it.

        Under a family it analyses the deviance. A fit with robust errors gets Wald tests.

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
            return deviance.by_term(self._model, typ)
        return deviance.between_fits([fit._model for fit in (*others, self)])

    def diagnostics(self) -> pd.Series:
        """Return the condition number and Durbin-Watson, Breusch-Pagan and Jarque-Bera tests.

        With instruments: the first-stage F, and the Sargan and Wu-Hausman tests.

        Examples
        --------
        >>> bool(fit.diagnostics()["breusch_pagan_pvalue"] < 0.001)
        True
        """
        if self._model.estimate.instrumented:
            return first_stage.tests(self._model, self._first_stage if self._model.problem else {})
        return diagnostics.diagnostics(self._model)

    def summary(self) -> Summary:
        """Return the report to print, with `to_html`, `to_markdown` and `to_latex`.

        Examples
        --------
        >>> str(fit.summary()).splitlines()[0]
        'Least squares: price ~ area + beds'
        """
        return fit_summary.of_fit(self._model)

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

    def to_sql(self, dialect: str = "duckdb", *, original: bool | str = False) -> str:
        """Write the prediction as one SQL expression of the data's columns.

        It is NULL where an input is missing, a level is unseen, or the fit does not determine the
        row. A term that has no SQL raises `UnavailableError`. It needs the extra `sql`.

        Parameters
        ----------
        dialect : {"duckdb", "postgres", "sqlite"}
        original : bool or "mean"
            Undo the response's transform, as in `predict`.

        Examples
        --------
        >>> query = f"SELECT {fit.to_sql('postgres')} AS prediction FROM houses"
        """
        return sql.of_model(self._model, dialect, original)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the model with its folds computed, and with its rows if they are in memory."""
        model = self._model
        if model.problem is not None and model.problem.rows.lazy:
            return Fit, (without_rows(model),)
        return Fit, (replace(model, validate=model.validation),)

    def __repr__(self) -> str:
        return f"<Fit {fit_summary.one_line(self._model)}>"

    def _repr_html_(self) -> str:
        return self.summary().to_html()


def cached_result(owner: object, name: str, compute: Callable[[], Any]) -> Any:
    """Return `compute()`, which is called only once and kept on `owner` under `name`.

    A Series or frame is returned as a snapshot, so the caller's edits do not reach the kept one.
    """
    cache = vars(owner)
    if name not in cache:
        cache[name] = compute()
    result = cache[name]
    return snapshot(result) if isinstance(result, pd.Series | pd.DataFrame) else result
