"""Finding the rows of a panel at which a formula is infinite or undefined, before it is fitted.

Such a row would stop the whole fit. Found early, it costs only its own series, which
`data.time.order` then leaves out by name.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from lsqformula.data.dtypes import Array
from lsqformula.data.sources.frames import Frame
from lsqformula.data.time.clock import Clock
from lsqformula.formula import expression
from lsqformula.formula.evaluate import Table
from lsqformula.formula.expression import Call, Column, Node
from lsqformula.rows.selection import Selection


def faults(
    terms: Sequence[Node], selection: Selection, frame: Frame, clock: Clock
) -> dict[str, Array]:
    """Return a sentence on each bad value that the terms read, with a mask of its rows.

    Only arithmetic, lags, logarithms and roots of numbers are examined. Any other function may
    guard against a bad argument, as `np.where(y > 0, log(y), 0)` does.
    """
    table = Table(frame.columns, len(frame), 0, clock)
    found: dict[str, Array] = {}
    for node, is_lagged in dict.fromkeys(pair for term in terms for pair in _operands(term)):
        if not _is_arithmetic(node, table):
            continue
        with np.errstate(all="ignore"):
            bad = ~np.isfinite(table.rows().evaluate(node))
        if bad.any() and (absent := table.missing(*expression.inputs(node))) is not None:
            bad &= ~absent
        # A row that is not in use does no harm, unless a lag reads it.
        if bad.any() and not is_lagged and (used := selection.mask(table)) is not None:
            bad &= used
        if bad.any():
            name = expression.describe(node)
            reason = f"{name} is infinite or undefined. Mark those values as missing."
            found[reason] = bad | found.get(reason, False)
    return found


def _operands(node: Node, is_lagged: bool = False) -> Iterator[tuple[Node, bool]]:
    """Yield what a term's sums, products and lags are made of, and whether each is under a lag."""
    if isinstance(node, Call) and expression.term_of(node).domain == "all":
        for child in expression.children(node):
            yield from _operands(child, is_lagged or expression.reads_clock(node))
    elif expression.column_names(node):
        yield node, is_lagged


def _is_arithmetic(node: Node, table: Table) -> bool:
    """Return whether an expression applies only functions of known domain, to numbers."""
    if isinstance(node, Column):
        return table.kind(node) == "number"
    if isinstance(node, Call):
        is_known = expression.term_of(node).domain is not None
        return is_known and all(_is_arithmetic(arg, table) for arg in expression.children(node))
    return True
