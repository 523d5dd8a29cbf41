"""The rescaling by which each level's curve in `s(x, by=g)` has knots on its own range.

Each level's range of x is mapped to the interval from 0 to 1, and the knots are placed there. So
the levels share one basis and one penalty matrix, wherever their rows lie. Users do not type these
functions.

A node is an expression tree of columns, constants and calls. `learn` puts the ranges into one as
constants, from a pass over the fitted rows.
"""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from lsqformula.data import dtypes
from lsqformula.data.dtypes import Array, agree_to_nine_digits
from lsqformula.formula import expression, recoding, scanning
from lsqformula.formula.evaluate import Batch
from lsqformula.formula.expression import Call, Node, call
from lsqformula.formula.learn_factors import FactorLearner
from lsqformula.formula.terms import PandasTerm, Term, register

_BLOCK_ROWS = 1 << 18


def learn(x: Node, group: Node, learner: FactorLearner) -> Node:
    """Return the expression for x as a share of its level's range.

    A level with one value of x gets the share 0 everywhere, so its curve is flat. An unseen level
    gets the range of all the rows.
    """
    overall = learner.statistics(x).sorted_sample()[[0, -1]]  # which also checks the values
    levels = learner.levels(group)

    def extremes(batch: Batch) -> Array:
        """Return each level's greatest values of −x and of x."""
        values = scanning.single_column(batch, x)
        codes = batch.codes(group, levels)
        greatest = np.full((2, len(levels)), -np.inf)
        np.maximum.at(greatest[0], codes, -values)
        np.maximum.at(greatest[1], codes, values)
        return greatest

    merge: Callable[[Array, Array], Array] = np.maximum
    negated_lows, highs = scanning.summarise(learner.scan, extremes, merge, _BLOCK_ROWS)
    maps = [*map(_start_and_width, -negated_lows, highs), _start_and_width(*overall)]
    number = call("level_number", group, tuple(levels.tolist()))
    return call("share_of_range", x, number, expression.frozen(maps))


def _start_and_width(low: float, high: float) -> tuple[float, float]:
    """Describe a range. One without any width gets an infinite one, which maps every x to 0."""
    varies = low < high and not agree_to_nine_digits(low, high)
    return (low, high - low) if varies else (0.0, np.inf)


def unscaled(node: Node) -> Node:
    """Return the x of an expression that `learn` made, or else the node itself."""
    return node.args[0] if isinstance(node, Call) and node.function == "share_of_range" else node


def _level_number(series: pd.Series, levels: Sequence[object]) -> pd.Series:
    """Return each value's position among the levels, or −1 if it is not one of them."""
    known = recoding.as_index(levels)
    return recoding.recode(series, lambda values: dtypes.positions(values, known), missing=-1)


def _share_of_range(x: Array, number: Array, maps: tuple[tuple[float, float], ...]) -> Array:
    """Return (x − start)/width, by the pair in `maps` for each row's level."""
    start, width = np.transpose(maps).take(number.astype(np.intp), axis=1)
    return (x - start) / width


register(
    PandasTerm("level_number", shown="{0}", on_series=_level_number, categories=(0,)),
    Term("share_of_range", shown="{0}", compute=_share_of_range),
)
