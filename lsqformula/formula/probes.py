"""A check that the caller's function is unchanged, which holds none of the caller's values.

The function is run on made-up arguments, and its results are reduced to three numbers. Saved models
hold those numbers, so neither the made-up values nor the reduction may ever change.
"""

import math
import string
import threading
import warnings
import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lsqformula.data import dtypes
from lsqformula.data.dtypes import LABELS, Array

_ROWS = 1_024
# No text is part of a date, such as "7", which a parser would complete from the day that it runs.
_NUMERALS = [*(digit * 7 for digit in string.digits), "-15e-1"]
_TEXTS = [*string.ascii_letters, *_NUMERALS, " Ab c", "Yes", "no", "2024-07-31"]
# Wide enough for a function that computes in float32 on another processor.
_TOLERANCE = 1e-6
# Filters on warnings belong to the whole process, so one thread at a time changes them.
_QUIET = threading.Lock()

# Runs the function with some of its arguments, by position, and gives the result as pandas.
Run = Callable[[Mapping[int, Any]], Any]


class MadeUp(NamedTuple):
    """How to make up a column: its kind, and for numbers and times their rounded range."""

    kind: str  # one of `dtypes.Kind`, or "integer", "whole" (but held as floats) or "boolean"
    low: float = 0.0
    high: float = 0.0

    @classmethod
    def like(cls, column: pd.Series) -> "MadeUp":
        kind: str = dtypes.kind_of(column, "")
        if kind in (*LABELS, "empty"):
            return cls("category" if kind == "category" else "text")
        if column.dtype.kind == "b":
            return cls("boolean", 0.0, 1.0)
        values = _as_numbers(column)
        values = values[np.isfinite(values)]
        if kind == "date" and dtypes.zone_of(column):
            kind = "zoned"
        elif kind == "number" and not (values % 1).any():
            kind = "integer" if column.dtype.kind in "iu" else "whole"
        return cls(kind, *_rounded_range(values))

    def column(self, position: int) -> pd.Series:
        """The values, in an order that differs for each position among the arguments."""
        places = np.arange(_ROWS) * (74 * position + 197) % _ROWS
        if self.kind in LABELS:
            texts = pd.Series(np.take(_TEXTS, places % len(_TEXTS)), dtype=object)
            return texts.astype("category") if self.kind == "category" else texts
        values = self._spread()[places]
        if self.kind == "number":
            return pd.Series(values)
        if self.kind in ("date", "zoned"):
            dates = pd.Series(dtypes.dates_at(values))
            return dates.dt.tz_localize("UTC") if self.kind == "zoned" else dates
        if self.kind == "span":
            return pd.Series(dtypes.dates_at(values).view("m8[us]"))
        stored = {"integer": np.int64, "whole": float, "boolean": bool}[self.kind]
        return pd.Series(np.rint(values).astype(stored))

    def _spread(self) -> Array:
        """Half are evenly spaced. The rest crowd toward zero, as the rows of a skewed column do.

        Only the four basic operations are used, as every processor rounds those alike. A power or
        a logarithm may differ in its last bit, which is enough to change `floor(x)` or `x >= 3`.
        """
        even = np.arange(_ROWS // 2) / (_ROWS // 2 - 1)
        near = np.cumprod(np.full(_ROWS // 4, 0.947))  # which falls to about a millionth
        zero = min(max(self.low, 0.0), self.high)
        runs = (self.low, self.high, even), (zero, self.low, near), (zero, self.high, near)
        values = np.concatenate([start * (1 - share) + end * share for start, end, share in runs])
        return values.clip(self.low, self.high)


def _rounded_range(values: Array) -> list[float]:
    """The range, with each end rounded inward to between two and four significant digits."""
    low, high = (float(values.min()), float(values.max())) if len(values) else (0.0, 1.0)

    def rounded(end: float, inward: Callable[[float], int]) -> float:
        size = min(max(high / 10 - low / 10, abs(end) / 1_000), abs(end) / 10)
        unit = 10.0 ** math.floor(math.log10(max(size, 1e-300)))
        return inward(end / unit) * unit

    return sorted([rounded(low, math.ceil), rounded(high, math.floor)])


class Probe(NamedTuple):
    """Made-up arguments, and a digest of what the function gave for them."""

    # By position: a column, the columns of a frame, or a number that is used as it is.
    args: dict[int, MadeUp | list[MadeUp] | float]
    digest: tuple[float, ...] = ()

    @classmethod
    def of(cls, run: Run, like: Mapping[int, Any]) -> "Probe | None":
        """The probe for arguments like these, or None if the function refuses made-up ones."""
        probe = cls({position: _recipe(value) for position, value in like.items()})
        digest = probe._digest(run)
        return None if digest is None else probe._replace(digest=digest)

    def holds(self, run: Run) -> bool:
        """Whether the function still gives the same results."""
        if (digest := self._digest(run)) is None:
            return False
        (total, size, gaps), (now_total, now_size, now_gaps) = self.digest, digest
        moved = max(abs(now_total - total), abs(now_size - size))
        return moved <= _TOLERANCE * size and gaps == now_gaps

    def _digest(self, run: Run) -> tuple[float, ...] | None:
        """Weighted means of the results and of their sizes, and the count of those not finite."""
        with _QUIET, warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")  # they would be about values that the caller never saw
            try:
                result = run({i: _made(recipe, i) for i, recipe in self.args.items()})
                values = _as_numbers(result).ravel()
            except Exception:
                return None
        weights = (1 + np.arange(len(values)) * 0.6180339887 % 1) / (2 * len(values))
        weights, values = weights[finite := np.isfinite(values)], values[finite]
        return float(weights @ values), float(weights @ np.abs(values)), float((~finite).sum())


def _recipe(value: Any) -> MadeUp | list[MadeUp] | float:
    if isinstance(value, pd.DataFrame):
        return [MadeUp.like(column) for _, column in value.items()]
    return MadeUp.like(value) if isinstance(value, pd.Series) else value


def _made(recipe: MadeUp | list[MadeUp] | float, position: int) -> Any:
    if isinstance(recipe, list):
        return pd.DataFrame({k: part.column(position + k) for k, part in enumerate(recipe)})
    return recipe.column(position) if isinstance(recipe, MadeUp) else recipe


def _as_numbers(values: Any) -> Array:
    """A column or frame as floats: times in days, and labels by their CRC-32."""
    if isinstance(values, pd.DataFrame):
        return values.to_numpy(float)
    if (kind := dtypes.kind_of(values, "")) not in LABELS:
        return dtypes.to_numbers(values, kind, "").astype(float)
    checksums = [zlib.crc32(str(label).encode()) for label in values.tolist()]
    return np.where(values.isna(), np.nan, checksums)
