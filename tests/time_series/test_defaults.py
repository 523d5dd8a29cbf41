"""What a time series gets without asking: its order, and folds that suit it."""

import itertools

import numpy as np
import pandas as pd
import pytest
from references import close
from scipy import optimize

import lsqformula as lsq


@pytest.fixture
def months():
    rng = np.random.default_rng(0)
    index = pd.date_range("2001-01-01", periods=144, freq="MS", name="date")
    columns = {"x": rng.normal(size=144).cumsum(), "z": rng.normal(size=144)}
    season = np.tile(rng.normal(size=12), 12)
    return pd.DataFrame({**columns, "y": rng.normal(size=144).cumsum() + 3 * season}, index)


@pytest.mark.parametrize(
    "result",
    [
        lambda df, **o: df.lsq.fit("y ~ x", cv=5, **o).cv.rms,
        lambda df, **o: df.lsq.fit("y ~ x + z", lasso="cv", **o).theta,
        lambda df, **o: df.lsq.fit("y ~ x + z", **o).importance(),
        lambda df, **o: df.lsq.tune("y ~ poly(x, d)", {"d": [1, 2, 5]}, **o).best.cv.rms,
    ],
)
def test_an_index_of_dates_makes_the_default_folds_go_forward(months, result):
    shuffled = months.sample(frac=1, random_state=0)
    close(result(shuffled), result(months.reset_index(), time="date"))


def test_auto_and_lazy_sources_and_series_options_go_forward_too(months, tmp_path):
    plain = months.reset_index(drop=True)
    expected = plain.lsq.fit("y ~ x", cv=lsq.forward(3)).cv.rms
    months.to_parquet(path := tmp_path / "months.parquet")
    close(lsq.fit("y ~ x", path, cv=3).cv.rms, expected)
    close(plain.lsq.fit("y ~ x", cv=3, cov_type="HAC", maxlags=2).cv.rms, expected)
    close(plain.lsq.fit("y ~ x", cv=3, step="rows").cv.rms, expected)
    assert "forward" in str(lsq.auto("y", months[["y"]][35::-1], cv=2).cv)


@pytest.mark.parametrize("layout", ["%Y-%m", "%Y-%m-%d", "%Y-%m-%dT%H:%M:%S"])
def test_an_index_of_iso_text_orders_the_rows(months, layout):
    newest_first = months.set_axis(months.index.strftime(layout))[::-1]
    found, expected = (df.lsq.fit("y ~ lag(y)").forecast(2) for df in (newest_first, months))
    close(found, expected)
    assert list(found.index) == list(expected.index)


def test_an_index_of_spans_orders_the_rows_and_one_of_codes_does_not(months):
    expected = months.lsq.fit("y ~ lag(y)").theta
    spans = months.set_axis(pd.to_timedelta(range(144), "D"))[::-1]
    codes = months.set_axis([f"2019-{99 - i % 90}-{i:02}" for i in range(144)])
    for frame in (spans, codes):
        close(frame.lsq.fit("y ~ lag(y)").theta, expected)


def test_lazy_hac_errors_refuse_an_index_that_skips_steps(months, tmp_path):
    options, path = {"cov_type": "HAC", "maxlags": 4}, tmp_path / "months.parquet"
    months.to_parquet(path, row_group_size=50)
    close(lsq.fit("y ~ x", path, **options).bse, months.lsq.fit("y ~ x", **options).bse)
    months.drop(months.index[70]).to_parquet(path, row_group_size=70)
    with pytest.raises(lsq.DataError, match="skips some after 2006-10-01"):
        lsq.fit("y ~ x", path, **options)


@pytest.mark.parametrize("length", [72, 144])
def test_the_first_fold_is_long_enough_for_a_seasonal_process(months, length):
    airline, series = lsq.arima(0, 1, 1, seasonal=(0, 1, 1, 12)), months[:length]
    table = series.lsq.fit("y ~ 1", errors=airline, cv=5).cv.table
    first = series[: length - table["n_test"].sum()]
    assert len(first) >= 13 + 2 * 12
    close(table[["ma1", "sma1"]].iloc[0], first.lsq.fit("y ~ 1", errors=airline).theta, 1e-5)


def test_the_search_for_a_process_passes_a_unit_root():
    y = 5 * 1.05 ** np.arange(60) - 20 + np.random.default_rng(1).normal(size=60).cumsum()

    def innovations(theta):
        found = [0.0]
        for before, now in itertools.pairwise(y):
            found.append(now - theta[0] - theta[1] * before - theta[2] * found[-1])
        return found

    constant, ar, ma = optimize.least_squares(innovations, [0, 1, 0], ftol=1e-14, xtol=1e-14).x
    fit = pd.DataFrame({"y": y}).lsq.fit("y ~ 1", errors=lsq.arima(1, 0, 1, method="css"))
    assert ar > 1
    close(fit.theta, [constant / (1 - ar), ar, ma], 1e-4)


def test_a_choice_within_a_short_fold_takes_fewer_folds(months):
    panel = months.assign(firm=np.arange(144) // 18, year=np.arange(144) % 18)
    for frame, formula, options in (
        (panel, "y ~ lag(y) + x", {"time": "year", "panel": "firm"}),
        (months, "lead(y, 8) ~ x + z", {}),
    ):
        chosen = frame.lsq.fit(formula, ridge="cv", cv=5, **options).cv
        plain = frame.lsq.fit(formula, cv=5, **options).cv
        assert chosen.table["n_test"].equals(plain.table["n_test"])
        assert chosen.rms == pytest.approx(plain.rms, rel=0.3)


def test_groups_lack_folds_one_by_one_but_not_all_together(months):
    frame = months.reset_index(drop=True).assign(g=np.arange(144) >= 140)
    formula, options = "y ~ lag(y) + x", {"ridge": "cv", "cv": 5}
    found = frame.lsq.fit_by("g", formula, **options).cv
    close(found.rms, frame[:140].lsq.fit(formula, **options).cv.rms)
    with pytest.raises(lsq.OptionError, match=r"No group can be validated.* only 1 groups"):
        _ = frame.lsq.fit_by("g", "y ~ x", cv=lsq.kfold(5, group="g")).cv


def test_a_forecast_names_the_column_that_its_last_error_lacks(months):
    months.loc[months.index[-1], "z"] = np.nan
    with pytest.raises(lsq.DataError, match="needs z"):
        months.lsq.fit("y ~ z", errors=lsq.arima(1, 0, 0, method="css")).forecast(1, {"z": [1.0]})


def test_folds_that_go_forward_by_default_lose_no_rows(months):
    gaps = months.set_axis(months.index.where(np.arange(144) % 3 > 0))
    with pytest.raises(lsq.DataError, match=r"48 rows have no date.*kfold"):
        gaps.lsq.fit("y ~ x", cv=5)
    named = {"cv": lsq.kfold(5), "lasso": "cv"}
    expected = months.reset_index(drop=True).lsq.fit("y ~ x + z", **named)
    close(gaps.lsq.fit("y ~ x + z", **named).cv.table, expected.cv.table)


def test_importance_on_few_dates_and_for_one_of_two_responses(months):
    close(months.lsq.fit("y + z ~ x")["y"].importance(), months.lsq.fit("y ~ x").importance())
    few = months.set_axis(months.index[np.arange(144) % 3])
    close(few.lsq.fit("y ~ x").importance(), few.lsq.fit("y ~ x", cv=2).importance())
