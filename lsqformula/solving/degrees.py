"""The degrees of freedom of t and F: the one place to ask, whatever the covariance.

Most covariances have one number, `Covariance.df`, which is infinite for z tests. Three refine it:

- CR2 gives each function of θ Bell and McCaffrey's (2002) degrees of freedom, from `linalg.cr2`;
- serial errors take those that match fixed-b critical values, from `fixed_b`;
- random effects give each function Satterthwaite's, from `satterthwaite`.

Where two apply, the smaller is taken. NaN stands for no valid test or interval.

The coordinates of a fit are orthonormal combinations of its columns, in which XᵀWX is the identity.
A linear function of the coefficients θ has loadings, which are its weights on those coordinates.
Arrays of loadings have the axes (functions, coordinates). An absorbed category has no columns: the
mean of each of its levels is subtracted instead. A block is some rows of the design matrix, and a
piece is the columns of one term.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lsqformula.linalg import cr2
from lsqformula.linalg.absorb import LevelWeights
from lsqformula.linalg.block import Block
from lsqformula.linalg.precise import Array
from lsqformula.solving import satterthwaite
from lsqformula.solving.covariance import Covariance, extended, root_loadings, unit_meat
from lsqformula.solving.estimate import Estimate, Loadings

Added = Mapping[int | None, Array]


def of_functions(
    estimate: Estimate,
    covariance: Covariance,
    loadings: Array,
    levels: LevelWeights | None = None,
    added: Added | None = None,
) -> Any:
    """Return the degrees of freedom of linear functions of θ: one number, or one for each.

    A function has a row of `loadings` on the orthonormal coordinates, and perhaps weights on the
    absorbed `levels`. For a prediction, `added` has further variances over σ²: of unseen levels, by
    the number of their piece, and of the new row's own error, under None.
    """
    if covariance.several_weak:
        return np.nan
    df = satterthwaite.of_functions(estimate, covariance, loadings, levels, added)
    if covariance.moments is None and covariance.fixed_b is None:
        return df
    return np.minimum(df, _of_sandwich(estimate, covariance, loadings, levels, added))


def of_coefficients(estimate: Estimate, covariance: Covariance) -> Any:
    """Return the coefficients' degrees of freedom: one number, or one for each name."""
    df = satterthwaite.of_coefficients(estimate, covariance)
    if covariance.fixed_b is not None:
        return np.minimum(df, covariance.fixed_b.df())
    if covariance.moments is None:
        return df
    listed, levels = root_loadings(estimate)
    if levels is not None:
        indicators = LevelWeights.one_each(np.arange(len(levels)), len(levels))
        levels = _of_sandwich(estimate, covariance, levels, indicators)
    of_cr2 = estimate.joined(Loadings(_of_sandwich(estimate, covariance, listed), levels))
    return np.minimum(df, of_cr2)


def of_rows(estimate: Estimate, covariance: Covariance, block: Block, added: Added) -> Any:
    """Return the degrees of freedom of a block's predictions. `added` is as in `of_functions`."""
    if covariance.several_weak and None not in added:  # a new row's own error keeps its interval
        return np.nan
    df = satterthwaite.of_rows(estimate, covariance, block, added)
    if covariance.moments is None and covariance.fixed_b is None:
        return df
    loadings = extended(estimate, estimate.regression.coordinates(block).T, 0.0)
    levels = None
    if block.levels is not None and not estimate.design.absorbs_random:
        levels = LevelWeights.one_each(block.levels, estimate.design.absorbed_levels)
    return np.minimum(df, _of_sandwich(estimate, covariance, loadings, levels, added))


@np.errstate(all="ignore")
def _of_sandwich(
    estimate: Estimate,
    covariance: Covariance,
    loadings: Array,
    levels: LevelWeights | None = None,
    added: Added | None = None,
) -> Any:
    """Return the degrees of freedom of CR2 or fixed-b, combined with σ²'s if that is added."""
    if covariance.fixed_b is not None:
        df = covariance.fixed_b.df()
    else:
        df = _bell_mccaffrey(estimate, covariance, loadings, levels)
    if not added:
        return df
    variance = covariance.meat.variances(loadings)
    share = np.nan_to_num(variance / (variance + covariance.sigma2 * sum(added.values())))
    return 1 / (share**2 / df + (1 - share) ** 2 / covariance.df)


def _bell_mccaffrey(
    estimate: Estimate, covariance: Covariance, loadings: Array, levels: LevelWeights | None
) -> Array:
    """Return 2·E[v]²/Var[v] for each function's CR2 variance v, under the working model."""
    moments = covariance.moments
    assert moments is not None
    if len(loadings) > 4 * len(moments.mean) ** 2:  # so many that a smaller form pays for itself
        moments = moments.pooled
    sizes = np.abs(loadings).max(axis=1, initial=0.0)
    sizes[sizes == 0] = 1.0
    loadings = loadings / sizes[:, None]  # whose fourth powers might overflow
    mean, spread = moments.of_functions(moments.narrowed(loadings))
    if moments.rest_df is not None:
        unit = unit_meat(estimate)
        total = unit.variances(loadings)
        if levels is not None and unit.levels is not None:
            total += levels.variances(unit.levels) / sizes**2
        rest = np.maximum(total - mean, 0)
        mean, spread = mean + rest, spread + rest**2 / moments.rest_df
    df = np.where(spread > 0, np.maximum(mean**2 / spread, 1), covariance.df)
    df[moments.are_outside(loadings)] = moments.outside_df or np.nan
    return df


def of_joint_test(
    estimate: Estimate, covariance: Covariance, loadings: Array, rank: int
) -> tuple[float, float]:
    """Return the factor on Wald's F for `rank` independent statements, and its denominator df.

    The factor is NaN if the clusters are too few for so many statements.
    """
    if covariance.fixed_b is not None:
        return 1.0, float(min(covariance.df, covariance.fixed_b.df(rank)))
    if covariance.moments is None:
        return 1.0, covariance.df
    eta = _hotelling(estimate, covariance, loadings, rank)
    df = eta - rank + 1
    return (df / eta, df) if df > 0 else (np.nan, covariance.df)


def _hotelling(estimate: Estimate, covariance: Covariance, loadings: Array, rank: int) -> float:
    """Return η, for which some functions' CR2 covariance varies as much as a Wishart on η would.

    Wald's F of q statements, times (η − q + 1)/η, is then about F on q and η − q + 1. This is the
    approximate Hotelling's T² test of Pustejovsky and Tipton (2018), which clubSandwich calls HTZ.
    """
    moments = covariance.moments
    assert moments is not None
    # Take q orthonormal statements, and then scale them so that their expected covariance is I.
    loadings = np.linalg.svd(loadings / np.abs(loadings).max(axis=1)[:, None], False)[2][:rank]
    if moments.are_outside(loadings).any():
        return moments.outside_df or np.nan
    narrowed = moments.narrowed(loadings)
    adjusted = total = narrowed @ moments.mean @ narrowed.T
    if moments.rest_df is not None:
        total = unit_meat(estimate).weighted(loadings) @ loadings.T
    values, vectors = np.linalg.eigh(total)
    if values[0] <= cr2.SINGULAR**2 * values[-1]:
        return np.nan
    whiten = (vectors / np.sqrt(values)).T
    variance = moments.total_variance(whiten @ narrowed)
    if moments.rest_df is not None:
        variance += cr2.wishart_variance(whiten @ (total - adjusted) @ whiten.T) / moments.rest_df
    return float(len(total) * (len(total) + 1) / variance)
