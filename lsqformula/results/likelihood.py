"""The normal log-likelihood of a least squares fit, and the information criteria AIC and BIC.

A row with the weight w is taken to have the error variance σ²/w. Arguments that are typed `Any`
may be numbers, or arrays with an entry for each of several candidate models.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from lsqformula.formula.evaluate import Batch
from lsqformula.rows.rows import Rows

_BATCH_ROWS = 65_536


@np.errstate(divide="ignore")
def likelihood(ssr: Any, rows: int, rank: Any, log_weights: float) -> tuple[Any, Any, Any]:
    """Return the normal log-likelihood ℓ at its maximum σ² = Σwr²/n, with AIC and BIC.

    `ssr` is Σwr², `rows` is n and `log_weights` is Σ log w, and

        ℓ = −n/2·(log(2π·Σwr²/n) + 1) + Σ log w / 2.

    The criteria count `rank` parameters. They do not count σ², as in statsmodels.
    """
    llf = -rows / 2 * (np.log(2 * np.pi * np.asarray(ssr) / rows) + 1) + log_weights / 2
    return criteria(llf, rank, rows)


def criteria(llf: Any, parameters: Any, rows: int) -> tuple[Any, Any, Any]:
    """Return a log-likelihood ℓ with AIC = 2k − 2ℓ and BIC = k·log n − 2ℓ, for k parameters."""
    return llf, 2 * parameters - 2 * llf, math.log(rows) * parameters - 2 * llf


def log_weights(rows: Rows) -> float:
    """Return Σ log w, which the likelihood of a weighted fit needs, by reading the rows once."""
    weights = rows.selection.weights
    if weights is None:
        return 0.0

    def sum_logs(batches: Iterator[Batch]) -> float:
        return float(sum(np.log(batch.evaluate(weights)).sum() for batch in batches))

    return rows.reduce(sum_logs, float.__add__, _BATCH_ROWS)
