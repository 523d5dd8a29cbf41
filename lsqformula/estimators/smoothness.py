"""Fits with `s` and `shrink` terms, whose penalties are weighed by REML on the Gram."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lsqformula import limits
from lsqformula.errors import DataError, check_limit
from lsqformula.estimators.least_squares import Estimator, LeastSquares, estimate_of
from lsqformula.formula.design import Piece
from lsqformula.formula.evaluate import Batch
from lsqformula.formula.expression import term_of
from lsqformula.formula.fill import Filler
from lsqformula.formula.formula import Formula
from lsqformula.linalg import reml
from lsqformula.linalg.precise import Array
from lsqformula.solving.covariance import COV_TYPES, Covariance, Meat, StandardErrors
from lsqformula.solving.estimate import Estimate
from lsqformula.solving.mixed import MixedModel
from lsqformula.solving.problem import Problem


def penalised_term(formula: Formula) -> str | None:
    """The first factor that asks for this estimator, if any does."""
    factors = (formula.factors[i] for i in formula.used)
    return next((name for name, node in factors if term_of(node).penalty), None)


@dataclass(frozen=True)
class Smoothness(Estimator):
    """Minimises Σwr² plus a penalty on each `s` and `shrink` term, weighed by REML.

    Its details are each penalised term's `edf`, all the `parameters` spent, the `penalties` as
    log λ, a `prior` for each piece with shrunken levels, and any variance `components`.
    """

    method = "REML"
    storage = "absorbed"
    cov_types = COV_TYPES

    def fit(self, problem: Problem) -> Estimate:
        if not problem.design.penalised:  # as a step of a search may be
            return LeastSquares().fit(problem)
        cells, what = (
            problem.shape.levels * problem.shape.columns,
            "{} pairs of a level and a column",
        )
        remedy = "Merge rare levels with lump(), or give the other terms fewer columns."
        check_limit(cells, limits.MIXED_CELLS, f"REML would need {what}", remedy)
        model = MixedModel(problem)
        trial = reml.choose(model.system, model.smooths)
        if not np.isfinite(trial.criterion):
            raise DataError("The penalised terms overflow float64. Rescale their largest columns.")
        edf: dict[str, float] = defaultdict(float)
        details: dict[str, Any] = {"penalties": trial.logs}
        for i, piece in enumerate(problem.design.pieces):
            if piece.penalised:
                edf[piece.term] += model.edf(trial, piece)
            if any(coding.shrunk for coding in piece.codings):
                details[f"prior {i}"] = model.prior(trial, piece)
        if unbounded := model.unbounded(trial):
            details["unbounded"] = unbounded[0]
        elif components := model.components(trial):
            details["components"] = components
        details |= {"edf": dict(edf), "parameters": model.ordinary_rank + sum(edf.values())}
        return replace(estimate_of(problem, model.regression(trial)), details=details)

    def covariance(self, problem: Problem, estimate: Estimate, asked: StandardErrors) -> Covariance:
        """The Bayesian covariance. A robust one keeps the part that allows for smoothing's bias."""
        found = LeastSquares().covariance(problem, estimate, asked)
        if term := estimate.details.get("unbounded"):
            reason = f"the response hardly varies within {term}. Fit the groups' means instead"
            return replace(found, df=0, meat=found.meat.times(np.nan), reason=reason)
        if found.kind == "nonrobust" or not estimate.design.penalised:
            return found
        bias = _penalty_meat(problem, estimate).times(found.sigma2)
        return replace(found, meat=bias.plus(found.meat))


def _penalty_meat(problem: Problem, estimate: Estimate) -> Meat:
    """The penalty's share of the covariance. It acts as further rows, of unit variance."""
    trial = reml.Trial(MixedModel(problem).system, estimate.details["penalties"])
    inner, offsets = trial.root.T * trial.ridge @ trial.root, estimate.regression.root.offsets
    if trial.system.levels is None or offsets is None:
        return Meat(np.pad(inner, (0, estimate.coordinates - len(inner))))
    weight, variances = trial.weights[-1], trial.level_variances
    across = -weight * variances[:, None] * offsets
    return Meat(inner + weight * offsets.T @ offsets, across, weight * variances**2)


def prior_of(estimate: Estimate, piece: Piece) -> Array | None:
    """Over σ², the covariance of an unseen level's coefficients in a piece, if it shrinks any."""
    return estimate.details.get(f"prior {estimate.design.pieces.index(piece)}")


def unseen_variances(estimate: Estimate, batch: Batch) -> dict[int | None, Array]:
    """By piece, the variance over σ² of each row's unseen effects, which are predicted as zero."""
    design, found = estimate.design, dict[int | None, Array]()
    for i, piece in enumerate(design.pieces if design.penalised else ()):
        if piece is design.absorbed:  # its unseen level's variance is in the covariance already
            continue
        unseen = np.zeros(batch.size, bool)
        for coding in (coding for coding in piece.codings if coding.shrunk):
            unseen |= coding.codes(batch) == coding.width
        if unseen.any() and (prior := prior_of(estimate, piece)) is not None:
            rest = tuple(coding for coding in piece.codings if not coding.shrunk)
            pieces = (replace(piece, codings=rest),) if rest else ()
            alone = replace(design, pieces=pieces, storage="dense", origin=None, absorbs=None)
            columns = Filler(alone, targets=False)(batch.where(unseen))[0][len(pieces) :]
            found[i] = np.zeros(batch.size)
            found[i][unseen] = np.einsum("ij,ij->j", prior @ columns, columns)
    return found
