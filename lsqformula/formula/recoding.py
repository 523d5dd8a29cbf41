"""Functions of labels, computed once for each distinct value and not once for each row.

A code is the position of a row's value among the distinct values, or -1 if it has none.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from lsqformula.data import dtypes
from lsqformula.data.dtypes import Array
from lsqformula.formula.levels import occurring


def recode(
    series: pd.Series,
    change: Callable[[pd.Index], Any],
    missing: object = None,
    levels: Sequence[object] | pd.Index | None = None,
) -> pd.Series:
    """Replace each value of a column by a new one.

    `change` takes the distinct values that occur, and returns an array or Index of their new
    values. A row with no value gets `missing`. Given `levels`, the result is a `category` that
    has those levels and then any other new values, and a row with no value stays so.
    """
    codes, values, _ = dtypes.factorize(series, str(series.name))
    used = occurring(codes, len(values))
    changed = change(values[used])
    # Each code's position among the new values. The code -1 takes the entry after them.
    positions = np.append(np.maximum(used.cumsum() - 1, 0), len(changed))
    if levels is None:
        return pd.Series(np.append(changed, np.array([missing]))[positions][codes])
    return categorical(positions[codes], changed, levels)


def categorical(
    codes: Array, names: Sequence[object] | pd.Index, first: Sequence[object] | pd.Index
) -> pd.Series:
    """Return the names at some codes, as a `category` whose levels start with `first`.

    Equal names share a level. The code len(names) gives a missing value.
    """
    levels = as_index([*first, *names]).unique()
    lookup = np.append(dtypes.positions(as_index(names), levels), -1)
    return pd.Series(pd.Categorical.from_codes(lookup[codes], levels))


def as_index(values: Any) -> pd.Index:
    """Return values as a flat Index, even if they are tuples."""
    return pd.Index(values, tupleize_cols=False)
