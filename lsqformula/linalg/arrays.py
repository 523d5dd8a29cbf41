"""A matrix that is already in memory, as blocks of rows."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
from scipy import sparse

from lsqformula import parallel
from lsqformula.linalg import gram
from lsqformula.linalg.block import Block, Shape
from lsqformula.linalg.gram import Gram
from lsqformula.linalg.precise import Array

T = TypeVar("T")


class ArrayRows:
    """A dense or sparse matrix as blocks. Unweighted blocks are views, which nothing writes."""

    def __init__(self, matrix: Any, weights: Array | None = None) -> None:
        self.matrix, self.weights = matrix, weights
        self.shape = Shape(matrix.shape[1], matrix.shape[1])

    def block(self, rows: slice) -> Array:
        part = self.matrix[rows]
        return (part.toarray() if sparse.issparse(part) else part).T

    def spans(self, task: Callable[[list[slice]], T], merge: Callable[[T, T], T]) -> T:
        count, width = self.matrix.shape
        size = gram.block_rows(width, count)
        spans = parallel.slices(count, count if width >= gram.WIDE else 4 * size)
        return parallel.fold(lambda s: task(parallel.slices(s.stop, size, s.start)), spans, merge)

    def reduce(
        self, task: Callable[[Iterator[Block]], T], merge: Callable[[T, T], T], extra: int = 0
    ) -> T:
        def block(rows: slice) -> Block:
            if self.weights is None:
                return Block(self.block(rows))
            return Block(self.block(rows).copy(), (), self.weights[rows])

        return self.spans(lambda parts: task(map(block, parts)), merge)

    def gram(self) -> Gram:
        count, width = self.matrix.shape
        if sparse.issparse(self.matrix):
            cross = (self.matrix.T @ self.matrix).toarray()
        elif width >= gram.WIDE:
            with np.errstate(all="ignore"):
                cross = self.matrix.T @ self.matrix
        else:
            return gram.accumulate(self)
        return Gram(np.array([count]), cross[None], np.zeros((1, 0, width)))
