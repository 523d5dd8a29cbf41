"""The result of `cv=`: of one fit, and pooled over a fit for each group."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from lsqformula.errors import UnavailableError
from lsqformula.fitting.many.collection import Collection
from lsqformula.report import summaries
from lsqformula.report.document import Summary
from lsqformula.results.validation import Validation, pooled_rms
from lsqformula.solving.estimate import Estimate, Sums
from lsqformula.solving.family import Family


@dataclass(frozen=True, eq=False, repr=False)
class CrossValidation:
    """Errors and coefficients by fold. Each fold equals a refit on its training rows.

    Examples
    --------
    >>> fit.cv.table[["n_train", "n_test"]].sum().tolist()
    [3728, 932]
    """

    _validation: Validation
    _estimate: Estimate

    @property
    def table(self) -> pd.DataFrame:
        """A row for each fold: its sizes and errors, then its coefficients."""
        scores = pd.DataFrame(self._validation.scores(), self._validation.labels)
        return pd.concat([scores, self.theta], axis=1)

    @property
    def theta(self) -> pd.DataFrame:
        """Each fold's coefficients, without those of a category of over 500 levels."""
        folds = self._validation
        names = self._estimate.design.names
        return pd.DataFrame(folds.theta, folds.labels.view(), names, copy=True)

    @property
    def rms(self) -> float:
        """The RMS error pooled over all held-out rows."""
        return self._validation.rms

    @property
    def mae(self) -> float:
        """The mean absolute error pooled over all held-out rows."""
        return float(self._validation.absolute.sum() / self._validation.test[:, 1].sum())

    @property
    def loss(self) -> float:
        """The mean loss over all held-out rows. Under a family, that is the mean deviance."""
        return _loss(self._validation)

    @property
    def auc(self) -> float:
        """The folds' mean area under the ROC curve, for the binomial family."""
        return _auc(self._validation)

    @property
    def by_horizon(self) -> pd.DataFrame:
        """For each horizon of `lsq.forward(horizon=)`: `rms`, `mae`, `mase`, the `coverage` of 95%
        intervals, and the number `n` of forecasts."""
        if self._validation.by_horizon is None:
            raise UnavailableError("by_horizon needs a backtest: cv=lsq.forward(5, horizon=24).")
        return self._validation.by_horizon.copy()

    @property
    def predictions(self) -> Any:
        """Each row's out-of-fold prediction; a column for each horizon, or for each repeat."""
        return self._validation.predictions()

    def summary(self) -> Summary:
        """Report train beside test error, and how each coefficient moves across folds."""
        return summaries.of_validation(self._validation, self._estimate)

    def __repr__(self) -> str:
        brief = summaries.brief(self._validation, self._estimate.family)
        return f"<CrossValidation by {self._validation.scheme}: {brief}>"

    def _repr_html_(self) -> str:
        return self.summary().to_html()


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
    _family: Family | None

    @property
    def table(self) -> pd.DataFrame:
        """A row for each group: its sizes and errors over all its folds."""
        return pd.DataFrame(self._totals.scores(), self._fits.index)

    @property
    def rms(self) -> float:
        """The RMS error pooled over the held-out rows of every group."""
        return pooled_rms(self._totals.test)

    @property
    def loss(self) -> float:
        """The mean loss, such as a family's deviance, over the held-out rows of every group."""
        return _loss(self._totals)

    @property
    def auc(self) -> float:
        """The groups' mean area under the ROC curve, for the binomial family."""
        return _auc(self._totals)

    @property
    def by_horizon(self) -> pd.DataFrame:
        """Each group's `cv.by_horizon`, under its key."""
        fits = self._fits
        parts = {
            fits.key(group): model.validation.by_horizon
            for group, model in fits.models(range(len(fits.index)), validated=True)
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
        """Return the pooled test error, and the rows that it rests on."""
        title = f"Cross-validation within each group, {self._totals.scheme}"
        error = summaries.pooled_error(self._totals, self._family)
        return Summary(f"{title}: {error}.", [summaries.rests_on(*self._totals.counts)])

    def __repr__(self) -> str:
        groups = f"{len(self._fits.index):,} groups"
        return f"<PooledValidation of {groups}: {summaries.brief(self._totals, self._family)}>"


def _loss(validation: Validation) -> float:
    """Return the mean test loss, or raise for least squares, which has only its RMS."""
    if validation.losses is None:
        raise UnavailableError("loss needs family= or loss=. For least squares, read rms.")
    return validation.loss


def _auc(validation: Validation) -> float:
    """Return the mean area under the ROC curve, or raise unless the response is yes or no."""
    if validation.aucs is None:
        raise UnavailableError("auc needs family='binomial'.")
    return validation.auc


def pool_groups(fits: Collection) -> PooledValidation:
    """Validate every group, and sum each one's errors over its own folds.

    The result is held as a validation in which each group takes the place of a fold. `train` and
    `test` have a row for each group, with its row count, Σw, Σwr² and Σwy².
    """
    count = len(fits.index)
    scheme = "no folds"
    # A group without folds keeps these values, by which all its rows count as unscored.
    train = np.full((count, len(Sums._fields)), np.nan)
    train[:, 0] = fits.table.nobs
    test = np.zeros_like(train)
    tested = fits.table.nobs.copy()
    unseen = np.zeros(count)
    absolute = np.zeros(count)
    losses = aucs = family = None
    for group, model in fits.models(range(count), validated=True):
        if model.validation is None:
            continue
        scheme = model.validation.scheme
        family = model.estimate.family
        totals = model.validation.pooled()
        train[group] = totals.train[0]
        test[group] = totals.test[0]
        tested[group] = totals.tested[0]
        unseen[group] = totals.unseen[0]
        absolute[group] = totals.absolute[0]
        if totals.losses is not None:
            losses = np.zeros(count) if losses is None else losses
            losses[group] = totals.losses[0]
        if totals.aucs is not None:
            aucs = np.full(count, np.nan) if aucs is None else aucs
            aucs[group] = totals.aucs[0]
    thetas = fits.table.theta.T
    totals = Validation(
        scheme, fits.index, train, test, tested, unseen, absolute, thetas, losses, aucs
    )
    return PooledValidation(fits, totals, family)
