"""`Fits`: the result of many fits of one formula, by group, window or response.

The `Collection` behind it holds the results as arrays with an entry for each fit, and makes one
fit's full `Model` only when that is asked for.
"""

import os
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from lsqformula.api.cross_validation import PooledValidation, pool_groups
from lsqformula.api.fit import Fit, cached_result
from lsqformula.data.sources import open_source
from lsqformula.data.sources.frames import Frame
from lsqformula.errors import LsqError, OptionError, UnavailableError, nearest, one_of
from lsqformula.fitting.foreign_names import OF_FITS, Advised
from lsqformula.fitting.many import routing
from lsqformula.fitting.many.collection import Collection
from lsqformula.fitting.many.rolling import Rolling
from lsqformula.linalg.precise import Array
from lsqformula.report import drawing, plots, summaries
from lsqformula.report.document import Summary
from lsqformula.results.model import Model
from lsqformula.results.prediction import UNSEEN_RULES
from lsqformula.rows.columns import attach
from lsqformula.solving.covariance import two_sided
from lsqformula.storage import files


class UnknownKey(LsqError, KeyError):
    """No fit has this key."""


@dataclass(frozen=True, eq=False, repr=False)
class Fits(Advised, advice=OF_FITS):
    """A fit for each group, window or response. `fits[key]` is a group's or response's `Fit`.

    Examples
    --------
    >>> fits = houses.lsq.fit_by("zipgroup", "price ~ area")
    >>> fits.theta.shape, fits[1].nobs == int(fits.nobs[1])
    ((4, 2), True)
    """

    _fits: Collection

    def _by_fit(self, name: str, compute: Callable[[], Array]) -> Any:
        """Return a cached result with a row for each fit, from an array with fits on axis -1."""

        def labelled() -> pd.Series | pd.DataFrame:
            values = compute()
            index = self._fits.index
            if values.ndim == 1:
                return pd.Series(values, index, name=name, copy=False)
            return pd.DataFrame(values.T, index, self._fits.names, copy=False)

        return cached_result(self, f"_{name}", labelled)

    @property
    def theta(self) -> pd.DataFrame:
        """The coefficients, a row for each fit; NaN where its rows do not determine them."""
        return self._by_fit("theta", lambda: self._fits.table.theta)

    params = theta

    @property
    def bse(self) -> pd.DataFrame:
        """The standard errors, a row for each fit."""
        if not self._fits.has_errors:
            raise UnavailableError(
                f"A standard error has no valid formula under {self._fits.method}. Fit by plain "
                "least squares."
            )
        return self._by_fit("bse", lambda: self._fits.table.bse)

    @property
    def tvalues(self) -> pd.DataFrame:
        """Each coefficient over its standard error; NaN in a fit where it gives no valid p."""
        untested = np.isnan(np.atleast_2d(self._fits.table.df)).all(axis=0)
        return (self.theta / self.bse).mul(np.where(untested, np.nan, 1.0), axis=0)

    @property
    def pvalues(self) -> pd.DataFrame:
        """Two-sided p-values, each from its own fit's t distribution.

        Under weak instruments that gives NaN, and `fits[key]` has the p-values that hold.
        """
        df = self._fits.table.df
        return self._by_fit("pvalues", lambda: two_sided(df, self.tvalues.to_numpy().T))

    @property
    def rms(self) -> pd.Series:
        """Each fit's RMS error."""
        return self._by_fit("rms", lambda: self._fits.table.rms)

    @property
    def rsquared(self) -> pd.Series:
        """Each fit's R², uncentred only if no constant lies in its span."""
        return self._by_fit("rsquared", self._fits.rsquared)

    @property
    def nobs(self) -> pd.Series:
        """The number of rows that each fit used."""
        return self._by_fit("nobs", lambda: self._fits.table.nobs)

    @property
    def n_singular(self) -> int:
        """How many fits are too small or singular to determine every coefficient."""
        return self._fits.undetermined

    @property
    def fittedvalues(self) -> Any:
        """ŷ for every input row: from its group, or from the window that ends at it.

        Several responses have a column each. Lazy on a lazy source.
        """
        return cached_result(self, "_fitted", lambda: self._fits.fitted(residual=False))

    @property
    def resid(self) -> Any:
        """y - ŷ for every input row, with ŷ as in `fittedvalues`."""
        return cached_result(self, "_resid", lambda: self._fits.fitted(residual=True))

    @property
    def predictions(self) -> pd.Series:
        """For windows: each row's prediction from the window that ended one row before."""
        if not isinstance(self._fits, Rolling):
            raise UnavailableError(
                "Only rolling fits that hold their rows predict one step ahead. Use predict."
            )
        return cached_result(self, "_predictions", self._fits.one_step_ahead)

    @property
    def cv(self) -> PooledValidation | None:
        """The groups' validations taken together, or None without `cv=`."""
        if not self._fits.validated:
            return None
        if self._fits.unit == "response":
            raise UnavailableError("Responses have no common test error. Read fits[name].cv.")
        return cached_result(self, "_cv", lambda: pool_groups(self._fits))

    def __getitem__(self, key: Hashable) -> Fit:
        fits = self._fits
        number: Any = fits.index.get_loc(key) if key in fits.index else None
        if not pd.api.types.is_integer(number) and fits.unit != "window":
            raise UnknownKey(
                f"No {fits.unit} {key!r}. {nearest(str(key), map(str, fits.index[:2_000]))}"
            )
        return cached_result(self, f"_fit {number}", lambda: Fit(fits.model(number)))

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._fits.index)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._fits.index

    def __len__(self) -> int:
        return len(self._fits.index)

    def keys(self) -> pd.Index:
        """Return the groups, responses or row labels."""
        return self._fits.index.view()

    def items(self) -> Iterator[tuple[Hashable, Fit]]:
        """Yield each key with its `Fit`. A group with too few rows for any fit is passed over."""
        fits = self._fits
        return ((fits.key(number), Fit(model)) for number, model in fits.all_models())

    def predict(self, data: Any = None, **options: Any) -> Any:
        """Predict each row from its own group's fit, or each response from its fit.

        Parameters
        ----------
        data, **options
            As for `Fit.predict`. The rows need their keys. A group that has no fit is an error,
            or NaN with `unseen="nan"`.

        Returns
        -------
        As for `Fit.predict`; with a column, or a set of columns, for each of several responses.

        Examples
        --------
        >>> fits = houses.lsq.fit_by("condo", "price ~ area")
        >>> fits.predict({"condo": [0, 1], "area": [1.0, 1.0]}).shape
        (2,)
        """
        fits = self._fits
        if fits.unit == "window":
            raise UnavailableError("Windows predict one step ahead. Read .predictions.")
        if fits.unit == "response":
            parts = {key: fit.predict(data, **options) for key, fit in self.items()}
            if not all(isinstance(part, pd.Series | pd.DataFrame) for part in parts.values()):
                raise UnavailableError(
                    "On a lazy source, predict each response with fits[name].predict."
                )
            return pd.concat(parts, axis=1)
        if data is None:
            return fits.on_own_rows(lambda model: Fit(model).predict(**options))
        unseen = one_of(options.get("unseen") or "raise", "unseen", UNSEEN_RULES)
        source = open_source(data)
        weights = options.get("weights")
        extra_columns = []
        if weights is not None and not isinstance(weights, int | float):
            source, options["weights"] = attach(source, weights, "weights")
            extra_columns.append(options["weights"])
        points_only = options.keys() <= {"unseen"}
        predictor = partial(_predict, options)
        return routing.predict(fits, source, predictor, unseen, points_only, extra_columns)

    def forecast(
        self,
        steps: int,
        future: Any = None,
        *,
        alpha: float = 0.05,
        history: Any = None,
        original: bool = False,
    ) -> pd.DataFrame:
        """Continue each group's series, or several responses that read each other's lags.

        Parameters
        ----------
        steps, future, alpha, history, original
            As for `Fit.forecast`. For groups, `history` needs the keys, and a `future` without them
            serves every group. A group that has no forecast is left out, with a warning.

        Returns
        -------
        DataFrame
            Groups add their keys to the index, and responses their names to the columns.

        Examples
        --------
        >>> days = weather.assign(half=weather.index // 372)
        >>> days.lsq.fit_by("half", "temp ~ lag(temp)", time="time").forecast(3).shape
        (6, 3)
        """
        return routing.forecast_all(self._fits, steps, future, alpha, history, original)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write every fit to one JSON file, without the training rows, for `lsq.load`.

        Examples
        --------
        >>> houses.lsq.fit_by("condo", "price ~ area").save("models.json")
        """
        files.save(self._fits.without_rows(), path)

    def plot(
        self, coefficients: str | Iterable[str] | None = None, *, key: Any = None, ax: Any = None
    ) -> Any:
        """Draw coefficients over time or by group. `key` picks a series of a panel."""
        known = self._fits.names
        names = [coefficients] if isinstance(coefficients, str) else list(coefficients or ())
        for name in names:
            if name not in known:
                raise OptionError(f"No coefficient {name!r}. {nearest(name, known)}")
        names = names or [name for name in known if name != "Intercept"][:6] or known
        return plots.coefficients_across_fits(self._fits, names, key, drawing.new_axes(ax))

    def summary(self) -> Summary:
        """Return each fit's rows, RMS and coefficients, with any cautions, to print or export."""
        return summaries.of_many(self._fits)

    def __repr__(self) -> str:
        counts = f"{len(self):,} {self._fits.unit}s, {self.n_singular:,} undetermined"
        return f"<Fits of {self._fits.formula[:44]!r}: {counts}>"

    def _repr_html_(self) -> str:
        return self.summary().to_html()


def _predict(options: dict[str, Any], model: Model, rows: Frame) -> routing.ByRow:
    """Predict some rows of one group, with the options of `Fit.predict`."""
    columns = {name: column.array for name, column in rows.columns.items()}
    return Fit(model).predict(pd.DataFrame(columns, rows.index, copy=False), **options)
