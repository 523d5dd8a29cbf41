"""Under a family, slopes and differences include the error of absorbed effects."""

import numpy as np
import pandas as pd
import pytest
from references import close

import lsqformula as lsq


@pytest.fixture
def counts():
    random = np.random.default_rng(0)
    data = pd.DataFrame({"x": random.normal(size=400), "c": np.arange(400) // 8})
    data = data.assign(g=random.integers(0, 10, 400), h=random.integers(0, 4, 400))
    mean = np.exp(1.5 * data["x"] + data["g"] / 10) * random.gamma(3, 1 / 3, 400)
    return data.assign(y=random.poisson(mean))


@pytest.mark.parametrize("options", [{"cov_type": "HC1"}, {"cluster": "c", "cov_type": "CR1"}])
@pytest.mark.parametrize(("effects", "terms"), [("g", "C(g)"), ("g + h", "C(g) + C(h)")])
def test_slopes_equal_those_with_columns_for_the_effects(counts, effects, terms, options):
    absorbed = counts.lsq.fit(f"y ~ x | {effects}", family="poisson", **options)
    listed = counts.lsq.fit(f"y ~ x + {terms}", family="poisson", **options)
    for by in None, "g":
        close(absorbed.slopes("x", by=by)["std_err"], listed.slopes("x", by=by)["std_err"], 1e-6)


def test_a_pair_on_the_grid_has_that_error_after_loading_too(counts, tmp_path):
    counts["g"] = np.arange(400) % 10  # equal shares, as the grid gives the levels of C(g)
    absorbed = counts.lsq.fit("y ~ x | g", family="poisson")
    listed = counts.lsq.fit("y ~ x + C(g)", family="poisson", cov_type="HC1")
    absorbed.save(tmp_path / "fit.json")
    expected = listed.pairs("x", at={"x": [0, 1]})["std_err"]
    for fit in absorbed, lsq.load(tmp_path / "fit.json"):
        close(fit.pairs("x", at={"x": [0, 1]})["std_err"], expected, 1e-6)
