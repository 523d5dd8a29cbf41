"""The test error that adding or removing columns would bring to a regression, from its Grams.

A stepwise search factors its present model afresh at each step, and then tries every move from that
one Cholesky factor. A move adds or removes some columns, and a Gram is the matrix of weighted
cross-products of all the columns and y, over some rows. Let G be the training Gram, K the columns
in the fit, and r the residual as a combination of all columns: 1 on y, and −θ on K. Each move
changes r along a few directions.

- The direction d of a column is what remains of it after its regression on the (other) columns of
  K. Adding the column moves r by −d·(dᵀGr)/(dᵀGd), by the Frisch–Waugh–Lovell theorem.
- Removing it moves r along d until its own coefficient is zero.

The sum of squares on the test rows is then rᵀTr, where T is the test Gram. A move's amplification
is the factor by which it magnifies the Gram's rounding. A `root` is an R with RRᵀ = G[K, K]⁻¹.

As in any fit, a column that earlier ones span is aliased, and has a coefficient of zero. The test
rows need not obey the same relation, so it matters which column of a relation is left out. The
columns must therefore come in the order that decides rank.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from lsqformula.linalg.precise import EPS, Array
from lsqformula.linalg.solve import inverse_root
from lsqformula.parallel import cached_property

# A pivot below this share of the squares that cancelled in it is rounding: the column is aliased.
_ALIASED = 1e-12
# A column takes no part in a linear relation if its share of that is below this.
_UNINVOLVED = 1e-6
# A sum of squares is out by at most this many roundings of its largest part.
_ROUNDINGS = 16


class BoundedSums(NamedTuple):
    """Sums of squared residuals, and a bound on how far rounding may have moved each."""

    value: Array
    error: Array


class GramPair:
    """A fold's training and test Grams, scaled to unit columns. The last column is the response.

    A nearly exact fit would lose its residual to cancellation. Its Grams hold z = y − Xθ₀ in place
    of y, for a θ₀ near the largest model's. A column is then out of a model when its weight in the
    residual is its entry of θ₀, and not zero.
    """

    def __init__(
        self, train: Array, test: Array, ridge: Array, lengths: Array, theta0: Array
    ) -> None:
        """Scale two (p, p) Grams, whose columns have an entry in each of the other arguments.

        `lengths` are the columns' norms from before any absorbed levels were taken out, and
        `ridge` holds their ridge weights. `theta0` has a last entry of zero.
        """
        scale = 1 / np.where(lengths > 0, lengths, 1.0)
        self.train = train * np.outer(scale, scale)
        self.test = test * np.outer(scale, scale)
        self.penalised = self.train + np.diag(ridge * scale**2) if ridge.any() else self.train
        self.theta0 = theta0 * scale[-1] / scale
        self.units = scale[-1] ** -2  # turns a scaled sum of squares back
        # A column of zeros, as for a level that the fold lacks, never enters a fit.
        self.nonzero = self.penalised.diagonal() > _ALIASED
        predictors = np.flatnonzero(self.nonzero[:-1])
        self.has_aliased = bool(self.plainly_aliased(predictors).any())

    def plainly_aliased(self, columns: Array) -> Array:
        """Return a mask of those of some columns that the earlier ones plainly span.

        A slight ridge lets one Cholesky factorisation pass through them all, and show each by its
        tiny pivot. That is far quicker than starting again after each.
        """
        cross = self.penalised[columns].take(columns, axis=1)
        cross[np.diag_indices(len(columns))] += _ALIASED / 100
        lower, failed = lapack.dpotrf(cross.T, lower=1, overwrite_a=1)
        return (lower.diagonal() ** 2 <= _ALIASED) & (not failed)


class SubsetFit:
    """The regression of the last column on some of the others, given by their sorted numbers."""

    def __init__(self, grams: GramPair, model: Array) -> None:
        self._grams = grams
        model = model[grams.nonzero[model]]
        self._in_model = np.zeros(len(grams.train), bool)
        self._in_model[model] = True
        if grams.has_aliased:
            model = model[~grams.plainly_aliased(model)]
        rows = grams.penalised[model]
        kept, self._root = _factor(rows.take(model, axis=1), np.ones(len(model)))
        self._kept = model[kept]
        self._rows = rows if len(kept) == len(model) else rows[kept]  # G[K, :]
        self._in_fit = np.zeros(len(grams.train), bool)
        self._in_fit[self._kept] = True
        # Regressing z plus the part of Xθ₀ outside K leaves the same residual as regressing y.
        self._target = np.where(self._in_fit, 0.0, grams.theta0)
        self._target[-1] = 1.0
        self._residual = self._target.copy()
        self._residual[self._kept] = -self._root @ (self._rows @ self._target @ self._root)
        self._coefficients = grams.theta0 - self._residual  # θ, on the columns of K
        # The largest variance inflation factor, by which the fit amplifies the Gram's rounding.
        self._amplification = np.vecdot(self._root, self._root).max(initial=1.0)

    @property
    def rank(self) -> int:
        return len(self._kept)

    def sums(self) -> BoundedSums:
        """Return this fit's sums of squared residuals: on the training rows, then the test rows."""
        residual, grams = self._residual, self._grams
        value = np.array([residual @ cross @ residual for cross in (grams.train, grams.test)])
        size = np.array([residual**2 @ cross.diagonal() for cross in (grams.train, grams.test)])
        error = _ROUNDINGS * EPS * (size + self._amplification * np.abs(value))
        return BoundedSums(value * grams.units, error * grams.units)

    def try_moves(self, moves: Sequence[Array], adding: bool) -> BoundedSums:
        """Return the test rows' sum of squares after adding, or removing, each set of columns."""
        test, units = self._grams.test, self._grams.units
        gradient = test @ self._residual
        change, amplification = np.zeros((2, len(moves)))
        widths = np.fromiter(map(len, moves), int, len(moves))

        single = np.flatnonzero(widths == 1)
        if len(single):
            columns = np.concatenate([moves[i] for i in single.tolist()])
            try_columns = self._add_each if adding else self._remove_each
            along, weights, steps, amplification[single] = try_columns(columns)
            change[single] = self._changes_along(along, weights, steps, gradient)

        wide = np.flatnonzero(widths > 1)
        if len(wide):
            try_set = self._add_set if adding else self._remove_set
            tried = [try_set(moves[i]) for i in wide.tolist()]
            shifts, amplification[wide] = map(np.array, zip(*tried))
            change[wide] = np.vecdot(shifts, shifts @ test + 2 * gradient)

        present = self._residual @ gradient
        size = (self._residual**2 + self._target**2) @ test.diagonal()
        size += (self._amplification + amplification) * (abs(present) + np.abs(change))
        return BoundedSums((present + change) * units, _ROUNDINGS * EPS * size * units)

    # Moves of one column, all at once. Each changes the residual by a step along one direction,
    # which is 1 on the column `along` plus some `weights` on K.

    def _add_each(self, columns: Array) -> tuple[Array, Array, Array, Array]:
        """Return `along`, `weights`, the steps and the amplification of adding each column."""
        gram = self._grams.penalised
        coordinates = self._rows.take(columns, axis=1).T @ self._root
        weights = -coordinates @ self._root.T
        pivots = gram.diagonal()[columns] - np.vecdot(coordinates, coordinates)
        growth = 1 + np.vecdot(weights, weights)
        spanned = pivots <= _ALIASED * growth
        pivots[spanned] = np.inf
        steps = -(gram @ self._residual)[columns] / pivots
        amplification = growth / pivots
        # A column that K spans displaces the last column that it is made of, if that comes later.
        for i in np.flatnonzero(spanned).tolist():
            parts = np.flatnonzero(np.abs(weights[i]) > _UNINVOLVED * np.sqrt(growth[i]))
            if len(parts) and self._kept[parts[-1]] > columns[i]:
                share = weights[i, parts[-1]]
                steps[i] = self._coefficients[self._kept[parts[-1]]] / share
                amplification[i] = growth[i] / share**2
        return columns, weights, steps, amplification

    def _remove_each(self, columns: Array) -> tuple[Array, Array, Array, Array]:
        """Return `along`, `weights`, the steps and the amplification of removing each column."""
        along = columns.copy()
        weights = np.zeros((len(columns), self.rank))
        steps, amplification = np.zeros((2, len(columns)))
        fitted = np.flatnonzero(self._in_fit[columns])  # removing an aliased column changes nothing
        places = self._kept.searchsorted(columns[fitted])
        weights[fitted] = self._inverse[places] / self._inverse.diagonal()[places, None]
        weights[fitted, places] = 0.0
        steps[fitted] = self._coefficients[columns[fitted]]
        # If aliased columns are made of the one that leaves, the first of them takes its place.
        aliased, relations = self._relations
        involved = relations[:, columns] != 0
        for i in np.flatnonzero(involved.any(axis=0) & self._in_fit[columns]).tolist():
            first = involved[:, i].argmax()
            share = relations[first, columns[i]]
            along[i] = aliased[first]
            weights[i] = self._directions(aliased[[first]])[0, self._kept]
            steps[i] /= share
            amplification[i] = (1 + weights[i] @ weights[i]) / share**2
        return along, weights, steps, amplification

    def _changes_along(self, along: Array, weights: Array, steps: Array, gradient: Array) -> Array:
        """Return the change 2s·dᵀTr + s²·dᵀTd in the test sum, for each step s and direction d."""
        test = self._grams.test
        kept_columns = test.take(self._kept, axis=1)
        across = weights @ kept_columns[self._kept] + 2 * kept_columns[along]
        quadratic = test.diagonal()[along] + np.vecdot(weights, across)
        linear = gradient[along] + weights @ gradient[self._kept]
        return steps * (2 * linear + steps * quadratic)

    # Moves of several columns, such as those of a category

    def _add_set(self, move: Array) -> tuple[Array, float]:
        """Return the change in the residual from adding some columns, and its amplification."""
        move = move[self._grams.nonzero[move]]
        directions = self._directions(move)
        rows = self._grams.penalised[move]
        cross = rows @ directions.T
        growth = np.vecdot(directions, directions)
        kept, root = _factor(cross, growth)
        basis = root.T @ directions[kept]  # orthonormal on the training rows
        shift = -((rows @ self._residual)[kept] @ root) @ basis
        if len(kept) < len(move):
            # Each new relation leaves out its last column, which need not be one of the new ones.
            skipped = np.delete(np.arange(len(move)), kept)
            relations = directions[skipped] - cross[skipped][:, kept] @ root @ basis
            relations /= np.abs(relations).max(axis=1, keepdims=True)
            last = len(shift) - 1 - _first_independent(relations.T[::-1])
            coefficients = np.where(self._in_fit, self._coefficients, 0.0) - shift
            shift += np.linalg.lstsq(relations[:, last].T, coefficients[last])[0] @ relations
        return shift, (np.vecdot(root, root) * growth[kept]).max(initial=0.0)

    def _remove_set(self, move: Array) -> tuple[Array, float]:
        """Return the change in the residual from removing some columns, and its amplification.

        This is least squares under the constraint that their coefficients are zero. With V = G⁻¹,
        the change is V[:, L]·λ, where V[L, L]·λ = θ[L] for the columns L that leave. Aliased
        columns that were made of those return to the fit, and add their relations as directions.
        """
        leaving = move[self._in_fit[move]]
        directions = np.zeros((len(leaving), len(self._residual)))
        directions[:, self._kept] = self._inverse[self._kept.searchsorted(leaving)]
        system = directions[:, leaving]
        aliased, relations = self._relations
        if not relations[:, leaving].any():
            return np.linalg.solve(system, self._coefficients[leaving]) @ directions, 0.0
        stays = (aliased[:, None] != move).all(axis=1)
        returning = aliased[_first_independent(relations[:, leaving] * stays[:, None])]
        free = self._directions(returning)
        # A relation costs nothing on the training rows, so λ must be orthogonal to it.
        shares = free[:, leaving]
        inverse = np.linalg.inv(
            np.block([[system, shares.T], [shares, np.zeros((len(free),) * 2)]])
        )
        steps = inverse[:, : len(leaving)] @ self._coefficients[leaving]
        growth = inverse.diagonal()[len(leaving) :] * np.vecdot(free, free)
        return steps @ np.vstack([directions, free]), np.abs(growth).max(initial=0.0)

    def _directions(self, columns: Array) -> Array:
        """Return what remains of some columns after their regressions on K, a row for each."""
        directions = np.zeros((len(columns), len(self._residual)))
        directions[:, self._kept] = self._regressions[columns]
        directions[np.arange(len(columns)), columns] = 1.0
        return directions

    @cached_property
    def _regressions(self) -> Array:
        """For each column outside K, minus its coefficients in a regression on K."""
        outside = np.flatnonzero(~self._in_fit)
        weights = np.zeros((len(self._residual), self.rank))
        weights[outside] = -(self._rows.take(outside, axis=1).T @ self._root) @ self._root.T
        return weights

    @cached_property
    def _inverse(self) -> Array:
        """V = G[K, K]⁻¹."""
        return self._root @ self._root.T

    @cached_property
    def _relations(self) -> tuple[Array, Array]:
        """The model's aliased columns, and their directions with mere rounding set to zero."""
        aliased = np.flatnonzero(self._in_model & ~self._in_fit)
        if not len(aliased):
            return aliased, np.zeros((0, len(self._residual)))
        relations = self._directions(aliased)
        sizes = np.linalg.norm(relations, axis=1, keepdims=True)
        return aliased, np.where(np.abs(relations) > _UNINVOLVED * sizes, relations, 0.0)


def _factor(cross: Array, growth: Array) -> tuple[Array, Array]:
    """Return the columns that earlier ones do not span, and R⁻¹ for their Cholesky factor R.

    `growth` is the sum of the squares that cancelled in forming each column.
    """
    floor = _ALIASED * growth
    while True:
        kept, root = inverse_root(cross, floor)
        # The columns also cancel among themselves, which shows only once they are factored.
        is_rounding = growth[kept] @ root**2 > 1 / _ALIASED
        if not is_rounding.any():
            return kept, root
        floor[kept[is_rounding.argmax()]] = np.inf


def _first_independent(rows: Array) -> Array:
    """Return the rows that the rows before them do not span, by Gaussian elimination."""
    independent = []
    while len(large := np.flatnonzero((np.abs(rows) > _UNINVOLVED).any(axis=1))):
        row = rows[large[0]]
        pivot = np.abs(row).argmax()
        rows = rows - np.outer(rows[:, pivot], row / row[pivot])
        independent.append(large[0])
    return np.array(independent, np.intp)
