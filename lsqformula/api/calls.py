"""The calls that work on any source, which `df.lsq` has without the data argument, and `load`."""

import os
import sys
from collections import ChainMap
from collections.abc import Iterable, Mapping
from dataclasses import replace
from types import FrameType
from typing import Any, Unpack, cast

from lsqformula.api.comparison import Comparison
from lsqformula.api.fit import Fit
from lsqformula.api.fits import Fits
from lsqformula.api.forecaster import Forecaster
from lsqformula.errors import OptionError, warn
from lsqformula.fitting import fit as fitting
from lsqformula.fitting.auto import build
from lsqformula.fitting.forecaster.build import ForecasterModel
from lsqformula.fitting.foreign_options import with_advice
from lsqformula.fitting.many import groups, responses
from lsqformula.fitting.many.collection import Collection
from lsqformula.fitting.options import AutoKeywords, FitKeywords, Keywords, Options, refuse_bars
from lsqformula.fitting.search import listed, stepwise
from lsqformula.results.model import Model
from lsqformula.storage import files

# Modules whose frames lie between the user's code and ours.
_LIBRARIES = ("lsqformula.", "sklearn.", "joblib.")
_COMPREHENSIONS = ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>")


@with_advice
def fit(formula: str, data: Any, *, cv: Any = None, **options: Unpack[FitKeywords]) -> Fit:
    """Fit a formula by least squares, or under `family=` by reweighted least squares.

    Parameters
    ----------
    formula : str
        Such as ``"price ~ area + C(zip)"``. It is code, and may call your own functions.
        ``"y ~ x | firm | d ~ z"`` absorbs effects, and takes z as an instrument for d.
    data
        A pandas, polars or Dask frame, a polars LazyFrame, a pyarrow Table or Dataset, a Parquet
        file, folder, glob or URI, a DuckDB query or other Arrow stream, or a function that
        returns an iterator of frames.
    cv : int, str or scheme, optional
        A number of folds, a column of fold labels, `kfold`, `holdout`, `leave_one_out`, `forward`
        or a scikit-learn splitter. For a time series, a number means `forward`.
    family : {"binomial", "poisson", "negative_binomial", "gamma"}, optional
        Fit a generalised linear model. A binomial response is booleans, 0 and 1, two labels of
        which the second is success, ``cbind(k, n - k)``, or a share with `weights`.
    link : {"logit", "probit", "cloglog"}, optional
        For the binomial family; by default the logit. The other families have the log.
    weights : str or array, optional
        Each row's precision. A row of weight zero is not an observation.
    freq_weights : str or array, optional
        How many identical rows each row stands for.
    sampling_weights : str or array, optional
        Survey or inverse-probability weights: how many members of the population each row stands
        for. They give robust errors, and weighted averages in `means` and `slopes`.
    cov_type : str, optional
        "nonrobust", "HC0" to "HC3", "HAC", "bootstrap", or Driscoll and Kraay's "DK", which needs
        `time`. With `cluster`, "CR2" is Bell and McCaffrey's, the default for one way, and "CR1"
        that of fixest and statsmodels. Poisson fits and binomial counts are robust by default.
    cluster : str or list of two str, optional
        Columns to cluster the standard errors by. "a^b" is the combinations of two.
    maxlags : int, optional
        For "HAC" and "DK".
    lasso, ridge : float or "cv", optional
        Minimise Σwr² + ridge·‖θ‖² + lasso·‖θ‖₁. The intercept is free. "cv" chooses the value.
    standardize : bool, optional
        Penalise as if each column had SD 1. On by default, except for a numeric `ridge` alone.
    unpenalised : str or list of str, optional
        Terms that `lasso` and `ridge` leave alone, such as ``"treated + C(site)"``.
    rule : {"min", "1se"}
        For "cv": the least test error, or the largest penalty within one standard error of it.
    constraints : str or list of str, optional
        Such as ``["beds >= 0", "area + condo = 1"]``.
    loss : {"squared", "absolute", "max", "huber"}, `quantile` or `svr`, optional
    start : dict, optional
        First guesses of named parameters. The right side is then a curve in those, as in R's `nls`.
    errors : `arima`, optional
        The process that the errors follow through time.
    time : str, optional
        The column that orders the rows; by default a date index, else their order.
    panel : str or list of str, optional
        The columns that tell series apart.
    step : str, offset or number, optional
        One step of time: a pandas frequency, a number, "observed" or "rows".
    missing : {"drop", "raise", "impute"}
        "impute" gives a missing number the training median and an indicator, and makes a missing
        category a level.
    context : dict, optional
        Functions and constants for the formula, ahead of those in the caller's scope.

    Returns
    -------
    Fit, or Fits for several responses

    Examples
    --------
    >>> lsq.fit("price ~ area + hinge(area, 1.5) + C(zipgroup)", houses, cv=5).rank
    6
    """
    source, checked = Options.read(data, options, cv=cv)
    scope = caller_scope(options)
    if checked.has_one_response(formula):
        return Fit(fitting.fit(formula, source, checked, scope))
    bound = checked.bind(formula, source, scope)
    refuse_bars(bound, "A fit of several responses", effects=False)
    fits = responses.fit_responses(bound, checked.rows(source, bound), checked)
    # Typed as the usual case, so that an editor completes `fit.theta`.
    return cast(Fit, with_cautions(fits))


@with_advice
def compare(
    formulas: Iterable[str | Fit] | Mapping[Any, str | Fit],
    data: Any,
    *,
    cv: Any = 5,
    rule: str = "min",
    original: bool = False,
    **options: Unpack[Keywords],
) -> Comparison:
    """Choose among formulas for one response by their test error.

    Parameters
    ----------
    formulas : list of str, or dict from names to formulas
        A `Fit` may stand for a formula. It brings its own estimator, such as `errors=` or `ridge=`,
        and its `time=`, `panel=` and `step=`.
    rule : {"min", "1se"}
        The least test error, or the simplest candidate within one standard error of that.
    original : bool
        Undo each response's transform and compare errors on its column's own scale, so that
        `y`, `log(y)` and `diff(y)` can stand side by side.
    data, cv, **options
        As for `fit`.

    Examples
    --------
    >>> lsq.compare(["price ~ beds", "price ~ area"], houses).choice
    'price ~ area'
    """
    given = _with_models(formulas)
    source, checked = Options.read(data, listed.clock_options(given) | options, cv=cv)
    return Comparison(listed.compare(given, source, checked, caller_scope(options), rule, original))


def _with_models(candidates: Any) -> Any:
    """Replace each `Fit` in a list or dict of candidates by the record behind it."""
    if isinstance(candidates, Mapping):
        return dict(zip(candidates, _with_models(candidates.values())))
    if isinstance(candidates, str) or not isinstance(candidates, Iterable):
        return candidates
    return [
        candidate._model if isinstance(candidate, Fit) else candidate for candidate in candidates
    ]


@with_advice
def tune(
    formula: str,
    grid: Mapping[str, Iterable[Any]],
    data: Any,
    *,
    cv: Any = 5,
    rule: str = "min",
    **options: Unpack[Keywords],
) -> Comparison:
    """Choose values for names in a formula, or for options such as "ridge", by their test error.

    Parameters
    ----------
    formula : str
    grid : dict from names to values
        Every combination is a candidate.
    rule : {"min", "1se"}
        The least test error, or the simplest candidate within one standard error of that.
    data, cv, **options
        As for `fit`.

    Examples
    --------
    >>> lsq.tune("price ~ poly(area, d)", {"d": range(1, 5)}, houses).table.index.tolist()
    [1, 2, 3, 4]
    """
    source, checked = Options.read(data, options, cv=cv)
    return Comparison(listed.tune(formula, grid, source, checked, caller_scope(options), rule))


@with_advice
def select(
    formula: str,
    data: Any,
    *,
    cv: Any = 5,
    direction: str = "forward",
    rule: str = "min",
    **options: Unpack[Keywords],
) -> Comparison:
    """Choose among a formula's terms by test error, keeping main effects under interactions.

    Each step adds or removes the best term, until none is left to move. The table has a row for
    each step, and the model with the least test error along that path is the best.

    Parameters
    ----------
    formula : str
        The largest model.
    direction : {"forward", "backward"}
    rule : {"min", "1se"}
        The least test error, or the simplest candidate within one standard error of that.
    data, cv, **options
        As for `fit`.

    Examples
    --------
    >>> lsq.select("price ~ baths + area + beds", houses).table["change"].tolist()[:2]
    ['', '+ area']
    """
    source, checked = Options.read(data, options, cv=cv)
    return Comparison(
        stepwise.select(formula, direction, source, checked, caller_scope(options), rule)
    )


@with_advice
def fit_by(
    keys: Any, formula: str, data: Any, *, cv: Any = None, **options: Unpack[Keywords]
) -> Fits:
    """Fit each group of rows separately, from one pass.

    Parameters
    ----------
    keys : str or list of str
        The columns whose values make a group.
    formula, data, cv, **options
        As for `fit`. `fits.cv` pools the groups' folds.

    Examples
    --------
    >>> lsq.fit_by(["zipgroup", "condo"], "price ~ area", houses).theta.index.names
    FrozenList(['zipgroup', 'condo'])
    """
    source, checked = Options.read(data, options, cv=cv, groups=keys)
    if not checked.groups:
        raise OptionError("fit_by needs at least one key. Name the column that makes the groups.")
    bound = checked.bind(formula, source, caller_scope(options))
    return with_cautions(groups.fit_by(bound, source, checked))


def with_cautions(fits: Collection) -> Fits:
    """Wrap many fits as the public `Fits`, after warning of what their user should know."""
    for caution in fits.cautions:
        warn(caution)
    return Fits(fits)


def caller_scope(options: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the names that a formula may use: `context=`, then the caller's locals and globals.

    The caller is the first frame of the stack that lies outside this package and scikit-learn. So a
    formula can call the user's functions, as in R.
    """
    context = options.get("context")
    if context is not None and not isinstance(context, Mapping):
        raise OptionError("context= must be a dict from names to functions or constants.")
    frame: FrameType = sys._getframe()
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(_LIBRARIES):
        frame = frame.f_back
    layers: list[Any] = [context or {}, frame.f_locals]
    # A comprehension sees only those of its function's names that its own code mentions.
    while frame.f_back and frame.f_code.co_name in _COMPREHENSIONS:
        frame = frame.f_back
        layers.append(frame.f_locals)
    return ChainMap(*layers, frame.f_globals)


@with_advice
def auto(
    response: str,
    data: Any,
    *,
    cv: Any = None,
    monotone: Mapping[str, str] | None = None,
    **options: Unpack[AutoKeywords],
) -> Fit:
    """Build a formula of curves, shrunken categories and interactions from the data, and fit it.

    Missing values are imputed, and prediction intervals are calibrated. Its summary says which
    columns were left out, and why.

    Parameters
    ----------
    response : str
        A column, an expression such as ``"log(price)"``, or a formula that lists the columns to
        consider, such as ``"log(price) ~ area + zip"``.
    cv : int, str or scheme, optional
        As for `fit`. Each fold repeats the whole search on its training rows.
    family, link : str, optional
        As for `fit`. By default the family is chosen from the response; "gaussian" is squares.
    monotone : dict, optional
        Columns in which the prediction may only rise or fall, as in ``{"income": "increasing"}``.
    time : str, optional
        The column that orders the rows. Lags, a trend and seasons are then considered too.
    data, weights, freq_weights, sampling_weights, cov_type, cluster, maxlags, panel, step, context
        As for `fit`.

    Examples
    --------
    >>> "ss(area)" in lsq.auto("price", houses).formula
    True
    """
    source, checked = Options.read(data, options, cv=cv, allowed=AutoKeywords.__annotations__)
    checked = replace(checked, missing="impute")
    return Fit(build.auto(response, source, checked, caller_scope(options), monotone))


@with_advice
def load(
    path: str | os.PathLike[str],
    *,
    context: Mapping[str, Any] | None = None,
    check_functions: bool = True,
) -> Fit:
    """Read a model that a `save` method wrote. No code in the file is ever run.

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
    record = files.load(path, context or {}, Model | Collection | ForecasterModel, check_functions)
    if isinstance(record, ForecasterModel):
        return cast(Fit, Forecaster(record))
    # Typed as the usual case, so that an editor completes `fit.theta`.
    return Fit(record) if isinstance(record, Model) else cast(Fit, Fits(record))
