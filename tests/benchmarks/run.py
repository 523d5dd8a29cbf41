"""Time jobs beside their peers: `python tests/benchmarks/run.py [suite or job ...]`.

The suites are core, calls, reuse and scale; the default is all of them. A ratio is the peer's
time over ours.
"""

import math
import sys
import warnings

import calls  # noqa: F401  (registers its jobs, and those of core)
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
    chosen = sys.argv[1:] or ["core", "calls", "reuse", "scale"]
    print("| Job | Rows | Ours, ms | Peers, ms (ratio) |\n|---|--:|--:|---|")
    for name, (suite, sizes, make) in JOBS.items():
        for rows in sizes if name in chosen or suite in chosen else ():
            run(name, make, rows)
    if "scale" in chosen:
        scale.main()
