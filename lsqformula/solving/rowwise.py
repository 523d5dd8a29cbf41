"""An estimate applied to rows, with NaN wherever it cannot give an answer."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from itertools import starmap
from operator import add
from typing import NamedTuple

import numpy as np

from lsqformula import parallel
from lsqformula.formula.design import Design
from lsqformula.formula.evaluate import Batch, Table
from lsqformula.formula.expression import Node
from lsqformula.formula.fill import Filler
from lsqformula.linalg.block import Block
from lsqformula.linalg.gram import block_rows
from lsqformula.linalg.precise import Array
from lsqformula.rows.rows import Rows, Selection
from lsqformula.rows.splits import Keys
from lsqformula.solving.estimate import Estimate, Sums
from lsqformula.solving.problem import Problem, block_of

# Gives a row of results for each output, from a block and its batch.
Output = Callable[[Block, Batch], Array]


def known_levels(design: Design, batch: Batch) -> Array | None:
    """The rows whose levels the design has, or None if all are."""
    known = None
    for coding in design.categories if batch.size else ():
        codes = coding.codes(batch)
        if codes.min() < 0:
            known = codes >= 0 if known is None else known & (codes >= 0)
    return known


@np.errstate(all="ignore")
def on_batch(estimate: Estimate, filler: Filler, output: Output, batch: Batch) -> Array:
    """`output` for a batch, with NaN for rows that have an unseen level or are undetermined."""
    known = known_levels(estimate.design, batch)
    some = batch if known is None else batch.where(known)
    block = block_of(filler, some)
    values = output(block, some)
    if (determined := estimate.regression.determines(block)) is not None:
        values[:, ~determined] = np.nan
    if known is None:
        return values
    spread = np.full((len(values), batch.size), np.nan)
    spread[:, known] = values
    return spread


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
    """`output` for every row of a table, or for those in a mask."""
    design = estimate.design
    out = np.empty((outputs, table.size))
    size = block_rows(design.layout.held + extra, table.size)

    def run(span: slice) -> None:
        filler = Filler(design, targets)
        for part in parallel.slices(span.stop, size, span.start):
            batch = table.rows(part)
            if (
                keep is not None
                and (batch := batch.where(keep[part])).size < part.stop - part.start
            ):
                out[:, part] = np.nan
            out[:, batch.at] = on_batch(estimate, filler, output, batch)

    parallel.each(run, parallel.slices(table.size, 4 * size))
    return out


def on_training(
    estimate: Estimate, output: Output, table: Table, selection: Selection, outputs: int
) -> Array:
    """`output` for the rows in use, with room for their responses and coordinates."""
    keep, extra = selection.mask(table), len(estimate.regression.root)
    return on_table(estimate, output, table, outputs=outputs, targets=True, keep=keep, extra=extra)


def complete(table: Table, inputs: Sequence[Node]) -> Array | None:
    """The rows that have all these inputs, or None if all do."""
    absent = table.missing(*inputs)
    return None if absent is None else ~absent


def predictions(estimate: Estimate) -> Output:
    """The output ŷ, on blocks without targets."""
    design, regression = estimate.design, estimate.regression
    level = design.shift[design.layout.targets[0]]

    def output(block: Block, batch: Batch) -> Array:
        values = regression.residuals(block)
        np.subtract(level, values, out=values)
        return values if design.offset is None else values + batch.evaluate(design.offset)

    return output


def residuals(estimate: Estimate) -> Output:
    """The output y - ŷ, on blocks with targets."""
    regression = estimate.regression
    return lambda block, _: regression.residuals(block)


def leverages(estimate: Estimate, block: Block) -> tuple[Array, Array]:
    """The rows in orthonormal coordinates, and xᵀ(XᵀWX)⁻¹x for each."""
    regression = estimate.regression
    coordinates = regression.coordinates(block)
    leverage = np.einsum("ij,ij->j", coordinates, coordinates)
    if regression.absorber is not None:
        leverage += regression.absorber.leverage(block)
    return coordinates, leverage


class Score(NamedTuple):
    """An estimate's errors on some rows."""

    sums: Sums  # over the rows that have a prediction
    tested: int  # all the rows
    unseen: int = 0  # those predicted by a mean level, or with an aliased θ as zero
    absolute: float = np.nan  # Σw|r|
    loss: float = np.nan  # Σw times the mean loss, for an estimator with a loss of its own

    def merge(self, other: "Score") -> "Score":
        return Score._make((self.sums.merge(other.sums), *map(add, self[1:], other[1:])))


class Loss(NamedTuple):
    """What an estimator minimises in place of the squares."""

    name: str  # a search chooses by the loss if its candidates agree on this
    total: Callable[[Estimate, Array, Array], float]  # from some residuals and their weights
    merge: Callable[[Score, Score], Score] = Score.merge
    relative: bool = False  # whether it bends on the scale of its own response
    quantile: float | None = None  # the one that it aims at, where others aim at the middle


def score(
    estimate: Estimate, rows: Rows, fallback: Estimate | None = None, loss: Loss | None = None
) -> Score:
    """The errors on some rows, from a pass. `fallback` predicts those that the estimate cannot."""
    selection, response = rows.selection, estimate.design.responses[0].node
    merge = Score.merge if loss is None else loss.merge

    def of(filler: Filler, batch: Batch) -> Score:
        errors, unseen = on_batch(estimate, filler, residuals(estimate), batch)[0], 0
        if fallback is not None and (failed := ~np.isfinite(errors)).any():
            some = batch.where(failed)
            errors[failed] = on_batch(fallback, Filler(fallback.design), residuals(fallback), some)[
                0
            ]
            unseen = int(np.count_nonzero(np.isfinite(errors[failed])))
        scored = batch.where(finite := np.isfinite(errors))
        w, errors = selection.weights_of(scored), errors[finite]
        sums = w.sum(), w @ errors**2, w @ scored.evaluate(response) ** 2
        own = np.nan if loss is None else loss.total(estimate, errors, w)
        return Score(
            Sums(scored.size, *map(float, sums)), batch.size, unseen, w @ np.abs(errors), own
        )

    def task(batches: Iterator[Batch]) -> Score:
        return reduce(merge, map(partial(of, Filler(estimate.design)), batches))

    return rows.reduce(task, merge, block_rows(estimate.design.layout.held, rows.size_hint))


def absolute_errors(estimates: Sequence[Estimate], rows: Rows, keys: Keys, owners: Array) -> Array:
    """Σw|r| for each of some estimates of one design, on its own rows, from one pass.

    `owners` says which estimate the rows of each key belong to.
    """
    regression, *others = (estimate.regression for estimate in estimates)
    if others:
        regression = regression.with_residual(
            regression.residual.beside(*(other.residual for other in others))
        )
    count = len(estimates)

    def of(block: Block, batch: Batch) -> Array:
        owner = owners.take(batch.of(keys.of(batch.table)), mode="wrap")  # the quickest mode
        places = owner * batch.size
        places += np.arange(batch.size)
        errors = regression.residuals(block).take(places, mode="wrap")
        np.abs(errors, out=errors)
        if block.weights is not None:
            errors *= block.weights
        return np.bincount(owner, errors, count)

    problem = Problem(estimates[0].design, rows)
    return problem.reduce_pairs(lambda pairs: reduce(add, starmap(of, pairs)), add, extra=count)


def predicted(
    estimate: Estimate, fallback: Estimate | None, table: Table, keep: Array | None
) -> Array:
    """ŷ for the rows of a table in a mask. `fallback` predicts those that the estimate cannot."""
    values = on_table(estimate, predictions(estimate), table, keep=keep)[0]
    failed = ~np.isfinite(values) if keep is None else keep & ~np.isfinite(values)
    if fallback is not None and failed.any():
        values[failed] = on_table(fallback, predictions(fallback), table, keep=failed)[0, failed]
    return values
