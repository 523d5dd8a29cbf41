"""What a fit records about each `s` term, so that the whole term can be tested without the rows.

results/smooth_tests.py runs the tests. Below, Λ is the diagonal penalty and A = (XᵀWX + Λ)⁻¹.

A `root` R of A has RRᵀ = A, `ridge` is the diagonal of Λ, and `places` are the term's rows in both.
"""

from typing import NamedTuple

import numpy as np

from lsqformula.linalg.precise import Array

# A direction that the data inform this much less than the best one adds nothing to a test.
_NEGLIGIBLE = 1e-4


class SmoothWithLine(NamedTuple):
    """A smooth that has unpenalised columns."""

    reference_df: float  # the term's share of tr(2F − F²), where F = I − AΛ
    gram: Array  # XᵀWX of the term's own columns

    @classmethod
    def of(cls, root: Array, ridge: Array, places: Array, gram: Array) -> "SmoothWithLine":
        """Make a term's record. `gram` is XᵀWX for its B-spline columns."""
        covariances = root[places] @ root.T
        shrinkage = ridge[places] @ covariances**2 @ ridge  # since 2F − F² = I − (AΛ)²
        return cls(float(len(places) - shrinkage), gram)


class ShrunkenSmooth(NamedTuple):
    """A smooth that is penalised in every direction, as a cycle is."""

    directions: Array  # functions of its coefficients, whose Bayesian covariance is σ²I
    shares: Array  # how much of each one's variance is sampling variance, and not the prior's

    @classmethod
    def of(cls, root: Array, ridge: Array, places: Array, basis: Array) -> "ShrunkenSmooth":
        """Make a term's record. `basis` turns the coefficients at `places` into its B-splines'.

        The eigenvalues of Λ^½·A·Λ^½ within the term are the shares of variance that come from the
        prior. Directions that are nearly all prior are dropped.
        """
        scale = np.sqrt(ridge[places])
        scaled = root[places] * scale[:, None]
        from_prior, vectors = np.linalg.eigh(scaled @ scaled.T)
        shares = 1 - from_prior
        kept = (shares >= _NEGLIGIBLE * shares.max()) & (from_prior > 0)
        whitening = vectors[:, kept].T * scale / np.sqrt(from_prior[kept, None])
        return cls(whitening @ np.linalg.pinv(basis), shares[kept])
