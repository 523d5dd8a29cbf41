"""A regression whose columns enter and leave, with the test error that each change would bring.

The sweep operator turns a Gram G into a tableau. With K the columns in the basis and N the rest,

    tableau[K, K] = −G[K, K]⁻¹
    tableau[K, N] = the coefficients of N's columns, and of y, regressed on K's
    tableau[N, N] = the cross-products of the residuals of those regressions

Any change of basis is one more sweep, which costs p² instead of the p³ of a new factorisation.
Column j of the tableau also gives the direction in which the residual moves when j enters or
leaves. The products of those directions on the test rows are updated beside it, so that trying a
column costs a few multiplications.

A nearly exact fit would lose its residual to cancellation. Its Grams hold z = y − Xθ₀ in place of
y, for a θ₀ near the largest model's. The tableau then starts from z plus the part of Xθ₀ that lies
outside the basis, which leaves the same residual as y does, and is small where that is.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import blas

from lsqformula.linalg.precise import EPS, Array
from lsqformula.linalg.solve import inverse_root

# A pivot below this share of the squares that cancelled in it is rounding: the column is aliased.
_ALIASED = 1e-12
# A column takes no part in a linear relation if its coefficient is below this share of the largest.
_UNINVOLVED = 1e-6
# Rounding outlives the near-dependence that amplified it. Past this much, start from the Gram.
_STALE = 1e3
# A sum of squares is out by at most this many roundings of its largest part.
_ROUNDINGS = 16


class Estimated(NamedTuple):
    """Sums of squared residuals, and how far rounding may have moved them."""

    value: Array
    error: Array


class Tableau:
    """The regression of the last column on a changing set of the others.

    As in any fit, a column of the model that earlier ones span is aliased: it stays out of the
    basis, with a coefficient of 0. So the columns must come in the order that decides rank.
    """

    def __init__(
        self, train: Array, test: Array, ridge: Array, lengths: Array, model: Array, taken: Array
    ) -> None:
        """`lengths` are the columns' own, from before anything was taken out of the Grams.
        `taken` is θ₀, with a last entry of 0."""
        self._scale = scale = 1 / np.where(lengths > 0, lengths, 1.0)
        self._train, self._test = (cross * np.outer(scale, scale) for cross in (train, test))
        self._ridge, self._taken = ridge * scale**2, taken * scale[-1] / scale
        self._in_model = np.zeros(len(train), bool)
        self._in_model[model] = True
        self._growths: Array | None = None
        self._restart(model[:0])
        self._restart(self._entering(np.sort(model)))

    @property
    def rank(self) -> int:
        return int(self._in_basis.sum())

    def errors(self) -> Estimated:
        """The present model's sums of squared residuals: on the training rows, then the test's."""
        residual = self._residual()
        value = np.array([residual @ cross @ residual for cross in (self._train, self._test)])
        size = np.array([residual**2 @ cross.diagonal() for cross in (self._train, self._test)])
        error = _ROUNDINGS * EPS * (size + self._amplification * np.abs(value))
        return Estimated(value / self._scale[-1] ** 2, error / self._scale[-1] ** 2)

    def try_each(self, moves: Sequence[Array]) -> Estimated:
        """The test rows' sum after each move: some columns that all enter, or all leave."""
        tested, sizes = self._tested, np.array([len(move) for move in moves])
        change, amplification = np.zeros((2, len(moves)))
        if (single := sizes == 1).any():
            columns = np.array([move[0] for move in moves if len(move) == 1])
            change[single], amplification[single] = self._try_columns(columns)
        for i in np.flatnonzero(sizes > 1).tolist():
            change[i], amplification[i] = self._try(moves[i])
        size = (self._residual() ** 2 + self._started**2) @ self._test.diagonal()
        size += (self._amplification + amplification) * (abs(tested[-1, -1]) + np.abs(change))
        units = self._scale[-1] ** -2
        return Estimated((tested[-1, -1] + change) * units, _ROUNDINGS * EPS * size * units)

    def make(self, move: Array) -> None:
        """Let some columns enter the model, or leave it."""
        swept = self._swept(move)
        self._in_model[move] ^= True
        self._sweep(swept)
        basis = np.flatnonzero(self._in_basis)
        shrunk = np.square(self._started).sum() > _STALE * np.square(self._target(basis)).sum()
        if shrunk or self._amplification > max(_STALE, 10 * self._present_amplification()):
            self._restart(basis)

    def _try_columns(self, columns: Array) -> tuple[Array, Array]:
        """`_try` for moves of one column, all at once.

        Each moves the residual along one column's direction until one row of the tableau is zero.
        Both are its own, unless it changes places with a column that it is aliased with.
        """
        tableau, tested, growth = self._tableau, self._tested, self._growth(columns)
        row, along, leaving = columns.copy(), columns.copy(), self._in_basis[columns]
        basis = np.flatnonzero(self._in_basis)
        aliased = np.flatnonzero(self._in_model & ~self._in_basis)
        if len(aliased) and leaving.any():  # the first that needs it takes its place
            needs = self._involved(columns[leaving], aliased)
            along[leaving] = np.where(
                needs.any(axis=1), aliased[needs.argmax(axis=1)], row[leaving]
            )
        entering = ~self._in_model[columns]
        spanned = entering & (tableau.diagonal()[columns] <= _ALIASED * growth)
        if len(basis) and spanned.any():  # it displaces the last column that it is made of
            last = np.where(self._involved(basis, columns[spanned]), basis[:, None], 0).max(axis=0)
            row[spanned] = np.maximum(last, columns[spanned])
        changes = leaving | (entering & ~spanned) | (row != along)
        pivots = np.where(changes, tableau[row, along], np.inf)
        step = tableau[row, -1] / pivots
        change = step * (step * tested.diagonal()[along] - 2 * tested[along, -1])
        amplification = self._growth(along) / np.where(row == along, pivots, pivots**2)
        return change, np.where(self._in_basis[along], 0.0, amplification)

    def _try(self, move: Array) -> tuple[float, float]:
        """The change in the test rows' sum, and how much the move amplifies rounding."""
        swept = self._swept(move)
        if not len(swept):
            return 0.0, 0.0
        inverse = np.linalg.inv(self._tableau[swept[:, None], swept])
        step = inverse @ self._tableau[-1, swept]
        change = step @ (self._tested[swept[:, None], swept] @ step - 2 * self._tested[-1, swept])
        growth = self._growth(swept) * ~self._in_basis[swept]
        return change, np.abs(inverse.diagonal() * growth).max()

    def _swept(self, move: Array) -> Array:
        """The columns that enter or leave the basis when these enter or leave the model."""
        if not len(move) or not self._in_model[move[0]]:
            return self._entering(move)
        leaving = move[self._in_basis[move]]
        idle = self._in_model & ~self._in_basis
        idle[move] = False
        aliased = np.flatnonzero(idle)
        # An aliased column is needed again once a column that it was made of has left.
        shares = self._tableau[leaving[:, None], aliased] * self._involved(leaving, aliased)
        return np.concatenate([leaving, aliased[_first_independent(shares.T)]])

    def _entering(self, move: Array) -> Array:
        move = move[self._train.diagonal()[move] + self._ridge[move] > _ALIASED]
        block = self._tableau[move[:, None], move]
        floor = _ALIASED * self._growth(move)
        while True:
            kept, inverse = inverse_root(block, floor)
            # The new columns also cancel among themselves, which shows only once they are factored.
            noise = self._growth(move[kept]) @ inverse**2 > 1 / _ALIASED
            if not noise.any():
                break
            floor[kept[noise.argmax()]] = np.inf
        if len(kept) == len(move) or not self._in_basis.any():
            return move[kept]
        # Each relation costs the basis its last column, which need not be one of the new ones.
        skipped = np.ones(len(move), bool)
        skipped[kept] = False
        shares = inverse @ (inverse.T @ block[kept][:, skipped])
        relations = self._directions(move[skipped]) - self._directions(move[kept]) @ shares
        relations /= np.abs(relations).max(axis=0)
        changes = np.zeros(len(relations), bool)
        changes[move] = True
        changes[len(relations) - 1 - _first_independent(relations[::-1])] ^= True
        return np.flatnonzero(changes)

    def _involved(self, basis: Array, aliased: Array) -> Array:
        """Whether each of some columns of the basis is a part of each aliased column."""
        shares = np.abs(self._tableau[basis[:, None], aliased])
        return shares > _UNINVOLVED * np.sqrt(self._growth(aliased))

    def _growth(self, columns: Array) -> Array:
        """The squares that cancel in forming each column's residual."""
        if self._growths is None:
            shares = self._tableau[self._in_basis]
            self._growths = 1 + np.einsum("ij,ij->j", shares, shares)
        return self._growths[columns]

    def _directions(self, columns: Array) -> Array:
        """The residuals of some columns outside the basis, as combinations of all columns."""
        directions = -self._tableau[columns] * self._in_basis
        directions[np.arange(len(columns)), columns] = 1.0
        return directions.T

    def _residual(self) -> Array:
        """The present model's residual, as a combination of the Grams' columns."""
        return self._directions(np.array([-1]))[:, 0] + self._taken

    def _target(self, basis: Array) -> Array:
        """What to regress on a basis in place of y, as such a combination."""
        target = self._taken.copy()
        target[basis], target[-1] = 0.0, 1.0
        return target

    def _restart(self, basis: Array) -> None:
        self._tableau, self._tested = self._train + np.diag(self._ridge), self._test.copy()
        self._started = target = self._target(basis)
        for cross in self._tableau, self._tested:
            cross[-1] = target @ cross
            cross[:, -1] = cross @ target
        self._in_basis = np.zeros(len(self._train), bool)
        self._amplification = 1.0  # the most since this start
        self._sweep(basis)
        self._tableau[basis, -1] += self._taken[basis]
        self._tableau[-1] = self._tableau[:, -1]

    def _sweep(self, swept: Array) -> None:
        tableau, tested, block = self._tableau, self._tested, np.ix_(swept, swept)
        if len(swept):
            signs = np.where(self._in_basis[swept], -1.0, 1.0)
            rows, inverse = tableau[swept], np.linalg.inv(tableau[block])
            shares = np.linalg.solve(tableau[block], rows)
            _subtract(tableau, rows, shares)
            tableau[swept] = signs[:, None] * shares
            tableau[:, swept] = tableau[swept].T
            tableau[block] = -inverse * np.outer(signs, signs)
            # Every direction loses its shares of the swept ones, which are themselves rescaled.
            shares[:, swept] = np.eye(len(swept)) - inverse * signs
            half = tested[swept] - tested[block] @ shares / 2
            _subtract(tested, np.vstack([half, shares]), np.vstack([shares, half]))
            self._in_basis[swept] ^= True
        self._growths = None
        self._amplification = max(self._amplification, self._present_amplification())

    def _present_amplification(self) -> float:
        """The largest variance inflation factor in the basis."""
        return -float(self._tableau.diagonal()[self._in_basis].min(initial=-1.0))


def _subtract(matrix: Array, left: Array, right: Array) -> None:
    """`matrix -= left.T @ right`, without a temporary of that size."""
    blas.dgemm(-1.0, right.T, left.T, 1.0, matrix.T, trans_b=1, overwrite_c=1)


def _first_independent(rows: Array) -> Array:
    """The rows that the rows before them do not span, by Gaussian elimination."""
    found = []
    while len(large := np.flatnonzero((np.abs(rows) > _UNINVOLVED).any(axis=1))):
        row = rows[large[0]]
        pivot = np.abs(row).argmax()
        rows = rows - np.outer(rows[:, pivot], row / row[pivot])
        found.append(large[0])
    return np.array(found, np.intp)
