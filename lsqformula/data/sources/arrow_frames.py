"""polars frames and Arrow tables in memory. A column is converted only if a formula reads it."""

import re
from typing import Any

import pandas as pd

from lsqformula.data.sources.frames import Frame
from lsqformula.errors import DataError, require

pa = require("pyarrow", "arrow")


def in_memory(data: Any, label: str = "the data") -> Frame | None:
    if isinstance(data, pa.Table | pa.RecordBatch):
        names = visible_names(data.schema)

        def read(name: str) -> pd.Series:
            if data.schema.names.count(name) > 1:
                raise DataError(f"There are several columns named {name!r}. Rename them.")
            return _series(data.column(name))

        dates = stored_dates(data.schema)
        index = pd.RangeIndex(len(data)) if dates is None else pd.Index(read(dates), name=dates)
        return Frame(names, index, read, label)
    if type(data).__name__ == "DataFrame":
        data = data.clone()
        names, index = dict.fromkeys(data.columns), pd.RangeIndex(len(data))
        return Frame(names, index, lambda name: _polars_series(data[name]), label)
    return None


def _stored_index(schema: Any) -> list[str]:
    index = (schema.pandas_metadata or {}).get("index_columns", [])
    return [name for name in schema.names if name in index]


def visible_names(schema: Any) -> dict[str, None]:
    """The columns, without an index that pandas stored among them."""
    index = _stored_index(schema)
    return {name: None for name in schema.names if name not in index}


def stored_dates(schema: Any) -> str | None:
    """The column in which pandas stored an index of dates or periods."""
    kinds = {name: str(schema.field(name).type) for name in _stored_index(schema)}
    dated = [name for name, kind in kinds.items() if re.search("^timestamp|^date|period", kind)]
    return dated[0] if len(dated) == 1 else None


def _series(column: Any) -> pd.Series:
    kind = column.type
    if (pa.types.is_integer(kind) and not column.null_count) or pa.types.is_floating(kind):
        return pd.Series(column.to_numpy(zero_copy_only=False), copy=False)
    if pa.types.is_string_view(kind):
        column = column.cast(pa.large_string())
    elif (
        pa.types.is_dictionary(kind)
        or pa.types.is_temporal(kind)
        or isinstance(kind, pa.BaseExtensionType)
    ):
        return column.to_pandas(date_as_object=False)
    return pd.Series(pd.arrays.ArrowExtensionArray(column))


def _polars_series(column: Any) -> pd.Series:
    series = _series(column.to_arrow())
    if isinstance(series.dtype, pd.CategoricalDtype) and not series.dtype.ordered:
        # polars numbers categories as it meets them; only an Enum's order is the user's.
        return series.cat.reorder_categories(series.dtype.categories.sort_values())
    return series
