"""Each term's importance: how much the folds' test error rises when the model is fitted without it.

This is known as drop-column importance, or leave-one-covariate-out. The error is the RMS, or under
a family the mean deviance.

Choosing every penalty again without each term would cost a cross-validated fit for each. So in a
penalised model each term is first removed with the penalties held, which needs no new fit. Only the
few terms for which new penalties could make most difference are then refitted.

A *Gram* is the weighted cross-products of [1 X y]. A regression's `residual` is the combination of
those columns that gives y − Xθ, and its `root` R has RRᵀ = (XᵀWX + Λ)⁻¹ for the penalty Λ.
"""

import re
import threading
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from lsqformula.data.progress import with_progress
from lsqformula.data.time.order import Timing
from lsqformula.fitting.fit import pose
from lsqformula.fitting.folds import Folds, shares_grams
from lsqformula.fitting.options import Options
from lsqformula.fitting.search.candidates import Candidate, FoldScorer
from lsqformula.formula.formula import Formula
from lsqformula.linalg.block import Combination
from lsqformula.linalg.precise import Array
from lsqformula.results.model import Model
from lsqformula.results.terms import block_columns_by_term
from lsqformula.rows.rows import Rows
from lsqformula.rows.splits import LeaveOneOut
from lsqformula.solving import scoring
from lsqformula.solving.held_out import HeldOut

# Directions that a penalty has shrunk to below this share of the term's largest are left alone.
_SHRUNK_AWAY = 1e-8
# A rise of up to this share of the test error is not worth choosing the penalties again for.
_SLIGHT = 0.005
_MOST_REFITS = 5  # each costs up to one cross-validated fit
# Holding the penalties overstates any rise a little, as if the term had this much concurvity.
_LEAST_CONCURVITY = 0.02
_RIDGE = 1e-8  # makes the Gram of scaled B-splines invertible


def importance(model: Model) -> pd.Series:
    """Return each term's rise in test error, largest first, on the fit's own folds or else five."""
    model.require_linear("importance")
    rows = model.require_problem("importance").rows
    formula, options = model.recipe
    if options.cv is None or isinstance(options.cv, LeaveOneOut):
        options = replace(options, cv=5).for_index(rows.source)
        options = replace(options, cv=options.inner_scheme([formula]))  # five, if they fit
        if options.dated and rows.head.clock is None:  # forward folds need the rows in time order
            timing = Timing(None, keeps_rows=True)
            rows = Rows.open(rows.source, rows.source.columns, rows.selection, timing)
    design = model.estimate.design
    terms = list(dict.fromkeys(piece.term for piece in design.pieces))
    lines = _lines_of_curves(terms)
    rises: dict[str, float] = {}
    if design.penalised and block_columns_by_term(design):
        error, rises = _rises_with_penalties_held(model, options, rows)
        paired = {*lines, *lines.values()}
        rises = {term: rise for term, rise in rises.items() if term not in paired}
        room = max(_MOST_REFITS - (len(terms) - len(rises)), 0)  # an absorbed term must be refitted
        for term in _most_in_doubt(model, rises, _SLIGHT * error)[:room]:
            del rises[term]
    remaining = [term for term in terms if term not in rises and term not in lines.values()]
    if remaining:
        options = replace(options, estimator=options.estimator.among(lambda: [design]))
        rises |= _rises_by_refitting(model, options, rows, remaining, lines)
    rises |= {line: rises[curve] for curve, line in lines.items()}
    by_term = pd.Series({term: rises[term] for term in terms}, dtype=float, name="importance")
    return by_term.sort_values(ascending=False, kind="stable")


def _lines_of_curves(terms: list[str]) -> dict[str, str]:
    """Map each `ss(x)` to its `center(x)`, where both are terms, as in auto's trend.

    Either would take the other's place, so they are removed together.
    """
    lines = {}
    for curve in terms:
        match = re.fullmatch(r"ss\((.+?)(, k=\d+)?\)", curve)
        if match and (line := f"center({match[1]})") in terms:
            lines[curve] = line
    return lines


def _errors(model: Model, scores: scoring.ScoreTable) -> Array:
    """Return each candidate's test error: its RMS, or under a family its mean deviance."""
    return scores.rms if model.estimate.family is None else scores.errors


def _rises_by_refitting(
    model: Model, options: Options, rows: Rows, terms: list[str], lines: dict[str, str]
) -> dict[str, float]:
    """Return the rises of some terms, by scoring the formulas that lack each on shared Grams."""
    formula: Formula = model.recipe[0]
    names = {term: formula.name_of(term) for term in formula.terms}
    lacking = [
        formula.with_terms([t for t in names if names[t] not in (term, lines.get(term))], term)
        for term in terms
    ]
    candidates = [Candidate(other, options.estimator) for other in (formula, *lacking)]
    scorer = FoldScorer(candidates, rows, options)
    # Least squares solves all the candidates at once. Any other method fits them one by one.
    at_once = options.estimator.ridge_weight is not None
    batches = [candidates] if at_once else [[other] for other in candidates]
    tables = [
        scorer.score(batch).test
        for batch in with_progress(batches, len(batches), "Refitting", " terms")
    ]
    errors = _errors(model, scoring.ScoreTable.concatenate(tables))
    return dict(zip(terms, errors[1:] - errors[0]))


def _rises_with_penalties_held(
    model: Model, options: Options, rows: Rows
) -> tuple[float, dict[str, float]]:
    """Return the test error, and the rise of each term with columns, from one fit in each fold.

    With the penalties held, the best fit whose term is zero is the shortest move in the orthonormal
    coordinates that makes it so. Under a loss or a family, that is one Newton step toward it.
    """
    formula: Formula = model.recipe[0]
    estimator = options.estimator
    terms = list(block_columns_by_term(model.estimate.design))
    pose_on = partial(pose, formula, options)
    problem = pose_on(rows, options.scheme([formula]))
    count = sum(len(split.folds) for split in problem.plan.splits)
    progress = with_progress(range(count + 1), count, "Importance", " folds")
    turn = threading.Lock()  # folds of a lazy source run in threads

    def score_without_each(held_out: HeldOut) -> list[scoring.Score]:
        """Return a fold's score with every term, and then with each term held at zero."""
        estimate = estimator.fit(held_out.train)

        def score(residual: Combination) -> scoring.Score:
            if estimate.family is None and not formula.effects:
                return scoring.score_gram(held_out, residual)
            moved = replace(estimate, regression=estimate.regression.with_residual(residual))
            fallback = scoring.fallback_for(moved, held_out)
            return scoring.score_fold(moved, held_out, fallback, estimator.metric)

        residual = estimate.regression.residual  # weights on the columns: −θ, and 1 on y
        root = estimate.regression.root
        columns = block_columns_by_term(estimate.design)
        scores = [score(residual)]
        for term in terms:
            of_term = columns.get(term, [])
            move = np.linalg.lstsq(root.matrix[of_term], residual.matrix[of_term], _SHRUNK_AWAY)[0]
            scores.append(score(residual - root.mixed(move)))
        with turn:
            next(progress)
        return scores

    shared = shares_grams(formula, estimator)
    folds = Folds(problem, problem.plan.splits, pose_on, shared, span_only=False)
    with closing(progress):
        next(progress)  # starts its clock
        by_fold = [scores for *_, scores in folds.run(score_without_each)]
    errors = _errors(model, scoring.ScoreTable.of(list(zip(*by_fold))))
    return errors[0], dict(zip(terms, errors[1:] - errors[0]))


def _most_in_doubt(model: Model, rises: dict[str, float], slight: float) -> list[str]:
    """Return the terms whose rise is not slight, those that others might best replace first.

    A term's concurvity is the share of its contribution that the other terms' columns could fit
    without a penalty, beyond what chance gives. New penalties can recover about that share.
    """
    terms = [term for term, rise in rises.items() if rise > slight]
    if len(terms) < 2:
        return terms
    estimate = model.estimate
    size = estimate.design.layout.size
    cross = model.require_problem("importance").gram.cross[0, :size, :size]
    scale = np.sqrt(np.where(cross.diagonal() > 0, cross.diagonal(), 1.0))
    centred = (cross - np.outer(cross[0], cross[0] / cross[0, 0])) / np.outer(scale, scale)
    centred[estimate.design.layout.targets] = centred[:, estimate.design.layout.targets] = 0.0
    inverse = np.linalg.inv(centred + _RIDGE * np.eye(size))
    theta = estimate.regression.residual.matrix[:, 0] * scale
    columns = block_columns_by_term(estimate.design)
    by_chance = min(size / estimate.sums.rows, 1.0)

    def doubt(term: str) -> float:
        of_term = columns[term]
        whole = theta[of_term] @ centred[np.ix_(of_term, of_term)] @ theta[of_term]
        unexplained = theta[of_term] @ np.linalg.solve(
            inverse[np.ix_(of_term, of_term)], theta[of_term]
        )
        concurvity = 1 - unexplained / whole - by_chance if whole > 0 else 0.0
        return rises[term] * max(concurvity, _LEAST_CONCURVITY)

    return sorted(terms, key=doubt, reverse=True)
