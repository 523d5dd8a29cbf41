"""One term of a fitted formula in SQL: a product of factors, times the term's coefficients.

A `Coding` is one factor's columns: a number, a category's indicators or contrasts, or a basis such
as a spline's. The coefficients θ have an axis for each factor, and the axes are summed out one at a
time. A category becomes a CASE over its levels. A spline becomes a CASE over the intervals between
its knots, with a polynomial in each, which is found by interpolating the spline's own basis.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from lsqformula.data.dtypes import Array
from lsqformula.formula.coding import Coding
from lsqformula.formula.expression import Call, Node, call, constant_value, term_of
from lsqformula.formula.terms.smooths import curve_of
from lsqformula.report.sql_expressions import Writer, no_sql
from lsqformula.report.sql_syntax import NULL, ZERO, added, horner, literal


def by_level(writer: Writer, coding: Coding, values: Iterable[str], unseen: str) -> str:
    """Write a choice by a category, from the SQL for each of its levels and for any other."""
    assert coding.levels is not None
    return writer.lookup(coding.node, dict(zip(coding.levels.tolist(), values)), unseen)


@dataclass(frozen=True)
class Product:
    """Writes the product of some factors.

    With `omit_zeros`, a part whose coefficients are all zero is 0 even if an input is missing or a
    level unseen, which makes the SQL far shorter where most are.
    """

    writer: Writer
    codings: Sequence[Coding]
    omit_zeros: bool = False

    def write(self, theta: Array) -> str:
        """Return the SQL, given coefficients with an axis for each factor."""
        if not self.codings:
            return literal(theta.item())
        if self.omit_zeros and not theta.any():
            return ZERO
        coding = self.codings[0]
        others = replace(self, codings=self.codings[1:])
        if coding.levels is not None:
            return self._category(coding, others, theta)
        if coding.picks is None:
            return f"{self.writer.number(coding.node)} * {others.write(theta[0])}"
        if not isinstance(coding.node, Call):
            raise no_sql(coding.node)
        columns = _separate_columns(coding.node)
        if columns is None:
            return _Basis(coding.node, coding.picks, theta, others).write()
        numbers = (self.writer.number(columns[pick]) for pick in coding.picked)
        return added([f"{x} * {others.write(part)}" for x, part in zip(numbers, theta)])

    def _category(self, coding: Coding, others: "Product", theta: Array) -> str:
        """Write a CASE, in which each level has its own coefficients for the other factors."""
        assert coding.levels is not None
        if coding.matrix is None:
            level_theta = np.zeros((len(coding.levels), *theta.shape[1:]))
            level_theta[coding.picks] = theta
        else:
            level_theta = np.tensordot(coding.matrix.T, theta, 1)
        has_no_effect = coding.shrunk or self.omit_zeros
        unseen = others.write(np.zeros(theta.shape[1:])) if has_no_effect else NULL
        return by_level(self.writer, coding, map(others.write, level_theta), unseen)


def _separate_columns(node: Call) -> list[Node] | None:
    """Return an expression for each column of `shrink_slopes` or `hinge`, or else None."""
    if node.function == "hinge":
        x, *knots = node.args
        return [call("hinge", x, knot) for knot in knots]
    if node.function != "standardised":
        return None
    scales, *inputs = node.args
    return [
        call("divide", call("subtract", call("clip", x, low, high), mean), sd)
        for x, (mean, sd, low, high) in zip(inputs, constant_value(scales))
    ]


class _Spline(NamedTuple):
    """Where a spline changes from one polynomial to the next, and their degrees."""

    x: Node
    knots: Sequence[float]
    degree: int
    degree_outside: int = 1  # beyond the outer knots

    @classmethod
    def of(cls, node: Call) -> "_Spline":
        """Read a learned call of a spline, or refuse any other function."""
        x = node.args[0]
        if node.function == "curve":
            curve = curve_of(node)
            return cls(_wrapped(x, curve.knots) if curve.cyclic else x, curve.knots, curve.degree)
        if node.function == "natural_spline":
            return cls(x, constant_value(node.args[1]), 3)
        if node.function == "b_spline":
            knots, degree, _, outside = map(constant_value, node.args[1:])
            if degree and outside in ("extend", "clip"):
                return cls(x, knots, degree, degree if outside == "extend" else 1)
        if node.function == "cubic_spline":
            knots, cyclic, _, outside = map(constant_value, node.args[1:])
            if outside in ("extend", "clip"):
                return cls(_wrapped(x, knots) if cyclic and outside == "extend" else x, knots, 3)
        raise no_sql(node)


def _wrapped(x: Node, knots: Sequence[float]) -> Node:
    """Return x moved by whole periods into the range of a cyclic spline's knots."""
    if knots[0] == 0:
        return call("remainder", x, knots[-1])
    past_start = call("remainder", call("subtract", x, knots[0]), knots[-1] - knots[0])
    return call("add", knots[0], past_start)


@dataclass(frozen=True)
class _Basis:
    """Writes a basis of polynomials or splines, whose columns `picks` have the coefficients θ."""

    node: Call
    picks: Array
    theta: Array
    others: Product  # the term's later factors, which have the later axes of θ

    def write(self) -> str:
        """Return one polynomial for `poly`, and for a spline a CASE with one for each interval."""
        node, writer = self.node, self.others.writer
        if node.function == "powers":
            degree, centre, scale = map(constant_value, node.args[1:])
            return self._polynomial(writer.continuous(node.args[0]), centre, scale, degree)
        if node.function == "orthogonal":  # its first centre and second norm are x's mean and SD
            centres, norms = map(constant_value, node.args[1:])
            x = writer.continuous(node.args[0])
            return self._polynomial(x, centres[0], 2 * norms[1], len(centres))
        spline = _Spline.of(node)
        x = writer.continuous(spline.x)
        knots = np.unique(spline.knots)
        span = knots[-1] - knots[0]
        edges = [knots[0] - span, *knots, knots[-1] + span]
        degrees = [
            spline.degree_outside,
            *[spline.degree] * (len(knots) - 1),
            spline.degree_outside,
        ]
        *below, last = (
            self._polynomial(x, (low + high) / 2, (high - low) / 2, degree)
            for (low, high), degree in zip(pairwise(edges), degrees)
        )
        whens = (f"WHEN {x} < {literal(knot)} THEN {part}" for knot, part in zip(knots, below))
        return f"CASE {' '.join(whens)} ELSE {last} END"

    def _polynomial(self, x: str, centre: float, radius: float, degree: int) -> str:
        """Write the polynomial in u = (x − centre) / radius that equals the basis for |u| < 1.

        It interpolates at Chebyshev points, which keeps the equations well conditioned.
        """
        compute = term_of(self.node).compute
        assert compute
        points = centre + radius * np.polynomial.chebyshev.chebpts1(degree + 1)
        basis = compute(points, *map(constant_value, self.node.args[1:]))[self.picks]
        by_power = np.linalg.solve(np.vander((points - centre) / radius), basis.T)
        coefficients = [self.others.write(part) for part in np.tensordot(by_power, self.theta, 1)]
        return horner(coefficients, f"(({x} - {literal(centre)}) / {literal(radius)})")
