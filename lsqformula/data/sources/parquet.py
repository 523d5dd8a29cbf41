"""A Parquet file, folder or glob. Threads read row groups side by side."""

import glob
import os
import re
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple, TypeVar

import pandas as pd

from lsqformula import parallel
from lsqformula.data.sources.arrow_frames import in_memory, pa, stored_dates, visible_names
from lsqformula.data.sources.base import PARTITION_ROWS, LazyRows, LazySource, with_progress
from lsqformula.data.sources.frames import Frame
from lsqformula.data.sources.streams import Stream
from lsqformula.errors import DataError, require

T = TypeVar("T")
pq = require("pyarrow.parquet", "arrow")
_PARTITION_CELLS = 8 * PARTITION_ROWS
_ALIKE = dict.fromkeys(("int", "uint", "halffloat", "float", "decimal", "bool"), "double")
_ALIKE["timestamp"] = "date"


class _File(NamedTuple):
    path: str
    stamp: tuple[int, int]
    metadata: Any
    keys: dict[str, Any]  # columns given by folder names such as year=2024


class _Piece(NamedTuple):
    file: _File
    row_groups: list[int]
    start: int


@contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise DataError(
            f"Cannot read {path!r} as Parquet: {str(error).rstrip('.')}. If it is truncated, "
            "replace it. For another format, pass the frame that pandas reads."
        ) from error


def _stamp(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns


def _paths(location: str) -> list[str]:
    found = [location] if os.path.exists(location) else glob.glob(location, recursive=True)
    paths = set()
    for entry in found:
        if not os.path.isdir(entry):
            paths.add(entry)
        for folder, subfolders, names in os.walk(entry):
            subfolders[:] = [name for name in subfolders if name[0] not in "._"]
            paths.update(os.path.join(folder, name) for name in names if name[0] not in "._")
    if not paths:
        raise DataError(
            f"No file at {location!r}. Give a Parquet file, a folder of them, or a glob."
        )
    # part.2 comes before part.10, as in the frame that was written.
    return sorted(paths, key=_natural)


def _natural(path: str) -> list[int | str]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", path))]


def _folder_keys(location: str, paths: list[str]) -> list[dict[str, Any]]:
    if not any("=" in os.path.dirname(path) for path in paths) or os.path.isfile(location):
        return [{} for _ in paths]
    datasets = require("pyarrow.dataset", "arrow")
    base = location if os.path.isdir(location) else None
    with _reading(location):
        dataset = datasets.dataset(
            paths, format="parquet", partitioning="hive", partition_base_dir=base
        )
        expressions = [fragment.partition_expression for fragment in dataset.get_fragments()]
        keys = list(map(datasets.get_partition_keys, expressions))
    return [
        {name: pa.scalar(value, dataset.schema.field(name).type) for name, value in found.items()}
        for found in keys
    ]


def check_types(schemas: Iterable[tuple[str, Any]], names: Collection[str]) -> None:
    """Refuse files in which a column is absent, or holds another kind of value."""

    def kind(held: Any) -> str:
        held = held.value_type if pa.types.is_dictionary(held) else held
        family = re.sub(r"^large_|_view|[\[\d].*", "", str(held))
        return _ALIKE.get(family, family)

    files = list(schemas)
    for name in names:
        having = [(path, schema.field(name).type) for path, schema in files if name in schema.names]
        if 0 < len(having) < len(files):
            path = next(path for path, schema in files if name not in schema.names)
            raise DataError(
                f"Column {name!r} is absent from {path!r}. Give every file the same columns."
            )
        typed = [(path, held) for path, held in having if not pa.types.is_null(held)]
        for path, held in typed:
            if kind(held) != kind(typed[0][1]):
                raise DataError(
                    f"Column {name!r} is {typed[0][1]} in {typed[0][0]!r} but {held} in {path!r}. "
                    "Write every file with one type."
                )


@dataclass(frozen=True)
class Parquet(LazySource):
    files: tuple[_File, ...]
    columns: Mapping[str, Any]
    dates: str | None = None

    @classmethod
    def at(cls, location: str) -> "Parquet":
        location = os.path.abspath(os.path.expanduser(location))
        paths, files = _paths(location), []
        for path, keys in zip(paths, _folder_keys(location, paths)):
            with _reading(path):
                files.append(_File(path, _stamp(path), pq.read_metadata(path), keys))
        schema = files[0].metadata.schema.to_arrow_schema()
        names = visible_names(schema) | dict.fromkeys(files[0].keys)
        return cls(tuple(files), names, stored_dates(schema))

    def select(self, names: Collection[str]) -> "Parquet":
        filled = [file for file in self.files if file.metadata.num_rows]
        check_types(((f.path, f.metadata.schema.to_arrow_schema()) for f in filled), names)
        return Parquet(self.files, dict.fromkeys(names))

    def count(self) -> int:
        return sum(file.metadata.num_rows for file in self.files)

    def _pieces(self) -> list[_Piece]:
        pieces, start = [], 0
        for file in self.files:
            room = 0
            for group in range(file.metadata.num_row_groups):
                rows = file.metadata.row_group(group).num_rows
                if rows and room <= 0:
                    pieces.append(_Piece(file, [], start))
                    room = PARTITION_ROWS
                if rows:
                    pieces[-1].row_groups.append(group)
                start, room = start + rows, room - rows
        return pieces

    def _frames(self, piece: _Piece, rows: int = PARTITION_ROWS) -> Generator[Frame, None, None]:
        file, start = piece.file, piece.start
        stored = [name for name in self.columns if name not in file.keys]
        rows = min(rows, max(_PARTITION_CELLS // max(len(stored), 1), 4_096))
        with _reading(file.path):
            if _stamp(file.path) != file.stamp:
                raise DataError(f"{file.path!r} changed since the fit began. Fit again.")
            streamed = {"buffer_size": 1 << 20, "pre_buffer": False}
            with pq.ParquetFile(file.path, metadata=file.metadata, **streamed) as reader:
                for batch in reader.iter_batches(rows, piece.row_groups, stored, use_threads=False):
                    for name in self.columns.keys() & file.keys:
                        batch = batch.append_column(name, pa.repeat(file.keys[name], len(batch)))
                    frame = in_memory(batch.replace_schema_metadata(), repr(file.path))
                    assert frame is not None
                    index = pd.RangeIndex(start, start + len(batch))
                    yield replace(frame.select(self.columns), index=index, start=start)
                    start += len(batch)

    def _partitions(self, rows: int = PARTITION_ROWS) -> Generator[Frame, None, None]:
        for piece in self._pieces():
            yield from self._frames(piece, rows)
        if not self.count():
            yield Frame({name: pd.Series(dtype=float) for name in self.columns}, pd.RangeIndex(0))

    def first(self) -> Frame:
        with closing(self._partitions(PARTITION_ROWS // 8)) as frames:
            return next(frames)

    def reduce(self, task: Callable[[Frame], T], merge: Callable[[T, T], T]) -> T:
        pieces = self._pieces()
        if not pieces:
            return task(self.first())
        return parallel.fold(
            lambda piece: reduce(merge, map(task, self._frames(piece))),
            with_progress(pieces, len(pieces)) if len(pieces) > 1 else pieces,
            merge,
        )

    def where(self, keep: Callable[[Frame], Any]) -> Stream:
        return Stream(lambda _: (f.take(keep(f)) for f in self._partitions()), self.columns, False)

    def by_row(self, function: Callable[[Frame], Any]) -> LazyRows:
        return LazyRows(lambda: map(function, self._partitions()))
