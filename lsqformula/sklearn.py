"""Formulas and `auto` as scikit-learn regressors and classifiers."""

from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np
import pandas as pd

from lsqformula.api import calls
from lsqformula.api.accessor import Accessor
from lsqformula.api.fit import Fit
from lsqformula.data.dtypes import Array
from lsqformula.errors import DataError, FormulaError, OptionError, require, warn
from lsqformula.estimators.separation import SeparationError
from lsqformula.formula import outcomes, spelling
from lsqformula.formula import parse as parser
from lsqformula.formula.expression import Column, children
from lsqformula.formula.terms.missing import is_filled
from lsqformula.storage.models import without_rows

_base = require("sklearn.base", "sklearn")
_metrics = require("sklearn.metrics", "sklearn")
_multiclass = require("sklearn.utils.multiclass", "sklearn")
_validation = require("sklearn.utils.validation", "sklearn")


class _Estimator(_base.BaseEstimator):  # type: ignore[name-defined,misc]
    """What all the estimators share: reading X and y, fitting, predicting and pickling."""

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = getattr(self, "missing", "impute") == "impute"
        return tags

    def _keep(self, parameters: Mapping[str, Any]) -> None:
        """Store the parameters, which scikit-learn finds in the signature and wants unchanged."""
        for name, value in dict(parameters).items():
            if value is not self:
                setattr(self, name, value)

    def _frame(self, X: Any, reset: bool) -> pd.DataFrame:
        """Return X as a frame. An array's columns are x0, x1 and so on, or those of the fit."""
        X = X.to_pandas() if hasattr(X, "to_pandas") else X
        if isinstance(X, pd.DataFrame) and reset:
            self.n_features_in_ = X.shape[1]
            self.feature_names_in_ = np.array(list(map(str, X.columns)), object)
        if isinstance(X, pd.DataFrame) and hasattr(self, "feature_names_in_"):
            return X
        finite = "allow-nan" if self.__sklearn_tags__().input_tags.allow_nan else True
        values = _validation.validate_data(
            self, X, reset=reset, ensure_all_finite=finite, ensure_min_samples=1 + reset
        )
        return pd.DataFrame(values, columns=self._columns)

    @property
    def _columns(self) -> Any:
        """The names of the columns of X in the fit."""
        return getattr(self, "feature_names_in_", [f"x{i}" for i in range(self.n_features_in_)])

    def _fit(self, frame: pd.DataFrame, y: Any, sample_weight: Any, **fixed: Any) -> None:
        """Fit the formula with the estimator's parameters as options, and store it as `fit_`.

        `fixed` holds options that are not parameters, such as a classifier's family. If `y` is
        None, the frame holds the response.
        """
        given = self.get_params(deep=False) | fixed
        options = {name: value for name, value in given.items() if value is not None}
        formula = parser.as_text(options.pop("formula"))
        del options["unseen"]
        if sample_weight is not None:
            for name in options.keys() & {"weights", "sampling_weights"}:
                raise DataError(f"Both {name}= and sample_weight were given. Keep one.")
            options |= self._weight_option(_validation._check_sample_weight(sample_weight, frame))
        left = formula.partition("~")[0].strip() if "~" in formula else ""
        counts = y is None and options.get("family") == "binomial" and outcomes.is_counts(formula)
        kind = type(self).__name__
        if left and len(parser.parse(f"{left} ~ 1").responses) > 1 + counts:
            raise FormulaError(f"{kind} takes one response. Use one estimator for each.")
        if y is not None:
            formula, frame = self._with_response(formula, frame, y)
        elif not left:
            raise DataError(
                f"{kind} requires y to be passed, but the target y is None. Pass y, or name a "
                "column on the formula's left side."
            )
        self.fit_ = self._fitted(formula, frame, options)

    def _weight_option(self, sample_weight: Array) -> dict[str, Array]:
        """Return the option of a fit that stands for scikit-learn's `sample_weight`."""
        return {"weights": sample_weight}

    def _fitted(self, formula: str, frame: pd.DataFrame, options: dict[str, Any]) -> Fit:
        """Make the fit. Subclasses override this to use `auto`, or to retry."""
        return calls.fit(formula, frame, **options)

    def __getstate__(self) -> dict[str, Any]:
        """scikit-learn's models are shipped as pickles, so one holds only what a file would."""
        state = dict(super().__getstate__())
        if "fit_" in state:
            state["fit_"] = Fit(without_rows(self.fit_._model))
        return state

    def _with_response(self, formula: str, frame: pd.DataFrame, y: Any) -> tuple[str, pd.DataFrame]:
        """Put y in the frame if the left side is a name, or else check y against its values."""
        if len(y) != len(frame):
            raise DataError(
                f"X has {len(frame):,} rows, but y has {len(y):,} values. Give one for each row."
            )
        left, _, right = formula.partition("~") if "~" in formula else ("", "", formula)
        formula = formula if left.strip() else f"`(y)` ~ {right.strip()}"
        name, tree = parser.parse(f"{formula.partition('~')[0]} ~ 1").responses[0]
        if spelling.dotted(tree) == name:
            frame = frame.copy(deep=False)
            frame[name] = y
            return formula, frame
        # Scores compare predictions with y, so y must be on the left side's scale.
        left_values = Accessor(frame.reset_index(drop=True)).design(
            f"{left} ~ 1", context=self.context
        )[0]
        values = y.codes if isinstance(y, pd.Categorical) else y
        if not np.allclose(left_values, values[left_values.index], rtol=1e-6, atol=0):
            raise DataError(
                f"y must hold the values of the left side, {name}. Pass those, or use "
                "TransformedTargetRegressor."
            )
        return formula, frame

    def _predict(self, X: Any) -> Any:
        _validation.check_is_fitted(self, "fit_")
        return self.fit_.predict(self._frame(X, reset=False), unseen=self.unseen).to_numpy(
            copy=True
        )

    def _coefficients(self) -> Any:
        """Return a coefficient for each column of X: 0 for one that is left out, or aliased."""
        _validation.check_is_fitted(self, "fit_")
        design = self.fit_._model.estimate.design
        theta = self.fit_.theta
        by_column = {}
        others = [offset.name for offset in design.offsets]
        others += ["errors="] * bool(getattr(self, "errors", None))
        others += [f"| {effect.name}" for effect in design.effects]
        for piece in design.pieces:
            coding, *further = piece.codings
            filled = self.missing == "impute" and is_filled(coding.node)
            node = children(coding.node)[0] if filled else coding.node
            column = node.name if isinstance(node, Column) else ""
            if not further and coding.levels is None and design.kinds.get(column) == "number":
                by_column[column] = np.nan_to_num(theta[coding.name]) * piece.scale
            else:
                others.append(piece.term)
        if others:  # an AttributeError, as scikit-learn asks with hasattr
            raise AttributeError(
                f"coef_ has a coefficient for each column of X, but {others[0]} is not a column "
                "of numbers. Read .fit_.theta instead."
            )
        return np.array([by_column.get(name, 0.0) for name in self._columns])


def _column(y: Any) -> Any:
    """Return y as a vector, with scikit-learn's warning if it is a matrix of one column."""
    return _validation.column_or_1d(y, warn=True)


class _Regressor(_base.RegressorMixin, _Estimator):  # type: ignore[name-defined,misc]
    """The methods of a regressor."""

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit on a frame or an array. Without `y`, the frame holds the response."""
        frame = self._frame(X, reset=True)
        if y is not None:
            finite = "allow-nan" if hasattr(self, "feature_names_in_") else True
            y = _validation.check_array(
                _column(y), ensure_2d=False, ensure_all_finite=finite, dtype=float, input_name="y"
            )
        self._fit(frame, y, sample_weight)
        self.intercept_ = float(self.fit_.theta.get("Intercept", 0.0))
        return self

    def predict(self, X: Any) -> Any:
        """Predictions, as an array."""
        return self._predict(X)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R² on the rows that have a prediction, which a lag's first rows do not."""
        predicted = self.predict(X)
        rows = ~np.isnan(predicted)
        weights = None if sample_weight is None else np.asarray(sample_weight)[rows]
        return float(_metrics.r2_score(np.ravel(y)[rows], predicted[rows], sample_weight=weights))


class _Classifier(_base.ClassifierMixin, _Estimator):  # type: ignore[name-defined,misc]
    """The methods of a classifier for two classes."""

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit on a frame or an array. Without `y`, the frame holds the response."""
        frame = self._frame(X, reset=True)
        left = parser.as_text(self.formula).partition("~")[0].strip().strip("`")
        if y is None and left in frame:
            y = frame[left]
        classes = np.array([0, 1])  # of a left side such as I(price > 300)
        if y is not None:
            y = _column(y)
            known = y[pd.notna(y)]
            _multiclass.check_classification_targets(known)
            classes = np.unique(known)
            if len(classes) != 2:
                raise DataError(
                    f"Only binary classification is supported. y has {len(classes):,} class or "
                    "classes; for more than two, use OneVsRestClassifier."
                )
            y = pd.Categorical(y, classes)
            weights = _validation._check_sample_weight(sample_weight, y.codes)
            if weights.any() and not all(weights[y.codes == k].any() for k in (0, 1)):
                raise DataError(
                    "sample_weight is zero for all of one class. Two classes are needed."
                )
        self._fit(frame, y, sample_weight, family="binomial")
        self.classes_ = classes
        self.intercept_ = np.array([self.fit_.theta.get("Intercept", 0.0)])
        return self

    def predict_proba(self, X: Any) -> Any:
        """The probability of each of `classes_`, in a column each; NaN if an input is missing."""
        success = self._predict(X)
        return np.column_stack([1 - success, success])

    def predict(self, X: Any) -> Any:
        """The likelier class of each row."""
        success = self._predict(X)
        if lacking := np.count_nonzero(np.isnan(success)):
            raise DataError(
                f"{lacking:,} rows have no prediction, and so no class. For missing values, pass "
                "missing='impute'; or use predict_proba, which gives them NaN."
            )
        return self.classes_[(success > 0.5).astype(int)]


class FormulaRegressor(_Regressor):
    """A regressor from a formula, for `Pipeline`, `cross_val_score` and `GridSearchCV`.

    Parameters
    ----------
    formula : str
        `y`, if it is given, stands for the left side, which may then be left out. An array's
        columns are called x0, x1 and so on.
    unseen : {"mean", "raise", "nan"}
        As for `Fit.predict`. The default scores every row of a fold, whatever its levels.
    weights, freq_weights, sampling_weights, cov_type, cluster, maxlags, cv, time, panel, step
        As for `lsq.fit`. Name columns, since an array would not follow the rows into folds.
    missing, context, family, link, lasso, ridge, standardize, unpenalised, rule, constraints
        As for `lsq.fit`.
    loss, start, errors
        As for `lsq.fit`.

    Attributes
    ----------
    fit_ : Fit
        Its `theta` has every coefficient, by name. In a pickle or a deep copy it has no rows.
    coef_ : array
        A coefficient for each column of X, so that `X @ coef_ + intercept_` is the prediction, on
        the link's scale. It exists only if each term is a column of numbers.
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
        unseen: str = "mean",
        weights: str | None = None,
        freq_weights: str | None = None,
        sampling_weights: str | None = None,
        family: str | None = None,
        link: str | None = None,
        cov_type: str | None = None,
        cluster: Any = None,
        maxlags: int | None = None,
        cv: Any = None,
        time: str | None = None,
        panel: Any = None,
        step: Any = None,
        missing: str = "drop",
        context: Mapping[str, Any] | None = None,
        lasso: float | str | None = None,
        ridge: float | str | None = None,
        standardize: bool | None = None,
        unpenalised: str | Iterable[str] | None = None,
        rule: str | None = None,
        constraints: str | Iterable[str] | None = None,
        loss: Any = None,
        start: Mapping[str, float] | None = None,
        errors: Any = None,
    ) -> None:
        self._keep(locals())

    @property
    def coef_(self) -> Any:
        """A coefficient for each column of X: 0 for one that is left out, or aliased."""
        return self._coefficients()


class FormulaClassifier(_Classifier):
    """A classifier for two classes, by the binomial family: logistic regression by default.

    For more classes, wrap it in `OneVsRestClassifier`.

    Parameters
    ----------
    formula, unseen
        As for `FormulaRegressor`.
    link : {"logit", "probit", "cloglog"}, optional
    **options
        The others are as for `lsq.fit`. Unlike `LogisticRegression`, it has no penalty unless
        `ridge` or `lasso` is given. If the classes are separated, it warns and takes `ridge=1`.

    Attributes
    ----------
    classes_ : array
        The two labels, sorted. The model is of the probability of the second.
    fit_ : Fit
    coef_, intercept_ : array
        As for `FormulaRegressor`, but with the shapes (1, columns) and (1,).

    Examples
    --------
    >>> model = FormulaClassifier("~ area + beds").fit(houses, houses["price"] > 300)
    >>> model.predict_proba(houses[:1]).round(2).tolist()
    [[0.97, 0.03]]
    """

    def __init__(
        self,
        formula: str = "~ .",
        *,
        unseen: str = "mean",
        weights: str | None = None,
        freq_weights: str | None = None,
        sampling_weights: str | None = None,
        link: str | None = None,
        cov_type: str | None = None,
        cluster: Any = None,
        maxlags: int | None = None,
        cv: Any = None,
        time: str | None = None,
        panel: Any = None,
        step: Any = None,
        missing: str = "drop",
        context: Mapping[str, Any] | None = None,
        lasso: float | str | None = None,
        ridge: float | str | None = None,
        standardize: bool | None = None,
        unpenalised: str | Iterable[str] | None = None,
        rule: str | None = None,
        constraints: str | Iterable[str] | None = None,
    ) -> None:
        self._keep(locals())

    def _fitted(self, formula: str, frame: pd.DataFrame, options: dict[str, Any]) -> Fit:
        """Fit, and again with a ridge if separated classes leave no finite coefficients."""
        try:
            return calls.fit(formula, frame, **options)
        except SeparationError as error:
            try:
                fit = calls.fit(formula, frame, **{"ridge": 1.0, **options})
            except OptionError:  # ridge does not combine with the other options or terms
                raise error from None
        warn("The classes are separated, so the fit takes ridge=1. Give ridge= to choose a value.")
        return fit

    @property
    def coef_(self) -> Any:
        """One row, with a coefficient for each column of X."""
        return self._coefficients()[None]


class _Auto(_Estimator):
    """Fitting by `auto`, whose formula lists the columns to consider."""

    def _fitted(self, formula: str, frame: pd.DataFrame, options: dict[str, Any]) -> Fit:
        return calls.auto(formula, frame, **options)


class AutoRegressor(_Auto, _Regressor):
    """A regressor that finds its own curves and interactions, as `lsq.auto` does.

    Parameters
    ----------
    formula : str
        The columns to consider; by default all.
    unseen
        As for `FormulaRegressor`.
    family, monotone, weights, cv, time, panel, step, context
        As for `lsq.auto`, except that a response of two values keeps least squares by default.

    Examples
    --------
    >>> model = AutoRegressor().fit(houses[["area", "beds"]], houses["price"])
    >>> "area" in model.fit_.formula
    True
    """

    def __init__(
        self,
        formula: str = "~ .",
        *,
        unseen: str = "mean",
        family: str | None = None,
        monotone: Mapping[str, str] | None = None,
        weights: str | None = None,
        cv: Any = None,
        time: str | None = None,
        panel: Any = None,
        step: Any = None,
        context: Mapping[str, Any] | None = None,
    ) -> None:
        self._keep(locals())

    def _fitted(self, formula: str, frame: pd.DataFrame, options: dict[str, Any]) -> Fit:
        """Keep least squares for a response of two values, where `auto` would give a chance."""
        left = formula.partition("~")[0].strip().strip("`")
        if left in frame and frame[left].nunique() == 2:
            options = {"family": "gaussian"} | options
        return super()._fitted(formula, frame, options)


class AutoClassifier(_Auto, _Classifier):
    """A classifier for two classes that finds its own curves and interactions, by `lsq.auto`.

    Parameters
    ----------
    formula : str
        The columns to consider; by default all.
    unseen
        As for `FormulaRegressor`.
    link, monotone, weights, cv, time, panel, step, context
        As for `lsq.auto`. The family is binomial.

    Notes
    -----
    As elsewhere in scikit-learn, a `sample_weight` of whole numbers counts copies of each row.

    Examples
    --------
    >>> model = AutoClassifier().fit(houses[["area", "beds"]], houses["price"] > 300)
    >>> "area" in model.fit_.formula
    True
    """

    def __init__(
        self,
        formula: str = "~ .",
        *,
        unseen: str = "mean",
        link: str | None = None,
        monotone: Mapping[str, str] | None = None,
        weights: str | None = None,
        cv: Any = None,
        time: str | None = None,
        panel: Any = None,
        step: Any = None,
        context: Mapping[str, Any] | None = None,
    ) -> None:
        self._keep(locals())

    def _weight_option(self, sample_weight: Array) -> dict[str, Array]:
        """Repeat the rows for whole weights, so that the search for terms counts each copy too."""
        return {"weights" if (sample_weight % 1).any() else "freq_weights": sample_weight}
