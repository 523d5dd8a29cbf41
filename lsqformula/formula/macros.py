"""What each function that users write means, in terms of the table in `functions`."""

import datetime
import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from lsqformula import limits
from lsqformula.data import dtypes
from lsqformula.data.dtypes import LABELS
from lsqformula.errors import FormulaError, check_limit, whole_number
from lsqformula.formula import functions, transforms
from lsqformula.formula.expression import (
    SEQUENCES,
    Call,
    Const,
    Foreign,
    Node,
    call,
    children,
    constant,
    describe,
    frozen,
    plain,
    walk,
)
from lsqformula.formula.functions import COMPARISONS, MICROSECONDS_A_DAY, ON_SERIES, ROWWISE, UFUNCS
from lsqformula.formula.operands import TIMES, Operands

# These say how a whole factor is used, so nothing can be computed from them.
OUTER = ("C", "offset")
_NONE, _ZERO, _ONE = Const(None), Const(0), Const(1)


def _count(node: Node, what: str, least: int = 1, most: int = limits.BASIS_COLUMNS) -> int:
    count = whole_number(plain(node) if isinstance(node, Const) else "a column", what, least)
    check_limit(count, most, f"{what} is {{}}", "Use a smaller one.")
    return count


def _category(
    data: Node, contrasts: Node = _NONE, *, levels: Node = _NONE, spans_intercept: Node = _ONE
) -> Node:
    if not all(isinstance(option, Const) for option in (contrasts, levels, spans_intercept)):
        raise FormulaError("C() takes one column. For the combinations of two, write C(a):C(b).")
    return call("C", data, contrasts, levels, spans_intercept)


def _hashed(data: Node, levels: Node, contrasts: Node = _NONE) -> Node:
    count = _count(levels, "levels", most=limits.COLUMNS)
    return _category(call("hashed", data, count), contrasts)


def _hinge(x: Node, knot: Node, *more: Node) -> Node:
    knots: list[Node] = []
    for node in (knot, *more):
        values: Any = plain(node) if isinstance(node, Const) else None
        listed = isinstance(values, SEQUENCES)
        _count(Const(len(knots) + (len(values) if listed else 1)), "The number of knots")
        knots += map(Const, frozen(values)) if listed else [node]
    dated = [Const(pd.Timestamp(k[0])) if _is_text(k) else k for k in knots]
    return _numeric("hinge", [x, *dated])


def _lag(x: Node, k: Node = _ONE) -> Node:
    steps = _count(k, "A lag", least=0, most=limits.LOOKBACK)
    return call("lag", x, steps) if steps else x


def _moving_average(x: Node, k: Node) -> Node:
    return call("moving_average", x, _count(k, "The length", most=limits.LOOKBACK))


def _lags(x: Node, M: Node) -> Node:
    return call("lags", *(call("lag", x, k + 1) for k in range(_count(M, "The memory"))))


def _fourier(period: Node, K: Node = _ONE) -> Node:
    length = period.value if isinstance(period, Const) else None
    harmonics = _count(K, "K")
    if not isinstance(length, int | float) or not 2 * harmonics <= length < float("inf"):
        raise FormulaError("fourier(period, K) needs a period, in steps, of at least 2K.")
    return call("fourier", call("phase"), length, harmonics)


def _log(x: Node, base: Node | None = None) -> Node:
    logs = [_numeric("log", [node]) for node in (x, base) if node is not None]
    return logs[0] if base is None else _numeric("divide", logs)


def _clip(
    x: Node, lower: Node = _NONE, upper: Node = _NONE, *, a_min: Node = _NONE, a_max: Node = _NONE
) -> Node:
    bounds = a_min if lower == _NONE else lower, a_max if upper == _NONE else upper
    return _numeric("clip", [x, *bounds])


def _unary(name: str, *fixed: Any) -> Callable[..., Node]:
    return lambda x: call(name, x, *fixed)


def _spread(name: str, default: Const) -> Callable[..., Node]:
    return lambda x, ddof=default: call(name, x, ddof)


def _diff(operands: Operands, x: Node, k: Node = _ONE) -> Node:
    earlier = call("lag", x, _count(k, "A lag", most=limits.LOOKBACK))
    return _operation("subtract", [x, earlier], operands)


def _isin(operands: Operands, x: Node, values: Node) -> Node:
    if not isinstance(values, Const) or not isinstance(listed := frozen(plain(values)), tuple):
        raise FormulaError("Test membership in a list of values, as in x.isin(['a', 'b']).")
    if operands.kind(x) in TIMES:
        x, listed = _exact(x), tuple(_exact(Const(value))[0] for value in listed)
    return call("isin", x, listed)


def _fillna(operands: Operands, x: Node, value: Node) -> Node:
    if operands.kind(x) in LABELS or operands.kind(value) in LABELS:
        return call("labels.fillna", x, value)
    return _numeric("fillna", [x, value])


def _days(operands: Operands, x: Node) -> Node:
    return _numeric("floor_divide", [_span(x, operands), Const(MICROSECONDS_A_DAY)])


def _seconds(operands: Operands, x: Node) -> Node:
    return _numeric("divide", [_span(x, operands), Const(1e6)])


def _span(x: Node, operands: Operands) -> Node:
    if operands.kind(x) not in ("span", "empty"):
        raise FormulaError(f"{describe(x)!r} holds no time spans. Subtract two columns of dates.")
    return _exact(x)


# These depend on what their arguments hold.
_TYPED: dict[str, Callable[..., Node]] = {
    **dict.fromkeys(("isin", "np.isin"), _isin),
    "diff": _diff,
    "fillna": _fillna,
    "dt.days": _days,
    "dt.total_seconds": _seconds,
}
_MACROS: dict[str, Callable[..., Node]] = {
    "I": lambda x: x,
    "as.numeric": lambda x: _numeric("positive", [x]),
    **dict.fromkeys(("C", "factor", "as.factor"), _category),
    "hashed": _hashed,
    "offset": lambda x: call("offset", x),
    "hinge": _hinge,
    "log": _log,
    "clip": _clip,
    "round": lambda x, decimals=_ZERO: _numeric("round", [x, decimals]),
    "c": lambda *values: Const(tuple(map(plain, values))),
    **dict.fromkeys(("isna", "is.na", "np.isnan", "pd.isna", "pd.isnull"), _unary("isna")),
    **dict.fromkeys(("notna", "pd.notna", "pd.notnull"), _unary("notna")),
    "np.nan_to_num": lambda x, *, nan=_ZERO: _numeric("fillna", [x, nan]),
    "lag": _lag,
    "lags": _lags,
    "moving_average": _moving_average,
    "trend": lambda: call("trend"),
    "elapsed": lambda: call("elapsed"),
    "fourier": _fourier,
    "np.percentile": lambda x, q: call("quantile", x, frozen(np.divide(plain(q), 100))),
    "sd": _spread("std", _ONE),
}
# Each reduction has three spellings. pandas' spread divides by N - 1, and NumPy's by N.
for _prefix, _ddof in (("", _ONE), ("np.", _ZERO), ("np.nan", _ZERO)):
    _MACROS |= {_prefix + name: _unary(name) for name in ("mean", "min", "max")}
    _MACROS |= {_prefix + name: _spread(name, _ddof) for name in ("std", "var")}
    _MACROS[_prefix + "median"] = _unary("quantile", 0.5)
    _MACROS[_prefix + "quantile"] = lambda x, q: call("quantile", x, q)
_MACROS |= {f"np.{name}": _MACROS[name] for name in ("clip", "round")}
_ALIASES = {"pmax": "maximum", "pmin": "minimum", "ifelse": "where", "ceiling": "ceil", "cs": "cr"}
_BARE = {"log2", "log10", "log1p", "exp", "exp2", "exp10", "expm1", "sqrt"}
_BARE |= {"abs", "sign", "floor", "sin", "cos", "tan", "tanh"}
NAMES = frozenset(
    {*_MACROS, *_TYPED, *_ALIASES, *_BARE, *transforms.TRANSFORMS, "Q", "np.where"}
    | {f"np.{name}" for name in UFUNCS}
)
REDUCTIONS = functions.REDUCTIONS | {"median"}
ROWWISE_METHODS = {"abs", "clip", "round", "isin", "isna", "notna", "isnull", "notnull"}
ROWWISE_METHODS |= {"astype", "where", "mask", "fillna"}
_COMPARING = {*COMPARISONS, "divide", "floor_divide"}


def method(
    name: str, x: Node, args: Sequence[Node], options: Mapping[str, Node], operands: Operands
) -> Node | None:
    """The node for a pandas method of x, if a built-in function does the same."""
    target = plain(args[0]) if len(args) == 1 and isinstance(args[0], Const) else None
    if name == "astype":
        numeric = any(target is t or target == t.__name__ for t in (float, int))
        function = "positive" if target in (float, "float") else "trunc"
        return _numeric(function, [x]) if numeric and operands.kind(x) != "text" else None
    if name in ("where", "mask"):
        if options or len(args) != 2 or isinstance(args[0], Const) or operands.kind(x) in LABELS:
            return None
        sides = (x, args[1]) if name == "where" else (args[1], x)
        return expand("where", [args[0], *sides], {}, operands)
    takes_axis = name in ("std", "var") and args
    if takes_axis or not set(options) <= {"ddof", "q", "lower", "upper", "decimals", "value"}:
        return None
    return expand(name.replace("null", "na"), [x, *args], options, operands)


def expand(
    name: str, args: Sequence[Node], options: Mapping[str, Node], operands: Operands
) -> Node:
    """The node for a call of a built-in function or operator."""
    _check_inner([*args, *options.values()])
    name = _ALIASES.get(name, name)
    if name in transforms.TRANSFORMS:
        return call(name, *_bound(name, transforms.TRANSFORMS[name], args, options))
    if _MACROS.get(name) not in (_category, _hashed):
        args = operands.with_dates(args)
    if name in _MACROS or name in _TYPED:
        macro = _MACROS.get(name) or partial(_TYPED[name], operands)
        _bound(name, macro, args, options)
        return macro(*args, **options)
    name = name.removeprefix("np.")
    arity = UFUNCS[name].nin if name in UFUNCS else 3 if name == "where" else 1
    if options or len(args) != arity:
        raise FormulaError(f"{name}() takes {arity} argument(s) here, without keywords.")
    return _operation(name, args, operands)


def _operation(name: str, args: Sequence[Node], operands: Operands) -> Node:
    """A function of numbers, or its counterpart for labels, dates or spans."""
    with_number = any(map(_is_number, args))
    if name in ("logical_and", "logical_or") and with_number:
        raise FormulaError("& and | join tests, not bits. For one bit, write x // 4 % 2.")
    if name == "add" and any(map(_is_text, args)):
        return foreign(Foreign(None, _concatenate), args, {})
    compared = args if name in COMPARISONS else args[1:] if name == "where" else ()
    if any(operands.kind(arg) in LABELS for arg in compared):
        return _on_labels(name, args, operands)
    values = [arg.value for arg in args if isinstance(arg, Const)]
    if len(values) == len(args) and any(operands.kind(arg) in TIMES for arg in args):
        return constant(UFUNCS[name](*(np.array([value], object) for value in values))[0])
    if name not in (*_COMPARING, "add", "subtract", "remainder") or with_number:
        return _numeric(name, args)
    kinds = [operands.kind(arg) for arg in args]
    if not any(kind in TIMES for kind in kinds) or (name == "divide" and kinds[1] != "span"):
        return _numeric(name, args)
    exact = _numeric(name, list(map(_exact, args)))
    mark = "date_at" if kinds.count("date") == 1 else "span_of"
    return exact if name in _COMPARING else call(mark, exact)


def _exact(node: Node) -> Node:
    """A date, a span or a number of days, in microseconds."""
    if isinstance(node, Call) and node.function in ("date_at", "span_of"):
        return node.args[0]
    return _numeric("microseconds", [node])


def _on_labels(name: str, args: Sequence[Node], operands: Operands) -> Node:
    if name.startswith(("less", "greater")):
        for arg in args:
            operands.check_alphabetical(arg)
        args = list(map(operands.as_fitted, args))
    elif name != "where" and any(map(_is_number, args)):
        dtype = operands.categories(args[0]) or operands.categories(args[1])
        if dtype is not None and dtype.categories.dtype.kind in "iuf":
            return _numeric(name, args)  # so that text in new rows is refused, not just unequal
    return folded(Call(f"labels.{name}", tuple(args)))


def _concatenate(a: Any, b: Any) -> Any:
    return operator.add(*(v.astype(object) if isinstance(v, pd.Series) else v for v in (a, b)))


def _is_text(node: Node) -> bool:
    return isinstance(node, Const) and isinstance(node.value, str)


def _is_number(node: Node) -> bool:
    return isinstance(node, Const) and type(node.value) in (int, float)


def _bound(
    name: str, function: Callable[..., Any], args: Sequence[Node], options: Mapping[str, Node]
) -> list[Any]:
    signature = inspect.signature(function)
    try:
        bound = signature.bind(*args, **options)
    except TypeError as error:
        hint = " To compare two values, use np.maximum or np.minimum."
        hint = hint if name.endswith(("max", "min")) else ""
        raise FormulaError(f"{name}({', '.join(signature.parameters)}): {error}.{hint}") from None
    bound.apply_defaults()
    return list(bound.arguments.values())


def _check_inner(args: Sequence[Node]) -> None:
    for node in args:
        if isinstance(node, Call) and node.function in OUTER:
            raise FormulaError(f"{node.function}() must be the outermost call of its factor.")


def _numeric(name: str, args: Sequence[Node]) -> Node:
    return folded(Call(name, tuple(_number(a) if isinstance(a, Const) else a for a in args)))


def _number(node: Const) -> Const:
    value = node.value
    if isinstance(value, datetime.date | datetime.timedelta):
        series = pd.Series([value])
        return Const(float(dtypes.to_numbers(series, dtypes.kind_of(series, ""), "")[0]))
    if isinstance(value, Foreign | str | tuple):
        name = value.name or "A value" if isinstance(value, Foreign) else repr(value)
        raise FormulaError(
            f"{name} is neither a column nor a single number. If it has a value for each row, "
            "add it to the frame as a column."
        )
    return node


def foreign(function: Foreign, args: Sequence[Node], options: Mapping[str, Node]) -> Node:
    """The node for a call of the caller's own function."""
    _check_inner([*args, *options.values()])
    return folded(Call(function, tuple(args), tuple(options.items())))


def folded(node: Node) -> Node:
    """A call of constants, replaced by its value."""
    if not isinstance(node, Call) or not all(isinstance(c, Const) for c in children(node)):
        return node
    args = [plain(part) for part in walk(node) if isinstance(part, Const)]
    if isinstance(node.function, Foreign):
        options = dict(zip((key for key, _ in node.options), args[len(node.args) :]))
        return constant(node.function.value(*args[: len(node.args)], **options))
    if node.function in ROWWISE and node.function != "hinge":
        floats = [a if node.function == "round" or a is None else np.float64(a) for a in args]
        with np.errstate(all="ignore"):
            value = float(ROWWISE[node.function](*floats))
        whole = all(isinstance(a, int) for a in args) and value.is_integer()
        return Const(int(value) if whole else value)
    if node.function in ("in_zone", "as_span"):
        return constant(ON_SERIES[node.function](pd.Series(args[:1]), *args[1:])[0])
    if node.function in ON_SERIES or node.function == "hinge":
        raise FormulaError(f"{node.function.removeprefix('labels.')} needs a column here.")
    return node
