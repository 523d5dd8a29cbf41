"""Scoring estimates on held-out rows, and ranking them by their test error.

Cross-validation, the searches, the path of a penalty and backtests all score through this module.
A `Score` holds sums over one fold's test rows, so the scores of blocks of rows merge. A
`ScoreTable` holds those sums for several candidates and folds, and ranks the candidates: by the
mean of their `Metric` if they have one, and otherwise by the root mean square (RMS) error.

A `residual` here is not a vector of rows, but the combination of columns that gives one: −θ on the
predictors, and 1 on the response.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import starmap
from operator import add
from typing import NamedTuple

import numpy as np

from lsqformula.formula.evaluate import Batch
from lsqformula.formula.fill import Filler
from lsqformula.linalg import gram
from lsqformula.linalg.block import Block, Combination
from lsqformula.linalg.precise import Array
from lsqformula.rows.rows import Rows
from lsqformula.rows.splits import Keys
from lsqformula.solving import rowwise, unseen
from lsqformula.solving.estimate import Estimate, Sums
from lsqformula.solving.held_out import HeldOut
from lsqformula.solving.problem import Problem
from lsqformula.solving.ranking import Ranking

# Test errors within this share of each other differ by rounding alone.
TIE = 1e-10


class Predictions(NamedTuple):
    """Some test rows, each with its response y, its residual r = y − ŷ and its weight w.

    The residual is stored in place of ŷ, because it is known to more digits than y − ŷ would give.
    """

    observed: Array
    residuals: Array
    weights: Array
    linear_predictor: Array | None = None  # under a family, where ŷ may round to a bound

    def on_link_scale(self, estimate: Estimate) -> Array:
        """Return the linear predictors of the estimate that made these predictions."""
        if self.linear_predictor is not None:
            return self.linear_predictor
        family = estimate.family
        return self.predicted if family is None else family.link.of(self.predicted)

    @property
    def predicted(self) -> Array:
        """The predictions ŷ."""
        return self.observed - self.residuals


class Score(NamedTuple):
    """The sums that measure an estimate's errors on some test rows."""

    sums: Sums  # over the rows that have a prediction
    tested: int  # the number of rows, with or without a prediction
    unseen: int = 0  # how many were predicted by a mean level, or with an aliased θ as zero
    absolute: float = np.nan  # Σw|r|, which a Gram cannot give
    loss: float = np.nan  # Σw times the mean loss, if there is a `Metric`
    ranking: Ranking | None = None  # of a binomial fit's predictions, which gives the AUC

    def merge(self, other: "Score") -> "Score":
        """Return the score of the rows of both, by adding each sum."""
        ranking = self.ranking and other.ranking and self.ranking.merge(other.ranking)
        counts = map(add, self[1:-1], other[1:-1])
        return Score._make((self.sums.merge(other.sums), *counts, ranking))


@dataclass(frozen=True)
class Metric:
    """How folds measure an estimator's loss, where that is not the squared error."""

    name: str  # a search ranks by the metric only if all its candidates have the same name
    total: Callable[[Estimate, Predictions], float]  # Σw times the mean loss of some rows
    is_maximum: bool = False  # whether the loss of many rows is their largest, not their mean
    relative: bool = False  # whether it depends on a scale that is estimated from the response
    quantile: float | None = None  # the quantile of y that it targets, if it targets one
    ranks: bool = True  # whether the scores of a binomial fit keep what its AUC needs

    def merge(self, first: Score, second: Score) -> Score:
        """Return the score of the rows of two scores."""
        both = first.merge(second)
        if not self.is_maximum:
            return both
        largest = max(part.loss / (part.sums.weight or 1.0) for part in (first, second))
        return both._replace(loss=both.sums.weight * largest)


def merge(first: Score, second: Score, metric: Metric | None = None) -> Score:
    """Return the score of the rows of two scores, which were made with this metric."""
    return first.merge(second) if metric is None else metric.merge(first, second)


def score_predictions(
    estimate: Estimate, predictions: Predictions, metric: Metric | None = None
) -> Score:
    """Return the score of some rows, all of which have a prediction."""
    observed, residuals, weights, _ = predictions
    sums = Sums(
        rows=len(residuals),
        weight=float(weights.sum()),
        ssr=float(weights @ residuals**2),
        response=float(weights @ observed**2),
    )
    loss = np.nan if metric is None else metric.total(estimate, predictions)
    ranking = None
    family = estimate.family
    if metric is not None and metric.ranks and family is not None and family.is_probability:
        ranking = Ranking.of(predictions.on_link_scale(estimate), observed, weights)
    absolute = float(weights @ np.abs(residuals))
    return Score(sums, sums.rows, absolute=absolute, loss=loss, ranking=ranking)


def score_rows(
    estimate: Estimate, rows: Rows, fallback: Estimate | None = None, metric: Metric | None = None
) -> Score:
    """Return an estimate's score on some rows, from one pass over them.

    `fallback` predicts the rows that the estimate cannot. Rows that neither predicts count as
    tested, but are left out of the sums.
    """
    return score_each([estimate], rows, [fallback], metric)[0]


def score_each(
    estimates: Sequence[Estimate],
    rows: Rows,
    fallbacks: Sequence[Estimate | None],
    metric: Metric | None = None,
) -> list[Score]:
    """Return `score_rows` for several estimates, such as a penalty's path, from one pass for all.

    They must differ only in their coefficients, so that one filled block of rows serves them all.
    """
    # The task may travel to a cluster's workers, so it must not refer to the rows.
    selection = rows.selection
    design = estimates[0].design
    together = _side_by_side(estimates)

    def score_values(
        estimate: Estimate, fallback: Estimate | None, values: Array, batch: Batch
    ) -> Score:
        """Score one estimate on a batch, given what `_evaluated` found for it there."""
        rescued = 0
        failed = ~np.isfinite(values)
        if fallback is not None and failed.any():
            values[failed] = _evaluated(fallback, Filler(fallback.design), batch.where(failed))[0]
            rescued = int(np.count_nonzero(np.isfinite(values[failed])))
        finite = np.isfinite(values)
        values = values[finite]
        scored = batch.where(finite)
        observed = scored.evaluate(design.responses[0].node)
        weights = selection.weights_of(scored)
        if estimate.family is None:
            predictions = Predictions(observed, values, weights)
        else:
            predictions = Predictions(observed, observed - estimate.mean(values), weights, values)
        score = score_predictions(estimate, predictions, metric)
        return score._replace(tested=batch.size, unseen=rescued)

    def score_batch(filler: Filler, batch: Batch) -> list[Score]:
        by_estimate = zip(estimates, fallbacks, _evaluated(together, filler, batch))
        return [score_values(*given, batch) for given in by_estimate]

    def merge_each(first: list[Score], second: list[Score]) -> list[Score]:
        return [merge(*pair, metric) for pair in zip(first, second)]

    def task(batches: Iterator[Batch]) -> list[Score]:
        return reduce(merge_each, map(partial(score_batch, Filler(design)), batches))

    # Each estimate makes its own calls on every block, so more estimates want fewer blocks.
    width = design.layout.numbers_per_row + len(estimates) - 1
    size = gram.block_rows(width, rows.size_hint * len(estimates))
    return rows.reduce(task, merge_each, size)


def _side_by_side(estimates: Sequence[Estimate]) -> Estimate:
    """Return the first estimate with the coefficients of all, so that one product applies them."""
    first, *others = estimates
    if not others:
        return first
    residuals = first.regression.residual.beside(*(other.regression.residual for other in others))
    return replace(first, regression=first.regression.with_residual(residuals))


def _evaluated(estimate: Estimate, filler: Filler, batch: Batch) -> Array:
    """Return what keeps most digits: the residuals, or under a family the linear predictors.

    The result has the axes (sets of coefficients, rows), and NaN where a row has no prediction.
    """
    output = rowwise.residuals if estimate.family is None else rowwise.predictions
    return rowwise.on_batch(estimate, filler, output(estimate), batch)


def score_gram(held_out: HeldOut, residual: Combination) -> Score:
    """Return the squared error of a residual of the training design, from a fold's test Gram."""
    test = held_out.test
    sums = Sums.of(test.design, test.gram, held_out.squares(residual))
    return Score(sums, sums.rows)


def fallback_for(estimate: Estimate, held_out: HeldOut, aliased: int = 0) -> Estimate | None:
    """Return an estimate that predicts every test row of a fold, or None if this one does.

    A test row may have a level that the training rows lack, or break a linear relation that holds
    among their columns. `aliased` counts the columns that are aliased on all rows. Their relations
    hold on the test rows too, provided that the fold has the columns of all rows.
    """
    harmless = 0 if held_out.merged is None else aliased
    undetermined = len(estimate.regression.aliased) > harmless
    if held_out.mean_levels is None and not undetermined and not estimate.design.effects:
        return None
    return unseen.for_every_row(estimate, held_out.mean_levels)


def score_fold(
    estimate: Estimate, held_out: HeldOut, fallback: Estimate | None, metric: Metric | None = None
) -> Score:
    """Return the score on a fold's test rows of an estimate from its training rows.

    The squared error comes from the test Gram where that is known already. Anything else takes a
    pass. `fallback` is the result of `fallback_for`.
    """
    if held_out.merged is not None and fallback is None and metric is None:
        return score_gram(held_out, estimate.regression.residual)
    return score_rows(estimate, held_out.rows, fallback, metric)


def error_sums(estimates: Sequence[Estimate], rows: Rows, keys: Keys, owners: Array) -> Array:
    """Return Σw|r| and Σwr² for several folds' estimates of one design, from one pass for all.

    The result has the shape (2, estimates). The rows whose key is k are the test rows of
    `estimates[owners[k]]`.
    """
    regression = _side_by_side(estimates).regression
    count = len(estimates)

    def sum_block(block: Block, batch: Batch) -> Array:
        # Every estimate is applied to every row, and each row keeps its owner's residual.
        owner = owners.take(batch.of(keys.of(batch.table)), mode="wrap")  # the quickest mode
        places = owner * batch.size
        places += np.arange(batch.size)
        errors = regression.residuals(block).take(places, mode="wrap")
        np.abs(errors, out=errors)
        weighted = errors if block.weights is None else errors * block.weights
        absolute = np.bincount(owner, weighted, count)
        errors *= weighted
        return np.stack([absolute, np.bincount(owner, errors, count)])

    def task(pairs: Iterator[tuple[Block, Batch]]) -> Array:
        return reduce(add, starmap(sum_block, pairs))

    return Problem(estimates[0].design, rows).reduce_pairs(task, add, extra=count)


@dataclass(frozen=True, eq=False)
class ScoreTable:
    """The sums by which candidates are ranked, with a row for each and a column for each fold.

    A candidate that could not be scored on a fold has NaN there, and so has no test error.
    """

    weight: Array  # Σw
    ssr: Array  # Σwr²
    loss: Array  # Σw times the mean loss; NaN without a `Metric`
    auc: Array  # the area under the ROC curve; NaN unless a binomial fit's score was `put`

    @classmethod
    def of(cls, scores: Sequence[Sequence[Score]]) -> "ScoreTable":
        """Make the table from each candidate's score on each fold."""
        sums = [[(s.sums.weight, s.sums.ssr, s.loss) for s in by_fold] for by_fold in scores]
        weight, ssr, loss = np.array(sums).transpose(2, 0, 1)
        return cls(weight, ssr, loss, np.full(ssr.shape, np.nan))

    @classmethod
    def of_squares(cls, weight: Array, ssr: Array) -> "ScoreTable":
        """Make the table from each fold's Σw, and from Σwr² by candidate and fold."""
        loss, auc = np.full((2, *ssr.shape), np.nan)
        return cls(np.broadcast_to(weight, ssr.shape).copy(), ssr, loss, auc)

    @classmethod
    def concatenate(cls, tables: Sequence["ScoreTable"]) -> "ScoreTable":
        """Make one table of the candidates of several, which have the same folds."""
        return cls(
            np.concatenate([table.weight for table in tables]),
            np.concatenate([table.ssr for table in tables]),
            np.concatenate([table.loss for table in tables]),
            np.concatenate([table.auc for table in tables]),
        )

    def put(self, candidate: int, fold: int, score: Score) -> None:
        """Enter one candidate's score on one fold."""
        self.weight[candidate, fold] = score.sums.weight
        self.ssr[candidate, fold] = score.sums.ssr
        self.loss[candidate, fold] = score.loss
        if score.ranking is not None:
            self.auc[candidate, fold] = score.ranking.area

    def take(self, candidates: Array | slice) -> "ScoreTable":
        """Return the table of some of the candidates."""
        parts = self.weight, self.ssr, self.loss, self.auc
        return ScoreTable(*(part[candidates] for part in parts))

    @property
    def by_loss(self) -> bool:
        """Whether the candidates are ranked by a metric, which all that were scored must have."""
        scored = np.isfinite(self.ssr)
        return bool(scored.any() and np.isfinite(self.loss[scored]).all())

    @property
    @np.errstate(all="ignore")
    def rms(self) -> Array:
        """Each candidate's RMS error √(Σwr²/Σw), pooled over the folds."""
        return np.sqrt(self.ssr.sum(axis=1) / self.weight.sum(axis=1))

    @property
    @np.errstate(all="ignore")
    def errors(self) -> Array:
        """The test error by which each candidate is ranked: its mean loss, or else its RMS."""
        return self.loss.sum(axis=1) / self.weight.sum(axis=1) if self.by_loss else self.rms

    @np.errstate(all="ignore")
    def rms_standard_errors(self, by_row: bool = False) -> Array:
        """Return the standard error across folds of each candidate's RMS.

        If each fold is one row (`by_row`), its RMS would be just |r|. The standard error of the
        mean square is then carried through the root by the delta method, which divides it by 2·RMS.
        """
        squares = self.ssr / self.weight
        return _standard_errors(squares / (2 * self.rms[:, None]) if by_row else np.sqrt(squares))

    def best(self) -> int:
        """Return the first candidate that ties for the least test error. NaN ranks last."""
        errors = self.errors
        errors = np.where(np.isnan(errors), np.inf, errors)
        least = errors.min()
        return int(np.argmax(errors <= least + TIE * abs(least)))

    @np.errstate(all="ignore")
    def within_one_standard_error(self, by_row: bool = False) -> Array:
        """Return the candidates whose test error is within one standard error of the best's.

        The one-standard-error rule (Breiman, Friedman, Olshen and Stone, 1984) chooses the simplest
        of these. With a single fold there is no standard error, and the result is empty.
        """
        if self.by_loss:
            margins = _standard_errors(self.loss / self.weight)
        else:
            margins = self.rms_standard_errors(by_row)
        errors = self.errors
        best = self.best()
        return np.flatnonzero(errors <= errors[best] + margins[best])


def _standard_errors(values: Array) -> Array:
    """Return the standard error of the mean of each row, or NaN if there is only one column."""
    count = values.shape[1]
    if count < 2:
        return np.full(len(values), np.nan)
    return values.std(axis=1, ddof=1) / np.sqrt(count)
