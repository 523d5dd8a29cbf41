"""The bootstrap: the covariance of θ over resamples of the rows, or of their clusters.

In each resample a row or cluster appears a Poisson number of times, with mean 1. That number is a
hash of its position, so it needs no memory, and is the same on every pass and every source.
"""

import math
import operator
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from lsqformula import limits, parallel
from lsqformula.errors import DataError, OptionError, check_limit
from lsqformula.formula.evaluate import Batch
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

# The change in the coordinates for one resample, and a basis of those that it leaves undetermined.
Draw = tuple[Array, Array]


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
        if absorbed := problem.design.absorbed:
            raise OptionError(
                f"cov_type='bootstrap' cannot take {absorbed.term}, which has so many levels that "
                "they are absorbed. Use cov_type='HC1', or cluster= alone."
            )
        if problem.design.effects:
            raise OptionError(
                "cov_type='bootstrap' cannot take absorbed effects. Use cluster= alone."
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
    units, width = _Units.of(problem, asked), len(estimate.regression.root)
    what = "The Grams of the bootstrap's resamples hold {} numbers"
    check_limit(RESAMPLES * (width + 1) ** 2, limits.GRAM_CELLS // 4, what, "Use cov_type='HC1'.")
    task, draws = partial(_grams, estimate.regression, units), []
    cross = np.zeros((width + 1, width + 1))
    for triangle in problem.reduce_pairs(task, operator.add, width + 1):
        cross[np.tril_indices(width + 1)] = triangle
        values, vectors = np.linalg.eigh(cross[:-1, :-1])
        known = vectors[:, values > UNRESOLVED]
        step = known @ (cross[-1, :-1] @ known / values[values > UNRESOLVED])
        draws.append((step, vectors[:, values <= UNRESOLVED]))
    return _spread(draws, estimate, units, asked)


def _grams(regression: Regression, units: _Units, pairs: Iterator[tuple[Block, Batch]]) -> Array:
    """For each resample, the lower triangle of the Gram of the coordinates and the residual."""
    first, second = np.tril_indices(len(regression.root) + 1)
    total, fours = np.zeros((RESAMPLES, len(first))), np.arange(RESAMPLES // 4)
    for block, batch in pairs:
        values = np.vstack([regression.coordinates(block), regression.residuals(block)])
        weighted = values if block.weights is None else values * block.weights
        numbers = units.numbers(batch)
        for part in parallel.slices(batch.size, max(_CELLS // max(total.shape), 256)):
            products = values[first, part] * weighted[second, part]
            total += _counts(numbers[part], fours).T @ products.T
    return total


def refitted(
    fit: Callable[[Problem], Estimate], problem: Problem, estimate: Estimate, asked: StandardErrors
) -> Covariance:
    """For any estimator, by fitting each resample."""
    units, kept, draws = _Units.of(problem, asked), ~estimate.aliased, []
    kept[list(estimate.pinned)] = False
    loadings = estimate.loadings(estimate.regression.root).listed[kept]
    sizes = np.linalg.norm(loadings, axis=1)
    to_coordinates = np.linalg.pinv(loadings / sizes[:, None], 0) / sizes
    for resample in range(RESAMPLES):
        with suppress(DataError):
            found = fit(problem.reweighted(partial(_resampled, units, resample)))
            change = np.nan_to_num(found.theta.listed) - estimate.theta.listed
            newly = ~np.isin(found.regression.aliased, estimate.regression.aliased)
            null = found.loadings(found.regression.null.pick(newly)).listed
            lost, step = np.linalg.qr(to_coordinates @ null[kept])[0], to_coordinates @ change[kept]
            draws.append((step - lost @ (step @ lost), lost))
    return _spread(draws, estimate, units, asked)


def _resampled(units: _Units, resample: int, block: Block, batch: Batch) -> Block:
    """The block with each row as many times as the resample has it."""
    counts = _counts(units.numbers(batch), np.array([resample // 4]))[:, resample % 4]
    rows = np.arange(batch.size).repeat(counts.astype(np.intp))

    def taken(values: Array | None) -> Array | None:
        return None if values is None else values[rows]

    sparse = tuple(Sparse(columns[rows], taken(values)) for columns, values in block.sparse)
    return Block(
        block.dense.take(rows, axis=1), sparse, taken(block.weights), keys=taken(block.keys)
    )


def _spread(
    draws: list[Draw], estimate: Estimate, units: _Units, asked: StandardErrors
) -> Covariance:
    plain = Covariance.classical(estimate)
    kind = f"bootstrap, {len(draws)} resamples" + "".join(
        f" of {'^'.join(way)}" for way in asked.ways
    )
    df = plain.df if units.clusters is None else units.clusters.count - 1
    if len(draws) < (1 - _MOST_LOST) * RESAMPLES or df < 1:
        reason = "there is too little to resample" if df < 1 else "too many resamples have no fit"
        return replace(plain, kind=kind, df=df, meat=plain.meat.times(np.nan), reason=reason)
    steps = np.array([step for step, _ in draws])
    steps -= steps.mean(axis=0)
    found = replace(plain, kind=kind, df=df, meat=Meat(steps.T @ steps / (len(draws) - 1)))
    shares, directions = np.linalg.eigh(sum(lost @ lost.T for _, lost in draws) / len(draws))
    if not (often := directions[:, shares > _MOST_LOST]).size:
        return found
    reason = "they rest on so few rows or clusters that many resamples lack them"
    return replace(found, unknown=Meat(often @ often.T), reason=reason)
