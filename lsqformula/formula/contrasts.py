"""Terms to columns: which factors drop a level, and how each level is coded."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from formulaic.transforms import contrasts as contr

from lsqformula import limits
from lsqformula.errors import DataError, FormulaError, check_limit, listing
from lsqformula.formula.design import Coding, Piece
from lsqformula.formula.expression import Node
from lsqformula.formula.parse import Term
from lsqformula.parallel import cached_property

Scoped = tuple[tuple[int, bool], ...]  # factors, and whether each drops a column


class Factor:
    """A factor whose columns are known, coded in full or with one column dropped."""

    def __init__(self, full: Coding, spans_intercept: bool = False, contrast: Any = None) -> None:
        self.full, self.spans_intercept, self._contrast = full, spans_intercept, contrast

    @classmethod
    def category(
        cls, node: Node, name: str, levels: pd.Index, contrast: Any, spans: bool
    ) -> "Factor":
        contrast = as_contrast(contrast, name)
        factor = cls(Coding(node, name, np.arange(len(levels)), None, levels), spans, contrast)
        if isinstance(contrast, contr.CustomContrasts):
            factor.full = factor.reduced
        return factor

    @cached_property
    def reduced(self) -> Coding:
        full, contrast = self.full, self._contrast
        assert full.picks is not None
        if full.levels is None:
            return Coding(full.node, full.name, full.picks[1:], (full.fields or ())[1:])
        if isinstance(contrast, contr.TreatmentContrasts):
            picks = np.delete(full.picks, _baseline(contrast, full.levels, full.name))
            return Coding(full.node, full.name, picks, None, full.levels, None, "T.")
        if len(full.levels) == 1:
            return Coding(full.node, full.name, full.picks[:0], None, full.levels)
        most = limits.DEGREE if isinstance(contrast, contr.PolyContrasts) else limits.BASIS_COLUMNS
        what = f"The term {full.name} has contrasts over {{}} levels"
        check_limit(len(full.levels), most, what, "Use the default treatment contrasts.")
        levels = full.levels.tolist()
        try:
            matrix = np.array(contrast.get_coding_matrix(levels), float).T
            fields = [str(field) for field in contrast.get_coding_column_names(levels)]
            prefix = contrast.get_factor_format(levels).format(name="", field="")[1:-1]
        except Exception as error:
            raise FormulaError(
                f"The contrasts of {full.name} do not fit its {len(levels)} levels: {error}"
            ) from error
        return Coding(
            full.node, full.name, np.arange(len(matrix)), fields, full.levels, matrix, prefix
        )


def as_contrast(contrast: Any, name: str) -> Any:
    if contrast is None:
        return contr.TreatmentContrasts()
    try:
        contrast = contrast() if isinstance(contrast, type) else contrast
        if isinstance(contrast, contr.Contrasts):
            return contrast
        custom = contr.CustomContrasts(contrast)
        if custom.contrasts.ndim == 2:
            return custom
    except (TypeError, ValueError):
        pass
    raise FormulaError(
        f"In the term {name}: contrasts are contr.treatment, contr.sum, contr.helmert, "
        "contr.poly, contr.diff, contr.SAS or a matrix. For two columns, write C(a):C(b)."
    )


def fixes_levels(contrast: Any) -> bool:
    """Whether a contrast was written for a set number of levels."""
    return isinstance(contrast, contr.CustomContrasts) or bool(getattr(contrast, "scores", None))


def _baseline(contrast: Any, levels: pd.Index, name: str) -> int:
    if contrast.base is contr.TreatmentContrasts().base:
        return len(levels) - 1 if isinstance(contrast, contr.SASContrasts) else 0
    try:
        return int(levels.tolist().index(contrast.base))
    except ValueError:
        raise DataError(
            f"The baseline {contrast.base!r} of {name} is not in the rows used. Choose from "
            f"{listing(levels.tolist())}."
        ) from None


def pieces_of(
    terms: Sequence[Term], factors: dict[int, Factor], shared: dict[Any, Piece]
) -> list[Piece]:
    """The columns of every term but the intercept, with none that earlier terms span.

    A category of one level keeps a piece of no columns, so that other levels are still refused.
    Equal pieces are one object among all designs that are given the same `shared`.
    """
    spanning = frozenset(i for i, factor in factors.items() if factor.spans_intercept)
    pieces = []
    names = [":".join([factors[i].full.name for i in term.factors]) for term in terms]
    for term, name in zip(terms, names):
        if len(term.factors) > limits.INTERACTION_CATEGORIES:
            count = len(spanning.intersection(term.factors))
            what = f"The term {name} crosses {{}} categories"
            check_limit(count, limits.INTERACTION_CATEGORIES, what, "Join them in one column.")
    for term, name, parts in zip(terms, names, _scopes(tuple(terms), spanning)):
        for part in filter(None, parts):
            codings = [factors[i].reduced if reduced else factors[i].full for i, reduced in part]
            if (key := (name, tuple(codings), term.scale)) not in shared:
                shared[key] = Piece(*key)
            pieces.append(shared[key])
    return pieces


@lru_cache(maxsize=256)
def _scopes(terms: tuple[Term, ...], spanning: frozenset[int]) -> list[list[Scoped]]:
    """formulaic's rank reduction.

    A factor that spans the intercept is the constant plus its reduced columns, so a term is a
    sum of products of reduced factors. Each term keeps the products that are new.
    """
    seen: set[frozenset[int]] = set()
    scopes = []
    for term in terms:
        products = _products(term.factors, spanning)
        fresh = [part for key, part in products.items() if key not in seen]
        seen.update(products)
        scopes.append(_rejoin(fresh) if len(fresh) > 1 else fresh)
    return scopes


@lru_cache(maxsize=1_024)
def _products(factors: tuple[int, ...], spanning: frozenset[int]) -> dict[frozenset[int], Scoped]:
    choices = product(*((i, None) if i in spanning else (i,) for i in factors))
    parts = ([i for i in chosen if i is not None] for chosen in choices)
    return {frozenset(part): tuple((i, i in spanning) for i in part) for part in parts}


def _rejoin(parts: list[Scoped]) -> list[Scoped]:
    """Where both a product and that product times a reduced factor are kept, code it in full."""
    kept: list[Scoped] = []
    for part in sorted(parts, key=len):
        for other in kept:
            if len(other) + 1 == len(part) and len(extra := set(part) - set(other)) == 1:
                factor, reduced = extra.pop()
                if reduced:
                    joined = tuple((i, r and i != factor) for i, r in part)
                    kept = _rejoin([*(k for k in kept if k is not other), joined])
                    break
        else:
            kept.append(part)
    return kept
