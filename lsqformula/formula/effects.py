"""The effects after a formula's bar: their levels, and the rows that fixest calls singletons.

A level with one row fits that row exactly, so the row says nothing about θ. Counting it would
flatter the clustered errors. Dropping it may leave another level with one row, and so on.

Under a family, a level whose responses all lie at one bound, such as all zeros, would have an
infinite effect. Its rows say nothing about θ either, and are dropped too.

An effect is a category that is absorbed: it gets an intercept for each level, but no columns. Its
`Coding` holds its levels, and gives each row's code, the position of its level. A node is an
expression, and a `Scan` is the rows in use. One pass reads them all, in batches.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial, reduce
from typing import NamedTuple, TypeVar

import numpy as np
import pandas as pd

from lsqformula.data.dtypes import Array
from lsqformula.errors import DataError, OptionError, listing
from lsqformula.formula.coding import Coding
from lsqformula.formula.contrasts import indicators
from lsqformula.formula.evaluate import Batch, Table
from lsqformula.formula.expression import Named, Node, call, calls, inputs
from lsqformula.formula.formula import Formula
from lsqformula.formula.levels import distinct_values
from lsqformula.formula.scanning import Scan, collect, not_finite_error
from lsqformula.formula.terms import LEARNERS

S = TypeVar("S", bound=Scan)
_BATCH_ROWS = 1 << 18


def shared_by(formulas: Sequence[Formula]) -> list[Named]:
    """Return the effects of formulas that are learned together, which must all have the same."""
    first = [_category(parts) for parts in formulas[0].effects]
    for other in formulas[1:]:
        if set(map(_category, other.effects)) != set(first):
            raise OptionError(
                f"{formulas[0].text!r} and {other.text!r} absorb different effects, so they drop "
                "different singletons. Write the effects that differ as terms, with C(); or fit "
                "each with cv=, and use side_by_side."
            )
    return first


def _category(categories: Sequence[Named]) -> Named:
    """Return the one category whose levels are the combinations of some crossed ones."""
    if len(categories) == 1:
        return categories[0]
    names, nodes = zip(*categories)
    return Named("^".join(names), call("combinations", *nodes))


class Dropped(NamedTuple):
    """How many rows were left out for being singletons, and for a constant response."""

    singletons: int
    constant_rows: int


def learn_for(
    formula: Formula, effects: Mapping[Named, Node], scan: S
) -> tuple[tuple[Coding, ...], Dropped, S]:
    """Return the effects' indicators, the counts of rows dropped, and the rows that are left.

    Under a family, levels whose response is always at one bound are dropped too. That can make new
    singletons, and they new constant levels, so the two steps alternate until neither drops a row.
    """
    codings, singletons, scan = learn(effects, scan)
    name, response = formula.responses[0]
    bounds = formula.response_bounds
    constant_rows = 0
    while codings and bounds and not calls(response, LEARNERS):
        # A level is kept if some response is above the lower bound, and some is below the upper.
        counts = _count_off_bounds(codings, response, bounds, scan)
        kept = [off_bounds.all(axis=0) for off_bounds in counts]
        if all(mask.all() for mask in kept):
            break
        levels: list[pd.Index] = [coding.levels for coding in codings]
        varied = [
            indicators(c.node, c.name, all_levels[mask_kept])
            for c, all_levels, mask_kept in zip(codings, levels, kept)
        ]
        before = int(_count(codings[:1], scan)[0].sum())
        scan = scan.fitting_only_where(partial(_has_levels, varied), for_response=True)
        after = int(_count(codings[:1], scan)[0].sum())
        if not after:
            raise DataError(
                f"No usable rows: {name} never varies within the levels of "
                f"{listing(name for name, _ in effects)}. Absorb fewer or coarser effects."
            )
        codings, more, scan = learn(effects, scan)
        constant_rows += before - after
        singletons += more
    return codings, Dropped(singletons, constant_rows), scan


def _count_off_bounds(
    codings: Sequence[Coding], response: Node, bounds: tuple[float, float], scan: Scan
) -> list[Array]:
    """Count each level's rows whose response is not the lower bound, and is not the upper one.

    Each effect gets an array of the shape (2, levels). Every level is off an infinite bound.
    """

    def task(batches: Iterator[Batch]) -> list[Array]:
        counts = [np.zeros((2, coding.level_count)) for coding in codings]
        for batch in batches:
            y = batch.evaluate(response)
            for side, bound in enumerate(bounds):
                off = None if np.isinf(bound) else y != bound
                for count, coding in zip(counts, codings):
                    size = coding.level_count
                    count[side] += 1 if off is None else np.bincount(coding.codes(batch), off, size)
        return counts

    return scan.reduce(task, lambda a, b: list(map(np.add, a, b)), _BATCH_ROWS)


def learn(effects: Mapping[Named, Node], scan: S) -> tuple[tuple[Coding, ...], int, S]:
    """Return the effects' indicators, the number of singletons, and the rows that are left.

    `effects` maps each effect to its expression, whose means and the like are already constants.
    """
    if not effects:
        return (), 0, scan
    scan = scan.requiring(inputs(*effects.values()))
    scan.sample_rows(1)  # which explains it if there are none
    seen = distinct_values(scan, list(effects.values()))
    codings = []
    for (name, _), node in effects.items():
        spoiled = seen[node].count_not_finite()
        if spoiled:
            raise DataError(f"In the effect {name}: {not_finite_error(spoiled)}")
        codings.append(indicators(node, name, seen[node].levels()))
    counts = _count(codings, scan)
    if all(count.min() > 1 for count in counts):
        return tuple(codings), 0, scan
    rows = int(counts[0].sum())
    _drop_singletons(codes_of(codings, scan), counts)
    if not counts[0].any():
        raise DataError(
            f"No usable rows: the effects {listing(name for name, _ in effects)} fit all {rows:,} "
            "exactly, since each is alone in a level. Absorb fewer or coarser effects."
        )
    for i, count in enumerate(counts):
        if not count.all():
            levels: pd.Index = codings[i].levels
            codings[i] = indicators(codings[i].node, codings[i].name, levels[count > 0])
    kept = tuple(codings)
    return kept, rows - int(counts[0].sum()), scan.fitting_only_where(partial(_has_levels, kept))


def codes_of(codings: Sequence[Coding], scan: Scan) -> list[Array]:
    """Return each effect's level in every row in use, from one pass."""
    by_batch = collect(scan, lambda batch: [c.codes(batch) for c in codings], _BATCH_ROWS)
    return list(map(np.concatenate, zip(*by_batch)))


def _count(codings: Sequence[Coding], scan: Scan) -> list[Array]:
    """Count the rows of each level of each effect, in one pass."""

    def task(batches: Iterator[Batch]) -> list[Array]:
        counts = [np.zeros(coding.level_count, np.int64) for coding in codings]
        for batch in batches:
            for count, coding in zip(counts, codings):
                np.add.at(count, coding.codes(batch).astype(np.intp), 1)
        return counts

    return scan.reduce(task, lambda a, b: list(map(np.add, a, b)), _BATCH_ROWS)


def _drop_singletons(codes: list[Array], counts: list[Array]) -> None:
    """Subtract from `counts` the rows that are alone in a level, until none is.

    For each effect, `codes` has the level of every row, and `counts` the rows of every level.
    Each level keeps the sum of its rows' numbers. Once one row is left, that sum is its number, so
    it is found without a search.
    """
    numbers = np.arange(len(codes[0]))
    sums = [np.zeros(len(count), np.int64) for count in counts]
    for total, levels in zip(sums, codes):
        np.add.at(total, levels, numbers)
    rows = reduce(np.union1d, (total[count == 1] for total, count in zip(sums, counts)))
    while len(rows):
        alone = []
        for total, count, levels in zip(sums, counts, codes):
            touched = levels[rows]
            np.subtract.at(count, touched, 1)
            np.subtract.at(total, touched, rows)
            alone.append(total[touched[count[touched] == 1]])
        rows = np.unique(np.concatenate(alone))


def _has_levels(codings: Sequence[Coding], table: Table) -> Array:
    """Mark the rows that are not singletons: those whose levels were all kept."""
    return reduce(np.logical_and, (coding.codes(table.rows()) >= 0 for coding in codings))
