"""The mean of a response whose transform was fitted, by Duan's (1983) smearing.

Undoing log(y) gives the median of y, which is below its mean. The mean is the average of the undone
value over every residual: exp(ŷ + r). The residuals are stood in for by their Gauss quadrature, a
few weighted points with the same leading moments. So nothing of any one row is kept, and the
average of a smooth function loses no digit that matters.

Duan's average assumes that the residuals have one distribution at every prediction. Under a
logarithm, totals can be a third off where they do not. So if its total over the fitted rows clearly
misses the observed one, the points are all moved by the amount that makes the two equal.

A block is some rows of the design matrix, and a batch is the same rows of the data.
"""

from collections.abc import Callable, Iterator
from functools import reduce

import numpy as np
from scipy.linalg import eigh_tridiagonal

from lsqformula.errors import UnavailableError
from lsqformula.formula import expression
from lsqformula.formula.evaluate import Batch
from lsqformula.formula.expression import Call, Node
from lsqformula.formula.terms.polynomials import stieltjes
from lsqformula.linalg.block import Block
from lsqformula.linalg.precise import Array
from lsqformula.solving import rowwise
from lsqformula.solving.estimate import Estimate
from lsqformula.solving.problem import Problem

# So many points match 31 moments. Fewer rows get fewer, lest the points be their own residuals.
_POINTS, _ROWS_A_POINT = 16, 3
_LOG_OF_BASE = {"log": 1.0, "log1p": 1.0, "log2": np.log(2), "log10": np.log(10)}
_CLEAR_MISS = 2  # standard errors of the observed total


def residual_quadrature(estimate: Estimate, problem: Problem) -> Array:
    """Return the points and weights, as two rows, that stand for a fit's weighted residuals."""
    residuals = rowwise.residuals(estimate)
    count = min(_POINTS, estimate.sums.rows // _ROWS_A_POINT + 1)

    def merge(first: Array, second: Array) -> Array:
        """Condense two quadratures into one with the same moments as both together."""
        points, weights = np.hstack([first, second])
        return _gauss_quadrature(points, weights, count)

    def of_block(block: Block, batch: Batch) -> Array:
        weights = np.ones(batch.size) if block.weights is None else block.weights
        return _gauss_quadrature(residuals(block, batch)[0], weights, count)

    def task(pairs: Iterator[tuple[Block, Batch]]) -> Array:
        return reduce(merge, (of_block(*pair) for pair in pairs))

    points, weights = problem.reduce_pairs(task, merge)
    weights = weights / weights.sum()
    return np.stack([points + _shift_to_total(estimate, problem, points, weights), weights])


@np.errstate(all="ignore")
def _shift_to_total(estimate: Estimate, problem: Problem, points: Array, weights: Array) -> float:
    """Return what to add to the residuals of log(y) so that the means total Σwy, or else 0.

    Duan's mean of a row is m = S·exp(ŷ), where S is the mean of exp(r). The shift is log(Σwy/Σwm),
    if Σw(y − m) is clearly not zero beside its standard error √Σw²(y − m)².
    """
    response = estimate.design.responses[0].node
    if not (isinstance(response, Call) and response.function in _LOG_OF_BASE):
        return 0.0
    log_of_base = _LOG_OF_BASE[str(response.function)]
    factor = weights @ np.exp(log_of_base * points)
    residuals = rowwise.residuals(estimate)

    @np.errstate(all="ignore")
    def sums(block: Block, batch: Batch) -> Array:
        observed = np.exp(log_of_base * batch.evaluate(response))
        observed *= 1.0 if block.weights is None else block.weights
        means = factor * observed * np.exp(-log_of_base * residuals(block, batch)[0])
        return np.array([observed.sum(), means.sum(), np.square(observed - means).sum()])

    def task(pairs: Iterator[tuple[Block, Batch]]) -> Array:
        return reduce(np.add, (sums(*pair) for pair in pairs))

    add: Callable[[Array, Array], Array] = np.add
    observed, expected, variance = problem.reduce_pairs(task, add)
    misses = (observed - expected) ** 2 > _CLEAR_MISS**2 * variance
    return float(np.log(observed / expected) / log_of_base) if misses else 0.0


def _gauss_quadrature(values: Array, weights: Array, count: int) -> Array:
    """Return up to `count` points and weights with the first 2·count − 1 moments of some values.

    The recurrence of their orthogonal polynomials is a tridiagonal matrix, whose eigenvalues are
    the points (Golub and Welsch, 1969).
    """
    if len(values) <= count:
        return np.stack([values, weights])
    centres, norms = stieltjes(values, weights, count)
    # With few distinct values, the recurrence ends early, at a norm of zero.
    size = 1 + np.cumprod(norms[1:] > 1e-12 * np.abs(values).max()).sum()
    points, vectors = eigh_tridiagonal(centres[:size], norms[1:size])
    return np.stack([points, weights.sum() * vectors[0] ** 2])


def require_a_mean(name: str, inverse: Node, value: Node) -> None:
    """Refuse a back-transform with a pole, such as that of 1/y, whose average is erratic."""
    for part in expression.walk(inverse):
        if not (isinstance(part, Call) and part.function in ("divide", "power")):
            continue
        last = part.args[1]
        divides = value in expression.walk(last)
        if divides or (part.function == "power" and expression.constant_value(last) < 0):
            raise UnavailableError(
                f"Undoing {name} divides by the prediction, which leaves no stable mean. Use "
                "original=True for the median, or fit the response itself with family='gamma'."
            )
