"""A fit for the window that ends at each row."""

import datetime
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from lsqformula import limits, parallel
from lsqformula.design.clock import Clock
from lsqformula.design.filling import Filler
from lsqformula.design.learning import Learner
from lsqformula.design.table import Rows
from lsqformula.errors import OptionError, whole_number
from lsqformula.linalg import batched, gram, windows
from lsqformula.linalg.arrays import ArrayRows
from lsqformula.linalg.block import Block
from lsqformula.linalg.precise import Array
from lsqformula.linalg.solver import Rounding, Solution, System, solve
from lsqformula.linalg.windows import Windows
from lsqformula.models.fitted import fitting
from lsqformula.models.many.results import Many, Results, one_response
from lsqformula.models.solving import rowwise
from lsqformula.models.solving.estimate import Estimate, Sums
from lsqformula.models.solving.job import Job
from lsqformula.models.solving.options import non_negative
from lsqformula.models.solving.problem import Evidence, Problem

# After this many half-lives a row's weight is below 1e-77, and no outlier can make it count.
_HORIZON = 256


def rolling(job: Job, window: Any, min_rows: Any, half_life: Any) -> Many:
    one_response(job, "rolling")
    spec, data = job.spec, job.sample.data
    learner = Learner([spec], job.sample, centre=False)
    design = learner.design(spec, "dense")
    for name in (*(part.name for part in spec.stateful), *design.entangled):
        raise OptionError(
            f"rolling cannot use the term {name}, which learns from later rows. Use the plain "
            "column, poly(x, d, raw=True), or a spline with its knots and bounds given."
        )
    table, clock = data.head, data.head.clock
    assert clock is not None
    limits.check(
        table.size * design.layout.size,
        limits.MATRIX_CELLS,
        "The windows' coefficients take {} numbers",
        "Use fewer terms.",
    )
    starts, edges, ages = _spans(clock, window, half_life)
    evidence = Evidence(Problem.centred(design, learner.scan))
    problem = evidence.problem
    solution = evidence.solve(problem.system())
    pooled = Estimate(
        problem.design, solution.target(0), Sums.of(problem.design, evidence.total, solution.ssr[0])
    )
    mask = problem.sample.criteria.mask(table)
    results = Results.unset(len(design.names), table.size)
    results.theta[pooled.aliased] = results.bse[pooled.aliased] = np.nan
    lengths = np.subtract(np.arange(1, table.size + 1), starts[0], out=results.nobs)
    full = lengths == window if min_rows is None and isinstance(window, int | np.integer) else True
    if mask is not None:
        reached = np.append(0, mask.cumsum())
        results.nobs[:] = reached[1:] - reached[starts[0]]
    fewest = max(len(solution.kept), 1) if min_rows is None else whole_number(min_rows, "min_rows")
    ready = full & (results.nobs >= fewest)
    columns, weights = _matrix(problem, solution.kept, mask)
    solver = _Solver(
        problem,
        solution.kept,
        Windows(columns, weights, starts[1], edges, design.intercept, ages),
        results,
        ready,
    )
    for row in np.concatenate(parallel.each(solver.batch, windows.batches(solver.windows))):
        solver.single(row)
    early = np.flatnonzero(~ready)
    results.theta[:, early] = results.bse[:, early] = results.rms[early] = np.nan
    predict = partial(_one_step_ahead, problem, pooled, results.theta)
    if data.order is not None:
        results = Results(*map(data.unsorted, results))
    return Many(
        spec.formula,
        "window",
        data.source.first().index,
        design.names,
        results,
        None,
        None,
        predict,
        tuple(fitting.aliasing(pooled)),
        data,
    )


def _ticks(clock: Clock, span: Any, what: str) -> tuple[Array | None, float]:
    """Each row's time and a time span, in one unit; or None and a count of rows."""
    if not isinstance(span, str | datetime.timedelta | np.timedelta64):
        return None, whole_number(span, what) if what == "window" else non_negative(span, what)
    times = clock.times.to_timestamp() if isinstance(clock.times, pd.PeriodIndex) else clock.times
    if not isinstance(times, pd.DatetimeIndex):
        raise OptionError(
            f"{what}={span!r} is a time span, so it needs dates. Name them with time=, or give a "
            "number of rows."
        )
    try:
        length = pd.Timedelta(span) // pd.Timedelta(1, "us")
    except ValueError:
        length = 0
    if not length > 0 or (
        isinstance(span, str) and (span.strip().isdigit() or span.endswith(("M", "MS")))
    ):
        raise OptionError(
            f"{what}={span!r} is not a fixed, positive span. Write one such as '90D' or '12h'."
        )
    return times.as_unit("us").asi8, length


def _spans(
    clock: Clock, window: Any, half_life: Any
) -> tuple[tuple[Array, Array], Array, Array | None]:
    """Where each window starts, and where its rows start to count; the runs; the rows' ages."""
    first = np.repeat(clock.edges[:-1], np.diff(clock.edges))
    starts = first if window is None else _starts(first, *_ticks(clock, window, "window"))
    counted, ages = starts, None
    if half_life is not None:
        ticks, length = _ticks(clock, half_life, "half_life")
        if not length:
            raise OptionError("half_life must be positive.")
        counted = np.maximum(starts, _starts(first, ticks, int(np.ceil(_HORIZON * length))))
        ticks = np.arange(len(first)) if ticks is None else ticks
        ages = (ticks - ticks[first]) / length
    return (starts, counted), _runs(clock, counted, window if half_life is None else None), ages


def _line(first: Array, ticks: Array, length: int) -> Array:
    """Times that increase across series, with no gap longer than matters."""
    gaps = np.minimum(np.diff(ticks, prepend=ticks[:1]), length)
    gaps[first] = length
    if gaps.sum(dtype=float) > 2**62:
        raise OptionError("The span is too long for so many series. Use window=None.")
    return gaps.cumsum()


def _starts(first: Array, ticks: Array | None, length: float) -> Array:
    """The first row of each series that is less than `length` before each row."""
    length = int(min(length, len(first) if ticks is None else np.ptp(ticks) + 1))
    if ticks is None:
        return np.maximum(first, np.arange(1 - length, len(first) + 1 - length))
    line = _line(first, ticks, length)
    return line.searchsorted(line - length, "right")


def _runs(clock: Clock, starts: Array, window: Any) -> Array:
    """Cut rows into runs, such that each window holds the first row of its own run."""
    size = len(starts)
    if isinstance(window, int | np.integer):
        counts = np.ceil(np.diff(clock.edges) / window).astype(int)
        within = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
        return np.append(np.repeat(clock.edges[:-1], counts) + window * within, size)
    # A run that starts at row i ends before the first window that has moved past i.
    jump, marked = np.append(np.cumsum(np.bincount(starts, minlength=size)), size), clock.edges
    while len(more := np.union1d(marked, jump[marked])) > len(marked):
        marked, jump = more, jump[jump]
    return marked


def _matrix(problem: Problem, kept: Array, mask: Array | None) -> tuple[Array, Array | None]:
    """The constant, kept columns and response. A row left out is a weightless neighbour."""
    table, design, named = problem.sample.data.head, problem.design, problem.sample.criteria.weights
    every = np.array([*[0] * (not design.intercept), *kept, design.layout.targets[0]])
    stand_in = None if mask is None else np.flatnonzero(mask)[np.maximum(mask.cumsum() - 1, 0)]
    columns = np.empty((len(every), table.size))

    def fill(span: slice) -> None:
        filler = Filler(design)
        for part in parallel.slices(
            span.stop, gram.block_rows(design.layout.dense, table.size), span.start
        ):
            columns[:, part] = filler(table.rows(part if stand_in is None else stand_in[part]))[0][
                every
            ]

    parallel.each(fill, parallel.slices(table.size, 1 << 18))
    if named is None:
        return columns, None if mask is None else mask.astype(float)
    weights = table.rows().evaluate(named)
    return columns, weights if mask is None else np.where(mask, weights, 0.0)


@dataclass(frozen=True)
class _Solver:
    problem: Problem
    kept: Array
    windows: Windows
    results: Results
    ready: Array

    def batch(self, runs: Array) -> Array:
        """Fill in the windows of some runs, and return the rows of the doubtful ones."""
        design, rounding, doubtful = self.problem.design, self.problem.rounding, []
        for rows, cross, shift in windows.grams(self.windows, runs):
            at = slice(rows[0], rows[-1] + 1) if rows[-1] - rows[0] + 1 == len(rows) else rows
            count, weight = self.results.nobs[at], cross[0, 0].copy()
            if not design.intercept:
                cross, shift = cross[1:, 1:], shift[1:]
            solved = batched.solve_many(cross, count, *rounding.of_batch(self.kept, shift, weight))
            self.results.put_many(at, design, self.kept, solved, shift, count, weight)
            doubtful.append(rows[solved.doubtful & self.ready[at]])
        return np.concatenate(doubtful)

    def single(self, row: int) -> None:
        """Fill in one window by the main solver."""
        design, rounding, all_ = self.problem.design, self.problem.rounding, self.windows
        span = slice(all_.starts[row], row + 1)
        weights = np.ones(span.stop - span.start) if all_.weights is None else all_.weights[span]
        if all_.ages is not None:
            weights = weights * np.exp2(all_.ages[span] - all_.ages[row])
        columns = all_.columns[1 - design.intercept :, span]
        shift = np.zeros((len(columns), 1))
        if design.intercept:
            shift[1:, 0] = np.sort(columns[1:], axis=1)[:, columns.shape[1] // 2]
        every, width = np.append(self.kept, design.layout.targets[0]), len(self.kept)
        relative = rounding.relative[every]
        rows = ArrayRows((columns - shift).T, weights)
        system = System(
            np.arange(width),
            np.array([width]),
            Rounding(
                relative,
                (rounding.absolute[every] + relative * np.abs(shift[:, 0])) * design.intercept,
            ),
        )
        solution = solve(system, gram.accumulate(rows), partial(gram.accumulate, rows))
        at = slice(row, row + 1)
        count, weight = self.results.nobs[at], weights.sum(keepdims=True)
        self.results.put_many(at, design, self.kept, _as_batch(solution), shift, count, weight)


def _as_batch(solution: Solution) -> batched.Solved:
    theta, root = -solution.residual.matrix[:-1], solution.root.matrix[:-1].T[:, :, None]
    kept = np.isin(np.arange(len(theta)), solution.kept)[:, None]
    return batched.Solved(theta, solution.ssr, root, (root**2).sum(axis=0), kept, np.zeros(1, bool))


def _one_step_ahead(problem: Problem, pooled: Estimate, theta: Array) -> Any:
    """Each row's prediction from the window that ended at the row before."""
    design, data = problem.design, problem.sample.data
    table, kept = data.head, np.flatnonzero(~pooled.aliased)
    assert table.clock is not None
    positions = design.positions[kept]
    scale, shift = design.scale[positions, None], design.shift[positions, None]

    def formula(block: Block, rows: Rows) -> Array:
        before = theta[kept[:, None], rows.positions() - 1]
        values = np.einsum("ij,ij->j", before, block.dense[positions] / scale + shift)[None]
        return values if design.offset is None else values + rows.evaluate(design.offset)

    values = rowwise.on_table(
        pooled, formula, table, keep=rowwise.complete(table, design.predictor_inputs)
    )
    values[:, table.clock.edges[:-1]] = np.nan
    return data.restore(values, "prediction")
