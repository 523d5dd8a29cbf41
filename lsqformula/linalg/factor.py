"""A plain matrix, factored once by the same Gram and solver as a formula."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

import numpy as np
from scipy import sparse

from lsqformula import limits, parallel
from lsqformula.linalg import gram, refinement
from lsqformula.linalg.arrays import ArrayRows
from lsqformula.linalg.block import Block, Shape
from lsqformula.linalg.conjugate import NotConverged
from lsqformula.linalg.precise import EPS, Array
from lsqformula.linalg.solve import Rounding, System, solve
from lsqformula.linalg.sparse_gram import SparseGram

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
    """Least-norm least squares solutions of `matrix @ x ≈ b`.

    A wide matrix is factored through its transpose, so the Gram has the smaller dimension.
    """

    def __init__(self, matrix: Any, eps: float = EPS) -> None:
        self.matrix, self._wide = matrix, matrix.shape[0] < matrix.shape[1]
        tall = matrix.T if self._wide else matrix
        self._gram = _gram_of(tall.tocsr() if sparse.issparse(tall) else tall, eps)
        self.rank = self._gram.rank

    def solve(self, b: Array) -> Array:
        """The solution for each column of `b`."""
        return self._gram.least_norm(b) if self._wide else self._gram.least_squares(b)

    def rounding(self, x: Array, b: Array) -> Array:
        """The norm of a residual that rounding alone could leave, for each column."""
        if self._wide:
            size = np.linalg.norm(self._gram.norms) * np.linalg.norm(x, axis=0)
        else:
            size = self._gram.norms @ np.abs(x)
        return _ROUNDING_OF_PRODUCT * size + _ROUNDING_OF_SIDE * np.linalg.norm(b, axis=0)


class _DenseGram:
    """The dense factor of AᵀA for a tall A, with A's rank and null space."""

    def __init__(self, tall: Any, eps: float) -> None:
        self._rows, width = ArrayRows(tall), tall.shape[1]
        first = self._rows.gram()
        self.norms = _norms(tall, first.cross[0].diagonal())
        rounding = Rounding(np.full(width, eps), np.zeros(width))
        system = System(np.arange(width), np.zeros(0, np.intp), rounding)
        found = solve(system, first, partial(gram.accumulate, self._rows))
        self.rank, self._root = found.rank, found.root.matrix
        self._null = np.linalg.qr(found.null.matrix)[0]
        self._steps = _MOST_STEPS if found.delicate or tall.shape[0] * width <= _FREE_CELLS else 0

    def _project(self, vectors: Array) -> Array:
        return vectors - self._null @ (self._null.T @ vectors)

    def _invert(self, vectors: Array) -> Array:
        return self._root @ (self._root.T @ vectors)

    def least_norm(self, b: Array) -> Array:
        """The solutions of Aᵀx ≈ b."""
        tall, goal = self._rows.matrix, self._project(b)
        x = tall @ self._invert(goal)
        for _ in range(self._steps):
            x += tall @ self._invert(self._project(goal - tall.T @ x))
        return x

    def least_squares(self, b: Array) -> Array:
        """The solutions of Ax ≈ b."""
        x = self._invert(self._rows.matrix.T @ b)
        for some in parallel.slices(b.shape[1], _SIDES) if self._steps else ():
            beside, found = _Beside(self._rows, b[:, some]), x[:, some]
            for _ in range(self._steps):
                residual = np.vstack([-found, np.eye(found.shape[1])])
                step = self._invert(refinement.gradient(residual, beside)[: len(x)])
                found += step
                if (np.abs(step) <= _SETTLED * np.abs(found)).all():
                    break
        return self._project(x)


class _Beside:
    """The matrix [A b], as blocks."""

    def __init__(self, rows: ArrayRows, b: Array) -> None:
        self._rows, self._b, width = rows, b, rows.shape.columns + b.shape[1]
        self.shape = Shape(width, width)

    def reduce(
        self, task: Callable[[Iterator[Block]], T], merge: Callable[[T, T], T], extra: int = 0
    ) -> T:
        def block(part: slice) -> Block:
            return Block(np.vstack([self._rows.block(part), self._b[part].T]))

        return self._rows.spans(lambda parts: task(map(block, parts)), merge)


def _gram_of(tall: Any, eps: float) -> _DenseGram | SparseGram:
    """Many sparse columns stay sparse, unless only the dense factor can settle their rank."""
    if sparse.issparse(tall) and tall.shape[1] > _DENSE_COLUMNS:
        with np.errstate(all="ignore"):
            norms = _norms(tall, tall.power(2).sum(axis=0))
        try:
            return SparseGram(tall, norms)
        except NotConverged:
            if tall.shape[1] > limits.COLUMNS:
                raise
    return _DenseGram(tall, eps)


def _norms(tall: Any, squares: Array) -> Array:
    """The columns' norms, if their squares are within the range of float64."""
    tiny = np.flatnonzero(squares < _TINY)
    if not (squares < np.inf).all() or (len(tiny) and abs(tall[:, tiny]).max() > 0):
        raise FloatingPointError
    return np.sqrt(squares)
