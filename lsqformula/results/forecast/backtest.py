"""A fold's test rows, forecast from some steps before or scored on the original scale."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from lsqformula import parallel
from lsqformula.errors import OptionError
from lsqformula.formula.evaluate import Batch, Table
from lsqformula.formula.expression import Column, call, column_names
from lsqformula.linalg.precise import Array
from lsqformula.parallel import cached_property
from lsqformula.results.forecast import intervals
from lsqformula.results.forecast.arima import paths_of
from lsqformula.results.forecast.feedback import Feedback
from lsqformula.results.forecast.original import Original
from lsqformula.results.forecast.paths import CELLS, Paths, known_values
from lsqformula.results.forecast.picked import taken
from lsqformula.rows.rows import Rows
from lsqformula.rows.splits import Scheme
from lsqformula.solving import rowwise
from lsqformula.solving.covariance import Covariance, t_quantile
from lsqformula.solving.estimate import Estimate, Sums

_ALPHA = 0.05  # of the intervals whose coverage is counted


@dataclass(frozen=True, eq=False)
class Backtest:
    """An estimate on some rows, as a scheme with `horizons` or `original` asks.

    Arrays have a row for each horizon and a column for each of the rows.
    """

    scheme: Scheme
    estimate: Estimate
    rows: Rows
    fallback: Estimate | None = None  # predicts the rows that the estimate cannot
    training: Rows | None = None
    covariance: Callable[[], Covariance | None] | None = None

    @cached_property
    def batch(self) -> Batch:
        if self.rows.lazy:
            raise OptionError("horizon= and original= need the rows in memory. Load the columns.")
        return _whole(self.rows)

    @cached_property
    def _feedback(self) -> Feedback:
        assert self.batch.table.clock is not None
        feedback = Feedback([self.fallback or self.estimate], self.batch.table.clock.calendar)
        read = feedback.read_now(feedback.estimates[0].design.predictors)
        if self.scheme.horizons and set(column_names(feedback.levels[0].node)) <= set(read):
            raise OptionError(
                f"horizon= forecasts {feedback.names[0]}, but a term reads its present or a later "
                "value, which no forecast would have. Use only its lags."
            )
        return feedback

    @cached_property
    def _original(self) -> Original | None:
        if not self.scheme.original:
            return None
        if self.scheme.horizons:
            return Original.of_levels(self._feedback)[0]
        return Original.of(self.estimate.design.responses[0])

    @property
    def _target(self) -> Any:
        """The expression that is forecast."""
        return self._original.column if self._original else self._feedback.levels[0].node

    @cached_property
    def _levels(self) -> Array:
        batch, estimate = self.batch, self.fallback or self.estimate
        if self.scheme.horizons:
            return self._ahead(self._feedback, lambda paths: paths.levels)
        keep = self.rows.selection.mask(batch.table)
        return batch.of(rowwise.predicted(estimate, None, batch.table, keep))[None]

    @cached_property
    def forecasts(self) -> Array:
        if self._original is None:
            return self._levels
        table, rows = self.batch.table, self.batch.positions()
        return np.array([self._original.values(table, rows, own) for own in self._levels])

    def _ahead(self, feedback: Feedback, result: Callable[[Paths], Array]) -> Array:
        """A result of the paths that start each horizon before each row. They run in bundles."""
        horizons = np.array(self.scheme.horizons)[:, None]
        steps, depth = int(horizons.max()), feedback.depth
        table, own = _with_holes(self.batch.table, steps if depth else 0)
        assert table.clock is not None
        line = table.clock.timeline(np.arange(table.size), depth + steps, -1)
        starts = line.places(own[self.batch.positions()]) - horizons
        origins, which = np.unique(starts, return_inverse=True)
        which, found = which.reshape(starts.shape), np.empty(starts.shape)
        width = (depth + steps) * max(feedback.estimates[0].design.layout.size, len(feedback.cells))
        for some in parallel.slices(len(origins), CELLS // width + 1):
            window = line.line[origins[some, None] + np.arange(1 - depth, steps + 1)]
            values = result(paths_of(feedback, table, window))
            for i, horizon in enumerate(self.scheme.horizons):
                inside = slice(*which[i].searchsorted([some.start, some.stop]))
                found[i, inside] = values[horizon - 1, 0, which[i, inside] - some.start]
        return found

    @cached_property
    def _errors(self) -> tuple[Array, Array]:
        """The errors, and their weights. Both are zero where there is no forecast."""
        errors = self.batch.evaluate(self._target) - self.forecasts
        made = ~np.isnan(errors)
        return np.where(made, errors, 0.0), made * self.rows.selection.weights_of(self.batch)

    def score(self, loss: rowwise.Loss | None = None) -> rowwise.Score:
        """The errors over all horizons, of which each has an equal share of a row's weight."""
        (errors, weights), own = self._errors, np.nan
        if loss is not None:
            totals = (
                loss.total(self.estimate, e[w > 0], w[w > 0]) for e, w in zip(errors, weights)
            )
            own = sum(totals) / len(weights)
        weights, actual = weights / len(weights), self.batch.evaluate(self._target)
        sums = (float((weights * part).sum()) for part in (1, errors**2, actual**2))
        unseen = 0
        if self.fallback is not None:
            unseen = rowwise.score(self.estimate, self.rows, self.fallback).unseen
        return rowwise.Score(
            Sums(int(weights.any(axis=0).sum()), *sums),
            self.batch.size,
            unseen,
            float((weights * np.abs(errors)).sum()),
            own,
        )

    @np.errstate(all="ignore")
    def totals(self) -> Array:
        """The sums that `by_horizon` divides: (measure, numerator or denominator, horizon)."""
        errors, weights = self._errors
        half = self._half_widths()
        missed = np.abs(self.batch.evaluate(self._feedback.levels[0].node) - self._levels)
        inside = np.where(np.isnan(half + missed), np.nan, missed <= half)
        measures = np.array([errors**2, np.abs(errors), np.abs(errors) / self._scales(), inside])
        weights = weights * ~np.isnan(measures)
        totals = np.stack([(np.nan_to_num(measures) * weights).sum(axis=2), weights.sum(axis=2)], 1)
        counts = (weights[0] > 0).sum(axis=1)
        return np.concatenate([totals, [[counts, counts]]])

    def _half_widths(self) -> Any:
        covariance = self.covariance and self.covariance()
        if covariance is None:
            return np.nan
        assert self.batch.table.clock is not None
        column = self.rows.selection.weights

        def variances(paths: Paths) -> Array:
            weights = column and known_values(paths.table, Column(column.name))[paths.rows]
            return intervals.variances(paths, [covariance], weights, np.ones((1, 1)))

        feedback = Feedback([self.estimate], self.batch.table.clock.calendar)
        return t_quantile(covariance.df, _ALPHA) * np.sqrt(self._ahead(feedback, variances))

    def _scales(self) -> Array:
        """For each row, the mean size of its series' changes from step to step in training."""
        assert self.training is not None
        table, train = self.batch.table, _whole(self.training)
        assert table.clock is not None
        change = call("subtract", self._target, call("lag", self._target, 1))
        changes = np.abs(train.of(known_values(table, change)))
        series = train.of(table.clock.series)[np.isfinite(changes)]
        count = len(table.clock.edges) - 1
        sums = np.bincount(series, changes[np.isfinite(changes)], count)
        return (np.where(sums > 0, sums, np.nan) / np.bincount(series, minlength=count))[
            self.batch.of(table.clock.series)
        ]


def _whole(rows: Rows) -> Batch:
    """The rows in use as one batch."""

    def positions(batches: Iterator[Batch]) -> Array:
        return np.concatenate([batch.positions() for batch in batches])

    return rows.head.rows(rows.reduce(positions, np.append, max(rows.head.size, 1)))


def _with_holes(table: Table, longest: int) -> tuple[Table, Array]:
    """A table with an empty row for the last steps of each hole, so that a forecast can pass
    through them; and where its own rows are."""
    clock = table.clock
    assert clock is not None

    def fill() -> tuple[Table, Array]:
        lengths = np.minimum(np.diff(clock.steps, prepend=0) - 1, longest)
        lengths[clock.edges[:-1]] = 0
        if not lengths.any():
            return table, np.arange(table.size)
        after = np.repeat(np.arange(table.size), lengths)
        back = np.repeat(lengths.cumsum(), lengths) - np.arange(len(after))
        filled, order = clock.with_steps(clock.series[after], clock.steps[after] - back)
        own, rows = order < table.size, np.append(np.arange(table.size), after)[order]
        columns = {name: taken(c, np.where(own, rows, -1)) for name, c in table.columns.items()}
        columns |= {name: taken(table.columns[name], rows) for name in clock.calendar.panel}
        if clock.calendar.time in columns and columns[clock.calendar.time].dtype.kind in "ifM":
            columns[clock.calendar.time] = pd.Series(filled.times)
        return Table(columns, len(order), 0, filled), np.flatnonzero(own)

    return table.cached(("with holes", longest), fill)


@np.errstate(all="ignore")
def by_horizon(folds: Sequence[Backtest]) -> pd.DataFrame:
    """Each horizon's errors, pooled over the folds."""
    folds[0].rows.source.check_unchanged()
    totals = sum(fold.totals() for fold in folds)
    assert isinstance(totals, np.ndarray)
    squares, mae, mase, coverage = totals[:4, 0] / totals[:4, 1]
    columns = {"rms": np.sqrt(squares), "mae": mae, "mase": mase, "coverage": coverage}
    index = pd.Index(folds[0].scheme.horizons, name="horizon")
    return pd.DataFrame({**columns, "n": totals[4, 0].astype(int)}, index)


def predictions(folds: Sequence[Backtest], rows: Rows) -> Any:
    """Each row's forecasts: a column for each horizon, or else for each time that it is tested."""
    rows.source.check_unchanged()
    horizons = list(folds[0].scheme.horizons)
    tested = np.zeros(rows.head.size, int)
    found = np.full((len(horizons) or len(folds), rows.head.size), np.nan)
    for fold in folds:
        at = fold.batch.positions()
        found[slice(None) if horizons else tested[at], at] = fold.forecasts
        tested[at] += 1
    if horizons:
        return rows.restore(found, horizons).rename_axis(columns="horizon")
    repeats = int(tested.max())
    return rows.restore(
        found[:repeats], "prediction" if repeats == 1 else list(range(1, repeats + 1))
    )
