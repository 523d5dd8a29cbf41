"""R's vectors, conversions, and functions of numbers and text, where NumPy has none like them.

A node is an expression tree of columns, constants and calls, and a `Term` describes one function.
To bind a call is to turn what the user typed into a node, given a `Preview` of the data's types.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from lsqformula import limits
from lsqformula.data import dtypes
from lsqformula.data.dtypes import LABELS, Array, Kind
from lsqformula.errors import DataError, FormulaError, check_limit
from lsqformula.formula import expression, recoding
from lsqformula.formula.expression import NONE, ONE, ZERO, Const, Node, call, numeric
from lsqformula.formula.preview import Preview
from lsqformula.formula.terms import Arithmetic, PandasTerm, Term, arithmetic, categories, register

_SIX = Const(6)
_ROOT_2_PI = np.sqrt(2 * np.pi)
_SEQ_SLACK = 1e-10  # of a step, as in R, so that rounding does not drop the last value


def _vector(*values: Any) -> Const:
    """Join single values and vectors into one constant vector."""
    parts = (
        part if isinstance(part, tuple) else (part,) for part in map(expression.frozen, values)
    )
    return Const(tuple(value for part in parts for value in part))


def _c(_: Preview, *values: Node) -> Node:
    """Bind c(...). If it holds a value such as median(x), it is joined once that is learned."""
    known = all(isinstance(value, Const) for value in values)
    return _vector(*map(expression.constant_value, values)) if known else call("c", *values)


def _seq(_: Preview, start: Node, to: Node, by: Node = ONE, length_out: Node = NONE) -> Node:
    """Bind seq(), to the constant vector that it gives."""
    first, last, step = (
        expression.constant_value(start),
        expression.constant_value(to),
        expression.constant_value(by),
    )
    if length_out != NONE:
        count = expression.count_of(length_out, "length.out")
        return Const(expression.frozen(np.linspace(first, last, count)))
    if not step or (last - first) / step < 0:
        raise FormulaError("by= must lead from the first value to the last.")
    steps = (last - first) / step + _SEQ_SLACK
    check_limit(steps, limits.RANGE, "A sequence has {} values", "Use a shorter one.")
    return Const(expression.frozen(first + step * np.arange(int(steps) + 1)))


def _round(_: Preview, x: Node, digits: Node = ZERO, *, decimals: Node = ZERO) -> Node:
    """Bind round(), whose second argument is `digits` in R and `decimals` in pandas."""
    return numeric("nearest", x, digits if decimals == ZERO else decimals)


def _nearest(x: Array, digits: Any) -> Array:
    """Round as R does: to whichever neighbour is nearer as it is stored, or else the even one."""
    scale = 10.0 ** np.floor(digits + 0.5)
    steps = np.floor(x * scale)
    down, up = steps / scale, np.ceil(x * scale) / scale
    return np.where((x - down < up - x) | ((x - down == up - x) & (steps % 2 == 0)), down, up)


def _signif(x: Array, digits: Any) -> Array:
    """Round to so many significant digits."""
    places = np.maximum(digits, 1) - 1 - np.floor(np.log10(np.abs(np.where(x == 0, 1.0, x))))
    scale = 10.0 ** np.abs(places)
    return np.where(places >= 0, np.rint(x * scale) / scale, np.rint(x / scale) * scale)


def _special(name: str, function: str, shift: float = 0.0, **typed: Callable[..., Node]) -> Term:
    """Return the Term that computes a function of `scipy.special` at x + shift."""

    def compute(x: Array) -> Array:
        from scipy import special  # slow to import

        return getattr(special, function)(x + shift)

    return Term(name, typed=typed or {name: lambda _, x: numeric(name, x)}, compute=compute)


def _standard(x: Node, mean: Node, sd: Node) -> Node:
    """Return the node for (x - mean) / sd."""
    return x if (mean, sd) == (ZERO, ONE) else numeric("divide", numeric("subtract", x, mean), sd)


def _pnorm(_: Preview, x: Node, mean: Node = ZERO, sd: Node = ONE) -> Node:
    """Bind the normal distribution function, Φ((x − mean) / sd)."""
    return numeric("pnorm", _standard(x, mean, sd))


def _qnorm(_: Preview, x: Node, mean: Node = ZERO, sd: Node = ONE) -> Node:
    """Bind the normal quantile function, mean + sd·Φ⁻¹(x)."""
    z = numeric("qnorm", x)
    return z if (mean, sd) == (ZERO, ONE) else numeric("add", mean, numeric("multiply", sd, z))


def _dnorm(_: Preview, x: Node, mean: Node = ZERO, sd: Node = ONE) -> Node:
    """Bind the normal density, φ((x − mean) / sd) / sd."""
    return numeric("divide", numeric("dnorm", _standard(x, mean, sd)), sd)


def _range(_: Preview, *args: Node) -> Node:
    """Bind R's range of a column, or Python's range of numbers."""
    if len(args) == 1 and not isinstance(args[0], Const):
        return call("c", call("min", *args), call("max", *args))
    return expression.constant(range(*map(expression.constant_value, args)))


def _conversion(function: str, *constants: Node) -> Callable[..., Node]:
    """Return the `typed` of a conversion: parse any labels, then call a function of numbers."""

    def make(data: Preview, x: Node) -> Node:
        return numeric(function, call("parsed", x) if data.kind(x) in LABELS else x, *constants)

    return make


def _parsed(series: pd.Series) -> pd.Series:
    """Read labels as the numbers that they spell. Refuse any other, which R would make NA."""
    codes, values, _ = dtypes.factorize(series, str(series.name))
    if values.inferred_type == "string":
        numbers = pd.to_numeric(values, errors="coerce").to_numpy(float, na_value=np.nan)
        if not np.isnan(numbers[codes[codes >= 0]]).any():
            return pd.Series(np.append(numbers, np.nan)[codes])
    if series.name is None and values.inferred_type == "string":
        raise DataError(
            f"Its input has labels such as {values[0]!r}, which are not numbers. To number the "
            "intervals of cut(), give it labels=FALSE."
        )
    name = str(series.name)
    return pd.Series(dtypes.to_numbers(series, dtypes.kind_of(series, name), name))


# Text


def as_r_text(values: pd.Index) -> Array:
    """Write values as R does, so that True is "TRUE", and 2 and 2.0 are both "2"."""

    def write(value: object) -> str:
        if isinstance(value, bool):
            return str(value).upper()
        return f"{value:.15g}" if isinstance(value, float) else str(value)

    return np.array(list(map(write, values.tolist())), object)


def _map_text(change: Callable[[str], object], series: pd.Series) -> pd.Series:
    """Apply a function to the text of each value. A missing value stays missing."""

    def changed(values: pd.Index) -> Array:
        return np.array(list(map(change, as_r_text(values))), object)

    return recoding.recode(series, changed).infer_objects()


def _typed_substr(_: Preview, x: Node, start: Node, stop: Node) -> Node:
    """Bind substr(), whose positions must be constants."""
    return call("substr", x, *map(expression.constant_value, (start, stop)))


def _substr(series: pd.Series, start: int, stop: int) -> pd.Series:
    """Return the characters from `start` to `stop`, counted from 1 and both included."""
    return _map_text(lambda word: word[max(int(start) - 1, 0) : max(int(stop), 0)], series)


def _text_term(name: str, change: Callable[[str], object], kind: Kind = "text") -> Term:
    """Return the Term of a function such as `tolower`, which changes each value's text."""
    return PandasTerm(
        name,
        typed={name: lambda _, x: call(name, categories.unmarked(x))},
        on_series=partial(_map_text, change),
        kind=kind,
        categories=(0,),
    )


register(
    Term("c", typed={"c": _c, "seq": _seq, "range": _range}, learn=_vector, reads=0, complete=True),
    PandasTerm(
        "parsed",
        shown="as.numeric({0})",
        on_series=_parsed,
        typed={
            **dict.fromkeys(("as.numeric", "as.double"), _conversion("positive")),
            "as.integer": _conversion("trunc"),
            "as.logical": _conversion("not_equal", ZERO),
        },
    ),
    Arithmetic(
        "nearest",
        typed={"round": _round},
        shown="round({0}, {1})",
        compute=_nearest,
        exact=arithmetic.keeping_integers(_nearest),
    ),
    Term(
        "signif",
        typed={"signif": lambda _, x, digits=_SIX: numeric("signif", x, digits)},
        compute=_signif,
    ),
    _special("plogis", "expit"),
    _special("qlogis", "logit"),
    _special("pnorm", "ndtr", pnorm=_pnorm),
    _special("qnorm", "ndtri", qnorm=_qnorm),
    Term("dnorm", typed={"dnorm": _dnorm}, compute=lambda z: np.exp(-z * z / 2) / _ROOT_2_PI),
    _special("gamma", "gamma"),
    _special("lgamma", "gammaln"),
    _special("factorial", "gamma", 1.0),
    _text_term("as.character", str),
    _text_term("tolower", str.lower),
    _text_term("toupper", str.upper),
    _text_term("trimws", str.strip),
    _text_term("nchar", len, "number"),
    PandasTerm("substr", typed={"substr": _typed_substr}, on_series=_substr, kind="text"),
)
