"""Covariances for errors that are correlated over time, with Bartlett's weights for the lags."""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import sparse

from lsqformula.errors import DataError
from lsqformula.formula.evaluate import Table
from lsqformula.linalg.precise import Array
from lsqformula.rows.labels import count_by_key
from lsqformula.rows.rows import Rows
from lsqformula.solving.clusters import cluster_sums, meat_of, too_few
from lsqformula.solving.covariance import Covariance, Meat
from lsqformula.solving.estimate import Estimate
from lsqformula.solving.problem import Problem
from lsqformula.solving.scores import MeatSum, Pairs, Scores, scores_of


def newey_west(
    problem: Problem, estimate: Estimate, lags: int, plain: Covariance, corrected: bool
) -> Covariance:
    """Within each series. Only fixest's rules have a small-sample correction."""
    task, merge = partial(_serial, estimate, lags), partial(_joined, estimate, lags)
    meat = problem.reduce_pairs(task, merge, len(estimate.regression.root)).meat
    found = replace(plain, kind=f"HAC, {lags} lags", meat=meat)
    if not corrected:
        return found
    return _corrected(found, estimate, _Periods.of_rows(problem.rows, estimate).count)


def driscoll_kraay(
    problem: Problem, estimate: Estimate, lags: int | None, plain: Covariance
) -> Covariance:
    """Newey-West on each period's sum of scores. There are T^¼ lags by default, as in fixest."""
    periods = _Periods.of_rows(problem.rows, estimate)
    lags = int(periods.count**0.25) if lags is None else lags
    found = replace(plain, kind=f"Driscoll-Kraay, {lags} lags")
    if periods.count < 2:
        return too_few(found, problem.rows, "time=")
    if lags >= periods.count:  # the scores sum to zero, so more lags only shrink the variance
        raise DataError(
            f"maxlags={lags} needs more than the {periods.count} times here. Use fewer."
        )
    apart = np.arange(-lags, lags + 1)
    weights, shape = 1 - np.abs(apart) / (lags + 1), (periods.count, periods.count)
    kernel = sparse.diags_array(weights, offsets=apart, shape=shape)
    meat = meat_of(*cluster_sums(problem, estimate, [periods])[0], kernel)
    return _corrected(replace(found, meat=meat), estimate, periods.count)


def _corrected(found: Covariance, estimate: Estimate, periods: int) -> Covariance:
    """fixest's correction for so many periods, which it counts as it would clusters."""
    correction = periods / (periods - 1 or np.nan) * (estimate.sums.rows - 1) / found.df
    return replace(found, df=periods - 1, meat=found.meat.times(correction))


@dataclass(frozen=True, eq=False)
class _Periods:
    """Numbers the times that the rows in use have, in order. Without times, each row is one."""

    count: int
    numbers: Array | None = None  # of the clock's moments

    @classmethod
    def of_rows(cls, rows: Rows, estimate: Estimate) -> "_Periods":
        if rows.lazy or (clock := rows.head.clock) is None:
            return cls(estimate.sums.rows)
        every = np.arange(clock.moments.max() + 1)
        used = count_by_key(rows, cls(len(every), every)) > 0
        return cls(int(used.sum()), used.cumsum() - 1)

    def of(self, table: Table) -> Array:
        clock, numbers = table.clock, self.numbers
        assert clock is not None and numbers is not None
        return table.cached(self, lambda: numbers[clock.moments])


class _Run(NamedTuple):
    """Consecutive rows: their meat, and those at each end that pair with their neighbours'."""

    meat: Meat
    head: Scores
    tail: Scores


def _add_lagged(total: MeatSum, scores: Scores, lags: int, edge: int, later: bool) -> None:
    """Add Bartlett-weighted pairs whose later row is from `edge` on.

    Unless `later`, the earlier row must come before `edge`.
    """
    for lag in range(1, min(lags, scores.size - 1) + 1):
        start, stop = max(edge, lag), scores.size if later else min(edge + lag, scores.size)
        a, b = scores.cut(slice(start, stop)), scores.cut(slice(start - lag, stop - lag))
        if a.series is not None:
            a, b = a.cut(a.series == b.series), b.cut(a.series == b.series)
        if a.steps is not None:  # across a hole, rows lie more steps apart than rows
            share = (lags + 1 - (a.steps - b.steps)).clip(0) / (lags + 1 - lag)
            b = b._replace(inner=b.inner * share, own=None if b.own is None else b.own * share)
        total.add(a, b, 2 * (1 - lag / (lags + 1)))


def _last(scores: Scores, count: int) -> Scores:
    return scores.cut(np.arange(max(scores.size - count, 0), scores.size))


def _serial(estimate: Estimate, lags: int, pairs: Pairs) -> _Run:
    total, head, tail = MeatSum(estimate), None, None
    for block, batch in pairs:
        scores, clock = scores_of(estimate, block), batch.table.clock
        if clock is not None and clock.calendar.panel:
            scores = scores._replace(series=batch.of(clock.series))
        if clock is not None and clock.calendar.timed:
            scores = scores._replace(steps=batch.of(clock.steps))
        total.add(scores, scores)
        joined = scores if tail is None else tail.then(scores)
        _add_lagged(total, joined, lags, joined.size - scores.size, later=True)
        if head is None or head.size < lags:
            head = joined.cut(np.arange(min(lags, joined.size)))
        tail = _last(joined, lags)
    assert head is not None and tail is not None
    return _Run(total.meat, head, tail)


def _joined(estimate: Estimate, lags: int, first: _Run, second: _Run) -> _Run:
    """Two runs as one, with the pairs that straddle them."""
    seam = MeatSum(estimate)
    _add_lagged(seam, first.tail.then(second.head), lags, first.tail.size, later=False)
    head = first.head.then(second.head).cut(slice(lags))
    tail = _last(first.tail.then(second.tail), lags)
    return _Run(first.meat.plus(second.meat).plus(seam.meat), head, tail)
