"""Checksums of columns in memory, which show an edit to the arrays behind a frame."""

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import as_strided

from lsqformula import parallel

# A checksum adds each value's bits into one of so many lanes. They are a prime number, so that
# moved rows land in other lanes. Threads take a span of rows each.
_LANES, _SPAN_ROWS = 1_021, 1 << 19


def checksums_of(columns: Mapping[str, pd.Series], rows: int) -> dict[str, int]:
    """A checksum of each column that an array of numbers holds, as quick as reading it."""
    arrays = {name: bits for name, s in columns.items() if (bits := _bits(s)) is not None}

    blocks = _side_by_side(arrays)

    def of(block: Any) -> list[int]:
        # An odd count of values in a lane, or changing all their signs would cancel.
        count, width = len(block) // _LANES, block.shape[1]
        whole = (count - 1 | 1) * _LANES if count else 0
        lanes = np.add.reduce(block[:whole].reshape(-1, _LANES, width), dtype=block.dtype)
        return [zlib.crc32(column.tobytes()) for column in np.vstack([lanes, block[whole:]]).T]

    spans = parallel.slices(rows, _SPAN_ROWS) if arrays else []
    found = parallel.each(lambda span: [c for _, block in blocks for c in of(block[span])], spans)
    return dict(zip((name for names, _ in blocks for name in names), map(hash, zip(*found))))


def _side_by_side(arrays: Mapping[str, Any]) -> list[tuple[list[str], Any]]:
    """Columns as matrices, so that neighbours in a row-major array are read together."""
    runs: list[list[str]] = []
    expected = None
    for name in sorted(arrays, key=lambda name: arrays[name].ctypes.data):
        values = arrays[name]
        if (values.ctypes.data, values.strides, values.dtype) != expected:
            runs.append([])
        runs[-1].append(name)
        expected = values.ctypes.data + values.itemsize, values.strides, values.dtype
    firsts = (arrays[names[0]] for names in runs)
    return [
        (names, as_strided(first, (len(first), len(names)), (*first.strides, first.itemsize)))
        for names, first in zip(runs, firsts)
    ]


def _bits(series: pd.Series) -> Any:
    """A column's numbers, dates or codes as unsigned integers, or None if it has other values."""
    dtype = series.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        values = series.array.codes
    elif isinstance(dtype, np.dtype):
        values = series.to_numpy()
    elif dtype.kind in "biuf" and hasattr(dtype, "numpy_dtype"):
        values = series.to_numpy(dtype.numpy_dtype, na_value=0)
    else:
        return None
    plain = values.dtype.kind in "biufMm" and values.itemsize <= 8
    return values.view(f"u{values.itemsize}") if plain else None
