"""A learned formula: its columns, their names, and where each lies in a block of rows."""

import copy
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, product, takewhile
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from lsqformula import limits
from lsqformula.data import misread
from lsqformula.data.dtypes import Array, Kind
from lsqformula.errors import FormulaError, check_limit
from lsqformula.formula.evaluate import UNSEEN, Batch
from lsqformula.formula.expression import (
    Call,
    Column,
    Const,
    Named,
    Node,
    call,
    describe,
    inputs,
    term_of,
)
from lsqformula.parallel import cached_property

# "absorbed" allows the largest category to have no columns at all; "sparse" keeps wide sets of
# indicators as codes; "dense" writes every column out.
Storage = Literal["absorbed", "sparse", "dense"]
# Past this many indicators, adding each row's entry is quicker than multiplying by zeros.
SPARSE_WIDTH = 20
# From this many levels, a category's own part of the Gram is worth avoiding.
ABSORBED_LEVELS = 500


@dataclass(frozen=True, eq=False)
class Coding:
    """One factor's columns: some columns of a basis, indicators of some levels, or contrasts."""

    node: Node
    name: str
    picks: Array | None = None  # None for a single number
    fields: Sequence[str] | None = None  # None to label indicators by their level
    levels: pd.Index | None = None
    matrix: Array | None = None  # (columns, levels)
    prefix: str = ""
    # For predicting unseen levels: sends each code to itself, or to one further "mean" level.
    recode: Array | None = None
    baseline: int | None = None  # the column of a baseline that the user named, if it has one
    shrunk: bool = False  # whether its levels' effects are penalised; an unseen level's is zero

    def codes(self, batch: Batch) -> Array:
        """Each row's level, or MISSING, or UNSEEN."""
        codes = batch.codes(self.node, self.levels)
        if self.shrunk:  # one further level, which has no column, takes every unseen one
            return np.where(codes == UNSEEN, np.int32(self.width), codes)
        return codes if self.recode is None else self.recode[codes]

    @property
    def width(self) -> int:
        return 1 if self.picks is None else len(self.picks)

    @property
    def picked(self) -> list[int]:
        return [] if self.picks is None else self.picks.tolist()

    @property
    def level_count(self) -> int:
        return (
            0
            if self.levels is None
            else len(self.levels) + (self.shrunk or self.recode is not None)
        )

    @property
    def indicators(self) -> bool:
        return self.levels is not None and self.matrix is None

    @property
    def penalised(self) -> bool:
        return self.shrunk or term_of(self.node).penalty is not None

    @cached_property
    def labels(self) -> list[str]:
        if self.picks is None:
            return [self.name]
        fields = self.fields
        if fields is None:
            assert self.levels is not None
            fields = self.levels.take(self.picks).tolist()
        return [f"{self.name}[{self.prefix}{field}]" for field in fields]

    @cached_property
    def by_letters(self) -> dict[str, str]:
        """Each level that is text, under its spelling without case, spaces or stray marks."""
        levels = [] if self.levels is None else self.levels.tolist()
        return {misread.letters(level): level for level in levels if isinstance(level, str)}

    @cached_property
    def identities(self) -> list[Any]:
        """Keys that are equal where columns are, even if their labels differ."""
        if self.levels is not None:
            levels = tuple(self.levels.tolist())
            if self.matrix is not None:
                return [(self.node, levels, row.tobytes()) for row in self.matrix]
            return [(self.node, "level", self.shrunk, levels[pick]) for pick in self.picked]
        if isinstance(self.node, Call) and self.node.function == "lags":
            return [(lag, -1) for lag in self.node.args]
        return [(self.node, pick) for pick in self.picked or [-1]]


@dataclass(frozen=True, eq=False)
class Piece:
    """All products of some factors' columns, the first factor varying fastest."""

    term: str
    codings: tuple[Coding, ...]
    scale: float = 1.0

    @cached_property
    def width(self) -> int:
        return math.prod(coding.width for coding in self.codings)

    @property
    def labels(self) -> list[str]:
        if len(self.codings) == 1:
            return self.codings[0].labels
        return [":".join(p[::-1]) for p in product(*(c.labels for c in self.codings[::-1]))]

    @cached_property
    def identities(self) -> list[Any]:
        parts = product(*(coding.identities for coding in self.codings[::-1]))
        return [(frozenset(p), self.scale) for p in parts]

    @property
    def baseline_columns(self) -> list[int]:
        """The columns of an interaction that hold a baseline that the user named."""
        if self.is_category or all(coding.baseline is None for coding in self.codings):
            return []
        marks = product(*([k == c.baseline for k in range(c.width)] for c in self.codings[::-1]))
        return [column for column, marked in enumerate(marks) if any(marked)]

    @property
    def is_column(self) -> bool:
        """Whether it is one column of the data, as it is."""
        first, *others = self.codings
        as_it_is = not others and first.picks is None and self.scale == 1
        return as_it_is and isinstance(first.node, Column)

    @property
    def is_category(self) -> bool:
        return len(self.codings) == 1 and self.codings[0].levels is not None

    @cached_property
    def penalised(self) -> bool:
        """Whether it holds `s` or `shrink`, so that the fit chooses a penalty for it."""
        return any(coding.penalised for coding in self.codings)


class Placed(NamedTuple):
    """A piece, and the block column where it starts."""

    piece: Piece
    start: int
    sparse: bool


class Copied(NamedTuple):
    """Columns of the data that go into a block as they are, one after another from `start`."""

    start: int
    columns: tuple[Node, ...]


class Layout(NamedTuple):
    """A block's columns: the constant, dense pieces, targets, sparse pieces, and a spare one.

    The spare column takes the sparse entries of baseline levels.
    """

    placed: tuple[Placed, ...]  # in the formula's order, without the absorbed piece
    targets: Array
    dense: int
    size: int

    @property
    def held(self) -> int:
        """About how many numbers a block holds for each row. A spline has some four entries."""

        def entries(coding: Coding) -> int:
            return 1 if coding.indicators else 4 if term_of(coding.node).sparse else coding.width

        pieces = (piece for piece, _, sparse in self.placed if sparse)
        return self.dense + 2 * sum(math.prod(map(entries, piece.codings)) for piece in pieces)


@dataclass(frozen=True, eq=False)
class Design:
    """Everything needed to turn new rows into the columns that a fit used.

    A block holds `(column - shift) * scale`, which keeps large offsets out of the Gram.
    """

    responses: tuple[Named, ...]
    offsets: tuple[Named, ...]
    intercept: bool
    pieces: tuple[Piece, ...]
    storage: Storage
    kinds: Mapping[str, Kind]
    entangled: tuple[str, ...] = ()  # factors whose value in one row depends on the others
    origin: tuple[Array, Array] | None = None  # the shift and scale of each block column
    absorbs: int | None = None  # which piece is absorbed, where that is not left to `storage`
    effects: tuple[Coding, ...] = ()  # absorbed after a bar; they stand in for the intercept
    singletons: int = 0  # the rows dropped for being alone in a level of those

    def rewritten(self, change: Callable[[Node], Node], kinds: Mapping[str, Kind]) -> "Design":
        """The same columns from other expressions, which may read further columns of data."""
        new = {id(coding): replace(coding, node=change(coding.node)) for coding in self.codings}
        pieces = (replace(p, codings=tuple(new[id(c)] for c in p.codings)) for p in self.pieces)
        offsets = tuple(Named(name, change(node)) for name, node in self.offsets)
        effects, kinds = tuple(new[id(c)] for c in self.effects), {**self.kinds, **kinds}
        return replace(self, pieces=tuple(pieces), offsets=offsets, effects=effects, kinds=kinds)

    def about(self, shift: Array, scale: Array) -> "Design":
        """The same columns with another origin, keeping what was worked out about them."""
        moved = copy.copy(self)
        vars(moved).update(origin=(shift, scale), shift=shift, scale=scale)
        vars(moved).pop("moved", None)
        return moved

    @cached_property
    def shift(self) -> Array:
        return np.zeros(self.layout.size) if self.origin is None else self.origin[0]

    @cached_property
    def scale(self) -> Array:
        return np.ones(self.layout.size) if self.origin is None else self.origin[1]

    @cached_property
    def moved(self) -> list[int]:
        """The block columns that are shifted or scaled."""
        if self.origin is None:
            return []
        return np.flatnonzero((self.shift != 0) | (self.scale != 1)).tolist()

    @cached_property
    def offset(self) -> Node | None:
        total = None
        for _, node in self.offsets:
            total = node if total is None else call("add", total, node)
        return total

    @cached_property
    def targets(self) -> list[Named]:
        """What is regressed; after it, if there is an offset, the responses themselves."""
        offset = self.offset
        if offset is None:
            return list(self.responses)
        less = [Named(name, call("subtract", y, offset)) for name, y in self.responses]
        return [*less, *self.responses]

    @cached_property
    def codings(self) -> list[Coding]:
        own = {id(c): c for piece in self.pieces for c in piece.codings}
        return [*own.values(), *self.effects]

    @cached_property
    def categories(self) -> list[Coding]:
        """One coding of each factor that has levels."""
        return list({id(c.levels): c for c in self.codings if c.levels is not None}.values())

    @property
    def baselines(self) -> list[str]:
        """The names that the main effects' baseline levels would have as coefficients."""
        alone = (piece.codings[0] for piece in self.pieces if len(piece.codings) == 1)
        return [
            f"{coding.name}[T.{level}]"
            for coding in alone
            if coding.indicators and coding.levels is not None
            for level in coding.levels.delete(coding.picked).tolist()
        ]

    @cached_property
    def predictors(self) -> list[Node]:
        """The expressions that a prediction evaluates."""
        return [*(coding.node for coding in self.codings), *(node for _, node in self.offsets)]

    @cached_property
    def predictor_inputs(self) -> list[Node]:
        return inputs(*self.predictors)

    @cached_property
    def layout(self) -> Layout:
        absorbed = self.absorbed
        pieces = [piece for piece in self.pieces if piece is not absorbed and piece.width]
        total = sum(piece.width for piece in pieces)
        if total > limits.COLUMNS:
            widest = max(pieces, key=lambda piece: piece.width)
            beside = ""
            if absorbed and absorbed.term != widest.term:
                beside = f" Only {absorbed.term} can be absorbed."
            elif widest.is_category:
                beside = f" Or absorb it, as in y ~ x | {describe(widest.codings[0].node)}."
            what = f"With the term {widest.term}, the model's Gram would have {{}} columns"
            check_limit(total, limits.COLUMNS, what, f"Merge rare levels or drop terms.{beside}")
        wide = (p for p in pieces if p.width >= ABSORBED_LEVELS and (p.is_category or self.effects))
        for piece in wide:
            what = f"The term {piece.term} and the absorbed levels have {{}} pairs of levels"
            names = " + ".join(describe(c.node) for c in (*self.absorbed_codings, *piece.codings))
            remedy = f"Absorb them all, as in y ~ x | {names}."
            remedy = remedy if piece.is_category and not self.penalised else "Merge rare levels."
            check_limit(piece.width * self.absorbed_levels, limits.LEVEL_PAIRS, what, remedy)
        sparse = [self.storage != "dense" and _is_sparse(piece) for piece in pieces]
        first_target = 1 + sum(p.width for p, coded in zip(pieces, sparse) if not coded)
        dense = first_target + len(self.targets)
        placed, free = [], [1, dense]
        for piece, coded in zip(pieces, sparse):
            placed.append(Placed(piece, free[coded], coded))
            free[coded] += piece.width
        return Layout(tuple(placed), np.arange(first_target, dense), dense, free[1] + any(sparse))

    @cached_property
    def copied_and_computed(self) -> tuple[list[Copied], list[Placed]]:
        """The placed pieces that are a column of the data, in runs of neighbours; and the rest."""
        runs: dict[int, list[Node]] = {}
        computed, start = [], 0
        for placed in self.layout.placed:
            if not placed.piece.is_column:
                computed.append(placed)
                continue
            if not runs or placed.start != start + len(runs[start]):
                start = placed.start
            runs.setdefault(start, []).append(placed.piece.codings[0].node)
        return [Copied(start, tuple(run)) for start, run in runs.items()], computed

    @cached_property
    def absorbed(self) -> Piece | None:
        """The largest category, if it is large enough to be solved for without columns."""
        if self.absorbs is not None or self.effects:
            return None if self.absorbs is None else self.pieces[self.absorbs]

        def qualifies(piece: Piece) -> bool:
            coding = piece.codings[0]
            if not (piece.is_category and coding.indicators and piece.scale == 1):
                return False
            return coding.shrunk or piece.width + self.intercept >= coding.level_count

        large = [p for p in self.pieces if p.width >= ABSORBED_LEVELS and qualifies(p)]
        return max(large, key=lambda p: p.width) if large and self.storage == "absorbed" else None

    @cached_property
    def absorbed_codings(self) -> tuple[Coding, ...]:
        """The categories that have levels in a block, and no columns."""
        return self.effects if self.absorbed is None else self.absorbed.codings

    @cached_property
    def absorbed_levels(self) -> int:
        """The number of their levels, which are numbered in one range."""
        return sum(coding.level_count for coding in self.absorbed_codings)

    @cached_property
    def level_starts(self) -> list[int]:
        """Where each one's levels start in that range."""
        return [0, *accumulate(coding.level_count for coding in self.absorbed_codings[:-1])]

    @cached_property
    def absorbs_constant(self) -> bool:
        """Whether the absorbed levels stand in for the constant.

        They do unless they are shrunken, or all have coefficients beside the intercept.
        """
        piece = self.absorbed
        if piece is None or piece.penalised:
            return bool(self.effects)
        return piece.width + self.intercept == self.absorbed_levels

    @cached_property
    def penalised(self) -> bool:
        return any(piece.penalised for piece in self.pieces)

    @cached_property
    def names(self) -> list[str]:
        """The coefficients' names, without those of the absorbed category."""
        names = ["Intercept"] * self.intercept
        for piece, _, _ in self.layout.placed:
            of_data = isinstance(piece.codings[0].node, Column)
            names += ["`Intercept`" if n == "Intercept" and of_data else n for n in piece.labels]
        if len(set(names)) < len(names):
            twice = next(name for name, count in Counter(names).items() if count > 1)
            raise FormulaError(f"Two coefficients would be named {twice!r}. Rename the column.")
        return names

    @cached_property
    def all_names(self) -> list[str]:
        """Every coefficient's name."""
        piece, at = self.absorbed, self.absorbed_at
        return self.names if piece is None else self.names[:at] + piece.labels + self.names[at:]

    @cached_property
    def terms(self) -> list[str]:
        """The term of each of `names`."""
        each = (piece.term for piece, _, _ in self.layout.placed for _ in range(piece.width))
        return [*["Intercept"] * self.intercept, *each]

    @cached_property
    def positions(self) -> Array:
        """The block column of each of `names`."""
        return self._columns(self.layout.placed)

    def places_of(self, piece: Piece) -> slice:
        """Where among `names` the coefficients of a piece with columns are."""
        before = takewhile(lambda placed: placed.piece is not piece, self.layout.placed)
        start = self.intercept + sum(placed.piece.width for placed in before)
        return slice(start, start + piece.width)

    @cached_property
    def absorbed_at(self) -> int:
        """Where among `names` the absorbed category's coefficients belong."""
        before = takewhile(lambda piece: piece is not self.absorbed, self.pieces)
        return self.intercept + sum(piece.width for piece in before)

    @cached_property
    def order(self) -> Array:
        """Block columns in the order that decides rank."""

        def precedence(placed: Placed) -> int:
            levels = placed.piece.codings[0].levels
            return -len(levels) if placed.piece.is_category and levels is not None else 0

        columns = self._columns(tuple(sorted(self.layout.placed, key=precedence)))
        # Where one column of an interaction must go, a named baseline's does.
        if last := [start + k for p, start, _ in self.layout.placed for k in p.baseline_columns]:
            columns = np.append(columns[~np.isin(columns, last)], last)
        return columns[1:] if self.absorbs_constant and self.intercept else columns

    @cached_property
    def counted(self) -> int:
        """How many columns at the head of `order` hold only ones and zeros."""
        categories = [piece for piece, _, _ in self.layout.placed if piece.is_category]
        if self.penalised or not all(piece.codings[0].indicators for piece in categories):
            return 0
        return (self.intercept and not self.absorbed_levels) + sum(
            piece.width for piece in categories
        )

    def _columns(self, placed: tuple[Placed, ...]) -> Array:
        each = (i for piece, start, _ in placed for i in range(start, start + piece.width))
        return np.array([*[0] * self.intercept, *each], np.intp)

    @cached_property
    def centred_powers(self) -> list[tuple[slice, Array]]:
        """Each raw polynomial that is fitted in a shifted basis: its columns and `power_change`."""
        found = []
        for piece, start, _ in self.layout.placed:
            node = piece.codings[0].node
            if isinstance(node, Call) and node.function == "powers" and len(piece.codings) == 1:
                centre, scale = (arg.value for arg in node.args[2:] if isinstance(arg, Const))
                if (centre, scale) != (0, 1):
                    change = power_change(piece.width, centre, scale)
                    found.append((slice(start, start + piece.width), change))
        return found


def power_change(degree: int, centre: Any, scale: float = 1.0) -> Array:
    """The matrix whose column k - 1 holds the coefficients of 1, x, x², ... in
    ((x - centre) / scale)ᵏ. An array of centres gives it a last axis."""
    j, k = np.arange(degree + 1)[:, None], np.arange(1, degree + 1)
    choices, ratio = np.vectorize(math.comb, [float])(k, j), -np.divide(centre, scale)
    change = choices * ratio[..., None, None] ** np.maximum(k - j, 0) / scale**j
    return np.moveaxis(change, (-2, -1), (0, 1))


def _is_sparse(piece: Piece) -> bool:
    few = [c.width for c in piece.codings if c.indicators or term_of(c.node).sparse]
    return bool(few) and (piece.penalised or math.prod(few) > SPARSE_WIDTH)
