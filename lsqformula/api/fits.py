"""The result of many fits of one formula."""

import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy as np
import pandas as pd

from lsqformula.api.fit import Fit
from lsqformula.data.sources import open_source
from lsqformula.data.sources.frames import Frame, snapshot
from lsqformula.errors import (
    LsqError,
    OptionError,
    UnavailableError,
    listing,
    nearest,
    one_of,
    warn,
)
from lsqformula.fitting.many.collection import Collection
from lsqformula.fitting.many.rolling import Rolling
from lsqformula.linalg.precise import Array
from lsqformula.report import plots, summaries
from lsqformula.report.document import Summary, number
from lsqformula.results.forecast.forecast import MissingLag, forecast
from lsqformula.results.model import Model
from lsqformula.results.prediction import UNSEEN_RULES
from lsqformula.results.validation import Validation, pooled_rms
from lsqformula.rows.columns import attach
from lsqformula.solving.covariance import two_sided
from lsqformula.storage import files


class UnknownKey(LsqError, KeyError):
    """No fit has this key."""


@dataclass(frozen=True, eq=False, repr=False)
class Fits:
    """A fit for each group, window or response. `fits[key]` is a group's or response's `Fit`.

    Examples
    --------
    >>> fits = houses.lsq.fit_by("zipgroup", "price ~ area")
    >>> fits.theta.shape, fits[1].nobs == int(fits.nobs[1])
    ((4, 2), True)
    """

    _fits: Collection

    def _once(self, name: str, compute: Callable[[], Any]) -> Any:
        """A result that is computed on first use, and that the caller's edits do not reach."""
        if name not in vars(self):
            vars(self)[name] = compute()
        values = vars(self)[name]
        return snapshot(values) if isinstance(values, pd.Series | pd.DataFrame) else values

    def _by_fit(self, name: str, compute: Callable[[], Array]) -> Any:
        def labelled() -> Any:
            values, index = compute(), self._fits.index
            if values.ndim == 1:
                return pd.Series(values, index, name=name, copy=False)
            return pd.DataFrame(values.T, index, self._fits.names, copy=False)

        return self._once(f"_{name}", labelled)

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
        """Each coefficient over its standard error."""
        return self.theta / self.bse

    @property
    def pvalues(self) -> pd.DataFrame:
        """Two-sided p-values, each from its own fit's t distribution."""
        df: Any = self._fits.table.df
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
        return self._once("_fitted", lambda: self._fits.fitted(residual=False))

    @property
    def resid(self) -> Any:
        """y - ŷ for every input row, with ŷ as in `fittedvalues`."""
        return self._once("_resid", lambda: self._fits.fitted(residual=True))

    @property
    def predictions(self) -> pd.Series:
        """For windows: each row's prediction from the window that ended one row before."""
        if not isinstance(self._fits, Rolling):
            raise UnavailableError(
                "Only rolling fits that hold their rows predict one step ahead. Use predict."
            )
        return self._once("_predictions", self._fits.one_step_ahead)

    @property
    def cv(self) -> "PooledValidation | None":
        """The groups' validations taken together, or None without `cv=`."""
        if self._fits.validated and self._fits.unit == "response":
            raise UnavailableError("Responses have no common test error. Read fits[name].cv.")
        return self._once("_cv", lambda: PooledValidation.of(self._fits))

    def __getitem__(self, key: Hashable) -> Fit:
        fits = self._fits
        at: Any = fits.index.get_loc(key) if key in fits.index else None
        if not pd.api.types.is_integer(at) and fits.unit != "window":
            raise UnknownKey(
                f"No {fits.unit} {key!r}. {nearest(str(key), map(str, fits.index[:2_000]))}"
            )
        return self._once(f"_fit {at}", lambda: Fit(fits.model(at)))

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._fits.index)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._fits.index

    def __len__(self) -> int:
        return len(self._fits.index)

    def keys(self) -> pd.Index:
        """The groups, responses or row labels."""
        return self._fits.index.view()

    def items(self) -> Iterator[tuple[Hashable, Fit]]:
        """Each key with its `Fit`. A group with too few rows for any fit is passed over."""
        return ((self._fits.key(at), Fit(model)) for at, model in self._fits.each())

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
        source, weights, extra = open_source(data), options.get("weights"), []
        if weights is not None and not isinstance(weights, int | float):
            source, options["weights"] = attach(source, weights, "weights")
            extra.append(options["weights"])
        quick = options.keys() <= {"unseen"}
        return fits.route(source, partial(_predict, options), unseen, quick, extra)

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
            As for `Fit.forecast`. For groups, `future` and `history` need the keys, and only the
            groups in `history` are forecast.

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
        fits, parts = self._fits, {}
        if fits.unit != "group":
            models = [model for _, model in fits.each()]
            return forecast(models, steps, future, alpha, history, original)
        ahead, newer = fits.split(future, "future"), fits.split(history, "history")
        stuck: dict[Hashable, MissingLag] = {}
        for at, model in fits.models(range(len(self)) if history is None else newer):
            try:
                with fits.naming(at):
                    own = forecast([model], steps, ahead.get(at), alpha, newer.get(at), original)
            except MissingLag as error:
                stuck[fits.key(at)] = error
                continue
            repeated = [name for name in own.index.names[:-1] if name in fits.index.names]
            parts[fits.key(at)] = own.droplevel(repeated)  # a key may be in panel= too
        if stuck and not parts:
            raise next(iter(stuck.values()))
        if not parts:
            raise UnavailableError("No group has a fit to forecast from. See .nobs.")
        if stuck:
            warn(f"The groups {listing(list(stuck))} are left out, as a lagged value is missing.")
        return pd.concat(parts, names=fits.index.names)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write every fit to one JSON file, without the training rows, for `lsq.load`.

        Examples
        --------
        >>> houses.lsq.fit_by("condo", "price ~ area").save("models.json")
        """
        files.save(self._fits.saved(), path)

    def plot(
        self, coefficients: str | Iterable[str] | None = None, *, key: Any = None, ax: Any = None
    ) -> Any:
        """Draw coefficients over time or by group. `key` picks a series of a panel."""
        known = self._fits.names
        names = [coefficients] if isinstance(coefficients, str) else list(coefficients or ())
        for name in set(names) - set(known):
            raise OptionError(f"No coefficient {name!r}. {nearest(name, known)}")
        names = names or [name for name in known if name != "Intercept"][:6] or known
        return plots.many(self._fits, names, key, plots.new_axes(ax))

    def summary(self) -> Summary:
        """The report to print or export."""
        return summaries.of_many(self._fits)

    def __repr__(self) -> str:
        counts = f"{len(self):,} {self._fits.unit}s, {self.n_singular:,} undetermined"
        return f"<Fits of {self._fits.formula[:44]!r}: {counts}>"

    def _repr_html_(self) -> str:
        return self.summary().to_html()


def load(
    path: str | os.PathLike[str],
    *,
    context: Mapping[str, Any] | None = None,
    check_functions: bool = True,
) -> Fit:
    """Read a model that `Fit.save` or `Fits.save` wrote. No code in the file is ever run.

    Parameters
    ----------
    path : str or path
    context : dict, optional
        Your own functions that the formula calls, by name.
    check_functions : bool, default True
        Whether to refuse a function that no longer gives what it gave when the model was saved.

    Examples
    --------
    >>> fit.save("model.json")
    >>> lsq.load("model.json").theta.equals(fit.theta)
    True
    """
    record = files.load(path, context or {}, Model | Collection, check_functions)
    # Typed as the usual case, so that an editor completes `fit.theta`.
    return Fit(record) if isinstance(record, Model) else cast(Fit, Fits(record))


def _predict(options: dict[str, Any], model: Model, rows: Frame) -> Any:
    columns = {name: column.array for name, column in rows.columns.items()}
    return Fit(model).predict(pd.DataFrame(columns, rows.index, copy=False), **options)


@dataclass(frozen=True, eq=False, repr=False)
class PooledValidation:
    """Each group's folds, taken together. A group too small for its folds is not scored.

    Examples
    --------
    >>> cv = houses.lsq.fit_by("zipgroup", "price ~ area", cv=5).cv
    >>> int(cv.table["n_test"].sum()), bool(cv.rms > 0)
    (932, True)
    """

    _fits: Collection
    _totals: Validation  # with a group in place of each fold

    @classmethod
    def of(cls, fits: Collection) -> "PooledValidation | None":
        if not fits.validated:
            return None
        count, scheme = len(fits.index), "no folds"
        train, test = np.full((count, 4), np.nan), np.zeros((count, 4))
        train[:, 0], tested = fits.table.nobs, fits.table.nobs.copy()
        unseen, absolute, losses = np.zeros(count), np.zeros(count), None
        for at, model in fits.models(range(count), validated=True):
            if model.validation is not None:
                own, scheme = model.validation.pooled(), model.validation.scheme
                train[at], test[at], tested[at] = own.train[0], own.test[0], own.tested[0]
                unseen[at], absolute[at] = own.unseen[0], own.absolute[0]
                if own.losses is not None:
                    losses = np.zeros(count) if losses is None else losses
                    losses[at] = own.losses[0]
        thetas = fits.table.theta.T
        return cls(
            fits,
            Validation(scheme, fits.index, train, test, tested, unseen, absolute, thetas, losses),
        )

    @property
    def table(self) -> pd.DataFrame:
        """A row for each group: its sizes and errors over all its folds."""
        return pd.DataFrame(self._totals.scores(), self._fits.index)

    @property
    def rms(self) -> float:
        """The RMS error pooled over the held-out rows of every group."""
        return pooled_rms(self._totals.test)

    @property
    def by_horizon(self) -> pd.DataFrame:
        """Each group's `cv.by_horizon`, under its key."""
        fits = self._fits
        parts = {
            fits.key(at): model.validation.by_horizon
            for at, model in fits.models(range(len(fits.index)), validated=True)
            if model.validation is not None and model.validation.by_horizon is not None
        }
        if not parts:
            raise UnavailableError("by_horizon needs a backtest: cv=lsq.forward(5, horizon=24).")
        return pd.concat(parts, names=fits.index.names)

    @property
    def predictions(self) -> Any:
        """Each row's out-of-fold prediction, from its own group's folds."""
        return self._fits.on_own_rows(lambda m: m.validation and m.validation.predictions(), True)

    def summary(self) -> Summary:
        """The pooled test error, and the rows that it rests on."""
        title = f"Cross-validation within each group, {self._totals.scheme}"
        return Summary(
            f"{title}: test RMS {number(self.rms)}.", [summaries.rests_on(*self._totals.counts)]
        )

    def __repr__(self) -> str:
        groups = f"{len(self._fits.index):,} groups"
        return f"<PooledValidation of {groups}: {summaries.brief(self._totals)}>"
