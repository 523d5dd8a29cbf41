"""Checks on a least squares fit: influential rows, tests of the errors, and collinearity.

A row has the weight w and the residual r. Sums are taken over blocks, which are runs of rows of the
model matrix with their response, each with the `Batch` of data that it was made from. The
estimate's `design` describes the columns, and a `Problem` is those columns on the training rows.

With XᵀWX = RᵀR, the regression holds R⁻¹ as its `root`. A column is aliased if earlier ones span
it. An absorbed category has no columns: its level means are subtracted from the others.
"""

from collections.abc import Iterator
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy  # loads scipy.special on first use

from lsqformula.errors import OptionError, UnavailableError, one_of
from lsqformula.formula.evaluate import Batch, Table
from lsqformula.linalg.block import Block
from lsqformula.linalg.precise import Array
from lsqformula.results.model import Model
from lsqformula.solving import fitted_rows, rowwise, working
from lsqformula.solving.covariance import Covariance
from lsqformula.solving.estimate import Estimate
from lsqformula.solving.problem import Problem

_FULL_LEVERAGE = 1 - 1e-10  # a row with more is fitted exactly, and has no residual to judge
# Squared residuals that vary by less than this share within levels differ by rounding alone.
_ALIKE = 1e-10
# A column takes part in a linear relation if its weight there is above this share of the whole.
_IN_RELATION = 1e-8


def influence(model: Model) -> Any:
    """Return each row's leverage, studentised residuals and Cook's distance.

    The leverage is h = w·xᵀ(XᵀWX)⁻¹x, and the standardised residual is s = √w·r / (σ·√(1 - h)).
    With σ estimated without the row, it is s·√((df - 1) / (df - s²)). Cook's distance is
    s²·h / ((1 - h)·p), for p parameters.

    Under a family, W holds the working weights. The studentised residuals are R's `rstandard` and
    `rstudent`, from the deviance, and Cook's distance is from Pearson's residual.
    """
    sigma2 = _require_unpenalised_likelihood(model, "influence").sigma2
    rows = model.require_problem("influence").rows
    selection = rows.selection
    estimate = model.estimate
    df = model.df_resid()
    family = estimate.family
    total_deviance = model.deviance
    dispersion = 1.0 if family and family.known_dispersion else model.dispersion

    def under_least_squares(block: Block, batch: Batch) -> Array:
        """Return the four measures for a block, with the axes (measures, rows)."""
        weights = selection.weights_of(batch)
        leverage = np.minimum(rowwise.leverages(estimate, block)[1] * weights, 1.0)
        complement = np.where(leverage < _FULL_LEVERAGE, 1 - leverage, np.nan)
        residuals = rowwise.residuals(estimate)(block, batch)[0]
        standard = residuals * np.sqrt(weights / complement / sigma2)
        student = standard * np.sqrt((df - 1 or np.nan) / np.maximum(df - standard**2, 0))
        cooks = standard**2 * leverage / complement / estimate.parameters
        return np.stack([leverage, standard, student, cooks])

    def under_family(block: Block, batch: Batch) -> Array:
        """Return the same four, from each row's deviance and squared Pearson residual."""
        assert family is not None
        unit_leverage = rowwise.leverages(estimate, block)[1]
        fitted = fitted_rows.evaluate(estimate, block, batch)
        weights = selection.weights_of(batch)
        information = family.fisher_weights(fitted)
        leverage = np.minimum(unit_leverage * weights * information, 1.0)
        complement = np.where(leverage < _FULL_LEVERAGE, 1 - leverage, np.nan)
        score = family.score(fitted)
        deviance = weights * family.deviance(fitted)
        pearson = weights * score**2 / np.maximum(information, 1e-100) / complement
        without_row = (total_deviance - deviance / complement) / (df - 1 or np.nan)
        student = (deviance + leverage * pearson) / (1 if family.known_dispersion else without_row)
        studentised = np.sign(score) * np.sqrt([deviance / complement / dispersion, student])
        cooks = pearson / dispersion * leverage / complement / estimate.parameters
        return np.stack([leverage, *studentised, cooks])

    output = under_least_squares if family is None else under_family

    def task(table: Table) -> Array:
        return rowwise.on_training(estimate, output, table, selection, outputs=4)

    return rows.by_row(task, ["leverage", "standard_resid", "student_resid", "cooks_d"], {})


@np.errstate(all="ignore")
def diagnostics(model: Model) -> pd.Series:
    """Return the condition number, and tests for serial correlation, variance and normality.

    Durbin and Watson's statistic is Σ(rₜ - rₜ₋₁)² / Σrₜ². Jarque and Bera's is
    n/6·(skew² + (kurtosis - 3)²/4), which is χ² on 2 degrees of freedom for normal errors.
    """
    _require_least_squares(model, "diagnostics")
    problem = model.require_problem("diagnostics")
    sums = problem.reduce_pairs(partial(_residual_sums, model.estimate), _ResidualSums.merge)
    count = sums.powers[0]
    _, mean, m2, m3, m4 = sums.powers / count  # moments about zero
    variance = m2 - mean**2
    skew = (m3 - 3 * mean * m2 + 2 * mean**3) / variance**1.5
    kurtosis = (m4 - 4 * mean * m3 + 6 * mean**2 * m2 - 3 * mean**4) / variance**2
    jarque_bera = count / 6 * (skew**2 + (kurtosis - 3) ** 2 / 4)
    breusch_pagan, breusch_pagan_pvalue = _breusch_pagan(model.estimate, problem)
    values = {
        "condition_number": _condition_number(model.estimate),
        "durbin_watson": sums.squared_steps / sums.powers[2],
        "breusch_pagan": breusch_pagan,
        "breusch_pagan_pvalue": breusch_pagan_pvalue,
        "jarque_bera": jarque_bera,
        "jarque_bera_pvalue": scipy.special.chdtrc(2, jarque_bera),
        "skew": skew,
        "kurtosis": kurtosis,
    }
    return pd.Series(values, name="diagnostics", dtype=float)


class _ResidualSums(NamedTuple):
    """Sums over a run of consecutive residuals, which merge with those of the next run."""

    powers: Array  # Σrᵏ for k from 0 to 4
    squared_steps: float  # Σ(rₜ - rₜ₋₁)², within each series of a panel
    ends: tuple[tuple[float, int], ...]  # the first and last residual, each with its series

    def merge(self, later: "_ResidualSums") -> "_ResidualSums":
        """Join two runs, adding the step from the end of this one to the start of the later."""
        if not (self.ends and later.ends):
            return self if self.ends else later
        last, last_series = self.ends[1]
        first, first_series = later.ends[0]
        step = last - first if last_series == first_series else 0.0
        return _ResidualSums(
            self.powers + later.powers,
            self.squared_steps + later.squared_steps + step**2,
            (self.ends[0], later.ends[1]),
        )


def _scaled_residuals(estimate: Estimate, block: Block) -> Array:
    """Return √w·r over its root mean square, so that its fourth power cannot overflow."""
    rms = np.sqrt(estimate.sums.ssr / estimate.sums.rows)
    residuals = estimate.regression.residuals(block)[0] / (rms or 1.0)
    return residuals if block.weights is None else residuals * np.sqrt(block.weights)


def _residual_sums(estimate: Estimate, pairs: Iterator[tuple[Block, Batch]]) -> _ResidualSums:
    """Sum the powers and steps of the residuals over consecutive blocks."""

    def of_block(block: Block, batch: Batch) -> _ResidualSums:
        r = _scaled_residuals(estimate, block)
        clock = batch.table.clock
        series = np.zeros(len(r), int) if clock is None else batch.of(clock.series)
        squares = r * r
        steps = np.diff(r) * (series[1:] == series[:-1])
        powers = np.array([len(r), r.sum(), r @ r, squares @ r, squares @ squares])
        ends = ((r[0], series[0]), (r[-1], series[-1])) if len(r) else ()
        return _ResidualSums(powers, steps @ steps, ends)

    return reduce(_ResidualSums.merge, (of_block(*pair) for pair in pairs))


def _breusch_pagan(estimate: Estimate, problem: Problem) -> tuple[float, float]:
    """Return Koenker's form of the Breusch-Pagan statistic for equal variances, and its p-value.

    It is n·R² from a regression of the squared residuals on the model's columns and a constant.
    Effects after `|` are projected out and not tested: residuals are smaller in small levels, so
    a test of those would reject errors of equal variance.
    """
    design = estimate.design
    response = design.layout.targets[:1]

    def with_squared_residuals(block: Block, _: Batch) -> Block:
        block.dense[response[0]] = _scaled_residuals(estimate, block) ** 2
        return block._replace(weights=None)

    auxiliary = problem.reweighted(with_squared_residuals)
    columns = estimate.regression.kept
    if not (design.intercept or design.absorbed_levels):
        columns = np.append(0, columns)  # column 0 is the constant
    full = auxiliary.solve(columns, response)
    null = auxiliary.solve(np.zeros(1), response, absorb=False)
    count = estimate.sums.rows
    if design.effects:
        total_squares = null.ssr[0]
        null = auxiliary.solve(np.zeros(0), response)
        count -= null.rank
        if null.ssr[0] <= _ALIKE * total_squares:  # as when every level has two rows
            return np.nan, np.nan
    statistic = count * (1 - full.ssr[0] / null.ssr[0])
    df = full.rank - null.rank
    return statistic, scipy.special.chdtrc(df, statistic) if df else np.nan


def residual_norm(model: Model, p: float) -> float:
    """Return (Σ|r|ᵖ)^(1/p) over the rows used, or for p = 0 the number of nonzero residuals."""
    if not (isinstance(p, int | float | np.number) and p >= 0):
        raise OptionError(f"p must be a number from 0 to np.inf, not {p!r}.")
    sums = model.estimate.sums
    residual = model.estimate.regression.residual
    on_response_scale = rowwise.residuals(model.estimate) if model.estimate.family else None
    # A solver leaves residuals this small where the exact ones are zero.
    zero = 1e-9 * np.sqrt(sums.ssr / sums.weight) + 1e-14 * np.sqrt(sums.response / sums.weight)

    def norm(values: Array) -> float:
        sizes = np.abs(values)
        if p == 0:
            return float((sizes > zero).sum())
        largest = float(sizes.max(initial=0.0))  # dividing by it keeps the powers finite
        return largest * float(np.linalg.norm(sizes / largest, p)) if largest else 0.0

    def merge(a: float, b: float) -> float:
        return a + b if p == 0 else norm(np.array([a, b]))

    def residuals(block: Block, batch: Batch) -> Array:
        if on_response_scale is None:
            return residual.of(block, precise=True)[0]
        return on_response_scale(block, batch)[0]

    def task(pairs: Iterator[tuple[Block, Batch]]) -> float:
        return reduce(merge, (norm(residuals(*pair)) for pair in pairs))

    return model.require_problem("residual_norm").reduce_pairs(task, merge)


def inflation_factors(model: Model, by: str) -> pd.Series | pd.DataFrame:
    """Return the variance inflation factor of each column, or of each term.

    With S the centred cross-products of the predictors, column j has Sⱼⱼ·(S⁻¹)ⱼⱼ. A term with the
    columns J has Fox and Monette's (1992) generalised factor, det(S_JJ)·det((S⁻¹)_JJ). Both come
    from the fit's triangular factor R, where XᵀWX = RᵀR, so that S is never inverted.
    """
    by = one_of(by, "by", ("column", "term"))
    model.require_unpenalised("vif")
    _require_unpenalised_likelihood(model, "vif")
    design = model.estimate.design
    sqrt_cross, sqrt_inverse, positions, collinear = _centred_roots(model)
    if by == "column":
        factors = (sqrt_cross**2).sum(axis=0) * (sqrt_inverse**2).sum(axis=0)
        values = np.full(len(design.names), np.inf)  # aliased columns stay infinite
        values[positions] = np.where(collinear, np.inf, factors)
        return pd.Series(values, design.names, name="vif").iloc[int(design.intercept) :]

    term_of = np.array(design.terms)
    is_predictor = positions >= int(design.intercept)
    rows = {}
    for term in dict.fromkeys(piece.term for piece in design.pieces if piece.width):
        columns = np.flatnonzero((term_of[positions] == term) & is_predictor)
        df = (term_of == term).sum()
        has_aliased = len(columns) < df
        if design.absorbed is not None and term == design.absorbed.term:
            # It has no columns, but a term's factor is also that of all the others together.
            columns = np.flatnonzero(is_predictor)
            df = design.absorbed_levels - 1
        # det(BᵀB) is the squared product of the diagonal of B's triangular factor.
        diagonal = np.diag(np.linalg.qr(sqrt_cross[:, columns], mode="r"))
        of_inverse = np.diag(np.linalg.qr(sqrt_inverse[:, columns], mode="r"))
        factor = np.prod(diagonal * of_inverse) ** 2
        if has_aliased or collinear[columns].any():
            factor = np.inf
        rows[term] = factor, df, factor ** (0.5 / df)
    return pd.DataFrame.from_dict(rows, "index", columns=["gvif", "df", "adjusted"])


def _centred_roots(model: Model) -> tuple[Array, Array, Array, Array]:
    """Return square roots of the centred cross-products S and of S⁻¹, for rescaled columns.

    The square root of a matrix is a B for which BᵀB is that matrix, and has a column for each
    predictor. Also return those predictors' positions among the coefficients, and a mask of those
    that the others and a constant span.
    """
    estimate = model.estimate
    design = estimate.design
    regression = estimate.regression
    of_cross, r_inverse, _ = _triangular_factor(estimate)  # R, before centring
    of_inverse = r_inverse.T
    positions = np.flatnonzero(~estimate.aliased)[int(estimate.baseline is not None) :]
    collinear = np.zeros(len(positions), bool)

    if design.absorbed is not None and regression.absorber is not None:
        # R holds the variation within the absorbed levels. Add the variation between them.
        weights = regression.absorber.weights
        level_means = regression.root.offsets @ of_cross
        deviations = level_means - weights @ level_means / weights.sum()
        of_cross = np.vstack([of_cross, deviations * np.sqrt(weights)[:, None]])
    elif design.intercept:
        of_cross = of_cross[1:]  # the first row is the columns' projection on the constant
    elif not design.absorbed_levels:
        # Centre the columns all the same, as if the constant were one more of them. It has a
        # part in their span, in orthonormal coordinates, and a sum of squares outside it.
        problem = model.require_problem("vif")
        if estimate.family is not None:
            problem = working.pseudo_data(problem, estimate, estimate.family)
        in_span = problem.gram.cross[0, 0, : design.layout.size] @ regression.root.matrix
        outside = 0.0 if model.has_constant else problem.solve(regression.kept, np.zeros(1)).ssr[0]
        on_columns = in_span @ of_inverse  # the constant's regression coefficients
        means = in_span @ of_cross / estimate.linear_sums.weight
        if outside:
            of_inverse = np.vstack([of_inverse, on_columns / np.sqrt(outside)])
        else:
            collinear = np.abs(on_columns) > _IN_RELATION * np.linalg.norm(in_span)
        of_cross = np.vstack([of_cross - np.outer(in_span, means), np.sqrt(outside) * means])
    return of_cross, of_inverse, positions, collinear


def _triangular_factor(estimate: Estimate) -> tuple[Array, Array, Array]:
    """Return R and R⁻¹ for the columns that are not aliased, and the scale given to each column.

    The columns are rescaled so that each row of R⁻¹ has a largest entry of one.
    """
    kept = ~estimate.aliased
    if estimate.baseline is not None:  # the intercept is then one of the absorbed levels
        kept[0] = False
    r_inverse = estimate.loadings(estimate.regression.root).listed[kept]
    scales = np.abs(r_inverse).max(axis=1, initial=0.0)
    r_inverse /= scales[:, None]
    return np.linalg.inv(r_inverse), r_inverse, scales


def _condition_number(estimate: Estimate) -> float:
    """Return ‖R‖·‖R⁻¹‖, the condition number of √W·X; NaN with absorbed or penalised terms."""
    if estimate.design.absorbed_levels or estimate.design.penalised or not estimate.parameters:
        return np.nan
    r, r_inverse, scales = _triangular_factor(estimate)
    return float(np.linalg.norm(r / scales, 2) * np.linalg.norm(r_inverse * scales[:, None], 2))


def _require_unpenalised_likelihood(model: Model, what: str) -> Covariance:
    """Return the covariance of least squares or of a family, with no penalty or constraint."""
    estimate = model.estimate
    plain = not (estimate.design.penalised or estimate.constrained) and model.covariance is not None
    if estimate.family is not None and plain:
        return model.require_covariance(what)
    return _require_least_squares(model, what)


def _require_least_squares(model: Model, what: str) -> Covariance:
    """Return the covariance. Refuse a fit whose residuals are not orthogonal to its columns."""
    if not model.ordinary:
        raise UnavailableError(
            f"{what} has no valid formula under {model.method}. Fit by plain least squares."
        )
    return model.require_covariance(what)
