"""A candidate's errors on one fold, from sub-blocks of that fold's Grams."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from lsqformula.fitting.search.union import Union
from lsqformula.formula.design import Design
from lsqformula.formula.evaluate import Table
from lsqformula.formula.learn import Learner
from lsqformula.linalg import batched
from lsqformula.linalg.gram import Gram
from lsqformula.linalg.precise import Array
from lsqformula.linalg.solve import solve, stand_ins
from lsqformula.rows.sample import Sample
from lsqformula.solving import methods, rowwise
from lsqformula.solving.estimate import Estimate
from lsqformula.solving.options import Options
from lsqformula.solving.problem import Problem

_BATCH_WIDTH = 64
_BATCH_CELLS = 2_000_000


@dataclass(frozen=True, eq=False)
class KnownLevels:
    """The filter that keeps the rows whose levels a design has."""

    design: Design

    def __call__(self, table: Table) -> Array:
        known = rowwise.known_levels(self.design, table.rows())
        return np.ones(table.size, bool) if known is None else known


@dataclass(eq=False)
class Trial:
    """A union on one fold's rows. The trial on all rows is its own test."""

    union: Union
    learner: Learner[Sample]
    train: Problem
    train_gram: Gram
    test: Sample
    test_gram: Gram
    relearned: bool = False

    def test_on(self, sample: Sample) -> None:
        if sample is not self.test:
            self.test = sample
            self.test_gram = self.test_problem(sample).gram(self.train_gram.basis)

    def test_problem(self, sample: Sample) -> Problem:
        design = self.train.design
        unsure = self.relearned and design.categories
        return Problem(design, sample.where(KnownLevels(design)) if unsure else sample)


@dataclass(eq=False)
class Entry:
    """One candidate in one trial, and its results once it is solved."""

    trial: Trial
    columns: Array
    ridge: float
    rank: int = 0
    train_ssr: float = np.nan
    test_ssr: float | None = None  # known only from a batch
    estimate: Estimate | None = None  # known only from the main solver


def solve_entries(entries: Sequence[Entry], options: Options) -> None:
    """Solve in batches, and by the main solver whatever those leave in doubt."""
    simple = not options.constraints and options.loss == "squared"
    narrow = (entry for entry in entries if len(entry.columns) <= _BATCH_WIDTH)
    small = [entry for entry in narrow if not entry.trial.train.design.groups]
    width = max((len(entry.columns) for entry in small), default=0) + 1
    step = _BATCH_CELLS // width**2
    for entry in entries:
        entry.test_ssr = None
    for start in range(0, len(small) if simple else 0, step):
        _solve_batch(small[start : start + step], width)
    for entry in entries:
        if entry.test_ssr is None and entry.estimate is None:
            problem, gram = entry.trial.train, entry.trial.train_gram
            solution = solve(problem.system(entry.ridge, entry.columns), gram, problem.gram)
            own = replace(options, ridge=entry.ridge)
            entry.rank = solution.rank
            try:
                entry.estimate = methods.estimate(problem, gram, solution, own)
                entry.train_ssr = entry.estimate.sums.ssr
            except methods.InfeasibleError:
                entry.test_ssr = np.nan


def _solve_batch(entries: Sequence[Entry], width: int) -> None:
    by_trial: dict[Trial, list[Entry]] = {}
    for entry in entries:
        by_trial.setdefault(entry.trial, []).append(entry)
    entries = [entry for own in by_trial.values() for entry in own]
    stacks = [_stack(trial, own, width) for trial, own in by_trial.items()]
    train, test, ridge, noise = (np.concatenate(parts, axis=-1) for parts in zip(*stacks))
    cross, steps = train.copy(), np.arange(width)
    cross[steps, steps] += ridge
    solved = batched.solve_many(cross, np.full(len(entries), width), 0.0, noise[:-1].max(axis=1))
    residual = np.vstack([-solved.theta, np.ones(len(entries))])
    good = ~solved.doubtful & (solved.kept.sum(axis=0) == [len(e.columns) for e in entries])
    sums = []
    for gram in (train, test):
        sums.append(np.einsum("is,is->s", np.einsum("ijs,js->is", gram, residual), residual))
        size = np.einsum("is,is->s", residual**2, gram[steps, steps])
        good &= sums[-1] * batched.AMPLIFICATION >= size
    for entry, is_good, train_ssr, test_ssr in zip(entries, good, *sums):
        if is_good:
            entry.rank, entry.train_ssr, entry.test_ssr = len(entry.columns), train_ssr, test_ssr


def _stack(trial: Trial, entries: list[Entry], width: int) -> tuple[Array, Array, Array, Array]:
    """The entries' Grams, ridge weights and rounding, padded with a column of zeros."""
    train, system = trial.train_gram, trial.train.system(1.0)
    system = system._replace(targets=system.targets[:1])
    size, own = train.cross.shape[1], trial.train.shape.columns
    index = np.full((width, len(entries)), size)
    index[-1] = system.targets
    for i, entry in enumerate(entries):
        index[: len(entry.columns), i] = entry.columns
    grams, (penalty, noise) = np.zeros((2, size + 1, size + 1)), np.zeros((2, size + 1))
    grams[:, :size, :size] = train.cross[0], trial.test_gram.cross[0]
    penalty[:own], noise[:own] = system.penalty, system.rounding.norms(train)
    if train.basis is not None:  # which penalised trials never have
        noise[own:size] = noise[:own] @ np.abs(train.basis.columns.matrix)
        for i, entry in enumerate(entries):
            columns = stand_ins(system._replace(columns=entry.columns), train)[2]
            index[: len(columns) - 1, i], index[-1, i] = columns[:-1], columns[-1]
    pairs, ridges = index[:, None] * (size + 1) + index, [entry.ridge for entry in entries]
    return grams[0].take(pairs), grams[1].take(pairs), penalty[index] * ridges, noise[index]


def tested(entry: Entry, predicts_all: bool) -> tuple[float, float]:
    """Σw and Σwr² on the trial's test rows, or NaN if the entry cannot predict them all."""
    trial, estimate = entry.trial, entry.estimate
    weight = trial.test_gram.cross[0, 0, 0]
    if estimate is None:
        assert entry.test_ssr is not None
        return weight, entry.test_ssr
    if predicts_all:
        problem = trial.test_problem(trial.test)
        return weight, methods.squares(problem, trial.test_gram, estimate.solution)
    scored, rows = rowwise.score(estimate, trial.test)
    return (scored.weight, scored.ssr) if scored.rows == rows else (np.nan, np.nan)
