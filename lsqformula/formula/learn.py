"""A `Formula` and the rows in use to a `Design`: means, knots and levels become constants."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from lsqformula.data.dtypes import LABELS, Kind
from lsqformula.errors import DataError, FormulaError, LsqError
from lsqformula.formula import bases, levels, macros, transforms
from lsqformula.formula.contrasts import Factor, pieces_of
from lsqformula.formula.design import Coding, Design, Piece, Storage
from lsqformula.formula.evaluate import Batch
from lsqformula.formula.expression import (
    Call,
    Column,
    Const,
    Foreign,
    Node,
    calls,
    column_names,
    is_foreign,
    plain,
    walk,
    with_children,
)
from lsqformula.formula.formula import Formula, Named, is_raw_poly
from lsqformula.formula.inputs import inputs
from lsqformula.formula.statistics import Moments, Scan, Statistics, moments_of, not_finite
from lsqformula.formula.transforms import LEARNERS
from lsqformula.parallel import cached_property

S = TypeVar("S", bound=Scan)
_REMEMBERED_LEVELS = 200
_last_designs: WeakKeyDictionary[Formula, tuple[str, Design]] = WeakKeyDictionary()


@contextmanager
def in_term(name: str) -> Iterator[None]:
    """Name the term in any error."""
    try:
        yield
    except LsqError as error:
        if repr(name) in str(error):
            raise
        raise type(error)(f"In the term {name}: {error}") from error.__cause__
    except (TypeError, ValueError, ArithmeticError, AttributeError) as error:
        raise FormulaError(f"Cannot evaluate the term {name}: {error}") from error


def known_inputs(specs: Sequence[Formula]) -> list[Node]:
    """The inputs whose absence is known before anything is learned."""
    found = inputs(*(node for spec in specs for node in spec.nodes))
    return [node for node in found if not calls(node, LEARNERS)]


def known_code(specs: Sequence[Formula]) -> tuple[Node, ...]:
    """The calls of the caller's code that can run before anything is learned."""
    parts = (part for spec in specs for node in spec.nodes for part in walk(node))
    return tuple(part for part in parts if is_foreign(part) and not calls(part, LEARNERS))


class Learner(Generic[S]):
    """Learns once for any number of formulas, so that they share their columns.

    `centre` allows raw polynomials to be fitted in a shifted basis. `guess` takes levels from the
    first partition alone; a later pass raises if there are more.
    """

    def __init__(
        self, specs: Sequence[Formula], scan: S, centre: bool = True, guess: bool = False
    ) -> None:
        self._scan: S = scan
        self._moments: dict[Node, tuple[Moments, int]] = {}
        self._pieces: dict[Any, Piece] = {}
        self._learned: dict[Node, Node] = {}
        self._named = list(dict.fromkeys(spec.factors[i] for spec in specs for i in spec.used))
        others = (part for spec in specs for part in (*spec.responses, *spec.offsets))
        self._others = list(dict.fromkeys(others))
        # The span of raw powers survives a shift only as a main effect beside the intercept.
        self._uncentred = {
            spec.factors[i].node
            for spec in specs
            for term in spec.terms
            for i in term.factors
            if not (centre and spec.intercept and len(term.factors) == 1 and term.scale == 1)
        }
        nodes = {part: self._top(part) for part in (*self._named, *self._others)}
        self._nodes = {part: levels.unmarked(node) for part, node in nodes.items()}
        self.scan: S = scan.needing(inputs(*self._nodes.values()))
        self._sample = self.scan.first_rows(1)
        table = self._sample.table
        categories = {
            part: node
            for part in self._named
            if levels.is_marked(node := nodes[part]) or table.kind(node) in LABELS
        }
        for part in self._others:
            self._check_number(part)
        searched = self.scan.first_partition() if guess else self.scan
        self._categories = levels.learn(categories, searched)

    @cached_property
    def _factors(self) -> dict[Named, Factor]:
        factors = dict(self._categories)
        for part in self._named:
            if part not in factors:
                with in_term(part.name):
                    factors[part] = _numeric(part, self._nodes[part], self._sample)
        return factors

    @cached_property
    def _entangled(self) -> list[Named]:
        return [part for part, node in self._nodes.items() if self._sample.table.entangled(node)]

    @cached_property
    def _kinds(self) -> dict[Named, list[tuple[str, Kind]]]:
        """The columns that each part reads, with their kinds."""
        kind = self.scan.kind
        return {p: [(name, kind(name)) for name in column_names(p.node)] for p in self._nodes}

    def design(self, spec: Formula, storage: Storage) -> Design:
        factors = {i: self._factors[spec.factors[i]] for i in spec.used}
        return Design(
            responses=tuple(Named(part.name, self._nodes[part]) for part in spec.responses),
            offsets=tuple(Named(part.name, self._nodes[part]) for part in spec.offsets),
            intercept=spec.intercept,
            pieces=tuple(pieces_of(spec.terms, factors, self._pieces)),
            storage=storage,
            kinds={name: kind for part in spec.parts for name, kind in self._kinds[part]},
            entangled=tuple(part.name for part in self._entangled if part in spec.parts),
        )

    def sole_design(self, spec: Formula, storage: Storage) -> Design:
        """The design of a formula that is fitted alone.

        With nothing learned but a few levels, it is the one that the same plan and levels gave
        last time, whose layout and names are already worked out.
        """
        found = [f.full.levels for f in self._categories.values() if f.full.levels is not None]
        if not spec.repeatable or self._learned or sum(map(len, found)) > _REMEMBERED_LEVELS:
            return self.design(spec, storage)
        kinds = [self.scan.kind(name) for name in spec.columns]
        key = repr((storage, kinds, [levels.tolist() for levels in found]))
        known = _last_designs.get(spec)
        if known is None or known[0] != key:
            known = _last_designs[spec] = key, self.design(spec, storage)
        return known[1]

    def _check_number(self, part: Named) -> None:
        node, table = self._nodes[part], self._sample.table
        if isinstance(node, Column) and table.kind(node) == "number":
            return
        with in_term(part.name):
            if table.kind(node) == "category" and table.coded(node).values.dtype.kind not in "biuf":
                raise DataError(
                    f"{part.name!r} is a category, but a response must be a number. Use a "
                    "comparison such as I(y == 'a')."
                )
            if np.ndim(self._sample.evaluate(node)) != 1:
                raise FormulaError(
                    "A response or offset is a single column. Join several responses with '+'."
                )

    def _top(self, part: Named) -> Node:
        node = part.node
        if not calls(node, LEARNERS):
            return node
        with in_term(part.name):
            if not (isinstance(node, Call) and node.function == "poly" and part in self._named):
                return self._learn(node)
            # Lower degrees are the first columns of the highest.
            family = [n for _, n in self._named if _same_family(n, node)]
            degree = max(_degree(n) for n in family)
            x = self._learn(node.args[0])
            if is_raw_poly(node) and self._uncentred.isdisjoint(family):
                key = Call("centred", (x, Const(degree)))
                if key not in self._learned:
                    self._learned[key] = transforms.centred_powers(self._summary(x), degree)
                return self._learned[key]
            return self._learn(Call("poly", (x, Const(degree), node.args[2])))

    def _learn(self, node: Node) -> Node:
        if not calls(node, LEARNERS):
            return node
        if node not in self._learned:
            inner = with_children(node, self._learn)
            if isinstance(inner, Call) and inner.function in LEARNERS:
                x, *settings = inner.args
                if isinstance(x, Const) or not all(isinstance(s, Const) for s in settings):
                    raise FormulaError(f"{inner.function}() takes one column, then constants.")
                values = [plain(s) for s in settings if isinstance(s, Const)]
                self._learned[node] = LEARNERS[str(inner.function)](self._summary(x), *values)
            else:
                self._learned[node] = macros.folded(inner)
        return self._learned[node]

    def _summary(self, node: Node) -> Statistics:
        return Statistics(self._scan.needing(inputs(node)), node, self._moments_of)

    def _moments_of(self, node: Node) -> Moments:
        if node not in self._moments:
            wanted, scan = [node], self._scan.needing(inputs(node))
            if scan.lazy and scan is self._scan:
                # One pass serves every transform of these rows that can already be evaluated.
                parts = (p for _, n in (*self._named, *self._others) for p in walk(n))
                found = (p.args[0] for p in parts if isinstance(p, Call) and p.function in LEARNERS)
                ready = (n for n in found if not (isinstance(n, Const) or calls(n, LEARNERS)))
                alike = (n for n in ready if scan.needing(inputs(n)) is scan)
                wanted += [n for n in alike if n not in self._moments]
            wanted = list(dict.fromkeys(wanted))
            self._moments |= zip(wanted, moments_of(scan, wanted))
        moments, spoiled = self._moments[node]
        if spoiled:
            raise not_finite(spoiled)
        return moments


def _same_family(a: Node, b: Call) -> bool:
    return (
        isinstance(a, Call)
        and a.function == "poly"
        and a.args[::2] == b.args[::2]
        and isinstance(a.args[1], Const)
    )


def _degree(node: Node) -> int:
    assert isinstance(node, Call) and isinstance(node.args[1], Const)
    return transforms.checked_degree(node.args[1].value)


def _numeric(part: Named, node: Node, sample: Batch) -> Factor:
    if isinstance(node, Const):
        raise FormulaError("It is the same in every row. Remove it.")
    values = sample.stored(node)
    if values.ndim == 1:
        return Factor(Coding(node, part.name))
    assert isinstance(node, Call)
    constants = [getattr(arg, "value", None) for arg in node.args]
    fields, spans = bases.fields(node.function, constants, len(values))
    if isinstance(node.function, Foreign):
        fields = [str(label) for label in sample.table.series(node).columns]
    elif isinstance(part.node, Call) and part.node.function == "poly":
        fields = fields[: _degree(part.node)]
    return Factor(Coding(node, part.name, np.arange(len(fields)), fields), spans)
