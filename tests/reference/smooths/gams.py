"""Seeded rows for whole fits by mgcv. Run this file, with R, to write gams.json again.

mgcv fits each case twice: with its own splines, and with our columns and penalty as `paraPen`. The
first should be near our fit, and the second equal to it.
"""

import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from lsqformula.formula.terms import smooths

FAMILIES = "gaussian", "binomial", "poisson"
FORMULA = "y ~ d + s(x) + s(z)"
SEEDS = range(3)
# Rows to predict. The last two lie past the range of x.
NEW = pd.DataFrame({"x": [0.05, 0.3, 0.5, 0.7, 0.95, 1.1, -0.2], "z": 0.4, "d": 0.0})


def rows(family, seed, n=500):
    """x bends y, z bends it slightly, and d is confounded with x."""
    random = np.random.default_rng([seed, *family.encode()])
    x, z = random.random((2, n))
    d = x + random.normal(0, 0.3, n)
    eta = 0.3 * d + np.sin(5 * x) + 0.2 * np.cos(6 * z)
    draw = {
        "gaussian": lambda: random.normal(eta),
        "binomial": lambda: random.binomial(1, 1 / (1 + np.exp(-eta))),
        "poisson": lambda: random.poisson(np.exp(eta)),
        "quasipoisson": lambda: random.poisson(random.gamma(np.exp(eta) / 2, 2)),  # dispersion 3
    }
    return pd.DataFrame({"x": x, "z": z, "d": d, "y": draw[family]()})


def cycles(seed, n=300):
    """A cycle that is absent at seed 0, and stronger with each seed."""
    random = np.random.default_rng(seed)
    x = random.random(n)
    return pd.DataFrame({"x": x, "y": random.normal(seed / 8 * np.sin(2 * np.pi * x))})


def _write(data, formula, prefix):
    """Write the rows, and each smooth's columns and the root of its penalty."""
    data.to_csv(f"{prefix}.csv", index=False)
    for piece in data.lsq.fit(formula)._model.estimate.design.pieces:
        for curve in smooths.curves_in(piece):
            name = smooths.input_of(piece.codings[0]).name
            np.savetxt(f"{prefix}_{name}_columns", curve.columns(data[name].to_numpy()).T)
            np.savetxt(f"{prefix}_{name}_penalty", curve.roughness()[1])


if __name__ == "__main__":
    here = Path(__file__).parent
    with tempfile.TemporaryDirectory() as folder:
        NEW.to_csv(f"{folder}/new.csv")
        for seed in SEEDS:
            cycles(seed).to_csv(f"{folder}/cycle_{seed}.csv")
            for family in *FAMILIES, "quasipoisson":
                _write(rows(family, seed), FORMULA, f"{folder}/{family}_{seed}")
        subprocess.run(["Rscript", here / "gams.R", folder, here / "gams.json"], check=True)
