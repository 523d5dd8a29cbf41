"""Categories as factors: `C(g, contrasts)`, `hashed`, a bare column of labels, and fixest's `i`.

All but `i` are bound to the node C(data, contrasts, levels, spans_intercept, base, first), where
`first` is the level that `relevel` puts first. Its levels are those that occur in the rows used.

A node is an expression tree of columns, constants and calls, and a `Term` describes one function.
To bind a call is to turn what the user typed into a node, given a `Preview` of the data's types.

To code a category is to choose its columns. A `Factor` has them in full, with one for each level,
and reduced by one, for use beside an intercept. The `FactorLearner` knows the levels.
"""

from dataclasses import replace
from typing import Any, TypeGuard

import numpy as np
import pandas as pd
from formulaic.transforms.hashed import md5_to_int

from lsqformula import limits
from lsqformula.data import dtypes, misread
from lsqformula.data.dtypes import LABELS
from lsqformula.errors import DataError, FormulaError, listing
from lsqformula.formula import contrasts, expression, recoding
from lsqformula.formula.coding import Coding
from lsqformula.formula.expression import NONE, ONE, Call, Const, Node, call, constant_value
from lsqformula.formula.learn_factors import Factor, FactorLearner
from lsqformula.formula.levels import ADDED_LEVELS
from lsqformula.formula.preview import Preview
from lsqformula.formula.scanning import Scan
from lsqformula.formula.terms import FactorTerm, PandasTerm, register

_CHECKED_ROWS = 200
_NO_SETTINGS = (NONE, NONE, ONE, NONE, NONE)


def category(
    _: Preview,
    data: Node,
    contrasts: Node = NONE,
    *,
    levels: Node = NONE,
    spans_intercept: Node = ONE,
    base: Node = NONE,
    contr: Node = NONE,
) -> Call:
    """Bind C(data, ...). Around another C(), it keeps the settings that it does not give."""
    settings = [contrasts if contr == NONE else contr, levels, spans_intercept, base, NONE]
    if not all(isinstance(setting, Const) for setting in settings):
        raise FormulaError("C() takes one column. For the combinations of two, write C(a):C(b).")
    if is_marked(data):
        data, *inner = data.args
        if levels != NONE:
            inner[-1] = NONE  # new levels undo a relevel()
        settings = [old if new == NONE else new for old, new in zip(inner, settings)]
    return call("C", data, *settings)


def is_marked(node: Node) -> TypeGuard[Call]:
    """Return whether a node is C(g), or a call such as factor(g) that is bound to it."""
    return isinstance(node, Call) and node.function == "C"


def unmarked(node: Node) -> Node:
    """Return the g of a C(g) that is another function's argument, or else the node itself."""
    if not is_marked(node):
        return node
    if node.args[1:] != _NO_SETTINGS:
        raise FormulaError("Give levels, baselines and contrasts in the outermost call.")
    return node.args[0]


def _factor(name: str, node: Call, learner: FactorLearner) -> Factor:
    """Code C(...): in full as indicators, and beside an intercept by its contrasts.

    The levels are first put in the user's order. A matrix of contrasts has the same columns with an
    intercept or without.
    """
    data = node.args[0]
    contrast, given_levels, spans_intercept, base, first = map(constant_value, node.args[1:])
    levels = learner.levels(data)
    contrast = None if contrast is None else contrasts.as_contrast(contrast)
    if given_levels is not None:
        levels = in_given_order(levels, given_levels, contrasts.fixes_levels(contrast))
    if first is not None:
        at = contrasts.reference(first, levels)
        levels = levels[[at, *range(at), *range(at + 1, len(levels))]]
    if base is not None:
        contrast = contrasts.treatment(contrast, levels[contrasts.reference(base, levels)])

    def reduced() -> tuple[Coding]:
        return (contrasts.reduced(contrast, data, name, levels),)

    if contrast is not None and contrasts.is_matrix(contrast):  # it has the same columns always
        codings = reduced()
        return Factor(codings, (lambda: codings) if spans_intercept else None)
    full = contrasts.indicators(data, name, levels)
    named = None if contrast is None else contrasts.named_baseline(contrast, levels)
    if named is not None or first is not None:
        full = replace(full, baseline=named or 0)
    return Factor((full,), reduced if spans_intercept else None)


def in_given_order(seen: pd.Index, given: object, keep_unused: bool) -> pd.Index:
    """Return the levels that were found, in the order in which the user listed them."""
    levels = recoding.as_index(given) if isinstance(given, expression.SEQUENCES) else None
    if levels is None or not levels.is_unique:
        raise FormulaError("levels= must be a list of distinct values.")
    where = dtypes.positions(seen, levels)
    if (where < 0).any():
        raise DataError(
            f"It has {listing(seen[where < 0].tolist())} outside its levels=. Add them, or leave "
            "those rows out."
        )
    return levels if keep_unused else levels[np.sort(where)]


def bare_factor(name: str, node: Node, learner: FactorLearner) -> Factor:
    """Code labels that no C() marks as a category, unless they look like a badly read column."""
    if not learner.scan.already_checked:
        _check_labels(name, node, learner.levels(node), learner.seen[node].rows, learner.scan)
    return _factor(name, call("C", node, *_NO_SETTINGS), learner)


def _check_labels(name: str, node: Node, levels: pd.Index, rows: int, scan: Scan) -> None:
    """Refuse labels that are numbers or dates read as text, identifiers, or misspelt twins.

    Each would fit without complaint, with a column for every value, and be wrong. The tests are in
    `misread`. They get the levels, the number of `rows` used, and a sample of the text.
    """
    if isinstance(node, Call) and node.function == "missing.level":
        node = node.args[0]
        levels = levels[~levels.isin(ADDED_LEVELS)]
    is_bare_column = isinstance(node, expression.Column) and node.name == name
    term = misread.quoted(name) if is_bare_column else name
    is_mixed = levels.inferred_type.startswith("mixed")
    if is_mixed and is_bare_column and scan.kind(name) == "category":
        misread.check_labelled_numbers(levels, name, term)
    texts = [column for column in expression.column_names(node) if scan.kind(column) == "text"]
    if not (texts and len(levels)):
        return
    batch = scan.sample_rows(_CHECKED_ROWS)
    if batch.table.kind(node) != "text":
        return
    codes, values, _ = batch.table.coded(expression.Column(texts[0]))
    codes = batch.of(codes)
    examples = values[codes[codes >= 0]].tolist()
    if isinstance(node, expression.Column):
        misread.check_bare_text(levels, examples, rows, node.name, term)
    elif misread.is_misread(examples):  # even if it was filled or trimmed on the way
        misread.check_bare_text(levels, [], rows, texts[0], term)
    misread.check_spellings(levels, name, term)


def _hashed(preview: Preview, data: Node, levels: Node, contrasts: Node = NONE) -> Node:
    """Bind hashed(g, levels), a category of so many buckets that each value is hashed into."""
    count = expression.count_of(levels, "levels", most=limits.COLUMNS)
    return category(preview, call("hashed", data, count), contrasts)


def _buckets(series: pd.Series, count: int) -> pd.Series:
    """Return each value's bucket, from the MD5 hash of its text as formulaic computes it."""

    def buckets(values: pd.Index) -> dtypes.Array:
        return np.array([md5_to_int(str(value)) % count for value in values], int)

    return recoding.recode(series, buckets, missing=0)


def _typed_i(_: Preview, g: Node, times: Node = NONE, ref: Node = NONE) -> Node:
    """Bind i(g, times, ref), and keep the text of g and `times` for the names of the columns."""
    is_column = times == NONE or not isinstance(times, Const)
    if isinstance(g, Const) or not is_column or not isinstance(ref, Const):
        raise FormulaError(
            "i() takes a column of levels, perhaps a column of numbers, and the levels to leave "
            "out by name, as in i(period, treated, ref=5)."
        )
    return call("i", g, times, ref, expression.describe(g), expression.describe(times))


def _i_factor(name: str, node: Call, learner: FactorLearner) -> Factor:
    """Code i(): an indicator for each level, perhaps times a number, named as `period[3]:treated`.

    Only the levels named in `ref` are left out. If none is, and the columns would sum to the
    intercept, the first is.
    """
    g, times = node.args[:2]
    ref, label, multiplier = map(constant_value, node.args[2:])
    named = [] if ref is None else list(ref) if isinstance(ref, expression.SEQUENCES) else [ref]
    levels = learner.levels(g, named)
    all_levels = contrasts.indicators(g, label, levels)

    def without(places: list[Any]) -> Coding:
        return replace(all_levels, picks=np.delete(np.arange(len(levels)), places))

    kept = without(
        [contrasts.baseline(contrasts.treatment(None, level), levels, name) for level in named]
    )
    if times == NONE:
        return Factor((kept,), None if named else lambda: (without([0]),))
    row = learner.one_row
    if row.table.kind(times) in LABELS or np.ndim(row.stored(times)) != 1:
        raise FormulaError(
            f"{multiplier} must be one column of numbers. For a category, name the level that "
            f"counts, as in {multiplier} == 'yes'."
        )
    return Factor((kept, Coding(times, multiplier)))


register(
    FactorTerm("C", typed={"C": category}, factor=_factor, categories=(0,)),
    PandasTerm(
        "hashed",
        typed={"hashed": _hashed},
        on_series=_buckets,
        check=expression.at_most(1, limits.COLUMNS),
    ),
    FactorTerm("i", typed={"i": _typed_i}, factor=_i_factor, categories=(0,)),
)
