"""Minimising a loss such as Huber's by reweighted least squares, while estimating its scale.

Each step solves a weighted least squares problem that approximates the loss near the current fit.
Newton's weights are used for as long as their steps shrink fast. Otherwise a few cautious steps use
the weights of a parabola that lies above (majorises) the loss. Those never raise the loss, and so
need no halving. The scale is the size of a typical residual, which sets Huber's threshold.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from lsqformula.errors import DataError
from lsqformula.estimators.constraints import Constraints
from lsqformula.estimators.penalties.base import Penalty, Solution
from lsqformula.solving import fitted_rows, working
from lsqformula.solving.estimate import Estimate
from lsqformula.solving.loss import Loss
from lsqformula.solving.problem import Problem

# A residual below this share of a typical response is rounding.
EXACT = 1e-14
# Steps are measured as the root mean square change in the fitted values, over the loss's scale.
# Below this size, a step that is no shorter than the one before is only rounding.
_STALLED = 1e-8
_MOST_STEPS = 2_000
# A step of Newton's must be this much shorter than the last, or so many cautious ones are taken.
_SHRINK, _PAUSE = 0.9, 3


def minimise(
    problem: Problem,
    loss: Loss,
    penalty: Penalty,
    constraints: Constraints,
    start: Estimate,
    tolerance: float,
) -> Solution:
    """Return the minimum from `start`, with the loss set to the scale of its own residuals.

    The search ends when a step moves the fitted values by less than `tolerance` times that scale.
    """
    typical = start.typical_response or 0.0
    current = Solution(start, penalty)
    scales: list[tuple[float, float]] = []  # each scale that was used, and the one that it gave
    scale = np.nan
    longest_newton = previous_size = np.inf
    resume_newton = 0  # the number of the step at which to try Newton's weights again

    def step(curvature: working.Curvature) -> tuple[Solution, float]:
        """Return the constrained solution under some weights, and its distance from the last."""
        expanded = working.working_problem(problem, current.estimate, loss, curvature)
        proposal = current.penalty.fit(expanded, constraints)
        return proposal, distance(problem, current.estimate, proposal.estimate)

    for count in range(_MOST_STEPS):
        measured = loss.scale(partial(fitted_rows.median, problem, current.estimate))
        scales.append((scale, measured))
        scale = _secant_scale(*scales[-2:]) if count > resume_newton + 1 else measured
        loss = loss.with_scale(scale)
        if not scale > EXACT * typical:  # most rows are fitted exactly
            break
        newton = step(loss.newton_weights) if count >= resume_newton else None
        if newton is not None and newton[1] <= min(longest_newton, scale):
            current, size = newton
            longest_newton = _SHRINK * size
        else:
            resume_newton = resume_newton if newton is None else count + _PAUSE
            current, size = step(loss.cautious_weights)
        stalled = previous_size <= size <= _STALLED * scale and count < resume_newton
        if size <= tolerance * scale + EXACT * typical / 10 or stalled:
            break
        previous_size = size if count < resume_newton else np.inf
    else:
        raise DataError(f"The {loss.name.capitalize()} fit did not converge. Try loss='absolute'.")
    return current._replace(estimate=replace(current.estimate, loss=loss))


def distance(problem: Problem, first: Estimate, second: Estimate) -> float:
    """Return the root mean square difference between two estimates' fitted values."""
    difference = first.regression.residual - second.regression.residual
    return float(np.sqrt(problem.squares(difference) / problem.gram.count[0]))


def _secant_scale(earlier: tuple[float, float], later: tuple[float, float]) -> float:
    """Take one secant step toward the scale c whose fit has residuals of that same scale.

    Each argument is a scale that was used, and the scale of the residuals that it led to. The step
    is not taken unless plain iteration would converge too, nor if it would halve the scale.
    """
    first, from_first = earlier
    second, from_second = later
    derivative = (from_second - from_first) / ((second - first) or np.inf)
    if not abs(derivative) < _SHRINK:
        return from_second
    scale = second + (from_second - second) / (1 - derivative)
    return scale if scale > from_second / 2 else from_second
