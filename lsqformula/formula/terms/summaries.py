"""Means, spreads and quantiles of the rows in use, and columns centred or scaled by them.

A node is an expression tree of columns, constants and calls, and a `Term` describes one function.
To bind a call is to turn what the user typed into a node, given a `Preview` of the data's types.
To learn it is to fix its constants from the `Statistics` of a column on the fitted rows.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from lsqformula.data.dtypes import SCAN_ROWS
from lsqformula.errors import DataError, FormulaError
from lsqformula.formula import scanning
from lsqformula.formula.expression import NONE, ONE, ZERO, Const, Node, call, constant_value, frozen
from lsqformula.formula.preview import Preview
from lsqformula.formula.statistics import Statistics
from lsqformula.formula.terms import Term, dates, register


def _scale(x: Statistics, center: Any = True, scale: Any = True, ddof: Any = 1) -> Node:
    """Learn (x - center) / scale. As in R, each is a number, True to learn it, or False.

    A learned scale is the root mean square about the centre, on N - ddof degrees of freedom.
    """
    origin = (x.moments.mean if center else 0.0) if isinstance(center, bool) else float(center)
    node = call("subtract", x.node, origin)
    if scale is False:
        return node
    if scale is True:
        count, mean, squares, low, high, _ = x.moments
        if low == high and center is True:
            raise DataError(f"It cannot be scaled, as it is {low:g} in every row. Remove the term.")
        scale = np.sqrt((squares + count * (mean - origin) ** 2) / (count - ddof))
    return call("divide", node, float(scale))


def _center(x: Statistics) -> Node:
    """Learn center(x), which is x less its mean."""
    return _scale(x, scale=False)


def _standardize(x: Statistics, center: Any = True, rescale: Any = True, ddof: Any = 0) -> Node:
    """Learn patsy's standardize(x), which is scale(x) with the SD over N and not N − 1."""
    return _scale(x, center, rescale, ddof)


def _quantile(x: Statistics, q: Any) -> Node:
    """Learn the quantiles at the probabilities `q`, as one constant or a vector of them."""
    if q is None:  # which is the median in pandas, and five values in R
        raise FormulaError("Say which quantiles, as in quantile(x, 0.5) or quantile(x, 0:4 / 4).")
    levels = np.asarray(q, float)
    if not ((levels >= 0) & (levels <= 1)).all():
        raise FormulaError("A quantile must lie between 0 and 1.")
    return Const(frozen(x.quantiles(levels.ravel()).reshape(levels.shape).tolist()))


def _extreme(pick: Callable[..., Any], x: Statistics) -> Node:
    """Learn the least or the greatest value, exactly even for integers too large for a float."""
    node = x.node
    value = pick(x.moments.low, x.moments.high)
    if not x.scan.sample_rows(1).table.is_large(node, value):
        return Const(value)
    extremes = scanning.collect(
        x.scan, lambda batch: pick(batch.integers(node), default=None), SCAN_ROWS
    )
    return Const(pick(extreme for extreme in extremes if extreme is not None))


def _variance(x: Statistics, ddof: Any) -> float:
    """Return the sum of squares about the mean, over N − ddof."""
    return float(np.divide(x.moments.squares, x.moments.rows - ddof))


def _spellings(name: str, make: Callable[..., Node]) -> dict[str, Callable[..., Node]]:
    """Return the names under which a summary is typed, such as mean, np.mean and np.nanmean."""
    return {prefix + name: make for prefix in ("", "np.", "np.nan")}


def _summary(name: str, learn: Callable[[Statistics], Node]) -> Term:
    """Return the Term of a summary such as `mean`, which becomes a constant when it is learned."""
    typed = _spellings(name, lambda _, x: call(name, x))
    return Term(name, typed=typed, learn=learn, kind=dates.kind_of_arguments, complete=True)


def _spread(name: str, power: float, *aliases: str) -> Term:
    """Return the Term of a power of the variance. pandas and R divide by N - 1, NumPy by N."""

    def make(default: Node, _: Preview, x: Node, ddof: Node | None = None) -> Node:
        return call(name, x, ddof or default)

    typed = _spellings(name, partial(make, ZERO))
    typed |= dict.fromkeys((name, *aliases), partial(make, ONE))
    return Term(
        name, typed=typed, learn=lambda x, ddof: Const(_variance(x, ddof) ** power), complete=True
    )


register(
    Term("center", learn=_center, affine=True),
    Term("scale", learn=_scale, affine=True),
    Term("standardize", learn=_standardize, affine=True),
    _summary("mean", lambda x: Const(x.moments.mean)),
    _summary("min", partial(_extreme, min)),
    _summary("max", partial(_extreme, max)),
    _spread("var", 1),
    _spread("std", 0.5, "sd"),
    Term(
        "quantile",
        typed={
            **_spellings(
                "quantile",
                lambda _, x, q=NONE, probs=NONE: call("quantile", x, probs if q == NONE else q),
            ),
            **_spellings("median", lambda _, x: call("quantile", x, 0.5)),
            "np.percentile": lambda _, x, q: call(
                "quantile", x, frozen(np.divide(constant_value(q), 100))
            ),
        },
        learn=_quantile,
        kind=dates.kind_of_arguments,
        complete=True,
    ),
)
