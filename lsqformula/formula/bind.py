"""From text to a `Formula`: the text is parsed, and each of its factors is bound to the data.

A factor is one operand, such as `log(x)`, and a term is a product of factors. To bind a factor is
to turn its text into a node: an expression tree in which every name is resolved to a column, a
constant or a function. The `Schema` lists the data's columns.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from lsqformula.errors import (
    DataError,
    FormulaError,
    OptionError,
    UnknownColumnError,
    listing,
    nearest,
)
from lsqformula.formula import expression, parse
from lsqformula.formula.binder import Binder
from lsqformula.formula.expression import Call, Named
from lsqformula.formula.formula import Formula
from lsqformula.formula.operators import Product
from lsqformula.formula.scope import Schema, Scope
from lsqformula.formula.terms import arithmetic, categories, shrink


def plan(
    text: str, schema: Schema, scope: Mapping[str, object], reserved: Collection[str] = ()
) -> Formula:
    """Parse a linear formula, and resolve its names in the data and in the caller's `scope`.

    `.` stands for every column but the `reserved` ones and those that other parts read.
    """
    text = parse.as_text(text)
    binder = Binder(Scope(schema, scope))
    try:
        return _bind_formula(text, binder, reserved)
    except UnknownColumnError as error:
        # Several unknown names amid arithmetic suggest a nonlinear curve.
        names = parse.names_in(text)
        unknown = sorted(name for name in names if not binder.scope.knows(name))
        has_arithmetic = any(token.kind in ("/", "code") for token in parse.parse(text).right)
        if len(unknown) < 2 or names.isdisjoint(schema.columns) or not has_arithmetic:
            raise
        hint = f"If {listing(unknown)} are parameters to estimate, give their values in start=."
        raise DataError(f"{error} {hint}") from None


def plan_curve(
    text: str, schema: Schema, scope: Mapping[str, object], parameters: Mapping[str, float]
) -> Formula:
    """Bind a nonlinear formula. Its one term is the right side, as arithmetic in `parameters`."""
    text = parse.as_text(text)
    binder = Binder(Scope(schema, scope))
    responses = _responses(text, binder)
    binder.scope.parameters = parameters  # which the left side cannot use
    return Formula(text, responses, (binder.factor(parse.arithmetic(text)),), (Product((0,)),))


def match_unpenalised(formula: Formula, text: str) -> dict[str, str | None]:
    """Map each term in the text of `unpenalised=` to its name in a formula, or to None.

    Terms match by their sets of factors, so `b:a` finds the formula's `a:b`.
    """
    usage = "unpenalised= takes terms of the formula as text, such as 'treated + C(site)'."
    if not isinstance(text, str):
        raise OptionError(usage)
    try:
        wanted = parse.expand(f"y ~ {text}")
    except FormulaError as error:
        raise OptionError(f"{usage} {error}") from None
    if wanted.effects or wanted.instruments or parse.parse(f"y ~ {text}").has_dot:
        raise OptionError(usage)
    terms = [term for term in formula.terms if term.factors]
    name_by_factors = {
        frozenset(formula.factors[i].name for i in t.factors): formula.name_of(t) for t in terms
    }
    typed_terms = ([wanted.factors[i].name for i in t.factors] for t in wanted.terms if t.factors)
    return {":".join(names): name_by_factors.get(frozenset(names)) for names in typed_terms}


def with_unpenalised(formula: Formula, text: str) -> Formula:
    """Mark the terms that a penalty leaves free. `text` is read as a formula's right side."""
    free_terms = set()
    for typed, in_formula in match_unpenalised(formula, text).items():
        if in_formula is None:
            known = [formula.name_of(term) for term in formula.terms if term.factors]
            raise OptionError(
                f"unpenalised= names {typed!r}, which is not a term of {formula.text!r}. "
                f"{nearest(typed, known)}"
            )
        free_terms.add(in_formula)
    return replace(formula, unpenalised=frozenset(free_terms))


def _bind_formula(text: str, binder: Binder, reserved: Collection[str]) -> Formula:
    """Expand a formula's text, and resolve each of its factors against the data's columns.

    A `.` stands for the columns that are neither `reserved` nor read by a response or after a bar.
    The result is refused if it regresses a response on itself, or has nothing to fit.
    """
    responses = _responses(text, binder)
    dot: tuple[str, ...] = ()
    if parse.parse(text).has_dot:
        others = (*responses, *map(binder.factor, parse.beyond_bar(text)))
        taken = {*expression.column_names(*(node for _, node in others)), *reserved}
        dot = tuple(name for name in binder.schema.columns if name not in taken)
    expansion = parse.expand(text, dot)
    factors = _factors(expansion, binder)
    terms, offsets = _terms_and_offsets(expansion, factors)
    response_nodes = [node for _, node in responses]
    for name, node in (factors[term.factors[0]] for term in terms if len(term.factors) == 1):
        if node in response_nodes:
            raise FormulaError(f"The response {name} is also a term. Remove it from the right.")
    # With an offset, or a response such as diff(y, 12), no terms make the naive forecast.
    if not (terms or offsets or any(map(expression.reach, response_nodes))):
        raise FormulaError(f"The formula {text!r} has nothing to fit. Add a term or an intercept.")
    _refuse_ivreg_form(expansion, binder.schema)
    return Formula(
        text,
        responses,
        factors,
        terms,
        offsets,
        effects=_effects(expansion, binder),
        endogenous=expansion.endogenous,
        instruments=expansion.instruments,
        random={i: bracket.terms for i, bracket in expansion.random.items()},
    )


def _factors(expansion: parse.Expansion, binder: Binder) -> tuple[Named, ...]:
    """Bind every factor of the expanded formula, in order.

    A bracket of random effects, such as `(x|g)`, counts as one factor. It is built from its
    variables and groups, which come earlier in the list and so are already bound.
    """
    factors: list[Named] = []
    for i, factor in enumerate(expansion.factors):
        if i not in expansion.random:
            factors.append(binder.factor(factor))
            continue
        terms, groups = expansion.random[i]
        variables = [factors[k] for term in terms for k in term.factors]
        factors.append(shrink.bracket(factor.name, variables, [factors[k] for k in groups]))
    return tuple(factors)


def _responses(text: str, binder: Binder) -> tuple[Named, ...]:
    """Bind the left side, and refuse a response such as C(y) that gives no plain number."""
    responses = tuple(map(binder.factor, parse.parse(text).responses))
    for name, node in responses:
        term = expression.term_of(node)
        if term.outermost:
            raise FormulaError(f"The response {name} must be a number. Remove {term.name}().")
    return responses


def _terms_and_offsets(
    expansion: parse.Expansion, factors: Sequence[Named]
) -> tuple[tuple[Product, ...], tuple[Named, ...]]:
    """Separate the terms that get coefficients from the calls of `offset`.

    An offset is added to the prediction as it is, so it cannot be in an interaction. A number that
    multiplies it, as in `2:offset(z)`, moves inside its expression.
    """
    is_offset = [arithmetic.has_offset(node) for _, node in factors]
    used = {i for term in expansion.terms for i in term.factors}
    for i, (name, _) in enumerate(factors):
        if is_offset[i] and i not in used:
            raise FormulaError(f"R keeps {name} after a '-'. Delete it, or write + offset(-x).")
    terms = []
    offsets = []
    for term in expansion.terms:
        if not any(is_offset[i] for i in term.factors):
            terms.append(term)
            continue
        if len(term.factors) > 1 or term in (*expansion.endogenous, *expansion.instruments):
            raise FormulaError("offset() cannot be in an interaction or after a '|'. Add it alone.")
        name, node = factors[term.factors[0]]
        assert isinstance(node, Call)
        offsets.append(Named(name, expression.call("multiply", node.args[0], term.scale)))
    return tuple(terms), tuple(offsets)


def _effects(expansion: parse.Expansion, binder: Binder) -> tuple[tuple[Named, ...], ...]:
    """Bind the absorbed effects, without repeats: `a^a` is `a`, and `b^a` is `a^b`."""
    effects = {}
    for factors in expansion.effects:
        crossed = tuple(dict.fromkeys(_as_effect(binder.factor(factor)) for factor in factors))
        effects[frozenset(crossed)] = crossed
    return tuple(effects.values())


def _refuse_ivreg_form(expansion: parse.Expansion, schema: Schema) -> None:
    """Refuse `y ~ d + x | z + x`, by which R's ivreg lists instruments, where x has fractions.

    Here it would absorb an effect for each value of x and z, and so fit quite another model. A
    main effect that only comes with an interaction, as in `y ~ d * x | x`, is no such sign.
    """
    terms = [[expansion.factors[i].name for i in term.factors] for term in expansion.terms]
    for name in (effect[0].name for effect in expansion.effects if len(effect) == 1):
        if name not in schema.columns or [term for term in terms if name in term] != [[name]]:
            continue
        values = schema.sample(name)
        if values.dtype.kind == "f" and (values.dropna().to_numpy(float) % 1 > 0).any():
            raise FormulaError(
                f"{name} is both a term and an absorbed effect. If the part after '|' lists "
                f"instruments, as in R's ivreg, write y ~ {name} | d ~ z. To absorb each value "
                f"of {name}, write C({name}) after the '|'."
            )


def _as_effect(factor: Named) -> Named:
    """Return a factor as one category of an absorbed effect, where C() adds nothing."""
    if categories.is_marked(factor.node):
        return Named(expression.describe(factor.node.args[0]), factor.node.args[0])
    if expression.term_of(factor.node).outermost:
        raise FormulaError(f"{factor.name} cannot be an absorbed effect. Write it before the '|'.")
    return factor
