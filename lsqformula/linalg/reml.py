"""Penalty weights by restricted maximum likelihood (REML), from cross-products alone.

Column i is penalised by Λᵢθᵢ², where Λ = Σⱼ λⱼdⱼ for given patterns dⱼ. That is a normal prior on
θ with variance σ²/Λ. With θ integrated out and σ² at its best value, minus twice the log
likelihood is, up to a constant,

    df · log(r'r + θ'Λθ) + log |X'X + Λ| − log |Λ|,

where df is the number of rows less the unpenalised columns. Each step toward its minimum costs
one Cholesky factorisation, and no pass over the rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from lsqformula import parallel
from lsqformula.linalg.precise import EPS, Array
from lsqformula.parallel import cached_property

# The criterion is a chi-squared statistic, and the search ends when a step gains little of it. A
# few variances are found to many digits. Where penalties are many or overlap, the last steps
# only trade one for another, so the tolerance grows fast with their number.
_FINE, _FEW, _GROWING, _COARSEST = 1e-10, 8, 2e-9, 0.2
# Noise gains this much about one time in ten. It is the price of one parameter in the AIC.
LEAST_GAIN = 2.0
# A penalty stays within this factor of its columns' squares, so that their sum keeps its digits.
_RANGE = 1e9
# Each log λ may move this far in a step: less after it turns back, and more while it does not.
_LONGEST, _TURNING, _CONTINUING = 3.0, 0.6, 1.7
_DAMPING = 0.02  # of the information's diagonal, for penalties that can stand in for each other
NO_EFFECT = 0.01  # in degrees of freedom
_FIXED_POINT_STEPS, _MOST_STEPS, _MOST_RETRIES, _MOST_PIVOTS = 3, 100, 6, 20


class Levels(NamedTuple):
    """A category without columns. Its effects have one λ of their own, which comes last."""

    weights: Array  # (levels,)
    sums: Array  # (levels, columns + 1)


@dataclass(frozen=True)
class Mixed:
    """A regression whose penalty weights are still to be chosen."""

    cross: Array  # of the columns, and then the response
    patterns: Array  # (penalties, columns); a column that is zero in all of them is unpenalised
    df: float
    levels: Levels | None = None


class _Slopes(NamedTuple):
    """The criterion's gradient in log λ is `sizes - spent`."""

    sizes: Array  # each penalty's value, in units of σ²
    spent: Array  # the degrees of freedom that each penalty governs
    information: Array  # the "average information": like the Hessian, but never negative
    leads: Array  # whether each penalty outweighs the others on its columns


class Trial:
    """The penalised solution at one value of log λ, and the REML criterion there."""

    def __init__(self, system: Mixed, logs: Array) -> None:
        self.system, self.logs, self.weights = system, logs, np.exp(logs)
        self.parts = self.weights[: len(system.patterns), None] * system.patterns
        self.ridge = self.parts.sum(axis=0)
        cross, size, volume = system.cross, len(self.ridge), 0.0
        if system.levels is not None:
            weights, sums = system.levels
            self.level_variances = 1 / (weights + self.weights[-1])
            self.means = sums * self.level_variances[:, None]
            scaled = sums * np.sqrt(self.level_variances)[:, None]
            cross = cross - scaled.T @ scaled
            volume = np.log1p(weights / self.weights[-1]).sum()
        matrix = np.array(cross[:size, :size].T, order="F")
        np.einsum("ii->i", matrix)[:] += self.ridge
        self._lower, failed = lapack.dpotrf(matrix, lower=1, overwrite_a=1)
        self.criterion, self.theta = np.inf, np.zeros(size)
        if failed:
            return
        if size:
            self.theta = lapack.dpotrs(self._lower, cross[:size, size], lower=1)[0]
        # An exact fit would send the logarithm, and with it every λ, to minus infinity.
        floor = max(1e3 * EPS * system.cross[size, size], np.finfo(float).tiny ** 0.5)
        self.squares = max(cross[size, size] - self.theta @ cross[:size, size], floor)
        volume += 2 * np.log(self._lower.diagonal()).sum()
        volume -= np.log(self.ridge[self.ridge > 0]).sum()
        self.criterion = float(system.df * np.log(self.squares) + volume)

    @cached_property
    def root(self) -> Array:
        """A triangular R with RR' = (X'X + Λ)⁻¹, after any levels are eliminated."""
        return lapack.dtrtri(self._lower, lower=1)[0].T if len(self.ridge) else self._lower

    @property
    def effects(self) -> Array:
        """The effect of each level."""
        return self.means @ np.append(-self.theta, 1.0)

    @cached_property
    def edf(self) -> Array:
        """Each column's effective degrees of freedom: 1 if it is free, 0 if it is shrunk away."""
        return np.maximum(1 - self.ridge * np.einsum("ij,ij->i", self.root, self.root), 0.0)

    @cached_property
    def level_edf(self) -> float:
        """The effective degrees of freedom of all the levels."""
        assert self.system.levels is not None
        shared = np.linalg.norm(self.means[:, :-1] @ self.root) ** 2
        own = self.system.levels.weights @ self.level_variances
        return max(float(own - self.weights[-1] * shared), 0.0)

    def live(self, least: float) -> Array:
        """The columns of `root` that have at least so much of a degree of freedom."""
        return np.flatnonzero(1 - self.ridge @ self.root**2 > least)

    def slopes(self) -> _Slopes:
        shares = self.parts / np.where(self.ridge > 0, self.ridge, 1.0)
        pulls, spent = self.parts * self.theta, shares @ self.edf
        sizes, products = pulls @ self.theta, pulls @ (shares * self.theta).T
        leads = (2 * shares - 1) * shares @ (self.edf + EPS) >= 0
        if self.system.levels is not None:
            weight, effects = self.weights[-1], self.effects
            kept = self.system.levels.weights * self.level_variances
            pulls = np.vstack([pulls, -weight * effects @ self.means[:, :-1]])
            sizes = np.append(sizes, weight * effects @ effects)
            spent, leads = np.append(spent, self.level_edf), np.append(leads, True)
            products = np.pad(products, (0, 1))
            products[-1, -1] = weight * effects**2 @ kept
        moves, precision = pulls @ self.root, self.system.df / self.squares
        information = products - moves @ moves.T - np.outer(sizes, sizes / self.squares)
        return _Slopes(precision * sizes, spent, precision * information, leads)


def choose(system: Mixed, optional: Sequence[Array] = (), rough: bool = False) -> Trial:
    """The solution at the REML weights, or `rough`ly near them.

    REML leaves a little of about half of all groups of columns that are only noise. So an
    `optional` group that gains next to nothing is shrunk away altogether.
    """
    tolerance = _COARSEST if rough else _tolerance(system.patterns)
    low, middle, high = _range(system)
    # NumPy and SciPy each bring a BLAS, whose idle threads spin and stall the other's.
    with parallel.single_threaded_blas():
        trial = _minimise(Trial(system, middle), low, high, tolerance, _FIXED_POINT_STEPS)
        if not (optional and np.isfinite(trial.criterion)):
            return trial
        pairs = zip(optional, gains(trial, optional, LEAST_GAIN))
        weak = [i for group, gain in pairs if gain < LEAST_GAIN for i in group]
        if trial.edf[weak].sum() < NO_EFFECT:
            return trial
        held = np.flatnonzero(system.patterns[:, weak].any(axis=1))
        low[held] = high[held]
        return _minimise(Trial(system, np.maximum(trial.logs, low)), low, high, tolerance, 0)


def at_lightest(trial: Trial) -> Array:
    """Whether each penalty is as light as it may be."""
    return trial.logs <= _range(trial.system)[0] + _FINE


def gains(trial: Trial, groups: Sequence[Array], least: float) -> Array:
    """What each group of penalised columns gains of the criterion, with the penalties held.

    The groups are judged from the weakest up. One that gains under `least` is taken out before
    the next is judged, so that of two which say the same, one remains.
    """
    scale = np.sqrt(trial.ridge)
    root, theta = trial.root * scale[:, None], trial.theta * scale
    theta *= np.sqrt(trial.system.df / trial.squares)

    def gain(group: Array) -> float:
        spread = root[group] @ root[group].T
        return float(
            theta[group] @ np.linalg.solve(spread, theta[group]) + np.linalg.slogdet(spread)[1]
        )

    found = np.array([gain(group) for group in groups])
    for i in np.argsort(found, kind="stable"):
        found[i], own = gain(groups[i]), root[groups[i]]
        if found[i] < least and trial.edf[groups[i]].sum() > NO_EFFECT:
            shares = np.linalg.solve(own @ own.T, own @ root.T).T
            theta -= shares @ theta[groups[i]]
            root -= shares @ own
    return found


def _tolerance(patterns: Array) -> float:
    if len(patterns) <= _FEW and (np.count_nonzero(patterns, axis=0) <= 1).all():
        return _FINE
    return min(_GROWING * len(patterns) ** 4, _COARSEST)


def _minimise(trial: Trial, low: Array, high: Array, tolerance: float, safe_steps: int) -> Trial:
    """Go downhill from a trial, with log λ between bounds, by so many fixed-point steps first."""
    system, reach, last = trial.system, np.full(len(low), _LONGEST), np.zeros(len(low))
    for count in range(_MOST_STEPS if len(low) and np.isfinite(trial.criterion) else 0):
        slopes, before = trial.slopes(), trial.criterion
        method = _fixed_point_step if count < safe_steps else _newton_step
        for _ in range(_MOST_RETRIES):
            down, up = np.maximum(low - trial.logs, -reach), np.minimum(high - trial.logs, reach)
            step = method(slopes, down, up)
            moved = Trial(system, trial.logs + step)
            if moved.criterion <= before:
                shorter = np.maximum(_TURNING * np.abs(step), reach / 10)
                longer = np.minimum(_CONTINUING * reach, _LONGEST)
                trial, reach, last = moved, np.where(step * last < 0, shorter, longer), step
                break
            if moved.criterion - before < min(tolerance, _FINE):  # level but for rounding
                break
            reach = np.minimum(reach, max(np.abs(step).max(), EPS)) / 2
        if count >= safe_steps and before - trial.criterion < tolerance:
            break
    return trial


def _range(system: Mixed) -> tuple[Array, Array, Array]:
    """The least log λ, one that shrinks a typical column by half, and the greatest."""
    squares, found = system.cross.diagonal()[:-1], []
    ratios = [squares[pattern > 0] / pattern[pattern > 0] for pattern in system.patterns]
    for ratio in ratios if system.levels is None else [*ratios, system.levels.weights]:
        logs = np.log(ratio[ratio > 0]) if ratio.max(initial=0) > 0 else np.zeros(1)
        found.append((logs.mean(), logs.max()))
    middle, top = np.reshape(found, (-1, 2)).T
    return middle - np.log(_RANGE), middle, top + np.log(_RANGE)


def _fixed_point_step(slopes: _Slopes, down: Array, up: Array) -> Array:
    """Fellner and Schall's update, which is slow to finish but safe far from the optimum."""
    return np.log(np.maximum(slopes.spent, EPS) / np.maximum(slopes.sizes, EPS)).clip(down, up)


def _newton_step(slopes: _Slopes, down: Array, up: Array) -> Array:
    """The step in log λ, within bounds, that minimises a quadratic model of the criterion.

    In log λ the criterion flattens toward both ends, where Newton's method would creep. So the
    model is in the variance 1/λ for a penalty that leads, and in λ itself for one that does not.
    """
    sign = np.where(slopes.leads, -1.0, 1.0)
    gradient = sign * (slopes.sizes - slopes.spent)
    hessian = slopes.information * sign * sign[:, None]
    hessian += np.diag(_DAMPING * (np.abs(hessian.diagonal()) + np.abs(gradient)) + 100 * EPS)
    least, most = np.expm1(np.sort([sign * down, sign * up], axis=0))
    change, free, pull = np.zeros(len(sign)), np.ones(len(sign), bool), gradient
    for _ in range(_MOST_PIVOTS):
        change[free] -= np.linalg.solve(hessian[free][:, free], pull[free])
        change = change.clip(least, most)
        pull = gradient + hessian @ change
        held = ((change <= least) & (pull > 0)) | ((change >= most) & (pull < 0))
        if (held != free).all():
            break
        free = ~held
    return sign * np.log1p(change)
