"""Filters that turn a series into the errors of its one-step predictions, and continue it.

Let w be the differenced series, and z = φ(B)·Φ(Bˢ)·w. After its first few steps z is a moving
average, so its covariance is a band matrix (Ansley, 1979). The Cholesky factorisation K·F·Kᵀ of
that matrix, with K unit lower triangular, gives the exact errors K⁻¹z and their variances F, as the
Kalman filter would. Far from the start and from any hole, each column of K is the moving average's
polynomial and each variance is 1. Conditional least squares takes that to be so throughout.

Variances are multiples of the innovations' own. Time runs along the last axis of any array.
"""

from abc import ABC, abstractmethod
from dataclasses import replace

import numpy as np
import scipy  # loads scipy.linalg on first use

from lsqformula.linalg.arima import Orders, Polynomial, Process, by_season
from lsqformula.linalg.precise import Array

NO_HOLES = np.zeros(0, int)
# A hole among the values that differencing takes as given gets this variance, as in R's `arima`.
# The later value that reveals it then has a variance above the second number.
_DIFFUSE, _UNPREDICTABLE = 1e6, 1e4


class Filter(ABC):
    """The one-step errors of any series that has `length` steps and these `holes`.

    A series may hold any finite value at a hole. Its error there is that value less the prediction,
    and no later prediction depends on it. `variances` has an entry for each of the first errors;
    all later ones have the variance 1.
    """

    variances: Array

    def __init__(self, process: Process, length: int, holes: Array = NO_HOLES) -> None:
        self.process = process
        self.length = length
        self.holes = holes

    @abstractmethod
    def errors(self, differences: Array) -> Array:
        """Return the error at each step after the given ones, from the differenced series."""

    def standardised(self, errors: Array) -> Array:
        """Divide a new array of errors by their standard deviations, in place."""
        if len(self.variances):
            errors[..., : len(self.variances)] /= np.sqrt(self.variances)
        return errors

    @abstractmethod
    def _expected_z(self, differences: Array, counts: Array, steps: int) -> Array:
        """Return the expected z at the next steps, after each count of differences."""

    def forecast(self, series: Array, counts: Array, steps: int) -> Array:
        """Continue the first `counts` values of one series. The result has a row for each count."""
        process = self.process
        differences = process.orders.difference(series)
        known = counts - process.orders.differenced
        ahead = self._expected_z(differences, known, steps)
        ahead -= process.autoregression.carried(differences, known, steps)
        ahead = process.autoregression.solve(ahead)
        return process.differences.solve(ahead - process.differences.carried(series, counts, steps))

    def derivative(self, differences: Array, k: int, increment: float = 1e-5) -> Array:
        """Return the derivative of the one-step predictions by coefficient k, as a difference."""
        process = self.process
        change = increment * np.eye(len(process.coefficients))[k]
        moved = (replace(process, coefficients=process.coefficients + c) for c in (-change, change))
        try:
            below, above = (type(self)(p, self.length, self.holes) for p in moved)
        except np.linalg.LinAlgError:  # the step passed the edge of stationarity
            if increment < 1e-12:
                raise
            return self.derivative(differences, k, increment / 100)
        return (below.errors(differences) - above.errors(differences)) / (2 * increment)


def filter_of(process: Process, length: int, holes: Array = NO_HOLES) -> Filter:
    """Return the filter of a process. Raise `LinAlgError` if an exact one is not stationary."""
    return (ExactFilter if process.exact else BackcastFilter)(process, length, holes)


def is_predictable(orders: Orders, length: int, holes: Array) -> Array:
    """Return, for each difference of a series, whether earlier values can predict it at all.

    If the first March of a seasonally differenced series is a hole, the second has no prediction.
    """
    if not (holes < orders.differenced).any():
        return np.ones(length - orders.differenced, bool)
    white_noise = Process(orders._replace(p=0, q=0, P=0, Q=0), np.zeros(0), exact=True)
    variances = ExactFilter(white_noise, length, holes).variances
    later = np.ones(length - orders.differenced - len(variances), bool)
    return np.append(variances < _UNPREDICTABLE, later)


def never_seen(orders: Orders, count: int, holes: Array, steps: int) -> Array:
    """Return which of the steps after the first `count` values have no forecast at all.

    Those rest on an early hole that no later value has revealed: a month that was never seen, say.
    """
    holes = holes[holes < count]
    revealing = np.flatnonzero(~is_predictable(orders, count, holes)) + orders.differenced
    if len(np.setdiff1d(revealing, holes)) >= np.count_nonzero(holes < orders.differenced):
        return np.zeros(steps, bool)
    ahead = np.append(holes, count + np.arange(steps))
    return ~is_predictable(orders, count + steps, ahead)[-steps:]


class ExactFilter(Filter):
    """The filter of the exact likelihood. It factors only until K has reached its steady state.

    Row j of `gains` is column j of K, from the diagonal down, and a last row is the steady column.
    At a hole the filter learns nothing, so that column is the polynomial which multiplies the
    series, and cancels the value that stands in the hole.
    """

    def __init__(self, process: Process, length: int, holes: Array = NO_HOLES) -> None:
        super().__init__(process, length, holes)
        orders = process.orders
        width = orders.bandwidth
        # K settles twice as fast as the moving average forgets.
        settled = holes.max(initial=0) + 2 * width + 1 + process.moving_average.memory / 2
        size = int(min(length - orders.differenced, settled))
        band = self._covariance(size + width + 1)
        self.variances = self._factor(band, size)
        self.gains = band[: size + 1]
        self.gains[size] = process.moving_average.times(np.eye(1, width + 1)[0])

    def _covariance(self, size: int) -> Array:
        """Return the covariance of z as a band, in which entry (j, k) is Cov(zⱼ, zⱼ₊ₖ)."""
        process = self.process
        autoregression = process.autoregression
        width = process.orders.bandwidth
        average = process.moving_average.coefficients
        band = np.zeros((size, width + 1))
        band[:, : len(average)] = np.correlate(average, average, "full")[len(average) - 1 :]
        if autoregression.degree:  # the first z lack some of their lags
            lags = np.abs(np.subtract.outer(np.arange(width), np.arange(width)))
            of_differences = process.autocovariances(width)[lags]
            corner = autoregression.times(autoregression.times(of_differences).T)
            np.copyto(_block(band, 0), corner, where=_in_band(width))
        early = self.holes[self.holes < process.orders.differenced]
        if len(early):
            units = np.eye(process.orders.differenced + width)[early]
            effects = autoregression.times(process.orders.difference(units))
            _block(band, 0)[:] += np.triu(_DIFFUSE * effects.T @ effects)
        return band

    def _factor(self, band: Array, size: int) -> Array:
        """Overwrite the first rows of a band with K, and return the variances.

        LAPACK factors each stretch between holes. At a hole, let the part that is still to be
        factored have the first column (f, c), and let the polynomial that multiplies the series be
        (1, a). The unknown value is eliminated by adding f·aaᵀ - caᵀ - acᵀ to the rest.
        """
        process = self.process
        width = band.shape[1] - 1
        holes = self.holes[self.holes >= process.orders.differenced] - process.orders.differenced
        polynomial = process.autoregression.times(
            process.differences.times(np.eye(1, width + 1)[0])
        )
        in_band = _in_band(width)
        start = 0
        for stop in (*holes.tolist(), size):
            if start < stop:
                stretch = band[start : stop + width]
                factor, failed = scipy.linalg.lapack.dpbtrf(stretch.T, lower=1, overwrite_ab=1)
                if failed:
                    raise np.linalg.LinAlgError("The process is not stationary.")
                stretch[:] = factor.T
            if stop == size:
                break
            if start < stop:  # the steps from the hole on were factored too, which is undone
                rest = _block(band, stop) * in_band
                np.copyto(_block(band, stop), rest.T @ rest, where=in_band)
            half = np.outer(band[stop, 1:] - band[stop, 0] / 2 * polynomial[1:], polynomial[1:])
            _block(band, stop + 1)[:] -= (half + half.T) * in_band
            start = stop + 1
        variances = band[:size, 0] ** 2
        variances[holes] = band[holes, 0]
        band[:size] /= band[:size, :1]
        band[holes] = polynomial
        return variances

    def errors(self, differences: Array) -> Array:
        """Return K⁻¹z: by a banded solve until K is steady, and then by the moving average."""
        z = self.process.autoregression.times(differences)
        size = len(self.variances)
        if not size:
            return z
        columns = z[..., :size].reshape(-1, size).T
        first, _ = scipy.linalg.lapack.dtbtrs(self.gains[:size].T, columns, uplo="L", diag="U")
        first = first.T.reshape(*z.shape[:-1], size)
        if size == z.shape[-1]:
            return first
        # The steady recursion gives back these errors if it is fed their moving average.
        average = self.process.moving_average
        return average.solve(np.concatenate([average.times(first), z[..., size:]], axis=-1))

    def _expected_z(self, differences: Array, counts: Array, steps: int) -> Array:
        """Return the known errors' part in each later z, through K. The axes are (count, step)."""
        errors = self.errors(differences)
        width = self.process.orders.bandwidth
        ahead = np.zeros((len(counts), steps))
        for lag in range(1, min(width, counts.max()) + 1):
            reached = counts >= lag
            at = counts[reached] - lag
            gains = self.gains[np.minimum(at, len(self.variances)), lag : lag + steps]
            ahead[reached, : gains.shape[1]] += gains * errors[at, None]
        return ahead

    def forecast_variances(self, steps: int) -> Array:
        """Return the variances of a forecast from the series' end, taking its steps as holes."""
        if len(self.variances) < self.length - self.process.given:  # the filter has settled
            return (self.process.impulse_response(steps) ** 2).cumsum()
        holes = np.append(self.holes, self.length + np.arange(steps))
        return ExactFilter(self.process, self.length + steps, holes).variances[-steps:]


def _block(band: Array, start: int) -> Array:
    """View the square block that begins at a step. Only its upper triangle belongs to it."""
    width = band.shape[1] - 1
    return band[start:].reshape(-1)[: width * width].reshape(width, width)


def _in_band(width: int) -> Array:
    """Return a mask of the upper triangle of a `_block`."""
    return np.less_equal.outer(np.arange(width), np.arange(width))


class ConditionalFilter(Filter):
    """The filter of conditional least squares, whose cost does not depend on the period.

    It takes the innovations before the start as zero. It cannot pass over a hole, so only the last
    step may be one.
    """

    variances = np.zeros(0)

    def _z(self, differences: Array) -> Array:
        autoregression = self.process.autoregression
        return autoregression.times(differences)[..., autoregression.degree :]

    def errors(self, differences: Array) -> Array:
        return self.process.moving_average.solve(self._z(differences))

    def _expected_z(self, differences: Array, counts: Array, steps: int) -> Array:
        known = counts - self.process.autoregression.degree
        return self.process.moving_average.carried(self.errors(differences), known, steps)


class BackcastFilter(ConditionalFilter):
    """A conditional filter whose forecasts estimate the innovations before the start, as R's do.

    Write z = θ(B)·v. Then v is a moving average of whole seasons, so each position in the season is
    a short series of its own, and one exact filter serves them all. z determines v but for its q
    values before the start, which are found by generalised least squares at each origin.
    """

    def _expected_z(self, differences: Array, counts: Array, steps: int) -> Array:
        """Return the expected z after each count of differences, with the axes (count, step)."""
        orders = self.process.orders
        q, period = orders.q, orders.period
        _, ma, _, sma = orders.split(self.process.coefficients)
        average = Polynomial((ma, 1))
        z = self._z(differences)
        counts = counts - self.process.autoregression.degree + q
        # The first q rows are what each value before the start adds to v, and the last is the rest.
        v = average.solve(np.vstack([np.eye(q, q + len(z)), np.append(np.zeros(q), z)]))
        seasons = by_season(v, period).swapaxes(1, 2)
        seasonal = ExactFilter(Process(Orders(0, 0, orders.Q), sma, exact=True), seasons.shape[2])
        errors = seasonal.errors(seasons).swapaxes(1, 2).reshape(q + 1, -1)

        ahead = np.zeros((q + 1, len(counts), steps))
        for k in range(1, orders.Q + 1):
            at = counts[:, None] + np.arange(min(k * period, steps)) - k * period
            gains = seasonal.gains[np.clip(at // period, 0, len(seasonal.variances)), k]
            known = np.append(errors, np.zeros((q + 1, 1)), axis=1)[:, np.maximum(at, -1)]
            ahead[..., : k * period] += gains * known
        ahead = average.times(ahead) + average.carried(v, counts, steps)
        if not q:
            return ahead[0]
        variances = np.repeat(seasonal.variances, period)
        errors[:, : len(variances)] /= np.sqrt(variances)
        grams = np.array([(row * errors).cumsum(axis=1)[:, counts - 1] for row in errors[:q]]).T
        before = np.linalg.solve(grams[:, :q], grams[:, q:].swapaxes(1, 2))[..., 0]
        return ahead[q] - np.einsum("oi,ioh->oh", before, ahead[:q])
