"""The α and β of assets."""

from typing import Any

import numpy as np
import pandas as pd

from lsqformula.data import dtypes
from lsqformula.data.sources import Source
from lsqformula.data.sources.frames import Frame
from lsqformula.errors import DataError, OptionError
from lsqformula.fitting.many import groups
from lsqformula.fitting.options import Options
from lsqformula.rows.columns import attach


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

    fixed = isinstance(risk_free, int | float | np.number)
    rate = risk_free if fixed else returns(risk_free, "risk_free")
    premium = returns(market, "market") - rate
    excess = np.array([returns(name, "asset") - rate for name in names])
    excess[:, np.isnan(premium)] = np.nan
    stacked = {
        "asset": np.arange(len(names)).repeat(len(source)),
        "excess": excess.ravel(),
        "market": np.tile(premium, len(names)),
    }
    source, options = Options.read(pd.DataFrame(stacked, copy=False), {}, groups="asset")
    fits = groups.fit_by(options.bind("excess ~ market", source, {}), source, options).table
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
