"""Robust variances that are only rounding, and serial errors against statsmodels."""

import numpy as np
import pandas as pd
import pytest
from references import close, ols
from scipy.signal import lfilter

import lsqformula as lsq


@pytest.mark.parametrize("offset", [0, 1e6])
@pytest.mark.parametrize(
    "formula, options, lost",
    [
        ("y ~ h", {"cluster": "h", "cov_type": "CR1"}, ["Intercept", "h[T.south]"]),
        (
            "y ~ 0 + g",
            {"cluster": "g", "cov_type": "CR1", "weights": "w"},
            ["g[a]", "g[b]", "g[c]"],
        ),
        ("y ~ 0 + first + other + other:x", {"cov_type": "HC1"}, ["first"]),
        ("I(2 * k) ~ k", {"cov_type": "HC0"}, ["Intercept", "k"]),
    ],
)
def test_a_variance_that_is_only_rounding_is_nan(frame, formula, options, lost, offset):
    data = frame.assign(first=frame.index == 0, other=frame.index > 0, y=frame["y"] + offset)
    with pytest.warns(lsq.LsqWarning, match="zero but for rounding"):
        fit = data.lsq.fit(formula, **options)
    assert list(fit.theta.index[fit.pvalues.isna()]) == lost


def test_a_small_variance_that_is_real_is_kept(frame):
    data = frame.assign(y=np.where(frame["h"] == "north", 1e-6, 1) * frame["x"])
    close(data.lsq.fit("y ~ 0 + h", cov_type="HC1").bse, ols("y ~ 0 + h", data, cov_type="HC1").bse)


@pytest.mark.parametrize("absorbed", [500, 5])
def test_driscoll_kraay(frame, absorbed, monkeypatch):
    monkeypatch.setattr("lsqformula.formula.design.ABSORBED_LEVELS", absorbed)
    formula, times = "y ~ x + C(many)", frame["firm"].to_numpy()
    fit = frame.lsq.fit(formula, cov_type="DK", time="firm", maxlags=3)
    settings = {"time": times, "maxlags": 3, "use_correction": "cluster"}
    close(fit.bse, ols(formula, frame, cov_type="hac-groupsum", cov_kwds=settings).bse)


@pytest.mark.parametrize("absorbed", [500, 5])
@pytest.mark.parametrize("lags", [0, 3, 150])
def test_newey_west_pairs_rows_across_blocks(frame, absorbed, lags, monkeypatch, small_blocks):
    monkeypatch.setattr("lsqformula.formula.design.ABSORBED_LEVELS", absorbed)
    formula = "y ~ x + C(many)"
    fit = frame.lsq.fit(formula, cov_type="HAC", maxlags=lags)
    close(fit.bse, ols(formula, frame, cov_type="HAC", cov_kwds={"maxlags": lags}).bse)


@pytest.mark.parametrize("options", [{"cov_type": "HC1"}, {"cluster": "firm"}], ids=str)
def test_a_fit_without_coefficients(frame, options):
    fit = frame.lsq.fit("y ~ 0 + offset(x)", **options)
    assert fit.table().empty and "Standard errors" in str(fit.summary())


@pytest.mark.parametrize(("lags", "critical"), [(37, 2.26), (197, 3.48), (397, 4.77)])
def test_serial_errors_take_fixed_b_critical_values(frame, lags, critical):
    """Kiefer and Vogelsang's 97.5% points of t, for b = 0.1, 0.5 and 1."""
    fit = frame.lsq.fit("y ~ x", cov_type="HAC", maxlags=lags)
    close((fit.conf_int()["upper"] - fit.theta) / fit.bse, [critical] * 2, 0.015)
    close(fit.test(f"x = {fit.conf_int().loc['x', 'lower']:.17f}").pvalue, 0.05)


def test_too_few_lags_are_made_up_for():
    """The mean of an AR(1) series with ρ = 0.6 has 4 times the variance of independent rows'."""
    y = lfilter([1.0], [1.0, -0.6], np.random.default_rng(0).normal(size=20_000))
    true_half_width = 1.96 * np.sqrt(4 * y.var() / len(y))
    rows = pd.DataFrame({"y": y, "t": range(len(y))})
    for options in ({"cov_type": "HAC"}, {"cov_type": "DK", "time": "t"}):
        fit = rows.lsq.fit("y ~ 1", maxlags=2, **options)
        assert 1.96 * fit.bse.item() < 0.75 * true_half_width
        close((fit.conf_int()["upper"] - fit.theta).item() / true_half_width, 1, 0.03)
