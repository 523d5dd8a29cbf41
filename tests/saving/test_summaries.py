"""What summaries and tables say where tests would mislead, and about kinds of weights."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import lsqformula as lsq


def text_of(summary):
    return " ".join(str(summary).split())


@pytest.fixture
def imputed(frame):
    holes = frame.assign(x=frame["x"].mask(frame.index < 7), g=frame["g"].mask(frame.index > 388))
    return holes.lsq.fit("y ~ x + g + s(z)", missing="impute")


def test_imputed_values_are_counted_by_column(imputed, tmp_path):
    imputed.save(tmp_path / "model.json")
    for fit in imputed, lsq.load(tmp_path / "model.json"):
        assert "Values imputed: 11 of g, 7 of x." in text_of(fit.summary())


def test_no_test_is_shown_after_imputing_or_a_search(frame, imputed):
    chosen = frame.lsq.select("y ~ x + z + w", cv=2).best
    for fit, reason in (imputed, "missing='drop'"), (chosen, "fit this formula to other rows"):
        summary = fit.summary()
        tables = [part for part in summary.parts if not isinstance(part, str)]
        assert list(tables[0].headers) == ["term", "theta", "std err"]
        assert not any("p" in table.headers for table in tables)
        assert reason in text_of(summary) and "; F " not in text_of(summary)
        assert fit.plot.coefficients().get_title() == "Coefficients"
    plt.close("all")
    table = lsq.side_by_side({"plain": frame.lsq.fit("y ~ x"), "chosen": chosen}, keep="x")
    assert [cell.endswith("*") for cell in table.parts[0].rows[0][1:]] == [True, False]
    assert "No tests for chosen:" in text_of(table)


def test_sampling_weights_are_named_and_have_no_sigma(frame):
    text = text_of(frame.lsq.fit("y ~ x", sampling_weights="w").summary())
    assert "sampling weights w" in text and "Sigma" not in text and "Standard errors" in text


def test_an_unbounded_interval_runs_to_the_edge_of_the_plot(frame):
    fit = frame.lsq.fit("y ~ z | x ~ w")
    assert fit.conf_int().loc["x"].abs().max() == float("inf")
    assert "Anderson and Rubin" in text_of(fit.summary())
    ax = fit.plot.coefficients()
    bar = ax.collections[-1].get_segments()[-1]  # the others are unbounded through it
    assert set(bar[:, 0]) & set(ax.get_xlim())
    plt.close("all")


def test_staggered_adoption_is_shown_by_its_average_effect():
    panel = pd.DataFrame({"unit": np.arange(60) // 5, "t": np.arange(60) % 5})
    panel["start"] = np.array([2, 3, np.inf])[panel["unit"] % 3]
    panel["y"] = 2 * (panel["t"] >= panel["start"]) + np.sin(panel.index)
    fit = panel.lsq.fit("y ~ sunab(start, t) | unit + t")
    assert not any(name in str(fit.summary()) for name in fit.theta.index)
    att = fit.att().iloc[0]
    assert lsq.side_by_side([fit], stars=False).parts[0].rows[:2] == [
        ["Effect on the treated", f"{att['estimate']:.5g}"],
        ["", f"({att['std_err']:.5g})"],
    ]


@pytest.fixture
def grouped(frame):
    effects = np.random.default_rng(0).normal(size=(2, 30))[:, frame["firm"]]
    return frame.assign(y=frame["y"] + effects[0] + effects[1] * frame["x"])


def test_a_mixed_summary_has_fixed_effects_then_smooths_then_variances(grouped):
    fit = grouped.lsq.fit("y ~ x + s(z) + (x | firm)")
    fixed, smooths, variances = (p for p in fit.summary().parts if not isinstance(p, str))
    assert [[row[0] for row in t.rows] for t in (fixed, smooths)] == [["Intercept", "x"], ["s(z)"]]
    shown = [float(row[variances.headers.index("std dev")]) for row in variances.rows]
    assert shown == pytest.approx(fit.variance_components["std_dev"].tolist(), rel=1e-4)
    marginal, conditional = fit.rsquared_marginal, fit.rsquared_conditional
    assert f"marginal R-squared {marginal:.4g}, conditional {conditional:.4g}" in str(fit.summary())


def test_side_by_side_tells_random_effects_from_absorbed_ones(grouped):
    fits = [grouped.lsq.fit(f"y ~ x {rest}") for rest in ("| firm", "+ (1 | firm)", "+ (x | firm)")]
    rows = {row[0]: row[1:] for row in lsq.side_by_side(fits).parts[0].rows}
    assert rows["firm"] == ["Yes", "No", "No"]
    assert rows["(1 | firm)"] == ["No", "Yes", "No"]
    slope = fits[2].variance_components.loc[("firm", "x"), "std_dev"]
    assert rows["SD of x by firm"] == ["", "", f"{slope:.5g}"]
    assert rows["Marginal R-squared"] == ["", *(f"{f.rsquared_marginal:.4g}" for f in fits[1:])]
