"""A column of many fits' coefficients is measured against one baseline."""

import numpy as np
import pandas as pd
import pytest
from references import close

import lsqformula as lsq


@pytest.fixture
def data():
    """The second group lacks the level a."""
    random = np.random.default_rng(0)
    data = pd.DataFrame({"k": [1] * 30 + [2] * 30, "g": list("abc") * 10 + list("bc") * 15})
    data = data.assign(x=random.normal(size=60), h=random.choice(["u", "v"], 60))
    return data.assign(y=data["g"].map({"a": 0, "b": 10, "c": 11}) + random.normal(size=60))


@pytest.mark.parametrize("options", [{}, {"loss": "huber"}], ids=["batch", "separate"])
@pytest.mark.parametrize(
    ("formula", "kept"),
    [
        ("y ~ g + x + h", ["x", "h[T.v]"]),
        ("y ~ g * x + h", ["h[T.v]"]),
        ("y ~ 0 + h + g + x", ["x"]),
        ("y ~ C(g, contr.sum) + x", ["x"]),
        ("y ~ 0 + g", ["g[b]", "g[c]"]),
        ("y ~ C(g, contr.treatment('b'))", ["Intercept", "C(g, contr.treatment('b'))[T.c]"]),
    ],
)
def test_a_group_keeps_what_does_not_rest_on_the_baseline(data, formula, kept, options):
    fits = data.lsq.fit_by("k", formula, **options)
    first, second = (part.lsq.fit(formula, **options) for _, part in data.groupby("k"))
    close(fits.theta.loc[1], first.theta, 1e-7)
    for table in fits.theta, fits.bse:
        assert set(table.loc[2].dropna().index) == set(kept)
    close(fits.theta.loc[2, kept], second.theta[kept], 1e-7)
    close(fits[2].theta, second.theta, 1e-7)
    close(fits.predict(data)[30:], second.fittedvalues, 1e-7)


def test_levels_of_one_group_alone_keep_their_coefficients(data, tmp_path):
    data["g"] += data["k"].astype(str)
    data.lsq.fit_by("k", "y ~ g").save(tmp_path / "fits.json")
    fits = lsq.load(tmp_path / "fits.json")
    assert fits.theta.loc[2].dropna().index.tolist() == ["g[T.c2]"]
    assert "1 lack a level" in str(fits.summary())


def test_a_window_without_the_baseline_still_predicts(data):
    windows = data.lsq.rolling("y ~ g + x", 20)
    with_a, without = (data[end - 19 : end + 1].lsq.fit("y ~ g + x") for end in (46, 47))
    close(windows.theta.loc[46], with_a.theta, 1e-8)
    assert windows.theta.loc[47].dropna().index.tolist() == ["x"]
    close(windows.predictions[48], without.predict(data[48:49]).item(), 1e-8)
