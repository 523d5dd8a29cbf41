"""`Rows`: a source together with a selection, which everything that reads data passes over.

A source is the caller's data. It comes in partitions, the rows that are read at once: a frame in
memory is one, and a lazy source is read again for each pass over it. A batch is some rows of a
partition. The selection says which rows are in use: those that have every input, which is a column
or other expression that the model needs, and that pass its filters, such as a fold's.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from lsqformula import parallel
from lsqformula.data.dtypes import Array, Kind
from lsqformula.data.sources.frames import PARTITION_ROWS, Frame, Source
from lsqformula.data.time.order import Timing, check_time_order, in_time_order
from lsqformula.errors import DataError
from lsqformula.formula.evaluate import Batch, Table
from lsqformula.formula.expression import Node, describe
from lsqformula.formula.scope import Schema
from lsqformula.parallel import cached_property
from lsqformula.rows import checks, not_finite, passes
from lsqformula.rows.selection import (
    DroppedForResponse,
    Filter,
    FittingFilter,
    Selection,
    Tally,
    missing_values_error,
)

T = TypeVar("T")
_BATCHES_A_RUN = 4
_EXAMPLE_ROWS = 1_024
# From this many rows on, a search for missing values is worth avoiding if a sample shows none.
_MANY_ROWS = 100_000
_SAMPLE_ROWS = 1_000


@dataclass(frozen=True, eq=False)
class Rows:
    """The rows in use of any source, to pass over any number of times, batch by batch.

    Formulas are evaluated on a `Table`, of which each partition gives one. A frame's only table is
    kept, with all that was computed on it, and is sorted by time if that matters.
    """

    source: Source
    selection: Selection
    table: Table | None = None  # None for a lazy source
    order: Array | None = None  # the caller's position of each row of a sorted table
    untimed: Mapping[str, int] = field(default_factory=dict)  # rows that lack a time or series
    cache: dict[Any, Any] = field(default_factory=dict)  # shared by subsets of the rows

    @classmethod
    def open(
        cls,
        source: Source,
        names: Collection[str],
        selection: Selection | None = None,
        timing: Timing | None = None,
        terms: Sequence[Node] = (),
    ) -> "Rows":
        """Open some columns of a source. By default every row is in use, in the order given.

        A series of a panel is left out if one of the `terms` is infinite or undefined in it.
        """
        selection = selection or Selection()
        if source.lazy:
            if timing is not None:
                check_time_order(source, timing.serial)
            return cls(source.select(names), selection)
        frame = source.select(names).first()
        if timing is None:
            return cls(frame, selection, table_of(frame))
        check = partial(not_finite.faults, terms, selection)
        ordered, order, clock, untimed = in_time_order(frame, timing, check)
        if selection.refuse_missing and untimed:
            raise missing_values_error(max(untimed, key=untimed.__getitem__))
        return cls(frame, selection, Table(ordered.columns, len(ordered), 0, clock), order, untimed)

    @property
    def lazy(self) -> bool:
        """Whether each pass reads the source again."""
        return self.table is None

    @property
    def already_checked(self) -> bool:
        """Whether these are some of a set of rows that has passed the checks for faulty data."""
        return self.selection.already_checked

    # Subsets

    def requiring(self, nodes: Sequence[Node]) -> "Rows":
        """Leave out the rows that lack any of these inputs."""
        inputs = tuple(dict.fromkeys((*self.selection.inputs, *nodes)))
        return self if inputs == self.selection.inputs else self._selecting(inputs=inputs)

    def not_requiring(self, nodes: Collection[Node]) -> "Rows":
        """Take back the rows that lack only these inputs."""
        inputs = tuple(node for node in self.selection.inputs if node not in nodes)
        return self._selecting(inputs=inputs)

    def where(self, keep: Filter) -> "Rows":
        """Return the rows that a filter keeps, such as those of a fold."""
        return self._selecting(filters=(*self.selection.filters, keep), already_checked=True)

    def fitting_only_where(self, keep: Filter, for_response: bool = False) -> "Rows":
        """Leave rows such as singletons out of fitting. Folds may still test on them."""
        fitting = FittingFilter(keep, for_response)
        return self._selecting(filters=(*self.selection.filters, fitting))

    @property
    def for_testing(self) -> "Rows":
        """These rows, together with those that were left out of fitting only."""
        all_filters = self.selection.filters
        filters = tuple(keep for keep in all_filters if not isinstance(keep, FittingFilter))
        return self if len(filters) == len(all_filters) else self._selecting(filters=filters)

    @property
    def in_constant_levels(self) -> "Rows":
        """The rows left out of fitting since their level's response is always at one bound."""
        fitting = tuple(keep for keep in self.selection.filters if isinstance(keep, FittingFilter))
        return self.for_testing.where(DroppedForResponse(fitting))

    def assuming_complete(self, columns: Sequence[Node]) -> "Rows | None":
        """Return rows that skip the search of these columns for NaN, if all seem to be in use.

        That saves a pass over a large frame. The caller must notice a gap in another way, such as
        by NaN in the Gram. Return None if a sample or another input already shows one.
        """
        table = self.table
        if table is None or table.size < _MANY_ROWS or self.selection.filters:
            return None
        numeric = [node for node in columns if table.kind(node) == "number"]
        step = table.size // _SAMPLE_ROWS
        if any(np.isnan(table.numbers(node)[::step]).any() for node in numeric):
            return None
        others = [node for node in self.selection.inputs if node not in numeric]
        if table.missing(*others) is not None:
            return None
        rows = replace(self, table=table.assuming_complete(numeric), cache={})
        return rows if self.selection.mask(rows.head) is None else None

    def _selecting(self, **changes: Any) -> "Rows":
        """Return the same source with some fields of its selection changed."""
        return replace(self, selection=replace(self.selection, **changes))

    # Samples

    @property
    def head(self) -> Table:
        """The first partition's table, which for a frame has all the rows."""
        if self.table is not None:
            return self.table
        if "head" not in self.cache:
            self.cache["head"] = table_of(self.source.first())
        return self.cache["head"]

    @cached_property
    def _example(self) -> Table:
        """A table with some rows in use: the head, or else a sample of a later partition.

        It shows the types of columns and expressions. If no partition has a row in use, this raises
        the error that says why.
        """
        selection = self.selection
        if selection.sample(self.head, 1).size:
            return self.head

        def sample(table: Table) -> list[Table]:
            batch = selection.sample(table, _EXAMPLE_ROWS)
            columns = Frame(table.columns, pd.RangeIndex(table.size)).take(batch.at).columns
            return [Table(columns, batch.size)] if batch.size else []

        samples = self._reduce_tables(sample, lambda earlier, later: earlier or later, {})
        if not samples:
            raise self._no_rows_error()
        return samples[0]

    def sample_rows(self, count: int) -> Batch:
        """Return up to `count` rows in use, spread over the first partition that has any."""
        table = self._example
        # Rows fetched from a later partition have lost the positions that filters go by.
        selection = self.selection if table is self.head else replace(self.selection, filters=())
        return selection.sample(table, count)

    def sampled(self, count: int) -> "Rows":
        """Return a copy of the rows of `sample_rows`, which is quick to pass over many times."""
        batch = self.sample_rows(count)
        frame = Frame(batch.table.columns, pd.RangeIndex(batch.table.size)).take(batch.at)
        selection = replace(self.selection, filters=(), already_checked=True)
        return Rows(frame, selection, table_of(frame))

    def first_partition(self) -> "Rows":
        """Return the first partition as rows in memory, or all the rows if it has none in use."""
        if not self.lazy or self._example is not self.head:
            return self
        return Rows(self.source.first(), self.selection, self.head)

    def kind(self, name: str) -> Kind:
        """Return what a column holds. This takes a pass if the first rows all lack it."""
        if not self.source.lazy or self._example.columns[name].notna().any():
            return self._example.column_kind(name)
        if ("kind", name) not in self.cache:
            values = self.source.present_values(name)
            kind = Table({name: values}, len(values)).column_kind(name) if len(values) else "empty"
            self.cache["kind", name] = kind
        return self.cache["kind", name]

    @cached_property
    def kinds(self) -> dict[str, Kind]:
        """Whether each column holds numbers, dates, text and so on."""
        return {name: self.kind(name) for name in self.source.columns}

    # Passes

    def reduce(
        self,
        task: Callable[[Iterator[Batch]], T],
        merge: Callable[[T, T], T],
        size: int,
        span: int = 0,
        serial: bool = False,
    ) -> T:
        """Make one pass: run `task` on runs of batches of `size` rows, and merge the results.

        A run covers about `span` rows, or four batches if that is more, and goes to one thread. The
        runs depend on the rows alone, so the number of threads does not change the result.
        """
        # The task may travel to a cluster's workers, so it must not refer to `self`.
        selection = self.selection
        row_by_row = (*selection.inputs, *selection.code) if self.lazy else ()
        kinds = self.kinds if self.lazy else {}

        def on_table(table: Table) -> tuple[T, Tally]:
            checks.check_row_by_row(table, row_by_row)
            mask = selection.mask(table)

            def on_run(run: slice) -> T:
                return task(selection.batches(table, mask, run, size))

            runs = parallel.slices(table.size, max(span, _BATCHES_A_RUN * size))
            result = parallel.map_reduce(on_run, runs, merge, serial=serial)
            return result, selection.usable(table)[1]

        def merge_both(a: tuple[T, Tally], b: tuple[T, Tally]) -> tuple[T, Tally]:
            return merge(a[0], b[0]), a[1].merge(b[1])

        result, tally = self._reduce_tables(on_table, merge_both, kinds)
        self.cache[selection.key] = tally
        return result

    def _reduce_tables(
        self, task: Callable[[Table], T], merge: Callable[[T, T], T], kinds: Mapping[str, Kind]
    ) -> T:
        """Merge `task` over the partitions' tables, whose columns must be of these kinds."""
        if not self.source.lazy:
            return task(self.head)
        return passes.reduce(self.source, partial(_on_partition, task, kinds), merge)

    # Counts

    @property
    def size_hint(self) -> int:
        """About how many rows a pass reads, for choosing the size of batches."""
        return 4 * PARTITION_ROWS if self.table is None else self.table.size

    def count(self) -> int:
        """Return the number of rows, in use or not."""
        return self.source.count() if self.source.lazy else self.head.size

    def count_used(self) -> int:
        """Return the number of rows in use. This takes a pass."""
        return self.reduce(lambda batches: sum(b.size for b in batches), int.__add__, 1 << 20)

    @property
    def tally(self) -> Tally:
        """The tally of all the source's rows, before any filter. Any earlier pass has made it."""
        selection = self.selection
        tally: Tally | None = self.cache.get(selection.key)
        if tally is None:
            tally = self._reduce_tables(lambda table: selection.usable(table)[1], Tally.merge, {})
        if self.untimed:
            return tally.merge(Tally(self.source.count() - self.head.size, dict(self.untimed)))
        return tally

    def _no_rows_error(self) -> DataError:
        """Return the error for a selection without rows, which names the likeliest causes."""
        count, missing, zeros = self.tally
        if not count:
            return DataError("No usable rows: the data is empty. Check any filter applied to it.")
        worst = sorted(missing.items(), key=lambda item: -item[1])[:5]
        causes = [f"{name!r} is missing in {rows:,}" for name, rows in worst]
        weights = self.selection.weights or self.selection.freq_weights
        if zeros and weights:
            causes.append(f"the weight {describe(weights)!r} is zero in {zeros:,}")
        return DataError(
            f"No usable rows. Of {count:,}, {', '.join(causes) or 'none is selected'}. Pass "
            "missing='impute', fill the missing values, or leave those columns out."
        )

    # Results for each row

    def by_row(
        self, function: Callable[[Table], Array], names: Any, kinds: Mapping[str, Kind]
    ) -> Any:
        """Return a result for each of the caller's rows, lazily if the source is lazy.

        `function` gives an array with a row for each name. The result is a DataFrame if `names` is
        a list, and otherwise a Series. The source's columns must be of the given kinds.
        """
        if not self.source.lazy:
            checks.check_kinds(self.head, kinds, "the data")
            return self.to_pandas(function(self.head), names)
        return self.source.by_row(
            lambda frame: _labelled(_on_partition(function, kinds, frame), frame.index, names)
        )

    def to_pandas(self, values: Array, names: Any) -> Any:
        """Turn values for the table's rows into a pandas object on the caller's index."""
        return _labelled(self.in_caller_order(values), self.source.first().index, names)

    def in_caller_order(self, values: Array) -> Array:
        """Put values for the table's rows, along the last axis, back in the caller's order.

        Rows that the table lacks, for want of a time, get NaN, or 0 among integers.
        """
        if self.order is None:
            return values
        shape = *values.shape[:-1], self.source.count()
        placed = np.full(shape, np.nan if values.dtype.kind == "f" else 0)
        placed[..., self.order] = values
        return placed


def schema_of(source: Source) -> Schema:
    """Return what a formula may know of a source while its names are being resolved."""
    return Schema(source.columns, source.example, source.first_cells)


def table_of(frame: Frame) -> Table:
    """Return a partition as a table, on which expressions can be evaluated."""
    return Table(frame.columns, len(frame), frame.start)


def _on_partition(task: Callable[[Table], T], kinds: Mapping[str, Kind], frame: Frame) -> T:
    """Run a task on one partition, after checking that its columns are of the fit's kinds."""
    table = table_of(frame)
    checks.check_kinds(table, kinds, frame.label)
    return task(table)


def _labelled(values: Array, index: pd.Index, names: Any) -> pd.DataFrame | pd.Series:
    """Turn an array of the shape (names, rows) into a frame, or for a single name a Series."""
    if isinstance(names, list):
        return pd.DataFrame(values.T, index, names, copy=False)
    return pd.Series(values[0], index, name=names, copy=False)
