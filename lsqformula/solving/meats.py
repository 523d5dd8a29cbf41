"""The meat of a sandwich covariance: score contributions, summed by key and then multiplied.

With sₖ the sum of wᵢrᵢxᵢ over the rows that have key k, the meat is Σₖ sₖsₖᵀ. The key is the row
itself for heteroskedasticity, and the cluster for clustering. `serial` adds the products of keys
that are near in time.

Every function serves one fit or many. For many, the meat has a leading axis of groups.

Here xᵢ is in orthonormal coordinates, in which XᵀWX is the identity. A batch is some rows of the
data, and its block is those rows of [1 X y] as arrays. An absorbed category has no columns: the
mean of each of its levels is subtracted instead.
"""

from collections.abc import Sequence
from functools import partial, reduce
from typing import NamedTuple

import numpy as np
from scipy import sparse

from lsqformula import limits
from lsqformula.errors import check_limit
from lsqformula.linalg import products
from lsqformula.linalg.gram import block_rows
from lsqformula.linalg.precise import Array
from lsqformula.rows.labels import Labels
from lsqformula.rows.rows import Rows
from lsqformula.rows.splits import Keys
from lsqformula.solving import contributions
from lsqformula.solving.contributions import Blocks, Contributions, Scorer
from lsqformula.solving.covariance import Meat, StandardErrors
from lsqformula.solving.problem import Problem


class MeatSum:
    """A meat that is added up in place, since many levels or groups make it large."""

    def __init__(self, scorer: Scorer) -> None:
        width = scorer.width
        groups = 0 if scorer.groups is None else scorer.groups.count
        # Scatter if a block has too few rows a group to sort.
        self._scatter = 4 * groups > block_rows(max(width, 1), 0, groups)
        if self._scatter:
            self._inner = np.zeros((width, width, groups)).transpose(2, 0, 1)
        else:
            self._inner = np.zeros((groups, width, width) if groups else (width, width))
        self._across = np.zeros((width, scorer.levels))
        self._levels = np.zeros(scorer.levels)

    def add_squares(self, scores: Contributions) -> None:
        """Add Σ sᵢsᵢᵀ."""
        if scores.groups is None:
            self._inner += products.cross(scores.inner)
        else:
            add = products.scatter if self._scatter else products.add_by_key
            add(np.zeros(len(self._inner), np.int64), self._inner, scores.inner, scores.groups)
        self.add_level_products(scores, scores, 1.0)

    def add_inner_products(self, scores: Contributions, partners: Array) -> None:
        """Add Σ (sᵢpᵢᵀ + pᵢsᵢᵀ) for the coordinates. Absorbed levels are left to the caller."""
        if scores.groups is None:
            half = scores.inner @ partners.T
            self._inner += half + half.T
        elif scores.size:
            # The products are a corner of the Gram of [s p], for the range of groups that is here.
            width = len(partners)
            first = int(scores.groups.min())
            count = int(scores.groups.max()) + 1 - first
            gram = np.zeros((count, 2 * width, 2 * width))
            columns = np.vstack([scores.inner, partners])
            products.add_by_key(np.zeros(count, np.int64), gram, columns, scores.groups - first)
            self._inner[first : first + count] += gram[:, width:, :width] + gram[:, :width, width:]

    def add_level_products(
        self, left: Contributions, right: Contributions, weights: Array | float
    ) -> None:
        """Add the rows of Σ weightᵢ·leftᵢ·rightᵢᵀ that belong to absorbed levels, if any."""
        if left.on_level is None or right.on_level is None or left.levels is None:
            return
        weighted = left.on_level * weights
        for total, row in zip(self._across, right.inner):
            np.add.at(total, left.levels, weighted * row)
        same_level = left.levels == right.levels
        np.add.at(self._levels, left.levels, weighted * right.on_level * same_level)

    def meat(self) -> Meat:
        """Return the sums so far, as symmetric matrices."""
        if self._scatter:  # which fills only the lower triangles
            for row in range(1, self._inner.shape[1]):
                self._inner[:, :row, row] = self._inner[:, row, :row]
        if not len(self._levels):
            return Meat(self._inner)
        return Meat(self._inner, self._across.T, self._levels)


# Independent rows


class IndependentMeat(NamedTuple):
    """The meat of independent rows, and Σwᵢxᵢxᵢᵀ over any rows on which its formula fails."""

    meat: Meat
    undefined: Meat | None

    def merge(self, other: "IndependentMeat") -> "IndependentMeat":
        undefined = [half for half in (self.undefined, other.undefined) if half is not None]
        meat = self.meat.plus(other.meat)
        return IndependentMeat(meat, reduce(Meat.plus, undefined) if undefined else None)


def independent(problem: Problem, scorer: Scorer, kind: str) -> IndependentMeat:
    """Return White's (1980) meat Σ(wᵢrᵢ)²xᵢxᵢᵀ, before HC1's factor n / (n - k).

    HC2 divides each term by 1 - hᵢ, and HC3 by (1 - hᵢ)², where hᵢ is the row's leverage
    (MacKinnon and White 1985). Both are undefined on a row of leverage 1.
    """
    task = partial(_sum_independent, scorer, kind)
    return contributions.reduce_blocks(problem, scorer, task, IndependentMeat.merge)


@np.errstate(all="ignore")  # a group without a fit gives NaN
def _sum_independent(scorer: Scorer, kind: str, blocks: Blocks) -> IndependentMeat:
    """Sum the outer products of the rows' scores, with HC2's or HC3's correction for leverage."""
    total = MeatSum(scorer)
    undefined = None
    for block, _ in blocks:
        regressors, residuals, leverage = scorer.evaluate(block, kind in ("HC2", "HC3"))
        weights = block.weights
        if leverage is not None:
            if weights is not None:
                leverage *= weights
            full = leverage > scorer.full_leverage
            if full.any():
                undefined = undefined or MeatSum(scorer)
                rows = regressors.take(full)
                undefined.add_squares(
                    rows if weights is None else rows.scaled(weights[full] ** 0.5)
                )
                leverage[full] = 0
            residuals /= 1 - leverage if kind == "HC3" else np.sqrt(1 - leverage)
        total.add_squares(regressors.scaled(residuals if weights is None else residuals * weights))
    return IndependentMeat(total.meat(), None if undefined is None else undefined.meat())


# Sums by key


class KeySums(NamedTuple):
    """Score contributions summed by key, such as by cluster or by period."""

    inner: Array  # (coordinates, keys)
    on_levels: sparse.csr_array | None  # (absorbed levels, keys)
    leverage: Array | None = None  # the sum of each key's leverages in the coordinates

    def merge(self, other: "KeySums") -> "KeySums":
        return KeySums._make(None if a is None else a + b for a, b in zip(self, other))

    def scaled(self, factor: float) -> "KeySums":
        on_levels = None if self.on_levels is None else self.on_levels * factor
        return self._replace(inner=self.inner * factor, on_levels=on_levels)

    def meat(self, kernel: sparse.sparray | None = None) -> Meat:
        """Return Σⱼₖ Kⱼₖ·sⱼsₖᵀ for one fit, where the kernel K is by default the identity."""
        inner, on_levels, _ = self
        weighted = inner.T if kernel is None else kernel @ inner.T
        if on_levels is None:
            return Meat(inner @ weighted)
        squares = (on_levels if kernel is None else on_levels @ kernel) * on_levels
        return Meat(inner @ weighted, on_levels @ weighted, squares.sum(axis=1))


def sum_by_key(
    problem: Problem, scorer: Scorer, keyings: Sequence[Keys], with_leverage: bool = False
) -> list[KeySums]:
    """Sum the score contributions under each of several ways of keying the rows, in one pass."""
    most = max(keys.count for keys in keyings)
    remedy = "Use coarser clusters or fewer terms."
    check_limit(most * scorer.width, limits.GRAM_CELLS, "The clusters need {} sums", remedy)

    def merge(first: list[KeySums], second: list[KeySums]) -> list[KeySums]:
        return list(map(KeySums.merge, first, second))

    task = partial(_sum_by_key, scorer, keyings, with_leverage)
    return contributions.reduce_blocks(problem, scorer, task, merge, shortest_run=2 * most)


@np.errstate(all="ignore")  # a group without a fit gives NaN
def _sum_by_key(
    scorer: Scorer, keyings: Sequence[Keys], with_leverage: bool, blocks: Blocks
) -> list[KeySums]:
    """Sum the rows' scores within each key, such as a cluster or a period, for each keying."""
    totals = [np.zeros((scorer.width + with_leverage, keys.count)) for keys in keyings]
    entries: list[list[tuple[Array | None, ...]]] = [[] for _ in keyings]
    for block, batch in blocks:
        regressors, residuals, _ = scorer.evaluate(block)
        weights = 1.0 if block.weights is None else block.weights
        inner = regressors.inner
        leverages = [np.einsum("ij,ij->j", inner, inner) * weights] if with_leverage else []
        scores = regressors.scaled(residuals if block.weights is None else residuals * weights)
        for keys, total, level_entries in zip(keyings, totals, entries):
            row_keys = batch.of(keys.of(batch.table))
            indices = row_keys.astype(np.intp)
            for sums, row in zip(total, [*scores.inner, *leverages]):
                np.add.at(sums, indices, row)
            if scorer.levels:
                level_entries.append((scores.on_level, scores.levels, row_keys))
    by_keying = []
    for keys, total, level_entries in zip(keyings, totals, entries):
        on_levels = None
        if scorer.levels:  # a sparse matrix sums the entries that share a cell
            values, levels, row_keys = map(np.concatenate, zip(*level_entries))
            on_levels = sparse.csr_array((values, (levels, row_keys)), (scorer.levels, keys.count))
        leverage = total[-1] if with_leverage else None
        by_keying.append(KeySums(total[: scorer.width], on_levels, leverage))
    return by_keying


# Clusters


def cluster_columns(asked: StandardErrors) -> tuple[tuple[str, ...], ...]:
    """Return the columns of each way of clustering. Two ways are followed by their intersection."""
    return (*asked.ways, asked.cluster) if len(asked.ways) == 2 else asked.ways


def learn_clusters(rows: Rows, asked: StandardErrors, groups: Labels | None = None) -> list[Labels]:
    """Number the clusters for each of `cluster_columns`. Each group has clusters of its own."""
    prefix = [] if groups is None else [str(name) for name in groups.index.names]
    return [Labels.learn(rows, [*prefix, *columns]) for columns in cluster_columns(asked)]


def clustered(
    by_way: Sequence[KeySums],
    ways: Sequence[Labels],
    groups: Labels | None = None,
    common_count: int | None = None,
) -> tuple[Meat, Array]:
    """Return the clustered meat G/(G - 1)·Σₖ sₖsₖᵀ, and each fit's number of clusters G.

    This is Liang and Zeger's (1986) meat; the caller applies the factor (n - 1)/(n - k). Two ways
    add their meats and subtract that of their intersection (Cameron, Gelbach and Miller 2011).
    Each of the three has its own G unless there is a `common_count`, and the least is returned.
    """
    signed_meats, counts = [], []
    for way, sign, sums in zip(ways, (1, 1, -1), by_way):
        if groups is None:
            meat = sums.meat()
            count = np.array(common_count or way.count)
        else:
            meat, count = _meat_by_group(sums, way, groups)
        signed_meats.append(times_each(meat, sign * count / (count - 1)))
        counts.append(count)
    return reduce(Meat.plus, signed_meats), np.min(counts, axis=0)


def groups_of(clusters: Labels, groups: Labels) -> Array:
    """Return the group that each cluster belongs to."""
    cluster_levels = list(range(len(groups.nodes), len(clusters.nodes)))
    return groups.index.get_indexer(clusters.index.droplevel(cluster_levels))


def _meat_by_group(sums: KeySums, clusters: Labels, groups: Labels) -> tuple[Meat, Array]:
    """Return Σₖ sₖsₖᵀ over the clusters of each group, and how many clusters each group has."""
    width = len(sums.inner)
    counts = np.zeros(groups.count, np.int64)
    inner = np.zeros((groups.count, width, width))
    products.add_by_key(counts, inner, sums.inner, groups_of(clusters, groups))
    return Meat(inner), counts


def times_each(meat: Meat, factors: Array) -> Meat:
    """Return the meat of one fit times a factor, or that of many fits times a factor for each."""
    if factors.ndim:
        return Meat(meat.inner * factors[:, None, None])
    return meat.times(float(factors))
