"""Many small regressions at once, by a Cholesky factorisation that is vectorised across them.

Each regression is called a system, and is given by its Gram: the weighted cross-products of its
columns [1 X y]. Systems lie on the last axis of every array. Column 0 is the constant, even where
it is not fitted, and the last column is the response.

The Gram is factored as RᵀR. A column's pivot is its sum of squares after regression on the earlier
columns. If that is only rounding, the column is aliased: it gets no coefficient, and its null
vector gives the combination of it and earlier columns that is zero.

A system whose Gram has too few digits, by the thresholds of solve.py, is marked doubtful. The
caller then sums its Gram again in a `better_basis`, where the nearly dependent columns are replaced
by their residuals on the earlier ones, and solves another round.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from lsqformula.linalg.batched_basis import BasisChange
from lsqformula.linalg.gram import AMPLIFICATION
from lsqformula.linalg.precise import Array
from lsqformula.linalg.solve import BELOW_ROUNDING, PIVOT_ERROR, ROUNDINGS, UNRESOLVED, Rounding

# In a doubtful system, a column is replaced well before it would be in doubt itself, because
# neighbouring windows will share the new basis.
_WEAK = AMPLIFICATION / 500
# A weight that cancels to this share of its terms is rounding, and is taken as zero.
_CANCELLED = 1e-13


class Systems(NamedTuple):
    """What the systems of a batch have in common. Arrays have an entry for each column."""

    intercept: bool  # whether column 0 is fitted
    rounding: Rounding
    counted: int = 0  # leading columns of indicators, whose Gram is exact and settles their rank
    penalty: Array | None = None  # ridge weights

    def with_measured_rounding(self) -> "Systems":
        """Add the costlier estimate of the columns' rounding, which later rounds need for rank."""
        relative, absolute, measure = self.rounding
        if measure is not None:
            absolute = np.maximum(absolute, measure())
        return self._replace(rounding=Rounding(relative, absolute))


class Alias(NamedTuple):
    """The systems in which earlier columns span a column, each with its null vector."""

    column: int
    systems: Array  # their positions in the batch
    null_vectors: Array  # (columns up to this one, systems), ending in 1


class Solved(NamedTuple):
    """Solved systems, in terms of the columns of their Grams."""

    # (predictors + 1, predictors, systems). For a Gram RᵀR, all but the last row are R⁻ᵀ, with
    # zeros for an aliased column. The last row is -θ, which with the response makes the residual.
    combinations: Array
    ssr: Array  # (systems,): Σwr², plus any penalty
    weight: Array  # (systems,): Σw
    kept: Array  # (predictors, systems): a mask of those that are not aliased
    aliases: list[Alias]
    squares: Array  # (columns, systems): the Gram's diagonal
    doubtful: Array  # a mask of the systems that need another round

    @property
    def root(self) -> Array:
        """R⁻ᵀ, a square root of the inverse Gram."""
        return self.combinations[:-1]

    def undo(self, basis: BasisChange) -> None:
        """Put the results in terms of the columns from before a change of basis, in place."""
        basis.undo(self.combinations)
        for column, systems, null_vectors in self.aliases:
            for j in sorted(j for j in basis if j <= column):
                null_vectors[: len(basis[j])] += null_vectors[j] * basis[j][:, systems]


# Takes the numbers of some systems, and their results in terms of the original columns.
Receiver = Callable[[Array | slice, Solved], None]


def batch_size(width: int) -> int:
    """Return how many systems of this width to solve together, so that they stay in cache."""
    return max(512, 400_000 // width**2)


@np.errstate(all="ignore")  # overflow ends as NaN, which is doubtful
def solve_many(
    systems: Systems, cross: Array, count: Array, basis: BasisChange, first: bool
) -> Solved:
    """Regress the last column on the others, aliasing each column that earlier ones span.

    For p predictors, `cross` is (p + 1, p + 1, systems), and holds the Grams of the columns in
    `basis`. Only its lower triangle is read, and that is overwritten by the Cholesky factor.
    `count` is each system's number of rows.

    The `first` round is the only one for most systems. It saves time by doubting whatever comes
    near the rounding of the data, which later rounds weigh column by column.
    """
    p = len(cross) - 1
    system_count = cross.shape[2]
    weight = cross[0, 0].copy()
    spare_rows = count.astype(np.int32)  # each kept column uses one up
    if systems.penalty is not None:
        _penalise(cross, systems.penalty, basis)
        spare_rows[spare_rows > 0] += p
    squares = np.einsum("iis->is", cross).copy()
    noise = None if first else _noise(systems.rounding, squares, basis)
    if not systems.intercept:
        cross[:, 0] = 0

    inverse = np.zeros((p + 1, p, system_count))
    kept = np.zeros((p, system_count), bool)
    doubtful = np.zeros(system_count, bool)
    aliases = []
    for j in range(not systems.intercept, p):
        pivot, coefficients = _eliminate(cross, inverse, j)
        floor = UNRESOLVED * squares[j]
        negligible = _remainder_noise(noise, coefficients)
        if noise is not None:
            floor = np.maximum(floor, negligible)
        possible = (spare_rows > 0) & (squares[j] != 0)
        np.logical_and(possible, pivot > floor, out=kept[j])
        aliased = np.flatnonzero(~kept[j])
        if len(aliased):
            alias = Alias(j, aliased, np.vstack([-coefficients[:, aliased], np.ones(len(aliased))]))
            aliases.append(alias)
            if j >= systems.counted:
                certain = _is_only_rounding(alias, pivot, squares, negligible)
                doubtful[aliased] |= possible[aliased] & ~certain
            doubtful[aliased] |= _is_in_basis(alias, basis)
        spare_rows -= kept[j]
        reciprocal = np.divide(1.0, np.sqrt(pivot), out=inverse[j, j], where=kept[j])
        cross[j + 1 :, j] *= reciprocal
        coefficients *= -reciprocal

    ssr, theta = _eliminate(cross, inverse, p)
    ssr = ssr * (spare_rows > 0)
    # The residual sum of squares is a difference of terms of this size.
    terms = squares[p] + np.einsum("is,is->s", theta * theta, squares[:p])
    ssr_is_accurate = (ssr * AMPLIFICATION >= terms) | (spare_rows == 0)
    if not first:  # an exact fit is as accurate as its data allow
        ssr_is_accurate |= PIVOT_ERROR * terms <= BELOW_ROUNDING * _remainder_noise(noise, theta)
    np.negative(theta, out=theta)

    diagonal = inverse_diagonal(inverse[:p])
    doubtful |= ~ssr_is_accurate | _is_ill_conditioned(inverse[:p], diagonal, squares[:p])
    if first and system_count:
        doubtful |= _may_reach_rounding(systems.rounding, diagonal, squares, basis)
    return Solved(inverse, np.abs(ssr), weight, kept, aliases, squares, doubtful)


def _eliminate(cross: Array, inverse: Array, j: int) -> tuple[Array, Array]:
    """Take column j's step of a left-looking Cholesky factorisation, up to its scaling.

    Return views of its pivot, which is its sum of squares left after the earlier columns, and of
    its regression coefficients on those columns, which are written to row j of `inverse`.
    """
    if j:
        row = cross[j, :j]
        cross[j:, j] -= np.einsum("iks,ks->is", cross[j:, :j], row)
        band = max(1, 8_192 // max(cross.shape[2], 1))  # bands skip the zeros of the triangle
        for low in range(0, j, band):
            part = slice(low, min(low + band, j))
            np.einsum("kis,ks->is", inverse[low:j, part], row[low:], out=inverse[j, part])
    return cross[j, j], inverse[j, :j]


def _remainder_noise(noise: Array | None, coefficients: Array) -> Array | float:
    """Return the sum of squares that rounding alone could leave in a column's residual.

    That is (noiseⱼ + Σᵢ|bᵢ|·noiseᵢ)², where the `coefficients` b regress column j on the earlier
    ones, and `noise` is the norm of each column's rounding. Without `noise`, it is zero.
    """
    if noise is None:
        return 0.0
    j = len(coefficients)
    return (noise[j] + np.einsum("is,is->s", np.abs(coefficients), noise[:j])) ** 2


def _is_only_rounding(
    alias: Alias, pivot: Array, squares: Array, negligible: Array | float
) -> Array:
    """Return, for each of an alias's systems, whether its column is certainly aliased.

    It is if the pivot stays `negligible` even after adding the most that factoring could have lost.
    """
    column, systems, null_vectors = alias
    error = PIVOT_ERROR * np.einsum("is,is->s", null_vectors**2, squares[: column + 1, systems])
    limit = np.broadcast_to(negligible, len(pivot))[systems]
    return np.maximum(pivot[systems], 0) + error <= limit


def _is_in_basis(alias: Alias, basis: BasisChange) -> Array:
    """Return, for each of an alias's systems, whether `basis` mixes its column into a later one.

    Undoing that basis would give the aliased column a coefficient, so another round is needed.
    """
    is_mixed = np.zeros(len(alias.systems), bool)
    for later, weights in basis.items():
        if later > alias.column and len(weights) > alias.column:
            is_mixed |= weights[alias.column, alias.systems] != 0
    return is_mixed


def _is_ill_conditioned(root: Array, diagonal: Array, squares: Array) -> Array:
    """Mark the systems in which some column of R⁻¹ amplifies the Gram's rounding too much.

    `root` is R⁻ᵀ, and column k amplifies by Σᵢ root[k, i]²·squares[i]. The sum over all k comes
    quickly from the inverse Gram's `diagonal`, and clears most systems.
    """
    is_ill = ~(np.einsum("is,is->s", diagonal, squares) <= AMPLIFICATION)
    suspects = np.flatnonzero(is_ill)
    if len(suspects):
        by_column = np.einsum("kis,is->ks", root.take(suspects, axis=2) ** 2, squares[:, suspects])
        is_ill[suspects] = ~(by_column.max(axis=0) <= AMPLIFICATION)
    return is_ill


def _may_reach_rounding(
    rounding: Rounding, diagonal: Array, squares: Array, basis: BasisChange
) -> Array:
    """Mark the systems in which a kept column may differ from the others by rounding alone.

    Column j's sum of squares after all the others is 1/`diagonal`[j], where that is the diagonal of
    the inverse Gram. It is compared with one bound on the column's rounding, which comes from the
    largest sums and weights, and so serves the whole batch.
    """
    largest = BasisChange({j: np.abs(w).max(axis=1, keepdims=True) for j, w in basis.items()})
    bound = _noise(rounding, squares.max(axis=1, keepdims=True), largest)[:-1, 0]
    return len(bound) * bound**2 @ diagonal >= 1


def inverse_diagonal(root: Array) -> Array:
    """Return the diagonal of each inverse Gram, as (predictors, systems), from its factor R⁻ᵀ."""
    diagonal = np.empty(root.shape[1:])
    for i, entries in enumerate(diagonal):
        np.einsum("ks,ks->s", root[i:, i], root[i:, i], out=entries)
    return diagonal


def _penalise(cross: Array, penalty: Array, basis: BasisChange) -> None:
    """Add a ridge penalty Σλⱼθⱼ² to the lower triangles of the Grams, in place.

    The penalty amounts to one more row √λⱼ·eⱼ for each original column j. In `basis`, that row also
    has entries in the later columns that column j was mixed into.
    """
    for j in np.flatnonzero(penalty).tolist():
        entries = {k: weights[j] for k, weights in basis.items() if len(weights) > j}
        entries[j] = np.ones(1)
        for row, left in entries.items():
            for column, right in entries.items():
                if column <= row:
                    cross[row, column] += penalty[j] * left * right


def _noise(rounding: Rounding, squares: Array, basis: BasisChange) -> Array:
    """Return the norm that each column in `basis` could have from the data's rounding alone.

    An original column's rounding is a share of its norm plus an amount for each row. A column of
    the basis is a weighted sum of those, and inherits their rounding in proportion to the weights'
    sizes. `squares` is the Grams' diagonal, and like the result is (columns, systems).
    """
    norms = np.sqrt(squares)
    for j in sorted(basis):  # a bound on the norm of the original column
        norms[j] += (np.abs(basis[j]) * norms[: len(basis[j])]).sum(axis=0)
    noise = rounding.relative[:, None] * norms + rounding.absolute[:, None] * norms[0]
    for j in sorted(basis, reverse=True):
        noise[j] += (np.abs(basis[j]) * noise[: len(basis[j])]).sum(axis=0)
    return ROUNDINGS * noise


@np.errstate(all="ignore")
def better_basis(solved: Solved, basis: BasisChange, chosen: Array) -> Array:
    """Return the next round's basis for the `chosen` systems, as (columns, columns, systems).

    A column that is aliased, or that earlier ones nearly span, is replaced by its residual after
    them. The others stay as they are in `basis`. Row j of the result holds new column j's weights
    on the original columns.
    """
    width = len(solved.squares)
    diagonal = np.arange(width)
    matrix = np.zeros((width, width, len(chosen)))
    matrix[:, :-1] = solved.combinations[:, :, chosen]
    matrix[-1, -1] = 1.0
    amplification = np.einsum("jis,is->js", matrix**2, solved.squares[:, chosen])
    amplification[-1] /= solved.ssr[chosen]
    residuals = matrix / matrix[diagonal, diagonal][:, None]
    matrix = np.where((amplification > _WEAK)[:, None], residuals, 0.0)
    matrix[diagonal, diagonal] = 1.0
    aliased = []
    for column, systems, null_vectors in solved.aliases:
        _, in_chosen, in_alias = np.intersect1d(chosen, systems, True, return_indices=True)
        matrix[column, : column + 1, in_chosen] = null_vectors[:, in_alias].T
        aliased.append((column, in_chosen))

    # Compose with the present basis, and drop the weights that cancel to rounding in doing so.
    magnitudes = np.abs(matrix)
    present = basis.take(chosen)
    present.undo(matrix)
    BasisChange({j: np.abs(weights) for j, weights in present.items()}).undo(magnitudes)
    matrix[~(np.abs(matrix) > _CANCELLED * magnitudes)] = 0

    for column, systems in reversed(aliased):  # no later column may have weight on an aliased one
        later = matrix[column + 1 :, :, systems]
        null_vectors = matrix[column][:, systems]
        matrix[column + 1 :, :, systems] = later - later[:, column, None] * null_vectors
    return matrix
