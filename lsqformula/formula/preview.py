"""What the functions of a formula can see of the data while the formula is bound.

The node for `a - b` or `g == "x"` depends on whether its columns hold numbers, dates or labels.
The first partition is enough to tell, so binding takes no pass over the rows.

To bind a formula is to turn its text into nodes, which are expression trees. A partition is the
rows of a source that are read at once, and a pass reads them all.
"""

from collections.abc import Callable

import pandas as pd

from lsqformula.errors import LsqError
from lsqformula.formula.evaluate import Table
from lsqformula.formula.expression import Column, Node, calls, column_names, is_foreign
from lsqformula.formula.terms import LEARNERS, TEMPORAL

_EXAMPLE_ROWS = 1_000


class Preview(Table):
    """A table that answers only `kind` and `example`, from columns that it fetches on demand."""

    def __init__(self, fetch: Callable[[str], pd.Series]) -> None:
        super().__init__({}, 0)
        self._fetch = fetch
        self._fetched: dict[str, pd.Series] = {}

    def example(self, node: Node) -> pd.Series | None:
        """Return a column's first partition, or what the user's code gives for its first rows."""
        if isinstance(node, Column):
            if node.name not in self._fetched:
                self._fetched[node.name] = self._fetch(node.name)
            return self._fetched[node.name]
        if not is_foreign(node) or calls(node, LEARNERS | TEMPORAL):
            return None
        head = {name: self._fetch(name).iloc[:_EXAMPLE_ROWS] for name in column_names(node)}
        try:
            return Table(head, min(map(len, head.values()))).example(node)
        except LsqError:  # a real fault will show when it runs on all rows
            return None
