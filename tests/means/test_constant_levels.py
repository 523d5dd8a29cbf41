"""Averages over the rows count the absorbed levels that are all zeros or all ones."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit, logit

import lsqformula as lsq


def panel(family, units=300, seed=0):
    random = np.random.default_rng(seed)
    g = np.arange(units).repeat(4)
    d = pd.DataFrame({"g": g, "x": random.normal(size=len(g)), "half": g % 2})
    d["d"] = random.integers(0, 2, len(g))
    eta = random.normal(-1, 1.5, units)[g] + 0.5 * d["x"] + 0.3 * d["d"]
    d["mu"] = np.exp(eta) if family == "poisson" else expit(eta)
    d["y"] = random.poisson(d["mu"]) if family == "poisson" else random.binomial(1, d["mu"])
    return d


@pytest.mark.parametrize("lazy", [False, True])
def test_a_poisson_slope_is_the_coefficient_times_the_mean_of_all_rows(lazy):
    d = panel("poisson")
    fit = lsq.fit("y ~ x + d | g", dd.from_pandas(d, 3) if lazy else d, family="poisson")
    assert fit.nobs < 0.8 * len(d)
    assert_allclose(fit.slopes("x")["estimate"], fit.theta["x"] * d["y"].mean(), rtol=1e-6)


def test_slopes_by_group_and_with_sampling_weights():
    d = panel("poisson").assign(w=lambda d: 1.0 + d["g"] % 3)
    fit = d.lsq.fit("y ~ x | g + half", family="poisson", sampling_weights="w", cluster="g")
    means = d.eval("wy = w * y").groupby("half")[["wy", "w"]].sum().eval("wy / w")
    slopes = fit.slopes("x", by="half")
    assert_allclose(slopes["estimate"], fit.theta["x"] * means, rtol=1e-6)
    assert (slopes["std_err"] > 0).all()
    assert len(fit.slopes("x", by="g")) == fit.nobs / 4


def test_standardised_probabilities_keep_each_dropped_row_at_its_outcome():
    d = panel("binomial")
    fit = d.lsq.fit("y ~ x + d | g", family="binomial")
    fitted = fit.predict()
    expected = [
        expit(logit(fitted) + fit.theta["d"] * (value - d["d"])).fillna(d["y"]).mean()
        for value in (0, 1)
    ]
    assert fitted.isna().mean() > 0.3
    assert_allclose(fit.means("d", average="rows")["estimate"], expected, rtol=1e-8)
    difference = fit.pairs("d", average="rows")["estimate"]
    assert_allclose(difference, expected[0] - expected[1], rtol=1e-6)


def test_the_interval_of_a_poisson_slope_covers_the_truth():
    covered = []
    for seed in range(60):
        d = panel("poisson", seed=seed)
        slope = d.lsq.fit("y ~ x + d | g", family="poisson").slopes("x").iloc[0]
        covered.append(slope["lower"] < 0.5 * d["mu"].mean() < slope["upper"])
    assert np.mean(covered) > 0.85


def test_the_note_on_the_grid_says_where_the_effects_are_held():
    fit = panel("binomial").lsq.fit("y ~ x + d | g", family="binomial")
    note = " ".join(str(fit.means("d")).split())
    assert "effects of g at their mean over the rows of levels whose response varies" in note
