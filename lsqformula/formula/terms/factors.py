"""R's functions that make and rearrange categories: `factor`, `relevel`, `cut` and the like."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from lsqformula import limits
from lsqformula.data import dtypes
from lsqformula.errors import DataError, FormulaError, check_limit, listing, whole_number
from lsqformula.formula.evaluate import Preview
from lsqformula.formula.expression import (
    NONE,
    ONE,
    SEQUENCES,
    Call,
    Const,
    Node,
    call,
    constant,
    frozen,
    inputs,
    plain,
)
from lsqformula.formula.statistics import Statistics, moments_of
from lsqformula.formula.terms import Term, register
from lsqformula.formula.terms.categories import category, in_given_order, seen_levels, unmarked
from lsqformula.formula.terms.short_floats import as_stored

_NO, _YES, _DOT, _DIGITS = Const(False), Const(True), Const("."), Const(3)
_NA, _POLYNOMIAL = Const(np.nan), Const("contr.poly")
_MARGIN = 1e-3  # of the range, by which R's cut widens its outer intervals


def _factor(
    data: Preview,
    x: Node,
    levels: Node = NONE,
    labels: Node = NONE,
    exclude: Node = _NA,
    *,
    ordered: Node = _NO,
    contrasts: Node = NONE,
    spans_intercept: Node = ONE,
) -> Node:
    if exclude == NONE:
        x = call("missing.level", unmarked(x))
    elif pd.isna(plain(exclude)) is not True:
        raise FormulaError("exclude= takes NULL, to make NA a level. Leave other rows out first.")
    listed = frozen(plain(levels))
    if levels != NONE and not (isinstance(listed, tuple) and np.ndim(listed) == 1):
        levels, contrasts = NONE, levels  # factor(g, contr.sum) is C(g, contr.sum)
    if labels != NONE:
        x, levels = call("factor", unmarked(x), frozen(plain(levels)), frozen(plain(labels))), NONE
    contrasts = _POLYNOMIAL if plain(ordered) and contrasts == NONE else contrasts
    return category(data, x, contrasts, levels=levels, spans_intercept=spans_intercept)


def _ordered(data: Preview, x: Node, levels: Node = NONE, labels: Node = NONE) -> Node:
    return _factor(data, x, levels, labels, ordered=_YES)


def _relevel(data: Preview, x: Node, ref: Node) -> Node:
    marked = category(data, x)
    return call("C", *marked.args[:-1], Const(plain(ref)))


def _levels(x: Statistics) -> pd.Index:
    return seen_levels(x.scan, [x.node])[x.node].levels()


def _learn_labels(x: Statistics, given: Any, labels: Any) -> Node:
    levels = _levels(x) if given is None else in_given_order(_levels(x), given, keep_unused=True)
    if isinstance(labels, str):
        labels = tuple(f"{labels}{k + 1}" for k in range(len(levels)))
    if not isinstance(labels, tuple) or len(labels) != len(levels):
        raise DataError(
            f"labels= needs one label for each of the levels {listing(levels.tolist())}. Give "
            "levels= too, to say which is which."
        )
    return call("labelled", x.node, tuple(levels.tolist()), labels)


def _labelled(series: pd.Series, levels: Sequence[Any], labels: Sequence[Any]) -> pd.Series:
    codes, values, _ = dtypes.factorize(series, "factor")
    where = dtypes.positions(values, pd.Index(levels, tupleize_cols=False))
    names = [labels[i] if i >= 0 else f"unlabelled {value}" for i, value in zip(where, values)]
    return _categorical(codes, names, labels)


def _categorical(codes: dtypes.Array, names: Sequence[Any], first: Sequence[Any]) -> pd.Series:
    """The names at some codes, as a category whose levels start with `first`."""
    levels = pd.Index([*first, *names], tupleize_cols=False).unique()
    lookup = np.append(levels.get_indexer(pd.Index(names, tupleize_cols=False)), -1)
    return pd.Series(pd.Categorical.from_codes(lookup[codes], levels))


def _interaction(data: Preview, x: Node, *others: Node, drop: Node = _NO, sep: Node = _DOT) -> Node:
    parts = [unmarked(part) for part in (x, *others)]
    if any(isinstance(part, Const) for part in parts):
        raise FormulaError("interaction() takes columns.")
    return category(data, call("interaction", *parts, str(plain(sep))) if others else x)


def _learn_combinations(*args: Any) -> Node:
    """Label the combinations that occur, in R's order: the first category varies fastest."""
    parts, separator = [x.node for x in args[:-1]], args[-1]
    combined = call("combinations", *parts)
    seen = seen_levels(args[0].scan.needing(inputs(combined)), [combined, *parts])
    found, levels = seen[combined].values, [seen[part].levels() for part in parts]
    values = (pd.Index(column, tupleize_cols=False) for column in zip(*found))
    codes = np.array(list(map(dtypes.positions, values, levels)))
    order = np.lexsort(codes)
    words = (_words(level)[code] for level, code in zip(levels, codes[:, order]))
    names = list(map(separator.join, zip(*words)))
    if len(set(names)) < len(names):
        raise DataError(f"Joined by {separator!r}, two combinations read alike. Give another sep=.")
    return call("labelled", combined, constant(found[order].tolist()), constant(names))


def _words(values: pd.Index) -> dtypes.Array:
    """Values as R writes them, so that 2 and 2.0 read alike."""
    words = [
        str(v).upper() if isinstance(v, bool) else f"{v:.15g}" if isinstance(v, float) else str(v)
        for v in values.tolist()
    ]
    return np.array(words, object)


def _on_words(change: Callable[[str], Any], series: pd.Series) -> pd.Series:
    codes, values, _ = dtypes.factorize(series, str(series.name))
    return pd.Series(np.array([*map(change, _words(values)), None], object)[codes]).infer_objects()


def _of_text(name: str, change: Callable[[str], Any], kind: dtypes.Kind = "text") -> Term:
    typed = {name: lambda _, x: call(name, unmarked(x))}
    return Term(name, typed=typed, on_series=partial(_on_words, change), kind=kind, categories=(0,))


def _substr(series: pd.Series, start: int, stop: int) -> pd.Series:
    return _on_words(lambda word: word[max(int(start) - 1, 0) : max(int(stop), 0)], series)


def _cut(
    data: Preview,
    x: Node,
    breaks: Node,
    labels: Node = NONE,
    include_lowest: Node = _NO,
    right: Node = _YES,
    dig_lab: Node = _DIGITS,
    ordered_result: Node = _NO,
) -> Node:
    if data.kind(x) in ("date", "span"):
        raise FormulaError("cut() takes numbers. Take a part first, such as .dt.year or .dt.days.")
    x = x if data.precision(x) is float else as_stored(data, x)
    node = call("cut", x, breaks, labels, include_lowest, right, dig_lab)
    return category(data, node, _POLYNOMIAL) if plain(ordered_result) else node


def _learn_cut(
    x: Statistics, breaks: Any, labels: Any, include_lowest: Any, right: Any, digits: Any
) -> Node:
    low, high = x.moments.low, x.moments.high
    if isinstance(breaks, SEQUENCES):
        shown = edges = np.sort(np.asarray(breaks, float))
    else:
        count = whole_number(breaks, "The number of intervals", 2)
        check_limit(count, limits.COLUMNS, "It has {} intervals", "Use fewer.")
        shown = low + np.arange(count + 1) * ((high - low) / count)
        shown[[0, -1]] = low - _MARGIN * (high - low), high + _MARGIN * (high - low)
        edges = np.concatenate([[-np.inf], shown[1:-1], [np.inf]])  # new rows may lie further out
    if len(shown) < 2 or not (np.diff(shown) > 0).all():
        raise DataError(f"Its breaks, {listing(shown.tolist())}, must be distinct numbers.")
    names = _interval_names(
        shown, bool(right), bool(include_lowest), whole_number(digits, "dig.lab")
    )
    if labels is not None and labels is not False:
        names = frozen(labels)
        if not isinstance(names, tuple) or len(names) != len(edges) - 1:
            raise FormulaError(f"labels= needs one label for each of {len(edges) - 1} intervals.")
    settings = frozen(edges), bool(right), bool(include_lowest)
    bins = call("interval", x.node, *settings)
    if moments_of(x.scan, [bins])[0][1]:
        raise DataError(
            f"Its values run from {low:g} to {high:g}, and some are in no interval. Widen the "
            "breaks, as with -Inf and Inf, or set include.lowest=TRUE."
        )
    return bins if labels is False else call("named_interval", bins, names)


def _interval_names(edges: dtypes.Array, right: bool, closed: bool, digits: int) -> tuple[str, ...]:
    """R's labels, with as many digits as tell the breaks apart."""
    spelled = ([f"{edge + 0:.{k}g}" for edge in edges] for k in range(min(digits, 17), 18))
    words = next(words for words in spelled if len(set(words)) == len(words))
    pairs = [f"{a},{b}".replace("inf", "Inf") for a, b in pairwise(words)]
    names = [f"({pair}]" if right else f"[{pair})" for pair in pairs]
    if closed:
        names[0 if right else -1] = f"[{pairs[0 if right else -1]}]"
    return tuple(names)


def _interval(x: dtypes.Array, edges: Sequence[float], right: bool, closed: bool) -> dtypes.Array:
    """The number of each value's interval, from 1, or NaN if it is in none."""
    at = np.asarray(edges, x.dtype)
    number = at.searchsorted(x, "left" if right else "right")
    if closed:
        number[x == at[0 if right else -1]] = 1 if right else len(at) - 1
    return np.where((number > 0) & (number < len(at)), number, np.nan)


def _named_interval(number: pd.Series, names: Sequence[Any]) -> pd.Series:
    codes = np.nan_to_num(number.to_numpy(float, na_value=np.nan) - 1, nan=len(names))
    return _categorical(codes.astype(np.intp), [*names, "outside the breaks"], names)


def _only_levels(_: Call) -> bool:
    return True


register(
    Term(
        "factor",
        typed={
            **dict.fromkeys(("factor", "as.factor", "droplevels"), _factor),
            **dict.fromkeys(("ordered", "as.ordered"), _ordered),
            "relevel": _relevel,
        },
        shown="factor({0})",
        learn=_learn_labels,
        learned="labelled",
        is_fixed=_only_levels,
        on_series=_labelled,
        kind="category",
        categories=(0,),
    ),
    Term(
        "interaction",
        typed={"interaction": _interaction},
        learn=_learn_combinations,
        reads=limits.TERMS,
        is_fixed=_only_levels,
        kind="category",
        categories=(0,),
    ),
    Term(
        "cut",
        typed={"cut": _cut},
        shown="cut({0})",
        learn=_learn_cut,
        learned="named_interval",
        is_fixed=lambda node: isinstance(frozen(getattr(node.args[1], "value", 0)), tuple),
        on_series=_named_interval,
        kind=lambda _, node: "number" if node.args[2:3] == (_NO,) else "category",
    ),
    Term("interval", shown="{0}", compute=_interval, whole=True, compares=True),
    _of_text("as.character", str),
    _of_text("tolower", str.lower),
    _of_text("toupper", str.upper),
    _of_text("trimws", str.strip),
    _of_text("nchar", len, "number"),
    Term(
        "substr",
        typed={"substr": lambda _, x, start, stop: call("substr", x, plain(start), plain(stop))},
        on_series=_substr,
        kind="text",
    ),
)
