"""The normal equations of a sparse matrix whose Gram is too large to hold dense.

Conjugate gradients are quick when the columns are well connected, which is just when a
factorisation would fill in. A mesh or a chain is the other way round. So the first is tried, then
the second. Either gives a rough inverse, which iterative refinement against the matrix makes exact.
"""

from typing import Any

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
_NULL_CELLS = 20_000_000
# Refinement ends at a correction below this share of x.
_SETTLED, _MOST_ROUNDS = 1e-9, 12


class SparseGram:
    """AᵀA for a tall sparse A with these column norms, with A's rank and null space."""

    def __init__(self, tall: Any, norms: Array) -> None:
        self._tall, self.norms = tall, norms
        self._scale = 1 / np.where(norms > 0, norms, np.inf)
        self._matrix = tall @ sparse.diags_array(self._scale)
        self._factor, self._steps = None, _QUICK_STEPS
        try:
            self._rough(self._times(self._random(1, seed=0)))
        except NotConverged:
            self._factor = _factor(self._matrix)
        self._steps = MOST_STEPS
        # Empty columns are left out of the null space: their scale of zero keeps x off them.
        self._null = np.linalg.qr(self._scale[:, None] * self._null_space())[0]
        self.rank = int(np.count_nonzero(norms)) - self._null.shape[1]

    def least_norm(self, b: Array) -> Array:
        """The solutions of Aᵀx ≈ b."""
        tall, start = self._tall, np.zeros((self._tall.shape[0], b.shape[1]))
        return _refine(start, lambda x: tall @ self._invert(b - tall.T @ x), 1.0)

    def least_squares(self, b: Array) -> Array:
        """The solutions of Ax ≈ b."""
        tall, start = self._tall, np.zeros((self._tall.shape[1], b.shape[1]))
        return _refine(start, lambda x: self._invert(tall.T @ (b - tall @ x)), self.norms[:, None])

    def _invert(self, vectors: Array) -> Array:
        """Roughly the pseudo-inverse of AᵀA times some vectors."""
        scale = self._scale[:, None]
        # Projecting twice leaves none of a null part that was far larger than the rest.
        return self._project(scale * self._rough(scale * self._project(self._project(vectors))))

    def _project(self, vectors: Array) -> Array:
        return vectors - self._null @ (self._null.T @ vectors)

    def _times(self, vectors: Array) -> Array:
        return self._matrix.T @ (self._matrix @ vectors)

    def _rough(self, sides: Array) -> Array:
        if self._factor is not None:
            return self._factor.solve(sides)
        goals = _ROUGH * np.linalg.norm(sides, axis=0)
        found = [
            conjugate_gradients(self._times, np.copy, side, goal, self._steps)
            for side, goal in zip(sides.T, goals)
        ]
        return np.array(found).T

    def _random(self, count: int, seed: int) -> Array:
        vectors = np.random.default_rng(seed).normal(size=(len(self._scale), count))
        return vectors * (self._scale > 0)[:, None]

    def _null_space(self) -> Array:
        """Solve for known random vectors: what comes out wrong lies in the null space.

        More are drawn until two in a batch show nothing new.
        """
        null = np.zeros((len(self._scale), 0))
        while null.size <= _NULL_CELLS:
            count = 4 + null.shape[1] // 2
            new = self._random(count, seed=1 + null.shape[1])
            for _ in range(_MOST_ROUNDS):
                new -= self._rough(self._times(new))
                new -= null @ (null.T @ new)
                directions, sizes, _ = np.linalg.svd(new, full_matrices=False)
                new = directions[:, sizes > _LEFT_OVER]
                if (np.linalg.norm(self._matrix @ new, axis=0) <= _NULL).all():
                    break
            else:
                raise NotConverged("its columns are too nearly dependent to decide its rank")
            null = np.hstack([null, new])
            if new.shape[1] <= count - 2:
                return null
        raise NotConverged(f"at least {null.shape[1]:,} of its columns depend on the others")


def _refine(x: Array, correction: Operator, units: Array | float) -> Array:
    """Correct each column of x until the corrections, in these units, are negligible."""
    largest = np.zeros(x.shape[1])
    for _ in range(_MOST_ROUNDS):
        step = correction(x)
        x += step
        largest = np.maximum(largest, np.linalg.norm(units * x, axis=0))
        if (np.linalg.norm(units * step, axis=0) <= _SETTLED * largest).all():
            return x
    raise NotConverged("its columns are too nearly dependent for the solution to settle")


def _factor(matrix: Any) -> Any:
    """A sparse factorisation of the Gram, or None if it might not fit in memory."""
    if (np.diff(matrix.indptr).astype(float) ** 2).sum() > _FACTOR_CELLS:
        return None
    gram = (matrix.T @ matrix + _SHIFT * sparse.eye_array(matrix.shape[1])).tocsc()
    # In a banded order, the factor of a column reaches no further back than its first entry.
    # The order that SuperLU finds is as a rule far better.
    place = scipy.sparse.csgraph.reverse_cuthill_mckee(gram, symmetric_mode=True).argsort()
    if (place - np.minimum.reduceat(place[gram.indices], gram.indptr[:-1])).sum() > _FACTOR_CELLS:
        return None
    options = {"SymmetricMode": True}
    return scipy.sparse.linalg.splu(gram, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options=options)
