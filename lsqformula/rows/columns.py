"""The columns that options name, and the check that a column holds what it held in the fit."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from lsqformula.data.dtypes import NOUNS, Kind
from lsqformula.data.misread import unknown_column
from lsqformula.data.sources import Source
from lsqformula.data.sources.frames import Frame
from lsqformula.errors import DataError, OptionError
from lsqformula.formula.evaluate import Table


def attach(source: Source, value: Any, role: str) -> tuple[Source, str]:
    """The column that an option names, or that its values for each row become."""
    if pd.api.types.is_scalar(value) or isinstance(value, tuple):
        name = str(value)
        if isinstance(source, Frame) and name not in source.columns and value in source.index.names:
            source = source.with_column(name, pd.Series(source.index.get_level_values(value)))
        if name not in source.columns:
            raise unknown_column(name, list(source.columns), source.first_cells())
        return source, name
    if not isinstance(source, Frame):
        raise OptionError(f"On a lazy source, {role}= must name a column.")
    if isinstance(value, pd.Series) and not value.index.equals(source.index):
        if not (value.index.is_unique and source.index.isin(value.index).all()):
            raise OptionError(
                f"The index of {role}= does not match the frame's. Pass .to_numpy() to match by "
                "position."
            )
        value = value.reindex(source.index)
    if not hasattr(value, "__len__") or np.ndim(value) != 1 or len(value) != len(source):
        raise OptionError(
            f"{role}= must name a column, or give a value for each of the {len(source):,} rows."
        )
    typed = isinstance(value, pd.Series | pd.Index | pd.Categorical | list)
    values = value if typed else np.asarray(value)
    return source.with_column(f"({role})", pd.Series(values, copy=True)), f"({role})"


def check_kinds(table: Table, kinds: Mapping[str, Kind], where: str) -> None:
    """Refuse a table in which a column holds another kind of value than it should."""
    for name, expected in kinds.items():
        found = table.column_kind(name) if name in table.columns else expected
        # A category's values are checked as they are used: against its levels, or as numbers.
        if found == expected or {"category", "empty"} & {found, expected}:
            continue
        if expected == "text" and table.columns[name].dtype == object:  # part of a mixed column
            continue
        for sample in table.columns[name].dropna().iloc[:1].tolist():
            raise DataError(
                f"Column {name!r} holds {NOUNS[found]} in {where}, such as {sample!r}, but "
                f"{NOUNS[expected]} in the rows fitted. Give it one type throughout, with "
                "pd.to_numeric, pd.to_datetime or dtype=."
            )
