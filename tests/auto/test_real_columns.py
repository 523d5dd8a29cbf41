"""`auto` on ids, long tails, yes or no, dates and badly read columns, where the truth is known."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import lsqformula as lsq


def noise(rows, names, seed=0):
    values = np.random.default_rng(seed).normal(size=(rows, len(names)))
    return pd.DataFrame(values, columns=list(names))


def error(fit, rows):
    return np.sqrt(np.mean((rows["y"] - fit.predict(rows)) ** 2))


@pytest.mark.parametrize("name", [int, "s{}".format])
def test_ids_with_three_rows_each_are_groups(name):
    def stores(seed):
        store = np.arange(1200).repeat(3)
        d = noise(len(store), "xy", seed).assign(store=list(map(name, store)))
        return d.assign(y=d["y"] + 2 * d["x"] + 5 * noise(1200, "u", 9)["u"].to_numpy()[store])

    assert error(stores(0).lsq.auto("y"), stores(1)) < 1.3


def test_costs_get_the_log_link_and_intervals_that_follow_them():
    def costs(rows, seed):
        d = noise(rows, "abe", seed)
        mean = np.exp(0.8 * d["a"] + 0.6 * d["b"])
        y = np.random.default_rng(seed + 1).gamma(4, mean / 4)
        return pd.DataFrame({"budget": np.exp(1.5 * d["a"]), "b": d["b"], "y": y}), mean

    fit, (new, mean) = costs(3000, 0)[0].lsq.auto("y"), costs(10_000, 5)
    found = fit.predict(new, interval="prediction")
    assert "family='gamma'" in str(fit.summary()) and "asinh(budget" in fit.formula
    assert np.log(found["prediction"] / mean).abs().mean() < 0.05
    covered = new["y"].between(found["lower"], found["upper"])
    assert covered.groupby(pd.qcut(mean, 5, labels=False)).mean().between(0.92, 0.985).all()


def test_least_squares_never_predicts_below_zero_if_the_response_never_was(tmp_path):
    d = noise(600, "aby").eval("y = a + b + 0.3 * y + 1").assign(y=lambda d: d["y"].clip(0))
    fit = d.lsq.auto("y ~ poly(a, 1) + b", family="gaussian")
    fit.save(tmp_path / "fit.json")
    found = lsq.load(tmp_path / "fit.json").predict(d)
    assert_allclose(found, d.lsq.fit(fit.formula).predict(d).clip(0), atol=1e-8)
    assert found.min() == 0 and fit.rms == pytest.approx(error(fit, d))
    assert_allclose(fit.explain(d).sum(axis=1), found, atol=1e-8)


@pytest.mark.parametrize("values", [(0, 1), ("no", "yes"), (1, 2)])
def test_two_values_get_probabilities(values):
    d = noise(2000, "abc")
    chance = 1 / (1 + np.exp(1 - d["a"] - 1.5 * d["a"] * d["b"]))
    d["y"] = np.where(np.random.default_rng(1).random(len(d)) < chance, values[1], values[0])
    fit = d.lsq.auto("y")
    assert "ss(a, b)" in fit.formula and (fit.predict(d) - chance).abs().mean() < 0.04


def test_a_date_column_is_tested_on_later_dates_and_its_trend_goes_on():
    d = noise(1000, "y").assign(date=pd.date_range("2018", periods=1000)).eval("y = y + index / 20")
    fit = d[:700].sample(frac=1, random_state=0).lsq.auto("y", cv=2)
    assert fit.cv.predictions.sort_index().notna().tolist() == [False] * 350 + [True] * 350
    assert error(fit, d[700:]) < 1.2


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x: x.astype(str).mask(x.index == 3, "#DIV/0!"), "numbers as text.*#DIV/0!"),
        (lambda x: x.map("{:.2f} kg".format), "with a unit"),
        (lambda x: pd.date_range("2024", periods=len(x)).strftime("%d/%m/%Y"), "dates as text"),
        (lambda x: np.resize(["yes", "no", "Yes"], len(x)), "only by case"),
    ],
)
def test_a_badly_read_column_is_refused(spoil, message):
    d = noise(200, "xy")
    with pytest.raises(lsq.DataError, match=message):
        d.assign(x=spoil(d["x"])).lsq.auto("y")


def test_a_copy_of_the_response_is_named():
    d = noise(300, "aby")
    with pytest.warns(lsq.LsqWarning, match="'twice' alone gives the response away"):
        d.assign(twice=2 * d["y"] + d["a"] / 1000).lsq.auto("y")


def test_a_few_missing_rows_that_all_say_no_are_no_separation():
    d = noise(500, "aby").assign(y=lambda d: (d["y"] + d["a"] > 0.5).astype(int))
    d.loc[d.index[d["y"] == 0][:3], "a"] = np.nan
    found = d.lsq.auto("y").predict(d)
    assert found[d["a"].isna()].between(0.01, 0.5).all()


def test_monotone_holds_for_the_whole_prediction():
    d = noise(800, "aby").eval("y = a + sin(3 * a) + a * b + y / 3")
    grid = pd.DataFrame({"a": np.linspace(-4, 4, 200), "b": -2.0})
    assert d.lsq.auto("y").predict(grid).diff().min() < 0
    found = d.lsq.auto("y", monotone={"a": "increasing"}).predict(grid)
    assert found.diff().min() > -1e-9 and np.ptp(found) > 2
    with pytest.raises(lsq.OptionError, match="Another term in 'a'"):
        d.lsq.auto("y ~ a + a:b", monotone={"a": "increasing"})


def test_explain_by_column_shares_an_interaction():
    d = noise(100, "aby")
    fit = d.lsq.fit("y ~ a * b + I(a**2)")
    parts, found = fit.explain(d), fit.explain(d, by="column")
    assert list(found) == ["Intercept", "a", "b"]
    assert_allclose(found["b"], parts["b"] + parts["a:b"] / 2)
    assert_allclose(found.sum(axis=1), fit.predict(d))


def test_a_series_of_two_values_keeps_its_lags():
    on = np.cumsum(np.random.default_rng(0).random(200) < 0.1) % 2
    fit = pd.DataFrame({"t": np.arange(200), "y": on}).lsq.auto("y", time="t")
    assert "lag(y, 1)" in fit.formula and abs(fit.forecast(1).iloc[0, 0] - on[-1]) < 0.3


def test_infinite_values_are_named():
    d = noise(200, "xy").eval("y = y / 9 + x")
    d.loc[0, "x"] = np.inf
    with pytest.warns(lsq.LsqWarning, match="'x' has infinite values"):
        fit = d.lsq.auto("y")
    assert fit.predict(d)[0] == pytest.approx(fit.predict(d)[d["x"][1:].idxmax()])


def test_without_folds_intervals_still_cover_later_dates():
    """Twenty rows share each date's weather, so leaving one out barely tests a curve in dates."""
    day = np.arange(160).repeat(20)
    weather = np.convolve(noise(164, "u", 1)["u"], np.ones(5), "valid")
    d = noise(len(day), "xy").assign(date=pd.Timestamp("2024") + pd.to_timedelta(day, "D"))
    d["y"] += d["x"] + weather[day]
    fit, later = d[day < 120].lsq.auto("y"), d[day >= 120]
    found = fit.predict(later, interval="prediction")
    assert later["y"].between(found["lower"], found["upper"]).mean() > 0.85
    assert (found["upper"] - found["lower"]).mean() > 1.5 * 2 * 1.96 * fit.rms


def test_a_measurement_gets_no_levels_for_a_slight_saving():
    random = np.random.default_rng(0)
    area = random.integers(1_000, 1_400, 4_000)
    by_value = random.normal(0, 0.25, 1_400)[area]
    d = pd.DataFrame({"area": area, "y": area / 100 + by_value + random.normal(size=4_000)})
    assert d.lsq.auto("y").formula == "y ~ ss(area)"
    assert "shrink(area)" in d.assign(y=d["y"] + 2 * by_value).lsq.auto("y").formula


def test_the_extra_spread_of_counts_does_not_pass_for_bends():
    d = noise(1_000, "ab").assign(g=["u", "v"] * 500)
    mean = np.exp(1.5 + 0.7 * d["a"] + 0.5 * (d["g"] == "u"))
    random = np.random.default_rng(0)
    fit = d.assign(y=random.poisson(random.gamma(1, mean))).lsq.auto("y", family="poisson")
    assert fit.edf.sum() < 8 and np.log(fit.predict(d) / mean).abs().mean() < 0.1
