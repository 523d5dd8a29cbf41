"""Choosing among a formula's terms, one step at a time."""

import re
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lsqformula import limits
from lsqformula.data.misread import quoted
from lsqformula.data.sources import Source
from lsqformula.data.sources.base import with_progress
from lsqformula.errors import OptionError, check_limit, one_of
from lsqformula.fitting.options import Options
from lsqformula.fitting.search.choice import Choice, OneOut, Tried, choose, related
from lsqformula.fitting.search.scoring import TIE, Candidate, Scorer, Scores, first_least
from lsqformula.fitting.search.sweeps import TRUSTED, Move, Sweeps, can_sweep
from lsqformula.formula.expression import Node, column_names
from lsqformula.formula.formula import Formula
from lsqformula.formula.impute import indicated
from lsqformula.formula.parse import Product
from lsqformula.formula.syntax import tokenize


def select(
    text: str, direction: Any, source: Source, options: Options, scope: Mapping[str, Any], rule: str
) -> Choice:
    """Add or remove the best term at each step, to the end; the best model on that path wins."""
    forward = one_of(direction, "direction", ("forward", "backward")) == "forward"
    if options.keywords.get("start") is not None:
        raise OptionError("select does not combine with start=: a curve has no terms. Use compare.")
    full = options.bind(text, source, scope)
    every = _Subsets(full)
    rows, [largest] = related(source, options, [Candidate(full, options.estimator)])

    def strategy(scorer: Scorer | OneOut, unused: Set[Node]) -> Tried:
        subsets = every.without(unused) if unused else every
        steps = _Search(subsets, largest._replace(formula=subsets.full), scorer, forward).steps()
        path = with_progress(steps, len(subsets.terms) + 1, "Selecting", " steps")
        candidates, scores, changes, counts = map(list, zip(*path))
        labels = pd.Index([formula.text for formula, _ in candidates], name="model")
        joined = Scores(*map(np.concatenate, zip(*scores)))
        return Tried(candidates, joined, labels, sum(counts), changes)

    return choose(rows, options, [largest], strategy, rule, full)


class _Subsets:
    """The models made of some of a formula's terms.

    An indicator of missing values is no term of its own: it comes and goes with its column.
    """

    def __init__(self, full: Formula) -> None:
        self.full, self._serves = full, indicated(full)
        self.terms = [term for term in full.terms if term.factors and term not in self._serves]
        remedy = "Start from fewer terms, or use lasso=."
        check_limit(len(self.terms), limits.SELECTED_TERMS, "select has {} terms", remedy)
        self.words = {term: _written(full, term) for term in self.terms}
        factors = {term: set(term.factors) for term in self.terms}
        self._below = {
            term: {other for other in self.terms if factors[other] < own}
            for term, own in factors.items()
            if len(own) > 1
        }
        self._indicators: dict[Product, list[Product]] = {}
        for indicator, terms in self._serves.items():
            for term in terms:
                self._indicators.setdefault(term, []).append(indicator)

    def formula(self, chosen: set[Product]) -> Formula:
        full = self.full
        parts = [] if full.intercept else ["0"]
        parts += [self.words[term] for term in self.terms if term in chosen]
        parts += [name for name, _ in full.offsets if name]
        text = f"{full.text.partition('~')[0].strip()} ~ {' + '.join(parts) or '1'}"
        if full.effects:
            crossed = ("^".join(_spelled(*part) for part in effect) for effect in full.effects)
            text += f" | {' + '.join(crossed)}"
        indicators = (i for term in chosen for i in self._indicators.get(term, ()))
        return full.with_terms({*full.terms[: full.intercept], *chosen, *indicators}, text)

    def without(self, inputs: Set[Node]) -> "_Subsets":
        """Those that need none of some inputs."""
        able = {term for term in self.terms if inputs.isdisjoint(self.formula({term}).known_inputs)}
        return _Subsets(self.formula(able))

    def smallest(self) -> Iterator[Formula]:
        """The least model with each term whose coding could depend on the other terms."""
        for term in self._below if self.full.intercept else self.terms:
            yield self.formula({term, *self._below.get(term, ())})

    def addable(self, chosen: set[Product]) -> list[Product]:
        early = {term for term, below in self._below.items() if not below <= chosen}
        return [term for term in self.terms if term not in chosen and term not in early]

    def removable(self, chosen: set[Product]) -> list[Product]:
        if len(chosen) + self.full.intercept < 2:
            return []
        free = chosen.difference(*(below for t, below in self._below.items() if t in chosen))
        return [term for term in self.terms if term in free]

    def move(self, term: Product, chosen: set[Product]) -> Move:
        """A term, with the indicators that no other chosen term needs."""
        own = self._indicators.get(term, ())
        return term, *(i for i in own if all(t == term or t not in chosen for t in self._serves[i]))


class _Step(NamedTuple):
    candidate: Candidate
    scores: Scores
    change: str
    tried: int  # how many candidates it was chosen from


class _Search:
    """One path through the subsets. Sweeps settle what they can, and the scorer the rest."""

    def __init__(
        self, subsets: _Subsets, largest: Candidate, scorer: Scorer | OneOut, forward: bool
    ) -> None:
        self._subsets, self._largest, self._scorer = subsets, largest, scorer
        self._forward, self._chosen = forward, set() if forward else set(subsets.terms)
        self._sweeps, count = None, len(subsets.terms)
        if isinstance(scorer, Scorer) and can_sweep(scorer, largest, subsets.smallest()):
            self._sweeps = Sweeps(scorer, largest, subsets.formula(self._chosen).terms)
        else:
            what, remedy = "The search must fit {} candidates one by one", "Start from fewer terms."
            check_limit(count * (count + 1) // 2, 5 * limits.CANDIDATES, what, remedy)

    def steps(self) -> Iterator[_Step]:
        subsets, forward, (full, estimator) = self._subsets, self._forward, self._largest
        constrained = estimator.terms
        if full.intercept or not forward:
            start = self._candidate(self._chosen) if forward else self._largest
            yield _Step(start, self._scores(start), "", 1)
        while terms := (subsets.addable if forward else subsets.removable)(self._chosen):
            if constrained:
                # The first move is taken if none meets them, so it should lead toward them.
                terms.sort(key=lambda term: (full.name_of(term) in constrained) != forward)
            term, scores = self._best(terms)
            if self._sweeps is not None:
                self._sweeps.make(subsets.move(term, self._chosen))
            self._chosen ^= {term}
            candidate, sign = self._candidate(self._chosen), "+" if forward else "-"
            change = f"{sign} {subsets.words[term]}"
            yield _Step(candidate, scores or self._scores(candidate), change, len(terms))

    def _best(self, terms: Sequence[Product]) -> tuple[Product, Scores | None]:
        """The term whose move gives the least test error, with its scores if they were needed."""
        if self._sweeps is not None:
            moves = [self._subsets.move(term, self._chosen) for term in terms]
            value, error = self._sweeps.try_each(moves)
            near = np.flatnonzero(value - error <= (value + error).min() * (1 + TIE))
            terms = [terms[i] for i in near.tolist()]
            exact_fit = value.min() <= error[value.argmin()]
            if len(near) == 1 or exact_fit or (error[near] <= TRUSTED * value[near]).all():
                return terms[0], None
        scores = self._scorer.score([self._candidate(self._chosen ^ {term}) for term in terms])
        best = first_least(scores.errors)
        return terms[best], Scores(*(part[best : best + 1] for part in scores))

    def _scores(self, present: Candidate) -> Scores:
        return (self._sweeps and self._sweeps.scores()) or self._scorer.score([present])

    def _candidate(self, chosen: set[Product]) -> Candidate:
        return Candidate(self._subsets.formula(chosen), self._largest.estimator)


def _written(formula: Formula, term: Product) -> str:
    """A term as a formula would spell it."""
    words = [] if term.scale == 1 else [f"{term.scale:g}"]
    return ":".join([*words, *(_spelled(*formula.factors[i]) for i in term.factors)])


def _spelled(name: str, node: Node) -> str:
    if column_names(node) == [name]:
        return quoted(name)
    one_call = re.fullmatch(r"[\w.]+\(.*\)", name) and len(tokenize(name)) == 1
    return name if one_call else f"{{{name}}}"
