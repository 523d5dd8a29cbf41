"""A search's table and its winner, and the winner's test error by nested cross-validation.

The winner's own folds flatter it, since it won on them. So each fold makes the whole choice again
from its training rows, and its test rows score that choice.

A candidate is a formula with its estimator, and a scorer gives candidates' errors on the folds of a
scheme. An input is an expression (a `Node`) that a row must have a value of, to be used by a
formula. A design says which columns a formula has.
"""

from collections.abc import Callable, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, reduce
from typing import NamedTuple

import numpy as np
import pandas as pd

from lsqformula.data.sources import Source
from lsqformula.errors import DataError, OptionError, UnavailableError, listing, one_of, warn
from lsqformula.estimators.arima import Arima
from lsqformula.fitting import validate
from lsqformula.fitting.fit import fit_rows, pose, with_warnings
from lsqformula.fitting.folds import in_fold
from lsqformula.fitting.options import Options
from lsqformula.fitting.search.candidates import (
    Candidate,
    CandidateScores,
    FoldScorer,
    LeaveOneOutScorer,
    Scorer,
    formulas_of,
)
from lsqformula.formula.design import Design
from lsqformula.formula.expression import Node, calls, describe
from lsqformula.formula.formula import Formula
from lsqformula.formula.learn import Learner, known_inputs
from lsqformula.formula.terms import TEMPORAL
from lsqformula.linalg.precise import EPS
from lsqformula.results.forecast.back_transform import BackTransform
from lsqformula.results.forecast.responses import scale_of
from lsqformula.results.likelihood import likelihood, log_weights
from lsqformula.results.model import Model
from lsqformula.results.validation import Validation
from lsqformula.rows.rows import Rows
from lsqformula.rows.splits import Fold, KeyFilter, KFold, LeaveOneOut, Scheme, Split
from lsqformula.solving.held_out import HeldOut

# Choosing again for each row left out would take N² fits, so that choice is tested on folds.
_FOLDS_AROUND_ONE_OUT = 10
# A test RMS below this share of the response's is rounding, so all such candidates are as good.
_EXACT = 64 * EPS


class Tried(NamedTuple):
    """The candidates that a search reports, with their scores."""

    candidates: Sequence[Candidate]
    scores: CandidateScores
    labels: pd.Index
    total: int  # how many it scored on the way, which for a stepwise search is many more
    changes: Sequence[str] | None = None  # how each differs from the one before


# Tries, with a scorer, the candidates that need none of some inputs. It is run again in each fold.
Strategy = Callable[[Scorer, Set[Node]], Tried]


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
        """Fit a candidate on all the rows that it can use, and validate it on its own folds."""
        return self._require_search().fit(which)

    def best(self) -> Model:
        """Fit the winner, with a nested validation."""
        return self._require_search().fit_winner(self.winner)

    def _require_search(self) -> "Search":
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
    scorer: Scorer
    options: Options
    scheme: Scheme

    def fit(self, which: int, validated: bool = True) -> Model:
        """Fit a candidate on all the rows that it can use, which may be more than were shared."""
        self.scorer.check_unchanged()
        formula, estimator = self.tried.candidates[which]
        options = replace(self.options, estimator=estimator)
        rows = options.rows(self.scorer.rows.source, formula)
        options = options if validated else options.without_validation()
        model = fit_rows(formula, rows, options)
        # Every model on a stepwise path has terms that the data chose.
        return with_warnings(replace(model, searched=self.tried.changes is not None))

    def fit_winner(self, winner: int) -> Model:
        """Fit the chosen candidate. Its nested validation is run when it is first asked for."""
        model = self.fit(winner, validated=False)
        formula = self.tried.candidates[winner].formula
        how = "least test error" if self.rule == "min" else "the one-standard-error rule"
        note = (
            f"Chosen among {self.tried.total:,} candidates by {how}. The test error allows for "
            "that, as each fold makes the choice again."
        )

        def nested() -> Validation | None:
            self.scorer.check_unchanged()
            try:
                return self._nested_validation(formula, model.estimate.design)
            except (DataError, OptionError) as error:
                # Printing and saving ask for this too, and the model itself is sound.
                warn(
                    "The chosen model has no honest test error, so its .cv is None. Choosing again "
                    f"within one fold's training rows failed: {error}"
                )
                return None

        searched = model.searched or len(formulas_of(self.tried.candidates)) > 1
        return replace(model, validate=nested, notes=(note,), searched=searched)

    def _nested_validation(self, winner: Formula, design: Design) -> Validation:
        """Choose again in each fold, and test on all the rows that the winner was fitted on.

        The winner may use rows that the search did not, as they lack an input of other candidates.
        The folds then choose among the candidates that can predict those rows too.
        """
        scorer = self.scorer
        scheme = self.scheme
        if isinstance(scorer, LeaveOneOutScorer):
            scheme = KFold(min(_FOLDS_AROUND_ONE_OUT, scorer.used))
        inputs = set(known_inputs(formulas_of(self.tried.candidates)))
        others = inputs.difference(winner.known_inputs, self.options.row_inputs)
        rows = scorer.rows
        unused = _missing_in_tests(rows, others, scheme)
        if isinstance(scorer, FoldScorer) and not unused:
            count = self.tried.scores.test.ssr.shape[1]
            fits = scorer.fit_in_folds([self._choose_with(scorer.within(k)) for k in range(count)])
        else:
            rows = rows.not_requiring(unused)
            fits = [
                (split, fold, self._choose_and_fit(rows, split, fold, unused))
                for split in scheme.splits(rows)
                for fold in split.folds
                if rows.where(KeyFilter(split.keys, fold.test)).count_used()
            ]
        return validate.validation_of(f"{scheme}, nested", fits, rows, design)

    def _choose_with(self, scorer: Scorer, unused: Set[Node] = frozenset()) -> Candidate:
        """Return the winner by another scorer, of the candidates that need no `unused` input."""
        tried = self.strategy(scorer, unused)
        return tried.candidates[_winner(tried.scores, self.rule, scorer)]

    def _choose_and_fit(
        self, rows: Rows, split: Split, fold: Fold, unused: Set[Node]
    ) -> validate.FoldFit:
        """Choose on the shared rows that a fold trains on, then fit and score it on `rows`."""
        train = KeyFilter(split.keys, fold.train)
        test = KeyFilter(split.keys, fold.test)
        with in_fold(fold):
            scorer = self.scorer.on(self.scorer.rows.where(train))
            formula, estimator = self._choose_with(scorer, unused)
            problem = pose(formula, replace(self.options, estimator=estimator), rows.where(train))
            return validate.fit_fold(estimator, HeldOut(problem, rows.where(test)), self.scheme)


def _missing_in_tests(rows: Rows, inputs: Set[Node], scheme: Scheme) -> set[Node]:
    """Return those of some inputs whose missing values keep out rows that would be tested.

    A lag that is missing only at the start of a series is not one, if no fold tests those rows.
    """
    missing = {node for node in inputs if describe(node) in rows.tally.missing}
    lags = {node for node in missing if calls(node, TEMPORAL)}
    if not lags:
        return missing
    table = rows.head
    tests = (KeyFilter(s.keys, fold.test)(table) for s in scheme.splits(rows) for fold in s.folds)
    tested = reduce(np.logical_or, tests)
    usable = rows.not_requiring(inputs).selection.mask(table)
    if usable is not None:
        tested = tested & usable
    return missing - {node for node in lags if not table.lacking(node)[tested].any()}


def prepare(
    source: Source, options: Options, candidates: Sequence[Candidate]
) -> tuple[Rows, list[Candidate]]:
    """Return the rows that all the candidates can use, and the candidates, ready to be scored.

    Each estimator is suited to its formula and told of all the designs, since a constraint may name
    a coefficient that only some candidates have.
    """
    formulas = formulas_of(candidates)
    original = isinstance(options.cv, Scheme) and options.cv.original
    scales = [
        BackTransform.of(f.responses[0]).column if original else scale_of(f.nodes[0])
        for f in formulas
    ]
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
    rows = options.rows(source, *formulas)

    @cache
    def designs() -> list[Design]:
        learner = Learner(formulas, rows, centre=False)
        return [learner.design(formula, "sparse") for formula in formulas]

    prepared = []
    for formula, estimator in candidates:
        suited = replace(options, estimator=estimator).for_formula(formula).estimator
        prepared.append(Candidate(formula, suited.among(designs)))
    return rows, prepared


def choose(
    rows: Rows,
    options: Options,
    candidates: Sequence[Candidate],
    strategy: Strategy,
    rule: str,
    largest: Formula | None = None,
) -> Choice:
    """Run a search, and return its table and winner.

    The rows and candidates come from `prepare`. The strategy may try any models that are made of
    the candidates' factors. If all are subsets of one formula, that is `largest`.
    """
    rule = one_of(rule, "rule", ("min", "1se"))
    formulas = formulas_of(candidates)
    scheme = options.scheme(formulas)
    assert scheme is not None
    options = replace(options, cv=scheme)
    scorer: Scorer
    if isinstance(scheme, LeaveOneOut):
        scorer = LeaveOneOutScorer(rows, options)
    else:
        scorer = FoldScorer(candidates, rows, options, largest)
    # A lazy source tells of its missing values in its first pass, which may be the search's own.
    missing_known = not rows.lazy or scorer.rows.selection.key in scorer.rows.cache
    if missing_known:
        _check_shared_rows(scorer.rows, options, formulas, largest)
    tried = strategy(scorer, frozenset())
    if not missing_known:
        _check_shared_rows(scorer.rows, options, formulas, largest)
    if np.isnan(tried.scores.ssr).all() and tried.candidates[0].estimator.family:
        formula, estimator = tried.candidates[0]  # all are separated, and its fit says by what
        fit_rows(formula, rows, replace(options, estimator=estimator, cv=None))
    winner = _winner(tried.scores, rule, scorer)
    table = _table(tried, scorer, scheme, options)
    search = Search(tried, strategy, rule, scorer, options, scheme)
    return Choice(table, winner, rule, str(scheme), scorer.tested, scorer.unseen, search)


def _check_shared_rows(
    rows: Rows, options: Options, formulas: Sequence[Formula], largest: Formula | None
) -> None:
    """Refuse to judge a candidate on less than half of the rows that it could use."""
    total, missing, _ = rows.tally
    if 2 * sum(missing.values()) <= total:  # too few are missing to matter, which saves counting
        return
    shared = rows.count_used()
    if 2 * shared >= total:
        return
    bare = rows.not_requiring(known_inputs(formulas)).requiring(options.row_inputs)
    if largest is not None:
        formulas = [largest.with_terms((), "The model without terms")]
    for formula in formulas:
        usable = bare.requiring(formula.known_inputs).count_used()
        if 2 * shared < usable:
            worst = sorted(missing, key=missing.__getitem__, reverse=True)
            raise DataError(
                f"{formula.text!r} could use {usable:,} rows, but all the candidates share only "
                f"{shared:,}, as {listing(worst, 3)} have missing values. Pass missing='impute', "
                "leave those columns out, or drop the incomplete rows first."
            )


def _winner(scores: CandidateScores, rule: str, scorer: Scorer) -> int:
    """Return the candidate with the least test error, or the simplest within one standard error.

    If some candidates fit exactly, the one with the fewest parameters wins under either rule.
    """
    errors = scores.test.errors
    if np.isnan(scores.ssr).all():
        raise OptionError("The constraints are infeasible for every candidate. Relax one.")
    if np.isnan(errors).all():
        raise DataError(
            "No candidate can predict all its test rows: a term is undefined on some of them. "
            "Change the transform, or leave those rows out."
        )
    if not scores.test.by_loss:
        exact = np.flatnonzero(errors < _EXACT * scorer.response_rms)
        if len(exact):
            return int(exact[scores.rank[exact].argmin()])
    if rule == "min":
        return scores.test.best()
    near = scores.test.within_one_standard_error(by_row=isinstance(scorer, LeaveOneOutScorer))
    if not len(near):
        raise OptionError("rule='1se' needs at least two folds. Use cv=5.")
    # The simplest has the fewest parameters; among those, it follows its training rows least.
    return int(near[np.lexsort((-scores.ssr[near], scores.rank[near]))[0]])


def _family_criteria(candidate: Candidate, rows: Rows, options: Options) -> tuple[float, float]:
    """Return the AIC and BIC of a candidate under a family, or NaN if it has none.

    The scores hold only sums of squares, so the likelihood needs the candidate fitted again.
    """
    formula, estimator = candidate
    penalised = estimator.chooses or estimator.codes_every_level
    if estimator.family is not None and not (penalised or options.sampled):
        unvalidated = replace(options, estimator=estimator, cv=None)
        with suppress(UnavailableError):
            return fit_rows(formula, rows, unvalidated).likelihood("aic")[1:]
    return np.nan, np.nan


def _table(tried: Tried, scorer: Scorer, scheme: Scheme, options: Options) -> pd.DataFrame:
    """Return the table that users see, with a row for each candidate."""
    rank, ssr, train, test = tried.scores
    # An exact ARIMA fit counts σ², as R does. Beside one, so must every candidate.
    counts_variance = any(isinstance(e, Arima) and e.exact for _, e in tried.candidates)
    _, aic, bic = likelihood(ssr, scorer.used, rank + counts_variance, log_weights(scorer.rows))
    gaussian = [estimator.gaussian and not scheme.original for _, estimator in tried.candidates]
    criteria = np.where(gaussian, [aic, bic], np.nan)
    for i in np.flatnonzero(np.isfinite(ssr) & ~np.array(gaussian)).tolist():
        criteria[:, i] = _family_criteria(tried.candidates[i], scorer.rows, options)
    # As in a fit's own validation, the AUC is the mean over the folds that have both outcomes.
    auc = {}
    if np.isfinite(test.auc).any():
        means = pd.DataFrame(test.auc).mean(axis=1)
        auc["test_auc"] = np.where(np.isfinite(test.errors), means, np.nan)
    columns = {
        "parameters": rank,
        "train_rms": train.rms,
        "test_rms": test.rms,
        "test_rms_se": test.rms_standard_errors(by_row=isinstance(scorer, LeaveOneOutScorer)),
        **({"test_loss": test.errors} if test.by_loss else {}),
        **auc,
        "aic": criteria[0],
        "bic": criteria[1],
    }
    table = pd.DataFrame(columns, tried.labels)
    return table if tried.changes is None else table.assign(change=tried.changes)
