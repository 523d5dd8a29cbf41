"""Finding the Parquet files at a path, folder, glob or URI, on any of pyarrow's file systems.

An entry is pyarrow's `FileInfo`, which describes one file or folder.
"""

import fnmatch
import os
import re
from collections.abc import Collection, Iterator
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import quote

from lsqformula.data.sources.arrow import pa
from lsqformula.errors import DataError, require

fs = require("pyarrow.fs", "arrow")
_WILDCARD = re.compile(r"[*?[]")
# For each format: the folder of its log, the pattern of a file that must be in a folder of so
# common a name, and a reader.
_TABLE_FORMATS = {
    "Delta Lake": ("_delta_log", None, "polars.scan_delta(path)"),
    "Iceberg": ("metadata", "*.metadata.json*", "polars.scan_iceberg(table)"),
    "Hudi": (".hoodie", None, "a read of the hudi package's HudiTable"),
}


def locate(location: str) -> tuple[Any, str]:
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


def find_files(filesystem: Any, path: str) -> list[str]:
    """List the files at or under a path or glob, in the order of the frame that was written."""
    entry_at_path = filesystem.get_file_info(path)
    matches = [entry_at_path]
    if entry_at_path.type == fs.FileType.NotFound and (wildcard := _WILDCARD.search(path)):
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
    if not entry_at_path.is_file:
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
