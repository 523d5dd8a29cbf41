"""A fit for each group or response, against a loop of separate fits."""

import numpy as np
import pandas as pd
import pytest
from references import close, same_fit

import lsqformula as lsq
from lsqformula.fitting.many import separate

pytestmark = pytest.mark.filterwarnings("ignore:Aliased")


def in_table(fits, key, values):
    """A separate fit's values as a table's row. Without a level, those on a baseline may go."""
    values = values.reindex(fits.theta.columns)
    of_levels = values.index.str.contains(r"\[[TS]\.")
    if not values[of_levels].isna().any():
        return values
    interacts = values.index.str.startswith("x:").any()
    on_baseline = of_levels | values.index.isin(["Intercept", "x" if interacts else ""])
    return values.mask(on_baseline & fits.theta.loc[key].isna())


def equals_separate_fits(data, keys, formula, **options):
    fits = data.lsq.fit_by(keys, formula, **options)
    assert list(fits) == [key for key, _ in data.groupby(keys)]
    for key, part in data.groupby(keys):
        try:
            alone = part.lsq.fit(formula, **options)
        except lsq.DataError:
            assert fits.theta.loc[key].isna().all()
            continue
        close(fits.theta.loc[key], in_table(fits, key, alone.theta), 1e-8)
        assert fits.nobs[key] == alone.nobs
        assert fits.rms[key] == pytest.approx(alone.rms, 1e-8, 1e-12)
        if "ridge" not in options:
            close(fits.bse.loc[key], in_table(fits, key, alone.bse), 1e-8)
        last = key
    same_fit(fits[last], alone)
    return fits


@pytest.fixture
def separate_fits(monkeypatch):
    """Counts the groups that are fitted by themselves."""
    keys, fit = [], separate.SeparateFitter.fit
    monkeypatch.setattr(
        separate.SeparateFitter,
        "fit",
        lambda self, key, *a, **k: keys.append(key) or fit(self, key, *a, **k),
    )
    return keys


def computed(values):
    return values if isinstance(values, pd.Series | pd.DataFrame) else values.compute()


def with_gaps_and_times(frame):
    frame.loc[::17, "x"] = np.nan
    frame.loc[5::23, "y"] = np.nan
    return frame.assign(t=frame.groupby(["g", "h"]).cumcount() * np.where(frame["g"] == "a", 2, 1))


def equals_a_loop(fits, data, key, formula, tolerance=1e-8, **options):
    new = data.assign(x=data["x"] * 1.5 - 0.2)
    predicted = computed(fits.predict(new, unseen="nan"))
    resid, fitted = computed(fits.resid), computed(fits.fittedvalues)
    for label, part in data.groupby(key):
        alone = part.lsq.fit(formula, **options)
        close(fits.theta.loc[label], in_table(fits, label, alone.theta), tolerance)
        close([fits.rsquared[label], fits.rms[label]], [alone.rsquared, alone.rms], tolerance)
        if "ridge" not in options:
            close(fits.bse.loc[label], in_table(fits, label, alone.bse), tolerance)
            pvalues = in_table(fits, label, alone.pvalues)
            if formula.count("~") == 2 and "Anderson" in str(alone.summary()):
                close(fits[label].pvalues, alone.pvalues, 100 * tolerance)
                pvalues[:] = np.nan  # which t cannot test
            close(fits.pvalues.loc[label], pvalues, 100 * tolerance)
        close(resid[part.index], alone.resid, 100 * tolerance)
        close(fitted[part.index], alone.fittedvalues, tolerance)
        close(predicted[part.index], alone.predict(new.loc[part.index], unseen="nan"), tolerance)


@pytest.mark.parametrize("keys", ["h", "firm", ["many", "k"]], ids=str)
@pytest.mark.parametrize(
    "right",
    [
        "x + z",
        "0 + x + z",
        "x + g",
        "C(g, contr.sum) + x",
        "poly(x, 2)",
        "t + condo",
        "x + I(2 * x)",
    ],
)
def test_groups_equal_separate_fits(frame, keys, right):
    frame["t"] = 1e6 * frame["firm"] + 1e5 * frame["many"] + frame["z"]
    frame["condo"] = (frame["x"] > 1.2) * 0.3 + 0.1
    frame.loc[::13, "x"] = np.nan
    equals_separate_fits(frame, keys, f"y ~ {right}")


@pytest.mark.parametrize(
    "options",
    [{"weights": "w"}, {"cov_type": "HC1"}, {"ridge": 2}, {"cv": 3}, {"cluster": "firm"}],
    ids=str,
)
def test_options(frame, options, small_blocks):
    equals_separate_fits(frame, "g", "y ~ x + z", **options)


@pytest.mark.parametrize("right", ["lag(y) + trend()", "fourier(5, 1)"])
def test_lags_stay_within_groups(frame, right):
    frame["t"] = frame.groupby("k").cumcount() * np.where(frame["k"] == 2, 2, 1) + 3 * frame["k"]
    equals_separate_fits(frame.drop([30, 31]), "k", f"y ~ {right}", time="t")
    equals_separate_fits(frame, "k", f"y ~ {right}", panel="h")


def test_small_groups_are_counted(frame):
    frame.loc[0, "g"], frame.loc[1, ["g", "y"]], frame.loc[2, "g"] = "one", ("empty", np.nan), None
    fits = frame.lsq.fit_by("g", "y ~ x")
    assert (fits.n_singular, fits.nobs.sum(), fits.nobs["empty"]) == (2, 398, 0)
    close(fits.theta.loc["one"], [frame["y"][0], np.nan])
    with pytest.raises(KeyError, match="Did you mean 'one'"):
        fits["onee"]


def test_a_group_with_one_cluster_does_not_stop_the_others(frame):
    frame.loc[frame["g"] == "a", "firm"] = 0
    fits = frame.lsq.fit_by("g", "y ~ x", cluster="firm")
    assert fits.bse.loc["a"].isna().all()
    close(fits.theta.loc["a"], frame.query("g == 'a'").lsq.fit("y ~ x").theta)
    close(fits.bse.loc["b"], frame.query("g == 'b'").lsq.fit("y ~ x", cluster="firm").bse)


@pytest.mark.parametrize("options", [{"constraints": "beds >= 0"}, {"loss": "huber"}], ids=str)
def test_a_small_group_does_not_stop_a_constrained_or_robust_fit_of_the_rest(houses, options):
    sizes = houses["zip"].value_counts()
    zips = [*sizes.index[:6], *(sizes.index[sizes == size].min() for size in (1, 3, 4))]
    fits = houses[houses["zip"].isin(zips)].lsq.fit_by("zip", "price ~ area + beds", **options)
    alone = houses.query("zip == 95823").lsq.fit("price ~ area + beds", **options)
    close(fits.theta.loc[95823], alone.theta, 1e-8)
    assert 0 < fits.n_singular < len(fits.theta) / 3


def test_a_group_without_the_baseline_keeps_only_constraints_on_differences(frame):
    frame.loc[(frame["h"] == "south") & (frame["g"] == "a"), "g"] = "b"
    south = frame.query("h == 'south'")
    tied = frame.lsq.fit_by("h", "y ~ x + g", constraints="g[T.b] = g[T.c]")["south"].theta
    close(
        tied.dropna(),
        south.lsq.fit("y ~ x + g", constraints="g[T.c] = 0").theta[tied.dropna().index],
    )
    free = frame.lsq.fit_by("h", "y ~ x + g", constraints="g[T.c] >= 5")["south"].theta
    close(free, south.lsq.fit("y ~ x + g").theta.reindex(free.index))


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ x + z + offset(w)", {"weights": "k"}),
        ("y ~ 0 + x + z", {"cov_type": "HC0"}),
        ("y ~ 0 + h + x", {"cov_type": "HC1", "weights": "w"}),
        ("y ~ x + I(2 * x) + I(z + 1e6)", {"cov_type": "HC2", "weights": "w"}),
        ("y ~ x + C(many % 2):z", {"cov_type": "HC3", "freq_weights": "k"}),
        ("y ~ x + z", {"cluster": "firm", "weights": "w"}),
        ("y ~ x + z", {"cluster": ["firm", "many"]}),
        ("y ~ x + z", {"cluster": ["k^h", "many"]}),
        ("y ~ x + z", {"cov_type": "HAC", "maxlags": 3}),
        ("y ~ x + z", {"cov_type": "HAC", "maxlags": 3, "time": "t", "panel": "h"}),
        ("y ~ lag(y) + trend() + fourier(7, 1) + x", {"time": "t", "panel": "h"}),
        ("y ~ x + I(z + 1e4)", {"ridge": 30}),
        ("y ~ poly(x, 3, raw=True)", {"cov_type": "HC1"}),
    ],
    ids=str,
)
def test_groups_are_solved_together(frame, formula, options, separate_fits, small_blocks):
    frame = with_gaps_and_times(frame)
    fits = frame.lsq.fit_by("g", formula, **options)
    assert not separate_fits
    equals_a_loop(fits, frame, "g", formula, **options)


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ lag(y) + trend() + fourier(7, 1) + scale(x)", {"time": "t", "panel": "h"}),
        ("scale(y) ~ center(x) * standardize(z)", {}),
        ("y ~ poly(x, 3) + I(z / z.std() - median(z))", {"cov_type": "HC1"}),
        ("y ~ bs(x, df=6) + ns(z, df=3)", {"weights": "w"}),
        ("y ~ 0 + bs(x, knots=[0], degree=2, include_intercept=True)", {}),
        ("y ~ cr(x, df=5) + h:ns(scale(z), df=1)", {}),
    ],
    ids=str,
)
def test_each_group_learns_its_own_terms(frame, formula, options, small_blocks):
    frame = with_gaps_and_times(frame)
    equals_a_loop(frame.lsq.fit_by("g", formula, **options), frame, "g", formula, **options)


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ x + C(many)", {"cov_type": "HC1"}),
        ("y ~ h + x * C(many % 15)", {}),
        ("y ~ x + C(many, contr.sum)", {}),
        ("y ~ x + cc(z, df=3)", {}),
        ("y ~ x + h", {"ridge": 2}),
        ("y ~ x + bs(k, df=6)", {}),
        ("y ~ x | k + h", {"cluster": "firm"}),
        ("y ~ h | x ~ z + w", {}),
        ("y ~ a + b * x / z**c", {"start": {"a": 0, "b": 2, "c": 0.1}}),
        ("y ~ x + s(z)", {}),
        ("y ~ x + z", {"loss": "huber"}),
    ],
    ids=str,
)
def test_groups_with_columns_of_their_own(frame, formula, options):
    frame = frame[(frame["g"] != "a") | (frame["many"] > 0)]
    equals_a_loop(frame.lsq.fit_by("g", formula, **options), frame, "g", formula, **options)


def test_ill_conditioned_and_exact_groups_are_solved_together(frame, separate_fits):
    frame["x"] = 1.1 + 0.05 * frame["k"] + 1e-4 * frame["x"]
    formula = "y ~ x + I(x**2) + z"
    fits = frame.lsq.fit_by("k", formula, cov_type="HC1")
    exact = frame.assign(y=frame["x"] * frame["k"] - frame["z"] / 3).lsq.fit_by("k", "y ~ x + z")
    assert not separate_fits
    equals_a_loop(fits, frame, "k", formula, 1e-5, cov_type="HC1")
    for key, part in frame.groupby("k"):
        close(fits.theta.loc[key], part.lsq.fit(formula).theta, 1e-9)
    close(exact.theta["x"], range(4), 1e-8)
    assert exact.rms.max() < 1e-15


@pytest.mark.parametrize("chunk", [60, 150, 1_000])
@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ x + z", {"cov_type": "HC1"}),
        ("y ~ bs(x, df=4)", {}),
        ("y ~ x + h", {"ridge": 1}),
        ("y ~ x", {"cov_type": "HAC", "maxlags": 2}),
    ],
    ids=str,
)
def test_a_lazy_source_is_read_a_few_times(frame, formula, options, chunk, monkeypatch):
    monkeypatch.setattr(separate, "CHUNK_ROWS", chunk)
    monkeypatch.setattr(separate, "_MEMORY_BYTES", 2_000)
    frame["part"], reads = np.minimum(frame["firm"] // 4, 5), []
    fits = lsq.fit_by(
        "part", formula, lambda: reads.append(1) or [frame[:150], frame[150:]], **options
    )
    assert len(reads) <= 10
    equals_a_loop(fits, frame, "part", formula, **options)


def test_predict_names_what_it_cannot_answer(frame):
    frame = frame[(frame["h"] == "north") | (frame["g"] != "c")]
    fits = frame.lsq.fit_by(["h", "k"], "y ~ x + g")
    new = pd.DataFrame(
        {"h": ["south", "north", None, "north"], "k": [1, 9, 0, 2], "g": "c", "x": 1.0},
        [3, 3, 1, 0],
    )
    with pytest.raises(lsq.DataError, match=r"In the group \('south', 1\).*level 'c'"):
        fits.predict(new)
    with pytest.raises(lsq.DataError, match=r"No fit was made for 'h', 'k' = \('north', 9\)"):
        fits.predict(new[1:])
    with pytest.raises(lsq.LsqError, match="'x'"):
        fits.predict(new.drop(columns="x"))
    band = fits.predict(new, unseen="nan", interval="prediction")
    assert band["upper"].isna().tolist() == [True, True, True, False]
    close(band[3:], fits["north", 2].predict(new[3:], interval="prediction"))
    close(fits.predict(new[:1], unseen="mean"), fits["south", 1].predict(new[:1], unseen="mean"))
    close(fits.predict(), fits.fittedvalues)
    lazy = fits.predict(lambda: [new[:2], new[2:]], unseen="nan", interval="prediction")
    close(lazy.compute(), band)


def test_the_test_error_is_pooled(frame):
    frame.loc[:1, "g"] = "tiny"
    cv = frame.lsq.fit_by("g", "y ~ x", cv=4).cv
    alone = [part.lsq.fit("y ~ x", cv=4).cv for _, part in frame[2:].groupby("g")]
    predictions = pd.concat([one.predictions for one in alone]).reindex(frame.index)
    close(cv.predictions, predictions)
    close(cv.rms, np.sqrt(((frame["y"] - predictions) ** 2).mean()))
    close(cv.table["test_rms"], [*(one.rms for one in alone), np.nan])
    assert "on 398 (2 unscored)" in repr(cv)
    assert cv.table["n_unscored"].tolist() == [0, 0, 0, 2]


def test_forecast_and_save(frame, tmp_path):
    frame["t"] = frame.groupby(["g", "h"]).cumcount()
    future = frame.groupby(["g", "h"]).tail(2)
    past, formula = frame.drop(future.index), "y ~ lag(y) + trend() + x"
    fits = past.lsq.fit_by(["g", "h"], formula, time="t", cv=3)
    fits.save(tmp_path / "fits.json")
    loaded = lsq.load(tmp_path / "fits.json")
    assert fits.forecast(2, future).index.names == ["g", "h", "t"]
    for key, part in past.groupby(["g", "h"]):
        alone, later = part.lsq.fit(formula, time="t"), future.groupby(["g", "h"]).get_group(key)
        close(fits.resid[part.index], alone.resid)
        for found in (fits, loaded):
            close(found.forecast(2, future).loc[key], alone.forecast(2, later))
            close(found.predict(frame)[part.index], alone.fittedvalues)
    for name in ("theta", "pvalues", "rsquared", "nobs"):
        assert getattr(loaded, name).equals(getattr(fits, name))
    close(loaded.cv.rms, fits.cv.rms)
    with pytest.raises(lsq.UnavailableError, match="training rows"):
        _ = loaded.resid


def test_several_responses(frame, tmp_path):
    fits = frame.lsq.fit("y + z ~ x + g")
    alone = frame.lsq.fit("z ~ x + g")
    close(fits.resid["z"], alone.resid)
    close(fits.pvalues.loc["z"], alone.pvalues)
    close(fits.rsquared["z"], alone.rsquared)
    fits.save(tmp_path / "fits.json")
    close(lsq.load(tmp_path / "fits.json").predict(frame), fits.fittedvalues)


@pytest.mark.parametrize("options", [{}, {"cov_type": "HC3", "weights": "w"}])
def test_raw_powers_of_a_rate_that_hardly_moves(options):
    random = np.random.default_rng(0)
    rows = pd.DataFrame(random.normal(size=(200, 3)), columns=["x", "y", "q"])
    rows = rows.assign(key=np.arange(200) // 40, w=random.uniform(1, 2, 200))
    rows["q"] = 1.1 + rows["key"] + rows["q"] * np.where(rows["key"], 1e-4, 1)
    formula = "y ~ I(x + 1000) + poly(q, 3, raw=True)"
    fits = rows.lsq.fit_by("key", formula, **options)
    for key, own in rows.groupby("key"):
        alone = own.lsq.fit(formula, **options)
        np.testing.assert_allclose(fits.theta.loc[key], alone.theta, rtol=1e-9)
        np.testing.assert_allclose(fits.bse.loc[key], alone.bse, rtol=1e-9)
        np.testing.assert_allclose(fits.resid[own.index], alone.resid, atol=1e-8)
        np.testing.assert_allclose(fits.rsquared[key], alone.rsquared, rtol=1e-9)


@pytest.mark.parametrize(
    ("penalty", "cv"), [("ridge", 4), ("ridge", "k"), ("lasso", lsq.kfold(3, seed=5))], ids=str
)
def test_a_penalty_is_chosen_on_the_folds_given(frame, penalty, cv, tmp_path):
    options, right = {penalty: "cv", "cv": cv}, "x + z + many + firm"
    groups = {key: rows.lsq.fit(f"y ~ {right}", **options) for key, rows in frame.groupby("h")}
    responses = {name: frame.lsq.fit(f"{name} ~ {right}", **options) for name in "yw"}
    for fits, expected in [
        (frame.lsq.fit_by("h", f"y ~ {right}", **options), groups),
        (lsq.fit_by("h", f"y ~ {right}", lambda: [frame[:99], frame[99:]], **options), groups),
        (frame.lsq.fit(f"y + w ~ {right}", **options), responses),
    ]:
        fits.save(tmp_path / "fits.json")
        loaded = lsq.load(tmp_path / "fits.json")
        for key, alone in expected.items():
            for theta in fits.theta.loc[key], fits[key].theta, loaded[key].theta:
                close(theta, alone.theta, 1e-7)
        close(loaded.predict(frame), fits.predict(frame))


def test_a_group_too_small_for_the_folds_that_choose_its_penalty_has_no_fit(frame):
    fits = frame.assign(few=frame.index < 7).lsq.fit_by("few", "y ~ x + z", lasso="cv", cv=10)
    assert fits.theta.loc[True].isna().all() and fits.theta.loc[False].notna().all()
    assert fits.cv.table["n_unscored"].tolist() == [0, 7]
    with pytest.raises(lsq.OptionError, match="10 folds of only 7"):
        fits[True]


def test_a_saved_note_does_not_quote_the_group_that_failed(frame, tmp_path):
    frame.loc[:1, "g"] = "tiny"
    fits = frame.lsq.fit_by("g", "y ~ poly(x, 3)")
    assert "1 could not be fitted, such as tiny" in str(fits.summary())
    fits.save(tmp_path / "fits.json")
    assert "1 could not be fitted." in str(lsq.load(tmp_path / "fits.json").summary())


@pytest.mark.parametrize("formula", ["log(y) ~ x + offset(z)", "y ~ x + z"])
def test_an_edit_to_one_cell_behind_the_groups_is_noticed(formula):
    values = np.random.default_rng(0).uniform(1, 2, size=(400_000, 4))
    values[:, 3] = np.arange(len(values)) % 3
    values[7, 1] = np.nan
    values[8, 3] = np.nan
    rows = pd.DataFrame(values, columns=["y", "x", "z", "g"], copy=False)
    before, after = (rows.lsq.fit_by("g", formula, weights="z") for _ in range(2))
    assert before.fittedvalues.count() == before.resid.count() == len(rows) - 2
    assert before[2].nobs == before.nobs[2]
    values[5, 1] = 9
    if int(pd.__version__[0]) < 3:  # without copy-on-write, the fits have a copy
        close(after.resid, before.resid)
        return
    for read in (lambda: after.resid, lambda: after.fittedvalues, lambda: after[2]):
        with pytest.raises(lsq.DataError, match="array behind"):
            read()
