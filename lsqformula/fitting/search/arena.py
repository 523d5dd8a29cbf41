"""Many candidate models, scored on the same rows and folds from Grams that they share."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from lsqformula.fitting.search.trials import Entry, KnownLevels, Trial, solve_entries, tested
from lsqformula.fitting.search.union import Union
from lsqformula.formula.design import ELIMINATED_LEVELS, Design, Storage
from lsqformula.formula.formula import Formula
from lsqformula.formula.learn import Learner
from lsqformula.linalg.precise import Array
from lsqformula.results.validation import Levels, check_design, check_sides, in_fold
from lsqformula.rows.keys import Among, Keys
from lsqformula.rows.sample import Sample
from lsqformula.solving import rowwise
from lsqformula.solving.job import Job
from lsqformula.solving.problem import Evidence


class Candidate(NamedTuple):
    spec: Formula
    ridge: float


class Scores(NamedTuple):
    """For each candidate: its fit on all rows, then Σw and Σwr² in each fold."""

    rank: Array
    ssr: Array
    rows: Array
    train: Array  # (candidates, folds, 2)
    test: Array  # NaN for a candidate that cannot predict the rows


class _Family(NamedTuple):
    """What candidates must have in common to share a Gram."""

    merges: bool  # whether folds can be merged from one pass, or must relearn
    frame: tuple[Any, ...]


class Arena:
    """`specs` hold every factor that any candidate will use.

    The first call of `score` settles the test rows: those that all its candidates can predict,
    leaving aside any candidate that cannot predict half of them.
    """

    def __init__(self, job: Job, specs: Sequence[Formula], penalised: bool) -> None:
        assert job.scheme is not None
        self._options, self._specs = job.options, specs
        self._plain = not (penalised or job.options.method)
        self._learner = Learner(specs, job.sample, self._plain)
        self.sample = self._learner.scan
        self._splits = job.scheme.splits(self.sample)
        self._folds = [(split.keys, fold) for split in self._splits for fold in split.folds]
        self._tests = [self.sample.where(Among(keys, fold.test)) for keys, fold in self._folds]
        self._held_out, self._settled = list(self._tests), False
        self._trials: dict[_Family, list[Trial]] = {}
        self._relearners: dict[int, Learner[Sample]] = {}
        self._designs: dict[tuple[Learner[Sample], Formula], Design] = {}

    def score(self, candidates: Sequence[Candidate]) -> Scores:
        self._designs.clear()
        table = self._entries(candidates)
        entries = [entry for row in table for entry in row]
        solve_entries(entries, self._options)
        if not self._settled:
            self._settle(table)
        whole = [row[-1] for row in table]
        train = [[(e.trial.train_gram.cross[0, 0, 0], e.train_ssr) for e in r[:-1]] for r in table]
        test = [[tested(e, _predicts_all(e, row[-1])) for e in row[:-1]] for row in table]
        return Scores(
            rank=np.array([entry.rank for entry in whole]),
            ssr=np.array([entry.train_ssr for entry in whole]),
            rows=np.array([entry.trial.train_gram.count[0] for entry in whole]),
            train=np.array(train),
            test=np.array(test),
        )

    def _design(self, learner: Learner[Sample], spec: Formula) -> Design:
        if (learner, spec) not in self._designs:
            storage: Storage = "eliminated" if self._plain else "sparse"
            self._designs[learner, spec] = learner.design(spec, storage)
        return self._designs[learner, spec]

    def _family(self, spec: Formula) -> _Family:
        design, options = self._design(self._learner, spec), self._options
        check_design(design)
        # Constraints and other losses work on a whole design, so each has its own.
        alone = spec if options.constraints or options.loss != "squared" else None
        eliminated = design.eliminated.codings[0].node if design.eliminated else None
        merges = spec.span_is_fixed if self._plain else not spec.stateful
        return _Family(merges, (design.intercept, eliminated, design.offsets, alone))

    def _entries(self, candidates: Sequence[Candidate]) -> list[list[Entry]]:
        """A row for each candidate: an entry for each fold, then one for all rows."""
        families: dict[_Family, list[Formula]] = {}
        for spec in dict.fromkeys(spec for spec, _ in candidates):
            families.setdefault(self._family(spec), []).append(spec)
        placed: dict[Formula, list[tuple[Trial, Array]]] = {}
        for family, specs in families.items():
            known = {trial.union: trial.learner for trial in self._trials.get(family, ())}
            held = (u.holds(self._design(own, spec)) for u, own in known.items() for spec in specs)
            if not (known and all(held)):
                self._trials[family] = self._new_trials(specs, family.merges)
            unions = {trial.union: trial.learner for trial in self._trials[family]}
            for spec in specs:
                columns = {u: u.columns(self._design(own, spec)) for u, own in unions.items()}
                placed[spec] = [(trial, columns[trial.union]) for trial in self._trials[family]]
        return [[Entry(*place, ridge) for place in placed[spec]] for spec, ridge in candidates]

    def _evidence(
        self, learner: Learner[Sample], specs: list[Formula], keys: Keys | None
    ) -> tuple[Union, Evidence]:
        designs, spare = [self._design(learner, spec) for spec in specs], []
        if self._plain and specs[0] not in self._specs:  # a search, which will want the rest soon
            pieces = self._design(learner, self._specs[0]).pieces
            spare = [piece for piece in pieces if piece.width < ELIMINATED_LEVELS]
        union = Union(designs, spare, learner.scan)
        evidence = Evidence(replace(union.problem, keys=keys))
        if self._plain:  # the basis that the widest candidate needs serves those nested in it
            evidence.solve(union.problem.system(0.0, max(map(union.columns, designs), key=len)))
        return union, evidence

    def _new_trials(self, specs: list[Formula], merges: bool) -> list[Trial]:
        learner, keys = self._learner, self._splits[0].keys if merges else None
        union, evidence = self._evidence(learner, specs, keys)
        whole = Trial(union, learner, union.problem, evidence.total, self.sample, evidence.total)
        trials: list[Trial] = []
        for split in self._splits:
            if merges and split is not self._splits[0]:
                evidence = Evidence(replace(union.problem, keys=split.keys), evidence.keyed.basis)
            check_sides(split, evidence)
            levels = Levels(evidence.problem)
            for number, fold in enumerate(split.folds, len(trials)):
                if merges and (self._plain or not levels.lacks_any(fold)):
                    train = evidence.problem.among(fold.train), evidence.keyed.over(fold.train)
                    test = self._held_out[number], evidence.keyed.over(fold.test)
                    trials.append(Trial(union, learner, *train, *test))
                else:
                    trials.append(self._relearned(specs, number))
                trials[-1].test_on(self._tests[number])
        return [*trials, whole]

    def _relearned(self, specs: list[Formula], number: int) -> Trial:
        keys, fold = self._folds[number]
        with in_fold(fold):
            if number not in self._relearners:
                rows = self.sample.where(Among(keys, fold.train))
                self._relearners[number] = Learner(self._specs, rows, self._plain)
            learner = self._relearners[number]
            union, evidence = self._evidence(learner, specs, None)
        train, gram = union.problem, evidence.total
        return Trial(union, learner, train, gram, train.sample, gram, relearned=True)

    def _settle(self, table: list[list[Entry]]) -> None:
        """Narrow each fold's test rows to those that the candidates can predict."""
        self._settled = True
        for number, held_out in enumerate(self._held_out):
            trials, rows = dict.fromkeys(row[number].trial for row in table), held_out
            for design in (trial.train.design for trial in trials if trial.relearned):
                rows = rows.where(KnownLevels(design)) if design.categories else rows
            for row in table:
                estimate = row[number].estimate
                if estimate is not None and not _predicts_all(row[number], row[-1]):
                    scored, count = rowwise.score(estimate, held_out)
                    if count > scored.rows >= count / 2:
                        rows = rows.where(rowwise.Scorable(estimate))
            if rows is not held_out:
                self._tests[number] = rows
                for trial in trials:
                    trial.test_on(rows)
                solve_entries([row[number] for row in table], self._options)


def _predicts_all(entry: Entry, whole: Entry) -> bool:
    """Whether a fold's fit is sure to determine every test row."""
    if entry.estimate is not None and entry.trial.relearned:
        return not len(entry.estimate.solution.aliased)
    return entry.estimate is None or entry.rank == whole.rank
