"""Analysis of variance, by term or between two fits."""

from typing import Any

import numpy as np
import pandas as pd
import scipy  # loads scipy.special on first use

from lsqformula.errors import OptionError, UnavailableError
from lsqformula.results import prediction
from lsqformula.results.model import Model
from lsqformula.solving.covariance import Covariance


def _classical(model: Model) -> Covariance:
    covariance = model.require_covariance("anova")
    if covariance.kind != "nonrobust":
        raise UnavailableError(
            f"anova assumes equal variances, so it does not apply with errors {covariance.kind}. "
            "Use fit.test."
        )
    return covariance


def by_term(model: Model, typ: Any) -> pd.DataFrame:
    """Each term after the terms before it (type I), or after all that do not contain it (II)."""
    if typ not in (1, 2, "I", "II"):
        raise OptionError(f"typ must be 1 or 2, not {typ!r}.")
    covariance, problem = _classical(model), model.require_problem("anova")
    design = model.estimate.design
    factors: dict[str, set[str]] = {}
    for piece in design.pieces:
        factors.setdefault(piece.term, set()).update(coding.name for coding in piece.codings)
    absorbed = design.absorbed and design.absorbed.term
    target = design.layout.targets[:1]
    term_at = dict(zip(design.positions.tolist(), design.terms))
    solved: dict[frozenset[str], tuple[float, int]] = {}

    def fitted(terms: set[str]) -> tuple[float, int]:
        if frozenset(terms) not in solved:
            absorb = absorbed in terms
            constant = [0] if (design.intercept or absorbed) and not absorb else []
            columns = [c for c in design.order.tolist() if c and term_at[c] in terms]
            regression = problem.solve(np.array(constant + columns), target, absorb=absorb)
            solved[frozenset(terms)] = float(regression.ssr[0]), regression.rank
        return solved[frozenset(terms)]

    rows, names = [], list(factors)
    for i, term in enumerate(names):
        apart = {other for other in names if not factors[term] <= factors[other]}
        given = set(names[:i]) if typ in (1, "I") else apart
        (before, rank), (after, new_rank) = fitted(given), fitted(given | {term})
        rows.append((new_rank - rank, max(before - after, 0.0) if new_rank > rank else 0.0))
    rows.append((covariance.df, model.estimate.sums.ssr))
    table = pd.DataFrame(rows, [*names, "Residual"], ["df", "sum_sq"], float)
    table["mean_sq"] = table["sum_sq"] / table["df"]
    table["F"] = np.append(table["mean_sq"].iloc[:-1] / covariance.sigma2, np.nan)
    table["PR(>F)"] = scipy.special.fdtrc(table["df"], covariance.df, table["F"])
    return table


def between(first: Model, second: Model) -> pd.DataFrame:
    """The F test of one model within another."""
    small, large = sorted((first, second), key=lambda model: model.estimate.regression.rank)
    dfs = _classical(small).df, _classical(large).df
    a, b = small.estimate.sums, large.estimate.sums
    alike = np.allclose([a.weight, a.response], [b.weight, b.response], rtol=1e-10, atol=0)
    if a.rows != b.rows:
        raise OptionError(
            f"anova needs fits on the same rows; these have {a.rows:,} and {b.rows:,} rows. Drop "
            "incomplete rows before fitting both."
        )
    if not alike:
        raise OptionError(
            "anova needs fits of one response on the same rows and weights; these differ in their "
            f"{'weights' if small.weights != large.weights else 'response or rows'}. Refit one."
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
    columns = ["df_resid", "ssr", "df_diff", "ss_diff", "F", "Pr(>F)"]
    return pd.DataFrame(rows, columns=columns, dtype=float)


def _nested(small: Model, large: Model) -> bool:
    """If it is, the smaller model's residual is the larger's plus something orthogonal to it.

    Without both models' rows in memory, only their names can tell.
    """
    if any(model.problem is None or model.problem.rows.lazy for model in (small, large)):
        return set(small.estimate.design.all_names) <= set(large.estimate.design.all_names)
    weights = [prediction.row_weights(model).to_numpy() for model in (small, large)]
    a, b = (
        prediction.fitted(model, residual=True).to_numpy()[used > 0]
        for model, used in zip((small, large), weights)
    )
    sums, slant = small.estimate.sums, weights[1][weights[1] > 0] @ (b * (a - b))
    return bool(abs(slant) <= 1e-9 * sums.ssr + 1e-14 * np.sqrt(sums.ssr * sums.response))
