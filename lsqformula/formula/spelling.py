"""The inside of a factor, such as `log(x.1^2)`, read as a Python syntax tree. Nothing is run.

A factor may be written in R's spelling or in Python's. R's is rewritten with regular expressions
into Python of the same meaning, and `ast.parse` does the rest. A name that Python would reject,
such as `class` or one in backticks, goes through the parser under an alias.
"""

import ast
import keyword
import math
import re
from functools import lru_cache, reduce
from typing import NamedTuple

from lsqformula import limits
from lsqformula.errors import FormulaError, LimitError

STRING = r"""(?:"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')"""
# The parts of a factor that may need rewriting, and strings, which are matched to be left alone.
_PIECES = re.compile(
    rf"""(?P<text>{STRING})
       | `(?P<quoted>[^`]*)`
       | (?P<package>\b(?:base|stats|splines)::)
       | (?P<name>(?<![\w.])[^\W\d]\w*(?:\.\w+)*)(?P<keyword>\s*=(?!=))?
       | (?<![\w.])(?P<integer>\d+)L\b
       | (?P<symbol>\^|&&?|\|\|?|!(?!=)|%in%|%%|%/%)""",
    re.VERBOSE,
)
_RANGE = re.compile(
    rf"""{STRING} | `[^`]*` | \{{[^{{}}]*\}} | \[[^][]*\]  # a colon in these is Python's
       | (?<=[(,=%]) \s*(-?\d+)L? \s*: \s*(-?\d+)L? (?=\s*(?:[-+/,)&|]|\*(?!\*)))""",
    re.VERBOSE,
)
# R's operators, as the Python ones of the same meaning and precedence. Those between percent signs
# bind tighter than `*`, so they are marked and put in place after parsing.
_TIGHT = {"_lsq_in_": ast.In(), "_lsq_mod_": ast.Mod(), "_lsq_div_": ast.FloorDiv()}
_SYMBOLS = {symbol: f" @ {mark} @ " for symbol, mark in zip(("%in%", "%%", "%/%"), _TIGHT)}
_SYMBOLS |= {"^": "**", "!": " not ", "&": " and ", "&&": " and ", "|": " or ", "||": " or "}
_ALIAS = re.compile(r"_lsq\d+_|\b\w+=")
_READ_NA_RM = ("pmax", "pmin")  # the only functions of R's to which na.rm= matters here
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
    """A factor's name, as coefficients show it, and its syntax tree."""

    name: str
    tree: ast.expr


def lookup(name: str) -> Expression:
    """Return the expression that consists of one name."""
    return Expression(name, ast.Name(name, ast.Load()))


@lru_cache(maxsize=4096)
def read(source: str) -> Expression:
    """Parse the text of one factor.

    A word such as `in` or `lambda` is first tried as Python's keyword, and then as a column's name.
    """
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
    """Parse one factor, in R's or Python's spelling, into a syntax tree and its printed name."""
    python = _Translation(source, keywords_are_names)
    tree = ast.parse(f"({python.code}\n)", mode="eval").body
    if python.symbols & {"&", "&&", "|", "||"}:
        tree = _Elementwise().visit(tree)
    if python.symbols & {"%in%", "%%", "%/%"}:
        tree = _Tightened().visit(tree)
    # A deeper tree could overflow the stack of the recursive functions that walk it.
    level: list[ast.AST] = [tree]
    for _ in range(limits.NESTING):
        level = [child for node in level for child in ast.iter_child_nodes(node)]
    if level:
        raise _too_deep(source)
    if python.typed.get("na_rm=") == "na.rm=":
        _drop_na_rm(tree)
    name = ast.unparse(tree)
    if "^" in python.symbols:
        name = name.replace(" ** ", " ^ ")
    name = _ALIAS.sub(lambda match: python.typed.get(match[0], match[0]), name)
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            node.id = python.names.get(node.id, node.id)
    return Expression(name, tree)


class _Translation:
    """A factor's text as Python `code`, with a record of what was replaced."""

    def __init__(self, source: str, keywords_are_names: bool) -> None:
        self._keywords_are_names = keywords_are_names
        self.names: dict[str, str] = {}  # the name behind each alias
        self.typed: dict[str, str] = {}  # how each alias and keyword argument was written
        self.symbols: set[str] = set()  # those of R's operators that occur
        self.code = _PIECES.sub(self._replacement, _RANGE.sub(_as_range, source))

    def _replacement(self, match: re.Match[str]) -> str:
        """Return the Python for one match of `_PIECES`.

        Strings stay as they are. `stats::` and the L of `2L` are dropped, a name that Python would
        reject gets an alias, and R's operators become Python's.
        """
        if match["package"] or match["integer"]:
            return match["integer"] or ""
        if match["keyword"]:  # R's Boundary.knots= is the parameter Boundary_knots
            parameter = "start" if match["name"] == "from" else match["name"].replace(".", "_")
            self.typed[f"{parameter}="] = f"{match['name']}="
            return f"{parameter}="
        if match["quoted"] is not None:
            name = match["quoted"]
            if _is_python_name(name):
                return name
            needs_quotes = keyword.iskeyword(name) or not name.isidentifier()
            return self._alias(name, f"`{name}`" if needs_quotes else name, match.start())
        name = match["name"]
        if name:
            # True, False and None are never the names of columns.
            reserved = name[0].isupper() or not self._keywords_are_names
            if (keyword.iskeyword(name) and reserved) or all(map(_is_python_name, name.split("."))):
                return name
            return self._alias(name, name, match.start())
        self.symbols.add(match[0])
        return _SYMBOLS.get(match[0], match[0])

    def _alias(self, name: str, typed: str, position: int) -> str:
        """Return a name that Python accepts in place of one it does not, and note both."""
        alias = f"_lsq{position}_"
        self.names[alias] = name
        self.typed[alias] = typed
        return f" {alias} "


def _is_python_name(name: str) -> bool:
    """Tell whether Python's parser leaves a name as it is. It normalises those beyond ASCII."""
    return name.isascii() and name.isidentifier() and not keyword.iskeyword(name)


def _drop_na_rm(tree: ast.expr) -> None:
    """Remove R's `na.rm=TRUE` where it says nothing: summaries always skip missing values."""
    skips = ("na_rm=T", "na_rm=TRUE")
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and dotted(node.func) not in _READ_NA_RM:
            node.keywords = [option for option in node.keywords if ast.unparse(option) not in skips]


def _as_range(match: re.Match[str]) -> str:
    """Rewrite R's `1:3` as `range(1, 4)`, where it starts an argument."""
    if match[1] is None:
        return match[0]
    first, last = map(int, match.groups())
    return f"range({first}, {last + 1})" if first <= last else f"range({first}, {last - 1}, -1)"


class _Elementwise(ast.NodeTransformer):
    """Puts back the `&` and `|` that were parsed as `and` and `or`."""

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        """Turn `a and b and c` into `(a & b) & c`, which works on whole columns."""
        symbol = ast.BitAnd() if isinstance(node.op, ast.And) else ast.BitOr()
        return reduce(lambda a, b: ast.BinOp(a, symbol, b), map(self.visit, node.values))


class _Tightened(ast.NodeTransformer):
    """Turns `a * b @ mark @ c` into `a * (b % c)`, or whichever operator is marked."""

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        """Replace `left @ mark @ right` by the operator of R's that the mark stands for.

        Python parsed `@` as loosely as `*`. So if `left` is a product without brackets, the
        operator takes only its last operand, as in R.
        """
        self.generic_visit(node)
        marked = node.left
        if not (isinstance(marked, ast.BinOp) and getattr(marked.right, "id", "") in _TIGHT):
            return node
        symbol = _TIGHT[getattr(marked.right, "id", "")]
        left = marked.left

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
    """Return the built-in function that an operator stands for, with its arguments, or None."""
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
    """Return the text `a.b.c` if the tree is such a dotted name, and otherwise None."""
    if isinstance(tree, ast.Attribute):
        head = dotted(tree.value)
        return head and f"{head}.{tree.attr}"
    return tree.id if isinstance(tree, ast.Name) else None


def _short(source: str) -> str:
    """Cut a term's text down to 60 characters, for a message."""
    return source if len(source) < 60 else source[:57] + "..."


def _too_deep(source: str) -> LimitError:
    """Return the error for a term whose calls or brackets nest past the limit."""
    return LimitError(
        f"The term {_short(source)!r} nests deeper than the limit of {limits.NESTING} levels. "
        "Compute it as a column first."
    )
