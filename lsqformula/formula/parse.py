"""A formula's text to its responses and terms, by formulaic's grammar.

formulaic sees only placeholder names, because its parser can run the code in a factor. Its
operators are applied from here, one at a time, so that an expansion is sized before it is made.
"""

import ast
import re
from bisect import bisect_right
from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser
from formulaic.parser.algos.tokenize import tokenize
from formulaic.parser.types import ASTNode, Factor, OrderedSet, Token
from formulaic.parser.types import Term as _Product

from lsqformula import limits
from lsqformula.errors import FormulaError, check_limit
from lsqformula.formula import syntax
from lsqformula.formula.syntax import Expression

_PARSER = DefaultFormulaParser(feature_flags=DefaultFormulaParser.FeatureFlags.NONE)
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
_PLACEHOLDER = re.compile(r"\bv(\d+)\b")
_PRODUCTS = 20 * limits.TERMS
Terms = dict[Any, None]  # an ordered set of formulaic's terms


class Product(NamedTuple):
    """A product of factors, given as positions in a list of them, and a number."""

    factors: tuple[int, ...]
    scale: float = 1.0


class Expansion(NamedTuple):
    factors: tuple[Expression, ...]  # with those that the formula only removes
    terms: tuple[Product, ...]  # lowest degree first; the intercept has no factors


class Parsed(NamedTuple):
    responses: tuple[Expression, ...]
    right: tuple[Any, ...]  # tokens
    has_dot: bool


def parse(formula: object) -> Parsed:
    """Split a formula at its `~` and read the left side."""
    if not isinstance(formula, str):
        raise FormulaError(
            f"The formula must be text such as 'y ~ x', not {type(formula).__name__}. "
            "It comes first: lsq.fit(formula, data)."
        )
    check_limit(
        len(formula), limits.FORMULA_CHARACTERS, "The formula has {} characters", "Use '.'."
    )
    return _parse(formula)


@lru_cache(maxsize=512)
def _parse(formula: str) -> Parsed:
    try:
        tokens = [part for token in tokenize(formula) for part in _split_tilde(token)]
    except FormulaicError as error:
        reason, position = _explain(error)
        raise _malformed(formula, position, reason) from None
    tildes = [i for i, token in enumerate(tokens) if _is(token, "~")]
    if len(tildes) != 1 or tildes[0] in (0, len(tokens) - 1):
        at = tokens[tildes[-1]].source_start if tildes else len(formula)
        raise _malformed(formula, at, "It needs a response, one '~' and terms, as in 'y ~ x'.")
    left, right = tokens[: tildes[0]], tokens[tildes[0] + 1 :]
    responses = _responses(formula, left, tokens[tildes[0]].source_start)
    return Parsed(responses, tuple(right), any(_is_dot(formula, token) for token in right))


def _is(token: Any, operator: str) -> bool:
    return token.kind is Token.Kind.OPERATOR and token.token == operator


def _is_dot(formula: str, token: Any) -> bool:
    return token.token == "." and formula[token.source_start] != "`"


def _is_factor(token: Any) -> bool:
    return token.kind in (Token.Kind.NAME, Token.Kind.PYTHON)


def _split_tilde(token: Any) -> Iterator[Any]:
    parts = re.split("(~)", token.token) if token.kind is Token.Kind.OPERATOR else []
    if len(parts) < 2:
        yield token
        return
    for part in filter(None, parts):
        yield Token(part, kind="operator", source_start=token.source_start)


def _expression(formula: str, token: Any) -> Expression:
    if token.kind is Token.Kind.NAME:
        return syntax.lookup(token.token)
    try:
        return syntax.read(token.token)
    except FormulaError as error:
        raise _malformed(formula, token.source_start, str(error)) from None


def _responses(formula: str, tokens: list[Any], end: int) -> tuple[Expression, ...]:
    summed = len(tokens) % 2 and all(_is(token, "+") for token in tokens[1::2])
    if not (summed and all(map(_is_factor, tokens[::2]))):
        left = formula[:end].strip()
        spaced = all(token.kind is Token.Kind.NAME for token in tokens)
        remedy = f"`{left}` for a name with spaces" if spaced else f"I({left}) for arithmetic"
        raise _malformed(formula, 0, f"The left side {left!r} is not a response. Write {remedy}.")
    responses: list[Expression] = []
    for token in tokens[::2]:
        name, tree = _expression(formula, token)
        if isinstance(tree, ast.Call) and syntax.dotted(tree.func) == "cbind" and tree.args:
            responses += [Expression(ast.unparse(part), part) for part in tree.args]
        else:
            responses.append(Expression(name, tree))
    return tuple({response.name: response for response in responses}.values())


@lru_cache(maxsize=512)
def expand(formula: str, dot: tuple[str, ...] = ()) -> Expansion:
    """The terms of the right side, where `.` stands for the columns in `dot`."""
    return _Expander(formula, dot).run()


def names_in(formula: str) -> set[str]:
    """Every name that a formula mentions."""
    expressions = (*parse(formula).responses, *expand(formula, ("", " ")).factors)
    return {n.id for _, tree in expressions for n in ast.walk(tree) if isinstance(n, ast.Name)}


class _Expander:
    def __init__(self, formula: str, dot: tuple[str, ...]) -> None:
        self.formula, self.dot, self.tokens = formula, dot, _parse(formula).right
        self.factors: dict[tuple[str, bool], tuple[int, Expression]] = {}
        self.work = 0
        words = [self._word(token) + " " for token in self.tokens]
        self.text, self.starts = "".join(words), [0, *accumulate(map(len, words))][:-1]

    def _placeholder(self, expression: Expression) -> str:
        key = expression.name, isinstance(expression.tree, ast.Name)
        return f"v{self.factors.setdefault(key, (len(self.factors), expression))[0]}"

    def _word(self, token: Any) -> str:
        if _is_dot(self.formula, token):
            return "."
        if _is_factor(token):
            return self._placeholder(_expression(self.formula, token))
        if token.kind is Token.Kind.OPERATOR and "|" in token.token:
            reason = "'|' is not supported. For an effect of each level of g, add C(g)."
            raise _malformed(self.formula, token.source_start, reason)
        if token.kind is Token.Kind.VALUE and not re.fullmatch(r"\d+\.?\d*|\.\d+", token.token):
            reason = f"{token.token} is not a term. Put a column's name in backticks, not quotes."
            raise _malformed(self.formula, token.source_start, reason)
        return "%in%" if _is(token, "in") else token.token

    def _fail(self, position: int | None, reason: str) -> FormulaError:
        token = self.tokens[max(bisect_right(self.starts, position or 0) - 1, 0)]
        return _malformed(self.formula, token.source_start, self._named(reason))

    def _named(self, text: str) -> str:
        names = [expression.name for _, expression in self.factors.values()]
        return _PLACEHOLDER.sub(lambda match: names[int(match[1])], text)

    def run(self) -> Expansion:
        last = self.tokens[-1]
        if last.kind is Token.Kind.OPERATOR:
            raise self._fail(len(self.text), f"A term is missing after {last.token!r}.")
        depths = accumulate({"(": 1, ")": -1}.get(t.token, 0) for t in self.tokens)
        check_limit(max(depths), limits.NESTING, "The formula's nesting is {} deep", "Flatten it.")
        self._bound(sum(map(_is_factor, self.tokens)) // 2, limits.TERMS, None)
        try:
            products = self._evaluate(_PARSER.get_ast(self.text))
        except FormulaicError as error:
            reason, position = _explain(error)
            raise self._fail(position, reason) from None
        terms: dict[frozenset[int], Product] = {}
        for product in products:
            factors = tuple(int(f.expr[1:]) for f in product.factors if f.expr[0] == "v")
            numbers = [f for f in product.factors if f.expr[0] != "v"]
            scale = 1.0
            for number in numbers:
                scale *= float(number.expr)
            if frozenset(factors) in terms or (not factors and scale != 1):
                at = numbers[0].token.source_start if numbers and numbers[0].token else 0
                raise self._fail(at, "A number is not a term. Write arithmetic as I(2 * x).")
            terms[frozenset(factors)] = Product(factors, scale)
        ordered = sorted(terms.values(), key=lambda term: len(term.factors))
        return Expansion(tuple(e for _, e in self.factors.values()), tuple(ordered))

    def _evaluate(self, root: Any) -> Terms:
        # A long sum is a deep tree, so this keeps its own stack.
        values: list[Terms] = []
        stack = [(root, False)]
        while stack:
            node, ready = stack.pop()
            if not isinstance(node, ASTNode):
                values.append({_Product([node.to_factor()]): None})
            elif ready:
                args = [values.pop() for _ in node.args][::-1]
                values.append(self._apply(node.operator, args))
                self._bound(len(values[-1]) - 1, limits.TERMS, values[-1])
            else:
                stack += [(node, True), *((arg, False) for arg in reversed(list(node.args)))]
        return values[0]

    def _apply(self, operator: Any, args: list[Terms]) -> Terms:
        symbol = operator.symbol
        if symbol == ".":
            names = (self._placeholder(syntax.lookup(name)) for name in self.dot)
            return {_Product([Factor(name, eval_method="lookup")]): None for name in names}
        if symbol == "+" and len(args) == 2:
            args[0].update(args[1])
            return args[0]
        if symbol in ("**", "^"):
            return self._power(*args)
        if symbol not in "+-":
            if not all(args):
                raise self._fail(0, f"One side of {symbol!r} has no terms.")
            self._spend(len(args[0]) * len(args[1]), args[0])
        return dict.fromkeys(operator.to_terms(*map(OrderedSet, args)))

    def _power(self, base: Terms, exponent: Terms) -> Terms:
        text = "+".join(map(str, exponent))
        at = next((f.token.source_start for t in exponent for f in t.factors if f.token), 0)
        if len(base) == 1:
            term = str(next(iter(base))).replace(":", " * ")
            term = f"({term})" if "*" in term else term
            reason = f"In a formula, a power of {term} is just {term}. Write I({term}**{text})."
            raise self._fail(at, reason)
        if not (text.isdecimal() and len(text) < 20 and int(text) > 0):
            raise self._fail(at, "The power of a sum of terms must be a positive whole number.")
        terms = base
        for _ in range(min(int(text), len(base)) - 1):
            self._spend(len(terms) * len(base), base, f"**{text}")
            terms = dict.fromkeys(term * factor for term in terms for factor in base)
            self._bound(len(terms), limits.TERMS, base, f"**{text}")
        return terms

    def _spend(self, products: int, terms: Terms, suffix: str = "") -> None:
        self.work += products
        self._bound(self.work, _PRODUCTS, terms, suffix)

    def _bound(self, size: int, limit: int, terms: Terms | None, suffix: str = "") -> None:
        if size > limit:
            shown = self._named(" + ".join(map(str, list(terms or ())[:3])))
            where = f"The term ({shown} + ...){suffix}" if shown else "The formula"
            unit = "terms" if limit == limits.TERMS else "products"
            remedy = "Lower the order of the interactions, or use fewer variables."
            check_limit(size, limit, f"{where} expands to at least {{}} {unit}", remedy)


def _explain(error: Exception) -> tuple[str, int]:
    """formulaic's reason, and the position that its message marks."""
    reason, _, source = _COLOURS.sub("", str(error)).partition("\n\n")
    if reason.startswith("Missing operator"):
        reason += " Join terms with '+'. Put a name with spaces in backticks, and code inside I()."
    return reason, max(source.find("⧛"), 0)


def _malformed(formula: str, position: int | None, reason: str) -> FormulaError:
    at = position or 0
    start = max(at - 50, 0)
    line = re.sub(r"\s", " ", formula[start : at + 40])
    return FormulaError(
        f"Cannot read the formula at position {at + 1}. {reason}\n  {line}\n  {' ' * (at - start)}^"
    )


Term = Product  # its former name
