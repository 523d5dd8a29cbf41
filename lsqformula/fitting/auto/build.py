"""From a response to a fitted model, with the whole search repeated in each fold."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from lsqformula import parallel
from lsqformula.data.progress import with_progress
from lsqformula.data.sources import Source
from lsqformula.errors import OptionError
from lsqformula.fitting import validate
from lsqformula.fitting.auto import choose, notes, refits
from lsqformula.fitting.auto.intervals import with_calibration
from lsqformula.fitting.auto.notes import Built
from lsqformula.fitting.auto.task import Task
from lsqformula.fitting.fit import fit
from lsqformula.fitting.folds import in_fold
from lsqformula.fitting.options import Options
from lsqformula.formula.expression import column_names
from lsqformula.results.forecast.calibrated import with_spread
from lsqformula.results.model import Model
from lsqformula.rows.later import LaterDates
from lsqformula.rows.splits import Fold, KeyFilter, LeaveOneOut, Scheme, Split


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
    if later is not None:
        cv = replace(later, k=cv) if isinstance(cv, int) else cv
        dates = tuple(column_names(later.dates))
        task = replace(task, options=replace(task.options, date_columns=dates))
    built = choose.formula_for(task, ())
    model = fit(built.text, task.source, replace(built.options, cv=None), task.scope)
    formula, fitted_options = model.recipe
    fitted_options = replace(fitted_options, cv=cv)
    rows = fitted_options.rows(task.source, formula)
    estimate = refits.limited(model.estimate, built, rows)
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
    if scheme is None:
        return with_calibration(model, built, later)
    folds = [(split, fold) for split in scheme.splits(rows) for fold in split.folds]
    fits = []
    for split, fold in with_progress(folds, len(folds), "Validating", " folds"):
        with in_fold(fold):
            searched = choose.formula_for(task, (KeyFilter(split.keys, fold.train),))
            fits.append((split, fold, _fit_in_fold(task, searched, split, fold, scheme)))
    nested = validate.validation_of(f"{scheme}, nested", fits, task.rows, model.estimate.design)
    model = replace(model, validate=nested)
    # Without the dates in the formula, the forward folds' own errors serve every row.
    goes_forward = isinstance(cv, LaterDates) and cv.is_read_by(formula)
    return with_calibration(model, built, later) if goes_forward else model


def _fit_in_fold(
    task: Task, built: Built, split: Split, fold: Fold, scheme: Scheme
) -> validate.FoldFit:
    """Fit the formula that a fold's own search built, and score its test rows."""
    formula = built.options.bind(built.text, task.source, task.scope)
    rows = built.options.for_formula(formula).rows(task.source, formula)
    fitted = refits.fit_and_score(formula, rows, built, split, fold, scheme)
    if task.picks_family:  # each fold picks its own, so their deviances do not add up
        return fitted._replace(score=fitted.score._replace(loss=np.nan))
    return fitted
