"""The covariance of θ, held in the solution's orthonormal coordinates.

There the classical covariance is σ² times the identity, and a robust one is a sum over rows.
With an absorbed category, each level's mean is a further coordinate. Only its variance and its
covariance with the others are held; the baseline's mean also joins the others, as the last.

The coordinates are combinations of the columns in which XᵀWX is the identity, and the fit's `root`
is the matrix that makes them. A linear function of the coefficients θ has loadings, which are its
weights on those coordinates. The meat is the coordinates' covariance, so the function has the
variance lᵀ·meat·l. A block is some rows of the design matrix.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy  # loads scipy.special on first use

from lsqformula.errors import OptionError, UnavailableError
from lsqformula.linalg.block import Block, Combination
from lsqformula.linalg.cr2 import ClusterMoments
from lsqformula.linalg.precise import Array
from lsqformula.solving import rowwise
from lsqformula.solving.anderson_rubin import AndersonRubin
from lsqformula.solving.estimate import Estimate, Loadings
from lsqformula.solving.fixed_b import FixedB

# A robust variance is only rounding if it is below these shares: of the terms that cancel in it,
# of the classical variance, or of what errors as large as the response would give.
_OF_TERMS, _OF_CLASSICAL, OF_RESPONSE = 1e-13, 1e-18, 1e-30
_OF_TYPICAL = 1e-26  # of a typical response's square, where a fit iterates to its solution

# An average of many coefficients keeps its clustered error if single clusters determine no more
# than this share of its classical variance. They are then taken to vary as the other clusters do.
LONE_SHARE = 0.5


class StandardErrors(NamedTuple):
    """The kind of covariance that was asked for."""

    kind: str = "nonrobust"
    ways: tuple[tuple[str, ...], ...] = ()  # of clustering: each is the columns that it crosses
    maxlags: int | None = None
    correction: str | None = None  # "CR1" or "CR2", if one was named for the clusters
    sampled: bool = False  # whether sampling weights brought them, which a refusal must say

    @property
    def is_cr2(self) -> bool:
        """Whether these are CR2 errors, as one way of clustering gives by default."""
        return self.kind == "cluster" and len(self.ways) == 1 and self.correction != "CR1"

    @property
    def cluster(self) -> tuple[str, ...]:
        """The columns that the clusters are made of."""
        return tuple(dict.fromkeys(name for way in self.ways for name in way))


class Meat(NamedTuple):
    """The middle of the sandwich: the covariance of the coordinates, and of the levels' means."""

    inner: Array  # a matrix, or just the diagonal of a diagonal one
    across: Array | None = None  # (levels, coordinates)
    levels: Array | None = None

    def plus(self, other: "Meat", factor: float = 1.0) -> "Meat":
        """Return self + factor · other, where a part that is None counts as zero."""
        sums = (
            None if b is None else factor * b if a is None else a + factor * b
            for a, b in zip(self, other)
        )
        return Meat._make(sums)

    def times(self, factor: float) -> "Meat":
        return Meat(np.zeros(())).plus(self, factor)

    def weighted(self, loadings: Array) -> Array:
        """Return L·M for loadings L, so that the covariance of those functions is (L·M)·Lᵀ."""
        return loadings * self.inner if self.inner.ndim == 1 else loadings @ self.inner

    def variances(self, loadings: Array, levels: Array | slice | None = None) -> Array:
        """Return lᵀMl for each row l of loadings, with a level's mean added if any are given."""
        total = np.einsum("ij,ij->i", self.weighted(loadings), loadings)
        if levels is not None and self.levels is not None:
            total += self.levels[levels]
            if self.across is not None:
                total += 2 * np.einsum("ij,ij->i", self.across[levels], loadings)
        return total


@dataclass(frozen=True, eq=False)
class Covariance:
    """The covariance of an estimate's coefficients, and of its predictions."""

    kind: str
    df: float  # for t and F, which `degrees` may refine; infinite for z and χ²
    sigma2: float  # NaN under a loss other than squares
    meat: Meat
    unknown: Meat | None = None  # nonzero for whatever rests on rows where the formula fails
    reason: str = ""
    multiple: float | None = None  # of (XᵀWX)⁻¹, if it is one under a loss other than squares
    clusters: int | None = None  # how many there are, in the way that has fewest
    lone_share: float | None = None  # under clusters, the `unknown` share that a coefficient bears
    moments: ClusterMoments | None = None  # of CR2, which give its degrees of freedom
    fixed_b: FixedB | None = None  # of serial errors, which gives theirs
    effective_f: float | None = None  # the strength of one first stage, under these errors
    anderson_rubin: AndersonRubin | None = None  # the test that replaces t, if that stage is weak
    # Whether a first stage is weak, so that t is unsound for every coefficient. An older file has
    # None, and keeps the tests that it was saved with.
    weak: bool | None = None

    @classmethod
    def classical(cls, estimate: Estimate) -> "Covariance":
        """Return σ²(XᵀWX)⁻¹, with σ² = Σwr² over the residual degrees of freedom."""
        df = estimate.sums.rows - estimate.parameters
        sigma2 = estimate.sums.ssr / df if df > 0 else np.nan
        return cls("nonrobust", df, sigma2, unit_meat(estimate).times(sigma2))

    @property
    def widens(self) -> bool:
        """Whether tests and intervals build on Anderson and Rubin's, as `weak_functions` says."""
        return bool(self.weak) and self.anderson_rubin is not None

    @property
    def several_weak(self) -> bool:
        """Whether several endogenous columns are weakly instrumented, which leaves no test."""
        return bool(self.weak) and self.anderson_rubin is None

    @property
    def classical_multiple(self) -> float | None:
        """The c for which this is c·(XᵀWX)⁻¹, as the classical and Huber's are; or else None."""
        return self.sigma2 if self.kind == "nonrobust" else self.multiple

    def variances(
        self,
        estimate: Estimate,
        loadings: Array,
        levels: Array | slice | None = None,
        lone_share: float = LONE_SHARE,
    ) -> Array:
        """Return a variance for each row of loadings: NaN if it is unknown, or only rounding."""
        total = self.meat.variances(loadings, levels)
        if self.kind == "nonrobust":
            return total
        classical = unit_meat(estimate).variances(loadings, levels)
        sums, inner = estimate.sums, self.meat.inner
        terms = np.abs(loadings) @ np.sqrt(np.abs(inner if inner.ndim == 1 else inner.diagonal()))
        rounding = _OF_CLASSICAL * sums.ssr + OF_RESPONSE * sums.response
        if np.isnan(self.sigma2):  # under another loss, one outlier may be all of those squares
            rounding = _OF_TYPICAL * sums.rows * (estimate.typical_response or 0.0) ** 2
        undefined = (total <= _OF_TERMS * terms**2 + classical * rounding / sums.rows) & (
            classical > 0
        )
        if self.unknown is not None:
            borne = 1e-12 if self.lone_share is None else lone_share
            share = self.unknown.variances(loadings, levels) / np.where(
                classical > 0, classical, 1.0
            )
            undefined |= share > borne
            total = total / (1 - np.minimum(share, borne))
        return np.where(undefined, np.nan, np.maximum(total, 0))

    def of_rows(self, estimate: Estimate, block: Block) -> Array:
        """Return the variance of each row's prediction."""
        multiple = self.classical_multiple
        if estimate.design.effects and multiple is None:
            raise UnavailableError(
                f"With errors {self.kind}, absorbed effects have no covariance, so predictions "
                "have no intervals. Write the effects as terms, with C()."
            )
        coordinates, leverage = rowwise.leverages(estimate, block)
        if multiple is not None:
            return multiple * leverage
        if estimate.design.absorbs_random:  # whose own part is as the model has it
            of_level = leverage - np.einsum("ij,ij->j", coordinates, coordinates)
            return self.variances(estimate, coordinates.T) + self.sigma2 * of_level
        return self.variances(estimate, extended(estimate, coordinates.T, 0.0), block.levels)

    def standard_errors(self, estimate: Estimate) -> Loadings:
        """Return √diag of the covariance: NaN for an aliased coefficient, and 0 for a fixed one."""
        listed, levels = root_loadings(estimate)
        size = np.abs(listed).max(axis=1, initial=1e-300)  # whose square might overflow
        share = self.lone_share or 0.0
        errors = size * np.sqrt(self.variances(estimate, listed / size[:, None], None, share))
        errors[estimate.aliased] = np.nan
        errors[list(estimate.pinned)] = 0.0
        if levels is not None:
            levels = np.sqrt(self.variances(estimate, levels, slice(None), share))
        return Loadings(errors, levels)


def unit_meat(estimate: Estimate) -> Meat:
    """Return the classical covariance for σ = 1: the identity, and 1/Σw for a level's mean."""
    absorber = estimate.regression.absorber
    inner = np.ones(len(estimate.regression.root))
    if absorber is None or estimate.design.effects:
        return Meat(inner)
    levels = 1 / np.where(absorber.weights > 0, absorber.weights, np.nan)
    if estimate.baseline is not None:
        inner = np.append(inner, levels[estimate.baseline])
    return Meat(inner, None, levels)


def extended(estimate: Estimate, loadings: Array, on_baseline: float | Array) -> Array:
    """Append a loading on the baseline level's mean, if that is one of the coordinates."""
    if estimate.baseline is None:
        return loadings
    return np.column_stack([loadings, np.broadcast_to(on_baseline, len(loadings))])


def root_loadings(estimate: Estimate) -> Loadings:
    """Return how each coefficient depends on the coordinates. A level also adds its own mean."""
    root = estimate.regression.root
    listed, levels = estimate.loadings(
        Combination(root.matrix) if estimate.design.effects else root
    )
    listed = extended(estimate, listed, np.arange(len(listed)) == 0)
    listed[list(estimate.pinned)] = 0.0  # a coefficient that constraints fix has only rounding
    return Loadings(listed, None if levels is None else extended(estimate, levels, -1.0))


def two_sided(df: float | Array, t: Array) -> Array:
    """Return the two-sided p-values of some t statistics, which are z if `df` is infinite."""
    below = -np.abs(t)
    return 2 * np.where(np.isinf(df), scipy.special.ndtr(below), scipy.special.stdtr(df, below))


def f_pvalue(df_num: Any, df_denom: Any, fvalue: Any) -> Any:
    """Return the p-values of F statistics. With infinite `df_denom`, df_num·F is χ²."""
    chi2 = scipy.special.chdtrc(df_num, np.multiply(df_num, fvalue))
    return np.where(np.isinf(df_denom), chi2, scipy.special.fdtrc(df_num, df_denom, fvalue))[()]


def t_quantile(df: float | Array, alpha: float) -> Any:
    """Return the 1 − alpha/2 quantile of Student's t, or NaN without degrees of freedom."""
    tail = checked_alpha(alpha) / 2
    t = scipy.special.stdtrit(np.where(np.greater(df, 0), df, np.nan), tail)
    return -np.where(np.isinf(df), scipy.special.ndtri(tail), t)[()]


def statistic_name(df: float | Array) -> str:
    """Return "z" for infinite degrees of freedom, and otherwise "t"."""
    return "z" if np.size(df) and np.isinf(df).all() else "t"


def checked_alpha(alpha: Any) -> float:
    """Return a significance level, or raise `OptionError` if it is not one."""
    if not (isinstance(alpha, float) and 0 < alpha < 1):
        raise OptionError(
            f"alpha must lie between 0 and 1, such as 0.05 for a 95% interval, not {alpha!r}."
        )
    return alpha
