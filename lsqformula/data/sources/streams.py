"""Sources that are read from start to end: chunk iterators, polars scans and Arrow datasets."""

from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any, TypeVar

import pandas as pd

from lsqformula import parallel
from lsqformula.data.sources.base import Fingerprint, LazyRows, LazySource, with_progress
from lsqformula.data.sources.frames import Frame
from lsqformula.errors import DataError

T = TypeVar("T")
Reader = Callable[[Collection[str]], Iterable[Frame]]

_COMPARED_ROWS = 100


class Stream(LazySource):
    """`read(names)` starts a pass. `numbered` partitions take their positions as their index."""

    def __init__(
        self, read: Reader, columns: Mapping[str, Any], numbered: bool, preview: Frame | None = None
    ) -> None:
        self._read, self.columns, self._numbered, self._preview = read, columns, numbered, preview
        self._whole: Fingerprint | None = None
        self._reopened = False  # whether the preview came from an earlier call of a function
        self._counted = False

    @classmethod
    def of_function(cls, function: Callable[[], Any]) -> "Stream":
        last: list[Any] = []

        def read(_: Collection[str]) -> Generator[Frame, None, None]:
            chunks = function()
            if isinstance(chunks, Iterator) and any(chunks is earlier for earlier in last):
                raise DataError(
                    "The function returned the same iterator again, which can be read only once. "
                    "Make a new one in it: lambda: pd.read_csv(path, chunksize=10**6)."
                )
            last[:] = [chunks] if isinstance(chunks, Iterator) else []
            if not isinstance(chunks, Iterable) or hasattr(chunks, "columns"):
                chunks = [chunks]
            try:
                for number, chunk in enumerate(chunks, 1):
                    yield _as_frame(chunk, f"chunk {number}")
            finally:
                getattr(chunks, "close", lambda: None)()

        with closing(read(())) as frames:
            # An empty chunk may not know its columns.
            preview = next((frame for frame in frames if len(frame)), None)
        if preview is None:
            raise DataError(
                "The function gave no rows. It must return a new iterator of frames each time."
            )
        return cls(read, preview.columns, numbered=False, preview=preview)

    def select(self, names: Collection[str]) -> "Stream":
        selected = Stream(self._read, dict.fromkeys(names), self._numbered)
        if self._preview is not None:
            selected._preview, selected._reopened = self._preview.select(names), True
        return selected

    def first(self) -> Frame:
        if self._preview is None:
            with closing(self.partitions()) as frames:
                self._preview = next(frames)
        return self._preview

    def partitions(self) -> Generator[Frame, None, None]:
        start = 0
        for frame in self._read(self.columns):
            if len(frame):
                frame = replace(frame.select(self.columns), start=start)
                if not start and self._reopened:  # a function may resume an old reader
                    head = slice(min(len(frame), len(self.first()), _COMPARED_ROWS))
                    Fingerprint.of(frame.take(head)).check(Fingerprint.of(self.first().take(head)))
                start += len(frame)
                if self._numbered:
                    frame = replace(frame, index=pd.RangeIndex(frame.start, start))
                yield frame
        if not start:
            yield Frame({name: pd.Series(dtype=float) for name in self.columns}, pd.RangeIndex(0))

    def reduce(self, task: Callable[[Frame], T], merge: Callable[[T, T], T]) -> T:
        with closing(self.partitions()) as frames:
            result, seen = parallel.fold(
                lambda frame: (task(frame), Fingerprint.of(frame)),
                with_progress(frames, None),
                lambda a, b: (merge(a[0], b[0]), a[1].merge(b[1])),
            )
        if not seen.rows and self._reopened:
            seen.check(seen._replace(rows=len(self.first())))
        self._whole = seen.check(self._whole, self._counted)
        return result

    def count(self) -> int:
        self._counted = True
        return self.reduce(len, int.__add__) if self._whole is None else self._whole.rows

    def where(self, keep: Callable[[Frame], Any]) -> "Stream":
        return Stream(
            lambda _: (frame.take(keep(frame)) for frame in self.partitions()), self.columns, False
        )

    def by_row(self, function: Callable[[Frame], Any]) -> LazyRows:
        def parts() -> Iterator[Any]:
            seen = Fingerprint(0, dict.fromkeys(self.columns, (0, 0)))
            for frame in self.partitions():
                seen = seen.merge(Fingerprint.of(frame))
                yield function(frame)
            seen.check(self._whole, self._counted)

        return LazyRows(parts)


def _as_frame(chunk: Any, label: str) -> Frame:
    if isinstance(chunk, pd.DataFrame):
        return Frame.of_pandas(chunk, label)
    if type(chunk).__module__.startswith(("polars", "pyarrow")):
        from lsqformula.data.sources.arrow_frames import in_memory

        if (frame := in_memory(chunk, label)) is not None:
            return frame
    raise DataError(
        f"The function must return an iterator of frames, but {label} is a {type(chunk).__name__}."
    )
