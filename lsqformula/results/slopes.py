"""Average marginal effects: the mean, over the rows used, of the prediction's slope in a column.

The slope of a prediction is the prediction at the slopes of its row's columns. Those come from
central differences, which serve for every term and for the caller's own functions.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lsqformula import limits
from lsqformula.data import dtypes
from lsqformula.errors import OptionError, UnavailableError, check_limit, nearest
from lsqformula.estimators import differences
from lsqformula.formula import derivatives
from lsqformula.formula.design import Design
from lsqformula.formula.evaluate import Batch, Table
from lsqformula.formula.expression import Column, column_names, term_of, walk
from lsqformula.formula.fill import Filler
from lsqformula.formula.terms import short_floats, smooths
from lsqformula.linalg.block import Block, Sparse
from lsqformula.linalg.gram import block_rows
from lsqformula.linalg.precise import EPS, Array
from lsqformula.results import linear
from lsqformula.results.linear import Estimates, Linear, MeanRows, require_predictors, stays_at_zero
from lsqformula.results.means import names_of
from lsqformula.results.model import Model
from lsqformula.rows.labels import Labels
from lsqformula.solving.problem import SAMPLE_ROWS, block_of

# Steps to try, as shares of the column's spread. A row takes the first that is short enough, as
# near a kink or where a logarithm is steep.
_STEPS = 2.0 ** -np.arange(12, 48, 5)
# A step is short enough if halving it moves the slope by less than this share. Combining the two
# then leaves an error of about its square.
_AGREEMENT = 1e-5


def slopes(model: Model, of: Any, by: Any, alpha: float) -> pd.DataFrame:
    """A row for each column in `of`, or for each within each group of rows in `by`."""
    names, keys = names_of(of, "slopes", 1), names_of(by, "by=")
    design, rows = model.estimate.design, model.require_problem("slopes").rows
    for name in names:
        _check(model, name)
    for key in keys:
        if key not in rows.source.columns:
            hint = nearest(key, rows.source.columns)
            raise OptionError(f"by= takes a column that the fit used, not {key!r}. {hint}")
    tables = []
    for name in names:
        having = rows.needing(list(map(Column, [name, *keys])))  # where none was imputed
        labels = Labels.learn(having, keys) if keys else None
        cells, what = design.layout.size * (labels.count if labels else 1), "by= makes {} values"
        check_limit(cells, limits.MEAN_CELLS, what, "Split the rows into fewer groups.")
        sample = having.first_rows(SAMPLE_ROWS).evaluate(Column(name))
        spread = sample.std() or np.abs(sample).max() or 1.0
        task = partial(_sums, design, name, 2.0 ** np.frexp(spread)[1], labels)
        size = block_rows(4 * design.layout.dense, rows.size_hint)
        columns, offset, count = having.reduce(task, lambda a, b: tuple(map(np.add, a, b)), size)
        for piece, start, _ in design.layout.placed:
            if stays_at_zero(piece, keys):
                columns[:, start : start + piece.width] = 0.0
        mean = MeanRows(columns / count[:, None], offset / count)
        index = pd.Index([name], name="column") if labels is None else labels.index
        found = Estimates.of(model, Linear.of(model, mean))
        tables.append(linear.table(model, found, index, alpha))
    return (
        pd.concat(tables, keys=names, names=["column"]) if keys and names[1:] else pd.concat(tables)
    )


def _check(model: Model, name: str) -> None:
    """Refuse a column in which the prediction has no slope."""
    design = model.estimate.design
    require_predictors(model, "slopes")
    if name not in (columns := column_names(*design.predictors)):
        raise OptionError(f"The model has no column {name!r}. {nearest(name, columns)}")
    if design.kinds[name] != "number":
        remedy = "Use pairs" if design.kinds[name] in dtypes.LABELS else "Fit it as a number"
        raise OptionError(f"{name!r} holds {dtypes.NOUNS[design.kinds[name]]}. {remedy}.")
    for coding in design.codings:
        if coding.levels is not None and name in column_names(coding.node):
            raise OptionError(f"{coding.name} makes {name!r} a category, with no slope. Use pairs.")
        if any(term_of(n).on_clock and name in column_names(n) for n in walk(coding.node)):
            raise UnavailableError(
                f"{name!r} also acts from other times, in {coding.name}, so it has no one slope. "
                "Use estimate to combine the coefficients."
            )


def _sums(
    design: Design, name: str, spread: float, labels: Labels | None, batches: Iterator[Batch]
) -> tuple[Array, ...]:
    """By group: the sums of the columns' slopes and of the offset's, and the number of rows."""
    count = 1 if labels is None else labels.count
    columns, offset, rows = np.zeros((count, design.layout.size)), np.zeros(count), np.zeros(count)
    for batch in batches:
        for step in spread * _STEPS:
            if not batch.size:
                break
            cells = (
                np.zeros(batch.size, int) if labels is None else batch.of(labels.of(batch.table))
            )
            wide, narrow = (_difference(design, name, batch, h) for h in (step, step / 2))
            settled = _agree(wide, narrow)
            for found, share in ((narrow, 4 / 3), (wide, -1 / 3)):  # Richardson's extrapolation
                sums = found.summed(design, settled, cells, count)
                columns, offset = columns + share * sums.columns, offset + share * sums.offset
            rows, batch = rows + np.bincount(cells, settled, count), batch.where(~settled)
        if batch.size:
            raise UnavailableError(
                f"The prediction has no slope in {name!r} at {batch.evaluate(Column(name))[0]:g}: "
                f"a term jumps there or ends. Use pairs with at={{{name!r}: [low, high]}}."
            )
    return columns, offset, rows


class _Difference(NamedTuple):
    """Some rows' slopes over one step each way."""

    block: Block
    # A row for each dense column, for a random mixture of the sparse ones, and for the offset.
    values: Array
    rounding: Array  # how much of each may be rounding

    def summed(self, design: Design, rows: Array, cells: Array, count: int) -> MeanRows:
        entries = (
            Sparse(at[rows], values[rows]) for at, values in self.block.sparse if values is not None
        )
        block = Block(self.block.dense[:, rows], tuple(entries))
        return MeanRows.summed(design, block, self.values[-1, rows], cells[rows], count)


@np.errstate(all="ignore")
def _difference(design: Design, name: str, batch: Batch, step: float) -> _Difference:
    x, mixture = (
        batch.evaluate(Column(name)),
        np.random.default_rng(0).uniform(1, 2, design.layout.size),
    )

    design = design.rewritten(lambda node: smooths.extended(short_floats.unrounded(node, name)), {})

    def moved(by: float) -> tuple[tuple[Sparse, ...], Array]:
        rows = _Moved(batch, name, x + by).rows()
        block = block_of(Filler(design, targets=False), rows)
        sparse = sum(mixture[at] * values for at, values in block.sparse if values is not None)
        offset = 0.0 if design.offset is None else rows.evaluate(design.offset)
        return block.sparse, np.vstack([block.dense, 0 * x + sparse, 0 * x + offset])

    (above, high), (below, low), width = moved(step), moved(-step), (x + step) - (x - step)
    entries = []
    for (at, upper), (other, lower) in zip(above, below):
        if upper is not None and lower is not None:  # past a knot, an entry moves to another column
            same = at == other
            entries += [
                Sparse(at, (upper - lower * same) / width),
                Sparse(other, -lower * ~same / width),
            ]
    size, values = np.abs(high) + np.abs(low), (high - low) / width
    size[:-2] += np.abs(design.shift * design.scale)[: len(size) - 2, None]
    rounding = 8 * EPS * size
    if design.offset is not None and derivatives.differenced(design.offset):
        # The columns of such a curve are differences themselves, and so have fewer digits.
        rounding += 8 * differences.ACCURATE * np.nan_to_num(size, posinf=0).mean(1, keepdims=True)
    return _Difference(Block(values[:-2], tuple(entries)), values, rounding * (high != low) / width)


def _agree(wide: _Difference, narrow: _Difference) -> Array:
    """The rows in which halving the step changed no slope, beside its own size and the others'."""
    with np.errstate(all="ignore"):
        usual = np.fmin(np.abs(narrow.values), np.abs(wide.values))
        usual += np.nan_to_num(usual, posinf=0).mean(axis=1, keepdims=True)
        gaps = np.abs(narrow.values - wide.values)
        return np.logical_and.reduce(gaps <= _AGREEMENT * usual + narrow.rounding)


class _Moved(Table):
    """Some rows with other values in one column. What does not read it is taken from the rows."""

    def __init__(self, batch: Batch, name: str, values: Array) -> None:
        columns = {key: series.iloc[batch.at] for key, series in batch.table.columns.items()}
        super().__init__(columns | {name: pd.Series(values, columns[name].index)}, batch.size)
        self._batch, self._name = batch, name

    def _numbers(self, node: Any) -> Any:
        reads = self._name in column_names(node)
        return super()._numbers(node) if reads else self._batch.stored(node)

    def codes(self, node: Any, levels: pd.Index) -> Array:
        return self._batch.codes(node, levels)
