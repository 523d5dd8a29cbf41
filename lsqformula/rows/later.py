"""Folds that test on later dates, for rows that have a date but are no time series.

A scheme is a value for `cv=`. Its split gives each row a key, here a range of dates, and each fold
says which keys train and which test. Dates are evaluated as days since 1970.
"""

from dataclasses import dataclass

import numpy as np

from lsqformula.data.dtypes import Array
from lsqformula.formula.evaluate import Table
from lsqformula.formula.expression import Node, column_names
from lsqformula.formula.formula import Formula
from lsqformula.rows.rows import Rows
from lsqformula.rows.splits import Fold, Scheme, Split, check_enough, check_folds

_SAMPLE_ROWS = 1 << 16


@dataclass(frozen=True, eq=False)
class _DateKeys:
    """Keys for consecutive ranges of dates. A row without a date belongs to the first."""

    dates: Node
    starts: Array  # of each range but the first, in days

    @property
    def count(self) -> int:
        """The number of ranges."""
        return len(self.starts) + 1

    def of(self, table: Table) -> Array:
        """Return the range in which each row's date lies."""

        def numbered() -> Array:
            days = np.nan_to_num(table.rows().evaluate(self.dates), nan=-np.inf)
            return self.starts.searchsorted(days, "right").astype(np.min_scalar_type(self.count))

        return table.cached(self, numbered)


@dataclass(frozen=True, eq=False)
class LaterDates(Scheme):
    """The later half of the rows is cut into k parts, each tested after training on earlier dates.

    Dates may repeat or be missing, and the rows may come in any order.
    """

    k: int
    name: str
    dates: Node

    def is_read_by(self, formula: Formula) -> bool:
        """Return whether a formula has the dates, so that new rows must have them too."""
        return set(column_names(self.dates)) <= set(formula.columns)

    def starts(self, rows: Rows) -> Array:
        """Return the first day of each test set. Tied dates may leave fewer than k."""
        days = rows.sample_rows(_SAMPLE_ROWS).evaluate(self.dates)
        days = np.sort(days[np.isfinite(days)])
        places = (self.k + np.arange(self.k)) * len(days) // (2 * self.k)
        return np.setdiff1d(days[places], days[:1]) if len(days) else days

    def splits(self, rows: Rows) -> list[Split]:
        """Return one split, whose fold i trains on the first i ranges and tests on the next."""
        check_folds(self.k)
        keys = _DateKeys(self.dates, self.starts(rows))
        check_enough(keys.count - 1, 1, "later dates", "Use lsq.kfold(5) to shuffle.")
        ranges = np.arange(keys.count)
        return [Split(keys, [Fold(i, ranges < i, ranges == i) for i in range(1, keys.count)])]

    def __str__(self) -> str:
        return f"{self.k} forward folds by {self.name}"
