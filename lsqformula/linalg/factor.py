"""A plain matrix, factored once by the same Gram and solver as a formula."""

from functools import partial, reduce
from typing import Any

import numpy as np
from scipy import sparse

from lsqformula.linalg import gram, refinement
from lsqformula.linalg.arrays import ArrayRows
from lsqformula.linalg.precise import EPS, Array, product, two_sum
from lsqformula.linalg.solve import Rounding, System, solve

_FREE_CELLS = 20_000
_MOST_STEPS = 6


class Factorization:
    """Least-norm least squares solutions of `matrix @ x ≈ b`.

    A wide matrix is factored through its transpose, so the Gram has the smaller dimension.
    """

    def __init__(self, matrix: Any, eps: float = EPS) -> None:
        self.matrix, self._wide = matrix, matrix.shape[0] < matrix.shape[1]
        tall = matrix.T if self._wide else matrix
        self._rows = ArrayRows(tall.tocsr() if sparse.issparse(tall) else tall)
        first, width = self._rows.gram(), tall.shape[1]
        squares = first.cross[0].diagonal()
        if not (squares < np.inf).all():
            raise FloatingPointError
        tiny = np.flatnonzero(squares < 1e-290)
        if len(tiny) and abs(tall[:, tiny]).max() > 0:
            raise FloatingPointError
        self.norms = np.sqrt(squares)
        rounding = Rounding(np.full(width, eps), np.zeros(width))
        system = System(np.arange(width), np.zeros(0, np.intp), rounding)
        solution = solve(system, first, partial(gram.accumulate, self._rows))
        self.rank, self._root = solution.rank, solution.root.matrix
        self._null = np.linalg.qr(solution.null.matrix)[0]
        self._refined = solution.delicate or tall.shape[0] * width <= _FREE_CELLS

    def _project(self, vectors: Array) -> Array:
        return vectors - self._null @ (self._null.T @ vectors)

    def _invert(self, vectors: Array) -> Array:
        return self._root @ (self._root.T @ vectors)

    def solve(self, b: Array) -> Array:
        """The solution for each column of `b`."""
        tall = self._rows.matrix
        if self._wide:
            goal = self._project(b)
            x = tall @ self._invert(goal)
            for _ in range(_MOST_STEPS * self._refined):
                x += tall @ self._invert(self._project(goal - tall.T @ x))
            return x
        x = self._invert(tall.T @ b)
        for _ in range(_MOST_STEPS * self._refined):
            high, low = self._rows.spans(partial(self._gradient, x, b), refinement.add_parts)
            step = self._invert(high + low)
            x += step
            if (np.abs(step) <= 1e-13 * np.abs(x)).all():
                break
        return self._project(x)

    def _gradient(self, x: Array, b: Array, parts: list[slice]) -> refinement.Parts:
        def of(rows: slice) -> refinement.Parts:
            columns = self._rows.block(rows)
            high, low = product(-x.T, columns)
            high, error = two_sum(high, b[rows].T)
            return refinement.inner_products(columns, high, low + error)

        return reduce(refinement.add_parts, map(of, parts))

    def rounding(self, x: Array, b: Array) -> Array:
        """The norm of a residual that rounding alone could leave, for each column."""
        if self._wide:
            size = np.linalg.norm(self.norms) * np.linalg.norm(x, axis=0)
        else:
            size = self.norms @ np.abs(x)
        return 1e-13 * size + 1e-10 * np.linalg.norm(b, axis=0)
