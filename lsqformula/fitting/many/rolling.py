"""A fit for the window that ends at each row."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from lsqformula import limits, parallel
from lsqformula.errors import OptionError, check_limit, whole_number
from lsqformula.estimators.least_squares import estimate_of
from lsqformula.fitting.many.results import Many, Results, one_response
from lsqformula.fitting.many.spans import Spans, is_count
from lsqformula.formula.evaluate import Batch
from lsqformula.formula.fill import Filler
from lsqformula.formula.formula import Formula
from lsqformula.formula.learn import Learner
from lsqformula.linalg import batched, gram, windows
from lsqformula.linalg.arrays import ArrayRows
from lsqformula.linalg.block import Block
from lsqformula.linalg.precise import Array
from lsqformula.linalg.solve import Regression, Rounding, System, solve
from lsqformula.linalg.windows import Windows
from lsqformula.results.cautions import aliasing
from lsqformula.rows.rows import Rows
from lsqformula.solving import rowwise
from lsqformula.solving.estimate import Estimate
from lsqformula.solving.matrix import whole_matrix
from lsqformula.solving.problem import Problem, centred

_SAMPLE_ROWS = 128


def rolling(spec: Formula, data: Rows, window: Any, min_rows: Any, half_life: Any) -> Many:
    one_response(spec, "rolling")
    learner = Learner([spec], data, centre=False)
    design, table = learner.design(spec, "dense"), data.head
    for name in (*(part.name for part in spec.stateful), *design.entangled):
        raise OptionError(
            f"rolling cannot use the term {name}, which learns from later rows. Use the plain "
            "column, poly(x, d, raw=True), or a spline with its knots and bounds given."
        )
    what = "The windows' coefficients take {} numbers"
    check_limit(table.size * design.layout.size, limits.MATRIX_CELLS, what, "Use fewer terms.")
    assert table.clock is not None
    spans = Spans.of(table.clock, window, half_life)

    design = centred(design, learner.scan)
    problem = Problem(design, learner.scan)
    regression = problem.solve()
    pooled = estimate_of(problem, regression, regression.ssr[0])
    kept = _columns(problem, regression)
    results, dropped = (
        Results.unset(len(design.names), table.size),
        ~np.isin(design.positions, kept),
    )
    results.theta[dropped] = results.bse[dropped] = np.nan
    cautions = aliasing(pooled) if dropped.any() else []

    mask = problem.rows.selection.mask(table)
    lengths = np.subtract(np.arange(1, table.size + 1), spans.starts, out=results.nobs)
    full = lengths == window if min_rows is None and is_count(window) else True
    if mask is not None:
        reached = np.append(0, mask.cumsum())
        results.nobs[:] = reached[1:] - reached[spans.starts]
    fewest = max(len(kept), 1) if min_rows is None else whole_number(min_rows, "min_rows")
    fits = _Fits.unset(problem, pooled, kept, results, ready=full & (results.nobs >= fewest))
    if not fits.ready.any():
        cautions.append(
            f"Every window is NaN: none is complete, with {fewest:,} usable rows or more. Use "
            "another window, or set min_rows=."
        )
    columns, weights = _matrix(problem, kept, mask)
    fits.solve(Windows(columns, weights, spans.counted, spans.runs, design.intercept, spans.ages))
    return Many(
        formula=spec.text,
        unit="window",
        index=data.source.first().index,
        names=design.names,
        rows=results if data.order is None else Results(*map(data.unsorted, results)),
        predict=fits.one_step_ahead,
        cautions=tuple(cautions),
        data=data,
    )


def _sample(problem: Problem) -> Array:
    return Filler(problem.design)(problem.rows.first_rows(_SAMPLE_ROWS))[0]


def _columns(problem: Problem, pooled: Regression) -> Array:
    """The block columns that windows are fitted on, in the order that decides their rank."""
    design, order = problem.design, problem.design.order
    if len(pooled.aliased):
        # Drop a column whose relation holds row by row, not one that an outlier drowned.
        sample = _sample(problem)
        null = pooled.null.matrix[: len(sample)].T
        stored = np.abs(sample + (design.shift * design.scale)[: len(sample), None])
        holds = np.abs(null @ sample) <= 1e-5 * np.abs(null) @ stored
        order = order[~np.isin(order, pooled.aliased[holds.mean(axis=1) > 0.5])]
    # A window that lacks the baseline takes its first level instead, so that one comes last.
    for piece, start, _ in design.layout.placed:
        if any(c.indicators and c.width < c.level_count for c in piece.codings):
            own = (start <= order) & (order < start + piece.width)
            order = order.copy()
            order[own] = order[own][::-1]
    return order


def _matrix(problem: Problem, kept: Array, mask: Array | None) -> tuple[Array, Array | None]:
    """The constant, kept columns and response. A row left out is a weightless neighbour."""
    table, design, named = problem.rows.head, problem.design, problem.rows.selection.weights
    every = np.array([*[0] * (not design.intercept), *kept, design.layout.targets[0]])
    stand_in = None if mask is None else np.flatnonzero(mask)[np.maximum(mask.cumsum() - 1, 0)]
    columns = whole_matrix(design, table, stand_in, every)
    if named is None:
        return columns, None if mask is None else mask.astype(float)
    weights = table.rows().evaluate(named)
    return columns, weights if mask is None else np.where(mask, weights, 0.0)


@dataclass(frozen=True)
class _Fits:
    """The windows' fits in time order."""

    problem: Problem
    pooled: Estimate
    kept: Array
    results: Results
    ready: Array  # whether a window has enough rows
    # A window determines a row that obeys the relations of its aliased columns. One random
    # mixture of them tests them all, so each window keeps only that.
    mixture: Array
    null: Array

    @classmethod
    def unset(
        cls, problem: Problem, pooled: Estimate, kept: Array, results: Results, ready: Array
    ) -> "_Fits":
        squares = problem.gram.cross[0].diagonal()
        # A column's usual size, which an outlier would hide in its mean square.
        sample = np.abs(_sample(problem)[kept])
        usual = [np.median(values[values > 0]) if values.any() else np.inf for values in sample]
        sizes = np.minimum(usual, np.sqrt(squares[kept] / squares[0]))
        mixture = np.random.default_rng(0).uniform(1, 2, len(kept)) / sizes
        null = np.zeros((len(kept), len(ready)))
        return cls(problem, pooled, kept, results, ready, mixture, null)

    def solve(self, every: Windows) -> None:
        for row in np.concatenate(parallel.each(partial(self._batch, every), every.batches())):
            self._single(every, row)
        early, results = np.flatnonzero(~self.ready), self.results
        results.theta[:, early] = results.bse[:, early] = results.rms[early] = np.nan

    def _batch(self, every: Windows, runs: Array) -> Array:
        """Fill in the windows of some runs, and return the rows of the doubtful ones."""
        system, doubtful = self.problem.system(), []
        counts = np.isin(self.kept, system.columns[: system.counted]) & (every.ages is None)
        for rows, cross, shift in windows.grams(every, runs):
            at = slice(rows[0], rows[-1] + 1) if rows[-1] - rows[0] + 1 == len(rows) else rows
            weight = cross[0, 0].copy()
            if not every.centred:
                cross, shift = cross[1:, 1:], shift[1:]
            rounding = system.rounding.of_batch(self.kept, shift, weight)
            solved = batched.solve_many(cross, self.results.nobs[at], *rounding, counts.sum())
            self._put(rows, at, solved, shift, weight)
            doubtful.append(rows[solved.doubtful & self.ready[at]])
        return np.concatenate(doubtful)

    def _single(self, every: Windows, row: int) -> None:
        """Fill in one window by the main solver."""
        columns, weights, shift = every.single(row)
        used = np.append(self.kept, self.problem.design.layout.targets[0])
        relative, absolute = (part[used] for part in self.problem.rounding[:2])
        rounding = Rounding(relative, (absolute + relative * np.abs(shift)) * every.centred)
        system = System(np.arange(len(self.kept)), np.array([len(self.kept)]), rounding)
        regram = partial(gram.accumulate, ArrayRows(columns.T, weights))
        solved = batched.Solved.of(solve(system, regram(), regram))
        at = np.array([row])
        self.null[:, row] = 0
        self._put(at, at, solved, shift[:, None], weights.sum(keepdims=True))

    def _put(
        self, rows: Array, at: Array | slice, solved: batched.Solved, shift: Array, weight: Array
    ) -> None:
        for column, systems, relation in solved.relations:
            relation[0] -= np.einsum("is,is->s", relation, shift[: len(relation), systems])
            self.null[: len(relation), rows[systems]] += self.mixture[column] * relation
        count = self.results.nobs[at]
        self.results.put_many(at, self.problem.design, self.kept, solved, shift, count, weight)

    def one_step_ahead(self) -> Any:
        """Each row's prediction from the window that ended at the row before."""
        design, data = self.problem.design, self.problem.rows
        table, listed = data.head, np.flatnonzero(np.isin(design.positions, self.kept))
        assert table.clock is not None
        positions = design.positions[listed]
        scale, shift = design.scale[positions, None], design.shift[positions, None]

        def formula(block: Block, rows: Batch) -> Array:
            before = rows.positions() - 1
            theta = np.nan_to_num(self.results.theta[listed[:, None], before])
            values = np.einsum("ij,ij->j", theta, block.dense[positions] / scale + shift)
            misses = self.null[:, before] * block.dense[self.kept]
            obeys = np.abs(misses.sum(axis=0)) <= 1e-9 + 1e-12 * np.abs(misses).sum(axis=0)
            values = np.where(obeys & self.ready[before], values, np.nan)[None]
            return values if design.offset is None else values + rows.evaluate(design.offset)

        keep = rowwise.complete(table, design.predictor_inputs)
        values = rowwise.on_table(self.pooled, formula, table, keep=keep)
        values[:, table.clock.edges[:-1]] = np.nan
        return data.restore(values, "prediction")
