"""From a response to a fitted model, with the whole search repeated in each fold."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Real
from operator import add
from typing import Any

import numpy as np
import pandas as pd

from lsqformula.data.misread import quoted
from lsqformula.data.progress import with_progress
from lsqformula.data.sources import Source
from lsqformula.data.sources.frames import Frame, concatenate
from lsqformula.data.time.stamps import date_index
from lsqformula.errors import DataError, FormulaError, OptionError
from lsqformula.estimators import separation
from lsqformula.fitting import validate
from lsqformula.fitting.auto import directions, inputs, misread, notes, response, series
from lsqformula.fitting.auto.inputs import Effect, Input, Sample, Slopes
from lsqformula.fitting.auto.notes import Built
from lsqformula.fitting.auto.search import TermSearch
from lsqformula.fitting.fit import fit, pose
from lsqformula.fitting.folds import in_fold
from lsqformula.fitting.forecaster.reading import calendar_periods
from lsqformula.fitting.options import Options
from lsqformula.formula import sampling
from lsqformula.formula.evaluate import Batch, Table
from lsqformula.formula.expression import Column, Node, is_basis, learns, term_of
from lsqformula.formula.formula import Formula
from lsqformula.formula.parse import as_text, parse
from lsqformula.formula.terms import TYPED, categories
from lsqformula.formula.terms.lags import clock_of
from lsqformula.linalg.precise import Array
from lsqformula.results import calibration
from lsqformula.results.model import Model
from lsqformula.rows.columns import attach
from lsqformula.rows.later import LaterDates
from lsqformula.rows.rows import Rows
from lsqformula.rows.selection import Filter
from lsqformula.rows.splits import Fold, KeyFilter, LeaveOneOut, Scheme, Split
from lsqformula.solving import scoring
from lsqformula.solving.estimate import Estimate
from lsqformula.solving.problem import HeldOut

# The search sees a tenth of the rows, within these bounds. An effect too slight to show in them
# barely moves the RMS.
_SEARCH_ROWS = 10_000, 40_000
_FEWEST_ROWS, _CHECKED_ROWS = 10, 2_000


def auto(
    text: str,
    source: Source,
    options: Options,
    scope: Mapping[str, Any],
    monotone: Mapping[str, str] | None = None,
) -> Model:
    """Build a formula, fit it, and validate the building."""
    text = as_text(text)
    if text in source.columns or "~" not in text:
        text = f"{quoted(text) if text in source.columns else text} ~ ."
    if isinstance(options.cv, LeaveOneOut):
        raise OptionError("auto would repeat its search for every row left out. Use cv=10.")
    # A function of the caller's must not displace one that `auto` writes.
    called = set(re.findall(r"(\w+)\s*\(", text))
    hidden = {name: None for name in TYPED.keys() - called if callable(scope.get(name))}
    scope = {**scope, **hidden} if hidden else scope
    task = _Task.read(text, source, _with_index_as_time(source, options), scope)
    _checked_count(task.rows)
    task = task.with_family().scaled()
    task = replace(task, monotone=directions.read(monotone, task.offer, task.offered))
    misread.check_text(task.offered, task.rows.sample_rows(_CHECKED_ROWS))
    built = task.build(())
    model = fit(built.text, task.source, replace(built.options, cv=None), scope)
    formula, own = model.recipe
    rows = own.rows(task.source, formula)
    later = task.later_dates()
    cv = task.options.cv
    if later is not None and isinstance(cv, int):
        cv = replace(later, k=cv)
    own = replace(own, cv=cv)
    model = replace(
        model,
        estimate=_floored(model.estimate, rows) if built.floored else model.estimate,
        notes=notes.of(built, scaled=task.options.weights != options.weights),
        recipe=(formula, own),
        searched=True,
        calibrated=not task.timed,
    )
    notes.warn_of_giveaways(built)
    scheme = own.scheme([formula])
    if scheme is None:
        return _calibrated_by_search(model, built) if model.calibrated else model
    folds = [(split, fold) for split in scheme.splits(rows) for fold in split.folds]
    outcomes = [
        (*each, task.in_fold(*each, scheme))
        for each in with_progress(folds, len(folds), "Validating", " folds")
    ]
    found = validate.validation_of(f"{scheme}, nested", outcomes, task.rows, model.estimate.design)
    return replace(model, validate=found)


def _calibrated_by_search(model: Model, built: Built) -> Model:
    """Return a model that has no folds, with intervals from the search's leave-one-out errors."""
    family = model.estimate.family
    if built.tested is None or (family and family.is_probability):
        return model
    predictions, responses, weights = built.tested
    if len(predictions) < calibration.FEWEST_ROWS:
        return model
    if built.floored:
        predictions = np.maximum(predictions, 0.0)
    if model.sampled:  # a new row then has the mean weight, whatever its own
        weights = np.full(len(weights), weights.mean())
    found = calibration.Calibration.of(predictions, responses, weights)
    return replace(model, facts=model.facts | {"calibration": found})


def _floored(estimate: Estimate, rows: Rows) -> Estimate:
    """Return least squares with its predictions raised to zero, and the sums that follow."""
    floored = replace(estimate, nonnegative=True)
    return replace(floored, sums=scoring.score_rows(floored, rows).sums)


def _checked_count(rows: Rows) -> int:
    """Count the rows in use, and refuse too few."""
    count = rows.count_used()
    if count < _FEWEST_ROWS:
        raise DataError(
            f"auto needs at least {_FEWEST_ROWS} rows with a response, and has {count}. Write a "
            "formula for fit."
        )
    return count


def _with_index_as_time(source: Source, options: Options) -> Options:
    """Return the options with an index of dates as the times: by its name, or else as `dated`."""
    if options.time or options.freq_weights or source.lazy:
        return options
    dates = date_index(source.first_index())
    if dates is None:
        return options
    return replace(options, dated=True, time=dates.name if dates.name in options.index else None)


@dataclass(frozen=True, eq=False)
class _Task:
    """What `auto` was asked: a response, the expressions on offer, and terms to keep as written."""

    offer: Formula
    offered: list[tuple[str, Node]]
    written: list[str]
    rows: Rows  # those with a response, with every column on offer
    source: Source
    options: Options
    scope: Mapping[str, Any]
    monotone: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def read(cls, text: str, source: Source, options: Options, scope: Mapping[str, Any]) -> "_Task":
        """Sort a formula's terms into single values to build on, and others to keep as written."""
        offer = replace(options, missing="drop").bind(text, source, scope)
        if len(offer.responses) > 1 or offer.effects or offer.instruments or not offer.intercept:
            raise FormulaError(
                "auto takes one response and the columns to consider, as in 'y ~ a + b'. It always "
                "has an intercept, and takes nothing after a '|'."
            )
        offered = []
        written = [name for name, _ in offer.offsets]
        for term in offer.terms[1:]:
            parts = [offer.factors[i] for i in term.factors]
            texts = [quoted(n.name) if isinstance(n, Column) else name for name, n in parts]
            node = parts[0].node
            is_term = term_of(node).outermost or is_basis(node) or learns(node)
            if len(parts) == 1 and (categories.is_marked(node) or not is_term):
                offered.append((texts[0], node))
            else:
                written.append(":".join(texts))
        rows = options.rows(source, offer)
        bare = options.rows(source, offer.with_terms((), text))
        rows = replace(rows, selection=bare.selection)
        return cls(offer, offered, written, rows, source, options, scope)

    @property
    def timed(self) -> bool:
        """Whether to consider lags, a trend and seasons."""
        options = self.options
        return bool(options.time) or (options.dated and not (options.lazy or options.freq_weights))

    @property
    def picks_family(self) -> bool:
        return self.options.keywords.get("family") is None

    def with_family(self) -> "_Task":
        """Return the task as a binomial one, if the response has two values and no family.

        A series of numbers keeps least squares, since only that has lags and forecasts.
        """
        pair = response.two_values(self.rows, self.offer.responses[0].node)
        if pair is None or not self.picks_family:
            return self
        if self.timed and isinstance(pair[1], Real):
            return self
        text = self.offer.text
        if isinstance(pair[1], Real) and pair != [0, 1]:
            text = f"I(({self.response}) == {pair[1]!r}) ~{text.partition('~')[2]}"
        options = self.options.estimating({"family": "binomial"})
        return self.read(text, self.source, options, self.scope)

    def later_dates(self) -> LaterDates | None:
        """Return the folds that go forward by a column of dates, if there is one and no `time=`."""
        if self.timed:
            return None
        found = inputs.latest_dates(self.offered, self.rows.sample_rows(_CHECKED_ROWS))
        scheme = found and LaterDates(5, *found)
        return scheme if scheme and len(scheme.starts(self.rows)) else None

    def scaled(self) -> "_Task":
        """Return the task with weights that put the series of a panel on one scale, if it must."""
        options = self.options
        if not (self.timed and options.panel) or options.weights or options.estimator.family:
            return self
        batch = self.rows.sample_rows(self.rows.head.size)
        weights = series.scale_weights(batch, self.offer.responses[0].node)
        if weights is None:
            return self
        source, name = attach(
            self.source, np.asarray(self.rows.in_caller_order(weights)), "weights"
        )
        return self.read(self.offer.text, source, replace(self.options, weights=name), self.scope)

    @property
    def response(self) -> str:
        return self.offer.text.partition("~")[0].strip()

    def text(self, terms: Sequence[object]) -> str:
        return f"{self.response} ~ {' + '.join([*map(str, terms), *self.written]) or 1}"

    def bind(self, filters: Sequence[Filter], terms: Sequence[object]) -> tuple[Formula, Rows]:
        """Return the formula with some terms, and those of its rows that pass the filters."""
        formula = self.options.bind(self.text(terms), self.source, self.scope)
        rows = self.options.rows(self.source, formula, already_checked=True)
        return formula, _where(rows, filters)

    def build(self, filters: tuple[Filter, ...]) -> Built:
        """Search a sample of the filtered rows for a family and a formula."""
        count = _checked_count(_where(self.rows, filters))
        share = float(np.clip(count / 10, *_SEARCH_ROWS)) / count
        some: Sequence[Filter] = (*filters, _Share(share))
        task = self
        if not self.rows.head.clock:  # lags would need the rows that a copy leaves out
            self.rows.count()  # after which every partition knows the numbers of its rows
            frame = concatenate(_where(self.rows, some).reduce(_frames, add, 1 << 20))
            options = replace(self.options, freq_weights=None)  # the copies are rows now
            task = replace(
                self, rows=Rows.open(frame, frame.columns), source=frame, options=options
            )
            some = ()
        batch = _where(task.rows, some).sample_rows(task.rows.head.size)
        sample = Sample(batch, batch.evaluate(self.offer.responses[0].node), count)
        named = not parse(self.offer.text).has_dot
        found, left_out = inputs.read(self.offered, sample, named)
        found = directions.applied(found, self.monotone)
        dynamics = None
        if self.timed:
            found, dynamics = self._with_time(found, sample, filters, left_out)
        clock = inputs.latest_dates(self.offered, batch)
        trends = [quoted(self.options.time or ""), *([clock.name] if clock else [])]
        least = response.least_value(_where(self.rows, filters), self.offer.responses[0].node)

        def finished(timed: list[str]) -> Built:
            """Search for curves and interactions beside some terms in time."""
            own = replace(
                task, written=[*(t for t in timed if t not in self.written), *self.written]
            )
            effects: list[Effect | Slopes] = []
            giveaways: dict[str, float] = {}
            tested = None
            if dynamics is None or dynamics.has_intercept:
                own, search = own._best_link(
                    found, some, response.log_family(sample.response, least)
                )
                effects, tested = search.run()
                giveaways = search.giveaways() if len(self.offered) > 1 and not timed else {}
            used = {x.column for effect in effects for x in effect.inputs}
            used |= set(own.bind(some, ())[0].columns) if own.written else set()
            idle = {x.column: "no sign of an effect" for x in found if x.column not in used}
            options = replace(own.options, freq_weights=self.options.freq_weights)
            # Forecasts are worked out from residuals, which a floor would upset.
            forecasts = self.timed or self.offer.temporal
            floored = least >= 0 and options.estimator.family is None and not forecasts
            lines = [] if dynamics else _trend_lines(effects, trends)
            text = own.text([*effects, *lines])
            return Built(text, options, floored, left_out | idle, giveaways, tested)

        if dynamics is None:
            return finished([])
        built = finished(dynamics.terms)
        if dynamics.safe != dynamics.terms:
            formula = self.options.bind(built.text, self.source, self.scope)
            rows = _where(self.options.rows(self.source, formula, already_checked=True), filters)
            if series.is_explosive(formula, rows, self.options):
                return finished(dynamics.safe)
        return built

    def _best_link(
        self, found: list[Input], filters: Sequence[Filter], family: str | None
    ) -> tuple["_Task", TermSearch]:
        """Begin the search, under a `family` with the log link if its main effects test better."""

        def begun(task: _Task) -> TermSearch:
            own = task.options.estimator.family
            scaled = [x.on_scale(own is None) for x in found]
            if own is not None and own.allows(np.zeros(1)).all():
                scaled = inputs.with_shrunken_indicators(scaled)
            return TermSearch(scaled, partial(task.bind, filters), task.options)

        plain = begun(self)
        # An offset or a term in time would mean something else on the scale of logarithms.
        is_open = self.picks_family and not (self.timed or self.offer.offsets)
        if not (is_open and family):
            return self, plain
        task = replace(self, options=self.options.estimating({"family": family}))
        logged = begun(task)
        return (task, logged) if logged.beats(plain) else (self, plain)

    def _with_time(
        self,
        found: list[Input],
        sample: Sample,
        filters: Sequence[Filter],
        left_out: dict[str, str],
    ) -> tuple[list[Input], series.Dynamics | None]:
        """Return the inputs with the panel's keys and the calendar added, and the terms in time.

        If the times cannot give lags, the reason is entered in `left_out`, and time itself becomes
        an input.
        """
        name = self.options.time
        table = sample.batch.table
        keys = [key for key in self.options.panel if key in self.source.columns]
        own = [Input(quoted(key), key, curve=False) for key in keys]
        time = [] if name is None else [Input(quoted(name), name, curve=True, dated=True)]
        parts: list[Input] = []
        if name and (dates := inputs.as_dates(quoted(name), Column(name), sample.batch)):
            time[0], *parts = inputs.calendar(name, dates, sample.batch)
        drivers = [x for x in found if x.column not in (name, *keys) and not x.direction]
        found = list({x.text: x for x in (*found, *own, *parts)}.values())
        if self.options.estimator.family is not None:
            left_out["lags"] = "since they are chosen only for least squares"
            return [*found, *time], None
        parts = [x for x in parts if not x.doubtful]
        bind = partial(replace(self, written=[]).bind, filters)
        batch = _where(self.rows, filters).sample_rows(table.size)
        periods = calendar_periods(clock_of(table).calendar, horizon=1) or ()
        try:
            values = series.series_of(batch, self.offer.responses[0].node)
            search = series.TimeSearch(
                self.response, values, periods, drivers, own, parts, bind, self.options
            )
            dynamics = search.run(needs_intercept=bool(drivers or self.written))
        except DataError as error:  # as when times repeat, or have no step
            left_out["lags"] = "since " + str(error).partition(". ")[0]
            return [*found, *time], None
        if name is None and not dynamics.terms:  # only such a term makes an index count as time
            dynamics = dynamics._replace(terms=[f"lag({self.response}, 1)"])
        return found, dynamics

    def in_fold(self, split: Split, fold: Fold, scheme: Scheme) -> validate.FoldFit:
        """Search and fit on a fold's training rows, and score its test rows."""
        train, test = KeyFilter(split.keys, fold.train), KeyFilter(split.keys, fold.test)
        with in_fold(fold):
            built = self.build((train,))
            formula = built.options.bind(built.text, self.source, self.scope)
            options = built.options.for_formula(formula)
            rows = options.rows(self.source, formula)
            problem = pose(formula, options, rows.where(train))
            estimate = separation.tolerated(partial(options.estimator.fit, problem))
            if built.floored:
                estimate = _floored(estimate, problem.rows)
            held_out = HeldOut(problem, rows.where(test))
            scheme = scheme.for_formulas([formula])
            fitted = validate.fit_fold(options.estimator, held_out, scheme, estimate=estimate)
        if self.picks_family:  # each fold picks its own, so their deviances do not add up
            return fitted._replace(score=fitted.score._replace(loss=np.nan))
        return fitted


def _trend_lines(effects: Sequence[Effect | Slopes], columns: Sequence[str]) -> list[str]:
    """Return the straight line of a curve along the time in one of some columns.

    Past its last date, the curve stays level, and the line goes on at the mean slope of the past.
    """
    curves = (e.inputs[0] for e in effects if len(e.inputs) == 1 and e.inputs[0].dated)
    texts = {text for name in columns for text in (name, f"as_date({name})")}
    return [x.text for x in curves if x.text in texts and not x.direction]


def _where(rows: Rows, filters: Sequence[Filter]) -> Rows:
    for keep in filters:
        rows = rows.where(keep)
    return rows


@dataclass(frozen=True)
class _Share:
    """A filter that keeps about this share of the rows, spread evenly among them."""

    share: float

    def __call__(self, table: Table) -> Array:
        return sampling.priorities(table.rows()) <= self.share * 2.0**64


def _frames(batches: Iterator[Batch]) -> list[Frame]:
    """Copy each batch's rows into a frame."""
    return [
        Frame(b.table.columns, pd.RangeIndex(b.table.size)).take(b.positions()) for b in batches
    ]
