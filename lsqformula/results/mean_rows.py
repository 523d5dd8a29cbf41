"""Estimates and standard errors for averages of predictions, their differences, and slopes.

The linear predictor is linear in a row's columns, so its average over some rows is its value at
their average row. Those rows keep the centring of the fit's blocks (runs of rows of the design
matrix), so its accuracy carries over. A result is estimable only if its row is orthogonal to the
null vector of every aliased column. A result that is not linear in θ, as under a family, has its
gradient in place of that row, which is the delta method.

The coordinates of a fit are orthonormal combinations of its columns, in which XᵀWX is the identity.
The fit's `root` is the matrix that turns its columns into them. A linear function of the
coefficients θ has loadings, which are its weights on those coordinates. An absorbed category has no
columns: the mean of each of its levels is subtracted instead. A piece is the columns of one term,
and a cell is one row of the result.
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from lsqformula.errors import OptionError, UnavailableError, listing, one_of, warn
from lsqformula.formula.coding import Piece
from lsqformula.formula.design import Design
from lsqformula.formula.expression import calls, column_names
from lsqformula.formula.terms import TEMPORAL
from lsqformula.linalg.absorb import LevelWeights
from lsqformula.linalg.block import Block, Combination
from lsqformula.linalg.precise import Array
from lsqformula.results import prediction, wald, weak_first_stage
from lsqformula.results.model import Model
from lsqformula.solving import degrees, effect_errors, weak_functions
from lsqformula.solving.covariance import Meat
from lsqformula.solving.estimate import Estimate
from lsqformula.solving.links import Link

# A row is not estimable if its product with a null vector exceeds this share of the summands.
# That is far above the error of a numerical derivative, and far below a real departure.
_NOT_ESTIMABLE = 1e-7


def require_predictors(model: Model, what: str) -> None:
    """Refuse a model whose prediction is not a function of each row's own predictors."""
    prediction.require_independent_rows(model, what)
    estimate = model.estimate
    if estimate.linearised and any(calls(node, TEMPORAL) for node in estimate.design.predictors):
        raise UnavailableError(
            f"{what} has no formula under {model.method}, where a prediction rests on earlier "
            "rows. Use estimate on the coefficients."
        )


def link_for(model: Model, scale: str, *further: str) -> Link | None:
    """Return the link whose inverse takes results to the `scale`, or None if they stay linear."""
    family = model.estimate.family
    scale = one_of(scale, "scale", ("response", "link", *further))
    if scale == "ratio" and (family is None or family.link.name not in ("log", "logit")):
        raise OptionError("scale='ratio' needs a family with a log or logit link. Drop scale=.")
    return family.link if family is not None and scale == "response" else None


def scale_note(model: Model, link: Link | None) -> str:
    """Write the sentence that names the scale of some results, if the model has two."""
    family = model.estimate.family
    if family is None:
        return ""
    return f"On the {family.link.name if link is None else 'response'} scale."


def stays_at_zero(piece: Piece, named: Collection[str]) -> bool:
    """Tell whether a piece holds the `shrink` effects of groups that the caller did not name.

    Such groups are a sample. A mean over just those seen would leave their spread out of its
    error, and compare the treatments of whole plots by the noise within plots.
    """
    if any(coding.penalised and not coding.shrunk for coding in piece.codings):
        return False  # the curves of s(x, by=g)
    groups = column_names(*(coding.node for coding in piece.codings if coding.shrunk))
    return any(name not in named for name in groups)


class MeanRows(NamedTuple):
    """A weighted sum of rows of the design matrix, for each of some cells."""

    columns: Array  # (cells, block columns)
    offset: Array
    levels: LevelWeights | None = None  # each cell's weight on the absorbed levels

    @classmethod
    def summed(
        cls, design: Design, block: Block, offset: Array | float, cells: Array, count: int
    ) -> "MeanRows":
        """Sum a block's rows and offsets, with its weights. `cells` puts each in one of `count`."""
        cells = cells.astype(np.intp)
        weights = np.ones(len(cells)) if block.weights is None else block.weights
        columns = np.zeros((count, design.layout.size))
        for position, values in enumerate(block.dense):
            columns[:, position] = np.bincount(cells, weights * values, count)
        for positions, values in block.sparse:
            np.add.at(columns, (cells, positions), weights if values is None else weights * values)
        levels = None
        if block.levels is not None:  # several effects have a row of levels each
            *entry, values = (a.ravel() for a in np.broadcast_arrays(cells, block.levels, weights))
            by_level = sparse.csr_array((values, entry), (count, design.absorbed_levels))
            levels = LevelWeights.of_matrix(by_level)
        return cls(columns, np.bincount(cells, weights * offset, count), levels)

    @classmethod
    def stacked(cls, runs: Sequence["MeanRows"]) -> "MeanRows":
        """Join the cells of several results of `summed`."""
        columns, offsets, levels = zip(*runs)
        joined = None
        if levels[0] is not None:
            joined = LevelWeights.of_matrix(sparse.vstack([w.mixtures for w in levels], "csr"))
        return cls(np.vstack(columns), np.concatenate(offsets), joined)

    def plus(self, other: "MeanRows") -> "MeanRows":
        """Add two results of `summed`."""
        levels = self.levels or other.levels
        if self.levels is not None and other.levels is not None:
            levels = LevelWeights.of_matrix(self.levels.mixtures + other.levels.mixtures)
        return MeanRows(self.columns + other.columns, self.offset + other.offset, levels)

    def times(self, factors: Array) -> "MeanRows":
        """Multiply each cell by its own factor, as the chain rule or a mean's divisor needs."""
        levels = _scaled(self.levels, factors)
        return MeanRows(self.columns * factors[:, None], self.offset * factors, levels)


def _scaled(levels: LevelWeights | None, factors: Array) -> LevelWeights | None:
    if levels is None:
        return None
    return levels._replace(shares=sparse.csr_array(levels.shares.multiply(factors[:, None])))


class LinearFunctions(NamedTuple):
    """Linear functions of θ, a row for each, with what their variances and estimability need."""

    values: Array
    loadings: Array  # on the covariance's orthonormal coordinates
    null_products: Array  # with each aliased column's null vector; zero for an estimable function
    tolerances: Array  # how far from zero rounding may take those products
    constant: Array  # the weight on the constant: 1 for a mean, and 0 for a difference or slope
    levels: LevelWeights | None = None
    sampling: Array | None = None  # loadings on further errors, independent and of variance 1

    @classmethod
    def at_rows(cls, model: Model, rows: MeanRows) -> "LinearFunctions":
        """Return the linear predictor at some rows.

        Effects after `|` stay at their mean over the fit's rows, unless `rows` has their levels.
        """
        estimate = model.estimate
        design = estimate.design
        regression = estimate.regression
        block = Block(rows.columns.T)
        constant = rows.columns[:, 0]
        levels = rows.levels
        if design.effects and levels is None and estimate.family is not None and constant.any():
            levels = _at_shares_of_rows(model, constant)

        def evaluate(combination: Combination) -> Array:
            """Apply combinations of columns to the rows, less their absorbed levels' offsets."""
            precise = regression.needs_extended_precision
            values = Combination(combination.matrix).of(block, precise=precise).T
            if combination.offsets is None:
                return values
            if levels is not None:
                return values - levels.of(combination.offsets)
            if design.effects and regression.absorber is not None:
                shares = regression.absorber.weights / estimate.sums.weight
                return values - np.outer(constant, shares @ combination.offsets)
            return values

        # `residual` gives y - xᵀθ. These rows have y = 0, so it gives minus the shifted prediction.
        response_shift = design.shift[design.layout.targets[0]]
        values = response_shift * constant - evaluate(regression.residual)[:, 0] + rows.offset
        loadings = np.zeros((len(values), estimate.coordinates))
        root = _root_without_pinned(estimate)
        loadings[:, : len(root)] = evaluate(root)
        if estimate.restricted:
            summand_sizes = np.abs(rows.columns) @ np.abs(root.matrix)
            loadings = wald.zero_if_cancelled(loadings, summand_sizes)
        tolerances = _NOT_ESTIMABLE * np.abs(rows.columns) @ np.abs(regression.null.matrix)
        tolerances += np.outer(constant, regression.slack)
        return cls(values, loadings, evaluate(regression.null), tolerances, constant, levels)

    def mapped(self, values: Array, derivatives: Array) -> "LinearFunctions":
        """Linearise a map of each function, given the map's values and derivatives."""
        column = derivatives[:, None]
        return LinearFunctions(
            values=values,
            loadings=self.loadings * column,
            null_products=self.null_products * column,
            tolerances=self.tolerances * np.abs(column),
            constant=self.constant * derivatives,
            levels=_scaled(self.levels, derivatives),
            sampling=None if self.sampling is None else self.sampling * column,
        )

    def differences(self, first: Array, second: Array) -> "LinearFunctions":
        """Return the functions at the positions `first` less those at `second`."""
        loadings = self.loadings[first] - self.loadings[second]
        sampling = self.sampling
        levels = self.levels
        if levels is not None:
            levels = levels._replace(shares=levels.shares[first] - levels.shares[second])
        return LinearFunctions(
            values=self.values[first] - self.values[second],
            loadings=wald.zero_if_cancelled(loadings, np.abs(self.loadings[first])),
            null_products=self.null_products[first] - self.null_products[second],
            tolerances=self.tolerances[first] + self.tolerances[second],
            constant=self.constant[first] - self.constant[second],
            levels=levels,
            sampling=None if sampling is None else sampling[first] - sampling[second],
        )


def _root_without_pinned(estimate: Estimate) -> Combination:
    """Return the fit's root, with zeros for the rounding in coefficients that constraints fix."""
    design, root = estimate.design, estimate.regression.root
    # The intercept, and powers that were centred, are mixtures of several of the root's rows.
    pinned = [i for i in estimate.pinned if i or not design.intercept]
    if not pinned or design.centred_powers:
        return root
    matrix = root.matrix.copy()
    matrix[design.positions[pinned]] = 0.0
    return Combination(matrix, root.offsets)


def _at_shares_of_rows(model: Model, constant: Array) -> LevelWeights:
    """Weight each level of the effects by its rows. A family's absorber has working weights."""
    mixture = sparse.csr_array(model.effect_shares[None])
    return LevelWeights(sparse.csr_array(constant[:, None]), mixture)


class Estimates(NamedTuple):
    """The values of linear functions with their standard errors, without the bulky loadings."""

    values: Array  # NaN for a function that is not estimable
    errors: Array
    df: Any  # one number, or an array if each function has its own
    not_estimable: Array  # a mask of the functions
    to_blame: Array  # a mask of the aliased columns that any of those depend on
    has_errors: bool
    on_beta: Array  # how each moves with a weakly instrumented coefficient

    @classmethod
    def of(cls, model: Model, functions: LinearFunctions, are_means: bool = False) -> "Estimates":
        """Find which functions are estimable, and their standard errors if the model has any.

        Under robust errors, functions that `are_means` have none beside effects after `|`: the
        residuals of a cluster that holds whole levels say nothing of those levels' error.
        """
        estimate = model.estimate
        covariance = model.covariance
        multiple = None if covariance is None else covariance.classical_multiple
        if estimate.design.effects and are_means and multiple is None:
            covariance = None
        variances = np.full(len(functions.values), np.nan)
        df = np.nan
        on_beta = np.zeros(len(variances))
        if covariance is not None:
            levels = None if estimate.design.effects else functions.levels
            variances = _variances(model, functions.loadings, levels)
            on_beta = weak_functions.on_beta(estimate, covariance, functions.loadings)
            added: dict[int | None, Array] = {}  # further variances, over σ²
            if estimate.design.effects and multiple is not None:
                added[None] = _variances_of_effects(model, functions)
                variances += multiple * added[None]
            elif estimate.design.effects:
                variances = np.maximum(variances + _robust_part_of_effects(model, functions), 0)
            if functions.sampling is not None:
                variances += np.square(functions.sampling).sum(axis=1)
            if are_means or not model.untestable:  # a mean is a prediction, and keeps its interval
                df = degrees.of_functions(estimate, covariance, functions.loadings, levels, added)
        violated = np.abs(functions.null_products) > functions.tolerances
        not_estimable = np.asarray(violated.any(axis=1))
        return cls(
            values=np.where(not_estimable, np.nan, functions.values),
            errors=np.where(not_estimable, np.nan, np.sqrt(variances)),
            df=df,
            not_estimable=not_estimable,
            to_blame=np.asarray(violated.any(axis=0)),
            has_errors=covariance is not None,
            on_beta=on_beta,
        )

    @classmethod
    def concatenated(cls, runs: Sequence["Estimates"]) -> "Estimates":
        """Join the estimates of several runs of functions."""
        values, errors, df, not_estimable, to_blame, has_errors, on_beta = zip(*runs)
        return cls(
            values=np.concatenate(values),
            errors=np.concatenate(errors),
            df=np.concatenate(df) if np.ndim(df[0]) else df[0],
            not_estimable=np.concatenate(not_estimable),
            to_blame=np.any(to_blame, axis=0),
            has_errors=all(has_errors),
            on_beta=np.concatenate(on_beta),
        )

    def note(self, model: Model) -> str:
        """Say why any errors or tests are missing, and give t's df if they are not a column."""
        covariance = model.covariance
        if covariance is None:
            return ""
        if not self.has_errors:
            return "Absorbed effects have no robust errors, so means have none. pairs has them."
        if model.untestable:
            return model.untestable
        sentences = []
        if covariance.reason and (np.isnan(self.errors) & ~self.not_estimable).any():
            sentences.append(f"Where an error is NaN, {covariance.reason}.")
        if not np.ndim(self.df) and np.isfinite(self.df):
            sentences.append(f"t has {round(float(self.df), 1):,.10g} degrees of freedom.")
        return " ".join(sentences)

    def table(self, model: Model, index: pd.Index, alpha: float) -> pd.DataFrame:
        """Tabulate the estimates with their t tests, and warn of any that are not estimable."""
        if self.not_estimable.any():
            design = model.estimate.design
            aliased = model.estimate.regression.aliased[self.to_blame]
            names = [design.names[i] for i in np.flatnonzero(np.isin(design.positions, aliased))]
            warn(
                f"The data cannot determine {listing(index[self.not_estimable].tolist())}, so the "
                f"result is NaN there. It depends on {listing(names)}, which is aliased, as when a "
                "cell has no rows. Ask about other cells with by= or at=, or drop that term."
            )
        if not self.has_errors:
            return pd.DataFrame({"estimate": self.values}, index)
        table = wald.t_table(self.values, self.errors, self.df, index, alpha)
        table = weak_first_stage.widen(model, table, self.on_beta, self.df, alpha)
        if model.untestable:
            table[table.columns.intersection(["t", "z", "p"])] = np.nan
        if np.ndim(self.df):
            table["df"] = np.where(np.isnan(self.errors), np.nan, self.df)
        return table


def _variances_of_effects(model: Model, functions: LinearFunctions) -> Array:
    """Return gᵀ(DᵀWD)⁻g for each function's weights g on the effects D. For their mean, 1/Σw."""
    levels = functions.levels
    if levels is None:
        return functions.constant**2 / model.estimate.sums.weight
    absorber = model.estimate.regression.absorber
    assert absorber is not None
    mixtures = levels.mixtures.T.toarray()
    products = mixtures.T @ effect_errors.solved(absorber, mixtures)
    return np.maximum(levels.shares.multiply(levels.shares @ products).sum(axis=1), 0)


def _robust_part_of_effects(model: Model, functions: LinearFunctions) -> Array | float:
    """Return what the effects add to each robust variance. Without a family they cancel."""
    levels = functions.levels
    if levels is None or model.estimate.family is None or not levels.shares.count_nonzero():
        return 0.0
    if levels.mixtures.shape[0] == 1 and (levels.mixtures.toarray() == model.effect_shares).all():
        meat = model.meat_of_mean_effect
    else:
        meat = model.meat_of_effects(levels.mixtures.T.toarray())
    if not meat.size:
        return 0.0
    return Meat(meat).variances(np.hstack([functions.loadings, levels.shares.toarray()]))


def _variances(model: Model, loadings: Array, levels: LevelWeights | None) -> Array:
    """Return each function's variance, including the part from levels of an absorbed category."""
    covariance = model.require_covariance("A standard error")
    if levels is None or not levels.most:
        return covariance.variances(model.estimate, loadings)
    if not wald.has_independent_rows(covariance) and levels.most > 1:
        assert model.estimate.design.absorbed is not None
        raise UnavailableError(
            f"With errors {covariance.kind}, there is no standard error for several levels of "
            f"{model.estimate.design.absorbed.term} together. Hold it at one level with at=, or "
            "use pairs or slopes of another column."
        )

    def variances_under(meat: Meat) -> Array:
        """Treat each function's mixture of levels as one level, with its own variance."""
        assert meat.levels is not None
        across = None if meat.across is None else levels.of(meat.across)
        mixed = Meat(meat.inner, across, levels.variances(meat.levels))
        return mixed.variances(loadings, slice(None))

    variances = variances_under(covariance.meat)
    if covariance.unknown is not None:
        variances[variances_under(covariance.unknown) > 0] = np.nan
    return np.where(variances < 0, np.nan, variances)
