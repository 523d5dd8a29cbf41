"""Exact quantiles of columns that come in blocks, and are never held all at once."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from lsqformula.data.dtypes import Array

# Takes a function for each column, and in one pass lists what each gives for the column's blocks.
Gather = Callable[[Sequence[Callable[[Array], Any]]], list[list[Any]]]
# How many values lie below a bracket, and the distinct ones within it with their counts.
_Bracket = tuple[int, Array, Array]
_THINNING = 256  # the first pass keeps one in so many of each block's sorted values


def in_two_passes(gather: Gather, columns: int, levels: Array) -> list[Array]:
    """As `np.quantile` of each column, or NaN if it has no values.

    The first pass brackets each quantile, and the second fetches what the brackets hold.
    """
    ranks, fetches = [], []
    for thinned in gather([_thinned] * columns):
        marks = np.sort(np.concatenate([[-np.inf, np.inf], *(marks for _, marks in thinned)]))
        ranks.append(levels * (sum(size for size, _ in thinned) - 1))
        # A mark's rank is uncertain by less than one thinning step in each block.
        place = (ranks[-1] // _THINNING).astype(int)
        lows = marks[np.clip(place - len(thinned) - 1, 0, len(marks) - 2)]
        fetches.append(partial(_brackets, lows, marks[np.minimum(place + 3, len(marks) - 1)]))
    fetched = zip(ranks, gather(fetches))
    return [np.array(list(map(_at_rank, own, zip(*blocks)))) for own, blocks in fetched]


def _thinned(x: Array) -> tuple[int, Array]:
    return len(x), np.sort(x)[_THINNING - 1 :: _THINNING].copy()


def _brackets(lows: Array, highs: Array, x: Array) -> list[_Bracket]:
    def bracket(low: float, high: float) -> _Bracket:
        values, counts = np.unique(x[(low <= x) & (x <= high)], return_counts=True)
        return int(np.count_nonzero(x < low)), values, counts

    return list(map(bracket, lows, highs))


def _at_rank(rank: float, parts: Sequence[_Bracket]) -> float:
    below, values, counts = zip(*parts)
    pooled = np.concatenate(values)
    if not len(pooled):
        return np.nan
    order = pooled.argsort()
    reached = sum(below) + np.concatenate(counts)[order].cumsum()
    a, b = pooled[order[reached.searchsorted([np.floor(rank), np.ceil(rank)], "right")]]
    return a + (b - a) * (rank % 1)
