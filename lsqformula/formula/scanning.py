"""Passes over the rows in use, from which the constants of a formula are learned.

`Scan` is what this folder needs of `rows.Rows`, which lies above it. It yields the rows in
batches, on which a node, or expression tree, can be evaluated.

A pass reads all the rows once. A partition is the rows that are read at once, and a table holds its
columns. A batch is some rows of a table. A task summarises batches, and a merge joins two
summaries, so that threads or a cluster can share the work.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Protocol, Self, TypeVar

import numpy as np

from lsqformula import parallel
from lsqformula.data.dtypes import Array, Kind
from lsqformula.errors import DataError, FormulaError
from lsqformula.formula.evaluate import Batch, Table
from lsqformula.formula.expression import Node

T = TypeVar("T")


class Scan(Protocol):
    """The rows in use, which can be passed over again and again."""

    @property
    def lazy(self) -> bool:
        """Whether each pass reads the source again, so that passes are worth sharing."""

    @property
    def already_checked(self) -> bool:
        """Whether these rows are part of some whose text was already checked for misreading."""

    def kind(self, name: str) -> Kind:
        """Return whether a column holds numbers, dates, text and so on."""

    def count(self) -> int:
        """Return the number of rows, in use or not. From then on, each table knows its `start`."""

    def requiring(self, nodes: Sequence[Node]) -> Self:
        """Leave out the rows that lack any of these inputs. With no new input, return self."""

    def fitting_only_where(
        self, keep: Callable[[Table], Array], for_response: bool = False
    ) -> Self:
        """Leave out the rows that `keep` does not mark, and say if their response is the reason."""

    def first_partition(self) -> Self:
        """Leave out every partition but the first."""

    def sample_rows(self, count: int) -> Batch:
        """Return about `count` rows, spread over the first partition that has any."""

    def reduce(
        self, task: Callable[[Iterator[Batch]], T], merge: Callable[[T, T], T], size: int
    ) -> T:
        """Run a task on runs of batches of at most `size` rows, and merge its results in order."""


def summarise(
    scan: Scan, summary: Callable[[Batch], T], merge: Callable[[T, T], T], size: int
) -> T:
    """Summarise each batch of at most `size` rows, and merge the summaries in order."""
    return scan.reduce(lambda batches: reduce(merge, map(summary, batches)), merge, size)


def summarise_each(
    scan: Scan,
    nodes: Sequence[Node],
    summary: Callable[[Batch, Node], T],
    merge: Callable[[T, T], T],
    size: int,
) -> list[T]:
    """Return a summary of each of some expressions, all from one pass."""
    return summarise(
        scan,
        lambda batch: [summary(batch, node) for node in nodes],
        lambda first, second: list(map(merge, first, second)),
        size,
    )


def collect(scan: Scan, function: Callable[[Batch], T], size: int) -> list[T]:
    """Return a function of each batch of at most `size` rows, in order."""
    return scan.reduce(lambda batches: list(map(function, batches)), parallel.extend, size)


def single_column(batch: Batch, node: Node) -> Array:
    """Return the values of an expression that must not be a basis."""
    values = batch.evaluate(node)
    if np.ndim(values) != 1:
        raise FormulaError("Its input gives several columns, where a single column is needed.")
    return values


def not_finite_error(count: int) -> DataError:
    """Return the error for a transform that gave NaN or an infinity in so many rows."""
    return DataError(
        f"It is infinite or undefined in {count:,} row{'s' * (count != 1)} whose inputs are "
        "present. Leave those rows out, or change the transform."
    )
