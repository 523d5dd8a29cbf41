"""Noticing a two-way fixed effects regression on a treatment that units adopt at different times.

Its coefficient compares late adopters with those already treated, among others. So it weights some
effects negatively, and can miss their average by any amount (Goodman-Bacon, 2021).

A batch is some rows of the data, and a pass reads them all. A piece is the columns of one term, and
a coding those of one factor.
"""

from collections.abc import Iterator
from itertools import permutations, product
from typing import NamedTuple

import numpy as np

from lsqformula.data import dtypes
from lsqformula.formula.coding import Coding
from lsqformula.formula.design import Design
from lsqformula.formula.evaluate import Batch
from lsqformula.formula.expression import Node, describe
from lsqformula.formula.terms.factors import crossed
from lsqformula.linalg.precise import Array
from lsqformula.results.model import Model
from lsqformula.rows.rows import Rows

_FACT = "staggered"
_BATCH_ROWS = 1 << 18
_TELLING_ROWS = 2_000  # so many rows rule out most columns, which saves a pass
_MOST_CATEGORIES = 3  # only the largest are tried as the units and the periods


class _Panel(NamedTuple):
    """One way to read a model as a panel: a column of two values, the units, and the periods."""

    treated: Coding
    treated_code: int  # which of 0 and 1, or of the first and second level, means treated
    unit: Coding
    time: Node
    labels: Coding | None  # whose order is that of time, if the periods are not numbers or dates

    def ends(self, batches: Iterator[Batch]) -> Array:
        """Return each unit's last untreated time, and minus its first treated one.

        Both merge by their maximum. A value other than 0 and 1 makes them NaN.
        """
        ends = np.full((2, self.unit.level_count), -np.inf)
        for batch in batches:
            values = _values(self.treated, batch)
            times = self.labels.codes(batch) if self.labels else batch.evaluate(self.time)
            units = self.unit.codes(batch)
            for state, sign in ((0, 1.0), (1, -1.0)):
                in_state = values == (self.treated_code if state else 1 - self.treated_code)
                np.maximum.at(ends[state], units[in_state], sign * times[in_state])
            if not np.isin(values, (0, 1)).all():
                ends[:] = np.nan
        return ends


def _values(treated: Coding, batch: Batch) -> Array:
    """Return a batch's values of a number, or the positions of its levels of a category."""
    return treated.codes(batch) if treated.level_count else batch.evaluate(treated.node)


def caution(model: Model) -> str:
    """Return the summary's sentence if the fit has that pattern, or "". It may take a pass."""
    if model.problem is None:
        return str(model.facts.get(_FACT, ""))
    if _FACT not in model.facts:
        design = model.estimate.design
        rows = model.problem.rows
        staggered = (panel for panel in _readings(design, rows) if _is_staggered(panel, rows))
        panel = next(staggered, None)
        if panel is None:
            return ""
        model.facts[_FACT] = _sentence(panel)
    return str(model.facts[_FACT])


def _readings(design: Design, rows: Rows) -> Iterator[_Panel]:
    """Yield each two-valued column with each pair of categories, the largest as units first."""
    alone = [piece for piece in design.pieces if not piece.penalised]
    categories = [*design.effects, *(piece.codings[0] for piece in alone if piece.is_category)]
    categories = sorted((c for c in categories if c.level_count > 2), key=lambda c: -c.level_count)
    if len(categories) < 2:
        return
    sample = rows.sample_rows(_TELLING_ROWS)
    for piece in alone:
        treated = piece.codings[0]
        if piece.width > 1 or len(piece.codings) > 1 or treated.level_count not in (0, 2):
            continue
        if not treated.level_count and sample.table.kind(treated.node) != "number":
            continue
        if not np.isin(_values(treated, sample), (0, 1)).all():
            continue
        codes = (1, 0) if treated.level_count else (1,)  # either label may be the treatment
        for code, (unit, period) in product(codes, permutations(categories[:_MOST_CATEGORIES], 2)):
            for time in crossed(period.node):  # as the year in region^year
                if sample.table.kind(time) not in dtypes.LABELS:
                    yield _Panel(treated, code, unit, time, None)
                elif time is period.node:
                    yield _Panel(treated, code, unit, time, period)


def _is_staggered(panel: _Panel, rows: Rows) -> bool:
    """Tell whether no unit leaves the treatment, and one adopts it after another has."""

    def never_leaves(ends: Array) -> bool:
        return bool((ends[0] < -ends[1]).all())

    if not never_leaves(panel.ends(iter([rows.sample_rows(_TELLING_ROWS)]))):
        return False
    ends = rows.reduce(panel.ends, lambda a, b: np.maximum(a, b), _BATCH_ROWS)
    last_untreated, minus_first_treated = ends[:, np.isfinite(ends).all(axis=0)]
    overlap = last_untreated.max(initial=-np.inf) + minus_first_treated.max(initial=-np.inf)
    return never_leaves(ends) and bool(overlap >= 0)


def _sentence(panel: _Panel) -> str:
    """Write the caution, with the call that gives an average effect."""
    unit = describe(panel.unit.node)
    time = describe(panel.time)
    return (
        f"{panel.treated.name} starts at different times in different units, so its coefficient is "
        f"no average effect if effects change with time. For that, put sunab(start, {time}) in its "
        f"place and call .att(), where start is each {unit}'s first treated {time}, or infinity if "
        "it has none."
    )
