"""A formula with its names resolved, before anything is learned from the rows."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from lsqformula.data.dtypes import is_numeric
from lsqformula.errors import FormulaError
from lsqformula.formula import parse as parser
from lsqformula.formula.bind import Binder, Schema
from lsqformula.formula.expression import (
    Call,
    Const,
    Node,
    call,
    calls,
    children,
    column_names,
    plain,
    walk,
)
from lsqformula.formula.functions import LOOKBACK, TEMPORAL
from lsqformula.formula.parse import Term
from lsqformula.formula.transforms import LEARNERS, SETTINGS
from lsqformula.parallel import cached_property


class Named(NamedTuple):
    name: str
    node: Node


@dataclass(frozen=True, eq=False)
class Formula:
    text: str
    responses: tuple[Named, ...]
    factors: tuple[Named, ...]  # some may be in no term
    terms: tuple[Term, ...]
    offsets: tuple[Named, ...] = ()
    settings: str = ""  # the values that tuning gave to names in the formula
    repeatable: bool = False  # whether the same names would bind to the same nodes again
    numeric: tuple[str, ...] = ()  # provided that these columns still hold numbers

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
        return [node for _, node in self.parts]

    @cached_property
    def columns(self) -> list[str]:
        return column_names(*self.nodes)

    @cached_property
    def temporal(self) -> bool:
        return any(calls(node, TEMPORAL) for node in self.nodes)

    @cached_property
    def stateful(self) -> list[Named]:
        """The parts whose columns depend on which rows are used, levels aside."""
        return [part for part in self.parts if learns(part.node)]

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

    @property
    def intercept(self) -> bool:
        return bool(self.terms) and not self.terms[0].factors

    def with_terms(self, terms: Collection[Term], formula: str) -> "Formula":
        return replace(self, text=formula, terms=tuple(t for t in self.terms if t in terms))


def _is_affine(node: Node) -> bool:
    affine = isinstance(node, Call) and node.function in ("center", "scale", "standardize", "poly")
    return affine and not any(map(learns, children(node)))


def is_raw_poly(node: Node) -> bool:
    return isinstance(node, Call) and node.function == "poly" and node.args[2] == Const(True)


def _is_fixed(node: Call) -> bool:
    """Whether a transform was given everything that it would otherwise learn."""
    values = (plain(arg) if isinstance(arg, Const) else None for arg in node.args[1:])
    given = dict(zip(SETTINGS.get(str(node.function), ()), values))
    if "lower_bound" not in given:
        return is_raw_poly(node)
    bounded = given["lower_bound"] is not None and given["upper_bound"] is not None
    return bounded and given["df"] is None and not isinstance(given.get("constraints"), str)


def learns(node: Node) -> bool:
    if not isinstance(node, Call):
        return False
    return any(
        isinstance(p, Call) and p.function in LEARNERS and not _is_fixed(p) for p in walk(node)
    )


def reach(node: Node) -> int:
    """How many steps back an expression looks."""
    if not isinstance(node, Call):
        return 0
    inner = max((reach(arg) for arg in children(node)), default=0)
    steps = node.args[1] if node.function in LOOKBACK else Const(0)
    return inner + (steps.value if isinstance(steps, Const) else 0)


def specify(
    formula: str, schema: Schema, scope: Mapping[str, Any], reserved: Collection[str] = ()
) -> Formula:
    """Parse and bind. `.` leaves out the responses' columns and the `reserved` ones."""
    parsed, binder = parser.parse(formula), Binder(schema, scope)
    responses = tuple(Named(e.name, binder.factor(e)) for e in parsed.responses)
    for name, node in responses:
        if isinstance(node, Call) and node.function in ("C", "offset"):
            raise FormulaError(f"The response {name} must be a number. Remove {node.function}().")
    dot: tuple[str, ...] = ()
    if parsed.has_dot:
        taken = {*column_names(*(node for _, node in responses)), *reserved}
        dot = tuple(name for name in schema.columns if name not in taken)
    expansion = parser.expand(formula, dot)
    factors = tuple(Named(e.name, binder.factor(e)) for e in expansion.factors)
    terms, offsets = [], []
    for term in expansion.terms:
        name, node = factors[term.factors[0]] if term.factors else ("", Const(1))
        if len(term.factors) == 1 and any(node == response for _, response in responses):
            raise FormulaError(
                f"The response {name} is also a term. Remove it from the right side."
            )
        if not any(calls(factors[i].node, ("offset",)) for i in term.factors):
            terms.append(term)
        elif len(term.factors) == 1 and isinstance(node, Call):
            offsets.append(Named(name, call("multiply", node.args[0], term.scale)))
        else:
            raise FormulaError("offset() cannot be part of an interaction. Add it as its own term.")
    if not terms:
        raise FormulaError(
            f"The formula {formula!r} has nothing to fit. Add a term or an intercept."
        )
    seen = tuple(binder.operands.seen)
    repeatable = not binder.runs_code and all(map(is_numeric, binder.operands.seen.values()))
    return Formula(formula, responses, factors, tuple(terms), tuple(offsets), "", repeatable, seen)
