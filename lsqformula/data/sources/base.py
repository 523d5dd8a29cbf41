"""What every source that is not in memory offers, and the checks that its passes agree."""

import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pandas as pd

from lsqformula.data.sources.frames import Frame
from lsqformula.errors import DataError

T = TypeVar("T")
PARTITION_ROWS = 1 << 19
_QUIET_SECONDS = 2.0


class LazySource(ABC):
    """Rows that are read again for each pass, one partition at a time."""

    columns: Mapping[str, Any]  # only the keys are read

    @abstractmethod
    def select(self, names: Collection[str]) -> "LazySource":
        """The same rows, reading only these columns."""

    @abstractmethod
    def first(self) -> Frame:
        """Some rows from the start; none only if there are none at all."""

    @abstractmethod
    def reduce(self, task: Callable[[Frame], T], merge: Callable[[T, T], T]) -> T:
        """Merge `task` over the partitions, in order. There is always at least one.

        A cluster may repeat a merge, so `merge` must not alter its arguments.
        """

    @abstractmethod
    def count(self) -> int:
        """The number of rows. From then on, each partition knows its `start`."""

    @abstractmethod
    def where(self, keep: Callable[[Frame], Any]) -> "LazySource":
        """The rows that a mask keeps."""

    @abstractmethod
    def by_row(self, function: Callable[[Frame], Any]) -> Any:
        """A lazy column or frame, from a function that gives a pandas object for a partition."""

    def preview(self, names: Collection[str]) -> Frame:
        """The first rows of some columns, to see what kind of values they hold."""
        return self.select(names).first()

    def first_index(self) -> pd.Index:
        """The labels of the first rows, to see whether they tell the time."""
        return self.preview(list(self.columns)[:1]).index

    def first_cells(self) -> list[str]:
        """The text in the first rows, where a header that was not recognised would be."""
        return self.first().first_cells()

    def check_unchanged(self) -> None:  # noqa: B027
        """Nothing, since each pass checks the rows that it reads."""


def no_rows(names: Collection[str]) -> Frame:
    """The one partition of an empty source."""
    return Frame({name: pd.Series(dtype=float) for name in names}, pd.RangeIndex(0))


class LazyRows:
    """A result with a row for each row of a lazy source, computed as it is read.

    Iterate over it for pandas objects, a partition at a time, or call `compute` for all of it.

    Examples
    --------
    >>> houses = lsq.datasets.load("house_sales")
    >>> fit = lsq.fit("price ~ area", lambda: [houses[:500], houses[500:]])
    >>> [len(part) for part in fit.resid], len(fit.resid.compute())
    ([500, 432], 932)
    """

    def __init__(self, parts: Callable[[], Iterator[Any]]) -> None:
        self._parts = parts

    def __iter__(self) -> Iterator[Any]:
        return self._parts()

    def compute(self) -> Any:
        """All rows, as one pandas Series or DataFrame."""
        return pd.concat(list(self))

    def __repr__(self) -> str:
        return "<LazyRows: iterate over it, or call .compute()>"


class Fingerprint(NamedTuple):
    """A row count and checksums of each column. Those of partitions add up."""

    rows: int
    sums: dict[str, tuple[int, int]]  # of the values, and of the values in their order

    @classmethod
    def of(cls, frame: Frame) -> "Fingerprint":
        # An odd multiplier loses no bits modulo 2⁶⁴.
        odd = np.arange(2 * frame.start + 1, 2 * (frame.start + len(frame)), 2, dtype=np.uint64)
        bits = {name: _bits(series) for name, series in frame.columns.items()}
        sums = {name: (int(b.sum()), int(np.einsum("i,i", b, odd))) for name, b in bits.items()}
        return cls(len(frame), sums)

    def merge(self, other: "Fingerprint") -> "Fingerprint":
        sums = {}
        for name, (values, order) in self.sums.items():
            sums[name] = (
                (values + other.sums[name][0]) % 2**64,
                (order + other.sums[name][1]) % 2**64,
            )
        return Fingerprint(self.rows + other.rows, sums)

    def check(self, earlier: "Fingerprint | None", ordered: bool = False) -> "Fingerprint":
        """Refuse a change. That of order matters only once rows are known by their position."""
        if earlier is None:
            return self
        used = slice(1 + ordered)
        changed = [name for name in self.sums if self.sums[name][used] != earlier.sums[name][used]]
        if self.rows == earlier.rows and not changed:
            return self
        change = f"it had {earlier.rows:,} rows, then {self.rows:,}"
        change = f"column {changed[0]!r} changed" if self.rows == earlier.rows else change
        raise DataError(
            f"The source differs between passes: {change}. It must give the same rows in the same "
            "order each time: open it afresh, fix any seed, sort it, or hold it with .collect() or "
            ".persist()."
        )


def _bits(series: pd.Series) -> Any:
    """64 bits for each value, the same whichever numeric dtype a chunk gave it."""
    if series.dtype.kind in "biuf":
        return series.to_numpy(float, na_value=np.nan).view(np.uint64)
    try:
        return pd.util.hash_pandas_object(series, index=False).to_numpy()
    except TypeError:  # containers, which the design refuses by name
        return np.zeros(len(series), np.uint64)


def with_progress(
    items: Iterable[T], total: int | None, doing: str = "Reading", unit: str = " parts"
) -> Generator[T, None, None]:
    """Show a bar once a job proves long, if someone is watching."""
    began, bar = time.monotonic(), None
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    try:
        for done, item in enumerate(items):
            if bar is not None:
                bar.update()
            elif watched and time.monotonic() - began > _QUIET_SECONDS:
                from tqdm.auto import tqdm

                bar = tqdm(total=total, initial=done, desc=doing, unit=unit, leave=False)
            yield item
    finally:
        if bar is not None:
            bar.close()
