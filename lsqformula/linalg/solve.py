"""The normal equations, solved without their usual loss of accuracy.

A column that is nearly a combination of earlier ones loses its digits in the Gram. Such a column
is replaced by what remains of it, formed from the rows in extended precision, and the Gram is
accumulated again (CholeskyQR2, on those columns alone). The response is one more column: its
remainder is the residual, so the same step refines θ and the residual sum. Rank is decided on
remainders that the Gram resolves.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from lsqformula.linalg.block import Block, Combination
from lsqformula.linalg.cholesky import inverse_root
from lsqformula.linalg.gram import AMPLIFICATION, Basis, Gram
from lsqformula.linalg.precise import EPS, Array

# A remainder within this many roundings of the values involved is no information.
ROUNDINGS = 4.0
# A pivot below this share of its column's squares is left for the next pass.
UNRESOLVED = 1e-9
_MOST_PASSES = 8


class Rounding(NamedTuple):
    """The rounding in each column's stored values: a share of each, plus an amount a row."""

    relative: Array
    absolute: Array
    measure: Callable[[], Array] | None = None  # a costlier `absolute`, for when rank is in doubt

    def norms(self, gram: Gram) -> Array:
        """The norm of each column's rounding over the rows of a Gram."""
        norms = np.sqrt(gram.cross[0].diagonal()[: len(self.relative)])
        return self.relative * norms + self.absolute * norms[0]

    def of_batch(self, columns: Array, shift: Array, weight: Array) -> tuple[float, Array]:
        """Bounds on some columns' relative and other rounding, in systems shifted further."""
        relative, shift = self.relative[columns], shift[: len(columns)]
        size = np.maximum(shift.max(axis=1), -shift.min(axis=1))
        absolute = (self.absolute[columns] + relative * size) * np.sqrt(weight.max())
        return relative.max(initial=0.0), absolute


class System(NamedTuple):
    """Which columns of a Gram are regressed on which."""

    columns: Array  # in the order that decides rank
    targets: Array
    rounding: Rounding
    absorb: bool = False  # eliminate the Gram's groups first
    counted: int = 0  # leading columns of counts, whose rank the first Gram settles
    penalty: Array | None = None  # ridge weight of each column


@dataclass(frozen=True)
class Regression:
    """A least squares solution, as combinations of the matrix's columns."""

    residual: Combination  # one for each target
    ssr: Array  # includes the penalty, if any
    root: Combination  # an orthonormal basis of the span: root @ root.T inverts the Gram
    kept: Array
    aliased: Array
    null: Combination  # for each aliased column, its relation to earlier ones
    slack: Array  # how far a row may miss each relation by rounding alone
    group_weights: Array | None = None
    delicate: bool = False  # whether the combinations cancel enough to need extended precision
    low: Array | None = None  # further digits of `residual.matrix`

    @property
    def rank(self) -> int:
        groups = 0 if self.group_weights is None else np.count_nonzero(self.group_weights)
        return len(self.kept) + int(groups)

    def target(self, which: int) -> "Regression":
        """The solution for one of several targets."""
        one = slice(which, which + 1)
        low = None if self.low is None else self.low[:, one]
        return replace(self, residual=self.residual.pick(one), ssr=self.ssr[one], low=low)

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
        known = None if self.group_weights is None else self.group_weights[block.groups] > 0
        if not len(self.aliased):
            return known
        size = np.abs(self.null.matrix[: len(block.dense)].T) @ np.abs(block.dense)
        obeys = (np.abs(self.null.of(block)) <= self.slack[:, None] + 1e-9 * size).all(axis=0)
        return obeys if known is None else obeys & known


def solve(system: System, gram: Gram, regram: Callable[[Basis], Gram]) -> Regression:
    """Solve from a Gram of one key. `regram` passes over the same rows again, if needed."""
    for _ in range(_MOST_PASSES):
        solution, better = _attempt(system, gram)
        if better is None:
            break
        measure = system.rounding.measure
        if measure is not None:
            absolute = np.maximum(system.rounding.absolute, measure())
            system = system._replace(rounding=Rounding(system.rounding.relative, absolute))
        gram = regram(better)
    return solution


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


class _View:
    """A system's part of a Gram, with stand-ins where they apply, scaled to a unit diagonal."""

    def __init__(self, system: System, gram: Gram) -> None:
        self.size = len(system.rounding.relative)
        self.columns = np.concatenate([system.columns, system.targets])
        self.replaced, self.stand_ins, index = stand_ins(system, gram)
        cross = gram.cross[0][index[:, None], index]
        if system.penalty is not None:
            cross += self._penalty(system.penalty)
        self.norms = np.sqrt(cross.diagonal())
        self.scale = 1 / np.where(self.norms > 0, self.norms, 1.0)
        self.means = self.group_weights = None
        if system.absorb:
            sums, self.group_weights = gram.sums[0][:, index], gram.sums[0, :, 0].copy()
            self.means = sums / np.where(self.group_weights > 0, self.group_weights, 1.0)[:, None]
            cross -= sums.T @ self.means
        cross *= self.scale
        cross *= self.scale[:, None]
        self.cross = cross

    def _penalty(self, weights: Array) -> Array:
        if self.stand_ins is None:
            return np.diag(weights[self.columns])
        change = np.eye(self.size)[:, self.columns]
        change[:, self.replaced] = self.stand_ins.matrix
        return change.T @ (weights[:, None] * change)

    def lift(self, weights: Array) -> Combination:
        """Combinations of the view's columns, as combinations of the matrix's own."""
        matrix = np.zeros((self.size, weights.shape[1]))
        matrix[self.columns] = weights
        lifted = Combination(matrix, None if self.means is None else self.means @ weights)
        if self.stand_ins is None:
            return lifted
        matrix[self.columns[self.replaced]] = 0
        return lifted - self.stand_ins.mixed(-weights[self.replaced])


def _attempt(system: System, gram: Gram) -> tuple[Regression, Basis | None]:
    """The solution that this Gram gives, and a better basis if it cannot be trusted."""
    view = _View(system, gram)
    p, scale = len(system.columns), view.scale
    noise = system.rounding.norms(gram)
    tolerance = ROUNDINGS * noise[view.columns]
    if view.stand_ins is not None:
        tolerance[view.replaced] = ROUNDINGS * noise @ np.abs(view.stand_ins.matrix)
    negligible = np.minimum(tolerance * scale, 2.0) ** 2
    kept, inverse = inverse_root(view.cross[:p, :p], np.maximum(negligible[:p], UNRESOLVED))

    # The skipped columns and the targets, each regressed on the kept columns before it.
    others, skips = np.arange(p, len(scale)), p - len(kept)
    if skips:
        others = np.delete(np.arange(len(scale)), kept)
    effects = inverse.T @ view.cross[kept[:, None], others]
    if skips:
        effects[kept[:, None] > others] = 0
    shares = inverse @ effects
    pivots = view.cross[others, others] - (effects**2).sum(axis=0)
    growth = (1 + (shares**2).sum(axis=0)) * (view.norms[others] > 0)
    weights = view.cross  # which is large, and has served
    weights[:] = 0
    weights[kept, : len(kept)], weights[kept, len(kept) :] = inverse, -shares / scale[others]
    weights *= scale[:, None]
    weights[others, np.arange(len(kept), len(scale))] = 1.0
    lifted = view.lift(weights)
    root, null = lifted.pick(slice(len(kept))), lifted.pick(slice(len(kept), p))
    aliased = view.columns[others[:skips]]
    slack = np.zeros(0)
    if skips:
        norms = np.sqrt(gram.cross[0].diagonal())
        slack = 1e-8 * norms[aliased] + 16 * ROUNDINGS * noise @ np.abs(null.matrix)
        slack /= norms[0] or 1.0
    solution = Regression(
        residual=lifted.pick(slice(p, None)),
        ssr=np.maximum(pivots[skips:], 0) * view.norms[p:] ** 2,
        root=root,
        kept=view.columns[kept],
        aliased=aliased,
        null=null,
        slack=slack,
        group_weights=view.group_weights,
        delicate=view.stand_ins is not None,
    )

    error = 32 * EPS * growth
    settled = (np.maximum(pivots, 0) + error <= negligible[others]) | (others < system.counted)
    settled[skips:] = pivots[skips:] * AMPLIFICATION >= growth[skips:]
    settled[skips:] |= error[skips:] <= 1e-4 * negligible[p:]
    shaky = np.einsum("ij,ij->j", inverse, inverse) > AMPLIFICATION
    shaky |= ROUNDINGS * noise @ np.abs(root.matrix) >= 1
    doubtful = np.concatenate([shaky, ~settled])
    order = np.concatenate([kept, others])
    if skips and view.stand_ins is not None:
        # A stand-in may lean on a column that has since proved aliased.
        leans = lifted.matrix[aliased] != 0
        leans[np.arange(skips), len(kept) + np.arange(skips)] = False
        doubtful |= leans[settled[:skips]].any(axis=0)
    if not doubtful.any():
        return solution, None

    doubtful |= np.isin(order, view.replaced) | (order >= p)
    chosen = np.flatnonzero(doubtful)
    replaces, better = view.columns[order[chosen]], lifted.pick(chosen)
    for i in reversed(np.flatnonzero(settled[:skips])):
        lean = np.where(replaces == aliased[i], 0.0, better.matrix[aliased[i]])
        if lean.any():
            better -= null.pick(slice(i, i + 1)).mixed(lean[None])
    own = np.arange(len(chosen))
    better = better.mixed(np.diag(1 / better.matrix[replaces, own]))
    better.matrix[replaces, own] = 1.0
    return solution, Basis(replaces, better)
