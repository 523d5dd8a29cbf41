"""Step sizes for central differences, for the parameters of a curve with no symbolic derivative.

The derivative is taken as (f(θ + h) − f(θ − h)) / 2h. Too long a step h fails by truncation error,
and too short a one by rounding. A parameter's size says little of its scale: a peak at 6563 may be
0.05 wide. So a step is judged by whether a quarter of it gives the same derivative.
"""

import math
import operator
import sys
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from lsqformula.errors import FormulaError
from lsqformula.formula.evaluate import Batch
from lsqformula.formula.expression import Node
from lsqformula.formula.terms import derivatives
from lsqformula.linalg.precise import EPS, Array
from lsqformula.rows.rows import Rows

# The usual step, as a share of the parameter's size, balances truncation against rounding.
_USUAL = EPS ** (1 / 3)
# A parameter that comes near zero keeps this share of its starting size, for that purpose.
_LEAST_SIZE = 1e-3
# The steps to try if the usual one fails, as multiples of it.
_LADDER = 4.0 ** np.arange(-24, 13)
# The relative error at which a derivative is accurate, and past which it is of no use.
ACCURATE, USELESS = 1e-7, 1e-2


class Steps:
    """The step h for each parameter of a curve whose derivative is a central difference."""

    def __init__(self, curve: Node, start: Mapping[str, float]) -> None:
        self._curve = curve
        self._start = start
        self.names = sorted(derivatives.differenced(curve))
        self._found: dict[str, float] = {}  # where the usual step failed
        self.rough: list[str] = []  # the parameters for which every step failed, when last tried

    def at(self, values: Mapping[str, float]) -> dict[str, float]:
        """Return the steps at a point. Each is a power of two, so that adding it is exact."""

        def usual(name: str) -> float:
            size = max(abs(values[name]), _LEAST_SIZE * (abs(self._start[name]) or 1.0))
            return 2.0 ** round(math.log2(_USUAL * size))

        return {name: self._found.get(name) or usual(name) for name in self.names}

    def improve(self, values: Mapping[str, float], rows: Rows) -> bool:
        """Replace the steps that are inaccurate at a point, and return whether any was replaced.

        For each such step, a ladder of longer and shorter ones is tried. That takes one pass over
        the rows to check the steps, and a second if any fails.
        """
        steps = self.at(values)
        errors = self._relative_errors(
            {name: [h / 4, h] for name, h in steps.items()}, values, rows
        )
        ladders = {name: steps[name] * _LADDER for name in steps if errors[name][0] > ACCURATE}
        replaced = False
        self.rough = []
        for name, tried in self._relative_errors(ladders, values, rows).items():
            # The shortest step that a longer one does not better, since a curve can look straight
            # again from far away.
            settled = (tried <= ACCURATE) | (tried <= np.append(tried[1:], np.inf))
            best = int(np.argmax(settled & (tried <= USELESS)))
            if tried[best] > USELESS:
                if np.isfinite(errors[name][0]):
                    self.rough.append(name)
            elif tried[best] < errors[name][0] / 4:
                self._found[name] = float(ladders[name][best + 1])
                replaced = True
        return replaced

    def _relative_errors(
        self,
        ladders: Mapping[str, Sequence[float] | Array],
        values: Mapping[str, float],
        rows: Rows,
    ) -> dict[str, Array]:
        """Estimate the error of each step on each parameter's ladder, except the first step.

        The error is the relative distance, over all rows, between the step's derivative and that of
        the step before. It is infinite if the derivative is zero or undefined.
        """
        if not ladders:
            return {}
        trees = [
            [derivatives.at(derivatives.derivative(self._curve, name, h), values) for h in ladder]
            for name, ladder in ladders.items()
        ]

        def task(batches: Iterator[Batch]) -> Array:
            return np.sum(
                [
                    [_squared_changes(ladder_trees, batch) for ladder_trees in trees]
                    for batch in batches
                ],
                axis=0,
            )

        with np.errstate(all="ignore"):
            sums = rows.reduce(task, operator.add, sys.maxsize)
            errors = np.sqrt(sums[..., 0] / sums[..., 1])
        return dict(zip(ladders, np.where(np.isfinite(errors), errors, np.inf)))


@np.errstate(all="ignore")
def _squared_changes(trees: Sequence[Node], batch: Batch) -> Array:
    """Return ‖vₖ − vₖ₋₁‖² and ‖vₖ‖² for the values vₖ of each expression but the first."""
    sums = np.empty((len(trees), 2))
    before = 0.0
    for k, tree in enumerate(trees):
        try:
            values = batch.table.without_cache().rows(batch.at).evaluate(tree)
        except FormulaError:  # a long step may leave the domain of the caller's function
            values = np.nan
        sums[k] = np.sum((values - before) ** 2), np.sum(values**2)
        before = values
    return sums[1:]
