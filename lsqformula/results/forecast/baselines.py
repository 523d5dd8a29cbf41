"""Yardsticks for a time series model."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from lsqformula import limits
from lsqformula.data.time.order import Timing
from lsqformula.errors import OptionError, check_limit, whole_number
from lsqformula.formula.expression import call
from lsqformula.formula.terms.lags import in_steps
from lsqformula.results import prediction
from lsqformula.results.forecast.responses import level_of
from lsqformula.results.model import Model
from lsqformula.rows.rows import Rows


def baselines(model: Model, lags: Any) -> pd.DataFrame:
    """The model's MSE beside that of repeating the value some steps before."""
    sample, calendar = model.require_problem("baselines").rows, model.calendar
    if sample.lazy:
        raise OptionError("baselines needs the rows in memory, to put them in order.")
    steps = [whole_number(k, "A lag") for k in (lags if isinstance(lags, Iterable) else [lags])]
    check_limit(max(steps, default=0), limits.LOOKBACK, "A lag is {}", "Use a smaller one.")
    data, response = sample, model.estimate.design.responses[0].node
    if calendar is None:  # the fit had no need of an order
        data = Rows.open(sample.source, sample.source.columns, timing=Timing(None))
    level = level_of(response if calendar is None else in_steps(response, calendar)).node
    rows = data.head.rows()
    errors = {"model": prediction.fitted(model, residual=True).to_numpy()}
    for k in steps:
        change = call("subtract", level, call("lag", level, k))
        errors[f"lag {k}"] = data.unsorted(rows.evaluate(change))
    weights = data.unsorted(sample.selection.weights_of(rows))
    squares = np.array(list(errors.values())) ** 2
    own = np.isfinite(squares) & (weights > 0)
    table = {}
    for prefix, used in (("", own), ("common_", own & own.all(axis=0))):
        ssr, weight = (np.where(used, part, 0).sum(axis=1) for part in (weights * squares, weights))
        with np.errstate(invalid="ignore"):
            table[f"{prefix}mse"] = ssr / weight
        table[f"{prefix}nobs"] = used.sum(axis=1)
    return pd.DataFrame(table, pd.Index(errors, name="predictor"))
