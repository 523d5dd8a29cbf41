"""A fit's prediction as one SQL expression.

A term's coefficients form an array with an axis for each factor, and the axes are summed out one
at a time. A category becomes a CASE over its levels. A spline becomes a CASE over its intervals,
with a polynomial in each, which is found by interpolating the spline's own basis.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise

import numpy as np

from lsqformula.data.dtypes import Array
from lsqformula.errors import UnavailableError, one_of
from lsqformula.formula.coding import Coding
from lsqformula.formula.expression import Call, Node, call, constant_value, term_of
from lsqformula.formula.terms.smooths import curve_of
from lsqformula.report.sql_expressions import NULL, Writer, literal, no_sql
from lsqformula.solving.estimate import Estimate

# These forms read η once, and have no EXP(−η), whose underflow is an error in PostgreSQL.
_MEANS = {
    "log": "EXP({0})",
    "logit": "(0.5 + 0.5 * TANH({0} / 2))",
    "cloglog": "(2 - 2 / (1 + TANH(EXP({0}) / 2)))",
}
Rest = Callable[[Array], str]  # writes a term's other factors, given their coefficients


def to_sql(estimate: Estimate, dialect: str) -> str:
    """Return the SQL for an estimate's prediction. See `Fit.to_sql`."""
    design = estimate.design
    writer = Writer(one_of(dialect, "dialect", ("duckdb", "postgres", "sqlite")), design.kinds)
    if estimate.process is not None or estimate.linearised:
        raise UnavailableError("There is no SQL for a fit with errors= or start=. Use predict.")
    if design.absorbs_random:
        term = design.absorbed_pieces[0].term
        raise UnavailableError(f"There is no SQL for {term} with so many groups. Use predict.")
    link = estimate.family.link_name if estimate.family else None
    if link and link not in _MEANS:
        raise UnavailableError(f"There is no SQL for link={link!r}. Use another link, or predict.")
    eta = _sum(list(_addends(estimate, writer)))
    if estimate.nonnegative:
        return f"CASE WHEN {eta} < 0 THEN 0e0 ELSE {eta} END"
    return _MEANS[link].format(eta) if link else eta


@contextmanager
def _naming(term: str) -> Iterator[None]:
    """Add the term's name and the remedy to a refusal."""
    try:
        yield
    except UnavailableError as error:
        raise UnavailableError(
            f"In the term {term}: {error} Compute it as a column, and fit on that."
        ) from None


def _addends(estimate: Estimate, writer: Writer) -> Iterator[str]:
    """Yield the parts of the linear predictor: the constant, terms, absorbed levels and offsets."""
    design, residual = estimate.design, estimate.regression.residual
    theta = -residual.matrix[:, 0] * design.scale
    theta[design.layout.targets] = 0.0
    yield literal(design.shift[design.layout.targets[0]] + theta[0] - theta @ design.shift)
    for piece, start, _ in design.layout.placed:
        shape = [coding.width for coding in piece.codings]
        own = theta[start : start + piece.width].reshape(shape, order="F") * piece.scale
        with _naming(piece.term):
            yield _product(writer, piece.codings, own)
    for coding, start in zip(design.absorbed_codings, design.level_starts):
        assert residual.offsets is not None and coding.levels is not None
        effects = residual.offsets[start : start + coding.level_count, 0]
        cases = dict(zip(coding.levels.tolist(), map(literal, effects)))
        with _naming(coding.name):
            yield writer.lookup(coding.node, cases, literal(effects[-1]) if coding.shrunk else NULL)
    for name, node in design.offsets:
        with _naming(name):
            yield writer.number(node)


def _sum(parts: Sequence[str]) -> str:
    """Add in halves, since databases limit the depth of an expression."""
    if len(parts) > 50:
        parts = [_sum(parts[: len(parts) // 2]), _sum(parts[len(parts) // 2 :])]
    return f"({' + '.join(parts)})"


def _product(writer: Writer, codings: Sequence[Coding], theta: Array) -> str:
    """Write the product of some factors, whose coefficients have an axis for each."""
    if not codings:
        return literal(theta.item())
    coding, node = codings[0], codings[0].node

    def rest(weights: Array) -> str:
        return _product(writer, codings[1:], np.tensordot(weights, theta, 1))

    if coding.levels is not None:
        rows = (
            np.asarray(coding.picks == level) if coding.matrix is None else coding.matrix[:, level]
            for level in range(len(coding.levels))
        )
        cases = dict(zip(coding.levels.tolist(), map(rest, rows)))
        return writer.lookup(node, cases, rest(np.zeros(coding.width)) if coding.shrunk else NULL)
    if coding.picks is None:
        return f"{writer.number(node)} * {rest(np.ones(1))}"
    if not isinstance(node, Call):
        raise no_sql(node)
    if node.function == "standardised":
        scales, *inputs = node.args
        columns = [
            writer.number(call("divide", call("subtract", call("clip", x, low, high), mean), sd))
            for x, (mean, sd, low, high) in zip(inputs, constant_value(scales))
        ]
    elif node.function == "hinge":
        columns = [writer.number(call("hinge", node.args[0], knot)) for knot in node.args[1:]]
    else:
        return _piecewise(writer, node, coding.picks, rest)
    return _sum([f"{columns[k]} * {rest(coding.picks == k)}" for k in coding.picked])


def _shape(node: Call) -> tuple[Node, Sequence[float], int, int]:
    """Return a spline's input, its knots, its degree, and its degree beyond the outer knots."""
    x, name = node.args[0], node.function
    if name == "curve":
        curve = curve_of(node)
        x = call("remainder", x, curve.knots[-1]) if curve.cyclic else x
        return x, curve.knots, curve.degree, 1
    if name not in ("natural_spline", "b_spline", "cubic_spline"):
        raise no_sql(node)
    knots, option, *others = map(constant_value, node.args[1:])
    if name == "natural_spline":
        return x, knots, 3, 1
    if others[-1] in ("extend", "clip"):
        if name == "b_spline" and option:  # its degree
            return x, knots, option, option if others[-1] == "extend" else 1
        if name == "cubic_spline" and not option:  # whether it is cyclic
            return x, knots, 3, 1
    raise no_sql(node)


def _piecewise(writer: Writer, node: Call, picks: Array, rest: Rest) -> str:
    """Write a basis of polynomials or of splines."""

    def polynomial(x: str, start: float, width: float, degree: int, low: float = 0.0) -> str:
        """Interpolate at Chebyshev points from `low` to 1, in u = (x − start) / width."""
        compute = term_of(node).compute
        assert compute
        points = low + (1 - low) * (np.polynomial.chebyshev.chebpts1(degree + 1) + 1) / 2
        at = start + width * points
        basis = compute(at, *map(constant_value, node.args[1:]))[picks]
        powers = np.linalg.solve(np.vander((at - start) / width), basis.T)
        u = f"(({x} - {literal(start)}) / {literal(width)})"
        sql = rest(powers[0])
        for weights in powers[1:]:  # Horner's rule
            sql = f"({sql} * {u} + {rest(weights)})"
        return sql

    if node.function in ("orthogonal", "powers"):
        first, second, *third = map(constant_value, node.args[1:])
        x = writer.number(node.args[0])
        if node.function == "powers":
            return polynomial(x, second, third[0], first, -1.0)
        return polynomial(x, first[0], 2 * second[1], len(first), -1.0)
    inner, tied, degree, beyond = _shape(node)
    x, knots = writer.number(inner), np.unique(tied)
    span = knots[-1] - knots[0]
    parts = [polynomial(x, knots[0], -span, beyond)]
    parts += [polynomial(x, a, b - a, degree) for a, b in pairwise(knots)]
    whens = " ".join(f"WHEN {x} < {literal(knot)} THEN {part}" for knot, part in zip(knots, parts))
    return f"CASE {whens} ELSE {polynomial(x, knots[-1], span, beyond)} END"
