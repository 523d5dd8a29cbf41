"""Lazy sources that this process reads from start to end, and the check that their passes agree.

A fit combines what several passes found, such as levels from one and sums from the next. A
function or a Dask graph may draw random numbers or resume an old reader, and so break that.

A pass reads all the rows once, in partitions, each of which is held as a `Frame`.
"""

from abc import abstractmethod
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pandas as pd

from lsqformula import parallel
from lsqformula.data.dtypes import Array
from lsqformula.data.progress import with_progress
from lsqformula.data.sources.frames import Frame, Source
from lsqformula.errors import DataError

T = TypeVar("T")
# Starts a pass, and gives frames that have at least the named columns.
Reader = Callable[[Collection[str]], Iterable[Frame]]


class Fingerprint(NamedTuple):
    """A row count, and two checksums of each column. The fingerprints of partitions add up.

    With bᵢ the bits of the value at position i, the checksums are Σbᵢ, which ignores the order of
    the rows, and Σ(2i + 1)·bᵢ, which does not. Both are modulo 2⁶⁴.
    """

    rows: int
    sums: dict[str, tuple[int, int]]

    @classmethod
    def of(cls, frame: Frame) -> "Fingerprint":
        """Return the fingerprint of one partition, which knows the position of its first row."""
        # An odd multiplier loses no bits modulo 2⁶⁴.
        odd = np.arange(2 * frame.start + 1, 2 * (frame.start + len(frame)), 2, dtype=np.uint64)
        sums = {}
        for name, series in frame.columns.items():
            bits = _bits(series)
            sums[name] = int(bits.sum()), int(np.einsum("i,i", bits, odd))
        return cls(len(frame), sums)

    def merge(self, other: "Fingerprint") -> "Fingerprint":
        """Return the fingerprint of both sets of rows together."""
        sums = {}
        for name, (plain, ordered) in self.sums.items():
            other_plain, other_ordered = other.sums[name]
            sums[name] = (plain + other_plain) % 2**64, (ordered + other_ordered) % 2**64
        return Fingerprint(self.rows + other.rows, sums)

    def check(self, earlier: "Fingerprint | None", ordered: bool = False) -> None:
        """Raise if the rows differ from those of an earlier pass.

        Their order counts only if `ordered`, as it does once rows are known by their position.
        """
        if earlier is None:
            return
        used = slice(2 if ordered else 1)
        changed = [name for name in self.sums if self.sums[name][used] != earlier.sums[name][used]]
        if self.rows != earlier.rows:
            change = f"it had {earlier.rows:,} rows, then {self.rows:,}"
        elif changed:
            change = f"column {changed[0]!r} changed"
        else:
            return
        raise DataError(
            f"The source differs between passes: {change}. It must give the same rows in the same "
            "order each time: open it afresh, fix any seed, sort it, or hold it with .collect() or "
            ".persist()."
        )


def _bits(series: pd.Series) -> Array:
    """Return 64 bits for each value, which do not depend on the numeric dtype of its chunk."""
    if series.dtype.kind in "biuf":
        return series.to_numpy(float, na_value=np.nan).view(np.uint64)
    try:
        return pd.util.hash_pandas_object(series, index=False).to_numpy()
    except TypeError:  # containers, which the design refuses by name
        return np.zeros(len(series), np.uint64)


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
        """Return all the rows as one pandas Series or DataFrame."""
        return pd.concat(list(self))

    def __repr__(self) -> str:
        return "<LazyRows: iterate over it, or call .compute()>"


class Sequential(Source):
    """A source whose passes all follow from one method, `frames`."""

    @abstractmethod
    def frames(self) -> Iterable[Frame]:
        """Start a pass. The frames may be empty, and may have more columns than were selected."""

    def partitions(self) -> Generator[Frame, None, None]:
        """Start a pass with at least one partition, each of which knows its position."""
        start = 0
        for frame in self.frames():
            if len(frame):
                yield frame.partition(self.columns, start)
                start += len(frame)
        if not start:
            yield Frame.empty(self.columns)

    def first(self) -> Frame:
        """Return the first partition, and abandon the pass."""
        with closing(self.partitions()) as frames:
            return next(frames)

    def reduce(self, task: Callable[[Frame], T], merge: Callable[[T, T], T]) -> T:
        """Run `task` on the partitions as they are read, and merge the results in order."""
        with closing(self.partitions()) as frames:
            return parallel.map_reduce(task, with_progress(frames, None), merge)

    def where(self, keep: Callable[[Frame], Any]) -> "Stream":
        """Return a source that reads this one, and keeps the rows that `keep` marks."""

        def read(_: Collection[str]) -> Iterator[Frame]:
            return (frame.where(keep) for frame in self.partitions())

        return Stream(read, self.columns, filtered=self)

    def by_row(self, function: Callable[[Frame], Any]) -> LazyRows:
        """Return a function's results for each partition, computed when they are read."""

        def parts() -> Iterator[Any]:
            self.check_order()
            return map(function, self.partitions())

        return LazyRows(parts)

    def check_order(self) -> None:
        """Raise if the caller could not match results for each row to rows of their own."""


class Stream(Sequential):
    """A source that may give other rows in each pass, and so is checked by its fingerprints."""

    def __init__(
        self, read: Reader, columns: Mapping[str, Any], filtered: Sequential | None = None
    ) -> None:
        self.columns = columns
        self._read = read
        self._filtered = filtered  # the source of which these are some rows
        self._first: Frame | None = None
        self._last_pass: Fingerprint | None = None
        self._counted = False  # once it is, rows may be known by their position

    def frames(self) -> Iterable[Frame]:
        """Start a pass by calling the reader."""
        return self._read(self.columns)

    def select(self, names: Collection[str]) -> "Stream":
        """Return the same stream with only these columns."""
        return type(self)(self._read, dict.fromkeys(names), self._filtered)

    def first(self) -> Frame:
        """Return the first partition, which is read once and kept."""
        if self._first is None:
            self._first = super().first()
        return self._first

    def reduce(self, task: Callable[[Frame], T], merge: Callable[[T, T], T]) -> T:
        """Make a pass, and raise if its rows differ from those of the last one."""
        result, fingerprint = super().reduce(
            lambda frame: (task(frame), Fingerprint.of(frame)),
            lambda a, b: (merge(a[0], b[0]), a[1].merge(b[1])),
        )
        fingerprint.check(self._last_pass, ordered=self._counted)
        self._last_pass = fingerprint
        return result

    def count(self) -> int:
        """Return the number of rows. From now on, passes must also agree in their order."""
        self._counted = True
        return self.reduce(len, int.__add__) if self._last_pass is None else self._last_pass.rows

    def by_row(self, function: Callable[[Frame], Any]) -> LazyRows:
        """Return a function's results for each partition, computed when they are read.

        After the last partition it raises if the rows are not those of the fit, since the results
        would then belong to other rows.
        """

        def parts() -> Iterator[Any]:
            self.check_order()
            fingerprint = Fingerprint(0, dict.fromkeys(self.columns, (0, 0)))
            unlabelled = True  # and so known by their position alone
            for frame in self.partitions():
                fingerprint = fingerprint.merge(Fingerprint.of(frame))
                unlabelled &= isinstance(frame.index, pd.RangeIndex)
                yield function(frame)
            fingerprint.check(self._last_pass, ordered=self._counted or unlabelled)

        return LazyRows(parts)

    def check_order(self) -> None:
        """Raise if these rows are filtered from a source whose order is not fixed."""
        if self._filtered is not None:
            self._filtered.check_order()
