"""Absorbed effects, instruments and their covariances, against the saved results of fixest."""

import json
import re
import warnings
from pathlib import Path

import numpy as np
import pytest
from reference.effects import studies

import lsqformula as lsq

CASES = json.loads((Path(studies.__file__).parent / "fixest.json").read_text())


def plain(name):
    """A coefficient's name, without what the two packages spell differently."""
    return re.sub(r"^fit_|T\.|\bI\(|[\W_]", "", name.replace("**", "^"))


def close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=1e-8, atol=1e-14)


def assert_same_table(fit, expected):
    table = fit.table().dropna(subset="theta").rename(plain)
    names = [plain(name) for name in expected["names"]]
    assert sorted(table.index) == sorted(names)
    close(table.loc[names, "theta"], expected["theta"])
    close(table.loc[names, "std_err"], expected["se"])
    return table.loc[names]


@pytest.mark.parametrize("case", CASES, ids=lambda c: f"{c['formula']} {c['options']}")
def test_equals_fixest(case):
    options = ({"cov_type": "CR1"} if "cluster" in case["options"] else {}) | dict(case["options"])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Aliased columns")
        fit = lsq.fit(case["formula"], studies.load(case["data"]), **options)
    table = assert_same_table(fit, case)
    if options.get("cov_type") not in ("HAC", "DK"):  # which get fixed-b critical values
        summary = " ".join(str(fit.summary()).split())
        if "conditional F" in summary:
            assert table["p"].isna().all()
        elif "Anderson" in summary:
            controls = table.index != plain(*fit.first_stage)
            assert (table["p"][controls] >= np.array(case["p"])[controls] * (1 - 1e-8)).all()
        else:
            close(table["p"], case["p"])
    assert (fit.nobs, fit.df_resid) == (case["nobs"], case["df_resid"])
    if "first" not in case:  # fixest's R² is that of the second stage
        close([fit.rsquared, fit.rsquared_adj, fit.ssr], [case["r2"], case["ar2"], case["ssr"]])
        if case["within"] is not None:
            close(fit.rsquared_within, case["within"])
    for name, values in case.get("effects", {}).items():
        close(fit.effects[name].rename(str)[list(values)], list(values.values()))
    for stage in case.get("first", ()):
        assert_same_table(fit.first_stage[stage["name"]], stage)
        suffix = "" if len(case["first"]) == 1 else f"[{stage['name']}]"
        found = fit.diagnostics()[[f"first_stage_f{suffix}", f"first_stage_wald{suffix}"]]
        close(found, [stage["f"], stage["wald"]])
    for name in case.keys() & {"sargan", "wu_hausman"}:
        # fixest's Sargan statistic divides by an unweighted, centred sum of squares.
        if name == "wu_hausman" or "weights" not in case["options"]:
            found = fit.diagnostics()[[name, f"{name}_pvalue"]]
            close(found, [case[name]["stat"], case[name]["p"]])
