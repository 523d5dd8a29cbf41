"""Groups that share one design, solved together: one pass gives all their Grams."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lsqformula.errors import DataError
from lsqformula.fitting.many import learned, robust
from lsqformula.fitting.many.collection import FitTable
from lsqformula.fitting.many.together import CANCELLATION, Together
from lsqformula.fitting.options import Options
from lsqformula.formula.bind import Formula
from lsqformula.formula.design import Design, Piece
from lsqformula.formula.expression import calls, term_of
from lsqformula.linalg.batched import Receiver, Solved, Systems
from lsqformula.linalg.grouped import Factors, solve_groups
from lsqformula.linalg.precise import Array
from lsqformula.rows.labels import Labels
from lsqformula.rows.rows import Rows
from lsqformula.solving.problem import Problem, centred

# Past this many coefficients, LAPACK on one group at a time is as quick.
_WIDEST = 200


def suits(formula: Formula, options: Options) -> bool:
    """Whether the estimator and the covariance are among those that are solved together."""
    plain = options.estimator.ridge_weight is not None and options.errors.kind in robust.KINDS
    return plain and not (formula.effects or formula.instruments)


def serves(design: Design, formula: Formula, options: Options, rows: Rows) -> bool:
    """Whether one design can stand for those of the separate fits."""
    if any(calls(node, ("cycle",)) for node in formula.nodes):
        clock = rows.head.clock
        if clock is not None and clock.calendar.step.unit == "rows":
            return False  # the groups' steps differ, and a step in months has cycles of its own
    if design.entangled or len(design.all_names) > _WIDEST:
        return False
    # Under a penalty, a level that a group lacks would change the others' coefficients.
    penalised = options.estimator.method and design.categories
    return not penalised and learned.has_tables(formula, design)


def needs_memory(formula: Formula, options: Options) -> bool:
    """Whether each group's rows must be seen together: for its knots, say, or in their order."""
    return bool(formula.stateful) or options.errors.kind == "HAC"


@dataclass(eq=False)
class _ByGroup(Together):
    """The fits of a problem's keys."""

    def regress(
        self, columns: Array, systems: Systems, receive: Receiver, factors: Factors | None = None
    ) -> None:
        solve_groups(self.problem.by_key, self.problem.keyed, columns, systems, receive, factors)


def solve(
    formula: Formula, options: Options, design: Design, rows: Rows, labels: Labels
) -> tuple[Together, Array] | None:
    """All the groups' fits, and a mask of those that must be made again by themselves."""
    design, apart = replace(design, storage="sparse"), np.zeros(labels.count, bool)
    if formula.stateful:
        rows = replace(rows, table=learned.numbered(rows.head, labels.of(rows.head)))
        mask = rows.selection.mask(rows.head)
        batch = rows.head.rows() if mask is None else rows.head.rows().where(mask)
        if (found := learned.by_group(formula, design, batch, labels.count)) is None:
            return None
        design, apart = found
    problem = Problem(centred(design, rows), rows, labels)
    try:
        counts = problem.keyed.count
    except DataError:
        if formula.stateful:  # the fault may lie in one group's constants alone
            return None
        raise
    predictors, leading = np.append(0, design.order[design.order > 0]), _leading_category(design)
    if leading is not None:  # a group that lacks the baseline will then lose its first level
        predictors[1 : 1 + leading.width] = predictors[leading.width : 0 : -1]
    ridge, asked = options.estimator.ridge_weight or 0.0, options.errors
    fits = _ByGroup(problem, predictors, ridge, FitTable.unset(len(design.names), labels.count))
    fits.table.nobs[:] = counts
    factors = None if asked.kind == "nonrobust" else Factors(len(predictors) + 1, labels.count)
    coarse = np.zeros(labels.count, bool)

    def receive(at: Array | slice, solved: Solved) -> None:
        fits.receive(at, solved)
        coarse[at] = _needs_centred_powers(fits, at, solved)

    fits.regress(fits.columns, fits.systems(), receive, factors)
    apart |= coarse
    if factors is not None:
        apart |= robust.robust_errors(fits, factors, asked, labels)
    if fits.has_relations:
        apart |= _with_other_columns(fits, formula)
    return fits, apart


def _needs_centred_powers(fits: Together, at: Array | slice, solved: Solved) -> Any:
    """The groups that lose digits to the rounding in raw powers, which a separate fit centres."""
    design, cross, found = fits.problem.design, fits.problem.keyed.cross, False
    powers = [
        column
        for piece, start, _ in design.layout.placed
        if term_of(piece.codings[0].node).name == "powers" and piece.width > 1
        for column in range(start, start + piece.width)
    ]
    for column in powers:
        j, shift = fits.predictors.tolist().index(column), (design.shift * design.scale)[column]
        squares = cross[at, column, column] + shift**2 * solved.weight
        found |= squares * (solved.root[:, j] ** 2).sum(axis=0) > CANCELLATION**2
        found |= ~solved.kept[j] & (fits.table.nobs[at] > j)
    return found


def _leading_category(design: Design) -> Piece | None:
    """The category whose columns follow the intercept's, if its baseline is its first level."""
    for piece, start, _ in design.layout.placed:
        coding = piece.codings[0]
        if design.intercept and start == design.order[1] and piece.is_category:
            is_treatment = coding.indicators and coding.picked == list(range(1, coding.level_count))
            return piece if is_treatment else None
    return None


def _with_other_columns(fits: Together, formula: Formula) -> Array:
    """The groups in which a separate fit might leave out other columns than were left out here.

    Which of a category's columns go depends on the levels that the group has. A learned term may
    have no columns at all there.
    """
    design, gram = fits.problem.design, fits.problem.keyed
    leading = _leading_category(design)
    learning, found = {part.name for part in formula.stateful}, np.zeros(len(gram.count), bool)
    for piece, start, _ in design.layout.placed:
        own = np.arange(start, start + piece.width)
        lost = np.isnan(fits.table.theta[np.isin(design.positions, own)])
        if any(coding.name in learning for coding in piece.codings):
            found |= lost.any(axis=0)
        elif piece is not leading and any(coding.levels is not None for coding in piece.codings):
            found |= (lost & (gram.cross[:, own, own].T > 0)).any(axis=0) & (gram.count > 1)
    return found
