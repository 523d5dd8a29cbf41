"""The path from a formula's text to a fitted model.

The text is first bound to the data's columns, as a `Formula`. A `Design` is that formula once its
levels, knots and means have been learned from the rows. A `Problem` is a design on some rows, with
their Gram: the weighted cross-products of the columns [1 X y]. An estimator turns the problem into
an `Estimate` of the coefficients θ, and a `Model` adds their covariance and any cross-validation.

A pass is one reading of all the rows. A lazy source, such as a file, is read anew for each.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from lsqformula.data.sources import Source
from lsqformula.errors import DataError, LsqError, OptionError, warn
from lsqformula.fitting.folds import shares_grams
from lsqformula.fitting.options import Options
from lsqformula.fitting.validate import cross_validate
from lsqformula.formula.design import Design
from lsqformula.formula.formula import Formula
from lsqformula.formula.impute import count_imputed
from lsqformula.formula.learn import Learner
from lsqformula.formula.origin import needs_no_origin
from lsqformula.results import event_studies
from lsqformula.results.cautions import cautions
from lsqformula.results.model import Model
from lsqformula.rows.rows import Rows
from lsqformula.rows.splits import LeaveOneOut, Scheme, Split
from lsqformula.rows.totals import check_for_totals
from lsqformula.solving import sampling_weights
from lsqformula.solving.estimate import Estimate, misplaces_powers
from lsqformula.solving.problem import FoldPlan, Problem, with_origin

# Up to this size, a Gram costs less than the sample that would tell whether to shift its columns.
_SMALL_CELLS = 30_000


def fit(text: str, source: Source, options: Options, scope: Mapping[str, Any]) -> Model:
    """Fit a formula to a source. This is the whole path, from text to θ."""
    formula = options.bind(text, source, scope)  # names become columns, constants and functions
    options = options.for_formula(formula)  # some terms bring their own estimator
    rows = options.rows(source, formula)  # the complete rows, in time order if that matters
    problem = pose(formula, options, rows, options.scheme([formula]))  # one pass: the Grams
    with problem.limit_blas_threads():
        estimate = options.estimator.fit(problem)
        model = complete(formula, options, problem, estimate)  # the covariance and the folds
        check_for_totals(rows, formula)
        return with_warnings(model)


def fit_rows(formula: Formula, rows: Rows, options: Options) -> Model:
    """Fit a group, a response or a candidate, whose formula and rows are already known."""
    problem = pose(formula, options, rows, options.scheme([formula]))
    with problem.limit_blas_threads():
        return complete(formula, options, problem, options.estimator.fit(problem))


def complete(formula: Formula, options: Options, problem: Problem, estimate: Estimate) -> Model:
    """Return the model of an estimate, by adding its covariance and its cross-validation."""
    estimator = options.estimator.among(lambda: [problem.design])
    validation = None
    if (scheme := options.scheme([formula])) is not None:
        pose_fold = partial(pose, formula, options)
        validate = partial(cross_validate, formula, estimator, problem, estimate, scheme, pose_fold)
        # Making a choice again in every fold multiplies its cost, so that waits to be asked for.
        validation = validate if estimator.chooses else validate()
    solved = problem.pooled().with_design(estimate.design)
    errors = options.errors if options.errors_given else estimator.default_errors(solved)
    covariance = estimator.covariance(solved, estimate, errors._replace(sampled=options.sampled))
    if options.sampled:
        covariance = sampling_weights.with_effective_df(covariance, solved.rows)
    clock = problem.rows.head.clock
    model = Model(
        formula=formula.text,
        estimate=estimate,
        method=estimator.method_on(estimate.design),
        ordinary=estimator.ordinary,
        covariance=covariance,
        weights=options.weights,
        sampled=options.sampled,
        tally=problem.rows.tally,
        calendar=clock.calendar if clock else None,
        validate=validation,
        settings=formula.settings,
        imputed=count_imputed(formula, problem.rows) if options.missing == "impute" else {},
        problem=solved,
        recipe=(formula, options),
    )
    return event_studies.checked(model)


def with_warnings(model: Model) -> Model:
    """Return a model that a user asked for, after any warning that it needs.

    That is of columns that depend on earlier ones, and of standard errors that cannot be found.
    """
    if len(model.estimate.regression.aliased) or (model.covariance and model.covariance.reason):
        for caution in cautions(model):
            warn(caution)
    return model


def pose(
    formula: Formula, options: Options, rows: Rows, folds: Scheme | Sequence[Split] | None = None
) -> Problem:
    """Return a formula's Problem on some rows: learn its design, and plan a Gram for each fold.

    It first guesses that the rows hold no surprise, such as a missing value or a late level, which
    saves a pass. If the Gram refutes the guess, the design is learned from all the rows.
    """
    estimator = options.estimator

    def attempt(rows: Rows, centre: bool, guess: bool = False) -> Problem:
        """Learn a design and return its Problem. With `centre`, raw powers may be centred."""
        learner = Learner([formula], rows, centre, guess)
        design = learner.design(formula, estimator.storage)
        return _on_rows(design, learner.scan, formula, options, folds)

    problem = None
    assumed = None if estimator.family else _without_a_first_pass(formula, rows)
    if assumed is not None:
        with suppress(LsqError):  # a complaint that is not due to the guess will be made again
            guessed = attempt(assumed, estimator.span_only, guess=True)
            if (gram := guessed.finite_gram(keys=guessed.keys)) is not None:
                problem = guessed.with_gram(gram)
    problem = problem or attempt(rows, estimator.span_only)
    if problem.design.centred_powers and misplaces_powers(problem.design, problem.regression):
        return attempt(rows, centre=False)
    return problem


def _without_a_first_pass(formula: Formula, rows: Rows) -> Rows | None:
    """Return the rows under a guess that saves a pass. The Gram's pass will confirm or refute it.

    A lazy source is guessed to show every level in its first partition. In memory, columns that
    go straight into the Gram are guessed to have no missing value, which would make it NaN.
    """
    if formula.stateful or formula.effects:
        return None
    if rows.lazy:
        # A level that `shrink` has not seen gets no effect, so the pass would not refute the guess.
        return None if formula.penalised else rows
    if formula.temporal or len(formula.responses) > 1 or not formula.plain_columns:
        return None
    return rows.assuming_complete(formula.plain_columns)


def _on_rows(
    design: Design,
    rows: Rows,
    formula: Formula,
    options: Options,
    folds: Scheme | Sequence[Split] | None,
) -> Problem:
    """Return the Problem of a learned design, with its folds and any shift of its columns.

    The folds are those given, or else those on which the estimator chooses its penalty. Columns far
    from zero are shifted toward it, so that their Gram keeps its digits.
    """
    estimator = options.estimator
    inner = options.inner_scheme([formula])
    if isinstance(folds, LeaveOneOut):  # which leverages serve better than Grams
        folds = None
    splits = folds.splits(rows.for_testing) if isinstance(folds, Scheme) else folds or ()
    if not splits and estimator.chooses:
        try:
            splits = inner.splits(rows)
        except OptionError as error:  # as a fault of the data, it gives one small group NaN
            remedy = "Give a number in place of 'cv'."
            raise DataError(
                f"There are too few rows to choose {estimator.method}. {remedy}"
            ) from error
    problem = Problem(design, rows, plan=FoldPlan(splits, scheme=inner))
    by_fold = estimator.chooses or shares_grams(formula, estimator)
    if splits and by_fold and not estimator.reads_matrix(problem):
        problem = replace(problem, keys=splits[0].keys)
    if not rows.lazy and rows.size_hint * design.layout.size <= _SMALL_CELLS:
        with suppress(LsqError):
            if needs_no_origin(problem.gram.cross[0], design.layout.dense):
                return problem
    return replace(problem, design=with_origin(design, rows))
