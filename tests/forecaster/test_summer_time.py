"""A daily pattern keeps its hours on the local clock when summer time starts or ends."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import lsqformula as lsq

SPRING, AUTUMN = "2024-03-31 01:00", "2024-10-27 01:00"  # the changes in Berlin, in UTC


def office_load(times):
    return np.where((times.hour >= 9) & (times.hour < 17), 100.0, 20.0)


def observed(change, hours_later, freq="h", zone="Europe/Berlin"):
    end = pd.Timestamp(change, tz="UTC") + pd.Timedelta(hours=hours_later)
    times = pd.date_range(end - pd.Timedelta(days=40), end, freq=freq).tz_convert(zone)
    noise = np.random.default_rng(0).normal(0, 0.5, len(times))
    return pd.DataFrame({"t": times, "y": office_load(times) + noise})


@pytest.mark.parametrize("change", [SPRING, AUTUMN])
@pytest.mark.parametrize("hours_later", [-6, -1, 0, 1, 46])
@pytest.mark.parametrize(("freq", "horizon"), [("h", 24), ("30min", 48)])
def test_the_pattern_keeps_its_hours(change, hours_later, freq, horizon):
    df = observed(change, hours_later, freq)
    ahead = df.lsq.forecaster("y", horizon, time="t").forecast()
    following = pd.date_range(df["t"].iloc[-1], periods=horizon + 1, freq=freq)[1:]
    assert ahead.index.tolist() == following.tolist()
    assert_allclose(ahead["prediction"], office_load(following), atol=4)  # an hour off is 80


@pytest.mark.parametrize("change", [SPRING, AUTUMN])
@pytest.mark.parametrize("fitted_until", [-30, 0, 10])
def test_newer_rows_continue_a_saved_forecaster(change, fitted_until, tmp_path):
    df = observed(change, 46)
    split = len(df) - 46 + fitted_until
    df[:split].lsq.forecaster("y", 24, time="t").save(tmp_path / "model.json")
    model = lsq.load(tmp_path / "model.json")
    ahead = model.forecast(history=df[split:])
    assert_allclose(ahead, model.forecast(history=df))
    assert_allclose(ahead["prediction"], office_load(ahead.index), atol=4)


def test_series_that_end_on_either_side_of_a_change():
    df = pd.concat([observed(AUTUMN, hours).assign(id=hours) for hours in (-50, -6, 0, 46)])
    ahead = df.lsq.forecaster("y", 24, time="t", panel="id").forecast()
    assert_allclose(ahead["prediction"], office_load(ahead.index.get_level_values("t")), atol=4)


def test_a_zone_without_summer_time_changes_nothing():
    df = observed(SPRING, 5, zone="Asia/Kolkata")
    naive = df.assign(t=df["t"].dt.tz_localize(None))
    zoned, plain = (d.lsq.forecaster("y", 24, time="t").forecast() for d in (df, naive))
    assert_allclose(zoned, plain, rtol=1e-12)
