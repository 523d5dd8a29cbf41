"""`missing="impute"`, as a rewrite of a bound formula.

    y ~ log(x) + g    becomes    y ~ log(x or its median) + (g or "(missing)") + isna(x)

The names of the terms stay as they were typed. A median is learned like a knot, so each fold finds
its own and a saved model holds it. Every predictor is rewritten, since new rows may lack any of
them, but only those that the fitted rows lack get an indicator.

A bound formula holds each factor as a node, a tree of columns, constants and calls. A flag is the
node `isna(x)`, and an indicator is a term made of one. A pass reads all the rows once.
"""

import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from itertools import compress
from typing import Literal

import numpy as np

from lsqformula.data.dtypes import LABELS
from lsqformula.errors import OptionError
from lsqformula.formula import expression
from lsqformula.formula.evaluate import Batch
from lsqformula.formula.expression import Call, Column, Const, Named, Node, call, children, term_of
from lsqformula.formula.formula import Formula
from lsqformula.formula.operators import Product
from lsqformula.formula.preview import Preview
from lsqformula.formula.scanning import Scan, summarise_each
from lsqformula.formula.terms import LEARNERS, derivatives, missing

# How a value is used. As a whole factor, labels are a category and anything else is a number.
_Use = Literal["factor", "category", "number"]
_BLOCK_ROWS = 1 << 20


def impute(formula: Formula, data: Preview, rows_of: Callable[[Formula], Scan]) -> Formula:
    """Rewrite a formula so that it keeps rows with missing predictors. Finding them takes a pass.

    Responses and their lags, offsets, and both sides of an instrument equation stay as they are.

    A trial rewrite lists the flags, and one pass over its rows shows which are ever true. Only
    those become indicators.
    """
    if any(derivatives.parameters(node) for node in formula.nodes):
        raise OptionError(
            "missing='impute' does not combine with start=, whose formula has no place for an "
            "indicator. Use fillna(x, median(x)) in the formula."
        )
    kept = expression.column_names(*(node for _, node in formula.responses))
    trial = _Rewriter(data, kept, incomplete=())
    rows = rows_of(trial.formula(formula))
    needed = _true_in_any_row(list(trial.flags), rows)
    filled = _Rewriter(data, kept, expression.column_names(*needed)).formula(formula)
    return _with_indicators(filled, needed)


def indicated(formula: Formula) -> dict[Product, list[Product]]:
    """Return each indicator that `impute` added, with the terms that it was added for."""
    indicators: dict[Product, Node] = {}
    filled_in: dict[Node, list[Product]] = {}
    for term in formula.terms:
        nodes = [formula.factors[i].node for i in term.factors]
        if nodes and missing.is_indicator(nodes[0]):
            indicators[term] = nodes[0].args[0]
        for flag in {flag for node in nodes for flag in _flags_filled(node)}:
            filled_in.setdefault(flag, []).append(term)
    return {indicator: filled_in.get(flag, []) for indicator, flag in indicators.items()}


def count_imputed(formula: Formula, rows: Scan) -> dict[str, int]:
    """Count the rows in use that had each value filled in, from one pass. Zeros are left out."""
    filled = dict.fromkeys(
        part.args[0]
        for node in formula.nodes
        for part in expression.walk(node)
        if isinstance(part, Call) and part.function in ("missing.median", "missing.level")
    )

    def count(batch: Batch, node: Node) -> int:
        return int(np.count_nonzero(batch.of(batch.table.lacking(node))))

    nodes = [node for node in filled if not expression.calls(node, LEARNERS)]
    counts = summarise_each(rows, nodes, count, operator.add, _BLOCK_ROWS) if nodes else []
    return {expression.describe(node): imputed for node, imputed in zip(nodes, counts) if imputed}


class _Rewriter:
    """Wraps predictors in calls that fill them, and collects a flag `isna(x)` for each median."""

    def __init__(self, data: Preview, kept: Collection[str], incomplete: Collection[str]) -> None:
        self._data = data
        self._kept = set(kept)  # the columns that are never filled
        self._incomplete = set(incomplete)  # those that some of the fitted rows lack
        self.flags: dict[Node, None] = {}

    def formula(self, formula: Formula) -> Formula:
        """Return the formula with its exogenous factors and its effects filled."""
        after_bar = {*formula.endogenous, *formula.instruments}
        factors = list(formula.factors)
        for i in dict.fromkeys(i for t in formula.terms if t not in after_bar for i in t.factors):
            factors[i] = Named(factors[i].name, self._filled(factors[i].node, "factor"))
            self.flags |= dict.fromkeys(_flags_filled(factors[i].node))
        effects = tuple(
            tuple(Named(name, self._filled(node, "category")) for name, node in effect)
            for effect in formula.effects
        )
        return replace(formula, factors=tuple(factors), effects=effects)

    def _filled(self, node: Node, use: _Use) -> Node:
        """Fill the missing values of an expression, as near to its columns as possible.

        So `log(x)` becomes the log of the filled x. `use` says whether the value serves as a number
        or a category. A call that handles gaps itself, such as `isna(x)`, is left alone.
        """
        if isinstance(node, Const) or (isinstance(node, Column) and node.name in self._kept):
            return node
        term = term_of(node)
        if isinstance(node, Column):
            return self._wrapped(node, use)
        if _shifts(node):
            return node._replace(args=(self._filled(node.args[0], use), *node.args[1:]))
        if _handles_missing(node):
            return node
        if term.categories:
            uses: list[_Use] = ["number"] * len(node.args)
            for i in term.categories:
                uses[i] = "category"
            return node._replace(args=tuple(map(self._filled, node.args, uses)))
        # pandas code cannot take "(missing)" or a number of days, so its result is filled instead.
        # So is that of `fillna(x, z)`, which must still see where x is missing.
        kinds = {self._data.kind(c) for c in children(node) if not isinstance(c, Const)}
        if term.complete or not (
            term.compute or term.learn or term.outermost or kinds <= {"number"}
        ):
            return self._wrapped(node, use)
        return expression.with_children(node, lambda child: self._filled(child, "number"))

    def _wrapped(self, node: Node, use: _Use) -> Node:
        """Wrap an expression in the call that fills it: with a level "(missing)", or its median."""
        kind = self._data.kind(node)
        if use == "category" or kind == "text" or (use == "factor" and kind in LABELS):
            return call("missing.level", node)
        return call(
            "missing.median", node, self._incomplete.isdisjoint(expression.column_names(node))
        )


def _shifts(node: Node) -> bool:
    """Tell whether a call reads its first argument at another time, as `lag` does."""
    return expression.looks_back(node) or expression.looks_ahead(node)


def _handles_missing(node: Call) -> bool:
    """Tell whether a call deals with missing values itself, as `isna` does, or reads only time."""
    return expression.is_complete(node) or expression.reads_clock(node) or expression.fills(node)


def _flags_filled(node: Node, filled: bool = False) -> Iterator[Node]:
    """Yield `isna(x)` for each column that reaches a median, moved in time as the column is.

    So an imputed `lag(x)` gets the flag `lag(isna(x))`. `filled` says that a median encloses the
    node.
    """
    if isinstance(node, Column) and filled:
        yield call("isna", node)
    elif isinstance(node, Call) and _shifts(node):
        for flag in _flags_filled(node.args[0], filled):
            yield node._replace(args=(flag, *node.args[1:]))
    else:
        filled = filled or missing.is_median(node)
        for child in children(node):
            yield from _flags_filled(child, filled)


def _true_in_any_row(flags: Sequence[Node], rows: Scan) -> list[Node]:
    """Return the flags that are true in some row, from one pass."""
    if not flags:
        return []
    raised = summarise_each(
        rows, flags, lambda batch, flag: bool((batch.stored(flag) > 0).any()), max, _BLOCK_ROWS
    )
    return list(compress(flags, raised))


def _with_indicators(formula: Formula, flags: Sequence[Node]) -> Formula:
    """Add a term for each flag after the main effects, unless the user wrote it already."""
    written = {formula.factors[t.factors[0]].node for t in formula.terms if len(t.factors) == 1}
    added = [
        Named(expression.describe(flag), call("missing.indicator", flag))
        for flag in flags
        if flag not in written
    ]
    new = (Product((len(formula.factors) + i,)) for i in range(len(added)))
    after_bar = {*formula.endogenous, *formula.instruments}
    at = sum(len(term.factors) <= 1 and term not in after_bar for term in formula.terms)
    terms = (*formula.terms[:at], *new, *formula.terms[at:])
    return replace(formula, factors=(*formula.factors, *added), terms=terms)
