"""Choosing among a formula's terms, one step at a time."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lsqformula import limits
from lsqformula.data.misread import quoted
from lsqformula.data.sources import Source
from lsqformula.errors import check_limit, one_of
from lsqformula.estimators.constrained import Constrained
from lsqformula.fitting.options import Options
from lsqformula.fitting.search.choice import Choice, OneOut, Tried, choose, related
from lsqformula.fitting.search.scoring import Candidate, Scorer, Scores
from lsqformula.formula.expression import Column
from lsqformula.formula.formula import Formula
from lsqformula.formula.parse import Term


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

    def formula(self, chosen: set[Term]) -> Formula:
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


def select(
    text: str, direction: Any, source: Source, options: Options, scope: Mapping[str, Any], rule: str
) -> Choice:
    """Add or remove the best term at each step, to the end; the best model on that path wins."""
    forward = one_of(direction, "direction", ("forward", "backward")) == "forward"
    full = options.bind(text, source, scope)
    rows, [largest] = related(source, options, [Candidate(full, options.estimator)])
    subsets, estimator = _Subsets(full), largest.estimator
    constrained = estimator.terms if isinstance(estimator, Constrained) else set()

    def strategy(scorer: Scorer | OneOut) -> Tried:
        chosen, path = set() if forward else set(subsets.terms), []
        if full.intercept or not forward:
            start = Candidate(subsets.formula(chosen), estimator) if forward else largest
            path.append(_Step(start, scorer.score([start])))
        count = len(path)
        while moves := subsets.addable(chosen) if forward else subsets.removable(chosen):
            # The first move is taken if none meets the constraints, so it should lead toward them.
            moves.sort(key=lambda term: (_name(full, term) in constrained) != forward)
            candidates = [Candidate(subsets.formula(chosen ^ {move}), estimator) for move in moves]
            scores = scorer.score(candidates)
            best = int(np.argmin(np.nan_to_num(scores.errors, nan=np.inf)))
            chosen, count = chosen ^ {moves[best]}, count + len(moves)
            own = Scores(*(part[best : best + 1] for part in scores))
            change = f"{'+' if forward else '-'} {subsets.words[moves[best]]}"
            path.append(_Step(candidates[best], own, change))
        candidates, each, changes = map(list, zip(*path))
        labels = pd.Index([formula.text for formula, _ in candidates], name="model")
        return Tried(candidates, Scores(*map(np.concatenate, zip(*each))), labels, count, changes)

    return choose(rows, options, [largest], strategy, rule, full)


def _name(formula: Formula, term: Term) -> str:
    return ":".join(formula.factors[i].name for i in term.factors)


def _written(formula: Formula, term: Term) -> str:
    """A term as a formula would spell it."""
    words = [] if term.scale == 1 else [f"{term.scale:g}"]
    for name, node in (formula.factors[i] for i in term.factors):
        if node == Column(name):
            words.append(quoted(name))
        else:
            words.append(name if re.fullmatch(r"[\w.]+\(.*\)", name) else f"{{{name}}}")
    return ":".join(words)
