"""A family's fits with some terms left out, and its log-likelihood.

Least squares reads such fits from its cross-products. A family's weights depend on the fit, so each
of these reads the rows again.
"""

from collections.abc import Collection
from dataclasses import replace

from lsqformula.estimators import glm
from lsqformula.estimators.constraints import Constraints
from lsqformula.estimators.penalties.base import Penalty
from lsqformula.estimators.reweighting import Loop
from lsqformula.formula.design import Design
from lsqformula.solving import fitted_rows
from lsqformula.solving.estimate import Estimate
from lsqformula.solving.laplace import best_dispersion
from lsqformula.solving.problem import Problem, with_origin


def without(estimate: Estimate, terms: Collection[str], problem: Problem) -> Estimate:
    """Return the fit without the columns of some terms."""
    pieces = tuple(piece for piece in estimate.design.pieces if piece.term not in terms)
    return _refit(estimate, replace(estimate.design, pieces=pieces), problem)


def null_deviance(estimate: Estimate, constant: bool, problem: Problem) -> float:
    """Return the deviance of the fit that has only the offset, and perhaps a constant."""
    design = replace(estimate.design, intercept=constant, pieces=(), effects=())
    deviance = _refit(estimate, design, problem).deviance
    assert deviance is not None
    return deviance


def _refit(estimate: Estimate, design: Design, problem: Problem) -> Estimate:
    """Fit another design, with any parameter of the family held, so that deviances compare."""
    assert estimate.family is not None
    design = with_origin(replace(design, origin=None, absorbs=None), problem.rows)
    smaller = glm.without_response_shift(Problem(design, problem.rows))
    return Loop(smaller, replace(estimate.family, refits=False), Constraints()).fit(Penalty())


def log_likelihood(estimate: Estimate, problem: Problem) -> float:
    """Return a fit's log-likelihood, given any random effects that it predicts."""
    family = estimate.family
    assert family is not None
    dispersion = best_dispersion(estimate)
    return float(
        fitted_rows.total(
            problem, estimate, lambda rows: family.log_likelihood(rows, dispersion).sum()
        )
    )
