"""A rough fit of a family to the effects after `|` alone, from which Newton's method starts.

The effects are taken in turn. Each level's η moves by g(ȳ) − g(μ̄), for the link g, the level's mean
response ȳ and its mean prediction so far μ̄. Under the log link, that is one sweep of iterative
proportional fitting (Deming and Stephan, 1940).
"""

import operator
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lsqformula.formula.coding import Coding
from lsqformula.formula.evaluate import Batch
from lsqformula.formula.expression import Node
from lsqformula.linalg.precise import Array
from lsqformula.solving.family import Family
from lsqformula.solving.problem import Problem

_BATCH_ROWS = 1 << 17
# Means stay this far inside the family's bounds, where the link is finite.
_LEAST_MEAN, _MOST_PROBABILITY = 1e-100, 1 - 1e-9


class LevelMeans(NamedTuple):
    """The model η = offset + a shift for the row's level of each effect."""

    family: Family
    offset: Node | None
    shifts: tuple[tuple[Coding, Array], ...] = ()  # each effect, with a number for each level

    @np.errstate(all="ignore")
    def means(self, batch: Batch) -> Array:
        """Return the mean μ that it predicts for each of some rows."""
        eta = np.zeros(batch.size)
        if self.offset is not None:
            eta += batch.evaluate(self.offset)
        for coding, shifts in self.shifts:
            eta += shifts.take(coding.codes(batch))
        most = _MOST_PROBABILITY if self.family.is_probability else 1 / _LEAST_MEAN
        return self.family.mean(eta).clip(_LEAST_MEAN, most)


def fit(problem: Problem, family: Family) -> LevelMeans:
    """Return the rough fit, from one light pass over the rows for each effect."""
    model = LevelMeans(family, problem.design.offset)
    for coding in problem.design.effects:
        shifts = _shifts(problem, model, coding)
        model = model._replace(shifts=(*model.shifts, (coding, shifts)))
    return model


@np.errstate(all="ignore")
def _shifts(problem: Problem, model: LevelMeans, coding: Coding) -> Array:
    """Return g(ȳ) − g(μ̄) for each level of a further effect, or 0 where that is not finite."""
    response = problem.design.responses[0].node
    selection = problem.rows.selection

    def task(batches: Iterator[Batch]) -> Array:
        """Return Σw, Σwy and Σwμ by level."""
        sums = np.zeros((3, coding.level_count))
        for batch in batches:
            levels = coding.codes(batch).astype(np.intp)
            weights = selection.weights_of(batch)
            for total, values in zip(sums, (1.0, batch.evaluate(response), model.means(batch))):
                total += np.bincount(levels, weights * values, len(total))
        return sums

    size = max(_BATCH_ROWS, coding.level_count)
    weight, observed, predicted = problem.rows.reduce(task, operator.add, size)
    link = model.family.link
    shifts = link.of(observed / weight) - link.of(predicted / weight)
    return np.where(np.isfinite(shifts), shifts, 0.0)
