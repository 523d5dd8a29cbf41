"""The normal equations, solved without their usual loss of accuracy.

Forming XᵀX squares the condition number, so a column that is nearly a combination of earlier ones
loses its digits in the Gram. Each round of `solve` has three steps:

1. `_factor` makes a Cholesky factorisation, passing over columns that seem to add nothing.
2. `_decide_rank` finds which of those columns, and which responses, the Gram really settles.
3. `_choose_stand_ins` replaces each column in doubt by its remainder after the earlier ones.

The remainders are formed from the rows in extended precision, and the Gram is accumulated again.
That is CholeskyQR2, on those columns alone. The response is one more column: its remainder is the
residual, so the same round refines θ and the residual sum. Most problems need one round.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack, solve_triangular

from lsqformula import parallel
from lsqformula.linalg.absorb import Absorber
from lsqformula.linalg.block import Block, Combination
from lsqformula.linalg.gram import AMPLIFICATION, Basis, Gram
from lsqformula.linalg.precise import EPS, Array

# A remainder within this many roundings of the values involved is no information.
ROUNDINGS = 4.0
# A pivot below this share of its column's squares has too few digits to divide by.
UNRESOLVED = 1e-9
# A bound on the error in a pivot of the scaled Gram, from summing the rows and factoring.
PIVOT_ERROR = 32 * EPS
# A residual sum whose error is this far below the response's own rounding needs no refining.
BELOW_ROUNDING = 1e-4
# A new row may miss an aliased column's relation by these shares: of the column's typical size,
# and of the row's own values. Both are far above rounding and far below a real departure.
SLACK_OF_COLUMN, SLACK_OF_ROW = 1e-8, 1e-9
# Each round gains about ten digits, so more than this many would mean that it is not converging.
MOST_ROUNDS = 8
# Between these sizes one thread factors faster: NumPy and SciPy each bring a BLAS, and the idle
# threads of one stall the other's.
_ONE_THREAD = range(61, 2_500)


class Rounding(NamedTuple):
    """The rounding in each column's stored values: a share of each, plus an amount a row."""

    relative: Array
    absolute: Array
    measure: Callable[[], Array] | None = None  # a costlier `absolute`, for when rank is in doubt

    def norms(self, gram: Gram) -> Array:
        """The norm of each column's rounding over the rows of a Gram."""
        norms = np.sqrt(gram.cross[0].diagonal()[: len(self.relative)])
        return self.relative * norms + self.absolute * norms[0]


class System(NamedTuple):
    """Which columns of a Gram are regressed on which."""

    columns: Array  # in the order that decides rank
    targets: Array
    rounding: Rounding
    absorb: bool = False  # whether the Gram's absorbed levels come first
    counted: int = 0  # leading columns of counts, whose rank the first Gram settles
    penalty: Array | None = None  # the ridge weight of each of the Gram's columns
    level_penalty: Array | None = None  # and of each absorbed level
    absorber: Absorber | None = None  # for several effects, whose weights alone do not make one


@dataclass(frozen=True)
class Regression:
    """A solved `System`, as combinations of the matrix's columns."""

    residual: Combination  # one for each target
    ssr: Array  # includes the penalty, if any
    root: Combination  # an orthonormal basis of the span: root @ root.T inverts the Gram
    kept: Array
    aliased: Array
    null: Combination  # for each aliased column, its relation to earlier ones
    slack: Array  # how far a row may miss each relation by rounding alone
    absorber: Absorber | None = None
    delicate: bool = False  # whether the combinations cancel enough to need extended precision
    low: Array | None = None  # further digits of `residual.matrix`

    @property
    def rank(self) -> int:
        return len(self.kept) + (0 if self.absorber is None else self.absorber.rank)

    def target(self, which: int) -> "Regression":
        """The regression of one of several targets."""
        if len(self.ssr) == 1:
            return self
        one = slice(which, which + 1)
        low = None if self.low is None else self.low[:, one]
        return replace(self, residual=self.residual.pick(one), ssr=self.ssr[one], low=low)

    def with_residual(self, residual: Combination) -> "Regression":
        """Other coefficients on the same columns."""
        return replace(self, residual=residual, low=None)

    def unrestricted(self) -> "Regression":
        """The same coefficients, taken to determine every row: aliased ones count as zero."""
        none = slice(0)
        relations = self.aliased[none], self.null.pick(none), self.slack[none]
        return replace(
            self, aliased=relations[0], null=relations[1], slack=relations[2], absorber=None
        )

    def residuals(self, block: Block) -> Array:
        """A row for each target. On a block without the targets' columns, they count as zero."""
        values = self.residual.of(block, precise=self.delicate)
        if self.delicate and self.low is not None:
            values += Combination(self.low).of(block)
        return values

    def coordinates(self, block: Block) -> Array:
        """The block's rows in the orthonormal basis."""
        return self.root.of(block, precise=self.delicate)

    def determines(self, block: Block) -> Array | None:
        """Which rows lie in the span of the rows solved on; None if every row would."""
        known = None if self.absorber is None else self.absorber.knows(block)
        if not len(self.aliased):
            return known
        size = np.abs(self.null.matrix[: len(block.dense)].T) @ np.abs(block.dense)
        allowed = self.slack[:, None] + SLACK_OF_ROW * size
        obeys = (np.abs(self.null.of(block)) <= allowed).all(axis=0)
        return obeys if known is None else obeys & known


def solve(system: System, gram: Gram, regram: Callable[[Basis], Gram]) -> Regression:
    """Solve from a Gram of one key. `regram` passes over the same rows again, if needed."""
    for _ in range(MOST_ROUNDS):
        scaled = _ScaledGram(system, gram)
        factored = _factor(scaled)
        settled = _decide_rank(scaled, factored, system.counted)
        basis = _choose_stand_ins(scaled, factored, settled)
        if basis is None:
            break
        measure = system.rounding.measure
        if measure is not None:
            absolute = np.maximum(system.rounding.absolute, measure())
            system = system._replace(rounding=Rounding(system.rounding.relative, absolute))
        gram = regram(basis)
    return _regression(scaled, factored)


def stand_ins(system: System, gram: Gram) -> tuple[Array, Combination | None, Array]:
    """Which of a system's columns have stand-ins, those, and the Gram column to use for each."""
    index, basis = np.concatenate([system.columns, system.targets]), gram.basis
    if basis is None or (basis.columns.offsets is not None and not system.absorb):
        return np.zeros(0, np.intp), None, index
    size = len(basis.columns.matrix)
    place = np.full(size, len(index))
    place[index] = np.arange(len(index))
    own = place[basis.replaces]
    involved = basis.columns.matrix != 0
    involved[basis.replaces, np.arange(len(own))] = False
    # A stand-in serves if it was made from earlier columns of this system alone.
    foreign = involved & (place[:, None] >= np.minimum(own, len(system.columns)))
    # A column of zeros, as for a level that a fold lacks, is already exact.
    present = gram.cross[0].diagonal()[basis.replaces] > 0
    usable = np.flatnonzero((own < len(index)) & present & ~foreign.any(axis=0))
    index[own[usable]] = size + usable
    return own[usable], basis.columns.pick(usable), index


class _ScaledGram:
    """A system's part of a Gram, with stand-ins where they apply, scaled to a unit diagonal.

    Its columns are the system's `width` predictors, then its targets.
    """

    def __init__(self, system: System, gram: Gram) -> None:
        self.gram, self.size, self.width = gram, len(system.rounding.relative), len(system.columns)
        self.columns = np.concatenate([system.columns, system.targets])
        self.replaced, self.stand_ins, index = stand_ins(system, gram)
        cross = gram.cross[0][index[:, None], index]
        if system.penalty is not None:
            cross += self._penalty(system.penalty)
        self.absorber: Absorber | None = None
        self.effects: Array | None = None
        if system.absorb:
            sums, weights = gram.sums[0][:, index], gram.sums[0, :, 0].copy()
            if system.level_penalty is not None:
                self._penalise_levels(system.level_penalty, cross, sums, weights)
            self.absorber = system.absorber or Absorber(weights)
        self.norms = np.sqrt(cross.diagonal())
        self.scale = 1 / np.where(self.norms > 0, self.norms, 1.0)
        if self.absorber is not None:
            self.effects = self.absorber.project(cross, sums)
        cross *= self.scale
        cross *= self.scale[:, None]
        self.cross = cross
        # The norm of the rounding in each of the Gram's columns; and, for each of these columns,
        # the pivot that such rounding alone could leave.
        self.noise = system.rounding.norms(gram)
        tolerance = ROUNDINGS * self.noise[self.columns]
        if self.stand_ins is not None:
            tolerance[self.replaced] = ROUNDINGS * self.noise @ np.abs(self.stand_ins.matrix)
        self.negligible = np.minimum(tolerance * self.scale, 2.0) ** 2

    def _penalty(self, weights: Array) -> Array:
        """The cross-products of the rows √λ·eⱼ that a ridge penalty amounts to."""
        if self.stand_ins is None:
            return np.diag(weights[self.columns])
        change = np.eye(self.size)[:, self.columns]
        change[:, self.replaced] = self.stand_ins.matrix
        return change.T @ (weights[:, None] * change)

    def _penalise_levels(self, penalty: Array, cross: Array, sums: Array, weights: Array) -> None:
        """Add such a row for each level. On it, a stand-in is minus its offset."""
        weights += penalty
        if self.stand_ins is not None and self.stand_ins.offsets is not None:
            pulled = penalty[:, None] * self.stand_ins.offsets
            sums[:, self.replaced] -= pulled
            cross[np.ix_(self.replaced, self.replaced)] += self.stand_ins.offsets.T @ pulled

    def lift(self, weights: Array) -> Combination:
        """Combinations of these columns, unscaled, as combinations of the matrix's own."""
        matrix = np.zeros((self.size, weights.shape[1]))
        matrix[self.columns] = weights
        lifted = Combination(matrix, None if self.effects is None else self.effects @ weights)
        if self.stand_ins is None:
            return lifted
        matrix[self.columns[self.replaced]] = 0
        return lifted - self.stand_ins.mixed(-weights[self.replaced])


class _Factored(NamedTuple):
    """The scaled Gram's columns, as those that were kept and the others.

    The others are the skipped predictors, then the targets.
    """

    kept: Array
    others: Array
    skipped: int  # how many of the others are predictors
    inverse: Array  # R⁻¹, where RᵀR is the Gram of the kept columns
    pivots: Array  # the squared norm of each other's remainder
    growth: Array  # 1 + ‖its coefficients‖², by which its pivot amplifies rounding
    remainders: Combination  # of every column, kept ones first, after the kept ones before it


def _factor(scaled: _ScaledGram) -> _Factored:
    """Step 1: G = RᵀR on the columns with a clear pivot, and the other columns regressed on them.

    Another column g has the coefficients R⁻¹e, where e = R⁻ᵀg, and the pivot 1 - ‖e‖².
    """
    width, scale, cross = scaled.width, scaled.scale, scaled.cross
    floors = np.maximum(scaled.negligible[:width], UNRESOLVED)
    kept, inverse = inverse_root(cross[:width, :width], floors)
    rank, skipped = len(kept), width - len(kept)
    others = np.delete(np.arange(len(scale)), kept) if skipped else np.arange(width, len(scale))
    along = inverse.T @ cross[kept[:, None], others]
    if skipped:
        along[kept[:, None] > others] = 0  # a column depends only on those before it
    coefficients = inverse @ along
    pivots = cross[others, others] - (along**2).sum(axis=0)
    growth = (1 + (coefficients**2).sum(axis=0)) * (scaled.norms[others] > 0)
    weights = cross  # reuse the p × p buffer: the cross-products are no longer needed
    weights[:] = 0
    weights[kept, :rank], weights[kept, rank:] = inverse, -coefficients / scale[others]
    weights *= scale[:, None]
    weights[others, np.arange(rank, len(scale))] = 1.0
    return _Factored(kept, others, skipped, inverse, pivots, growth, scaled.lift(weights))


def inverse_root(cross: Array, floor: Array) -> tuple[Array, Array]:
    """The columns whose pivot exceeds its floor, and R⁻¹ for those, where RᵀR = `cross`."""
    with parallel.single_threaded_blas() if len(cross) in _ONE_THREAD else nullcontext():
        kept, lower = _cholesky(cross, floor)
        return kept, lapack.dtrtri(lower, lower=1, overwrite_c=1)[0].T if len(kept) else lower


def _cholesky(cross: Array, floor: Array) -> tuple[Array, Array]:
    """The columns whose pivot exceeds its floor, in their order, and their lower factor."""
    size = len(cross)
    if not (cross.diagonal() > floor).any():
        return np.zeros(0, np.intp), np.zeros((0, 0))
    lower, failed = lapack.dpotrf(cross.T, lower=1)
    if not failed and (lower.diagonal() ** 2 > floor).all():
        return np.arange(size), lower
    if size == 1:
        return np.zeros(0, np.intp), np.zeros((0, 0))
    # Halving keeps the work in LAPACK however many columns are passed over.
    half = size // 2
    first, head = _cholesky(cross[:half, :half], floor[:half])
    link = cross[first, half:]
    if len(first):
        link = solve_triangular(head, link, lower=True, check_finite=False)
    second, tail = _cholesky(cross[half:, half:] - link.T @ link, floor[half:])
    rank = len(first)
    lower = np.zeros((rank + len(second),) * 2, order="F")
    lower[:rank, :rank], lower[rank:, :rank], lower[rank:, rank:] = head, link.T[second], tail
    return np.concatenate([first, second + half]), lower


def _decide_rank(scaled: _ScaledGram, factored: _Factored, counted: int) -> Array:
    """Step 2: whether the Gram settles each of the columns that were not kept.

    A pivot is known to within `PIVOT_ERROR` times its growth. A skipped column is aliased if its
    pivot is negligible even with that error. A target is settled if its pivot, the residual sum,
    has kept enough digits, or if its error is far below the rounding in the response itself.
    """
    _, others, skipped, _, pivots, growth, _ = factored
    error, negligible = PIVOT_ERROR * growth, scaled.negligible[others]
    settled = pivots * AMPLIFICATION >= growth
    settled |= error <= BELOW_ROUNDING * negligible
    if skipped:
        aliased = (np.maximum(pivots, 0) + error <= negligible) | (others < counted)
        settled[:skipped] = aliased[:skipped]
    return settled


def _choose_stand_ins(scaled: _ScaledGram, factored: _Factored, settled: Array) -> Basis | None:
    """Step 3: the remainders to accumulate in place of the columns in doubt, if any are.

    A kept column is in doubt if its column of R⁻¹ amplifies the Gram's rounding too much, or if
    its remainder is no larger than the rounding of the values that make it.
    """
    kept, others, skipped, inverse, _, _, remainders = factored
    rank, aliased = len(kept), scaled.columns[others[:skipped]]
    amplifies = np.einsum("ij,ij->j", inverse, inverse) > AMPLIFICATION
    is_noise = ROUNDINGS * scaled.noise @ np.abs(remainders.matrix[:, :rank]) >= 1
    in_doubt = np.concatenate([amplifies | is_noise, ~settled])
    if skipped and scaled.stand_ins is not None:
        # An earlier round's stand-in may be made from a column that has since proved aliased.
        uses_aliased = remainders.matrix[aliased] != 0
        uses_aliased[np.arange(skipped), rank + np.arange(skipped)] = False
        in_doubt |= uses_aliased[settled[:skipped]].any(axis=0)
    if not in_doubt.any():
        return None

    # The targets come along, and so do the earlier stand-ins, which the new Gram must still hold.
    order = np.concatenate([kept, others])
    chosen = np.flatnonzero(in_doubt | np.isin(order, scaled.replaced) | (order >= scaled.width))
    replaces, columns = scaled.columns[order[chosen]], remainders.pick(chosen)
    for i in reversed(np.flatnonzero(settled[:skipped])):
        share = np.where(replaces == aliased[i], 0.0, columns.matrix[aliased[i]])
        if share.any():  # write the aliased column in terms of the kept ones
            columns -= remainders.pick(slice(rank + i, rank + i + 1)).mixed(share[None])
    own = np.arange(len(chosen))
    columns = columns.mixed(np.diag(1 / columns.matrix[replaces, own]))
    columns.matrix[replaces, own] = 1.0
    return Basis(replaces, columns)


def _regression(scaled: _ScaledGram, factored: _Factored) -> Regression:
    """The last round's factorisation, in terms of the matrix's own columns."""
    kept, others, skipped, _, pivots, _, remainders = factored
    width, aliased = scaled.width, scaled.columns[others[:skipped]]
    null, slack = remainders.pick(slice(len(kept), width)), np.zeros(0)
    if skipped:
        norms = np.sqrt(scaled.gram.cross[0].diagonal())
        rounding = 16 * ROUNDINGS * scaled.noise @ np.abs(null.matrix)
        slack = (SLACK_OF_COLUMN * norms[aliased] + rounding) / (norms[0] or 1.0)
    return Regression(
        residual=remainders.pick(slice(width, None)),
        ssr=np.maximum(pivots[skipped:], 0) * scaled.norms[width:] ** 2,
        root=remainders.pick(slice(len(kept))),
        kept=scaled.columns[kept],
        aliased=aliased,
        null=null,
        slack=slack,
        absorber=scaled.absorber,
        delicate=scaled.stand_ins is not None,
    )
