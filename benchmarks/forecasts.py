"""Forecasts and backtests of an autoregression."""

import numpy as np
import pandas as pd
from harness import job

import lsqformula as lsq

LAGS = 24


def hourly(rows):
    from scipy.signal import lfilter

    y = lfilter([1], [1, -0.9], np.random.default_rng(0).normal(size=rows))
    return pd.DataFrame({"y": y}, pd.date_range("2024", periods=rows, freq="h"))


@job("forecasts", 8_760)
def week_ahead(rows):
    from statsmodels.tsa.ar_model import AutoReg

    data = hourly(rows)
    ours, theirs = data.lsq.ar("y", LAGS, intercept=True), AutoReg(data["y"], LAGS).fit()
    return {
        "ours": lambda: ours.forecast(168)["prediction"].iloc[0],
        "statsmodels, without intervals": lambda: theirs.forecast(168).iloc[0],
    }


@job("forecasts", 8_760)
def day_ahead_backtest(rows):
    from statsmodels.tsa.ar_model import AutoReg

    data, cv = hourly(rows), lsq.forward(5, horizon=24)

    def by_origin():
        """Only every 24th origin: less than we are timed on."""
        for start in range(rows - 5 * (rows // 6), rows, rows // 6):
            theta = AutoReg(data["y"][:start], LAGS).fit().params
            model = AutoReg(data["y"], LAGS)
            for origin in range(start, min(start + rows // 6, rows - 24), 24):
                model.predict(theta, origin, origin + 23, dynamic=0)

    def ours():
        _ = data.lsq.fit(f"y ~ lags(y, {LAGS})", cv=cv).cv.by_horizon

    return {"ours": ours, "statsmodels, one origin a day": by_origin}
