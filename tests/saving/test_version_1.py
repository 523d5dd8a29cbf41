"""Models saved by release 0.1.0 open and give its numbers, and so do the same fits made today."""

import functools
import json

import pandas as pd
import pytest
from reference.released.cases import CASES, CONTEXT, FOLDER, as_distances, fitted, results
from references import close

import lsqformula as lsq

pytestmark = pytest.mark.filterwarnings("ignore::lsqformula.LsqWarning")
RELEASED = json.loads((FOLDER / "results.json").read_text())
# An iteration's answer is only as close as its stopping rule. The release's svr stopped short.
TOLERANCES = {"huber": 1e-6, "svr": 1e-5}


def released(name):
    return {key: pd.DataFrame(**record) for key, record in RELEASED[name].items()}


@functools.cache
def results_of(name, origin):
    if origin == "fitted":
        case = CASES[name]
        if "cluster" in case.options:  # which was that release's only kind
            case = case._replace(options=case.options | {"cov_type": "CR1"})
        return results(fitted(case), CASES[name])
    return results(lsq.load(FOLDER / "models" / f"{name}.json", context=CONTEXT), CASES[name])


def assert_as_released(found, name, tolerance, wider=False):
    for key, expected in released(name).items():
        if key != "forecast_interval":
            assert list(map(str, found[key].index)) == list(expected.index), key
            table = found[key].rename(columns=str)[expected.columns]  # it may have gained some
            table, expected = as_distances(table), as_distances(expected)
            if wider and "upper" in table:  # by the ratio of two critical values
                ratio = table["upper"].iloc[0] / expected["upper"].iloc[0]
                assert 1 - tolerance < ratio < 1.11
                expected[["lower", "upper"]] *= ratio
            close(table, expected, tolerance)


@pytest.mark.parametrize("name", CASES)
def test_a_released_model_gives_its_numbers(name):
    assert_as_released(results_of(name, "loaded"), name, 1e-9)


@pytest.mark.parametrize("name", CASES)
def test_a_fit_gives_the_released_numbers(name):
    fixed_b = CASES[name].options.get("cov_type") == "HAC"
    assert_as_released(results_of(name, "fitted"), name, TOLERANCES.get(name, 1e-8), fixed_b)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.forecast])
def test_forecast_intervals_are_as_released_at_first_and_not_much_narrower_later(name):
    """Release 0.1.0 left out how the error in θ compounds, which begins at the second step."""
    before = released(name)["forecast_interval"]
    now = results_of(name, "loaded")["forecast_interval"]
    close(now.iloc[0], before.iloc[0], 1e-8)
    close(now, results_of(name, "fitted")["forecast_interval"], 1e-8)
    widths = [(frame["upper"] - frame["lower"]).to_numpy() for frame in (before, now)]
    assert (widths[1] > 0.95 * widths[0]).all()
