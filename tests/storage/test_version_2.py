"""Models saved in format version 2 go on opening, with the numbers that their fits gave."""

import json

import pandas as pd
import pytest
from reference.released.cases import as_distances
from reference.version_2.cases import CASES, CONTEXT, FOLDER, results
from reference.version_2.make import names
from references import close

import lsqformula as lsq

SAVED = json.loads((FOLDER / "results.json").read_text())


@pytest.mark.filterwarnings("ignore::lsqformula.LsqWarning")
@pytest.mark.parametrize("name", CASES)
def test_a_saved_model_gives_the_numbers_of_its_fit(name):
    model = lsq.load(FOLDER / "models" / f"{name}.json", context=CONTEXT)
    found = results(model, CASES[name])
    for key, record in SAVED[name].items():
        expected = pd.DataFrame(**record)
        table = found[key].set_axis(list(map(str, found[key].columns)), axis=1)
        assert list(map(str, table.index)) == list(expected.index)
        close(as_distances(table[expected.columns]), as_distances(expected))


def test_no_name_that_files_use_is_gone():
    today = names()
    for owner, used in json.loads((FOLDER / "names.json").read_text()).items():
        gone = set(used) - set(today.get(owner, ()))
        assert not gone, f"Saved models use {gone} of {owner}. Keep the name, or add a migration."
