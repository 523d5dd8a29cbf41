"""The errors that say why a new row has no prediction, although none of its inputs is missing.

The causes are a term that is undefined there, a level that the fit did not see, and a row that is
not estimable: one outside the row space of the fit's design matrix.

A batch is some rows of a table of data. The design describes the model matrix, and a coding is one
factor's columns in it. A row's code is the position of its level among the fit's, or negative.
"""

from collections import Counter
from typing import Any

import numpy as np

from lsqformula.data import misread
from lsqformula.errors import DataError, listing, nearest
from lsqformula.formula.coding import Coding
from lsqformula.formula.design import Design
from lsqformula.formula.evaluate import UNSEEN, Batch, Table
from lsqformula.formula.expression import describe
from lsqformula.linalg.precise import Array
from lsqformula.results import coefficients
from lsqformula.solving.estimate import Estimate
from lsqformula.solving.faults import Culprit, count_non_finite, non_finite_error

_UNSEEN_REMEDY = "Pass unseen='mean' to average over the fit's levels, or unseen='nan' to get NaN."
_MOST_SUGGESTED = 5_000  # levels to search for one that resembles an unseen level


def explain_failure(estimate: Estimate, batch: Batch, strict: bool, remedy: str = "") -> None:
    """Raise the error that says why the rows of a batch have no prediction.

    An undefined term is always an error. An unseen level or a row that is not estimable is one
    only if `strict`. A public call that has no `unseen=` option gives its own `remedy`.
    """
    design = estimate.design
    if counts := count_non_finite(design, batch, targets=False):
        raise non_finite_error(counts)
    if not strict:
        return
    for coding in design.categories:
        codes = coding.codes(batch)
        if (codes == UNSEEN).any():
            levels = _distinct_values(coding, batch.where(codes == UNSEEN))
            raise _unseen_error(design, coding, levels, remedy or _UNSEEN_REMEDY)
        if (codes < 0).any():
            raise non_finite_error(Counter({Culprit(True, coding.name): int((codes < 0).sum())}))
    if len(estimate.regression.aliased):
        raise DataError(
            f"The fit cannot determine {batch.size:,} of the new rows: they break the relation "
            f"that made {listing(coefficients.aliased_names(estimate))} aliased. "
            + (remedy or "Pass unseen='mean' to take those as zero, or unseen='nan' to get NaN.")
        )
    if len(design.effects) > 1:
        raise DataError(
            f"The fit cannot determine {batch.size:,} of the new rows: none of its rows connect "
            f"their levels of {listing(coding.name for coding in design.effects)}. "
            + (remedy or "Pass unseen='nan' to get NaN for them.")
        )
    raise non_finite_error(Counter())  # no term is to blame, so their sum overflowed


def check_shrunken_levels(
    design: Design, table: Table, complete: Array | None, unseen: str | None = None
) -> Array:
    """Apply `unseen=` to new levels of `shrink` terms, and return a mask of the rows to blank.

    By default a new level gets the prior mean effect of 0, unless it only respells a known level,
    which is an error. `complete` masks the rows that have all their inputs, and None means all.
    """
    blank = np.zeros(table.size, bool)
    for coding in design.categories:
        if not coding.shrunk:
            continue
        is_new = table.codes(coding.node, coding.levels) == UNSEEN
        if complete is not None:
            is_new &= complete
        if unseen == "nan":
            blank |= is_new
        elif is_new.any():
            levels = _distinct_values(coding, table.rows().where(is_new))
            if unseen == "raise":
                raise _unseen_error(design, coding, levels, _UNSEEN_REMEDY)
            for level in (level for level in levels if isinstance(level, str)):
                known = coding.by_normalised_spelling.get(misread.normalised_spelling(level))
                if known:
                    raise DataError(
                        f"{describe(coding.node)!r} has the level {level!r}, which the fit did not "
                        f"see, though it saw {known!r}. Spell it that way. If it is a new level, "
                        "use predict with unseen='mean'."
                    )
    return blank


def _distinct_values(coding: Coding, batch: Batch) -> list[Any]:
    """Return the sorted distinct values that the rows of a batch have for a category."""
    coded = batch.table.coded(coding.node)
    return sorted(coded.values[np.unique(batch.of(coded.codes))].tolist(), key=str)


def _unseen_error(design: Design, coding: Coding, levels: list[Any], remedy: str) -> DataError:
    assert coding.levels is not None
    hint = nearest(str(levels[0]), map(str, coding.levels[:_MOST_SUGGESTED]))
    dropped = ", or dropped with singletons" if design.singletons else ""
    return DataError(
        f"{describe(coding.node)!r} has the level {listing(levels)}, which the fit did not "
        f"see{dropped}. {hint} {remedy}"
    )
