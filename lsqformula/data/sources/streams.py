"""Sources that are read from start to end: functions that give chunks, and datasets."""

from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from typing import Any, TypeVar

import pandas as pd

from lsqformula import parallel
from lsqformula.data.sources.base import Fingerprint, LazyRows, LazySource, no_rows, with_progress
from lsqformula.data.sources.frames import Frame
from lsqformula.errors import DataError

T = TypeVar("T")
Reader = Callable[[Collection[str]], Iterable[Frame]]

_COMPARED_ROWS = 100


class _Function:
    """Passes over the chunks of a function. The first goes on from the preview of its columns."""

    def __init__(self, chunks: Callable[[], Generator[Frame, None, None]]) -> None:
        self._chunks, self._paused = chunks, [chunks()]
        # An empty chunk may not know its columns.
        preview = next((frame for frame in self._paused[0] if len(frame)), None)
        if preview is None:
            raise DataError(
                "The function gave no rows. It must return a new iterator of frames each time."
            )
        self.preview = preview

    def __call__(self, names: Collection[str]) -> Iterator[Frame]:
        if self._paused:
            with closing(self._paused.pop()) as rest:
                yield self.preview
                yield from rest
            return
        with closing(self._chunks()) as frames:
            first = next((frame for frame in frames if len(frame)), None)
            self._check_start(first, names)
            if first is not None:
                yield first
            yield from frames

    def _check_start(self, first: Frame | None, names: Collection[str]) -> None:
        """A function may resume an old reader instead of opening a new one."""
        rows = slice(min(len(first or self.preview), len(self.preview), _COMPARED_ROWS))
        expected = Fingerprint.of(self.preview.partition(names, 0).take(rows))
        found = no_rows(names) if first is None else first.partition(names, 0).take(rows)
        Fingerprint.of(found).check(expected)

    def close(self) -> None:
        while self._paused:
            self._paused.pop().close()


class Stream(LazySource):
    """A source whose `read(names)` starts a pass. Checksums show that its passes agree."""

    def __init__(self, read: Reader, columns: Mapping[str, Any]) -> None:
        self._read, self.columns = read, columns
        self._first: Frame | None = None
        self._whole: Fingerprint | None = None
        self._counted = False

    @classmethod
    def of_function(cls, chunks: Callable[[], Generator[Frame, None, None]]) -> "Stream":
        function = _Function(chunks)
        return cls(function, function.preview.columns)

    def select(self, names: Collection[str]) -> "Stream":
        return Stream(self._read, dict.fromkeys(names))

    def first(self) -> Frame:
        if self._first is None and isinstance(self._read, _Function):
            self._first = self._read.preview.partition(self.columns, 0)
        if self._first is None:
            with closing(self.partitions()) as frames:
                self._first = next(frames)
        return self._first

    def partitions(self) -> Generator[Frame, None, None]:
        """One pass, with at least one partition."""
        start = 0
        # A function may refill one array for each chunk, while threads still work on the last.
        copy = isinstance(self._read, _Function)
        for frame in self._read(self.columns):
            if len(frame):
                yield frame.partition(self.columns, start, copy)
                start += len(frame)
        if not start:
            yield no_rows(self.columns)

    def reduce(self, task: Callable[[Frame], T], merge: Callable[[T, T], T]) -> T:
        with closing(self.partitions()) as frames:
            result, seen = parallel.fold(
                lambda frame: (task(frame), Fingerprint.of(frame)),
                with_progress(frames, None),
                lambda a, b: (merge(a[0], b[0]), a[1].merge(b[1])),
            )
        self._whole = seen.check(self._whole, self._counted)
        return result

    def count(self) -> int:
        self._counted = True
        return self.reduce(len, int.__add__) if self._whole is None else self._whole.rows

    def where(self, keep: Callable[[Frame], Any]) -> "Stream":
        return Stream(lambda _: (f.take(keep(f)) for f in self.partitions()), self.columns)

    def by_row(self, function: Callable[[Frame], Any]) -> LazyRows:
        def parts() -> Iterator[Any]:
            seen = Fingerprint(0, dict.fromkeys(self.columns, (0, 0)))
            unlabelled = True  # and so known by their position alone
            for frame in self.partitions():
                seen = seen.merge(Fingerprint.of(frame))
                unlabelled &= isinstance(frame.index, pd.RangeIndex)
                yield function(frame)
            seen.check(self._whole, ordered=self._counted or unlabelled)

        if isinstance(self._read, _Function):
            self._read.close()  # the result may be read much later, when an open cursor is stale
        return LazyRows(parts)
