"""Least squares under linear equalities and inequalities, on the Cholesky factor.

With θ = θ̂ + R⁻¹u the squared error grows by ‖u‖², so the task is the shortest u that meets the
constraints. Lawson and Hanson reduce that to non-negative least squares.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from lsqformula.errors import DataError, InfeasibleError, OptionError, listing
from lsqformula.estimators.least_squares import Estimator
from lsqformula.estimators.penalties import Penalised
from lsqformula.formula import hypotheses
from lsqformula.formula.design import Design
from lsqformula.formula.hypotheses import Statement
from lsqformula.linalg.precise import Array
from lsqformula.solving.estimate import Estimate
from lsqformula.solving.problem import Problem


@dataclass(frozen=True)
class Constrained(Estimator):
    """Minimises what another estimator does, among the θ that meet some statements."""

    constraints: tuple[str, ...]
    free: Estimator  # least squares, or ridge
    # Coefficients that a fit may lack, yet constraints may name, each with its term.
    related: tuple[tuple[str, str], ...] = ()
    keywords = ("constraints", "ridge")

    @classmethod
    def from_keywords(cls, **given: Any) -> Estimator:
        stated = given.pop("constraints")
        constraints = tuple(stated) if isinstance(stated, list | tuple) else (stated,)
        free = Penalised.from_keywords(**given)
        if free.ridge_weight is None:
            raise OptionError(f"constraints= does not combine with {free.method}. Give a number.")
        return cls(constraints, free) if constraints else free

    @property
    def method(self) -> str:
        return " and ".join(filter(None, (self.free.method, "constraints")))

    def among(self, designs: Callable[[], Iterable[Design]]) -> Self:
        pairs = (pair for design in designs() for pair in zip(design.names, design.terms))
        return replace(self, related=tuple(dict.fromkeys((*self.related, *pairs))))

    @property
    def terms(self) -> set[str]:
        """The terms of the related fits that the constraints name."""
        names, terms = zip(*self.related)
        statements = hypotheses.read(self.constraints, list(names))
        return {terms[i] for statement in statements for i in statement.weights}

    def fit(self, problem: Problem) -> Estimate:
        start, partial = self.free.fit(problem), problem.rows.vetted
        if not (statements := _statements(self, start, partial)):
            return start
        found = _constrain(start, statements, partial)
        return replace(
            found, sums=found.sums._replace(ssr=problem.squares(found.regression.residual))
        )


def _statements(estimator: Constrained, start: Estimate, partial: bool) -> list[Statement]:
    """The constraints on one fit's coefficients. `partial` rows are a fold or group.

    A term that only related fits have is zero here. What these rows leave undetermined could meet
    any constraint, so one that rests on it is dropped.
    """
    design, terms = start.design, dict(estimator.related)
    known, width = list(dict.fromkeys((*design.names, *terms))), len(design.names)
    leveled = {p.term for p in design.pieces if any(c.levels is not None for c in p.codings)}
    # A category that lacks the usual baseline has its own, and determines only differences.
    rebased = {name: terms[name] for name in design.baselines if name in known[width:]}
    absent = [terms[name] in leveled and name not in rebased for name in known[width:]]
    free = [*(start.aliased & partial), *absent]

    def is_determined(weights: dict[int, float]) -> bool:
        constant = weights.get(0, 0.0) if design.intercept else 0.0
        for term in rebased.values():
            total = sum(weight for i, weight in weights.items() if terms.get(known[i]) == term)
            if not np.isclose(total, constant):
                return False
        return not any(free[i] for i in weights)

    return [
        statement._replace(weights={i: w for i, w in statement.weights.items() if i < width})
        for statement in hypotheses.read(estimator.constraints, known)
        if is_determined(statement.weights)
    ]


def _constrain(start: Estimate, statements: list[Statement], partial: bool) -> Estimate:
    """The coefficients nearest to the unconstrained ones that meet the statements."""
    regression, names = start.regression, start.design.names
    matrix = np.zeros((len(statements), len(names)))
    for row, statement in zip(matrix, statements):
        row[list(statement.weights)] = list(statement.weights.values())
    null = start.loadings(regression.null).listed
    for statement, row in zip(statements, matrix):
        if (tied := np.abs(row @ null) > 1e-8 * np.abs(row).max()).any():
            involved = np.isin(start.design.positions, regression.aliased[tied])
            aliased = [names[i] for i in np.flatnonzero(involved)]
            raise (DataError if partial else OptionError)(
                f"The constraint {statement.text!r} bears on columns that depend on each other, "
                f"through {listing(aliased)}. Remove that term, or add a small ridge=."
            )
    bounds = np.array([s.value for s in statements]) - matrix @ np.nan_to_num(start.theta.listed)
    equal = np.array([s.equality for s in statements])
    found = shortest(matrix @ start.loadings(regression.root).listed, bounds, equal)
    if found is None:
        raise InfeasibleError(
            "The constraints are infeasible: no coefficients meet all of "
            f"{listing(dict.fromkeys(s.text for s in statements))}. Relax one."
        )
    step, binding = found
    residual = regression.residual - regression.root.mixed(step[:, None])
    pinned = {
        index: statement.value / weight + 0.0
        for statement, binds in zip(statements, binding)
        if binds and len(statement.weights) == 1
        for index, weight in statement.weights.items()
    }
    return replace(start, regression=regression.with_residual(residual), pinned=pinned)


def shortest(rows: Array, bounds: Array, equal: Array) -> tuple[Array, Array] | None:
    """The shortest u with `rows @ u >= bounds`, or equality where marked, and the rows that bind.

    None if there is no such u.
    """
    from scipy.optimize import nnls  # slow to import

    norms = np.linalg.norm(rows, axis=1)
    norms[norms == 0] = 1.0
    rows, bounds = rows / norms[:, None], bounds / norms

    def meet(binding: Array) -> Array:
        return np.linalg.lstsq(rows[binding], bounds[binding], rcond=1e-12)[0]

    binding, step = equal.copy(), meet(equal)
    shortfall = (bounds - rows @ step)[~equal]
    if (shortfall > 0).any():
        free = rows[~equal]
        free = free - np.linalg.lstsq(rows[equal].T, free.T, rcond=1e-12)[0].T @ rows[equal]
        system = np.vstack([free.T, shortfall / shortfall.max()])
        goal = np.append(np.zeros(len(step)), 1.0)
        binding[~equal] = nnls(system, goal, maxiter=50 * len(free) + 100)[0] > 0
        step = meet(binding)
    miss = bounds - rows @ step
    tolerance = 1e-9 * (np.abs(bounds) + np.linalg.norm(step))
    return (step, binding) if (np.where(equal, np.abs(miss), miss) <= tolerance).all() else None
