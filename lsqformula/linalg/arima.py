"""The ARIMA process: its orders, its polynomials in the lag B, and its autocovariances.

The errors u obey  φ(B)·Φ(Bˢ)·(1 - B)ᵈ·(1 - Bˢ)ᴰ·u = θ(B)·Θ(Bˢ)·e,  with φ(B) = 1 - ar1·B - ... and
θ(B) = 1 + ma1·B + ..., as in R. This is Box and Jenkins's multiplicative seasonal model. Time runs
along the last axis of any array. `arima_filters` finds the innovations e of a series.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import scipy  # loads scipy.signal and scipy.linalg on first use

from lsqformula.linalg.precise import Array
from lsqformula.parallel import cached_property

PARTS = ("ar", "ma", "sar", "sma")
# An effect that has shrunk to this share is gone.
_FORGOTTEN = 1e-13


class Orders(NamedTuple):
    """The orders of the autoregression, differences and moving average; in capitals, seasonal."""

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
    def differenced(self) -> int:
        """How many values at the start of a series have no difference."""
        return self.d + self.D * self.period

    def given(self, exact: bool) -> int:
        """Return how many values at the start of a series the likelihood takes as given."""
        return self.differenced + (0 if exact else self.p + self.P * self.period)

    @property
    def bandwidth(self) -> int:
        """The longest lag on either side of the process's equation."""
        return max(self.given(exact=False), self.q + self.Q * self.period)

    @property
    def depth(self) -> int:
        """The longest lags of the two sides, added."""
        return self.given(exact=False) + self.q + self.Q * self.period

    @property
    def difference_lags(self) -> list[int]:
        """The lag k of each factor 1 - Bᵏ."""
        return [1] * self.d + [self.period] * self.D

    def split(self, coefficients: Array) -> list[Array]:
        """Split a vector with an entry for each coefficient into the four `PARTS`."""
        p, q, P, _ = self.counts
        ends = 0, p, p + q, p + q + P, None
        return [coefficients[start:stop] for start, stop in pairwise(ends)]

    def difference(self, values: Array) -> Array:
        """Apply (1 - B)ᵈ·(1 - Bˢ)ᴰ, which shortens the series."""
        for lag in self.difference_lags:
            values = values[..., lag:] - values[..., :-lag]
        return values


class Polynomial:
    """A product of factors 1 + c₁Bˢ + c₂B²ˢ + ..., each given as its c and its period s.

    It is applied factor by factor, so the cost does not depend on the periods. Values before the
    start of a series count as zero.
    """

    def __init__(self, *factors: tuple[Array, int]) -> None:
        self.factors = [(c, period) for c, period in factors if len(c)]
        self.degree = sum(len(c) * period for c, period in self.factors)

    @cached_property
    def coefficients(self) -> Array:
        """The expanded polynomial, from the coefficient of B⁰ up."""
        return self.times(np.eye(1, self.degree + 1)[0])

    def times(self, values: Array) -> Array:
        """Return polynomial(B)·values."""
        for coefficients, period in self.factors:
            if period == 1 and 0 < values.size == values.shape[-1]:  # one pass for a lone series
                whole = np.convolve(values.ravel(), [1.0, *coefficients])
                values = whole[: values.size].reshape(values.shape)
                continue
            product = values.copy()
            for k, coefficient in enumerate(coefficients, start=1):
                product[..., k * period :] += coefficient * values[..., : -k * period]
            values = product
        return values

    def solve(self, values: Array) -> Array:
        """Return the series x for which polynomial(B)·x = values."""
        *shape, length = values.shape
        for coefficients, period in self.factors if values.size else ():
            # A seasonal factor acts on each position in the season apart.
            seasons = by_season(values, period)
            seasons = scipy.signal.lfilter([1.0], [1.0, *coefficients], seasons, axis=-2)
            values = seasons.reshape(*shape, -1)[..., :length]
        return values

    def carried(self, values: Array, counts: Array, steps: int) -> Array:
        """Return what the first `counts` values add to polynomial(B)·values at the next steps.

        The last two axes of the result are (count, step).
        """
        total = np.zeros((*values.shape[:-1], len(counts), steps))
        padded = np.concatenate([np.zeros((*values.shape[:-1], self.degree)), values], axis=-1)
        for lag in np.flatnonzero(self.coefficients)[1:]:
            at = counts[:, None] + self.degree - lag + np.arange(min(lag, steps))
            total[..., :lag] += self.coefficients[lag] * padded[..., at]
        return total

    @cached_property
    def memory(self) -> float:
        """The steps after which `solve` has forgotten its start, by each factor's slowest root."""
        steps = 0.0
        for coefficients, period in self.factors:
            roots = coefficients if len(coefficients) == 1 else np.roots([1.0, *coefficients])
            decay = np.abs(roots).max()
            if decay:
                steps += period * np.log(_FORGOTTEN) / np.log(decay) if decay < 1 else np.inf
        return float(np.ceil(steps))


def by_season(values: Array, period: int) -> Array:
    """Fold the last axis into (season, step within it), completing the last season with zeros."""
    *shape, length = values.shape
    if length % period:
        values = np.concatenate([values, np.zeros((*shape, -length % period))], axis=-1)
    return values.reshape(*shape, values.shape[-1] // period, period)


@dataclass(frozen=True, eq=False)
class Process:
    """Orders with their coefficients, and how a series is taken to start.

    If `exact`, the differenced series starts from its stationary distribution. Otherwise its first
    values are given and the innovations before them are zero, as in conditional least squares.
    """

    orders: Orders
    coefficients: Array
    exact: bool = False

    @property
    def given(self) -> int:
        """How many values at the start of a series have no innovation."""
        return self.orders.given(self.exact)

    @cached_property
    def moving_average(self) -> Polynomial:
        """θ(B)·Θ(Bˢ)."""
        _, ma, _, sma = self.orders.split(self.coefficients)
        return Polynomial((ma, 1), (sma, self.orders.period))

    @cached_property
    def autoregression(self) -> Polynomial:
        """φ(B)·Φ(Bˢ)."""
        ar, _, sar, _ = self.orders.split(self.coefficients)
        return Polynomial((-ar, 1), (-sar, self.orders.period))

    @cached_property
    def differences(self) -> Polynomial:
        """(1 - B)ᵈ·(1 - Bˢ)ᴰ."""
        return Polynomial(*((np.array([-1.0]), lag) for lag in self.orders.difference_lags))

    def impulse_response(self, steps: int) -> Array:
        """Return the ψ weights: what an innovation of 1 adds at its own step and the later ones."""
        impulse = self.moving_average.times(np.eye(1, steps)[0])
        return self.differences.solve(self.autoregression.solve(impulse))

    def autocovariances(self, count: int) -> Array:
        """Return γ(0), ..., γ(count - 1) of the differenced series w, for unit innovations.

        With the two sides expanded as a(B)·w = m(B)·e, they obey Σⱼ aⱼ·γ(k - j) = Σⱼ mₖ₊ⱼ·ψⱼ. Those
        equations for k ≤ p give the first p + 1, and the rest follow by recursion.
        """
        a, m = self.autoregression.coefficients, self.moving_average.coefficients
        right = np.zeros(max(count, len(a), len(m)))
        right[: len(m)] = np.correlate(m, self.autoregression.solve(m), "full")[len(m) - 1 :]
        lags = np.arange(len(a))
        equations = np.zeros((len(a), len(a)))
        for j in np.flatnonzero(a):
            equations[lags, np.abs(lags - j)] += a[j]
        first = np.linalg.solve(equations, right[: len(a)])
        right[: len(a)] = self.autoregression.times(first)
        return self.autoregression.solve(right)[:count]


def from_reflections(reflections: Array) -> tuple[Array, Array]:
    """Return the c of a polynomial 1 + c₁B + ... and their Jacobian, by the Levinson recursion.

    Its roots lie outside the unit circle exactly when every reflection coefficient lies between -1
    and 1. So simple bounds on those keep a process stationary and invertible.
    """
    count = len(reflections)
    coefficients = np.zeros(count)
    jacobian = np.zeros((count, count))
    for k, reflection in enumerate(reflections):
        jacobian[:k] += reflection * jacobian[:k][::-1]
        jacobian[:k, k] = coefficients[:k][::-1]
        jacobian[k, k] = 1.0
        coefficients[:k] += reflection * coefficients[:k][::-1]
        coefficients[k] = reflection
    return coefficients, jacobian


def to_reflections(coefficients: Array) -> Array | None:
    """Undo `from_reflections`, or return None if a root lies on or inside the unit circle."""
    reflections = np.array(coefficients, float)
    for k in reversed(range(len(reflections))):
        if not abs(reflections[k]) < 1:
            return None
        reflections[:k] = (reflections[:k] - reflections[k] * reflections[:k][::-1]) / (
            1 - reflections[k] ** 2
        )
    return reflections
