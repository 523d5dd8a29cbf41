"""Many small regressions at once: the steps of `solve`, vectorised across systems.

The thresholds are those of `solve`, and so is the remedy. A system whose Gram does not settle it
is marked doubtful, and gets stand-ins for its weak columns, whose Gram the caller accumulates.

Systems lie on the last axis of every array. Column 0 is the constant, even where it is not fitted,
and the last column is the response.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from lsqformula.linalg.gram import AMPLIFICATION
from lsqformula.linalg.precise import Array, two_sum
from lsqformula.linalg.solve import BELOW_ROUNDING, PIVOT_ERROR, ROUNDINGS, UNRESOLVED, Rounding

# In a doubtful system, a column is replaced well before it would be in doubt itself, because
# neighbouring windows will share its stand-in.
_WEAK = AMPLIFICATION / 500
# A weight that cancels to this share of its terms is rounding, and is taken as zero.
_CANCELLED = 1e-13
# Work that makes many temporaries for each row is done on this many at a time.
CACHED_ROWS = 16_384


class Systems(NamedTuple):
    """What the systems of a batch have in common. Arrays have an entry for each column."""

    intercept: bool  # whether column 0 is fitted
    rounding: Rounding
    counted: int = 0  # leading columns of counts, whose rank the first Gram settles
    penalty: Array | None = None  # ridge weights

    def measured(self) -> "Systems":
        """The same with the costlier estimate of rounding, for when rank is in doubt."""
        relative, absolute, measure = self.rounding
        absolute = absolute if measure is None else np.maximum(absolute, measure())
        return self._replace(rounding=Rounding(relative, absolute))


class StandIns(dict[int, Array]):
    """For some columns j, the weights of the first few columns that are added to it.

    A shift is the simplest stand-in: a weight on the constant alone.
    """

    def take(self, systems: Array | slice) -> "StandIns":
        if isinstance(systems, slice):
            return StandIns({j: weights[:, systems] for j, weights in self.items()})
        return StandIns({j: weights.take(systems, axis=1) for j, weights in self.items()})

    def apply(self, columns: Array) -> None:
        """Overwrite some rows' columns with their stand-ins. The weights broadcast over them."""
        used = max(map(len, self.values()), default=0)
        halves = [_halves(column) for column in columns[1:used]]
        for j in sorted(self, reverse=True):
            weights = self[j]
            if len(weights) == 1:
                columns[j] += weights[0]
                continue
            # Heads have 26 bits, so their products are exact. Only the small rest is rounded.
            total, low = two_sum(columns[j], weights[0])
            for weight, column, (head, tail) in zip(weights[1:], columns[1:], halves):
                high, rest = _halves(weight)
                total, error = two_sum(total, high * head)
                low += error + (high * tail + rest * column)
            np.add(total, low, out=columns[j])

    def lift(self, combinations: Array) -> None:
        """Rewrite combinations of stand-ins, in place, as combinations of the columns themselves.

        `combinations[k]` involves the first k + 1 columns at most.
        """
        for j in sorted(self):
            later = combinations[j:]
            if j < combinations.shape[1]:
                later[:, : len(self[j])] += later[:, j, None] * self[j]
            else:  # the response, whose weight of one is not stored
                later[:, : len(self[j])] += self[j]


def _halves(values: Array) -> tuple[Array, Array]:
    """Veltkamp's split into a head of 26 bits and the rest."""
    head = values * (2.0**27 + 1)
    head -= head - values
    return head, values - head


class Relation(NamedTuple):
    """For the systems that leave out a column, a combination that is zero on their rows."""

    column: int
    systems: Array
    weights: Array  # (columns up to this one, systems)


class Solved(NamedTuple):
    """Solved systems, in terms of the columns of their Grams."""

    # (predictors + 1, predictors, systems). All but the last row are R⁻ᵀ, an orthonormal basis
    # with zeros for a column that is left out. The last is -θ, which makes the residual.
    combinations: Array
    ssr: Array  # includes the penalty, if any
    weight: Array  # Σw
    kept: Array
    relations: list[Relation]
    squares: Array  # the Gram's diagonal
    doubtful: Array

    @property
    def root(self) -> Array:
        return self.combinations[:-1]

    def lift(self, stand_ins: StandIns) -> None:
        """Put the results in terms of the columns that the stand-ins were made from."""
        stand_ins.lift(self.combinations)
        for column, systems, weights in self.relations:
            for j in sorted(j for j in stand_ins if j <= column):
                weights[: len(stand_ins[j])] += weights[j] * stand_ins[j][:, systems]


# Takes the numbers of some systems, and their results in terms of the columns themselves.
Receiver = Callable[[Array | slice, Solved], None]


def batch_size(width: int) -> int:
    """How many systems of this width to solve together."""
    return max(512, 400_000 // width**2)


@np.errstate(all="ignore")  # overflow ends as NaN, which is doubtful
def solve_many(
    systems: Systems, cross: Array, count: Array, stand_ins: StandIns, first: bool
) -> Solved:
    """Regress the last column on the others, in order, overwriting `cross` with its factor.

    `cross` is the Gram of the stand-ins, of which only the lower triangle is read. `count` bounds
    each system's rank. The `first` round is the only one for most systems, so it saves time by
    doubting whatever comes near the columns' rounding, which later rounds weigh exactly.
    """
    p, size, weight = len(cross) - 1, cross.shape[2], cross[0, 0].copy()
    room = count.astype(np.int32)
    if systems.penalty is not None:
        _penalise(cross, systems.penalty, stand_ins)
        room[room > 0] += p
    squares = np.einsum("iis->is", cross).copy()
    noise = None if first else _noise(systems.rounding, squares, stand_ins)
    kept, doubtful = np.zeros((p, size), bool), np.zeros(size, bool)
    inverse, relations = np.zeros((p + 1, p, size)), []
    if not systems.intercept:
        cross[:, 0] = 0
    band = max(1, 8_192 // max(size, 1))
    negligible: Array | float = 0.0
    for j in range(not systems.intercept, p + 1):
        # Column j's pivot is column[0], and its regression on the earlier columns is `earlier`.
        row, column, earlier = cross[j, :j], cross[j:, j], inverse[j, :j]
        if j:
            column -= np.einsum("iks,ks->is", cross[j:, :j], row)
            for low in range(0, j, band):  # the inverse is triangular
                part = slice(low, min(low + band, j))
                np.einsum("kis,ks->is", inverse[low:j, part], row[low:], out=inverse[j, part])
        if noise is not None:
            negligible = (noise[j] + np.einsum("is,is->s", np.abs(earlier), noise[:j])) ** 2
        if j == p:
            break
        possible = (room > 0) & (squares[j] != 0)
        floor = (
            UNRESOLVED * squares[j] if first else np.maximum(UNRESOLVED * squares[j], negligible)
        )
        np.logical_and(possible, column[0] > floor, out=kept[j])
        if len(out := np.flatnonzero(~kept[j])):
            weights = np.vstack([-earlier[:, out], np.ones(len(out))])
            relations.append(Relation(j, out, weights))
            if j >= systems.counted:
                error = PIVOT_ERROR * np.einsum("is,is->s", weights**2, squares[: j + 1, out])
                limit = np.broadcast_to(negligible, size)[out]
                doubtful[out] |= possible[out] & ~(np.maximum(column[0, out], 0) + error <= limit)
            for later, used in stand_ins.items():  # none may be made from a column that is left out
                if later > j and len(used) > j:
                    doubtful[out] |= used[j, out] != 0
        room -= kept[j]
        reciprocal = np.divide(1.0, np.sqrt(column[0]), out=inverse[j, j], where=kept[j])
        column[1:] *= reciprocal
        earlier *= -reciprocal
    theta, ssr = np.negative(inverse[p], out=inverse[p]), cross[p, p] * (room > 0)
    variance = variances(inverse[:p])
    # As in `solve`, each column of R⁻¹ may amplify rounding only so much. Their sum is quicker.
    weak = np.flatnonzero(~(np.einsum("is,is->s", variance, squares[:p]) <= AMPLIFICATION))
    if len(weak):
        strain = np.einsum("kis,is->ks", inverse[:p].take(weak, axis=2) ** 2, squares[:p, weak])
        doubtful[weak] |= ~(strain.max(axis=0) <= AMPLIFICATION)
    if first and size:
        most = StandIns({j: np.abs(w).max(axis=1, keepdims=True) for j, w in stand_ins.items()})
        bound = _noise(systems.rounding, squares.max(axis=1, keepdims=True), most)[:p, 0]
        doubtful |= p * bound**2 @ variance >= 1
    growth = squares[p] + np.einsum("is,is->s", theta * theta, squares[:p])
    settled = (ssr * AMPLIFICATION >= growth) | (room == 0)
    if not first:
        settled |= PIVOT_ERROR * growth <= BELOW_ROUNDING * negligible
    return Solved(inverse, np.abs(ssr), weight, kept, relations, squares, doubtful | ~settled)


def variances(root: Array) -> Array:
    """The diagonal of the inverse Gram, from its triangular root."""
    found = np.empty(root.shape[1:])
    for i, own in enumerate(found):
        np.einsum("ks,ks->s", root[i:, i], root[i:, i], out=own)
    return found


def _penalise(cross: Array, penalty: Array, stand_ins: StandIns) -> None:
    """Add the rows √λ·eⱼ that a ridge penalty amounts to. The constant is zero in them."""
    for j in np.flatnonzero(penalty).tolist():
        entries = {k: weights[j] for k, weights in stand_ins.items() if len(weights) > j}
        entries[j] = np.ones(1)
        for a, left in entries.items():
            for b, right in entries.items():
                if b <= a:
                    cross[a, b] += penalty[j] * left * right


def _noise(rounding: Rounding, squares: Array, stand_ins: StandIns) -> Array:
    """The norm that each of a Gram's columns could have from the data's rounding alone."""
    norms = np.sqrt(squares)
    for j in sorted(stand_ins):  # a bound on the norm of the column itself
        norms[j] += (np.abs(stand_ins[j]) * norms[: len(stand_ins[j])]).sum(axis=0)
    noise = rounding.relative[:, None] * norms + rounding.absolute[:, None] * norms[0]
    for j in sorted(stand_ins, reverse=True):
        noise[j] += (np.abs(stand_ins[j]) * noise[: len(stand_ins[j])]).sum(axis=0)
    return ROUNDINGS * noise


@np.errstate(all="ignore")
def remainders(solved: Solved, stand_ins: StandIns, chosen: Array) -> Array:
    """For some systems, the stand-ins of the next round, as a (columns, columns, systems) array.

    A weak column's is its remainder after the earlier columns. The others keep the ones they had.
    """
    width, diagonal = len(solved.squares), np.arange(len(solved.squares))
    found = np.zeros((width, width, len(chosen)))
    found[:, :-1] = solved.combinations[:, :, chosen]
    found[-1, -1] = 1.0
    growth = np.einsum("jis,is->js", found**2, solved.squares[:, chosen])
    growth[-1] /= solved.ssr[chosen]
    found = np.where((growth > _WEAK)[:, None], found / found[diagonal, diagonal][:, None], 0.0)
    found[diagonal, diagonal] = 1.0
    left_out = []
    for column, systems, weights in solved.relations:
        _, here, there = np.intersect1d(chosen, systems, True, return_indices=True)
        found[column, : column + 1, here] = weights[:, there].T
        left_out.append((column, here))
    terms, before = np.abs(found), stand_ins.take(chosen)
    before.lift(found)
    StandIns({j: np.abs(weights) for j, weights in before.items()}).lift(terms)
    found[~(np.abs(found) > _CANCELLED * terms)] = 0
    for column, here in reversed(left_out):  # write it in terms of the columns that were kept
        later = found[column + 1 :, :, here]
        found[column + 1 :, :, here] = later - later[:, column, None] * found[column][:, here]
    return found


def stand_ins_of(matrix: Array) -> StandIns:
    """The part of an array from `remainders` that changes any column."""
    used = {j: np.flatnonzero(row[:j].any(axis=1)) for j, row in enumerate(matrix)}
    return StandIns({j: matrix[j, : at[-1] + 1] for j, at in used.items() if len(at)})
