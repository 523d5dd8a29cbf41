"""Forward selection and backward elimination of a formula's terms, by their test error.

A candidate is a formula with its estimator, and a scorer gives candidates' errors on the folds. A
term is a `Product` of factors, and a move adds or removes one. An input is an expression that a row
must have a value of, to be used by a formula.
"""

import re
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lsqformula import limits
from lsqformula.data.misread import quoted
from lsqformula.data.progress import with_progress
from lsqformula.data.sources import Source
from lsqformula.errors import OptionError, check_limit, one_of
from lsqformula.fitting.options import Options
from lsqformula.fitting.search import moves
from lsqformula.fitting.search.candidates import Candidate, CandidateScores, FoldScorer, Scorer
from lsqformula.fitting.search.choice import Choice, Tried, choose, prepare
from lsqformula.formula.expression import Node, column_names
from lsqformula.formula.formula import Formula
from lsqformula.formula.impute import indicated
from lsqformula.formula.operators import Product
from lsqformula.formula.syntax import tokenize
from lsqformula.solving.scoring import TIE


def select(
    text: str, direction: str, source: Source, options: Options, scope: Mapping[str, Any], rule: str
) -> Choice:
    """Add or remove the best term at each step, to the end, and choose among the models met."""
    forward = one_of(direction, "direction", ("forward", "backward")) == "forward"
    if options.keywords.get("start") is not None:
        raise OptionError("select does not combine with start=: a curve has no terms. Use compare.")
    full = options.bind(text, source, scope)
    every = _Subsets(full)
    rows, [largest] = prepare(source, options, [Candidate(full, options.estimator)])

    def strategy(scorer: Scorer, unused: Set[Node]) -> Tried:
        """Follow the whole path, among the terms that need none of the `unused` inputs."""
        subsets = every.without(unused) if unused else every
        path = _Path(subsets, largest._replace(formula=subsets.full), scorer, forward)
        steps = list(with_progress(path.steps(), len(subsets.terms) + 1, "Selecting", " steps"))
        return Tried(
            candidates=[step.candidate for step in steps],
            scores=CandidateScores.concatenate([step.scores for step in steps]),
            labels=pd.Index([step.candidate.formula.text for step in steps], name="model"),
            total=sum(step.tried for step in steps),
            changes=[step.change for step in steps],
        )

    return choose(rows, options, [largest], strategy, rule, full)


class _Subsets:
    """The models that are made of some of a formula's terms.

    They obey marginality: an interaction is in a model only with all its margins, which are the
    terms made of some of its factors. An indicator of missing values is no term of its own, but
    comes and goes with its column.
    """

    def __init__(self, full: Formula) -> None:
        self.full = full
        self._served_by = indicated(full)  # the terms that each indicator serves
        self.terms = [term for term in full.terms if term.factors and term not in self._served_by]
        remedy = "Start from fewer terms, or use lasso=."
        check_limit(len(self.terms), limits.SELECTED_TERMS, "select has {} terms", remedy)
        self.texts = {}  # each term as it would be written in a formula
        for term in self.terms:
            scale = [] if term.scale == 1 else [f"{term.scale:g}"]
            written = (_factor_text(*full.factors[i]) for i in term.factors)
            self.texts[term] = ":".join([*scale, *written])
        factors = {term: set(term.factors) for term in self.terms}
        self._margins = {
            term: {other for other in self.terms if factors[other] < its_factors}
            for term, its_factors in factors.items()
            if len(its_factors) > 1
        }
        self._indicators: dict[Product, list[Product]] = {}
        for indicator, terms in self._served_by.items():
            for term in terms:
                self._indicators.setdefault(term, []).append(indicator)

    def formula(self, chosen: set[Product]) -> Formula:
        """Return the formula with some terms, and with a text that would give it again."""
        full = self.full
        parts = [] if full.intercept else ["0"]
        parts += [self.texts[term] for term in self.terms if term in chosen]
        parts += [name for name, _ in full.offsets if name]
        text = f"{full.text.partition('~')[0].strip()} ~ {' + '.join(parts) or '1'}"
        if full.effects:
            crossed = ("^".join(_factor_text(*part) for part in effect) for effect in full.effects)
            text += f" | {' + '.join(crossed)}"
        indicators = (i for term in chosen for i in self._indicators.get(term, ()))
        return full.with_terms({*full.terms[: full.intercept], *chosen, *indicators}, text)

    def without(self, inputs: Set[Node]) -> "_Subsets":
        """Return the subsets of the terms that need none of some inputs."""
        able = {term for term in self.terms if inputs.isdisjoint(self.formula({term}).known_inputs)}
        return _Subsets(self.formula(able))

    def smallest(self) -> Iterator[Formula]:
        """Yield the least model with each term whose coding could depend on the other terms."""
        for term in self._margins if self.full.intercept else self.terms:
            yield self.formula({term, *self._margins.get(term, ())})

    def addable(self, chosen: set[Product]) -> list[Product]:
        """Return the terms outside a model whose margins are all in it."""
        too_early = {term for term, margins in self._margins.items() if not margins <= chosen}
        return [term for term in self.terms if term not in chosen and term not in too_early]

    def removable(self, chosen: set[Product]) -> list[Product]:
        """Return a model's terms that are margins of no other. An empty model is not tried."""
        if len(chosen) + self.full.intercept < 2:
            return []
        needed = (margins for term, margins in self._margins.items() if term in chosen)
        free = chosen.difference(*needed)
        return [term for term in self.terms if term in free]

    def move(self, term: Product, chosen: set[Product]) -> moves.Move:
        """Return a term with those of its indicators that no other chosen term needs."""
        if term not in self._indicators:
            return (term,)
        others = chosen - {term}
        return term, *(i for i in self._indicators[term] if others.isdisjoint(self._served_by[i]))


class _Step(NamedTuple):
    """The model that one step of the search arrived at."""

    candidate: Candidate
    scores: CandidateScores
    change: str  # such as "+ area"
    tried: int  # how many candidates it was chosen from


class _Path:
    """One greedy path through the subsets.

    A `MoveScorer` ranks the moves where it can. The scorer fits each candidate where it cannot, and
    where rounding leaves the best move in doubt.
    """

    def __init__(
        self, subsets: _Subsets, largest: Candidate, scorer: Scorer, forward: bool
    ) -> None:
        self._subsets = subsets
        self._largest = largest
        self._scorer = scorer
        self._forward = forward
        self._chosen = set() if forward else set(subsets.terms)
        self._moves = None
        if isinstance(scorer, FoldScorer) and moves.can_score_moves(
            scorer, largest, subsets.smallest()
        ):
            self._moves = moves.MoveScorer(scorer, largest, subsets.formula(self._chosen).terms)
        else:
            fits = len(subsets.terms) * (len(subsets.terms) + 1) // 2
            what = "The search must fit {} candidates one by one"
            check_limit(fits, 5 * limits.CANDIDATES, what, "Start from fewer terms.")

    def steps(self) -> Iterator[_Step]:
        """Yield the first model, unless it is empty, and then the model after each best move."""
        subsets = self._subsets
        forward = self._forward
        full, estimator = self._largest
        constrained = estimator.terms
        if full.intercept or not forward:
            start = self._candidate(self._chosen) if forward else self._largest
            yield _Step(start, self._present_scores(start), "", 1)
        movable = subsets.addable if forward else subsets.removable
        while terms := movable(self._chosen):
            if constrained:
                # If no move meets the constraints the first is taken, so it should lead to them.
                terms.sort(key=lambda term: (full.name_of(term) in constrained) != forward)
            term, scores = self._best_move(terms)
            if self._moves is not None:
                self._moves.make(subsets.move(term, self._chosen))
            self._chosen ^= {term}
            candidate = self._candidate(self._chosen)
            change = f"{'+' if forward else '-'} {subsets.texts[term]}"
            yield _Step(candidate, scores or self._present_scores(candidate), change, len(terms))

    def _best_move(self, terms: Sequence[Product]) -> tuple[Product, CandidateScores | None]:
        """Return the term whose move gives the least test error, with its scores if known."""
        if self._moves is not None:
            tried = [self._subsets.move(term, self._chosen) for term in terms]
            value, error = self._moves.try_moves(tried, adding=self._forward)
            # The moves that could be the best, given the bounds on their rounding.
            near = np.flatnonzero(value - error <= (value + error).min() * (1 + TIE))
            terms = [terms[i] for i in near.tolist()]
            exact_fit = value.min() <= error[value.argmin()]
            tied = (error[near] <= moves.TRUSTED * value[near]).all()
            if len(near) == 1 or exact_fit or tied:
                return terms[0], None
        scores = self._scorer.score([self._candidate(self._chosen ^ {term}) for term in terms])
        best = scores.test.best()
        return terms[best], scores.take(np.array([best]))

    def _present_scores(self, present: Candidate) -> CandidateScores:
        scores = None if self._moves is None else self._moves.scores()
        return scores or self._scorer.score([present])

    def _candidate(self, chosen: set[Product]) -> Candidate:
        return Candidate(self._subsets.formula(chosen), self._largest.estimator)


def _factor_text(name: str, node: Node) -> str:
    """Return a factor as it would be written: a column, a call, or an expression in braces."""
    if column_names(node) == [name]:
        return quoted(name)
    one_call = re.fullmatch(r"[\w.]*\(.*\)", name) and len(tokenize(name)) == 1
    return name if one_call else f"{{{name}}}"
