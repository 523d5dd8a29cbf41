"""The likelihood of a regression with ARIMA errors, its maximum, and its curvature there.

Let r be the one-step errors of y - Xβ under a process, and f·σ² their variances. With σ² at its
best, maximising the likelihood of n errors is minimising Σr²/f · (Πf)^(1/n). For a given process
that is generalised least squares in β, so only the process's coefficients are searched for.
Conditional least squares is the case in which every f is 1.

A *filter* turns a series into its errors r. A *Gram* is the matrix XᵀX of some columns.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from lsqformula.linalg import newton
from lsqformula.linalg.arima import Orders, Process, from_reflections, to_reflections
from lsqformula.linalg.arima_filters import Filter, filter_of
from lsqformula.linalg.precise import Array
from lsqformula.parallel import cached_property

# Reflection coefficients stay within these, which keeps a process invertible and stationary.
_INVERTIBLE, _STATIONARY = 0.9999, 0.999999
# The edge is a stationary point of the exact likelihood, so its search starts within this.
_INSIDE = 0.95
# A search ends this many standard errors from the optimum; or the second, if it only finds a start.
_CONVERGED, _ROUGH = 1e-6, 0.3
# A start is found from this many steps of each series, or ten times the longest lag.
_SAMPLE_STEPS = 4_000
# A Newton step this short leaves an error of about its square, so a long series takes no more.
_LAST_STEP = 1e-5


class Stack(NamedTuple):
    """Series that have the same length and holes, and so share one filter."""

    differences: Array  # (column, series, step), with the response as the last column
    holes: Array
    used: Array  # (series, step): a mask of the errors that count

    def counted(self, errors: Array) -> Array:
        """Return those of some errors that count, with the series end to end on the last axis."""
        flat = errors.reshape(*errors.shape[:-2], self.used.size)
        return flat if self.used.all() else flat.compress(self.used.ravel(), axis=-1)


class Profile(NamedTuple):
    """The generalised least squares fit under one process."""

    beta: Array
    gram: Array  # of the regression's columns, filtered and scaled
    ssr: float  # Σr²/f
    log_determinant: float  # Σ log f


@dataclass(frozen=True, eq=False)
class Likelihood:
    """The likelihood of some series, whose columns must be well conditioned.

    The search moves a *point*, with an entry for each of the process's coefficients. A moving
    average enters by its reflection coefficients. So does an exact autoregression, through their
    inverse hyperbolic tangents, since the likelihood falls steeply toward a unit root.
    """

    orders: Orders
    exact: bool
    stacks: Sequence[Stack]

    @property
    def count(self) -> int:
        """The number of errors."""
        return sum(int(np.count_nonzero(stack.used)) for stack in self.stacks)

    def filters(self, process: Process) -> Iterator[tuple[Filter, Stack]]:
        """Yield each stack of series with its filter under a process."""
        for stack in self.stacks:
            length = stack.differences.shape[2] + self.orders.differenced
            yield filter_of(process, length, stack.holes), stack

    def profile(self, process: Process) -> Profile:
        """Return the best β under a process, by the normal equations of the scaled errors."""
        log_determinant = 0.0
        by_stack = []
        for error_filter, stack in self.filters(process):
            by_stack.append(
                stack.counted(error_filter.standardised(error_filter.errors(stack.differences)))
            )
            counts = stack.used[:, : len(error_filter.variances)].sum(axis=0)
            log_determinant += float(counts @ np.log(error_filter.variances))
        errors = by_stack[0] if len(by_stack) == 1 else np.hstack(by_stack)
        columns, residuals = errors[:-1], errors[-1]
        gram = columns @ columns.T
        beta = np.zeros(0)
        if len(columns):
            beta = np.linalg.solve(gram, columns @ residuals)
            residuals = residuals - beta @ columns
        return Profile(beta, gram, float(residuals @ residuals), log_determinant)

    @cached_property
    def _places(self) -> list[Array]:
        """The positions in a point of the ar, ma, sar and sma coefficients."""
        return self.orders.split(np.arange(sum(self.orders.counts)))

    @property
    def bounds(self) -> Array:
        """The largest size of each entry of a point, which is 0 unless it is `identified`."""
        autoregressive = np.arctanh(_STATIONARY) if self.exact else np.inf
        bounds = np.repeat([autoregressive, _INVERTIBLE] * 2, self.orders.counts)
        return np.where(self.identified, bounds, 0.0)

    @cached_property
    def identified(self) -> Array:
        """A mask of the coefficients, without any seasonal one whose lag no series spans."""
        identified = np.ones(sum(self.orders.counts), bool)
        longest = max(stack.differences.shape[2] for stack in self.stacks)
        _, _, sar, sma = self._places
        for places in sar, sma:
            identified[places] = self.orders.period * np.arange(1, len(places) + 1) < longest
        return identified

    def process_at(self, point: Array) -> tuple[Process, Array]:
        """Return the process at a point of the search, and the Jacobian of its coefficients."""
        coefficients = point.copy()
        jacobian = np.eye(len(point))
        for k, places in enumerate(self._places):
            is_average = k % 2
            if len(places) and (is_average or self.exact):
                part = slice(places[0], places[-1] + 1)
                reflections = point[part] if is_average else -np.tanh(point[part])
                polynomial, slopes = from_reflections(reflections)
                coefficients[part] = polynomial if is_average else -polynomial
                jacobian[part, part] = slopes if is_average else slopes * (1 - reflections**2)
        return Process(self.orders, coefficients, self.exact), jacobian

    def maximum(self) -> newton.Minimum:
        """Search for the maximum. As in R, the start is the conditional fit, if there is one.

        A long series has much the same optimum as its first part, which gives the start cheaply.
        """
        start = np.zeros(sum(self.orders.counts))
        first_part = self._first_steps(max(_SAMPLE_STEPS, 10 * self.orders.depth))
        conditional = first_part._conditional() if self.exact else None
        if conditional is not None:
            start = conditional._search(start, _ROUGH).point
            ar, _, sar, _ = self._places
            for places in ar, sar:
                reflections = to_reflections(-start[places])  # None unless it is stationary
                start[places] = 0.0 if reflections is None else np.arctanh(-reflections)
        elif first_part is not self:
            start = first_part._search(start, _ROUGH).point
        inside = np.where(self.bounds < 1, np.minimum(self.bounds, _INSIDE), self.bounds)
        last_step = 0.0 if first_part is self else _LAST_STEP
        return self._search(start.clip(-inside, inside), _CONVERGED, last_step)

    def _first_steps(self, length: int) -> "Likelihood":
        """Return the likelihood of each series' first differences, or this one if they are all."""
        dropped = self.orders.given(self.exact) - self.orders.differenced
        stacks = [
            Stack(
                differences[..., :length],
                holes[holes < length + self.orders.differenced],
                used[:, : length - dropped],
            )
            for differences, holes, used in self.stacks
        ]
        sample = replace(self, stacks=stacks)
        return sample if length // 2 < sample.count < self.count else self

    def _conditional(self) -> "Likelihood | None":
        """Return the conditional likelihood of the series without holes, if they are enough."""
        lags = self.orders.given(exact=False) - self.orders.differenced
        stacks = [
            stack._replace(used=stack.used[:, lags:])
            for stack in self.stacks
            if not len(stack.holes) and stack.used[:, lags:].any()
        ]
        conditional = replace(self, exact=False, stacks=stacks)
        coefficients = sum(self.orders.counts) + len(self.stacks[0].differences)
        return conditional if conditional.count >= max(2 * coefficients, self.count // 2) else None

    def _search(self, start: Array, distance: float, last_step: float = 0.0) -> newton.Minimum:
        """Minimise Σr²/f · (Πf)^(1/n) by Newton's method, to within `distance` standard errors.

        The search also ends after a step that is shorter than `last_step`.
        """
        count = self.count

        @np.errstate(all="ignore")
        def squares(point: Array) -> float:
            with suppress(np.linalg.LinAlgError):  # as when a filter wipes out a column
                profile = self.profile(self.process_at(point)[0])
                value = profile.ssr * np.exp(profile.log_determinant / count)
                return value if np.isfinite(value) else np.inf
            return np.inf

        return newton.minimise(squares, start, self.bounds, distance**2 / count, last_step)

    def root(self, minimum: newton.Minimum) -> Array | None:
        """Return R such that σ²·RRᵀ is the inverse Hessian, for β and then the process.

        The search's own Hessian gives the covariance of the point. β has that of generalised least
        squares, plus what it inherits by moving with the point. Return None if the likelihood does
        not curve down in every direction.
        """
        process, jacobian = self.process_at(minimum.point)
        with suppress(np.linalg.LinAlgError):
            profile = self.profile(process)
            count = len(profile.beta)
            hessian = minimum.hessian / 2 * profile.ssr / minimum.value
            free = self.identified
            of_point = np.zeros((len(free), free.sum()))
            of_point[free] = np.linalg.inv(np.linalg.cholesky(hessian[np.ix_(free, free)])).T
            slopes = np.zeros((count, len(hessian)))
            for k, move in enumerate(newton.INCREMENT * np.eye(len(hessian)) if count else ()):
                above, below = (self.process_at(minimum.point + m)[0] for m in (move, -move))
                change = self.profile(above).beta - self.profile(below).beta
                slopes[:, k] = change / (2 * newton.INCREMENT)
            of_beta = np.linalg.inv(np.linalg.cholesky(profile.gram)).T
            root = np.block([[of_beta, slopes @ of_point], [0 * slopes.T, jacobian @ of_point]])
            return root if np.isfinite(root).all() else None
        return None
