"""Exact quantiles of values that come in blocks."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from lsqformula.linalg.precise import Array

# Passes over the blocks, and lists what a function gives for the values of each.
Gather = Callable[[Callable[[Array], Any]], list[Any]]
# The first of two passes keeps one in so many of each block's sorted values.
THINNING = 256


def quantiles(gather: Gather, levels: Array, streamed: bool) -> Array:
    """As `np.quantile`, or NaN without values. `streamed` values are never all held at once."""
    if streamed:
        return _in_two_passes(gather, levels)
    values = np.concatenate(gather(np.asarray))
    return np.quantile(values, levels, overwrite_input=True) if len(values) else levels * np.nan


def _in_two_passes(gather: Gather, levels: Array) -> Array:
    """Bracket each quantile from thinned, sorted blocks, then fetch what the brackets hold."""
    thinned = gather(lambda x: (len(x), np.sort(x)[THINNING - 1 :: THINNING].copy()))
    count = sum(size for size, _ in thinned)
    if not count:
        return levels * np.nan
    marks = np.sort(np.concatenate([[-np.inf, np.inf], *(marks for _, marks in thinned)]))
    ranks = levels * (count - 1)
    # A mark's rank is uncertain by less than one thinning step in each block.
    place = (ranks // THINNING).astype(int)
    lows = marks[np.clip(place - len(thinned) - 1, 0, len(marks) - 2)]
    highs = marks[np.minimum(place + 3, len(marks) - 1)]

    def bracket(x: Array, low: float, high: float) -> tuple[int, Array, Array]:
        values, counts = np.unique(x[(low <= x) & (x <= high)], return_counts=True)
        return int(np.count_nonzero(x < low)), values, counts

    found, fetched = [], gather(lambda x: list(map(partial(bracket, x), lows, highs)))
    for rank, parts in zip(ranks, zip(*fetched)):
        below, values, counts = zip(*parts)
        pooled = np.concatenate(values)
        order = pooled.argsort()
        reached = sum(below) + np.concatenate(counts)[order].cumsum()
        a, b = pooled[order[reached.searchsorted([np.floor(rank), np.ceil(rank)], "right")]]
        found.append(a + (b - a) * (rank % 1))
    return np.array(found)
