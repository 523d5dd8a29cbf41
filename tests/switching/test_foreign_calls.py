"""Another package's call or result is answered with what to write here, and that advice runs."""

import copy
import pickle
import re

import numpy as np
import pandas as pd
import pytest

import lsqformula as lsq

FORMULA = "price ~ area"


@pytest.fixture
def df():
    random, count = np.random.default_rng(0), 120
    rows = pd.DataFrame(random.normal(size=(count, 3)), columns=["x", "z", "noise"])
    rows = rows.assign(g=np.arange(count) % 8, w=random.uniform(1, 2, count))
    rows = rows.assign(firm=rows["g"], year=np.arange(count) // 8, d=rows["z"] + rows["noise"] / 2)
    return rows.assign(y=(rows["x"] + rows["g"] / 2 - 2 + 2 * rows["noise"] > 0).astype(int))


@pytest.mark.filterwarnings("ignore::lsqformula.LsqWarning")
@pytest.mark.parametrize(
    "name",
    ["lm", "ols", "wls", "glm", "probit", "lmer", "glmer", "gam", "feols", "ivreg", "glmnet"],
)
def test_the_advice_for_a_model_is_a_call_that_fits(name, df):
    for owner in lsq, df.lsq:
        with pytest.raises(AttributeError, match=f"no attribute '{name}'") as caught:
            getattr(owner, name)
    call = re.search(r"df\.lsq\.fit\(.*\)", str(caught.value))[0]
    assert isinstance(eval(call), lsq.Fit)


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda df: lsq.lm, r"df\.lsq\.fit\('y ~ x'\)"),
        (lambda df: lsq.coxph, "not supported"),
        (lambda df: lsq.kfodl, "Did you mean 'kfold'"),
        (lambda df: df.lsq.predict, "Fit first"),
        (lambda df: df.lsq.fit(FORMULA).summary().as_latex, "to_latex"),
        (lambda df: df.lsq.fit_by("condo", FORMULA).coef, "theta"),
        (lambda df: df.lsq.compare([FORMULA, "price ~ beds"]).best_params_, "choice"),
    ],
)
def test_a_missing_name_gets_advice(call, advice, houses):
    with pytest.raises(AttributeError, match=advice):
        call(houses)


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda df: df.lsq.fit(FORMULA, data=df), r"is the data. Write df\.lsq\.fit\(formula\)"),
        (lambda df: df.lsq.fit(FORMULA, df), "is the data"),
        (lambda df: df.lsq.auto("price", data=df), r"df\.lsq\.auto\(response\)"),
        (lambda df: lsq.fit(FORMULA, df, "binomial"), r"fit\(formula, data\), and name any option"),
        (lambda df: lsq.fit(endog=df["price"], exog=df), r"Write fit\(formula, data\)"),
        (lambda df: lsq.arima(order=(1, 1, 1)), r"lsq\.arima\(p, d, q"),
        (lambda df: df.lsq.fit(FORMULA).forecast(h=3), r"forecast\(12\)"),
    ],
)
def test_arguments_from_elsewhere_get_advice(call, advice, houses):
    with pytest.raises(TypeError, match=advice):
        call(houses)


def test_arrays_are_sent_to_the_call_that_takes_them():
    with pytest.raises(lsq.DataError, match=r"lsq\.factor\(X\)\.solve\(y\)"):
        lsq.fit(np.ones(5), np.ones((5, 2)))


def test_a_type_error_from_within_a_call_is_left_alone():
    def frames():
        raise TypeError("the caller's own")

    with pytest.raises(TypeError, match="the caller's own"):
        lsq.fit(FORMULA, frames)


def test_results_still_copy_and_pickle(houses):
    fits = houses.lsq.fit_by("condo", FORMULA)
    for same in copy.copy(fits), pickle.loads(pickle.dumps(fits)):
        assert same.theta.equals(fits.theta)
