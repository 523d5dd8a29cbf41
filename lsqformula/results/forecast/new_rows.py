"""New rows for a fitted time series model: their place in time, and their lags into the fit.

A `Calendar` says where each of the fit's series starts and ends, and a `Clock` gives each row its
series and step. A series is *unplaced* if its distance from the fit's rows is unknown. A *doubt* is
the message to raise if anything counts steps that the times leave open.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from lsqformula.data.dtypes import Array
from lsqformula.data.sources import Source, open_source
from lsqformula.data.sources.frames import Frame
from lsqformula.data.time import stamps
from lsqformula.data.time.calendar import Calendar
from lsqformula.data.time.order import Timing
from lsqformula.errors import DataError, listing, warn
from lsqformula.formula.design import Design
from lsqformula.formula.evaluate import Table
from lsqformula.formula.expression import Node, calls, column_names
from lsqformula.formula.terms import LOOKBACK, TEMPORAL, lags
from lsqformula.formula.terms.lags import clock_of
from lsqformula.results.forecast import history
from lsqformula.results.forecast.history import History
from lsqformula.results.forecast.own_rows import are_own_rows
from lsqformula.results.forecast.tables import TableView, take_or_missing
from lsqformula.results.model import Model
from lsqformula.rows.checks import check_kinds
from lsqformula.rows.columns import attach
from lsqformula.rows.rows import Rows

_NOT_IN_MEMORY = "Terms such as lag() and trend() need the new rows in memory."


def open_rows(model: Model, source: Source, extra: list[str], more: Sequence[Node] = ()) -> Rows:
    """Open new rows for prediction. Where they follow the fit, their lags reach back into it.

    The rows hold what the predictors read, the `extra` columns, and what `more` expressions read.
    """
    design = model.estimate.design
    nodes = [*design.predictors, *more]
    names = list(dict.fromkeys([*design.predictor_columns, *column_names(*more), *extra]))
    if model.calendar is None or not any(calls(node, TEMPORAL) for node in nodes):
        for name in names:
            source = attach(source, name, "")[0]
        if isinstance(source, Frame):  # which is read at once, and so needs no snapshot
            source = source.partition(names, 0)
        elif not names:
            names = list(source.columns)[:1]  # or a lazy source would have no rows to count
        return Rows.open(source, names)
    rows = _open_on_calendar(model, source, names, nodes)
    if not any(calls(node, LOOKBACK) for node in nodes):
        return rows
    table, new = _prepend_history(model, rows.head)
    return rows if new is None else replace(rows, table=TableView(table, new))


def newer_history(models: Sequence[Model], data: object) -> History:
    """Return the end of each series, after the rows that a forecast was given as `history=`."""
    model = models[0]
    designs = [response_model.estimate.design for response_model in models]
    nodes = history.expressions_of(designs)
    responses = [design.responses[0].node for design in designs]
    names = history.lagged_columns(designs) + column_names(*responses)
    source = open_source(data).in_memory(_NOT_IN_MEMORY)
    assert model.calendar is not None
    drivers = history.driver_columns(designs, model.calendar, model.weights)
    names += [name for name in drivers if name in source.columns]
    distinct = any(lags.counts_steps(node) or calls(node, LOOKBACK) for node in nodes)
    rows = _open_on_calendar(model, source, names, nodes, distinct)
    recent = _rows_at_saved_times(model, rows, designs)
    if recent is not None:
        source = source.partition(rows.head.columns.keys() & source.columns, 0).take(recent)
        rows = _open_on_calendar(model, source, names, nodes)
    doubt = clock_of(rows.head).doubt
    if doubt and any(map(lags.counts_steps, nodes)):
        raise DataError(doubt)
    table, _ = _prepend_history(model, rows.head)
    newer = History.of(table, designs, model.weights)
    warn_of_series_without_response(clock_of(table).calendar, newer.calendar, model.calendar)
    # Responses may end at different times in the fit, which is no matter if no series stays there.
    staying = models if model.calendar.panel else models[:1]
    return History.joined([history.of_model(response_model) for response_model in staying]).updated(
        newer, rows.head
    )


def warn_of_series_without_response(wanted: Calendar, *present: Calendar) -> None:
    """Warn of the series of one calendar that none of some others has."""
    absent = np.all([calendar.find(wanted.labels) < 0 for calendar in present], axis=0)
    if absent.any():
        labels = listing(wanted.labels[absent].tolist())
        warn(f"The series {labels} are left out, as none of their rows has a response.")


def _rows_at_saved_times(model: Model, rows: Rows, designs: Sequence[Design]) -> Array | None:
    """Return the positions of the rows whose observed times a saved model still holds.

    Under step="observed" a file keeps only the last times, and cannot place earlier rows. If every
    series reaches the fit's end, no lag reads those rows, so they can be left out. Return None if
    no row need be left out, or if the forecast would miss them.
    """
    clock = clock_of(rows.head)
    fitted = history.of_model(model).calendar
    if not (fitted.step.withheld and clock.doubt):
        return None
    reaches_end = history.has_response(rows.head, designs) & (clock.times >= fitted.last.min())
    if not np.logical_or.reduceat(reaches_end, clock.edges[:-1]).all():
        return None
    is_saved = stamps.instants(clock.times) >= fitted.step.listed[fitted.step.withheld]
    return np.flatnonzero(is_saved) if rows.order is None else rows.order[is_saved]


def _open_on_calendar(
    model: Model, source: Source, names: list[str], nodes: Sequence[Node], distinct: bool = False
) -> Rows:
    """Open the named columns in time order, with steps that are counted on the fit's calendar."""
    calendar = model.calendar
    assert calendar is not None
    source = source.in_memory(_NOT_IN_MEMORY)
    names = [*names, *filter(None, [calendar.time]), *calendar.panel]
    for name in names:
        source = attach(source, name, "")[0]
    longest_lag = lags.longest_reach(nodes, calendar)
    timing = Timing(calendar.time, calendar.panel, longest_lag, distinct, learned=calendar)
    rows = Rows.open(source, names, timing=timing)
    if not calendar.timed and any(map(lags.counts_steps, nodes)):
        rows = _place_by_response(model, source, rows)
    if any(calls(node, ("trend",)) for node in nodes):
        _check_trend_of_new_series(clock_of(rows.head).calendar, calendar)
    check_kinds(rows.head, model.estimate.design.kinds, "the data")
    return rows


def _place_by_response(model: Model, source: Source, rows: Rows) -> Rows:
    """Mark as placed the series that the index could not place, but that are the fit's own."""
    clock = clock_of(rows.head)
    names = column_names(model.estimate.design.responses[0].node)
    assert clock.unplaced is not None
    if not (clock.unplaced.any() and all(name in source.columns for name in names)):
        return rows
    frame = source.select(names).first()
    if rows.order is not None:
        frame = frame.take(rows.order)
    is_own = are_own_rows(model, Table(frame.columns, rows.head.size, 0, clock))
    placed = replace(clock, unplaced=clock.unplaced & ~is_own)
    return replace(rows, table=rows.head.without_cache(placed))


def _check_trend_of_new_series(new: Calendar, fitted: Calendar) -> None:
    """Refuse `trend()` for a new series, if it could count from that series' start or the panel's.

    The fit does not show which is meant if all of its own series began together.
    """
    if not (fitted.timed and fitted.panel):
        return
    if fitted.step.unit == "rows":
        began_together = fitted.first.nunique() == 1
        starts_apart = new.first != fitted.first[0]
    else:
        began_together = (fitted.phases < 1).all()
        starts_apart = (new.phases < 0) | (new.phases >= 1)
    unclear = starts_apart & (fitted.find(new.labels) < 0)
    if began_together and unclear.any():
        raise DataError(
            f"trend() is unclear for the new series {listing(new.labels[unclear].tolist())}, which "
            f"starts at {new.first[unclear][0]}: every series in the fit began at "
            f"{fitted.first[0]}. To count from the panel's start, fit with elapsed(). To count "
            "from each series' own, fit with a column of its age."
        )


def _prepend_history(model: Model, table: Table) -> tuple[Table, Array | None]:
    """Add to a table those of the fit's last rows that its lags reach.

    Also return the positions of the table's own rows in the result, or None if none was added.
    """
    clock = clock_of(table)
    past = history.of_model(model)
    assert clock.unplaced is not None
    if not (past.length and table.size):
        return table, None
    in_fit = past.calendar.find(clock.calendar.labels)
    steps = past.calendar.counts[in_fit, None] + np.arange(-past.length, 0)
    first = clock.steps[clock.edges[:-1], None]
    process = model.estimate.process
    longest = history.longest_hole(past.length) if process is None or process.exact else 0
    gap = (first - past.calendar.counts[in_fit, None]).clip(0)
    bridged = np.where(gap <= longest, gap, 0)  # The model can pass over a short gap.
    in_reach = (steps < first) & (steps >= first - bridged - past.length) & (steps >= 0)
    continues = (in_fit >= 0) & ~clock.unplaced
    series, slots = np.nonzero(in_reach & continues[:, None])
    if not len(series):
        return table, None
    clock, order = clock.with_steps(series, steps[series, slots])
    columns = {}
    for name, column in table.columns.items():
        if name in past.columns:
            earlier = past.columns[name].iloc[in_fit[series] * past.length + slots]
        else:  # no lag reads this column, so any of its values will do
            earlier = column.iloc[np.zeros(len(series), int)]
        columns[name] = take_or_missing(pd.concat([column, earlier], ignore_index=True), order)
    return Table(columns, len(order), 0, clock), np.flatnonzero(order < table.size)
