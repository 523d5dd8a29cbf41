"""Checks that the parts of a loaded model agree, so that a bad file fails at once and not in use.

The reader has checked each field's type already. These check shapes, ranges and references, and
raise `ValueError`, which `load` turns into a `ModelFileError`.

A design lists the model's columns. In it, a coding is the columns of one factor, and a piece those
of one term. Absorbed levels are those of a category that is fitted without columns. A regression
holds linear combinations of the columns: the residual, the inverse Cholesky factor (`root`) and the
null space. The root's columns are the coordinates in which a covariance's meat, the middle of its
sandwich, is held. Facts are results that a model keeps by name.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from lsqformula.data.dtypes import Array, Kind
from lsqformula.errors import LsqError
from lsqformula.formula import expression
from lsqformula.formula.coding import Coding
from lsqformula.formula.design import Design
from lsqformula.formula.evaluate import Table
from lsqformula.formula.expression import Call, Const, Node, column_names, is_number, term_of, walk
from lsqformula.formula.terms import COUNTERS, TEMPORAL
from lsqformula.linalg.absorb import CrossedAbsorber
from lsqformula.linalg.random_levels import RandomAbsorber
from lsqformula.linalg.solve import Regression
from lsqformula.results.calibration import Calibration
from lsqformula.results.forecast.calibrated import ForecastSpread
from lsqformula.results.forecast.history import History
from lsqformula.results.model import Model
from lsqformula.results.nesting import Nest
from lsqformula.results.terms import positions_by_term
from lsqformula.results.validation import Validation
from lsqformula.solving.covariance import Covariance, Meat
from lsqformula.solving.estimate import Estimate, Sums
from lsqformula.solving.penalty_results import Components
from lsqformula.solving.smooth_terms import ShrunkenSmooth, SmoothWithLine
from lsqformula.storage.records import is_of
from lsqformula.storage.values import check

# Facts have no annotations to be checked against. One that is not listed here is taken as it is.
_FACTS = {
    "total_squares": float,
    "within_squares": float,
    "log_weights": float,
    "log_likelihood": float,
    "null_deviance": float,
    "level_counts": list[Array],
    "importance": pd.Series | pd.DataFrame,
    "marginal_likelihood": Array,
    "explained_variances": Array,
    "calibration": Calibration | None,
    "residual_quadrature": Array | None,
    "booleans": list[str],
    "nests": list[Nest],
    "staggered": str,
    "cell_shares": Array,
    "history": History,
    "forecast_spread": ForecastSpread,
    "checksums": dict[str, Array],
    "response_hashes": Array,
}


def _check_shape(array: Any, *shape: int | None, kinds: str = "f") -> None:
    """Check an array's shape, where None allows any length, and its dtype against `kinds`."""
    check(isinstance(array, np.ndarray) and array.dtype.kind in kinds, "an array has a wrong type")
    fits = all(wanted in (None, length) for wanted, length in zip(shape, array.shape))
    check(fits and array.ndim == len(shape), "an array has the wrong shape")


def _check_positions(array: Any, count: float) -> None:
    """Check that an array is a vector of positions below `count`."""
    _check_shape(array, None, kinds="iu")
    check(((array >= 0) & (array < count)).all(), "a position is out of range")


def design(loaded: Design) -> None:
    """Check a design's codings and expressions, before any layout is made of them."""
    check(len(loaded.responses) == 1, "it has several responses")
    check(loaded.storage != "absorbed", "it does not say what is absorbed")
    check(
        loaded.absorbed is None or loaded.absorbed.is_category or loaded.absorbs_random,
        "it absorbs no category",
    )
    absorbed_terms = tuple(number for term in loaded.absorbed_terms for number in term.numbers)
    check(loaded.absorbs_random in ((), absorbed_terms), "it absorbs what is not a random term")
    check(all(piece.codings for piece in loaded.pieces), "a term has no factors")
    check(all(coding.indicators for coding in loaded.effects), "an effect has no levels")
    check(loaded.origin and np.isfinite(loaded.origin).all(), "a column's origin is not finite")
    for coding in loaded.codings:
        _check_coding(coding)
    for coding in loaded.categories:
        levels: pd.Index = coding.levels
        # `is_unique` would turn a million Arrow strings into Python's.
        unique = levels.is_unique if levels.dtype.kind in "iu" else levels.nunique() == len(levels)
        check(unique, "a level is repeated")
    check(set(column_names(*loaded.predictors)) <= set(loaded.kinds), "a column has no kind")
    for node in (*loaded.predictors, loaded.responses[0].node):
        _check_expression(node)
    for coding in loaded.codings:
        if coding.levels is None:
            _check_columns(coding, loaded.kinds)


def _check_coding(coding: Coding) -> None:
    """Check that a coding's contrasts, chosen columns and labels agree with its width."""
    if coding.matrix is not None:
        _check_shape(coding.matrix, coding.width, coding.level_count, kinds="fiub")
    if coding.picks is not None or coding.levels is not None:
        _check_positions(coding.picks, coding.level_count if coding.indicators else np.inf)
    check(coding.fields is None or len(coding.fields) == coding.width, "a label is missing")


def _check_expression(node: Node) -> None:
    """Check that a term is a number, or that each of its calls depends on the data."""
    check(not isinstance(node, Const) or is_number(node), "a term is no number")
    for part in walk(node):
        if isinstance(part, Call):
            # A call of constants alone would have been replaced by its value.
            term = term_of(part)
            of_constants = all(isinstance(arg, Const) for arg in expression.children(part))
            needs_no_column = part.function in COUNTERS or part.function == "parameter"
            check(not of_constants or needs_no_column or not term.name, "a term reads no column")


def _check_columns(coding: Coding, kinds: Mapping[str, Kind]) -> None:
    """Check that a numeric term gives the columns that its coding takes, on a made-up row.

    Only built-in arithmetic on numeric columns is tried, so none of the user's code runs.
    """
    names = column_names(coding.node)
    plain = all(term_of(part).compute for part in walk(coding.node) if isinstance(part, Call))
    if not (plain and names and all(kinds[name] == "number" for name in names)):
        return
    try:
        values = Table({name: pd.Series([1.0]) for name in names}, 1).rows().stored(coding.node)
    except LsqError:  # such as for a row outside a spline's range
        return
    check(values.dtype.kind in "biuf", "a term is no number")
    check(np.ndim(values) == 1 + (coding.picks is not None), "a term has the wrong columns")
    check(max(coding.picked, default=0) < len(values), "a term has too few columns")


def regression(loaded: Regression, columns: int, levels: int) -> None:
    """Check a regression in coefficient order, with so many absorbed levels."""
    for positions in loaded.kept, loaded.aliased:
        _check_positions(positions, columns)
    aliased = len(loaded.aliased)
    for combination, count in (loaded.residual, 1), (loaded.root, None), (loaded.null, aliased):
        _check_shape(combination.matrix, columns, count)
        check(np.isfinite(combination.matrix).all(), "a coefficient is not finite")
        if levels or combination.offsets is not None:
            _check_shape(combination.offsets, levels, len(combination))
    _check_shape(loaded.ssr, 1)
    _check_shape(loaded.slack, aliased)
    if levels or loaded.absorber is not None:
        _check_shape(loaded.absorber and loaded.absorber.weights, levels)
    if isinstance(loaded.absorber, CrossedAbsorber):
        _check_shape(loaded.absorber.kept_null, levels)
    if isinstance(loaded.absorber, RandomAbsorber):
        loaded.absorber.root.check_format()
    if loaded.low is not None:
        _check_shape(loaded.low, columns, 1)


def _check_meat(meat: Meat, coordinates: int, levels: int) -> None:
    """Check that the meat of a covariance has so many coordinates and absorbed levels."""
    is_diagonal = meat.inner.ndim <= 1
    _check_shape(meat.inner, *[coordinates] * (1 if is_diagonal else 2))
    if meat.across is not None:
        _check_shape(meat.across, levels, coordinates)
    if levels or meat.levels is not None:
        _check_shape(meat.levels, levels)


def _check_covariance(covariance: Covariance, estimate: Estimate) -> None:
    """Check that a covariance, and what its tests need, have the estimate's dimensions."""
    design = estimate.design
    levels = 0 if design.effects else design.absorbed_levels  # effects after a bar have no errors
    for meat in filter(None, (covariance.meat, covariance.unknown)):
        _check_meat(meat, estimate.coordinates, levels)
    if (moments := covariance.moments) is not None:
        size = estimate.coordinates
        if moments.basis is not None:
            _check_shape(moments.basis, size, None)
            size = moments.basis.shape[1]
        _check_shape(moments.mean, size, size)
        _check_shape(moments.own, None, size, size)
        _check_shape(moments.doubled, None, size, size)
        _check_shape(moments.across, None, len(moments.signs), size)
    if (weak := covariance.anderson_rubin) is not None:
        check(0 <= weak.position < len(design.all_names), "a position is out of range")
        count = len(weak.of_response)
        _check_shape(weak.of_response, count)
        _check_shape(weak.of_endogenous, count)
        _check_shape(weak.meats, 3, count, count)


def _check_components(components: Components, design: Design) -> None:
    """Check that variance components belong to penalised terms, with a value for each."""
    count = len(components.pieces)
    check(
        count and all(design.pieces[i].penalised for i in components.pieces), "a term is not shrunk"
    )
    _check_shape(components.weights, count)
    _check_shape(components.drifts, count)
    _check_shape(components.inverse, count, count)


def _check_smooths(smooths: Mapping[str, SmoothWithLine | ShrunkenSmooth], design: Design) -> None:
    """Check that what the test of each smooth needs has the width of its term."""
    positions = positions_by_term(design)
    for term, smooth in smooths.items():
        width = len(positions[term])
        if isinstance(smooth, SmoothWithLine):
            _check_shape(smooth.gram, width, width)
        else:
            _check_shape(smooth.directions, len(smooth.shares), width)


def _check_validation(validation: Validation, width: int) -> None:
    """Check that a cross-validation has a row for each fold, of `width` coefficients."""
    folds = len(validation.labels)
    check(folds, "it has no folds")
    for sums in validation.train, validation.test:
        _check_shape(sums, folds, len(Sums._fields), kinds="fiu")
    check(
        np.isfinite([validation.test[:, 0], validation.tested, validation.unseen]).all(),
        "a count is missing",
    )
    _check_shape(validation.theta, folds, width)
    _check_shape(validation.spread, 3, width)
    for column in validation.scores().values():
        _check_shape(column, folds, kinds="fiu")


def model(loaded: Model) -> None:
    """Check a model whose estimate has been checked."""
    estimate = loaded.estimate
    design = estimate.design
    check(estimate.sums.rows > 0 and estimate.sums.weight > 0, "it has no rows")
    if (family := estimate.family) is not None:
        check(family.link_name in family.links, "its family has no such link")
        check(estimate.deviance is not None and estimate.working_sums, "it lacks its deviance")
    if loaded.covariance is not None:
        _check_covariance(loaded.covariance, estimate)
    if estimate.reml is not None and estimate.reml.components is not None:
        _check_components(estimate.reml.components, design)
    if estimate.reml is not None:
        _check_smooths(estimate.reml.smooths, design)
    if loaded.validation is not None:
        _check_validation(loaded.validation, len(design.names))
    for name, hint in _FACTS.items():
        check(
            name not in loaded.facts or is_of(loaded.facts[name], hint), f"{name} has a wrong type"
        )
    timed = any(expression.calls(node, TEMPORAL) for node in design.predictors)
    check(loaded.calendar is not None or not timed, "it has no calendar")
    check(loaded.calendar is None or loaded.calendar.labels.is_unique, "a series is repeated")
    if "level_counts" in loaded.facts:
        for coding, counts in zip(design.categories, loaded.level_counts, strict=True):
            _check_shape(counts, coding.level_count, kinds="fiu")
    # Computing these now makes a bad file fail on loading, and not at their first use.
    _ = loaded.theta, loaded.rsquared, loaded.log_weights
