"""Likelihood-ratio tests between nested fits with random effects, as lme4's `anova` gives them.

Twice the gain in marginal log-likelihood is referred to χ², on the number of parameters added. A
variance of zero lies on its boundary, so a test of one is conservative (Self and Liang, 1987).
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from itertools import combinations_with_replacement, pairwise

import numpy as np
import pandas as pd
import scipy  # loads scipy.special on first use

from lsqformula.errors import OptionError, UnavailableError
from lsqformula.formula.random_terms import is_random
from lsqformula.results import terms, wald
from lsqformula.results.model import Model


def between_fits(models: Sequence[Model]) -> pd.DataFrame:
    """Test each of some fits of the same rows against the next smaller one.

    Robust errors say that the likelihood is not trusted. If the fits differ only in their fixed
    effects, they then get Wald tests of the added coefficients.
    """
    for model in models:
        if any(p.penalised and not is_random(p) for p in model.estimate.design.pieces):
            raise UnavailableError(
                f"anova has no valid test between fits with smooths, such as {model.formula!r}. "
                "Test its terms with fit.anova(), or compare the fits by cv=."
            )
    models = sorted(models, key=_parameters)
    for small, large in pairwise(models):
        is_nested = _fixed(small) <= _fixed(large) and _covariances(small) <= _covariances(large)
        if not is_nested or _parameters(small) == _parameters(large):
            raise OptionError(
                f"{small.formula!r} is not a special case of {large.formula!r}. Write the larger "
                "as the smaller plus further terms, or compare their aic."
            )
    rows = [(_parameters(model), *model.likelihood("anova")) for model in models]
    table = pd.DataFrame(rows, columns=["parameters", "llf", "aic", "bic"], dtype=float)
    table["df_diff"] = table["parameters"].diff().fillna(0.0)
    is_robust = models[-1].require_covariance("anova").kind != "nonrobust"
    if is_robust and _covariances(models[0]) == _covariances(models[-1]):
        tests = [(np.nan,) * 3, *(_wald_test(*pair) for pair in pairwise(models))]
        table[["df_denom", "F", "Pr(>F)"]] = tests
    else:
        table["chi2"] = (2 * table["llf"].diff()).clip(lower=0)
        table["Pr(>Chi)"] = scipy.special.chdtrc(table["df_diff"], table["chi2"])
    return table


def _parameters(model: Model) -> int:
    """Count the parameters as the AIC does."""
    llf, aic, _ = model.likelihood("anova")
    return round(aic / 2 + llf)


def _fixed(model: Model) -> set[Hashable]:
    """Identify the fixed effects: the coefficients' names, and the effects after `|`."""
    design = model.estimate.design
    names = (label for piece in design.pieces if not piece.penalised for label in piece.labels)
    absorbed = map(terms.crossed_categories, design.effects)
    return {*["Intercept"] * (design.intercept or bool(design.effects)), *names, *absorbed}


def _covariances(model: Model) -> Counter[Hashable]:
    """Identify the variances and covariances that a fit estimates, however they are spelled."""
    counts: Counter[Hashable] = Counter()
    for term in model.estimate.design.random_terms:
        groups = term.categories
        pairs = combinations_with_replacement(term.labels, 2)
        counts.update((groups, frozenset(pair)) for pair in pairs)
    return counts


def _wald_test(small: Model, large: Model) -> tuple[float, float, float]:
    """Test the fixed effects that only the larger fit has. Return F's denominator df, F and p."""
    added = _fixed(large) - _fixed(small)
    names = large.estimate.design.all_names
    if not added <= set(names):
        raise UnavailableError(
            "With robust errors, anova cannot test absorbed effects. Give both fits the same ones."
        )
    tested = [i for i, name in enumerate(names) if name in added and not np.isnan(large.theta[i])]
    test = wald.Contrasts.each_of(large, tested).joint_test()
    return test.df_denom, test.fvalue, test.pvalue
