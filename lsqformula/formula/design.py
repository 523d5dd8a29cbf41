"""The `Design`: a formula once its levels, knots and means have been learned from the rows.

It describes the model matrix without holding it: the columns, their names, and their order.

    coding    The columns of one factor: a number, a spline basis, or a category's indicators.
    piece     The columns of one term, such as x:g: all products of its codings' columns.
    target    A column that is regressed on the others: a response, less any offset.
    block     The matrix [1 X y] on some rows. A block column is a position in it.
    Gram      The cross-products XᵀWX of those columns, summed over all blocks. A fit solves it.
    absorbed  Of a category: fitted by subtracting its levels' means, so that it needs no columns.

A block has these columns, in order: the constant, the dense pieces, the targets, the sparse pieces,
and a spare column. A sparse piece is held as entries, which are the column and value of each row's
few nonzeros. The spare column takes the entries of baseline levels, which have no coefficient.
"""

import copy
import math
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, takewhile
from typing import Literal, NamedTuple

import numpy as np

from lsqformula import limits
from lsqformula.data.dtypes import Array, Kind
from lsqformula.errors import FormulaError, check_limit
from lsqformula.formula import random_terms
from lsqformula.formula.coding import Coding, Piece
from lsqformula.formula.expression import (
    Column,
    Named,
    Node,
    call,
    column_names,
    describe,
    inputs,
    sparse_form,
)
from lsqformula.formula.random_terms import RandomTerm
from lsqformula.formula.scanning import Scan
from lsqformula.formula.terms import polynomials
from lsqformula.parallel import cached_property

# "absorbed" allows the largest category to have no columns at all; "sparse" keeps wide sets of
# indicators as codes; "dense" writes every column out.
Storage = Literal["absorbed", "sparse", "dense"]
# Past this many indicators, adding each row's entry is quicker than multiplying by zeros.
SPARSE_WIDTH = 20
# From this many levels, a category's own part of the Gram is worth avoiding.
ABSORBED_LEVELS = 500
_SPLINE_ENTRIES = 4  # the cubic B-splines that are not zero at a point


class Placed(NamedTuple):
    """A piece, and the block column where it starts."""

    piece: Piece
    start: int
    sparse: bool


class Layout(NamedTuple):
    """The positions of a design's columns in a block."""

    placed: tuple[Placed, ...]  # in the formula's order, without the absorbed piece
    targets: Array  # the columns of what is regressed
    dense: int  # how many columns are written out, with the constant and the targets
    size: int  # how many there are in all
    numbers_per_row: int  # about how many a block holds. An entry is a column and a value.


def _entries(coding: Coding) -> int:
    """Return about how many of a coding's columns are nonzero in one row."""
    if coding.indicators:
        return 1
    return _SPLINE_ENTRIES if sparse_form(coding.node) else coding.width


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
    cross_row_factors: tuple[str, ...] = ()  # factors whose value in one row depends on the others
    origin: tuple[Array, Array] | None = None  # the shift and scale of each block column
    absorbs: int | None = None  # which piece is absorbed, where that is not left to `storage`
    effects: tuple[Coding, ...] = ()  # absorbed after a bar; they take the place of the intercept
    singletons: int = 0  # the rows dropped for being alone in a level of those
    constant_rows: int = 0  # and those dropped since a level's response is always at one bound
    # Where random slopes or nested groups are absorbed: all their pieces, innermost first.
    absorbs_together: tuple[int, ...] = ()

    def rewritten(self, change: Callable[[Node], Node]) -> "Design":
        """Return a design whose predictors are `change` of these ones.

        `change` maps one expression to another, as when a column is set to a value for a mean.
        Pieces that shared a coding still share it.
        """
        new = {id(coding): replace(coding, node=change(coding.node)) for coding in self.codings}
        pieces = (replace(p, codings=tuple(new[id(c)] for c in p.codings)) for p in self.pieces)
        offsets = tuple(Named(name, change(node)) for name, node in self.offsets)
        effects = tuple(new[id(coding)] for coding in self.effects)
        return replace(self, pieces=tuple(pieces), offsets=offsets, effects=effects)

    def with_origin(self, shift: Array, scale: Array) -> "Design":
        """Return a copy with another shift and scale, which keeps the cached names and layout."""
        moved = copy.copy(self)
        vars(moved).update(origin=(shift, scale), shift=shift, scale=scale)
        vars(moved).pop("shifted_columns", None)
        return moved

    def absorbing_random_terms(self, scan: Scan) -> "Design":
        """Return the design that absorbs many groups' slopes, or nested groups, if it has any.

        Random effects with thousands of levels would make the Gram huge, so they are eliminated
        level by level. The design stays as it is if a lone random intercept or a wider category is
        absorbed already.
        """
        for term in self.random_terms:
            if len(term.pieces) > 1 or term.width > 1:
                what = f"{term.name} has {{}} correlated effects for each level"
                remedy = "For the cells of two categories, write (1 | g) + (1 | g:f)."
                check_limit(term.width, limits.CORRELATED_EFFECTS, what, remedy)
        if self.storage != "absorbed" or self.effects:
            return self
        terms = random_terms.to_absorb(self.random_terms, ABSORBED_LEVELS, scan)
        if not terms or (len(terms) == 1 and terms[0].is_intercept):
            return self
        if self.absorbed and self.absorbed.width > random_terms.effect_count(terms):
            return self
        numbers = tuple(number for term in terms for number in term.numbers)
        return replace(self, absorbs=numbers[0], absorbs_together=numbers)

    @property
    def absorbs_random(self) -> tuple[int, ...]:
        """The numbers of the pieces, if random slopes or nested groups are absorbed."""
        return () if self.absorbs is None else self.absorbs_together

    @cached_property
    def random_terms(self) -> tuple[RandomTerm, ...]:
        """The random effects, grouped into terms that each have one covariance matrix."""
        return random_terms.of(self.pieces)

    @cached_property
    def absorbed_terms(self) -> list[RandomTerm]:
        """The random terms that have no columns, in the order of their levels in a block."""
        by_piece = {term.pieces[0]: term for term in self.random_terms}
        return [by_piece[piece] for piece in self.absorbed_pieces if piece in by_piece]

    @cached_property
    def correlated_columns(self) -> dict[RandomTerm, Array]:
        """Map each sparse random term that has several effects to its block columns.

        Each array has the shape (variables, levels + 1), where the variables are the intercept and
        the slopes. The last level is any unseen one, whose entries go to the spare column.
        """
        starts = {piece: start for piece, start, sparse in self.layout.placed if sparse}
        by_term = {}
        for term in self.random_terms:
            if term.width > 1 and term.pieces[0] in starts:
                columns = np.vstack([starts[p] + random_terms.places(p) for p in term.pieces])
                spare = np.full(term.width, self.layout.size - 1)
                by_term[term] = np.column_stack([columns, spare])
        return by_term

    @cached_property
    def shift(self) -> Array:
        """What is subtracted from each block column; zeros until an origin is chosen."""
        return np.zeros(self.layout.size) if self.origin is None else self.origin[0]

    @cached_property
    def scale(self) -> Array:
        """What each block column is multiplied by after its shift; ones until one is chosen."""
        return np.ones(self.layout.size) if self.origin is None else self.origin[1]

    @cached_property
    def shifted_columns(self) -> list[int]:
        """The block columns that are shifted or scaled."""
        if self.origin is None:
            return []
        return np.flatnonzero((self.shift != 0) | (self.scale != 1)).tolist()

    @cached_property
    def offset(self) -> Node | None:
        """The sum of the offsets, or None if there is none."""
        total = None
        for _, node in self.offsets:
            total = node if total is None else call("add", total, node)
        return total

    @cached_property
    def targets(self) -> list[Named]:
        """The responses less the offset; then, if there is an offset, the responses themselves."""
        offset = self.offset
        if offset is None:
            return list(self.responses)
        adjusted = [Named(name, call("subtract", y, offset)) for name, y in self.responses]
        return [*adjusted, *self.responses]

    @cached_property
    def codings(self) -> list[Coding]:
        """Every coding once, with those of the absorbed effects last."""
        by_identity = {id(c): c for piece in self.pieces for c in piece.codings}
        return [*by_identity.values(), *self.effects]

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
    def predictor_columns(self) -> list[str]:
        """The columns of the data that a prediction reads."""
        return column_names(*self.predictors)

    @cached_property
    def predictor_inputs(self) -> list[Node]:
        """The columns, lags and so on that a row must have to be predicted."""
        return inputs(*self.predictors)

    @cached_property
    def layout(self) -> Layout:
        """Where each column lies in a block. Absorbed pieces have no columns.

        Dense pieces are numbered from 1, after the constant, and sparse ones after the targets. A
        design that is past a limit on size is refused here, before any block is filled.
        """
        pieces = [
            piece for piece in self.pieces if piece not in self.absorbed_pieces and piece.width
        ]
        self._check_width(pieces)
        self._check_level_pairs(pieces)
        sparse = [self.storage != "dense" and _is_sparse(piece) for piece in pieces]
        first_target = 1 + sum(
            piece.width for piece, is_sparse in zip(pieces, sparse) if not is_sparse
        )
        dense = first_target + len(self.targets)
        next_column = {False: 1, True: dense}
        placed = []
        for piece, is_sparse in zip(pieces, sparse):
            placed.append(Placed(piece, next_column[is_sparse], is_sparse))
            next_column[is_sparse] += piece.width
        size = next_column[True] + any(sparse)
        entries = sum(math.prod(map(_entries, p.piece.codings)) for p in placed if p.sparse)
        targets = np.arange(first_target, dense)
        return Layout(tuple(placed), targets, dense, size, dense + 2 * entries)

    def _check_width(self, pieces: Sequence[Piece]) -> None:
        """Refuse more columns than the Gram may have."""
        total = sum(piece.width for piece in pieces)
        if total > limits.COLUMNS:
            widest = max(pieces, key=lambda piece: piece.width)
            beside = ""
            if self.absorbed and self.absorbed.term != widest.term:
                beside = f" Only {self.absorbed.term} can be absorbed."
            elif widest.is_category:
                beside = f" Or absorb it, as in y ~ x | {describe(widest.codings[0].node)}."
            what = f"With the term {widest.term}, the model's Gram would have {{}} columns"
            check_limit(total, limits.COLUMNS, what, f"Merge rare levels or drop terms.{beside}")

    def _check_level_pairs(self, pieces: Sequence[Piece]) -> None:
        """Refuse a wide piece whose cross-products with the absorbed levels would be too many."""
        wide = (p for p in pieces if p.width >= ABSORBED_LEVELS and (p.is_category or self.effects))
        for piece in wide:
            what = f"The term {piece.term} and the absorbed levels have {{}} pairs of levels"
            names = " + ".join(describe(c.node) for c in (*self.absorbed_codings, *piece.codings))
            remedy = f"Absorb them all, as in y ~ x | {names}."
            remedy = remedy if piece.is_category and not self.penalised else "Merge rare levels."
            if random_terms.is_random(piece) and self.absorbed_terms:
                remedy += " If one factor is nested in the other, say so, as in (1 | a/b)."
            check_limit(piece.width * self.absorbed_levels, limits.LEVEL_PAIRS, what, remedy)

    @cached_property
    def copied_and_computed(self) -> tuple[dict[int, list[Node]], list[Placed]]:
        """The pieces that are copied straight from the data, and those to be computed.

        Neighbouring bare columns are copied in one call, so the first result maps the block column
        where each such run starts to its columns. Correlated random effects are in neither result,
        since each term's are written together.
        """
        runs: dict[int, list[Node]] = {}
        end = 0
        for piece, start, _ in self.layout.placed:
            if piece.is_column:
                if start != end:
                    run = runs[start] = []
                run.append(piece.codings[0].node)
                end = start + 1
        apart = {piece for term in self.correlated_columns for piece in term.pieces}
        computed = (placed for placed in self.layout.placed if not placed.piece.is_column)
        return runs, [placed for placed in computed if placed.piece not in apart]

    @cached_property
    def absorbed(self) -> Piece | None:
        """The piece whose levels are solved for by taking out their means, and so need no columns.

        It is the largest category of indicators, if that has at least `ABSORBED_LEVELS` of them.
        """
        if self.absorbs is not None or self.effects:
            return None if self.absorbs is None else self.pieces[self.absorbs]

        def qualifies(piece: Piece) -> bool:
            coding = piece.codings[0]
            if not (piece.is_category and coding.indicators and piece.scale == 1):
                return False
            if coding.shrunk:  # and not correlated with a slope
                return any(term.pieces == (piece,) for term in self.random_terms)
            return piece.width + self.intercept >= coding.level_count

        large = [p for p in self.pieces if p.width >= ABSORBED_LEVELS and qualifies(p)]
        return max(large, key=lambda p: p.width) if large and self.storage == "absorbed" else None

    @cached_property
    def absorbed_pieces(self) -> tuple[Piece, ...]:
        """The absorbed piece, and any other random effects that are absorbed with it."""
        if self.absorbs_random:
            return tuple(self.pieces[number] for number in self.absorbs_random)
        return () if self.absorbed is None else (self.absorbed,)

    @cached_property
    def absorbed_codings(self) -> tuple[Coding, ...]:
        """The absorbed categories, whose levels a block holds in place of columns.

        The group of a random term is listed once for its intercept and once for each slope.
        """
        if self.absorbs_random:
            return tuple(term.groups[0] for term in self.absorbed_terms for _ in range(term.width))
        return self.effects if self.absorbed is None else self.absorbed.codings

    @property
    def absorbed_key(self) -> Hashable:
        """A key that is equal for designs whose absorbed pieces give the same sums by level."""
        if self.absorbs_random:
            return self.absorbed_pieces
        return self.absorbed and (self.absorbed.codings[0].node, self.absorbs_constant)

    @property
    def has_one_level_a_row(self) -> bool:
        """Whether each row has at most one absorbed level, and no absorbed slope.

        Only then are the sums by level, which come with the Gram, enough to absorb them.
        """
        return len(self.effects) < 2 and not self.absorbs_random

    @cached_property
    def absorbed_levels(self) -> int:
        """The number of absorbed levels. Those of all the categories are numbered in one range."""
        return sum(coding.level_count for coding in self.absorbed_codings)

    @cached_property
    def level_starts(self) -> list[int]:
        """The number of the first level of each absorbed category."""
        return [0, *accumulate(coding.level_count for coding in self.absorbed_codings[:-1])]

    @cached_property
    def absorbs_constant(self) -> bool:
        """Whether the absorbed levels take the place of the constant.

        They do unless they are shrunken, or all have coefficients beside the intercept.
        """
        piece = self.absorbed
        if piece is None or piece.penalised:
            return bool(self.effects)
        return piece.width + self.intercept == self.absorbed_levels

    @cached_property
    def penalised(self) -> bool:
        """Whether any term is a smooth or a random effect, whose penalty the fit chooses."""
        return any(piece.penalised for piece in self.pieces)

    @cached_property
    def _listed(self) -> tuple[Placed, ...]:
        """The pieces whose columns have coefficients. Any others come after them."""
        return tuple(placed for placed in self.layout.placed if placed.piece.listed)

    @cached_property
    def names(self) -> list[str]:
        """The coefficients' names, without those of the absorbed category."""
        names = ["Intercept"] * self.intercept
        for piece, _, _ in self._listed:
            of_data = isinstance(piece.codings[0].node, Column)
            names += ["`Intercept`" if n == "Intercept" and of_data else n for n in piece.labels]
        if len(set(names)) < len(names):
            twice = next(name for name, count in Counter(names).items() if count > 1)
            raise FormulaError(f"Two coefficients would be named {twice!r}. Rename the column.")
        return names

    @cached_property
    def all_names(self) -> list[str]:
        """Every coefficient's name: `names`, with those of the absorbed category in place."""
        if not any(piece.listed for piece in self.absorbed_pieces):
            return self.names
        names = list(self.names)
        for at, piece in self._among_names:
            names[at:at] = piece.labels
        return names

    @cached_property
    def _among_names(self) -> list[tuple[int, Piece]]:
        """Each absorbed piece that has coefficients, and where in `all_names` they start."""
        starts = accumulate((piece.width for piece in self.pieces), initial=int(self.intercept))
        pairs = zip(starts, self.pieces)
        return [
            (at, piece) for at, piece in pairs if piece.listed and piece in self.absorbed_pieces
        ]

    def in_order_of_names(self, listed: Array, levels: Array) -> Array:
        """Merge values for `names` and for the absorbed levels into values for `all_names`."""
        for at, piece in self._among_names:
            listed = np.concatenate([listed[:at], levels[self.levels_of(piece)], listed[at:]])
        return listed

    def levels_of(self, piece: Piece) -> Array:
        """Return the number of the absorbed level that stands for each of a piece's columns.

        Absorbed random slopes number their levels once for each variable, one range after another.
        """
        if not self.absorbs_random:
            return np.asarray(piece.codings[0].picks)
        before = takewhile(lambda other: other is not piece, self.absorbed_pieces)
        first = sum(len(random_terms.places(other)) for other in before)
        places = random_terms.places(piece)
        levels = np.empty(piece.width, np.intp)
        for start, columns in zip(self.level_starts[first:], places):
            levels[columns] = start + np.arange(len(columns))
        return levels

    @cached_property
    def terms(self) -> list[str]:
        """The term of each of `names`."""
        by_column = (piece.term for piece, _, _ in self._listed for _ in range(piece.width))
        return [*["Intercept"] * self.intercept, *by_column]

    @cached_property
    def positions(self) -> Array:
        """The block column of each of `names`."""
        return self._columns(self._listed)

    @cached_property
    def all_positions(self) -> Array:
        """The `positions`, then the block columns of random effects without coefficients."""
        return self._columns(self.layout.placed)

    def places_of(self, piece: Piece) -> slice:
        """Return the positions in `names` of the coefficients of a piece that is not absorbed."""
        before = takewhile(lambda placed: placed.piece is not piece, self.layout.placed)
        start = self.intercept + sum(placed.piece.width for placed in before)
        return slice(start, start + piece.width)

    def columns_of(self, term: RandomTerm) -> Array:
        """Return a random term's block columns, or its absorbed levels, by (variable, level)."""
        if term in self.absorbed_terms:
            return np.vstack([self.levels_of(p)[random_terms.places(p)] for p in term.pieces])
        starts = {piece: start for piece, start, _ in self.layout.placed}
        return np.vstack([starts[piece] + random_terms.places(piece) for piece in term.pieces])

    @cached_property
    def absorbed_at(self) -> int:
        """Where among `names` the absorbed category's coefficients belong."""
        before = takewhile(lambda piece: piece is not self.absorbed, self.pieces)
        return self.intercept + sum(piece.width for piece in before)

    @cached_property
    def order(self) -> Array:
        """The block columns in the order of the Cholesky factorisation.

        Of several dependent columns, the last is aliased. Categories come first, largest first.
        """

        def precedence(placed: Placed) -> int:
            levels = placed.piece.codings[0].levels
            return -len(levels) if placed.piece.is_category and levels is not None else 0

        columns = self._columns(tuple(sorted(self.layout.placed, key=precedence)))
        # Where one column of an interaction must go, a named baseline's does.
        last = [start + k for p, start, _ in self.layout.placed for k in p.baseline_columns]
        if last:
            columns = np.append(columns[~np.isin(columns, last)], last)
        return columns[1:] if self.absorbs_constant and self.intercept else columns

    @cached_property
    def indicator_count(self) -> int:
        """How many columns at the head of `order` hold only ones and zeros.

        Their cross-products are counts, so their rank needs no second, more accurate pass.
        """
        categories = [piece for piece, _, _ in self.layout.placed if piece.is_category]
        if self.penalised or not all(piece.codings[0].indicators for piece in categories):
            return 0
        has_constant = self.intercept and not self.absorbed_levels
        return has_constant + sum(piece.width for piece in categories)

    def _columns(self, placed: tuple[Placed, ...]) -> Array:
        """Return the block columns of the intercept and of some pieces."""
        columns = (i for piece, start, _ in placed for i in range(start, start + piece.width))
        return np.array([*[0] * self.intercept, *columns], np.intp)

    @cached_property
    def centred_powers(self) -> list[tuple[slice, Array]]:
        """Each raw polynomial that is fitted in a shifted basis: its columns and `power_change`."""
        powers = []
        for piece, start, _ in self.layout.placed:
            shift = polynomials.shift_of(piece.codings[0].node)
            if len(piece.codings) == 1 and shift is not None and shift != (0, 1):
                powers.append(
                    (slice(start, start + piece.width), power_change(piece.width, *shift))
                )
        return powers


def power_change(degree: int, centre: float, scale: float) -> Array:
    """Return the matrix that turns coefficients of shifted powers into those of raw powers.

    Its column k - 1 holds the coefficients of 1, x, x², ... in ((x - centre) / scale)ᵏ, by the
    binomial theorem.
    """
    j = np.arange(degree + 1)[:, None]
    k = np.arange(1, degree + 1)
    binomial = np.vectorize(math.comb, [float])(k, j)
    return binomial * (-centre / scale) ** np.maximum(k - j, 0) / scale**j


def _is_sparse(piece: Piece) -> bool:
    """Tell whether a piece is mostly zeros, and so is better held as entries."""
    widths = [c.width for c in piece.codings if c.indicators or sparse_form(c.node)]
    return bool(widths) and (piece.penalised or math.prod(widths) > SPARSE_WIDTH)
