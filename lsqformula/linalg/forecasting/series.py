"""Series of unequal lengths as matrices, and arithmetic along their rows that allows for NaN."""

from dataclasses import dataclass

import numpy as np

from lsqformula import limits
from lsqformula.errors import check_limit
from lsqformula.linalg.precise import Array


@dataclass(frozen=True, eq=False)
class Ragged:
    """Series that lie end to end in one array, with a value or NaN for each of their steps."""

    values: Array
    stops: Array  # the position after each series' last step
    lengths: Array

    def __post_init__(self) -> None:
        inside = (self.lengths > 0) & (self.lengths <= self.stops)
        if not (inside & (self.stops <= len(self.values))).all():
            raise ValueError("its series are incomplete")

    @classmethod
    def of(cls, series: Array, steps: Array, values: Array, length: int) -> "Ragged":
        """Lay out the last `length` steps of each series, from the first value among them.

        The values are sorted by series and then by step, and the series are numbered from 0.
        """
        numbers = np.arange(series[-1] + 1)
        counts = steps[series.searchsorted(numbers, "right") - 1] + 1
        recent = steps >= counts[series] - length
        if not recent.all():
            series, steps, values = series[recent], steps[recent], values[recent]
        lengths = counts - steps[series.searchsorted(numbers)]
        what = "With their holes, the series have {} steps"
        check_limit(lengths.sum(), limits.GRAM_CELLS, what, "Use fewer series, or another step=.")
        stops = lengths.cumsum()
        laid_out = np.full(stops[-1], np.nan)
        laid_out[(stops - counts)[series] + steps] = values
        return cls(laid_out, stops, lengths)

    def __len__(self) -> int:
        return len(self.stops)

    def take(self, series: Array) -> "Ragged":
        """Return the series at some positions."""
        return Ragged(self.values, self.stops[series], self.lengths[series])

    def without_last(self, steps: int) -> "Ragged":
        """Return the series as they were so many steps ago. Each must be longer than that."""
        return Ragged(self.values, self.stops - steps, self.lengths - steps)

    def followed_by(self, values: Array) -> "Ragged":
        """Return the series, each with its row of a matrix as further steps."""
        joined = np.hstack([self.matrix(self.lengths.max()), values])
        stops = np.arange(1, len(self) + 1) * joined.shape[1]
        return Ragged(joined.ravel(), stops, self.lengths + values.shape[1])

    def sample(self, most: int) -> Array:
        """Return the positions of all the series, or of a seeded sample of `most` of them."""
        if len(self) <= most:
            return np.arange(len(self))
        return np.sort(np.random.default_rng(0).choice(len(self), max(most, 1), replace=False))

    def matrix(self, width: int) -> Array:
        """Return the last `width` steps of each series, or fewer if no series has so many."""
        back = np.arange(min(width, self.lengths.max()), 0, -1)
        values = self.values[(self.stops[:, None] - back).clip(0)]
        return np.where(back <= self.lengths[:, None], values, np.nan)

    def blocks(self, cells: int, width: int, extra: int) -> list[Array]:
        """Group series of like lengths, so that each group's matrix has about so many cells.

        A series counts for at most `width` steps, and then `extra` more.
        """
        sizes = np.minimum(self.lengths, width) + extra
        order = np.argsort(-sizes, kind="stable")
        groups = []
        while len(order):
            count = max(cells // sizes[order[0]], 1)
            groups.append(order[:count])
            order = order[count:]
        return groups


def lagged(x: Array, steps: int) -> Array:
    """Return each value so many steps earlier, or NaN. Negative steps look ahead."""
    shifted = np.full(x.shape, np.nan)
    if steps > 0:
        shifted[:, steps:] = x[:, :-steps]
    else:
        shifted[:, : max(x.shape[1] + steps, 0)] = x[:, -steps:]
    return shifted


def ratio(top: Array, bottom: Array, otherwise: float = 0.0) -> Array:
    """Return top / bottom, or `otherwise` where the bottom is not positive."""
    out = np.full(np.broadcast_shapes(np.shape(top), np.shape(bottom)), otherwise)
    return np.divide(top, bottom, out=out, where=bottom > 0)


def row_means(x: Array, weights: Array | float = 1.0) -> Array:
    """Return the weighted mean of each row's known values, or 0 if it has none."""
    known = ~np.isnan(x)
    return ratio((np.where(known, x, 0) * weights).sum(axis=1), (known * weights).sum(axis=1))


def row_medians(x: Array) -> Array:
    """Return the lower median of each row's known values, or NaN if it has none."""
    middle = ((~np.isnan(x)).sum(axis=1) - 1).clip(0) // 2
    return np.sort(x, axis=1)[np.arange(len(x)), middle]


def interpolated(x: Array) -> Array:
    """Fill holes by straight lines, and the steps past either end with the nearest value."""
    known = ~np.isnan(x)
    if known.all():
        return x
    width = x.shape[1]
    steps = np.arange(width)
    before = np.maximum.accumulate(np.where(known, steps, -1), axis=1)
    after = np.minimum.accumulate(np.where(known, steps, width)[:, ::-1], axis=1)[:, ::-1]
    before = np.where(before < 0, after, before).clip(max=width - 1)
    after = np.where(after == width, before, after)
    left = np.take_along_axis(x, before, axis=1)
    right = np.take_along_axis(x, after, axis=1)
    return left + (right - left) * ratio(steps - before, after - before)


def trailing_means(x: Array, length: int) -> Array:
    """Return, at each step, the mean of the last `length` values, or of all so far. None is NaN."""
    totals = x.cumsum(axis=1)
    totals[:, length:] -= totals[:, :-length].copy()
    return totals / np.arange(1, x.shape[1] + 1).clip(max=length)


def discounts(count: int, half_life: float) -> Array:
    """Return weights for `count` steps that end at 1, and halve every `half_life` steps back."""
    return 0.5 ** (np.arange(count)[::-1] / half_life)


def discounted_means(x: Array, half_life: float, period: int = 1) -> Array:
    """Return, at each step, the discounted mean of the known values up to it, or else 0.

    With a `period`, that is of the values at the same point of each cycle, and the half-life is in
    cycles.
    """
    count, width = x.shape
    known = ~np.isnan(x)
    both = np.zeros((2, count, width + -width % period))
    np.copyto(both[0, :, :width], x, where=known)
    both[1, :, :width] = known
    cycles = both.reshape(2, count, -1, period)
    # Weights that grow make the discounted sums plain running sums. They start afresh now and then,
    # from the sums so far, so that they stay within the range of a float.
    stretch = int(500 * half_life)
    for start in range(0, cycles.shape[2], stretch):
        part = cycles[:, :, start : start + stretch]
        growth = 2 ** (np.arange(1, part.shape[2] + 1) / half_life)[:, None]
        part *= growth
        if start:
            part[:, :, 0] += cycles[:, :, start - 1]
        np.cumsum(part, axis=2, out=part)
        part[:, :, -1] /= growth[-1]
    return ratio(both[0, :, :width], both[1, :, :width])


def slopes(x: Array) -> Array:
    """Return the slope of the least squares line through each row's known values, or else 0."""
    steps = np.where(np.isnan(x), np.nan, np.arange(x.shape[1]))
    steps -= row_means(steps)[:, None]
    return ratio(row_means(steps * (x - row_means(x)[:, None])), row_means(steps**2))
