"""Tests of linear hypotheses."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import scipy  # loads scipy.special on first use

from lsqformula.errors import FormulaError, UnavailableError, warn
from lsqformula.formula import hypotheses
from lsqformula.linalg.precise import Array
from lsqformula.results.model import Model
from lsqformula.solving.covariance import Covariance, root_loadings, t_quantile, two_sided
from lsqformula.solving.estimate import Loadings


@dataclass(frozen=True)
class Test:
    """A joint test of linear hypotheses.

    Attributes
    ----------
    fvalue, pvalue : float
        The Wald F statistic, under the fit's covariance, and its p-value.
    df_num, df_denom : int
        The number of independent statements, and the fit's degrees of freedom.
    table : DataFrame
        For each statement alone: `estimate` (left side less right side), `std_err`, `t`, `p`,
        and the 95% interval `lower` to `upper`.
    """

    fvalue: float
    pvalue: float
    df_num: int
    df_denom: int
    table: pd.DataFrame

    __test__ = False  # for pytest, in programs that import it

    def __repr__(self) -> str:
        statistic = f"F({self.df_num}, {self.df_denom}) = {self.fvalue:.6g}"
        return f"{statistic}, p = {self.pvalue:.4g}\n{self.table}"


def test(model: Model, text: Any) -> Test:
    estimate, covariance = model.estimate, model.require_covariance("A test")
    design = estimate.design
    statements = hypotheses.read(text, design.all_names)
    for statement in statements:
        if not statement.equality:
            raise FormulaError(
                f"A test takes equalities, not {statement.text!r}. Write it with '='."
            )
    involved = sorted({i for statement in statements for i in statement.weights})
    if lost := [i for i in involved if np.isnan(model.theta[i])]:
        raise UnavailableError(
            f"The coefficient {design.all_names[lost[0]]!r} is aliased, so it cannot be tested."
        )
    weights = np.array([[s.weights.get(i, 0.0) for i in involved] for s in statements])
    gaps = weights @ model.theta[involved] - [s.value for s in statements]
    loadings, meat = _coordinates(model, covariance, involved)
    loadings = weights @ loadings
    with np.errstate(all="ignore"):
        errors = np.sqrt(np.einsum("ij,ij->i", loadings @ meat, loadings))
        if np.isnan(model.bse[involved]).any():
            errors[(weights != 0) @ np.isnan(model.bse[involved])] = np.nan
        t, half = gaps / errors, t_quantile(covariance.df, 0.05) * errors
    columns = {"estimate": gaps, "std_err": errors, "t": t, "p": two_sided(covariance.df, t)}
    columns |= {"lower": gaps - half, "upper": gaps + half}
    table = pd.DataFrame(columns, [statement.text for statement in statements])
    fvalue, count = _wald(loadings, meat, gaps)
    fvalue = np.nan if np.isnan(errors).any() else fvalue
    if np.isnan(fvalue) and not np.isnan(errors).any():
        warn(f"F is NaN: errors {covariance.kind} cannot support {count} statements at once.")
    pvalue = float(scipy.special.fdtrc(count, covariance.df, fvalue))
    return Test(fvalue, pvalue, count, covariance.df, table)


def _coordinates(model: Model, covariance: Covariance, involved: list[int]) -> tuple[Array, Array]:
    """Some coefficients' loadings, and the covariance of the coordinates that those weigh."""
    estimate, meat = model.estimate, covariance.meat
    listed, levels = root_loadings(estimate)
    inner = meat.weighted(np.eye(listed.shape[1]))
    if levels is None or meat.levels is None:
        return listed[involved], inner
    numbered = Loadings(np.arange(len(listed)), len(listed) + np.arange(len(levels)))
    rows = estimate.joined(numbered)[involved]
    own = rows[rows >= len(listed)] - len(listed)
    if len(own) > 1 and not covariance.kind.startswith(("nonrobust", "HC")):
        raise UnavailableError(
            f"With errors {covariance.kind}, levels of a category this large can be tested only "
            "one at a time."
        )
    loadings = np.hstack([np.vstack([listed, levels])[rows], rows[:, None] == own + len(listed)])
    across = np.zeros((len(own), len(inner))) if meat.across is None else meat.across[own]
    return loadings, np.block([[inner, across.T], [across, np.diag(meat.levels[own])]])


def _wald(loadings: Array, meat: Array, gaps: Array) -> tuple[float, int]:
    """F, and the number of independent statements. Whitening first keeps the digits."""
    norms = np.abs(loadings).max(axis=1)
    left, sizes, right = np.linalg.svd(loadings / norms[:, None], full_matrices=False)
    rank, gaps = int(np.count_nonzero(sizes > 1e-14 * sizes[0])), gaps / norms
    along = left[:, :rank].T @ gaps
    if np.linalg.norm(gaps - left[:, :rank] @ along) > 1e-7 * np.linalg.norm(gaps):
        raise FormulaError("The statements contradict each other. Remove one.")
    spread = right[:rank] @ meat @ right[:rank].T
    if not np.isfinite(spread).all():
        return np.nan, rank
    values, vectors = np.linalg.eigh(spread)
    if values[0] <= 1e-13 * values[-1]:  # as with fewer clusters than statements
        return np.nan, rank
    return float(((vectors.T @ (along / sizes[:rank])) ** 2 / values).sum() / rank), rank


def overall(model: Model) -> tuple[float, float]:
    """F and its p-value for all terms but the constant."""
    covariance, estimate = model.require_covariance("The F statistic"), model.estimate
    count = estimate.regression.rank - model.has_constant
    if count < 1 or covariance.df < 1:
        return np.nan, np.nan
    fvalue: Any
    if covariance.kind == "nonrobust":
        explained = max(model.total_squares - estimate.sums.ssr, 0)
        with np.errstate(all="ignore"):
            fvalue = np.divide(explained / count, covariance.sigma2)
    elif estimate.design.absorbed_levels:
        raise UnavailableError(
            "An F statistic over so large a category has no valid formula with errors "
            f"{covariance.kind}. Use fit.test on chosen terms."
        )
    elif covariance.unknown is not None or model.has_constant != estimate.design.intercept:
        fvalue = np.nan
    else:
        slopes = np.flatnonzero(~estimate.aliased)[int(model.has_constant) :]
        loadings, meat = _coordinates(model, covariance, slopes.tolist())
        fvalue = _wald(loadings, meat, model.theta[slopes])[0]
    return float(fvalue), float(scipy.special.fdtrc(count, covariance.df, fvalue))
