"""Linear constraints on the coefficients θ, and the projection of a solution onto them.

Let θ̂ be the unconstrained solution, and RᵀR the objective's matrix XᵀWX. The regression holds R⁻¹
as its `root`. At θ = θ̂ + R⁻¹u the objective has grown by ‖u‖², so the constrained solution has the
shortest u that meets the constraints. That holds under any quadratic penalty and with any absorbed
effects, since R allows for both.

A `Statement` is one parsed constraint, Σ weights·θ ≥ value or = value, and it binds if it holds
with equality. A `Design` describes a fit's columns. Related fits, such as folds or a search's
candidates, share the constraints but may differ in their columns. An aliased column is a linear
combination of earlier ones, so the data do not determine its coefficient.

A `Problem` is a design on some rows. A design's pieces are the groups of columns of its terms.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.linalg import null_space

from lsqformula.errors import DataError, InfeasibleError, OptionError, listing
from lsqformula.estimators.base import estimate_of
from lsqformula.formula import hypotheses
from lsqformula.formula.design import Design
from lsqformula.formula.hypotheses import Statement
from lsqformula.formula.terms import smooths
from lsqformula.linalg.bounds import Bounds, shortest
from lsqformula.linalg.precise import Array
from lsqformula.solving.estimate import Estimate
from lsqformula.solving.problem import Problem

# A singular value, or a coefficient's freedom to move, below this share of the whole is rounding.
_ROUNDING = 1e-10
# A constraint bears on an aliased column if it has this share in that column's relation.
_TIED = 1e-8


class Projection(NamedTuple):
    """A solution that has been moved to meet the constraints."""

    estimate: Estimate
    binding: tuple[int, ...]  # the statements that it meets with equality, by number


@dataclass(frozen=True)
class Constraints:
    """The statements of `constraints=`, as the user wrote them. An empty set of them is falsy."""

    texts: tuple[str, ...] = ()
    # Coefficients that a fit may lack, yet constraints may name, each with its term.
    related: tuple[tuple[str, str], ...] = ()
    # If given, the inequalities of these numbers hold as equalities, and the others are ignored.
    active: frozenset[int] | None = None

    def __bool__(self) -> bool:
        return bool(self.texts)

    def among(self, designs: Iterable[Design]) -> Self:
        """Return the constraints for one of several related fits, which have these designs."""
        pairs = (pair for design in designs for pair in zip(design.names, design.terms))
        return replace(self, related=tuple(dict.fromkeys((*self.related, *pairs))))

    def as_equalities(self, binding: Collection[int] = ()) -> Self:
        """Return the equalities, along with the `binding` inequalities held at their bounds."""
        return replace(self, active=frozenset(binding))

    @property
    def terms(self) -> set[str]:
        """The terms of the related fits that the constraints name."""
        if not self:
            return set()
        names, terms = zip(*self.related)
        statements = hypotheses.read(self.texts, list(names))
        return {terms[i] for statement in statements for i in statement.weights}

    def first_inequality(self, design: Design) -> str | None:
        """Return the text of the first statement that is an inequality, if any is."""
        statements = self._read(design)[1] if self else []
        return next((statement.text for statement in statements if not statement.equality), None)

    def project(self, problem: Problem, unconstrained: Estimate) -> Projection:
        """Return the solution nearest to an unconstrained one that meets the constraints."""
        # A fold or a group may lack levels or variation that all the rows have.
        is_subset = problem.rows.already_checked
        numbered = self._statements(unconstrained, is_subset) if self else {}
        if not numbered:
            return Projection(unconstrained, ())
        statements = list(numbered.values())
        regression = unconstrained.regression
        matrix, values, equal = bounds_of(statements, len(unconstrained.design.names))
        _refuse_aliased(unconstrained, statements, matrix, DataError if is_subset else OptionError)
        shortfall = values - matrix @ np.nan_to_num(unconstrained.theta.listed)
        solution = shortest(
            matrix @ unconstrained.loadings(regression.root).listed, shortfall, equal
        )
        if solution is None:
            raise infeasible(statements)
        step, binding = solution
        moved = regression.with_residual(regression.residual - regression.root.mixed(step[:, None]))
        final = estimate_of(problem, replace(moved, ssr=regression.ssr + step @ step))
        # A coefficient that is held at a number gets that number exactly.
        pinned = {
            index: statement.value / weight + 0.0
            for statement, binds in zip(statements, binding)
            if binds and len(statement.weights) == 1
            for index, weight in statement.weights.items()
        }
        estimate = replace(
            unconstrained, regression=final.regression, sums=final.sums, pinned=pinned
        )
        numbers = tuple(number for number, binds in zip(numbered, binding) if binds)
        return Projection(restricted(estimate, matrix[equal]), numbers)

    def _read(self, design: Design) -> tuple[list[str], list[Statement]]:
        """Return the names that a statement may use, the design's own first, and the statements."""
        absorbed = design.absorbed.labels if design.absorbed else ()
        known = list(dict.fromkeys((*design.names, *absorbed, *dict(self.related))))
        statements = hypotheses.read(self.texts, known)
        if design.penalised:
            _refuse_beside_reml(design, known, statements)
        return known, statements

    def _statements(self, unconstrained: Estimate, is_subset: bool) -> dict[int, Statement]:
        """Return the statements that apply to one fit's coefficients, by their numbers.

        A term that only related fits have is zero here. `is_subset` says that the rows are a fold
        or a group. What those leave undetermined could meet any constraint, so a statement that
        rests on it is dropped.
        """
        known, statements = self._read(unconstrained.design)
        is_determined = self._test_of_determined(unconstrained, known, is_subset)
        width = len(unconstrained.design.names)
        applicable = {}
        for number, statement in enumerate(statements):
            if self.active is not None:  # a binding inequality is an equality, and others are out
                if not (statement.equality or number in self.active):
                    continue
                statement = statement._replace(equality=True)
            if is_determined(statement.weights):
                weights_here = {i: weight for i, weight in statement.weights.items() if i < width}
                applicable[number] = statement._replace(weights=weights_here)
        return applicable

    def _test_of_determined(
        self, estimate: Estimate, known: list[str], is_subset: bool
    ) -> Callable[[dict[int, float]], bool]:
        """Return the test of whether a fit determines Σ weights·θ, with weights by `known` name.

        It does not determine a level that its rows lack, nor in a subset an aliased coefficient.
        A category that lacks the usual baseline has another, and determines only differences.
        """
        design = estimate.design
        term_of = dict(self.related)
        categorical = {
            piece.term
            for piece in design.pieces
            if any(coding.levels is not None for coding in piece.codings)
        }
        new_baselines = {name: term_of[name] for name in design.baselines if name in term_of}
        is_absent_level = [
            term_of.get(name) in categorical and name not in new_baselines
            for name in known[len(design.names) :]
        ]
        undetermined = [*(estimate.aliased & is_subset), *is_absent_level]

        def is_determined(weights: dict[int, float]) -> bool:
            on_intercept = weights.get(0, 0.0) if design.intercept else 0.0
            for term in new_baselines.values():
                on_levels = sum(w for i, w in weights.items() if term_of.get(known[i]) == term)
                if not np.isclose(on_levels, on_intercept):  # so a change of baseline would move it
                    return False
            return not any(undetermined[i] for i in weights)

        return is_determined


def _refuse_beside_reml(design: Design, known: list[str], statements: list[Statement]) -> None:
    """Refuse a statement on the coefficients of `s`, `shrink` or an absorbed category.

    Restricted maximum likelihood (REML) chooses the penalties of `s` and `shrink` with the
    constraints holding, which it can do only for constraints on ordinary columns. `known` lists the
    names that the statements' weights refer to, and a piece is the set of columns of one term.
    """
    pieces = [piece for piece in design.pieces if piece.penalised or piece is design.absorbed]
    term_of = {label: piece.term for piece in pieces for label in piece.labels}
    if design.absorbed is not None and design.absorbs_constant and design.intercept:
        term_of["Intercept"] = design.absorbed.term  # which is its baseline's effect
    monotone = [
        piece.term for piece in pieces if any(curve.direction for curve in smooths.curves_in(piece))
    ]
    for statement in statements:
        if monotone and not statement.equality:
            raise OptionError(
                f"The inequality {statement.text!r} does not combine with {monotone[0]}. Drop one "
                "of them, or write the constraint with '='."
            )
        for term in filter(None, (term_of.get(known[i]) for i in statement.weights)):
            raise OptionError(
                f"The constraint {statement.text!r} bears on the coefficients of {term}. Beside "
                "s() or shrink(), constraints can name neither those terms nor a very large "
                "category. Write ns() and C() in their place."
            )


def _refuse_aliased(
    unconstrained: Estimate, statements: list[Statement], matrix: Array, error: type[Exception]
) -> None:
    """Refuse a statement whose value the data cannot determine, because of an aliased column.

    `matrix` has a row of weights for each statement. The row must be orthogonal to every null
    vector, which is a change in θ that moves no fitted value.
    """
    design = unconstrained.design
    null = unconstrained.loadings(unconstrained.regression.null).listed
    for statement, row in zip(statements, matrix):
        tied = np.abs(row @ null) > _TIED * np.abs(row).max(initial=0.0)
        if tied.any():
            involved = np.isin(design.positions, unconstrained.regression.aliased[tied])
            aliased = [design.names[i] for i in np.flatnonzero(involved)]
            raise error(
                f"The constraint {statement.text!r} bears on columns that depend on each other, "
                f"through {listing(aliased)}. Remove that term, or add a small ridge=."
            )


def texts_of(stated: Any) -> tuple[str, ...]:
    """Return the value of `constraints=`, which is one statement or several, as a tuple."""
    return tuple(stated) if isinstance(stated, list | tuple) else (stated,)


def bounds_of(statements: Sequence[Statement], width: int) -> Bounds:
    """Return some statements about `width` coefficients as a matrix and a right-hand side."""
    rows = np.zeros((len(statements), width))
    for row, statement in zip(rows, statements):
        row[list(statement.weights)] = list(statement.weights.values())
    values = np.array([statement.value for statement in statements], float)
    equal = np.array([statement.equality for statement in statements], bool)
    return Bounds(rows, values, equal)


def infeasible(statements: Sequence[Statement]) -> InfeasibleError:
    """Return the error for statements that no θ meets."""
    return InfeasibleError(
        "The constraints are infeasible: no coefficients meet all of "
        f"{listing(dict.fromkeys(s.text for s in statements))}. Relax one."
    )


def restricted(estimate: Estimate, rows: Array) -> Estimate:
    """Return the estimate with `rows @ θ` held fixed: least squares in the directions left free.

    With θ = θ̂ + R⁻¹u, those directions are the null space N of `rows @ R⁻¹`. The estimate gets the
    root R⁻¹N and that many fewer parameters, so every covariance follows as for a smaller model.
    """
    if not rows.any():
        return estimate
    regression = estimate.regression
    loadings = estimate.loadings(regression.root).listed
    normals = rows[rows.any(axis=1)] @ loadings
    free = null_space(normals / np.linalg.norm(normals, axis=1, keepdims=True), _ROUNDING)
    # A coefficient that no free direction moves is fixed by the constraints.
    movement = np.linalg.norm(loadings @ free, axis=1)
    is_fixed = (movement <= _ROUNDING * np.linalg.norm(loadings, axis=1)) & loadings.any(axis=1)
    fixed = np.flatnonzero(is_fixed & ~estimate.aliased).tolist()
    return replace(
        estimate,
        regression=replace(regression, root=regression.root.mixed(free)),
        pinned={i: float(estimate.theta.listed[i]) for i in fixed} | estimate.pinned,
        constrained=True,
        effective_parameters=estimate.parameters - (len(regression.root) - free.shape[1]),
    )
