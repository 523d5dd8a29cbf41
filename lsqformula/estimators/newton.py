"""Newton's method for a loss plus a penalty, with step halving.

Each step is one pass over the rows. It gives the Gram of the next weighted least squares problem,
and also measures the step before it: how far that moved the rows, and whether the loss fell. So
only a step in doubt costs a further pass.

A `residual` here is not a vector of rows, but the combination of columns that gives one: −θ on the
predictors, and 1 on the response.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from lsqformula.errors import DataError
from lsqformula.estimators import separation
from lsqformula.estimators.constraints import Constraints
from lsqformula.estimators.penalties.base import Penalty, Solution
from lsqformula.linalg.block import Block, Combination
from lsqformula.linalg.precise import Array
from lsqformula.solving import fitted_rows, working
from lsqformula.solving.estimate import Estimate
from lsqformula.solving.family import Family
from lsqformula.solving.loss import FittedRows, Loss
from lsqformula.solving.problem import Problem

# Sizes of a step, as the largest change in any row's η over the loss's scale. Up to the first, the
# curvature changes too little for the objective to rise. Below the second, REML keeps its weights.
_SAFE, _WEIGHTS_SETTLED = 0.25, 1e-3
_MOST_STEPS = 200
# Halving tries so many shares of a step in one pass.
_SHARES = 0.5 ** np.arange(6)
_MOST_HALVINGS = 50
# Along a path, a working problem serves every fit whose η is within this root mean square distance
# of the fit that it was made at. The error in η is then of the order of its square.
_PATH_REACH = 0.02


class Expanded(NamedTuple):
    """A working problem, with the fit that it was made at and the loss there."""

    problem: Problem
    at: Estimate
    loss: float

    def reaches(self, estimate: Estimate) -> bool:
        """Return whether this problem is still close to the loss at another estimate."""
        step = _between(self.at, estimate)
        return self.problem.squares(step) <= _PATH_REACH**2 * self.problem.gram.cross[0, 0, 0]


def minimise(
    problem: Problem,
    loss: Loss,
    penalty: Penalty,
    constraints: Constraints,
    start: Estimate,
    tolerance: float,
    nearby: Expanded | None = None,
) -> tuple[Solution, Expanded]:
    """Return the minimum, once a whole step has moved no row's η by more than `tolerance`.

    The error is then near the square of that, and one last step squares it again. A penalty that
    chooses its weights from the response does so at every step, until the fit settles: this is
    Gu's (1992) performance iteration.

    Return the last working problem too. Along a path of penalties, that is the `nearby` one of the
    next minimum. Such a fit is only scored, so it ends as soon as a working problem `reaches` it,
    and often takes no pass at all.
    """
    scale = loss.scale(partial(fitted_rows.median, problem, start))
    choosing = penalty.depends_on_response
    most_choices = penalty.most_choices(problem)
    patient = _may_be_held_back(penalty, constraints)
    current = replace(start, loss=loss)
    earlier = nearby  # where the last step began, unless it was halved
    if nearby is not None:
        solution = penalty.near(problem, current).fit(nearby.problem, constraints)
        if nearby.reaches(solution.estimate):
            return solution, nearby
        current = replace(solution.estimate, loss=loss)
    for count in range(_MOST_STEPS):
        step = None if earlier is None else _between(earlier.at, current)
        expanded, measures = working.expand(problem, current, step, tolerance, choosing)
        size = np.inf
        if earlier is not None and step is not None:
            size = measures.largest / scale
            # This comes first, since a separating step soon gains less than the loss's rounding,
            # and would then be halved for ever.
            if size > tolerance:
                separation.check(problem, current, step, measures, count, patient)
            in_doubt = expanded is None or _may_have_risen(size, earlier.loss, measures.loss)
            if in_doubt and (share := _safe_share(problem, earlier.at, step)) < 1:
                current = _moved(earlier.at, step, share)
                earlier = None
                continue
        if expanded is None:
            break

        solution = penalty.near(problem, current).fit(expanded, constraints)
        if step is not None:
            separation.check_rank(problem, current, step, solution.estimate)
        earlier = Expanded(expanded, current, measures.loss)
        if size <= tolerance and not _weights_lag(loss, solution.penalty, choosing):
            return solution, earlier
        if nearby is not None and earlier.reaches(solution.estimate):
            return solution, earlier
        if choosing and (size <= _WEIGHTS_SETTLED or count >= most_choices):
            penalty = solution.penalty
            choosing = False
        current = replace(solution.estimate, loss=loss)
    raise DataError(
        f"The {loss.name} fit did not converge. Some terms may predict the response almost "
        "perfectly, or have extreme values. Transform or drop them, or add ridge=1."
    )


def _may_have_risen(size: float, loss_before: float, loss_after: float) -> bool:
    """Return whether a step may have raised the objective: a long one that lowered no loss."""
    return size > _SAFE and not loss_after <= loss_before


def _weights_lag(loss: Loss, penalty: Penalty, choosing: bool) -> bool:
    """Return whether a penalty that is still `choosing` its weights settles more slowly than θ.

    It does under Fisher scoring, and where Laplace's approximation moves with each step.
    """
    keeps_pace = isinstance(loss, Family) and loss.canonical and not penalty.integrated.edf
    return choosing and not keeps_pace


def _may_be_held_back(penalty: Penalty, constraints: Constraints) -> bool:
    """Return whether anything but the loss could stop steps that look like separation."""
    return bool(constraints) or type(penalty) is not Penalty


def _between(earlier: Estimate, later: Estimate) -> Combination:
    """Return the combination of columns that gives each row's change in η."""
    return earlier.regression.residual - later.regression.residual


def _moved(estimate: Estimate, step: Combination, share: float) -> Estimate:
    """Return an estimate after a share of a step."""
    residual = estimate.regression.residual - step.mixed(np.array([[share]]))
    return replace(estimate, regression=estimate.regression.with_residual(residual))


def _safe_share(problem: Problem, start: Estimate, step: Combination) -> float:
    """Return the largest of 1, ½, ¼ and so on of a step that is sure to lower the objective.

    Let Δ be a row's change in η, ψ its score and h its curvature. The step ends at the minimum of
    a parabola plus the penalty. A penalty is convex, so a share t of the step raises it by at most
    2t·Σw(ψΔ − hΔ²), and its own value is never needed (Lee, Sun and Saunders, 2014).
    """
    loss = start.loss
    assert loss is not None

    def rises(shares: Array, rows: FittedRows, block: Block) -> Array:
        change = step.of(block)[0]
        here = loss.expansion(rows)
        of_penalty = 2 * change * (here.score - here.curvature * change)
        by_share = [
            loss.expansion(rows.moved(share * change)).loss - here.loss + share * of_penalty
            for share in shares
        ]
        return np.stack(by_share) @ rows.weights

    for halvings in range(0, _MOST_HALVINGS, len(_SHARES)):
        shares = _SHARES * 0.5**halvings
        lower = fitted_rows.total_of_blocks(problem, start, partial(rises, shares)) <= 0
        if lower.any():
            return float(shares[lower.argmax()])
    return 0.0
