"""A fit's prediction as one SQL expression.

The prediction is the inverse link of the linear predictor η, which is a sum over the model's terms.
`sql_terms` writes each term. This file adds them up, applies the link, and makes the result NULL
for a row that the fitted rows do not determine.

A piece is one term's columns of the design matrix. The fit holds η as a `Combination`: a weight for
each column, after it is shifted and scaled, and an effect for each absorbed level, which is a level
of a large category that has no column.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from lsqformula.data.dtypes import Array
from lsqformula.errors import UnavailableError, one_of
from lsqformula.formula.coding import Coding, Piece
from lsqformula.formula.design import Design
from lsqformula.formula.expression import Call, Column
from lsqformula.formula.levels import MISSING_LEVEL
from lsqformula.linalg.absorb import CrossedAbsorber
from lsqformula.linalg.block import Combination
from lsqformula.linalg.solve import SLACK_OF_ROW
from lsqformula.report import sql_terms
from lsqformula.report.sql_expressions import Writer
from lsqformula.report.sql_syntax import (
    DIALECTS,
    NULL,
    ZERO,
    added,
    computed_once,
    literal,
    with_names,
)
from lsqformula.results.forecast.back_transform import VALUE, BackTransform
from lsqformula.results.model import Model
from lsqformula.results.prediction import quadrature_for
from lsqformula.solving.estimate import Estimate

# The inverse links. They read η once, and avoid EXP(−η), whose underflow is an error in PostgreSQL.
_MEANS = {
    "log": "EXP({0})",
    "logit": "(0.5 + 0.5 * TANH({0} / 2))",
    "cloglog": "(2 - 2 / (1 + TANH(EXP({0}) / 2)))",
}
# Beyond so many characters, a subquery saves a database more time than it costs.
_LONG = 30_000
# How far a determined row may be from zero along the null vector of several absorbed effects.
_SLACK_OF_EFFECTS = 1e-6
# The slack of a column of zeros is 0, but the polynomials that stand for a spline are rounded.
_LEAST_SLACK = 1e-13
# A level's weight in a relation is rounding if it is below this share of the relation's slack.
_NEGLIGIBLE = 1e-2


def of_model(model: Model, dialect: str, original: bool | str) -> str:
    """Return the SQL for a model's prediction. See `Fit.to_sql`."""
    prediction = _left_side(model.estimate, dialect)
    if not original:
        return prediction
    response = model.estimate.design.responses[0]
    back_transform = BackTransform.of(response)
    quadrature = quadrature_for(model, back_transform, original)

    def undone(value: str) -> str:
        writer = Writer(dialect, model.estimate.design.kinds, written={VALUE: value})
        with _naming(response.name):
            return writer.number(back_transform.node)

    if quadrature is None:
        return undone(prediction)

    def smeared(value: str) -> str:
        pairs = (map(literal, pair) for pair in quadrature.T)
        return added([f"{weight} * {undone(f'({value} + {point})')}" for point, weight in pairs])

    return computed_once(prediction, smeared, dialect)


def _left_side(estimate: Estimate, dialect: str) -> str:
    """Write the prediction of the formula's left side, as that was written."""
    writer = Writer(one_of(dialect, "dialect", DIALECTS), estimate.design.kinds)
    if estimate.process is not None:
        raise UnavailableError(
            "There is no SQL for a fit with errors=, since it reads earlier rows. Use predict."
        )
    prediction = _mean(estimate, writer, _linear_predictor(estimate, writer))
    conditions = " AND ".join([*_conditions(estimate, writer), *_spellings(estimate, writer)])
    return f"CASE WHEN {conditions} THEN {prediction} END" if conditions else prediction


def _linear_predictor(estimate: Estimate, writer: Writer) -> str:
    """Write η. Curves and categories repeat their inputs, so a long η names each in a subquery."""
    eta = added(list(_addends(estimate, writer)))
    if len(eta) <= _LONG:
        return eta
    names: dict[str, str] = {}
    eta = added(list(_addends(estimate, replace(writer, names=names))))
    return with_names(eta, names, writer.dialect)


def _mean(estimate: Estimate, writer: Writer, eta: str) -> str:
    """Write the prediction on the response's scale, from the SQL for the linear predictor."""
    if estimate.nonnegative:
        eta = _limited(eta, "<", 0.0, writer)
    if estimate.ceiling is not None:
        eta = _limited(eta, ">", np.log(estimate.ceiling), writer)
    if estimate.family is None:
        return eta
    link = estimate.family.link_name
    return writer.normal_cdf(eta) if link == "probit" else _MEANS[link].format(eta)


def _limited(eta: str, beyond: str, limit: float, writer: Writer) -> str:
    """Write η, or a limit where η is `beyond` it. LEAST and GREATEST would hide a NULL."""
    limited = (
        f"CASE WHEN {{0}} {beyond} {literal(limit)} THEN {literal(limit)} ELSE {{0}} END".format
    )
    return limited(eta) if len(eta) <= _LONG else computed_once(eta, limited, writer.dialect)


def _addends(estimate: Estimate, writer: Writer) -> Iterator[str]:
    """Yield the parts of the linear predictor: the constant, terms, absorbed levels and offsets."""
    design = estimate.design
    residual = estimate.regression.residual  # y − η, so its weights are −θ
    theta = -residual.matrix[:, 0] * design.scale
    theta[design.layout.targets] = 0.0
    yield literal(design.shift[design.layout.targets[0]] + theta[0] - theta @ design.shift)
    for piece, start, _ in design.layout.placed:
        yield _piece(writer, piece, theta[start : start + piece.width])
    for piece in design.pieces:
        if not piece.width:  # a category of one level has no column, but still refuses another
            yield _piece(writer, piece, np.zeros(0))
    if residual.offsets is not None:
        yield from _absorbed(estimate, writer, residual.offsets[:, 0])
    for name, node in design.offsets:
        with _naming(name):
            yield writer.number(node)


def _absorbed(estimate: Estimate, writer: Writer, effects: Array) -> Iterator[str]:
    """Yield the terms that have no columns, given the effect of each absorbed level."""
    design, absorber = estimate.design, estimate.regression.absorber
    if design.absorbs_random:
        for piece in design.absorbed_pieces:
            yield _piece(writer, piece, effects[design.levels_of(piece)])
        return
    if absorber is not None:  # a level whose rows had no weight has no effect
        effects = np.where(absorber.weights > 0, effects, np.nan)
    for coding, by_level in _by_category(design, effects):
        unseen = literal(by_level[-1]) if coding.shrunk else NULL
        with _naming(coding.name):
            yield sql_terms.by_level(writer, coding, map(literal, by_level), unseen)


def _conditions(estimate: Estimate, writer: Writer) -> Iterator[str]:
    """Yield the tests that a row must pass to be determined, as in `Regression.determines`.

    An aliased column equals a combination of the others in every fitted row, and a new row must
    obey that relation too. Several absorbed effects have one such relation among their levels.
    """
    design, regression = estimate.design, estimate.regression
    relations = [
        (regression.null.pick(slice(k, k + 1)), max(slack, _LEAST_SLACK))
        for k, slack in enumerate(regression.slack)
    ]
    if isinstance(regression.absorber, CrossedAbsorber):
        no_columns = np.zeros((design.layout.size, 1))
        among_levels = Combination(no_columns, regression.absorber.null[:, None])
        relations.append((among_levels, _SLACK_OF_EFFECTS))
    for relation, slack in relations:
        constant, parts = _relation(design, writer, relation, slack * _NEGLIGIBLE)
        if parts:
            allowed = literal(slack + SLACK_OF_ROW * abs(constant))
            size = added([f"ABS({part})" for part in parts])
            missed = added([literal(constant), *parts])
            yield f"ABS({missed}) <= {allowed} + {literal(SLACK_OF_ROW)} * {size}"


def _spellings(estimate: Estimate, writer: Writer) -> Iterator[str]:
    """Yield the tests that a new level of `shrink` is not a known one in another case or spacing.

    `predict` refuses such a level, whose effect of 0 would be wrong.
    """
    tests = {}
    for coding in estimate.design.categories:
        node = coding.node
        if isinstance(node, Call) and node.function == "missing.level":
            node = node.args[0]
        if coding.shrunk and isinstance(node, Column):
            assert coding.levels is not None
            texts = [v for v in coding.levels if isinstance(v, str) and v != MISSING_LEVEL]
            if texts:  # unlike True and False, which each database spells in its own way
                tests[node.name] = writer.respells_none(node, texts)
    yield from tests.values()


def _relation(
    design: Design, writer: Writer, relation: Combination, negligible: float
) -> tuple[float, list[str]]:
    """Return a relation's constant, and the SQL for its other parts, which sum to minus that.

    A relation mostly involves few columns, so terms and levels without weight are left out.
    """
    weights = relation.matrix[:, 0] * design.scale
    constant = weights[0]
    parts = []
    for piece, start, _ in design.layout.placed:
        columns = slice(start, start + piece.width)
        theta = weights[columns]
        if all(coding.indicators for coding in piece.codings):
            theta = np.where(np.abs(theta) > negligible, theta, 0.0)
        if theta.any():
            part = _piece(writer, piece, theta, omit_zeros=True)
            shift = theta @ design.shift[columns]
            parts.append(f"({part} - {literal(shift)})" if shift else part)
    if relation.offsets is not None:
        for coding, by_level in _by_category(design, -relation.offsets[:, 0]):
            usual = np.quantile(by_level, 0.5, method="lower")  # which most levels may share
            constant += usual
            departures = np.where(np.abs(by_level - usual) > negligible, by_level - usual, 0.0)
            if departures.any():
                parts.append(sql_terms.by_level(writer, coding, map(literal, departures), ZERO))
    return constant, parts


def _by_category(design: Design, values: Array) -> Iterator[tuple[Coding, Array]]:
    """Split a value for each absorbed level among the absorbed categories."""
    return zip(design.absorbed_codings, np.split(values, design.level_starts[1:]))


def _piece(writer: Writer, piece: Piece, theta: Array, omit_zeros: bool = False) -> str:
    """Write the sum of a piece's columns, each times its coefficient."""
    by_factor = theta.reshape([coding.width for coding in piece.codings], order="F") * piece.scale
    with _naming(piece.term):
        return sql_terms.Product(writer, piece.codings, omit_zeros).write(by_factor)


@contextmanager
def _naming(term: str) -> Iterator[None]:
    """Add the term's name and the remedy to a refusal."""
    try:
        yield
    except UnavailableError as error:
        raise UnavailableError(
            f"In the term {term}: {error} Compute it as a column, and fit on that."
        ) from None
