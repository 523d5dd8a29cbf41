"""What a fit with random effects reports: variance components, effects and R².

A random term's *variables* z are what its effects multiply, and a *piece* is a run of its columns.
*Absorbed* effects have no columns. A *block* is some rows of [1 X y] as arrays. A regression's
`residual` holds −θ for those columns in its `matrix`, and the absorbed effects in its `offsets`.
"""

import operator
from collections.abc import Collection, Iterator

import numpy as np
import pandas as pd

from lsqformula.errors import UnavailableError
from lsqformula.formula.design import Design
from lsqformula.formula.evaluate import Batch
from lsqformula.formula.expression import column_names, describe
from lsqformula.formula.fill import variables
from lsqformula.formula.random_terms import RandomTerm
from lsqformula.formula.terms.factors import crossed
from lsqformula.linalg.block import Block, Combination
from lsqformula.linalg.precise import Array
from lsqformula.solving.estimate import Estimate
from lsqformula.solving.problem import Problem

# The variance of the error whose sign decides a yes-or-no response, by link.
_LATENT_VARIANCES = {"logit": np.pi**2 / 3, "probit": 1.0, "cloglog": np.pi**2 / 6}


def _covariance(estimate: Estimate, term: RandomTerm) -> Array:
    """Return the covariance of one level's effects, over σ²."""
    assert estimate.reml is not None
    return estimate.reml.priors[term.numbers[0]]


def require_terms(estimate: Estimate, what: str) -> tuple[RandomTerm, ...]:
    """Return the random terms, or refuse the result named `what` if there are none."""
    if not estimate.design.random_terms:
        raise UnavailableError(f"{what} needs random effects, as in y ~ x + (1 | g).")
    return estimate.design.random_terms


def variance_components(estimate: Estimate, sigma2: float) -> pd.DataFrame:
    """Tabulate each random effect's `variance` and `std_dev`, and its correlations.

    The column `corr_x` has the correlation with the effect x of the same term, on the later rows.
    """
    rows, index = [], []
    for term in require_terms(estimate, "variance_components"):
        covariance = sigma2 * _covariance(estimate, term)
        deviations = np.sqrt(covariance.diagonal())
        with np.errstate(all="ignore"):
            correlations = (covariance / np.outer(deviations, deviations)).clip(-1, 1)
        for i, label in enumerate(term.labels):
            index.append((term.group_name, label))
            row = {"levels": term.levels, "variance": covariance[i, i], "std_dev": deviations[i]}
            earlier = zip(term.labels, correlations[i, :i])
            rows.append(row | {f"corr_{name}": value for name, value in earlier})
    if estimate.family is None:
        index.append(("Residual", ""))
        rows.append({"levels": estimate.sums.rows, "variance": sigma2, "std_dev": np.sqrt(sigma2)})
    return pd.DataFrame(rows, pd.MultiIndex.from_tuples(index, names=["group", "effect"]))


def predicted_effects(estimate: Estimate) -> dict[str, pd.DataFrame]:
    """Return, for each grouping factor, a table of its levels' effects: lme4's `ranef`."""
    design, residual = estimate.design, estimate.regression.residual
    by_group: dict[str, list[pd.DataFrame]] = {}
    for term in design.random_terms:
        values = -residual.matrix[:, 0]
        if term in design.absorbed_terms and residual.offsets is not None:
            values = residual.offsets[:, 0]
        table = pd.DataFrame(values[design.columns_of(term)].T, _index(term), term.labels)
        by_group.setdefault(term.group_name, []).append(table)
    return {name: pd.concat(tables, axis=1) for name, tables in by_group.items()}


def _index(term: RandomTerm) -> pd.Index:
    """Return a term's levels, with a level of the index for each category that it crosses."""
    names = [describe(node) for coding in term.groups for node in crossed(coding.node)]
    levels: list[pd.Index] = [coding.levels for coding in term.groups]
    if len(levels) > 1:  # the first varies fastest
        product = pd.MultiIndex.from_product(levels[::-1], names=names[::-1])
        return product.reorder_levels(names)
    return (
        pd.MultiIndex.from_tuples(levels[0], names=names) if names[1:] else levels[0].rename(*names)
    )


def absorbed_parts(estimate: Estimate, block: Block) -> dict[str, Array]:
    """Return, by name, what each absorbed random term adds to a block's linear predictor."""
    effects = np.asarray(estimate.regression.residual.offsets)[block.levels, 0] * block.level_values
    pieces = (piece for term in estimate.design.absorbed_terms for piece in term.variables)
    names = np.array([piece.term for piece in pieces for _ in range(piece.width)])
    return {str(name): effects[names == name].sum(axis=0) for name in dict.fromkeys(names)}


def at_zero(estimate: Estimate) -> list[str]:
    """Return a sentence for each random term whose covariance is singular."""
    singular = estimate.reml.singular if estimate.reml else ()
    sentences = []
    for term in (term for term in estimate.design.random_terms if term.numbers[0] in singular):
        if _covariance(estimate, term).any():
            sentences.append(
                f"A variance of {term.name} is at zero: its effects are perfectly correlated. "
                "The data cannot support them all."
            )
        else:
            sentences.append(f"The variance of {term.name} is at zero, so it has no effects.")
    return sentences


def explained_variances(problem: Problem, estimate: Estimate) -> Array:
    """Return the variance of the fixed part of the linear predictor, and that of the random part.

    The first is over the rows, with their weights. The second is the mean of zᵀΣz over σ², as in
    Johnson (2014). Then come the mean weight and the mean response. They take one pass.
    """
    design, residual = estimate.design, estimate.regression.residual
    terms = design.random_terms
    matrix = -residual.matrix
    matrix[design.layout.targets] = 0.0
    for term in terms:
        if term not in design.absorbed_terms:
            matrix[design.columns_of(term)] = 0.0
    has_fixed_levels = residual.offsets is not None and not design.absorbed_terms
    fixed = Combination(matrix, (-residual).offsets if has_fixed_levels else None)
    covariances = [_covariance(estimate, term) for term in terms]

    def sums(block: Block, batch: Batch) -> list[float]:
        weights = np.ones(batch.size) if block.weights is None else block.weights
        values = fixed.of(block)[0]
        by_term = (variables([term], batch) for term in terms)
        random = sum(((z * weights) @ z.T * cov).sum() for z, cov in zip(by_term, covariances))
        response = weights @ batch.evaluate(design.responses[0].node)
        return [weights.sum(), weights @ values, weights @ values**2, random, response]

    def task(pairs: Iterator[tuple[Block, Batch]]) -> Array:
        return np.sum([sums(*pair) for pair in pairs], axis=0)

    weight, total, squares, random, response = problem.reduce_pairs(task, operator.add)
    rows = estimate.sums.rows
    variance = max(squares - total**2 / weight, 0.0) / weight * rows / (rows - 1)
    return np.array([variance, random / weight, weight / rows, response / weight])


def rsquared(estimate: Estimate, sigma2: float, explained: Array) -> tuple[float, float]:
    """Return Nakagawa and Schielzeth's (2013) R², from the `explained_variances`.

    The marginal R² is the fixed effects' share of the variance; the conditional adds the random.
    Under a family they are on the link's scale. The noise is then the latent error of a yes-or-no
    response, or else that of a lognormal response with the family's variance at the mean.
    """
    fixed, random, weight, mean = explained
    family = estimate.family
    noise = sigma2 / weight
    if family is not None and family.is_probability:
        noise = _LATENT_VARIANCES[family.link.name]
    elif family is not None:
        noise = np.log1p(noise * family.variance(mean) / mean**2)
    total = fixed + sigma2 * random + noise
    return float(fixed / total), float(1 - noise / total)


def refuse_absorbed_groups(design: Design, names: Collection[str]) -> None:
    """Refuse to average within groups whose random slopes, or nested effects, have no columns."""
    for term in design.absorbed_terms if design.absorbs_random else ():
        for name in set(column_names(*term.grouping)).intersection(names):
            raise UnavailableError(
                f"{term.name} has too many levels for means or slopes within those of {name!r}. "
                "Read fit.effects, or use predict."
            )
