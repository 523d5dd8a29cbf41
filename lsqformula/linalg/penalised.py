"""Solutions of Σwr² + ridge·‖θ‖² + lasso·‖θ‖₁ for many penalties, from one Gram or one matrix."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np
from scipy import linalg

from lsqformula.linalg.lasso import Columns, Products, Squares, lasso_path
from lsqformula.linalg.lasso_levels import Indicators, lasso_path_with_levels
from lsqformula.linalg.precise import Array

# A column is constant if centring leaves less than this share of its squares.
_CONSTANT = 1e-13


class Penalty(NamedTuple):
    lasso: float
    ridge: float


class Coefficients(NamedTuple):
    constant: float
    theta: Array  # the columns' coefficients, and then the absorbed levels' effects


@dataclass(frozen=True)
class Scaled:
    """A regression as the solvers take it: centred if it has an intercept, in columns of length 1.

    `means`, `lengths` and `deviations` list the columns as given, and then any absorbed levels.
    """

    squares: Squares
    intercept: bool
    weight: float
    response_mean: float
    means: Array
    lengths: Array  # infinite for a column with nothing in it, which so scales to zeros
    deviations: Array  # standard deviations with divisor Σw; zero for a constant
    levels: Indicators | None = None

    @classmethod
    def of_gram(cls, cross: Array, sums: Array, intercept: bool, rounding: Array) -> "Scaled":
        """From the cross-products of [1 X y], and its column sums in each absorbed level.

        A column whose standard deviation is within its `rounding` is a constant.
        """
        weight, means = cross[0, 0], cross[0, 1:] / cross[0, 0]
        lengths, deviations = _sizes(
            cross.diagonal()[1:-1], means[:-1], weight, intercept, rounding
        )
        centres = means * intercept
        cross = cross[1:, 1:] - np.outer(weight * centres, centres)
        products = cross[:-1, :-1] / np.outer(lengths, lengths)
        squares = Products(products, cross[-1, :-1] / lengths, np.sqrt(max(cross[-1, -1], 0.0)))
        if not len(sums):
            return cls(squares, intercept, weight, means[-1], means[:-1], lengths, deviations)

        # Centring the levels would tie them to each other, so the intercept is a first column.
        counts, shares = sums[:, 0], sums[:, 0] / weight
        own, spread = _sizes(counts, shares, weight, intercept=False, rounding=0.0)
        within = (sums[:, 1:] - np.outer(counts, centres)) / own[:, None]
        constant = counts / own / np.sqrt(weight) * intercept
        levels = Indicators(
            np.column_stack([constant, within[:, :-1] / lengths]), within[:, -1].copy()
        )
        squares = Products(linalg.block_diag(1.0, products), np.r_[0, squares.target], squares.norm)
        sizes = np.r_[means[:-1], 0 * shares], np.r_[lengths, own], np.r_[deviations, spread]
        return cls(squares, intercept, weight, means[-1], *sizes, levels)

    @classmethod
    def of_rows(
        cls, columns: Array, y: Array, weights: Array, intercept: bool, rounding: Array
    ) -> "Scaled":
        """From Xᵀ, which is overwritten, and y."""
        weight, roots = weights.sum(), np.sqrt(weights)
        means, mean = columns @ weights / weight, y @ weights / weight
        columns *= roots
        lengths, deviations = _sizes(
            np.vecdot(columns, columns), means, weight, intercept, rounding
        )
        if intercept:
            columns -= np.outer(means, roots)
        columns /= lengths[:, None]
        y = (y - mean * intercept) * roots
        squares = Columns(columns, y, np.sqrt(y @ y))
        return cls(squares, intercept, weight, mean, means, lengths, deviations)

    @property
    def correlations(self) -> Array:
        """|xᵀy| for each scaled column and level."""
        if self.levels is not None:
            return np.abs(np.r_[self.squares.target[1:], self.levels.target])
        return np.abs(self.squares.gradient(np.zeros(len(self.squares.target))))

    def solutions(self, penalties: Sequence[Penalty], sizes: Array) -> Iterator[Coefficients]:
        """The solution for each penalty on `sizes * θ`. Each starts from the one before."""
        sizes = sizes / self.lengths
        sizes[sizes == 0] = 1.0  # an empty column stays at zero under any penalty
        if self.levels is not None:
            sizes = np.r_[0.0, sizes]
        for scaled in self._scaled_solutions(penalties, sizes):
            constant = self.response_mean
            if self.levels is not None:
                constant += scaled[0] / np.sqrt(self.weight)
                scaled = scaled[1:]
            theta = scaled / self.lengths
            yield Coefficients(float(constant - self.means @ theta) * self.intercept, theta)

    def _scaled_solutions(self, penalties: Sequence[Penalty], sizes: Array) -> Iterator[Array]:
        squares, levels = self.squares, self.levels
        if not any(penalty.lasso for penalty in penalties):
            ridges = np.array([penalty.ridge for penalty in penalties])
            if levels is None:
                yield from _ridge_path(squares, sizes**2, ridges)
            else:
                yield from (_ridge_with_levels(squares, levels, r * sizes**2) for r in ridges)
            return
        theta = None
        for ridge, run in groupby(penalties, key=lambda penalty: penalty.ridge):
            lassos = [penalty.lasso for penalty in run]
            thresholds, ridges = (lasso / 2 * sizes for lasso in lassos), ridge * sizes**2
            start = theta if len(lassos) == 1 else None  # a path starts afresh, from its top
            if levels is None:
                path = lasso_path(squares, ridges, thresholds, start)
            else:
                path = lasso_path_with_levels(squares, levels, ridges, thresholds, start)
            for theta in path:
                yield theta


def _sizes(
    squares: Array, means: Array, weight: float, intercept: bool, rounding: Array | float
) -> tuple[Array, Array]:
    """Each column's length beyond what the intercept explains, and its standard deviation."""
    centred = squares - weight * means**2
    centred[centred <= _CONSTANT * squares + weight * rounding**2] = 0
    lengths = np.sqrt(centred if intercept else squares)
    return np.where(lengths > 0, lengths, np.inf), np.sqrt(centred / weight)


def _ridge_path(squares: Squares, weights: Array, ridges: Array) -> Array:
    """A row of θ for each ridge, from one eigendecomposition."""
    if isinstance(squares, Columns):
        spread = squares.vectors / weights[:, None]
        values, vectors = np.linalg.eigh(squares.vectors.T @ spread)
        shares = squares.target @ vectors / (np.maximum(values, 0) + ridges[:, None])
        return shares @ vectors.T @ spread.T
    # Working relative to the middle of the path keeps the digits of columns of any size.
    middle, penalty = np.sqrt(ridges.min() * ridges.max()), np.diag(weights)
    values, vectors = linalg.eigh(penalty, squares.vectors + middle * penalty, check_finite=False)
    return squares.target @ vectors / (1 + np.outer(ridges - middle, values)) @ vectors.T


def _ridge_with_levels(squares: Squares, levels: Indicators, ridge: Array) -> Array:
    """Eliminate the levels, whose block of the normal equations is diagonal."""
    count = len(squares.target)
    shrunk = levels.cross.T / (1 + ridge[count:])
    cross = squares.vectors + np.diag(ridge[:count]) - shrunk @ levels.cross
    theta = np.linalg.solve(cross, squares.target - shrunk @ levels.target)
    return np.r_[theta, (levels.target - levels.cross @ theta) / (1 + ridge[count:])]
