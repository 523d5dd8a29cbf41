"""Peers in R. The process stays open with the data loaded, so that only the fit is timed."""

import atexit
import shutil
import subprocess
import tempfile
from pathlib import Path

SERVER = """
suppressMessages(library({package}))
data <- matrix(readBin("{path}", "double", {rows} * {width}), {rows})
x <- data[, -{width}]; y <- data[, {width}]; frame <- as.data.frame(data)
requests <- file("stdin", "r")
cat("ready\\n")
while (length(readLines(requests, 1))) cat({call}, "\\n")
"""


def in_r(name, package, call, data):
    """A peer under that name, or none if R or the package is missing.

    `call` gives one number. It sees the last column as `y` and the others as the matrix `x`, or
    all of them as `frame`, with the names V1, V2 and so on.
    """
    if not shutil.which("Rscript"):
        return {}
    with tempfile.TemporaryDirectory() as folder:
        path, script = Path(folder, "data"), Path(folder, "serve.R")
        data.to_numpy(float).T.tofile(path)
        sizes = {"rows": len(data), "width": data.shape[1]}
        script.write_text(SERVER.format(package=package, path=path.as_posix(), call=call, **sizes))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = subprocess.Popen(["Rscript", script], text=True, bufsize=1, **pipes)
        if not process.stdout.readline():
            return {}
    atexit.register(process.stdin.close)

    def fit():
        process.stdin.write("\n")
        return float(process.stdout.readline())

    return {name: fit}
