"""Mixed models of responses whose dispersion is not 1."""

import numpy as np
import pandas as pd
import pytest


def test_overdispersion_beside_random_effects_does_not_pass_for_bends():
    random = np.random.default_rng(0)
    data = pd.DataFrame({"g": np.arange(300) % 10, "x": random.uniform(size=300)})
    effects = random.normal(0, 0.7, 10)
    data["y"] = random.negative_binomial(1, 1 / (1 + 20 * np.exp(effects[data["g"]])))
    mixed = data.lsq.fit("y ~ s(x) + (1 | g)", family="poisson")
    fixed = data.lsq.fit("y ~ s(x) + C(g)", family="poisson")
    assert mixed.edf["s(x)"] == pytest.approx(fixed.edf["s(x)"], abs=0.5)
    spread = mixed.variance_components["std_dev"].item()
    assert spread == pytest.approx(effects.std(ddof=1), rel=0.25)
