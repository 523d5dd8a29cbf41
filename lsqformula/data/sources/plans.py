"""What the plan of a polars or DuckDB query shows, and its rows alone cannot."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from lsqformula.errors import DataError

# A line of a polars plan, such as "Parquet SCAN [a.parquet, ... 2 other sources]".
_SCAN = re.compile(r"Parquet SCAN \[(?:file://)?(.+?)(?:, (.*))?\]$", re.MULTILINE)
_FOLDER_DEPTH = 4
# The steps of a polars plan that set the order of the rows or lose it. The last step comes first.
_POLARS_STEP = re.compile(
    r"^ *(SORT BY|(?!ASOF)\w+ JOIN|(?:AGGREGATE|UNIQUE)\[maintain_order: false)", re.MULTILINE
)
# The titles of such steps in a DuckDB plan, as its versions 1 and 2 draw them.
_DUCKDB_SORTS = re.compile(r"ORDER_BY|TOP_N|─ (Order By|Top N) ")
_DUCKDB_SHUFFLES = re.compile(r"_JOIN|_GROUP_BY|\bWINDOW\b|─ ([\w ]+ (Join|Group By)|Window) ")


def polars_loses_order(query: Any) -> bool:
    """Whether a join or a grouping that does not maintain the order comes after the last sort."""
    steps = _POLARS_STEP.findall(query.explain(optimized=False))
    unsorted = steps[: steps.index("SORT BY")] if "SORT BY" in steps else steps
    if unsorted and all(step.endswith("JOIN") for step in unsorted):
        with suppress(Exception):  # only the serialised plan shows a join's `maintain_order=`
            kept = re.findall(rb"maintain_order.(?:Left|Right)", query.serialize())
            return len(kept) < len(unsorted)
    return bool(unsorted)


def duckdb_loses_order(query: Any) -> bool:
    """Whether there is a join, a grouping or a window, and no sort."""
    plan = query.explain()
    return bool(_DUCKDB_SHUFFLES.search(plan)) and not _DUCKDB_SORTS.search(plan)


def check_no_empty_file(query: Any) -> None:
    """Refuse a scan beside a Parquet file of zero bytes, which polars skips in a folder or glob.

    The plan tells only each scan's first file and how many there are. So the search widens from
    that file's folder until it has found as many.
    """
    for path, others in _SCAN.findall(query.explain(optimized=False)):
        first = Path(path)
        count = 1 + int(others.split()[1] if others.startswith("... ") else bool(others))
        for depth, folder in enumerate(first.parents[:_FOLDER_DEPTH] if first.is_file() else ()):
            files = [f for f in folder.glob("*/" * depth + f"[!._]*{first.suffix}") if f.is_file()]
            empty = [file for file in files if not file.stat().st_size]
            found = len(files) - len(empty)
            if empty and (count > 1 or found == 1):  # else one file was picked among several
                raise DataError(
                    f"{str(empty[0])!r} is empty, as after a failed write, and a polars scan of "
                    "its folder skips it without a word. Replace or remove it."
                )
            if found >= count and "=" not in folder.name:
                break
