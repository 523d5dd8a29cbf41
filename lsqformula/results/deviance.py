"""Analysis of deviance: tests of a generalised linear model's terms, and between nested fits.

With classical errors, the deviance that a term explains is its likelihood-ratio statistic. Robust
errors allow for more variance than that statistic assumes, so they get Wald tests. A fit without a
family, which is one by least squares, gets the plain analysis of variance.

A term is tested after the earlier terms under type I, after all that do not contain it under type
II, and after all others under type III.
"""

from collections.abc import Sequence
from functools import cache
from itertools import pairwise

import numpy as np
import pandas as pd

from lsqformula.errors import OptionError
from lsqformula.results import anova, submodels
from lsqformula.results.model import Model
from lsqformula.solving.covariance import f_pvalue


def by_term(model: Model, typ: int | str) -> pd.DataFrame:
    """Test each term. Types I and II also give the deviance that it explains."""
    table = anova.by_term(model, typ)
    if model.estimate.family is None:
        return table
    kind = anova.TYPES[typ]
    if kind != 3 and _has_deviances(model):
        df, deviance = np.array(_explained(model, kind), float).reshape(-1, 2).T
        table.insert(1, "deviance", np.append(deviance, model.deviance))
        if _is_classical(model):
            _test_deviances(table, "PR(>F)", np.append(df, np.nan), table["deviance"], model)
    table.loc["Residual", "df"] = model.df_resid()
    return _as_chi_squared(table, table["df"], "PR", model)


def _explained(model: Model, typ: int) -> list[tuple[int, float]]:
    """Return the rank and the deviance that each term adds to the model that it is tested in."""
    estimate = model.estimate
    problem = model.require_problem("anova")

    @cache
    def rank_and_deviance(dropped: frozenset[str]) -> tuple[int, float]:
        """Refit without some terms."""
        smaller = submodels.without(estimate, dropped, problem) if dropped else estimate
        return smaller.regression.rank, smaller.deviance or 0.0

    explained = []
    for term, others in anova.omitted_terms(estimate.design, typ).items():
        rank_without, without = rank_and_deviance(frozenset([term, *others]))
        rank_with, with_term = rank_and_deviance(frozenset(others))
        explained.append((rank_with - rank_without, max(without - with_term, 0.0)))
    return explained


def between_fits(models: Sequence[Model]) -> pd.DataFrame:
    """Test each of some nested fits against the next smaller one."""
    families = {model.estimate.family and model.estimate.family.title for model in models}
    if len(families) > 1:
        raise OptionError("anova needs fits of one family and link. Compare these by aic or cv=.")
    if families == {None} or not all(map(_has_deviances, models)):
        return anova.between_fits(models)
    models = sorted(models, key=lambda model: -model.df_resid("anova"))
    if not all(map(_is_classical, models)):
        table = anova.between_fits(models)
    else:
        for small, large in pairwise(models):
            anova.check_nested(small, large)
        table = pd.DataFrame({"df_resid": [float(model.df_resid()) for model in models]})
        table["df_diff"] = -table["df_resid"].diff().fillna(0.0) + 0.0
    table.insert(1, "deviance", [model.deviance for model in models])
    if all(map(_is_classical, models)):
        largest = models[-1]
        gains = -table["deviance"].diff()
        family = largest.estimate.family
        if family is not None and family.known_dispersion:  # each fit may have its own α
            gains = 2 * pd.Series([model.likelihood("anova")[0] for model in models]).diff()
        _test_deviances(table, "Pr(>F)", table["df_diff"], gains.clip(lower=0), largest)
    return _as_chi_squared(table, table["df_diff"], "Pr", models[-1])


def _has_deviances(model: Model) -> bool:
    """Return whether differences in deviance can be tested, as without penalty or constraint."""
    return not (model.estimate.design.penalised or model.estimate.constrained)


def _is_classical(model: Model) -> bool:
    """Return whether the model's standard errors are the classical ones, not robust."""
    return model.require_covariance("anova").kind == "nonrobust"


def _test_deviances(
    table: pd.DataFrame, p_column: str, df: pd.Series, gains: pd.Series, model: Model
) -> None:
    """Write F = Δdeviance / (Δdf·φ) and its p-value into the table, for the dispersion φ.

    `gains` holds each row's Δdeviance, and `df` its Δdf. Where φ is known, Δdf·F is χ².
    """
    covariance = model.require_covariance("anova")
    table["F"] = gains / np.where(df > 0, df, np.nan) / covariance.sigma2
    table[p_column] = f_pvalue(np.asarray(df), covariance.df, table["F"].to_numpy())


def _as_chi_squared(table: pd.DataFrame, df: pd.Series, prefix: str, model: Model) -> pd.DataFrame:
    """Show F as χ² = df·F, if its denominator has infinite degrees of freedom.

    `prefix` starts the name of the p-values' column, which is "PR" or "Pr" as in statsmodels.
    """
    if np.isfinite(model.require_covariance("anova").df) or np.isfinite(model.df).any():
        return table
    names = {"F": "chi2", f"{prefix}(>F)": f"{prefix}(>Chi)"}
    return table.assign(F=table["F"] * df).rename(columns=names)
