"""Iterative refinement of least squares, with XᵀWr in extended precision.

A step is θ ← θ + (XᵀWX)⁻¹XᵀWr, for the residual r = y − Xθ. At the solution XᵀWr is zero, so near
it the sum cancels, and the step can be no more accurate than that sum. Forming both r and XᵀWr with
about 75 bits lets the step correct the last digits of θ. Such a number is held in two parts: a
`high` float64, and a `low` one with what rounding took from it.

A `Matrix` gives Z = [1 X y] in blocks of rows, each with the axes (columns, rows). A `residual`
holds the weights on Z's columns that give r: −θ on the predictors, and 1 on the response.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from lsqformula.linalg.block import Block, Combination, Matrix
from lsqformula.linalg.precise import Array, power_of_two_above, product, two_sum
from lsqformula.linalg.solve import Regression

Parts = tuple[Array, Array]  # a sum of a high and a low part, left unevaluated


def polish(regression: Regression, matrix: Matrix) -> Regression:
    """Take one step of refinement for the unpenalised regression of a dense matrix.

    The digits of the step that float64 cannot add to θ are kept in the result's `low`.
    """
    root = regression.root.matrix  # root @ root.T is (XᵀWX)⁻¹
    residual = regression.residual.matrix  # which holds −θ
    step = -root @ (root.T @ gradient(residual, matrix))
    refined, low = two_sum(residual, step)
    return replace(regression, residual=Combination(refined), low=low)


def gradient(residual: Array, matrix: Matrix) -> Array:
    """Return ZᵀWr, where Z is the matrix and r = Z @ `residual`, by reading the rows once.

    This is the gradient of rᵀWr/2. Like `residual`, it has the axes (columns, responses).
    """
    high, low = matrix.reduce(partial(_gradient_of_blocks, residual), _add_parts)
    return high + low


def _gradient_of_blocks(residual: Array, blocks: Iterator[Block]) -> Parts:
    """Sum ZᵀWr over a run of blocks, in two parts."""
    total = np.zeros_like(residual), np.zeros_like(residual)
    for block in blocks:
        high, low = product(residual.T, block.dense)
        if block.weights is not None:
            high = (high + low) * block.weights
            low = np.zeros_like(low)
        total = _add_parts(total, _inner_products(block.dense, high, low))
    return total


def _inner_products(columns: Array, high: Array, low: Array) -> Parts:
    """Return `columns @ (high + low).T` in two parts."""
    high, low = two_sum(high, low)
    # `product` evens out the scales of its right operand's rows; here its columns differ.
    scale = power_of_two_above(high).T
    head, tail = product(columns, high.T / scale)
    return head * scale, tail * scale + columns @ low.T


def _add_parts(a: Parts, b: Parts) -> Parts:
    """Add two numbers in parts, carrying the rounding of the high parts into the low one."""
    high, error = two_sum(a[0], b[0])
    return high, a[1] + b[1] + error
