"""Values for `cv=`, `loss=` and `errors=`."""

from collections.abc import Iterable
from typing import Any

from lsqformula.errors import OptionError, non_negative, whole_number
from lsqformula.estimators.arima import Arima
from lsqformula.estimators.piecewise import SupportVectors
from lsqformula.estimators.quantile import Quantile
from lsqformula.fitting.foreign_options import with_advice
from lsqformula.rows.forward import ForwardFolds, horizons_of
from lsqformula.rows.given import GroupFolds, LabelledFolds
from lsqformula.rows.splits import Holdout, KFold, LeaveOneOut, Scheme


@with_advice
def kfold(
    k: int = 5, *, seed: int = 0, shuffle: bool = True, group: Any = None, repeats: int = 1
) -> Scheme:
    """Balanced folds, each of which is the test set in turn. `cv=5` is `kfold(5)`.

    Parameters
    ----------
    k : int
    seed : int
        With the row count and a row's position, this fixes the row's fold.
    shuffle : bool
        False gives consecutive rows.
    group : str or array, optional
        Rows with the same value stay in one fold.
    repeats : int
        How many times to draw the folds.

    Examples
    --------
    >>> len(houses.lsq.fit("price ~ area", cv=lsq.kfold(4, group="zip", repeats=2)).cv.table)
    8
    """
    if whole_number(repeats, "repeats") > 1 and not shuffle:
        raise OptionError(
            "Without shuffling, repeats would be the same folds. Drop one of the two."
        )
    k, seed = whole_number(k, "k", 2), whole_number(seed, "seed", 0)
    folds = KFold(k, seed, bool(shuffle), int(repeats))
    return folds if group is None else GroupFolds(folds, group)


@with_advice
def holdout(test: Any = 0.2, *, seed: int = 0) -> Scheme:
    """One test set.

    Parameters
    ----------
    test : float, boolean array or str
        The share of rows to draw at random; or True for each test row, or such a column's name.
    seed : int

    Examples
    --------
    >>> houses.lsq.fit("price ~ area", cv=lsq.holdout(0.25)).cv.table["n_test"].tolist()
    [233]
    """
    if hasattr(test, "__len__"):
        return LabelledFolds(test, is_mask=True)
    if not 0 < non_negative(test, "The share held out") < 1:
        raise OptionError(f"The share held out must lie between 0 and 1, not {test!r}.")
    return Holdout(float(test), whole_number(seed, "seed", 0))


def leave_one_out() -> Scheme:
    """Each row is the test set in turn: from leverages where that is exact, else by refits.

    Examples
    --------
    >>> len(houses.lsq.fit("price ~ area", cv=lsq.leave_one_out()).cv.table)
    932
    """
    return LeaveOneOut()


@with_advice
def forward(k: int = 5, *, gap: int = 0, horizon: int | Iterable[int] | None = None) -> Scheme:
    """Cut time into k + 1 parts, and test each of the last k after training on earlier rows.

    Parameters
    ----------
    k : int
    gap : int
        How many times to leave unused between training and test.
    horizon : int or list of int, optional
        Forecast each test row from 1 to so many steps before it, or from the listed steps, with
        its fold's θ and the true data up to there. `fit.cv.by_horizon` has the errors, and
        searches choose by their RMS. Without it, lags of the response take their true values.

    Examples
    --------
    >>> weather.lsq.fit("temp ~ trend()", cv=lsq.forward(3)).cv.table["n_train"].tolist()
    [186, 372, 558]
    """
    return ForwardFolds(
        whole_number(k, "k"), whole_number(gap, "gap", 0), horizons=horizons_of(horizon)
    )


@with_advice
def quantile(q: float) -> Quantile:
    """Quantile regression, as a value for `loss=`: a share `q` of the rows lies below the fit.

    Examples
    --------
    >>> fit = houses.lsq.fit("price ~ area", loss=lsq.quantile(0.9))
    >>> round(float((fit.resid < 0).mean()), 2)
    0.9
    """
    if not 0 < non_negative(q, "A quantile", " For several, make a fit for each.") < 1:
        raise OptionError(f"A quantile lies between 0 and 1, such as 0.9, not {q!r}.")
    return Quantile(float(q))


@with_advice
def svr(*, epsilon: float = 0.1, C: float = 1.0) -> SupportVectors:
    """Linear support vector regression, as a value for `loss=`.

    It minimises ‖θ‖²/2 + C·Σ max(|r| - epsilon, 0), with the intercept free.

    Examples
    --------
    >>> houses.lsq.fit("price ~ area", loss=lsq.svr(epsilon=10, C=5)).nobs
    932
    """
    if not non_negative(C, "C"):
        raise OptionError("C must be positive.")
    return SupportVectors(non_negative(epsilon, "epsilon"), float(C))


@with_advice
def arima(
    p: int,
    d: int,
    q: int,
    *,
    seasonal: tuple[int, int, int, int] | None = None,
    method: str = "exact",
) -> Arima:
    """ARIMA errors, as a value for `errors=`.

    Parameters
    ----------
    p, d, q : int
        The orders of the autoregression, the differences and the moving average.
    seasonal : (P, D, Q, period), optional
        The orders for lags of whole seasons, and the number of steps in a season.
    method : {"exact", "css"}
        The exact likelihood, which is R's default and passes over holes; or conditional least
        squares, for seasons of thousands of steps.

    Examples
    --------
    >>> list(weather.lsq.fit("temp ~ 1", time="time", errors=lsq.arima(1, 0, 1)).theta.index)
    ['Intercept', 'ar1', 'ma1']
    """
    return Arima.of(p, d, q, seasonal, method)
