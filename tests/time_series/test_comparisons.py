"""Naive forecasts and fits of several estimators in one comparison; and explosive fits."""

import numpy as np
import pandas as pd
import pytest
from references import close
from scipy import signal

import lsqformula as lsq


def normal(count, seed=0):
    return np.random.default_rng(seed).normal(size=count)


@pytest.fixture
def months():
    y = 50 + np.tile(5 * normal(12, 1), 12) + signal.lfilter([1], [1, -0.7], normal(144))
    return pd.DataFrame({"t": pd.date_range("2015", periods=144, freq="MS"), "y": y})


@pytest.mark.parametrize("horizon", [None, 4])
def test_naive_formulas_and_fits_share_one_comparison(months, horizon):
    given = {
        "naive": ("diff(y, 12) ~ 0", {}),
        "arima": ("y ~ season()", {"errors": lsq.arima(1, 0, 0)}),
        "ridge": ("y ~ lags(y, 12)", {"ridge": 5}),
        "huber": ("y ~ lag(y) + season()", {"loss": "huber"}),
        "smooth": ("y ~ s(trend()) + lag(y, 12)", {}),
    }
    fits = {name: months.lsq.fit(text, time="t", **own) for name, (text, own) in given.items()}
    cv = lsq.forward(2, horizon=horizon)
    found = months.lsq.compare(fits | {"naive": "diff(y, 12) ~ 0"}, cv=cv)
    for name in "naive", "ridge", "smooth":  # which lose the same first rows alone as together
        text, own = given[name]
        close(
            found.table["test_rms"][name], months.lsq.fit(text, time="t", cv=cv, **own).cv.rms, 1e-6
        )
    assert found.choice in ("arima", "huber")
    close(found.best.forecast(3), fits[found.choice].forecast(3))


def test_fits_in_a_list_are_named_and_must_agree_on_their_rows(months):
    plain, ridge = (months.lsq.fit("y ~ lag(y)", time="t", ridge=r) for r in (None, 10))
    labels = months.lsq.compare([plain, ridge, "diff(y) ~ 0"]).table.index
    assert labels.tolist() == ["y ~ lag(y)", "y ~ lag(y), ridge=10", "diff(y) ~ 0"]
    with pytest.raises(lsq.OptionError, match="weights='y'"):
        months.lsq.compare([plain, months.lsq.fit("y ~ lag(y)", time="t", weights="y")])
    with pytest.raises(lsq.DataError, match="reads 'y'"):
        months.rename(columns={"y": "z"}).lsq.compare([plain])


@pytest.mark.parametrize("seed", range(12))
def test_the_summary_says_when_a_root_is_explosive(seed):
    y = signal.lfilter([1], [1, -0.6, 0, -0.36 - 0.015 * seed], normal(60, seed))
    fit = pd.DataFrame({"y": y}).lsq.fit("y ~ lags(y, [1, 3])")
    _, first, third = fit.theta
    largest = np.abs(np.roots([1, -first, 0, -third])).max()
    assert ("explosive" in str(fit.summary())) == (largest > 1.001)


@pytest.mark.parametrize(
    ("formula", "options", "explosive"),
    [
        ("y ~ lag(y)", {}, True),
        ("diff(y) ~ lag(diff(y))", {}, True),
        ("y ~ 1", {"errors": lsq.arima(1, 0, 0, method="css")}, True),
        ("y + z ~ lag(y) + lag(z)", {}, True),
        ("y ~ I(lag(y)**2)", {}, True),
        ("y ~ lag(y)", {"family": "gamma"}, True),
        ("y ~ lag(y):season(2)", {}, True),
        ("z ~ poly(lag(z), 2)", {}, False),
        ("z ~ lag(z):y", {}, False),
        ("y ~ 1", {"errors": lsq.arima(1, 0, 0)}, False),
        ("diff(diff(z), 12) ~ 1", {}, False),
        ("z ~ offset(lag(z, 12))", {}, False),
        ("z ~ lag(z) + lag(y)", {}, False),
    ],
)
def test_a_unit_root_is_not_explosive(formula, options, explosive, tmp_path):
    data = pd.DataFrame({"y": 1.1 ** np.arange(70) + normal(70) / 10, "z": normal(70, 1)})
    fit = data.lsq.fit(formula, **options)
    fit.save(tmp_path / "model.json")
    for model in fit, lsq.load(tmp_path / "model.json"):
        assert ("explosive" in str(model.summary())) == explosive


def test_the_summary_of_groups_names_those_that_are_explosive(tmp_path):
    series = {"calm": normal(70), "runaway": 1.1 ** np.arange(70) + normal(70) / 10}
    data = pd.DataFrame(series).rename_axis("t").reset_index().melt("t", None, "id", "y")
    fits = data.lsq.fit_by("id", "y ~ lag(y)", time="t")
    fits.save(tmp_path / "fits.json")
    for found in fits, lsq.load(tmp_path / "fits.json"):
        assert "The lags of 'runaway' are explosive" in str(found.summary())
    calm = data.query("id == 'calm'").lsq.fit_by("id", "y ~ lag(y)", time="t")
    assert "explosive" not in str(calm.summary())
