"""Cross-validation. Each fold equals a refit; merged Grams stand in only where that is exact."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lsqformula.errors import LimitError, LsqError, OptionError, UnavailableError
from lsqformula.formula.design import Coding, Design
from lsqformula.formula.evaluate import Batch, Table
from lsqformula.linalg.precise import Array
from lsqformula.parallel import cached_property
from lsqformula.rows.keys import Among, Keys, count_by_key
from lsqformula.rows.sample import Sample, entangled
from lsqformula.rows.schemes import Fold, LeaveOneOut, Split
from lsqformula.solving import methods, rowwise
from lsqformula.solving.estimate import Estimate, Sums, misplaces_powers
from lsqformula.solving.estimation import estimate_job
from lsqformula.solving.job import Job
from lsqformula.solving.problem import Evidence, Problem


@dataclass(frozen=True, eq=False)
class Validation:
    """A row for each fold. `train` and `test` have the columns of `Sums`."""

    scheme: str
    labels: pd.Index
    train: Array
    test: Array  # over the rows that could be scored
    tested: Array
    thetas: Array | Callable[[], Array]  # of the listed coefficients
    predict: Callable[[], Any] | None = None
    by_row: bool = False  # whether each fold is one row
    known_spread: Array | None = None

    @cached_property
    def theta(self) -> Array:
        return self.thetas() if callable(self.thetas) else self.thetas

    @property
    def rms(self) -> float:
        return pooled_rms(self.test)

    def predictions(self) -> Any:
        if self.predict is None:
            raise UnavailableError(
                "Out-of-fold predictions need the training rows, which a saved model does not hold."
            )
        return self.predict()

    @property
    def spread(self) -> Array:
        """Each coefficient's least and greatest value across folds, and its standard deviation."""
        if self.known_spread is not None:
            return self.known_spread
        frame = pd.DataFrame(self.theta)
        return np.array([frame.min(), frame.max(), frame.std()])

    def pooled(self) -> "Validation":
        """The folds as one row, which holds nothing of any single row of data."""
        train = self.train.mean(axis=0, keepdims=True)
        test, tested = self.test.sum(axis=0, keepdims=True), self.tested.sum(keepdims=True)
        mean = pd.DataFrame(self.theta).mean().to_numpy()[None]
        labels = pd.Index(["all"], name="fold")
        return Validation(self.scheme, labels, train, test, tested, mean, None, True, self.spread)

    def detached(self) -> "Validation":
        return replace(self, thetas=self.theta, predict=None)

    @np.errstate(all="ignore")
    def scores(self) -> dict[str, Array]:
        n_train, train_w, train_ssr, train_y = self.train.T
        scored, test_w, test_ssr, test_y = self.test.T
        return {
            "n_train": n_train.astype(int),
            "n_test": self.tested.astype(int),
            "train_rms": np.sqrt(train_ssr / train_w),
            "test_rms": np.sqrt(test_ssr / test_w),
            "train_relative": np.sqrt(train_ssr / train_y),
            "test_relative": np.sqrt(test_ssr / test_y),
            "n_unscored": (self.tested - scored).astype(int),
        }


def pooled_rms(sums: Array) -> float:
    _, weight, ssr, _ = sums.sum(axis=0)
    return float(np.sqrt(ssr / weight)) if weight else np.nan


@contextmanager
def in_fold(fold: Fold) -> Iterator[None]:
    try:
        yield
    except LimitError:
        raise
    except LsqError as error:
        raise type(error)(f"In fold {fold.label}: {error}") from error.__cause__


def check_design(design: Design) -> None:
    if design.entangled:
        raise entangled(design.entangled[0], "cv=")


def check_sides(split: Split, evidence: Evidence) -> None:
    counts = evidence.keyed.count
    if evidence.problem.keys is None:
        counts = count_by_key(evidence.problem.sample, split.keys)
    for fold in split.folds:
        for side, keys in (("training", fold.train), ("test", fold.test)):
            if not counts[keys].any():
                raise OptionError(
                    f"Fold {fold.label} of cv= has no usable {side} rows. Use fewer folds, or "
                    "another split."
                )


class Levels:
    """Which levels occur under which keys, found by one pass on first use."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem

    @cached_property
    def _present(self) -> dict[int, Array]:
        keys, codings = self._problem.keys, self._problem.design.categories
        assert keys is not None

        def task(blocks: Iterator[Batch]) -> list[Array]:
            found = [np.zeros((keys.count, c.level_count), bool) for c in codings]
            for rows in blocks:
                own = rows.of(keys.of(rows.table))
                for seen, coding in zip(found, codings):
                    seen[own, rows.codes(coding.node, coding.levels)] = True
            return found

        def merge(a: list[Array], b: list[Array]) -> list[Array]:
            return list(map(np.logical_or, a, b))

        found = self._problem.sample.reduce(task, merge, 1 << 20) if codings else []
        return {id(coding.levels): seen for coding, seen in zip(codings, found)}

    def lacking(self, fold: Fold, coding: Coding) -> Array:
        return np.logical_not(self._present[id(coding.levels)][fold.train].any(axis=0))

    def lacks_any(self, fold: Fold) -> bool:
        return any(self.lacking(fold, c).any() for c in self._problem.design.categories)

    def change_coding(self, fold: Fold) -> bool:
        """Whether a refit would code a category otherwise, beyond losing some indicators."""
        design = self._problem.design
        for piece in (piece for piece in design.pieces if piece is not design.eliminated):
            for coding in piece.codings:
                if coding.levels is not None:
                    lacking = self.lacking(fold, coding)
                    if lacking.sum() > (lacking[coding.picks].sum() if coding.indicators else 0):
                        return True
        return False


class _Outcome(NamedTuple):
    """What one fold gave."""

    held_out: Among
    estimate: Estimate
    theta: Array
    scored: Sums
    tested: int


def validate(job: Job, splits: Sequence[Split], full: Estimate, evidence: Evidence) -> Validation:
    """Fit and score every fold. `evidence` has the Grams by the first split's keys, if any."""
    check_design(full.design)
    job, outcomes = replace(job, sample=evidence.problem.sample), []
    for split in splits:
        if evidence.problem.keys is not None and evidence.problem.keys is not split.keys:
            evidence = Evidence(replace(evidence.problem, keys=split.keys), evidence.keyed.basis)
        merged = evidence.problem.keys is not None
        check_sides(split, evidence)
        levels = Levels(evidence.problem)
        for fold in split.folds:
            with in_fold(fold):
                found = _merged(job, evidence, fold, full, levels) if merged else None
                outcomes.append(_outcome(job, split.keys, fold, full, found))
    return Validation(
        scheme=str(job.scheme),
        labels=pd.Index([fold.label for split in splits for fold in split.folds], name="fold"),
        train=np.array([outcome.estimate.sums for outcome in outcomes]),
        test=np.array([outcome.scored for outcome in outcomes]),
        tested=np.array([outcome.tested for outcome in outcomes]),
        thetas=np.array([outcome.theta for outcome in outcomes]),
        predict=partial(_out_of_fold, job.sample, [split.keys for split in splits], outcomes),
        by_row=isinstance(job.scheme, LeaveOneOut),
    )


def _outcome(
    job: Job, keys: Keys, fold: Fold, full: Estimate, merged: tuple[Estimate, Sums | None] | None
) -> _Outcome:
    """Refit and score on the rows whatever merged Grams could not give."""
    training, held_out = Among(keys, fold.train), Among(keys, fold.test)
    estimate, test = merged or (estimate_job(replace(job, sample=job.sample.where(training))), None)
    scores = (test, test.rows) if test else rowwise.score(estimate, job.sample.where(held_out))
    # Predictions need no root, which is large for wide models.
    light = replace(estimate.solution, root=estimate.solution.root.pick(np.arange(0)))
    theta = listed_theta(estimate, full.design)
    return _Outcome(held_out, replace(estimate, solution=light), theta, *scores)


def _merged(
    job: Job, evidence: Evidence, fold: Fold, full: Estimate, levels: Levels
) -> tuple[Estimate, Sums | None] | None:
    """A fold's estimate and, if they need no rows, its test sums. None if only a refit is exact."""
    options = job.options
    if options.method and levels.lacks_any(fold):
        return None
    problem, gram = evidence.problem.among(fold.train), evidence.keyed.over(fold.train)
    solution = methods.least_squares(problem, gram, options.ridge)
    estimate = methods.estimate(problem, gram, solution, options)
    if estimate.solution.rank < full.solution.rank:
        differs = misplaces_powers(problem.design, estimate.solution) or levels.change_coding(fold)
        return None if differs else (estimate, None)
    gram = evidence.keyed.over(fold.test)
    ssr = methods.squares(evidence.problem.among(fold.test), gram, estimate.solution)
    return estimate, Sums.of(problem.design, gram, ssr)


def listed_theta(estimate: Estimate, design: Design) -> Array:
    """An estimate's coefficients under the listed names of another design."""
    if estimate.design.names == design.names:
        return estimate.theta.listed
    found = dict(zip(estimate.design.all_names, estimate.joined(estimate.theta)))
    return np.array([found.get(name, np.nan) for name in design.names])


def _out_of_fold(sample: Sample, keys: list[Keys], outcomes: Sequence[_Outcome]) -> Any:
    criteria = sample.criteria

    def task(table: Table) -> Array:
        out, used = np.full((len(keys), table.size), np.nan), criteria.mask(table)
        for held_out, estimate, *_ in outcomes:
            keep = held_out(table) if used is None else held_out(table) & used
            values = rowwise.on_table(estimate, rowwise.predictions(estimate), table, keep=keep)[0]
            np.copyto(out[keys.index(held_out.keys)], values, where=keep)
        return out

    if len(keys) == 1:
        return sample.data.by_row(task, "prediction", {})
    frame = sample.data.by_row(task, list(range(1, len(keys) + 1)), {})
    once = not sample.lazy and frame.count(axis=1).max() <= 1
    return frame.max(axis=1).rename("prediction") if once else frame
