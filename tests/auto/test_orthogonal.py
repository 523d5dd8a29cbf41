"""Beside `ss`, an interaction holds none of its main effects, so that parts do not cancel."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import lsqformula as lsq
from lsqformula.solving import orthogonal

FORMULAS = [
    "y ~ ss(x) + ss(z) + ss(x, z)",
    "y ~ ss(x) + shrink(g) + ss(x, by=g)",
    "y ~ ss(x) + shrink(g) + shrink(h) + shrink(g):shrink(h)",
    "y ~ ss(hour, period=24) + ss(x) + ss(hour, x, period=24)",
]


def correlated(seed, rows=600):
    """Inputs that all go along with x, and a response in which they multiply."""
    random = np.random.default_rng(seed)
    x, z, g, h, hour = 0.8 * random.normal(size=rows) + 0.6 * random.normal(size=(5, rows))
    d = pd.DataFrame({"x": x, "z": z, "hour": (12 + 5 * hour) % 24})
    d["g"], d["h"] = np.where(g > 0.5, "a", "b"), np.where(h > 0.5, "c", "d")
    products = x * z + 2 * (g > 0.5) * (x + 2 * (h > 0.5)) + x * np.sin(d["hour"] * np.pi / 12)
    return d.assign(y=products + random.normal(0, 0.3, rows))


@pytest.mark.parametrize(("seed", "formula"), list(enumerate(FORMULAS)))
def test_parts_move_to_the_main_effects_and_predictions_stay(seed, formula, monkeypatch, tmp_path):
    d = correlated(seed)
    d.lsq.fit(formula).save(tmp_path / "fit.json")
    fit = lsq.load(tmp_path / "fit.json")
    monkeypatch.setattr(orthogonal, "separated", lambda design, gram, basis: basis)
    mixed = d.lsq.fit(formula)

    def overlap(model):
        """Return the greatest correlation of the interaction with one of its own main effects."""
        parts = model.explain(d)
        return parts.iloc[:, -3:-1].corrwith(parts.iloc[:, -1]).abs().max()

    assert overlap(fit) < 0.03 and overlap(mixed) > 0.1
    assert_allclose(fit.predict(d), mixed.predict(d), atol=0.03)  # a tenth of the noise
    assert_allclose(fit.explain(d).sum(axis=1), fit.predict(d), atol=1e-8)
