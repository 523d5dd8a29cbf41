"""Saving and loading a model of many levels, beside `json` on the same numbers."""

import json
import tempfile
from pathlib import Path

import numpy as np
from harness import job, numbers

import lsqformula as lsq


def saved_model(levels):
    """A fit, its file, and the folder that lasts as long as it is held."""
    folder = tempfile.TemporaryDirectory()
    data = numbers(2 * levels, 1).assign(id=np.arange(2 * levels) // 2)
    fit, path = data.lsq.fit("y ~ x0 + C(id)"), Path(folder.name, "model.json")
    fit.save(path)
    return fit, path, folder


@job("saving", 1_000_000)
def save(levels):
    fit, path, folder = saved_model(levels)
    content = json.loads(path.read_bytes())
    return {
        "ours": lambda: fit.save(Path(folder.name, "again.json")),
        "json.dumps": lambda: json.dumps(content),
    }


@job("saving", 1_000_000)
def load(levels):
    _, path, folder = saved_model(levels)
    text = path.read_text()
    return {
        "ours": lambda: lsq.load(Path(folder.name, path.name)),
        "json.loads": lambda: json.loads(text),
    }
