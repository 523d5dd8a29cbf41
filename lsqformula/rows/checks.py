"""Checks that a partition, or new data, can be evaluated as the fitted rows were.

A partition is the rows of a source that are read at once, and a `Table` holds its columns. A node
is one of a formula's expressions. A column's kind is numbers, dates, text and so on.
"""

from collections.abc import Iterable, Mapping

from lsqformula.data.dtypes import NOUNS, Kind
from lsqformula.errors import DataError
from lsqformula.formula.evaluate import Table
from lsqformula.formula.expression import Node, describe, is_foreign


def check_kinds(table: Table, kinds: Mapping[str, Kind], where: str) -> None:
    """Raise if a column holds another kind of value than it should, such as text for numbers."""
    for name, expected in kinds.items():
        actual = table.column_kind(name) if name in table.columns else expected
        # A category's values are checked as they are used: against its levels, or as numbers.
        if actual == expected or {"category", "empty"} & {actual, expected}:
            continue
        if expected == "text" and table.columns[name].dtype == object:  # part of a mixed column
            continue
        examples = table.columns[name].dropna().iloc[:1].tolist()
        if examples:
            raise DataError(
                f"Column {name!r} holds {NOUNS[actual]} in {where}, such as {examples[0]!r}, but "
                f"{NOUNS[expected]} in the rows fitted. Give it one type throughout, with "
                "pd.to_numeric, pd.to_datetime or dtype=."
            )


def check_row_by_row(table: Table, nodes: Iterable[Node]) -> None:
    """Raise if the caller's code makes one row depend on others, which a partition may lack."""
    for node in nodes:
        if is_foreign(node) and table.depends_on_other_rows(node):
            raise depends_on_other_rows_error(describe(node), "A lazy source")


def depends_on_other_rows_error(term: str, who: str) -> DataError:
    """Return the error for a term like `x - x.mean()` where only some of the rows are at hand."""
    return DataError(
        f"{who} cannot use the term {term}: its value in one row depends on the other rows. "
        "Compute it as a column first, or use a built-in such as center(), scale() or lag()."
    )
