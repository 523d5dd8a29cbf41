"""The ARIMA process: its polynomials in the lag B, its innovations, and its path ahead.

The errors u obey  φ(B)·Φ(Bˢ)·(1 - B)ᵈ·(1 - Bˢ)ᴰ·u = θ(B)·Θ(Bˢ)·e,  with φ(B) = 1 - ar1·B - ... and
θ(B) = 1 + ma1·B + ..., as in R. Conditional least squares takes the first values of a series as
given, and the innovations e before them as zero.
"""

from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np

from lsqformula.linalg.precise import Array
from lsqformula.parallel import cached_property

PARTS = ("ar", "ma", "sar", "sma")
# An effect that has shrunk to this share is gone.
_FORGOTTEN = 1e-13
# A longer polynomial is seasonal, and mostly zeros.
_SHORT = 10


class Orders(NamedTuple):
    p: int
    d: int
    q: int
    P: int = 0
    D: int = 0
    Q: int = 0
    period: int = 1

    @property
    def counts(self) -> tuple[int, int, int, int]:
        """The number of coefficients in each of `PARTS`."""
        return self.p, self.q, self.P, self.Q

    @property
    def names(self) -> list[str]:
        return [f"{part}{i + 1}" for part, count in zip(PARTS, self.counts) for i in range(count)]

    @property
    def given(self) -> int:
        """How many values at the start of a series have no innovation."""
        return self.p + self.d + (self.P + self.D) * self.period

    @property
    def depth(self) -> int:
        """A bound on the longest lag of any polynomial."""
        return self.given + self.q + self.Q * self.period

    def split(self, coefficients: Array) -> list[Array]:
        return np.split(coefficients, np.cumsum(self.counts)[:-1])

    def difference(self, values: Array) -> Array:
        """Differences along the last axis, which they shorten."""
        for lag in [1] * self.d + [self.period] * self.D:
            values = values[..., lag:] - values[..., :-lag]
        return values


def _polynomial(coefficients: Array, period: int) -> Array:
    """1 + c₁Bˢ + c₂B²ˢ + ..."""
    polynomial = np.zeros(len(coefficients) * period + 1)
    polynomial[::period] = np.append(1.0, coefficients)
    return polynomial


def _filter(top: Array, bottom: Array, values: Array) -> Array:
    """top(B) / bottom(B) along the last axis, starting from rest."""
    from scipy.signal import lfilter  # slow to import

    trivial = len(top) == len(bottom) == 1 or not values.size
    filtered: Array = values if trivial else lfilter(top, bottom, values)
    return filtered


def _apply(polynomial: Array, values: Array) -> Array:
    """polynomial(B) along the last axis, without the first values, which lack their lags."""
    order, size = len(polynomial) - 1, values.shape[-1]
    if not order:
        return values
    if values.ndim == 1 and order < min(size, _SHORT):
        return np.convolve(values, polynomial, "valid")
    lags = np.flatnonzero(polynomial)
    terms = (polynomial[k] * values[..., order - k : max(size - k, 0)] for k in lags)
    return reduce(np.add, terms)


@dataclass(frozen=True, eq=False)
class Process:
    """Orders with their coefficients. Time runs along the last axis of any array."""

    orders: Orders
    coefficients: Array

    @cached_property
    def factors(self) -> list[Array]:
        """φ, θ, Φ and Θ."""
        (ar, ma, sar, sma), period = self.orders.split(self.coefficients), self.orders.period
        return list(map(_polynomial, (-ar, ma, -sar, sma), (1, 1, period, period)))

    @cached_property
    def moving_average(self) -> Array:
        return reduce(np.convolve, self.factors[1::2])

    @property
    def autoregression(self) -> Array:
        """With the differences."""
        orders, minus = self.orders, np.array([-1.0])
        lags = [1] * orders.d + [orders.period] * orders.D
        return reduce(np.convolve, [*self.factors[::2], *(_polynomial(minus, k) for k in lags)])

    def innovations(self, differences: Array) -> Array:
        """Of differenced series, at each step after the given ones."""
        stationary = _apply(reduce(np.convolve, self.factors[::2]), differences)
        return _filter(np.ones(1), self.moving_average, stationary)

    def slopes(self, differences: Array, innovations: Array) -> list[Array]:
        """The derivative of one series' predictions by each coefficient."""
        (ar, ma, sar, sma), season, found = self.factors, self.orders.period, []
        for part, count, period in zip(PARTS, self.orders.counts, (1, 1, season, season)):
            lags = range(period, (count + 1) * period, period)
            if count and part in ("ma", "sma"):
                filtered = _filter(np.ones(1), ma if part == "ma" else sma, innovations)
                padded = np.append(np.zeros(lags[-1]), filtered)
                found += [padded[lags[-1] - lag : -lag] for lag in lags]
            elif count:
                rest = _apply(sar if part == "ar" else ar, differences)
                lagged = (rest[lags[-1] - lag : -lag] for lag in lags)
                found += [_filter(np.ones(1), self.moving_average, values) for values in lagged]
        return found

    @property
    def memory(self) -> int:
        """The steps after which the filter has forgotten how it started."""
        (_, ma, _, sma), steps = self.orders.split(self.coefficients), 0.0
        for average, period in (ma, 1), (sma, self.orders.period):
            if average.any():
                decay = np.abs(np.roots(np.append(1.0, average))).max()
                steps += period * np.log(_FORGOTTEN) / np.log(decay)
        return int(np.ceil(steps))

    def impulse(self, steps: int) -> Array:
        """ψ: what an innovation of 1 adds to the series, in its own step and the later ones."""
        return _filter(self.moving_average, self.autoregression, np.eye(1, steps)[0])

    def latest(self, innovations: Array, counts: Array, backcast: bool) -> Array:
        """The innovations that still act after each of some counts of one series' innovations.

        `backcast` estimates those before the start from the series so far, in place of taking them
        as zero. In a short series with a long memory that improves all the later ones.
        """
        average = self.moving_average
        order = len(average) - 1
        places = counts[:, None] + np.arange(order)
        found = np.append(np.zeros(order), innovations)[places]
        early = np.flatnonzero(counts <= self.memory + order)
        if not (backcast and order and len(early)):
            return found
        # What each innovation before the start adds to itself and to the later ones.
        effects = np.eye(order, order + max(counts[early].max(), 1))
        effects[:, order:] = -_filter(np.ones(1), average, _apply(average, effects))
        cross, pull, done = np.eye(order), np.zeros(order), 0
        for i in early[np.argsort(counts[early])]:
            new = effects[:, order + done : order + counts[i]]
            cross, pull = cross + new @ new.T, pull + new @ innovations[done : counts[i]]
            found[i] -= np.linalg.solve(cross, pull) @ effects[:, places[i]]
            done = counts[i]
        return found

    def ahead(self, errors: Array, innovations: Array, steps: int) -> Array:
        """The expected paths after the last `given` errors and the `latest` innovations."""
        future = (0, 0), (0, steps)
        pushes = _apply(self.moving_average, np.pad(innovations, future))
        pushes = pushes - _apply(self.autoregression, np.pad(errors, future))
        return _filter(np.ones(1), self.autoregression, pushes)


def from_reflections(reflections: Array) -> tuple[Array, Array]:
    """A moving average's coefficients, and their derivatives, by the Levinson recursion.

    It is invertible exactly when every reflection coefficient lies between -1 and 1.
    """
    count = len(reflections)
    coefficients, slopes = np.zeros(count), np.zeros((count, count))
    for k, reflection in enumerate(reflections):
        slopes[:k] += reflection * slopes[:k][::-1]
        slopes[:k, k], slopes[k, k] = coefficients[:k][::-1], 1.0
        coefficients[:k] += reflection * coefficients[:k][::-1]
        coefficients[k] = reflection
    return coefficients, slopes
