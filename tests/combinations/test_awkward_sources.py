"""Families, terms and errors crossed: an awkward source and a saved copy give the frame's results.

The rows are sorted by the yes-or-no response, some levels first appear late, one chunk is empty,
and another has no complete row.
"""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from references import close
from scipy import special

import lsqformula as lsq

COUNTS = {"family": "negative_binomial"}
CASES = [
    ("y ~ x + g + s(z) | id", {"weights": "w", "cluster": "id"}, "chunks"),
    ("y ~ g + x + (x | id)", {"cluster": "id"}, "dask"),
    ("yes ~ x + g + (1 | id)", {"family": "binomial"}, "chunks"),
    ("yes ~ x * g", {"family": "binomial", "sampling_weights": "w", "cluster": "id"}, "dask"),
    ("c ~ x + g + offset(log(e)) | id + b", {"family": "poisson", "cluster": "b"}, "parquet"),
    ("c ~ g + x + (x | id)", COUNTS, "polars"),
    ("c ~ x + g + z", COUNTS | {"cluster": "id"}, "nullable"),
    ("cost ~ x + g + s(z, monotone='increasing')", {"family": "gamma"}, "parquet"),
]


@pytest.fixture(scope="module")
def rows():
    random = np.random.default_rng(3)
    size = 600
    rows = pd.DataFrame(
        {
            "x": random.normal(size=size),
            "z": random.uniform(1990, 2020, size),
            "g": random.choice(list("abc"), size),
            "id": random.integers(0, 30, size),
            "b": random.integers(0, 8, size),
            "w": random.uniform(0.5, 2, size),
            "e": random.uniform(1, 3, size),
            "k": random.integers(0, 3, size),
            "q": random.normal(size=size),
        }
    )
    rows.loc[450:, "g"] = random.choice(list("abcd"), size - 450)
    rows.loc[500:, "id"] += 5
    eta = 0.4 * rows["x"] + np.sin(rows["z"] / 5) / 2 + 0.4 * (rows["g"] == "b")
    eta += random.normal(0, 0.5, 40)[rows["id"]]
    rows["y"] = eta + random.normal(size=size)
    rows["yes"] = np.where(random.random(size) < special.expit(eta), "yes", "no")
    rows["c"] = random.poisson(rows["e"] * np.exp(eta) * random.gamma(3, 1 / 3, size))
    rows["cost"] = random.gamma(3, np.exp(eta) / 3)
    rows = rows.sort_values("yes", kind="stable", ignore_index=True).astype({"c": float})
    rows.loc[::37, "x"] = np.nan
    rows.loc[5::61, "g"] = None
    rows.loc[7::83, ["c", "y", "cost"]] = np.nan
    rows.loc[100:119, "z"] = np.nan
    return rows


@pytest.mark.parametrize(("formula", "options", "kind"), CASES)
def test_a_source_and_a_saved_copy_give_the_results_of_the_frame(
    rows, formula, options, kind, tmp_path
):
    rows.to_parquet(tmp_path / "rows.parquet", row_group_size=170)
    source = {
        "polars": pl.from_pandas(rows),
        "nullable": rows.convert_dtypes(),
        "parquet": tmp_path / "rows.parquet",
        "chunks": lambda: [rows[:100], rows[100:100], rows[100:120], rows[120:]],
        "dask": dd.from_pandas(rows, 3),
    }[kind]
    expected = lsq.fit(formula, rows, **options)
    fit = lsq.fit(formula, source, **options)
    fit.save(tmp_path / "model.json")
    new = rows.dropna().iloc[::60]
    assert np.isfinite(expected.bse["x"])
    for found in fit, lsq.load(tmp_path / "model.json"):
        close(found.theta["x"], expected.theta["x"], 1e-4)
        close(found.bse["x"], expected.bse["x"], 1e-4)
        close(found.predict(new), expected.predict(new), 1e-4)
    close(fit.slopes("x")["estimate"], expected.slopes("x")["estimate"], 1e-4)
