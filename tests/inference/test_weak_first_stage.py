"""Means and predictions that rest on a weakly instrumented coefficient."""

import numpy as np
import pandas as pd
import pytest
from references import close
from scipy import stats

import lsqformula as lsq

ENDS = ["lower", "upper"]


def simulated(strength):
    random = np.random.default_rng(0)
    data = pd.DataFrame(random.normal(size=(600, 4)), columns=["x", "z", "u", "v"])
    data = data.eval(f"d = {strength} * z + x + u + v / 2").eval("y = 10 + d / 2 + x + u")
    return data.assign(g=random.integers(0, 30, 600), h=random.choice(["a", "b"], 600))


@pytest.mark.parametrize("options", [{}, {"cluster": "g"}], ids=str)
def test_the_interval_of_a_mean_builds_on_anderson_rubin(options):
    fit = simulated(0.2).lsq.fit("y ~ x | d ~ z", **options)
    means = fit.means("d", at={"d": [-1e6, 2], "x": 1})
    assert means["p"].isna().all() and "first stage is weak" in repr(means)
    # Far out, a mean is all but a multiple of the coefficient.
    close(means[ENDS].iloc[0] / -1e6, fit.conf_int().loc["d"].iloc[::-1], 1e-4)

    row, covariance = np.array([1, 1, 2]), fit.cov_params().to_numpy()
    slope = row @ covariance[2] / covariance[2, 2]
    rest = np.sqrt(row @ covariance @ row - slope**2 * covariance[2, 2])
    df = means["df"].iloc[1] if options else fit.df_resid
    reach = np.hypot(
        stats.t.ppf(0.975, df) * rest, slope * (fit.conf_int().loc["d"] - fit.theta["d"])
    )
    close(means[ENDS].iloc[1], row @ fit.theta + [-1, 1] * reach, 1e-8)


def test_irrelevant_instruments_bound_only_the_mean_at_the_centre():
    data = simulated(0)
    means = data.lsq.fit("y ~ 1 | d ~ z").means("d", at={"d": [data["d"].mean(), 3]})
    assert np.isfinite(means[ENDS].iloc[0]).all()
    assert means[ENDS].iloc[1].tolist() == [-np.inf, np.inf]


def test_a_pair_that_moves_more_than_the_weak_column_has_no_test():
    fit = simulated(0.2).lsq.fit("y ~ x + h | d ~ z")
    pairs = fit.pairs(["d", "h"], at={"d": [0, 1]})
    assert np.isnan(pairs.loc["0 a - 1 b", "p"]) and "only multiples of d" in pairs.attrs["note"]
    close(pairs.loc["0 a - 1 a", "p"], fit.pvalues["d"])
    close(fit.pairs("h")["p"].item(), fit.pvalues["h[T.b]"])


def test_a_confidence_interval_of_a_prediction_is_that_of_the_mean():
    fit = simulated(0.2).lsq.fit("y ~ x | d ~ z", cluster="g")
    rows = {"x": [1, 1], "d": [-3, 2]}
    means = fit.means("d", at={"d": [-3, 2], "x": 1})
    close(fit.predict(rows, interval="confidence")[ENDS], means[ENDS])
    new_rows = fit.predict(rows, interval="prediction")
    close(new_rows[ENDS].mean(axis=1), new_rows["prediction"])


def nearly_irrelevant(seed):
    """Five instruments that hardly move d, whose error is much like y's. Every effect on y is 0."""
    data = pd.DataFrame(
        np.random.default_rng(seed).normal(size=(200, 9)), columns=list("abcefxyvw")
    )
    return data.assign(
        d=0.05 * data["a"] + data["x"] + 0.9 * data["y"] + 0.44 * data["v"], m=data["b"] + data["w"]
    )


def test_a_control_is_not_found_significant_through_a_weak_column():
    fits = [nearly_irrelevant(seed).lsq.fit("y ~ x | d ~ a + b + c + e + f") for seed in range(12)]
    assert sum(abs(fit.tvalues["x"]) > 2 for fit in fits) >= 8
    assert sum(fit.pvalues["x"] < 0.05 for fit in fits) <= 1


@pytest.mark.parametrize("options", [{}, {"cluster": "g"}], ids=str)
def test_a_control_has_one_test_however_it_is_asked_for(options, tmp_path):
    fit = simulated(0.2).lsq.fit("y ~ x + h | d ~ z", **options)
    columns = ["p", *ENDS]
    row = fit.table().loc["x", columns]
    assert row["p"] > 2 * stats.norm.sf(abs(fit.tvalues["x"]))
    for table in fit.test("x = 0").table, fit.estimate("x"), fit.slopes("x"):
        close(table[columns].iloc[0], row, 1e-6)
    for end in row[ENDS]:  # p is interpolated, so it has about three digits
        close(fit.test(f"x = {end}").pvalue, 0.05, 5e-3)
    fit.save(tmp_path / "fit.json")
    close(lsq.load(tmp_path / "fit.json").table().loc["x", columns], row)
    with pytest.warns(UserWarning, match="one at a time"):
        assert np.isnan(fit.test(["x", "h"]).pvalue)


def test_pairs_of_a_control_take_bonferroni_in_place_of_tukey():
    fit = simulated(0.2).assign(k=np.arange(600) % 3).lsq.fit("y ~ x + C(k) | d ~ z")
    first = fit.pairs("k").iloc[0]
    close(first[ENDS], -fit.conf_int(0.05 / 3).loc["C(k)[T.1]"].iloc[::-1], 1e-8)
    close(first["p"], min(3 * fit.pvalues["C(k)[T.1]"], 1))


@pytest.mark.parametrize("options", [{}, {"cov_type": "HC1"}], ids=str)
@pytest.mark.parametrize("first", ["d - x", "m + 0.1 * (d - x)"])
def test_several_weak_columns_have_no_tests(first, options):
    """In the second case each column is strongly instrumented, and only their difference is not."""
    data = nearly_irrelevant(0).eval("m = 3 * b + w").eval(f"d = {first}")
    fit = data.lsq.fit("y ~ 1 | d + m ~ a + b + c", **options)
    assert fit.table()[["p", *ENDS]].isna().all(axis=None) and fit.bse.notna().all()
    assert "conditional F" in str(fit.summary())
    assert fit.predict(data[:2], interval="confidence")[ENDS].isna().all(axis=None)
    assert fit.predict(data[:2], interval="prediction")[ENDS].notna().all(axis=None)


def test_several_strong_columns_keep_t():
    fit = nearly_irrelevant(0).eval("d = d + 2 * a").lsq.fit("y ~ x | d + m ~ a + b + c")
    close(fit.pvalues, 2 * stats.t.sf(fit.tvalues.abs(), fit.df_resid))
