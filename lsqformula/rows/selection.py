"""The rule for which rows a fit uses: complete, of positive weight, and perhaps of one fold.

An input is a column, or another expression such as a lag, that a row must have. A `Table` holds the
rows that are read at once, and a `Batch` is some of those.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lsqformula import limits, parallel
from lsqformula.data.dtypes import Array
from lsqformula.errors import DataError, check_limit
from lsqformula.formula.evaluate import Batch, Table
from lsqformula.formula.expression import Column, Node, describe, is_tolerant
from lsqformula.parallel import cached_property

Filter = Callable[[Table], Array]  # gives a mask of the rows to keep
_MOST_COPIES_A_BATCH = 1 << 20


class Tally(NamedTuple):
    """How many rows there were, and how many lack each input or have no weight."""

    rows: int
    missing: dict[str, int]
    zero_weight: int = 0

    def merge(self, other: "Tally") -> "Tally":
        """Return the tally of both sets of rows."""
        missing = dict(Counter(self.missing) + Counter(other.missing))
        return Tally(self.rows + other.rows, missing, self.zero_weight + other.zero_weight)


@dataclass(frozen=True, eq=False)
class FittingFilter:
    """A filter that keeps rows out of fitting, though a fold may still be tested on them."""

    keep: Filter
    for_response: bool = False  # whether it drops the levels whose response is always at one bound

    def __call__(self, table: Table) -> Array:
        return self.keep(table)


@dataclass(frozen=True, eq=False)
class DroppedForResponse:
    """A filter for the rows that some fitting filters, taken in turn, drop for their response."""

    filters: tuple[FittingFilter, ...]

    def __call__(self, table: Table) -> Array:
        left, dropped = np.ones(table.size, bool), np.zeros(table.size, bool)
        for keep in self.filters:
            kept = keep(table)
            if keep.for_response:
                dropped |= left & ~kept
            left &= kept
        return dropped


@dataclass(frozen=True, eq=False)
class Selection:
    """The rule for which rows are in use. It holds no data, so it can go to a cluster's workers.

    A row is *usable* if it has every input and a positive weight. It is *in use* if it also passes
    the filters.
    """

    inputs: tuple[Node, ...] = ()
    weights: Node | None = None
    freq_weights: Column | None = None  # how many identical rows each one stands for
    refuse_missing: bool = False  # whether a missing input is an error
    filters: tuple[Filter, ...] = ()
    # Whether these rows, like those of a fold or group, are some of a set that has passed the
    # checks for faulty data. What would suggest a fault in all the rows may be chance in a few.
    already_checked: bool = False
    code: tuple[Node, ...] = ()  # calls of the caller's functions, which need not be inputs

    def mask(self, table: Table) -> Array | None:
        """Return a mask of the rows in use, or None if all are."""
        mask, _ = self.usable(table)
        for keep in self.filters:
            mask = keep(table) if mask is None else mask & keep(table)
        return mask

    def usable(self, table: Table) -> tuple[Array | None, Tally]:
        """Return a mask of the usable rows, or None if all are, and a tally of the others."""
        return table.cached(self.key, lambda: self._find_usable(table))

    @cached_property
    def key(self) -> object:
        """A cache key, equal for selections that find the same rows usable."""
        return frozenset(self.inputs), self.weights, self.freq_weights

    def _find_usable(self, table: Table) -> tuple[Array | None, Tally]:
        """Mask the rows that have every input and a positive weight, and count the rest.

        The tally counts a row as often as its frequency weight says. The mask is None if all are
        usable.
        """
        columns = filter(None, (self.weights, self.freq_weights))
        zeros = [_zero_weights(table, column) for column in columns]
        weightless = [mask for mask in zeros if mask is not None]
        incomplete = table.missing(*self.inputs)
        if incomplete is None and not weightless and self.freq_weights is None:
            return None, Tally(table.size, {})
        missing = self._count_missing(table)
        complete = np.ones(table.size, bool) if incomplete is None else ~incomplete
        usable = complete
        for mask in weightless:
            usable = usable & ~mask
        count = table.size
        if self.freq_weights is not None:
            frequencies = table.numbers(self.freq_weights)[usable]
            count += _further_copies(frequencies, self.freq_weights.name)
        zero_weight = int(np.count_nonzero(complete) - np.count_nonzero(usable))
        return usable, Tally(count, missing, zero_weight)

    def _count_missing(self, table: Table) -> dict[str, int]:
        """Count the rows that lack each input. Under missing="raise", a gap in the data raises."""
        counts = {}
        for node, mask in zip(self.inputs, table.masks(self.inputs)):
            if mask is None:
                continue
            # The gaps that a term such as lag() makes itself are not the data's fault.
            if self.refuse_missing and (isinstance(node, Column) or is_tolerant(node)):
                raise missing_values_error(describe(node))
            counts[describe(node)] = int(np.count_nonzero(mask))
        return counts

    def weights_of(self, batch: Batch) -> Array:
        """Return the weight of each row of a batch, which is 1 in an unweighted fit."""
        return np.ones(batch.size) if self.weights is None else batch.evaluate(self.weights)

    def batches(self, table: Table, mask: Array | None, span: slice, size: int) -> Iterator[Batch]:
        """Yield the rows of a span that are in `mask`, in one or more batches of at most `size`.

        A row with a frequency weight is repeated that many times.
        """
        for part in parallel.slices(span.stop, size, span.start):
            batch = table.rows(part) if mask is None else table.rows(part).where(mask[part])
            if self.freq_weights is None or not batch.size:
                yield batch
                continue
            positions = batch.positions()
            ends = batch.evaluate(self.freq_weights).cumsum()  # where each row's repeats end
            for repeats in parallel.slices(int(ends[-1]), min(size, _MOST_COPIES_A_BATCH)):
                copies = np.diff(ends.clip(repeats.start, repeats.stop), prepend=repeats.start)
                yield table.rows(positions.repeat(copies.astype(np.intp)))

    def sample(self, table: Table, count: int) -> Batch:
        """Return up to `count` rows in use, evenly spaced over a table."""
        mask = self.mask(table)
        chosen = np.arange(0, table.size, _stride(table.size, count))
        if mask is None:
            return table.rows(chosen)
        # Searching the whole mask is slow, so it is done only if even steps find too few rows.
        if np.count_nonzero(mask[chosen]) > count // 8:
            return table.rows(chosen[mask[chosen]])
        in_use = np.flatnonzero(mask)
        return table.rows(in_use[:: _stride(len(in_use), count)])


def missing_values_error(column: str) -> DataError:
    """Return the error for a gap in a column under missing="raise"."""
    return DataError(
        f"Column {column!r} has missing values, and missing='raise'. Fill them, or pass "
        "missing='drop' to leave those rows out."
    )


def _stride(size: int, count: int) -> int:
    """Return the least step that picks at most `count` of `size` items."""
    return max((size + count - 1) // count, 1)


def _zero_weights(table: Table, weights: Node) -> Array | None:
    """Return a mask of the rows of weight zero, or None. Raise if a weight is impossible."""
    values = table.numbers(weights)
    if not len(values):
        return None
    low, high = np.fmin.reduce(values), np.fmax.reduce(values)
    if low < 0 or high == np.inf or table.kind(weights) in ("date", "span"):
        raise DataError(
            f"The weights {describe(weights)!r} include {low if low < 0 else high}. Weights must "
            "be finite numbers of at least 0; a weight of 0 leaves a row out."
        )
    return values == 0 if low == 0 else None


def _further_copies(frequencies: Array, name: str) -> int:
    """Return how many rows some frequency weights add to those that hold them: Σ(fᵢ − 1)."""
    fractions = frequencies[frequencies % 1 != 0]
    if len(fractions):
        raise DataError(
            f"freq_weights= counts rows, but {name!r} holds {fractions[0]}. Give whole numbers, or "
            "use weights=."
        )
    total = frequencies.sum(dtype=float)
    what = f"freq_weights={name!r} counts {{}} rows"
    check_limit(total, limits.COUNTED_ROWS, what, "weights= gives the same coefficients.")
    return int(total) - len(frequencies)
