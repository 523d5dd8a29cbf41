"""Points at which to draw a term of a model that has no rows, as after `load`.

A saved model knows the levels of its categories and the knots of its curves. The knots lie at
quantiles of the input, so points spread evenly among them are about as dense as the rows were.

A design describes the model matrix. A piece is a term's columns in it, which are products of those
of its codings, one for each factor. A node is an expression, such as the input of a curve.
"""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd

from lsqformula.data import dtypes
from lsqformula.formula.coding import Coding
from lsqformula.formula.design import Design
from lsqformula.formula.expression import Column, Node, describe
from lsqformula.formula.terms.dates import is_parsed
from lsqformula.formula.terms.missing import is_filled, name_of
from lsqformula.formula.terms.smooths import curve_of, has_own_ranges, input_of, is_curve
from lsqformula.linalg.precise import Array
from lsqformula.linalg.smoothing import tensor_product
from lsqformula.results import terms

MOST_LINES = 30  # in one panel
_STEPS = 100, 40  # along a curve, and along each side of a surface


class Input(NamedTuple):
    """What a term is drawn against: numbers, dates, or codes with their levels."""

    name: str
    values: Array
    levels: pd.Index | None = None


class Grid(NamedTuple):
    """Every combination of some values of a term's inputs."""

    design: Design
    term: str
    points: dict[Node, Array]  # each input's numbers, or the codes of its levels

    @classmethod
    def of(cls, design: Design, term: str) -> "Grid | None":
        """Return a term's grid, or None if the model does not know where its inputs lay."""
        codings = terms.codings_of(design, term)
        knots = {  # a straight line takes the range of any curve in its input
            input_of(coding): curve_of(coding.node).knots
            for coding in (*design.codings, *codings)
            if is_curve(coding) and not has_own_ranges(coding)
        }
        counts = {c.node: len(c.levels) for c in codings if c.levels is not None}
        numbers = list(dict.fromkeys(_input_node(c) for c in codings if c.levels is None))
        absorbed = any(piece.term == term for piece in design.absorbed_pieces)
        if (
            any(map(has_own_ranges, codings))
            or any(node not in knots for node in numbers)
            or len(numbers) > (1 if counts else 2)
            or (absorbed and (design.absorbs_random or len(codings) > 1))
        ):
            return None
        return cls(design, term, _points({node: knots[node] for node in numbers}, counts))

    def inputs(self) -> list[Input]:
        """Return the term's inputs at each point, with dates as dates."""
        by_node = {}
        for coding in terms.codings_of(self.design, self.term):
            node = _input_node(coding)
            values = self.points[node]
            if coding.levels is not None:
                by_node[node] = Input(describe(node), values, coding.levels)
            else:
                dated = _is_date(node, self.design)
                by_node[node] = Input(name_of(node), dtypes.dates_at(values) if dated else values)
        return list(by_node.values())

    def columns(self) -> Array:
        """Return the term's columns of the model matrix, of the shape (points, columns)."""
        pieces = (piece for piece in self.design.pieces if piece.term == self.term)
        parts = [p.scale * tensor_product([*map(self._coded, p.codings)]) for p in pieces]
        return np.vstack(parts).T

    def _coded(self, coding: Coding) -> Array:
        """Return one factor's columns, of the shape (columns, points)."""
        values = self.points[_input_node(coding)]
        if coding.matrix is not None:
            return coding.matrix[:, values]
        if coding.levels is not None:
            return (values == np.array(coding.picked)[:, None]).astype(float)
        if is_curve(coding):
            return curve_of(coding.node).columns(values)[coding.picked]
        return values[None]


def _points(knots: dict[Node, tuple[float, ...]], counts: dict[Node, int]) -> dict[Node, Array]:
    """Return each input's values on a grid, given the numbers' knots and the categories' sizes.

    Numbers are spaced as their knots are, so the points are densest where the rows were.
    """
    axes: dict[Node, Array] = {}
    for node, of_node in knots.items():
        shares = np.linspace(0, 1, _STEPS[len(knots) - 1])
        axes[node] = np.interp(shares, np.linspace(0, 1, len(of_node)), of_node)
    for node, count in counts.items():
        axes[node] = np.arange(min(count, MOST_LINES if knots else math.inf), dtype=int)
    mesh = np.meshgrid(*axes.values(), indexing="ij")
    return {node: values.ravel() for node, values in zip(axes, mesh)}


def _input_node(coding: Coding) -> Node:
    return input_of(coding) if is_curve(coding) else coding.node


def _is_date(node: Node, design: Design) -> bool:
    """Return whether an input is a column of dates, or text read as dates."""
    if is_filled(node):
        return _is_date(node.args[0], design)
    return is_parsed(node) or (isinstance(node, Column) and design.kinds[node.name] == "date")
