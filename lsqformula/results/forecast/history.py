"""New rows, placed after a fit's own."""

from lsqformula.data.sources import Source
from lsqformula.data.sources.frames import Frame
from lsqformula.data.time.order import Timing
from lsqformula.errors import OptionError
from lsqformula.formula.expression import calls, column_names, reach
from lsqformula.formula.terms import LOOKBACK, TEMPORAL
from lsqformula.results import fingerprints
from lsqformula.results.model import Model
from lsqformula.rows.columns import attach
from lsqformula.rows.rows import Rows, schema_of


def open_rows(model: Model, source: Source, extra: list[str]) -> Rows:
    nodes, timing = model.estimate.design.predictors, None
    names = [*column_names(*nodes), *extra]
    if model.calendar is not None and any(calls(node, TEMPORAL) for node in nodes):
        if not isinstance(source, Frame):
            raise OptionError("Terms such as lag() and trend() need the new rows in memory.")
        calendar = model.calendar
        for name in filter(None, (calendar.time, calendar.panel)):
            source = attach(source, name, "time")[0]
            names.append(name)
        looks_back = any(calls(node, LOOKBACK) for node in nodes)
        timing = Timing(calendar.time, calendar.panel, max(map(reach, nodes)), looks_back, calendar)
    for name in names:
        if name not in source.columns:
            schema_of(source).require(name)
    if not (names or isinstance(source, Frame)):
        names = list(source.columns)[:1]  # or a lazy source would have no rows to count
    rows = Rows.open(source, names, timing=timing)
    if fingerprints.are_needed(model):
        fingerprints.check(model, source, rows)
    return rows
