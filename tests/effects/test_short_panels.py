"""The summary names the bias that short panels cause, with its size and a remedy that works."""

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter
from scipy.special import expit

IN_TIME = {"time": "t", "panel": "g"}


def summary(fit):
    return " ".join(str(fit.summary()).split())


def panel(units, times, seed=0):
    random = np.random.default_rng(seed)
    g, t = np.indices((units, times)).reshape(2, -1)
    effects, x = random.normal(size=(units, 1)), random.normal(size=(units, times + 30))
    y = lfilter([1], [1, -0.5], effects + x + random.normal(size=x.shape))
    d = pd.DataFrame({"g": g, "t": t, "x": x[:, 30:].ravel(), "y": y[:, 30:].ravel()})
    d["chance"] = expit(effects[g, 0] + d["x"])
    return d.assign(yes=random.binomial(1, d["chance"]))


@pytest.mark.parametrize("effects", ["| g", "+ C(g)"])
def test_a_lagged_response_is_as_biased_as_the_summary_says(effects):
    fit = panel(300, 11).lsq.fit(f"y ~ lag(y) {effects}", **IN_TIME)
    assert "about 10 times each, the coefficient of a lagged response is too low" in summary(fit)
    assert "by up to about 0.2 " in summary(fit)
    assert 0.1 < 0.5 - fit.theta["lag(y)"] < 0.2


def test_the_advised_instrument_gives_intervals_that_hold():
    formula = "diff(y) ~ diff(x) | lag(diff(y)) ~ lag(y, 2)"
    covered = []
    for seed in range(40):
        fit = panel(300, 7, seed).lsq.fit(formula, cluster="g", **IN_TIME)
        lower, upper = fit.conf_int().loc["lag(diff(y))"]
        covered.append(lower < 0.5 < upper)
    assert np.mean(covered) > 0.85
    assert "Nickell" not in summary(fit)


def test_a_logit_is_as_biased_as_the_summary_says_and_its_remedies_are_not():
    d = panel(3_000, 6)
    fit = d.lsq.fit("yes ~ x | g", family="binomial")
    assert "6 outcomes for each level of g, the other coefficients are roughly 20%" in summary(fit)
    assert fit.theta["x"] == pytest.approx(1.2, abs=0.1)
    true_slope = (d["chance"] * (1 - d["chance"])).mean()
    assert fit.slopes("x")["estimate"].item() == pytest.approx(true_slope, rel=0.05)
    d["mean_x"] = d.groupby("g")["x"].transform("mean")
    mixed = d.lsq.fit("yes ~ x + mean_x + (1 | g)", family="binomial")
    assert mixed.theta["x"] == pytest.approx(1, abs=0.06)
    assert "incidental" not in summary(mixed)


def test_fits_without_such_a_bias_say_nothing():
    short, long = panel(100, 6), panel(10, 200)
    fits = [
        short.lsq.fit("y ~ lag(x) | g", **IN_TIME),
        short.lsq.fit("y ~ lag(y) | t", **IN_TIME),
        short.lsq.fit("yes ~ x | g", family="poisson"),
        long.lsq.fit("y ~ lag(y) | g", **IN_TIME),
        long.lsq.fit("yes ~ x | g", family="binomial"),
    ]
    assert not any(word in summary(fit) for fit in fits for word in ("Nickell", "incidental"))
