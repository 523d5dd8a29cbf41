"""Bell and McCaffrey's (2002) bias-reduced clustered covariance, CR2, from each cluster's Gram.

Let X be the design in orthonormal coordinates and A = WX, so that the estimate's error is Aᵀe and
the residuals are r = e − XAᵀe. Under the working model of independent errors of unit variance, the
residuals of cluster g have the covariance

    B = I − XAᵀ − AXᵀ + XΣXᵀ on its rows,    where Σ = AᵀA over all rows.

CR2 replaces the cluster's score Aᵀr by AᵀB^(−1/2)r, which makes the meat unbiased under that model.
Without weights, A = X and B = I − XXᵀ.

All of this depends on the rows only through their matrix of cross-products, or Gram. So the
Cholesky factor of a cluster's Gram stands in for its rows, and no matrix is larger than that Gram.
The loadings of a linear function of the coefficients are its weights on the coordinates.

Every function takes any number of leading axes, for a batch of fits.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from lsqformula import parallel
from lsqformula.linalg.precise import Array

# Residuals with less variance than this are zero: the fit matches the cluster in that direction.
SINGULAR = 1e-6
# Added to a Gram's diagonal, as a share of it, so that a singular one has a Cholesky factor.
_JITTER = 1e-12
# B^(−1/2) is found by iteration if B is within this distance of I, and to this accuracy.
_NEAR, _ACCURACY = 0.4, 1e-12
# Degrees of freedom are found for so many numbers at a time.
_CELLS = 1_000_000


@dataclass(frozen=True, eq=False)
class ClusterMoments:
    """The mean and variance of a CR2 covariance under the working model, with normal errors.

    Let Pgh be the covariance of the adjusted scores of clusters g and h. A function with loadings l
    has the estimated variance v, with E[v] = Σg lᵀPgg·l and Var[v] = 2·Σgh (lᵀPgh·l)². Between
    two clusters Pgh = Fgᵀ·diag(signs)·Fh, so that sum needs no pass over pairs of clusters.
    """

    mean: Array  # Σg Pgg
    own: Array  # Pgg, with the axes (clusters, coordinates, coordinates)
    across: Array  # Fg, with the axes (clusters, len(signs), coordinates)
    doubled: Array  # Fgᵀ·diag(signs)·Fg, which a sum over all pairs counts in place of Pgg
    signs: Array
    basis: Array | None = None  # these coordinates in terms of the estimate's, if they are fewer
    rest_df: float | None = None  # of the variance that these clusters and coordinates leave out
    outside_df: float | None = None  # of a function outside the basis, after `restricted`

    @parallel.cached_property
    def pooled(self) -> "ClusterMoments":
        """The same moments, from orthogonal mixtures of the clusters.

        Only sums of products over the clusters matter, so the triangle of a QR decomposition can
        replace them. It is smaller if there are many, and shows no cluster's own rows.
        """

        def mixtures(stack: Array) -> Array:
            if not stack.size:
                return stack
            triangle = np.linalg.qr(stack.reshape(len(stack), -1), mode="r")
            return _without_rounded_asymmetry(np.reshape(triangle, (-1, *stack.shape[1:])))

        p_gg, across, doubled = map(mixtures, (self.own, self.across, self.doubled))
        return replace(self, own=p_gg, across=across, doubled=doubled)

    def restricted(self, basis: Array, outside_df: float) -> "ClusterMoments":
        """Keep only the moments of functions in the span of some orthonormal columns.

        That takes far less room. Any other function then gets the cautious `outside_df`.
        """
        change = self.narrowed(basis.T)
        mean, p_gg, doubled = (change @ p @ change.T for p in (self.mean, self.own, self.doubled))
        across = self.across @ change.T
        return ClusterMoments(
            mean, p_gg, across, doubled, self.signs, basis, self.rest_df, outside_df
        )

    def are_outside(self, loadings: Array) -> Array:
        """Return a mask of the rows of loadings whose moments `restricted` has dropped."""
        if self.outside_df is None:
            return np.zeros(len(loadings), bool)
        inside = np.square(self.narrowed(loadings)).sum(axis=1)
        return inside < (1 - SINGULAR) * np.square(loadings).sum(axis=1)

    def narrowed(self, loadings: Array) -> Array:
        """Rewrite loadings on the estimate's coordinates as loadings on these."""
        return loadings if self.basis is None else loadings @ self.basis

    def of_functions(self, loadings: Array) -> tuple[Array, Array]:
        """Return E[v] and Var[v]/2 for each row of loadings. Then df = E[v]² / (Var[v]/2)."""
        means = np.vecdot(loadings @ self.mean, loadings)
        spreads = np.empty(means.shape)
        *batch, count, height, _ = self.across.shape
        step = _CELLS // (math.prod(batch) * height * (count + height) + 1) + 1
        for chosen in parallel.slices(loadings.shape[-2], step):
            rows = loadings[..., chosen, :]
            within, doubled = (
                np.square((_times_each(stack, rows) @ rows[..., None])[..., 0]).sum(axis=-1)
                for stack in (self.own, self.doubled)
            )
            across = _times_each(self.across, rows)
            pairs = np.square(across.mT @ across) @ self.signs @ self.signs
            spreads[..., chosen] = within + pairs - doubled
        return means, spreads

    def total_variance(self, loadings: Array) -> float:
        """Return the summed variances of the entries of some functions' estimated covariance.

        `loadings` has a row for each function. Let Pgh be the covariance of their adjusted scores
        in clusters g and h. The result is Σgh tr(Pgh·Pgh) + tr(Pgh)² (Tipton and Pustejovsky 2015).
        The factors Fg give the right Pgh only for g ≠ h, so the terms with g = h are replaced.
        """
        same_cluster, same_cluster_by_factors = (
            wishart_variance(loadings @ stack @ loadings.T) for stack in (self.own, self.doubled)
        )
        return self._total_by_factors(loadings) - same_cluster_by_factors + same_cluster

    def _total_by_factors(self, loadings: Array) -> float:
        """Return the sum of `total_variance` with Pgh = Fgᵀ·diag(signs)·Fh for every g and h."""
        height = len(self.signs)
        # Each function has `height` rows here, and each cluster a column.
        factors = _times_each(self.across, loadings).mT.reshape(len(loadings) * height, -1)
        total = 0.0
        for start in range(0, len(factors), height):
            # The products of one function with itself and each later one, summed over the clusters.
            products = factors[start:] @ factors[start : start + height].T
            products = products.reshape(-1, height, height)
            by_partner = (products * (products + products.mT)) @ self.signs @ self.signs
            total += by_partner[0] + 2 * by_partner[1:].sum()
        return float(total)


def _without_rounded_asymmetry(stack: Array) -> Array:
    """Make matrices exactly symmetric if only rounding keeps them from it. That halves a file.

    Each Pgg is such a matrix, and without weights or omitted columns so is each Fg.
    """
    if stack.shape[-1] != stack.shape[-2]:
        return stack
    is_symmetric = np.abs(stack - stack.mT).max() <= _ACCURACY * np.abs(stack).max()
    return (stack + stack.mT) / 2 if is_symmetric else stack


def wishart_variance(matrices: Array) -> float:
    """Return Σ tr(P²) + tr(P)², the summed variances of the entries of ssᵀ for s ~ N(0, P)."""
    return float(np.square(matrices).sum() + np.square(np.linalg.trace(matrices)).sum())


def _times_each(stack: Array, rows: Array) -> Array:
    """Multiply each matrix of a stack by each row, giving the axes (rows, matrices, values)."""
    *batch, count, height, width = stack.shape
    flat = rows @ stack.reshape(*batch, count * height, width).mT
    return flat.reshape(*flat.shape[:-1], count, height)


class Adjusted(NamedTuple):
    """The result of `adjust`."""

    scores: Array  # (clusters, coordinates)
    moments: ClusterMoments
    least_variance: Array  # the smallest eigenvalue of any cluster's B


def adjust(grams: Array, tested: int, weighted: bool, local: int = 0) -> Adjusted:
    """Return the clusters' adjusted scores on the first `tested` coordinates, and their moments.

    `grams` holds each cluster's cross-products of [X r], or if `weighted` of [X A r]. It is
    overwritten. With weights, the last `local` columns of X are effects within each cluster, which
    no other cluster shares. Its axes are (clusters, columns, columns). The code writes B as
    I + U·diag(signs)·Uᵀ, where without weights U = X and every sign is −1.
    """
    rows, residuals = _equivalent_rows(grams)
    within = np.eye(rows.shape[-2])
    if weighted:
        x, a = np.split(rows, 2, axis=-1)
        shared = x.shape[-1] - local
        # Complete the square, so that B = I + U·diag(signs)·Uᵀ without the local effects.
        root = np.linalg.cholesky((a.mT @ a).sum(axis=-3, keepdims=True)[..., :shared, :shared])
        whitened = a[..., :shared] @ np.linalg.inv(root).mT
        u = np.concatenate([whitened, x[..., :shared] @ root - whitened], axis=-1)
        signs = np.repeat([-1.0, 1.0], shared)
        if local:  # their oblique projection M turns B into M·B·Mᵀ
            projection = within - x[..., shared:] @ a[..., shared:].mT
            u, within = projection @ u, projection @ projection.mT
    else:
        u = a = rows
        signs = np.full(rows.shape[-1], -1.0)
    adjusted, p_gg, least = _whiten(within + u * signs @ u.mT, a[..., :tested])
    across = u.mT @ adjusted
    moments = ClusterMoments(p_gg.sum(axis=-3), p_gg, across, across.mT * signs @ across, signs)
    scores = (residuals[..., None, :] @ adjusted)[..., 0, :]
    return Adjusted(scores, moments, least.min(axis=-1, initial=1.0))


def _whiten(b: Array, a: Array) -> tuple[Array, Array, Array]:
    """Return B^(−1/2)·A, and AᵀA within the range of B, and a bound on B's least eigenvalue.

    Most clusters have B near I, where an iteration is several times quicker than eigenvectors. The
    others need them, since B may be singular. Its pseudo-inverse is then taken.
    """
    gap = np.eye(b.shape[-1]) - b
    distance = np.sqrt(np.einsum("...ij,...ij->...", gap, gap))
    far = distance > _NEAR
    gap[far] = distance[far] = 0.0
    whitened = _inverse_root_times(gap, a, distance.max(initial=0.0))
    p_gg = np.ascontiguousarray(a.mT) @ a
    least = 1 - distance

    values, vectors = np.linalg.eigh(b[far])
    in_range = vectors.mT @ a[far] * (values > SINGULAR)[..., None]
    whitened[far] = vectors @ (in_range / np.sqrt(np.maximum(values, SINGULAR))[..., None])
    p_gg[far] = in_range.mT @ in_range
    least[far] = values.min(axis=-1, initial=1.0)
    return whitened, p_gg, least


def _inverse_root_times(gap: Array, a: Array, distance: float) -> Array:
    """Return (I − E)^(−1/2)·A for symmetric matrices E, the `gap`, of norm at most `distance`.

    T = I + E/2 + 3E²/8 begins the binomial series, so T·(I − E)·T is I less a gap of norm under
    ‖E‖³. Repeating this is the third-order form of the Newton-Schulz iteration.
    """
    identity = np.eye(gap.shape[-1])
    while True:
        step = gap @ gap
        step *= 0.375
        step += gap / 2
        step += identity
        a = step @ a
        distance = distance**3 * (5 / 8 + 15 / 64 * distance + 9 / 64 * distance**2)
        if not distance > _ACCURACY:
            return a
        gap = identity - step @ (identity - gap) @ step


def _equivalent_rows(grams: Array) -> tuple[Array, Array]:
    """Return a few rows and their residuals that have the cross-products of a cluster's own."""
    diagonal = np.arange(grams.shape[-1])
    grams[..., diagonal, diagonal] *= 1 + _JITTER * (1 + len(diagonal) / 100)
    grams[..., diagonal, diagonal] += 1e-200
    grams[..., -1, -1] = 1e300  # rᵀr is not needed, and must not stop the factorisation
    lower = np.linalg.cholesky(grams)
    return lower[..., :-1, :-1].mT, lower[..., -1, :-1]
