"""The bootstrap: the covariance of θ over resamples of the rows, or of their clusters.

This is the Poisson bootstrap (Hanley and MacGibbon, 2006). In each resample a row or cluster
appears a Poisson number of times, with mean 1. That number is a hash of its position, so it needs
no memory, and is the same on every pass and every source.

As with every covariance, the draws are in the estimate's orthonormal coordinates.

A regression holds combinations of the columns of [1 X y]. Its `residual` gives y − Xθ, and its
`root` gives an orthonormal basis of the span of X.

A Gram is a matrix of cross-products, such as XᵀX. A batch is some rows of the data, and its block
is those rows of [1 X y] as arrays. An absorbed category has no columns: the mean of each of its
levels is subtracted instead.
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
from lsqformula.solving import clusters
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

    step: Array  # the change in the coordinates
    lost: Array  # a basis of the coordinates that it leaves undetermined
    means: Array  # the change in each absorbed level's mean, or NaN if it lacks the level


@cache
def _poisson_table() -> Array:
    """Return the Poisson(1) quantile for each 16-bit number, taken as a uniform draw."""
    cumulative = np.cumsum([math.exp(-1) / math.factorial(k) for k in range(12)])
    return cumulative.searchsorted((np.arange(1 << 16) + 0.5) / (1 << 16)).astype(float)


@dataclass(frozen=True)
class _Units:
    """What is resampled: the clusters, or else the rows."""

    clusters: Labels | None

    @classmethod
    def of(cls, problem: Problem, asked: StandardErrors) -> "_Units":
        """Find the units of a problem, or raise `OptionError` if it cannot be resampled."""
        if len(asked.ways) > 1:
            raise OptionError(
                "cov_type='bootstrap' resamples one kind of cluster. Name one column."
            )
        if problem.rows.selection.freq_weights and not asked.cluster:
            raise OptionError(
                "cov_type='bootstrap' does not combine with freq_weights=. Repeat the rows instead."
            )
        if asked.cluster:
            return cls(Labels.learn(problem.rows, asked.cluster))
        problem.rows.count()  # which gives the rows of a lazy source their positions
        return cls(None)

    def numbers(self, batch: Batch) -> Array:
        """Return the number of each row's unit: its cluster, or its position among all rows."""
        if self.clusters is None:
            return batch.positions() + batch.table.start
        return batch.of(self.clusters.of(batch.table))


def _multiplicities(units: Array, quartets: Array) -> Array:
    """Return how often each unit appears in some resamples, as a (units, resamples) array.

    Resamples come in numbered `quartets`, since one 64-bit hash gives four 16-bit draws. The hash
    uses the multipliers and shifts of SplitMix64.
    """
    state = units.astype(np.uint64)[:, None] * np.uint64(RESAMPLES) + quartets.astype(np.uint64) + 1
    for factor, shift in (
        (0x9E3779B97F4A7C15, 30),
        (0xBF58476D1CE4E5B9, 27),
        (0x94D049BB133111EB, 31),
    ):
        state *= np.uint64(factor)
        state ^= state >> np.uint64(shift)
    return _poisson_table().take(state.view(np.uint16))


def least_squares(problem: Problem, estimate: Estimate, asked: StandardErrors) -> Covariance:
    """Bootstrap least squares, from one pass that accumulates the Gram of every resample.

    Regressing the fit's residual on the columns in a resample gives that resample's change in θ.
    """
    units = _Units.of(problem, asked)
    width = len(estimate.regression.root) + 1
    levels = problem.design.absorbed_levels
    cells = RESAMPLES * (width**2 + levels * (width + 1))
    what = "The Grams of the bootstrap's resamples hold {} numbers"
    check_limit(cells, limits.GRAM_CELLS // 4, what, "Use cov_type='HC1', or cluster= alone.")
    task = partial(_resampled_grams, estimate.regression, units, levels)
    triangles, sums = problem.reduce_pairs(
        task, lambda a, b: (a[0] + b[0], a[1] + b[1]), width, 10 * levels
    )
    draws = list(map(_solve_resample, triangles, sums.T))
    return _with_df(_covariance_of_draws(draws, estimate, units, asked), problem, estimate, units)


def _resampled_grams(
    regression: Regression, units: _Units, levels: int, pairs: Iterator[tuple[Block, Batch]]
) -> tuple[Array, Array]:
    """Sum, for every resample, the Gram of the coordinates and the residual over some blocks.

    Return the lower triangles, as (resamples, entries). Also return each absorbed level's weight
    and its sums of those columns, as (1 + columns, levels, resamples).
    """
    width = len(regression.root) + 1
    first, second = np.tril_indices(width)
    quartets = np.arange(RESAMPLES // 4)
    total = np.zeros((RESAMPLES, len(first)))
    sums = np.zeros((width + 1, levels, RESAMPLES))
    for block, batch in pairs:
        values = np.vstack([regression.coordinates(block), regression.residuals(block)])
        weights = np.ones(batch.size) if block.weights is None else block.weights
        weighted = values * weights
        numbers = units.numbers(batch)
        for rows in parallel.slices(batch.size, max(_CELLS // max(total.shape), 256)):
            counts = _multiplicities(numbers[rows], quartets)
            total += counts.T @ (values[first, rows] * weighted[second, rows]).T
            if block.levels is not None:
                present, places = np.unique(block.levels[rows], return_inverse=True)
                cells = places, np.arange(len(places))
                shape = len(present), len(places)
                for by_level, column in zip(sums, (weights[rows], *weighted[:, rows])):
                    by_level[present] += csr_array((column, cells), shape) @ counts
    return total, sums


def _solve_resample(triangle: Array, sums: Array) -> _Draw:
    """Regress the residual on the coordinates and the levels, from one resample's Gram.

    The resample may lack the rows that determine some directions, so this takes a pseudo-inverse.
    """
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
    fit: Callable[[Problem], Estimate],
    problem: Problem,
    estimate: Estimate,
    asked: StandardErrors,
    second_stage: Estimate | None = None,
) -> Covariance:
    """Bootstrap any estimator, by calling its `fit` on each resample.

    A resample that has no fit is skipped. In the others, directions that have become aliased are
    recorded as lost, and count as no change. With instruments, the `second_stage` says how much
    each cluster weighs.
    """
    units = _Units.of(problem, asked)
    regression = estimate.regression
    # A refit has coordinates of its own, so it is compared through the free coefficients.
    kept = ~estimate.aliased
    kept[list(estimate.pinned)] = False
    if estimate.baseline is not None:  # then the intercept is a level's
        kept[0] = False
    loadings = estimate.loadings(regression.root).listed[kept]
    sizes = np.linalg.norm(loadings, axis=1)
    to_coordinates = np.linalg.pinv(loadings / sizes[:, None], 0) / sizes
    draws = []
    for resample in range(RESAMPLES):
        with suppress(DataError):
            refit = fit(problem.reweighted(partial(_resample_block, units, resample)))
            change = np.nan_to_num(refit.theta.listed) - estimate.theta.listed
            newly = ~np.isin(refit.regression.aliased, regression.aliased)
            null = refit.loadings(refit.regression.null.pick(newly)).listed
            lost = np.linalg.qr(to_coordinates @ null[kept])[0]
            step = to_coordinates @ change[kept]
            means = _change_in_levels(regression, refit.regression, step)
            draws.append(_Draw(step - lost @ (step @ lost), lost, means))
    covariance = _covariance_of_draws(draws, estimate, units, asked)
    return _with_df(covariance, problem, second_stage or estimate, units)


def _with_df(
    covariance: Covariance, problem: Problem, estimate: Estimate, units: _Units
) -> Covariance:
    """Give a bootstrap of clusters the degrees of freedom of CR2.

    If few clusters carry a coefficient, its variance is as noisy as any clustered one, and t on
    G − 1 degrees of freedom rejects too often. A curve has no fixed columns to find them from.
    """
    if units.clusters is None or covariance.df < 1 or estimate.linearised:
        return covariance
    cr2 = clusters.bias_reduced(problem, estimate, units.clusters, covariance)
    return replace(covariance, moments=cr2.moments)


def _change_in_levels(before: Regression, after: Regression, step: Array) -> Array:
    """Return the change in each absorbed level's effect, beyond what `step` accounts for."""
    rest = after.residual - (before.residual - before.root.mixed(step[:, None]))
    if after.absorber is None or rest.offsets is None:
        return np.zeros(0)
    return np.where(after.absorber.weights > 0, rest.offsets[:, 0], np.nan)


def _resample_block(units: _Units, resample: int, block: Block, batch: Batch) -> Block:
    """Return a block with each row repeated as many times as a resample has it."""
    counts = _multiplicities(units.numbers(batch), np.array([resample // 4]))[:, resample % 4]
    rows = np.arange(batch.size).repeat(counts.astype(np.intp))

    def taken(values: Array | None) -> Array | None:
        return None if values is None else values[rows]

    sparse = tuple(Sparse(columns[rows], taken(values)) for columns, values in block.sparse)
    by_row = map(taken, (block.weights, block.levels, block.keys))
    return Block(block.dense.take(rows, axis=1), sparse, *by_row)


def _covariance_of_draws(
    draws: list[_Draw], estimate: Estimate, units: _Units, asked: StandardErrors
) -> Covariance:
    """Return the sample covariance of the draws.

    Directions and levels that too many resamples left undetermined are marked as unknown, so that
    whatever rests on them has no standard error.
    """
    classical = Covariance.classical(estimate)
    of_clusters = "".join(f" of {'^'.join(way)}" for way in asked.ways)
    kind = f"bootstrap, {len(draws)} resamples{of_clusters}"
    df = classical.df if units.clusters is None else units.clusters.count - 1
    if len(draws) < (1 - _MOST_LOST) * RESAMPLES or df < 1:
        reason = "there is too little to resample" if df < 1 else "too many resamples have no fit"
        return replace(
            classical, kind=kind, df=df, meat=classical.meat.times(np.nan), reason=reason
        )
    steps, lost, means = zip(*draws)
    levels, scarce = _scaled_deviations(np.array(means))
    inner = _scaled_deviations(np.array(steps))[0]
    # The mean projection onto the lost directions says how often each direction was lost.
    shares, directions = np.linalg.eigh(sum(basis @ basis.T for basis in lost) / len(draws))
    often = directions[:, shares > _MOST_LOST]
    unknown = often @ often.T
    if estimate.baseline is not None:  # whose mean is the last coordinate
        inner = np.column_stack([inner, levels[:, estimate.baseline]])
        unknown = block_diag(unknown, scarce[estimate.baseline])
    meat = Meat(inner.T @ inner)
    lacking = Meat(unknown)
    if len(scarce):
        meat = Meat(meat.inner, levels.T @ inner, (levels**2).sum(axis=0))
        lacking = Meat(unknown, None, scarce)
    covariance = replace(
        classical, kind=kind, df=df, meat=meat, reason="the resamples all give one fit"
    )
    if not (often.size or scarce.any()):
        return covariance
    reason = "they rest on so few rows or clusters that many resamples lack them"
    return replace(covariance, unknown=lacking, reason=reason)


def _scaled_deviations(draws: Array) -> tuple[Array, Array]:
    """Centre and scale the columns of (draws, values), so that their products are covariances.

    A NaN counts as the column's mean. Also return 1 for each column that is too often NaN, else 0.
    """
    present = ~np.isnan(draws)
    counts = present.sum(axis=0)
    values = np.nan_to_num(draws)
    deviations = (values - values.sum(axis=0) / counts.clip(1)) * present
    scarce = counts < (1 - _MOST_LOST) * len(draws)
    return deviations / np.sqrt((counts - 1).clip(1)), scarce.astype(float)
