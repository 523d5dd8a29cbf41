"""Where rows come from: a `Frame` in memory, or a lazy `Source` that is read for each pass.

`open_source` recognises the caller's data. An optional library is imported only for its own kind.

A pass reads all the rows once. A fit may take several.
"""

import os
from collections.abc import Iterator, Mapping
from functools import singledispatch
from typing import Any

import numpy as np
import pandas as pd

from lsqformula.data.dtypes import EXACT_INTEGERS
from lsqformula.data.sources.chunks import Chunks, is_arrow
from lsqformula.data.sources.frames import Frame
from lsqformula.data.sources.frames import Source as Source
from lsqformula.errors import DataError


@singledispatch
def open_source(data: Any) -> Source:
    """Return the source for any kind of data that the package reads."""
    if isinstance(data, str | os.PathLike):
        from lsqformula.data.sources.parquet import Parquet

        return Parquet.at(os.fspath(data))
    if type(data).__module__.startswith("dask") and type(data).__name__ == "DataFrame":
        from lsqformula.data.sources.dask import Partitioned

        return Partitioned(data)
    if isinstance(data, Mapping | list | tuple | pd.Series):
        return Frame.of_pandas(_as_table(data))
    if is_arrow(data):
        from lsqformula.data.sources import arrow, queries

        if hasattr(type(data), "collect_batches"):
            return queries.of_polars(data)
        if type(data).__module__.lstrip("_").startswith("duckdb"):
            return queries.of_duckdb(data)
        return arrow.open_source(data)
    if isinstance(data, Iterator):
        raise DataError(
            "An iterator can be read only once, but levels and refinement need further passes. "
            "Pass a function that makes a new one: lambda: pd.read_csv(path, chunksize=10**6)."
        )
    if callable(data):
        return Chunks.of(data)
    of_arrays = " For arrays, write lsq.factor(X).solve(y)." if isinstance(data, np.ndarray) else ""
    raise DataError(
        f"Cannot read data from a {type(data).__name__}. Pass a pandas, polars or Dask frame, an "
        "Arrow table or stream, a Parquet path, or a function that returns an iterator of frames."
        + of_arrays
    )


open_source.register(pd.DataFrame, Frame.of_pandas)


def _as_table(data: Any) -> pd.DataFrame:
    """Make a DataFrame from a dict of columns, a list of rows, or one row."""
    if isinstance(data, Mapping) and not all(map(pd.api.types.is_scalar, data.values())):
        try:
            return _frame_of(dict(data))
        except ValueError as error:
            raise DataError(f"The dict is not a table: {error}.") from error
    if isinstance(data, pd.Series):
        if not any(isinstance(label, str) for label in data.index):
            raise DataError(
                "A Series is read as one row, but its index holds no column names. For a single "
                "column, pass .to_frame()."
            )
        return pd.DataFrame([data]).infer_objects()
    rows = [data] if _is_row(data) else data
    if not (rows and all(map(_is_row, rows))):
        raise DataError(
            "A list must hold rows that name their columns, such as [{'area': 1.2, 'beds': 2}]."
        )
    return _frame_of([row._asdict() if hasattr(row, "_asdict") else dict(row) for row in rows])


def _frame_of(data: Any) -> pd.DataFrame:
    """Call `pd.DataFrame`, but keep large integers exact where a None would make them floats."""
    frame = pd.DataFrame(data)
    for name, column in frame.items():
        if column.dtype == float and (np.abs(column.to_numpy()) >= EXACT_INTEGERS).any():
            frame[name] = pd.array(pd.DataFrame(data, dtype=object)[name].tolist())
    return frame


def _is_row(value: Any) -> bool:
    """Return whether a value is one row that names its columns: a dict, Series or named tuple."""
    return isinstance(value, Mapping | pd.Series) or hasattr(value, "_asdict")
