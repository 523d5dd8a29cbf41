"""Means and predictions that rest on a weakly instrumented coefficient."""

import numpy as np
import pandas as pd
import pytest
from references import close
from scipy import stats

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
