"""Parsing of text about coefficients, for tests, constraints and the delta method.

There are linear statements such as "beds = 0, area >= 2*condo", and functions such as "-a / (2*b)".
A coefficient's name can hold any symbol, so names are found first and replaced by `c0`, `c1` and
so on. What remains is Python's arithmetic, which is parsed but never run.
"""

import ast
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np

from lsqformula.data.dtypes import Array
from lsqformula.errors import FormulaError, nearest

Linear = dict[int | None, float]  # coefficient's position, or None for the constant, to its weight
_RELATION = re.compile(r"(<=|>=|==|=|<|>)")
_SYMBOL = re.compile(r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?(?![\w.])|[-+*/^(),<>=]")
_WORD = re.compile(r"[\w.]+(?:\([^()]*\))?(?:\[[^\]]*\])?(?::[\w.]+)*|.")
_FUNCTIONS = ["exp", "expm1", "log", "log2", "log10", "log1p", "sqrt", "abs", "sin", "cos", "tan"]
_CALL = re.compile(rf"(?:np\.)?({'|'.join(_FUNCTIONS)})\s*\(")
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_UNREADABLE = SyntaxError, ValueError, ArithmeticError, RecursionError, MemoryError
# An interaction of up to this many factors is found in any order.
_REORDERED = 4


class Statement(NamedTuple):
    """`weights · θ` equals `value`, or is at least `value`."""

    text: str
    weights: dict[int, float]
    value: float
    equality: bool


class Function(NamedTuple):
    """A function of θ at the estimate: its value, and its derivative in each coefficient."""

    text: str
    value: float
    gradient: dict[int, float]


def read(
    statements: str | Iterable[str],
    names: Sequence[str],
    terms: Mapping[str, Sequence[int]] | None = None,
) -> list[Statement]:
    """Parse statements about the named coefficients. Spaces inside a name do not matter.

    `terms` gives the positions of each term's coefficients. A term's name says that all are zero.
    """
    terms = terms or {}
    wide_terms = [term for term in terms if term not in names]
    parsed = []
    for code, text in _clauses(statements, [*names, *wide_terms], "'beds = 0, area = 2*condo'"):
        for statement in _statements(code, text):
            last = max(statement.weights)
            if last < len(names):
                parsed.append(statement)
                continue
            term = wide_terms[last - len(names)]
            if len(statement.weights) > 1 or statement.value or not statement.equality:
                raise FormulaError(
                    f"{term} is a whole term, so it can only be tested against zero. In {text!r}, "
                    "name one of its coefficients."
                )
            parsed += [Statement(names[i], {i: 1.0}, 0.0, True) for i in terms[term]]
    return parsed


def functions(texts: str | Iterable[str], names: Sequence[str], theta: Array) -> list[Function]:
    """Parse functions of the named coefficients, and differentiate each at θ.

    The gradient is what the delta method needs. It comes from the complex step (Squire and Trapp,
    1998), which is exact to rounding.
    """
    parsed = []
    for code, text in _clauses(texts, names, "'-a / (2*b)'"):
        involved = sorted({int(i) for i in re.findall(r" c(\d+) ", code)})
        if not involved:
            raise FormulaError(f"{text!r} says nothing about any coefficient.")
        # The complex step: Im f(θ + ih) ≈ h·f'(θ). Nothing is subtracted, so h can be tiny.
        at = theta[involved]
        steps = 1e-20 * np.where(at == 0, 1.0, np.abs(at))
        try:
            tree = ast.parse(code.strip(), mode="eval").body
            with np.errstate(all="ignore"):
                value = _value(tree, dict(zip(involved, at)))
                moved = _value(tree, dict(zip(involved, at[:, None] + 1j * np.diag(steps))))
        except _UNREADABLE:
            raise FormulaError(
                f"Cannot read {text!r}. Write arithmetic in the coefficients, with no '='. The "
                f"functions are {', '.join(_FUNCTIONS)}."
            ) from None
        parsed.append(Function(text, float(value), dict(zip(involved, moved.imag / steps))))
    return parsed


def _value(tree: ast.expr, theta: Mapping[int, Any]) -> Any:
    """Evaluate a syntax tree at real or complex coefficients, given by position."""
    match tree:
        case ast.Constant(value=int() | float() as value):
            return np.float64(value)
        case ast.Name(id=name):
            return theta[int(name[1:])]
        case ast.UnaryOp(op=op, operand=operand):
            return _OPERATORS[type(op)](_value(operand, theta))
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_value(left, theta), _value(right, theta))
        case ast.Call(func=ast.Name(id=name), args=[argument], keywords=[]) if name in _FUNCTIONS:
            inner = _value(argument, theta)
            return inner * np.sign(inner.real) if name == "abs" else getattr(np, name)(inner)
    raise ValueError("not arithmetic")


def _clauses(
    given: str | Iterable[str], names: Sequence[str], example: str
) -> Iterator[tuple[str, str]]:
    """Split one or several texts at their commas, and yield each part as Python and as typed."""
    several = isinstance(given, Iterable) and not isinstance(given, str)
    texts: list[Any] = list(given) if several else [given]  # not yet known to be text
    if not texts or not all(isinstance(text, str) for text in texts):
        raise FormulaError(f"Give statements as text, such as {example}.")
    known = {other: i for i, name in enumerate(names) for other in spellings(name)}
    known |= {name: i for i, name in enumerate(names)}
    for text in texts:
        code = shown = ""
        for token, source in [*_tokens(text, known, names), (",", "")]:
            if token != ",":
                code += token
                shown += source
                continue
            yield code, shown.strip()
            code = shown = ""


def normalised(text: str) -> str:
    """Normalise a name, by removing its spaces and using one kind of quote."""
    return "".join(text.split()).replace('"', "'")


def spellings(name: str) -> list[str]:
    """Return a name's normalised spellings: one for each order of an interaction's factors.

    So a user may type `b:a` for `a:b`. A colon inside brackets belongs to its factor.
    """
    if ":" not in name:
        return [normalised(name)]
    factors = [""]
    depth = 0
    for symbol in normalised(name):
        depth += (symbol in "([{") - (symbol in ")]}")
        if symbol == ":" and not depth:
            factors.append("")
        else:
            factors[-1] += symbol
    orders = permutations(factors) if len(factors) <= _REORDERED else [tuple(factors)]
    return [":".join(order) for order in orders]


def _tokens(text: str, known: dict[str, int], names: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield Python tokens, in which coefficient i is `ci`, each with the text that it came from.

    At each place it tries a function's call, then the longest name of a coefficient, then a number
    or symbol. `known` maps each spelling of a name to its position in `names`.
    """
    longest = max(map(len, known), default=0)
    at = 0
    while at < len(text):
        match = _name_at(text, at, known, longest)
        call = _CALL.match(text, at)
        if text[at].isspace():
            token, end = " ", at + 1
        elif call and (match is None or match[1] < call.end()):
            token, end = f"{call[1]}(", call.end()
        elif match is not None:
            token, end = f" c{match[0]} ", match[1]
        elif symbol := _SYMBOL.match(text, at):
            token, end = symbol[0].replace("^", "**"), symbol.end()
        else:
            word = _WORD.match(text, at)
            name = word[0] if word and text[at] != "`" else text[at:].split("`")[1]
            raise FormulaError(
                f"No coefficient {name!r} in {text!r}. {nearest(name, names[:2_000])}"
            )
        yield token, text[at:end]
        at = end


def _name_at(text: str, at: int, known: dict[str, int], longest: int) -> tuple[int, int] | None:
    """Find the longest coefficient's name that starts at `at`: its position, and where it ends.

    `known` maps each spelling to its coefficient, and none is longer than `longest`. Longer text is
    tried too, as it may hold spaces or backticks. A match must not end inside a word.
    """
    for end in range(min(len(text), at + 2 * longest + 8), at, -1):
        candidate = text[at:end]
        if candidate[-1].isspace() or re.fullmatch(r"[\w.][\w.:]", text[end - 1 : end + 1]):
            continue
        if _SYMBOL.fullmatch(candidate):  # a number, unless in backticks
            continue
        unquoted = candidate[1:-1] if candidate[0] == candidate[-1] == "`" else candidate
        for spelling in (candidate, normalised(candidate), unquoted, normalised(unquoted)):
            if spelling in known:
                return known[spelling], end
    return None


def _statements(code: str, text: str) -> list[Statement]:
    """Read one clause. A chain such as `a = b = 0` gives a statement for each relation.

    `code` is the clause as Python, and `text` as it was typed. Each relation is moved into the form
    weights·θ = value or weights·θ ≥ value. A clause without one means "= 0".
    """
    parts = _RELATION.split(code)
    if len(parts) == 1:
        parts += ["=", "0"]
    try:
        sides = [_linear(ast.parse(part.strip(), mode="eval").body) for part in parts[::2]]
    except _UNREADABLE:
        raise FormulaError(
            f"Cannot read {text!r}. Write sums of numbers times coefficients, joined by =, <= or "
            ">=."
        ) from None
    statements = []
    for left, relation, right in zip(sides, parts[1::2], sides[1:]):
        total = _sum(right, left, -1) if "<" in relation else _sum(left, right, -1)
        weights = {key: weight for key, weight in total.items() if key is not None and weight}
        if not weights or not all(abs(weight) < float("inf") for weight in total.values()):
            raise FormulaError(f"{text!r} says nothing about any coefficient.")
        statements.append(Statement(text, weights, -total.get(None, 0.0), relation in ("=", "==")))
    return statements


def _sum(a: Linear, b: Linear, weight: float) -> Linear:
    """Return the linear combination a + weight·b."""
    return {key: a.get(key, 0.0) + weight * b.get(key, 0.0) for key in {**a, **b}}


def _linear(tree: ast.expr) -> Linear:
    """Read a syntax tree as a linear combination of coefficients, or raise a ValueError."""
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
