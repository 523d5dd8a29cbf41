"""Nested categories, as in `kind / item`, where each kind has items of its own.

Most combinations of their levels do not exist. Like emmeans, an adjusted mean averages over the
items that each kind has, and then over the kinds.
"""

from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

import numpy as np

from lsqformula.formula.design import Coding, Design
from lsqformula.formula.evaluate import Batch
from lsqformula.linalg.precise import Array
from lsqformula.rows.rows import Rows

_BATCH_ROWS = 1 << 18


class Nest(NamedTuple):
    """One category within some others."""

    factors: tuple[str, ...]  # the outer categories' names, then the inner one's
    cells: Array  # the combinations of their levels that have rows, as `_cells` numbers them

    def codings(self, design: Design) -> list[Coding]:
        return _codings(design, self.factors)

    def weights(self, design: Design, grid: Batch, averaged: bool) -> Array:
        """For rows of a reference grid: 0 in a cell that does not exist, else 1; or if the inner
        category is `averaged`, an equal share for each of the levels that its outer cell has."""
        codings = self.codings(design)
        cells = _cells(codings, grid)
        exists = np.isin(cells, self.cells)
        if not averaged:
            return exists.astype(float)
        outer, count = cells // codings[-1].level_count, codings[-1].level_count
        sizes = np.bincount(np.unique(cells[exists]) // count, minlength=outer.max() + 1)
        return exists / np.maximum(sizes[outer], 1)


def find_nests(design: Design, rows: Rows) -> list[Nest]:
    """The design's nests, with their cells from one pass.

    A category is nested in those that are in every term that holds it, and in some other term too.
    """
    terms: dict[str, set[str]] = {}
    for piece in (piece for piece in design.pieces if not piece.penalised):
        for coding in (coding for coding in piece.codings if coding.levels is not None):
            terms.setdefault(coding.name, set()).add(piece.term)
    nested = [
        (*outer, name)
        for name, own in terms.items()
        if (outer := [other for other in terms if own < terms[other]])
    ]
    codings = [_codings(design, factors) for factors in nested]

    def merge(a: list[Array], b: list[Array]) -> list[Array]:
        return list(map(np.union1d, a, b))

    def of(batch: Batch) -> list[Array]:
        return [np.unique(_cells(own, batch)) for own in codings]

    def task(batches: Iterator[Batch]) -> list[Array]:
        return reduce(merge, map(of, batches))

    return list(map(Nest, nested, rows.reduce(task, merge, _BATCH_ROWS))) if nested else []


def _codings(design: Design, names: tuple[str, ...]) -> list[Coding]:
    by_name = {c.name: c for c in design.codings if c.levels is not None and not c.shrunk}
    return [by_name[name] for name in names]


def _cells(codings: list[Coding], batch: Batch) -> Array:
    """A number for each row's combination of levels, in which the last varies fastest."""
    codes = tuple(coding.codes(batch) for coding in codings)
    return np.asarray(np.ravel_multi_index(codes, [coding.level_count for coding in codings]))
