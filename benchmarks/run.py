"""Time jobs beside their peers: `python benchmarks/run.py [suite or job ...]`.

Each job names its suite; the default is all of them. A ratio is the peer's time over ours.
"""

import importlib
import math
import sys
import warnings
from pathlib import Path

import scale
from harness import JOBS, best_time


def milliseconds(seconds):
    return f"{seconds * 1e3:,.0f}" if seconds >= 0.1 else f"{seconds * 1e3:.3g}"


def run(name, make, rows):
    results = {who: best_time(call) for who, call in make(rows).items()}
    expected, ours = results.pop("ours")
    peers = []
    for who, (result, seconds) in sorted(results.items(), key=lambda item: item[1][1]):
        differs = isinstance(expected, float) and not math.isclose(result, expected, rel_tol=1e-4)
        flag = ", ANOTHER RESULT" if differs else ""
        peers.append(f"{who} {milliseconds(seconds)} ({seconds / ours:.2f}×){flag}")
    print(f"| {name} | {rows:,} | {milliseconds(ours)} | {'; '.join(peers)} |", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for module in sorted(Path(__file__).parent.glob("*.py")):  # each registers its jobs
        importlib.import_module(module.stem)
    chosen = sys.argv[1:] or [*(job.suite for job in JOBS.values()), "scale"]
    print("| Job | Rows | Ours, ms | Peers, ms (ratio) |\n|---|--:|--:|---|")
    for name, (suite, sizes, make) in JOBS.items():
        for rows in sizes if name in chosen or suite in chosen else ():
            run(name, make, rows)
    if "scale" in chosen:
        scale.main()
