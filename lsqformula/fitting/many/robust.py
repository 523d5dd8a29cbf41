"""Robust and clustered standard errors for all groups at once, from one further pass.

The formulas are those of a single fit, with each row's score taken from its own group's fit.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from lsqformula import limits, parallel
from lsqformula.errors import check_limit
from lsqformula.fitting.many.together import Together
from lsqformula.formula.evaluate import Batch
from lsqformula.linalg import products
from lsqformula.linalg.block import Block, Shape
from lsqformula.linalg.gram import AMPLIFICATION, accumulate, block_rows
from lsqformula.linalg.grouped import Factors, Rewritten, keys_of, written_out
from lsqformula.linalg.precise import Array
from lsqformula.rows.labels import Labels
from lsqformula.solving.covariance import OF_RESPONSE, StandardErrors

KINDS = ("nonrobust", "HC0", "HC1", "HC2", "HC3", "HAC", "cluster")


@np.errstate(all="ignore")
def robust_errors(fits: Together, factors: Factors, asked: StandardErrors, groups: Labels) -> Array:
    """Replace the table's classical errors, and mark the groups that need a separate fit.

    Those have a row of leverage 1, or a variance that is negative or no more than rounding.
    """
    table, width, matrix = fits.table, len(fits.predictors), fits.problem.by_key
    rows, df = table.nobs, table.df.copy()
    scores = partial(_scores, fits.columns, matrix.shape.columns, factors, asked.kind)
    if asked.kind == "cluster":
        meat, clusters = _clustered(fits, scores, asked, groups)
        meat *= ((rows - 1) / df)[:, None, None]
        table.df[:] = np.where(df > 0, clusters - 1, df)
    elif asked.kind == "HAC":
        meat = _serial(fits, scores, asked.maxlags or 0, groups)
    else:
        meat = accumulate(Rewritten(matrix, Shape(width, width, keys=len(rows)), scores)).cross
        meat = meat * (rows / df)[:, None, None] if asked.kind == "HC1" else meat
    errors = np.sqrt(factors.sandwich(meat, partial(fits.unshift, slice(None))))
    errors *= fits.problem.design.scale[fits.predictors, None]
    # An exact fit's residuals are rounding, which no robust variance should be made from.
    gram, y = fits.problem.keyed, fits.columns[-1]
    shift = fits.problem.design.shift[y]
    response = (gram.cross[:, y, y] + 2 * shift * gram.cross[:, 0, y]) / gram.cross[:, 0, 0]
    inexact = table.rms**2 > OF_RESPONSE * (response + shift**2)
    doubtful = np.zeros(len(rows), bool)
    for j, listed in fits.listed:
        classical = table.bse[listed]
        expected = ~np.isnan(classical) & (table.df > 0) & inexact
        doubtful |= expected & ~(errors[j] * np.sqrt(AMPLIFICATION) >= classical)
        table.bse[listed] = np.where(expected, errors[j], np.nan)
    return doubtful


@np.errstate(all="ignore")
def _scores(columns: Array, size: int, factors: Factors, kind: str, block: Block) -> Block:
    """Each row's predictors times its weighted residual."""
    keys = keys_of(block).astype(np.intp)
    predictors, pull = factors.split(written_out(block, size, columns), keys)
    if kind in ("HC2", "HC3"):
        leverage = factors.leverage(predictors, keys)
        room = 1 - (leverage if block.weights is None else leverage * block.weights)
        room[room * AMPLIFICATION < 1] = np.nan  # too few of its digits are left
        pull /= room if kind == "HC3" else np.sqrt(room)
    predictors *= pull if block.weights is None else pull * block.weights
    return Block(predictors, keys=keys_of(block))


def _serial(fits: Together, scores: partial[Block], lags: int, groups: Labels) -> Array:
    """Each group's Newey-West meat: each score times a weighted sum of those before it."""
    clock, width = fits.problem.rows.head.clock, len(fits.predictors)
    assert clock is not None

    def task(pairs: Iterator[tuple[Block, Batch]]) -> list[tuple[Array, Array]]:
        return [(scores(block).dense, batch.positions()) for block, batch in pairs]

    parts = fits.problem.reduce_pairs(task, parallel.extend, keys=groups)
    own, rows = (np.concatenate(part, axis=-1) for part in zip(*parts))
    steps = clock.steps[rows] if clock.calendar.timed else np.arange(len(rows))
    line = steps + (steps.max() + lags + 1) * clock.series[rows]  # series too far apart to pair
    summed = own / 2
    for back in range(1, min(lags, len(rows) - 1) + 1):
        bartlett = np.maximum(1 - (line[back:] - line[:-back]) / (lags + 1), 0)
        summed[:, back:] += bartlett * own[:, :-back]
    both, keys = np.zeros((groups.count, 2 * width, 2 * width)), groups.of(fits.problem.rows.head)
    for part in parallel.slices(len(rows), block_rows(2 * width, len(rows), groups.count)):
        columns = np.vstack([own[:, part], summed[:, part]])
        products.add_by_key(np.zeros(groups.count, np.int64), both, columns, keys[rows[part]])
    return both[:, width:, :width] + both[:, :width, width:]


def _clustered(
    fits: Together, scores: partial[Block], asked: StandardErrors, groups: Labels
) -> tuple[Array, Array]:
    """Each group's meat, and its number of clusters: the smaller, if there are two ways."""
    problem, width, count = fits.problem, len(fits.predictors), groups.count
    keys = [str(name) for name in groups.index.names]
    sets = [*asked.ways, asked.cluster] if len(asked.ways) == 2 else asked.ways
    ways = [Labels.learn(problem.rows, [*keys, *columns]) for columns in sets]
    most = max(way.count for way in ways)
    what = f"Clustering on {' and '.join(asked.cluster)} within groups needs {{}} sums"
    check_limit(most * width, limits.GRAM_CELLS, what, "Use coarser clusters or fewer terms.")

    def task(pairs: Iterator[tuple[Block, Batch]]) -> list[Array]:
        totals = [np.zeros((width, way.count)) for way in ways]
        for block, batch in pairs:
            pulls = scores(block).dense
            for way, total in zip(ways, totals):
                clusters = batch.of(way.of(batch.table)).astype(np.intp)
                for sums, row in zip(total, pulls):
                    np.add.at(sums, clusters, row)
        return totals

    def merge(a: list[Array], b: list[Array]) -> list[Array]:
        return list(map(np.add, a, b))

    totals = problem.reduce_pairs(task, merge, span=2 * most, keys=groups)
    meat, fewest = np.zeros((count, width, width)), np.full(count, np.inf)
    for way, sign, sums in zip(ways, (1, 1, -1), totals):
        owners = groups.index.get_indexer(
            way.index.droplevel(list(range(len(keys), len(way.nodes))))
        )
        clusters, own = np.zeros(count, np.int64), np.zeros_like(meat)
        products.add_by_key(clusters, own, sums, owners)
        meat += own * (sign * clusters / (clusters - 1))[:, None, None]
        fewest = np.minimum(fewest, clusters)
    return meat, fewest
