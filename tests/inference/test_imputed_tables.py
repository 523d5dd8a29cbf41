"""A table of several fits gives no tests for those that imputed a value."""

import numpy as np
import pandas as pd
from references import close


def test_only_a_group_that_imputed_loses_its_t():
    data = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 3)), columns=["x", "y", "v"])
    data["g"] = np.arange(60) % 2
    data.loc[[0, 2, 4], "x"] = np.nan
    fits = data.lsq.fit_by("g", "y ~ x", missing="impute")
    assert fits.tvalues.loc[0].isna().all()
    close(fits.tvalues.loc[1, "x"], data[data.g == 1].lsq.fit("y ~ x").tvalues["x"])
    both = data.lsq.fit("y + v ~ x", missing="impute")
    assert both.tvalues.isna().all(axis=None)
    assert both.pvalues.isna().all(axis=None)
