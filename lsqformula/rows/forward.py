"""Folds that go forward in time, so that the future never trains the past.

A scheme is a value for `cv=`. Its split gives each row a key, here a stretch of time, and each fold
says which keys train and which test. The clock numbers the rows' distinct times as `moments`, and
its `reach` is the longest lag. A node is one of a formula's expressions.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from lsqformula import limits
from lsqformula.errors import OptionError, check_limit, whole_number
from lsqformula.formula import expression
from lsqformula.formula.evaluate import Batch
from lsqformula.formula.expression import Call, Node, column_names, walk
from lsqformula.formula.formula import Formula
from lsqformula.formula.terms import LOOKBACK, TimeTerm
from lsqformula.rows.rows import Rows
from lsqformula.rows.splits import Fold, IntervalKeys, Scheme, Split, check_enough, check_folds


@dataclass(frozen=True, eq=False)
class ForwardFolds(Scheme):
    """Forward validation with an expanding window, or evaluation on a rolling origin.

    Time is cut into k + 1 parts, and each of the last k is tested after training on earlier rows.
    """

    k: int
    gap: int = 0  # the times left out between each training set and its test set
    lagged: bool = False  # whether the model reads earlier values of its response
    lead: int = 0  # how many steps after its row the response lies
    or_fewer: bool = False  # whether `k` was our choice, and so gives way to few rows

    def for_formulas(self, formulas: Sequence[Formula]) -> Scheme:
        """Note whether the formulas lag their response, and how far a response leads.

        A lag makes each test a forecast one step ahead. A lead widens the gap, so that no training
        row's response lies in a test set.
        """
        responses = [node for formula in formulas for _, node in formula.responses]
        response_columns = {name for node in responses for name in column_names(node)}
        parts = [part for formula in formulas for node in formula.nodes for part in walk(node)]
        lagged = any(
            expression.looks_back(part) and response_columns & set(column_names(part))
            for part in parts
        )
        leads = (part for node in responses for part in walk(node) if expression.looks_ahead(part))
        if any(expression.is_text(part.args[1]) for part in leads if isinstance(part, Call)):
            raise OptionError(
                "Forward folds must know how far a response leads. Give lead() a number of steps."
            )
        lead = max(expression.reach(node, ahead=True) for node in responses)
        return replace(self, lagged=lagged, lead=lead)

    def splits(self, rows: Rows) -> list[Split]:
        """Return one split, whose test sets are equal stretches at the end of the series."""
        size = _count_times(rows)
        # A training row whose response leads must not see into the test rows.
        gap = self.gap + self.lead
        count, length = self._test_sets(rows, size, gap)
        edges = size - length * np.arange(count, -1, -1)  # of the test sets, which end the series
        if edges[0] <= gap:
            raise OptionError(
                f"gap={gap} leaves the first fold no training rows. Use less than {edges[0]}."
            )
        # Each key is a stretch of time in which no training or test set begins or ends.
        starts = np.unique([0, *edges[:-1], *(edges[:-1] - gap)])
        folds = [
            Fold(number, train=starts < begin - gap, test=(begin <= starts) & (starts < end))
            for number, (begin, end) in enumerate(pairwise(edges), 1)
        ]
        return [Split(IntervalKeys(starts, timed=True), folds)]

    def _test_sets(self, rows: Rows, size: int, gap: int) -> tuple[int, int]:
        """Return the number of test sets among `size` times, and the length of each.

        The length is size / (k + 1), unless lags use up the first times. Then the test sets shrink,
        by half at most, to leave the first fold two training rows for each lag, and at least half
        of its share.
        """
        clock = rows.head.clock
        inputs = rows.selection.inputs
        longest_lag = 0 if clock is None else clock.reach
        warm_ups = _warm_ups(inputs)
        warm_up, least_training = max(warm_ups, default=(0, 0))
        usable = size - max(longest_lag, warm_up) - gap
        count = max(min(self.k, usable - 1), 1) if self.or_fewer else self.k
        check_enough(size - 1, count, "later times", "Use fewer folds, or lsq.kfold(5) to shuffle.")
        check_folds(count)
        length = size // (count + 1)
        if not (longest_lag or warm_ups or (self.or_fewer and gap)):
            return count, length
        series = 1 if clock is None else len(clock.edges) - 1
        lags = sum(expression.calls(node, LOOKBACK) for node in inputs)
        half_share = max(usable // (2 * count + 2), 1)
        training = max(math.ceil(2 * lags / series), half_share, least_training)
        return count, min(length, max((usable - training) // count, half_share))

    def inner(self) -> Scheme:
        """Return two to five forward folds, for a choice within one fold's training rows."""
        return replace(self, k=min(max(self.k, 2), 5))

    def __str__(self) -> str:
        text = f"{self.k} forward folds" + (f" after a gap of {self.gap}" if self.gap else "")
        horizons = self.horizons or (1,) * self.lagged
        if len(horizons) > 2 and horizons[-1] - horizons[0] == len(horizons) - 1:
            return f"{text}, {horizons[0]} to {horizons[-1]} steps ahead"
        steps = "step" if horizons == (1,) else "steps"
        return f"{text}, {', '.join(map(str, horizons))} {steps} ahead" if horizons else text


def horizons_of(value: Any) -> tuple[int, ...]:
    """Return the horizons that `horizon=` names: those in a list, or all up to a number."""
    if value is None:
        return ()
    listed = isinstance(value, Iterable) and not isinstance(value, str)
    steps = sorted({whole_number(h, "horizon") for h in (value if listed else [value])})
    if not steps:
        raise OptionError("horizon= lists no steps. Give a number, or a list such as [1, 24].")
    check_limit(steps[-1], limits.FORECAST_STEPS, "The horizon is {} steps", "Use a shorter one.")
    return tuple(steps if listed else range(1, steps[0] + 1))


def _count_times(rows: Rows) -> int:
    """Count the distinct times. For a fold's training rows, count up to the last of them."""
    clock = rows.head.clock
    if not rows.selection.filters:
        return rows.count() if clock is None else int(clock.moments.max(initial=-1)) + 1

    def last(batch: Batch) -> int:
        times = batch.table.start + batch.positions() if clock is None else batch.of(clock.moments)
        return int(times.max(initial=-1))

    return rows.reduce(lambda batches: max(map(last, batches)), max, 1 << 20) + 1


def _warm_ups(inputs: Sequence[Node]) -> list[tuple[int, int]]:
    """Return, for each term that must warm up, the times it uses up and the fewest it trains on.

    ARIMA errors are such a term: they take the first values of a series as given.
    """
    warm_ups = []
    for part in (part for node in inputs for part in walk(node)):
        term = expression.term_of(part)
        if isinstance(part, Call) and isinstance(term, TimeTerm) and term.warm_up:
            warm_ups.append(term.warm_up(part))
    return warm_ups
