"""The rows that a fit uses: complete, of positive weight, and perhaps only those of a fold."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from lsqformula import parallel
from lsqformula.data.dtypes import Array, Kind
from lsqformula.data.sources.base import PARTITION_ROWS
from lsqformula.data.sources.frames import Frame
from lsqformula.errors import DataError
from lsqformula.formula.evaluate import Batch, Table
from lsqformula.formula.expression import Column, Node, describe, is_foreign
from lsqformula.formula.inputs import is_tolerant
from lsqformula.parallel import cached_property
from lsqformula.rows.data import Data, table_of

T = TypeVar("T")
Filter = Callable[[Table], Array]
_BLOCKS_A_TASK = 4


class Tally(NamedTuple):
    """How many rows there were, and how many lack each input or have no weight."""

    rows: int
    missing: dict[str, int]
    zero_weight: int = 0

    def merge(self, other: "Tally") -> "Tally":
        missing = dict(Counter(self.missing) + Counter(other.missing))
        return Tally(self.rows + other.rows, missing, self.zero_weight + other.zero_weight)


@dataclass(frozen=True, eq=False)
class Criteria:
    """Which rows of any table are in use. It holds no data, so it can travel to workers.

    `trusted` inputs are not searched for missing values while no other input has any: the Gram
    would show them, and the search costs as much as reading the data.
    """

    inputs: tuple[Node, ...]
    weights: Column | None = None
    refuse_missing: bool = False
    trusted: frozenset[Node] = frozenset()
    filters: tuple[Filter, ...] = ()
    vetted: bool = False  # whether the rows are a fold or group of some that passed the checks
    code: tuple[Node, ...] = ()  # calls of the caller's code, which need not be inputs

    def mask(self, table: Table) -> Array | None:
        mask = self.usable(table)[0]
        for keep in self.filters:
            mask = keep(table) if mask is None else mask & keep(table)
        return mask

    def usable(self, table: Table) -> tuple[Array | None, Tally]:
        return table.cached(self.key, lambda: self._usable(table))

    @cached_property
    def key(self) -> Any:
        """Equal for criteria that find the same rows usable, whatever their filters."""
        return frozenset(self.inputs), self.weights, self.trusted

    def _usable(self, table: Table) -> tuple[Array | None, Tally]:
        weightless = None if self.weights is None else _weightless(table, self.weights)
        absent = table.missing(*(node for node in self.inputs if node not in self.trusted))
        if absent is None and weightless is None:
            return None, Tally(table.size, {})
        absent, missing = table.missing(*self.inputs) if self.trusted else absent, {}
        for node, mask in zip(self.inputs, table.masks(self.inputs)):
            if mask is not None:
                missing[describe(node)] = int(np.count_nonzero(mask))
                if self.refuse_missing and (isinstance(node, Column) or is_tolerant(node)):
                    raise missing_refused(describe(node))
        used = np.ones(table.size, bool) if absent is None else ~absent
        zeros = 0 if weightless is None else int(np.count_nonzero(used & weightless))
        return used if weightless is None else used & ~weightless, Tally(table.size, missing, zeros)

    def weights_of(self, rows: Batch) -> Array:
        return np.ones(rows.size) if self.weights is None else rows.evaluate(self.weights)

    def blocks(self, table: Table, mask: Array | None, span: slice, size: int) -> Iterator[Batch]:
        for part in parallel.slices(span.stop, size, span.start):
            rows = table.rows(part)
            yield rows if mask is None else rows.where(mask[part])

    def spread(self, table: Table, count: int) -> Batch:
        """Up to `count` rows in use, from all over a table."""
        mask = self.mask(table)
        if mask is None and count == 1:
            return table.rows(slice(1))
        rows = np.arange(0, table.size, -(-table.size // count) or 1)
        if mask is not None and np.count_nonzero(mask[rows]) <= count // 8:
            rows = np.flatnonzero(mask)
            rows = rows[:: -(-len(rows) // count) or 1]
        return table.rows(rows if mask is None else rows[mask[rows]])


def _weightless(table: Table, weights: Column) -> Array | None:
    values = table.numbers(weights)
    if not len(values):
        return None
    low, high = np.fmin.reduce(values), np.fmax.reduce(values)
    if low < 0 or high == np.inf or table.kind(weights) in ("date", "span"):
        raise DataError(
            f"The weights {weights.name!r} include {low if low < 0 else high}. Weights must be "
            "finite numbers of at least 0; a weight of 0 leaves a row out."
        )
    return values == 0 if low == 0 else None


@dataclass(frozen=True, eq=False)
class Sample:
    """Rows that can be passed over, block by block on all cores, any number of times."""

    data: Data
    criteria: Criteria
    tallies: dict[Any, Tally] = field(default_factory=dict)  # a by-product of lazy passes

    @property
    def lazy(self) -> bool:
        return self.data.lazy

    @property
    def vetted(self) -> bool:
        return self.criteria.vetted

    @property
    def size_hint(self) -> int:
        """About how many rows a pass reads, for choosing the size of blocks."""
        return 4 * PARTITION_ROWS if self.data.table is None else self.data.table.size

    def needing(self, nodes: Sequence[Node]) -> "Sample":
        inputs = tuple(dict.fromkeys((*self.criteria.inputs, *nodes)))
        return self if inputs == self.criteria.inputs else self._with(inputs=inputs)

    def where(self, keep: Filter) -> "Sample":
        return self._with(filters=(*self.criteria.filters, keep), vetted=True)

    def trusting(self, nodes: frozenset[Node]) -> "Sample":
        return self._with(trusted=nodes)

    def _with(self, **changes: Any) -> "Sample":
        return Sample(self.data, replace(self.criteria, **changes), self.tallies)

    @cached_property
    def _head(self) -> Table:
        """A table with some rows in use."""
        criteria = self.criteria
        if criteria.spread(self.data.head, 1).size:
            return self.data.head
        if not isinstance(self.data.source, Frame):

            def some(frame: Frame) -> list[Frame]:
                rows = criteria.spread(table_of(frame), 1_024)
                return [frame.take(rows.at)] if rows.size else []

            if found := self.data.source.reduce(some, lambda a, b: a or b):
                return table_of(found[0])
        raise self._no_rows()

    def first_rows(self, count: int) -> Batch:
        table = self._head
        # Rows fetched from a later partition have lost the positions that filters go by.
        criteria = self.criteria if table is self.data.head else replace(self.criteria, filters=())
        return criteria.spread(table, count)

    def first_partition(self) -> "Sample":
        if self._head is not self.data.head or not self.lazy:
            return self
        return Sample(Data(self.data.source.first(), self._head), self.criteria)

    def kind(self, name: str) -> Kind:
        return self._head.column_kind(name)

    @cached_property
    def kinds(self) -> dict[str, Kind]:
        return {name: self.kind(name) for name in self.data.source.columns}

    def reduce(
        self,
        task: Callable[[Iterator[Batch]], T],
        merge: Callable[[T, T], T],
        size: int,
        span: int = 0,
        serial: bool = False,
    ) -> T:
        """Merge `task` over runs of blocks of `size` rows, each run at least `span` rows long.

        The runs depend on the rows alone, so the thread count does not change the result.
        """
        criteria, lazy = self.criteria, self.lazy

        def on_table(table: Table) -> tuple[T, Tally]:
            if lazy:
                _check_rowwise(table, (*criteria.inputs, *criteria.code))
            mask = criteria.mask(table)
            spans = parallel.slices(table.size, max(span, _BLOCKS_A_TASK * size))
            result = parallel.fold(
                lambda s: task(criteria.blocks(table, mask, s, size)), spans, merge, serial=serial
            )
            return result, criteria.usable(table)[1]

        kinds = self.kinds if lazy else {}
        result, self.tallies[criteria.key] = self.data.reduce(
            on_table, lambda a, b: (merge(a[0], b[0]), a[1].merge(b[1])), kinds
        )
        return result

    @property
    def tally(self) -> Tally:
        criteria, data = self.criteria, self.data
        tally = self.tallies.get(criteria.key)
        tally = tally or data.reduce(lambda table: criteria.usable(table)[1], Tally.merge, {})
        if isinstance(data.source, Frame) and data.untimed:
            return tally.merge(Tally(len(data.source) - tally.rows, dict(data.untimed)))
        return tally

    def _no_rows(self) -> DataError:
        rows, missing, zeros = self.tally
        if not rows:
            return DataError("No usable rows: the data is empty. Check any filter applied to it.")
        worst = sorted(missing.items(), key=lambda item: -item[1])[:5]
        causes = [f"{name!r} is missing in {count:,}" for name, count in worst]
        if zeros and self.criteria.weights:
            causes.append(f"the weight {self.criteria.weights.name!r} is zero in {zeros:,}")
        return DataError(
            f"No usable rows. Of {rows:,}, {', '.join(causes) or 'none is selected'}. Fill the "
            "missing values, or leave those columns out."
        )


def _check_rowwise(table: Table, inputs: Sequence[Node]) -> None:
    for node in inputs:
        if is_foreign(node) and table.entangled(node):
            raise entangled(describe(node), "A lazy source")


def missing_refused(column: str) -> DataError:
    return DataError(
        f"Column {column!r} has missing values, and missing='raise'. Fill them, or pass "
        "missing='drop' to leave those rows out."
    )


def entangled(term: str, who: str) -> DataError:
    return DataError(
        f"{who} cannot use the term {term}: its value in one row depends on the other rows. "
        "Compute it as a column first, or use a built-in such as center(), scale() or lag()."
    )
