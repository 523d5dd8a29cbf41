"""Text and categories inside an expression: comparing them, and choosing between them.

A node is an expression tree of columns, constants and calls, and a `Term` describes one function.
To bind a call is to turn what the user typed into a node, given a `Preview` of the data's types.

Labels are the values of text and `category` columns. A `Table` evaluates nodes.
"""

import operator
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from lsqformula.data import dtypes, misread
from lsqformula.data.dtypes import Kind
from lsqformula.errors import DataError, listing
from lsqformula.formula import expression, recoding
from lsqformula.formula.evaluate import Table
from lsqformula.formula.expression import Call, Column, Const, Node, call, describe
from lsqformula.formula.preview import Preview
from lsqformula.formula.terms import PandasTerm, dates, register, short_floats

COMPARISONS = {
    "equal": ("==", operator.eq),
    "not_equal": ("!=", operator.ne),
    "less": ("<", operator.lt),
    "less_equal": ("<=", operator.le),
    "greater": (">", operator.gt),
    "greater_equal": (">=", operator.ge),
}
_ISO_DATE = re.compile(r"\d{4}-\d\d.*")
_CHECKED_ROWS = 1_000


def _categories_of(table: Table, node: Node) -> pd.CategoricalDtype | None:
    """Return the dtype of the `category` column whose values an expression passes on, if any."""
    while isinstance(node, Call) and table.kind(node) == "category" and node.args:
        passed = node.args[1:] if node.function == "labels.where" else node.args
        node = next((arg for arg in passed if not isinstance(arg, Const)), passed[0])
    example = table.example(node) if isinstance(node, Column) else None
    dtype = None if example is None else dtypes.without_dictionary(example).dtype
    return dtype if isinstance(dtype, pd.CategoricalDtype) else None


def as_fitted(data: Preview, node: Node) -> Node:
    """Return an argument for pandas, with the fit's categories, zone or float32 on any rows.

    New rows may list their categories in another order, or lack some. `size > "small"` and the
    user's own code must still see what they saw in the fit.
    """
    dtype = _categories_of(data, node)
    if dtype is None:
        return dates.as_times(data, short_floats.as_argument(data, node))
    levels = dtype.categories.tolist()
    # A node must be hashable, so the list is wrapped, and equal lists make equal nodes.
    wrapped = Const(expression.Foreign(None, levels, identity=hash(tuple(levels))))
    return call("as_category", node, wrapped, bool(dtype.ordered))


def _as_category(series: pd.Series, levels: Sequence[object], ordered: bool) -> pd.Series:
    """Return a `category` column with the given levels first, and then any others.

    It gives new rows the categories that the fit had. If those are `ordered`, a new value has no
    place among them, and is an error.
    """
    known = recoding.as_index(levels)

    def matched(values: pd.Index) -> list[object]:
        where = dtypes.positions(values, known)  # which also finds a level as it prints
        if ordered and (where < 0).any():
            raise DataError(
                f"{series.name!r} has {listing(values[where < 0].tolist())}, with no place in the "
                "order of its categories. Give it the categories that it had in the fit."
            )
        return [value if i < 0 else levels[i] for i, value in zip(where, values)]

    recoded = recoding.recode(series, matched, levels=known)
    return recoded.cat.as_ordered() if ordered else recoded


def check_comparable(data: Preview, a: Node, b: Node) -> None:
    """Refuse to compare numbers with text, which pandas finds unequal and R converts."""
    for number, text in ((a, b), (b, a)):
        if isinstance(number, Const) and not expression.is_number(number):
            continue
        if data.kind(number) != "number" or data.kind(text) != "text":
            continue
        if isinstance(text, Const):
            raise DataError(
                f"{describe(number)} holds numbers, but {text.value!r} is text. Write a number "
                "without quotes, or compare as.character() of it."
            )
        example = data.example(text)
        if example is None or pd.api.types.infer_dtype(example) == "string":
            if example is not None:
                _check_alphabetical(data, text)
            raise DataError(
                f"{describe(text)} holds text, so it cannot be compared with the number "
                f"{describe(number)}. Put a label in quotes."
            )


def comparison(name: str, data: Preview, args: Sequence[Node]) -> Node:
    """Bind a comparison of two sides, of which at least one is text or a category.

    `name` is NumPy's, such as "less". A category of numbers is compared by value, unless it has an
    order of its own that the comparison asks about.
    """
    orders = name.startswith(("less", "greater"))
    dtype = _categories_of(data, args[0]) or _categories_of(data, args[1])
    if dtype is not None and dtype.categories.dtype.kind in "iuf":
        args = [
            _as_level(arg, dtype.categories) if expression.is_text(arg) else arg for arg in args
        ]
        by_value = not (dtype.ordered and orders)
        if by_value and any(map(expression.is_number, args)):
            # As numbers, so that text in new rows is refused, and not just found unequal.
            return expression.numeric(name, *args)
    if orders:
        for arg in args:
            _check_alphabetical(data, arg)
        args = [as_fitted(data, arg) for arg in args]
    return expression.folded(Call(f"labels.{name}", tuple(args)))


def _as_level(text: Node, levels: pd.Index) -> Node:
    """Return the number that some text stands for, beside a category of numbers."""
    at = dtypes.position(expression.constant_value(text), levels)
    if at < 0:
        raise DataError(f"Its levels are numbers, but {describe(text)} is text. Remove the quotes.")
    return expression.constant(levels[at])


def _check_alphabetical(data: Preview, node: Node) -> None:
    """Refuse to order text that stands for numbers, or for dates other than ISO ones."""
    example = data.example(node) if data.kind(node) == "text" else None
    if example is not None:
        values = example.dropna().iloc[:_CHECKED_ROWS].astype(str).tolist()
        if not all(map(_ISO_DATE.fullmatch, values)):
            misread.check_not_misread(values, describe(node))


def _compare(test: Callable[[Any, Any], Any], a: Any, b: Any) -> pd.Series:
    """Compare two columns or constants, once each is in a form that pandas will compare."""

    def comparable(side: Any, other: Any) -> Any:
        if isinstance(side, str | int | float) and getattr(other, "dtype", None) == "category":
            at = dtypes.position(side, other.cat.categories)  # typed as it prints
            return side if at < 0 else other.cat.categories[at]
        unordered = getattr(side, "dtype", None) == "category" and not side.cat.ordered
        return side.astype(object) if unordered and not isinstance(other, str) else side

    return test(comparable(a, b), comparable(b, a))


def choose(test: pd.Series, a: Any, b: Any) -> pd.Series:
    """Compute `ifelse` between labels. It is missing where the test is."""
    answers = test.to_numpy(float, na_value=np.nan)
    a, b = (None if isinstance(side, float) and np.isnan(side) else side for side in (a, b))
    a, b = (np.array(side, object) if isinstance(side, str) else side for side in (a, b))
    return pd.Series(np.where(answers != 0, a, b)).mask(np.isnan(answers))


def kind_of_choice(table: Table, node: Call) -> Kind:
    """Return the kind that `choose` gives. A choice between categories of numbers is a number."""
    kinds = [table.kind(side) for side in node.args[1:]]
    dtype = _categories_of(table, node.args[1]) or _categories_of(table, node.args[2])
    if "text" in kinds or "category" not in kinds:
        return "text"
    return "number" if dtype and dtype.categories.dtype.kind in "iuf" else "category"


def fill(series: pd.Series, value: Any) -> pd.Series:
    """Compute `fillna` of labels, or with a label. A `category` keeps the order of its levels."""
    filled = series.astype(object).where(series.notna(), value)
    if not isinstance(series.dtype, pd.CategoricalDtype):
        return filled
    return _as_category(filled, series.dtype.categories.tolist(), ordered=False)


def concatenate(a: Any, b: Any) -> Any:
    """Join text with `+`, whatever its dtype."""
    return operator.add(*(v.astype(object) if isinstance(v, pd.Series) else v for v in (a, b)))


register(
    PandasTerm("as_category", shown="{0}", on_series=_as_category, kind="category"),
    *(
        PandasTerm(
            f"labels.{name}",
            shown=f"{{0}} {symbol} {{1}}",
            on_series=partial(_compare, test),
            test=True,
        )
        for name, (symbol, test) in COMPARISONS.items()
    ),
)
