"""Data that arrives as Arrow: tables, polars frames, datasets and streams.

A column is converted to pandas only if a formula reads it.

A partition is the rows that are read at once, held as a `Frame`. A pass reads all of them once.
"""

import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import pandas as pd

from lsqformula.data.sources.frames import PARTITION_ROWS, Frame, Source
from lsqformula.data.sources.streams import Stream
from lsqformula.errors import DataError, listing, require

pa = require("pyarrow", "arrow")
# This makes pandas register its Arrow types. Until then, stored periods are read as integers.
pa.array(pd.array([], "period[D]"))
# Files may mix the types of one family in a column.
_TYPE_FAMILIES = dict.fromkeys(("int", "uint", "halffloat", "float", "decimal", "bool"), "double")
_TYPE_FAMILIES["timestamp"] = "date"
_INTERVAL = np.dtype([("months", "i4"), ("days", "i4"), ("nanoseconds", "i8")])


class PandasNotes:
    """The metadata that pandas left in an Arrow schema: its index and its columns' dtypes."""

    def __init__(self, schema: Any) -> None:
        notes = schema.pandas_metadata or {}
        index = notes.get("index_columns", [])
        self._metadata = schema.metadata
        self.range: pd.RangeIndex | None = None  # a stored index, if not the default 0, 1, ...
        for entry in index:
            if isinstance(entry, dict) and (entry["start"] or entry["step"] != 1 or entry["name"]):
                self.range = pd.RangeIndex(*(entry[k] for k in ("start", "stop", "step")))
                self.range.name = entry["name"]
        self.columns = {note.get("field_name"): note for note in notes.get("columns", [])}
        self.index_columns = [name for name in schema.names if name in index]
        self.names = {name: None for name in schema.names if name not in self.index_columns}

    def stored_range(self, rows: int) -> pd.RangeIndex | None:
        """Return the stored range index, if it has so many rows. pandas ignores any other too."""
        return self.range if self.range is not None and len(self.range) == rows else None

    def frame(self, table: Any, numbering: pd.RangeIndex, label: str, stored: bool) -> Frame:
        """Return a view of a table or batch, with its stored index or else with `numbering`.

        Parquet keeps only categories of text, so the others are restored if it was `stored`.
        """

        def read(name: str) -> pd.Series:
            if table.schema.names.count(name) > 1:
                raise DataError(f"There are several columns named {name!r}. Rename them.")
            series = _to_series(table.column(name), table.schema.field(name))
            if stored and self.columns.get(name, {}).get("pandas_type") == "categorical":
                if isinstance(series.dtype, pd.ArrowDtype):
                    series = series.astype(object).where(series.notna(), None)
                return series.astype("category")
            return series

        index = numbering
        if self.index_columns:
            levels = table.select(self.index_columns).replace_schema_metadata(self._metadata)
            index = levels.to_pandas().index
        names = {name: None for name in table.schema.names if name not in self.index_columns}
        return Frame(names, index, read, label)


def _to_series(column: Any, field: Any) -> pd.Series:
    """Convert an Arrow column to pandas, without a copy where its type allows.

    Plain numbers become NumPy arrays, dictionaries become categories, and times become pandas' own.
    The rest, such as text and integers with nulls, stay in Arrow's memory.
    """
    if pa.types.is_run_end_encoded(column.type):
        column = require("pyarrow.compute", "arrow").run_end_decode(column)
    if pa.types.is_decimal(column.type) and not column.type.scale:  # whole numbers, if they fit
        with suppress(pa.ArrowInvalid):
            column = column.cast(pa.int64())
    kind = column.type
    if (pa.types.is_integer(kind) and not column.null_count) or pa.types.is_floating(kind):
        return pd.Series(column.to_numpy(zero_copy_only=False), copy=False)
    if pa.types.is_dictionary(kind):
        series = column.cast(_for_pandas(kind)).to_pandas()
        # polars numbers categories as it meets them; only an Enum's order is the user's.
        if any(key.startswith(b"_PL_CATEGORICAL") for key in field.metadata or ()):
            return series.cat.reorder_categories(series.dtype.categories.sort_values())
        return series
    if pa.types.is_interval(kind):
        return _intervals(column, field.name)
    if pa.types.is_temporal(kind) or isinstance(kind, pa.BaseExtensionType):
        return column.to_pandas(date_as_object=False)
    return pd.Series(pd.arrays.ArrowExtensionArray(column.cast(_for_pandas(kind))))


def _intervals(column: Any, name: str) -> pd.Series:
    """Convert Arrow's intervals of months, days and nanoseconds to time spans.

    DuckDB gives these for a difference of times, and pandas would make an object of each.
    """
    array = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    stored = np.frombuffer(array.buffers()[1] or b"", _INTERVAL, array.offset + len(array))
    present = array.is_valid().to_numpy(zero_copy_only=False)
    parts = np.where(present, stored[array.offset :], np.zeros((), _INTERVAL))
    if parts["months"].any():
        raise DataError(
            f"Column {name!r} holds intervals in months, which have no fixed length. Convert it to "
            "a number, or subtract one time from the other."
        )
    spans = parts["days"].astype("m8[D]") + (parts["nanoseconds"] // 1_000).astype("m8[us]")
    return pd.Series(spans).where(present)


def _for_pandas(kind: Any) -> Any:
    """Return the nearest Arrow type that pandas can hold: no string views or unsigned codes."""
    if pa.types.is_dictionary(kind):
        return pa.dictionary(pa.int32(), _for_pandas(kind.value_type), kind.ordered)
    return pa.large_string() if pa.types.is_string_view(kind) else kind


def open_source(data: Any) -> Source:
    """Return the source for Arrow data. A dataset is lazy; any other stream is read into memory."""
    if hasattr(type(data), "get_fragments"):
        return _open_dataset(data)
    if _is_polars_frame(data):
        return _polars_frame(data, "the data", 0)
    with reading("the Arrow stream"):
        return table_frame(batches_of(data).read_all(), "the data", 0)


def frames_of(data: Any, label: str, start: int) -> Iterator[Frame]:
    """Yield the partitions of anything with the stream interface, numbering rows from `start`."""
    if _is_polars_frame(data):
        yield _polars_frame(data, label, start)
        return
    with reading(label), batches_of(data) as batches:
        for table in joined(batches):
            yield table_frame(table, label, start)
            start += len(table)


def batches_of(data: Any) -> Any:
    """Return a reader of the record batches of anything with the stream interface."""
    if isinstance(data, pa.RecordBatch):
        data = pa.Table.from_batches([data])
    if isinstance(data, pa.Table):
        return data.to_reader()
    try:
        return pa.RecordBatchReader.from_stream(data)
    except pa.ArrowInvalid as error:
        raise DataError(f"The {type(data).__name__} is not a table: {error}.") from error


def joined(batches: Iterable[Any]) -> Iterator[Any]:
    """Join batches into tables of about a partition's size, as each partition has a fixed cost."""
    held = []
    rows = 0
    for batch in batches:
        held.append(batch)
        rows += len(batch)
        if rows >= PARTITION_ROWS:
            yield pa.Table.from_batches(held)
            held = []
            rows = 0
    if held:
        yield pa.Table.from_batches(held)


def table_frame(table: Any, label: str, start: int) -> Frame:
    """Return a view of a table, with pandas' stored index or rows numbered from `start`."""
    notes = PandasNotes(table.schema)
    numbering = notes.stored_range(len(table))
    if numbering is None:
        numbering = pd.RangeIndex(start, start + len(table))
    return notes.frame(table, numbering, label, stored=False)


@contextmanager
def reading(what: str, *errors: type[Exception], remedy: str = "") -> Iterator[None]:
    """Turn the errors of Arrow, of the file system and of these other classes into ours."""
    try:
        yield
    except (pa.ArrowException, OSError, *errors) as error:
        raise DataError(f"Cannot read {what}: {str(error).rstrip('.')}.{remedy}") from error


def _is_polars_frame(data: Any) -> bool:
    """Return whether data is a polars DataFrame, without importing polars."""
    return type(data).__module__.startswith("polars") and type(data).__name__ == "DataFrame"


def _polars_frame(data: Any, label: str, start: int) -> Frame:
    """Return a view of a polars frame. The clone is free, and keeps later edits out."""
    data = data.clone()

    def read(name: str) -> pd.Series:
        table = from_polars(data[name].to_frame())
        return _to_series(table.column(0), table.field(0))

    return Frame(dict.fromkeys(data.columns), pd.RangeIndex(start, start + len(data)), read, label)


def from_polars(frame: Any) -> Any:
    """Convert a polars frame to an Arrow table. Arrow has 128-bit integers only as decimals."""
    polars = require("polars", "polars")
    wide = [name for name, kind in frame.schema.items() if str(kind).endswith("Int128")]
    remedy = " Cast it to Float64."
    with reading(f"column {listing(wide)}", polars.exceptions.PolarsError, remedy=remedy):
        decimals = [frame[name].cast(polars.Decimal(38, 0)) for name in wide]
    return (frame.with_columns(decimals) if wide else frame).to_arrow()


def _open_dataset(dataset: Any) -> Stream:
    """Return the source that scans a pyarrow Dataset for each pass."""
    notes = PandasNotes(dataset.schema)
    label = "the dataset"
    with reading(label):
        # Counting can cost a pass, and only a stored range needs it.
        numbering = None if notes.range is None else notes.stored_range(dataset.count_rows())

    def read(names: Collection[str]) -> Iterator[Frame]:
        wanted = [*names, *notes.index_columns]
        start = 0
        if hasattr(dataset, "files"):
            _check_dataset(dataset, names)
        with reading(label):
            batches = dataset.to_batches(wanted, batch_readahead=2, fragment_readahead=1)
            for table in joined(batches):
                rows = pd.RangeIndex(start, start + len(table))
                rows = rows if numbering is None else numbering[rows.start : rows.stop]
                yield notes.frame(table, rows, label, stored=hasattr(dataset, "files"))
                start += len(table)

    return Stream(read, notes.names)


def _check_dataset(dataset: Any, names: Collection[str]) -> None:
    """Refuse files that a dataset would misread in silence.

    Arrow casts each file to the dataset's types, which may round, and fills absent columns with
    nulls.
    """
    schemas = []
    for path in dataset.files:
        fragment = dataset.format.make_fragment(path, dataset.filesystem)
        with reading(repr(path), remedy=" Replace or remove the file."):
            schemas.append((path, fragment.physical_schema))
            _check_int96(fragment, names)
    check_types(schemas, names)
    for path, schema in schemas:
        for name in set(names) & set(schema.names):
            held = schema.field(name).type
            read = dataset.schema.field(name).type
            if pa.types.is_floating(held) and read not in (held, pa.float64()):
                raise DataError(
                    f"Column {name!r} is {held} in {path!r}, but the dataset reads it as {read}. "
                    "Give the dataset a schema with float64, or pass the path."
                )


def _check_int96(fragment: Any, names: Collection[str]) -> None:
    """Refuse dates in Spark's old form that the dataset's nanoseconds would wrap around.

    INT96 can hold any year, but nanoseconds reach only from 1677 to 2262. So such a column is read
    again in microseconds, to see whether it fits.
    """
    schema = fragment.physical_schema
    in_nanoseconds = {f.name for f in schema if f.name in names and f.type == pa.timestamp("ns")}
    if not (in_nanoseconds and hasattr(fragment, "metadata")):
        return
    old = [c.path for c in fragment.metadata.schema if c.physical_type == "INT96"]
    for name in in_nanoseconds.intersection(old):
        dates = require("pyarrow.parquet", "arrow").read_table(
            fragment.open(), columns=[name], coerce_int96_timestamp_unit="us"
        )
        try:
            dates[name].cast(pa.timestamp("ns"))
        except pa.ArrowInvalid:
            raise DataError(
                f"Column {name!r} in {fragment.path!r} has dates outside 1677 to 2262, which the "
                "dataset would misread. Pass the path instead."
            ) from None


def check_types(schemas: list[tuple[str, Any]], names: Collection[str]) -> None:
    """Refuse files in which a column is absent, or holds another kind of value.

    `schemas` has each file's path and Arrow schema. Types of one family, such as int32 and float64,
    may be mixed, and a column of nulls goes with any.
    """

    def family(dtype: Any) -> str:
        dtype = dtype.value_type if pa.types.is_dictionary(dtype) else dtype
        stem = re.sub(r"^large_|_view|[\[\d].*", "", str(dtype))
        return _TYPE_FAMILIES.get(stem, stem)

    for name in names:
        having = [(path, dtype.field(name).type) for path, dtype in schemas if name in dtype.names]
        if 0 < len(having) < len(schemas):
            path = next(path for path, schema in schemas if name not in schema.names)
            raise DataError(
                f"Column {name!r} is absent from {path!r}. Give every file the same columns."
            )
        typed = [(path, dtype) for path, dtype in having if not pa.types.is_null(dtype)]
        for path, dtype in typed:
            if family(dtype) != family(typed[0][1]):
                raise DataError(
                    f"Column {name!r} is {typed[0][1]} in {typed[0][0]!r} but {dtype} in {path!r}. "
                    "Write every file with one type."
                )
