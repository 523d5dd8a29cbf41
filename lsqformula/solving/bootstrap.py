"""The bootstrap: the covariance of θ over resamples of the rows, or of their clusters.

In each resample a row or cluster appears a Poisson number of times, with mean 1. That number is a
hash of its position, so it needs no memory, and is the same on every pass and every source.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag
from scipy.sparse import csr_array

from lsqformula import limits, parallel
from lsqformula.errors import DataError, OptionError, check_limit
from lsqformula.formula.evaluate import Batch
from lsqformula.linalg.absorb import Absorber
from lsqformula.linalg.block import Block, Sparse
from lsqformula.linalg.precise import Array
from lsqformula.linalg.solve import UNRESOLVED, Regression
from lsqformula.rows.labels import Labels
from lsqformula.solving.covariance import Covariance, Meat, StandardErrors
from lsqformula.solving.estimate import Estimate
from lsqformula.solving.problem import Problem

# Enough to know a standard error to about 3%.
RESAMPLES = 500
# A result that more than this share of the resamples cannot give has no standard error.
_MOST_LOST = 0.1
# The products of so many numbers are held at once.
_CELLS = 500_000


class _Draw(NamedTuple):
    """How the fit of one resample differs from that of the rows themselves."""

    step: Array  # in the coordinates
    lost: Array  # a basis of the coordinates that it leaves undetermined
    means: Array  # in each absorbed level's mean, or NaN if it lacks the level


@cache
def _poisson() -> Array:
    """The count for each 16-bit number."""
    cumulative = np.cumsum([math.exp(-1) / math.factorial(k) for k in range(12)])
    return cumulative.searchsorted((np.arange(1 << 16) + 0.5) / (1 << 16)).astype(float)


@dataclass(frozen=True)
class _Units:
    """What is resampled: the clusters, or else the rows."""

    clusters: Labels | None

    @classmethod
    def of(cls, problem: Problem, asked: StandardErrors) -> "_Units":
        if problem.design.effects:
            raise OptionError(
                "cov_type='bootstrap' cannot take absorbed effects. Use C(), or cluster= alone."
            )
        if problem.design.penalised:
            raise OptionError("cov_type='bootstrap' cannot take s() or shrink(). Use 'HC1'.")
        if len(asked.ways) > 1:
            raise OptionError(
                "cov_type='bootstrap' resamples one kind of cluster. Name one column."
            )
        if problem.rows.selection.copies and not asked.cluster:
            raise OptionError(
                "cov_type='bootstrap' does not combine with freq_weights=. Repeat the rows instead."
            )
        if asked.cluster:
            return cls(Labels.learn(problem.rows, asked.cluster))
        problem.rows.count()  # which gives the rows of a lazy source their positions
        return cls(None)

    def numbers(self, batch: Batch) -> Array:
        if self.clusters is None:
            return batch.positions() + batch.table.start
        return batch.of(self.clusters.of(batch.table))


def _counts(units: Array, fours: Array) -> Array:
    """How often each unit appears, in some sets of four resamples. The hash is SplitMix64."""
    state = units.astype(np.uint64)[:, None] * np.uint64(RESAMPLES) + fours.astype(np.uint64) + 1
    for factor, shift in (
        (0x9E3779B97F4A7C15, 30),
        (0xBF58476D1CE4E5B9, 27),
        (0x94D049BB133111EB, 31),
    ):
        state *= np.uint64(factor)
        state ^= state >> np.uint64(shift)
    return _poisson().take(state.view(np.uint16))


def least_squares(problem: Problem, estimate: Estimate, asked: StandardErrors) -> Covariance:
    """For least squares, from one pass that accumulates the Gram of every resample."""
    units, width = _Units.of(problem, asked), len(estimate.regression.root) + 1
    levels = problem.design.absorbed_levels
    cells = RESAMPLES * (width**2 + levels * (width + 1))
    what = "The Grams of the bootstrap's resamples hold {} numbers"
    check_limit(cells, limits.GRAM_CELLS // 4, what, "Use cov_type='HC1', or cluster= alone.")
    task = partial(_grams, estimate.regression, units, levels)
    grams = problem.reduce_pairs(task, lambda a, b: (a[0] + b[0], a[1] + b[1]), width, 10 * levels)
    return _spread(list(map(_solved, grams[0], grams[1].T)), estimate, units, asked)


def _grams(
    regression: Regression, units: _Units, levels: int, pairs: Iterator[tuple[Block, Batch]]
) -> tuple[Array, Array]:
    """For each resample, the lower triangle of the Gram of the coordinates and the residual.

    Then each absorbed level's weight and its sums of those: (1 + columns, levels, resamples).
    """
    width = len(regression.root) + 1
    (first, second), fours = np.tril_indices(width), np.arange(RESAMPLES // 4)
    total, sums = np.zeros((RESAMPLES, len(first))), np.zeros((width + 1, levels, RESAMPLES))
    for block, batch in pairs:
        values = np.vstack([regression.coordinates(block), regression.residuals(block)])
        weights = np.ones(batch.size) if block.weights is None else block.weights
        weighted, numbers = values * weights, units.numbers(batch)
        for part in parallel.slices(batch.size, max(_CELLS // max(total.shape), 256)):
            counts = _counts(numbers[part], fours)
            total += counts.T @ (values[first, part] * weighted[second, part]).T
            if block.levels is not None:
                present, places = np.unique(block.levels[part], return_inverse=True)
                cells, shape = (places, np.arange(len(places))), (len(present), len(places))
                for own, column in zip(sums, (weights[part], *weighted[:, part])):
                    own[present] += csr_array((column, cells), shape) @ counts
    return total, sums


def _solved(triangle: Array, sums: Array) -> _Draw:
    """The regression of the residual on the coordinates and the levels, in one resample."""
    weights, sums = sums[:, 0], sums[:, 1:]
    cross = np.zeros((sums.shape[1],) * 2)
    cross[np.tril_indices_from(cross)] = triangle
    means = Absorber(weights).project(cross, sums)
    values, vectors = np.linalg.eigh(cross[:-1, :-1])
    known = vectors[:, values > UNRESOLVED]
    step = known @ (cross[-1, :-1] @ known / values[values > UNRESOLVED])
    moved = np.where(weights > 0, means[:, -1] - means[:, :-1] @ step, np.nan)
    return _Draw(step, vectors[:, values <= UNRESOLVED], moved)


def refitted(
    fit: Callable[[Problem], Estimate], problem: Problem, estimate: Estimate, asked: StandardErrors
) -> Covariance:
    """For any estimator, by fitting each resample."""
    units, regression, draws = _Units.of(problem, asked), estimate.regression, []
    kept = ~estimate.aliased
    kept[list(estimate.pinned)] = False
    if estimate.baseline is not None:  # then the intercept is a level's
        kept[0] = False
    loadings = estimate.loadings(regression.root).listed[kept]
    sizes = np.linalg.norm(loadings, axis=1)
    to_coordinates = np.linalg.pinv(loadings / sizes[:, None], 0) / sizes
    for resample in range(RESAMPLES):
        with suppress(DataError):
            found = fit(problem.reweighted(partial(_resampled, units, resample)))
            change = np.nan_to_num(found.theta.listed) - estimate.theta.listed
            newly = ~np.isin(found.regression.aliased, regression.aliased)
            null = found.loadings(found.regression.null.pick(newly)).listed
            lost, step = np.linalg.qr(to_coordinates @ null[kept])[0], to_coordinates @ change[kept]
            means = _moved_levels(regression, found.regression, step)
            draws.append(_Draw(step - lost @ (step @ lost), lost, means))
    return _spread(draws, estimate, units, asked)


def _moved_levels(before: Regression, after: Regression, step: Array) -> Array:
    """How far each absorbed level's fit moved, beyond a step in the coordinates."""
    rest = after.residual - (before.residual - before.root.mixed(step[:, None]))
    if after.absorber is None or rest.offsets is None:
        return np.zeros(0)
    return np.where(after.absorber.weights > 0, rest.offsets[:, 0], np.nan)


def _resampled(units: _Units, resample: int, block: Block, batch: Batch) -> Block:
    """The block with each row as many times as the resample has it."""
    counts = _counts(units.numbers(batch), np.array([resample // 4]))[:, resample % 4]
    rows = np.arange(batch.size).repeat(counts.astype(np.intp))

    def taken(values: Array | None) -> Array | None:
        return None if values is None else values[rows]

    sparse = tuple(Sparse(columns[rows], taken(values)) for columns, values in block.sparse)
    by_row = map(taken, (block.weights, block.levels, block.keys))
    return Block(block.dense.take(rows, axis=1), sparse, *by_row)


def _spread(
    draws: list[_Draw], estimate: Estimate, units: _Units, asked: StandardErrors
) -> Covariance:
    plain = Covariance.classical(estimate)
    clusters = "".join(f" of {'^'.join(way)}" for way in asked.ways)
    kind = f"bootstrap, {len(draws)} resamples{clusters}"
    df = plain.df if units.clusters is None else units.clusters.count - 1
    if len(draws) < (1 - _MOST_LOST) * RESAMPLES or df < 1:
        reason = "there is too little to resample" if df < 1 else "too many resamples have no fit"
        return replace(plain, kind=kind, df=df, meat=plain.meat.times(np.nan), reason=reason)
    steps, lost, means = zip(*draws)
    levels, scarce = _deviations(np.array(means))
    inner = _deviations(np.array(steps))[0]
    shares, directions = np.linalg.eigh(sum(part @ part.T for part in lost) / len(draws))
    often = directions[:, shares > _MOST_LOST]
    unknown = often @ often.T
    if estimate.baseline is not None:  # whose mean is the last coordinate
        inner = np.column_stack([inner, levels[:, estimate.baseline]])
        unknown = block_diag(unknown, scarce[estimate.baseline])
    meat, lacking = Meat(inner.T @ inner), Meat(unknown)
    if len(scarce):
        meat = Meat(meat.inner, levels.T @ inner, (levels**2).sum(axis=0))
        lacking = Meat(unknown, None, scarce)
    found = replace(plain, kind=kind, df=df, meat=meat, reason="the resamples all give one fit")
    if not (often.size or scarce.any()):
        return found
    reason = "they rest on so few rows or clusters that many resamples lack them"
    return replace(found, unknown=lacking, reason=reason)


def _deviations(draws: Array) -> tuple[Array, Array]:
    """Columns whose products are covariances over the draws, and 1 for each that is often NaN."""
    present = ~np.isnan(draws)
    counts, values = present.sum(axis=0), np.nan_to_num(draws)
    deviations = (values - values.sum(axis=0) / counts.clip(1)) * present
    scarce = counts < (1 - _MOST_LOST) * len(draws)
    return deviations / np.sqrt((counts - 1).clip(1)), scarce.astype(float)
