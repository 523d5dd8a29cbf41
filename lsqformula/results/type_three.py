"""The hypotheses of a type III analysis of variance, whichever contrasts the categories have.

A *coding* is one factor's columns, and a *piece* is all products of some codings' columns. A term
has one piece or more, and the *target* is a piece of the term that is tested.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce

import numpy as np
import pandas as pd

from lsqformula.errors import UnavailableError, listing
from lsqformula.formula import contrasts
from lsqformula.formula.coding import Coding, Piece
from lsqformula.linalg.precise import Array
from lsqformula.results import wald
from lsqformula.results.model import Model


def hypotheses(model: Model) -> Iterator[wald.Contrasts]:
    """Yield the functions Rθ to test against zero: for the intercept, and then for each term.

    Type III tests that a term is zero on average over the categories that it is crossed with. Under
    sum-to-zero contrasts that involves its own coefficients; under others, its interactions' too.
    """
    design = model.estimate.design
    pieces = [Piece("Intercept", ())] if design.intercept else []
    levels = pd.Index([False, True])
    for piece in design.pieces:  # a boolean counts as a category with the baseline False, as in R
        codings = (
            contrasts.reduced(None, c.node, c.name, levels) if c.name in model.booleans else c
            for c in piece.codings
        )
        pieces.append(replace(piece, codings=tuple(codings)))
    starts = np.cumsum([0] + [piece.width for piece in pieces]).tolist()
    by_term: dict[tuple[str, bool], list[Piece]] = {}
    for piece in pieces:  # the key tells the intercept from a column named "Intercept"
        if not piece.penalised:
            by_term.setdefault((piece.term, bool(piece.codings)), []).append(piece)

    for targets in by_term.values():
        contributing = [
            i
            for i, piece in enumerate(pieces)
            if not piece.penalised and any(_contributes(piece, target) for target in targets)
        ]
        involved = np.array([k for i in contributing for k in range(starts[i], starts[i + 1])], int)
        wald.check_size(len(involved))
        aliased = np.isnan(model.theta[involved])
        if not aliased.any():
            blocks = [[_weights(pieces[i], target) for i in contributing] for target in targets]
            yield wald.Contrasts(model, involved.tolist(), np.block(blocks))
        elif len(contributing) == len(targets):  # nothing is averaged, so test what is determined
            yield wald.Contrasts.each_of(model, involved[~aliased].tolist())
        else:
            names = [design.all_names[i] for i in involved[aliased]]
            raise UnavailableError(
                f"Type III averages over every cell, but {listing(names)} is aliased, as when a "
                "cell has no rows. Use anova(typ=2)."
            )


def _is_contrast(coding: Coding) -> bool:
    """Tell whether a category has fewer columns than levels, as it does beside a lower term."""
    return coding.levels is not None and coding.width < coding.level_count


def _contributes(piece: Piece, target: Piece) -> bool:
    """Tell whether a piece adds to the target's effects once other categories are averaged out.

    It does if it has the same numeric factors, and every category that the target contrasts.
    """

    def numeric_factors(product: Piece) -> set[tuple[str, int]]:
        return {(coding.name, coding.width) for coding in product.codings if coding.levels is None}

    factors = {coding.name for coding in piece.codings}
    contrasted = {coding.name for coding in target.codings if _is_contrast(coding)}
    return numeric_factors(piece) == numeric_factors(target) and contrasted <= factors


def _coding_matrix(coding: Coding) -> Array:
    """Return the values of a category's columns at each level, as (levels, columns)."""
    if coding.matrix is not None:
        return coding.matrix.T
    return (np.arange(coding.level_count)[:, None] == coding.picks).astype(float)


def _weights(piece: Piece, target: Piece) -> Array:
    """Return the weight of a piece's coefficients in the target's effects: (effects, coefficients).

    It is a Kronecker product with a matrix for each factor. A category that the target contrasts
    gives each level less the first, and a category that the target lacks gives the mean level.
    """
    if not _contributes(piece, target):
        return np.zeros((len(_weights(target, target)), piece.width))
    codings = {coding.name: coding for coding in piece.codings}
    matrices = [np.full((1, 1), piece.scale)]
    for coding in target.codings:
        if coding.levels is None:
            matrices.append(np.eye(coding.width))
        elif coding.name not in codings:  # the piece is the same at each of these levels
            matrices.append(np.ones((coding.level_count, 1)))
        else:
            by_level = _coding_matrix(codings[coding.name])
            matrices.append(by_level[1:] - by_level[0] if _is_contrast(coding) else by_level)
    shared = [coding.name for coding in target.codings if coding.name in codings]
    averaged = [name for name in codings if name not in shared]
    matrices += [_coding_matrix(codings[name]).mean(axis=0, keepdims=True) for name in averaged]
    weights = reduce(np.kron, matrices)

    # In the product the last factor varies fastest, and among the coefficients the first does.
    order = shared + averaged
    weights = weights.reshape(len(weights), *(codings[name].width for name in order))
    axes = [1 + order.index(name) for name in reversed(codings)]
    return weights.transpose(0, *axes).reshape(len(weights), piece.width)
