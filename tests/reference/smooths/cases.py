"""Seeded rows that mgcv and lme4 were run on. Run this file, with R, to write r.json again."""

import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

SEEDS, ROWS = 12, 400


def bump(x):
    return 0.2 * x**11 * (10 * (1 - x)) ** 6 + 10 * (10 * x) ** 3 * (1 - x) ** 10


def hills(x, z):
    first = 1.2 * np.exp(-((x - 0.2) ** 2) / 0.09 - (z - 0.3) ** 2 / 0.16)
    return 4 * (first + 0.8 * np.exp(-((x - 0.7) ** 2) / 0.09 - (z - 0.8) ** 2 / 0.16))


def by_level(d):
    return np.select(
        [d.g == "a", d.g == "b"], [2 * np.sin(np.pi * d.x), np.exp(2 * d.x)], bump(d.x)
    )


# Each name has our formula, mgcv's, and the truth.
CURVES = {
    "line": ("s(x)", "s(x)", lambda d: 2 * d.x),
    "arch": ("s(x)", "s(x)", lambda d: 2 * np.sin(np.pi * d.x)),
    "bump": ("s(x)", "s(x, k=20)", lambda d: bump(d.x)),
    "skewed": ("s(v)", "s(v)", lambda d: np.log(d.v)),
    "additive": (
        "s(x) + s(z) + s(v)",
        "s(x, k=20) + s(z, k=20) + s(v, k=20)",
        lambda d: 3 * np.sin(9 * d.x) * d.x + np.exp(2 * d.z),
    ),
    "cycle": ("s(x, period=1)", "s(x, bs='cc', k=20)", lambda d: np.exp(np.sin(2 * np.pi * d.x))),
    "surface": ("s(x, z)", "s(x, z)", lambda d: hills(d.x, d.z)),
    "levels": ("g + s(x, by=g)", "g + s(x, by=g)", by_level),
    "multiplier": ("s(x, by=z)", "s(x, by=z)", lambda d: 4 * np.sin(5 * d.x) * d.z),
}


def curve(name, seed):
    random = np.random.default_rng([seed, *name.encode()])
    d = pd.DataFrame({"x": random.random(ROWS), "z": random.random(ROWS)})
    d = d.assign(v=random.lognormal(size=ROWS), g=random.choice(list("abc"), ROWS))
    truth = CURVES[name][2](d)
    return d.assign(truth=truth, y=truth + random.normal(size=ROWS))


def groups():
    """Unbalanced and crossed groups, `many` of them large enough to be absorbed."""
    random, n = np.random.default_rng(0), 2_000
    d = pd.DataFrame({"g": random.geometric(0.15, n), "h": random.integers(0, 6, n)})
    d = d.assign(many=random.integers(0, 600, n), x=random.normal(size=n))
    d = d.assign(w=random.uniform(0.5, 3, n), idle=np.arange(n) % 4)
    y = 5 + d.x * (1 + np.cos(d.g) / 2) + np.sin(d.g) + d.h / 3 + np.sin(d.many**2)
    return d.assign(y=y + random.normal(size=n) * (1 + d.x.abs() / 2))


if __name__ == "__main__":
    here = Path(__file__).parent
    frames = [
        curve(name, seed).assign(name=name, seed=seed, formula=theirs)
        for name, (_, theirs, _) in CURVES.items()
        for seed in range(SEEDS)
    ]
    with tempfile.TemporaryDirectory() as folder:
        pd.concat(frames).to_csv(f"{folder}/curves.csv")
        groups().to_csv(f"{folder}/groups.csv")
        subprocess.run(["Rscript", here / "r.R", folder, here / "r.json"], check=True)
