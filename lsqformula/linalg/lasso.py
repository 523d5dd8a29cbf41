"""The lasso and the elastic net, solved exactly by an active set method.

Here the objective is ½‖y − Xθ‖² + ½Σ ridge·θ² + Σ threshold·|θ|, and no column is longer than 1.
Once the non-zero ("active") coefficients and their signs are known, θ solves a linear system. So
the method guesses them, solves, drops a coefficient that reaches zero on the way, and adds the
columns whose gradient exceeds their threshold, until there are none. Every step lowers the
objective. The system's factor is updated as columns come and go, so a whole path of thresholds
costs little more than its last solution.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from scipy.linalg import blas

from lsqformula.errors import DataError
from lsqformula.linalg.precise import EPS, Array
from lsqformula.linalg.solve import inverse_root

# A gradient is known to about this share of the terms that are summed in it.
_ROUNDING = 3e-14
# A column with less than this share of its squares outside the active span waits its turn.
_DEPENDENT = 1e-9
# Columns enter a few at a time, since most of a large batch would have to leave again.
_BATCH = 24
# Thresholds fall by at most this ratio at a time: a leap would admit many columns by mistake.
_STRIDE = 1.5
# Far more rounds than any solution takes; only rounding could use them up.
_MOST_ROUNDS = 2_000


class Products(NamedTuple):
    """A least squares problem as XᵀX, Xᵀy and ‖y‖."""

    vectors: Array  # XᵀX
    target: Array
    norm: float

    def gradient(self, combined: Array) -> Array:
        """Xᵀ(y − Xθ), given θ's combination of the vectors."""
        return self.target - combined

    def cross(self, vectors: Array, columns: Array) -> Array:
        """The products of the columns that have these vectors with some other columns."""
        return vectors[:, columns]


class Columns(NamedTuple):
    """The same as Xᵀ, y and ‖y‖, which is smaller when there are more columns than rows."""

    vectors: Array  # Xᵀ
    target: Array
    norm: float

    def gradient(self, combined: Array) -> Array:
        return self.vectors @ (self.target - combined)

    def cross(self, vectors: Array, columns: Array) -> Array:
        return vectors @ self.vectors[columns].T


Squares = Products | Columns


def lasso_path(
    squares: Squares, ridge: Array, thresholds: Iterable[Array], start: Array | None = None
) -> Iterator[Array]:
    """θ for each set of positive thresholds. It is quickest when they fall by a steady ratio."""
    active = ActiveSet(squares, ridge, start)
    earlier = active.gradient
    for threshold in thresholds:
        distance = (np.abs(active.gradient) / threshold).max(initial=0.0)
        while (distance := distance / _STRIDE) > 1:
            active.minimise(threshold * distance)
            earlier = active.gradient
        # The gradient's trend tells which columns are about to enter, which often saves a round.
        expected, earlier = 2 * active.gradient - earlier, active.gradient
        yield active.minimise(threshold, expected)


def tolerance(norm: float, theta: Array) -> float:
    """How far rounding alone can leave a gradient from its optimal value."""
    return _ROUNDING * (norm + float(np.abs(theta).sum()))


def unsettled() -> DataError:
    return DataError(
        "The lasso cannot settle, because some columns are too nearly dependent for so small a "
        "penalty. Raise lasso=, add ridge=, or use poly() in place of raw powers."
    )


class ActiveSet:
    """The non-zero coefficients, and a matrix `root` with rootᵀ root = (XᵀX + ridge)⁻¹ for them.

    The arrays have spare room; the first `size` places are in use.
    """

    def __init__(self, squares: Squares, ridge: Array, start: Array | None = None) -> None:
        self._squares, self._ridge, self._size = squares, ridge, 0
        count, length = squares.vectors.shape
        self._columns = np.zeros(count, np.intp)
        self._signs, self._theta = np.zeros((2, count))
        self._vectors, self._root = np.zeros((0, length)), np.zeros((0, 0))
        if start is not None and start.any():
            self._add(np.flatnonzero(start), start)
            self._theta[: self._size] = start[self._columns[: self._size]]
        self.gradient = self._gradient()

    def minimise(self, threshold: Array, expected: Array | None = None) -> Array:
        """The solution, from the last one. `expected` is a guess at its gradient."""
        if expected is not None:
            self._add(self._violators(expected, threshold, 0.0), expected)
        for _ in range(_MOST_ROUNDS):
            self._descend(threshold)
            self.gradient = self._gradient()
            slack = tolerance(self._squares.norm, self._theta[: self._size])
            entering = self._violators(self.gradient, threshold, slack)
            if len(entering):
                self._add(entering, self.gradient, insist=True)
            elif np.abs(self._slope(threshold)).max(initial=0.0) <= slack:
                theta = np.zeros(len(threshold))
                theta[self._columns[: self._size]] = self._theta[: self._size]
                theta[np.abs(theta) <= slack] = 0  # what is left of a column on the very edge
                return theta
        raise unsettled()

    def _gradient(self) -> Array:
        columns, theta = self._columns[: self._size], self._theta[: self._size]
        gradient = self._squares.gradient(theta @ self._vectors[: self._size])
        gradient[columns] -= self._ridge[columns] * theta
        return gradient

    def _slope(self, threshold: Array) -> Array:
        """How steeply the objective falls along each active coefficient; zero at the solution."""
        columns = self._columns[: self._size]
        return self.gradient[columns] - threshold[columns] * self._signs[: self._size]

    def _violators(self, gradient: Array, threshold: Array, slack: float) -> Array:
        """The inactive columns whose gradients most exceed their thresholds, in column order."""
        excess = np.abs(gradient) - threshold
        excess[self._columns[: self._size]] = 0
        found = (excess > slack).nonzero()[0]
        most = _BATCH + self._size // 8
        if len(found) > most:
            # The margin keeps duplicates together, so that the first of them is the one to enter.
            found = found[excess[found] >= 0.999 * np.partition(excess[found], -most)[-most]]
        return found

    def _descend(self, threshold: Array) -> None:
        """Go to the minimum for the present signs, dropping each coefficient that reaches zero."""
        slope = self._slope(threshold)
        while size := self._size:
            root, theta = self._root[:size, :size], self._theta[:size]
            step = (root @ slope[:size]) @ root
            crossing = ((theta + step) * self._signs[:size] <= 0).nonzero()[0]
            if not len(crossing):
                theta += step
                return
            shares = np.abs(theta[crossing]) / np.maximum(np.abs(step[crossing]), 1e-300)
            share = shares.min()
            theta += share * step
            slope *= 1 - share
            for place in crossing[shares == share][::-1]:
                self._drop(place)
                slope[place] = slope[self._size]

    def _add(self, columns: Array, signs: Array, insist: bool = False) -> None:
        """Let columns enter at zero, except those that the others span.

        With `insist`, one enters even so. Its tiny pivot sends the next step along the line on
        which the fit stays the same, until another coefficient reaches zero and makes way.
        """
        if not len(columns):
            return
        size, squares = self._size, self._squares
        root, vectors = self._root[:size, :size], squares.vectors[columns]
        within = root @ squares.cross(self._vectors[:size], columns)
        shares = within.T @ root
        outside = squares.cross(vectors, columns) - within.T @ within
        outside.flat[:: len(columns) + 1] += self._ridge[columns]
        kept, inverse = inverse_root(outside, np.full(len(columns), _DEPENDENT))
        if not len(kept):
            if not insist:
                return
            pivot = max(outside[0, 0], EPS * (1 + shares[0] @ shares[0]))
            kept, inverse = np.zeros(1, np.intp), np.array([[pivot**-0.5]])
        if len(kept) < len(columns):
            columns, vectors, shares = columns[kept], vectors[kept], shares[kept]
        self._make_room(size + len(kept))
        new = slice(size, size + len(kept))
        self._root[new, :size], self._root[new, new] = -inverse.T @ shares, inverse.T
        self._root[:size, new] = 0
        self._columns[new], self._vectors[new] = columns, vectors
        self._signs[new], self._theta[new] = np.sign(signs[columns]), 0.0
        self._size = new.stop

    def _drop(self, place: int) -> None:
        """Reflect the root so that only its last row involves the column, and cut that row off."""
        size, last = self._size, self._size - 1
        root = self._root[:size]
        normal = root[:, place].copy()
        length = np.copysign(np.sqrt(normal @ normal), normal[last])
        normal[last] += length
        blas.dger(-1 / (length * normal[last]), normal @ root, normal, a=root.T, overwrite_a=1)
        for values in (root.T, self._vectors, self._columns, self._signs, self._theta):
            values[place] = values[last]
        root[:, last] = 0
        self._size = last

    def _make_room(self, size: int) -> None:
        if size > len(self._root):
            room, used = min(size + size // 4 + 32, len(self._columns)), self._size
            root, vectors = np.zeros((room, room)), np.empty((room, self._vectors.shape[1]))
            root[:used, :used], vectors[:used] = self._root[:used, :used], self._vectors[:used]
            self._root, self._vectors = root, vectors
