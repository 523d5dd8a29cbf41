"""Estimates of the rounding error in a design's columns.

A column is aliased if what is left of it, after the earlier ones, is no larger than its own
rounding. That can far exceed float64's epsilon: the data may be float32, or the result of a
cancellation, or a term may itself cancel, as `center(t)` does for a large t.

A design lists a model's columns, and a block is their values on some rows, of the shape (columns,
rows). Aliased means dropped as a linear combination of other columns. A `Batch` is some rows of the
data, which a `Table` holds, and a `Filler` computes the block of a batch.
"""

import numpy as np
import pandas as pd

from lsqformula.data.dtypes import Array, agree_to_nine_digits
from lsqformula.errors import FormulaError
from lsqformula.formula.design import Design
from lsqformula.formula.evaluate import Batch, Table
from lsqformula.formula.expression import Column, Node, column_names
from lsqformula.formula.fill import Filler

_EPS = float(np.finfo(float).eps)
# A column is nearly constant if it varies by less than this share of its size.
_NEARLY_CONSTANT = 1e-7
# The errors in a column can be several times the widest gap between two neighbouring ones.
_GAPS = 4
# Ties that rounding made are tighter than every real gap by at least this factor.
_TIGHTER = 1e-3


def _precisions(design: Design, table: Table) -> dict[str, float]:
    """Return the machine epsilon of each column of data that is stored in less than float64.

    Rounding in a column that feeds several others moves them all together, so it is left out.
    """
    epsilons = {}
    for name, kind in design.kinds.items():
        dtype = table.columns[name].dtype
        if kind == "number" and dtype.kind == "f" and getattr(dtype, "itemsize", 8) < 8:
            epsilons[name] = float(np.finfo(f"f{dtype.itemsize}").eps)
    if epsilons:
        uses = [name for c in design.codings for name in column_names(c.node) * min(c.width, 2)]
        epsilons = {name: eps for name, eps in epsilons.items() if uses.count(name) == 1}
    return epsilons


def _computed_precisions(design: Design, sample: Batch) -> dict[str, float]:
    """Return the relative error of each column whose values show that arithmetic rounded them.

    The sign of that is distinct values that agree to nine digits, as a fee's do if it was computed
    as total - price. In a narrow range chance gives such ties too, but not far tighter ones than
    all the other gaps.
    """
    errors = {}
    for name in (name for name, kind in design.kinds.items() if kind == "number"):
        values = np.unique(sample.evaluate(Column(name)))
        lower, upper = values[:-1], values[1:]
        gaps = upper - lower
        tied = agree_to_nine_digits(lower, upper)
        if tied.all():
            rounded = tied.any() and agree_to_nine_digits(values[0], values[-1])
        else:
            rounded = tied.sum() > 1 and gaps[tied].max() < _TIGHTER * gaps[~tied].min()
        if rounded:
            errors[name] = _GAPS * float((gaps[tied] / np.abs(upper[tied])).max())
    return errors


@np.errstate(all="ignore")
def has_nearly_constant_column(design: Design, sample: Batch) -> bool:
    """Tell whether a column hardly varies. Once shifted, it looks sound even if that is noise."""
    spread = np.ptp(Filler(design)(sample)[0], axis=1)
    size = np.abs(design.shift * design.scale)[: len(spread)]
    return bool(((spread > 0) & (spread < _NEARLY_CONSTANT * size)).any())


def relative_rounding(design: Design, table: Table) -> Array:
    """Return the relative error with which each block column's data is stored."""
    rounding = np.full(design.layout.size, _EPS)
    coarse = _precisions(design, table)
    for piece, start, _ in design.layout.placed if coarse else ():
        names = column_names(*(c.node for c in piece.codings if c.levels is None))
        rounding[start : start + piece.width] = max([_EPS, *(coarse.get(n, 0) for n in names)])
    return rounding


class _Jittered(Table):
    """Some rows, with every number that is not whole moved by its own rounding."""

    def __init__(self, batch: Batch, coarse: dict[str, float]) -> None:
        super().__init__({}, batch.size)
        self._batch = batch
        self._coarse = coarse  # the relative error of each column that has more than float64's
        self._random = np.random.default_rng(0)

    def _numbers(self, node: Node) -> Array:
        """Return the true values, each moved up or down at random by its relative error."""
        values = self._batch.evaluate(node)
        eps = self._coarse.get(node.name, _EPS) if isinstance(node, Column) else _EPS
        return values * (1 + eps * self._random.choice([-1, 1], values.shape) * (values % 1 != 0))

    def example(self, node: Node) -> pd.Series | None:
        """Return the true column, since only its type is asked for."""
        return self._batch.table.example(node)

    def codes(self, node: Node, levels: pd.Index) -> Array:
        """Return the true levels, which rounding does not move."""
        return self._batch.codes(node, levels)


@np.errstate(all="ignore")
def inherited_rounding(design: Design, sample: Batch) -> Array:
    """Estimate the RMS error that each block column inherits from the rounding of its data.

    The columns are computed again from data moved at random by its own rounding, and compared.
    """
    rounding = np.zeros(design.layout.size)
    if sample.size:
        exact = Filler(design)(sample)[0]
        coarse = _computed_precisions(design, sample) | _precisions(design, sample.table)
        jittered = _Jittered(sample, coarse).rows()
        try:
            moves = np.abs(Filler(design)(jittered)[0] - exact)
        except FormulaError:  # a spline that refuses values past its bounds
            return rounding
        # A larger move is a step function crossing its step.
        sizes = np.abs(design.shift * design.scale)[: len(moves)] + np.abs(exact).max(axis=1)
        largest = np.maximum(1e-3 * np.ptp(exact, axis=1), _NEARLY_CONSTANT * sizes)
        moves[~(moves < largest[:, None])] = 0
        rounding[: len(moves)] = np.sqrt((moves**2).mean(axis=1)) / 2
    return rounding
