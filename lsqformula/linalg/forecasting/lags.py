"""The members that all series share: a ridge regression on lags for each step ahead.

Each row of a regression is a series at some origin. Its lags and its targets are measured from the
mean of its last cycle, in units of its recent changes, so that series of any size can be pooled
(Montero-Manso and Hyndman, 2021). Each step has its own coefficients, so no forecast is fed back,
and none can compound.

The first member reads the seasonally adjusted series. Its coefficients vary with how rough and how
volatile a series is. The second reads the series with its short seasons left in, and has the
earlier values at the target's own point of each cycle among its columns.

A *member* is one of the simple models whose forecasts are averaged. A *Gram* is the matrix XᵀWX of
a regression's columns.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lsqformula.linalg.forecasting.adjustment import Adjusted
from lsqformula.linalg.forecasting.series import (
    discounted_means,
    interpolated,
    lagged,
    ratio,
    row_means,
    trailing_means,
)
from lsqformula.linalg.precise import Array

NAMES = "regression on adjusted lags", "regression on seasonal lags"

_MOST_ROWS, _MOST_TARGETS = 20_000, 600_000  # past which origins are sampled
_FEWEST_ROWS = 200
_MOST_STEPS = 1_000
_FEWEST_SERIES = 20  # for coefficients that vary with a series' traits
_RIDGE = 20.0
_LEAST_ERROR = 0.3  # is added to a row's relative error before that is inverted for its weight
_MEMORY = 3  # the half-life of a series' unit and traits, in cycles
_PROFILES = 1.5, 5.0  # the half-lives of its seasonal profiles, in cycles
_MOST_LAGS = 13  # single ones; earlier values enter as means
_LONGEST_KEPT = 2_100  # the longest season that the second member keeps: a week of five minutes
_EXTREME = 30.0  # in units of recent change; columns and targets are clipped here


class LagRegression(NamedTuple):
    """One member's coefficients, with a row for each step that it can forecast."""

    seasonal: bool  # whether it is the second member
    theta: Array
    rows: Array  # how many each step was fitted to
    trait_means: Array
    trait_scales: Array  # empty if the coefficients do not vary


class _Series:
    """Some series as one member reads them, with the running means that its columns are made of."""

    def __init__(self, adjusted: Adjusted, periods: Sequence[float], seasonal: bool) -> None:
        width = adjusted.values.shape[1]
        kept = np.array([seasonal and _can_keep(period) for period in periods], bool)
        self.periods = [int(period) for period, keep in zip(periods, kept) if keep]
        self.cycle = round(periods[0]) if periods else 1
        self.removed = adjusted.patterns[~kept, :, width:].sum(axis=0)  # through the horizon
        self.known = ~np.isnan(adjusted.values)
        self.z = interpolated(adjusted.values) + adjusted.patterns[kept, :, :width].sum(axis=0)
        observed = np.where(self.known, self.z, np.nan)
        changes = observed - lagged(observed, self.cycle)
        memory = _MEMORY * max(self.cycle, 3)
        sizes = [changes, changes - lagged(changes, 1), observed - lagged(observed, 1)]
        size, self.roughness, self.step_size = (discounted_means(np.abs(x), memory) for x in sizes)
        self.unit = size + 0.1 * row_means(np.abs(changes))[:, None]
        self.drift = discounted_means(changes, 2 * memory)
        self.level = discounted_means(observed, 2 * memory / 3)
        least = max(self.cycle + max([self.cycle, *self.periods]), 5)
        self.usable = (self.known.cumsum(axis=1) >= least) & (size > 1e-9)
        # A profile gives each step a mean of the values so far at its point of the cycle.
        self.profiles = [
            (period, profile)
            for period in self.periods
            for profile in (self.z, *(discounted_means(self.z, k, period) for k in _PROFILES))
        ]
        self.surprises = []  # how values differed from what the longest season led one to expect
        if len(self.periods) > 1:
            surprises = np.nan_to_num(self.z - lagged(self.profiles[-2][1], self.periods[-1]))
            self.surprises = [surprises, discounted_means(surprises, _MEMORY, self.cycle)]


class _Rows:
    """The rows of a regression: for each, a series and an origin. Arrays have a column for each."""

    def __init__(self, data: _Series, series: Array, origins: Array) -> None:
        self._data = data
        self._origins = origins
        self._first = series * data.z.shape[1]
        self.unit = self._at(data.unit)
        self.base = self._at(trailing_means(data.z, data.cycle))

    def _at(self, x: Array, ahead: Array | int = 0) -> Array:
        """Return the values some steps after each origin, or else the nearest that exist."""
        return x.take(self._first + (self._origins + ahead).clip(0, x.shape[1] - 1))

    def _scaled(self, values: Array, base: Array | float) -> Array:
        return ((values - base) / self.unit).clip(-_EXTREME, _EXTREME).astype(np.float32)

    def targets(self, steps: Array) -> Array:
        """Return the values at some steps ahead, with a row for each."""
        return self._scaled(self._at(self._data.z, steps[:, None]), self.base)

    def shared(self) -> Array:
        """Return the columns that every step uses, each as a row. The last is the constant."""
        data = self._data
        count = 3 if data.periods else min(max(data.cycle + 1, 6), _MOST_LAGS)
        columns = [self._at(data.z, -k) for k in range(count)] + [self._at(data.level)]
        if data.cycle >= _MOST_LAGS:
            columns += [self._at(trailing_means(data.z, data.cycle * k // 2)) for k in (1, 4, 14)]
        for period, profile in data.profiles:
            means = trailing_means(profile, data.cycle)
            columns += [self._at(profile, -period), self._at(means), self._at(means, -period)]
        drift = self._scaled(self._at(data.drift), 0)
        return np.vstack([self._scaled(np.array(columns), self.base), drift, np.ones_like(drift)])

    def own(self, steps: Array) -> Array:
        """Return the latest values at each target's point of a cycle. Axes: step, column, row."""
        data = self._data
        ahead = steps[:, None]
        columns = [self._scaled(self._at(x, -(-ahead % m)), self.base) for m, x in data.profiles]
        columns += [self._scaled(self._at(x, -(-ahead % data.cycle)), 0) for x in data.surprises]
        shape = len(columns), len(steps), len(self.unit)
        return np.array(columns, np.float32).reshape(shape).swapaxes(0, 1)

    def traits(self) -> Array:
        """Return the logarithms of the unit, and of the roughness and the step size beside it."""
        sizes = np.array([self._at(self._data.roughness), self._at(self._data.step_size)])
        return np.log([*(sizes / self.unit).clip(0.05), self.unit])


def _can_keep(period: float) -> bool:
    """Return whether a lag can follow a season, which needs a whole number of steps."""
    return period % 1 == 0 and period <= _LONGEST_KEPT


def _varying(shared: Array, traits: Array, means: Array, scales: Array) -> Array:
    """Return the shared columns, and their products with each standardised trait."""
    standard = ratio(traits - means[:, None], scales[:, None]).clip(-2, 2) / 2
    return np.vstack([shared, *(shared * trait for trait in standard.astype(np.float32))])


def fit(
    adjusted: Adjusted, periods: Sequence[float], horizon: int, seasonal: bool
) -> LagRegression | None:
    """Fit one member to some series, or return None if they have too few origins for it.

    The fit is repeated with rows weighted by the inverse of their mean absolute error, which is a
    step toward least absolute deviations.
    """
    if adjusted.values.size < _FEWEST_ROWS or (seasonal and not any(map(_can_keep, periods))):
        return None
    data = _Series(adjusted, periods, seasonal)
    origins, series = np.nonzero((data.usable & data.known)[:, :-1].T)  # the earliest first
    steps = np.arange(1, min(horizon, _MOST_STEPS) + 1)
    most = min(_MOST_ROWS, _MOST_TARGETS // len(steps))
    if len(series) > most:
        chosen = np.sort(np.random.default_rng(0).choice(len(series), most, replace=False))
        origins, series = origins[chosen], series[chosen]
    counts = origins.searchsorted(data.z.shape[1] - steps)  # the first so many have each target
    steps, counts = steps[counts >= _FEWEST_ROWS], counts[counts >= _FEWEST_ROWS]
    if not len(steps):
        return None
    rows = _Rows(data, series, origins)
    shared = rows.shared()
    # Rows whose lags are extreme count for less from the start, so that none has great leverage.
    weights = 1 / np.sqrt(1 + (shared[:-2] ** 2).mean(axis=0))
    means = scales = np.empty(0)
    if len(np.unique(series)) >= _FEWEST_SERIES:
        traits = rows.traits()
        means, scales = traits.mean(axis=1), traits.std(axis=1)
        shared = _varying(shared, traits, means, scales)
    has_target = np.arange(len(series)) < counts[:, None]
    rest = np.concatenate([rows.own(steps), rows.targets(steps)[:, None]], axis=1)
    rest *= has_target[:, None]
    theta = _solve(shared, rest, counts, weights)
    misses = np.abs(rest[:, -1] - _predict(theta, shared, rest[:, :-1])) * has_target
    misses = ratio(misses, (misses.sum(axis=1) / counts)[:, None])
    weights = 1 / (_LEAST_ERROR + misses.sum(axis=0) / has_target.sum(axis=0))
    theta = _solve(shared, rest, counts, weights.astype(np.float32))
    return LagRegression(seasonal, theta, counts, means, scales)


def _solve(shared: Array, rest: Array, counts: Array, weights: Array) -> Array:
    """Return each step's ridge coefficients, for the shared columns and then its own.

    `rest` has each step's own columns and its target, which are zero after its count of rows.
    Nearer steps have more rows, so the shared columns' Gram only grows from the last step on.
    """
    p = len(shared)
    steps, extra, _ = rest.shape
    weighted = shared * weights
    grams = np.empty((steps, p + extra, p + extra))
    stops = counts[::-1]
    pieces = [weighted[:, a:b] @ shared[:, a:b].T for a, b in zip([0, *stops], stops)]
    grams[:, :p, :p] = np.cumsum(pieces, axis=0, dtype=float)[::-1]
    grams[:, p:, :p] = (rest.reshape(steps * extra, -1) @ weighted.T).reshape(steps, extra, p)
    grams[:, :p, p:] = grams[:, p:, :p].swapaxes(1, 2)
    grams[:, p:, p:] = (rest * weights) @ rest.swapaxes(1, 2)
    # The second part of the penalty is far above the rounding of single precision.
    diagonal = np.arange(p + extra)
    grams[:, diagonal, diagonal] += _RIDGE + 1e-4 * grams[:, diagonal, diagonal]
    return np.linalg.solve(grams[:, :-1, :-1], grams[:, :-1, -1:])[:, :, 0]


def _predict(theta: Array, shared: Array, by_step: Array) -> Array:
    """Return the scaled predictions, with a row for each step."""
    return theta[:, : len(shared)] @ shared + np.einsum(
        "sc,scr->sr", theta[:, len(shared) :], by_step
    )


def forecasts(
    regression: LagRegression, adjusted: Adjusted, periods: Sequence[float], horizon: int
) -> Array:
    """Return a member's forecasts on the working scale, with NaN where it has none.

    It has none for a series that is constant or under two cycles long.
    """
    data = _Series(adjusted, periods, regression.seasonal)
    series = np.flatnonzero(data.usable[:, -1])
    rows = _Rows(data, series, np.full(len(series), data.z.shape[1] - 1))
    shared = rows.shared()
    if len(regression.trait_means):
        shared = _varying(shared, rows.traits(), regression.trait_means, regression.trait_scales)
    steps = len(regression.theta)
    scaled = _predict(regression.theta, shared, rows.own(np.arange(1, steps + 1)))
    ahead = np.full((len(data.z), horizon), np.nan)
    ahead[series, :steps] = (scaled * rows.unit + rows.base).T
    return ahead + data.removed
