"""Timing, the registry of jobs, and the data that they share."""

import gc
import time
from typing import NamedTuple

import numpy as np
import pandas as pd

HOUSE = "price ~ area + hinge(area,1.5) + beds + condo + C(zipgroup)"
JOBS = {}


class Job(NamedTuple):
    """`make(rows)` gives a callable for "ours" and one for each peer.

    Those that return a number must agree on it, which shows that they did the same work.
    """

    suite: str
    sizes: tuple
    make: object


def job(suite, *sizes):
    def register(make):
        JOBS[make.__name__] = Job(suite, sizes, make)
        return make

    return register


def best_time(call):
    """The result, and the least of at least three times; quick calls get more, slow ones one."""
    gc.collect()
    time.sleep(0.3)  # the last contender's BLAS threads spin for a while
    times = []
    while sum(times) < (20 if len(times) < 3 else 1) and len(times) < 200:
        began = time.perf_counter()
        result = call()
        times.append(time.perf_counter() - began)
    return result, min(times)


def bend(x, knot):
    """The peers' `hinge`. Under that name it would replace our built-in one."""
    return np.maximum(x - knot, 0)


def houses(rows, seed=0):
    random = np.random.default_rng(seed)
    area, beds = random.lognormal(0.4, 0.35, rows), random.integers(1, 6, rows)
    condo, zipgroup = (random.random(rows) < 0.06).astype(int), random.integers(1, 5, rows)
    price = 115 + 175 * area - 42 * bend(area, 1.5) - 18 * beds - 19 * condo - 20 * zipgroup
    price += random.normal(0, 68, rows)
    return pd.DataFrame(
        {"price": price, "area": area, "beds": beds, "condo": condo, "zipgroup": zipgroup}
    )


def numbers(rows, width, **levels):
    """Columns x0, x1, ..., a response y, and integer codes with the given numbers of levels."""
    random = np.random.default_rng(0)
    columns = {f"x{i}": random.normal(size=rows) for i in range(width)}
    y = sum(columns.values()) / np.sqrt(width) + random.normal(size=rows)
    codes = {name: random.integers(0, count, rows) for name, count in levels.items()}
    return pd.DataFrame(columns | codes | {"y": y + sum(map(np.sin, codes.values()))})


def names(width):
    return [f"x{i}" for i in range(width)]


def plus(width):
    return " + ".join(names(width))


def reported(fit, name):
    """One coefficient, after asking for θ, standard errors and RMS."""
    return (fit.theta, fit.bse, fit.rms)[0][name]
