"""A Dask DataFrame: tasks run on the user's scheduler, and their results merge in a tree."""

from collections.abc import Callable, Collection
from contextlib import closing
from dataclasses import replace
from functools import reduce
from itertools import accumulate
from typing import Any, TypeVar

import pandas as pd

from lsqformula import parallel
from lsqformula.data.sources.base import Fingerprint, LazySource, with_progress
from lsqformula.data.sources.frames import Frame
from lsqformula.errors import LsqError, require

T = TypeVar("T")
dask = require("dask", "dask")
_HEAD_ROWS = 10_000
_FAN_IN = 4


class Partitioned(LazySource):
    def __init__(self, frame: Any) -> None:
        self._frame, self.columns = frame, {str(key): key for key in frame.columns}
        self._sizes: list[int] | None = None
        self._seen: list[Fingerprint] | None = None  # of each partition
        self._head: Frame | None = None

    def select(self, names: Collection[str]) -> "Partitioned":
        return Partitioned(self._frame[[self.columns[name] for name in names]])

    def first(self) -> Frame:
        if self._head is None:
            for part in self._frame.to_delayed():
                head = self._compute(dask.delayed(pd.DataFrame.head)(part, _HEAD_ROWS))
                if len(head):
                    break
            self._head = _snapshot(head, 1, 0)
        return self._head

    def count(self) -> int:
        if self._sizes is None:
            sizes = list(map(dask.delayed(len), self._frame.to_delayed()))
            self._sizes = self._compute(dask.delayed(sizes))
        return sum(self._sizes)

    def _each(self, function: Callable[[Frame], Any], seen: list[Any] | None = None) -> list[Any]:
        parts = self._frame.to_delayed()
        starts = accumulate(self._sizes or [0] * len(parts), initial=0)
        run = dask.delayed(_Task(function, seen), pure=False)
        return list(map(run, parts, range(1, len(parts) + 1), starts))

    def reduce(self, task: Callable[[Frame], T], merge: Callable[[T, T], T]) -> T:
        # Our errors travel as results, since a worker would log one that a guess expects.
        def both(frame: Frame) -> tuple[T, list[Fingerprint]] | LsqError:
            try:
                return task(frame), [_fingerprint(frame)]
            except LsqError as error:
                return error

        def join(*results: Any) -> tuple[T, list[Fingerprint]] | LsqError:
            if errors := [result for result in results if isinstance(result, LsqError)]:
                return errors[0]
            values, prints = zip(*results)
            return reduce(merge, values), reduce(parallel.extend, prints)

        level = self._each(both)
        while len(level) > 1:
            level = [
                dask.delayed(join, pure=False)(*level[i : i + _FAN_IN])
                for i in range(0, len(level), _FAN_IN)
            ]
        if isinstance(outcome := self._compute(level[0]), LsqError):
            raise outcome
        result, prints = outcome
        seen, counted = reduce(Fingerprint.merge, prints), self._sizes is not None
        seen.check(seen._replace(rows=sum(self._sizes or [seen.rows])))
        if self._seen is not None:
            seen.check(reduce(Fingerprint.merge, self._seen), ordered=counted)
        self._seen = prints
        return result

    def _compute(self, result: Any) -> Any:
        """Run a graph, with a bar for a local scheduler. A cluster has its dashboard."""
        try:
            with (
                closing(with_progress(iter(int, 1), None)) as ticks,
                parallel.single_threaded_blas(),
            ):
                return result.compute(callbacks=[(None, None, None, lambda *_: next(ticks), None)])
        except (ValueError, OSError, KeyError):
            self._check_files()
            raise

    def _check_files(self) -> None:
        """Name a damaged or mismatched Parquet file, which Dask's own error does not."""
        for step in self._frame.expr.walk():
            if type(step).__name__.startswith("ReadParquet"):
                from lsqformula.data.sources.parquet import Parquet

                paths = step.path if isinstance(step.path, list | tuple) else [step.path]
                for path in (str(path) for path in paths if "://" not in str(path)):
                    files = Parquet.at(path)
                    files.select([name for name in self.columns if name in files.columns])

    def where(self, keep: Callable[[Frame], Any]) -> "Partitioned":
        def filtered(part: pd.DataFrame) -> pd.DataFrame:
            return part[keep(_snapshot(part, 1, 0))] if len(part) else part

        return Partitioned(self._frame.map_partitions(filtered, meta=self._frame))

    def by_row(self, function: Callable[[Frame], Any]) -> Any:
        meta = function(self.first().take(slice(0)))
        planned = self._frame.optimize()  # which may merge partitions
        divisions = planned.divisions if planned.known_divisions else None
        frames = require("dask.dataframe", "dask")
        return frames.from_delayed(
            self._each(function, self._seen), meta, divisions, verify_meta=False
        )


class _Task:
    """`seen` is what the partitions must still hold."""

    def __init__(self, function: Callable[[Frame], Any], seen: list[Fingerprint] | None) -> None:
        self.function, self.seen = function, seen

    def __call__(self, part: pd.DataFrame, number: int, start: int) -> Any:
        frame = _snapshot(part, number, start)
        if self.seen is not None:
            _fingerprint(frame).check(self.seen[number - 1])
        return parallel.as_worker(self.function, frame)


def _fingerprint(frame: Frame) -> Fingerprint:
    return Fingerprint.of(replace(frame, start=0))


def _snapshot(part: pd.DataFrame, number: int, start: int) -> Frame:
    frame = Frame.of_pandas(part, f"partition {number}")
    return replace(frame.select(frame.columns), start=start)
