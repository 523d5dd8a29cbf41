"""Least squares fits of one design on many sets of rows, solved as a batch.

Groups and windows differ only in how they get each set's Gram, which is `regress`. This module
turns the batched solver's results into coefficients, standard errors, R² and predictions.

Block columns are those of the design's working matrix: a constant, the predictors and the response,
each shifted and scaled. The solver's `combinations` are weights on them. The last gives the
residual y − Xθ, so it holds −θ.

A Gram is the matrix of weighted cross-products of the constant, the predictors and the response.
A design describes those columns, and a block is some rows of them as arrays. A column is aliased in
a fit if earlier ones span it there. The solver's `root` is R⁻¹, where RᵀR is the Gram.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import numpy as np

from lsqformula.estimators.base import estimate_of
from lsqformula.fitting.many.collection import FitTable
from lsqformula.formula.evaluate import Batch, Table
from lsqformula.formula.fill import Filler
from lsqformula.linalg import batched, grouped
from lsqformula.linalg.batched import Receiver, Solved, Systems
from lsqformula.linalg.block import Block
from lsqformula.linalg.precise import Array
from lsqformula.linalg.solve import SLACK_OF_ROW, Rounding
from lsqformula.parallel import cached_property
from lsqformula.results.model import CONSTANT, SPANNED
from lsqformula.solving import rowwise
from lsqformula.solving.estimate import Estimate
from lsqformula.solving.problem import SAMPLE_ROWS, Problem

# A null vector's product with a row may be this share of its terms, from the vector's own error.
_NULL_VECTOR_ERROR = 1e-12
# Terms this many times larger than their sum leave it nine digits.
CANCELLATION = 1e7


def pooled_fit(problem: Problem, ridge: float) -> Estimate:
    """Fit all the rows at once. A row that this cannot predict, no fit of a subset can."""
    regression = problem.solve(penalty=problem.ridge(ridge) if ridge else None)
    return estimate_of(problem, regression, regression.ssr[0])


@dataclass(eq=False)
class BatchedFits(ABC):
    """Fills a table with one fit for each of many sets of a problem's rows."""

    problem: Problem
    predictors: Array  # block columns in the order that decides rank, the constant first
    ridge: float
    table: FitTable
    # A singular fit can predict only rows that are orthogonal to its null space. One random vector
    # from that space tests that almost surely, so each fit keeps just one: (predictors, fits).
    null_vectors: Array = field(init=False)
    any_singular: bool = field(init=False, default=False)

    def __post_init__(self) -> None:
        self.null_vectors = np.zeros((len(self.predictors), len(self.table.rms)))

    @abstractmethod
    def regress(self, columns: Array, systems: Systems, receive: Receiver) -> None:
        """Regress the last of some block columns on the others, on each set of rows."""

    @property
    def columns(self) -> Array:
        """The block columns of the predictors, and then of the response."""
        return np.append(self.predictors, self.problem.design.layout.targets[0])

    @cached_property
    def reported(self) -> list[tuple[int, int]]:
        """For each predictor with a coefficient, its place in `predictors` and its table row."""
        rows = {column: row for row, column in enumerate(self.problem.design.positions.tolist())}
        places = enumerate(self.predictors.tolist())
        return [(place, rows[column]) for place, column in places if column in rows]

    @cached_property
    def pooled(self) -> Estimate:
        """The one fit on all the rows, which `predict` needs to turn a table into columns."""
        return pooled_fit(self.problem.pooled(), self.ridge)

    def systems(self, reweighted: bool = False) -> Systems:
        """Describe the design's own regression to the solver.

        If the rows are `reweighted`, the Gram of indicator columns no longer holds exact counts.
        """
        intercept = self.problem.design.intercept
        penalty = self.problem.ridge(self.ridge)[self.columns] if self.ridge else None
        counted = 0 if reweighted or self.ridge else self.problem.system().counted
        if not intercept:  # the solver's column 0 is the constant, even if it is not fitted
            counted += 1
        return Systems(intercept, self._rounding(self.columns), counted, penalty)

    def _rounding(self, columns: Array) -> Rounding:
        """Return how finely some block columns were stored, which decides rank."""
        relative, absolute, measure = self.problem.rounding
        return Rounding(
            relative[columns], absolute[columns], measure and (lambda: measure()[columns])
        )

    def undo_shifts(self, combinations: Array) -> None:
        """Rewrite the solver's combinations of shifted columns as ones of the unshifted, in place.

        As a·(x - shift) = a·x - a·shift, only the weights on the constant change.
        """
        design = self.problem.design
        shifts = (design.shift * design.scale)[self.columns]
        for place in np.flatnonzero(shifts[:-1]):
            combinations[:, 0] -= shifts[place] * combinations[:, place]
        if shifts[-1]:  # the response, whose weight of 1 in the residual is not stored
            combinations[-1, 0] -= shifts[-1]

    @np.errstate(all="ignore")
    def store(self, fits: Array | slice, solved: Solved) -> None:
        """Put some solved fits in the table, with their classical standard errors."""
        table = self.table
        if self.any_singular:
            self.null_vectors[:, fits] = 0  # those of an earlier round
        for column, systems, null_vectors in solved.aliases:
            singular = systems + fits.start if isinstance(fits, slice) else fits[systems]
            self.null_vectors[: column + 1, singular] += self._mixture[column] * null_vectors
            self.any_singular = True
        self.undo_shifts(solved.combinations)
        theta = np.negative(solved.combinations[-1], out=solved.combinations[-1])
        ssr = solved.ssr
        if self.ridge:  # the solver's sum includes the penalty
            ssr = np.maximum(ssr - self.problem.ridge(self.ridge)[self.predictors] @ theta**2, 0)
        df = table.nobs[fits] - np.add.reduce(solved.kept, axis=0, dtype=np.int32)
        errors = batched.inverse_diagonal(solved.root)
        errors *= np.nan if self.ridge else ssr / df
        np.sqrt(errors, out=errors)
        if solved.aliases:
            theta[~solved.kept] = errors[~solved.kept] = np.nan
        scale = self.problem.design.scale[self.predictors]
        for place, row in self.reported:
            if scale[place] != 1:
                theta[place] *= scale[place]
                errors[place] *= scale[place]
            table.theta[row, fits] = theta[place]
            table.bse[row, fits] = errors[place]
        table.rms[fits] = np.sqrt(ssr / solved.weight)
        table.df[fits] = df

    @cached_property
    def _mixture(self) -> Array:
        """Random weights for the null vectors, over each predictor's typical size.

        That size is a median, so that an outlier does not hide its column from the test.
        """
        design = self.problem.design
        sample = Filler(design)(self.problem.rows.sample_rows(SAMPLE_ROWS))[0]
        sizes = np.ones(design.layout.size)  # which is right for indicators
        for column, values in enumerate(np.abs(sample)):
            if values.any():
                sizes[column] = np.median(values[values > 0])
        squares = self.problem.gram.cross[0].diagonal()[: design.layout.size]
        sizes = np.where(squares > 0, np.minimum(sizes, np.sqrt(squares / squares[0])), sizes)
        return np.random.default_rng(0).uniform(1, 2, len(self.predictors)) / sizes[self.predictors]

    def sums_by_key(self) -> tuple[Array, Array]:
        """Return each fit's Σwr² and Σwy², where the fits are those of the problem's keys."""
        cross = self.problem.keyed.cross
        y = self.columns[-1]
        shift = self.problem.design.shift[y]
        weight = cross[:, 0, 0]
        response_squares = cross[:, y, y] + shift * (2 * cross[:, 0, y] + shift * weight)
        return self.table.rms**2 * weight, response_squares

    @np.errstate(all="ignore")
    def rsquared(self) -> Array:
        """Return each fit's R², which is centred if a constant lies in the span of its rows."""
        design = self.problem.design
        response = self.columns[-1]
        variance, shifted_mean = self._auxiliary(np.array([0, response]), intercept=True)
        mean_square = variance + (design.shift[response] + shifted_mean) ** 2
        total = variance
        if not design.intercept:
            left_of_constant, _ = self._auxiliary(np.append(self.predictors, 0), intercept=False)
            total = np.where(left_of_constant <= SPANNED, variance, mean_square)
        return np.where(total > CONSTANT * mean_square, 1 - self.table.rms**2 / total, np.nan)

    def _auxiliary(self, columns: Array, intercept: bool) -> tuple[Array, Array]:
        """Regress the last column on the others; return each mean squared error and intercept."""
        errors, intercepts = np.full((2, len(self.table.rms)), np.nan)

        def receive(fits: Array | slice, solved: Solved) -> None:
            errors[fits] = solved.ssr / solved.weight
            intercepts[fits] = -solved.combinations[-1, 0]

        self.regress(columns, Systems(intercept, self._rounding(columns)), receive)
        return errors, intercepts

    def predict(
        self,
        data: Table,
        fits: Array,
        keep: Array,
        residual: bool = False,
        nan_on_cancellation: bool = False,
    ) -> Array:
        """Return ŷ or y - ŷ for the rows in the mask `keep`, taking row i from fit `fits[i]`.

        A row that its fit cannot determine gets NaN. With `nan_on_cancellation`, so does one whose
        terms cancel too much, for a caller that can turn to a more precise fit.
        """
        design = self.problem.design
        columns = self.columns if residual else self.predictors
        scale = design.scale[columns, None]
        shift = design.shift[columns, None]

        def predict_block(block: Block, batch: Batch) -> Array:
            """Return each row's prediction or residual under its own fit, or NaN if unsure."""
            row_fits = batch.of(fits)
            shifted = grouped.dense_columns(block, design.layout.size, columns)
            original = shifted / scale + shift
            rms = self.table.rms.take(row_fits)
            values = 0 * rms  # NaN where there is no fit
            magnitudes = np.zeros(len(rms))
            for place, row in self.reported:
                term = self.table.theta[row].take(row_fits)
                term[np.isnan(term)] = 0  # an aliased coefficient
                term *= original[place]
                values += term
                magnitudes += np.abs(term)
            if nan_on_cancellation:
                values[magnitudes > CANCELLATION * (np.abs(values) + rms)] = np.nan
            if self.any_singular:  # a row must be orthogonal to its fit's null vector
                terms = self.null_vectors.take(row_fits, axis=1) * shifted[: len(self.predictors)]
                allowed = SLACK_OF_ROW + _NULL_VECTOR_ERROR * np.abs(terms).sum(axis=0)
                values[np.abs(terms.sum(axis=0)) > allowed] = np.nan
            if residual:
                return (original[-1] - values)[None]
            offset = 0.0 if design.offset is None else batch.evaluate(design.offset)
            return (values + offset)[None]

        sparse_width = design.layout.size - design.layout.dense
        predictions = rowwise.on_table(
            self.pooled, predict_block, data, targets=residual, keep=keep, extra=sparse_width
        )
        return np.where(np.isinf(predictions[0]), np.nan, predictions[0])
