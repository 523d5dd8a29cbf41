"""The basis in which the penalties of `s` and `shrink` terms are diagonal.

Each penalised piece is split into its interaction and the lesser effects that no other term has, as
in a smoothing spline ANOVA (Wood, Scheipl and Faraway, 2013). So s(x, z) is a whole surface when it
stands alone, and only what it adds when it stands beside s(x) and s(z).

A *design* is a formula with its levels and knots learned. A *piece* is a run of its columns: all
products of some *codings*, each of which is one factor's columns. *Block columns* are places in [1
X y]. A *curve* is the B-splines of one input, and a *margin* is one factor's basis within a tensor
product. Curves by level *depart* if another term has the same curve for all levels together, so
that they are only differences from it.
"""

from collections.abc import Hashable, Iterable, Iterator
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

from lsqformula.formula.coding import Coding, Piece
from lsqformula.formula.design import Design
from lsqformula.formula.expression import term_of
from lsqformula.formula.terms.smooths import has_own_ranges, input_of, is_curve
from lsqformula.linalg import smoothing
from lsqformula.linalg.precise import Array
from lsqformula.linalg.smoothing import Margin
from lsqformula.solving import free_lines, orthogonal

# Separate curves for up to this many levels each get their own smoothness.
_OWN_SMOOTHNESS = 20


class PenalisedBasis(NamedTuple):
    """Combinations of the penalised pieces' columns. Penalty j is λⱼ·Σᵢ patterns[j, i]·bᵢ²."""

    columns: sparse.csc_array  # (block columns, combinations)
    patterns: Array  # (penalties, combinations)
    pieces: Array  # the number of the design's piece that each combination belongs to

    @classmethod
    def of(cls, design: Design, gram: Array) -> "PenalisedBasis":
        """Build the basis from the block columns' cross-products. Their sums centre the curves."""
        parts = list(_parts(design, gram[0]))
        patterns = linalg.block_diag(np.zeros((0, 0)), *(part.patterns for part in parts))
        numbers = [design.pieces.index(part.piece) for part in parts]
        pieces = np.repeat(np.array(numbers, int), [part.basis.shape[1] for part in parts])
        columns = orthogonal.separated(design, gram, _side_by_side(parts, design.layout.size))
        return cls(columns, patterns, pieces)

    def take(self, kept: Array) -> "PenalisedBasis":
        """Return some of the combinations, without the penalties that are left with none."""
        patterns = self.patterns[:, kept]
        return PenalisedBasis(
            self.columns[:, kept], patterns[patterns.any(axis=1)], self.pieces[kept]
        )


class _Part(NamedTuple):
    """Some combinations of a piece's columns, with penalties of their own."""

    piece: Piece
    start: int
    basis: Array  # (the piece's columns, combinations)
    patterns: Array  # (penalties, combinations)


def _inputs(codings: Iterable[Coding]) -> frozenset[Hashable]:
    """Return what some codings are functions of, whatever their knots."""
    return frozenset(("curve", input_of(c)) if is_curve(c) else (c.shrunk, c.node) for c in codings)


def _parts(design: Design, totals: Array) -> Iterator[_Part]:
    """Yield the parts of each penalised piece: one for each set of its curves that no term has."""
    taken = {_inputs(piece.codings) for piece in design.pieces}
    if design.intercept or design.effects:
        taken.add(_inputs([]))
    for piece, start, _ in design.layout.placed:
        if not piece.penalised:
            continue
        shares = _shares(piece, totals[start : start + piece.width])
        curves = {c: _curve(c, shares[c]) for c in piece.codings if is_curve(c)}
        for count in range(len(curves) + 1):
            for varying in combinations(curves, count):
                inputs = _inputs(c for c in piece.codings if c in varying or c not in curves)
                if count < len(curves) and inputs in taken:
                    continue
                # Curves by level are separate, unless they depart from one that the levels share.
                departs = bool(varying) and _inputs(varying) in taken
                taken.add(inputs)
                yield _part(piece, start, {c: curves[c] for c in varying}, shares, departs)


def _part(
    piece: Piece,
    start: int,
    curves: dict[Coding, Margin],
    shares: dict[Coding, Array],
    departs: bool,
) -> _Part:
    """Return the tensor product in which `curves` vary, and the piece's other curves are flat."""
    # Curves on ranges of their own have no common average to centre.
    centred = departs and not any(map(has_own_ranges, piece.codings))
    margins = [curves[c] if c in curves else _flat(c, shares[c], centred) for c in piece.codings]
    has_few_levels = [c.indicators and 1 < c.width <= _OWN_SMOOTHNESS for c in piece.codings]
    by_level = bool(curves) and any(has_few_levels) and not departs
    own_weights_along = has_few_levels.index(True) if by_level else None
    patterns = smoothing.penalty_diagonals(
        [margin.curvature for margin in margins],
        own_weights_along,
        free_lines.are_free(piece, bool(curves), departs),
    )
    return _Part(piece, start, smoothing.tensor(margins), patterns)


def _shares(piece: Piece, totals: Array) -> dict[Coding, Array]:
    """Return each column's share of the rows, for each of a piece's codings.

    A numeric factor hides that in the sums of the piece's columns. The shares are then equal.
    """
    totals = totals.reshape([coding.width for coding in piece.codings], order="F")
    if not (totals.any() and all(c.indicators or is_curve(c) for c in piece.codings)):
        totals = np.ones_like(totals)
    return {
        coding: np.moveaxis(totals, axis, 0).reshape(coding.width, -1).sum(axis=1) / totals.sum()
        for axis, coding in enumerate(piece.codings)
    }


def _curve(coding: Coding, shares: Array) -> Margin:
    """Return a curve's basis: centred, and with its roughness penalty made diagonal."""
    penalty = term_of(coding.node).penalty
    assert penalty is not None
    on_slope, on_curvature = penalty(coding)
    return Margin.of_curve(on_slope, on_curvature, shares)


def _flat(coding: Coding, shares: Array, departs: bool) -> Margin:
    """Return the margin of a factor that has no curvature in this part.

    That is a curve's constant, or another coding's own columns. With `departs`, shrunken levels are
    centred by their `shares` of the rows, so that they average to zero.
    """
    if is_curve(coding):
        return Margin.flat(np.ones((coding.width, 1)))
    return Margin.flat(np.eye(coding.width) - (shares if departs and coding.shrunk else 0))


def _side_by_side(parts: list[_Part], size: int) -> sparse.csc_array:
    """Join the parts' bases in one sparse matrix, with a column for each basis vector.

    It has a row for each of the `size` columns of [1 X y], and a part's rows begin at its `start`.
    """
    entries = [(np.zeros(0), np.zeros(0, int), np.zeros(0, int))]
    count = 0
    for part in parts:
        rows, columns = np.nonzero(part.basis)
        entries.append((part.basis[rows, columns], part.start + rows, count + columns))
        count += part.basis.shape[1]
    values, rows, columns = map(np.concatenate, zip(*entries))
    return sparse.csc_array((values, (rows, columns)), (size, count))
