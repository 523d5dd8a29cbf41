"""Numbers with a long tail: whether to compress them, and whether the response follows that.

The compression is asinh(x / unit), which is log(x) but for a constant once x is a few units. Unlike
log(x), it also has a value for a new row with zero or less. All values here are finite.
"""

import math

import numpy as np

from lsqformula.linalg.precise import Array

_LONG_TAIL = 2.0  # a skewness beyond that of the exponential distribution
_FEWEST_ROWS = 50  # with fewer, one or two far rows would decide which form is straighter


def unit_of(values: Array) -> float | None:
    """Return a round number among the smallest values, or None unless that mends a long tail."""
    skewness = _skewness(values)
    if not skewness > _LONG_TAIL:
        return None
    unit = 10.0 ** math.floor(math.log10(np.quantile(np.abs(values[values != 0]), 0.1)))
    return unit if _skewness(np.arcsinh(values / unit)) < skewness / 2 else None


def is_straighter_compressed(values: Array, unit: float, response: Array) -> bool:
    """Return whether the response is more correlated with the compressed values than the plain."""
    centred = response - response.mean()
    plain = abs(_standardised(values) @ centred)
    compressed = abs(_standardised(np.arcsinh(values / unit)) @ centred)
    return len(values) >= _FEWEST_ROWS and bool(compressed > plain)


def _standardised(values: Array) -> Array:
    values = values / (np.abs(values).max() or 1.0)  # so that their squares stay in range
    return (values - values.mean()) / (values.std() or 1.0)


def _skewness(values: Array) -> float:
    return abs(float(np.mean(_standardised(values) ** 3)))
