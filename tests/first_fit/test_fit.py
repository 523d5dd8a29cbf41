import dataclasses
import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from references import HOUSE, agrees, close, matrices, ols, same_fit

import lsqformula as lsq

PIECES = [
    "x",
    "z",
    "log(z)",
    "C(k)",
    "g",
    "h",
    "x:g",
    "g:h",
    "x:z",
    "poly(z, 2)",
    "hinge(x, 0.3)",
    "C(many)",
    "bs(x, df=5)",
]


def test_textbook_house_model(reference):
    fit = reference("house_sales.csv").lsq.fit(HOUSE, cv="fold")
    theta = [
        115.6168237,
        175.4131406,
        -42.74776797,
        -17.87835524,
        -19.04472565,
        -100.9105031,
        -108.7911222,
        -24.76524735,
    ]
    close(fit.theta, theta)
    close(
        [fit.rms, fit.relative_error, fit.rsquared, fit.sigma],
        [68.34428699, 0.2679544387, 0.6327823002, 68.70024923],
    )
    close(fit.cv.rms, 68.99269243)
    published = """
    0.261713 0.299463 68.251094 69.109558 115.600942 177.528473 -47.049984 -14.642813
    -13.901869 -111.999593 -122.586011 -36.507374
    0.262923 0.288638 66.884488 74.388279 121.591999 165.484085 -30.353843 -17.742118
    -20.209549 -95.217506 -103.672643 -7.939687
    0.273452 0.246214 69.486494 63.725480 117.826270 181.178593 -49.777480 -19.296263
    -18.676968 -106.503392 -112.760848 -32.373844
    0.272444 0.252834 68.587826 67.725586 103.996658 174.540880 -41.958853 -18.805151
    -17.130135 -85.676735 -92.090595 -6.986945
    0.268043 0.269122 68.129783 69.592061 119.399870 178.567692 -44.820786 -19.499420
    -25.976140 -103.947202 -111.561656 -36.889956"""
    columns = ["train_relative", "test_relative", "train_rms", "test_rms", *fit.theta.index]
    expected = np.array(published.split(), float).reshape(5, 12)
    np.testing.assert_allclose(fit.cv.table[columns], expected, 0, 5.1e-7)


@pytest.mark.parametrize(
    "formula",
    [
        HOUSE,
        "log(price) ~ area * C(zipgroup) + baths",
        "price ~ 0 + area + beds",
        "price ~ 0 + C(zip) + area",
    ],
)
def test_houses_agree_with_statsmodels(houses, formula):
    agrees(houses.lsq.fit(formula), ols(formula, houses))


@pytest.mark.parametrize(
    ("name", "formula"),
    [
        ("stackloss", "STACKLOSS ~ AIRFLOW + WATERTEMP + ACIDCONC"),
        ("grunfeld", "invest ~ value + capital + firm"),
        ("macrodata", "infl ~ unemp + tbilrate + C(quarter)"),
        ("fair", "affairs ~ age * children + C(religious)"),
    ],
)
def test_other_real_data_agrees_with_statsmodels(name, formula):
    data = getattr(sm.datasets, name).load_pandas().data
    agrees(data.lsq.fit(formula), ols(formula, data))


@pytest.mark.parametrize("seed", range(30))
def test_random_formulas_agree_with_statsmodels(frame, seed):
    random = np.random.default_rng(seed)
    while True:
        terms = random.choice(PIECES, random.integers(1, 5), replace=False)
        formula = "y ~ " + "0 + " * (seed % 5 == 0) + " + ".join(terms)
        X = matrices(formula, frame)[1]
        if np.linalg.matrix_rank(X) == X.shape[1] > 1:
            break
    weights = "w" if seed % 2 else None
    fit, result = frame.lsq.fit(formula, weights=weights), ols(formula, frame, weights)
    agrees(fit, result)
    new = frame.iloc[:40]
    expected = result.get_prediction(
        X.iloc[:40], weights=new["w"] if weights else None
    ).summary_frame(0.1)
    close(
        fit.predict(new, interval="confidence", alpha=0.1),
        expected[["mean", "mean_ci_lower", "mean_ci_upper"]],
    )
    close(
        fit.predict(new, interval="prediction", alpha=0.1),
        expected[["mean", "obs_ci_lower", "obs_ci_upper"]],
    )


def test_weighted_errors_follow_the_conventions(frame):
    fit = frame.lsq.fit("y ~ x", weights="w")
    w, r = frame["w"], ols("y ~ x", frame, "w").resid
    close(fit.mse, (w * r**2).sum() / w.sum())
    close(fit.relative_error, np.sqrt((w * r**2).sum() / (w * frame["y"] ** 2).sum()))
    same_fit(frame.lsq.fit("y ~ x", weights=w.to_numpy()), fit)
    same_fit(frame.lsq.fit("y ~ x", weights=w[::-1]), fit)
    with pytest.raises(lsq.DataError, match="'w'.*weights="):
        fit.predict(frame[["x"]], interval="prediction")
    close(
        fit.predict(frame[["x"]], interval="prediction", weights=2),
        fit.predict(frame.assign(w=2), interval="prediction"),
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"weights": "w", "cv": 4},
        {"cov_type": "HAC", "maxlags": 9},
        {"cluster": ["firm", "firm2"]},
    ],
)
def test_blocks_and_threads_do_not_change_the_fit(frame, options, request, monkeypatch):
    formula = "y ~ scale(x) + poly(z, 3) + C(many) + g:w + I(k - k.median()):h"
    frame.loc[::17, "x"], frame["firm2"] = np.nan, frame.index // 4
    whole = frame.lsq.fit(formula, **options)
    request.getfixturevalue("small_blocks")
    threaded = frame.lsq.fit(formula, **options)
    same_fit(threaded, whole)
    close(threaded.resid, whole.resid)
    monkeypatch.setenv("LSQFORMULA_THREADS", "1")
    assert frame.lsq.fit(formula, **options).theta.equals(threaded.theta)


def test_a_late_missing_value_in_a_large_frame_is_left_out():
    random = np.random.default_rng(0)
    data = pd.DataFrame(random.normal(size=(120_000, 3)), columns=list("xzy"))
    data["g"] = random.integers(0, 3, len(data))
    data.loc[77_777, ["x", "g"]] = np.nan, 9
    fit = data.lsq.fit("y ~ x + z + C(g)")
    agrees(fit, ols("y ~ x + z + C(g)", data.dropna()))
    assert "1 left out (1 missing x)" in str(fit.summary())


def test_the_matrix_is_never_built(monkeypatch):
    monkeypatch.setenv("LSQFORMULA_THREADS", "2")  # each holds a block of its own
    random = np.random.default_rng(0)
    data = pd.DataFrame({"x": random.normal(size=1_000_000), "y": random.normal(size=1_000_000)})
    tracemalloc.start()
    data.lsq.fit("y ~ hinge(x, knots)", context={"knots": np.linspace(-2, 2, 60)})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 60 * 8 * len(data) / 4


def test_fit_and_frame_are_independent(houses):
    original, knot = houses.copy(), [1.5]
    fit = houses.lsq.fit("price ~ hinge(area, knot) + beds", cv=3)
    pd.testing.assert_frame_equal(houses, original)
    houses.loc[:, "area"] = 0.0
    houses.iloc[0, 0] = -1.0
    knot[0] = 9
    theta, resid = fit.theta, fit.resid
    theta.iloc[0] = resid.iloc[0] = 0
    expected = ols("price ~ hinge(area, 1.5) + beds", original)
    close(fit.theta, expected.params)
    close(fit.resid, expected.resid)
    close(fit.predict(original), expected.fittedvalues)
    with pytest.raises(dataclasses.FrozenInstanceError):
        fit.theta = None


def test_pickles_with_its_rows(frame):
    fit = frame.lsq.fit("y ~ x + bs(z, df=4) + C(g.str.upper())", cv=3, cluster="firm")
    again = pickle.loads(pickle.dumps(fit))
    same_fit(again, fit)
    close(again.resid, fit.resid)
    close(again.cv.predictions, fit.cv.predictions)


def test_aliased_columns_are_named_and_the_rest_agree(frame):
    frame["total"] = frame["x"] + 2 * frame["z"]
    with pytest.warns(lsq.LsqWarning, match="'total' depends on 'x', 'z'"):
        fit = frame.lsq.fit("y ~ x + z + total + g")
    assert (fit.aliased, fit.rank) == (["total"], 5)
    close(fit.table().drop("total"), frame.lsq.fit("y ~ x + z + g").table())
    assert fit.table().loc["total"].isna().all()
    close(fit.predict(frame), fit.fittedvalues)
    broken = frame.assign(total=frame["total"].where(frame.index != 3, 0))
    with pytest.raises(lsq.DataError, match="1 of the new rows.*'total'"):
        fit.predict(broken)
    assert np.flatnonzero(fit.predict(broken, unseen="nan").isna()).tolist() == [3]


def test_a_number_constant_within_a_category_is_the_aliased_one(frame):
    frame["size"] = frame["g"].map({"a": 1.1, "b": 7.3, "c": 2.9})
    frame["region"] = frame["many"] // 5
    with pytest.warns(lsq.LsqWarning, match="'size' depends on 'Intercept', 'g'"):
        assert frame.lsq.fit("y ~ size + g").aliased == ["size"]
    with pytest.warns(lsq.LsqWarning):
        fit = frame.lsq.fit("y ~ C(region) + C(many) + x")
    assert fit.aliased == [f"C(region)[T.{i}]" for i in range(1, 5)]
    close(fit.theta.dropna(), ols("y ~ C(many) + x", frame).params)


@pytest.mark.parametrize(
    ("formula", "options", "error", "words"),
    [
        ("price ~ aera", {}, lsq.DataError, "No column 'aera'. Did you mean 'area'"),
        ("price ~ log(aera)", {}, lsq.DataError, "Did you mean 'area'"),
        ("price ~ . - aera", {}, lsq.DataError, "Did you mean 'area'"),
        ("price ~ hing(area, 1)", {}, lsq.FormulaError, "Did you mean 'hinge'"),
        ("price ~ area + * beds", {}, lsq.FormulaError, "position 16"),
        ("price ~ (area + beds", {}, lsq.FormulaError, "position 9"),
        ("price ~ area +", {}, lsq.FormulaError, "position 14"),
        ("price ~ area beds", {}, lsq.FormulaError, "operator of formulas is missing"),
        ("price area", {}, lsq.FormulaError, "'~'"),
        ("price ~ 0", {}, lsq.FormulaError, "nothing to fit"),
        ("price ~ price + area", {}, lsq.FormulaError, "also a term"),
        ("word ~ area", {}, lsq.DataError, "'word' holds text"),
        ("price ~ empty", {}, lsq.DataError, "No usable rows.*'empty'"),
        ("price ~ area", {"weights": "wieght"}, lsq.DataError, "No column 'wieght'"),
        ("price ~ area", {"cov_type": "HC4"}, lsq.OptionError, "HC4"),
        ("price ~ area", {"maxlags": 3}, lsq.OptionError, "HAC"),
        ("price ~ area", {"covtype": "HC1"}, TypeError, "covtype"),
    ],
)
def test_clear_errors(houses, formula, options, error, words):
    with pytest.raises(error, match=words):
        houses.assign(word="a", empty=np.nan).lsq.fit(formula, **options)


def test_an_empty_frame_is_refused(houses):
    with pytest.raises(lsq.DataError, match="No usable rows"):
        houses.iloc[:0].lsq.fit(HOUSE)


def test_predictions_have_statsmodels_standard_errors(houses):
    fit, expected = houses.lsq.fit(HOUSE), ols(HOUSE, houses).get_prediction().summary_frame()
    close(fit.predict(houses, std_err=True), expected[["mean", "mean_se"]])
    both = fit.predict(houses, std_err=True, interval="prediction")
    close(both, expected[["mean", "mean_se", "obs_ci_lower", "obs_ci_upper"]])
    assert list(both) == ["prediction", "std_err", "lower", "upper"]


def test_the_aliasing_warning_claims_no_more_than_is_so(frame):
    coarse = frame.assign(t=(1e4 + frame["x"]).astype("float32"), twice=2 * frame["z"])
    with pytest.warns(lsq.LsqWarning, match="fitted values are unaffected"):
        coarse.lsq.fit("y ~ t + z + twice")
    with pytest.warns(lsq.LsqWarning, match="only within the rounding of float32"):
        coarse.assign(square=coarse["t"] ** 2).lsq.fit("y ~ t + square")


@pytest.mark.parametrize(
    ("t", "degree"), [(1.7e9 + np.arange(0, 86_400, 864), 3), (np.arange(1990.0, 2021), 6)]
)
def test_powers_lost_to_rounding_are_not_called_harmless(t, degree):
    rows = pd.DataFrame({"t": t, "y": np.sin(9 * (t - t[0]) / np.ptp(t))})
    with pytest.warns(lsq.LsqWarning, match="depends on .* rounding of their large values") as seen:
        fit = rows.lsq.fit("y ~ " + " + ".join(f"I(t^{k + 1})" for k in range(degree)))
    assert fit.rms > 1.01 * rows.lsq.fit(f"y ~ poly(t, {degree})").rms
    assert "zero in every row" not in str(seen[0].message)
