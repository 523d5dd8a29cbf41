"""The penalised columns of a problem, in the scaled form that the elastic net's solvers take.

The free columns are partialled out first, which leaves each penalised column's remainder: its
residual on them. The free ones are the intercept, the `unpenalised=` terms and the effects after
`|`. That is done from the Gram, the weighted cross-products of the columns, or from the rows when
they are the fewer. The remainders are then divided by their lengths.

A `Problem` is a model's columns [1 X y] on some rows, which it reads in blocks. Its `design`
describes the columns, and a block column is a position among them. A category with very many levels
is absorbed: it has no columns, only sums by level. A `residual` is not a vector of rows, but the
combination of the columns that gives one: −θ on the predictors, and 1 on the response. A
regression's `root` is the combinations that give an orthonormal basis of its columns.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from typing import NamedTuple, Self

import numpy as np
from scipy import linalg, sparse

from lsqformula import parallel
from lsqformula.errors import DataError, listing
from lsqformula.formula.design import Design
from lsqformula.linalg.block import Block, Combination, to_dense
from lsqformula.linalg.lasso import ColumnForm, GramForm
from lsqformula.linalg.lasso_levels import Indicators
from lsqformula.linalg.penalised import Scaled
from lsqformula.linalg.precise import Array
from lsqformula.linalg.solve import ROUNDINGS, UNRESOLVED, Regression
from lsqformula.solving import faults
from lsqformula.solving.estimate import Sums
from lsqformula.solving.partial import Partialled
from lsqformula.solving.problem import Problem

# A column is constant if centring leaves less than this share of its squares.
_CONSTANT = 1e-13


class Penalised(NamedTuple):
    """Which of a design's coefficients a penalty falls on."""

    columns: Array  # block columns, in the order of their names
    levels: int  # how many absorbed levels: all of them, or none

    @classmethod
    def of(cls, design: Design, free_terms: Collection[str]) -> Self:
        """Select every coefficient but the intercept and those of the `free_terms`."""
        is_penalised = np.array([term not in free_terms for term in design.terms], bool)
        is_penalised[: design.intercept] = False
        absorbed = design.absorbed
        on_levels = absorbed is not None and absorbed.term not in free_terms
        return cls(design.positions[is_penalised], design.absorbed_levels if on_levels else 0)

    def units(self, design: Design) -> Array:
        """Return the factor that converts each coefficient, then each level's effect, to θ's units.

        It is not 1 for a column that the solver holds rescaled.
        """
        return np.append(design.scale[self.columns], np.ones(self.levels))

    def deviations(self, problem: Problem) -> Array:
        """Return the standard deviation of each column and then each level, from the Gram."""
        cross = problem.gram.cross[0]
        weight = cross[0, 0]
        level_weights = problem.gram.sums[0, : self.levels, 0]
        squares = np.append(cross.diagonal()[self.columns], level_weights)
        means = np.append(cross[0, self.columns], level_weights) / weight
        return _deviations(squares, means, weight, self.rounding(problem))

    def rounding(self, problem: Problem) -> Array:
        """Return by how much each column, then each level, may vary and still be a constant."""
        columns = ROUNDINGS * problem.rounding.absolute[self.columns]
        return np.append(columns, np.zeros(self.levels))


class Regressors(ABC):
    """One problem's scaled regression, and the way back from its solutions to a block's columns."""

    scaled: Scaled
    deviations: Array  # of the penalised columns and levels, with the divisor Σw; 0 for a constant

    @abstractmethod
    def residuals(self, solutions: Array) -> Combination:
        """Return the residual of each solution of `scaled`, given as a matrix's columns."""

    @abstractmethod
    def free_regression(self) -> Regression:
        """Return a regression that tells which free columns are kept, aliased and absorbed."""

    @abstractmethod
    def sums(self, residual: Combination) -> Sums:
        """Return the rows' totals, with the Σwr² of one residual."""


class FromGram(Regressors):
    """The regressors as read from the Gram, which is the usual case and reads no rows."""

    def __init__(self, problem: Problem, penalised: Penalised) -> None:
        """Regress y on the free columns, partial them out of the others, and scale what remains."""
        self._problem = problem
        design = problem.design
        columns = penalised.columns
        # Penalised levels do not take the intercept's place, as free ones do.
        candidates = design.positions if penalised.levels else design.order
        free_columns = candidates[~np.isin(candidates, columns)]
        absorb = bool(design.absorbed_levels) and not penalised.levels
        free = problem.solve(free_columns, design.layout.targets[:1], absorb=absorb)
        count = len(columns)
        selection = np.ones(count), columns, np.arange(count + 1)
        basis = sparse.csc_array(selection, (design.layout.size, count))
        self._partialled = partialled = Partialled.of(problem, free, basis)
        self.deviations = penalised.deviations(problem)

        # A column with nothing left gets an infinite length, and so scales to zeros.
        remainders = partialled.remainder_squares
        weight = problem.gram.cross[0, 0, 0]
        floor = _CONSTANT * partialled.squares
        if free.rank:
            floor += weight * penalised.rounding(problem)[:count] ** 2
            floor += weight * UNRESOLVED * self.deviations[:count] ** 2
        if absorb or len(free_columns) > 1:
            lost = columns[(remainders <= floor) & (self.deviations[:count] > 0)]
            _require_spanned(problem, free_columns, lost, absorb)
        lengths = np.sqrt(np.where(remainders > floor, remainders, np.inf))
        cross = partialled.cross - partialled.along @ partialled.along.T
        cross /= np.outer(lengths, lengths)
        products = GramForm(cross, partialled.target / lengths, np.sqrt(free.ssr[0]))
        self.scaled = Scaled(products, lengths)
        if penalised.levels:
            self.scaled = self._with_levels(products, lengths)

    def _with_levels(self, products: GramForm, lengths: Array) -> Scaled:
        """Return the scaled regression beside an absorbed category that is penalised too.

        Partialling would tie the levels to each other. So they stay as they are, and the free
        columns' orthonormal basis comes first among the columns, with no penalty.
        """
        partialled = self._partialled
        free = partialled.free
        sums = self._problem.gram.sums[0, :, : self._problem.shape.columns]
        level_lengths = np.sqrt(np.where(sums[:, 0] > 0, sums[:, 0], np.inf))
        sums = sums / level_lengths[:, None]
        on_free = sums @ free.root.matrix
        on_remainders = (sums @ partialled.basis - on_free @ partialled.along.T) / lengths
        levels = Indicators(np.hstack([on_free, on_remainders]), sums @ free.residual.matrix[:, 0])
        rank = len(free.root)
        cross = linalg.block_diag(np.eye(rank), products.vectors)
        products = GramForm(cross, np.append(np.zeros(rank), products.target), products.norm)
        return Scaled(products, np.append(lengths, level_lengths), levels, rank)

    def residuals(self, solutions: Array) -> Combination:
        """Return each solution's residual, with the free coefficients that follow from it.

        `solutions` has a column for each, and its rows are the weights on any free basis, then the
        penalised coefficients, then any levels' effects.
        """
        partialled = self._partialled
        free_count = self.scaled.free
        on_basis, theta, effects = np.split(
            solutions, [free_count, free_count + len(partialled.target)]
        )
        # Each column entered as its remainder, which is itself less its part along the free ones.
        on_free = -partialled.along.T @ theta
        on_free[:free_count] += on_basis
        repeated = np.ones((1, solutions.shape[1]))
        residuals = partialled.free.residual.mixed(repeated) - partialled.combination(
            on_free, theta
        )
        return Combination(residuals.matrix, effects) if len(effects) else residuals

    def free_regression(self) -> Regression:
        return self._partialled.free

    def sums(self, residual: Combination) -> Sums:
        problem = self._problem
        return Sums.of(problem.design, problem.gram, problem.squares(residual))


class FromMatrix(Regressors):
    """The regressors as rows, for fewer rows than columns and only an intercept left free."""

    def __init__(self, problem: Problem, penalised: Penalised) -> None:
        """Weight the rows by √w, centre them if there is an intercept, and scale the columns."""
        self._problem = problem
        self._columns = penalised.columns
        design = problem.design
        matrix, weights = _write_out(problem)
        columns = matrix[self._columns]
        response = matrix[design.layout.targets[0]]
        weight = weights.sum()
        sqrt_weights = np.sqrt(weights)
        means = columns @ weights / weight
        columns *= sqrt_weights
        squares = np.vecdot(columns, columns)
        self.deviations = _deviations(squares, means, weight, penalised.rounding(problem))
        self._means = means * design.intercept
        self._response_mean = response @ weights / weight * design.intercept
        lengths = np.sqrt(weight) * self.deviations if design.intercept else np.sqrt(squares)
        lengths[lengths == 0] = np.inf
        columns -= np.outer(self._means, sqrt_weights)
        columns /= lengths[:, None]
        response = (response - self._response_mean) * sqrt_weights
        self.scaled = Scaled(ColumnForm(columns, response, np.sqrt(response @ response)), lengths)

    def residuals(self, solutions: Array) -> Combination:
        """Return the residual of each column of `solutions`, with the intercept ȳ − x̄ᵀθ."""
        layout = self._problem.design.layout
        matrix = np.zeros((layout.size, solutions.shape[1]))
        matrix[layout.targets[0]] = 1.0
        matrix[0] = self._means @ solutions - self._response_mean
        matrix[self._columns] = -solutions
        return Combination(matrix)

    def free_regression(self) -> Regression:
        """Return a regression that says only that the intercept, if there is one, is kept."""
        design = self._problem.design
        empty = Combination(np.zeros((design.layout.size, 0)))
        kept = design.positions[: design.intercept]
        return Regression(empty, np.zeros(1), empty, kept, kept[:0], empty, np.zeros(0))

    def sums(self, residual: Combination) -> Sums:
        """Return the count, Σw, Σwr² and Σwy², from the rows themselves."""
        design = self._problem.design
        matrix, weights = _write_out(self._problem)
        last = design.layout.targets[-1]
        ssr = (residual.matrix[:, 0] @ matrix) ** 2 @ weights
        response = (matrix[last] + design.shift[last]) ** 2 @ weights
        return Sums(len(weights), float(weights.sum()), float(ssr), float(response))


def _require_spanned(problem: Problem, free: Array, lost: Array, absorb: bool) -> None:
    """Raise `DataError` unless the `free` columns really span each of the `lost` ones.

    A lost column's remainder is too small for the Gram to show. Its coefficient is rightly zero if
    nothing remains, but not if a little does. The main solver tells which, by reading the rows
    again.
    """
    if not len(lost):
        return
    design = problem.design
    kept = problem.solve(np.append(free, lost), design.layout.targets[:1], absorb=absorb).kept
    names = [
        name
        for name, column in zip(design.names, design.positions)
        if column in lost and column in kept
    ]
    if names:
        raise DataError(
            f"The effects or unpenalised terms explain all but a tiny part of {listing(names)}, "
            "which is too little to penalise accurately. Subtract its group means first, or name "
            "it in unpenalised=."
        )


def _deviations(squares: Array, means: Array, weight: float, rounding: Array) -> Array:
    """Return standard deviations with the divisor Σw, and zero for those that are rounding.

    Each column has its Σwx² in `squares`, and the error in one of its values in `rounding`.
    """
    centred = squares - weight * means**2
    centred[centred <= _CONSTANT * squares + weight * rounding**2] = 0
    return np.sqrt(centred / weight)


def _write_out(problem: Problem) -> tuple[Array, Array]:
    """Return a problem's whole matrix, with the axes (block columns, rows), and its weights."""
    width = problem.design.layout.size

    def dense_copy(block: Block) -> Array:
        """Return a block's columns, followed by its weights."""
        values = to_dense(block, width + 1)
        values[-1] = 1.0 if block.weights is None else block.weights
        return values

    def task(blocks: Iterator[Block]) -> list[Array]:
        return list(map(dense_copy, blocks))

    copies: list[Array] = problem.reduce(task, parallel.extend)
    matrix = np.hstack(copies)
    if not np.isfinite(np.vecdot(matrix, matrix)).all():
        raise faults.diagnose_gram(problem.design, problem.rows)
    return matrix[:-1], matrix[-1]
