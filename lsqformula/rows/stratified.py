"""Random folds that keep the share of a yes-or-no response, so that none lacks the rare outcome.

A scheme is a value for `cv=`. Its splits give each row a key, which is its fold, or for a holdout 1
if it is tested and 0 if not.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from lsqformula import parallel
from lsqformula.data.dtypes import Array
from lsqformula.formula.evaluate import Batch
from lsqformula.formula.expression import Node
from lsqformula.rows.rows import Rows
from lsqformula.rows.splits import Holdout, KFold, LookupKeys, Scheme, Split

# Stratified folds hold a key for each row. Past so many rows, chance alone keeps the share.
_MOST_ROWS = 1_000_000
_BATCH_ROWS = 1 << 16


def stratified(scheme: Scheme, response: Node) -> Scheme:
    """Return the scheme with its rows dealt within each outcome, if it deals rows at random."""
    if not (isinstance(scheme, Holdout) or (isinstance(scheme, KFold) and scheme.shuffle)):
        return scheme
    return Stratified(scheme, response, horizons=scheme.horizons, original=scheme.original)


@dataclass(frozen=True, eq=False)
class Stratified(Scheme):
    """The folds of a random scheme, with each outcome's rows dealt evenly among them."""

    plain: KFold | Holdout
    response: Node

    def splits(self, rows: Rows) -> list[Split]:
        """Return the plain scheme's splits, with keys that are balanced within each outcome.

        The rows are shuffled, then sorted by outcome, and then dealt their keys in turn.
        """
        splits = self.plain.splits(rows)
        size = rows.count()
        if size > _MOST_ROWS:
            return splits
        outcomes = self._outcomes(rows, size)
        balanced = []
        for repeat, split in enumerate(splits):
            shuffled = np.random.default_rng([self.plain.seed, repeat]).permutation(size)
            keys = np.empty(size, np.min_scalar_type(split.keys.count))
            keys[shuffled[outcomes[shuffled].argsort(kind="stable")]] = self._deal(size)
            balanced.append(split._replace(keys=LookupKeys(keys, split.keys.count)))
        return balanced

    def _outcomes(self, rows: Rows, size: int) -> Array:
        """Return 0 for each failure, 1 for a success, 2 for a share, and 3 for a row not in use."""
        response = self.response

        def task(batches: Iterator[Batch]) -> list[tuple[Array, Array]]:
            return [(b.table.start + b.positions(), b.evaluate(response)) for b in batches]

        outcomes = np.full(size, 3, np.int8)
        for positions, y in rows.reduce(task, parallel.extend, _BATCH_ROWS):
            outcomes[positions] = np.where((y == 0) | (y == 1), y, 2)
        return outcomes

    def _deal(self, size: int) -> Array:
        """Return a sequence of keys, any stretch of which has its fair share of each."""
        if isinstance(self.plain, KFold):
            return np.arange(size) % self.plain.k
        return np.diff(np.rint(self.plain.share * np.arange(size + 1)))

    def inner(self) -> Scheme | None:
        """Return the plain scheme's folds for use within a fold, stratified too."""
        inner = self.plain.inner()
        return replace(self, plain=inner) if isinstance(inner, KFold) else None

    def __str__(self) -> str:
        return f"{self.plain}, stratified"
