"""Tests of linear hypotheses, and analysis of variance."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import scipy  # loads scipy.special on first use

from lsqformula.design import hypotheses
from lsqformula.errors import FormulaError, OptionError, UnavailableError
from lsqformula.linalg.precise import Array
from lsqformula.models import prediction
from lsqformula.models.covariance import Covariance, root_loadings, t_quantile
from lsqformula.models.estimate import Loadings
from lsqformula.models.model import Model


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
    columns = {
        "estimate": gaps,
        "std_err": errors,
        "t": t,
        "p": 2 * scipy.special.stdtr(covariance.df, -np.abs(t)),
    }
    table = pd.DataFrame(
        columns | {"lower": gaps - half, "upper": gaps + half}, [s.text for s in statements]
    )
    fvalue, count = _wald(loadings, meat, gaps)
    fvalue = np.nan if np.isnan(errors).any() else fvalue
    return Test(
        fvalue,
        float(scipy.special.fdtrc(count, covariance.df, fvalue)),
        count,
        covariance.df,
        table,
    )


def _coordinates(model: Model, covariance: Covariance, involved: list[int]) -> tuple[Array, Array]:
    """Some coefficients' loadings, and the covariance of the coordinates that those weigh."""
    estimate, meat = model.estimate, covariance.meat
    listed, levels = root_loadings(estimate)
    inner = meat.weighted(np.eye(listed.shape[1]))
    if levels is None or meat.levels is None:
        return listed[involved], inner
    rows = estimate.joined(Loadings(np.arange(len(listed)), len(listed) + np.arange(len(levels))))[
        involved
    ]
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
    count = estimate.solution.rank - model.has_constant
    if count < 1 or covariance.df < 1:
        return np.nan, np.nan
    fvalue: Any
    if covariance.kind == "nonrobust":
        with np.errstate(all="ignore"):
            fvalue = (
                np.float64(max(model.total_squares - estimate.sums.ssr, 0))
                / count
                / covariance.sigma2
            )
    elif estimate.design.groups:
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


def _classical(model: Model) -> Covariance:
    covariance = model.require_covariance("anova")
    if covariance.kind != "nonrobust":
        raise UnavailableError(
            f"anova assumes equal variances, so it does not apply with errors {covariance.kind}. "
            "Use fit.test."
        )
    return covariance


def anova(model: Model, typ: Any) -> pd.DataFrame:
    """Each term after the terms before it (type I), or after all that do not contain it (II)."""
    if typ not in (1, 2, "I", "II"):
        raise OptionError(f"typ must be 1 or 2, not {typ!r}.")
    covariance, training, design = (
        _classical(model),
        model.require_rows("anova"),
        model.estimate.design,
    )
    factors: dict[str, set[str]] = {}
    for piece in design.pieces:
        factors.setdefault(piece.term, set()).update(coding.name for coding in piece.codings)
    eliminated = design.eliminated and design.eliminated.term
    term_at = dict(zip(design.positions.tolist(), design.terms))
    solved: dict[frozenset[str], tuple[float, int]] = {}

    def fitted(terms: set[str]) -> tuple[float, int]:
        if frozenset(terms) not in solved:
            absorb = eliminated in terms
            constant = [0] if (design.intercept or eliminated) and not absorb else []
            columns = [c for c in design.order.tolist() if c and term_at[c] in terms]
            solution = training.solve(np.array(constant + columns), absorb=absorb)
            solved[frozenset(terms)] = float(solution.ssr[0]), solution.rank
        return solved[frozenset(terms)]

    rows, names = {}, list(factors)
    for i, term in enumerate(names):
        given = (
            set(names[:i])
            if typ in (1, "I")
            else {t for t in names if not factors[term] <= factors[t]}
        )
        (before, rank), (after, new_rank) = fitted(given), fitted(given | {term})
        rows[term] = new_rank - rank, max(before - after, 0.0) if new_rank > rank else 0.0
    rows["Residual"] = covariance.df, model.estimate.sums.ssr
    table = pd.DataFrame(rows.values(), list(rows), ["df", "sum_sq"], float)
    table["mean_sq"] = table["sum_sq"] / table["df"]
    table["F"] = table["mean_sq"].iloc[:-1] / covariance.sigma2
    table["PR(>F)"] = scipy.special.fdtrc(table["df"], covariance.df, table["F"])
    return table


def anova_between(first: Model, second: Model) -> pd.DataFrame:
    """The F test of one model within another."""
    small, large = sorted((first, second), key=lambda model: model.estimate.solution.rank)
    dfs = _classical(small).df, _classical(large).df
    a, b = small.estimate.sums, large.estimate.sums
    if a.rows != b.rows or not np.allclose(
        [a.weight, a.response], [b.weight, b.response], 1e-10, 0
    ):
        raise OptionError(
            f"anova needs fits of one response on the same rows and weights; these have {a.rows:,} "
            f"and {b.rows:,} rows. Drop incomplete rows before fitting both."
        )
    if dfs[0] == dfs[1] or not _nested(small, large):
        raise OptionError(
            f"{small.formula!r} is not a special case of {large.formula!r}. Use df.lsq.compare "
            "instead."
        )
    extra, gain = dfs[0] - dfs[1], max(a.ssr - b.ssr, 0.0)
    fvalue = gain / extra / _classical(large).sigma2
    rows = [
        [dfs[0], a.ssr, 0, np.nan, np.nan, np.nan],
        [dfs[1], b.ssr, extra, gain, fvalue, scipy.special.fdtrc(extra, dfs[1], fvalue)],
    ]
    return pd.DataFrame(
        rows, columns=["df_resid", "ssr", "df_diff", "ss_diff", "F", "Pr(>F)"], dtype=float
    )


def _nested(small: Model, large: Model) -> bool:
    """If it is, the smaller model's residual is the larger's plus something orthogonal to it."""
    if set(small.estimate.design.all_names) <= set(large.estimate.design.all_names):
        return True
    training = large.training
    if (
        training is None
        or small.training is None
        or training.sample.lazy
        or small.training.sample.lazy
    ):
        return False
    a, b = (prediction.fitted(model, residual=True).to_numpy() for model in (small, large))
    weights = prediction.row_weights(large).to_numpy()
    return len(a) == len(b) and bool(
        abs(np.nansum(weights * b * (a - b))) <= 1e-9 * small.estimate.sums.ssr
    )
