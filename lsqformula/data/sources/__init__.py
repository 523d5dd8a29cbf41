"""Where rows come from: a `Frame` in memory, or a `LazySource` that is read for each pass.

`open_source` recognises the caller's data. An optional library is imported only for its own kind.
"""

import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from functools import singledispatch
from typing import Any

import numpy as np
import pandas as pd

from lsqformula.data.dtypes import EXACT_INTEGERS
from lsqformula.data.sources.base import LazySource
from lsqformula.data.sources.frames import Frame
from lsqformula.data.sources.streams import Stream
from lsqformula.errors import DataError

Source = Frame | LazySource


@singledispatch
def open_source(data: Any) -> Source:
    """The source of any data that the package reads."""
    if isinstance(data, str | os.PathLike):
        from lsqformula.data.sources.parquet import Parquet

        return Parquet.at(os.fspath(data))
    if type(data).__module__.startswith("dask") and type(data).__name__ == "DataFrame":
        from lsqformula.data.sources.dask import Partitioned

        return Partitioned(data)
    if isinstance(data, Mapping | list | tuple | pd.Series):
        return Frame.of_pandas(_as_table(data))
    if _is_arrow(data):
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
        return Stream.of_function(_Chunks(data))
    raise DataError(
        f"Cannot read data from a {type(data).__name__}. Pass a pandas, polars or Dask frame, an "
        "Arrow table or stream, a Parquet path, or a function that returns an iterator of frames."
    )


open_source.register(pd.DataFrame, Frame.of_pandas)


def _is_arrow(data: Any) -> bool:
    """Whether the data has Arrow's stream interface, or is a polars query or an Arrow dataset."""
    marks = "__arrow_c_stream__", "collect_batches", "get_fragments"
    return not isinstance(data, pd.DataFrame) and any(hasattr(type(data), name) for name in marks)


def _as_table(data: Any) -> pd.DataFrame:
    """A frame from a dict of columns, from a list of rows, or from one row."""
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
    """pandas' frame, except that a None among large integers does not round them to floats."""
    frame = pd.DataFrame(data)
    for name, column in frame.items():
        if (
            column.dtype == float
            and np.fmax.reduce(abs(column.values), initial=0) >= EXACT_INTEGERS
        ):
            frame[name] = pd.array(pd.DataFrame(data, dtype=object)[name].tolist())
    return frame


def _is_row(value: Any) -> bool:
    return isinstance(value, Mapping | pd.Series) or hasattr(value, "_asdict")


class _Chunks:
    """The caller's function, as one that gives `Frame`s."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self._function = function
        self._last: Iterator[Any] | None = None

    def __call__(self) -> Generator[Frame, None, None]:
        chunks = self._function()
        if chunks is not None and chunks is self._last:
            raise DataError(
                "The function returned the same iterator again, which can be read only once. "
                "Make a new one in it: lambda: pd.read_csv(path, chunksize=10**6)."
            )
        self._last = chunks if isinstance(chunks, Iterator) else None
        try:
            yield from self._frames(chunks)
        finally:
            if isinstance(chunks, Iterator):
                getattr(chunks, "close", lambda: None)()

    def _frames(self, chunks: Any) -> Iterator[Frame]:
        single = isinstance(chunks, pd.DataFrame) or _is_arrow(chunks)
        chunks, start = [chunks] if single or not isinstance(chunks, Iterable) else chunks, 0
        for number, chunk in enumerate(chunks, 1):
            for frame in _frames_of(chunk, f"chunk {number}", start):
                start += len(frame)
                yield frame


def _frames_of(chunk: Any, label: str, start: int) -> Iterable[Frame]:
    if isinstance(chunk, pd.DataFrame):
        # The first chunk is kept as a preview, and the function may refill its array.
        return [Frame.of_pandas(chunk if start else chunk.copy(), label)]
    if hasattr(type(chunk), "__arrow_c_stream__"):
        from lsqformula.data.sources import arrow

        return arrow.frames_of(chunk, label, start)
    raise DataError(
        f"The function must return an iterator of frames, but {label} is a {type(chunk).__name__}."
    )
