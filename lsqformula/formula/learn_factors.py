"""What each factor of a formula learns from the rows: its constants, and then its columns.

An `ExpressionLearner` rewrites each call that depends on the rows as one with constants. The result
gives the same values on any rows, so it serves for prediction and for saving:

    center(x)    becomes    x - 3.2
    bs(x, df=4)  becomes    b_spline(x, knots, ...)

A `FactorTerm`, such as `C` or `s`, then makes its columns from what a `FactorLearner` tells it.

A node is an expression tree, and a coding describes a factor's columns. A `Scan` is the rows in
use, and a pass reads them all once. A lazy source, such as a file, is read again for each pass, so
terms share their passes there.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from lsqformula.data import misread
from lsqformula.data.dtypes import LABELS
from lsqformula.errors import FormulaError
from lsqformula.formula import expression, scanning
from lsqformula.formula.coding import Coding
from lsqformula.formula.evaluate import Batch
from lsqformula.formula.expression import Call, Const, Node, calls, describe, is_foreign, term_of
from lsqformula.formula.levels import distinct_values
from lsqformula.formula.statistics import SharedPasses, Statistics
from lsqformula.formula.terms import LEARNERS, Basis, FactorTerm


class ExpressionLearner:
    """Rewrites expressions from the rows of `scan`, and learns each distinct call only once.

    `expected` are the expressions that it will be asked for. On a lazy source their calls share
    passes, wherever their arguments can already be evaluated.
    """

    def __init__(self, scan: scanning.Scan, expected: Sequence[Node]) -> None:
        self.scan = scan
        self._learned: dict[Node, Node] = {}
        # In memory a pass costs nothing in itself, so each term takes only what it needs.
        sharing = expected if scan.lazy else ()
        self._passes = SharedPasses(lambda: _learned_from(sharing))

    def learned(self, node: Node) -> Node:
        """Return the expression with constants in place of all that it learns, innermost first."""
        if not calls(node, LEARNERS):
            return node
        if node not in self._learned:
            inner = expression.with_children(node, self.learned)
            if isinstance(inner, Call) and inner.function in LEARNERS:
                result = self._learn(inner)
            else:
                _check_single_values(node, inner)
                result = expression.folded(inner)
            self._learned[node] = self.shared(result)
        return self._learned[node]

    def shared(self, node: Node) -> Node:
        """Return one object for all equal learned nodes, so that a block computes them once."""
        return self._learned.setdefault(node, node)

    def _learn(self, node: Call) -> Node:
        """Call the `learn` of a node's Term. The node's arguments are already learned.

        It gets a `Statistics` for each argument that is a column, and the value of each constant.
        Only its first `term.reads` arguments may be columns.
        """
        term = term_of(node)
        assert term.learn
        by_row = [not isinstance(arg, Const) for arg in node.args]
        if any(by_row[term.reads :]) or (term.reads and not by_row[0]):
            columns = "one column" if term.reads == 1 else "columns"
            raise FormulaError(f"{term.name}() takes {columns}, then constants.")
        args = (
            Statistics(arg, self.scan, self._passes)
            if is_column
            else expression.constant_value(arg)
            for arg, is_column in zip(node.args, by_row)
        )
        return term.learn(*args)


def _learned_from(nodes: Iterable[Node]) -> Iterator[Node]:
    """Yield the arguments that calls in these trees learn from, if they can be evaluated yet."""
    for node in nodes:
        for part in expression.walk(node):
            if isinstance(part, Call) and part.function in LEARNERS:
                args = part.args[: term_of(part).reads]
                yield from (a for a in args if not (isinstance(a, Const) or calls(a, LEARNERS)))


def _check_single_values(typed: Node, learned: Node) -> None:
    """Refuse arithmetic on several learned values, such as a range. Only a basis takes those.

    `typed` is a call as it was written, and `learned` the same call with its arguments learned. In
    `x - range(x)`, NumPy would otherwise try to broadcast the two values over the rows.
    """
    is_arithmetic = term_of(typed).compute or expression.reads_clock(typed)
    if not is_arithmetic or expression.is_basis(typed):
        return
    for arg, value in zip(expression.children(typed), expression.children(learned)):
        if isinstance(arg, Call) and isinstance(value, Const) and isinstance(value.value, tuple):
            raise FormulaError(
                f"{describe(arg)} gives several values, where one is needed. Take them one at "
                "a time, as in max(x) - min(x)."
            )


class Factor(NamedTuple):
    """The columns of one factor of a formula: all products of its codings' columns."""

    full: tuple[Coding, ...]
    # If the columns sum to the constant, this gives them with one fewer, to stand beside it.
    reduce: Callable[[], tuple[Coding, ...]] | None = None


class FactorLearner:
    """What the factors of some formulas can learn from `scan`, the rows that the fit uses.

    The levels of all their categories are found at once, in one pass; with `guess`, in the first
    partition alone. `may_shift` says whether a factor can be fitted in a shifted basis.
    """

    def __init__(
        self,
        factors: Sequence[Node],
        scan: scanning.Scan,
        expressions: ExpressionLearner,
        may_shift: Callable[[Node], bool],
        guess: bool,
    ) -> None:
        self.scan = scan
        self.expressions = expressions
        self.may_shift = may_shift
        self.one_row = scan.sample_rows(1)  # which shows the type and width of any expression
        self._factors = factors
        self._passes = SharedPasses(
            lambda: _learned_from(node for node in factors if term_of(node).outermost)
        )
        categories = dict.fromkeys(part for node in factors for part in self.categories_in(node))
        self.seen = distinct_values(scan.first_partition() if guess else scan, list(categories))
        self._levels = {node: seen.levels() for node, seen in self.seen.items()}

    def categories_in(self, node: Node) -> list[Node]:
        """Return the parts of a factor that have levels: some arguments, itself, or none."""
        term = term_of(node)
        if isinstance(node, Call) and isinstance(term, FactorTerm):
            marked = (node.args[i] for i in term.categories)
            return [arg for arg in marked if not isinstance(arg, Const)]
        return [node] if self.one_row.table.kind(node) in LABELS else []

    def levels(self, node: Node, named: Collection[object] = ()) -> pd.Index:
        """Return the levels of an argument that its Term lists among its `categories`.

        A computed level may be infinite only if it is among those that the call has `named`.
        """
        levels = self._levels[node]
        spoiled = self.seen[node].count_not_finite(named)
        if spoiled:
            raise scanning.not_finite_error(spoiled)
        if levels.dtype.kind in "OU" and not self.scan.already_checked:
            misread.check_names(levels, describe(node))
        return levels

    def statistics(self, node: Node) -> Statistics:
        """Return the statistics of a learned expression, such as a factor's argument."""
        return Statistics(node, self.scan, self._passes)

    def calls_of(self, function: str) -> list[Call]:
        """Return the factors, of any of the formulas, that are calls of a function."""
        return [f for f in self._factors if isinstance(f, Call) and f.function == function]


def numeric_factor(name: str, node: Node, sample: Batch) -> Factor:
    """Return the factor of a learned expression that gives one column of numbers, or several.

    One `sample` row shows how many columns there are. If they sum to 1, as a full set of B-splines
    does, the factor can drop the first to stand beside an intercept.
    """
    if isinstance(node, Const):
        raise FormulaError("It is the same in every row. Remove it.")
    values = sample.stored(node)
    if values.ndim == 1:
        return Factor((Coding(node, name),))
    assert isinstance(node, Call)
    term = term_of(node)
    picks = np.arange(len(values))
    if is_foreign(node):
        labels = sample.table.series(node).columns
    elif isinstance(term, Basis) and term.labels:
        labels = term.labels(node, len(picks))
    else:
        labels = picks + 1
    fields = list(map(str, labels))
    full = (Coding(node, name, picks, fields),)
    if isinstance(term, Basis) and term.spans_constant and term.spans_constant(node):
        return Factor(full, lambda: (Coding(node, name, picks[1:], fields[1:]),))
    return Factor(full)
