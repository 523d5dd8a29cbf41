import numpy as np
import pandas as pd
import pytest
from references import close, folds_equal_refits, ols
from sklearn.model_selection import TimeSeriesSplit

import lsqformula as lsq

TERMS = "lags(y, 2) + lag(x, 3) + diff(x, 2) + moving_average(y, 5) + trend() + fourier(7, 2)"


def by_hand(data):
    """The terms of TERMS on one series with a row for every step."""
    t, y, x = np.arange(1, len(data) + 1), data["y"], data["x"]
    columns = [y.shift(1), y.shift(2), x.shift(3), x.diff(2), y.shift(1).rolling(5).mean(), t]
    columns += [wave(2 * np.pi * k * t / 7) for k in (1, 2) for wave in (np.sin, np.cos)]
    return pd.DataFrame({"y": y} | {f"v{i}": column for i, column in enumerate(columns)})


@pytest.fixture
def series(frame):
    return frame[["x", "y", "w", "g"]].assign(y=lambda d: d["y"].ewm(3).mean() + 5)[:150]


TIMES = {
    "integers": lambda n: 1900 + 5 * np.arange(n),
    "fractions": lambda n: (2000 + np.arange(n) / 12).round(3),
    "hours": lambda n: pd.date_range("2024-03-28", periods=n, freq="h", tz="Europe/Paris"),
    "days": lambda n: pd.date_range("2024-03-01", periods=n, tz="America/New_York"),
    "weeks": lambda n: pd.date_range("2024-03-01", periods=n, freq="W-WED"),
    "months": lambda n: pd.date_range("2001-01-01", periods=n, freq="MS"),
    "quarter ends": lambda n: pd.date_range("1950-01-01", periods=n, freq="QE"),
    "periods": lambda n: pd.period_range("2001-01", periods=n, freq="M"),
    "text": lambda n: pd.date_range("2024-03-01", periods=n).strftime("%Y-%m-%d"),
}


@pytest.mark.parametrize("kind", TIMES)
def test_terms_count_grid_steps_in_any_row_order(series, kind, request, tmp_path):
    if kind in ("integers", "hours"):  # Blocks meet the steps only after they have been counted.
        request.getfixturevalue("small_blocks")
    times = TIMES[kind]
    data, holes = series.assign(t=times(150)), [20, 21, 90]
    data.loc[50, "x"] = np.nan
    complete = by_hand(data.drop(holes).reindex(data.index))
    expected = ols("y ~ .", complete)
    shuffled = data.drop(holes).sample(frac=1, random_state=0)
    fit = shuffled.lsq.fit(f"y ~ {TERMS}", time="t")
    close(fit.theta, expected.params)
    close(fit.resid, expected.resid.reindex(shuffled.index))
    close(fit.predict(data[100:])[5:], expected.fittedvalues.loc[105:])
    assert "regular grid" in str(fit.summary())
    fit = shuffled.lsq.fit("y ~ lag(y) + trend()", time="t")
    following = times(153)[150:]
    ahead = fit.forecast(3).index
    if ahead.dtype.kind == "f":
        np.testing.assert_allclose(ahead, following, 0, 1e-3)
    else:
        assert list(ahead) == list(
            pd.to_datetime(following) if isinstance(following[0], str) else following
        )
    fit.save(tmp_path / "model.json")
    pd.testing.assert_frame_equal(lsq.load(tmp_path / "model.json").forecast(3), fit.forecast(3))


@pytest.mark.parametrize(
    ("index", "words"),
    [
        (pd.bdate_range("2024-01-01", periods=151).delete(40), "trading days"),
        (
            pd.Timestamp(0)
            + pd.to_timedelta(np.random.default_rng(0).integers(9, 999, 150).cumsum(), "s"),
            "irregular",
        ),
        (pd.Index(np.arange(150)[::-1]), "No times"),
    ],
    ids=["trading", "irregular", "none"],
)
def test_other_times_count_rows(series, index, words):
    data = series.set_axis(index)
    fit = data.lsq.fit(f"y ~ {TERMS}")
    close(fit.theta, ols("y ~ .", by_hand(series)).params)
    close(fit.predict(data), fit.fittedvalues)
    assert words in str(fit.summary())
    if words == "trading days":
        close(fit.predict(data[50:])[5:], fit.fittedvalues[55:])
    elif words == "irregular":
        with pytest.raises(lsq.DataError, match="cannot be placed in time"):
            fit.predict(data[50:])
    else:  # the response shows that these are not the first rows
        with pytest.raises(lsq.DataError, match="cannot be placed in time.*time="):
            fit.predict(data[50:])


def test_panels_do_not_mix(series, small_blocks):
    data = series.assign(t=series.groupby("g").cumcount())
    expected = ols("y ~ .", pd.concat(by_hand(part) for _, part in data.groupby("g")))
    for fit in (
        data.lsq.fit(f"y ~ {TERMS}", panel="g"),
        data[::-1].set_index(["g", "t"]).lsq.fit(f"y ~ {TERMS}", panel="g", time="t"),
    ):
        close(fit.theta, expected.params)
    with pytest.raises(lsq.DataError, match="panel="):
        data.lsq.fit("y ~ lag(y)", time="t")
    fit = data.lsq.fit("y ~ lag(y) + g", panel="g", time="t")
    ahead = fit.forecast(2)
    for name, part in data.groupby("g"):
        level, slope = (
            fit.theta["Intercept"] + fit.theta.get(f"g[T.{name}]", 0),
            fit.theta["lag(y)"],
        )
        first = level + slope * part["y"].iloc[-1]
        close(ahead.loc[name, "prediction"], [first, level + slope * first])
        assert list(ahead.loc[name].index) == [len(part), len(part) + 1]


def test_lagged_labels_and_faults(series):
    close(
        series.lsq.fit("y ~ lag(g)").theta,
        ols("y ~ g", series.assign(g=series["g"].shift())).params,
    )
    for formula, options, words in [
        ("y ~ lag(log(x))", {}, "undefined in"),
        ("y ~ lag(x, -1)", {}, "at least 0"),
        ("y ~ fourier(7, 4)", {}, "at least 2K"),
        ("y ~ lag(x)", {"time": "us"}, "ISO 8601"),
        ("y ~ lag(x)", {"time": "packed"}, "%Y%m"),
    ]:
        months = pd.date_range("2001-01-01", periods=150, freq="MS")
        with pytest.raises(lsq.LsqError, match=words):
            series.assign(
                us=months.strftime("%m/%d/%Y"), packed=months.year * 100 + months.month
            ).lsq.fit(formula, **options)


def test_the_future_never_trains_the_past(series):
    fit = (
        series.assign(t=range(150))
        .sample(frac=1, random_state=0)
        .lsq.fit("y ~ lag(y)", cv=4, time="t")
    )
    splits = [(train[1:], test) for train, test in TimeSeriesSplit(4).split(series)]
    plain = folds_equal_refits(
        series.assign(before=series["y"].shift()), "y ~ before", splits, splits
    )
    close(fit.cv.table, plain.cv.table)


def test_ar_picks_its_memory_by_forward_validation(weather):
    data = weather.assign(
        **{f"v{k}": weather["temp"].shift(k) for k in range(1, 7)}, w=weather.index >= 6
    )
    errors = {
        m: data.lsq.fit(
            "temp ~ 0 + " + " + ".join(f"v{k + 1}" for k in range(m)),
            cv=lsq.forward(5),
            weights="w",
        ).cv.rms
        for m in range(1, 7)
    }
    fit = weather.lsq.ar("temp", range(1, 7))
    assert fit.rank == min(errors, key=errors.get)
    close(fit.theta, weather.lsq.ar("temp", fit.rank).theta)


def test_textbook_temperature_and_petroleum(reference):
    fit = reference("lax_temperature.csv").lsq.ar("temp", memory=8, time="time")
    table = fit.baselines(lags=[1, 24])
    close(table["mse"], [1.026094569, 1.346164199, 3.006388889])
    assert table["nobs"].tolist() == [736, 743, 720]
    close(table["common_mse"].iloc[0], (fit.resid[24:] ** 2).mean())
    close(
        reference("petroleum.csv").lsq.trend("consumption", time="year").theta,
        [56637.50084, 1032.570359],
    )


@pytest.mark.parametrize(("level", "undo"), [("y", lambda v: v), ("log(y)", np.exp)])
def test_forecast_of_a_differenced_response(series, level, undo):
    train, future = series[:140], series.loc[140:, ["x"]]
    fit = train.lsq.fit(f"diff({level}) ~ lag(diff({level})) + lag(y, 2) + x + lag(x)")
    path, values = series["y"].tolist()[:140], []
    scale = np.log if "log" in level else float
    for t in range(140, 146):
        terms = [1, scale(path[-1]) - scale(path[-2]), path[-2], series["x"][t], series["x"][t - 1]]
        values.append(scale(path[-1]) + fit.theta @ terms)
        path.append(undo(values[-1]))
    ahead = fit.forecast(6, future)
    close(ahead["prediction"], values)
    assert list(ahead.index) == list(range(140, 146))
    with pytest.raises(lsq.DataError, match="future values of 'x'"):
        fit.forecast(3)
    with pytest.raises(lsq.DataError, match="a row for each step"):
        fit.forecast(11, future)


@pytest.mark.parametrize("degree", [1, 3])
def test_trend_is_in_elapsed_time(degree):
    data = lsq.datasets.load("co2")
    data = data.drop(data.index[5:12])[::-1]
    elapsed = data["year"] - data["year"].min()
    fit, expected = (
        data.lsq.trend("co2", degree, time="year"),
        np.polynomial.Polynomial.fit(elapsed, data["co2"], degree),
    )
    close(fit.theta, expected.convert().coef)
    close(fit.resid, data["co2"] - expected(elapsed), 1e-8)
    close(fit.forecast(4), fit.predict({"year": range(2002, 2006)}, interval="prediction"))
    close(fit.forecast(4)["prediction"], expected(elapsed.max() + np.arange(1, 5)))


def test_capm_keeps_each_assets_rows():
    data = lsq.datasets.load("returns")
    data.loc[:99, "steady"], data.loc[200, "market"], data["none"] = np.nan, np.nan, np.nan
    for rate, text in (("rf", "rf"), (0.2, "0.2")):
        table = data.lsq.capm(["steady", "volatile", "none"], market="market", risk_free=rate)
        for asset in ("steady", "volatile"):
            fit = ols(f"I({asset} - {text}) ~ I(market - {text})", data)
            expected = [*fit.params, *fit.bse, fit.model.endog.mean(), fit.rsquared, fit.nobs]
            close(
                table.loc[
                    asset,
                    ["alpha", "beta", "alpha_se", "beta_se", "excess_return", "rsquared", "nobs"],
                ],
                expected,
            )
        assert table.loc["none"].dropna().to_dict() == {"nobs": 0}


def test_textbook_capm(reference):
    table = reference("capm.csv").lsq.capm(["utilities", "energy"], market="market", risk_free="rf")
    close(
        table[["excess_return", "alpha", "beta"]],
        [[0.5953601954, 0.2462892563, 0.5408727304], [0.7443345543, 0.203279149, 0.8383456817]],
        3e-9,
    )


def test_forward_folds_leave_room_for_long_lags():
    random, t = np.random.default_rng(0), np.arange(144)
    data = pd.DataFrame({"y": np.tile(random.normal(size=12), 12) * 5 + random.normal(size=144)})
    assert len(data.lsq.ar("y", range(1, 14)).theta) >= 12
    table = data.assign(t=t).lsq.fit("y ~ lag(y, 24)", cv=5, time="t").cv.table
    assert table["n_train"].tolist() == [10, 32, 54, 76, 98]  # from half a share of 120 rows
    assert table["n_unscored"].sum() == 0


def trading_days(count):
    days = pd.bdate_range("2021-01-04", periods=count + 3).delete([11, 34, 57])
    y = np.arange(count) + np.random.default_rng(0).normal(size=count)
    return pd.DataFrame({"day": days, "y": y})


def test_a_trend_over_trading_days_refuses_to_skip_rows():
    data = trading_days(120)
    fit = data[:80].lsq.fit("y ~ trend()", time="day")
    close(fit.predict(data[80:]), fit.theta.iloc[0] + fit.theta.iloc[1] * np.arange(81, 121))
    with pytest.raises(lsq.DataError, match="cannot be placed in time"):
        fit.predict(data[100:])


def test_series_that_start_on_different_trading_days_share_a_season():
    data = trading_days(120).assign(t=np.arange(1, 121))
    panel = pd.concat([data.assign(name="a"), data[13:].assign(name="b")], ignore_index=True)
    fit = panel.lsq.fit("y ~ fourier(21, 1)", time="day", panel="name")
    angle = 2 * np.pi * panel["t"] / 21
    close(fit.theta, ols("y ~ s + c", panel.assign(s=np.sin(angle), c=np.cos(angle))).params)


def test_forecast_of_a_ratio_that_is_lagged_whole(frame):
    fit = frame.lsq.fit("I(y / z) ~ lags(y / z, 2)")
    plain = frame.assign(ratio=frame["y"] / frame["z"]).lsq.fit("ratio ~ lags(ratio, 2)")
    close(fit.forecast(5), plain.forecast(5), 1e-7)


def test_forecast_refuses_a_future_that_overlaps_the_past(frame):
    fit = frame[:300].lsq.fit("y ~ lag(y) + x")
    with pytest.raises(lsq.DataError, match="own last row"):
        fit.forecast(5, frame)


def test_a_short_series_does_not_stop_the_forecasts_of_the_others(frame):
    frame["name"] = ["a"] * 399 + ["b"]
    fit = frame.lsq.fit("y ~ lags(y, 2)", panel="name")
    with pytest.warns(lsq.LsqWarning, match="'b' are NaN"):
        forecasts = fit.forecast(3)
    assert forecasts.loc["b"].isna().all(axis=None)
    close(forecasts.loc["a"], frame[:399].lsq.fit("y ~ lags(y, 2)").forecast(3), 1e-7)


@pytest.mark.parametrize("irregular", [False, True])
@pytest.mark.parametrize("rows", [[0, 79], slice(80, None, 5), slice(None, None, 2), [0, 1, 40]])
def test_a_trend_places_a_filtered_frame_or_refuses_it(rows, irregular):
    data = trading_days(120)
    if irregular:
        data["day"] = np.random.default_rng(0).uniform(1, 2, 120).cumsum()
    fit = data[:80].lsq.fit("y ~ trend()", time="day")
    close(fit.predict(data), fit.theta.iloc[0] + fit.theta.iloc[1] * np.arange(1, 121))
    if isinstance(rows, list) and not irregular:  # the fit knows its own trading days
        close(fit.predict(data.iloc[rows]), fit.fittedvalues[rows])
        return
    with pytest.raises(lsq.DataError, match="cannot be placed in time"):
        fit.predict(data.iloc[rows])


def test_a_forecast_refuses_future_rows_that_skip_trading_days():
    data = trading_days(120)
    fit = data[:80].lsq.fit("y ~ lag(y) + trend()", time="day")
    close(fit.forecast(5, data[80:]), fit.forecast(5))
    for future in (data[100:], data[80::5]):
        with pytest.raises(lsq.DataError, match="skip trading days"):
            fit.forecast(5, future)


def test_one_long_lag_leaves_forward_folds_their_test_rows(weather):
    table = weather.lsq.fit("temp ~ lag(temp) + lag(temp, 250)", time="time", cv=5).cv.table
    share = (len(weather) - 250) // 6
    assert table["n_test"].min() >= share
    assert table["n_train"].min() >= share // 2


def test_a_market_holiday_longer_than_any_so_far_is_no_skip():
    data = trading_days(120).drop([90, 91, 92]).reset_index(drop=True)
    fit = data[:80].lsq.fit("y ~ trend()", time="day")
    line = fit.theta.iloc[0] + fit.theta.iloc[1] * np.arange(1, 118)
    close(fit.predict(data), line)
    close(fit.forecast(37, data[80:])["prediction"], line[80:])


@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize("panel", [None, "name"])
@pytest.mark.parametrize("right", ["trend()", "trend() + x", "fourier(7, 1) + x + kind"])
def test_later_rows_numbered_from_zero_do_not_pass_for_the_past(
    frame, right, panel, saved, tmp_path
):
    data = frame[["y", "x"]].assign(name=["a", "b"] * 200, kind=list("ppqr") * 100)
    past, later = data[:200], data[200:].reset_index(drop=True)
    fit = past.lsq.fit(f"y ~ {right}", panel=panel)
    expected = fit.fittedvalues
    if saved:
        fit.save(tmp_path / "model.json")
        fit = lsq.load(tmp_path / "model.json")
    for rows in (later, later.drop(columns="y"), later.assign(y=np.nan), later.assign(y="?")):
        with pytest.raises(lsq.DataError, match="index starts again.*forecast"):
            fit.predict(rows)
    close(fit.predict(data)[:200], expected)
    assert fit.predict(data[:0]).empty
    if "x" in right:
        with pytest.raises(lsq.DataError, match="time="):
            fit.predict(past.drop(columns="y"))
        close(fit.predict(past.assign(x=past["x"] + 1)), expected + fit.theta["x"])
    if panel:
        close(fit.predict(past[1::2]), expected[1::2])
    elif right == "trend()":
        line = fit.theta.iloc[0] + fit.theta.iloc[1] * np.arange(201, 401)
        close(fit.predict(data[200:].assign(y="?")), line)
