"""The warning for a spreadsheet's row of totals, which would otherwise be fitted as one more row.

A table is the evaluated columns of a frame, and a node is a parsed expression.
"""

import math

import numpy as np

from lsqformula.errors import warn
from lsqformula.formula.expression import Column, Node, column_names
from lsqformula.rows.rows import Rows

_FEWEST_ROWS = 6
# A total is at least this many times any other value. A series that doubles stays under that.
_LEAST_MULTIPLE = 2.5
_ROUNDING = 1e-4  # a file holds each cell to fewer digits than the spreadsheet summed


def warn_of_totals(rows: Rows, response: Node) -> None:
    """Warn if the last row of a frame is in use, and its response is the sum of all the others.

    Nearly always, a look at a few rows rules that out, so the check costs no pass over the rest.
    """
    table = rows.table
    names = list(column_names(response))
    if table is None or table.clock or table.size < _FEWEST_ROWS or len(names) != 1:
        return
    column = Column(names[0])
    if table.kind(column) != "number":
        return
    *first, last = table.rows(np.array([0, 1, 2, table.size - 1])).evaluate(column).tolist()
    if not abs(last) > 0 or any(abs(last) < _LEAST_MULTIPLE * abs(value) for value in first):
        return
    others = np.nan_to_num(table.rows().evaluate(column)[:-1], posinf=0.0, neginf=0.0)
    is_largest = abs(last) >= _LEAST_MULTIPLE * np.abs(others).max()
    if is_largest and math.isclose(last, others.sum(), rel_tol=_ROUNDING):
        in_use = rows.selection.mask(table)
        if in_use is None or in_use[-1]:
            warn(
                f"The last row's {names[0]!r} is the sum of all the others, as in a row of totals. "
                "If it is one, leave it out with df[:-1], or read the file with skipfooter=1."
            )
