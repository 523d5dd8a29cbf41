"""The end of each series, which is all that forecasts and later rows need of a fit's rows.

A *design* is a formula with its learned levels and knots. The *reach* of its lags is the most steps
back that they read, and a *hole* is a step that lacks a row or a value.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from lsqformula import limits
from lsqformula.data.dtypes import Array
from lsqformula.data.time.calendar import Calendar
from lsqformula.data.time.clock import Clock
from lsqformula.errors import DataError
from lsqformula.formula import expression
from lsqformula.formula.design import Design
from lsqformula.formula.evaluate import Table
from lsqformula.formula.expression import Column, Node, column_names
from lsqformula.formula.terms import TEMPORAL, lags
from lsqformula.results.forecast.tables import first_present, take_or_missing
from lsqformula.results.model import Model
from lsqformula.solving.problem import Problem

# The key in `History.later` of those rows' times, where the calendar cannot tell them.
TIMES = "(time)"


@dataclass(frozen=True, eq=False)
class History:
    """The last `length` steps of each series, up to its last row with a response.

    It also has what the rows tell of the other columns' future: their values in `later` rows, which
    have no response yet, and the `constants`, which never vary within a series.
    """

    calendar: Calendar  # in which each series ends at that row
    length: int
    columns: dict[str, pd.Series]  # series after series, missing where a step had no row
    unplaced: Array | None = None  # as in `Clock`
    ahead: int = 0  # the steps that `later` holds of each series
    later: dict[str, pd.Series] = field(default_factory=dict)
    constants: dict[str, pd.Series] = field(default_factory=dict)  # with a value for each series

    def __post_init__(self) -> None:
        count = len(self.calendar.labels)
        for steps, columns in (
            (self.length, self.columns),
            (self.ahead, self.later),
            (1, self.constants),
        ):
            if steps < 0 or any(len(column) != steps * count for column in columns.values()):
                raise ValueError("its history is incomplete")

    @classmethod
    def of(cls, table: Table, designs: Sequence[Design], weights: str | None = None) -> "History":
        """Keep as much of the end of each series in `table` as the designs' forecasts read."""
        clock = lags.clock_of(table)
        observed = has_response(table, designs)
        if not observed.any():
            raise DataError(f"No row has the response {designs[0].responses[0].name}. Add it.")
        ends, calendar = last_rows(clock, observed)
        needed = driver_columns(designs, clock.calendar, weights)
        drivers = {name: table.columns[name] for name in needed if name in table.columns}
        lagged = lagged_columns(designs)
        reach = lags.longest_reach(expressions_of(designs), clock.calendar)
        kept, has_hole = _rows_to_keep(table, ends, reach, lagged)
        columns = {name: take_or_missing(table.columns[name], kept.ravel()) for name in lagged}
        if has_hole:  # To predict a missing response, the model needs that row's other columns.
            holes = np.where(observed[kept], -1, kept).ravel()
            for name in (name for name in needed if name not in lagged):
                column = drivers.get(name, pd.Series(np.nan, range(table.size)))
                columns[name] = take_or_missing(column, holes)
        unplaced = None if clock.unplaced is None else clock.unplaced[clock.series[ends]]
        constants = {
            name: column.iloc[ends].reset_index(drop=True)
            for name, column in drivers.items()
            if _is_constant_in_each(column, clock, ends)
        }
        ahead, later = _later_rows(clock, ends, drivers)
        return cls(calendar, kept.shape[1], columns, unplaced, ahead, later, constants)

    def rows(self, length: int) -> Array:
        """Return where `columns` has each series' last so many steps, or -1 if it has fewer."""
        slots = np.arange(self.length - length, self.length)
        starts = self.length * np.arange(len(self.calendar.labels))[:, None]
        return np.where(slots < 0, -1, starts + slots)

    def later_rows(self, steps: int) -> Array:
        """Return where `later` has each series' next so many steps, or -1 if it has fewer."""
        slots = np.arange(steps)
        starts = self.ahead * np.arange(len(self.calendar.labels))[:, None]
        return np.where(slots < self.ahead, starts + slots, -1)

    @classmethod
    def joined(cls, parts: Sequence["History"]) -> "History":
        """Combine the histories of several responses, padding each to the longest."""
        if len(parts) == 1:
            return parts[0]
        longest = max(parts, key=lambda part: part.length)
        if not all(part.calendar.last.equals(longest.calendar.last) for part in parts):
            raise DataError(
                "The responses do not end at the same time. Pass the rows to start from as "
                "history=, or fill the missing values."
            )
        columns: dict[str, pd.Series] = {}
        for part in sorted(parts, key=lambda part: part.length):  # the longest copy is kept
            rows = part.rows(longest.length).ravel()
            for name, column in part.columns.items():
                columns[name] = take_or_missing(column, rows)
        later = {name: column for part in parts for name, column in part.later.items()}
        constants = {name: column for part in parts for name, column in part.constants.items()}
        ahead = max(part.ahead for part in parts)
        return replace(longest, columns=columns, ahead=ahead, later=later, constants=constants)

    def updated(self, newer: "History", rows: Table) -> "History":
        """Return the history in which each series of `newer`, the end of `rows`, goes on.

        The others stay as they are. A few new rows cannot show a column to be constant, so only
        this history's constants count as such, in each series whose new rows agree.
        """
        count = len(self.calendar.labels)
        in_newer = newer.calendar.find(self.calendar.labels)
        in_fit = self.calendar.find(newer.calendar.labels)
        order = count + np.arange(len(in_fit))  # of this history's series and then the newer ones
        if (in_newer < 0).any():
            latest = np.where(in_newer < 0, np.arange(count), count + in_newer)
            order = np.append(latest, order[in_fit < 0])
        length = max(self.length, newer.length)
        ahead = max(self.ahead, newer.ahead)
        clock = lags.clock_of(rows)
        series_of_rows = newer.calendar.find(clock.calendar.labels)[clock.series]
        constants = {name: take_or_missing(held, in_fit) for name, held in self.constants.items()}
        for name in constants.keys() & rows.columns.keys():
            values = pd.concat([constants[name], rows.columns[name]], ignore_index=True)
            by_series = values.groupby(np.append(np.arange(len(in_fit)), series_of_rows))
            agreed = by_series.first().where(by_series.nunique() == 1)
            constants[name] = agreed.drop(-1, errors="ignore")
        by_series_rows = np.arange(count)[:, None], np.arange(len(in_fit))[:, None]
        unplaced = [
            np.zeros(len(part.calendar.labels), bool) if part.unplaced is None else part.unplaced
            for part in (self, newer)
        ]
        return History(
            self.calendar.followed_by(newer.calendar).select(order),
            length,
            _stacked(self.columns, newer.columns, self.rows(length), newer.rows(length), order),
            np.concatenate(unplaced)[order],
            ahead,
            _stacked(
                self.later, newer.later, self.later_rows(ahead), newer.later_rows(ahead), order
            ),
            _stacked(self.constants, constants, *by_series_rows, order),
        )


def last_rows(clock: Clock, known: Array) -> tuple[Array, Calendar]:
    """Return each series' last row in a mask, and the calendar in which the series end there.

    A series with no such row is left out of both.
    """
    rows = np.flatnonzero(known)
    ends = rows[np.append(np.diff(clock.series[rows]) != 0, True)]
    calendar = clock.calendar.select(clock.series[ends])
    return ends, replace(calendar, last=clock.times[ends], counts=clock.counted[ends] + 1)


def _stacked(
    first: Mapping[str, pd.Series],
    second: Mapping[str, pd.Series],
    first_rows: Array,
    second_rows: Array,
    order: Array,
) -> dict[str, pd.Series]:
    """Join the columns of two sets of series, and pick the series in `order`.

    Each array of rows has, for each series of its set, the positions to take from the columns.
    """
    columns = {}
    for name in first.keys() | second.keys():
        in_first = np.vstack([first_rows, np.full_like(second_rows, -1)])[order]
        in_second = np.vstack([np.full_like(first_rows, -1), second_rows])[order]
        columns[name] = first_present([(first.get(name), in_first), (second.get(name), in_second)])
    return dict(sorted(columns.items()))


def longest_hole(reach: int) -> int:
    """Return how many steps of holes a forecast can bridge, under lags of this reach."""
    return max(3 * reach, 100)


def _rows_to_keep(
    table: Table, ends: Array, reach: int, names: Sequence[str]
) -> tuple[Array, bool]:
    """Return the rows of each series' last steps, or -1; and whether any has a recent hole.

    Those are the last `reach` steps. If a series lacks a value among them, its rows go back to the
    last `reach` in succession that lack none, from where the model can bridge the holes.
    """
    clock = lags.clock_of(table)
    if not reach:
        return np.zeros((len(ends), 0), int), False
    absent = table.missing(*map(Column, names))
    is_hole = np.append(np.zeros(table.size, bool) if absent is None else absent, True)

    def holes(rows: Array, last: Array) -> Array:
        """Mark the holes in a window. The steps before a series began are none."""
        return is_hole[rows] & (clock.counted[last, None] >= np.arange(rows.shape[1])[::-1])

    kept = clock.window(ends, 1 - reach, 1)
    holed = holes(kept, ends).any(axis=1)
    if not holed.any():
        return kept, False
    most = max(min(reach + longest_hole(reach), int(clock.counted[ends[holed]].max()) + 1), reach)
    wide = clock.window(ends[holed], 1 - most, 1)
    counts = np.pad(holes(wide, ends[holed])[:, ::-1].cumsum(axis=1), ((0, 0), (1, 0)))
    is_whole = counts[:, reach:] == counts[:, :-reach]  # by the steps that follow the stretch
    lengths = np.where(is_whole.any(axis=1), reach + is_whole.argmax(axis=1), most)
    length = int(lengths.max())
    kept = np.pad(kept, ((0, 0), (length - reach, 0)), constant_values=-1)
    kept[holed] = np.where(np.arange(length)[::-1] < lengths[:, None], wide[:, most - length :], -1)
    return kept, True


def _is_constant_in_each(column: pd.Series, clock: Clock, ends: Array) -> bool:
    """Return whether a column has one value in each of the series that end at some rows."""
    series = clock.series[ends]
    at_start, at_end = (
        column.iloc[at].reset_index(drop=True) for at in (clock.edges[series], ends)
    )
    if not at_start.equals(at_end):
        return False
    codes = pd.factorize(column)[0]
    last = np.full(len(clock.edges) - 1, -1)
    last[series] = codes[ends]
    expected = last[clock.series]
    return bool(((codes == expected) | (codes < 0) | (expected < 0)).all())


def _later_rows(
    clock: Clock, ends: Array, columns: Mapping[str, pd.Series]
) -> tuple[int, dict[str, pd.Series]]:
    """Return how many steps the rows go on past some series' ends, and their values there."""
    if clock.calendar.timed and clock.calendar.step.unit == "rows":
        columns = {**columns, TIMES: pd.Series(clock.times)}
    finals = clock.edges[clock.series[ends] + 1] - 1
    ahead = min(int((clock.counted[finals] - clock.counted[ends]).max()), limits.FORECAST_STEPS)
    if not (ahead and columns) or clock.doubt:
        return 0, {}
    rows = clock.window(ends, 1, ahead + 1).ravel()
    later = {name: take_or_missing(column, rows) for name, column in columns.items()}
    later = {name: column for name, column in later.items() if column.notna().any()}
    return (ahead if later else 0), later


def driver_columns(designs: Sequence[Design], calendar: Calendar, weights: str | None) -> list[str]:
    """Return the columns that a forecast may need future values of, besides time and series."""
    forecast = [name for d in designs for name in column_names(d.responses[0].node)[:1]]
    known = {*forecast, calendar.time, *calendar.panel}
    names = dict.fromkeys([*column_names(*expressions_of(designs)), *filter(None, [weights])])
    return [name for name in names if name not in known]


def of_model(model: Model) -> History:
    """Return the end of the series that a model was fitted to. A saved model has it too."""
    designs = [model.estimate.design]

    def from_rows(problem: Problem) -> History:
        past = History.of(problem.rows.head, designs, model.weights)
        # Series of one row each show no column to be constant.
        return past if past.calendar.counts.max() > 1 else replace(past, constants={})

    return model.fact("history", from_rows)


def is_timed(model: Model) -> bool:
    """Return whether a model was given `time=`, or has terms that read the clock."""
    if model.calendar is None:
        return False
    nodes = expressions_of([model.estimate.design])
    reads_clock = any(expression.calls(node, TEMPORAL) for node in nodes)
    return model.calendar.time is not None or reads_clock


def expressions_of(designs: Sequence[Design]) -> list[Node]:
    """Return the predictors and the response of each design."""
    return [node for design in designs for node in (*design.predictors, design.responses[0].node)]


def lagged_columns(designs: Sequence[Design]) -> list[str]:
    """Return the columns whose earlier values some term reads.

    If one column of a response is among them, all its columns are, since a forecast starts from
    earlier values of the whole response.
    """
    parts = (part for node in expressions_of(designs) for part in expression.walk(node))
    lagging = (part for part in parts if expression.looks_back(part))
    names = column_names(*lagging)
    for design in designs:
        response = column_names(design.responses[0].node)
        if set(response) & set(names):
            names += response
    return list(dict.fromkeys(names))


def has_response(table: Table, designs: Sequence[Design]) -> Array:
    """Return a mask of the rows that have every column of the responses."""
    inputs = expression.inputs(*(design.responses[0].node for design in designs))
    absent = table.missing(*(node for node in inputs if isinstance(node, Column)))
    return np.ones(table.size, bool) if absent is None else ~absent
