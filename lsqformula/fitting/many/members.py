"""Fitting groups one at a time, from one pass over a lazy source however many they are."""

import os
import pickle
import tempfile
import threading
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from lsqformula import parallel
from lsqformula.data.sources import Source
from lsqformula.data.sources.base import LazySource
from lsqformula.data.sources.frames import Frame, concatenate
from lsqformula.data.sources.streams import Stream
from lsqformula.errors import DataError, LsqError, OptionError
from lsqformula.fitting.fit import fit_rows
from lsqformula.fitting.many.collection import rows_by_key
from lsqformula.fitting.options import Options
from lsqformula.formula.formula import Formula
from lsqformula.linalg.precise import Array
from lsqformula.parallel import cached_property
from lsqformula.results.model import Model
from lsqformula.rows.labels import Labels
from lsqformula.rows.rows import table_of

# A lazy source's groups come into memory this many rows at a time. A larger group stays lazy.
CHUNK_ROWS = 2_000_000
_HELD_BYTES = 1 << 28  # what waits its turn goes to a temporary file once it is this large


@dataclass(frozen=True, eq=False)
class Members:
    """Each group's rows, and its fit as if there were no others."""

    formula: Formula
    source: Source
    options: Options
    labels: Labels
    sizes: Array  # about how many rows each group has
    failures: dict[int, str] = field(default_factory=dict)  # why some groups have no fit
    refusals: dict[int, LsqError] = field(default_factory=dict)  # and why some have no folds

    @cached_property
    def positions(self) -> dict[int, Array]:
        """The rows of each group, for a source in memory."""
        assert isinstance(self.source, Frame)
        return rows_by_key(self.labels.of(table_of(self.source)))

    def fit(self, key: int, validated: bool = True) -> Model:
        source = self.source
        if isinstance(source, Frame):
            source = source.take(self.positions[key])
        else:
            source = source.where(partial(_in_group, self.labels, key))
        options = replace(self.options, groups=())
        options = options if validated else options.without_validation()
        model = fit_rows(self.formula, options.rows(source, self.formula, vetted=True), options)
        return model if validated else replace(model, validate=None)

    def each(self, keys: Iterable[int], validated: bool) -> Iterator[tuple[int, Model]]:
        """Those of some groups that can be fitted."""
        for chunk, own in self.chunks(keys):
            yield from chunk.each_here(own, validated)

    def each_here(self, keys: list[int], validated: bool) -> Iterator[tuple[int, Model]]:
        """The same for a chunk. A group that is too small for its folds goes without them."""
        for key in keys:
            model = None
            if validated and self.options.cv is not None:
                try:
                    whole = self.fit(key)
                    model = replace(whole, validate=whole.validation)
                except (DataError, OptionError) as error:
                    self.refusals[key] = error.with_traceback(None)
            try:
                model = model or self.fit(key, validated=False)
            except DataError as error:  # such as too few distinct values for a polynomial
                self.failures[key] = str(error)
            except OptionError as error:  # too few rows for the folds on which it chooses λ
                if not self.options.estimator.chooses:
                    raise
                self.failures[key] = str(error)
            else:
                yield key, model

    def chunks(self, keys: Iterable[int]) -> Iterator[tuple["Members", list[int]]]:
        """Some groups in sets, each with a source that is in memory or holds a single group."""
        chosen = np.unique(np.fromiter(keys, np.intp))
        if isinstance(self.source, Frame):
            if len(chosen):
                self.source.check_unchanged()
            yield self, chosen.tolist()
            return
        if not len(chosen):
            return
        sizes, places = self.sizes[chosen], np.full(self.labels.count + 1, -1)
        large = sizes > CHUNK_ROWS
        filled = np.where(large, 0, sizes).cumsum() // CHUNK_ROWS
        places[chosen] = np.where(large, filled[-1] + large.cumsum(), filled)
        shelf = _Shelf(self.source, self.labels, places)
        for place, own in rows_by_key(places).items():
            source: Source = Stream(partial(shelf.read, place), self.source.columns)
            if place <= filled[-1]:
                source = concatenate(list(shelf.read(place, ())))
            yield replace(self, source=source), own.tolist()


def _in_group(labels: Labels, key: int, frame: Frame) -> Array:
    return labels.of(table_of(frame)) == key


class _Shelf:
    """A lazy source's rows, sorted into sets of groups by one pass, to be read set by set."""

    def __init__(self, source: LazySource, labels: Labels, places: Array) -> None:
        self._labels, self._places, self._lock = labels, places, threading.Lock()
        self._file: Any = tempfile.SpooledTemporaryFile(_HELD_BYTES)  # noqa: SIM115
        self._pieces: dict[int, list[bytes | int]] = {}
        for place, piece in source.reduce(self._put, parallel.extend):
            self._pieces.setdefault(place, []).append(piece)

    def __getstate__(self) -> dict[str, Any]:
        """A cluster's worker has no share in the file, so it sends its pieces back whole."""
        return {"_labels": self._labels, "_places": self._places, "_file": None}

    def __del__(self) -> None:
        if self._file is not None:
            self._file.close()

    def _put(self, frame: Frame) -> list[tuple[int, bytes | int]]:
        keys, found = self._labels.of(table_of(frame)), list[tuple[int, bytes | int]]()
        for place, rows in rows_by_key(self._places[np.maximum(keys, -1)]).items():
            piece = pickle.dumps(frame.take(rows), pickle.HIGHEST_PROTOCOL)
            if self._file is None:
                found.append((place, piece))
                continue
            with self._lock:
                self._file.seek(0, os.SEEK_END)
                found.append((place, self._file.tell()))
                self._file.write(piece)
        return found

    def read(self, place: int, _: Collection[str]) -> Iterator[Frame]:
        for piece in self._pieces[place]:
            if isinstance(piece, bytes):
                yield pickle.loads(piece)
                continue
            with self._lock:
                self._file.seek(piece)
                frame = pickle.load(self._file)
            yield frame
