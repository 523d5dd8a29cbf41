"""Text to a `Formula`: its responses and terms, with every name resolved."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from lsqformula.data.dtypes import is_numeric
from lsqformula.errors import DataError, FormulaError, listing
from lsqformula.formula import parse as parser
from lsqformula.formula.binder import ABSENT, Binder
from lsqformula.formula.binder import Schema as Schema
from lsqformula.formula.expression import (
    Call,
    Const,
    Named,
    Node,
    call,
    calls,
    children,
    code_in,
    column_names,
    describe,
    inputs,
    learns,
    term_of,
    unwitnessed,
)
from lsqformula.formula.parse import Product
from lsqformula.formula.terms import LEARNERS, TEMPORAL
from lsqformula.parallel import cached_property

_REMEMBERED_FORMULAS = 128
# The same object is sure to bind in the same way next time.
_STEADY = (int, float, str, ModuleType, FunctionType)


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
    def known_inputs(self) -> list[Node]:
        """The inputs whose absence is known before anything is learned."""
        return [node for node in inputs(*self.nodes) if not calls(node, LEARNERS)]

    @cached_property
    def temporal(self) -> bool:
        return any(calls(node, TEMPORAL) for node in self.nodes)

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
        shared = "used", "columns", "temporal", "span_is_fixed", "has_learners", "remembered"
        vars(formula).update({name: getattr(self, name) for name in shared})
        return formula

    @property
    def intercept(self) -> bool:
        return bool(self.terms) and not self.terms[0].factors

    def name_of(self, term: Product) -> str:
        """A term as its coefficients and tables name it."""
        return ":".join([self.factors[i].name for i in term.factors])

    def with_terms(self, terms: Collection[Product], formula: str) -> "Formula":
        """The same with only some of its terms, under a new text."""
        return replace(self, text=formula, terms=tuple(t for t in self.terms if t in terms))


def _is_affine(node: Node) -> bool:
    return term_of(node).affine and not any(map(learns, children(node)))


class _Plan(NamedTuple):
    """A bound formula, which holds while its names and columns mean what they did."""

    formula: Formula
    names: dict[str, Any]
    numeric: tuple[str, ...]


_plans: dict[Any, _Plan] = {}


def plan(
    text: str, schema: Schema, scope: Mapping[str, Any], reserved: Collection[str] = ()
) -> Formula:
    """Parse and bind. `.` leaves out the responses' columns and the `reserved` ones.

    A plain formula on the same columns is bound only once, which spares a small fit most of its
    Python.
    """
    key = (text := parser.as_text(text)), tuple(schema.columns), frozenset(reserved)
    if known := _plans.get(key):
        same = all(scope.get(name, ABSENT) is value for name, value in known.names.items())
        if same and all(is_numeric(schema.sample(name)) for name in known.numeric):
            return known.formula.for_new_fit()
    binder = Binder(schema, scope)
    try:
        formula, seen = _bind_formula(text, binder, reserved), binder.data.seen
    except DataError as error:
        if "No column" in str(error) and len(unknown := _unknown_names(text, binder)) > 1:
            hint = f"If {listing(unknown)} are parameters to estimate, give their values in start=."
            raise DataError(f"{error} {hint}") from None
        raise
    steady = all(v is ABSENT or isinstance(v, _STEADY) for v in binder.asked.values())
    reusable = steady and binder.reusable and not binder.data.ran_code
    if not (reusable and all(map(is_numeric, seen.values()))):
        return formula
    if len(_plans) >= _REMEMBERED_FORMULAS:
        _plans.clear()
    _plans[key] = _Plan(formula, binder.asked, tuple(seen))
    return formula.for_new_fit()


def _unknown_names(text: str, binder: Binder) -> list[str]:
    """The names that mean nothing here, if the right side reads as a nonlinear curve."""
    names, right = parser.names_in(text), parser.parse(text).right
    if names.isdisjoint(binder.schema.columns) or not any(t.kind in ("/", "code") for t in right):
        return []
    return sorted(name for name in names if not binder.knows(name))


def plan_curve(
    text: str, schema: Schema, scope: Mapping[str, Any], parameters: Mapping[str, float]
) -> Formula:
    """A formula of one term: its whole right side, as arithmetic in the given parameters."""
    binder = Binder(schema, scope)
    responses = _responses(text := parser.as_text(text), binder)
    binder.parameters = parameters
    return Formula(text, responses, (binder.factor(parser.arithmetic(text)),), (Product((0,)),))


def _responses(text: str, binder: Binder) -> tuple[Named, ...]:
    responses = tuple(map(binder.factor, parser.parse(text).responses))
    for name, node in responses:
        if (term := term_of(node)).outermost:
            raise FormulaError(f"The response {name} must be a number. Remove {term.name}().")
    return responses


def _bind_formula(text: str, binder: Binder, reserved: Collection[str]) -> Formula:
    responses, dot = _responses(text, binder), []
    if parser.parse(text).has_dot:
        others = (*responses, *map(binder.factor, parser.beyond_bar(text)))
        taken = {*column_names(*(node for _, node in others)), *reserved}
        dot = [name for name in binder.schema.columns if name not in taken]
    expansion = parser.expand(text, tuple(dot))
    factors, beyond = tuple(map(binder.factor, expansion.factors)), expansion[3:]
    terms, offsets = [], []
    for term in expansion.terms:
        name, node = factors[term.factors[0]] if term.factors else ("", Const(1))
        if len(term.factors) == 1 and any(node == response for _, response in responses):
            raise FormulaError(f"The response {name} is also a term. Remove it from the right.")
        if not any(calls(factors[i].node, ("offset",)) for i in term.factors):
            terms.append(term)
        elif len(term.factors) == 1 and isinstance(node, Call) and term not in chain(*beyond):
            offsets.append(Named(name, call("multiply", node.args[0], term.scale)))
        else:
            raise FormulaError("offset() cannot be in an interaction or after a '|'. Add it alone.")
    if not terms:
        raise FormulaError(f"The formula {text!r} has nothing to fit. Add a term or an intercept.")
    crossed = [
        tuple(dict.fromkeys(_level(binder.factor(e)) for e in each)) for each in expansion.effects
    ]
    effects = tuple({frozenset(effect): effect for effect in crossed}.values())
    return Formula(text, responses, factors, tuple(terms), tuple(offsets), "", effects, *beyond)


def _level(part: Named) -> Named:
    """One category of an absorbed effect, for which C() says nothing more."""
    if isinstance(part.node, Call) and part.node.function == "C":
        return Named(describe(part.node.args[0]), part.node.args[0])
    if term_of(part.node).outermost:
        raise FormulaError(f"{part.name} cannot be an absorbed effect. Write it before the '|'.")
    return part
