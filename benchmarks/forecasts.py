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
    """Both give the forecasts and their intervals."""
    from statsmodels.tsa.ar_model import AutoReg

    data = hourly(rows)
    ours, theirs = data.lsq.ar("y", LAGS, intercept=True), AutoReg(data["y"], LAGS).fit()
    return {
        "ours": lambda: ours.forecast(168)["prediction"].iloc[0],
        "statsmodels": lambda: theirs.get_prediction(rows, rows + 167).summary_frame().iloc[0, 0],
    }


@job("forecasts", 8_760)
def day_ahead_backtest(rows):
    """Both forecast each test row from 1 to 24 steps before, with intervals, and give the RMS."""
    from statsmodels.tsa.ar_model import AutoReg, AutoRegResults

    data = hourly(rows)
    y = data["y"].to_numpy()
    size = rows // 6

    def by_origin():
        model = AutoReg(y, LAGS)
        errors, covered = [], []
        for start in range(rows - 5 * size, rows, size):
            fit = AutoReg(y[:start], LAGS).fit()
            fold = AutoRegResults(model, fit.params, fit.cov_params())
            for first in range(start - 23, start + size):
                stop = min(first + 24, start + size)
                ahead = fold.get_prediction(first, stop - 1, dynamic=0)
                lower, upper = ahead.conf_int().T
                actual = y[first:stop]
                tested = slice(max(start - first, 0), None)
                errors.append((actual - ahead.predicted_mean)[tested])
                covered.append(((lower <= actual) & (actual <= upper))[tested])
        return float(np.sqrt(np.mean(np.concatenate(errors) ** 2)))

    def ours():
        fit = data.lsq.fit(f"y ~ lags(y, {LAGS})", cv=lsq.forward(5, horizon=24))
        return float(np.sqrt((fit.cv.by_horizon["rms"] ** 2).mean()))

    return {"ours": ours, "statsmodels": by_origin}
