"""A polars or DuckDB query. It runs once, and every pass reads a temporary copy of its result.

Running it for each pass would not do. A join or a GROUP BY gives its rows in another order each
time, and sums that threads add up differ in their last bits.

A pass reads all the rows once, and a fit may take several. The temporary copy is called a spool.
"""

import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Collection, Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lsqformula.data import dtypes
from lsqformula.data.progress import with_progress
from lsqformula.data.sources import arrow, plans
from lsqformula.data.sources.arrow import pa
from lsqformula.data.sources.frames import PARTITION_ROWS, Frame
from lsqformula.data.sources.streams import Sequential
from lsqformula.errors import DataError, require

# Runs a query for some of its columns, and gives the result as Arrow tables.
Run = Callable[[Collection[str]], Generator[Any, None, None]]
_LABEL = "the query"
# Two runs gave the same number if they agree to this many roundings of its column's largest.
_ROUNDINGS = 1_024


class Spool:
    """Some columns of a query's result, written to a temporary file when they are first read."""

    def __init__(self, run: Run, names: Collection[str]) -> None:
        self.names = list(names)
        self._run = run
        self._path: str | None = None
        self._lock = threading.Lock()
        self._rows = 0
        self._order_repeats = False

    def _written(self) -> str:
        """Return the file's path, after running the query if it has not run yet."""
        with self._lock:
            self._path = self._path or self._write()
        return self._path

    def count(self) -> int:
        """Return the number of rows, after running the query if it has not run yet."""
        self._written()
        return self._rows

    def tables(self) -> Generator[Any, None, None]:
        """Yield the copy's Arrow tables in order."""
        with pa.OSFile(self._written()) as file:
            while file.tell() < file.size():
                yield pa.ipc.open_stream(file).read_all()

    def _write(self) -> str:
        """Run the query into a new file, which is deleted with this object, and return its path.

        Each table is an Arrow stream of its own, since each may have its own dictionaries.
        """
        handle, path = tempfile.mkstemp(".arrows", "lsqformula-")
        os.close(handle)
        remove = weakref.finalize(self, Path(path).unlink, missing_ok=True)
        remedy = " Free some space, or set TMPDIR to another folder."
        rows = 0
        try:
            with (
                arrow.reading(f"the query's copy in {path!r}", remedy=remedy),
                pa.OSFile(path, "wb") as file,
                closing(self._run(self.names)) as tables,
            ):
                for table in with_progress(tables, None):
                    with pa.ipc.new_stream(file, table.schema) as writer:
                        writer.write_table(table)
                    rows += len(table)
        except BaseException:
            remove()
            raise
        self._rows = rows
        return path

    def order_repeats(self) -> bool:
        """Return whether a second run of the query gives the same rows in the same order."""
        if not self._order_repeats:
            with closing(self.tables()) as kept, closing(self._run(self.names)) as again:
                # The copy is written before the second run starts, as they may share a connection.
                self._order_repeats = _same_rows(kept, again)
        return self._order_repeats


def _same_rows(first: Iterator[Any], second: Iterator[Any]) -> bool:
    """Compare two runs row by row, however each is cut into Arrow tables."""
    a = next(first, None)
    b = next(second, None)
    while a is not None and b is not None:
        rows = min(len(a), len(b))
        if not all(map(_same_values, a[:rows].columns, b[:rows].columns)):
            return False
        a = a[rows:] if len(a) > rows else next(first, None)
        b = b[rows:] if len(b) > rows else next(second, None)
    return a is None and b is None


def _same_values(a: Any, b: Any) -> bool:
    """Compare two Arrow columns. Floats may differ by rounding, as sums from threads do."""
    if pa.types.is_floating(a.type):
        x, y = a.to_numpy(), b.to_numpy()
        if np.array_equal(x, y):
            return True
        rounding = np.finfo(x.dtype).eps * np.abs(x[np.isfinite(x)]).max(initial=0)
        return bool(np.allclose(x, y, rtol=0, atol=_ROUNDINGS * rounding, equal_nan=True))
    if pa.types.is_dictionary(a.type):
        a, b = a.cast(a.type.value_type), b.cast(b.type.value_type)
    return bool(a.equals(b))


@dataclass(frozen=True)
class Query(Sequential):
    """Some columns of a query's result."""

    run: Run
    columns: Mapping[str, Any]
    loses_order: Callable[[], bool]  # whether its plan leaves the order of the rows open
    spools: list[Spool] = field(default_factory=list)  # shared by all selections from one query

    def select(self, names: Collection[str]) -> "Query":
        """Return the same query with only these columns. It does not run yet."""
        return replace(self, columns=dict.fromkeys(names))

    @property
    def _spool(self) -> Spool:
        """The first copy that has these columns, so that all selections agree on the rows."""
        for spool in self.spools:
            if self.columns.keys() <= set(spool.names):
                return spool
        self.spools.append(Spool(self.run, self.columns))
        return self.spools[-1]

    def frames(self) -> Iterator[Frame]:
        """Yield the rows from the temporary copy, a table at a time."""
        start = 0
        for table in self._spool.tables():
            yield arrow.table_frame(table, _LABEL, start)
            start += len(table)

    def count(self) -> int:
        """Return the number of rows in the temporary copy."""
        return self._spool.count()

    def preview(self, names: Collection[str]) -> Frame:
        """Return the first rows of a separate run, since the columns to copy are not yet known."""
        with closing(self.run(names)) as tables:
            table = next(tables, None)
        if table is None:
            return Frame.empty(names)
        return arrow.table_frame(table, _LABEL, 0).partition(names, 0)

    def first_index(self) -> pd.Index:
        """Return an empty index: a query's rows have no labels, so it need not run."""
        return pd.RangeIndex(0)

    def first_cells(self) -> list[str]:
        """Return the text in the first rows, where a header that was misread would be."""
        return self.preview(self.columns).first_cells()

    def check_order(self) -> None:
        """Raise unless the query's order is fixed, since its rows are known by position alone.

        Two runs of a join can agree by chance, and a plan does not show what the caller's own code
        does, so both the plan and a second run must pass.
        """
        if self.loses_order() or not self._spool.order_repeats():
            raise DataError(
                "The query may give its rows in another order each time, as a join, a GROUP "
                "BY or a sort with ties does, so results by row could land on the wrong rows. "
                "End it with .sort() or ORDER BY on columns of its result that tell all rows "
                "apart, or pass the frame that .collect() or .df() gives."
            )


def of_polars(query: Any) -> Query:
    """Return the source for a polars LazyFrame."""
    polars = require("polars", "polars")
    remedy = " If a Parquet file is damaged, pass the path to lsq.fit to have it named."
    error = polars.exceptions.PolarsError
    running = partial(arrow.reading, "the polars query", error, remedy=remedy)
    with running():
        order = query.collect_schema().names()
        plans.check_no_empty_file(query)

    def run(names: Collection[str]) -> Generator[Any, None, None]:
        # By position, as a name like "^a$" would be a pattern.
        chosen = query.select([polars.nth(order.index(name)) for name in names])
        with running():
            for batch in chosen.collect_batches(chunk_size=PARTITION_ROWS):
                if len(batch):
                    yield arrow.from_polars(batch)

    @cache
    def loses_order() -> bool:
        with running():
            return plans.polars_loses_order(query)

    return Query(run, dict.fromkeys(order), loses_order)


def of_duckdb(query: Any) -> Query:
    """Return the source for a DuckDB relation."""
    duckdb = require("duckdb", "arrow")
    order = query.columns

    def run(names: Collection[str]) -> Generator[Any, None, None]:
        for name in names:
            if order.count(name) > 1:
                raise DataError(f"There are several columns named {name!r}. Rename them.")
        # By position, as DuckDB's names ignore case.
        chosen = ", ".join(f"#{order.index(name) + 1} AS c{i}" for i, name in enumerate(names))
        with (
            arrow.reading("the DuckDB query", duckdb.Error),
            arrow.batches_of(query.project(chosen)) as batches,
        ):
            for table in filter(len, arrow.joined(batches)):
                named = table.rename_columns(list(names))
                _check_finite_nanoseconds(named)
                yield named

    @cache
    def loses_order() -> bool:
        with arrow.reading("the DuckDB query", duckdb.Error):
            return plans.duckdb_loses_order(query)

    return Query(run, dict.fromkeys(order), loses_order)


def _check_finite_nanoseconds(table: Any) -> None:
    """Refuse DuckDB's infinite TIMESTAMP_NS, which pandas would take for a day in 2262."""
    for name, column in zip(table.column_names, table.columns):
        if column.type == pa.timestamp("ns"):
            dtypes.check_finite_dates(column.drop_null().to_numpy(), name)
