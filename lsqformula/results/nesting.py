"""Nested categories, as in `kind / item`, where each kind has items of its own.

Most combinations of their levels do not exist. Like emmeans, an adjusted mean averages over the
items that each kind has, and then over the kinds.

A *design* is a formula with its levels learned, and a *coding* is one factor's columns in it. A
*cell* is a combination of levels, and a *reference grid* has a row for each cell to predict at.
"""

from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

import numpy as np

from lsqformula.formula.coding import Coding
from lsqformula.formula.design import Design
from lsqformula.formula.evaluate import Batch
from lsqformula.linalg.precise import Array
from lsqformula.rows.rows import Rows

_BATCH_ROWS = 1 << 18


class Nest(NamedTuple):
    """One category nested within some others, with the cells that exist."""

    factors: tuple[str, ...]  # the outer categories' names, then the inner one's
    cells: Array  # the combinations of their levels that have rows, as `_cells` numbers them

    def codings(self, design: Design) -> list[Coding]:
        return _codings(design, self.factors)

    def weights(self, design: Design, grid: Batch, averaged: bool) -> Array:
        """Return the weight of each row of a reference grid: 0 if its cell does not exist, or 1.

        If the inner category is `averaged`, the cells within one outer cell share that 1 equally.
        """
        codings = self.codings(design)
        cells = _cells(codings, grid)
        exists = np.isin(cells, self.cells)
        if not averaged:
            return exists.astype(float)
        inner_levels = codings[-1].level_count
        outer = cells // inner_levels
        sizes = np.bincount(np.unique(cells[exists]) // inner_levels, minlength=outer.max() + 1)
        return exists / np.maximum(sizes[outer], 1)


def find_nests(design: Design, rows: Rows) -> list[Nest]:
    """Return the design's nests, finding the cells that have rows in one pass.

    A category is nested in those that are in every term that holds it, and in some other term too.
    """
    terms_of: dict[str, set[str]] = {}
    for piece in design.pieces:
        for coding in piece.codings:
            if coding.levels is not None and not piece.penalised:
                terms_of.setdefault(coding.name, set()).add(piece.term)
    nested = []
    for inner, terms in terms_of.items():
        outer = [name for name in terms_of if terms < terms_of[name]]
        if outer:
            nested.append((*outer, inner))
    if not nested:
        return []
    codings = [_codings(design, factors) for factors in nested]

    def cells_in(batch: Batch) -> list[Array]:
        return [np.unique(_cells(of_nest, batch)) for of_nest in codings]

    def merge(a: list[Array], b: list[Array]) -> list[Array]:
        return list(map(np.union1d, a, b))

    def task(batches: Iterator[Batch]) -> list[Array]:
        return reduce(merge, map(cells_in, batches))

    return list(map(Nest, nested, rows.reduce(task, merge, _BATCH_ROWS)))


def _codings(design: Design, names: tuple[str, ...]) -> list[Coding]:
    """Look up the codings of some categories by name."""
    by_name = {c.name: c for c in design.codings if c.levels is not None and not c.shrunk}
    return [by_name[name] for name in names]


def _cells(codings: list[Coding], batch: Batch) -> Array:
    """Number each row's combination of levels, with the last category varying fastest."""
    codes = tuple(coding.codes(batch) for coding in codings)
    return np.asarray(np.ravel_multi_index(codes, [coding.level_count for coding in codings]))
