"""Naive forecasts, which repeat an earlier value, as yardsticks for a time series model."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import pandas as pd

from lsqformula import limits
from lsqformula.data.time.order import Timing
from lsqformula.errors import OptionError, check_limit, whole_number
from lsqformula.formula.expression import Node, call
from lsqformula.formula.terms.lags import clock_of, in_steps
from lsqformula.linalg.precise import Array
from lsqformula.results import prediction
from lsqformula.results.forecast.responses import level_of
from lsqformula.results.model import Model
from lsqformula.rows.rows import Rows
from lsqformula.solving import scoring


def baselines(model: Model, lags: int | Iterable[int]) -> pd.DataFrame:
    """Return the model's mean squared error beside that of the naive forecast ŷₜ = yₜ₋ₖ for each k.

    Each is scored on all the rows that it predicts, and on those that every one of them predicts.
    """
    sample = model.require_problem("baselines").rows
    if sample.lazy:
        raise OptionError("baselines needs the rows in memory, to put them in order.")
    steps = [whole_number(k, "A lag") for k in (lags if isinstance(lags, Iterable) else [lags])]
    longest = max(steps, default=0)
    check_limit(longest, limits.LOOKBACK, "A lag is {}", "Use a smaller one.")
    response = model.estimate.design.responses[0].node
    if model.calendar is None:  # the fit had no need of an order
        ordered = Rows.open(sample.source, sample.source.columns, timing=Timing(None))
        level = level_of(response).node
    else:
        ordered = sample
        level = level_of(in_steps(response, model.calendar)).node
    clock = replace(clock_of(ordered.head), reach=longest)

    def evaluate(node: Node) -> Array:
        # A fresh table each time keeps no lag in memory, however many there are.
        return ordered.in_caller_order(ordered.head.without_cache(clock).rows().evaluate(node))

    observed = evaluate(level)
    weights = ordered.in_caller_order(sample.selection.weights_of(ordered.head.rows()))
    residuals = prediction.fitted(model, residual=True).to_numpy()

    def errors_of(lag: int) -> Array:
        """Return the errors of a naive forecast, or those of the model for lag 0."""
        return evaluate(call("subtract", level, call("lag", level, lag))) if lag else residuals

    def mse_and_count(errors: Array, used: Array) -> tuple[float, int]:
        predictions = scoring.Predictions(observed[used], errors[used], weights[used])
        sums = scoring.score_predictions(model.estimate, predictions).sums
        return (sums.ssr / sums.weight if sums.rows else np.nan), sums.rows

    names = {0: "model"} | {lag: f"lag {lag}" for lag in steps}
    common = weights > 0
    for lag in names:
        common &= np.isfinite(errors_of(lag))
    table = []
    for errors in map(errors_of, names):
        predicted = np.isfinite(errors) & (weights > 0)
        table.append([*mse_and_count(errors, predicted), *mse_and_count(errors, common)])
    columns = ["mse", "nobs", "common_mse", "common_nobs"]
    return pd.DataFrame(table, pd.Index(names.values(), name="predictor"), columns)
