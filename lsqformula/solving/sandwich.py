"""Robust covariances, from a further pass over the rows.

Small samples are corrected for as in statsmodels, or as in fixest if the formula has a bar.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from lsqformula.linalg.block import Block
from lsqformula.solving import rowwise
from lsqformula.solving.clusters import clustered
from lsqformula.solving.covariance import Covariance, Meat, StandardErrors
from lsqformula.solving.estimate import Estimate
from lsqformula.solving.problem import Problem
from lsqformula.solving.scores import MeatSum, scores_of
from lsqformula.solving.serial import driscoll_kraay, newey_west

# So near to 1, a leverage leaves no digits in 1 - h.
_FULL_LEVERAGE = 1 - 1e-10
_ONLY_ROUNDING = (
    "the robust variance is zero but for rounding, as when a coefficient rests on one row or one "
    "cluster, whose residuals it makes sum to zero"
)


def robust(
    problem: Problem,
    estimate: Estimate,
    asked: StandardErrors,
    plain: Covariance,
    barred: Estimate | None = None,
) -> Covariance:
    """The covariance that was asked for, in place of the classical one.

    `barred` is the estimate to report, if fixest's rules hold although it has no effects. With
    instruments, `estimate` is then the second stage.
    """
    kind = asked.kind
    if kind == "nonrobust" or plain.df <= 0:
        return plain
    barred = barred or (estimate if estimate.design.effects else None)
    plain = replace(plain, reason=_ONLY_ROUNDING)
    if kind == "cluster":
        return clustered(problem, estimate, asked.ways, plain, barred)
    if kind == "DK":
        return driscoll_kraay(problem, estimate, asked.maxlags, plain)
    if kind == "HAC":
        return newey_west(problem, estimate, asked.maxlags or 0, plain, barred is not None)
    return _unequal(problem, estimate, kind, plain)


def _unequal(problem: Problem, estimate: Estimate, kind: str, plain: Covariance) -> Covariance:
    """HC0 to HC3, for independent rows of unequal variance."""

    def add(a: tuple[Meat, Meat], b: tuple[Meat, Meat]) -> tuple[Meat, Meat]:
        return a[0].plus(b[0]), a[1].plus(b[1])

    meat, unknown = problem.reduce(partial(_independent, estimate, kind), add, estimate.coordinates)
    correction = estimate.sums.rows / plain.df if kind == "HC1" else 1.0
    found = replace(plain, kind=kind, meat=meat.times(correction))
    if not (unknown.inner.any() or (unknown.levels is not None and unknown.levels.any())):
        return found
    reason = f"{kind} is undefined on rows of leverage 1, which any fit matches"
    return replace(found, unknown=unknown, reason=reason)


def _independent(estimate: Estimate, kind: str, blocks: Iterator[Block]) -> tuple[Meat, Meat]:
    """The meat; and that of the rows of leverage 1, for which HC2 and HC3 divide by zero."""
    total, unknown, regression = MeatSum(estimate), MeatSum(estimate), estimate.regression
    for block in blocks:
        errors, coordinates = regression.residuals(block)[0], None
        if kind in ("HC2", "HC3"):
            coordinates, leverage = rowwise.leverages(estimate, block)
            weights = 1.0 if block.weights is None else block.weights
            leverage *= weights
            if (full := leverage > _FULL_LEVERAGE).any():
                pull = full / np.sqrt(weights)
                lone = scores_of(estimate, block, pull, coordinates.copy()).cut(full)
                unknown.add(lone, lone)
                leverage[full] = 0
            errors /= 1 - leverage if kind == "HC3" else np.sqrt(1 - leverage)
        scores = scores_of(estimate, block, errors, coordinates)
        total.add(scores, scores)
    return total.meat, unknown.meat
