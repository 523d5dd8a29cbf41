"""Warnings about a fit that is right, but may not be what was meant.

A column is aliased if earlier ones span it. `loadings` rewrites combinations of the fit's shifted
columns as combinations of its coefficients.
"""

from collections.abc import Iterator

import numpy as np

from lsqformula.errors import listing
from lsqformula.results.model import Model
from lsqformula.solving.estimate import Estimate

_MOST_ALIASED = 5  # that a warning names
# What to do about aliased columns, by the kind of rounding that hid their difference, if any.
_REMEDIES = {
    None: "The fitted values are unaffected; remove those terms to silence this.",
    "float32": (
        "That holds only within the rounding of float32, so the fit may lack what they would add. "
        "Convert the columns with .astype(float), or remove those terms."
    ),
    "size": (
        "That holds within the rounding of their large values. Unless it is exact, the fit lacks "
        "what they would add: subtract a round number from the input first, or use poly()."
    ),
}


def cautions(model: Model) -> list[str]:
    """Return the warnings that a fit earns: for aliased columns, and undefined standard errors."""
    notes = aliasing(model.estimate)
    covariance = model.covariance
    if covariance is not None and covariance.reason:
        undefined = np.flatnonzero(np.isnan(model.bse) & ~np.isnan(model.theta))
        if len(undefined):
            names = model.estimate.design.all_names
            notes.append(
                f"The standard errors of {listing(names[i] for i in undefined)} are NaN: "
                f"{covariance.reason}."
            )
    return notes


def aliasing(estimate: Estimate) -> list[str]:
    """Return a list with the warning about aliased columns, or an empty one if there are none.

    The warning says which terms each of the first few aliased columns depends on.
    """
    count = len(estimate.regression.aliased)
    if not count:
        return []
    clauses = [
        f"{name!r} depends on {listing(terms)}" if terms else f"{name!r} is zero in every row"
        for name, terms in _dependencies(estimate, _MOST_ALIASED)
    ]
    if count > _MOST_ALIASED:
        clauses.append(f"and {count - _MOST_ALIASED:,} more")
    remedy = _REMEDIES[estimate.aliasing_cause]
    return [f"Aliased columns, whose coefficients are NaN: {'; '.join(clauses)}. {remedy}"]


def _dependencies(estimate: Estimate, most: int) -> Iterator[tuple[str, list[str]]]:
    """Yield the name of each of the first aliased columns, with the terms that span it.

    Each aliased column has a null vector v, with Xv = 0. A term takes part in that relation if its
    entry in v, relative to the scale of its coefficient, is more than rounding.
    """
    design = estimate.design
    regression = estimate.regression
    null_vectors, on_levels = estimate.loadings(regression.null.pick(slice(most)))
    scales = np.abs(estimate.loadings(regression.root).listed).max(axis=1, initial=0.0)
    for k, column in enumerate(regression.aliased[:most]):
        position = int(np.argmax(design.positions == column))
        shares = np.abs(null_vectors[:, k]) / np.where(scales > 0, scales, np.inf)
        involved = shares > 1e-6 * shares.max()
        involved[position] = False
        above_rounding = involved & (shares > regression.slack[k] * np.sqrt(estimate.sums.weight))
        # Where rounding caused the aliasing it can drown every share, and then rules none out.
        if above_rounding.any() or not estimate.aliasing_cause:
            involved = above_rounding
        terms = [design.terms[i] for i in np.flatnonzero(involved)]
        if on_levels is not None and np.abs(on_levels[:, k]).max() > regression.slack[k]:
            terms.insert(0, " + ".join(coding.name for coding in design.absorbed_codings))
        yield design.names[position], list(dict.fromkeys(terms))
