import numpy as np
import pandas as pd
import pytest
from references import close, matrices, same_fit

import lsqformula as lsq

pytestmark = pytest.mark.filterwarnings("ignore:Aliased")


def equals_separate_fits(data, keys, formula, **options):
    fits = data.lsq.fit_by(keys, formula, **options)
    assert list(fits) == [key for key, _ in data.groupby(keys)]
    for key, part in data.groupby(keys):
        try:
            alone = part.lsq.fit(formula, **options)
        except lsq.DataError:
            assert fits.theta.loc[key].isna().all()
            continue
        close(fits.theta.loc[key], alone.theta.reindex(fits.theta.columns), 1e-8)
        assert fits.nobs[key] == alone.nobs
        assert fits.rms[key] == pytest.approx(alone.rms, 1e-8, 1e-12)
        if "ridge" not in options:
            close(fits.bse.loc[key], alone.bse.reindex(fits.theta.columns), 1e-8)
        last = key
    same_fit(fits[last], alone)
    return fits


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


def direct(data, rows, formula, weights=None):
    fit = data.iloc[rows].lsq.fit(formula, weights=weights)
    return [*fit.theta, *fit.bse, fit.rms, fit.nobs]


def window_equals(fits, row, expected):
    found = [*fits.theta.iloc[row], *fits.bse.iloc[row], fits.rms.iloc[row], fits.nobs.iloc[row]]
    np.testing.assert_allclose(found, expected, 1e-8)


@pytest.mark.parametrize("formula", ["y ~ x + z", "y ~ 0 + x", "y ~ x + I(x > 1.5)"])
@pytest.mark.parametrize("half_life", [None, 0.9, 10])
@pytest.mark.parametrize("window", [12, "20D", None])
def test_windows_equal_direct_fits(frame, formula, window, half_life):
    data = frame.assign(
        day=pd.Timestamp("2024-01-01")
        + pd.to_timedelta((frame["k"] + 1).groupby(frame["h"]).cumsum(), "D")
    )
    data.loc[::9, "x"], data.loc[5::31, "w"] = np.nan, 0
    data = data.sample(frac=1, random_state=0).reset_index(drop=True)
    fits = data.lsq.rolling(
        formula, window, min_rows=5, half_life=half_life, weights="w", time="day", panel="h"
    )
    for row in range(0, 400, 7):
        past = data[(data["h"] == data["h"][row]) & (data["day"] <= data["day"][row])].sort_values(
            "day"
        )
        past = (
            past[past["day"] > data["day"][row] - pd.Timedelta(window)]
            if window == "20D"
            else past[-(window or 400) :]
        )
        weights = past["w"] * (0.5 ** (np.arange(len(past))[::-1] / half_life) if half_life else 1)
        if (past["x"].notna() & (weights > 0)).sum() < 5:
            assert fits.theta.iloc[row].isna().all()
        else:
            window_equals(fits, row, direct(data, past.index, formula, weights))


def test_windows_forget_an_outlier_on_large_prices():
    random, n = np.random.default_rng(0), 300_000
    data = pd.DataFrame(1e6 + random.normal(size=(n, 2)).cumsum(axis=0), columns=["x", "y"])
    for row in (250 * 1_000, 250 * 1_100 + 17):
        data.loc[row] += 1e7
    fits = data.lsq.rolling("y ~ x", 250)
    assert fits.theta["x"].isna().tolist() == [True] * 249 + [False] * (n - 249)
    for row in (249, 250_000, 250_249, 250_250, 275_100, 275_267, n - 1):
        window_equals(fits, row, direct(data, slice(row - 249, row + 1), "y ~ x"))
    for half_life in (None, 40):
        expanding = data[:60_000].lsq.rolling("y ~ x", None, half_life=half_life)
        for row in (20_000, 59_999):
            weights = np.maximum(0.5 ** (np.arange(row, -1, -1) / (half_life or np.inf)), 1e-300)
            window_equals(expanding, row, direct(data, slice(row + 1), "y ~ x", weights))


def test_ill_conditioned_windows(frame):
    frame["near"] = frame["x"] + np.where(frame.index < 200, 1e-7, 1) * frame["z"]
    fits = frame.lsq.rolling("y ~ x + near", 30)
    for row in (50, 199, 215, 300):
        window_equals(fits, row, direct(frame, slice(row - 29, row + 1), "y ~ x + near"))


def test_one_step_ahead(frame):
    frame.loc[399, "y"] = np.nan
    predictions = frame.lsq.rolling("y ~ lag(y) + x", 20).predictions
    plain = frame.assign(before=frame["y"].shift())
    assert predictions[:20].isna().all()
    for row in (20, 150, 399):
        close(
            predictions[row],
            plain[row - 20 : row].lsq.fit("y ~ before + x").predict(plain[row : row + 1]).item(),
        )


@pytest.mark.parametrize(
    "term", ["scale(x)", "poly(x, 2)", "bs(x, df=4)", "I(x - x.mean())", "x.rank()"]
)
def test_terms_that_see_later_rows_are_refused(frame, term):
    with pytest.raises(lsq.OptionError, match="depends on other rows"):
        frame.lsq.rolling(f"y ~ {term}", 20)


def test_a_group_with_one_cluster_does_not_stop_the_others(frame):
    frame.loc[frame["g"] == "a", "firm"] = 0
    fits = frame.lsq.fit_by("g", "y ~ x", cluster="firm")
    assert fits.bse.loc["a"].isna().all()
    close(fits.theta.loc["a"], frame.query("g == 'a'").lsq.fit("y ~ x").theta)
    close(fits.bse.loc["b"], frame.query("g == 'b'").lsq.fit("y ~ x", cluster="firm").bse)


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ x + C(era)", {}),
        ("y ~ x + C(era)", {"weights": "w"}),
        ("y ~ 0 + x + rate", {}),
        ("y ~ x + rate + hinge(x, 2)", {}),
    ],
)
def test_a_window_with_aliased_columns_predicts_the_rows_that_it_determines(
    frame, formula, options
):
    frame["era"] = frame.index // 45 % 4
    frame["rate"] = 1e-4 * frame["era"]
    predictions = frame.lsq.rolling(formula, 20, **options).predictions
    X = matrices(formula, frame)[1].to_numpy()
    X, y = X / np.abs(X).max(axis=0), frame["y"].to_numpy()
    roots = np.sqrt(frame["w"].to_numpy()) if options else np.ones(400)
    expected = np.full(400, np.nan)
    for row in range(20, 400):
        past = slice(row - 20, row)
        theta, _, rank, _ = np.linalg.lstsq(X[past] * roots[past, None], (y * roots)[past], 1e-9)
        if np.linalg.matrix_rank(X[row - 20 : row + 1], rtol=1e-9) == rank:
            expected[row] = X[row] @ theta
    assert 0 < np.isnan(expected[20:]).sum() < 30
    close(predictions, expected, 1e-8)


@pytest.mark.parametrize("options", [{"constraints": "beds >= 0"}, {"loss": "huber"}], ids=str)
def test_a_small_group_does_not_stop_a_constrained_or_robust_fit_of_the_rest(houses, options):
    fits = houses.lsq.fit_by("zip", "price ~ area + beds", **options)
    alone = houses.query("zip == 95823").lsq.fit("price ~ area + beds", **options)
    close(fits.theta.loc[95823], alone.theta, 1e-8)
    assert 0 < fits.n_singular < len(fits.theta) / 3


@pytest.mark.parametrize("formula", ["y ~ g", "y ~ x * g", "y ~ 0 + g + x"])
@pytest.mark.parametrize("weights", [None, "w"])
def test_a_window_that_lacks_the_baseline_takes_its_first_level(frame, formula, weights):
    frame["g"] = ["a", "b", "c", "d"] * 25 + ["b", "c", "d"] * 50 + ["c", "d"] * 75
    fits = frame.lsq.rolling(formula, 40, weights=weights)
    for row in (90, 200, 399):
        alone = frame[row - 39 : row + 1].lsq.fit(formula, weights=weights)
        close(fits.theta.iloc[row], alone.theta.reindex(fits.theta.columns), 1e-8)
        close(fits.bse.iloc[row], alone.bse.reindex(fits.theta.columns), 1e-8)


def test_windows_forget_an_outlier_before_a_gap(frame):
    frame.loc[49, ["x", "y"]], frame.loc[50:89, "y"] = 1e12, np.nan
    fits = frame.lsq.rolling("y ~ x", 40)
    for row in (95, 100, 130):
        window_equals(fits, row, direct(frame, slice(row - 39, row + 1), "y ~ x"))


def test_an_outlier_in_two_columns_does_not_alias_them_in_other_windows(frame):
    data = frame[["x", "z", "y"]].astype("float32").assign(z=lambda d: d["z"] - 3)
    data.loc[0, ["x", "z"]] = 1e9
    window_equals(
        data.lsq.rolling("y ~ x + z", 30), 399, direct(data, slice(370, 400), "y ~ x + z")
    )


def test_windows_that_are_all_too_short_say_so(frame):
    with pytest.warns(lsq.LsqWarning, match="Every window is NaN.* 26 usable rows"):
        frame.lsq.rolling("y ~ x + C(many)", 20)


def test_an_outlier_does_not_make_a_later_window_predict_what_it_cannot(frame):
    frame.loc[0, "x"] = 1e7
    assert frame.lsq.rolling("y ~ x + I(x**2)", 2, min_rows=2).predictions[5:].isna().all()


def test_a_group_without_the_baseline_keeps_only_constraints_on_differences(frame):
    frame.loc[(frame["h"] == "south") & (frame["g"] == "a"), "g"] = "b"
    south = frame.query("h == 'south'")
    tied = frame.lsq.fit_by("h", "y ~ x + g", constraints="g[T.b] = g[T.c]").theta.loc["south"]
    close(
        tied.dropna(),
        south.lsq.fit("y ~ x + g", constraints="g[T.c] = 0").theta[tied.dropna().index],
    )
    free = frame.lsq.fit_by("h", "y ~ x + g", constraints="g[T.c] >= 5").theta.loc["south"]
    close(free, south.lsq.fit("y ~ x + g").theta.reindex(free.index))
