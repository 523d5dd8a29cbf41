"""The end of each series: all that a forecast needs of the training rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from lsqformula.formula.expression import Call, Column, Node, children, column_names, walk
from lsqformula.formula.formula import reach
from lsqformula.formula.functions import LOOKBACK
from lsqformula.formula.inputs import inputs
from lsqformula.linalg.precise import Array
from lsqformula.results.model import Model
from lsqformula.solving.problem import Problem


@dataclass(frozen=True, eq=False)
class History:
    length: int  # steps kept of each series
    columns: dict[str, pd.Series]  # series after series, missing where a step had no row
    labels: pd.Index  # of the series
    last: pd.Index  # the time or index label of each one's last row with a response
    counters: Array  # trend, phase and elapsed at that row
    month_ends: bool


def looked_back(nodes: list[Node]) -> list[str]:
    """The columns whose earlier values some expression reads."""
    parts = (part for node in nodes for part in walk(node) if isinstance(part, Call))
    return column_names(*(part for part in parts if part.function in LOOKBACK))


def read_now(nodes: Sequence[Node]) -> list[str]:
    """The columns whose value in a row's own step some expression reads."""
    found = [node.name for node in nodes if isinstance(node, Column)]
    for node in nodes:
        if isinstance(node, Call) and node.function not in LOOKBACK:
            found += read_now(children(node))
    return list(dict.fromkeys(found))


def history(model: Model) -> History:
    design = model.estimate.design
    nodes = [*design.predictors, design.responses[0].node]

    def from_rows(problem: Problem) -> History:
        table = problem.rows.head
        clock, length = table.clock, max(map(reach, nodes))
        assert clock is not None
        absent = table.missing(*(n for n in inputs(nodes[-1]) if not isinstance(n, Call)))
        rows = np.arange(table.size) if absent is None else np.flatnonzero(~absent)
        ends = rows[np.append(np.diff(clock.series[rows]) != 0, True)]
        earlier = np.empty((len(ends), 0), int)
        if length:
            line = clock.timeline(np.arange(table.size), -1)
            slots = np.arange(len(line))[clock.slots]
            earlier = line[slots[ends, None] + np.arange(1 - length, 1)]
        columns = {name: taken(table.columns[name], earlier.ravel()) for name in looked_back(nodes)}
        counters = np.array([clock.counter(name)[ends] for name in ("trend", "phase", "elapsed")])
        dated = isinstance(clock.times, pd.DatetimeIndex)
        month_ends = dated and bool(clock.times.is_month_end.all())
        labels = clock.calendar.labels[clock.series[ends]]
        return History(length, columns, labels, clock.times[ends], counters, month_ends)

    return model.fact("history", from_rows)


def taken(series: pd.Series, rows: Array) -> pd.Series:
    """Some rows, with a missing value for each -1."""
    values = series.to_numpy() if isinstance(series.dtype, np.dtype) else series.array
    return pd.Series(pd.api.extensions.take(values, rows, allow_fill=True))
