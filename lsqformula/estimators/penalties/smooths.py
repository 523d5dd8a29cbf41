"""What `s` terms add to a REML fit: records for their tests, and monotone curves.

A spline never falls if its B-spline coefficients never do. So `monotone=` is a set of linear
inequalities on neighbouring coefficients, and the fit is projected onto them in the metric of the
penalised Gram (Wood, 1994). The smoothness and the covariance are those of the unconstrained fit.

The *Gram* is XᵀWX, and *block columns* are places in [1 X y]. A *piece* is a run of a term's
columns. A *trial* is the solution at some penalty weights. A regression's `residual` holds −θ, and
its `root` R has RRᵀ = (XᵀWX + Λ)⁻¹, so a move of R·u raises the objective by uᵀu.
"""

from dataclasses import replace

import numpy as np

from lsqformula.errors import FormulaError
from lsqformula.estimators.base import estimate_of
from lsqformula.estimators.penalties.base import Solution
from lsqformula.formula.coding import Piece
from lsqformula.formula.design import Design
from lsqformula.formula.terms import smooths
from lsqformula.linalg import reml
from lsqformula.linalg.bounds import nearest_in_cone
from lsqformula.linalg.precise import Array
from lsqformula.solving.mixed import MixedModel
from lsqformula.solving.problem import Problem
from lsqformula.solving.smooth_terms import ShrunkenSmooth, SmoothWithLine


def records(model: MixedModel, trial: reml.RemlFit) -> dict[str, SmoothWithLine | ShrunkenSmooth]:
    """Return a record for each `s` term that has any columns of its own."""
    design = model.problem.design
    places: dict[str, list[Array]] = {}
    columns: dict[str, list[int]] = {}
    for piece, start, _ in design.layout.placed:
        if smooths.curves_in(piece) and not smooths.is_cautious(piece):
            places.setdefault(piece.term, []).append(model.columns_of(piece))
            columns.setdefault(piece.term, []).extend(range(start, start + piece.width))
    by_term: dict[str, SmoothWithLine | ShrunkenSmooth] = {}
    ordinary = len(trial.ridge) - model.basis.columns.shape[1]  # the system's leading columns
    for term, in_block in columns.items():
        in_system = np.concatenate(places[term])
        if not trial.ridge[in_system].all():
            gram = model.problem.gram.cross[0][np.ix_(in_block, in_block)]
            by_term[term] = SmoothWithLine.of(trial.root, trial.ridge, in_system, gram)
        elif len(in_system):
            basis = model.basis.columns[:, in_system - ordinary].toarray()[in_block]
            by_term[term] = ShrunkenSmooth.of(trial.root, trial.ridge, in_system, basis)
    return by_term


def monotone(problem: Problem, solution: Solution) -> Solution:
    """Return the solution nearest to an unconstrained one whose monotone curves are monotone."""
    free = solution.estimate
    regression = free.regression
    neighbours = _neighbours(problem.design)
    if not neighbours or free.reml is None:
        return solution
    lower, upper = np.hstack(list(neighbours.values()))
    theta = -regression.residual.matrix[:, 0]
    if (theta[upper] >= theta[lower]).all():
        return solution
    normals = regression.root.matrix[upper] - regression.root.matrix[lower]
    step, binding = nearest_in_cone(normals, theta[upper] - theta[lower])
    moved = regression.with_residual(regression.residual - regression.root.mixed(step[:, None]))
    final = estimate_of(problem, replace(moved, ssr=regression.ssr + step @ step))

    # Each binding constraint removes a direction from the fit, and with it that direction's edf.
    edf = dict(free.reml.edf)
    terms = np.repeat(list(neighbours), [pairs.shape[1] for pairs in neighbours.values()])
    for term, direction in zip(terms[binding], np.linalg.qr(normals[binding].T)[0].T):
        lost = problem.squares(regression.root.mixed(direction[:, None]))
        edf[term] = max(edf[term] - lost, 0.0)
    estimate = replace(
        free,
        regression=final.regression,
        sums=final.sums,
        reml=replace(free.reml, edf=edf),
        effective_parameters=free.parameters + sum(edf.values()) - sum(free.reml.edf.values()),
    )
    return Solution(estimate, solution.penalty)


def _neighbours(design: Design) -> dict[str, Array]:
    """Return, by term, two rows of block columns: of the lesser coefficients, and the greater."""
    by_term = {}
    for piece, start, _ in design.layout.placed:
        if any(curve.direction for curve in smooths.curves_in(piece)):
            curve = _lone_curve(piece)
            columns = start + np.arange(piece.width).reshape(-1, curve.width)[:, :: curve.direction]
            by_term[piece.term] = np.array([columns[:, :-1].ravel(), columns[:, 1:].ravel()])
    return by_term


def _lone_curve(piece: Piece) -> smooths.Curve:
    """Return the curve of a monotone term, which must be its first factor and its only one."""
    first, *others = piece.codings
    if not smooths.is_curve(first) or (others and piece.term != first.name):
        raise FormulaError(
            f"A monotone curve cannot be part of the interaction {piece.term}. For a monotone "
            "curve in each level, write s(x, by=g, monotone='increasing')."
        )
    return smooths.curve_of(first.node)
