"""Linear functions of θ that come from rows: a mean of predictions, a difference, a slope.

A prediction is linear in its row's columns, so a mean of predictions is the prediction at the mean
of the columns. Those are kept as the block has them, shifted, so the fit's accuracy carries over.
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from lsqformula.errors import UnavailableError, listing, warn
from lsqformula.formula.design import Design, Piece
from lsqformula.formula.expression import calls, column_names
from lsqformula.formula.terms import TEMPORAL
from lsqformula.linalg.absorb import LevelWeights
from lsqformula.linalg.block import Block, Combination
from lsqformula.linalg.precise import Array
from lsqformula.results import inference
from lsqformula.results.model import Model
from lsqformula.rows.rows import entangled
from lsqformula.solving import satterthwaite
from lsqformula.solving.covariance import Meat

# A function is undetermined if it misses an aliased column's relation by this share of its terms.
# That is far above the error of a numerical slope, and far below a real departure.
_MISS = 1e-7


def require_predictors(model: Model, what: str) -> None:
    """Refuse a model whose prediction is not a function of each row's own predictors."""
    design = model.estimate.design
    if design.entangled:
        raise entangled(design.entangled[0], what)
    if model.estimate.linearised and any(calls(n, TEMPORAL) for n in design.predictors):
        raise UnavailableError(
            f"{what} has no formula under {model.method}, where a prediction rests on earlier "
            "rows. Use estimate on the coefficients."
        )


def stays_at_zero(piece: Piece, named: Collection[str]) -> bool:
    """Whether a piece is `shrink` effects of groups that the caller did not name.

    Such groups are a sample. A mean over just those seen would leave their spread out of its
    error, and compare the treatments of whole plots by the noise within plots.
    """
    if any(coding.penalised and not coding.shrunk for coding in piece.codings):
        return False  # the curves of s(x, by=g)
    groups = column_names(*(coding.node for coding in piece.codings if coding.shrunk))
    return any(name not in named for name in groups)


class MeanRows(NamedTuple):
    """For each of some cells, a sum or mean of rows."""

    columns: Array  # (cells, block columns)
    offset: Array
    levels: LevelWeights | None = None

    @classmethod
    def summed(
        cls, design: Design, block: Block, offset: Any, cells: Array, count: int
    ) -> "MeanRows":
        """The weighted sums by cell of a block's rows, and of their offsets."""
        size, cells = design.layout.size, cells.astype(np.intp)
        columns = np.zeros((count, size))
        weights = np.ones(len(cells)) if block.weights is None else block.weights
        for position, values in enumerate(block.dense):
            columns[:, position] = np.bincount(cells, weights * values, count)
        for at, values in block.sparse:
            np.add.at(columns, (cells, at), weights if values is None else weights * values)
        levels = None
        if design.absorbed is not None and block.levels is not None:
            entries = weights, (cells, block.levels)
            shape = count, design.absorbed_levels
            levels = LevelWeights.of_matrix(sparse.csr_array(entries, shape))
        return cls(columns, np.bincount(cells, weights * offset, count), levels)


class Linear(NamedTuple):
    """Linear functions of θ, a row for each."""

    values: Array
    loadings: Array  # on the covariance's coordinates
    misses: Array  # how far each is from obeying the relation of each aliased column
    sizes: Array  # and how far it may be
    constant: Array  # its weight on the constant: 1 for a mean, and 0 for a difference or slope
    levels: LevelWeights | None = None

    @classmethod
    def of(cls, model: Model, rows: MeanRows) -> "Linear":
        design, regression = model.estimate.design, model.estimate.regression
        block, constant = Block(rows.columns.T), rows.columns[:, 0]

        def on(combination: Combination) -> Array:
            values = Combination(combination.matrix).of(block, precise=regression.delicate).T
            if combination.offsets is None:
                return values
            if design.effects and regression.absorber is not None:  # at their mean over the rows
                shares = regression.absorber.weights / model.estimate.sums.weight
                return values - np.outer(constant, shares @ combination.offsets)
            return values if rows.levels is None else values - rows.levels.of(combination.offsets)

        values = design.shift[design.layout.targets[0]] * constant - on(regression.residual)[:, 0]
        loadings = np.zeros((len(values), model.estimate.coordinates))
        loadings[:, : len(regression.root)] = on(regression.root)
        if model.estimate.restricted:
            terms = np.abs(rows.columns) @ np.abs(regression.root.matrix)
            loadings = inference.unless_cancelled(loadings, terms)
        sizes = _MISS * np.abs(rows.columns) @ np.abs(regression.null.matrix)
        sizes += np.outer(constant, regression.slack)
        return cls(
            values + rows.offset, loadings, on(regression.null), sizes, constant, rows.levels
        )

    def differences(self, first: Array, second: Array) -> "Linear":
        values, loadings, misses = (part[first] - part[second] for part in self[:3])
        loadings = inference.unless_cancelled(loadings, np.abs(self.loadings[first]))
        if (levels := self.levels) is not None:
            levels = levels._replace(shares=levels.shares[first] - levels.shares[second])
        sizes = self.sizes[first] + self.sizes[second]
        return Linear(values, loadings, misses, sizes, np.zeros(len(values)), levels)


class Estimates(NamedTuple):
    """Linear functions at the fitted θ, without the loadings that their errors came from."""

    values: Array
    errors: Array  # NaN too where the fit has no covariance
    df: Array
    undetermined: Array  # a mask of the functions that the data cannot determine
    broken: Array  # and of the aliased columns whose relations those break
    has_errors: bool

    @classmethod
    def of(cls, model: Model, linear: Linear) -> "Estimates":
        covariance, count = model.covariance, len(linear.values)
        misses: Any = np.abs(linear.misses) > linear.sizes
        lost, variances, df = misses.any(axis=1), np.full(count, np.nan), np.nan
        # Absorbed effects have no robust covariance, and a mean includes theirs.
        has_effects = bool(model.estimate.design.effects) and linear.constant.any()
        has_errors = False
        if covariance is not None and not (has_effects and covariance.kind != "nonrobust"):
            has_errors, variances = True, _variances(model, linear)
            if has_effects:
                variances += covariance.sigma2 / model.estimate.sums.weight
            df = satterthwaite.of_functions(
                model.estimate, covariance, linear.loadings, linear.levels
            )
        values, errors = (np.where(lost, np.nan, v) for v in (linear.values, np.sqrt(variances)))
        return cls(values, errors, np.broadcast_to(df, count), lost, misses.any(axis=0), has_errors)

    @classmethod
    def joined(cls, parts: Sequence["Estimates"]) -> "Estimates":
        values, errors, df, lost, broken, has_errors = zip(*parts)
        by_function = map(np.concatenate, (values, errors, df, lost))
        return cls._make((*by_function, np.any(broken, axis=0), all(has_errors)))


def table(model: Model, found: Estimates, index: pd.Index, alpha: float) -> pd.DataFrame:
    """The functions with their errors; NaN, with a warning, where the data cannot tell."""
    if found.undetermined.any():
        design, broken = model.estimate.design, model.estimate.regression.aliased[found.broken]
        names = [design.names[i] for i in np.flatnonzero(np.isin(design.positions, broken))]
        warn(
            f"The data cannot determine {listing(index[found.undetermined].tolist())}, so the "
            f"result is NaN there. It depends on {listing(names)}, which is aliased, as when a "
            "cell has no rows. Ask about other cells with by= or at=, or drop that term."
        )
    if not found.has_errors:
        return pd.DataFrame({"estimate": found.values}, index)
    return inference.table(found.values, found.errors, found.df, index, alpha)


def _variances(model: Model, linear: Linear) -> Array:
    covariance, levels = model.require_covariance("A standard error"), linear.levels
    if levels is None or not levels.most:
        return covariance.variances(model.estimate, linear.loadings)
    if not inference.has_independent_rows(covariance) and levels.most > 1:
        assert model.estimate.design.absorbed is not None
        raise UnavailableError(
            f"With errors {covariance.kind}, there is no standard error for several levels of "
            f"{model.estimate.design.absorbed.term} together. Hold it at one level with at=, or "
            "use pairs or slopes of another column."
        )

    def under(meat: Meat) -> Array:
        across = None if meat.across is None else levels.of(meat.across)
        assert meat.levels is not None
        mixed = Meat(meat.inner, across, levels.variances(meat.levels))
        return mixed.variances(linear.loadings, slice(None))

    variances = under(covariance.meat)
    if covariance.unknown is not None:
        variances[under(covariance.unknown) > 0] = np.nan
    return np.where(variances < 0, np.nan, variances)
