"""Piecewise-linear losses, minimised exactly over any number of rows in bounded memory.

A row far from the fit counts only by the side that it lies on. So a pass keeps the rows near the
fit, and a thinning sample of those further off, and sums the rest. That small model has the true
loss's slopes at the current θ. Its minimum is the next θ, and a θ that minimises its own model is
the optimum.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from lsqformula.errors import DataError
from lsqformula.linalg import interior
from lsqformula.linalg.block import Block, Combination, Matrix
from lsqformula.linalg.interior import Kinks, Quadratic
from lsqformula.linalg.precise import Array

_MOST_PASSES = 200
# Rows are sampled by side and by the power of two of their residual: the top 12 bits of a float.
_STRATA, _MANTISSA = 4096, 52
# The rows kept of each stratum, and about how many strata are full.
_FEWEST_KEPT, _KEPT_A_COLUMN, _FULL_STRATA = 300, 12, 25
_ALL = 1 << 50  # keeps every row
# A gain below this share of the loss ends the search.
_NO_GAIN = 1e-13
# A residual below this share of the fitted values' size is a tie: the row lies on the fit.
_TIED = 1e-13
# Tied rows are summed by the side that they take of so many planes, which is a key of one integer.
_PLANES = 62


class Kink(NamedTuple):
    """A part of a row's loss: it has slope `low` where the residual is below `at`, else `high`."""

    at: float
    low: float
    high: float


class Coordinates(NamedTuple):
    """Coordinates in which the columns are orthonormal, and the residual at their origin."""

    axes: Combination  # each of mean square 1
    residual: Combination
    rows: int
    precise: bool

    def moved(self, theta: Array) -> Combination:
        """The residual at a point."""
        return self.residual - self.axes.mixed(theta[:, None])

    def columns(self, theta: Array) -> Combination:
        """The axes, then the residual at a point."""
        return self.axes.beside(self.moved(theta))


def rows_held(columns: int) -> int:
    """About how many rows a model of so many columns keeps in memory."""
    return _FULL_STRATA * _kept(columns)


def _kept(columns: int) -> int:
    return max(_FEWEST_KEPT, _KEPT_A_COLUMN * columns)


def least_kinked(
    matrix: Matrix,
    space: Coordinates,
    kinks: Sequence[Kink],
    penalty: Quadratic | None = None,
    start: Array | None = None,
) -> Array:
    """The coordinates that minimise the weighted sum of the kinks' losses, plus any penalty."""
    width = len(space.axes)
    theta = step = np.zeros(width) if start is None else start
    if not width:
        return theta
    planes = np.random.default_rng(0).normal(size=(_PLANES, width))
    for count in range(_MOST_PASSES):
        tied = _TIED * float(np.linalg.norm(theta) + np.linalg.norm(step))
        # A search that drags on gets a larger model.
        kept = _kept(width) * min(1 + count // 6, 4) if space.rows > rows_held(width) else _ALL
        sampler = _Sampler(space.columns(theta), space.precise, kinks, planes, tied, kept)
        samples = matrix.reduce(sampler.of_blocks, sampler.merge, width + 1)
        rough = count == 0 and start is None and kept != _ALL
        models = [sample.model(kink, kept, rough) for sample, kink in zip(samples, kinks)]
        rows = Kinks(*(np.concatenate(parts, axis=-1) for parts in zip(*models)))
        here = penalty and penalty._replace(slope=penalty.slope + penalty.curvature @ theta)
        step, gain, loss = interior.minimise(rows, here, vertex=penalty is None)
        if all(sample.is_whole for sample in samples):
            return theta + step
        rounding = tied * sum(s.ties[-1].sum() * (k.high - k.low) for s, k in zip(samples, kinks))
        # A step without gain is not taken: where the model is flat, it could pass rows left out.
        objective = loss + (penalty.at(theta) if penalty else 0)
        if not rough and gain <= _NO_GAIN * objective + rounding:
            return theta
        theta = theta + step
        # If summing the ties misled this step, the next model tells them apart along it.
        planes = np.vstack([step, planes[:-1]])
    raise DataError("The minimum of the loss was not found. Rescale the columns or the weights.")


class _Sample(NamedTuple):
    """What a pass keeps for one kink. A row is held as its coordinates, residual and weight."""

    seen: int
    leverage: Array  # the total of each stratum
    sides: Array  # weighted sums of the rows above and below the fit
    rows: Array
    strata: Array
    shares: Array  # each row's leverage
    lots: Array  # a random number below 1 for each row
    ties: Array  # weighted sums of the tied rows, by key
    keys: Array
    dropped: int  # bits of the keys

    @property
    def is_whole(self) -> bool:
        return self.seen == len(self.lots) + len(self.keys)

    def model(self, kink: Kink, kept: int, rough: bool) -> Kinks:
        """Rows whose loss approximates that of all. A `rough` model is just a weighted sample."""
        weights, below = self.rows[-1], self.rows[-2] < 0
        copies = np.maximum(self.leverage[self.strata] / (kept * self.shares), 1.0)
        if rough:
            sums, low, high = self.ties, kink.low * copies, kink.high * copies
        else:
            # The rows left out are summed by side. A sampled row stands for them if it crosses.
            rest = self.sides - (self.rows * weights) @ np.stack([~below, below], axis=1)
            rest[-1] = self.sides[-1] - np.bincount(below, weights, 2)
            sums = np.hstack([self.ties, rest[:, rest[-1] > _NO_GAIN * self.sides[-1]]])
            bend = (copies - 1) * (kink.high - kink.low)
            low, high = kink.low - bend * ~below, kink.high + bend * below
        rows = np.hstack([self.rows[:-1], sums[:-1] / sums[-1]])
        low = np.concatenate([low * weights, kink.low * sums[-1]])
        high = np.concatenate([high * weights, kink.high * sums[-1]])
        return Kinks(rows[:-1], rows[-1], low, high)


@dataclass(frozen=True)
class _Sampler:
    """One pass. Within a stratum, a row's chance of being kept is in proportion to its leverage."""

    columns: Combination
    precise: bool
    kinks: Sequence[Kink]
    planes: Array
    tied: float
    kept: int

    def of_blocks(self, blocks: Iterator[Block]) -> list[_Sample]:
        return reduce(self.merge, map(self._of_block, blocks))

    def _of_block(self, block: Block) -> list[_Sample]:
        values = self.columns.of(block, precise=self.precise)
        weights = np.ones(values.shape[1]) if block.weights is None else block.weights
        shares = np.einsum("ij,ij->j", values[:-1], values[:-1])
        shares += 1.0  # so that a row of zeros has a chance too
        shares *= weights
        # Seeded by the block itself, so that the order in which threads work does not matter.
        random = np.random.default_rng(values[-1, :4].view(np.uint64))
        lots = random.random(len(weights), np.float32)
        residuals, samples = values[-1].copy(), []
        for kink in self.kinks:
            np.subtract(residuals, kink.at, out=values[-1])
            samples.append(self._sample(values, weights, shares, lots))
        return samples

    def _sample(self, values: Array, weights: Array, shares: Array, lots: Array) -> _Sample:
        residuals = values[-1]
        sides = np.stack([residuals > self.tied, residuals < -self.tied])
        tied = np.flatnonzero(sides[0] == sides[1])
        strata = (residuals.view(np.uint64) >> _MANTISSA).view(np.int64)
        strata[tied] = 0
        leverage = np.bincount(strata, shares, _STRATA).astype(float)  # integers, if it is empty
        leverage[0] = np.inf  # ties are summed instead
        at = np.flatnonzero(lots * leverage.take(strata) < self.kept * shares)
        sides = sides.astype(float) * weights
        ties = np.vstack([values[:, tied] * weights[tied], weights[tied]])
        keys = (1 << np.arange(_PLANES)[::-1]) @ (self.planes @ ties[:-2] > 0)
        return _Sample(
            len(weights),
            leverage,
            np.array([np.append(values @ side, side.sum()) for side in sides]).T,
            np.vstack([values.take(at, axis=1), weights[at]]),
            strata[at],
            shares[at],
            lots[at],
            *self._summed(ties, keys, 0),
        )

    def merge(self, first: list[_Sample], second: list[_Sample]) -> list[_Sample]:
        return list(map(self._merge, first, second))

    def _merge(self, a: _Sample, b: _Sample) -> _Sample:
        leverage = a.leverage + b.leverage
        rows, strata, shares, lots, ties, keys = map(np.hstack, zip(a[3:-1], b[3:-1]))
        at = np.flatnonzero(lots * leverage[strata] < self.kept * shares)
        chosen = rows.take(at, axis=1), strata[at], shares[at], lots[at]
        summed = self._summed(ties, keys, max(a.dropped, b.dropped))
        return _Sample(a.seen + b.seen, leverage, a.sides + b.sides, *chosen, *summed)

    def _summed(self, ties: Array, keys: Array, dropped: int) -> tuple[Array, Array, int]:
        """Sum rows of equal keys, ignoring the last planes until few enough keys are left."""
        if len(keys) < 2:
            return ties, keys, dropped
        distinct = np.unique(keys)
        while np.count_nonzero(np.diff(distinct >> dropped)) >= _FULL_STRATA * self.kept:
            dropped += 1
        distinct, places = np.unique(keys >> dropped << dropped, return_inverse=True)
        sums = np.array([np.bincount(places, row, len(distinct)) for row in ties], float)
        return sums, distinct, dropped


def least_maximum(matrix: Matrix, space: Coordinates) -> Array:
    """The coordinates that minimise max |r|, from a growing set of the worst rows."""
    width = len(space.axes)
    theta, bound, held = np.zeros(width), 0.0, np.zeros((width + 1, 0))
    pick = partial(_worst, np.random.default_rng(0).normal(size=width + 1), _kept(width))
    for _ in range(_MOST_PASSES):
        limit = bound * (1 + _NO_GAIN) + _TIED * float(np.linalg.norm(theta))
        task = partial(_beyond, space.columns(theta), space.precise, limit, pick)
        worst = matrix.reduce(task, pick, width + 1)
        if not worst.size:
            return theta
        held = np.hstack([held, worst])
        # With t as one more coordinate, minimise t + 2·Σ max(±r - t, 0). The multipliers of the
        # bounds |r| ≤ t sum to 1, so at a price of 2 none is broken.
        both, count = np.hstack([held, -held]), 2 * held.shape[1]
        x = np.vstack([both[:-1], np.ones(count)])
        price = Quadratic(np.zeros((width + 1, width + 1)), np.eye(width + 1)[-1])
        step = interior.minimise(Kinks(x, both[-1], np.zeros(count), np.full(count, 2.0)), price)
        theta = theta + step.theta[:-1]
        held[-1] -= step.theta[:-1] @ held[:-1]
        bound = float(np.abs(held[-1]).max())
    raise DataError("The minimum of the largest residual was not found. Rescale the columns.")


def _beyond(
    columns: Combination,
    precise: bool,
    limit: float,
    pick: "partial[Array]",
    blocks: Iterator[Block],
) -> Array:
    """The worst of the rows whose residual is beyond a limit."""
    worst = np.zeros((len(columns), 0))
    for block in blocks:
        values = columns.of(block, precise=precise)
        worst = pick(worst, values[:, np.abs(values[-1]) > limit])
    return worst


def _worst(mixture: Array, count: int, first: Array, second: Array) -> Array:
    """The rows with the largest residuals, without repeats, which a random mixture finds."""
    rows = np.hstack([first, second])
    distinct = np.unique(mixture @ rows, return_index=True)[1]
    return rows[:, distinct[np.argsort(np.abs(rows[-1, distinct]))[-count:]]]
