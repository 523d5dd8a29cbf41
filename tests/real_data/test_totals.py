"""A spreadsheet's row of totals is named, and not silently fitted."""

import io
import warnings

import numpy as np
import pandas as pd
import pytest

import lsqformula as lsq


@pytest.fixture
def sheet():
    random = np.random.default_rng(0)
    d = pd.DataFrame({"shop": random.choice(list("abc"), 40), "x": random.uniform(1, 9, 40)})
    d["y"] = d["x"] + random.uniform(0, 1, 40)
    text = d.round(2).to_csv(index=False) + f"Total,{d['x'].sum():.2f},{d['y'].sum():.2f}\n"
    return pd.read_csv(io.StringIO(text))


@pytest.mark.parametrize(("call", "text"), [(lsq.fit, "log(y) ~ x"), (lsq.auto, "y ~ x")])
def test_a_row_of_totals_is_refused(sheet, call, text):
    with pytest.raises(lsq.DataError, match="'y' is the sum of all the others, and so is its 'x'"):
        call(text, sheet)


def test_both_remedies_work(sheet):
    for rows in (sheet[:-1], sheet[::-1]):
        slope, intercept = np.polyfit(rows["x"], rows["y"], 1)
        assert rows.lsq.fit("y ~ x").theta.tolist() == pytest.approx([intercept, slope])


def test_a_total_of_the_response_alone_is_named(sheet):
    with pytest.warns(lsq.LsqWarning, match="last row's 'y' is the sum of all the others"):
        assert sheet.assign(x=sheet["x"] % 9).lsq.fit("y ~ x").nobs == 41


def test_other_large_last_rows_are_not(sheet):
    doubling = pd.DataFrame({"x": np.arange(40), "y": 2.0 ** np.arange(40)})
    unused = sheet.assign(x=sheet["x"][:-1])
    outlier = sheet.assign(y=sheet["y"] + 1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert [d.lsq.fit("y ~ x").nobs for d in (doubling, unused, outlier)] == [40, 40, 41]
