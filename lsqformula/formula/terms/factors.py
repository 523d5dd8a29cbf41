"""Functions that make or rearrange categories: `factor`, `relevel`, `interaction`, `a^b`, `lump`.

`factor` and `interaction` learn only levels, which folds treat as they do those of any category.

A node is an expression tree of columns, constants and calls, and a `Term` describes one function.
To bind a call is to turn what the user typed into a node, given a `Preview` of the data's types.
To learn it is to fix its constants from the `Statistics` of a column on the fitted rows.

A code is the position of a row's value among the distinct values, or -1 if it has none.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from lsqformula import limits
from lsqformula.data import dtypes
from lsqformula.data.dtypes import Array
from lsqformula.errors import DataError, FormulaError, listing, whole_number
from lsqformula.formula import expression, recoding
from lsqformula.formula.expression import NONE, Call, Const, Node, call, constant_value
from lsqformula.formula.levels import OTHER_LEVEL, DistinctValues, distinct_values
from lsqformula.formula.preview import Preview
from lsqformula.formula.statistics import Statistics
from lsqformula.formula.terms import PandasTerm, Term, r_functions, register
from lsqformula.formula.terms.categories import category, in_given_order, unmarked

_FALSE = Const(False)
_DOT = Const(".")
_NA = Const(np.nan)


def _factor(
    data: Preview,
    x: Node,
    levels: Node = NONE,
    labels: Node = NONE,
    exclude: Node = _NA,
    *,
    ordered: Node = _FALSE,
    contrasts: Node = NONE,
    spans_intercept: Node = expression.ONE,
) -> Node:
    """Bind R's factor() to C(). Only `labels=` needs a node of its own inside that.

    `exclude=NULL` makes a missing value a level. A second argument that is no list of levels is
    taken for contrasts, as in C().
    """
    if exclude == NONE:
        x = call("missing.level", unmarked(x))
    elif pd.isna(constant_value(exclude)) is not True:
        raise FormulaError("exclude= takes NULL, to make NA a level. Leave other rows out first.")
    listed = expression.frozen(constant_value(levels))
    if levels != NONE and not (isinstance(listed, tuple) and np.ndim(listed) == 1):
        contrasts = levels  # factor(g, contr.sum) is C(g, contr.sum)
        levels = NONE
    if labels != NONE:
        lists = (expression.frozen(constant_value(values)) for values in (levels, labels))
        x = call("factor", unmarked(x), *lists)
        levels = NONE
    if constant_value(ordered) and contrasts == NONE:
        contrasts = Const("contr.poly")
    return category(data, x, contrasts, levels=levels, spans_intercept=spans_intercept)


def _ordered(data: Preview, x: Node, levels: Node = NONE, labels: Node = NONE) -> Node:
    """Bind R's ordered(), which is factor() with polynomial contrasts."""
    return _factor(data, x, levels, labels, ordered=Const(True))


def _relevel(data: Preview, x: Node, ref: Node) -> Node:
    """Bind relevel() to C(), whose last argument is the level that goes first."""
    return call("C", *category(data, x).args[:-1], Const(constant_value(ref)))


def _learn_labels(x: Statistics, given_levels: object, labels: object) -> Node:
    """Pair each level with its label. As in R, a single string is numbered: "a" gives a1, a2..."""
    levels = x.levels()
    if given_levels is not None:
        levels = in_given_order(levels, given_levels, keep_unused=True)
    if isinstance(labels, str):
        labels = tuple(f"{labels}{k + 1}" for k in range(len(levels)))
    if not isinstance(labels, tuple) or len(labels) != len(levels):
        raise DataError(
            f"labels= needs one label for each of the levels {listing(levels.tolist())}. Give "
            "levels= too, to say which is which."
        )
    return call("labelled", x.node, tuple(levels.tolist()), labels)


def _labelled(series: pd.Series, levels: Sequence[object], labels: Sequence[object]) -> pd.Series:
    """Replace each level by its label. A new value gets one that is refused as an unseen level."""

    def names(values: pd.Index) -> list[object]:
        where = dtypes.positions(values, recoding.as_index(levels))
        return [labels[i] if i >= 0 else f"unlabelled {value}" for i, value in zip(where, values)]

    return recoding.recode(series, names, levels=labels)


def _interaction(
    data: Preview, x: Node, *others: Node, drop: Node = _FALSE, sep: Node = _DOT
) -> Node:
    """Bind interaction(). Combinations that do not occur are dropped, whatever `drop` says."""
    parts = [unmarked(part) for part in (x, *others)]
    if any(isinstance(part, Const) for part in parts):
        raise FormulaError("interaction() takes columns.")
    return category(data, call("interaction", *parts, str(constant_value(sep))) if others else x)


def _learn_combinations(*args: Any) -> Node:
    """Label the combinations that occur, in R's order: the first category varies fastest.

    The arguments are the `Statistics` of each category, and then the separator.
    """
    *columns, separator = args
    parts = [x.node for x in columns]
    combined = call("combinations", *parts)
    seen = distinct_values(columns[0].of(combined).scan, [combined, *parts])
    observed = seen[combined].values
    levels = [seen[part].levels() for part in parts]
    values = map(recoding.as_index, zip(*observed))
    codes = np.array(list(map(dtypes.positions, values, levels)))  # (categories, combinations)
    order = np.lexsort(codes)
    words = (
        r_functions.as_r_text(category_levels)[at]
        for category_levels, at in zip(levels, codes[:, order])
    )
    names = list(map(separator.join, zip(*words)))
    if len(set(names)) < len(names):
        raise DataError(f"Joined by {separator!r}, two combinations read alike. Give another sep=.")
    tuples = observed[order].tolist()
    return call("labelled", combined, expression.constant(tuples), expression.constant(names))


def crossed(node: Node) -> tuple[Node, ...]:
    """Return the categories that an effect such as `a^b` combines, or else just the node."""
    return node.args if isinstance(node, Call) and node.function == "combinations" else (node,)


def _cross(*columns: pd.Series) -> pd.Series:
    """Return each row's tuple of values, as a `category`. It is missing if any value is.

    The levels are the tuples that occur, sorted so that the order of the rows does not matter.
    """
    coded = [dtypes.factorize(column, str(column.name)) for column in columns]
    complete = np.flatnonzero(np.all([column_codes.codes >= 0 for column_codes in coded], axis=0))
    key = np.zeros(len(complete), np.intp)
    for codes, values, _ in coded:  # numbering afresh at each step keeps the key from overflowing
        key, distinct = pd.factorize(key * len(values) + codes[complete])
    example = np.empty(len(distinct), np.intp)  # one row of each combination
    example[key] = complete
    order = np.lexsort(
        [_ranks(column_codes)[column_codes.codes[example]] for column_codes in reversed(coded)]
    )
    example = example[order]
    tuples = list(zip(*(values.take(codes[example]).tolist() for codes, values, _ in coded)))
    row_codes = np.full(len(columns[0]), -1)
    row_codes[complete] = order.argsort()[key]
    levels = pd.Index(tuples, object, tupleize_cols=False)
    return pd.Series(pd.Categorical.from_codes(row_codes, levels))


def _ranks(coded: dtypes.Coded) -> Array:
    """Return the place of each distinct value in the order that it would have as a level."""
    seen = DistinctValues(coded.values, order=coded.values if coded.ordered else None)
    return seen.levels().get_indexer(coded.values)


def _learn_common(g: Statistics, min_count: int = 10) -> Node:
    """Learn lump(): fix the levels that have at least `min_count` rows."""
    counts = g.counts()
    common = counts.index[counts >= whole_number(min_count, "min_count", 1)].tolist()
    if len(common) == len(counts):  # with no level to join, a new one is unseen as usual
        return call("lumped", g.node, None)
    return call(
        "lumped", g.node, Const(expression.Foreign(None, common, identity=frozenset(common)))
    )


def _lumped(series: pd.Series, common: Sequence[object] | None) -> pd.Series:
    """Replace each value that is not among the common ones by "(other)", new values too."""
    if common is None:
        return series
    codes, values, ordered = dtypes.factorize(series, str(series.name))
    stays = dtypes.positions(values, recoding.as_index(common)) >= 0
    stays &= values.astype(object) != OTHER_LEVEL
    levels = values[stays].astype(object).append(pd.Index([OTHER_LEVEL], dtype=object))
    lookup = np.append(np.where(stays, stays.cumsum() - 1, len(levels) - 1), -1)
    lumped = pd.Series(pd.Categorical.from_codes(lookup[codes], levels))
    return lumped if ordered else lumped.astype(object)  # plain labels are sorted as usual


register(
    PandasTerm(
        "factor",
        typed={
            **dict.fromkeys(("factor", "as.factor", "droplevels"), _factor),
            **dict.fromkeys(("ordered", "as.ordered"), _ordered),
            "relevel": _relevel,
        },
        shown="factor({0})",
        learn=_learn_labels,
        learned="labelled",
        is_fixed=lambda _: True,
        on_series=_labelled,
        kind="category",
        categories=(0,),
    ),
    Term(
        "interaction",
        typed={"interaction": _interaction},
        learn=_learn_combinations,
        reads=limits.TERMS,
        is_fixed=lambda _: True,
        kind="category",
        categories=(0,),
    ),
    PandasTerm("combinations", shown="^", on_series=_cross, kind="category"),
    PandasTerm(
        "lump",
        learn=_learn_common,
        learned="lumped",
        on_series=_lumped,
        kind="category",
        categories=(0,),
    ),
)
