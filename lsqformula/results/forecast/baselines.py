"""Yardsticks for a time series model."""

from collections.abc import Iterable
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd

from lsqformula import limits
from lsqformula.data.time.order import Timing
from lsqformula.errors import OptionError, check_limit, whole_number
from lsqformula.formula.expression import call
from lsqformula.formula.terms.lags import in_steps
from lsqformula.linalg.precise import Array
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
    head = data.head
    assert head.clock is not None
    clock = replace(head.clock, reach=max(steps, default=0))
    weights = data.unsorted(sample.selection.weights_of(head.rows()))
    residuals = prediction.fitted(model, residual=True).to_numpy()

    def errors(k: int) -> Array:
        """Of the model for 0, else of a lag. Each gets a table of its own, so that none is kept."""
        if not k:
            return residuals
        table = head.without_cache(clock)
        return data.unsorted(table.rows().evaluate(call("subtract", level, call("lag", level, k))))

    @np.errstate(invalid="ignore")
    def scores(k: int) -> list[Any]:
        squares = errors(k) ** 2
        own = np.isfinite(squares) & (weights > 0)
        totals = (
            ((weights * squares).sum(where=used) / weights.sum(where=used), used.sum())
            for used in (own, common)
        )
        return [value for pair in totals for value in pair]

    names = {0: "model"} | {k: f"lag {k}" for k in steps}
    common = reduce(np.logical_and, (np.isfinite(errors(k)) for k in names), weights > 0)
    columns = ["mse", "nobs", "common_mse", "common_nobs"]
    return pd.DataFrame(map(scores, names), pd.Index(names.values(), name="predictor"), columns)
