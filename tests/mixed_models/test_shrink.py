"""`shrink`, alone and beside `s`, against lme4, mgcv and dense algebra."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from reference.smooths import cases
from references import close
from scipy import stats

import lsqformula as lsq
from lsqformula import limits
from lsqformula.formula import design, sampling

R = json.loads((Path(cases.__file__).parent / "r.json").read_text())
LMER = {
    "one": ("y ~ x + shrink(g)", {}),
    "weighted": ("y ~ x + shrink(g)", {"weights": "w"}),
    "crossed": ("y ~ x + shrink(g) + shrink(h) + shrink(many)", {}),
    "slopes": ("y ~ x + shrink(g) + (0 + x | g)", {}),
    "boundary": ("y ~ x + shrink(g) + shrink(idle)", {}),
}
EVERY_KIND = "y ~ s(x) + s(x, z) + s(z, by=g) + shrink(many) + k"


@pytest.mark.parametrize("name", LMER)
def test_shrink_equals_lmer(name, either_way):
    (formula, options), expected = LMER[name], R["lmer"][name]
    fit = cases.groups().lsq.fit(formula, **options)
    assert_allclose(fit.theta[["Intercept", "x"]], expected["theta"], atol=1e-5)
    assert_allclose(fit.bse[["Intercept", "x"]], expected["bse"], rtol=1e-4)
    assert_allclose(fit.theta.filter(regex=r"^shrink\(g"), expected["effects"], atol=1e-5)
    assert_allclose(fit.fittedvalues[:60], expected["fitted"], atol=1e-5)
    assert fit.sigma == pytest.approx(expected["sigma"], rel=1e-6)


@pytest.mark.parametrize("name", LMER)
def test_degrees_of_freedom_equal_those_of_lmertest(name, either_way):
    formula, options = LMER[name]
    fit = cases.groups().lsq.fit(formula, **options)
    df = [fit.test(f"{term} = 0").df_denom for term in ("Intercept", "x")]
    assert_allclose(df, R["lmer"][name]["df"], rtol=1e-3)
    table = fit.table().loc[["Intercept", "x"]]
    assert_allclose(table["upper"], table["theta"] + stats.t.ppf(0.975, df) * table["std_err"])


def treated_groups(seed, groups=6, size=8):
    random, g = np.random.default_rng(seed), np.repeat(np.arange(groups), size)
    y = 3 * random.normal(size=groups)[g] + random.normal(size=len(g))
    return pd.DataFrame({"g": g, "treated": g % 2, "y": y})


@pytest.mark.parametrize("groups", [6, 12])
def test_a_treatment_of_whole_groups_gets_the_t_test_of_their_means(groups, either_way, tmp_path):
    rows = treated_groups(0, groups)
    means = rows.groupby("g").mean().lsq.fit("y ~ treated")
    rows.lsq.fit("y ~ treated + shrink(g)").save(tmp_path / "model.json")
    fit = lsq.load(tmp_path / "model.json")
    assert_allclose(fit.table()[:2], means.table(), rtol=1e-5)
    assert_allclose(fit.estimate("2 * treated"), means.estimate("2 * treated"), rtol=1e-5)
    assert fit.test("Intercept = 0, treated = 0").df_denom == pytest.approx(groups - 2, rel=1e-5)
    assert re.search(rf"treated .* {groups - 2} ", str(fit.summary()))
    # A new group's mean of 8 rows is predicted as a new row is from the groups' means.
    new = {"g": [99], "treated": [1]}
    expected = means.predict(new, interval="prediction")
    assert_allclose(fit.predict(new, interval="prediction", weights=8), expected, rtol=1e-5)

    both = pd.concat([rows.assign(site=1), treated_groups(1, 4).assign(site=2)])
    fits = both.lsq.fit_by("site", "y ~ treated + shrink(g)")
    assert_allclose(fits.pvalues.loc[1], fit.pvalues)


def test_absorbing_the_levels_changes_no_degrees_of_freedom(monkeypatch):
    def results():
        rows = cases.groups()[:300]
        fit = rows.lsq.fit("y ~ x + shrink(g) + shrink(h)")
        new = rows[:4].assign(g=[1, 2, 99, 99], h=[0, 99, 0, 99])
        contrast = fit.test("shrink(g)[1] - shrink(g)[3] + x = 0, shrink(g)[2] = 0")
        found = fit.table(), fit.predict(new, interval="confidence"), fit.pairs("g")[:30]
        return *found, fit.means("g"), contrast.table, contrast.df_denom

    expected = results()
    monkeypatch.setattr(design, "ABSORBED_LEVELS", 10)
    for found, wanted in zip(results(), expected):
        assert_allclose(found, wanted, rtol=1e-5, atol=1e-8)


def test_edf_and_standard_errors_equal_mgcv(either_way):
    rows = cases.groups()
    fit, robust = (rows.lsq.fit("y ~ x + shrink(g)", cov_type=c) for c in ("nonrobust", "HC1"))
    assert fit.edf.sum() == pytest.approx(R["gam"]["edf"], rel=1e-5)
    assert fit.df_resid == pytest.approx(len(rows) - R["gam"]["edf"])
    assert_allclose(fit.bse, R["gam"]["bse"], rtol=1e-4)
    assert_allclose(robust.bse, R["gam"]["robust"], rtol=1e-4)


def test_clustered_errors_are_the_sandwich_plus_the_penalty(frame, either_way):
    frame = frame.assign(y=frame["y"] + np.sin(frame["many"]))
    plain = frame.lsq.fit("y ~ x + shrink(many)")
    fit = frame.lsq.fit("y ~ x + shrink(many)", cluster="firm", cov_type="CR1")
    X = np.column_stack([np.ones(400), frame["x"], pd.get_dummies(frame["many"])])
    weight = (X[:, 2] @ plain.resid) / plain.theta.iloc[2]  # from the normal equations
    penalty = np.diag([0, 0, *[weight] * 25])
    scores = pd.DataFrame(X * plain.resid.to_numpy()[:, None]).groupby(frame["firm"]).sum().values
    meat = 30 / 29 * 399 / plain.df_resid * scores.T @ scores + plain.sigma**2 * penalty
    bread = np.linalg.inv(X.T @ X + penalty)
    assert_allclose(fit.bse, np.sqrt(np.diag(bread @ meat @ bread)), rtol=1e-7)


def test_an_ordinary_term_takes_what_it_spans(frame, either_way):
    both = frame.assign(y=frame["y"] + frame["many"]).lsq.fit(
        "y ~ x + s(x) + C(many) + shrink(many)"
    )
    assert both.aliased == [] and both.edf["shrink(many)"] < 1e-9
    assert both.theta["x"] == pytest.approx(2, abs=0.2) and both.bse["x"] < 0.2


def test_an_absorbed_ordinary_category_changes_nothing(frame, monkeypatch):
    def fitted():
        fit = frame.lsq.fit("y ~ s(z) + x + C(many)", weights="w", cov_type="HC3")
        return fit.predict(interval="confidence"), fit.bse, fit.explain(), fit.edf

    expected = fitted()
    monkeypatch.setattr(design, "ABSORBED_LEVELS", 10)
    for found, value in zip(fitted(), expected):
        assert_allclose(found, value, atol=1e-3)  # REML takes another path to its optimum


def test_an_unseen_level_gets_zero_and_a_wider_interval(either_way):
    fit = cases.groups().lsq.fit("y ~ x + shrink(g) + x:shrink(g)")
    found = fit.predict({"x": [2.0], "g": [-1]}, std_err=True).iloc[0]
    assert found["prediction"] == pytest.approx(fit.theta["Intercept"] + 2 * fit.theta["x"])
    effects = fit.variance_components.loc["g"]
    (level, slope), corr = effects["std_dev"], effects["corr_Intercept"]["x"]
    own = np.array([1, 2]) @ fit.cov_params().iloc[:2, :2] @ np.array([1, 2])
    spread = level**2 + 4 * corr * level * slope + 4 * slope**2
    assert found["std_err"] == pytest.approx(np.sqrt(own + spread), rel=1e-4)


@pytest.mark.parametrize(
    "options", [{}, {"cov_type": "HC1"}, {"cluster": "h", "cov_type": "CR1"}, {"weights": "w"}]
)
def test_absorbing_leaves_an_unseen_levels_error_alone(options, monkeypatch, tmp_path):
    def errors():
        fit = cases.groups().lsq.fit("y ~ x + shrink(g) + x:shrink(g)", **options)
        fit.save(tmp_path / "model.json")
        fits = fit, lsq.load(tmp_path / "model.json")
        new = {"x": 2.0, "g": [-1] if "cov_type" in options else [-1, 3]}
        return [each.predict(pd.DataFrame(new), std_err=True) for each in fits]

    expected = errors()
    monkeypatch.setattr(design, "ABSORBED_LEVELS", 10)
    assert_allclose(errors(), expected, rtol=1e-5)


@pytest.mark.parametrize("formula", [EVERY_KIND, "y ~ x + shrink(rare) + C(few)"])
def test_folds_equal_refits(frame, formula, either_way):
    frame = frame.assign(fold=np.arange(400) % 3, rare=np.arange(400) ** 2 % 397)
    frame = frame.assign(y=frame["y"] + np.sin(frame["rare"]), few=np.minimum(np.arange(400), 3))
    fit = frame.lsq.fit(formula, cv="fold")
    for _, test in frame.groupby("fold"):
        expected = frame.drop(test.index).lsq.fit(formula).predict(test, unseen="mean")
        assert_allclose(fit.cv.predictions[test.index], expected, atol=1e-6)


def test_a_stream_equals_the_frame_even_where_knots_come_from_a_sample(frame, monkeypatch):
    monkeypatch.setattr(sampling, "SAMPLE_ROWS", 150)
    whole = frame.lsq.fit(EVERY_KIND, cv=2)
    parts = lsq.fit(EVERY_KIND, lambda: (frame[i : i + 90] for i in range(0, 400, 90)), cv=2)
    assert_allclose(parts.theta, whole.theta, atol=1e-6)
    assert parts.cv.rms == pytest.approx(whole.cv.rms)


def test_a_saved_fit_predicts_and_prints_the_same(frame, tmp_path, either_way):
    formula = "y ~ s(x, k=5) + s(x, z, k=9) + s(z, by=g, k=4) + shrink(many) + k"
    fit, new = frame.lsq.fit(formula, cluster="firm"), frame[:9].assign(g="new", many=-1)
    fit.save(tmp_path / "fit.json")
    loaded = lsq.load(tmp_path / "fit.json")
    assert loaded.predict(new, interval="prediction").equals(
        fit.predict(new, interval="prediction")
    )
    assert str(loaded.summary()) == str(fit.summary())


def test_searches_and_groups_use_reml_too(frame):
    formulas = ["y ~ x + C(many)", "y ~ x + shrink(many)", "y ~ x + s(z) + shrink(many)"]
    table = frame.lsq.compare(formulas, cv=3).table
    assert_allclose(table["test_rms"], [frame.lsq.fit(f, cv=3).cv.rms for f in formulas])
    alone = frame[frame["g"] == "a"].lsq.fit("y ~ x + s(z)")
    assert_allclose(frame.lsq.fit_by("g", "y ~ x + s(z)").theta.loc["a"], alone.theta)


def test_many_levels_need_no_columns():
    random, g = np.random.default_rng(0), np.arange(150_000) // 3
    y = random.normal(0, 2, 50_000)[g] + random.normal(size=len(g))
    fit = pd.DataFrame({"g": g, "y": y}).lsq.fit("y ~ shrink(g)")
    means = y.reshape(-1, 3).mean(axis=1)
    within = ((y - means[g]) ** 2).sum() / 100_000  # REML is the analysis of variance here
    shrunk = (1 - within / 3 / means.var(ddof=1)) * (means - y.mean())
    assert_allclose(fit.theta[1:], shrunk, atol=1e-4)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ s(g)", {}, r"shrink\(g\)"),
        ("y ~ s(x, 10)", {}, "k=10"),
        ("y ~ s(x, by=k)", {}, r"by=C\(k\)"),
        ("y ~ s(x, k=1)", {}, "at least 2"),
        ("y ~ s(x, period=0)", {}, "positive"),
        ("y ~ log(s(x))", {}, "outermost"),
        ("y ~ s(log(k))", {}, "infinite or undefined"),
        ("y ~ s(poly(x, 2))", {}, "several columns"),
        ("y ~ s(x)", {"ridge": 1}, "does not combine"),
        ("y ~ shrink(g)", {"loss": "absolute"}, "does not combine"),
        ("y ~ s(x) | g", {"lasso": 1}, "does not combine"),
    ],
)
def test_refusals_name_the_remedy(frame, formula, options, message):
    with pytest.raises(lsq.LsqError, match=message):
        frame.lsq.fit(formula, **options)


def test_tests_that_count_columns_are_refused(frame):
    fit = frame.lsq.fit("y ~ s(x) + z")
    for ask in (fit.vif, lambda: fit.fvalue):
        with pytest.raises(lsq.UnavailableError, match="importance"):
            ask()
    with pytest.raises(lsq.OptionError, match="rolling"):
        frame.lsq.rolling("y ~ shrink(g)", 50)


def test_shrunken_slopes_are_ridge_at_the_weight_that_reml_chooses():
    random, n = np.random.default_rng(0), 60
    x = random.normal(size=(n, 8)) * np.geomspace(1e-3, 1e3, 8) + 50
    d = pd.DataFrame(x).add_prefix("v")
    formula = f"y ~ shrink_slopes({', '.join(d.columns)})"
    z = (x - x.mean(axis=0)) / x.std(axis=0, ddof=0)
    y = z @ random.normal(0, 0.5, 8) + random.normal(size=n)
    centred, ridges = y - y.mean(), np.geomspace(0.1, 100, 2_000)
    matrices = z.T @ z + ridges[:, None, None] * np.eye(8)
    slopes = np.linalg.solve(matrices, z.T @ centred)
    criterion = (n - 1) * np.log(centred @ centred - slopes @ z.T @ centred)
    criterion += np.linalg.slogdet(matrices)[1] - 8 * np.log(ridges)
    fit = d.assign(y=y).lsq.fit(formula)
    assert_allclose(fit.predict(d), y.mean() + z @ slopes[criterion.argmin()], atol=2e-3)
    assert_allclose(fit.predict(d.assign(v0=1e9)), fit.predict(d.assign(v0=1e3)))
    assert_allclose(fit.explain(d).sum(axis=1), fit.predict(d))


@pytest.mark.parametrize("groups", [3, 12])
def test_a_treatment_of_one_group_rests_on_the_spread_of_the_others(groups, either_way):
    rows = treated_groups(0, groups).eval("treated = 1.0 * (g == 1)")
    means = rows.groupby("g").mean().lsq.fit("y ~ treated")
    assert_allclose(rows.lsq.fit("y ~ treated + shrink(g)").table()[:2], means.table(), rtol=1e-4)


@pytest.mark.parametrize("noise", [0, 1e-7])
def test_a_response_that_is_constant_within_groups_gets_no_small_errors(noise, either_way):
    rows = treated_groups(0, 12)
    rows["y"] = rows.groupby("g")["y"].transform("mean") + noise * rows["y"]
    with pytest.warns(lsq.LsqWarning, match=r"hardly varies within shrink\(g\)"):
        fit = rows.lsq.fit("y ~ treated + shrink(g)")
    assert fit.table().iloc[:, 1:].isna().all(axis=None)
    assert_allclose(fit.fittedvalues, rows["y"], atol=1e-5)


def test_too_many_levels_beside_wide_terms_are_refused(frame, monkeypatch):
    monkeypatch.setattr(design, "ABSORBED_LEVELS", 10)
    monkeypatch.setattr(limits, "MIXED_CELLS", 500)
    with pytest.raises(lsq.LimitError, match="pairs of a level and a column"):
        frame.lsq.fit("y ~ s(x) + shrink(many)")


@pytest.mark.parametrize("rooms", [3, 20])
def test_clusters_that_hold_shrunken_effects_get_the_sandwich_of_their_mixed_model(rooms):
    rng = np.random.default_rng(rooms)
    room = rng.integers(0, 25 * rooms, 120 * rooms)
    frame = pd.DataFrame({"room": room, "school": room // rooms, "x": rng.normal(size=len(room))})
    frame["t"], school, own = rng.normal(size=25)[room // rooms], *rng.normal(size=(2, 25 * rooms))
    frame["y"] = school[room // rooms] + own[room] + rng.normal(size=len(room))
    fit = frame.lsq.fit("y ~ t + x + shrink(room)", cluster="school", cov_type="CR1")
    # At the mixed model's solution, a level's residuals sum to λ times its effect.
    ratio = fit.theta[f"shrink(room)[{room[0]}]"] / fit.resid[room == room[0]].sum()
    X = np.column_stack([np.ones(len(room)), frame["t"], frame["x"]])
    weighted = np.linalg.solve(np.eye(len(room)) + ratio * (room[:, None] == room), X)
    scores = pd.DataFrame(weighted * (frame[["y"]].to_numpy() - X @ fit.theta.to_numpy()[:3, None]))
    pulls = scores.groupby(room // rooms).sum().to_numpy() @ np.linalg.inv(X.T @ weighted)
    correction = 25 / 24 * (len(room) - 1) / (len(room) - 3)
    close(fit.bse[:3], np.sqrt(correction * (pulls**2).sum(axis=0)), 1e-6)


@pytest.mark.parametrize("operator", "^/*+")
def test_shrink_does_not_take_crossed_codes_for_arithmetic(operator):
    frame = pd.DataFrame({"a": [1, 2, 3] * 4, "b": [1, 2] * 6, "y": range(12)})
    with pytest.raises(lsq.FormulaError, match=r"shrink\(interaction\(a, b\)\)"):
        frame.lsq.fit(f"y ~ shrink(a {operator} b)")


@pytest.mark.parametrize("effects", ["shrink(firm)", "shrink(firm) + shrink(year)"])
def test_two_way_clusters_beside_shrunken_effects(effects):
    rng, (firm, year) = np.random.default_rng(0), np.divmod(np.arange(900), 30)
    frame = pd.DataFrame({"firm": firm, "year": year, "t": rng.normal(size=30)[firm]})
    frame["y"] = rng.normal(size=30)[firm] + rng.normal(size=30)[year] / 3 + rng.normal(size=900)
    # On a balanced panel, the mixed model's estimates of these two are the ordinary ones.
    mixed, plain = (frame.lsq.fit(f"y ~ t + {e}", cluster=["firm", "year"]) for e in (effects, 1))
    close(mixed.theta[:2], plain.theta)
    close(mixed.bse[:2], plain.bse, 0.06)


@pytest.mark.parametrize("term", ["shrink(h)", "x:shrink(h)", "s(x, by=h)"])
def test_unseen_is_obeyed_for_a_shrunken_category(frame, term, either_way):
    fit = frame.assign(y=frame["y"] + 9 * (frame["h"] == "north")).lsq.fit(f"y ~ {term}")
    new, respelt = ({"x": [1.0, 1.0], "h": ["south", level]} for level in ("east", "North "))
    usual = fit.predict(new, interval="prediction")
    assert_allclose(fit.predict(new, interval="prediction", unseen="mean"), usual)
    assert_allclose(fit.predict(respelt, unseen="mean"), usual["prediction"])
    for rows in new, respelt:
        found = fit.predict(rows, interval="prediction", unseen="nan")
        assert_allclose(found, [usual.iloc[0], [np.nan] * 3])
        with pytest.raises(lsq.DataError, match="'h' has the level.*did not see"):
            fit.predict(rows, unseen="raise")
    for ask in fit.predict, fit.explain:
        with pytest.raises(lsq.DataError, match="'North '.*though it saw 'north'"):
            ask(respelt)


def test_a_forecast_refuses_a_respelt_level_of_shrink(frame):
    fit = frame.lsq.fit("y ~ lag(y) + shrink(h)")
    with pytest.raises(lsq.DataError, match="'NORTH'.*though it saw 'north'"):
        fit.forecast(2, {"h": ["south", "NORTH"]})
