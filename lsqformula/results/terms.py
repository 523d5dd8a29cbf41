"""Where each term of a formula is found in a `Design`, which describes a model's columns.

A term, such as `g:x`, is made of one or more of the design's pieces. A piece is a group of columns,
and has a coding for each of its factors, which says how that factor becomes numbers. A term's
coefficients have positions in `design.all_names`. Its columns have other positions in a block,
which is some rows of the model matrix as the solver holds them.
"""

from lsqformula.formula.coding import Coding
from lsqformula.formula.design import Design
from lsqformula.formula.expression import Node
from lsqformula.formula.terms.factors import crossed


def term_names(design: Design) -> list[str]:
    """Return the terms in the formula's order, without the intercept and effects after `|`."""
    return list(dict.fromkeys(piece.term for piece in design.pieces))


def codings_of(design: Design, term: str) -> list[Coding]:
    """Return the codings of a term's factors, from all of its pieces."""
    return [coding for piece in design.pieces if piece.term == term for coding in piece.codings]


def positions_by_term(design: Design) -> dict[str, list[int]]:
    """Return the positions of each term's coefficients in `design.all_names`, if it has any."""
    positions: dict[str, list[int]] = {}
    start = int(design.intercept)
    for piece in (piece for piece in design.pieces if piece.listed):
        positions.setdefault(piece.term, []).extend(range(start, start + piece.width))
        start += piece.width
    return positions


def block_columns_by_term(design: Design) -> dict[str, list[int]]:
    """Return the positions of each term's columns in a block. An absorbed category has none."""
    columns: dict[str, list[int]] = {}
    for piece, start, _ in design.layout.placed:
        columns.setdefault(piece.term, []).extend(range(start, start + piece.width))
    return columns


def crossed_categories(*codings: Coding) -> frozenset[Node]:
    """Return the categories that some codings cross: the same for a^b, b^a and C(a):C(b)."""
    return frozenset(node for coding in codings for node in crossed(coding.node))
