"""How factors become columns: a `Coding` for each factor, and a `Piece` for their product.

A baseline is the level of a category that has no column, so that the others are compared with it.

A factor is one operand of a formula, such as `log(x)` or `C(g)`, and its node is the expression
tree that computes it. A design is the list of all of a model's columns. A category's code in a row
is the position of that row's level, and a `Batch` is some rows of the data.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
import pandas as pd

from lsqformula.data import misread
from lsqformula.data.dtypes import Array
from lsqformula.formula.evaluate import UNSEEN, Batch
from lsqformula.formula.expression import Column, Node, is_stacked, term_of
from lsqformula.parallel import cached_property


@dataclass(frozen=True, eq=False)
class Coding:
    """The columns of one factor: a number, a basis, indicators of levels, or contrasts."""

    node: Node  # the expression that gives its values
    name: str
    picks: Array | None = None  # which columns of the basis, or which levels; None for one number
    fields: Sequence[str] | None = None  # the labels of the columns; None to use their levels
    levels: pd.Index | None = None
    matrix: Array | None = None  # the contrasts, of shape (columns, levels)
    prefix: str = ""  # the "T." of g[T.b]
    # For predicting unseen levels: sends each code to itself, or to one further "mean" level.
    recode: Array | None = None
    baseline: int | None = None  # the column of a baseline that the user named, if it has one
    shrunk: bool = False  # whether its levels' effects are penalised; an unseen level's is zero

    def codes(self, batch: Batch) -> Array:
        """Return the position of each row's level, or MISSING, or UNSEEN."""
        codes = batch.codes(self.node, self.levels)
        if self.shrunk:  # one further level, which has no column, takes every unseen one
            return np.where(codes == UNSEEN, np.int32(self.width), codes)
        return codes if self.recode is None else self.recode[codes]

    @property
    def width(self) -> int:
        """The number of columns."""
        return 1 if self.picks is None else len(self.picks)

    @property
    def picked(self) -> list[int]:
        """The positions of the levels or basis functions that have a column."""
        return [] if self.picks is None else self.picks.tolist()

    @property
    def level_count(self) -> int:
        """The number of levels, with the extra one that takes unseen values if there is one."""
        if self.levels is None:
            return 0
        return len(self.levels) + (self.shrunk or self.recode is not None)

    @property
    def indicators(self) -> bool:
        """Whether each column is the 0/1 indicator of one level."""
        return self.levels is not None and self.matrix is None

    @property
    def penalised(self) -> bool:
        """Whether the fit shrinks its coefficients, as it does those of `s` and `shrink`."""
        return self.shrunk or term_of(self.node).penalty is not None

    @cached_property
    def labels(self) -> list[str]:
        """The names of the columns, such as `g[T.b]`."""
        if self.picks is None:
            return [self.name]
        fields = self.fields
        if fields is None:
            assert self.levels is not None
            fields = self.levels.take(self.picks).tolist()
        return [f"{self.name}[{self.prefix}{field}]" for field in fields]

    @cached_property
    def by_normalised_spelling(self) -> dict[str, str]:
        """Each level that is text, under its spelling without case, spaces or stray marks."""
        levels = [] if self.levels is None else self.levels.tolist()
        return {
            misread.normalised_spelling(level): level for level in levels if isinstance(level, str)
        }

    @cached_property
    def identities(self) -> list[Hashable]:
        """A key for each column, equal to that of the same column in any other design.

        The candidates of a search use these keys to find their columns among shared cross-products.
        Names would not do, since a knot or a baseline can differ under one name.
        """
        if self.levels is not None:
            levels = tuple(self.levels.tolist())
            if self.matrix is not None:
                return [(self.node, levels, row.tobytes()) for row in self.matrix]
            return [(self.node, "level", self.shrunk, levels[pick]) for pick in self.picked]
        if is_stacked(self.node):
            return [(lag, -1) for lag in self.node.args]
        return [(self.node, pick) for pick in self.picked or [-1]]


@dataclass(frozen=True, eq=False)
class Piece:
    """The columns of a term, or of one part of it: all products of its factors' columns.

    The first factor varies fastest. Rank reduction can split a term into several pieces.
    """

    term: str
    codings: tuple[Coding, ...]
    scale: float = 1.0
    correlated: str = ""  # a label that random effects share if they have one covariance matrix
    listed: bool = True  # whether its columns have coefficients; those of (1 | g) have `effects`

    @cached_property
    def width(self) -> int:
        """The number of columns, which is the product of the codings' widths."""
        return math.prod(coding.width for coding in self.codings)

    @property
    def labels(self) -> list[str]:
        """The names of the columns, such as `x:g[T.b]`."""
        if len(self.codings) == 1:
            return self.codings[0].labels
        return [":".join(p[::-1]) for p in product(*(c.labels for c in self.codings[::-1]))]

    @cached_property
    def identities(self) -> list[Hashable]:
        """A key for each column, which does not depend on the order of the factors."""
        parts = product(*(coding.identities for coding in self.codings[::-1]))
        return [(frozenset(p), self.scale) for p in parts]

    @property
    def baseline_columns(self) -> list[int]:
        """The columns of an interaction that hold a baseline that the user named.

        If one column of the interaction is redundant, one of these is dropped, as the user expects.
        """
        if self.is_category or all(coding.baseline is None for coding in self.codings):
            return []
        marks = product(*([k == c.baseline for k in range(c.width)] for c in self.codings[::-1]))
        return [column for column, marked in enumerate(marks) if any(marked)]

    @property
    def is_column(self) -> bool:
        """Whether it is one column of the data, as it is."""
        first, *others = self.codings
        unchanged = not others and first.picks is None and self.scale == 1
        return unchanged and isinstance(first.node, Column)

    @property
    def is_category(self) -> bool:
        """Whether it is the main effect of a category."""
        return len(self.codings) == 1 and self.codings[0].levels is not None

    @cached_property
    def penalised(self) -> bool:
        """Whether it holds `s` or `shrink`, so that the fit chooses a penalty for it."""
        return any(coding.penalised for coding in self.codings)
