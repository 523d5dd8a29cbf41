"""A search's table under a family has the AUC, AIC and BIC of each candidate's own fit."""

import numpy as np
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

import lsqformula as lsq


@pytest.fixture(scope="module")
def houses():
    houses = lsq.datasets.load("house_sales").iloc[::5]
    return houses.assign(dear=(houses["price"] > 220).astype(int))


def test_auc_aic_and_bic(houses):
    formulas = ["dear ~ beds", "dear ~ area + beds"]
    table = houses.lsq.compare(formulas, family="binomial", cv=3).table
    for formula in formulas:
        peer = smf.glm(formula, houses, family=sm.families.Binomial()).fit()
        auc = houses.lsq.fit(formula, family="binomial", cv=3).cv.auc
        found = table.loc[formula, ["test_auc", "aic", "bic"]]
        np.testing.assert_allclose(found, [auc, peer.aic, peer.bic_llf], 1e-7)


def test_counts_have_no_auc_and_a_penalty_has_no_aic(houses):
    table = houses.lsq.tune("beds ~ area", {"ridge": [1, 9]}, family="poisson", cv=2).table
    assert "test_auc" not in table
    assert table["aic"].isna().all()


def test_the_advice_for_two_labels_names_the_success(houses):
    rows = houses.sort_values("dear", ascending=False)
    rows = rows.assign(dear=np.where(rows["dear"], "yes", "no"))
    with pytest.raises(lsq.DataError, match="dear == 'yes'"):
        rows.lsq.fit("dear ~ area")
