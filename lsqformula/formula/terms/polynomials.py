"""`poly`: orthonormal polynomials as in R, or plain powers with raw=True.

Polynomials that are orthonormal on the rows used satisfy a three-term recurrence,

    βₖ₊₁·pₖ₊₁(x) = (x - αₖ)·pₖ(x) - βₖ·pₖ₋₁(x),

so its `centres` α and `norms` β are all that a fit learns and saves.

A node is an expression tree of columns, constants and calls, and a `Term` describes one function.
To bind a call is to turn what the user typed into a node, given a `Preview` of the data's types.
To learn it is to fix its constants from the `Statistics` of a column on the fitted rows.

A basis is an array of the shape (columns, rows). A block is some rows of one pass over the data.
"""

import math
from itertools import takewhile
from typing import Any

import numpy as np

from lsqformula import limits
from lsqformula.data.dtypes import Array
from lsqformula.errors import DataError, FormulaError, check_limit, whole_number
from lsqformula.formula import expression
from lsqformula.formula.coding import Coding
from lsqformula.formula.expression import ONE, Call, Const, Node, call, constant_value
from lsqformula.formula.learn_factors import Factor, FactorLearner
from lsqformula.formula.preview import Preview
from lsqformula.formula.scanning import not_finite_error
from lsqformula.formula.statistics import Statistics
from lsqformula.formula.terms import Basis, FactorTerm, register

_RULE_POINTS = 2_048  # a block with no more distinct values than this is its own quadrature rule


def checked_degree(degree: Any, least: int = 1) -> int:
    """Return the degree of a polynomial or spline as an integer within its limits."""
    degree = whole_number(degree, "The degree", least)
    check_limit(degree, limits.DEGREE, "The degree is {}", "A spline bends as much with less.")
    return int(degree)


def _typed(
    _: Preview, x: Node, *more: Node, degree: Node = ONE, raw: Node = expression.ZERO
) -> Node:
    """Bind poly(x, 2), or poly(x, z, degree=2) for the products of up to that total degree."""
    columns = [x, *takewhile(lambda node: not isinstance(node, Const), more)]
    settings = more[len(columns) - 1 :]
    if len(settings) > 2:
        raise FormulaError("poly() takes columns, then degree and raw.")
    degree = settings[0] if settings else degree
    raw = settings[1] if len(settings) == 2 else raw
    bases = [call("poly", column, degree, bool(constant_value(raw))) for column in columns]
    if len(bases) == 1:
        return bases[0]
    count = math.comb(checked_degree(constant_value(degree)) + len(bases), len(bases)) - 1
    check_limit(count, limits.BASIS_COLUMNS, "It has {} columns", "Lower the degree.")
    return call("polym", int(constant_value(degree)), *bases)


def _exponents(degree: int, count: int) -> list[tuple[int, ...]]:
    """List the powers of `count` variables that sum to at most the degree, the first fastest."""
    if not count:
        return [()]
    return [(*rest, k) for k in range(degree + 1) for rest in _exponents(degree - k, count - 1)]


def _products(degree: int, *bases: Array) -> Array:
    """Multiply the variables' polynomials, for each set of `_exponents` but all zeros."""
    factors = ([b[k - 1] for b, k in zip(bases, e) if k] for e in _exponents(degree, len(bases)))
    return np.array([np.prod(columns, axis=0) for columns in factors if columns])


def _product_labels(node: Call, _: int) -> list[str]:
    """Name each product by its variables' degrees, as R does: "1.0", "2.0", "0.1"."""
    exponents = _exponents(constant_value(node.args[0]), len(node.args) - 1)
    return [".".join(map(str, powers)) for powers in exponents[1:]]


def _few_products(node: Call) -> bool:
    """Return whether a product of polynomials that was read from a file is within the limits."""
    count = len(node.args) - 1
    if not expression.at_most(0, limits.DEGREE)(node):
        return False
    return math.comb(constant_value(node.args[0]) + count, count) <= limits.BASIS_COLUMNS + 1


def _learn(x: Statistics, degree: Any, raw: bool) -> Node:
    """Return the call that computes poly() on any rows: plain powers, or a learned recurrence."""
    degree = checked_degree(degree)
    if raw:
        return call("powers", x.node, degree, 0.0, 1.0)
    return call("orthogonal", x.node, *expression.frozen(_recurrence(x, degree)))


def _is_raw(node: Call) -> bool:
    """Return whether poly() has raw=True, and so learns nothing from the rows."""
    return node.args[2] == Const(True)


def _factor(name: str, node: Call, learner: FactorLearner) -> Factor:
    """Code poly() as a whole factor.

    All polynomials of one variable share one basis, of the highest degree among them, so that a
    search over degrees computes it once.
    """
    x, degree, raw = node.args
    family = [other for other in learner.calls_of("poly") if other.args[::2] == (x, raw)]
    highest = max(checked_degree(constant_value(other.args[1])) for other in family)
    if _is_raw(node) and all(map(learner.may_shift, family)):
        learned = _centred_powers(learner.statistics(x), highest)
    else:
        learned = learner.expressions.learned(call("poly", x, highest, raw))
    picks = np.arange(checked_degree(constant_value(degree)))
    labels = picks if constant_value(raw) else picks + 1  # as formulaic numbers them
    coding = Coding(learner.expressions.shared(learned), name, picks, list(map(str, labels)))
    return Factor((coding,))


def _centred_powers(x: Statistics, degree: int) -> Node:
    """Return the powers of (x - centre) / scale, which are far better conditioned than those of x.

    The centre is near the median and has few bits, and the scale is a power of 2, so that neither
    step adds rounding. The fit converts the coefficients back.
    """
    values = x.first_values()
    low, middle, high = np.quantile(values, [0.25, 0.5, 0.75]) if len(values) else np.zeros(3)
    grid = 2.0 ** np.floor(np.log2(high - low) - 2) if high > low else 0.0
    centre = np.round(middle / grid) * grid if grid else middle
    reach = np.abs(values - centre).max(initial=0.0)
    return call("powers", x.node, degree, float(centre), float(2.0 ** np.frexp(reach)[1]))


def shift_of(node: Node) -> tuple[float, float] | None:
    """Return the centre and scale of a learned raw polynomial, or None for any other node."""
    if not (isinstance(node, Call) and node.function == "powers"):
        return None
    return constant_value(node.args[2]), constant_value(node.args[3])


def _powers(x: Array, degree: int, centre: float, scale: float) -> Array:
    """Return t, t², ... for t = (x - centre) / scale."""
    out = np.empty((degree, len(x)))
    np.divide(x - centre, scale, out=out[0])
    for k in range(1, degree):
        np.multiply(out[k - 1], out[0], out=out[k])
    return out


def _orthogonal(x: Array, centres: tuple[float, ...], norms: tuple[float, ...]) -> Array:
    """Evaluate the orthonormal polynomials p₁, p₂, ... by their three-term recurrence."""
    out = np.empty((len(centres), len(x)))
    before: Any = 0.0
    current: Any = 1 / norms[0]
    for row, centre, norm, next_norm in zip(out, centres, norms, norms[1:]):
        np.subtract(x, centre, out=row)
        row *= current
        row -= norm * before
        row /= next_norm
        before, current = current, row
    return out


def _recurrence(x: Statistics, degree: int) -> tuple[Array, Array]:
    """Return the centres and norms of the recurrence, from one pass.

    Each block is condensed into a quadrature rule that sums polynomials as its rows do. Stieltjes'
    procedure then runs on the points of all the rules together.
    """
    sample = x.first_values()
    origin = (
        float(np.median(sample)) if len(sample) else 0.0
    )  # keeps a large offset out of the sums

    def condense(values: Array) -> tuple[int, Array, Array]:
        finite = np.isfinite(values)
        spoiled = len(values) - int(np.count_nonzero(finite))
        return spoiled, *_quadrature((values[finite] if spoiled else values) - origin, degree + 1)

    spoiled, *rules = zip(*x.gather(condense))
    if any(spoiled):
        raise not_finite_error(sum(spoiled))
    nodes, weights = map(np.concatenate, rules)
    if len(np.unique(nodes)) <= degree:
        raise DataError(
            f"Degree {degree} needs at least {degree + 1} distinct values. Lower the degree."
        )
    centres, norms = stieltjes(nodes, weights, degree + 1)
    if not np.isfinite([centres, norms]).all():
        raise DataError("Its values are too large for their squares. Rescale the column.")
    return centres[:-1] + origin, norms


def _quadrature(x: Array, size: int) -> tuple[Array, Array]:
    """Return a few points and weights on which polynomials below degree 2·size sum as they do on x.

    Few distinct values serve as they are, with their counts. Otherwise it is the Gauss rule, from
    the eigenvectors of the recurrence's tridiagonal matrix (Golub and Welsch, 1969).
    """
    if len(x) <= _RULE_POINTS or len(np.unique(x[:_RULE_POINTS])) <= 8 * size:
        values, counts = np.unique(x, return_counts=True)
        if len(values) <= _RULE_POINTS:
            return values, counts.astype(float)
    centres, norms = stieltjes(x, np.ones(len(x)), size)
    nodes, vectors = np.linalg.eigh(np.diag(centres) + np.diag(norms[1:], -1))
    return nodes, len(x) * vectors[0] ** 2


@np.errstate(all="ignore")
def stieltjes(x: Array, weights: Array, size: int) -> tuple[Array, Array]:
    """Return the centres and norms for weighted points, by Stieltjes' procedure.

    Each of `size` polynomials is made from the last two by the recurrence, and scaled to unit norm
    under the weights. αₖ is the weighted mean of x under pₖ², and βₖ the norm before scaling.
    """
    centres, norms = np.empty(size), np.empty(size)
    before = np.zeros(len(x))
    current = np.sqrt(weights)  # each polynomial is held times the roots of the weights
    for k in range(size):
        norms[k] = np.sqrt(current @ current)
        current *= 1 / norms[k]
        following = x * current
        following -= norms[k] * before
        centres[k] = following @ current
        following -= centres[k] * current
        before, current = current, following
    return centres, norms


register(
    FactorTerm(
        "poly",
        typed=dict.fromkeys(("poly", "polym"), _typed),
        learn=_learn,
        is_fixed=_is_raw,
        affine=True,
        factor=_factor,
        outermost=False,
    ),
    Basis("orthogonal", compute=_orthogonal),
    Basis("polym", compute=_products, labels=_product_labels, check=_few_products),
    Basis(
        "powers",
        compute=_powers,
        labels=lambda _, count: list(map(str, range(count))),
        check=expression.at_most(1, limits.DEGREE),
    ),
)
