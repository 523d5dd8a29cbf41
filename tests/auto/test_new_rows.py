"""`auto` on rows unlike those that it saw: later dates, and extremes in several columns."""

import duckdb
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import lsqformula as lsq


def dated(by_day, seed, rows_a_day=8):
    """Return earlier and later rows, whose response is 3x plus noise plus their day's level."""
    rng = np.random.default_rng(seed)
    day = np.arange(len(by_day)).repeat(rows_a_day)
    x, noise = rng.normal(size=(2, len(day)))
    dates = pd.Timestamp("2024") + pd.to_timedelta(day, "D")
    d = pd.DataFrame({"date": dates, "x": x, "y": 3 * x + by_day[day] + noise})
    return d[day < 0.75 * len(by_day)], d[day >= 0.75 * len(by_day)]


def level(fit, rows):
    """Return the predictions for x = 0."""
    return fit.predict(rows.assign(x=0.0))


@pytest.mark.parametrize("seed", range(3))
def test_errors_that_a_day_shares_are_neither_a_trend_nor_a_weekday(seed):
    earlier, later = dated(np.random.default_rng(seed + 9).normal(0, 3, 200), seed)
    fit = earlier.lsq.auto("y")
    assert "shrink(date.dt.date)" in fit.formula
    assert np.sqrt(np.mean(level(fit, later) ** 2)) < 0.8  # the truth is 0
    found = fit.predict(later, interval="prediction")
    assert later["y"].between(found["lower"], found["upper"]).mean() > 0.88


def test_part_of_a_season_is_not_carried_on_but_a_steady_trend_is():
    days = np.arange(360)
    earlier, later = dated(-10 * np.cos(2 * np.pi * days / 365), 0)
    seasonal = level(earlier.lsq.auto("y"), later)
    assert_allclose(seasonal, -10 * np.cos(2 * np.pi * 269 / 365), atol=0.5)
    earlier, later = dated(days / 20 + np.random.default_rng(1).normal(size=360), 0)
    assert_allclose(level(earlier.lsq.auto("y"), later), days[270:].repeat(8) / 20, atol=0.5)


def test_intervals_for_later_dates_allow_for_a_level_that_wanders():
    covered = []
    for seed in range(25):
        walk = np.random.default_rng(seed + 99).normal(0, 0.4, 80).cumsum()
        earlier, later = dated(walk, seed, rows_a_day=3)
        found = earlier.lsq.auto("y").predict(later, interval="prediction")
        covered.append(later["y"].between(found["lower"], found["upper"]).mean())
    assert 0.92 < np.mean(covered) < 0.99


@pytest.fixture(scope="module")
def counts():
    """Counts that each of four columns multiplies, where no row is high in more than one."""
    rng = np.random.default_rng(0)
    d = pd.DataFrame(np.eye(4)[rng.integers(0, 4, 800)] * rng.random((800, 1)), columns=[*"abcd"])
    return d.assign(y=rng.poisson(np.exp(4 * d.sum(axis=1))))


def test_a_row_that_is_extreme_in_several_columns_meets_a_ceiling(counts, tmp_path):
    fit = counts.lsq.auto("y", family="poisson")
    plain = counts.lsq.fit(fit.formula, family="poisson", missing="impute")
    new = pd.DataFrame(dict.fromkeys("abcd", (0.1, 1.0)))
    unlimited, found = plain.predict(new), fit.predict(new)
    assert unlimited[1] > 1e6 and 1 <= found[1] / plain.fittedvalues.max() < 1.11
    assert found[0] == pytest.approx(unlimited[0])
    assert_allclose(fit.fittedvalues, plain.fittedvalues)
    assert f"above {found[1]:.0f} is lowered" in str(fit.summary())
    assert_allclose(np.exp(fit.explain(new).sum(axis=1)), found)
    band = fit.predict(new, interval="confidence")
    assert (band["lower"] < found).all() and (found < band["upper"]).all()
    fit.save(tmp_path / "fit.json")
    in_sql = duckdb.sql(f"SELECT {lsq.load(tmp_path / 'fit.json').to_sql()} FROM new").fetchall()
    assert_allclose(np.ravel(in_sql), found, rtol=1e-9)


def test_an_offset_has_no_ceiling(counts):
    fit = counts.assign(years=1.0).lsq.auto("y ~ a + offset(log(years))", family="poisson")
    found = fit.predict({"a": [0.9, 0.9], "years": [1.0, 1000.0]})
    assert found[1] == pytest.approx(1000 * found[0])
