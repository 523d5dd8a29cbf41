"""Where a main effect is measured, when its term is also part of an interaction.

In `y ~ d * g`, the coefficient of d is its effect where the columns of g are zero, which is at g's
baseline. A reader who takes its test for one of the average effect is misled, so results say so.

A design describes the columns of the design matrix. Its pieces are the columns of one term each,
and a piece's codings are the columns of its factors.
"""

from collections.abc import Collection, Sequence
from itertools import islice

import numpy as np

from lsqformula.formula.coding import Coding, Piece
from lsqformula.formula.design import Design
from lsqformula.results.terms import codings_of, positions_by_term

_MOST_TERMS = 4  # to name in one sentence


def where_tested(design: Design, positions: Collection[int] | None = None) -> str:
    """Say at which levels the terms of some coefficients are tested, or return "" if at all alike.

    `positions` are in `design.all_names`, and by default are all of them. An interaction that is
    tested too is passed over, since the test then covers each of its levels.
    """
    crossed = [piece for piece in design.pieces if len(piece.codings) > 1 and not piece.penalised]
    if not crossed:
        return ""
    chosen = None if positions is None else set(positions)
    tested = [
        term
        for term, of_term in positions_by_term(design).items()
        if of_term and (chosen is None or not chosen.isdisjoint(of_term))
    ]
    if chosen is not None:
        crossed = [piece for piece in crossed if piece.term not in tested]
    places = ((term, _places(design, term, crossed)) for term in tested)
    clauses = list(islice((f"{term} {at}" for term, at in places if at), _MOST_TERMS + 1))
    if not clauses:
        return ""
    if len(clauses) > _MOST_TERMS:
        clauses[-1] = "and so on"
    return f"Under an interaction, a term is tested at one level: {'; '.join(clauses)}."


def numbers_held(design: Design, booleans: Collection[str]) -> str:
    """Say which numbers a type III test holds at 0. It averages over categories and `booleans`."""
    crossed = (piece for piece in design.pieces if len(piece.codings) > 1 and not piece.penalised)
    numbers = (c.name for piece in crossed for c in piece.codings if c.levels is None)
    held = list(dict.fromkeys(name for name in numbers if name not in booleans))
    if not held:
        return ""
    return f"A term that is crossed with {' or '.join(held)} is tested where that is 0."


def _places(design: Design, term: str, interactions: Sequence[Piece]) -> str:
    """Describe where the other factors are zero, in the interactions that contain a term."""
    factors = {coding.name for coding in codings_of(design, term)}
    above = (piece for piece in interactions if factors < {coding.name for coding in piece.codings})
    others = (coding for piece in above for coding in piece.codings if coding.name not in factors)
    return " and ".join(list(dict.fromkeys(filter(None, map(_where_zero, others))))[:_MOST_TERMS])


def _where_zero(coding: Coding) -> str:
    """Describe the value of a factor at which all its columns are zero, if it has one."""
    if coding.levels is None:
        return f"at {coding.name} = 0"
    if coding.matrix is None:
        baseline = coding.levels.delete(coding.picked)
    elif np.allclose(coding.matrix.sum(axis=1), 0):
        return f"at the average over {coding.name}"
    else:
        baseline = coding.levels[~coding.matrix.any(axis=0)]
    return f"at {coding.name} = {baseline[0]}" if len(baseline) else ""
