"""The sentences in which a summary says how its standard errors and tests were made."""

import numpy as np

from lsqformula.results import wald
from lsqformula.results.model import Model
from lsqformula.solving.anderson_rubin import strong_from
from lsqformula.solving.covariance import Covariance


def describe(model: Model) -> str:
    """Name a model's standard errors and their degrees of freedom, unless they are classical."""
    covariance = model.require_covariance("A summary of the errors")
    if covariance.kind == "nonrobust":
        return _instruments(model, covariance)
    sentences = [f"Standard errors: {covariance.kind}.", _degrees_of_freedom(model, covariance)]
    if covariance.kind.endswith("approximate CR2"):
        sentences.append("The effects, levels or clusters are too many for exact CR2.")
    return " ".join(filter(None, [*sentences, _instruments(model, covariance)]))


def _degrees_of_freedom(model: Model, covariance: Covariance) -> str:
    """Say where t's degrees of freedom come from, if the errors are clustered or serial."""
    if covariance.fixed_b is not None:
        df = min(covariance.fixed_b.df(), covariance.df)
        return f"To match fixed-b critical values, t has {df:,.1f} degrees of freedom."
    clusters = wald.cluster_count(model)
    if clusters is None:  # a bootstrap of clusters has the moments too
        return "t has Bell and McCaffrey's degrees of freedom." if covariance.moments else ""
    if covariance.moments is not None:
        return f"With {clusters:,} clusters, t has Bell and McCaffrey's degrees of freedom."
    which = " in the smaller set" if " and " in covariance.kind else ""  # of two ways
    if np.isinf(covariance.df):
        return f"There are {clusters:,} clusters{which}."
    return f"With {clusters:,} clusters{which}, t has {covariance.df:,} degrees of freedom."


def _instruments(model: Model, covariance: Covariance) -> str:
    """Say how strong the first stage is under these errors, and what follows if it is weak."""
    sentences = []
    if covariance.effective_f is not None and covariance.kind != "nonrobust":
        sentences.append(f"The first stage's effective F is {covariance.effective_f:.4g}.")
    test = covariance.anderson_rubin
    if test is None or np.isnan(model.tvalues[test.position]):
        return " ".join(sentences)
    name = model.estimate.design.all_names[test.position]
    sentences.append(
        f"The first stage is weak (F below {strong_from(len(test.of_response))}), so the p and "
        f"interval of {name} are Anderson and Rubin's, and do not follow from its t."
    )
    if covariance.widens:
        sentences.append("Those of the other coefficients are widened to match.")
    stretches = test.confidence_set(0.05)
    if np.isnan(test.pvalue()):
        sentences.append("They are NaN: these errors cannot support a test of the instruments.")
    elif not stretches:
        sentences.append("That test rejects every value, so the instruments disagree.")
    elif len(stretches) > 1:
        pieces = " and ".join(f"{low:.5g} to {high:.5g}" for low, high in stretches)
        sentences.append(f"The 95% set is in pieces: {pieces}.")
    return " ".join(sentences)
