"""A formula's expressions in SQL, where NULL stands for a missing value.

A node is one part of an expression's tree: a column, a constant, or a call of a function by the
name that `formula/terms` registers. Every number is written as a double, a test as 1 or 0, and a
date as days since 1970, which is how a fit computes them.
"""

import datetime
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import scipy  # loads scipy.special on first use

from lsqformula.data.dtypes import LABELS, Kind
from lsqformula.errors import UnavailableError
from lsqformula.formula.expression import (
    NONE,
    Call,
    Column,
    Const,
    Node,
    call,
    column_names,
    constant_value,
    describe,
)
from lsqformula.formula.levels import MISSING_LEVEL, OTHER_LEVEL
from lsqformula.report import sql_dates
from lsqformula.report.sql_syntax import (
    NULL,
    ONE,
    ZERO,
    computed_once,
    horner,
    literal,
    quoted_name,
    quoted_text,
)

# The functions that are a template of their arguments. A value outside a function's domain gives
# NULL, and GREATEST and LEAST are avoided, since they skip a NULL.
_FUNCTIONS = {
    "add": "({0} + {1})",
    "subtract": "({0} - {1})",
    "multiply": "({0} * {1})",
    "divide": "({0} / NULLIF({1}, 0))",
    "floor_divide": "FLOOR({0} / NULLIF({1}, 0))",
    "remainder": "({0} - {1} * FLOOR({0} / NULLIF({1}, 0)))",
    "power": "POWER({0}, {1})",
    "square": "POWER({0}, 2)",
    "positive": "{0}",
    "negative": "(- {0})",
    "absolute": "ABS({0})",
    "trunc": "(SIGN({0}) * FLOOR(ABS({0})))",
    "expm1": "(EXP({0}) - 1)",
    "exp2": "POWER(2e0, {0})",
    "exp10": "POWER(10e0, {0})",
    "log": "LN(CASE WHEN {0} > 0 THEN {0} END)",
    "log2": "(LN(CASE WHEN {0} > 0 THEN {0} END) / LN(2e0))",
    "log10": "(LN(CASE WHEN {0} > 0 THEN {0} END) / LN(10e0))",
    "log1p": "LN(CASE WHEN {0} > -1 THEN 1 + {0} END)",
    "sqrt": "SQRT(CASE WHEN {0} >= 0 THEN {0} END)",
    "arcsinh": "ASINH({0})",
    "arctan": "ATAN({0})",
    "plogis": "(0.5 + 0.5 * TANH({0} / 2))",
    "maximum": "CASE WHEN {0} < {1} THEN {1} WHEN {0} >= {1} THEN {0} END",
    "minimum": "CASE WHEN {0} < {1} THEN {0} WHEN {0} >= {1} THEN {1} END",
    "hinge": "CASE WHEN {0} < {1} THEN 0e0 ELSE {0} - {1} END",
    "where": "CASE WHEN {0} <> 0 THEN {1} WHEN {0} = 0 THEN {2} END",
    "fillna": "COALESCE({0}, {1})",
    "missing.indicator": "{0}",
    "date_at": "({0} / 86400e6)",
    "span_of": "({0} / 86400e6)",
}
_SAME_NAME = "abs", "exp", "floor", "ceil", "sign", "sin", "cos", "tan", "sinh", "cosh", "tanh"
_FUNCTIONS |= {name: name.upper() + "({0})" for name in _SAME_NAME}
_TESTS = {
    "equal": "{0} = {1}",
    "not_equal": "{0} <> {1}",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "greater": "{0} > {1}",
    "greater_equal": "{0} >= {1}",
    "logical_and": "{0} <> 0 AND {1} <> 0",
    "logical_or": "{0} <> 0 OR {1} <> 0",
    "logical_not": "{0} = 0",
}
_FUNCTIONS |= {
    name: f"CASE ({test}) WHEN TRUE THEN 1e0 WHEN FALSE THEN 0e0 END"
    for name, test in _TESTS.items()
}
_TIMES = "date", "zoned", "span"
# Φ(−37) is about 1e-300. Beyond that, EXP would underflow, which is an error in PostgreSQL.
_NORMAL_REACH = 37

Cases = Mapping[Any, str]  # the SQL to give for each level of a category


def no_sql(node: Node) -> UnavailableError:
    """Return the error for an expression that is not translated."""
    if isinstance(node, Call) and node.function == "as_float":
        return UnavailableError(f"There is no SQL for comparing {describe(node)} in float32.")
    return UnavailableError(f"There is no SQL for {describe(node)}.")


@dataclass(frozen=True)
class Writer:
    """Writes expressions in one dialect, for columns of known kinds."""

    dialect: str
    kinds: Mapping[str, Kind]
    may_be_boolean: bool = True  # whether a column of numbers may be one of true and false
    written: Mapping[Node, str] = field(default_factory=dict)  # SQL for made-up columns
    # If given, each input of a curve or category is written as a name, and entered here by its SQL.
    names: dict[str, str] | None = None

    # Numbers

    def number(self, node: Node) -> str:
        """Write an expression whose values are numbers, tests or dates."""
        if isinstance(node, Const):
            if not isinstance(node.value, Real):
                raise no_sql(node)
            return literal(node.value)
        if (seconds := self._seconds(node)) is not None:
            return f"({seconds} / 86400)"
        if isinstance(node, Column):
            return self._column(node)
        name, args = str(node.function), node.args
        if name in _FUNCTIONS and (name != "hinge" or len(args) == 2):
            return _FUNCTIONS[name].format(*map(self.number, args))
        if name == "microseconds":
            seconds = self._seconds(args[0])
            return f"ROUND({seconds or self.number(args[0]) + ' * 86400'} * 1e6)"
        if name.startswith("dt.") and name not in ("dt.day_name", "dt.month_name", "dt.normalize"):
            return sql_dates.part(name[3:], self._local_time(args[0]), self.dialect)
        if name == "parameter":  # of a nonlinear fit, as its name and value
            return self.number(args[1])
        if name == "pnorm":
            return self.normal_cdf(self.number(args[0]))
        if name == "clip":
            return self._clipped(*args)
        if name == "interval":
            return self._interval(node, NULL)
        if name == "share_of_range":
            return self._share_of_range(node)
        return self._test_of_labels(node)

    def continuous(self, node: Node) -> str:
        """Write the input of a curve. If that reads just one column, it is not of booleans."""
        writer = replace(self._in_full, may_be_boolean=len(column_names(node)) > 1)
        return self._named(writer.number(node))

    @property
    def _in_full(self) -> "Writer":
        """The writer of what a name stands for, which cannot read other names."""
        return replace(self, names=None)

    def _named(self, sql: str) -> str:
        """Return the name for some SQL, or the SQL itself if this writer gives no names."""
        if self.names is None:
            return sql
        return self.names.setdefault(sql, f'"(input {len(self.names) + 1})"')

    def normal_cdf(self, z: str) -> str:
        """Write Φ(z) from `_normal_tail`, since only PostgreSQL has the error function."""

        def cdf(z: str) -> str:
            u = f"(8 / (4 + ABS({z})) - 1)"
            tail = f"EXP(- {z} * {z} / 2) * {horner(_normal_tail(), u)}"
            below = f"WHEN {z} < -{_NORMAL_REACH} THEN {ZERO} WHEN {z} < 0 THEN {tail}"
            return f"CASE {below} WHEN {z} > {_NORMAL_REACH} THEN {ONE} ELSE 1 - {tail} END"

        return computed_once(z, cdf, self.dialect)

    def _column(self, node: Column) -> str:
        """Write a column of numbers or booleans as a double."""
        if node in self.written:
            return self.written[node]
        name = quoted_name(node.name, self.dialect)
        if self.kinds.get(node.name) not in ("number", "category"):
            raise no_sql(node)
        if self.dialect == "postgres" and self.may_be_boolean:  # it casts no boolean to a double
            text = f"CAST({name} AS TEXT)"
            name = f"CASE {text} WHEN 'true' THEN '1' WHEN 'false' THEN '0' ELSE {text} END"
        return f"CAST({name} AS DOUBLE PRECISION)"

    def _clipped(self, x: Node, lower: Node, upper: Node) -> str:
        for function, bound in (("maximum", lower), ("minimum", upper)):
            x = x if bound == NONE else call(function, x, bound)
        return self.number(x)

    def _interval(self, node: Call, outside: str) -> str:
        """Write the number, from 1, of the interval of `cut` that holds x."""
        x = self.number(node.args[0])
        edges, right, outermost_is_closed = map(constant_value, node.args[1:])
        whens = []
        for number, edge in enumerate(edges):  # the interval with that number ends at this edge
            is_closed_end = outermost_is_closed and number == (0 if right else len(edges) - 1)
            below = "<=" if right != is_closed_end else "<"
            if edge > -np.inf:
                test = f"{below} {literal(edge)}" if edge < np.inf else "IS NOT NULL"
                whens.append(f"WHEN {x} {test} THEN {literal(number) if number else outside}")
        return f"CASE {' '.join(whens)} WHEN {x} IS NOT NULL THEN {outside} END"

    def _share_of_range(self, node: Call) -> str:
        """Write x as a share of its level's range. The last range serves any other level."""
        x, level_number, ranges = node.args
        assert isinstance(level_number, Call)
        group, levels = level_number.args
        value = self.number(x)
        *shares, other = (
            f"(({value} - {literal(start)}) * {literal(1 / width)})"
            for start, width in constant_value(ranges)
        )
        return self.lookup(group, dict(zip(constant_value(levels), shares)), other, other)

    def _test_of_labels(self, node: Call) -> str:
        """Write a test that text can take too: for a missing value, or for some given values."""
        name, args = node.function, node.args
        if name in ("isna", "notna"):
            x = args[0]
            value = quoted_name(x.name, self.dialect) if isinstance(x, Column) else self.number(x)
            test = "IS NULL" if name == "isna" else "IS NOT NULL"
            return f"CASE WHEN {value} {test} THEN {ONE} ELSE {ZERO} END"
        if name in ("labels.equal", "labels.not_equal") and isinstance(args[1], Const):
            yes, no = (ONE, ZERO) if name == "labels.equal" else (ZERO, ONE)
            return self.lookup(args[0], {args[1].value: yes}, no)
        if name in ("isin", "among") and not any(map(pd.isna, constant_value(args[1]))):
            listed = dict.fromkeys(constant_value(args[1]), ONE)
            return self.lookup(args[0], listed, ZERO, ZERO if name == "among" else NULL)
        raise no_sql(node)

    # Dates

    def _stored_time(self, node: Node) -> tuple[str, str] | None:
        """Return the SQL and kind of a column of times, or of the text that `as_date` reads."""
        if isinstance(node, Column) and self.kinds.get(node.name) in _TIMES:
            return quoted_name(node.name, self.dialect), self.kinds[node.name]
        if isinstance(node, Call) and node.function == "as_date":
            text = node.args[0]
            if isinstance(text, Column):
                return f"NULLIF(CAST({quoted_name(text.name, self.dialect)} AS TEXT), '')", "date"
        return None

    def _seconds(self, node: Node) -> str | None:
        """Write such a column in seconds. Any other expression gives None."""
        stored = self._stored_time(node)
        return stored and sql_dates.seconds(*stored, self.dialect)

    def _local_time(self, node: Node) -> str:
        """Write an expression of dates as what the clock shows in the zone that the fit had."""
        zone = None
        if isinstance(node, Call) and node.function == "in_zone":
            zone = constant_value(node.args[1])
            node = node.args[0]
        stored = self._stored_time(node)
        if stored and zone is None:
            return stored[0]
        seconds = self._seconds(node) or f"{self.number(node)} * 86400"
        return sql_dates.local_time(seconds, zone, self.dialect)

    # Categories

    def lookup(self, node: Node, cases: Cases, other: str, missing: str = NULL) -> str:
        """Write a choice by a category's level, with `other` for a level that is not listed.

        A function that recodes a category is not written out. Its input's levels get the cases of
        the levels that they become.
        """
        name, args = (node.function, node.args) if isinstance(node, Call) else ("", ())

        def case(level: Any) -> str:
            return cases.get(level, other)

        if name == "missing.level":
            present = {level: sql for level, sql in cases.items() if level != MISSING_LEVEL}
            return self.lookup(args[0], present, other, case(MISSING_LEVEL))
        if name == "labels.fillna" and isinstance(args[1], Const):
            return self.lookup(args[0], cases, other, case(args[1].value))
        if name == "labels.where":
            test = self.number(args[0])
            yes, no = (self.lookup(side, cases, other, missing) for side in args[1:])
            return f"CASE WHEN {test} <> 0 THEN {yes} WHEN {test} = 0 THEN {no} ELSE {missing} END"
        if name == "lumped":
            common = constant_value(args[1])
            if common is None:  # no level was rare
                return self.lookup(args[0], cases, other, missing)
            kept = {level: case(level) for level in common if level != OTHER_LEVEL}
            return self.lookup(args[0], kept, case(OTHER_LEVEL), missing)
        if name == "labelled":
            levels, labels = map(constant_value, args[1:])
            return self.lookup(args[0], dict(zip(levels, map(case, labels))), other, missing)
        if name == "named_interval":
            assert isinstance(args[0], Call)
            numbered = enumerate(map(case, constant_value(args[1])), 1)
            whens = [(literal(number), sql) for number, sql in numbered]
            return _case(self._named(self._in_full._interval(args[0], ZERO)), whens, other, missing)
        if name == "combinations":
            return self._by_cell(args, cases, other, missing)
        if isinstance(node, Const):
            return missing if pd.isna(node.value) else case(node.value)
        return self._by_value(node, cases, other, missing)

    def respells_none(self, column: Column, levels: list[str]) -> str:
        """Write a test that fails for text that differs from a level only by case or spaces."""
        text = f"CAST({quoted_name(column.name, self.dialect)} AS TEXT)"
        squeezed = dict.fromkeys(level.replace(" ", "").lower() for level in levels)
        exact, loose = (
            ", ".join(quoted_text(level, self.dialect) for level in spellings)
            for spellings in (levels, squeezed)
        )
        is_unlike = f"LOWER(REPLACE({text}, ' ', '')) NOT IN ({loose})"
        return f"({text} IS NULL OR {text} IN ({exact}) OR {is_unlike})"

    def _by_cell(self, parts: tuple[Node, ...], cases: Cases, other: str, missing: str) -> str:
        """Write a choice by a tuple of levels, one category at a time."""
        if not parts:
            return cases.get((), other)
        by_first: dict[Any, dict[Any, str]] = {}
        for cell, sql in cases.items():
            by_first.setdefault(cell[0], {})[tuple(cell[1:])] = sql
        inner = {
            level: self._by_cell(parts[1:], rest, other, missing)
            for level, rest in by_first.items()
        }
        return self.lookup(parts[0], inner, self._by_cell(parts[1:], {}, other, missing), missing)

    def _by_value(self, node: Node, cases: Cases, other: str, missing: str) -> str:
        """Write a choice by the value of a column or a computed number.

        Numbers and dates are matched as doubles. Any other levels, and integers that a double
        would round, are matched as they print.
        """
        is_labels = isinstance(node, Column) and self.kinds.get(node.name) in LABELS
        if all(map(_is_exact_number, cases)) and (cases or not is_labels):
            whens = [(literal(x), sql) for level, sql in cases.items() for x in _readings(level)]
            return _case(self._named(self._in_full.number(node)), whens, other, missing)
        if cases and not is_labels and all(isinstance(x, datetime.date) for x in cases):
            stamps = (literal(pd.Timestamp(level).value // 1000) for level in cases)
            key = self._named(self._in_full.number(call("microseconds", node)))
            return _case(key, list(zip(stamps, cases.values())), other, missing)
        if not isinstance(node, Column):
            raise no_sql(node)
        key = self._named(f"CAST({quoted_name(node.name, self.dialect)} AS TEXT)")
        texts = (quoted_text(str(level), self.dialect) for level in cases)
        return _case(key, list(zip(texts, cases.values())), other, missing)


def _case(key: str, whens: list[tuple[str, str]], other: str, missing: str) -> str:
    """Write a CASE from pairs of a value of the key and its result."""
    listed = " ".join(f"WHEN {value} THEN {sql}" for value, sql in whens if sql != other)
    chosen = f"CASE {key} {listed} ELSE {other} END" if listed else other
    return (
        chosen if other == missing else f"CASE WHEN {key} IS NULL THEN {missing} ELSE {chosen} END"
    )


def _is_exact_number(level: Any) -> bool:
    return isinstance(level, float) or (isinstance(level, int) and abs(level) < 2**53)


def _readings(level: float) -> list[float]:
    """Return the doubles that match a level. In a float32 column, 0.1 may be 0.100000001."""
    if isinstance(level, float) and abs(level) < 2**24:
        short = np.float32(level)
        readings = list(dict.fromkeys([float(short), float(str(short))]))
        if level in readings:
            return readings
    return [level]


@cache
def _normal_tail() -> list[str]:
    """Return the polynomial P, highest power first, for which Φ(−z) = exp(−z²/2)·P(8/(4 + z) − 1).

    P interpolates the scaled error function at Chebyshev points, for z from 0 to infinity.
    """

    def scaled_tail(u: Any) -> Any:
        return scipy.special.erfcx((8 / (u + 1) - 4) / np.sqrt(2)) / 2

    chebyshev = np.polynomial.chebyshev
    return list(map(literal, chebyshev.cheb2poly(chebyshev.chebinterpolate(scaled_tail, 20))[::-1]))
