"""Names that have moved."""

import numpy as np

from lsqformula.formula.terms import COUNTERS, LEARNERS, LOOKBACK, TEMPORAL, TERMS

ROWWISE = {name for name, term in TERMS.items() if term.compute and name not in LEARNERS}
ON_SERIES = {name for name, term in TERMS.items() if term.on_series and name not in LEARNERS}
UFUNCS = {name: t.compute for name, t in TERMS.items() if isinstance(t.compute, np.ufunc)}

__all__ = ["COUNTERS", "LOOKBACK", "ON_SERIES", "ROWWISE", "TEMPORAL", "UFUNCS"]
