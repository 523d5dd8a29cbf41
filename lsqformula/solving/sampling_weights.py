"""The degrees of freedom that unequal sampling weights leave to a robust variance.

Sampling weights say how many members of a population each row stands for, and not how precise it
is. The variance is then a sum of the rows' squared scores (wᵢrᵢxᵢ)², which the few heaviest rows
may dominate. With normal errors of one variance, Satterthwaite's (1946) approximation gives
Σwᵢ²rᵢ² the degrees of freedom (Σw²)² / Σw⁴. That is n for equal weights.
"""

import operator
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from lsqformula.formula.evaluate import Batch
from lsqformula.linalg.precise import Array
from lsqformula.rows.rows import Rows
from lsqformula.solving.covariance import Covariance

_BATCH_ROWS = 65_536


def with_effective_df(covariance: Covariance | None, rows: Rows) -> Covariance | None:
    """Lower the degrees of freedom of an HC covariance to those of the rows' weights."""
    if covariance is None or not covariance.kind.startswith("HC"):
        return covariance
    weights_of = rows.selection.weights_of
    unit = weights_of(rows.sample_rows(1))[0]  # so that fourth powers stay within range

    def task(batches: Iterator[Batch]) -> Array:
        """Return Σw² and Σw⁴ over some batches of rows."""
        sums = np.zeros(2)
        for batch in batches:
            squares = np.square(weights_of(batch) / unit)
            sums += squares.sum(), squares @ squares
        return sums

    second, fourth = rows.reduce(task, operator.add, _BATCH_ROWS)
    return replace(covariance, df=min(covariance.df, float(second**2 / fourth)))
