"""Transforms that learn from the rows. Each returns a tree that holds what it learned."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from lsqformula import limits
from lsqformula.errors import DataError, FormulaError, check_limit, whole_number
from lsqformula.formula import bases
from lsqformula.formula.expression import Const, Node, call, frozen
from lsqformula.formula.statistics import Statistics

_OUTSIDE = ("extend", "raise", "clip", "na", "zero")


def _scale(x: Statistics, center: Any = True, scale: Any = True, ddof: Any = 1) -> Node:
    origin = (x.moments.mean if center else 0.0) if isinstance(center, bool) else float(center)
    node = call("subtract", x.node, origin)
    if scale is False:
        return node
    if scale is True:
        count, mean, squares, low, high = x.moments
        if low == high and center is True:
            raise DataError(f"It cannot be scaled, as it is {low:g} in every row. Remove the term.")
        scale = np.sqrt((squares + count * (mean - origin) ** 2) / (count - ddof))
    return call("divide", node, float(scale))


def _poly(x: Statistics, degree: Any = 1, raw: Any = False) -> Node:
    degree = checked_degree(degree)
    if raw:
        return call("powers", x.node, degree, 0.0, 1.0)
    recurrence = x.recurrence(degree)
    if recurrence is None:
        raise DataError(
            f"Degree {degree} needs at least {degree + 1} distinct values. Lower the degree."
        )
    return call("orthogonal", x.node, *frozen(recurrence))


def checked_degree(degree: Any, least: int = 1) -> int:
    degree = whole_number(degree, "The degree", least)
    check_limit(degree, limits.DEGREE, "The degree is {}", "A spline bends as much with less.")
    return int(degree)


def centred_powers(x: Statistics, degree: int) -> Node:
    """Powers of x shifted and scaled by short binary numbers, so that doing so is exact."""
    values = x.first_values()
    low, middle, high = np.quantile(values, [0.25, 0.5, 0.75]) if len(values) else np.zeros(3)
    grid = 2.0 ** np.floor(np.log2(high - low) - 2) if high > low else 0.0
    centre = np.round(middle / grid) * grid if grid else middle
    reach = np.abs(values - centre).max(initial=0.0)
    return call("powers", x.node, degree, float(centre), float(2.0 ** np.frexp(reach)[1]))


def _knots(
    x: Statistics, df: Any, spare: int, knots: Any, bounds: tuple[Any, Any], distinct: bool = False
) -> tuple[float, ...]:
    """Both bounds, around the given knots or `df - spare` at evenly spaced quantiles."""
    if df is not None and knots is not None:
        raise FormulaError("Give either df= or knots=.")
    low = x.moments.low if bounds[0] is None else float(bounds[0])
    high = x.moments.high if bounds[1] is None else float(bounds[1])
    count = 0 if knots is None else np.size(knots)
    if df is not None:
        count = whole_number(df, "df", max(spare, 1)) - spare
    check_limit(count, limits.BASIS_COLUMNS, "It has {} knots", "Use fewer.")
    if not low < high:
        raise DataError(f"A spline needs a range of values, not {low:g} to {high:g}.")
    if knots is None:
        inner = x.quantiles(np.linspace(0, 1, count + 2)[1:-1], low, high, distinct)
    else:
        inner = np.sort(np.asarray(knots, float).ravel())
    if not ((low <= inner) & (inner <= high)).all():
        raise DataError(
            f"Its knots must lie within {low:g} to {high:g}. Move them, or set lower_bound= and "
            "upper_bound=."
        )
    return (low, *inner.tolist(), high)


def _outside(extrapolation: Any) -> str:
    if extrapolation not in _OUTSIDE:
        raise FormulaError(f"extrapolation= must be one of {', '.join(_OUTSIDE)}.")
    return str(extrapolation)


def _bs(
    x: Statistics,
    df: Any = None,
    knots: Any = None,
    degree: Any = 3,
    include_intercept: Any = False,
    lower_bound: Any = None,
    upper_bound: Any = None,
    extrapolation: Any = "extend",
) -> Node:
    degree, first = checked_degree(degree, 0), bool(include_intercept)
    found = _knots(x, df, degree + first, knots, (lower_bound, upper_bound))
    padded = frozen(np.pad(found, degree, mode="edge"))
    return call("b_spline", x.node, padded, degree, first, _outside(extrapolation))


def _ns(
    x: Statistics,
    df: Any = None,
    knots: Any = None,
    intercept: Any = False,
    lower_bound: Any = None,
    upper_bound: Any = None,
) -> Node:
    found = _knots(x, df, 1 + bool(intercept), knots, (lower_bound, upper_bound))
    if found[0] == found[1] or found[-2] == found[-1]:
        raise DataError(
            "So many values are tied that a knot falls on a bound. Lower df, or give knots=."
        )
    return call("natural_spline", x.node, found, bool(intercept))


def _cubic(cyclic: bool) -> Callable[..., Node]:
    def learn(
        x: Statistics,
        df: Any = None,
        knots: Any = None,
        lower_bound: Any = None,
        upper_bound: Any = None,
        constraints: Any = None,
        extrapolation: Any = "extend",
    ) -> Node:
        if df is None and knots is None:
            raise FormulaError("Give df= or knots=.")
        centred = isinstance(constraints, str)
        if centred and constraints != "center":
            raise FormulaError("constraints= must be 'center' or a matrix.")
        rows = 0 if constraints is None else 1 if centred else len(np.atleast_2d(constraints))
        found = _knots(x, df, 2 - rows - cyclic, knots, (lower_bound, upper_bound), distinct=True)
        if len(set(found)) < len(found):
            raise DataError("Its knots must differ from each other and from the bounds.")
        outside = _outside(extrapolation)
        if centred:
            inside = "clip" if outside == "clip" else "extend"
            constraints = x.mean_of(lambda v: bases.cubic_spline(v, found, cyclic, None, inside))
        matrix = None if constraints is None else frozen(np.atleast_2d(constraints))
        return call("cubic_spline", x.node, found, cyclic, matrix, outside)

    return learn


def _quantile(x: Statistics, q: Any) -> Node:
    levels = np.asarray(q, float)
    if not ((levels >= 0) & (levels <= 1)).all():
        raise FormulaError("A quantile must lie between 0 and 1.")
    return Const(frozen(x.quantiles(levels.ravel()).reshape(levels.shape).tolist()))


def _variance(x: Statistics, ddof: Any) -> float:
    return float(np.divide(x.moments.squares, x.moments.rows - ddof))


def _center(x: Statistics) -> Node:
    return _scale(x, scale=False)


def _standardize(x: Statistics, center: Any = True, rescale: Any = True, ddof: Any = 0) -> Node:
    return _scale(x, center, rescale, ddof)


TRANSFORMS: dict[str, Callable[..., Node]] = {
    "center": _center,
    "scale": _scale,
    "standardize": _standardize,
    "poly": _poly,
    "bs": _bs,
    "ns": _ns,
    "cr": _cubic(cyclic=False),
    "cc": _cubic(cyclic=True),
}
SETTINGS = {name: list(inspect.signature(f).parameters)[1:] for name, f in TRANSFORMS.items()}
_REDUCTIONS: dict[str, Any] = {
    "mean": lambda x: Const(x.moments.mean),
    "min": lambda x: Const(x.moments.low),
    "max": lambda x: Const(x.moments.high),
    "var": lambda x, ddof: Const(_variance(x, ddof)),
    "std": lambda x, ddof: Const(_variance(x, ddof) ** 0.5),
    "quantile": _quantile,
}
LEARNERS: dict[str, Callable[..., Node]] = TRANSFORMS | _REDUCTIONS
