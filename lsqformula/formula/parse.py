"""The parts of a formula's text, and the terms in each. Nothing in the text is run.

    responses ~ terms | absorbed effects | endogenous terms ~ instruments

This module splits the text at `~` and `|`. `operators` then has formulaic expand each part.

A factor is one operand, such as `log(x)`, and a term is a product of factors. A token is a factor,
an operator or a bracket. An `Expression` is a factor's name with its Python syntax tree.
"""

import ast
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import pairwise
from types import MappingProxyType
from typing import NamedTuple

import formulaic

from lsqformula import limits
from lsqformula.errors import FormulaError, check_limit
from lsqformula.formula import operators, spelling, syntax
from lsqformula.formula.spelling import Expression
from lsqformula.formula.syntax import Token


class Expansion(NamedTuple):
    """The right side of a formula, with its operators applied."""

    factors: tuple[Expression, ...]  # with those that the formula only removes
    terms: tuple[operators.Product, ...]  # lowest degree first; the intercept has no factors
    effects: tuple[tuple[Expression, ...], ...] = ()
    endogenous: tuple[operators.Product, ...] = ()  # these two are also the last of `terms`
    instruments: tuple[operators.Product, ...] = ()
    random: Mapping[int, operators.RandomEffects] = MappingProxyType({})  # by their factor


class Parsed(NamedTuple):
    """A formula split at its first `~`."""

    responses: tuple[Expression, ...]
    right: tuple[Token, ...]

    @property
    def has_dot(self) -> bool:
        """Whether the right side has a `.`, which stands for all the other columns."""
        return any(token.kind == "." for token in self.right)


def as_text(formula: object) -> str:
    """Return a formula's text. A `formulaic.Formula` is written out term by term."""
    if isinstance(formula, str):
        return formula
    sides: list[formulaic.SimpleFormula] = [getattr(formula, side, None) for side in ("lhs", "rhs")]
    if not all(isinstance(side, formulaic.SimpleFormula) for side in sides):
        raise FormulaError(
            "The formula must be text such as 'y ~ x', or a formulaic.Formula of that form, not "
            f"{type(formula).__name__}. It comes first: lsq.fit(formula, data)."
        )
    left, right = ([":".join(map(_spelled, term.factors)) for term in side] for side in sides)
    right = [term for term in right if term != "1"] if "1" in right else ["0", *right]
    return f"{' + '.join(left)} ~ {' + '.join(right) or 1}"


def _spelled(factor: formulaic.parser.types.Factor) -> str:
    """Write one of formulaic's factors, quoted so that a column's name is never read as code."""
    text: str = factor.expr
    method = factor.eval_method.value
    if method == "lookup":
        if "`" in text:
            raise FormulaError(f"The column {text!r} has a backtick in its name. Rename it.")
        return text if text.isidentifier() else f"`{text}`"
    return text if method == "literal" or len(syntax.tokenize(text)) == 1 else f"{{{text}}}"


def parse(formula: object) -> Parsed:
    """Split a formula at its `~` and read the left side."""
    text = as_text(formula)
    what = "The formula has {} characters"
    check_limit(len(text), limits.FORMULA_CHARACTERS, what, "Use '.'.")
    return _parse(text)


@lru_cache(maxsize=512)
def _parse(formula: str) -> Parsed:
    """Split and read a formula's text. It is cached, since a search parses one text many times."""
    tokens = syntax.tokenize(formula)
    left, *others = _split(tokens, "~")
    if not (left and others and others[0]):
        at = tokens[len(left)].start if others else len(formula)
        raise syntax.malformed(formula, at, "It needs a response, '~' and terms, as in 'y ~ x'.")
    return Parsed(tuple(_responses(formula, left)), tuple(tokens[len(left) + 1 :]))


def _split(tokens: Sequence[Token], symbol: str) -> list[Sequence[Token]]:
    """Split tokens at each occurrence of a symbol that lies outside all brackets."""
    cuts = [i for i, token in enumerate(tokens) if token.kind == symbol and not token.depth]
    return [tokens[a + 1 : b] for a, b in pairwise([-1, *cuts, len(tokens)])]


def _responses(formula: str, tokens: Sequence[Token]) -> Iterable[Expression]:
    """Read the left side: responses joined by `+`, or listed in `cbind()`."""
    parts = _split(tokens, "+")
    if not all(len(part) == 1 and part[0].is_factor for part in parts):
        left = formula[: tokens[-1].start + len(tokens[-1].text)].strip()
        spaced = all(token.kind == "name" for token in tokens)
        remedy = f"`{left}` for a name with spaces" if spaced else f"I({left}) for arithmetic"
        reason = f"The left side {left!r} is not a response. Write {remedy}."
        raise syntax.malformed(formula, 0, reason)
    responses = []
    for name, tree in (part[0].read(formula) for part in parts):
        if isinstance(tree, ast.Call) and spelling.dotted(tree.func) == "cbind" and tree.args:
            responses += [Expression(ast.unparse(part), part) for part in tree.args]
        else:
            responses.append(Expression(name, tree))
    return {response.name: response for response in responses}.values()


def arithmetic(formula: str) -> Expression:
    """Read the whole right side as one expression, as if it were inside I()."""
    right = parse(formula).right
    main, *others = _split(right, "|")
    if others:
        reason = "With start=, a '|' cannot add effects or instruments. For 'or', write I(a | b)."
        raise syntax.malformed(formula, right[len(main)].start, reason)
    start = right[0].start
    return Token("code", formula[start:], start, 0).read(formula)


def beyond_bar(formula: str) -> list[Expression]:
    """Return the factors after the first `|`, and the groups of random effects."""
    right = parse(formula).right
    tokens = list(right[len(_split(right, "|")[0]) :])
    for token in right:
        if token.kind == "random":
            tokens += syntax.sides_of_bar(formula, token)[1]
    return [token.read(formula) for token in tokens if token.is_factor]


def names_in(formula: str) -> set[str]:
    """Return every name that a formula mentions, whether of a column, a value or a function."""
    formula = as_text(formula)
    responses, right = parse(formula)
    expressions = (*responses, *(token.read(formula) for token in syntax.factors_in(right)))
    return {n.id for _, tree in expressions for n in ast.walk(tree) if isinstance(n, ast.Name)}


@lru_cache(maxsize=512)
def expand(formula: str, dot: tuple[str, ...] = ()) -> Expansion:
    """Expand the right side into terms. `.` stands for the columns in `dot`.

    The terms come in order: the intercept, the ordinary ones, the endogenous ones and the
    instruments. Absorbed effects span the constant, so they always bring the intercept's term.
    """
    main, absorbed, sides = _parts(formula)
    effects = tuple(_effects(formula, absorbed))
    expander = operators.Expander(formula, dot)
    terms = expander.terms(main)
    if expander.intercept or effects:
        terms = (operators.Product(()), *terms)
    if not sides:
        return Expansion(tuple(expander.factors), terms, effects, random=expander.random)
    endogenous, instruments = map(expander.terms, sides)
    start = sides[0][0].start
    if not (endogenous and instruments):
        raise syntax.malformed(formula, start, "Each side of d ~ z needs a term.")
    terms = (*terms, *endogenous, *instruments)
    for term in (*endogenous, *instruments):
        if sum(set(other.factors) == set(term.factors) for other in terms) > 1:
            name = ":".join(expander.factors[i].name for i in term.factors)
            reason = f"{name} is in two parts. Exogenous terms are their own instruments."
            raise syntax.malformed(formula, start, f"{reason} Write it once.")
    factors = tuple(expander.factors)
    return Expansion(factors, terms, effects, endogenous, instruments, expander.random)


def _parts(formula: str) -> tuple[Sequence[Token], Sequence[Token], list[Sequence[Token]]]:
    """Split the right side into its terms, its effects, and the two sides of `d ~ instruments`."""
    right = parse(formula).right
    main, *others = _split(right, "|")
    has_instruments = others and len(_split(others[-1], "~")) > 1
    sides = _split(others.pop(), "~") if has_instruments else []
    stray = [token for part in (main, *others) for token in part if token.kind == "~"]
    if stray or len(others) > 1 or len(sides) > 2 or not all([main, *others, *sides]):
        reason = "Its forms are y ~ x, y ~ x | effects, and either followed by | d ~ instruments."
        raise syntax.malformed(formula, (stray or right)[-1].start, reason)
    return main, others[0] if others else (), sides


def _effects(formula: str, tokens: Sequence[Token]) -> Iterator[tuple[Expression, ...]]:
    """Yield each effect of `a + b^c`, as the expressions whose combinations are its levels."""
    if [token.text for token in tokens] in ([], ["0"]):
        return
    for part in _split(tokens, "+"):
        joined = len(part) % 2 and all(token.kind in ("^", ":") for token in part[1::2])
        factors = [token.read(formula) for token in part[::2] if token.is_factor]
        sloped = any(isinstance(tree, ast.Subscript) for _, tree in factors)  # fixest's a[x]
        if sloped or not joined or 2 * len(factors) - 1 != len(part):
            reason = (
                "Absorbed effects are categories joined by +, or a^b for their combinations. For "
                "a slope at each level, write the term C(a):x before the bar."
            )
            raise syntax.malformed(formula, (part or tokens)[0].start, reason)
        yield tuple(factors)
