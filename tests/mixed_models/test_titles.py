"""A fit names the criterion that chose its variances, and says why it has no influence plot."""

import numpy as np
import pandas as pd
import pytest

import lsqformula as lsq


@pytest.fixture
def counts():
    random, count = np.random.default_rng(0), 400
    g, x = np.arange(count) % 20, random.normal(size=count)
    y = 1 + random.poisson(np.exp(1 + x / 3 + random.normal(0, 0.5, 20)[g]))
    return pd.DataFrame({"y": y, "x": x, "g": g, "h": random.integers(0, 4, count)})


@pytest.mark.parametrize(
    ("formula", "family", "criterion"),
    [
        ("y ~ x + (1 | g)", "poisson", "the Laplace approximation"),
        ("I(y > 4) ~ x + (1 | g)", "binomial", "the Laplace approximation"),
        ("y ~ x + (1 | g)", None, "REML"),
        ("y ~ x + (1 | g)", "gamma", "REML"),
        ("y ~ s(x) + (1 | g)", "poisson", "REML"),
        ("y ~ x + (1 | g) | h", "poisson", "REML"),
    ],
)
def test_the_title_names_the_criterion(formula, family, criterion, counts):
    assert f" {criterion}: " in lsq.fit(formula, counts, family=family).summary().title


def test_the_influence_panel_says_why_it_is_empty(counts):
    axes = pytest.importorskip("matplotlib.figure").Figure().subplots(2, 2)
    counts.lsq.fit("y ~ x + (1 | g)").plot(ax=axes)
    (text,) = axes[1, 1].texts
    assert "with no penalty" in " ".join(text.get_text().split())
