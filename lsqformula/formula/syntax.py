"""The tokens of a formula: its operators, brackets, numbers and factors.

A factor is one token however much it holds, so `log(x + 1):g` has three. `spelling` reads what is
inside one.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from lsqformula import limits
from lsqformula.errors import FormulaError, check_limit
from lsqformula.formula import spelling

_TOKEN = re.compile(
    rf"""(?P<number>(?:\d+\.?\d*|\.\d+)(?![\w.]))
       | (?P<name>`[^`]+`|(?:\w+::)?(?:\w|\.[\w.])[\w.]*)
       | (?P<text>{spelling.STRING})
       | \*\* | %in% | %/?% | \S""",
    re.VERBOSE,
)
_LINK = re.compile(r"\s*\(|\[|(?P<attribute>\.[^\W\d]\w*)")  # what continues a factor
_BRACKET = re.compile(rf"{spelling.STRING}|`[^`]*`|[][(){{}}]")
_TESTS = {"<", ">", "=", "!", "&", "%%", "%/%"}
_MAKES_LEVELS = re.compile(r"(C|factor|as\.factor|ordered|interaction|lump|cut)\s*\(")


class Token(NamedTuple):
    """A piece of a formula.

    Its kind is "name", "code", "test" (in brackets), "random" (as in `(1 | g)`), "number", "text",
    or else the symbol itself.
    """

    kind: str
    text: str
    start: int
    depth: int  # how many brackets are open around it
    inner: tuple["Token", ...] = ()  # of random effects: the tokens inside the brackets

    @property
    def is_factor(self) -> bool:
        """Whether it gives a column, unlike an operator, a number or quoted text."""
        return self.kind in ("name", "code", "test")

    def read(self, formula: str) -> spelling.Expression:
        """Parse a factor's token. An error points at its place in `formula`."""
        if self.kind == "name":
            return spelling.lookup(self.text.strip("`"))
        try:
            name, tree = spelling.read(self.text[1:-1] if self.text[0] == "{" else self.text)
        except FormulaError as error:
            raise malformed(formula, self.start, str(error)) from None
        return spelling.Expression(f"({name})" if self.kind == "test" else name, tree)


def tokenize(formula: str) -> list[Token]:
    """Split a formula into operators and factors. A call, with all that follows it, is one.

    A name takes in any calls, subscripts and attributes after it. When a bracket closes, its tokens
    are joined into one if they form a test such as `(x > 0)`, or random effects.
    """
    tokens: list[Token] = []
    opened: list[int] = []  # the positions in `tokens` of the brackets that are open
    at = 0
    while match := _TOKEN.search(formula, at):
        start, at = match.span()
        kind = match.lastgroup or match[0]
        inner: tuple[Token, ...] = ()
        if kind == "name":
            while link := _LINK.match(formula, at):
                kind = "code"
                at = link.end() if link["attribute"] else _closing(formula, link.end())
        elif kind == "{":
            kind = "code"
            at = _closing(formula, at)
        elif kind in ("'", '"', "`") or (kind == ")" and not opened):
            raise malformed(formula, start, f"This {kind} has no partner.")
        elif kind == ")":
            first = opened.pop()
            kind = _kind_of_bracket(tokens, first)
            if kind != ")":
                start = tokens[first].start
                inner = tuple(tokens[first + 1 :]) if kind == "random" else ()
                del tokens[first:]
        tokens.append(Token(kind, formula[start:at], start, len(opened), inner))
        if kind == "(":
            opened.append(len(tokens) - 1)
            what = "The formula's nesting is over {} deep"
            check_limit(len(opened), limits.NESTING, what, "Flatten it.")
    if opened:
        raise malformed(formula, tokens[opened[-1]].start, "This ( has no partner.")
    return tokens


def _closing(formula: str, at: int) -> int:
    """Find the end of the bracket that opens just before `at`, skipping brackets in strings."""
    depth = 1
    for match in _BRACKET.finditer(formula, at):
        depth += (match[0] in ("(", "[", "{")) - (match[0] in (")", "]", "}"))
        if not depth:
            return match.end()
    raise malformed(formula, at - 1, f"This {formula[at - 1]} has no partner.")


def _kind_of_bracket(tokens: list[Token], first: int) -> str:
    """Tell whether the bracket at `tokens[first]` holds a "test", "random" effects, or just terms.

    As in R, a test such as `(z > 0)` is one factor. A bar means "or" beside a comparison, or
    between calls and tests, as in `(is.na(a) | is.na(b))`. Any other bar is lme4's.
    """
    inside = [token for token in tokens[first:] if token.depth == tokens[first].depth + 1]
    kinds = {token.kind for token in inside}
    if not kinds.isdisjoint(_TESTS):
        return "test"
    if "|" not in kinds:
        return ")"
    joins_tests = kinds <= {"|", "code", "test"} and not _MAKES_LEVELS.match(inside[-1].text)
    return "test" if joins_tests else "random"


def factors_in(tokens: Iterable[Token]) -> Iterator[Token]:
    """Yield the tokens that are factors, with those inside random effects."""
    for token in tokens:
        yield from [token] if token.is_factor else factors_in(token.inner)


def sides_of_bar(formula: str, random: Token) -> tuple[Sequence[Token], Sequence[Token], bool]:
    """Split `(terms | groups)` at its bar. The last result is whether that is a double one."""
    inner = random.inner
    bars = [i for i, token in enumerate(inner) if token.kind == "|"]
    left, right = inner[: bars[0]], inner[bars[-1] + 1 :]
    is_plain = not any(token.kind in ("random", ".", "~") for token in inner)
    if not (left and right and is_plain and bars[-1] - bars[0] < 2):
        reason = "Random effects are written (1 | g), (x | g) or (x || g). For 'or', I(a | b)."
        raise malformed(formula, random.start, reason)
    return left, right, len(bars) == 2


def malformed(formula: str, at: int, reason: str) -> FormulaError:
    """Return an error that quotes the formula, with a caret under the position `at`."""
    start = max(at - 50, 0)
    line = re.sub(r"\s", " ", formula[start : at + 40])
    return FormulaError(
        f"Cannot read the formula at position {at + 1}. {reason}\n  {line}\n  {' ' * (at - start)}^"
    )
