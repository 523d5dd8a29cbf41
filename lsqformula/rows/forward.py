"""Folds that go forward in time, so that the future never trains the past."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from lsqformula.errors import OptionError
from lsqformula.formula.evaluate import Batch
from lsqformula.formula.expression import calls
from lsqformula.formula.functions import LOOKBACK
from lsqformula.rows.rows import Rows
from lsqformula.rows.splits import Fold, Intervals, Scheme, Split, check_enough, check_folds


@dataclass(frozen=True, eq=False)
class Forward(Scheme):
    """Time cut into k + 1 parts, each of the last k tested after training on earlier rows."""

    k: int
    gap: int = 0

    def splits(self, rows: Rows) -> list[Split]:
        clock, size = rows.head.clock, _moments(rows)
        check_enough(size - 1, self.k, "later times")
        check_folds(self.k)
        length = size // (self.k + 1)
        if clock is not None and clock.reach:
            # Lags use up the start. Tests shrink, by half at most, to leave the first fold two
            # rows for each lag, and half of its share.
            lags = sum(calls(node, LOOKBACK) for node in rows.selection.inputs)
            usable = size - clock.reach - self.gap
            half = max(usable // (2 * self.k + 2), 1)
            needed = max(math.ceil(2 * lags / (len(clock.edges) - 1)), half)
            length = min(length, max((usable - needed) // self.k, half))
        tests = size - length * np.arange(self.k, -1, -1)
        if tests[0] <= self.gap:
            raise OptionError(
                f"gap={self.gap} leaves the first fold no training rows. Use less than {tests[0]}."
            )
        starts = np.unique([0, *tests[:-1], *(tests[:-1] - self.gap)])
        folds = [
            Fold(i + 1, starts < begin - self.gap, (begin <= starts) & (starts < end))
            for i, (begin, end) in enumerate(pairwise(tests))
        ]
        return [Split(Intervals(starts, timed=True), folds)]

    def inner(self) -> Scheme:
        return replace(self, k=min(max(self.k, 2), 5))

    def __str__(self) -> str:
        return f"{self.k} forward folds" + (f" after a gap of {self.gap}" if self.gap else "")


def _moments(rows: Rows) -> int:
    """How many times there are; for a fold's training rows, up to the last of them."""
    clock = rows.head.clock
    if not rows.selection.filters:
        return rows.count() if clock is None else int(clock.moments.max(initial=-1)) + 1

    def last(batch: Batch) -> int:
        times = batch.table.start + batch.positions() if clock is None else batch.of(clock.moments)
        return int(times.max(initial=-1))

    return rows.reduce(lambda batches: max(map(last, batches)), max, 1 << 20) + 1
