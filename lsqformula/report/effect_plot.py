"""The effect plot: adjusted means along one predictor, with their intervals, over the data.

A number is drawn as a curve and a category as points, with a line for each level of `by=`.

The grid holds the combinations of predictors at which means are estimated. The batch is the rows
that the fit used, and the design describes its terms.
"""

import textwrap
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from lsqformula.data import dtypes
from lsqformula.errors import OptionError, name_list
from lsqformula.formula.design import Design
from lsqformula.formula.evaluate import Batch
from lsqformula.formula.expression import Column, column_names
from lsqformula.linalg.precise import Array
from lsqformula.report import drawing
from lsqformula.report.drawing import DATA, MODEL, PALETTE, Axes
from lsqformula.report.plots import rows_in_memory
from lsqformula.results import means
from lsqformula.results.grid import Grid, in_column_type, short
from lsqformula.results.model import Model

_CURVE_POINTS = 200
_POINTS_OVER_ROWS = 40  # each of these costs a prediction of every row


def plot(
    model: Model,
    name: str,
    by: str | Iterable[str] | None,
    at: Mapping[str, Any] | None,
    ax: Axes,
    average: str = "grid",
) -> Axes:
    """Draw the effect of the predictor `name`. The other arguments are as for `Fit.means`."""
    by = name_list(by, "by=")
    name = name_list([name], "effect")[0]
    design = model.estimate.design
    rows = rows_in_memory(model)
    used = rows.selection.mask(rows.head)
    batch = rows.head.rows(None if used is None else np.flatnonzero(used))
    at = {} if at is None else at
    over_rows = means.is_over_rows(average)
    count = _POINTS_OVER_ROWS if over_rows else _CURVE_POINTS
    points = None
    if isinstance(at, Mapping):  # anything else is refused by the grid
        points = _curve_points(design, batch, name, name in at, count)
    if points is not None:
        at = {name: in_column_type(points, batch.table, name), **at}
    grid = Grid.build(model, [*by, name], at, "An effect plot", over_rows=over_rows)

    table = means.on_grid(model, grid, 0.05)
    bands = table.reindex(columns=["estimate", "lower", "upper"]).to_numpy().T
    first_cells = grid.index[:: len(grid.values[grid.asked[-1]])].tolist()
    labels = [", ".join(map(short, cell[:-1])) if by else "" for cell in first_cells]
    lines = dict(zip(labels, np.split(bands, len(labels), axis=1)))
    if len(lines) > len(PALETTE):
        raise OptionError(
            f"by= makes {len(lines):,} lines, and {len(PALETTE)} can be told apart. Choose some "
            "levels with at=."
        )
    y = batch.evaluate(design.responses[0].node)
    handles = _draw(ax, grid, batch, y, list(lines.values()), is_curve=points is not None)
    if by:
        drawing.legend(ax, handles, lines, drawing.short_text(", ".join(by)))
    drawing.label_axes(ax, "", name, design.responses[0].name)
    ax.set_title(_title(grid.description(model), "lower" in table), fontsize="medium")
    return ax


def _draw(
    ax: Axes, grid: Grid, batch: Batch, y: Array, bands: list[Array], is_curve: bool
) -> list[Any]:
    """Draw each line's mean, lower and upper over its rows' responses `y`. Return the handles."""
    *by, name = grid.asked
    axis = grid.values[name]
    line = np.zeros(batch.size, np.intp)  # of each row, or -1 for a row that belongs to none
    for predictor in by:
        positions = _positions(grid, batch, predictor)
        unmatched = (positions < 0) | (line < 0)
        line = np.where(unmatched, -1, line * len(grid.values[predictor]) + positions)
    width = 0.6 / len(bands)
    offsets = width * (np.arange(len(bands)) - (len(bands) - 1) / 2)
    if is_curve:
        x = batch.evaluate(Column(name))  # dates and spans are counted in days
        if isinstance(axis, pd.DatetimeIndex):
            x = dtypes.dates_at(x)
        elif isinstance(axis, pd.TimedeltaIndex):
            axis = axis / pd.Timedelta(1, "D")
    else:  # the lines stand side by side at each level, over jittered data
        positions = _positions(grid, batch, name)
        jitter = np.random.default_rng(0).uniform(-width / 3, width / 3, batch.size)
        x = np.where(positions < 0, np.nan, positions) + jitter + np.append(offsets, 0)[line]

    handles = []
    for k, (mean, lower, upper) in enumerate(bands):
        drawing.scatter(ax, x[line == k], y[line == k], PALETTE[k] if by else DATA, len(x))
        colour = PALETTE[k] if by else MODEL
        if is_curve:
            along = drawing.axis_values(axis)
            ax.fill_between(along, lower, upper, color=colour, alpha=0.25, lw=0)
            handles += ax.plot(along, mean, color=colour)
        else:
            along = np.arange(len(axis)) + offsets[k]
            style = {"fmt": "o", "color": colour, "ecolor": "black", "capsize": 4, "mec": "black"}
            handles.append(ax.errorbar(along, mean, [mean - lower, upper - mean], **style))
    if (line < 0).any():
        drawing.scatter(ax, x[line < 0], y[line < 0], "silver", len(x))
    if is_curve:
        drawing.tidy_dates(ax, x)
    else:
        drawing.label_columns(ax, axis)
    return handles


def _curve_points(
    design: Design, batch: Batch, name: str, set_by_caller: bool, count: int
) -> Array | None:
    """Return the values at which to draw a predictor's curve, or None if it is to be points."""
    numeric = [coding.node for coding in design.codings if coding.levels is None]
    if design.offset is not None:
        numeric.append(design.offset)
    if name not in column_names(*numeric) or design.kinds[name] in dtypes.LABELS:
        return None
    categories = [coding.node for coding in design.categories]
    if Column(name) in categories:
        return None
    values = batch.evaluate(Column(name))
    distinct = np.unique(values[~np.isnan(values)])
    if len(distinct) <= 2 and design.kinds[name] == "number" and not set_by_caller:
        return None
    if name in column_names(*categories):  # a value between those seen might have no level
        return distinct[:: drawing.stride(len(distinct), count)]
    return np.linspace(distinct[0], distinct[-1], count)


def _positions(grid: Grid, batch: Batch, predictor: str) -> Array:
    """Return each row's position among the grid's values of a predictor; negative for none."""
    node = grid.derived.get(predictor, Column(predictor))
    return batch.codes(node, grid.values[predictor].unique()).astype(np.intp)


def _title(description: str, has_intervals: bool) -> str:
    """Write the title, which says what was averaged over or held fixed."""
    held = drawing.plain_text(description.removesuffix("."))
    held = held[:1].lower() + held[1:]
    heading = "Adjusted means with 95% intervals" if has_intervals else "Adjusted means"
    return "\n".join([heading, *textwrap.wrap(held, 70, max_lines=3, placeholder=" ...")])
