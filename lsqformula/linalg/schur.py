"""The Schur complement that is left when the largest fixed effect is eliminated.

With workers eliminated, the firms' equations are the Laplacian of a graph: firms are joined by the
workers who move between them. Conjugate gradients solve them, with one of two preconditioners.

- Jacobi's divides by the diagonal. That solves a well connected graph in a few steps, but takes as
  many steps as a poorly connected one is long.
- Additive aggregation multigrid merges neighbouring levels into aggregates, again and again, and
  each coarser graph adds its own correction.
"""

from dataclasses import dataclass, replace

import numpy as np
import scipy  # loads scipy.sparse.csgraph on first use
from scipy import sparse
from scipy.linalg import lapack

from lsqformula import parallel
from lsqformula.linalg.precise import Array
from lsqformula.parallel import cached_property

# So few equations are solved exactly, which takes a few milliseconds.
DIRECT_LEVELS = 250
# A pivot below this share of the levels' weight is the rounding of zero.
_SPANNED = 1e-12
# An effect with no more levels than this, such as the year, is not worth merging or sparse storage.
_FEW = 32
_FEW_BUSY = 1_000
# A sparse matrix that is fuller than this is multiplied by BLAS, so many cells at a time.
_FULL, _DENSE_CELLS = 1 / 16, 1_000_000


@dataclass(frozen=True, eq=False)
class Schur:
    """The Schur complement S = `formed − unformed.T @ unformed`, with a row for each level left.

    An eliminated level joins every pair of the levels that it meets. Where those are many, the
    pairs would outnumber the rows of data, so the level stays a row of `unformed`.
    """

    formed: sparse.csr_array  # (levels, levels)
    unformed: sparse.csr_array  # (some eliminated levels, levels)
    weights: Array  # the total weight of each level's rows
    effect: Array  # which effect each level belongs to, numbered from the largest
    finest_entries: int = 0  # of the matrix that this one was coarsened from, if any

    def __len__(self) -> int:
        return len(self.weights)

    def times(self, vector: Array) -> Array:
        """Return S·vector, which is all that conjugate gradients need of S."""
        core, border = self._core_and_border
        size = core.shape[0]
        product = vector[size:] @ border
        product[:size] += core @ vector[:size]
        product[size:] += border[:, :size] @ vector[:size]
        if self.unformed.nnz:
            product -= self.unformed.T @ (self.unformed @ vector)
        return product

    def jacobi(self, residual: Array) -> Array:
        """Divide by the diagonal of S, which preconditions a well connected graph."""
        return self._inverse_diagonal * residual

    def multigrid(self, residual: Array) -> Array:
        """Apply the preconditioner M⁻¹ = diag(S)⁻¹ + P·Mc⁻¹·Pᵀ, which suits any graph.

        P holds the indicators of the aggregates, and Mc⁻¹ is this preconditioner for PᵀSP. The
        recursion ends at a graph that is small enough to invert. Each grid that it spares saves
        many steps, so that graph's inverse may have as many entries as the finest one has.
        """
        if len(self) <= DIRECT_LEVELS:
            return self.inverse_root @ (residual @ self.inverse_root)
        if len(self) ** 2 <= min(self.finest_entries, _DENSE_CELLS):
            return self._inverse @ residual
        restrict, prolong, coarse = self._coarsened
        return self.jacobi(residual) + prolong @ coarse.multigrid(restrict @ residual)

    @cached_property
    def inverse_root(self) -> Array:
        """A dense (levels, rank) matrix R for which R @ R.T is a generalised inverse of S."""
        scale = 1 / np.sqrt(np.where(self.weights > 0, self.weights, np.inf))[:, None]
        dense = self.formed.toarray() - _dense_cross(self.unformed)
        # Cholesky with pivoting stops at the rank, and the remaining levels get zeros.
        upper, order, rank, _ = lapack.dpstrf((scale * dense * scale.T).T, tol=_SPANNED)
        root = np.zeros((len(self), rank))
        if rank:
            root[order[:rank] - 1] = np.triu(lapack.dtrtri(upper[:rank, :rank])[0])
        return scale * root

    @cached_property
    def _inverse(self) -> Array:
        return self.inverse_root @ self.inverse_root.T

    def connected_sets(self, effect: int) -> Array:
        """Number the connected sets of one effect's levels, and return each level's number."""
        # Where eliminated levels are busy, a few of them usually connect all the rest.
        if self.unformed.shape[0] > 4 * _FEW_BUSY:
            sets = replace(self, unformed=self.unformed[:_FEW_BUSY]).connected_sets(effect)
            if not sets.any():
                return sets
        return _components(self.neighbours(effect), symmetric=True)

    def neighbours(self, effect: int) -> sparse.csr_array:
        """Return the graph of one effect's levels, with a negative entry for each edge."""
        levels = slice(*self.effect.searchsorted([effect, effect + 1]))
        graph = self.formed[levels, levels]
        if not self.unformed.nnz:
            return graph
        # A chain through the levels of an unformed row connects them as all their pairs would.
        entries = self.unformed[:, levels].tocoo()
        followed = np.flatnonzero(entries.row[1:] == entries.row[:-1])
        ends = entries.col[followed], entries.col[followed + 1]
        chains = sparse.csr_array(
            (entries.data[followed] * entries.data[followed + 1], ends), graph.shape
        )
        return graph - chains - chains.T

    @cached_property
    def _core_and_border(self) -> tuple[sparse.csr_array, Array]:
        """`formed` in two parts: the large effects' sparse block, and the small effects' rows.

        The small effects come last. Their rows are full, so they are quicker held dense.
        """
        size = np.count_nonzero(np.bincount(self.effect)[self.effect] > _FEW)
        return self.formed[:size, :size], self.formed[size:].toarray()

    @cached_property
    def _inverse_diagonal(self) -> Array:
        """1/diag(S), with zero for a level that the eliminated effect spans."""
        squares = np.bincount(self.unformed.indices, self.unformed.data**2, len(self))
        diagonal = self.formed.diagonal() - squares
        return 1 / np.where(diagonal > _SPANNED * self.weights, diagonal, np.inf)

    @cached_property
    def _coarsened(self) -> tuple[sparse.csr_array, sparse.csr_array, "Schur"]:
        """The next grid: Pᵀ, which sums levels into aggregates, then P, and PᵀSP."""
        effects, sizes = np.unique(self.effect, return_counts=True)
        scale = np.sqrt(self._inverse_diagonal)
        parts = []
        for effect, size in zip(effects, sizes):
            if size <= min(_FEW, DIRECT_LEVELS // len(sizes)):
                parts.append(sparse.eye_array(size, format="csr"))
            else:
                parts.append(_aggregate(self.neighbours(effect), scale[self.effect == effect]))
        restrict = sparse.block_diag(parts, format="csr")
        prolong = restrict.T.tocsr()
        coarse = Schur(
            formed=restrict @ self.formed @ prolong,
            unformed=(self.unformed @ prolong).sorted_indices(),
            weights=restrict @ self.weights,
            effect=effects.repeat([part.shape[0] for part in parts]),
            finest_entries=self.finest_entries or self.formed.nnz,
        )
        return restrict, prolong, coarse


def _components(graph: sparse.csr_array, *, symmetric: bool = False) -> Array:
    """Number the connected components of a graph, and return each node's number."""
    # In a symmetric graph the two kinds agree, and "strong" spares SciPy a transpose.
    kind = "strong" if symmetric else "weak"
    return scipy.sparse.csgraph.connected_components(graph, connection=kind)[1]


def _aggregate(graph: sparse.csr_array, scale: Array) -> sparse.csr_array:
    """Join every node to its strongest neighbour, and return the (aggregates, nodes) indicators.

    An edge's strength is −Sᵢⱼ·scale[j]. A node without neighbours is in no aggregate, so there are
    at most half as many aggregates as nodes.
    """
    size = len(scale)
    degrees = np.diff(graph.indptr)
    nodes = np.arange(size, dtype=np.int32).repeat(degrees)  # the row of each stored entry
    # Jitter breaks ties, which would otherwise string a whole chain into one aggregate.
    strength = np.random.default_rng(0).uniform(-1, -0.5, graph.nnz)
    strength *= graph.data * scale.take(graph.indices) * (nodes != graph.indices)
    strongest = np.zeros(size)
    np.maximum.at(strongest, nodes, strength)
    chosen = np.flatnonzero((strength == strongest.repeat(degrees)) & (strength > 0))
    joined = nodes[chosen]
    ones = np.ones(len(chosen))
    sets = _components(sparse.csr_array((ones, (joined, graph.indices[chosen])), graph.shape))
    distinct, aggregate = np.unique(sets[joined], return_inverse=True)
    return sparse.csr_array((ones, (aggregate.astype(np.int32), joined)), (len(distinct), size))


def _dense_cross(matrix: sparse.csr_array) -> Array:
    """Return `matrix.T @ matrix` as a dense array."""
    rows, columns = matrix.shape
    if matrix.nnz <= _FULL * rows * columns:
        return (matrix.T @ matrix).toarray()
    parts = (matrix[span].toarray() for span in parallel.slices(rows, _DENSE_CELLS // columns))
    return sum((part.T @ part for part in parts), np.zeros((columns, columns)))
