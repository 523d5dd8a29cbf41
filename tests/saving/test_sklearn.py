import inspect
import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn
from references import close
from sklearn.base import clone
from sklearn.feature_selection import SelectFromModel
from sklearn.linear_model import Lasso, LogisticRegression, PoissonRegressor
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_predict, cross_val_score
from sklearn.multiclass import OneVsRestClassifier
from sklearn.utils.estimator_checks import check_estimator

import lsqformula as lsq
from lsqformula.fitting.options import FitKeywords
from lsqformula.sklearn import AutoClassifier, AutoRegressor, FormulaClassifier, FormulaRegressor

NEWTON = {"solver": "newton-cholesky", "tol": 1e-12}
NUMBERS = ["x", "z", "w", "k"]


@pytest.mark.filterwarnings("ignore:Aliased")
@pytest.mark.parametrize("formula", ["~ .", "~ k + x", "y ~ 0 + z + 2:x", "~ `lot size` + x + z"])
def test_coef_has_an_entry_for_each_column_in_the_frames_order(frame, formula):
    X = frame[NUMBERS].assign(**{"lot size": frame["x"] + frame["z"]})
    model = FormulaRegressor(formula).fit(X, frame["y"])
    close(X.to_numpy() @ model.coef_ + model.intercept_, model.predict(X))


@pytest.mark.parametrize("term", ["g", "C(k)", "x:z", "log(z)", "offset(w)", "z | g"])
def test_there_is_no_coef_where_it_would_mislead(frame, term):
    model = FormulaRegressor(f"y ~ x + {term}")
    assert not hasattr(model, "coef_")
    with pytest.raises(AttributeError, match=r"fit_\.theta"):
        model.fit(frame).coef_  # noqa: B018


def test_scikit_learn_chooses_the_right_columns(frame):
    chooser = SelectFromModel(FormulaRegressor("~ z + x"), max_features=1, threshold=-np.inf)
    assert list(chooser.fit(frame[["x", "z"]], 10 * frame["x"]).get_feature_names_out()) == ["x"]


def test_a_fold_with_an_unseen_level_is_scored(frame):
    model, folds = FormulaRegressor("~ x + g"), GroupKFold(3)
    predicted = cross_val_predict(model, frame[["x", "g"]], frame["y"], groups=frame["g"], cv=folds)
    close(predicted, frame.lsq.fit("y ~ x + g", cv="g").cv.predictions)
    with pytest.raises(lsq.DataError, match="did not see"):
        clone(model).set_params(unseen="raise").fit(frame, frame["y"]).predict(frame.assign(g="d"))


def test_a_grid_of_lasso_weights_is_that_of_scikit_learn(frame):
    X, y = frame[NUMBERS], frame["y"]
    search = GridSearchCV(FormulaRegressor(standardize=False), {"lasso": [20, 400]}).fit(X, y)
    expected = Lasso(alpha=20 / (2 * len(X)), tol=1e-14).fit(X, y)
    close(search.best_estimator_.coef_, expected.coef_, 1e-8)


def test_a_nonlinear_formula(frame):
    X, y = frame[["z"]], 3 * frame["z"] / (2 + frame["z"])
    model = FormulaRegressor("~ top * z / (half + z)", start={"top": 1, "half": 1}).fit(X, y)
    close(model.predict(X), y, 1e-7)
    assert not hasattr(model, "coef_")


def test_it_takes_every_option_of_fit():
    assert set(FitKeywords.__annotations__) <= set(inspect.signature(FormulaRegressor).parameters)


def test_the_classifier_takes_every_option_that_a_binomial_fit_can():
    lacking = set(FitKeywords.__annotations__) - set(FormulaClassifier().get_params())
    assert lacking == {"family", "loss", "start", "errors"}


def test_a_regressor_under_a_family_is_that_of_scikit_learn(frame):
    X, y = frame[["x", "z"]], frame["many"]
    ours, peer = FormulaRegressor(family="poisson"), PoissonRegressor(alpha=0, **NEWTON)
    close(ours.fit(X, y).predict(X), peer.fit(X, y).predict(X), 1e-7)
    close(ours.coef_, peer.coef_, 1e-6)


@pytest.mark.parametrize("labels", [[False, True], [0, 1], [7, -1], ["yes", "no"]], ids=str)
def test_the_classifier_is_logistic_regression(frame, labels):
    X, y = frame[["x", "z"]], np.array(labels)[(frame["y"] > 0) * 1]
    ours = FormulaClassifier(ridge=4).fit(X, y, frame["w"])
    peer = LogisticRegression(C=1 / 4, **NEWTON).fit(X, y, frame["w"])
    assert ours.classes_.tolist() == peer.classes_.tolist()
    close(ours.coef_, peer.coef_, 1e-7)
    close(ours.intercept_, peer.intercept_, 1e-7)
    restored = pickle.loads(pickle.dumps(ours))
    close(restored.predict_proba(X), peer.predict_proba(X), 1e-6)
    assert restored.predict(X).tolist() == peer.predict(X).tolist()


def test_the_classifier_reads_its_response_from_the_frame(frame):
    frame["sign"] = pd.Categorical(np.where(frame["y"] > 0, "up", "down"), ["up", "down"])
    named = FormulaClassifier("sign ~ x + g").fit(frame)
    assert named.classes_.tolist() == ["down", "up"]
    for y in None, frame["y"] > 0:
        tested = FormulaClassifier("I(y > 0) ~ x + g").fit(frame, y)
        close(tested.predict_proba(frame), named.predict_proba(frame))
    with pytest.raises(lsq.DataError, match="left side"):
        tested.fit(frame, frame["y"] < 0)


def test_the_classifier_in_searches_and_with_more_classes(frame):
    X, y = frame[["x", "z"]], frame["y"] > 0
    peer = LogisticRegression(C=1e15, **NEWTON)
    for scoring in "roc_auc", "neg_log_loss", "accuracy":
        scores = (
            cross_val_score(m, X, y, cv=2, scoring=scoring) for m in (FormulaClassifier(), peer)
        )
        close(*scores, 1e-6)
    with pytest.raises(lsq.DataError, match="OneVsRestClassifier"):
        FormulaClassifier().fit(X, frame["g"])
    ours, theirs = (OneVsRestClassifier(m).fit(X, frame["g"]) for m in (FormulaClassifier(), peer))
    close(ours.predict_proba(X), theirs.predict_proba(X), 1e-6)


def test_a_row_without_a_probability_gets_no_class(frame):
    model = FormulaClassifier("~ x").fit(frame, frame["y"] > 0)
    holes = frame.assign(x=frame["x"].mask(frame.index < 2))
    assert np.isnan(model.predict_proba(holes)).sum() == 4
    with pytest.raises(lsq.DataError, match="2 rows have no prediction"):
        model.predict(holes)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "kind", [FormulaRegressor, FormulaClassifier, AutoRegressor, AutoClassifier]
)
def test_scikit_learns_own_checks(kind):
    faulty = {}
    if kind in (FormulaClassifier, AutoClassifier) and sklearn.__version__.startswith("1.6."):
        reason = "this check makes its two copies of y binary in different ways"
        faulty = {"check_sample_weight_equivalence_on_dense_data": reason}
    check_estimator(kind(), expected_failed_checks=faulty)


def test_an_arrays_columns_are_named_by_position(frame):
    X, y = frame[["x", "z"]], frame["y"]
    model = FormulaRegressor("~ x0 + log(x1)").fit(X.to_numpy(), y)
    close(model.predict(X.to_numpy()), frame.lsq.fit("y ~ x + log(z)").fittedvalues)


def test_the_automatic_estimators_are_auto(frame):
    X, rows = frame[["x", "z"]], frame[["x", "z", "y"]]
    close(AutoRegressor().fit(X, frame["y"]).predict(X), rows.lsq.auto("y").predict(X), 1e-6)
    expected = rows.assign(y=rows["y"] > 0).lsq.auto("y", family="binomial").predict(X)
    close(AutoClassifier().fit(X, frame["y"] > 0).predict_proba(X)[:, 1], expected, 1e-6)


def test_the_automatic_regressor_predicts_two_values_on_their_own_scale(frame):
    X, y = frame[["x", "z"]], np.where(frame["y"] > frame["y"].median(), 20.0, 10.0)
    expected = X.assign(y=y).lsq.auto("y", family="gaussian").predict(X)
    close(AutoRegressor().fit(X, y).predict(X), expected, 1e-6)
    assert expected.mean() == pytest.approx(15, abs=0.5)


def test_separated_classes_get_a_ridge_and_a_warning(frame):
    X, y = frame[["x"]], frame["x"] > 0
    with pytest.warns(lsq.LsqWarning, match="separated"):
        model = FormulaClassifier().fit(X, y)
    close(model.coef_, LogisticRegression(**NEWTON).fit(X, y).coef_, 1e-6)


def test_the_automatic_estimators_take_a_family_and_directions(frame):
    X, y = frame[["x", "z"]], frame["y"]
    model = AutoRegressor(family="poisson").fit(X, frame["many"])
    close(model.predict(X), frame.lsq.auto("many ~ x + z", family="poisson").predict(X), 1e-6)
    rising = pd.DataFrame({"x": np.linspace(-2, 2, 9), "z": 3.0})
    model = AutoClassifier(link="probit", monotone={"x": "increasing"}).fit(X, y.abs() > 2)
    assert np.diff(model.predict_proba(rising)[:, 1]).min() > -1e-9
    assert "probit" in str(model.fit_.summary())
