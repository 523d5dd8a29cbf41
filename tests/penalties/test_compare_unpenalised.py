"""In `compare`, an unpenalised term need be in only one of the formulas."""

import numpy as np
import pytest

import lsqformula as lsq


@pytest.mark.parametrize("penalty", [{"lasso": 5000.0}, {"ridge": 300.0}])
def test_each_formula_frees_the_terms_that_it_has(penalty):
    houses = lsq.datasets.load("house_sales")
    free = {"price ~ area + beds": "beds", "price ~ area + baths": None}
    found = houses.lsq.compare(list(free), unpenalised=["beds"], **penalty)
    fits = {f: houses.lsq.fit(f, unpenalised=u, cv=5, **penalty) for f, u in free.items()}
    np.testing.assert_allclose(found.table["test_rms"], [f.cv.rms for f in fits.values()], 1e-6)
    np.testing.assert_allclose(found.best.theta, fits[found.choice].theta, 1e-6)


def test_a_term_that_no_formula_has_is_refused():
    houses = lsq.datasets.load("house_sales")
    with pytest.raises(lsq.OptionError, match="'condo', which no formula has"):
        houses.lsq.compare(["price ~ area", "price ~ beds"], unpenalised="condo", lasso=1.0)
