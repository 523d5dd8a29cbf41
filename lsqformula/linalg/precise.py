"""Matrix products with about 75 significant bits, from float64 BLAS alone.

A residual is a small difference of large terms, so float64 loses its digits just where the solver
needs them. The functions here return a result as an unevaluated sum `high + low` of two float64
arrays, in which `low` holds most of what rounding would have lost.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

EPS = float(np.finfo(np.float64).eps)


def product(left: Array, right: Array) -> tuple[Array, Array]:
    """Return `left @ right` as a high and a low part.

    This is one level of the error-free splitting of Ozaki, Ogita, Oishi and Rump (2012). Each
    operand is split into a head and a tail, L = L₁ + L₂ and R = R₁ + R₂, so that

        L·R = L₁R₁ + (L₂R₁ + L·R₂).

    The heads have so few bits that BLAS multiplies and sums them without error, which gives the
    high part. The low part is small, and so is its rounding. The rows of `right` may differ widely
    in scale.
    """
    # A sum of n products of two heads needs 2·bits + log₂n bits, which must fit in a float64.
    bits = (52 - len(right).bit_length()) // 2
    scale = power_of_two_above(right)
    right_head = _leading_bits(right, scale, bits)
    # Moving the scales of right's rows onto left's columns puts all terms of a sum on one grid.
    balanced = left * scale.T
    left_head = _leading_bits(balanced, power_of_two_above(balanced), bits) / scale.T
    both = np.vstack([left_head, left - left_head]) @ right_head
    high, low = both[: len(left)], both[len(left) :]
    right_tail = np.subtract(right, right_head, out=right_head)
    low += left @ right_tail
    return high, low


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """Return the rounded sum a + b and its exact rounding error, by Knuth's TwoSum."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def power_of_two_above(rows: Array) -> Array:
    """Return, as a column, the least power of two above each row's largest magnitude."""
    largest = np.maximum(rows.max(axis=1, initial=0.0), -rows.min(axis=1, initial=0.0))
    return np.ldexp(1.0, np.frexp(largest)[1])[:, None]


def _leading_bits(rows: Array, ceiling: Array, bits: int) -> Array:
    """Round each row to a multiple of its `ceiling` · 2⁻ᵇⁱᵗˢ.

    Adding a large number pushes the lower bits off the end of the float, and subtracting it again
    is exact.
    """
    large = ceiling * 1.5 * 2.0 ** (52 - bits)
    head = rows + large
    head -= large
    return head
