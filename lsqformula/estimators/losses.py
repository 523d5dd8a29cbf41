"""The values of `loss=`, and the estimator that each one names."""

from typing import Any

from lsqformula.errors import OptionError, one_of
from lsqformula.estimators.huber import Huber
from lsqformula.estimators.least_squares import Estimator, LeastSquares
from lsqformula.estimators.piecewise import Minimax, SupportVectors
from lsqformula.estimators.quantile import Absolute, Quantile

__all__ = ["Loss", "Quantile", "SupportVectors"]
_NAMED = {"squared": LeastSquares(), "absolute": Absolute(), "max": Minimax(), "huber": Huber()}


class Loss(Estimator):
    """Reads `loss=`. It is never an estimator itself."""

    keywords = ("loss",)

    @classmethod
    def from_keywords(cls, **given: Any) -> Estimator:
        loss = given["loss"]
        if isinstance(loss, Quantile | SupportVectors):
            return loss
        if isinstance(loss, str) and loss.lower().startswith("quantile"):
            raise OptionError("Say which quantile, as in loss=lsq.quantile(0.9).")
        return _NAMED[one_of(loss, "loss", _NAMED)]
