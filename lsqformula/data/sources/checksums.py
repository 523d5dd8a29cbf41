"""Checksums of columns in memory, which show an edit to the arrays behind a frame.

A column is cut into stripes of equal length, and its checksum is the sum of the stripes, with the
values' bits as integers. So stripes can be added in any order, and a pass can add those that it is
about to use: they then come from memory once, and not twice.
"""

import re
import threading
from collections.abc import Mapping
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from lsqformula import parallel
from lsqformula.data.matrices import side_by_side
from lsqformula.errors import DataError

# Primes, so that moved rows land in other places of the sum. A short frame has short stripes.
_LONG_STRIPE, _SHORT_STRIPE = 1_021, 127
_SPAN_ROWS = 1 << 19  # for each thread at a time
_NOT_ADDED = re.compile(b"\0+")  # a run of stripes, where each has a byte that is 1 once added


class Checksums:
    """Those of the columns that arrays of numbers hold. The first check takes them."""

    def __init__(self, columns: Mapping[str, pd.Series], rows: int) -> None:
        self.columns = {name: series for name, series in columns.items() if _has_bits(series)}
        self._rows = rows
        self._known: dict[str, bytes] = {}
        self._under_way: _Sums | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_under_way": None}

    def begin(self) -> None:
        """Start a check, to which passes can `add` until it is finished."""
        self._under_way = _Sums(self.columns, self._rows)

    def finish(self) -> None:
        """Read what no pass has, and raise if a column differs from the first check."""
        sums, self._under_way = self._under_way, None
        if sums is None:  # a check in another thread took them
            sums = _Sums(self.columns, self._rows)
        for name, checksum in sums.finish().items():
            if self._known.setdefault(name, checksum) != checksum:
                raise DataError(
                    f"The array behind column {name!r} was edited after the fit, which keeps no "
                    "copy of so large a frame. Fit on df.copy(), or edit a copy of the array."
                )

    def add(self, start: int, stop: int) -> None:
        """Take in some rows now, if a check is under way."""
        if (sums := self._under_way) is not None:
            sums.add(start, stop)


class _Sums:
    """The sums of the stripes that were added so far."""

    def __init__(self, columns: Mapping[str, pd.Series], rows: int) -> None:
        bits = {name: _bits(series) for name, series in columns.items()}
        self._names = sorted(bits, key=lambda name: bits[name].ctypes.data)
        self._matrices = side_by_side([bits[name] for name in self._names])
        self._stripe = stripe = _LONG_STRIPE if rows > 32 * _LONG_STRIPE else _SHORT_STRIPE
        self._sums = [np.zeros_like(m, shape=(len(m), stripe)) for m in self._matrices]
        # An odd count, or changing all the signs would cancel. The last rows are kept as they are.
        self._added = bytearray(max(rows // stripe - 1 | 1, 0))
        self._lock = threading.Lock()

    def add(self, start: int, stop: int) -> None:
        """Add the stripes that begin in a range of rows, unless they are in already."""
        first, last = -(-start // self._stripe), -(-stop // self._stripe)
        for run in _NOT_ADDED.finditer(self._added[first:last]):
            low, high = first + run.start(), first + run.end()
            rows = slice(low * self._stripe, high * self._stripe)
            parts = [
                np.add.reduce(m[:, rows].reshape(len(m), -1, self._stripe), 1, m.dtype)
                for m in self._matrices
            ]
            with self._lock:
                if not any(self._added[low:high]):
                    self._added[low:high] = b"\1" * (high - low)
                    for total, part in zip(self._sums, parts):
                        total += part

    def finish(self) -> dict[str, bytes]:
        """Each column's checksum, after adding the stripes that no pass did."""
        whole = len(self._added) * self._stripe
        while missed := self._added.count(0):
            spans = parallel.slices(whole, _SPAN_ROWS)
            few = missed * self._stripe < _SPAN_ROWS // 8  # too few to start threads for
            parallel.each(lambda span: self.add(span.start, span.stop), spans, serial=few)
        rests = chain.from_iterable(matrix[:, whole:] for matrix in self._matrices)
        with self._lock:  # a pass in another thread may still be adding the last stripes
            found = zip(self._names, chain(*self._sums), rests)
            return {name: total.tobytes() + rest.tobytes() for name, total, rest in found}


def _has_bits(series: pd.Series) -> bool:
    """Whether a column is an array of numbers, dates or codes."""
    dtype = series.dtype
    if isinstance(dtype, np.dtype):
        return dtype.kind in "biufMm" and dtype.itemsize <= 8
    nullable = dtype.kind in "biuf" and hasattr(dtype, "numpy_dtype")
    return nullable or isinstance(dtype, pd.CategoricalDtype)


def _bits(series: pd.Series) -> Any:
    """Such a column as unsigned integers."""
    dtype = series.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        values = series.array.codes
    elif isinstance(dtype, np.dtype):
        values = series.to_numpy()
    else:
        values = series.to_numpy(dtype.numpy_dtype, na_value=dtype.numpy_dtype.type(0))
    return values.view(f"u{values.itemsize}")
