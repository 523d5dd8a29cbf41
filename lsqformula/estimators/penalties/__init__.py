"""The penalty of a model: none (base.py), ridge and the lasso (elastic_net.py), or REML's.

REML is restricted maximum likelihood, which chooses the penalties of `s` and `shrink` terms.
"""

from typing import Any

import pandas as pd

from lsqformula.errors import UnavailableError
from lsqformula.solving.estimate import Estimate


def penalty_of(estimate: Estimate) -> dict[str, Any]:
    """Return the options that give a penalised estimate again, with no choice left to make."""
    result = estimate.elastic_net
    if result is None:
        raise UnavailableError("This fit records no penalty. Fit with lasso= or ridge=.")
    options = {"lasso": result.lasso, "ridge": result.ridge, "standardize": result.standardize}
    return options | ({"unpenalised": result.unpenalised} if result.unpenalised else {})


def path_of(estimate: Estimate) -> pd.DataFrame:
    """Return the table of penalties that cross-validation chose among, with their test errors."""
    if estimate.elastic_net is None or estimate.elastic_net.path is None:
        raise UnavailableError("This fit did not choose a penalty. Pass lasso='cv' or ridge='cv'.")
    return estimate.elastic_net.path.copy()
