"""A fit for each group: one pass for all the Grams, then one vectorised solve."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd

from lsqformula import parallel
from lsqformula.data.sources import Source
from lsqformula.data.sources.frames import Frame, concatenate
from lsqformula.errors import DataError
from lsqformula.fitting.fit import fit_rows
from lsqformula.fitting.many.results import Many, Results, one_response
from lsqformula.fitting.options import Options
from lsqformula.formula.design import Design
from lsqformula.formula.evaluate import Batch
from lsqformula.formula.expression import Column, calls
from lsqformula.formula.formula import Formula
from lsqformula.formula.learn import Learner
from lsqformula.linalg import batched
from lsqformula.linalg.block import Block, Shape
from lsqformula.linalg.precise import Array
from lsqformula.parallel import cached_property
from lsqformula.results.model import Model
from lsqformula.rows.labels import Labels, count_by_key
from lsqformula.rows.rows import Rows, Selection, table_of
from lsqformula.rows.splits import Among
from lsqformula.solving.problem import Problem, centred

_GATHERED_ROWS = 2_000_000
_BATCH_WIDTH = 200


@dataclass(frozen=True, eq=False)
class _Members:
    """Fits one group by itself."""

    source: Source
    options: Options
    spec: Formula
    labels: Labels

    @cached_property
    def _sorted(self) -> tuple[Array, Array]:
        assert isinstance(self.source, Frame)
        keys = self.labels.of(table_of(self.source))
        order = keys.argsort(kind="stable")
        return order, keys[order].searchsorted(np.arange(self.labels.count + 1))

    def __call__(self, key: int) -> Model:
        source = self.source
        if isinstance(source, Frame):
            order, edges = self._sorted
            source = source.take(order[edges[key] : edges[key + 1]])
        else:
            only = Among(self.labels, np.arange(self.labels.count) == key)
            source = source.where(partial(_in_groups, only))
        return fit_rows(self.spec, self.options.rows(source, self.spec, vetted=True), self.options)

    def gathered(self, chosen: Array) -> "_Members":
        """The same for some groups, whose rows are brought into memory by one pass."""
        source, among = self.source, Among(self.labels, chosen)
        if isinstance(source, Frame):
            return self
        frames = source.reduce(lambda part: [part.take(_in_groups(among, part))], parallel.extend)
        return replace(self, source=concatenate(frames))


def _in_groups(among: Among, frame: Frame) -> Array:
    table = table_of(frame)
    return among(table) & (among.keys.of(table) >= 0)


def fit_by(spec: Formula, source: Source, options: Options) -> Many:
    source = source.select(options.needed([spec]))
    rows, labels = _pooled(spec, source, options)
    one_response(spec, "fit_by")
    learner = Learner([spec], rows, centre=False)
    design = learner.design(spec, "absorbed")
    results = Results.empty(len(design.all_names), labels.count)
    alone = _needs_own_fit(spec, rows, options, design, labels)
    if alone.all():
        Problem(
            centred(design, learner.scan), learner.scan
        ).accumulate()  # a fault stops everything
        results.nobs[:] = count_by_key(learner.scan, labels)
    else:
        pooled = centred(replace(design, storage="sparse"), learner.scan)
        alone |= _solve_together(Problem(pooled, learner.scan, labels), results)
    options = replace(options, estimator=options.estimator.among(lambda: [design]))
    members = _Members(source, options, spec, labels)
    separate = replace(members, options=replace(options, cv=None))
    if not spec.temporal:  # on its own grid, a group may have lags that it lacks here
        alone &= results.nobs > 0
    if alone.any() and results.nobs[alone].sum() <= _GATHERED_ROWS:
        separate = separate.gathered(alone)
    keys = np.flatnonzero(alone)
    results.theta[:, keys] = results.bse[:, keys] = results.rms[keys] = np.nan
    for key in keys.tolist():
        with suppress(DataError):  # such as too few distinct values for a polynomial
            model = separate(key)
            results.put(key, design.all_names, model.estimate, model.covariance)
    return Many(
        formula=spec.text,
        unit="group",
        index=labels.index,
        names=design.all_names,
        rows=results,
        method=options.estimator.method,
        member=members,
        validated=options.cv is not None,
    )


def _pooled(spec: Formula, source: Source, options: Options) -> tuple[Rows, Labels]:
    """All rows, among which each group is its own series, and the groups."""

    def groups(rows: Rows) -> Labels:
        keyed = replace(rows, selection=Selection(tuple(map(Column, options.groups))))
        return Labels.learn(keyed, options.groups)

    options = replace(options, cv=None)
    if not ((spec.temporal or options.time) and isinstance(source, Frame)):
        rows = options.rows(source, spec)
        return rows, groups(rows)
    data = Rows.open(source, source.columns)
    labels = groups(data)
    codes = labels.of(data.head).astype(np.int64)
    for name in options.panel:
        inner, values = pd.factorize(source.columns[name])
        codes = np.where(inner < 0, -1, codes * len(values) + inner)
    source = source.with_column("(series)", pd.Series(np.where(codes < 0, np.nan, codes)))
    options = replace(options, panel=("(series)",))
    return options.rows(source, spec), labels


def _needs_own_fit(
    spec: Formula, rows: Rows, options: Options, design: Design, labels: Labels
) -> Array:
    """The groups whose separate fit would not have the pooled design's columns."""
    clock = rows.head.clock
    plain = not options.estimator.method and options.errors.kind == "nonrobust"
    counts_time = any(calls(node, ("phase", "elapsed")) for node in spec.nodes)
    shared = not (spec.stateful or design.entangled or counts_time)
    special = not (plain and shared and len(design.all_names) <= _BATCH_WIDTH)
    if not spec.temporal or clock is None:
        return np.full(labels.count, special)
    alone = np.full(labels.count, special or clock.calendar.spacing == "irregular")
    # A series with mostly wider gaps would find a grid of its own.
    within = clock.series[1:] == clock.series[:-1]
    wide = np.bincount(clock.series[1:][within], np.diff(clock.steps)[within] > 1, len(clock.known))
    sparse = 2 * wide > np.diff(clock.edges) - 1
    alone[labels.of(rows.head)[clock.edges[:-1][sparse]]] = True
    return alone


def _solve_together(problem: Problem, results: Results) -> Array:
    """Fill in every group from its Gram, and mark those that need a separate fit."""
    assert problem.keys is not None
    shape = problem.shape._replace(keys=problem.keys.count)
    shift = np.zeros((shape.columns, shape.keys))
    doubtful = _solve(problem, shift, results)
    if problem.design.intercept and doubtful.sum() > 20:
        # About one of its own rows, a group's offset cancels and a constant column is zero.
        own = problem.reduce_pairs(partial(_one_row_each, shape), _either, keys=problem.keys)
        shift[1 : len(own)] = np.nan_to_num(own[1:])
        doubtful = _solve(replace(problem, rewrite=partial(_shifted, shift)), shift, results)
    return doubtful


def _one_row_each(shape: Shape, pairs: Iterator[tuple[Block, Batch]]) -> Array:
    rows = np.full((shape.keys, shape.dense), np.nan)
    for block, _ in pairs:
        rows[block.keys] = block.dense.T
    return rows.T


def _either(a: Array, b: Array) -> Array:
    return np.where(np.isnan(a), b, a)


def _shifted(shift: Array, block: Block, _: Batch) -> Block:
    block.dense[1:] -= shift[1 : len(block.dense), block.keys]
    return block


def _solve(problem: Problem, shift: Array, results: Results) -> Array:
    gram, design, rounding = problem.keyed, problem.design, problem.rounding
    columns = design.order
    every = np.append(columns, design.layout.targets[0])
    cross, results.nobs[:] = gram.cross.transpose(1, 2, 0), gram.count

    def batch(keys: slice) -> Array:
        count, weight = gram.count[keys], cross[0, 0, keys]
        own, moved = cross[:, :, keys][every[:, None], every], shift[every, keys]
        solved = batched.solve_many(own, count, *rounding.of_batch(columns, moved, weight))
        results.put_many(keys, design, columns, solved, moved, count, weight)
        # With too few rows, which dummies are dropped depends on the levels that are present.
        short = (count < len(columns)) & (count > 1) if design.categories else False
        return solved.doubtful | short

    batches = parallel.slices(len(gram.count), batched.batch_size(len(every)))
    return np.concatenate(parallel.each(batch, batches))
