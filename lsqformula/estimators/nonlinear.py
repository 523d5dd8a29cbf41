"""Nonlinear least squares, where the formula's right side is a curve in named parameters θ.

The curve is held as an expression tree, a `Node`, and its Jacobian J has a column for its
derivative in each parameter. The derivatives are symbolic where they can be, and otherwise central
differences. The `Tangent` at a point is the linear regression of the residuals on J there, held as
R and Qᵀr for J = QR. The Levenberg-Marquardt method steps from one to the next, and a `Descent`
records where it ended.

A `Problem` is a model's columns on some rows. Its `design` describes the columns, and its Gram is
their weighted cross-products.
"""

import math
import numbers
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from lsqformula.errors import (
    DataError,
    FormulaError,
    LsqError,
    OptionError,
    UnknownColumnError,
    listing,
)
from lsqformula.estimators import constraints, differences, tangent
from lsqformula.estimators.base import Estimator
from lsqformula.estimators.least_squares import LeastSquares
from lsqformula.formula import hypotheses
from lsqformula.formula.bind import plan_curve
from lsqformula.formula.design import Design
from lsqformula.formula.evaluate import Table
from lsqformula.formula.expression import Named, Node, column_names, reads_clock, term_of, walk
from lsqformula.formula.formula import Formula
from lsqformula.formula.scope import Schema
from lsqformula.formula.terms import derivatives
from lsqformula.linalg import gram as grams
from lsqformula.linalg import marquardt
from lsqformula.linalg.block import Combination
from lsqformula.linalg.bounds import Bounds
from lsqformula.linalg.marquardt import Descent, Tangent
from lsqformula.linalg.precise import Array
from lsqformula.linalg.solve import Regression
from lsqformula.rows.rows import Rows
from lsqformula.solving import bootstrap
from lsqformula.solving.covariance import Covariance, StandardErrors
from lsqformula.solving.estimate import Estimate, Sums
from lsqformula.solving.problem import Problem

# How often a search starts again because its end needs other steps for its differences.
_RESTARTS = 3
# Enough rows to bring a curve within about 1% of its optimum.
_SAMPLE_ROWS = 10_000


@dataclass(frozen=True)
class Nonlinear(Estimator):
    """Minimises Σwr² over the parameters of a curve, from starting values."""

    start: tuple[tuple[str, float], ...]
    constraints: tuple[str, ...] = ()
    keywords = ("start", "constraints")
    method = "nonlinear least squares"
    gaussian = True

    @classmethod
    def from_keywords(cls, **given: Any) -> Estimator:
        """Check that `start=` gives each parameter a finite number, and make the estimator."""
        start = given["start"]
        if not (isinstance(start, Mapping | pd.Series) and len(start)):
            raise OptionError(
                "start= gives each parameter a first guess, as in {'a': 1, 'k': 0.1}."
            )
        for name, value in start.items():
            if not (
                isinstance(name, str) and isinstance(value, numbers.Real) and math.isfinite(value)
            ):
                raise OptionError(
                    f"start= needs a name and a finite number, not {name!r}: {value!r}."
                )
        values = tuple((str(name), float(value)) for name, value in start.items())
        return cls(values, constraints.texts_of(given.get("constraints", ())))

    @property
    def parameters(self) -> list[str]:
        return [name for name, _ in self.start]

    def names(self, design: Design) -> list[str]:
        return self.parameters

    def bind(
        self, text: str, schema: Schema, scope: Mapping[str, Any], reserved: Collection[str]
    ) -> Formula:
        """Read the right side as arithmetic, and check that it uses each parameter validly."""
        if clashing := [name for name in self.parameters if name in schema.columns]:
            raise FormulaError(
                f"{listing(clashing)} is both a parameter in start= and a column. Rename one of "
                "them."
            )
        try:
            formula = plan_curve(text, schema, scope, dict(self.start))
        except UnknownColumnError as error:
            raise FormulaError(
                f"{error} If it is a parameter, give it a value in start=."
            ) from None
        curve = formula.factors[0].node
        used = derivatives.parameters(curve)
        if unused := [name for name in self.parameters if name not in used]:
            raise FormulaError(
                f"The right side never uses {listing(unused)}. Add it, or remove it from start=."
            )
        if not (column_names(curve) or formula.temporal):
            raise FormulaError("The right side reads no column. For a mean, fit 'y ~ 1' alone.")
        for node in walk(curve):
            term = term_of(node)
            if (term.learn or reads_clock(node) or term.outermost) and derivatives.parameters(node):
                raise FormulaError(
                    f"The parameter {derivatives.parameters(node)[0]!r} cannot stand inside "
                    f"{term.name}(). Apply that to columns alone."
                )
        return formula

    def fit(self, problem: Problem) -> Estimate:
        """Fit the curve. With very many rows, a sample takes the first steps to save time."""
        (coding,) = problem.design.codings
        if coding.picks is not None or coding.levels is not None:
            raise FormulaError("With start=, the right side must give one number for each row.")
        # If that fails, the sample may be to blame, so all the rows are tried from the start.
        # A curve with a kink gets no sample, which would have minima of its own near the kink.
        sample = None if derivatives.kinked(coding.node) else _sample(problem)
        if sample is not None:
            with suppress(LsqError):
                rough = self._search(coding.node, sample)
                return self._started_at(rough)._search(coding.node, problem)
        return self._search(coding.node, problem)

    def _started_at(self, estimate: Estimate) -> "Nonlinear":
        """Return this estimator with an estimate's coefficients as its starting values."""
        return replace(self, start=tuple(zip(self.parameters, estimate.theta.listed.tolist())))

    def _search(self, node: Node, problem: Problem) -> Estimate:
        """Minimise by Levenberg-Marquardt within the constraints, and check the result."""
        curve = _Curve(node, problem, dict(self.start))
        names = self.parameters
        statements = hypotheses.read(self.constraints, names) if self.constraints else []
        bounds = constraints.bounds_of(statements, len(names))
        start = np.array([value for _, value in self.start])
        theta = bounds.nearest(start, np.diag(_sizes(start)))
        if theta is None:
            raise constraints.infeasible(statements)
        search = curve.search(theta, bounds)
        if search is None:
            raise _not_finite(problem, tangent.format_parameters(names, theta))
        search = _past_a_saddle(curve, search, bounds)
        remedy = "Give other values in start=, bound them with constraints=, or use fewer."
        tangent.check(search, names, remedy, exact=not curve.steps.names)
        if curve.steps.rough:
            raise DataError(
                f"The curve has no derivative in {listing(curve.steps.rough)} at "
                f"{tangent.format_parameters(names, search.theta)}: it jumps there, or is "
                "computed too roughly. Make the function smooth, and let it work in float64."
            )
        held = bounds.binding(search.theta)
        unconstrained = curve.estimate(search.theta, search.tangent.factor)
        estimate = constraints.restricted(unconstrained, bounds.rows[held])
        binding = compress(statements, held)
        reached = dict.fromkeys(statement.text for statement in binding if not statement.equality)
        note = f"The fit lies on the bound {listing(reached)}. Standard errors take that as given."
        return replace(estimate, notes=(note,)) if reached else estimate

    def covariance(
        self, problem: Problem, estimate: Estimate, asked: StandardErrors
    ) -> Covariance | None:
        """Return the covariance of least squares on the Jacobian, or that of a bootstrap."""
        if asked.kind != "bootstrap":
            return LeastSquares().covariance(problem, estimate, asked)
        refit = partial(self._started_at(estimate)._search, estimate.design.offsets[0].node)
        return bootstrap.refitted(refit, problem, estimate, asked)


def _past_a_saddle(curve: "_Curve", search: Descent, bounds: Bounds) -> Descent:
    """Search again from a little way along any undetermined directions, and keep the better.

    Parts of a curve that start alike, such as two exponentials, stay alike at every step. They end
    at a saddle point, where the Jacobian is singular though the minimum's is not.
    """
    exact = not curve.steps.names
    flat = tangent.undetermined(search.tangent, exact)
    if not len(flat):
        return search
    sizes = _sizes(search.theta)
    away = np.random.default_rng(0).normal(size=len(flat)) @ flat / search.tangent.scales
    start = bounds.nearest(search.theta + 0.1 * away / np.abs(away / sizes).max(), np.diag(sizes))
    other = None
    with suppress(LsqError):  # the caller's function may refuse a point that they never asked for
        other = None if start is None else curve.search(start, bounds)
    if other is None or not other.converged or len(tangent.undetermined(other.tangent, exact)):
        return search
    return other if other.tangent.ssr < search.tangent.ssr else search


def _sizes(theta: Array) -> Array:
    """Return the units in which to measure a move from θ: each parameter's size, or 1 at zero."""
    return np.where(theta == 0, 1.0, np.abs(theta))


def _not_finite(problem: Problem, start: str) -> DataError:
    """Make the error for a start at which the curve is not finite. The data may be at fault."""
    message = f"The curve or its slope is not finite at {start}. Give other values in start="
    try:
        problem.accumulate()
    except DataError as error:
        return DataError(f"{message}, or mend the data. {error}")
    return DataError(f"{message}.")


def _with_equalities(linear: Tangent, bounds: Bounds) -> Tangent:
    """Append the equalities to the Jacobian as rows, since they may determine what data do not.

    They add nothing in the directions that they leave free.
    """
    rows = bounds.rows[bounds.equal & bounds.rows.any(axis=1)]
    rows = rows / np.linalg.norm(rows / linear.scales, axis=1, keepdims=True)
    return linear._replace(factor=np.vstack([linear.factor, rows]))


def _sample(problem: Problem) -> Problem | None:
    """Return the problem on a sample, if it has very many rows in memory and no time order."""
    rows = problem.rows
    table = rows.table
    if table is None or table.size < 10 * _SAMPLE_ROWS or table.clock:
        return None
    batch = rows.sample_rows(_SAMPLE_ROWS)
    columns = {name: column.iloc[batch.at] for name, column in table.columns.items()}
    selection = replace(rows.selection, filters=())
    return Problem(problem.design, Rows(rows.source, selection, Table(columns, batch.size)))


class _Curve:
    """A curve on a problem's rows, as a linear problem at any values of its parameters."""

    def __init__(self, node: Node, problem: Problem, start: dict[str, float]) -> None:
        self.node = node
        self.problem = problem
        self.start = start
        self.steps = differences.Steps(node, start)  # of the derivatives that are differences
        self.exact = {name: derivatives.derivative(node, name, 0.0) for name in start}
        self._solved: dict[bytes, tuple[Regression, Sums]] = {}  # at each θ that was visited

    def _expressions(self, theta: Array) -> tuple[Named, dict[str, Node]]:
        """Return expressions for the curve and for its Jacobian's columns at a point."""
        values = dict(zip(self.start, theta.tolist()))
        jacobian = dict(self.exact)
        for name, step in self.steps.at(values).items():
            jacobian[name] = derivatives.derivative(self.node, name, step)
        curve = Named("the curve", derivatives.at(self.node, values))
        return curve, {name: derivatives.at(node, values) for name, node in jacobian.items()}

    def search(self, theta: Array, bounds: Bounds) -> Descent | None:
        """Descend from θ to a minimum, or return None if the curve or J is not finite at θ.

        If the minimum needs other step sizes for its central differences, the descent resumes with
        those.
        """
        names = list(self.start)
        search = None
        kinked = sorted(map(names.index, derivatives.kinked(self.node)))
        for _ in range(1 + _RESTARTS):
            improved = self.steps.improve(dict(zip(names, theta.tolist())), self.problem.rows)
            if search and not improved:
                break
            first = self.tangent(theta)
            if first is None:
                break
            search = marquardt.least_squares(self.tangent, theta, first, bounds, kinked)
            theta = search.theta
        return search and search._replace(tangent=_with_equalities(search.tangent, bounds))

    def tangent(self, theta: Array) -> Tangent | None:
        """Regress the residuals on the Jacobian at θ, or return None if either is not finite."""
        curve, jacobian = self._expressions(theta)
        problem = tangent.problem_of(self.problem, jacobian, [curve])
        if self.steps.names and (table := problem.rows.table):
            # A table keeps what the caller's code gives, so each point gets one to throw away.
            problem = replace(problem, rows=replace(problem.rows, table=table.without_cache()))
        design = problem.design
        gram = grams.accumulate(problem)
        if not np.isfinite(gram.cross).all():
            return None
        regression = problem.with_gram(gram).solve(targets=design.layout.targets[:1])
        sums = Sums.of(design, gram, gram.cross[0].diagonal()[design.layout.targets[0]])
        self._solved[theta.tobytes()] = regression, sums
        return Tangent.of(regression, design.positions, sums.rows, np.sqrt(sums.response))

    def estimate(self, theta: Array, factor: Array) -> Estimate:
        """Return the estimate at a θ that the search visited. `factor` is R in J = QR.

        It is the linear model with the columns J and the offset f(θ) − Jθ. Its `root` is R⁻¹, from
        which the covariance follows.
        """
        curve, jacobian = self._expressions(theta)
        rest = Named("its tangent", derivatives.combination((-theta).tolist(), jacobian.values()))
        regression, sums = self._solved[theta.tobytes()]
        linear = tangent.problem_of(self.problem, jacobian, [curve, rest])
        root = np.zeros((linear.design.layout.size, len(theta)))
        root[linear.design.positions] = np.linalg.inv(np.linalg.qr(factor, mode="r"))
        full = replace(
            regression.unrestricted(), root=Combination(root), kept=linear.design.positions
        )
        return tangent.estimate_at(linear, full, theta, sums)
