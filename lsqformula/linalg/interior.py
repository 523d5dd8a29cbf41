"""The exact minimum of a piecewise-linear loss on rows that are in memory.

The task is to minimise  θᵀPθ/2 + cᵀθ + Σ max(low·r, high·r)  with r = y - Xθ. Its dual gives each
row a multiplier a between `low` and `high`, with Xᵀa = Pθ + c. A primal-dual interior point method
(Mehrotra's) solves both at once, and each of its steps is one weighted least squares solve.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from lsqformula.errors import DataError
from lsqformula.linalg import products
from lsqformula.linalg.precise import EPS, Array

_MOST_STEPS = 300
# The duality gap, as a share of the loss, at which only rounding is left.
_GAP = 1e-14
# How much of the way to a bound a step may go.
_TO_BOUNDARY = 0.9995
# Residuals are clipped at this multiple of the typical one, so that outliers cost no digits.
_REACH = 1e4
# A row this small a share of which lies outside some rows' span is in that span.
_DEPENDENT = 1e-9


class Kinks(NamedTuple):
    """Rows whose loss has slope `low` below a residual of zero, and `high` above."""

    x: Array  # (columns, rows)
    y: Array
    low: Array
    high: Array

    def loss(self, residuals: Array) -> float:
        return float(np.maximum(self.low * residuals, self.high * residuals).sum())


class Quadratic(NamedTuple):
    """The penalty θᵀ·curvature·θ/2 + slope·θ."""

    curvature: Array
    slope: Array

    def at(self, theta: Array) -> float:
        return float(theta @ (self.curvature @ theta / 2 + self.slope))


class Optimum(NamedTuple):
    theta: Array
    gain: float  # how far the objective lies below its value at θ = 0
    loss: float  # of the rows at θ = 0, with outliers clipped


def minimise(rows: Kinks, penalty: Quadratic | None = None, *, vertex: bool = False) -> Optimum:
    """The optimum. If it is not unique, `vertex` picks one that passes through the most rows."""
    width, sizes = len(rows.x), np.abs(rows.y)
    penalty = penalty or Quadratic(np.zeros((width, width)), np.zeros(width))
    reach = _REACH * (np.quantile(sizes[sizes > 0], 0.75) if sizes.any() else 1.0)
    while True:
        near = rows._replace(y=rows.y.clip(-reach, reach))
        theta, touched = _follow_path(near, penalty)
        # A clipped row counts by its sign alone, which is right while the fit stays clear of it.
        if (np.abs(theta @ rows.x[:, sizes > reach]) < reach / 2).all():
            break
        reach *= _REACH
    start = near.loss(near.y)

    def gain(theta: Array) -> float:
        return start - near.loss(near.y - theta @ near.x) - penalty.at(theta)

    exact, free = _through(near, theta, touched)
    if free.size:
        exact = _to_vertex(near, exact, free) if vertex else _to_floor(near, penalty, exact, free)
    if gain(exact) >= gain(theta) - 100 * _GAP * start:
        theta = exact
    return Optimum(theta, gain(theta), start)


def _follow_path(rows: Kinks, penalty: Quadratic) -> tuple[Array, Array]:
    """θ at the end of the central path, and a mask of the rows that the fit passes through."""
    x, y, span = rows.x, rows.y, rows.high - rows.low
    typical = float(np.abs(y) @ span / span.sum()) or 1.0
    enough = _GAP * (rows.loss(y) + typical * span.sum() / _REACH)
    # `room` is each multiplier's distance from its low and its high bound, and `parts` are the
    # negative and positive parts of its residual. At the optimum their products vanish.
    share = (-rows.low / span).clip(1e-3, 1 - 1e-3)
    room = np.stack([share, 1 - share]) * span
    parts = np.stack([-y, y]).clip(0) + typical * np.median(span) / 4 / np.maximum(room, EPS * span)
    parts = np.minimum(parts, np.stack([-y, y]).clip(0) + 10 * typical)
    theta, unmet = np.zeros(len(x)), 1.0
    for _ in range(_MOST_STEPS):
        gap = float(np.vdot(room, parts))
        if gap <= enough and unmet <= _DEPENDENT:
            return theta, room.min(axis=0) / span > np.abs(y - theta @ x) / typical
        newton = _Newton(rows, penalty, theta, room, parts)
        _, d_room, d_parts, length = newton.step(0.0)
        reached = float(np.vdot(room + length * d_room, parts + length * d_parts))
        centre = (reached / gap) ** 3 * gap / room.size
        d_theta, d_room, d_parts, length = newton.step((centre - d_room * d_parts) / room)
        theta, unmet = theta + length * d_theta, unmet * (1 - length)
        room, parts = room + length * d_room, parts + length * d_parts
    raise DataError("The minimum of the loss was not found. Rescale the columns or the weights.")


class _Newton:
    """The optimality conditions, linearised at one point and reduced to normal equations."""

    def __init__(
        self, rows: Kinks, penalty: Quadratic, theta: Array, room: Array, parts: Array
    ) -> None:
        self.x, self.room, self.parts = rows.x, room, parts
        self.ratios = parts / room
        self.weights = 1 / (self.ratios[0] + self.ratios[1])
        self.residuals = rows.y - theta @ rows.x
        self.excess = rows.x @ (rows.low + room[0]) - penalty.curvature @ theta - penalty.slope
        cross = products.cross(rows.x * np.sqrt(self.weights)) + penalty.curvature
        # Where the optimum is not unique the system ends singular; this keeps it definite.
        cross[np.diag_indices_from(cross)] *= 1 + 16 * EPS * len(cross)
        cross[np.diag_indices_from(cross)] += EPS**2 * cross.trace()
        self.factor = lapack.dpotrf(cross)[0]

    def step(self, aim: Array | float) -> tuple[Array, Array, Array, float]:
        """The changes that bring room·parts to room·aim, and how much of them stays in bounds."""
        target = self.residuals if isinstance(aim, float) else self.residuals + aim[0] - aim[1]
        d_theta = lapack.dpotrs(self.factor, self.x @ (self.weights * target) + self.excess)[0]
        change = self.weights * (target - d_theta @ self.x)
        d_room = np.stack([change, -change])
        d_parts = aim - self.parts - self.ratios * d_room
        steepest = -min((d_room / self.room).min(), (d_parts / self.parts).min())
        return d_theta, d_room, d_parts, _TO_BOUNDARY / max(steepest, _TO_BOUNDARY)


def _through(rows: Kinks, theta: Array, touched: Array) -> tuple[Array, Array]:
    """θ moved to pass exactly through the touched rows, and the directions that they leave free."""
    x = rows.x[:, touched]
    left, values, right = np.linalg.svd(x, full_matrices=x.shape[1] < len(x))
    rank = np.count_nonzero(values > _DEPENDENT * values.max(initial=0))
    theta = theta + left[:, :rank] @ (right[:rank] @ (rows.y[touched] - theta @ x) / values[:rank])
    return theta, left[:, rank:]


def _to_floor(rows: Kinks, penalty: Quadratic, theta: Array, free: Array) -> Array:
    """The least point in the free directions, where the loss is linear and the penalty curves."""
    slopes = np.where(rows.y > theta @ rows.x, rows.high, rows.low)
    downhill = (rows.x @ slopes - penalty.curvature @ theta - penalty.slope) @ free
    curvature = free.T @ penalty.curvature @ free
    return theta + free @ np.linalg.lstsq(curvature, downhill, _DEPENDENT)[0]


def _to_vertex(rows: Kinks, theta: Array, free: Array) -> Array:
    """Move in each free direction, where the loss is flat, as far as the nearest row."""
    residuals = rows.y - theta @ rows.x
    along, floor = free.T @ rows.x, _DEPENDENT * np.linalg.norm(rows.x, axis=0)
    taken = np.zeros((len(along), len(along)))
    for i in range(len(along)):
        direction = np.eye(len(along))[np.argmin((taken**2).sum(axis=0))]
        direction -= (taken @ direction) @ taken
        slopes = direction @ along
        moving = np.flatnonzero(np.abs(slopes) > floor)
        if not len(moving):
            break
        row = moving[np.abs(residuals[moving] / slopes[moving]).argmin()]
        distance = residuals[row] / slopes[row]
        theta, residuals = theta + distance * (free @ direction), residuals - distance * slopes
        normal = along[:, row] - (taken @ along[:, row]) @ taken
        taken[i] = normal / np.linalg.norm(normal)
    return theta
