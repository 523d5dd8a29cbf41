"""The equations of the other effects once the largest is eliminated, and their preconditioners.

With workers eliminated, the firms' equations are the Laplacian of a graph: firms are joined by the
workers who move between them. Dividing by the diagonal solves a well connected graph in a few
steps, but takes as many steps as a poorly connected one is long. So neighbours are merged, again
and again, and each coarser graph adds its own correction (additive aggregation multigrid).
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy  # loads scipy.sparse.csgraph on first use
from scipy import sparse

from lsqformula import parallel
from lsqformula.linalg.precise import Array
from lsqformula.parallel import cached_property

# So few equations are solved exactly, which takes a few milliseconds.
DIRECT_LEVELS = 250
# A pivot or eigenvalue below this share of the levels' weight is the rounding of zero.
_SPANNED = 1e-12
# An effect with no more levels than this, such as the year, is not worth merging or sparse storage.
_FEW = 32
# A sparse matrix that is fuller than this is multiplied by BLAS, so many cells at a time.
_FULL, _DENSE_CELLS = 1 / 16, 1_000_000


@dataclass(frozen=True, eq=False)
class Schur:
    """The Schur complement `formed - unformed.T @ unformed`, with a row for each level.

    An eliminated level joins every pair of the levels that it meets. Where those are many, the
    pairs would outnumber the rows of data, so the level stays a row of `unformed`.
    """

    formed: Any
    unformed: Any
    weights: Array  # of each level's rows
    effect: Array  # which effect each level belongs to

    def __len__(self) -> int:
        return len(self.weights)

    def times(self, vector: Array) -> Array:
        core, border = self._split
        size = core.shape[0]
        product = vector[size:] @ border
        product[:size] += core @ vector[:size]
        product[size:] += border[:, :size] @ vector[:size]
        if self.unformed.nnz:
            product -= self.unformed.T @ (self.unformed @ vector)
        return product

    def jacobi(self, residual: Array) -> Array:
        """The preconditioner for a well connected graph."""
        return self._inverse_diagonal * residual

    def multilevel(self, residual: Array) -> Array:
        """The preconditioner for any graph. For a small one it is the inverse itself."""
        if len(self) <= DIRECT_LEVELS:
            return self.root @ (residual @ self.root)
        clumps, spread, coarse = self._merged
        return self.jacobi(residual) + spread @ coarse.multilevel(clumps @ residual)

    @cached_property
    def root(self) -> Array:
        """A dense R for which R @ R.T is a generalised inverse."""
        scale = 1 / np.sqrt(np.where(self.weights > 0, self.weights, np.inf))[:, None]
        dense = self.formed.toarray() - _cross(self.unformed)
        values, vectors = np.linalg.eigh(scale * dense * scale.T)
        kept = values > _SPANNED
        return scale * vectors[:, kept] / np.sqrt(values[kept])

    def neighbours(self, effect: int) -> Any:
        """The graph of one effect's levels, with a negative entry for each two that are joined."""
        own = slice(*self.effect.searchsorted([effect, effect + 1]))
        graph = self.formed[own, own]
        if not self.unformed.nnz:
            return graph
        # A chain through the levels of each unformed row stands in for all their pairs.
        chain = self.unformed[:, own].tocoo()
        at = np.flatnonzero(chain.row[1:] == chain.row[:-1])
        ends = chain.col[at], chain.col[at + 1]
        links = sparse.csr_array((chain.data[at] * chain.data[at + 1], ends), graph.shape)
        return graph - links - links.T

    @cached_property
    def _split(self) -> tuple[Any, Array]:
        """`formed` without the small effects, which come last; and their rows, which are full."""
        size = np.count_nonzero(np.bincount(self.effect)[self.effect] > _FEW)
        return self.formed[:size, :size], self.formed[size:].toarray()

    @cached_property
    def _inverse_diagonal(self) -> Array:
        """Zero for a level that the eliminated effect spans."""
        squares = np.bincount(self.unformed.indices, self.unformed.data**2, len(self))
        diagonal = self.formed.diagonal() - squares
        return 1 / np.where(diagonal > _SPANNED * self.weights, diagonal, np.inf)

    @cached_property
    def _merged(self) -> tuple[Any, Any, "Schur"]:
        """The matrix that sums levels into clumps, its transpose, and the clumps' equations."""
        effects, sizes = np.unique(self.effect, return_counts=True)
        scale, parts = np.sqrt(self._inverse_diagonal), []
        for effect, size in zip(effects, sizes):
            if size <= min(_FEW, DIRECT_LEVELS // len(sizes)):
                parts.append(sparse.eye_array(size, format="csr"))
            else:
                parts.append(_clumps(self.neighbours(effect), scale[self.effect == effect]))
        clumps = sparse.block_diag(parts, format="csr")
        spread = clumps.T.tocsr()
        formed, unformed = clumps @ self.formed @ spread, (self.unformed @ spread).sorted_indices()
        effect = effects.repeat([part.shape[0] for part in parts])
        return clumps, spread, Schur(formed, unformed, clumps @ self.weights, effect)


def connected_sets(graph: Any, symmetric: bool = False) -> Array:
    """The number of the connected set that each node of a graph is in."""
    kind = "strong" if symmetric else "weak"  # which spares SciPy a transpose
    return scipy.sparse.csgraph.connected_components(graph, connection=kind)[1]


def _clumps(graph: Any, scale: Array) -> Any:
    """A row of indicators for each clump that forms when every node joins its strongest neighbour.

    A node without neighbours is in no clump, so there are at most half as many clumps as nodes.
    """
    size, counts = len(scale), np.diff(graph.indptr)
    nodes = np.arange(size, dtype=np.int32).repeat(counts)
    # Jitter breaks ties, which would otherwise string a whole chain into one clump.
    strength = np.random.default_rng(0).uniform(-1, -0.5, graph.nnz)
    strength *= graph.data * scale.take(graph.indices) * (nodes != graph.indices)
    most = np.zeros(size)
    np.maximum.at(most, nodes, strength)
    chosen = np.flatnonzero((strength == most.repeat(counts)) & (strength > 0))
    joined, ones = nodes[chosen], np.ones(len(chosen))
    sets = connected_sets(sparse.csr_array((ones, (joined, graph.indices[chosen])), graph.shape))
    names, clump = np.unique(sets[joined], return_inverse=True)
    return sparse.csr_array((ones, (clump.astype(np.int32), joined)), (len(names), size))


def _cross(matrix: Any) -> Array:
    """`matrix.T @ matrix`, dense."""
    rows, columns = matrix.shape
    if matrix.nnz <= _FULL * rows * columns:
        return (matrix.T @ matrix).toarray()
    parts = (matrix[span].toarray() for span in parallel.slices(rows, _DENSE_CELLS // columns))
    return sum((part.T @ part for part in parts), np.zeros((columns, columns)))
