"""The response and the design matrix in full, for users who ask for them."""

from typing import Any

import numpy as np
import pandas as pd

from lsqformula import limits, parallel
from lsqformula.errors import OptionError, check_limit
from lsqformula.formula.fill import Filler
from lsqformula.formula.learn import Learner
from lsqformula.linalg.gram import block_rows
from lsqformula.solving.job import Job
from lsqformula.solving.problem import explain, spoiled


def materialize(job: Job) -> tuple[Any, pd.DataFrame]:
    """y less any offset, and X, on the rows in use and in the caller's order."""
    data = job.sample.data
    if data.lazy:
        raise OptionError("design builds the whole matrix, so it needs the rows in memory.")
    learner = Learner([job.spec], job.sample, centre=False)
    design, table = learner.design(job.spec, "dense"), data.head
    mask, layout = learner.scan.criteria.mask(table), design.layout
    rows = None if mask is None else np.flatnonzero(mask)
    index = data.source.first().index
    if data.order is not None:
        rows = data.order.argsort() if rows is None else rows[data.order[rows].argsort()]
    if rows is not None:
        index = index[rows if data.order is None else data.order[rows]]
    what = "The matrix would have {} values"
    check_limit(len(index) * layout.size, limits.MATRIX_CELLS, what, "fit needs no matrix.")
    out = np.empty((layout.size, len(index)))

    def fill(part: slice) -> None:
        some = table.rows(part if rows is None else rows[part])
        if not np.isfinite(Filler(design)(some, out[:, part])[0]).all():
            raise explain(spoiled(design, table.rows(rows)))

    parallel.each(fill, parallel.slices(len(index), block_rows(layout.size, 4 * len(index))))
    first, names = layout.targets[0], [name for name, _ in design.responses]
    y = pd.DataFrame(out[first : first + len(names)].T, index, names, copy=False)
    X = pd.DataFrame(out[1 - design.intercept : first].T, index, design.names, copy=False)
    return (y if len(names) > 1 else y[names[0]]), X
