"""What the plan of a polars or DuckDB query shows: whether its order is fixed, and its files.

A join, a grouping or a sort with ties leaves the order open. It is settled again only by a last
sort, on columns of the result that tell all rows apart.

The order matters because results for each row, such as residuals, are matched to the query's rows
by position.
"""

import glob
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from lsqformula.errors import DataError

# A polars plan is text with a step on each line. The last step comes first, and its inputs are
# indented below it. The inputs of a join or a union are each headed by the word PLAN.
_JOIN = re.compile(r"^ *(?!ASOF|END)\w+ JOIN", re.MULTILINE)
_RIGHT_INPUT = re.compile(r"^( *)RIGHT PLAN.*\n(\1 .*\n)*", re.MULTILINE)
_POLARS_SHUFFLE = re.compile(
    r"^ *(\w+\[maintain_order: false|SORT BY(?!.*order: true))", re.MULTILINE
)
_ORDERING = re.compile(r"^ *(SORT BY|AGGREGATE|UNIQUE|(LEFT )?PLAN).*", re.MULTILINE)
_SORT_ON_COLUMNS = re.compile(r' *SORT BY.* \[((?:col\("[^"]*"\)(?:, )?)+)\]')
_POLARS_ROW_NUMBERS = re.compile(
    r"^( *)ROW INDEX name: (?P<name>.*), offset.*(?=(?P<input>(\n\1 .*)*))", re.MULTILINE
)
# The first file of a scan, as in "Parquet SCAN [a.parquet, ... 2 other sources]".
_SCAN = re.compile(r"Parquet SCAN \[(?:file://)?(.+?)(, .*)?\]$", re.MULTILINE)
# A path in a serialised plan, which is MessagePack: its key, then its length in one of three forms.
_PATH = re.compile(rb"(?:\xa5inner|\xa5Local|\xa3uri)(?:([\xa0-\xbf])|\xd9(.)|\xda(..))", re.DOTALL)

# The titles of the steps that may reorder rows, as DuckDB 1 and 2 draw them, last step first.
_DUCKDB_SHUFFLE = re.compile(
    r"_JOIN|_GROUP_BY|ORDER_BY|TOP_N|\bWINDOW\b|─ ([\w ]+ (Join|Group By)|Order By|Top N|Window) "
)
_SORT_BY_POSITION = re.compile(r"\b(rowid|file_row_number) ASC")
_DUCKDB_ROW_NUMBERS = re.compile(r"row_number\(\) OVER \(\)", re.IGNORECASE)

# Comments, and the end of a SELECT * in which DuckDB 2 wraps a query of a Python variable.
_EXTRAS = re.compile(r'--.*|\) AS "unnamed_relation_\w+"$')
_NAME = r'(?:\w+|"(?:[^"]|"")+")'
_KEY = rf"(?:{_NAME}\.)*(COLUMNS\(\*\)|{_NAME})(?: ASC| DESC)?(?: NULLS \w+)?"
_LAST_SORT = re.compile(
    rf"ORDER BY (?P<keys>{_KEY}(?: ?, ?{_KEY})*)(?: LIMIT \d+)?(?: OFFSET \d+)? ?;?$", re.IGNORECASE
)


def polars_loses_order(query: Any) -> bool:
    """Return whether two runs of a polars query may give the rows in different orders.

    They may if some step shuffles the rows, unless the last step that orders them is a sort on
    columns of the result that have no ties. Testing for ties runs the query.
    """
    plan = query.explain(optimized=False)
    if not _shuffles(query, plan):
        return False
    last = _ORDERING.search(plan)
    sort = _SORT_ON_COLUMNS.fullmatch(last[0]) if last else None
    keys = set(re.findall(r'col\("([^"]*)"\)', sort[1])) if sort else set()
    for numbered in _POLARS_ROW_NUMBERS.finditer(plan):
        if _JOIN.search(numbered["input"]) or _POLARS_SHUFFLE.search(numbered["input"]):
            keys.discard(numbered["name"])  # numbers given to shuffled rows differ in each run
    keys &= set(query.collect_schema().names())
    if not keys:
        return True
    return bool(query.select(*keys).collect().is_duplicated().any())


def _shuffles(query: Any, plan: str) -> bool:
    """Return whether any step lacks `maintain_order=`, and so may reorder the rows."""
    joins = len(_JOIN.findall(plan))
    # Only the serialised plan shows a join's `maintain_order=`.
    sides = re.findall(rb"maintain_order.(Left|Right)", _serialised(query)) if joins else []
    if b"Right" not in sides:  # the joins follow their left input, in whatever order the right is
        plan = _RIGHT_INPUT.sub("", plan)
    return len(sides) < joins or bool(_POLARS_SHUFFLE.search(plan))


def _serialised(query: Any) -> bytes:
    """Return the plan as it was written, or b"" if it calls a function that cannot be pickled."""
    with suppress(Exception):
        return query.serialize()
    return b""


def check_no_empty_file(query: Any) -> None:
    """Refuse a scan of a local Parquet file of zero bytes, which polars skips without a word.

    Such a file is usually a failed write, so the fit would silently lack its rows.
    """
    scans = _SCAN.findall(query.explain(optimized=False))
    firsts = [Path(path) for path, _ in scans if Path(path).is_file()]
    if not firsts:
        return
    suffixes = {first.suffix for first in firsts}
    folders = [glob.escape(str(Path(path).parent)) for path, others in scans if others]
    for pattern in _scanned_paths(query) or folders:
        for match in map(Path, glob.glob(pattern, recursive=True)):
            for file in match.rglob("[!._]*") if match.is_dir() else [match]:
                if file.suffix in suffixes and file.is_file() and not file.stat().st_size:
                    raise DataError(
                        f"{str(file)!r} is empty, as after a failed write, and a polars scan "
                        "skips it without a word. Replace or remove it, or scan the other files."
                    )


def _scanned_paths(query: Any) -> list[str]:
    """Return the files, folders and globs that a query's scans were given.

    The printed plan shows only the first, so they are read from the serialised one. In MessagePack
    a string starts with its length: in the byte 0xA0 + length, or in one or two bytes after 0xD9 or
    0xDA.
    """
    plan = _serialised(query)
    paths = []
    for match in _PATH.finditer(plan):
        length = match[1][0] - 0xA0 if match[1] else int.from_bytes(match[2] or match[3])
        path = plan[match.end() : match.end() + length].decode(errors="replace")
        paths.append(path.removeprefix("file://"))
    return paths


def duckdb_loses_order(query: Any) -> bool:
    """Return whether two runs of a DuckDB query may give the rows in different orders.

    They may if some step shuffles the rows, unless the SQL ends in ORDER BY on columns of the
    result that have no ties. Testing for ties runs the query.
    """
    plan = query.explain()
    # A plain LIMIT keeps the order, though it runs as two steps: a join and a sort by position.
    if len(_DUCKDB_SHUFFLE.findall(plan)) == 2 * len(_SORT_BY_POSITION.findall(plan)):
        return False
    numbered = _DUCKDB_ROW_NUMBERS.search(plan)
    if numbered and _DUCKDB_SHUFFLE.search(plan, numbered.end()):
        return True  # numbers given to shuffled rows are unique, but differ in each run
    words = _EXTRAS.sub("", query.sql_query()).split()
    sort = _LAST_SORT.search(" ".join(words))
    listed = re.findall(_KEY, sort["keys"], re.IGNORECASE) if sort else []
    names = {key.strip('"').lower() for key in listed}
    keys = ", ".join(
        f"#{position}"
        for position, column in enumerate(query.columns, 1)
        if names & {column.lower(), str(position), "all", "columns(*)"}
    )
    if not keys:
        return True
    has_ties = query.project(f"row({keys}) AS key").aggregate("count(DISTINCT key) < count(*)")
    return bool(has_ties.fetchall()[0][0])
