"""A wide CR2 model saves compactly, and opens with the same tests."""

import numpy as np
import pandas as pd
import pytest

import lsqformula as lsq

CLUSTERS, COLUMNS = 60, 30


@pytest.mark.parametrize(("weights", "bytes_a_cell"), [(None, 16), ("w", 32)])
def test_the_file_has_the_documented_size_and_the_same_tests(weights, bytes_a_cell, tmp_path):
    random, count = np.random.default_rng(0), 1_500
    names = [f"x{i}" for i in range(COLUMNS - 1)]
    rows = pd.DataFrame(random.normal(size=(count, COLUMNS)), columns=["y", *names])
    rows = rows.assign(g=random.integers(0, CLUSTERS, count), w=random.uniform(0.5, 2, count))
    fit = rows.lsq.fit("y ~ " + " + ".join(names), cluster="g", weights=weights)
    path = tmp_path / "model.json"
    fit.save(path)
    assert path.stat().st_size < 1.15 * bytes_a_cell * CLUSTERS * COLUMNS**2

    loaded = lsq.load(path)
    pd.testing.assert_frame_equal(loaded.table(), fit.table(), rtol=1e-10, atol=0)
    joint = ["x1 = x2", "x3 = 0", "x4 + x5 = 0"]
    assert loaded.test(joint).df_denom == pytest.approx(fit.test(joint).df_denom, rel=1e-10)
