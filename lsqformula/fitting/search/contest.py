"""Candidates' scores on the same rows and folds, as a table with a winner."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import add
from typing import Any

import numpy as np
import pandas as pd

from lsqformula.errors import DataError, OptionError, listing
from lsqformula.fitting.search.arena import Arena, Candidate, Scores
from lsqformula.formula import hypotheses
from lsqformula.formula.formula import Formula
from lsqformula.formula.learn import Learner
from lsqformula.results import fitting
from lsqformula.results.model import likelihood, log_weights
from lsqformula.rows.schemes import LeaveOneOut
from lsqformula.solving.job import Job, Request
from lsqformula.solving.methods import InfeasibleError


@dataclass(frozen=True, eq=False)
class Contest:
    """A row for each candidate, and the job that fits the one with the least test error."""

    table: pd.DataFrame
    scheme: str
    winner: int
    best: Job


class _OneOut:
    """Scores by leaving one row out, which leverages do better than shared Grams."""

    def __init__(self, job: Job) -> None:
        self._job, self.sample = job, job.sample
        self._common: Any = None
        self._rows = job.sample.reduce(lambda blocks: sum(b.size for b in blocks), add, 1 << 20)

    def score(self, candidates: Sequence[Candidate]) -> Scores:
        job, found = self._job, []
        for spec, ridge in candidates:
            own = replace(job, spec=spec, options=replace(job.options, ridge=ridge))
            try:
                model = fitting.fit(own)
            except InfeasibleError:
                nothing = np.full((self._rows, 2), np.nan)
                found.append((0, np.nan, len(nothing), nothing, nothing))
                continue
            estimate, folds = model.estimate, model.validation
            assert folds is not None
            whole = estimate.solution.rank, estimate.sums.ssr, estimate.sums.rows
            found.append((*whole, folds.train[:, 1:3], folds.test[:, 1:3]))
        rank, ssr, rows, train, test = map(np.array, zip(*found))
        scored = test[:, :, 0] > 0
        if self._common is None:
            self._common = scored[scored.mean(axis=1) >= 0.5].all(axis=0)
        test[~scored] = np.nan
        return Scores(rank, ssr, rows, train, test[:, self._common])


class Judge:
    """Scores any candidates that are made of the factors in `specs`."""

    def __init__(self, request: Request, specs: Sequence[Formula], penalised: bool) -> None:
        for spec in specs:
            if len(spec.responses) > 1 or spec.responses[0].node != specs[0].responses[0].node:
                names = dict.fromkeys(name for s in (specs[0], spec) for name, _ in s.responses)
                raise OptionError(
                    f"Candidates must share one response, but these have {listing(names)}. Errors "
                    "on different scales cannot be compared."
                )
        self._request, self._job = request, request.job(*specs)
        if self._job.scheme is None:
            raise OptionError("Choosing a model needs cv=, such as cv=5.")
        if request.options.constraints:
            learner = Learner(specs, self._job.sample, centre=False)
            designs = (learner.design(spec, "sparse") for spec in specs)
            self._job = replace(self._job, options=request.options.among(designs))
        self._by_row = isinstance(self._job.scheme, LeaveOneOut)
        self._scorer = _OneOut(self._job) if self._by_row else Arena(self._job, specs, penalised)

    @property
    def constrained_terms(self) -> set[str]:
        options = self._job.options
        if not options.constraints:
            return set()
        names, terms = zip(*options.related)
        statements = hypotheses.read(options.constraints, list(names))
        return {terms[i] for statement in statements for i in statement.weights}

    def score(self, candidates: Sequence[Candidate]) -> Scores:
        return self._scorer.score(candidates)

    def decide(self, candidates: Sequence[Candidate], scores: Scores, index: pd.Index) -> Contest:
        job, test_rms = self._job, pooled_rms(scores.test)
        if np.isnan(scores.ssr).all():
            raise OptionError("The constraints are infeasible for every candidate. Relax one.")
        if np.isnan(test_rms).all():
            raise DataError(
                "No candidate can predict its test rows: they hold levels or combinations that the "
                "training rows lack. Merge rare levels, or use fewer terms."
            )
        weighting = log_weights(self._scorer.sample)
        _, aic, bic = likelihood(scores.ssr, int(scores.rows[0]), scores.rank, weighting)
        plain = [replace(job.options, ridge=ridge).method is None for _, ridge in candidates]
        columns = {
            "parameters": scores.rank,
            "train_rms": pooled_rms(scores.train),
            "test_rms": test_rms,
            "test_rms_se": self._standard_errors(scores),
            "aic": np.where(plain, aic, np.nan),
            "bic": np.where(plain, bic, np.nan),
        }
        # Among errors that differ by rounding alone, the first candidate wins.
        winner = int(np.argmax(test_rms <= np.nanmin(test_rms) * (1 + 1e-10)))
        spec, ridge = candidates[winner]
        snapshot, options = job.sample.data.source, replace(job.options, ridge=ridge)
        best = self._request._replace(source=snapshot, options=options, cv=job.scheme).job(spec)
        return Contest(pd.DataFrame(columns, index), str(job.scheme), winner, best)

    @np.errstate(all="ignore")
    def _standard_errors(self, scores: Scores) -> Any:
        by_fold = scores.test[:, (scores.test[:, :, 0] != 0).all(axis=0)]
        squares, folds = by_fold[:, :, 1] / by_fold[:, :, 0], by_fold.shape[1]
        # Single rows have no RMS to speak of, so their spread is carried through the square root.
        linearised = squares / (2 * pooled_rms(scores.test)[:, None])
        values = linearised if self._by_row else np.sqrt(squares)
        return values.std(axis=1, ddof=1) / np.sqrt(folds) if folds > 1 else np.nan


@np.errstate(all="ignore")
def pooled_rms(by_fold: Any) -> Any:
    """Each candidate's RMS, from its Σw and Σwr² in each fold."""
    weight, ssr = by_fold.sum(axis=1).T
    return np.sqrt(ssr / weight)
