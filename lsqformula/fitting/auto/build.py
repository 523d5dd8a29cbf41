"""From a response to a fitted model, with the whole search repeated in each fold."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from lsqformula.data.progress import with_progress
from lsqformula.data.sources import Source
from lsqformula.errors import OptionError
from lsqformula.estimators import separation
from lsqformula.fitting import validate
from lsqformula.fitting.auto import choose, notes
from lsqformula.fitting.auto.notes import Built
from lsqformula.fitting.auto.task import Task
from lsqformula.fitting.fit import fit, pose
from lsqformula.fitting.folds import in_fold
from lsqformula.fitting.options import Options
from lsqformula.results import calibration
from lsqformula.results.forecast.calibrated import with_spread
from lsqformula.results.model import Model
from lsqformula.rows.rows import Rows
from lsqformula.rows.splits import Fold, KeyFilter, LeaveOneOut, Scheme, Split
from lsqformula.solving import scoring
from lsqformula.solving.estimate import Estimate
from lsqformula.solving.problem import HeldOut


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
    notes.warn_of_giveaways(built)
    scheme = fitted_options.scheme([formula])
    if scheme is None:
        return _calibrated_by_search(model, built) if model.calibrated else model
    folds = [(split, fold) for split in scheme.splits(rows) for fold in split.folds]
    fits = [
        (split, fold, _search_in_fold(task, split, fold, scheme))
        for split, fold in with_progress(folds, len(folds), "Validating", " folds")
    ]
    nested = validate.validation_of(f"{scheme}, nested", fits, task.rows, model.estimate.design)
    return replace(model, validate=nested)


def _search_in_fold(task: Task, split: Split, fold: Fold, scheme: Scheme) -> validate.FoldFit:
    """Choose and fit a formula on a fold's training rows, and score its test rows."""
    train = KeyFilter(split.keys, fold.train)
    test = KeyFilter(split.keys, fold.test)
    with in_fold(fold):
        built = choose.formula_for(task, (train,))
        formula = built.options.bind(built.text, task.source, task.scope)
        options = built.options.for_formula(formula)
        rows = options.rows(task.source, formula)
        problem = pose(formula, options, rows.where(train))
        estimate = separation.tolerated(partial(options.estimator.fit, problem))
        if built.floored:
            estimate = _floored(estimate, problem.rows)
        held_out = HeldOut(problem, rows.where(test))
        scheme = scheme.for_formulas([formula])
        fitted = validate.fit_fold(options.estimator, held_out, scheme, estimate=estimate)
    if task.picks_family:  # each fold picks its own, so their deviances do not add up
        return fitted._replace(score=fitted.score._replace(loss=np.nan))
    return fitted


def _calibrated_by_search(model: Model, built: Built) -> Model:
    """Return a model that has no folds, with intervals from the search's leave-one-out errors."""
    family = model.estimate.family
    if built.tested is None or (family and family.is_probability):
        return model
    predictions, responses, weights = built.tested
    if len(predictions) < calibration.FEWEST_ROWS:
        return model
    if built.floored:
        predictions = np.maximum(predictions, 0.0)
    if model.sampled:  # a new row then has the mean weight, whatever its own
        weights = np.full(len(weights), weights.mean())
    found = calibration.Calibration.of(predictions, responses, weights)
    return replace(model, facts=model.facts | {"calibration": found})


def _floored(estimate: Estimate, rows: Rows) -> Estimate:
    """Return least squares with its predictions raised to zero, and the sums that follow."""
    floored = replace(estimate, nonnegative=True)
    return replace(floored, sums=scoring.score_rows(floored, rows).sums)
