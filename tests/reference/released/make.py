"""Saves each case and its results with release 0.1.0 (commit 90e5213) installed.

    PYTHONPATH=tests python -P -m reference.released.make

The files stand for models that users hold, so they are never made again with later code.
"""

import json
import warnings

import numpy as np
import pandas as pd
from reference.released.cases import CASES, FOLDER, fitted, results


def write_rows(count=120):
    random = np.random.default_rng(11)
    data = pd.DataFrame(
        {
            "x": random.normal(size=count),
            "z": random.uniform(1, 5, count),
            "w": random.uniform(0.5, 3, count),
            "k": random.integers(0, 4, count),
            "g": random.choice(list("abc"), count),
            "h": random.choice(["north", "south"], count),
            "many": np.arange(count) % 25,
            "firm": random.integers(0, 12, count),
        }
    )
    noise = random.normal(size=count) * data["z"] / 3
    data["y"] = 1 + 2 * data["x"] - np.log(data["z"]) + (data["g"] == "b") + noise
    data.round(5).to_csv(FOLDER / "rows.csv", index=False)


def as_record(frame):
    rounded = [[float(f"{value:.13g}") for value in row] for row in frame.to_numpy(float)]
    index, columns = (list(map(str, labels)) for labels in (frame.index, frame.columns))
    return {"index": index, "columns": columns, "data": rounded}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    write_rows()
    (FOLDER / "models").mkdir(exist_ok=True)
    lines = []
    for name, case in CASES.items():
        fit = fitted(case)
        fit.save(FOLDER / "models" / f"{name}.json")
        records = {key: as_record(frame) for key, frame in results(fit, case).items()}
        lines.append(f"{json.dumps(name)}:{json.dumps(records, separators=(',', ':'))}")
    (FOLDER / "results.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
