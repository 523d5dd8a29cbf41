"""A Parquet file, folder or glob, on any file system. Threads read row groups side by side.

A row group is Parquet's unit of storage. A pass reads all the rows once, in partitions of a bounded
size, each held as a `Frame`. Folder names such as year=2024 give further columns, called keys.
"""

from collections.abc import Callable, Collection, Generator, Iterator, Mapping
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple, TypeVar

import pandas as pd

from lsqformula import parallel
from lsqformula.data.progress import with_progress
from lsqformula.data.sources import hive, parquet_paths
from lsqformula.data.sources.arrow import PandasNotes, check_types, pa, reading
from lsqformula.data.sources.frames import PARTITION_ROWS, Frame
from lsqformula.data.sources.streams import Sequential
from lsqformula.errors import DataError, require

T = TypeVar("T")
pq = require("pyarrow.parquet", "arrow")
_PARTITION_CELLS = 8 * PARTITION_ROWS
_PREVIEW_ROWS = PARTITION_ROWS // 8
# Spark's INT96 dates are read in microseconds, since nanoseconds wrap around after 2262.
_OPTIONS = {"buffer_size": 1 << 20, "pre_buffer": False, "coerce_int96_timestamp_unit": "us"}


class _File(NamedTuple):
    """One Parquet file, as its footer and its path describe it."""

    path: str
    stamp: tuple[int, int]  # its size and date, which show a change
    metadata: Any
    schema: Any
    keys: dict[str, Any]  # the columns that only its folders' names give


class _Piece(NamedTuple):
    """Consecutive row groups that one thread reads, and the position of their first row."""

    file: _File
    row_groups: list[int]
    start: int


def _reading(path: str) -> AbstractContextManager[None]:
    """Return a context in which an error of Arrow's becomes one that names the file."""
    remedy = (
        " If it is truncated, replace it. For another format, pass the frame that pandas reads."
    )
    return reading(f"{path!r} as Parquet", remedy=remedy)


def _size_and_date(filesystem: Any, path: str) -> tuple[int, int]:
    """Return a file's size and time of last change, by which a later change shows."""
    info = filesystem.get_file_info(path)
    return info.size, info.mtime_ns


def _read_footer(filesystem: Any, path: str) -> _File:
    """Read a file's schema and row counts, without any of its rows."""
    with _reading(path):
        stamp = _size_and_date(filesystem, path)
        with filesystem.open_input_file(path) as opened:
            metadata = pq.read_metadata(opened)
        return _File(path, stamp, metadata, metadata.schema.to_arrow_schema(), {})


def _with_keys(file: _File, keys: dict[str, Any]) -> _File:
    """Add the columns that a file's folders name, unless the file holds them itself."""
    keys = {name: value for name, value in keys.items() if name not in file.schema.names}
    fields = [*file.schema, *(pa.field(name, value.type) for name, value in keys.items())]
    return file._replace(schema=pa.schema(fields, file.schema.metadata), keys=keys)


@dataclass(frozen=True)
class Parquet(Sequential):
    """Files whose rows, end to end, are the frame that `pd.read_parquet` would index."""

    filesystem: Any
    files: tuple[_File, ...]
    notes: PandasNotes
    numbering: pd.RangeIndex  # of all the rows, where the files hold no index
    columns: Mapping[str, Any]

    @classmethod
    def at(cls, location: str) -> "Parquet":
        """Find the files at a path, URI or glob, and read their footers."""
        filesystem, base = parquet_paths.locate(location)
        with _reading(base):
            paths = parquet_paths.find_files(filesystem, base)
        files = [_read_footer(filesystem, path) for path in paths]
        keys = hive.folder_keys(base, paths, PandasNotes(files[0].schema).columns)
        files = list(map(_with_keys, files, keys))
        files = [file for file in files if file.metadata.num_rows] or files[:1]
        notes = PandasNotes(files[0].schema)
        rows = sum(file.metadata.num_rows for file in files)
        if not all(set(notes.index_columns) <= set(file.schema.names) for file in files):
            notes.index_columns = []
        stored = notes.stored_range(rows)
        numbering = pd.RangeIndex(rows) if stored is None else stored
        return cls(filesystem, tuple(files), notes, numbering, notes.names)

    def select(self, names: Collection[str]) -> "Parquet":
        """Return the source with only these columns, which every file must hold alike."""
        check_types([(file.path, file.schema) for file in self.files], names)
        return replace(self, columns=dict.fromkeys(names))

    def count(self) -> int:
        """Return the number of rows, which the footers gave."""
        return len(self.numbering)

    def _pieces(self) -> list[_Piece]:
        """Divide each file's row groups into pieces of about a partition's size.

        A piece is the work of one thread. It never spans two files, and empty row groups are
        skipped.
        """
        pieces = []
        start = 0
        for file in self.files:
            room = 0  # the rows that the last piece can still take
            for group in range(file.metadata.num_row_groups):
                rows = file.metadata.row_group(group).num_rows
                if rows and room <= 0:
                    pieces.append(_Piece(file, [], start))
                    room = PARTITION_ROWS
                if rows:
                    pieces[-1].row_groups.append(group)
                start += rows
                room -= rows
        return pieces

    def _read(self, piece: _Piece, rows: int = PARTITION_ROWS) -> Generator[Frame, None, None]:
        """Yield a piece in partitions of at most so many `rows`, or fewer if they are wide.

        Only the selected columns are read, and the file's keys are added as constant columns. A
        file that has changed since its footer was read is an error.
        """
        file, row_groups, start = piece
        wanted = [*self.columns, *self.notes.index_columns]
        stored = [name for name in wanted if name not in file.keys]
        rows = min(rows, max(_PARTITION_CELLS // max(len(stored), 1), 4_096))
        with _reading(file.path):
            if _size_and_date(self.filesystem, file.path) != file.stamp:
                raise DataError(f"{file.path!r} changed since the fit began. Fit again.")
            with self.filesystem.open_input_file(file.path) as opened:
                reader = pq.ParquetFile(opened, metadata=file.metadata, **_OPTIONS)
                for batch in reader.iter_batches(rows, row_groups, stored, use_threads=False):
                    for name in file.keys.keys() & wanted:
                        batch = batch.append_column(name, pa.repeat(file.keys[name], len(batch)))
                    numbering = self.numbering[start : start + len(batch)]
                    frame = self.notes.frame(batch, numbering, repr(file.path), stored=True)
                    yield frame.partition(self.columns, start)
                    start += len(batch)

    def frames(self) -> Iterator[Frame]:
        """Yield every partition in order, in this thread."""
        for piece in self._pieces():
            yield from self._read(piece)

    def first(self) -> Frame:
        """Return the first rows of the first file."""
        pieces = self._pieces()
        if not pieces:
            return Frame.empty(self.columns)
        with closing(self._read(pieces[0], _PREVIEW_ROWS)) as frames:
            return next(frames)

    def reduce(self, task: Callable[[Frame], T], merge: Callable[[T, T], T]) -> T:
        """Run `task` on every partition, a piece to each thread, and merge the results in order."""
        pieces = self._pieces()
        if not pieces:
            return task(self.first())
        return parallel.map_reduce(
            lambda piece: reduce(merge, map(task, self._read(piece))),
            with_progress(pieces, len(pieces)) if len(pieces) > 1 else pieces,
            merge,
        )
