"""The end of each series, which is all that forecasts and later rows need of a fit's rows."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from lsqformula.data.dtypes import Array
from lsqformula.data.sources import Source, open_source
from lsqformula.data.sources.frames import Frame
from lsqformula.data.time import stamps
from lsqformula.data.time.calendar import Calendar
from lsqformula.data.time.order import Timing
from lsqformula.errors import DataError, OptionError, listing
from lsqformula.formula.design import Design
from lsqformula.formula.evaluate import Table
from lsqformula.formula.expression import (
    Call,
    Column,
    Node,
    calls,
    column_names,
    inputs,
    reach,
    term_of,
    walk,
)
from lsqformula.formula.terms import LOOKBACK, TEMPORAL
from lsqformula.formula.terms.lags import counts_steps, in_steps
from lsqformula.results.forecast.picked import Picked, taken
from lsqformula.results.model import Model
from lsqformula.rows.columns import attach, check_kinds
from lsqformula.rows.rows import Rows

# Some of a fit's rows are known by their responses if those take so many values, and other rows
# would be this unlikely to equal them by chance.
_DISTINCT, _CHANCE = 3, 1e-6


@dataclass(frozen=True, eq=False)
class History:
    """The last `length` steps of each series, up to its last row with a response."""

    calendar: Calendar  # in which each series ends at that row
    length: int
    columns: dict[str, pd.Series]  # series after series, missing where a step had no row
    unplaced: Array | None = None  # as in `Clock`

    def __post_init__(self) -> None:
        size = self.length * len(self.calendar.labels)
        if self.length < 0 or any(len(column) != size for column in self.columns.values()):
            raise ValueError("its history is incomplete")

    @classmethod
    def of(cls, table: Table, designs: Sequence[Design]) -> "History":
        """What some designs need of a table in time order."""
        clock = table.clock
        assert clock is not None
        rows = np.flatnonzero(_with_response(table, designs))
        if not len(rows):
            raise DataError(f"No row has the response {designs[0].responses[0].name}. Add it.")
        ends = rows[np.append(np.diff(clock.series[rows]) != 0, True)]
        series, length = clock.series[ends], steps_back(designs, clock.calendar)
        kept = clock.window(ends, 1 - length, 1).ravel() if length else rows[:0]
        columns = {name: taken(table.columns[name], kept) for name in _looked_back(designs)}
        calendar = replace(
            clock.calendar.of(series), last=clock.times[ends], counts=clock.counted[ends] + 1
        )
        unplaced = None if clock.unplaced is None else clock.unplaced[series]
        return cls(calendar, length, columns, unplaced)

    @classmethod
    def joined(cls, parts: Sequence["History"]) -> "History":
        """Of several responses, which must end together."""
        if len(parts) == 1:
            return parts[0]
        first = max(parts, key=lambda part: part.length)
        if not all(part.calendar.last.equals(first.calendar.last) for part in parts):
            raise DataError(
                "The responses do not end at the same time. Pass the rows to start from as "
                "history=, or fill the missing values."
            )
        columns: dict[str, pd.Series] = {}
        for part in sorted(parts, key=lambda part: part.length):
            back = np.arange(part.length - first.length, part.length)
            rows = np.where(
                back < 0, -1, np.arange(len(part.calendar.last))[:, None] * part.length + back
            )
            columns |= {name: taken(own, rows.ravel()) for name, own in part.columns.items()}
        return replace(first, columns=columns)


def _nodes(designs: Sequence[Design]) -> list[Node]:
    return [node for design in designs for node in (*design.predictors, design.responses[0].node)]


def steps_back(designs: Sequence[Design], calendar: Calendar) -> int:
    return max(reach(in_steps(node, calendar)) for node in _nodes(designs))


def _looked_back(designs: Sequence[Design]) -> list[str]:
    """The columns whose earlier values a term reads, and with those of a response, all of its."""
    parts = (part for node in _nodes(designs) for part in walk(node) if isinstance(part, Call))
    names = column_names(*(part for part in parts if term_of(part).back))
    for own in (column_names(design.responses[0].node) for design in designs):
        names += own if set(own) & set(names) else []
    return list(dict.fromkeys(names))


def is_timed(model: Model) -> bool:
    """Whether a model was given times, or has terms that read the clock."""
    calendar, nodes = model.calendar, _nodes([model.estimate.design])
    if calendar is None:
        return False
    return calendar.time is not None or any(calls(node, TEMPORAL) for node in nodes)


def history(model: Model) -> History:
    designs = [model.estimate.design]
    return model.fact("history", lambda problem: History.of(problem.rows.head, designs))


def newer_history(models: Sequence[Model], data: object) -> History:
    """The end of some rows that a fit has not seen."""
    designs = [model.estimate.design for model in models]
    names = _looked_back(designs) + column_names(*(d.responses[0].node for d in designs))
    source = open_source(data)
    rows = _in_time(models[0], source, names, _nodes(designs))
    if (recent := _without_withheld_times(models[0], rows, designs)) is not None:
        assert isinstance(source, Frame)
        source = source.partition(rows.head.columns.keys() & source.columns, 0).take(recent)
        rows = _in_time(models[0], source, names, _nodes(designs))
    clock = rows.head.clock
    if clock is not None and clock.doubt and any(map(counts_steps, _nodes(designs))):
        raise DataError(clock.doubt)
    return History.of(_after_fit(models[0], rows.head)[0], designs)


def _without_withheld_times(model: Model, rows: Rows, designs: Sequence[Design]) -> Array | None:
    """The positions of the rows at times that a saved model can place, if no lag reads the rest.

    None if there is no need to leave rows out, or if the forecast would miss them.
    """
    clock, fitted = rows.head.clock, history(model).calendar
    assert clock is not None
    if not (fitted.step.withheld and clock.doubt):
        return None
    answered = _with_response(rows.head, designs) & (clock.times >= fitted.last.min())
    if not np.logical_or.reduceat(answered, clock.edges[:-1]).all():
        return None
    known = stamps.instants(clock.times) >= fitted.step.listed[fitted.step.withheld]
    return np.flatnonzero(known) if rows.order is None else rows.order[known]


def _with_response(table: Table, designs: Sequence[Design]) -> Array:
    """A mask of the rows that have every column of the responses."""
    responses = [design.responses[0].node for design in designs]
    absent = table.missing(*(node for node in inputs(*responses) if isinstance(node, Column)))
    return np.ones(table.size, bool) if absent is None else ~absent


def open_rows(model: Model, source: Source, extra: list[str], more: Sequence[Node] = ()) -> Rows:
    """New rows to predict. Where they follow on from the fit, their lags reach back into it."""
    nodes = [*model.estimate.design.predictors, *more]
    names = [*column_names(*nodes), *extra]
    if model.calendar is None or not any(calls(node, TEMPORAL) for node in nodes):
        for name in names:
            source = attach(source, name, "")[0]
        if isinstance(source, Frame):  # which is read at once, and so needs no snapshot
            source = source.partition(names, 0)
        elif not names:
            names = list(source.columns)[:1]  # or a lazy source would have no rows to count
        return Rows.open(source, names)
    rows = _in_time(model, source, names, nodes)
    if not any(calls(node, LOOKBACK) for node in nodes):
        return rows
    table, own = _after_fit(model, rows.head)
    return rows if own is None else replace(rows, table=Picked(table, own))


def _in_time(model: Model, source: Source, names: list[str], nodes: Sequence[Node]) -> Rows:
    """Rows in time order, on the fit's calendar."""
    calendar, design = model.calendar, model.estimate.design
    assert calendar is not None
    if not isinstance(source, Frame):
        raise OptionError("Terms such as lag() and trend() need the new rows in memory.")
    names = [*names, *filter(None, [calendar.time]), *calendar.panel]
    for name in names:
        source = attach(source, name, "")[0]
    back = max(reach(in_steps(node, calendar)) for node in nodes)
    rows = Rows.open(
        source, names, timing=Timing(calendar.time, calendar.panel, back, learned=calendar)
    )
    table, clock = rows.head, rows.head.clock
    assert clock is not None and clock.unplaced is not None
    if not calendar.timed and clock.unplaced.any() and any(map(counts_steps, nodes)):
        response = column_names(design.responses[0].node)
        if all(name in source.columns for name in response):
            frame = source.select(response).first()
            frame = frame if rows.order is None else frame.take(rows.order)
            proven = _repeats_the_fit(model, Table(frame.columns, table.size, 0, clock))
            clock = replace(clock, unplaced=clock.unplaced & ~proven)
            rows = replace(rows, table=table.without_cache(clock))
    if any(calls(node, ("trend",)) for node in nodes):
        _check_new_series(clock.calendar, calendar)
    check_kinds(table, design.kinds, "the data")
    return rows


def _check_new_series(new: Calendar, fitted: Calendar) -> None:
    """Refuse `trend()` for a new series, if it could count from that series' start or the panel's.

    The fit does not show which is meant if all of its own series began together.
    """
    if not (fitted.timed and fitted.panel):
        return
    if fitted.step.unit == "rows":
        together, apart = fitted.first.nunique() == 1, new.first != fitted.first[0]
    else:
        together, apart = (fitted.phases < 1).all(), (new.phases < 0) | (new.phases >= 1)
    if together and (late := apart & (fitted.find(new.labels) < 0)).any():
        raise DataError(
            f"trend() is unclear for the new series {listing(new.labels[late].tolist())}, which "
            f"starts at {new.first[late][0]}: every series in the fit began at {fitted.first[0]}. "
            "To count from the panel's start, fit with elapsed(). To count from each series' own, "
            "fit with a column of its age."
        )


def _after_fit(model: Model, table: Table) -> tuple[Table, Array | None]:
    """A table with those of the fit's last rows that come just before it, and where its own are."""
    clock, past = table.clock, history(model)
    assert clock is not None and clock.unplaced is not None
    if not (past.length and table.size):
        return table, None
    known = past.calendar.find(clock.calendar.labels)
    steps = past.calendar.counts[known, None] + np.arange(-past.length, 0)
    first = clock.steps[clock.edges[:-1], None]
    near = (steps < first) & (steps >= first - past.length) & (steps >= 0)
    series, back = np.nonzero(near & ((known >= 0) & ~clock.unplaced)[:, None])
    if not len(series):
        return table, None
    clock, order = clock.with_steps(series, steps[series, back])
    columns = {}
    for name, own in table.columns.items():
        # No lag reads a column that the history lacks, so any of its values will do.
        earlier = own.iloc[clock.edges[:1].repeat(len(series))]
        if name in past.columns:
            earlier = past.columns[name].iloc[known[series] * past.length + back]
        columns[name] = taken(pd.concat([own, earlier], ignore_index=True), order)
    return Table(columns, len(order), 0, clock), np.flatnonzero(order < table.size)


def checksums(model: Model) -> dict[str, Array]:
    """For a model that counts rows without times: a sum of each series' responses.

    Its index cannot tell its own rows from later ones that are numbered from 0 again. This can.
    """
    calendar, design = model.calendar, model.estimate.design
    if calendar is None or calendar.timed or not any(map(counts_steps, design.predictors)):
        return {}
    names = column_names(design.responses[0].node)
    return model.fact("checksums", lambda problem: _sums(problem.rows.head, names, True))


def _numbers(table: Table, name: str) -> Array:
    numeric = table.kind(Column(name)) == "number"
    return table.rows().evaluate(Column(name)) if numeric else np.zeros(table.size)


def _sums(table: Table, names: Collection[str], chosen: Array | bool) -> dict[str, Array]:
    """Each column summed over the chosen rows of each series, with a weight for each step.

    The sum of a single row is zero, so that none gives a row away.
    """
    assert table.clock is not None
    series, count, sums = table.clock.series, len(table.clock.edges) - 1, {}
    for name in names:
        weighted = _numbers(table, name) * np.cos(table.clock.counted)
        used = chosen & np.isfinite(weighted)
        several = np.bincount(series[used], minlength=count) > 1
        sums[name] = np.bincount(series[used], weighted[used], count) * several
    return sums


def _is_telling(table: Table, name: str, chosen: Array) -> Array:
    """For each series, whether no other rows would repeat a column's values in the chosen ones."""
    assert table.clock is not None
    series, sizes = table.clock.series, np.diff(table.clock.edges)
    values = pd.Series(_numbers(table, name))
    chosen = chosen & values.notna().to_numpy()
    others = values.groupby([series, values]).transform("size").to_numpy() - 1
    shares = np.maximum(others, 0.1) / sizes[series]  # a value that never recurs is rarer still
    chance = np.exp(np.bincount(series[chosen], np.log(shares[chosen]), len(sizes)))
    distinct = values.where(chosen).groupby(series).nunique().to_numpy()
    return (distinct >= _DISTINCT) & (chance < _CHANCE)


def _repeats_the_fit(model: Model, table: Table) -> Array:
    """Whether each series of a table holds the fit's own responses at the steps that it claims."""
    clock, fitted = table.clock, model.calendar
    assert clock is not None and fitted is not None
    known = fitted.find(clock.calendar.labels)
    start = clock.counted[clock.edges[:-1]]
    stop = np.minimum(clock.calendar.counts, fitted.counts[known])
    proven = (start == 0) & (stop == fitted.counts[known])  # whole series, if their sums agree
    if model.problem is None:  # only the sums over whole series were saved
        own = checksums(model)
    else:
        head, spans = model.problem.rows.head, np.zeros((2, len(fitted.counts)), int)
        assert head.clock is not None
        spans[:, known[known >= 0]] = start[known >= 0], stop[known >= 0]
        first, after = spans[:, head.clock.series]
        claimed = (first <= head.clock.counted) & (head.clock.counted < after)
        own = _sums(head, table.columns, claimed)
        if not proven.all():
            proven |= np.any([_is_telling(head, n, claimed) for n in table.columns], axis=0)[known]
    for name, sums in _sums(table, table.columns, clock.counted < stop[clock.series]).items():
        proven &= name in own and np.isclose(sums, own[name][known], rtol=1e-9, atol=0)
    return proven
