"""A matrix that is already in memory, presented to the solver as blocks of rows.

A block is a slice of the rows that is small enough to stay in the processor's cache. A run is a few
consecutive blocks, which one thread works through. The Gram of a matrix A is AᵀA.
"""

from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np
from scipy import sparse

from lsqformula import parallel
from lsqformula.linalg import gram
from lsqformula.linalg.block import Block, Shape
from lsqformula.linalg.gram import Gram
from lsqformula.linalg.precise import Array

T = TypeVar("T")


class ArrayRows:
    """A dense or sparse (rows, columns) array, with the interface of `block.Matrix`.

    Unweighted blocks are views of the array, so a task must not overwrite them. Weighted blocks
    are copies, because accumulating a Gram scales them in place.
    """

    def __init__(self, matrix: Array | sparse.csr_array, weights: Array | None = None) -> None:
        self.matrix = matrix
        self.weights = weights
        self.shape = Shape(columns=matrix.shape[1], dense=matrix.shape[1])

    def columns_at(self, rows: slice) -> Array:
        """Return some rows as a dense (columns, rows) array, which is a block's layout."""
        values = self.matrix[rows]
        return (values if isinstance(values, np.ndarray) else values.toarray()).T

    def reduce_slices(self, task: Callable[[list[slice]], T], merge: Callable[[T, T], T]) -> T:
        """Run `task` on runs of block-sized slices of the rows, and merge its results in order."""
        count, width = self.matrix.shape
        size = gram.block_rows(width, count)
        # A wide matrix is one run, since BLAS then uses all the threads itself.
        runs = parallel.slices(count, count if width >= gram.WIDE else 4 * size)

        def on_run(run: slice) -> T:
            return task(parallel.slices(run.stop, size, run.start))

        return parallel.map_reduce(on_run, runs, merge)

    def reduce(
        self, task: Callable[[Iterator[Block]], T], merge: Callable[[T, T], T], extra: int = 0
    ) -> T:
        """Run `task` on runs of blocks, and merge its results in order."""

        def block(rows: slice) -> Block:
            if self.weights is None:
                return Block(self.columns_at(rows))
            return Block(self.columns_at(rows).copy(), weights=self.weights[rows])

        return self.reduce_slices(lambda slices: task(map(block, slices)), merge)

    def gram(self) -> Gram:
        """Return AᵀA for an unweighted matrix, in a single product if it is sparse or wide."""
        count, width = self.matrix.shape
        if not isinstance(self.matrix, np.ndarray):
            cross = (self.matrix.T @ self.matrix).toarray()
        elif width >= gram.WIDE:
            with np.errstate(all="ignore"):  # the caller explains what is not finite
                cross = self.matrix.T @ self.matrix
        else:
            return gram.accumulate(self)
        return Gram(np.array([count]), cross[None], np.zeros((1, 0, width)))
