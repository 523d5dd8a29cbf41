"""The calibration of `auto`'s prediction intervals: among the fitted dates, and after them."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import numpy as np
import scipy  # loads scipy.special on first use

from lsqformula.errors import DataError
from lsqformula.fitting import validate
from lsqformula.fitting.auto import refits
from lsqformula.fitting.auto.notes import Built
from lsqformula.fitting.auto.response import largest
from lsqformula.linalg.precise import Array
from lsqformula.results.calibration import FEWEST_ROWS, Calibration
from lsqformula.results.model import Model
from lsqformula.rows.later import LaterDates
from lsqformula.rows.rows import Rows
from lsqformula.solving.problem import Problem

_MUCH_WORSE = 2.0  # later dates' errors over the others, past which the inputs are taken to drift


def with_calibration(model: Model, built: Built, later: LaterDates | None) -> Model:
    """Return a model with intervals that are calibrated on the search's leave-one-out errors.

    A formula that follows the dates predicts the next ones far worse than that. So rows after its
    last date use the errors of refits on `later` dates, which wait until an interval is wanted. If
    the formula lacks the dates, but other inputs drift so that those are much worse, all rows do.
    """
    family = model.estimate.family
    if not model.calibrated or built.tested is None or (family and family.is_probability):
        return model
    if later is None and len(built.tested[0]) < FEWEST_ROWS:  # so the classical interval serves
        return model
    calibration = _learned(model, built, built.tested, drifting=False)
    if later is not None:
        assert model.problem is not None
        calibrate = partial(_with_later_dates, calibration, model, built, later)
        if not model.problem.rows.lazy:  # a lazy source's files might be gone by then
            return replace(model, calibrate=calibrate)
        calibration = calibrate(model.problem)
    return replace(model, facts=model.facts | {"calibration": calibration})


def _learned(model: Model, built: Built, tested: Iterable[Array], drifting: bool) -> Calibration:
    """Return the calibration for some predictions, responses and weights."""
    predictions, responses, weights = tested
    if built.floored:
        predictions = np.maximum(predictions, 0.0)
    if model.sampled:  # a new row then has the mean weight, whatever its own
        weights = np.full(len(weights), weights.mean())
    if len(predictions) < FEWEST_ROWS:
        return Calibration.of_few(predictions, responses, weights)
    return Calibration.of(predictions, responses, weights, drifting)


def _with_later_dates(
    calibration: Calibration, model: Model, built: Built, later: LaterDates, problem: Problem
) -> Calibration:
    """Return a calibration with a second one, for the rows after the last fitted date."""
    try:
        tested = _predict_later_dates(model, built, later, problem.rows)
    except DataError:  # the earlier rows are too few for this formula
        return calibration
    if not tested.size:
        return calibration
    on_later = _learned(model, built, tested, drifting=True)
    on_later = on_later._replace(never_negative=calibration.never_negative)
    if not later.is_read_by(model.recipe[0]):  # so no row can be told to be a later one
        assert built.tested is not None
        drifts = _typical_error(*tested) > _MUCH_WORSE * _typical_error(*built.tested)
        return on_later if drifts else calibration
    return calibration._replace(
        later=on_later,
        dates=later.dates,
        last_day=largest(problem.rows, lambda batch: batch.evaluate(later.dates)),
    )


def _typical_error(predictions: Array, responses: Array, weights: Array) -> float:
    return float(np.mean(np.abs(responses - predictions) * np.sqrt(weights)))


def _predict_later_dates(model: Model, built: Built, later: LaterDates, rows: Rows) -> Array:
    """Predict each of the last two quarters of the rows from earlier dates, with the formula held.

    Return the predictions, responses and weights. The rows of a quarter share a drift, which is
    so seen only twice. It is enlarged by as much as Student's t exceeds the normal at 95%.
    """
    scheme = replace(later, k=2)
    (split,) = scheme.splits(rows)
    widening = scipy.special.stdtrit(len(split.folds), 0.975) / scipy.special.ndtri(0.975)
    quarters = []
    for fold in split.folds:
        fits = [
            (split, fold, refits.fit_and_score(model.recipe[0], rows, built, split, fold, scheme))
        ]
        sample = validate.validation_of(str(scheme), fits, rows, model.estimate.design).sample
        assert sample is not None
        predictions, responses, weights = sample()
        drift = np.average(responses - predictions, weights=weights)
        quarters.append((predictions, responses + (widening - 1) * drift, weights))
    return np.hstack(quarters)
