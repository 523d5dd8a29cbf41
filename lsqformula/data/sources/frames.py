"""Data in memory. A partition of a lazy source is one of these too."""

from collections.abc import Callable, Collection, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import pandas as pd

from lsqformula.data.sources.checksums import Checksums, has_checksum
from lsqformula.errors import DataError

P = ParamSpec("P")
R = TypeVar("R")
_PANDAS_3 = int(pd.__version__.partition(".")[0]) >= 3
# Copy-on-write does not see edits to a NumPy array that a frame was made from. Copying this many
# cells takes under a millisecond; a larger frame stays shared, and gets checksums.
_COPIED_CELLS = 1 << 20
_COPIED_ROWS = 4_096  # however wide it is, since checksums would be about as large
# The checksums that the call in progress will finish, if it is one that does.
_unfinished: ContextVar[list[Checksums] | None] = ContextVar("unfinished", default=None)


def _copies_on_write() -> bool:
    return _PANDAS_3 or pd.options.mode.copy_on_write is True


def snapshot(values: Any) -> Any:
    """A Series or frame that shares no edits with the original; free under copy-on-write."""
    return values.copy(deep=not _copies_on_write())


def finishes_checksums(call: Callable[P, R]) -> Callable[P, R]:
    """Let a call's snapshots have their checksums by its end, so that its passes can take them."""

    @wraps(call)
    def finishing(*args: P.args, **kwargs: P.kwargs) -> R:
        unfinished: list[Checksums] = []
        token = _unfinished.set(unfinished)
        try:
            return call(*args, **kwargs)
        finally:
            _unfinished.reset(token)
            for checksums in unfinished:
                checksums.finish()

    return finishing


def _checksums_of(columns: Mapping[str, pd.Series]) -> Checksums:
    checksums, unfinished = Checksums(columns), _unfinished.get()
    if unfinished is None:
        checksums.finish()
    else:
        unfinished.append(checksums)
    return checksums


@dataclass(frozen=True)
class Frame:
    """Columns by name, and the index of their rows.

    Until `select` takes a snapshot, the columns are only keys, which `read` turns into Series.
    """

    columns: Mapping[str, Any]
    index: pd.Index
    read: Callable[[str], pd.Series] | None = None
    label: str = "the data"
    start: int = 0  # the position of the first row among all partitions
    checksums: Checksums | None = None  # of the columns that share the caller's memory

    @classmethod
    def of_pandas(cls, frame: pd.DataFrame, label: str = "the data") -> "Frame":
        """A view of a DataFrame, whose column labels count as their text."""
        labels = frame.columns.tolist()
        keys = {str(key): key for key in labels}
        taken: dict[str, pd.Series] = {}  # binding and the snapshot ask for the same columns

        def read(name: str) -> pd.Series:
            if len(keys) < len(labels) and (count := list(map(str, labels)).count(name)) > 1:
                raise DataError(
                    f"There are {count} columns named {name!r}. Rename them, or keep the first "
                    "with df.loc[:, ~df.columns.duplicated()]."
                )
            if name not in taken:
                taken[name] = frame[keys[name]]
            return taken[name]

        return cls(keys, frame.index, read, label)

    def __len__(self) -> int:
        return len(self.index)

    def series(self, name: str) -> pd.Series:
        """One column, to be read at once: it may share its memory with the caller's data."""
        if name not in self.columns:
            raise DataError(
                f"Column {name!r} is absent from {self.label}. Give every part the same columns."
            )
        return self.read(name) if self.read else self.columns[name]

    def select(self, names: Collection[str]) -> "Frame":
        """A snapshot of some columns. A large one shares the caller's memory."""
        columns = {name: self.series(name) for name in names}
        if self.read is None:
            return Frame(columns, self.index, None, self.label, self.start, self.checksums)
        large = len(self) > _COPIED_ROWS and len(self) * len(columns) > _COPIED_CELLS
        large = large and _copies_on_write()
        shared = {name: s for name, s in columns.items() if large and has_checksum(s)}
        checksums = _checksums_of(shared) if shared else None
        columns = {name: s if name in shared else s.copy() for name, s in columns.items()}
        return Frame(columns, self.index, None, self.label, self.start, checksums)

    def partition(self, names: Collection[str], start: int, copy: bool = False) -> "Frame":
        """Some columns for one pass, as the rows of a lazy source from position `start`."""
        columns = {name: self.series(name).copy() if copy else self.series(name) for name in names}
        return Frame(columns, self.index, None, self.label, start)

    def check_unchanged(self) -> None:
        """Refuse to go on if the memory behind a large snapshot was written to."""
        if self.checksums is not None:
            self.checksums.check()

    def with_index(self) -> tuple["Frame", tuple[str, ...]]:
        """The same with the named levels of its index as further columns, and their names."""
        frame, names = self, self.index.names
        levels = [n for n in names if isinstance(n, str) and names.count(n) == 1]
        levels = [name for name in levels if name not in self.columns]
        for name in levels:
            frame = frame.with_column(name, pd.Series(self.index.get_level_values(name)))
        return frame, tuple(levels)

    def with_column(self, name: str, values: pd.Series) -> "Frame":
        """One more column, which the formula's `.` must be told to leave out."""
        if self.read is None:
            return replace(self, columns={**self.columns, name: values})

        def read(wanted: str) -> pd.Series:
            return values if wanted == name else self.series(wanted)

        return replace(self, columns={**self.columns, name: None}, read=read)

    def take(self, rows: Any) -> "Frame":
        """Some rows of a snapshot, by position."""
        columns = {name: pd.Series(s.array[rows], copy=False) for name, s in self.columns.items()}
        return Frame(columns, self.index[rows], None, self.label)

    def first(self) -> "Frame":
        """The first partition, which is the only one."""
        return self

    def first_cells(self) -> list[str]:
        """The text in the first rows, where a header that was not recognised would be."""
        cells = self.index[:10].tolist()
        cells = [part for cell in cells for part in (cell if isinstance(cell, tuple) else [cell])]
        for name in list(self.columns)[:50]:
            try:
                cells += self.series(name).iloc[:10].tolist()
            except DataError:
                continue
        return [cell for cell in cells if isinstance(cell, str)]


def concatenate(frames: list[Frame]) -> Frame:
    """Snapshots of the same columns, end to end."""
    frames = [frame for frame in frames if len(frame)] or frames[:1]
    columns = {
        name: pd.concat([f.columns[name] for f in frames], ignore_index=True)
        for name in frames[0].columns
    }
    return Frame(columns, frames[0].index.append([frame.index for frame in frames[1:]]))
