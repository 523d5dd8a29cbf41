"""Forecasts, their intervals and backtests, against plain loops and statsmodels."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from references import close, peak_memory
from scipy import signal, stats
from statsmodels.tsa.api import VAR
from statsmodels.tsa.ar_model import AutoReg

import lsqformula as lsq


@pytest.fixture
def hourly():
    random, t = np.random.default_rng(0), np.arange(120)
    x, y = random.normal(size=120), np.full(120, 20.0)
    for i in t[1:]:
        y[i] = 6 + 0.7 * y[i - 1] + x[i] + np.sin(i * np.pi / 3) + random.normal()
    times = pd.date_range("2024", periods=120, freq="h")
    return pd.DataFrame({"t": times, "y": y, "x": x, "w": random.uniform(1, 2, 120)})


def autoregression(random, phi, size):
    return signal.lfilter([1], [1, -phi], random.normal(size=size + 100))[100:]


# Values


@pytest.mark.parametrize("intercept", [False, True])
def test_ar_equals_statsmodels(weather, intercept):
    fit = weather.lsq.ar("temp", memory=8, intercept=intercept, time="time")
    expected = AutoReg(weather["temp"], 8, "c" if intercept else "n").fit()
    close(fit.theta, expected.params)
    ahead, theirs = fit.forecast(30), expected.get_prediction(744, 773)
    close(ahead["prediction"], theirs.predicted_mean)
    assert ahead.index[0] == pd.Timestamp("2013-06-01")
    wider = (ahead["upper"] - ahead["prediction"]).to_numpy() / (1.96 * theirs.se_mean.to_numpy())
    assert 1 < wider.min() < wider.max() < 1.1  # theirs leave out the error of θ


@pytest.mark.parametrize(
    ("formula", "terms"),
    [
        ("y ~ lags(y, [1, 3]) + x", lambda y, x: [1, y[-1], y[-3], x]),
        ("y ~ moving_average(y, 4) + lag(y):x", lambda y, x: [1, np.mean(y[-4:]), y[-1] * x]),
        (
            "y ~ hinge(lag(y), 20) + log(lag(y, 2))",
            lambda y, x: [1, max(y[-1] - 20, 0), np.log(y[-2])],
        ),
        ("y ~ C(lag(y) > 20) + I(lag(y) - x)", lambda y, x: [1, y[-1] > 20, y[-1] - x]),
        ("y ~ lag(y, '2h') + lag(diff(y))", lambda y, x: [1, y[-2], y[-1] - y[-2]]),
    ],
)
def test_each_prediction_is_the_next_lag(hourly, formula, terms):
    fit, path = hourly[:100].lsq.fit(formula, time="t"), hourly["y"][:100].tolist()
    for x in hourly["x"][100:112]:
        path.append(fit.theta @ np.array(terms(path, x), float))
    ahead = fit.forecast(12, hourly[100:])
    close(ahead["prediction"], path[100:])
    close(ahead[:1], fit.predict(hourly[100:101], interval="prediction"))
    close(ahead[:5], fit.forecast(5, hourly[100:]), 1e-7)


def test_equal_responses_forecast_alike(hourly):
    expected = hourly.lsq.fit("diff(log(y)) ~ lag(diff(log(y)))").forecast(6)
    for response in ("I(log(y) - log(lag(y)))", "log(y / lag(y))", "I(-lag(log(y)) + log(y))"):
        close(hourly.lsq.fit(f"{response} ~ lag({response})").forecast(6), expected)
    for response in ("I(100 * diff(log(y)))", "diff(100 * log(y))"):
        close(hourly.lsq.fit(f"{response} ~ lag(diff(log(y)))").forecast(6), 100 * expected)


@pytest.mark.parametrize(
    ("level", "undo"),
    [
        ("log(y)", np.exp),
        ("sqrt(y)", np.square),
        ("I(1 / y)", np.reciprocal),
        ("log(y + 1, 2)", lambda v: 2**v - 1),
    ],
)
def test_original_undoes_the_transform(hourly, level, undo):
    fit = hourly[:100].lsq.fit(f"diff({level}) ~ lag(y)", time="t")
    close(np.sort(fit.forecast(3, original=True)), np.sort(undo(fit.forecast(3))))
    step = fit.predict(hourly[100:], interval="prediction", original=True)
    close(step[:1], fit.forecast(1, original=True))
    close(step[5:6], fit.forecast(1, history=hourly[:105], original=True))


def test_what_cannot_be_forecast_is_refused(hourly):
    with pytest.raises(lsq.UnavailableError, match=r"cannot undo the response abs\(y\)"):
        hourly.lsq.fit("abs(y) ~ trend()").forecast(2, original=True)
    with pytest.raises(lsq.UnavailableError, match="over several steps"):
        hourly.lsq.fit("I(y / lag(y) - 1) ~ 1").forecast(2, original=True)
    with pytest.raises(lsq.UnavailableError, match="cannot recover"):
        hourly.lsq.fit("abs(y) ~ lag(y)").forecast(2)
    with pytest.raises(lsq.UnavailableError, match="Use predict"):
        hourly.lsq.fit("lead(y, 3) ~ y").forecast(2)
    with pytest.raises(lsq.DataError, match="future values of 'x'"):
        hourly.lsq.fit("y ~ lag(x, 2)").forecast(3)
    with pytest.raises(lsq.DataError, match="level 'c', which the fit did not see"):
        hourly.assign(g=["a", "b"] * 60).lsq.fit("y ~ lag(y) + g").forecast(1, {"g": ["c"]})
    assert hourly.lsq.fit("y ~ lag(x, 2)").forecast(2).notna().all(axis=None)


def test_a_lead_reads_the_rows_past_the_last_step(hourly):
    fit = hourly[:100].lsq.fit("y ~ lead(x, 2)", time="t")
    close(fit.forecast(3, hourly[100:])["prediction"], fit.predict(hourly)[100:103])
    with pytest.raises(lsq.DataError, match=r"lead\(x, 2\)"):
        fit.forecast(3, hourly[100:103])


@pytest.mark.parametrize("time", ["t", None])
def test_a_forecast_starts_from_newer_rows(hourly, time, tmp_path):
    fit = hourly[:100].lsq.fit("y ~ lags(y, 3) + trend()", time=time)
    fit.save(tmp_path / "model.json")
    path = hourly["y"][:102].tolist()
    for t in range(103, 107):
        path.append(fit.theta @ np.array([1, *path[:-4:-1], t]))
    for model in (fit, lsq.load(tmp_path / "model.json")):
        for rows in (hourly[:102], hourly[100:102]):
            ahead = model.forecast(4, history=rows)
            close(ahead["prediction"], path[102:])
            assert ahead.index[0] == (hourly["t"][102] if time else 102)
        last_three = [1, *hourly["y"][[111, 110]], model.forecast(10)["prediction"].iloc[-1], 113]
        close(model.forecast(1, history=hourly[110:112])["prediction"], [fit.theta @ last_three])


def test_newer_rows_without_times_must_be_whole(hourly):
    with pytest.raises(lsq.DataError, match="time="):
        hourly[:100].lsq.fit("y ~ trend()").forecast(1, history=hourly[100::2])


def test_responses_forecast_together_as_a_var(tmp_path):
    values = np.random.default_rng(0).normal(size=(5_000, 2)) @ [[1, 0.8], [0, 0.6]]
    for t in range(2, len(values)):
        values[t] += [[0.5, 0.3], [-0.4, 0.6]] @ values[t - 1] + 0.1 * values[t - 2]
    data = pd.DataFrame(values, columns=["y", "z"])
    fits = data.lsq.fit("y + z ~ lags(y, 2) + lags(z, 2)")
    fits.save(tmp_path / "model.json")
    centre, _, upper = VAR(values).fit(2).forecast_interval(values[-2:], 8)
    for model in (fits, lsq.load(tmp_path / "model.json")):
        for ahead in (model.forecast(8), model.forecast(8, history=data[-3:])):
            close(ahead.xs("prediction", axis=1, level=1), centre)
            # Theirs leave out the error of θ, which is slight in so long a series.
            close(ahead.xs("upper", axis=1, level=1) - centre, upper - centre, 5e-3)


def test_the_plot_of_a_long_series_keeps_the_forecast_in_view():
    y = autoregression(np.random.default_rng(0), 0.9, 8_760)
    fit = pd.DataFrame({"y": y}).lsq.fit("y ~ lag(y)")
    ax = fit.plot.series(48, ax=Figure().subplots())
    assert ax.get_xlim() == (8_760 - 4 * 48, 8_759 + 48)
    close(ax.lines[-1].get_ydata(), fit.forecast(48)["prediction"])
    whole = fit.plot.series(ax=Figure().subplots())
    close(whole.lines[0].get_ydata(), y.reshape(365, 24).mean(axis=1))


# Intervals


def test_a_drift_has_the_exact_interval():
    y = np.random.default_rng(0).normal(0.5, 1, 40).cumsum()
    ahead, h = pd.DataFrame({"y": y}).lsq.fit("diff(y) ~ 1").forecast(40), np.arange(1, 41)
    half = stats.t.ppf(0.975, 38) * np.diff(y).std(ddof=1) * np.sqrt(h + h**2 / 39)
    close(ahead["upper"] - ahead["prediction"], half)


def test_weights_scale_each_step_of_a_random_walk(hourly):
    fit = hourly[:100].lsq.fit("diff(y) ~ 1", weights="w")
    ahead, h = fit.forecast(5, hourly[100:105]), np.arange(1, 6)
    variance = fit.sigma**2 * (1 / hourly["w"][100:105]).cumsum() + (h * fit.bse.iloc[0]) ** 2
    close(ahead["upper"] - ahead["prediction"], stats.t.ppf(0.975, 98) * np.sqrt(variance))


def test_a_term_that_is_linear_in_disguise_has_the_same_interval(hourly):
    plain = hourly.lsq.fit("y ~ lag(y)").forecast(20)
    close(hourly.lsq.fit("y ~ hinge(lag(y), 0)").forecast(20), plain, 1e-7)


@pytest.mark.parametrize(
    ("formula", "size", "slope", "least", "most"),
    [
        ("y ~ lag(y)", 40, 0, 0.91, 0.98),
        ("y ~ lag(y) + trend()", 50, 0.3, 0.91, 0.98),
        ("y ~ lag(y)", 600, 0, 0.935, 0.965),
    ],
)
def test_intervals_cover(formula, size, slope, least, most):
    random, inside = np.random.default_rng(1), []
    for _ in range(250):
        y = autoregression(random, 0.9, size + 40) + slope * np.arange(size + 40)
        ahead = pd.DataFrame({"y": y[:size]}).lsq.fit(formula).forecast(40).to_numpy()
        inside.append((ahead[:, 1] < y[size:]) & (y[size:] < ahead[:, 2]))
    assert least < np.mean(inside, axis=0)[11:].mean() < most


# Backtests


def by_loop(data, formula, horizons, original=False, **options):
    """Two forward folds of a third of the rows each, with every forecast made by itself."""
    size = len(data) // 3
    hours, found = (data["t"] - data["t"].min()) // pd.Timedelta("1h"), []
    level = np.log(data["y"]) if "log" in formula and not original else data["y"]
    future = data.drop(columns="y")
    for start in (size, 2 * size):
        fit = data[hours < start].lsq.fit(formula, time="t", **options)
        used = fit.resid.notna().reindex(data.index, fill_value=False)
        scale = level.diff()[used].abs().mean()
        for origin in range(start - max(horizons), start + size - 1):
            steps = min(max(horizons), len(data) - 1 - origin)
            ahead = fit.forecast(
                steps, future[hours > origin], history=data[hours <= origin], original=original
            )
            for h in (h for h in horizons if start <= origin + h < start + size):
                value, lower, upper = ahead.iloc[h - 1]
                error, w = level[origin + h] - value, data["w"][origin + h] if options else 1
                found.append(
                    [
                        h,
                        w,
                        error**2,
                        abs(error),
                        abs(error) / scale,
                        lower <= level[origin + h] <= upper,
                    ]
                )
    frame = pd.DataFrame(found, columns=["h", "w", "rms", "mae", "mase", "coverage"]).astype(float)
    table = frame.iloc[:, 2:].mul(frame["w"], axis=0).groupby(frame["h"]).sum()
    table = table.div(frame.groupby("h")["w"].sum(), axis=0)
    return table.assign(rms=np.sqrt(table["rms"]))


@pytest.mark.parametrize(
    ("formula", "horizons", "options"),
    [
        ("y ~ lags(y, 2) + x + fourier(6, 1)", [1, 2, 3, 4], {}),
        ("diff(log(y)) ~ lag(y) + scale(x)", [2, 5], {}),
        ("y ~ lag(y) * x", [3], {"weights": "w"}),
    ],
)
def test_a_backtest_equals_a_plain_loop(hourly, formula, horizons, options):
    hourly = hourly[:42]
    cv = hourly.lsq.fit(formula, time="t", cv=lsq.forward(2, horizon=horizons), **options).cv
    expected = by_loop(hourly, formula, horizons, **options)
    close(cv.by_horizon[expected.columns], expected, 1e-7)
    close(cv.rms, np.sqrt((expected["rms"] ** 2).mean()))
    assert cv.by_horizon.index.tolist() == cv.predictions.columns.tolist() == horizons
    assert (cv.by_horizon["n"] == 28).all() and cv.table["n_test"].sum() == 28


def test_a_backtest_keeps_to_each_series_and_passes_through_holes(hourly, tmp_path):
    data = pd.concat([hourly.assign(id="a"), hourly.assign(id="b", y=hourly["y"][::-1].to_numpy())])
    data = data.reset_index(drop=True).drop(220).sample(frac=1, random_state=0)
    fit = data.lsq.fit("y ~ lag(y) + trend()", time="t", panel="id", cv=lsq.forward(2, horizon=3))
    c, slope, drift = fit.cv.theta.iloc[1]
    value = data["y"][219]
    for t in (101, 102, 103):
        value = c + slope * value + drift * t
    close(fit.cv.predictions.loc[222, 3], value)
    assert np.isnan(fit.cv.predictions.loc[222, 2])  # it would start in the hole
    assert "1 to 3 steps ahead" in str(fit.summary())
    fit.save(tmp_path / "model.json")
    close(lsq.load(tmp_path / "model.json").cv.by_horizon, fit.cv.by_horizon)


def test_searches_choose_by_the_horizon(weather):
    formulas = ["temp ~ lags(temp, 2)", "temp ~ lag(temp, 24)"]
    one_step = weather.lsq.compare(formulas, time="time")
    assert one_step.choice == formulas[0] and "1 step ahead" in str(one_step.summary())
    cv = lsq.forward(3, horizon=[12])
    assert weather.lsq.compare(formulas, time="time", cv=cv).choice == formulas[1]
    tuned = weather.lsq.tune(
        "temp ~ lag(temp, k) + lag(temp, 30)", {"k": [1, 24]}, time="time", cv=cv
    )
    alone = weather.lsq.fit("temp ~ lag(temp, 24) + lag(temp, 30)", time="time", cv=cv)
    close(tuned.table.loc[24, "test_rms"], alone.cv.rms)
    assert tuned.choice == 24 and tuned.best.cv.by_horizon.index.tolist() == [12]
    chosen = weather.lsq.select("temp ~ lag(temp) + lag(temp, 24)", time="time", cv=cv)
    assert "lag(temp, 24)" in chosen.best.theta
    both = weather.lsq.fit("temp ~ lag(temp) + lag(temp, 24)", time="time", cv=cv)
    assert np.isclose(chosen.table["test_rms"], both.cv.rms).any()


def test_transforms_are_compared_on_the_original_scale(hourly, houses):
    hourly = hourly[:42]
    formulas = ["y ~ lag(y)", "log(y) ~ lag(log(y))", "diff(y) ~ x"]
    with pytest.raises(lsq.OptionError, match="original=True"):
        hourly.lsq.compare(formulas, time="t")
    table = hourly.lsq.compare(
        formulas, time="t", cv=lsq.forward(2, horizon=[3]), original=True
    ).table
    close(
        table["test_rms"].iloc[1], by_loop(hourly, formulas[1], [3], original=True)["rms"].iloc[0]
    )
    assert table["aic"].isna().all()
    found = houses.lsq.compare(["price ~ area", "log(price) ~ area"], original=True)
    errors = houses["price"] - np.exp(houses.lsq.fit("log(price) ~ area", cv=5).cv.predictions)
    close(
        found.table["test_rms"],
        [houses.lsq.fit("price ~ area", cv=5).cv.rms, np.sqrt((errors**2).mean())],
    )
    assert found.best.cv.predictions.notna().all()


def test_a_leading_response_stays_out_of_the_test_rows(hourly):
    table = hourly.lsq.fit("lead(y, 5) ~ y", time="t", cv=2).cv.table
    assert table["n_train"].tolist() == [35, 75]


def test_a_series_is_drawn_in_its_original_units():
    from matplotlib.figure import Figure

    co2 = lsq.datasets.load("co2").query("year > 1964")  # after its one hole
    fit = co2.lsq.fit("diff(log(co2)) ~ 1", time="year")
    actual, fitted, ahead = fit.plot.series(3, original=True, ax=Figure().subplots()).lines
    np.testing.assert_allclose(actual.get_ydata(), co2["co2"])
    np.testing.assert_allclose(fitted.get_ydata(), fit.predict(original=True))
    np.testing.assert_allclose(ahead.get_ydata(), fit.forecast(3, original=True)["prediction"])


@pytest.mark.parametrize("options", [{}, {"weights": "w"}, {"loss": "max"}], ids=str)
def test_blocks_do_not_change_a_backtest_or_a_forecast(frame, options, monkeypatch):
    from lsqformula.results.forecast import backtest, forecast

    rows = frame.assign(t=frame.index % 100, id=frame.index // 100).drop([60, 61, 170])
    future = pd.DataFrame({"id": np.arange(4).repeat(5), "w": 1.0})

    def results():
        cv = lsq.forward(2, horizon=[1, 3, 7])
        fit = rows.lsq.fit("log(z) ~ lags(log(z), 2)", time="t", panel="id", cv=cv, **options)
        ahead = [] if "loss" in options else [fit.forecast(5, future, original=True)]
        return fit.cv.table, fit.cv.by_horizon, fit.cv.predictions, *ahead

    expected = results()
    monkeypatch.setattr(backtest, "CELLS", 1_000)
    monkeypatch.setattr(forecast, "_BUNDLE_CELLS", 1)
    for found, wanted in zip(results(), expected):
        close(found, wanted)


def test_a_backtest_keeps_no_forecast_for_each_row_and_horizon(monkeypatch):
    from lsqformula.results.forecast import backtest

    monkeypatch.setattr(backtest, "CELLS", 100_000)
    rows = pd.DataFrame({"y": np.random.default_rng(0).normal(size=20_000)})
    with peak_memory() as peak:
        fit = rows.lsq.fit("y ~ lags(y, 3)", cv=lsq.forward(3, horizon=168))
        assert (fit.cv.by_horizon["n"] == 15_000).all()
    assert peak() < 15_000 * 168 * 8 / 2


def test_one_forecast_too_large_for_memory_is_refused():
    rows = pd.DataFrame({"y": np.random.default_rng(0).normal(size=2_000)})
    with pytest.raises(lsq.LimitError, match="one series.*fewer steps or lags"):
        rows.lsq.fit("y ~ lags(y, 600)").forecast(100_000)
