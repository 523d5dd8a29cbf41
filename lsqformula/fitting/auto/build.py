"""From a response to a fitted model, with the whole search repeated in each fold."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from lsqformula.data.progress import with_progress
from lsqformula.data.sources import Source
from lsqformula.errors import DataError, OptionError
from lsqformula.estimators import separation
from lsqformula.fitting import validate
from lsqformula.fitting.auto import choose, notes
from lsqformula.fitting.auto.notes import Built
from lsqformula.fitting.auto.task import Task
from lsqformula.fitting.fit import fit, pose
from lsqformula.fitting.folds import in_fold
from lsqformula.fitting.options import Options
from lsqformula.formula.design import Design
from lsqformula.formula.evaluate import Batch
from lsqformula.formula.expression import column_names
from lsqformula.linalg.precise import Array
from lsqformula.results.calibration import FEWEST_ROWS, Calibration
from lsqformula.results.forecast.calibrated import with_spread
from lsqformula.results.model import Model
from lsqformula.rows.later import LaterDates
from lsqformula.rows.rows import Rows
from lsqformula.rows.splits import Fold, KeyFilter, LeaveOneOut, Scheme, Split
from lsqformula.solving import scoring
from lsqformula.solving.estimate import Estimate
from lsqformula.solving.held_out import HeldOut

_MANY_ROWS = 4_000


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
    built = choose.formula_for(task, ())
    model = fit(built.text, task.source, replace(built.options, cv=None), task.scope)
    formula, fitted_options = model.recipe
    rows = fitted_options.rows(task.source, formula)
    later = task.later_dates()
    cv = task.options.cv
    if later is not None and isinstance(cv, int):
        cv = replace(later, k=cv)
    fitted_options = replace(fitted_options, cv=cv)
    model = replace(
        model,
        estimate=_floored(model.estimate, rows) if built.floored else model.estimate,
        notes=notes.of(built, scaled=task.options.weights != options.weights),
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
    if built.floored:
        estimate = _floored(estimate, problem.rows)
    held_out = HeldOut(problem, rows.where(KeyFilter(split.keys, fold.test)))
    scheme = scheme.for_formulas([formula])
    fitted = validate.fit_fold(options.estimator, held_out, scheme, estimate=estimate)
    if task.picks_family:  # each fold picks its own, so their deviances do not add up
        return fitted._replace(score=fitted.score._replace(loss=np.nan))
    return fitted


def _with_calibration(model: Model, task: Task, built: Built, later: LaterDates | None) -> Model:
    """Return a model with intervals that are calibrated on the search's leave-one-out errors.

    A formula that follows the dates predicts the next ones far worse than that. So rows after its
    last date use the errors on `later` dates: those of the model's folds, if it has any.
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
            sample = model.validation and model.validation.sample
            design = model.estimate.design
            on_later = sample() if sample else _predict_later_dates(task, built, later, design)
            calibration = calibration._replace(
                later=learned(on_later, drifting=True),
                dates=later.dates,
                last_day=_last_day(task.rows, later),
            )
    return replace(model, facts=model.facts | {"calibration": calibration})


def _last_day(rows: Rows, later: LaterDates) -> float:
    """Return the latest of the rows' dates, in days since 1970."""

    def latest(batches: Iterator[Batch]) -> float:
        days = (np.fmax.reduce(batch.evaluate(later.dates), initial=-np.inf) for batch in batches)
        return float(max(days, default=-np.inf))

    return rows.reduce(latest, max, 1 << 18)


def _predict_later_dates(
    task: Task, built: Built, later: LaterDates, design: Design
) -> tuple[Array, Array, Array]:
    """Predict each of the last two quarters of the rows from earlier dates, with the formula held.

    Return the predictions, responses and weights. With many rows, the last quarter is enough.
    """
    scheme = replace(later, k=2)
    (split,) = scheme.splits(task.rows)
    folds = split.folds[-1:] if task.rows.count_used() > _MANY_ROWS else split.folds
    fits = [(split, fold, _fit_in_fold(task, built, split, fold, scheme)) for fold in folds]
    sample = validate.validation_of(str(scheme), fits, task.rows, design).sample
    assert sample is not None
    predictions, responses, weights = sample()
    return predictions, responses, weights


def _floored(estimate: Estimate, rows: Rows) -> Estimate:
    """Return least squares with its predictions raised to zero, and the sums that follow."""
    floored = replace(estimate, nonnegative=True)
    return replace(floored, sums=scoring.score_rows(floored, rows).sums)
