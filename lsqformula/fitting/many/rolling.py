"""A fit for the window that ends at each row, and which rows each window holds."""

import datetime
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lsqformula import limits
from lsqformula.data.time.calendar import rows_within
from lsqformula.data.time.clock import Clock
from lsqformula.data.time.spans import Span
from lsqformula.data.time.stamps import without_periods
from lsqformula.errors import OptionError, check_limit, non_negative, whole_number
from lsqformula.estimators.smoothness import penalised_term
from lsqformula.fitting.many.collection import Collection, FitTable, one_response
from lsqformula.fitting.many.together import Together, pooled_fit
from lsqformula.fitting.options import Options
from lsqformula.formula.expression import reach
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
from lsqformula.solving.problem import SAMPLE_ROWS, Problem, centred

# After this many half-lives a row's weight is below 1e-77, and no outlier can make it count.
_HORIZON = 256
# A relation holds in a row if it misses by less than this share of its terms, even in float32.
_HOLDS = 1e-5


def rolling(
    formula: Formula, rows: Rows, window: Any, min_rows: Any, half_life: Any, options: Options
) -> "Rolling":
    one_response(formula, "rolling")
    ridge = options.estimator.ridge_weight
    if ridge is None:
        raise OptionError("rolling takes a number for ridge=. Choose it beforehand with tune.")
    if term := penalised_term(formula):
        raise OptionError(f"rolling cannot use the term {term}. Use C(), or a spline with knots=.")
    learner = Learner([formula], rows, centre=False)
    design, rows = learner.design(formula, "dense"), learner.scan
    for name in (*(part.name for part in formula.stateful), *design.entangled):
        raise OptionError(
            f"rolling cannot use the term {name}, which depends on other rows. Use lag(), the "
            "plain column, poly(x, d, raw=True), or a spline with its knots and bounds given."
        )
    size, clock = rows.head.size, rows.head.clock
    what = "The windows' coefficients take {} numbers"
    check_limit(size * design.layout.size, limits.MATRIX_CELLS, what, "Use fewer terms.")
    assert clock is not None
    spans, table = _Spans.of(clock, window, half_life), FitTable.unset(len(design.names), size)
    lengths = np.subtract(np.arange(1, size + 1), spans.starts, out=table.nobs)
    full = lengths == window if min_rows is None and _is_count(window) else True
    if (mask := rows.selection.mask(rows.head)) is not None:
        reached = np.append(0, mask.cumsum())
        table.nobs[:] = reached[1:] - reached[spans.starts]

    problem = Problem(centred(design, rows), rows)
    kept = _columns(problem, pooled := pooled_fit(problem, ridge))
    fewest = max(len(kept), 1) if min_rows is None else whole_number(min_rows, "min_rows")
    ready = full & (table.nobs >= fewest)
    fits = _ByWindow(problem, np.append(0, kept[kept > 0]), ridge, table, spans, ready)
    fits.pooled = pooled
    fits.regress(fits.columns, fits.systems(counts=spans.ages is None), fits.receive)
    table.clear(np.flatnonzero(~ready))
    dropped = ~np.isin(design.positions, kept)
    table.theta[dropped] = table.bse[dropped] = np.nan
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
        table=table if rows.order is None else FitTable(*map(rows.unsorted, table)),
        method=options.estimator.method,
        has_errors=not ridge,
        cautions=tuple(cautions),
        together=fits,
    )


def _columns(problem: Problem, pooled: Estimate) -> Array:
    """The block columns that windows are fitted on, in the order that decides their rank."""
    design, order, aliased = problem.design, problem.design.order, pooled.regression.aliased
    if len(aliased):
        # Drop a column whose relation holds row by row, not one that an outlier drowned.
        sample = Filler(design)(problem.rows.first_rows(SAMPLE_ROWS))[0]
        null = pooled.regression.null.matrix[: len(sample)].T
        stored = np.abs(sample + (design.shift * design.scale)[: len(sample), None])
        holds = np.abs(null @ sample) <= _HOLDS * np.abs(null) @ stored
        order = order[~np.isin(order, aliased[holds.mean(axis=1) > 0.5])]
    # A window that lacks the baseline takes its first level instead, so that one comes last.
    for piece, start, _ in design.layout.placed:
        if any(c.indicators and c.width < c.level_count for c in piece.codings):
            own = (start <= order) & (order < start + piece.width)
            order = order.copy()
            order[own] = order[own][::-1]
    return order


@dataclass(eq=False)
class _ByWindow(Together):
    """The windows' fits, in time order."""

    spans: "_Spans"
    ready: Array  # whether a window has enough rows

    def regress(self, columns: Array, systems: Systems, receive: Receiver) -> None:
        rows, spans = self.problem.rows, self.spans
        table, named, mask = rows.head, rows.selection.weights, rows.selection.mask(rows.head)
        weights = None if named is None else table.rows().evaluate(named)
        positions = None
        if mask is not None:  # a row that is left out becomes a weightless copy of a neighbour
            positions = np.flatnonzero(mask)[np.maximum(mask.cumsum() - 1, 0)]
            weights = np.where(mask, 1.0 if weights is None else weights, 0.0)
        matrix = whole_matrix(self.problem.design, table, positions, columns)
        count = self.table.nobs
        windows = Windows(matrix, weights, spans.counted, spans.runs, count, self.ready, spans.ages)
        solve_windows(windows, systems, receive)


@dataclass(frozen=True, eq=False, kw_only=True)
class Rolling(Collection):
    """The fits of `rolling`, in the order of the caller's rows."""

    together: Together

    @property
    def rows(self) -> Rows:
        return self.together.problem.rows

    def rsquared(self) -> Array:
        self.rows.source.check_unchanged()
        return self.rows.unsorted(self.together.rsquared())

    def fitted(self, residual: bool) -> Any:
        """Each row from the window that ends at it."""
        keep = self._having(self.rows.selection.inputs)
        values = self.together.values(self.rows.head, np.arange(len(keep)), keep, residual)
        return self.rows.restore(values[None], "resid" if residual else "fitted")

    def one_step_ahead(self) -> Any:
        """Each row's prediction from the window that ended at the row before.

        A response that leads by k steps is known only k steps later, so its window ends k before.
        """
        table, design = self.rows.head, self.together.problem.design
        assert table.clock is not None
        lead = reach(in_steps(design.responses[0].node, table.clock.calendar), ahead=True)
        back = max(lead, 1)
        keep = self._having(design.predictor_inputs) & (rows_within(table.clock.edges) >= back)
        values = self.together.values(table, np.maximum(np.arange(table.size) - back, 0), keep)
        return self.rows.restore(values[None], "prediction")

    def _having(self, inputs: Any) -> Array:
        self.rows.source.check_unchanged()
        complete = rowwise.complete(self.rows.head, inputs)
        return np.ones(self.rows.head.size, bool) if complete is None else complete


class _Spans(NamedTuple):
    """The window that ends at each row, in time order."""

    starts: Array
    counted: Array  # where its rows start to have any weight
    runs: Array  # edges such that each window holds the first row of its own run
    ages: Array | None  # each row's time in half-lives

    @classmethod
    def of(cls, clock: Clock, window: Any, half_life: Any) -> "_Spans":
        starts = first = np.repeat(clock.edges[:-1], np.diff(clock.edges))
        if _is_span(window):
            times, span = _dates(clock, window, "window"), Span.of(window, "window")
            starts = _after(first, times.asi8, span.before(times).as_unit("us").asi8)
        elif window is not None:
            starts = _last(first, whole_number(window, "window"))
        if half_life is None:
            runs = _even_runs(clock, window) if _is_count(window) else _runs(clock, starts)
            return cls(starts, starts, runs, None)
        if _is_span(half_life):
            ticks = _dates(clock, half_life, "half_life").asi8
            length: float = Span.of(half_life, "half_life").length
            horizon = _after(first, ticks, ticks - int(min(_HORIZON * length, np.ptp(ticks) + 1)))
        elif length := non_negative(half_life, "half_life"):
            ticks, horizon = np.arange(len(first)), _last(first, np.ceil(_HORIZON * length))
        else:
            raise OptionError("half_life must be positive.")
        counted = np.maximum(starts, horizon)
        return cls(starts, counted, _runs(clock, counted), (ticks - ticks[first]) / length)


def _is_count(window: Any) -> bool:
    return isinstance(window, int | np.integer) and not _is_span(window)


def _is_span(value: Any) -> bool:
    return isinstance(value, str | datetime.timedelta | np.timedelta64)


def _dates(clock: Clock, span: Any, what: str) -> pd.DatetimeIndex:
    times = without_periods(clock.times)
    if not isinstance(times, pd.DatetimeIndex):
        raise OptionError(
            f"{what}={span!r} is a time span, so it needs dates. Name them with time=, or give a "
            "number of rows."
        )
    return times.as_unit("us")


def _last(first: Array, count: float) -> Array:
    """Where the last `count` rows up to each row start. `first` is where its series starts."""
    count = int(min(count, len(first)))
    return np.maximum(first, np.arange(1 - count, len(first) + 1 - count))


def _after(first: Array, times: Array, bounds: Array) -> Array:
    """The first row of each row's series that is later than its bound."""
    if not first.any():
        starts = times.searchsorted(bounds, "right")
    else:  # lay the series end to end, by the ranks of their times
        distinct, ranks = np.unique(times, return_inverse=True)
        line = first * (len(distinct) + 1)
        starts = (line + ranks).searchsorted(line + distinct.searchsorted(bounds, "right"))
    # A month back from the 29th to the 31st is the same day, whose hours would start again.
    return np.maximum.accumulate(starts)


def _even_runs(clock: Clock, length: int) -> Array:
    """Runs of one window's length, from the start of each series."""
    counts = np.ceil(np.diff(clock.edges) / length).astype(int)
    within = rows_within(np.append(0, counts.cumsum()))
    return np.append(np.repeat(clock.edges[:-1], counts) + length * within, clock.edges[-1])


def _runs(clock: Clock, starts: Array) -> Array:
    """A run that starts at row i ends before the first window that has moved past i."""
    size, marked = len(starts), clock.edges
    jump = np.append(np.cumsum(np.bincount(starts, minlength=size)), size)
    while len(more := np.union1d(marked, jump[marked])) > len(marked):
        marked, jump = more, jump[jump]
    return marked
