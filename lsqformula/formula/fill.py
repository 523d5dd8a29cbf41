"""Filling of the model matrix, one block of rows at a time.

A `Batch` is a run of the data's rows, and a block is the model matrix on those rows. It is held
transposed, so that each column of the design is contiguous. Wide sets of indicators and splines are
not written out: each row gives just its nonzero entries.

A design lists the model's columns. A coding is the columns of one factor, and a piece those of one
term: all products of its codings' columns. A row's code is the position of its level. An absorbed
category has no columns, so a block holds only its codes. The spare column is a last one that no
coefficient reads.
"""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np

from lsqformula.data.dtypes import Array
from lsqformula.errors import DataError
from lsqformula.formula.coding import Coding, Piece
from lsqformula.formula.design import Design
from lsqformula.formula.evaluate import Batch
from lsqformula.formula.expression import children, sparse_form
from lsqformula.formula.random_terms import RandomTerm

# One nonzero of each row: the block column that it is in, and its value (None for 1).
Entry = tuple[Array, Array | None]


class Filler:
    """Writes a design's columns for blocks of rows, into one buffer that each block overwrites."""

    def __init__(self, design: Design, targets: bool = True) -> None:
        self.design = design
        self.targets = targets  # whether to write the responses too
        self._buffer = np.empty(0)
        self._width = design.layout.dense if targets else int(design.layout.targets[0])
        self._moved = [position for position in design.shifted_columns if position < self._width]

    @np.errstate(all="ignore")  # the caller finds and explains what is not finite
    def __call__(
        self, batch: Batch, out: Array | None = None
    ) -> tuple[Array, list[Entry], Array | None]:
        """Return a block's dense columns, its sparse entries, and its absorbed levels.

        The dense columns have the shape (columns, rows), and are shifted and scaled as the design
        says. The entries end with those of correlated random effects, one for each variable.
        """
        design = self.design
        layout = design.layout
        width = self._width
        if out is None:
            if len(self._buffer) < width * batch.size:
                # A little room to spare, as blocks differ slightly in size.
                self._buffer = np.empty(width * (batch.size + batch.size // 64 + 1))
            out = self._buffer[: width * batch.size].reshape(width, batch.size)
        out[0] = 1.0
        values = _Values(batch)
        entries = []
        for coding in design.categories:  # refuses new levels, even in a piece with no columns
            values.codes(coding)
        copied, computed = design.copied_and_computed
        for start, columns in copied.items():
            batch.copy(tuple(columns), out[start : start + len(columns)])
        for piece, start, sparse in computed:
            if sparse:
                entries += _entries(piece, values, start, layout.size - 1)
            else:
                _write(piece, values, out[start : start + piece.width])
        for term, table in design.correlated_columns.items():
            entries += zip(table.take(_level_of(term, values), axis=1), variables([term], batch))
        if self.targets:
            for position, (_, node) in zip(layout.targets, design.targets):
                batch.write(node, out[position])
        for position in self._moved:
            out[position] -= design.shift[position]
            if design.scale[position] != 1:
                out[position] *= design.scale[position]
        return out, entries, _levels(design, values)


class _Values:
    """Each factor's values on a block, computed once however many terms hold it."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self._known: dict[object, Any] = {}

    def codes(self, coding: Coding) -> Array:
        """Return the position of each row's level, refusing any level that was not learned."""
        key = id(coding.levels)
        if key not in self._known:
            codes = self._known[key] = coding.codes(self.batch)
            if len(codes) and codes.min() < 0:
                raise DataError(
                    f"The term {coding.name} has a level that an earlier pass did not show. The "
                    "source must give the same rows each time."
                )
        return self._known[key]

    def numbers(self, coding: Coding) -> Array:
        """Return a coding's values, of shape (columns, rows) and in any numeric dtype.

        A category gives its contrasts' values or its indicators. A number or a basis is evaluated
        once, however many terms hold it.
        """
        if coding.matrix is not None:
            return coding.matrix.take(self.codes(coding), axis=1)
        if coding.levels is not None:
            assert coding.picks is not None
            codes = self.codes(coding)
            return codes == coding.picks.astype(codes.dtype)[:, None]
        key = id(coding.node)
        if key not in self._known:
            self._known[key] = self.batch.stored(coding.node)
        values = self._known[key]
        picks = coding.picks
        return values[None] if picks is None else values[picks[0] : picks[-1] + 1]

    def entries(self, coding: Coding) -> list[tuple[Any, Array | None]]:
        """Return a coding's nonzero entries, with its own columns numbered from 0."""
        if coding.indicators:
            return [(self.codes(coding), None)]
        sparse = sparse_form(coding.node)
        if sparse is None:
            return list(enumerate(self.numbers(coding).astype(float, copy=False)))
        key = "entries", id(coding.node)
        if key not in self._known:
            self._known[key] = sparse(*map(self.batch.evaluate, children(coding.node)))
        return list(zip(*self._known[key]))


def _levels(design: Design, values: _Values) -> Array | None:
    """Return each row's absorbed level. Several effects give the shape (effects, rows)."""
    codes = [values.codes(coding) for coding in design.absorbed_codings]
    if len(codes) < 2:
        return codes[0] if codes else None
    levels = np.empty((len(codes), values.batch.size), np.intp)
    for level, start, out in zip(codes, design.level_starts, levels):
        np.add(level, start, out=out, dtype=np.intp)
    return levels


def _level_of(term: RandomTerm, values: _Values) -> Array:
    """Return each row's level of a random term. An unseen one comes after those that it has.

    A term may be grouped by several categories, whose codes are combined into one number.
    """
    codes = [values.codes(coding) for coding in term.groups]
    widths = [coding.width for coding in term.groups]
    seen = np.all([level < width for level, width in zip(codes, widths)], axis=0)
    return np.where(seen, np.ravel_multi_index(codes, widths, "clip", "F"), term.levels)


@np.errstate(all="ignore")
def variables(terms: Sequence[RandomTerm], batch: Batch) -> Array:
    """Return what the effects of some random terms multiply, as (variables, rows)."""
    values = _Values(batch)
    out = np.empty((sum(term.width for term in terms), batch.size))
    start = 0
    for piece in (piece for term in terms for piece in term.variables):
        if piece.codings:
            _write(piece, values, out[start : start + piece.width])
        else:
            out[start] = piece.scale
        start += piece.width
    return out


def _write(piece: Piece, values: _Values, out: Array) -> None:
    """Put a piece's columns in the rows of `out`.

    `out` has the shape (columns, rows). The first coding's columns are written, and then multiplied
    by each column of the next, so that the first factor varies fastest.
    """
    first, *others = piece.codings
    done = first.width
    if first.picks is None and not others:
        values.batch.write(first.node, out[0])
    else:
        out[:done] = values.numbers(first)
    for coding in others:
        # Backwards, so that the columns being multiplied are overwritten last.
        for k, column in reversed(list(enumerate(values.numbers(coding)))):
            column = column.astype(float, copy=False)  # once, and not for each row of the product
            np.multiply(out[:done], column, out=out[k * done : (k + 1) * done])
        done *= coding.width
    if piece.scale != 1:
        out *= piece.scale


def _entries(piece: Piece, values: _Values, start: int, spare: int) -> list[Entry]:
    """Return a piece that is mostly zeros as entries: each row's column, and its value there.

    A column that is not picked, such as a baseline, is the spare one, and so is its product with
    any other.
    """

    def placed(coding: Coding, origin: int, stride: int) -> list[Entry]:
        """Return one coding's entries, with its column k at `origin + k * stride`."""
        nonzeros = values.entries(coding)
        if not (coding.indicators or (sparse_form(coding.node) and not coding.penalised)):
            return [(origin + (at if stride == 1 else at * stride), row) for at, row in nonzeros]
        assert coding.picks is not None
        columns = np.full(coding.level_count or int(coding.picks[-1]) + 2, spare, np.intp)
        columns[coding.picks] = np.arange(origin, origin + coding.width * stride, stride)
        return [(columns.take(at, mode="clip"), row) for at, row in nonzeros]

    first, *others = piece.codings
    scale = None if piece.scale == 1 else np.full(values.batch.size, piece.scale)
    entries = [(at, _times(scale, row)) for at, row in placed(first, start, 1)]
    stride = first.width
    for coding in others:
        pairs = product(entries, placed(coding, 0, stride))
        entries = [(np.minimum(i + j, spare), _times(a, b)) for (i, a), (j, b) in pairs]
        stride *= coding.width
    return entries


def _times(a: Array | None, b: Array | None) -> Array | None:
    """Multiply the values of two entries, where None stands for ones."""
    return b if a is None else a if b is None else a * b
