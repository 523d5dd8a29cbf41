"""A search's table and its winner, and the winner's honest test error.

The winner's own folds flatter it, since it won on them. So each fold makes the whole choice again
from its training rows, and its test rows score that choice.
"""

from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

import numpy as np
import pandas as pd

from lsqformula.data.sources import Source
from lsqformula.errors import (
    DataError,
    InfeasibleError,
    OptionError,
    UnavailableError,
    listing,
    one_of,
    warn,
)
from lsqformula.fitting import validate
from lsqformula.fitting.fit import fit_rows, pose, warned
from lsqformula.fitting.options import Options
from lsqformula.fitting.search.scoring import Candidate, Scorer, Scores, first_least
from lsqformula.fitting.validate import Outcome
from lsqformula.formula.design import Design
from lsqformula.formula.expression import Node, calls, describe
from lsqformula.formula.formula import Formula
from lsqformula.formula.learn import Learner, known_inputs
from lsqformula.formula.terms import TEMPORAL
from lsqformula.linalg.precise import EPS, Array
from lsqformula.results.forecast.original import Original
from lsqformula.results.model import Model, likelihood, log_weights
from lsqformula.results.validation import Validation
from lsqformula.rows.rows import Rows
from lsqformula.rows.splits import Among, Fold, KFold, LeaveOneOut, Scheme, Split
from lsqformula.solving.problem import HeldOut

# Choosing again for each row left out would take N² fits, so that choice is tested on folds.
_FOLDS_AROUND_ONE_OUT = 10
# A test RMS below this share of the response's is rounding, so all such candidates are as good.
_EXACT = 64 * EPS


class Tried(NamedTuple):
    """The candidates that a search reports, and how many it scored on the way."""

    candidates: Sequence[Candidate]
    scores: Scores
    labels: pd.Index
    total: int
    changes: Sequence[str] | None = None  # how each differs from the one before


class OneOut:
    """Scores by leaving one row out, which leverages do better than shared Grams."""

    def __init__(self, rows: Rows, options: Options) -> None:
        self.rows, self._options = rows, options
        self.used = self.tested = rows.count_used()
        self.unseen, self.response_rms = 0, 0.0

    def on(self, rows: Rows) -> "OneOut":
        """The scorer for some of these rows."""
        return OneOut(rows, self._options)

    def score(self, candidates: Sequence[Candidate]) -> Scores:
        return Scores(*map(np.array, zip(*map(self._score, candidates))))

    def _score(self, candidate: Candidate) -> tuple[float, float, Array, Array]:
        formula, estimator = candidate
        try:
            model = fit_rows(formula, self.rows, replace(self._options, estimator=estimator))
        except InfeasibleError:
            return 0, np.nan, np.full((self.tested, 2), np.nan), np.full((self.tested, 3), np.nan)
        estimate, folds = model.estimate, model.validation
        assert folds is not None
        self.response_rms = np.sqrt(estimate.sums.response / estimate.sums.weight)
        self.unseen = max(self.unseen, folds.counts[1])
        losses = np.full(self.tested, np.nan) if folds.losses is None else folds.losses
        test = np.where(
            folds.test[:, :1] > 0, np.column_stack([folds.test[:, 1:3], losses]), np.nan
        )
        return estimate.parameters, estimate.sums.ssr, folds.train[:, 1:3], test


# Tries, with a scorer, the candidates that need none of some inputs. It is run again in each fold.
Strategy = Callable[[Scorer | OneOut, Set[Node]], Tried]


@dataclass(frozen=True, eq=False)
class Choice:
    """A row for each candidate, the one that was chosen, and how to fit any of them."""

    table: pd.DataFrame
    winner: int
    rule: str
    scheme: str
    tested: int  # test rows over all folds
    unseen: int  # those with a level that their training rows lack
    search: "Search | None"  # holds the rows, so a pickled choice has none

    def fit(self, which: int) -> Model:
        """A candidate on all the rows that it can use, with its own folds."""
        return self._search().fit(which)

    def best(self) -> Model:
        """The winner, whose validation is nested."""
        return self._search().chosen(self.winner)

    def _search(self) -> "Search":
        if self.search is None:
            raise UnavailableError(
                "A pickled comparison keeps only its table and .best. Fit that candidate alone."
            )
        return self.search


@dataclass(frozen=True, eq=False)
class Search:
    """How a choice was made, so that it can be made again in each fold."""

    tried: Tried
    strategy: Strategy
    rule: str
    scorer: Scorer | OneOut
    options: Options
    scheme: Scheme

    def fit(self, which: int, validated: bool = True) -> Model:
        self.scorer.rows.source.check_unchanged()
        formula, estimator = self.tried.candidates[which]
        options = replace(self.options, estimator=estimator)
        rows = options.rows(self.scorer.rows.source, formula)
        options = options if validated else options.without_validation()
        return warned(fit_rows(formula, rows, options))

    def chosen(self, winner: int) -> Model:
        model = self.fit(winner, validated=False)
        how = "least test error" if self.rule == "min" else "the one-standard-error rule"
        note = (
            f"Chosen among {self.tried.total:,} candidates by {how}. Standard errors do not allow "
            "for that; the test error does, as each fold makes the choice again."
        )

        def nested() -> Validation | None:
            self.scorer.rows.source.check_unchanged()
            try:
                return self._nested(self.tried.candidates[winner].formula, model.estimate.design)
            except (DataError, OptionError) as error:
                # Printing and saving ask for this too, and the model itself is sound.
                warn(
                    "The chosen model has no honest test error, so its .cv is None. Choosing again "
                    f"within one fold's training rows failed: {error}"
                )
                return None

        return replace(model, validate=nested, notes=(note,))

    def _nested(self, winner: Formula, design: Design) -> Validation:
        """Test the choice on all the rows that the winner was fitted on."""
        scorer, scheme, formulas = self.scorer, self.scheme, list(dict(self.tried.candidates))
        if isinstance(scorer, OneOut):
            scheme = KFold(min(_FOLDS_AROUND_ONE_OUT, scorer.used))
        others = set(known_inputs(formulas)).difference(
            winner.known_inputs, self.options.row_inputs
        )
        rows, unused = scorer.rows, _lacked_in_tests(scorer.rows, others, scheme)
        if isinstance(scorer, Scorer) and not unused:
            count = self.tried.scores.test.shape[1]
            outcomes = scorer.outcomes([self._again(scorer.within(k)) for k in range(count)])
        else:
            rows = rows.without_needing(unused)
            outcomes = [
                (split, fold, self._afresh_in(rows, split, fold, unused))
                for split in scheme.splits(rows)
                for fold in split.folds
                if rows.where(Among(split.keys, fold.test)).count_used()
            ]
        return validate.validation_of(f"{scheme}, nested", outcomes, rows, design)

    def _again(self, scorer: Scorer | OneOut, unused: Set[Node] = frozenset()) -> Candidate:
        """The choice by another scorer, among the candidates that need none of some inputs."""
        tried = self.strategy(scorer, unused)
        return tried.candidates[_winner(tried.scores, self.rule, scorer)]

    def _afresh_in(self, rows: Rows, split: Split, fold: Fold, unused: Set[Node]) -> Outcome:
        """Choose on a fold's shared rows, then fit and score on all of its `rows`."""
        train, test = (Among(split.keys, keys) for keys in fold[1:])
        with validate.in_fold(fold):
            formula, estimator = self._again(self.scorer.on(self.scorer.rows.where(train)), unused)
            problem = pose(formula, replace(self.options, estimator=estimator), rows.where(train))
            held_out = HeldOut(problem, rows.where(test))
            return validate.score_on_fold(
                estimator.fit(problem), held_out, estimator, 0, self.scheme
            )


def _lacked_in_tests(rows: Rows, inputs: Set[Node], scheme: Scheme) -> set[Node]:
    """Those of some inputs that keep out rows which would otherwise be tested.

    The start of a series, which long lags lack, is not tested by forward folds.
    """
    gaps = {node for node in inputs if describe(node) in rows.tally.missing}
    if lagged := {node for node in gaps if calls(node, TEMPORAL)}:
        table, usable = rows.head, rows.without_needing(inputs).selection.mask(rows.head)
        tests = (Among(s.keys, fold.test)(table) for s in scheme.splits(rows) for fold in s.folds)
        tested = reduce(np.logical_or, tests) & (True if usable is None else usable)
        gaps -= {node for node in lagged if not table.lacking(node)[tested].any()}
    return gaps


def related(
    source: Source, options: Options, candidates: Sequence[Candidate]
) -> tuple[Rows, list[Candidate]]:
    """The rows that all the candidates can use, and the candidates, each told of the others."""
    formulas = list(dict(candidates))
    original = isinstance(options.cv, Scheme) and options.cv.original
    scales = [Original.of(f.responses[0]).column if original else f.nodes[0] for f in formulas]
    for formula, scale in zip(formulas, scales):
        if len(formula.responses) > 1 or scale != scales[0]:
            names = dict.fromkeys(name for f in (formulas[0], formula) for name, _ in f.responses)
            raise OptionError(
                f"Candidates must share one response, but these have {listing(names)}. Errors "
                "on different scales cannot be compared. For transforms of one column, pass "
                "original=True to compare."
            )
    if options.cv is None:
        raise OptionError("Choosing a model needs cv=, such as cv=5.")
    rows, designs = options.rows(source, *formulas), list[Design]()

    def learned() -> list[Design]:
        if not designs:
            learner = Learner(formulas, rows, centre=False)
            designs.extend(learner.design(formula, "sparse") for formula in formulas)
        return designs

    suited = ((f, replace(options, estimator=e).suited(f).estimator) for f, e in candidates)
    return rows, [Candidate(formula, estimator.among(learned)) for formula, estimator in suited]


def choose(
    rows: Rows,
    options: Options,
    candidates: Sequence[Candidate],
    strategy: Strategy,
    rule: str,
    largest: Formula | None = None,
) -> Choice:
    """Run a search among models that are made of the factors of some `related` candidates."""
    rule, formulas = one_of(rule, "rule", ("min", "1se")), list(dict(candidates))
    scheme = options.scheme(formulas)
    assert scheme is not None
    options, one_out = replace(options, cv=scheme), isinstance(scheme, LeaveOneOut)
    scorer: Scorer | OneOut = (
        OneOut(rows, options) if one_out else Scorer(candidates, rows, options, largest)
    )
    # A lazy source tells of its gaps in its first pass, which may be the search's own.
    gaps_known = not rows.lazy or scorer.rows.selection.key in scorer.rows.found
    if gaps_known:
        _check_shared_rows(scorer.rows, options, formulas, largest)
    tried = strategy(scorer, frozenset())
    if not gaps_known:
        _check_shared_rows(scorer.rows, options, formulas, largest)
    winner = _winner(tried.scores, rule, scorer)
    table = _table(tried, scorer, scheme)
    search = Search(tried, strategy, rule, scorer, options, scheme)
    return Choice(table, winner, rule, str(scheme), scorer.tested, scorer.unseen, search)


def _check_shared_rows(
    rows: Rows, options: Options, formulas: Sequence[Formula], largest: Formula | None
) -> None:
    """Refuse to judge a candidate on less than half of the rows that it could use."""
    total, missing, _ = rows.tally
    if 2 * sum(missing.values()) <= total:  # too few gaps to matter, which saves counting
        return
    shared = rows.count_used()
    if 2 * shared >= total:
        return
    bare = rows.without_needing(known_inputs(formulas)).needing(options.row_inputs)
    if largest is not None:
        formulas = [largest.with_terms((), "The model without terms")]
    for formula in formulas:
        if 2 * shared < (own := bare.needing(formula.known_inputs).count_used()):
            worst = sorted(missing, key=missing.__getitem__, reverse=True)
            raise DataError(
                f"{formula.text!r} could use {own:,} rows, but all the candidates share only "
                f"{shared:,}, as {listing(worst, 3)} have missing values. Pass missing='impute', "
                "leave those columns out, or drop the incomplete rows first."
            )


def _winner(scores: Scores, rule: str, scorer: Scorer | OneOut) -> int:
    """The least error, or the simplest within one standard error of that."""
    errors = scores.errors
    if np.isnan(scores.ssr).all():
        raise OptionError("The constraints are infeasible for every candidate. Relax one.")
    if np.isnan(errors).all():
        raise DataError(
            "No candidate can predict all its test rows: a term is undefined on some of them. "
            "Change the transform, or leave those rows out."
        )
    if not scores.by_loss and len(exact := np.flatnonzero(errors < _EXACT * scorer.response_rms)):
        return int(exact[scores.rank[exact].argmin()])
    least, by_row = first_least(errors), isinstance(scorer, OneOut)
    if rule == "min":
        return least
    if np.isnan(margin := _standard_errors(scores, by_row, scores.by_loss)[least]):
        raise OptionError("rule='1se' needs at least two folds. Use cv=5.")
    # The simplest has the fewest parameters; among those, it follows its training rows least.
    near = np.flatnonzero(errors <= errors[least] + margin)
    return int(near[np.lexsort((-scores.ssr[near], scores.rank[near]))[0]])


@np.errstate(all="ignore")
def _standard_errors(scores: Scores, by_row: bool, of_loss: bool = False) -> Array:
    """Of each candidate's test RMS or loss, across the folds."""
    weight, ssr, loss = scores.test.transpose(2, 0, 1)
    values = loss / weight if of_loss else np.sqrt(ssr / weight)
    if by_row and not of_loss:  # single rows have no RMS, so their spread goes through the root
        values = ssr / weight / (2 * _rms(scores.test)[:, None])
    folds = weight.shape[1]
    return values.std(axis=1, ddof=1) / np.sqrt(folds) if folds > 1 else values[:, 0] * np.nan


@np.errstate(all="ignore")
def _rms(by_fold: Array) -> Array:
    weight, ssr = by_fold.sum(axis=1).T[:2]
    return np.sqrt(ssr / weight)


def _table(tried: Tried, scorer: Scorer | OneOut, scheme: Scheme) -> pd.DataFrame:
    scores, by_row = tried.scores, isinstance(scorer, OneOut)
    _, aic, bic = likelihood(scores.ssr, scorer.used, scores.rank, log_weights(scorer.rows))
    plain = [estimator.gaussian and not scheme.original for _, estimator in tried.candidates]
    columns = {
        "parameters": scores.rank,
        "train_rms": _rms(scores.train),
        "test_rms": _rms(scores.test),
        "test_rms_se": _standard_errors(scores, by_row),
        **({"test_loss": scores.errors} if scores.by_loss else {}),
        "aic": np.where(plain, aic, np.nan),
        "bic": np.where(plain, bic, np.nan),
    }
    table = pd.DataFrame(columns, tried.labels)
    return table if tried.changes is None else table.assign(change=tried.changes)
