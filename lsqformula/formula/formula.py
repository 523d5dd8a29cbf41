"""The `Formula`: responses and terms as expression trees, and what they imply without any data.

An expression tree is made of nodes: columns of the data, constants, and calls of functions.

A factor is one operand, such as `log(x)`, and a term is a product of factors. To learn is to take
constants, such as a mean or knots, from the fitted rows. An expression's inputs are the parts that
a row must have for it to have a value.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain

from lsqformula.formula import expression, reduction
from lsqformula.formula.expression import Call, Column, Named, Node, calls, learns, term_of
from lsqformula.formula.operators import Product
from lsqformula.formula.terms import LEARNERS, TEMPORAL
from lsqformula.parallel import cached_property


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
    # By the factor of each of lme4's brackets: the terms before its bar.
    random: Mapping[int, tuple[Product, ...]] = field(default_factory=dict)
    in_full: bool = False  # whether every level gets a column, as a penalty allows
    unpenalised: frozenset[str] = frozenset()  # the names of the terms that the penalty leaves free
    response_bounds: tuple[float, float] | None = None  # its least and most, under a family

    @cached_property
    def used(self) -> list[int]:
        """The factors that are in some term, or before the bar of its random effects."""
        in_terms = [i for term in self.terms for i in term.factors]
        inner = (k for i in in_terms for term in self.random.get(i, ()) for k in term.factors)
        return list(dict.fromkeys([*in_terms, *inner]))

    @cached_property
    def parts(self) -> list[Named]:
        """The responses, the factors in use and the offsets."""
        return [*self.responses, *(self.factors[i] for i in self.used), *self.offsets]

    @cached_property
    def nodes(self) -> list[Node]:
        """The expressions of all the parts and of the absorbed effects."""
        return [node for _, node in chain(self.parts, *self.effects)]

    @cached_property
    def columns(self) -> list[str]:
        """The names of the columns that a fit reads."""
        return expression.column_names(*self.nodes)

    @cached_property
    def plain_columns(self) -> list[Node]:
        """The terms that are bare columns and, if there are any, the responses that are too.

        A fit may assume that these have no missing values, and save a search for them.
        """
        alone = [self.factors[term.factors[0]] for term in self.terms if len(term.factors) == 1]
        columns: list[Node] = [node for _, node in alone if isinstance(node, Column)]
        return columns and columns + [y for _, y in self.responses if isinstance(y, Column)]

    @cached_property
    def known_inputs(self) -> list[Node]:
        """The inputs whose missing values can be found before anything is learned."""
        return [node for node in expression.inputs(*self.nodes) if not calls(node, LEARNERS)]

    @cached_property
    def temporal(self) -> bool:
        """Whether a term such as `lag` or `trend` needs the rows' times."""
        return any(calls(node, TEMPORAL) for node in self.nodes)

    @cached_property
    def penalised(self) -> bool:
        """Whether a term such as `s` or `shrink` brings a penalty of its own."""
        return any(term_of(node).penalty for node in self.nodes)

    @cached_property
    def stateful(self) -> list[Named]:
        """The parts whose columns depend on which rows are used, levels aside."""
        return [part for part in self.parts if learns(part.node)]

    @cached_property
    def span_is_fixed(self) -> bool:
        """Whether relearning on other rows would change the columns but not their span.

        Changing the centre in `center(x):z` adds a multiple of z, so the span stays the same only
        if z is a term too. That holds for any shifted or orthogonalised factor.
        """
        present = {frozenset(term.factors) for term in self.terms}
        moving = {i for i in self.used if self.factors[i] in self.stateful}
        # Relearning an affine factor only mixes its columns with each other and the constant.
        affine = all(
            term_of(node).affine and not any(map(learns, expression.children(node)))
            for _, node in (self.factors[i] for i in moving)
        )
        if len(moving) < len(self.stateful) or not affine:
            return False
        return all(term - {i} in present for term in present for i in term & moving)

    @cached_property
    def code(self) -> list[Call]:
        """Every call of the caller's code."""
        return [call for node in self.nodes for call in expression.code_in(node)]

    @property
    def intercept(self) -> bool:
        """Whether there is an intercept, which is a first term with no factors."""
        return bool(self.terms) and not self.terms[0].factors

    def name_of(self, term: Product) -> str:
        """Return a term's name, such as `log(x):g`."""
        return ":".join([self.factors[i].name for i in term.factors])

    def scopes(self, spanning: frozenset[int]) -> list[list[reduction.Scoped]]:
        """Return how each term is coded, given the factors whose columns sum to the constant.

        A penalty makes dependent columns harmless, so `in_full` keeps every level. The intercept
        and the unpenalised terms still lose their dependent columns, among themselves.
        """
        if not self.in_full:
            return reduction.scopes(self.terms, spanning)
        free = tuple(t for t in self.terms if not t.factors or self.name_of(t) in self.unpenalised)
        reduced = dict(zip(free, reduction.scopes(free, spanning)))
        return [reduced.get(t, [tuple((i, False) for i in t.factors)]) for t in self.terms]

    def with_terms(self, terms: Collection[Product], formula: str) -> "Formula":
        """Return a copy that keeps only the given terms, and has `formula` as its text."""
        return replace(self, text=formula, terms=tuple(t for t in self.terms if t in terms))
