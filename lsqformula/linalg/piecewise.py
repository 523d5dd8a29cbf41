"""Piecewise-linear losses, minimised exactly over any number of rows in bounded memory.

This is Portnoy and Koenker's (1997) preprocessing, adapted to a stream. A row that is far from the
fit matters only through the sign of its residual, so all such rows on one side can be summed into
one. A pass keeps the rows near the fit, and a thinning sample of those further off, and sums the
rest. That reduced problem has the true loss's subgradients at the current θ. Its minimum, from
`interior`, is the next θ, and a θ that minimises its own reduced problem is the optimum.

The largest residual is minimised by constraint generation, in `least_maximum`.

The rows arrive in blocks, and a pass reads them all once. A `Combination` is a set of linear
functions of a row, which can be evaluated on any block. Here θ is always given in `Coordinates` in
which the columns are orthogonal. Rows are sampled within strata, by the sign and size of their
residuals, and a tie is a row whose residual is zero.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from lsqformula.errors import DataError
from lsqformula.linalg import interior
from lsqformula.linalg.block import Block, Combination, Matrix
from lsqformula.linalg.interior import KinkedRows, Quadratic
from lsqformula.linalg.precise import Array

_MOST_PASSES = 200
# A row's stratum is the sign and the power of two of its residual: the top 12 bits of a float.
_STRATA, _MANTISSA = 4096, 52
# The rows kept of each stratum, and about how many strata are full.
_FEWEST_KEPT, _KEPT_A_COLUMN, _FULL_STRATA = 300, 12, 25
_ALL = 1 << 50  # keeps every row
# A gain below this share of the loss ends the search.
_NO_GAIN = 1e-13
# A residual below this share of the fitted values' size is a tie: the row lies on the fit.
_TIED = 1e-13
# Tied rows are hashed by the side that they take of so many planes, which fits in one integer.
_PLANES = 62


class Kink(NamedTuple):
    """A term of a row's loss, with the derivative `low` at residuals below `at`, else `high`."""

    at: float
    low: float
    high: float


class Coordinates(NamedTuple):
    """Coordinates for θ in which the columns are orthogonal, each with a mean square of 1."""

    axes: Combination  # gives those columns
    residual: Combination  # gives the residual at θ = 0
    rows: int  # how many there are
    precise: bool  # whether the combinations need extended precision

    def residual_at(self, theta: Array) -> Combination:
        """Return the residual at a point."""
        return self.residual - self.axes.mixed(theta[:, None])

    def columns(self, theta: Array) -> Combination:
        """Return the axes, followed by the residual at a point."""
        return self.axes.beside(self.residual_at(theta))


def rows_held(columns: int) -> int:
    """Estimate how many rows a reduced problem with so many columns keeps in memory."""
    return _FULL_STRATA * _rows_per_stratum(columns)


def _rows_per_stratum(columns: int) -> int:
    """Return how many rows to sample from each stratum, which grows with the number of columns."""
    return max(_FEWEST_KEPT, _KEPT_A_COLUMN * columns)


def least_kinked(
    matrix: Matrix,
    space: Coordinates,
    kinks: Sequence[Kink],
    penalty: Quadratic | None = None,
    start: Array | None = None,
) -> Array:
    """Return the coordinates that minimise the weighted sum of the kinks' losses, plus any penalty.

    Each pass over the rows builds a reduced problem about the current θ, whose minimum is the step.
    Without a `start`, the first pass only takes a weighted sample, as a pilot fit.
    """
    width = len(space.axes)
    theta = step = np.zeros(width) if start is None else start
    if not width:
        return theta
    planes = np.random.default_rng(0).normal(size=(_PLANES, width))
    for passes in range(_MOST_PASSES):
        tied = _TIED * float(np.linalg.norm(theta) + np.linalg.norm(step))
        kept = _ALL
        if space.rows > rows_held(width):  # a search that drags on keeps more rows
            kept = _rows_per_stratum(width) * min(1 + passes // 6, 4)
        sampler = _Sampler(space.columns(theta), space.precise, kinks, planes, tied, kept)
        samples = matrix.reduce(sampler.of_blocks, sampler.merge, width + 1)
        pilot = passes == 0 and start is None and kept != _ALL
        reduced = [sample.reduced(kink, kept, pilot) for sample, kink in zip(samples, kinks)]
        rows = KinkedRows(*(np.concatenate(arrays, axis=-1) for arrays in zip(*reduced)))
        about_theta = penalty and penalty._replace(linear=penalty.linear + penalty.hessian @ theta)
        step, gain, loss = interior.minimise(rows, about_theta, vertex=penalty is None)
        if all(sample.holds_every_row for sample in samples):
            return theta + step
        # A step without gain is not taken: where the loss is flat, it could pass rows left out.
        rounding = tied * sum(  # the most loss that the ties could hide
            sample.ties[-1].sum() * (kink.high - kink.low) for sample, kink in zip(samples, kinks)
        )
        objective = loss + (penalty.at(theta) if penalty else 0)
        if not pilot and gain <= _NO_GAIN * objective + rounding:
            return theta
        theta = theta + step
        # If summing the ties misled this step, the next pass tells them apart along it.
        planes = np.vstack([step, planes[:-1]])
    raise DataError(interior.NOT_FOUND)


class _Sample(NamedTuple):
    """What a pass keeps for one kink: a stratified sample, and sums of the rows.

    A row is held as a column of numbers: its coordinates, then its residual, then its weight. A
    weighted sum of rows is held likewise, with their total weight last.
    """

    seen: int  # the number of rows passed over
    stratum_leverage: Array  # the total leverage of each stratum
    sides: Array  # two sums: of all rows above the fit, and of all below it
    rows: Array  # the sampled rows, with a value for each in the next three
    strata: Array
    leverage: Array
    draws: Array  # uniform random numbers, which decide whether a row stays in the sample
    ties: Array  # sums of the rows that lie on the fit, one for each hash
    hashes: Array
    dropped_bits: int  # how many of the hashes' last bits are ignored

    @property
    def holds_every_row(self) -> bool:
        """Whether no row was left out or summed with another, so that the sample is exact."""
        return self.seen == len(self.draws) + len(self.hashes)

    def reduced(self, kink: Kink, kept: int, pilot: bool) -> KinkedRows:
        """Return a few rows whose loss approximates the loss of all.

        For a pilot fit, those are the sample with inverse-probability weights. Otherwise the rows
        left out are summed by side, which is exact until one of them changes sign. To allow for
        that, a sampled row that changes sign is charged for all the rows that it represents.
        """
        weights = self.rows[-1]
        below = self.rows[-2] < 0
        represents = np.maximum(self.stratum_leverage[self.strata] / (kept * self.leverage), 1.0)
        if pilot:
            sums = self.ties
            low, high = kink.low * represents, kink.high * represents
        else:
            left_out = self.sides - (self.rows * weights) @ np.stack([~below, below], axis=1)
            left_out[-1] = self.sides[-1] - np.bincount(below, weights, 2)
            sums = np.hstack([self.ties, left_out[:, left_out[-1] > _NO_GAIN * self.sides[-1]]])
            surcharge = (represents - 1) * (kink.high - kink.low)
            low, high = kink.low - surcharge * ~below, kink.high + surcharge * below
        rows = np.hstack([self.rows[:-1], sums[:-1] / sums[-1]])  # a sum enters as its mean row
        low = np.concatenate([low * weights, kink.low * sums[-1]])
        high = np.concatenate([high * weights, kink.high * sums[-1]])
        return KinkedRows(rows[:-1], rows[-1], low, high)


@dataclass(frozen=True)
class _Sampler:
    """One pass over the rows, which gives a `_Sample` for each kink.

    This is Poisson sampling in proportion to leverage: a row is kept while its random draw is below
    kept · leverage / (its stratum's total leverage). The totals only grow, so samples of different
    rows merge by applying that test again.
    """

    columns: Combination  # the axes, then the residual
    precise: bool
    kinks: Sequence[Kink]
    planes: Array  # (planes, axes), for hashing tied rows
    tied: float  # the largest residual that counts as zero
    kept: int  # the expected number of rows in a stratum's sample

    def of_blocks(self, blocks: Iterator[Block]) -> list[_Sample]:
        """Sample a run of blocks."""
        return reduce(self.merge, map(self._of_block, blocks))

    def _of_block(self, block: Block) -> list[_Sample]:
        """Sample one block for each kink, with the same random draws."""
        values = self.columns.of(block, precise=self.precise)
        weights = np.ones(values.shape[1]) if block.weights is None else block.weights
        leverage = np.einsum("ij,ij->j", values[:-1], values[:-1])
        leverage += 1.0  # so that a row of zeros has a chance too
        leverage *= weights
        # Seeded by the block itself, so that the order in which threads work does not matter.
        random = np.random.default_rng(values[-1, :4].view(np.uint64))
        draws = random.random(len(weights), np.float32)
        residuals = values[-1].copy()
        samples = []
        for kink in self.kinks:
            np.subtract(residuals, kink.at, out=values[-1])
            samples.append(self._sample(values, weights, leverage, draws))
        return samples

    def _sample(self, values: Array, weights: Array, leverage: Array, draws: Array) -> _Sample:
        """Sample one block, and sum its rows by their side of the fit and its ties by their hash.

        `values` is (axes + 1, rows): the coordinates, then the residuals from one kink. The other
        arguments have an entry for each row.
        """
        residuals = values[-1]
        on_side = np.stack([residuals > self.tied, residuals < -self.tied])
        tied = np.flatnonzero(on_side[0] == on_side[1])
        strata = (residuals.view(np.uint64) >> _MANTISSA).view(np.int64)
        strata[tied] = 0
        totals = np.bincount(strata, leverage, _STRATA).astype(float)  # integers, if it is empty
        totals[0] = np.inf  # ties are summed instead
        sampled = np.flatnonzero(draws * totals.take(strata) < self.kept * leverage)
        side_weights = on_side.astype(float) * weights
        sides = np.array([np.append(values @ side, side.sum()) for side in side_weights]).T
        # Tied rows with the same hash point the same way, so a step moves them to the same side.
        ties = np.vstack([values[:, tied] * weights[tied], weights[tied]])
        hashes = (1 << np.arange(_PLANES)[::-1]) @ (self.planes @ ties[:-2] > 0)
        return _Sample(
            len(weights),
            totals,
            sides,
            np.vstack([values.take(sampled, axis=1), weights[sampled]]),
            strata[sampled],
            leverage[sampled],
            draws[sampled],
            *self._sum_ties(ties, hashes, 0),
        )

    def merge(self, first: list[_Sample], second: list[_Sample]) -> list[_Sample]:
        """Merge the samples of two sets of rows, kink by kink."""
        return list(map(self._merge_two, first, second))

    def _merge_two(self, first: _Sample, second: _Sample) -> _Sample:
        """Join two samples, and thin them to suit the strata's larger totals."""
        totals = first.stratum_leverage + second.stratum_leverage
        strata = np.hstack([first.strata, second.strata])
        leverage = np.hstack([first.leverage, second.leverage])
        draws = np.hstack([first.draws, second.draws])
        staying = np.flatnonzero(draws * totals[strata] < self.kept * leverage)
        ties = np.hstack([first.ties, second.ties])
        hashes = np.hstack([first.hashes, second.hashes])
        return _Sample(
            first.seen + second.seen,
            totals,
            first.sides + second.sides,
            np.hstack([first.rows, second.rows]).take(staying, axis=1),
            strata[staying],
            leverage[staying],
            draws[staying],
            *self._sum_ties(ties, hashes, max(first.dropped_bits, second.dropped_bits)),
        )

    def _sum_ties(self, ties: Array, hashes: Array, dropped: int) -> tuple[Array, Array, int]:
        """Sum the tied rows by hash, dropping the hashes' last bits until few enough are distinct.

        Return the sums, their hashes, and the number of bits dropped.
        """
        if len(hashes) < 2:
            return ties, hashes, dropped
        distinct = np.unique(hashes)
        while np.count_nonzero(np.diff(distinct >> dropped)) >= _FULL_STRATA * self.kept:
            dropped += 1
        distinct, places = np.unique(hashes >> dropped << dropped, return_inverse=True)
        sums = np.array([np.bincount(places, row, len(distinct)) for row in ties], float)
        return sums, distinct, dropped


def least_maximum(matrix: Matrix, space: Coordinates) -> Array:
    """Return the coordinates that minimise max |r|, which is Chebyshev regression.

    The linear program is to minimise t subject to |r| ≤ t. It is solved on a growing set of rows:
    each pass adds those that break the bound by most, until no row breaks it.
    """
    width = len(space.axes)
    theta = np.zeros(width)
    bound = 0.0
    held = np.zeros((width + 1, 0))  # a column for each row: its coordinates, then its residual
    hash_weights = np.random.default_rng(0).normal(size=width + 1)
    keep_worst = partial(_keep_worst, hash_weights, _rows_per_stratum(width))
    for _ in range(_MOST_PASSES):
        limit = bound * (1 + _NO_GAIN) + _TIED * float(np.linalg.norm(theta))
        task = partial(_worst_beyond, space.columns(theta), space.precise, limit, keep_worst)
        worst = matrix.reduce(task, keep_worst, width + 1)
        if not worst.size:
            return theta
        held = np.hstack([held, worst])
        step = _minimax_step(held)
        theta = theta + step
        held[-1] -= step @ held[:-1]
        bound = float(np.abs(held[-1]).max())
    raise DataError("The minimum of the largest residual was not found. Rescale the columns.")


def _minimax_step(held: Array) -> Array:
    """Return the step in θ that minimises the largest residual of the rows held.

    `held` is (axes + 1, rows), with the residuals last. With the bound t as one more coordinate,
    this minimises the exact penalty t + 2·Σ max(±r − t, 0). The multipliers of the bounds |r| ≤ t
    sum to 1, so at a price of 2 none is broken.
    """
    size = len(held)
    both = np.hstack([held, -held])
    count = both.shape[1]
    x = np.vstack([both[:-1], np.ones(count)])
    rows = KinkedRows(x, both[-1], low=np.zeros(count), high=np.full(count, 2.0))
    cost_of_t = Quadratic(np.zeros((size, size)), np.eye(size)[-1])
    return interior.minimise(rows, cost_of_t).theta[:-1]


def _worst_beyond(
    columns: Combination,
    precise: bool,
    limit: float,
    keep_worst: Callable[[Array, Array], Array],
    blocks: Iterator[Block],
) -> Array:
    """Return the worst of the rows in a run of blocks whose residual is beyond ±`limit`."""
    worst = np.zeros((len(columns), 0))
    for block in blocks:
        values = columns.of(block, precise=precise)
        worst = keep_worst(worst, values[:, np.abs(values[-1]) > limit])
    return worst


def _keep_worst(hash_weights: Array, count: int, first: Array, second: Array) -> Array:
    """Return the `count` distinct rows of two sets that have the largest residuals.

    Each set is (axes + 1, rows), with the residuals last. Repeated rows are recognised by a random
    linear combination of their values, with the `hash_weights`.
    """
    rows = np.hstack([first, second])
    distinct = np.unique(hash_weights @ rows, return_index=True)[1]
    return rows[:, distinct[np.argsort(np.abs(rows[-1, distinct]))[-count:]]]
