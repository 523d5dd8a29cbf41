"""Text and categories inside an expression: comparing them, and choosing between them."""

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
from lsqformula.formula.evaluate import Preview, Table
from lsqformula.formula.expression import (
    Call,
    Column,
    Const,
    Foreign,
    Node,
    call,
    constant,
    describe,
    folded,
    is_number,
    is_text,
    numeric,
    plain,
)
from lsqformula.formula.terms import Term, register
from lsqformula.formula.terms.dates import as_times
from lsqformula.formula.terms.short_floats import as_argument

COMPARISONS = {
    "equal": ("==", operator.eq),
    "not_equal": ("!=", operator.ne),
    "less": ("<", operator.lt),
    "less_equal": ("<=", operator.le),
    "greater": (">", operator.gt),
    "greater_equal": (">=", operator.ge),
}
_ISO_DATE = re.compile(r"\d{4}-\d\d.*")
_VETTED_ROWS = 1_000


def categories_of(table: Table, node: Node) -> pd.CategoricalDtype | None:
    """The dtype of the `category` column whose values an expression passes on."""
    while isinstance(node, Call) and table.kind(node) == "category" and node.args:
        passed = node.args[1:] if node.function == "labels.where" else node.args
        node = next((arg for arg in passed if not isinstance(arg, Const)), passed[0])
    example = table.example(node) if isinstance(node, Column) else None
    dtype = None if example is None else dtypes.without_dictionary(example).dtype
    return dtype if isinstance(dtype, pd.CategoricalDtype) else None


def as_fitted(data: Preview, node: Node) -> Node:
    """Values for pandas, which keep their order of categories, zone or float32 on new rows."""
    if (dtype := categories_of(data, node)) is None:
        return as_times(data, as_argument(data, node))
    levels = dtype.categories.tolist()
    held = Const(Foreign(None, levels, identity=hash(tuple(levels))))
    return call("as_category", node, held, bool(dtype.ordered))


def as_category(series: pd.Series, levels: Sequence[Any], ordered: bool) -> pd.Series:
    """A `category` column with the given levels first, then any others."""
    codes, values, _ = dtypes.factorize(series, str(series.name))
    known = pd.Index(levels, tupleize_cols=False)
    used = values[np.unique(codes[codes >= 0])]
    new = used[dtypes.positions(used, known) < 0]
    if ordered and len(new):
        raise DataError(
            f"{series.name!r} has {listing(new.tolist())}, with no place in the order of its "
            "categories. Give it the categories that it had in the fit."
        )
    known = known.append(new) if len(new) else known
    codes = np.append(dtypes.positions(values, known), -1)[codes]
    return pd.Series(pd.Categorical.from_codes(codes, known, ordered))


def check_comparable(data: Preview, a: Node, b: Node) -> None:
    """Refuse to compare numbers with text, which pandas finds unequal and R converts."""
    for number, text in ((a, b), (b, a)):
        if isinstance(number, Const) and not is_number(number):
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
    """The node that compares two sides, of which at least one is text or a category."""
    dtype = categories_of(data, args[0]) or categories_of(data, args[1])
    if dtype is not None and dtype.categories.dtype.kind in "iuf":
        args = [_as_level(arg, dtype.categories) if is_text(arg) else arg for arg in args]
        by_value = not (dtype.ordered and name.startswith(("less", "greater")))
        if by_value and any(map(is_number, args)):
            return numeric(name, *args)  # so that text in new rows is refused, not just unequal
    if name.startswith(("less", "greater")):
        for arg in args:
            _check_alphabetical(data, arg)
        args = [as_fitted(data, arg) for arg in args]
    return folded(Call(f"labels.{name}", tuple(args)))


def _as_level(text: Node, levels: pd.Index) -> Node:
    """The number that some text stands for, beside a category of numbers."""
    if (at := dtypes.position(plain(text), levels)) < 0:
        raise DataError(f"Its levels are numbers, but {describe(text)} is text. Remove the quotes.")
    return constant(levels[at])


def _check_alphabetical(data: Preview, node: Node) -> None:
    """Refuse to order text that stands for numbers, or for dates other than ISO ones."""
    if data.kind(node) == "text" and (example := data.example(node)) is not None:
        values = example.dropna().iloc[:_VETTED_ROWS].astype(str).tolist()
        if not all(map(_ISO_DATE.fullmatch, values)):
            misread.check_not_misread(values, describe(node))


def _compare(test: Callable[[Any, Any], Any], a: Any, b: Any) -> pd.Series:
    def comparable(side: Any, other: Any) -> Any:
        if isinstance(side, str | int | float) and getattr(other, "dtype", None) == "category":
            at = dtypes.position(side, other.cat.categories)  # typed as it prints
            return side if at < 0 else other.cat.categories[at]
        unordered = getattr(side, "dtype", None) == "category" and not side.cat.ordered
        return side.astype(object) if unordered and not isinstance(other, str) else side

    return test(comparable(a, b), comparable(b, a))


def choose(test: pd.Series, a: Any, b: Any) -> pd.Series:
    """`ifelse` between labels."""
    answers = test.to_numpy(float, na_value=np.nan)
    a, b = (None if isinstance(side, float) and np.isnan(side) else side for side in (a, b))
    a, b = (np.array(side, object) if isinstance(side, str) else side for side in (a, b))
    return pd.Series(np.where(answers != 0, a, b)).mask(np.isnan(answers))


def kind_of_choice(table: Table, node: Call) -> Kind:
    """`choose` gives plain values, so a choice between categories of numbers is a number."""
    kinds = [table.kind(side) for side in node.args[1:]]
    dtype = categories_of(table, node.args[1]) or categories_of(table, node.args[2])
    if "text" in kinds or "category" not in kinds:
        return "text"
    return "number" if dtype and dtype.categories.dtype.kind in "iuf" else "category"


def fill(series: pd.Series, value: Any) -> pd.Series:
    """`fillna` of labels, or with one."""
    filled = series.astype(object).where(series.notna(), value)
    if not isinstance(series.dtype, pd.CategoricalDtype):
        return filled
    return as_category(filled, series.dtype.categories.tolist(), ordered=False)


def concatenate(a: Any, b: Any) -> Any:
    return operator.add(*(v.astype(object) if isinstance(v, pd.Series) else v for v in (a, b)))


register(
    Term("as_category", shown="{0}", on_series=as_category, kind="category"),
    *(
        Term(
            f"labels.{name}",
            shown=f"{{0}} {symbol} {{1}}",
            on_series=partial(_compare, test),
            test=True,
        )
        for name, (symbol, test) in COMPARISONS.items()
    ),
)
