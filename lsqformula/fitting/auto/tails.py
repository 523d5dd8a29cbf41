"""Numbers with a long tail: whether to compress them, and whether the response is straight in that.

The compression is asinh(x / unit), which is log(x) but for a constant once x is a few units. Unlike
log(x), it also has a value for a new row with zero or less.
"""

import math
from collections.abc import Sequence

import numpy as np

from lsqformula.linalg.precise import Array

_LONG_TAIL = 2.0  # a skewness beyond that of the exponential distribution
_CONTROLS = 30  # the most other numbers that are allowed for, in judging one


def unit_of(values: Array) -> float | None:
    """Return a round number among the smallest values, or None unless that mends a long tail."""
    finite = values[np.isfinite(values)]
    skewness = _skewness(finite)
    if not skewness > _LONG_TAIL:
        return None
    unit = 10.0 ** math.floor(math.log10(np.quantile(np.abs(finite[finite != 0]), 0.1)))
    return unit if _skewness(np.arcsinh(finite / unit)) < skewness / 2 else None


def straighter_if_compressed(
    numbers: Sequence[Array], units: dict[int, float], response: Array
) -> set[int]:
    """Return the positions of the numbers whose compressed form suits a straight line better.

    `units` has the unit of each number with a long tail, by its position. Both forms of it enter a
    ridge regression, and the one with the larger t statistic wins. The other numbers enter too,
    since a number can look bent by itself when it only goes along with another that is.
    """
    if not units:
        return set()
    target = _standardised(response)
    forms = {i: [numbers[i], np.arcsinh(numbers[i] / unit)] for i, unit in units.items()}
    strengths = [abs(_standardised(values) @ target) for values in numbers]
    controls = np.argsort(np.negative(strengths), kind="stable")[:_CONTROLS]
    columns = {
        i: np.array([_standardised(form) for form in forms.get(i, [numbers[i]])])
        for i in {*controls, *units}
    }
    straighter = set()
    for i in units:
        matrix = np.concatenate([columns[i], *(columns[j] for j in controls if j != i)])
        inverse = np.linalg.inv(matrix @ matrix.T + np.eye(len(matrix)))
        plain, compressed = (inverse[:2] @ (matrix @ target)) ** 2 / inverse.diagonal()[:2]
        if compressed > plain:
            straighter.add(i)
    return straighter


def _standardised(values: Array) -> Array:
    """Return values with mean 0 and variance 1, and with 0 for any that is not finite."""
    is_finite = np.isfinite(values)
    finite = values[is_finite]
    finite = finite / (np.abs(finite).max() or 1.0)  # so that their squares stay in range
    standardised = np.zeros(len(values))
    standardised[is_finite] = (finite - finite.mean()) / (finite.std() or 1.0)
    return standardised


def _skewness(values: Array) -> float:
    return abs(float(np.mean(_standardised(values) ** 3)))
