"""Robust covariances of one fit: the sandwich (XᵀWX)⁻¹·meat·(XᵀWX)⁻¹.

In the fit's orthonormal coordinates the bread is the identity, so the covariance is just the meat,
which `meats` or `serial` sums in one further pass. This module adds the small-sample corrections
and the degrees of freedom. Those follow statsmodels, or fixest if the formula has a bar. CR2, the
default for one way of clustering, is left to `clusters`.

A bar is the `|` before absorbed effects or instruments. A way is one column, or combination of
columns, to cluster by. The loadings of a coefficient are its weights on the coordinates.
"""

from dataclasses import replace

import numpy as np

from lsqformula.errors import DataError
from lsqformula.rows.rows import Rows
from lsqformula.solving import clusters, effects, meats, serial
from lsqformula.solving.cluster_plan import Marginal
from lsqformula.solving.contributions import EstimateScorer
from lsqformula.solving.covariance import Covariance, Meat, StandardErrors, root_loadings
from lsqformula.solving.estimate import Estimate
from lsqformula.solving.fixed_b import FixedB, persistence
from lsqformula.solving.problem import Problem

# An eigenvalue further below zero than this share of the meat is not rounding.
_NEGATIVE = 1e-12
_ONLY_ROUNDING = (
    "the robust variance is zero but for rounding, as when a coefficient rests on one row or one "
    "cluster, whose residuals it makes sum to zero"
)


def robust(
    problem: Problem,
    estimate: Estimate,
    asked: StandardErrors,
    classical: Covariance,
    barred: Estimate | None = None,
    marginal: Marginal | None = None,
) -> Covariance:
    """Return the covariance that was `asked` for, in place of the `classical` one.

    A formula with instruments has a bar but may have no effects. Its caller passes the estimate
    that is reported as `barred`, so that fixest's rules apply, and the second stage as `estimate`.
    A mixed model whose random effects lie within the clusters passes its `marginal` form.
    """
    residual_df = estimate.sums.rows - estimate.parameters
    if asked.kind == "nonrobust" or min(classical.df, residual_df) <= 0:
        return classical
    if barred is None and estimate.design.effects:
        barred = estimate
    covariance = replace(classical, df=residual_df, reason=_ONLY_ROUNDING)
    if asked.kind == "cluster":
        covariance = _clustered(problem, estimate, asked, covariance, barred, marginal)
        has_z = asked.correction == "CR1" and problem.dispersion is not None  # as in fixest's feglm
        return (
            replace(covariance, df=np.inf)
            if has_z and covariance.df and not asked.sampled
            else covariance
        )
    if asked.kind == "DK":
        return _driscoll_kraay(problem, estimate, asked.maxlags, covariance)
    if asked.kind == "HAC":
        return _newey_west(problem, estimate, asked.maxlags or 0, covariance, barred is not None)
    return _heteroskedastic(problem, estimate, asked.kind, covariance)


def _heteroskedastic(
    problem: Problem, estimate: Estimate, kind: str, classical: Covariance
) -> Covariance:
    """Return one of HC0 to HC3, for independent rows of unequal variance."""
    meat, undefined = meats.independent(problem, EstimateScorer(estimate), kind)
    if kind == "HC1":
        meat = meat.times(estimate.sums.rows / classical.df)
    covariance = replace(classical, kind=kind, meat=meat)
    if undefined is None or not any(field is not None and field.any() for field in undefined):
        return covariance
    reason = f"{kind} is undefined on rows of leverage 1, which any fit matches"
    return replace(covariance, unknown=undefined, reason=reason)


def _clustered(
    problem: Problem,
    estimate: Estimate,
    asked: StandardErrors,
    classical: Covariance,
    barred: Estimate | None,
    marginal: Marginal | None,
) -> Covariance:
    """Return CR2, or else CR1 on G - 1 degrees of freedom for the way with fewest clusters."""
    names = ["^".join(columns) for columns in asked.ways]
    ways = meats.learn_clusters(problem.rows, asked)
    fewest, name = min((way.count, name) for way, name in zip(ways, names))
    kind = f"clustered by {' and '.join(names)}"
    covariance = replace(classical, kind=kind, df=fewest - 1, clusters=fewest)
    if fewest < 2:
        return _single_cluster(covariance, problem.rows, f"cluster={name!r}")
    if asked.is_cr2:
        return clusters.bias_reduced(problem, estimate, ways[0], covariance, marginal)

    # An effect that lies within the clusters costs no degrees of freedom: they allow for it.
    nested = effects.nested_in(estimate.design.effects, ways[: len(names)], problem.rows)
    residual_df = classical.df + sum(coding.level_count - 1 for coding in nested)
    residual_df += marginal.edf if marginal else 0.0
    scorer = EstimateScorer(marginal.estimate if marginal else estimate)
    sums = meats.sum_by_key(problem, scorer, ways, with_leverage=asked.correction is None)
    meat, _ = meats.clustered(sums, ways, common_count=fewest if barred else None)
    covariance = replace(covariance, meat=meat.times((estimate.sums.rows - 1) / residual_df))
    if len(names) == 1:
        return covariance
    covariance = replace(
        covariance, reason="the two-way clustered variance is negative, or only rounding"
    )
    for way, way_sums in zip(ways[:2], sums):
        if way_sums.leverage is not None:
            covariance = clusters.with_lone_marked(
                problem, estimate, way, way_sums.leverage, covariance
            )
    return _semidefinite(covariance, barred) if barred else covariance


def _semidefinite(covariance: Covariance, estimate: Estimate) -> Covariance:
    """Set the negative eigenvalues of θ's covariance to zero (Cameron, Gelbach and Miller 2011)."""
    inner = covariance.meat.inner
    if not len(inner) or np.linalg.eigvalsh(inner)[0] >= -_NEGATIVE * np.abs(inner).max():
        return covariance
    loadings = root_loadings(estimate).listed
    varies = ~estimate.aliased & loadings.any(axis=1)
    varies[list(estimate.pinned)] = False
    loadings = loadings[varies]
    values, vectors = np.linalg.eigh(loadings @ inner @ loadings.T)
    # A root of the negative part, taken back to the meat's coordinates, where it is added on.
    # Under constraints or a penalty, there are more coefficients than coordinates.
    norms = np.linalg.norm(loadings, axis=1, keepdims=True)
    negative = vectors * np.sqrt(np.maximum(-values, 0))
    deficit = np.linalg.lstsq(loadings / norms, negative / norms)[0]
    kind = f"{covariance.kind}, negative eigenvalues zeroed"
    return replace(covariance, kind=kind, meat=Meat(inner + deficit @ deficit.T))


def _newey_west(
    problem: Problem, estimate: Estimate, lags: int, classical: Covariance, as_fixest: bool
) -> Covariance:
    """Return the HAC covariance. fixest corrects it for small samples, and statsmodels does not."""
    scorer = EstimateScorer(estimate)
    sums = serial.newey_west_meats(problem, scorer, lags)
    rows, width = estimate.sums.rows, len(estimate.regression.root)
    shortfall = persistence(lags, rows, width, sums.ratio(scorer))
    fixed_b = FixedB.of(lags, rows, shortfall if as_fixest else shortfall * rows / classical.df)
    covariance = replace(classical, kind=f"HAC, {lags} lags", meat=sums.meat, fixed_b=fixed_b)
    if not as_fixest:
        return covariance
    periods = serial.Periods.of_rows(problem.rows, estimate.sums.rows)
    return _corrected_for_periods(covariance, estimate.sums.rows, periods.count)


def _driscoll_kraay(
    problem: Problem, estimate: Estimate, lags: int | None, classical: Covariance
) -> Covariance:
    """Return Driscoll and Kraay's covariance. T periods get T^¼ lags by default, as in fixest."""
    periods = serial.Periods.of_rows(problem.rows, estimate.sums.rows)
    if lags is None:
        lags = int(periods.count**0.25)
    covariance = replace(classical, kind=f"Driscoll-Kraay, {lags} lags")
    if periods.count < 2:
        return _single_cluster(covariance, problem.rows, "time=")
    if lags >= periods.count:  # the scores sum to zero, so more lags only shrink the variance
        raise DataError(
            f"maxlags={lags} needs more than the {periods.count} times here. Use fewer."
        )
    scorer = EstimateScorer(estimate)
    sums = serial.driscoll_kraay(problem, scorer, periods, lags)
    shortfall = persistence(lags, periods.count, 1, sums.ratio(scorer))
    covariance = replace(
        covariance, meat=sums.meat, fixed_b=FixedB.of(lags, periods.count, shortfall)
    )
    return _corrected_for_periods(covariance, estimate.sums.rows, periods.count)


def _corrected_for_periods(covariance: Covariance, rows: int, periods: int) -> Covariance:
    """Apply fixest's factor T/(T - 1)·(n - 1)/(n - k), which counts T periods as clusters."""
    correction = periods / (periods - 1 or np.nan) * (rows - 1) / covariance.df
    return replace(covariance, df=periods - 1, meat=covariance.meat.times(correction))


def _single_cluster(covariance: Covariance, rows: Rows, option: str) -> Covariance:
    """Refuse a single cluster or period. One group or fold gets NaN, so as not to stop the rest."""
    if rows.already_checked:
        reason = f"{option} has one value in its rows"
        return replace(covariance, df=0, meat=covariance.meat.times(np.nan), reason=reason)
    raise DataError(f"{option} has one value in all the rows used. Clustering needs at least two.")
