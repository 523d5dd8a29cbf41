"""Checks on a least squares fit: influential rows, collinear columns, ill-behaved residuals."""

from collections.abc import Iterator
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy  # loads scipy.special on first use

from lsqformula.errors import UnavailableError, one_of
from lsqformula.formula.evaluate import Batch, Table
from lsqformula.linalg.block import Block
from lsqformula.linalg.precise import Array
from lsqformula.results.model import Model
from lsqformula.solving import rowwise
from lsqformula.solving.covariance import Covariance
from lsqformula.solving.estimate import Estimate
from lsqformula.solving.problem import Problem

# A column takes part in a relation if its weight there is above this share of the whole.
_TIED = 1e-8
# Squared residuals that vary by less than this share within levels differ by rounding alone.
_ALIKE = 1e-10


def influence(model: Model) -> Any:
    covariance, estimate = _require_least_squares(model, "influence"), model.estimate
    used, df, sigma2 = model.require_problem("influence").rows, model.df_resid(), covariance.sigma2
    selection, rank = used.selection, estimate.parameters

    def formula(block: Block, rows: Batch) -> Array:
        weights = selection.weights_of(rows)
        leverage = np.minimum(rowwise.leverages(estimate, block)[1] * weights, 1.0)
        room = np.where(leverage < 1 - 1e-10, 1 - leverage, np.nan)
        standard = rowwise.residuals(estimate)(block, rows)[0] * np.sqrt(weights / room / sigma2)
        student = standard * np.sqrt((df - 1 or np.nan) / np.maximum(df - standard**2, 0))
        return np.stack([leverage, standard, student, standard**2 * leverage / room / rank])

    def task(table: Table) -> Array:
        return rowwise.on_training(estimate, formula, table, selection, outputs=4)

    return used.by_row(task, ["leverage", "standard_resid", "student_resid", "cooks_d"], {})


def _factors(estimate: Estimate) -> tuple[Array, Array, Array]:
    """The rows of R⁻¹ for the kept, listed columns, scaled to size one; that R; and the scales."""
    kept = ~estimate.aliased
    kept[: int(estimate.baseline is not None)] = False
    inverse = estimate.loadings(estimate.regression.root).listed[kept]
    sizes = np.abs(inverse).max(axis=1, initial=0.0)
    inverse /= sizes[:, None]
    return inverse, np.linalg.inv(inverse), sizes


def _centred_products(model: Model) -> tuple[Array, Array, Array, Array]:
    """The predictors' centred cross-products and their inverse, each as B for BᵀB.

    Then the positions of those predictors among the listed coefficients, and which of them the
    others and a constant span.
    """
    estimate, design = model.estimate, model.estimate.design
    regression, (inverse, columns, _) = estimate.regression, _factors(estimate)
    kept = np.flatnonzero(~estimate.aliased)[int(estimate.baseline is not None) :]
    inverse, tied = inverse.T, np.zeros(len(kept), bool)
    if design.absorbed is not None and regression.absorber is not None:
        means, weights = regression.root.offsets @ columns, regression.absorber.weights
        between = (means - weights @ means / weights.sum()) * np.sqrt(weights)[:, None]
        columns = np.vstack([columns, between])
    elif design.intercept:
        columns = columns[1:]
    elif not design.absorbed_levels:
        # Columns are centred all the same, as if the constant were one more of them.
        problem = model.require_problem("vif")
        inside = problem.gram.cross[0, 0, : design.layout.size] @ regression.root.matrix
        outside = 0.0 if model.has_constant else problem.solve(regression.kept, np.zeros(1)).ssr[0]
        along, means = inside @ inverse, inside @ columns / estimate.sums.weight
        if outside:
            inverse = np.vstack([inverse, along / np.sqrt(outside)])
        else:
            tied = np.abs(along) > _TIED * np.linalg.norm(inside)
        columns = np.vstack([columns - np.outer(inside, means), np.sqrt(outside) * means])
    return columns, inverse, kept, tied


def vif(model: Model, by: Any = "column") -> Any:
    """By column, or by term as Fox and Monette's generalised factor.

    For some columns, that is the determinant of their centred cross-products times that of their
    part of the inverse.
    """
    by, design = one_of(by, "by", ("column", "term")), model.estimate.design
    model.require_unpenalised("vif")
    _require_least_squares(model, "vif")
    columns, inverse, kept, tied = _centred_products(model)
    first = int(design.intercept)
    if by == "column":
        values = np.full(len(design.names), np.inf)
        values[kept] = np.where(tied, np.inf, (columns**2).sum(axis=0) * (inverse**2).sum(axis=0))
        return pd.Series(values, design.names, name="vif").iloc[first:]
    terms, rows = np.array(design.terms), {}
    for term in dict.fromkeys(piece.term for piece in design.pieces if piece.width):
        own, df = np.flatnonzero((terms[kept] == term) & (kept >= first)), (terms == term).sum()
        aliased = len(own) < df
        if design.absorbed is not None and term == design.absorbed.term:
            # It has no columns, but a term's factor is also that of all the others together.
            own, df = np.flatnonzero(kept >= first), design.absorbed_levels - 1
        roots = [np.diag(np.linalg.qr(part[:, own], mode="r")) for part in (columns, inverse)]
        factor = np.inf if aliased or tied[own].any() else np.prod(roots[0] * roots[1]) ** 2
        rows[term] = factor, df, factor ** (0.5 / df)
    return pd.DataFrame.from_dict(rows, "index", columns=["gvif", "df", "adjusted"])


def _require_least_squares(model: Model, what: str) -> Covariance:
    """These checks rest on residuals that are orthogonal to the columns."""
    if model.method is not None:
        raise UnavailableError(
            f"{what} has no valid formula under {model.method}. Fit by plain least squares."
        )
    return model.require_covariance(what)


class _Residuals(NamedTuple):
    """Consecutive weighted residuals: sums of powers 0 to 4, of squared steps, and the two ends."""

    powers: Array
    steps: float
    ends: tuple[tuple[float, int], ...]  # each with its series

    def merge(self, other: "_Residuals") -> "_Residuals":
        if not (self.ends and other.ends):
            return self if self.ends else other
        (a, series), (b, next_series) = self.ends[1], other.ends[0]
        steps = self.steps + other.steps + (a - b) ** 2 * (series == next_series)
        return _Residuals(self.powers + other.powers, steps, (self.ends[0], other.ends[1]))


def _weighted(estimate: Estimate, block: Block) -> Array:
    """Residuals of unit weight, scaled to a size near one."""
    regression, sums = estimate.regression, estimate.sums
    errors = regression.residuals(block)[0] / (np.sqrt(sums.ssr / sums.rows) or 1.0)
    return errors if block.weights is None else errors * np.sqrt(block.weights)


def _residuals(estimate: Estimate, pairs: Iterator[tuple[Block, Batch]]) -> _Residuals:
    def of(block: Block, rows: Batch) -> _Residuals:
        r, clock = _weighted(estimate, block), rows.table.clock
        series = np.zeros(len(r), int) if clock is None else rows.of(clock.series)
        squares, steps = r * r, np.diff(r) * (series[1:] == series[:-1])
        powers = np.array([len(r), r.sum(), r @ r, squares @ r, squares @ squares])
        ends = tuple((r[i], series[i]) for i in (0, -1) if len(r))
        return _Residuals(powers, steps @ steps, ends)

    return reduce(_Residuals.merge, (of(*pair) for pair in pairs))


def _with_squared_residuals(estimate: Estimate, block: Block, _: Batch) -> Block:
    block.dense[estimate.design.layout.targets[0]] = _weighted(estimate, block) ** 2
    return block._replace(weights=None)


def _breusch_pagan(model: Model, problem: Problem) -> tuple[float, float]:
    """Koenker's form: N·R² of the squared residuals on the model's columns and a constant.

    Effects after a bar are taken out of both, and not tested. Residuals are smaller in small
    levels, so a test of those would reject errors of equal variance.
    """
    estimate, design = model.estimate, model.estimate.design
    auxiliary = problem.reweighted(partial(_with_squared_residuals, estimate))
    kept, target = estimate.regression.kept, design.layout.targets[:1]
    columns = kept if design.intercept or design.absorbed_levels else np.append(0, kept)
    full = auxiliary.solve(columns, target)
    constant = auxiliary.solve(np.zeros(1), target, absorb=False)
    base, rows = constant, estimate.sums.rows
    if design.effects:
        base = auxiliary.solve(np.zeros(0), target)
        rows -= base.rank
        if base.ssr[0] <= _ALIKE * constant.ssr[0]:  # as when every level has two rows
            return np.nan, np.nan
    statistic, df = rows * (1 - full.ssr[0] / base.ssr[0]), full.rank - base.rank
    return statistic, scipy.special.chdtrc(df, statistic) if df else np.nan


@np.errstate(all="ignore")
def diagnostics(model: Model) -> pd.Series:
    _require_least_squares(model, "diagnostics")
    problem, estimate = model.require_problem("diagnostics"), model.estimate
    powers, steps, _ = problem.reduce_pairs(partial(_residuals, estimate), _Residuals.merge)
    _, mean, m2, m3, m4 = powers / powers[0]
    variance = m2 - mean**2
    skew = (m3 - 3 * mean * m2 + 2 * mean**3) / variance**1.5
    kurtosis = (m4 - 4 * mean * m3 + 6 * mean**2 * m2 - 3 * mean**4) / variance**2
    jarque_bera = powers[0] / 6 * (skew**2 + (kurtosis - 3) ** 2 / 4)
    condition: Any = np.nan
    if not (estimate.design.absorbed_levels or estimate.design.penalised) and estimate.parameters:
        inverse, columns, sizes = _factors(estimate)
        condition = np.linalg.norm(inverse * sizes[:, None], 2) * np.linalg.norm(columns / sizes, 2)
    breusch_pagan, breusch_pagan_pvalue = _breusch_pagan(model, problem)
    values = {
        "condition_number": condition,
        "durbin_watson": steps / powers[2],
        "breusch_pagan": breusch_pagan,
        "breusch_pagan_pvalue": breusch_pagan_pvalue,
        "jarque_bera": jarque_bera,
        "jarque_bera_pvalue": scipy.special.chdtrc(2, jarque_bera),
        "skew": skew,
        "kurtosis": kurtosis,
    }
    return pd.Series(values, name="diagnostics", dtype=float)


def residual_norm(model: Model, p: float) -> float:
    """The norm of the unweighted residuals of the rows used."""
    estimate, sums = model.estimate, model.estimate.sums
    # A solver leaves residuals this small where the exact ones are zero.
    zero = 1e-9 * np.sqrt(sums.ssr / sums.weight) + 1e-14 * np.sqrt(sums.response / sums.weight)

    def norm(sizes: Any) -> float:
        sizes = np.abs(sizes)
        largest = float(sizes.max(initial=0.0))
        return largest * float(np.linalg.norm(sizes / largest, p)) if largest else 0.0

    def merge(a: float, b: float) -> float:
        return norm([a, b]) if p else a + b

    def task(blocks: Iterator[Block]) -> float:
        errors = (estimate.regression.residual.of(block, precise=True)[0] for block in blocks)
        return reduce(merge, (norm(r) if p else float((np.abs(r) > zero).sum()) for r in errors))

    return model.require_problem("residual_norm").reduce(task, merge)
