"""Many candidate models, scored on the same rows and folds from Grams that they share.

The columns of all candidates form one design, and each candidate is a sub-block of its Gram.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from lsqformula.design.coding import Piece
from lsqformula.design.design import ELIMINATED_LEVELS, Design
from lsqformula.design.learning import Learner
from lsqformula.design.spec import Spec
from lsqformula.design.table import Table
from lsqformula.linalg import batched
from lsqformula.linalg.gram import Gram
from lsqformula.linalg.precise import Array
from lsqformula.linalg.solver import solve, stand_ins
from lsqformula.models import methods, rowwise
from lsqformula.models.estimate import Estimate
from lsqformula.models.job import Job
from lsqformula.models.keys import Among, count_by_key
from lsqformula.models.problem import Evidence, Problem
from lsqformula.models.sample import Sample
from lsqformula.models.schemes import Fold, Split
from lsqformula.models.validation import Levels, check_design, check_sides, in_fold

_BATCH_WIDTH = 64


class Candidate(NamedTuple):
    spec: Spec
    ridge: float


class Scores(NamedTuple):
    """For each candidate: on all rows, and by fold. The last axis has Σw and Σwr²."""

    rank: Array
    ssr: Array
    rows: int
    train: Array  # (candidates, folds, 2)
    test: Array  # NaN for a candidate that cannot predict the rows


class _Union:
    """One design that holds the columns of several."""

    def __init__(self, designs: Sequence[Design], spare: Sequence[Piece], sample: Sample) -> None:
        first, pieces, known = designs[0], [], set()
        eliminated = first.eliminated
        offered = dict.fromkeys(
            (
                *spare,
                *(
                    p
                    for d in sorted(designs, key=lambda d: -len(d.pieces))
                    for p in d.pieces
                    if p is not d.eliminated
                ),
            )
        )
        for piece in (
            sorted(offered, key=lambda piece: -piece.width) if len(designs) > 1 else offered
        ):
            if not (piece.width and known.issuperset(piece.identities)):
                pieces.append(piece)
                known.update(piece.identities)
        kinds = {name: sample.kind(name) for name in sample.data.source.columns}
        storage = "eliminated" if eliminated else "sparse"
        design = replace(
            first, pieces=(*filter(None, [eliminated]), *pieces), storage=storage, kinds=kinds
        )
        self.problem = Problem.centred(first if len(designs) == 1 and not spare else design, sample)
        self._at: dict[Any, int] = {}
        self._columns: dict[Piece, list[int]] = {}
        for piece, start, _ in self.problem.design.layout.placed[::-1]:
            self._at.update(zip(piece.identities, range(start, start + piece.width)))

    def columns(self, design: Design) -> Array | None:
        """A design's columns in the union, or None if it lacks some."""
        found = [0] if design.intercept and not design.eliminated else []
        for piece in design.pieces:
            if piece is not design.eliminated:
                if piece not in self._columns:
                    self._columns[piece] = [self._at.get(key, -1) for key in piece.identities]
                found += self._columns[piece]
        return None if -1 in found else np.array(list(dict.fromkeys(found)), np.intp)


@dataclass
class _Trial:
    """A union's Grams for one fold; or, with no test, for all rows."""

    union: _Union
    learner: Learner
    train: Problem
    train_gram: Gram
    test_gram: Gram | None = None
    tested_on: Sample | None = None


@dataclass
class _Entry:
    """One candidate in one trial."""

    trial: _Trial
    candidate: int
    fold: int  # -1 for all rows
    columns: Array
    ridge: float
    estimate: Estimate | None = None


@dataclass(frozen=True, eq=False)
class _KnownLevels:
    design: Design

    def __call__(self, table: Table) -> Array:
        known = rowwise.known_levels(self.design, table.rows())
        return np.ones(table.size, bool) if known is None else known


class Arena:
    """`specs` hold every factor that any candidate will use.

    The first call of `score` settles the test rows: those that all its candidates can predict,
    leaving aside any candidate that cannot predict half of them.
    """

    def __init__(self, job: Job, specs: Sequence[Spec], penalised: bool) -> None:
        assert job.scheme is not None
        self._options, self._specs, self._plain = (
            job.options,
            specs,
            not (penalised or job.options.method),
        )
        self._learner = Learner(specs, job.sample, self._plain)
        self.sample = self._learner.scan
        self._splits = job.scheme.splits(self.sample)
        self.folds = [(split, fold) for split in self._splits for fold in split.folds]
        self._held_out = [
            self.sample.where(Among(split.keys, fold.test)) for split, fold in self.folds
        ]
        self._tests, self._settled = list(self._held_out), False
        self._families: dict[Hashable, list[_Trial]] = {}
        self._relearned: dict[int, Learner] = {}

    def score(self, candidates: Sequence[Candidate]) -> Scores:
        entries = self._entries(candidates)
        shape = len(candidates), len(self.folds) + 1
        rank, train, test = (
            np.zeros(shape, int),
            np.zeros((*shape, 2)),
            np.full((*shape, 2), np.nan),
        )
        quick = self._quick([entry for entry in entries if self._suits_batch(entry)])
        for entry in entries:
            if id(entry) not in quick:
                entry.estimate = self._careful(entry)
            at, gram = (entry.candidate, entry.fold), entry.trial.train_gram
            rank[at], ssr = (
                quick[id(entry)][:2]
                if entry.estimate is None
                else (entry.estimate.solution.rank, entry.estimate.sums.ssr)
            )
            train[at] = gram.cross[0, 0, 0], ssr
        partial = [
            e for e in entries if e.fold >= 0 and e.estimate and not self._predicts_all(e, rank)
        ]
        if not self._settled and self._settle(entries, partial):
            quick = self._quick([entry for entry in entries if entry.estimate is None])
        for entry in (entry for entry in entries if entry.fold >= 0):
            test[entry.candidate, entry.fold] = self._test(
                entry, quick.get(id(entry)), any(entry is e for e in partial)
            )
        rows = int(entries[-1].trial.train_gram.count[0])
        return Scores(rank[:, -1], train[:, -1, 1], rows, train[:, :-1], test[:, :-1])

    def _design(self, learner: Learner, spec: Spec) -> Design:
        return learner.design(spec, "eliminated" if self._plain else "sparse")

    def _entries(self, candidates: Sequence[Candidate]) -> list[_Entry]:
        designs: dict[tuple[int, int], Design] = {}

        def design(learner: Learner, spec: Spec) -> Design:
            if (id(learner), id(spec)) not in designs:
                designs[id(learner), id(spec)] = self._design(learner, spec)
            return designs[id(learner), id(spec)]

        members: dict[Hashable, list[int]] = {}
        alone = bool(self._options.constraints) or self._options.loss != "squared"
        for i, (spec, _) in enumerate(candidates):
            own = design(self._learner, spec)
            check_design(own)
            merges = spec.span_is_fixed if self._plain else not spec.stateful
            key = (
                merges,
                own.intercept,
                own.eliminated and own.eliminated.codings[0].node,
                own.offsets,
                alone and spec,
            )
            members.setdefault(key, []).append(i)
        entries = []
        for key, chosen in members.items():
            specs = [candidates[i].spec for i in chosen]
            while True:
                trials, found = self._families.get(key, []), {}
                for trial in trials:
                    if id(trial.union) not in found:
                        found[id(trial.union)] = [
                            trial.union.columns(design(trial.learner, s)) for s in specs
                        ]
                if trials and all(c is not None for columns in found.values() for c in columns):
                    break
                self._families[key] = self._trials(
                    list({id(s): s for s in specs}.values()), merges=key[0]
                )  # type: ignore[index]
            for fold, trial in zip([*range(len(self.folds)), -1], trials):
                pairs = zip(chosen, found[id(trial.union)])
                entries += [
                    _Entry(trial, i, fold, columns, candidates[i].ridge)
                    for i, columns in pairs
                    if columns is not None
                ]
        return entries

    def _evidence(
        self, learner: Learner, specs: list[Spec], split: Split | None
    ) -> tuple[_Union, Evidence]:
        designs = [self._design(learner, spec) for spec in specs]
        spare: list[Piece] = []
        if len(self._specs) == 1 and specs[0] is not self._specs[0] and not self._options.method:
            # A search will ask for the rest of the full model's columns soon.
            spare = [
                p
                for p in self._design(learner, self._specs[0]).pieces
                if p.width < ELIMINATED_LEVELS
            ]
        union = _Union(designs, spare, learner.scan)
        evidence = Evidence(replace(union.problem, keys=split and split.keys))
        if self._plain:  # the basis that the widest candidate needs serves those nested in it
            widest = max((union.columns(d) for d in designs), key=lambda columns: len(columns))  # type: ignore[arg-type]
            evidence.solve(union.problem.system(0.0, widest))
        return union, evidence

    def _trials(self, specs: list[Spec], merges: bool) -> list[_Trial]:
        union, evidence = self._evidence(self._learner, specs, self._splits[0] if merges else None)
        whole, trials = _Trial(union, self._learner, union.problem, evidence.total), []
        for split in self._splits:
            if merges and split is not self._splits[0]:
                evidence = Evidence(replace(union.problem, keys=split.keys), evidence.keyed.basis)
            check_sides(
                split, evidence.keyed.count if merges else count_by_key(self.sample, split.keys)
            )
            levels = Levels(evidence.problem)
            for fold in split.folds:
                if merges and (self._plain or not levels.lacks_any(fold)):
                    grams = evidence.keyed.over(fold.train), evidence.keyed.over(fold.test)
                    trials.append(
                        _Trial(
                            union,
                            self._learner,
                            evidence.problem.among(fold.train),
                            *grams,
                            self._held_out[len(trials)],
                        )
                    )
                else:
                    trials.append(self._relearn(specs, len(trials), split, fold))
        return [*trials, whole]

    def _relearn(self, specs: list[Spec], number: int, split: Split, fold: Fold) -> _Trial:
        with in_fold(fold):
            if number not in self._relearned:
                self._relearned[number] = Learner(
                    self._specs, self.sample.where(Among(split.keys, fold.train)), self._plain
                )
            union, evidence = self._evidence(self._relearned[number], specs, None)
        return _Trial(union, self._relearned[number], union.problem, evidence.total)

    def _test_gram(self, entry: _Entry) -> tuple[Problem, Gram]:
        trial, sample = entry.trial, self._tests[entry.fold]
        design = trial.train.design
        relearned = trial.learner is not self._learner and design.categories
        problem = Problem(design, sample.where(_KnownLevels(design)) if relearned else sample)
        if trial.test_gram is None or trial.tested_on is not sample:
            trial.test_gram, trial.tested_on = problem.gram(trial.train_gram.basis), sample
        return problem, trial.test_gram

    def _suits_batch(self, entry: _Entry) -> bool:
        simple = not (self._options.constraints or entry.trial.train.design.groups)
        return simple and self._options.loss == "squared" and len(entry.columns) <= _BATCH_WIDTH

    def _quick(self, entries: list[_Entry]) -> dict[int, tuple[int, float, float]]:
        """Rank, training and test Σwr² of the well-conditioned entries, by their ids."""
        found = {}
        width = max((len(entry.columns) for entry in entries), default=0) + 1
        step = max(1, 2_000_000 // width**2)
        for chunk in (entries[i : i + step] for i in range(0, len(entries), step)):
            parts: dict[int, list[_Entry]] = {}
            for entry in chunk:
                parts.setdefault(id(entry.trial), []).append(entry)
            chunk = [entry for part in parts.values() for entry in part]
            train, test, ridge, noise = (
                np.concatenate(a, axis=-1)
                for a in zip(*(self._stack(part, width) for part in parts.values()))
            )
            cross, steps = train.copy(), np.arange(width)
            cross[steps, steps] += ridge
            solved = batched.solve_many(
                cross, np.full(len(chunk), width), 0.0, noise[:-1].max(axis=1)
            )
            vectors = np.vstack([-solved.theta, np.ones(len(chunk))])
            ranks, sums, good = solved.kept.sum(axis=0), [], ~solved.doubtful
            for gram in (train, test):
                sums.append(np.einsum("is,is->s", np.einsum("ijs,js->is", gram, vectors), vectors))
                good &= sums[-1] * batched.AMPLIFICATION >= (vectors**2 * gram[steps, steps]).sum(
                    axis=0
                )
            good &= ranks == [len(entry.columns) for entry in chunk]
            found |= {
                id(chunk[i]): (ranks[i], sums[0][i], sums[1][i]) for i in np.flatnonzero(good)
            }
        return found

    def _stack(self, entries: list[_Entry], width: int) -> tuple[Array, Array, Array, Array]:
        """The Grams, ridge weights and rounding of a trial's entries, padded with zeros."""
        trial = entries[0].trial
        problem, train = trial.train, trial.train_gram
        test = train if entries[0].fold < 0 else self._test_gram(entries[0])[1]
        system, size = problem.system(1.0), train.cross.shape[1]
        index = np.full((width, len(entries)), size)
        index[-1] = system.targets[0]
        for i, entry in enumerate(entries):
            columns = entry.columns
            if train.basis is not None:
                *columns, index[-1, i] = stand_ins(
                    system._replace(columns=columns, targets=system.targets[:1]), train.basis
                )[2]
            index[: len(columns), i] = columns
        grams = np.zeros((2, size + 1, size + 1))
        grams[:, :size, :size] = train.cross[0], test.cross[0]
        penalty, noise = np.zeros((2, size + 1))
        penalty[: problem.shape.columns], noise[: problem.shape.columns] = (
            system.penalty,
            system.rounding.norms(train),
        )
        if train.basis is not None:
            noise[problem.shape.columns : size] = noise[: problem.shape.columns] @ np.abs(
                train.basis.columns.matrix
            )
        pairs = index[:, None], index[None]
        return (
            grams[0][pairs],
            grams[1][pairs],
            penalty[index] * [e.ridge for e in entries],
            noise[index],
        )

    def _careful(self, entry: _Entry) -> Estimate:
        problem, gram = entry.trial.train, entry.trial.train_gram
        solution = solve(problem.system(entry.ridge, entry.columns), gram, problem.gram)
        return methods.estimate(problem, gram, solution, replace(self._options, ridge=entry.ridge))

    def _predicts_all(self, entry: _Entry, rank: Array) -> bool:
        assert entry.estimate is not None
        solution = entry.estimate.solution
        if entry.trial.learner is self._learner:
            return bool(solution.rank == rank[entry.candidate, -1])
        return not len(solution.aliased)

    def _settle(self, entries: list[_Entry], partial: list[_Entry]) -> bool:
        """Narrow each fold's test rows to those that the candidates can predict."""
        self._settled = True
        for number, trial in {(e.fold, id(e.trial)): e.trial for e in entries}.items():
            if trial.learner is not self._learner and trial.train.design.categories:
                self._tests[number[0]] = self._tests[number[0]].where(
                    _KnownLevels(trial.train.design)
                )
        for entry in partial:
            assert entry.estimate is not None
            scored, rows = rowwise.score(entry.estimate, self._held_out[entry.fold])
            if rows > scored.rows >= rows / 2:
                self._tests[entry.fold] = self._tests[entry.fold].where(
                    rowwise.Scorable(entry.estimate)
                )
        return any(a is not b for a, b in zip(self._tests, self._held_out))

    def _test(
        self, entry: _Entry, quick: tuple[int, float, float] | None, partial: bool
    ) -> tuple[float, float]:
        problem, gram = self._test_gram(entry)
        if quick is not None:
            return gram.cross[0, 0, 0], quick[2]
        estimate = entry.estimate or self._careful(entry)
        if not partial:
            return gram.cross[0, 0, 0], methods.squares(problem, gram, estimate.solution)
        scored, rows = rowwise.score(estimate, self._tests[entry.fold])
        return (scored.weight, scored.ssr) if scored.rows == rows else (np.nan, np.nan)
