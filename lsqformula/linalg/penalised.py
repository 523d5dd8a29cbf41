"""The elastic net (Zou and Hastie, 2005) for many penalties at once, on columns of length 1.

It minimises Σwr² + ridge·‖θ‖² + lasso·‖θ‖₁. A path of ridge weights alone takes one
eigendecomposition. With a lasso, each solution starts from the one before.

A problem's `squares` hold XᵀX as `vectors` and Xᵀy as `target`. With more columns than rows they
are a `ColumnForm`, which holds Xᵀ and y instead. A category with very many levels is absorbed: it
has no columns in X, and `levels` holds the products of its indicators with X and y.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np
from scipy import linalg

from lsqformula.linalg.absorb import Absorber
from lsqformula.linalg.lasso import ColumnForm, LeastSquaresForm, lasso_path
from lsqformula.linalg.lasso_levels import Indicators, lasso_path_with_levels
from lsqformula.linalg.precise import Array


class PenaltyWeights(NamedTuple):
    """The λ of each of the two penalties."""

    lasso: float
    ridge: float


@dataclass(frozen=True)
class Scaled:
    """A regression whose columns have been divided by their lengths.

    A solution lists the coefficients of the `free` columns, of the penalised ones and then of any
    absorbed levels. `lengths` lists the last two.
    """

    squares: LeastSquaresForm
    lengths: Array  # infinite for a column with nothing in it, which so scales to zeros
    levels: Indicators | None = None
    free: int = 0  # how many leading columns have no penalty; there are none without `levels`

    @property
    def correlations(self) -> Array:
        """|xᵀy| for each penalised column and level."""
        if self.levels is not None:
            return np.abs(np.append(self.squares.target[self.free :], self.levels.target))
        return np.abs(self.squares.gradient(np.zeros(len(self.squares.target))))

    def solutions(
        self, penalties: Sequence[PenaltyWeights], sizes: Array, guess: Array | None = None
    ) -> Iterator[Array]:
        """Yield the solution for each of the penalties, in the units of the unscaled columns.

        The penalty falls on `sizes * θ`, so sizes that are standard deviations standardise it. A
        `guess` at the penalised coefficients lets a single lasso start near its solution.
        """
        start = None
        if guess is not None and self.levels is None:
            start = guess * np.where(np.isfinite(self.lengths), self.lengths, 0.0)
        sizes = sizes / self.lengths
        sizes[sizes == 0] = 1.0  # an empty column stays at zero under any penalty
        sizes = np.append(np.zeros(self.free), sizes)
        lengths = np.append(np.ones(self.free), self.lengths)
        if any(penalty.lasso for penalty in penalties):
            scaled = self._lasso_solutions(penalties, sizes, start)
        else:
            scaled = self._ridge_solutions(np.array([p.ridge for p in penalties]), sizes**2)
        return (solution / lengths for solution in scaled)

    def _ridge_solutions(self, ridges: Array, weights: Array) -> Iterator[Array]:
        """Yield the solution for each ridge weight λ, under the penalty λ·Σ weights·θ²."""
        if self.levels is None:
            return iter(_ridge_path(self.squares, weights, ridges))
        return (_ridge_with_levels(self.squares, self.levels, ridge * weights) for ridge in ridges)

    def _lasso_solutions(
        self, penalties: Sequence[PenaltyWeights], sizes: Array, theta: Array | None
    ) -> Iterator[Array]:
        """Yield the solutions along a path of lasso weights, for each ridge weight in turn.

        `theta` is the latest solution, or the caller's guess, from which a single lasso starts.
        """
        for ridge, run in groupby(penalties, key=lambda penalty: penalty.ridge):
            lassos = [penalty.lasso for penalty in run]
            thresholds = (lasso / 2 * sizes for lasso in lassos)
            ridges = ridge * sizes**2
            start = theta if len(lassos) == 1 else None  # a path starts afresh, from its top
            if self.levels is None:
                path = lasso_path(self.squares, ridges, thresholds, start)
            else:
                path = lasso_path_with_levels(self.squares, self.levels, ridges, thresholds, start)
            for theta in path:
                yield theta


def _ridge_path(squares: LeastSquaresForm, weights: Array, ridges: Array) -> Array:
    """Return a row of θ for each ridge weight λ, under the penalty λ·θᵀPθ with P = diag(weights).

    One eigendecomposition serves them all. With fewer rows than columns it is that of the kernel K
    = XP⁻¹Xᵀ, and θ = P⁻¹Xᵀ(K + λI)⁻¹y. Otherwise it is the generalised one PV = (XᵀX + mP)·VΛ, for
    a middling weight m, and θ = V·(I + (λ − m)Λ)⁻¹·VᵀXᵀy.
    """
    if isinstance(squares, ColumnForm):
        weighted = squares.vectors / weights[:, None]
        values, vectors = np.linalg.eigh(squares.vectors.T @ weighted)
        duals = squares.target @ vectors / (np.maximum(values, 0) + ridges[:, None])
        return duals @ vectors.T @ weighted.T
    # Working relative to the middle of the path keeps the digits of columns of any size.
    middle = np.sqrt(ridges.min() * ridges.max())
    penalty = np.diag(weights)
    values, vectors = linalg.eigh(penalty, squares.vectors + middle * penalty, check_finite=False)
    return squares.target @ vectors / (1 + np.outer(ridges - middle, values)) @ vectors.T


def _ridge_with_levels(squares: LeastSquaresForm, levels: Indicators, ridge: Array) -> Array:
    """Return θ and then the levels' effects, given a ridge weight for each of them.

    The levels' own cross-products are diagonal, so they are eliminated first, and their effects
    follow from the residual y − Xθ.
    """
    count = len(squares.target)
    absorber = Absorber(1 + ridge[count:])
    cross = squares.vectors + np.diag(ridge[:count])
    effects = absorber.project(cross, levels.cross)
    theta = np.linalg.solve(cross, squares.target - levels.target @ effects)
    unexplained = levels.target - levels.cross @ theta
    return np.append(theta, absorber.effects(unexplained[:, None]))
