"""The choice of a family and a formula, from a sample of some rows.

An input is an expression that terms are made of, and an effect is the term for some inputs. A
filter keeps some of the rows, and a batch is a set of a table's rows. With `time=`, the dynamics
are the terms in time: lags, a trend and seasons.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import add

import numpy as np
import pandas as pd

from lsqformula.data.misread import quoted
from lsqformula.data.sources.frames import Frame, concatenate
from lsqformula.errors import DataError
from lsqformula.fitting.auto import directions, inputs, response, search, series
from lsqformula.fitting.auto.inputs import Effect, Input, Sample, Slopes
from lsqformula.fitting.auto.main_effects import MainEffects
from lsqformula.fitting.auto.notes import Built
from lsqformula.fitting.auto.task import Task, filtered
from lsqformula.fitting.forecaster.reading import calendar_periods
from lsqformula.formula import sampling
from lsqformula.formula.evaluate import Batch, Table
from lsqformula.formula.expression import Column
from lsqformula.formula.parse import parse
from lsqformula.formula.terms.lags import clock_of
from lsqformula.linalg.precise import Array
from lsqformula.rows.rows import Rows
from lsqformula.rows.selection import Filter

# The search sees a tenth of the rows, within these bounds. An effect too slight to show in them
# barely moves the RMS.
_SEARCH_ROWS = 10_000, 40_000


def formula_for(task: Task, filters: Sequence[Filter]) -> Built:
    """Search a sample of the rows that pass some filters, for a family and a formula."""
    count = task.count_rows(filters)
    on_sample, in_sample = _sampled(task, filters, count)
    batch = filtered(on_sample.rows, in_sample).sample_rows(on_sample.rows.head.size)
    sample = Sample(batch, batch.evaluate(task.response_node), count)
    usable, left_out = inputs.read(task.offered, sample, named=not parse(task.offer.text).has_dot)
    usable = directions.applied(usable, task.monotone)
    dynamics = None
    if task.timed:
        usable, dynamics = _with_time(task, filters, usable, sample, left_out)
    else:
        usable += inputs.shared_days(task.offered, sample)
    least = response.least_value(filtered(task.rows, filters), task.response_node)

    def beside(time_terms: list[str]) -> Built:
        """Search for curves and interactions beside some terms in time."""
        added = [term for term in time_terms if term not in task.written]
        chosen = replace(on_sample, written=[*added, *task.written])
        effects: list[Effect | Slopes] = []
        giveaways: dict[str, float] = {}
        lines: list[str] = []
        tested = None
        if dynamics is None or dynamics.has_intercept:
            times = [] if dynamics else _times_among(usable, task)
            chosen, mains = _best_link(chosen, in_sample, usable, sample.response, least, times)
            effects, tested = search.choose_terms(mains)
            lines = _trend_lines(times, effects, mains)
            if len(task.offered) > 1 and not time_terms:
                giveaways = search.giveaways(mains)
        used = {x.column for effect in effects for x in effect.inputs}
        used |= set(chosen.bind(in_sample, ())[0].columns) if chosen.written else set()
        idle = {x.column: "no sign of an effect" for x in usable if x.column not in used}
        options = replace(chosen.options, freq_weights=task.options.freq_weights)
        # Forecasts are worked out from residuals, which a floor would upset.
        forecasts = task.timed or task.offer.temporal
        family = options.estimator.family
        floored = least >= 0 and family is None and not forecasts
        # A trend, an offset or a term of the user's own is meant to go past what has been seen.
        goes_on = bool(lines or chosen.written or forecasts)
        capped = family is not None and family.link_name == "log" and not goes_on
        text = chosen.text([*effects, *lines])
        clipped = [x.column for x in usable if x.clipped and x.column in used]
        return Built(text, options, floored, capped, left_out | idle, giveaways, clipped, tested)

    if dynamics is None:
        return beside([])
    built = beside(dynamics.terms)
    if dynamics.safe != dynamics.terms:
        formula = task.options.bind(built.text, task.source, task.scope)
        rows = filtered(task.options.rows(task.source, formula, already_checked=True), filters)
        if series.is_explosive(formula, rows, task.options):
            return beside(dynamics.safe)
    return built


def _sampled(task: Task, filters: Sequence[Filter], count: int) -> tuple[Task, Sequence[Filter]]:
    """Return a task and the filters that give a sample of the `count` filtered rows.

    The sample is copied into memory, unless lags would need the rows that a copy leaves out.
    """
    share = float(np.clip(count / 10, *_SEARCH_ROWS)) / count
    in_sample: Sequence[Filter] = (*filters, _Share(share))
    if task.rows.head.clock:
        return task, in_sample
    task.rows.count()  # after which every partition knows the numbers of its rows
    frame = concatenate(filtered(task.rows, in_sample).reduce(_frames, add, 1 << 20))
    options = replace(task.options, freq_weights=None)  # the copies are rows now
    return replace(task, rows=Rows.open(frame, frame.columns), source=frame, options=options), ()


def _best_link(
    task: Task,
    filters: Sequence[Filter],
    usable: list[Input],
    responses: Array,
    least: float,
    times: Sequence[Input],
) -> tuple[Task, MainEffects]:
    """Return the task and its search, under the log link if that predicts clearly better.

    `responses` is a sample, `least` is the least of all, and a trend may run along `times`.
    """

    def search_under(linked: Task) -> MainEffects:
        family = linked.options.estimator.family
        scaled = [x.on_scale(is_linear=family is None) for x in usable]
        if family is not None and family.allows(np.zeros(1)).all():
            scaled = inputs.with_shrunken_indicators(scaled)
        return MainEffects(scaled, partial(linked.bind, filters), linked.options)

    plain = search_under(task)
    log_family = response.log_family(responses, least)
    # An offset or a term in time would mean something else on the scale of logarithms.
    if not (log_family and task.picks_link) or task.timed or task.offer.offsets:
        return task, plain
    is_varied = response.varies_widely(responses)
    if not (is_varied or times):
        return task, plain
    log_task = replace(task, options=task.options.estimating({"family": log_family}))
    logged = search_under(log_task)
    grows = any(search.grows_by_a_share(plain, logged, time) for time in times)
    return (log_task, logged) if grows or (is_varied and logged.beats(plain)) else (task, plain)


def _with_time(
    task: Task,
    filters: Sequence[Filter],
    usable: list[Input],
    sample: Sample,
    left_out: dict[str, str],
) -> tuple[list[Input], series.Dynamics | None]:
    """Return the inputs with the panel's keys and the calendar added, and the terms in time.

    If the times cannot give lags, the reason is entered in `left_out`, and time itself becomes an
    input.
    """
    options = task.options
    name = options.time
    table = sample.batch.table
    keys = [key for key in options.panel if key in task.source.columns]
    key_inputs = [Input(quoted(key), key, curve=False) for key in keys]
    time, date_parts = _inputs_of_time(name, sample.batch)
    drivers = [x for x in usable if x.column not in (name, *keys) and not x.direction]
    usable = list({x.text: x for x in (*usable, *key_inputs, *date_parts)}.values())
    if options.estimator.family is not None:
        left_out["lags"] = "since they are chosen only for least squares"
        return [*usable, *time], None
    date_parts = [x for x in date_parts if not x.doubtful]
    bind = partial(replace(task, written=[]).bind, filters)
    batch = filtered(task.rows, filters).sample_rows(table.size)
    periods = calendar_periods(clock_of(table).calendar, horizon=1) or ()
    try:
        values = series.series_of(batch, task.response_node)
        time_search = series.TimeSearch(
            task.response_text, values, periods, drivers, key_inputs, date_parts, bind, options
        )
        dynamics = time_search.run(needs_intercept=bool(drivers or task.written))
    except DataError as error:  # as when times repeat, or have no step
        left_out["lags"] = "since " + str(error).partition(". ")[0]
        return [*usable, *time], None
    if name is None and not dynamics.terms:  # only such a term makes an index count as time
        dynamics = dynamics._replace(terms=[f"lag({task.response_text}, 1)"])
    return [x for x in usable if x.text not in dynamics.withheld], dynamics


def _inputs_of_time(name: str | None, batch: Batch) -> tuple[list[Input], list[Input]]:
    """Return a list with the input for the time column, if any, and the parts of its calendar."""
    if name is None:
        return [], []
    dates = inputs.as_dates(quoted(name), Column(name), batch)
    if dates is None:
        return [Input(quoted(name), name, curve=True, dated=True)], []
    time, *date_parts = inputs.calendar(name, dates, batch)
    return [time], date_parts


def _times_among(usable: Sequence[Input], task: Task) -> list[Input]:
    """Return the curves that say when a row happened, along which a trend may go on."""
    when = task.when
    columns = [quoted(task.options.time or ""), *([when.name] if when else [])]
    texts = {text for name in columns for text in (name, f"as_date({name})")}
    return [x for x in usable if x.curve and x.text in texts and not x.direction]


def _trend_lines(
    times: Sequence[Input], effects: Sequence[Effect | Slopes], mains: MainEffects
) -> list[str]:
    """Return a straight line to go beside the curve along the rows' dates, if its trend is steady.

    Past its last date, the curve stays level, and the line goes on at the mean slope of the past.
    It is centred, or else its part of a prediction would cancel the intercept's.
    """
    kept = {effect.inputs[0] for effect in effects if len(effect.inputs) == 1}
    return [f"center({x.text})" for x in times if x in kept and search.is_steady(mains, x)]


@dataclass(frozen=True)
class _Share:
    """A filter that keeps about this share of the rows, spread evenly among them."""

    share: float

    def __call__(self, table: Table) -> Array:
        return sampling.priorities(table.rows()) <= self.share * 2.0**64


def _frames(batches: Iterator[Batch]) -> list[Frame]:
    """Copy each batch's rows into a frame."""
    return [
        Frame(batch.table.columns, pd.RangeIndex(batch.table.size)).take(batch.positions())
        for batch in batches
    ]
