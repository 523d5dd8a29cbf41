"""Data in memory. A partition of a lazy source is one of these too."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from lsqformula.errors import DataError

_PANDAS_3 = int(pd.__version__.partition(".")[0]) >= 3


def _copies_on_write() -> bool:
    return _PANDAS_3 or pd.options.mode.copy_on_write is True


def snapshot(values: Any) -> Any:
    """A Series or frame that shares no edits with the original; free under copy-on-write."""
    return values.copy(deep=not _copies_on_write())


@dataclass(frozen=True)
class Frame:
    """Columns by name. Before `select`, they are keys that `read` turns into Series."""

    columns: Mapping[str, Any]
    index: pd.Index
    read: Callable[[str], pd.Series] | None = None
    label: str = "the data"
    start: int = 0  # the position of the first row among all partitions

    @classmethod
    def of_pandas(cls, frame: pd.DataFrame, label: str = "the data") -> "Frame":
        labels = frame.columns.tolist()
        keys = {str(key): key for key in labels}

        def read(name: str) -> pd.Series:
            if len(keys) < len(labels) and (count := list(map(str, labels)).count(name)) > 1:
                raise DataError(
                    f"There are {count} columns named {name!r}. Rename them, or keep the first "
                    "with df.loc[:, ~df.columns.duplicated()]."
                )
            column = frame[keys[name]]
            return column if _copies_on_write() else column.copy()

        return cls(keys, frame.index, read, label)

    def __len__(self) -> int:
        return len(self.index)

    def series(self, name: str) -> pd.Series:
        if name not in self.columns:
            raise DataError(
                f"Column {name!r} is absent from {self.label}. Give every part the same columns."
            )
        return self.read(name) if self.read else self.columns[name]

    def select(self, names: Collection[str]) -> "Frame":
        """A snapshot of some columns."""
        return Frame({n: self.series(n) for n in names}, self.index, None, self.label, self.start)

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
