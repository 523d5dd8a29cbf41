"""Statistics of an expression over the rows in use, from blocks that merge."""

import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from typing import NamedTuple, Protocol, Self, TypeVar

import numpy as np
import pandas as pd

from lsqformula import limits, parallel
from lsqformula.data import quantiles
from lsqformula.data.dtypes import Array, Kind, agree_to_nine_digits
from lsqformula.errors import DataError, FormulaError, check_limit
from lsqformula.formula.evaluate import Batch, Table
from lsqformula.formula.expression import Node

T = TypeVar("T")
_BLOCK_ROWS = 32_768


class Scan(Protocol):
    """The rows in use, which can be passed over again and again."""

    @property
    def lazy(self) -> bool: ...

    @property
    def vetted(self) -> bool:
        """Whether these rows are part of some whose text was already checked."""

    def kind(self, name: str) -> Kind: ...

    def count(self) -> int:
        """The number of rows, in use or not. From then on, each table knows its `start`."""

    def needing(self, nodes: Sequence[Node]) -> Self:
        """The same, without the rows that lack any of these inputs."""

    def keeping(self, keep: Callable[[Table], Array]) -> Self:
        """The same, with only the rows that `keep` marks in each table."""

    def first_partition(self) -> Self: ...

    def first_rows(self, count: int) -> Batch:
        """About `count` rows, spread over the first partition that has any."""

    def reduce(
        self, task: Callable[[Iterator[Batch]], T], merge: Callable[[T, T], T], size: int
    ) -> T: ...


class Moments(NamedTuple):
    """The count, mean, spread and range of some values."""

    rows: int
    mean: float
    squares: float  # about the mean
    low: float
    high: float

    def merge(self, other: "Moments") -> "Moments":
        count, gap = self.rows + other.rows, other.mean - self.mean
        share = other.rows / max(count, 1)
        squares = self.squares + other.squares + gap * gap * self.rows * share
        low, high = min(self.low, other.low), max(self.high, other.high)
        return Moments(count, self.mean + gap * share, squares, low, high)


def not_finite(count: int) -> DataError:
    return DataError(
        f"It is infinite or undefined in {count:,} row{'s' * (count != 1)} whose inputs are "
        "present. Leave those rows out, or change the transform."
    )


def _column(batch: Batch, node: Node) -> Array:
    values = batch.evaluate(node)
    if np.ndim(values) != 1:
        raise FormulaError("It takes a single column here.")
    return values


def moments_of(scan: Scan, nodes: Sequence[Node]) -> list[tuple[Moments, int]]:
    """Each expression's moments and its count of values that are not finite, in one pass."""
    nothing = Moments(0, 0.0, 0.0, np.inf, -np.inf)

    def of(values: Array) -> tuple[Moments, int]:
        if not len(values):
            return nothing, 0
        low, high = float(values.min()), float(values.max())
        if not np.isfinite([low, high]).all():
            return nothing, int(np.count_nonzero(~np.isfinite(values)))
        with np.errstate(over="ignore", invalid="ignore"):
            mean = float(values.mean())
            centred = values - mean
            return Moments(len(values), mean, float(centred @ centred), low, high), 0

    def merge(
        a: list[tuple[Moments, int]], b: list[tuple[Moments, int]]
    ) -> list[tuple[Moments, int]]:
        return [(x.merge(y), i + j) for (x, i), (y, j) in zip(a, b)]

    def task(blocks: Iterator[Batch]) -> list[tuple[Moments, int]]:
        return reduce(merge, ([of(_column(batch, node)) for node in nodes] for batch in blocks))

    return scan.reduce(task, merge, _BLOCK_ROWS)


class Statistics:
    """One expression's values, as the statistics that terms learn from. Most take a pass."""

    def __init__(self, scan: Scan, node: Node, moments: Callable[[Node], Moments]) -> None:
        self.scan, self.node, self._moments = scan, node, moments

    @property
    def moments(self) -> Moments:
        return self._moments(self.node)

    def first_values(self) -> Array:
        """Some values from all over the first partition, without a pass."""
        values = _column(self.scan.first_rows(1_024), self.node)
        values = values[np.isfinite(values)]
        if len(values) and agree_to_nine_digits(values.min(), values.max()):
            _ = self.moments  # which raises if all the rows differ only by rounding
        return values

    def counts(self) -> pd.Series:
        """How many rows have each distinct value, in the order of first sight."""
        node = self.node

        def count(batch: Batch) -> pd.Series:
            codes, values, _ = batch.table.coded(node)
            codes = batch.of(codes)
            found = pd.Series(np.bincount(codes[codes >= 0], minlength=len(values)), values)
            return found[found > 0]

        def add(a: pd.Series, b: pd.Series) -> pd.Series:
            return pd.concat([a, b]).groupby(level=0, sort=False).sum()

        return self.scan.reduce(lambda blocks: reduce(add, map(count, blocks)), add, sys.maxsize)

    def gather(self, function: Callable[[Array], T]) -> list[T]:
        """A function of each block's values."""
        return _gather(self.scan, [self.node], [function])[0]

    def mean_of(self, basis: Callable[[Array], Array]) -> Array:
        """The mean of each column of a basis."""
        return np.sum(self.gather(lambda x: basis(x).sum(axis=1)), axis=0) / self.moments.rows

    def quantiles(
        self, levels: Array, low: float = -np.inf, high: float = np.inf, distinct: bool = False
    ) -> Array:
        """Exact quantiles of the values, or of the distinct values, between two bounds."""
        if not len(levels):
            return np.zeros(0)
        bounded = low > self.moments.low or high < self.moments.high

        def within(x: Array) -> Array:
            return x[(low <= x) & (x <= high)] if bounded else x

        if self.scan.lazy and not distinct:
            (found,) = _streamed_quantiles(self.scan, [self.node], levels, within)
            if np.isnan(found).any():
                raise _no_values()
            return found
        values = self._distinct(within) if distinct else np.concatenate(self.gather(within))
        if not len(values):
            raise _no_values()
        return np.quantile(values, levels, overwrite_input=True)

    def _distinct(self, within: Callable[[Array], Array]) -> Array:
        node, lazy = self.node, self.scan.lazy

        def union(parts: list[Array], more: list[Array]) -> list[Array]:
            parts = parts + more
            if sum(map(len, parts[1:])) < len(parts[0]):
                return parts
            values = np.unique(np.concatenate(parts))
            if lazy:
                what = "Its knots depend on at least {} distinct values"
                check_limit(len(values), limits.STREAMED_DISTINCT, what, "Give knots=.")
            return [values]

        def task(blocks: Iterator[Batch]) -> list[Array]:
            return [np.unique(within(_column(batch, node))) for batch in blocks]

        return np.unique(np.concatenate(self.scan.reduce(task, union, _BLOCK_ROWS)))


def medians_of(scan: Scan, nodes: Sequence[Node]) -> list[float]:
    """The median of each expression's finite values, or NaN if it has none."""

    def finite(x: Array) -> Array:
        return x[np.isfinite(x)]

    if scan.lazy:
        return [float(q[0]) for q in _streamed_quantiles(scan, nodes, np.array([0.5]), finite)]
    columns = (np.concatenate(_gather(scan, [node], [finite])[0]) for node in nodes)
    return [float(np.median(x, overwrite_input=True)) if len(x) else np.nan for x in columns]


def _gather(
    scan: Scan, nodes: Sequence[Node], functions: Sequence[Callable[[Array], T]]
) -> list[list[T]]:
    """For each expression, its own function of each block's values, in one pass."""

    def task(blocks: Iterator[Batch]) -> list[list[T]]:
        return [[f(_column(batch, node)) for node, f in zip(nodes, functions)] for batch in blocks]

    return list(map(list, zip(*scan.reduce(task, parallel.extend, _BLOCK_ROWS))))


def _streamed_quantiles(
    scan: Scan, nodes: Sequence[Node], levels: Array, within: Callable[[Array], Array]
) -> list[Array]:
    def gather(functions: Sequence[Callable[[Array], T]]) -> list[list[T]]:
        return _gather(scan, nodes, [partial(after, function) for function in functions])

    def after(function: Callable[[Array], T], x: Array) -> T:
        return function(within(x))

    return quantiles.in_two_passes(gather, len(nodes), levels)


def _no_values() -> DataError:
    return DataError("No value lies between its bounds. Widen lower_bound= and upper_bound=.")
