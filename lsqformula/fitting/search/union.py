"""One design that holds the columns of many, so that each one's Gram is part of one Gram.

A design says which columns a formula has, and a Gram is the matrix of their weighted cross-products
with the constant and the response. A block column is a column's number in that Gram, and a piece is
a run of one term's columns. An absorbed category has no columns, but sums for each level. A Problem
is a design on some rows, and a learner makes designs by finding levels and knots in those rows.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from lsqformula.formula.coding import Piece
from lsqformula.formula.design import ABSORBED_LEVELS, Design, Storage
from lsqformula.formula.formula import Formula
from lsqformula.formula.learn import Learner
from lsqformula.linalg.block import Combination
from lsqformula.linalg.precise import Array
from lsqformula.rows.rows import Rows
from lsqformula.solving.problem import Problem, with_origin
from lsqformula.solving.unseen import keeps_coding

# A stepwise search asks about each formula for one step, and would otherwise keep them all.
_REMEMBERED = 2_000
_LACKING = -1  # in place of a column that the union does not have


class Union:
    """The columns of some formulas that share their intercept, offsets and absorbed category.

    The columns of `largest` are included too, for formulas that will be asked about later.
    """

    def __init__(
        self,
        learner: Learner[Rows],
        formulas: Sequence[Formula],
        storage: Storage,
        largest: Formula | None = None,
    ) -> None:
        self._learner = learner
        self._storage = storage
        self.rows = learner.scan
        self._designs: dict[Formula, Design] = {}
        spare = [] if largest is None else self.design_of(largest).pieces
        spare = [p for p in spare if p.width < ABSORBED_LEVELS or storage != "absorbed"]
        designs = list(map(self.design_of, formulas))
        alone = len(designs) == 1 and not spare
        merged = designs[0] if alone else _merged(designs, spare, self.rows)
        self.design = with_origin(merged, self.rows)
        self._column_of: dict[Hashable, int] = {}  # by a column's identity
        self._columns: dict[Piece, list[int]] = {}
        for piece, start, _ in reversed(merged.layout.placed):
            self._column_of |= zip(piece.identities, range(start, start + piece.width))

    def design_of(self, formula: Formula) -> Design:
        """Return a formula's own design, on the rows that the union was learned from."""
        if formula not in self._designs:
            if len(self._designs) > _REMEMBERED:
                self._designs.clear()
            self._designs[formula] = self._learner.design(formula, self._storage)
        return self._designs[formula]

    def columns(self, formula: Formula) -> Array | None:
        """Return a formula's block columns in the union, or None if the union lacks some."""
        design = self.design_of(formula)
        absorbed_alone, absorbed = (
            [p.term for p in either.absorbed_pieces] for either in (design, self.design)
        )
        if absorbed_alone != absorbed:
            return None
        positions = [0] if design.intercept and not design.absorbs_constant else []
        for piece in _own_pieces(design):
            positions += self._columns_of_piece(piece)
        if _LACKING in positions:
            return None
        # Two terms may share a column, which is solved for once.
        return np.array(list(dict.fromkeys(positions)), np.intp)

    def _columns_of_piece(self, piece: Piece) -> list[int]:
        """Return the union's block column for each of a piece's, or else `_LACKING`."""
        if piece not in self._columns:
            self._columns[piece] = [self._column_of.get(key, _LACKING) for key in piece.identities]
        return self._columns[piece]

    def keeps_codings(self, formulas: Sequence[Formula], train: Problem) -> bool:
        """Return whether each formula, learned on a fold's rows, would only lose indicators."""
        counts = {id(c.levels): n for c, n in zip(self.design.categories, train.level_counts)}
        return all(
            keeps_coding(design, [counts[id(coding.levels)] for coding in design.categories])
            for design in map(self.design_of, formulas)
            if design.categories and all(id(c.levels) in counts for c in design.categories)
        )

    def part(self, whole: Problem, formula: Formula, by_key: bool) -> tuple[Problem, Array | None]:
        """Return a formula's own Problem on the rows of `whole`, and its columns in the union.

        Its Gram is a sub-block of the union's, and is kept by fold if `by_key`. If the union lacks
        its columns, or shifts one that it holds sparse, the Problem makes its own pass and the
        columns are None.
        """
        design = self.design_of(formula)
        keys = whole.keys if by_key else None
        index = self.index(design) if self.columns(formula) is not None else None
        if index is None or self.design.shift[index[design.layout.dense :]].any():
            return Problem(with_origin(design, whole.rows), whole.rows, keys, whole.plan), None
        design = design.with_origin(self.design.shift[index], self.design.scale[index])
        chosen = None if keys is None else whole.chosen
        part = Problem(design, whole.rows, keys, whole.plan, chosen=chosen)
        return part.with_gram((whole.gram if keys is None else whole.keyed).part(index)), index

    def index(self, design: Design) -> Array:
        """Return the union's block column for each of a design's. Any serves for the spare."""
        index = np.zeros(design.layout.size, np.intp)
        index[design.layout.targets] = self.design.layout.targets
        for piece, start, _ in design.layout.placed:
            index[start : start + piece.width] = self._columns_of_piece(piece)
        return index

    def widened(self, combination: Combination, index: Array) -> Combination:
        """Move weights on a part's columns to the union's, to score them on its test Gram."""
        matrix = np.zeros((self.design.layout.size, len(combination)))
        np.add.at(matrix, index, combination.matrix)
        return Combination(matrix, combination.offsets)


def _own_pieces(design: Design) -> list[Piece]:
    """Return the pieces that have columns, which are all but an absorbed category."""
    return [piece for piece in design.pieces if piece not in design.absorbed_pieces]


def _merged(designs: Sequence[Design], spare: Sequence[Piece], rows: Rows) -> Design:
    """Return one design with every column of some designs and of some spare pieces."""
    offered = dict.fromkeys([*spare, *(piece for d in designs for piece in _own_pieces(d))])
    absorbed = designs[0].absorbed_pieces
    pieces = list(absorbed)
    absorbs = 0 if pieces else None
    together = tuple(range(len(designs[0].absorbs_random)))
    known: set[Hashable] = set()
    # Widest first, since a polynomial or a set of lags holds its narrower relatives.
    for piece in sorted(offered, key=lambda piece: -piece.width):
        if piece not in absorbed and not (piece.width and known.issuperset(piece.identities)):
            # Random effects that meet only here belong to no one term.
            pieces.append(replace(piece, correlated="") if piece.correlated else piece)
            known.update(piece.identities)
    merged = replace(designs[0], pieces=tuple(pieces), kinds=rows.kinds, storage="sparse")
    return replace(merged, absorbs=absorbs, absorbs_together=together)
