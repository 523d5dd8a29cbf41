"""Robust standard errors for a batch of groups, each equal to those of a separate fit.

The variances are the sandwich (XᵀX)⁻¹·M·(XᵀX)⁻¹, whose meat M sums outer products of the scores
xᵢrᵢ. They are computed in each group's orthonormal coordinates R⁻ᵀx, where RᵀR = XᵀX, and
`loadings` turn those into coefficients. A block is some rows of [1 X y] as arrays, and a Gram their
cross-products. CR2 is the clustered covariance of Bell and McCaffrey (2002).
"""

from functools import partial

import numpy as np

from lsqformula import limits, parallel
from lsqformula.fitting.many.batched_fits import BatchedFits
from lsqformula.linalg import cr2, grouped
from lsqformula.linalg.block import Block
from lsqformula.linalg.gram import AMPLIFICATION
from lsqformula.linalg.precise import Array
from lsqformula.rows.labels import Labels
from lsqformula.solving import clusters, meats, serial
from lsqformula.solving.cluster_plan import exact_clusters
from lsqformula.solving.contributions import Contributions, FittedBlock
from lsqformula.solving.covariance import OF_RESPONSE, StandardErrors
from lsqformula.solving.fixed_b import FixedB, persistence

# Clusters are adjusted in batches of about this many numbers.
_CELLS = 500_000
# A cluster whose residuals have less variance than this may determine a coefficient by itself.
_SUSPECT = 2e-3


class _GroupScorer:
    """The `Scorer` of a fit for each group, in the basis that each group was solved in."""

    levels = 0
    full_leverage = 1 - 1 / AMPLIFICATION

    def __init__(self, fits: BatchedFits, factors: grouped.KeyFactors, groups: Labels) -> None:
        shape = fits.problem.shape
        self.groups: Labels | None = groups
        self.width = len(fits.predictors)
        self.extra_columns = max(self.width - shape.dense, 0)
        self._block_width = shape.columns
        self._columns = fits.columns
        self._factors = factors

    def evaluate(self, block: Block, with_leverage: bool = False) -> FittedBlock:
        groups = grouped.keys_of(block)
        indices = groups.astype(np.intp)
        columns = grouped.dense_columns(block, self._block_width, self._columns)
        predictors, residuals = self._factors.predictors_and_residuals(columns, indices)
        leverage = self._factors.leverage(predictors, indices) if with_leverage else None
        return FittedBlock(Contributions(predictors, groups=groups), residuals, leverage)

    def traces(self, meat: Array) -> Array:
        """Return the trace of each group's meat, in that group's orthonormal coordinates."""
        return self._factors.sandwich_variances(meat, np.eye(self.width)).sum(axis=0)

    def orthonormal_columns(self, copies: int, block: Block) -> Array:
        """Return some copies of a block's orthonormal coordinates, and then its residuals."""
        regressors, residuals, _ = self.evaluate(block)
        keys = grouped.keys_of(block).astype(np.intp)
        coordinates = list(self._factors.coordinates(regressors.inner, keys))
        return np.stack([*coordinates * copies, residuals])


@np.errstate(all="ignore")
def store(
    fits: BatchedFits, factors: grouped.KeyFactors, asked: StandardErrors, groups: Labels
) -> Array:
    """Replace the table's classical errors, and mark the groups that need a separate fit.

    The meats take one further pass, by the same code as a single fit's. The marked groups have a
    row of leverage 1, or a variance that is negative or may be only rounding. A separate fit tells
    which coefficients that affects.
    """
    table = fits.table
    scorer = _GroupScorer(fits, factors, groups)
    loadings = factors.loadings(fits.undo_shifts)
    if asked.is_cr2:
        variances, df_by_predictor, df = _bias_reduced(fits, scorer, loadings.mT, asked)
        places, rows = map(list, zip(*fits.reported))
        fits.table = table = table._replace(df=np.empty(table.bse.shape))
        table.df[rows] = df_by_predictor[places]
    else:
        meat, df = _meat_and_df(fits, scorer, asked)
        table.df[:] = df
        variances = factors.sandwich_variances(meat, loadings)
    errors = np.sqrt(variances) * fits.problem.design.scale[fits.predictors, None]
    # An exact fit's residuals are only rounding, from which no robust variance should be made.
    ssr, response_squares = fits.sums_by_key()
    has_errors = (df > 0) & (ssr > OF_RESPONSE * response_squares)
    refit = np.zeros(groups.count, bool)
    for place, row in fits.reported:
        classical = table.bse[row]
        defined = has_errors & ~np.isnan(classical)
        refit |= defined & ~(errors[place] * np.sqrt(AMPLIFICATION) >= classical)
        table.bse[row] = np.where(defined, errors[place], np.nan)
    return refit


def _meat_and_df(
    fits: BatchedFits, scorer: _GroupScorer, asked: StandardErrors
) -> tuple[Array, Array]:
    """Return each group's meat, corrected as statsmodels does, and its degrees of freedom for t."""
    problem = fits.problem
    rows, df = fits.table.nobs, fits.table.df
    if asked.kind == "HAC":
        lags = asked.maxlags or 0
        sums = serial.newey_west_meats(problem, scorer, lags)
        shortfall = rows / df * persistence(lags, rows, rows - df, sums.ratio(scorer))
        return sums.meat.inner, np.fmin(df, FixedB.of(lags, rows, shortfall).df())
    if asked.kind == "cluster":
        ways = meats.learn_clusters(problem.rows, asked, scorer.groups)
        meat, counts = meats.clustered(meats.sum_by_key(problem, scorer, ways), ways, scorer.groups)
        return meats.times_each(meat, (rows - 1) / df).inner, np.where(df > 0, counts - 1, df)
    meat, undefined = meats.independent(problem, scorer, asked.kind)
    if undefined is not None:
        meat.inner[undefined.inner.any(axis=(1, 2))] = np.nan
    if asked.kind == "HC1":
        meat = meats.times_each(meat, rows / df)
    return meat.inner, df


def _bias_reduced(
    fits: BatchedFits, scorer: _GroupScorer, loadings: Array, asked: StandardErrors
) -> tuple[Array, Array, Array]:
    """Return CR2's variances and degrees of freedom, both as (predictors, groups).

    The third result is each group's number of clusters less one, which is CR1's degrees of freedom.
    `loadings` maps each group's orthonormal coordinates to its coefficients.

    The variances are NaN where a separate fit is needed: if one cluster may determine a
    coefficient, or the clusters are too many for exact CR2.
    """
    problem, groups = fits.problem, scorer.groups
    assert groups is not None
    way = meats.learn_clusters(problem.rows, asked, groups)[0]
    owners = meats.groups_of(way, groups)
    counts = np.bincount(owners, minlength=groups.count)
    df = np.where(fits.table.df > 0, counts - 1, fits.table.df)
    weighted = problem.rows.selection.weights is not None
    width = scorer.width * (1 + weighted)
    batched = (df > 0) & (counts <= exact_clusters(fits.table.nobs, width))
    batched &= np.cumsum(counts * batched) * (width + 1) ** 2 <= limits.GRAM_CELLS // 8

    # In this order, the groups that have the same number of clusters are a block of the Grams.
    chosen = np.flatnonzero(batched[owners])
    chosen = chosen[np.lexsort((owners[chosen], counts[owners[chosen]]))]
    columns = partial(scorer.orthonormal_columns, 1 + weighted)
    grams, _ = clusters.grams_by_cluster(problem, columns, width + 1, way, chosen, weighted, groups)
    variances, coefficient_df = np.full((2, scorer.width, groups.count), np.nan)

    def fill_batch(batch: tuple[slice, int]) -> None:
        """Write the results of some groups, given a slice of `chosen` and the clusters in each."""
        span, count = batch
        members = owners[chosen[span]][::count]
        stacked = np.nan_to_num(grams[span]).reshape(len(members), count, width + 1, width + 1)
        scores, moments, least_variance = cr2.adjust(stacked, scorer.width, weighted)
        adjusted = np.square(loadings[members] @ scores.mT).sum(axis=-1)
        variances[:, members] = np.where(least_variance < _SUSPECT, np.nan, adjusted.T)
        # Satterthwaite's degrees of freedom do not depend on scale, so avoid any overflow.
        sizes = np.abs(loadings[members]).max(axis=-1, keepdims=True, initial=1e-300)
        mean, spread = moments.of_functions(loadings[members] / sizes)
        satterthwaite = np.divide(mean**2, spread, where=spread > 0, out=mean)
        coefficient_df[:, members] = np.maximum(satterthwaite, 1).T

    batches = []
    for count, start, size in zip(*np.unique(counts[owners[chosen]], True, return_counts=True)):
        for span in parallel.slices(size // count, _CELLS // (count * width**2) + 1):
            batches.append((slice(start + span.start * count, start + span.stop * count), count))
    parallel.each(fill_batch, batches)
    return variances, coefficient_df, df
