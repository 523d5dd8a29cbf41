"""`s` and `ss`: their fits, their ends and their levels, against mgcv and known truths."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from reference.smooths import cases, gams
from references import close

import lsqformula as lsq

CURVES = json.loads((Path(cases.__file__).parent / "r.json").read_text())["curves"]
GAMS = json.loads((Path(gams.__file__).parent / "gams.json").read_text())


@pytest.mark.parametrize("name", cases.CURVES)
def test_curves_are_as_near_the_truth_as_mgcv_and_their_bands_cover(name):
    squares, variances, covered = [], [], []
    for seed in range(cases.SEEDS):
        rows = cases.curve(name, seed)
        band = rows.lsq.fit(f"y ~ {cases.CURVES[name][0]}").predict(interval="confidence")
        squares.append(((band["prediction"] - rows["truth"]) ** 2).mean())
        variances.append((((band["upper"] - band["lower"]) / 3.93) ** 2).mean())
        covered.append(rows["truth"].between(band["lower"], band["upper"]).mean())
    assert np.sqrt(np.mean(squares)) < 1.1 * CURVES[name]["distance"]
    assert np.sqrt(np.mean(variances)) == pytest.approx(CURVES[name]["se"], rel=0.2)
    assert 0.9 < np.mean(covered) < 0.995


def gam(family, seed):
    options = {} if family == "gaussian" else {"family": family, "cov_type": "nonrobust"}
    return gams.rows(family, seed).lsq.fit(gams.FORMULA, **options)


@pytest.mark.parametrize("seed", gams.SEEDS)
@pytest.mark.parametrize("family", gams.FAMILIES)
def test_a_fit_equals_mgcv_on_the_same_splines_and_is_near_it_on_its_own(family, seed):
    fit = gam(family, seed)
    same, own = (GAMS[f"{family}_{seed}"][splines] for splines in ("ours", "own"))
    tests = fit.test("s(x)"), fit.test("s(z)")
    close([fit.theta["d"], fit.bse["d"]], [same["theta"], same["bse"]], 1e-4)
    close(fit.fittedvalues[:20], same["fitted"], 1e-4)
    close(fit.edf[2:], same["edf"], 2e-4)
    close([test.df_num for test in tests], same["df"], 2e-4)
    # mgcv finds its p-values to an absolute error of 2e-5.
    assert_allclose([test.pvalue for test in tests], same["p"], rtol=0, atol=2e-5)

    scale = {} if family == "gaussian" else {"scale": "link"}
    found = fit.predict(gams.NEW, std_err=True, **scale)
    assert_allclose((found["prediction"] - own["link"]) / own["se"], 0, atol=0.2)
    close(found["std_err"], own["se"], 0.2)
    close(fit.edf[2:], own["edf"], 0.1)


@pytest.mark.parametrize("seed", gams.SEEDS)
def test_overdispersed_counts_are_near_the_quasipoisson_of_mgcv(seed):
    """Its REML takes the dispersion from the deviance, and its standard errors are not robust."""
    fit = gams.rows("quasipoisson", seed).lsq.fit(gams.FORMULA, family="poisson")
    same = GAMS[f"quasipoisson_{seed}"]["ours"]
    assert fit.theta["d"] == pytest.approx(same["theta"], abs=0.01 * same["bse"])
    assert_allclose(fit.fittedvalues[:20], same["fitted"], 0.025)
    assert_allclose(fit.edf[2:], same["edf"], atol=0.25)
    assert_allclose([fit.test(term).pvalue for term in ("s(x)", "s(z)")], same["p"], atol=0.015)


@pytest.mark.parametrize("seed", range(12))
def test_adding_a_straight_line_to_the_response_adds_it_to_the_curve(seed):
    """Whatever the spread of x, and also far past its range."""
    random = np.random.default_rng(seed)
    x = np.exp(random.normal(size=150) * [0.1, 1, 3][seed % 3]) * 10.0 ** random.integers(-3, 4)
    rows = pd.DataFrame({"x": x, "g": random.choice(list("ab"), 150), "z": random.normal(size=150)})
    rows["y"] = np.sin(rows["x"].rank() / 25) + random.normal(0, 0.3, 150)
    term = ["s(x)", "s(x, k=4)", "g + s(x, by=g)", "s(x, z, k=16)"][seed % 4]
    new = rows[:4].assign(x=[-x.max(), x.min(), np.median(x), 3 * x.max()])
    slope = 50 / x.std()
    plain, tilted = (
        rows.assign(y=rows["y"] + b * x).lsq.fit(f"y ~ {term}").predict(new) for b in (0, slope)
    )
    assert_allclose(tilted - slope * new["x"], plain, rtol=1e-3, atol=1e-3)


def test_a_curve_goes_on_along_its_tangent_in_a_band_that_widens():
    rows = cases.curve("arch", 0)
    fit = rows.lsq.fit("y ~ s(x)")
    for end, outward in (rows["x"].min(), -1), (rows["x"].max(), 1):
        steps = np.array([-1e-6, 0, 0.5, 1, 100])
        found = fit.predict({"x": end + outward * steps}, std_err=True)
        slopes = np.diff(found["prediction"]) / np.diff(steps)
        close(slopes, np.full(4, slopes[0]), 1e-4)
        assert (np.diff(found["std_err"]) > 0).all()


def test_the_cautious_curve_is_flat_past_its_range_and_a_cycle_repeats():
    rows = cases.curve("cycle", 0)
    low, high = rows["x"].min(), rows["x"].max()
    ends = rows.lsq.fit("y ~ ss(x)").predict({"x": [low, -1e9, high, 7.0]}).to_numpy()
    assert (ends[0], ends[2]) == (ends[1], ends[3])
    cycle = rows.lsq.fit("y ~ s(x, period=1)").predict({"x": [0.3, 5.3, -0.7, 0, 1 - 1e-12]})
    assert_allclose(cycle, cycle[[0, 0, 0, 3, 3]])


def test_cautious_curves_of_noise_shrink_to_nothing():
    fits = (cases.curve("arch", seed).lsq.fit("y ~ ss(x) + ss(z)") for seed in range(20))
    spent = np.array([fit.edf["ss(z)"] for fit in fits])
    assert (spent < 0.01).mean() >= 0.8


def test_a_curve_that_is_shrunk_away_keeps_the_uncertainty_of_a_line():
    frame = pd.DataFrame(np.random.default_rng(3).normal(size=(300, 2)), columns=["x", "y"])
    fit = frame.lsq.fit("y ~ ss(x)")
    assert fit.edf["ss(x)"] < 0.01
    line = frame.lsq.fit("y ~ x").bse["x"]
    assert fit.slopes("x")["std_err"].item() == pytest.approx(line, rel=0.15)


@pytest.mark.parametrize("smooth", ["s", "ss"])
def test_outliers_leave_the_rest_of_a_curve_alone(smooth):
    rows = cases.curve("arch", 0)
    wild = rows.assign(x=rows["x"].mask(rows.index < 2, 1e9))
    fits = (data.lsq.fit(f"y ~ {smooth}(x)") for data in (rows, wild))
    errors = [(fit.fittedvalues - rows["truth"])[2:].std() for fit in fits]
    assert errors[1] < 1.3 * errors[0]


def test_units_do_not_matter(frame):
    formula = "y ~ s(x) + s(x, z) + s(z, by=g) + shrink(many) + k"
    moved = frame.assign(x=frame["x"] * 1e-3 + 1e4, y=frame["y"] * 1e6 + 1e12)
    before, after = (d.lsq.fit(formula).resid for d in (frame, moved))
    assert_allclose(after / 1e6, before, atol=1e-3)


def test_each_level_has_knots_on_its_own_range(tmp_path):
    rows = cases.curve("levels", 0)
    start, width = rows["g"].map({"a": 0, "b": 50, "c": -3}), np.where(rows["g"] == "c", 0.01, 7)
    moved = rows.assign(x=start + width * rows["x"])
    fit = moved.lsq.fit("y ~ g + s(x, by=g)")
    close(fit.fittedvalues, rows.lsq.fit("y ~ g + s(x, by=g)").fittedvalues, 1e-5)
    fit.save(tmp_path / "fit.json")
    close(lsq.load(tmp_path / "fit.json").predict(moved), fit.fittedvalues)


def test_a_level_with_one_value_has_a_flat_curve():
    rows = cases.curve("levels", 0)
    rows.loc[rows["g"] == "a", "x"] = 0.5
    found = rows.lsq.fit("y ~ g + s(x, by=g)").predict({"x": [0.0, 9.0], "g": ["a", "a"]})
    close(found, [rows.loc[rows["g"] == "a", "y"].mean()] * 2)


def test_curves_by_a_computed_category_have_means(frame):
    computed = frame.lsq.fit("y ~ s(x, by=cut(z, 3))").means("z")
    stored = frame.assign(z=pd.cut(frame["z"], 3).cat.codes).lsq.fit("y ~ s(x, by=C(z))").means("z")
    close(computed, stored, 1e-6)


@pytest.mark.parametrize("right", ["s(x, k=2)", "x + s(x, k=2)", "s(x, k=2) + s(w, k=2)"])
def test_a_straight_line_is_counted_once(frame, right):
    frame = frame.assign(w=1 - 2 * frame["x"])
    fit, line = frame.lsq.fit(f"y ~ {right}"), frame.lsq.fit("y ~ x")
    close(fit.predict(interval="prediction"), line.predict(interval="prediction"), 1e-8)
    assert fit.df_resid == pytest.approx(line.df_resid)


def test_lines_that_fit_every_row_are_refused(frame):
    with pytest.raises(lsq.DataError, match=r"fit every row.*ss\(\)"):
        frame[:3].lsq.fit("y ~ s(x) + s(z)")


def test_a_smooth_of_a_lag_forecasts():
    y, noise = [0.0], np.random.default_rng(0).normal(0, 0.2, 600)
    for shock in noise:
        y.append(2 * np.cos(y[-1]) + shock)
    fit = pd.DataFrame({"y": y, "t": range(601)}).lsq.fit("y ~ s(lag(y))", time="t", cv=3)
    assert fit.cv.rms < 0.22
    assert fit.forecast(2)["prediction"].iloc[0] == pytest.approx(2 * np.cos(y[-1]), abs=0.1)
