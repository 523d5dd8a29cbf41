"""A bad series is named with its reason, and the others are forecast as they are without it."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

import lsqformula as lsq

FORMULA = "log(y) ~ lag(log(y))"
NOISE = np.random.default_rng(0).normal(size=120)
CLEAN = pd.DataFrame({"s": np.repeat(list("abc"), 40), "t": np.tile(range(40), 3), "y": 50 + NOISE})
REPEATED = pd.concat([CLEAN, CLEAN.iloc[[78]]], ignore_index=True)
PANEL = {"time": "t", "panel": "s"}
CALLS = {
    "panel": lambda df: df.lsq.fit(FORMULA, **PANEL).forecast(2),
    "groups": lambda df: df.lsq.fit_by("s", FORMULA, time="t").forecast(2),
    "history": lambda df: CLEAN[CLEAN.t < 30].lsq.fit(FORMULA, **PANEL).forecast(2, history=df),
    "auto": lambda df: df.lsq.auto("y", **PANEL).forecast(2),
    "forecaster": lambda df: df.lsq.forecaster("y", 2, **PANEL).forecast(),
    "forecaster's history": lambda df: lsq.forecaster("y", 2, CLEAN, **PANEL).forecast(history=df),
}


@cache
def without_b(call):
    return CALLS[call](CLEAN[CLEAN["s"] != "b"])


def ending_in(value):
    return CLEAN.assign(y=CLEAN["y"].mask(CLEAN.index == 79, value))


@pytest.mark.parametrize(
    ("call", "df", "reason"),
    [
        *((call, REPEATED, "more than once") for call in CALLS),
        *((call, ending_in(y), "infinite") for call in ("panel", "groups") for y in (0, np.inf)),
        ("history", ending_in(0), "infinite"),
        ("auto", ending_in(np.inf), "infinite"),
        ("forecaster", ending_in(np.inf), "infinite"),
        ("forecaster's history", ending_in(np.inf), "infinite"),
    ],
)
def test_a_bad_series_stops_no_other(call, df, reason):
    with pytest.warns(Warning) as caught:
        found = CALLS[call](df)
    assert any("'b'" in str(each.message) and reason in str(each.message) for each in caught)
    assert_frame_equal(found.loc[["a", "c"]], without_b(call).loc[["a", "c"]])


@pytest.mark.parametrize("row", [40, 60, 79])
@pytest.mark.parametrize(
    ("formula", "value"),
    [
        ("diff(log(y)) ~ 1", 0),
        ("diff(log(y)) ~ lags(diff(log(y)), 2)", -1),
        ("log(y / lag(y)) ~ 1", 0),
        ("y ~ moving_average(sqrt(y), 3)", -1),
        (FORMULA, 0),
    ],
)
def test_a_bad_value_under_a_difference_or_a_lag(formula, value, row):
    df = CLEAN.assign(y=CLEAN["y"].mask(CLEAN.index == row, value))
    with pytest.warns(lsq.LsqWarning, match="'b' are left out.* infinite or undefined"):
        found = df.lsq.fit(formula, **PANEL).forecast(2)
    assert_frame_equal(found, df[df["s"] != "b"].lsq.fit(formula, **PANEL).forecast(2))


def test_a_bad_value_among_the_steps_that_arima_errors_take_as_given():
    df = CLEAN.assign(y=CLEAN["y"].mask(CLEAN.index == 42, 0))
    errors = lsq.arima(0, 0, 1, seasonal=(0, 1, 0, 4))
    with pytest.warns(lsq.LsqWarning, match="'b' are left out"):
        found = df.lsq.fit("log(y) ~ 1", errors=errors, **PANEL)
    expected = df[df["s"] != "b"].lsq.fit("log(y) ~ 1", errors=errors, **PANEL)
    assert_frame_equal(found.forecast(2), expected.forecast(2))


def test_a_new_series_without_a_weight_is_named():
    fit = CLEAN.assign(w=2.0).query("s < 'c'").lsq.fit(FORMULA, weights="w", **PANEL)
    with pytest.warns(lsq.LsqWarning, match="'c' have no future weights"):
        ahead = fit.forecast(1, history=CLEAN)
    assert ahead["lower"].isna().tolist() == [False, False, True]


def test_a_guarded_logarithm_keeps_its_series():
    fit = ending_in(0).lsq.fit("y ~ lag(np.where(y > 0, log(y), 0))", **PANEL)
    assert fit.nobs == 117


def test_repeats_in_most_series_are_an_error():
    with pytest.raises(lsq.DataError, match="panel="):
        CALLS["panel"](pd.concat([CLEAN, CLEAN]))


@pytest.mark.parametrize(("value", "named"), [(0, r"log\(y\)"), (np.inf, "'y' is infinite")])
def test_an_infinite_value_without_a_panel_or_in_most_series_is_an_error(value, named):
    with pytest.raises(lsq.DataError, match=named):
        ending_in(value).query("s == 'b'").lsq.fit(FORMULA, time="t")
    most = CLEAN.assign(y=CLEAN["y"].mask(CLEAN.index.isin([39, 79]), value))
    with pytest.raises(lsq.DataError, match=named):
        CALLS["panel"](most)
