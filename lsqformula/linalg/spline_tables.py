"""Spline bases for many sets of knots at once, as tables of polynomial pieces.

Building a table is work for each set of knots, and evaluating it is a look-up for each row.
"""

from typing import NamedTuple

import numpy as np

from lsqformula import parallel
from lsqformula.linalg.batched import CACHED_ROWS
from lsqformula.linalg.precise import Array

# A basis function is at most about 1. Below this it is the rounding of an exact zero, which would
# otherwise pass for a column of its own.
_ZERO = 1e-13


class Curves(NamedTuple):
    """For each set of knots, a polynomial on each interval and on each side beyond them."""

    knots: Array  # (knots, sets)
    origins: Array  # (sets · pieces,), where each piece's variable is zero
    table: Array  # (powers, functions, sets · pieces)

    def __call__(self, sets: Array, x: Array) -> Array:
        """The functions at x, a row for each. `sets` says whose knots each x takes."""
        out = np.empty((self.table.shape[1], len(x)))
        for part in parallel.slices(len(x), CACHED_ROWS):
            own, at, values = sets[part], x[part], out[:, part]
            piece = own * (len(self.knots) + 1)
            for knot in self.knots:
                piece += at >= knot.take(own)
            t = at - self.origins.take(piece)
            values[:] = self.table[-1].take(piece, axis=1)
            for coefficients in self.table[-2::-1]:  # Horner's rule
                values *= t
                values += coefficients.take(piece, axis=1)
            values *= np.abs(values) > _ZERO
        return out


def _pieces(knots: Array, degree: int) -> Array:
    """B-splines by the recurrence of Cox and de Boor: (powers, functions, sets, intervals).

    Each interval's polynomial is in the distance from its left end.
    """
    padded, left = np.pad(knots, ((0, 0), (degree, degree)), "edge").T[:, :, None], knots[:, :-1]
    pieces = np.zeros((degree + 1, len(padded) - 1, *left.shape))
    for interval in range(left.shape[1]):
        pieces[0, degree + interval, :, interval] = 1.0
    for k in range(1, degree + 1):
        widths = padded[k:] - padded[:-k]
        share = pieces / np.where(widths > 0, widths, 1.0)
        rising = share * (left - padded[:-k])  # times (x - the function's first knot)
        rising[1:] += share[:-1]
        pieces = rising[:, :-1] + pieces[:, 1:] - rising[:, 1:]
    return pieces


def _at_end(knots: Array, pieces: Array) -> Array:
    """The last interval's polynomials, in the distance from its right end."""
    moved, width = pieces[..., -1].copy(), knots[:, -1] - knots[:, -2]
    for low in range(len(moved) - 1):  # Taylor's shift, by repeated synthetic division
        for k in reversed(range(low, len(moved) - 1)):
            moved[k] += width * moved[k + 1]
    return moved


def _curves(knots: Array, pieces: Array, straight: bool) -> Curves:
    """Continue the pieces beyond the knots: as they are, or along their tangents."""
    table = np.concatenate([pieces[..., :1], pieces, _at_end(knots, pieces)[..., None]], axis=-1)
    if straight:
        table[2:, ..., 0] = table[2:, ..., -1] = 0
    origins = np.column_stack([knots[:, 0], knots]).ravel()
    return Curves(knots.T.copy(), origins, table.reshape(*table.shape[:2], -1))


def b_splines(knots: Array, degree: int, first: bool) -> Curves:
    """`knots` is (sets, knots), with the bounds and no ties. `first` keeps the first function."""
    return _curves(knots, _pieces(knots, degree)[:, 0 if first else 1 :], straight=False)


def _curvature(knots: Array, pieces: Array) -> Array:
    """Half the second derivatives at both ends: (sets, functions, 2)."""
    return np.stack([pieces[2, :, :, 0].T, _at_end(knots, pieces)[2].T], axis=-1)


def _mixed(pieces: Array, weights: Array) -> Array:
    """New functions from weights of the shape (sets, functions, new functions)."""
    return np.einsum("pfsi,sfn->pnsi", pieces, weights)


def natural_splines(knots: Array, first: bool) -> Curves:
    """R's ns(): the combinations of cubic B-splines that have no curvature at the ends."""
    pieces = _pieces(knots, 3)[:, 0 if first else 1 :]
    weights = np.linalg.qr(_curvature(knots, pieces), mode="complete")[0][:, :, 2:]
    return _curves(knots, _mixed(pieces, weights), straight=True)


def cardinal_splines(knots: Array) -> Curves:
    """The natural cubic splines that are 1 at one knot and 0 at the others."""
    pieces, count = _pieces(knots, 3), knots.shape[1]
    values = np.concatenate([pieces[0], _at_end(knots, pieces)[0][..., None]], axis=-1)
    curvature = _curvature(knots, pieces)
    curvature /= np.abs(curvature).max(axis=1, keepdims=True)
    conditions = np.concatenate([values.transpose(1, 0, 2), curvature], axis=-1)
    weights = np.linalg.inv(conditions.transpose(0, 2, 1))[:, :, :count]
    return _curves(knots, _mixed(pieces, weights), straight=True)
