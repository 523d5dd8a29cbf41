"""A design's columns written out in full. Only `design` and windows need that."""

from typing import Any

import numpy as np
import pandas as pd

from lsqformula import limits, parallel
from lsqformula.errors import check_limit
from lsqformula.formula.design import Design
from lsqformula.formula.evaluate import Table
from lsqformula.formula.fill import Filler
from lsqformula.linalg.gram import block_rows
from lsqformula.linalg.precise import Array
from lsqformula.rows.rows import Rows
from lsqformula.solving.faults import explain, spoiled


def whole_matrix(
    design: Design, table: Table, positions: Array | None = None, columns: Array | None = None
) -> Array:
    """A dense design on all of a table's rows or on some, with a row for each block column.

    `columns` picks some of the block columns, in any order.
    """
    count, width = table.size if positions is None else len(positions), design.layout.size
    what = "The matrix would have {} values"
    check_limit(count * width, limits.MATRIX_CELLS, what, "fit needs no matrix.")
    out = np.empty((width if columns is None else len(columns), count))

    def fill(part: slice) -> None:
        batch = table.rows(part if positions is None else positions[part])
        dense = Filler(design)(batch, out[:, part] if columns is None else None)[0]
        if not np.isfinite(dense).all():
            raise explain(spoiled(design, table.rows(positions)))
        for row, column in zip(out, () if columns is None else columns):
            row[part] = dense[column]

    parallel.each(fill, parallel.slices(count, block_rows(width, 4 * count)))
    return out


def frames(design: Design, rows: Rows) -> tuple[Any, pd.DataFrame]:
    """y less any offset, and X, on the rows in use and in the caller's order."""
    mask, order, index = rows.selection.mask(rows.head), rows.order, rows.source.first().index
    positions = None if mask is None else np.flatnonzero(mask)
    if order is not None:
        positions = order.argsort() if positions is None else positions[order[positions].argsort()]
    if positions is not None:
        index = index[positions if order is None else order[positions]]
    out = whole_matrix(design, rows.head, positions)
    first, names = design.layout.targets[0], [name for name, _ in design.responses]
    y = pd.DataFrame(out[first : first + len(names)].T, index, names, copy=False)
    X = pd.DataFrame(out[1 - design.intercept : first].T, index, design.names, copy=False)
    return (y if len(names) > 1 else y[names[0]]), X
