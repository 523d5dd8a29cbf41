"""Fits of a formula that `auto` built, with the floor or ceiling that its search asked for."""

import math
from dataclasses import replace
from functools import partial

from lsqformula.estimators import separation
from lsqformula.fitting import validate
from lsqformula.fitting.auto.notes import Built
from lsqformula.fitting.auto.response import largest
from lsqformula.fitting.fit import pose
from lsqformula.formula.evaluate import Batch
from lsqformula.formula.fill import Filler
from lsqformula.formula.formula import Formula
from lsqformula.linalg.precise import Array
from lsqformula.rows.rows import Rows
from lsqformula.rows.splits import Fold, KeyFilter, Scheme, Split
from lsqformula.solving import rowwise, scoring
from lsqformula.solving.estimate import Estimate
from lsqformula.solving.held_out import HeldOut


def fit_and_score(
    formula: Formula, rows: Rows, built: Built, split: Split, fold: Fold, scheme: Scheme
) -> validate.FoldFit:
    """Fit a formula on a fold's training rows, and score its test rows."""
    options = built.options.for_formula(formula)
    problem = pose(formula, options, rows.where(KeyFilter(split.keys, fold.train)))
    estimate = separation.tolerated(partial(options.estimator.fit, problem))
    estimate = limited(estimate, built, problem.rows)
    held_out = HeldOut(problem, rows.where(KeyFilter(split.keys, fold.test)))
    scheme = scheme.for_formulas([formula])
    return validate.fit_fold(options.estimator, held_out, scheme, estimate=estimate)


def limited(estimate: Estimate, built: Built, rows: Rows) -> Estimate:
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
