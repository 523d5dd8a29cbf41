"""Choosing among a formula's terms, one step at a time."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lsqformula import limits
from lsqformula.data.misread import quoted
from lsqformula.errors import check_limit
from lsqformula.fitting.search.arena import Candidate, Scores
from lsqformula.fitting.search.contest import Contest, Judge, pooled_rms
from lsqformula.formula.expression import Column
from lsqformula.formula.formula import Formula
from lsqformula.formula.parse import Term
from lsqformula.solving.job import Request
from lsqformula.solving.options import choice


class _Step(NamedTuple):
    candidate: Candidate
    scores: Scores
    change: str = ""


class _Subsets:
    """The models made of some of a formula's terms."""

    def __init__(self, full: Formula) -> None:
        self.full, self.terms = full, [term for term in full.terms if term.factors]
        count, remedy = len(self.terms), "Start from fewer terms, or use ridge=."
        what = "The search has {} candidates"
        check_limit(count * (count + 1) // 2, 5 * limits.CANDIDATES, what, remedy)
        self.words = {term: _written(full, term) for term in self.terms}
        self._below = {
            term: {other for other in self.terms if set(other.factors) < set(term.factors)}
            for term in self.terms
        }

    def spec(self, chosen: set[Term]) -> Formula:
        full = self.full
        parts = [] if full.intercept else ["0"]
        parts += [self.words[term] for term in self.terms if term in chosen]
        parts += [name for name, _ in full.offsets]
        formula = f"{full.text.partition('~')[0].strip()} ~ {' + '.join(parts) or '1'}"
        return full.with_terms(chosen | (set(full.terms) - set(self.terms)), formula)

    def addable(self, chosen: set[Term]) -> list[Term]:
        return [term for term in self.terms if term not in chosen and self._below[term] <= chosen]

    def removable(self, chosen: set[Term]) -> list[Term]:
        if len(chosen) + self.full.intercept < 2:
            return []
        free = chosen.difference(*(self._below[term] for term in chosen))
        return [term for term in self.terms if term in free]


def select(request: Request, formula: str, direction: Any, scope: Mapping[str, Any]) -> Contest:
    """Add or remove the best term at each step, to the end; the best model on that path wins."""
    forward = choice(direction, "direction", ("forward", "backward")) == "forward"
    full, ridge = request.spec(formula, scope), request.options.ridge
    subsets, judge = _Subsets(full), Judge(request, [full], bool(ridge))

    def first_step(spec: Formula) -> _Step:
        return _Step(Candidate(spec, ridge), judge.score([Candidate(spec, ridge)]))

    # The full model is scored first either way, since that settles the test rows.
    path, chosen = [first_step(full)], set(subsets.terms)
    if forward:
        path, chosen = [first_step(subsets.spec(set()))] if full.intercept else [], set()
    constrained = judge.constrained_terms
    while moves := subsets.addable(chosen) if forward else subsets.removable(chosen):
        # The first move is taken if none meets the constraints, so it should lead toward them.
        moves.sort(key=lambda term: (_name(full, term) in constrained) != forward)
        candidates = [Candidate(subsets.spec(chosen ^ {move}), ridge) for move in moves]
        scores = judge.score(candidates)
        best = int(np.argmin(np.nan_to_num(pooled_rms(scores.test), nan=np.inf)))
        chosen ^= {moves[best]}
        own = Scores(*(part[best : best + 1] for part in scores))
        change = f"{'+' if forward else '-'} {subsets.words[moves[best]]}"
        path.append(_Step(candidates[best], own, change))
    scores = Scores(*map(np.concatenate, zip(*(step.scores for step in path))))
    index = pd.Index([step.candidate.spec.text for step in path], name="model")
    contest = judge.decide([step.candidate for step in path], scores, index)
    return replace(contest, table=contest.table.assign(change=[step.change for step in path]))


def _name(spec: Formula, term: Term) -> str:
    return ":".join(spec.factors[i].name for i in term.factors)


def _written(spec: Formula, term: Term) -> str:
    """A term as a formula would spell it."""
    words = [] if term.scale == 1 else [f"{term.scale:g}"]
    for name, node in (spec.factors[i] for i in term.factors):
        if node == Column(name):
            words.append(quoted(name))
        else:
            words.append(name if re.fullmatch(r"[\w.]+\(.*\)", name) else f"{{{name}}}")
    return ":".join(words)
