"""`Source`, the interface to all data, and `Frame`, the source that is one partition in memory.

A source is a sequence of partitions, the rows that are read at once, and each is a `Frame`. A pass
reads every partition once. A lazy source, such as a file, is read again for each pass.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, TypeVar

import pandas as pd
from pandas.api.extensions import ExtensionArray

from lsqformula.errors import DataError, OptionError

T = TypeVar("T")
PARTITION_ROWS = 1 << 19  # the size of a partition, where it is ours to choose
_PANDAS_3 = int(pd.__version__.partition(".")[0]) >= 3
# A fit copies its columns if they have at most so many cells, which takes under a millisecond, or
# at most so many rows. Larger ones stay in the caller's memory.
_COPIED_CELLS = 1 << 20
_COPIED_ROWS = 4_096
_SAMPLED_ROWS = 256  # kept of each column that is not copied


class Source(ABC):
    """Rows with named columns, which can be passed over any number of times."""

    columns: Mapping[str, Any]  # only the keys are part of the interface
    lazy: ClassVar[bool] = True  # whether each pass reads the rows again

    @abstractmethod
    def select(self, names: Collection[str]) -> "Source":
        """Return the same rows with only these columns."""

    @abstractmethod
    def first(self) -> "Frame":
        """Return some rows from the start. It is empty only if the source is."""

    @abstractmethod
    def reduce(self, task: Callable[["Frame"], T], merge: Callable[[T, T], T]) -> T:
        """Make one pass: run `task` on each partition, and merge the results in order.

        There is always at least one partition. A cluster may repeat a merge, so `merge` must not
        alter its arguments.
        """

    @abstractmethod
    def count(self) -> int:
        """Return the number of rows. From then on, each partition knows its `start`."""

    @abstractmethod
    def where(self, keep: Callable[["Frame"], Any]) -> "Source":
        """Return the rows for which `keep`, given their partition, is true."""

    @abstractmethod
    def by_row(self, function: Callable[["Frame"], Any]) -> Any:
        """Join the pandas objects that `function` gives for the partitions, lazily if they are."""

    def preview(self, names: Collection[str]) -> "Frame":
        """Return the first rows of some columns."""
        return self.select(names).first()

    def example(self, name: str) -> pd.Series:
        """Return enough of a column to show what kind of values it holds."""
        first = self.preview([name]).columns[name]
        return first if first.notna().any() else self.present_values(name)

    def present_values(self, name: str) -> pd.Series:
        """Return a column's values in the first partition that has any. This takes a pass."""
        return self.select([name]).reduce(
            lambda frame: frame.columns[name].dropna(),
            lambda earlier, later: earlier if len(earlier) else later,
        )

    def first_index(self) -> pd.Index:
        """Return the labels of the first rows, to see whether they are times."""
        return self.preview(list(self.columns)[:1]).index

    def first_cells(self) -> list[str]:
        """Return the text in the first rows, where a header that was not recognised would be."""
        return self.first().first_cells()

    def with_index(self) -> tuple["Source", tuple[str, ...]]:
        """Return the source with the named levels of its index as columns, and their names.

        Only a frame in memory offers its index in this way.
        """
        return self, ()

    def in_memory(self, refusal: str) -> "Frame":
        """Return all the rows as a frame, or raise `refusal` if the source is lazy."""
        raise OptionError(refusal)

    @property
    def shares_memory(self) -> bool:
        """Whether the caller could change these rows by writing to an array of their own."""
        return False

    def check_unchanged(self) -> None:  # noqa: B027
        """Raise if shared memory was visibly overwritten. A lazy source checks each pass itself."""


@dataclass(frozen=True)
class Frame(Source):
    """Columns by name, and the index of their rows.

    A frame starts as a view of the caller's data: `columns` holds only the names, and `read` turns
    a name into a Series. After `select` or `partition`, `columns` holds the Series themselves.
    """

    columns: Mapping[str, Any]
    index: pd.Index
    read: Callable[[str], pd.Series] | None = None
    label: str = "the data"  # what messages call it
    start: int = 0  # the position of the first row among all partitions
    # A few values of each column that is still in the caller's memory, as they were when selected.
    samples: Mapping[str, ExtensionArray] = field(default_factory=dict)
    lazy: ClassVar[bool] = False

    @classmethod
    def of_pandas(cls, frame: pd.DataFrame, label: str = "the data") -> "Frame":
        """Return a view of a DataFrame. A column's name is the text of its label."""
        labels = frame.columns.tolist()
        keys = {str(key): key for key in labels}

        def read(name: str) -> pd.Series:
            if len(keys) < len(labels) and (count := list(map(str, labels)).count(name)) > 1:
                raise DataError(
                    f"There are {count} columns named {name!r}. Rename them, or keep the first "
                    "with df.loc[:, ~df.columns.duplicated()]."
                )
            return frame[keys[name]]

        return cls(keys, frame.index, read, label)

    @classmethod
    def empty(cls, names: Collection[str]) -> "Frame":
        """Return the one partition of a source that has no rows."""
        return cls({name: pd.Series(dtype=float) for name in names}, pd.RangeIndex(0))

    def __len__(self) -> int:
        return len(self.index)

    def series(self, name: str) -> pd.Series:
        """Return one column, to be read at once: it may share its memory with the caller's data."""
        if name not in self.columns:
            raise DataError(
                f"Column {name!r} is absent from {self.label}. Give every part the same columns."
            )
        return self.read(name) if self.read else self.columns[name]

    def select(self, names: Collection[str]) -> "Frame":
        """Return some columns for a fit to keep, safe from later edits through pandas.

        They are copied, except for the numbers and dates of a large frame. pandas' copy-on-write
        protects those, though not from a write to the NumPy array behind them.
        """
        columns = {name: self.series(name) for name in names}
        if self.read is None:
            samples = {name: self.samples[name] for name in names if name in self.samples}
            return replace(self, columns=columns, samples=samples)
        large = len(self) > _COPIED_ROWS and len(self) * len(columns) > _COPIED_CELLS
        samples = {}
        for name, series in columns.items():
            # A pickle would not keep a foreign byte order.
            can_share = series.dtype.kind in "biufMm" and getattr(series.dtype, "isnative", True)
            if large and can_share and _copies_on_write():
                samples[name] = _sample(series).copy()
            else:
                columns[name] = series.copy()
        return replace(self, columns=columns, read=None, samples=samples)

    def partition(self, names: Collection[str], start: int, copy: bool = False) -> "Frame":
        """Return some columns for one pass, as the rows of a source from position `start`."""
        columns = {name: self.series(name).copy() if copy else self.series(name) for name in names}
        return Frame(columns, self.index, None, self.label, start)

    def first(self) -> "Frame":
        """Return the whole frame, which is its own only partition."""
        return self

    def reduce(self, task: Callable[["Frame"], T], merge: Callable[[T, T], T]) -> T:
        """Run `task` on the frame. With one partition there is nothing to merge."""
        return task(self)

    def count(self) -> int:
        """Return the number of rows."""
        return len(self)

    def where(self, keep: Callable[["Frame"], Any]) -> "Frame":
        """Return the rows for which `keep`, given the frame, is true."""
        return self.take(keep(self))

    def by_row(self, function: Callable[["Frame"], Any]) -> Any:
        """Return what `function` gives for the whole frame."""
        return function(self)

    def example(self, name: str) -> pd.Series:
        """Return the whole column, which costs nothing in memory."""
        return self.series(name)

    def first_index(self) -> pd.Index:
        """Return the labels of all the rows."""
        return self.index

    def first_cells(self) -> list[str]:
        """Return the text in the first ten rows and their labels, to look for a header."""
        labels = self.index[:10].tolist()
        cells = [part for row in labels for part in (row if isinstance(row, tuple) else [row])]
        for name in list(self.columns)[:50]:
            try:
                cells += self.series(name).iloc[:10].tolist()
            except DataError:
                continue
        return [cell for cell in cells if isinstance(cell, str)]

    def with_index(self) -> tuple["Frame", tuple[str, ...]]:
        """Return the frame with the named levels of its index as columns, and their names.

        So a formula can use them. A level is passed over if a column or another level has its name.
        """
        names = self.index.names
        levels = [name for name in names if isinstance(name, str) and names.count(name) == 1]
        levels = [name for name in levels if name not in self.columns]
        frame = self
        for name in levels:
            frame = frame.with_column(name, pd.Series(self.index.get_level_values(name)))
        return frame, tuple(levels)

    def in_memory(self, refusal: str) -> "Frame":
        """Return the frame itself."""
        return self

    @property
    def shares_memory(self) -> bool:
        """Whether some column was left in the caller's memory, and not copied."""
        return bool(self.samples)

    def check_unchanged(self) -> None:
        """Raise if a shared column differs in the sampled rows.

        This costs no pass, and shows an edit to a whole array, even a shuffle that changes no sum.
        An edit to a few cells shows in the residuals instead: see `solving.unchanged`.
        """
        for name, sample in self.samples.items():
            if not _sample(self.columns[name]).equals(sample):
                raise edited_error(f"The array behind column {name!r}")

    def with_column(self, name: str, values: pd.Series) -> "Frame":
        """Return the frame with one more column, which a formula's `.` must be told to skip."""
        if self.read is None:
            return replace(self, columns={**self.columns, name: values})

        def read(wanted: str) -> pd.Series:
            return values if wanted == name else self.series(wanted)

        return replace(self, columns={**self.columns, name: None}, read=read)

    def take(self, rows: Any) -> "Frame":
        """Return some rows of selected columns, given as positions, a mask or a slice."""
        columns = {name: pd.Series(s.array[rows], copy=False) for name, s in self.columns.items()}
        return Frame(columns, self.index[rows], None, self.label)


def concatenate(frames: list[Frame]) -> Frame:
    """Join frames with the same selected columns, end to end."""
    frames = [frame for frame in frames if len(frame)] or frames[:1]
    columns = {
        name: pd.concat([frame.columns[name] for frame in frames], ignore_index=True)
        for name in frames[0].columns
    }
    return Frame(columns, frames[0].index.append([frame.index for frame in frames[1:]]))


def snapshot(values: Any) -> Any:
    """Copy a Series or DataFrame so that edits to one leave the other alone.

    Under copy-on-write a shallow copy does that, at no cost.
    """
    return values.copy(deep=not _copies_on_write())


def edited_error(culprit: str) -> DataError:
    """Return the error for shared memory that was written to after the fit."""
    return DataError(
        f"{culprit} was edited after the fit, which keeps no copy of so large a frame. Fit on "
        "df.copy(), or edit a copy of the array."
    )


def _copies_on_write() -> bool:
    """Return whether pandas copies shared data before it writes, as version 3 always does."""
    return _PANDAS_3 or pd.options.mode.copy_on_write is True


def _sample(series: pd.Series) -> ExtensionArray:
    """Return evenly spaced values of a column."""
    return series.array[:: len(series) // _SAMPLED_ROWS or 1]
