"""A formula as a scikit-learn estimator."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from lsqformula.api import calls
from lsqformula.api.accessor import Accessor
from lsqformula.errors import DataError, FormulaError, require
from lsqformula.formula import parse as parser
from lsqformula.formula import syntax

_base = require("sklearn.base", "sklearn")
_metrics = require("sklearn.metrics", "sklearn")
_validation = require("sklearn.utils.validation", "sklearn")


class FormulaRegressor(_base.RegressorMixin, _base.BaseEstimator):  # type: ignore[name-defined,misc]
    """A regressor for frames, for `Pipeline`, `cross_val_score` and `GridSearchCV`.

    Parameters
    ----------
    formula : str
        `y`, if it is given, stands for the left side, which may then be left out.
    weights, ridge, constraints, loss, time, panel, missing, context
        As for `lsq.fit`.
    unseen : {"raise", "nan"}
        As for `Fit.predict`.

    Attributes
    ----------
    fit_ : Fit
    coef_ : array
        The coefficients other than the intercept.
    intercept_ : float

    Examples
    --------
    >>> from sklearn.model_selection import cross_val_score
    >>> model = FormulaRegressor("price ~ area + C(zipgroup)")
    >>> len(cross_val_score(model, houses.drop(columns="price"), houses["price"], cv=3))
    3
    """

    def __init__(
        self,
        formula: str = "~ .",
        *,
        weights: str | None = None,
        ridge: float | None = None,
        constraints: str | Iterable[str] | None = None,
        loss: Any = None,
        time: str | None = None,
        panel: str | None = None,
        missing: str = "drop",
        unseen: str = "raise",
        context: Mapping[str, Any] | None = None,
    ) -> None:
        self.formula, self.weights, self.ridge = formula, weights, ridge
        self.constraints, self.loss, self.time, self.panel = constraints, loss, time, panel
        self.missing, self.unseen, self.context = missing, unseen, context

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> "FormulaRegressor":
        """Fit on a frame. Without `y`, the frame holds the response."""
        frame, options = _frame(X), self.get_params(deep=False)
        formula = options.pop("formula")
        del options["unseen"]
        self.n_features_in_ = frame.shape[1]
        self.feature_names_in_ = np.array(list(map(str, frame.columns)), object)
        if sample_weight is not None:
            if self.weights is not None:
                raise DataError("Both weights= and sample_weight were given. Keep one.")
            options["weights"] = np.asarray(sample_weight)
        if y is not None:
            formula, frame = self._with_response(formula, frame, np.ravel(y))
        if len(parser.parse(formula).responses) > 1:
            raise FormulaError("FormulaRegressor takes one response. Use one estimator for each.")
        self.fit_ = calls.fit(formula, frame, **options)
        self.coef_ = self.fit_.theta.drop("Intercept", errors="ignore").to_numpy()
        self.intercept_ = float(self.fit_.theta.get("Intercept", 0.0))
        return self

    def _with_response(self, formula: str, frame: pd.DataFrame, y: Any) -> tuple[str, pd.DataFrame]:
        if len(y) != len(frame):
            raise DataError(
                f"X has {len(frame):,} rows, but y has {len(y):,} values. Give one for each row."
            )
        left, _, right = formula.partition("~") if "~" in formula else ("", "", formula)
        formula = formula if left.strip() else f"`(y)` ~ {right.strip()}"
        name, tree = parser.parse(formula).responses[0]
        if syntax.dotted(tree) == name:
            frame = frame.copy(deep=False)
            frame[name] = y
            return formula, frame
        # Scores compare predictions with y, so y must be on the left side's scale.
        own = Accessor(frame.reset_index(drop=True)).design(f"{left} ~ 1", context=self.context)[0]
        if not np.allclose(own, y[own.index], rtol=1e-6, atol=0):
            raise DataError(
                f"y must hold the values of the left side, {name}. Pass those, or use "
                "TransformedTargetRegressor."
            )
        return formula, frame

    def predict(self, X: Any) -> Any:
        """Predictions, as an array."""
        _validation.check_is_fitted(self, "fit_")
        return self.fit_.predict(_frame(X), unseen=self.unseen).to_numpy(copy=True)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R² on the rows that have a prediction, which a lag's first rows do not."""
        predicted = self.predict(X)
        rows = ~np.isnan(predicted)
        weights = None if sample_weight is None else np.asarray(sample_weight)[rows]
        return float(_metrics.r2_score(np.ravel(y)[rows], predicted[rows], sample_weight=weights))


def _frame(X: Any) -> pd.DataFrame:
    if hasattr(X, "to_pandas"):
        return X.to_pandas()
    if not isinstance(X, pd.DataFrame):
        raise DataError(
            "FormulaRegressor needs named columns. Pass a frame, and give earlier steps "
            "set_output(transform='pandas')."
        )
    return X
