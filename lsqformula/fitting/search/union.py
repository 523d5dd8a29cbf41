"""One design that holds the columns of many, so that each is a sub-block of one Gram."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lsqformula.formula.design import Design, Piece
from lsqformula.linalg.precise import Array
from lsqformula.rows.sample import Sample
from lsqformula.solving.problem import Problem


class Union:
    """The designs share their intercept, offsets and eliminated category.

    `spare` pieces are included for designs that will be asked about later.
    """

    def __init__(self, designs: Sequence[Design], spare: Sequence[Piece], sample: Sample) -> None:
        merged = designs[0] if len(designs) == 1 and not spare else _merged(designs, spare, sample)
        self.problem = Problem.centred(merged, sample)
        self._at: dict[Any, int] = {}
        self._columns: dict[Piece, list[int]] = {}
        for piece, start, _ in reversed(merged.layout.placed):
            self._at.update(zip(piece.identities, range(start, start + piece.width)))

    def holds(self, design: Design) -> bool:
        return all(-1 not in self._of(piece) for piece in _own_pieces(design))

    def columns(self, design: Design) -> Array:
        """A design's block columns in the union."""
        found = [0] if design.intercept and not design.eliminated else []
        for piece in _own_pieces(design):
            found += self._of(piece)
        return np.array(list(dict.fromkeys(found)), np.intp)

    def _of(self, piece: Piece) -> list[int]:
        if piece not in self._columns:
            self._columns[piece] = [self._at.get(key, -1) for key in piece.identities]
        return self._columns[piece]


def _own_pieces(design: Design) -> list[Piece]:
    return [piece for piece in design.pieces if piece is not design.eliminated]


def _merged(designs: Sequence[Design], spare: Sequence[Piece], sample: Sample) -> Design:
    offered = dict.fromkeys([*spare, *(piece for d in designs for piece in _own_pieces(d))])
    eliminated = designs[0].eliminated
    pieces, known = [eliminated] if eliminated else [], set[Any]()
    # Widest first, since a polynomial or a set of lags holds its narrower relatives.
    for piece in sorted(offered, key=lambda piece: -piece.width):
        if not (piece.width and known.issuperset(piece.identities)):
            pieces.append(piece)
            known.update(piece.identities)
    merged = replace(designs[0], pieces=tuple(pieces), kinds=sample.kinds)
    return merged if eliminated else replace(merged, storage="sparse")
