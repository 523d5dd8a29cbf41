"""Interactions that are orthogonal to their main effects, in a formula that has `ss`.

A product of centred curves is orthogonal to each curve only if their inputs are independent. Where
they are not, the interaction can mimic a main effect, and the two parts of a prediction cancel. So
the interaction gives up its projection on the functions of one input, and the main effects take
that over. This is the generalised functional ANOVA of Hooker (2007). It moves parts between terms,
and leaves their sum nearly as it was.

A piece is a term's columns among those of [1 X y]: the tensor product of its codings, with the
first varying fastest. A coding is the B-splines of one input, or the indicators of one category.
Either sums to 1 in every row, so a piece's own columns span the functions of each of its inputs.
"""

from collections.abc import Hashable, Sequence
from functools import reduce

import numpy as np
from scipy import linalg, sparse

from lsqformula.formula.coding import Coding, Piece
from lsqformula.formula.design import Design
from lsqformula.formula.terms.smooths import curve_of, curves_in, input_of, is_cautious, is_curve
from lsqformula.linalg.precise import Array

# The projection also counts imagined rows with independent inputs, at this share of the weight.
# Otherwise it would be wild where the rows leave a corner empty.
_INDEPENDENT_SHARE = 0.01
_RANK_TOLERANCE = 1e-10


def separated(design: Design, gram: Array, basis: sparse.csc_array) -> sparse.csc_array:
    """Rewrite a basis so that no penalised interaction holds any of the main effects beside it.

    `basis` has a row for each column of [1 X y], and `gram` is those columns' cross-products. An
    interaction that lacks one of its main effects is a whole surface, and stays as it is. So does
    a formula without `ss`, whose terms are to be those of mgcv and lme4.
    """
    if not any(map(is_cautious, design.pieces)):
        return basis
    placed = [(piece, start) for piece, start, _ in design.layout.placed if piece.penalised]
    correlated = {piece for term in design.correlated_columns for piece in term.pieces}
    mains = {
        _input(piece.codings[0]): (piece.codings[0], slice(start, start + piece.width))
        for piece, start in placed
        if len(piece.codings) == 1 and _can_take_over(piece) and piece not in correlated
    }
    changes = []
    for piece, start in placed:
        codings = piece.codings
        has_mains = all(_input(coding) in mains for coding in codings)
        if len(codings) < 2 or not has_mains or (curves_in(piece) and not is_cautious(piece)):
            continue
        span = slice(start, start + piece.width)
        projections = _projections(gram[span, span], codings)
        given_up = sum(_functions_of(coding, codings) @ projections[coding] for coding in codings)
        change = np.zeros((basis.shape[0], piece.width))  # for each of the piece's columns
        change[span] = -given_up
        for coding, moved in projections.items():
            main, main_span = mains[_input(coding)]
            if is_curve(coding):
                moved = _in_other_splines(coding, main) @ moved
            totals = gram[0, main_span]
            change[main_span] = moved - totals @ moved / totals.sum()  # with its mean kept
        changes.append(_product(change, basis[span]))
    return sparse.csc_array(sum(changes, basis))


def _product(left: Array, right: sparse.csc_array) -> sparse.coo_array:
    """Multiply a matrix with many zero rows by one with many zero columns, as dense blocks."""
    rows = np.flatnonzero(left.any(axis=1))
    columns = np.flatnonzero(np.diff(right.indptr))
    block = left[rows] @ right[:, columns].toarray()
    places = rows.repeat(len(columns)), np.tile(columns, len(rows))
    return sparse.coo_array((block.ravel(), places), (len(left), right.shape[1]))


def _can_take_over(main: Piece) -> bool:
    """Return whether a main effect is a shrunken category, or a curve of `ss` with no direction."""
    coding = main.codings[0]
    return coding.shrunk or (is_cautious(main) and not curve_of(coding.node).direction)


def _input(coding: Coding) -> Hashable:
    """Return what a coding is a function of, and any period, whatever its knots."""
    if not is_curve(coding):
        return coding.node
    curve = curve_of(coding.node)
    return input_of(coding), curve.knots[-1] if curve.cyclic else None


def _functions_of(coding: Coding, codings: Sequence[Coding]) -> Array:
    """Return one coding's columns as combinations of a piece's, as (piece's, coding's)."""
    factors = [np.eye(c.width) if c is coding else np.ones((c.width, 1)) for c in codings]
    return reduce(np.kron, reversed(factors))


def _projections(gram: Array, codings: Sequence[Coding]) -> dict[Coding, Array]:
    """Regress a piece's columns on all its codings together, given the piece's cross-products.

    Return the coefficients on each coding, as (coding's columns, piece's columns).
    """
    mean_products = gram / gram.sum()
    by_coding = [_functions_of(coding, codings) for coding in codings]
    if_independent = reduce(np.kron, [one.T @ mean_products @ one for one in reversed(by_coding)])
    additive = np.hstack(by_coding)
    cross = additive.T @ (mean_products + _INDEPENDENT_SHARE * if_independent)
    coefficients = linalg.pinvh(cross @ additive, rtol=_RANK_TOLERANCE) @ cross
    ends = np.cumsum([coding.width for coding in codings])
    return dict(zip(codings, np.split(coefficients, ends[:-1])))


def _in_other_splines(source: Coding, target: Coding) -> Array:
    """Return the matrix that turns one curve's coefficients into those of another with other knots.

    The two then agree where the target's B-splines are centred, or on a cycle by least squares.
    """
    curve = curve_of(target.node)
    if curve.cyclic:
        points = np.linspace(0, curve.knots[-1], 2 * curve.width, endpoint=False)
    else:
        points = curve.knots[0] + np.append(0.0, curve.gaps.cumsum())
    values = curve_of(source.node).columns(points)
    return np.linalg.lstsq(curve.columns(points).T, values.T, rcond=_RANK_TOLERANCE)[0]
