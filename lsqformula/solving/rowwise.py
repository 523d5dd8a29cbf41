"""An estimate applied to rows, with NaN wherever it cannot give an answer."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from lsqformula import parallel
from lsqformula.formula.design import Design
from lsqformula.formula.evaluate import Batch, Table
from lsqformula.formula.expression import Node
from lsqformula.formula.fill import Filler
from lsqformula.linalg.block import Block
from lsqformula.linalg.gram import block_rows
from lsqformula.linalg.precise import Array
from lsqformula.rows.sample import Criteria, Sample
from lsqformula.solving.estimate import Estimate, Sums
from lsqformula.solving.problem import block_of

# Gives a row of results for each output, from a block and its rows.
Formula = Callable[[Block, Batch], Array]


def known_levels(design: Design, rows: Batch) -> Array | None:
    """The rows whose levels the design has, or None if all are."""
    known = None
    for coding in design.categories if rows.size else ():
        codes = rows.codes(coding.node, coding.levels)
        if codes.min() < 0:
            known = codes >= 0 if known is None else known & (codes >= 0)
    return known


@np.errstate(all="ignore")
def on_rows(estimate: Estimate, filler: Filler, formula: Formula, rows: Batch) -> Array:
    known = known_levels(estimate.design, rows)
    some = rows if known is None else rows.where(known)
    block = block_of(filler, some)
    values = formula(block, some)
    if (determined := estimate.solution.determines(block)) is not None:
        values[:, ~determined] = np.nan
    if known is None:
        return values
    spread = np.full((len(values), rows.size), np.nan)
    spread[:, known] = values
    return spread


def on_table(
    estimate: Estimate,
    formula: Formula,
    table: Table,
    *,
    outputs: int = 1,
    targets: bool = False,
    keep: Array | None = None,
    extra: int = 0,
) -> Array:
    """`formula` for every row of a table, or for those in a mask."""
    design = estimate.design
    out = np.empty((outputs, table.size))
    size = block_rows(design.layout.dense + extra, table.size)

    def run(span: slice) -> None:
        filler = Filler(design, targets)
        for part in parallel.slices(span.stop, size, span.start):
            rows = table.rows(part)
            if keep is not None and (rows := rows.where(keep[part])).size < part.stop - part.start:
                out[:, part] = np.nan
            out[:, rows.at] = on_rows(estimate, filler, formula, rows)

    parallel.each(run, parallel.slices(table.size, 4 * size))
    return out


def on_training(
    estimate: Estimate, formula: Formula, table: Table, criteria: Criteria, outputs: int
) -> Array:
    """`formula` for the rows in use, with room for their responses and coordinates."""
    keep, extra = criteria.mask(table), len(estimate.solution.root)
    return on_table(estimate, formula, table, outputs=outputs, targets=True, keep=keep, extra=extra)


def complete(table: Table, inputs: Sequence[Node]) -> Array | None:
    absent = table.missing(*inputs)
    return None if absent is None else ~absent


def predictions(estimate: Estimate) -> Formula:
    """The formula for ŷ, on blocks without targets."""
    design, solution = estimate.design, estimate.solution
    level = design.shift[design.layout.targets[0]]

    def formula(block: Block, rows: Batch) -> Array:
        values = solution.residuals(block)
        np.subtract(level, values, out=values)
        return values if design.offset is None else values + rows.evaluate(design.offset)

    return formula


def residuals(estimate: Estimate) -> Formula:
    """The formula for y - ŷ, on blocks with targets."""
    solution = estimate.solution
    return lambda block, _: solution.residuals(block)


def leverages(estimate: Estimate, block: Block) -> tuple[Array, Array]:
    """The rows in orthonormal coordinates, and xᵀ(XᵀWX)⁻¹x for each."""
    solution = estimate.solution
    coordinates = solution.coordinates(block)
    leverage = np.einsum("ij,ij->j", coordinates, coordinates)
    if solution.group_weights is not None:
        leverage += 1 / solution.group_weights[block.groups]
    return coordinates, leverage


def score(estimate: Estimate, sample: Sample) -> tuple[Sums, int]:
    """The sums over the rows that an estimate can predict, and the count of all the rows."""
    criteria, response = sample.criteria, estimate.design.responses[0].node

    def merge(a: tuple[Sums, int], b: tuple[Sums, int]) -> tuple[Sums, int]:
        return a[0].merge(b[0]), a[1] + b[1]

    def task(blocks: Iterator[Batch]) -> tuple[Sums, int]:
        filler, formula = Filler(estimate.design), residuals(estimate)

        def of(rows: Batch) -> tuple[Sums, int]:
            errors = on_rows(estimate, filler, formula, rows)[0]
            scored = rows.where(finite := np.isfinite(errors))
            w = criteria.weights_of(scored)
            sums = w.sum(), w @ errors[finite] ** 2, w @ scored.evaluate(response) ** 2
            return Sums(scored.size, *map(float, sums)), rows.size

        return reduce(merge, map(of, blocks))

    return sample.reduce(task, merge, block_rows(estimate.design.layout.dense, sample.size_hint))


@dataclass(frozen=True, eq=False)
class Scorable:
    """The filter that keeps the rows that an estimate can predict."""

    estimate: Estimate

    def __call__(self, table: Table) -> Array:
        formula = predictions(self.estimate)
        return table.cached(self, lambda: np.isfinite(on_table(self.estimate, formula, table)[0]))
