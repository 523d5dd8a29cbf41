"""Telling a fit's own series from later rows, when a default index numbers both from 0."""

import zlib

import numpy as np

from lsqformula.data.dtypes import LABELS
from lsqformula.data.sources import Source
from lsqformula.errors import DataError
from lsqformula.formula.evaluate import Table
from lsqformula.formula.expression import Column, calls, column_names
from lsqformula.formula.functions import COUNTERS
from lsqformula.linalg.precise import Array
from lsqformula.results.model import Model
from lsqformula.rows.rows import Rows
from lsqformula.solving.problem import Problem


def are_needed(model: Model) -> bool:
    """Whether terms count rows, and the index says nothing of where new rows lie."""
    calendar = model.calendar
    if calendar is None or calendar.spacing != "rows" or calendar.first.dtype.kind != "i":
        return False
    counts = any(calls(node, COUNTERS) for node in model.estimate.design.predictors)
    return counts and 0 in calendar.first


def of_training(model: Model) -> dict[str, Array]:
    """For each column of the formula, a number for each series."""
    design = model.estimate.design
    names = column_names(design.responses[0].node, *design.predictors)

    def from_rows(problem: Problem) -> dict[str, Array]:
        return {name: _fingerprint(problem.rows.head, name) for name in names}

    found: dict[str, Array] = model.fact("fingerprints", from_rows)
    return found


def check(model: Model, source: Source, data: Rows) -> None:
    """Refuse rows that are numbered as the start of a series but do not hold its values."""
    clock, design = data.head.clock, model.estimate.design
    assert clock is not None
    restarted = clock.known[(clock.known >= 0) & (clock.before() == 0)]
    if not len(restarted):
        return
    # The response decides where it is given, so that the other columns may be varied.
    names = column_names(design.responses[0].node)
    if not all(name in source.columns for name in names):
        names = column_names(*design.predictors)
    frame = source.select(names).first()
    frame = frame if data.order is None else frame.take(data.order)
    table, own = Table(frame.columns, len(frame), 0, clock), of_training(model)
    pairs = ((_fingerprint(table, name)[restarted], own[name][restarted]) for name in names)
    if not (names and all(np.allclose(new, old, rtol=1e-9, atol=0) for new, old in pairs)):
        raise DataError(
            "trend() and fourier() count rows here, so these rows cannot be placed in time: their "
            "index starts again, but their values do not show them to be the fitted series. For "
            "later rows, use fit.forecast(), or fit with time=. For the fitted series, include "
            f"its response {design.responses[0].name!r} unchanged."
        )


def _fingerprint(table: Table, name: str) -> Array:
    """Each series' values, over as many rows as the fit had, summed with weights by position."""
    clock, column = table.clock, Column(name)
    assert clock is not None
    if table.kind(column) in LABELS:
        codes, labels, _ = table.coded(column)
        hashes = [zlib.crc32(ascii(str(label)).encode()) for label in labels.tolist()]
        values = np.array([*hashes, np.nan])[codes]
    else:
        values = table.rows().evaluate(column)
    known, counts = clock.known[clock.series], clock.calendar.counts
    used = (known >= 0) & (clock.steps < counts[known]) & np.isfinite(values)
    if (absent := table.missing(column)) is not None:
        used &= ~absent
    sums = np.bincount(known[used], values[used] * np.cos(clock.steps[used]), len(counts))
    # The sum of a single value would give that row away in a saved model.
    return sums * (np.bincount(known[used], minlength=len(counts)) > 1)
