"""Checksums of columns in memory, which show an edit to the arrays behind a frame.

A column is cut into stripes of equal length, and its checksum is the sum of the stripes, with the
values' bits as integers. So stripes can be added in any order, and a fit's pass can add those that
it is about to use: they then come from memory once, and not twice.
"""

import threading
from collections.abc import Mapping
from itertools import chain, groupby

import numpy as np
import pandas as pd

from lsqformula import parallel
from lsqformula.data.dtypes import Array
from lsqformula.data.matrices import as_matrices
from lsqformula.errors import DataError

_STRIPE = 1_021  # rows; a prime, so that moved rows land in other places of the sum
_SPAN_ROWS = 1 << 19  # for each thread at a time


class Checksums:
    """The checksums of some columns. They are taken by `add`, and at the latest by `finish`."""

    def __init__(self, columns: Mapping[str, pd.Series]) -> None:
        self._columns, self._known = columns, dict[str, Array]()
        bits = {name: _bits(series) for name, series in columns.items()}
        self._under_way: _Sums | None = _Sums(bits)
        if any(_is_copy(bits[name], series) for name, series in columns.items()):
            self.finish()  # rather than hold the copies during the fit

    def add(self, start: int, stop: int) -> None:
        """Take in some rows now, unless the checksums are finished."""
        if self._under_way is not None:
            self._under_way.add(start, stop)

    def finish(self) -> None:
        """Take in the remaining rows. From now on, an edit is noticed."""
        if self._under_way is not None:
            self._known, self._under_way = self._under_way.finish(), None

    def check(self) -> None:
        """Raise if a column has changed since the checksums were finished."""
        if self._under_way is not None:
            return
        bits = {name: _bits(series) for name, series in self._columns.items()}
        for name, checksum in _Sums(bits).finish().items():
            if not np.array_equal(checksum, self._known[name]):
                raise DataError(
                    f"The array behind column {name!r} was edited after the fit, which keeps no "
                    "copy of so large a frame. Fit on df.copy(), or edit a copy of the array."
                )


class _Sums:
    """For each of some columns, the sum of the stripes that were added so far."""

    def __init__(self, columns: Mapping[str, Array]) -> None:
        self._names = sorted(columns, key=lambda name: columns[name].ctypes.data)
        self._matrices = as_matrices([columns[name] for name in self._names])
        self._sums = [np.zeros_like(m, shape=(len(m), _STRIPE)) for m in self._matrices]
        # An odd count, or changing all the signs would cancel. The last rows are kept as they are.
        stripes = max(self._matrices[0].shape[1] // _STRIPE - 1 | 1, 0)
        self._added = [False] * stripes
        self._lock = threading.Lock()

    def add(self, start: int, stop: int) -> None:
        """Add the stripes that begin in a range of rows, unless they are in already."""
        first, last = -(-start // _STRIPE), -(-stop // _STRIPE)
        for added, run in groupby(self._added[first:last]):
            count = len(list(run))
            if not added:
                self._add_stripes(first, count)
            first += count

    def _add_stripes(self, first: int, count: int) -> None:
        rows = slice(first * _STRIPE, (first + count) * _STRIPE)
        parts = [
            np.add.reduce(m[:, rows].reshape(len(m), count, _STRIPE), 1, m.dtype)
            for m in self._matrices
        ]
        with self._lock:
            if not any(self._added[first : first + count]):  # by another thread, meanwhile
                self._added[first : first + count] = [True] * count
                for total, part in zip(self._sums, parts):
                    total += part

    def finish(self) -> dict[str, Array]:
        """Each column's checksum, after adding the stripes that are not in yet."""
        whole, missed = len(self._added) * _STRIPE, self._added.count(False) * _STRIPE
        spans = parallel.slices(whole, _SPAN_ROWS) if missed else []
        few = missed < _SPAN_ROWS // 8  # too few to start threads for
        parallel.each(lambda span: self.add(span.start, span.stop), spans, serial=few)
        joined = (np.hstack([total, m[:, whole:]]) for total, m in zip(self._sums, self._matrices))
        return dict(zip(self._names, chain(*joined)))


def has_checksum(series: pd.Series) -> bool:
    """Whether a column is an array of numbers, dates or codes, whose bits a pickle would keep."""
    dtype = series.dtype
    if isinstance(dtype, np.dtype):
        return dtype.kind in "biufMm" and dtype.itemsize <= 8 and dtype.isnative
    nullable = dtype.kind in "biuf" and hasattr(dtype, "numpy_dtype")
    return nullable or isinstance(dtype, pd.CategoricalDtype)


def _bits(series: pd.Series) -> Array:
    """A column's numbers, dates or codes as unsigned integers."""
    dtype = series.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        values = series.array.codes
    elif isinstance(dtype, np.dtype):
        values = series.to_numpy()
    else:
        values = series.to_numpy(dtype.numpy_dtype, na_value=dtype.numpy_dtype.type(0))
    return values.view(f"u{values.itemsize}")


def _is_copy(bits: Array, series: pd.Series) -> bool:
    """Whether a column's bits had to be copied, as those of a nullable one with gaps are."""
    if isinstance(series.dtype, np.dtype):
        return False
    return not np.may_share_memory(bits, _bits(series.iloc[:1]))
