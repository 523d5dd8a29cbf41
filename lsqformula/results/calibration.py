"""Prediction intervals from out-of-fold errors, which follow skew and unequal spread.

The rows are sorted by their out-of-fold prediction. Narrow bins give the size of a typical error at
each prediction. Wide bins then give the quantiles of the errors over that size. Both are joined by
straight lines. This is a locally weighted form of cross-conformal prediction (Lei, G'Sell, Rinaldo,
Tibshirani and Wasserman, 2018), and assumes only that new rows are like the tested ones.

A formula that follows the dates misses by more after the last one than among them. Its calibration
then has a second, from folds that go forward, and each new row's date says which one applies.
"""

from typing import NamedTuple

import numpy as np
import scipy  # loads scipy.special on first use

from lsqformula.errors import UnavailableError
from lsqformula.formula.evaluate import Batch
from lsqformula.formula.expression import Node
from lsqformula.linalg.precise import Array

# A size needs few rows, and a tail's quantile needs many.
_ROWS_FOR_A_SIZE, _ROWS_FOR_QUANTILES, _MOST_BINS = 50, 400, 20
FEWEST_ROWS = 40
# The tail probabilities that are kept. Others are interpolated.
_TAILS = np.array([0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.15, 0.25, 0.4, 0.5])
# No size is below this share of the largest, so that a bin of exact fits cannot divide by zero.
_LEAST_SIZE = 1e-6


class Calibration(NamedTuple):
    """How a model's errors vary with its prediction. It holds bins, and no row."""

    size_knots: Array  # the median prediction in each narrow bin
    sizes: Array
    knots: Array  # and in each wide bin
    tails: Array  # the tail probabilities for which every wide bin has enough rows
    lower: Array  # (tails, knots), as is `upper`: quantiles of the errors over their size
    upper: Array
    never_negative: bool
    later: "Calibration | None" = None  # for the rows whose `dates` are after `last_day`
    dates: Node | None = None
    last_day: float | None = None  # in days since 1970, or else a year
    # Many responses may tie at one value, which a bound must not miss by a hair.
    whole: bool = False  # whether all are whole numbers
    zeros: Array | None = None  # the share that are 0, in each wide bin

    @classmethod
    def of(
        cls, predictions: Array, responses: Array, weights: Array, drifting: bool = False
    ) -> "Calibration":
        """Learn from out-of-fold predictions. An error of weight w counts as √w times itself.

        Each argument has a value for each tested row. If the errors are `drifting`, as those of
        later dates are, the next ones may lean the other way, so each counts with both signs.
        """
        order = predictions.argsort(kind="stable")
        predictions = predictions[order]
        responses = responses[order]
        errors = (responses - predictions) * np.sqrt(weights[order])
        size_knots, narrow = _bins(predictions, _ROWS_FOR_A_SIZE)
        # The mean of the roots is swayed by one large error far less than that of the squares.
        sizes = np.array([np.sqrt(np.abs(errors[rows])).mean() ** 2 for rows in narrow])
        sizes = np.maximum(sizes, _LEAST_SIZE * sizes.max() or np.finfo(float).tiny)
        errors /= _size_at(predictions, size_knots, sizes)

        knots, wide = _bins(predictions, _ROWS_FOR_QUANTILES)
        tails = _TAILS[_TAILS * (min(len(errors[rows]) for rows in wide) + 1) >= 1]
        # A new error falls below the kth of m others with the chance k/(m + 1).
        by_bin = [
            np.append(errors[rows], -errors[rows]) if drifting else errors[rows] for rows in wide
        ]
        lower, upper = (
            np.column_stack([np.quantile(binned, levels, method="weibull") for binned in by_bin])
            for levels in (tails, 1 - tails)
        )
        never_negative, whole = bool(responses.min() >= 0), not (responses % 1).any()
        zeros = np.array([np.mean(responses[rows] == 0) for rows in wide])
        return cls(
            size_knots, sizes, knots, tails, lower, upper, never_negative, whole=whole, zeros=zeros
        )

    @classmethod
    def of_few(cls, predictions: Array, responses: Array, weights: Array) -> "Calibration":
        """Take the errors as Student's t times their RMS, if they are too few to show a shape."""
        size = np.sqrt(np.mean(weights * (responses - predictions) ** 2, keepdims=True))
        knots = np.median(predictions, keepdims=True)
        lower = scipy.special.stdtrit(len(predictions), _TAILS)[:, None]
        return cls(knots, size, knots, _TAILS, lower, -lower, bool(responses.min() >= 0))

    def check(self, alpha: float) -> None:
        """Refuse a level that lies beyond the errors seen."""
        if alpha / 2 < self.tails[0]:
            raise UnavailableError(
                f"The test rows are too few to calibrate an interval with alpha={alpha:g}. Use "
                f"alpha={2 * self.tails[0]:g} or more."
            )
        if self.later is not None:
            self.later.check(alpha)

    def bounds_of_rows(
        self, batch: Batch, predictions: Array, weights: Array, alpha: float
    ) -> Array:
        """Return `bounds` for some rows of the data, as (2, rows), each as its date requires."""
        bounds = np.array(self.bounds(predictions, weights, alpha))
        if self.later is None or self.dates is None:
            return bounds
        is_later = batch.evaluate(self.dates) > self.last_day
        return np.where(is_later, self.later.bounds(predictions, weights, alpha), bounds)

    def bounds(self, predictions: Array, weights: Array, alpha: float) -> list[Array]:
        """Return the lower and upper ends of the 1 − alpha interval about each prediction."""
        scores = scipy.special.ndtri(self.tails)
        score = scipy.special.ndtri(alpha / 2)
        sizes = _size_at(predictions, self.size_knots, self.sizes) / np.sqrt(weights)
        bounds = []
        for quantiles in (self.lower, self.upper):
            at_knots = [np.interp(score, scores, column) for column in quantiles.T]
            bound = predictions + sizes * np.interp(predictions, self.knots, at_knots)
            bounds.append(np.maximum(bound, 0.0) if self.never_negative else bound)
        lower, upper = bounds
        if self.whole:
            lower, upper = np.minimum(lower, lower.round()), np.maximum(upper, upper.round())
        if self.never_negative and self.zeros is not None:
            lower = lower * (np.interp(predictions, self.knots, self.zeros) <= alpha / 2)
        return [lower, upper]


def _bins(predictions: Array, least_rows: int) -> tuple[Array, list[slice]]:
    """Cut sorted predictions into bins of about equal counts. Return their medians and slices.

    Equal predictions stay together, so a cut that would leave a bin too small is left out.
    """
    size = len(predictions)
    count = min(max(size // least_rows, 1), _MOST_BINS)
    cuts = [0]
    for cut in predictions.searchsorted(predictions[np.arange(1, count) * size // count]).tolist():
        if min(cut - cuts[-1], size - cut) > least_rows // 2:
            cuts.append(cut)
    bins = list(map(slice, cuts, [*cuts[1:], size]))
    return np.array([np.median(predictions[rows]) for rows in bins]), bins


def _size_at(predictions: Array, knots: Array, sizes: Array) -> Array:
    """Return the typical size of an error at each prediction, from the `sizes` at some `knots`.

    Past an outer knot, a size that grew from the middle knot to that one goes on at the same
    slope, so that an unusually large prediction gets a wider interval. Otherwise it stays level.
    """
    interpolated = np.interp(predictions, knots, sizes)
    middle = (len(knots) - 1) / 2
    for end, inner in ((0, int(np.ceil(middle))), (-1, int(middle))):
        if sizes[end] > sizes[inner]:
            beyond = (predictions - knots[end]) / (knots[end] - knots[inner])
            interpolated += (sizes[end] - sizes[inner]) * np.maximum(beyond, 0.0)
    return interpolated
