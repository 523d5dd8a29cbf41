"""Noticing a fit whose many effects have too few rows each, which biases the other coefficients.

With T rows to an effect, the bias is of the order 1/T however many effects there are, while the
standard errors shrink as they grow in number. That is the incidental parameters problem (Neyman and
Scott, 1948). It spares least squares and Poisson models, unless they have a lagged response
(Nickell, 1981). A coding is the columns of one factor.
"""

from lsqformula.errors import LsqError
from lsqformula.formula.coding import Coding
from lsqformula.formula.design import Design
from lsqformula.formula.expression import column_names
from lsqformula.results.forecast.feedback import Feedback
from lsqformula.results.grid import has_weighted_rows
from lsqformula.results.model import Model

# A lag's bias is about √(series / T) standard errors. At half of one, a 5% test rejects 8%.
_LEAST_SERIES_A_ROW = 0.25
# A yes-or-no model's bias is about 1/(T − 1) of each coefficient, and slight past so many rows.
_MOST_ROWS_A_LEVEL, _FEWEST_LEVELS = 30, 10


def cautions(model: Model) -> list[str]:
    """Return the summary's sentences on such a bias, if the fit has tests that it would upset."""
    if model.covariance is None or model.untestable:
        return []
    categories = _unpenalised_categories(model.estimate.design)
    return [*_of_lagged_response(model, categories), *_of_yes_or_no(model, categories)]


def _unpenalised_categories(design: Design) -> list[Coding]:
    pieces = (piece for piece in design.pieces if piece.is_category and not piece.penalised)
    return [*design.effects, *(piece.codings[0] for piece in pieces)]


def _of_lagged_response(model: Model, categories: list[Coding]) -> list[str]:
    calendar = model.calendar
    if calendar is None or model.estimate.instrument_tests is not None:
        return []
    by_series = (c for c in categories if set(column_names(c.node)) == set(calendar.panel))
    if (series := next(by_series, None)) is None:
        return []
    length = model.estimate.sums.rows / series.level_count
    try:
        has_lags = bool(Feedback([model.estimate], calendar).inputs)
    except LsqError:  # as when the response is no level or difference
        return []
    if not has_lags or series.level_count < _LEAST_SERIES_A_ROW * length:
        return []
    return [
        f"Beside an effect for each {series.name}, with about {length:.0f} times each, the "
        f"coefficient of a lagged response is too low by up to about {2 / length:.2g} "
        "(Nickell's bias), so its test and interval do not hold. For ones that do, difference "
        "and use an instrument, as in diff(y) ~ diff(x) | lag(diff(y)) ~ lag(y, 2)."
    ]


def _of_yes_or_no(model: Model, categories: list[Coding]) -> list[str]:
    family = model.estimate.family
    if family is None or not family.is_probability or not categories:
        return []
    largest = max(categories, key=lambda coding: coding.level_count)
    sums = model.estimate.sums
    cases = sums.weight if has_weighted_rows(model) and not model.sampled else sums.rows
    size = cases / largest.level_count
    if largest.level_count < _FEWEST_LEVELS or not 1 < size <= _MOST_ROWS_A_LEVEL:
        return []
    return [
        f"With about {size:.0f} outcomes for each level of {largest.name}, the other coefficients "
        f"are roughly {1 / (size - 1):.0%} too far from 0 (the incidental parameters problem), "
        "which their intervals do not allow for. Report slopes(), which are much less affected, "
        "or use random intercepts beside each predictor's mean by level."
    ]
