"""`rolling`: a least squares fit for the window that ends at each row.

A design describes the model's columns, a piece is the columns of one term, and a block column is a
column's position among the constant, the predictors and the response. A column is aliased if
earlier ones span it. The clock gives each row's time, and `clock.edges` the row at which each
series starts.
"""

import datetime
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lsqformula import limits
from lsqformula.data.time.clock import Clock
from lsqformula.data.time.segments import rows_within
from lsqformula.data.time.spans import Span
from lsqformula.data.time.stamps import without_periods
from lsqformula.errors import OptionError, check_limit, non_negative, whole_number
from lsqformula.estimators import registry
from lsqformula.fitting.many import baselines
from lsqformula.fitting.many.batched_fits import BatchedFits, pooled_fit
from lsqformula.fitting.many.collection import Collection, FitTable, require_one_response
from lsqformula.fitting.options import Options
from lsqformula.formula.design import Design
from lsqformula.formula.expression import Node, reach
from lsqformula.formula.fill import Filler
from lsqformula.formula.formula import Formula
from lsqformula.formula.learn import Learner
from lsqformula.formula.terms.lags import in_steps
from lsqformula.linalg.batched import Receiver, Systems
from lsqformula.linalg.precise import Array
from lsqformula.linalg.windows import Windows, solve_windows
from lsqformula.results.cautions import aliasing
from lsqformula.rows.rows import Rows
from lsqformula.solving import rowwise
from lsqformula.solving.estimate import Estimate
from lsqformula.solving.matrix import whole_matrix
from lsqformula.solving.problem import SAMPLE_ROWS, Problem, with_origin

# A row obeys a linear dependency if it misses by less than this share of its terms, as in float32.
_DEPENDENCY_ERROR = 1e-5
# After this many half-lives a row's weight is below 1e-77, and no outlier can make it count.
_HORIZON = 256


def rolling(
    formula: Formula, rows: Rows, window: Any, min_rows: Any, half_life: Any, options: Options
) -> "Rolling":
    """Fit every window. `window`, `min_rows` and `half_life` are the user's, still unchecked."""
    require_one_response(formula, "rolling")
    ridge = options.estimator.ridge_weight
    if ridge is None:
        raise OptionError("rolling takes a number for ridge=. Choose it beforehand with tune.")
    design, rows = _learn_design(formula, rows)
    size = rows.head.size
    what = "The windows' coefficients take {} numbers"
    check_limit(size * design.layout.size, limits.MATRIX_CELLS, what, "Use fewer terms.")

    assert rows.head.clock is not None
    spans = _Spans.of(rows.head.clock, window, half_life)
    table = FitTable.uninitialised(len(design.names), size)
    lengths = np.subtract(np.arange(1, size + 1), spans.starts, out=table.nobs)
    long_enough = lengths == window if min_rows is None and _is_count(window) else True
    usable = rows.selection.mask(rows.head)
    if usable is not None:
        usable_before = np.append(0, usable.cumsum())
        table.nobs[:] = usable_before[1:] - usable_before[spans.starts]

    problem = Problem(with_origin(design, rows), rows)
    pooled = pooled_fit(problem, ridge)
    kept = _window_columns(problem, pooled)
    fewest = max(len(kept), 1) if min_rows is None else whole_number(min_rows, "min_rows")
    ready = long_enough & (table.nobs >= fewest)
    fits = _WindowFits(problem, np.append(0, kept[kept > 0]), ridge, table, spans, ready)
    fits.pooled = pooled
    fits.regress(fits.columns, fits.systems(reweighted=spans.ages is not None), fits.store)
    table.clear(np.flatnonzero(~ready))
    dropped = ~np.isin(design.positions, kept)
    table.theta[dropped] = table.bse[dropped] = np.nan
    presence = partial(baselines.in_windows, rows, spans.weighted_starts)
    table, notes = baselines.comparable(table, design.names, design, presence)

    cautions = aliasing(pooled) if dropped.any() else []
    if not ready.any():
        cautions.append(
            f"Every window is NaN: none is complete, with {fewest:,} usable rows or more. Use "
            "another window, or set min_rows=."
        )
    return Rolling(
        formula=formula.text,
        unit="window",
        index=rows.source.first().index,
        names=design.names,
        table=table if rows.order is None else FitTable(*map(rows.in_caller_order, table)),
        method=options.estimator.method,
        has_errors=not ridge,
        cautions=tuple(cautions),
        notes=notes,
        batch=fits,
    )


def _learn_design(formula: Formula, rows: Rows) -> tuple[Design, Rows]:
    """Return the design and its rows, refusing any term that would let a window see later rows."""
    if formula.penalised:
        term = next(iter(registry.parts_of_formula(formula).values()))
        raise OptionError(f"rolling cannot use the term {term}. Use C(), or a spline with knots=.")
    learner = Learner([formula], rows, centre=False)
    design = learner.design(formula, "dense")
    leaking = [*(part.name for part in formula.stateful), *design.cross_row_factors]
    if leaking:
        raise OptionError(
            f"rolling cannot use the term {leaking[0]}, which depends on other rows. Use lag(), "
            "the plain column, poly(x, d, raw=True), or a spline with its knots and bounds given."
        )
    return design, learner.scan


def _window_columns(problem: Problem, pooled: Estimate) -> Array:
    """Return the block columns that windows are fitted on, in the order that decides their rank."""
    design = problem.design
    order = design.order.copy()
    aliased = pooled.regression.aliased
    if len(aliased):
        # One outlier in two columns can alias them in the pooled fit, though not in most windows.
        # So a column is dropped only if its dependency holds in most rows of a sample.
        sample = Filler(design)(problem.rows.sample_rows(SAMPLE_ROWS))[0]
        null = pooled.regression.null.matrix[: len(sample)].T
        magnitudes = np.abs(sample + (design.shift * design.scale)[: len(sample), None])
        holds = np.abs(null @ sample) <= _DEPENDENCY_ERROR * np.abs(null) @ magnitudes
        order = order[~np.isin(order, aliased[holds.mean(axis=1) > 0.5])]
    # A window that lacks a category's baseline takes its first level as the baseline. The solver
    # aliases the last column of a dependent set, so each category's columns are reversed.
    for piece, start, _ in design.layout.placed:
        if any(c.indicators and c.width < c.level_count for c in piece.codings):
            in_piece = (start <= order) & (order < start + piece.width)
            order[in_piece] = order[in_piece][::-1]
    return order


class _Spans(NamedTuple):
    """The window that ends at each row. Rows are in order of series and time."""

    starts: Array  # each window's first row
    weighted_starts: Array  # its first row that has not faded to nothing
    run_edges: Array  # cut the rows into runs, such that a window holds the first row of its run
    ages: Array | None  # each row's time in half-lives, if old rows fade

    @classmethod
    def of(cls, clock: Clock, window: Any, half_life: Any) -> "_Spans":
        """Read the options `window` and `half_life`, each a count of rows, a time span or None."""
        series_starts = np.repeat(clock.edges[:-1], np.diff(clock.edges))
        if window is None:
            starts = series_starts
        elif _is_time_span(window):
            times = _dates(clock, window, "window")
            bounds = Span.of(window, "window").before(times).as_unit("us")
            starts = _first_rows_after(series_starts, times.asi8, bounds.asi8)
        else:
            starts = _starts_of_last_rows(series_starts, whole_number(window, "window"))
        if half_life is not None:
            ages, horizon = _fading(clock, series_starts, half_life)
            weighted_starts = np.maximum(starts, horizon)
            return cls(starts, weighted_starts, _run_edges(clock, weighted_starts), ages)
        if not _is_count(window):
            return cls(starts, starts, _run_edges(clock, starts), None)
        # Each run has one window's length.
        counts = np.ceil(np.diff(clock.edges) / window).astype(int)
        run_in_series = rows_within(np.append(0, counts.cumsum()))
        edges = np.repeat(clock.edges[:-1], counts) + window * run_in_series
        return cls(starts, starts, np.append(edges, clock.edges[-1]), None)


def _is_count(window: object) -> bool:
    """Tell whether a window's length is a number of rows. NumPy's timedelta is an integer too."""
    return isinstance(window, int | np.integer) and not _is_time_span(window)


def _is_time_span(value: object) -> bool:
    return isinstance(value, str | datetime.timedelta | np.timedelta64)


def _fading(clock: Clock, series_starts: Array, half_life: Any) -> tuple[Array, Array]:
    """Return each row's time in half-lives, and the first row within `_HORIZON` of them."""
    length: float
    if _is_time_span(half_life):
        ticks = _dates(clock, half_life, "half_life").asi8
        length = Span.of(half_life, "half_life").length
        oldest = ticks - int(min(_HORIZON * length, np.ptp(ticks) + 1))
        horizon = _first_rows_after(series_starts, ticks, oldest)
    else:
        length = non_negative(half_life, "half_life")
        if not length:
            raise OptionError("half_life must be positive.")
        ticks = np.arange(len(series_starts))
        horizon = _starts_of_last_rows(series_starts, np.ceil(_HORIZON * length))
    return (ticks - ticks[series_starts]) / length, horizon


def _dates(clock: Clock, span: object, option: str) -> pd.DatetimeIndex:
    """Return the rows' times in microseconds, or refuse a time span on rows without dates."""
    times = without_periods(clock.times)
    if not isinstance(times, pd.DatetimeIndex):
        raise OptionError(
            f"{option}={span!r} is a time span, so it needs dates. Name them with time=, or give a "
            "number of rows."
        )
    return times.as_unit("us")


def _starts_of_last_rows(series_starts: Array, count: float) -> Array:
    """Return where the last `count` rows up to each row start, within its series."""
    size = len(series_starts)
    count = int(min(count, size))
    return np.maximum(series_starts, np.arange(1 - count, size + 1 - count))


def _first_rows_after(series_starts: Array, times: Array, bounds: Array) -> Array:
    """Return for each row the first row of its series whose time is later than its bound."""
    if not series_starts.any():
        starts = times.searchsorted(bounds, "right")
    else:  # lay the series end to end, by the ranks of their times, so that one search serves all
        distinct, ranks = np.unique(times, return_inverse=True)
        offsets = series_starts * (len(distinct) + 1)
        starts = (offsets + ranks).searchsorted(offsets + distinct.searchsorted(bounds, "right"))
    # A month back from the 29th to the 31st is the same day, whose hours would start again.
    return np.maximum.accumulate(starts)


def _run_edges(clock: Clock, starts: Array) -> Array:
    """Cut the rows into runs, each ending before the first window that lacks the run's first row.

    `jump[i]` is where a run that starts at row i ends. Following it from the start of each series
    gives all the edges, and doubling the jumps does that in a logarithmic number of steps.
    """
    size = len(starts)
    jump = np.append(np.cumsum(np.bincount(starts, minlength=size)), size)
    edges = clock.edges
    while True:
        more = np.union1d(edges, jump[edges])
        if len(more) == len(edges):
            return edges
        edges = more
        jump = jump[jump]


@dataclass(eq=False)
class _WindowFits(BatchedFits):
    """A fit for each window, in order of series and time."""

    spans: _Spans
    ready: Array  # whether a window has enough rows

    def regress(self, columns: Array, systems: Systems, receive: Receiver) -> None:
        """Solve the regression of every window, and hand the solutions to `receive`."""
        data = self.problem.rows.head
        selection = self.problem.rows.selection
        weights = None if selection.weights is None else data.rows().evaluate(selection.weights)
        usable = selection.mask(data)
        positions = None
        if usable is not None:  # a row that is left out becomes a weightless copy of a neighbour
            positions = np.flatnonzero(usable)[np.maximum(usable.cumsum() - 1, 0)]
            weights = np.where(usable, 1.0 if weights is None else weights, 0.0)
        windows = Windows(
            columns=whole_matrix(self.problem.design, data, positions, columns),
            weights=weights,
            starts=self.spans.weighted_starts,
            edges=self.spans.run_edges,
            sizes=self.table.nobs,
            wanted=self.ready,
            ages=self.spans.ages,
        )
        solve_windows(windows, systems, receive)


@dataclass(frozen=True, eq=False, kw_only=True)
class Rolling(Collection):
    """The fits of `rolling`, in the order of the caller's rows."""

    batch: BatchedFits  # in order of series and time

    @property
    def rows(self) -> Rows:
        return self.batch.problem.rows

    def rsquared(self) -> Array:
        return self.rows.in_caller_order(self.batch.rsquared())

    def fitted(self, residual: bool) -> pd.Series:
        """Return each row's ŷ or y - ŷ, from the window that ends at the row itself."""
        keep = self._rows_with(self.rows.selection.inputs)
        values = self.batch.predict(self.rows.head, np.arange(len(keep)), keep, residual)
        return self.rows.to_pandas(values[None], "resid" if residual else "fitted")

    def one_step_ahead(self) -> pd.Series:
        """Return each row's prediction from the window that ended at the row before.

        A response that leads by k steps is known only k steps later, so its window ends k before.
        """
        data = self.rows.head
        design = self.batch.problem.design
        assert data.clock is not None
        lead = reach(in_steps(design.responses[0].node, data.clock.calendar), ahead=True)
        back = max(lead, 1)
        keep = self._rows_with(design.predictor_inputs) & (rows_within(data.clock.edges) >= back)
        values = self.batch.predict(data, np.maximum(np.arange(data.size) - back, 0), keep)
        return self.rows.to_pandas(values[None], "prediction")

    def _rows_with(self, inputs: Sequence[Node]) -> Array:
        """Mark the rows that lack none of these inputs."""
        complete = rowwise.complete(self.rows.head, inputs)
        return np.ones(self.rows.head.size, bool) if complete is None else complete
