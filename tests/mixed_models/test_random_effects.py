"""Random effects in lme4's spelling: their meaning, what they do not depend on, and their tests."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, optimize, special, stats

import lsqformula as lsq
from lsqformula.formula import design


def growth(seed=0, people=40, visits=5):
    """Balanced, so the t test of the people's own slopes is the exact answer."""
    rng, (g, t) = np.random.default_rng(seed), np.indices((people, visits)).reshape(2, -1)
    y = rng.normal(0, 2, people)[g] + rng.normal(size=people)[g] * t + rng.normal(size=len(g))
    return pd.DataFrame({"g": g, "t": t, "y": y})


def schools(seed=0, rows=300):
    """Unbalanced rooms within schools, crossed with raters."""
    rng = np.random.default_rng(seed)
    d = pd.DataFrame(
        {name: rng.integers(0, n, rows) for name, n in {"a": 12, "b": 4, "c": 5}.items()}
    )
    d = d.assign(
        x=rng.normal(1, 1, rows), w=rng.uniform(0.5, 2, rows), f=rng.choice(list("pqr"), rows)
    )
    cell = 4 * d.a + d.b
    y = rng.normal(size=12)[d.a] * (1 + d.x / 2) + rng.normal(size=12)[d.a] * d.x
    y += rng.normal(size=48)[cell] + rng.normal(0, 0.5, 48)[cell] * d.x + rng.normal(size=5)[d.c]
    return d.assign(y=y + d.x + rng.normal(size=rows) / np.sqrt(d.w))


@pytest.mark.parametrize("terms", ["(age | g)", "shrink(g) + age:shrink(g)"])
@pytest.mark.parametrize(("origin", "unit"), [(0, 1), (60, 1), (2000, 1), (1e9, 1), (3e12, 1e9)])
def test_slopes_do_not_depend_on_origin_or_units(terms, origin, unit, either_way):
    rows = growth()
    slopes = np.polyfit(np.arange(5), rows["y"].to_numpy().reshape(40, 5).T, 1)[0]
    fit = rows.assign(age=origin + unit * rows["t"]).lsq.fit(f"y ~ age + {terms}")
    assert fit.bse["age"] * unit == pytest.approx(stats.sem(slopes), rel=1e-5)
    assert fit.pvalues["age"] == pytest.approx(stats.ttest_1samp(slopes, 0).pvalue, rel=1e-4)
    assert_allclose(fit.resid, rows.lsq.fit("y ~ t + (t | g)").resid, atol=1e-5)


def test_a_parabola_in_calendar_years_is_the_same_as_in_visits(either_way):
    rows = growth(visits=8).eval("y = y + sin(g) * t**2 / 5")
    formula = "y ~ t + I(t**2) + (t + I(t**2) | g)"
    near, far = (rows.assign(t=rows["t"] + origin).lsq.fit(formula) for origin in (0, 2000))
    assert_allclose(far.resid, near.resid, atol=1e-5)
    assert far.llf == pytest.approx(near.llf, abs=1e-5)


def test_contrasts_do_not_depend_on_the_baseline(either_way):
    rows = schools()
    errors = [
        sorted(
            rows.assign(f=pd.Categorical(rows["f"], list(order)))
            .lsq.fit("y ~ f + (f | a)")
            .pairs("f")["std_err"]
        )
        for order in ("pqr", "rpq")
    ]
    assert_allclose(*errors, rtol=1e-5)


def test_independent_slopes_on_a_calendar_year_reach_the_better_optimum(either_way):
    """At the other optimum the error is 0.021. These values are lme4's, from a start nearby."""
    rng, (g, t) = np.random.default_rng(0), np.indices((12, 20)).reshape(2, -1)
    y = 2 * rng.normal(size=12)[g] + (0.2 + 0.3 * rng.normal(size=12))[g] * t + rng.normal(size=240)
    fit = pd.DataFrame({"g": g, "year": 2000 + t, "y": y}).lsq.fit("y ~ year + (year || g)")
    assert (fit.bse["year"], fit.sigma) == pytest.approx((0.07953, 1.02172), rel=1e-3)


@pytest.mark.parametrize("seed", range(6))
def test_the_likelihood_is_the_maximum_of_the_dense_one(seed, either_way):
    """The true covariances have random rank, so most of these optima lie on the boundary."""
    rng = np.random.default_rng(seed)
    g, z = rng.integers(0, 8, 48), np.column_stack([np.ones(48), rng.normal(size=(48, 2))])
    effects = rng.normal(size=(8, seed % 3)) @ rng.normal(size=(seed % 3, 3))
    y = (z * effects[g]).sum(axis=1) + rng.normal(size=48)

    def deviance(values):
        factor = np.zeros((3, 3))
        factor[np.tril_indices(3)] = values
        lower = np.linalg.cholesky(np.eye(48) + (z @ factor @ factor.T @ z.T) * (g[:, None] == g))
        white = linalg.solve_triangular(lower, np.column_stack([z[:, :2], y]), lower=True)
        squares = np.linalg.qr(white, "r")[2, 2] ** 2
        return 48 * (1 + np.log(2 * np.pi * squares / 48)) + 2 * np.log(lower.diagonal()).sum()

    best = optimize.minimize(deviance, [1, 0, 1, 0, 0, 1]).fun
    fit = pd.DataFrame({"g": g, "u": z[:, 1], "v": z[:, 2], "y": y}).lsq.fit("y ~ u + (u + v | g)")
    assert -2 * fit.llf == pytest.approx(best, abs=1e-4)


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ x + f + (x | a/b) + (1 | c)", {"weights": "w", "cv": 2}),
        ("y ~ x + f + (x || a) + s(w, k=5)", {"cluster": "a"}),
        ("y ~ x + f + shrink(a) + x:shrink(a) + shrink(interaction(a, b))", {}),
        ("y ~ x + f + (x | a)", {"loss": "huber"}),
        ("y ~ x + f + (0 + x | a)", {"constraints": "x = 1"}),
        ("I(y > 1) ~ x + f + (x | a) + (1 | a:b)", {"family": "binomial"}),
    ],
)
def test_absorbing_the_groups_changes_nothing(formula, options, monkeypatch, tmp_path):
    rows = schools()
    new = rows[:6].assign(a=[0, 1, 99, 99, 2, 3], b=[0, 9, 0, 9, 1, 2])

    def results():
        fit = rows.lsq.fit(formula, **options)
        fit.save(tmp_path / "fit.json")
        loaded = lsq.load(tmp_path / "fit.json")
        assert str(loaded.summary()) == str(fit.summary())
        found = [fit.theta, fit.bse, fit.edf, fit.explain(), fit.pairs("f"), fit.slopes("x")]
        found += [*loaded.effects.values(), loaded.predict(new, std_err=True)]
        return [*found, fit.cv.predictions] if "cv" in options else found

    expected = results()
    monkeypatch.setattr(design, "ABSORBED_LEVELS", 10)
    for found, wanted in zip(results(), expected):
        assert list(found.index) == list(wanted.index)
        assert_allclose(found, wanted, rtol=1e-3, atol=1e-4)


def test_a_new_group_is_predicted_as_from_the_others_own_lines():
    rows = growth(people=10)
    fit = rows.lsq.fit("y ~ t + (t | g)")
    means = rows.groupby("g")["y"].mean().to_frame().lsq.fit("y ~ 1")
    found = fit.predict({"t": [2], "g": [-1]}, interval="prediction", weights=5)
    assert_allclose(found, means.predict({"y": [0]}, interval="prediction"), rtol=1e-5)


def test_thousands_of_groups_with_slopes_or_nests_need_no_columns():
    rows = growth(people=20_000).eval("half = t % 2")
    slopes = np.polyfit(np.arange(5), rows["y"].to_numpy().reshape(-1, 5).T, 1)[0]
    assert rows.lsq.fit("y ~ t + (t | g)").bse["t"] == pytest.approx(stats.sem(slopes), rel=1e-5)
    nested = rows.assign(top=rows["g"] // 4, low=rows["g"] % 4).lsq.fit("y ~ 1 + (1 | top/low)")
    tops = rows["y"].to_numpy().reshape(-1, 20).mean(axis=1)
    assert nested.bse.item() == pytest.approx(stats.sem(tops), rel=0.02)


def test_large_nested_factors_need_no_slash():
    """As columns, the 10,000 outer levels would be past the limit."""
    rows = growth(people=20_000, visits=2).eval("top = g // 2")
    found, spelled = (rows.lsq.fit(f"y ~ t + {t}") for t in ("(1 | top) + (1 | g)", "(1 | top/g)"))
    assert_allclose(found.table(), spelled.table(), rtol=1e-5)


@pytest.mark.parametrize("strays", [0, 1])
def test_nesting_is_found_in_the_rows_and_one_stray_row_undoes_it(strays, monkeypatch):
    rows, formula = schools().eval("room = 4 * a + b"), "y ~ x + (x | a) + (1 | room)"
    rows.loc[rows.index < strays, "a"] = (rows["a"][0] + 1) % 12
    expected = rows.lsq.fit(formula)
    monkeypatch.setattr(design, "ABSORBED_LEVELS", 10)
    assert_allclose(rows.lsq.fit(formula).table(), expected.table(), rtol=1e-3, atol=1e-6)


def test_cr2_beside_random_slopes_is_the_t_test_of_the_groups_own_slopes(either_way):
    rows = growth(people=20)
    slopes = np.polyfit(np.arange(5), rows["y"].to_numpy().reshape(-1, 5).T, 1)[0]
    fit = rows.lsq.fit("y ~ t + (t | g)", cluster="g")
    assert fit.bse["t"] == pytest.approx(stats.sem(slopes), rel=1e-5)
    assert fit.pvalues["t"] == pytest.approx(stats.ttest_1samp(slopes, 0).pvalue, rel=1e-3)


def test_a_stream_equals_the_frame(either_way):
    rows, formula = schools(), "y ~ x + (x | a/b)"
    parts = lsq.fit(formula, lambda: (rows[i : i + 70] for i in range(0, 300, 70)))
    assert_allclose(parts.table(), rows.lsq.fit(formula).table(), rtol=1e-5)


def test_searches_treat_a_bracket_as_one_term(either_way):
    rows = schools()
    formulas = ["y ~ x + (1 | a)", "y ~ x + (x | a)", "y ~ x + w + (x | a)", "y ~ x + (x | a/b)"]
    table = rows.lsq.compare(formulas, cv=2).table
    assert_allclose(table["test_rms"], [rows.lsq.fit(f, cv=2).cv.rms for f in formulas], 1e-6)
    assert "(x | a)" in rows.lsq.select("y ~ w + (x | a)", cv=2).best.formula
    assert rows.lsq.fit("y ~ w + (x | a)", cv=2).importance().index[0] == "(x | a)"


@pytest.mark.parametrize(
    ("written", "terms"),
    [
        ("(1 + x | a)", ["(x | a)"]),
        ("(x - 1 | a)", ["(0 + x | a)"]),
        ("(x || a)", ["(1 | a)", "(0 + x | a)"]),
        ("(1|a/b)", ["(1 | a)", "(1 | a:b)"]),
        ("(log(w) | factor(a))", ["(log(w) | factor(a))"]),
        ("(a > 1 | b > 1)", ["((a > 1) | (b > 1))"]),
        (". - w - f - b - c + (1 | a)", ["x", "(1 | a)"]),
    ],
)
def test_spellings(written, terms):
    assert list(schools().lsq.fit(f"y ~ {written}").edf.index) == ["Intercept", *terms]


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("x * (1 | a)", "cannot be in an interaction"),
        ("(0 | a)", "a term or a 1 before the bar"),
        ("(x | 1)", "groups after it"),
        ("(1 | a | b)", r"written \(1 \| g\)"),
        ("(s(x) | a)", "a term of its own"),
        ("(1 | nobody)", "No column 'nobody'"),
        ("(1 | id)", "'id' has one row to a level"),
        ("shrink(id)", "'id' has one row to a level"),
        ("(x | pair)", "no more rows than effects"),
        ("(x + I(2 * x) | a)", "linearly dependent"),
        ("(1 | a) + (x | a)", "cannot be told from the other random effects"),
        ("f + (1 | f)", "already fit every level of 'f'"),
        ("(f || a)", r"does not split a category. Write \(f \| a\), or \(1 \| a/f\)"),
        ("(C(a):f | c)", "correlated effects for each level"),
    ],
)
def test_refusals_name_the_cause(terms, message):
    rows = schools().assign(id=np.arange(300), pair=np.arange(300) // 2)
    with pytest.raises(lsq.LsqError, match=message):
        rows.lsq.fit(f"y ~ {terms}")


@pytest.mark.parametrize("shape", [10, 30])
def test_the_likelihood_of_a_gamma_model_is_near_that_by_quadrature(shape):
    rng = np.random.default_rng(0)
    y = np.exp(rng.normal(0, 0.6, (100, 1))) * rng.gamma(shape, 1 / shape, (100, 3))
    nodes, weights = np.polynomial.hermite_e.hermegauss(80)

    def minus_llf(values):
        intercept, spread, log_shape = values
        scales = np.exp(intercept + spread * nodes - log_shape)
        by_group = stats.gamma.logpdf(y[..., None], np.exp(log_shape), scale=scales).sum(axis=1)
        return -special.logsumexp(by_group, axis=1, b=weights / weights.sum()).sum()

    best = optimize.minimize(minus_llf, [0, 0.6, np.log(shape)])
    rows = pd.DataFrame({"g": np.arange(100).repeat(3), "y": y.ravel()})
    fit = rows.lsq.fit("y ~ (1 | g)", family="gamma")
    assert fit.llf == pytest.approx(-best.fun, abs=1)


def test_the_summary_says_when_a_variance_is_at_zero():
    rows = growth().assign(y=np.tile([1, -2, 0, 2, -1.0], 40) * np.repeat(np.arange(40), 5))
    fit = rows.lsq.fit("y ~ 1 + (1 | g)")
    assert fit.variance_components["std_dev"].iloc[0] == 0
    assert "at zero" in str(fit.summary())
    assert "at zero" not in str(growth().lsq.fit("y ~ t + (t | g)").summary())
    assert fit.aic == pytest.approx(rows.lsq.fit("y ~ 1").aic + 2)


def test_anova_refuses_fits_that_are_not_nested():
    rows = schools()
    with pytest.raises(lsq.OptionError, match="not a special case"):
        rows.lsq.fit("y ~ x + (1 | a)").anova(rows.lsq.fit("y ~ x + w + (1 | b)"))


def test_clustering_by_the_groups_does_not_inflate_errors(either_way):
    """Balanced, with the treatment between groups, so it equals plain least squares."""
    rows = growth(people=100, visits=2).eval("d = g % 2")
    mixed, plain = (
        rows.lsq.fit(f, cluster="g", cov_type="CR1") for f in ("y ~ d + (1 | g)", "y ~ d")
    )
    assert_allclose(mixed.bse, plain.bse, rtol=1e-6)


def test_five_percent_tests_reject_five_percent_of_true_hypotheses():
    """Twelve people aged 60 to 64 miss a fifth of their visits. Half of them are treated."""
    pvalues = []
    for seed in range(200):
        rows = growth(seed, 12).eval("age = 60 + t").eval("treated = g % 2")
        rows = rows[np.random.default_rng(seed).random(60) < 0.8]
        pvalues.append(rows.lsq.fit("y ~ age + treated + (age | g)").pvalues[1:])
    rejected = (np.array(pvalues) < 0.05).mean(axis=0)
    assert ((rejected > 0.015) & (rejected < 0.1)).all()  # three standard errors


def test_a_treatment_of_whole_groups_is_judged_on_the_groups_under_a_family(tmp_path):
    """With large counts, the groups' log means are nearly normal, and a t test of them is exact."""
    random = np.random.default_rng(0)
    g = np.arange(10).repeat(10)
    y = random.poisson(np.exp(6 + random.normal(0, 0.8, 10)[g]))
    rows = pd.DataFrame({"g": g, "treated": g % 2, "y": y})
    fit = rows.lsq.fit("y ~ treated + (1 | g)", family="poisson")
    means = rows.groupby("g").mean().lsq.fit("log(y) ~ treated")
    assert_allclose(fit.theta["treated"], means.theta["treated"], atol=2e-3)
    # Maximum likelihood divides by the ten groups, where least squares divides by eight.
    assert_allclose(fit.bse["treated"], means.bse["treated"] * np.sqrt(8 / 10), 1e-2)
    fit.save(tmp_path / "model.json")
    for model in fit, lsq.load(tmp_path / "model.json"):
        assert 7 < model.test("treated = 0").df_denom < 10
    assert list(fit.anova().columns) == ["df", "df_denom", "F", "PR(>F)"]
