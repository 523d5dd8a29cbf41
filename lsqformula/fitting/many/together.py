"""Least squares fits of one design that are solved together: what groups and windows share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import numpy as np

from lsqformula.estimators.least_squares import estimate_of
from lsqformula.fitting.many.collection import FitTable
from lsqformula.formula.evaluate import Batch, Table
from lsqformula.formula.fill import Filler
from lsqformula.linalg.batched import Receiver, Solved, Systems, variances
from lsqformula.linalg.block import Block
from lsqformula.linalg.grouped import written_out
from lsqformula.linalg.precise import Array
from lsqformula.linalg.solve import SLACK_OF_ROW, Rounding
from lsqformula.parallel import cached_property
from lsqformula.results.model import CONSTANT, SPANNED
from lsqformula.solving import rowwise
from lsqformula.solving.estimate import Estimate, unshifted
from lsqformula.solving.problem import SAMPLE_ROWS, Problem

# A row may miss a relation by this share of its terms, which is the relation's own error.
_RELATION_ERROR = 1e-12
# Terms this many times larger than their sum leave it nine digits.
CANCELLATION = 1e7


def pooled_fit(problem: Problem, ridge: float) -> Estimate:
    """The fit of all the rows. A row that it cannot determine, no fit of some of them can."""
    regression = problem.solve(penalty=problem.ridge(ridge) if ridge else None)
    return estimate_of(problem, regression, regression.ssr[0])


@dataclass(eq=False)
class Together(ABC):
    """Fills in a table with a fit for each of some sets of a problem's rows."""

    problem: Problem
    predictors: Array  # block columns in the order that decides rank, the constant first
    ridge: float
    table: FitTable
    # A fit determines a row that obeys the relations of its aliased columns. One random mixture
    # of them tests them all, so each fit keeps only that.
    null: Array = field(init=False)
    has_relations: bool = field(init=False, default=False)

    def __post_init__(self) -> None:
        self.null = np.zeros((len(self.predictors), len(self.table.rms)))

    @abstractmethod
    def regress(self, columns: Array, systems: Systems, receive: Receiver) -> None:
        """On each set of rows, regress the last of some block columns on the others."""

    @property
    def columns(self) -> Array:
        return np.append(self.predictors, self.problem.design.layout.targets[0])

    def rounding(self, columns: Array) -> Rounding:
        relative, absolute, measure = self.problem.rounding
        return Rounding(
            relative[columns], absolute[columns], measure and (lambda: measure()[columns])
        )

    def systems(self, counts: bool = True) -> Systems:
        """The design's own regression. `counts` is false if the rows get further weights."""
        design, columns = self.problem.design, self.columns
        penalty = self.problem.ridge(self.ridge)[columns] if self.ridge else None
        counted = self.problem.system().counted * (counts and not self.ridge)
        return Systems(
            design.intercept, self.rounding(columns), counted + 1 - design.intercept, penalty
        )

    def centred_powers(self, at: Array | slice) -> list[tuple[slice, Array]]:
        """As a design's, for some fits that each centre their own."""
        return []

    def unshift(self, at: Array | slice, combinations: Array) -> None:
        """Rewrite some fits' combinations of the block's columns, in place, as of their own."""
        design, powers = self.problem.design, self.centred_powers(at)
        places = {column: j for j, column in enumerate(self.predictors.tolist())}

        def combine(columns: Array, weights: Array) -> Array:
            total = np.zeros(combinations[:, 0].shape)
            for column, weight in zip(columns.tolist(), weights):
                if column in places:
                    total += weight * combinations[:, places[column]]
                elif column == design.layout.targets[0]:  # whose weight of one is not stored
                    total[-1] += weight
            return total

        if powers or design.shift.any():
            for column, values in unshifted(design, powers, combine).items():
                combinations[:, places[column]] = values

    @cached_property
    def listed(self) -> list[tuple[int, int]]:
        """For each predictor that has a coefficient: its place here, and among the names."""
        design = self.problem.design
        places = {column: at for at, column in enumerate(design.positions.tolist())}
        return [(j, places[c]) for j, c in enumerate(self.predictors.tolist()) if c in places]

    @cached_property
    def mixture(self) -> Array:
        """Random weights over each column's usual size, which an outlier does not move."""
        design, rows = self.problem.design, self.problem.rows
        dense = Filler(design)(rows.first_rows(SAMPLE_ROWS))[0]
        sizes = np.ones(design.layout.size)  # as for indicators
        for position, values in enumerate(np.abs(dense)):
            sizes[position] = np.median(values[values > 0]) if values.any() else 1.0
        squares = self.problem.gram.cross[0].diagonal()[: design.layout.size]
        sizes = np.where(squares > 0, np.minimum(sizes, np.sqrt(squares / squares[0])), sizes)
        return np.random.default_rng(0).uniform(1, 2, len(self.predictors)) / sizes[self.predictors]

    @np.errstate(all="ignore")
    def receive(self, at: Array | slice, solved: Solved) -> None:
        """Put a batch of solved fits in the table, with their classical standard errors."""
        table, scale, ssr = self.table, self.problem.design.scale[self.predictors], solved.ssr
        if self.has_relations:
            self.null[:, at] = 0  # of an earlier round
        for column, systems, weights in solved.relations:
            fits = systems + at.start if isinstance(at, slice) else at[systems]
            self.null[: column + 1, fits] += self.mixture[column] * weights
            self.has_relations = True
        self.unshift(at, solved.combinations)
        theta = np.negative(solved.combinations[-1], out=solved.combinations[-1])
        if self.ridge:
            ssr = np.maximum(ssr - self.problem.ridge(self.ridge)[self.predictors] @ theta**2, 0)
        df = table.nobs[at] - np.add.reduce(solved.kept, axis=0, dtype=np.int32)
        errors = variances(solved.root)
        errors *= np.nan if self.ridge else ssr / df
        np.sqrt(errors, out=errors)
        if solved.relations:
            theta[~solved.kept] = errors[~solved.kept] = np.nan
        for j, listed in self.listed:
            if scale[j] != 1:
                theta[j], errors[j] = theta[j] * scale[j], errors[j] * scale[j]
            table.theta[listed, at], table.bse[listed, at] = theta[j], errors[j]
        table.rms[at], table.df[at] = np.sqrt(ssr / solved.weight), df

    @np.errstate(all="ignore")
    def rsquared(self) -> Array:
        """Each fit's R², which is centred if a constant lies in the span of its own rows."""
        design, response = self.problem.design, self.columns[[0, -1]]

        def regress(columns: Array, intercept: bool) -> Array:
            """Each fit's mean squared residual, and minus its intercept."""
            found = np.full((2, len(self.table.rms)), np.nan)

            def receive(at: Array | slice, solved: Solved) -> None:
                found[:, at] = solved.ssr / solved.weight, solved.combinations[-1, 0]

            self.regress(columns, Systems(intercept, self.rounding(columns)), receive)
            return found

        total, mean = regress(response, True)
        squares = total + (design.shift[response[1]] - mean) ** 2
        if not design.intercept:
            spans = regress(np.append(self.predictors, 0), False)[0] <= SPANNED
            total = np.where(spans, total, squares)
        return np.where(total > CONSTANT * squares, 1 - self.table.rms**2 / total, np.nan)

    @cached_property
    def pooled(self) -> Estimate:
        return pooled_fit(self.problem.pooled(), self.ridge)

    def values(
        self, table: Table, fits: Array, keep: Array, residual: bool = False, fussy: bool = False
    ) -> Array:
        """ŷ or y - ŷ for the rows in a mask, each from its fit; NaN if that cannot determine it.

        A `fussy` caller, who has a more precise way, also gets NaN where the sum cancels too much.
        """
        design, predictors = self.problem.design, self.predictors
        columns = self.columns if residual else predictors
        scale, shift = design.scale[columns, None], design.shift[columns, None]

        def output(block: Block, batch: Batch) -> Array:
            own, stored = batch.of(fits), written_out(block, design.layout.size, columns)
            plain, rms = stored / scale + shift, self.table.rms.take(own)
            values, sizes = 0 * rms, np.zeros(len(own))  # NaN if there is no fit
            for j, listed in self.listed:
                term = self.table.theta[listed].take(own)
                term[np.isnan(term)] = 0
                values += np.multiply(term, plain[j], out=term)
                sizes += np.abs(term)
            if fussy:
                values[sizes > CANCELLATION * (np.abs(values) + rms)] = np.nan
            if self.has_relations:
                misses = self.null.take(own, axis=1) * stored[: len(predictors)]
                allowed = SLACK_OF_ROW + _RELATION_ERROR * np.abs(misses).sum(axis=0)
                values[np.abs(misses.sum(axis=0)) > allowed] = np.nan
            if residual:
                return (plain[-1] - values)[None]
            offset = 0.0 if design.offset is None else batch.evaluate(design.offset)
            return (values + offset)[None]

        wider = design.layout.size - design.layout.dense
        found = rowwise.on_table(
            self.pooled, output, table, targets=residual, keep=keep, extra=wider
        )
        return np.where(np.isinf(found[0]), np.nan, found[0])
