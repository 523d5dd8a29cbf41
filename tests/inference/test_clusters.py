"""CR2 errors and their degrees of freedom, against R and against the textbook formulas."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reference.clusters import panel
from references import close, matrices

import lsqformula as lsq
from lsqformula.fitting.many import group_errors
from lsqformula.formula import design
from lsqformula.solving import cluster_plan

R = json.loads((Path(panel.__file__).parent / "cr2.json").read_text())
PANEL = panel.load()
quiet = pytest.mark.filterwarnings("ignore:The standard errors of")


def df_of(fit, names):
    return [fit.test(f"{name} = 0").df_denom for name in names]


def text_of(fit):
    return " ".join(str(fit.summary()).split())


def textbook(X, y, cluster, w=None):
    """CR2's errors and degrees of freedom from n × n matrices, under errors of equal variance."""
    X, y = np.asarray(X, float), np.asarray(y, float)
    A = X if w is None else X * np.asarray(w)[:, None]
    A = A @ np.linalg.inv(X.T @ A)
    M = np.eye(len(X)) - X @ A.T
    pulls = []
    for g in np.unique(cluster):
        own = np.asarray(cluster) == g
        values, vectors = np.linalg.eigh(M[own] @ M[own].T)
        vectors, values = vectors[:, values > 1e-9], values[values > 1e-9]
        pulls.append(A[own].T @ (vectors / np.sqrt(values)) @ vectors.T @ M[own])
    pulls = np.stack(pulls, axis=1)
    P = pulls @ pulls.mT
    return np.linalg.norm(pulls @ y, axis=1), np.linalg.trace(P) ** 2 / (P**2).sum(axis=(1, 2))


@quiet
@pytest.mark.parametrize(
    "case", R["cases"], ids=lambda case: f"{case['formula']} {case['weights']}"
)
def test_equals_estimatr_and_clubsandwich(case):
    fit = PANEL.lsq.fit(case["formula"], weights=case["weights"], cluster="state")
    names = case["tested"]
    by_t = [name for name in names if name != "d"]  # whose p is Anderson and Rubin's if it is weak
    for package in case.keys() & {"estimatr", "clubSandwich"}:
        close(fit.bse[names], case[package]["se"])
        close(df_of(fit, by_t), case[package]["df"][: len(by_t)])
        close(fit.pvalues[by_t], case[package]["p"][: len(by_t)], 1e-8)
    if "joint" in case:
        joint, contrast = fit.test(names), fit.test(f"{names[0]} = 2 * {names[1]}")
        close([joint.fvalue, joint.df_denom, joint.pvalue], list(case["joint"].values()), 1e-8)
        close([contrast.fvalue, contrast.df_denom], list(case["contrast"].values()))


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.integers(4, 12), st.booleans(), st.sampled_from([1e-6, 1.0, 1e6]))
def test_equals_the_textbook_formulas(seed, count, weighted, unit):
    random = np.random.default_rng(seed)
    g = np.repeat(np.arange(count), random.integers(2, 12, count))
    x, y, w = random.normal(size=(3, len(g)))
    data = pd.DataFrame({"g": g, "x": unit * (x + 30), "t": g % 2, "y": y, "w": unit * np.exp(w)})
    fit = data.lsq.fit("y ~ x + t", cluster="g", weights="w" if weighted else None)
    X = np.column_stack([g * 0 + 1, x + 30, g % 2])
    errors, df = textbook(X, y, g, np.exp(w) if weighted else None)
    close(fit.bse * [1, unit, 1], errors, 1e-7)
    close(df_of(fit, fit.theta.index), df, 1e-7)


@pytest.mark.parametrize("weights", [None, "w"])
def test_many_small_clusters_equal_the_textbook_formulas(frame, weights):
    data = frame.assign(pair=frame.index // 2)
    fit = data.lsq.fit("y ~ x + z", cluster="pair", weights=weights)
    y, X = matrices("y ~ x + z", data)
    errors, df = textbook(X, y, data["pair"], weights and data["w"])
    close([*fit.bse, *df_of(fit, X.columns)], [*errors, *df], 1e-10)


def test_clusters_of_one_row_give_hc2(frame):
    close(
        frame.lsq.fit("y ~ x + g", cluster=frame.index.to_numpy()).bse,
        frame.lsq.fit("y ~ x + g", cov_type="HC2").bse,
    )


@pytest.mark.parametrize("weights", [None, "w"])
def test_a_family_is_adjusted_on_its_working_rows(weights):
    fit = PANEL.lsq.fit("count ~ treated + x", family="poisson", cluster="state", weights=weights)
    mean, X = fit.predict().to_numpy(), matrices("count ~ treated + x", PANEL)[1].to_numpy()
    root = np.sqrt(mean * (PANEL["w"].to_numpy() if weights else 1))
    errors, df = textbook(X * root[:, None], (PANEL["count"] / mean - 1) * root, PANEL["state"])
    close(fit.bse, errors, 1e-6)
    close(df_of(fit, fit.theta.index), df, 1e-6)
    if weights is None:  # clubSandwich takes another square root of the same matrix
        close(fit.bse[1:], R["poisson"]["clubSandwich"]["se"], 0.04)
        close(df[1:], R["poisson"]["clubSandwich"]["df"], 0.002)


def test_random_effects_are_adjusted_on_their_whitened_rows():
    fit = PANEL.lsq.fit("y ~ treated + x + (1 | state)", cluster="state")
    same_state = np.equal.outer(*[PANEL["state"].to_numpy()] * 2)
    whiten = np.linalg.inv(np.linalg.cholesky(np.eye(len(PANEL)) + R["mixed_ratio"] * same_state))
    y, X = matrices("y ~ treated + x", PANEL)
    errors, df = textbook(whiten @ X.to_numpy(), whiten @ y.to_numpy(), PANEL["state"])
    close(fit.bse[X.columns], errors, 1e-5)  # as closely as nlme finds that ratio
    close(df_of(fit, X.columns), df, 1e-5)
    close(errors[1:], R["mixed"]["clubSandwich"]["se"], 0.03)
    close(df[1:], R["mixed"]["clubSandwich"]["df"], 0.002)


def test_cr1_under_a_family_has_the_z_tests_of_fixest():
    options = {"family": "poisson", "cluster": "state", "cov_type": "CR1"}
    fit = PANEL.lsq.fit("count ~ x + law | state + year", **options)
    close(fit.table()[["theta", "std_err", "z", "p"]], R["fepois"], 1e-6)


def test_every_question_uses_its_own_degrees_of_freedom():
    fit = PANEL.lsq.fit("y ~ C(treated) + x", cluster="state", weights="w")
    name, columns = "C(treated)[T.1.0]", ["std_err", "p", "lower", "upper"]
    expected = fit.table().loc[name, columns]
    close(fit.estimate(name).iloc[0][columns], expected)
    close(fit.pairs("treated")["p"], [expected["p"]])
    close(fit.slopes("x")["p"], [fit.pvalues["x"]])
    close(fit.anova(typ=2).iloc[:2, -1], fit.pvalues[1:])
    band = fit.predict({"treated": [1.0], "x": [2.0]}, interval="confidence")
    close(band[["lower", "upper"]], fit.estimate(f"Intercept + {name} + 2 * x")[["lower", "upper"]])
    close(fit.f_pvalue, fit.test([name, "x"]).pvalue)
    assert "Bell and McCaffrey" in text_of(fit) and "approximate" not in text_of(fit)


@pytest.mark.parametrize("formula", ["y ~ law + x + kind", "y ~ law + x | state + year"])
@pytest.mark.parametrize("weights", [None, "w"])
def test_chunks_and_saved_models_give_the_same_tests(formula, weights, tmp_path, small_blocks):
    fit = PANEL.lsq.fit(formula, weights=weights, cluster="state")
    rows = PANEL.sample(frac=1, random_state=0)
    streamed = lsq.fit(formula, lambda: [rows[:90], rows[90:]], weights=weights, cluster="state")
    fit.save(tmp_path / "fit.json")
    for other in streamed, lsq.load(tmp_path / "fit.json"):
        close(other.table(), fit.table())
        for statements in "law = x", "law, x":
            close(other.test(statements).pvalue, fit.test(statements).pvalue)


@pytest.mark.parametrize("weights", [None, "w"])
def test_groups_equal_separate_fits(weights, monkeypatch):
    monkeypatch.setattr(group_errors, "_CELLS", 250)
    data = PANEL.assign(treated=np.where(PANEL["year"], PANEL["treated"], PANEL["state"] == 10))
    with pytest.warns(lsq.LsqWarning, match="single cluster"):
        data.query("year == 0").lsq.fit("y ~ treated + x", cluster="state")
    fits = data.lsq.fit_by("year", "y ~ treated + x", weights=weights, cluster="state")
    assert np.isnan(fits.bse.loc[0, "treated"])
    for year, rows in list(data.groupby("year"))[1:]:
        alone = rows.lsq.fit("y ~ treated + x", weights=weights, cluster="state")
        close(fits.bse.loc[year], alone.bse)
        close(fits.pvalues.loc[year], alone.pvalues, 1e-8)


@pytest.fixture
def one_treated():
    unit, t = np.indices((30, 10)).reshape(2, -1)
    x, y = np.random.default_rng(0).normal(size=(2, 300))
    return pd.DataFrame({"unit": unit, "t": t, "x": x, "y": y, "d": 1.0 * (unit == 0) * (t >= 5)})


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("cluster", ["unit", ["unit", "t"], ["t", "unit"]], ids=str)
@pytest.mark.parametrize("formula", ["y ~ d + x", "y ~ d + x | unit + t"])
def test_one_treated_cluster_has_no_error(one_treated, formula, cluster, exact, monkeypatch):
    if not exact:
        monkeypatch.setattr(cluster_plan, "_CROSSED_PRODUCTS", 0)
        monkeypatch.setattr(cluster_plan, "_CLUSTERS", 5)
        monkeypatch.setattr(cluster_plan, "_LEADING", 5)
    with pytest.warns(lsq.LsqWarning, match="errors of 'd' are NaN: a single cluster"):
        fit = one_treated.lsq.fit(formula, cluster=cluster)
    assert np.isnan([fit.pvalues["d"], fit.test("d + x = 0").pvalue, fit.f_pvalue]).all()
    assert fit.bse["x"] > 0
    assert one_treated.lsq.fit(formula, cluster=cluster, cov_type="CR1").bse["d"] > 0


@pytest.mark.parametrize("absorbed", [500, 5])
def test_levels_within_clusters_have_no_error(one_treated, absorbed, monkeypatch):
    monkeypatch.setattr(design, "ABSORBED_LEVELS", absorbed)
    with pytest.warns(lsq.LsqWarning, match="single cluster"):
        fit = one_treated.lsq.fit("y ~ x + C(unit)", cluster="unit")
    close(fit.table().dropna(), one_treated.lsq.fit("y ~ x | unit", cluster="unit").table())


@quiet
def test_an_average_bears_a_small_share_from_one_cluster(one_treated):
    fit = one_treated.assign(first=one_treated["unit"] == 0).lsq.fit(
        "y ~ x * first", cluster="unit"
    )
    assert np.isnan(fit.bse["x:first"]) and fit.slopes("x")["std_err"].item() > 0
    average = fit.test("x + x:first / 30")
    close([average.pvalue, *average.table["p"]], [fit.slopes("x")["p"].item()] * 2)


@quiet
@pytest.mark.parametrize(
    ("formula", "limits"),
    [
        ("y ~ law + x | state + year", {"_CROSSED_PRODUCTS": 0}),
        ("y ~ treated + x", {"_CLUSTERS": 8, "_LEADING": 8}),
        ("y ~ treated + x + C(day)", {"_CELLS": 1_000, "_WIDEST": 20}),
    ],
)
def test_approximate_cr2_is_named_and_near_the_exact(formula, limits, monkeypatch):
    data = PANEL.assign(day=np.arange(len(PANEL)) % 23)
    exact = data.lsq.fit(formula, cluster="state")
    for name, value in limits.items():
        monkeypatch.setattr(cluster_plan, name, value)
    fit = data.lsq.fit(formula, cluster="state")
    names = formula.split()[2:5:2]
    assert "approximate CR2" in text_of(fit)
    close(fit.bse[names], exact.bse[names], 0.15)
    close(df_of(fit, names), df_of(exact, names), 0.2)
    close(fit.test(names).df_denom, exact.test(names).df_denom, 0.2)


def test_too_many_statements_for_the_clusters():
    fit = PANEL.query("state > 8").lsq.fit("y ~ x + z1 + z2 + d", cluster="state")
    with pytest.warns(lsq.LsqWarning, match="cannot support 4 statements"):
        assert np.isnan(fit.test("x, z1, z2, d").pvalue)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cov_type": "CR2"}, "Give cluster="),
        ({"cov_type": "CR2", "cluster": ["state", "year"]}, "one way of clustering"),
    ],
)
def test_cr2_needs_one_way(options, message):
    with pytest.raises(lsq.OptionError, match=message):
        PANEL.lsq.fit("y ~ x", **options)


@pytest.mark.parametrize(
    ("formula", "options"), [("y ~ x", {}), ("y ~ x", {"loss": "absolute"}), ("y ~ 1 | x ~ z", {})]
)
def test_a_bootstrap_of_clusters_has_the_degrees_of_freedom_of_cr2(formula, options, monkeypatch):
    monkeypatch.setattr("lsqformula.solving.bootstrap.RESAMPLES", 12)
    random = np.random.default_rng(0)
    rows = pd.DataFrame(random.normal(size=(210, 3)), columns=list("zuy")).eval("x = z + u / 9")
    rows["g"] = np.repeat(np.arange(20), np.arange(1, 21))
    fit = rows.lsq.fit(formula, cluster="g", cov_type="bootstrap", **options)
    df = rows.lsq.fit(formula, cluster="g").test("x").df_denom
    close(fit.test("x").df_denom, df)
    assert df < 15 and "Bell and McCaffrey's" in " ".join(str(fit.summary()).split())
