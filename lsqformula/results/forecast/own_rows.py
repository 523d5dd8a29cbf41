"""The test of whether new rows that have no times are the fit's own rows.

Without times, `trend()`, `fourier()` and `season()` count rows. A frame that is numbered from 0 may
hold the fit's rows again, or later rows with a fresh index, and the two need different counts. Only
the response tells them apart: rows are the fit's own if their responses equal the fit's. A saved
model has no rows, so it keeps a hash of each series' responses, and recognises whole series only.
"""

import hashlib
import zlib
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from lsqformula.data.dtypes import Array
from lsqformula.formula.evaluate import Table
from lsqformula.formula.expression import Column, column_names
from lsqformula.formula.terms.lags import clock_of, counts_steps
from lsqformula.results.model import Model

# The fact under which a model from a file without hashes holds its own test, a function of a table.
FILE_TEST = "own_rows_test"
# Part of a series must have this many distinct responses, as a few counts can be equal by chance.
_LEAST_DISTINCT = 5
# Numbers are compared to about ten digits, which survive being written to CSV and read again.
_MANTISSA_SCALE = 2.0**32
_NO_HASH = 0


def are_own_rows(model: Model, table: Table) -> Array:
    """Return, for each series of `table`, whether it repeats the fit's responses at its steps.

    `table` holds the response's columns, and its clock says which steps the rows would have if
    they were the fit's own. Rows past the fit's last step are not compared.
    """
    clock = clock_of(table)
    assert model.calendar is not None
    series = model.calendar.find(clock.calendar.labels)
    lengths = np.where(series < 0, 0, model.calendar.counts[series])
    starts = clock.counted[clock.edges[:-1]]
    overlaps = (np.minimum(clock.calendar.counts, lengths) - starts).clip(0)
    is_whole = (starts == 0) & (overlaps == lengths)
    if FILE_TEST in model.facts:  # loaded from a file that is too old to have hashes
        return is_whole & model.facts[FILE_TEST](table, series, overlaps)

    names = _response_columns(model)
    responses = _comparable(table, names)
    parts = [responses[row : row + count] for row, count in zip(clock.edges, overlaps)]
    if model.problem is None:  # loaded, so only whole series can be compared, by their hashes
        hashes = np.array([_hash(part) for part in parts])
        saved = model.facts.get("response_hashes", np.full(len(model.calendar.labels), _NO_HASH))
        return is_whole & (hashes != _NO_HASH) & (hashes == saved[series])

    training = model.problem.rows.head  # the fit still has its rows, so part of a series will do
    fitted = _comparable(training, names)
    first_rows = clock_of(training).edges[series] + starts
    is_own = np.zeros(len(parts), bool)
    for i, (part, row) in enumerate(zip(parts, first_rows)):
        if np.array_equal(part, fitted[row : row + len(part)]):
            is_own[i] = is_whole[i] or len(np.unique(part, axis=0)) >= _LEAST_DISTINCT
    return is_own


def response_hashes(model: Model) -> Array | None:
    """Return a hash of each series' responses, or None if the model has no use for them."""
    calendar = model.calendar
    if model.problem is None or calendar is None or calendar.timed:
        return None
    if not any(map(counts_steps, model.estimate.design.predictors)):
        return None
    training = model.require_problem("Saving").rows.head
    responses = _comparable(training, _response_columns(model))
    edges = clock_of(training).edges
    return np.array([_hash(responses[start:stop]) for start, stop in pairwise(edges)], np.int64)


def _response_columns(model: Model) -> list[str]:
    return column_names(model.estimate.design.responses[0].node)


def _comparable(table: Table, names: Sequence[str]) -> Array:
    """Return the columns as a matrix of floats in which equal values have equal bytes.

    Numbers are rounded, labels are replaced by their CRC-32, and a missing value becomes infinity.
    Saved hashes depend on this encoding, so it must never change.
    """
    matrix = np.empty((table.size, len(names)), "<f8")
    for column, name in zip(matrix.T, names):
        if table.kind(Column(name)) == "number":
            mantissas, exponents = np.frexp(table.rows().evaluate(Column(name)))
            rounded = np.round(mantissas * _MANTISSA_SCALE) / _MANTISSA_SCALE
            column[:] = np.ldexp(rounded, exponents) + 0.0  # adding zero turns -0.0 into 0.0
        else:
            coded = table.coded(Column(name))
            checks = [zlib.crc32(str(label).encode()) for label in coded.values]
            column[:] = np.append(checks, np.nan)[coded.codes]
    matrix[np.isnan(matrix)] = np.inf
    return matrix


def _hash(responses: Array) -> int:
    """Hash one series' responses to 48 bits, which any reader of JSON holds exactly.

    A series with a single response gets no hash, since trying values would reveal that row.
    """
    if np.isfinite(responses).all(axis=1).sum() < 2:
        return _NO_HASH
    return int.from_bytes(hashlib.blake2b(responses.tobytes(), digest_size=6).digest(), "little")
