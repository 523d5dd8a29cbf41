"""An interior point method for piecewise-linear losses, on rows that are in memory.

The task is to minimise  θᵀPθ/2 + cᵀθ + Σ max(low·r, high·r)  with r = y − Xθ. For the quantile q,
low = q − 1 and high = q, and there is no penalty. The dual gives each row a multiplier a between
`low` and `high`, with Xᵀa = Pθ + c.

Mehrotra's (1992) predictor-corrector method solves both problems at once, and each of its steps is
one weighted least squares solve. Without a penalty, this is the Frisch-Newton algorithm of Portnoy
and Koenker (1997). The method only approaches the optimum, so a last step puts the fit exactly
through the rows that it touches, which are those whose residual tends to zero.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from lsqformula.errors import DataError
from lsqformula.linalg import products
from lsqformula.linalg.precise import EPS, Array

NOT_FOUND = "The minimum of the loss was not found. Rescale the columns or the weights."

_MOST_STEPS = 300
# The duality gap, as a share of the loss, at which only rounding is left.
_GAP = 1e-14
# How much of the way to a bound a step may go.
_TO_BOUNDARY = 0.9995
# Responses are clipped at this multiple of the typical one, so that outliers cost no digits.
_CLIP = 1e4
# A row this small a share of which lies outside some rows' span is in that span.
_DEPENDENT = 1e-9


class KinkedRows(NamedTuple):
    """Rows whose loss has the derivative `low` at negative residuals, and `high` at positive."""

    x: Array  # (columns, rows)
    y: Array  # (rows,), as are `low` and `high`
    low: Array
    high: Array

    def loss(self, residuals: Array) -> float:
        """Return Σ max(low·r, high·r)."""
        return float(np.maximum(self.low * residuals, self.high * residuals).sum())


class Quadratic(NamedTuple):
    """The penalty θᵀPθ/2 + cᵀθ."""

    hessian: Array  # P
    linear: Array  # c

    def at(self, theta: Array) -> float:
        """Return the penalty's value."""
        return float(theta @ (self.hessian @ theta / 2 + self.linear))


class Optimum(NamedTuple):
    """The result of `minimise`."""

    theta: Array
    gain: float  # how far the objective lies below its value at θ = 0
    loss: float  # of the rows at θ = 0, with outliers clipped


def minimise(
    rows: KinkedRows, penalty: Quadratic | None = None, *, vertex: bool = False
) -> Optimum:
    """Minimise the rows' loss plus any penalty.

    If the optimum is not unique, `vertex` picks one that passes through as many rows as possible,
    as the simplex method would.
    """
    width = len(rows.x)
    penalty = penalty or Quadratic(np.zeros((width, width)), np.zeros(width))
    sizes = np.abs(rows.y)
    limit = _CLIP * (np.quantile(sizes[sizes > 0], 0.75) if sizes.any() else 1.0)
    while True:
        clipped = rows._replace(y=rows.y.clip(-limit, limit))
        theta, touched = _follow_central_path(clipped, penalty)
        # A clipped row counts by its sign alone, which is right while the fit stays clear of it.
        if (np.abs(theta @ rows.x[:, sizes > limit]) < limit / 2).all():
            break
        limit *= _CLIP
    loss_at_zero = clipped.loss(clipped.y)

    def gain(theta: Array) -> float:
        return loss_at_zero - clipped.loss(clipped.y - theta @ clipped.x) - penalty.at(theta)

    exact, free = _interpolate(clipped, theta, touched)
    if free.size and vertex:
        exact = _move_to_vertex(clipped, exact, free)
    elif free.size:
        exact = _minimise_on_face(clipped, penalty, exact, free)
    if gain(exact) >= gain(theta) - 100 * _GAP * loss_at_zero:
        theta = exact
    return Optimum(theta, gain(theta), loss_at_zero)


def _follow_central_path(rows: KinkedRows, penalty: Quadratic) -> tuple[Array, Array]:
    """Take predictor-corrector steps until the duality gap vanishes.

    Return θ, and a mask of the rows that the fit passes through. Two positive (2, rows) arrays hold
    the state. `slacks` is each multiplier's distance from its low and its high bound, and `parts`
    is the negative and the positive part of its residual, r⁻ and r⁺ in r = r⁺ − r⁻. The gap is the
    sum of their products, each of which is zero at the optimum.
    """
    x, y = rows.x, rows.y
    span = rows.high - rows.low
    typical = float(np.abs(y) @ span / span.sum()) or 1.0
    tolerance = _GAP * (rows.loss(y) + typical * span.sum() / _CLIP)

    # Start at θ = 0, with multipliers near 0 and with products of similar size.
    share = (-rows.low / span).clip(1e-3, 1 - 1e-3)
    slacks = np.stack([share, 1 - share]) * span
    padding = typical * np.median(span) / 4 / np.maximum(slacks, EPS * span)
    parts = np.stack([-y, y]).clip(0) + np.minimum(padding, 10 * typical)
    theta = np.zeros(len(x))
    infeasibility = 1.0  # the share that is left of the start's error in Xᵀa = Pθ + c

    for _ in range(_MOST_STEPS):
        gap = float(np.vdot(slacks, parts))
        if gap <= tolerance and infeasibility <= _DEPENDENT:
            # The fit touches a row if its multiplier, and not its residual, is clear of zero.
            return theta, slacks.min(axis=0) / span > np.abs(y - theta @ x) / typical
        newton = _NewtonSystem(rows, penalty, theta, slacks, parts)
        # The predictor aims for a gap of zero. The less it gains, the more the corrector centres.
        _, d_slacks, d_parts, length = newton.step(0.0)
        predicted = float(np.vdot(slacks + length * d_slacks, parts + length * d_parts))
        barrier = (predicted / gap) ** 3 * gap / slacks.size
        d_theta, d_slacks, d_parts, length = newton.step((barrier - d_slacks * d_parts) / slacks)
        theta = theta + length * d_theta
        slacks = slacks + length * d_slacks
        parts = parts + length * d_parts
        infeasibility *= 1 - length
    raise DataError(NOT_FOUND)


class _NewtonSystem:
    """The optimality conditions, linearised at one point and reduced to normal equations.

    `slacks` holds each multiplier's distances from its two bounds, and `parts` the negative and
    positive parts of each residual. Both are (2, rows). Eliminating them leaves

        (XᵀWX + P)·Δθ = XᵀW·target + (Xᵀa − Pθ − c),

    where a row's weight is 1/Σ(part/slack). One Cholesky factor serves the predictor and the
    corrector.
    """

    def __init__(
        self, rows: KinkedRows, penalty: Quadratic, theta: Array, slacks: Array, parts: Array
    ) -> None:
        self.x = rows.x
        self.slacks = slacks
        self.parts = parts
        self.ratios = parts / slacks
        self.weights = 1 / (self.ratios[0] + self.ratios[1])
        self.residuals = rows.y - theta @ rows.x
        multipliers = rows.low + slacks[0]
        self.infeasibility = rows.x @ multipliers - penalty.hessian @ theta - penalty.linear
        cross = products.cross(rows.x * np.sqrt(self.weights)) + penalty.hessian
        # Where the optimum is not unique the system ends singular; this keeps it definite.
        cross[np.diag_indices_from(cross)] *= 1 + 16 * EPS * len(cross)
        cross[np.diag_indices_from(cross)] += EPS**2 * cross.trace()
        self.factor = lapack.dpotrf(cross)[0]

    def step(self, aim: Array | float) -> tuple[Array, Array, Array, float]:
        """Solve for the step that brings each product slack·part to slack·aim.

        Return the changes in θ, the slacks and the parts, and the share of that step, at most 1,
        which keeps the slacks and parts positive.
        """
        target = self.residuals if isinstance(aim, float) else self.residuals + aim[0] - aim[1]
        rhs = self.x @ (self.weights * target) + self.infeasibility
        d_theta = lapack.dpotrs(self.factor, rhs)[0]
        d_multipliers = self.weights * (target - d_theta @ self.x)
        d_slacks = np.stack([d_multipliers, -d_multipliers])
        d_parts = aim - self.parts - self.ratios * d_slacks
        steepest = -min((d_slacks / self.slacks).min(), (d_parts / self.parts).min())
        return d_theta, d_slacks, d_parts, _TO_BOUNDARY / max(steepest, _TO_BOUNDARY)


def _interpolate(rows: KinkedRows, theta: Array, touched: Array) -> tuple[Array, Array]:
    """Move θ as little as will put the fit exactly through the touched rows.

    Also return, as orthonormal columns, the directions in which those rows leave θ free.
    """
    x = rows.x[:, touched]
    left, values, right = np.linalg.svd(x, full_matrices=x.shape[1] < len(x))
    rank = np.count_nonzero(values > _DEPENDENT * values.max(initial=0))
    residuals = rows.y[touched] - theta @ x
    theta = theta + left[:, :rank] @ (right[:rank] @ residuals / values[:rank])
    return theta, left[:, rank:]


def _minimise_on_face(rows: KinkedRows, penalty: Quadratic, theta: Array, free: Array) -> Array:
    """Minimise along the columns of `free`, which keep the fit through the rows that it touches.

    The loss is linear in those directions and the penalty quadratic, so one Newton step is exact.
    """
    multipliers = np.where(rows.y > theta @ rows.x, rows.high, rows.low)
    downhill = (rows.x @ multipliers - penalty.hessian @ theta - penalty.linear) @ free
    hessian = free.T @ penalty.hessian @ free
    return theta + free @ np.linalg.lstsq(hessian, downhill, _DEPENDENT)[0]


def _move_to_vertex(rows: KinkedRows, theta: Array, free: Array) -> Array:
    """Move θ along the free directions, where the loss is flat, until none is left.

    Each move goes as far as the nearest row. The fit then passes through that row, which takes
    one direction away from the later moves.
    """
    count = free.shape[1]
    residuals = rows.y - theta @ rows.x
    along = free.T @ rows.x  # (free directions, rows)
    negligible = _DEPENDENT * np.linalg.norm(rows.x, axis=0)
    taken = np.zeros((count, count))  # the directions used up, as orthonormal rows
    for i in range(count):
        direction = np.eye(count)[np.argmin((taken**2).sum(axis=0))]
        direction -= (taken @ direction) @ taken
        rates = direction @ along  # of change in each fitted value
        moving = np.flatnonzero(np.abs(rates) > negligible)
        if not len(moving):
            break
        row = moving[np.abs(residuals[moving] / rates[moving]).argmin()]
        distance = residuals[row] / rates[row]
        theta = theta + distance * (free @ direction)
        residuals = residuals - distance * rates
        normal = along[:, row] - (taken @ along[:, row]) @ taken
        taken[i] = normal / np.linalg.norm(normal)
    return theta
