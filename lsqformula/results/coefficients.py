"""A fit's coefficients, absorbed effects and degrees of freedom, as labelled pandas objects.

θ is the coefficients. The estimate's `design` describes the model's columns: a term has one or more
pieces, which are groups of columns, and a coding says how one factor gives its own. Absorbed
effects are those of categories that are fitted without columns, such as those after `|`.
"""

import textwrap

import numpy as np
import pandas as pd

from lsqformula.errors import UnavailableError
from lsqformula.formula.coding import Coding
from lsqformula.formula.expression import describe
from lsqformula.formula.terms.factors import crossed
from lsqformula.linalg.precise import Array
from lsqformula.results.model import Model
from lsqformula.results.terms import term_names
from lsqformula.solving.covariance import statistic_name
from lsqformula.solving.estimate import Estimate

# A within sum of squares below this share of Σwy² is rounding: the effects span the response.
_SPANNED = 1e-26
_LONGEST_NAME = 100  # a term may list hundreds of columns


def table(model: Model, names: pd.Index, alpha: float, exp: bool = False) -> pd.DataFrame:
    """Return θ, with its standard errors, tests and intervals if the model has a covariance.

    With `exp`, θ and its interval are exponentiated, which gives odds or rate ratios. The standard
    error becomes that of exp(θ), by the delta method, and the test stays that of θ = 0.
    """
    columns = {"theta": model.theta}
    if model.covariance is not None:
        statistic = statistic_name(model.df)
        columns |= {"std_err": model.bse, statistic: model.tvalues, "p": model.pvalues}
        columns |= interval(model, alpha)
    if exp:
        with np.errstate(over="ignore", invalid="ignore"):
            for name in columns.keys() & {"theta", "lower", "upper"}:
                columns[name] = np.exp(columns[name])
            if "std_err" in columns:
                columns["std_err"] = columns["theta"] * columns["std_err"]
    return pd.DataFrame(columns, names)


def interval(model: Model, alpha: float) -> dict[str, Array]:
    """Return the `lower` and `upper` ends of each 1 − alpha confidence interval."""
    return dict(zip(("lower", "upper"), model.interval(alpha)))


def aliased_names(estimate: Estimate) -> list[str]:
    """Return the names of the columns that earlier columns already span."""
    return [estimate.design.names[i] for i in np.flatnonzero(estimate.aliased)]


def _require_effects(model: Model, what: str) -> tuple[Coding, ...]:
    """Return the categories after `|`, or raise an error that names `what` needs them."""
    if not model.estimate.design.effects:
        raise UnavailableError(f"{what} needs absorbed effects, as in y ~ x | firm + year.")
    return model.estimate.design.effects


def effects_by_level(model: Model) -> dict[str, pd.Series]:
    """Return each effect's value at each of its levels. The first effect holds the intercept."""
    codings = _require_effects(model, "effects")
    all_levels = model.estimate.theta.levels
    assert all_levels is not None
    by_effect = np.split(all_levels, model.estimate.design.level_starts[1:])
    effects = {}
    for coding, values in zip(codings, by_effect):
        levels: pd.Index = coding.levels
        names = [describe(node) for node in crossed(coding.node)]
        if len(names) > 1:
            index = pd.MultiIndex.from_tuples(levels, names=names)
        else:
            index = levels.rename(coding.name)
        effects[coding.name] = pd.Series(values, index, name=coding.name, copy=True)
    return effects


def rsquared_within(model: Model) -> float:
    """Return the within R², 1 - ssr / (the ssr of a fit to the absorbed effects alone)."""
    _require_effects(model, "rsquared_within")
    if model.estimate.family is not None:
        raise UnavailableError("rsquared_within has no meaning under a family. Read rsquared.")
    sums = model.estimate.sums
    if not model.within_squares > _SPANNED * sums.response:
        return np.nan
    return 1 - sums.ssr / model.within_squares if len(model.estimate.regression.kept) else 0.0


def edf_by_term(model: Model) -> pd.Series:
    """Return the effective degrees of freedom of the intercept, each term and each effect.

    An ordinary term spends its rank, and a penalised term its part of the hat matrix's trace.
    """
    estimate = model.estimate
    if estimate.reml is None:
        model.require_covariance("edf")
    design = estimate.design
    intercept = ["Intercept"] if design.intercept else []
    edf = dict.fromkeys(intercept + term_names(design), 0.0)
    for term, aliased in zip(design.terms, estimate.aliased):
        edf[term] += not aliased  # a column that earlier ones span spends nothing
    if design.absorbed is not None and estimate.regression.absorber is not None:
        edf[design.absorbed.term] += estimate.regression.absorber.rank - design.intercept
    for i, effect in enumerate(design.effects):  # those after the first repeat the constant
        edf[f"| {effect.name}"] = effect.level_count - (i > 0)
    if estimate.reml is not None:
        edf |= estimate.reml.edf
    return pd.Series(edf, dtype=float, name="edf")


def penalised_terms(model: Model) -> pd.DataFrame:
    """Tabulate the number of `columns`, the `edf` and the `spread` of each penalised term.

    The edf is its effective degrees of freedom. The spread is the standard deviation of a `shrink`
    term's effects. It is NaN unless the term has just one effect for each level.
    """
    edf = edf_by_term(model)
    sigma2 = model.covariance.sigma2 if model.covariance else np.nan
    columns: dict[str, int] = {}
    spreads: dict[str, float] = {}
    priors = model.estimate.reml.priors if model.estimate.reml else {}
    for number, piece in enumerate(model.estimate.design.pieces):
        if piece.penalised:
            columns[piece.term] = columns.get(piece.term, 0) + piece.width
            prior = priors.get(number)  # the effects' covariance, over σ²
            variance = prior.item() if prior is not None and prior.size == 1 else np.nan
            spreads[piece.term] = np.sqrt(sigma2 * variance)
    rows = [(columns[term], edf[term], spreads[term]) for term in columns]
    names = [textwrap.shorten(term, _LONGEST_NAME, placeholder=" ...)") for term in columns]
    return pd.DataFrame(rows, names, ["columns", "edf", "spread"])
