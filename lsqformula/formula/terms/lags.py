"""Functions of a row's place in time: lags, moving averages, trends and waves."""

from typing import Any

import numpy as np
import pandas as pd

from lsqformula import limits
from lsqformula.data.dtypes import Array
from lsqformula.errors import FormulaError
from lsqformula.formula.evaluate import Preview, Table
from lsqformula.formula.expression import (
    ONE,
    Call,
    Const,
    Node,
    at_most,
    call,
    count_of,
    describe,
    inputs,
    plain,
    term_of,
)
from lsqformula.formula.terms import Term, register
from lsqformula.formula.terms.arithmetic import all_whole, operation


def _lag(_: Preview, x: Node, k: Node = ONE) -> Node:
    steps = count_of(k, "A lag", least=0, most=limits.LOOKBACK)
    return call("lag", x, steps) if steps else x


def _lags(_: Preview, x: Node, M: Node) -> Node:
    return call("lags", *(call("lag", x, k + 1) for k in range(count_of(M, "The memory"))))


def _diff(data: Preview, x: Node, k: Node = ONE) -> Node:
    earlier = call("lag", x, count_of(k, "A lag", most=limits.LOOKBACK))
    return operation("subtract", data, x, earlier)


def _moving_average(_: Preview, x: Node, k: Node) -> Node:
    return call("moving_average", x, count_of(k, "The length", most=limits.LOOKBACK))


def _steps(node: Call) -> int:
    return int(plain(node.args[1]))


def _timeline(table: Table, node: Node) -> Array:
    """An expression's numbers on the clock's timeline, which all its lags share."""

    def spread() -> Array:
        assert table.clock
        values = table.rows().evaluate(node)
        if np.ndim(values) != 1:
            raise FormulaError(f"A lag takes a single column, which {describe(node)} is not.")
        absent = table.missing(*inputs(node))
        # What a transform spoiled must stay an error, not pass for a missing value.
        values = np.where(np.isnan(values), np.inf, values)
        return table.clock.timeline(values if absent is None else np.where(absent, np.nan, values))

    return table.cached(("timeline", node), spread)


def _earlier(table: Table, node: Call) -> Any:
    """Numbers come from the timeline. Labels and dates stay as pandas holds them."""
    assert table.clock
    source = node.args[0]
    if table.kind(source) == "number" or term_of(source).compute:
        return table.clock.lag(_timeline(table, source), _steps(node))
    rows = table.clock.earlier(_steps(node))
    return pd.Series(table.series(source).array.take(rows, allow_fill=True))


def _average(table: Table, node: Call) -> Array:
    assert table.clock
    return table.clock.moving_average(_timeline(table, node.args[0]), _steps(node))


def _count(table: Table, node: Call) -> Array:
    assert table.clock
    return table.clock.counter(str(node.function))


def _fourier(_: Preview, period: Node, K: Node = ONE) -> Node:
    length = period.value if isinstance(period, Const) else None
    harmonics = count_of(K, "K")
    if not isinstance(length, int | float) or not 2 * harmonics <= length < float("inf"):
        raise FormulaError("fourier(period, K) needs a period, in steps, of at least 2K.")
    return call("fourier", call("phase"), length, harmonics)


def _waves(step: Array, period: float, harmonics: int) -> Array:
    angles = np.arange(1, harmonics + 1)[:, None] * step % period * (2 * np.pi / period)
    waves = np.stack([np.sin(angles), np.cos(angles)], axis=1).reshape(2 * harmonics, len(step))
    # The sine at half the period is zero at every step.
    return np.delete(waves, -2, axis=0) if 2 * harmonics == period else waves


def _wave_labels(node: Call, count: int) -> list[str]:
    names = [f"{wave}{k + 1}" for k in range(plain(node.args[2])) for wave in ("sin", "cos")]
    return names if count == len(names) else names[:-2] + names[-1:]


register(
    Term(
        "lag",
        typed={"lag": _lag},
        on_clock=_earlier,
        back=_steps,
        kind=lambda table, node: table.kind(node.args[0]),
        whole=all_whole,
        check=at_most(1, limits.LOOKBACK),
    ),
    Term("lags", typed={"lags": _lags}, compute=lambda *columns: np.stack(columns)),
    Term("diff", typed={"diff": _diff}),
    Term(
        "moving_average",
        typed={"moving_average": _moving_average},
        on_clock=_average,
        back=_steps,
        check=at_most(1, limits.LOOKBACK),
    ),
    Term("trend", typed={"trend": lambda _: call("trend")}, on_clock=_count, whole=True),
    Term("elapsed", typed={"elapsed": lambda _: call("elapsed")}, on_clock=_count),
    Term("phase", on_clock=_count),
    Term(
        "fourier",
        typed={"fourier": _fourier},
        compute=_waves,
        labels=_wave_labels,
        check=at_most(2, limits.BASIS_COLUMNS),
    ),
)
