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


@pytest.mark.parametrize(("freq", "horizon"), [("h", 8), ("15min", 32)])
def test_steps_that_the_skipped_hour_moves_past_the_horizon(freq, horizon):
    df = observed(SPRING, -2, freq)
    ahead = df.lsq.forecaster("y", horizon, time="t").forecast()
    assert ahead.index[-1].hour == 9
    assert_allclose(ahead["prediction"], office_load(ahead.index), atol=4)


def test_a_horizon_shorter_than_the_skipped_hour():
    df = observed(SPRING, -0.25, "15min")
    df["y"] += 30 * (df["t"].dt.hour == 3)
    assert_allclose(df.lsq.forecaster("y", 2, time="t").forecast()["prediction"], 50, atol=4)


@pytest.mark.parametrize("last_hour", [9, 17])
def test_a_last_value_at_the_edge_of_office_hours_is_no_outlier(last_hour):
    df = observed(SPRING, -48 + last_hour - 2)
    assert df["t"].iloc[-1].hour == last_hour
    ahead = df.lsq.forecaster("y", 24, time="t").forecast()
    assert_allclose(ahead["prediction"], office_load(ahead.index), atol=4)


def test_text_with_two_offsets_is_refused_with_both_readings():
    df = observed(SPRING, 46)
    as_saved = df.assign(t=df["t"].astype(str))
    for call in (
        lambda: as_saved.lsq.forecaster("y", 24, time="t"),
        lambda: as_saved.lsq.fit("y ~ season()", time="t"),
    ):
        with pytest.raises(lsq.DataError, match=r"several offsets.*utc=True.*tz_convert"):
            call()
    assert as_saved[:500].lsq.fit("y ~ season()", time="t").rms < 1
