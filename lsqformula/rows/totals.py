"""The check for a spreadsheet's row of totals, which would otherwise be fitted as one more row.

A table is the evaluated columns of a frame, and a node is a parsed expression.
"""

import math

import numpy as np

from lsqformula.errors import DataError, warn
from lsqformula.formula.evaluate import Table
from lsqformula.formula.expression import Column, column_names
from lsqformula.formula.formula import Formula
from lsqformula.rows.rows import Rows

_FEWEST_ROWS = 6
# A total is at least this many times any other value. A series that doubles stays under that.
_LEAST_MULTIPLE = 2.5
_ROUNDING = 1e-3  # a file holds each cell to fewer digits than the spreadsheet summed


def check_for_totals(rows: Rows, formula: Formula) -> None:
    """Refuse a frame whose last row is in use, and sums the response and another column.

    The response alone can be such a sum by chance, as among a few small counts, so that only warns.
    """
    table = rows.table
    names = column_names(formula.responses[0].node)
    if table is None or table.clock or table.size < _FEWEST_ROWS or len(names) != 1:
        return
    if not _ends_in_total(table, names[0]):
        return
    in_use = rows.selection.mask(table)
    if in_use is not None and not in_use[-1]:
        return
    finding = f"The last row's {names[0]!r} is the sum of all the others"
    remedy = "If it is one, leave it out with df[:-1], or read the file with skipfooter=1."
    for name in formula.columns:
        if name != names[0] and _ends_in_total(table, name):
            raise DataError(
                f"{finding}, and so is its {name!r}, as in a row of totals. {remedy} To fit it as "
                "data, move it from the end, as with df[::-1]."
            )
    warn(f"{finding}, as in a row of totals. {remedy}")


def _ends_in_total(table: Table, name: str) -> bool:
    """Return whether a column's last value is the sum of the others.

    Nearly always, a look at a few rows rules that out, so the check costs no pass over the rest.
    """
    column = Column(name)
    if table.kind(column) != "number":
        return False
    *first, last = table.rows(np.array([0, 1, 2, table.size - 1])).evaluate(column).tolist()
    if not abs(last) > 0 or any(abs(last) < _LEAST_MULTIPLE * abs(value) for value in first):
        return False
    others = np.nan_to_num(table.rows().evaluate(column)[:-1], posinf=0.0, neginf=0.0)
    is_largest = abs(last) >= _LEAST_MULTIPLE * np.abs(others).max()
    return bool(is_largest) and math.isclose(last, others.sum(), rel_tol=_ROUNDING)
