"""Fitting groups one at a time.

A lazy source is read once, however many groups there are. That pass sorts its rows into chunks of
groups, through a temporary file.
"""

import os
import pickle
import tempfile
import threading
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import IO

import numpy as np

from lsqformula import parallel
from lsqformula.data.sources import Source
from lsqformula.data.sources.frames import Frame, concatenate
from lsqformula.data.sources.streams import Stream
from lsqformula.errors import DataError, LsqError, OptionError
from lsqformula.fitting.fit import fit_rows
from lsqformula.fitting.many.routing import rows_by_key
from lsqformula.fitting.options import Options
from lsqformula.formula.formula import Formula
from lsqformula.linalg.precise import Array
from lsqformula.parallel import cached_property
from lsqformula.results.model import Model
from lsqformula.rows.labels import Labels
from lsqformula.rows.rows import table_of

# A lazy source's groups come into memory this many rows at a time. A larger group stays lazy.
CHUNK_ROWS = 2_000_000
# The sorted rows stay in memory up to this size, and then move to disk.
_MEMORY_BYTES = 1 << 28


@dataclass(frozen=True, eq=False)
class SeparateFitter:
    """Fits any group as if there were no others. Groups go by their numbers under `labels`."""

    formula: Formula
    source: Source
    options: Options
    labels: Labels
    sizes: Array  # about how many rows each group has
    fit_failures: dict[int, str] = field(default_factory=dict)  # why some groups have no fit
    fold_failures: dict[int, LsqError] = field(default_factory=dict)  # why some have no folds

    @cached_property
    def positions(self) -> dict[int, Array]:
        """The rows of each group, for a source in memory."""
        assert isinstance(self.source, Frame)
        return rows_by_key(self.labels.of(table_of(self.source)))

    def fit(self, group: int, validated: bool = True) -> Model:
        """Fit one group, with its folds only if `validated`."""
        source = self.source
        if isinstance(source, Frame):
            source = source.take(self.positions[group])
        else:
            source = source.where(partial(_in_group, self.labels, group))
        options = replace(self.options, groups=())
        if not validated:
            options = options.without_validation()
        model = fit_rows(
            self.formula, options.rows(source, self.formula, already_checked=True), options
        )
        return model if validated else replace(model, validate=None)

    def try_fit(self, group: int, validated: bool) -> Model | None:
        """Fit one group, or record why that fails. One too small for its folds goes without."""
        if validated and self.options.cv is not None:
            try:
                model = self.fit(group)
                return replace(model, validate=model.validation)
            except (DataError, OptionError) as error:
                self.fold_failures[group] = error.with_traceback(None)
        try:
            return self.fit(group, validated=False)
        except (DataError, OptionError) as error:
            # A group may have too few rows for a polynomial, or for the folds that choose λ.
            if not (isinstance(error, DataError) or self.options.estimator.chooses):
                raise
            self.fit_failures[group] = str(error)
        return None

    def chunks(self, groups: Iterable[int]) -> Iterator[tuple["SeparateFitter", list[int]]]:
        """Yield sets of groups, each with a fitter whose source is quick to fit them from.

        That source is in memory, or else holds a single large group.
        """
        chosen = np.unique(np.fromiter(groups, np.intp))
        if not len(chosen):
            return
        if not self.source.lazy:
            self.source.check_unchanged()
            yield self, chosen.tolist()
            return
        # Small groups fill the first chunks in turn. Each large one then has a chunk to itself.
        sizes = self.sizes[chosen]
        large = sizes > CHUNK_ROWS
        packed = np.where(large, 0, sizes).cumsum() // CHUNK_ROWS
        chunk_of_group = np.full(self.labels.count + 1, -1)
        chunk_of_group[chosen] = np.where(large, packed[-1] + large.cumsum(), packed)
        spilled = _SpilledRows(self.source, self.labels, chunk_of_group)
        for chunk, chunk_groups in rows_by_key(chunk_of_group).items():
            source: Source
            if chunk <= packed[-1]:
                source = concatenate(list(spilled.read(chunk)))
            else:
                source = Stream(partial(spilled.read, chunk), self.source.columns)
            yield replace(self, source=source), chunk_groups.tolist()


def _in_group(labels: Labels, group: int, frame: Frame) -> Array:
    return labels.of(table_of(frame)) == group


class _SpilledRows:
    """A lazy source's rows, split into chunks that can each be read back any number of times.

    `chunk_of_group` gives each group's chunk, or -1 to leave it out. It ends in a further -1, which
    the rows that have no group look up.
    """

    def __init__(self, source: Source, labels: Labels, chunk_of_group: Array) -> None:
        self._labels = labels
        self._chunk_of_group = chunk_of_group
        self._lock = threading.Lock()
        self._file: IO[bytes] | None = tempfile.SpooledTemporaryFile(_MEMORY_BYTES)  # noqa: SIM115
        # Each piece is a pickled frame, or the offset of one in the file.
        self._pieces: dict[int, list[bytes | int]] = {}
        for chunk, piece in source.reduce(self._write, parallel.extend):
            self._pieces.setdefault(chunk, []).append(piece)

    def __getstate__(self) -> dict[str, object]:
        """Go to a cluster's worker without the file, so that it sends its pieces back whole."""
        return {"_labels": self._labels, "_chunk_of_group": self._chunk_of_group, "_file": None}

    def __del__(self) -> None:
        if self._file is not None:
            self._file.close()

    def _write(self, partition: Frame) -> list[tuple[int, bytes | int]]:
        """Store a partition's rows as one piece for each chunk, and return the pieces."""
        groups = np.maximum(self._labels.of(table_of(partition)), -1)
        pieces: list[tuple[int, bytes | int]] = []
        for chunk, rows in rows_by_key(self._chunk_of_group[groups]).items():
            pickled = pickle.dumps(partition.take(rows), pickle.HIGHEST_PROTOCOL)
            if self._file is None:
                pieces.append((chunk, pickled))
                continue
            with self._lock:
                self._file.seek(0, os.SEEK_END)
                pieces.append((chunk, self._file.tell()))
                self._file.write(pickled)
        return pieces

    def read(self, chunk: int, _columns: Collection[str] = ()) -> Iterator[Frame]:
        """Yield a chunk's rows in their original order, always with all their columns."""
        assert self._file is not None
        for piece in self._pieces[chunk]:
            if isinstance(piece, bytes):
                yield pickle.loads(piece)
                continue
            with self._lock:
                self._file.seek(piece)
                frame = pickle.load(self._file)
            yield frame
