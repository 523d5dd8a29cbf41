"""A formula's text to its responses and terms, by R's grammar. Nothing in it is run.

    responses ~ terms | absorbed effects | endogenous terms ~ instruments

From the loosest to the tightest, the operators between terms are `+ -`, `* /`, `%in%`, `:` and `^`.
"""

import ast
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

from lsqformula import limits
from lsqformula.errors import FormulaError, check_limit
from lsqformula.formula import syntax
from lsqformula.formula.syntax import Expression, Token

_PRECEDENCE = {"+": 1, "-": 1, "*": 2, "/": 2, "%in%": 3, ":": 4, "^": 5, "**": 5}
_PRODUCTS = 20 * limits.TERMS
# While a formula is expanded, a term is a tuple of factors' positions and of numbers as text. The
# constant is the empty one. They are kept in order, each under its set, since a:b is b:a.
_Terms = dict[frozenset[int | str], tuple[int | str, ...]]
_CONSTANT: frozenset[int | str] = frozenset()


class Product(NamedTuple):
    """One term of a formula: a product of factors, given as positions in a list, and a number."""

    factors: tuple[int, ...]
    scale: float = 1.0


class Expansion(NamedTuple):
    """The right side of a formula, with its operators applied."""

    factors: tuple[Expression, ...]  # with those that the formula only removes
    terms: tuple[Product, ...]  # lowest degree first; the intercept has no factors
    effects: tuple[tuple[Expression, ...], ...] = ()
    endogenous: tuple[Product, ...] = ()  # these two are also the last of `terms`
    instruments: tuple[Product, ...] = ()


class Parsed(NamedTuple):
    """A formula split at its first `~`."""

    responses: tuple[Expression, ...]
    right: tuple[Token, ...]

    @property
    def has_dot(self) -> bool:
        return any(token.kind == "." for token in self.right)


def as_text(formula: Any) -> str:
    """A formula's text, or text that means the same as a `formulaic.Formula`."""
    if isinstance(formula, str):
        return formula
    from formulaic import SimpleFormula  # slow to import

    sides: list[Any] = [getattr(formula, side, None) for side in ("lhs", "rhs")]
    if not all(isinstance(side, SimpleFormula) for side in sides):
        raise FormulaError(
            "The formula must be text such as 'y ~ x', or a formulaic.Formula of that form, not "
            f"{type(formula).__name__}. It comes first: lsq.fit(formula, data)."
        )
    left, right = ([":".join(map(_spelled, term.factors)) for term in side] for side in sides)
    right = [term for term in right if term != "1"] if "1" in right else ["0", *right]
    return f"{' + '.join(left)} ~ {' + '.join(right) or 1}"


def _spelled(factor: Any) -> str:
    """One of formulaic's factors, quoted so that a column's name is never read as code."""
    text, method = factor.expr, factor.eval_method.value
    if method == "lookup":
        if "`" in text:
            raise FormulaError(f"The column {text!r} has a backtick in its name. Rename it.")
        return text if text.isidentifier() else f"`{text}`"
    return text if method == "literal" or len(syntax.tokenize(text)) == 1 else f"{{{text}}}"


def parse(formula: Any) -> Parsed:
    """Split a formula at its `~` and read the left side."""
    formula = as_text(formula)
    what = "The formula has {} characters"
    check_limit(len(formula), limits.FORMULA_CHARACTERS, what, "Use '.'.")
    return _parse(formula)


@lru_cache(maxsize=512)
def _parse(formula: str) -> Parsed:
    tokens = syntax.tokenize(formula)
    left, *others = _split(tokens, "~")
    if not (left and others and others[0]):
        at = tokens[len(left)].start if others else len(formula)
        raise syntax.malformed(formula, at, "It needs a response, '~' and terms, as in 'y ~ x'.")
    return Parsed(tuple(_responses(formula, left)), tuple(tokens[len(left) + 1 :]))


def _split(tokens: Sequence[Token], symbol: str) -> list[Sequence[Token]]:
    """The runs of tokens between those of a symbol that lie outside all brackets."""
    cuts = [i for i, token in enumerate(tokens) if token.kind == symbol and not token.depth]
    return [tokens[a + 1 : b] for a, b in pairwise([-1, *cuts, len(tokens)])]


def _responses(formula: str, tokens: Sequence[Token]) -> Iterable[Expression]:
    parts, responses = _split(tokens, "+"), []
    if not all(len(part) == 1 and part[0].is_factor for part in parts):
        left = formula[: tokens[-1].start + len(tokens[-1].text)].strip()
        spaced = all(token.kind == "name" for token in tokens)
        remedy = f"`{left}` for a name with spaces" if spaced else f"I({left}) for arithmetic"
        reason = f"The left side {left!r} is not a response. Write {remedy}."
        raise syntax.malformed(formula, 0, reason)
    for name, tree in (part[0].read(formula) for part in parts):
        if isinstance(tree, ast.Call) and syntax.dotted(tree.func) == "cbind" and tree.args:
            responses += [Expression(ast.unparse(part), part) for part in tree.args]
        else:
            responses.append(Expression(name, tree))
    return {response.name: response for response in responses}.values()


def arithmetic(formula: str) -> Expression:
    """The whole right side as one expression, as if it were inside I()."""
    right = parse(formula).right
    if bar := next((token for token in right if token.kind == "|" and not token.depth), None):
        reason = "With start=, a '|' cannot add effects or instruments. For 'or', write I(a | b)."
        raise syntax.malformed(formula, bar.start, reason)
    start = right[0].start
    return Token("code", formula[start:], start, 0).read(formula)


def beyond_bar(formula: str) -> list[Expression]:
    """The factors after the first `|`."""
    right = parse(formula).right
    return [token.read(formula) for token in right[len(_split(right, "|")[0]) :] if token.is_factor]


def names_in(formula: str) -> set[str]:
    """Every name that a formula mentions."""
    responses, right = parse(formula := as_text(formula))
    expressions = (*responses, *(token.read(formula) for token in right if token.is_factor))
    return {n.id for _, tree in expressions for n in ast.walk(tree) if isinstance(n, ast.Name)}


@lru_cache(maxsize=512)
def expand(formula: str, dot: tuple[str, ...] = ()) -> Expansion:
    """The terms of the right side, where `.` stands for the columns in `dot`."""
    right, expander = parse(formula).right, _Expander(formula, dot)
    main, *parts = _split(right, "|")
    sides = _split(parts.pop(), "~") if parts and len(_split(parts[-1], "~")) > 1 else []
    stray = [t for part in (main, *parts) for t in part if t.kind == "~"]
    if stray or len(parts) > 1 or len(sides) > 2 or not all([main, *parts, *sides]):
        reason = "Its forms are y ~ x, y ~ x | effects, and either followed by | d ~ instruments."
        raise syntax.malformed(formula, (stray or right)[-1].start, reason)
    effects = tuple(_effects(formula, parts[0])) if parts else ()
    terms = expander.terms(main)
    constant = [Product(())] if expander.intercept or effects else []
    endogenous, instruments = map(expander.terms, sides) if sides else ((), ())
    if sides and not (endogenous and instruments):
        raise syntax.malformed(formula, sides[0][0].start, "Each side of d ~ z needs a term.")
    every = (*constant, *terms, *endogenous, *instruments)
    for term in (*endogenous, *instruments):
        if sum(set(other.factors) == set(term.factors) for other in every) > 1:
            name = ":".join(expander.factors[i].name for i in term.factors)
            reason = f"{name} is in two parts. Exogenous terms are their own instruments."
            raise syntax.malformed(formula, sides[0][0].start, f"{reason} Write it once.")
    return Expansion(expander.factors, every, effects, endogenous, instruments)


def _effects(formula: str, tokens: Sequence[Token]) -> Iterator[tuple[Expression, ...]]:
    """`a + b^c`: each effect, as the expressions whose combinations are its levels."""
    if [token.text for token in tokens] == ["0"]:
        return
    for part in _split(tokens, "+"):
        joined = len(part) % 2 and all(token.kind in ("^", ":") for token in part[1::2])
        factors = [token.read(formula) for token in part[::2] if token.is_factor]
        sloped = any(isinstance(tree, ast.Subscript) for _, tree in factors)
        if sloped or not joined or 2 * len(factors) - 1 != len(part):
            reason = (
                "Absorbed effects are categories joined by +, or a^b for their combinations. For "
                "a slope at each level, write the term C(a):x before the bar."
            )
            raise syntax.malformed(formula, (part or tokens)[0].start, reason)
        yield tuple(factors)


class _Expander:
    """Applies a formula's operators, sizing each expansion before it is made."""

    def __init__(self, formula: str, dot: tuple[str, ...]) -> None:
        self.formula, self.dot = formula, dot
        self.intercept, self._work = True, 0
        self._factors: dict[tuple[str, bool], tuple[int, Expression]] = {}
        self._ahead: list[Token] = []  # the tokens yet to be read, last first
        self._needed: list[tuple[_Terms, Token, str]] = []  # each with why it must be in the model

    @property
    def factors(self) -> tuple[Expression, ...]:
        return tuple(expression for _, expression in self._factors.values())

    def terms(self, tokens: Sequence[Token]) -> tuple[Product, ...]:
        """The terms of one side, lowest degree first, without the intercept."""
        self._ahead = [Token("end", "", tokens[-1].start, 0), *reversed(tokens)]
        self._needed = []
        found = self._closed("end", adding=True)
        for terms, token, reason in self._needed:
            if not terms.keys() <= found.keys():
                raise self._fail(token, reason)
        products: dict[frozenset[int], Product] = {}
        for term in filter(None, found.values()):
            factors = tuple(part for part in term if isinstance(part, int))
            if not factors or frozenset(factors) in products:
                number = next(
                    (t for t in tokens if t.kind == "number" and t.text != "1"), tokens[0]
                )
                raise self._fail(number, "A number is not a term. Write arithmetic as I(2 * x).")
            scale = math.prod((float(part) for part in term if isinstance(part, str)), start=1.0)
            products[frozenset(factors)] = Product(factors, scale)
        return tuple(sorted(products.values(), key=lambda product: len(product.factors)))

    def _closed(self, closer: str, adding: bool) -> _Terms:
        terms, token = self._expression(1, adding), self._ahead.pop()
        if token.kind == closer:
            return terms
        reason = "Join terms with '+'. Put a name with spaces in backticks, and code inside I()."
        raise self._fail(token, f"An operator of formulas is missing here. {reason}")

    def _expression(self, loosest: int, adding: bool) -> _Terms:
        """Read on while operators bind tightly enough. After a `-`, `adding` is reversed."""
        left = self._operand(adding)
        while (precedence := _PRECEDENCE.get(self._ahead[-1].kind, 0)) >= loosest:
            token = self._ahead.pop()
            if token.kind in ("^", "**"):
                left = self._power(left)
            else:
                right = self._expression(precedence + 1, adding != (token.kind == "-"))
                left = self._apply(token, left, right)
            self._bound(len(left) - 1, limits.TERMS, left)
        return left

    def _operand(self, adding: bool) -> _Terms:
        token, negative = self._ahead.pop(), False
        while token.kind in ("+", "-"):
            token, negative = self._ahead.pop(), negative != (token.kind == "-")
        if token.kind == "number" and float(token.text) in (0, 1):
            # As in R, the last 0 or 1 decides the intercept, inside brackets too.
            present = (float(token.text) == 1) != negative
            self.intercept = present == adding
            return {_CONSTANT: ()} if present else {}
        if negative:
            raise self._fail(token, "A '-' removes a term from those before it. Or write I(-x).")
        if token.kind == "(":
            return self._closed(")", adding)
        if token.kind == "number":
            return _ordered([(token.text,)])
        if token.kind == ".":
            return _ordered((self._position(syntax.lookup(name)),) for name in self.dot)
        if token.is_factor:
            return _ordered([(self._position(token.read(self.formula)),)])
        if token.kind == "text":
            reason = f"{token.text} is not a term. Put a column's name in backticks, not quotes."
            raise self._fail(token, reason)
        raise self._fail(token, f"A term is missing {'after this' if not token.text else 'here'}.")

    def _position(self, expression: Expression) -> int:
        key = expression.name, isinstance(expression.tree, ast.Name)
        return self._factors.setdefault(key, (len(self._factors), expression))[0]

    def _apply(self, token: Token, left: _Terms, right: _Terms) -> _Terms:
        symbol = token.kind
        if symbol == "+":
            left.update((key, term) for key, term in right.items() if key not in left)
            return left
        if symbol == "-":
            return {key: term for key, term in left.items() if key not in right}
        if not (left and right):
            raise self._fail(token, f"One side of {symbol!r} has no terms.")
        if symbol == "*":
            return _ordered([*left.values(), *right.values(), *self._cross(left, right).values()])
        if symbol == ":":
            for one, other in ((left, right), (right, left)):
                if _CONSTANT in one:
                    reason = "R reads (1 + a):b as a:b, others as b + a:b. Write the one you mean."
                    self._needed.append((dict(other), token, reason))
            return self._cross(_varying(left), _varying(right))
        outer, inner = (left, right) if symbol == "/" else (right, left)
        nested = self._cross(_ordered([sum(outer.values(), ())]), inner)
        if symbol == "/":
            return _ordered([*outer.values(), *nested.values()])
        a, b = (f"({self._shown(s)})" if len(s) > 1 else self._shown(s) for s in (outer, inner))
        reason = f"{a} is not in the model. Write {a}/{b} to add it, or {a}:{b} to do without."
        self._needed.append((dict(outer), token, reason))
        return nested

    def _cross(self, left: _Terms, right: _Terms, suffix: str = "") -> _Terms:
        self._work += len(left) * len(right)
        self._bound(self._work, _PRODUCTS, right if suffix else left, suffix)
        return _ordered(a + b for a in left.values() for b in right.values())

    def _power(self, base: _Terms) -> _Terms:
        """`(a + b + c)^2`: the products of up to so many terms."""
        first = last = self._ahead[-1]
        while len(self._ahead) > 1:
            last = self._ahead.pop()
            if last.depth == first.depth and last.kind not in ("(", "+", "-"):
                break
        power = self.formula[first.start : last.start + len(last.text)]
        base = _varying(base)
        if len(base) == 1:
            term = self._shown(base).replace(":", " * ")
            term = f"({term})" if len(*base.values()) > 1 else term
            reason = f"In a formula, a power of {term} is just {term}. Write I({term}**{power})."
            raise self._fail(first, reason)
        if not (order := re.fullmatch(r"\(?([1-9]\d{0,18})L?\)?", power)):
            raise self._fail(first, "The power of a sum of terms must be a positive whole number.")
        terms = base
        for _ in range(min(int(order[1]), len(base)) - 1):
            terms = self._cross(terms, base, f"**{power}")
            self._bound(len(terms), limits.TERMS, base, f"**{power}")
        return terms

    def _shown(self, terms: _Terms) -> str:
        """The first few terms, for a message."""
        names: Any = [name for name, _ in self.factors]
        first = [term for term in terms.values() if term][:3]
        words = [":".join(p if isinstance(p, str) else names[p] for p in term) for term in first]
        return " + ".join(words + ["..."] * (len(terms) > 3))

    def _bound(self, size: int, limit: int, terms: _Terms, suffix: str = "") -> None:
        if size > limit:
            unit = "terms" if limit == limits.TERMS else "products"
            what = f"The term ({self._shown(terms)}){suffix} expands to at least {{}} {unit}"
            check_limit(size, limit, what, "Lower the order of interactions, or use fewer columns.")

    def _fail(self, token: Token, reason: str) -> FormulaError:
        return syntax.malformed(self.formula, token.start, reason)


def _varying(terms: _Terms) -> _Terms:
    return {key: term for key, term in terms.items() if term}


def _ordered(terms: Iterable[tuple[int | str, ...]]) -> _Terms:
    """Terms without repeats, each without a repeated factor."""
    found: _Terms = {}
    for term in terms:
        if (key := frozenset(term)) not in found:
            found[key] = term if len(key) == len(term) else tuple(dict.fromkeys(term))
    return found
