"""Averages over a fit's rows of the prediction, or of its slope, with some predictors set.

This is standardisation, also known as the g-formula or predictive margins. For a row z of the
design matrix with η = zᵀθ, and the inverse link μ, these are the quantities and their gradients:

    prediction    μ(η)          μ′(η)·z
    slope in x    μ′(η)·∂η/∂x   μ′(η)·∂z/∂x + μ″(η)·(∂η/∂x)·z

Beside random effects, μ stands for its mean over their distribution, which `population` finds.
Without a family μ(η) = η, and the averages are linear in θ. Under sampling weights the rows stand
for a population, so an average also varies with which rows were drawn. That variance is added, as
in `svypredmeans` of R's survey package.

A batch is some rows of the data, and its block is those rows of [1 X y] as arrays. A pass reads
every batch once. A setting gives one value to each of some predictors, and a cell, which is one row
of the result, averages over some settings.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from lsqformula import limits
from lsqformula.errors import DataError, check_limit
from lsqformula.formula.design import Design
from lsqformula.formula.evaluate import Batch, Table
from lsqformula.formula.expression import Column, Node, column_names
from lsqformula.formula.fill import Filler
from lsqformula.linalg.block import Block, Combination
from lsqformula.linalg.gram import block_rows
from lsqformula.linalg.precise import Array
from lsqformula.results import grid, population
from lsqformula.results.mean_rows import LinearFunctions, MeanRows, stays_at_zero
from lsqformula.results.model import Model
from lsqformula.results.population import Population
from lsqformula.results.random_effects import refuse_absorbed_groups
from lsqformula.rows.labels import Labels
from lsqformula.rows.rows import Rows
from lsqformula.solving.links import Link
from lsqformula.solving.problem import block_of

Setting = Mapping[str, pd.Index]  # one value for each of some columns
_LINK_STEP = 1e-5  # for the central difference that gives μ″
_MOST_PREDICTIONS = 2_000_000_000


class Summand(NamedTuple):
    """Some rows of the design matrix or of its derivative, each times its weight in `block`."""

    rows: Array  # their positions in the batch
    block: Block
    offset: Array | float

    def times(self, factors: Array) -> "Summand":
        """Multiply by a number for each row of the batch."""
        weights = factors[self.rows] * (1.0 if self.block.weights is None else self.block.weights)
        return self._replace(block=self.block._replace(weights=weights))


class Derivative(NamedTuple):
    """How to differentiate with respect to a column x of the data."""

    column: str
    step: float  # a small move of x
    summands: Callable[[Design, Batch], list[Summand]]  # which add up to ∂z/∂x in each row


def average(
    model: Model,
    design: Design,
    rows: Rows,
    cells: Sequence[Sequence[Setting]],
    *,
    named: Collection[str],
    link: Link | None,
    derivative: Derivative | None = None,
    groups: Labels | None = None,
) -> LinearFunctions:
    """Average the prediction, or with a `derivative` its slope, in one pass over the rows.

    There is a result for each cell within each group, and groups vary fastest. A cell averages over
    its settings. Random effects are averaged out, unless their groups are `named`. Rows dropped for
    a level of all zeros or all ones count too, or else the outcome would pick the rows.
    """
    estimate = model.estimate
    group_count = groups.count if groups else 1
    count = len(cells) * group_count
    remedy = "Choose fewer levels with at=, or fewer groups."
    check_limit(count * design.layout.size, limits.MEAN_CELLS, "The result needs {} values", remedy)
    predictions = sum(map(len, cells)) * estimate.sums.rows
    if len(cells) > 1:
        check_limit(predictions, _MOST_PREDICTIONS, "The averages need {} predictions", remedy)
    has_constant_levels = link is not None and estimate.design.constant_rows > 0
    clusters = _clusters(model, rows.for_testing if has_constant_levels else rows)
    if clusters is not None:
        size = (count + group_count) * clusters.count
        check_limit(size, limits.MEAN_CELLS, "The clusters' sums need {} values", remedy)

    counted = np.ones(design.layout.size)
    for piece, start, _ in design.layout.placed:
        counted[start : start + piece.width] = not stays_at_zero(piece, named)
    residual = estimate.regression.residual
    refuse_absorbed_groups(design, named)
    drops_levels = design.absorbed is not None and stays_at_zero(design.absorbed, named)
    task = _Pass(
        design=design,
        residual=Combination(residual.matrix * counted[:, None], residual.offsets),
        uses_levels=not drops_levels,
        cells=cells,
        link=link,
        population=Population() if link is None else Population.of(model, named),
        derivative=derivative,
        groups=groups,
        weights=rows.selection.weights if grid.has_weighted_rows(model) else None,
        sampled=model.sampled,
        clusters=clusters,
    )
    size = block_rows(4 * design.layout.dense, rows.size_hint)
    sums = rows.reduce(task.run, _Sums.plus, size)
    if has_constant_levels:
        at_bounds = replace(task, known=estimate.design.responses[0].node)
        sums = sums.plus(rows.in_constant_levels.reduce(at_bounds.run, _Sums.plus, size))

    totals = np.tile(sums.totals[:, -1], len(cells))
    mean = MeanRows.stacked(sums.gradients).times(1 / totals)
    mean = mean._replace(columns=mean.columns * counted)
    if design.effects and estimate.family is None:  # they stay at their weighted mean
        mean = mean._replace(levels=None)
    functions = LinearFunctions.at_rows(model, mean)
    if link is not None:
        functions = functions._replace(values=sums.totals[:, :-1].T.ravel() / totals)
    if not np.isfinite(functions.values).all():
        raise DataError(grid.UNDEFINED)
    further = [sums.moves.reshape(count, -1) / (population.STEP * totals[:, None])]
    if model.sampled:
        further.append(_sampling_loadings(sums, clusters, model))
    return functions._replace(sampling=np.hstack(further))


def _clusters(model: Model, rows: Rows) -> Labels | None:
    """Return the units that were sampled, unless those are rows. Of two ways, take the coarser."""
    ways = model.recipe[1].errors.ways if model.sampled else ()
    return min((Labels.learn(rows, way) for way in ways), key=lambda way: way.count, default=None)


class _Sums(NamedTuple):
    """Sums over some rows. A row's vector v is its weight times (its value in each cell, 1)."""

    gradients: list[MeanRows]  # for each cell, with a row for each group
    totals: Array  # Σv, with the axes (groups, cells + 1)
    spread: Array  # under sampling weights: Σvvᵀ by group, or else Σv by group and cluster
    moves: Array  # (cells, groups, variants): what other variances of random effects add to Σv

    def plus(self, other: "_Sums") -> "_Sums":
        gradients = list(map(MeanRows.plus, self.gradients, other.gradients))
        return _Sums(gradients, *map(np.add, self[1:], other[1:]))


@dataclass(frozen=True)
class _Pass:
    """The work on each batch. It holds no rows, so it can travel to a cluster's workers."""

    design: Design
    residual: Combination  # y − η, without the random effects that stay at 0
    uses_levels: bool  # whether a row's own absorbed levels count
    cells: Sequence[Sequence[Setting]]
    link: Link | None
    population: Population
    derivative: Derivative | None
    groups: Labels | None
    weights: Node | None
    sampled: bool  # whether those are sampling weights
    clusters: Labels | None
    # The response, in rows whose level's effect is infinite. It is their prediction at any setting.
    known: Node | None = None

    def run(self, batches: Iterator[Batch]) -> _Sums:
        if self.known is not None:  # a group with no fitted rows has no result
            batches = (batch.where(_keys(self.groups, batch) >= 0) for batch in batches)
        start = _Sums([self._no_gradient] * len(self.cells), *np.zeros(3))
        return reduce(_Sums.plus, (self._sum(batch) for batch in batches if batch.size), start)

    @property
    def _no_gradient(self) -> MeanRows:
        count = self.groups.count if self.groups else 1
        return MeanRows(np.zeros((count, self.design.layout.size)), np.zeros(count))

    @np.errstate(all="ignore")  # what is not finite is reported afterwards
    def _sum(self, batch: Batch) -> _Sums:
        """Sum a batch's weighted predictions in each cell, with their gradients and spread."""
        count = self.groups.count if self.groups else 1
        groups = _keys(self.groups, batch)
        weights = np.ones(batch.size) if self.weights is None else batch.evaluate(self.weights)
        vectors = np.zeros((batch.size, len(self.cells) + 1))
        vectors[:, -1] = weights
        gradients, moves = [], []
        for k, settings in enumerate(self.cells):
            shares = weights / len(settings)
            of_summands = []
            by_variant = np.zeros(())
            for setting in settings:
                values, summands = self._evaluate(batch, setting)
                by_variant = by_variant + shares * np.atleast_2d(values)
                for rows, block, offset in (summand.times(shares) for summand in summands):
                    of_summands.append(
                        MeanRows.summed(self.design, block, offset, groups[rows], count)
                    )
            gradients.append(reduce(MeanRows.plus, of_summands or [self._no_gradient]))
            vectors[:, k] = by_variant[0]
            moves.append(_sum_by(groups, count, (by_variant[1:] - by_variant[0]).T))

        spread = np.zeros(())
        if self.clusters is not None:
            keys = groups * self.clusters.count + _keys(self.clusters, batch)
            spread = _sum_by(keys, count * self.clusters.count, vectors)
        elif self.sampled:
            spread = np.stack([_sum_by(groups, count, vectors * v[:, None]) for v in vectors.T], 1)
        return _Sums(gradients, _sum_by(groups, count, vectors), spread, np.stack(moves))

    def _with_setting(self, batch: Batch, setting: Setting) -> Batch:
        """Return a batch with some columns set to one value in every row."""
        if not setting:
            return batch
        columns = {name: value.repeat(batch.size) for name, value in setting.items()}
        changed = ChangedTable(batch, columns).rows()
        grid.check_levels(self.design, changed)
        return changed

    def _evaluate(self, batch: Batch, setting: Setting) -> tuple[Array | float, list[Summand]]:
        """Return each row's prediction or slope, and the summands of its gradient in θ.

        Under a link, the values have a row for each of the population's variants.
        """
        if self.known is not None:
            values = np.zeros(batch.size) if self.derivative else batch.evaluate(self.known)
            return np.tile(values, (self.population.variant_count, 1)), []
        batch = self._with_setting(batch, setting)
        link = self.link
        summands = (
            self.derivative.summands(self.design, batch) if self.derivative else [self._rows(batch)]
        )
        if link is None and not self.sampled:  # the summed gradient gives the average
            return 0.0, summands
        linear = self._linear(summands, batch.size)
        if link is None:
            return linear, summands
        variances = self.population.variances(batch)
        expected = self.population.expected
        if self.derivative is None:
            slope = expected(link.derivative, linear, variances[:1])[0]
            return expected(link.mean, linear, variances), [summands[0].times(slope)]
        growth = self._growth_of_variances(batch, self.derivative)

        def effects(eta: Array, variants: slice) -> Array:
            """Return ∂E[μ]/∂x, in which a random slope in x adds E[μ″]/2 times ∂v/∂x."""
            slope = partial(expected, link.derivative, variances=variances[variants])
            through_eta = slope(eta) * linear
            if not growth.any():
                return through_eta
            return through_eta + _differenced(slope, eta) * growth[variants] / 2

        z = self._rows(batch)
        eta = self._linear([z], batch.size)
        slope = expected(link.derivative, eta, variances[:1])[0]
        on_eta = _differenced(partial(effects, variants=slice(1)), eta)[0]
        return effects(eta, slice(None)), [*(s.times(slope) for s in summands), z.times(on_eta)]

    def _growth_of_variances(self, batch: Batch, derivative: Derivative) -> Array:
        """Return ∂v/∂x, for the variance v of each row's random part."""
        if not self.population.terms:
            return np.zeros(())
        name, step, _ = derivative
        x = batch.evaluate(Column(name))
        high, low = (ChangedTable(batch, {name: x + move}).rows() for move in (step, -step))
        return (self.population.variances(high) - self.population.variances(low)) / (2 * step)

    def _rows(self, batch: Batch) -> Summand:
        """Return a batch's rows of the design matrix."""
        design = self.design
        block = block_of(Filler(design, targets=False), batch)
        offset = 0.0 if design.offset is None else batch.evaluate(design.offset)
        block = block if self.uses_levels else block._replace(levels=None)
        return Summand(np.arange(batch.size), block, offset)

    def _linear(self, summands: Sequence[Summand], size: int) -> Array:
        """Return η or ∂η/∂x in each row. The blocks have y = 0, so a residual is minus that."""
        shift = self.design.shift[self.design.layout.targets[0]]
        total = np.zeros(size)
        for rows, block, offset in summands:
            values = shift * block.dense[0] - self.residual.of(block)[0] + offset
            total[rows] += values if block.weights is None else block.weights * values
        return total


def _differenced(function: Callable[[Array], Array], eta: Array) -> Array:
    """Return a function's derivative in η, by a central difference."""
    return (function(eta + _LINK_STEP) - function(eta - _LINK_STEP)) / (2 * _LINK_STEP)


def _keys(labels: Labels | None, batch: Batch) -> Array:
    """Return each row's group or cluster, which is 0 if there are none."""
    if labels is None:
        return np.zeros(batch.size, np.intp)
    return batch.of(labels.of(batch.table)).astype(np.intp)


def _sum_by(keys: Array, count: int, values: Array) -> Array:
    """Sum the rows of a matrix within each of `count` keys."""
    entries = np.ones(len(keys)), keys, np.arange(len(keys) + 1)
    return sparse.csc_array(entries, (count, len(keys))) @ values


def _sampling_loadings(sums: _Sums, clusters: Labels | None, model: Model) -> Array:
    """Return L, with a row for each average, such that LLᵀ is their covariance from the sampling.

    A weighted mean m̄ = Σwm / Σw has the linearised variance G/(G − 1)·Σₖ(Σw(m − m̄))² / (Σw)²,
    over G sampled rows or clusters k. The covariance holds between the cells of one group.
    """
    groups, width = sums.totals.shape
    products = sums.spread
    units = model.estimate.sums.rows
    if clusters is not None:
        units = clusters.count
        by_cluster = products.reshape(groups, units, width)
        products = by_cluster.mT @ by_cluster
    total = sums.totals[:, -1:, None]
    centring = np.eye(width)[:-1] - sums.totals[:, :-1, None] / total * np.eye(width)[-1]
    covariance = centring @ products @ centring.mT / total**2 * units / max(units - 1, 1)
    values, vectors = np.linalg.eigh(covariance)
    roots = vectors * np.sqrt(np.maximum(values, 0))[:, None]
    return roots.swapaxes(0, 1).reshape(-1, width - 1)


class ChangedTable(Table):
    """A batch's rows with new values in some columns.

    An expression that reads none of those keeps the batch's values, and is not computed again.
    """

    def __init__(self, batch: Batch, changed: Mapping[str, Any]) -> None:
        columns = {name: series.iloc[batch.at] for name, series in batch.table.columns.items()}
        super().__init__(columns | {k: pd.Series(v) for k, v in changed.items()}, batch.size)
        self._batch = batch
        self._changed = set(changed)

    def _numbers(self, node: Node) -> Any:
        if self._changed.isdisjoint(column_names(node)):
            return self._batch.stored(node)
        return super()._numbers(node)

    def codes(self, node: Node, levels: pd.Index) -> Array:
        if self._changed.isdisjoint(column_names(node)):
            return self._batch.codes(node, levels)
        return super().codes(node, levels)
