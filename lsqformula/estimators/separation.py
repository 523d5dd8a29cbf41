"""Separation: where a GLM's likelihood has no maximum, since some rows can be fitted perfectly.

The rows are separated if some change in the coefficients θ moves each row's linear predictor η
either not at all, or toward the bound that its response lies at, such as 0 or 1 (Albert and
Anderson, 1984). Newton's method then takes that same step for ever, once all else has converged. So
each step is itself tested as such a direction, when the rows are next read, and no linear program
is needed.

A `step` holds the change in each column's coefficient as its `matrix`. An absorbed category has no
columns, and the changes in its levels' effects are the step's `offsets`. A `design` describes the
model's columns, in pieces that each belong to a term, and a `Problem` is a design on some rows.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from lsqformula.errors import DataError, listing
from lsqformula.estimators import glm
from lsqformula.linalg.block import Combination
from lsqformula.linalg.precise import EPS
from lsqformula.solving.estimate import Estimate
from lsqformula.solving.problem import Problem
from lsqformula.solving.working import Measures

# The largest move away from a bound that counts as none, as a share of the largest move of all.
# The second allows for rounding, and applies from the step by which any real fit has converged.
_EXACTLY, _NEARLY, _LATE_STEP = 1e-9, 1e-5, 40
# A change in η that leaves it no digits. Once the separated rows have no weight, the slight pull of
# Laplace's approximation moves them this far in a step, which shows that no penalty holds them.
_UNCHECKED = 1 / EPS
# A coefficient is named if it moves η by this share of what the leading one does.
_NAMED = 0.2


class SeparationError(DataError):
    """No finite coefficients maximise the likelihood."""

    # The coefficients when it was found, which predict the separated rows as nearly certain.
    estimate: Estimate | None = None


def tolerated(fit: Callable[[], Estimate]) -> Estimate:
    """Return a fold's fit, even if leaving out its test rows has separated the others.

    It then predicts some test rows as nearly certain, and wrongly, so its test loss is large.
    """
    try:
        return fit()
    except SeparationError as error:
        if error.estimate is None:
            raise
        return error.estimate


def check(
    problem: Problem,
    estimate: Estimate,
    step: Combination,
    measures: Measures,
    count: int,
    patient: bool,
) -> None:
    """Raise `SeparationError` if step number `count`, which led to `estimate`, separates the rows.

    `measures` has the step's `largest` change in any row's η, and the largest that is `wrong`,
    which means not toward the row's bound. A penalty or a constraint may yet stop such steps. Under
    those, be `patient`, and judge only late or boundless ones.
    """
    may_yet_stop = patient and count < _LATE_STEP and measures.largest < _UNCHECKED
    if estimate.family is None or may_yet_stop:
        return
    if measures.wrong <= (_EXACTLY if count < _LATE_STEP else _NEARLY) * measures.largest:
        raise _error(problem, estimate, step)


def check_rank(problem: Problem, estimate: Estimate, step: Combination, later: Estimate) -> None:
    """Raise `SeparationError` if the `later` estimate has lost a column that `estimate` had.

    That happens when the only rows that determined it are fitted so surely that they have no
    weight.
    """
    lost = len(later.regression.aliased) > len(estimate.regression.aliased)
    if lost and estimate.family is not None:
        raise _error(problem, estimate, step)


def _error(problem: Problem, estimate: Estimate, step: Combination) -> SeparationError:
    """Make the error that names the terms of a separating step, and that carries the estimate.

    A column is named if the change in its coefficient, times its standard deviation, is among the
    largest. If only absorbed effects move, their category is named.
    """
    design = estimate.design
    cross = problem.gram.cross[0] / problem.gram.cross[0, 0, 0]  # mean products of the columns
    columns = design.positions
    means = cross[0, columns] * (design.intercept or design.absorbs_constant)
    moves = np.abs(step.matrix[columns, 0]) * np.sqrt(
        np.maximum(cross.diagonal()[columns] - means**2, 0)
    )
    names, terms = list(design.names), list(design.terms)
    if step.offsets is not None and not moves.max(initial=0.0) > _NEARLY * np.ptp(step.offsets):
        level = int(np.abs(step.offsets).argmax())
        coding = design.absorbed_codings[np.searchsorted(design.level_starts, level, "right") - 1]
        names = terms = [coding.name]
        moves = np.ones(1)
    leading = [i for i in np.argsort(-moves) if moves[i] >= _NAMED * moves.max()]
    named = dict.fromkeys(terms[i] for i in leading)
    curves = {piece.term for piece in design.pieces if piece.penalised}
    coefficients = dict.fromkeys(terms[i] if terms[i] in curves else names[i] for i in leading)
    remedy = "write it with shrink() or ss()" if design.penalised else "add ridge=1"
    error = SeparationError(
        f"Separation: {listing(named, 3)} predict{'s' * (len(named) == 1)} "
        f"{design.responses[0].name} perfectly in some rows, so the coefficient of "
        f"{listing(coefficients, 3)} would be infinite. Drop the term, merge its "
        f"rare levels, or {remedy} to keep it finite."
    )
    if design.effects:
        estimate = replace(estimate, regression=estimate.regression.with_normalised_effects())
    error.estimate = glm.with_sums(problem, estimate)
    return error
