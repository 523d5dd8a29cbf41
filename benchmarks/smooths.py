"""Smooths beside mgcv, and shrinkage of many levels. accuracy.py times `auto`."""

import atexit
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from harness import job, numbers, reported

BAM = """
suppressMessages(library(mgcv))
d <- as.data.frame(matrix(readBin("{path}", "double", 5 * {rows}), {rows}))
requests <- file("stdin", "r")
cat("ready\\n")
while (length(readLines(requests, 1))) {{
  terms <- V5 ~ s(V1, k = 20) + s(V2, k = 20) + s(V3, k = 20) + s(V4, k = 20)
  cat(bam(terms, data = d, discrete = TRUE, nthreads = 2)$sig2, "\\n")
}}
"""


def curves(rows):
    """v0, v1 and v2 bend y; v3 does nothing."""
    random = np.random.default_rng(2)
    d = pd.DataFrame(random.random((rows, 4))).add_prefix("v")
    truth = 2 * np.sin(np.pi * d.v0) + np.exp(2 * d.v1) + 3 * np.sin(9 * d.v2) * d.v2
    return d.assign(y=truth + random.normal(0, 2, rows))


def bam(data):
    """An R process that holds the rows, and fits them each time that it is asked."""
    with tempfile.TemporaryDirectory() as folder:
        path, script = Path(folder, "data"), Path(folder, "serve.R")
        data.to_numpy().T.tofile(path)
        script.write_text(BAM.format(path=path.as_posix(), rows=len(data)))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = subprocess.Popen(["Rscript", script], text=True, bufsize=1, **pipes)
        if not process.stdout.readline():
            return {}
    atexit.register(process.stdin.close)

    def fit():
        process.stdin.write("\n")
        return float(process.stdout.readline())

    return {"mgcv bam": fit}


@job("smooths", 1_000_000)
def four_smooths(rows):
    data = curves(rows)

    def ours():
        fit = data.lsq.fit("y ~ s(v0) + s(v1) + s(v2) + s(v3)")
        reported(fit, "Intercept")
        return fit.sigma**2

    return {"ours": ours} | (bam(data) if shutil.which("Rscript") else {})


@job("smooths", 4_000_000)
def shrink_a_million_levels(rows):
    data = numbers(rows, 2, g=rows // 4)
    return {
        "ours": lambda: data.lsq.fit("y ~ x0 + x1 + shrink(g)").edf,
        "our C(g)": lambda: data.lsq.fit("y ~ x0 + x1 + C(g)").edf,
    }
