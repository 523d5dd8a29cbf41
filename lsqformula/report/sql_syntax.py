"""The pieces of SQL that know nothing of formulas: numbers, names, text, sums and subqueries.

sqlglot quotes names and text. The rest is the SQL that DuckDB, PostgreSQL and SQLite share, unless
a function takes the dialect. NULL stands for a missing value.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from lsqformula.errors import UnavailableError, require

DIALECTS = "duckdb", "postgres", "sqlite"
NULL = "CAST(NULL AS DOUBLE PRECISION)"
ZERO, ONE = "0e0", "1e0"
_LONGEST_SUM = 50
_CACHED = 4_096  # quoted names and levels, which an interaction repeats many times


def literal(value: Any) -> str:
    """Write a number with all its digits. The exponent makes DuckDB read it as a double."""
    if math.isnan(value):
        return NULL
    if math.isinf(value):
        raise UnavailableError("SQL has no infinite number.")
    digits = repr(float(value) + 0.0).removesuffix(".0")  # adding 0 drops the sign of −0
    digits += "" if "e" in digits else "e0"
    return f"({digits})" if value < 0 else digits


@lru_cache(_CACHED)
def quoted_name(name: str, dialect: str) -> str:
    """Write a column's name, so that no character in it is read as SQL."""
    return require("sqlglot", "sql").exp.to_identifier(name, quoted=True).sql(dialect)


@lru_cache(_CACHED)
def quoted_text(text: str, dialect: str) -> str:
    """Write a string, so that no character in it is read as SQL."""
    return require("sqlglot", "sql").exp.Literal.string(text).sql(dialect)


def added(parts: Sequence[str]) -> str:
    """Write a sum. A long one is added in halves, since databases limit an expression's depth."""
    if len(parts) > _LONGEST_SUM:
        parts = [added(parts[: len(parts) // 2]), added(parts[len(parts) // 2 :])]
    return f"({' + '.join(parts)})" if parts else ZERO


def horner(coefficients: Sequence[str], x: str) -> str:
    """Write a polynomial in x by Horner's rule, from its coefficients with the highest first."""
    sql = coefficients[0]
    for coefficient in coefficients[1:]:
        sql = f"({sql} * {x} + {coefficient})"
    return sql


def with_names(sql: str, names: Mapping[str, str], dialect: str) -> str:
    """Write an expression that reads others by name. `names` has the name of each other's SQL."""
    if not names:
        return sql
    columns = ", ".join(f"{value} AS {name}" for value, name in names.items())
    fence = " OFFSET 0" if dialect == "postgres" else ""  # or its planner would copy them back in
    return f'(SELECT {sql} FROM (SELECT {columns}{fence}) AS "(row)")'


def computed_once(x: str, function: Callable[[str], str], dialect: str) -> str:
    """Write a function that reads a long expression x several times, by naming x in a subquery."""
    return with_names(function('"(value)"'), {x: '"(value)"'}, dialect)
