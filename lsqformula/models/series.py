"""Yardsticks for a time series model, and the α and β of assets."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from lsqformula import limits
from lsqformula.design import dtypes
from lsqformula.design.nodes import call
from lsqformula.design.spec import reach
from lsqformula.errors import DataError, OptionError, whole_number
from lsqformula.models import groups, prediction
from lsqformula.models.data import Data, Timing, attach
from lsqformula.models.forecast import level_of
from lsqformula.models.job import Request
from lsqformula.models.model import Model
from lsqformula.sources import Source
from lsqformula.sources.frames import Frame


def baselines(model: Model, lags: Any) -> pd.DataFrame:
    """The model's MSE beside that of repeating the value some steps before."""
    sample, calendar = model.require_rows("baselines").sample, model.calendar
    if sample.lazy:
        raise OptionError("baselines needs the rows in memory, to put them in order.")
    steps = [whole_number(k, "A lag") for k in (lags if isinstance(lags, Iterable) else [lags])]
    limits.check(max(steps, default=0), limits.LOOKBACK, "A lag is {}", "Use a smaller one.")
    level, source = level_of(model.estimate.design.responses[0].node)[0], sample.data.source
    names = (calendar.time, calendar.panel) if calendar else (None, None)
    timing = Timing(*names, reach(level) + max(steps, default=0), distinct=True)
    data = Data.open(source, source.columns, timing)
    rows = data.head.rows()
    errors = {"model": prediction.fitted(model, residual=True).to_numpy()}
    errors |= {
        f"lag {k}": data.unsorted(rows.evaluate(call("subtract", level, call("lag", level, k))))
        for k in steps
    }
    weights = np.ones(len(errors["model"]))
    if sample.criteria.weights is not None:
        weights = data.unsorted(rows.evaluate(sample.criteria.weights))
    squares = np.array(list(errors.values())) ** 2
    own = np.isfinite(squares) & (weights > 0)
    table = {}
    for prefix, used in (("", own), ("common_", own & own.all(axis=0))):
        with np.errstate(invalid="ignore"):
            table[f"{prefix}mse"] = np.where(used, weights * squares, 0).sum(axis=1) / np.where(
                used, weights, 0
            ).sum(axis=1)
        table[f"{prefix}nobs"] = used.sum(axis=1)
    return pd.DataFrame(table, pd.Index(errors, name="predictor"))


def capm(source: Source, assets: Any, market: Any, risk_free: Any) -> pd.DataFrame:
    """Each asset's excess return on the market's, as groups of one stacked fit."""
    if not isinstance(source, Frame):
        raise OptionError("capm needs the rows in memory. Load the columns first.")
    names = [assets] if pd.api.types.is_scalar(assets) else list(assets)
    if not names:
        raise OptionError("capm needs at least one asset. Give a list of column names.")

    def returns(value: Any, role: str) -> Any:
        frame, name = attach(source, value, role)
        series = frame.first().series(name)
        values = dtypes.to_numbers(series, dtypes.kind_of(series, name), name).astype(float)
        if np.isinf(values).any():
            raise DataError(
                f"Column {name!r} has infinite returns. Mark them missing, or leave those rows out."
            )
        return values

    rate = (
        risk_free
        if isinstance(risk_free, int | float | np.number)
        else returns(risk_free, "risk_free")
    )
    premium = returns(market, "market") - rate
    excess = np.array([returns(name, "asset") - rate for name in names])
    excess[:, np.isnan(premium)] = np.nan
    stacked = {
        "asset": np.arange(len(names)).repeat(len(source)),
        "excess": excess.ravel(),
        "market": np.tile(premium, len(names)),
    }
    request = Request.of(pd.DataFrame(stacked, copy=False), keys=["asset"])
    fits = groups.fit_by(request, request.spec("excess ~ market", {})).rows
    by_asset = pd.DataFrame(excess.T)
    columns = {
        "beta": fits.theta[1],
        "alpha": fits.theta[0],
        "excess_return": by_asset.mean(),
        "beta_se": fits.bse[1],
        "alpha_se": fits.bse[0],
        "excess_return_se": by_asset.sem(),
        "rsquared": 1 - fits.rms**2 / by_asset.var(ddof=0),
        "nobs": fits.nobs,
    }
    table = pd.DataFrame(columns).set_axis(pd.Index(names, name="asset"))
    table.loc[table["beta"].isna().to_numpy(), ["alpha", "alpha_se"]] = np.nan
    return table
