"""Wood's tests of a whole smooth. test_curves.py holds them to mgcv's."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from reference.smooths import gams
from references import close
from scipy import integrate, stats

import lsqformula as lsq
from lsqformula.linalg.quadratic_forms import upper_tail

GAMS = json.loads((Path(gams.__file__).parent / "gams.json").read_text())


@pytest.mark.parametrize("seed", gams.SEEDS)
def test_a_cycle_has_nearly_the_p_value_of_mgcv(seed):
    found = gams.cycles(seed).lsq.fit("y ~ s(x, period=1)").test("s(x, period=1)")
    assert found.pvalue == pytest.approx(GAMS[f"cycle_{seed}"]["p"], rel=0.02)


@pytest.mark.parametrize("options", [{}, {"cov_type": "HC1"}, {"weights": "w"}])
def test_a_straight_smooth_gets_the_t_test_of_its_slope(frame, options):
    found = frame.lsq.fit("y ~ x + s(z, k=2)", **options).test("s(z, k = 2) = 0")
    line = frame.lsq.fit("y ~ x + z", **options).test("z")
    assert found.pvalue == pytest.approx(line.pvalue, rel=1e-6, abs=0)
    close([found.fvalue, found.df_num, found.df_denom], [line.fvalue, 1, line.df_denom], 1e-8)


def test_tests_of_five_percent_reject_about_that_often():
    """z confounds d, and neither d nor x has an effect."""
    pvalues, estimates = [], []
    for seed in range(150):
        z, x, u, noise = np.random.default_rng(seed).normal(size=(4, 200))
        rows = pd.DataFrame({"x": x, "z": z, "d": 0.9 * z + 0.436 * u, "y": 0.3 * z + noise})
        fit = rows.lsq.fit("y ~ d + s(z, k=8) + s(x, k=8)")
        pvalues.append([fit.pvalues["d"], fit.test("s(x, k=8)").pvalue])
        estimates.append(fit.theta["d"])
    # Each margin is under three standard errors of 150 draws.
    assert np.mean(np.less(pvalues, 0.05), axis=0) == pytest.approx([0.05, 0.05], abs=0.045)
    assert np.mean(np.less(pvalues, 0.5), axis=0) == pytest.approx([0.5, 0.5], abs=0.12)
    assert np.mean(estimates) == pytest.approx(0, abs=0.04)


@pytest.mark.parametrize("options", [{}, {"loss": "huber"}, {"cov_type": "HC1"}])
def test_a_smooth_beside_its_line_tests_the_bend(frame, options):
    frame = frame.assign(y=frame["y"] + np.sin(2 * frame["z"]))
    fit = frame.lsq.fit("y ~ x + s(x) + z + s(z) + g", **options)
    assert fit.test("s(z)").pvalue < 1e-6 and fit.test("s(x)").pvalue > 0.05


@pytest.mark.parametrize("cov_type", ["CR1", "CR2"])
def test_a_wiggly_curve_cannot_be_tested_on_three_clusters(frame, cov_type):
    frame = frame.assign(y=frame["y"] + 3 * np.sin(3 * frame["x"]))
    fit = frame.lsq.fit("y ~ s(x)", cluster="g", cov_type=cov_type)
    with pytest.warns(lsq.LsqWarning, match=r"cannot support a test of s\(x\)"):
        assert np.isnan(fit.test("s(x)").pvalue)


def test_a_smooth_of_imputed_values_has_no_p_value(frame):
    frame.loc[::7, "z"] = np.nan
    found = frame.lsq.fit("y ~ x + s(z)", missing="impute").test("s(z)")
    assert np.isnan(found.pvalue) and "Imputing" in repr(found)


@pytest.mark.parametrize("family", gams.FAMILIES)
def test_anova_gives_the_tests_of_mgcv(family):
    options = {} if family == "gaussian" else {"family": family, "cov_type": "nonrobust"}
    fit = gams.rows(family, 1).lsq.fit(gams.FORMULA, **options)
    table, expected = fit.anova(), GAMS[f"{family}_1"]["ours"]
    pvalues = table.filter(like="(>").iloc[:, 0]
    close(table.loc[["s(x)", "s(z)"], "df"], expected["df"], 2e-4)
    np.testing.assert_allclose(pvalues[["s(x)", "s(z)"]], expected["p"], rtol=0, atol=2e-5)
    assert pvalues["d"] == pytest.approx(fit.pvalues["d"])


def test_a_saved_fit_has_the_same_tests(frame, tmp_path):
    terms = ["s(x)", "s(x, by=g)", "s(z, period=4)"]
    fit = frame.lsq.fit(f"y ~ {' + '.join(terms)}", cov_type="HC1")
    fit.save(tmp_path / "fit.json")
    loaded = lsq.load(tmp_path / "fit.json")
    assert [repr(loaded.test(term)) for term in terms] == [repr(fit.test(term)) for term in terms]


@pytest.mark.parametrize("text", ["ss(x)", "s(z), k", "s(z), s(w)"])
def test_other_penalised_terms_and_joint_tests_are_refused(frame, text):
    with pytest.raises(lsq.UnavailableError, match="whole of"):
        frame.lsq.fit("y ~ ss(x) + s(z) + s(w) + k").test(text)


@pytest.mark.parametrize("x", [1e-4, 3.0, 400.0])
@pytest.mark.parametrize("df", [2.5, 300, np.inf])
def test_the_tail_of_a_weighted_chi_squared_keeps_its_digits(x, df):
    def tail(x, count):
        return stats.chi2.sf(x, count) if np.isinf(df) else stats.f.sf(x / count, count, df)

    for count in 1, 2, 60:
        close(upper_tail(x, np.ones(count), df), tail(x, count), 1e-8)
    # In polar coordinates, z₁² + z₂²/5 is a χ² on two degrees times a function of the angle.
    area, _ = integrate.quad(
        lambda a: tail(x / (1 - 0.8 * np.sin(a) ** 2), 2), 0, np.pi / 2, epsabs=0
    )
    close(upper_tail(x, np.array([1, 0.2]), df), area * 2 / np.pi, 1e-7)


@pytest.mark.parametrize("term", ["s(x)", "s(x, period=1)"])
def test_a_smooth_of_counts_does_not_depend_on_their_dispersion(term, tmp_path):
    """Ten times the counts have ten times the dispersion, and say no more about the curve."""
    rows = gams.rows("poisson", 0, 200)
    plain, tenfold = (
        lsq.fit(f"I({times} * y) ~ {term}", rows, family="poisson") for times in (1, 10)
    )
    tenfold.save(tmp_path / "fit.json")
    for fit in tenfold, lsq.load(tmp_path / "fit.json"):
        close(fit.edf, plain.edf, 1e-2)
        close(fit.bse[1:], plain.bse[1:], 1e-2)
        close(fit.test(term).fvalue, plain.test(term).fvalue, 1e-2)
    trusting = lsq.fit(f"I(10 * y) ~ {term}", rows, family="poisson", cov_type="nonrobust")
    assert trusting.edf[term] > plain.edf[term] + 2
