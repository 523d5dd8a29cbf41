"""Groups that share one design: one pass gives all their Grams, which are solved as a batch.

Each result must equal a separate fit of the group's rows. So this module also decides when a design
can be shared, and finds the odd group for which the batch is not good enough.

A Gram is the matrix of weighted cross-products of the constant, the predictors and the response.
A design describes those columns, and a piece is the columns of one term. A block column is a
column's position in the Gram. A column is aliased in a group if earlier ones span it there.
"""

from dataclasses import dataclass, replace

import numpy as np

from lsqformula.fitting.fit import pose
from lsqformula.fitting.many import group_errors
from lsqformula.fitting.many.batched_fits import CANCELLATION, BatchedFits
from lsqformula.fitting.many.collection import FitTable
from lsqformula.fitting.options import Options
from lsqformula.formula.coding import Piece
from lsqformula.formula.design import Design
from lsqformula.formula.expression import calls
from lsqformula.formula.formula import Formula
from lsqformula.formula.learn import Learner
from lsqformula.formula.terms import polynomials
from lsqformula.linalg import grouped
from lsqformula.linalg.batched import Receiver, Solved, Systems
from lsqformula.linalg.precise import Array
from lsqformula.rows.labels import Labels
from lsqformula.rows.rows import Rows
from lsqformula.solving.problem import Problem, with_origin

# Past this many coefficients, LAPACK on one group at a time is as quick.
_WIDEST = 200
# The covariances that a batch can give.
_COVARIANCES = ("nonrobust", "HC0", "HC1", "HC2", "HC3", "HAC", "cluster")


def learn(formula: Formula, options: Options, rows: Rows) -> tuple[Design, Rows, bool]:
    """Return the design of all the rows, the rows that it uses, and whether groups can share it."""
    ridge = options.estimator.ridge_weight
    solvable = ridge is not None and options.errors.kind in _COVARIANCES
    # Under sampling weights, each group's degrees of freedom come from its own weights.
    solvable &= not (options.sampled and options.errors.kind.startswith("HC"))
    # A learned term, such as scale(x) or a spline, has other constants in each group.
    if not solvable or formula.stateful or formula.effects or formula.instruments:
        problem = pose(formula, options, rows)
        return problem.design, problem.rows, False
    learner = Learner([formula], rows, centre=False)
    design = learner.design(formula, "absorbed")
    # Where the groups' steps differ, so may their cycles: a step in months has cycles of its own.
    clock = rows.head.clock if any(calls(node, ("cycle",)) for node in formula.nodes) else None
    own_cycles = clock is not None and clock.calendar.step.unit == "rows"
    # Under a penalty, a level that a group lacks would change the other levels' coefficients.
    own_columns = own_cycles or design.cross_row_factors or (ridge and design.categories)
    return design, learner.scan, not own_columns and len(design.all_names) <= _WIDEST


@dataclass(eq=False)
class _GroupFits(BatchedFits):
    """A fit for each of a problem's keys."""

    def regress(self, columns: Array, systems: Systems, receive: Receiver) -> None:
        grouped.solve_groups(self.problem.by_key, self.problem.keyed, columns, systems, receive)


def solve(
    design: Design, options: Options, rows: Rows, groups: Labels
) -> tuple[BatchedFits, Array]:
    """Fit all the groups, and return a mask of those that must be fitted again by themselves."""
    design = replace(design, storage="sparse")
    problem = Problem(with_origin(design, rows), rows, groups)
    table = FitTable.uninitialised(len(design.names), groups.count)
    table.nobs[:] = problem.keyed.count
    # A group that lacks a category's baseline (the level with no column) should use its own first
    # level, as a separate fit does. The solver aliases the last column of a dependent set, so that
    # category's columns are reversed.
    predictors = np.append(0, design.order[design.order > 0])
    category = _leading_category(design)
    if category is not None:
        predictors[1 : 1 + category.width] = predictors[category.width : 0 : -1]
    fits = _GroupFits(problem, predictors, options.estimator.ridge_weight or 0.0, table)

    refit = np.zeros(groups.count, bool)
    powers: list[int] = []  # the block columns of every poly(x, d, raw=True) with d above 1
    for piece, start, _ in design.layout.placed:
        is_raw = any(polynomials.shift_of(coding.node) is not None for coding in piece.codings)
        if is_raw and piece.width > 1:
            powers += range(start, start + piece.width)

    def receive(numbers: Array | slice, solved: Solved) -> None:
        fits.store(numbers, solved)
        refit[numbers] = _powers_lose_digits(fits, powers, numbers, solved)

    is_robust = options.errors.kind != "nonrobust"
    factors = grouped.KeyFactors(len(fits.columns), groups.count) if is_robust else None
    grouped.solve_groups(
        problem.by_key, problem.keyed, fits.columns, fits.systems(), receive, factors
    )
    if factors is not None:
        refit |= group_errors.store(fits, factors, options.errors, groups)
    if fits.any_singular:
        refit |= _may_alias_other_columns(fits)
    return fits, refit


def _leading_category(design: Design) -> Piece | None:
    """Return the category that is solved right after the intercept, if it has treatment coding."""
    for piece, start, _ in design.layout.placed:
        coding = piece.codings[0]
        if design.intercept and start == design.order[1] and piece.is_category:
            is_treatment = coding.indicators and coding.picked == list(range(1, coding.level_count))
            return piece if is_treatment else None
    return None


def _may_alias_other_columns(fits: BatchedFits) -> Array:
    """Mark the groups in which a separate fit might alias other columns than the batch did.

    Which of a category's columns is aliased depends on the levels that the group has. There is no
    doubt for the leading category, nor for a column that is all zeros in the group.
    """
    design = fits.problem.design
    gram = fits.problem.keyed
    leading = _leading_category(design)
    in_doubt = np.zeros(len(gram.count), bool)
    for piece, start, _ in design.layout.placed:
        if piece is leading or all(coding.levels is None for coding in piece.codings):
            continue
        columns = np.arange(start, start + piece.width)
        aliased = np.isnan(fits.table.theta[np.isin(design.positions, columns)])
        nonzero = gram.cross[:, columns, columns].T > 0
        in_doubt |= (aliased & nonzero).any(axis=0)
    return in_doubt & (gram.count > 1)


def _powers_lose_digits(
    fits: BatchedFits, powers: list[int], numbers: Array | slice, solved: Solved
) -> Array:
    """Mark which of some solved groups lose digits to the rounding of raw powers.

    Where x hardly varies, little but rounding tells x² from a line in x. The sign is an aliased
    power, or a huge uncentred variance inflation factor. A separate fit centres x first.
    """
    design = fits.problem.design
    loses_digits = np.zeros(len(solved.ssr), bool)
    for column in powers:
        place = fits.predictors.tolist().index(column)
        shift = design.shift[column] * design.scale[column]
        squares = fits.problem.keyed.cross[numbers, column, column] + shift**2 * solved.weight
        inflation = squares * (solved.root[:, place] ** 2).sum(axis=0)
        loses_digits |= inflation > CANCELLATION**2
        loses_digits |= ~solved.kept[place] & (fits.table.nobs[numbers] > place)
    return loses_digits
