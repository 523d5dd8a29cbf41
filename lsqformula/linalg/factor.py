"""Least squares on a plain matrix, which is factored once and then solved many times.

This is the work behind `lsq.factor`. It factors the Gram matrix AᵀA with the same solver as a
formula does, and returns the pseudo-inverse solution x = A⁺b. A matrix is tall if it has at least
as many rows as columns, and otherwise wide. A block is a slice of its rows.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

import numpy as np
from scipy import sparse

from lsqformula import limits, parallel
from lsqformula.linalg import gram, refinement
from lsqformula.linalg.arrays import ArrayRows
from lsqformula.linalg.block import Block, Shape
from lsqformula.linalg.conjugate import NotConverged
from lsqformula.linalg.precise import EPS, Array
from lsqformula.linalg.solve import Rounding, System, solve
from lsqformula.linalg.sparse_gram import SparseGram, project_off

T = TypeVar("T")

# So small a matrix is always refined, since that takes no noticeable time.
_FREE_CELLS = 20_000
# Refinement ends at a step below this share of x, or after so many steps.
_SETTLED, _MOST_STEPS = 1e-13, 6
# Right-hand sides are refined so many at a time, since each is also a column for the others.
_SIDES = 64
# A sparse matrix with more columns than this keeps its Gram sparse.
_DENSE_COLUMNS = 2_000
# Below this, a sum of squares has lost digits to underflow.
_TINY = 1e-290
# The residual that rounding alone could leave: these shares of |A| |x|, and of b.
_ROUNDING_OF_PRODUCT, _ROUNDING_OF_SIDE = 1e-13, 1e-10


class Factorization:
    """A solver for the least squares solutions of `matrix @ x ≈ b` that have the least norm.

    A wide matrix is factored through its transpose, so the Gram has the smaller dimension. `eps`
    is the relative rounding in the matrix's values, which decides its rank.
    """

    def __init__(self, matrix: Array | sparse.csr_array, eps: float = EPS) -> None:
        self.matrix = matrix
        self._wide = matrix.shape[0] < matrix.shape[1]
        tall = matrix.T if self._wide else matrix
        self._gram = _factor_gram(tall if isinstance(tall, np.ndarray) else tall.tocsr(), eps)
        self.rank = self._gram.rank

    def solve(self, b: Array) -> Array:
        """Return A⁺b, with a column for each column of `b`."""
        return self._gram.least_norm(b) if self._wide else self._gram.least_squares(b)

    def rounding(self, x: Array, b: Array) -> Array:
        """Return, for each right-hand side, the norm of Ax − b that rounding alone could leave.

        A caller can take a smaller residual as an exact solution.
        """
        if self._wide:  # the norms are then those of A's rows
            size = np.linalg.norm(self._gram.norms) * np.linalg.norm(x, axis=0)
        else:
            size = self._gram.norms @ np.abs(x)
        return _ROUNDING_OF_PRODUCT * size + _ROUNDING_OF_SIDE * np.linalg.norm(b, axis=0)


class _DenseGram:
    """A dense Cholesky factorisation of AᵀA for a tall A, with A's rank and null space."""

    def __init__(self, tall: Array | sparse.csr_array, eps: float) -> None:
        """Factor AᵀA as a regression with no response. `eps` is the relative rounding in A."""
        count, width = tall.shape
        self._rows = ArrayRows(tall)
        first_gram = self._rows.gram()
        self.norms = _column_norms(tall, first_gram.cross[0].diagonal())
        rounding = Rounding(relative=np.full(width, eps), absolute=np.zeros(width))
        system = System(np.arange(width), targets=np.zeros(0, np.intp), rounding=rounding)
        regression = solve(system, first_gram, partial(gram.accumulate, self._rows))
        self.rank = regression.rank
        self._root = regression.root.matrix  # R⁻¹, where RᵀR = AᵀA on the independent columns
        self._null = np.linalg.qr(regression.null.matrix)[0]  # an orthonormal basis
        refine = regression.needs_extended_precision or count * width <= _FREE_CELLS
        self._steps = _MOST_STEPS if refine else 0

    def least_norm(self, b: Array) -> Array:
        """Solve the wide system Aᵀx ≈ b for each column of b, as x = A(AᵀA)⁺b."""
        tall = self._rows.matrix
        attainable = project_off(self._null, b)
        x = tall @ self._invert(attainable)
        for _ in range(self._steps):
            x += tall @ self._invert(project_off(self._null, attainable - tall.T @ x))
        return x

    def least_squares(self, b: Array) -> Array:
        """Solve the tall system Ax ≈ b for each column of b, as x = (AᵀA)⁺Aᵀb."""
        x = self._invert(self._rows.matrix.T @ b)
        if self._steps:
            for sides in parallel.slices(b.shape[1], _SIDES):
                self._refine(x[:, sides], b[:, sides])
        return project_off(self._null, x)

    def _refine(self, x: Array, b: Array) -> None:
        """Improve x in place by iterative refinement, with Aᵀ(b − Ax) in extended precision."""
        augmented = _Augmented(self._rows, b)
        for _ in range(self._steps):
            residual = np.vstack([-x, np.eye(x.shape[1])])  # b − Ax, in the columns of [A b]
            step = self._invert(refinement.gradient(residual, augmented)[: len(x)])
            x += step
            if (np.abs(step) <= _SETTLED * np.abs(x)).all():
                return

    def _invert(self, vectors: Array) -> Array:
        """Multiply by a generalised inverse of AᵀA, which is zero on the dependent columns."""
        return self._root @ (self._root.T @ vectors)


class _Augmented:
    """The matrix [A b], with the interface of `block.Matrix`. It is joined a block at a time."""

    def __init__(self, rows: ArrayRows, b: Array) -> None:
        self._rows = rows
        self._b = b
        width = rows.shape.columns + b.shape[1]
        self.shape = Shape(columns=width, dense=width)

    def reduce(
        self, task: Callable[[Iterator[Block]], T], merge: Callable[[T, T], T], extra: int = 0
    ) -> T:
        """Run `task` on runs of blocks, and merge its results in order."""

        def block(rows: slice) -> Block:
            return Block(np.vstack([self._rows.columns_at(rows), self._b[rows].T]))

        return self._rows.reduce_slices(lambda slices: task(map(block, slices)), merge)


def _factor_gram(tall: Array | sparse.csr_array, eps: float) -> _DenseGram | SparseGram:
    """Factor AᵀA: sparsely for a sparse A with many columns, and otherwise densely.

    Where the sparse solver cannot decide the rank, the dense one takes over if it has room.
    """
    if not isinstance(tall, np.ndarray) and tall.shape[1] > _DENSE_COLUMNS:
        with np.errstate(all="ignore"):
            norms = _column_norms(tall, tall.power(2).sum(axis=0))
        try:
            return SparseGram(tall, norms)
        except NotConverged:
            if tall.shape[1] > limits.COLUMNS:
                raise
    return _DenseGram(tall, eps)


def _column_norms(tall: Array | sparse.csr_array, squares: Array) -> Array:
    """Return the columns' norms, from their sums of `squares`.

    Raise `FloatingPointError` if a sum is not finite, or has underflowed for a column that is not
    all zeros.
    """
    tiny = np.flatnonzero(squares < _TINY)
    if not (squares < np.inf).all() or (len(tiny) and abs(tall[:, tiny]).max() > 0):
        raise FloatingPointError
    return np.sqrt(squares)
