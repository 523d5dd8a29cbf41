"""The normal equations, solved without their usual loss of accuracy.

The Gram is the weighted cross-products of the columns [1 X y]. Forming it squares the condition
number, so a column that is nearly a combination of earlier ones loses its digits there. A column's
remainder is its residual after regression on the earlier ones. Each round of `solve` has three
steps:

1. `_factor` makes a Cholesky factorisation, passing over columns that seem to add nothing.
2. `_decide_rank` finds which of those columns, and which responses, the Gram really settles.
3. `_reorthogonalise` replaces each column in doubt by its remainder after the earlier ones.

The remainders are formed from the rows in extended precision, and the Gram is accumulated again.
That is CholeskyQR2 (Fukaya, Nakatsukasa, Yanagisawa and Yamamoto, 2014), on those columns alone.
The response is one more column: its remainder is the residual, so the same round refines θ and the
residual sum. Most problems need one round.

A target is a column that is regressed on the others. A column's pivot is the squared norm of its
remainder, and the column is aliased if that is no more than the rounding in the data could leave.

A `Combination` is a set of linear functions of a row, given by a (columns, functions) `matrix`, and
can be evaluated on any `Block` of rows. An absorbed category has no columns: its level means are
subtracted from the others, and a combination holds them as its `offsets`.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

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

    relative: Array  # (columns,), as is `absolute`
    absolute: Array
    measure: Callable[[], Array] | None = None  # a costlier `absolute`, for when rank is in doubt

    def norms(self, gram: Gram) -> Array:
        """Return the norm of each column's rounding, relative·‖x‖ + absolute·√Σw, for a Gram."""
        norms = np.sqrt(gram.cross[0].diagonal()[: len(self.relative)])
        return self.relative * norms + self.absolute * norms[0]


class System(NamedTuple):
    """A regression to solve: which columns of a Gram are regressed on which, and any penalty."""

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
    ssr: Array  # Σwr² for each target, plus the penalty if there is one
    root: Combination  # R⁻¹, for the Gram RᵀR; it gives an orthonormal basis of the span
    kept: Array  # the predictors that have coefficients
    aliased: Array  # those that earlier ones span
    null: Combination  # for each aliased column, its relation to earlier ones
    slack: Array  # how far a row may miss each relation by rounding alone
    absorber: Absorber | None = None
    needs_extended_precision: bool = False  # whether the combinations cancel so much
    low: Array | None = None  # further digits of `residual.matrix`

    @property
    def rank(self) -> int:
        """The number of columns kept, plus the rank of any absorbed effects."""
        return len(self.kept) + (0 if self.absorber is None else self.absorber.rank)

    def target(self, which: int) -> "Regression":
        """Return the regression of one of several targets."""
        if len(self.ssr) == 1:
            return self
        one = slice(which, which + 1)
        low = None if self.low is None else self.low[:, one]
        return replace(self, residual=self.residual.pick(one), ssr=self.ssr[one], low=low)

    def with_residual(self, residual: Combination) -> "Regression":
        """Return this regression with other coefficients, such as another estimator's."""
        return replace(self, residual=residual, low=None)

    def with_normalised_effects(self) -> "Regression":
        """Return the same fit, with its absorbed effects shifted to the form that is reported."""
        if self.absorber is None:
            return self
        return self.with_residual(self.absorber.normalised(self.residual))

    def unrestricted(self) -> "Regression":
        """Return a copy that predicts every row, by counting aliased coefficients as zero."""
        null = self.null.pick(slice(0))
        return replace(
            self, aliased=self.aliased[:0], null=null, slack=self.slack[:0], absorber=None
        )

    def residuals(self, block: Block) -> Array:
        """Return a block's residuals, with the axes (targets, rows).

        On a block without the targets' columns, those count as zero.
        """
        values = self.residual.of(block, precise=self.needs_extended_precision)
        if self.needs_extended_precision and self.low is not None:
            values += Combination(self.low).of(block)
        return values

    def coordinates(self, block: Block) -> Array:
        """Return a block's rows in the orthonormal basis, R⁻ᵀx, with the axes (rank, rows)."""
        return self.root.of(block, precise=self.needs_extended_precision)

    def determines(self, block: Block) -> Array | None:
        """Return a mask of the rows whose prediction is estimable, or None if any row's is.

        Such a row lies in the span of the fitted rows: it obeys the relation of every aliased
        column, and its absorbed levels had rows in the fit.
        """
        known = None if self.absorber is None else self.absorber.knows(block)
        if not len(self.aliased):
            return known
        size = np.abs(self.null.matrix[: len(block.dense)].T) @ np.abs(block.dense)
        allowed = self.slack[:, None] + SLACK_OF_ROW * size
        obeys = (np.abs(self.null.of(block)) <= allowed).all(axis=0)
        return obeys if known is None else obeys & known


def solve(system: System, gram: Gram, regram: Callable[[Basis], Gram]) -> Regression:
    """Solve a least squares system from the Gram of its rows, which must not be split by fold.

    If the Gram has too few digits, `regram` is called to accumulate it again over the same rows,
    with the remainders in a `Basis` as further columns.
    """
    for _ in range(MOST_ROUNDS):
        scaled = _ScaledGram(system, gram)
        factored = _factor(scaled)
        settled = _decide_rank(scaled, factored, system.counted)
        basis = _reorthogonalise(scaled, factored, settled)
        if basis is None:
            break
        measure = system.rounding.measure
        if measure is not None:
            absolute = np.maximum(system.rounding.absolute, measure())
            system = system._replace(rounding=Rounding(system.rounding.relative, absolute))
        gram = regram(basis)
    return _regression(scaled, factored)


def usable_basis(system: System, gram: Gram) -> tuple[Array, Combination | None, Array]:
    """Find which of the remainders that a Gram already holds can replace a system's columns.

    The Gram may have been made for another system, such as a larger model. Counting the system's
    predictors and then its targets, return the positions of those that are replaced, the
    combinations that replace them, and the Gram column to read for each position.
    """
    index = np.concatenate([system.columns, system.targets])
    basis = gram.basis
    if basis is None or (basis.columns.offsets is not None and not system.absorb):
        return np.zeros(0, np.intp), None, index
    size = len(basis.columns.matrix)
    place = np.full(size, len(index))
    place[index] = np.arange(len(index))
    replaced = place[basis.replaces]
    involved = basis.columns.matrix != 0
    involved[basis.replaces, np.arange(len(replaced))] = False
    # A remainder serves if it was made from earlier columns of this system alone.
    foreign = involved & (place[:, None] >= np.minimum(replaced, len(system.columns)))
    # A column of zeros, as for a level that a fold lacks, is already exact.
    present = gram.cross[0].diagonal()[basis.replaces] > 0
    usable = np.flatnonzero((replaced < len(index)) & present & ~foreign.any(axis=0))
    index[replaced[usable]] = size + usable
    return replaced[usable], basis.columns.pick(usable), index


class _ScaledGram:
    """A system's part of a Gram, penalised, with effects absorbed, and scaled to unit columns.

    Its columns are the system's `width` predictors, then its targets. Those at the positions
    `replaced` are reorthogonalised, and `basis` gives them in terms of the matrix's own.
    """

    def __init__(self, system: System, gram: Gram) -> None:
        """Take the system's columns, add its penalty, subtract any level means, and scale."""
        self.gram = gram
        self.size = len(system.rounding.relative)  # the number of the matrix's own columns
        self.width = len(system.columns)
        self.columns = np.concatenate([system.columns, system.targets])
        self.replaced, self.basis, index = usable_basis(system, gram)
        cross = gram.cross[0][index[:, None], index]
        if system.penalty is not None:
            cross += self._penalty(system.penalty)
        self.absorber: Absorber | None = None
        self.effects: Array | None = None
        if system.absorb:
            sums = gram.sums[0][:, index]
            weights = gram.sums[0, :, 0].copy()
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
        if self.basis is not None:
            tolerance[self.replaced] = ROUNDINGS * self.noise @ np.abs(self.basis.matrix)
        self.negligible = np.minimum(tolerance * self.scale, 2.0) ** 2

    def _penalty(self, weights: Array) -> Array:
        """Return the cross-products of the rows √λⱼ·eⱼ that a ridge penalty amounts to."""
        if self.basis is None:
            return np.diag(weights[self.columns])
        change = np.eye(self.size)[:, self.columns]
        change[:, self.replaced] = self.basis.matrix
        return change.T @ (weights[:, None] * change)

    def _penalise_levels(self, penalty: Array, cross: Array, sums: Array, weights: Array) -> None:
        """Add a ridge penalty on the absorbed levels, in place, as a row √λ·e for each level.

        On such a row, a reorthogonalised column is minus its offset for that level.
        """
        weights += penalty
        if self.basis is not None and self.basis.offsets is not None:
            pulled = penalty[:, None] * self.basis.offsets
            sums[:, self.replaced] -= pulled
            cross[np.ix_(self.replaced, self.replaced)] += self.basis.offsets.T @ pulled

    def lift(self, weights: Array) -> Combination:
        """Return the combinations that have some weights on these columns, in the matrix's own.

        `weights` is (these columns, combinations), and applies before scaling. Any absorbed means
        and remainders are written out, so that the result can be evaluated on the rows.
        """
        matrix = np.zeros((self.size, weights.shape[1]))
        matrix[self.columns] = weights
        lifted = Combination(matrix, None if self.effects is None else self.effects @ weights)
        if self.basis is None:
            return lifted
        matrix[self.columns[self.replaced]] = 0
        return lifted - self.basis.mixed(-weights[self.replaced])


class _Factored(NamedTuple):
    """A Cholesky factorisation of the scaled Gram's kept columns, with the others regressed on it.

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
    """Factor G = RᵀR on the columns with a clear pivot, and regress the other columns on them.

    Another column g has the coefficients R⁻¹e, where e = R⁻ᵀg, and the pivot 1 − ‖e‖².
    """
    width = scaled.width
    scale = scaled.scale
    cross = scaled.cross
    floors = np.maximum(scaled.negligible[:width], UNRESOLVED)
    kept, inverse = inverse_root(cross[:width, :width], floors)
    rank = len(kept)
    skipped = width - rank
    others = np.delete(np.arange(len(scale)), kept) if skipped else np.arange(width, len(scale))
    along = inverse.T @ cross[kept[:, None], others]
    if skipped:
        along[kept[:, None] > others] = 0  # a column depends only on those before it
    coefficients = inverse @ along
    pivots = cross[others, others] - (along**2).sum(axis=0)
    growth = (1 + (coefficients**2).sum(axis=0)) * (scaled.norms[others] > 0)

    # The remainders, as combinations of the unscaled columns: of norm 1 for the kept columns, and
    # with a weight of 1 on the column itself for the others.
    weights = cross  # reuse the p × p buffer: the cross-products are no longer needed
    weights[:] = 0
    weights[kept, :rank] = inverse
    weights[kept, rank:] = -coefficients / scale[others]
    weights *= scale[:, None]
    weights[others, np.arange(rank, len(scale))] = 1.0
    return _Factored(kept, others, skipped, inverse, pivots, growth, scaled.lift(weights))


def inverse_root(cross: Array, floor: Array) -> tuple[Array, Array]:
    """Return the columns whose pivot exceeds its `floor`, and R⁻¹ for their cross-products RᵀR."""
    with parallel.single_threaded_blas() if len(cross) in _ONE_THREAD else nullcontext():
        kept, lower = _cholesky(cross, floor)
        return kept, lapack.dtrtri(lower, lower=1, overwrite_c=1)[0].T if len(kept) else lower


def _cholesky(cross: Array, floor: Array) -> tuple[Array, Array]:
    """Factor a Gram in column order, skipping each column whose pivot is not above its `floor`.

    Return the columns kept, and their lower triangular factor. If LAPACK meets a small pivot, the
    first half is factored, and then its Schur complement. That keeps the work in LAPACK however
    many columns are skipped.
    """
    size = len(cross)
    if not (cross.diagonal() > floor).any():
        return np.zeros(0, np.intp), np.zeros((0, 0))
    lower, failed = lapack.dpotrf(cross.T, lower=1)
    large = lower.diagonal() ** 2 > floor
    if not failed and large.all():
        return np.arange(size), lower
    if failed in (0, size) and large[:-1].all():  # only the last is skipped, as a last level is
        return np.arange(size - 1), np.asfortranarray(lower[:-1, :-1])
    half = size // 2
    first, first_factor = _cholesky(cross[:half, :half], floor[:half])
    off_diagonal = cross[first, half:]
    if len(first):
        off_diagonal = lapack.dtrtrs(first_factor, off_diagonal, lower=1)[0]
    second, second_factor = _cholesky(
        cross[half:, half:] - off_diagonal.T @ off_diagonal, floor[half:]
    )
    rank = len(first)
    lower = np.zeros((rank + len(second),) * 2, order="F")
    lower[:rank, :rank] = first_factor
    lower[rank:, :rank] = off_diagonal.T[second]
    lower[rank:, rank:] = second_factor
    return np.concatenate([first, second + half]), lower


def _decide_rank(scaled: _ScaledGram, factored: _Factored, counted: int) -> Array:
    """Return a mask of the skipped columns and targets whose pivots the Gram settles.

    A pivot is known to within `PIVOT_ERROR` times its growth. A skipped column is aliased if its
    pivot is negligible even with that error. A target is settled if its pivot, the residual sum,
    has kept enough digits, or if its error is far below the rounding in the response itself.
    """
    _, others, skipped, _, pivots, growth, _ = factored
    error = PIVOT_ERROR * growth
    negligible = scaled.negligible[others]
    settled = pivots * AMPLIFICATION >= growth
    settled |= error <= BELOW_ROUNDING * negligible
    if skipped:
        aliased = (np.maximum(pivots, 0) + error <= negligible) | (others < counted)
        settled[:skipped] = aliased[:skipped]
    return settled


def _reorthogonalise(scaled: _ScaledGram, factored: _Factored, settled: Array) -> Basis | None:
    """Choose the remainders to accumulate in place of the columns in doubt, or None if none is.

    A kept column is in doubt if its column of R⁻¹ amplifies the Gram's rounding too much, or if its
    remainder is no larger than the rounding of the values that make it.
    """
    kept, others, skipped, inverse, _, _, remainders = factored
    rank = len(kept)
    aliased = scaled.columns[others[:skipped]]
    amplifies = np.einsum("ij,ij->j", inverse, inverse) > AMPLIFICATION
    is_noise = ROUNDINGS * scaled.noise @ np.abs(remainders.matrix[:, :rank]) >= 1
    in_doubt = np.concatenate([amplifies | is_noise, ~settled])
    if skipped and scaled.basis is not None:
        # An earlier round's remainder may be made from a column that has since proved aliased.
        uses_aliased = remainders.matrix[aliased] != 0
        uses_aliased[np.arange(skipped), rank + np.arange(skipped)] = False
        in_doubt |= uses_aliased[settled[:skipped]].any(axis=0)
    if not in_doubt.any():
        return None

    # The targets come along, and so do the earlier remainders, which the new Gram must still hold.
    order = np.concatenate([kept, others])
    chosen = np.flatnonzero(in_doubt | np.isin(order, scaled.replaced) | (order >= scaled.width))
    replaces = scaled.columns[order[chosen]]
    columns = remainders.pick(chosen)
    for i in reversed(np.flatnonzero(settled[:skipped])):
        share = np.where(replaces == aliased[i], 0.0, columns.matrix[aliased[i]])
        if share.any():  # write the aliased column in terms of the kept ones
            columns -= remainders.pick(slice(rank + i, rank + i + 1)).mixed(share[None])
    # Give each remainder a weight of exactly 1 on the column that it replaces.
    numbers = np.arange(len(chosen))
    columns = columns.mixed(np.diag(1 / columns.matrix[replaces, numbers]))
    columns.matrix[replaces, numbers] = 1.0
    return Basis(replaces, columns)


def _regression(scaled: _ScaledGram, factored: _Factored) -> Regression:
    """Read the result from the last round's factorisation, in the matrix's own columns."""
    kept, others, skipped, _, pivots, _, remainders = factored
    width = scaled.width
    aliased = scaled.columns[others[:skipped]]
    null = remainders.pick(slice(len(kept), width))
    slack = np.zeros(0)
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
        needs_extended_precision=scaled.basis is not None,
    )
