"""Least squares on the indicators of several crossed fixed effects, which are never written out.

With D for the indicators and W for the weights, the effects α of a column z solve DᵀWD·α = DᵀWz.
Put the effect with the most levels first, and those equations are

    [ A   B ] [α₁]   [s₁]
    [ Bᵀ  C ] [α₂] = [s₂]

where A is diagonal. So α₁ = A⁻¹(s₁ − Bα₂) is eliminated exactly, which leaves the Schur complement:

    (C − BᵀA⁻¹B)·α₂ = s₂ − BᵀA⁻¹s₁.

Preconditioned conjugate gradients solve that. Abowd, Creecy and Kramarz (2002) introduced conjugate
gradients and connected sets for such models. Levels are numbered in one range, effect after effect.
"""

import copy
from collections.abc import Sequence
from itertools import combinations, pairwise
from typing import Any

import numpy as np
from scipy import sparse

from lsqformula import parallel
from lsqformula.errors import DataError
from lsqformula.linalg import crosstabs
from lsqformula.linalg.conjugate import NotConverged, Operator, conjugate_gradients
from lsqformula.linalg.precise import Array
from lsqformula.linalg.schur import DIRECT_LEVELS, Schur
from lsqformula.parallel import cached_property

# The error left in a column's fitted effects, as a share of the column's norm. The error in θ is
# of the order of its square.
_TOLERANCE = 1e-11
# A graph is well connected if the diagonal alone cuts the error near this share in so many steps.
_TRIAL_SHARE, _TRIAL_STEPS = 1e-5, 6
# An eliminated level that meets more levels than this has too many pairs of them to form.
_MOST_PARTNERS = 12
# Fewer rows than this do not pay for threads.
_THREADED_ROWS = 100_000
# Leverages are found for so many values at a time.
_LEVERAGE_CELLS = 1_000_000


class Crossed:
    """The normal equations DᵀWD of two or more effects, with the largest eliminated.

    `codes` holds each effect's level in every row, and `sizes` its number of levels.
    """

    def __init__(self, codes: Sequence[Array], sizes: Sequence[int], weights: Array | None) -> None:
        # Where each effect's levels lie in the one range.
        self.spans = [slice(*ends) for ends in pairwise(np.cumsum([0, *sizes]).tolist())]
        by_size = sorted(range(len(sizes)), key=lambda j: -sizes[j])
        self.largest, *self.others = by_size
        self._eliminated = self.spans[self.largest]
        self._remaining = np.r_[tuple(self.spans[j] for j in self.others)]
        self._serial = len(codes[0]) < _THREADED_ROWS
        self._tolerance = _TOLERANCE
        self._guesses: dict[int, Array] = {}  # at α₂, for each column of the next solve
        self._solved: dict[int, Array] = {}  # α₂ for each column of the last one
        self._graph: dict[Any, Any] = {}  # what follows from the rows' levels, under any weights
        self._rows = None if weights is None else (codes, sizes)
        cells = {
            (a, b): crosstabs.Cells(codes[a], codes[b], (sizes[a], sizes[b]))
            for a, b in combinations(by_size, 2)
        }
        self._cells = {} if weights is None else cells  # kept only if they may be reweighted
        self._eliminate(cells, weights)

    def reweighted(self, weights: Array, tolerance: float = 0.0) -> "Crossed":
        """Return the equations of the same weighted rows under other weights, as IRLS needs them.

        The rows need no sorting into cells again, and each solve starts from the last one. A step
        that is not the last may allow it a looser `tolerance`.
        """
        other = copy.copy(self)
        for name in ("_random_problem", "_preconditioner", "_pair_graphs"):
            vars(other).pop(name, None)
        other._tolerance = max(tolerance, _TOLERANCE)
        other._guesses = self._solved
        other._solved = {}
        other._eliminate(self._cells, weights)
        return other

    def _eliminate(
        self, cells: dict[tuple[int, int], crosstabs.Cells], weights: Array | None
    ) -> None:
        """Eliminate the largest effect, given the cells of each pair of effects."""
        summed = parallel.each(
            lambda c: c.crosstab(weights), [*cells.values()], serial=self._serial
        )
        tables = dict(zip(cells, summed))
        self.links = [tables[self.largest, j] for j in self.others]  # B, in a block for each other
        self._among_others = {pair: tables[pair] for pair in combinations(self.others, 2)}
        diagonal = self.links[0] @ np.ones(self.links[0].shape[1])
        self._inverse = 1 / np.where(diagonal > 0, diagonal, np.inf)  # A⁻¹, or 0 without rows
        self.schur = self._schur_complement()

    def _schur_complement(self) -> Schur:
        """Form C − BᵀA⁻¹B, in a block for each pair of the other effects.

        A busy level of the largest effect, which meets many other levels, would fill the sparse
        blocks. Its row of A^(−1/2)·B is kept aside, to be multiplied out when it is needed.
        """
        root = np.sqrt(self._inverse)
        ones = np.ones(len(root))
        totals = [ones @ link for link in self.links]  # the diagonal of C
        scaled = [crosstabs.scale_rows(link, root) for link in self.links]
        large = [link for link in scaled if sparse.issparse(link)]  # which come first
        partners = sum((np.diff(link.indptr) for link in large), np.zeros(len(root)))
        busy = partners > _MOST_PARTNERS
        without_busy = [link[np.flatnonzero(~busy)] for link in large] if busy.any() else large

        def block(pair: tuple[int, int]) -> sparse.csr_array:
            j, k = pair
            links = without_busy if k < len(large) else scaled
            if j == k:
                table = sparse.diags_array(totals[j])
            else:
                table = self._among_others[self.others[j], self.others[k]]
            return sparse.csr_array(table - (links[k].T @ links[j]).T)

        count = len(scaled)
        upper = [(j, k) for j in range(count) for k in range(j, count)]
        blocks = dict(zip(upper, parallel.each(block, upper, serial=self._serial)))
        blocks |= {(k, j): blocks[j, k].T.tocsr() for j, k in upper if j < k}
        formed = sparse.block_array([[blocks[j, k] for k in range(count)] for j in range(count)])
        unformed = crosstabs.joined_rows(large, busy, formed.shape[1])
        effect = np.arange(count).repeat([len(total) for total in totals])
        return Schur(formed.tocsr(), unformed, np.concatenate(totals), effect)

    def solve(self, sums: Array, norms: Array) -> tuple[Array, Array]:
        """Regress some columns on the effects, from their (levels, columns) sums s = DᵀWz.

        Return the effects α, and the cross-products αᵀDᵀWDα of the fitted values. `norms` holds the
        columns' norms, which set the tolerance. sᵀα would give the cross-products to first order in
        the error of α. Adding αᵀ(s − DᵀWD·α) gives them to second order.
        """
        effects = np.empty(sums.shape, order="F")
        with parallel.single_threaded_blas():  # whose idle threads would spin beside ours
            precondition = self._preconditioner  # chosen before the threads start

        def solve_column(column: int) -> Array:
            """Fill in one column's effects, and return the residual of its equations."""
            means = sums[self._eliminated, column] * self._inverse
            explained = np.concatenate([means @ link for link in self.links])
            rhs = sums[self._remaining, column] - explained
            guess = self._guesses.get(column)
            left = rhs if guess is None else rhs - self.schur.times(guess)
            others = self._solve_schur(precondition, left, norms[column])
            self._solved[column] = others = others if guess is None else others + guess
            effects[:, column] = self._back_substitute(others, means)
            return rhs - self.schur.times(others)

        residuals = parallel.each(solve_column, range(len(norms)), serial=self._serial)
        products = sums.T @ effects + (np.array(residuals) @ effects[self._remaining]).T
        return effects, (products + products.T) / 2

    def _solve_schur(self, precondition: Operator, rhs: Array, norm: float) -> Array:
        """Solve for α₂ by conjugate gradients, for a column with this norm."""
        try:
            return conjugate_gradients(self.schur.times, precondition, rhs, self._tolerance * norm)
        except NotConverged as error:
            raise DataError(
                f"The absorbed effects are too weakly connected to solve for: {error}. Absorb "
                "fewer or coarser effects, or use less extreme weights."
            ) from None

    def _back_substitute(self, others: Array, means: Array | float) -> Array:
        """Return all the effects, from α₂ and the means A⁻¹s₁ at the largest effect's levels."""
        effects = np.empty(self.spans[-1].stop)
        effects[self._remaining] = others
        linked = sum(link @ effects[self.spans[j]] for j, link in zip(self.others, self.links))
        effects[self._eliminated] = means - linked * self._inverse
        return effects

    @cached_property
    def _random_problem(self) -> tuple[Array, Array, float]:
        """A random α₂, the right-hand side that it solves, and its weighted norm."""
        effects = np.random.default_rng(0).normal(size=len(self.schur))
        return effects, self.schur.times(effects), float(self.schur.weights @ effects**2) ** 0.5

    @cached_property
    def _preconditioner(self) -> Operator:
        """The exact inverse if it is small, else Jacobi's if a trial converges, else multigrid."""
        schur = self.schur
        if len(schur) <= DIRECT_LEVELS:
            return schur.multigrid
        if "well connected" not in self._graph:
            self._graph["well connected"] = self._converges_by_diagonal()
        if self._graph["well connected"]:
            return schur.jacobi
        self._multigrid_with_pairs(
            schur.weights
        )  # which builds its graphs before threads need them
        return self._multigrid_with_pairs

    def _converges_by_diagonal(self) -> bool:
        _, rhs, norm = self._random_problem
        schur = self.schur
        try:
            conjugate_gradients(schur.times, schur.jacobi, rhs, _TRIAL_SHARE * norm, _TRIAL_STEPS)
        except NotConverged:
            return False
        return True

    def _multigrid_with_pairs(self, residual: Array) -> Array:
        """Precondition effects that are poorly connected, in themselves or with each other."""
        total = self.schur.multigrid(residual)
        for where, signs, graph in self._pair_graphs:
            total[where] += signs * graph.multigrid(signs * residual[where])
        return total

    @cached_property
    def _pair_graphs(self) -> list[tuple[Array, Array, Schur]]:
        """A bipartite graph for each two large effects among the others: firms and towns, say.

        With the sign of one effect turned, their normal equations are that graph's Laplacian. Each
        item holds the positions of the two effects' levels in α₂, their signs, and the Laplacian.
        """
        graphs = []
        for pair, table in self._among_others.items():
            if min(table.shape) <= DIRECT_LEVELS:
                continue
            where = np.flatnonzero(np.isin(self.schur.effect, [self.others.index(j) for j in pair]))
            weights = self.schur.weights[where]
            table = sparse.csr_array(table)
            edges = sparse.block_array([[None, table], [table.T, None]], format="csr")
            laplacian = (sparse.diags_array(weights) - edges).tocsr()
            graph = Schur(laplacian, laplacian[:0], weights, np.zeros(len(where), int))
            graphs.append((where, np.repeat([1.0, -1.0], table.shape), graph))
        return graphs

    def null(self) -> Array:
        """Return a random null vector of DᵀWD: draw a, solve DᵀWD·x = DᵀWD·a, and take a − x.

        Its entries sum to zero over the levels of every fitted row. They do so for a new row only
        if the fitted rows determine the sum of that row's effects, which makes it a test.
        """
        if self._rows is not None:  # light rows would count for too little in the tolerance
            return Crossed(*self._rows, None).null()
        drawn, rhs, norm = self._random_problem
        solved = self._solve_schur(self._preconditioner, rhs, norm)
        return self._back_substitute(drawn - solved, 0.0)

    def normalise(self, effects: Array) -> Array:
        """Shift the effects so that each after the first is 0 at its first level.

        A constant can move between two effects without changing any row's sum. Where the rows split
        two effects into disconnected sets, each set has such a constant, and a first level at 0.
        """
        effects = effects.copy()
        largest = effects[self._eliminated]
        for place in np.argsort(self.others)[::-1]:
            j = self.others[place]
            other = effects[self.spans[j]]
            if ("sets", j) not in self._graph:
                self._graph["sets", j] = self.schur.connected_sets(place)
            sets = self._graph["sets", j]
            no_rows = sets.max() + 1  # a set of their own for levels without rows
            partners = crosstabs.any_partner(self.links[place])
            largest_sets = np.where(self._inverse > 0, sets[partners], no_rows)
            if j > 0:
                shift = _first_in_each_set(other, sets, no_rows + 1)
            else:  # the formula's first effect keeps the constant, and the largest gives it up
                shift = -_first_in_each_set(largest, largest_sets, no_rows + 1)
            other -= shift[sets]
            largest += shift[largest_sets]
        return effects

    def leverage(self, levels: Array) -> Array:
        """Return the leverage dᵀ(DᵀWD)⁺d of each row, from its levels in an (effects, rows) array.

        For indicators d = (d₁, d₂) and the Schur complement S, that is d₁ᵀA⁻¹d₁ + uᵀS⁺u, where
        u = d₂ − BᵀA⁻¹d₁ is the other indicators less their means at the row's eliminated level.
        """
        root = self.schur.inverse_root
        roots = np.split(root, np.cumsum([link.shape[1] for link in self.links])[:-1])
        leverages = []
        for rows in parallel.slices(levels.shape[1], _LEVERAGE_CELLS // len(root)):
            eliminated = levels[self.largest, rows] - self._eliminated.start
            inverse = self._inverse[eliminated]
            whitened = np.zeros((len(eliminated), root.shape[1]))  # uᵀ·root
            for j, link, part in zip(self.others, self.links, roots):
                whitened += part[levels[j, rows] - self.spans[j].start]
                whitened -= inverse[:, None] * (link[eliminated] @ part)
            leverages.append(inverse + np.einsum("ij,ij->i", whitened, whitened))
        return np.concatenate(leverages)


def _first_in_each_set(values: Array, sets: Array, count: int) -> Array:
    """Return the first value in each of `count` sets, given the set that each value is in."""
    first = np.full(count, len(values) - 1)
    np.minimum.at(first, sets, np.arange(len(values)))
    return values[first]
