"""Forecasts by iteration: each step's prediction becomes the next step's lag."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from lsqformula import limits
from lsqformula.design import calendar as times
from lsqformula.design import dtypes
from lsqformula.design.clock import Calendar, Clock
from lsqformula.design.filling import Filler
from lsqformula.design.functions import TEMPORAL
from lsqformula.design.nodes import Call, Column, Const, Node, calls, column_names, describe
from lsqformula.design.table import Rows, Table
from lsqformula.errors import DataError, OptionError, UnavailableError, listing, warn, whole_number
from lsqformula.linalg.precise import Array
from lsqformula.models import prediction, rowwise
from lsqformula.models.covariance import t_quantile
from lsqformula.models.data import attach, check_kinds, date_index, table_of
from lsqformula.models.history import History, history, looked_back, taken
from lsqformula.models.model import Model
from lsqformula.models.problem import block_of
from lsqformula.models.sample import entangled
from lsqformula.sources import open_source
from lsqformula.sources.frames import Frame

_INVERSES: dict[Any, Callable[..., Array]] = {
    "log": np.exp,
    "log1p": np.expm1,
    "log2": np.exp2,
    "log10": lambda v: 10.0**v,
    "sqrt": np.square,
    "add": np.subtract,
    "subtract": np.add,
    "multiply": np.divide,
    "divide": np.multiply,
}


def level_of(response: Node) -> tuple[Node, list[Node]]:
    """The series under any differencing, and the lags that were subtracted from it."""
    subtracted: list[Node] = []
    while isinstance(response, Call) and response.function == "subtract":
        series, earlier = response.args
        if not (
            isinstance(earlier, Call) and earlier.function == "lag" and earlier.args[0] == series
        ):
            break
        response = series
        subtracted.append(earlier)
    return response, subtracted


def _undone(node: Node, values: Array, name: str) -> Array:
    """The column's values that give the response these values."""
    while not isinstance(node, Column):
        function, args = (node.function, node.args) if isinstance(node, Call) else (None, ())
        if function in ("add", "multiply") and isinstance(args[0], Const):
            args = args[::-1]
        constants = [arg.value for arg in args[1:] if isinstance(arg, Const)]
        if function not in _INVERSES or len(constants) != len(args) - 1:
            raise UnavailableError(
                f"forecast cannot recover the lagged column from the response {name}. Compute the "
                "response as a column first."
            )
        values, node = _INVERSES[function](values, *constants), args[0]
    return values


@dataclass(frozen=True)
class _Ahead(Clock):
    """A clock whose counters are given, as they run on past the data."""

    given: Any = None

    def counter(self, name: str) -> Array:
        return self.given[("trend", "phase", "elapsed").index(name)].ravel()


class _Paths:
    """Every series on one grid of steps: its history, then its future."""

    def __init__(
        self,
        model: Model,
        past: History,
        calendar: Calendar,
        future: dict[str, pd.Series],
        elapsed: Array,
    ) -> None:
        self.estimate, self.calendar, self.length = model.estimate, calendar, past.length
        design, (self.count, self.steps) = model.estimate.design, elapsed.shape
        self.name, response = design.responses[0]
        self.level, self.subtracted = level_of(response)
        self.nodes = [*design.predictors, *self.subtracted]
        self.fed = next((n for n in column_names(response) if n in looked_back(self.nodes)), None)
        self.grid = np.arange(self.count * (self.length + self.steps)).reshape(self.count, -1)
        self.columns = {
            name: self._joined(past.columns.get(name), future.get(name))
            for name in column_names(*self.nodes)
        }
        self.counters = past.counters[:, :, None] + np.arange(1 - self.length, self.steps + 1)
        if calendar.spacing != "rows":
            self.counters[2, :, : self.length], self.counters[2, :, self.length :] = np.nan, elapsed
        self.values = np.full(self.grid.shape, np.nan)
        if self.fed is not None:
            known = past.columns[self.fed]
            self.values[:, : self.length] = dtypes.to_numbers(
                known, dtypes.kind_of(known, self.fed), self.fed
            ).reshape(self.count, -1)

    def _joined(self, before: pd.Series | None, after: pd.Series | None) -> pd.Series:
        parts: list[pd.Series] = []
        rows, start = np.full(self.grid.shape, -1), 0
        for part, span in ((before, slice(self.length)), (after, slice(self.length, None))):
            if part is not None:
                rows[:, span] = start + np.arange(len(part)).reshape(self.count, -1)
                parts, start = [*parts, part], start + len(part)
        return (
            taken(pd.concat(parts, ignore_index=True), rows.ravel())
            if parts
            else pd.Series(np.full(rows.size, np.nan))
        )

    def rows(self, start: int, stop: int, values: Array) -> Rows:
        """Future steps `start` to `stop` of every series, in a table that also holds their lags."""
        span = slice(start, stop + self.length)
        cells = self.grid[:, span]
        columns = {
            name: pd.Series(values[:, span].ravel())
            if name == self.fed
            else series.take(cells.ravel())
            for name, series in self.columns.items()
        }
        width, series = cells.shape[1], np.arange(self.count + 1)
        clock = _Ahead(
            self.calendar,
            pd.RangeIndex(cells.size),
            series * width,
            series[:-1],
            self.length,
            np.tile(np.arange(width), self.count),
            None,
            self.counters[:, :, span],
        )
        return Table(columns, cells.size, 0, clock).rows(
            np.arange(cells.size).reshape(cells.shape)[:, self.length :].ravel()
        )

    def predict(self, rows: Rows) -> Array:
        estimate = self.estimate
        values = rowwise.on_rows(
            estimate, Filler(estimate.design, False), rowwise.predictions(estimate), rows
        )[0]
        return (values + sum(rows.evaluate(node) for node in self.subtracted)).reshape(
            self.count, -1
        )

    def iterate(self) -> Array:
        levels = np.empty((self.count, self.steps))
        stride = 1 if self.fed else self.steps
        for step in range(0, self.steps, stride):
            rows = self.rows(step, step + stride, self.values)
            self._check(rows)
            levels[:, step : step + stride] = found = self.predict(rows)
            if not np.isfinite(found).all():
                prediction.explain_failure(
                    self.estimate, rows.where(~np.isfinite(found).ravel()), True
                )
            if self.fed:
                self.values[:, self.length + step] = _undone(self.level, found[:, 0], self.name)
        return levels

    def _check(self, rows: Rows) -> None:
        needed = [*self.estimate.design.predictor_inputs, *self.subtracted]
        lacking = [
            node
            for node in needed
            if (
                pd.isna(rows.table.series(node).to_numpy()[rows.at])
                if rows.table.kind(node) in dtypes.LABELS
                else np.isnan(rows.stored(node))
            ).any()
        ]
        if others := [name for name in column_names(*lacking) if name != self.fed]:
            raise DataError(
                f"The forecast needs future values of {listing(others)}. Pass them as a frame with "
                "a row for each step: fit.forecast(steps, future)."
            )
        if lacking:
            raise DataError(
                f"The forecast needs {describe(lacking[0])}, which is missing at the end of the "
                "series. Fill that value, or use fewer lags."
            )

    def shocks(self, levels: Array, sigma: float, own: Array) -> Array:
        """The variance that each step gets from its own error and, through lags, earlier ones."""
        memory = min(self.length, self.steps - 1)
        if not (self.fed and memory):
            return own
        # The slope of each step on each lag, by nudging steps too far apart to share a lag.
        slopes, steps = np.zeros((self.steps, self.count, memory)), np.arange(self.steps)
        nudge = 0.1 * sigma + 1e-7 * np.abs(levels).max() or 1.0
        for offset in range(min(memory + 1, self.steps)):
            values, moved = self.values.copy(), steps[offset :: memory + 1]
            values[:, self.length + moved] = _undone(
                self.level, levels[:, moved] + nudge, self.name
            )
            change, lag = (
                (self.predict(self.rows(0, self.steps, values)) - levels) / nudge,
                (steps - offset) % (memory + 1),
            )
            reached = (steps > offset) & (lag > 0)
            slopes[reached, :, lag[reached] - 1] = change.T[reached]
        state, variances = np.zeros((self.count, memory, memory)), np.empty_like(own)
        for step in steps:
            across = np.einsum("sij,sj->si", state, slopes[step])
            variances[:, step] = own[:, step] + np.einsum("si,si->s", across, slopes[step])
            state[:, 1:, 1:] = state[:, :-1, :-1]
            state[:, 0, 1:] = state[:, 1:, 0] = across[:, :-1]
            state[:, 0, 0] = variances[:, step]
        return variances


def is_timed(model: Model) -> bool:
    design = model.estimate.design
    return model.calendar is not None and (
        model.calendar.time is not None
        or any(calls(n, TEMPORAL) for n in (*design.predictors, design.responses[0].node))
    )


def forecast(model: Model, steps: Any, future: Any, alpha: float) -> pd.DataFrame:
    estimate, calendar, covariance = model.estimate, model.calendar, model.covariance
    if calendar is None or not is_timed(model):
        raise UnavailableError(
            "forecast needs a term such as lag() or trend(), or time=. For other models, use "
            "predict."
        )
    if estimate.design.entangled:
        raise entangled(estimate.design.entangled[0], "forecast")
    past, steps = history(model), whole_number(steps, "steps")
    limits.check(steps, limits.FORECAST_STEPS, "The forecast has {} steps", "Use fewer.")
    count = len(past.last)
    limits.check(
        count * (steps + min(past.length, steps)) * (past.length + 1),
        limits.GRAM_CELLS,
        "The forecast takes {} numbers",
        "Use fewer steps.",
    )
    columns, stamps = _future(model, past, calendar, steps, future)
    index = _continued(past, calendar, steps, stamps)
    design_uses_time = calendar.time is not None and calendar.time in estimate.design.kinds
    if index is not None and design_uses_time:
        columns.setdefault(str(calendar.time), pd.Series(index))
    if calendar.panel is not None:
        columns[calendar.panel] = pd.Series(past.labels.repeat(steps))
    elapsed = np.full((count, steps), np.nan)
    if index is not None and calendar.spacing != "rows":
        elapsed = (
            times.elapsed_units(index).reshape(count, steps)
            - times.elapsed_units(calendar.first).min()
        )
    elif index is None and any(calls(node, ("elapsed",)) for node in estimate.design.predictors):
        raise DataError(
            "The times are irregular, so the forecast needs future values of "
            f"{calendar.time or 'the index'!r}: fit.forecast(steps, future)."
        )
    paths = _Paths(model, past, calendar, columns, elapsed)
    levels, half = paths.iterate(), np.nan
    if covariance is None:
        warn(
            f"A forecast interval has no valid formula under {model.method}, so lower and upper "
            "are NaN."
        )
    elif model.weights is not None and model.weights not in columns:
        warn(
            f"A forecast interval needs future values of the weights {model.weights!r}, so lower "
            "and upper are NaN."
        )
    else:
        own = covariance.sigma2 / (
            np.ones(levels.size)
            if model.weights is None
            else columns[model.weights].to_numpy(float)
        )
        block = block_of(Filler(estimate.design, False), paths.rows(0, steps, paths.values))
        variance = paths.shocks(
            levels, np.sqrt(model.mse), own.reshape(levels.shape)
        ).ravel() + covariance.of_rows(estimate, block)
        half = t_quantile(covariance.df, alpha) * np.sqrt(variance)
    if index is None:
        index = pd.Index(np.tile(np.arange(1, steps + 1), count), name="step")
    if calendar.panel is not None:
        index = pd.MultiIndex.from_arrays([past.labels.repeat(steps).rename(calendar.panel), index])
    levels = levels.ravel()
    return pd.DataFrame(
        np.column_stack([levels, levels - half, levels + half]), index, prediction.BAND
    )


def _future(
    model: Model, past: History, calendar: Calendar, steps: int, data: Any
) -> tuple[dict[str, pd.Series], pd.Index | None]:
    """The first `steps` future rows of each series in turn, and their times if given."""
    if data is None:
        return {}, None
    frame, kinds = open_source(data), model.estimate.design.kinds
    if not isinstance(frame, Frame):
        raise OptionError("The future values must be a frame in memory.")
    for name in (calendar.time, calendar.panel):
        if name is not None and (name == calendar.panel or name in frame.index.names):
            frame = attach(frame, name, "time")[0].first()
    frame = frame.select(
        [
            n
            for n in dict.fromkeys((*kinds, model.weights, calendar.time, calendar.panel))
            if n in frame.columns and n is not None
        ]
    )
    check_kinds(table_of(frame), kinds, "the future rows")
    given = date_index(frame.index) if calendar.time is None else frame.columns.get(calendar.time)
    given = None if calendar.spacing == "rows" else given
    stamps = None if given is None else times.as_times(pd.Series(given), calendar.time or "index")
    series = np.zeros(len(frame), int)
    if calendar.panel is not None:
        series = table_of(frame).codes(Column(calendar.panel), past.labels)
    order = np.lexsort(
        (np.arange(len(frame)) if stamps is None else times.sort_keys(stamps), series)
    )
    starts = series[order].searchsorted(np.arange(len(past.last) + 1))
    if np.diff(starts).min() < steps:
        raise DataError(
            f"The forecast has {steps:,} steps, but the future frame has {np.diff(starts).min():,} "
            "rows for a series. Give a row for each step."
        )
    rows = order[(starts[:-1, None] + np.arange(steps)).ravel()]
    return dict(frame.take(rows).columns), None if stamps is None else stamps[rows]


def _continued(
    past: History, calendar: Calendar, steps: int, given: pd.Index | None
) -> pd.Index | None:
    """The future times of every series, or None if nothing tells them."""
    last, grid = past.last, calendar.grid
    if grid is not None:
        parts = [grid.after(last[i : i + 1], steps, past.month_ends) for i in range(len(last))]
    elif given is not None:
        if not (times.alike(given, last) and (given > last.repeat(steps)).all()):
            raise DataError(f"The future rows must come after the series' last time, {last.max()}.")
        return given.rename(last.name)
    elif calendar.spacing == "trading days" and isinstance(last, pd.DatetimeIndex):
        parts = [
            pd.date_range(time, periods=steps + 1, freq="B", unit=last.unit)[1:] for time in last
        ]
    elif calendar.spacing == "rows":
        numbered = (
            calendar.panel is None
            and last.dtype.kind == "i"
            and last[0] - calendar.first[0] + 1 == past.counters[0, 0]
        )
        ends = last.to_numpy() + 1 if numbered else past.counters[0].astype(int)
        return pd.Index(
            (ends[:, None] + np.arange(steps)).ravel(), name=last.name if numbered else None
        )
    else:
        return None
    index = parts[0].append(parts[1:]).rename(last.name)
    if (
        grid is not None
        and given is not None
        and not (
            times.alike(given, last)
            and np.array_equal(grid.steps(given, "future"), grid.steps(index, ""))
        )
    ):
        raise DataError(
            f"The future rows must follow the series step by step, from {index[0]}, but they start "
            f"at {given[0]} or skip a step."
        )
    return index
