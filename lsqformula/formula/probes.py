"""The check that a user's function still gives the results that it was fitted with.

The function is run again on remembered arguments. In memory these are a `Witness`: some of the
fit's own rows, which also show a change that only particular words would, as in a look-up table. A
file may hold none of the user's values, so it gets a `Probe`: made-up arguments, and three numbers
that digest the results. Since files hold those numbers, the made-up values and the digest must
never change.

A node is the `Call` in a formula's expression tree that names the function.
"""

import math
import string
import threading
import warnings
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lsqformula.data import dtypes
from lsqformula.data.dtypes import LABELS, Array
from lsqformula.errors import FormulaError
from lsqformula.formula import calling
from lsqformula.formula.expression import Call, describe

_WITNESS_ROWS = 2_000
_NUMBERS = int, float, np.generic  # which a nonlinear fit passes as its parameters
_ROWS = 1_024
# No text is part of a date, such as "7", which a parser would complete from the day that it runs.
_NUMERALS = [*(digit * 7 for digit in string.digits), "-15e-1"]
_TEXTS = [*string.ascii_letters, *_NUMERALS, " Ab c", "Yes", "no", "2024-07-31"]
# Wide enough for a function that computes in float32 on another processor.
_TOLERANCE = 1e-6
# Filters on warnings belong to the whole process, so one thread at a time changes them.
_QUIET = threading.Lock()


class Witness(NamedTuple):
    """Some of the fit's own arguments, and what the function gave for them."""

    args: dict[int, Any]  # by position: columns and numbers. Other constants are used as they are.
    result: calling.Values

    @classmethod
    def of(cls, run: calling.UserCall, args: Sequence[Any], result: calling.Values) -> "Witness":
        """Keep rows from all over a call's arguments and its result."""
        if len(result) > _WITNESS_ROWS:
            rows = calling.scattered(len(result), _WITNESS_ROWS)
            args = run.taken(args, rows)
            result = calling.rows_of(result, rows)
        kept = (i for i, arg in enumerate(args) if i in run.columns or isinstance(arg, _NUMBERS))
        return cls({i: args[i] for i in kept}, result)

    def holds(self, node: Call, own_categories: Sequence[int] = ()) -> bool:
        """Tell whether the function still gives the same results."""
        return calling.same_results(calling.run_with(node, self.args, own_categories), self.result)


class MadeUp(NamedTuple):
    """How to make up a column: its kind, and for numbers and times their rounded range."""

    kind: str  # one of `dtypes.Kind`, or "integer", "whole" (but held as floats) or "boolean"
    low: float = 0.0
    high: float = 0.0

    @classmethod
    def like(cls, column: pd.Series) -> "MadeUp":
        """Describe a column without any of its values."""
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
        """Make up the values, in an order that differs for each position among the arguments."""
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
        """Make up numbers: half evenly spaced, and half crowding toward zero as skewed data does.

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
    """Return the range, each end rounded inward to between two and four significant digits."""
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
    def of(cls, node: Call, witness: Witness) -> "Probe | None":
        """Make a probe like a witness, or return None if the function refuses made-up values."""
        probe = cls(dict(witness.args))
        for position, value in witness.args.items():
            if isinstance(value, pd.DataFrame):
                probe.args[position] = [MadeUp.like(column) for _, column in value.items()]
            elif isinstance(value, pd.Series):
                probe.args[position] = MadeUp.like(value)
        digest = probe._digest(node)
        return None if digest is None else probe._replace(digest=digest)

    def holds(self, node: Call, own_categories: Sequence[int] = ()) -> bool:
        """Tell whether the function still gives the same digest."""
        digest = self._digest(node)
        if digest is None:
            return False
        total, size, gaps = self.digest
        now_total, now_size, now_gaps = digest
        moved = max(abs(now_total - total), abs(now_size - size))
        return moved <= _TOLERANCE * size and gaps == now_gaps

    def _digest(self, node: Call) -> tuple[float, ...] | None:
        """Return weighted means of the results and of their sizes, and how many are not finite.

        None means that the function raised an error.
        """
        with _QUIET, warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")  # they would be about values that the caller never saw
            try:
                args = {i: _made(recipe, i) for i, recipe in self.args.items()}
                values = _as_numbers(calling.run_with(node, args)).ravel()
            except Exception:
                return None
        # Unequal weights, from multiples of the golden ratio, also notice values that swap rows.
        weights = (1 + np.arange(len(values)) * 0.6180339887 % 1) / (2 * len(values))
        finite = np.isfinite(values)
        weights = weights[finite]
        values = values[finite]
        return float(weights @ values), float(weights @ np.abs(values)), float((~finite).sum())


def check_unchanged(
    node: Call, witness: Witness | Probe, own_categories: Sequence[int] = ()
) -> None:
    """Refuse a function that no longer gives the results of its witness or probe."""
    with suppress(Exception):  # a function that now fails has changed too
        if witness.holds(node, own_categories):
            return
    message = (
        f"{describe(node)} no longer gives the values that it was fitted with. The function, or a "
        "variable that it reads, has changed. Restore it or fit again; to hold a value, pass it "
        "as an argument in the formula."
    )
    if isinstance(witness, Probe):
        message += (
            " It was tried on made-up rows. If only such rows differ, as when unreadable text "
            "becomes today's date, use lsq.load(..., check_functions=False)."
        )
    raise FormulaError(message)


def _made(recipe: MadeUp | list[MadeUp] | float, position: int) -> Any:
    """Make up an argument from its recipe."""
    if isinstance(recipe, list):
        return pd.DataFrame({k: part.column(position + k) for k, part in enumerate(recipe)})
    return recipe.column(position) if isinstance(recipe, MadeUp) else recipe


def _as_numbers(values: calling.Values) -> Array:
    """Convert a column or frame to floats: times to days, and labels to their CRC-32."""
    if isinstance(values, pd.DataFrame):
        return values.to_numpy(float)
    kind = dtypes.kind_of(values, "")
    if kind not in LABELS:
        return dtypes.to_numbers(values, kind, "").astype(float)
    checksums = [zlib.crc32(str(label).encode()) for label in values.tolist()]
    return np.where(values.isna(), np.nan, checksums)
