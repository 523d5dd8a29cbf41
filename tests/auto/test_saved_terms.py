"""`plot.terms` of a saved model, against that model's own predictions."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import lsqformula as lsq


@pytest.fixture
def saved(tmp_path):
    def fit_and_load(formula, rows, **options):
        rows.lsq.fit(formula, **options).save(tmp_path / "fit.json")
        return lsq.load(tmp_path / "fit.json")

    yield fit_and_load
    plt.close("all")


@pytest.fixture
def rows():
    rng = np.random.default_rng(0)
    d = pd.DataFrame(rng.normal(size=(1200, 4)), columns=list("xzwy"))
    d = d.assign(g=rng.choice(list("abc"), len(d)), day=pd.date_range("2020", periods=len(d)))
    d["id"] = np.arange(len(d)) // 2
    d["y"] += np.sin(2 * d["x"]) * (1 + (d["g"] == "b")) + d["x"] * d["z"] + (d["g"] == "c")
    return d.assign(y=d["y"] + rng.normal(size=600)[d["id"]], yes=lambda d: d["y"] > 0)


def assert_drawn(fit, term, values, points):
    part = fit.explain(points)[term]
    assert np.ptp(part) > 0.1
    assert_allclose(values, part - part.mean(), atol=1e-8)


@pytest.mark.parametrize(("response", "family"), [("y", None), ("yes", "binomial")])
def test_a_curve_and_a_category(saved, rows, response, family):
    fit = saved(f"{response} ~ s(x) + g + w", rows, family=family)
    assert {ax.get_title() for ax in fit.plot.terms().axes} == {"s(x)", "g"}
    curve, levels = fit.plot.terms(["s(x)", "g"]).axes
    x, values = curve.lines[0].get_data()
    assert_allclose(x[[0, -1]], rows["x"].agg(["min", "max"]))
    assert_drawn(fit, "s(x)", values, pd.DataFrame({"x": x, "g": "a", "w": 0}))
    assert len(curve.collections) == 1 and "residuals" not in curve.get_ylabel()  # only the band
    points = pd.DataFrame({"x": 0, "g": list("abc"), "w": 0})
    assert_drawn(fit, "g", levels.lines[0].get_ydata().astype(float), points)
    with pytest.raises(lsq.UnavailableError, match="Drawing w needs the training rows"):
        fit.plot.terms("w")


def test_a_surface_and_curves_by_level(saved, rows):
    fit = saved("y ~ ss(x, z) + ss(x, by=g)", rows)
    dots = fit.plot.terms("ss(x, z)").axes[0].collections[0]
    points = pd.DataFrame(np.asarray(dots.get_offsets()), columns=["x", "z"]).assign(g="a")
    assert_drawn(fit, "ss(x, z)", dots.get_array(), points)
    lines = fit.plot.terms("ss(x, by=g)").axes[0].lines
    points = pd.concat(
        pd.DataFrame({"x": line.get_xdata(), "z": 0, "g": line.get_label()}) for line in lines
    )
    assert_drawn(fit, "ss(x, by=g)", np.concatenate([line.get_ydata() for line in lines]), points)


def test_dates_and_many_levels(saved, rows):
    rows["y"] += rows.index / 300
    fit = saved("y ~ ss(day) + day + shrink(id)", rows)
    line, levels = fit.plot.terms(["day", "shrink(id)"]).axes[:2]
    days, values = line.lines[0].get_data()
    part = fit.explain(pd.DataFrame({"day": days, "id": 0}))["day"]
    assert_allclose(values, part - part.mean(), atol=1e-6)
    part = fit.explain(rows[::2])["shrink(id)"]
    drawn = levels.lines[0].get_ydata().astype(float)
    assert_allclose(drawn, np.sort(part - part.mean()), atol=1e-8)
