"""Iteratively reweighted least squares (IRLS): the loop that minimises a loss plus a penalty.

Each step reweights the rows, so that least squares approximates the loss near the present fit. The
penalty then solves that problem with any effects absorbed, and the constraints project the result.
With a lasso, this is the proximal Newton method of Lee, Sun and Saunders (2014).

A step that would raise the objective is halved (newton.py), unless the loss offers a step that
never does (majorising.py). This module starts the loop and makes its result an estimate.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from lsqformula.errors import DataError
from lsqformula.estimators import glm, majorising, newton
from lsqformula.estimators.base import estimate_of
from lsqformula.estimators.constraints import Constraints
from lsqformula.estimators.penalties.base import Penalty, Solution
from lsqformula.formula.terms.smooths import is_cautious
from lsqformula.linalg.precise import Array
from lsqformula.solving import fitted_rows, working
from lsqformula.solving.estimate import Estimate
from lsqformula.solving.family import Family
from lsqformula.solving.loss import FittedRows, Loss
from lsqformula.solving.problem import Problem

# The step that ends the loop, over the loss's scale: for an exact fit, and for a rough one.
_MAJORISED_STEP = {False: 1e-11, True: 1e-4}
# Newton's method squares the error twice more after such a step. Standard errors shrink with the
# root of the rows, while passes grow dear, so the step may grow with them, between two limits.
_NEWTON_STEP_A_ROW, _SHORTEST_NEWTON_STEP, _LONGEST_NEWTON_STEP = 3e-8, 1e-5, 0.03
_ROUGH_NEWTON_STEP = 0.2
# REML chooses its weights again until the fit moves by less than this, or for so many rounds.
_WEIGHTS_SETTLED, _MOST_ROUNDS = 1e-4, 20
# A family's own parameter and its coefficients are fitted in turn, up to so many times.
_MOST_TURNS = 100


@dataclass(frozen=True)
class Loop:
    """Minimises a loss on one problem, under constraints, for any penalty."""

    problem: Problem
    loss: Loss
    constraints: Constraints
    rough: bool = False  # whether the fit only ranks a candidate or starts another

    def fit(self, penalty: Penalty) -> Estimate:
        """Return the estimate for a penalty, which may choose its weights from the response."""
        start = self.start(penalty)
        if isinstance(self.loss, Family):
            return self.minimise(penalty, start.estimate)
        estimate = self.minimise(start.penalty, start.estimate)
        return self._with_weights_chosen(penalty, estimate)

    def start(self, penalty: Penalty) -> Solution:
        """Return a first solution: that of least squares, or a family's own."""
        if not isinstance(self.loss, Family):
            return penalty.fit(self.problem, self.constraints)

        def fit_sample(sample: Problem) -> Estimate:
            return replace(self, problem=sample, rough=True).fit(penalty)

        return glm.start(self.problem, self.loss, penalty, self.constraints, fit_sample)

    def minimise(self, penalty: Penalty, start: Estimate) -> Estimate:
        """Return the minimum, starting from some estimate."""
        if isinstance(self.loss, Family):
            return self._maximise_likelihood(start.family or self.loss, penalty, start)
        start = replace(start, typical_response=self._typical_response(start))
        loss = self.loss
        given = self.problem, loss, penalty, self.constraints, start
        if loss.majorised:
            last = majorising.minimise(*given, _MAJORISED_STEP[self.rough]).estimate
        else:
            last = newton.minimise(*given, self._newton_tolerance(start))[0].estimate
        # The coordinates of a covariance are those of the start, whose rows were not reweighted.
        found = _with_coefficients(start, last) if penalty.quadratic else last
        regression = found.regression
        if self.problem.design.effects:  # whose means are by the rows' own weights, not a step's
            regression = replace(regression, absorber=start.regression.absorber)
        final = estimate_of(self.problem, regression)
        return replace(
            found,
            regression=final.regression,
            sums=final.sums,
            elastic_net=last.elastic_net,
            loss=last.loss or loss,
            typical_response=start.typical_response,
        )

    def path(self, penalties: Sequence[Penalty]) -> Iterator[Estimate]:
        """Yield the fit under each of some penalties, each starting from the one before.

        A family's fits here serve only to predict, so they skip the pass for their own sums.
        """
        estimate = self.minimise(penalties[0], self.start(penalties[0]).estimate)
        yield estimate
        family = estimate.family
        nearby = None
        for penalty in penalties[1:]:
            if family is None or family.refits:
                estimate = self.minimise(penalty, estimate)
            else:
                given = self.problem, family, penalty, self.constraints, estimate
                solution, nearby = newton.minimise(*given, _ROUGH_NEWTON_STEP, nearby)
                estimate = replace(solution.estimate, loss=family)
            yield estimate

    def _newton_tolerance(self, start: Estimate) -> float:
        if self.rough:
            return _ROUGH_NEWTON_STEP
        if any(map(is_cautious, self.problem.design.pieces)):  # `ss` serves only to predict
            return _LONGEST_NEWTON_STEP
        rows = start.sums.rows if self.problem.rows.lazy else self.problem.rows.size_hint
        return min(max(_NEWTON_STEP_A_ROW * rows, _SHORTEST_NEWTON_STEP), _LONGEST_NEWTON_STEP)

    def _maximise_likelihood(self, family: Family, penalty: Penalty, start: Estimate) -> Estimate:
        """Fit the coefficients and any parameter of the family in turn, until both are settled."""
        problem = self.problem
        tolerance = self._newton_tolerance(start)
        for turn in range(_MOST_TURNS):
            solution, _ = newton.minimise(
                problem, family, penalty, self.constraints, start, tolerance
            )
            # REML finds its weights only to a tolerance, which could keep the parameter circling.
            if turn and penalty.depends_on_response:
                moved = majorising.distance(problem, start, solution.estimate)
                penalty = solution.penalty if moved <= _WEIGHTS_SETTLED else penalty
            start = replace(solution.estimate, loss=family)
            refitted = family
            if family.refits:
                total = partial(fitted_rows.total, problem, start)
                refitted = family.refitted(total, solution.penalty.integrated)
            if refitted is family or (self.rough and turn):
                return glm.finished(problem, family, solution, self.constraints)
            family = refitted
        raise DataError(f"The {family.name} fit did not converge. Try family='poisson'.")

    def _with_weights_chosen(self, penalty: Penalty, estimate: Estimate) -> Estimate:
        """Choose an M-estimate's penalty again from pseudo-data, until the two agree.

        In those, outliers are pulled in to the fit (Oh, Nychka and Lee, 2007).
        """
        for _ in range(_MOST_ROUNDS if penalty.depends_on_response and estimate.reml else 0):
            assert estimate.loss is not None
            scale = self.loss.scale(partial(fitted_rows.median, self.problem, estimate))
            if not scale > majorising.EXACT * self._typical_response(estimate):
                break
            pseudo_data = working.pseudo_data(self.problem, estimate, estimate.loss)
            start = penalty.fit(pseudo_data, self.constraints)
            earlier = estimate
            # The pseudo-data have unit curvature, where the loss has less.
            fixed = start.penalty.times(self.loss.information)
            estimate = self.minimise(fixed, _with_coefficients(start.estimate, earlier))
            if majorising.distance(self.problem, earlier, estimate) <= _WEIGHTS_SETTLED * scale:
                break
        return estimate

    def _typical_response(self, estimate: Estimate) -> float:
        """Return the median size of the response about its shift, which bounds a fit's digits."""
        if estimate.typical_response is not None:
            return estimate.typical_response
        design = estimate.design
        shift = design.shift[design.layout.targets[-1]]

        def sizes(rows: FittedRows) -> Array:
            found = np.abs(rows.response - shift) * np.sqrt(rows.weights)
            return found[found > 0]

        return fitted_rows.median(self.problem, estimate, sizes)


def _with_coefficients(estimate: Estimate, other: Estimate) -> Estimate:
    """Return an estimate with the coefficients of another, but its own coordinates and rank."""
    regression = estimate.regression.with_residual(other.regression.residual)
    typical = other.typical_response
    return replace(estimate, regression=regression, pinned=other.pinned, typical_response=typical)
