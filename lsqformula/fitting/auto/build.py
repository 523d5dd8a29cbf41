"""From a response to a fitted model, with the whole search repeated in each fold."""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import scipy  # loads scipy.special on first use

from lsqformula import parallel
from lsqformula.data.progress import with_progress
from lsqformula.data.sources import Source
from lsqformula.errors import DataError, OptionError
from lsqformula.estimators import separation
from lsqformula.fitting import validate
from lsqformula.fitting.auto import choose, notes
from lsqformula.fitting.auto.notes import Built
from lsqformula.fitting.auto.response import largest
from lsqformula.fitting.auto.task import Task
from lsqformula.fitting.fit import fit, pose
from lsqformula.fitting.folds import in_fold
from lsqformula.fitting.options import Options
from lsqformula.formula.design import Design
from lsqformula.formula.evaluate import Batch
from lsqformula.formula.expression import column_names
from lsqformula.formula.fill import Filler
from lsqformula.linalg.precise import Array
from lsqformula.results.calibration import FEWEST_ROWS, Calibration
from lsqformula.results.forecast.calibrated import with_spread
from lsqformula.results.model import Model
from lsqformula.rows.later import LaterDates
from lsqformula.rows.rows import Rows
from lsqformula.rows.splits import Fold, KeyFilter, LeaveOneOut, Scheme, Split
from lsqformula.solving import rowwise, scoring
from lsqformula.solving.estimate import Estimate
from lsqformula.solving.held_out import HeldOut


@parallel.single_threaded_blas()  # its large products have threads of their own
def auto(
    text: str,
    source: Source,
    options: Options,
    scope: Mapping[str, Any],
    monotone: Mapping[str, str] | None = None,
) -> Model:
    """Choose a formula for a response, fit it on all the rows, and validate that choice."""
    if isinstance(options.cv, LeaveOneOut):
        raise OptionError("auto would repeat its search for every row left out. Use cv=10.")
    task = Task.read(text, source, options, scope, monotone)
    later = task.later_dates()
    cv = task.options.cv
    if later is not None and isinstance(cv, int):
        cv = replace(later, k=cv)
        task = replace(task, options=replace(task.options, cv=cv))
    built = choose.formula_for(task, ())
    model = fit(built.text, task.source, replace(built.options, cv=None), task.scope)
    formula, fitted_options = model.recipe
    fitted_options = replace(fitted_options, cv=cv)
    rows = fitted_options.rows(task.source, formula)
    estimate = _limited(model.estimate, built, rows)
    model = replace(
        model,
        estimate=estimate,
        notes=notes.of(built, estimate.ceiling, scaled=task.options.weights != options.weights),
        recipe=(formula, fitted_options),
        searched=True,
        calibrated=not task.timed,
    )
    if task.timed:
        model = with_spread(model)
    notes.warn_of_columns(built)
    scheme = fitted_options.scheme([formula])
    if later and not set(column_names(later.dates)) & set(formula.columns):
        later = None  # the formula does not follow the dates
    if scheme is None:
        return _with_calibration(model, task, built, later)
    folds = [(split, fold) for split in scheme.splits(rows) for fold in split.folds]
    fits = []
    for split, fold in with_progress(folds, len(folds), "Validating", " folds"):
        with in_fold(fold):
            searched = choose.formula_for(task, (KeyFilter(split.keys, fold.train),))
            fits.append((split, fold, _fit_in_fold(task, searched, split, fold, scheme)))
    nested = validate.validation_of(f"{scheme}, nested", fits, task.rows, model.estimate.design)
    model = replace(model, validate=nested)
    goes_forward = later is not None and isinstance(cv, LaterDates)
    return _with_calibration(model, task, built, later) if goes_forward else model


def _fit_in_fold(
    task: Task, built: Built, split: Split, fold: Fold, scheme: Scheme
) -> validate.FoldFit:
    """Fit a formula on a fold's training rows, and score its test rows."""
    formula = built.options.bind(built.text, task.source, task.scope)
    options = built.options.for_formula(formula)
    rows = options.rows(task.source, formula)
    problem = pose(formula, options, rows.where(KeyFilter(split.keys, fold.train)))
    estimate = separation.tolerated(partial(options.estimator.fit, problem))
    estimate = _limited(estimate, built, problem.rows)
    held_out = HeldOut(problem, rows.where(KeyFilter(split.keys, fold.test)))
    scheme = scheme.for_formulas([formula])
    fitted = validate.fit_fold(options.estimator, held_out, scheme, estimate=estimate)
    if task.picks_family:  # each fold picks its own, so their deviances do not add up
        return fitted._replace(score=fitted.score._replace(loss=np.nan))
    return fitted


def _with_calibration(model: Model, task: Task, built: Built, later: LaterDates | None) -> Model:
    """Return a model with intervals that are calibrated on the search's leave-one-out errors.

    A formula that follows the dates predicts the next ones far worse than that. So rows after its
    last date use the errors of refits on `later` dates.
    """
    family = model.estimate.family
    if not model.calibrated or built.tested is None or (family and family.is_probability):
        return model

    def learned(tested: Iterable[Array], drifting: bool) -> Calibration | None:
        predictions, responses, weights = tested
        if len(predictions) < FEWEST_ROWS:
            return None
        if built.floored:
            predictions = np.maximum(predictions, 0.0)
        if model.sampled:  # a new row then has the mean weight, whatever its own
            weights = np.full(len(weights), weights.mean())
        return Calibration.of(predictions, responses, weights, drifting)

    calibration = learned(built.tested, drifting=False)
    if calibration is None:
        return model
    if later is not None:
        with suppress(DataError):  # the earlier rows may be too few for this formula
            tested = _predict_later_dates(task, built, later, model.estimate.design)
            on_later = learned(tested, drifting=True)
            calibration = calibration._replace(
                later=on_later and on_later._replace(never_negative=calibration.never_negative),
                dates=later.dates,
                last_day=largest(task.rows, lambda batch: batch.evaluate(later.dates)),
            )
    return replace(model, facts=model.facts | {"calibration": calibration})


def _predict_later_dates(
    task: Task, built: Built, later: LaterDates, design: Design
) -> tuple[Array, Array, Array]:
    """Predict each of the last two quarters of the rows from earlier dates, with the formula held.

    Return the predictions, responses and weights. The rows of a quarter share a drift, which is
    so seen only twice. It is enlarged by as much as Student's t exceeds the normal at 95%.
    """
    scheme = replace(later, k=2)
    (split,) = scheme.splits(task.rows)
    widening = scipy.special.stdtrit(len(split.folds), 0.975) / scipy.special.ndtri(0.975)
    quarters = []
    for fold in split.folds:
        fits = [(split, fold, _fit_in_fold(task, built, split, fold, scheme))]
        sample = validate.validation_of(str(scheme), fits, task.rows, design).sample
        assert sample is not None
        predictions, responses, weights = sample()
        drift = np.average(responses - predictions, weights=weights)
        quarters.append((predictions, responses + (widening - 1) * drift, weights))
    predictions, responses, weights = np.hstack(quarters)
    return predictions, responses, weights


def _limited(estimate: Estimate, built: Built, rows: Rows) -> Estimate:
    """Return an estimate with any floor or ceiling, given the rows that it was fitted to.

    The ceiling is the largest fitted value, rounded up to two digits, so it changes no fitted row.
    """
    if built.floored:
        floored = replace(estimate, nonnegative=True)
        return replace(floored, sums=scoring.score_rows(floored, rows).sums)
    if not built.capped:
        return estimate
    means = rowwise.means(estimate)

    def fitted(batch: Batch) -> Array:
        return rowwise.on_batch(estimate, Filler(estimate.design, targets=False), means, batch)

    most = largest(rows, fitted)
    unit = 10.0 ** (math.floor(math.log10(most)) - 1)
    return replace(estimate, ceiling=math.ceil(most / unit) * unit)
