"""Another package's option is answered with what to write here."""

import pytest

import lsqformula as lsq


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("strata", "not supported"),
        ("groups", r"\(1 \| g\)"),
        ("subset", "Filter the rows"),
        ("na.action", "missing='drop'"),
        ("alpha", "lasso=, ridge="),
        ("vcov", "cov_type="),
        ("sample_weight", "freq_weights="),
        ("random", "in the formula"),
        ("wieghts", "Did you mean 'weights'"),
    ],
)
def test_the_error_says_what_to_write(name, advice):
    with pytest.raises(TypeError, match=advice):
        lsq.fit("price ~ area", lsq.datasets.load("house_sales"), **{name: 1})
