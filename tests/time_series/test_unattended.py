"""Forecasts of untidy series: holes, bad series among good ones, and future values."""

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from references import close
from scipy import signal, stats

import lsqformula as lsq


def normal(count, seed=0):
    return np.random.default_rng(seed).normal(size=count)


def monthly(y, **columns):
    return pd.DataFrame({"t": pd.date_range("2015", periods=len(y), freq="MS"), "y": y, **columns})


@pytest.fixture
def shops():
    """Three series with a shared promotion, a price of their own, and a constant size."""
    promo = normal(50, 9) > 0
    frames = []
    for i, name in enumerate("abc"):
        price = normal(50, i + 3)
        y = signal.lfilter([1], [1, -0.5], 5 + i**2 + promo - price + normal(50, i))
        frames.append(monthly(y, id=name, promo=promo, price=price, size=1.0 + i**2))
    return pd.concat(frames, ignore_index=True)


def reopened(fit, tmp_path):
    fit.save(tmp_path / "model.json")
    return lsq.load(tmp_path / "model.json")


# Holes


@pytest.mark.parametrize("seed", range(8))
def test_holes_are_bridged_as_in_a_plain_loop(seed, tmp_path):
    random = np.random.default_rng(seed)
    lags = sorted(random.choice(np.arange(2, 9), 2, replace=False).tolist())
    x = normal(125, seed + 50)
    data = monthly(signal.lfilter([1], [1, -0.6], 3 + x[:120] + normal(120, seed)), x=x[:120])
    data.loc[[119 - lags[0] + 1, *random.integers(100, 119, 3)], "y"] = np.nan
    right = "lag(y) + lag(y):x" if seed % 2 else "lag(y)"
    fit = data.lsq.fit(f"y ~ x + lags(y, {lags}) + {right}", time="t")
    theta = fit.theta.to_numpy()
    y = np.append(data["y"], np.full(5, np.nan))
    for t in np.flatnonzero(np.isnan(y)):
        row = [1, x[t], *y[t - np.array(lags)], y[t - 1], y[t - 1] * x[t]]
        y[t] = theta @ row[: len(theta)]
    for model in fit, reopened(fit, tmp_path):
        close(model.forecast(5, {"x": x[120:]})["prediction"], y[120:], 1e-7)


def test_an_interval_allows_for_the_hole_that_it_bridges():
    data = pd.DataFrame(
        {"t": range(20_000), "y": signal.lfilter([1], [1, -0.2, -0.7], normal(20_000))}
    )
    fit = data.drop(19_998).lsq.fit("y ~ lags(y, 2)", time="t")
    _, a, b = fit.theta
    ahead = fit.forecast(2)
    spread = (ahead["upper"] - ahead["prediction"]) / stats.norm.ppf(0.975) / fit.sigma
    close(spread**2, [1 + b**2, 1 + a**2 + (a * b) ** 2], 3e-3)


@pytest.mark.parametrize("options", [{}, {"errors": lsq.arima(2, 0, 0)}], ids=["lags", "arima"])
def test_newer_rows_may_start_after_a_gap(options):
    data = monthly(signal.lfilter([1], [1, -0.5, -0.3], normal(80)))
    fit = data[:74].lsq.fit("y ~ 1" if options else "y ~ lags(y, 2)", time="t", **options)
    whole = data.drop(range(74, 79))
    close(fit.forecast(3, history=data[79:]), fit.forecast(3, history=whole))
    assert fit.forecast(3, history=data[79:]).index[0] == pd.Timestamp("2021-09")


def test_a_hole_without_its_drivers_is_not_guessed(shops):
    fit = shops.drop(48).lsq.fit("y ~ lags(y, 2) + price", time="t", panel="id")
    with pytest.warns(lsq.LsqWarning, match=r"'a' are NaN.*lag\(y, 2\)"):
        ahead = fit.forecast(1, {"price": [0.0]})
    assert ahead["prediction"].isna().tolist() == [True, False, False]


# One bad series


def test_a_series_without_newer_rows_keeps_its_place(shops):
    old, new = shops[shops["t"] < "2019"], shops[shops["t"] >= "2019"]
    fit = old.lsq.fit("y ~ lag(y) + size", time="t", panel="id")
    ahead = fit.forecast(2, history=new.loc[new["id"] != "b", ["id", "t", "y"]])
    assert ahead.index.unique("id").tolist() == ["a", "b", "c"]
    assert_frame_equal(ahead.loc["b"], fit.forecast(2).loc["b"])
    assert_frame_equal(ahead.loc[["a", "c"]], fit.forecast(2, history=new).loc[["a", "c"]])


def test_a_short_group_is_named_and_stops_no_other():
    old = monthly(10 + normal(48), id="old")
    data = pd.concat([old, old.assign(id="new")[-5:], old.assign(id="empty", y=np.nan)])
    with pytest.warns(lsq.LsqWarning) as caught:
        ahead = data.lsq.fit_by("id", "y ~ season()", time="t").forecast(3)
    assert all(any(repr(key) in str(w.message) for w in caught) for key in ("new", "empty"))
    close(ahead.loc["old"], old.lsq.fit("y ~ season()", time="t").forecast(3))


def test_a_new_series_with_no_effect_of_its_own_stops_no_other(shops):
    fit = shops[shops["id"] != "c"].lsq.fit("y ~ lag(y) + id", time="t", panel="id")
    with pytest.warns(lsq.LsqWarning, match="'c' are NaN"):
        ahead = fit.forecast(2, history=shops)
    close(ahead.loc[["a", "b"]], fit.forecast(2))


def test_a_series_without_any_response_is_named(shops):
    shops.loc[shops["id"] == "b", "y"] = np.nan
    with pytest.warns(lsq.LsqWarning, match="'b' are left out"):
        shops.lsq.fit("y ~ lag(y)", time="t", panel="id").forecast(1)


def test_a_series_that_the_future_frame_misses_stops_no_other(shops):
    old, new = shops[shops["t"] < "2019"], shops[shops["t"] >= "2019"].drop(columns="y")
    stale = old.drop([96, 97])
    for rows, future in (old, new[new["id"] != "b"]), (stale, new):
        fit = rows.lsq.fit("y ~ lag(y) + price", time="t", panel="id")
        with pytest.warns(lsq.LsqWarning, match="'b' are NaN. The f"):
            ahead = fit.forecast(2, future)
        assert ahead["prediction"].isna().tolist() == [False] * 2 + [True] * 2 + [False] * 2
        close(ahead["prediction"].iloc[0], fit.predict(shops)[48])


# Future values


@pytest.mark.parametrize("options", [{}, {"errors": lsq.arima(1, 0, 0)}], ids=["lags", "arima"])
def test_future_values_come_from_the_frames_later_rows(shops, options, tmp_path):
    formula = "y ~ price + lag(price) + promo" + ("" if options else " + lag(y)")
    options = {"time": "t", "panel": "id", **options}
    late = shops["t"] >= "2018-12"
    expected = shops[~late].lsq.fit(formula, **options).forecast(3, shops[late].drop(columns="y"))
    planned = shops.assign(y=shops["y"].mask(late))
    fit = planned.lsq.fit(formula, **options)
    for model in fit, reopened(fit, tmp_path):
        assert_frame_equal(model.forecast(3), expected)
    assert_frame_equal(fit.forecast(3, history=planned[planned["t"] >= "2018-06"]), expected)
    assert (fit.forecast(3, {"price": [9.0] * 3})["prediction"] < expected["prediction"]).all()
    with pytest.raises(lsq.DataError, match="future values of"):
        fit.forecast(4)


def test_later_rows_give_irregular_times():
    data = pd.DataFrame({"t": np.exp(normal(30)).cumsum(), "y": normal(30, 1)})
    fit = data.assign(y=data["y"][:28]).lsq.fit("y ~ elapsed()", time="t")
    assert fit.forecast(2).index.tolist() == data["t"][28:].tolist()
    close(fit.forecast(2)["prediction"], fit.predict(data)[28:])


@pytest.mark.parametrize("pooled", [True, False])
def test_one_calendar_serves_series_that_end_at_different_times(shops, pooled):
    old = shops[shops["t"] < "2019"].drop([96, 97])
    if pooled:
        fit = old.lsq.fit("y ~ lag(y) + promo", time="t", panel="id")
    else:
        fit = old.lsq.fit_by("id", "y ~ lag(y) + promo", time="t")
    own_rows = shops.drop(old.index)[["id", "t", "promo"]]
    calendar = shops[:50][["t", "promo"]]
    assert_frame_equal(fit.forecast(2, calendar), fit.forecast(2, own_rows))
    with pytest.raises(lsq.DataError, match="end at different times"):
        fit.forecast(2, {"promo": [True, False]})


def test_a_column_that_is_constant_in_each_series_needs_no_future(shops, tmp_path):
    fit = shops.assign(w=1 / shops["size"]).lsq.fit(
        "y ~ lag(y) + size", time="t", panel="id", weights="w"
    )
    future = pd.DataFrame({"id": list("aabbcc"), "size": np.repeat([1.0, 2, 5], 2)})
    expected = fit.forecast(2, future.assign(w=1 / future["size"]))
    for model in fit, reopened(fit, tmp_path):
        assert_frame_equal(model.forecast(2), expected)
        assert_frame_equal(model.forecast(2, history=shops[["id", "t", "y"]]), expected)
    newer = pd.concat([shops, shops[100:].assign(id="d")], ignore_index=True)
    newer.loc[49, "size"] = 3.0  # so it is no longer constant in 'a'
    with (
        pytest.warns(lsq.LsqWarning, match="'d' have no future weights"),
        pytest.warns(lsq.LsqWarning, match="'a' are NaN.*future values of 'size'"),
    ):
        ahead = fit.forecast(2, history=newer[newer["t"] >= "2019"])["prediction"]
    close(ahead[2:], expected["prediction"].iloc[[2, 3, 4, 5, 4, 5]])
    shops.loc[20, "size"] = 3.0
    with pytest.raises(lsq.DataError, match="future values of 'size'"):
        shops.lsq.fit("y ~ lag(y) + size", time="t", panel="id").forecast(2)


# What is fed back


def test_a_quantile_is_not_fed_back_as_a_lag():
    data = pd.DataFrame({"y": 100 + normal(300).cumsum()})
    high = {"loss": lsq.quantile(0.9)}
    for formula in "y ~ lag(y)", "diff(y) ~ 1":
        with pytest.raises(lsq.UnavailableError, match=r"quantile 0.9 .* only 1 step"):
            data.lsq.fit(formula, **high).forecast(50)
    with pytest.raises(lsq.UnavailableError, match="quantile"):
        data.lsq.fit("y ~ lag(y)", cv=lsq.forward(2, horizon=2), **high)
    direct = data.lsq.fit("y ~ lag(y, 5)", **high)
    with pytest.warns(lsq.LsqWarning, match="interval"):
        ahead = direct.forecast(5)
    close(ahead["prediction"], direct.theta.iloc[0] + direct.theta.iloc[1] * data["y"][-5:])


def counts(series, length, seed=0):
    """Negative binomial series whose log mean is 1 + 0.6·log(1 + the last count)."""
    random = np.random.default_rng(seed)
    y = np.full((length + 20, series), 12)
    for t in range(1, len(y)):
        y[t] = random.poisson(np.exp(1 + 0.6 * np.log1p(y[t - 1])) * random.gamma(20, 0.05, series))
    t, names = np.indices((length, series)).reshape(2, -1)
    return pd.DataFrame({"id": names, "t": t, "y": y[20:].ravel()})


def test_a_family_feeds_back_its_mean_and_its_intervals_cover():
    data = counts(300, 26)
    options = {"time": "t", "panel": "id", "family": "negative_binomial"}
    fit = data[data["t"] < 20].lsq.fit("y ~ log1p(lag(y))", **options)
    ahead = fit.forecast(6).join(data.set_index(["id", "t"]))
    mean = data.loc[data["t"] == 19, "y"].to_numpy()
    for t in range(20, 26):
        mean = np.exp(fit.theta.iloc[0] + fit.theta.iloc[1] * np.log1p(mean))
        close(ahead["prediction"].xs(t, level="t"), mean)
    first = fit.predict(data[data["t"] == 20], interval="prediction")
    close(ahead.xs(20, level="t").iloc[:, :3], first)
    assert 0.94 < ahead["y"].between(ahead["lower"], ahead["upper"]).mean() < 0.985


def test_a_backtest_under_a_family_scores_the_mean():
    data, options = counts(20, 40), {"time": "t", "panel": "id", "family": "poisson"}
    one_step = data.lsq.fit("y ~ log1p(lag(y))", cv=2, **options).cv
    tested = data.lsq.fit("y ~ log1p(lag(y))", cv=lsq.forward(2, horizon=3), **options).cv
    close(tested.predictions[1], one_step.predictions)
    close(tested.by_horizon["rms"][1], one_step.rms)


def test_a_probability_is_forecast_but_not_fed_back():
    data = monthly((normal(200) + np.linspace(-1, 1, 200) > 0).astype(int))
    fit = data.lsq.fit("y ~ trend()", time="t", family="binomial")
    with pytest.warns(lsq.LsqWarning, match="no meaning.*binomial"):
        ahead = fit.forecast(2)
    close(ahead["prediction"], stats.logistic.cdf(fit.theta @ [[1, 1], [201, 202]]))
    with pytest.raises(lsq.UnavailableError, match="binomial"):
        data.lsq.fit("y ~ lag(y)", time="t", family="binomial").forecast(2)


def test_huber_with_absorbed_effects_has_intervals_like_those_with_terms(shops):
    options = {"time": "t", "panel": "id", "loss": "huber"}
    absorbed, plain = (shops.lsq.fit(f"y ~ lag(y) {bar} id", **options) for bar in "|+")
    close(absorbed.forecast(3), plain.forecast(3), 1e-4)
    assert absorbed.forecast(3).notna().all(axis=None)


def test_only_predict_undoes_a_logarithm_to_the_mean(shops):
    options = {"time": "t", "panel": "id"}
    with pytest.raises(lsq.OptionError, match="True or False"):
        shops.lsq.fit("log(y) ~ lag(y)", **options).forecast(1, original="mean")
    with pytest.raises(lsq.OptionError, match="True or False"):
        shops.lsq.compare(["log(y) ~ price", "y ~ price"], original="mean", **options)


# Naive forecasts


def test_a_formula_without_terms_is_the_naive_forecast(tmp_path):
    y = np.tile(5 * normal(12), 6) + normal(72, 1)
    fit = monthly(y).lsq.fit("diff(y, 12) ~ 0", time="t", cv=lsq.forward(3, horizon=6))
    close(fit.rms, np.sqrt(np.mean((y[12:] - y[:-12]) ** 2)))
    for model in fit, reopened(fit, tmp_path):
        ahead = model.forecast(24)
        close(ahead["prediction"], np.tile(y[-12:], 2))
        half = stats.t.ppf(0.975, 60) * fit.rms * np.sqrt(np.repeat([1, 2], 12))
        close(ahead["upper"] - ahead["prediction"], half)
        assert "diff(y, 12) ~ 0" in str(model.summary())
    as_offset = monthly(y).lsq.fit("y ~ 0 + offset(lag(y, 12))", time="t")
    close(as_offset.forecast(24), ahead)
