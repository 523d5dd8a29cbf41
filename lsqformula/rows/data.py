"""A source's partitions as tables, in time order where that matters, and results put back."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from lsqformula.data.dtypes import NOUNS, Array, Kind
from lsqformula.data.sources import Source
from lsqformula.data.sources.frames import Frame
from lsqformula.data.time.order import Timing, check_time_order, in_time_order
from lsqformula.errors import DataError, OptionError
from lsqformula.formula.bind import Schema
from lsqformula.formula.evaluate import Table
from lsqformula.parallel import cached_property

T = TypeVar("T")


def schema_of(source: Source) -> Schema:
    def sample(name: str) -> pd.Series:
        return source.select([name]).first().columns[name]

    return Schema(source.columns, sample, source.first_cells)


def attach(source: Source, value: Any, role: str) -> tuple[Source, str]:
    """The column that an option names, or that its values for each row become."""
    if pd.api.types.is_scalar(value) or isinstance(value, tuple):
        name = str(value)
        if isinstance(source, Frame) and name not in source.columns and value in source.index.names:
            source = source.with_column(name, pd.Series(source.index.get_level_values(value)))
        return source, schema_of(source).require(name).name
    if not isinstance(source, Frame):
        raise OptionError(f"On a lazy source, {role}= must name a column.")
    if isinstance(value, pd.Series) and not value.index.equals(source.index):
        if not (value.index.is_unique and source.index.isin(value.index).all()):
            raise OptionError(
                f"The index of {role}= does not match the frame's. Pass .to_numpy() to match by "
                "position."
            )
        value = value.reindex(source.index)
    if not hasattr(value, "__len__") or np.ndim(value) != 1 or len(value) != len(source):
        raise OptionError(
            f"{role}= must name a column, or give a value for each of the {len(source):,} rows."
        )
    typed = isinstance(value, pd.Series | pd.Index | pd.Categorical | list)
    values = value if typed else np.asarray(value)
    return source.with_column(f"({role})", pd.Series(values, copy=True)), f"({role})"


@dataclass(frozen=True, eq=False)
class Data:
    """The needed columns of a source. In memory they are one table, whose work is cached."""

    source: Source
    table: Table | None = None
    order: Array | None = None  # the caller's position of each row of the table
    untimed: Mapping[str, int] = field(default_factory=dict)

    @classmethod
    def open(cls, source: Source, names: Collection[str], timing: Timing | None = None) -> "Data":
        if timing is not None and not isinstance(source, Frame):
            check_time_order(source, list(names)[:1])
        source = source.select(names)
        if not isinstance(source, Frame):
            return cls(source)
        if timing is None:
            return cls(source, table_of(source))
        ordered, order, ticks, untimed = in_time_order(source, timing)
        return cls(source, Table(ordered.columns, len(ordered), 0, ticks), order, untimed)

    @property
    def lazy(self) -> bool:
        return self.table is None

    @cached_property
    def head(self) -> Table:
        return self.table or table_of(self.source.first())

    def count(self) -> int:
        return self.head.size if isinstance(self.source, Frame) else self.source.count()

    def reduce(
        self, task: Callable[[Table], T], merge: Callable[[T, T], T], kinds: Mapping[str, Kind]
    ) -> T:
        """Merge `task` over the tables, whose columns must be of the given kinds."""
        if isinstance(self.source, Frame):
            return task(self.head)
        return self.source.reduce(partial(_on_partition, task, kinds), merge)

    def by_row(
        self, function: Callable[[Table], Array], names: Any, kinds: Mapping[str, Kind]
    ) -> Any:
        """A result for each of the caller's rows: a frame for a list of names, else a Series.

        `function` gives an array with a row for each name. On a lazy source the result is lazy.
        """
        if isinstance(self.source, Frame):
            check_kinds(self.head, kinds, "the data")
            return self.restore(function(self.head), names)
        return self.source.by_row(
            lambda frame: _labelled(_on_partition(function, kinds, frame), frame.index, names)
        )

    def restore(self, values: Array, names: Any) -> Any:
        """Values for the table's rows, in the caller's order and with the caller's index."""
        return _labelled(self.unsorted(values), self.source.first().index, names)

    def unsorted(self, values: Array) -> Array:
        if self.order is None:
            return values
        shape = *values.shape[:-1], len(self.source.first())
        placed = np.full(shape, np.nan if values.dtype.kind == "f" else 0)
        placed[..., self.order] = values
        return placed


def table_of(frame: Frame) -> Table:
    return Table(frame.columns, len(frame), frame.start)


def _labelled(values: Array, index: pd.Index, names: Any) -> Any:
    if isinstance(names, list):
        return pd.DataFrame(values.T, index, names, copy=False)
    return pd.Series(values[0], index, name=names, copy=False)


def _on_partition(task: Callable[[Table], T], kinds: Mapping[str, Kind], frame: Frame) -> T:
    table = table_of(frame)
    check_kinds(table, kinds, frame.label)
    return task(table)


def check_kinds(table: Table, kinds: Mapping[str, Kind], where: str) -> None:
    for name, expected in kinds.items():
        found = table.column_kind(name) if name in table.columns else expected
        # A category's values are checked as they are used: against its levels, or as numbers.
        if found == expected or {"category", "empty"} & {found, expected}:
            continue
        for sample in table.columns[name].dropna().iloc[:1].tolist():
            raise DataError(
                f"Column {name!r} holds {NOUNS[found]} in {where}, such as {sample!r}, but "
                f"{NOUNS[expected]} in the rows fitted. Give it one type throughout, with "
                "pd.to_numeric, pd.to_datetime or dtype=."
            )
