"""The model matrix, written out in full.

A fit needs only a few of its rows at a time. The whole is for `design()`, which hands it to the
user, and for rolling windows.

A `Design` describes the matrix's columns, and a `Filler` computes them from a `Table` of data. They
are called block columns, and are in this order: the constant, the predictors, and the targets,
which are the responses less any offset.
"""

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
from lsqformula.solving.faults import count_non_finite, non_finite_error


def whole_matrix(
    design: Design, table: Table, positions: Array | None = None, columns: Array | None = None
) -> Array:
    """Evaluate a design with no sparse columns on a table, as a (block columns, rows) array.

    `positions` picks some of the rows, and `columns` some of the block columns, in any order.
    """
    count = table.size if positions is None else len(positions)
    width = design.layout.size
    what = "The matrix would have {} values"
    check_limit(count * width, limits.MATRIX_CELLS, what, "fit needs no matrix.")
    out = np.empty((width if columns is None else len(columns), count))

    def fill(rows: slice) -> None:
        """Write a slice of the rows into the result, or raise if a value is not finite."""
        batch = table.rows(rows if positions is None else positions[rows])
        dense = Filler(design)(batch, out[:, rows] if columns is None else None)[0]
        if not np.isfinite(dense).all():
            raise non_finite_error(count_non_finite(design, table.rows(positions)))
        if columns is not None:
            for row, column in zip(out, columns):
                row[rows] = dense[column]

    parallel.each(fill, parallel.slices(count, block_rows(width, 4 * count)))
    return out


def frames(design: Design, rows: Rows) -> tuple[pd.Series | pd.DataFrame, pd.DataFrame]:
    """Return y less any offset, and X, on the rows in use and in the caller's order."""
    mask = rows.selection.mask(rows.head)
    positions = None if mask is None else np.flatnonzero(mask)
    order = rows.order  # each row's place in the caller's frame, if the rows were sorted by time
    if order is not None:
        positions = order.argsort() if positions is None else positions[order[positions].argsort()]
    index = rows.source.first().index
    if positions is not None:
        index = index[positions if order is None else order[positions]]
    out = whole_matrix(design, rows.head, positions)
    first_target = design.layout.targets[0]
    names = [name for name, _ in design.responses]
    y = pd.DataFrame(out[first_target : first_target + len(names)].T, index, names, copy=False)
    X = pd.DataFrame(out[1 - design.intercept : first_target].T, index, design.names, copy=False)
    return (y if len(names) > 1 else y[names[0]]), X
