"""Exact quantiles of columns that come in blocks, and are never held all at once.

A block is some of a column's values, and a pass reads all the blocks once. `levels` are the
quantiles' probabilities. A bracket is a pair of values that surely encloses one quantile.
"""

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


def two_pass_quantiles(gather: Gather, columns: int, levels: Array) -> list[Array]:
    """Return `np.quantile(column, levels)` for each column, or NaN for one without values.

    The first pass keeps a regular sample of each sorted block, from which two values are found
    that must enclose each quantile. The second fetches only the values between them.
    """
    ranks = []
    fetches = []
    for blocks in gather([_thinned] * columns):
        count = sum(size for size, _ in blocks)
        marks = np.sort(np.concatenate([[-np.inf, np.inf], *(kept for _, kept in blocks)]))
        ranks.append(levels * (count - 1))
        # A mark's rank is uncertain by less than one thinning step in each block.
        place = (ranks[-1] // _THINNING).astype(int)
        lows = marks[np.clip(place - len(blocks) - 1, 0, len(marks) - 2)]
        highs = marks[np.minimum(place + 3, len(marks) - 1)]
        fetches.append(partial(_brackets, lows, highs))
    return [
        np.array([_at_rank(rank, parts) for rank, parts in zip(column_ranks, zip(*blocks))])
        for column_ranks, blocks in zip(ranks, gather(fetches))
    ]


def _thinned(x: Array) -> tuple[int, Array]:
    """Return a block's size, and a regular sample of its sorted values."""
    return len(x), np.sort(x)[_THINNING - 1 :: _THINNING].copy()


def _brackets(lows: Array, highs: Array, x: Array) -> list[_Bracket]:
    """Return what one block holds below, and between, each pair of bounds."""
    brackets = []
    for low, high in zip(lows, highs):
        values, counts = np.unique(x[(low <= x) & (x <= high)], return_counts=True)
        brackets.append((int(np.count_nonzero(x < low)), values, counts))
    return brackets


def _at_rank(rank: float, parts: Sequence[_Bracket]) -> float:
    """Interpolate the value at a fractional rank, from each block's part of its bracket."""
    below, values, counts = zip(*parts)
    pooled = np.concatenate(values)
    if not len(pooled):
        return np.nan
    order = pooled.argsort()
    reached = sum(below) + np.concatenate(counts)[order].cumsum()
    lower, upper = pooled[order[reached.searchsorted([np.floor(rank), np.ceil(rank)], "right")]]
    return lower + (upper - lower) * (rank % 1)
