"""Whether one factor is nested in another, as pupils are in schools.

A level's partners are the levels of the other factor that share a row with it. The factor is nested
if no level has two, which shows in each level's highest and lowest partner.
"""

from collections.abc import Iterable

import numpy as np

from lsqformula.data.dtypes import Array


def extremes(pairs: Iterable[tuple[Array, Array]], levels: int, partners: int) -> Array:
    """Return each level's highest partner and minus its lowest, so that both merge by maximum.

    Each pair has some rows' codes, or positions of their levels, in the two factors. Those have so
    many `levels` and `partners`. The result has the shape (2, levels).
    """
    ends = np.full((2, levels), -partners, np.int64)
    for level, partner in pairs:
        level, partner = level.astype(np.intp), partner.astype(np.int64)
        np.maximum.at(ends[0], level, partner)
        np.maximum.at(ends[1], level, -partner)
    return ends


def has_several(ends: Array) -> bool:
    """Return whether any level has two partners, given their `extremes`."""
    return bool((ends[0] + ends[1] > 0).any())
