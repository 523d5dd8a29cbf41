"""Tests and intervals for results that rest on a weakly instrumented coefficient β.

The estimate of β is then far from normal, so t is unsound for anything that involves it. A multiple
of β takes Anderson and Rubin's test and interval. A mean, a prediction or a function of the other
coefficients gets an interval that is built from theirs. Any other function of β has neither.

The coordinates of a fit are orthonormal combinations of its columns, in which XᵀWX is the identity.
A linear function of the coefficients θ has loadings, which are its weights on those coordinates.
"""

from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd

from lsqformula.formula.expression import column_names
from lsqformula.linalg.block import Block
from lsqformula.linalg.precise import Array
from lsqformula.results.model import Model
from lsqformula.results.terms import codings_of
from lsqformula.solving import weak_functions
from lsqformula.solving.covariance import Covariance, extended
from lsqformula.solving.estimate import Estimate
from lsqformula.solving.weak_functions import WeakFunctions

_SAME_MULTIPLE = 1e-7  # a slope is a numerical derivative, and so has fewer digits


def replace_tests(
    model: Model,
    table: pd.DataFrame,
    alpha: float,
    involved: Array | bool,
    linear: Array | bool = True,
) -> str:
    """Replace the p and interval in the rows of a `wald.t_table` that may have `involved` β.

    A row is a multiple c·β if it is `linear` in β, and its estimate and standard error are the same
    multiple of β's own. The other rows get NaN. If there are any, return a sentence that says why.
    """
    weak = model.covariance.anderson_rubin if model.covariance else None
    if weak is None or model.untestable:
        return ""
    with np.errstate(all="ignore"):
        multiples = table["estimate"].to_numpy() / model.theta[weak.position]
        ratios = table["std_err"].to_numpy() / np.abs(multiples * model.bse[weak.position])
    is_multiple = linear & (np.abs(ratios - 1) < _SAME_MULTIPLE)
    if is_multiple.any():
        table.loc[is_multiple, "p"] = weak.pvalue()
        ends = np.outer(multiples[is_multiple], weak.interval(alpha))
        table.loc[is_multiple, ["lower", "upper"]] = np.sort(ends)
    invalid = involved & ~is_multiple
    if not invalid.any():
        return ""
    table.loc[invalid, ["p", "lower", "upper"]] = np.nan
    name = model.estimate.design.all_names[weak.position]
    return (
        f"The first stage is weak, so where {name} takes part, only multiples of {name} have a p."
    )


def is_moved_by(model: Model, columns: Collection[str]) -> bool:
    """Tell whether a weakly instrumented term reads any of these columns of the data."""
    weak = model.covariance.anderson_rubin if model.covariance else None
    if weak is None:
        return False
    design = model.estimate.design
    term = design.terms[design.names.index(design.all_names[weak.position])]
    read = column_names(*(coding.node for coding in codings_of(design, term)))
    return not set(read).isdisjoint(columns)


def widen(model: Model, table: pd.DataFrame, on_beta: Array, df: Any, alpha: float) -> pd.DataFrame:
    """Return a `wald.t_table` whose p and intervals allow for the error in β, if that is weak."""
    covariance = model.covariance
    if covariance is None or not covariance.widens:
        return table
    values, errors = table["estimate"].to_numpy(), table["std_err"].to_numpy()
    functions = WeakFunctions.of(model.estimate, covariance, on_beta, errors, df)
    lower, upper = functions.interval(values, alpha)
    return table.assign(p=functions.pvalues(values), lower=lower, upper=upper)


def reach_of_rows(
    estimate: Estimate, covariance: Covariance, block: Block, errors: Array, df: Any, alpha: float
) -> tuple[Array, Array]:
    """Return how far the intervals of a block's predictions reach below and above them."""
    loadings = extended(estimate, estimate.regression.coordinates(block).T, 0.0)
    c = weak_functions.on_beta(estimate, covariance, loadings)
    return WeakFunctions.of(estimate, covariance, c, errors, df).reach(alpha)
