"""Degrees of freedom for t and F beside random effects, by Satterthwaite's (1946) approximation.

The variance v of an estimate rests on the spread of each term's effects, which is known from few
groups, as well as on σ², which is known from many rows. Its degrees of freedom are 2 / Var(log v).
With σ² profiled out, and H the information on the parameters φ of the effects' covariances, that is

    1 / df = 1 / (residual df) + γᵀH⁻¹γ,    where γ = ∂ log v / ∂φ.

A treatment that varies only between groups so gets about as many as there are groups.

An estimate's *root* R has RRᵀ = (XᵀWX + Λ)⁻¹, where Λ is the penalty, and its columns are the
*coordinates*. The *loadings* of a function cᵀθ are cᵀR, so its variance is σ² times their sum of
squares. *Absorbed* levels have no columns: their effects are eliminated from the equations instead.
A random term is known by the number of its first *piece*, or run of columns. A *block* is some rows
of [1 X y] as arrays.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lsqformula.formula.random_terms import RandomTerm
from lsqformula.linalg.absorb import LevelWeights
from lsqformula.linalg.block import Block
from lsqformula.linalg.precise import Array
from lsqformula.solving.covariance import Covariance, extended, root_loadings, unit_meat
from lsqformula.solving.estimate import Estimate, Loadings
from lsqformula.solving.level_grams import variables_in
from lsqformula.solving.penalty_results import Components as Components


def components_of(estimate: Estimate) -> Components | None:
    """Return an estimate's variance components, if it has any."""
    return estimate.reml.components if estimate.reml else None


def of_functions(
    estimate: Estimate,
    covariance: Covariance,
    loadings: Array,
    levels: LevelWeights | None = None,
    added: Mapping[int | None, Array] | None = None,
    unseen: Mapping[int, Array] | None = None,
) -> Any:
    """Return the degrees of freedom of some linear functions of θ.

    That is one number for all, or with random effects an array with one for each. A function has a
    row of `loadings` on the orthonormal coordinates, and perhaps weights on the absorbed `levels`.

    For a prediction, `added` has further variances over σ²: of unseen levels, by the number of
    their piece, and of the new row's own error, under None. Where a term's effects are correlated,
    `unseen` has an unseen level's covariances with the prediction.
    """
    components = components_of(estimate)
    if components is None:
        return covariance.df
    design = estimate.design
    unit = unit_meat(estimate)
    added, unseen = added or {}, unseen or {}
    total = unit.variances(loadings) + sum(added.values())  # v/σ²
    if levels is not None and unit.levels is not None:
        total += levels.variances(unit.levels)

    terms = {term.numbers[0]: term for term in design.random_terms}
    gradient = []  # γ, with the axes (parameters, functions)
    for parameter, (piece, weight, drift) in enumerate(
        zip(components.pieces, components.weights, components.drifts)
    ):
        term = terms[piece]
        roots = _roots(estimate, term)
        if term.width > 1 and components.pairs:
            first, second = np.tensordot(components.pairs[parameter], roots, 1)
            part = weight * _products(first, second, loadings)
            part += (
                weight * (components.pairs[parameter] @ unseen[piece]).prod(axis=0)
                if piece in unseen
                else 0.0
            )
        else:
            roots = roots.reshape(-1, roots.shape[2])
            squares = _products(roots, roots, loadings)
            is_absorbed_alone = design.absorbed_terms == [term]
            if is_absorbed_alone and levels is not None and unit.levels is not None:
                squares += _with_own_levels(roots, unit.levels, loadings, levels)
            part = weight * squares + added.get(piece, 0.0)
        gradient.append(drift - np.divide(part, total, out=np.zeros_like(part), where=total > 0))
    df = 1 / (1 / components.df + np.einsum("ij,ij->j", components.inverse @ gradient, gradient))
    return df.clip(1, np.inf if covariance.kind == "nonrobust" else covariance.df)


def _roots(estimate: Estimate, term: RandomTerm) -> Array:
    """Return the loadings of a term's effects, as (variables, levels, coordinates)."""
    design, root = estimate.design, estimate.regression.root
    if term in design.absorbed_terms:
        assert root.offsets is not None
        earlier = design.absorbed_terms[: design.absorbed_terms.index(term)]
        start = design.level_starts[sum(other.width for other in earlier)]
        of_term = root.offsets[start : start + term.width * (term.levels + 1)]
        return -of_term.reshape(term.width, -1, len(root))
    roots = root.matrix[design.columns_of(term)]
    return np.pad(roots, ((0, 0), (0, 0), (0, estimate.coordinates - len(root))))


def _products(first: Array, second: Array, loadings: Array) -> Array:
    """Return (A·l)ᵀ(B·l) for each row l of loadings, in whichever order takes fewer steps."""
    if len(loadings) < loadings.shape[1]:
        return np.einsum("ij,ij->j", first @ loadings.T, second @ loadings.T)
    return np.einsum("ij,ij->i", loadings @ (first.T @ second), loadings)


def _with_own_levels(
    roots: Array, variances: Array, loadings: Array, levels: LevelWeights
) -> Array:
    """Return what a function's weights on absorbed intercepts b add to ‖Cov(b, function)‖².

    Over σ², a level's covariance with a function is its row of `roots` times the function's
    loadings, plus its variance times the function's weight on it. This expands that square.
    """
    across = levels.of(roots * variances[:, None])
    return 2 * np.einsum("ij,ij->i", across, loadings) + levels.variances(variances**2)


def of_coefficients(estimate: Estimate, covariance: Covariance) -> Any:
    """Return the coefficients' degrees of freedom: one number, or one for each name."""
    if components_of(estimate) is None:
        return covariance.df
    design = estimate.design
    listed, levels = root_loadings(estimate)
    df = of_functions(estimate, covariance, listed)
    if levels is None or design.effects or len(design.all_names) == len(listed):
        return df
    level_weights = LevelWeights.one_each(np.arange(len(levels)), len(levels))
    levels = of_functions(estimate, covariance, levels, level_weights)
    return estimate.joined(Loadings(df, levels))


def of_rows(
    estimate: Estimate, covariance: Covariance, block: Block, added: Mapping[int | None, Array]
) -> Any:
    """Return the degrees of freedom of a block's predictions. `added` is as in `of_functions`."""
    if components_of(estimate) is None or estimate.reml is None:
        return covariance.df
    design = estimate.design
    loadings = extended(estimate, estimate.regression.coordinates(block).T, 0.0)
    levels = None
    absorber = estimate.regression.absorber
    if (design.effects or design.absorbs_random) and absorber is not None:
        # Their variance rests on σ², or on so many groups that it is about as well known.
        added = {**added, None: added.get(None, 0.0) + absorber.leverage(block)}
    elif block.levels is not None:
        levels = LevelWeights.one_each(block.levels, design.absorbed_levels)
    unseen = {
        piece: estimate.reml.priors[piece] @ variables * (added[piece] > 0)
        for term, variables in variables_in(design, block).items()
        if (piece := term.numbers[0]) in added
    }
    return of_functions(estimate, covariance, loadings, levels, added, unseen)


def of_joint_test(dfs: Array) -> float:
    """Return the denominator degrees of freedom for an F test of q uncorrelated statements.

    `dfs` holds their own degrees of freedom νᵢ. Fai and Cornelius (1996) match the mean of F,
    which gives 2E / (E − q) for E = Σνᵢ / (νᵢ − 2).
    """
    if dfs.min() <= 2 or np.ptp(dfs) == 0:
        return float(dfs.min())
    mean = (dfs / (dfs - 2)).sum()
    return float(2 * mean / (mean - len(dfs)))
