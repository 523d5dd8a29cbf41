"""Mixed models against the stored output of lme4 and lmerTest, from tests/reference/mixed."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import lsqformula as lsq

FOLDER = Path(__file__).parents[1] / "reference" / "mixed"
R = json.loads((FOLDER / "lme4.json").read_text())


def read(name, thinned=False):
    frame = pd.read_csv(FOLDER / f"{name}.csv")
    row = np.arange(len(frame))
    return frame[(row**2 % 11 != 3) & (row % 17 != 0)] if thinned else frame


def check_estimates(fit, expected, tolerance):
    """lme4 lists the terms with most levels first, so the components are compared as sets."""
    assert_allclose(fit.theta, list(expected["theta"].values()), tolerance)
    assert_allclose(fit.fittedvalues[:20], expected["fitted"], tolerance)
    components = fit.variance_components
    corr = components.filter(like="corr_").to_numpy().ravel()
    for found, name in (components["std_dev"], "std_dev"), (corr[~np.isnan(corr)], "corr"):
        assert_allclose(np.sort(found), np.sort(np.ravel(expected[name])), 10 * tolerance)
    assert fit.llf == pytest.approx(expected["llf"], abs=1e-5)


@pytest.mark.parametrize("case", R["linear"], ids=lambda case: case["formula"])
def test_linear_models_equal_lmertest(case, either_way):
    fit = read(case["data"], case["thinned"]).lsq.fit(case["formula"])
    check_estimates(fit, case, 1e-5)
    assert_allclose(fit.bse, case["bse"], 1e-5)
    assert_allclose([fit.test(f"{name} = 0").df_denom for name in fit.theta.index[:2]],
                    np.ravel(case["df"])[:2], 1e-5)  # fmt: skip
    assert_allclose(
        [fit.rsquared_marginal, fit.rsquared_conditional], case["rsquared"], 1e-5, 1e-12
    )
    for typ, expected in enumerate(case["anova"], 1):
        table = fit.anova(typ=typ).drop("Intercept", errors="ignore")
        assert list(table.index) == np.ravel(expected["terms"]).tolist()
        assert_allclose(table["F"], expected["F"], 1e-5)
        # Unbalanced, the df of a joint test depend a little on how its hypothesis is written.
        assert_allclose(table["df_denom"], expected["df"], 1e-2 if case["thinned"] else 1e-5)
        assert_allclose(table["PR(>F)"], expected["p"], 1e-4, 1e-4 * case["thinned"])


def test_predicted_effects_equal_ranef(either_way):
    rows = read("sleepstudy")
    for formula in "(Days | Subject)", "shrink(Subject) + Days:shrink(Subject)":
        effects = rows.lsq.fit(f"Reaction ~ Days + {formula}").effects["Subject"]
        assert list(effects) == ["Intercept", "Days"]
        assert list(effects.index) == sorted(set(rows["Subject"]))
        assert_allclose(effects.T, R["effects"], atol=1e-4)


def test_likelihood_ratio_tests_equal_those_of_lme4(tmp_path):
    terms = "(1 | Subject)", "Days + (1 | Subject)", "Days + (Days || Subject)"
    fits = [read("sleepstudy").lsq.fit(f"Reaction ~ {each}") for each in terms]
    read("sleepstudy").lsq.fit("Reaction ~ Days + (Days | Subject)").save(tmp_path / "fit.json")
    table = lsq.load(tmp_path / "fit.json").anova(*fits)
    expected = R["ratios"]
    assert_allclose(table[["chi2", "df_diff", "Pr(>Chi)"]][1:].T,
                    [expected[name] for name in ("chi2", "df", "p")], 1e-4)  # fmt: skip
    assert_allclose(table["aic"] + 2, expected["aic"])  # R counts σ², as it does for lm


@pytest.mark.parametrize("case", R["generalised"], ids=lambda case: case["formula"])
def test_families_equal_glmer(case, either_way):
    fit = read("cbpp").lsq.fit(case["formula"], family=case["family"], cov_type="nonrobust")
    check_estimates(fit, case, 1e-3)
    # glmer's come from the Hessian of all the parameters, and ours take the variances as known.
    assert_allclose(fit.bse, case["bse"], 0.05)


def test_the_negative_binomial_is_near_glmer_nb(either_way):
    """With the predicted effects taken as known, α would be 0.08 and not 0.13."""
    expected = json.loads((FOLDER / "epil.json").read_text())
    fit = read("epil").lsq.fit(expected["formula"], family="negative_binomial")
    found = fit.overdispersion, fit.variance_components["std_dev"].item()
    assert_allclose(found, [expected["alpha"], expected["std_dev"]], 0.005)
    assert_allclose([fit.llf, fit.aic], [expected["llf"], expected["aic"]], atol=0.005)
    assert_allclose((fit.theta - expected["theta"]) / expected["bse"], 0, atol=0.01)
    assert_allclose(fit.bse, expected["bse"], 0.01)
