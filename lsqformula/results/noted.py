"""A table that prints a note beneath it, to say how its numbers were found."""

import html
import textwrap

import pandas as pd

_WIDTH = 88


class NotedTable(pd.DataFrame):  # type: ignore[misc]
    """An ordinary frame, but for printing `attrs["note"]`, which rounding and slicing keep."""

    @property
    def _constructor(self) -> type["NotedTable"]:
        """The class that pandas gives to frames derived from this one."""
        return NotedTable

    def __repr__(self) -> str:
        return "\n".join([super().__repr__(), *textwrap.wrap(self.attrs.get("note", ""), _WIDTH)])

    def _repr_html_(self) -> str | None:
        table: str | None = super()._repr_html_()
        note = self.attrs.get("note")
        return f"{table}<p>{html.escape(note)}</p>" if table and note else table


def noted(table: pd.DataFrame, *sentences: str) -> pd.DataFrame:
    """Return a table with some sentences beneath it. Empty ones are skipped."""
    note = " ".join(filter(None, sentences))
    if not note:
        return table
    table = NotedTable(table)
    table.attrs["note"] = note
    return table
