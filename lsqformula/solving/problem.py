"""A design on some rows: the matrix that the solver sees, which is never built.

A Problem fills blocks of that matrix in a pass, keeps their Gram, and solves from it. Its folds are
in `held_out`.

A block is some rows of [1 X y], as arrays. A `residual` is a combination of those columns: −θ on
the predictors, and 1 on the response.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from lsqformula import limits, parallel
from lsqformula.errors import check_limit
from lsqformula.formula import origin
from lsqformula.formula.design import Design
from lsqformula.formula.evaluate import Batch
from lsqformula.formula.expression import Node
from lsqformula.formula.fill import Filler, variables
from lsqformula.formula.rounding import (
    has_nearly_constant_column,
    inherited_rounding,
    relative_rounding,
)
from lsqformula.linalg import gram as grams
from lsqformula.linalg import refinement
from lsqformula.linalg.absorb import HEAVIEST, Absorber
from lsqformula.linalg.block import Block, Combination, Matrix, Shape, Sparse
from lsqformula.linalg.gram import Basis, Gram
from lsqformula.linalg.precise import Array
from lsqformula.linalg.solve import Regression, Rounding, System, solve
from lsqformula.parallel import cached_property
from lsqformula.rows.rows import Rows
from lsqformula.rows.splits import Fold, KeyFilter, Keys, KFold, Scheme, Split
from lsqformula.solving import effects, faults, unseen

T = TypeVar("T")
Rewrite = Callable[[Block, Batch], Block]
# Enough rows to see each column's size and offset.
SAMPLE_ROWS = 128
# Ten times the nanoseconds that a number in a Gram costs to allocate and merge.
_MERGE_COST = 20
# With so many rows and under so many columns, the passes take far longer than the solves.
_TALL, _MANY_COLUMNS = 100_000, 500
# Refinement is free up to this many values; raw powers, whose conversion cancels, get more.
_POLISHED_CELLS, _POLISHED_POWER_CELLS = 2_000, 500_000
# A baseline's weight is the total less that of the other levels, so it is known to about this.
_BASELINE_ROUNDING = 1e-9


def block_of(filler: Filler, batch: Batch, weights: Node | None = None) -> Block:
    """Return a batch of rows as the solver's arrays."""
    dense, entries, levels = filler(batch)
    sparse = tuple(Sparse(*entry) for entry in entries)
    design = filler.design
    values = variables(design.absorbed_terms, batch) if design.absorbs_random else None
    return Block(dense, sparse, weights and batch.evaluate(weights), levels, level_values=values)


class FoldPlan(NamedTuple):
    """Where the folds of a Problem's rows come from."""

    splits: Sequence[Split] = ()  # the folds of these rows, or of all if `outer` is given
    outer: Fold | None = None  # the fold whose training rows these are
    scheme: Scheme | None = None  # makes other folds, if a choice needs more than those

    def inner_splits(self, rows: Rows) -> Sequence[Split]:
        """Return the folds on which to make a choice: those that the rows have, if two or more."""
        splits = [s if self.outer is None else s.within(self.outer) for s in self.splits]
        if sum(len(split.folds) for split in splits) > 1:
            return splits
        return (self.scheme or KFold(5)).splits(rows)


@dataclass(frozen=True, eq=False)
class Problem:
    """A design on some rows, with their Gram. It can pass over the rows again.

    The Gram is accumulated on first use. With `keys`, that one pass gives a Gram for each key, so
    any fold or group is a sum of those. Only the cached Gram ever changes: a solve may replace it
    by one of the same rows in a better-conditioned basis.
    """

    design: Design
    rows: Rows
    keys: Keys | None = None
    plan: FoldPlan = FoldPlan()  # noqa: RUF009
    rewrite: Rewrite | None = None  # gives each block other weights or columns
    whole: "Problem | None" = None  # the problem whose Grams by key hold these rows
    chosen: Array | None = None  # and the keys that they have there
    provisional: bool = False  # whether it is a step of Newton's method, which needs no polish
    dispersion: float | None = None  # σ², if a family fixes it, so that it is not estimated

    @property
    def shape(self) -> Shape:
        layout = self.design.layout
        return Shape(layout.size, layout.dense, self.design.absorbed_levels)

    # Passes over the rows

    def limit_blas_threads(self) -> AbstractContextManager[None]:
        """Hold BLAS to one thread, if the passes over the rows are most of the work, or REML is.

        After each call of BLAS, its idle threads would spin on the cores that the next pass needs.
        REML takes turns between NumPy's BLAS and SciPy's, whose idle threads stall each other.
        """
        tall = self.rows.size_hint >= _TALL and self.shape.columns < _MANY_COLUMNS
        by_reml = self.design.penalised and self.shape.dense < grams.WIDE
        return parallel.single_threaded_blas() if tall or by_reml else nullcontext()

    def reduce(
        self, task: Callable[[Iterator[Block]], T], merge: Callable[[T, T], T], extra: int = 0
    ) -> T:
        """Merge `task` over runs of blocks. It may overwrite them, and adds `extra` columns."""
        return self.reduce_pairs(lambda pairs: task(block for block, _ in pairs), merge, extra)

    def reduce_pairs(
        self,
        task: Callable[[Iterator[tuple[Block, Batch]]], T],
        merge: Callable[[T, T], T],
        extra: int = 0,
        span: int = 0,
        keys: Keys | None = None,
    ) -> T:
        """As `reduce`, with each block's batch beside it, in runs of at least `span` rows."""
        # Only these travel to a cluster's workers, never the rows.
        design = self.design
        rewrite = self.rewrite
        weights = self.rows.selection.weights

        def pairs(batches: Iterator[Batch]) -> Iterator[tuple[Block, Batch]]:
            filler = Filler(design)
            for batch in batches:
                block = block_of(filler, batch, weights)
                if keys is not None:
                    block = block._replace(keys=batch.of(keys.of(batch.table)))
                yield block if rewrite is None else rewrite(block, batch), batch

        shape = self.shape._replace(keys=keys.count) if keys else self.shape
        size = grams.block_rows(
            design.layout.numbers_per_row + extra, self.rows.size_hint, shape.keys
        )
        span = max(span, _shortest_run(shape, design.layout.numbers_per_row))
        serial = shape.dense >= grams.WIDE  # then BLAS has the threads
        return self.rows.reduce(lambda batches: task(pairs(batches)), merge, size, span, serial)

    def accumulate(self, basis: Basis | None = None, keys: Keys | None = None) -> Gram:
        """Return a new Gram from one pass, by key if there are any. Raise if it is not finite."""
        if (gram := self.finite_gram(basis, keys)) is None:
            raise faults.diagnose_gram(self.design, self.rows)
        return gram

    def finite_gram(self, basis: Basis | None = None, keys: Keys | None = None) -> Gram | None:
        """Return a new Gram from one pass, or None if some value is missing or infinite."""
        shape = self.shape._replace(keys=keys.count) if keys else self.shape
        if _cells(shape) > limits.GRAM_CELLS:
            widest = sorted(self.design.pieces, key=lambda piece: -piece.width)[:2]
            terms = " and ".join(piece.term for piece in widest)
            what = (
                f"With {terms}, the Grams of {shape.keys:,} fold(s) or group(s) hold {{}} numbers"
            )
            remedy = "Merge rare levels, or use fewer folds."
            check_limit(_cells(shape), limits.GRAM_CELLS, what, remedy)
        gram = grams.accumulate(self if keys is None else _ByKey(self, keys, shape), basis)
        return gram if np.isfinite(gram.cross.diagonal(axis1=1, axis2=2)).all() else None

    @property
    def by_key(self) -> Matrix:
        """These rows as a matrix whose blocks carry their keys."""
        assert self.keys is not None
        return _ByKey(self, self.keys, self.shape._replace(keys=self.keys.count))

    @cached_property
    def keyed(self) -> Gram:
        """The Gram of each key."""
        return self.accumulate(keys=self.keys) if self.whole is None else self.whole.keyed

    @cached_property
    def gram(self) -> Gram:
        """The Gram of all these rows, in the best basis found so far."""
        return self.keyed.over(self.chosen)

    def _regram(self, basis: Basis) -> Gram:
        """Accumulate again in a better basis: by key, so that folds gain from the pass too."""
        if self.whole is None:
            vars(self)["keyed"] = self.accumulate(basis, self.keys)
        vars(self)["gram"] = self.keyed.over() if self.whole is None else self.accumulate(basis)
        return self.gram

    def squares(self, combination: Combination) -> float:
        """Return Σw·c² for one combination c: from the Gram, or from the rows if that cancels."""
        value = self.gram.squares(combination) if self.design.has_one_level_a_row else None
        return self.squares_from_rows(combination, precise=True) if value is None else value

    def squares_from_rows(self, combination: Combination, precise: bool = False) -> float:
        """Return Σw·c² for one combination c, from a pass."""

        def task(blocks: Iterator[Block]) -> float:
            values = ((combination.of(b, precise=precise)[0], b.weights) for b in blocks)
            return float(sum(c @ (c if w is None else c * w) for c, w in values))

        return self.reduce(task, float.__add__)

    # Least squares on the Gram

    @cached_property
    def rounding(self) -> Rounding:
        """How finely each column's values were stored, which decides rank."""
        if self.whole is not None:
            return self.whole.rounding
        design = self.design
        relative = relative_rounding(design, self.rows.head)
        absolute = relative * np.abs(design.shift * design.scale)
        measure = partial(_inherited_rounding, design, self.rows)
        if design.shifted_columns and has_nearly_constant_column(
            design, self.rows.sample_rows(SAMPLE_ROWS)
        ):
            return Rounding(relative, np.maximum(absolute, measure()))
        return Rounding(relative, absolute, measure)

    @cached_property
    def absorber(self) -> Absorber | None:
        """The solver for two or more effects, from a pass. The Gram has all that one needs."""
        if len(self.design.effects) < 2:
            return None
        unweighted = self.rewrite is None and self.rows.selection.weights is None
        weighted_pass = None if unweighted else self.reduce_pairs
        return effects.absorber_of(self.design.effects, self.gram, self.rows, weighted_pass)

    def system(
        self,
        columns: Array | None = None,
        targets: Array | None = None,
        penalty: Array | None = None,
        level_penalty: Array | None = None,
        absorb: bool | None = None,
    ) -> System:
        """Describe the regression of some block columns on others; by default, the design's own.

        A penalty has a ridge weight for each block column, or for each absorbed level.
        """
        design = self.design
        weighted = self.rows.selection.weights is not None or self.rewrite is not None
        counts = columns is None and penalty is None and level_penalty is None and not weighted
        return System(
            columns=design.order if columns is None else np.asarray(columns, np.intp),
            targets=design.layout.targets if targets is None else np.asarray(targets, np.intp),
            rounding=self.rounding,
            absorb=bool(design.absorbed_levels) if absorb is None else absorb,
            counted=design.indicator_count * counts,
            penalty=penalty,
            level_penalty=level_penalty,
            absorber=None if absorb is False else self.absorber,
        )

    @np.errstate(over="ignore")
    def ridge(self, weight: float) -> Array:
        """Return `weight`·‖θ‖² as a weight on each block column, with the intercept free."""
        penalty = np.minimum(weight * self.design.scale**2, HEAVIEST)
        penalty[0] = penalty[self.design.layout.targets] = 0
        return penalty

    def solve(
        self,
        columns: Array | None = None,
        targets: Array | None = None,
        penalty: Array | None = None,
        level_penalty: Array | None = None,
        absorb: bool | None = None,
    ) -> Regression:
        """Solve a `system`, passing over the rows again if the Gram has too few digits."""
        system = self.system(columns, targets, penalty, level_penalty, absorb)
        return solve(system, self.gram, self._regram)

    @cached_property
    def regression(self) -> Regression:
        """Least squares for every target, as accurate as the stored values allow."""
        regression = self.solve()
        shape = self.shape
        budget = _POLISHED_POWER_CELLS if self.design.centred_powers else _POLISHED_CELLS
        dense = shape.dense == shape.columns and not shape.levels
        small = self.gram.count[0] * shape.columns <= budget
        if dense and small and not (self.rows.lazy or self.provisional):
            return refinement.polish(regression, self)
        return regression

    # Related problems

    def reweighted(
        self, rewrite: Rewrite, dispersion: float | None = None, provisional: bool = False
    ) -> "Problem":
        """Return the same rows with new weights or columns. `rewrite` may overwrite each block."""
        earlier = self.rewrite
        both = rewrite if earlier is None else lambda block, at: rewrite(earlier(block, at), at)
        unkeyed = replace(self, keys=None, whole=None, chosen=None)
        problem = replace(unkeyed, rewrite=both, dispersion=dispersion, provisional=provisional)
        vars(problem)["rounding"] = self.rounding
        return problem

    def with_design(self, design: Design) -> "Problem":
        """Return the problem of other columns on the same rows."""
        if design is self.design:
            return self
        return Problem(design, self.rows, plan=FoldPlan(scheme=self.plan.scheme))

    def with_gram(self, keyed: Gram, absorber: Absorber | None = None) -> "Problem":
        """Return the same problem, knowing the Gram by key, and any absorber, that passes find."""
        problem = replace(self)
        vars(problem)["keyed"] = keyed
        if absorber is not None:
            vars(problem)["absorber"] = absorber
        if "rounding" in vars(self):
            vars(problem)["rounding"] = self.rounding
        return problem

    def with_plan(self, plan: FoldPlan) -> "Problem":
        """Return the same problem with other folds, and with whatever it has computed."""
        problem = copy.copy(self)
        vars(problem)["plan"] = plan
        return problem

    def pooled(self) -> "Problem":
        """Return the problem with only the Gram of all its rows, which is what a model keeps."""
        if self.keys is None:
            return self
        whole = Problem(self.design, self.rows, rewrite=self.rewrite, dispersion=self.dispersion)
        return whole.with_gram(self.gram)

    def by(self, keys: Keys) -> "Problem":
        """Return the problem with a Gram for each of these keys, which takes a pass."""
        if keys is self.keys:
            return self
        problem = replace(self, keys=keys, whole=None, chosen=None)
        return problem.with_gram(self.accumulate(self.gram.basis, keys))

    def among(self, chosen: Array) -> "Problem":
        """Return the problem of the rows that have some keys. Its Gram needs no pass."""
        assert self.keys is not None
        rows = self.rows.where(KeyFilter(self.keys, chosen))
        plan = FoldPlan(scheme=self.plan.scheme)
        return replace(self, rows=rows, plan=plan, whole=self.whole or self, chosen=chosen)

    # Levels

    @cached_property
    def level_counts(self) -> list[Array]:
        """For each of the design's categories, the number of rows of each level."""
        chosen = slice(None) if self.chosen is None else self.chosen
        return [by_key[chosen].sum(axis=0) for by_key in (self.whole or self)._level_counts_by_key]

    @cached_property
    def _level_counts_by_key(self) -> list[Array]:
        return unseen.count_levels(self.design, self.rows, self.keys)

    @cached_property
    def has_every_level(self) -> bool:
        """Whether each of the design's levels has a row here.

        The Gram's sums show that for plain indicators. Only other codings need the rows counted.
        """
        design = self.design
        cross = self.gram.cross[0]
        shown = {id(coding.levels) for coding in design.categories if coding.shrunk}
        if design.absorbed and not design.absorbs_random and self.gram.sums[0, :, 0].all():
            shown.add(id(design.absorbed.codings[0].levels))
        for piece, start, _ in design.layout.placed:
            if piece.is_category and piece.codings[0].indicators and piece.scale == 1:
                own = slice(start, start + piece.width)
                weights = cross[0, own] / cross[0, 0] + design.shift[own]
                rest = 1 - weights.sum() if piece.width < piece.codings[0].level_count else 1.0
                if min(weights.min(), rest) > _BASELINE_ROUNDING:
                    shown.add(id(piece.codings[0].levels))
        if all(id(coding.levels) in shown for coding in design.categories):
            return True
        counted = zip(design.categories, self.level_counts)
        return all(coding.shrunk or counts.all() for coding, counts in counted)


class _ByKey(NamedTuple):
    """A problem as a matrix whose blocks carry keys."""

    problem: Problem
    keys: Keys
    shape: Shape

    def reduce(
        self, task: Callable[[Iterator[Block]], T], merge: Callable[[T, T], T], extra: int = 0
    ) -> T:
        return self.problem.reduce_pairs(
            lambda pairs: task(block for block, _ in pairs), merge, extra, keys=self.keys
        )


def with_origin(design: Design, rows: Rows) -> Design:
    """Return the design with the shifts and scales that a sample of the rows shows it to need."""
    return origin.with_origin(design, rows.sample_rows(SAMPLE_ROWS))


def _inherited_rounding(design: Design, rows: Rows) -> Array:
    return inherited_rounding(design, rows.sample_rows(SAMPLE_ROWS))


def _cells(shape: Shape) -> int:
    """Return how many numbers the Grams of all keys hold, with their sums by level."""
    return shape.keys * shape.columns * (shape.columns + shape.levels)


def _shortest_run(shape: Shape, numbers_per_row: int) -> int:
    """Return how many rows a run of blocks needs to pay for allocating and merging its Gram."""
    nanoseconds_a_row = 10 + 2 * numbers_per_row + numbers_per_row**2 / 25
    return int(_MERGE_COST * _cells(shape) / nanoseconds_a_row)
