"""What a term can learn from a column: its moments, quantiles, levels or a sample.

`Statistics` is the one way to ask. Each answer is merged from summaries of blocks of rows, so it
is the same for a frame and for a lazy source.

A node is the expression whose values are summarised. A `Scan` is the rows in use, and a pass reads
them all once, in blocks, which are also called batches. A lazy source, such as a file, is read
again for each pass, a partition at a time.
"""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pandas as pd

from lsqformula import limits
from lsqformula.data import quantiles
from lsqformula.data.dtypes import LABELS, Array, agree_to_nine_digits
from lsqformula.errors import DataError, check_limit
from lsqformula.formula import levels, sampling, scanning
from lsqformula.formula.evaluate import Batch, Table
from lsqformula.formula.expression import Node, describe, inputs
from lsqformula.parallel import cached_property

T = TypeVar("T")
_BLOCK_ROWS = 32_768
_FIRST_VALUES = 1_024


class Moments(NamedTuple):
    """The count, mean, spread and range of some values."""

    rows: int = 0
    mean: float = 0.0
    squares: float = 0.0  # about the mean
    low: float = np.inf
    high: float = -np.inf
    non_finite: int = 0  # the count of NaNs and infinities; with any, the rest means nothing

    @classmethod
    def of(cls, values: Array) -> "Moments":
        """Return the moments of one block's values."""
        if not len(values):
            return cls()
        low, high = float(values.min()), float(values.max())
        if not np.isfinite([low, high]).all():
            return cls(non_finite=int(np.count_nonzero(~np.isfinite(values))))
        with np.errstate(over="ignore", invalid="ignore"):
            mean = float(values.mean())
            centred = values - mean
            return cls(len(values), mean, float(centred @ centred), low, high)

    def merge(self, other: "Moments") -> "Moments":
        """Pool two sets of values, by the formula of Chan, Golub and LeVeque (1979)."""
        rows = self.rows + other.rows
        gap = other.mean - self.mean
        share = other.rows / max(rows, 1)
        return Moments(
            rows,
            self.mean + gap * share,
            self.squares + other.squares + gap * gap * self.rows * share,
            min(self.low, other.low),
            max(self.high, other.high),
            self.non_finite + other.non_finite,
        )


class SharedPasses:
    """A cache of statistics, which lets the terms of a formula share their passes over the rows.

    `peers` gives the expressions that terms are yet to learn from. When one term asks for a
    statistic, the same pass can find it for them too.
    """

    def __init__(self, peers: Callable[[], Iterable[Node]]) -> None:
        self._peers = peers
        self._known: dict[tuple[object, Node], Any] = {}

    def find(
        self,
        statistic: Callable[[scanning.Scan, Sequence[Node]], Sequence[T]],
        scan: scanning.Scan,
        node: Node,
        shares: Callable[[Node], bool],
    ) -> T:
        """Return a statistic of one expression, and keep it for the peers that `shares` accepts."""
        if (statistic, node) not in self._known:
            peers = (peer for peer in self._peers() if (statistic, peer) not in self._known)
            wanted = list(dict.fromkeys([node, *filter(shares, peers)]))
            for asked, result in zip(wanted, statistic(scan, wanted)):
                self._known[statistic, asked] = result
        return self._known[statistic, node]


class Statistics:
    """The statistics of one expression, `node`, over the rows in use that have a value for it.

    Most take a pass over the rows.
    """

    def __init__(self, node: Node, rows: scanning.Scan, passes: SharedPasses) -> None:
        self.node = node
        self._rows = rows
        self._passes = passes

    @cached_property
    def scan(self) -> scanning.Scan:
        """The rows that have a value."""
        return self._rows.requiring(inputs(self.node))

    def of(self, node: Node) -> "Statistics":
        """Return the statistics of another expression, such as a function of this one."""
        return Statistics(node, self._rows, self._passes)

    # Statistics that share their pass with other terms

    @cached_property
    def moments(self) -> Moments:
        """The count, mean, spread and range. Values that are not finite are an error."""
        moments = self._passes.find(_moments, self.scan, self.node, self._has_same_rows)
        if moments.non_finite:
            raise scanning.not_finite_error(moments.non_finite)
        self._check_varies(moments.low, moments.high)
        return moments

    def finite_median(self) -> float:
        """Return the median of the finite values, or NaN if there are none."""
        return self._passes.find(_finite_medians, self._rows, self.node, self._is_numeric)

    def sorted_sample(self) -> Array:
        """Return the minimum, then a sorted sample of the values, then the maximum."""
        sample = self._passes.find(
            sampling.sorted_samples, self.scan, self.node, self._has_same_rows
        )
        if not np.isfinite(sample[[0, -1]]).all():
            _ = self.moments  # which raises, with a count of the rows
        self._check_varies(sample[0], sample[-1])
        return sample

    @cached_property
    def _table(self) -> Table:
        """One partition, which shows the kind of any expression."""
        return self._rows.sample_rows(1).table

    def _is_numeric(self, peer: Node) -> bool:
        """Return whether another expression gives numbers or times, and not labels."""
        return self._table.kind(peer) not in LABELS

    def _has_same_rows(self, peer: Node) -> bool:
        """Return whether both this expression and a numeric peer have a value in every row."""
        rows = self._rows
        return self.scan is rows and rows.requiring(inputs(peer)) is rows and self._is_numeric(peer)

    def _check_varies(self, low: float, high: float) -> None:
        """Refuse to learn from numbers that differ only by rounding, which scaling magnifies."""
        if agree_to_nine_digits(low, high) and self._table.kind(self.node) == "number":
            raise DataError(
                f"{describe(self.node)} is {high:.9g} in every row, but for rounding. Leave it out."
            )

    # Numbers

    def first_values(self) -> Array:
        """Return some finite values from all over the first partition, without a pass."""
        values = scanning.single_column(self.scan.sample_rows(_FIRST_VALUES), self.node)
        values = values[np.isfinite(values)]
        if len(values) and agree_to_nine_digits(values.min(), values.max()):
            _ = self.moments  # which raises if all the rows differ only by rounding
        return values

    def gather(self, function: Callable[[Array], T]) -> list[T]:
        """Return a function of each block's values. Any other statistic can be built on this."""
        return _gather(self.scan, self.node, function)

    def mean_of(self, basis: Callable[[Array], Array]) -> Array:
        """Return the mean of each column of a basis, which gives the shape (columns, rows)."""
        return np.sum(self.gather(lambda x: basis(x).sum(axis=1)), axis=0) / self.moments.rows

    def quantiles(
        self, levels: Array, low: float = -np.inf, high: float = np.inf, distinct: bool = False
    ) -> Array:
        """Return exact quantiles of the values, or of the distinct values, between two bounds.

        `levels` are the probabilities, from 0 to 1. A lazy source takes two passes, so that its
        values are never all in memory.
        """
        if not len(levels):
            return np.zeros(0)
        bounded = low > self.moments.low or high < self.moments.high

        def within(x: Array) -> Array:
            return x[(low <= x) & (x <= high)] if bounded else x

        if self.scan.lazy and not distinct:
            (streamed,) = _streamed_quantiles(self.scan, [self.node], levels, within)
            if not np.isnan(streamed).any():
                return streamed
        else:
            values = self._distinct(within) if distinct else np.concatenate(self.gather(within))
            if len(values):
                return np.quantile(values, levels, overwrite_input=True)
        raise DataError("No value lies between its bounds. Widen lower_bound= and upper_bound=.")

    def _distinct(self, within: Callable[[Array], Array]) -> Array:
        """Return the sorted distinct values among those that `within` keeps.

        Each block's distinct values are merged as they come, so memory grows with the distinct
        values and not with the rows.
        """
        node = self.node
        lazy = self.scan.lazy

        def task(batches: Iterator[Batch]) -> list[Array]:
            return [np.unique(within(scanning.single_column(batch, node))) for batch in batches]

        def union(parts: list[Array], more: list[Array]) -> list[Array]:
            parts = parts + more
            # Sorting only when the values have doubled keeps the total work at n log n.
            if sum(map(len, parts[1:])) < len(parts[0]):
                return parts
            values = np.unique(np.concatenate(parts))
            if lazy:
                what = "Its knots depend on at least {} distinct values"
                check_limit(len(values), limits.STREAMED_DISTINCT, what, "Give knots=.")
            return [values]

        return np.unique(np.concatenate(self.scan.reduce(task, union, _BLOCK_ROWS)))

    # Labels

    def levels(self) -> pd.Index:
        """Return the distinct values, in the order that they would have as levels."""
        return levels.distinct_values(self.scan, [self.node])[self.node].levels()

    def counts(self) -> pd.Series:
        """Return how many rows have each distinct value."""
        node = self.node

        def count(batch: Batch) -> pd.Series:
            codes, values, _ = batch.table.coded(node)
            codes = batch.of(codes)
            by_value = pd.Series(np.bincount(codes[codes >= 0], minlength=len(values)), values)
            return by_value[by_value > 0]

        def add(a: pd.Series, b: pd.Series) -> pd.Series:
            return pd.concat([a, b]).groupby(level=0, sort=False).sum()

        return scanning.summarise(self.scan, count, add, sys.maxsize)


def _moments(scan: scanning.Scan, nodes: Sequence[Node]) -> list[Moments]:
    """Return each expression's moments, from one pass."""

    def summary(batch: Batch, node: Node) -> Moments:
        return Moments.of(scanning.single_column(batch, node))

    return scanning.summarise_each(scan, nodes, summary, Moments.merge, _BLOCK_ROWS)


def _finite_medians(scan: scanning.Scan, nodes: Sequence[Node]) -> list[float]:
    """Return the median of each expression's finite values, or NaN if it has none."""

    def finite(x: Array) -> Array:
        return x[np.isfinite(x)]

    if scan.lazy:
        return [float(q[0]) for q in _streamed_quantiles(scan, nodes, np.array([0.5]), finite)]
    columns = (np.concatenate(_gather(scan, node, finite)) for node in nodes)
    return [float(np.median(x, overwrite_input=True)) if len(x) else np.nan for x in columns]


def _gather(scan: scanning.Scan, node: Node, function: Callable[[Array], T]) -> list[T]:
    """Return a function of an expression's values in each block, from one pass."""
    return scanning.collect(scan, lambda b: function(scanning.single_column(b, node)), _BLOCK_ROWS)


def _streamed_quantiles(
    scan: scanning.Scan, nodes: Sequence[Node], levels: Array, within: Callable[[Array], Array]
) -> list[Array]:
    """Return exact quantiles of the values that `within` keeps, without holding them all."""

    def gather(functions: Sequence[Callable[[Array], T]]) -> list[list[T]]:
        def results(batch: Batch) -> list[T]:
            columns = (within(scanning.single_column(batch, node)) for node in nodes)
            return [function(x) for function, x in zip(functions, columns)]

        return list(map(list, zip(*scanning.collect(scan, results, _BLOCK_ROWS))))

    return quantiles.two_pass_quantiles(gather, len(nodes), levels)
