"""Data in memory. A partition of a lazy source is one of these too."""

import zlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import as_strided

from lsqformula import parallel
from lsqformula.errors import DataError

_PANDAS_3 = int(pd.__version__.partition(".")[0]) >= 3
# Copy-on-write does not see edits to a NumPy array that a frame was made from. Copying this many
# cells takes under a millisecond; a larger frame stays shared, and gets checksums.
_COPIED_CELLS = 1 << 20
# A checksum adds each value's bits into one of so many lanes. They are a prime number, so that
# moved rows land in other lanes. Threads take a span of rows each.
_LANES, _SPAN_ROWS = 1_021, 1 << 19


def _copies_on_write() -> bool:
    return _PANDAS_3 or pd.options.mode.copy_on_write is True


def snapshot(values: Any) -> Any:
    """A Series or frame that shares no edits with the original; free under copy-on-write."""
    return values.copy(deep=not _copies_on_write())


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
    checksums: Mapping[str, int] = field(default_factory=dict)  # of the columns that are shared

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
            checksums = {name: own for name, own in self.checksums.items() if name in columns}
        else:
            shared = len(self) * len(columns) > _COPIED_CELLS and _copies_on_write()
            checksums = _checksums(columns, len(self)) if shared else {}
            columns = {name: s if name in checksums else s.copy() for name, s in columns.items()}
        return Frame(columns, self.index, None, self.label, self.start, checksums)

    def partition(self, names: Collection[str], start: int, copy: bool = False) -> "Frame":
        """Some columns for one pass, as the rows of a lazy source from position `start`."""
        columns = {name: self.series(name).copy() if copy else self.series(name) for name in names}
        return Frame(columns, self.index, None, self.label, start)

    def check_unchanged(self) -> None:
        """Refuse to go on if the memory behind a large snapshot was written to."""
        shared = {name: self.columns[name] for name in self.checksums}
        for name, checksum in _checksums(shared, len(self)).items():
            if checksum != self.checksums[name]:
                raise DataError(
                    f"The array behind column {name!r} was edited after the fit, which keeps no "
                    "copy of so large a frame. Fit on df.copy(), or edit a copy of the array."
                )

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


def _checksums(columns: Mapping[str, pd.Series], rows: int) -> dict[str, int]:
    """A checksum of each column that an array of numbers holds, as quick as reading it."""
    arrays = {name: bits for name, s in columns.items() if (bits := _bits(s)) is not None}

    blocks = _side_by_side(arrays)

    def of(block: Any) -> list[int]:
        # An odd count of values in a lane, or changing all their signs would cancel.
        count, width = len(block) // _LANES, block.shape[1]
        whole = (count - 1 | 1) * _LANES if count else 0
        lanes = np.add.reduce(block[:whole].reshape(-1, _LANES, width), dtype=block.dtype)
        return [zlib.crc32(column.tobytes()) for column in np.vstack([lanes, block[whole:]]).T]

    spans = parallel.slices(rows, _SPAN_ROWS) if arrays else []
    found = parallel.each(lambda span: [c for _, block in blocks for c in of(block[span])], spans)
    return dict(zip((name for names, _ in blocks for name in names), map(hash, zip(*found))))


def _side_by_side(arrays: Mapping[str, Any]) -> list[tuple[list[str], Any]]:
    """Columns as matrices, so that neighbours in a row-major array are read together."""
    runs: list[list[str]] = []
    expected = None
    for name in sorted(arrays, key=lambda name: arrays[name].ctypes.data):
        values = arrays[name]
        if (values.ctypes.data, values.strides, values.dtype) != expected:
            runs.append([])
        runs[-1].append(name)
        expected = values.ctypes.data + values.itemsize, values.strides, values.dtype
    firsts = (arrays[names[0]] for names in runs)
    return [
        (names, as_strided(first, (len(first), len(names)), (*first.strides, first.itemsize)))
        for names, first in zip(runs, firsts)
    ]


def _bits(series: pd.Series) -> Any:
    """A column's numbers, dates or codes as unsigned integers, or None if it has other values."""
    dtype = series.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        values = series.array.codes
    elif isinstance(dtype, np.dtype):
        values = series.to_numpy()
    elif dtype.kind in "biuf" and hasattr(dtype, "numpy_dtype"):
        values = series.to_numpy(dtype.numpy_dtype, na_value=0)
    else:
        return None
    plain = values.dtype.kind in "biufMm" and values.itemsize <= 8
    return values.view(f"u{values.itemsize}") if plain else None


def concatenate(frames: list[Frame]) -> Frame:
    """Snapshots of the same columns, end to end."""
    frames = [frame for frame in frames if len(frame)] or frames[:1]
    columns = {
        name: pd.concat([f.columns[name] for f in frames], ignore_index=True)
        for name in frames[0].columns
    }
    return Frame(columns, frames[0].index.append([frame.index for frame in frames[1:]]))
