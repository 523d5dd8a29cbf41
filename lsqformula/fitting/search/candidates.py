"""Scoring many candidate models on the same rows and folds, from Grams that they share.

A design says which columns a formula has, and a Gram is the matrix of their weighted cross-products
with the constant and the response. A union is one design with the columns of many candidates, so
that one pass, or reading of the rows, gives the Grams of them all. Candidates of one kind can share
a union. A Problem is a design on some rows, and a `HeldOut` is a fold's with its test rows.
"""

import copy
from collections.abc import Hashable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from lsqformula.errors import InfeasibleError
from lsqformula.estimators import separation
from lsqformula.estimators.base import Estimator
from lsqformula.fitting import validate
from lsqformula.fitting.fit import fit_rows, pose
from lsqformula.fitting.folds import Folds, in_fold, shares_grams
from lsqformula.fitting.options import Options, refuse_bars
from lsqformula.fitting.search import batch
from lsqformula.fitting.search.union import Union
from lsqformula.formula.design import Design, Storage
from lsqformula.formula.formula import Formula
from lsqformula.formula.learn import Learner
from lsqformula.linalg.block import Combination
from lsqformula.linalg.precise import Array
from lsqformula.parallel import cached_property
from lsqformula.results.forecast.backtest import Backtest
from lsqformula.rows import passes
from lsqformula.rows.rows import Rows
from lsqformula.rows.splits import Fold, Split
from lsqformula.solving import scoring, unchanged
from lsqformula.solving.estimate import Estimate, Sums
from lsqformula.solving.held_out import HeldOut
from lsqformula.solving.problem import FoldPlan, Problem
from lsqformula.solving.scoring import Score, ScoreTable


class Candidate(NamedTuple):
    """A model that may be chosen."""

    formula: Formula
    estimator: Estimator


def formulas_of(candidates: Sequence[Candidate]) -> list[Formula]:
    """Return the distinct formulas of some candidates, in their order."""
    return list(dict.fromkeys(candidate.formula for candidate in candidates))


class CandidateScores(NamedTuple):
    """Some candidates' fits on all rows, and their errors by fold. NaN marks a fit that failed."""

    rank: Array  # the number of parameters on all rows
    ssr: Array  # Σwr² on all rows
    train: ScoreTable
    test: ScoreTable

    @classmethod
    def concatenate(cls, parts: Sequence["CandidateScores"]) -> "CandidateScores":
        """Join the candidates of several parts, which have the same folds."""
        ranks, ssrs, trains, tests = zip(*parts)
        tables = ScoreTable.concatenate(trains), ScoreTable.concatenate(tests)
        return cls(np.concatenate(ranks), np.concatenate(ssrs), *tables)

    def take(self, candidates: Array | slice) -> "CandidateScores":
        tables = self.train.take(candidates), self.test.take(candidates)
        return CandidateScores(self.rank[candidates], self.ssr[candidates], *tables)


class _Kind(NamedTuple):
    """What candidates must have in common for one union of designs to hold them."""

    shares_grams: bool
    fixed_parts: Hashable  # the response, intercept, absorbed category and offsets


@dataclass(eq=False)
class SharedFolds:
    """The folds of a union of designs. A fold that learns its design anew has its own union."""

    folds: Folds
    unions: dict[Design, Union]  # by the design of a Problem: that of all rows, or a fold's own

    @cached_property
    def with_grams(self) -> list[tuple[Split, Fold, HeldOut]]:
        """Every fold, with its Grams accumulated by passes that the folds share."""

        def accumulate(held_out: HeldOut) -> HeldOut:
            _ = held_out.grams  # reading the property makes its pass, and keeps the result
            return held_out

        return self.folds.run(accumulate)

    @property
    def held_outs(self) -> list[HeldOut]:
        return [held_out for *_, held_out in self.with_grams]


class FoldScorer:
    """Scores, on folds, any candidates that are made of the factors of some given ones.

    With `largest`, the first Gram holds that formula's columns, ready for any subset of them.
    """

    def __init__(
        self,
        candidates: Sequence[Candidate],
        rows: Rows,
        options: Options,
        largest: Formula | None = None,
    ) -> None:
        self._candidates = candidates
        self._formulas = formulas_of(candidates)
        for formula in self._formulas:
            refuse_bars(formula, "A choice by test error", effects=False)
        estimators = [candidate.estimator for candidate in candidates]
        # If any estimator depends on the basis of the columns, all are treated as that one is.
        self._strictest = min(estimators, key=lambda estimator: estimator.span_only)
        self._span_only = self._strictest.span_only
        absorbs = all(estimator.storage == "absorbed" for estimator in estimators)
        self._storage: Storage = "absorbed" if absorbs else "sparse"
        self._learner = Learner(self._formulas, rows, self._span_only)
        self._options = options
        self._largest = largest
        self.rows = self._learner.scan
        scheme = options.scheme(self._formulas)
        assert scheme is not None
        self.scheme = scheme
        self._splits = scheme.splits(self.rows.for_testing)
        self._shared: dict[_Kind, SharedFolds] = {}
        self._outer: tuple[FoldScorer, int] | None = None  # the scorer and fold that this is within
        self._nested = False  # whether the rows are a fold's, so that some folds may be empty

    def within(self, fold: int) -> "FoldScorer":
        """Return the scorer for the folds inside one fold's training rows, from the same Grams."""
        nested = copy.copy(self)
        nested._shared = {}
        nested._outer = self, fold
        return nested

    def on(self, rows: Rows) -> "FoldScorer":
        """Return a scorer for some of these rows, with folds and Grams of its own."""
        inner = self._options.inner_scheme(self._formulas)
        inner = replace(inner, horizons=self.scheme.horizons, original=self.scheme.original)
        scorer = FoldScorer(self._candidates, rows, replace(self._options, cv=inner), self._largest)
        scorer._nested = True
        return scorer

    def score(self, candidates: Sequence[Candidate]) -> CandidateScores:
        """Fit each candidate on all rows and on each fold, and return its errors."""
        kind_of = {formula: self._kind(formula) for formula in formulas_of(candidates)}
        members: dict[_Kind, list[int]] = {}
        for i, candidate in enumerate(candidates):
            members.setdefault(kind_of[candidate.formula], []).append(i)
        parts = [
            self._score_kind([candidates[i] for i in positions]) for positions in members.values()
        ]
        given_order = np.argsort(np.concatenate(list(members.values())))
        return CandidateScores.concatenate(parts).take(given_order)

    def fit_in_folds(self, winners: Sequence[Candidate]) -> validate.FoldFits:
        """Fit each fold's own winner on its training rows, and score it on its test rows."""
        jobs = [partial(self._fit_in_fold, winner, fold) for fold, winner in enumerate(winners)]
        return passes.run_sharing_passes(jobs, self.rows.lazy)

    def check_unchanged(self) -> None:
        """Raise if the caller has written to a column of any candidate since it was scored."""
        self.rows.source.check_unchanged()
        if self.rows.source.shares_memory:
            for shared in self._shared.values():
                _check_columns(shared.folds.problem)

    # The Grams that candidates share

    def shared(self, candidates: Sequence[Candidate]) -> SharedFolds:
        """Return the folds of a union that holds some candidates of one kind.

        The kind's last union is used again if it has all their columns.
        """
        formulas = formulas_of(candidates)
        kind = self._kind(formulas[0])
        known = self._shared.get(kind)
        if known is not None:
            union = known.unions[known.folds.problem.design]
            if all(union.columns(formula) is not None for formula in formulas):
                return known
        if self._outer is None:
            self._shared[kind] = self._new_folds(formulas, kind)
        else:
            scorer, fold = self._outer
            outer = scorer.shared(candidates)
            inner = outer.folds.within(outer.held_outs[fold].train)
            self._shared[kind] = SharedFolds(inner, outer.unions)
        return self._shared[kind]

    def _kind(self, formula: Formula) -> _Kind:
        design = self._learner.design(formula, self._storage)
        absorbed = design.absorbed_key
        fixed_parts = formula.nodes[0], design.intercept, absorbed, design.offsets
        return _Kind(shares_grams(formula, self._strictest), fixed_parts)

    def _new_folds(self, formulas: Sequence[Formula], kind: _Kind) -> SharedFolds:
        """Build the union of some formulas on all rows, and return its folds."""
        wanted = formulas if self._largest is None else [*formulas, self._largest]
        unions: dict[Design, Union] = {}

        def pose_union(learner: Learner[Rows], splits: Sequence[Split]) -> Problem:
            union = Union(learner, formulas, self._storage, self._largest)
            unions[union.design] = union
            keys = splits[0].keys if splits and kind.shares_grams else None
            inner = self._options.inner_scheme(formulas)
            problem = Problem(union.design, union.rows, keys, FoldPlan(splits, scheme=inner))
            if self._span_only:
                # Any better-conditioned basis that the widest candidate needs also serves those
                # that are nested in it, so solving that one first saves them their passes.
                held = (columns for columns in map(union.columns, wanted) if columns is not None)
                problem.solve(max(held, key=len, default=None))
            return problem

        def pose_fold(rows: Rows, splits: Sequence[Split]) -> Problem:
            return pose_union(Learner(wanted, rows, self._span_only), splits)

        def accepts(train: Problem) -> bool:
            return train.has_every_level or unions[train.design].keeps_codings(wanted, train)

        whole = pose_union(self._learner, self._splits)
        shared = kind.shares_grams
        folds = Folds(
            whole, self._splits, pose_fold, shared, self._span_only, accepts, self._nested
        )
        return SharedFolds(folds, unions)

    # Fitting candidates on those Grams

    def _score_kind(self, candidates: Sequence[Candidate]) -> CandidateScores:
        """Score candidates of one kind: in batches, and one by one where a batch cannot."""
        shared = self.shared(candidates)
        whole = shared.folds.problem
        held_outs = shared.held_outs
        # Each array has a row for each candidate, and a column for each fold and then for all rows.
        problems = [*(held_out.train for held_out in held_outs), whole]
        grams = [*(held_out.grams for held_out in held_outs), (whole.gram, whole.gram)]
        unions = [shared.unions[problem.design] for problem in problems]
        columns = {u: [u.columns(formula) for formula, _ in candidates] for u in set(unions)}
        ridges = [estimator.ridge_weight for _, estimator in candidates]
        rank, train_ssr, test_ssr = batch.solve_candidates(
            problems, grams, [columns[union] for union in unions], ridges
        )
        if self.scheme.backtests:  # which need each candidate's own estimate
            train_ssr[:] = test_ssr[:] = np.nan
        train_weight, test_weight = np.array(
            [[gram.cross[0, 0, 0] for gram in pair] for pair in grams]
        ).T
        test = ScoreTable.of_squares(test_weight[:-1], test_ssr[:, :-1])

        def fit_alone(i: int, k: int) -> None:
            """Fit candidate i on fold k, or past the folds on all rows, and enter its scores."""
            held_out = held_outs[k] if k < len(held_outs) else None
            naming = nullcontext() if held_out is None else in_fold(shared.with_grams[k][1])
            with naming, suppress(InfeasibleError, separation.SeparationError):
                fitted = self._fit_alone(candidates[i], unions[k], problems[k], held_out)
                rank[i, k], train_ssr[i, k], score = fitted
                if score is not None:
                    test.put(i, k, score)

        for i in np.flatnonzero(np.isnan(train_ssr).any(axis=1)).tolist():
            unsolved = np.flatnonzero(np.isnan(train_ssr[i])).tolist()
            passes.run_sharing_passes([partial(fit_alone, i, k) for k in unsolved], self.rows.lazy)
        # A candidate that has no fit on all rows cannot be chosen, however its folds went.
        unfitted = np.isnan(train_ssr[:, -1])
        train_ssr[unfitted] = test.ssr[unfitted] = test.loss[unfitted] = np.nan
        train = ScoreTable.of_squares(train_weight[:-1], train_ssr[:, :-1])
        return CandidateScores(rank[:, -1], train_ssr[:, -1], train, test)

    def _fit_alone(
        self, candidate: Candidate, union: Union, problem: Problem, held_out: HeldOut | None
    ) -> tuple[int, float, Score | None]:
        """Fit one candidate on a problem of a union, and return its rank, Σwr² and test score.

        There is no score without a fold, or if the candidate cannot predict every test row.
        """
        formula, estimator = candidate
        scheme = self.scheme
        part, index = union.part(problem, formula, estimator.chooses)
        fit = partial(estimator.fit, part)
        estimate = fit() if held_out is None else separation.tolerated(fit)
        rank = round(estimate.parameters)
        ssr = estimate.sums.ssr
        if scheme.original:
            ssr = Backtest(replace(scheme, horizons=()), estimate, part.rows).score().sums.ssr
        if held_out is None:
            if estimate.log_determinant is not None:  # so that AIC is the exact likelihood's
                ssr *= np.exp(estimate.log_determinant / estimate.sums.rows)
            return rank, ssr, None
        gram_serves = estimator.metric is None and not scheme.backtests
        if gram_serves and index is not None and estimate.design is part.design:
            residual = union.widened(estimate.regression.residual, index)
            return rank, ssr, scoring.score_gram(held_out, residual)
        its_fold = HeldOut(part, held_out.rows)
        score = validate.fit_fold(estimator, its_fold, scheme, estimate=estimate).score
        # A hole before a row can leave it no forecast, through no fault of the candidate.
        comparable = score.sums.rows == score.tested or (scheme.horizons and score.sums.rows)
        return rank, ssr, score if comparable else None

    def _fit_in_fold(self, candidate: Candidate, k: int) -> tuple[Split, Fold, validate.FoldFit]:
        """Fit a candidate on the training rows of fold k, and score it on the test rows."""
        formula, estimator = candidate
        shared = self.shared([candidate])
        split, fold, held_out = shared.with_grams[k]
        union = shared.unions[held_out.train.design]
        with in_fold(fold):
            part, _ = union.part(held_out.train, formula, estimator.chooses)
            fitted = validate.fit_fold(estimator, HeldOut(part, held_out.rows), self.scheme)
        if held_out.merged is not None and (formula.stateful or part.design.centred_powers):
            pose_on = partial(pose, formula, replace(self._options, estimator=estimator))
            fitted = fitted._replace(refit=partial(validate.refit, estimator, pose_on, part.rows))
        return split, fold, fitted

    # The rows that were scored. These are known once some candidate has been.

    @property
    def unseen(self) -> int:
        """How many test rows have a level that their training rows lack, in the widest union."""

        def count(held_out: HeldOut) -> int:
            means = held_out.mean_levels
            return 0 if means is None else means.count(held_out.rows)

        def total(shared: SharedFolds) -> int:
            jobs = [partial(count, held_out) for held_out in shared.held_outs]
            return sum(passes.run_sharing_passes(jobs, self.rows.lazy))

        return max(map(total, self._shared.values()))

    @property
    def tested(self) -> int:
        """How many test rows there are, over all folds."""
        return sum(int(held_out.grams[1].count[0]) for held_out in self._first_kind.held_outs)

    @property
    def used(self) -> int:
        """How many rows the candidates share."""
        return int(self._first_kind.folds.problem.gram.count[0])

    @property
    def response_rms(self) -> float:
        """The RMS of the response itself, against which an error may be mere rounding."""
        problem = self._first_kind.folds.problem
        sums = Sums.of(problem.design, problem.gram, 0.0)
        return float(np.sqrt(sums.response / sums.weight))

    @property
    def _first_kind(self) -> SharedFolds:
        return next(iter(self._shared.values()))


def _check_columns(problem: Problem) -> None:
    """Raise unless the rows still give their Gram's value of Σwc², from a pass.

    c is the sum of all the columns, each scaled to unit length, so that it involves every cell.
    """
    design = problem.design
    columns = np.append(design.positions, design.layout.targets)
    cross = problem.gram.cross[0][np.ix_(columns, columns)]
    scales = 1 / np.sqrt(np.where(cross.diagonal() > 0, cross.diagonal(), 1.0))
    total = np.zeros((design.layout.size, 1))
    total[columns, 0] = scales
    squares = problem.squares_from_rows(Combination(total))
    unchanged.check_squares(problem.rows.source, squares, scales @ cross @ scales, len(columns))


class LeaveOneOutScorer:
    """Scores candidates by leaving one row out, with the same methods as `FoldScorer`.

    Each candidate is fitted alone, since its leverages serve better than a Gram for each row.
    """

    def __init__(self, rows: Rows, options: Options) -> None:
        self.rows = rows
        self._options = options
        self.used = self.tested = rows.count_used()
        self.unseen = 0
        self.response_rms = 0.0
        self._estimate_using: dict[str, Estimate] = {}  # for each column, one fit that read it

    def on(self, rows: Rows) -> "LeaveOneOutScorer":
        return LeaveOneOutScorer(rows, self._options)

    def score(self, candidates: Sequence[Candidate]) -> CandidateScores:
        return CandidateScores.concatenate(list(map(self._score_one, candidates)))

    def check_unchanged(self) -> None:
        self.rows.source.check_unchanged()
        for estimate in set(self._estimate_using.values()):
            unchanged.check_estimate(estimate, self.rows)

    def _score_one(self, candidate: Candidate) -> CandidateScores:
        """Fit and validate one candidate in full. One that has no solution scores NaN."""
        formula, estimator = candidate
        try:
            model = fit_rows(formula, self.rows, replace(self._options, estimator=estimator))
        except (InfeasibleError, separation.SeparationError):
            unscored = ScoreTable(*np.full((4, 1, self.tested), np.nan))
            return CandidateScores(np.array([0]), np.array([np.nan]), unscored, unscored)
        estimate, folds = model.estimate, model.validation
        assert folds is not None
        if not formula.effects:  # such a fit drops singletons, so its rows are not these
            self._estimate_using |= dict.fromkeys(formula.columns, estimate)
        self.response_rms = np.sqrt(estimate.sums.response / estimate.sums.weight)
        self.unseen = max(self.unseen, folds.counts[1])
        _, train_weight, train_ssr, _ = folds.train.T
        scored, test_weight, test_ssr, _ = folds.test.T
        losses = np.full(self.tested, np.nan) if folds.losses is None else folds.losses
        aucs = np.full(self.tested, np.nan) if folds.aucs is None else folds.aucs
        sums = np.where(scored > 0, [test_weight, test_ssr, losses, aucs], np.nan)
        return CandidateScores(
            np.array([estimate.parameters]),
            np.array([estimate.sums.ssr]),
            ScoreTable.of_squares(train_weight, train_ssr[None]),
            ScoreTable(*sums[:, None]),
        )


Scorer = FoldScorer | LeaveOneOutScorer
