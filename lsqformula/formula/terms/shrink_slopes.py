"""`shrink_slopes(a, b, ...)`: ridge regression on standardised columns, weighed by REML.

It suits many columns that each say little, or that all say much the same.

A function in a term's `typed` *binds* a call: it checks what the user typed, and returns an
expression node. Its `factor` then learns from the rows a *coding*, which is that node's columns.
"""

import numpy as np

from lsqformula import limits
from lsqformula.data.dtypes import LABELS, Array
from lsqformula.errors import FormulaError
from lsqformula.formula import expression
from lsqformula.formula.coding import Coding
from lsqformula.formula.expression import Call, Const, Node, call, describe
from lsqformula.formula.learn_factors import Factor, FactorLearner
from lsqformula.formula.preview import Preview
from lsqformula.formula.terms import Basis, FactorTerm, categories, register
from lsqformula.formula.terms.missing import name_of
from lsqformula.formula.terms.shrink import unmarked


def _typed_slopes(data: Preview, *inputs: Node) -> Node:
    """Bind shrink_slopes(a, b, ...), whose inputs must be numeric columns. Drop any repeats."""
    if not inputs or any(isinstance(x, Const) for x in inputs):
        raise FormulaError(
            "shrink_slopes() takes columns, as in shrink_slopes(a, b, c), and chooses its penalty."
        )
    for x in inputs:
        if categories.is_marked(x) or data.kind(x) in LABELS:
            name = describe(unmarked(x))
            raise FormulaError(
                f"shrink_slopes() needs numbers, but {name} is a category. Write shrink({name}) "
                "beside it."
            )
    return call("shrink_slopes", *dict.fromkeys(inputs))


def _scale(sample: Array) -> tuple[float, ...]:
    """Return the mean and standard deviation of a sorted sample, and the bounds to clip at.

    Those lie a whole range beyond each end. Nearer ones would upset slopes that cancel.
    """
    low, values, high = sample[0], sample[1:-1], sample[-1]
    width = high - low
    unit = width or 1.0  # keeps the squares of large values in range
    spread = unit * (np.std((values - low) / unit) or 1.0)
    return expression.frozen(np.array([values.mean(), spread, low - width, high + width]))


def _standardised(scales: tuple[tuple[float, ...], ...], *inputs: Array) -> Array:
    """Clip and standardise each input, by what `_scale` found for it."""
    mean, spread, low, high = np.transpose(scales)[:, :, None]
    return (np.clip(inputs, low, high) - mean) / spread


def _slopes_factor(name: str, node: Call, learner: FactorLearner) -> Factor:
    """Code shrink_slopes(): a column for each input, standardised as in the training rows."""
    scales = tuple(_scale(learner.statistics(x).sorted_sample()) for x in node.args)
    learned = learner.expressions.shared(call("standardised", Const(scales), *node.args))
    fields = list(map(name_of, node.args))
    name = name if len(fields) < 3 else f"shrink_slopes({fields[0]}, ...)"  # in every label
    return Factor((Coding(learned, name, np.arange(len(fields)), fields),))


register(
    FactorTerm(
        "shrink_slopes",
        typed={"shrink_slopes": _typed_slopes},
        reads=limits.TERMS,
        factor=_slopes_factor,
        factor_learns=True,
        penalty=lambda _: (),  # only the size of its slopes
    ),
    Basis("standardised", compute=_standardised, penalty=lambda _: ()),
)
