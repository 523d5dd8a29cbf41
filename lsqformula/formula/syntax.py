"""The Python expression inside one factor, with R's spellings allowed."""

import ast
import keyword
import re
from functools import lru_cache, reduce
from typing import NamedTuple

from lsqformula import limits
from lsqformula.errors import FormulaError, LimitError

_PIECES = re.compile(
    r"""(?P<text>"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')
      | `(?P<quoted>[^`]*)`
      | (?P<name>(?<![\w.])[^\W\d]\w*(?:\.\w+)*)
      | (?P<symbol>\^|&&?|\|\|?|!(?!=)|%in%|%%|%/%)
      | (?P<ignored>,\s*na\.rm\s*=\s*T(?:RUE)?\b)""",
    re.VERBOSE,
)
# R's operators, as the Python ones of the same meaning and precedence. Those between percent signs
# bind tighter than `*`, so they are marked and put in place after parsing.
_TIGHT = {"_lsq_in_": ast.In(), "_lsq_mod_": ast.Mod(), "_lsq_div_": ast.FloorDiv()}
_SYMBOLS = {symbol: f" @ {mark} @ " for symbol, mark in zip(("%in%", "%%", "%/%"), _TIGHT)}
_SYMBOLS |= {"^": "**", "!": " not ", "&": " and ", "&&": " and ", "|": " or ", "||": " or "}
_ALIAS = re.compile(r"_lsq\d+_")


class Expression(NamedTuple):
    """A factor's name, as formulaic spells it, and its syntax tree."""

    name: str
    tree: ast.expr


def lookup(name: str) -> Expression:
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
        "in backticks, and a chain of calls inside I(). R's 1:3 is range(1, 4), and z * !b is "
        "z * (!b)."
    )


def _read(source: str, keywords_are_names: bool) -> Expression:
    names: dict[str, str] = {}
    shown: dict[str, str] = {}
    symbols: set[str] = set()

    def swap(match: re.Match[str]) -> str:
        if match["ignored"]:  # means and the like always skip missing values
            return ""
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

    tree = ast.parse(_PIECES.sub(swap, source).strip(), mode="eval").body
    if symbols & {"&", "&&", "|", "||"}:
        tree = _Elementwise().visit(tree)
    if symbols & {"%in%", "%%", "%/%"}:
        tree = _Tightened().visit(tree)
    level: list[ast.AST] = [tree]
    for _ in range(limits.NESTING):
        level = [child for node in level for child in ast.iter_child_nodes(node)]
    if level:
        raise _too_deep(source)
    name = ast.unparse(tree).replace(" ** ", " ^ " if "^" in symbols else " ** ")
    name = _ALIAS.sub(lambda m: shown.get(m[0], m[0]), name)
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            node.id = names.get(node.id, node.id)
    return Expression(name, tree)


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
