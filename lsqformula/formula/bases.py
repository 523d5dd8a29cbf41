"""Functions that turn one column into several, a row of the result for each.

Their constants are learned in `transforms`; here they are arguments.
"""

from functools import lru_cache
from typing import Any

import numpy as np
from formulaic.transforms import basis_spline, natural_cubic_spline

from lsqformula.data.dtypes import Array


def hinge(x: Array, *knots: Any, out: Array | None = None) -> Array:
    knots = tuple(k for knot in knots for k in (knot if isinstance(knot, tuple) else [knot]))
    at = knots[0]
    if len(knots) > 1:
        at = np.stack([np.atleast_1d(knot) for knot in np.broadcast_arrays(*knots)])
    excess = np.subtract(x, at, out=out)
    return excess.clip(0.0, np.inf, out=excess)


def powers(x: Array, degree: int, centre: float, scale: float) -> Array:
    """t, t², ... for t = (x - centre) / scale."""
    out = np.empty((degree, len(x)))
    np.divide(x - centre, scale, out=out[0])
    for k in range(1, degree):
        np.multiply(out[k - 1], out[0], out=out[k])
    return out


def orthogonal(x: Array, centres: tuple[float, ...], norms: tuple[float, ...]) -> Array:
    """Orthonormal polynomials, by their three-term recurrence."""
    out = np.empty((len(centres), len(x)))
    before: Any = 0.0
    current: Any = 1 / norms[0]
    for row, centre, norm, next_norm in zip(out, centres, norms, norms[1:]):
        np.subtract(x, centre, out=row)
        row *= current
        row -= norm * before
        row /= next_norm
        before, current = current, row
    return out


def b_spline(x: Array, knots: tuple[float, ...], degree: int, first: bool, outside: str) -> Array:
    state = {"lower_bound": knots[0], "upper_bound": knots[-1], "knots": list(knots)}
    columns = basis_spline(
        x, degree=degree, include_intercept=first, extrapolation=outside, _state=state
    )
    return np.array(list(columns.values())).reshape(len(columns), len(x))


def cubic_spline(
    x: Array, knots: tuple[float, ...], cyclic: bool, constraints: Any, outside: str
) -> Array:
    state = {
        "lower_bound": knots[0],
        "upper_bound": knots[-1],
        "knots": list(knots),
        "cyclic": cyclic,
        "constraints": None if constraints is None else np.array(constraints),
    }
    # NaN would index past the last knot.
    columns = natural_cubic_spline(
        np.nan_to_num(x, nan=knots[0]), extrapolation=outside, _state=state
    )
    return np.where(np.isfinite(x), list(columns.values()), np.nan)


def natural_spline(x: Array, knots: tuple[float, ...], first: bool) -> Array:
    """R's ns(): cubic B-splines with no curvature at the ends, and straight beyond them."""
    spline = _natural(knots, first)
    inside = np.clip(x, knots[0], knots[-1])
    values = spline(inside).T
    beyond = np.flatnonzero(x != inside)
    values[:, beyond] += spline(inside[beyond], 1).T * (x - inside)[beyond]
    return values


@lru_cache(maxsize=64)
def _natural(knots: tuple[float, ...], first: bool) -> Any:
    from scipy.interpolate import BSpline  # slow to import, and only ns() needs it

    padded = np.pad(knots, 3, mode="edge")
    splines = np.eye(len(knots) + 2)[:, 0 if first else 1 :]
    curvature = BSpline(padded, splines, 3)([knots[0], knots[-1]], 2)
    return BSpline(padded, splines @ np.linalg.qr(curvature.T, mode="complete")[0][:, 2:], 3)


def fourier(step: Array, period: float, harmonics: int) -> Array:
    angles = np.arange(1, harmonics + 1)[:, None] * step % period * (2 * np.pi / period)
    waves = np.stack([np.sin(angles), np.cos(angles)], axis=1).reshape(2 * harmonics, len(step))
    # The sine at half the period is zero at every step.
    return np.delete(waves, -2, axis=0) if 2 * harmonics == period else waves


def fields(function: Any, constants: list[Any], count: int) -> tuple[list[str], bool]:
    """The labels of a function's columns, and whether they sum to the constant."""
    if function == "fourier":
        names = [f"{wave}{k + 1}" for k in range(constants[2]) for wave in ("sin", "cos")]
        return names if count == len(names) else names[:-2] + names[-1:], False
    first, spans = int(function in ("orthogonal", "cubic_spline", "natural_spline", "lags")), False
    if function == "b_spline":
        first, spans = int(not constants[3]), constants[3]
    elif function == "cubic_spline":
        spans = constants[3] is None and constants[4] != "zero"
    elif function == "natural_spline":
        spans = constants[2]
    return [str(first + i) for i in range(count)], bool(spans)
