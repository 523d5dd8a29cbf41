"""Which pieces of a design are random effects, and which of those need no columns.

A random term gives each level of a grouping factor a few effects that are drawn together: an
intercept and a slope, say. `(x | g)` is one such term, and so is `shrink(g) + x:shrink(g)`. Its
*variables* are what those effects multiply, here 1 and x.

A *design* is a formula with its levels and knots learned. A *piece* is a run of its columns: all
products of some *codings*, each of which is one factor's columns. The coding of a grouping factor
is marked `shrunk`.
"""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from lsqformula.data.dtypes import Array
from lsqformula.formula import partners
from lsqformula.formula.coding import Coding, Piece
from lsqformula.formula.evaluate import Batch
from lsqformula.formula.expression import Call, Node
from lsqformula.formula.scanning import Scan
from lsqformula.formula.terms.factors import crossed
from lsqformula.parallel import cached_property

_BATCH_ROWS = 1 << 16


@dataclass(frozen=True, eq=False)
class RandomTerm:
    """The pieces whose effects have one covariance matrix, which is the same in every level."""

    numbers: tuple[int, ...]  # of the pieces in their design
    pieces: tuple[Piece, ...]

    @property
    def name(self) -> str:
        """The term as it was written."""
        return " + ".join(dict.fromkeys(piece.term for piece in self.pieces))

    @property
    def is_bracket(self) -> bool:
        """Whether it was written in lme4's spelling, and not with `shrink`."""
        return self.name.startswith("(")

    @property
    def in_brackets(self) -> str:
        """The term in lme4's spelling, whichever way it was written."""
        names = (":".join(coding.name for coding in piece.codings) for piece in self.variables)
        slopes = [name for name in dict.fromkeys(names) if name]
        words = slopes if "Intercept" in self.labels else ["0", *slopes]
        return f"({' + '.join(words) or 1} | {self.group_name})"

    @cached_property
    def groups(self) -> tuple[Coding, ...]:
        """The grouping factor, or those whose combinations are the levels."""
        return _groups(self.pieces[0])

    @property
    def group_name(self) -> str:
        """The name of the grouping factor, such as "g" or "a:b"."""
        names = (coding.name for coding in self.groups)
        return ":".join(re.sub(r"^shrink\((.*)\)$", r"\1", name) for name in names)

    @cached_property
    def grouping(self) -> tuple[Node, ...]:
        """A key that is equal for terms that have the same levels."""
        return tuple(coding.node for coding in self.groups)

    @cached_property
    def categories(self) -> frozenset[Node]:
        """The categories whose combinations are the levels, however that was written."""
        # interaction() is learned as labels for the combinations.
        nodes = (
            node.args[0] if isinstance(node, Call) and node.function == "labelled" else node
            for node in self.grouping
        )
        return frozenset(part for node in nodes for part in crossed(node))

    @cached_property
    def levels(self) -> int:
        return math.prod(coding.width for coding in self.groups)

    @cached_property
    def variables(self) -> tuple[Piece, ...]:
        """Each piece without its grouping factor. That of an intercept has no codings left."""
        return tuple(
            replace(piece, codings=tuple(c for c in piece.codings if not c.shrunk))
            for piece in self.pieces
        )

    @cached_property
    def width(self) -> int:
        """The number of effects that each level has."""
        return sum(piece.width for piece in self.variables)

    @property
    def labels(self) -> list[str]:
        """The names of the variables."""
        by_piece = (piece.labels if piece.codings else ["Intercept"] for piece in self.variables)
        return [label for labels in by_piece for label in labels]

    @property
    def is_intercept(self) -> bool:
        """Whether each level has just one effect, which is added as it is."""
        return len(self.pieces) == 1 and self.pieces[0].scale == 1 and not self.variables[0].codings


def is_random(piece: Piece) -> bool:
    """Return whether a piece holds plain random effects, with no curve among its variables."""
    return piece.penalised and all(c.shrunk or not c.penalised for c in piece.codings)


def of(pieces: Sequence[Piece]) -> tuple[RandomTerm, ...]:
    """Gather a design's random effects into terms."""
    by_label: dict[str | int, list[int]] = {}
    for number, piece in enumerate(pieces):
        if is_random(piece) and piece.width:
            by_label.setdefault(piece.correlated or number, []).append(number)
    groups = map(tuple, by_label.values())
    return tuple(RandomTerm(numbers, tuple(pieces[i] for i in numbers)) for numbers in groups)


def shared_label(piece: Piece) -> str:
    """Return the label under which the `shrink` pieces of the same groups are correlated."""
    return ":".join(coding.name for coding in _groups(piece)) if is_random(piece) else ""


def _groups(piece: Piece) -> tuple[Coding, ...]:
    """Return a piece's grouping factors, in an order that does not depend on the spelling."""
    return tuple(sorted((c for c in piece.codings if c.shrunk), key=lambda coding: coding.name))


def places(piece: Piece) -> Array:
    """Return the positions of a piece's columns, as a table of (variables, levels)."""
    groups = _groups(piece)
    others = [coding for coding in piece.codings if not coding.shrunk]
    table = np.arange(piece.width).reshape([c.width for c in piece.codings], order="F")
    table = table.transpose([piece.codings.index(coding) for coding in (*others, *groups)])
    return table.reshape(math.prod(coding.width for coding in others), -1, order="F")


def to_absorb(terms: Sequence[RandomTerm], least: int, scan: Scan) -> list[RandomTerm]:
    """Choose the terms that get no columns, innermost first.

    They are those of the grouping factor with the most effects, if it has `least`, and those of
    any factors that it is nested in, as a is in a:b. Then no two levels of one factor share a row,
    so their equations are solved all at once. A small outer factor is cheap as columns.

    Nesting that the formula does not spell out is looked for in the rows, between large factors in
    brackets. `shrink` keeps its columns, so that tests can name its effects.
    """

    @cache
    def within(inner: RandomTerm, outer: RandomTerm) -> bool:
        """Tell whether each level of one term lies in a single level of another."""
        if inner.categories > outer.categories:
            return True
        in_brackets = inner.is_bracket and outer.is_bracket
        is_large = inner.levels > outer.levels and outer.levels * outer.width >= least
        return in_brackets and is_large and _lies_within(inner.groups[0], outer.groups[0], scan)

    by_factor: dict[tuple[Node, ...], list[RandomTerm]] = {}
    for term in terms:
        if len(term.groups) == 1:
            by_factor.setdefault(term.grouping, []).append(term)
    factors = sorted(by_factor.values(), key=effect_count, reverse=True)
    if not factors or effect_count(factors[0]) < least:
        return []
    chain = [factors[0]]
    for factor in factors[1:]:
        first = factor[0]
        is_nested = all(within(first, other[0]) or within(other[0], first) for other in chain)
        if is_nested and effect_count(factor) >= least / 10:
            chain.insert(sum(within(other[0], first) for other in chain), factor)
    return [term for factor in chain for term in factor]


def _lies_within(inner: Coding, outer: Coding, scan: Scan) -> bool:
    """Return whether each level of one factor meets only one level of another, from one pass."""

    def task(batches: Iterator[Batch]) -> Array:
        pairs = ((inner.codes(batch), outer.codes(batch)) for batch in batches)
        return partners.extremes(pairs, inner.level_count, outer.level_count)

    ends: Array = scan.reduce(task, np.maximum, _BATCH_ROWS)
    return not partners.has_several(ends)


def effect_count(terms: Sequence[RandomTerm]) -> int:
    """Return the number of effects that some terms have, over all their levels."""
    return sum(term.width * term.levels for term in terms)
