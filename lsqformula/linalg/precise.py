"""Matrix products with about 75 significant bits, from float64 BLAS alone."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

EPS = float(np.finfo(np.float64).eps)


def product(left: Array, right: Array) -> tuple[Array, Array]:
    """`left @ right` as an unevaluated sum of a high and a low part.

    Each operand is split into a head on a coarse grid and a tail. The heads are so short that
    BLAS multiplies and sums them without error; what involves a tail is small, and so is its
    rounding. Rows of `right` may differ widely in scale.
    """
    bits = (52 - len(right).bit_length()) // 2
    scale = _ceiling(right)
    right_head = _head(right, scale, bits)
    balanced = left * scale.T
    left_head = _head(balanced, _ceiling(balanced), bits) / scale.T
    both = np.vstack([left_head, left - left_head]) @ right_head
    high, low = both[: len(left)], both[len(left) :]
    low += left @ np.subtract(right, right_head, out=right_head)
    return high, low


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded sum and its exact rounding error."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def _ceiling(rows: Array) -> Array:
    largest = np.maximum(rows.max(axis=1, initial=0.0), -rows.min(axis=1, initial=0.0))
    return np.ldexp(1.0, np.frexp(largest)[1])[:, None]


def _head(rows: Array, ceiling: Array, bits: int) -> Array:
    lever = ceiling * 1.5 * 2.0 ** (52 - bits)
    head = rows + lever
    head -= lever
    return head
