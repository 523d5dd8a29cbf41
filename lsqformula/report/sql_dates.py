"""Dates in SQL: their seconds since 1970 in UTC, and the parts of their calendar.

DuckDB and PostgreSQL have types for dates. SQLite holds them as ISO text, and knows no time zone by
name. Each function takes SQL and returns SQL.
"""

import datetime

import pandas as pd

from lsqformula.errors import UnavailableError
from lsqformula.report.sql_syntax import literal, quoted_text

# Each part of a date, as EXTRACT and as SQLite's STRFTIME name it.
_FIELDS = {
    "year": ("YEAR", "%Y"),
    "month": ("MONTH", "%m"),
    "day": ("DAY", "%d"),
    "hour": ("HOUR", "%H"),
    "minute": ("MINUTE", "%M"),
    "second": ("SECOND", "%S"),
    "dayofyear": ("DOY", "%j"),
    "sunday_first": ("DOW", "%w"),
}


def seconds(value: str, kind: str, dialect: str) -> str:
    """Write the seconds since 1970 of a "date" or a "zoned" one, or the length of a "span"."""
    if dialect != "sqlite":
        sql_type = {"date": "TIMESTAMP", "zoned": "TIMESTAMPTZ", "span": "INTERVAL"}[kind]
        return f"CAST(EXTRACT(EPOCH FROM CAST({value} AS {sql_type})) AS DOUBLE PRECISION)"
    if kind == "span":
        raise UnavailableError("SQLite has no type for a span of time.")
    fraction = f"STRFTIME('%f', {value}) - STRFTIME('%S', {value})"
    return f"(CAST(STRFTIME('%s', {value}) AS DOUBLE PRECISION) + ({fraction}))"


def local_time(since_1970: str, zone: datetime.tzinfo | str | None, dialect: str) -> str:
    """Write what the clock shows in a time zone, or in UTC, at so many seconds since 1970."""
    offset = pd.Timestamp(0, tz=zone or "UTC").tz.utcoffset(None)  # None if it varies
    if offset:
        since_1970 = f"{since_1970} + {literal(offset.total_seconds())}"
    if dialect == "sqlite":
        if offset is None:
            raise UnavailableError(f"SQLite does not know the time zone {zone}.")
        return f"DATETIME({since_1970}, 'unixepoch')"
    name = quoted_text(str(zone) if offset is None else "UTC", dialect)
    return f"TIMEZONE({name}, TO_TIMESTAMP({since_1970}))"


def part(name: str, date: str, dialect: str) -> str:
    """Write a part such as "month", under its name in pandas, of a date without a zone."""
    name = name if name in _FIELDS else name.replace("_", "")
    if name in ("weekday", "dayofweek"):  # pandas counts from Monday
        day = part("sunday_first", date, dialect)
        return f"CASE {day} WHEN 0 THEN 6 ELSE {day} - 1 END"
    if name == "quarter":
        return f"CEIL({part('month', date, dialect)} / 3)"
    if name == "date":
        return f"FLOOR({seconds(date, 'date', dialect)} / 86400)"
    field, code = _FIELDS[name]
    if dialect == "sqlite":
        return f"CAST(STRFTIME('{code}', {date}) AS DOUBLE PRECISION)"
    value = f"CAST(EXTRACT({field} FROM CAST({date} AS TIMESTAMP)) AS DOUBLE PRECISION)"
    return f"FLOOR({value})" if name == "second" else value
