"""Series continued by iteration: each step's prediction becomes the next step's lag."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd

from lsqformula.data.time.clock import Calendar, Clock
from lsqformula.errors import DataError, UnavailableError, listing
from lsqformula.formula.evaluate import Batch, Table
from lsqformula.formula.expression import (
    Call,
    Column,
    Const,
    Node,
    call,
    column_names,
    describe,
    with_children,
)
from lsqformula.formula.fill import Filler
from lsqformula.linalg.precise import Array
from lsqformula.results import prediction
from lsqformula.results.model import Model
from lsqformula.results.series.history import History, looked_back, read_now, taken
from lsqformula.solving import rowwise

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
        if not (isinstance(earlier, Call) and earlier == call("lag", series, *earlier.args[1:])):
            break
        response = series
        subtracted.append(earlier)
    return response, subtracted


def _needs_future(names: list[str]) -> DataError:
    return DataError(
        f"The forecast needs future values of {listing(names)}. Pass them as a frame with a row "
        "for each step: fit.forecast(steps, future)."
    )


def _inverse(node: Node) -> Callable[[Array], Array] | None:
    """The function that gives an expression's one column from its values, if there is one."""
    if not isinstance(node, Call):
        return lambda values: values
    args = node.args
    if node.function in ("add", "multiply") and isinstance(args[0], Const):
        args = args[::-1]
    constants = [arg.value for arg in args[1:] if isinstance(arg, Const)]
    if node.function not in _INVERSES or len(constants) != len(args) - 1:
        return None
    outer, inner = _INVERSES[node.function], _inverse(args[0])
    return inner and (lambda values: inner(outer(values, *constants)))


@dataclass(frozen=True)
class _Ahead(Clock):
    """A clock whose counters are given, as they run on past the data."""

    given: Any = None

    def counter(self, name: str) -> Array:
        return self.given[("trend", "phase", "elapsed").index(name)].ravel()


class Paths:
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
        self.count, self.steps = elapsed.shape
        name, response = model.estimate.design.responses[0]
        level, self.subtracted = level_of(response)
        if absent := [name for name in read_now(self.lagging) if name not in future]:
            raise _needs_future(absent)
        self.grid = np.arange(self.count * (self.length + self.steps)).reshape(self.count, -1)
        self.columns = {
            name: self._joined(past.columns.get(name), future.get(name))
            for name in column_names(*self.lagging)
        }
        self.counters = past.counters[:, :, None] + np.arange(1 - self.length, self.steps + 1)
        if calendar.spacing != "rows":
            self.counters[2, :, : self.length], self.counters[2, :, self.length :] = np.nan, elapsed
        # The column that predictions are fed back into, and its values, which grow step by step.
        self.fed: str | None = None
        self.values = np.full(self.grid.shape, np.nan)
        self.undo: Callable[[Array], Array] = _inverse(level) or np.asarray
        if own := [n for n in column_names(level) if n in looked_back(self.lagging)]:
            known = self.rows(0, 0, self.values).table.rows()
            fed = level if _inverse(level) is None else Column(own[0])
            self.values[:, : self.length] = known.evaluate(fed).reshape(self.count, -1)
            self.fed = own[0] if isinstance(fed, Column) else self._as_column(level, name)

    @property
    def lagging(self) -> list[Node]:
        """The expressions that a step evaluates."""
        return [*self.estimate.design.predictors, *self.subtracted]

    def _as_column(self, level: Node, name: str) -> str:
        """Treat a response that cannot be undone, such as y / z, as a column of its own."""
        column = Column(f"({name})")

        def swap(node: Node) -> Node:
            return column if node == level else with_children(node, swap)

        design = self.estimate.design.rewritten(swap, {column.name: "number"})
        self.estimate = replace(self.estimate, design=design)
        self.subtracted = list(map(swap, self.subtracted))
        if set(column_names(level)) <= set(looked_back(self.lagging)):
            raise UnavailableError(
                f"forecast cannot recover the lagged column from the response {name}. Lag the "
                "whole response, or compute it as a column first."
            )
        return column.name

    def _joined(self, before: pd.Series | None, after: pd.Series | None) -> pd.Series:
        parts: list[pd.Series] = []
        rows, start = np.full(self.grid.shape, -1), 0
        for part, span in ((before, slice(self.length)), (after, slice(self.length, None))):
            if part is not None:
                rows[:, span] = start + np.arange(len(part)).reshape(self.count, -1)
                parts, start = [*parts, part], start + len(part)
        if not parts:
            return pd.Series(np.full(rows.size, np.nan))
        return taken(pd.concat(parts, ignore_index=True), rows.ravel())

    def rows(self, start: int, stop: int, values: Array) -> Batch:
        """Future steps `start` to `stop` of every series, in a table that also holds their lags."""
        span = slice(start, stop + self.length)
        cells = self.grid[:, span]
        columns = {name: series.take(cells.ravel()) for name, series in self.columns.items()}
        if self.fed is not None:
            columns[self.fed] = pd.Series(values[:, span].ravel())
        width = cells.shape[1]
        clock = _Ahead(
            calendar=self.calendar,
            times=pd.RangeIndex(cells.size),
            edges=np.arange(self.count + 1) * width,
            known=np.arange(self.count),
            reach=self.length,
            steps=np.tile(np.arange(width), self.count),
            given=self.counters[:, :, span],
        )
        ahead = np.arange(cells.size).reshape(cells.shape)[:, self.length :]
        return Table(columns, cells.size, 0, clock).rows(ahead.ravel())

    def predict(self, rows: Batch) -> Array:
        estimate, filler = self.estimate, Filler(self.estimate.design, targets=False)
        values = rowwise.on_batch(estimate, filler, rowwise.predictions(estimate), rows)[0]
        values += sum(rows.evaluate(node) for node in self.subtracted)
        return values.reshape(self.count, -1)

    def iterate(self) -> Array:
        levels = np.empty((self.count, self.steps))
        stride = 1 if self.fed else self.steps
        for step in range(0, self.steps, stride):
            rows = self.rows(step, step + stride, self.values)
            stuck = self._stuck(rows)
            levels[:, step : step + stride] = found = self.predict(rows)
            if (failed := ~np.isfinite(found).ravel() & ~stuck).any():
                prediction.explain_failure(self.estimate, rows.where(failed), strict=True)
            if self.fed:
                self.values[:, self.length + step] = self.undo(found[:, 0])
        return levels

    def _stuck(self, rows: Batch) -> Array:
        """The rows of series that lack a past value. It is an error if all do."""
        needed = [*self.estimate.design.predictor_inputs, *self.subtracted]
        masks = {n: rows.of(m) for n, m in zip(needed, rows.table.masks(needed)) if m is not None}
        lacking = {node: mask for node, mask in masks.items() if mask.any()}
        stuck = reduce(np.logical_or, lacking.values(), np.zeros(rows.size, bool))
        given = [node for node, mask in lacking.items() if mask.all() or isinstance(node, Column)]
        if others := [name for name in column_names(*given) if name != self.fed]:
            raise _needs_future(others)
        if stuck.reshape(self.count, -1).any(axis=1).all():
            raise DataError(
                f"The forecast needs {describe(next(iter(lacking)))}, which is missing at the end "
                "of the series or among its future values. Fill that value, or use fewer lags."
            )
        return stuck

    def shocks(self, levels: Array, sigma: float, own: Array) -> Array:
        """The variance that each step gets from its own error and, through lags, earlier ones."""
        memory = min(self.length, self.steps - 1)
        if not (self.fed and memory):
            return own
        # The slope of each step on each lag, by nudging steps too far apart to share a lag.
        slopes, steps = np.zeros((self.steps, self.count, memory)), np.arange(self.steps)
        nudge = 0.1 * sigma + 1e-7 * np.nanmax(np.abs(levels)) or 1.0
        for offset in range(min(memory + 1, self.steps)):
            values, moved = self.values.copy(), steps[offset :: memory + 1]
            nudged = levels[:, moved] + nudge
            values[:, self.length + moved] = self.undo(nudged)
            change = (self.predict(self.rows(0, self.steps, values)) - levels) / nudge
            lag = (steps - offset) % (memory + 1)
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
