"""Memory, and data that does not fit in it. Each measurement runs in a new process."""

import json
import os
import subprocess
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

from harness import HOUSE, best_time, houses, numbers, plus

import lsqformula as lsq

FILE_ROWS = 10_000_000


def peak_megabytes():
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1e3


def extra_memory(call):
    """Seconds, and the most megabytes allocated at once."""
    seconds = best_time(call)[1]
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return {"seconds": seconds, "extra MB": peak / 1e6}


def in_memory(name):
    data = houses(5_000_000) if name == "tall" else numbers(1_000_000, 50)
    figures = extra_memory(lambda: data.lsq.fit(HOUSE if name == "tall" else "y ~ .").bse)
    return figures | {"frame MB": data.memory_usage().sum() / 1e6}


def million_levels(variant):
    import pyfixest

    data = numbers(10_000_000, 5, id=1_000_000)
    options = {"plain": {}, "clustered": {"cluster": "id"}, "cv": {"cv": 5}}[variant]
    figures = extra_memory(lambda: data.lsq.fit(f"y ~ {plus(5)} + C(id)", **options).bse)
    if variant != "cv":
        began, vcov = time.perf_counter(), {"CRV1": "id"} if options else "iid"
        theirs = pyfixest.feols(
            f"y ~ {plus(5)} | id",
            data,
            vcov=vcov,
            ssc=pyfixest.ssc(k_fixef="full"),
            fixef_rm="none",
        )
        figures["pyfixest seconds"] = time.perf_counter() - began
        if options:  # pyfixest has no CR2, which is our default
            options["cov_type"] = "CR1"
        ours = data.lsq.fit(f"y ~ {plus(5)} + C(id)", **options).table().loc[theirs.coef().index]
        gaps = ours[["theta", "std_err"]].to_numpy().T / [theirs.coef(), theirs.se()] - 1
        figures["largest relative gap"] = abs(gaps).max()
    return figures


def parquet(pattern):
    return {
        "seconds": best_time(lambda: lsq.fit(HOUSE, pattern, cv=5).cv.table)[1],
        "peak MB": peak_megabytes(),
    }


def parquet_parts(folder):
    import pyarrow.parquet as pq

    files, data = sorted(Path(folder).iterdir()), houses(FILE_ROWS)
    reading = best_time(lambda: [len(pq.read_table(file)) for file in files])[1]
    fitting = len(files) * best_time(lambda: data.lsq.fit(HOUSE, cv=5).cv.table)[1]
    return {"pyarrow reading seconds": reading, "in-memory fitting seconds": fitting}


def parquet_polars_ds(folder):
    import polars as pl
    import polars_ds as pds

    built = [
        (pl.col("area") - 1.5).clip(0).alias("hinge"),
        *((pl.col("zipgroup") == i).cast(float).alias(f"z{i}") for i in (2, 3, 4)),
    ]
    query = pl.scan_parquet(f"{folder}/*").select(
        pds.lin_reg("area", "beds", "condo", *built, target="price", add_bias=True)
    )
    return {"seconds, without folds": best_time(query.collect)[1], "peak MB": peak_megabytes()}


def measure(function, argument, label):
    command = [sys.executable, __file__, function.__name__, argument]
    run = subprocess.run(command, capture_output=True, text=True)
    figures = {"exit status": run.returncode}
    if not run.returncode:
        figures = json.loads(run.stdout.splitlines()[-1])
    shown = "; ".join(f"{name} {value:.3g}" for name, value in figures.items())
    print(f"| {label} | {shown} |", flush=True)


def main():
    for name in ("tall", "dense"):
        measure(in_memory, name, name)
    for variant in ("plain", "clustered", "cv"):
        measure(million_levels, variant, f"1M levels on 10M rows, {variant}")
    with tempfile.TemporaryDirectory() as folder:
        for i in range(10):
            houses(FILE_ROWS, i).to_parquet(f"{folder}/{i}.parquet")
        os.sync()  # so that writing the files to disk does not compete with the timings
        measure(parquet, f"{folder}/0.parquet", "Parquet, 10M rows, 5 folds")
        measure(parquet, folder, "Parquet, 100M rows, 5 folds")
        measure(parquet_parts, folder, "its parts")
        measure(parquet_polars_ds, folder, "polars-ds on a lazy scan")


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](sys.argv[2])))
