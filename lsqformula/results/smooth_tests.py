"""Tests that a whole `s` term is zero, as in the summary of R's mgcv.

A Wald test of all its coefficients would spend degrees of freedom on directions that the penalty
has removed. Wood (2013, "On p-values for smooth components of an extended generalized additive
model") tests the curve's values f = Xθ with a pseudo-inverse of their covariance, whose fractional
rank is the reference degrees of freedom. A term with no unpenalised part takes instead the test of
Wood (2013, "A simple test for random effects in regression models").

`positions` are a term's places in θ. Their covariance is held as `loadings`·`meat`·`loadingsᵀ`,
where the loadings are rows of a root of (XᵀWX + Λ)⁻¹, and the meat is σ²I for classical errors.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd

from lsqformula.errors import warn
from lsqformula.formula import hypotheses
from lsqformula.formula.design import Design
from lsqformula.formula.terms import smooths
from lsqformula.linalg.quadratic_forms import upper_tail
from lsqformula.results import wald
from lsqformula.results.model import Model
from lsqformula.results.terms import positions_by_term
from lsqformula.solving.smooth_terms import ShrunkenSmooth, SmoothWithLine

_WHOLE = 1e-4  # a rank this little above a whole number is that number


class SmoothTest(NamedTuple):
    """The test of one term. Its p-value is near that of F, but comes from a mixture of χ²."""

    edf: float
    df_num: float  # the reference degrees of freedom
    fvalue: float
    df_denom: float
    pvalue: float


def is_smooth(design: Design, term: str) -> bool:
    """Tell whether a term holds a curve of `s` or `ss`."""
    return any(smooths.curves_in(piece) for piece in design.pieces if piece.term == term)


def test(model: Model, text: str | Iterable[str]) -> wald.Test:
    """Test one whole `s` term if the text names just that, and otherwise run Wald's test."""
    reml = model.estimate.reml
    if reml is None or not reml.smooths:
        return wald.test(model, text)
    text = text if isinstance(text, str) or not isinstance(text, Iterable) else list(text)
    design = model.estimate.design
    positions = positions_by_term(design)
    statements = hypotheses.read(text, design.all_names, positions)
    if all(s.equality and not s.value and len(s.weights) == 1 for s in statements):
        zero = {position for statement in statements for position in statement.weights}
        for term in reml.smooths:
            if zero == set(positions[term]):
                return _as_test(model, term)
    return wald.test(model, text)


def _as_test(model: Model, term: str) -> wald.Test:
    """Return a term's test as `Fit.test` gives it, with the reason if it is NaN."""
    result = of_term(model, term)
    if np.isnan(result.fvalue) and not model.untestable:
        kind = model.require_covariance("A test").kind
        warn(f"F is NaN: errors {kind} cannot support a test of {term}. Lower its k=.")
    table = pd.DataFrame({"edf": result.edf, "p": result.pvalue}, [term])
    note = model.untestable
    return wald.Test(result.fvalue, result.pvalue, result.df_num, result.df_denom, table, note)


def of_term(model: Model, term: str) -> SmoothTest:
    """Test a smooth term. The test is NaN for `ss`, and for a term that others span entirely.

    `ss` shrinks a weak curve away and then refits the rest, which no test here allows for.
    """
    covariance = model.require_covariance("A test")
    reml = model.estimate.reml
    assert reml is not None
    record = reml.smooths.get(term)
    positions = positions_by_term(model.estimate.design)[term]
    if record is None or model.untestable or np.isnan(model.bse[positions]).all():
        return SmoothTest(reml.edf[term], np.nan, np.nan, covariance.df, np.nan)
    if isinstance(record, SmoothWithLine):
        return SmoothTest(reml.edf[term], *_with_line(model, positions, record))
    return SmoothTest(reml.edf[term], *_shrunken(model, positions, record))


def _with_line(
    model: Model, positions: list[int], record: SmoothWithLine
) -> tuple[float, float, float, float]:
    """Return the reference df, F, the denominator's df and p, for a smooth with a free line.

    Let the rank be k + ν, and z the curve's leading principal components in standard units. Then
    T = z₁² + … + zₖ² + ν·zₖ₊₁² ± √(2ν(1 − ν))·zₖzₖ₊₁ has the mean and variance of a χ² on k + ν
    degrees of freedom. The sign is arbitrary, so the p-values for both are averaged.
    """
    rank = max(record.reference_df, 1.0)
    count = math.ceil(rank - _WHOLE)
    rank = min(rank, count)
    # With θ = L·u for orthonormal coordinates u, the components are the eigenvectors of LᵀXᵀWX·L.
    loadings, _ = wald.Contrasts.each_of(model, positions).factors
    reduced = np.linalg.qr(loadings.T).R.T
    variances, vectors = np.linalg.eigh(reduced.T @ record.gram @ reduced)
    leading = vectors[:, ::-1][:, :count] / variances[::-1][:count]
    components = wald.Contrasts(model, positions, (reduced @ leading).T @ record.gram)
    joint = components.joint_test()
    # The penalty's share keeps the covariance regular even where the clusters are too few.
    if np.isnan(joint.fvalue) or count >= (wald.cluster_count(model) or np.inf):
        return rank, np.nan, joint.df_denom, np.nan
    loadings, meat = components.factors
    z = np.linalg.solve(np.linalg.cholesky(loadings @ meat @ loadings.T), components.values)
    if z.any():  # keep any small-sample correction that the covariance makes to F
        z *= np.sqrt(joint.fvalue * count / (z @ z))

    weights = np.ones(count)
    statistic, cross = float(z @ z), 0.0
    if rank < count:
        fraction = rank - count + 1
        statistic -= (1 - fraction) * z[-1] ** 2
        cross = np.sqrt(2 * fraction * (1 - fraction)) * z[-2] * z[-1]
        weights[-2:] = (1 + fraction + np.array([1, -1]) * np.sqrt(1 - fraction**2)) / 2
    tails = [upper_tail(statistic + sign * cross, weights, joint.df_denom) for sign in (1, -1)]
    return rank, statistic / rank, joint.df_denom, float(np.mean(tails))


def _shrunken(
    model: Model, positions: list[int], record: ShrunkenSmooth
) -> tuple[float, float, float, float]:
    """Return the reference df, F, the denominator's df and p, for a smooth without a free line.

    The statistic is θᵀV⁻¹θ for the Bayesian covariance V. If the term is zero, that is a sum of χ²
    variables weighted by the eigenvalues of V⁻¹ times the sampling covariance. The reference df is
    that of the scaled χ² with the same mean and variance.
    """
    covariance = model.require_covariance("A test")
    directions = wald.Contrasts(model, positions, record.directions)
    loadings, meat = directions.factors
    # Huber's covariance has no σ², but its meat is a multiple of the identity.
    dispersion = meat[0, 0] if np.isnan(covariance.sigma2) else covariance.sigma2
    assert model.estimate.reml is not None
    dispersion = model.estimate.reml.dispersion or dispersion
    sampling = loadings @ meat @ loadings.T / dispersion - np.diag(1 - record.shares)
    weights = np.linalg.eigvalsh(sampling) if np.isfinite(sampling).all() else np.zeros(0)
    weights = weights[weights > 0]
    if not len(weights):
        return np.nan, np.nan, covariance.df, np.nan
    statistic = float(directions.values @ directions.values / dispersion)
    df_denom = min(covariance.df, float(np.min(directions.df())))
    df_num = float(weights.sum() ** 2 / (weights @ weights))
    return df_num, statistic / weights.sum(), df_denom, upper_tail(statistic, weights, df_denom)
