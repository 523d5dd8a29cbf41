"""Finding the column or term to blame when a fit's sums, or a prediction, are not finite.

An infinity or NaN in any row spoils the sums that it enters, so a fit checks only its Gram, which
is the cross-products of its columns. The rows are searched afterwards, and only to write the error.

A `Design` describes a model's columns. Each of its codings has the expression (`node`) for one
factor of the formula, and a `Batch` is some rows on which to evaluate those.
"""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lsqformula.errors import DataError
from lsqformula.formula.design import Design
from lsqformula.formula.evaluate import Batch
from lsqformula.formula.expression import Column, column_names
from lsqformula.formula.scanning import not_finite_error
from lsqformula.rows.rows import Rows


class Culprit(NamedTuple):
    """A column or term that is not finite. Columns sort first, as they are the deeper cause."""

    is_term: bool
    name: str


def count_non_finite(design: Design, batch: Batch, targets: bool = True) -> Counter[Culprit]:
    """Count a batch's rows that are not finite, for each column and term that has some.

    Without `targets`, the responses are not looked at, as new rows need not have them.
    """
    named = [*(design.responses if targets else ()), *design.offsets]
    terms = dict(named) | {
        coding.name: coding.node for coding in design.codings if coding.levels is None
    }
    counts = Counter[Culprit]()
    for name in column_names(*terms.values()):
        if design.kinds[name] == "number":
            counts[Culprit(False, name)] = int(np.isinf(batch.evaluate(Column(name))).sum())
    for name, node in terms.items():
        finite = np.isfinite(np.atleast_2d(batch.evaluate(node))).all(axis=0)
        counts[Culprit(True, name)] = int(np.count_nonzero(~finite))
    return +counts  # which drops the zeros


def non_finite_error(counts: Counter[Culprit]) -> DataError:
    """Make the error for the counts from `count_non_finite`, naming a column rather than a term.

    If every value is finite, their squares must have overflowed.
    """
    if not counts:
        return DataError(
            "The squares of a term overflow float64. Rescale the largest columns or weights."
        )
    culprit = min(counts)
    if culprit.is_term:
        return DataError(f"In the term {culprit.name}: {not_finite_error(counts[culprit])}")
    return DataError(
        f"Column {culprit.name!r} is infinite in {counts[culprit]:,} row(s). Leave those rows out, "
        "or mark them missing with .replace([np.inf, -np.inf], np.nan)."
    )


def diagnose_gram(design: Design, rows: Rows) -> DataError:
    """Make the error for a Gram that is not finite, by searching its rows for the cause."""

    def task(batches: Iterator[Batch]) -> Counter[Culprit]:
        return sum((count_non_finite(design, batch) for batch in batches), Counter[Culprit]())

    return non_finite_error(rows.reduce(task, lambda a, b: a + b, 32_768))
