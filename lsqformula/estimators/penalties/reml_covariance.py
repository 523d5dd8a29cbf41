"""The covariance of a fit with smooths or random effects.

The default is the Bayesian one, σ²(XᵀWX + Λ)⁻¹, whose intervals allow for the bias of smoothing
(Nychka, 1988). It splits into the sampling variance and a share that is due to the penalty. A
robust covariance replaces the first by a sandwich, and keeps the second.

A regression holds combinations of the columns of [1 X y]. Its `residual` gives y − Xθ, and its
`root` R has RRᵀ = (XᵀWX + Λ)⁻¹, so any covariance is R·M·Rᵀ. That M is the *meat*, which for a
sandwich sums the outer products of the scores. *Absorbed* effects have no columns, and their rows
of R are its `offsets`.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lsqformula.estimators.penalties.base import least_squares_covariance
from lsqformula.formula.random_terms import RandomTerm
from lsqformula.linalg.block import Combination
from lsqformula.linalg.reml_fit import RemlFit
from lsqformula.rows.labels import Labels
from lsqformula.solving import meats, sandwich
from lsqformula.solving.cluster_plan import Marginal
from lsqformula.solving.covariance import Covariance, Meat, StandardErrors, unit_meat
from lsqformula.solving.effects import nested_in
from lsqformula.solving.estimate import Estimate
from lsqformula.solving.mixed import MixedModel
from lsqformula.solving.problem import Problem


class _Clustering(NamedTuple):
    """A way of clustering, with the random terms whose levels each lie in one cluster."""

    columns: tuple[str, ...]
    nested: list[RandomTerm]


def of(
    problem: Problem, estimate: Estimate, asked: StandardErrors, model: Callable[[], MixedModel]
) -> Covariance:
    """Return the covariance that was asked for. `model` sets up the estimate's model again."""
    assert estimate.reml is not None
    classical = least_squares_covariance(problem, estimate, StandardErrors())
    if term := estimate.reml.unbounded:
        reason = f"the response hardly varies within {term}. Fit the groups' means instead"
        return replace(classical, df=0, meat=classical.meat.times(np.nan), reason=reason)
    if asked.kind == "nonrobust" or estimate.sums.rows <= estimate.parameters:
        return classical
    clusterings = _clusterings(problem, estimate, asked)
    nested = list(dict.fromkeys(term for way in clusterings for term in way.nested))
    robust = sandwich.robust(problem, estimate, asked, classical, None, _marginal(estimate, nested))
    meat = robust.meat
    if nested and len(clusterings) > 1:
        meat = _two_way_meat(problem, estimate, classical, clusterings)
    if any(term in nested for term in estimate.design.absorbed_terms):
        meat = Meat(meat.inner)
    dispersion = estimate.reml.dispersion or classical.sigma2
    bias = _penalty_meat(model(), estimate, nested).times(dispersion)
    # A sum has the parts of its second operand, which must be the one that covers any levels.
    meat = meat.plus(bias) if estimate.design.absorbed_terms else bias.plus(meat)
    # The random effects' variances are multiples of the dispersion that REML used.
    sigma2 = dispersion if estimate.design.random_terms else robust.sigma2
    return replace(robust, meat=meat, sigma2=sigma2)


def _clusterings(problem: Problem, estimate: Estimate, asked: StandardErrors) -> list[_Clustering]:
    """Return the ways of clustering that were asked for, and then the intersection of any two."""
    terms = estimate.design.random_terms
    if asked.kind != "cluster" or not terms:
        return []
    groups = [coding for term in terms for coding in term.groups]
    ways = []
    for columns in meats.cluster_columns(asked):
        inside = nested_in(groups, [Labels.learn(problem.rows, columns)], problem.rows)
        nested = [term for term in terms if any(coding in inside for coding in term.groups)]
        ways.append(_Clustering(columns, nested))
    return ways


def _two_way_meat(
    problem: Problem, estimate: Estimate, classical: Covariance, clusterings: list[_Clustering]
) -> Meat:
    """Return the meats of two ways less that of their intersection, each with its own scores."""

    def one_way(way: _Clustering) -> Meat:
        asked = StandardErrors("cluster", (way.columns,), correction="CR1")
        marginal = _marginal(estimate, way.nested)
        return sandwich.robust(problem, estimate, asked, classical, None, marginal).meat

    first, second, both = map(one_way, clusterings)
    return first.plus(second).plus(both, -1)


def _marginal(estimate: Estimate, nested: list[RandomTerm]) -> Marginal | None:
    """Return the estimate whose score contributions leave out effects that lie within clusters.

    The penalty on such an effect belongs to its cluster, and cancels the score of its rows. The
    effect is part of the cluster's error, so it costs no degrees of freedom either.
    """
    if not nested or estimate.reml is None:
        return None
    design = estimate.design
    root = estimate.regression.root
    matrix = root.matrix.copy()
    offsets = None if root.offsets is None else root.offsets.copy()
    for term in nested:
        holder = offsets if offsets is not None and term in design.absorbed_terms else matrix
        holder[design.columns_of(term)] = 0.0
    names = {piece.term for term in nested for piece in term.pieces}
    regression = replace(estimate.regression, root=Combination(matrix, offsets))
    edf = sum(estimate.reml.edf[name] for name in names)
    return Marginal(replace(estimate, regression=regression), edf)


def _penalty_meat(model: MixedModel, estimate: Estimate, nested: list[RandomTerm]) -> Meat:
    """Return the penalty's share of the covariance, over σ².

    The penalty acts as further rows √λ·eⱼ, whose errors have unit variance. Effects that are
    `nested` in clusters have instead the variance that is left once all else is known.
    """
    assert estimate.reml is not None
    system = model.system
    trial = RemlFit(system, estimate.reml.log_weights, model.in_system(estimate.reml.axes))
    others = np.ones(len(trial.ridge), bool)
    level_ridge = np.zeros(len(trial.effects))
    for k, (term, effects) in enumerate(zip(model.terms, system.terms)):
        if effects.factor is None:
            others[effects.places] = term not in nested
        elif term not in nested:
            level_ridge[effects.places - len(others)] = trial.weights_of(k)[:, None]
    root = trial.root[others]
    inner = root.T * trial.ridge[others] @ root
    if not others.all():
        known = np.linalg.qr(root.T)[0]
        inner += np.eye(len(inner)) - known @ known.T
    variances = unit_meat(estimate).levels
    if system.levels is None or variances is None:
        return Meat(np.pad(inner, (0, estimate.coordinates - len(inner))))
    offsets = trial.level_root
    inner += offsets.T * level_ridge @ offsets
    if estimate.design.absorbs_random or not level_ridge.any():  # then no sandwich covers them
        return Meat(inner, np.zeros_like(offsets), variances)
    return Meat(inner, -(level_ridge * variances)[:, None] * offsets, level_ridge * variances**2)
