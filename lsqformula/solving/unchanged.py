"""The check that rows which a fit shares with its caller still hold the values that it fitted.

A fit does not copy a large frame, so a write to the NumPy array behind it would reach any result
that is computed later. The fit's own residual sum of squares Σwr² is the check, and costs the fit
nothing: a later reading of the rows that finds another sum raises. Rows that the fit copied need no
check, and a lazy source, such as a file, checks itself each time that it is read.
"""

from collections.abc import Iterator

import numpy as np

from lsqformula.data.sources.frames import Source, edited_error
from lsqformula.errors import DataError
from lsqformula.formula.evaluate import Batch
from lsqformula.linalg.block import Block
from lsqformula.linalg.precise import Array
from lsqformula.rows.rows import Rows
from lsqformula.solving import rowwise
from lsqformula.solving.estimate import Estimate
from lsqformula.solving.problem import Problem

# The fit's residual norm and one from the rows agree to this share of that norm, plus this
# share of the response's norm, which is all that is left of a nearly exact fit.
_OF_RESIDUALS = 1e-9
_OF_RESPONSE = 1e-13


def check_estimate(estimate: Estimate, rows: Rows) -> None:
    """Raise if an estimate's training rows no longer give its Σwr².

    This reads them once, in blocks of the model's columns, unless the fit has a copy of its own.
    """
    if not rows.source.shares_memory:
        return
    rows.source.check_unchanged()
    residuals = rowwise.residuals(estimate)

    @np.errstate(all="ignore")
    def sum_squares(pairs: Iterator[tuple[Block, Batch]]) -> float:
        return sum(_squares(residuals(block, batch)[0], block.weights) for block, batch in pairs)

    recomputed = Problem(estimate.design, rows).reduce_pairs(sum_squares, float.__add__)
    _check_rows(rows, recomputed, estimate.residual_squares, estimate.sums.response)


def check_residuals(rows: Rows, residuals: Array, ssr: float, response: float) -> None:
    """Raise unless some residuals that are already computed give the fit's Σwr², `ssr`.

    There is one for each row in memory, used or not. `response` is the fit's Σwy².
    """
    if not rows.source.shares_memory:
        return
    selection = rows.selection
    mask = selection.mask(rows.head)
    used = slice(None) if mask is None else mask
    weights = None
    for column in filter(None, (selection.weights, selection.freq_weights)):
        factor = rows.head.numbers(column)[used].astype(float, copy=False)
        weights = factor if weights is None else weights * factor
    _check_rows(rows, _squares(residuals[used], weights), ssr, response)


def check_squares(
    source: Source, recomputed: float | Array, fitted: float | Array, response: float | Array
) -> None:
    """Raise unless a `recomputed` Σwr² is the `fitted` one, to within rounding.

    `response` is Σwy², which sets the rounding of a nearly exact fit. All three may be means in
    place of sums, or arrays with an entry for each fold or group.
    """
    if not source.shares_memory:
        return
    source.check_unchanged()
    tolerance = _OF_RESIDUALS * np.sqrt(fitted) + _OF_RESPONSE * np.sqrt(response)
    if not np.all(np.abs(np.sqrt(recomputed) - np.sqrt(fitted)) <= tolerance):
        raise edited_error("The rows no longer give the fit's residuals. An array behind them")


def _check_rows(rows: Rows, recomputed: float, fitted: float, response: float) -> None:
    """Call `check_squares`, and if it fails, drop the values that were cached from edited rows.

    The fit then works again as soon as the caller undoes the edit.
    """
    try:
        check_squares(rows.source, recomputed, fitted, response)
    except DataError:
        rows.head.clear_cache()
        raise


def _squares(residuals: Array, weights: Array | None) -> float:
    """Return Σwr². einsum, unlike BLAS, starts no threads."""
    weighted = residuals if weights is None else residuals * weights
    return float(np.einsum("i,i", residuals, weighted))
