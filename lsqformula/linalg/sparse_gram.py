"""Least squares for a sparse matrix A whose Gram AᵀA is too large to hold dense.

Conjugate gradients are quick when the columns are well connected, which is just when a sparse
factorisation would fill in. A mesh or a chain is the other way round. So the first is tried, then
the second. Either gives a rough inverse, which iterative refinement against A itself makes exact.
"""

import numpy as np
import scipy  # loads scipy.sparse.linalg and scipy.sparse.csgraph on first use
from scipy import sparse

from lsqformula.linalg.conjugate import MOST_STEPS, NotConverged, Operator, conjugate_gradients
from lsqformula.linalg.precise import Array

# Each rough solution cuts the residual to this share; rounding allows little more.
_ROUGH = 1e-11
# Columns that need more steps than this are worth factoring, if the factor has room.
_QUICK_STEPS = 300
_FACTOR_CELLS = 200_000_000
# Added to the unit diagonal, just above its rounding, so that a singular Gram can be factored.
_SHIFT = 1e-14
# A unit vector is null if the scaled matrix leaves less of it than this. A random vector has a part
# of about 1 along each null vector, and far less than `_LEFT_OVER` along any other once solved for.
_NULL, _LEFT_OVER = 1e-11, 1e-3
# The most values that a basis of the null space may hold.
_NULL_CELLS = 20_000_000
# Refinement ends at a correction below this share of x.
_SETTLED, _MOST_ROUNDS = 1e-9, 12


class SparseGram:
    """A solver for AᵀA, with A's rank and null space, for a tall sparse A with these column norms.

    It works on G = ÃᵀÃ, where Ã is A with its columns scaled to norm 1.
    """

    def __init__(self, tall: sparse.csr_array, norms: Array) -> None:
        """Choose between iterating and factoring by one trial solve, then find the null space."""
        self.norms = norms
        self._tall = tall
        self._scale = 1 / np.where(norms > 0, norms, np.inf)
        self._scaled = tall @ sparse.diags_array(self._scale)
        self._factor = None
        try:
            self._solve_roughly(self._times(self._random_vectors(1, seed=0)), _QUICK_STEPS)
        except NotConverged:
            self._factor = _factor_if_it_fits(self._scaled)
        # Empty columns are left out of the null space: their scale of zero keeps x off them.
        self._null = np.linalg.qr(self._scale[:, None] * self._null_space())[0]
        self.rank = int(np.count_nonzero(norms)) - self._null.shape[1]

    def least_norm(self, b: Array) -> Array:
        """Solve the wide system Aᵀx ≈ b for each column of b, as x = A(AᵀA)⁺b."""
        tall = self._tall
        start = np.zeros((tall.shape[0], b.shape[1]))
        return _refine(start, lambda x: tall @ self._invert(b - tall.T @ x), 1.0)

    def least_squares(self, b: Array) -> Array:
        """Solve the tall system Ax ≈ b for each column of b, as x = (AᵀA)⁺Aᵀb."""
        tall = self._tall
        start = np.zeros((tall.shape[1], b.shape[1]))
        return _refine(start, lambda x: self._invert(tall.T @ (b - tall @ x)), self.norms[:, None])

    def _invert(self, vectors: Array) -> Array:
        """Multiply some vectors by a rough pseudo-inverse of AᵀA."""
        scale = self._scale[:, None]
        # Projecting twice leaves none of a null part that was far larger than the rest.
        consistent = project_off(self._null, project_off(self._null, vectors))
        return project_off(self._null, scale * self._solve_roughly(scale * consistent))

    def _times(self, vectors: Array) -> Array:
        """Multiply by G, without forming it."""
        return self._scaled.T @ (self._scaled @ vectors)

    def _solve_roughly(self, rhs: Array, steps: int = MOST_STEPS) -> Array:
        """Solve G·x = rhs for each column: by the factor if there is one, or else by iteration."""
        if self._factor is not None:
            return self._factor.solve(rhs)
        goals = _ROUGH * np.linalg.norm(rhs, axis=0)
        # G has a unit diagonal, so Jacobi's preconditioner is a copy.
        solutions = [
            conjugate_gradients(self._times, np.copy, column, goal, steps)
            for column, goal in zip(rhs.T, goals)
        ]
        return np.array(solutions).T

    def _random_vectors(self, count: int, seed: int) -> Array:
        """Draw standard normal vectors that are zero on A's empty columns."""
        vectors = np.random.default_rng(seed).normal(size=(len(self._scale), count))
        return vectors * (self._scale > 0)[:, None]

    def _null_space(self) -> Array:
        """Return an orthonormal basis of G's null space, found from random vectors.

        For a random a, solve G·x = G·a. Then a − x is a's part in the null space. Batches are drawn
        until one has at least two more vectors than it finds new directions.
        """
        null = np.zeros((len(self._scale), 0))
        while null.size <= _NULL_CELLS:
            count = 4 + null.shape[1] // 2
            new = self._random_vectors(count, seed=1 + null.shape[1])
            for _ in range(_MOST_ROUNDS):
                new -= self._solve_roughly(self._times(new))
                new = project_off(null, new)
                directions, sizes, _ = np.linalg.svd(new, full_matrices=False)
                new = directions[:, sizes > _LEFT_OVER]
                if (np.linalg.norm(self._scaled @ new, axis=0) <= _NULL).all():
                    break
            else:
                raise NotConverged("its columns are too nearly dependent to decide its rank")
            null = np.hstack([null, new])
            if new.shape[1] <= count - 2:
                return null
        raise NotConverged(f"at least {null.shape[1]:,} of its columns depend on the others")


def project_off(basis: Array, vectors: Array) -> Array:
    """Remove from some vectors their parts along the orthonormal columns of `basis`."""
    return vectors - basis @ (basis.T @ vectors)


def _refine(x: Array, correction: Operator, units: Array | float) -> Array:
    """Add `correction(x)` to x in place until each column's correction is negligible.

    This is iterative refinement. Entries are multiplied by `units` before they are measured, so
    that the test does not depend on the scales of A's columns.
    """
    largest = np.zeros(x.shape[1])
    for _ in range(_MOST_ROUNDS):
        step = correction(x)
        x += step
        largest = np.maximum(largest, np.linalg.norm(units * x, axis=0))
        if (np.linalg.norm(units * step, axis=0) <= _SETTLED * largest).all():
            return x
    raise NotConverged("its columns are too nearly dependent for the solution to settle")


def _factor_if_it_fits(matrix: sparse.csr_array) -> "scipy.sparse.linalg.SuperLU | None":
    """Factor the Gram of a matrix with SuperLU, or return None if that might not fit in memory."""
    gram_entries = (np.diff(matrix.indptr).astype(float) ** 2).sum()  # at most
    if gram_entries > _FACTOR_CELLS:
        return None
    gram = (matrix.T @ matrix + _SHIFT * sparse.eye_array(matrix.shape[1])).tocsc()
    # In the reverse Cuthill-McKee order, the factor of a column reaches no further back than its
    # first entry, which bounds the fill. SuperLU's minimum degree order is as a rule far better.
    place = scipy.sparse.csgraph.reverse_cuthill_mckee(gram, symmetric_mode=True).argsort()
    envelope = (place - np.minimum.reduceat(place[gram.indices], gram.indptr[:-1])).sum()
    if envelope > _FACTOR_CELLS:
        return None
    options = {"SymmetricMode": True}
    return scipy.sparse.linalg.splu(gram, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options=options)
