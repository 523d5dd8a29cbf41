"""The levels of categories, learned from the rows in use."""

import sys
from collections.abc import Iterator, Mapping
from functools import reduce
from typing import NamedTuple, TypeGuard

import numpy as np
import pandas as pd

from lsqformula.data import dtypes, misread
from lsqformula.errors import DataError, FormulaError, listing
from lsqformula.formula import contrasts
from lsqformula.formula.contrasts import Factor
from lsqformula.formula.evaluate import Batch
from lsqformula.formula.expression import (
    SEQUENCES,
    Call,
    Column,
    Const,
    Node,
    column_names,
    describe,
    plain,
)
from lsqformula.formula.formula import Named
from lsqformula.formula.statistics import Scan, not_finite

_HEAD = 4_096
_VETTED_ROWS = 200


class _Seen(NamedTuple):
    values: pd.Index
    order: pd.Index | None  # the user's order, if every partition gives the same one
    rows: int
    undefined: int

    def merge(self, other: "_Seen") -> "_Seen":
        if not (self.rows and other.rows):
            return self if self.rows else other
        agree = self.order is not None and self.order.equals(other.order)
        values, order = self.values.append(other.values).unique(), self.order if agree else None
        return _Seen(values, order, self.rows + other.rows, self.undefined + other.undefined)

    def levels(self) -> pd.Index:
        if self.values is self.order:
            return self.values
        if self.order is not None:
            return self.order[self.order.isin(self.values)]
        if self.values.is_monotonic_increasing:
            return self.values
        try:
            return self.values.sort_values()
        except TypeError:
            return self.values[np.argsort([f"{isinstance(v, str)}{v}" for v in self.values])]


def present(codes: dtypes.Array, count: int) -> dtypes.Array:
    """Which codes occur, with one more entry for -1. The first rows often show them all."""
    found = np.zeros(count + 1, bool)
    found[codes[: _HEAD + 16 * count].astype(np.intp)] = True
    if not found[:-1].all():
        found[codes[_HEAD + 16 * count :]] = True
    return found


def _seen(rows: Batch, node: Node) -> _Seen:
    codes, values, ordered = rows.table.coded(node)
    codes = rows.of(codes)
    found = present(codes, len(values))[:-1]
    undefined = 0 if isinstance(node, Column) else int(np.count_nonzero(codes < 0))
    if values.dtype.kind == "f":
        undefined += int(np.isin(codes, np.flatnonzero(np.isinf(values))).sum())
    used = values if found.all() else values[found]
    return _Seen(used, values if ordered else None, rows.size, undefined)


def seen_levels(scan: Scan, nodes: list[Node]) -> dict[Node, _Seen]:
    def merge(a: list[_Seen], b: list[_Seen]) -> list[_Seen]:
        return [x.merge(y) for x, y in zip(a, b)]

    def task(blocks: Iterator[Batch]) -> list[_Seen]:
        return reduce(merge, ([_seen(rows, node) for node in nodes] for rows in blocks))

    return dict(zip(nodes, scan.reduce(task, merge, sys.maxsize))) if nodes else {}


def is_marked(node: Node) -> TypeGuard[Call]:
    """Whether the node is a call of C()."""
    return isinstance(node, Call) and node.function == "C"


def unmarked(node: Node) -> Node:
    return node.args[0] if is_marked(node) else node


def learn(categories: Mapping[Named, Node], scan: Scan) -> dict[Named, Factor]:
    """A factor for each category, from one pass. A node is a call of C(), or bare labels."""
    marked = {part: node for part, node in categories.items() if is_marked(node)}
    nodes = {part: unmarked(node) for part, node in categories.items()}
    seen = seen_levels(scan, list(dict.fromkeys(nodes.values())))
    ordered = {node: found.levels() for node, found in seen.items()}
    factors = {}
    for part, node in nodes.items():
        levels, name = ordered[node], describe(node)
        if seen[node].undefined:
            raise DataError(f"In the term {part.name}: {not_finite(seen[node].undefined)}")
        contrast, given, spans = None, None, True
        if part in marked:
            settings = marked[part].args[1:]
            contrast, given, spans = (plain(arg) for arg in settings if isinstance(arg, Const))
        elif not scan.vetted:
            _check_bare(part.name, node, levels, seen[node].rows, scan)
        if not scan.vetted:
            misread.check_spellings(levels, name)
        contrast = contrasts.as_contrast(contrast, part.name)
        if given is not None:
            levels = _in_given_order(levels, given, part.name, contrasts.fixes_levels(contrast))
        factors[part] = Factor.category(node, part.name, levels, contrast, bool(spans))
    return factors


def _check_bare(term: str, node: Node, levels: pd.Index, count: int, scan: Scan) -> None:
    """Vet text that comes from a column of text, even if filled or trimmed on the way."""
    texts = [name for name in column_names(node) if scan.kind(name) == "text"]
    if texts and (rows := scan.first_rows(_VETTED_ROWS)).table.kind(node) == "text":
        codes, values, _ = rows.table.coded(Column(texts[0]))
        some = values[(found := rows.of(codes))[found >= 0]].tolist()
        if isinstance(node, Column):
            misread.check_bare_text(levels, some, count, texts[0], misread.quoted(term))
        elif misread.is_misread(some):
            misread.check_bare_text(levels, [], count, texts[0], term)


def _in_given_order(found: pd.Index, given: object, name: str, keep_unused: bool) -> pd.Index:
    levels = pd.Index(given, tupleize_cols=False) if isinstance(given, SEQUENCES) else None
    if levels is None or not levels.is_unique:
        raise FormulaError(f"In the term {name}: levels= must be a list of distinct values.")
    where = dtypes.positions(found, levels)
    if (where < 0).any():
        raise DataError(
            f"The term {name} has {listing(found[where < 0].tolist())} outside its levels=. Add "
            "them, or leave those rows out."
        )
    return levels if keep_unused else levels[np.sort(where)]
