"""Many candidates, scored on the same rows and folds from Grams that they share."""

import copy
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from lsqformula.errors import InfeasibleError
from lsqformula.estimators.least_squares import Estimator
from lsqformula.fitting import validate
from lsqformula.fitting.fit import pose
from lsqformula.fitting.options import Options, refuse_bars
from lsqformula.fitting.search.batch import solve_together
from lsqformula.fitting.search.union import Union
from lsqformula.fitting.validate import Folds, Outcome, score_on_fold
from lsqformula.formula.design import Design, Storage
from lsqformula.formula.formula import Formula
from lsqformula.formula.learn import Learner
from lsqformula.linalg.precise import Array
from lsqformula.parallel import cached_property
from lsqformula.results.forecast.backtest import Backtest
from lsqformula.rows import passes
from lsqformula.rows.rows import Rows
from lsqformula.rows.splits import Fold, Split
from lsqformula.solving.estimate import Sums
from lsqformula.solving.problem import HeldOut, Problem

T = TypeVar("T")
# Errors within this share of each other differ by rounding alone.
TIE = 1e-10


class Candidate(NamedTuple):
    """A model that may be chosen."""

    formula: Formula
    estimator: Estimator


class Scores(NamedTuple):
    """For each candidate: its fit on all rows, and its sums in each fold. NaN where it has none."""

    rank: Array
    ssr: Array
    train: Array  # (candidates, folds, 2): Σw and Σwr²
    test: Array  # (candidates, folds, 3): Σw, Σwr², and Σw·loss(r) if it has a loss of its own

    @property
    @np.errstate(all="ignore")
    def errors(self) -> Array:
        """What a choice goes by: the mean test loss if all have one, else the test RMS."""
        weight, ssr, loss = self.test.sum(axis=1).T
        return loss / weight if self.by_loss else np.sqrt(ssr / weight)

    @property
    def by_loss(self) -> bool:
        scored = np.isfinite(self.test[:, :, 1])
        return bool(scored.any() and np.isfinite(self.test[:, :, 2][scored]).all())


def first_least(errors: Array) -> int:
    """The first of the errors that tie for least. NaN is worse than any number."""
    errors = np.where(np.isnan(errors), np.inf, errors)
    return int(np.argmax(errors <= errors.min() * (1 + TIE)))


class _Family(NamedTuple):
    """What candidates must have in common to share a Gram."""

    shares_grams: bool
    storage: Storage
    frame: tuple[Any, ...]  # the response, intercept, absorbed category and offsets


@dataclass(eq=False)
class SharedFolds:
    """The folds of a union of designs. A fold that learns its design anew has its own union."""

    folds: Folds
    unions: dict[Design, Union]

    @cached_property
    def each(self) -> list[tuple[Split, Fold, HeldOut]]:
        """Every fold, with its Grams accumulated."""

        def ready(held_out: HeldOut) -> HeldOut:
            _ = held_out.grams
            return held_out

        return self.folds.run(ready)

    def union_of(self, problem: Problem) -> Union:
        return self.unions[problem.design]


class Scorer:
    """Scores any candidates that are made of the factors of some formulas.

    With `largest`, the first Gram holds that formula's columns, ready for any subset of them.
    """

    def __init__(
        self,
        candidates: Sequence[Candidate],
        rows: Rows,
        options: Options,
        largest: Formula | None = None,
    ) -> None:
        self._candidates, self._formulas = candidates, list(dict(candidates))
        for formula in self._formulas:
            refuse_bars(formula, "A choice by test error", effects=False)
        self._span_only = all(estimator.span_only for _, estimator in candidates)
        self._absorbs = all(estimator.storage == "absorbed" for _, estimator in candidates)
        self._learner = Learner(self._formulas, rows, self._span_only)
        self.rows, self._options, self._largest = self._learner.scan, options, largest
        scheme = options.scheme(self._formulas)
        assert scheme is not None
        self.scheme, self._splits = scheme, scheme.splits(self.rows.testable)
        self._shared: dict[_Family, SharedFolds] = {}
        self._outer: tuple[Scorer, int] | None = None
        self._nested = False  # whether the rows are a fold's, so that some folds may be empty

    def within(self, fold: int) -> "Scorer":
        """The scorer for the folds inside one fold's training rows, from the same Grams."""
        nested = copy.copy(self)
        nested._shared, nested._outer = {}, (self, fold)
        return nested

    def on(self, rows: Rows) -> "Scorer":
        """A scorer for some of these rows, with folds and Grams of its own."""
        inner = self._options.inner_scheme(self._formulas)
        inner = replace(inner, horizons=self.scheme.horizons, original=self.scheme.original)
        scorer = Scorer(self._candidates, rows, replace(self._options, cv=inner), self._largest)
        scorer._nested = True
        return scorer

    def score(self, candidates: Sequence[Candidate]) -> Scores:
        families: dict[_Family, list[int]] = {}
        family_of = {formula: self._family(formula) for formula in dict(candidates)}
        for i, (formula, _) in enumerate(candidates):
            families.setdefault(family_of[formula], []).append(i)
        parts = [self._score([candidates[i] for i in own]) for own in families.values()]
        order = np.argsort(np.concatenate(list(families.values())))
        return Scores(*(np.concatenate(part)[order] for part in zip(*parts)))

    def shared(self, candidates: Sequence[Candidate]) -> SharedFolds:
        """The folds of a union that holds some candidates of one family."""
        family, formulas = self._family(candidates[0].formula), list(dict(candidates))
        if (known := self._shared.get(family)) is not None:
            union = known.union_of(known.folds.problem)
            if all(union.columns(formula) is not None for formula in formulas):
                return known
        if self._outer is not None:
            outer = self._outer[0].shared(candidates)
            train = outer.each[self._outer[1]][2].train
            self._shared[family] = SharedFolds(outer.folds.within(train), outer.unions)
            return self._shared[family]
        unions: dict[Design, Union] = {}
        again = partial(self._pose, formulas, family, unions)
        problem = again(None, self._splits)
        wanted = self._with_largest(formulas)

        def accepts(train: Problem) -> bool:
            return train.has_every_level or unions[train.design].keeps_codings(wanted, train)

        folds = Folds(
            problem,
            self._splits,
            again,
            family.shares_grams,
            self._span_only,
            accepts,
            self._nested,
        )
        self._shared[family] = SharedFolds(folds, unions)
        return self._shared[family]

    def _with_largest(self, formulas: Sequence[Formula]) -> Sequence[Formula]:
        return formulas if self._largest is None else [*formulas, self._largest]

    def _run(self, jobs: Sequence[Callable[[], T]]) -> list[T]:
        """The result of each job. On a lazy source, they share their passes."""
        return passes.together(jobs, self.rows.lazy)

    def _family(self, formula: Formula) -> _Family:
        storage: Storage = "absorbed" if self._absorbs else "sparse"
        design = self._learner.design(formula, storage)
        absorbed = design.absorbed and (design.absorbed.codings[0].node, design.absorbs_constant)
        shares = formula.span_is_fixed if self._span_only else not formula.stateful
        shares &= not formula.effects
        response = formula.nodes[0]
        return _Family(shares, storage, (response, design.intercept, absorbed, design.offsets))

    def _pose(
        self,
        formulas: Sequence[Formula],
        family: _Family,
        unions: dict[Design, Union],
        rows: Rows | None,
        splits: Sequence[Split],
    ) -> Problem:
        """The union's Problem on a fold's training rows, or on all rows."""
        wanted = self._with_largest(formulas)
        learner = self._learner if rows is None else Learner(wanted, rows, self._span_only)
        union = Union(learner, formulas, family.storage, self._largest)
        unions[union.design] = union
        keys = splits[0].keys if splits and family.shares_grams else None
        problem = Problem(
            union.design, union.rows, keys, splits, scheme=self._options.inner_scheme(formulas)
        )
        if self._span_only:  # the basis that the widest candidate needs serves those nested in it
            held = (columns for columns in map(union.columns, wanted) if columns is not None)
            problem.solve(max(held, key=len, default=None))
        return problem

    def _score(self, candidates: Sequence[Candidate]) -> Scores:
        """Candidates of one family: in batches, and one by one whatever those leave in doubt."""
        shared = self.shared(candidates)
        whole = shared.folds.problem
        folds = [held_out for *_, held_out in shared.each]
        problems = [*(held_out.train for held_out in folds), whole]
        grams = [*(held_out.grams for held_out in folds), (whole.gram, whole.gram)]
        unions = list(map(shared.union_of, problems))
        columns = {u: [u.columns(formula) for formula, _ in candidates] for u in set(unions)}
        ridges = [estimator.ridge_weight for _, estimator in candidates]
        rank, train, test = solve_together(problems, grams, [columns[u] for u in unions], ridges)
        if self.scheme.backtests:  # which need each candidate's own estimate
            train[:] = np.nan
        weights = np.array([[gram.cross[0, 0, 0] for gram in pair] for pair in grams])
        sums = np.full((len(candidates), len(problems), 3), np.nan)
        sums[:, :, 0], sums[:, :, 1] = weights[:, 1], test

        def alone(i: int, k: int) -> None:
            held_out = folds[k] if k < len(folds) else None
            named = nullcontext() if held_out is None else validate.in_fold(shared.each[k][1])
            with named, suppress(InfeasibleError):
                found = self._alone(candidates[i], unions[k], problems[k], held_out)
                rank[i, k], train[i, k], sums[i, k] = found

        for i in np.flatnonzero(np.isnan(train).any(axis=1)).tolist():
            self._run([partial(alone, i, k) for k in np.flatnonzero(np.isnan(train[i])).tolist()])
        by_fold = np.stack(np.broadcast_arrays(weights[:-1, 0], train[:, :-1]), axis=2)
        return Scores(rank[:, -1], train[:, -1], by_fold, sums[:, :-1])

    def _alone(
        self, candidate: Candidate, union: Union, problem: Problem, held_out: HeldOut | None
    ) -> tuple[int, float, tuple[float, float, float]]:
        """One candidate on one of a union's problems: its rank, its Σwr², and its test sums."""
        (formula, estimator), scheme, nothing = candidate, self.scheme, (np.nan,) * 3
        part, index = union.part(problem, formula, estimator.chooses)
        estimate = estimator.fit(part)
        rank, ssr = round(estimate.parameters), estimate.sums.ssr
        if scheme.original:
            ssr = Backtest(replace(scheme, horizons=()), estimate, part.rows).score().sums.ssr
        if held_out is None:
            return rank, ssr, nothing
        gram_serves = estimator.loss is None and not scheme.backtests
        if gram_serves and index is not None and estimate.design is part.design:
            squares = held_out.squares(union.widened(estimate.regression.residual, index))
            return rank, ssr, (held_out.grams[1].cross[0, 0, 0], squares, np.nan)
        score = score_on_fold(estimate, HeldOut(part, held_out.rows), estimator, 0, scheme).score
        # A hole before a row can leave it no forecast, through no fault of the candidate.
        fair = score.sums.rows == score.tested or (scheme.horizons and score.sums.rows)
        return rank, ssr, (score.sums.weight, score.sums.ssr, score.loss) if fair else nothing

    def outcomes(self, candidates: Sequence[Candidate]) -> list[tuple[Split, Fold, Outcome]]:
        """Each fold's own candidate, fitted on its training rows and scored on its test rows."""
        return self._run([partial(self._outcome, own, k) for k, own in enumerate(candidates)])

    def _outcome(self, candidate: Candidate, fold: int) -> tuple[Split, Fold, Outcome]:
        (formula, estimator), shared = candidate, self.shared([candidate])
        split, label, held_out = shared.each[fold]
        union = shared.union_of(held_out.train)
        with validate.in_fold(label):
            part, _ = union.part(held_out.train, formula, estimator.chooses)
            own = HeldOut(part, held_out.rows)
            found = score_on_fold(estimator.fit(part), own, estimator, 0, self.scheme)
        if held_out.merged is not None and (formula.stateful or part.design.centred_powers):
            again = partial(pose, formula, replace(self._options, estimator=estimator))
            found = found._replace(refit=partial(validate.refit, estimator, again, part.rows))
        return split, label, found

    @property
    def unseen(self) -> int:
        """How many test rows have a level that their training rows lack, in the widest union."""

        def count(held_out: HeldOut) -> int:
            means = held_out.mean_levels
            return 0 if means is None else means.count(held_out.rows)

        return max(
            sum(self._run([partial(count, held_out) for *_, held_out in shared.each]))
            for shared in self._shared.values()
        )

    @property
    def tested(self) -> int:
        """How many test rows there are, over all folds."""
        return sum(int(h.grams[1].count[0]) for *_, h in next(iter(self._shared.values())).each)

    @property
    def used(self) -> int:
        """How many rows the candidates share."""
        return int(next(iter(self._shared.values())).folds.problem.gram.count[0])

    @property
    def response_rms(self) -> float:
        problem = next(iter(self._shared.values())).folds.problem
        sums = Sums.of(problem.design, problem.gram, 0.0)
        return float(np.sqrt(sums.response / sums.weight))
