"""Average marginal effects: the mean, over the rows used, of the prediction's slope in a column.

The slope of a prediction is the prediction at the slopes of its row's columns. Those come from
central differences, which serve for every term and for the caller's own functions.
"""

from collections.abc import Iterator
from functools import partial, reduce
from typing import Any

import numpy as np
import pandas as pd

from lsqformula.data import dtypes
from lsqformula.errors import OptionError, UnavailableError, nearest
from lsqformula.formula.design import Design
from lsqformula.formula.evaluate import Batch, Table
from lsqformula.formula.expression import Column, column_names, term_of, walk
from lsqformula.formula.fill import Filler
from lsqformula.linalg.gram import block_rows
from lsqformula.linalg.precise import EPS, Array
from lsqformula.results import linear
from lsqformula.results.linear import Linear, MeanRows
from lsqformula.results.means import names_of
from lsqformula.results.model import Model
from lsqformula.rows.labels import Labels
from lsqformula.rows.rows import entangled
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
        _check(design, name)
    for key in keys:
        if key not in rows.source.columns:
            hint = nearest(key, rows.source.columns)
            raise OptionError(f"by= takes a column that the fit used, not {key!r}. {hint}")
    labels = Labels.learn(rows.needing(list(map(Column, keys))), keys) if keys else None
    tables = []
    for name in names:
        sample = rows.first_rows(SAMPLE_ROWS).evaluate(Column(name))
        spread = np.nanstd(sample) or np.nanmax(np.abs(sample)) or 1.0
        task = partial(_sums, design, name, 2.0 ** np.frexp(spread)[1], labels)
        size = block_rows(4 * design.layout.dense, rows.size_hint)
        columns, offset, count = rows.reduce(task, _merge, size)
        mean = MeanRows(columns / count[:, None], offset / count)
        index = pd.Index([name], name="column") if labels is None else labels.index
        tables.append(linear.table(model, Linear.of(model, mean), index, alpha))
    if labels is not None and len(names) > 1:
        return pd.concat(tables, keys=names, names=["column"])
    return pd.concat(tables)


def _check(design: Design, name: str) -> None:
    """Refuse a column in which the prediction has no slope."""
    if name not in (columns := column_names(*design.predictors)):
        raise OptionError(f"The model has no column {name!r}. {nearest(name, columns)}")
    if design.entangled:
        raise entangled(design.entangled[0], "slopes")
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


def _merge(a: tuple[Array, ...], b: tuple[Array, ...]) -> tuple[Array, ...]:
    return tuple(x + y for x, y in zip(a, b))


def _sums(
    design: Design, name: str, spread: float, labels: Labels | None, batches: Iterator[Batch]
) -> tuple[Array, ...]:
    """By group: the sums of the columns' slopes and of the offset's, and the number of rows."""
    count = 1 if labels is None else labels.count

    def of(batch: Batch) -> tuple[Array, ...]:
        cells = np.zeros(batch.size, np.intp)
        if labels is not None:
            cells = batch.of(labels.of(batch.table))
            batch, cells = batch.where(cells >= 0), cells[cells >= 0]
        block = block_of(Filler(design, targets=False), batch)
        found, width = _slopes(design, name, spread, batch), len(block.dense)
        entries = tuple(e._replace(values=v) for e, v in zip(block.sparse, found[width:]))
        block = block._replace(dense=found[:width], sparse=entries)
        sums = MeanRows.summed(design, block, found[-1], cells, count)
        return sums.columns, sums.offset, np.bincount(cells, None, count)

    return reduce(_merge, map(of, batches))


@np.errstate(all="ignore")
def _slopes(design: Design, name: str, spread: float, batch: Batch) -> Array:
    """Each row's slope of its dense columns, of its sparse entries, and of the offset."""

    def difference(some: Batch, step: float) -> tuple[Array, Array]:
        """The slope over a step each way, and how much of that may be rounding."""
        x = some.evaluate(Column(name))
        high, low = (_values(design, _Moved(some, name, x + s).rows()) for s in (step, -step))
        size, width = np.abs(high) + np.abs(low), (x + step) - (x - step)
        size[: len(shift)] += shift
        return (high - low) / width, 8 * EPS * size * (high != low) / width

    shift = np.abs(design.shift * design.scale)[: design.layout.targets[0], None]
    found, left = None, np.ones(batch.size, bool)
    for step in spread * _STEPS:
        some = batch.where(left)
        (wide, _), (narrow, rounding) = difference(some, step), difference(some, step / 2)
        found = np.empty_like(wide) if found is None else found
        found[:, left] = narrow + (narrow - wide) / 3  # Richardson's extrapolation
        usual = np.fmin(np.abs(narrow), np.abs(wide))
        usual += np.nan_to_num(usual).mean(axis=1, keepdims=True) if some.size else 0
        left[left] = ~(np.abs(narrow - wide) <= _AGREEMENT * usual + rounding).all(axis=0)
        if not left.any():
            return found
    value = batch.where(left).evaluate(Column(name))[0]
    raise UnavailableError(
        f"The prediction has no slope in {name!r} at {value:g}: a term jumps there or ends. Use "
        f"pairs with at={{{name!r}: [low, high]}}."
    )


def _values(design: Design, batch: Batch) -> Array:
    block = block_of(Filler(design, targets=False), batch)
    offset = 0.0 if design.offset is None else batch.evaluate(design.offset)
    others = [*(1.0 if e.values is None else e.values for e in block.sparse), offset]
    return np.vstack([block.dense, *(np.broadcast_to(row, batch.size) for row in others)])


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
