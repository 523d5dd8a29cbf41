"""Calibrated intervals, against the coverage of new rows; and smearing, against Duan's formula."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from references import close

import lsqformula as lsq


def costs(size, seed):
    """Skewed errors, whose spread grows twentyfold with the mean."""
    random = np.random.default_rng(seed)
    x, w = random.uniform(1, 20, size), random.choice([1, 9], size)
    return pd.DataFrame({"x": x, "w": w, "y": x * random.gamma(2, 0.5, size)})


@pytest.mark.parametrize(
    "options",
    [{}, {"lasso": 5}, {"loss": "huber"}, {"loss": lsq.quantile(0.8)}, {"family": "poisson"}],
    ids=str,
)
def test_every_fifth_of_the_predictions_is_covered(options):
    new = costs(20_000, 1)
    fit = costs(4_000, 0).lsq.fit("y ~ x", cv=3, **options)
    for alpha, low, high in ((0.05, 0.92, 0.98), (0.3, 0.65, 0.76)):
        band = fit.predict(new, interval="calibrated", alpha=alpha)
        covered = new["y"].between(band["lower"], band["upper"])
        assert covered.groupby(pd.qcut(new["x"], 5), observed=True).mean().between(low, high).all()
        assert band["lower"].min() >= 0
        close(band["prediction"], fit.predict(new))


def test_few_rows_cover_on_average():
    new, covered = costs(2_000, 100), []
    for seed in range(30):
        band = costs(120, seed).lsq.fit("y ~ x", cv=3).predict(new, interval="calibrated")
        covered.append(new["y"].between(band["lower"], band["upper"]).mean())
    assert 0.935 < np.mean(covered) < 0.975


def test_one_bin_gives_the_quantiles_of_the_out_of_fold_errors():
    rows = costs(79, 0).eval("y = y - 100")
    for cv in (5, lsq.leave_one_out()):
        fit = rows.lsq.fit("y ~ x", cv=cv)
        errors = np.sort(rows["y"] - fit.cv.predictions)
        band = fit.predict(rows.head(1), interval="calibrated", std_err=True).iloc[0]
        close(band[["lower", "upper"]] - band["prediction"], errors[[1, -2]])
        close(band["std_err"], fit.predict(rows.head(1), std_err=True)["std_err"].item())


def test_a_heavier_row_has_a_narrower_interval():
    def drawn(size, seed):
        rows = costs(size, seed)
        return rows.assign(y=rows["x"] + (rows["y"] / rows["x"] - 1) / rows["w"] ** 0.5)

    new = drawn(10_000, 1)
    band = drawn(3_000, 0).lsq.fit("y ~ x", weights="w", cv=3).predict(new, interval="calibrated")
    covered = new["y"].between(band["lower"], band["upper"]).groupby(new["w"]).mean()
    assert covered.between(0.93, 0.97).all()


def test_a_saved_model_and_a_lazy_source_give_the_same(tmp_path):
    rows = costs(1_000, 0)
    fit = rows.lsq.fit("log(y) ~ log(x)", cv=3)
    fit.save(tmp_path / "model.json")
    asked = {"interval": "calibrated", "alpha": 0.07, "original": "mean"}
    lazy = lsq.fit("log(y) ~ log(x)", dd.from_pandas(rows, 3), cv=3)
    for other in (lsq.load(tmp_path / "model.json"), lazy):
        close(other.predict(rows, **asked), fit.predict(rows, **asked))


def test_what_cannot_be_calibrated_says_why():
    rows = costs(100, 0)
    for fit, alpha, message in (
        (rows.lsq.fit("y ~ x"), 0.05, "cv=5"),
        (rows.head(30).lsq.fit("y ~ x", cv=3), 0.05, "at least 40"),
        (rows.lsq.fit("y ~ x", cv=3), 0.001, "alpha=0.02 or more"),
        (rows.lsq.fit("I(y > 9) ~ x", family="binomial", cv=3), 0.05, "yes or no"),
    ):
        with pytest.raises(lsq.UnavailableError, match=message):
            fit.predict(rows, interval="calibrated", alpha=alpha)


UNDONE = {
    "log(y)": np.exp,
    "log1p(y)": np.expm1,
    "log10(y / w)": lambda z: 10**z,
    "sqrt(y + 200)": lambda z: z**2 - 200,
    "y": lambda z: z,
}


@settings(max_examples=20)
@given(st.sampled_from(list(UNDONE)), st.sampled_from([60, 700, 5_000]), st.booleans())
def test_the_mean_is_duans(response, size, weighted):
    rows = costs(size, size)
    fit = rows.lsq.fit(f"{response} ~ log(x)", weights="w" if weighted else None)
    new = rows.head(5)
    undone = UNDONE[response](np.add.outer(fit.predict(new).to_numpy(), fit.resid.to_numpy()))
    expected = np.average(undone, axis=1, weights=rows["w"] if weighted else None)
    close(fit.predict(new, original="mean"), expected * (new["w"] if "/" in response else 1))


def test_the_mean_is_the_same_over_many_blocks(small_blocks):
    rows = costs(400, 0)
    fit = rows.lsq.fit("log(y) ~ x")
    expected = fit.predict(rows, original=True) * np.exp(fit.resid).mean()
    close(fit.predict(rows, original="mean"), expected)


@pytest.mark.parametrize("response", ["log(y)", "log10(y)", "log1p(y)"])
def test_totals_are_right_where_the_spread_of_the_logs_varies(response, small_blocks):
    def drawn(size, seed):
        random = np.random.default_rng(seed)
        x = random.uniform(0, 1, size)
        return pd.DataFrame({"x": x, "y": np.exp(4 * x + random.normal(0, 1.5 - 1.4 * x))})

    rows, new = drawn(1_000, 0), drawn(3_000, 1)
    fit = rows.lsq.fit(f"{response} ~ x")
    close(fit.predict(original="mean").sum(), rows["y"].sum())
    assert fit.predict(new, original="mean").sum() == pytest.approx(new["y"].sum(), rel=0.06)
    if response == "log(y)":  # Duan's own is far off
        assert np.exp(fit.predict(new)).sum() * np.exp(fit.resid).mean() > 1.2 * new["y"].sum()


def test_a_reciprocal_has_no_mean():
    with pytest.raises(lsq.UnavailableError, match="median"):
        costs(50, 0).lsq.fit("I(1 / y) ~ x").predict(original="mean")


@pytest.mark.parametrize("cv", [None, 2])
def test_auto_covers_rows_among_its_dates_and_widens_after_them(cv, tmp_path):
    def drawn(days, seed):
        random = np.random.default_rng(seed)
        x = random.normal(size=len(days))
        y = 3 * x + 8 * np.sin(days / 40) + random.normal(size=len(days))
        return pd.DataFrame(
            {"x": x, "y": y, "day": pd.Timestamp("2024") + pd.to_timedelta(days, "D")}
        )

    drawn(np.arange(1_200) // 3, 0).lsq.auto("y", cv=cv).save(tmp_path / "fit.json")
    fit = lsq.load(tmp_path / "fit.json")
    for days, low, high in (
        (np.arange(3_000) % 400, 0.91, 0.985),
        (400 + np.arange(500) % 50, 0.85, 1),
    ):
        new = drawn(days, 1)
        band = fit.predict(new, interval="prediction")
        covered = new["y"].between(band["lower"], band["upper"])
        fifths = covered.groupby(pd.qcut(band["prediction"], 5), observed=True).mean()
        assert fifths.between(low, high).all(), fifths


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", ["counts", "costs", "ratings"])
def test_a_value_that_many_rows_share_is_not_missed_by_a_hair(kind, seed):
    random = np.random.default_rng(seed)
    d = pd.DataFrame({"k": random.integers(0, 4, 6_000), "g": random.choice(["a", "b"], 6_000)})
    counts = random.poisson(np.exp(-2 + 0.5 * d["k"] + 0.4 * (d["g"] == "a")))
    costs = counts * random.gamma(3, 10, len(d))
    d["y"] = {"counts": counts, "costs": costs, "ratings": 5 - counts.clip(0, 4)}[kind]
    band = d[:3_000].lsq.auto("y").predict(d[3_000:], interval="prediction")
    covered = d["y"][3_000:].between(band["lower"], band["upper"])
    assert covered.mean() > 0.94
    assert covered.groupby([d["k"], d["g"]]).mean().min() > 0.88
