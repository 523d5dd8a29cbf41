"""Backtests: a fold's test rows, forecast from some steps before or scored on the original scale.

This is evaluation on a rolling origin. Each test row is forecast from the origin h steps before it,
for each horizon h, with the fold's θ and the true responses up to that origin.

A *level* is the response with any differences summed: log(y), for the response diff(log(y)). A
*block* is the forecasts from as many origins as fit in memory at once.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lsqformula import limits, parallel
from lsqformula.data.time import segments
from lsqformula.errors import OptionError, check_limit
from lsqformula.formula.evaluate import Batch, Table
from lsqformula.formula.expression import Node, call, column_names
from lsqformula.formula.terms.lags import clock_of
from lsqformula.linalg.precise import Array
from lsqformula.parallel import cached_property
from lsqformula.results.forecast import intervals
from lsqformula.results.forecast.arima_paths import paths_of
from lsqformula.results.forecast.back_transform import BackTransform
from lsqformula.results.forecast.feedback import Feedback
from lsqformula.results.forecast.paths import CELLS, Paths
from lsqformula.results.forecast.tables import known_values, means_by_series, take_or_missing
from lsqformula.rows.rows import Rows
from lsqformula.rows.splits import Scheme
from lsqformula.solving import rowwise, scoring, unchanged
from lsqformula.solving.covariance import Covariance
from lsqformula.solving.estimate import Estimate, Sums

_ALPHA = 0.05  # of the intervals whose coverage is counted
_NO_BOUNDS = np.nan, np.nan
_MEASURES = ("mse", "mae", "mase", "coverage")


class _Forecasts(NamedTuple):
    """A block of forecasts. Arrays have a row for each horizon, and a column for each origin."""

    rows: Array  # the position in the table of the row that is forecast
    tested: Array  # whether that is one of the rows to test
    levels: Array  # the forecasts, with any differences summed
    values: Array  # the levels on the scale that is scored, with NaN for rows that are not tested
    bounds: Sequence[Array | float]  # the lower and upper ones of the levels, or NaN


@dataclass(frozen=True, eq=False)
class Backtest:
    """A fold's estimate on its test rows, under a scheme that has `horizons` or `original`.

    There is a forecast for each row and horizon, so they are made block by block, and not kept.
    """

    scheme: Scheme
    estimate: Estimate
    rows: Rows  # to test
    fallback: Estimate | None = None  # predicts the rows that the estimate cannot
    training: Rows | None = None
    covariance: Callable[[], Covariance | None] | None = None

    @cached_property
    def batch(self) -> Batch:
        """The test rows, within the table of all rows."""
        if self.rows.lazy:
            raise OptionError("horizon= and original= need the rows in memory. Load the columns.")
        return _as_batch(self.rows)

    @cached_property
    def _feedback(self) -> Feedback:
        """The estimate as a recursion on its forecasts, unless a term would see their future."""
        feedback = Feedback([self.fallback or self.estimate], clock_of(self.batch.table).calendar)
        read = feedback.unlagged_columns(feedback.estimates[0].design.predictors)
        if self.scheme.horizons and set(column_names(feedback.levels[0].node)) <= set(read):
            raise OptionError(
                f"horizon= forecasts {feedback.names[0]}, but a term reads its present or a later "
                "value, which no forecast would have. Use only its lags."
            )
        return feedback

    @cached_property
    def _original(self) -> BackTransform | None:
        """The way back to the response's own column, if the scheme scores that."""
        if not self.scheme.original:
            return None
        if self.scheme.horizons:
            return BackTransform.of_levels(self._feedback)[0]
        return BackTransform.of(self.estimate.design.responses[0])

    @property
    def _target(self) -> Node:
        """The expression whose true values the forecasts are scored against."""
        return self._original.column if self._original else self._feedback.levels[0].node

    def forecasts(self, covariance: Covariance | None = None) -> Iterator[_Forecasts]:
        """Yield all the forecasts in blocks. Given θ's covariance, they have bounds too."""
        if self.scheme.horizons:
            yield from self._multi_step_forecasts(covariance)
            return
        batch = self.batch
        keep = self.rows.selection.mask(batch.table)
        levels = rowwise.predicted(self.fallback or self.estimate, None, batch.table, keep)
        tested = np.ones((1, batch.size), bool)
        yield self._block(batch.positions()[None], tested, batch.of(levels)[None], _NO_BOUNDS)

    def _block(
        self, rows: Array, tested: Array, levels: Array, bounds: Sequence[Array | float]
    ) -> _Forecasts:
        """Complete a block of forecasts with their values on the scale that is scored."""
        values = levels
        if self._original is not None:
            values = self._original.values(self.batch.table, rows.ravel(), levels.ravel())
        values = np.where(tested, values.reshape(rows.shape), np.nan)
        return _Forecasts(rows, tested, levels, values, bounds)

    def _multi_step_forecasts(self, covariance: Covariance | None) -> Iterator[_Forecasts]:
        """Yield the forecasts from every origin that lies some horizon before a test row."""
        feedback = self._feedback
        horizons = np.array(self.scheme.horizons)
        steps = int(horizons.max())
        feedback.check_steps(steps)
        if covariance is not None and intervals.why_none(feedback, covariance):
            covariance = None
        depth = feedback.depth
        table, new_positions = _with_rows_in_holes(self.batch.table, steps if depth else 0)
        # On the timeline, h steps earlier is h places earlier, even across a hole.
        timeline = clock_of(table).timeline(np.arange(table.size), depth + steps, empty=-1)
        test_rows = np.full(len(timeline.line), -1)
        test_rows[timeline.places(new_positions[self.batch.positions()])] = self.batch.positions()
        is_origin = np.zeros(len(timeline.line), bool)
        for horizon in horizons:
            is_origin[:-horizon] |= test_rows[horizon:] >= 0
        origins = np.flatnonzero(is_origin)
        columns = max(feedback.estimates[0].design.layout.size, len(feedback.lag_pairs))
        for chunk in parallel.slices(len(origins), CELLS // ((depth + steps) * columns) + 1):
            window = timeline.line[origins[chunk, None] + np.arange(1 - depth, steps + 1)]
            paths = paths_of(feedback, table, window)
            bounds: Sequence[Array | float] = _NO_BOUNDS
            if covariance is not None:
                bounds = [
                    bound[horizons - 1, 0] for bound in self._bounds(paths, window, covariance)
                ]
            rows = test_rows[origins[chunk] + horizons[:, None]]
            yield self._block(rows.clip(0), rows >= 0, paths.levels[horizons - 1, 0], bounds)

    def _bounds(self, paths: Paths, window: Array, covariance: Covariance) -> tuple[Array, Array]:
        """Return the intervals along paths, with NaN where only the fallback predicts."""
        table = paths.table
        if self.fallback is not None:
            paths = paths_of(Feedback([self.estimate], clock_of(table).calendar), table, window)
        column = self.rows.selection.weights
        weights = None if column is None else column_names(column)[0]
        return intervals.bounds(paths, [covariance], weights, np.ones((1, 1)), _ALPHA)

    def _errors(self, block: _Forecasts) -> scoring.Predictions:
        """Return a block's true values, errors and weights. An unknown error has weight zero."""
        table = self.batch.table
        observed = known_values(table, self._target)[block.rows]
        errors = observed - block.values
        column = self.rows.selection.weights
        weights = 1.0 if column is None else known_values(table, column)[block.rows]
        return scoring.Predictions(observed, errors, np.where(np.isnan(errors), 0.0, weights))

    def score(self, metric: scoring.Metric | None = None) -> scoring.Score:
        """Return the fold's score, in which each sum is the mean of those of the horizons."""
        is_scored = np.zeros(self.batch.table.size, bool)
        by_block = []
        for block in self.forecasts():
            errors = self._errors(block)
            is_scored[block.rows[errors.weights > 0]] = True
            # Squares add up in any order, but a metric such as the maximum is taken by horizon.
            parts = [errors] if metric is None else map(scoring.Predictions, *errors[:3])
            made = (scoring.Predictions(*(v[p.weights > 0] for v in p[:3])) for p in parts)
            by_block.append([scoring.score_predictions(self.estimate, p, metric) for p in made])
        merge_blocks = partial(scoring.merge, metric=metric)
        total = reduce(scoring.Score.merge, (reduce(merge_blocks, part) for part in zip(*by_block)))
        count = max(len(self.scheme.horizons), 1)
        sums = Sums(int(is_scored.sum()), *(value / count for value in total.sums[1:]))
        unseen = 0
        if self.fallback is not None:
            unseen = scoring.score_rows(self.estimate, self.rows, self.fallback).unseen
        return scoring.Score(
            sums, self.batch.size, unseen, total.absolute / count, total.loss / count
        )

    @np.errstate(all="ignore")
    def horizon_sums(self) -> tuple[Array, Array, Array]:
        """Return Σw·m and Σw for each of `_MEASURES` and each horizon, and the forecasts' counts.

        A forecast for which a measure m is unknown is left out of both of that measure's sums.
        """
        covariance = None if self.covariance is None else self.covariance()
        true_levels = known_values(self.batch.table, self._feedback.levels[0].node)
        naive_errors = self._naive_errors()
        sums = np.zeros((len(_MEASURES), len(self.scheme.horizons)))
        weight_sums = np.zeros_like(sums)
        counts = np.zeros(len(self.scheme.horizons), int)
        for block in self.forecasts(covariance):
            _, errors, weights, _ = self._errors(block)
            lower, upper = block.bounds
            margins = np.minimum(true_levels[block.rows] - lower, upper - true_levels[block.rows])
            covered = np.where(np.isnan(margins), np.nan, margins >= 0)
            measures = errors**2, np.abs(errors), np.abs(errors) / naive_errors[block.rows], covered
            for i, measure in enumerate(measures):
                known = ~np.isnan(measure)
                sums[i] += (measure * weights).sum(axis=1, where=known)
                weight_sums[i] += weights.sum(axis=1, where=known)
            counts += (weights > 0).sum(axis=1)
        return sums, weight_sums, counts

    def _naive_errors(self) -> Array:
        """Return, for each row, the mean of |yₜ − yₜ₋₁| over the training rows of its series.

        This is the denominator of the mean absolute scaled error (Hyndman and Koehler, 2006).
        """
        assert self.training is not None
        train = _as_batch(self.training)
        clock = clock_of(self.batch.table)
        change = call("subtract", self._target, call("lag", self._target, 1))
        changes = np.full(self.batch.table.size, np.nan)
        changes[train.positions()] = np.abs(train.of(known_values(self.batch.table, change)))
        means = means_by_series(clock, np.where(np.isfinite(changes), changes, np.nan))
        return np.where(means > 0, means, np.nan)[clock.series]


def _as_batch(rows: Rows) -> Batch:
    """Return the rows in use of a frame as one batch."""

    def positions(batches: Iterator[Batch]) -> Array:
        return np.concatenate([batch.positions() for batch in batches])

    return rows.head.rows(rows.reduce(positions, np.append, max(rows.head.size, 1)))


def _with_rows_in_holes(table: Table, longest: int) -> tuple[Table, Array]:
    """Add an empty row for each of the last `longest` steps of each hole in a series.

    A forecast can then pass through those steps. Also return where the table's own rows went.
    """
    clock = clock_of(table)

    def fill() -> tuple[Table, Array]:
        """Return the table with empty rows in its holes, and the positions of its own rows."""
        lengths = np.minimum(np.diff(clock.steps, prepend=0) - 1, longest)
        lengths[clock.edges[:-1]] = 0
        if not lengths.any():
            return table, np.arange(table.size)
        next_rows = np.repeat(np.arange(table.size), lengths)  # the row after each new one's hole
        steps_before = lengths[next_rows] - segments.rows_within(segments.from_lengths(lengths))
        filled, order = clock.with_steps(
            clock.series[next_rows], clock.steps[next_rows] - steps_before
        )
        is_own = order < table.size
        rows = np.append(np.arange(table.size), next_rows)[order]
        columns = {
            name: take_or_missing(column, np.where(is_own, rows, -1))
            for name, column in table.columns.items()
        }
        # An empty row still has a series and a time, which terms may read.
        for name in clock.calendar.panel:
            columns[name] = take_or_missing(table.columns[name], rows)
        time = clock.calendar.time
        if time in columns and columns[time].dtype.kind in "ifM":
            columns[time] = pd.Series(filled.times)
        return Table(columns, len(order), 0, filled), np.flatnonzero(is_own)

    return table.cached(("with holes", longest), fill)


def _check_unchanged(folds: Sequence[Backtest]) -> None:
    """Raise if the rows were edited since the fit, judging by the last fold's training rows."""
    last = folds[-1]
    last.rows.source.check_unchanged()
    if last.training is not None:
        unchanged.check_estimate(last.estimate, last.training)


@np.errstate(all="ignore")
def by_horizon(folds: Sequence[Backtest]) -> pd.DataFrame:
    """Return the table `cv.by_horizon`: each horizon's errors, pooled over the folds."""
    _check_unchanged(folds)
    by_fold = [fold.horizon_sums() for fold in folds]
    sums, weight_sums, counts = (np.sum(parts, axis=0) for parts in zip(*by_fold))
    mse, mae, mase, coverage = sums / weight_sums
    columns = {"rms": np.sqrt(mse), "mae": mae, "mase": mase, "coverage": coverage, "n": counts}
    return pd.DataFrame(columns, pd.Index(folds[0].scheme.horizons, name="horizon"))


def predictions(folds: Sequence[Backtest], rows: Rows) -> Any:
    """Return `cv.predictions`: a column for each horizon, or for each time a row is tested."""
    _check_unchanged(folds)
    horizons = list(folds[0].scheme.horizons)
    width = len(horizons) or len(folds)
    what = "cv.predictions would hold {} values"
    check_limit(width * rows.head.size, limits.MATRIX_CELLS, what, "List fewer horizons.")
    values = np.full((width, rows.head.size), np.nan)
    times_tested = np.zeros(rows.head.size, int)
    for fold in folds:
        for block in fold.forecasts():
            at = block.rows[block.tested]
            column = block.tested.nonzero()[0] if horizons else times_tested[at]
            values[column, at] = block.values[block.tested]
        times_tested[fold.batch.positions()] += 1
    if horizons:
        return rows.to_pandas(values, horizons).rename_axis(columns="horizon")
    repeats = int(times_tested.max())
    names = "prediction" if repeats == 1 else list(range(1, repeats + 1))
    return rows.to_pandas(values[:repeats], names)
