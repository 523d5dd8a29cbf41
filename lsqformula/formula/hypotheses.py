"""Linear statements about coefficients, such as "beds = 0, area >= 2*condo"."""

import ast
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from lsqformula.errors import FormulaError, nearest

Linear = dict[int | None, float]  # coefficient's position, or None for the constant, to its weight
_RELATION = re.compile(r"(<=|>=|==|=|<|>)")
_SYMBOL = re.compile(r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?(?![\w.])|[-+*/(),<>=]")
_WORD = re.compile(r"[\w.]+(?:\([^()]*\))?(?:\[[^\]]*\])?|.")


class Statement(NamedTuple):
    """`weights · θ` equals `value`, or is at least `value`."""

    text: str
    weights: dict[int, float]
    value: float
    equality: bool


def read(statements: str | Iterable[str], names: Sequence[str]) -> list[Statement]:
    """Parse statements about the named coefficients. Spaces inside a name do not matter."""
    several = isinstance(statements, Iterable) and not isinstance(statements, str)
    texts: list[Any] = list(statements) if several else [statements]
    if not texts or not all(isinstance(text, str) for text in texts):
        raise FormulaError("Give statements as text, such as 'beds = 0, area = 2*condo'.")
    exact = {name: i for i, name in enumerate(names)}
    known = {_tight(name): i for name, i in exact.items()} | exact
    lengths = sorted({len(name) for name in known}, reverse=True)
    found = []
    for text in texts:
        code, shown = "", ""
        for token, source in [*_tokens(text, known, lengths, names), (",", "")]:
            if token != ",":
                code, shown = code + token, shown + source
                continue
            found += _statements(code, shown.strip())
            code, shown = "", ""
    return found


def _tight(text: str) -> str:
    return "".join(text.split()).replace('"', "'")


def _tokens(
    text: str, known: dict[str, int], lengths: list[int], names: Sequence[str]
) -> Iterator[tuple[str, str]]:
    """Python tokens, in which coefficient i is `ci`, each with the text that it came from."""
    at = 0
    while at < len(text):
        if text[at].isspace():
            token, end = " ", at + 1
        elif (match := _name_at(text, at, known, lengths)) is not None:
            token, end = f" c{match[0]} ", match[1]
        elif symbol := _SYMBOL.match(text, at):
            token, end = symbol[0], symbol.end()
        else:
            word = _WORD.match(text, at)
            name = word[0] if word and text[at] != "`" else text[at:].split("`")[1]
            raise FormulaError(
                f"No coefficient {name!r} in {text!r}. {nearest(name, names[:2_000])}"
            )
        yield token, text[at:end]
        at = end


def _name_at(
    text: str, at: int, known: dict[str, int], lengths: list[int]
) -> tuple[int, int] | None:
    """The longest name that starts here, and where it ends."""
    for end in range(min(len(text), at + 2 * lengths[0] + 8), at, -1):
        piece = text[at:end]
        if piece[-1].isspace() or re.fullmatch(r"[\w.]{2}", text[end - 1 : end + 1]):
            continue
        if _SYMBOL.fullmatch(piece):  # a number, unless in backticks
            continue
        unquoted = piece[1:-1] if piece[0] == piece[-1] == "`" else piece
        for spelling in (piece, _tight(piece), unquoted, _tight(unquoted)):
            if spelling in known:
                return known[spelling], end
    return None


def _statements(code: str, text: str) -> list[Statement]:
    parts = _RELATION.split(code)
    if len(parts) == 1:
        parts += ["=", "0"]
    try:
        sides = [_linear(ast.parse(part.strip(), mode="eval").body) for part in parts[::2]]
    except (SyntaxError, ValueError, ArithmeticError, RecursionError, MemoryError):
        raise FormulaError(
            f"Cannot read {text!r}. Write sums of numbers times coefficients, joined by =, <= or "
            ">=."
        ) from None
    found = []
    for left, relation, right in zip(sides, parts[1::2], sides[1:]):
        total = _sum(right, left, -1) if "<" in relation else _sum(left, right, -1)
        weights = {key: weight for key, weight in total.items() if key is not None and weight}
        if not weights or not all(abs(weight) < float("inf") for weight in total.values()):
            raise FormulaError(f"{text!r} says nothing about any coefficient.")
        found.append(Statement(text, weights, -total.get(None, 0.0), relation in ("=", "==")))
    return found


def _sum(a: Linear, b: Linear, weight: float) -> Linear:
    return {key: a.get(key, 0.0) + weight * b.get(key, 0.0) for key in {**a, **b}}


def _linear(tree: ast.expr) -> Linear:
    if isinstance(tree, ast.Constant) and isinstance(tree.value, int | float):
        return {None: float(tree.value)}
    if isinstance(tree, ast.Name):
        return {int(tree.id[1:]): 1.0}
    if isinstance(tree, ast.UnaryOp):
        return _sum({}, _linear(tree.operand), -1 if isinstance(tree.op, ast.USub) else 1)
    if isinstance(tree, ast.BinOp):
        left, right = _linear(tree.left), _linear(tree.right)
        if isinstance(tree.op, ast.Add | ast.Sub):
            return _sum(left, right, 1 if isinstance(tree.op, ast.Add) else -1)
        if isinstance(tree.op, ast.Mult) and list(left) == [None]:
            return _sum({}, right, left[None])
        if isinstance(tree.op, ast.Mult | ast.Div) and list(right) == [None]:
            return _sum({}, left, right[None] if isinstance(tree.op, ast.Mult) else 1 / right[None])
    raise ValueError("not linear")
