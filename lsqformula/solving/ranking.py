"""How well a fit ranks successes above failures: the area under the ROC curve (AUC).

It is the chance that a random success has a higher linear predictor than a random failure, with a
tie counted as a half (Hanley and McNeil, 1982).
"""

from typing import NamedTuple

import numpy as np

from lsqformula.linalg.precise import Array

# Past so many rows, linear predictors are rounded to a grid, so that memory stays bounded. Pairs
# that then tie were ranked rightly about half of the time, so the area keeps six digits or so.
_MOST_HELD, _GRID, _FARTHEST = 1 << 19, 2.0**-12, 30.0


class Ranking(NamedTuple):
    """What the AUC needs of some rows, in a form that merges with that of other rows.

    Each of `parts` is a (3, rows) array: the linear predictors, the weights of successes, and the
    weights of failures.
    """

    parts: tuple[Array, ...]

    @classmethod
    def of(cls, linear_predictor: Array, shares: Array, weights: Array) -> "Ranking":
        """Record some rows, whose responses are 0, 1 or the `shares` of successes among trials."""
        return cls((np.stack([linear_predictor, weights * shares, weights * (1 - shares)]),))

    def merge(self, other: "Ranking") -> "Ranking":
        """Return the ranking of the rows of both. If they are too many, sum them on a fine grid."""
        both = Ranking(self.parts + other.parts)
        if sum(part.shape[1] for part in both.parts) <= _MOST_HELD:
            return both
        values, *weights = np.hstack(both.parts)
        cells = np.rint((values.clip(-_FARTHEST, _FARTHEST) + _FARTHEST) / _GRID).astype(np.intp)
        sums = np.stack([np.bincount(cells, weight) for weight in weights])
        used = np.flatnonzero(sums.any(axis=0))
        return Ranking((np.vstack([used * _GRID - _FARTHEST, sums[:, used]]),))

    @property
    def area(self) -> float:
        """The AUC, or NaN unless there are both successes and failures.

        Each success counts the failures below it, and half of those that tie with it.
        """
        values, *weights = np.hstack(self.parts)
        _, ranks = np.unique(values, return_inverse=True)
        successes, failures = (np.bincount(ranks, weight) for weight in weights)
        pairs = successes.sum() * failures.sum()
        return float(successes @ (failures.cumsum() - failures / 2) / pairs) if pairs else np.nan
