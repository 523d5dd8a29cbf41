"""Whether the parts of a loaded model agree, so that a bad file fails at once and not in use."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from lsqformula.data.dtypes import Array, Kind
from lsqformula.errors import LsqError
from lsqformula.formula.design import Coding, Design
from lsqformula.formula.evaluate import Table
from lsqformula.formula.expression import (
    Call,
    Const,
    calls,
    children,
    column_names,
    is_number,
    term_of,
    walk,
)
from lsqformula.formula.terms import COUNTERS, TEMPORAL
from lsqformula.linalg.absorb import CrossedAbsorber
from lsqformula.linalg.solve import Regression
from lsqformula.results.forecast.history import History
from lsqformula.results.model import Model
from lsqformula.results.nesting import Nest
from lsqformula.results.validation import Validation
from lsqformula.solving.covariance import Meat
from lsqformula.solving.estimate import Sums
from lsqformula.solving.satterthwaite import Components
from lsqformula.storage.records import is_of
from lsqformula.storage.values import check

# Facts have no annotations to be checked against. One that is not listed here is taken as it is.
_FACTS = {
    "total_squares": float,
    "within_squares": float,
    "log_weights": float,
    "level_counts": list[Array],
    "importance": pd.Series | pd.DataFrame,
    "booleans": list[str],
    "nests": list[Nest],
    "history": History,
    "checksums": dict[str, Array],
}


def _shape(array: Any, *shape: int | None, kinds: str = "f") -> None:
    """Check an array's shape, in which None stands for any length."""
    check(isinstance(array, np.ndarray) and array.dtype.kind in kinds, "an array has a wrong type")
    fits = all(wanted in (None, found) for wanted, found in zip(shape, array.shape))
    check(fits and array.ndim == len(shape), "an array has the wrong shape")


def _positions(array: Any, count: float) -> None:
    _shape(array, None, kinds="iu")
    check(((array >= 0) & (array < count)).all(), "a position is out of range")


def design(found: Design) -> None:
    """Check the codings and their expressions, before any layout is made of them."""
    check(len(found.responses) == 1, "it has several responses")
    check(found.storage != "absorbed", "it does not say what is absorbed")
    check(found.absorbed is None or found.absorbed.is_category, "it absorbs no category")
    check(all(piece.codings for piece in found.pieces), "a term has no factors")
    check(all(coding.indicators for coding in found.effects), "an effect has no levels")
    check(found.origin and np.isfinite(found.origin).all(), "a column's origin is not finite")
    for coding in found.categories:
        levels: Any = coding.levels
        # `is_unique` would turn a million Arrow strings into Python's.
        unique = levels.is_unique if levels.dtype.kind in "iu" else levels.nunique() == len(levels)
        check(unique, "a level is repeated")
    for coding in found.codings:
        if coding.matrix is not None:
            _shape(coding.matrix, coding.width, coding.level_count, kinds="fiub")
        if coding.picks is not None or coding.levels is not None:
            _positions(coding.picks, coding.level_count if coding.indicators else np.inf)
        check(coding.fields is None or len(coding.fields) == coding.width, "a label is missing")
    nodes = [*found.predictors, found.responses[0].node]
    check(set(column_names(*found.predictors)) <= set(found.kinds), "a column has no kind")
    check(all(is_number(node) for node in nodes if isinstance(node, Const)), "a term is no number")
    for part in (part for node in nodes for part in walk(node) if isinstance(part, Call)):
        term = term_of(part)  # a call of constants alone would have been replaced by its value
        folded = all(isinstance(arg, Const) for arg in children(part))
        alone = part.function in COUNTERS or part.function == "parameter"
        check(not folded or alone or not term.name, "a term reads no column")
    for coding in found.codings:
        if coding.levels is None:
            _columns(coding, found.kinds)


def _columns(coding: Coding, kinds: Mapping[str, Kind]) -> None:
    """Try plain arithmetic on a made-up row: it must give the columns that the coding takes."""
    parts, names = list(walk(coding.node)), column_names(coding.node)
    plain = all(term_of(part).compute for part in parts if isinstance(part, Call))
    if not (plain and names and all(kinds[name] == "number" for name in names)):
        return
    try:
        values = Table({name: pd.Series([1.0]) for name in names}, 1).rows().stored(coding.node)
    except LsqError:  # such as for a row outside a spline's range
        return
    check(values.dtype.kind in "biuf", "a term is no number")
    check(np.ndim(values) == 1 + (coding.picks is not None), "a term has the wrong columns")
    check(max(coding.picked, default=0) < len(values), "a term has too few columns")


def regression(found: Regression, columns: int, levels: int) -> None:
    """Check a regression in coefficient order, with so many absorbed levels."""
    for positions in found.kept, found.aliased:
        _positions(positions, columns)
    aliased = len(found.aliased)
    for combination, count in (found.residual, 1), (found.root, None), (found.null, aliased):
        _shape(combination.matrix, columns, count)
        check(np.isfinite(combination.matrix).all(), "a coefficient is not finite")
        if levels or combination.offsets is not None:
            _shape(combination.offsets, levels, len(combination))
    _shape(found.ssr, 1)
    _shape(found.slack, aliased)
    if levels or found.absorber is not None:
        _shape(found.absorber and found.absorber.weights, levels)
    if isinstance(found.absorber, CrossedAbsorber):
        _shape(found.absorber.kept_null, levels)
    if found.low is not None:
        _shape(found.low, columns, 1)


def _meat(found: Meat, coordinates: int, levels: int) -> None:
    _shape(found.inner, *[coordinates] * (1 + (found.inner.ndim > 1)))
    if found.across is not None:
        _shape(found.across, levels, coordinates)
    if levels or found.levels is not None:
        _shape(found.levels, levels)


def _components(found: Any, design: Design) -> None:
    check(isinstance(found, Components), "its variance components have a wrong type")
    count = len(found.pieces)
    check(count and all(design.pieces[i].penalised for i in found.pieces), "a term is not shrunk")
    _shape(found.weights, count)
    _shape(found.drifts, count)
    _shape(found.inverse, count, count)


def _validation(found: Validation, width: int) -> None:
    folds = len(found.labels)
    check(folds, "it has no folds")
    for sums in found.train, found.test:
        _shape(sums, folds, len(Sums._fields), kinds="fiu")
    check(np.isfinite([found.test[:, 0], found.tested, found.unseen]).all(), "a count is missing")
    _shape(found.theta, folds, width)
    _shape(found.spread, 3, width)
    for column in found.scores().values():
        _shape(column, folds, kinds="fiu")


def model(found: Model) -> None:
    """Check a model whose estimate has been checked."""
    estimate, covariance = found.estimate, found.covariance
    check(estimate.sums.rows > 0 and estimate.sums.weight > 0, "it has no rows")
    for meat in filter(None, (covariance.meat, covariance.unknown) if covariance else ()):
        design = estimate.design  # whose effects after a bar have no standard errors
        _meat(meat, estimate.coordinates, 0 if design.effects else design.absorbed_levels)
    if (components := estimate.details.get("components")) is not None:
        _components(components, estimate.design)
    if found.validation is not None:
        _validation(found.validation, len(estimate.design.names))
    for name, hint in _FACTS.items():
        check(name not in found.facts or is_of(found.facts[name], hint), f"{name} has a wrong type")
    timed = any(calls(node, TEMPORAL) for node in estimate.design.predictors)
    check(found.calendar is not None or not timed, "it has no calendar")
    check(found.calendar is None or found.calendar.labels.is_unique, "a series is repeated")
    if "level_counts" in found.facts:
        for coding, counts in zip(estimate.design.categories, found.level_counts, strict=True):
            _shape(counts, coding.level_count, kinds="fiu")
    _ = found.theta, found.rsquared, found.log_weights
