"""Score contributions wᵢrᵢxᵢ, whose outer products make the meat of a sandwich covariance.

The sums in `meats` and `serial` see a fit only through `Scorer`. So the same code serves one fit,
through `EstimateScorer`, and thousands of groups' fits at once.

The coordinates of a fit are orthonormal combinations of its columns, in which XᵀWX is the identity.
A batch is some rows of the data, and its block is those rows of [1 X y] as arrays. A pass reads all
the blocks once, in runs that threads share.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from lsqformula.formula.evaluate import Batch
from lsqformula.linalg.block import Block
from lsqformula.linalg.precise import Array
from lsqformula.rows.labels import Labels
from lsqformula.solving import rowwise
from lsqformula.solving.estimate import Estimate
from lsqformula.solving.problem import Problem

T = TypeVar("T")
Blocks = Iterator[tuple[Block, Batch]]


class Contributions(NamedTuple):
    """The score contributions of some rows, which lie on the last axis of every field.

    An absorbed category C(g) has no columns. A row contributes to the mean of its own level alone,
    so that part is held as one value and one level number for each row.
    """

    inner: Array  # (coordinates, rows)
    on_level: Array | None = None
    levels: Array | None = None
    groups: Array | None = None  # which fit each row belongs to, if there are many
    series: Array | None = None  # its series in a panel, for serial correlation
    steps: Array | None = None  # its time in steps of the clock, for serial correlation

    @property
    def size(self) -> int:
        return self.inner.shape[1]

    def take(self, rows: Array | slice) -> "Contributions":
        return Contributions._make(None if field is None else field[..., rows] for field in self)

    def followed_by(self, other: "Contributions") -> "Contributions":
        """Return these rows and then the other's."""
        pairs = zip(self, other)
        return Contributions._make(
            None if first is None else np.concatenate([first, second], axis=-1)
            for first, second in pairs
        )

    def scaled(self, factors: Array) -> "Contributions":
        """Return each row times its factor. `inner` is overwritten, to save a copy."""
        inner = np.multiply(self.inner, factors, out=self.inner)
        on_level = None if self.on_level is None else self.on_level * factors
        return self._replace(inner=inner, on_level=on_level)


class FittedBlock(NamedTuple):
    """A block of rows as their fit sees them."""

    regressors: Contributions  # xᵢ, which is the contribution if wᵢrᵢ = 1
    residuals: Array
    leverage: Array | None = None  # xᵢᵀ(XᵀWX)⁻¹xᵢ, without the row's own weight


class Scorer(Protocol):
    """One fit, or a fit for each group. It holds no rows, so it can be sent to workers."""

    width: int  # the number of coordinates
    levels: int  # the number of absorbed levels that get standard errors
    groups: Labels | None  # numbers the fits, if there are many
    extra_columns: int  # how much wider `evaluate` makes a block, which sets the size of blocks
    full_leverage: float  # above this leverage h, 1 - h has too few digits to divide by

    def evaluate(self, block: Block, with_leverage: bool = False) -> FittedBlock:
        """Return a block's regressors and residuals, in arrays that the caller may overwrite."""

    def traces(self, meat: Array) -> Any:
        """Return the trace of the fit's meat, or of each group's, in orthonormal coordinates."""


class EstimateScorer:
    """The `Scorer` of one fit, in the coordinates in which XᵀWX is the identity."""

    groups: Labels | None = None
    full_leverage = 1 - 1e-10

    def __init__(self, estimate: Estimate) -> None:
        self.estimate = estimate
        self.width = self.extra_columns = estimate.coordinates
        # The levels of C(g) are coefficients with standard errors. Those after a bar are not.
        self.levels = (
            0
            if estimate.design.effects or estimate.design.absorbs_random
            else estimate.design.absorbed_levels
        )

    def evaluate(self, block: Block, with_leverage: bool = False) -> FittedBlock:
        """Return a block's coordinates and residuals, and on request its leverages."""
        estimate = self.estimate
        regression = estimate.regression
        residuals = regression.residuals(block)[0]
        if with_leverage:
            inner, leverage = rowwise.leverages(estimate, block)
        else:
            inner, leverage = regression.coordinates(block), None
        if regression.absorber is None or not self.levels:
            return FittedBlock(Contributions(inner), residuals, leverage)
        # A row also moves the mean of its own level of C(g), by 1/Σw of that level.
        on_level = regression.absorber.leverage(block)
        if estimate.baseline is not None:
            # Every contrast involves the reference level, so its mean is a coordinate too.
            inner = np.vstack([inner, on_level * (block.levels == estimate.baseline)])
        return FittedBlock(Contributions(inner, on_level, block.levels), residuals, leverage)

    def traces(self, meat: Array) -> Any:
        """Return a meat's trace, without the coordinate that a reference level's mean may add."""
        return meat.diagonal()[: len(self.estimate.regression.root)].sum()


def of_block(scorer: Scorer, block: Block) -> Contributions:
    """Return wᵢrᵢxᵢ for each row of a block."""
    regressors, residuals, _ = scorer.evaluate(block)
    return regressors.scaled(residuals if block.weights is None else residuals * block.weights)


def reduce_blocks(
    problem: Problem,
    scorer: Scorer,
    task: Callable[[Blocks], T],
    merge: Callable[[T, T], T],
    shortest_run: int = 0,
) -> T:
    """Make one pass, merging `task` over runs of blocks that carry each row's group, if any."""
    return problem.reduce_pairs(task, merge, scorer.extra_columns, shortest_run, scorer.groups)
