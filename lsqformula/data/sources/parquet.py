"""A Parquet file, folder or glob, on any file system. Threads read row groups side by side.

Folder names such as year=2024 give further columns.
"""

import fnmatch
import os
import re
from collections.abc import Callable, Collection, Generator, Iterator, Mapping
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import PurePosixPath
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote, unquote

import pandas as pd

from lsqformula import parallel
from lsqformula.data.progress import with_progress
from lsqformula.data.sources.arrow import PandasNotes, check_types, pa, reading
from lsqformula.data.sources.frames import PARTITION_ROWS, Frame
from lsqformula.data.sources.streams import Sequential
from lsqformula.errors import DataError, require

T = TypeVar("T")
fs = require("pyarrow.fs", "arrow")
pq = require("pyarrow.parquet", "arrow")
_PARTITION_CELLS = 8 * PARTITION_ROWS
_PREVIEW_ROWS = PARTITION_ROWS // 8
# Spark's INT96 dates are read in microseconds, since nanoseconds wrap around after 2262.
_OPTIONS = {"buffer_size": 1 << 20, "pre_buffer": False, "coerce_int96_timestamp_unit": "us"}
_WILDCARD = re.compile(r"[*?[]")
# Without leading zeros, which mark a code such as a ZIP code.
_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][-+]\d+)?")
_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"
# For each format: the folder of its log, the pattern of a file that must be in a folder of so
# common a name, and a reader.
_TABLE_FORMATS = {
    "Delta Lake": ("_delta_log", None, "polars.scan_delta(path)"),
    "Iceberg": ("metadata", "*.metadata.json*", "polars.scan_iceberg(table)"),
    "Hudi": (".hoodie", None, "a read of the hudi package's HudiTable"),
}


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
    remedy = (
        " If it is truncated, replace it. For another format, pass the frame that pandas reads."
    )
    return reading(f"{path!r} as Parquet", remedy=remedy)


def _size_and_date(filesystem: Any, path: str) -> tuple[int, int]:
    found = filesystem.get_file_info(path)
    return found.size, found.mtime_ns


def _read_footer(filesystem: Any, path: str) -> _File:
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
        filesystem, base = _locate(location)
        with _reading(base):
            paths = _find_files(filesystem, base)
        files = [_read_footer(filesystem, path) for path in paths]
        keys = _folder_keys(base, paths, PandasNotes(files[0].schema).columns)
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
        check_types([(file.path, file.schema) for file in self.files], names)
        return replace(self, columns=dict.fromkeys(names))

    def count(self) -> int:
        return len(self.numbering)

    def _pieces(self) -> list[_Piece]:
        """Divide each file's row groups into pieces of about a partition's size."""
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
        """Yield a piece in partitions of at most so many `rows`, or fewer if they are wide."""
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
        for piece in self._pieces():
            yield from self._read(piece)

    def first(self) -> Frame:
        pieces = self._pieces()
        if not pieces:
            return Frame.empty(self.columns)
        with closing(self._read(pieces[0], _PREVIEW_ROWS)) as frames:
            return next(frames)

    def reduce(self, task: Callable[[Frame], T], merge: Callable[[T, T], T]) -> T:
        pieces = self._pieces()
        if not pieces:
            return task(self.first())
        return parallel.map_reduce(
            lambda piece: reduce(merge, map(task, self._read(piece))),
            with_progress(pieces, len(pieces)) if len(pieces) > 1 else pieces,
            merge,
        )


def _locate(location: str) -> tuple[Any, str]:
    """Return the pyarrow file system of a path or URI, and the path within it."""
    if "://" not in location:
        path = os.path.abspath(os.path.expanduser(location))
        return fs.LocalFileSystem(), path.replace(os.sep, "/")
    try:
        filesystem, path = fs.FileSystem.from_uri(quote(location, safe="%/:?&=@*+"))
    except (pa.ArrowException, OSError) as error:
        raise DataError(
            f"Cannot open the {location.partition(':')[0]}:// location: {error}. Give a path, or "
            "a URI that pyarrow.fs.FileSystem.from_uri takes."
        ) from error
    return filesystem, path.rstrip("/")


def _find_files(filesystem: Any, path: str) -> list[str]:
    """List the files at or under a path or glob, in the order of the frame that was written."""
    found = filesystem.get_file_info(path)
    matches = [found]
    if found.type == fs.FileType.NotFound and (wildcard := _WILDCARD.search(path)):
        base = path[: wildcard.start()].rpartition("/")[0]
        pattern = path[len(base) + 1 :].split("/")
        matches = list(_matches(filesystem, filesystem.get_file_info(base or "/"), pattern))
    visited: dict[str, str] = {}
    entries = (entry for match in matches for entry in _walk(filesystem, match, visited))
    files = {entry.path for entry in entries if entry.is_file}
    if not files and "~" in path.rpartition("/")[2][1:]:
        raise DataError(f"No file at {path!r}. A formula comes first: lsq.fit(formula, data).")
    if not files:
        raise DataError(f"No file at {path!r}. Give a Parquet file, a folder of them, or a glob.")
    if not found.is_file:
        _refuse_tables(filesystem, files)
    return sorted(files, key=_natural_order)


def _refuse_tables(filesystem: Any, files: Collection[str]) -> None:
    """Refuse the files of a table whose log says which of them, and which of their rows, count."""
    above = {folder for file in files for folder in PurePosixPath(file).parents}
    # A folder such as year=2024 is a part of a table, and never its root.
    for root in sorted(str(folder) for folder in above if folder.name and "=" not in folder.name):
        for name, (log, pattern, reader) in _TABLE_FORMATS.items():
            if _has_log(filesystem, f"{root}/{log}", pattern):
                raise DataError(
                    f"{root!r} is a table in the {name} format, whose files may hold rows that "
                    f"were deleted or replaced. Pass what its own reader gives: {reader}."
                )


def _has_log(filesystem: Any, path: str, pattern: str | None) -> bool:
    """Return whether a folder exists and, given a pattern, holds a file that matches it."""
    try:
        folder = filesystem.get_file_info(path)
        if pattern is None:
            return bool(folder.type == fs.FileType.Directory)
        return any(fnmatch.fnmatchcase(e.base_name, pattern) for e in _entries(filesystem, folder))
    except OSError:  # a folder above the caller's path may be closed to them
        return False


def _entries(filesystem: Any, folder: Any, prefix: str = "") -> list[Any]:
    """List a folder, without hidden names such as _SUCCESS unless they start with `prefix`."""
    if folder.type != fs.FileType.Directory:
        return []
    return [
        entry
        for entry in filesystem.get_file_info(fs.FileSelector(folder.path))
        if not re.match(r"\.|_[^=]*$", entry.base_name) or entry.base_name[0] == prefix
    ]


def _walk(filesystem: Any, top: Any, visited: dict[str, str]) -> Iterator[Any]:
    """Yield a file, or a folder and all that is under it, following links.

    `visited` maps each real folder to the path by which it was first reached.
    """
    if top.type == fs.FileType.Directory and filesystem.type_name == "local":
        first = visited.setdefault(os.path.realpath(top.path), top.path)
        if first != top.path:
            raise DataError(
                f"{first!r} and {top.path!r} are the same folder, so its rows would count twice. "
                "Remove the link, or give a glob that leaves it out."
            )
    yield top
    for entry in _entries(filesystem, top):
        yield from _walk(filesystem, entry, visited)


def _matches(filesystem: Any, top: Any, pattern: list[str]) -> Iterator[Any]:
    """Yield what a glob matches under a folder. `pattern` is the glob, split at each slash."""
    if not pattern:
        yield top
        return
    part, *rest = pattern
    if part == "**":
        entries = list(_walk(filesystem, top, {}))
    else:
        entries = _entries(filesystem, top, part[:1])
        named = [entry for entry in entries if entry.base_name == part]  # such as run[1]
        entries = named or [e for e in entries if fnmatch.fnmatchcase(e.base_name, part)]
    for entry in entries:
        yield from _matches(filesystem, entry, rest)


def _natural_order(path: str) -> list[int | str]:
    """Return a sort key by which part.2 comes before part.10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", path))]


def _folder_keys(base: str, files: list[str], notes: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return each file's Hive partition keys, such as year=2024, as Arrow scalars by name.

    `notes` holds pandas' metadata for each column, which may give a key's type.
    """
    texts = []
    for file in files:
        folders = [] if file == base else file.removeprefix(f"{base}/").split("/")[:-1]
        pairs = (folder.split("=", 1) for folder in folders if "=" in folder)
        texts.append({unquote(name): unquote(text) for name, text in pairs})
    values = {}
    for name in dict.fromkeys(name for keys in texts for name in keys):
        distinct = sorted({keys[name] for keys in texts if name in keys})
        values[name] = dict(zip(distinct, _parse_key(distinct, notes.get(name, {}))))
    return [{name: values[name][text] for name, text in keys.items()} for keys in texts]


def _parse_key(texts: list[str], note: Mapping[str, Any]) -> Any:
    """Parse one key's values as the type that pandas noted, or else the one that they all spell."""
    present = set(texts) - {_NO_VALUE, "NULL"}  # as DuckDB once wrote it
    strings = pa.array([text if text in present else None for text in texts], pa.string())
    for kind in _possible_types(present, note):
        try:
            values = strings.cast(kind)
        except pa.ArrowInvalid:
            continue
        if len(values.drop_null().unique()) == len(present):  # unlike the versions 1.1 and 1.10
            return values
    return pa.array([None if text == _NO_VALUE else text for text in texts], pa.string())


def _possible_types(texts: set[str], note: Mapping[str, Any]) -> list[Any]:
    """Return the Arrow types other than text to try for a key's values, the likeliest first."""
    stored = {note.get("pandas_type"), note.get("numpy_type")}
    if stored & {"unicode", "str", "string"}:
        return []
    if stored & {"float32", "float64"}:
        return [pa.float32() if "float32" in stored else pa.float64()]
    if all(map(_NUMBER.fullmatch, texts)):
        whole = all(text.lstrip("-").isdigit() for text in texts)
        return [pa.int64() if whole else pa.float64()]
    if {text.lower() for text in texts} <= {"true", "false"}:
        return [pa.bool_()]
    if all(map(_DATE.match, texts)):
        zone = (note.get("metadata") or {}).get("timezone") or "UTC"
        times = (pa.timestamp(unit, tz) for tz in (None, zone) for unit in ("us", "ns"))
        return [pa.date32(), *times]
    return []
