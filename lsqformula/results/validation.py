"""The record of a cross-validation: each fold's sizes, errors and coefficients.

A row has the weight w, the response y and the residual r. θ is the coefficients.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from lsqformula import parallel
from lsqformula.errors import UnavailableError
from lsqformula.linalg.precise import Array
from lsqformula.parallel import cached_property

_BLOCK_CELLS = 1 << 22


@dataclass(frozen=True, eq=False)
class Validation:
    """Arrays with a row for each fold. `train` and `test` hold the count, Σw, Σwr² and Σwy².

    What would need the rows to be read again is given as a function, and computed on first use.
    """

    scheme: str
    labels: pd.Index
    train: Array
    test: Array  # over the rows that have a prediction
    tested: Array  # how many test rows there are
    unseen: Array  # how many of them had an unseen level, or were undetermined
    absolutes: Array | Callable[[], Array]  # Σw|r| over the test rows
    thetas: Array | Callable[[], Array]  # of the listed coefficients
    losses: Array | None = None  # Σw·loss(r), if the estimator has a loss of its own
    aucs: Array | None = None  # the area under the ROC curve, of a binomial fit
    predict: Callable[[], Any] | None = None  # gives the out-of-fold predictions
    sample: Callable[[], Array] | None = None  # gives some of those, with y and w, as three rows
    by_row: bool = False  # whether each fold is one row
    known_spread: Array | None = None  # `spread`, once the folds have been pooled
    horizons: pd.DataFrame | Callable[[], pd.DataFrame] | None = None  # the errors of a backtest

    @cached_property
    def by_horizon(self) -> pd.DataFrame | None:
        """A backtest's errors at each forecast horizon, or None if this is not a backtest."""
        return self.horizons() if callable(self.horizons) else self.horizons

    @cached_property
    def absolute(self) -> Array:
        """Each fold's Σw|r| over its test rows."""
        return self.absolutes() if callable(self.absolutes) else self.absolutes

    @cached_property
    def theta(self) -> Array:
        """The coefficients, with the axes (folds, coefficients)."""
        return self.thetas() if callable(self.thetas) else self.thetas

    @property
    def rms(self) -> float:
        """The root mean square error over all test rows."""
        return pooled_rms(self.test)

    @property
    def loss(self) -> float:
        """The mean loss over all test rows, or NaN for least squares."""
        return np.nan if self.losses is None else float(self.losses.sum() / self.test[:, 1].sum())

    @property
    def auc(self) -> float:
        """The mean AUC of the folds that have both outcomes."""
        return float(pd.Series(self.aucs, dtype=float).mean())

    def predictions(self) -> Any:
        """Return each row's out-of-fold prediction, as its source gives results by row."""
        if self.predict is None:
            raise UnavailableError(
                "Out-of-fold predictions need the training rows, which a saved model does not hold."
            )
        return self.predict()

    @property
    def spread(self) -> Array:
        """Each coefficient's least value, greatest value and standard deviation across the folds.

        The shape is (3, coefficients).
        """
        if self.known_spread is not None:
            return self.known_spread
        return np.array([self._across_folds(name) for name in ("min", "max", "std")])

    def _across_folds(self, statistic: str) -> Array:
        """Return a statistic of each coefficient across the folds, by its name in pandas.

        It takes a few coefficients at a time, to limit memory when there is a fold for each row.
        """
        folds, width = self.theta.shape
        slices = parallel.slices(width, _BLOCK_CELLS // folds + 1)
        frames = (pd.DataFrame(self.theta[:, columns]) for columns in slices)
        return np.concatenate([getattr(frame, statistic)().to_numpy(float) for frame in frames])

    def pooled(self) -> "Validation":
        """Return the folds summed into one, so that a saved model holds no single row's values."""

        def total(values: Array) -> Array:
            return values.sum(axis=0, keepdims=True)

        return replace(
            self,
            labels=pd.Index(["all"], name="fold"),
            train=self.train.mean(axis=0, keepdims=True),
            test=total(self.test),
            tested=total(self.tested),
            unseen=total(self.unseen),
            absolutes=total(self.absolute),
            losses=None if self.losses is None else total(self.losses),
            aucs=None if self.aucs is None else np.array([self.auc]),
            thetas=self._across_folds("mean")[None],
            predict=None,
            sample=None,
            by_row=True,
            known_spread=self.spread,
        )

    def detached(self) -> "Validation":
        """Compute what is still deferred, and return a copy that does not refer to the rows."""
        known = replace(self, absolutes=self.absolute, thetas=self.theta, horizons=self.by_horizon)
        return replace(known, predict=None, sample=None)

    @property
    def counts(self) -> tuple[int, int, int]:
        """How many test rows were scored, were scored though unseen, and were not scored."""
        scored = int(self.test[:, 0].sum())
        return scored, int(self.unseen.sum()), int(self.tested.sum()) - scored

    @np.errstate(all="ignore")
    def scores(self) -> dict[str, Array]:
        """Return the columns of the fold table, by name."""
        n_train, train_w, train_ssr, train_y = self.train.T
        scored, test_w, test_ssr, test_y = self.test.T
        return {
            "n_train": n_train.astype(int),
            "n_test": self.tested.astype(int),
            "train_rms": np.sqrt(train_ssr / train_w),
            "test_rms": np.sqrt(test_ssr / test_w),
            "train_relative": np.sqrt(train_ssr / train_y),
            "test_relative": np.sqrt(test_ssr / test_y),
            "test_mae": self.absolute / test_w,
            **({} if self.losses is None else {"test_loss": self.losses / test_w}),
            **({} if self.aucs is None else {"test_auc": self.aucs}),
            "n_unseen": self.unseen.astype(int),
            "n_unscored": (self.tested - scored).astype(int),
        }


def pooled_rms(sums: Array) -> float:
    """Return the RMS √(Σwr²/Σw) over all folds. `sums` has each one's count, Σw, Σwr² and Σwy²."""
    _, weight, ssr, _ = sums.sum(axis=0)
    return float(np.sqrt(ssr / weight)) if weight else np.nan
