import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.signal import lfilter

import lsqformula as lsq


def normal(n, seed=0):
    return np.random.default_rng(seed).normal(size=n)


def monthly(y, **columns):
    return pd.DataFrame({"t": pd.date_range("2015", periods=len(y), freq="MS"), "y": y, **columns})


def test_two_odd_last_values_do_not_explode():
    fit = monthly(np.r_[100 + 3 * normal(46), 150, 300]).lsq.auto("y", time="t")
    assert fit.forecast(18)["prediction"].between(0, 3000).all()
    assert "explosive" not in str(fit.summary())


def test_growth_by_a_factor_is_continued_at_most_as_a_line():
    y = 1.2 ** np.arange(30) * np.exp(0.01 * normal(30))
    ahead = monthly(y, x=normal(30, 1)).lsq.auto("y", time="t")
    assert "explosive" not in str(ahead.summary())
    assert (
        y[-1]
        < ahead.forecast(60, pd.DataFrame({"x": np.zeros(60)}))["prediction"].max()
        < 20 * y[-1]
    )


def test_a_product_that_no_longer_sells_is_not_forecast_below_zero():
    y = np.r_[np.random.default_rng(0).poisson(20, 30), np.zeros(18)]
    assert monthly(y).lsq.auto("y", time="t").forecast(12)["prediction"].between(0, 10).all()


def test_a_new_level_is_kept():
    y = np.repeat([100, 200], [42, 6]) + 5 * normal(48)
    ahead = monthly(y).lsq.auto("y", time="t").forecast(18)
    assert ahead["prediction"].between(170, 260).all() and ahead["upper"].max() < 600


@pytest.mark.parametrize("seed", range(3))
def test_a_random_walk_is_differenced_and_a_stationary_series_is_not(seed):
    shocks = normal(200, seed)
    walk = monthly(shocks.cumsum()).lsq.auto("y", time="t")
    assert "offset(lag(y, 1))" in walk.formula
    assert_allclose(
        (walk.fittedvalues + walk.resid)[20:], shocks.cumsum()[20:]
    )  # y, and no difference
    assert "offset" not in monthly(lfilter([1], [1, -0.4], shocks)).lsq.auto("y", time="t").formula


def test_a_driver_of_a_wandering_series():
    price = 20 + normal(156, 1).cumsum()
    df = monthly(100 - 3 * price + 0.3 * normal(156).cumsum(), price=price)
    ahead = df[:150].lsq.auto("y", time="t").forecast(6, df[150:].drop(columns="y"))
    assert_allclose(ahead["prediction"], df["y"][150:], atol=1.5)


def test_a_switch_moves_a_wandering_series_once():
    law = (np.arange(132) >= 110).astype(int)
    df = monthly(100 + normal(132).cumsum() - 40 * law, law=law)
    ahead = df[:120].lsq.auto("y", time="t").forecast(12, df[120:].drop(columns="y"))
    assert_allclose(ahead["prediction"], df["y"][119], atol=4)


def test_each_series_of_a_panel_has_its_own_scale(tmp_path):
    season = 1 + 0.3 * np.sin(np.arange(48) * np.pi / 6)
    sizes = np.geomspace(5, 5000, 20)
    parts = [monthly(s * season * np.exp(0.05 * normal(48, i)), id=i) for i, s in enumerate(sizes)]
    fit = pd.concat(parts).sample(frac=1, random_state=0).lsq.auto("y", time="t", panel="id")
    ahead = fit.forecast(12)
    assert_allclose(ahead["prediction"].groupby("id").mean(), sizes, rtol=0.1)
    widths = (ahead["upper"] - ahead["lower"]).groupby("id").max() / sizes
    assert widths.between(0.1, 0.6).all()
    band = fit.predict(pd.concat(parts), interval="prediction").dropna()
    assert ((band["upper"] - band["lower"]) / band["prediction"]).between(0.1, 0.7).all()
    fit.save(tmp_path / "model.json")
    assert_allclose(lsq.load(tmp_path / "model.json").forecast(12), ahead)


@pytest.mark.parametrize("share", [0.1, 0.3])
def test_a_series_with_many_holes(share):
    y = 100 + normal(80).cumsum()
    df = monthly(np.where(np.random.default_rng(1).random(80) < share, np.nan, y))
    ahead = df.lsq.auto("y", time="t").forecast(2)
    assert_allclose(ahead["prediction"], y[-1], atol=4)


@pytest.mark.parametrize("name", ["t", None])
def test_an_index_of_dates_gives_the_times(name):
    y = 100 + normal(120).cumsum()
    ahead = monthly(y).set_index("t").rename_axis(name)[::-1].lsq.auto("y").forecast(1)
    assert ahead["prediction"].item() == pytest.approx(y[-1], abs=2)
    assert ahead.index[0] == pd.Timestamp("2025")


# Intervals


def share_inside(ahead, actual):
    return ((ahead["lower"] <= actual) & (actual <= ahead["upper"])).mean()


def test_intervals_cover_series_whose_errors_grow_with_their_level(tmp_path):
    y = 100 * np.exp((0.06 + 0.05 * normal((150, 26))).cumsum(axis=1))
    df = pd.DataFrame(
        {"id": np.arange(150).repeat(26), "t": np.tile(range(26), 150), "y": y.ravel()}
    )
    past, actual = df[df["t"] < 22], y[:, 22:].ravel()
    fit = past.lsq.auto("y", time="t", panel="id")
    assert 0.92 < share_inside(fit.forecast(4), actual) < 0.99
    assert 0.72 < share_inside(fit.forecast(4, alpha=0.2), actual) < 0.88

    fit.save(tmp_path / "model.json")
    loaded = lsq.load(tmp_path / "model.json")
    assert_allclose(loaded.forecast(30, history=df), fit.forecast(30, history=df))
    # A series keeps its own width, wherever it comes in the history.
    one = loaded.forecast(2, history=past[past["id"] == 7])
    assert_allclose(one.loc[7], fit.forecast(2).loc[7])


def test_intervals_of_a_right_model_stay_near_the_classical_ones():
    df = pd.DataFrame({"t": range(3000), "y": lfilter([1], [1, -0.6], normal(3000))})
    ahead = df.lsq.auto("y", time="t").forecast(40)
    expected = 1.96 * np.sqrt((0.36 ** np.arange(40)).cumsum())
    assert_allclose(ahead["upper"] - ahead["prediction"], expected, rtol=0.1)


def test_intervals_follow_a_change_of_spread_and_stop_at_zero():
    df = pd.DataFrame({"t": range(400), "y": normal(400) * np.repeat([1, 5], [300, 100])})
    ahead = df.lsq.auto("y", time="t").forecast(3)
    assert (ahead["upper"] - ahead["lower"]).between(0.8 * 19.6, 1.2 * 19.6).all()
    assert df.abs().lsq.auto("y", time="t").forecast(3)["lower"].min() == 0
