"""Anderson and Rubin's test and interval, against regressions of y − β·d on the instruments."""

import numpy as np
import pandas as pd
import pytest
from references import close

import lsqformula as lsq


def simulated(strength, seed=0, rows=600):
    random = np.random.default_rng(seed)
    data = pd.DataFrame(random.normal(size=(rows, 6)), columns=["x", "z1", "z2", "z3", "u", "v"])
    data = data.eval(f"d = {strength} * (z1 + z2) + x + u + v / 2")
    data = data.eval("y = 10 + d / 2 + x + u * (1 + z1 ** 2 / 2)")
    return data.assign(g=random.integers(0, 30, rows), w=random.uniform(1, 3, rows))


def text_of(fit):
    return " ".join(str(fit.summary()).split())


@pytest.mark.parametrize(
    "options",
    [{}, {"cov_type": "HC3", "weights": "w"}, {"cluster": "g"}, {"cluster": "g", "weights": "w"}],
    ids=str,
)
@pytest.mark.parametrize("effects", ["", "| g"])
@pytest.mark.parametrize("instruments", ["z1", "z1 + z2 + z3"])
def test_a_weak_first_stage_gets_anderson_rubin(instruments, effects, options, tmp_path):
    data = simulated(0.2)
    fit = data.lsq.fit(f"y ~ x {effects} | d ~ {instruments}", **options)

    def refitted(beta):
        reduced = data.lsq.fit(f"I(y - {beta:.17f} * d) ~ x + {instruments} {effects}", **options)
        return reduced.test(instruments.split(" + ")).pvalue

    close(fit.pvalues["d"], refitted(0), 1e-8)
    close(fit.test("2 * d = 1").pvalue, refitted(0.5), 1e-8)
    close(list(map(refitted, fit.conf_int(0.1).loc["d"])), [0.1, 0.1], 1e-7)
    close(fit.test("d").table.iloc[0, -3:], fit.table().loc["d"].iloc[-3:])
    assert "p and interval of d are Anderson and Rubin's" in text_of(fit)
    fit.save(tmp_path / "fit.json")
    close(lsq.load(tmp_path / "fit.json").table(0.2), fit.table(0.2))


def test_a_strong_first_stage_keeps_t():
    fit = simulated(1).lsq.fit("y ~ x | d ~ z1", cluster="g")
    close(fit.conf_int().loc["d"].mean(), fit.theta["d"])
    wald = fit.diagnostics()["first_stage_wald"]
    assert f"effective F is {wald:.4g}" in text_of(fit)
    assert "Anderson" not in text_of(fit)


def test_clusters_can_make_a_first_stage_weak():
    data = simulated(0, rows=3_000).eval("z = sin(g)").eval("d = d + z + 2 * cos(7 * g)")
    assert "Anderson" not in text_of(data.lsq.fit("y ~ x | d ~ z"))
    assert "Anderson" in text_of(data.lsq.fit("y ~ x | d ~ z", cluster="g"))


def test_an_irrelevant_instrument_bounds_nothing():
    fit = simulated(0).lsq.fit("y ~ x | d ~ z3")
    assert fit.conf_int().loc["d"].tolist() == [-np.inf, np.inf]
    with pytest.warns(lsq.LsqWarning, match="only by itself"):
        assert np.isnan(fit.test("d = x").pvalue)


def test_instruments_that_disagree_leave_no_interval():
    fit = simulated(0.2).eval("y = y + z3").lsq.fit("y ~ x | d ~ z1 + z3")
    assert fit.conf_int().loc["d"].isna().all() and "instruments disagree" in text_of(fit)


@pytest.mark.parametrize("strength", [0, 10])
def test_instruments_that_are_the_clusters(strength):
    """Each judge is a cluster, so only the classical F can tell whether the first stage is weak."""
    data = simulated(0).eval(f"d = d + {strength} * sin(g)")
    fit = data.lsq.fit("y ~ x | d ~ C(g)", cluster="g")
    assert fit.bse.notna().all() and np.isnan(fit.pvalues["d"]) == (strength == 0)
    assert ("cannot support a test of the instruments" in text_of(fit)) == (strength == 0)


@pytest.mark.parametrize("options", [{}, {"cluster": "g"}], ids=str)
def test_slopes_and_multiples_get_anderson_rubin(options):
    fit = simulated(0.2).lsq.fit("y ~ x | d ~ z1", **options)
    columns = ["p", "lower", "upper"]
    p, lower, upper = fit.table(0.1).loc["d", columns]
    close(fit.slopes("d", alpha=0.1)[columns].iloc[0], [p, lower, upper], 1e-7)
    close(fit.estimate("-2 * d", alpha=0.1)[columns].iloc[0], [p, -2 * upper, -2 * lower])
    pairs = fit.pairs("d", at={"d": [0, 1, 3]}, alpha=0.1)
    close(pairs[columns], [[p, -gap * upper, -gap * lower] for gap in (1, 3, 2)], 1e-7)
    with pytest.warns(UserWarning, match="only multiples of d"):
        table = fit.estimate(["d / x", "x"])
    assert table[columns].iloc[0].isna().all()
    close(table[columns].iloc[1], fit.table().loc["x", columns])


@pytest.mark.parametrize("function", ["1 / d", "-3 / d", "abs(d)", "d^2", "exp(d)"])
def test_a_function_that_is_no_multiple_has_no_interval(function):
    """The errors of the first three are the same multiple of d's as their estimates are."""
    fit = simulated(0.2).lsq.fit("y ~ x | d ~ z1")
    with pytest.warns(UserWarning, match="only multiples of d"):
        table = fit.estimate([function, "d / 2"])
    columns = ["p", "lower", "upper"]
    assert table[columns].iloc[0].isna().all()
    close(table[columns].iloc[1], fit.table().loc["d", columns] / [1, 2, 2])
