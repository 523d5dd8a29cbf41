"""sunab, att and the event plot, against fixest and plain differences of means."""

import json
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from references import close

import lsqformula as lsq

FOLDER = Path(__file__).parents[1] / "reference/event_studies"
R = json.loads((FOLDER / "sunab.json").read_text())
SUNAB = "y ~ sunab(start, year) | unit + year"
AS_FIXEST = {"cluster": "unit", "cov_type": "CR1"}


@pytest.fixture
def panel():
    yield pd.read_csv(FOLDER / "panel.csv").eval("treated = year >= start")
    plt.close("all")


def simulated(seed, starts, units=48, periods=8):
    """Return a balanced panel whose effect grows by 0.2 a period."""
    random = np.random.default_rng(seed)
    unit, t = np.indices((units, periods)).reshape(2, -1)
    start = np.array(starts)[unit % len(starts)]
    effect = 0.2 * np.maximum(t - start + 1, 0)
    y = effect + random.normal(size=units)[unit] + np.sin(t) + random.normal(size=len(t))
    return pd.DataFrame({"unit": unit, "t": t, "start": start, "effect": effect, "y": y})


def as_in_fixest(fit, name, columns=4, tolerance=1e-7):
    for by in (None, "cohort", "period"):
        expected = np.array(R[name][by or "att"])
        close(fit.att(by=by).iloc[:, :columns], expected[:, :columns], tolerance)


@pytest.mark.parametrize("formula", [name for name in R if "~" in name])
def test_att_equals_fixest(panel, formula):
    as_in_fixest(panel.lsq.fit(formula, **AS_FIXEST), formula)


def test_weighted_lazy_and_saved_fits_equal_fixest(panel, tmp_path):
    formula = "y ~ x + sunab(start, year) | unit + year"
    fit = panel.lsq.fit(formula, weights="w", **AS_FIXEST)
    fit.save(tmp_path / "model.json")
    loaded = lsq.load(tmp_path / "model.json")
    lazy = lsq.fit(formula, lambda: [panel[:20], panel[20:]], weights="w", **AS_FIXEST)
    for each in (fit, loaded, lazy):
        as_in_fixest(each, "weighted")
    close(loaded.predict(panel), fit.fittedvalues)


def test_poisson_equals_fixest(panel):
    fit = panel.lsq.fit("count ~ sunab(start, year) | unit + year", family="poisson", **AS_FIXEST)
    as_in_fixest(fit, "poisson", columns=2, tolerance=1e-5)
    assert "On the log scale." in repr(fit.att())


@pytest.mark.parametrize("seed", range(4))
def test_each_cell_is_a_difference_in_differences(seed):
    starts = [*np.random.default_rng(seed).choice(np.arange(1, 8), 3, replace=False), np.inf]
    rows = simulated(seed, starts)
    means = rows.groupby(["start", "t"])["y"].mean().unstack()
    gaps = (means - means.loc[np.inf]).drop(np.inf)
    cells = pd.DataFrame(
        [(s, t - s, gap[t] - gap[s - 1]) for s, gap in gaps.iterrows() for t in gap.index],
        columns=["cohort", "period", "effect"],
    ).query("period != -1")
    after = cells.query("period >= 0")
    for formula in ("sunab(start, t) | unit + t", "sunab(start, t) + C(unit) + C(t)"):
        fit = rows.lsq.fit(f"y ~ {formula}")
        close(fit.theta.filter(like="sunab"), cells["effect"])
        close(fit.att()["estimate"], [after["effect"].mean()])
        close(fit.att(by="cohort")["estimate"], after.groupby("cohort")["effect"].mean())
        by_period = cells.groupby("period")["effect"].mean()
        close(fit.att(by="period")["estimate"], by_period)
        assert fit.att(by="period").index.tolist() == by_period.index.tolist()


def test_other_ways_to_write_time(panel, tmp_path):
    expected = panel.lsq.fit(SUNAB).att(by="period")
    missing = panel.assign(start=panel["start"].where(panel["start"] < 3000))
    dated = panel.assign(
        year=pd.to_datetime(panel["year"].astype(str)),
        start=pd.to_datetime(panel["start"].clip(upper=2100).astype(str)),
    )
    for rows, term in [
        (missing, "sunab(fillna(start, Inf), year)"),
        (dated, "sunab(start, year)"),
        (panel, "sunab(2 * start, 2 * year)"),  # every second year
        (panel, "sunab(start - 2005, year - 2005)"),
    ]:
        fit = rows.lsq.fit(f"y ~ {term} | unit + year")
        fit.save(tmp_path / "model.json")
        close(fit.att(by="period"), expected)
        close(lsq.load(tmp_path / "model.json").att(by="period"), expected)


def test_a_cell_can_be_tested_by_name(panel):
    fit = panel.lsq.fit(SUNAB)
    name = "sunab(start, year)[cohort 2008, period 0]"
    close(fit.estimate(name).iloc[0], fit.att(by="cohort").loc[2008])


def test_intervals_cover_a_growing_effect():
    covered = []
    for seed in range(100):
        rows = simulated(seed, [2, 4, np.inf], units=30, periods=6)
        att = rows.lsq.fit("y ~ sunab(start, t) | unit + t", cluster="unit").att().iloc[0]
        covered.append(att["lower"] < rows["effect"][rows["effect"] > 0].mean() < att["upper"])
    assert 0.91 < np.mean(covered) < 1


def test_a_cohort_of_one_unit_has_no_error_but_the_average_does():
    rows = simulated(0, [3, 5, np.inf])
    rows.loc[rows["unit"] == 0, "start"] = 4
    with pytest.warns(lsq.LsqWarning, match="single cluster"):
        fit = rows.lsq.fit("y ~ sunab(start, t) | unit + t", cluster="unit")
    assert fit.att(by="cohort")["p"].isna().tolist() == [False, True, False]
    without = rows.query("unit > 0").lsq.fit(fit.formula, cluster="unit")
    assert fit.att()["std_err"].item() == pytest.approx(without.att()["std_err"].item(), rel=0.05)


def test_the_summary_gives_the_average_effect(panel):
    fit = panel.lsq.fit(SUNAB, cluster="unit")
    assert f"{fit.att()['estimate'].item():.6g}" in str(fit.summary())


@pytest.mark.parametrize(
    "right",
    [
        "treated | unit + year",
        "x + I(year >= start) | year + unit",
        "treated + C(unit) + C(year)",
        "treated | unit + half^year",
        "treated | unit + label",
        "law | unit + year",
        "phase | unit + year",
    ],
)
def test_the_summary_notices_staggered_adoption(panel, right, tmp_path):
    panel = panel.assign(half=panel["unit"] > 18, label="FY" + panel["year"].astype(str))
    panel["law"] = np.where(panel["treated"], "yes", "no")
    panel["phase"] = np.where(panel["treated"], "after", "before")
    fit = panel.lsq.fit(f"y ~ {right}")
    fit.save(tmp_path / "model.json")
    for each in (fit, lsq.load(tmp_path / "model.json")):
        text = " ".join(str(each.summary()).split())
        assert "no average effect" in text and "sunab(start, " in text


def test_other_panels_get_no_such_caution(panel):
    one_date = panel[panel["start"].isin([2004, 10000])]
    switching = panel.assign(treated=panel["x"] > 0)
    doses = panel.assign(treated=panel["treated"] * panel["w"])
    for rows in (one_date, switching, doses):
        assert "sunab" not in str(rows.lsq.fit("y ~ treated | unit + year").summary())


@pytest.mark.parametrize(
    "right",
    [
        "i(since, ref=-1) | unit + year",
        "i(since, ref=-1) + C(unit) + C(year)",
        "x + C(since, contr.treatment(-1)) | unit + year",
        "sunab(start, year) | unit + year",
        "sunab(start, year) + C(unit) + C(year)",
    ],
)
def test_without_controls_an_event_study_is_an_error(panel, right):
    with pytest.raises(lsq.DataError, match="cannot identify.*never treated"):
        panel.query("start < 3000").lsq.fit(f"y ~ {right}")


def test_the_remedies_identify_it(panel):
    treated = panel.query("start < 3000")
    assert not treated.lsq.fit("y ~ i(since, ref=c(-1, -7)) | unit + year").aliased
    assert not treated.query("year < 2008").lsq.fit(SUNAB).aliased
    named = panel.lsq.fit("y ~ i(since, ref=c(-1, -1000)) | unit + year")
    with pytest.warns(lsq.LsqWarning, match="Aliased"):  # the never treated's own column
        unnamed = panel.lsq.fit("y ~ i(since, ref=-1) | unit + year")
    close(unnamed.theta.dropna(), named.theta)


@pytest.mark.parametrize(
    ("term", "words"),
    [
        ("sunab(gaps, year)", r"'gaps' is missing.*fillna\(gaps, Inf\)"),
        ("sunab(start - 2, year)", "cohorts 2001 have no row before"),
        ("sunab(start + 20, year)", "No unit is treated"),
        ("sunab(start, year, ref_p=-20)", "ref_p= has -20"),
        ("sunab(start, year, ref_c=2005)", "ref_c= has 2005"),
        ("sunab(start, label)", "both be numbers, or both dates"),
        ("sunab(2004, year)", "takes the column"),
        ("sunab(start, year) + treated", "no other term may mark the treatment"),
    ],
)
def test_refusals(panel, term, words):
    panel["gaps"] = panel["start"].where(panel["start"] < 3000)
    panel["label"] = "FY" + panel["year"].astype(str)
    with pytest.raises(lsq.LsqError, match=words):
        panel.lsq.fit(f"y ~ {term} | unit + year")


def test_a_cohort_is_never_imputed(panel):
    panel["start"] = panel["start"].where(panel["unit"] > 1)
    with pytest.raises(lsq.DataError, match="'start' is missing"):
        panel.lsq.fit(SUNAB, missing="impute")


def test_att_needs_sunab(panel):
    with pytest.raises(lsq.UnavailableError, match="att needs one sunab term"):
        panel.lsq.fit("y ~ treated | unit + year").att()
    with pytest.raises(lsq.OptionError, match="by='unit'"):
        panel.lsq.fit(SUNAB).att(by="unit")


def test_event_plots(panel):
    fit = panel.lsq.fit("y ~ sunab(start, since) | unit + year", cluster="unit")
    table = fit.att(by="period")
    for ax in (fit.plot.event_study(), fit.plot.coefficients()):
        close(ax.lines[0].get_xydata(), table["estimate"].reset_index())
        assert ax.lines[-1].get_xydata().tolist() == [[-1, 0]]
    plain = panel.lsq.fit("y ~ i(since, ref=c(-1, -1000)) | unit + year")
    assert plain.plot.coefficients(keep="since").get_xlim()[0] > -9


def test_many_cells_keep_the_degrees_of_freedom_of_a_small_cohort(tmp_path):
    """A cohort's effect is the difference of two groups' mean changes, for which CR2 is Welch's."""
    starts = np.repeat([6.0, 10, 14, 18, 22, np.inf], [2, 4, 4, 4, 4, 32])
    unit, year = np.indices((50, 30)).reshape(2, -1)
    rows = pd.DataFrame({"unit": unit, "year": year, "start": starts[unit]})
    rows["y"] = np.random.default_rng(0).normal(size=len(rows))
    fit = rows.lsq.fit("y ~ sunab(start, year) | unit + year", cluster="unit")

    y = rows["y"].to_numpy().reshape(50, 30)
    change = y[:, 6:].mean(axis=1) - y[:, 5]
    variance = change[:2].var(ddof=1) / 2 + change[18:].var(ddof=1) / 32
    df = (1 / 2 + 1 / 32) ** 2 / (1 / 2**2 + 1 / 32**2 / 31)
    by_cohort = fit.att(by="cohort")
    assert by_cohort.index.tolist() == [6, 10, 14, 18, 22] and by_cohort.index.dtype.kind == "i"
    close(by_cohort.loc[6, ["std_err", "df"]], [variance**0.5, df], 1e-6)
    close(fit.test("sunab(start, year)[cohort 6, period 3]").df_denom, df, 1e-6)

    fit.save(tmp_path / "model.json")
    close(lsq.load(tmp_path / "model.json").att(by="cohort"), by_cohort)
    assert (tmp_path / "model.json").stat().st_size < 20e6
