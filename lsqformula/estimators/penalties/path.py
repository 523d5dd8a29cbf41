"""Choosing the weights of ridge and the lasso: a path of candidates, tested on folds.

Here `weights` are the λ of the two penalties, not those of rows. The penalty falls on `sizes * θ`,
where a size is a column's SD if it is standardised. `scaled` is the regression in columns of length
1.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, islice
from typing import Literal

import numpy as np
import pandas as pd

from lsqformula import parallel
from lsqformula.errors import DataError
from lsqformula.estimators.constraints import Constraints
from lsqformula.estimators.penalties.net import FixedNet
from lsqformula.estimators.reweighting import Loop
from lsqformula.linalg.penalised import PenaltyWeights, Scaled
from lsqformula.linalg.precise import Array
from lsqformula.rows import passes
from lsqformula.solving import fitted_rows, scoring, working
from lsqformula.solving.estimate import Estimate
from lsqformula.solving.held_out import HeldOut, folds_of, folds_without_grams
from lsqformula.solving.loss import Loss
from lsqformula.solving.problem import Problem
from lsqformula.solving.scoring import Score, ScoreTable

Weight = float | Literal["cv"]
# The values on a path. Under another loss each costs some passes over the rows, so there are fewer.
_LENGTH, _LENGTH_UNDER_A_LOSS = 100, 25
# A lasso path falls to this share of the λ that zeroes everything, as glmnet's does. With more
# columns than rows it stops sooner, since a lower λ only interpolates.
_DEPTH, _WIDE_DEPTH = 1e-4, 1e-2
# A path whose test error still falls by this share a step at its end is tried again, deeper.
_STILL_FALLING = 1e-3
# A ridge weight is measured against a column's sum of squares: that much halves its coefficient.
_MOST_RIDGE, _LEAST_RIDGE = 1e3, 1e-6
_RIDGES_BESIDE_A_LASSO = 1.0, 0.1, 0.01, 0.001, 0.0
# So many coefficients of a path are scored at a time.
_SCORED_CELLS = 2_000_000


@dataclass(frozen=True)
class PathSearch:
    """A search for the weights that are "cv". `net` is the penalty, whatever its own weights."""

    net: FixedNet
    lasso: Weight
    ridge: Weight
    loss: Loss | None
    one_standard_error: bool  # whether to prefer the smallest model that tests nearly as well

    @property
    def _length(self) -> int:
        return _LENGTH if self.loss is None else _LENGTH_UNDER_A_LOSS

    def run(self, problem: Problem, title: str) -> tuple[PenaltyWeights, pd.DataFrame]:
        """Return the chosen weights, and the table of candidates with their test errors."""
        folds = self._folds(problem)
        if len(folds) < 1 + self.one_standard_error:
            raise DataError(f"Too few folds have usable rows to choose {title}. Give a number.")
        regressors = self.net.regressors(problem)
        sizes = self.net.sizes_for(problem, regressors.deviations)
        scaled = regressors.scaled
        if self.loss is not None and self.lasso == "cv":
            scaled = self._scaled_under_loss(problem, scaled, sizes)
        rows = problem.rows.count_used() if self.net.by_matrix else problem.gram.count[0]
        first = _WIDE_DEPTH if len(self.net.penalised.columns) > rows else _DEPTH
        with parallel.single_threaded_blas():  # the products are too small to share out
            for depth in (first, first**2, first**3):
                candidates = self._candidates(scaled, sizes, depth)
                table = self._test(folds, candidates)
                if not self._still_falls(table):
                    break
            counts = self._count_coefficients(problem, scaled, sizes, candidates)
        path = pd.DataFrame(candidates)
        path = path.assign(size=counts, test_rms=table.rms, test_rms_se=table.rms_standard_errors())
        if self.loss is not None:
            path["test_loss"] = table.errors
        unused = [name for name in PenaltyWeights._fields if not getattr(self, name)]
        return candidates[self._pick(path, table)], path.drop(columns=unused)

    def _folds(self, problem: Problem) -> list[HeldOut]:
        """Return the folds, with the Grams of their test rows ready.

        Most are sums of known Grams. A fold with unseen levels needs a pass for its own, and
        computing them together lets a lazy source share that pass.
        """
        if self.net.by_matrix and self.loss is None:
            return folds_without_grams(problem)

        def with_test_gram(held_out: HeldOut) -> HeldOut:
            _ = held_out.test.gram  # which is cached on first use
            return held_out

        jobs = [partial(with_test_gram, held_out) for held_out in folds_of(problem)]
        return passes.run_sharing_passes(jobs, problem.rows.lazy)

    def _scaled_under_loss(self, problem: Problem, scaled: Scaled, sizes: Array) -> Scaled:
        """Return the regression of the pseudo-data at the fit in which the lasso keeps nothing.

        Its correlations give the λ at which a first coefficient enters. Those of the response
        itself would not, since an outlier can make them as large as it likes.
        """
        assert self.loss is not None
        heaviest = PenaltyWeights(1e3 * _lasso_range(scaled, sizes)[0], 0.0)
        (empty,) = self._fits_under_loss(problem, [heaviest])
        assert empty.loss is not None
        return self.net.regressors(working.pseudo_data(problem, empty, empty.loss)).scaled

    def _candidates(self, scaled: Scaled, sizes: Array, depth: float) -> list[PenaltyWeights]:
        """Return weights from those that flatten the fit to those that leave it nearly free."""
        lengths = _penalised_lengths(scaled, sizes)
        lassos = [self.lasso]
        ridges = [self.ridge]
        if self.lasso == "cv":
            top, bottom = _lasso_range(scaled, sizes)
            lassos = np.geomspace(top, depth * bottom, self._length).tolist()
        if self.ridge == "cv" == self.lasso:
            ridges = [float(share * np.median(lengths) ** 2) for share in _RIDGES_BESIDE_A_LASSO]
        elif self.ridge == "cv":
            top = _MOST_RIDGE * lengths.max() ** 2
            bottom = _LEAST_RIDGE * lengths.min() ** 2
            ridges = np.geomspace(top, bottom, self._length).tolist()
        return [PenaltyWeights(float(lasso), float(ridge)) for ridge in ridges for lasso in lassos]

    def _test(self, folds: Sequence[HeldOut], candidates: list[PenaltyWeights]) -> ScoreTable:
        """Return each candidate's score on each fold."""
        if self.loss is None:
            # Only products with the whole matrix are long enough for threads to overlap.
            of_fold = partial(self._test_squares, candidates=candidates)
            weights, ssr = zip(*parallel.each(of_fold, folds, serial=not self.net.by_matrix))
            return ScoreTable.of_squares(np.array(weights), np.column_stack(ssr))
        jobs = [partial(self._test_loss, fold, candidates) for fold in folds]
        return ScoreTable.of(list(zip(*passes.run_sharing_passes(jobs, folds[0].rows.lazy))))

    def _test_squares(self, fold: HeldOut, candidates: list[PenaltyWeights]) -> tuple[float, Array]:
        """Return Σw on a fold's test rows, and Σwr² there for each candidate."""
        regressors = self.net.regressors(fold.train)
        sizes = self.net.sizes_for(fold.train, regressors.deviations)
        solutions = regressors.scaled.solutions(candidates, sizes)
        at_once = max(_SCORED_CELLS // (len(sizes) + fold.train.shape.levels + 1), 1)
        ssr = []
        while some := list(islice(solutions, at_once)):
            residuals = regressors.residuals(np.column_stack(some))
            weight, squares = fold.rough_squares(residuals)
            ssr.append(squares)
        return weight, np.concatenate(ssr)

    def _test_loss(self, fold: HeldOut, candidates: list[PenaltyWeights]) -> list[Score]:
        """Return each candidate's score on a fold's test rows, under the loss."""
        assert self.loss is not None
        metric = replace(fitted_rows.metric_of(self.loss), ranks=False)
        estimates = list(self._fits_under_loss(fold.train, candidates))
        fallbacks = [scoring.fallback_for(estimate, fold) for estimate in estimates]
        return scoring.score_each(estimates, fold.rows, fallbacks, metric)

    def _fits_under_loss(
        self, problem: Problem, candidates: list[PenaltyWeights]
    ) -> Iterator[Estimate]:
        """Yield each candidate's fit. Along a path, each starts from the one before."""
        assert self.loss is not None
        loop = Loop(problem, self.loss, Constraints(), rough=True)
        net = replace(self.net, sizes=self.net.sizes_for(problem))
        for _, path in groupby(candidates, key=lambda c: c.ridge if self.lasso == "cv" else None):
            yield from loop.path([net.with_weights(weights) for weights in path])

    def _still_falls(self, table: ScoreTable) -> bool:
        """Return whether the best candidate ends a lasso's path, on a test error still falling."""
        best = table.best()
        at_end = self.lasso == "cv" and (best + 1) % self._length == 0
        return at_end and table.errors[best] < (1 - _STILL_FALLING) * table.errors[best - 1]

    def _count_coefficients(
        self, problem: Problem, scaled: Scaled, sizes: Array, candidates: list[PenaltyWeights]
    ) -> list[int]:
        """Return how many penalised coefficients each candidate leaves non-zero, on all rows."""
        if self.loss is not None and self.lasso:
            fits = self._fits_under_loss(problem, candidates)
            found = (self.net.coefficients(fit.regression.residual) for fit in fits)
        else:
            found = (theta[scaled.free :] for theta in scaled.solutions(candidates, sizes))
        return [int(np.count_nonzero(theta)) for theta in found]

    def _pick(self, path: pd.DataFrame, table: ScoreTable) -> int:
        """Return the number of the candidate that the rule prefers."""
        if not self.one_standard_error:
            return table.best()
        near = path.iloc[table.within_one_standard_error()]
        # Along one path the first is the most penalised. Between paths, take the smallest model.
        firsts = near.groupby("ridge").head(1) if self.lasso == "cv" else near.head(1)
        return int(firsts["size"].idxmin())


def _penalised_lengths(scaled: Scaled, sizes: Array) -> Array:
    """Return the length of each column that varies, in the units that the penalty sees."""
    varies = np.isfinite(scaled.lengths)
    return (scaled.lengths / sizes)[varies] if varies.any() else np.ones(1)


def _lasso_range(scaled: Scaled, sizes: Array) -> tuple[float, float]:
    """Return the λ that zeroes every coefficient, and what it would be for the shortest column."""
    lengths = _penalised_lengths(scaled, sizes)
    gradients = 2 * scaled.correlations[np.isfinite(scaled.lengths)]
    top = (gradients * lengths).max(initial=0.0)
    bottom = gradients.max(initial=0.0) * lengths.min()
    return float(top or 1.0), float(bottom or 1.0)
