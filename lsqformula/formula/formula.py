"""A formula with its names resolved, and all that follows from its terms without any data."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain, product
from typing import Any

from lsqformula.formula.expression import (
    Call,
    Column,
    Named,
    Node,
    calls,
    children,
    code_in,
    column_names,
    inputs,
    learns,
    term_of,
    unwitnessed,
)
from lsqformula.formula.parse import Product
from lsqformula.formula.terms import LEARNERS, TEMPORAL
from lsqformula.parallel import cached_property

Scoped = tuple[tuple[int, bool], ...]  # factors, and whether each drops a column
# What a formula has worked out that holds no call of the caller's code.
_CODE_FREE = {"used", "columns", "plain_columns", "temporal", "span_is_fixed", "has_learners"}
_CODE_FREE |= {"remembered"}


@dataclass(frozen=True, eq=False)
class Formula:
    """A formula with its names resolved, before anything is learned from the rows."""

    text: str
    responses: tuple[Named, ...]
    factors: tuple[Named, ...]  # some may be in no term
    terms: tuple[Product, ...]
    offsets: tuple[Named, ...] = ()
    settings: str = ""  # the values that tuning gave to names in the formula
    effects: tuple[tuple[Named, ...], ...] = ()  # absorbed: each is the categories that it crosses
    endogenous: tuple[Product, ...] = ()  # these two are also the last of `terms`
    instruments: tuple[Product, ...] = ()
    in_full: bool = False  # whether every level gets a column, as a penalty allows

    @cached_property
    def used(self) -> list[int]:
        """The factors that are in some term."""
        return list(dict.fromkeys(i for term in self.terms for i in term.factors))

    @cached_property
    def parts(self) -> list[Named]:
        """The responses, the factors in use and the offsets."""
        return [*self.responses, *(self.factors[i] for i in self.used), *self.offsets]

    @cached_property
    def nodes(self) -> list[Node]:
        return [node for _, node in chain(self.parts, *self.effects)]

    @cached_property
    def columns(self) -> list[str]:
        return column_names(*self.nodes)

    @cached_property
    def plain_columns(self) -> list[Node]:
        """The columns that are terms as they stand and, if there are any, such a response."""
        alone = [self.factors[term.factors[0]] for term in self.terms if len(term.factors) == 1]
        columns: list[Node] = [node for _, node in alone if isinstance(node, Column)]
        return columns and columns + [y for _, y in self.responses if isinstance(y, Column)]

    @cached_property
    def known_inputs(self) -> list[Node]:
        """The inputs whose absence is known before anything is learned."""
        return [node for node in inputs(*self.nodes) if not calls(node, LEARNERS)]

    @cached_property
    def temporal(self) -> bool:
        return any(calls(node, TEMPORAL) for node in self.nodes)

    @cached_property
    def penalised(self) -> bool:
        """Whether a term such as `s` or `shrink` brings a penalty of its own."""
        return any(term_of(node).penalty for node in self.nodes)

    @cached_property
    def stateful(self) -> list[Named]:
        """The parts whose columns depend on which rows are used, levels aside."""
        return [part for part in self.parts if learns(part.node)] if self.has_learners else []

    @cached_property
    def span_is_fixed(self) -> bool:
        """Whether relearning on other rows would change the columns but not their span.

        A shifted or orthogonalised factor mixes in the rest of its term, which must be a term too.
        """
        present = {frozenset(term.factors) for term in self.terms}
        moving = {i for i in self.used if self.factors[i] in self.stateful}
        affine = all(_is_affine(self.factors[i].node) for i in moving)
        if len(moving) < len(self.stateful) or not affine:
            return False
        return all(term - {i} in present for term in present for i in term & moving)

    @cached_property
    def has_learners(self) -> bool:
        """Whether it calls a function that may learn from the rows."""
        return any(calls(node, LEARNERS) for node in self.nodes)

    @cached_property
    def code(self) -> list[Call]:
        """Every call of the caller's code."""
        return [found for node in self.nodes for found in code_in(node)]

    @cached_property
    def _parts_with_code(self) -> list[Named]:
        parts = chain(self.responses, self.factors, self.offsets, *self.effects)
        return [part for part in parts if code_in(part.node)]

    @cached_property
    def remembered(self) -> dict[Any, Any]:
        """Its last design, under a key of all that the design rests on."""
        return {}

    def __getstate__(self) -> dict[str, Any]:
        """The remembered design may hold the levels and witnesses of another fit's data."""
        return {name: value for name, value in vars(self).items() if name != "remembered"}

    def for_new_fit(self) -> "Formula":
        """The same, for a fit that will keep its own witnesses of the caller's functions."""
        if not (own := self._parts_with_code):
            return self

        def anew(parts: tuple[Named, ...]) -> tuple[Named, ...]:
            return tuple(Named(p.name, unwitnessed(p.node)) if p in own else p for p in parts)

        formula = replace(
            self,
            responses=anew(self.responses),
            factors=anew(self.factors),
            offsets=anew(self.offsets),
            effects=tuple(map(anew, self.effects)),
        )
        vars(formula).update({name: getattr(self, name) for name in _CODE_FREE})
        return formula

    @property
    def intercept(self) -> bool:
        return bool(self.terms) and not self.terms[0].factors

    def name_of(self, term: Product) -> str:
        """A term as its coefficients and tables name it."""
        return ":".join([self.factors[i].name for i in term.factors])

    def scopes(self, spanning: frozenset[int]) -> list[list[Scoped]]:
        """For each term, its products that earlier terms do not span: formulaic's rank reduction.

        A `spanning` factor is the constant plus its reduced columns, so a term is a sum of
        products of reduced factors.
        """
        return _scopes(self.terms, spanning)

    def with_terms(self, terms: Collection[Product], formula: str) -> "Formula":
        """The same with only some of its terms, under a new text."""
        return replace(self, text=formula, terms=tuple(t for t in self.terms if t in terms))


def _is_affine(node: Node) -> bool:
    return term_of(node).affine and not any(map(learns, children(node)))


@lru_cache(maxsize=256)
def _scopes(terms: tuple[Product, ...], spanning: frozenset[int]) -> list[list[Scoped]]:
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
    """A term as a sum of products: each spanning factor is the constant, or reduced."""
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
