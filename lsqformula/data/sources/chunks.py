"""A function that gives chunks of rows, such as `lambda: pd.read_csv(path, chunksize=10**6)`.

A fit may make several passes over the rows, and each calls the function again. Each chunk becomes
one or more partitions, held as a `Frame`. A fingerprint is a checksum of some rows.
"""

from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from contextlib import closing
from typing import Any

import pandas as pd

from lsqformula.data.sources.frames import Frame
from lsqformula.data.sources.streams import Fingerprint, LazyRows, Stream
from lsqformula.errors import DataError

_COMPARED_ROWS = 100


class _ChunkReader:
    """Starts passes by calling the caller's function, and refuses one that does not start afresh.

    The first chunk is read at once, to learn the columns. That pass is then paused, and the fit's
    first pass resumes it.
    """

    def __init__(self, function: Callable[[], Any]) -> None:
        self._function = function
        self._last_iterator: Iterator[Any] | None = None
        self._paused = [self._call()]  # a list, so that only one thread can take the pass
        # An empty chunk may not know its columns.
        preview = next(filter(len, self._paused[0]), None)
        if preview is None:
            raise DataError(
                "The function gave no rows. It must return a new iterator of frames each time."
            )
        self.preview = preview

    def __call__(self, names: Collection[str]) -> Iterator[Frame]:
        """Yield one pass over the named columns: the paused one, or else a new one.

        A new pass must start with the rows that the first did.
        """
        resumed = bool(self._paused)
        with closing(self._paused.pop() if resumed else self._call()) as frames:
            first = self.preview
            if not resumed:
                first = next(filter(len, frames), Frame.empty(names))
                # A pass must begin as the first did, but the function may resume an old reader.
                rows = slice(min(len(first or self.preview), len(self.preview), _COMPARED_ROWS))
                expected = Fingerprint.of(self.preview.partition(names, 0).take(rows))
                Fingerprint.of(first.partition(names, 0).take(rows)).check(expected)
            # The function may refill one array for each chunk while threads work on the last.
            yield first.partition(names, 0, copy=True)
            for frame in filter(len, frames):
                yield frame.partition(names, 0, copy=True)

    def _call(self) -> Generator[Frame, None, None]:
        """Call the function, and yield its chunks as frames."""
        chunks = self._function()
        if chunks is not None and chunks is self._last_iterator:
            raise DataError(
                "The function returned the same iterator again, which can be read only once. "
                "Make a new one in it: lambda: pd.read_csv(path, chunksize=10**6)."
            )
        self._last_iterator = chunks if isinstance(chunks, Iterator) else None
        single = isinstance(chunks, pd.DataFrame) or is_arrow(chunks)
        listed = [chunks] if single or not isinstance(chunks, Iterable) else chunks
        start = 0
        try:
            for number, chunk in enumerate(listed, 1):
                for frame in _frames_of(chunk, f"chunk {number}", start):
                    start += len(frame)
                    yield frame
        finally:
            if isinstance(chunks, Iterator) and hasattr(chunks, "close"):
                chunks.close()

    def close(self) -> None:
        """Abandon the paused pass, if there still is one."""
        while self._paused:
            self._paused.pop().close()


class Chunks(Stream):
    """The stream of a function's chunks."""

    _read: _ChunkReader

    @classmethod
    def of(cls, function: Callable[[], Any]) -> "Chunks":
        """Return the source for a function, which is called at once to learn its columns."""
        reader = _ChunkReader(function)
        return cls(reader, reader.preview.columns)

    def first(self) -> Frame:
        """Return the first chunk, which was kept, without calling the function again."""
        if self._first is None:
            self._first = self._read.preview.partition(self.columns, 0)
        return self._first

    def by_row(self, function: Callable[[Frame], Any]) -> LazyRows:
        """Return a function's results for each row, from a new pass when they are read."""
        self._read.close()  # the result may be read much later, when an open cursor is stale
        return super().by_row(function)


def is_arrow(data: object) -> bool:
    """Return whether data has Arrow's stream interface, or is a polars query or Arrow dataset."""
    methods = "__arrow_c_stream__", "collect_batches", "get_fragments"
    return not isinstance(data, pd.DataFrame) and any(hasattr(type(data), name) for name in methods)


def _frames_of(chunk: object, label: str, start: int) -> Iterable[Frame]:
    """Return the partitions of one chunk, whose first row is at position `start`."""
    if isinstance(chunk, pd.DataFrame):
        # The first chunk is kept as a preview, and the function may refill its array.
        return [Frame.of_pandas(chunk if start else chunk.copy(), label)]
    if hasattr(type(chunk), "__arrow_c_stream__"):
        from lsqformula.data.sources import arrow

        return arrow.frames_of(chunk, label, start)
    raise DataError(
        f"The function must return an iterator of frames, but {label} is a {type(chunk).__name__}."
    )
