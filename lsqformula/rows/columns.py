"""The columns that options such as `weights=` name, or give as a value for each row.

A source is the caller's data: a `Frame` in memory, or a lazy one that is read in parts.
"""

from typing import Any

import numpy as np
import pandas as pd

from lsqformula.data.misread import unknown_column_error
from lsqformula.data.sources.frames import Frame, Source
from lsqformula.errors import OptionError


def attach(source: Source, value: Any, role: str) -> tuple[Source, str]:
    """Return a source that has the column which the option `role` refers to, and its name.

    `value` names a column or a level of the index, or holds a value for each row. Such values
    become a column with a name like "(weights)".
    """
    if pd.api.types.is_scalar(value) or isinstance(value, tuple):
        name = str(value)
        if isinstance(source, Frame) and name not in source.columns and value in source.index.names:
            source = source.with_column(name, pd.Series(source.index.get_level_values(value)))
        if name not in source.columns:
            raise unknown_column_error(name, list(source.columns), source.first_cells())
        return source, name
    frame = source.in_memory(f"On a lazy source, {role}= must name a column.")
    name = f"({role})"
    return frame.with_column(name, _aligned(value, frame.index, role)), name


def _aligned(values: Any, index: pd.Index, role: str) -> pd.Series:
    """Copy a value for each row. A Series is matched by label, and anything else by position."""
    if isinstance(values, pd.Series) and not values.index.equals(index):
        if not (values.index.is_unique and index.isin(values.index).all()):
            raise OptionError(
                f"The index of {role}= does not match the frame's. Pass .to_numpy() to match by "
                "position."
            )
        values = values.reindex(index)
    if not hasattr(values, "__len__") or np.ndim(values) != 1 or len(values) != len(index):
        raise OptionError(
            f"{role}= must name a column, or give a value for each of the {len(index):,} rows."
        )
    keeps_dtype = isinstance(values, pd.Series | pd.Index | pd.Categorical | list)
    return pd.Series(values if keeps_dtype else np.asarray(values), copy=True)
