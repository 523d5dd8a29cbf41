"""`df.lsq`, on pandas, polars and Dask frames."""

from collections.abc import Iterable, Mapping
from typing import Any, Unpack

import pandas as pd
import wrapt

from lsqformula.api import calls
from lsqformula.api.comparison import Comparison
from lsqformula.api.fit import Fit
from lsqformula.api.fits import Fits
from lsqformula.api.forecaster import Forecaster, forecaster
from lsqformula.data.misread import quoted
from lsqformula.data.sources import open_source
from lsqformula.errors import whole_number
from lsqformula.fitting.foreign_names import CALLS, Advised
from lsqformula.fitting.many import capm, rolling
from lsqformula.fitting.options import (
    AutoKeywords,
    FitKeywords,
    Keywords,
    Options,
    RowKeywords,
    refuse_bars,
)
from lsqformula.formula.learn import Learner
from lsqformula.solving import matrix

_ROW_OPTIONS = tuple(RowKeywords.__annotations__)


class Accessor(Advised, advice=CALLS):
    """Least squares on a frame. It holds nothing but the frame.

    `fit`, `compare`, `tune`, `select`, `fit_by` and `forecaster` call the functions of those names
    with this frame as the data, and share their docstrings.
    """

    def __init__(self, frame: Any) -> None:
        self._frame = frame

    def fit(self, formula: str, *, cv: Any = None, **options: Unpack[FitKeywords]) -> Fit:
        return calls.fit(formula, self._frame, cv=cv, **options)

    def auto(
        self,
        response: str,
        *,
        cv: Any = None,
        monotone: dict[str, str] | None = None,
        **options: Unpack[AutoKeywords],
    ) -> Fit:
        """Find a model for a column of this frame, as `lsq.auto` does.

        Examples
        --------
        >>> "ss(area)" in houses.lsq.auto("price").formula
        True
        """
        return calls.auto(response, self._frame, cv=cv, monotone=monotone, **options)

    def forecaster(
        self,
        response: Any,
        horizon: int,
        *,
        time: Any = None,
        panel: Any = None,
        step: Any = None,
        seasons: float | Iterable[float] | None = None,
    ) -> Forecaster:
        return forecaster(
            response, horizon, self._frame, time=time, panel=panel, step=step, seasons=seasons
        )

    def compare(
        self,
        formulas: Iterable[str | Fit] | Mapping[Any, str | Fit],
        *,
        cv: Any = 5,
        rule: str = "min",
        original: bool = False,
        **options: Unpack[Keywords],
    ) -> Comparison:
        return calls.compare(formulas, self._frame, cv=cv, rule=rule, original=original, **options)

    def tune(
        self,
        formula: str,
        grid: Mapping[str, Iterable[Any]],
        *,
        cv: Any = 5,
        rule: str = "min",
        **options: Unpack[Keywords],
    ) -> Comparison:
        return calls.tune(formula, grid, self._frame, cv=cv, rule=rule, **options)

    def select(
        self,
        formula: str,
        *,
        cv: Any = 5,
        direction: str = "forward",
        rule: str = "min",
        **options: Unpack[Keywords],
    ) -> Comparison:
        return calls.select(formula, self._frame, cv=cv, rule=rule, direction=direction, **options)

    def fit_by(
        self, keys: Any, formula: str, *, cv: Any = None, **options: Unpack[Keywords]
    ) -> Fits:
        return calls.fit_by(keys, formula, self._frame, cv=cv, **options)

    def design(self, formula: str, **options: Unpack[RowKeywords]) -> tuple[Any, pd.DataFrame]:
        """Build the response and the design matrix, on the rows that a fit would use.

        Parameters
        ----------
        formula : str
        time, panel, missing, context
            As for `fit`.

        Returns
        -------
        y : Series, or a DataFrame for several responses
            Less any offset.
        X : DataFrame

        Examples
        --------
        >>> y, X = houses.lsq.design("price ~ hinge(area,1.5)")
        >>> list(X)
        ['Intercept', 'hinge(area, 1.5)']
        """
        source, checked = Options.read(self._frame, options, allowed=_ROW_OPTIONS)
        bound = checked.bind(formula, source, calls.caller_scope(options))
        refuse_bars(bound, "design")
        frame = source.in_memory("design builds the whole matrix, so it needs the rows in memory.")
        # The columns are read at once, so they need no copy.
        rows = checked.rows(frame.partition(checked.needed([bound]), 0), bound)
        learner = Learner([bound], rows, centre=False)
        return matrix.frames(learner.design(bound, "dense"), learner.scan)

    def rolling(
        self,
        formula: str,
        window: Any,
        *,
        min_rows: int | None = None,
        half_life: Any = None,
        weights: Any = None,
        ridge: float | None = None,
        **options: Unpack[RowKeywords],
    ) -> Fits:
        """Fit the window that ends at each row.

        Parameters
        ----------
        formula : str
        window : int, str or None
            A number of rows, a span such as "90D" or "6M", or None for all rows so far.
        min_rows : int, optional
            The fewest usable rows for a fit. By default one for each coefficient, and a window
            given in rows must also have reached its full length.
        half_life : float or str, optional
            The rows, or the span, over which a row's weight halves.
        weights, ridge, time, panel, missing, context
            As for `fit`.

        Returns
        -------
        Fits
            Aligned with the frame. Its `predictions` are one step ahead.

        Examples
        --------
        >>> returns.lsq.rolling("steady ~ market", 60, time="month").theta.dropna().shape
        (181, 2)
        """
        given = {"weights": weights, "ridge": ridge, **options}
        allowed = ("weights", "ridge", *_ROW_OPTIONS)
        source, checked = Options.read(self._frame, given, allowed=allowed)
        bound = checked.bind(formula, source, calls.caller_scope(options))
        refuse_bars(bound, "rolling")
        if not source.lazy:
            # No one sum of the windows could reveal a later edit to the caller's array. A copy is
            # safe from it, and is smaller than the results.
            source = source.first().partition(checked.needed([bound]), 0, copy=True)
        rows = checked.rows(source, bound, windows=True)
        fits = rolling.rolling(bound, rows, window, min_rows, half_life, checked)
        return calls.with_cautions(fits)

    def ar(
        self,
        column: Any,
        memory: int | Iterable[int] = 1,
        *,
        intercept: bool = False,
        cv: Any = None,
        **options: Unpack[Keywords],
    ) -> Fit:
        """Fit the auto-regression of a column on its last `memory` values.

        Parameters
        ----------
        column : str
        memory : int or list of int
            From several, the one with the least forward-validated error is taken.
        intercept : bool
        cv, **options
            As for `fit`.

        Examples
        --------
        >>> weather.lsq.ar("temp", memory=8, time="time").formula
        'temp ~ 0 + lags(temp, 8)'
        """
        name = quoted(str(column))

        def formula(length: Any) -> str:
            lags = f"lags({name}, {whole_number(length, 'memory')})"
            return f"{name} ~ {lags}" if intercept else f"{name} ~ 0 + {lags}"

        # The formula is ours, so the caller's own `lags` must not replace the built-in one.
        options["context"] = {"lags": None}
        if not isinstance(memory, Iterable):
            return self.fit(formula(memory), cv=cv, **options)
        return self.compare(map(formula, memory), cv=5 if cv is None else cv, **options).best

    def trend(
        self, column: Any, degree: int = 1, *, cv: Any = None, **options: Unpack[Keywords]
    ) -> Fit:
        """Fit a polynomial in elapsed time. The fit's `resid` is the de-trended series.

        Parameters
        ----------
        column : str
        degree : int
        cv, **options
            As for `fit`. Time is in the units of `time=`, in days for dates, or in rows.

        Examples
        --------
        >>> lsq.datasets.load("co2").lsq.trend("co2", time="year").forecast(2).index.tolist()
        [2002, 2003]
        """
        degree = whole_number(degree, "degree")
        terms = "elapsed()" if degree == 1 else f"poly(elapsed(), {degree}, raw=True)"
        options["context"] = {"elapsed": None, "poly": None}
        return self.fit(f"{quoted(str(column))} ~ {terms}", cv=cv, **options)

    def capm(self, assets: Any, *, market: Any, risk_free: Any = 0.0) -> pd.DataFrame:
        """Estimate each asset's α and β against the market, on the rows that the asset has.

        Parameters
        ----------
        assets : str or list of str
            Columns of returns.
        market : str
        risk_free : str or float
            In the units of the returns.

        Returns
        -------
        DataFrame
            `beta`, `alpha` (Jensen's, from excess returns) and `excess_return` (the mean return
            above the risk-free rate), each with a standard error; `rsquared`; `nobs`.

        Examples
        --------
        >>> table = returns.lsq.capm(["steady", "volatile"], market="market", risk_free="rf")
        >>> table["beta"].round(1).tolist()
        [0.5, 1.4]
        """
        return capm.capm(open_source(self._frame), assets, market, risk_free)


def register() -> None:
    """Add `df.lsq` to pandas now, and to polars and Dask as soon as they are imported."""
    for call in (calls.fit, calls.compare, calls.tune, calls.select, calls.fit_by, forecaster):
        head = f"As `lsq.{call.__name__}`, with this frame as the data."
        getattr(Accessor, call.__name__).__doc__ = f"{head}\n\n    {call.__doc__}"
    pd.api.extensions.register_dataframe_accessor("lsq")(Accessor)

    def on_polars(polars: Any) -> None:
        polars.api.register_dataframe_namespace("lsq")(Accessor)
        polars.api.register_lazyframe_namespace("lsq")(Accessor)

    def on_dask(frames: Any) -> None:
        frames.DataFrame.lsq = property(Accessor)

    wrapt.register_post_import_hook(on_polars, "polars")
    wrapt.register_post_import_hook(on_dask, "dask.dataframe")
