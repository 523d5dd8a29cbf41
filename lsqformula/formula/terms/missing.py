"""The calls that `missing="impute"` puts into a formula. Users do not type them.

A node is an expression tree of columns, constants and calls. To learn a call is to replace it by
one that holds constants from the fitted rows, here a median.
"""

from typing import TypeGuard

import numpy as np
import pandas as pd

from lsqformula.formula import expression
from lsqformula.formula.expression import Call, Node, call, constant_value
from lsqformula.formula.levels import MISSING_LEVEL
from lsqformula.formula.statistics import Statistics
from lsqformula.formula.terms import PandasTerm, Term, dates, register


def is_indicator(node: Node) -> TypeGuard[Call]:
    """Return whether a node is an added indicator of the rows that were imputed."""
    return isinstance(node, Call) and node.function == "missing.indicator"


def is_median(node: Node) -> TypeGuard[Call]:
    """Return whether a node fills missing values with a median that is yet to be learned."""
    return isinstance(node, Call) and node.function == "missing.median"


def is_filled(node: Node) -> TypeGuard[Call]:
    """Return whether a node fills missing numbers, as `fillna` and a learned median do."""
    return isinstance(node, Call) and node.function == "fillna"


def _learn_median(x: Statistics, is_complete: bool) -> Node:
    """Fill a column with its median.

    A column with no value at all taught nothing, so it is a constant in new rows too. Those may
    then hold anything, even text. The constant is 1, which has a log and a reciprocal.
    """
    median = x.finite_median()
    if np.isnan(median):
        return call("where", call("isna", x.node), 1, 1)
    return call("fillna", x.node, int(median) if median.is_integer() else median)


def _as_level(series: pd.Series) -> pd.Series:
    """Replace missing labels by the level "(missing)"."""
    dtype = series.dtype
    if isinstance(dtype, np.dtype) and dtype.kind in "biu":  # which cannot hold a missing value
        return series
    absent = np.asarray(series.array.isna())
    if dtype.kind == "f" or isinstance(dtype, pd.ArrowDtype):  # its NaN is no null
        absent = absent | (series != series).to_numpy(bool, na_value=False)
    if not absent.any():
        return series
    if not isinstance(series.dtype, pd.CategoricalDtype):
        return series.astype(object).mask(absent, MISSING_LEVEL)
    if MISSING_LEVEL not in series.dtype.categories:
        series = series.cat.add_categories(MISSING_LEVEL)
    return series.fillna(MISSING_LEVEL)


def name_of(node: Node) -> str:
    """Write an input as it was typed, without the medians that missing="impute" put into it."""

    def unfilled(part: Node) -> Node:
        if is_filled(part):
            return unfilled(part.args[0])
        return expression.with_children(part, unfilled)

    return expression.describe(unfilled(node))


register(
    Term(
        "missing.median",
        shown="{0}",
        typed={},
        learn=_learn_median,
        # Where nothing is missing, folds have the same columns whatever their medians.
        is_fixed=lambda node: constant_value(node.args[1]),
        kind=dates.kind_of_arguments,
        complete=True,
    ),
    PandasTerm(
        "missing.level",
        shown="{0}",
        on_series=_as_level,
        kind=lambda table, node: "text" if table.kind(node.args[0]) == "text" else "category",
        complete=True,
    ),
    Term("missing.indicator", shown="{0}", compute=lambda flag: flag),
)
