"""The last digits: a step of iterative refinement with Xᵀr in extended precision."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from lsqformula.linalg.block import Block, Combination, Matrix
from lsqformula.linalg.precise import Array, product, two_sum
from lsqformula.linalg.solve import Regression

Parts = tuple[Array, Array]  # a sum of a high and a low part, left unevaluated


def polish(regression: Regression, matrix: Matrix) -> Regression:
    """Refine the unpenalised regression of a dense matrix, keeping digits beyond float64."""
    root, residual = regression.root.matrix, regression.residual.matrix
    residual, low = two_sum(residual, -root @ (root.T @ gradient(residual, matrix)))
    return replace(regression, residual=Combination(residual), low=low)


def gradient(residual: Array, matrix: Matrix) -> Array:
    """ZᵀWr, where Z is the matrix and r = Z @ residual. It nearly cancels at a solution."""
    high, low = matrix.reduce(partial(_gradient, residual), add_parts)
    return high + low


def inner_products(columns: Array, high: Array, low: Array) -> Parts:
    """Each row of `columns` times each row of `high + low`, in two parts."""
    high, low = two_sum(high, low)
    # `product` evens out the scales of its right operand's rows; here the columns' differ.
    scale = np.ldexp(1.0, np.frexp(np.abs(high).max(axis=1, initial=0.0))[1])
    head, tail = product(columns, high.T / scale)
    return head * scale, tail * scale + columns @ low.T


def add_parts(a: Parts, b: Parts) -> Parts:
    high, error = two_sum(a[0], b[0])
    return high, a[1] + b[1] + error


def _gradient(residual: Array, blocks: Iterator[Block]) -> Parts:
    total = np.zeros_like(residual), np.zeros_like(residual)
    for block in blocks:
        high, low = product(residual.T, block.dense)
        if block.weights is not None:
            high, low = (high + low) * block.weights, np.zeros_like(low)
        total = add_parts(total, inner_products(block.dense, high, low))
    return total
