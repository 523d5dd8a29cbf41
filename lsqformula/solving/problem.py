"""A design on a sample of rows: the matrix that the solver sees, which is never built."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import numpy as np

from lsqformula import limits
from lsqformula.errors import DataError, check_limit
from lsqformula.formula import fill as filling
from lsqformula.formula.design import Design
from lsqformula.formula.evaluate import Batch
from lsqformula.formula.expression import Column, column_names
from lsqformula.formula.fill import Filler
from lsqformula.formula.statistics import not_finite
from lsqformula.linalg import gram as grams
from lsqformula.linalg.block import Block, Shape, Sparse
from lsqformula.linalg.gram import Basis, Gram
from lsqformula.linalg.precise import Array
from lsqformula.linalg.solve import Regression, Rounding, System, solve
from lsqformula.parallel import cached_property
from lsqformula.rows.keys import Among, Keys
from lsqformula.rows.sample import Sample

T = TypeVar("T")
_SAMPLE_ROWS = 128
# Ten times the nanoseconds that a number in a Gram costs to allocate and merge.
_MERGE_COST = 20


def block_of(filler: Filler, rows: Batch, weights: Column | None = None) -> Block:
    dense, entries, groups = filler(rows)
    sparse = tuple(Sparse(*entry) for entry in entries)
    return Block(dense, sparse, weights and rows.evaluate(weights), groups)


@dataclass(frozen=True, eq=False)
class Problem:
    design: Design
    sample: Sample
    keys: Keys | None = None
    rewrite: Callable[[Block], Block] | None = None

    @classmethod
    def centred(cls, design: Design, sample: Sample, keys: Keys | None = None) -> "Problem":
        return cls(filling.with_origin(design, sample.first_rows(_SAMPLE_ROWS)), sample, keys)

    @property
    def shape(self) -> Shape:
        layout, keys = self.design.layout, self.keys.count if self.keys else 1
        return Shape(layout.size, layout.dense, self.design.groups, keys)

    def among(self, chosen: Array) -> "Problem":
        """The rows of some keys, as one set."""
        assert self.keys is not None
        return replace(self, sample=self.sample.where(Among(self.keys, chosen)), keys=None)

    def reduce(
        self, task: Callable[[Iterator[Block]], T], merge: Callable[[T, T], T], extra: int = 0
    ) -> T:
        return self.reduce_rows(lambda pairs: task(block for block, _ in pairs), merge, extra)

    def reduce_rows(
        self,
        task: Callable[[Iterator[tuple[Block, Batch]]], T],
        merge: Callable[[T, T], T],
        extra: int = 0,
        span: int = 0,
    ) -> T:
        """As `reduce`, with each block's rows beside it."""
        # Only these travel to a cluster's workers, never the sample.
        design, keys, rewrite = self.design, self.keys, self.rewrite
        weights = self.sample.criteria.weights

        def pairs(blocks: Iterator[Batch]) -> Iterator[tuple[Block, Batch]]:
            filler = Filler(design)
            for rows in blocks:
                block = block_of(filler, rows, weights)
                if keys is not None:
                    block = block._replace(keys=rows.of(keys.of(rows.table)))
                yield block if rewrite is None else rewrite(block), rows

        shape = self.shape
        size = grams.block_rows(shape.dense + extra, self.sample.size_hint, shape.keys)
        span, serial = max(span, _shortest_run(shape)), shape.dense >= grams.WIDE
        return self.sample.reduce(lambda blocks: task(pairs(blocks)), merge, size, span, serial)

    def gram(self, basis: Basis | None = None) -> Gram:
        if _cells(self.shape) > limits.GRAM_CELLS:
            widest = sorted(self.design.pieces, key=lambda piece: -piece.width)[:2]
            terms, keys = " and ".join(piece.term for piece in widest), self.shape.keys
            what = f"With {terms}, the Grams of {keys:,} fold(s) or group(s) hold {{}} numbers"
            remedy = "Merge rare levels, or use fewer folds."
            check_limit(_cells(self.shape), limits.GRAM_CELLS, what, remedy)
        gram = grams.accumulate(self, basis)
        if not np.isfinite(gram.cross.diagonal(axis1=1, axis2=2)).all():
            raise explain(Counter()) if self.sample.criteria.trusted else self._culprit()
        return gram

    def _culprit(self) -> DataError:
        design = self.design

        def task(blocks: Iterator[Batch]) -> Counter[Culprit]:
            return sum((spoiled(design, rows) for rows in blocks), Counter[Culprit]())

        counts = self.sample.reduce(task, lambda a, b: a + b, 32_768)
        return explain(counts)

    @cached_property
    def rounding(self) -> Rounding:
        design, sample = self.design, self.sample
        relative = filling.relative_rounding(design, sample.data.head)
        shifted = relative * np.abs(design.shift * design.scale)
        return Rounding(relative, shifted, _Inherited(design, sample))

    def system(self, ridge: float = 0.0, columns: Array | None = None) -> System:
        """The regression of the targets on all the design's columns, or on some."""
        design, penalty = self.design, None
        if ridge:
            with np.errstate(over="ignore"):
                penalty = np.minimum(ridge * design.scale**2, 1e200)
            penalty[0] = penalty[design.layout.targets] = 0
        exact = columns is None and not ridge and self.sample.criteria.weights is None
        order = design.order if columns is None else columns
        targets, absorb = design.layout.targets, bool(design.groups)
        return System(order, targets, self.rounding, absorb, design.counted * exact, penalty)


@dataclass(frozen=True)
class _Inherited:
    design: Design
    sample: Sample

    def __call__(self) -> Array:
        return filling.inherited_rounding(self.design, self.sample.first_rows(_SAMPLE_ROWS))


def _cells(shape: Shape) -> int:
    return shape.keys * shape.columns * (shape.columns + shape.groups)


def _shortest_run(shape: Shape) -> int:
    """The rows that a run of blocks needs to pay for allocating and merging its Gram."""
    nanoseconds_a_row = 10 + 2 * shape.dense + shape.dense**2 / 25
    return int(_MERGE_COST * _cells(shape) / nanoseconds_a_row)


class Evidence:
    """A problem's Grams by key, in the best basis found so far, so that folds share its passes."""

    def __init__(self, problem: Problem, basis: Basis | None = None) -> None:
        self.problem, self.keyed = problem, problem.gram(basis)
        self.total = self.keyed.over()

    def solve(self, system: System) -> Regression:
        return solve(system, self.total, self.regram)

    def regram(self, basis: Basis) -> Gram:
        self.keyed = self.problem.gram(basis)
        self.total = self.keyed.over()
        return self.total


class Culprit(NamedTuple):
    """A column or term that is not finite. Columns sort first, as they are the deeper cause."""

    is_term: bool
    name: str


def spoiled(design: Design, rows: Batch, targets: bool = True) -> Counter[Culprit]:
    """How many rows are not finite, by column and by term."""
    parts = [*(design.responses if targets else ()), *design.offsets]
    terms = dict(parts) | {c.name: c.node for c in design.codings if c.levels is None}
    counts = Counter[Culprit]()
    for name in column_names(*terms.values()):
        if design.kinds[name] == "number":
            counts[Culprit(False, name)] = int(np.isinf(rows.evaluate(Column(name))).sum())
    for name, node in terms.items():
        finite = np.isfinite(np.atleast_2d(rows.evaluate(node))).all(axis=0)
        counts[Culprit(True, name)] = int(np.count_nonzero(~finite))
    return +counts


def explain(counts: Counter[Culprit]) -> DataError:
    if not counts:
        return DataError(
            "The squares of a term overflow float64. Rescale the largest columns or weights."
        )
    culprit = min(counts)
    if culprit.is_term:
        return DataError(f"In the term {culprit.name}: {not_finite(counts[culprit])}")
    return DataError(
        f"Column {culprit.name!r} is infinite in {counts[culprit]:,} row(s). Leave those rows out, "
        "or mark them missing with .replace([np.inf, -np.inf], np.nan)."
    )
