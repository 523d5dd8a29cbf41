"""Analysis of variance: by term, of types I, II and III, and between nested fits.

A classical least squares fit is refitted from its Gram, which gives sums of squares. Any other fit
with a covariance gets Wald tests of the same hypotheses, as in R's car. Beside random effects
the hypotheses and the denominators' degrees of freedom are lmerTest's (Kuznetsova, Brockhoff and
Christensen, 2017).

The *Gram* is the weighted cross-products of [1 X y]. A *design* is a formula with its levels and
knots learned. A *piece* is a run of its columns: all products of some *codings*, each of which is
one factor's columns. *Absorbed* levels, as after `|`, have effects but no columns. A covariance is
held as `loadings`·`meat`·`loadingsᵀ`, and its meat is a multiple of the identity for classical
errors.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
import scipy  # loads scipy.linalg on first use

from lsqformula.errors import OptionError, UnavailableError, listing, warn
from lsqformula.formula.design import Design
from lsqformula.formula.expression import Node
from lsqformula.linalg.block import Combination
from lsqformula.linalg.precise import Array
from lsqformula.results import (
    likelihood_ratio,
    main_effects,
    prediction,
    smooth_tests,
    terms,
    type_three,
    wald,
)
from lsqformula.results.model import Model
from lsqformula.results.noted import noted
from lsqformula.results.wald import JointTest
from lsqformula.solving.covariance import f_pvalue
from lsqformula.solving.mixed import ordinary_fit

TYPES = {1: 1, 2: 2, 3: 3, "I": 1, "II": 2, "III": 3}


def _is_classical(model: Model) -> bool:
    """Tell whether differences in the residual sum of squares give valid F tests."""
    return model.require_covariance("anova").kind == "nonrobust" and model.ordinary


def by_term(model: Model, typ: int | str) -> pd.DataFrame:
    """Test each term after earlier ones (type I), those that do not contain it (II), or all."""
    if not isinstance(typ, int | str) or typ not in TYPES:
        raise OptionError(f"typ must be 1, 2 or 3, not {typ!r}.")
    model.require_terms("anova")
    covariance = model.require_covariance("anova")
    design = model.estimate.design
    names, tests = _f_tests(model, TYPES[typ])
    rows = [(test.df_num, test.df_denom, test.fvalue, test.pvalue) for test in tests]
    table = pd.DataFrame(rows, names, ["df", "df_denom", "F", "PR(>F)"], float)
    untested = [name for name, (df, _, f, _) in zip(names, rows) if df and np.isnan(f)]
    if untested and not (_is_classical(model) or covariance.weak):
        warn(f"F is NaN for {listing(untested)}: errors {covariance.kind} cannot support the test.")
    if design.penalised:
        table = _with_smooths(model, table)
    if not design.random_terms:
        table = pd.concat([table, pd.DataFrame({"df": float(covariance.df)}, ["Residual"])])
    if covariance.kind == "nonrobust" and (model.ordinary or _is_linear_mixed(model)):
        mean_sq = table["F"] * covariance.sigma2
        if model.ordinary:
            mean_sq.iloc[-1] = covariance.sigma2
        table.insert(1, "sum_sq", np.where(table["df"] > 0, mean_sq * table["df"], 0.0))
        table.insert(2, "mean_sq", mean_sq)
    has_own_df = (table["df_denom"].dropna() != covariance.df).any()
    if not (has_own_df or _is_linear_mixed(model)):
        table = table.drop(columns="df_denom")
    held = main_effects.numbers_held(design, model.booleans) if TYPES[typ] == 3 else ""
    return noted(_without_invalid_tests(table, [model]), held)


def _without_invalid_tests(table: pd.DataFrame, models: Sequence[Model]) -> pd.DataFrame:
    """Blank the statistics and p-values if the data chose a fit's terms, or values were imputed."""
    for reason in filter(None, (model.untestable for model in models)):
        warn(reason)
        tests = table.columns.intersection(["F", "chi2", "PR(>F)", "Pr(>F)", "Pr(>Chi)"])
        return table.assign(**dict.fromkeys(tests, np.nan))
    is_weak = any(model.covariance and model.covariance.weak for model in models)
    if is_weak and "df" in table and (table["df"].drop("Residual", errors="ignore") > 1).any():
        warn("The first stage is weak, so a term with several coefficients has no F.")
    return table


def _is_linear_mixed(model: Model) -> bool:
    return bool(model.estimate.design.random_terms) and model.estimate.loss is None


def _with_smooths(model: Model, table: pd.DataFrame) -> pd.DataFrame:
    """Add Wood's test of each smooth, which is given all the other terms under every type."""
    design = model.estimate.design
    for term in terms.term_names(design):
        if smooth_tests.is_smooth(design, term):
            test = smooth_tests.of_term(model, term)
            values = test.df_num, test.df_denom, test.fvalue, test.pvalue, test.edf
            table = table.reindex(columns=["df", "df_denom", "F", "PR(>F)", "edf"])
            table.loc[term] = values
    return table


def _fixed_terms(design: Design) -> list[str]:
    return list(dict.fromkeys(piece.term for piece in design.pieces if not piece.penalised))


def _f_tests(model: Model, typ: int) -> tuple[list[str], list[JointTest]]:
    """Return the unpenalised terms that a table of this type lists, and the test of each."""
    design = model.estimate.design
    names = _fixed_terms(design)
    if typ == 3:
        intercept = ["Intercept"] if design.intercept else []
        return intercept + names, [
            hypothesis.joint_test() for hypothesis in type_three.hypotheses(model)
        ]
    omitted = omitted_terms(design, typ)
    if _is_classical(model):
        return names, list(_by_refitting(model, omitted))
    if _is_linear_mixed(model) and not (design.absorbed and design.absorbs_constant):
        return names, list(_as_lmer_test(model, omitted, typ))
    return names, [_by_wald_test(model, term, omitted[term], typ) for term in names]


def omitted_terms(design: Design, typ: int) -> dict[str, list[str]]:
    """Return, for each term, the others that the model goes without while it is tested.

    Under type I those are the later terms, and under type II the terms that contain it.
    """
    names = _fixed_terms(design)
    if typ == 1:
        return {term: names[i + 1 :] for i, term in enumerate(names)}
    factors = {term: {c.name for c in terms.codings_of(design, term)} for term in names}
    return {term: [t for t in names if factors[term] < factors[t]] for term in names}


def _by_refitting(model: Model, omitted: dict[str, list[str]]) -> Iterator[JointTest]:
    """Yield F = (Δssr / Δrank) / σ² for adding each term to a model without its omitted terms."""
    design = model.estimate.design
    problem = model.require_problem("anova")
    absorbed_term = None if design.absorbed is None else design.absorbed.term
    term_of_column = dict(zip(design.positions.tolist(), design.terms))

    @cache
    def ssr_and_rank(dropped: frozenset[str]) -> tuple[float, int]:
        absorb = bool(design.absorbed_levels) and absorbed_term not in dropped
        # Column 0 is the constant, which absorbed levels span as long as they are in the model.
        constant = [0] if (design.intercept or absorbed_term) and not absorb else []
        columns = [c for c in design.order.tolist() if c and term_of_column[c] not in dropped]
        response = design.layout.targets[:1]
        regression = problem.solve(np.array(constant + columns), response, absorb=absorb)
        return float(regression.ssr[0]), regression.rank

    covariance = model.require_covariance("anova")
    for term, others in omitted.items():
        ssr_without, rank_without = ssr_and_rank(frozenset([term, *others]))
        ssr_with, rank_with = ssr_and_rank(frozenset(others))
        df = rank_with - rank_without
        with np.errstate(all="ignore"):
            fvalue = np.divide(max(ssr_without - ssr_with, 0.0), df * covariance.sigma2)
        yield JointTest(df, covariance.df, fvalue if df > 0 else np.nan)


def _as_lmer_test(model: Model, omitted: dict[str, list[str]], typ: int) -> Iterator[JointTest]:
    """Yield the tests of the hypotheses that sums of squares would test without random effects.

    Put the columns of X in the order: the other terms, the tested one, the omitted ones. Then the
    hypothesis is that term's rows of U, in XᵀX = UᵀDU with U unit upper triangular. As in SAS, a
    term is contained only in those that have the same numeric factors.
    """
    design = model.estimate.design
    positions = terms.positions_by_term(design)
    determined = ~np.isnan(model.theta)
    ordinary = ordinary_fit(model.require_problem("anova"))
    listed = ordinary.loadings(Combination(ordinary.regression.root.matrix)).listed
    row_of = design.in_order_of_names(np.arange(len(listed)), np.zeros(design.absorbed_levels, int))

    def numeric(term: str) -> set[str]:
        codings = terms.codings_of(design, term)
        return {c.name for c in codings if c.levels is None and c.name not in model.booleans}

    for term, later in omitted.items():
        later = [other for other in later if typ == 1 or numeric(other) == numeric(term)]
        tested = [i for i in positions[term] if determined[i]]
        both = tested + [i for other in later for i in positions[other] if determined[i]]
        if not tested:
            yield JointTest(0, np.nan, np.nan)
            continue
        # The rows of (XᵀX)⁻¹'s root for those coefficients are U⁻¹D^-½ times an orthogonal matrix.
        inverse = scipy.linalg.rq(listed[row_of[both]], mode="economic")[0]
        unit = inverse / inverse.diagonal()
        upper = scipy.linalg.solve_triangular(unit, np.eye(len(both)), unit_diagonal=True)
        yield wald.Contrasts(model, both, upper[: len(tested)]).joint_test()


def _by_wald_test(model: Model, term: str, omitted: list[str], typ: int) -> JointTest:
    """Test a term as if the omitted terms were not in the model, without refitting.

    With θ₁ the term's coefficients and θ₂ the omitted terms', the hypothesis is
    θ₁ - V₁₂·V₂₂⁻¹·θ₂ = 0: the part of θ₁ that is uncorrelated with θ₂. For type II, V is the fit's
    covariance, as in car. For type I it is the classical one, as sums of squares would have it.
    """
    positions = terms.positions_by_term(model.estimate.design)
    determined = ~np.isnan(model.theta)
    tested = [i for i in positions[term] if determined[i]]
    others = [i for other in omitted for i in positions[other] if determined[i]]
    both = wald.Contrasts.each_of(model, tested + others)
    if not (tested and others):
        return wald.Contrasts.each_of(model, tested).joint_test()

    loadings, meat = both.factors
    covariance = loadings @ meat @ loadings.T if typ == 2 else loadings @ loadings.T
    if not np.isfinite(covariance).all() or not covariance.diagonal().min() > 0:
        return JointTest(len(tested), np.nan, np.nan)
    scale = covariance.diagonal() ** -0.5
    correlation = covariance * np.outer(scale, scale)
    v21, v22 = np.hsplit(correlation[len(tested) :], [len(tested)])
    if np.linalg.matrix_rank(v22, hermitian=True) < len(others):
        return JointTest(len(tested), np.nan, np.nan)
    weights = np.hstack([np.eye(len(tested)), -np.linalg.solve(v22, v21).T]) * scale
    return wald.Contrasts(model, tested + others, weights).joint_test()


def between_fits(models: Sequence[Model]) -> pd.DataFrame:
    """Test each of some nested fits against the next smaller one.

    Classical fits get F = (Δssr / Δdf) / σ², with the largest fit's σ². Others get the Wald test
    of the added coefficients, under the covariance of the larger fit of each pair. Fits with
    random effects get likelihood-ratio tests.
    """
    if any(model.estimate.design.penalised for model in models):
        for model in models[1:]:
            _check_same_rows(models[0], model)
        return _without_invalid_tests(likelihood_ratio.between_fits(models), models)
    models = sorted(models, key=lambda model: -model.df_resid("anova"))
    for small, large in pairwise(models):
        check_nested(small, large)
    df_resid = np.array([model.df_resid() for model in models], float)
    table = pd.DataFrame(
        {"df_resid": df_resid, "df_diff": np.diff(-df_resid, prepend=-df_resid[0])}
    )
    df_denom: Any
    if all(map(_is_classical, models)):
        covariance = models[-1].require_covariance("anova")
        table.insert(1, "ssr", [model.estimate.sums.ssr for model in models])
        table["ss_diff"] = (-table["ssr"].diff()).clip(lower=0)
        table["F"] = table["ss_diff"] / table["df_diff"] / covariance.sigma2
        df_denom = covariance.df
    else:
        tests = [_wald_test(small, large) for small, large in pairwise(models)]
        table["F"] = [np.nan, *(test.fvalue for test in tests)]
        df_denom = [np.nan, *(test.df_denom for test in tests)]
    table["Pr(>F)"] = f_pvalue(
        table["df_diff"].to_numpy(), np.array(df_denom), table["F"].to_numpy()
    )
    return _without_invalid_tests(table, models)


def _wald_test(small: Model, large: Model) -> JointTest:
    """Return the Wald test of the coefficients that only the larger fit has."""
    small_kind = small.require_covariance("anova").kind
    kind = large.require_covariance("anova").kind
    if small_kind != kind:
        raise OptionError(
            f"anova needs one kind of standard errors; these have {small_kind} and {kind}. "
            "Refit one."
        )
    if _absorbed_effects(small) != _absorbed_effects(large):
        raise UnavailableError(
            f"With errors {kind}, anova cannot test absorbed effects. Give both fits the same "
            "ones, or write them with C()."
        )
    shared = set(small.estimate.design.all_names)
    names = large.estimate.design.all_names
    added = [i for i in np.flatnonzero(~np.isnan(large.theta)).tolist() if names[i] not in shared]
    if not shared <= set(names) or len(added) != small.df_resid() - large.df_resid():
        raise UnavailableError(
            f"With errors {kind}, anova tests the terms that {large.formula!r} adds to "
            f"{small.formula!r}. Write it as that formula plus further terms, or use fit.test."
        )
    return wald.Contrasts.each_of(large, added).joint_test()


def _absorbed_effects(model: Model) -> set[frozenset[Node]]:
    """Identify the effects after `|`, whichever way each one is written."""
    return {terms.crossed_categories(effect) for effect in model.estimate.design.effects}


def _check_same_rows(small: Model, large: Model) -> None:
    """Refuse fits of different rows, responses or weights."""
    a, b = small.estimate.sums, large.estimate.sums
    if a.rows != b.rows:
        which = "incomplete rows"
        if small.estimate.design.singletons != large.estimate.design.singletons:
            which = "the singletons, whose resid is NaN, and any incomplete rows"
        raise OptionError(
            f"anova needs fits on the same rows; these have {a.rows:,} and {b.rows:,} rows. Drop "
            f"{which} before fitting both."
        )
    if not np.allclose([a.weight, a.response], [b.weight, b.response], rtol=1e-10, atol=0):
        raise OptionError(
            "anova needs fits of one response on the same rows and weights; these differ in their "
            f"{'weights' if small.weights != large.weights else 'response or rows'}. Refit one."
        )


def check_nested(small: Model, large: Model) -> None:
    """Refuse fits of different rows, responses or methods, or of which neither holds the other."""
    _check_same_rows(small, large)
    if small.method != large.method:
        first, second = (model.method or "least squares" for model in (small, large))
        raise OptionError(f"anova cannot compare {first} with {second}. Use df.lsq.compare.")
    if small.df_resid() == large.df_resid() or not _is_submodel(small, large):
        raise OptionError(
            f"{small.formula!r} is not a special case of {large.formula!r}. Use df.lsq.compare "
            "instead."
        )


def _is_submodel(small: Model, large: Model) -> bool:
    """Tell whether the larger model's columns span the smaller one's fit.

    If they do, the difference between the two fits is orthogonal to the larger one's residuals.
    That test needs least squares and the rows in memory. Otherwise the names are compared.
    """
    pair = small, large
    in_memory = all(model.problem is not None and not model.problem.rows.lazy for model in pair)
    if not (large.ordinary and in_memory):
        small_names, large_names = (
            {*model.estimate.design.all_names, *_absorbed_effects(model)} for model in pair
        )
        return small_names <= large_names
    _, small_residuals = _weights_and_residuals(small)
    weights, residuals = _weights_and_residuals(large)
    inner_product = weights @ (residuals * (small_residuals - residuals))
    sums = small.estimate.sums
    return bool(abs(inner_product) <= 1e-9 * sums.ssr + 1e-14 * np.sqrt(sums.ssr * sums.response))


def _weights_and_residuals(model: Model) -> tuple[Array, Array]:
    """Return the weights and residuals of the rows that a fit used."""
    weights = prediction.row_weights(model).to_numpy()
    residuals = prediction.fitted(model, residual=True).to_numpy()
    return weights[weights > 0], residuals[weights > 0]
