"""Which clusters and columns get a place in the Grams of a CR2 covariance.

`linalg.cr2` has the method. Exact CR2 needs a Gram for each cluster, with a column for each level
of an absorbed effect that crosses the clusters. Effects and indicators that lie within clusters
need none, since partialling them out changes nothing (Pustejovsky and Tipton 2018).

Where that is too much, one rule gives "approximate CR2": what gets no place in a Gram is corrected
as CR1 corrects it, on one fewer degrees of freedom than it has clusters. That may be the crossing
effects, the levels of large categories, or all but the clusters of greatest leverage. The
working model then takes weights as inverse variances, as it does under a family or a penalty.

A Gram is a matrix of cross-products, such as XᵀX. The coordinates of a fit are orthonormal
combinations of its columns, in which XᵀWX is the identity. The fit's `root` is the matrix that
turns its columns into them. An absorbed category has no columns: the mean of each of its levels is
subtracted instead. An effect crosses the clusters if a level of it has rows in several, and a
column or level is lone if all its rows lie in one. A batch is some rows of the data, and its block
is those rows of [1 X y] as arrays. Its sparse columns are the indicators of categories.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from lsqformula.formula.coding import Coding
from lsqformula.formula.terms import adoption
from lsqformula.linalg.precise import Array
from lsqformula.rows.labels import Labels
from lsqformula.solving import effects
from lsqformula.solving.contributions import Blocks
from lsqformula.solving.covariance import Meat, unit_meat
from lsqformula.solving.estimate import Estimate
from lsqformula.solving.problem import Problem

# A cluster's eigenvectors cost about as much as a pass over this many rows.
_ROWS_A_CLUSTER = 250
# So many clusters are always adjusted one by one, as long as their Grams hold so many numbers.
_CLUSTERS, _CELLS = 2_000, 1_000_000
# The Grams may hold as many numbers as there are rows, up to this. So may those of `sunab` on few
# clusters, since its many columns are what is tested, and each may rest on just two of them.
_MOST_CELLS = 4_000_000
# With more clusters, so many of the greatest leverage are.
_LEADING = 250
# Past this many columns, large categories give up their places in the Grams.
_WIDEST = 100
# Crossing effects get columns if the rows times their levels squared are no more than this, or
# a tenth of it among many clusters, where they make little difference.
_CROSSED_PRODUCTS = 250_000_000


class Marginal(NamedTuple):
    """A mixed model whose random effects lie within the clusters, and so count among the errors."""

    estimate: Estimate  # whose root leaves those effects out, so that it gives the clusters' scores
    edf: float  # the degrees of freedom that they spend


def exact_clusters(rows: int | Array, width: int, least_cells: int = _CELLS) -> Array:
    """Return how many clusters can each have a Gram of this width, in a fit of so many rows."""
    cells = np.clip(rows, least_cells, _MOST_CELLS)
    return np.minimum(np.maximum(_CLUSTERS, rows // _ROWS_A_CLUSTER), cells // (width + 1) ** 2)


class Plan(NamedTuple):
    """What the clusters' Grams will hold."""

    basis: Array | None  # of the coordinates that they have, if that is not all of them
    most: int  # how many clusters get one
    crossed_columns: bool = False  # whether the crossing effects are among the columns
    weighted: bool = False  # whether they are of [X WX r], and not of √W·[X r]
    local: int = 0  # with weights, the most levels that a nested effect has in one cluster
    omits_columns: bool = False  # whether scores outside the basis are left unadjusted


@dataclass(frozen=True, eq=False)
class ClusterLayout:
    """How a fit's effects and indicator columns lie against the clusters."""

    estimate: Estimate
    scored: Estimate
    count: int  # of clusters
    has_weights: bool  # which the working model is to ignore, as estimatr and clubSandwich do
    nested: list[Coding]  # the absorbed effects whose every level lies in one cluster
    lone_columns: Array  # the block columns, among sparse ones, that are zero outside one cluster
    lone_levels: Array  # a mask of such levels of an absorbed category
    owners: Array  # a cluster that each absorbed level has rows in, if that was needed
    residual_df: float  # to which what lies within the clusters costs nothing
    crossed_df: float  # what the other absorbed effects spend

    @classmethod
    def of(
        cls, problem: Problem, estimate: Estimate, clusters: Labels, marginal: Marginal | None
    ) -> "ClusterLayout":
        """Find what lies within single clusters, and the degrees of freedom that it takes."""
        design = estimate.design
        is_plain = problem.rewrite is None and not design.penalised
        has_weights = is_plain and problem.rows.selection.weights is not None
        nested = effects.nested_in(design.effects, [clusters], problem.rows)
        with_levels = not design.effects or (has_weights and bool(nested))
        lone_columns, lone_levels, owners = _within_one_cluster(
            problem, estimate, clusters, design.absorbed_levels * with_levels
        )
        if design.effects:  # which have no standard errors to lose
            lone_levels = lone_levels[:0]
        nested_df: float = sum(coding.level_count - 1 for coding in nested)
        if design.absorbed is not None and lone_levels.all():
            nested = list(design.absorbed_codings)
            nested_df = 0 if design.absorbed.penalised else len(lone_levels) - 1
        if design.absorbed is not None and design.absorbed.penalised:
            lone_levels[:] = False  # the prior gives such a level a variance
        crossed_df = 0.0
        nested_df += marginal.edf if marginal else 0.0
        if len(nested) < len(design.absorbed_codings):
            crossed_df = max(estimate.parameters - len(estimate.regression.root) - nested_df, 1.0)
        return cls(
            estimate,
            marginal.estimate if marginal else estimate,
            clusters.count,
            has_weights,
            nested,
            lone_columns,
            lone_levels,
            owners,
            estimate.sums.rows - estimate.parameters + nested_df + len(lone_columns),
            crossed_df,
        )

    @property
    def crossed_levels(self) -> Array:
        """The levels of all absorbed effects but the largest nested one, by their numbers."""
        codings = self.estimate.design.absorbed_codings
        largest = max(self.nested, key=lambda coding: coding.level_count, default=None)
        is_crossed = [coding is not largest for coding in codings]
        return np.flatnonzero(np.repeat(is_crossed, [coding.level_count for coding in codings]))

    @property
    def local_places(self) -> Array:
        """For each absorbed level, its number within its cluster; -1 for the `crossed_levels`."""
        places = np.full(len(self.owners), -1)
        if self.nested:
            levels = np.delete(np.arange(len(places)), self.crossed_levels)
            levels = levels[np.argsort(self.owners[levels], kind="stable")]
            owners = self.owners[levels]
            places[levels] = np.arange(len(levels)) - owners.searchsorted(owners)
        return places

    def plan(self) -> Plan:
        """Choose the exact plan if it is affordable, and otherwise the nearest that is."""
        design = self.estimate.design
        rows = self.estimate.sums.rows
        full = len(self.estimate.regression.root)
        cells = _MOST_CELLS if adoption.pieces_of(design) and self.count <= _LEADING else _CELLS
        affordable = partial(exact_clusters, rows, least_cells=cells)

        def fits(width: int) -> bool:
            return bool(self.count <= affordable(width))

        levels = len(self.crossed_levels)
        budget = _CROSSED_PRODUCTS // (10 if self.count > _LEADING else 1)
        crossable = bool(design.effects) and rows * levels**2 <= budget
        if self.has_weights and (crossable or not levels):
            local = int(self.local_places.max(initial=-1)) + 1
            if fits(2 * (full + levels + local)):
                return Plan(None, self.count, levels > 0, weighted=True, local=local)
        if self.crossed_df and crossable and self.scored is self.estimate and fits(full + levels):
            return Plan(None, self.count, crossed_columns=True)
        basis = self._basis_without(self.lone_columns)
        width = full if basis is None else basis.shape[1]
        if fits(width):
            return Plan(basis, self.count)
        omitted = self._large_categories()
        omits = width > _WIDEST and bool(omitted)
        if omits:
            basis = self._basis_without(np.concatenate([*omitted, self.lone_columns]))
            width = full if basis is None else basis.shape[1]
        most = self.count if fits(width) else min(_LEADING, int(affordable(width)))
        return Plan(basis, most, omits_columns=omits)

    def _large_categories(self) -> list[Array]:
        """Return the columns of each category that may give up its place in the Grams.

        Those of `sunab` keep theirs, since they are what is tested.
        """
        design = self.estimate.design
        staggered = adoption.pieces_of(design)
        return [
            np.arange(start, start + piece.width)
            for piece, start, is_sparse in design.layout.placed
            if is_sparse and piece not in staggered
        ]

    def _basis_without(self, columns: Array) -> Array | None:
        """Return an orthonormal basis of the loadings of all coefficients but those of `columns`.

        These coordinates are the other columns, with those partialled out. None stands for all.
        """
        if not len(columns) and self.scored is self.estimate:
            return None
        return span(np.delete(self.scored.regression.root.matrix, columns, axis=0))

    def unknown(self, directions: Array) -> Meat | None:
        """Return the classical covariance of all that single clusters determine, if they do any.

        That is the lone columns and levels, and some further `directions` in the coordinates.
        """
        estimate = self.estimate
        if not (directions.size or len(self.lone_columns) or self.lone_levels.any()):
            return None
        inner = directions @ directions.T
        if len(self.lone_columns):
            others = span(np.delete(estimate.regression.root.matrix, self.lone_columns, axis=0))
            lone = np.zeros_like(inner)
            lone[: len(others), : len(others)] = np.eye(len(others)) - others @ others.T
            directions = directions - lone @ directions  # which may repeat those columns
            inner = lone + directions @ directions.T
        variances = unit_meat(estimate).levels
        if variances is None:
            return Meat(inner)
        variances = np.where(self.lone_levels, variances, 0.0)
        if estimate.baseline is not None:
            inner[-1, -1] = variances[estimate.baseline]
        return Meat(inner, None, variances)


def span(rows: Array) -> Array:
    """Return orthonormal columns that span some rows, whatever their units."""
    sizes = np.abs(rows).max(axis=1, initial=0.0)
    _, values, vt = np.linalg.svd(rows[sizes > 0] / sizes[sizes > 0, None], full_matrices=False)
    return vt[values > 1e-14].T


def _within_one_cluster(
    problem: Problem, estimate: Estimate, clusters: Labels, levels: int
) -> tuple[Array, Array, Array]:
    """Find the unpenalised sparse columns, and any absorbed `levels`, whose rows share a cluster.

    Return the columns, a mask of the levels, and a cluster of each level.
    """
    design = estimate.design
    size = design.layout.size
    candidates = np.zeros(size, bool)
    for piece, start, is_sparse in design.layout.placed:
        candidates[start : start + piece.width] = is_sparse and not piece.penalised
    candidates &= np.isin(np.arange(size), estimate.regression.kept)  # which no instrument is
    if not (levels or candidates.any()):
        return np.zeros(0, np.intp), np.zeros(0, bool), np.zeros(0, np.intp)

    def task(blocks: Blocks) -> Array:
        """Return each one's highest cluster and minus its lowest, so that both merge by maximum."""
        ends = np.full((2, size + levels), -clusters.count, np.int64)
        for block, batch in blocks:
            keys = batch.of(clusters.of(batch.table)).astype(np.int64)
            places = [
                columns if values is None else np.where(values == 0, 0, columns)
                for columns, values in block.sparse
            ]
            if levels and block.levels is not None:
                places.extend(np.atleast_2d(block.levels).astype(np.intp) + size)
            for place in places:
                np.maximum.at(ends[0], place, keys)
                np.maximum.at(ends[1], place, -keys)
        return ends

    ends = problem.reduce_pairs(task, lambda first, second: np.maximum(first, second))
    is_lone = ends.sum(axis=0) <= 0
    return np.flatnonzero(is_lone[:size] & candidates), is_lone[size:], ends[0, size:]
