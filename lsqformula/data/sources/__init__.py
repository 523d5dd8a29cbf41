"""Frames, files, streams and Dask collections as partitions of pandas columns."""

import os
from collections.abc import Iterator
from typing import Any

import pandas as pd

from lsqformula.data.sources.base import LazySource
from lsqformula.data.sources.frames import Frame
from lsqformula.errors import DataError

Source = Frame | LazySource


def open_source(data: Any) -> Source:
    """Recognise the data. Optional libraries are imported only for their own kinds."""
    if isinstance(data, pd.DataFrame):
        return Frame.of_pandas(data)
    library, kind = type(data).__module__.partition(".")[0], type(data).__name__
    if library in ("polars", "pyarrow") or isinstance(data, str | os.PathLike):
        from lsqformula.data.sources import arrow

        if (source := arrow.open_source(data)) is not None:
            return source
    elif library in ("dask", "dask_expr") and kind == "DataFrame":
        from lsqformula.data.sources.dask import Partitioned

        return Partitioned(data)
    elif isinstance(data, Iterator):
        raise DataError(
            "An iterator can be read only once, but levels and refinement need further passes. "
            "Pass a function that makes a new one: lambda: pd.read_csv(path, chunksize=10**6)."
        )
    elif callable(data):
        from lsqformula.data.sources.streams import Stream

        return Stream.of_function(data)
    elif isinstance(data, dict):
        try:
            scalars = all(map(pd.api.types.is_scalar, data.values()))
            return Frame.of_pandas(pd.DataFrame([data] if scalars else data))
        except ValueError as error:
            raise DataError(f"The dict is not a table: {error}.") from error
    raise DataError(
        f"Cannot read data from a {kind}. Pass a pandas, polars or Dask frame, a pyarrow Table or "
        "Dataset, a Parquet path, or a function that returns an iterator of frames."
    )
