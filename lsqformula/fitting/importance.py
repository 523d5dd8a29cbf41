"""The test error that each term saves: how much the folds' test RMS rises without it."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from lsqformula.data.time.order import Timing
from lsqformula.fitting.fit import pose
from lsqformula.fitting.options import Options
from lsqformula.fitting.search.scoring import Candidate, Scorer
from lsqformula.fitting.validate import Folds, shares_grams
from lsqformula.formula.formula import Formula
from lsqformula.linalg.precise import Array
from lsqformula.results.explain import columns_by_term
from lsqformula.results.model import Model
from lsqformula.rows.rows import Rows
from lsqformula.rows.splits import LeaveOneOut
from lsqformula.solving.problem import HeldOut

# Directions that a penalty has shrunk to below this share of the term's largest are left alone.
_SHRUNK_AWAY = 1e-8
_SLIGHT = 0.005  # of the test RMS


def importance(model: Model) -> pd.Series:
    """By term, largest first. It uses the fit's own folds, or else five."""
    model.require_linear("importance")
    rows, (formula, options) = model.require_problem("importance").rows, model.recipe
    if options.cv is None or isinstance(options.cv, LeaveOneOut):
        options = replace(options, cv=5).for_index(rows.source)
        options = replace(options, cv=options.inner_scheme([formula]))  # five, if they fit
        if options.dated and rows.head.clock is None:  # forward folds need the rows in time order
            timing = Timing(None, keeps_rows=True)
            rows = Rows.open(rows.source, rows.source.columns, rows.selection, timing)
    design = model.estimate.design
    terms = list(dict.fromkeys(piece.term for piece in design.pieces))
    held = [t for t in terms if design.penalised and t != getattr(design.absorbed, "term", None)]
    rises = _with_penalties_held(formula, options, rows, held) if held else {}
    options = replace(options, estimator=options.estimator.among(lambda: [design]))
    if refitted := [term for term in terms if term not in rises]:
        rises |= _by_refits(formula, options, rows, refitted)
    found = pd.Series({term: rises[term] for term in terms}, dtype=float, name="importance")
    return found.sort_values(ascending=False, kind="stable")


def _by_refits(
    formula: Formula, options: Options, rows: Rows, terms: list[str]
) -> dict[str, float]:
    """From the formulas that lack each term, on Grams that they share."""
    names = {t: formula.name_of(t) for t in formula.terms}
    lacking = [formula.with_terms([t for t in names if names[t] != term], term) for term in terms]
    candidates = [Candidate(each, options.estimator) for each in (formula, *lacking)]
    weight, squares, _ = Scorer(candidates, rows, options).score(candidates).test.sum(axis=1).T
    whole, *others = np.sqrt(squares / weight)
    return dict(zip(terms, np.subtract(others, whole)))


def _with_penalties_held(
    formula: Formula, options: Options, rows: Rows, terms: list[str]
) -> dict[str, float]:
    """From one fit in each fold. With the penalties fixed, the best fit whose term is zero is
    the shortest move in the orthonormal coordinates that makes it so.

    Only slight rises are given: with new penalties, other terms may make up for a larger one.
    """
    estimator, again = options.estimator, partial(pose, formula, options)

    def job(held_out: HeldOut) -> Array:
        estimate = estimator.fit(held_out.train)
        residual, root = estimate.regression.residual, estimate.regression.root
        columns, found = columns_by_term(estimate), [held_out.squares(residual)]
        for own in (columns.get(term, []) for term in terms):
            move = np.linalg.lstsq(root.matrix[own], residual.matrix[own], _SHRUNK_AWAY)[0]
            found.append(held_out.squares(residual - root.mixed(move)))
        return np.array([held_out.test.gram.cross[0, 0, 0], *found])

    problem = again(rows, options.scheme([formula]))
    folds = Folds(problem, problem.splits, again, shares_grams(formula, estimator), False)
    weight, *squares = np.sum([result for *_, result in folds.run(job)], axis=0)
    whole, *others = np.sqrt(np.divide(squares, weight))
    rises = zip(terms, np.subtract(others, whole))
    return {term: rise for term, rise in rises if rise <= _SLIGHT * whole}
