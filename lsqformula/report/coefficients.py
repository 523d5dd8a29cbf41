"""Which coefficients a table or plot shows: by default, or as `keep=` and `drop=` pick them.

A design describes the model matrix, and a piece is one term's columns in it. An absorbed category
has no columns, so its coefficients are in `design.all_names` but not in `design.names`.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

import numpy as np

from lsqformula.errors import OptionError, UnavailableError, name_list, nearest
from lsqformula.formula.design import Design
from lsqformula.formula.hypotheses import normalised, spellings
from lsqformula.linalg.precise import Array
from lsqformula.results.event_studies import sunab_piece
from lsqformula.results.model import Model
from lsqformula.results.terms import positions_by_term

LONG_CATEGORY = 30  # a category with more coefficients is summed up in one line


def summary_lines(design: Design, kept: Array | None = None) -> Iterator[tuple[str, int | None]]:
    """Yield the label of each line of a summary, and its position in `design.all_names`.

    A long or absorbed category is one line with no position, as are the cells of `sunab`. Penalised
    terms have a table of their own, and get no line.

    `kept` masks the coefficients that a lasso did not set to zero.
    """
    if design.intercept:
        yield "Intercept", 0
    start = int(design.intercept)  # in `all_names`
    listed_start = start  # in `names`, which lacks the absorbed category
    sunab = sunab_piece(design)
    for piece in design.pieces:
        listed = np.arange(piece.width)
        if kept is not None:
            listed = listed[kept[start : start + piece.width]]
        is_absorbed = piece in design.absorbed_pieces
        is_long = len(listed) > (0 if is_absorbed or piece is sunab else LONG_CATEGORY)
        if not piece.penalised:
            if is_long and any(coding.levels is not None for coding in piece.codings):
                yield f"{piece.term} ({len(listed):,} coefficients)", None
            else:
                yield from ((design.names[listed_start + i], start + i) for i in listed.tolist())
        start += piece.width
        listed_start += 0 if is_absorbed else piece.width


def shown_by_default(design: Design, kept: Array | None = None) -> list[str]:
    """Return the names of the coefficients that have their own line in a summary."""
    return [name for name, position in summary_lines(design, kept) if position is not None]


def require_ratios(model: Model) -> None:
    """Refuse `exp=True` under the one link whose exponentiated coefficients mean nothing."""
    family = model.estimate.family
    if family is not None and family.link.name == "probit":
        raise UnavailableError("exp=True gives no ratio under link='probit'. Use fit.slopes.")


def matching(
    patterns: str | Iterable[str] | None, designs: Sequence[Design], option: str
) -> list[str]:
    """Return the names of the coefficients that some patterns pick, in the patterns' order.

    A pattern is the name of a coefficient or term. Failing that, it is a regular expression.
    """
    if patterns is None:
        return []
    names = list(dict.fromkeys(name for design in designs for name in design.all_names))
    by_spelling = {spelling: [name] for name in names for spelling in spellings(name)}
    for design in designs:
        for term, positions in positions_by_term(design).items():
            for spelling in spellings(term):
                by_spelling.setdefault(spelling, []).extend(design.all_names[i] for i in positions)
    matched = []
    for pattern in name_list(patterns, f"{option}="):
        picked = by_spelling.get(normalised(pattern))
        if picked is None:
            with suppress(re.error):
                picked = list(filter(re.compile(pattern).search, names))
        if not picked:
            hint = nearest(pattern, names[:2_000])
            raise OptionError(f"{option}={pattern!r} matches no coefficient or term. {hint}")
        matched += picked
    return list(dict.fromkeys(matched))
