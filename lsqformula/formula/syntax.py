"""A formula's tokens, and the Python expression inside a factor, with R's spellings allowed."""

import ast
import keyword
import math
import re
from functools import lru_cache, reduce
from typing import NamedTuple

from lsqformula import limits
from lsqformula.errors import FormulaError, LimitError, check_limit

_STRING = r"""(?:"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')"""
_TOKEN = re.compile(
    rf"""(?P<number>(?:\d+\.?\d*|\.\d+)(?![\w.]))
       | (?P<name>`[^`]+`|(?:\w+::)?(?:\w|\.[\w.])[\w.]*)
       | (?P<text>{_STRING})
       | \*\* | %in% | %/?% | \S""",
    re.VERBOSE,
)
_LINK = re.compile(r"\s*\(|\[|(?P<attribute>\.[^\W\d]\w*)")  # what continues a factor
_BRACKET = re.compile(rf"{_STRING}|`[^`]*`|[][(){{}}]")
_TESTS = {"<", ">", "=", "!", "&", "%%", "%/%"}
_PIECES = re.compile(
    rf"""(?P<text>{_STRING})
       | `(?P<quoted>[^`]*)`
       | (?P<package>\b(?:base|stats|splines)::)
       | (?P<name>(?<![\w.])[^\W\d]\w*(?:\.\w+)*)(?P<keyword>\s*=(?!=))?
       | (?<![\w.])(?P<integer>\d+)L\b
       | (?P<symbol>\^|&&?|\|\|?|!(?!=)|%in%|%%|%/%)""",
    re.VERBOSE,
)
_RANGE = re.compile(
    rf"""{_STRING} | `[^`]*` | \{{[^{{}}]*\}} | \[[^][]*\]  # a colon in these is Python's
       | (?<=[(,=%]) \s*(-?\d+)L? \s*: \s*(-?\d+)L? (?=\s*(?:[-+/,)&|]|\*(?!\*)))""",
    re.VERBOSE,
)
# R's operators, as the Python ones of the same meaning and precedence. Those between percent signs
# bind tighter than `*`, so they are marked and put in place after parsing.
_TIGHT = {"_lsq_in_": ast.In(), "_lsq_mod_": ast.Mod(), "_lsq_div_": ast.FloorDiv()}
_SYMBOLS = {symbol: f" @ {mark} @ " for symbol, mark in zip(("%in%", "%%", "%/%"), _TIGHT)}
_SYMBOLS |= {"^": "**", "!": " not ", "&": " and ", "&&": " and ", "|": " or ", "||": " or "}
_ALIAS = re.compile(r"_lsq\d+_|\b\w+=")
CONSTANTS: dict[str, float | None] = {
    **dict.fromkeys(("TRUE", "T"), True),
    **dict.fromkeys(("FALSE", "F"), False),
    **dict.fromkeys(("NA", "NA_real_", "NA_integer_", "NA_character_"), math.nan),
    "NULL": None,
    "Inf": math.inf,
    "pi": math.pi,
}
_OPERATORS: dict[type, str] = {
    ast.Add: "np.add",
    ast.Sub: "np.subtract",
    ast.Mult: "np.multiply",
    ast.Div: "np.divide",
    ast.FloorDiv: "np.floor_divide",
    ast.Mod: "np.remainder",
    ast.Pow: "np.power",
    ast.USub: "np.negative",
    ast.UAdd: "np.positive",
    ast.BitAnd: "np.logical_and",
    ast.And: "np.logical_and",
    ast.BitOr: "np.logical_or",
    ast.Or: "np.logical_or",
    ast.Invert: "np.logical_not",
    ast.Not: "np.logical_not",
    ast.Eq: "np.equal",
    ast.NotEq: "np.not_equal",
    ast.Lt: "np.less",
    ast.LtE: "np.less_equal",
    ast.Gt: "np.greater",
    ast.GtE: "np.greater_equal",
    ast.In: "%in%",
}


class Expression(NamedTuple):
    """A factor's name, as formulaic spells it, and its syntax tree."""

    name: str
    tree: ast.expr


class Token(NamedTuple):
    """A piece of a formula.

    Its kind is "name", "code", "test" (in brackets), "number", "text", or else the symbol itself.
    """

    kind: str
    text: str
    start: int
    depth: int  # how many brackets are open around it

    @property
    def is_factor(self) -> bool:
        return self.kind in ("name", "code", "test")

    def read(self, formula: str) -> Expression:
        """The expression that a factor's token stands for."""
        if self.kind == "name":
            return lookup(self.text.strip("`"))
        try:
            name, tree = read(self.text[1:-1] if self.text[0] == "{" else self.text)
        except FormulaError as error:
            raise malformed(formula, self.start, str(error)) from None
        return Expression(f"({name})" if self.kind == "test" else name, tree)


def tokenize(formula: str) -> list[Token]:
    """Split a formula into operators and factors. A call, with all that follows it, is one."""
    tokens: list[Token] = []
    opened: list[int] = []  # the positions in `tokens` of the brackets that are open
    at = 0
    while match := _TOKEN.search(formula, at):
        start, at, text = match.start(), match.end(), match[0]
        kind = match.lastgroup or text
        if kind == "name":
            while link := _LINK.match(formula, at):
                kind, at = (
                    "code",
                    link.end() if link["attribute"] else _closing(formula, link.end()),
                )
        elif kind == "{":
            kind, at = "code", _closing(formula, at)
        elif kind in ("'", '"', "`") or (kind == ")" and not opened):
            raise malformed(formula, start, f"This {text} has no partner.")
        elif kind == ")" and _is_test(formula, tokens, first := opened.pop()):
            kind, start = "test", tokens[first].start
            del tokens[first:]
        tokens.append(Token(kind, formula[start:at], start, len(opened)))
        if kind == "(":
            opened.append(len(tokens) - 1)
            what = "The formula's nesting is over {} deep"
            check_limit(len(opened), limits.NESTING, what, "Flatten it.")
    if opened:
        raise malformed(formula, tokens[opened[-1]].start, "This ( has no partner.")
    return tokens


def _closing(formula: str, at: int) -> int:
    """Where the bracket that opens just before `at` has closed. Those in strings do not count."""
    depth = 1
    for match in _BRACKET.finditer(formula, at):
        depth += (match[0] in ("(", "[", "{")) - (match[0] in (")", "]", "}"))
        if not depth:
            return match.end()
    raise malformed(formula, at - 1, f"This {formula[at - 1]} has no partner.")


def _is_test(formula: str, tokens: list[Token], first: int) -> bool:
    """Whether brackets hold a test such as `(z > 0)`, which is one factor, as in R."""
    kinds = {token.kind for token in tokens[first:] if token.depth == tokens[first].depth + 1}
    if "|" in kinds and kinds.isdisjoint(_TESTS) and not kinds <= {"|", "code", "test"}:
        reason = "For an effect of each level of g, write C(g) or shrink(g). For 'or', I(a | b)."
        raise malformed(formula, tokens[first].start, reason)
    return "|" in kinds or not kinds.isdisjoint(_TESTS)


def malformed(formula: str, at: int, reason: str) -> FormulaError:
    """An error that points at a place in the formula."""
    start = max(at - 50, 0)
    line = re.sub(r"\s", " ", formula[start : at + 40])
    return FormulaError(
        f"Cannot read the formula at position {at + 1}. {reason}\n  {line}\n  {' ' * (at - start)}^"
    )


def lookup(name: str) -> Expression:
    """The expression that is only a name."""
    return Expression(name, ast.Name(name, ast.Load()))


@lru_cache(maxsize=4096)
def read(source: str) -> Expression:
    """Parse without running anything. Names that Python rejects are swapped for aliases."""
    for keywords_are_names in (False, True):
        try:
            return _read(source.strip(), keywords_are_names)
        except (RecursionError, MemoryError):
            raise _too_deep(source) from None
        except LimitError:
            raise
        except (SyntaxError, ValueError) as error:
            reason = str(getattr(error, "msg", error))
    if "nested" in reason:
        raise _too_deep(source)
    raise FormulaError(
        f"Cannot read {_short(source)!r} ({reason}). Put a column name with spaces or symbols "
        "in backticks. Inside a call, g:h is interaction(g, h), R's 1:n is range(1, n + 1), and "
        "z * !b is z * (!b)."
    )


def _read(source: str, keywords_are_names: bool) -> Expression:
    names: dict[str, str] = {}
    shown: dict[str, str] = {}
    symbols: set[str] = set()

    def swap(match: re.Match[str]) -> str:
        if match["package"] or match["integer"]:
            return match["integer"] or ""
        if match["keyword"]:  # R's Boundary.knots= is the parameter Boundary_knots
            spelled = "start" if match["name"] == "from" else match["name"].replace(".", "_")
            shown[f"{spelled}="] = f"{match['name']}="
            return f"{spelled}="
        name = match["name"] if match["quoted"] is None else match["quoted"]
        if name is None:
            symbols.add(match[0])
            return _SYMBOLS.get(match[0], match[0])
        parts = name.split(".") if match["name"] else [name]
        legal = all(p.isascii() and p.isidentifier() and not keyword.iskeyword(p) for p in parts)
        syntax = keyword.iskeyword(name) and (name[0].isupper() or not keywords_are_names)
        if legal or (match["name"] and syntax):
            return name
        alias = f"_lsq{match.start()}_"
        bare = match["name"] or (name.isidentifier() and not keyword.iskeyword(name))
        names[alias], shown[alias] = name, name if bare else f"`{name}`"
        return f" {alias} "

    code = _PIECES.sub(swap, _RANGE.sub(_as_range, source))
    tree = ast.parse(f"({code}\n)", mode="eval").body
    if symbols & {"&", "&&", "|", "||"}:
        tree = _Elementwise().visit(tree)
    if symbols & {"%in%", "%%", "%/%"}:
        tree = _Tightened().visit(tree)
    level: list[ast.AST] = [tree]
    for _ in range(limits.NESTING):
        level = [child for node in level for child in ast.iter_child_nodes(node)]
    if level:
        raise _too_deep(source)
    for node in ast.walk(tree):
        # Means and the like always skip missing values.
        if isinstance(node, ast.Call) and dotted(node.func) not in ("pmax", "pmin"):
            skips = ("na_rm=T", "na_rm=TRUE") if shown.get("na_rm=") == "na.rm=" else ()
            node.keywords = [k for k in node.keywords if not skips or ast.unparse(k) not in skips]
    name = ast.unparse(tree).replace(" ** ", " ^ " if "^" in symbols else " ** ")
    name = _ALIAS.sub(lambda m: shown.get(m[0], m[0]), name)
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            node.id = names.get(node.id, node.id)
    return Expression(name, tree)


def _as_range(match: re.Match[str]) -> str:
    """R's 1:3, where it starts an argument."""
    if match[1] is None:
        return match[0]
    first, last = int(match[1]), int(match[2])
    return f"range({first}, {last + 1})" if first <= last else f"range({first}, {last - 1}, -1)"


class _Elementwise(ast.NodeTransformer):
    """Puts back the `&` and `|` that were parsed as `and` and `or`."""

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        symbol = ast.BitAnd() if isinstance(node.op, ast.And) else ast.BitOr()
        return reduce(lambda a, b: ast.BinOp(a, symbol, b), map(self.visit, node.values))


class _Tightened(ast.NodeTransformer):
    """Turns `a * b @ mark @ c` into `a * (b % c)`, or whichever operator is marked."""

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        self.generic_visit(node)
        marked = node.left
        if not (isinstance(marked, ast.BinOp) and getattr(marked.right, "id", "") in _TIGHT):
            return node
        symbol, left = _TIGHT[getattr(marked.right, "id", "")], marked.left

        def apply(a: ast.expr) -> ast.expr:
            if isinstance(symbol, ast.operator):
                return ast.BinOp(a, symbol, node.right)
            return ast.Compare(a, [ast.In()], [node.right])

        # A product in brackets starts after the expression that holds it.
        bare = getattr(left, "col_offset", None) == marked.col_offset
        if bare and isinstance(left, ast.BinOp) and isinstance(left.op, ast.Mult | ast.Div):
            return ast.copy_location(ast.BinOp(left.left, left.op, apply(left.right)), node)
        return ast.copy_location(apply(left), node)


def as_call(tree: ast.expr) -> tuple[str, list[ast.expr]] | None:
    """An operator as the name of a built-in function and its arguments."""
    symbol: ast.AST
    match tree:
        case ast.IfExp(test, yes, no):
            return "ifelse", [test, yes, no]
        case ast.BinOp(left, symbol, right) | ast.Compare(left, [symbol], [right]):
            args = [left, right]
        case ast.UnaryOp(symbol, operand):
            args = [operand]
        case ast.Compare(left, [first, *later], [middle, *rest]):  # a < b < c
            symbol = ast.And()
            args = [ast.Compare(left, [first], [middle]), ast.Compare(middle, later, rest)]
        case ast.BoolOp(symbol, [*earlier, last]):
            args = [ast.BoolOp(tree.op, earlier) if earlier[1:] else earlier[0], last]
        case _:
            return None
    if type(symbol) not in _OPERATORS:
        raise FormulaError(f"The operator {type(symbol).__name__} is not supported.")
    return _OPERATORS[type(symbol)], args


def dotted(tree: ast.expr) -> str | None:
    """`a.b.c` as text, if the tree is no more than that."""
    if isinstance(tree, ast.Attribute):
        head = dotted(tree.value)
        return head and f"{head}.{tree.attr}"
    return tree.id if isinstance(tree, ast.Name) else None


def _short(source: str) -> str:
    return source if len(source) < 60 else source[:57] + "..."


def _too_deep(source: str) -> LimitError:
    return LimitError(
        f"The term {_short(source)!r} nests deeper than the limit of {limits.NESTING} levels. "
        "Compute it as a column first."
    )
