"""Keeps one meaning in each column of a table of many fits.

A baseline is the level of a category that has no column. A fit whose rows lack it takes its own
first level instead, so its `g[T.c]` and its intercept measure something else under the same names.
Such cells of the table become NaN. The fit itself, and so its predictions, do not change.

A design describes a model's columns. A piece is the columns of one term, and a coding those of one
of its factors.
"""

from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd

from lsqformula.fitting.many.collection import FitTable
from lsqformula.formula.coding import Coding, Piece
from lsqformula.formula.design import Design
from lsqformula.formula.evaluate import Batch
from lsqformula.linalg.precise import Array
from lsqformula.rows.labels import Labels
from lsqformula.rows.rows import Rows

# Gives, for each of some categories, a mask with the axes (levels, fits) of the levels a fit has.
Presence = Callable[[list[Coding]], list[Array]]


def comparable(
    table: FitTable, names: list[str], design: Design, presence: Presence
) -> tuple[FitTable, tuple[str, ...]]:
    """Return the table with NaN where a fit's baseline is not its column's, and a note on that.

    A column's baseline is the earliest among the fits that have a value in it.
    """
    affected = _affected_names(design)
    is_fitted = ~np.isnan(table.rms)
    # A fit that lacks a level also lacks a coefficient, so most tables need no look at the rows.
    if not affected or not (np.isnan(table.theta) & is_fitted).any():
        return table, ()
    known = ~np.isnan(table.theta)
    blank = np.zeros_like(known)
    codings = [coding for coding, _ in affected.values()]
    for (coding, labels), present in zip(affected.values(), presence(codings)):
        ranks = _ranks(coding, present)
        for row in np.flatnonzero(pd.Index(names).isin(labels) & known.any(axis=1)):
            blank[row] |= known[row] & (ranks > ranks[known[row]].min())
    if not blank.any():
        return table, ()
    theta, bse = (np.where(blank, np.nan, part) for part in (table.theta, table.bse))
    note = (
        f"{blank.any(axis=0).sum():,} lack a level that the others are measured against, so the "
        "coefficients that rest on it are NaN. Make the baseline a level that every fit has."
    )
    return table._replace(theta=theta, bse=bse), (note,)


def _has_baseline(coding: Coding) -> bool:
    """Tell whether a category's columns are measured against a level, or against a mean of them."""
    return not coding.shrunk and coding.width < coding.level_count


def _factors(piece: Piece) -> frozenset[str]:
    """Name a piece's factors, but for categories with a column for every level, which sum to 1."""
    return frozenset(c.name for c in piece.codings if c.levels is None or _has_baseline(c))


def _affected_names(design: Design) -> dict[str, tuple[Coding, list[str]]]:
    """Return each category with a baseline, and the coefficients whose meaning rests on that.

    They are those of its own terms, and of what is left of each term without it: `x` for `x:g`,
    and the intercept for `g`.
    """
    by_factors: dict[frozenset[str], list[str]] = {frozenset(): ["Intercept"]}
    for piece in design.pieces:
        by_factors.setdefault(_factors(piece), []).extend(piece.labels)
    affected: dict[str, tuple[Coding, list[str]]] = {}
    for piece in design.pieces:
        for coding in filter(_has_baseline, piece.codings):
            labels = affected.setdefault(coding.name, (coding, []))[1]
            labels += piece.labels + by_factors.get(_factors(piece) - {coding.name}, [])
    return affected


def _ranks(coding: Coding, present: Array) -> Array:
    """Number what each fit measures a category against, from the most preferred."""
    if coding.matrix is not None:  # contrasts rest on all the levels, so the fullest set is first
        keys = np.vstack([-present.sum(axis=0), ~present])
        return np.unique(keys, axis=1, return_inverse=True)[1].ravel()
    baselines = np.setdiff1d(np.arange(len(present)), coding.picked)
    return present[[*baselines, *coding.picked]].argmax(axis=0)


def in_groups(rows: Rows, groups: Labels, codings: list[Coding]) -> list[Array]:
    """Mark the levels that each group has, in one pass."""

    def task(batches: Iterator[Batch]) -> list[Array]:
        masks = [np.zeros((coding.level_count, groups.count), bool) for coding in codings]
        for batch in batches:
            keys = batch.of(groups.of(batch.table))
            for mask, coding in zip(masks, codings):
                mask[coding.codes(batch), keys] = True
        return masks

    return rows.reduce(task, lambda a, b: list(map(np.logical_or, a, b)), 65_536)


def in_windows(rows: Rows, starts: Array, codings: list[Coding]) -> list[Array]:
    """Mark the levels that each window has, from its row in `starts` to its own."""
    usable = rows.selection.mask(rows.head)
    positions = np.arange(rows.head.size)
    if usable is not None:
        positions = np.where(usable, positions, -1)
    masks = []
    for coding in codings:
        is_level = coding.codes(rows.head.rows()) == np.arange(coding.level_count)[:, None]
        last_seen = np.maximum.accumulate(np.where(is_level, positions, -1), axis=1)
        masks.append(last_seen >= starts)
    return masks
