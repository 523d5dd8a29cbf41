"""Tests and intervals for results that rest on a weakly instrumented coefficient β.

The estimate of β is then far from normal, so t is unsound for anything that involves it. A multiple
of β takes Anderson and Rubin's test and interval. A mean or prediction gets an interval that is
built from theirs. Any other function of β has neither.

The coordinates of a fit are orthonormal combinations of its columns, in which XᵀWX is the identity.
A linear function of the coefficients θ has loadings, which are its weights on those coordinates.
"""

from collections.abc import Collection

import numpy as np
import pandas as pd

from lsqformula.formula.expression import column_names
from lsqformula.linalg.block import Block
from lsqformula.linalg.precise import Array
from lsqformula.results.model import Model
from lsqformula.results.terms import codings_of
from lsqformula.solving.covariance import Covariance, extended, root_loadings
from lsqformula.solving.estimate import Estimate

_SAME_MULTIPLE = 1e-7  # a slope is a numerical derivative, and so has fewer digits
_ROUNDING = 1e-14  # a smaller share of a variance is none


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
    return f"The first stage is weak, so only multiples of {name} have a p and an interval."


def is_moved_by(model: Model, columns: Collection[str]) -> bool:
    """Tell whether a weakly instrumented term reads any of these columns of the data."""
    weak = model.covariance.anderson_rubin if model.covariance else None
    if weak is None:
        return False
    design = model.estimate.design
    term = design.terms[design.names.index(design.all_names[weak.position])]
    read = column_names(*(coding.node for coding in codings_of(design, term)))
    return not set(read).isdisjoint(columns)


def reach_of_rows(
    estimate: Estimate, covariance: Covariance, block: Block, errors: Array, t: Array, alpha: float
) -> tuple[Array, Array]:
    """Return `reach` for the predictions of a block, which is some rows of the design matrix."""
    loadings = extended(estimate, estimate.regression.coordinates(block).T, 0.0)
    return reach(estimate, covariance, loadings, errors, t, alpha)


def reach(
    estimate: Estimate,
    covariance: Covariance,
    loadings: Array,
    errors: Array,
    t: Array,
    alpha: float,
) -> tuple[Array, Array]:
    """Return how far the intervals of some linear functions reach below and above their estimates.

    Each function has a row of `loadings` on the covariance's coordinates, a standard error, and a
    critical value `t`. Write it as a + c·β, with c such that the estimates of a and β are
    uncorrelated. On each side, the reach is the root of the summed squares of t·se(a) and of the
    reach of c·β in Anderson and Rubin's interval. This is Zou and Donner's (2008) method of
    variance estimates recovery, which would give back t·se if β's interval were symmetric.
    """
    weak = covariance.anderson_rubin
    assert weak is not None
    design = estimate.design
    place = design.names.index(design.all_names[weak.position])
    of_beta = root_loadings(estimate).listed[[place]]
    weighted = covariance.meat.weighted(of_beta)[0]
    variance_of_beta = of_beta[0] @ weighted
    c = loadings @ weighted / variance_of_beta
    from_beta = c**2 * variance_of_beta
    of_a = t * np.sqrt(np.maximum(errors**2 - from_beta, 0))
    ends = np.array(weak.interval(alpha)) - estimate.theta.listed[place]
    with np.errstate(invalid="ignore"):  # 0·∞, in a function that does not rest on β
        moves = np.where(from_beta <= _ROUNDING * errors**2, 0.0, c * ends[:, None])
    below = np.maximum(-moves.min(axis=0), 0)
    above = np.maximum(moves.max(axis=0), 0)
    return np.hypot(of_a, below), np.hypot(of_a, above)
