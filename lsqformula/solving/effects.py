"""Absorbed effects on some rows: their solver, and which of them lie within clusters."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from lsqformula import parallel
from lsqformula.formula import partners
from lsqformula.formula.coding import Coding
from lsqformula.formula.effects import codes_of
from lsqformula.formula.evaluate import Batch
from lsqformula.formula.terms.factors import crossed
from lsqformula.linalg.absorb import CrossedAbsorber
from lsqformula.linalg.block import Block
from lsqformula.linalg.crossed import Crossed
from lsqformula.linalg.gram import Gram
from lsqformula.linalg.precise import Array
from lsqformula.rows.labels import Labels
from lsqformula.rows.rows import Rows

_BATCH_ROWS = 1 << 18
# So many rows mostly show an effect to cross the clusters, which saves a pass.
_TELLING_ROWS = 10_000


def absorber_of(
    codings: Sequence[Coding],
    gram: Gram,
    rows: Rows,
    reduce_pairs: Callable[..., list[list[Array]]] | None,
) -> CrossedAbsorber:
    """Build the solver for two or more effects, from each row's levels and weight.

    If the rows have weights, `reduce_pairs` must pass over their weighted blocks and batches.
    """

    def task(pairs: Iterator[tuple[Block, Batch]]) -> list[list[Array]]:
        return [
            [np.ones(batch.size) if block.weights is None else block.weights.copy()]
            + [coding.codes(batch) for coding in codings]
            for block, batch in pairs
        ]

    if reduce_pairs is None:
        codes, weights = codes_of(codings, rows), None
    else:
        weights, *codes = map(np.concatenate, zip(*reduce_pairs(task, parallel.extend)))
    sizes = [coding.level_count for coding in codings]
    return CrossedAbsorber(gram.sums[0, :, 0].copy(), len(sizes), Crossed(codes, sizes, weights))


def nested_in(codings: Sequence[Coding], ways: Sequence[Labels], rows: Rows) -> list[Coding]:
    """Return the effects whose every level lies within one cluster, in some way of clustering.

    As in fixest, only the formula is consulted if the clusters are themselves effects.
    """
    if not codings:
        return []
    parts = {coding: set(crossed(coding.node)) for coding in codings}
    by_formula = all(set(way.nodes) in parts.values() for way in ways)
    head = rows.head.rows(slice(_TELLING_ROWS))
    mask = rows.selection.mask(rows.head)
    head = head if mask is None else head.where(head.of(mask))

    def is_nested(coding: Coding, way: Labels) -> bool:
        named = parts[coding].issuperset(way.nodes)
        if named or by_formula:
            return named
        task = partial(_cluster_range, coding, way)
        if partners.has_several(task(iter([head]))):
            return False
        ends: Array = rows.reduce(task, np.maximum, max(_BATCH_ROWS, coding.level_count))
        return not partners.has_several(ends)

    return [coding for coding in codings if any(is_nested(coding, way) for way in ways)]


def _cluster_range(coding: Coding, way: Labels, batches: Iterator[Batch]) -> Array:
    """Return the extremes of the clusters that each level of an effect has rows in."""
    pairs = ((coding.codes(batch), batch.of(way.of(batch.table))) for batch in batches)
    return partners.extremes(pairs, coding.level_count, way.count)
