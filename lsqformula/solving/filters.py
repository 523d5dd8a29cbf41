"""ARIMA filters as functions in expressions, so that a design can hold them.

A fit with ARIMA errors is stored as its linearisation at θ̂ (see `estimators.tangent`): a linear
model whose columns are the derivatives of the one-step prediction. Those columns are filters of the
regression's own. Written as expressions, they let prediction, intervals, robust errors, folds and
saving treat the fit as they treat any other. No user types these functions:

    unbroken(steps, *inputs)       0 in each complete row after a series' first steps, else NaN
    predictable(orders, *inputs)   the same, less rows that early holes leave unpredictable
    expected(lag(v), ...)          the part of v that its past predicts, or a derivative of that
    column_of(basis, k)            one column of a basis
    level_value(g, levels, values) one column of a category

The last two let any column of a design be filtered.
"""

from functools import reduce
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd

from lsqformula import limits
from lsqformula.data import dtypes
from lsqformula.errors import DataError, check_limit, listing
from lsqformula.formula import expression
from lsqformula.formula.coding import Coding
from lsqformula.formula.design import Design
from lsqformula.formula.evaluate import Table
from lsqformula.formula.expression import ONE, ZERO, Call, Const, Node, call, constant_value
from lsqformula.formula.terms import PandasTerm, Term, TimeTerm, register
from lsqformula.formula.terms.lags import clock_of
from lsqformula.linalg.arima import Orders, Process
from lsqformula.linalg.arima_filters import NO_HOLES, filter_of, is_predictable
from lsqformula.linalg.precise import Array

# What `expected` can compute besides a derivative: the prediction, and 1 over its error's variance.
_PREDICTION, _WEIGHT = -1, -2


class Run(NamedTuple):
    """One series of a table, laid out step by step from its first complete row."""

    rows: slice  # of the table
    steps: Array  # the step of each of those rows, from 0
    filled: Array | slice  # for each step, the latest complete row
    holes: Array  # the steps that have no complete row

    @property
    def length(self) -> int:
        return int(self.steps[-1]) + 1


def runs_of(table: Table, complete: Array, wanted: Array) -> list[Run]:
    """Return each series from its first row that is `complete` to its last that is `wanted`."""
    clock = clock_of(table)
    complete_rows, wanted_rows = np.flatnonzero(complete), np.flatnonzero(wanted)
    starts = np.append(complete_rows, table.size)[complete_rows.searchsorted(clock.edges[:-1])]
    stops = np.append(-1, wanted_rows)[wanted_rows.searchsorted(clock.edges[1:])] + 1
    runs = []
    for start, stop in zip(starts[starts < stops].tolist(), stops[starts < stops].tolist()):
        rows = slice(start, stop)
        steps = clock.steps[rows] - clock.steps[start]
        count = steps[-1] + 1 - np.count_nonzero(complete[rows])
        if not count:
            runs.append(Run(rows, steps, rows, NO_HOLES))
            continue
        what = "Under ARIMA errors, a series has {} steps without a complete row"
        check_limit(
            count, limits.ARIMA_HOLES, what, "Use a longer step=, or the rows after the holes."
        )
        sources = np.full(steps[-1] + 1, -1)
        sources[steps] = np.where(complete[rows], np.arange(start, stop), -1)
        runs.append(Run(rows, steps, np.maximum.accumulate(sources), np.flatnonzero(sources < 0)))
    return runs


def refuse_holes(table: Table, runs: list[Run], series: Node) -> None:
    """Raise if a run of an expression has a hole, which conditional least squares cannot pass."""
    clock = clock_of(table)
    for run in runs:
        if len(run.holes):
            row = run.rows.start + run.holes[0] - 1
            label = clock.calendar.labels[clock.series[row]]
            columns = listing(expression.column_names(series))
            which = "the series" if len(clock.edges) == 2 else f"the series {label}"
            raise DataError(
                f"method='css' needs every step, but {which} has a hole after {clock.times[row]}: "
                f"a row or a value of {columns} is missing. Fill it, or fit by the exact "
                "likelihood, which lsq.arima uses by default."
            )


def rows_with_innovations(orders: Orders, exact: bool, needed: tuple[Node, ...]) -> Call:
    """Return the expression that is 0 in each row that has an innovation, and NaN in any other.

    As an offset, it leaves out of a fit the rows that the process takes as given.
    """
    if exact:
        return call("predictable", tuple(orders), *needed)
    return call("unbroken", orders.given(exact), *needed)


def _start_of(node: Call) -> tuple[int, Orders | None]:
    """Return the steps that a call of `rows_with_innovations` skips, and an exact one's orders."""
    first = constant_value(node.args[0])
    if node.function == "unbroken":
        return first, None
    return Orders(*first).differenced, Orders(*first)


def _innovation_rows(table: Table, node: Call) -> Array:
    """Compute a call that `rows_with_innovations` made."""
    given, orders = _start_of(node)
    needed = node.args[1:]
    absent = table.missing(*needed)
    complete = np.ones(table.size, bool) if absent is None else ~absent
    runs = runs_of(table, complete, complete)
    longest = max((run.length for run in runs), default=0)
    if orders is not None:
        what = "The exact likelihood of this season and series takes {} operations"
        remedy = "Pass method='css' to lsq.arima, or use fourier() terms for the season."
        check_limit(
            max(longest, orders.bandwidth) * orders.bandwidth**2,
            limits.ARIMA_OPERATIONS,
            what,
            remedy,
        )
    if 0 < longest <= given:
        raise DataError(
            f"ARIMA errors take the first {given} steps as given, but there are only "
            f"{longest}. Use lower orders, or a longer series."
        )
    values = np.full(table.size, np.nan)
    for run in runs:
        used = complete[run.rows] & (run.steps >= given)
        if orders is not None and len(run.holes) and used.any():
            used[used] = is_predictable(orders, run.length, run.holes)[run.steps[used] - given]
        values[run.rows][used] = 0.0
    return values


def _warm_up(node: Call) -> tuple[int, int]:
    """Tell forward folds how many steps are taken as given, and how many more a fit needs."""
    return _start_of(node)[0], constant_value(dict(node.options).get("needs", ZERO))


def expected(series: Node, process: Process, by: int = _PREDICTION, memory: int = 1) -> Node:
    """Return the expression for a series' one-step prediction under a process.

    If `by` is the position of a coefficient, it is the prediction's derivative by that one. The
    two lags are never evaluated. They say that it reads earlier steps, and that a saved model must
    keep the last `memory` of them.
    """
    constants = tuple(process.orders), tuple(process.coefficients.tolist()), by
    lags = call("lag", series, 1), call("lag", series, memory)
    return call("expected", *lags, *constants, *[True] * process.exact)


def _process_of(node: Call) -> tuple[Process, int]:
    """Return the process in a call of `expected`, and what the call computes."""
    orders, coefficients, by, *exact = map(constant_value, node.args[2:])
    return Process(Orders(*orders), np.array(coefficients, float), bool(exact)), by


def _expected_values(table: Table, node: Call) -> Array:
    """Compute a call that `expected` made."""
    process, by = _process_of(node)
    lag = node.args[0]
    assert isinstance(lag, Call)
    series = np.broadcast_to(table.rows().evaluate(lag.args[0]), table.size)
    complete = ~table.lacking(lag.args[0])
    wanted = np.ones(table.size, bool)
    if not process.exact:  # which can predict only one step past the last complete row
        refuse_holes(table, runs_of(table, complete, complete), lag)
        wanted = complete | np.append(False, complete)[clock_of(table).earlier(1) + 1]
    values = np.full(table.size, np.nan)
    for run in runs_of(table, complete, wanted):
        if run.length <= max(process.given, not process.exact):  # CSS predicts no lone row
            continue
        error_filter = filter_of(process, run.length, run.holes)
        differences = process.orders.difference(series[run.filled])
        by_step = np.full(run.length, np.nan)
        later = by_step[process.given :]
        if by == _PREDICTION:
            later[:] = series[run.filled][process.given :] - error_filter.errors(differences)
        elif by == _WEIGHT:
            later[:] = 1.0
            later[: len(error_filter.variances)] /= error_filter.variances
        else:
            later[:] = error_filter.derivative(differences, by)
        if process.exact and len(run.holes):
            later[~is_predictable(process.orders, run.length, run.holes)] = np.nan
        values[run.rows] = by_step[run.steps]
    return values


def weight_of_rows(design: Design) -> Node:
    """Return the expression for σ² over the variance of a row's error, in a fit with no weights.

    That is 1, unless an exact ARIMA filter knows less, as it does at the start and after a hole.
    """
    for part in expression.walk(design.offset) if design.offset is not None else ():
        if isinstance(part, Call) and part.function == "expected" and _process_of(part)[0].exact:
            return part._replace(args=(*part.args[:4], Const(_WEIGHT), *part.args[5:]))
    return Const(1.0)


def _has_sound_orders(orders: tuple[int, ...]) -> bool:
    whole = all(isinstance(k, int) and k >= 0 for k in orders)
    return whole and Orders(*orders).period > 0 and Orders(*orders).depth <= limits.LOOKBACK


def _is_within_limits(node: Call) -> bool:
    """Return whether a call of `expected` from a file has sound orders and coefficients."""
    process, by = _process_of(node)
    return (
        _has_sound_orders(process.orders)
        and by < len(process.coefficients) == sum(process.orders.counts)
        and not (process.exact and process.orders.bandwidth**3 > limits.ARIMA_OPERATIONS)
    )


def without_filters(node: Node) -> Node:
    """Return an expression with zero for each prediction of the errors, leaving the regression."""
    is_filter = isinstance(node, Call) and node.function == "expected"
    return ZERO if is_filter else expression.with_children(node, without_filters)


def columns_of(design: Design) -> list[Node]:
    """Return an expression for the column of each of a design's coefficients."""
    columns: list[Node] = [ONE] * design.intercept
    for piece in design.pieces:
        for parts in product(*map(_coding_columns, piece.codings[::-1])):
            factors = [*parts, *[Const(piece.scale)] * (piece.scale != 1)]
            columns.append(reduce(lambda a, b: call("multiply", a, b), factors))
    return columns


def _coding_columns(coding: Coding) -> list[Node]:
    """Return an expression for each column of one factor: a number, a basis or a category."""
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
    """Map each row's level to its value in one column of a category's contrasts."""
    codes, seen, _ = dtypes.factorize(series, str(series.name))
    places = dtypes.positions(seen, pd.Index(levels, tupleize_cols=False))
    unseen = np.intersect1d(codes, np.flatnonzero(places < 0))
    if len(unseen):
        raise DataError(
            f"The fit has no level {listing(seen[unseen].tolist())}, and ARIMA errors cannot pass "
            "over its rows. Merge it into another level, or give it a column of 0 and 1."
        )
    return pd.Series(np.append(np.take(values, places), np.nan)[codes])


register(
    TimeTerm(
        "unbroken", shown="earlier steps", on_clock=_innovation_rows, warm_up=_warm_up, domain="all"
    ),
    TimeTerm(
        "predictable",
        shown="earlier steps",
        on_clock=_innovation_rows,
        warm_up=_warm_up,
        domain="all",
        check=lambda node: _has_sound_orders(constant_value(node.args[0])),
    ),
    TimeTerm(
        "expected", shown="the ARIMA errors", on_clock=_expected_values, check=_is_within_limits
    ),
    Term("column_of", shown="{0}", compute=lambda basis, k: basis[k]),
    PandasTerm("level_value", shown="{0}", on_series=_level_value),
)
