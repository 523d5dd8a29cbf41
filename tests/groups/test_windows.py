"""A fit for each window, against direct fits of the window's rows."""

import numpy as np
import pandas as pd
import pytest
from references import close, matrices

import lsqformula as lsq

pytestmark = pytest.mark.filterwarnings("ignore:Aliased")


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
    for row in range(0, 400, 19):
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


@pytest.mark.parametrize("formula", ["y ~ g", "y ~ x * g", "y ~ 0 + g + x"])
@pytest.mark.parametrize("weights", [None, "w"])
def test_a_window_that_lacks_the_baseline_takes_its_first_level(frame, formula, weights):
    frame["g"] = ["a", "b", "c", "d"] * 25 + ["b", "c", "d"] * 50 + ["c", "d"] * 75
    fits = frame.lsq.rolling(formula, 40, weights=weights)
    for row in (90, 200, 399):
        alone = frame[row - 39 : row + 1].lsq.fit(formula, weights=weights)
        # Its coefficients then mean something else than their columns do, and are left out.
        shown = row == 90 or formula == "y ~ 0 + g + x"
        for table, values in (fits.theta, alone.theta), (fits.bse, alone.bse):
            close(table.iloc[row], values.reindex(table.columns) * (1 if shown else np.nan), 1e-8)
        close(fits.fittedvalues.iloc[row], alone.fittedvalues.iloc[-1], 1e-8)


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


@pytest.mark.parametrize("options", [{}, {"ridge": 5}], ids=str)
@pytest.mark.parametrize(
    "right", ["x + I(z + 1e5)", "0 + x", "0 + h + x", "q + I(q**2) + offset(x)"]
)
def test_windows_have_what_a_fit_has(frame, right, options):
    frame["q"] = 1.1 + 1e-4 * frame["x"].cumsum()
    frame.loc[::11, "y"] = np.nan
    fits = frame.lsq.rolling(f"y ~ {right}", 30, weights="w", **options)
    assert fits.rsquared[:29].isna().all() and fits.resid[:29].isna().all()
    for row in range(29, 400, 37):
        alone = frame[row - 29 : row + 1].lsq.fit(f"y ~ {right}", weights="w", **options)
        close(fits.theta.loc[row], alone.theta, 1e-8)
        close([fits.rms[row], fits.rsquared[row]], [alone.rms, alone.rsquared], 1e-8)
        close(
            [fits.resid[row], fits.fittedvalues[row]],
            [alone.resid[row], alone.fittedvalues[row]],
            1e-6,
        )
        if not options:
            close(fits.pvalues.loc[row], alone.pvalues, 1e-7)


@pytest.mark.parametrize("window", [8, None])
def test_exact_windows(frame, window):
    frame["step"] = frame.index // 50 % 2 * 0.3
    fits = frame.assign(y=frame["x"] / 3 - frame["step"]).lsq.rolling("y ~ x + step", window)
    close(fits.theta["x"][7:], np.full(393, 1 / 3), 1e-12)
    varies = frame["step"].rolling(window or 400, 1).std() > 1e-3
    close(fits.theta["step"][7:], np.where(varies, -1, np.nan)[7:], 1e-12)
    assert fits.rms.max() < 1e-15


@pytest.mark.parametrize("frequency", ["D", "ME"])
def test_windows_of_calendar_months(frame, frequency):
    frame["day"] = pd.date_range("2023-01-31", periods=200, freq=frequency).repeat(2)
    frame["h"] = ["a", "b"] * 200
    fits = frame.lsq.rolling("y ~ x", "3M", time="day", panel="h")
    for row in range(20, 400, 9):
        day = frame["day"][row]
        bound = day - (pd.offsets.MonthEnd(3) if day.is_month_end else pd.DateOffset(months=3))
        rows = frame[frame["day"].between(bound, day, "right") & (frame["h"] == frame["h"][row])]
        assert fits.nobs[row] == len(rows)
        close(fits.theta.loc[row], rows.lsq.fit("y ~ x").theta, 1e-8)
