"""Tests of linear hypotheses, and functions of θ, under a fit's covariance."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import scipy  # loads scipy.special on first use
from scipy import sparse

from lsqformula.errors import FormulaError, UnavailableError, check_limit, warn
from lsqformula.formula import hypotheses
from lsqformula.formula.design import Design
from lsqformula.linalg.absorb import LevelWeights
from lsqformula.linalg.precise import Array
from lsqformula.results.model import Model
from lsqformula.solving import satterthwaite
from lsqformula.solving.covariance import Covariance, root_loadings, t_quantile, two_sided
from lsqformula.solving.estimate import Loadings

_MOST_TESTED = 3_000  # a joint test decomposes a matrix of this size
# Statements count as repeating each other, as contradicting each other, and as more than the
# covariance can support, beyond these shares. Each is a little above the rounding in its step.
_REPEATED, _CONTRADICTED, _UNSUPPORTED = 1e-14, 1e-7, 1e-13
_CANCELLED = 1e-11


@dataclass(frozen=True)
class Test:
    """A joint test of linear hypotheses.

    Attributes
    ----------
    fvalue, pvalue : float
        The Wald F statistic, under the fit's covariance, and its p-value.
    df_num, df_denom : number
        The number of independent statements, and the degrees of freedom of their variance.
    table : DataFrame
        For each statement alone: `estimate` (left side less right side), `std_err`, `t`, `p`,
        and the 95% interval `lower` to `upper`.
    """

    fvalue: float
    pvalue: float
    df_num: int
    df_denom: float
    table: pd.DataFrame

    __test__ = False  # for pytest, in programs that import it

    def __repr__(self) -> str:
        statistic = f"F({self.df_num}, {self.df_denom:.10g}) = {self.fvalue:.6g}"
        p = "< 1e-300" if self.pvalue < 1e-300 else f"= {self.pvalue:.4g}"
        return f"{statistic}, p {p}\n{self.table}"


def table(values: Array, errors: Array, df: Any, index: Any, alpha: float) -> pd.DataFrame:
    """Estimates with their standard errors, t tests against zero, and intervals."""
    with np.errstate(all="ignore"):
        t, half = np.where(errors == 0, np.nan, values / errors), t_quantile(df, alpha) * errors
    columns = {"estimate": values, "std_err": errors, "t": t, "p": two_sided(df, t)}
    return pd.DataFrame(columns | {"lower": values - half, "upper": values + half}, index)


def has_independent_rows(covariance: Covariance) -> bool:
    """Whether the means of different absorbed levels are uncorrelated."""
    return covariance.kind.startswith(("nonrobust", "HC"))


def clusters(model: Model) -> int | None:
    """The number of clusters that sets the degrees of freedom, if the errors are clustered."""
    covariance = model.covariance
    return int(covariance.df) + 1 if covariance and covariance.kind.startswith("cluster") else None


def positions_by_term(design: Design) -> dict[str, list[int]]:
    """Where each term's coefficients are among all the names."""
    found: dict[str, list[int]] = {}
    at = int(design.intercept)
    for piece in design.pieces:
        found.setdefault(piece.term, []).extend(range(at, at + piece.width))
        at += piece.width
    return found


def test(model: Model, text: Any) -> Test:
    """The Wald test of some statements about coefficients, or that whole terms are zero."""
    covariance, design = model.require_covariance("A test"), model.estimate.design
    known = ~np.isnan(model.theta)
    # A term is tested on those of its coefficients that are not aliased, if it has any.
    terms = {
        term: [i for i in positions if known[i]] or positions
        for term, positions in positions_by_term(design).items()
        if positions
    }
    statements = hypotheses.read(text, design.all_names, terms)
    for statement in statements:
        if not statement.equality:
            raise FormulaError(
                f"A test takes equalities, not {statement.text!r}. Write it with '='."
            )
    involved, weights = _weights(model, [statement.weights for statement in statements])
    zeroed = {i for each in statements if len(each.weights) == 1 for i in each.weights}
    for piece in design.pieces:
        if piece.penalised and zeroed.issuperset(terms[piece.term]):
            model.require_unpenalised(f"A test of the whole of {piece.term}")
    gaps = weights @ model.theta[involved] - [statement.value for statement in statements]
    errors = _errors(model, involved, weights)
    texts = [statement.text for statement in statements]
    if model.estimate.restricted and (errors == 0).any():
        fixed = texts[(errors == 0).argmax()]
        raise UnavailableError(f"The constraints decide {fixed!r}. To test it, fit without them.")
    alone = table(gaps, errors, _df(model, involved, weights), texts, 0.05)
    loadings, meat = coordinates(model, involved, weights)
    (fvalue, count), df = _wald(loadings, meat, gaps), covariance.df
    if np.ndim(model.df) and np.isfinite(fvalue):
        uncorrelated = np.linalg.eigh(loadings @ meat @ loadings.T)[1][:, -count:].T @ weights
        df = satterthwaite.of_joint_test(_df(model, involved, uncorrelated))
    if np.isnan(errors).any():
        fvalue = np.nan
    elif np.isnan(fvalue):
        warn(f"F is NaN: errors {covariance.kind} cannot support {count} statements at once.")
    pvalue = float(scipy.special.fdtrc(count, df, fvalue))
    return Test(fvalue, pvalue, count, df, alone)


def estimate(model: Model, text: Any, alpha: float) -> pd.DataFrame:
    """Functions of the coefficients, with standard errors by the delta method."""
    functions = hypotheses.functions(text, model.estimate.design.all_names, model.theta)
    involved, gradients = _weights(model, [function.gradient for function in functions])
    for function, gradient in zip(functions, gradients):
        if not np.isfinite([function.value, *gradient]).all():
            raise FormulaError(
                f"{function.text!r} is undefined at the fitted coefficients, or has no derivative "
                "there. Check their signs in fit.theta."
            )
    values, index = np.array([f.value for f in functions]), [f.text for f in functions]
    if model.covariance is None:
        return pd.DataFrame({"estimate": values}, index)
    errors, df = _errors(model, involved, gradients), _df(model, involved, gradients)
    return table(values, errors, df, index, alpha)


def _weights(model: Model, rows: list[dict[int, float]]) -> tuple[list[int], Array]:
    """The coefficients that some linear functions involve, and a row of weights for each."""
    involved = sorted({i for row in rows for i in row})
    if lost := [i for i in involved if np.isnan(model.theta[i])]:
        name = model.estimate.design.all_names[lost[0]]
        raise UnavailableError(f"The coefficient {name!r} is aliased, so it cannot be tested.")
    check_size(len(involved))
    places, weights = {i: k for k, i in enumerate(involved)}, np.zeros((len(rows), len(involved)))
    for own, row in zip(weights, rows):
        own[[places[i] for i in row]] = list(row.values())
    return involved, weights


def check_size(count: int) -> None:
    remedy = "Absorb a large category with |, or test it by anova(typ=2) with classical errors."
    check_limit(count, _MOST_TESTED, "A Wald test would involve {} coefficients", remedy)


def tested(model: Model, involved: list[int], weights: Array) -> tuple[int, float]:
    """The degrees of freedom and Wald F for some linear functions of coefficients being zero."""
    if not len(weights):
        return 0, np.nan
    fvalue, count = _wald(*coordinates(model, involved, weights), weights @ model.theta[involved])
    return count, np.nan if np.isnan(model.bse[involved]).any() else fvalue


def _errors(model: Model, involved: list[int], weights: Array) -> Array:
    """The standard errors of linear functions of some coefficients."""
    loadings, meat = coordinates(model, involved, weights)
    variances = np.einsum("ij,ij->i", loadings @ meat, loadings)
    if len(meat) == model.estimate.coordinates:  # this knows a variance that is only rounding
        variances = model.require_covariance("A test").variances(model.estimate, loadings)
    errors = np.sqrt(np.where(variances < 0, np.nan, variances))
    return np.where((weights != 0) @ np.isnan(model.bse[involved]), np.nan, errors)


def _df(model: Model, involved: list[int], weights: Array) -> Any:
    """Their degrees of freedom."""
    estimate, covariance = model.estimate, model.require_covariance("A test")
    if not np.ndim(model.df):
        return model.df
    loadings, own = coordinates(model, involved, weights)[0], None
    if (piece := estimate.design.absorbed) is not None:
        places = np.array(involved) - estimate.design.absorbed_at
        levels = np.take(piece.codings[0].picked, places[(places >= 0) & (places < piece.width)])
        chosen = LevelWeights.one_each(levels, estimate.design.absorbed_levels).mixtures
        own = LevelWeights(sparse.csr_array(loadings[:, estimate.coordinates :]), chosen)
    return satterthwaite.of_functions(
        estimate, covariance, loadings[:, : estimate.coordinates], own
    )


def coordinates(model: Model, involved: list[int], weights: Array) -> tuple[Array, Array]:
    """The loadings of linear functions of some coefficients, and the covariance that they weigh."""
    loadings, meat = _coordinates(model, involved)
    if not model.estimate.restricted:
        return weights @ loadings, meat
    return unless_cancelled(weights @ loadings, np.abs(weights) @ np.abs(loadings)), meat


def unless_cancelled(loadings: Array, terms: Array) -> Array:
    """Zero for functions that constraints fix: those whose loadings are the rounding in a sum."""
    left = np.abs(loadings).max(axis=1, initial=0) > _CANCELLED * terms.max(axis=1, initial=0)
    return loadings * left[:, None]


def _coordinates(model: Model, involved: list[int]) -> tuple[Array, Array]:
    """Some coefficients' loadings, and the covariance of the coordinates that those weigh."""
    estimate, covariance = model.estimate, model.require_covariance("A test")
    meat, (listed, levels) = covariance.meat, root_loadings(estimate)
    inner = meat.weighted(np.eye(listed.shape[1]))
    if levels is None or meat.levels is None:
        return listed[involved], inner
    numbered = Loadings(np.arange(len(listed)), len(listed) + np.arange(len(levels)))
    rows = estimate.joined(numbered)[involved]
    own = rows[rows >= len(listed)] - len(listed)
    if len(own) > 1 and not has_independent_rows(covariance):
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
    rank, gaps = int(np.count_nonzero(sizes > _REPEATED * sizes[0])), gaps / norms
    along = left[:, :rank].T @ gaps
    if np.linalg.norm(gaps - left[:, :rank] @ along) > _CONTRADICTED * np.linalg.norm(gaps):
        raise FormulaError("The statements contradict each other. Remove one.")
    spread = right[:rank] @ meat @ right[:rank].T
    if not np.isfinite(spread).all():
        return np.nan, rank
    values, vectors = np.linalg.eigh(spread)
    if values[0] <= _UNSUPPORTED * values[-1]:  # as with fewer clusters than statements
        return np.nan, rank
    return float(((vectors.T @ (along / sizes[:rank])) ** 2 / values).sum() / rank), rank


def overall(model: Model) -> tuple[float, float]:
    """F and its p-value for all terms but the constant and any effects after a bar."""
    model.require_terms("The F statistic")
    model.require_unpenalised("The F statistic")
    covariance, estimate = model.require_covariance("The F statistic"), model.estimate
    design, intercept = estimate.design, int(estimate.design.intercept)
    slopes = np.flatnonzero(~estimate.aliased)[intercept:]
    count = len(slopes) if design.effects else estimate.regression.rank - model.has_constant
    if count < 1 or covariance.df < 1:
        return np.nan, np.nan
    fvalue: Any
    if covariance.kind == "nonrobust" and not (model.method or design.effects):
        explained = max(model.total_squares - estimate.sums.ssr, 0)
        with np.errstate(all="ignore"):
            fvalue = np.divide(explained / count, covariance.sigma2)
    elif design.absorbed is not None:
        raise UnavailableError(
            "An F statistic over so large a category has no valid formula with errors "
            f"{covariance.kind}. Use fit.test on chosen terms."
        )
    elif covariance.unknown is not None or count != len(slopes):
        fvalue = np.nan
    else:
        fvalue = _wald(*_coordinates(model, slopes.tolist()), model.theta[slopes])[0]
    return float(fvalue), float(scipy.special.fdtrc(count, covariance.df, fvalue))
