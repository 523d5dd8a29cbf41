"""Applying an estimate to rows, block by block, for results that have a value for each row.

An `Output` computes such a result on one block: predictions, residuals or leverages, say. The
functions here fill the blocks and run it. They give NaN wherever the estimate has no answer: for a
level that it has not seen, or for a row that breaks a linear relation which held among the training
rows' columns.

A `Table` holds rows of data, and a `Batch` is a few of them. A `Filler` turns a batch into a block,
which is those rows of [1 X y] as a (columns, rows) array. The estimate's `design` describes the
columns. Its targets are the responses, less any offset and a constant `shift`.
"""

from collections.abc import Callable, Sequence

import numpy as np

from lsqformula import parallel
from lsqformula.formula.design import Design
from lsqformula.formula.evaluate import Batch, Table
from lsqformula.formula.expression import Node
from lsqformula.formula.fill import Filler
from lsqformula.linalg.block import Block
from lsqformula.linalg.gram import block_rows
from lsqformula.linalg.precise import Array
from lsqformula.rows.selection import Selection
from lsqformula.solving.estimate import Estimate
from lsqformula.solving.problem import block_of

# Takes a block and its batch, and returns an array of shape (outputs, rows).
Output = Callable[[Block, Batch], Array]
# A thread fills this many blocks in turn, which reuse its buffers.
_BLOCKS_A_TASK = 4


def known_levels(design: Design, batch: Batch) -> Array | None:
    """Return a mask of the rows whose levels the design has, or None if it has them all."""
    if not batch.size:
        return None
    known = None
    for coding in design.categories:
        codes = coding.codes(batch)
        if codes.min() < 0:
            known = codes >= 0 if known is None else known & (codes >= 0)
    return known


@np.errstate(all="ignore")
def on_batch(estimate: Estimate, filler: Filler, output: Output, batch: Batch) -> Array:
    """Return `output` for a batch, with NaN where a row has an unseen level or is undetermined."""
    known = known_levels(estimate.design, batch)
    usable = batch if known is None else batch.where(known)
    block = block_of(filler, usable)
    values = output(block, usable)
    determined = estimate.regression.determines(block)
    if determined is not None:
        values[:, ~determined] = np.nan
    if known is None:
        return values
    for_all_rows = np.full((len(values), batch.size), np.nan)
    for_all_rows[:, known] = values
    return for_all_rows


def on_table(
    estimate: Estimate,
    output: Output,
    table: Table,
    *,
    outputs: int = 1,
    targets: bool = False,
    keep: Array | None = None,
    extra: int = 0,
) -> Array:
    """Return `output` for every row of a table, as an array of shape (outputs, rows).

    Rows outside the mask `keep` get NaN. The blocks hold the responses only if `targets` is true.
    `extra` is the number of temporary values a row that `output` makes, which shortens the blocks.
    """
    design = estimate.design
    out = np.empty((outputs, table.size))
    size = block_rows(design.layout.numbers_per_row + extra, table.size)

    def run(span: slice) -> None:
        """Fill in the results for one thread's span of the rows, a block at a time."""
        filler = Filler(design, targets)
        for rows in parallel.slices(span.stop, size, span.start):
            batch = table.rows(rows)
            if keep is not None:
                batch = batch.where(keep[rows])
                if batch.size < rows.stop - rows.start:
                    out[:, rows] = np.nan
            out[:, batch.at] = on_batch(estimate, filler, output, batch)

    parallel.each(run, parallel.slices(table.size, _BLOCKS_A_TASK * size))
    return out


def on_training(
    estimate: Estimate, output: Output, table: Table, selection: Selection, outputs: int
) -> Array:
    """Return `output` for the rows of a table that were fitted, and NaN for the others.

    The blocks hold the responses, and leave room for the output to compute `leverages`.
    """
    keep = selection.mask(table)
    extra = len(estimate.regression.root)
    return on_table(estimate, output, table, outputs=outputs, targets=True, keep=keep, extra=extra)


def complete(table: Table, inputs: Sequence[Node]) -> Array | None:
    """Return a mask of the rows that have all these inputs, or None if all do."""
    absent = table.missing(*inputs)
    return None if absent is None else ~absent


def predictions(estimate: Estimate) -> Output:
    """Return the output that gives the linear predictor η, which for least squares is ŷ."""
    design = estimate.design
    regression = estimate.regression
    target = design.layout.targets[0]
    shift = design.shift[target]

    def output(block: Block, batch: Batch) -> Array:
        # An absent response counts as zero in the shifted column, so the residual is shift − η.
        values = regression.residuals(block._replace(dense=block.dense[:target]))
        np.subtract(shift, values, out=values)
        return values if design.offset is None else values + batch.evaluate(design.offset)

    return output


def means(estimate: Estimate) -> Output:
    """Return the output that gives the prediction ŷ, on the response's scale."""
    linear_predictor = predictions(estimate)
    return lambda block, batch: estimate.mean(linear_predictor(block, batch))


def residuals(estimate: Estimate) -> Output:
    """Return the output that gives y − ŷ, on blocks with the responses."""
    regression = estimate.regression
    if estimate.nonnegative:  # a prediction that is raised to zero leaves that much less
        eta = predictions(estimate)
        return lambda block, batch: regression.residuals(block) + eta(block, batch).clip(max=0.0)
    if estimate.family is None:
        return lambda block, _: regression.residuals(block)
    last = estimate.design.layout.targets[-1]  # a family's response is never shifted
    mean = means(estimate)
    return lambda block, batch: block.dense[last] - mean(block, batch)


def leverages(estimate: Estimate, block: Block) -> tuple[Array, Array]:
    """Return R⁻ᵀx for a block's rows, where XᵀWX = RᵀR, and each row's xᵀ(XᵀWX)⁻¹x.

    The first is the rows in orthonormal coordinates, with the axes (rank, rows). The second is a
    row's leverage at unit weight, and includes that due to any fixed effects.
    """
    regression = estimate.regression
    coordinates = regression.coordinates(block)
    leverage = np.einsum("ij,ij->j", coordinates, coordinates)
    if regression.absorber is not None:
        leverage += regression.absorber.leverage(block)
    return coordinates, leverage


def predicted(
    estimate: Estimate, fallback: Estimate | None, table: Table, keep: Array | None
) -> Array:
    """Return ŷ for a table's rows in a mask. `fallback` predicts those that the estimate cannot."""
    values = on_table(estimate, means(estimate), table, keep=keep)[0]
    failed = ~np.isfinite(values) if keep is None else keep & ~np.isfinite(values)
    if fallback is not None and failed.any():
        values[failed] = on_table(fallback, means(fallback), table, keep=failed)[0, failed]
    return values
