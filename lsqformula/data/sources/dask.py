"""A Dask DataFrame: tasks run on the user's scheduler, and their results merge in a tree.

A pass runs one task on every partition. A fit combines several passes, so they must see the same
rows: a `Fingerprint`, which is a row count with checksums, shows that. Random folds go by a row's
position in the whole frame, which is known once the partitions have been counted.
"""

import uuid
from collections.abc import Callable, Collection
from contextlib import closing
from dataclasses import dataclass, replace
from functools import reduce
from itertools import accumulate, repeat
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from lsqformula import parallel
from lsqformula.data.progress import with_progress
from lsqformula.data.sources.frames import Frame, Source
from lsqformula.data.sources.streams import Fingerprint
from lsqformula.errors import DataError, LsqError, require

T = TypeVar("T")
dask = require("dask", "dask")
_Blockwise = require("dask.dataframe.dask_expr._expr", "dask").Blockwise
_Callback = require("dask.callbacks", "dask").Callback
_HEAD_ROWS = 10_000
_FAN_IN = 4  # the results that one task merges


@dataclass
class _Shared:
    """What all selections of columns from one frame have in common."""

    # Once one is counted, folds by position may be applied to any, so each needs its positions.
    counted: bool = False


class Partitioned(Source):
    """A Dask DataFrame. The fingerprints of its partitions show that its passes agree."""

    def __init__(self, frame: Any, shared: _Shared | None = None) -> None:
        self._shared = shared or _Shared()
        self._frame = frame
        self.columns = {str(key): key for key in frame.columns}
        self._sizes: list[int] | None = None
        self._last_pass: list[Fingerprint] | None = None  # of each partition
        self._head: Frame | None = None

    def select(self, names: Collection[str]) -> "Partitioned":
        """Return the same rows with only these columns, so that Dask reads no others."""
        return Partitioned(self._frame[[self.columns[name] for name in names]], self._shared)

    def _keeps_partitions(self) -> bool:
        """Return whether each step works partition by partition, unlike a sort or a merge."""
        return all(isinstance(step, _Blockwise) for step in self._frame.expr.walk())

    def _parts(self) -> list[Any]:
        """Return the partitions, as delayed frames.

        Dask joins neighbouring files when few of their columns are read, so partitions depend on
        what else is computed with them. Where it can, a pass takes the finest ones: any other
        partition is then a run of those.
        """
        if self._keeps_partitions():
            return self._frame.simplify().to_delayed(optimize_graph=False)
        return self._frame.to_delayed()

    def first(self) -> Frame:
        """Return the first rows of the first partition that has any."""
        if self._head is None:
            for part in self._parts():
                head = self._compute(dask.delayed(pd.DataFrame.head)(part, _HEAD_ROWS))
                if len(head):
                    break
            self._head = _as_frame(head, 1, 0)
        return self._head

    def count(self) -> int:
        """Return the number of rows. Each partition's size is kept, to give its position."""
        self._shared.counted = True
        if self._sizes is None:
            sizes = list(map(dask.delayed(len), self._parts()))
            self._sizes = self._compute(dask.delayed(sizes))
        return sum(self._sizes)

    def reduce(self, task: Callable[[Frame], T], merge: Callable[[T, T], T]) -> T:
        """Run `task` on each partition, and merge the results in a tree, in their order.

        Each task also gives its partition's fingerprint, and the pass is refused if those differ
        from the last pass's. Only the small results leave the workers.
        """

        # Our errors travel as results, since a worker would log one that a guess expects.
        def on_part(part: Any, number: int, start: int) -> tuple[T, list[Fingerprint]] | LsqError:
            try:
                frame = _as_frame(part, number, start)
                return parallel.as_worker(task, frame), [_fingerprint(frame)]
            except LsqError as error:
                return error

        def join(*results: Any) -> tuple[T, list[Fingerprint]] | LsqError:
            for result in results:
                if isinstance(result, LsqError):
                    return result
            values, fingerprints = zip(*results)
            return reduce(merge, values), reduce(parallel.extend, fingerprints)

        if self._shared.counted:
            self.count()
        parts = self._parts()
        starts = accumulate(self._sizes or [0] * len(parts), initial=0)
        level = list(
            map(dask.delayed(on_part, pure=False), parts, range(1, len(parts) + 1), starts)
        )
        while len(level) > 1:
            level = [
                dask.delayed(join, pure=False)(*level[i : i + _FAN_IN])
                for i in range(0, len(level), _FAN_IN)
            ]
        outcome = self._compute(level[0])
        if isinstance(outcome, LsqError):
            raise outcome
        result, fingerprints = outcome
        # The pass must agree with the count and with the last pass.
        whole = reduce(Fingerprint.merge, fingerprints)
        if self._sizes is not None:
            whole.check(whole._replace(rows=sum(self._sizes)))
        if self._last_pass is not None:
            whole.check(reduce(Fingerprint.merge, self._last_pass), ordered=self._sizes is not None)
        self._last_pass = fingerprints
        return result

    def _compute(self, result: Any) -> Any:
        """Run a graph, with a bar for a local scheduler. A cluster has its dashboard."""
        try:
            with (
                closing(with_progress(repeat(None), None)) as ticks,
                parallel.single_threaded_blas(),
            ):
                # Callbacks that are passed replace the registered ones, so those are passed too.
                # Dask's hooks are start, start_state, pretask, posttask and finish.
                tick = None, None, None, lambda *_: next(ticks), None
                return result.compute(callbacks=[*_Callback.active, tick])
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
        """Return the rows for which `keep`, given their partition, is true."""

        def filtered(part: pd.DataFrame) -> pd.DataFrame:
            return part[keep(_as_frame(part, 1, 0))] if len(part) else part

        return Partitioned(self._frame.map_partitions(filtered, meta=self._frame))

    def by_row(self, function: Callable[[Frame], Any]) -> Any:
        """Map a function over the partitions, giving a Dask object that aligns with the frame.

        Dask may divide the frame otherwise than in the fit's passes, so each partition is found
        among those by its fingerprint. That gives its position, on which folds depend.
        """
        if self._shared.counted and self._last_pass is None:
            self.reduce(len, int.__add__)
        locator = self._last_pass and _PartitionLocator(self._last_pass, self._keeps_partitions())
        numbered = True  # as in the passes, unless Dask joins partitions before it maps a function
        if self._sizes is not None:  # uncounted rows have no position
            mapped = self._frame.map_partitions(pd.DataFrame.copy, meta=self._frame)
            numbered = mapped.optimize().npartitions >= len(self._parts())

        def on_partition(part: pd.DataFrame, number: int) -> Any:
            frame = _as_frame(part, number + 1, 0)
            starts = locator.starts(_fingerprint(frame), number, numbered) if locator else [0]
            # If the rows match at two positions, both must give the same result.
            first, *last = (parallel.as_worker(function, replace(frame, start=s)) for s in starts)
            if last and not first.equals(last[0]):
                raise DataError(
                    "Some partitions are identical, and Dask joins them, so the folds of their "
                    "rows cannot be told apart. Hold the frame with .persist()."
                )
            return first

        # Dask pairs the partitions of a mapped result with those of its frame. Any other result
        # it would join by index, and each file's index starts at 0 again.
        meta = function(self.first().take(slice(0)))
        return self._frame.map_partitions(
            _KeyedTask(on_partition), meta=meta, enforce_metadata=False
        )


class _KeyedTask:
    """A function of a partition, which Dask names by a random key instead of pickling it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._key = uuid.uuid4().hex

    def __call__(self, part: pd.DataFrame, partition_info: Any = None) -> Any:
        return self._function(part, partition_info["number"])

    def __dask_tokenize__(self) -> str:
        return self._key


class _PartitionLocator:
    """Finds where some rows lay in an earlier pass, as a run of consecutive partitions.

    It holds the cumulative sums of that pass's fingerprints, so any run's is a difference of two.
    """

    def __init__(self, seen: list[Fingerprint], finest: bool) -> None:
        self._finest = finest  # whether every later partition must be a run of these
        self._names = list(seen[0].sums)
        entries = [[0] * (1 + len(self._names)), *map(self._entry, seen)]
        self._totals = np.array(entries, np.uint64).cumsum(axis=0)

    def _entry(self, part: Fingerprint) -> list[int]:
        """Return the parts of a fingerprint that add up whatever the rows' positions."""
        return [part.rows, *(part.sums[name][0] for name in self._names)]

    def starts(self, fingerprint: Fingerprint, number: int, numbered: bool) -> list[int]:
        """Return the first and last position at which a run of partitions held just these rows.

        If partitions are still `numbered` as in the pass, this one's number settles which it is.
        """
        edges = self._totals[:, 0]
        entry = np.array(self._entry(fingerprint), np.uint64)
        # From each edge, take the run of partitions that has as many rows as were found.
        stops = np.searchsorted(edges, edges + entry[0]).clip(max=len(edges) - 1)
        runs = self._totals[stops] - self._totals
        differences = np.count_nonzero(runs != entry, axis=1)
        if differences.all() and not self._finest:
            raise DataError(
                "The Dask frame has changed since the fit, or was divided otherwise, as a sorted "
                "or merged one can be. Hold it with .persist() and fit again, or use predict."
            )
        # Comparing with the nearest run names the column that changed, if one did.
        rows, *sums = runs[np.argmin(differences)].tolist()
        fingerprint.check(
            Fingerprint(rows, {name: (total, 0) for name, total in zip(self._names, sums)})
        )
        matches = np.flatnonzero(differences == 0)
        ends = [number] if numbered and number in matches else matches[[0, -1]]
        return sorted(set(edges[ends].tolist()))


def _fingerprint(frame: Frame) -> Fingerprint:
    """Return a partition's fingerprint as if it came first, since its position may be unknown."""
    return Fingerprint.of(replace(frame, start=0))


def _as_frame(part: pd.DataFrame, number: int, start: int) -> Frame:
    """Wrap one of Dask's partitions as a `Frame` whose first row is at position `start`."""
    frame = Frame.of_pandas(part, f"partition {number}")
    return frame.partition(frame.columns, start)
