"""What polars and pyarrow can open: tables, scans, datasets and Parquet paths."""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from lsqformula.data.sources.arrow_frames import in_memory, pa, stored_dates, visible_names
from lsqformula.data.sources.base import PARTITION_ROWS, LazySource
from lsqformula.data.sources.frames import Frame
from lsqformula.data.sources.parquet import Parquet, check_types
from lsqformula.data.sources.streams import Stream
from lsqformula.errors import DataError, require


def open_source(data: Any) -> Frame | LazySource | None:
    if isinstance(data, str | os.PathLike):
        return Parquet.at(os.fspath(data))
    if type(data).__name__ == "LazyFrame":
        return _scan(data)
    if hasattr(data, "get_fragments"):
        return _dataset(data)
    if isinstance(data, pa.RecordBatchReader):
        raise DataError(
            "A RecordBatchReader can be read only once. Pass a function that opens a new one."
        )
    return in_memory(data)


def _scan(query: Any) -> Stream:
    polars = require("polars", "polars")

    @contextmanager
    def running() -> Iterator[None]:
        try:
            yield
        except polars.exceptions.PolarsError as error:
            raise DataError(
                f"The polars query failed: {error}. If a Parquet file is damaged, pass the path "
                "to lsq.fit to have it named."
            ) from error

    with running():
        order = query.collect_schema().names()

    def read(names: Collection[str]) -> Iterator[Frame]:
        # By position, as a name like "^a$" would be a pattern.
        chosen = query.select([polars.nth(order.index(name)) for name in names])
        with running():
            for batch in chosen.collect_batches(chunk_size=PARTITION_ROWS):
                yield _frame(batch, "the polars query")

    return Stream(read, dict.fromkeys(order), numbered=True)


def _dataset(dataset: Any) -> Stream:
    def joined(batches: list[Any]) -> Frame:
        return _frame(pa.Table.from_batches(batches).replace_schema_metadata(), "the dataset")

    def read(names: Collection[str]) -> Iterator[Frame]:
        # Arrow would cast each file to the dataset's types, and fill absent columns with nulls.
        if hasattr(dataset, "files"):
            schemas = list(_schemas(dataset))
            check_types(schemas, names)
            _check_widths(dataset.schema, schemas, names)
        batches = []
        try:
            for batch in dataset.to_batches(list(names), batch_readahead=2, fragment_readahead=1):
                batches.append(batch)
                if sum(map(len, batches)) >= PARTITION_ROWS:
                    yield joined(batches)
                    batches = []
        except (pa.ArrowException, OSError) as error:
            raise DataError(f"Cannot read the dataset: {error}") from error
        if batches:
            yield joined(batches)

    stream = Stream(read, visible_names(dataset.schema), numbered=True)
    stream.dates = stored_dates(dataset.schema)
    return stream


def _check_widths(own: Any, schemas: list[tuple[str, Any]], names: Collection[str]) -> None:
    for path, schema in schemas:
        for name in set(names) & set(schema.names):
            held, read = schema.field(name).type, own.field(name).type
            if pa.types.is_floating(held) and read not in (held, pa.float64()):
                raise DataError(
                    f"Column {name!r} is {held} in {path!r}, but the dataset reads it as {read}. "
                    "Give the dataset a schema with float64, or pass the path."
                )


def _schemas(dataset: Any) -> Iterator[tuple[str, Any]]:
    for fragment in (dataset.format.make_fragment(p, dataset.filesystem) for p in dataset.files):
        try:
            yield fragment.path, fragment.physical_schema
        except (pa.ArrowException, OSError) as error:
            raise DataError(
                f"Cannot read {fragment.path!r}: {error} Replace or remove the file."
            ) from error


def _frame(data: Any, label: str) -> Frame:
    frame = in_memory(data, label)
    assert frame is not None
    return frame
