"""Regression splines, whose knots are given or else lie at quantiles of the rows used.

    bs       B-splines, as in R and formulaic
    ns       R's natural cubic splines, which are straight beyond their bounds
    cr, cs   formulaic's natural cubic splines, each of which is 1 at one knot and 0 at the others
    cc       the cyclic form of those

All are computed as linear combinations of the few B-splines that are not zero in a row.

A basis is an array of the shape (columns, rows). To learn a spline is to fix its knots from the
`Statistics` of x on the fitted rows. The result is a node: a call that holds the knots as
constants, and so gives the same columns on any rows.
"""

import inspect
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
from formulaic.transforms import natural_cubic_spline
from numpy.lib.stride_tricks import sliding_window_view

from lsqformula import limits
from lsqformula.data.dtypes import Array
from lsqformula.errors import DataError, FormulaError, check_limit, whole_number
from lsqformula.formula import expression
from lsqformula.formula.expression import NONE, Call, Const, Node, call, constant_value, frozen
from lsqformula.formula.statistics import Statistics
from lsqformula.formula.terms import Basis, Term, polynomials, register

# Up to this many knots, comparing with each is quicker than a binary search.
_COMPARED_KNOTS = 128
_OUTSIDE = ("extend", "raise", "clip", "na", "zero")
# A basis function is at most about 1. Below this it is the rounding of an exact zero, which would
# otherwise pass for a column of its own.
_ZERO = 1e-13


def nonzero_b_splines(x: Array, knots: Array, degree: int) -> tuple[Array, Array]:
    """Return which B-splines are not zero at each x, and their values: both (degree + 1, rows).

    This is the Cox-de Boor recurrence. A spline of degree d + 1 mixes two of degree d:
    Bᵢ(x) ← ωᵢ·Bᵢ(x) + (1 - ωᵢ₊₁)·Bᵢ₊₁(x), where ωᵢ = (x - tᵢ) / (tᵢ₊d₊₁ - tᵢ). The knots t have
    `degree` extra at each end. Past the ends, the outer polynomials go on.
    """
    inner = knots[degree + 1 : len(knots) - degree - 1]
    if len(inner) <= _COMPARED_KNOTS:
        first = (x >= inner[:, None]).sum(axis=0, dtype=np.uint8).astype(np.intp)
    else:
        first = inner.searchsorted(x, "right")
    columns = first + np.arange(degree + 1)[:, None]
    past_knots = knots[1:].take(columns[:-1])  # the `degree` knots to the left of each x
    np.subtract(x, past_knots, out=past_knots)
    values = np.zeros((degree + 1, len(x)))
    values[0] = 1.0
    for d in range(1, degree + 1):  # the d splines of degree d - 1 give those of degree d
        spans = knots[d:] - knots[:-d]
        spans[spans == 0] = np.inf  # so that ω = 0 between tied knots
        shares = spans[degree - d + 1 :].take(columns[:d])
        np.divide(past_knots[-d:], shares, out=shares)
        shares *= values[:d]
        values[:d] -= shares
        values[1 : d + 1] += shares
    return columns, values


def dense(columns: Array, values: Array, width: int) -> Array:
    """Spread each row's nonzero values into an array of the shape (width, rows)."""
    out = np.zeros((width, values.shape[1]))
    np.put_along_axis(out, columns, values, axis=0)
    return out


# Learning the knots


def _knots(
    x: Statistics, df: Any, spare: int, knots: Any, bounds: tuple[Any, Any], distinct: bool = False
) -> tuple[float, ...]:
    """Return the lower bound, the inner knots and the upper bound.

    The inner knots are given, or else `df - spare` of them lie at evenly spaced quantiles, where
    `spare` is the number of columns that the basis has with none. Bounds default to the range.
    """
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
        inner = inner if distinct else _off_bounds(inner, low, high)
    else:
        inner = np.sort(np.asarray(knots, float).ravel())
    if not ((low <= inner) & (inner <= high)).all():
        raise DataError(
            f"Its knots must lie within {low:g} to {high:g}. Move them, or set lower_bound= and "
            "upper_bound=."
        )
    return (low, *inner.tolist(), high)


def _off_bounds(knots: Array, low: float, high: float) -> Array:
    """Move knots that ties put on a bound an eighth of the way to the next one, as R does."""
    for bound, nearest in ((low, np.min), (high, np.max)):
        tied = knots == bound
        if tied.any() and not tied.all():
            knots[tied] += (nearest(knots[~tied]) - bound) / 8
    return knots


def _bounds(lower: Any, upper: Any, both: Any) -> tuple[Any, Any]:
    """Return the bounds, from formulaic's two options or from R's Boundary.knots."""
    if both is None:
        return lower, upper
    if np.shape(both) != (2,) or lower is not None or upper is not None:
        raise FormulaError(
            "Boundary.knots= is two numbers, in place of lower_bound and upper_bound."
        )
    return min(both), max(both)


def _outside(extrapolation: Any) -> str:
    """Check the value of `extrapolation=`, which says what happens beyond the bounds."""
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
    intercept: Any = False,
    Boundary_knots: Any = None,
) -> Node:
    """Learn bs(), under both formulaic's and R's names for its options."""
    degree = polynomials.checked_degree(degree, 0)
    first = bool(include_intercept or intercept)
    all_knots = _knots(
        x, df, degree + first, knots, _bounds(lower_bound, upper_bound, Boundary_knots)
    )
    padded = frozen(np.pad(all_knots, degree, mode="edge"))
    return call("b_spline", x.node, padded, degree, first, _outside(extrapolation))


def _ns(
    x: Statistics,
    df: Any = None,
    knots: Any = None,
    intercept: Any = False,
    lower_bound: Any = None,
    upper_bound: Any = None,
    Boundary_knots: Any = None,
) -> Node:
    """Learn ns(). A knot on a bound is refused, as the end conditions need a gap there."""
    bounds = _bounds(lower_bound, upper_bound, Boundary_knots)
    all_knots = _knots(x, df, 1 + bool(intercept), knots, bounds)
    if all_knots[0] == all_knots[1] or all_knots[-2] == all_knots[-1]:
        raise DataError(
            "So many values are tied that a knot falls on a bound. Lower df, or give knots=."
        )
    return call("natural_spline", x.node, all_knots, bool(intercept))


def _cubic(cyclic: bool) -> Callable[..., Node]:
    """Return the `learn` of cr(), or of cc(). constraints="center" makes the curve sum to zero."""

    def learn(
        x: Statistics,
        df: Any = None,
        knots: Any = None,
        lower_bound: Any = None,
        upper_bound: Any = None,
        constraints: Any = None,
        extrapolation: Any = "extend",
    ) -> Node:
        """Check the arguments, and return the spline with its knots and constraints fixed.

        Each linear constraint removes a column, and so does joining the ends of a cycle, so both
        add a knot for a given `df`. "center" is the constraint that the curve's mean over the rows
        is 0.
        """
        if df is None and knots is None:
            raise FormulaError("Give df= or knots=.")
        centred = isinstance(constraints, str)
        if centred and constraints != "center":
            raise FormulaError("constraints= must be 'center' or a matrix.")
        rows = 0 if constraints is None else 1 if centred else len(np.atleast_2d(constraints))
        all_knots = _knots(
            x, df, 2 - rows - cyclic, knots, (lower_bound, upper_bound), distinct=True
        )
        if len(set(all_knots)) < len(all_knots):
            raise DataError("Its knots must differ from each other and from the bounds.")
        if len(all_knots) == 2 and not cyclic:
            raise FormulaError("With no knot between its bounds it is a line. Raise df.")
        outside = _outside(extrapolation)
        if centred:
            inside = "clip" if outside == "clip" else "extend"
            constraints = x.mean_of(lambda v: _cubic_spline(v, all_knots, cyclic, None, inside))
        matrix = None if constraints is None else frozen(np.atleast_2d(constraints))
        return call("cubic_spline", x.node, all_knots, cyclic, matrix, outside)

    return learn


def _is_fixed(node: Call) -> bool:
    """Return whether a spline was given its knots and bounds, and so learns nothing."""
    learn = expression.term_of(node).learn
    assert learn
    given = dict(zip(inspect.signature(learn).parameters, node.args))
    known = {key for key, arg in given.items() if isinstance(arg, Const) and arg != NONE}
    bounded = "Boundary_knots" in known or {"lower_bound", "upper_bound"} <= known
    is_centred = expression.is_text(given.get("constraints", NONE))
    return bounded and given["df"] == NONE and not is_centred


# Computing the columns


def _b_entries(
    x: Array, knots: tuple[float, ...], degree: int, first: bool, outside: str
) -> tuple[Array, Array]:
    """Return the B-splines that are not zero in each row, and their values.

    `outside` says what happens beyond the bounds. Without `first`, the first B-spline is numbered
    last, where the caller drops it.
    """
    beyond = (x < knots[0]) | (x > knots[-1])
    if outside == "raise" and beyond.any():
        raise FormulaError(
            "Some values lie beyond the spline's bounds. Pass another extrapolation=."
        )
    inside = x if outside == "extend" else x.clip(knots[0], knots[-1])
    columns, values = nonzero_b_splines(inside, np.array(knots, float), degree)
    if outside == "straight":  # along the tangent, where only the outermost two have a slope
        for rows, end, near in (x < knots[0], 0, degree + 1), (x > knots[-1], -1, -degree - 2):
            moved = degree * (x[rows] - knots[end]) / (knots[near] - knots[end])
            values[end, rows] -= moved
            values[-2 if end else 1, rows] += moved
    if outside in ("na", "zero"):
        values[:, beyond] = np.nan if outside == "na" else 0.0
    if not first:
        columns -= 1
        columns[0, columns[0] < 0] = len(knots) - degree - 2
    return columns, values


def _b_spline(x: Array, knots: tuple[float, ...], degree: int, first: bool, outside: str) -> Array:
    """Return the B-spline basis, of the shape (columns, rows)."""
    count = len(knots) - degree - 1
    basis = dense(*_b_entries(x, knots, degree, first, outside), count)
    return basis if first else basis[:-1]


def _combined(x: Array, knots: tuple[float, ...], weights: Array, outside: str) -> Array:
    """Return a combination of the cubic B-splines on some knots for each column of `weights`."""
    return weights.T @ _b_spline(x, _padded(knots), 3, True, outside)


def _padded(knots: tuple[float, ...]) -> tuple[float, ...]:
    """Repeat each end knot three more times, as cubic B-splines need."""
    return knots[:1] * 3 + knots + knots[-1:] * 3


def _cubic_spline(
    x: Array, knots: tuple[float, ...], cyclic: bool, constraints: Any, outside: str
) -> Array:
    """Return formulaic's cr() or cc() basis. It is dense, but mixes each row's four B-splines."""
    if cyclic and outside == "extend":
        beyond = (x < knots[0]) | (x > knots[-1])
        x = np.where(beyond, knots[0] + (x - knots[0]) % (knots[-1] - knots[0]), x)
    weights = _cardinal_weights(knots, cyclic, constraints)
    values = _combined(x, _joints(knots), weights, "straight" if outside == "extend" else outside)
    return np.multiply(values, np.abs(values) > _ZERO, out=values)


def _joints(knots: tuple[float, ...]) -> tuple[float, ...]:
    """Return the B-splines' knots. formulaic's cycle of two pieces has a kink: a triple knot."""
    return (knots[0], *knots[1:2] * 3, knots[2]) if len(knots) == 3 else knots


@lru_cache(maxsize=64)
def _cardinal_weights(knots: tuple[float, ...], cyclic: bool, constraints: Any) -> Array:
    """Return the weights that turn B-splines into formulaic's basis.

    Both are splines on the same knots. So if they agree at the Greville points, the means of three
    neighbouring knots, they agree everywhere.
    """
    state = {
        "lower_bound": knots[0],
        "upper_bound": knots[-1],
        "knots": list(knots),
        "cyclic": cyclic,
        "constraints": None if constraints is None else np.array(constraints),
    }
    padded = _padded(_joints(knots))
    centres = np.convolve(padded[1:-1], np.ones(3) / 3, "valid").clip(knots[0], knots[-1])
    wanted = np.array(list(natural_cubic_spline(centres, _state=state).values()))
    return np.linalg.solve(_b_spline(centres, padded, 3, True, "extend").T, wanted.T)


def _natural_spline(x: Array, knots: tuple[float, ...], first: bool) -> Array:
    """Return R's ns() basis: cubic splines with no curvature at the ends, and straight beyond."""
    return _combined(x, knots, _natural_weights(knots, first), "straight")


@lru_cache(maxsize=64)
def _natural_weights(knots: tuple[float, ...], first: bool) -> Array:
    """Return the combinations of cubic B-splines whose second derivative is zero at both ends.

    They are the null space of those two constraints, from a QR factorisation as in R.
    """
    padded = np.array(_padded(knots))
    count = len(knots) + 2
    splines = np.eye(count)[:, 0 if first else 1 :]
    curvature = np.zeros((2, count))
    # At each end, up to a positive factor, the second derivatives of the outermost three.
    for row, gaps in zip((curvature[0], curvature[1, ::-1]), (padded, -padded[::-1])):
        near, far = 1 / (gaps[4:6] - gaps[0])
        row[:3] = near, -near - far, far
    return splines @ np.linalg.qr((curvature @ splines).T, mode="complete")[0][:, 2:]


def _natural_entries(x: Array, knots: tuple[float, ...], first: bool) -> tuple[Array, Array]:
    """Return the natural splines that are not zero in each row: four, or six near the ends."""
    columns, weights = _natural_by_interval(knots, first)
    at, values = _b_entries(x, _padded(knots), 3, True, "straight")
    mixed = np.einsum("ekn,kn->en", weights.take(at[0], axis=2), values)
    return columns.take(at[0], axis=1), mixed


@lru_cache(maxsize=64)
def _natural_by_interval(knots: tuple[float, ...], first: bool) -> tuple[Array, Array]:
    """Return the natural splines that are not zero between each two knots, and their weights.

    The shapes are (splines, intervals) and (splines, 4 B-splines, intervals).
    """
    weights = sliding_window_view(_natural_weights(knots, first), 4, axis=0)
    used = weights.any(axis=2)
    columns = np.argsort(~used, axis=1, kind="stable")[:, : used.sum(axis=1).max()]
    weights = np.take_along_axis(weights, columns[:, :, None], axis=1)
    return columns.T.copy(), weights.transpose(1, 2, 0).copy()


def _has_first(node: Call) -> bool:
    """Return whether a B-spline basis includes its first column, and so sums to 1."""
    return bool(constant_value(node.args[3]))


register(
    Basis(
        "bs",
        learn=_bs,
        learned="b_spline",
        is_fixed=_is_fixed,
        compute=_b_spline,
        sparse=_b_entries,
        labels=lambda node, count: [str(k + (not _has_first(node))) for k in range(count)],
        spans_constant=_has_first,
        check=expression.at_most(2, limits.DEGREE),
    ),
    Basis(
        "ns",
        learn=_ns,
        learned="natural_spline",
        is_fixed=_is_fixed,
        compute=_natural_spline,
        sparse=_natural_entries,
        spans_constant=lambda node: bool(constant_value(node.args[2])),
    ),
    Basis(
        "cr",
        learn=_cubic(cyclic=False),
        learned="cubic_spline",
        is_fixed=_is_fixed,
        compute=_cubic_spline,
        spans_constant=lambda node: node.args[3] == NONE and node.args[4] != Const("zero"),
    ),
    Term("cs", learn=_cubic(cyclic=False), is_fixed=_is_fixed),
    Term("cc", learn=_cubic(cyclic=True), is_fixed=_is_fixed),
)
