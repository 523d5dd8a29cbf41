"""From a `Formula` and the rows in use to a `Design`, whose means, knots and levels are constants.

The steps run in this order, since each can change the rows that the next one sees:

1. `effects` finds the levels of the effects after a bar, and drops their singletons.
2. An `ExpressionLearner` rewrites calls such as `center(x)` and `bs(x, df=4)`.
3. The rows that lack an input of the rewritten expressions are left out.
4. A `FactorLearner` finds the levels in the rows that are left, and each factor's columns.
5. Each term becomes products of those columns, less any that earlier terms span.

A part is a response, an offset or a factor of a formula, and its node is its expression tree. A
coding is one factor's columns, a piece is one term's, and a design is the list of all pieces. An
input is what a row must have to be used. A `Scan` is the rows in use, which a pass reads once.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Generic, TypeVar

import numpy as np

from lsqformula import limits
from lsqformula.data.dtypes import Kind
from lsqformula.errors import DataError, FormulaError, LsqError, check_limit
from lsqformula.formula import effects, expression, outcomes, random_terms, reduction
from lsqformula.formula.coding import Coding, Piece
from lsqformula.formula.design import Design, Storage
from lsqformula.formula.expression import Column, Named, Node, calls, term_of
from lsqformula.formula.formula import Formula
from lsqformula.formula.learn_factors import (
    ExpressionLearner,
    Factor,
    FactorLearner,
    numeric_factor,
)
from lsqformula.formula.scanning import Scan
from lsqformula.formula.terms import LEARNERS, FactorTerm, categories
from lsqformula.parallel import cached_property

S = TypeVar("S", bound=Scan)


def known_inputs(formulas: Sequence[Formula]) -> list[Node]:
    """Return the inputs whose missing rows can be found before anything is learned."""
    return list({node: None for formula in formulas for node in formula.known_inputs})


def known_code(formulas: Sequence[Formula]) -> tuple[Node, ...]:
    """Return the calls of the user's code that can run before anything is learned."""
    return tuple(node for formula in formulas for node in formula.code if not calls(node, LEARNERS))


class Learner(Generic[S]):
    """Learns once for any number of formulas, so that they share their rows and their columns.

    `centre` allows raw polynomials to be fitted in a shifted basis. `guess` takes levels from the
    first partition alone; a later pass raises if there are more. Afterwards, `scan` holds the rows
    that every one of the formulas can use.
    """

    def __init__(
        self, formulas: Sequence[Formula], scan: S, centre: bool = True, guess: bool = False
    ) -> None:
        """Run the first four of the module's steps, for every part of every formula."""
        self._reduced: dict[Named, tuple[Coding, ...]] = {}
        self._pieces: dict[tuple[str, tuple[Coding, ...], float], Piece] = {}
        factors = list({f.factors[i]: None for f in formulas for i in f.used})
        numbers = list({part: None for f in formulas for part in (*f.responses, *f.offsets)})
        self._expressions = ExpressionLearner(scan, [node for _, node in (*factors, *numbers)])

        self._absorbed = effects.shared_by(formulas)
        self._nodes = {part: self._learned(part, is_factor=True) for part in self._absorbed}
        self._effects, self._dropped, scan = effects.learn_for(formulas[0], self._nodes, scan)
        self._expressions.scan = scan

        self._nodes |= {part: self._learned(part, is_factor=True) for part in factors}
        self._nodes |= {part: self._learned(part, is_factor=False) for part in numbers}
        self.scan: S = scan.requiring(expression.inputs(*self._nodes.values()))
        self._one_row = self.scan.sample_rows(1)
        for part in numbers:
            self._check_number(part, any(part in formula.responses for formula in formulas))

        nodes = [self._nodes[part] for part in factors]
        # The intercept can undo the shift of a factor that is only ever an unscaled main effect.
        unshiftable = {
            self._nodes[formula.factors[i]]
            for formula in formulas
            for term in formula.terms
            for i in term.factors
            if not (formula.intercept and len(term.factors) == 1 and term.scale == 1)
        }
        learner = FactorLearner(
            nodes, self.scan, self._expressions, lambda n: centre and n not in unshiftable, guess
        )
        self._factors = {part: self._factor(part, learner) for part in factors}

    def design(self, formula: Formula, storage: Storage) -> Design:
        """Return the design of one of the formulas. Equal pieces are one object in all designs."""
        parts = [*formula.parts, *self._absorbed]
        design = Design(
            responses=tuple(Named(part.name, self._nodes[part]) for part in formula.responses),
            offsets=tuple(Named(part.name, self._nodes[part]) for part in formula.offsets),
            intercept=formula.intercept and not formula.effects,
            pieces=tuple(self._pieces_of(formula)),
            storage=storage,
            kinds={name: kind for part in parts for name, kind in self._kinds[part]},
            cross_row_factors=tuple(part.name for part in self._not_rowwise if part in parts),
            effects=self._effects,
            singletons=self._dropped.singletons,
            constant_rows=self._dropped.constant_rows,
        )
        return design.absorbing_random_terms(self.scan) if design.penalised else design

    def _learned(self, part: Named, is_factor: bool) -> Node:
        """Learn a part of a formula. A `FactorTerm` that is a whole factor waits for `_factor`."""
        if not calls(part.node, LEARNERS):
            return part.node
        with _naming_term(part.name):
            if is_factor and isinstance(term_of(part.node), FactorTerm):
                return expression.with_children(part.node, self._expressions.learned)
            return self._expressions.learned(part.node)

    def _check_number(self, part: Named, is_response: bool) -> None:
        """Refuse a response or offset that is not one column of numbers."""
        node = self._nodes[part]
        table = self._one_row.table
        if isinstance(node, Column) and table.kind(node) == "number":
            return
        if is_response:
            outcomes.refuse_two_labels(part.name, node, table)
        with _naming_term(part.name):
            if table.kind(node) == "category" and table.coded(node).values.dtype.kind not in "biuf":
                raise DataError(
                    f"{part.name!r} is a category, but a response must be a number. Use a "
                    "comparison such as I(y == 'a')."
                )
            if np.ndim(self._one_row.evaluate(node)) != 1:
                raise FormulaError(
                    "A response or offset is a single column. Join several responses with '+'."
                )

    def _factor(self, part: Named, learner: FactorLearner) -> Factor:
        """Return the columns of one factor: its Term's own, a category's, or plain numbers."""
        node = self._nodes[part]
        term = term_of(node)
        with _naming_term(part.name):
            if isinstance(term, FactorTerm):
                return term.factor(part.name, node, learner)
            if learner.categories_in(node):
                return categories.bare_factor(part.name, node, learner)
            return numeric_factor(part.name, node, self._one_row)

    def _pieces_of(self, formula: Formula) -> Iterator[Piece]:
        """Yield the columns of every term but the intercept, with none that earlier terms span.

        A category of one level keeps a piece of no columns, so other levels are still refused.
        """
        factors = formula.factors
        spanning = frozenset(i for i in formula.used if self._factors[factors[i]].reduce)
        names = list(map(formula.name_of, formula.terms))
        for term, name in zip(formula.terms, names):
            if len(term.factors) > limits.INTERACTION_CATEGORIES:
                count = len(spanning.intersection(term.factors))
                what = f"The term {name} crosses {{}} categories"
                check_limit(count, limits.INTERACTION_CATEGORIES, what, "Join them in one column.")
        brackets = []
        for term, name, scopes in zip(formula.terms, names, formula.scopes(spanning)):
            if term.factors and term.factors[0] in formula.random:
                brackets.append(term.factors[0])
            else:
                yield from (
                    self._piece(formula, name, products, term.scale)
                    for products in scopes
                    if products
                )
        for i in brackets:  # last, so that the coefficients that are listed come first
            inner = formula.random[i]
            for term, scopes in zip(inner, reduction.scopes(inner, spanning)):
                for scope in scopes:
                    yield self._piece(formula, factors[i].name, (*scope, (i, False)), term.scale)

    def _piece(self, formula: Formula, name: str, scope: reduction.Scoped, scale: float) -> Piece:
        """Return the product of some factors' columns, as the same object for every design.

        `scope` lists the factors by position, each with whether it loses one column to an earlier
        term. Sharing the object lets the candidates of a search share their cross-products.
        """
        codings = (c for i, reduced in scope for c in self._codings(formula.factors[i], reduced))
        key = name, tuple(codings), scale
        if key not in self._pieces:
            piece = Piece(*key)
            if scope[-1][0] in formula.random:
                piece = replace(piece, correlated=name, listed=False)
            elif label := random_terms.shared_label(piece):
                piece = replace(piece, correlated=label)
            self._pieces[key] = piece
        return self._pieces[key]

    def _codings(self, part: Named, reduced: bool) -> tuple[Coding, ...]:
        """Return a factor's columns in full, or with one fewer."""
        full, reduce = self._factors[part]
        if reduced and reduce and part not in self._reduced:
            self._reduced[part] = reduce()
        return self._reduced[part] if reduced else full

    @cached_property
    def _not_rowwise(self) -> list[Named]:
        """The parts whose value in one row depends on the others, through the user's code."""
        table = self._one_row.table
        return [part for part, node in self._nodes.items() if table.depends_on_other_rows(node)]

    @cached_property
    def _kinds(self) -> dict[Named, list[tuple[str, Kind]]]:
        """The columns that each part reads, with their kinds."""
        return {
            part: [(name, self.scan.kind(name)) for name in expression.column_names(part.node)]
            for part in self._nodes
        }


@contextmanager
def _naming_term(name: str) -> Iterator[None]:
    """Put the term's name in any error that does not already have it."""
    try:
        yield
    except LsqError as error:
        if repr(name) in str(error) or f"term {name} " in str(error):
            raise
        raise type(error)(f"In the term {name}: {error}") from error.__cause__
    except (TypeError, ValueError, ArithmeticError, AttributeError) as error:
        raise FormulaError(f"Cannot evaluate the term {name}: {error}") from error
