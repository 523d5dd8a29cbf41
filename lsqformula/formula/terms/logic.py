"""Tests and choices, and the functions that ask about missing values.

A test of numbers gives 1, 0 or NaN for unknown, and follows Kleene's three-valued logic as in R.
So an answer is missing only where it rests on a missing value: `a | b` is true wherever one side
is, and `ifelse` needs only the side that it chooses. Tests of text and categories are in `labels`.

A node is an expression tree of columns, constants and calls, and a `Term` describes one function.
To bind a call is to turn what the user typed into a node, given a `Preview` of the data's types.

A Term's `lacking` gives a mask of the rows of a `Table` in which a call has no value.
"""

import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
import pandas as pd

from lsqformula.data import dtypes
from lsqformula.data.dtypes import LABELS, Array
from lsqformula.errors import FormulaError
from lsqformula.formula import expression, recoding
from lsqformula.formula.evaluate import Table
from lsqformula.formula.expression import ZERO, Call, Const, Node, call, constant_value, numeric
from lsqformula.formula.preview import Preview
from lsqformula.formula.terms import (
    Arithmetic,
    PandasTerm,
    Term,
    arithmetic,
    dates,
    labels,
    register,
    short_floats,
)


def is_boolean(table: Table, node: Node) -> bool:
    """Return whether an expression's numbers stand for true and false."""
    if isinstance(node, Call) and node.function in ("fillna", "lag", "lead"):
        return is_boolean(table, node.args[0])
    values = table.example(node)
    if values is None:
        return expression.term_of(node).test
    return values.dtype.kind == "b" or pd.api.types.infer_dtype(values) == "boolean"


def _unless_unknown(answers: Any, *operands: Any) -> Array:
    """Return answers as floats, with NaN wherever an operand is NaN."""
    unknown = reduce(operator.or_, map(np.isnan, operands))
    return np.where(unknown, np.nan, answers) if unknown.any() else np.asarray(answers, float)


# Comparisons


def _comparison(name: str, symbol: str) -> Term:
    """Return the Term of one of NumPy's comparisons, such as "less"."""
    ufunc = getattr(np, name)

    def typed(data: Preview, a: Node, b: Node, /) -> Node:
        a, b = _single_value(a), _single_value(b)
        if data.kind(a) in LABELS or data.kind(b) in LABELS:
            labels.check_comparable(data, a, b)
            return labels.comparison(name, data, (a, b))
        a, b = short_floats.pinned(data, a, b)
        return dates.operation(name, data, a, b) or numeric(name, a, b)

    return Arithmetic(
        name,
        typed={f"np.{name}": typed},
        shown=f"{{0}} {symbol} {{1}}",
        compute=lambda a, b: _unless_unknown(ufunc(a, b), a, b),
        exact=ufunc,
        compared=short_floats.compared,
        test=True,
    )


def _single_value(side: Node) -> Node:
    """Unwrap a list of one value, and refuse a longer one, which R would recycle over the rows."""
    values = constant_value(side) if isinstance(side, Const) else None
    if not isinstance(values, (*expression.SEQUENCES, set)):
        return side
    if len(values) != 1:
        raise FormulaError(
            f"It compares each row with {len(values):,} values. To test for any of them, use %in%. "
            "If there is one for each row, add them to the frame as a column."
        )
    return expression.constant(*values)


def _membership(name: str, data: Preview, x: Node, values: Node) -> Node:
    """Bind `x.isin(values)` or `x %in% values`. Dates and spans are matched in microseconds."""
    if not isinstance(values, Const):
        raise FormulaError("Test membership in a list of values, as in x.isin(['a', 'b']).")
    listed = expression.frozen(constant_value(values))
    listed = listed if isinstance(listed, tuple) else (listed,)
    if data.kind(x) in dates.TIMES:
        x = dates.in_microseconds(x)
        listed = tuple(constant_value(dates.in_microseconds(Const(value))) for value in listed)
    if len({isinstance(value, str) for value in listed}) == 1:
        labels.check_comparable(data, x, Const(listed[0]))
    return call(name, x, listed)


def _is_among(series: pd.Series, values: tuple[object, ...]) -> pd.Series:
    """Return whether each row's value is listed. A missing one is, if the list holds NA."""
    listed = recoding.as_index(values)
    known = listed.dropna().unique()
    return recoding.recode(
        series, lambda distinct: dtypes.positions(distinct, known) >= 0, listed.hasnans
    )


# And, or


def _connective(name: str, symbol: str, decisive: bool) -> Term:
    """Return the Term of `&` or `|`. One side alone decides it by being `decisive`.

    That is true for `|` and false for `&`. The answer is then known even if the other side is
    missing.
    """
    ufunc = getattr(np, name)

    def typed(_: Preview, a: Node, b: Node, /) -> Node:
        if any(expression.is_number(side) and not pd.isna(constant_value(side)) for side in (a, b)):
            raise FormulaError("& and | join tests, not bits. For one bit, write x // 4 % 2.")
        return numeric(name, a, b)

    def decides(side: Any) -> Any:
        return ((side != 0) == decisive) & ~np.isnan(side)

    def compute(a: Any, b: Any) -> Array:
        undecided = _unless_unknown(ufunc(a, b), a, b)
        return np.where(decides(a) | decides(b), float(decisive), undecided)

    def lacking(table: Table, node: Call) -> Array:
        """Return the rows in which one side is missing, and the other does not decide."""
        absent = [table.lacking(side) for side in node.args]
        unknown = absent[0] | absent[1]
        if unknown.any():
            for side, side_absent in zip(node.args, absent):
                unknown &= side_absent | ~decides(table.rows().evaluate(side))
        return unknown

    return Term(
        name,
        typed={f"np.{name}": typed},
        shown=f"{{0}} {symbol} {{1}}",
        compute=compute,
        test=True,
        lacking=lacking,
    )


# Choices


def _ifelse(data: Preview, test: Node, yes: Node, no: Node) -> Node:
    """Bind ifelse() or np.where(), as a choice between labels or else between numbers."""
    if data.kind(yes) in LABELS or data.kind(no) in LABELS:
        return expression.folded(call("labels.where", test, yes, no))
    return numeric("where", test, yes, no)


def _lacking_choice(table: Table, node: Call) -> Array:
    """Return the rows in which `ifelse` lacks its test, or the side that the test chooses."""
    test, yes, no = map(table.lacking, node.args)
    if not (yes.any() or no.any()):
        return test
    return test | np.where(table.rows().evaluate(node.args[0]), yes, no)


def _parallel_extreme(name: str, propagating: str, skipping: np.ufunc) -> Term:
    """Return the Term of `pmax` or `pmin`.

    With na.rm=TRUE its node has that name, and skips missing values. Without, it is bound to the
    ufunc that is named by `propagating`.
    """

    def typed(_: Preview, x: Node, *others: Node, na_rm: Node = ZERO) -> Node:
        return reduce(partial(numeric, name if constant_value(na_rm) else propagating), others, x)

    return Term(
        name,
        typed={name: typed},
        compute=skipping,
        kind=dates.kind_of_arguments,
        whole=arithmetic.all_whole,
        lacking=lambda table, node: table.lacking(node.args[0]) & table.lacking(node.args[1]),
    )


# Missing values


def _fillna(data: Preview, x: Node, value: Node) -> Node:
    """Bind fillna(x, value), as a function of labels or else of numbers."""
    if data.kind(x) in LABELS or data.kind(value) in LABELS:
        return call("labels.fillna", x, value)
    return numeric("fillna", x, value)


def _lacking_fill(table: Table, node: Call) -> Array:
    """Return the rows in which `fillna` lacks both its column and the value to fill it with."""
    return _is_missing(table.series(node.args[0])).to_numpy() & table.lacking(node.args[1])


def _always_fills(node: Call) -> bool:
    """Return whether the value that `fillna` fills with is there in every row."""
    value = node.args[1]
    return not (pd.isna(value.value) if isinstance(value, Const) else expression.inputs(value))


def _is_missing(series: pd.Series) -> pd.Series:
    """Return whether each value is missing, whether as a null or as NaN."""
    if series.dtype.kind != "f":
        return series.isna()
    return pd.Series(np.isnan(dtypes.to_numbers(series, "number", "")))  # Arrow's NaN is no null


def _missing_test(name: str, test: Callable[[pd.Series], pd.Series], *aliases: str) -> Term:
    """Return the Term of `isna` or `notna`, which has a value in every row."""
    typed = dict.fromkeys((name, *aliases), lambda _, x: call(name, x))
    return PandasTerm(name, typed=typed, on_series=test, complete=True)


register(
    *(_comparison(name, symbol) for name, (symbol, _) in labels.COMPARISONS.items()),
    PandasTerm(
        "isin",
        typed=dict.fromkeys(("isin", "np.isin"), partial(_membership, "isin")),
        on_series=_is_among,
        test=True,
    ),
    PandasTerm(
        "among",
        typed={"%in%": partial(_membership, "among")},
        shown="{0} %in% {1}",
        on_series=_is_among,
        complete=True,  # as in R, a missing value is not among the others
    ),
    _connective("logical_and", "&", decisive=False),
    _connective("logical_or", "|", decisive=True),
    Term(
        "logical_xor",
        typed=dict.fromkeys(
            ("xor", "np.logical_xor"), lambda _, a, b: numeric("logical_xor", a, b)
        ),
        compute=lambda a, b: _unless_unknown(np.logical_xor(a, b), a, b),
        test=True,
    ),
    Term(
        "logical_not",
        typed={"np.logical_not": lambda _, x: numeric("logical_not", x)},
        shown="!{0}",
        compute=lambda x: _unless_unknown(np.logical_not(x), x),
        test=True,
    ),
    Arithmetic(
        "where",
        typed=dict.fromkeys(("ifelse", "np.where"), _ifelse),
        shown="ifelse({0}, {1}, {2})",
        compute=lambda test, yes, no: _unless_unknown(np.where(test, yes, no), test),
        exact=lambda test, yes, no: np.where(test != 0, yes, no),
        kind=partial(dates.kind_of_arguments, first=1),
        whole=lambda table, node: all(map(table.is_whole, node.args[1:])),
        lacking=_lacking_choice,
    ),
    PandasTerm(
        "labels.where",
        shown="ifelse({0}, {1}, {2})",
        on_series=labels.choose,
        kind=labels.kind_of_choice,
        lacking=_lacking_choice,
    ),
    _parallel_extreme("pmax", "maximum", np.fmax),
    _parallel_extreme("pmin", "minimum", np.fmin),
    Arithmetic(
        "fillna",
        typed={
            "fillna": _fillna,
            "np.nan_to_num": lambda _, x, *, nan=ZERO: numeric("fillna", x, nan),
        },
        compute=lambda x, value: np.where(np.isnan(x), value, x),
        exact=lambda x, value: np.where(x != x, value, x),
        kind=dates.kind_of_arguments,
        whole=arithmetic.all_whole,
        complete=_always_fills,
        lacking=_lacking_fill,
    ),
    PandasTerm(
        "labels.fillna",
        shown="fillna({0}, {1})",
        on_series=labels.fill,
        kind=lambda table, node: "category" if table.kind(node.args[0]) == "category" else "text",
        complete=_always_fills,
        lacking=_lacking_fill,
    ),
    _missing_test("isna", _is_missing, "is.na", "np.isnan", "pd.isna", "pd.isnull"),
    _missing_test("notna", lambda series: ~_is_missing(series), "pd.notna", "pd.notnull"),
)
