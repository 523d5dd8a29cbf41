"""The check of text columns for signs of a badly read file, before `auto` makes anything of them.

`fit` refuses such a column, and so does `auto`, which would otherwise take it for an identifier and
lose it. The exceptions are columns that lose nothing by being read as categories.
"""

import re
from collections.abc import Sequence

import numpy as np

from lsqformula.data import misread
from lsqformula.errors import DataError, warn
from lsqformula.fitting.auto.inputs import IDENTIFIER_NAME, as_dates
from lsqformula.formula.evaluate import Batch
from lsqformula.formula.expression import Column, Node

# So few values, such as "3", "4" and "rotary", tell as much as levels as they would as numbers.
_FEW_LEVELS = 12
_ROWS_A_CODE = 3  # digits that repeat this often, on average, are codes


def _are_numbered(values: list[str]) -> bool:
    """Return whether text is whole numbers, of which a few may have a letter, as 136A has."""
    others = [value for value in values if not value.isdigit()]
    return 10 * len(others) <= len(values) and all(re.fullmatch(r"\d+[A-Z]", v) for v in others)


def check_text(offered: Sequence[tuple[str, Node]], batch: Batch) -> None:
    """Raise the error that `fit` gives for numbers or dates held as text, or misspelt levels."""
    table = batch.table
    for text, node in offered:
        try:
            if not isinstance(node, Column) or table.kind(node) != "text":
                continue
            codes, levels, _ = table.coded(node)
        except (DataError, TypeError):  # such as lists, which are left out later
            continue
        if as_dates(text, node, batch):
            continue
        # Among many levels, such as job titles, some always differ only by case, at little cost.
        if len(levels) <= _FEW_LEVELS:
            misread.check_spellings(levels, node.name, text)
        repeats = int(np.count_nonzero(codes >= 0)) >= _ROWS_A_CODE * len(levels)
        if _are_numbered(list(map(str, levels.tolist()))) and (
            repeats or IDENTIFIER_NAME.search(node.name)
        ):
            continue
        codes = batch.of(codes)
        message = misread.misread_message(levels, levels[codes[codes >= 0]].tolist(), node.name)
        if message is None and len(levels) > _FEW_LEVELS:
            message = misread.quarters_message(levels, node.name)
            if not IDENTIFIER_NAME.search(node.name):
                message = message or misread.units_message(levels, node.name, repeats)
        if message is None:
            continue
        otherwise = "If each value really is a category, give the column the category dtype."
        if len(levels) > _FEW_LEVELS:
            raise DataError(f"{message} {otherwise}")
        warn(f"{message} auto has read it as a category. {otherwise}")
