"""The columns of any candidate term, made from the inputs' values on the rows of the search.

An input is an expression that terms are made of, and an effect is the term for some inputs. A set
of columns is an array of the shape (columns, rows). A margin is one input's basis in a tensor
product, in which its penalties are diagonal: see linalg/smoothing.py.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from lsqformula.fitting.auto.inputs import Effect, Input
from lsqformula.formula.design import ABSORBED_LEVELS
from lsqformula.formula.expression import children
from lsqformula.formula.formula import Formula
from lsqformula.formula.learn import Learner
from lsqformula.formula.terms.smooths import Curve
from lsqformula.linalg import smoothing
from lsqformula.linalg.precise import Array
from lsqformula.rows.rows import Rows

# A sketch is the few smoothest of so many quadratic B-splines.
_SKETCH, _SKETCH_SHAPE = 4, (8, 2)


class TermColumns:
    """The inputs' values on the rows of the search, from which any term's columns are made.

    The formula's first penalised terms must be the inputs' main effects, in their order.
    """

    def __init__(self, inputs: Sequence[Input], formula: Formula, rows: Rows) -> None:
        learner = Learner([formula], rows)
        self.batch = learner.scan.sample_rows(rows.head.size)
        self.weights = rows.selection.weights_of(self.batch)
        self.response = self.batch.evaluate(formula.responses[0].node)
        self.values: dict[Input, Array] = {}  # numbers or codes, with the missing ones filled in
        self._curves: dict[tuple[Input, int, int], Curve] = {}
        self._distinct: dict[Input, int] = {}
        self._sketches: dict[Input, Array] = {}
        pieces = (piece for piece in learner.design(formula, "sparse").pieces if piece.penalised)
        for x, piece in zip(inputs, pieces):
            coding = piece.codings[0]
            if x.curve:
                self.values[x] = self.batch.evaluate(children(coding.node)[0])
            else:
                self.values[x] = coding.codes(self.batch)
            if x.codes:
                self.values[x.codes] = np.unique(self.values[x], return_inverse=True)[1]

    def distinct(self, x: Input) -> int:
        """Count an input's distinct values, or its levels."""
        if x not in self._distinct:
            values = self.values[x]
            self._distinct[x] = len(np.unique(values)) if x.curve else int(values.max()) + 1
        return self._distinct[x]

    def width(self, effect: Effect) -> int:
        """Count the coefficients that an effect's term would have."""
        return math.prod(
            self._curve(x, *effect.shape).width if x.curve else self.distinct(x)
            for x in effect.inputs
        )

    def total_width(self, mains: Iterable[Effect]) -> int:
        """Count some main effects' columns. The largest category needs none, if it is absorbed."""
        widths = list(map(self.width, mains))
        return sum(widths) - max((width for width in widths if width >= ABSORBED_LEVELS), default=0)

    def of(self, effect: Effect) -> tuple[Array, Array]:
        """Return an effect's columns, and its diagonal penalties as (penalties, columns)."""
        columns, curvatures = zip(*(self._margin(x, *effect.shape) for x in effect.inputs))
        products = smoothing.tensor_product(columns).astype(np.float32, copy=False)
        return products, smoothing.penalty_diagonals(curvatures)

    def sketch(self, x: Input) -> Array:
        """Return a few columns that show the broad shape of an input's effect."""
        if x not in self._sketches:
            columns = self._margin(x, *_SKETCH_SHAPE)[0][: _SKETCH if x.curve else None]
            self._sketches[x] = columns.astype(np.float32)
        return self._sketches[x]

    def _curve(self, x: Input, columns: int, degree: int) -> Curve:
        """Return the B-splines that `ss` would give an input, with at most so many columns."""
        if (key := (x, columns, degree)) not in self._curves:
            self._curves[key] = Curve.learn(np.sort(self.values[x]), x.period, columns, degree)
        return self._curves[key]

    def _margin(self, x: Input, columns: int, degree: int) -> tuple[Array, Array]:
        """Return an input's columns as a margin of a tensor product, and their curvatures."""
        if not x.curve:
            levels = np.arange(self.distinct(x))
            return self.values[x] == levels[:, None], np.zeros(len(levels))
        curve = self._curve(x, columns, degree)
        splines = curve.columns(self.values[x])
        basis, curvature = smoothing.Margin.of_curve(*curve.roughness(), splines.sum(axis=1))
        return (basis.T @ splines).astype(np.float32), curvature
