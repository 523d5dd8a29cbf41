"""A change of basis for each of many regressions, which makes its columns better conditioned.

Each regression is called a system, and systems lie on the last axis of every array.
"""

import numpy as np

from lsqformula.linalg.precise import Array, two_sum


class BasisChange(dict[int, Array]):
    """Replaces some columns xⱼ by zⱼ = xⱼ + Σᵢ wᵢⱼxᵢ, a sum over earlier columns i.

    It maps each such j to its weights, of shape (leading columns used, systems). The span of the
    first k columns does not change, and so neither do the fit and the rank. Column 0 is the
    constant, so a single weight is a shift.
    """

    @classmethod
    def from_matrix(cls, matrix: Array) -> "BasisChange":
        """Read the weights that are not zero from below the diagonal of a (j, i, systems) array."""
        used = {j: np.flatnonzero(row[:j].any(axis=1)) for j, row in enumerate(matrix)}
        return cls({j: matrix[j, : columns[-1] + 1] for j, columns in used.items() if len(columns)})

    def take(self, systems: Array | slice) -> "BasisChange":
        """Return the change of basis for some of the systems. A system may be taken many times."""
        if isinstance(systems, slice):
            return BasisChange({j: weights[:, systems] for j, weights in self.items()})
        return BasisChange({j: weights.take(systems, axis=1) for j, weights in self.items()})

    def apply(self, columns: Array) -> None:
        """Overwrite the x in a (columns, rows) array with their z. Weights broadcast over the rows.

        The terms of z are meant to cancel, so they are summed in about twice the usual precision.
        """
        used = max(map(len, self.values()), default=0)
        split_columns = [_split(column) for column in columns[1:used]]
        for j in sorted(self, reverse=True):
            weights = self[j]
            if len(weights) == 1:
                columns[j] += weights[0]
                continue
            # Heads have 26 bits, so their products are exact. Only the small rest is rounded.
            total, low = two_sum(columns[j], weights[0])
            for weight, column, (head, tail) in zip(weights[1:], columns[1:], split_columns):
                weight_head, weight_tail = _split(weight)
                total, error = two_sum(total, weight_head * head)
                low += error + (weight_head * tail + weight_tail * column)
            np.add(total, low, out=columns[j])

    def undo(self, combinations: Array) -> None:
        """Rewrite linear combinations of the z as combinations of the x, in place.

        The shape is (combinations, columns, systems), and combination k uses no column after k.
        """
        for j in sorted(self):
            later = combinations[j:]
            if j < combinations.shape[1]:
                later[:, : len(self[j])] += later[:, j, None] * self[j]
            else:  # the response, whose weight of one is not stored
                later[:, : len(self[j])] += self[j]


def _split(values: Array) -> tuple[Array, Array]:
    """Split each value exactly into a head of 26 bits and the rest, by Veltkamp's method."""
    head = values * (2.0**27 + 1)
    head -= head - values
    return head, values - head
