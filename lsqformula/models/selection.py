"""Choosing among formulas, settings or terms by held-out error."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, Protocol

import numpy as np
import pandas as pd

from lsqformula import limits
from lsqformula.design import parser
from lsqformula.design.nodes import Column
from lsqformula.design.parser import Term
from lsqformula.design.spec import Spec
from lsqformula.design.text import quoted
from lsqformula.errors import DataError, FormulaError, OptionError, listing
from lsqformula.models import fitting
from lsqformula.models.arena import Arena, Candidate, Scores
from lsqformula.models.job import Job, Request
from lsqformula.models.model import likelihood, log_weights
from lsqformula.models.options import choice, non_negative
from lsqformula.models.sample import Sample
from lsqformula.models.schemes import LeaveOneOut


@dataclass(frozen=True, eq=False)
class Contest:
    """A row for each candidate, and the job that fits the one with the least test error."""

    table: pd.DataFrame
    scheme: str
    winner: int
    best: Job


class Judge(Protocol):
    sample: Sample

    def score(self, candidates: Sequence[Candidate]) -> Scores: ...


class _OneOut:
    """Scores by leaving one row out, which leverages do better than shared Grams."""

    def __init__(self, job: Job) -> None:
        self._job, self.sample = job, job.sample
        self._common: Any = None

    def score(self, candidates: Sequence[Candidate]) -> Scores:
        job, rows = self._job, []
        for spec, ridge in candidates:
            model = fitting.fit(replace(job, spec=spec, options=replace(job.options, ridge=ridge)))
            assert model.validation is not None
            sums = model.estimate.sums
            rows.append(
                (
                    model.estimate.solution.rank,
                    sums.ssr,
                    model.validation.train[:, 1:3],
                    model.validation.test[:, 1:3],
                )
            )
        rank, ssr, train, test = map(np.array, zip(*rows))
        scored = test[:, :, 0] > 0
        if self._common is None:
            self._common = scored[scored.mean(axis=1) >= 0.5].all(axis=0)
        test[~scored] = np.nan
        return Scores(rank, ssr, np.full(len(rank), sums.rows), train, test[:, self._common])


def _judge(request: Request, specs: Sequence[Spec], penalised: bool) -> tuple[Judge, Job]:
    for spec in specs:
        if len(spec.responses) > 1 or spec.responses[0].node != specs[0].responses[0].node:
            responses = dict.fromkeys(name for s in (specs[0], spec) for name, _ in s.responses)
            raise OptionError(
                f"Candidates must share one response, but these have {listing(responses)}. Errors "
                "on different scales cannot be compared."
            )
    job = request.job(*specs)
    if job.scheme is None:
        raise OptionError("Choosing a model needs cv=, such as cv=5.")
    return _OneOut(job) if isinstance(job.scheme, LeaveOneOut) else Arena(
        job, specs, penalised
    ), job


@np.errstate(all="ignore")
def _test_rms(scores: Scores) -> Any:
    return np.sqrt(scores.test[:, :, 1].sum(axis=1) / scores.test[:, :, 0].sum(axis=1))


@np.errstate(all="ignore")
def _contest(
    request: Request,
    judge: Judge,
    job: Job,
    candidates: Sequence[Candidate],
    scores: Scores,
    index: pd.Index,
) -> Contest:
    test_rms = _test_rms(scores)
    if np.isnan(test_rms).all():
        raise DataError(
            "No candidate can predict its test rows: they hold levels or combinations that the "
            "training rows lack. Merge rare levels, or use fewer terms."
        )
    by_fold = scores.test[:, (scores.test[:, :, 0] != 0).all(axis=0)]
    squares, folds = by_fold[:, :, 1] / by_fold[:, :, 0], by_fold.shape[1]
    # Single rows have no RMS to speak of, so their spread is carried through the square root.
    values = squares / (2 * test_rms[:, None]) if isinstance(judge, _OneOut) else np.sqrt(squares)
    spread = values.std(axis=1, ddof=1) / np.sqrt(folds) if folds > 1 else np.nan
    _, aic, bic = likelihood(
        scores.ssr, int(scores.rows[0]), scores.rank, log_weights(judge.sample)
    )
    plain = [replace(job.options, ridge=candidate.ridge).method is None for candidate in candidates]
    columns = {
        "parameters": scores.rank,
        "train_rms": np.sqrt(scores.train[:, :, 1].sum(axis=1) / scores.train[:, :, 0].sum(axis=1)),
        "test_rms": test_rms,
        "test_rms_se": spread,
        "aic": np.where(plain, aic, np.nan),
        "bic": np.where(plain, bic, np.nan),
    }
    # Among errors that differ by rounding alone, the first candidate wins.
    winner = int(np.argmax(test_rms <= np.nanmin(test_rms) * (1 + 1e-10)))
    spec, ridge = candidates[winner]
    snapshot = request._replace(
        source=job.sample.data.source, options=replace(job.options, ridge=ridge)
    )
    best = snapshot._replace(cv=job.scheme).job(spec)
    return Contest(pd.DataFrame(columns, index), str(job.scheme), winner, best)


def _run(request: Request, candidates: Sequence[Candidate], index: pd.Index) -> Contest:
    specs = list(dict.fromkeys(spec for spec, _ in candidates))
    judge, job = _judge(request, specs, any(ridge for _, ridge in candidates))
    return _contest(request, judge, job, candidates, judge.score(candidates), index)


def _check_count(count: int) -> None:
    if not count:
        raise OptionError("There are no candidates. Give at least one.")
    limits.check(count, limits.CANDIDATES, "There are {} candidates", "Use a coarser grid.")


def compare(request: Request, formulas: Any, scope: Mapping[str, Any]) -> Contest:
    if isinstance(formulas, str) or not isinstance(formulas, Iterable):
        raise OptionError("compare takes a list of formulas, or a dict from names to formulas.")
    pairs = list(formulas.items()) if isinstance(formulas, Mapping) else [(f, f) for f in formulas]
    _check_count(len(pairs))
    candidates = [
        Candidate(request.spec(formula, scope), request.options.ridge) for _, formula in pairs
    ]
    return _run(
        request,
        candidates,
        pd.Index([name for name, _ in pairs], name="model", tupleize_cols=False),
    )


def tune(request: Request, formula: str, grid: Any, scope: Mapping[str, Any]) -> Contest:
    if (
        not isinstance(grid, Mapping)
        or not grid
        or not all(isinstance(v, Iterable) and not isinstance(v, str) for v in grid.values())
    ):
        raise OptionError(
            "The grid maps names to lists of values, as in {'d': range(1, 11)} or {'ridge': [0.1, "
            "1]}."
        )
    values = [v if hasattr(v, "__len__") else list(v) for v in grid.values()]
    _check_count(math.prod(map(len, values)))
    for key in grid:
        if key == "ridge" and request.options.ridge:
            raise OptionError("ridge is both an option and in the grid. Keep one.")
        if key != "ridge" and key in request.source.columns:
            raise OptionError(
                f"The grid's {key!r} is also a column, which the formula would use instead. Rename "
                "it in the formula and the grid."
            )
        if key != "ridge" and key not in parser.names_in(formula):
            raise FormulaError(
                f"The grid's {key!r} is not in the formula. Use it there, as in poly(x, {key}), or "
                "tune 'ridge'."
            )
    specs: dict[str, Spec] = {}
    candidates, points = [], list(product(*values))
    for point in points:
        settings = dict(zip(grid, point))
        ridge = non_negative(settings.pop("ridge", request.options.ridge), "ridge")
        replace(request.options, ridge=ridge).check_method()
        key = repr([id(value) for value in settings.values()])
        if key not in specs:
            specs[key] = request.spec(formula, {**scope, **settings})
            shown = ", ".join(f"{name} = {value}" for name, value in settings.items())
            specs[key] = replace(specs[key], settings=shown)
        candidates.append(Candidate(specs[key], ridge))
    labels = [
        tuple(tuple(v) if isinstance(v, list | np.ndarray) else v for v in point)
        for point in points
    ]
    if len(grid) > 1:
        return _run(request, candidates, pd.MultiIndex.from_tuples(labels, names=list(grid)))
    return _run(
        request,
        candidates,
        pd.Index([label for (label,) in labels], name=next(iter(grid)), tupleize_cols=False),
    )


def select(request: Request, formula: str, direction: Any, scope: Mapping[str, Any]) -> Contest:
    """Add or remove the best term at each step, to the end; the best model on that path wins."""
    forward = choice(direction, "direction", ("forward", "backward")) == "forward"
    full, ridge = request.spec(formula, scope), request.options.ridge
    terms = [term for term in full.terms if term.factors]
    limits.check(
        len(terms) * (len(terms) + 1) // 2,
        5 * limits.CANDIDATES,
        "The search has {} candidates",
        "Start from fewer terms, or use ridge=.",
    )
    below = {t: {u for u in terms if set(u.factors) < set(t.factors)} for t in terms}
    words = {term: _written(full, term) for term in terms}
    head = f"{formula.partition('~')[0].strip()} ~ "

    def candidate(chosen: set[Term]) -> Candidate:
        parts = [
            *["0"] * (not full.intercept),
            *(words[t] for t in terms if t in chosen),
            *(name for name, _ in full.offsets),
        ]
        return Candidate(
            full.with_terms(
                chosen | (set(full.terms) - set(terms)), head + (" + ".join(parts) or "1")
            ),
            ridge,
        )

    judge, job = _judge(request, [full], bool(ridge))
    path = [(Candidate(full, ridge), judge.score([Candidate(full, ridge)]), "")]
    chosen = set() if forward else set(terms)
    if forward:
        path = [(candidate(chosen), judge.score([candidate(chosen)]), "")] if full.intercept else []
    while True:
        if forward:
            moves = [t for t in terms if t not in chosen and below[t] <= chosen]
        else:
            moves = [
                t
                for t in terms
                if t in chosen
                and not any(t in below[u] for u in chosen)
                and len(chosen) + full.intercept > 1
            ]
        if not moves:
            break
        candidates = [candidate(chosen ^ {move}) for move in moves]
        scores = judge.score(candidates)
        best = int(np.argmin(np.nan_to_num(_test_rms(scores), nan=np.inf)))
        chosen ^= {moves[best]}
        one = Scores(*(part[best : best + 1] for part in scores))
        path.append((candidates[best], one, f"{'+' if forward else '-'} {words[moves[best]]}"))
    steps, found, changes = zip(*path)
    scores = Scores(*map(np.concatenate, zip(*found)))
    contest = _contest(
        request,
        judge,
        job,
        steps,
        scores,
        pd.Index([step.spec.formula for step in steps], name="model"),
    )
    return replace(contest, table=contest.table.assign(change=changes))


def _written(spec: Spec, term: Term) -> str:
    """A term as a formula would spell it."""
    words = [] if term.scale == 1 else [f"{term.scale:g}"]
    for name, node in (spec.factors[i] for i in term.factors):
        if node == Column(name):
            words.append(quoted(name))
        else:
            words.append(name if re.fullmatch(r"[\w.]+\(.*\)", name) else f"{{{name}}}")
    return ":".join(words)
