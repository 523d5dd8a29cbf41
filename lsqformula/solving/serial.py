"""The meat of a sandwich for errors that are correlated over time.

Contributions that lie d steps apart are multiplied with Bartlett's weight 1 - d/(L + 1), up to L
lags. Newey and West (1987) pair the rows of each series. Driscoll and Kraay (1998) first sum the
rows of each period, which allows for correlation between series too.

A contribution is a row's score sᵢ = wᵢrᵢxᵢ, in coordinates in which XᵀWX is the identity. A batch
is some rows of the data, and its block is those rows of [1 X y] as arrays. A run is some
consecutive blocks, which one thread sums.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from lsqformula.formula.evaluate import Batch, Table
from lsqformula.linalg.precise import Array
from lsqformula.rows.labels import count_by_key
from lsqformula.rows.rows import Rows
from lsqformula.solving import contributions, meats
from lsqformula.solving.contributions import Blocks, Contributions, Scorer
from lsqformula.solving.covariance import Meat
from lsqformula.solving.meats import MeatSum
from lsqformula.solving.problem import Problem


def _bartlett(distance: Array | int, lags: int) -> Array:
    return np.maximum(1 - np.abs(distance) / (lags + 1), 0)


@dataclass(frozen=True, eq=False)
class Periods:
    """Keys that number the distinct times of the rows in use, in order."""

    count: int
    numbers: Array | None = None  # for each of the clock's moments

    @classmethod
    def of_rows(cls, rows: Rows, rows_used: int) -> "Periods":
        """Find the periods. Without a clock each row is one, and only their count is known."""
        clock = None if rows.lazy else rows.head.clock
        if clock is None:
            return cls(rows_used)
        moments = np.arange(clock.moments.max() + 1)
        used = count_by_key(rows, cls(len(moments), moments)) > 0
        return cls(int(used.sum()), used.cumsum() - 1)

    def of(self, table: Table) -> Array:
        """Return each row's period."""
        clock, numbers = table.clock, self.numbers
        assert clock is not None and numbers is not None
        return table.cached(self, lambda: numbers[clock.moments])


class SerialMeat(NamedTuple):
    """A meat with lags, and the coordinates' meat without any. Their ratio shows persistence."""

    meat: Meat
    without_lags: Array  # (coordinates, coordinates), after an axis of groups if there are any

    @np.errstate(all="ignore")
    def ratio(self, scorer: Scorer) -> Any:
        """Return the ratio of the two meats' traces: a number, or one for each group."""
        return scorer.traces(self.meat.inner) / scorer.traces(self.without_lags)


def driscoll_kraay(problem: Problem, scorer: Scorer, periods: Periods, lags: int) -> SerialMeat:
    """Return Σₜᵤ w(t - u)·sₜsᵤᵀ, where sₜ sums the contributions of period t."""
    distances = np.arange(-lags, lags + 1)
    shape = periods.count, periods.count
    kernel = sparse.diags_array(_bartlett(distances, lags), offsets=distances, shape=shape)
    sums = meats.sum_by_key(problem, scorer, [periods])[0]
    return SerialMeat(sums.meat(kernel), sums.inner @ sums.inner.T)


def newey_west_meats(problem: Problem, scorer: Scorer, lags: int) -> SerialMeat:
    """Return Σᵢⱼ w(tᵢ - tⱼ)·sᵢsⱼᵀ over the pairs of rows that share a series.

    The rows come in order of series and time. Each block adds the pairs within it, and keeps the
    `lags` rows at either end, from which come the pairs that straddle two blocks.
    """
    task = partial(_sum_run, scorer, lags)
    merge = partial(_merge_runs, scorer, lags)
    return contributions.reduce_blocks(problem, scorer, task, merge)[0]


class _Ends(NamedTuple):
    """The first and last rows of a stretch, which can pair with rows outside it."""

    head: Contributions
    tail: Contributions

    @classmethod
    def of(cls, head: Contributions, tail: Contributions, lags: int) -> "_Ends":
        """Copy the first `lags` rows of `head` and the last of `tail`, so as to free the rest."""
        first = np.arange(min(lags, head.size))
        last = np.arange(max(tail.size - lags, 0), tail.size)
        return cls(head.take(first), tail.take(last))


@np.errstate(all="ignore")  # a group without a fit gives NaN
def _sum_run(scorer: Scorer, lags: int, blocks: Blocks) -> tuple[SerialMeat, _Ends]:
    """Sum the pairs of rows within a run of consecutive blocks, and return the run's ends too."""
    total, without_lags = MeatSum(scorer), MeatSum(scorer)
    ends = None
    for block, batch in blocks:
        scores = _with_times(contributions.of_block(scorer, block), batch)
        _add_pairs(total, scores, lags)
        without_lags.add_squares(Contributions(scores.inner, groups=scores.groups))
        block_ends = _Ends.of(scores, scores, lags)
        ends = block_ends if ends is None else _join(total, ends, block_ends, lags)
    assert ends is not None
    return SerialMeat(total.meat(), without_lags.meat().inner), ends


def _merge_runs(
    scorer: Scorer, lags: int, first: tuple[SerialMeat, _Ends], second: tuple[SerialMeat, _Ends]
) -> tuple[SerialMeat, _Ends]:
    """Add the results of two adjacent runs, and the pairs of rows that straddle them."""
    straddling = MeatSum(scorer)
    ends = _join(straddling, first[1], second[1], lags)
    meat = first[0].meat.plus(second[0].meat).plus(straddling.meat())
    return SerialMeat(meat, first[0].without_lags + second[0].without_lags), ends


def _join(total: MeatSum, first: _Ends, second: _Ends, lags: int) -> _Ends:
    """Add the pairs that straddle two adjacent stretches, and return the ends of their union."""
    _add_pairs(total, first.tail.followed_by(second.head), lags, seam=first.tail.size)
    return _Ends.of(first.head.followed_by(second.head), first.tail.followed_by(second.tail), lags)


def _with_times(scores: Contributions, batch: Batch) -> Contributions:
    """Attach each row's series and time, where the rows have them."""
    clock = batch.table.clock
    if clock is None:
        return scores
    several_series = clock.calendar.panel or scores.groups is not None
    return scores._replace(
        series=batch.of(clock.series) if several_series else None,
        steps=batch.of(clock.steps) if clock.calendar.timed else None,
    )


def _add_pairs(total: MeatSum, scores: Contributions, lags: int, seam: int | None = None) -> None:
    """Add all the weighted pairs of some rows, or only those that have row `seam` between them.

    With pᵢ = sᵢ/2 + Σ w·sⱼ over the earlier rows j, the pairs sum to Σ(sᵢpᵢᵀ + pᵢsᵢᵀ). That takes
    one matrix product however many lags there are.
    """
    if seam is None:
        partners = scores.inner / 2
        total.add_level_products(scores, scores, 1.0)
    else:
        partners = np.zeros_like(scores.inner)
    for lag in range(1, min(lags, scores.size - 1) + 1):
        start = lag if seam is None else max(seam, lag)
        stop = scores.size if seam is None else min(seam + lag, scores.size)
        later = scores.take(slice(start, stop))
        earlier = scores.take(slice(start - lag, stop - lag))
        # Across a gap in the times, rows are more steps apart than their positions say.
        weights = _bartlett(lag if later.steps is None else later.steps - earlier.steps, lags)
        if later.series is not None:
            weights = weights * (later.series == earlier.series)
        for sums, row in zip(partners, earlier.inner):
            sums[start:stop] += weights * row
        total.add_level_products(later, earlier, weights)
        total.add_level_products(earlier, later, weights)
    total.add_inner_products(scores, partners)
