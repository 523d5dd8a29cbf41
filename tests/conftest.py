import gc
import os
from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
import pytest
from hypothesis import settings

import lsqformula as lsq
from lsqformula.linalg import gram

matplotlib.use("Agg")
settings.register_profile("quick", derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config):
    """Runs the whole suite in a process for each core, unless `-n` says otherwise.

    Tests that are asked for by path or by `-k` stay in one process, which starts sooner.
    """
    whole = config.args_source is config.ArgsSource.TESTPATHS and not config.option.keyword
    is_worker = hasattr(config, "workerinput")
    if whole and not is_worker and getattr(config.option, "numprocesses", 0) is None:
        config.option.numprocesses = "auto"
        config.option.dist = "worksteal"
        # The workers inherit this. With every core busy, BLAS's own threads would only wait.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def pytest_collection_finish():
    """Spares the garbage collector from searching the imported libraries again and again."""
    gc.freeze()


@pytest.fixture
def houses():
    return lsq.datasets.load("house_sales")


@pytest.fixture
def weather():
    return lsq.datasets.load("temperature")


@pytest.fixture
def reference():
    """Reads the textbook's and NIST's files, which are not part of the project."""
    folder = os.environ.get("LSQFORMULA_REFERENCE_DATA")
    if not folder:
        pytest.skip("LSQFORMULA_REFERENCE_DATA does not name the folder of reference data")

    def read(name):
        path = Path(folder, name)
        return pd.read_csv(path) if ".csv" in name else path

    return read


@pytest.fixture
def frame():
    """Numbers, categories, weights and clusters, with errors of unequal variance."""
    random, n = np.random.default_rng(1), 400
    data = pd.DataFrame(
        {
            "x": random.normal(size=n),
            "z": random.uniform(1, 5, n),
            "k": random.integers(0, 4, n),
            "g": random.choice(list("abc"), n),
            "h": random.choice(["north", "south"], n),
            "many": random.integers(0, 25, n),
            "firm": random.integers(0, 30, n),
            "w": random.uniform(0.5, 3, n),
        }
    )
    noise = random.normal(size=n) * data["z"] / 3
    return data.assign(y=1 + 2 * data["x"] - np.log(data["z"]) + (data["g"] == "b") + noise)


@pytest.fixture
def small_blocks(monkeypatch):
    """Makes a few hundred rows span many blocks and threads."""
    from lsqformula.formula import statistics as summaries
    from lsqformula.solving import problem, rowwise

    for module in (gram, rowwise):
        monkeypatch.setattr(
            module, "block_rows", lambda width, rows, keys=1: 7 + 4 * (keys % 2) * keys
        )
    monkeypatch.setattr(problem, "_MERGE_COST", 0)
    monkeypatch.setattr(summaries, "_BLOCK_ROWS", 11)
    monkeypatch.setenv("LSQFORMULA_THREADS", "3")
