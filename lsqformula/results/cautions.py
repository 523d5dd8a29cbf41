"""What a user should be told about a result that is right, but may not be what was meant."""

import numpy as np

from lsqformula.errors import listing
from lsqformula.results.model import Model
from lsqformula.solving.estimate import Estimate

# By what limits the digits of the columns that were found to depend on each other.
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
    """What a user should be told about a right result."""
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


def aliasing(estimate: Estimate, most: int = 5) -> list[str]:
    """The warning about aliased columns, if there are any, with what each depends on."""
    design, regression = estimate.design, estimate.regression
    if not len(regression.aliased):
        return []
    listed, levels = estimate.loadings(regression.null.pick(slice(most)))
    # A coefficient counts if its column contributes more than rounding to the relation.
    sizes = np.abs(estimate.loadings(regression.root).listed).max(axis=1, initial=0.0)
    clauses = []
    for k, position in enumerate(regression.aliased[:most]):
        own = int(np.argmax(design.positions == position))
        shares = np.abs(listed[:, k]) / np.where(sizes > 0, sizes, np.inf)
        noise = regression.slack[k] * np.sqrt(estimate.sums.weight)
        involved = np.flatnonzero(shares > max(1e-6 * shares.max(), noise))
        terms = [design.terms[i] for i in involved if i != own]
        if not terms and estimate.details.get("aliased by rounding"):  # it drowns every share
            involved = np.flatnonzero(shares > 1e-6 * shares.max())
            terms = [design.terms[i] for i in involved if i != own]
        on_levels = levels is not None and np.abs(levels[:, k]).max() > regression.slack[k]
        if on_levels:
            terms.insert(0, " + ".join(coding.name for coding in design.absorbed_codings))
        cause = f"depends on {listing(dict.fromkeys(terms))}" if terms else "is zero in every row"
        clauses.append(f"{design.names[own]!r} {cause}")
    more = (
        f"; and {len(regression.aliased) - most:,} more" if len(regression.aliased) > most else ""
    )
    remedy = _REMEDIES.get(estimate.details.get("aliased by rounding"), _REMEDIES["float32"])
    return [f"Aliased columns, whose coefficients are NaN: {'; '.join(clauses)}{more}. {remedy}"]
