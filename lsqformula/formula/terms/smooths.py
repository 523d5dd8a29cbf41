"""Penalised splines, whose smoothness the fit chooses by REML: `s` and `ss`.

Each input gives B-splines with knots at its quantiles, and the term's columns are their tensor
products. There are more than the curve needs. Penalties on differences of neighbouring
coefficients keep it smooth, as in the P-splines of Eilers and Marx (1996).

`s` is as in R's mgcv: only curvature is penalised, so its straight line is free, and past the range
of the rows it goes on along its tangent. `ss`, the shrunken smooth, is for prediction: its slope is
penalised too, and past the range it stays at its last value.

A call is bound to s(x, z, w, group, multiplier, k, period, direction), where `by=` gives the group
or the multiplier, and `monotone=` the direction. Each input is learned as a call of `curve`, with
the fields of a `Curve` as its further arguments.

A function in a term's `typed` binds a call: it turns what the user typed into an expression node.

A *coding* is one factor's columns, and a *piece* is all products of some codings' columns.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from lsqformula import limits
from lsqformula.data.dtypes import LABELS, Array
from lsqformula.errors import FormulaError
from lsqformula.formula import expression
from lsqformula.formula.coding import Coding, Piece
from lsqformula.formula.expression import NONE, Call, Const, Node, call, constant_value, describe
from lsqformula.formula.learn_factors import Factor, FactorLearner
from lsqformula.formula.preview import Preview
from lsqformula.formula.terms import Basis, FactorTerm, categories, level_ranges, register, splines
from lsqformula.formula.terms.missing import name_of
from lsqformula.formula.terms.shrink import shrunk_levels, unmarked

# The default number of columns, by the number of inputs: alone, and for each level of `by`.
_COLUMNS = (20, 64, 64)
_COLUMNS_BY_LEVEL = (10, 25, 27)
# Knots are chosen among these quantiles, so that tied values cannot take them all.
_GRID = np.linspace(0, 1, 257)
# A gap between knots counts as within this factor of the median one, or outliers would rule.
_UNEVEN = 300
_DIRECTIONS = {"increasing": 1, "decreasing": -1}


class Curve(NamedTuple):
    """B-splines on some knots. A cyclic curve's last knot is its first again."""

    knots: tuple[float, ...]
    degree: int
    cyclic: bool = False
    cautious: bool = True  # whether it is a curve of `ss`, and not of `s`
    direction: int = 0  # 1 if it must never fall, and −1 if it must never rise

    @classmethod
    def learn(cls, values: Array, period: float | None, columns: int, degree: int) -> "Curve":
        """Choose knots for at most so many B-splines, from sorted values.

        A cyclic curve's knots are evenly spaced. Few distinct values are joined by lines.
        """
        if period:
            return cls(
                expression.frozen(np.linspace(0, period, columns + 1)),
                min(degree, columns - 1),
                True,
            )
        grid = np.unique(values[np.rint(_GRID * (len(values) - 1)).astype(np.intp)])
        if len(grid) == 1:  # as it may be in one fold; the curve is then zero
            grid = np.append(grid, grid + max(abs(grid[0]), 1.0))
        if len(grid) <= columns:
            return cls(expression.frozen(grid), 1)
        degree = min(degree, columns - 1)
        chosen = np.rint(np.linspace(0, len(grid) - 1, columns - degree + 1)).astype(np.intp)
        # A wide gap before outliers gets a knot at each end, or it would flatten its neighbours.
        gap = int(np.diff(grid).argmax())
        if grid[gap + 1] - grid[gap] > (grid[-1] - grid[0]) / 2 and len(chosen) > 4:
            inner = chosen[1:-1]
            if gap > 0:
                inner[max(int(inner.searchsorted(gap, "right")) - 1, 0)] = gap
            if gap + 2 < len(grid):
                inner[min(int(inner.searchsorted(gap + 1)), len(inner) - 1)] = gap + 1
        return cls(expression.frozen(np.unique(grid[chosen])), degree)

    @property
    def width(self) -> int:
        """The number of B-splines."""
        return len(self.knots) - 1 + (0 if self.cyclic else self.degree)

    @property
    def padded(self) -> Array:
        """The knots, with as many more at each end as the degree."""
        if self.cyclic:
            return np.arange(-self.degree, len(self.knots) + self.degree) * self.knots[1]
        return np.array(self.knots[:1] * self.degree + self.knots + self.knots[-1:] * self.degree)

    @property
    def gaps(self) -> Array:
        """The distances between the points at which neighbouring B-splines are centred.

        Those points are the Greville abscissae. As coefficients, they give the straight line x.
        """
        knots = self.padded
        return (knots[1 + self.degree : -1] - knots[1 : self.width]) / self.degree

    def entries(self, x: Array) -> tuple[Array, Array]:
        """Return the columns that are not zero in each row, and their values."""
        if self.cyclic:
            x = x % self.knots[-1]
            columns, values = splines.nonzero_b_splines(x, self.padded, self.degree)
            return columns % self.width, values
        inside = x.clip(self.knots[0], self.knots[-1])
        columns, values = splines.nonzero_b_splines(inside, self.padded, self.degree)
        if not self.cautious and len(outside := np.flatnonzero(x != inside)):
            # The slope at an end is the step between the outermost coefficients, over their gap.
            past = x[outside] - inside[outside]
            for end, neighbour, distance in (0, 1, -past), (-1, -2, past):
                reach = np.maximum(distance, 0) / self.gaps[end]
                values[end, outside] += reach
                values[neighbour, outside] -= reach
        return columns, values

    def columns(self, x: Array) -> Array:
        """Return the whole basis, of the shape (width, rows)."""
        return splines.dense(*self.entries(x), self.width)

    def roughness(self) -> tuple[Array, Array]:
        """Return the matrices D of the penalties ‖Dθ‖² on the first and second derivatives.

        A coefficient is about the curve's value at the mean of its knots, so differences of θ
        stand for derivatives. A straight line has no curvature however the knots are spaced.
        """
        identity = np.eye(self.width)
        if self.cyclic:
            step = np.roll(identity, 1, axis=1) - identity
            return step, step @ step
        relative_gaps = self.gaps[:, None] / np.median(self.gaps)
        gaps = relative_gaps.clip(1 / _UNEVEN, _UNEVEN)
        steps = np.diff(identity, axis=0)
        # The fourth root lies halfway between measuring x as it is, which outliers would
        # dominate, and by its rank.
        first = steps / gaps**0.25
        bends = np.diff(steps / gaps, axis=0)
        spans = gaps[1:] + gaps[:-1]
        if self.cautious:
            return first, bends / np.sqrt(spans)
        # The square root would give ∫f″² exactly. As the only penalty, that smooths the dense end
        # of a skewed x so much that bands there miss the curve.
        second = bends / spans**0.25
        # Clipped gaps make the line x look bent, so project it out of the penalty.
        line = np.append(0.0, relative_gaps.cumsum())
        slope = first @ line
        return first, second - np.outer(second @ line, slope @ first / (slope @ slope))


def is_curve(coding: Coding) -> bool:
    """Return whether a coding holds the B-splines of one input of `s` or `ss`."""
    return expression.term_of(coding.node).name == "curve"


def curve_of(node: Node) -> Curve:
    """Return the B-splines of a learned input."""
    assert isinstance(node, Call)
    return Curve(*map(constant_value, node.args[1:]))


def curves_in(piece: Piece) -> list[Curve]:
    """Return the B-splines of each smooth input of a piece."""
    return [curve_of(coding.node) for coding in piece.codings if is_curve(coding)]


def is_cautious(piece: Piece) -> bool:
    """Return whether a piece holds the shrunken smooth `ss`, which is called cautious.

    Unlike `s`, it is made to predict: REML may shrink its line away too, and it gets no test.
    """
    return any(curve.cautious for curve in curves_in(piece))


def input_of(coding: Coding) -> Node:
    """Return the expression that a curve is a function of, in the units that the user gave."""
    return level_ranges.unscaled(expression.children(coding.node)[0])


def has_own_ranges(coding: Coding) -> bool:
    """Return whether a coding is a curve whose knots lie on each level's own range."""
    return is_curve(coding) and input_of(coding) != expression.children(coding.node)[0]


def extended(node: Node) -> Node:
    """Let a curve go on past its ends, so that it has a derivative there. Other nodes stay."""
    if expression.term_of(node).name != "curve":
        return node
    return call("curve", expression.children(node)[0], *curve_of(node)._replace(cautious=False))


def shape_of(inputs: int, by_level: bool, k: int | None = None) -> tuple[int, int]:
    """Return the most columns for each input of a smooth of at most k in all, and their degree."""
    k = k or (_COLUMNS_BY_LEVEL if by_level else _COLUMNS)[inputs - 1]
    columns = max(size for size in range(1, k + 1) if size**inputs <= k)
    return columns, 3 if inputs == 1 else 2  # a row of cubic products would have too many entries


def _typed_smooth(
    function: str,
    data: Preview,
    x: Node,
    z: Node = NONE,
    w: Node = NONE,
    *,
    by: Node = NONE,
    k: Node = NONE,
    period: Node = NONE,
    monotone: Node = NONE,
) -> Node:
    """Bind s(x, ...) or ss(x, ...): check what the user typed, and return its node."""
    inputs = [x, *(node for node in (z, w) if node != NONE)]
    for node in inputs:
        if isinstance(node, Const):
            raise FormulaError(
                f"{function}() takes columns. To cap its size, name the option: k=10."
            )
        if categories.is_marked(node) or data.kind(node) in LABELS:
            name = describe(unmarked(node))
            raise FormulaError(
                f"{function}() needs numbers, but {name} is a category. Write shrink({name}) for "
                f"its effects, or {function}(x, by={name}) for a curve for each level."
            )
    if len(set(inputs)) < len(inputs):
        raise FormulaError(f"{function}() has the same input twice. Remove one.")
    if k != NONE:
        expression.count_of(k, "k", 2 ** len(inputs))
    is_positive = expression.is_number(period) and 0 < constant_value(period) < np.inf
    if period != NONE and not is_positive:
        raise FormulaError("period= must be a positive number, such as 24 for the hour of the day.")
    group, multiplier = (by, NONE) if by == NONE or _has_levels(data, by) else (NONE, by)
    direction = _direction(monotone, len(inputs), period)
    return call(function, x, z, w, unmarked(group), multiplier, k, period, direction)


def _direction(monotone: Node, inputs: int, period: Node) -> int:
    """Return the sign that `monotone=` gives a curve's slope, or 0 without that option."""
    if monotone == NONE:
        return 0
    word = monotone.value if isinstance(monotone, Const) else None
    if not isinstance(word, str) or word not in _DIRECTIONS:
        raise FormulaError("monotone= must be 'increasing' or 'decreasing', in quotes.")
    if inputs > 1:
        raise FormulaError("monotone= takes a curve of one input. Give each input its own term.")
    if period != NONE:
        raise FormulaError("A curve that repeats cannot be monotone. Drop period= or monotone=.")
    return _DIRECTIONS[word]


def _has_levels(data: Preview, by: Node) -> bool:
    """Return whether `by` asks for a curve for each level, and not for one that multiplies it."""
    if isinstance(by, Const):
        raise FormulaError("by= takes a column, without quotes.")
    if categories.is_marked(by) or data.kind(by) in LABELS:
        return True
    example = data.example(by)
    if example is not None and example.dtype.kind in "iu":
        name = describe(by)
        raise FormulaError(
            f"{name} holds whole numbers, which may be codes or amounts. Write by=C({name}) for a "
            f"curve for each value, or s(...):{name} for one curve that multiplies it."
        )
    return example is not None and example.dtype.kind == "b"


def _smooth_factor(name: str, node: Call, learner: FactorLearner) -> Factor:
    """Code s(): a curve for each input, times any levels or multiplier that `by=` gave."""
    inputs = [x for x in node.args[:3] if x != NONE]
    group, multiplier, k, period, direction = node.args[3:]
    cautious = node.function == "ss"
    columns, degree = shape_of(len(inputs), group != NONE, constant_value(k))
    codings = []
    for i, x in enumerate(inputs):
        cycle = constant_value(period) if i == 0 else None
        has_ranges = group != NONE and not cautious and not cycle
        scaled = level_ranges.learn(x, group, learner) if has_ranges else x
        curve = Curve.learn(learner.statistics(scaled).sorted_sample(), cycle, columns, degree)
        curve = curve._replace(cautious=cautious, direction=constant_value(direction))
        learned = call("curve", scaled, *curve)
        picks = np.arange(curve.width)
        fields = [str(pick + 1) for pick in picks]
        label = name if i == 0 else name_of(x)
        codings.append(Coding(learner.expressions.shared(learned), label, picks, fields))
    if group != NONE:
        codings.append(shrunk_levels(group, describe(group), learner))
    if multiplier != NONE:
        codings.append(Coding(multiplier, name_of(multiplier)))
    return Factor(tuple(codings))


def _is_small(node: Call) -> bool:
    """Return whether a curve that was read from a file is within the limits."""
    knots, degree, *_ = curve_of(node)
    return degree in (1, 2, 3) and 1 < len(knots) <= limits.BASIS_COLUMNS + 1


register(
    *(
        FactorTerm(
            function,
            typed={function: partial(_typed_smooth, function)},
            reads=3,
            factor=_smooth_factor,
            factor_learns=True,
            categories=(3,),
            penalty=lambda _: (),  # its curves have them
        )
        for function in ("s", "ss")
    ),
    Basis(
        "curve",
        shown="{0}",
        compute=lambda x, *curve: Curve(*curve).columns(x),
        sparse=lambda x, *curve: Curve(*curve).entries(x),
        penalty=lambda coding: curve_of(coding.node).roughness(),
        check=_is_small,
    ),
)
