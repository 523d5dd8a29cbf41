"""Whether the parts of a loaded model agree, so that a bad file fails at once and not in use."""

from typing import Any

import numpy as np

from lsqformula.formula.design import Design
from lsqformula.linalg.solve import Regression
from lsqformula.results.model import Model
from lsqformula.results.validation import Validation
from lsqformula.solving.covariance import Meat
from lsqformula.solving.estimate import Sums
from lsqformula.storage.values import check


def _shape(array: Any, *shape: int | None, kinds: str = "f") -> None:
    """Check an array's shape, in which None stands for any length."""
    check(isinstance(array, np.ndarray) and array.dtype.kind in kinds, "an array has a wrong type")
    fits = all(wanted in (None, found) for wanted, found in zip(shape, array.shape))
    check(fits and array.ndim == len(shape), "an array has the wrong shape")


def _positions(array: Any, count: float) -> None:
    _shape(array, None, kinds="iu")
    check(((array >= 0) & (array < count)).all(), "a position is out of range")


def design(found: Design) -> None:
    check(len(found.responses) == 1, "it has several responses")
    check(found.storage != "absorbed", "it does not say what is absorbed")
    check(found.absorbed is None or found.absorbed.is_category, "it absorbs no category")
    check(all(piece.codings for piece in found.pieces), "a term has no factors")
    for coding in found.categories:
        check(coding.levels.is_unique, "a level is repeated")  # type: ignore[union-attr]
    for coding in found.codings:
        if coding.matrix is not None:
            _shape(coding.matrix, coding.width, coding.level_count, kinds="fiub")
        if coding.picks is not None or coding.levels is not None:
            _positions(coding.picks, coding.level_count if coding.indicators else np.inf)
        check(coding.fields is None or len(coding.fields) == coding.width, "a label is missing")


def regression(found: Regression, columns: int, levels: int) -> None:
    """For a regression in coefficient order."""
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
    if found.low is not None:
        _shape(found.low, columns, 1)


def _meat(found: Meat, coordinates: int, levels: int) -> None:
    _shape(found.inner, *[coordinates] * (1 + (found.inner.ndim > 1)))
    if found.across is not None:
        _shape(found.across, levels, coordinates)
    if levels or found.levels is not None:
        _shape(found.levels, levels)


def _validation(found: Validation, width: int) -> None:
    folds = len(found.labels)
    check(folds, "it has no folds")
    for sums in found.train, found.test:
        _shape(sums, folds, len(Sums._fields), kinds="fiu")
    _shape(found.theta, folds, width)
    _shape(found.spread, 3, width)
    for column in found.scores().values():
        _shape(column, folds, kinds="fiu")


def model(found: Model) -> None:
    estimate, covariance = found.estimate, found.covariance
    check(estimate.sums.rows > 0 and estimate.sums.weight > 0, "it has no rows")
    for meat in filter(None, (covariance.meat, covariance.unknown) if covariance else ()):
        _meat(meat, estimate.coordinates, estimate.design.absorbed_levels)
    if found.validation is not None:
        _validation(found.validation, len(estimate.design.names))
    if "level_counts" in found.facts:
        for coding, counts in zip(estimate.design.categories, found.level_counts, strict=True):
            _shape(counts, coding.level_count, kinds="fiu")
    _ = found.theta, found.rsquared, found.log_weights
