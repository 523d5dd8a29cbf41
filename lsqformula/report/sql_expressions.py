"""Writing a formula's expressions in SQL, where NULL stands for a missing value.

sqlglot quotes names and levels. The rest is the SQL that the three dialects share. GREATEST and
LEAST are avoided, since some databases let them skip a NULL.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

from lsqformula.data.dtypes import Kind
from lsqformula.errors import UnavailableError, require
from lsqformula.formula.expression import NONE, Call, Column, Node, constant_value, describe
from lsqformula.formula.levels import MISSING_LEVEL, OTHER_LEVEL

NULL = "CAST(NULL AS DOUBLE PRECISION)"
_COMPARISONS = {"equal": "=", "not_equal": "<>", "less": "<", "less_equal": "<="}
_COMPARISONS |= {"greater": ">", "greater_equal": ">="}
_FUNCTIONS = {
    "add": "({0} + {1})",
    "subtract": "({0} - {1})",
    "multiply": "({0} * {1})",
    "divide": "({0} / NULLIF({1}, 0))",
    "floor_divide": "FLOOR({0} / NULLIF({1}, 0))",
    "remainder": "({0} - {1} * FLOOR({0} / NULLIF({1}, 0)))",
    "power": "POWER({0}, {1})",
    "square": "POWER({0}, 2)",
    "negative": "(- {0})",
    "absolute": "ABS({0})",
    "log": "LN(CASE WHEN {0} > 0 THEN {0} END)",
    "log2": "(LN(CASE WHEN {0} > 0 THEN {0} END) / LN(2e0))",
    "log10": "(LN(CASE WHEN {0} > 0 THEN {0} END) / LN(10e0))",
    "log1p": "LN(CASE WHEN {0} > -1 THEN 1 + {0} END)",
    "sqrt": "SQRT(CASE WHEN {0} >= 0 THEN {0} END)",
    "arcsinh": "ASINH({0})",
    "maximum": "CASE WHEN {0} < {1} THEN {1} WHEN {0} >= {1} THEN {0} END",
    "minimum": "CASE WHEN {0} < {1} THEN {0} WHEN {0} >= {1} THEN {1} END",
    "hinge": "CASE WHEN {0} < {1} THEN 0e0 ELSE {0} - {1} END",
    "where": "CASE WHEN {0} <> 0 THEN {1} WHEN {0} = 0 THEN {2} END",
    "fillna": "COALESCE({0}, {1})",
    "missing.indicator": "{0}",
}
_FUNCTIONS |= {
    name: name.upper() + "({0})"
    for name in ("abs", "exp", "floor", "ceil", "sin", "cos", "tan", "tanh", "asinh")
}
_TESTS = {name: f"{{0}} {symbol} {{1}}" for name, symbol in _COMPARISONS.items()}
_TESTS |= {"logical_and": "{0} <> 0 AND {1} <> 0", "logical_or": "{0} <> 0 OR {1} <> 0"}
_TESTS |= {"logical_not": "{0} = 0"}
_FUNCTIONS |= {
    name: f"CASE ({test}) WHEN TRUE THEN 1e0 WHEN FALSE THEN 0e0 END"
    for name, test in _TESTS.items()
}
# Each part of a date, as EXTRACT and as SQLite's STRFTIME name it.
_DATE_PARTS = {
    "year": ("YEAR", "%Y"),
    "month": ("MONTH", "%m"),
    "day": ("DAY", "%d"),
    "hour": ("HOUR", "%H"),
    "minute": ("MINUTE", "%M"),
    "dayofyear": ("DOY", "%j"),
    "sunday_first": ("DOW", "%w"),
    "epoch": ("EPOCH", "%s"),
}


def literal(value: Any) -> str:
    """Write a number with all its digits. The exponent makes DuckDB read it as a double."""
    if math.isnan(value):
        return NULL
    if math.isinf(value):
        raise UnavailableError("SQL has no infinite number.")
    return f"({float(value):.17e})"


def no_sql(node: Node) -> UnavailableError:
    """Return the error for an expression that is not translated."""
    return UnavailableError(f"There is no SQL for {describe(node)}.")


@dataclass(frozen=True)
class Writer:
    """Writes expressions in one dialect, for columns of known kinds."""

    dialect: str
    kinds: Mapping[str, Kind]

    def number(self, node: Node) -> str:
        """Write an expression whose values are numbers. A date counts in days since 1970."""
        if isinstance(node, Column):
            return self._column(node)
        if not isinstance(node, Call):
            if not isinstance(node.value, Real):
                raise no_sql(node)
            return literal(node.value)
        name, args = str(node.function), node.args
        if name in _FUNCTIONS and (name != "hinge" or len(args) == 2):
            return _FUNCTIONS[name].format(*map(self.number, args))
        if name == "as_date":
            return self._days(node)
        if name.startswith("dt."):
            return self._date_part(name[3:], node)
        if name in ("isna", "notna"):
            x = self._name(args[0]) if isinstance(args[0], Column) else self.number(args[0])
            return f"CASE WHEN {x} IS {'NOT ' * (name == 'notna')}NULL THEN 1e0 ELSE 0e0 END"
        if name == "clip":
            x = self.number(args[0])
            for function, bound in zip(("maximum", "minimum"), args[1:]):
                x = x if bound == NONE else _FUNCTIONS[function].format(x, self.number(bound))
            return x
        if name in ("labels.equal", "labels.not_equal") and not isinstance(args[1], Call | Column):
            yes, no = ("1e0", "0e0") if name == "labels.equal" else ("0e0", "1e0")
            return self.lookup(args[0], {args[1].value: yes}, no)
        if name == "share_of_range":
            return self._share_of_range(node)
        raise no_sql(node)

    def lookup(self, node: Node, cases: Mapping[Any, str], other: str, missing: str = NULL) -> str:
        """Write a choice by a category's level, with `other` for a level that is not listed."""
        if isinstance(node, Call) and node.function == "missing.level":
            own = {level: sql for level, sql in cases.items() if level != MISSING_LEVEL}
            return self.lookup(node.args[0], own, other, cases.get(MISSING_LEVEL, other))
        if isinstance(node, Call) and node.function == "lumped":
            common = constant_value(node.args[1])
            if common is not None:
                kept = {level: cases.get(level, other) for level in common if level != OTHER_LEVEL}
                cases, other = kept, cases.get(OTHER_LEVEL, other)
            return self.lookup(node.args[0], cases, other, missing)
        if isinstance(node, Call) and node.function == "labelled":
            pairs = zip(*map(constant_value, node.args[1:]))
            own = {level: cases.get(label, other) for level, label in pairs}
            return self.lookup(node.args[0], own, other, missing)
        if isinstance(node, Call) and node.function == "combinations":
            return self._cells(node.args, cases, other, missing)
        return self._case(node, cases, other, missing)

    def _case(self, node: Node, cases: Mapping[Any, str], other: str, missing: str) -> str:
        """Write the CASE for a column of text, or for numbers."""
        if isinstance(node, Column) and all(isinstance(level, str) for level in cases):
            key = f"CAST({self._name(node)} AS TEXT)"
            text = require("sqlglot", "sql").exp.Literal.string
            levels = [text(level).sql(self.dialect) for level in cases]
        elif all(isinstance(level, Real) and abs(float(level)) < 2**53 for level in cases):
            key, levels = self.number(node), list(map(literal, cases))
        else:
            raise no_sql(node)
        whens = " ".join(f"WHEN {level} THEN {sql}" for level, sql in zip(levels, cases.values()))
        chosen = f"CASE {key} {whens} ELSE {other} END" if cases else other
        return f"CASE WHEN {key} IS NULL THEN {missing} ELSE {chosen} END"

    def _cells(
        self, parts: tuple[Node, ...], cases: Mapping[Any, str], other: str, missing: str
    ) -> str:
        """Write a choice by a tuple of levels, one category at a time."""
        if not parts:
            return cases.get((), other)
        by_first: dict[Any, dict[Any, str]] = {}
        for cell, sql in cases.items():
            by_first.setdefault(cell[0], {})[tuple(cell[1:])] = sql
        own = {key: self._cells(parts[1:], rest, other, missing) for key, rest in by_first.items()}
        return self.lookup(parts[0], own, self._cells(parts[1:], {}, other, missing), missing)

    def _name(self, node: Column) -> str:
        return require("sqlglot", "sql").exp.to_identifier(node.name, quoted=True).sql(self.dialect)

    def _column(self, node: Column) -> str:
        name, kind = self._name(node), self.kinds.get(node.name)
        if kind == "date":
            return self._days(node)
        if kind not in ("number", "category"):
            raise no_sql(node)
        if self.dialect == "postgres":  # which casts no boolean to a double
            text = f"CAST({name} AS TEXT)"
            name = f"CASE {text} WHEN 'true' THEN '1' WHEN 'false' THEN '0' ELSE {text} END"
        return f"CAST({name} AS DOUBLE PRECISION)"

    def _date(self, node: Node) -> str:
        """Write a column of dates, or the ISO text that `as_date` reads."""
        if isinstance(node, Column) and self.kinds.get(node.name) == "date":
            return self._name(node)
        if isinstance(node, Call) and node.function == "in_zone":
            date, zone = node.args
            if constant_value(zone) is None:
                return self._date(date)
        if isinstance(node, Call) and node.function == "as_date":
            text = node.args[0]
            if isinstance(text, Column):
                return f"NULLIF(CAST({self._name(text)} AS TEXT), '')"
        raise no_sql(node)

    def _days(self, node: Node) -> str:
        date, seconds = self._date(node), self._extract("epoch", node)
        if self.dialect == "sqlite":  # whose count leaves out the fraction of a second
            seconds = f"({seconds} + STRFTIME('%f', {date}) - STRFTIME('%S', {date}))"
        return f"({seconds} / 86400)"

    def _extract(self, part: str, node: Node) -> str:
        field, code = _DATE_PARTS[part]
        value = f"EXTRACT({field} FROM CAST({self._date(node)} AS TIMESTAMP))"
        if self.dialect == "sqlite":
            value = f"STRFTIME('{code}', {self._date(node)})"
        return f"CAST({value} AS DOUBLE PRECISION)"

    def _date_part(self, part: str, node: Call) -> str:
        date, part = node.args[0], part.replace("_", "")
        if part in ("weekday", "dayofweek"):  # pandas counts from Monday
            day = self._extract("sunday_first", date)
            return f"CASE {day} WHEN 0 THEN 6 ELSE {day} - 1 END"
        if part == "quarter":
            return f"CEIL({self._extract('month', date)} / 3)"
        if part not in _DATE_PARTS:
            raise no_sql(node)
        return self._extract(part, date)

    def _share_of_range(self, node: Call) -> str:
        """Write x as a share of its level's range. The last range serves any other level."""
        x, number, ranges = node.args
        assert isinstance(number, Call)
        group, levels = number.args
        value = self.number(x)
        *own, other = (
            f"(({value} - {literal(start)}) * {literal(1 / width)})"
            for start, width in constant_value(ranges)
        )
        return self.lookup(group, dict(zip(constant_value(levels), own)), other, other)
