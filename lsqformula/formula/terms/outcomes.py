"""The calls that make a binomial response of two labels, or of counts. Users do not type them."""

from typing import Any

import numpy as np
import pandas as pd

from lsqformula.data.dtypes import Array
from lsqformula.errors import DataError, listing
from lsqformula.formula.terms import PandasTerm, Term, register


def _is_success(series: pd.Series, failure: Any, success: Any) -> pd.Series:
    """Return whether each label is that of a success. A third label is an error."""
    successes = series.isin([success])
    others = series[~(successes | series.isin([failure]) | series.isna())]
    if len(others):
        raise DataError(
            f"The response has {listing(others.unique().tolist(), 3)}, which is neither "
            f"{failure!r} nor {success!r}. Use the labels of the fit."
        )
    return successes


def _share(successes: Array, failures: Array) -> Array:
    """Return the share of successes among each row's trials."""
    return np.divide(successes, successes + failures)


register(
    PandasTerm("outcome.success", shown="{0}", on_series=_is_success, test=True),
    Term("outcome.share", shown="cbind({0}, {1})", compute=_share),
)
