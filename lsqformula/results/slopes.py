"""Average marginal effects: the mean of ∂ŷ/∂x over the rows used, for a column x of the data.

Since η = zᵀθ for a row z of the design matrix, ∂η/∂x = (∂z/∂x)ᵀθ. This module finds ∂z/∂x by
central differences, which serve for every term, and for the caller's own functions too.
`row_averages` then takes the mean, on the response's scale under a family.

A batch is some rows of the data, and a block is those rows of the design matrix. Its dense columns
are arrays. Its sparse ones, as of categories and splines, are a position and a value for each row.
"""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lsqformula.data import dtypes
from lsqformula.errors import OptionError, UnavailableError, name_list, nearest
from lsqformula.estimators import differences
from lsqformula.formula.design import Design
from lsqformula.formula.evaluate import Batch
from lsqformula.formula.expression import Column, column_names, reads_clock, walk
from lsqformula.formula.fill import Filler
from lsqformula.formula.terms import derivatives, short_floats, smooths
from lsqformula.linalg.block import Block, Sparse
from lsqformula.linalg.precise import EPS, Array
from lsqformula.results import mean_rows, row_averages, weak_first_stage
from lsqformula.results.grid import Grid, the_rows
from lsqformula.results.mean_rows import Estimates
from lsqformula.results.model import Model
from lsqformula.results.noted import noted
from lsqformula.results.row_averages import ChangedTable, Summand
from lsqformula.rows.labels import Labels
from lsqformula.solving.links import Link
from lsqformula.solving.problem import SAMPLE_ROWS, block_of

# Steps to try, as shares of the column's spread. A row takes the first that is short enough, as
# near a kink or where a logarithm is steep.
_STEPS = 2.0 ** -np.arange(12, 48, 5)
# A step is short enough if halving it moves the derivative by less than this share. Combining
# the two then leaves an error of about its square.
_AGREEMENT = 1e-5


def slopes(
    model: Model,
    of: str | Iterable[str],
    by: str | Iterable[str] | None,
    alpha: float,
    at: Mapping[str, Any] | None = None,
    scale: str = "response",
) -> pd.DataFrame:
    """Tabulate the average marginal effect of each column in `of`, within each group of `by`.

    There is a result for each combination of the values in `at`, which are set in every row.
    """
    names = name_list(of, "slopes", 1)
    keys = name_list(by, "by=")
    link = mean_rows.link_for(model, scale)
    columns = model.require_problem("slopes").rows.source.columns
    for name in names:
        _check_differentiable(model, name)
    grid = None
    if at is not None and not (isinstance(at, Mapping) and not at):
        asked = list(at) if isinstance(at, Mapping) else []  # the grid refuses anything else
        grid = Grid.build(model, asked, at, "slopes(at=)", over_rows=True)
    for key in keys:
        if key not in columns:
            hint = nearest(key, columns)
            raise OptionError(f"by= takes a column that the fit used, not {key!r}. {hint}")
        if grid is not None and key in grid.asked:
            raise OptionError(f"by= splits the rows by {key!r}, and at= sets it. Drop one.")
    results = [_of_column(model, name, keys, grid, link) for name in names]
    tables = [estimates.table(model, index, alpha) for estimates, index in results]
    if (keys or grid) and len(names) > 1:
        table = pd.concat(tables, keys=names, names=["column"])
    else:
        table = pd.concat(tables)
    moved = [weak_first_stage.is_moved_by(model, [name]) for name in names]
    involved = np.repeat(moved, list(map(len, tables)))
    weak = weak_first_stage.replace_tests(model, table, alpha, involved)
    named = [*keys, *(at or ())]
    at_zero = any(mean_rows.stays_at_zero(p, named) for p in model.estimate.design.pieces)
    random = "; with random effects at 0" if link is None else " and the random effects"
    averaged = f"Averaged over {the_rows(model)}{random * at_zero}."
    errors = Estimates.concatenated([estimates for estimates, _ in results]).note(model)
    return noted(table, averaged, mean_rows.scale_note(model, link), errors, weak)


def _of_column(
    model: Model, name: str, keys: list[str], grid: Grid | None, link: Link | None
) -> tuple[Estimates, pd.Index]:
    """Return one column's average marginal effects and their labels, from one pass."""
    rows = model.require_problem("slopes").rows
    rows = rows.requiring([Column(column) for column in (name, *keys)])  # where none was imputed
    groups = Labels.learn(rows, keys) if keys else None
    sample = rows.sample_rows(SAMPLE_ROWS).evaluate(Column(name))
    spread = sample.std() or np.abs(sample).max() or 1.0
    steps = 2.0 ** np.frexp(spread)[1] * _STEPS  # powers of two add to x with little rounding
    functions = row_averages.average(
        model,
        model.estimate.design if grid is None else grid.design,
        rows,
        [[{}]] if grid is None else grid.settings(),
        named=keys if grid is None else [*keys, *grid.named],
        link=link,
        derivative=row_averages.Derivative(name, steps[1], partial(_derivative, name, steps)),
        groups=groups,
    )
    labels = [cells.index for cells in (grid, groups) if cells is not None]
    index = labels[0] if labels else pd.Index([name], name="column")
    if len(labels) == 2:
        cells, within = (label.to_frame(index=False) for label in labels)
        index = pd.MultiIndex.from_frame(cells.merge(within, how="cross"))
    return Estimates.of(model, functions), index


def _check_differentiable(model: Model, name: str) -> None:
    """Refuse a column in which the prediction has no slope."""
    design = model.estimate.design
    mean_rows.require_predictors(model, "slopes")
    columns = column_names(*design.predictors)
    if name not in columns:
        raise OptionError(f"The model has no column {name!r}. {nearest(name, columns)}")
    if design.kinds[name] != "number":
        remedy = "Use pairs" if design.kinds[name] in dtypes.LABELS else "Fit it as a number"
        raise OptionError(f"{name!r} holds {dtypes.NOUNS[design.kinds[name]]}. {remedy}.")
    for coding in design.codings:
        if coding.levels is not None and name in column_names(coding.node):
            raise OptionError(f"{coding.name} makes {name!r} a category, with no slope. Use pairs.")
        if any(reads_clock(n) and name in column_names(n) for n in walk(coding.node)):
            raise UnavailableError(
                f"{name!r} also acts from other times, in {coding.name}, so it has no one slope. "
                "Use estimate to combine the coefficients."
            )


def _derivative(name: str, steps: Array, design: Design, batch: Batch) -> list[Summand]:
    """Differentiate a batch's rows of the design matrix with respect to the column `name`.

    Each row takes the first step h at which the central differences D(h) and D(h/2) agree. Its
    derivative is then Richardson's extrapolation, (4·D(h/2) - D(h)) / 3.
    """
    summands = []
    waiting = np.arange(batch.size)
    for step in steps:
        wide = _central_difference(design, name, batch, step)
        narrow = _central_difference(design, name, batch, step / 2)
        converged = _agree(wide, narrow)
        summands += [narrow.summand(waiting, converged, 4 / 3)]
        summands += [wide.summand(waiting, converged, -1 / 3)]
        if converged.all():
            return summands
        batch = batch.where(~converged)
        waiting = waiting[~converged]
    raise UnavailableError(
        f"The prediction has no slope in {name!r} at {batch.evaluate(Column(name))[0]:g}: "
        f"a term jumps there or ends. Use pairs with at={{{name!r}: [low, high]}}."
    )


class _Difference(NamedTuple):
    """The central differences (z(x + h) - z(x - h)) / 2h of some rows z of the design matrix."""

    # A row for each dense column; then one for a random mixture of the sparse columns, so that
    # their convergence can be judged together; and last one for the offset.
    values: Array
    rounding: Array  # how much of each of those values may be rounding
    sparse: tuple[Sparse, ...]

    def summand(self, positions: Array, rows: Array, weight: float) -> Summand:
        """Return a multiple of the differences in a mask of the `rows`, given their positions."""
        entries = tuple(
            Sparse(columns[rows], values[rows])
            for columns, values in self.sparse
            if values is not None
        )
        block = Block(self.values[:-2, rows], entries, np.full(rows.sum(), weight))
        return Summand(positions[rows], block, self.values[-1, rows])


@np.errstate(all="ignore")
def _central_difference(design: Design, name: str, batch: Batch, step: float) -> _Difference:
    """Difference a batch's rows of the design matrix, moving the column `name` a step each way."""
    x = batch.evaluate(Column(name))
    mixture = np.random.default_rng(0).uniform(1, 2, design.layout.size)
    # A tiny step must not be rounded away, nor meet a flat smooth just past its end.
    design = design.rewritten(lambda node: smooths.extended(short_floats.unrounded(node, name)))

    def evaluate_at(moved: Array) -> tuple[Array, tuple[Sparse, ...]]:
        """Return the rows at moved values of x, as `_Difference.values` and `.sparse`."""
        rows = ChangedTable(batch, {name: moved}).rows()
        block = block_of(Filler(design, targets=False), rows)
        mixed = sum(mixture[at] * values for at, values in block.sparse if values is not None)
        offset = 0.0 if design.offset is None else rows.evaluate(design.offset)
        zeros = 0 * x
        return np.vstack([block.dense, zeros + mixed, zeros + offset]), block.sparse

    high, sparse_high = evaluate_at(x + step)
    low, sparse_low = evaluate_at(x - step)
    width = (x + step) - (x - step)  # twice the step, as it was rounded
    entries = []
    for (columns_high, upper), (columns_low, lower) in zip(sparse_high, sparse_low):
        if upper is not None and lower is not None:
            same = columns_high == columns_low  # past a knot, an entry moves to another column
            entries.append(Sparse(columns_high, (upper - lower * same) / width))
            entries.append(Sparse(columns_low, -lower * ~same / width))

    size = np.abs(high) + np.abs(low)
    size[:-2] += np.abs(design.shift * design.scale)[: len(size) - 2, None]
    rounding = 8 * EPS * size
    if design.offset is not None and derivatives.differenced(design.offset):
        # The columns of such a curve are differences themselves, and so have fewer digits.
        rounding += 8 * differences.ACCURATE * np.nan_to_num(size, posinf=0).mean(1, keepdims=True)
    return _Difference((high - low) / width, rounding * (high != low) / width, tuple(entries))


@np.errstate(all="ignore")
def _agree(wide: _Difference, narrow: _Difference) -> Array:
    """Return a mask of the rows in which halving the step changed no derivative noticeably.

    A change is judged against the derivative's size in that row plus its mean size in all rows.
    """
    size = np.fmin(np.abs(narrow.values), np.abs(wide.values))
    size += np.nan_to_num(size, posinf=0).mean(axis=1, keepdims=True)
    change = np.abs(narrow.values - wide.values)
    return np.logical_and.reduce(change <= _AGREEMENT * size + narrow.rounding)
