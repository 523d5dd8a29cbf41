"""Expansion of `+ - * / : ^ %in%` into terms, by formulaic's parser.

formulaic never sees the text of a factor. Each one reaches it under a plain name (`f0`, `f1`, ...),
so R's spellings need no translation and no code can run. Its parser builds the syntax tree, its
operators combine the terms, and its `SimpleFormula` sorts them by degree.

`_ROperators` extends formulaic's operator resolver. It sizes each product before it is made, and
it follows R where the two differ:

    (1 + a) * b    a + b + a:b, where formulaic keeps 1:b apart from b
    (1 + a):b      a:b alone, so we ask for b to be in the model
    b %in% a       a:b alone, so we ask for a to be in the model; it also binds tighter than `*`
    x + (z - 1)    no intercept: the last 0 or 1 decides, inside brackets too

A factor is one operand, such as `log(x)`, and a term is a product of factors. A part is one stretch
of a formula between its `~` and its bars.
"""

import ast
import math
import re
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import islice
from operator import mul
from typing import NamedTuple, TypeAlias

import formulaic
from formulaic.parser import DefaultOperatorResolver
from formulaic.parser import types as fp

from lsqformula import limits
from lsqformula.errors import FormulaError, check_limit
from lsqformula.formula import spelling, syntax

_Terms: TypeAlias = fp.OrderedSet  # of formulaic's terms
# With no factors, the constant leaves a product as it is.
_CONSTANT = fp.Term([])
# These are formulaic's precedences, but for that of %in%.
_PRECEDENCE = {"+": 100, "-": 100, "*": 200, "/": 200, "%in%": 250, ":": 300, "^": 500, "**": 500}
_MOST_PRODUCTS = 20 * limits.TERMS


class Product(NamedTuple):
    """One term of a formula: a product of factors, given as positions in a list, and a number."""

    factors: tuple[int, ...]
    scale: float = 1.0


class RandomEffects(NamedTuple):
    """One of lme4's brackets, such as `(x | a:b)`. In a formula it counts as a single factor."""

    terms: tuple[Product, ...]  # before the bar, with any intercept
    groups: tuple[int, ...]  # the factors whose combinations are the levels


class Expander:
    """Expands the parts of one formula, which share its factors, its intercept and its limits.

    `dot` lists the columns that `.` stands for.
    """

    def __init__(self, formula: str, dot: Sequence[str]) -> None:
        self.formula = formula
        self.dot = dot
        self.intercept = True
        self.factors: list[spelling.Expression] = []
        self.random: dict[int, RandomEffects] = {}  # by the position of their factor
        self._brackets: dict[syntax.Token, list[fp.Term]] = {}
        self._positions: dict[tuple[str, bool], int] = {}
        self._operators = _ROperators(formula, self.factors)

    def terms(self, tokens: Sequence[syntax.Token]) -> tuple[Product, ...]:
        """Return the terms of one part, lowest degree first and without the intercept.

        formulaic expands the tokens. Each of its terms is then turned into the positions of its
        factors, and the product of any numbers in it. The intercept is noted in `self.intercept`.
        """
        brackets = [token for token in tokens if token.kind == "random"]
        self._brackets |= {token: list(self._random_effects(token)) for token in brackets}
        parser = fp.FormulaParser(self._operators)
        tree = parser.get_ast_from_tokens(self._translated(tokens), context={})
        expanded = parser.get_terms_from_ast(tree, context={}).root
        self._operators.check_required(expanded)
        products: dict[frozenset[int], Product] = {}
        for term in formulaic.SimpleFormula(_without_constant(expanded)):
            scales = (float(factor.expr) for factor in term.factors if _is_number(factor))
            positions = (_position(factor) for factor in term.factors if not _is_number(factor))
            product = Product(tuple(positions), math.prod(scales, start=1.0))
            if not product.factors or frozenset(product.factors) in products:
                numbers = (t for t in tokens if t.kind == "number" and t.text != "1")
                reason = "A number is not a term. Write arithmetic as I(2 * x)."
                raise self._error(next(numbers, tokens[0]), reason)
            if len(term.factors) > 1 and not self.random.keys().isdisjoint(product.factors):
                reason = "Random effects cannot be in an interaction. For a slope, write (x | g)."
                raise self._error(brackets[0], reason)
            products[frozenset(product.factors)] = product
        return tuple(products.values())

    def _random_effects(self, token: syntax.Token) -> Iterator[fp.Term]:
        """Yield the terms that one of lme4's brackets stands for.

        `(1 | a/b)` is `(1 | a) + (1 | a:b)`, and `(x || g)` is `(1 | g) + (0 + x | g)`.
        """
        left, right, independent = syntax.sides_of_bar(self.formula, token)
        outside, self.intercept = self.intercept, True
        terms = self.terms(left)
        if self.intercept:
            terms = (Product(()), *terms)
        groups = self.terms(right)
        self.intercept = outside
        if not (terms and groups) or any(group_token.kind == "number" for group_token in right):
            reason = "Random effects need a term or a 1 before the bar, and groups after it."
            raise self._error(token, reason)
        for group in groups:
            for correlated in [(term,) for term in terms] if independent else [terms]:
                words = ["0"] * bool(correlated[0].factors)
                words += [self._written(term) for term in correlated if term.factors]
                name = f"({' + '.join(words) or 1} | {self._written(group)})"
                bracket = self._named(spelling.Expression(name, ast.Constant(name)))
                self.random[_position(bracket.factors[0])] = RandomEffects(
                    correlated, group.factors
                )
                yield bracket

    def _written(self, term: Product) -> str:
        """Write a term so that it can be read again."""
        words = [f"{term.scale:g}"] * (term.scale != 1)
        for name, tree in (self.factors[i] for i in term.factors):
            tokens = () if isinstance(tree, ast.Name) else syntax.tokenize(name)
            if tokens:
                words.append(name if len(tokens) == 1 else f"{{{name}}}")
            else:
                words.append(name if re.fullmatch(r"[^\W\d][\w.]*", name) else f"`{name}`")
        return ":".join(words)

    def _translated(self, tokens: Sequence[syntax.Token]) -> Iterator[fp.Token]:
        """Yield formulaic's tokens for ours, checking that operands and operators alternate.

        Each round reads one operand, with any signs and opening brackets before it and any closing
        brackets and powers after it, and then one operator. `sums` tracks whether the operand is
        being subtracted, which decides what a 0 or a 1 does to the intercept.
        """
        ahead = deque([*tokens, syntax.Token("end", "", tokens[-1].start, 0)])
        sums = [_Sum(removed=False)]  # the whole part, then each open bracket
        while True:
            negative = False
            while ahead[0].kind in ("+", "-"):  # signs before an operand
                negative ^= ahead.popleft().kind == "-"
            token = ahead.popleft()
            if token.kind == "(" and not negative:
                sums.append(_Sum(removed=sums[-1].is_removing))
                yield fp.Token("(", kind="context")
                continue
            yield _Operand(self._operand(token, negative, sums[-1].is_removing))
            token = ahead.popleft()
            while token.kind in (")", "^", "**"):
                if token.kind == ")":
                    sums.pop()
                    yield fp.Token(")", kind="context")
                else:
                    yield self._pop_power(token, ahead)
                token = ahead.popleft()
            if token.kind == "end":
                return
            if token.kind not in _PRECEDENCE:
                raise self._error(
                    token,
                    "An operator of formulas is missing here. Join terms with '+'. Put a name "
                    "with spaces in backticks, and code inside I().",
                )
            yield _Symbol(token.kind, token.start, sums[-1].precedence_of_next(token.kind))

    def _operand(self, token: syntax.Token, negative: bool, removed: bool) -> _Terms:
        """Return the terms that a token stands for. A 0 or a 1 also sets the intercept."""
        if token.kind == "number" and float(token.text) in (0, 1):
            is_one = (float(token.text) == 1) != negative
            self.intercept = is_one != removed
            return _Terms([_CONSTANT] if is_one else [])
        if negative:
            raise self._error(token, "A '-' removes a term from those before it. Or write I(-x).")
        if token.kind == "number":
            return fp.Factor(token.text, eval_method="literal").to_terms()
        if token.kind == ".":
            return _Terms(self._named(spelling.lookup(name)) for name in self.dot)
        if token.kind == "random":
            return _Terms(self._brackets[token])
        if token.is_factor:
            return _Terms([self._named(token.read(self.formula))])
        if token.kind == "text":
            reason = f"{token.text} is not a term. Put a column's name in backticks, not quotes."
            raise self._error(token, reason)
        raise self._error(token, f"A term is missing {'here' if token.text else 'after this'}.")

    def _named(self, factor: spelling.Expression) -> fp.Term:
        """Return the term of one factor, under the plain name of its position in `factors`."""
        # A column may be called "log(x)", and is then another factor than that call.
        key = factor.name, isinstance(factor.tree, ast.Name)
        if key not in self._positions:
            self._positions[key] = len(self.factors)
            self.factors.append(factor)
        return fp.Term([fp.Factor(f"f{self._positions[key]}")])

    def _pop_power(self, caret: syntax.Token, ahead: deque[syntax.Token]) -> "_Symbol":
        """Take the exponent after a `^` from the tokens, and return both as a postfix operator."""
        start = end = ahead[0].start
        while ahead[0].kind != "end" and ahead[0].depth >= caret.depth:
            token = ahead.popleft()
            end = token.start + len(token.text)
            if token.depth == caret.depth and token.kind not in ("(", "+", "-"):
                break
        return _Symbol("^", start, _PRECEDENCE["^"], exponent=self.formula[start:end])

    def _error(self, token: syntax.Token, reason: str) -> FormulaError:
        """Return an error that quotes the formula and points at a token."""
        return syntax.malformed(self.formula, token.start, reason)


@dataclass
class _Sum:
    """How far the reading of one run of `+` and `-` has got."""

    removed: bool  # whether the whole sum is subtracted
    after_minus: bool = False
    pluses: int = 0

    @property
    def is_removing(self) -> bool:
        """Whether the operand being read is taken out of the model."""
        return self.removed != self.after_minus

    def precedence_of_next(self, symbol: str) -> float:
        """Note the next operator, and return how tightly it binds.

        formulaic copies both sides of each `+`, so summing n terms from the left takes n² time and
        memory. Since `+` is associative, we let the kth bind tighter the fewer times 2 divides k.
        That sums in pairs, then pairs of pairs. A `+` after a `-` must wait for the subtraction.
        """
        precedence: float = _PRECEDENCE[symbol]
        if symbol == "+" and not self.after_minus:
            self.pluses += 1
            precedence += 1 / math.gcd(self.pluses, 2**30)
        if symbol in ("+", "-"):
            self.after_minus = symbol == "-"
        return precedence


class _Operand(fp.Token):  # type: ignore[misc]
    """A token whose terms are known: a factor's, a number's or those of `.`."""

    def __init__(self, terms: _Terms) -> None:
        super().__init__("operand", kind="name")
        self.terms = terms

    def to_terms(self, *, context: object = None) -> _Terms:
        """Give the parser the terms, which it would otherwise make from the token's text."""
        return self.terms


class _Symbol(fp.Token):  # type: ignore[misc]
    """The token of an operator, with its place in the formula."""

    def __init__(self, symbol: str, start: int, precedence: float, exponent: str = "") -> None:
        super().__init__(symbol, kind="operator", source_start=start)
        self.precedence = precedence
        self.exponent = exponent


class _ROperators(DefaultOperatorResolver):  # type: ignore[misc]
    """formulaic's operators, with limits on their size and R's meaning where that differs."""

    def __init__(self, formula: str, factors: Sequence[spelling.Expression]) -> None:
        super().__init__()
        self._formula = formula
        self._factors = factors
        self._products = 0  # how many have been formed so far
        self._required: list[tuple[set[fp.Term], FormulaError]] = []

    def resolve(self, token: _Symbol) -> Iterator[tuple[_Symbol, list[fp.Operator]]]:
        """Give the parser the operator of one token, whose errors can then point at the token."""
        is_power = token.token == "^"
        operator = fp.Operator(
            token.token,
            arity=1 if is_power else 2,
            fixity="postfix" if is_power else "infix",
            precedence=token.precedence,
            associativity="left",
            to_terms=lambda *sides: self._apply(token, *sides),
            structural=True,  # the sides are plain sets of terms, with no parts to merge
        )
        yield token, [operator]

    def check_required(self, expanded: _Terms) -> None:
        """Refuse a part that lacks a term on which R and formulaic would disagree."""
        for terms, error in self._required:
            if not all(term in expanded for term in terms):
                raise error
        self._required.clear()

    def _apply(self, token: _Symbol, *sides: _Terms) -> _Terms:
        """Apply one operator, within the limit on the number of terms."""
        if token.token in ("+", "-"):
            terms = self._default(token.token, *sides)
        elif token.token == "^":
            terms = self._power(token, *sides)
        elif all(sides):
            terms = self._product(token, *sides)
        else:
            raise self._error(token, f"One side of {token.token!r} has no terms.")
        self._check_size(len(terms) - 1, "terms", terms)
        for side in sides:  # the parser holds every partial result until it ends
            side.values.clear()
        return terms

    def _default(self, symbol: str, left: _Terms, right: _Terms) -> _Terms:
        """Apply formulaic's own operator."""
        return self.operator_table[symbol][0].to_terms(left, right)

    def _product(self, token: _Symbol, left: _Terms, right: _Terms) -> _Terms:
        """Apply `*`, `:`, `/` or `%in%`.

        The products are counted before they are formed. Where R and formulaic agree only if some
        other term is in the model, that term is noted for `check_required`.
        """
        if token.token == "*":
            self._count_products(len(left) * len(right), left)
            return self._default("*", left, right)
        if token.token == ":":
            for side, other in ((left, right), (right, left)):
                if _CONSTANT in side:
                    reason = "R reads (1 + a):b as a:b, others as b + a:b. Write the one you mean."
                    self._required.append((set(other), self._error(token, reason)))
            return self._cross(_without_constant(left), _without_constant(right))
        outer, inner = (left, right) if token.token == "/" else (right, left)
        # The outer terms are first multiplied together, one at a time.
        self._count_products(math.comb(len(outer), 2), outer)
        if token.token == "/":
            self._count_products(len(inner), outer)
            return self._default("/", outer, inner)
        a, b = (f"({self._shown(s)})" if len(s) > 1 else self._shown(s) for s in (outer, inner))
        reason = f"{a} is not in the model. Write {a}/{b} to add it, or {a}:{b} to do without."
        self._required.append((set(outer), self._error(token, reason)))
        return self._cross(_Terms([reduce(mul, outer)]), inner)

    def _cross(self, left: _Terms, right: _Terms) -> _Terms:
        """Apply `:`, after counting its products against the limit."""
        self._count_products(len(left) * len(right), left)
        return self._default(":", left, right)

    def _power(self, token: _Symbol, base: _Terms) -> _Terms:
        """Expand `(a + b + c)^k` to the products of up to k terms.

        formulaic's `^` lists all nᵏ products before it drops the repeats. Its `:`, applied k - 1
        times, gives the same terms in the same order, and each step can be sized.
        """
        base = _without_constant(base)
        if len(base) == 1:
            (only,) = base
            term = self._shown(base).replace(":", " * ")
            term = f"({term})" if len(only.factors) > 1 else term
            remedy = f"Write I({term}**{token.exponent})."
            raise self._error(token, f"In a formula, a power of {term} is just {term}. {remedy}")
        order = re.fullmatch(r"\(?([1-9]\d{0,18})L?\)?", token.exponent)
        if not order:
            raise self._error(token, "The power of a sum of terms must be a positive whole number.")
        terms = base
        for _ in range(min(int(order[1]), len(base)) - 1):
            self._count_products(len(terms) * len(base), base, f"**{token.exponent}")
            terms = self._default(":", terms, base)
            self._check_size(len(terms), "terms", base, f"**{token.exponent}")
        return terms

    def _count_products(self, count: int, culprit: _Terms, suffix: str = "") -> None:
        """Count products that are about to be formed, and refuse a formula that has too many."""
        self._products += count
        self._check_size(self._products, "products", culprit, suffix)

    def _check_size(self, size: int, unit: str, culprit: _Terms, suffix: str = "") -> None:
        """Refuse too many "terms" or "products", and name the terms that caused them."""
        limit = limits.TERMS if unit == "terms" else _MOST_PRODUCTS
        if size > limit:
            what = f"The term ({self._shown(culprit)}){suffix} expands to at least {{}} {unit}"
            check_limit(size, limit, what, "Lower the order of interactions, or use fewer columns.")

    def _shown(self, terms: _Terms) -> str:
        """Write the first few terms as the user did, for a message."""

        def typed(factor: fp.Factor) -> str:
            return str(factor) if _is_number(factor) else self._factors[_position(factor)].name

        first = islice((term for term in terms if term.factors), 3)
        words = [":".join(map(typed, term.factors)) for term in first]
        return " + ".join([*words, "..."] if len(terms) > 3 else words)

    def _error(self, token: _Symbol, reason: str) -> FormulaError:
        """Return an error that quotes the formula and points at an operator."""
        return syntax.malformed(self._formula, token.source_start, reason)


def _without_constant(terms: _Terms) -> _Terms:
    """Return the terms other than the intercept, which has no factors."""
    return _Terms(term for term in terms if term.factors)


def _is_number(factor: fp.Factor) -> bool:
    """Tell whether a factor is a number that scales its term, as in `2:x`."""
    return factor.eval_method is fp.Factor.EvalMethod.LITERAL


def _position(factor: fp.Factor) -> int:
    """Return the position in our list of a factor that formulaic knows as `f0`, `f1` and so on."""
    return int(factor.expr.removeprefix("f"))
