"""The numbers behind the plots that need the training rows."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lsqformula.data import dtypes
from lsqformula.data.time.clock import Clock
from lsqformula.errors import OptionError, UnavailableError, nearest
from lsqformula.fitting.many.rolling import Rolling
from lsqformula.formula.design import Design
from lsqformula.formula.evaluate import Batch
from lsqformula.formula.expression import Column, Const, column_names
from lsqformula.linalg.precise import Array
from lsqformula.results import means, prediction
from lsqformula.results.grid import Grid, as_stored
from lsqformula.results.model import Model

_CURVE_POINTS = 200


def _rows(model: Model) -> Batch:
    sample = model.require_problem("This plot").rows
    if sample.lazy:
        raise UnavailableError(
            "This plot needs the rows in memory. Fit a sample of them to see it."
        )
    mask = sample.selection.mask(sample.head)
    return sample.head.rows(None if mask is None else np.flatnonzero(mask))


def fitted_and_residuals(model: Model) -> tuple[Array, Array]:
    """For each of the caller's rows, with NaN for those not used."""
    _rows(model)
    used = np.where(prediction.row_weights(model).to_numpy() > 0, 1.0, np.nan)
    fitted, resid = (prediction.fitted(model, residual) for residual in (False, True))
    return fitted.to_numpy() * used, resid.to_numpy() * used


class Effect(NamedTuple):
    """Adjusted means along one predictor, with the data behind them."""

    axis: pd.Index
    discrete: bool
    lines: dict[str, Array]  # for each level of `by`: the mean, lower and upper at each point
    x: Array  # each row's place on the axis
    y: Array
    line: Array  # each row's line, or -1 if it has none
    has_errors: bool
    held: str  # what was done with the other predictors


def effect(model: Model, name: Any, by: Any, at: Any) -> Effect:
    design, batch = model.estimate.design, _rows(model)
    name, by = means.names_of([name], "effect")[0], means.names_of(by, "by=")
    numeric = [c.node for c in design.codings if c.levels is None] + [design.offset or Const(0)]
    as_level = any(c.node == Column(name) for c in design.categories)
    is_number = name in column_names(*numeric) and design.kinds[name] not in dtypes.LABELS
    is_curve = is_number and not as_level
    if is_curve:
        x = batch.evaluate(Column(name))
        points = np.unique(x[~np.isnan(x)])
        if len(points) <= 2 and design.kinds[name] == "number" and name not in (at or {}):
            is_curve = False
        elif any(name in column_names(c.node) for c in design.categories):
            points = points[:: -(-len(points) // _CURVE_POINTS)]  # others may have no level
        else:
            points = np.linspace(points[0], points[-1], _CURVE_POINTS)
    if is_curve and isinstance(at or {}, Mapping):
        at = {name: as_stored(points, batch.table, name), **(at or {})}
    grid = Grid.of(model, [*by, name], at, "An effect plot")
    axis, table = grid.values[grid.asked[-1]], means.on_grid(model, grid, 0.05)
    bands = table.reindex(columns=["estimate", "lower", "upper"]).to_numpy().T
    cells = grid.index[:: len(axis)].tolist()
    labels = [", ".join(map(_short, cell[:-1])) if by else "" for cell in cells]

    def places(predictor: str) -> Array:
        node = grid.derived.get(predictor, Column(predictor))
        return batch.codes(node, grid.values[predictor].unique()).astype(np.intp)

    line = np.zeros(batch.size, np.intp)
    for key in grid.asked[:-1]:
        own = places(key)
        line = np.where((own < 0) | (line < 0), -1, line * len(grid.values[key]) + own)
    if not is_curve:
        x = np.where((own := places(grid.asked[-1])) < 0, np.nan, own)
    elif isinstance(axis, pd.DatetimeIndex):
        x = dtypes.dates_at(x)
    elif isinstance(axis, pd.TimedeltaIndex):
        axis = axis / pd.Timedelta(1, "D")
    lines = dict(zip(labels, np.split(bands, len(labels), axis=1)))
    y = batch.evaluate(design.responses[0].node)
    return Effect(axis, not is_curve, lines, x, y, line, "lower" in table, _held(grid, design))


def _short(value: object) -> str:
    if isinstance(value, pd.Timestamp):
        return f"{value:%Y-%m-%d}"
    return f"{value:.4g}" if isinstance(value, float) and value % 1 else str(value)


def _held(grid: Grid, design: Design) -> str:
    """In words, the values of the predictors that are not drawn."""
    others = {name: values for name, values in grid.values.items() if name not in grid.asked}
    varied = [name for name, values in others.items() if len(values) > 1]
    averaged = ", ".join(dict.fromkeys([*varied, *(coding.name for coding in design.effects)]))
    fixed = ", ".join(f"{n} = {_short(v[0])}" for n, v in others.items() if len(v) == 1)
    return "; ".join(
        filter(None, [averaged and f"averaged over {averaged}", fixed and f"at {fixed}"])
    )


def one_series(clock: Clock, key: Any) -> tuple[slice, Any]:
    """The rows and the key of one series of a panel, by default the first."""
    labels = clock.calendar.labels.tolist()
    if key is not None and key not in labels:
        raise OptionError(f"No series {key!r}. {nearest(str(key), map(str, labels))}")
    at = 0 if key is None else labels.index(key)
    return slice(clock.edges[at], clock.edges[at + 1]), labels[at]


def window_times(fits: Rolling, key: Any) -> tuple[pd.Index, Any, Any]:
    """The times of one series' windows, where they are among the fits, and the series' key."""
    clock, order = fits.rows.head.clock, fits.rows.order
    assert clock is not None
    span, key = one_series(clock, key)
    return clock.times[span], span if order is None else order[span], key
