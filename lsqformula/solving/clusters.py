"""Clustered covariances, in which the scores of each cluster are summed before they multiply."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np
from scipy import sparse

from lsqformula import limits
from lsqformula.errors import DataError, check_limit
from lsqformula.linalg.precise import Array
from lsqformula.rows.labels import Labels
from lsqformula.rows.rows import Rows
from lsqformula.rows.splits import Keys
from lsqformula.solving import effects
from lsqformula.solving.covariance import Covariance, Meat, root_loadings
from lsqformula.solving.estimate import Estimate
from lsqformula.solving.problem import Problem
from lsqformula.solving.scores import Pairs, reported_levels, scores_of

# An eigenvalue further below zero than this share of the meat is not rounding.
_NEGATIVE = 1e-12


def clustered(
    problem: Problem,
    estimate: Estimate,
    sets: Sequence[tuple[str, ...]],
    plain: Covariance,
    barred: Estimate | None,
) -> Covariance:
    """Two ways of clustering add their meats, and subtract that of their intersections."""
    names, rows = ["^".join(columns) for columns in sets], estimate.sums.rows
    ways = [Labels.learn(problem.rows, columns) for columns in sets]
    found = replace(plain, kind=f"clustered by {' and '.join(names)}")
    fewest, name = min((way.count, name) for way, name in zip(ways, names))
    if fewest < 2:
        return too_few(found, problem.rows, f"cluster={name!r}")
    # An effect that lies within the clusters costs no degrees of freedom: they allow for it.
    nested = effects.nested_in(estimate.design.effects, ways, problem.rows)
    df = plain.df + sum(coding.level_count - 1 for coding in nested)
    if len(sets) == 2:
        ways.append(Labels.learn(problem.rows, list(dict.fromkeys(sets[0] + sets[1]))))
        found = replace(
            found, reason="the two-way clustered variance is negative, or only rounding"
        )
    meats = []
    for way, sign, (inner, own) in zip(ways, (1, 1, -1), cluster_sums(problem, estimate, ways)):
        count = fewest if barred else way.count
        correction = count / (count - 1) * (rows - 1) / df
        meats.append(meat_of(inner, own).times(sign * correction))
    found = replace(found, df=fewest - 1, meat=reduce(Meat.plus, meats))
    return _semidefinite(found, barred) if barred and len(sets) == 2 else found


def too_few(found: Covariance, rows: Rows, option: str) -> Covariance:
    """Refuse a single cluster or period; within a group of a larger fit, give NaN."""
    if rows.vetted:  # one group must not stop the others
        reason = f"{option} has one value in its rows"
        return replace(found, df=0, meat=found.meat.times(np.nan), reason=reason)
    raise DataError(f"{option} has one value in all the rows used. Clustering needs at least two.")


def _semidefinite(found: Covariance, estimate: Estimate) -> Covariance:
    """Set negative eigenvalues of θ's covariance to zero (Cameron, Gelbach and Miller)."""
    inner = found.meat.inner
    if not len(inner) or np.linalg.eigvalsh(inner)[0] >= -_NEGATIVE * np.abs(inner).max():
        return found
    loadings = root_loadings(estimate).listed[~estimate.aliased]
    values, vectors = np.linalg.eigh(loadings @ inner @ loadings.T)
    lacking = np.linalg.solve(loadings, vectors * np.sqrt(np.maximum(-values, 0)))
    kind = f"{found.kind}, negative eigenvalues zeroed"
    return replace(found, kind=kind, meat=Meat(inner + lacking @ lacking.T))


def meat_of(inner: Array, own: Any, kernel: Any = None) -> Meat:
    """The products of the clusters' sums. A `kernel` weighs each pair of clusters."""
    weighted = inner.T if kernel is None else kernel @ inner.T
    if not sparse.issparse(own):
        return Meat(inner @ weighted)
    squares = (own if kernel is None else own @ kernel) * own
    return Meat(inner @ weighted, own @ weighted, squares.sum(axis=1))


def cluster_sums(
    problem: Problem, estimate: Estimate, ways: Sequence[Keys]
) -> list[tuple[Array, Any]]:
    """For each way of clustering, the scores summed by cluster, and by level and cluster."""
    most, width = max(way.count for way in ways), estimate.coordinates
    what, remedy = "The clusters need {} sums", "Use coarser clusters or fewer terms."
    check_limit(most * width, limits.GRAM_CELLS, what, remedy)

    def merge(a: list[tuple[Array, Any]], b: list[tuple[Array, Any]]) -> list[tuple[Array, Any]]:
        return [(x + y, s + t) for (x, s), (y, t) in zip(a, b)]

    return problem.reduce_pairs(partial(_by_cluster, estimate, ways), merge, width, span=2 * most)


def _by_cluster(estimate: Estimate, ways: Sequence[Keys], pairs: Pairs) -> list[tuple[Array, Any]]:
    width, absorbed = estimate.coordinates, reported_levels(estimate)
    totals = [np.zeros((width, way.count)) for way in ways]
    entries: list[list[tuple[Any, ...]]] = [[] for _ in ways]
    for block, batch in pairs:
        scores = scores_of(estimate, block)
        for way, total, listed in zip(ways, totals, entries):
            clusters = batch.of(way.of(batch.table))
            where = clusters.astype(np.intp)
            for sums, row in zip(total, scores.inner):
                np.add.at(sums, where, row)
            if absorbed:
                listed.append((scores.own, scores.levels, clusters))
    found = []
    for way, total, listed in zip(ways, totals, entries):
        own = 0
        if absorbed:
            values, levels, clusters = map(np.concatenate, zip(*listed))
            own = sparse.csr_array((values, (levels, clusters)), (absorbed, way.count))
        found.append((total, own))
    return found
