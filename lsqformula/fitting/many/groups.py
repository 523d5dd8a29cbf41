"""A fit for each group: one pass for all the Grams, then one vectorised solve."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd

from lsqformula import parallel
from lsqformula.data.sources.frames import Frame, concatenate
from lsqformula.errors import DataError
from lsqformula.fitting.many.results import Many, Results, one_response
from lsqformula.formula.design import Design
from lsqformula.formula.expression import Column, calls
from lsqformula.formula.formula import Formula
from lsqformula.formula.learn import Learner
from lsqformula.linalg import batched
from lsqformula.linalg.block import Block, Shape
from lsqformula.linalg.precise import Array
from lsqformula.parallel import cached_property
from lsqformula.results import fitting
from lsqformula.results.model import Model
from lsqformula.rows.data import Data, table_of
from lsqformula.rows.keys import Among, Labels, count_by_key
from lsqformula.rows.sample import Criteria, Sample
from lsqformula.solving.job import Job, Request
from lsqformula.solving.problem import Problem

_GATHERED_ROWS = 2_000_000
_BATCH_WIDTH = 200


@dataclass(frozen=True, eq=False)
class _Members:
    """Fits one group by itself."""

    request: Request
    spec: Formula
    labels: Labels

    @cached_property
    def _sorted(self) -> tuple[Array, Array]:
        assert isinstance(self.request.source, Frame)
        keys = self.labels.of(table_of(self.request.source))
        order = keys.argsort(kind="stable")
        return order, keys[order].searchsorted(np.arange(self.labels.count + 1))

    def __call__(self, key: int) -> Model:
        source = self.request.source
        if isinstance(source, Frame):
            order, edges = self._sorted
            source = source.take(order[edges[key] : edges[key + 1]])
        else:
            only = Among(self.labels, np.arange(self.labels.count) == key)
            source = source.where(partial(_in_groups, only))
        return fitting.fit(self.request._replace(source=source).job(self.spec))

    def gathered(self, chosen: Array) -> "_Members":
        """The same for some groups, whose rows are brought into memory by one pass."""
        source, among = self.request.source, Among(self.labels, chosen)
        if isinstance(source, Frame):
            return self
        frames = source.reduce(lambda part: [part.take(_in_groups(among, part))], parallel.extend)
        return replace(self, request=self.request._replace(source=concatenate(frames)))


def _in_groups(among: Among, frame: Frame) -> Array:
    table = table_of(frame)
    return among(table) & (among.keys.of(table) >= 0)


def fit_by(request: Request, spec: Formula) -> Many:
    source = request.source.select(request.columns([spec]))
    request = request._replace(source=source)
    job, labels = _pooled(request, spec)
    one_response(job, "fit_by")
    learner = Learner([spec], job.sample, centre=False)
    design = learner.design(spec, "eliminated")
    results = Results.empty(len(design.all_names), labels.count)
    alone = _needs_own_fit(job, design, labels)
    if alone.all():
        Problem.centred(design, learner.scan).gram()  # a fault in the data stops everything
        results.nobs[:] = count_by_key(learner.scan, labels)
    else:
        problem = Problem.centred(replace(design, storage="sparse"), learner.scan, labels)
        alone |= _solve_together(problem, results)
    request = request._replace(options=request.options.among([design]), vetted=True)
    members = _Members(request, spec, labels)
    separate = replace(members, request=request._replace(cv=None))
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
        method=job.options.method,
        member=members,
        validated=request.cv is not None,
    )


def _pooled(request: Request, spec: Formula) -> tuple[Job, Labels]:
    """The job on all rows, in which each group is its own series, and the groups."""

    def groups(data: Data) -> Labels:
        return Labels.learn(Sample(data, Criteria(tuple(map(Column, request.keys)))), request.keys)

    request, source, options = request._replace(cv=None), request.source, request.options
    if not ((spec.temporal or options.time) and isinstance(source, Frame)):
        job = request.job(spec)
        return job, groups(job.sample.data)
    data = Data.open(source, source.columns)
    labels = groups(data)
    codes = labels.of(data.head).astype(np.int64)
    if options.panel is not None:
        inner, values = pd.factorize(source.columns[options.panel])
        codes = np.where(inner < 0, -1, codes * len(values) + inner)
    source = source.with_column("(series)", pd.Series(np.where(codes < 0, np.nan, codes)))
    options = replace(options, panel="(series)")
    return request._replace(source=source, options=options).job(spec), labels


def _needs_own_fit(job: Job, design: Design, labels: Labels) -> Array:
    """The groups whose separate fit would not have the pooled design's columns."""
    options, spec, clock = job.options, job.spec, job.sample.data.head.clock
    plain = not options.method and options.cov_type == "nonrobust"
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
    alone[labels.of(job.sample.data.head)[clock.edges[:-1][sparse]]] = True
    return alone


def _solve_together(problem: Problem, results: Results) -> Array:
    """Fill in every group from its Gram, and mark those that need a separate fit."""
    shift = np.zeros((problem.shape.columns, problem.shape.keys))
    doubtful = _solve(problem, shift, results)
    if problem.design.intercept and doubtful.sum() > 20:
        # About one of its own rows, a group's offset cancels and a constant column is zero.
        own = problem.reduce(partial(_one_row_each, problem.shape), _either)
        shift[1 : len(own)] = np.nan_to_num(own[1:])
        doubtful = _solve(replace(problem, rewrite=partial(_shifted, shift)), shift, results)
    return doubtful


def _one_row_each(shape: Shape, blocks: Iterator[Block]) -> Array:
    rows = np.full((shape.keys, shape.dense), np.nan)
    for block in blocks:
        rows[block.keys] = block.dense.T
    return rows.T


def _either(a: Array, b: Array) -> Array:
    return np.where(np.isnan(a), b, a)


def _shifted(shift: Array, block: Block) -> Block:
    block.dense[1:] -= shift[1 : len(block.dense), block.keys]
    return block


def _solve(problem: Problem, shift: Array, results: Results) -> Array:
    gram, design, rounding = problem.gram(), problem.design, problem.rounding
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

    batches = parallel.slices(problem.shape.keys, batched.batch_size(len(every)))
    return np.concatenate(parallel.each(batch, batches))
