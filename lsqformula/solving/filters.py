"""ARIMA filters as nodes of expression trees, so that a design can hold them.

    unbroken(steps, *inputs)       0 where the inputs have been complete for so many steps
    expected(lag(v), ...)          the part of v that its past predicts, or a derivative of that
    column_of(basis, k)            one column of a basis
    level_value(g, levels, values) one column of a category

The last two let any column of a design be filtered.
"""

from functools import reduce
from itertools import product

import numpy as np
import pandas as pd

from lsqformula import limits
from lsqformula.data import dtypes
from lsqformula.errors import DataError, listing
from lsqformula.formula.design import Coding, Design
from lsqformula.formula.evaluate import Table
from lsqformula.formula.expression import (
    ONE,
    ZERO,
    Call,
    Const,
    Node,
    call,
    column_names,
    plain,
    with_children,
)
from lsqformula.formula.terms import Term, register
from lsqformula.linalg.arima import Orders, Process
from lsqformula.linalg.precise import Array


def runs(table: Table, present: Array, what: str = "a value") -> list[slice]:
    """The rows of each series, from the first that is present to the last. A hole is an error."""
    clock, rows = table.clock, np.flatnonzero(present)
    assert clock is not None
    same = np.diff(clock.series[present]) == 0
    if (broken := same & (np.diff(clock.steps[present]) != 1)).any():
        row = rows[broken.argmax()]
        label = clock.calendar.labels[clock.series[row]]
        series = "the series" if len(clock.edges) == 2 else f"the series {label}"
        raise DataError(
            f"ARIMA errors need every step, but {series} has a hole after {clock.times[row]}: a "
            f"row or {what} is missing. Fill it, or use the rows on one side. step='rows' ignores "
            "missing rows."
        )
    edges = np.flatnonzero(np.concatenate([[True], ~same, [True]]))[: len(rows) + 1]
    return list(map(slice, rows[edges[:-1]].tolist(), (rows[edges[1:] - 1] + 1).tolist()))


def _unbroken(table: Table, node: Call) -> Array:
    steps, *needed = node.args
    absent, values = table.missing(*needed), np.full(table.size, np.nan)
    present = np.ones(table.size, bool) if absent is None else ~absent
    found = runs(table, present, f"a value of {listing(column_names(*needed))}")
    if 0 < (longest := max((run.stop - run.start for run in found), default=0)) <= plain(steps):
        raise DataError(
            f"ARIMA errors take the first {plain(steps)} steps as given, but there are only "
            f"{longest}. Use lower orders, or a longer series."
        )
    for run in found:
        values[run.start + plain(steps) : run.stop] = 0.0
    return values


def _warm_up(node: Call) -> tuple[int, int]:
    return plain(node.args[0]), plain(dict(node.options).get("needs", ZERO))


def expected(series: Node, process: Process, by: int = -1, memory: int = 1) -> Node:
    """The one-step prediction of a series, or its derivative `by` one of the coefficients.

    `memory` is how many steps of the series a saved model keeps.
    """
    constants = tuple(process.orders), tuple(process.coefficients.tolist()), by
    return call("expected", call("lag", series, 1), call("lag", series, memory), *constants)


def _expected(table: Table, node: Call) -> Array:
    orders, coefficients, by = map(plain, node.args[2:])
    process = Process(Orders(*orders), np.array(coefficients, float))
    earlier, given = table.rows().evaluate(node.args[0]), process.orders.given
    values = np.full(table.size, np.nan)
    for run in runs(table, ~np.isnan(earlier)):
        # The last value plays no part in its own prediction, and may not be known.
        series = np.append(earlier[run], 0.0)
        if len(series) <= given:
            continue
        differences = process.orders.difference(series)
        innovations = process.innovations(differences)
        found = (
            series[given:] - innovations if by < 0 else process.slopes(differences, innovations)[by]
        )
        values[run.stop - len(found) : run.stop] = found
    return values


def _is_within_limits(node: Call) -> bool:
    orders, coefficients, by = map(plain, node.args[2:])
    whole = all(isinstance(k, int) and k >= 0 for k in orders)
    return (
        whole
        and Orders(*orders).depth <= limits.LOOKBACK
        and by < len(coefficients) == sum(Orders(*orders).counts)
    )


def unfiltered(node: Node) -> Node:
    """An expression as it would be if the past predicted nothing."""
    is_filter = isinstance(node, Call) and node.function == "expected"
    return ZERO if is_filter else with_children(node, unfiltered)


def columns_of(design: Design) -> list[Node]:
    """An expression for the column of each of a design's coefficients."""
    columns: list[Node] = [ONE] * design.intercept
    for piece in design.pieces:
        for parts in product(*map(_columns, piece.codings[::-1])):
            factors = [*parts, *[Const(piece.scale)] * (piece.scale != 1)]
            columns.append(reduce(lambda a, b: call("multiply", a, b), factors))
    return columns


def _columns(coding: Coding) -> list[Node]:
    if coding.picks is None:
        return [coding.node]
    if coding.levels is None:
        return [call("column_of", coding.node, k) for k in coding.picked]
    levels = tuple(coding.levels.tolist())
    matrix = np.eye(len(levels))[coding.picks] if coding.matrix is None else coding.matrix
    return [call("level_value", coding.node, levels, tuple(row)) for row in matrix.tolist()]


def _level_value(
    series: pd.Series, levels: tuple[object, ...], values: tuple[float, ...]
) -> pd.Series:
    codes, seen, _ = dtypes.factorize(series, str(series.name))
    places = dtypes.positions(seen, pd.Index(levels, tupleize_cols=False))
    if len(unseen := np.intersect1d(codes, np.flatnonzero(places < 0))):
        raise DataError(
            f"The fit has no level {listing(seen[unseen].tolist())}, and ARIMA errors cannot pass "
            "over its rows. Merge it into another level, or give it a column of 0 and 1."
        )
    return pd.Series(np.append(np.take(values, places), np.nan)[codes])


register(
    Term("unbroken", shown="earlier steps", on_clock=_unbroken, warm_up=_warm_up),
    Term("expected", shown="the ARIMA errors", on_clock=_expected, check=_is_within_limits),
    Term("column_of", shown="{0}", compute=lambda basis, k: basis[k]),
    Term("level_value", shown="{0}", on_series=_level_value),
)
