"""Penalty weights by restricted maximum likelihood (REML), from cross-products alone.

Column i is penalised by Λᵢθᵢ², where Λ = Σⱼ λⱼdⱼ for given patterns dⱼ. That is a normal prior on
θ with variance σ²/Λ. With θ integrated out and σ² at its best value, minus twice the log
likelihood is, up to a constant,

    df · log(r'r + θ'Λθ) + log |X'X + Λ| − log |Λ|,

where df is the number of rows less the unpenalised columns. Newton's method minimises it over
log λ. A step costs one Cholesky factorisation and no pass over the rows.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from lsqformula.linalg.precise import EPS, Array

# The search ends when a step gains less than this much of the criterion, a chi-squared statistic.
TOLERANCE = 1e-7
# A penalty stays within this factor of its columns' squares, so that their sum keeps its digits.
_REACH = 1e9
_LONGEST_STEP = 4.0  # in log λ
_FIXED_POINT_STEPS, _MOST_STEPS, _HALVINGS = 3, 100, 6


class Levels(NamedTuple):
    """A category without columns. Its effects have one λ of their own, which comes last."""

    weights: Array  # (levels,)
    sums: Array  # (levels, columns + 1)


@dataclass(frozen=True)
class Penalised:
    """A regression whose penalty weights are still to be chosen."""

    cross: Array  # of the columns, and then the response
    patterns: Array  # (penalties, columns); a column that is zero in all of them is unpenalised
    df: float
    levels: Levels | None = None


class Trial:
    """The penalised solution at one value of log λ, and the REML criterion there."""

    def __init__(self, system: Penalised, logs: Array) -> None:
        self.system, self.logs, self.weights = system, logs, np.exp(logs)
        self.parts = self.weights[: len(system.patterns), None] * system.patterns
        self.ridge = self.parts.sum(axis=0)
        cross, size, volume = system.cross, len(self.ridge), 0.0
        if system.levels is not None:
            weights, sums = system.levels
            self.level_variances = 1 / (weights + self.weights[-1])
            self.means = sums * self.level_variances[:, None]
            cross = cross - sums.T @ self.means
            volume = np.log1p(weights / self.weights[-1]).sum()
        matrix = np.array(cross[:size, :size].T, order="F")
        matrix[np.diag_indices(size)] += self.ridge
        self._lower, failed = lapack.dpotrf(matrix, lower=1, overwrite_a=1)
        self.criterion = np.inf
        if failed:
            return
        self.theta = np.zeros(0)
        if size:
            self.theta = lapack.dpotrs(self._lower, cross[:size, size], lower=1)[0]
        # An exact fit would send the logarithm, and with it every λ, to minus infinity.
        floor = max(1e3 * EPS * system.cross[size, size], np.finfo(float).tiny)
        self.squares = max(cross[size, size] - self.theta @ cross[:size, size], floor)
        volume += (
            2 * np.log(self._lower.diagonal()).sum() - np.log(self.ridge[self.ridge > 0]).sum()
        )
        self.criterion = float(system.df * np.log(self.squares) + volume)

    @cached_property
    def root(self) -> Array:
        """A matrix R with RR' = (X'X + Λ)⁻¹, after any levels are eliminated."""
        return lapack.dtrtri(self._lower, lower=1)[0].T if len(self.ridge) else self._lower

    @cached_property
    def inverse(self) -> Array:
        return self.root @ self.root.T

    @property
    def effects(self) -> Array:
        """The effect of each level."""
        return self.means @ np.append(-self.theta, 1.0)

    @property
    def edf(self) -> Array:
        """Each column's effective degrees of freedom: 1 if it is free, 0 if it is shrunk away."""
        return np.maximum(1 - self.ridge * np.einsum("ij,ij->i", self.root, self.root), 0.0)

    @property
    def level_edf(self) -> float:
        """The effective degrees of freedom of all levels."""
        return float(self._derivatives.spent[-1])

    @cached_property
    def _derivatives(self) -> "_Derivatives":
        parts, inverse = self.parts, self.inverse
        shares = parts / np.where(self.ridge > 0, self.ridge, 1.0)
        pulls = parts * self.theta
        sizes, spent = pulls @ self.theta, shares.sum(axis=1) - parts @ inverse.diagonal()
        overlap = shares @ shares.T - parts @ inverse**2 @ parts.T
        own = 0.0
        if self.system.levels is not None:
            # The same quantities for the levels, from the blocks of the partitioned inverse.
            weight, variances, effects = self.weights[-1], self.level_variances, self.effects
            means = self.means[:, :-1]
            spread = inverse @ (means.T @ means)
            kept = self.system.levels.weights * variances
            pulls = np.vstack([pulls, -weight * effects @ means])
            sizes = np.append(sizes, weight * effects @ effects)
            spent = np.append(spent, kept.sum() - weight * spread.trace())
            beside = -weight * parts @ (spread * inverse).sum(axis=1)
            between = (
                2 * (inverse * (means.T * variances @ means)).sum() + (spread * spread.T).sum()
            )
            corner = kept @ (2 - kept) - weight**2 * between
            overlap = np.block([[overlap, beside[:, None]], [beside, corner]])
            own = weight**2 * variances @ effects**2
        moves = pulls @ inverse @ pulls.T
        moves[-1, -1] += own
        precision = self.system.df / self.squares
        gradient = precision * sizes - spent
        curvature = overlap - precision * (2 * moves + np.outer(sizes, sizes) / self.squares)
        return _Derivatives(precision * sizes, spent, curvature + np.diag(gradient))


class _Derivatives(NamedTuple):
    """The gradient in log λ is `sizes - spent`."""

    sizes: Array  # each penalty's value, in units of σ²
    spent: Array  # the degrees of freedom that each penalty governs
    hessian: Array


def choose(system: Penalised, start: Array | None = None, tolerance: float = TOLERANCE) -> Trial:
    """The solution at the REML weights. `start` holds guesses of log λ, with NaN for none."""
    low, middle, high = _range(system)
    logs = middle if start is None else np.where(np.isnan(start), middle, start)
    trial = Trial(system, np.clip(logs, low, high))
    for count in range(_MOST_STEPS if len(logs) else 0):
        sizes, spent, hessian = trial._derivatives
        gradient = sizes - spent
        free = np.where(gradient > 0, trial.logs > low, trial.logs < high)
        step = np.zeros(len(logs))
        if count < _FIXED_POINT_STEPS:
            # Fellner and Schall's update is slow to finish, but safe far from the optimum.
            step = np.log(np.maximum(spent, EPS) / np.maximum(sizes, EPS))
        elif free.any():
            step[free] = _newton_step(gradient[free], hessian[np.ix_(free, free)])
        step, before = step.clip(-_LONGEST_STEP, _LONGEST_STEP), trial.criterion
        for _ in range(_HALVINGS):
            moved = Trial(system, np.clip(trial.logs + step, low, high))
            if moved.criterion <= before:
                trial = moved
                break
            step /= 3
        if count >= _FIXED_POINT_STEPS and before - trial.criterion < tolerance:
            break
    return trial


def _range(system: Penalised) -> tuple[Array, Array, Array]:
    """The least log λ, one that shrinks a typical column by half, and the greatest."""
    squares = system.cross.diagonal()[:-1]
    ratios = [squares[pattern > 0] / pattern[pattern > 0] for pattern in system.patterns]
    if system.levels is not None:
        ratios.append(system.levels.weights)
    logs = [
        np.log(ratio[ratio > 0]) if ratio.max(initial=0) > 0 else np.zeros(1) for ratio in ratios
    ]
    middle, top = np.array([(each.mean(), each.max()) for each in logs]).reshape(-1, 2).T
    return middle - np.log(_REACH), middle, top + np.log(_REACH)


def _newton_step(gradient: Array, hessian: Array) -> Array:
    """A step downhill in log λ.

    Toward λ = 0 or ∞ the criterion flattens like an exponential, along which Newton's method
    would creep by 1 a step. So the step is taken in λ^½ or λ^-½, where that tail is a parabola.
    """
    hessian = hessian - np.diag(np.abs(gradient) / 2)
    scale = 1 / np.sqrt(np.abs(hessian.diagonal()) + np.abs(gradient) / 2 + 1e-10)
    values, vectors = np.linalg.eigh(hessian * scale * scale[:, None])
    step = -scale * (vectors @ (vectors.T @ (scale * gradient) / np.maximum(np.abs(values), 0.02)))
    return -2 * np.sign(step) * np.log(np.maximum(1 - np.abs(step) / 2, EPS))
