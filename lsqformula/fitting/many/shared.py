"""Groups that share one design, solved together: one pass gives all their Grams."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lsqformula.errors import DataError
from lsqformula.fitting.many import learned, robust
from lsqformula.fitting.many.collection import FitTable
from lsqformula.fitting.many.together import CANCELLATION, Together
from lsqformula.fitting.options import Options
from lsqformula.formula.design import Design, Piece, power_change
from lsqformula.formula.expression import call, calls, children, term_of
from lsqformula.formula.formula import Formula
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


@dataclass(eq=False)
class _Recentred(_ByGroup):
    """The fits of powers of x less each group's mean, told as coefficients of x's own powers."""

    means: dict[range, Array]  # for the block columns of each polynomial

    def centred_powers(self, at: Array | slice) -> list[tuple[slice, Array]]:
        return [
            (slice(columns.start, columns.stop), power_change(len(columns), mean[at]))
            for columns, mean in self.means.items()
        ]


def solve(
    formula: Formula, options: Options, design: Design, rows: Rows, labels: Labels
) -> tuple[Together, Array] | None:
    """All the groups' fits, and a mask of those that must be made again by themselves."""
    design, apart = replace(design, storage="sparse"), np.zeros(labels.count, bool)
    if formula.stateful:
        rows = _numbered(rows, labels)
        mask = rows.selection.mask(rows.head)
        batch = rows.head.rows() if mask is None else rows.head.rows().where(mask)
        if (found := learned.by_group(formula, design, batch, labels.count)) is None:
            return None
        design, apart = found
    problem = Problem(centred(design, rows), rows, labels)
    try:
        _ = problem.keyed
    except DataError:
        if formula.stateful:  # the fault may lie in one group's constants alone
            return None
        raise
    predictors, leading = np.append(0, design.order[design.order > 0]), _leading_category(design)
    if leading is not None:  # a group that lacks the baseline will then lose its first level
        predictors[1 : 1 + leading.width] = predictors[leading.width : 0 : -1]
    ridge = options.estimator.ridge_weight or 0.0
    fits = _ByGroup(problem, predictors, ridge, FitTable.unset(len(design.names), labels.count))
    doubtful, coarse = _fill(fits, options, labels)
    if coarse.any() and (again := _recentred(fits, labels)) is not None:
        mended = coarse & ~_fill(again, options, labels)[0]
        mended &= ~np.isnan(again.table.theta[np.isin(design.positions, _powers(design))]).any(0)
        for own, better in zip(fits.table, again.table):
            own[..., mended] = better[..., mended]
        doubtful, coarse = doubtful & ~mended, coarse & ~mended
    apart |= doubtful | coarse
    if fits.has_relations:
        apart |= _with_other_columns(fits, formula)
    return fits, apart


def _numbered(rows: Rows, labels: Labels) -> Rows:
    return replace(rows, table=learned.numbered(rows.head, labels.of(rows.head)))


def _fill(fits: _ByGroup, options: Options, labels: Labels) -> tuple[Array, Array]:
    """Fill in the table. Returns masks of the groups whose robust errors are in doubt, and of
    those whose raw powers are too coarse."""
    fits.table.nobs[:] = fits.problem.keyed.count
    asked, coarse = options.errors, np.zeros(labels.count, bool)
    factors = None if asked.kind == "nonrobust" else Factors(len(fits.columns), labels.count)

    def receive(at: Array | slice, solved: Solved) -> None:
        fits.receive(at, solved)
        coarse[at] = _needs_centred_powers(fits, at, solved)

    fits.regress(fits.columns, fits.systems(), receive, factors)
    if factors is None:
        return np.zeros(labels.count, bool), coarse
    return robust.robust_errors(fits, factors, asked, labels), coarse


def _polynomials(design: Design) -> dict[range, Piece]:
    """The pieces with raw powers, by their block columns."""
    return {
        range(start, start + piece.width): piece
        for piece, start, _ in design.layout.placed
        if piece.width > 1 and any(term_of(c.node).name == "powers" for c in piece.codings)
    }


def _powers(design: Design) -> list[int]:
    return [column for columns in _polynomials(design) for column in columns]


def _needs_centred_powers(fits: Together, at: Array | slice, solved: Solved) -> Any:
    """The groups that lose digits to the rounding in raw powers, which a separate fit centres."""
    design, cross, found = fits.problem.design, fits.problem.keyed.cross, False
    for column in _powers(design):
        j, shift = fits.predictors.tolist().index(column), (design.shift * design.scale)[column]
        squares = cross[at, column, column] + shift**2 * solved.weight
        found |= squares * (solved.root[:, j] ** 2).sum(axis=0) > CANCELLATION**2
        found |= ~solved.kept[j] & (fits.table.nobs[at] > j)
    return found


@np.errstate(all="ignore")
def _recentred(fits: _ByGroup, labels: Labels) -> _Recentred | None:
    """The same fits from centred powers, still to be solved; or None if those span other models."""
    design, rows, cross = fits.problem.design, fits.problem.rows, fits.problem.keyed.cross
    pieces = _polynomials(design)
    interacts = any(len(piece.codings) > 1 for piece in pieces.values())
    if rows.lazy or fits.ridge or interacts or not design.intercept:
        return None
    means, nodes = {}, {}
    for columns, piece in pieces.items():
        node, first = piece.codings[0].node, columns.start
        mean = cross[:, 0, first] / cross[:, 0, 0] / design.scale[first] + design.shift[first]
        x, *settings = children(node)
        means[columns] = np.nan_to_num(mean)
        nodes[node] = call("powers", call("subtract", x, learned.looked_up(mean)), *settings)
    shift, scale = design.shift.copy(), design.scale.copy()
    shift[_powers(design)], scale[_powers(design)] = 0, 1
    design = design.rewritten(lambda node: nodes.get(node, node), {}).about(shift, scale)
    problem = Problem(design, _numbered(rows, labels), labels)
    table = FitTable.unset(len(design.names), labels.count)
    return _Recentred(problem, fits.predictors, fits.ridge, table, means)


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
