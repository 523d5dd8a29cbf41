"""The CR2 covariance of one fit: the passes that give its clusters' Grams, and their assembly.

`linalg.cr2` has the method, and `cluster_plan` chooses which clusters and columns the Grams hold.

A Gram is a matrix of cross-products, such as XᵀX. The coordinates of a fit are orthonormal
combinations of its columns, in which XᵀWX is the identity. The fit's `root` is the matrix that
turns its columns into them. A batch is some rows of the data, and its block is those rows of [1 X
y] as arrays. A cluster's score is its sum of wᵢrᵢxᵢ, and the meat is the sum of the scores' outer
products. An effect crosses the clusters if a level of it has rows in several.
"""

import operator
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from scipy import sparse

from lsqformula.linalg import cr2, products
from lsqformula.linalg.block import Block, Combination
from lsqformula.linalg.precise import Array
from lsqformula.rows.labels import Labels
from lsqformula.solving import meats
from lsqformula.solving.cluster_plan import ClusterLayout, Marginal, Plan
from lsqformula.solving.contributions import Blocks, EstimateScorer
from lsqformula.solving.covariance import Covariance
from lsqformula.solving.estimate import Estimate
from lsqformula.solving.problem import Problem

# A cluster determines a direction in which its leverage is this. The second bound is for effects
# that were partialled out across the clusters, which spreads some of that leverage to the others.
_LONE, _LONE_IF_SPREAD = 0.999, 0.9
# The share of a coefficient's variance that may lie in such directions, if they are exact.
_TRACE = 1e-4
_NEARLY_LONE_SHARE = 0.1  # borne where a leverage is only near 1, and so may not be lone at all
# Up to this many columns, adding each row's products in place beats sorting the rows by cluster.
_WIDEST_SCATTERED = 6
# A sort pays if it gives each cluster so many rows. So many numbers may be held to gather them.
_ROWS_A_PRODUCT, _HELD_CELLS = 32, 1_000_000
LONE_REASON = (
    "a single cluster determines the estimate, as when only one is treated, so nothing shows how "
    "much it varies between clusters"
)


def bias_reduced(
    problem: Problem,
    estimate: Estimate,
    clusters: Labels,
    covariance: Covariance,
    marginal: Marginal | None = None,
) -> Covariance:
    """Return `covariance` with the CR2 meat, and the moments that give its degrees of freedom.

    Scores start as CR1's. For the clusters that get a Gram, the adjusted scores replace them on the
    `tested` coordinates, which `basis` spans. What a single cluster determines is marked unknown.
    """
    layout = ClusterLayout.of(problem, estimate, clusters, marginal)
    plan = layout.plan()
    sums, chosen = _unadjusted_scores(problem, clusters, layout, plan)
    grams, weights = _grams_of_plan(problem, clusters, chosen, layout, plan)

    coordinates = len(estimate.regression.root)
    basis = np.eye(coordinates) if plan.basis is None else plan.basis
    tested = basis.shape[1]
    basis = np.pad(basis, ((0, len(sums.inner) - coordinates), (0, 0)))  # a baseline's mean
    # The degrees of freedom of effects and levels that are partialled out across the clusters.
    partialled_df = 0.0 if plan.crossed_columns else layout.crossed_df
    if plan.omits_columns:
        partialled_df += coordinates - tested - len(layout.lone_columns)
    lone, lone_share = _lone_directions(grams, tested, plan, partialled_df > 0)
    scores, moments, _ = cr2.adjust(grams, tested, plan.weighted, plan.local)
    if partialled_df:
        # The effects' leverage is the cluster's share of the weight, or their share of the rows.
        by_rows = 1 + partialled_df / layout.residual_df
        by_weight = 1 / np.maximum(1 - weights[chosen] / weights.sum(), cr2.SINGULAR)
        scores *= np.sqrt(np.maximum(by_weight, by_rows))[:, None]
    sums.inner[:, chosen] += basis @ (scores.T - basis.T @ sums.inner[:, chosen])

    left_out = clusters.count - len(chosen)
    approximate = bool(partialled_df or left_out or plan.omits_columns)
    if approximate or estimate.design.penalised:
        moments = replace(moments, rest_df=float(max((left_out or clusters.count) - 1, 1)))
    if plan.basis is not None or len(basis) > coordinates:
        moments = replace(moments, basis=basis)
    approximate |= layout.has_weights and not plan.weighted
    kind = f"{covariance.kind}, {'approximate ' * approximate}CR2"
    covariance = replace(covariance, kind=kind, meat=sums.meat(), moments=moments)
    unknown = layout.unknown(basis @ lone)
    if unknown is None:
        return covariance
    return replace(covariance, unknown=unknown, lone_share=lone_share, reason=LONE_REASON)


def _unadjusted_scores(
    problem: Problem, clusters: Labels, layout: ClusterLayout, plan: Plan
) -> tuple[meats.KeySums, Array]:
    """Return the clusters' scores with CR1's factor, and which clusters are to get a Gram.

    If the Grams will give every score, these are left at zero, which saves a pass.
    """
    count = clusters.count
    scorer = EstimateScorer(layout.scored)
    is_marginal = layout.scored is not layout.estimate
    if not (plan.most < count or plan.omits_columns or scorer.levels or is_marginal):
        return meats.KeySums(np.zeros((scorer.width, count)), None), np.arange(count)
    sums = meats.sum_by_key(problem, scorer, [clusters], with_leverage=plan.most < count)[0]
    chosen = np.arange(count)
    if sums.leverage is not None:
        chosen = np.argsort(-sums.leverage, kind="stable")[: plan.most]
    factor = count / (count - 1) * (layout.estimate.sums.rows - 1) / layout.residual_df
    return sums.scaled(factor**0.5), chosen


def with_lone_marked(
    problem: Problem, estimate: Estimate, clusters: Labels, leverage: Array, covariance: Covariance
) -> Covariance:
    """Mark in a two-way covariance what single clusters of one way determine.

    `leverage` is each cluster's total, which bounds its leverage in any one direction.
    """
    if leverage.max() < 0.5 and estimate.design.absorbed is None:
        return covariance
    one_way = bias_reduced(problem, estimate, clusters, covariance)
    if one_way.unknown is None:
        return covariance
    return replace(
        covariance,
        unknown=one_way.unknown
        if covariance.unknown is None
        else covariance.unknown.plus(one_way.unknown),
        lone_share=max(covariance.lone_share or 0.0, one_way.lone_share or 0.0),
        reason=f"{LONE_REASON}; or else the two-way variance is negative",
    )


def _lone_directions(
    grams: Array, tested: int, plan: Plan, are_partialled: bool
) -> tuple[Array, float]:
    """Return as columns the directions in which one cluster has all the leverage.

    They are eigenvectors of the cluster's XᵀWX with an eigenvalue of 1. Also return the share of a
    coefficient's variance that may lie in them, which is larger if an eigenvalue is only near 1.
    """
    width = (grams.shape[-1] - 1) // (1 + plan.weighted)
    leverages = grams[:, : width - plan.local, -1 - width : -1 - plan.local]
    bound = _LONE_IF_SPREAD if are_partialled else _LONE
    values, vectors = np.linalg.eigh(leverages[np.linalg.trace(leverages) > bound])
    directions = vectors.mT[values > bound].T[:tested]
    matters = np.square(directions).sum(axis=0) > cr2.SINGULAR**2
    is_exact = (values[values > bound] > 1 - cr2.SINGULAR).all()
    return directions[:, matters], _TRACE if is_exact else _NEARLY_LONE_SHARE


def _grams_of_plan(
    problem: Problem, clusters: Labels, chosen: Array, layout: ClusterLayout, plan: Plan
) -> tuple[Array, Array]:
    """Return the chosen clusters' Grams as `cr2.adjust` takes them, and all clusters' weights.

    The Grams are of [X r], or of [X WX r] under a weighted plan. X holds the tested coordinates,
    then those of any crossing effects, and then those of the effects within each cluster.
    """
    estimate, scored = layout.estimate, layout.scored
    regression = estimate.regression
    roots = [regression.root, scored.regression.root]
    if plan.basis is not None:
        roots = [root.mixed(plan.basis) for root in roots]
    if plan.crossed_columns:
        crossed = _crossed_coordinates(problem, layout.crossed_levels)
        roots = [root.beside(crossed) for root in roots]
    if plan.local:
        assert regression.absorber is not None
        weights = regression.absorber.weights
        is_own = layout.local_places[:, None] == np.arange(plan.local)
        offsets = is_own / -np.sqrt(np.where(weights > 0, weights, np.inf))[:, None]
        local = Combination(np.zeros((len(regression.root.matrix), plan.local)), offsets)
        roots = [root.beside(local) for root in roots]
    width = len(roots[0])
    if not plan.weighted and scored is estimate:
        del roots[1]
    combinations = roots[0].beside(*roots[1:], regression.residual)
    columns = partial(combinations.of, precise=regression.needs_extended_precision)
    grams, weights = grams_by_cluster(
        problem, columns, len(combinations), clusters, chosen, plan.weighted
    )
    if scored is estimate:
        return grams, weights
    # The cluster's information XᵀV⁻¹X is the product of X with what its random effects leave of X.
    information = grams[:, :width, width:-1]
    values, vectors = np.linalg.eigh(information + information.mT)
    vectors *= np.sqrt(np.maximum(values, 0) / 2)[:, None]
    grams = grams[:, width:, width:].copy()
    grams[:, :-1, :-1] = vectors @ vectors.mT
    return grams, weights


def grams_by_cluster(
    problem: Problem,
    columns_of: Callable[[Block], Array],
    width: int,
    clusters: Labels,
    chosen: Array,
    weighted: bool,
    groups: Labels | None = None,
) -> tuple[Array, Array]:
    """Return the Gram of each chosen cluster and the total weight of every one, from one pass.

    `columns_of` gives a block's `width` columns [X r], whose rows are then scaled by √w. If
    `weighted` it gives [X X r], and the second X is multiplied by w.
    """
    places = np.full(clusters.count, -1)
    places[chosen] = np.arange(len(chosen))
    task = partial(_sum_grams, columns_of, width, clusters, places, weighted)

    def merge(first: tuple[Array, Array], second: tuple[Array, Array]) -> tuple[Array, Array]:
        return first[0] + second[0], first[1] + second[1]

    # Long runs of blocks give each cluster's Gram enough rows to pay for adding to it.
    return problem.reduce_pairs(
        task, merge, width // 3, _ROWS_A_PRODUCT * len(chosen) * width, groups
    )


@np.errstate(all="ignore")  # a group without a fit gives NaN
def _sum_grams(
    columns_of: Callable[[Block], Array],
    width: int,
    clusters: Labels,
    places: Array,
    weighted: bool,
    blocks: Blocks,
) -> tuple[Array, Array]:
    """Return the Gram of each cluster that has a place, and every cluster's total weight."""
    count = int(places.max()) + 1
    totals = np.zeros(len(places))

    def rows_of_chosen_clusters() -> Iterator[tuple[Array, Array]]:
        """Yield each block's weighted columns and its rows' places, and add up `totals`."""
        for block, batch in blocks:
            keys = batch.of(clusters.of(batch.table)).astype(np.intp)
            columns, weights = columns_of(block), block.weights
            totals[:] += np.bincount(keys, weights, len(totals))
            keys = places.take(keys)
            if count < len(places):
                wanted = np.flatnonzero(keys >= 0)
                keys, columns = keys[wanted], columns.take(wanted, axis=1)
                weights = None if weights is None else weights[wanted]
            if weights is not None:
                if weighted:
                    columns[width // 2 : -1] *= weights
                else:
                    columns *= np.sqrt(weights)
            yield columns, keys

    sizes = np.zeros(count, np.int64)
    if width <= _WIDEST_SCATTERED:
        grams = products.zeros_for_scatter(count, width)
        for columns, keys in rows_of_chosen_clusters():
            products.scatter(sizes, grams, columns, keys)
        products.finish_scatter(grams)
        return np.ascontiguousarray(grams), totals
    grams = np.zeros((count, width, width))
    fewest_rows = min(_ROWS_A_PRODUCT * count, _HELD_CELLS // width)
    for columns, keys in _joined(rows_of_chosen_clusters(), fewest_rows):
        products.add_by_key(sizes, grams, columns, keys)
    return grams, totals


def _joined(pairs: Iterator[tuple[Array, Array]], fewest: int) -> Iterator[tuple[Array, ...]]:
    """Join consecutive pairs of (columns, keys) until each but the last has the `fewest` rows."""
    held: list[tuple[Array, Array]] = []
    for pair in pairs:
        held.append(pair)
        if sum(len(keys) for _, keys in held) >= fewest:
            yield pair if len(held) == 1 else tuple(map(np.hstack, zip(*held)))
            held = []
    if held:
        yield tuple(map(np.hstack, zip(*held)))


def _crossed_coordinates(problem: Problem, crossed: Array) -> Combination:
    """Return an orthonormal basis of some absorbed levels' indicators, less their other means.

    The other levels are those of one effect. Eliminating it from DᵀWD, where its block is diagonal,
    leaves a Schur complement whose eigenvectors give the basis.
    """
    count = problem.design.absorbed_levels
    level_gram = problem.reduce(partial(_level_products, count, crossed), operator.add)
    totals = level_gram[:, -1]
    means = level_gram[:, :-1] / np.where(totals > 0, totals, np.inf)[:, None]
    means[crossed] = 0.0
    schur = level_gram[crossed, :-1] - level_gram[:, :-1].T @ means
    scale = 1 / np.sqrt(np.where(totals > 0, totals, np.inf))[crossed, None]
    values, vectors = np.linalg.eigh(scale * schur * scale.T)
    root = scale * vectors[:, values > 1e-10] / np.sqrt(values[values > 1e-10])
    offsets = means @ root
    offsets[crossed] = -root
    return Combination(np.zeros((problem.design.layout.size, root.shape[1])), offsets)


def _level_products(count: int, crossed: Array, blocks: Iterator[Block]) -> Array:
    """Return the columns of DᵀWD for the `crossed` levels, and then every level's total weight."""
    total = np.zeros((count, len(crossed) + 1))
    for block in blocks:
        assert block.levels is not None
        levels = np.atleast_2d(block.levels)
        starts = np.arange(0, levels.size + 1, len(levels))
        shape = levels.shape[1], count
        indicators = sparse.csr_array((np.ones(levels.size), levels.T.ravel(), starts), shape)
        weights = np.ones(shape[0]) if block.weights is None else block.weights
        total[:, :-1] += (indicators.T @ (indicators[:, crossed] * weights[:, None])).toarray()
        total[:, -1] += indicators.T @ weights
    return total
