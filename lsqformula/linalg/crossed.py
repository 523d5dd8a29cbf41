"""Least squares on the indicators of several crossed effects, which are never written out.

With D for the indicators and W for the weights, the effects α of a column z solve DᵀWD α = DᵀWz.
The largest effect's block of DᵀWD is diagonal, so it is eliminated exactly. What remains is
solved by conjugate gradients. Levels are numbered in one range, effect after effect.
"""

from collections.abc import Sequence
from functools import partial
from itertools import combinations, pairwise
from typing import Any

import numpy as np
from scipy import sparse

from lsqformula import parallel
from lsqformula.errors import DataError
from lsqformula.linalg.conjugate import NotConverged, Operator, conjugate_gradients
from lsqformula.linalg.precise import Array
from lsqformula.linalg.schur import DIRECT_LEVELS, Schur, connected_sets
from lsqformula.parallel import cached_property

# The error left in a column's fitted effects, as a share of the column's norm. The error in θ is
# of the order of its square.
_TOLERANCE = 1e-11
# A graph is well connected if the diagonal alone cuts the error near this share in so many steps.
_TRIAL_SHARE, _TRIAL_STEPS = 1e-5, 6
# An eliminated level that meets more levels than this has too many pairs of them to form.
_MOST_PARTNERS = 12
# A table with no more cells than this for each row of data is held dense.
_CELLS_A_ROW = 2
# Fewer rows than this do not pay for threads.
_THREADED_ROWS = 100_000
_LEVERAGE_CELLS = 1_000_000


class Crossed:
    """The normal equations of two or more effects, from each one's level in every row.

    `links` holds, for each of the `others`, the weight that its levels share with the largest's.
    """

    def __init__(self, codes: Sequence[Array], sizes: Sequence[int], weights: Array | None) -> None:
        self.spans = [slice(*ends) for ends in pairwise(np.cumsum([0, *sizes]).tolist())]
        by_size = sorted(range(len(sizes)), key=lambda j: -sizes[j])
        self.largest, *self.others = by_size
        self._serial = len(codes[0]) < _THREADED_ROWS
        self._unweighted = None if weights is None else partial(Crossed, codes, sizes, None)
        self._own = self.spans[self.largest]
        self._rest = np.r_[tuple(self.spans[j] for j in self.others)]

        def table(pair: tuple[int, int]) -> Any:
            a, b = pair
            return _table(codes[a], codes[b], (sizes[a], sizes[b]), weights)

        pairs = list(combinations(by_size, 2))
        tables = dict(zip(pairs, parallel.each(table, pairs, serial=self._serial)))
        self.links = [tables[self.largest, j] for j in self.others]
        own = self.links[0] @ np.ones(sizes[self.others[0]])
        self._inverse = 1 / np.where(own > 0, own, np.inf)
        self.schur = self._eliminate(tables)
        self._tables = {pair: tables[pair] for pair in combinations(self.others, 2)}

    def _eliminate(self, tables: dict[tuple[int, int], Any]) -> Schur:
        """C - BᵀW⁻¹B, for the links B, the largest effect's weights W and the others' table C."""
        ones, root = np.ones(len(self._inverse)), np.sqrt(self._inverse)
        totals = [ones @ link for link in self.links]
        scaled = [_scale_rows(link, root) for link in self.links]
        wide = [link for link in scaled if sparse.issparse(link)]  # which come first
        busy = sum((np.diff(link.indptr) for link in wide), np.zeros(len(root))) > _MOST_PARTNERS
        quiet = [_scale_rows(link, ~busy) for link in wide] if busy.any() else wide

        def block(pair: tuple[int, int]) -> Any:
            j, k = pair
            links = quiet if k < len(wide) else scaled
            table = tables.get((self.others[j], self.others[k]), sparse.diags_array(totals[j]))
            return sparse.csr_array(table - (links[k].T @ links[j]).T)

        count = len(scaled)
        upper = [(j, k) for j in range(count) for k in range(j, count)]
        found = dict(zip(upper, parallel.each(block, upper, serial=self._serial)))
        found |= {(k, j): found[j, k].T.tocsr() for j, k in upper if j < k}
        formed = sparse.block_array([[found[j, k] for k in range(count)] for j in range(count)])
        rows = np.flatnonzero(busy)
        narrow = sparse.csr_array((len(rows), sum(map(len, totals[len(wide) :]))))
        unformed = sparse.hstack([*(link[rows] for link in wide), narrow], format="csr")
        effect = np.arange(count).repeat([len(total) for total in totals])
        return Schur(formed.tocsr(), unformed, np.concatenate(totals), effect)

    def solve(self, sums: Array, norms: Array) -> tuple[Array, Array]:
        """The effects α of columns with these sums s by level, and the products of their fits.

        sᵀα would give those products to first order in the error of α. Adding αᵀ(s - DᵀWD α)
        gives them to second order.
        """
        effects = np.empty(sums.shape, order="F")
        iterate = partial(self._iterate, self._preconditioner)

        def unsolved(column: int) -> Array:
            means = sums[self._own, column] * self._inverse
            side = sums[self._rest, column] - np.concatenate([means @ link for link in self.links])
            found = iterate(side, norms[column])
            effects[:, column] = self._complete(found, means)
            return side - self.schur.times(found)

        left = parallel.each(unsolved, range(len(norms)), serial=self._serial)
        products = sums.T @ effects + (np.array(left) @ effects[self._rest]).T
        return effects, (products + products.T) / 2

    def _iterate(self, precondition: Operator, side: Array, norm: float) -> Array:
        try:
            return conjugate_gradients(self.schur.times, precondition, side, _TOLERANCE * norm)
        except NotConverged as error:
            raise DataError(
                f"The absorbed effects are too weakly connected to solve for: {error}. Absorb "
                "fewer or coarser effects, or use less extreme weights."
            ) from None

    def _complete(self, others: Array, means: Array | float) -> Array:
        """All the effects, from the others' and the column's means at the largest's levels."""
        effects = np.empty(self.spans[-1].stop)
        effects[self._rest] = others
        passed = sum(link @ effects[self.spans[j]] for j, link in zip(self.others, self.links))
        effects[self._own] = means - passed * self._inverse
        return effects

    @cached_property
    def _random(self) -> tuple[Array, Array, float]:
        """Random effects for the others, the right side that they solve, and their norm."""
        effects = np.random.default_rng(0).normal(size=len(self.schur))
        return effects, self.schur.times(effects), float(self.schur.weights @ effects**2) ** 0.5

    @cached_property
    def _preconditioner(self) -> Operator:
        schur = self.schur
        if len(schur) <= DIRECT_LEVELS:
            return schur.multilevel
        _, side, norm = self._random
        try:
            conjugate_gradients(schur.times, schur.jacobi, side, _TRIAL_SHARE * norm, _TRIAL_STEPS)
        except NotConverged:
            self._thorough(side)  # which builds its graphs before threads need them
            return self._thorough
        return schur.jacobi

    def _thorough(self, residual: Array) -> Array:
        """The preconditioner for effects that are poorly connected, in themselves or in pairs."""
        total = self.schur.multilevel(residual)
        for where, signs, graph in self._pairs:
            total[where] += signs * graph.multilevel(signs * residual[where])
        return total

    @cached_property
    def _pairs(self) -> list[tuple[Array, Array, Schur]]:
        """Each two large effects among the others, as one graph: firms and their towns, say.

        With the sign of one effect turned, their normal equations are that graph's Laplacian.
        """
        found, effect = [], self.schur.effect
        for pair, table in self._tables.items():
            if min(table.shape) > DIRECT_LEVELS:
                where = np.flatnonzero(np.isin(effect, [self.others.index(j) for j in pair]))
                weights, table = self.schur.weights[where], sparse.csr_array(table)
                edges = sparse.block_array([[None, table], [table.T, None]], format="csr")
                laplacian = (sparse.diags_array(weights) - edges).tocsr()
                graph = Schur(laplacian, laplacian[:0], weights, np.zeros(len(where), int))
                found.append((where, np.repeat([1.0, -1.0], table.shape), graph))
        return found

    def null(self) -> Array:
        """Random effects that sum to zero on every row: what solving for known ones gets wrong.

        On a new row they sum to zero only if the rows determine the sum of its effects.
        """
        if self._unweighted is not None:  # light rows would count for too little in the tolerance
            return self._unweighted().null()
        effects, side, norm = self._random
        return self._complete(effects - self._iterate(self._preconditioner, side, norm), 0.0)

    def normalise(self, effects: Array) -> Array:
        """The same sums, with every effect after the first at 0 on its first level.

        Where the rows split two effects into disconnected sets, that holds in each set.
        """
        effects = effects.copy()
        own = effects[self._own]
        for place in np.argsort(self.others)[::-1]:
            j, link = self.others[place], self.links[place]
            other, sets = effects[self.spans[j]], connected_sets(self.schur.neighbours(place), True)
            # Levels without rows go in a set of their own.
            own_sets = np.where(self._inverse > 0, sets[_partner(link)], sets.max() + 1)
            if j:
                shift = _firsts(other, sets, sets.max() + 2)
            else:
                shift = -_firsts(own, own_sets, sets.max() + 2)
            other -= shift[sets]
            own += shift[own_sets]
        return effects

    def leverage(self, levels: Array) -> Array:
        """dᵀ(DᵀWD)⁺d for the indicators d of each row, whose levels are a column of `levels`."""
        root, found = self.schur.root, []
        roots = np.split(root, np.cumsum([link.shape[1] for link in self.links])[:-1])
        for rows in parallel.slices(levels.shape[1], _LEVERAGE_CELLS // len(root)):
            own = levels[self.largest, rows] - self._own.start
            inverse, apart = self._inverse[own], np.zeros((len(own), root.shape[1]))
            # The row's other indicators, less their means at its level of the largest effect.
            for j, link, part in zip(self.others, self.links, roots):
                apart += part[levels[j, rows] - self.spans[j].start]
                apart -= inverse[:, None] * (link[own] @ part)
            found.append(inverse + np.einsum("ij,ij->i", apart, apart))
        return np.concatenate(found)


def _table(a: Array, b: Array, shape: tuple[int, int], weights: Array | None) -> Any:
    """The weight of the rows in each pair of levels: dense if that is small, or else sparse."""
    if shape[0] * shape[1] <= _CELLS_A_ROW * len(a):
        table = np.zeros(shape)
        for rows in parallel.slices(len(a), _THREADED_ROWS):
            cells = np.multiply(a[rows], shape[1], dtype=np.intp) + b[rows]
            np.add.at(table.reshape(-1), cells, 1.0 if weights is None else weights[rows])
        return table
    # A panel repeats a pair in row after row, and summing those runs first leaves less to sort.
    starts = np.flatnonzero(np.concatenate([[True], (a[1:] != a[:-1]) | (b[1:] != b[:-1])]))
    runs = np.diff(starts, append=len(a)) if weights is None else np.add.reduceat(weights, starts)
    where = a.take(starts).astype(np.int32), b.take(starts).astype(np.int32)
    return sparse.csr_array((runs.astype(float), where), shape)


def _scale_rows(table: Any, factors: Array) -> Any:
    if not sparse.issparse(table):
        return table * factors[:, None]
    scaled = table.copy()
    scaled.data *= factors.repeat(np.diff(table.indptr))
    scaled.eliminate_zeros()
    return scaled


def _partner(table: Any) -> Array:
    """A column in which each row of a table has some weight, if it has any."""
    if sparse.issparse(table):
        return table.indices.take(table.indptr[:-1], mode="clip")
    return table.argmax(axis=1)


def _firsts(values: Array, sets: Array, count: int) -> Array:
    """The first value in each set."""
    first = np.full(count, len(values) - 1)
    np.minimum.at(first, sets, np.arange(len(values)))
    return values[first]
