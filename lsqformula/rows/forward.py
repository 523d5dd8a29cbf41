"""Folds that go forward in time, so that the future never trains the past."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from lsqformula import limits
from lsqformula.errors import OptionError, check_limit, whole_number
from lsqformula.formula.evaluate import Batch
from lsqformula.formula.expression import Call, calls, column_names, is_text, reach, term_of, walk
from lsqformula.formula.formula import Formula
from lsqformula.formula.terms import LOOKBACK
from lsqformula.rows.rows import Rows
from lsqformula.rows.splits import Fold, Intervals, Scheme, Split, check_enough, check_folds


@dataclass(frozen=True, eq=False)
class Forward(Scheme):
    """Time cut into k + 1 parts, each of the last k tested after training on earlier rows."""

    k: int
    gap: int = 0
    lagged: bool = False  # whether the model reads earlier values of its response
    lead: int = 0  # how many steps after its row the response lies
    or_fewer: bool = False  # whether `k` was our choice, and so gives way to few rows

    def suited(self, formulas: Sequence[Formula]) -> Scheme:
        own = {name for f in formulas for _, node in f.responses for name in column_names(node)}
        parts = [part for formula in formulas for node in formula.nodes for part in walk(node)]
        lagged = any(term_of(part).back and own & set(column_names(part)) for part in parts)
        responses = [node for formula in formulas for _, node in formula.responses]
        leads = (part for node in responses for part in walk(node) if term_of(part).ahead)
        if any(is_text(part.args[1]) for part in leads if isinstance(part, Call)):
            raise OptionError(
                "Forward folds must know how far a response leads. Give lead() a number of steps."
            )
        return replace(self, lagged=lagged, lead=max(reach(node, ahead=True) for node in responses))

    def splits(self, rows: Rows) -> list[Split]:
        clock, size = rows.head.clock, _moments(rows)
        # A training row whose response leads must not see into the test rows.
        gap = self.gap + self.lead
        back, series = (0, 1) if clock is None else (clock.reach, len(clock.edges) - 1)
        parts = [part for node in rows.selection.inputs for part in walk(node)]
        warming = [steps(p) for p in parts if isinstance(p, Call) and (steps := term_of(p).warm_up)]
        given, least = max(warming, default=(0, 0))
        usable, k = size - max(back, given) - gap, self.k
        if self.or_fewer:
            k = max(min(k, usable - 1), 1)
        check_enough(size - 1, k, "later times", "Use fewer folds, or lsq.kfold(5) to shuffle.")
        check_folds(k)
        length = size // (k + 1)
        if back or warming or (self.or_fewer and gap):
            # Lags use up the start. Tests shrink, by half at most, to leave the first fold two
            # rows for each lag, and half of its share.
            lags = sum(calls(node, LOOKBACK) for node in rows.selection.inputs)
            half = max(usable // (2 * k + 2), 1)
            needed = max(math.ceil(2 * lags / series), half, least)
            length = min(length, max((usable - needed) // k, half))
        tests = size - length * np.arange(k, -1, -1)
        if tests[0] <= gap:
            raise OptionError(
                f"gap={gap} leaves the first fold no training rows. Use less than {tests[0]}."
            )
        starts = np.unique([0, *tests[:-1], *(tests[:-1] - gap)])
        folds = [
            Fold(i + 1, starts < begin - gap, (begin <= starts) & (starts < end))
            for i, (begin, end) in enumerate(pairwise(tests))
        ]
        return [Split(Intervals(starts, timed=True), folds)]

    def inner(self) -> Scheme:
        return replace(self, k=min(max(self.k, 2), 5))

    def __str__(self) -> str:
        text = f"{self.k} forward folds" + (f" after a gap of {self.gap}" if self.gap else "")
        horizons = self.horizons or (1,) * self.lagged
        if len(horizons) > 2 and horizons[-1] - horizons[0] == len(horizons) - 1:
            return f"{text}, {horizons[0]} to {horizons[-1]} steps ahead"
        steps = "step" if horizons == (1,) else "steps"
        return f"{text}, {', '.join(map(str, horizons))} {steps} ahead" if horizons else text


def horizons_of(value: Any) -> tuple[int, ...]:
    """The horizons that `horizon=` names: a list, or all up to a number."""
    if value is None:
        return ()
    listed = isinstance(value, Iterable) and not isinstance(value, str)
    steps = sorted({whole_number(h, "horizon") for h in (value if listed else [value])})
    if not steps:
        raise OptionError("horizon= lists no steps. Give a number, or a list such as [1, 24].")
    check_limit(steps[-1], limits.FORECAST_STEPS, "The horizon is {} steps", "Use a shorter one.")
    return tuple(steps if listed else range(1, steps[0] + 1))


def _moments(rows: Rows) -> int:
    """How many times there are; for a fold's training rows, up to the last of them."""
    clock = rows.head.clock
    if not rows.selection.filters:
        return rows.count() if clock is None else int(clock.moments.max(initial=-1)) + 1

    def last(batch: Batch) -> int:
        times = batch.table.start + batch.positions() if clock is None else batch.of(clock.moments)
        return int(times.max(initial=-1))

    return rows.reduce(lambda batches: max(map(last, batches)), max, 1 << 20) + 1
