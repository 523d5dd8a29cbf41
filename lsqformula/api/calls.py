"""The calls that work on any source. `df.lsq` has each of them, without the data argument."""

from collections.abc import Iterable, Mapping
from typing import Any, TypedDict, Unpack

from lsqformula.api.comparison import Comparison, fitted
from lsqformula.api.fits import Fits
from lsqformula.api.scope import caller_scope
from lsqformula.errors import OptionError, nearest, warn
from lsqformula.fitting.many import groups, responses
from lsqformula.fitting.many.results import Many
from lsqformula.fitting.search import selection, stepwise
from lsqformula.solving.job import Request, as_list


class Options(TypedDict, total=False):
    """The options of `fit` other than `cv`."""

    weights: Any
    cov_type: str | None
    cluster: Any
    maxlags: int | None
    ridge: float | None
    constraints: str | Iterable[str] | None
    loss: Any
    time: Any
    panel: Any
    missing: str
    context: Mapping[str, Any] | None


def prepare(
    data: Any,
    options: Mapping[str, Any],
    allowed: Iterable[str] = Options.__annotations__,
    **more: Any,
) -> tuple[Request, Mapping[str, Any]]:
    """The request that some options make, and the scope for its formulas."""
    for name in options.keys() - allowed:
        raise TypeError(f"Unexpected keyword argument {name!r}. {nearest(name, allowed)}")
    given = dict(options)
    scope = caller_scope(given.pop("context", None))
    return Request.of(data, **given, **more), scope


def warned(fits: Many) -> Fits:
    for caution in fits.cautions:
        warn(caution)
    return Fits(fits)


def fit(
    formula: str,
    data: Any,
    *,
    cv: Any = None,
    weights: Any = None,
    cov_type: str | None = None,
    cluster: Any = None,
    maxlags: int | None = None,
    ridge: float | None = None,
    constraints: str | Iterable[str] | None = None,
    loss: Any = None,
    time: Any = None,
    panel: Any = None,
    missing: str = "drop",
    context: Mapping[str, Any] | None = None,
) -> Any:
    """Fit a formula by least squares.

    Parameters
    ----------
    formula : str
        Such as ``"price ~ area + C(zip)"``. It is code, and may call your own functions.
    data
        A pandas, polars or Dask frame, a polars LazyFrame, a pyarrow Table or Dataset, a Parquet
        file, folder or glob, or a function that returns an iterator of frames.
    cv : int, str or scheme, optional
        A number of folds, a column of fold labels, `kfold`, `holdout`, `leave_one_out`, `forward`
        or a scikit-learn splitter. With lags or trends, a number means `forward`.
    weights : str or array, optional
        A row of weight zero is not an observation.
    cov_type : {"nonrobust", "HC0", "HC1", "HC2", "HC3", "HAC"}, optional
    cluster : str or list of two str, optional
        Columns to cluster the standard errors by.
    maxlags : int, optional
        For "HAC".
    ridge : float, optional
        λ in ‖r‖² + λ‖θ‖². The intercept is free.
    constraints : str or list of str, optional
        Such as ``["beds >= 0", "area + condo = 1"]``.
    loss : {"squared", "absolute", "max", "huber"} or `svr`, optional
    time : str, optional
        The column that orders the rows; by default a date index, else their order.
    panel : str, optional
        The column that tells series apart.
    missing : {"drop", "raise"}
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
    request = Request.of(
        data,
        cv=cv,
        weights=weights,
        cov_type=cov_type,
        cluster=cluster,
        maxlags=maxlags,
        ridge=ridge,
        constraints=constraints,
        loss=loss,
        time=time,
        panel=panel,
        missing=missing,
    )
    job = request.job(request.spec(formula, caller_scope(context)))
    return fitted(job) if len(job.spec.responses) == 1 else warned(responses.fit_responses(job))


def compare(
    formulas: Iterable[str] | Mapping[Any, str],
    data: Any,
    *,
    cv: Any = 5,
    **options: Unpack[Options],
) -> Comparison:
    """Choose among formulas for one response by their test error.

    Parameters
    ----------
    formulas : list of str, or dict from names to formulas
    data, cv, **options
        As for `fit`.

    Examples
    --------
    >>> lsq.compare(["price ~ beds", "price ~ area"], houses).choice
    'price ~ area'
    """
    request, scope = prepare(data, options, cv=cv)
    return Comparison(selection.compare(request, formulas, scope))


def tune(
    formula: str,
    grid: Mapping[str, Iterable[Any]],
    data: Any,
    *,
    cv: Any = 5,
    **options: Unpack[Options],
) -> Comparison:
    """Choose values for names in a formula, or for "ridge", by their test error.

    Parameters
    ----------
    formula : str
    grid : dict from names to values
        Every combination is a candidate.
    data, cv, **options
        As for `fit`.

    Examples
    --------
    >>> lsq.tune("price ~ poly(area, d)", {"d": range(1, 5)}, houses).table.index.tolist()
    [1, 2, 3, 4]
    """
    request, scope = prepare(data, options, cv=cv)
    return Comparison(selection.tune(request, formula, grid, scope))


def select(
    formula: str, data: Any, *, cv: Any = 5, direction: str = "forward", **options: Unpack[Options]
) -> Comparison:
    """Choose among a formula's terms by test error, keeping main effects under interactions.

    Each step adds or removes the best term, until none is left to move. The table has a row for
    each step, and the model with the least test error along that path is the best.

    Parameters
    ----------
    formula : str
        The largest model.
    direction : {"forward", "backward"}
    data, cv, **options
        As for `fit`.

    Examples
    --------
    >>> lsq.select("price ~ baths + area + beds", houses).table["change"].tolist()[:2]
    ['', '+ area']
    """
    request, scope = prepare(data, options, cv=cv)
    return Comparison(stepwise.select(request, formula, direction, scope))


def fit_by(
    keys: Any, formula: str, data: Any, *, cv: Any = None, **options: Unpack[Options]
) -> Fits:
    """Fit each group of rows separately, from one pass.

    Parameters
    ----------
    keys : str or list of str
        The columns whose values make a group.
    formula, data, cv, **options
        As for `fit`. Each group's folds are in ``fits[key].cv``.

    Examples
    --------
    >>> lsq.fit_by(["zipgroup", "condo"], "price ~ area", houses).theta.index.names
    FrozenList(['zipgroup', 'condo'])
    """
    if not as_list(keys):
        raise OptionError("fit_by needs at least one key. Name the column that makes the groups.")
    request, scope = prepare(data, options, cv=cv, keys=as_list(keys))
    return Fits(groups.fit_by(request, request.spec(formula, scope)))
