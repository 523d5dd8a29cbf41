"""Separation is an error that names the term, and nothing else is mistaken for it."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from references import close
from scipy import optimize, special

import lsqformula as lsq


def is_separated(design, y, upper):
    """Konis's linear program: can some direction move rows only toward their own bounds?"""
    signs = np.where(y == 0, -1.0, np.where(y == upper, 1.0, 0.0))
    toward = design * signs[:, None]
    inside = design[signs == 0]
    found = optimize.linprog(
        -toward.sum(axis=0), -toward, np.zeros(len(y)), inside, np.zeros(len(inside)), (-1, 1)
    )
    return -found.fun > 1e-7


@settings(max_examples=120)
@given(
    st.integers(0, 10_000),
    st.sampled_from(["logit", "probit", "cloglog", "poisson", "negative_binomial"]),
    st.integers(10, 40),
)
def test_a_fit_raises_if_and_only_if_a_linear_program_finds_separation(seed, kind, size):
    random = np.random.default_rng(seed)
    x, u = random.normal(size=(2, size)).round(1)
    rows = pd.DataFrame({"x": x, "u": u, "d": np.arange(size) < 3})
    counts = kind in ("poisson", "negative_binomial")
    if counts:
        rows["y"], options = random.poisson(np.exp(x - 1)), {"family": kind}
    else:
        rows["y"] = (random.random(size) < special.expit(2 * x)).astype(int)
        options = {"family": "binomial", "link": kind}
    design = np.column_stack([np.ones(size), x, u, rows["d"]])
    if is_separated(design, rows["y"].to_numpy(), np.inf if counts else 1):
        with pytest.raises(lsq.DataError, match=r"Separation.*ridge=|in all \d+ rows"):
            rows.lsq.fit("y ~ x + u + d", **options)
    else:
        fit = rows.lsq.fit("y ~ x + u + d", cov_type="nonrobust", **options)
        assert np.isfinite(fit.bse).all()
        if kind in ("logit", "poisson"):
            assert np.abs(design.T @ fit.resid).max() < 1e-9


def draw(seed):
    random = np.random.default_rng(seed)
    rows = pd.DataFrame({"x": random.normal(size=300), "g": random.choice(list("abc"), 300)})
    rows["h"] = random.integers(0, 5, 300)
    rows["y"] = (random.random(300) < special.expit(rows["x"])).astype(int)
    return rows


@pytest.fixture
def rows():
    return draw(0)


@pytest.mark.parametrize(
    ("formula", "family", "named"),
    [
        ("I(x > 0.2) ~ x + g", "binomial", "'x' predicts"),
        ("I(y * (g != 'c')) ~ x + g", "binomial", r"'g' predicts.*'g\[T.c\]'"),
        ("I(y * (g != 'a')) ~ x + g", "poisson", "'g' predicts"),
        ("I(y * (g != 'c')) ~ x + g | h", "poisson", "'g' predicts"),
        ("I(y * (g != 'c')) ~ s(x) + g", "binomial", "'g' predicts.*shrink"),
    ],
)
def test_the_error_names_the_term(rows, formula, family, named):
    with pytest.raises(lsq.DataError, match=named):
        rows.lsq.fit(formula, family=family)


@pytest.mark.parametrize(
    ("seed", "formula", "options"),
    [
        (1, "I(y * (g != 'c')) ~ x + g", {"family": "poisson", "constraints": "x >= 0"}),
        (7, "I(y * (g != 'c')) ~ x + g", {"lasso": 1, "unpenalised": "g"}),
        (0, "I(y * (g != 'c')) ~ x + g + (1 | h)", {"link": "probit"}),
        (0, "pmax(y, g == 'c') ~ x + g + (1 | h)", {"link": "cloglog"}),
    ],
)
def test_a_penalty_or_bound_on_other_terms_does_not_hide_separation(seed, formula, options):
    with pytest.raises(lsq.DataError, match="'g' predicts"):
        draw(seed).lsq.fit(formula, **{"family": "binomial"} | options)


@pytest.mark.parametrize("options", [{"ridge": 1}, {"ridge": 1e-5}, {"lasso": 0.01}])
def test_a_penalty_gives_separated_rows_a_fit(rows, options):
    fit = rows.lsq.fit("I(x > 0.2) ~ x", family="binomial", standardize=False, **options)
    pull = options.get("ridge", 0) * fit.theta["x"] + options.get("lasso", 0) / 2
    close(fit.resid @ rows["x"], pull, 1e-6)


def test_a_bound_gives_separated_rows_a_fit(rows):
    fit = rows.lsq.fit("I(x > 0.2) ~ x", family="binomial", constraints="x <= 20")
    close(fit.theta["x"], 20)


def test_a_far_outlier_on_the_right_side_is_not_separation(rows):
    with_outlier = pd.concat([rows, pd.DataFrame({"x": [9_999_999.0], "y": 1})], ignore_index=True)
    fits = (each.lsq.fit("y ~ x", family="binomial") for each in (with_outlier, rows))
    close(*(fit.table() for fit in fits), 1e-7)


def test_one_separated_row_among_many_is_found():
    random = np.random.default_rng(0)
    rows = pd.DataFrame({"x": random.normal(size=250_000), "odd": np.arange(250_000) == 1})
    rows["y"] = random.poisson(1e6 * np.exp(rows["x"])) * ~rows["odd"]
    with pytest.raises(lsq.DataError, match="'odd' predicts"):
        rows.lsq.fit("y ~ x + odd", family="poisson")


def test_a_fold_that_is_separated_only_raises_the_test_loss(rows):
    rows = rows.assign(rare=np.arange(300) < 3, y=[0, 0, 1, *rows["y"][3:]])
    folds = np.arange(300) % 3
    losses = [
        rows.lsq.fit(formula, family="binomial", cv=folds).cv.table["test_loss"].iloc[2]
        for formula in ("y ~ x", "y ~ x + rare")
    ]
    assert losses[0] + 0.05 < losses[1] < losses[0] + 1


def test_a_search_passes_over_separated_candidates(rows):
    rows = rows.assign(leak=rows["y"] * (rows["h"] == 0))
    assert rows.lsq.select("y ~ leak + x", family="binomial").choice == "y ~ x"
    with pytest.warns(lsq.LsqWarning, match="separat"):
        assert rows.lsq.compare(["y ~ leak", "y ~ x"], family="binomial").choice == "y ~ x"
    with pytest.raises(lsq.DataError, match="'leak' predicts"):
        rows.lsq.compare(["y ~ leak", "y ~ leak + x"], family="binomial")


def test_levels_that_never_vary_are_dropped_and_counted(rows):
    rows = rows.assign(y=np.where(rows["h"] < 2, rows["h"], rows["y"]))
    fit = rows.lsq.fit("y ~ x | h", family="binomial", cv=3)
    kept = rows[rows["h"] >= 2]
    close(fit.table(), kept.lsq.fit("y ~ x | h", family="binomial").table())
    assert fit.nobs == len(kept)
    assert f"{300 - len(kept)}" in str(fit.summary())
